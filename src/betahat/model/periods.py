"""Periods: how the values of a time column follow one another, for lags and for errors that are correlated in time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.algebra.moments import level_name
from betahat.design.order import SHARED_UNITS, Calendar
from betahat.model.calendars import WEEK, calendar_positions, month_numbers, shared_calendar, weekly_days
from betahat.model.clocks import on_the_clock
from betahat.model.time_codes import decoded, recognised
from betahat.sources.array_options import array_option
from betahat.sources.base import TICKS_PER_DAY, Batch, Column, Field, Numbers, Source, as_times
from betahat.sources.levels import as_levels, concatenated, in_one_type
from betahat.sources.repeated import RepeatedSource
from betahat.sources.selection import FilteredSource, collect
from betahat.support.arrays import Array, Codes, Integers
from betahat.support.classes import record
from betahat.support.errors import DataError, counted, listing, quoted

BATCH_ROWS = 2**18
#: Differences of whole times below this fit in 64 bits.
_LARGEST_TIME = 2**62
_DISTINCT = Calendar("distinct", 1)
_MONTHS = {3: "quarter", 12: "year"}
_GAPS_SHOWN = 3
#: The first rows mostly show that series need no calendar of their own. Sorted by time, it takes more of them.
_GLANCES = 2**9, 2**12, 2**14, 2**16, BATCH_ROWS


def distinct_times(column: Column) -> tuple[Codes, Array]:
    """Each row's place among the distinct times, or -1 where it has none; and those times, in order."""
    if isinstance(column, Numbers) and column.missing is None and _only_rises(column):
        values = column.values
        return np.arange(len(values), dtype=np.int32), as_times(values, column) if column.ticks_per_day else values
    codes, keys = Keys.of([column])
    (times,) = keys.columns
    if (times[1:] > times[:-1]).all():
        return codes, times
    order = np.argsort(times)
    places = np.full(len(times) + 1, -1, np.int32)
    places[order] = np.arange(len(times))
    return places[codes], times[order]


def _only_rises(column: Numbers) -> bool:
    """As one series in order does. Its first few rows settle most other cases."""
    parts = column.values[:64], column.values
    return len(column.values) > 1 and not column.unrounded and all((each[1:] > each[:-1]).all() for each in parts)


