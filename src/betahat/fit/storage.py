"""The methods of a `Fit` that save it and add rows to it."""

from betahat.fit.mathematics import Mathematics


class Storage(Mathematics):
    pass
