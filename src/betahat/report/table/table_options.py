"""The options of `table`, checked."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from betahat.support.classes import record
from betahat.support.errors import UsageError
from betahat.support.markup.document import key_text, number

_STARS = (0.05, 0.01, 0.001)
_USUAL_DIGITS, _MOST_DIGITS = 4, 17


def is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


@record(frozen=True)
class Rounding:
    """To significant digits, or else to a fixed number of decimals."""

    digits: int
    decimals: int | None

    @staticmethod
    def of(digits: Any, decimals: Any) -> "Rounding":
        if digits is not None and decimals is not None:
            raise UsageError("digits= counts significant digits, and decimals= those after the point. Give only one.")
        for name, value, least in ("digits", digits, 1), ("decimals", decimals, 0):
            if value is not None and (type(value) is not int or not least <= value <= _MOST_DIGITS):
                raise UsageError(f"{name}={value!r} must be a whole number from {least} to {_MOST_DIGITS}.")
        return Rounding(digits or _USUAL_DIGITS, decimals)

    def __call__(self, value: float) -> str:
        if self.decimals is None or not math.isfinite(value):
            return number(value, self.digits)
        return f"{value:z.{self.decimals}f}"


def star_bounds(stars: Any) -> list[float]:
    """The p-value below which each further star is given."""
    if isinstance(stars, bool):
        return list(_STARS) if stars else []
    if is_list(stars):
        bounds: list[Any] = list(stars)
        if all(isinstance(bound, Real) and 0 < float(bound) < 1 for bound in bounds) and len({*bounds}) == len(bounds):
            return sorted(map(float, bounds), reverse=True)
    raise UsageError(
        f"stars={stars!r} must be True, False or a list of different p-values between 0 and 1, like [0.1, 0.05, 0.01]."
    )


def column_titles(titles: Any, count: int) -> list[str]:
    if titles is None:
        return [f"({k})" for k in range(1, count + 1)]
    names = list(map(key_text, titles)) if is_list(titles) else []
    if len(names) != count:
        raise UsageError(f"titles must be a list with one title for each of the {count:,} fits.")
    return names


def names_in(option: str, given: Any) -> list[str]:
    names = list(given) if is_list(given) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{option}={given!r} must be a name, or a list of names.")
    return names


def extra_rows(rows: Any, count: int, rounded: Rounding) -> list[list[str]]:
    def cell(value: object) -> str:
        if isinstance(value, bool):
            return "Yes" if value else "No"
        if isinstance(value, float):
            return rounded(value)
        return "" if value is None else str(value)

    if rows is None:
        return []
    remedy = f"Give each title one value for each of the {count:,} fits, like {{'Controls': ['No', 'Yes']}}."
    if not isinstance(rows, Mapping):
        raise UsageError(f"rows= must be a dict. {remedy}")
    made = [[str(title), *(map(cell, values) if is_list(values) else ())] for title, values in rows.items()]
    for title, *cells in made:
        if len(cells) != count:
            raise UsageError(f"The row {title!r} does not fit the table. {remedy}")
    return made
