"""Numbers that stand for a missing value, such as -999: repeated extremes, far from the rest of their column."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from betahat.sources.base import Column, Labels
from betahat.sources.files.options import setting
from betahat.support.arrays import Array
from betahat.support.errors import quoted

_NEGATIVE_NINES = re.compile(r"-99+(\.9+)?")
_OTHER_CODES = re.compile(r"-[19]|99+(\.9+)?|-?99+[78]|-?([1-8])\2\2+|-?3276[78]|65535")
_ANY_CODE = re.compile(f"{_OTHER_CODES.pattern}|{_NEGATIVE_NINES.pattern}")
_LEAST_WITH_DECIMALS = 99
#: How far a value must lie from the rest, in multiples of their range. The more it looks like a code, the nearer.
_NINES_GAP, _CODE_GAP, _ANY_GAP = 1, 4, 50
#: A column with fewer values is a design, such as doses, and one of them may be far out on purpose.
_LEAST_DISTINCT = 5
_SAMPLE = 64
_MOST_CODES_AT_ONE_END = 3
#: Binary files are read so fast that a look at every number would show. Past this many, pieces are sampled.
_NUMBERS_SEEN_IN_FULL, _PIECES_TO_A_SAMPLE = 2**20, 8


def present_numbers(column: Column) -> Array:
    """NaN may remain. Labels are numbers that were kept as written."""
    if isinstance(column, Labels):
        numbers: Array = column.levels.astype(np.float64)[column.codes[column.codes >= 0]]
        return numbers
    return column.values if column.missing is None else column.values[~column.missing]


def extremes(values: Array) -> tuple[float, float]:
    """NaN if there are no numbers."""
    if not len(values):
        return math.nan, math.nan
    return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))


class SentinelWatch:
    """Looks for sentinels in some columns, during one pass."""

    def __init__(self, names: Sequence[str]) -> None:
        self._columns = {name: _Range() for name in names}
        self._numbers, self._skipped = 0, 0

    def wanted(self, rows: int, *, may_sample: bool) -> list[str]:
        """The columns to `see` of the next piece."""
        if may_sample and self._numbers >= _NUMBERS_SEEN_IN_FULL:
            self._skipped += 1
            if self._skipped % _PIECES_TO_A_SAMPLE:
                return []
        self._numbers += rows * len(self._columns)
        return list(self._columns)

    def see(self, columns: Mapping[str, Column]) -> None:
        for name, column in columns.items():
            self._columns[name].see(present_numbers(column))

    def warnings(self) -> dict[str, str]:
        """By column."""
        found = {name: each.warning(name, sampled=self._skipped > 0) for name, each in self._columns.items()}
        return {name: warning for name, warning in found.items() if warning}


class _Range:
    """Follows the range of one column, and counts apart the extremes that may not belong to it."""

    def __init__(self) -> None:
        self._low, self._high = math.inf, -math.inf
        self._suspects: dict[str, int] = {}

    def see(self, values: Array) -> None:
        for _ in range(_MOST_CODES_AT_ONE_END + 1):
            low, high = extremes(values)
            ends = [end for end in {low, high} if end < self._low or end > self._high]
            if not (suspects := [end for end in ends if _is_suspect(end, values)]):
                break
            for suspect in suspects:
                others, text = values[values != suspect], _written(suspect, values)
                self._suspects[text] = self._suspects.get(text, 0) + len(values) - len(others)
                values = others
        if not math.isnan(low):
            self._low, self._high = min(self._low, low), max(self._high, high)

    def warning(self, name: str, *, sampled: bool) -> str | None:
        low, high, found = self._low, self._high, []
        if low >= high or not self._suspects:
            return None
        # Nearest first, since each that is passed as ordinary widens the range.
        for text in sorted(self._suspects, key=lambda text: _gap(float(text), self._low, self._high)):
            if self._suspects[text] > 1 and _is_far(text, low, high):
                found.append(text)
            else:
                low, high = min(low, float(text)), max(high, float(text))
        if not (found := [text for text in found if not low <= float(text) <= high]):
            return None
        rows = "rows or more" if sampled else "rows"
        counts = " and ".join(f"{text} in {self._suspects[text]:,} {rows}" for text in found)
        return (
            f"Column {quoted(name)} holds {counts}, far from its other values ({low:g} to {high:g}). "
            f"If that marks missing values, use {setting('na', found)}."
        )


def _written(value: float, values: Array) -> str:
    """With no more digits than the column's type holds."""
    return str(values.dtype.type(value) if values.dtype.kind == "f" else int(value)).removesuffix(".0")


def _gap(value: float, low: float, high: float) -> float:
    return max(low - value, value - high)


def _is_far(text: str, low: float, high: float) -> bool:
    gap, spread = _gap(float(text), low, high), high - low
    if _NEGATIVE_NINES.fullmatch(text):
        return low >= 0 or gap > _NINES_GAP * spread
    return gap > (_CODE_GAP if _OTHER_CODES.fullmatch(text) else _ANY_GAP) * spread


def _is_suspect(extreme: float, values: Array) -> bool:
    """A cheap first test, which a sample's narrower range can only make easier to pass."""
    if extreme == 0 or math.isinf(extreme):
        return False
    if (extreme.is_integer() or abs(extreme) > _LEAST_WITH_DECIMALS) and _ANY_CODE.fullmatch(_written(extreme, values)):
        return True
    sample = values[:: len(values) // _SAMPLE + 1]
    # Two ordinary values mostly show a range that is wide enough.
    first, last = sample.item(0), sample.item(-1)
    if extreme not in (first, last) and abs(extreme - first) < (_ANY_GAP - 1) * abs(last - first):
        return False
    others = sample[sample != extreme]
    is_far = _is_far(_written(extreme, values), *extremes(others))
    return is_far and len(np.unique(others[~np.isnan(others)])) >= _LEAST_DISTINCT
