"""Sums of products for many clusters among many rows in memory, which would be slow to merge batch by batch."""

from collections.abc import Callable, Sequence

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.kernels.products import ProductsByCell
from betahat.kernels.run_loops import level_counts
from betahat.model.quick_rows import RowsOf
from betahat.model.rows import Rows, rows_per_batch, scan_rows
from betahat.model.stack import Stack
from betahat.model.unchanged import changed_data
from betahat.sources.base import Source
from betahat.sources.selection import collect
from betahat.support.arrays import Codes, Floats

#: The first rows, whose clusters are counted.
_GLANCE = 8192


def in_one_table(
    stack: Stack,
    source: Source,
    names: Sequence[str],
    factors: Callable[[Rows[Stack]], tuple[Floats, Floats]],
    shape: tuple[int, int],
    *,
    rows_a_cluster: int,
    most_clusters: int,
    rows_of: RowsOf = Rows,
) -> tuple[Keys, Floats] | None:
    """clusters × the columns of one factor × those of the other. Threads find the factors; the caller adds them.

    None unless a cluster has fewer than `rows_a_cluster` among the first rows.
    """
    tally = stack.moments.tally
    if stack.groups or tally.rows <= rows_per_batch(stack):
        return None
    if (held := source.held([*stack.design.names, *names])) is None:
        return None
    first = next(held.batches(names, _GLANCE))
    if len(Keys.of([first[name] for name in names])[1]) * rows_a_cluster <= first.length:
        return None
    whole = collect(held, names)
    codes, keys = Keys.of([whole[name] for name in names])
    # Clusters whose rows were all left out do not count toward the limit, so this is no refusal.
    if len(keys) > most_clusters:
        return None
    if whole.length != tally.rows:
        raise changed_data()
    products, used = ProductsByCell(len(keys), *shape), np.empty(tally.rows, bool)

    def task(rows: Rows[Stack]) -> tuple[Floats, Floats, Codes]:
        own = slice(rows.batch.start, rows.batch.start + rows.batch.length)
        used[own] = rows.used
        # A row that has no cluster is not used, and so adds zeros.
        return *factors(rows), np.maximum(codes[own], 0)

    for batch in scan_rows(stack, held, task, names, rows_of=rows_of):
        products.add(*batch)
    present = slice(None) if tally.used == tally.rows else level_counts(codes, used, len(keys)) > 0
    return keys[present], products.sums[present]
