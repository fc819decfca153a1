"""Later passes over a sparse X, from its entries alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.chunk import feed
from betahat.algebra.moments import Moments
from betahat.design.design import Design
from betahat.design.sparse_pass import SparseColumns, sparse_columns
from betahat.kernels.double import Doubles
from betahat.kernels.sparse import RowSums
from betahat.model.rows import Rows, verify
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Source
from betahat.sources.selection import collect
from betahat.support.arrays import Codes, Floats


class SparseRows(Rows[Stack]):
    """Its chunk has only the constant and the response. `matrix` has X's columns for the batch."""

    def __init__(self, model: Stack, batch: Batch, rest: Design, matrix: Any, *, responses: bool = True) -> None:
        self.model, self.batch, self.groups = model, batch, None
        self.chunk = rest.chunk(batch, responses=responses, weighted=False)
        self._entries = matrix.tocoo()
        self._values = Doubles(np.asarray(self._entries.data, np.float64))

    def combine_in_halves(self, combinations: Doubles, halves: int) -> Floats:
        raw = self.model.coding.on_raw(combinations)
        others = Doubles(*self.chunk.combine(np.ascontiguousarray(raw[..., [0, -1]]), halves=2))
        sums = RowSums.of(others.T)
        sums.add(self._entries.row, self._values, RowSums.of(Doubles(*raw[..., 1:-1]).T), self._entries.col)
        total = sums.numbers.T
        return np.array([total.hi, total.lo][:halves])

    def sums_by_class(self, factors: Floats, codes: Codes, count: int) -> Doubles:
        """classes × raw columns: the sums of each times these factors, but 0 for the response."""
        entries, side = self._entries, self._entries.shape[1] + 2
        by_row, sums = RowSums.of(Doubles(factors[:, None])), RowSums(count * side, 1)
        constants = codes * np.int64(side)
        sums.add(constants, None, by_row, np.arange(len(codes)))
        sums.add(constants[entries.row] + entries.col + 1, self._values, by_row, entries.row)
        return sums.numbers.map(lambda half: half.reshape(count, side))


class AllSparseRows(SparseRows):
    """The fitted rows as one batch, for sums that need no whitening."""

    def __init__(self, model: Stack, batch: Batch, columns: SparseColumns) -> None:
        super().__init__(model, batch, columns.rest, columns.matrix)
        self._columns = columns

    def moments_under(self, weights: Floats) -> Moments:
        chunk = replace(self.chunk, keep=self.used.copy(), weights=feed(weights))
        return self._columns.joined_to(chunk.moments(), chunk, 0)


def _columns_of(stack: Stack, source: Source) -> SparseColumns | None:
    is_plain = stack.is_single and not (stack.absorber or stack.widening or stack.moments.scaling)
    return sparse_columns(stack.design, source) if is_plain else None


def all_sparse_rows(stack: Stack, source: Source, extra: Sequence[str]) -> AllSparseRows | None:
    """None unless X is sparse. `extra` names further columns to read."""
    if (columns := _columns_of(stack, source)) is None:
        return None
    rows = AllSparseRows(stack, collect(source, [*columns.rest.names, *extra]), columns)
    verify(stack, rows.checksum())
    return rows


def new_sparse_rows(stack: Stack, source: Source) -> Callable[[Batch], Rows[Stack]] | None:
    """What makes each batch of these new rows, if they are sparse."""
    if (columns := _columns_of(stack, source)) is None:
        return None
    return partial(_new_rows, stack, columns.rest, columns.matrix.tocsr())


def _new_rows(stack: Stack, rest: Design, matrix: Any, batch: Batch) -> Rows[Stack]:
    return SparseRows(stack, batch, rest, matrix[batch.start : batch.start + batch.length], responses=False)
