"""Newey-West: errors that may be correlated with their neighbours in time."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.covariance.bartlett import bartlett_by_group, bartlett_sum, spans
from betahat.covariance.covariances import Covariances, Wording, Wordings
from betahat.covariance.estimator import Estimator, column_words, is_count
from betahat.covariance.hc_factors import default_lags, hac_factor
from betahat.covariance.whitening import nearly_orthogonal, whitened_sums
from betahat.design.design import Design
from betahat.design.order import Order
from betahat.model.periods import Periods, periods_in, time_field
from betahat.model.quick_rows import RowsOf, quick_rows
from betahat.model.request import column_for, columns_for
from betahat.model.rows import Rows, scan_rows
from betahat.model.stack import Stack
from betahat.model.timeline import same_period
from betahat.sources.base import Source, plain_values
from betahat.sources.levels import concatenated
from betahat.sources.selection import taken
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.errors import UsageError, counted, require_choice
from betahat.support.limits import refuse_to_hold

#: The scores of several responses are formed this many at a time.
_CACHED = 2**17


@dataclass(frozen=True)
class HAC(Estimator):
    """Newey-West: errors may be correlated with those up to `lags` periods away, or rows if there is no time.

    lags: by default ⌊4·(n/100)^(2/9)⌋, where n is the length of the longest series.
    time, panel: what orders the rows, and what separates their series; each a name or an array. By default, the fit's.
    adjust: multiply by n/(n − k).
    """

    lags: int | None = None
    time: Any = None
    panel: Any = None
    adjust: bool = False

    name = "Newey-West"

    def __post_init__(self) -> None:
        self.__dict__["lags"] = checked_lags(self.lags)
        require_choice("adjust", self.adjust, (True, False))

    @property
    def required(self) -> tuple[str, ...]:
        return self.categories if self.time is None else (self.time, *self.categories)

    @property
    def categories(self) -> tuple[str, ...]:
        return columns_for("panel", self.panel, {})

    def named(self, arrays: dict[str, Any]) -> Self:
        time, series = column_for("time", self.time, arrays), columns_for("panel", self.panel, arrays)
        return replace(self, time=None, panel=None).following(Order(time, series))

    def following(self, order: Order) -> Self:
        series = self.categories or order.series
        panel = series[0] if len(series) == 1 else series or None
        return replace(self, time=order.time if self.time is None else self.time, panel=panel)

    def plain(self) -> dict[str, Any]:
        return {"type": "HAC", **asdict(self)}

    @classmethod
    def from_plain(cls, plain: Any) -> "HAC":
        series = plain["panel"] if isinstance(plain["panel"], list | tuple) else [plain["panel"]]
        if not all(isinstance(name, str | None) for name in (plain["time"], *series)):
            raise ValueError("its time and panel must be named")
        return cls(plain["lags"], plain["time"], plain["panel"], plain["adjust"])

    def check(self, design: Design, source: Source) -> None:
        source.require_local(self.name)
        if design.roles.freq is not None:
            raise UsageError("Newey-West needs each row's place in time, which freq= does not give. Repeat the rows.")
        if self.time is not None:
            time_field(source, self.time)

    def estimate(self, stack: Stack, source: Source) -> Covariances:
        periods = None if self.time is None else periods_in(source, self.time, self.categories)
        found = None
        if self.panel is None and stack.is_single:
            lags = self._lags(stack.observations, stack.observations if periods is None else np.array([periods.span]))
            found = _streamed(stack, source, periods, int(lags[0]))
        if found is None:
            series = _Series(stack, source, periods, self.categories)
            lags = self._lags(series.longest, series.covered)
            found = series.meat(lags), series.covered
        meat, covered = found
        too_short = covered <= capped(self.lags or 0, covered)
        factor = np.where(too_short, np.nan, hac_factor(self.adjust, stack.observations, stack.parameters))
        words = partial(self._wording, notes_on(periods, stack.design) if periods else ())
        wordings = Wordings.of(np.column_stack([lags, np.where(too_short, covered, 0)]), words)
        return Covariances(meat * factor[:, None, None, None], stack.residual_df, wordings)

    def _lags(self, rows: Integers, covered: Integers) -> Integers:
        """From the most rows, and the most periods, in a series."""
        return np.maximum(default_lags(rows), 0) if self.lags is None else capped(self.lags, covered)

    def _wording(self, notes: tuple[str, ...], lags: int, too_few: int) -> Wording:
        label = f"Newey-West with {counted(lags, 'lag')}"
        if self.time is not None:
            label += f", ordered by {column_words(self.time)}"
        apart = "far apart in time"
        if self.panel is not None:
            label += f", within {':'.join(map(column_words, self.categories))}"
            apart += " or in different panels"
        refusal = too_many_lags(self.lags, too_few, "row" if self.time is None else "period")
        return Wording(label, f"and that errors {apart} are uncorrelated", notes, refusal)


def checked_lags(lags: int | None) -> int | None:
    if lags is not None and not is_count(lags, 0):
        raise UsageError(f"lags={lags!r} must be a whole number from 0 up, or None for the default.")
    return None if lags is None else int(lags)


def capped(lags: int, covered: Integers) -> Integers:
    return np.minimum(min(lags, 2**62), covered)


def too_many_lags(lags: int | None, length: int, unit: str) -> str:
    """Nothing for a length of 0, which stands for one that is enough."""
    return f"lags={lags} is too many for a series of {counted(length, unit)}. Use fewer." if length else ""


def notes_on(periods: Periods, design: Design) -> tuple[str, ...]:
    """A model with lags says it already."""
    return () if design.shifts and design.roles.order.time == periods.name else (periods.note(),)


class _Run(NamedTuple):
    """Rows of one series, in order."""

    scores: Floats
    periods: Integers

    def meat(self, lags: int) -> Floats:
        lengths, groups = np.array([len(self.periods)]), np.zeros(1, np.int32)
        return bartlett_sum(self.scores[None], lags, lengths, groups, 1, self.periods)

    def first(self, count: int) -> "_Run":
        return _Run(self.scores[:, :count].copy(), self.periods[:count].copy())

    def last(self, count: int) -> "_Run":
        start = max(len(self.periods) - count, 0)
        return _Run(self.scores[:, start:].copy(), self.periods[start:].copy())

    def then(self, later: "_Run") -> "_Run":
        return _Run(np.hstack([self.scores, later.scores]), np.append(self.periods, later.periods))

    def moved(self, periods: int) -> "_Run":
        return _Run(self.scores, self.periods + periods)


class _Stretch(NamedTuple):
    """A batch's own sum, or None if it is out of order; and what its neighbours need of it."""

    meat: Floats | None
    head: _Run
    tail: _Run


