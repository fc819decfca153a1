"""The covariance of the coefficients, held in the orthonormal coordinates, where float64 is enough."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Floats
from betahat.model import Model


@dataclass(eq=False)
class Covariance:
    """A linear function of the coefficients is a *direction*: a row of `Model.whitened`."""

    #: What the user asked for, and how the summary names it.
    spec: Any
    label: str
    df: float
    #: rank × rank in working units, or one number for that multiple of the identity.
    meat: Floats | float
    notes: tuple[str, ...] = ()
    #: The Wald F for all coefficients but the intercept, where the classical one does not apply.
    overall_f: float = np.nan
    #: What it takes for granted about the errors, to end the summary's sentence.
    assumes: str = (
        "that the errors are independent with constant variance, and, in small samples, that they are normal"
    )

    @property
    def classical(self) -> bool:
        return bool(self.spec == "iid")

    def between(self, directions: Floats) -> Floats:
        """The covariance matrix of these directions."""
        matrix: Floats = np.dot(directions, self.meat) @ directions.T
        return matrix

    def standard_errors(self, directions: Floats) -> Floats:
        errors: Floats = np.sqrt(np.einsum("ij,ij->i", np.dot(directions, self.meat), directions))
        return errors

    def degrees(self, directions: Floats) -> Floats | float:
        """The degrees of freedom of each direction's t statistic."""
        return self.df


def classical(model: Model) -> Covariance:
    return Covariance("iid", "classical", model.df_resid, model.solution.variance(model.df_resid))
