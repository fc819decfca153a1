"""Parts of a fit that one cluster fixes alone.

Such a part is a combination of the columns and effects that is 0 outside one cluster. The residuals are orthogonal
to it, so the scores hold none of that cluster's noise, and CR1 gives a standard error that is far too small.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import iadd

import numpy as np

from betahat.algebra.keyed import KeyedSums, Keys, Pile
from betahat.algebra.moments import Moments
from betahat.algebra.narrow import cross
from betahat.covariance.directions import Marked
from betahat.covariance.nested_cells import nested_cells
from betahat.covariance.reweighted import moments_of_sample, moments_under, reweighted
from betahat.covariance.scores import Clusters
from betahat.covariance.whitening import moments_suffice
from betahat.design.sparse_pass import sparse_columns
from betahat.kernels.products import products_by_cell
from betahat.model.auxiliary import auxiliary_moments
from betahat.model.model import solve_coded
from betahat.model.partition import ClassSums, Partition, key_columns
from betahat.model.quick_rows import Centring, centring, quick_rows
from betahat.model.rows import Rows, names_to_read, reduce_rows, rows_per_batch, scan_rows
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Numbers, Source
from betahat.sources.selection import subset
from betahat.support.arrays import Array, Codes, Floats, Mask

#: A share of a direction's squares that is below this is rounding.
_NOTHING = 1e-12
#: Directions that are known to be lone are given this many times that, to see whether any others lack scores.
_CLEARLY = 1e9
#: With absorbed effects, only clusters that hold this share of some direction's squares are suspected. With less, the
#: other clusters give most of its variance.
_SUSPECT_SHARE = 0.2
#: Suspects in a group are left out one by one, if halving has not cleared them. A few are halved just once.
_FEWEST_HALVED, _FEW_SUSPECTS, _MOST_SUSPECTS = 4, 8, 64
_MOST_NUMBERS = 2**23
#: From this many columns on, the search for lone parts costs more than a whole pass that may rule them out.
_WIDE = 150
_ROWS_A_COLUMN, _LEAST_STEP = 40, 4
#: Where no factor is among the columns, fewer will do.
_DENSE_ROWS_A_COLUMN, _FEWEST_SAMPLED = 5, 2000
#: Of the squares of centred columns that cancel little, this share is well above what a lone part leaves.
_CLEAR_SHARE = 1e-7
#: Fewer are taken from each group, since a factor there has few levels.
_SAMPLED_A_COLUMN = 8
#: With no more than this, the rows are held, and each cluster is tested.
_FEW_ROWS_A_COLUMN = 3
#: How many times as large a variance may be in half of the clusters, for those to count as estimating it.
_MOST_INFLATION = 1e4
_NEARLY_ALL = 1 - 1 / _MOST_INFLATION


def lone_parts(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters, squares: Floats) -> Marked:
    """`squares` is groups × responses × the sum of the scores' outer products."""
    if stack.widening and not stack.widening.is_tested:
        return _nothing(stack)
    if stack.absorber and not stack.widening:
        return _within_effects(stack, source, names, clusters)
    return _among_columns(stack, source, names, clusters, squares)


def _live(stack: Stack) -> Mask:
    """groups × coordinates, for those that are not aliased, in groups that have errors."""
    live = stack.kept if stack.groups else np.ones((1, stack.dimensions), bool)
    return np.asarray(live & stack.has_errors.any(1, keepdims=True))


def _testable(stack: Stack, clusters: Clusters) -> Mask:
    """The same, in groups that have several clusters."""
    return np.asarray(_live(stack) & (np.bincount(clusters.groups, minlength=stack.group_count) > 1)[:, None])


def _null_space(matrices: Floats, live: Mask, limit: Floats | float = _NOTHING) -> Floats:
    """Orthonormal columns within the live coordinates, with zeros in place of the other eigenvectors."""
    inside = matrices * (live[:, :, None] & live[:, None]) + ~live[..., None] * np.eye(live.shape[1])
    values, vectors = np.linalg.eigh(inside)
    return np.asarray(vectors * (values <= limit)[:, None])


def _marked(columns: Floats, groups: Array) -> Marked:
    return Marked.of(columns.mT.reshape(-1, columns.shape[1]), np.repeat(groups, columns.shape[2]).astype(np.int32))


def _nothing(stack: Stack) -> Marked:
    return Marked(np.zeros((0, stack.dimensions)), np.zeros(0, np.int32))


