"""An orthonormal basis of the absorbed effects, row by row.

It has two parts. The *own* columns are nonzero only in the rows of one level of the largest factor. The *shared*
columns are combinations of the smaller factors' dummies, less their means in those levels. Like `Rows.whitened`,
both are given before weighting.
"""

from collections.abc import Sequence
from dataclasses import field, fields
from itertools import product
from typing import Any

import numpy as np

from betahat.algebra.narrow import mixed
from betahat.kernels import shares as kernels
from betahat.model.absorb.index import LevelIndex, by_size
from betahat.model.absorb.reduced import Shares
from betahat.sources.base import Batch
from betahat.support.arrays import Codes, Floats
from betahat.support.classes import record
from betahat.support.lazy import lazy

_SLAB = 2**21


@record(frozen=True, eq=False)
class Placed:
    """Some rows' levels. A row that has none is put in the first."""

    #: Of the largest factor.
    levels: Codes
    #: lines × rows, as `Reduced` numbers them.
    places: Codes
    #: trends × rows: for the largest factor's trends, and for the last lines.
    own_loadings: Floats
    loadings: Floats

    @property
    def lines(self) -> list[tuple[Codes, Floats | None]]:
        return list(zip(self.places, [*[None] * (len(self.places) - len(self.loadings)), *self.loadings], strict=True))

    def __getitem__(self, rows: Any) -> "Placed":
        return Placed(self.levels[rows], self.places[:, rows], self.own_loadings[:, rows], self.loadings[:, rows])

    @staticmethod
    def joined(parts: list["Placed"]) -> "Placed":
        return Placed(*(np.hstack([getattr(part, each.name) for part in parts]) for each in fields(Placed)))


@record(frozen=True, eq=False)
class SharedColumns:
    places: Codes
    means: Shares
    #: groups × side × columns.
    whiteners: Floats


