"""Finding, among some rows, the one that is so many periods before another in its series."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.design.order import SHARED_UNITS, Order
from betahat.model.periods import Periods, distinct_times, time_field, time_name
from betahat.sources.base import Batch, Source
from betahat.sources.selection import collect
from betahat.support.arrays import Array, Codes, Integers, Mask
from betahat.support.errors import DataError, quoted

#: A table of every series and period may have this many places for each row. Past that, rows are searched for.
_PLACES_PER_ROW = 4


class SamePeriodError(DataError):
    """Two rows of one series are in one period."""


class Timeline(ABC):
    """Rows that are known by their series and period."""

    def __init__(self, rows: Batch, periods: Periods | None) -> None:
        self.rows, self.periods = rows, periods

    @abstractmethod
    def before(self, periods: int, rows: slice) -> Array:
        """For each of these rows, the one that many periods earlier, or -1."""

    @abstractmethod
    def in_order(self) -> Integers:
        """The rows, by series and then by time."""

    def picks(self, periods: int, rows: slice) -> tuple[Array | slice, Mask]:
        """What takes the earlier rows, and which of those to disregard."""
        earlier = self.before(periods, rows)
        return earlier, earlier < 0


class _Unbroken(Timeline):
    """Each series is one run of rows, a period apart, so a lag is a slice."""

    def __init__(self, rows: Batch, periods: Periods | None, series: Codes) -> None:
        super().__init__(rows, periods)
        self._series = series

    def before(self, periods: int, rows: slice) -> Array:
        earlier = np.arange(rows.start - periods, rows.stop - periods)
        return np.where(self._lacks(periods, rows), -1, earlier)

    def in_order(self) -> Integers:
        return np.arange(self.rows.length)

    def picks(self, periods: int, rows: slice) -> tuple[Array | slice, Mask]:
        start, stop = rows.start - periods, rows.stop - periods
        inside = start >= 0 and stop <= self.rows.length
        earlier = slice(start, stop) if inside else np.arange(start, stop).clip(0, self.rows.length - 1)
        return earlier, self._lacks(periods, rows)

    def _lacks(self, periods: int, rows: slice) -> Mask:
        lacks = np.ones(rows.stop - rows.start, bool)
        start, stop = max(rows.start, periods), min(rows.stop, self.rows.length + periods)
        if start < stop:
            other = self._series[start - periods : stop - periods]
            lacks[start - rows.start : stop - rows.start] = self._series[start:stop] != other
        return lacks


class _Scattered(Timeline):
    """Each series has a place for every distinct time, and before them one that stays empty."""

    def __init__(
        self, rows: Batch, periods: Periods | None, series: Codes, moments: Array, positions: Integers
    ) -> None:
        """`moments` are places in `positions`, which are in the calendar's unit."""
        super().__init__(rows, periods)
        self._positions, self._step, width = positions, periods.calendar.step if periods else 1, len(positions) + 1
        self._moments, self._starts = moments, np.multiply(series, width, dtype=np.int64)
        placed: Array = np.arange(rows.length, dtype=np.int32 if rows.length < 2**31 else np.int64)
        places = self._starts + moments
        places += 1
        if min(series.min(initial=0), moments.min(initial=0)) < 0:
            known = (series >= 0) & (moments >= 0)
            self._moments, self._starts = np.where(known, moments, -1), np.where(known, self._starts, 0)
            placed, places = placed[known], places[known]
        self._earlier: dict[int, Integers] = {}
        self._places: Integers | None = None
        size = (int(series.max(initial=0)) + 1) * width
        if size <= _PLACES_PER_ROW * (rows.length + 1):
            self._rows = np.full(size, -1, placed.dtype)
            self._rows[places] = placed
            repeats = np.count_nonzero(self._rows >= 0) < len(placed)
        else:
            ascending = np.argsort(places, kind="stable")
            self._places, self._rows = np.append(places[ascending], size), np.append(placed[ascending], -1)
            repeats = (self._places[1:] == self._places[:-1]).any()
        #: Some rows that are in one place.
        self.twins = placed[:0]
        if repeats:
            values, counts = np.unique(places, return_counts=True)
            self.twins = placed[places == values[counts.argmax()]]

    def before(self, periods: int, rows: slice) -> Array:
        sought = self._earlier_places(periods).take(self._moments[rows])
        sought += self._starts[rows]
        if self._places is None:
            return self._rows.take(sought)
        near = self._places.searchsorted(sought)
        return np.where(self._places[near] == sought, self._rows[near], -1)

    def in_order(self) -> Integers:
        return np.argsort(self._starts + self._moments, kind="stable")

    def _earlier_places(self, periods: int) -> Integers:
        """For each distinct time, and then for none."""
        if periods not in self._earlier:
            positions, distance = self._positions, periods * self._step
            places = np.zeros(len(positions) + 1, np.int64)
            if len(positions) and abs(distance) <= int(positions[-1]) - int(positions[0]):
                sought = positions - distance
                # Away from gaps, the time that is sought is just so many places back.
                near = np.arange(-periods, len(positions) - periods).clip(0, len(positions) - 1)
                missed = np.flatnonzero(positions[near] != sought)
                found = np.minimum(positions.searchsorted(sought[missed]), len(positions) - 1)
                near[missed] = np.where(positions[found] == sought[missed], found, -1)
                places[:-1] = near + 1
            self._earlier[periods] = places
        return self._earlier[periods]


