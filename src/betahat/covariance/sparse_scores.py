"""CR1's sum of squares for a wide model in which each cluster meets few of the columns.

The clusters' sums are left in the raw columns, where they are sparse, and only their cross-products are whitened.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.covariance.scores import Clusters
from betahat.covariance.whitening import moments_suffice, whitened_gram
from betahat.design.sparse_pass import sparse_columns
from betahat.kernels.double import Doubles
from betahat.kernels.sparse import CrossProducts
from betahat.kernels.sparse_sums import Listed, summed_by_class
from betahat.model.partition import Partition
from betahat.model.rows import Rows, names_to_read, verify
from betahat.model.sparse_rows import all_sparse_rows
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.sources.selection import collect
from betahat.support.arrays import Floats

_WIDE = 100
#: A cluster may meet up to this share of the columns, and there must be this many clusters for each column.
_MOST_MET, _FEWEST_CLUSTERS = 0.25, 0.25


def sparse_squares(
    stack: Stack, source: Source, clusterings: Sequence[Sequence[str]]
) -> tuple[list[Clusters], list[Floats]] | None:
    """For each clustering, its clusters and the sum of their scores' outer products. None for any other model."""
    names, layout = [name for names in clusterings for name in names], stack.design.layout
    if stack.dimensions < _WIDE or stack.absorber or layout.bundled or not moments_suffice(stack):
        return None
    sparse = sparse_columns(stack.design, source)
    if not (sparse or stack.design.factors) or (held := source.held(names_to_read(stack, names))) is None:
        return None
    keys, matrix = collect(held, names), sparse.matrix if sparse else None
    count = max(len(Keys.of([keys[name] for name in names])[1]) for names in clusterings)
    if not _pays(stack, matrix, count):
        return None
    rows: Rows[Stack] | None = all_sparse_rows(stack, source, names)
    if rows is None:
        rows = Rows(stack, held.attach(collect(held, names_to_read(stack, names))))
        verify(stack, rows.checksum())
    partitions = [Partition(rows, names) for names in clusterings]
    squares = [_square(rows, each, _of_chunk(rows) if matrix is None else _of_matrix(matrix)) for each in partitions]
    return [Clusters(each.keys, np.zeros(each.size, np.int32), None) for each in partitions], squares


def _pays(stack: Stack, matrix: Any, clusters: int) -> bool:
    size, sizes = stack.moments.tally.used / clusters, stack.moments.sizes
    if matrix is None:
        blocks = stack.design.layout.blocks
        met = sum(len(block.columns) * min(size, math.prod(sizes[k] for k in block.factors)) for block in blocks)
    else:
        met = np.minimum(np.diff(matrix.indptr) / clusters, 1).sum()
    return bool(met <= _MOST_MET * stack.dimensions and clusters >= _FEWEST_CLUSTERS * stack.dimensions)


def _of_matrix(matrix: Any) -> Iterator[Listed]:
    length, width = matrix.shape
    yield Listed(np.arange(length), np.zeros(length, np.int32), Doubles(np.ones(length)))
    columns = np.arange(1, width + 1, dtype=np.int32).repeat(np.diff(matrix.indptr))
    yield Listed(matrix.indices, columns, Doubles(matrix.data))


def _of_chunk(rows: Rows[Stack]) -> Iterator[Listed]:
    chunk, moments, used = rows.chunk, rows.model.moments, np.flatnonzero(rows.used)
    numbers = chunk.as_summed(replace(moments, shift=np.zeros_like(moments.shift)))[0]
    for block, start in zip(chunk.layout.blocks, chunk.layout.starts(moments.sizes), strict=False):
        own, cells = used, np.zeros(len(used), np.int32)
        if block.factors:
            cells = chunk.cells(block.factors)[used]
            # NumPy sorts 16-bit integers in linear time.
            order = np.argsort(cells.astype(np.min_scalar_type(cells.max())), kind="stable")
            own, cells = used[order], cells[order]
        for k, column in enumerate(block.columns):
            values = numbers[column][own] if column else Doubles(np.ones(len(own)))
            yield Listed(own, start + k + cells * len(block.columns), values)


def _square(rows: Rows[Stack], clusters: Partition, parts: Iterable[Listed]) -> Floats:
    stack, weighted = rows.model, rows.counted(rows.weighted(rows.pearson))
    sums = [summed_by_class(entries, weighted, clusters.codes, clusters.size) for entries in parts]
    fields = ((each.rows, each.columns, each.values.hi, each.values.lo) for each in sums)
    owners, columns, highs, lows = map(np.concatenate, zip(*fields, strict=True))
    order = np.argsort(columns, kind="stable")
    products = CrossProducts(1, stack.design.layout.starts(stack.moments.sizes)[-1])
    products.add(owners[order], columns[order], Doubles(highs, lows)[order], None, None)
    gram = stack.coding.of_raw(stack.coding.of_raw(products.total()[0]), -2)
    return whitened_gram(stack, gram)[None, None]
