"""The methods of a `Fit` that test it."""

from betahat.fit.mathematics import Mathematics


class Diagnosis(Mathematics):
    pass
