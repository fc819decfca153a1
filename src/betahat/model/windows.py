"""Which rows each window holds."""

import math
import re
from datetime import timedelta
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.kernels.keys import ordered_bits
from betahat.kernels.sliding import first_after
from betahat.model.calendars import in_monthly_series
from betahat.model.clocks import months_earlier, on_the_clock
from betahat.model.decay import Decay
from betahat.model.periods import distinct_times, whole_numbers
from betahat.model.time_codes import as_dates, is_whole_years, may_be_codes, recognised
from betahat.sources.base import TICKS_PER_DAY, Batch, Numbers
from betahat.sources.levels import as_printed
from betahat.support.arrays import Array, Codes, Integers, Mask
from betahat.support.classes import record
from betahat.support.errors import DataError, UsageError, quoted

_DAYS = {unit: Fraction(1, ticks) for unit, ticks in TICKS_PER_DAY.items()}
_DAYS |= {"w": Fraction(7), "d": Fraction(1), "h": Fraction(1, 24), "min": Fraction(1, 1440)}
_MONTHS = {"mo": 1, "q": 3, "y": 12}
_DAYS_IN_A_MONTH = Fraction(36525, 1200)
_HALF_A_MONTH = 15
_SPAN = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([A-Za-z]*)\s*")


@record(frozen=True)
class Span:
    """A length of time: in days, or in the units of a numeric time column."""

    length: Fraction
    in_days: bool
    #: Whether it was given in days or longer units, which follow the calendar where times have a zone.
    calendar: bool = False
    #: How many months it was given as, if any. `length` then takes each to be of average length.
    months: Fraction = Fraction(0)


def _span_of(given: Any) -> Span | None:
    if isinstance(given, timedelta):
        nanoseconds = 1000 * (10**6 * given.seconds + given.microseconds) + getattr(given, "nanoseconds", 0)
        return Span(given.days + nanoseconds * _DAYS["ns"], True, calendar=not nanoseconds)
    if isinstance(given, np.timedelta64):
        unit, step = np.datetime_data(given.dtype)
        count, unit = Fraction(int(given.astype(np.int64)) * step), {"m": "min", "M": "mo"}.get(unit, unit.lower())
    elif isinstance(given, str) and (found := _SPAN.fullmatch(given)):
        count, unit = Fraction(found[1]), found[2].lower() if found[2] in ("D", "W", "H", "Y", "Q") else found[2]
    else:
        return None
    if unit in _MONTHS:
        return Span(count * _MONTHS[unit] * _DAYS_IN_A_MONTH, True, True, count * _MONTHS[unit])
    return Span(count * _DAYS.get(unit, 1), bool(unit), unit in ("d", "w")) if unit in ("", *_DAYS) else None


def _read_span(option: str, given: Any, time: str | None, otherwise: str) -> Span:
    span = _span_of(given)
    if span is None or span.length <= 0:
        raise UsageError(
            f"{option}={given!r} is not understood. Give {otherwise}, or a span such as '90d' "
            "(units: y, q, mo, w, d, h, min, s, ms, us, ns)."
        )
    if time is None:
        raise UsageError(f"{option}={given!r} is a span of time, so it needs time=, the column that holds the times.")
    return span


def _is_number(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool | np.timedelta64)


def read_window(window: Any, time: str | None) -> int | Span | None:
    if window is None or (_is_number(window, int | np.integer) and window > 0):
        return None if window is None else min(int(window), 2**62)
    span = _read_span("window", window, time, "a number of rows, None to expand")
    if span.months.denominator != 1:
        raise UsageError(f"window={window!r} is not a whole number of months. Round it, or give it in days.")
    return span


def read_halflife(halflife: Any, window: Any, time: str | None) -> Fraction | Span | None:
    if halflife is None:
        return None
    if window is not None:
        raise UsageError("halflife= weighs all the earlier rows, so it takes no window. Leave out one or the other.")
    if _is_number(halflife, Real) and 0 < halflife < math.inf:
        return Fraction(float(halflife))
    return _read_span("halflife", halflife, time, "a number of rows above 0")


