"""The numbers of many fits, as arrays with one row per fit."""

from typing import Any

import numpy as np

from betahat.algebra.solution import Solution
from betahat.kernels.double import Doubles
from betahat.model.model import explained_share
from betahat.support.arrays import Array, Floats, Integers, Mask
from betahat.support.classes import record

DWARFED = "a column is over 1e135 times larger in other rows; correct or drop those"


def dwarfed(sums: Floats) -> Mask:
    """Fits share their units. In which, given their moments with the constant first, have squares underflowed?"""
    return np.asarray(((np.diagonal(sums, axis1=1, axis2=2) < 1e-270) & (sums[:, 0] != 0)).any(1))


@record()
class FitArrays:
    coef: Floats
    se: Floats
    nobs: Integers
    rank: Integers
    sigma: Floats
    r2: Floats
    #: The part of each rank that is the absorbed effects'.
    absorbed: Integers | int = 0
    #: fits × coefficients, or × 1: the df of each t where they are not the residual ones, and NaN where there is no t.
    df: Floats | None = None
    #: Where it is not simply whether a coefficient has a value.
    identified: Mask | None = None
    #: What the numbers alone do not show, each with the fits that it is true of: why there is no fit, why no error or
    #: test, and what else a reader must know.
    unfitted: tuple[tuple[str, Array], ...] = ()
    undefined: tuple[tuple[str, Array], ...] = ()
    remarks: tuple[tuple[str, int], ...] = ()
    #: Notes that are true of some of the fits, though not all were examined.
    cautions: tuple[str, ...] = ()
    #: Where old rows count for less: how many rows of equal weight each fit is worth.
    effective: Floats | None = None

    @staticmethod
    def empty(fits: int, terms: int) -> "FitArrays":
        counts, numbers = np.zeros((2, fits), np.int64), np.empty((2, fits))
        return FitArrays(np.empty((fits, terms)), np.empty((fits, terms)), counts[0], counts[1], numbers[0], numbers[1])

    def record(
        self,
        fits: Any,
        solution: Solution,
        total: Doubles,
        nobs: Any,
        *,
        knows_sigma: bool,
        only_identified: bool = True,
    ) -> None:
        """Without `only_identified`, just the aliased columns get NaN, as in a single fit.

        With sigma=, errors need no residuals. So where `sigma` is 0 or NaN, `se` is then recorded as if it were 1.
        """
        rank = solution.terms if solution.full_rank else np.count_nonzero(solution.pivots, -1)
        if isinstance(self.absorbed, np.ndarray):
            rank = np.minimum(rank + self.absorbed[fits], nobs)
        df = np.broadcast_to((nobs if self.effective is None else self.effective[fits]) - rank, total.shape)
        coef, se = solution.estimates(), solution.standard_errors(df)
        if knows_sigma:
            unscaled = solution.in_user_units(np.sqrt(solution.inverse_diagonal) / solution.residual_unit)
            se = np.where((se > 0) | np.isnan(coef), se, unscaled)
        if only_identified and not solution.full_rank:
            coef, se = (np.where(solution.identified, values, np.nan) for values in (coef, se))
        self.coef[fits], self.se[fits], self.nobs[fits], self.rank[fits] = coef, se, nobs, rank
        self.sigma[fits] = np.sqrt(solution.variance(df)) * solution.residual_unit
        self.r2[fits] = explained_share(total, solution)

    def place(self, fits: Integers, part: "FitArrays") -> None:
        """Copy in the numbers of some of the fits."""
        places = slice(fits[0], fits[-1] + 1) if (np.diff(fits) == 1).all() else fits
        for name in "coef", "se", "nobs", "rank", "sigma", "r2", "identified":
            if (values := getattr(self, name)) is not None:
                values[places] = getattr(part, name)

    def withhold(self, reason: str, fits: Mask) -> None:
        self.unfitted += ((reason, fits),)
        places = np.flatnonzero(fits)
        self.rank[places] = 0
        for numbers in self.coef, self.se, self.sigma, self.r2:
            numbers[places] = np.nan

    @property
    def df_resid(self) -> Array:
        return self.nobs - self.rank if self.effective is None else np.maximum(self.effective - self.rank, 0)

    @property
    def too_few_rows(self) -> Mask:
        return np.asarray(self.nobs - self.absorbed < self.coef.shape[1])

    @property
    def dependent(self) -> Mask:
        return np.asarray(self.rank - self.absorbed < self.coef.shape[1])

    def why(self, *, tests_exact_fits: bool) -> list[tuple[str, Array]]:
        """Why fits have NaN among their numbers. The first reason that applies to a fit is its own."""
        return [
            *self.unfitted,
            ("no usable rows", self.nobs == 0),
            ("too few rows for the coefficients", self.too_few_rows),
            ("dependent columns, or a level with no rows", self.dependent),
            ("no residual degrees of freedom", self.df_resid == 0),
            ("an exact fit, so no t or p", np.zeros(len(self.sigma), bool) if tests_exact_fits else self.sigma == 0),
            *self.undefined,
        ]