def _stretch(periods: Periods | None, lags: int, rows: Rows[Stack]) -> _Stretch:
    scores = rows.basis_times(rows.pearson)
    if not rows.used.all():
        scores = scores.compress(rows.used, 1)
    numbers = np.arange(scores.shape[1]) if periods is None else _periods_of(rows, periods)
    run, in_order = _Run(scores, numbers), (numbers[1:] > numbers[:-1]).all()
    return _Stretch(run.meat(lags) if in_order else None, run.first(max(lags, 1)), run.last(max(lags, 1)))


def _periods_of(rows: Rows[Stack], periods: Periods) -> Integers:
    return periods.numbers(taken(rows.batch[periods.name], rows.used_rows))


def _streamed(stack: Stack, source: Source, periods: Periods | None, lags: int) -> tuple[Floats, Integers] | None:
    """One series, batch by batch, and the periods that it covers. None if the rows are not in order of time."""
    if centred := nearly_orthogonal(stack):
        if (found := _in_one_pass(stack, source, periods, lags, centred.rows_of)) is None:
            return None
        if (meat := whitened_sums(centred, found[0])) is not None:
            return meat, found[1]
    return _in_one_pass(stack, source, periods, lags, quick_rows(stack))


def _in_one_pass(
    stack: Stack, source: Source, periods: Periods | None, lags: int, rows_of: RowsOf
) -> tuple[Floats, Integers] | None:
    side = stack.dimensions
    meat, earlier, start = np.zeros((1, 1, side, side)), None, 0
    task, extra = partial(_stretch, periods, lags), [periods.name] if periods else []
    for own, head, tail in scan_rows(stack, source, task, extra, rows_of=rows_of):
        if own is None:
            return None
        if not len(head.periods):
            continue
        meat += own
        if earlier is None:
            earlier, start = tail, head.periods[0]
            continue
        if periods is None:
            head, tail = head.moved(earlier.periods[-1] + 1), tail.moved(earlier.periods[-1] + 1)
        if head.periods[0] <= earlier.periods[-1]:
            return None
        meat += earlier.then(head).meat(lags) - earlier.meat(lags) - head.meat(lags)
        earlier = earlier.then(tail).last(max(lags, 1))
    assert earlier is not None
    return meat, earlier.periods[-1:] - start + 1


