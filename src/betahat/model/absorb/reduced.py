"""The system that the smaller factors leave once the largest is eliminated, as a dense matrix for each group.

It gives the exact rank of any number of factors, and their leverage.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from betahat.algebra.narrow import cross
from betahat.kernels import shares as kernels
from betahat.kernels.run_loops import ONES
from betahat.model.absorb.runs import Runs
from betahat.support.arrays import Codes, Floats, Integers
from betahat.support.classes import record
from betahat.support.lazy import lazy
from betahat.support.threads import together

#: The most levels that the smaller factors may have together, in one group; and the most entries for all groups.
MAX_SMALLER_LEVELS, _MOST_ENTRIES = 3000, 2**25
#: A pivot is rounding below this, for each cell. The weakest link leaves about 1 / levels.
_ROUNDING, _ROUNDING_WITH_TRENDS = 1e-14, 1e-12
#: Leverage has its digits if each pivot is at least this share of its level's weight.
_SOUND_PIVOT = 1e-9
#: BLAS does a product this many times as fast as a loop over entries.
_DENSE_SPEED = 60
#: Up to this side, the products of dense shares are too small for BLAS to share among threads.
_SHORT_SIDE = 64


def places_of(groups: Codes, count: int) -> tuple[Codes, int] | None:
    """Each level's row in the stacked matrices, and their side; None past the limit."""
    sizes = np.bincount(groups, minlength=count)
    side = int(sizes.max())
    if side > MAX_SMALLER_LEVELS or count * side * side > _MOST_ENTRIES:
        return None
    order = np.argsort(groups, kind="stable")
    within = np.empty(len(groups), np.int32)
    within[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return (groups * side + within).astype(np.int32), side


@record(frozen=True, eq=False)
class Shares:
    """A sparse matrix, runs × places: the weight that each run has in each level of the smaller factors.

    If the largest factor has trends, all the runs follow again for each, with the weights times its loadings.
    """

    ends: Integers
    touched: Codes
    amounts: Floats
    groups: int
    side: int

    @property
    def parts(self) -> tuple[Integers, Codes, Floats]:
        return self.ends, self.touched, self.amounts

    @lazy
    def is_dense(self) -> bool:
        pairs = float(np.square(np.diff(self.ends), dtype=np.float64).sum())
        return self.groups == 1 and _DENSE_SPEED * pairs > (len(self.ends) - 1) * self.side * (
            self.side + 2 * _DENSE_SPEED
        )

    def slabs(self) -> Iterator[tuple[slice, Floats]]:
        """For one group: some runs at a time, written out."""
        runs, step = len(self.ends) - 1, max(2**20 // self.side, 1)
        for start in range(0, runs, step):
            ends = self.ends[start : start + step + 1]
            slab, entries = np.zeros((len(ends) - 1, self.side)), slice(ends[0], ends[-1])
            slab[np.repeat(np.arange(len(slab)), np.diff(ends)), self.touched[entries]] = self.amounts[entries]
            yield slice(start, start + len(slab)), slab

    def matrix(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array((self.amounts, self.touched, self.ends), (len(self.ends) - 1, self.groups * self.side))

    def over(self, totals: Floats) -> "Shares":
        return Shares(
            self.ends, self.touched, self.amounts / np.repeat(totals, np.diff(self.ends)), self.groups, self.side
        )


class Reduced:
    def __init__(self, runs: Runs, places: Codes, groups: int, side: int, threads: int | None) -> None:
        self.runs, self.places, self.groups, self.side, self._threads = runs, places, groups, side, threads

    def _places_in(self, runs: Runs) -> Codes:
        return runs.codes if self.groups == 1 else self.places[runs.codes]

    def _shares(self, runs: Runs) -> Shares:
        places, count, own = self._places_in(runs), len(runs.totals), [ONES, *runs.own_loadings]
        room, scratch = len(own) * places.size + 1, np.zeros(self.groups * self.side)
        ends, touched, amounts = np.zeros(len(own) * count + 1, np.int64), np.empty(room, np.int32), np.empty(room)
        for k, loadings in enumerate(own):
            sparse = ends[k * count :], touched, amounts
            kernels.find_shares(runs.starts, places, runs.loadings, runs.weights, loadings, scratch, *sparse)
        # The untouched rest of these arrays takes no memory.
        return Shares(ends, touched[: ends[-1]], amounts[: ends[-1]], self.groups, self.side)

    def _of_short_side(self, runs: Runs) -> Floats:
        """What the largest factor explains of the dummies' products, from shares that are never sparse."""
        step = max(2**16 // self.side, 1)

        def explained(own: Floats) -> Floats:
            total = np.zeros((self.side, self.side))
            for start in range(0, len(runs.totals), step):
                starts, totals = runs.starts[start : start + step + 1], runs.totals[start : start + step]
                slab = np.zeros((len(totals), self.side))
                kernels.dense_shares(starts, runs.codes, runs.loadings, runs.weights, own, totals**-0.5, slab)
                total += cross(slab.T, slab.T)
            return total

        return np.asarray(np.sum(together(explained, [ONES, *runs.own_loadings], self._threads), 0))

    def _system(self, runs: Runs) -> tuple[Floats, Floats]:
        """groups × side: each level's weight. And the matrices."""
        sums, totals = np.zeros((self.groups * self.side, self.side, 2)), np.tile(runs.totals, len(runs.own))
        half = sums[..., 0].reshape(self.groups, self.side, self.side)
        kernels.add_rows(self._places_in(runs), runs.loadings, runs.weights, sums)
        weights = 2 * np.einsum("gii->gi", half)
        if self.groups == 1 and self.side <= min(_SHORT_SIDE, 4 * runs.codes.size / len(runs.totals)):
            return weights, half + half.mT - self._of_short_side(runs)
        shares = self._shares(runs)
        if not shares.is_dense:
            kernels.subtract_runs(*shares.parts, totals, sums)
        matrices = half + half.mT
        for some, slab in shares.slabs() if shares.is_dense else ():
            slab /= np.sqrt(totals[some, None])
            matrices[0] -= slab.T @ slab
        return weights, matrices

    @lazy
    def _unweighted(self) -> tuple[Floats, Floats, list[Integers]]:
        """Also each group's independent levels. Weights would change nothing but the rounding."""
        from scipy.linalg.lapack import dpstrf

        weights, matrices = self._system(self.runs.unweighted())
        cells = weights.sum(1)
        limits = _ROUNDING_WITH_TRENDS * cells if self.runs.has_trends else _ROUNDING * cells + 1e-10
        independent = []
        for matrix, limit in zip(matrices, limits, strict=True):
            # LAPACK takes the first pivot whatever its size.
            _, order, rank, _ = dpstrf(matrix, tol=limit, lower=True)
            independent.append(order[: rank if matrix.diagonal().max() > limit else 0] - 1)
        return weights, matrices, independent

    @property
    def ranks(self) -> Integers:
        return np.array([len(levels) for levels in self._unweighted[2]], np.int64)

    @lazy
    def means(self) -> Shares:
        """The runs' means of the dummies."""
        return self._shares(self.runs).over(np.tile(self.runs.totals, len(self.runs.own)))

    @property
    def whiteners(self) -> Floats | None:
        """groups × side × rank: combinations of the dummies that are orthonormal within runs.

        None if the weights are so uneven, or slopes so nearly dependent, that rounding would spoil those.
        """
        whiteners, least_pivot = self._inverse_roots
        return whiteners if least_pivot >= _SOUND_PIVOT else None

    @property
    def can_solve(self) -> bool:
        """With trends, the rank's own test has kept the pivots above rounding, and iterations make up the rest."""
        return self._inverse_roots[1] > 0 if self.runs.has_trends else self.whiteners is not None

    @lazy
    def _inverse_roots(self) -> tuple[Floats, float]:
        """Also the least share of a level's weight that is left in its pivot, which is 0 if one has failed."""
        from scipy.linalg.lapack import dpotrf, dtrtri

        weights, matrices, independent = self._unweighted
        if len(self.runs.weights) and not self.runs.has_trends:
            weights, matrices = self._system(self.runs)
        whiteners, least_pivot = np.zeros((self.groups, self.side, int(self.ranks.max()))), 1.0
        for whitener, matrix, levels, sizes in zip(whiteners, matrices, independent, weights, strict=True):
            if len(levels):
                factor, failed = dpotrf(matrix[np.ix_(levels, levels)], lower=True, overwrite_a=True)
                if failed:
                    return whiteners, 0.0
                least_pivot = min(least_pivot, (factor.diagonal() ** 2 / sizes[levels]).min())
                whitener[levels, : len(levels)] = dtrtri(factor, lower=True, overwrite_c=True)[0].T
        return whiteners, least_pivot

    def solve(self, sums: Floats) -> Floats:
        """columns × levels."""
        whiteners, placed = self._inverse_roots[0], np.zeros((self.groups * self.side, len(sums)))
        placed[self.places] = sums.T
        effects = whiteners @ (whiteners.mT @ placed.reshape(self.groups, self.side, -1))
        return np.asarray(effects.reshape(placed.shape)[self.places].T)
