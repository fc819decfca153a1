"""The passes that find what center, scale, poly and the splines need to know about the rows."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Layout, Moments
from betahat.algebra.solution import System, solve
from betahat.design.bases import Basis
from betahat.design.design import Design
from betahat.design.expressions import Evaluator
from betahat.design.screening import reasons
from betahat.formula.syntax import Call, render
from betahat.kernels.double import Doubles
from betahat.kernels.keys import ordered_bits
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Array, Floats
from betahat.support.classes import record
from betahat.support.errors import DataError

Result = TypeVar("Result")
#: The most bins that a counting pass carries.
_BINS = 2**16


FIX_THE_BASIS = (
    "Fix the basis in the formula, like center(x, 10), poly(x, 2, raw=True) or bs(x, knots=[5], bounds=[0, 9])"
)


def needs_rows(design: Design) -> list[str]:
    """The transforms whose state the formula does not give."""
    return [render(call) for call, basis in design.bases.items() if None in basis.given]


def with_state(design: Design, source: Source) -> Design:
    if needs_rows(design):
        source.keep_for_replay()
    for call, basis in design.bases.items():  # inner calls come first
        state = _find(_Variable(design, source, call), basis) if None in basis.given else basis.given
        known = [float(number) for number in state if number is not None]
        if not basis.accepts(known):
            raise DataError(f"{render(call)} needs two different bounds, with its knots between them. Change them.")
        design = design.with_state({**design.state, render(call): known})
    return design


@record()
class _Variable:
    """The argument of a transform, on the rows that the fit will use."""

    design: Design
    source: Source
    call: Call

    def reduce(
        self, task: Callable[[Doubles, Floats | None], Result], merge: Callable[[Result, Result], Result]
    ) -> Result:
        """The task gets the values and their frequencies."""
        design, argument = self.design, self.call.arguments[0]

        def on_batch(batch: Batch) -> Result:
            values = Evaluator(batch, design.state).value(argument).number
            keep, freq = design.present(batch), design.weights(batch)[1]
            if not (defined := np.isfinite(values.hi) | ~keep).all():
                reasons(design.only(argument), batch, defined)
            return task(values, freq) if keep.all() else task(values[keep], None if freq is None else freq[keep])

        return self.source.reduce(design.names, on_batch, merge, design.batch_rows)

    def power_moments(self, degree: int, centre: float = 0.0, spread: float = 1.0) -> Moments:
        def task(values: Doubles, freq: Floats | None) -> Moments:
            powers = [values if (centre, spread) == (0, 1) else (values - centre) / spread]
            while len(powers) < degree:
                powers.append(powers[-1] * powers[0])
            keep, weights = np.ones(len(values.hi), bool), None if freq is None else feed(freq)
            return Chunk(Layout.dense(degree + 1), list(map(feed, powers)), keep, weights).moments(shift=degree == 1)

        moments = self.reduce(task, Moments.__add__)
        if not moments.tally.used:
            raise self.no_rows()
        return moments

    def no_rows(self) -> DataError:
        return DataError(f"{render(self.call)} has no rows: each has a missing value or a zero weight. Check the data.")


def _find(variable: _Variable, basis: Basis) -> Sequence[float | None]:
    if basis.function in ("bs", "ns"):
        return _knots(variable, basis.given)
    moments = variable.power_moments(1)
    sums, shift, unit = moments.tables[0, 0], float(moments.shift[1]), 2.0 ** int(moments.scaling.columns[1])
    count = float(sums.hi[0, 0])
    centre = float((sums[0, 1] / count + shift).hi) * unit
    if basis.function != "poly" and basis.given[0] is not None:
        centre = basis.given[0]
    about_centre = moments.shifted(np.array([0.0, centre / unit])).tables[0, 0].hi[1, 1]
    spread = math.sqrt(max(about_centre, 0) / max(count - 1, 1)) * unit
    if basis.function != "poly" and basis.given[1] is not None:
        return centre, basis.given[1]
    if spread <= 2.0**-100 * abs(centre):
        raise DataError(f"{render(variable.call)} is undefined, because its values do not vary. Remove the term.")
    return _recurrence(variable, basis.degree, centre, spread) if basis.function == "poly" else (centre, spread)


def _recurrence(variable: _Variable, degree: int, centre: float, spread: float) -> list[float]:
    """Eliminating the powers of x leaves the monic orthogonal polynomials, and their squared lengths."""
    solution = solve(System.dense(variable.power_moments(degree, centre, spread), degree + 1))
    if not solution.pivots.all():
        raise DataError(f"{render(variable.call)} needs more than {degree} distinct values. Lower the degree.")
    second = np.append(0.0, np.diagonal(solution.rows.hi, -1))
    ratios = np.sqrt(solution.pivots[1:] / solution.pivots[:-1])
    return [*(centre - np.diff(second) * spread), math.sqrt(solution.pivots[0]), *(ratios * spread)]


def _knots(variable: _Variable, given: Sequence[float | None]) -> list[float | None]:
    """Quantiles as R's default defines them, among the values inside any bounds that were given."""
    low, high = given[0], given[-1]
    bounds = (-math.inf, math.inf) if low is None or high is None else (low, high)
    histogram = _count(variable, ordered_bits(np.array([bounds[0]])), ordered_bits(np.array([bounds[1]])))
    total = int(histogram.counts.sum())
    if not total:
        raise variable.no_rows()
    positions = np.linspace(0, 1, len(given)) * (total - 1)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)])
    while True:
        ends = np.cumsum(histogram.counts)
        bins = np.searchsorted(ends, ranks, "right")
        if not histogram.coarseness:
            break
        # Count again inside only the bins that hold the ranks, and renumber the ranks to match.
        chosen, which = np.unique(bins, return_inverse=True)
        ranks += np.cumsum(histogram.counts[chosen])[which] - ends[bins]
        starts = histogram.keys[chosen] << histogram.coarseness
        histogram = _count(variable, starts, starts + ((1 << histogram.coarseness) - 1))
    below, above = np.split(ordered_bits(histogram.keys[bins].view(np.float64)).view(np.float64), 2)
    quantiles = below + (above - below) * (positions % 1)
    knots = np.array([found if known is None else known for known, found in zip(given, quantiles, strict=True)])
    if None in given[1:-1]:
        _move_inside(knots[1:-1], knots[0], knots[-1])
    return [float(knot) for knot in knots]


