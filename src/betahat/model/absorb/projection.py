"""Least squares on the dummies of several factors.

The largest factor is eliminated exactly. What is left, a system in the other factors' levels, is solved by
conjugate gradients. The preconditioner takes one factor at a time: a banded Cholesky factorisation of its
block where the levels can be lined up so that it is narrow, and otherwise its diagonal. If that is slow, the
whole system is factorised where it is small enough. What is left goes to the `within` library, whose approximate
factorisation suits any graph but costs more to set up.

With trends, the whole system is factorised at once if it is small enough, and the library cannot help.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from betahat.algebra.narrow import cross
from betahat.kernels import run_loops as kernels
from betahat.kernels.banded import solve_banded
from betahat.kernels.padded import as_padded, padded_table
from betahat.kernels.sweeps import AGAINST_MEANS, APPLY, FROM_MEANS, sweep
from betahat.kernels.tracing import LANES
from betahat.model.absorb.cells import Factor
from betahat.model.absorb.reduced import Reduced
from betahat.model.absorb.runs import Runs, level_weights
from betahat.support.arrays import Array, Floats
from betahat.support.classes import record
from betahat.support.errors import DataError
from betahat.support.lazy import lazy
from betahat.support.threads import together

#: Before the library is tried, and where nothing else is left to try.
_MOST_ITERATIONS, _MOST_OF_ALL = 120, 10_000
#: With the diagonal alone, well-connected data converge in fewer iterations than this.
_PATIENCE = 25
#: How many runs show what a factor's links are like; or if they are long, the runs of so many cells.
_SAMPLE, _SAMPLE_CELLS = 4096, 2**15
#: A small factor is factorised at once, unless a cell links its level to more others than this.
_FEW_LINKS = 8


@record()
class Sets:
    """The connected sets of two factors' levels, each named by its first level of the smaller factor."""

    count: int
    of_larger: Array
    of_smaller: Array


class _Block:
    """The k-th of the smaller factors."""

    def __init__(self, runs: Runs, k: int, sets: Sets, weights: Floats) -> None:
        self._sets, self._totals, self._starts, self._weights = sets, runs.totals, runs.starts, runs.weights
        self._codes, self.span = runs.codes[k], slice(*runs.firsts[k : k + 2])
        self._solve: Callable[[Floats], Floats] | None = None
        self._tried, sample = False, min(len(self._totals), _SAMPLE, int(self._starts.searchsorted(_SAMPLE_CELLS)))
        self._link(sample)
        is_whole = sample == len(self._totals)
        if self._pairs < self._starts[sample] * (_FEW_LINKS if is_whole else 1):
            self.factorise()
        elif not is_whole:
            # Most rows link different levels, and then the diagonal is nearly a fixed share of their weights.
            self._inverse = self._totals[:sample].sum() / self._diagonal.sum() / weights

    def _link(self, runs: int) -> None:
        rows, size = self._starts[runs], self.span.stop
        diagonal, self._ends = np.zeros(size), np.zeros(runs + 1, np.int64)
        self._levels, self._shares = np.empty(rows + 1, np.int32), np.empty(rows)
        sparse = self._ends, self._levels, self._shares
        kernels.links(
            self._starts[: runs + 1],
            self._codes,
            self._weights,
            self._totals,
            np.zeros(size),
            diagonal,
            *sparse,
        )
        self._diagonal, self._pairs = diagonal[self.span], int(np.square(np.diff(self._ends)).sum())
        self._inverse = (self._diagonal > 0) / np.where(self._diagonal > 0, self._diagonal, 1.0)

    def factorise(self) -> None:
        if self._tried:
            return
        self._tried, count = True, len(self._codes)
        if len(self._ends) < len(self._starts):
            self._link(len(self._totals))
        if len(self._diagonal) < 32 or self._pairs > 50 * count + 10**6:
            return
        from scipy import sparse
        from scipy.linalg import cholesky_banded
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        size, found = len(self._diagonal), self._ends[-1]
        linking = np.flatnonzero(np.diff(self._ends))
        ends = np.append(self._ends[linking], found)
        scaled = self._shares[:found] / np.repeat(np.sqrt(self._totals[linking]), np.diff(ends))
        runs = sparse.csr_array((scaled, self._levels[:found] - self.span.start, ends), (len(linking), size))
        graph = (runs.T @ runs).tocsr()
        order = reverse_cuthill_mckee(graph, symmetric_mode=True)
        place, edges = np.argsort(order), graph.tocoo()
        rows, columns = place[edges.row], place[edges.col]
        below = rows > columns
        width = int((rows - columns).max(initial=0))
        if size * width > 4 * count + 10**6 or size * width**2 > 1000 * count + 10**9:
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
        self._solve = lambda residual: solve_banded(factor, residual.take(order, 1)).take(place, 1)

    def precondition(self, residual: Floats) -> Floats:
        # The factor allows for the block's null direction, so that every block's eigenvalues centre on 1.
        return self._solve(residual) if self._solve else residual * (self._inverse * (1 - 1 / residual.shape[1]))


