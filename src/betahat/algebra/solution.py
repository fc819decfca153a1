"""From moments to rank, coefficients and inverse, for one fit or a batch of them.

Everything here is in *working units*: each column over its power of two, which is 1 unless the data
are astronomically large or small. Leading axes, where there are any, run over fits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from betahat.algebra.moments import Moments
from betahat.algebra.scaling import Scaling
from betahat.kernels import eliminate as kernel
from betahat.kernels.double import Doubles, stacked
from betahat.support.arrays import Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.lazy import lazy
from betahat.support.memory import refuse_beyond_memory

#: float64 itself holds a little under 16 digits.
_MOST_DIGITS = 15.0
#: The error of a combination of columns in double-double, relative to its terms.
ARITHMETIC = 2.0**-100
#: From this many columns on, one fit is solved panel by panel.
_WIDE = 192
#: A folded system is solved at least this many responses at a time.
_TURN = 16
_NO_KINSHIP, _NOT_GIVEN = np.zeros(0, np.int64), np.zeros((0, 0))


@record(slots=True)
class System:
    """The cross-products of X's columns, then of the responses, perhaps folded. See `eliminate` for the rest."""

    gram: Doubles
    terms: int
    shift: Floats
    anchors: Integers
    noise: Floats
    totals: Any
    scaling: Scaling
    #: Finds which of X's columns share their inputs, if any do. It is needed only where some seem dependent.
    kinship: Callable[[], Integers | None] | None = None
    #: The length of what was taken out of each column before it was summed, such as absorbed effects.
    removed: Floats | None = None
    #: Where a column's moments are differences of larger sums: the length of the column that those are of.
    sizes: Floats | None = None

    @staticmethod
    def bare(gram: Doubles, terms: int, totals: Any, noise: Floats | None = None) -> "System":
        """Of columns that are neither shifted nor scaled, and by default have no input error."""
        side = gram.shape[-1]
        noise = np.zeros((side, 3)) if noise is None else noise
        return System(gram, terms, np.zeros(side), np.zeros(0, np.int64), noise, totals, Scaling.identity(side))

    @staticmethod
    def dense(moments: Moments, terms: int, *, constant: bool = True) -> "System":
        """Moments without factors as they stand, with or without the constant as the first column."""
        if not constant:
            moments = moments.shifted(0 * moments.shift)
        gram, used = moments.raw(), slice(0 if constant else 1, None)
        anchors = np.array([(j, 0) for j in np.flatnonzero(moments.shift)], np.int64).ravel()
        return System(
            gram[used, used],
            terms,
            moments.shift[used],
            anchors,
            moments.noise[used],
            gram.hi[0, 0],
            moments.scaling if constant else moments.scaling.picked(range(1, len(moments.shift))),
        )


def solve(system: System, *, responses_only: bool = False, threads: int | None = 1) -> "Solution":
    """With `responses_only`, the rows of M that belong to X's columns are not kept. A wide fit uses `threads`."""
    solution = _solve(system, _NO_KINSHIP, responses_only, threads)
    if system.kinship is None or solution.full_rank or (kinship := system.kinship()) is None:
        return solution
    if (system.noise[:, 2] == 1).any():  # Format 1 does not say how much of a float32 term's error is shared.
        return solution
    return _solve(system, kinship.ravel(), responses_only, threads)


def _solve_wide(system: System, kinship: Integers, responses_only: bool, threads: int | None) -> "Solution":
    from betahat.kernels import wide_elimination

    gram, terms, noise = system.gram, system.terms, np.ascontiguousarray(system.noise)
    refuse_beyond_memory(2 * gram.hi.size + wide_elimination.workspace_size(gram.shape[0]), terms)
    rows, report = wide_elimination.eliminate_wide(
        gram, system.shift, system.removed, system.sizes, system.totals, noise, system.anchors, kinship, terms, threads
    )
    rows = rows[terms:].map(np.copy) if responses_only else rows
    return Solution(rows, report[: kernel.REPORTED], terms, system.scaling, report[kernel.INPUT_NOISE])


def _solve_folded(system: System, kinship: Integers) -> "Solution":
    from betahat.kernels.folded_elimination import eliminate_folded

    terms, length, pairs = system.terms, system.gram.shape[0], system.anchors.reshape(-1, 2)
    # Each turn factorises X again, which costs no more than as many responses do.
    side = min(terms + max(terms, _TURN), length)
    rows, report = np.zeros((2, *system.gram.shape)), np.empty((kernel.INPUT_NOISE + 1, length))
    eliminate_folded(
        stacked(system.gram),
        np.ascontiguousarray(system.shift),
        np.zeros(length) if system.sizes is None else system.sizes,
        float(system.totals),
        np.ascontiguousarray(system.noise),
        pairs[pairs[:, 0] < side].ravel(),
        kinship,
        side,
        np.empty((side, 3)),
        np.zeros(kernel.workspace_size(side, 1)),
        rows,
        report,
    )
    return Solution(Doubles(*rows), report[: kernel.REPORTED], terms, system.scaling, report[kernel.INPUT_NOISE])


