"""Rows that are sums of other rows. Each search sees the numbers of a file once, a block at a time."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.sources.files.grid import Lines
from betahat.support.arrays import Array, Mask

#: Published figures are rounded, so their totals are a little off.
TOLERANCE = 1e-3
FEWEST_ADDENDS = 3
_ROWS_KEPT = 5000
_COLUMNS_SEARCHED = 3
_SLAB = 2**17
#: A row is taken for a total if chance would give one like it in fewer files than this.
MOST_CHANCE = 1e-3
MOST_CHANCE_NOTED = 0.03
_FINEST_STEP = 1e-6


def are_sums(values: Array, sums: Array) -> Mask:
    """0 and 1 are sums too often to count."""
    size = np.abs(values)
    with np.errstate(invalid="ignore", over="ignore"):
        matched: Mask = (np.abs(values - sums) <= TOLERANCE * size) & (size != 0) & (size != 1) & np.isfinite(size)
    return matched


class Measures:
    """The columns of a block that a total would sum. A frame of them would cost much where they are many."""

    def __init__(self, columns: Mapping[str, pl.Series]) -> None:
        self.columns, self.width = columns, len(columns)
        self.height = len(next(iter(columns.values()), ()))

    def is_empty(self) -> bool:
        return not self.height

    def slice(self, start: int, length: int) -> "Measures":
        if not start and length >= self.height:
            return self
        return Measures({name: column.slice(start, length) for name, column in self.columns.items()})

    def as_array(self) -> Array:
        """With 0 for what is missing."""
        return _finite(np.array([column.to_numpy() for column in self.columns.values()], np.float64)).T

    def in_slabs(self) -> Iterator[Array]:
        """columns × rows, with 0 for empty cells: a long column alone, or many short ones together."""
        columns, step = list(self.columns.values()), max(_SLAB // self.height, 1)
        for start in range(0, self.width, step):
            filled = [
                (each.fill_null(0) if each.has_nulls() else each).to_numpy() for each in columns[start : start + step]
            ]
            yield filled[0][None] if step == 1 else np.array(filled)

    def row(self, position: int) -> list[float | None]:
        return [column[position] for column in self.columns.values()]

    @cached_property
    def sums(self) -> dict[str, float]:
        return {name: _sum(column) for name, column in self.columns.items()}

    def added_to(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {**sums, **{name: sums.get(name, 0.0) + own for name, own in self.sums.items()}}


def _finite(values: Array) -> Array:
    if not (is_finite := np.isfinite(values)).all():
        values[~is_finite] = 0
    return values


def _sum(column: pl.Series) -> float:
    # The mean, because a sum of integers can overflow.
    mean = column.mean()
    if isinstance(mean, float) and math.isnan(mean):
        column = column.drop_nans()
        mean = column.mean()
    return mean * (len(column) - column.null_count()) if isinstance(mean, float) else 0.0


class Found(NamedTuple):
    lines: Lines
    row: int
    #: False if chance could explain it.
    is_sure: bool


class _Kept(NamedTuple):
    values: Array
    lines: Lines
    first_row: int


class SumOfOthers:
    """A row that is the sum of all the others. Past the first rows, only the largest values can be."""

    def __init__(self) -> None:
        self.rows = 0
        self.sums: dict[str, float] = {}
        self._first: list[_Kept] = []
        self._largest: dict[int, _Kept] = {}

    def add(self, numbers: Measures, lines: Lines) -> None:
        if numbers.is_empty():
            return
        room = max(0, _ROWS_KEPT - self.rows)
        if room:
            self._first.append(_Kept(numbers.slice(0, room).as_array(), lines, 0))
        if numbers.height > room:
            for position, column in enumerate(islice(numbers.columns.values(), _COLUMNS_SEARCHED)):
                self._keep_largest(position, column.slice(room), numbers, lines)
        self.rows, self.sums = self.rows + numbers.height, numbers.added_to(self.sums)

    def _keep_largest(self, position: int, last_values: pl.Series, numbers: Measures, lines: Lines) -> None:
        ends = [end for end in (last_values.min(), last_values.max()) if isinstance(end, int | float)]
        largest, kept = max(ends, key=abs, default=0), self._largest.get(position)
        if abs(largest) > (abs(kept.values[0, position]) if kept else 0):
            row = numbers.height - len(last_values) + int((last_values.to_numpy() == largest).argmax())
            self._largest[position] = _Kept(_finite(np.array([numbers.row(row)], np.float64)), lines, row)

    def step(self, position: int) -> float:
        """What a column's first values are multiples of."""
        return _step(self._first[0].values[:, position])

    def found(self) -> Found | None:
        if self.rows <= FEWEST_ADDENDS:
            return None
        largest = {(id(part.lines), part.first_row): part for part in self._largest.values()}
        parts = [*self._first, *largest.values()]
        sums = np.array(list(self.sums.values()))
        with np.errstate(all="ignore"):
            matches = np.concatenate([_count_halves(part.values, sums) for part in parts])
            if not matches[row := int(matches.argmax())]:
                return None
            values = np.concatenate([part.values for part in parts])
            others = sums - values[row]
            chance = _chance(values, row, others, are_sums(values[row], others))
        if self.rows * chance >= MOST_CHANCE_NOTED:
            return None
        for part in parts:
            if row < len(part.values):
                break
            row -= len(part.values)
        return Found(part.lines, part.first_row + row, self.rows * chance < MOST_CHANCE)


