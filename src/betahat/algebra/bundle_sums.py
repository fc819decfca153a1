"""Summing and combining the raw columns of a bundle, through their nonzero entries."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from betahat.algebra.bundle import BundleColumns, Entries
from betahat.kernels.double import Doubles
from betahat.kernels.sparse import CrossProducts, RowSums
from betahat.support.arrays import Array, Codes, Mask
from betahat.support.classes import record
from betahat.support.memory import refuse_beyond_memory

#: Rows are taken in slabs that have no more entries than this.
_MOST_ENTRIES = 2**22


@record()
class BundleRows:
    """A bundle's raw columns in one chunk. `cells` below is each row's cell of other factors, or None for one cell."""

    columns: BundleColumns
    codes: Sequence[Codes]
    keep: Mask
    #: The numeric columns that it uses, apart from the constant.
    numbers: Mapping[int, Doubles]

    def _slabs(self) -> Iterator[tuple[slice, Entries, Doubles | None]]:
        """With the entries' values, unless all are 1."""
        step = max(_MOST_ENTRIES // self.columns.most_in_a_row, 1)
        for start in range(0, len(self.keep), step):
            slab = slice(start, start + step)
            entries, values = self.columns.entries([codes[slab] for codes in self.codes], self.keep[slab]), None
            if self.numbers:
                numbers = side_by_side(self.numbers, [0, *self.numbers], slab, len(self.keep[slab]))
                places = np.searchsorted([0, *self.numbers], self.columns.numeric)
                values = numbers[entries.rows, places[entries.columns]]
            yield slab, entries, values

    def _places(self, entries: Entries, cells: Codes | None, slab: slice) -> Array:
        if cells is None:
            return entries.columns
        places: Array = cells[slab][entries.rows] * np.int64(len(self.columns)) + entries.columns
        return places

    def tables(
        self,
        own: tuple[Codes | None, tuple[int, ...]],
        others: Sequence[tuple[Codes | None, tuple[int, ...], Sequence[int]]],
        numbers: Mapping[int, Doubles],
        weights: Doubles | None,
        *,
        squared: bool = True,
    ) -> tuple[Doubles, list[Doubles]]:
        """Its products with itself, by (cells, their shape), and with others, each (cells, shape, numeric columns).

        Unless it is `squared`, the first are left as zeros.
        """
        width = len(self.columns)
        refuse_beyond_memory(6 * width * width, width)
        square = CrossProducts(math.prod(own[1]), width)
        sums = [RowSums(math.prod(shape) * width, len(columns)) for _, shape, columns in others]
        for slab, entries, values in self._slabs():
            slab_weights = None if weights is None else weights[slab]
            if squared:
                square.add(*entries, values, slab_weights, None if own[0] is None else own[0][slab])
            for total, (cells, _, columns) in zip(sums, others, strict=True):
                dense = side_by_side(numbers, columns, slab, len(self.keep[slab]))
                dense = dense if slab_weights is None else dense * slab_weights[:, None]
                total.add(self._places(entries, cells, slab), values, RowSums.of(dense), entries.rows)
        crossed = [
            Doubles(*(half.reshape(*shape, width, len(columns)).copy() for half in (each.numbers.hi, each.numbers.lo)))
            for each, (_, shape, columns) in zip(sums, others, strict=True)
        ]
        return square.total().map(lambda half: half.reshape(*own[1], width, width)), crossed

    def combine(self, coefficients: Doubles, cells: Codes | None) -> Doubles:
        """From combinations × raw columns, to combinations × rows."""
        by_column, out = RowSums.of(coefficients.T), RowSums(len(self.keep), coefficients.shape[0])
        for slab, entries, values in self._slabs():
            out.add(entries.rows + np.int64(slab.start), values, by_column, self._places(entries, cells, slab))
        return out.numbers.T


def side_by_side(numbers: Mapping[int, Doubles], columns: Sequence[int], slab: slice, length: int) -> Doubles:
    matrix = Doubles.zeros(length, len(columns))
    for k, column in enumerate(columns):
        matrix[:, k] = numbers[column][slab] if column else Doubles(1.0)
    return matrix
