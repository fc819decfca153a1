"""Sums by cell of the products of two sets of columns, in plain float64."""

import numpy as np

from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.jit import array, kernel
from betahat.kernels.tracing import LANES, fma
from betahat.kernels.vector import STEP, address, load, peek, poke, prefetch, splat, store
from betahat.support.arrays import Codes, Floats

#: About this many numbers are turned from columns into rows at a time.
_STAGED = 1024
#: How many rows ahead a cell's sums are fetched.
_AHEAD = 12


@kernel(*[array("float64", 2, "A")] * 2, array("int32"), array("float64", 2), array("float64", 3))
def _add_products(left: Floats, right: Floats, cells: Codes, staged: Floats, sums: Floats) -> None:
    line, length = 8 * staged.shape[1], len(cells)
    cell_bytes = line * len(left)
    for first in range(0, length, len(staged)):
        count = min(len(staged), length - first)
        # A vector that is loaded right after its lanes were stored would wait for them.
        for j in range(len(right)):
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


class ProductsByCell:
    """Sums to which rows can be added, a batch at a time."""

    def __init__(self, cells: int, left: int, right: int) -> None:
        self._padded = aligned_zeros(cells, left, right + -right % LANES)
        #: cells × left's columns × right's.
        self.sums = self._padded[..., :right]

    def add(self, left: Floats, right: Floats, cells: Codes) -> None:
        """From two arrays of columns × rows. No row's cell may be negative."""
        if self._padded.size:
            width = self._padded.shape[2]
            staged = aligned_zeros(max(_STAGED // width, 1), width)
            _add_products(left, right, np.ascontiguousarray(cells, np.int32), staged, self._padded)


def products_by_cell(left: Floats, right: Floats, cells: Codes, count: int) -> Floats:
    """The sums of one batch."""
    products = ProductsByCell(count, len(left), len(right))
    products.add(left, right, cells)
    return products.sums
