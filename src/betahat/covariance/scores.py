"""Q'e within each cluster."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import add

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.keyed import KeyedSums, Keys, summed
from betahat.algebra.moments import Block, Layout, Levels
from betahat.algebra.narrow import banded, mixed
from betahat.covariance.one_table import in_one_table
from betahat.kernels.double import Doubles
from betahat.kernels.products import products_by_cell
from betahat.kernels.run_loops import level_counts
from betahat.model.cell_totals import cell_totals
from betahat.model.partition import ClassSums, Partition, groups_of
from betahat.model.quick_rows import RowsOf, centring, quick_rows
from betahat.model.rows import Rows, reduce_rows, verify
from betahat.model.sparse_rows import SparseRows, all_sparse_rows
from betahat.model.stack import Stack
from betahat.model.unchanged import Checksum, changed_data
from betahat.sources.base import Source
from betahat.sources.selection import collect
from betahat.support.arrays import Array, Codes, Floats
from betahat.support.classes import record
from betahat.support.limits import MAX_HELD

#: Scores are summed in float64 if there are this many rows, over which its rounding averages out, if the
#: model has no more columns than this, and if whitening and residuals cancel by no more than this factor.
_MANY_ROWS, _NARROW, _MOST_CANCELLATION = 50_000, 64, 1000
#: The digits that this route is sure to keep.
_QUICK_DIGITS = 12
#: The most clusters × raw columns that are held in double-double.
_MOST_RAW_SUMS = 2**23
#: With fewer rows of a batch in each cluster, rows are whitened sooner than clusters: in double-double, and in float64.
_FEW_ROWS, _FEW_QUICK_ROWS = 3, 12
_SHORT_BATCH = 8192
#: Each factor has a table of its levels in every cluster. Many of those are slow once they outgrow the cache.
_FEW_BLOCKS, _QUICKLY_WHITENED, _CACHED_CELLS = 4, 250, 2**16

#: One table, or none if no row is used; None if they cannot be had.
_RawSums = list[KeyedSums[Doubles]] | None


@record(frozen=True)
class Clusters:
    keys: Keys
    groups: Codes
    #: Where effects are absorbed: at least each cluster's sum of the leverage within them.
    leverages: Floats | None


@record(frozen=True)
class Scores(Clusters):
    #: responses × coordinates × clusters.
    sums: Floats


def cluster_scores(stack: Stack, source: Source, clusterings: Sequence[Sequence[str]]) -> list[Scores]:
    """For each set of columns whose combinations are clusters. The last set holds all the columns."""
    if (quick := _in_float64(stack, source, clusterings)) is not None:
        return quick
    *coarser, names = clusterings
    finest = _whitened_last(stack, source, names) or _from_rows(stack, source, names)
    return [*(_merged(stack, finest, [names.index(name) - len(names) for name in some]) for some in coarser), finest]


def _merged(stack: Stack, scores: Scores, columns: Sequence[int]) -> Scores:
    """Of the clusters that some of the keys' columns form."""
    codes, keys = Keys.distinct([scores.keys.columns[k] for k in ([0, *columns] if stack.groups else columns)])
    ones, count = np.ones((1, len(codes))), len(keys)
    sums = np.array([products_by_cell(ones, each, codes, count)[:, 0].T for each in scores.sums])
    leverages = None if scores.leverages is None else summed(scores.leverages[None], codes, count)[0]
    return Scores(keys, groups_of(stack, keys), leverages, sums)


def _from_rows(stack: Stack, source: Source, names: Sequence[str]) -> Scores:
    is_narrow = stack.is_single and stack.dimensions <= _NARROW
    if not is_narrow and (centred := centring(stack)):
        rows_of = centred.rows_of
        scores = _of_many(stack, source, names, rows_of) or _by_batch(stack, source, names, rows_of, None)
        return replace(scores, sums=banded(centred.whitener, scores.sums[0])[None])
    rows_of = quick_rows(stack)
    if many := _of_many(stack, source, names, rows_of):
        return many
    if is_narrow or rows_of is Rows:
        return _by_batch(stack, source, names, Rows, _FEW_ROWS, whitens=not is_narrow)
    return _by_batch(stack, source, names, rows_of, _FEW_QUICK_ROWS)