def timeline_of(source: Source, names: Sequence[str], order: Order) -> Timeline:
    """Of all the rows, which it holds in these columns."""
    rows = collect(source, names)
    if order.time is None:
        return placed_in_time(rows, order, None)
    field, times = time_field(source, order.time), distinct_times(rows[order.time])
    periods = Periods.of(order.time, field, times[1], order.calendar)
    return placed_in_time(rows, order, periods if order.calendar else periods.across(source, order.series), times)


def placed_in_time(
    rows: Batch, order: Order, periods: Periods | None, times: tuple[Codes, Array] | None = None
) -> Timeline:
    """`times` are the rows' `distinct_times`, if those are known."""
    series, keys = series_of(rows, order)
    # Series are numbered as they first appear.
    in_runs = series.min(initial=0) == 0 and (series[1:] >= series[:-1]).all()
    if periods is None:
        if in_runs:
            return _Unbroken(rows, None, series)
        counts = _counted_within(series)
        return _Scattered(rows, None, series, counts, np.arange(counts.max(initial=-1) + 1))
    moments, distinct = times or distinct_times(rows[periods.name])
    positions = periods.positions_of(distinct)
    if periods.calendar.unit in SHARED_UNITS:
        positions, firsts, merged = np.unique(positions, return_index=True, return_inverse=True)
        moments, distinct = np.append(merged, -1).astype(np.int32)[moments], distinct[firsts]
    regular = in_runs and moments.min(initial=0) == 0 and (np.diff(positions) == periods.calendar.step).all()
    if regular and ((np.diff(moments) == 1) | (series[1:] != series[:-1])).all():
        return _Unbroken(rows, periods, series)
    timeline = _Scattered(rows, periods, series, moments, positions)
    if len(twins := timeline.twins):
        which = str(keys[series[twins[:1]]].names()[0]) if keys else None
        raise same_period(periods.name, time_name(distinct, moments[twins[0]]), which, rows.where(twins))
    return timeline


def series_of(rows: Batch, order: Order) -> tuple[Codes, Keys | None]:
    """Each row's series, or -1; and their keys, unless all the rows are one series."""
    if not order.series:
        return np.zeros(rows.length, np.int32), None
    return Keys.of([rows[name] for name in order.series])


def same_period(time: str, value: str, series: str | None, where: str = "") -> DataError:
    within = "" if series is None else f" of panel {quoted(series)}"
    return SamePeriodError(
        f"{quoted(time)} is {value} in more than one row{within}{where and f', namely {where}'}, so their order is "
        "unknown. Give each series its own value of panel=, or remove the repeated rows."
    )


def _counted_within(series: Codes) -> Array:
    """How many earlier rows each row's series has."""
    ascending = np.argsort(series, kind="stable")
    sizes = np.bincount(series + 1)
    counts = np.empty(len(series), np.int64)
    counts[ascending] = np.arange(len(series)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return counts
