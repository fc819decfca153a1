"""The weeks and months that dates follow, exactly or as nearly as weekends and holidays let them."""

import numpy as np

from betahat.design.order import Calendar
from betahat.support.arrays import Array, Integers, Mask

_DAYS_IN_A_MONTH = 146_097 / 4800
_DAYS_IN = {"calendar month": _DAYS_IN_A_MONTH, "calendar week": 7, "calendar day": 1}
#: First Fridays are up to 6 days apart in their months, and months start up to 3 days from where even ones would.
_MONTHLY_SPREAD = 9
#: 1 January 1970 was a Thursday.
_FIRST_MONDAY = 4
WEEK, _YEAR = Calendar("calendar week", 1), Calendar("calendar month", 12)
#: How far the usual time between a series' rows may be from a period, as a share of it.
_LEEWAY = 1 / 8
#: For series that are dated on different days, longest first.
_SHARED = (_YEAR, *(Calendar("calendar month", months) for months in (6, 3, 1)), WEEK)


def month_numbers(days: Integers, *, expected: bool) -> Integers | None:
    """For days in order, if each is in a month of its own and near one place in it. Unless that is `expected`, it
    must also be more than chance."""
    numbers, drift = _months_since(days[0], days)
    if np.ptp(drift) > _MONTHLY_SPREAD or not np.diff(numbers).all():
        return None
    return numbers if expected or _on_one_day_of_the_month(days) or _mostly_unbroken(numbers) else None


def weekly_days(days: Integers, *, expected: bool) -> Integers | None:
    """Days in order, each moved to the nearest of their usual weekday, if each has a week of its own."""
    weekdays, counts = np.arange(7), np.bincount(days % 7, minlength=7)
    usual = int((_days_from(weekdays[:, None], weekdays) ** 2 @ counts).argmin())
    moved = _days_from(usual, days)
    weekly: Integers = days - moved
    if not np.diff(weekly).all():
        return None
    is_plain = 2 * counts.max() > len(days) and _mostly_unbroken(weekly)
    return weekly if expected or not moved.any() or is_plain else None


def in_monthly_series(days: Integers, firsts: Integers) -> Mask:
    """Whether each row's series has one date to a month, near one place in it. The series start at these rows."""
    lengths = np.diff(firsts, append=len(days))
    # The first two rows rule out daily and weekly series, which then cost no pass.
    opening = days[firsts + (lengths > 1)] - days[firsts]
    if ((lengths == 1) | ((opening > 0) & (opening < _DAYS_IN_A_MONTH - _MONTHLY_SPREAD))).all():
        return np.zeros(len(days), bool)
    numbers, drift = _months_since(np.repeat(days[firsts], lengths), days)
    repeats = np.append(False, (np.diff(numbers) == 0) & (np.diff(days) != 0))
    repeats[firsts] = False
    spread = np.maximum.reduceat(drift, firsts) - np.minimum.reduceat(drift, firsts)
    return np.repeat((spread <= _MONTHLY_SPREAD) & ~np.logical_or.reduceat(repeats, firsts), lengths)


def calendar_positions(calendar: Calendar, days: Integers) -> Integers:
    """Where the calendar period of each day starts."""
    if calendar.unit == "calendar day":
        return days - days % calendar.step
    if calendar == WEEK:
        return (days - _FIRST_MONDAY) // 7
    months: Integers = days.astype("M8[D]").astype("M8[M]").view(np.int64)
    return months - months % calendar.step


def shared_calendar(days: Integers, earlier: Array, later: Array) -> Calendar | None:
    """One in which no series has two rows in a period, and most rows are about a period after the one before.

    `earlier` and `later` are the places in `days` of each pair of rows that are neighbours in a series.
    """
    elapsed = days[later] - days[earlier]
    for calendar in _candidates(days, earlier, later):
        positions = calendar_positions(calendar, days)
        steps = positions[later] - positions[earlier]
        length = calendar.step * _DAYS_IN[calendar.unit]
        follow_on = (steps == calendar.step) & (2 * elapsed > length)
        is_unbroken = steps.all() and 2 * np.count_nonzero(follow_on) > len(steps)
        if is_unbroken and abs(np.median(elapsed[follow_on]) - length) <= _LEEWAY * length:
            return calendar
    return None


def _candidates(days: Integers, earlier: Array, later: Array) -> list[Calendar]:
    """Also for a survey every second year, and for visits every 28 days from each patient's own first day."""
    years = calendar_positions(_YEAR, days)
    months_apart, days_apart = (int(np.gcd.reduce(each[later] - each[earlier])) for each in (years, days))
    named = [Calendar("calendar month", months_apart)] if months_apart > 12 else []
    named += _SHARED
    if days_apart <= 7:
        return named
    fixed = Calendar("calendar day", days_apart)
    # Four weeks can pass for a month, but a gap of eight may then skip none.
    return [*named, fixed] if days_apart % 7 else [fixed, *named]


def _days_from(weekday: Array | int, days: Integers) -> Integers:
    """From -3 to 3."""
    offsets: Integers = (days - weekday + 3) % 7 - 3
    return offsets


def _months_since(first: Array, days: Integers) -> tuple[Integers, Array]:
    """The nearest whole number of months, and the days that are left over."""
    elapsed = days - first
    months = np.rint(elapsed / _DAYS_IN_A_MONTH)
    return months.astype(np.int64), elapsed - months * _DAYS_IN_A_MONTH


def _on_one_day_of_the_month(days: Integers) -> bool:
    dates = days.astype("M8[D]")
    months = dates.astype("M8[M]")
    into, last = dates - months, (months + 1).astype("M8[D]") - months - 1
    # The 31st of a shorter month is its last day.
    return bool((into == np.minimum(into.max(), last)).all())


def _mostly_unbroken(positions: Integers) -> bool:
    steps = np.diff(positions)
    return len(steps) > 1 and bool(2 * np.count_nonzero(steps == np.gcd.reduce(steps)) >= len(steps))
