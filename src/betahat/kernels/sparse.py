"""Double-double products with a matrix that is given as a list of its entries."""

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.double import Doubles
from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.tracing import LANES, exact_sum, fma, loose_product
from betahat.kernels.vector import (
    STEP,
    address,
    double,
    first_lane,
    high,
    load,
    load_double,
    low,
    peek,
    peek_int32,
    poke,
    poke_int32,
    prefetch,
    splat,
    splat_double,
    store_double,
)
from betahat.support.arrays import Array, Codes, Floats, Integers
from betahat.support.classes import record

_NOTHING = np.zeros(0)
_NO_CELLS = np.zeros(0, np.int32)
#: A square of this many entries a side stays in the first cache while it is transposed.
_SQUARE = 32
#: A column's entries are in scattered rows, which are fetched this many entries early.
_AHEAD = 8
#: So many are quicker one at a time than side by side in vectors.
FEW_COMBINATIONS = 6


@helper
def _number(highs: Floats, lows: Floats, k: int) -> Any:
    """Without high halves every number is 1, and without low halves they are 0."""
    return double(splat(highs[k] if len(highs) else 1.0), splat(lows[k] if len(lows) else 0.0))


@kernel(array("int64"), array("int64"), array("float64"), array("float64"), array("float64", 3), array("float64", 3))
def _add_multiples(
    targets: Integers, sources: Integers, highs: Floats, lows: Floats, rows: Floats, out: Floats
) -> None:
    gap = 8 * rows.shape[2]
    for k in range(len(targets)):
        source, target = address(rows) + 2 * gap * sources[k], address(out) + 2 * gap * targets[k]
        factor = _number(highs, lows, k)
        for at in range(0, gap, STEP):
            term = loose_product(load_double(source + at, gap), factor)
            store_double(target + at, gap, load_double(target + at, gap) + term)


def _halves(numbers: Doubles | None) -> list[Floats]:
    halves = (None, None) if numbers is None else numbers.halves()
    return [_NOTHING if half is None else np.ascontiguousarray(half) for half in halves]


class RowSums:
    """A matrix laid out for adding multiples of one row to another."""

    def __init__(self, count: int, width: int) -> None:
        self._memory = aligned_zeros(count, 2, width + -width % LANES)
        self.numbers = Doubles(self._memory[:, 0, :width], self._memory[:, 1, :width])

    @staticmethod
    def of(numbers: Doubles) -> "RowSums":
        rows = RowSums(*numbers.shape)
        rows.numbers[:] = numbers
        return rows

    def add(self, targets: Array, factors: Doubles | None, other: "RowSums", sources: Array) -> None:
        """For each k, add factors[k] times the other's row sources[k] to row targets[k]. None stands for ones."""
        places = (np.ascontiguousarray(each, np.int64) for each in (targets, sources))
        _add_multiples(*places, *_halves(factors), other._memory, self._memory)


@helper
def _plus_product(total: Any, entry_at: int, coefficient: int, gap: int) -> Any:
    """The halves of the total may overlap."""
    entry, factor = splat(peek(entry_at)), splat_double(coefficient, gap)
    product = entry * high(factor)
    top = exact_sum(high(total), product)
    return double(high(top), low(total) + (low(top) + fma(entry, low(factor), fma(entry, high(factor), -product))))


@helper
def _put(at: int, gap: int, number: Any) -> None:
    poke(at, first_lane(high(number)))
    poke(at + gap, first_lane(low(number)))


@helper
def _reaching(rows: Codes, start: int, stop: int, row: int) -> int:
    """The first of these entries, which are in order, that is not before this row."""
    while start < stop:
        middle = (start + stop) // 2
        start, stop = (middle + 1, stop) if rows[middle] < row else (start, middle)
    return start