class Projector:
    """Sums and effects are padded tables, levels × columns, one for each part."""

    def __init__(
        self,
        factors: Sequence[Factor],
        weights: Floats | None,
        runs: Runs,
        sets: dict[tuple[int, int], Sets],
        reduced: Callable[[], Reduced | None],
        threads: int | None,
    ) -> None:
        """`factors` has that of each part."""
        self._factors, self._cell_weights, self._runs, self._sets = factors, weights, runs, sets
        self._reduced, self._threads = reduced, threads
        cells = int(runs.starts[-1])
        # A fixed number of pieces, so that the result does not depend on the threads.
        pieces = 1 if cells < 50_000 else 2 if cells < 1000 * runs.firsts[-1] else 8
        self._pieces = list(
            pairwise(runs.starts.searchsorted([cells * k // pieces for k in range(pieces + 1)]).tolist())
        )
        self._spans = [slice(*ends) for ends in pairwise(runs.firsts.tolist())]
        self._level_weights = [level_weights(factors[part], weights) for part in runs.smaller]
        self._hard = False
        self._direct = self._factorised() if runs.has_trends else None

    def _factorised(self) -> Reduced | None:
        reduced = self._reduced()
        return reduced if reduced is not None and reduced.can_solve else None

    @lazy
    def _blocks(self) -> list[_Block]:
        """For the smaller factors' own effects."""
        runs = self._runs

        def block(k: int) -> _Block:
            return _Block(runs, k, self._sets[runs.largest, runs.smaller[k]], self._level_weights[k])

        return together(block, range(len(runs.smaller) - len(runs.loadings)), self._threads)

    def prepare(self) -> None:
        """What `solve` would otherwise do when it first needs it."""
        if self._direct is None:
            _ = self._blocks

    def bulk(self, effects: Sequence[Floats]) -> Floats:
        """Each column's squares in the smaller factors' effects, before those cancel. Rounding is relative to it."""
        squares = np.zeros(effects[0].shape[1])
        for part, weights in zip(self._runs.smaller, self._level_weights, strict=True):
            squares += np.einsum("i,ij,ij->j", weights, effects[part], effects[part])
        return squares

    def _strengthen(self) -> None:
        self._direct = self._factorised()
        for block in () if self._direct else self._blocks:
            block.factorise()

    def _precondition(self, residual: Floats) -> Floats:
        if self._direct is not None:
            return self._direct.solve(residual)
        steps = [block.precondition(residual[:, block.span]) for block in self._blocks]
        trends = zip(self._spans[len(steps) :], self._level_weights[len(steps) :], strict=True)
        return np.concatenate([*steps, *(residual[:, span] / weights for span, weights in trends)], 1)

    def _sweep(self, mode: int, effects: Floats, means: Floats) -> Floats:
        padded, runs = as_padded(effects), self._runs
        arrays = runs.starts, runs.codes, runs.weights, runs.totals, runs.own_loadings, runs.loadings

        def piece(span: tuple[int, int]) -> Floats:
            out = padded_table(*effects.shape)
            sweep(arrays, mode, padded, means, out, span)
            return out[:, : effects.shape[1]]

        return reduce(np.add, together(piece, self._pieces, self._threads))

    def solve(
        self, sums: Sequence[Floats], width: int, goal: Callable[[Floats], Floats], rows: Callable[[], Floats]
    ) -> tuple[list[Floats], Floats]:
        """The effects of `width` columns, from their weighted sums by level; and the cross-products that they explain.

        `goal` turns the squares explained so far into the squared error to reach. `rows` gives the columns
        themselves (columns × cells), if the library is needed.
        """
        runs = self._runs
        means = padded_table(len(runs.own) * len(runs.totals), width)
        effects, explained = [means] * len(sums), np.zeros((width, width))
        for part, own in zip(runs.own, means.reshape(len(runs.own), len(runs.totals), -1), strict=True):
            effects[part] = np.divide(sums[part], runs.totals[:, None], out=own)
            explained += cross(sums[part].T, own.T)[:width, :width]
        if not runs.smaller:
            return effects, (explained + explained.T) / 2
        target = np.concatenate([sums[part][:, :width] for part in runs.smaller])
        found, left, so_far = (
            padded_table(len(target), width),
            np.empty_like(target),
            explained.diagonal().copy(),
        )
        for start in range(0, width, LANES):
            span = slice(start, min(start + LANES, width))
            target[:, span] += self._sweep(AGAINST_MEANS, target[:, span], means[:, start:])
            solved = None if self._hard else self._iterate(target[:, span].copy(), so_far, span, goal)
            if solved is None and runs.has_trends:
                raise not_converged()
            if solved is None:
                self._hard = True
                effects = self._by_library(rows())
                return effects, np.sum([a.T @ b for a, b in zip(effects, sums, strict=True)], 0)[:width, :width]
            found[:, span], left[:, span] = solved
            self._sweep(FROM_MEANS, solved[0], means[:, start:])
        for part, levels in zip(runs.smaller, self._spans, strict=True):
            effects[part] = found[levels]
        # With the residuals' term, the error here is of the second order in that of the effects.
        explained = explained + cross(target.T, found.T[:width]) + cross(found.T[:width], left.T)
        return effects, (explained + explained.T) / 2

    def _iterate(
        self, residual: Floats, explained: Floats, span: slice, goal: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats] | None:
        """The solution and its residual. Arrays here are columns × levels, along which NumPy is quick."""
        residual = residual.T.copy()
        solution, direction = np.zeros((2, *residual.shape))
        before, gain = np.full(len(residual), np.inf), np.zeros(len(residual))
        for iteration in range(_MOST_OF_ALL if self._runs.has_trends else _MOST_ITERATIONS):
            if iteration == _PATIENCE:
                self._strengthen()
                before[:] = np.inf
            step = self._precondition(residual)
            size = np.einsum("ij,ij->i", residual, step)
            # The last gain shows how far the preconditioned residual understates the error.
            active = size * np.maximum(gain / before, 1) > goal(explained)[span]
            if not active.any():
                return solution.T, residual.T
            direction = (step + direction * (size / before)[:, None]) * active[:, None]
            image = self._sweep(APPLY, direction.T, direction[:0]).T.copy()
            curvature = np.einsum("ij,ij->i", direction, image)
            if not (curvature > 0)[active].all():
                return None
            length = active * size / np.where(active, curvature, 1.0)
            solution += direction * length[:, None]
            residual -= image * length[:, None]
            before, gain = np.where(active, size, np.inf), length * size
            explained[span] += gain
        return None

    @property
    def used_library(self) -> bool:
        return self._hard

    def _by_library(self, columns: Floats) -> list[Floats]:
        import within

        kept = self._factors[0].codes >= 0
        codes = np.array([factor.codes[kept] for factor in self._factors], np.uint32).T
        weights = None if self._cell_weights is None else self._cell_weights[kept]
        result = within.solve_batch(codes, columns[:, kept].T, weights, within.LsmrOptions(1e-13, _MOST_OF_ALL))
        if not all(result.converged):
            raise not_converged()
        return np.split(as_padded(result.x), np.cumsum([len(factor.keys) for factor in self._factors])[:-1])


def not_converged() -> DataError:
    return DataError(
        "The absorbed effects did not converge, so there is no result. The factors are very weakly connected, or the "
        "weights very uneven. Absorb fewer factors, or fit the largest connected set of levels alone."
    )