def _among_columns(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters, squares: Floats) -> Marked:
    """A lone part has no scores. Among such directions, it is one whose rows all have the same random mark."""
    live = _testable(stack, clusters)
    # In units of the RSS, the scores of a direction are at most 1 in length.
    shares = np.einsum(
        "grij,gr->gij", squares, stack.has_errors / np.where(stack.has_errors, stack.residual_squares, 1)
    )
    limits = _NOTHING * np.einsum("gii->g", shares)[:, None] + 1e-24
    shares = shares + ~live[..., None] * np.eye(stack.dimensions)
    beyond_limits = shares - limits[..., None] * np.eye(stack.dimensions)
    if _is_definite(beyond_limits):
        return _nothing(stack)
    if stack.dimensions >= _WIDE and stack.design.factors and live.any() and moments_suffice(stack):
        known = nested_cells(stack, source, names, clusters.keys)
        if len(known) and _is_definite(beyond_limits + _CLEARLY * limits[..., None] * (known.T @ known)):
            return Marked(known, np.zeros(len(known), np.int32))
    if _is_ruled_out(stack, source, names, clusters):
        return _nothing(stack)
    suspects = _null_space(shares, live, limits)
    groups = np.flatnonzero(suspects.any((1, 2)))
    if not len(groups):
        return _nothing(stack)
    marks = np.random.default_rng(0).uniform(0, 1, len(clusters.keys))

    def powers(rows: Rows[Stack]) -> Floats:
        own = marks[clusters.keys.codes(key_columns(rows, names))]
        return np.array([own, own * own])

    suspects = suspects[groups]
    means, mean_squares = (
        suspects.mT @ each @ suspects for each in reweighted(stack, source, powers, names)[groups].swapaxes(0, 1)
    )
    # The directions that are not suspects go to -1, where no mark is.
    others = np.asarray(~suspects.any(1))
    values, vectors = np.linalg.eigh(means - others[..., None] * np.eye(stack.dimensions))
    spreads = np.einsum("gij,gij->gj", vectors, mean_squares @ vectors) - values**2
    return _marked(suspects @ vectors * ((spreads < _NOTHING) & (values > -0.5))[:, None], groups)


def _is_definite(matrices: Floats) -> bool:
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