class _Series:
    """Every used row, held in order of series and then of time."""

    def __init__(self, stack: Stack, source: Source, periods: Periods | None, panel: Sequence[str]) -> None:
        remedy = "Sort the rows by time beforehand and leave out panel=, or use Cluster."
        numbers = stack.moments.tally.used * (stack.dimensions + stack.response_count)
        refuse_to_hold(numbers, "Sorting the rows for Newey-West", remedy)

        def collect(rows: Rows[Stack]) -> list[Any]:
            used, groups = rows.used_rows, np.zeros(rows.batch.length, np.int32) if rows.groups is None else rows.groups
            times = np.zeros(0, np.int64) if periods is None else _periods_of(rows, periods)
            keys = (plain_values(taken(rows.batch[name], used)) for name in panel)
            # As shares of their own RSS, so that one group's running sums do not drown the next one's.
            factors = (rows.basis, rows.shares) if stack.response_count > 1 else (rows.basis_times(rows.shares[0]),)
            return [groups[used], times, [_columns(each, used) for each in factors], *keys]

        extra = [*panel, *([periods.name] if periods else [])]
        parts = scan_rows(stack, source, collect, extra, rows_of=quick_rows(stack))
        by_group, by_time, factors, *by_key = zip(*parts, strict=True)
        groups, times, keys = _joined(by_group), _joined(by_time), list(map(concatenated, by_key))
        series = Keys.distinct([groups, *keys])[0] if keys else groups
        order = _in_order(series, None if periods is None else times)
        ordered = series[order]
        self._periods = None if periods is None else times[order]
        if periods and (ties := (np.diff(times[order]) == 0) & (np.diff(ordered) == 0)).any():
            row = np.arange(len(series))[order][[ties.argmax()]]
            which = str(Keys(tuple(keys))[row].names()[0]) if keys else None
            raise same_period(periods.name, periods.name_of(times[row[0]]), which)
        #: The coordinates and each response's shares; or, for one response, their products.
        self._factors = [_columns(_joined(each), order) for each in zip(*factors, strict=True)]
        stops = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(ordered))
        self._stack, self._lengths, self._groups = stack, np.diff(stops, prepend=0), groups[order][stops - 1]
        #: For each group, the most rows and the most periods in any of its series.
        self.longest, self.covered = np.zeros((2, stack.group_count), np.int64)
        np.maximum.at(self.longest, self._groups, self._lengths)
        covered = self._lengths if self._periods is None else spans(self._periods, self._lengths)
        np.maximum.at(self.covered, self._groups, covered)

    def meat(self, lags: Integers) -> Floats:
        """`lags` are each group's."""

        def summed(scores: Floats) -> Floats:
            return bartlett_by_group(scores, lags, self._lengths, self._groups, self._periods)

        if self._stack.response_count == 1:
            meat = summed(self._factors[0][None])
        else:
            basis, shares = self._factors
            step = max(_CACHED // max(basis.size, 1), 1)
            parts = np.split(shares, range(step, len(shares), step))
            meat = np.concatenate([summed(some[:, None] * basis) for some in parts], 1)
        return np.asarray(meat * self._stack.residual_squares[..., None, None])


def _joined(parts: Sequence[Array]) -> Array:
    """In C order, whatever that of the parts."""
    if len(parts) == 1:
        return np.ascontiguousarray(parts[0])
    whole = np.empty((*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), parts[0].dtype)
    return np.concatenate(parts, -1, out=whole)


def _columns(lines: Floats, picks: Array | slice) -> Floats:
    """Several times quicker than indexing."""
    return lines[:, picks] if isinstance(picks, slice) else lines.take(picks, 1)


def _in_order(series: Array, times: Integers | None) -> Integers | slice:
    """What picks the rows by series, and then by time."""
    out_of_order = series[1:] < series[:-1]
    if times is not None:
        out_of_order |= (series[1:] == series[:-1]) & (times[1:] < times[:-1])
    if not out_of_order.any():
        return slice(None)
    # NumPy sorts 16-bit integers in linear time.
    narrow = series.astype(np.min_scalar_type(series.max()))
    return np.lexsort([narrow] if times is None or (times[1:] >= times[:-1]).all() else [times, narrow])
