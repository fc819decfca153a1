"""The pass of CR2 and CR3 without absorbed effects: each cluster's U'U, beside its U'e."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.covariance.cluster_blocks import MAX_ADJUSTED, refuse_too_large, weight_roots
from betahat.covariance.one_table import in_one_table
from betahat.model.partition import ClassSums, Partition
from betahat.model.rows import Rows, reduce_rows
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Floats

#: With fewer rows of a batch in each cluster, a table for each batch costs about as much as its rows do.
_FEW_ROWS = 32


def cluster_products(stack: Stack, source: Source, names: Sequence[str], doubled: bool) -> tuple[Keys, Floats]:
    """clusters × U's columns × those and the responses."""
    side = 2 * stack.dimensions if doubled else stack.dimensions
    factors, shape = partial(_factors, doubled=doubled), (side, side + stack.response_count)
    most = MAX_ADJUSTED // (side * side)
    found = in_one_table(stack, source, names, factors, shape, rows_a_cluster=_FEW_ROWS, most_clusters=most)
    return found or _by_batch(stack, source, names, doubled, side)


def _factors(rows: Rows[Stack], doubled: bool) -> tuple[Floats, Floats]:
    """U', counted; and U' above e'."""
    columns, residuals = rows.basis, rows.pearsons
    if doubled:
        roots = weight_roots(rows)
        columns, residuals = np.vstack([columns / roots, columns * roots]), residuals / roots
    both = np.vstack([columns, residuals])
    return rows.counted(both[: len(columns)]), both


def _by_batch(stack: Stack, source: Source, names: Sequence[str], doubled: bool, side: int) -> tuple[Keys, Floats]:
    def task(rows: Rows[Stack]) -> ClassSums:
        clusters = Partition(rows, names)
        refuse_too_large(clusters.size * side * side)
        return clusters.holding(clusters.products(*_factors(rows, doubled)))

    def merge(first: ClassSums, second: ClassSums) -> ClassSums:
        both = first + second
        refuse_too_large(len(both.parts[0].keys) * side * side)
        return both

    sums = reduce_rows(stack, source, task, merge, names).total()
    refuse_too_large(len(sums.keys) * side * side)
    return sums.keys, sums.values.reshape(len(sums.keys), side, -1)