@kernel(array("int64"), *[array("int32")] * 2, array("float64"), int, array("float64", 2), *[array("float64")] * 2)
def _add_product(
    starts: Integers,
    rows: Codes,
    columns: Codes,
    values: Floats,
    first: int,
    coefficients: Floats,
    highs: Floats,
    lows: Floats,
) -> None:
    """Without `rows`, `starts` has each row's first entry; and without `columns`, each column's.

    The totals are for the rows from `first` on. Unless they are for all, `rows` must rise between two starts.
    """
    entries, factors, factor_gap = address(values), address(coefficients), coefficients.strides[0]
    totals, gap = address(highs), address(lows) - address(highs)
    for line in range(len(starts) - 1):
        if len(rows):
            start = _reaching(rows, starts[line], starts[line + 1], first)
            for k in range(start, _reaching(rows, start, starts[line + 1], first + len(highs))):
                at = totals + 8 * (peek_int32(address(rows) + 4 * k) - first)
                factor = factors + 8 * (peek_int32(address(columns) + 4 * k) if len(columns) else line)
                _put(at, gap, _plus_product(splat_double(at, gap), entries + 8 * k, factor, factor_gap))
        elif len(columns):
            total = splat_double(totals + 8 * line, gap)
            for k in range(starts[line], starts[line + 1]):
                factor = factors + 8 * peek_int32(address(columns) + 4 * k)
                total = _plus_product(total, entries + 8 * k, factor, factor_gap)
            _put(totals + 8 * line, gap, total)
    whole = 8 * len(highs) // STEP * STEP
    for at in range(totals, totals + whole, STEP):
        store_double(at, gap, exact_sum(load(at), load(at + gap)))
    for at in range(totals + whole, totals + 8 * len(highs), 8):
        _put(at, gap, exact_sum(splat(peek(at)), splat(peek(at + gap))))


@record(frozen=True, eq=False)
class Entries:
    """Those of a SciPy matrix in CSR, CSC or COO form, in its own order. See `_add_product`."""

    form: str
    width: int
    starts: Integers
    rows: Codes
    columns: Codes
    values: Floats
    first_row: int = 0

    @staticmethod
    def of(matrix: Any) -> "Entries":
        if matrix.format == "coo":
            starts, places = [0, matrix.nnz], (matrix.row, matrix.col)
        else:
            starts = matrix.indptr
            places = (_NO_CELLS, matrix.indices) if matrix.format == "csr" else (matrix.indices, _NO_CELLS)
        rows, columns = (np.ascontiguousarray(each, np.int32) for each in places)
        values = np.ascontiguousarray(matrix.data, np.float64)
        return Entries(matrix.format, matrix.shape[1], np.array(starts, np.int64), rows, columns, values)

    def rows_rise(self) -> bool:
        """Within each column, or in COO form throughout."""
        falls = self.rows[1:] < self.rows[:-1]
        falls[self.starts[(self.starts > 0) & (self.starts < len(self.rows))] - 1] = False
        return not falls.any()

    def of_rows(self, start: int, stop: int) -> "Entries":
        """In any form but CSR these must be all, unless the rows rise and only a few combinations are asked for."""
        if self.form == "csr":
            return replace(self, starts=self.starts[start : stop + 1])
        return replace(self, first_row=start)

    def listed(self) -> tuple[Array, Array, Doubles]:
        """Each one's row, column and value."""
        own, lines = slice(*self.starts[[0, -1]]), np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))
        rows = lines if self.form == "csr" else self.rows[own]
        return rows, lines if self.form == "csc" else self.columns[own], Doubles(self.values[own])

    def add_products(self, coefficients: Floats, totals: Floats) -> None:
        """From halves × combinations × columns, to halves × combinations × rows."""
        if (count := totals.shape[1]) <= FEW_COMBINATIONS:
            for k in range(count):
                factors = np.ascontiguousarray(coefficients[:, k])
                _add_product(self.starts, self.rows, self.columns, self.values, self.first_row, factors, *totals[:, k])
        else:
            (rows, columns, values), sums = self.listed(), RowSums.of(Doubles(*totals).T)
            sums.add(rows, values, RowSums.of(Doubles(*coefficients).T), columns)
            totals[0], totals[1] = sums.numbers.hi.T, sums.numbers.lo.T