def _move_inside(inner: Floats, low: float, high: float) -> None:
    """A knot on a bound would give a column of zeros. As in R, it moves an eighth of the way to the next one."""
    for bound, opposite in (low, high), (high, low):
        on_bound = inner == bound
        # Where every knot is on the bound, R gives up; the other bound then serves as the next knot.
        others = np.append(inner[~on_bound], opposite)
        inner[on_bound] += (others[np.argmin(np.abs(others - bound))] - bound) / 8


@record()
class _Histogram:
    #: In order, and without their last `coarseness` bits.
    keys: Array
    counts: Floats
    most: int
    coarseness: int = 0

    def compacted(self) -> "_Histogram":
        keys, coarseness = self.keys, self.coarseness
        while np.count_nonzero(changes := keys[1:] != keys[:-1]) >= self.most:
            keys, coarseness = keys >> 4, coarseness + 4
        starts = np.flatnonzero(np.append(True, changes))[: len(keys)]
        return _Histogram(keys[starts], np.add.reduceat(self.counts, starts), self.most, coarseness)

    def __add__(self, other: "_Histogram") -> "_Histogram":
        coarseness = max(self.coarseness, other.coarseness)
        keys = np.concatenate([part.keys >> coarseness - part.coarseness for part in (self, other)])
        order = np.argsort(keys, kind="stable")
        return _Histogram(keys[order], np.append(self.counts, other.counts)[order], self.most, coarseness).compacted()


def _count(variable: _Variable, starts: Array, stops: Array) -> _Histogram:
    """One pass over the values whose keys lie in these closed ranges."""
    most = max(_BINS, 32 * len(starts))  # Enough for every range to be split, or the search would not end.

    def task(values: Doubles, freq: Floats | None) -> _Histogram:
        keys = ordered_bits(values.hi + 0.0)
        if freq is None:
            keys, freq = np.sort(keys), np.ones(len(keys))
        else:
            order = np.argsort(keys)
            keys, freq = keys[order], freq[order]
        spans = [
            slice(*ends) for ends in zip(keys.searchsorted(starts), keys.searchsorted(stops, "right"), strict=True)
        ]
        inside, counts = np.concatenate([keys[span] for span in spans]), np.concatenate([freq[span] for span in spans])
        return _Histogram(inside, counts, most).compacted()

    return variable.reduce(task, _Histogram.__add__)