def _count_halves(values: Array, sums: Array) -> Array:
    """How many values of each row are the sum of the others in their column, and so about half of the whole."""
    margin = TOLERANCE * np.abs(sums)
    is_near = values >= sums / 2 - margin
    is_near &= values <= sums / 2 + margin
    columns, rows = np.divmod(np.flatnonzero(is_near.T), len(values))
    near = values[rows, columns]
    return np.bincount(rows[are_sums(near, sums[columns] - near)], minlength=len(values))


def may_hold_sums(numbers: Measures, starts: Array, lines: Lines) -> bool:
    """For many files at once, which start at these rows: whether a row may be the sum of the others in its file."""
    if numbers.is_empty():
        return False
    lengths = np.diff(starts, append=numbers.height)
    suspect, last_sums = np.zeros(len(starts), bool), np.zeros(len(starts), int)
    rows, is_sum_somewhere = None, np.zeros(0, bool)
    for values in numbers.in_slabs():
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(values, starts, 1, np.float64)
            suspect |= ~np.isfinite(sums).all(0)
            for ends in np.minimum.reduceat(values, starts, 1), np.maximum.reduceat(values, starts, 1):
                suspect |= are_sums(ends, sums - ends).any(0)
            last = values[:, starts + lengths - 1]
            last_sums += are_sums(last, sums - last).sum(0)
            # A row that is no extreme counts only if it is the sum, or 0, in every column.
            if rows is None:
                gaps = np.abs(values[0] - np.repeat(sums[0] / 2, lengths))
                rows = np.flatnonzero((gaps <= np.repeat(TOLERANCE * np.abs(sums[0]), lengths)) | (values[0] == 0))
                is_sum_somewhere = np.zeros(len(rows), bool)
            some = values[:, rows]
            matched = are_sums(some, sums[:, np.searchsorted(starts, rows, "right") - 1] - some)
            left = (matched | (some == 0)).all(0)
            rows, is_sum_somewhere = rows[left], (is_sum_somewhere | matched.any(0))[left]
    assert rows is not None
    suspect[np.searchsorted(starts, rows[is_sum_somewhere], "right") - 1] = True
    if ((2 * last_sums >= numbers.width) & (lengths > FEWEST_ADDENDS)).any():
        return True
    for start, length in zip(starts[suspect].tolist(), lengths[suspect].tolist(), strict=True):
        search = SumOfOthers()
        search.add(numbers.slice(start, length), lines)
        if search.found():
            return True
    return False


def _chance(values: Array, row: int, sums: Array, matched: Mask) -> float:
    """Roughly how often a row of data would be this near the sums of the others."""
    every_column = bool((matched | (values[row] == 0)).all())
    chance = 1.0 if every_column else float(len(matched))
    for position in np.flatnonzero(matched):
        column = values[:, position]
        size = abs(column[row])
        addends = np.abs(np.delete(column, row))
        times_next = size / addends.max()
        # In a series that doubles, as dilutions do, the last is always near the sum of the rest.
        doubles = math.isclose(times_next, 2, rel_tol=10 * TOLERANCE)
        if doubles or not (every_column or times_next > 1):
            continue
        # Values of both signs have a sum that could be anywhere in a range wider than they are.
        span = max(size, math.sqrt(math.tau) * math.hypot(*addends))
        nearness = max(2 * abs(column[row] - sums[position]), _step(column)) / span
        # The more rows it takes to add up to a value, the less it is like one of them.
        chance *= min(1, nearness) * 0.5 ** max(0, times_next - 1)
    return chance


def _step(column: Array) -> float:
    """What all the values are multiples of."""
    return math.gcd(*(round(value) for value in np.nan_to_num(column / _FINEST_STEP).tolist())) * _FINEST_STEP
