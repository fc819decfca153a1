"""The pass of CR2 and CR3 without absorbed effects: each cluster's U'U, beside its U'e."""

from collections.abc import Sequence

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.covariance.cluster_blocks import MAX_ADJUSTED, refuse_too_large, weight_roots
from betahat.kernels.products import ProductsByCell
from betahat.kernels.run_loops import level_counts
from betahat.model.partition import ClassSums, Partition
from betahat.model.rows import Rows, reduce_rows, rows_per_batch, scan_rows
from betahat.model.stack import Stack
from betahat.model.unchanged import changed_data
from betahat.sources.base import Source
from betahat.sources.selection import collect
from betahat.support.arrays import Codes, Floats

#: Where these first rows hold more clusters than this, a table for each batch costs about as much as its rows do.
_GLANCE, _FEW_CLUSTERS = 8192, 256


def cluster_products(stack: Stack, source: Source, names: Sequence[str], doubled: bool) -> tuple[Keys, Floats]:
    """clusters × U's columns × those and the responses."""
    side = 2 * stack.dimensions if doubled else stack.dimensions
    found = _in_one_table(stack, source, names, doubled, side)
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


def _in_one_table(
    stack: Stack, source: Source, names: Sequence[str], doubled: bool, side: int
) -> tuple[Keys, Floats] | None:
    """For many clusters among many rows in memory, or else None. Threads whiten the rows; the caller adds them."""
    tally = stack.moments.tally
    if stack.groups or tally.rows <= rows_per_batch(stack):
        return None
    if (held := source.held([*stack.design.names, *names])) is None:
        return None
    first = next(held.batches(names, _GLANCE))
    if len(Keys.of([first[name] for name in names])[1]) <= _FEW_CLUSTERS:
        return None
    whole = collect(held, names)
    codes, keys = Keys.of([whole[name] for name in names])
    # Clusters whose rows were all left out do not count toward the limit.
    if len(keys) * side * side > MAX_ADJUSTED:
        return None
    if whole.length != tally.rows:
        raise changed_data()
    products, used = ProductsByCell(len(keys), side, side + stack.response_count), np.empty(tally.rows, bool)

    def task(rows: Rows[Stack]) -> tuple[Floats, Floats, Codes]:
        own = slice(rows.batch.start, rows.batch.start + rows.batch.length)
        used[own] = rows.used
        # A row that has no cluster is not used, and so adds zeros.
        return *_factors(rows, doubled), np.maximum(codes[own], 0)

    for batch in scan_rows(stack, held, task, names):
        products.add(*batch)
    present = slice(None) if tally.used == tally.rows else level_counts(codes, used, len(keys)) > 0
    return keys[present], products.sums[present]
