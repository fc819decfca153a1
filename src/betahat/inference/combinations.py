"""Rows L over the coefficients, plus constants: what every mean, comparison, slope and estimate comes down to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.covariance.covariance import Covariance
from betahat.inference.distributions import t_critical, t_statistic, t_two_sided
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.support.arrays import Floats, Mask
from betahat.support.classes import record


@record(frozen=True)
class Combinations:
    """Whitened once, so that differences of them cost only a subtraction."""

    #: In the user's units.
    matrix: Doubles
    #: In the response's working units: each one's value, and its row in the orthonormal coordinates.
    values: Doubles
    directions: Doubles

    @staticmethod
    def of(model: Model, matrix: Doubles, constants: Doubles) -> "Combinations":
        solution = model.solution
        working = matrix.map(lambda half: model.in_working_units(half).hi).T
        values = (solution.coefficients[None] @ working)[0] + constants.scaled(-solution.scaling.response)
        return Combinations(matrix, values, (solution.whitener[:, : solution.terms] @ working).T)

    def __len__(self) -> int:
        return len(self.values.hi)

    def __getitem__(self, rows: Any) -> "Combinations":
        return Combinations(self.matrix[rows], self.values[rows], self.directions[rows])

    def __sub__(self, other: "Combinations") -> "Combinations":
        return Combinations(self.matrix - other.matrix, self.values - other.values, self.directions - other.directions)

    @property
    def defined(self) -> Mask:
        return np.asarray(np.isfinite(self.values.hi) & np.isfinite(self.directions.hi).all(1))


class Judged(NamedTuple):
    """In the user's units, with NaN for whatever is undefined or not estimable."""

    estimate: Floats
    se: Floats
    df: Floats
    #: NaN also where there is an error, but no test or interval.
    test_df: Floats

    @staticmethod
    def joined(parts: Sequence["Judged"]) -> "Judged":
        return Judged(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def t(self) -> Floats:
        return np.asarray(t_statistic(self.estimate, self.se, self.test_df))

    @np.errstate(over="ignore", invalid="ignore")
    def columns(self, level: float) -> dict[str, Floats]:
        """Each on its own, with no adjustment."""
        margin = t_critical(level, self.test_df) * self.se
        return {
            "estimate": self.estimate,
            "se": self.se,
            "df": self.df,
            "low": self.estimate - margin,
            "high": self.estimate + margin,
            "t": self.t,
            "p": t_two_sided(self.t, self.df),
        }


def in_range(directions: Floats) -> tuple[Floats, Any]:
    """Each over a power of two that keeps its squares in range whatever the units; and those powers."""
    sizes = np.frexp(np.abs(directions).max(1, initial=0))[1]
    return np.ldexp(directions, -sizes[:, None]), sizes


@np.errstate(over="ignore", invalid="ignore")
def judged(model: Model, covariance: Covariance, combinations: Combinations) -> Judged:
    known, unit = combinations.defined, model.solution.scaling.response
    if not model.solution.full_rank:
        known[known] = model.estimable(combinations.matrix.hi[known])
    directions, sizes = in_range(combinations.directions.hi[known])
    found = Judged(*np.full((4, len(known)), np.nan))
    found.estimate[known] = np.ldexp(combinations.values.hi[known], unit)
    if known.any():
        found.se[known] = np.ldexp(covariance.standard_errors(directions), unit + sizes)
        found.df[known] = covariance.degrees(directions)
        found.test_df[known] = np.where(covariance.is_lone(directions), np.nan, found.df[known])
    return found