def _solve(system: System, kinship: Integers, responses_only: bool, threads: int | None) -> "Solution":
    highs, lows = system.gram.hi, system.gram.lo
    if highs.shape[-1] < highs.shape[-2]:
        return _solve_folded(system, kinship)
    if system.terms >= _WIDE and highs.ndim == 2:
        return _solve_wide(system, kinship, responses_only, threads)
    batch, side = highs.ndim == 3, highs.shape[-1]
    if not batch:
        highs, lows = highs[None], lows[None]
    fits, wanted = len(highs), side - system.terms if responses_only else side
    shifts = np.broadcast_to(system.shift, (fits, side)).copy() if batch else np.array(system.shift, ndmin=2)
    totals = np.array(system.totals, ndmin=1)
    rows, report = np.zeros((2, fits, wanted, side)), np.empty((kernel.INPUT_NOISE + 1, fits, side))
    workspace = np.zeros(kernel.workspace_size(side, fits))
    noise = np.ascontiguousarray(system.noise)
    sizes = _NOT_GIVEN if system.sizes is None else np.full((fits, side), system.sizes)
    removed = _NOT_GIVEN if system.removed is None else np.full((fits, side), system.removed)
    kernel.eliminate(
        highs,
        lows,
        shifts,
        removed,
        sizes,
        totals,
        noise,
        system.anchors,
        kinship,
        system.terms,
        workspace,
        rows,
        report,
    )
    part = slice(None) if batch else 0
    reported, input_noise = report[: kernel.REPORTED, part], report[kernel.INPUT_NOISE, part]
    return Solution(Doubles(rows[0, part], rows[1, part]), reported, system.terms, system.scaling, input_noise)


