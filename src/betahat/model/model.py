"""A fitted model without its data: the design, its moments and their solution."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.diagonal import solve_bordered
from betahat.algebra.moments import Moments
from betahat.algebra.solution import Solution, solve
from betahat.design.coding import Coding, coding_of
from betahat.design.design import Design
from betahat.formula.functions import columns_in
from betahat.kernels.double import Doubles
from betahat.kernels.eliminate import MARGIN, SAVED_DIGITS
from betahat.model.absorber import Absorber
from betahat.model.refining import second_pass
from betahat.model.stack import Stack
from betahat.model.summing import accumulate, refuse_empty, refuse_ids, total_squares
from betahat.sources.base import Source
from betahat.support.arrays import Floats, Mask
from betahat.support.classes import record
from betahat.support.lazy import lazy


@record(eq=False)
class Model(Stack):
    """A stack of one fit. With absorbed factors, `moments` and `rank` are of the columns within the effects."""

    #: Whether a second pass improved the solution or confirmed an exact fit, which the moments alone cannot.
    refined: bool = False

    @property
    def nobs(self) -> int:
        return self.moments.tally.nobs

    @lazy
    def rank(self) -> int:
        return self.solution.terms if self.solution.full_rank else int(np.count_nonzero(self.solution.pivots))

    @lazy
    def df_resid(self) -> int:
        return max(self.nobs - self.rank - self.absorber.ranks.item(), 0)

    @property
    def has_error(self) -> bool:
        return bool(self.df_resid > 0 and self.solution.rss.hi > 0)

    @property
    def knows_sigma(self) -> bool:
        return self.design.roles.sigma is not None

    @property
    def error_variance(self) -> float:
        """Of a row of weight 1, in working units: known, or else estimated from the residuals."""
        return float(self.solution.residual_unit**-2 if self.knows_sigma else self.solution.variance(self.df_resid))

    @property
    def error_df(self) -> float:
        return np.inf if self.knows_sigma else self.df_resid

    @property
    def intercept_column(self) -> int | None:
        return next((coded.span.start for coded in self.coding.terms if not coded.term), None)

    @property
    def df_model(self) -> int:
        return self.rank - (self.intercept_column is not None)

    @lazy
    def total_squares(self) -> Doubles:
        return total_squares(self.moments, self.design.formula.intercept)

    @property
    def explained_share(self) -> Any:
        overall = self.absorber.overall_squares
        return explained_share(self.total_squares if overall is None else Doubles(overall[0, 0]), self.solution)

    @property
    def within_share(self) -> float:
        return float(explained_share(self.total_squares, self.solution)) if self.absorber else np.nan

    @property
    def varies(self) -> bool:
        """Whether the response has anything to explain."""
        return not np.isnan(self.explained_share)

    @property
    def digits(self) -> float:
        return min(float(self.solution.digits(self.df_resid)), self.absorber.digits)

    def in_working_units(self, combinations: Floats) -> Doubles:
        """Rows L over the coefficients, such that they give Lβ in the response's working units."""
        return Doubles(np.ldexp(combinations, -self.solution.scaling.columns[: self.coding.width]))

    def whitened(self, combinations: Floats) -> Floats:
        """Rows L in the orthonormal coordinates, where Lβ̂ has variance σ²|row|² in working units."""
        return (self.in_working_units(combinations) @ self.solution.whitener[:, : self.coding.width].T).hi

    def estimable(self, combinations: Floats) -> Mask:
        """Whether each row L gives the same Lβ for every minimiser."""
        # A row's size does not matter, and a power of two keeps its squares in range.
        combinations = np.ldexp(combinations, -np.frexp(np.abs(combinations).max(1, initial=0))[1][:, None])
        null = self.solution.rows[np.flatnonzero(~self.solution.kept), : self.coding.width]
        working = self.in_working_units(combinations)
        along = np.abs((working @ null.T).hi) - SAVED_DIGITS * np.abs(working.hi) @ np.abs(null.hi.T)
        tolerances = self.solution.tolerances[: self.coding.width][~self.solution.kept]
        spreads = np.linalg.norm(self.whitened(combinations), axis=1)
        return np.asarray(~(along > MARGIN * tolerances * spreads[:, None]).any(1))


def explained_share(total: Doubles, solution: Solution) -> Any:
    """R², or NaN where the response varies by no more than rounding."""
    constant = (solution.rss.hi == 0) & ~(total.hi > solution.tolerances[..., -1] ** 2)
    return np.where(constant, np.nan, np.clip(((total - solution.rss) / total).hi, 0, 1))


def solved(design: Design, moments: Moments, threads: int | None = 1) -> Model:
    refuse_empty(moments)
    if moments.levels:
        moments = moments.with_levels_in_order()
        refuse_ids(design, moments)
    coding = coding_of(design, moments.levels)
    return Model(design, moments, coding, solve_coded(coding, moments, threads))


def solve_coded(coding: Coding, moments: Moments, threads: int | None = 1) -> Solution:
    if len(moments.layout.blocks) > 1 and (bordered := coding.bordered(moments)):
        whole = partial(_solve_whole, coding, moments, threads)
        return solve_bordered(bordered, whole) or whole()
    return _solve_whole(coding, moments, threads)


def _solve_whole(coding: Coding, moments: Moments, threads: int | None) -> Solution:
    system = coding.system(moments)
    solution = solve(system, threads=threads)
    # A shift cannot be undone through a column that is itself aliased.
    if moments.levels and (system.shift[system.anchors[::2]] * ~solution.kept[system.anchors[1::2]]).any():
        return solve(coding.system(moments, shifted=False), threads=threads)
    return solution


def solved_within(design: Design, moments: Moments, absorber: Absorber) -> Model:
    """With the levels as they stand, even those that have no rows."""
    coding = absorber.coding(design, moments)
    return Model(design, moments, coding, solve_coded(coding, moments), absorber=absorber)


def fit_model(design: Design, source: Source) -> tuple[Model, Source]:
    """Also the rows, as later passes should read them."""
    if design.formula.absorbed:
        from betahat.model.absorb.fitting import absorb

        found = absorb(design, source)
        return refined(solved_within(found.design, found.moments, found.effects), found.source), found.source
    if design.bases:
        from betahat.design.state import with_state

        design = with_state(design, source)
    return refined(solved(design, accumulate(design, source), source.threads), source), source


def refined(model: Model, source: Source) -> Model:
    """With what a second pass adds, if the moments left anything in doubt and the rows can be read again."""
    if not source.replayable:
        return model
    better = second_pass(model, source)
    return model if better is None else replace(model, solution=better, refined=True)


def text_columns(model: Stack) -> list[str]:
    """The columns that held text in the fit, which a categorical of numbers did not."""
    design = model.design
    coded = [
        factor
        for factor, levels in zip(design.factors, model.moments.levels, strict=False)
        if not any(isinstance(value, str) for value in levels.values)
    ]
    numeric = columns_in(*coded)
    return [name for name, kind in design.kinds.items() if kind == "label" and name not in numeric]
