"""A source with further columns that hold its own at earlier or later periods."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.design.order import SHARED_UNITS, Order
from betahat.formula.lags import unlagged
from betahat.formula.syntax import Shifted
from betahat.model.periods import BATCH_ROWS, Periods, Times, distinct_times, time_field
from betahat.model.timeline import Timeline, placed_in_time, series_of, timeline_of
from betahat.model.unchanged import changed_data
from betahat.sources.base import Batch, Column, Field, Labels, Source, Traits
from betahat.sources.levels import concatenated
from betahat.sources.selection import joined_column, taken
from betahat.sources.wrapper import Wrapper
from betahat.support.arrays import Array, Mask
from betahat.support.memory import reuse_freed_memory


class _Survey(NamedTuple):
    periods: Periods | None
    #: All the rows; or, where they are in order, None and how many rows from another its lags and leads may lie.
    whole: Timeline | None
    reach: int = 0


class LaggedSource(Wrapper):
    def __init__(self, base: Source, shifts: Sequence[Shifted], order: Order) -> None:
        base.require_local(f"{shifts[0].text}, like any lag, lead or difference,")
        super().__init__(base)
        self._shifts, self._order = {shift.text: shift for shift in shifts}, order
        self._held = list(dict.fromkeys([*order.columns, *(shift.column for shift in shifts)]))
        base.require(self._held)
        base.schema(self._held)
        base.keep_for_replay()
        reuse_freed_memory()
        self.names = [*(name for name in base.names if name not in self._shifts), *self._shifts]
        self._survey: _Survey | None = None
        self._note = "There is no time=, so lags go by the order of the rows."

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        traits = super().traits
        return traits if self._note in traits.notes else traits._replace(notes=(*traits.notes, self._note))

    @property
    def order(self) -> Order:
        """With the calendar that the times follow."""
        periods = self._surveyed().periods
        return self._order._replace(calendar=periods.calendar if periods else None)

    def _own(self, names: Sequence[str]) -> list[str]:
        return unlagged(names, self._shifts.values())

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return tuple(map(_retitled, self.base.schema(self._own(names)), map(self._shifts.get, names)))

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        if self._shifts.keys().isdisjoint(names) and not self.in_memory:
            return self.base.batches(names, rows)
        needed = list(dict.fromkeys([*self._own(names), *self._held]))
        self.base.schema(needed)  # A spool keeps only the columns that were asked about before its first pass.
        whole, batches = self._surveyed().whole, self.base.batches(needed, rows)
        return self._sliding(batches) if whole is None else (self._shown(each, lambda: whole) for each in batches)

    def _shown(self, batch: Batch, timeline: Callable[[], Timeline]) -> Batch:
        @cache
        def earlier_rows(periods: int) -> tuple[Array | slice, Mask]:
            start = batch.start - timeline().rows.start
            if start + batch.length > timeline().rows.length:
                raise changed_data()
            return timeline().picks(periods, slice(start, start + batch.length))

        def load(name: str) -> Column:
            shift = self._shifts.get(name)
            return batch[name] if shift is None else _at(timeline().rows[shift.column], *earlier_rows(shift.periods))

        return Batch(batch.start, batch.length, load, batch.place)

    def _sliding(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Batches wait until those within reach have been read. They go several at once if the reach is long."""
        periods, _, reach = self._surveyed()
        behind: list[Batch] = []
        waiting: list[Batch] = []

        def released(ready: list[Batch]) -> Iterator[Batch]:
            around = partial(_stretch, behind + waiting, ready[0].start - reach, _stop(ready[-1]) + reach)
            timeline = cache(lambda: placed_in_time(around(), self._order, periods))
            return (self._shown(batch, timeline) for batch in ready)

        for batch in batches:
            waiting.append(batch)
            ready = [each for each in waiting[:-1] if _stop(each) + reach <= _stop(batch)]
            if ready and _stop(ready[-1]) - ready[0].start >= reach:
                yield from released(ready)
                waiting = waiting[len(ready) :]
                behind = [each for each in behind + ready if _stop(each) + reach > waiting[0].start]
        yield from released(waiting)

    def _surveyed(self) -> _Survey:
        if self._survey is None:
            self._survey = (None if self.in_memory else self._in_order()) or self._all_at_once()
            if periods := self._survey.periods:
                self._note = periods.note()
        return self._survey

    def _all_at_once(self) -> _Survey:
        whole = timeline_of(self.base, self._held, self._order)
        return _Survey(whole.periods, whole)

    def _in_order(self) -> _Survey | None:
        """None unless the rows come series by series, or period by period."""
        order, farthest = self._order, max(abs(shift.periods) for shift in self._shifts.values())
        if not order.columns:
            return _Survey(None, None, farthest)
        field, sorting, periods = order.time and time_field(self.base, order.time), _Sorting(order), None
        for batch in self.base.batches(order.columns, BATCH_ROWS):
            sorting.add(batch)
            if not (sorting.by_series or sorting.by_time):
                return None
        if order.time and field:
            periods = Periods.of(order.time, field, sorting.times.distinct, order.calendar)
            if (order.calendar or periods.across(self.base, order.series).calendar).unit in SHARED_UNITS:
                return None
            # New rows may be closer together than the fit's periods were.
            farthest *= -(-periods.calendar.step // int(np.diff(periods.positions).min(initial=periods.calendar.step)))
        if sorting.by_series and sorting.has_whole_series():
            return _Survey(periods, None, farthest + sorting.unplaced)
        return _Survey(periods, None, (farthest + 1) * sorting.fullest + sorting.unplaced) if sorting.by_time else None


class _Sorting:
    """What one pass shows of the order of the rows."""

    def __init__(self, order: Order) -> None:
        self._order = order
        #: Whether time rises within each run of one series, and whether it never falls at all.
        self.by_series, self.by_time = True, order.time is not None
        self.times = Times(())
        #: The rows that lack a time or a series, and the most rows that any time has.
        self.unplaced = self.fullest = 0
        self._runs: list[Keys] = []
        self._last: Batch | None = None
        self._at_last_time = 0

    def add(self, batch: Batch) -> None:
        names, time = self._order.columns, self._order.time
        if time is not None:
            self.times += Times((distinct_times(batch[time])[1],))
        placed = np.flatnonzero(~np.any([batch[name].absent() for name in names], 0))
        self.unplaced += batch.length - len(placed)
        if not len(placed):
            return
        # After the last row before them, so that the join is looked at like any other pair of rows.
        carried = [] if self._last is None else [self._last]
        columns = {
            name: joined_column(name, [*(each[name] for each in carried), taken(batch[name], placed)]) for name in names
        }
        rows = Batch(0, len(carried) + len(placed), columns.__getitem__)
        self._last = Batch(0, 1, {name: taken(columns[name], [-1]) for name in names}.__getitem__)
        series, keys = series_of(rows, self._order)
        begins = np.append(not carried, series[1:] != series[:-1])
        if time is not None:
            moments = distinct_times(rows[time])[0]
            self.by_series &= bool(((moments[1:] > moments[:-1]) | begins[1:]).all())
            self.by_time &= bool((moments[1:] >= moments[:-1]).all())
            counts = np.bincount(moments)
            counts[0] += self._at_last_time - len(carried)
            self.fullest, self._at_last_time = max(self.fullest, int(counts.max())), int(counts[-1])
        if keys is not None:
            self.by_series &= np.count_nonzero(begins) + len(carried) == len(keys)
            if self.by_series:
                self._runs.append(keys[series[begins]])

    def has_whole_series(self) -> bool:
        """Whether no series comes in two runs."""
        columns = [concatenated(parts) for parts in zip(*(each.columns for each in self._runs), strict=True)]
        return not columns or len(Keys.distinct(columns)[1]) == len(columns[0])


def _retitled(field: Field, shift: Shifted | None) -> Field:
    """So that a table tells a labelled column from its lags."""
    if shift is None or field.title is None:
        return field
    return field._replace(title=f"{field.title} ({'lag' if shift.periods > 0 else 'lead'} {abs(shift.periods)})")


def _stop(batch: Batch) -> int:
    return batch.start + batch.length


def _stretch(batches: list[Batch], start: int, stop: int) -> Batch:
    """Those of these consecutive batches' rows that lie in this range."""
    start, stop = max(start, batches[0].start), min(stop, _stop(batches[-1]))
    cuts = [(each, slice(max(start - each.start, 0), max(stop - each.start, 0))) for each in batches]
    return Batch(start, stop - start, lambda name: joined_column(name, [taken(each[name], cut) for each, cut in cuts]))


def _at(column: Column, rows: Array | slice, absent: Mask) -> Column:
    moved = taken(column, rows)
    if isinstance(moved, Labels):
        return _without(moved, absent)
    exact = moved.unrounded
    missing = absent if moved.missing is None else absent | moved.missing
    return replace(moved, missing=missing, unrounded=None if exact is None else lambda: _without(exact(), absent))


def _without(labels: Labels, absent: Mask) -> Labels:
    return replace(labels, codes=np.where(absent, np.int32(-1), labels.codes))