def _of_many(stack: Stack, source: Source, names: Sequence[str], rows_of: RowsOf) -> Scores | None:
    if stack.absorber:
        return None
    shape = stack.response_count, stack.dimensions
    most = MAX_HELD // (shape[0] * shape[1])
    found = in_one_table(
        stack, source, names, _factors, shape, rows_a_cluster=_FEW_ROWS, most_clusters=most, rows_of=rows_of
    )
    return found and Scores(found[0], groups_of(stack, found[0]), None, found[1].transpose(1, 2, 0))


def _factors(rows: Rows[Stack]) -> tuple[Floats, Floats]:
    return rows.counted(rows.pearsons), rows.basis


def _by_batch(
    stack: Stack, source: Source, names: Sequence[str], rows_of: RowsOf, few_rows: int | None, *, whitens: bool = True
) -> Scores:
    """A batch's raw columns are summed in place of its basis where each cluster has more than `few_rows`."""
    task = partial(_of_batch, names, few_rows)
    total = reduce_rows(stack, source, task, add, names, whitens=whitens, rows_of=rows_of).total()
    shape = stack.response_count, stack.dimensions
    sums = total.values.T[: shape[0] * shape[1]].reshape(*shape, len(total.keys))
    return Scores(total.keys, groups_of(stack, total.keys), total.values[:, -1] if stack.absorber else None, sums)


def _of_batch(names: Sequence[str], few_rows: int | None, rows: Rows[Stack]) -> ClassSums:
    stack, clusters = rows.model, Partition(rows, names)
    if few_rows and _has_raw_scores(stack) and 0 < few_rows * clusters.size <= rows.batch.length:
        # So that clusters are whitened, and not rows.
        raw = _raw_scores(rows, clusters)
        if raw is not None:
            return clusters.holding((stack.coding.of_raw(raw) @ stack.whitener.T).hi)
    sums = clusters.products(*_factors(rows))
    if not stack.absorber:
        return clusters.holding(sums)
    leverages = summed(rows.counted(np.einsum("ij,ij->j", rows.q, rows.q))[None], clusters.codes, clusters.size)
    return clusters.holding(np.hstack([sums, leverages.T]))


def _has_raw_scores(stack: Stack) -> bool:
    return stack.is_single and not stack.absorber and not stack.moments.scaling


