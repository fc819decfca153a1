"""Later passes over a sparse X, from its entries alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.algebra.chunk import feed
from betahat.algebra.moments import Moments
from betahat.design.design import Design
from betahat.design.sparse_pass import SparseColumns, largest_entry, sparse_columns
from betahat.kernels.double import Doubles
from betahat.kernels.sparse import FEW_COMBINATIONS, Entries, RowSums
from betahat.model.rows import Rows, per_row, verify
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Source
from betahat.sources.matrix import SparseSource
from betahat.sources.selection import collect
from betahat.support.arrays import Array, Codes, Floats
from betahat.support.lazy import lazy

RowsOf = Callable[[Batch], Rows[Stack]]
#: So many in a batch stay in the second cache while the entries are added to them.
_PREDICTIONS, _LEAST_ROWS = 2**16, 256


class SparseRows(Rows[Stack]):
    """Its chunk has only the constant and the response. `entries` are X's."""

    def __init__(self, model: Stack, batch: Batch, rest: Design, entries: Entries, *, responses: bool = True) -> None:
        self.model, self.batch, self.groups, self._responses = model, batch, None, responses
        self.chunk = rest.chunk(batch, responses=responses, weighted=False)
        self._entries = entries.of_rows(batch.start, batch.start + batch.length)

    def combine_in_halves(self, combinations: Doubles, halves: int) -> Floats:
        raw = self.model.coding.on_raw(combinations)
        if self._responses:
            totals = self.chunk.combine(np.ascontiguousarray(raw[..., [0, -1]]), halves=2)
        else:
            totals = np.empty((*raw.shape[:2], self.batch.length))
            totals[:] = raw[..., :1]
        self._entries.add_products(raw[..., 1 : 1 + self._entries.width], totals)
        return totals[:halves]

    @lazy
    def _listed(self) -> tuple[Array, Array, Doubles]:
        return self._entries.listed()

    def sums_by_class(self, factors: Floats, codes: Codes, count: int) -> Doubles:
        """classes × raw columns: the sums of each times these factors, but 0 for the response."""
        (rows, columns, values), side = self._listed, self._entries.width + 2
        by_row, sums = RowSums.of(Doubles(factors[:, None])), RowSums(count * side, 1)
        constants = codes * np.int64(side)
        sums.add(constants, None, by_row, np.arange(len(codes)))
        sums.add(constants[rows] + columns + 1, values, by_row, rows)
        return sums.numbers.map(lambda half: half.reshape(count, side))


class AllSparseRows(SparseRows):
    """The fitted rows as one batch, for sums that need no whitening."""

    def __init__(self, model: Stack, batch: Batch, columns: SparseColumns) -> None:
        super().__init__(model, batch, columns.rest, Entries.of(columns.matrix))
        self._columns = columns

    def moments_under(self, weights: Floats) -> Moments:
        chunk = replace(self.chunk, keep=self.used.copy(), weights=feed(weights))
        return self._columns.joined_to(chunk.moments(), chunk, 0)


def _is_plain(stack: Stack) -> bool:
    return not (stack.groups or stack.absorber or stack.widening or stack.moments.scaling)


def all_sparse_rows(stack: Stack, source: Source, extra: Sequence[str]) -> AllSparseRows | None:
    """None unless X is sparse. `extra` names further columns to read."""
    if not (stack.is_single and _is_plain(stack)) or (columns := sparse_columns(stack.design, source)) is None:
        return None
    rows = AllSparseRows(stack, collect(source, [*columns.rest.names, *extra]), columns)
    verify(stack, rows.checksum())
    return rows


def per_fitted_row(stack: Stack, source: Source, task: Callable[[Rows[Stack]], Floats]) -> Floats:
    """`per_row` for fitted values and residuals, which need no dense rows."""
    rows = all_sparse_rows(stack, source, ())
    # Only a row without weight can fail to be estimable, and finding that out takes too much memory for all at once.
    if rows is None or not (stack.solution.full_rank or np.array_equal(rows.used, rows.chunk.keep)):
        return per_row(stack, source, task)
    rows.estimable = np.ones(rows.batch.length, bool)
    return task(rows)


def new_sparse_rows(stacks: Sequence[Stack], source: Source) -> tuple[list[RowsOf], int] | None:
    """If these new rows are sparse: what makes each batch of them under each stack, and the rows in a batch.

    The stacks differ only in their responses. None too if any row may be wrong, which the dense pass explains.
    """
    design = stacks[0].design
    if not (isinstance(source, SparseSource) and source.length and all(map(_is_plain, stacks))) or design.offsets:
        return None
    if not design.plain_columns or (matrix := source.sparse_as_given(design.plain_columns)) is None:
        return None
    is_full_rank = all(stack.solution.full_rank for stack in stacks)
    responses = max(stack.response_count for stack in stacks)
    entries = Entries.of(matrix if is_full_rank and responses <= FEW_COMBINATIONS else matrix.tocsr())
    if not np.einsum("i,i", entries.values, entries.values) < largest_entry(matrix.dtype) ** 2:
        return None
    if not is_full_rank:
        rows = design.batch_rows
    else:
        rows = max(_PREDICTIONS // responses, _LEAST_ROWS) if entries.rows_rise() else 4 * source.length
    rests = [stack.design.without_terms() for stack in stacks]
    return [
        partial(SparseRows, stack, rest=rest, entries=entries, responses=False)
        for stack, rest in zip(stacks, rests, strict=True)
    ], rows