@record(frozen=True, eq=False)
class Periods:
    name: str
    #: Every time in the data, in order, and where each lies in the calendar's unit.
    times: Array
    positions: Integers
    calendar: Calendar
    #: Such as yyyymm, if the times are numbers that were read as dates.
    form: str | None = None

    @staticmethod
    def of(name: str, field: Field, times: Array, fitted: Calendar | None = None) -> "Periods":
        """New rows for a model keep the calendar that it was `fitted` with."""
        if times.dtype.kind == "f" and np.isinf(times).any():
            raise DataError(f"The time {quoted(name)} is infinite in some rows. Correct it, or make it missing.")
        if not len(times) or fitted == _DISTINCT:
            return Periods(name, times, np.arange(len(times)), fitted or Calendar("number", 1))
        whole, coded = whole_numbers(times) if field.kind == "number" else None, None
        if whole is not None and (fitted is None or fitted.unit == "number"):
            coded = recognised(name, whole)
            if coded is None:
                return Periods(name, times, whole, fitted or Calendar("number", _step(whole)))
        elif whole is not None:
            coded = decoded(whole)
        found = _on_a_calendar(coded.days.view("M8[D]") if coded else times, field.zone, fitted)
        if found is None and fitted is not None:
            raise DataError(
                f"In the fit, a period of {quoted(name)} was {_length(fitted)}, but the times in these rows do not "
                "follow that calendar. Give times of the same kind, or fit again with dates as the times."
            )
        positions, calendar = found or (np.arange(len(times)), _DISTINCT)
        return Periods(name, times, positions, calendar, coded.form if coded else None)

    def across(self, source: Source, series: Sequence[str]) -> "Periods":
        """With a calendar that the series share, if each has its own days in it."""
        are_dates = self.form or self.times.dtype.kind == "M"
        if not (series and are_dates and source.is_local) or self._suits_a_series(source, series):
            return self
        days = self._days_at(slice(None), source)
        calendar = shared_calendar(days, *self._neighbours(collect(source, [self.name, *series]), series))
        if calendar is None or np.diff(positions := calendar_positions(calendar, days)).all():
            return self
        return replace(self, positions=positions, calendar=calendar)

    def _suits_a_series(self, source: Source, series: Sequence[str]) -> bool:
        """Whether a series in the first rows has two periods running or, with no calendar, two times in a week."""
        for count in _GLANCES:
            earlier, later = self._neighbours(next(iter(source.batches([self.name, *series], count))), series, count)
            if len(earlier):
                break
        if self.calendar != _DISTINCT:
            return bool((self.positions[later] - self.positions[earlier] == self.calendar.step).any())
        weeks = calendar_positions(WEEK, self._days_at(np.append(earlier, later), source))
        return bool((weeks[: len(earlier)] == weeks[len(earlier) :]).any())

    def _days_at(self, places: Array | slice, source: Source) -> Integers:
        if self.form and (coded := decoded(self.times.astype(np.int64))):
            return coded.days[places]
        return _days(self.times[places], time_field(source, self.name).zone)

    def _neighbours(self, rows: Batch, series: Sequence[str], most: int | None = None) -> tuple[Array, Array]:
        """The places in `times` of each pair of different times that follow one another in a series."""
        codes, times = distinct_times(rows[self.name])
        codes, owners = codes[:most], Keys.of([rows[name] for name in series])[0][:most]
        known = (codes >= 0) & (owners >= 0)
        owners, codes = np.divmod(np.sort(owners[known].astype(np.int64) * len(times) + codes[known]), len(times))
        places, linked = self._places_of(times)[codes], (np.diff(owners) == 0) & (np.diff(codes) != 0)
        return places[:-1][linked], places[1:][linked]

    def _places_of(self, times: Array) -> Array:
        known, sought = in_one_type([self.times, times])
        return known.searchsorted(sought)

    def positions_of(self, times: Array) -> Integers:
        """For some of the distinct times, in order."""
        return self.positions if len(times) == len(self.times) else self.positions[self._places_of(times)]

    def numbers(self, column: Column) -> Integers:
        """The period of each row. All must have a time."""
        codes, times = distinct_times(column)
        return self.numbers_of(times)[codes]

    def numbers_of(self, times: Array) -> Integers:
        """The periods of some of the distinct times, counted from the first of all."""
        numbers: Integers = (self.positions_of(times) - self.positions[0]) // self.calendar.step
        return numbers

    def name_of(self, number: int) -> str:
        return time_name(self.times, int(self.numbers_of(self.times).searchsorted(number)))

    @property
    def span(self) -> int:
        return int(self.positions[-1] - self.positions[0]) // self.calendar.step + 1 if len(self.times) else 0

    def note(self) -> str:
        subject = "the times" if array_option(self.name) else self.name
        if self.form:
            subject += f", read as {self.form},"
        if self.calendar == _DISTINCT:
            return f"The periods of {subject} are its {len(self.times):,} distinct values, however far apart they are."
        rule = f"A period of {subject} is {_length(self.calendar)}"
        skipped = self.span - 1 - int(np.count_nonzero(np.diff(self.positions)))
        if skipped <= 0:
            return f"{rule}, and every period has rows."
        gaps = np.flatnonzero(np.diff(self.positions) > self.calendar.step)
        after = [time_name(self.times, gap) for gap in gaps[:_GAPS_SHOWN]]
        places = listing([*after, "others"] if len(gaps) > _GAPS_SHOWN else after)
        return f"{rule}, so there are gaps: no rows for {counted(skipped, 'period')}, after {places}."


