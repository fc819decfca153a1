"""CR1: errors that may be correlated within clusters, in one way or several."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from betahat.arrays import Floats
from betahat.chunk import Chunk, feed
from betahat.covariance import CANCELLED, Cluster, Covariance
from betahat.inference.factors import cluster_factor, parameter_count
from betahat.inference.grouping import Groups, GroupSums
from betahat.kernels.double import Doubles
from betahat.keyed import summed
from betahat.model import Model
from betahat.moments import Block, Layout, Levels
from betahat.rows import Rows, reduce_rows
from betahat.sources.base import Source

#: With fewer clusters than this, CR1's tests are known to reject too often.
_FEW_CLUSTERS = 30


def clustered(model: Model, source: Source, spec: Cluster) -> Covariance:
    ways = len(spec.columns)
    subsets = [subset for size in range(1, ways + 1) for subset in combinations(spec.columns, size)]
    sums = reduce_rows(model, source, partial(_scores_by, subsets), _merged, spec.columns)
    scores = [each.total().values.T for each in sums]
    counts = [each.shape[1] for each in scores[:ways]]
    parameters = (
        parameter_count(model) if spec.nested == "count" else model.counted_parameters(source, spec.columns)
    )
    terms = [
        cluster_factor("CR1", min(counts) if spec.scale == "min" else each.shape[1], model.nobs, parameters)
        * (each @ each.T)
        for each in scores
    ]
    meat = sum(term if len(subset) % 2 else -term for subset, term in zip(subsets, terms, strict=True))
    noise = CANCELLED * max(term.max() for term in terms) if ways > 1 else 0.0
    return replace(described(spec, counts, meat), noise=noise)


def described(spec: Cluster, counts: Sequence[int], meat: Any) -> Covariance:
    """The words and degrees of freedom of any clustered covariance."""
    ways = [
        f"{'an array' if name.startswith('<') else name} ({count:,} cluster{'s' * (count != 1)})"
        for name, count in zip(spec.columns, counts, strict=True)
    ]
    fewest, notes = min(counts), []
    if fewest < 2:
        meat = np.nan
        notes.append("There is only one cluster, so clustered standard errors and tests are undefined.")
    elif fewest < _FEW_CLUSTERS and spec.kind == "CR1":
        remedy = ' Compare with kind="CR2" or with wild_bootstrap().' * (len(counts) == 1)
        notes.append(f"With only {fewest} clusters, CR1 tends to understate the uncertainty.{remedy}")
    label = f"{spec.kind}, clustered by {' and '.join(ways)}"
    assumes = "and that errors which share no cluster are independent"
    return Covariance(spec, label, fewest - 1, meat, tuple(notes), assumes=assumes)


def _merged(first: list[GroupSums], second: list[GroupSums]) -> list[GroupSums]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _scores_by(subsets: Sequence[Sequence[str]], rows: Rows) -> list[GroupSums]:
    groupings = (Groups(rows, names) for names in subsets)
    return [groups.holding(cluster_scores(rows, groups)) for groups in groupings]


def cluster_scores(rows: Rows, groups: Groups) -> Floats:
    """rank × groups: Q'e within each."""
    if 0 < 3 * groups.size <= rows.batch.length and rows.model.moments.exponent is None:
        raw = _raw_scores(rows, groups)
        if raw is not None:
            whitener = Doubles(*rows.model.coding.on_raw(rows.model.solution.whitener))
            return (raw.T @ whitener.T).hi.T
    return summed(rows.q * rows.counted(rows.pearson), groups.codes, groups.size)


def _raw_scores(rows: Rows, groups: Groups) -> Doubles | None:
    """Raw columns × groups: X'We, so that clusters are whitened and not rows. None if it needs rescaling."""
    chunk, blocks = rows.chunk, rows.chunk.layout.blocks
    residual, cluster = len(blocks[0].columns), len(chunk.levels)
    layout = Layout((Block((), tuple(range(residual + 1))), *blocks[1:], Block((cluster,), (residual,))))
    columns = [*chunk.columns, feed(rows.counted(rows.weighted(rows.pearson)))]
    # Only the number of levels is read, which spares a tuple of them.
    numbers: Any = range(groups.size)
    codes, levels = [*chunk.codes, groups.codes], (*chunk.levels, Levels(numbers))
    moments = Chunk(layout, columns, rows.used.copy(), None, codes, levels).moments(lead=1, shift=False)
    if moments.exponent is not None:
        return None
    highs, lows = [], []
    for number, block in enumerate(blocks):
        table = moments.tables[number, len(blocks)][..., : len(block.columns), 0]
        order = [sorted(block.factors).index(factor) for factor in block.factors]
        highs.append(table.hi.transpose(*order, -1, -2).reshape(-1, groups.size))
        lows.append(table.lo.transpose(*order, -1, -2).reshape(-1, groups.size))
    return Doubles(np.concatenate(highs), np.concatenate(lows))