class EffectBasis:
    def __init__(self, index: LevelIndex, totals: Floats, shared: SharedColumns | None = None) -> None:
        """`totals` are the weights of the largest factor's levels. Without `shared`, it spans only that factor."""
        self._index, self._totals, self._shared = index, totals, shared

    @property
    def level_count(self) -> int:
        return len(self._totals)

    @property
    def has_trends(self) -> bool:
        return bool(self._index.trends)

    @property
    def own_width(self) -> int:
        return self._index.owners.count(self._index.largest)

    @property
    def shared_width(self) -> int:
        return 0 if self._shared is None else self._shared.whiteners.shape[2]

    def place(self, batch: Batch) -> Placed:
        largest, *smaller = by_size(self._index.sizes)
        located, trends = self._index.locate(batch), self._index.trends
        codes, first = [np.maximum(each, 0) for each in located.factor_codes], 0
        smaller += [trend.factor for trend in trends if trend.factor != largest]
        smaller = [] if self._shared is None else smaller
        places = np.empty((len(smaller), batch.length), np.int32)
        for row, factor in zip(places, smaller, strict=True):
            assert self._shared is not None
            row[:], first = self._shared.places[codes[factor] + first], first + self._index.sizes[factor]
        if self._shared is not None and self._index.groups is not None:
            # So that a row which was left out stays inside the matrices of its level's group.
            side = self._shared.means.side
            places = self._index.groups[largest][codes[largest]] * np.int32(side) + places % np.int32(side)
        loadings = np.array([each.hi for each in located.loadings]).reshape(len(trends), batch.length)
        is_own = np.array([trend.factor == largest for trend in trends], bool)
        is_shared = ~is_own & (self._shared is not None)
        return Placed(codes[largest], places, loadings[is_own], loadings[is_shared])

    def own(self, placed: Placed) -> Floats:
        """own columns × rows."""
        constant = self._totals[placed.levels] ** -0.5
        return np.vstack([constant, constant * placed.own_loadings])

    def shared(self, placed: Placed) -> Floats:
        """shared columns × rows."""
        if self._shared is None:
            return np.zeros((0, len(placed.levels)))
        means, whiteners = self._shared.means, self._shared.whiteners
        stacked = whiteners.reshape(means.groups * means.side, -1)
        levels, which = np.unique(placed.levels, return_inverse=True)
        constant, *trends = (each @ stacked for each in self._means_of(levels))
        columns: Floats = -constant[which]
        for means_of_trend, loadings in zip(trends, placed.own_loadings, strict=True):
            columns -= means_of_trend[which] * loadings[:, None]
        for places, own in placed.lines:
            columns += stacked[places] if own is None else stacked[places] * own[:, None]
        return columns.T

    def as_effects(self, mixing: Floats) -> tuple[Floats, Floats]:
        """Combinations of the shared and then the own columns, as what each level adds to a row.

        They are own columns × combinations × the largest factor's levels, and combinations × places.
        """
        shared, own = np.split(mixing, [self.shared_width], 1)
        loadings, whitener = self.factored()
        by_place = mixed(shared, whitener.T)
        by_level = (own - by_place @ loadings.T).reshape(len(mixing), self.own_width, self.level_count)
        return np.ascontiguousarray(by_level.swapaxes(0, 1) * self._totals**-0.5), by_place

    def factored(self) -> tuple[Any, Floats]:
        """The shared columns are (dummies − own columns · the first) · the second.

        The first is sparse, with a row for each level in one own column after another; the groups' dummies stand side
        by side.
        """
        from scipy.sparse import csr_array

        if self._shared is None:
            return csr_array((self.own_width * self.level_count, 0)), np.zeros((0, 0))
        means, whiteners = self._shared.means.over(np.tile(self._totals**-0.5, self.own_width)), self._shared.whiteners
        return means.matrix(), whiteners.reshape(means.groups * means.side, self.shared_width)

    def coordinates(self, parts: Sequence[Floats]) -> Floats:
        """From rows × levels for each part of the effects, to rows × the shared and then the own columns."""
        index, first_trend = self._index, len(self._index.keys)
        largest, *smaller = by_size(index.sizes)
        own = np.hstack(
            [part * self._totals**-0.5 for part, f in zip(parts, index.owners, strict=True) if f == largest]
        )
        if self._shared is None:
            return own
        smaller += [first_trend + k for k, trend in enumerate(index.trends) if trend.factor != largest]
        loadings, whitener = self.factored()
        dummies = np.zeros((len(own), len(whitener)))
        dummies[:, self._shared.places] = np.hstack([parts[k] for k in smaller])
        return np.hstack([mixed(dummies - own @ loadings, whitener), own])

    def _means_of(self, levels: Codes) -> list[Any]:
        """For each own column, a sparse matrix of these levels × places."""
        assert self._shared is not None
        matrix = self._shared.means.matrix()
        return [matrix[levels + k * self.level_count] for k in range(self.own_width)]

    def leverage(self, placed: Placed) -> Floats:
        """The squares of all of a row's columns, without writing them out."""
        leverage: Floats = (1 + np.square(placed.own_loadings).sum(0)) / self._totals[placed.levels]
        if self._shared is None:
            return leverage
        if self.has_trends:
            step = max(_SLAB // self._shared.means.side, 1024)
            starts = range(0, max(len(leverage), 1), step)
            leverage += np.concatenate([self._shared_squares(placed[start : start + step]) for start in starts])
            return leverage
        inverse, of_runs = self._inverse, self._run_squares
        squares = np.empty(len(leverage))
        kernels.row_squares(
            placed.levels, np.ascontiguousarray(placed.places), *self._shared.means.parts, inverse, squares
        )
        return leverage + np.maximum(squares + of_runs[placed.levels], 0)

    def _shared_squares(self, placed: Placed) -> Floats:
        """With trends: (d − Σ loading·m)'·inverse·(the same), where d is a row's lines and the m its run's means."""
        inverse, side = self._inverse, self._inverse.shape[1]
        levels, which = np.unique(placed.levels, return_inverse=True)
        own = list(zip(self._means_of(levels), [1.0, *placed.own_loadings], strict=True))
        lines = [(places, 1.0 if loadings is None else loadings) for places, loadings in placed.lines]
        squares = np.zeros(len(which))
        for (first, a), (second, b) in product(lines, lines):
            squares += a * b * inverse[first, second % side]
        for means, a in own:
            image = means @ inverse
            for places, b in lines:
                squares -= 2 * a * b * image[which, places % side]
            for others, b in own:
                runs = np.repeat(np.arange(len(levels)), np.diff(others.indptr))
                squares += (
                    a * b * np.bincount(runs, others.data * image[runs, others.indices % side], len(levels))[which]
                )
        return np.maximum(squares, 0)

    @lazy
    def _inverse(self) -> Floats:
        """The groups' inverses, stacked."""
        assert self._shared is not None
        whiteners = self._shared.whiteners
        return np.asarray(whiteners @ whiteners.mT).reshape(-1, self._shared.means.side)

    @lazy
    def _run_squares(self) -> Floats:
        """What they make of each run's means."""
        assert self._shared is not None
        means, inverse, squares = self._shared.means, self._inverse, np.empty(self.level_count)
        if not means.is_dense:
            kernels.run_squares(*means.parts, inverse, squares)
        for runs, slab in means.slabs() if means.is_dense else ():
            squares[runs] = np.einsum("ij,ij->i", slab @ inverse, slab)
        return squares


@record(frozen=True, eq=False)
class Widening:
    """The shared columns, and the own columns of a few levels, written out."""

    effects: EffectBasis
    #: In order.
    levels: Codes
    #: False if only standard errors are wanted, so that what one cluster fixes alone need not be found.
    is_tested: bool = field(default=True, kw_only=True)

    @property
    def width(self) -> int:
        return self.effects.shared_width + self.effects.own_width * len(self.levels)

    def columns(self, placed: Placed) -> Floats:
        own = self.effects.own(placed)[:, None] * (placed.levels == self.levels[:, None])
        return np.vstack([self.effects.shared(placed), *own])
