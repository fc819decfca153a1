"""Products of columns in plain float64: summed by cell, or with a matrix for each cell."""

from itertools import pairwise

import numpy as np

from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.tracing import LANES, fma
from betahat.kernels.vector import STEP, address, load, peek, poke, prefetch, splat, store
from betahat.support.arrays import Codes, Floats, Integers

#: About this many numbers are turned from columns into rows at a time.
_STAGED = 1024
#: But at least this many rows.
_STAGED_ROWS = 32
#: How many rows ahead a cell's sums are fetched.
_AHEAD = 12
#: From this many of left's columns and rows in a cell on, it pays to take the rows cell by cell.
_WIDE, _LONG = 12, 4
#: A run of rows in one cell is worth a call to BLAS from this many numbers on. It is cut before BLAS starts threads.
_WORTH_A_CALL, _MOST_IN_A_CALL = 3000, 2**18
_SYMMETRIC = 40


@kernel(*[array("float64", 2, "A")] * 2, array("int32"), array("float64", 2), array("float64", 3))
def _add_products(left: Floats, right: Floats, cells: Codes, staged: Floats, sums: Floats) -> None:
    line, length = 8 * staged.shape[1], len(cells)
    cell_bytes, whole = line * len(left), _bytes_in_vectors(right)
    for first in range(0, length, len(staged)):
        count = min(len(staged), length - first)
        # A vector that is loaded right after its lanes were stored would wait for them.
        for r in range(count if whole else 0):
            for at in range(0, whole, STEP):
                store(address(staged) + line * r + at, load(address(right) + right.strides[1] * (first + r) + at))
        for j in range(whole // 8, len(right)):
            column = address(right) + right.strides[0] * j + right.strides[1] * first
            for r in range(count):
                poke(address(staged) + line * r + 8 * j, peek(column + right.strides[1] * r))
        for r in range(first, first + count):
            target = address(sums) + cell_bytes * cells[r]
            ahead = address(sums) + cell_bytes * cells[min(r + _AHEAD, length - 1)] - target
            factors, row = address(left) + left.strides[1] * r, address(staged) + line * (r - first)
            for at in range(0, line, STEP):
                values, place = load(row + at), target + at
                for i in range(len(left)):
                    prefetch(place + ahead)
                    store(place, fma(splat(peek(factors + left.strides[0] * i)), values, load(place)))
                    place += line


@kernel(
    *[array("float64", 2, "A")] * 2, array("int32"), array("int64"), *[array("float64", 2)] * 2, array("float64", 3)
)
def _add_in_runs(
    left: Floats, right: Floats, cells: Codes, order: Integers, staged_left: Floats, staged: Floats, sums: Floats
) -> None:
    """The same, where rows of one cell that follow each other in the `order` are summed in registers."""
    line, left_line, last, first = 8 * staged.shape[1], 8 * len(left), len(left) - 1, 0
    while first < len(order):
        cell, count = cells[order[first]], _run_length(cells, order, first, len(staged))
        _stage(left, order, first, count, staged_left)
        _stage(right, order, first, count, staged)
        first += count
        for a in range(0, len(left), 4):
            # At the end, the last column is repeated, and its sums are stored more than once.
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            for at in range(0, line, STEP):
                target = address(sums) + line * len(left) * cell + at
                of_a, of_b = load(target + line * a), load(target + line * b)
                of_c, of_d = load(target + line * c), load(target + line * d)
                for r in range(count):
                    values, factors = load(address(staged) + line * r + at), address(staged_left) + left_line * r
                    of_a = fma(splat(peek(factors + 8 * a)), values, of_a)
                    of_b = fma(splat(peek(factors + 8 * b)), values, of_b)
                    of_c = fma(splat(peek(factors + 8 * c)), values, of_c)
                    of_d = fma(splat(peek(factors + 8 * d)), values, of_d)
                store(target + line * a, of_a)
                store(target + line * b, of_b)
                store(target + line * c, of_c)
                store(target + line * d, of_d)


@helper
def _bytes_in_vectors(columns: Floats) -> int:
    """How much of each row can be copied in whole vectors."""
    return 8 * len(columns) // STEP * STEP if columns.strides[0] == 8 else 0


@helper
def _run_length(cells: Codes, order: Integers, first: int, most: int) -> int:
    count, most = 1, min(most, len(order) - first)
    while count < most and cells[order[first + count]] == cells[order[first]]:
        count += 1
    return count


@helper
def _stage(columns: Floats, order: Integers, first: int, count: int, staged: Floats) -> None:
    """Some rows, from the first of this order on."""
    across, down, whole = columns.strides[0], columns.strides[1], _bytes_in_vectors(columns)
    for r in range(count):
        row, target = address(columns) + down * order[first + r], address(staged) + staged.strides[0] * r
        coming = address(columns) + down * order[min(first + r + _AHEAD, len(order) - 1)]
        for at in range(0, whole, STEP):
            prefetch(coming + at)
            store(target + at, load(row + at))
        prefetch(coming + across * (len(columns) - 1))
        for j in range(whole // 8, len(columns)):
            poke(target + 8 * j, peek(row + across * j))


def _long_runs(cells: Codes, left: int, right: int) -> list[tuple[int, slice]]:
    """Each run's cell and rows; none unless they are long, for products of so many columns."""
    changes = cells[1:] != cells[:-1]
    if (np.count_nonzero(changes) + 1) * _WORTH_A_CALL > len(cells) * min(left, right):
        return []
    step = max(_MOST_IN_A_CALL // (left * right), _WORTH_A_CALL // min(left, right), _STAGED_ROWS)
    ends = [0, *(np.flatnonzero(changes) + 1).tolist(), len(cells)]
    return [
        (cells.item(start), slice(first, min(first + step, stop)))
        for start, stop in pairwise(ends)
        for first in range(start, stop, step)
    ]


def _cell_by_cell(cells: Codes, count: int) -> Integers:
    # NumPy sorts 16-bit integers in linear time.
    return np.argsort(cells.astype(np.min_scalar_type(count)), kind="stable")


class ProductsByCell:
    """Sums to which rows can be added, a batch at a time."""

    def __init__(self, cells: int, left: int, right: int) -> None:
        self._padded = aligned_zeros(cells, left, right + -right % LANES)
        #: cells × left's columns × right's.
        self.sums = self._padded[..., :right]

    def add(self, left: Floats, right: Floats, cells: Codes) -> None:
        """From two arrays of columns × rows. No row's cell may be negative."""
        if not self._padded.size:
            return
        count, _, width = self._padded.shape
        cells = np.ascontiguousarray(cells, np.int32)
        if runs := _long_runs(cells, len(left), len(right)):
            for cell, rows in runs:
                # On few columns, the symmetric product that BLAS would choose is slower than a copy and a whole one.
                own = right[:, rows].copy() if left is right and len(left) < _SYMMETRIC else right[:, rows]
                self.sums[cell] += left[:, rows] @ own.T
        elif len(left) >= _WIDE and len(cells) >= _LONG * count:
            staged_left, staged = np.empty((_STAGED_ROWS, len(left))), aligned_zeros(_STAGED_ROWS, width)
            _add_in_runs(left, right, cells, _cell_by_cell(cells, count), staged_left, staged, self._padded)
        else:
            _add_products(left, right, cells, aligned_zeros(max(_STAGED // width, _STAGED_ROWS), width), self._padded)


def products_by_cell(left: Floats, right: Floats, cells: Codes, count: int) -> Floats:
    """The sums of one batch."""
    products = ProductsByCell(count, len(left), len(right))
    products.add(left, right, cells)
    return products.sums


@kernel(array("float64", 3), array("float64", 2, "A"), array("int32"), array("int64"), *[array("float64", 2)] * 2)
def _multiply(transposes: Floats, columns: Floats, cells: Codes, order: Integers, staged: Floats, out: Floats) -> None:
    inputs, line, first = len(columns), 8 * out.shape[1], 0
    while first < len(order):
        count = _run_length(cells, order, first, len(staged))
        _stage(columns, order, first, count, staged)
        matrix = address(transposes) + line * inputs * cells[order[first]]
        for a in range(0, count, 4):
            b, c, d = min(a + 1, count - 1), min(a + 2, count - 1), min(a + 3, count - 1)
            for at in range(0, line, STEP):
                of_a = of_b = of_c = of_d = splat(0.0)
                for j in range(min((at + STEP) // 8, inputs)):
                    factors, values = load(matrix + line * j + at), address(staged) + 8 * j
                    of_a = fma(splat(peek(values + 8 * inputs * a)), factors, of_a)
                    of_b = fma(splat(peek(values + 8 * inputs * b)), factors, of_b)
                    of_c = fma(splat(peek(values + 8 * inputs * c)), factors, of_c)
                    of_d = fma(splat(peek(values + 8 * inputs * d)), factors, of_d)
                store(address(out) + line * order[first + a] + at, of_a)
                store(address(out) + line * order[first + b] + at, of_b)
                store(address(out) + line * order[first + c] + at, of_c)
                store(address(out) + line * order[first + d] + at, of_d)
        first += count


class TrianglesByCell:
    """For each cell, a matrix that is 0 above its diagonal."""

    def __init__(self, triangles: Floats) -> None:
        count, self._outputs, inputs = triangles.shape
        self._transposes = aligned_zeros(count, inputs, self._outputs + -self._outputs % LANES)
        self._transposes[..., : self._outputs] = triangles.mT

    def times(self, columns: Floats, cells: Codes) -> Floats:
        """Each row's own matrix times its values. Both `columns` and the result are columns × rows."""
        count, inputs, width = self._transposes.shape
        if runs := _long_runs(cells, self._outputs, inputs):
            by_column = np.empty((self._outputs, len(cells)))
            for cell, rows in runs:
                np.matmul(self._transposes[cell, :, : self._outputs].T, columns[:, rows], out=by_column[:, rows])
            return by_column
        out, cells = np.empty((len(cells), width)), np.ascontiguousarray(cells, np.int32)
        staged = np.empty((_STAGED_ROWS, inputs))
        # Rows are taken out of order, so each one's values are first put together, where its result will be.
        out[:, :inputs] = columns.T
        _multiply(self._transposes, out[:, :inputs].T, cells, _cell_by_cell(cells, count), staged, out)
        return out[:, : self._outputs].T
