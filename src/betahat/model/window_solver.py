"""From windows' moments to their results, and to the predictions of the rows that follow them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from betahat.algebra.chunk import feed
from betahat.algebra.moments import Layout, Moments
from betahat.algebra.solution import Solution, System, solve
from betahat.design.coding import Coding
from betahat.kernels import dot, plain_fits, tile
from betahat.kernels.double import Doubles, combined, stacked
from betahat.kernels.eliminate import MARGIN
from betahat.kernels.tracing import LANES
from betahat.model.doubts import MOST_INFLATION, in_doubt, nearly_dependent
from betahat.model.fit_arrays import FitArrays, dwarfed
from betahat.model.refining import FEWEST_DIGITS
from betahat.model.summing import total_squares
from betahat.model.window_sums import WindowBlock
from betahat.model.windows import Windows
from betahat.support.arrays import Codes, Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.lazy import lazy

Fits = slice | Integers


@record()
class WindowSolver:
    """Fills in `results` and `predicted`. Columns are in the order of `Coding.intercept_first`, in working units."""

    coding: Coding
    overall: Moments
    bounds: Windows
    #: X in every row, even those that are in no fit; and the rows in which it is known.
    predictors: list[Doubles]
    known: Mask
    #: A block's `nobs` and `early` are filled in before it is fitted.
    results: FitArrays
    #: The windows that are to have no fit.
    early: Mask

    def __post_init__(self) -> None:
        coding, overall, count = self.coding, self.overall, len(self.early)
        self.terms, self.intercept = coding.width, coding.design.formula.intercept
        numeric = coding.numeric[[*coding.intercept_first, self.terms]]
        self._noise = np.ascontiguousarray(overall.noise[numeric])
        self._scaling = overall.scaling.picked(numeric)
        self._anchors = np.array([(j, 0) for j in range(1, self.terms + 1) if self.intercept], np.int64).ravel()
        self.predicted = np.empty(count)
        self.predicted[: 1 if self.bounds.followers is None else count] = np.nan
        #: The windows whose sums have underflowed, those that need a second pass, and those that may need a note.
        self.lost, self.doubtful, self.near = np.zeros((3, count), bool)

    @lazy
    def kinship(self) -> Integers | None:
        first, kinship = self.coding.intercept_first, self.coding.kinship
        return None if kinship is None else kinship[np.ix_(first, first)]

    def system(self, gram: Doubles, shifts: Floats) -> System:
        used = slice(not self.intercept, None)
        described = self._anchors, self._noise, gram.hi[:, 0, 0], self._scaling
        return System(gram[:, used, used], self.terms, shifts[:, used], *described, lambda: self.kinship)

    def total_squares(self, gram: Doubles, shifts: Floats) -> Doubles:
        moments = replace(self.overall, layout=Layout.dense(gram.shape[-1]), tables={(0, 0): gram}, shift=shifts)
        return total_squares(moments, self.intercept)

    def fit(self, block: WindowBlock) -> None:
        fits, results = block.fits, self.results
        if results.effective is not None and block.masses is not None:
            mass, squares = block.masses
            results.effective[fits] = mass * mass / np.where(mass > 0, squares, 1.0)
        # Windows often lack a level, and would then be solved twice.
        if self.coding.levels or self._scaling:
            self._fit_any(fits, block.gram(), block.shifts)
        elif len(rest := self._fit_plain(block)):
            self._fit_any(fits.start + rest, block.gram(rest), block.shifts[rest])
        if results.effective is not None and block.masses is not None:
            # As if the decays summed to the effective number of rows.
            results.sigma[fits] *= np.sqrt(mass / np.where(mass > 0, squares, 1.0))

    def _fit_plain(self, block: WindowBlock) -> Integers:
        """Gives the places in the block of the windows that are left to do."""
        fits, results, terms, room = block.fits, self.results, self.terms, block.count + LANES
        df, plain, precise = np.zeros(room), np.empty(room), np.empty((2, terms, room))
        rows = results.nobs if results.effective is None else results.effective
        np.subtract(rows[fits], terms, out=df[: block.count])
        workspace = np.zeros(plain_fits.workspace_size(terms + 1))
        given = block.sums, block.padded_shifts, df, self._noise, workspace
        out = results.coef[fits], results.se[fits], results.sigma[fits], results.r2[fits], plain, precise
        plain_fits.solve_plain(*given, *out, self.intercept, 10.0**FEWEST_DIGITS, MOST_INFLATION)
        results.rank[fits] = terms
        if self.bounds.followers is None and block.count > LANES:
            self._predict_next(fits, precise)
        else:
            self._predict(*self.bounds.predicted_by(fits), ~self.early[fits], precise)
        if self.coding.design.roles.sigma is not None:
            # An exact fit then has errors all the same.
            plain[: block.count] *= results.sigma[fits] > 0
        return np.flatnonzero((plain[: block.count] == 0) & ~self.early[fits])

    def _fit_any(self, fits: Fits, gram: Doubles, shifts: Floats) -> None:
        system, total = self.system(gram, shifts), self.total_squares(gram, shifts)
        solution = solve(system, responses_only=True)
        if self._scaling or not solution.full_rank or not solution.rss.hi.all():
            self.lost[fits] = dwarfed(gram.hi)
        self.record(fits, solution, total, lambda some: solve(self.system(gram[some], shifts[some])))
        df, wanted = self.results.nobs[fits] - self.results.rank[fits], ~(self.early[fits] | self.lost[fits])
        self.doubtful[fits] = wanted & in_doubt(solution, df, total.hi, lambda: self.kinship)
        self.near[fits] = wanted & nearly_dependent(solution, lambda: system.gram.hi, 0 if self.intercept else None)

    def record(self, fits: Fits, solution: Solution, total: Doubles, whole: Callable[[Codes], Solution]) -> None:
        """`whole` gives some of the solutions with all the rows of M."""
        results = self.results
        results.record(
            fits, solution, total, results.nobs[fits], knows_sigma=self.coding.design.roles.sigma is not None
        )
        rows, places = self.bounds.predicted_by(fits)
        fitted = ~(self.early[fits] | self.lost[fits]) & (results.nobs[fits] > 0)
        self._predict(rows, places, fitted, stacked(solution.coefficients.T))
        if solution.full_rank:
            return
        short = np.flatnonzero((fitted & (results.rank[fits] < self.terms))[places])
        rows, places = (rows.start + short if isinstance(rows, slice) else rows[short]), places[short]
        x, unidentified = [column[rows] for column in self.predictors], ~solution.identified[places]
        unclear = np.flatnonzero((unidentified.T & np.array([column.hi != 0 for column in x])).any(0))
        # Each row takes a matrix, so no more rows at a time than there are windows.
        for start in range(0, len(unclear), len(fitted)):
            some = unclear[start : start + len(fitted)]
            estimable = _estimable(whole(places[some]), [column[some] for column in x])
            self.predicted[rows[some[~estimable]]] = np.nan

    def _predict_next(self, fits: slice, coefficients: Floats) -> None:
        """As `_predict`, where each window predicts just the next row."""
        rows = slice(fits.start + 1, fits.stop + 1)
        columns, out = [feed(column[rows]) for column in self.predictors], self.predicted[rows]
        dot.dot_pairs(tile.describe(columns), coefficients, out, np.zeros(dot.workspace_size(0)))
        out[self.early[fits][: len(out)] | ~self.known[rows]] = np.nan

    def _predict(self, rows: Fits, places: Codes, fitted: Mask, coefficients: Floats) -> None:
        """In double-double, since with times as x the terms cancel to many digits."""
        if not len(places):
            return
        keep = self.known[rows].copy() if fitted.all() else self.known[rows] & fitted[places]
        parts = [(k + 1, places, k * coefficients.shape[2], 1) for k in range(self.terms)]
        columns = [feed(column[rows]) for column in self.predictors]
        self.predicted[rows] = combined(columns, keep, parts, coefficients.reshape(2, 1, -1))[0, 0]


def _estimable(solution: Solution, x: list[Doubles]) -> Mask:
    """For one row of X to each fit: whether no null vector moves its prediction by more than rounding."""
    terms = solution.terms
    along = solution.rows[:, :terms, 0] * x[0][:, None]
    for j in range(1, terms):
        along = along + solution.rows[:, :terms, j] * x[j][:, None]
    with np.errstate(all="ignore"):
        spread = np.sqrt(np.where(solution.kept, along.hi**2 / solution.pivots, 0.0).sum(1, keepdims=True))
        moved = np.abs(along.hi) > MARGIN * solution.tolerances[:, :terms] * spread
    return np.asarray(~(moved & ~solution.kept).any(1))
