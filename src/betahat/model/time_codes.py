"""Whole numbers that spell dates, such as 202312. As numbers they would leave a gap at the end of every year."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from betahat.support.arrays import Array, Integers
from betahat.support.errors import DataError, quoted

_FIRST_YEAR, _LAST_YEAR = 1800, 2100
#: Four numbers in ten end in 1 to 4, so it takes this many to rule out chance.
_FEWEST_QUARTERS = 8
#: Codes that are not read, as their weeks or centuries vary: the worth of a year, and the least and most that end one.
_UNREAD = {"yyyyww": (100, 48, 53), "yyyyddd": (1000, 335, 366), "yymmdd": (10_000, 1201, 1231)}
#: The most that a year's first code has after the year.
_OPENING = {"yyyyww": 5, "yyyyddd": 32, "yymmdd": 131}
#: No code is smaller or larger.
_SMALLEST, _LARGEST = _FIRST_YEAR * 10, (_LAST_YEAR + 1) * 10_000


class Coded(NamedTuple):
    form: str
    #: What a year adds to a code.
    year: int
    #: The first day that each code stands for.
    days: Integers


def may_be_codes(numbers: Array) -> bool:
    """Judged by the first, which is enough to pass over years, counters and timestamps."""
    return bool(len(numbers) and _SMALLEST <= numbers[0] <= _LARGEST)


def decoded(codes: Integers) -> Coded | None:
    """For distinct numbers in order, if all are dates in one form."""
    for form, year in ("yyyyq", 10), ("yyyymm", 100), ("yyyymmdd", 10_000):
        if _has_years(codes, year):
            years, rest = np.divmod(codes, year)
            month, day = np.divmod(rest, 100) if form == "yyyymmdd" else (rest, 1)
            month = 3 * month - 2 if form == "yyyyq" else month
            months = (12 * (years - 1970) + month - 1).astype("M8[M]")
            dates = months.astype("M8[D]") + (day - 1)
            if ((month >= 1) & (month <= 12) & (dates.astype("M8[M]") == months)).all():
                return Coded(form, year, dates.view(np.int64))
    return None


def as_dates(name: str, codes: Integers) -> Coded | None:
    """As `decoded`, but an error where the dates could be read two ways."""
    _refuse_unread(name, codes)
    coded = decoded(codes)
    if coded is None or not _crosses_years(codes, coded):
        return coded
    latest = (codes % coded.year).max()
    if coded.form == "yyyymm" and latest <= 4:
        raise _unclear(name, codes, "a year and its month, quarter or half")
    if coded.form == "yyyyq" and (len(codes) < _FEWEST_QUARTERS or latest < 4):
        raise _unclear(name, codes, "a year and its quarter, term or half")
    return coded


def recognised(name: str, codes: Integers) -> Coded | None:
    """As `as_dates`, but None where plain numbers give the same periods."""
    if not may_be_codes(codes) or codes[-1] - codes[0] == len(codes) - 1:
        return None
    coded = as_dates(name, codes)
    return coded if coded and (coded.form == "yyyymmdd" or _crosses_years(codes, coded)) else None


def is_whole_years(length: Fraction, codes: Integers) -> bool:
    """Whether a span in the codes' own units is whole years, whatever follows the year in them."""
    return any(_has_years(codes, year) and length % year == 0 for year in (10, 100, 1000, 10_000))


def _crosses_years(codes: Integers, coded: Coded) -> bool:
    """Whether both the year and what follows it vary."""
    years, rest = np.divmod(codes, coded.year)
    return bool(years[0] != years[-1] and np.ptp(rest))


def _has_years(codes: Integers, year: int) -> bool:
    return bool(len(codes) and _FIRST_YEAR <= codes[0] // year <= codes[-1] // year <= _LAST_YEAR)


def _refuse_unread(name: str, codes: Integers) -> None:
    for form, (year, least, most) in _UNREAD.items():
        if not (codes[-1] < 100 * year if form == "yymmdd" else _has_years(codes, year)):
            continue
        turns = np.flatnonzero(np.diff(codes) > year - most)
        ends, starts = codes[turns], codes[turns + 1]
        is_new_year = (ends % year >= least) & (starts % year <= _OPENING[form]) & (starts // year == ends // year + 1)
        if is_new_year.any() and ((codes % year >= 1) & (codes % year <= most)).all():
            raise _unclear(name, codes, f"dates written as {form}")


def _unclear(name: str, codes: Array, meaning: str) -> DataError:
    jump = int(np.diff(codes).argmax())
    return DataError(
        f"The time {quoted(name)} goes from {codes[jump]} to {codes[jump + 1]}, which may be {meaning}, or a count "
        "with a gap. Convert it to dates, or number the periods from 0, skipping a number only where one is missing."
    )
