"""Least squares on the dummies of several factors.

The largest factor is eliminated exactly. What is left, a system in the other factors' levels, is solved by
conjugate gradients. The preconditioner takes one factor at a time: a banded Cholesky factorisation of its
block where the levels can be lined up so that it is narrow, and otherwise its diagonal. Data on which that
is slow go to the `within` library, whose approximate factorisation suits any graph but costs more to set up.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from betahat.absorb.graph import Factor, Sets, by_size
from betahat.arrays import Floats
from betahat.chunk import aligned_zeros
from betahat.errors import DataError
from betahat.kernels import levels as kernels
from betahat.kernels.tracing import LANES
from betahat.threads import ordered_map

_MOST_ITERATIONS, _MOST_LIBRARY_ITERATIONS = 120, 10_000
#: With the diagonal alone, well-connected data converge in fewer iterations than this.
_PATIENCE = 25
_APPLY, _AGAINST_MEANS, _FROM_MEANS = range(3)
_NO_WEIGHTS = np.zeros(0)


class _Block:
    """One of the smaller factors, with its rows in runs."""

    def __init__(self, factor: Factor, sets: Sets, projector: "Projector", codes: np.ndarray) -> None:
        size, starts = len(factor.keys), projector.starts
        self._sets, self._totals = sets, projector.totals
        self._diagonal, self._ends = np.zeros(size), np.zeros(len(starts), np.int64)
        self._levels, self._shares = np.empty(len(codes) + 1, np.int32), np.empty(len(codes))
        sparse = self._ends, self._levels, self._shares
        kernels.links(starts, codes, projector.weights, self._totals, np.zeros(size), self._diagonal, *sparse)
        self._inverse = (self._diagonal > 0) / np.where(self._diagonal > 0, self._diagonal, 1.0)
        self._pairs = int(np.square(np.diff(self._ends)).sum())
        self._solve: Callable[[Floats], Floats] | None = None
        self._rows, self._tried = len(codes), False
        if self._pairs < len(codes):
            self.factorise()

    def factorise(self) -> None:
        if self._tried or self._pairs > 50 * self._rows + 10**6:
            return
        from scipy import sparse
        from scipy.linalg import cho_solve_banded, cholesky_banded
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        self._tried, size, found = True, len(self._diagonal), self._ends[-1]
        scaled = self._shares[:found] / np.repeat(np.sqrt(self._totals), np.diff(self._ends))
        runs = sparse.csr_array((scaled, self._levels[:found], self._ends), (len(self._totals), size))
        graph = (runs.T @ runs).tocsr()
        order = reverse_cuthill_mckee(graph, symmetric_mode=True)
        place, edges = np.argsort(order), graph.tocoo()
        rows, columns = place[edges.row], place[edges.col]
        below = rows > columns
        width = int((rows - columns).max(initial=0))
        if size * width > 4 * self._rows + 10**6 or size * width**2 > 1000 * self._rows + 10**9:
            return
        band = np.zeros((width + 1, size), order="F")
        band[(rows - columns)[below], columns[below]] = -edges.data[below]
        # One level in each connected set is held down, since the set's effects can all move together.
        held = self._sets.of_smaller == np.arange(size)
        band[0] = (self._diagonal * (1 + held) + (self._diagonal <= 0))[order]
        try:
            factor = cholesky_banded(band, lower=True, overwrite_ab=True, check_finite=False)
        except np.linalg.LinAlgError:  # Weights so uneven that the block is singular to rounding.
            return
        self._solve = lambda residual: cho_solve_banded((factor, True), residual[order], check_finite=False)[
            place
        ]

    def precondition(self, residual: Floats) -> Floats:
        return self._solve(residual) if self._solve else residual * self._inverse[:, None]


class Projector:
    """`totals` are the weights of the largest factor's levels."""

    def __init__(
        self,
        factors: Sequence[Factor],
        sets: dict[tuple[int, int], Sets],
        weights: Floats | None,
        totals: Floats,
        threads: int | None,
    ) -> None:
        self.factors, self.row_weights, self._threads = factors, weights, threads
        self.largest, *self._others = by_size([len(factor.keys) for factor in factors])
        self.starts, self.totals = (
            np.append(0, np.cumsum(factors[self.largest].counts)),
            np.ascontiguousarray(totals),
        )
        self._firsts = np.cumsum([0, *(len(factors[f].keys) for f in self._others)])
        self._codes = np.empty((len(self._others), self.starts[-1]), np.int32)
        self.weights = _NO_WEIGHTS if weights is None else np.empty(self.starts[-1])
        # A fixed number of parts, so that the result does not depend on the threads.
        parts = 1 if self.starts[-1] < 50_000 else 2 if self.starts[-1] < 40 * 8 * self._firsts[-1] else 8
        self._parts = list(
            pairwise(self.starts.searchsorted(np.linspace(0, self.starts[-1], parts + 1)).tolist())
        )
        self._hard = False

        def sort(k: int) -> None:
            given = _NO_WEIGHTS if weights is None or k else weights
            largest, codes = factors[self.largest].codes, factors[self._others[k]].codes
            kernels.into_runs(largest, self.starts.copy(), codes, self._codes[k], given, self.weights)

        def block(k: int) -> _Block:
            return _Block(factors[self._others[k]], sets[self.largest, self._others[k]], self, self._codes[k])

        list(ordered_map(sort, range(len(self._others)), threads))
        self._blocks = list(ordered_map(block, range(len(self._others)), threads))

    def _sweep(self, mode: int, effects: Floats, means: Floats) -> Floats:
        padded = _vectors(effects)

        def part(runs: tuple[int, int]) -> Floats:
            out = _vectors(effects[:0], len(effects))
            kernels.sweep(
                self.starts,
                self._codes,
                self._firsts,
                self.weights,
                self.totals,
                padded,
                means,
                out,
                *runs,
                mode,
            )
            return out[:, : effects.shape[1]]

        total: Floats = np.sum(list(ordered_map(part, self._parts, self._threads)), 0)
        return total

    def solve(
        self, sums: Sequence[Floats], goal: Callable[[Floats], Floats], rows: Callable[[], Floats]
    ) -> list[Floats]:
        """Each factor's effects (levels × columns), from the columns' weighted sums by level.

        `goal` turns the squares explained so far into the squared error to reach. `rows` gives the columns
        themselves (columns × rows), if the library is needed.
        """
        width = sums[0].shape[1]
        effects = [np.empty_like(each) for each in sums]
        explained = np.einsum("ij,ij->j", sums[self.largest], sums[self.largest] / self.totals[:, None])
        for start in range(0, width, LANES):
            span = slice(start, min(start + LANES, width))
            means = _vectors(sums[self.largest][:, span] / self.totals[:, None])
            target = np.concatenate([sums[f][:, span] for f in self._others])
            target += self._sweep(_AGAINST_MEANS, np.zeros_like(target), means)
            found = None if self._hard else self._iterate(target, explained, span, goal)
            if found is None:
                self._hard = True
                return self._by_library(rows())
            self._sweep(_FROM_MEANS, found, means)
            effects[self.largest][:, span] = means[:, : found.shape[1]]
            for f, part in zip(self._others, np.split(found, self._firsts[1:-1]), strict=True):
                effects[f][:, span] = part
        return effects

    def _iterate(
        self, residual: Floats, explained: Floats, span: slice, goal: Callable[[Floats], Floats]
    ) -> Floats | None:
        solution, direction = np.zeros_like(residual), np.zeros_like(residual)
        before, gain = np.full(residual.shape[1], np.inf), np.zeros(residual.shape[1])
        for iteration in range(_MOST_ITERATIONS):
            if iteration == _PATIENCE:
                for block in self._blocks:
                    block.factorise()
                before[:] = np.inf
            parts = np.split(residual, self._firsts[1:-1])
            step = np.concatenate(
                [block.precondition(part) for block, part in zip(self._blocks, parts, strict=True)]
            )
            size = np.einsum("ij,ij->j", residual, step)
            # The last gain shows how far the preconditioned residual understates the error.
            active = size * np.maximum(gain / before, 1) > goal(explained)[span]
            if not active.any():
                return solution
            direction = (step + direction * (size / before)) * active
            image = self._sweep(_APPLY, direction, direction[:0])
            curvature = np.einsum("ij,ij->j", direction, image)
            if not (curvature > 0)[active].all():
                return None
            length = active * size / np.where(active, curvature, 1.0)
            solution += direction * length
            residual -= image * length
            before, gain = np.where(active, size, np.inf), length * size
            explained[span] += gain
        return None

    @property
    def used_library(self) -> bool:
        return self._hard

    def _by_library(self, columns: Floats) -> list[Floats]:
        import within

        kept = self.factors[0].codes >= 0
        codes = np.array([factor.codes[kept] for factor in self.factors], np.uint32).T
        weights = None if self.row_weights is None else self.row_weights[kept]
        result = within.solve_batch(
            codes, columns[:, kept].T, weights, within.LsmrOptions(1e-13, _MOST_LIBRARY_ITERATIONS)
        )
        if not all(result.converged):
            raise not_converged()
        return np.split(np.array(result.x), np.cumsum([len(factor.keys) for factor in self.factors])[:-1])


def not_converged() -> DataError:
    return DataError(
        "The absorbed effects did not converge, so there is no result. The factors are very weakly connected, or the "
        "weights very uneven. Absorb fewer factors, or fit the largest connected set of levels alone."
    )


def _vectors(columns: Floats, length: int | None = None) -> Floats:
    """With each row padded to a vector."""
    padded = aligned_zeros((len(columns) if length is None else length) * LANES).reshape(-1, LANES)
    padded[: len(columns), : columns.shape[1]] = columns
    return padded