def _whitened_last(stack: Stack, source: Source, names: Sequence[str]) -> Scores | None:
    """For a wide model with factors or a sparse X, whose rows cost far less to sum than to whiten.

    None for other models, and where the clusters' raw sums are too many or need rescaling.
    """
    if stack.dimensions <= _NARROW or not _has_raw_scores(stack):
        return None
    most_clusters = _MOST_RAW_SUMS // stack.design.layout.starts(stack.moments.sizes)[-1]
    sparse = all_sparse_rows(stack, source, names)

    def task(rows: Rows[Stack]) -> _RawSums:
        clusters = Partition(rows, names)
        # A long batch with hardly more rows than clusters gains nothing.
        most = most_clusters if sparse else min(most_clusters, max(rows.batch.length // 2, _SHORT_BATCH))
        if not 0 < clusters.size <= most or (raw := _raw_scores(rows, clusters)) is None:
            return None if clusters.size else []
        return [KeyedSums(clusters.keys, raw)]

    def merge(first: _RawSums, second: _RawSums) -> _RawSums:
        if first is None or second is None:
            return None
        sums = [first[0] + second[0]] if first and second else first or second
        return None if sums and len(sums[0].keys) > most_clusters else sums

    if sparse:
        totals = task(sparse)
    elif stack.design.factors and quick_rows(stack) is Rows:
        totals = reduce_rows(stack, source, task, merge, names, whitens=False)
    else:
        return None
    if not totals:
        return None
    # In this order, the product skips the columns that a cluster lacks.
    sums = (stack.whitener @ stack.coding.of_raw(totals[0].values).T).hi
    return Scores(totals[0].keys, groups_of(stack, totals[0].keys), None, sums[None])


def _raw_scores(rows: Rows[Stack], clusters: Partition) -> Doubles | None:
    """clusters × raw columns: X'We. None if it needs rescaling, or whitening the rows is quicker."""
    weighted = rows.counted(rows.weighted(rows.pearson))
    if isinstance(rows, SparseRows):
        return rows.sums_by_class(weighted, clusters.codes, clusters.size)
    chunk, blocks = rows.chunk, rows.chunk.layout.blocks
    dimensions = rows.model.dimensions
    if len(blocks) > _FEW_BLOCKS and dimensions <= _QUICKLY_WHITENED and clusters.size * dimensions > _CACHED_CELLS:
        return None
    residual, cluster = len(blocks[0].columns), len(chunk.codes)
    layout = Layout((Block((), tuple(range(residual + 1))), *blocks[1:], Block((cluster,), (residual,))))
    columns = [*chunk.columns, feed(weighted)]
    codes, levels = [*chunk.codes, clusters.codes], (*chunk.levels[:cluster], Levels.unnamed(clusters.size))
    sums = Chunk(layout, columns, rows.used.copy(), None, codes, levels).sums_by_cell()
    # The residual is a raw column of this layout alone.
    return None if sums is None else sums.map(lambda half: np.delete(half, residual, 1))


def _in_float64(stack: Stack, source: Source, clusterings: Sequence[Sequence[str]]) -> list[Scores] | None:
    """By a route several times quicker, for many rows in memory; None where it would cost digits."""
    tally, solution = stack.moments.tally, stack.solution
    # Few rows can afford double-double, unless the effects have left fewer digits than float64 does.
    worthwhile = tally.used >= _MANY_ROWS or stack.absorber.digits < _QUICK_DIGITS
    if not (worthwhile and stack.coding.width <= _NARROW and stack.is_single):
        return None
    needed = [*stack.design.names, *(name for names in clusterings for name in names)]
    if (held := source.held(needed)) is None:
        return None
    whole = held.attach(collect(held, needed))
    if whole.length != tally.rows:
        raise changed_data()
    centred = None if stack.widening else stack.absorber.centred(stack, whole)
    if centred is None:
        return None
    whitener = centred.rows[:-1][solution.kept] / np.sqrt(solution.pivots[solution.kept, None])
    residual = np.ascontiguousarray(centred.rows[-1])
    cancellation = max(
        (np.abs(whitener) @ centred.lengths).max(), np.abs(residual) @ centred.lengths / np.sqrt(solution.rss.hi)
    )
    if not cancellation < _MOST_CANCELLATION:
        return None
    classes = [
        stack.absorber.known_classes(whole, names) or Keys.of([whole[name] for name in names]) for names in clusterings
    ]
    totals = cell_totals(
        held,
        centred.chunk_of,
        centred.centres,
        [(codes, len(keys)) for codes, keys in classes],
        constant=centred.constant,
        effects=centred.effects,
        residual=residual,
        spreads=_spreads(whitener[:, :-1]) if stack.absorber else None,
    )
    verify(stack, Checksum(whole.length, np.array([np.count_nonzero(totals.keep)]), np.array([[totals.squares]])))
    scores = []
    for (codes, keys), table in zip(classes, totals.tables, strict=True):
        used: slice | Array = slice(None)
        if stack.absorber or tally.used < tally.rows:
            sizes = level_counts(codes, totals.keep, len(keys))
            used = slice(None) if sizes.all() else sizes > 0
        sums = mixed(whitener[:, :-1], table[used, : len(residual) - 1].T)
        leverages = table[used, len(residual) - 1] if stack.absorber else None
        scores.append(Scores(keys[used], np.zeros(sums.shape[1], np.int32), leverages, sums[None]))
    return scores


def _spreads(whitener: Floats) -> Floats:
    """Such that Σ (spread·z)² is at least the leverage of any row z."""
    gram = whitener.T @ whitener
    lengths = np.sqrt(gram.diagonal())
    units = lengths + (lengths == 0)
    return np.asarray(np.sqrt(np.linalg.eigvalsh(gram / units / units[:, None])[-1]) * lengths)