@record()
class Solution:
    """M and what the solver reported. Unless it says otherwise, a member is about the last response.

    M is folded if the system was.
    """

    rows: Doubles
    report: Floats
    terms: int
    scaling: Scaling
    #: The part of `tolerances` that no second pass can lower. Only the solver's own results have it.
    input_noise: Floats | None = None

    @property
    def pivots(self) -> Floats:
        """For X's columns, the squared length of what earlier ones leave; 0 if aliased."""
        return self.report[kernel.PIVOT, ..., : self.terms]

    @property
    def kept(self) -> Mask:
        return self.report[kernel.PIVOT, ..., : self.terms] > 0

    @lazy
    def full_rank(self) -> bool:
        if self.report.ndim == 2:  # For one fit, a list is quicker than a call to NumPy.
            return 0.0 not in self.report[kernel.PIVOT].tolist()[: self.terms]
        return bool(self.pivots.all())

    @property
    def identified(self) -> Mask:
        """Whether a coefficient is the same in every minimiser."""
        return self.report[kernel.IDENTIFIED, ..., : self.terms] > 0

    @property
    def inverse_diagonal(self) -> Floats:
        return self.report[kernel.INVERSE, ..., : self.terms]

    @property
    def tolerances(self) -> Floats:
        """For each column and response, the length of residual that rounding could explain."""
        return self.report[kernel.TOLERANCE, ...]

    @property
    def lengths(self) -> Floats:
        """About the length of each column and response."""
        return self.report[kernel.LENGTH, ...]

    @property
    def amplification(self) -> float:
        """For one fit, a bound on the terms of any column's residual, over its length: Σ √(uncentred inflation)."""
        # Every fit asks, and for a small one a plain loop costs less than NumPy's calls.
        total: float = 0.0
        report = self.report.tolist()
        lengths = report[kernel.LENGTH]
        for k, inverse in enumerate(report[kernel.INVERSE]):
            total += abs(inverse) ** 0.5 * lengths[k]
        return total

    @property
    def rss(self) -> Doubles:
        return Doubles(self.report[kernel.PIVOT, ..., -1], self.report[kernel.PIVOT_LOW, ..., -1])

    @property
    def response_squares(self) -> Floats:
        """The RSS of every response."""
        return self.report[kernel.PIVOT, ..., self.terms :]

    @property
    def coefficients(self) -> Doubles:
        """With 0 for aliased columns."""
        return -self.rows[..., -1, : self.terms]

    @property
    def residual_unit(self) -> Any:
        """One working unit of √w·residual, in the user's units."""
        return 2.0 ** (self.scaling.of_squares() / 2) if self.scaling else 1.0

    def in_user_units(self, coefficients: Floats) -> Floats:
        """Coefficients or their standard errors, along the last axis."""
        if not self.scaling:
            return coefficients
        powers = self.scaling.columns
        with np.errstate(over="ignore"):
            scaled: Floats = np.ldexp(coefficients, powers[..., -1:] - powers[..., : self.terms])
        return scaled

    def _multiples(self) -> Floats:
        """Minus the coefficients, rounded."""
        return self.rows.hi[..., -1, : self.terms]

    def _where_kept(self, values: Floats) -> Floats:
        return values if self.full_rank else np.where(self.kept, values, np.nan)

    def estimates(self) -> Floats:
        """The coefficients in the user's units, with NaN for aliased columns."""
        return self.in_user_units(self._where_kept(0.0 - self._multiples()))

    def variance(self, df: Any) -> Any:
        """The residual variance; NaN without degrees of freedom."""
        if self.report.ndim == 2:
            return self.report.item(kernel.PIVOT, -1) / df if df > 0 else np.nan
        return self.report[kernel.PIVOT, :, -1] / np.where(df > 0, df, np.nan)

    def standard_errors(self, df: Any) -> Floats:
        """The classical ones, in the user's units."""
        variance = self.variance(df)
        errors = np.sqrt(self.inverse_diagonal * (variance if self.report.ndim == 2 else variance[:, None]))
        return self.in_user_units(self._where_kept(errors))

    @lazy
    def whitener(self) -> Doubles:
        """rank × (terms + responses): the combinations of the columns that are orthonormal under the weights."""
        kept = np.flatnonzero(self.kept)
        return self.rows[kept] / np.sqrt(self.pivots[kept, None])

    def digits(self, df: Any) -> Any:
        """Correct digits in the worst coefficient, relative to the larger of its size and its standard error."""
        noise = np.fmax(np.sqrt(self.variance(df)), self.tolerances[..., -1] * (self.rss.hi == 0))
        with np.errstate(all="ignore"):
            sizes = np.abs(self._multiples()) / np.sqrt(self.inverse_diagonal)
            error = self.report[kernel.ERROR, ..., -1] / np.fmax(noise, np.fmin.reduce(sizes, -1, initial=np.inf))
            return np.floor(10 * np.clip(-np.log10(np.nan_to_num(error) + 2.0**-52), 0, _MOST_DIGITS)) / 10

    def is_accurate(self, digits: float, df: int) -> bool:
        error = self.report.item(kernel.ERROR, -1) * 10.0**digits
        return bool(error * error <= self.variance(df) or self.digits(df) >= digits)

    def by_response(self) -> "Solution":
        """Systems with several responses, as a batch of fits in which the response changes fastest."""
        terms, side = self.terms, self.report.shape[-1]
        if side == terms + 1 and self.report.ndim == 3:
            return self

        def joined(of_x: Floats, own: Floats) -> Floats:
            both = np.empty((*own.shape, terms + 1))
            both[..., :terms], both[..., terms] = of_x, own
            return both

        last_rows = self.rows[..., terms - side :, :]
        if last_rows.shape[-1] > terms + 1:
            last_rows = last_rows.map(lambda half: joined(half[..., :terms], half[..., terms:].diagonal(0, -2, -1)))
        rows = last_rows.map(lambda half: half.reshape(-1, 1, terms + 1))
        report = joined(self.report[..., None, :terms], self.report[..., terms:]).reshape(
            len(self.report), -1, terms + 1
        )
        noise = self.input_noise
        if noise is not None:
            noise = joined(noise[..., None, :terms], noise[..., terms:]).reshape(-1, terms + 1)
        if not self.scaling:
            return Solution(rows, report, terms, Scaling.identity(terms + 1), noise)
        columns = np.column_stack([np.tile(np.arange(terms), (side - terms, 1)), np.arange(terms, side)])
        powers = np.tile(self.scaling.columns[columns], (report.shape[1] // len(columns), 1))
        return Solution(rows, report, terms, Scaling(powers, self.scaling.weights), noise)

    def refined(self, second: "Solution", used: Integers) -> "Solution":
        """`second` solved the moments of the `used` rows of M, the response's among them, applied to the data.

        Those columns are nearly orthogonal, so its error is small, and ours is no longer squared.
        """
        rows, report = self.rows.map(np.copy), self.report.copy()
        # A null vector stays as it is, cleared of rounding.
        improved = np.flatnonzero(np.append(second.kept, True))
        rows[used[improved]] = second.rows[improved] @ self.rows[used]
        for half in kernel.PIVOT, kernel.PIVOT_LOW:
            report[half, used] = second.report[half]
        refined = Solution(rows, report, self.terms, self.scaling)
        overturned = (self.report[kernel.PIVOT, used] == 0) & (second.report[kernel.PIVOT] > 0)
        report[kernel.TOLERANCE, used[overturned]] = second.tolerances[overturned]
        report[kernel.IDENTIFIED] = ~rows.hi[np.flatnonzero(~refined.kept)].any(0)
        report[kernel.INVERSE] = (refined.whitener * refined.whitener).sum().hi
        condition = np.sqrt(report[kernel.INVERSE]) @ self.lengths
        terms, residual = np.abs(rows.hi[-1]) @ self.lengths, np.sqrt(second.rss.hi)
        report[kernel.ERROR, -1] = second.report[kernel.ERROR, -1] + 2 * ARITHMETIC * (terms + condition * residual)
        if residual:
            # Its square bounds how far the RSS of another pass can be from this one.
            report[kernel.TOLERANCE, -1] = np.sqrt(ARITHMETIC * terms * (2 * residual + ARITHMETIC * terms))
        return refined