def _is_ruled_out(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters) -> bool:
    """Chiefly, whether either half of the clusters estimates every coefficient, which a lone part would prevent."""

    def codes(rows: Rows[Stack]) -> Codes:
        return clusters.keys.codes(key_columns(rows, names))

    def halves(rows: Rows[Stack]) -> Floats:
        is_odd = codes(rows) % 2.0
        return np.array([is_odd, 1 - is_odd])

    if stack.groups:
        return _sampled_halves_suffice(stack, source, names, clusters)
    if len(clusters.keys) < 2 or not moments_suffice(stack):
        return False
    is_sparse, rows = sparse_columns(stack.design, source) is not None, stack.moments.tally.used
    if not is_sparse and (centred := centring(stack)):
        if rows <= _FEW_ROWS_A_COLUMN * stack.dimensions:
            return _no_cluster_dominates(stack, source, names, codes)
        # An odd step, since the rows may alternate between the halves.
        steps = dict.fromkeys([rows // max(_DENSE_ROWS_A_COLUMN * stack.dimensions, _FEWEST_SAMPLED) | 1, 1])
        return any(_centred_halves_suffice(stack, source, names, halves, centred, step) for step in steps)
    # Some of the rows may show that. A wide model has rare levels, and enough to gain to read them all.
    step = rows // (_ROWS_A_COLUMN * stack.dimensions)
    if (
        step >= _LEAST_STEP
        and not is_sparse
        and _all_suffice(stack, moments_of_sample(stack, source, halves, names, step), step)
    ):
        return True
    return stack.dimensions >= _WIDE and _all_suffice(stack, moments_under(stack, source, halves, names), 1)


def _sampled_halves_suffice(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters) -> bool:
    """For groups, from about as many rows of each."""
    groups, side, live = stack.groups, stack.dimensions, _testable(stack, clusters)
    wanted = _SAMPLED_A_COLUMN * side
    steps = np.append(np.maximum(stack.rows_used // wanted, 1), 1)
    if groups is None or stack.absorber or stack.own_rows or (stack.rows_used[live.any(1)] < wanted // 2).any():
        return False
    order, rows_of = np.argsort(clusters.groups, kind="stable"), quick_rows(stack)
    halves = np.empty(len(order), np.int32)
    halves[order] = np.arange(len(order)) % 2

    def task(batch: Batch) -> Floats:
        own, known = groups.locate(batch)
        draws = np.random.default_rng(batch.start).random(batch.length)
        rows = rows_of(stack, subset(batch, np.flatnonzero(draws * steps[np.append(known, -1)][own] < 1)))
        assert rows.groups is not None
        cells = 2 * rows.groups + halves[clusters.keys.codes(key_columns(rows, names))]
        return products_by_cell(rows.q, rows.q, cells, 2 * stack.group_count)

    batch_rows = max(stack.design.batch_rows, rows_per_batch(stack))
    grams = source.reduce(names_to_read(stack, names), task, iadd, batch_rows).reshape(-1, 2, side, side)
    added = np.where(live, -1 / (_MOST_INFLATION * steps[:-1, None]), 1.0)
    return _is_definite(grams + added[:, None, None] * np.eye(side))


def _no_cluster_dominates(
    stack: Stack, source: Source, names: Sequence[str], codes: Callable[[Rows[Stack]], Codes]
) -> bool:
    """For too few rows to halve. A lone part gives its cluster's block of H an eigenvalue of 1."""

    def task(rows: Rows[Stack]) -> tuple[Codes, Floats]:
        copies = np.sqrt(rows.counted(np.ones(rows.batch.length)))
        return codes(rows)[rows.used_rows], rows.basis_times(copies).T[rows.used_rows]

    owners, q = map(np.concatenate, zip(*scan_rows(stack, source, task, names, rows_of=quick_rows(stack)), strict=True))
    members = np.split(np.argsort(owners), np.cumsum(np.bincount(owners))[:-1])
    blocks = (own @ own.T if len(own) < stack.dimensions else own.T @ own for own in (q[each] for each in members))
    return all(_is_definite(_NEARLY_ALL * np.eye(len(block)) - block) for block in blocks)


def _centred_halves_suffice(
    stack: Stack,
    source: Source,
    names: Sequence[str],
    halves: Callable[[Rows[Stack]], Floats],
    centred: Centring,
    step: int,
) -> bool:
    """From one row in so many."""

    def task(batch: Batch) -> Floats:
        rows = centred.rows_of(stack, batch if step == 1 else subset(batch, np.arange(0, batch.length, step)))
        return np.array([cross(own, own) for own in (rows.q.compress(half > 0, 1) for half in halves(rows))])

    batch_rows = min(rows_per_batch(stack) * step, stack.design.batch_rows)
    grams = source.reduce(names_to_read(stack, names), task, iadd, batch_rows)
    return _is_definite(grams - np.diag(_CLEAR_SHARE * centred.squares))


def _all_suffice(stack: Stack, parts: Sequence[Moments], step: int) -> bool:
    """Each part was drawn from one row in so many."""
    whole = stack.solution
    for moments in parts:
        if not moments.tally.used:
            return False
        half, limits = solve_coded(stack.coding, moments.unscaled()), _MOST_INFLATION * step * whole.inverse_diagonal
        if (half.kept != whole.kept).any() or (half.inverse_diagonal > limits).any():
            return False
    return True


def _within_effects(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters) -> Marked:
    """A lone part is what can no longer be estimated once its cluster is left out.

    Many suspects are split in two by each bit of their numbers. A lone part is in one half of every split,
    so the search ends once the splits leave nothing but what is evidently lone.
    """
    suspects = _suspects(stack, source, names, clusters)
    if not len(suspects):
        return _nothing(stack)
    suspects = suspects[np.argsort(clusters.groups[suspects], kind="stable")]
    keys, groups, live = clusters.keys[suspects], clusters.groups[suspects], _live(stack)
    numbers = np.arange(len(groups)) - np.searchsorted(groups, groups)
    count = int(numbers.max()) + 1
    evident = (
        _evidently_lone(stack, source, names, keys) if count >= _FEWEST_HALVED else np.zeros((stack.dimensions, 0))
    )
    bits = (count - 1).bit_length() if count > _FEW_SUSPECTS else int(count >= _FEWEST_HALVED)
    splits = [numbers >> bit & 1 for bit in range(bits)]
    splits += [numbers] if count <= _MOST_SUSPECTS else []
    outside = np.zeros((stack.group_count, stack.dimensions, stack.dimensions))
    for parts in splits:
        lost = [_lost_without(stack, source, names, keys[parts == part], live) for part in range(parts.max() + 1)]
        rest = _null_space(np.sum([each @ each.mT for each in lost], 0), live, 1e-10)
        outside += rest @ rest.mT
        lone = _null_space(outside, live, 1e-10)
        if np.square(lone - evident @ (evident.T @ lone)).sum() < 1e-10:
            break
    return _marked(lone, np.arange(stack.group_count))


def _evidently_lone(stack: Stack, source: Source, names: Sequence[str], suspects: Keys) -> Floats:
    """An orthonormal basis of the combinations of X's own columns that are constant outside one of these clusters.

    An event study has many, which one pass finds sooner than a fit without each cluster does.
    """
    side = stack.dimensions + 1
    if stack.groups or len(suspects) * side * side > _MOST_NUMBERS:
        return np.zeros((stack.dimensions, 0))
    kept = np.flatnonzero(stack.solution.kept)

    def task(rows: Rows[Stack]) -> Floats:
        places = suspects.codes(key_columns(rows, names)) + 1
        given = stack.absorber.whole_columns(stack, rows.batch)[kept]
        columns = np.where(rows.used, np.vstack([np.ones(rows.batch.length), given]), 0.0)
        return products_by_cell(columns, columns, places, len(suspects) + 1)

    grams = reduce_rows(stack, source, task, iadd, names)
    lengths = np.sqrt(grams.sum(0).diagonal())
    outside = (grams.sum(0) - grams[1:]) / np.outer(lengths, lengths)
    combinations = np.hstack(list(_null_space(outside, np.ones((len(outside), side), bool))))
    combinations = combinations[1:, combinations.any(0)] / lengths[1:, None]
    directions = np.linalg.solve(stack.whitener.hi[:, kept].T, combinations)
    basis, sizes, _ = np.linalg.svd(directions / np.linalg.norm(directions, axis=0), full_matrices=False)
    return np.asarray(basis[:, sizes > 1e-5])


def _suspects(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters) -> Array:
    counts = np.bincount(clusters.groups, minlength=stack.group_count)
    several = ((counts > 1) & stack.has_errors.any(1))[clusters.groups]
    # With fewer df than clusters, the other clusters have little to give.
    starved = several & ((stack.residual_df < counts) & (counts <= _MOST_SUSPECTS))[clusters.groups]
    suspected = starved.copy()
    suspected[_heavy(stack, source, names, clusters, several & ~starved)] = True
    return np.flatnonzero(suspected)


def _heavy(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters, among: Mask) -> Array:
    assert clusters.leverages is not None
    suspects = np.flatnonzero((clusters.leverages >= _SUSPECT_SHARE) & among)
    side = stack.dimensions
    if not len(suspects) or len(suspects) * side * side > _MOST_NUMBERS:
        return suspects
    keys = clusters.keys[suspects]

    def task(rows: Rows[Stack]) -> ClassSums:
        present = Partition(rows, names)
        places = np.append(keys.find(present.keys), -1)[present.codes]
        is_suspect = (places >= 0) & rows.used
        own = slice(None) if is_suspect.all() else np.flatnonzero(is_suspect)
        codes, found = Keys.of([Numbers(places[own])])
        q = rows.q[:, own]
        grams = products_by_cell(q if rows.freq is None else q * rows.freq[own], q, codes, len(found))
        return Pile([KeyedSums(found, grams.reshape(len(found), side * side))])

    grams = reduce_rows(stack, source, task, Pile.__add__, names).total()
    shares = np.linalg.eigvalsh(grams.values.reshape(-1, side, side))[:, -1]
    return np.asarray(suspects[grams.keys.columns[0][shares >= _SUSPECT_SHARE]])


def _lost_without(stack: Stack, source: Source, names: Sequence[str], clusters: Keys, live: Mask) -> Floats:
    leaving_out = partial(_is_among, clusters, names)
    moments = auxiliary_moments(
        stack, source, lambda rows: rows.whitened, stack.dimensions, leaving_out=leaving_out, extra=names, roughly=True
    )
    return _null_space(moments.tables[0, 0].hi[..., 1:, 1:].reshape(len(live), *2 * live.shape[1:]), live)


def _is_among(clusters: Keys, names: Sequence[str], rows: Rows[Stack]) -> Mask:
    return clusters.codes(key_columns(rows, names)) >= 0
