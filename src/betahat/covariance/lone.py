"""Parts of a fit that one cluster fixes alone.

Such a part is a combination of the columns and effects that is 0 outside one cluster. The residuals are orthogonal
to it, so the scores hold none of that cluster's noise, and CR1 gives a standard error that is far too small.
"""

from collections.abc import Callable, Sequence
from operator import iadd

import numpy as np

from betahat.algebra.moments import Moments
from betahat.algebra.narrow import cross
from betahat.covariance.directions import Marked
from betahat.covariance.lone_within import lone_within_effects
from betahat.covariance.nested_cells import nested_cells
from betahat.covariance.reweighted import moments_of_sample, moments_under, reweighted
from betahat.covariance.scores import Clusters
from betahat.covariance.subspaces import ROUNDING_SHARE, live_coordinates, marked, none_marked, null_space
from betahat.covariance.whitening import moments_suffice
from betahat.design.sparse_pass import sparse_columns
from betahat.kernels.products import products_by_cell
from betahat.model.model import solve_coded
from betahat.model.partition import key_columns
from betahat.model.quick_rows import Centring, centring, quick_rows
from betahat.model.rows import Rows, names_to_read, rows_per_batch, scan_rows
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Source
from betahat.sources.selection import subset
from betahat.support.arrays import Codes, Floats, Mask

#: Directions that are known to be lone are given this many times that, to see whether any others lack scores.
_CLEARLY = 1e9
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
        return none_marked(stack)
    if stack.absorber and not stack.widening:
        return lone_within_effects(stack, source, names, clusters)
    return _among_columns(stack, source, names, clusters, squares)


def _testable(stack: Stack, clusters: Clusters) -> Mask:
    """groups × coordinates, for the live ones in groups that have several clusters."""
    have_several = np.bincount(clusters.groups, minlength=stack.group_count) > 1
    return np.asarray(live_coordinates(stack) & have_several[:, None])


def _among_columns(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters, squares: Floats) -> Marked:
    """A lone part has no scores. Among such directions, it is one whose rows all have the same random mark."""
    live = _testable(stack, clusters)
    # In units of the RSS, the scores of a direction are at most 1 in length.
    shares = np.einsum(
        "grij,gr->gij", squares, stack.has_errors / np.where(stack.has_errors, stack.residual_squares, 1)
    )
    limits = ROUNDING_SHARE * np.einsum("gii->g", shares)[:, None] + 1e-24
    shares = shares + ~live[..., None] * np.eye(stack.dimensions)
    beyond_limits = shares - limits[..., None] * np.eye(stack.dimensions)
    if _is_definite(beyond_limits):
        return none_marked(stack)
    if stack.dimensions >= _WIDE and stack.design.factors and live.any() and moments_suffice(stack):
        known = nested_cells(stack, source, names, clusters.keys)
        if len(known) and _is_definite(beyond_limits + _CLEARLY * limits[..., None] * (known.T @ known)):
            return Marked(known, np.zeros(len(known), np.int32))
    if _is_ruled_out(stack, source, names, clusters):
        return none_marked(stack)
    suspects = null_space(shares, live, limits)
    groups = np.flatnonzero(suspects.any((1, 2)))
    if not len(groups):
        return none_marked(stack)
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
    return marked(suspects @ vectors * ((spreads < ROUNDING_SHARE) & (values > -0.5))[:, None], groups)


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
