"""Algebra in the effects' orthonormal basis, in time that grows with the rows and not with rows × levels.

A row of the sparse matrix Z holds its level's own columns O, and then the smaller factors' dummies D. The basis is
O and (D − O·loadings)·whitener, so a sum over the rows can be taken for Z and brought into the basis last.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from betahat.model.absorb.basis import EffectBasis, Placed
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.support.arrays import Floats
from betahat.support.classes import record

#: A SciPy sparse array, or where so stated a dense one too.
Sparse = Any
_SLAB = 2**22


@record(frozen=True, eq=False)
class SparseBasis:
    """For a fit without groups."""

    effects: EffectBasis
    #: own columns of all levels × dummies; and dummies × shared columns.
    loadings: Sparse
    whitener: Floats

    @staticmethod
    def of(effects: EffectBasis) -> "SparseBasis":
        return SparseBasis(effects, *effects.factored())

    @property
    def own_count(self) -> int:
        return int(self.loadings.shape[0])

    @property
    def width(self) -> int:
        """Of Z."""
        return self.own_count + len(self.whitener)

    def matrix(self, placed: Placed, scales: Floats) -> Sparse:
        """Z, with each row times its scale."""
        own = self.effects.own(placed)
        own_places = placed.levels + self.effects.level_count * np.arange(len(own))[:, None]
        places = np.vstack([own_places, placed.places + np.int64(self.own_count)])
        dummies = np.ones((len(placed.places) - len(placed.loadings), len(scales)))
        values = np.vstack([own, dummies, placed.loadings]) * scales
        ends = np.arange(len(scales) + 1) * len(places)
        return csr_array((values.T.ravel(), places.T.ravel(), ends), (len(scales), self.width))

    def unweighted(self, rows: Rows[Stack]) -> Sparse:
        """Z for a batch, like `Rows.whitened`."""
        return self.matrix(self.effects.place(rows.batch), np.ones(rows.batch.length))

    def weighted(self, rows: Rows[Stack]) -> Sparse:
        """Z for a batch, like `Rows.q`."""
        return self.matrix(self.effects.place(rows.batch), rows.weighted(np.ones(rows.batch.length)))

    def coordinates(self, sums: Sparse) -> tuple[Sparse, Floats]:
        """From Z'V, sparse or dense, V's own coordinates in the same form, and its shared ones."""
        own = sums[: self.own_count]
        return own, self.whitener.T @ (sums[self.own_count :] - self.loadings.T @ own)

    def effects_of(self, sums: Floats) -> Floats:
        """From Z'V, what Z must multiply to give V's projection."""
        own, shared = self.coordinates(sums)
        of_dummies = self.whitener @ shared
        return np.vstack([own - self.loadings @ of_dummies, of_dummies])

    def dense(self, matrix: Sparse) -> Floats:
        """columns × rows: the basis itself, from rows of Z. It is for few levels."""
        own, shared = self.coordinates(matrix.T.toarray())
        return np.vstack([own, shared])

    def trace(self, products: Sparse) -> float:
        """From Z'AZ, the trace of A in the basis."""
        own, _, shared = self._blocks(products)
        return float(own.trace() + shared.trace())

    def squared_norm(self, products: Sparse) -> float:
        """From Z'AZ, the sum of the squares of A in the basis."""
        own, across, shared = self._blocks(products)
        step = max(_SLAB // max(self.whitener.shape[1], 1), 1)
        slabs = (across[start : start + step] @ self.whitener for start in range(0, self.own_count, step))
        return float(own.power(2).sum() + 2 * sum(np.sum(slab**2) for slab in slabs) + np.sum(shared**2))

    def _blocks(self, products: Sparse) -> tuple[Sparse, Sparse, Floats]:
        """own × own; own × what the levels leave of the dummies; and shared × shared."""
        count, products = self.own_count, products.tocsr()
        left = products[:, count:] - products[:, :count] @ self.loadings
        return products[:count, :count], left[:count], self.coordinates(left)[1] @ self.whitener