@kernel(
    *[array("int32")] * 3,
    *[array("float64")] * 4,
    *[array("int64")] * 2,
    array("int32"),
    array("float64", 2),
    *[array("float64", 3)] * 2,
)
def _add_pairs(
    rows: Codes,
    columns: Codes,
    cells: Codes,
    highs: Floats,
    lows: Floats,
    weight_highs: Floats,
    weight_lows: Floats,
    starts: Integers,
    stops: Integers,
    seen_columns: Codes,
    seen_values: Floats,
    out_highs: Floats,
    out_lows: Floats,
) -> None:
    """Each entry joins those already seen in its row, from starts[row] to stops[row], and is multiplied by them."""
    side, gap = out_highs.shape[1], address(out_lows) - address(out_highs)
    seen, values = address(seen_columns), address(seen_values)
    for k in range(len(rows)):
        if k + 2 * _AHEAD < len(rows):
            prefetch(address(starts) + 8 * rows[k + 2 * _AHEAD])
            prefetch(address(stops) + 8 * rows[k + 2 * _AHEAD])
            coming = starts[rows[k + _AHEAD]]
            prefetch(seen + 4 * coming)
            for line in range(0, 3 * 64 if len(seen_values) else 0, 64):
                prefetch(values + 16 * coming + line)
        row, column = rows[k], columns[k]
        first, last = starts[row], stops[row]
        poke(address(stops) + 8 * row, last + 1)
        poke_int32(seen + 4 * last, np.int64(column))
        target = address(out_highs) + 8 * side * (column + (side * cells[row] if len(cells) else 0))
        if not len(highs) and not len(weight_highs):
            for other in range(first, last + 1):
                at = target + 8 * peek_int32(seen + 4 * other)
                poke(at, peek(at) + 1.0)
            continue
        factor = _number(weight_highs, weight_lows, row)
        if len(highs):
            poke(values + 16 * last, highs[k])
            poke(values + 16 * last + 8, lows[k] if len(lows) else 0.0)
            factor = factor * splat_double(values + 16 * last, 8)
        for other in range(first, last + 1):
            at = target + 8 * peek_int32(seen + 4 * other)
            term = loose_product(splat_double(values + 16 * other, 8), factor) if len(highs) else factor
            _put(at, gap, splat_double(at, gap) + term)


@kernel(array("float64", 3))
def _mirror(matrices: Floats) -> None:
    side = matrices.shape[1]
    for k in range(len(matrices)):
        corner = address(matrices) + 8 * side * side * k
        for top in range(0, side, _SQUARE):
            for left in range(0, top + 1, _SQUARE):
                for j in range(left, min(left + _SQUARE, side)):
                    for i in range(max(top, j + 1), min(top + _SQUARE, side)):
                        poke(corner + 8 * (side * j + i), peek(corner + 8 * (side * i + j)))


class CrossProducts:
    """X'WX in each of some cells, summed over slabs of X's rows."""

    def __init__(self, cells: int, side: int) -> None:
        self._highs, self._lows = np.zeros((2, cells, side, side))

    def add(
        self, rows: Codes, columns: Codes, values: Doubles | None, weights: Doubles | None, cells: Codes | None
    ) -> None:
        """A row's entries must come in the order of their columns. `weights` and `cells` are by row.

        Values and weights of None are ones, and must then be so in every slab.
        """
        counts = np.bincount(rows)
        starts = np.cumsum(counts) - counts
        seen = np.empty(len(rows), np.int32), np.empty((0 if values is None else len(rows), 2))
        numbers = *_halves(values), *_halves(weights)
        cells = _NO_CELLS if cells is None else cells
        _add_pairs(rows, columns, cells, *numbers, starts, starts.copy(), *seen, self._highs, self._lows)

    def total(self) -> Doubles:
        _mirror(self._highs)
        _mirror(self._lows)
        return Doubles(self._highs, self._lows)