@record()
class Windows:
    """With the rows in order of group and time, row k's window is rows starts[k] to stops[k]."""

    #: The input rows in that order, without those that lack a key or a time; None if they were in it already.
    order: Integers | None
    starts: Integers
    stops: Integers
    full: Mask
    #: How many rows each window predicts, from the one after its own on; None if that is always just the one.
    followers: Integers | None
    #: The first row of each series, which no window predicts.
    openings: Integers
    decay: Decay | None

    def predicted_by(self, fits: slice | Integers) -> tuple[slice | Integers, Codes]:
        """The rows that these windows predict, and for each, the window's place among them."""
        if self.followers is None:
            last = len(self.stops) - 1
            if isinstance(fits, slice):
                stop = min(fits.stop, last)
                return slice(fits.start + 1, stop + 1), np.arange(stop - fits.start, dtype=np.int32)
            return fits[fits < last] + 1, np.flatnonzero(fits < last).astype(np.int32)
        counts = self.followers[fits]
        firsts = np.arange(fits.start, fits.stop) if isinstance(fits, slice) else fits
        return ranges(firsts + 1, counts), np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """The numbers of these ranges, one range after another."""
    numbers: Integers = np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return numbers


def windows_of(
    batch: Batch,
    wanted: Mask | None,
    window: int | Span | None,
    halflife: Fraction | Span | None,
    time: str | None,
    by: list[str],
) -> Windows:
    """Rows that are not `wanted` are as if they were not there."""
    clock = None if time is None else _clock(batch, time)
    if clock is not None and isinstance(span := window or halflife, Span) and not clock.ticks_per_day:
        clock = _with_codes_read(clock, str(time), span)
    groups = Keys.of([batch[name] for name in by])[0] if by else None
    order = _order(groups, clock, wanted, batch.length)
    picks = slice(None) if order is None else order
    times, groups = None if clock is None else clock.values[picks], None if groups is None else groups[picks]
    count = batch.length if order is None else len(order)
    # The rows' numbers, the stops and the starts are all views of one ramp.
    reach = min(window, count + 1) if isinstance(window, int) else 1
    ramp = np.arange(1 - reach, count + 1)
    ramp[:reach] = 0
    rows, stops = ramp[reach - 1 : -1], ramp[reach:]
    first: Any = 0 if groups is None else _run_starts(groups[1:] != groups[:-1], rows)
    openings = rows[:1] if groups is None else np.flatnonzero(first == rows)
    full, decay = np.ones(count, bool), None
    if window is None:
        starts = np.zeros(count, np.int64) if groups is None else first
    elif isinstance(window, Span):
        assert clock is not None and times is not None
        readings = earliest = times
        if window.calendar and clock.zone not in (None, "UTC"):
            readings, earliest = on_the_clock(times, clock.ticks_per_day, clock.zone)
        _require_unit("window", window, clock, str(time))
        edges = _edges(readings, window, clock.ticks_per_day)
        if window.months and count:
            # Monthly dates wander by some days, so their edges go midway between two of them.
            monthly = in_monthly_series(readings // clock.ticks_per_day, openings)
            edges[monthly] += _HALF_A_MONTH * clock.ticks_per_day
        starts, stops = _after(earliest, edges, groups), _after(times, times, groups)
        full = edges >= earliest[first] if count else full
    elif groups is None:
        starts, full[: reach - 1] = ramp[:count], False
    else:
        starts, full = np.maximum(ramp[:count], first), stops - reach >= first
    if isinstance(halflife, Span):
        assert clock is not None and times is not None
        _require_unit("halflife", halflife, clock, str(time))
        stops, decay = _after(times, times, groups), Decay(times, halflife.length * (clock.ticks_per_day or 1))
    elif halflife is not None:
        decay = Decay(rows, halflife)
    return Windows(order, starts, stops, full, _followers(times, groups, count), openings, decay)


def _followers(times: Array | None, groups: Array | None, count: int) -> Integers | None:
    """Rows with the same time do not predict each other, nor does one group predict the next."""
    if times is None:
        return None
    same_group = np.ones(max(count - 1, 0), bool) if groups is None else groups[1:] == groups[:-1]
    tied = same_group & (times[1:] == times[:-1])
    if not tied.any():
        return None
    followers, lasts = np.zeros(count, np.int64), np.flatnonzero(~tied)
    followers[lasts] = np.diff(lasts, append=count - 1) * same_group[lasts]
    return followers


def _clock(batch: Batch, name: str) -> Numbers:
    column = batch[name]
    assert isinstance(column, Numbers)
    if (infinite := np.isinf(column.values)).any():
        raise DataError(f"time={quoted(name)} is infinite in {batch.where(np.flatnonzero(infinite))}. Correct it.")
    # Only differences matter, so unsigned times are moved down into the signed range.
    values = column.values
    if values.dtype == np.uint64 and (excess := int(values.max(initial=0)) - (2**63 - 1)) > 0:
        values = values - np.uint64(excess)
    values = as_printed(values)
    wide = np.float64 if values.dtype.kind == "f" else np.int64
    return Numbers(
        np.asarray(values, wide), column.missing, column.ticks_per_day, duration=column.duration, zone=column.zone
    )


def _with_codes_read(clock: Numbers, name: str, span: Span) -> Numbers:
    """Numbers such as 202312 as dates, if the span is one of dates."""
    if not span.in_days and not may_be_codes(clock.values[np.argmin(clock.absent()) :]):
        return clock
    places, times = distinct_times(clock)
    codes = whole_numbers(times) if len(times) else None
    if codes is None:
        return clock
    if span.in_days:
        coded = as_dates(name, codes)
        return clock if coded is None else Numbers(coded.days[places], places < 0, ticks_per_day=1)
    if not is_whole_years(span.length, codes) and (coded := recognised(name, codes)):
        raise UsageError(
            f"time={quoted(name)} holds dates written as {coded.form}, which jump at the end of a year. "
            "Give the span a unit, like '12mo' or '90d'."
        )
    return clock


def _order(groups: Array | None, clock: Numbers | None, wanted: Mask | None, length: int) -> Integers | None:
    if groups is None and clock is None:
        return None if wanted is None else np.flatnonzero(wanted)
    absent = (False if clock is None else clock.absent()) | (False if groups is None else groups < 0)
    order = np.flatnonzero(~np.asarray(absent) & (True if wanted is None else wanted))
    ordered = len(order) == length
    steps = 0 if groups is None else np.diff(groups)
    if ordered and np.all(
        (steps > 0) | ((steps == 0) & (True if clock is None else clock.values[1:] >= clock.values[:-1]))
    ):
        return None
    if clock is not None:
        order = order[np.argsort(clock.values[order], kind="stable")]
    if groups is not None:
        # NumPy sorts 16-bit integers in linear time.
        for bits in range(0, int(groups.max(initial=0)).bit_length(), 16):
            order = order[np.argsort((groups[order] >> bits).astype(np.uint16), kind="stable")]
    return order


def _run_starts(changes: Array, rows: Integers) -> Integers:
    return np.maximum.accumulate(rows * np.append(False, changes)[: len(rows)])


def _require_unit(option: str, span: Span, clock: Numbers, name: str) -> None:
    dated = bool(clock.ticks_per_day)
    if span.in_days != dated:
        remedy = "a unit, like '90d'" if dated else "no unit, like '90', for that many of its own units"
        raise UsageError(
            f"time={quoted(name)} holds {'dates' if dated else 'plain numbers'}, so give the {option} {remedy}."
        )
    if span.months and clock.duration:
        raise UsageError(f"time={quoted(name)} holds durations, which have no months. Give the {option} in days.")


def _edges(times: Array, span: Span, ticks_per_day: int) -> Array:
    """A window holds the times after its edge."""
    if span.months:
        return months_earlier(times, ticks_per_day, int(span.months))
    length = span.length * (ticks_per_day or 1)
    if times.dtype.kind == "f":
        # So that 0.3 - 0.1 does not fall just short of 0.2, and let in one row too many.
        return np.minimum(
            times - float(length) + 2.0**-51 * (np.abs(times) + float(length)), np.nextafter(times, -np.inf)
        )
    ticks = min(-int(-length // 1), 2**63 - 1)
    return np.maximum(times, np.iinfo(np.int64).min + ticks) - ticks


def _after(times: Array, limits: Array, groups: Array | None) -> Integers:
    """For each row, the first row of its group whose time is past the limit."""
    if times.dtype.kind == "f":
        times, limits = ordered_bits(times + 0.0), ordered_bits(limits + 0.0)
    rows = np.empty(len(times), np.int64)
    first_after(
        np.ascontiguousarray(times),
        np.ascontiguousarray(limits),
        np.zeros(len(times), np.int32) if groups is None else groups,
        rows,
    )
    return rows
