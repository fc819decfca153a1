"""Parts of a fit that one cluster fixes alone, where effects are absorbed. See `lone`."""

from collections.abc import Sequence
from functools import partial
from operator import iadd

import numpy as np

from betahat.algebra.keyed import KeyedSums, Keys, Pile
from betahat.covariance.directions import Marked
from betahat.covariance.scores import Clusters
from betahat.covariance.subspaces import live_coordinates, marked, none_marked, null_space
from betahat.kernels.products import products_by_cell
from betahat.model.auxiliary import auxiliary_moments
from betahat.model.partition import ClassSums, Partition, key_columns
from betahat.model.rows import Rows, reduce_rows
from betahat.model.stack import Stack
from betahat.sources.base import Numbers, Source
from betahat.support.arrays import Array, Floats, Mask

#: With absorbed effects, only clusters that hold this share of some direction's squares are suspected. With less, the
#: other clusters give most of its variance.
_SUSPECT_SHARE = 0.2
#: Suspects in a group are left out one by one, if halving has not cleared them. A few are halved just once.
_FEWEST_HALVED, _FEW_SUSPECTS, _MOST_SUSPECTS = 4, 8, 64
_MOST_NUMBERS = 2**23


def lone_within_effects(stack: Stack, source: Source, names: Sequence[str], clusters: Clusters) -> Marked:
    """A lone part is what can no longer be estimated once its cluster is left out.

    Many suspects are split in two by each bit of their numbers. A lone part is in one half of every split,
    so the search ends once the splits leave nothing but what is evidently lone.
    """
    suspects = _suspects(stack, source, names, clusters)
    if not len(suspects):
        return none_marked(stack)
    suspects = suspects[np.argsort(clusters.groups[suspects], kind="stable")]
    keys, groups, live = clusters.keys[suspects], clusters.groups[suspects], live_coordinates(stack)
    numbers = np.arange(len(groups)) - np.searchsorted(groups, groups)
    count = int(numbers.max()) + 1
    splits = [numbers >> bit & 1 for bit in range((count - 1).bit_length() if count > _FEW_SUSPECTS else 0)]
    evident = np.zeros((stack.dimensions, 0))
    if count >= _FEWEST_HALVED and not stack.groups and count * (stack.dimensions + 1) ** 2 <= _MOST_NUMBERS:
        evident, shares = _evidently_lone(stack, source, names, keys)
        if np.linalg.eigvalsh(shares).max() < _SUSPECT_SHARE and stack.residual_df.item() >= len(clusters.keys):
            return marked(evident[None], np.arange(1))
        splits.insert(0, _apart(shares))
    splits += [numbers] if count <= _MOST_SUSPECTS else []
    outside = np.zeros((stack.group_count, stack.dimensions, stack.dimensions))
    for parts in splits:
        lost = [_lost_without(stack, source, names, keys[parts == part], live) for part in range(parts.max() + 1)]
        rest = null_space(np.sum([each @ each.mT for each in lost], 0), live, 1e-10)
        outside += rest @ rest.mT
        lone = null_space(outside, live, 1e-10)
        if np.square(lone - evident @ (evident.T @ lone)).sum() < 1e-10:
            break
    return marked(lone, np.arange(stack.group_count))


def _evidently_lone(stack: Stack, source: Source, names: Sequence[str], suspects: Keys) -> tuple[Floats, Floats]:
    """An orthonormal basis of the combinations of X's own columns that are constant outside one of these clusters.

    An event study has many, which one pass finds sooner than a fit without each cluster does. Also gives each
    cluster's cross-products of the directions at right angles to them.
    """
    side, kept = stack.dimensions + 1, np.flatnonzero(stack.solution.kept)

    def task(rows: Rows[Stack]) -> Floats:
        places, ones = suspects.codes(key_columns(rows, names)) + 1, np.ones(rows.batch.length)
        given = np.where(rows.used, np.vstack([ones, stack.absorber.whole_columns(stack, rows.batch)[kept]]), 0.0)
        within = np.vstack([ones, rows.q])
        pairs = (given, given), (rows.counted(within), within)
        return np.array([products_by_cell(left, right, places, len(suspects) + 1) for left, right in pairs])

    grams, shares = reduce_rows(stack, source, task, iadd, names)
    lengths = np.sqrt(grams.sum(0).diagonal())
    outside = (grams.sum(0) - grams[1:]) / np.outer(lengths, lengths)
    combinations = np.hstack(list(null_space(outside, np.ones((len(outside), side), bool))))
    combinations = combinations[1:, combinations.any(0)] / lengths[1:, None]
    directions = np.linalg.solve(stack.whitener.hi[:, kept].T, combinations)
    basis, sizes, _ = np.linalg.svd(directions / np.linalg.norm(directions, axis=0), full_matrices=False)
    basis = basis[:, sizes > 1e-5]
    others = np.eye(stack.dimensions) - basis @ basis.T
    return basis, others @ shares[1:, 1:, 1:] @ others


def _apart(shares: Floats) -> Array:
    """Two halves, which separate the clusters that hold the same directions."""
    held, halves = np.zeros((2, *shares.shape[1:])), np.zeros(len(shares), int)
    # With a little of every direction, clusters that share none take turns.
    for cluster, own in enumerate(shares + 1e-4 * np.eye(shares.shape[1])):
        halves[cluster] = np.argmin((held * own).sum((1, 2)))
        held[halves[cluster]] += own
    return halves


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
    return null_space(moments.tables[0, 0].hi[..., 1:, 1:].reshape(len(live), *2 * live.shape[1:]), live)


def _is_among(clusters: Keys, names: Sequence[str], rows: Rows[Stack]) -> Mask:
    return clusters.codes(key_columns(rows, names)) >= 0
