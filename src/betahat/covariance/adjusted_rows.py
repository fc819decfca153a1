"""CR2 and CR3 with absorbed effects, whose columns are too many for a matrix of products in each cluster.

The rows are held instead. A cluster's block is Δ − UCU', where U has the model's and the effects' shared columns, and
Δ is I less the own columns of each level that the cluster meets. A small cluster's block is diagonalised as it stands.
A large one's is first restricted to a subspace that holds any power of it applied to the wanted columns.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.algebra.narrow import cross
from betahat.covariance.cluster_blocks import (
    Adjustment,
    link_of,
    outweighed,
    powers,
    refuse_too_large,
    weight_roots,
    zero_below,
)
from betahat.covariance.krylov import independent_directions, restricted_eigenpairs
from betahat.covariance.satterthwaite import Crossings, Satterthwaite
from betahat.kernels.products import products_by_cell
from betahat.model.absorb.basis import EffectBasis, Placed
from betahat.model.partition import Partition, groups_of, joined_classes
from betahat.model.rows import Rows, scan_rows
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Array, Codes, Floats, Integers
from betahat.support.classes import record
from betahat.support.limits import refuse_to_hold

#: A cluster's block is diagonalised as it stands up to this many rows: the first where one step would restrict it.
_SMALL, _SMALL_FOR_SEVERAL_STEPS = 48, 160
#: Up to this many columns of U are cheaper to span at once than step by step.
_NARROW = 64
_SLAB = 2**21
#: A part of a unit column that is longer than this is not rounding.
_SOME_PART = 1e-9
_WHAT, _USE_CR1 = "CR2 and CR3 with absorbed factors", 'Use kind="CR1".'


@record()
class _Held:
    """The used rows, in order of cluster and then of level. Arrays are rows × columns, times √freq."""

    keys: Keys
    clusters: Codes
    placed: Placed
    #: The model's orthonormal columns, and those whose covariance is wanted.
    q: Floats
    wanted: Floats
    residuals: Floats
    #: What makes the effects' columns orthonormal; and in weighted CR2, the roots of the relative weights.
    scales: Floats
    roots: Floats | None


def _hold(stack: Stack, source: Source, effects: EffectBasis, names: Sequence[str], doubled: bool) -> _Held:
    width = 2 * stack.dimensions + stack.response_count + 4
    refuse_to_hold(stack.moments.tally.used * width, _WHAT, _USE_CR1)

    def task(rows: Rows[Stack]) -> tuple[Partition, Codes, Placed, Floats]:
        ones, clusters = np.ones(rows.batch.length), Partition(rows, names)
        copies = np.sqrt(rows.counted(ones))
        columns = [
            rows.basis * copies,
            rows.pearsons * copies,
            rows.weighted(copies),
            weight_roots(rows) if doubled else ones,
        ]
        used = rows.used_rows
        return clusters, clusters.codes[used], effects.place(rows.batch)[used], np.vstack(columns)[:, used].T

    partitions, codes, placed, tables = zip(*scan_rows(stack, source, task, names), strict=True)
    clusters, keys = joined_classes([each.keys for each in partitions], codes)
    levels = Placed.joined(list(placed))
    order = np.argsort(clusters.astype(np.int64) << 32 | levels.levels, kind="stable")
    table, wanted = np.concatenate(tables)[order], stack.dimensions
    q, roots = table[:, : stack.whitener.shape[-2]], table[:, -1:] if doubled else None
    return _Held(
        keys, clusters[order], levels[order], q, table[:, :wanted], table[:, wanted:-2], table[:, -2:-1], roots
    )


class _Blocks:
    def __init__(self, stack: Stack, held: _Held, effects: EffectBasis) -> None:
        self.held, self._effects, self._zero = held, effects, zero_below(stack, held.roots is not None)
        levels, self.groups = held.placed.levels, groups_of(stack, held.keys)
        self.starts = np.searchsorted(held.clusters, np.arange(len(held.keys) + 1))
        # A pair is a level in a cluster.
        changes = np.append(True, (levels[1:] != levels[:-1]) | (held.clusters[1:] != held.clusters[:-1]))
        self.pairs, self.firsts = np.cumsum(changes, dtype=np.int32) - 1, np.flatnonzero(changes)
        self.own = effects.own(held.placed).T * held.scales
        half, own_width = held.q.shape[1] + effects.shared_width, self.own.shape[1]
        self.width = half if held.roots is None else 2 * half
        refuse_to_hold(stack.group_count * self.width**2, _WHAT, _USE_CR1)
        self.links = np.broadcast_to(np.eye(half), (stack.group_count, half, half))
        self.own_links = np.broadcast_to(np.eye(own_width), (len(self.firsts), own_width, own_width))
        if held.roots is not None:
            self._double(held.roots, half, stack.group_count)
        self._diagonalise_pairs()

    def _orthonormal(self, rows: Array | slice) -> Floats:
        return np.hstack([self.held.q[rows], self._effects.shared(self.held.placed[rows]).T * self.held.scales[rows]])

    def _double(self, roots: Floats, half: int, groups: int) -> None:
        """For weighted CR2. Each column of WZ gives up its part along its level's own columns, which frees Δ of U."""
        levels, count = self.held.placed.levels, self._effects.level_count
        refuse_to_hold(count * self.own.shape[1] * half, "Weighted CR2 with absorbed factors", 'Use kind="CR3".')
        weighted, corners = self.own * roots, np.zeros((groups, half, half))
        self._along_own = np.zeros((count, self.own.shape[1], half))
        step = max(4 * _SLAB // half, 1)
        for rows in (slice(start, start + step) for start in range(0, len(levels), step)):
            columns = (self._orthonormal(rows) * roots[rows]).T
            self._along_own += products_by_cell(weighted[rows].T, columns, levels[rows], count)
            own_groups = self.groups[self.held.clusters[rows]]
            corners += (
                cross(columns, columns) if groups == 1 else products_by_cell(columns, columns, own_groups, groups)
            )
        own_corners = products_by_cell(weighted.T, weighted.T, levels, count)
        self._plain_own = self.own / roots
        self.own = np.hstack([self._plain_own, weighted - (self._plain_own[:, None] @ own_corners[levels])[:, 0]])
        self.links, self.own_links = link_of(-corners), link_of(own_corners[levels[self.firsts]])

    def _diagonalise_pairs(self) -> None:
        """So that Δ is I less, for each pair, its `axes` weighted by its `leverages`."""
        grams = products_by_cell(self.own.T, self.own.T, self.pairs, len(self.firsts))
        lengths = np.sqrt(np.einsum("pii->pi", grams))
        lengths = np.where(lengths > 0, lengths, 1.0)[..., None]
        values, vectors = np.linalg.eigh(grams / lengths / lengths.mT)
        roots = np.sqrt(np.where(values > 1e-13, values, 0.0))[:, None]
        reduced = vectors * lengths * roots
        self.leverages, turns = np.linalg.eigh(reduced.mT @ self.own_links @ reduced)
        mixing = vectors / lengths / np.where(roots > 0, roots, np.inf) @ turns
        self.axes = np.einsum("ni,nij->nj", self.own, mixing[self.pairs])
        # A level that lies within its cluster is orthogonal to everything else, and so drops out.
        levels = self.held.placed.levels[self.firsts]
        self.nested = (np.bincount(levels)[levels, None] == 1) & (self.leverages > 1 - self._zero)
        self._partial = np.where(self.nested | (np.abs(self.leverages) < 1e-14), 0.0, self.leverages)

    def columns(self, rows: Array | slice) -> tuple[Floats, Floats, Floats, Floats]:
        """U; the wanted columns, as they multiply the residuals and as they are fitted; and the residuals."""
        held, columns = self.held, self._orthonormal(rows)
        if held.roots is None:
            return columns, held.wanted[rows], held.wanted[rows], held.residuals[rows]
        roots, along = held.roots[rows], self._along_own[held.placed.levels[rows]]
        weighted = columns * roots - np.einsum("ni,nij->nj", self._plain_own[rows], along)
        wanted = held.wanted[rows]
        return np.hstack([columns / roots, weighted]), wanted * roots, wanted / roots, held.residuals[rows] / roots

    def _along_axes(self, rows: slice, multiples: Array) -> Callable[[Floats], Floats] | None:
        """What applies Σ multiple·axis·axis' to vectors × one cluster's rows; None if that is 0.

        `multiples` is pairs × axes.
        """
        first, last = self.pairs[rows.start], self.pairs[rows.stop - 1] + 1
        used = np.flatnonzero(multiples[first:last].any(0))
        if not len(used):
            return None
        starts, axes = self.firsts[first:last] - rows.start, np.ascontiguousarray(self.axes[rows][:, used].T)
        sizes, own_multiples = np.diff(starts, append=axes.shape[1]), multiples[first:last, used].T

        def apply(vectors: Floats) -> Floats:
            total = np.zeros(vectors.shape)
            for axis, multiple in zip(axes, own_multiples, strict=True):
                total += axis * np.repeat(np.add.reduceat(vectors * axis, starts, 1) * multiple, sizes, 1)
            return total

        return apply

    def slabs(self) -> Iterator[tuple[Integers, Integers, list[Floats], Floats, Floats]]:
        """Some clusters at a time, with their rows and `columns`, and their blocks' eigenvalues and eigenvectors."""
        sizes, rank = np.diff(self.starts), self.held.wanted.shape[1]
        at_once = self.width <= _NARROW and not self._partial.any()
        largest_whole = max(_SMALL, 2 * (self.width + rank)) if at_once else max(_SMALL_FOR_SEVERAL_STEPS, 8 * rank)
        for size in np.unique(sizes).tolist():
            alike = np.flatnonzero(sizes == size)
            restricted = size > largest_whole
            refuse_to_hold(2 * size * max(self.width, 8 * rank), _WHAT, _USE_CR1)
            step = 1 if restricted else max(_SLAB // (size * max(size, self.width)), 1)
            for clusters in np.split(alike, range(step, len(alike), step)):
                rows = self.starts[clusters, None] + np.arange(size)
                parts = [each.reshape(len(clusters), size, -1) for each in self.columns(rows.ravel())]
                links = None if self.held.roots is None else self.links[self.groups[clusters]]
                if restricted:
                    yield clusters, rows, parts, *self._restricted(rows, [each[0] for each in parts], links, at_once)
                else:
                    yield clusters, rows, parts, *self._whole(rows, parts[0], links)

    def _whole(self, rows: Integers, columns: Floats, links: Floats | None) -> tuple[Floats, Floats]:
        pairs, axes = self.pairs[rows], self.axes[rows]
        own = ((axes * self.leverages[pairs]) @ axes.mT) * (pairs[..., None] == pairs[:, None])
        blocks = np.eye(rows.shape[1]) - own - (columns if links is None else columns @ links) @ columns.mT
        values, vectors = np.linalg.eigh(blocks)
        return values, vectors

    def _restricted(
        self, rows: Integers, parts: list[Floats], links: Floats | None, at_once: bool
    ) -> tuple[Floats, Floats]:
        """For one cluster. Nested levels' axes have the eigenvalue 0, and are set aside."""
        own, (columns, wanted, fitted, _) = slice(rows[0, 0], rows[0, -1] + 1), (each.T for each in parts)
        crossing, alone = self._along_axes(own, self._partial), np.zeros((0, rows.size))
        # The wanted columns are among U's, and so orthogonal to those axes, unless they are weighted or widened.
        widened = len(wanted) > self.held.q.shape[1]
        among = links is None and not widened
        nested = None if among else self._along_axes(own, self.nested)
        if nested:
            wanted = wanted - nested(wanted)
            alone = independent_directions(nested(fitted), _SOME_PART) if widened else alone

        def times(vectors: Floats) -> Floats:
            along = vectors @ columns.T
            images = vectors - (along if links is None else along @ links[0]) @ columns
            return images - crossing(vectors) if crossing else images

        seeds = wanted if not at_once else columns if among else np.vstack([columns, wanted])
        values, vectors = restricted_eigenpairs(times, seeds, wanted, self._zero)
        vectors = vectors - nested(vectors) if nested else vectors  # Rounding brings them back.
        return np.append(values, np.zeros(len(alone)))[None], np.vstack([vectors, alone]).T[None]


def from_rows(
    stack: Stack, source: Source, effects: EffectBasis, kind: str, names: Sequence[str], doubled: bool
) -> Adjustment:
    held = _hold(stack, source, effects, names, doubled)
    blocks, count, rank = _Blocks(stack, held, effects), len(held.keys), stack.dimensions
    scores, blind, blind_clusters = np.empty((count, rank, stack.response_count)), [], []
    blind_weights = []
    if kind == "CR2":
        refuse_too_large(count * blocks.width * rank)
        own, shared, loadings = (
            np.empty((count, rank, rank)),
            np.empty((count, blocks.width, rank)),
            np.empty(held.wanted.shape),
        )
    for clusters, rows, (columns, wanted, fitted, residuals), values, vectors in blocks.slabs():
        singular, _, power = powers(kind, values, zero_below(stack, doubled))
        seen = (vectors.mT @ wanted) * ~singular[..., None]
        adjusted = vectors @ (power[..., None] * seen)
        scores[clusters] = adjusted.mT @ residuals
        blind.append((vectors.mT @ fitted)[singular])
        blind_clusters.append(clusters[np.nonzero(singular)[0]])
        if held.roots is not None:
            blind_weights.append(np.square(vectors * held.roots[rows]).sum(1)[singular])
        if kind == "CR2":
            own[clusters], shared[clusters], loadings[rows] = seen.mT @ seen, columns.mT @ adjusted, adjusted
    degrees = (
        Satterthwaite(own, shared, blocks.links, blocks.groups, _crossings(blocks, loadings)) if kind == "CR2" else None
    )
    owners, side = np.concatenate(blind_clusters).astype(np.int32), held.q.shape[1]
    corners = -blocks.links[:, :side, :side]
    lost = (
        outweighed(np.concatenate(blind_weights), blocks.groups[owners], corners, of_products=False) if doubled else []
    )
    return Adjustment(held.keys, scores.T, np.vstack(blind), owners, degrees, lost)


def _crossings(blocks: _Blocks, loadings: Floats) -> Crossings | None:
    levels, clusters = blocks.held.placed.levels[blocks.firsts], blocks.held.clusters[blocks.firsts]
    counts = np.bincount(levels)
    crossing = counts[levels] > 1
    if not crossing.any():
        return None
    refuse_too_large(min(int(np.square(counts).sum()), len(blocks.groups) ** 2))
    sums = products_by_cell(blocks.own.T, loadings.T, blocks.pairs, len(levels))
    return Crossings(clusters[crossing], levels[crossing], sums[crossing], blocks.own_links[crossing])
