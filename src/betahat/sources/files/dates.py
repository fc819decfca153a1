"""Dates and times in their usual spellings."""

import re
from functools import cache
from itertools import product
from typing import Literal

import polars as pl

from betahat.sources.files.numerals import Reject
from betahat.sources.files.options import setting

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {"sept": 9} | {
    spelling: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for spelling in (name, name[:3])
}
_MONTH = "|".join(_MONTHS)
_PATTERN = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    rf"(?:(?<a>[0-9]{{4}}|[0-9]{{1,2}})(?<mark>[-/.]) ?(?<b>[0-9]{{1,2}})[-/.] ?"
    rf"(?<c>[0-9]{{4}}|[0-9]{{1,2}})"
    rf"|(?:(?<day1>[0-9]{{1,2}})(?:st|nd|rd|th|\.)?[-/ ]?(?<month1>{_MONTH})\.?,?[-/ ]?"
    rf"|(?<month2>{_MONTH})\.?[-/ ](?<day2>[0-9]{{1,2}})(?:st|nd|rd|th)?,?[-/ ]"
    r")(?<year>[0-9]{4}|[0-9]{2}))"
    r"(?:(?:T|,? +)(?<hour>[0-9]{1,2}):(?<minute>[0-5][0-9])"
    r"(?::(?<second>[0-5][0-9])(?:[.,](?<part>[0-9]+))?)?"
    r" ?(?<half>[ap]m)? ?(?:Z|UTC|GMT)?(?:(?<sign>[+-])(?<zone_hour>[0-9]{2}):?(?<zone_minute>[0-9]{2})?)?)?$"
)
_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.fZ")
_ISO_DAY = "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
_HOUR, _SIXTY = "[0-9]{1,2}", ":[0-5][0-9]"
_SECONDS = rf"{_SIXTY}{_SIXTY}(?:\.[0-9]{{1,6}})?"
#: polars would put the year 69 in another century.
_YEARS = {"%Y": "[1-9][0-9]{3}", "%y": "(?:[0-57-9][0-9]|6[0-8])"}
_DAY_FIELDS = {"%d": "[0-9]{1,2}", "%m": "[0-9]{1,2}", "%b": "[A-Za-z]{3}", **_YEARS}
#: Formats, and the cells that they are sure to read as the pattern above does.
_CLOCKS = {
    "": "",
    **{
        f"{gap}{clock}{zone}": f"{gap}{_HOUR}{pattern}{zone}"
        for gap in " T"
        for clock, pattern in (("%H:%M", _SIXTY), ("%H:%M:%S", 2 * _SIXTY), ("%H:%M:%S%.f", _SECONDS))
        for zone in ("", "Z", " UTC")
    },
    " %I:%M %p": f" {_HOUR}{_SIXTY} [AP]M",
    " %I:%M:%S %p": f" {_HOUR}{_SIXTY}{_SIXTY} [AP]M",
    **{f"{gap}%H:%M:%S%.f%#z": f"{gap}{_HOUR}{_SECONDS}[+-][0-9]{{2}}(?::?[0-9]{{2}})?" for gap in " T"},
}
_ORDER_WORDS = {"dmy": "day, month, year", "mdy": "month, day, year", "ymd": "year, month, day"}


def look_like_dates(cells: pl.Series) -> pl.Series:
    # 1.2.3 is a version or a section, since a year has at least two digits.
    return cells.str.contains(_PATTERN) & ~cells.str.contains(r"^[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]$")


@cache
def _day_forms(order: str | None) -> list[tuple[str, str]]:
    """Formats for the part before the clock, and the cells that each is sure to read."""
    forms = [f"%Y{mark}%m{mark}%d" for mark in "-/."]
    for year in _YEARS:
        forms += [f"%b %d, {year}", *(f"%d{mark}%b{mark}{year}" for mark in ("-", " ", ""))]
        if order in ("dmy", "mdy"):
            forms += [f"%{order[0]}{mark}%{order[1]}{mark}{year}" for mark in "-/."]
    return [(form, re.sub("%.", lambda field: _DAY_FIELDS[field[0]], form.replace(".", r"\."))) for form in forms]


