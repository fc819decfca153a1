"""The methods of a `Fit` that draw it."""

from betahat.fit.mathematics import Mathematics


class Pictures(Mathematics):
    pass