def time_name(times: Array, place: int) -> str:
    return level_name(as_levels(times[place : place + 1])[0])


def time_field(source: Source, name: str) -> Field:
    (field,) = source.schema([name])
    if field.kind == "label":
        raise DataError(
            f"The time {quoted(name)} holds text or categories, whose order may not be that of time. "
            "Convert it to numbers or dates."
        )
    return field


def periods_in(source: Source, name: str, series: Sequence[str] = ()) -> Periods:
    """From every row, even those that a fit leaves out or that are in other groups."""
    if isinstance(source, FilteredSource | RepeatedSource):
        source = source.base
    field = time_field(source, name)
    times = source.reduce([name], partial(_times_in, name), Times.__add__, BATCH_ROWS).distinct
    return Periods.of(name, field, times).across(source, series)


@record(frozen=True)
class Times:
    """Distinct times that merge, at a cost in proportion to their number."""

    parts: tuple[Array, ...]

    def __add__(self, other: "Times") -> "Times":
        joined = Times(self.parts + other.parts)
        is_due = sum(map(len, joined.parts)) > 2 * len(joined.parts[0])
        return Times((joined.distinct,)) if is_due else joined

    @property
    def distinct(self) -> Array:
        times = concatenated(self.parts)
        if (times[1:] > times[:-1]).all():
            return times
        times = np.sort(times)
        return times.compress(np.append(True, times[1:] != times[:-1]))


def _times_in(name: str, batch: Batch) -> Times:
    return Times((distinct_times(batch[name])[1],))


def _step(positions: Integers) -> int:
    if len(positions) < 2 or positions[1] - positions[0] == 1:
        return 1
    return int(np.gcd.reduce(np.diff(positions)))


def _length(calendar: Calendar) -> str:
    unit, step = calendar
    if unit == "number":
        return f"a step of {step:,}"
    if unit == "day":
        return counted(step // 7 or 1, "week")
    if unit == "distinct":
        return "each distinct time"
    if unit in ("calendar week", "calendar day"):
        return counted(step, unit)
    count, noun = (1, _MONTHS[step]) if step in _MONTHS else (step, "month")
    return counted(count, f"calendar {noun}" if unit in SHARED_UNITS else noun)


def _on_a_calendar(times: Array, zone: str | None, fitted: Calendar | None) -> tuple[Integers, Calendar] | None:
    """Each time as a count of a calendar's unit; None if they follow none, or not the one that was `fitted`."""
    if times.dtype.kind != "M":
        return None
    if fitted and fitted.unit in SHARED_UNITS:
        return calendar_positions(fitted, _days(times, zone)), fitted
    first, last = times[[0, -1]].astype("M8[D]").view(np.int64)
    if len(times) > (last - first) // 7 + 2:
        return None
    days = _days(times, zone)
    for unit, place in ("month", month_numbers), ("day", weekly_days):
        if (fitted is None or fitted.unit == unit) and (positions := place(days, expected=bool(fitted))) is not None:
            step = _step(positions)
            # Meetings on Wednesdays six or seven weeks apart are not a weekly series that is all gaps.
            if fitted or len(positions) == 1 or (np.diff(positions) == step).any():
                return positions, fitted or Calendar(unit, step)
    return None


def whole_numbers(times: Array) -> Integers | None:
    """For times in order."""
    if not -_LARGEST_TIME < int(times[0]) <= int(times[-1]) < _LARGEST_TIME:
        return None
    whole = times.astype(np.int64, copy=False)
    return whole if whole is times or (whole == times).all() else None


def _days(times: Array, zone: str | None) -> Integers:
    """On the zone's own calendar."""
    if zone is not None:
        ticks_per_day = TICKS_PER_DAY[np.datetime_data(times.dtype)[0]]
        times = on_the_clock(times.view(np.int64), ticks_per_day, zone)[0].view(times.dtype)
    return times.astype("M8[D]").view(np.int64)
