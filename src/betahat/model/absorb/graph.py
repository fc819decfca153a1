"""How the levels of the absorbed factors hang together: connected sets, rank and what is not identified."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import combinations, groupby

import numpy as np

from betahat.algebra.scaling import Scaling
from betahat.formula.syntax import Node
from betahat.kernels import run_loops as kernels
from betahat.kernels.double import Doubles
from betahat.kernels.padded import as_padded
from betahat.model.absorb.basis import EffectBasis, SharedColumns
from betahat.model.absorb.cells import Cells, Factor
from betahat.model.absorb.index import LevelIndex, Located, by_size
from betahat.model.absorb.projection import Projector, Sets
from betahat.model.absorb.reduced import MAX_SMALLER_LEVELS, Reduced, places_of
from betahat.model.absorb.runs import Runs, level_weights
from betahat.model.absorb.trends import Trend, fit_trends
from betahat.support.arrays import Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.errors import DataError, LimitError
from betahat.support.lazy import lazy
from betahat.support.threads import threads_for

#: A sum of the null vector's entries that is larger than this is not rounding. The entries are about 1.
NOT_ZERO = 1e-6
#: So many cells for each level of the smaller factors are mostly enough to show their rank.
_SAMPLE_CELLS_EACH = 10
#: With so many, few pairs of rows differ in one factor alone.
_MANY_FACTORS = 5


@record(eq=False)
class Graph:
    index: LevelIndex
    factors: list[Factor]
    #: Each cell's, in working units.
    weights: Floats | None
    group_count: int
    threads: int | None
    #: Each trend's, for the cells.
    loadings: Sequence[Floats] = ()
    #: Whether cell k is row k, as it is for data in memory.
    cells_are_rows: bool = False

    @staticmethod
    def of(
        index: LevelIndex,
        cells: Cells,
        variables: Sequence[tuple[int, Node]],
        scaling: Scaling,
        group_count: int,
        threads: int | None,
    ) -> "Graph":
        """Its index has the trends in these factors and variables, fitted to the cells."""
        weights = None if cells.weights is None else scaling.working_weights(cells.weights)
        trends: list[Trend] = []
        loadings: list[Floats] = []
        for f, places in groupby(range(len(variables)), lambda k: variables[k][0]):
            nodes, values = zip(*((variables[k][1], cells.values[k]) for k in places), strict=True)
            factor, given = cells.factors[f], kernels.ONES if weights is None else weights
            found = fit_trends(f, nodes, values, factor.codes, given, level_weights(factor, weights))
            trends, loadings = trends + found[0], loadings + found[1]
        index, cells_are_rows = replace(index, trends=trends), cells.codes_of_rows is not None
        threads = threads_for(len(cells.factors[0].codes), threads)
        return Graph(index, cells.factors, weights, group_count, threads, loadings, cells_are_rows)

    @property
    def part_loadings(self) -> list[Floats | None]:
        return [*[None] * len(self.factors), *self.loadings]

    @property
    def _of_parts(self) -> list[Factor]:
        return [self.factors[factor] for factor in self.index.owners]

    def of_factors(self, chosen: Sequence[int]) -> "Graph":
        """Without any trends."""
        if len(chosen) == len(self.index.owners):
            return self
        index = self.index
        groups = None if index.groups is None else [index.groups[f] for f in chosen]
        index = LevelIndex([index.columns[f] for f in chosen], [index.keys[f] for f in chosen], groups)
        return Graph(index, [self.factors[f] for f in chosen], None, self.group_count, self.threads)

    @lazy
    def sets(self) -> dict[tuple[int, int], Sets]:
        """For each pair of factors, the larger first."""
        found = {}
        for a, b in combinations(by_size(self.index.sizes), 2):
            larger, smaller = self.factors[a], self.factors[b]
            partner, names = np.full(len(larger.keys), -1, np.int32), np.arange(len(smaller.keys), dtype=np.int32)
            count = kernels.connect(larger.codes, smaller.codes, partner, names)
            found[a, b] = Sets(count, names[partner], names)
        return found

    @lazy
    def _runs(self) -> Runs:
        trends = [(trend.factor, each) for trend, each in zip(self.index.trends, self.loadings, strict=True)]
        return Runs.of(self.factors, self.weights, trends, self.threads)

    def _reduced_of(self, runs: Runs) -> Reduced | None:
        groups = [self.index.groups_of(self.index.owners[part]) for part in runs.smaller]
        found = places_of(np.concatenate(groups), self.group_count) if groups else None
        return None if found is None else Reduced(runs, found[0], self.group_count, found[1], self.threads)

    @lazy
    def _reduced(self) -> Reduced | None:
        return self._reduced_of(self._runs)

    def projector(self) -> Projector:
        return Projector(self._of_parts, self.weights, self._runs, self.sets, lambda: self._reduced, self.threads)

    def _by_group(self, factor: int, marked: Mask | None = None) -> Integers:
        return np.bincount(self.index.groups_of(factor), marked, self.group_count).astype(np.int64)

    @lazy
    def ranks(self) -> tuple[Integers, bool]:
        """The rank of the dummies in each group, and whether it is exact.

        Each factor adds at most its levels, less the connected sets that it forms with any one larger factor.
        That is exact for two factors. A trend adds at most one for each level that can tell its slope.
        """
        order, trends = by_size(self.index.sizes), self.index.trends
        ranks, none = self._by_group(order[0]), np.zeros(self.group_count, np.int64)
        ranks += sum((self._by_group(each.factor, each.scales > 0) for each in trends if each.factor == order[0]), none)
        most = sum((self._by_group(each.factor, each.scales > 0) for each in trends if each.factor != order[0]), none)
        for k, factor in enumerate(order[1:], 1):
            most = most + reduce(np.minimum, [self._free_levels(larger, factor) for larger in order[:k]])
        if len(order) <= (1 if trends else 2):
            return ranks + most, True
        if not trends:
            ways: list[Callable[[], Integers | None]] = [self._deduced_ranks, partial(self._reached_in_sample, most)]
            for way in reversed(ways) if len(order) >= _MANY_FACTORS else ways:
                if (found := way()) is not None:
                    return ranks + found, True
        return (ranks + most, False) if self._reduced is None else (ranks + self._reduced.ranks, True)

    def _reached_in_sample(self, most: Integers) -> Integers | None:
        """The most that the smaller factors can add to the rank, if a few of the runs already give that."""
        cells = _SAMPLE_CELLS_EACH * int(self._runs.firsts[-1])
        if 8 * cells > self._runs.starts[-1] or self._reduced is None:
            return None
        reduced = self._reduced_of(self._runs.sample(cells))
        return most if reduced and np.array_equal(reduced.ranks, most) else None

    def _free_levels(self, larger: int, factor: int) -> Integers:
        """In each group: the factor's levels, less the connected sets that it forms with the larger one."""
        firsts = self.sets[larger, factor].of_smaller == np.arange(self.index.sizes[factor])
        return self._by_group(factor) - self._by_group(factor, firsts)

    def _deduced_ranks(self) -> Integers | None:
        """What the smaller factors add to the rank, if that follows from pairs of rows. It mostly does, and quickly.

        Effects that sum to 0 in every row are equal at two levels if two rows differ in those alone. A factor whose
        levels are all joined so can be set aside, and the last one left is a case of two factors.
        """
        runs, ranks = self._runs, np.zeros(self.group_count, np.int64)
        free = [self._free_levels(runs.largest, factor) for factor in runs.smaller]
        pending = [line for line, each in enumerate(free) if each.any()][::-1]
        while len(pending) > 1:
            for line in pending:
                others, most = [k for k in pending if k != line], np.maximum(self._by_group(runs.smaller[line]) - 1, 0)
                if (free[line] == most).all() and runs.fixes(line, others, int(most.sum())):
                    pending, ranks = others, ranks + most
                    break
            else:
                return None
        return ranks + free[pending[0]] if pending else ranks

    def basis(self, what: str) -> EffectBasis:
        if len(self.factors) == 1:
            return EffectBasis(self.index, level_weights(self.factors[0], self.weights))
        if self._reduced is None:
            raise LimitError(
                f"{what} needs the leverage of the absorbed effects. That is computed for one factor of any size and "
                f"others with up to {MAX_SMALLER_LEVELS:,} levels together (fewer in many groups), but here those have "
                f"{self._runs.firsts[-1]:,}. Use classical, HC1 or CR1 errors, or absorb fewer levels."
            )
        if self._reduced.whiteners is None:
            raise DataError(
                f"{what} needs the leverage of the absorbed effects, which weights this uneven leave without "
                "digits. Use classical, HC1 or CR1 errors, or leave out the rows with the least weight."
            )
        shared = SharedColumns(self._reduced.places, self._reduced.means, self._reduced.whiteners)
        return EffectBasis(self.index, self._runs.totals, shared)

    def normalise(self, effects: list[Floats]) -> list[Floats]:
        """Put each smaller factor's first level in each connected set at 0, with the largest factor making up for it.

        Where there is only one set, that is left to the table of effects.
        """
        for (larger, smaller), connected in self.sets.items():
            if larger == self.index.largest and connected.count > 1:
                order = self.factors[smaller].keys.order()
                names, firsts = np.unique(connected.of_smaller[order], return_index=True)
                base = np.zeros_like(effects[smaller])
                base[names] = effects[smaller][order[firsts]]
                effects[smaller] -= base[connected.of_smaller]
                effects[larger] += base[connected.of_larger]
        return effects

    def null_vector(self) -> list[Floats]:
        """Random effects, less what the cells recover of them. Weights would change nothing but the difficulty."""
        factors, runs, rng = self._of_parts, self._runs.unweighted(), np.random.default_rng(0)
        weights = self.weights if runs.has_trends else None
        reduced = (lambda: self._reduced) if weights is self.weights else cache(partial(self._reduced_of, runs))
        projector = Projector(factors, weights, runs, self.sets, reduced, self.threads)
        null, kept = [rng.standard_normal(len(factor.keys)) for factor in factors], factors[0].codes >= 0
        for entries, trend in zip(null[len(self.factors) :], self.index.trends, strict=True):
            entries *= trend.scales > 0
        located = Located([factor.codes for factor in factors], list(map(Doubles, self.loadings)))
        given = kernels.ONES if weights is None else weights

        def recovered(cells: Floats) -> list[Floats]:
            sums = [
                kernels.level_products(each.codes, given, cells, kernels.ONES if own is None else own, len(each.keys))
                for each, own in zip(factors, self.part_loadings, strict=True)
            ]
            goal = np.array([1e-18 * (cells if weights is None else np.where(kept, weights, 0) * cells) @ cells])
            return projector.solve([as_padded(each[:, None]) for each in sums], 1, lambda _: goal, lambda: cells[None])[
                0
            ]

        for _ in range(2):
            cells = kept * located.total(null)
            null = [entries - part[:, 0] for entries, part in zip(null, recovered(cells), strict=True)]
        return null