class Dates:
    """How one column writes its dates. Times with no zone are taken as UTC."""

    def __init__(self, order: str | None) -> None:
        self.order = order
        #: True while the cells seen could be in more than one order.
        self.in_doubt = False
        self.note = ""
        self._unit: Literal["us", "ns"] = "us"
        self._iso: str | None = None

    def learn(self, cells: pl.Series) -> None:
        parts = cells.str.extract_groups(_PATTERN).struct.unnest()
        if (parts["part"].str.len_bytes() > 6).any():
            self._unit = "ns"
        self._iso = next((form for form in _ISO_FORMATS if self._as_iso(cells.head(1), form) is not None), None)
        self._learn_order(parts)

    def learn_iso_days(self, cells: pl.Series) -> bool:
        """Whether there are cells, and all are written as 2024-01-31 is."""
        if cells.is_empty() or not re.match(_ISO_DAY, cells[0]) or not cells.str.contains(_ISO_DAY).all():
            return False
        self._iso = _ISO_FORMATS[0]
        return True

    def _learn_order(self, parts: pl.DataFrame) -> None:
        short = parts.filter(pl.col("a").str.len_bytes() <= 2)
        if self.order or short.is_empty():
            return
        if ((short["mark"] == "-") & (short["c"].str.len_bytes() == 2) & (short["c"] <= "31")).all():
            self.in_doubt = True  # 24-01-31 may start with the year
            return
        first, second = short["a"].cast(pl.Int32), short["b"].cast(pl.Int32)
        day_first, month_first = (first > 12).sum(), (second > 12).sum()
        self.in_doubt = not (day_first or month_first) and (self.in_doubt or (first != second).any())
        if day_first or month_first:
            self.order = "dmy" if day_first >= month_first else "mdy"
            self.note = f"was read as {_ORDER_WORDS[self.order]}"

    def _as_iso(self, cells: pl.Series, form: str) -> pl.Series | None:
        times = cells.str.to_datetime(form, time_unit=self._unit, strict=False, cache=False)
        if times.null_count() > cells.null_count() or (cells.str.slice(4, 1) != "-").any():
            return None
        return times

    def _as_the_first(self, cells: pl.Series) -> pl.Series | None:
        """By polars' own parser, where every cell is written in one of the usual ways, and the order is known."""
        first = str(cells.drop_nulls().first())
        days = [(form, pattern) for form, pattern in _day_forms(self.order) if re.match(pattern, first)]
        for (day, day_pattern), (clock, clock_pattern) in product(days, _CLOCKS.items()):
            shape = f"^{day_pattern}{clock_pattern}$"
            if re.match(shape, first) and cells.str.contains(shape).all():
                times = cells.str.to_datetime(day + clock, time_unit=self._unit, strict=False, cache=False)
                return times.dt.replace_time_zone(None) if times.null_count() == cells.null_count() else None
        return None

    def parse(self, cells: pl.Series, reject: Reject) -> pl.Series:
        """A cell that is no date comes back as null."""
        if self._iso and (times := self._as_iso(cells, self._iso)) is not None:
            return times
        if (times := self._as_the_first(cells)) is not None:
            return times
        distinct = cells.unique()
        parts = distinct.str.extract_groups(_PATTERN).struct.unnest()
        self._learn_order(parts)
        if self.in_doubt and not self.order:
            differing = (parts["a"] != parts["b"]) | (parts["mark"] == "-")
            doubtful = distinct.filter((parts["a"].str.len_bytes() <= 2) & differing)
            if len(doubtful):
                reject(
                    cells.is_in(doubtful.implode()),
                    "reads two ways. Give the order of day, month and year with "
                    f"{setting('date_order', 'dmy')}, 'mdy' or 'ymd'.",
                )
        times = parts.select(_moment(self.order or "dmy", self._unit)).to_series()
        return cells.replace_strict(distinct, times, return_dtype=times.dtype)


def _moment(order: str, unit: Literal["us", "ns"]) -> pl.Expr:
    def field(letter: str) -> pl.Expr:
        year_first = pl.col("a").str.len_bytes() == 4
        return pl.when(year_first).then("abc"["ymd".index(letter)]).otherwise("abc"[order.index(letter)])

    def number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64).fill_null(0)

    written = pl.coalesce(field("y"), "year")
    year = written.cast(pl.Int64)
    # Two-digit years follow POSIX: 69 to 99 are in the 1900s.
    year = pl.when(written.str.len_bytes() == 2).then(1969 + (year + 31) % 100).when(year > 99).then(year)
    named = pl.coalesce("month1", "month2").str.to_lowercase().replace_strict(_MONTHS, default=None)
    month, day = pl.coalesce(field("m").cast(pl.Int64), named), pl.coalesce(field("d"), "day1", "day2")
    date = pl.format("{}-{}-{}", year, month, day).str.to_date("%Y-%m-%d", strict=False)
    half = pl.col("half").str.to_lowercase()
    from_twelve = number("hour") % 12
    hour = pl.when(half.is_null()).then(number("hour")).when(half == "pm").then(from_twelve + 12).otherwise(from_twelve)
    zone = pl.when(pl.col("sign") == "-").then(-1).otherwise(1) * (60 * number("zone_hour") + number("zone_minute"))
    digits = 6 if unit == "us" else 9
    fraction = pl.col("part").str.pad_end(digits, "0").str.head(digits).cast(pl.Int64).fill_null(0)
    seconds = ((date.cast(pl.Int64) * 24 + hour) * 60 + number("minute") - zone) * 60 + number("second")
    valid = (number("hour") <= 24) & (seconds.abs() < 2**63 // 10**digits)
    return pl.when(valid).then(seconds * 10**digits + fraction).cast(pl.Datetime(unit))
