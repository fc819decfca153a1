"""Taking effects out of columns, and the passes that improve the effects from what is left."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.keyed import KeyedSums, Keys, Pile
from betahat.algebra.moments import Block, Layout, Levels
from betahat.algebra.scaling import Scaling
from betahat.algebra.solution import System, solve
from betahat.kernels.double import Doubles
from betahat.kernels.padded import as_padded
from betahat.model.absorb.graph import Graph
from betahat.model.absorb.index import Located
from betahat.model.absorb.projection import Projector, not_converged
from betahat.model.group_moments import with_groups
from betahat.sources.base import Batch, Numbers, Source
from betahat.support.arrays import Codes, Floats
from betahat.support.classes import record
from betahat.support.lazy import lazy

#: After `refine`, what is within the effects is right to this share of a column's length, or is far from 0.
RESOLUTION = 1e-20
_MOST_ROUNDS = 6


@lru_cache(16)
def _with_dummies(layout: Layout, factors: int, absorbed: int) -> Layout:
    return Layout((*layout.blocks, *(Block((factors + k,), (0,)) for k in range(absorbed))))


@record(eq=False)
class Subtraction:
    """A column is its centre, plus its effects at a row's levels, plus what is within. All are in working units."""

    #: The columns as combinations of a chunk's raw ones, and those raw columns' scaling.
    columns: Floats
    scaling: Scaling
    centres: Floats
    #: For each part, columns × levels. The last `trend_count` are multiplied by the rows' loadings.
    effects: list[Doubles]
    trend_count: int = 0

    @property
    def _of_factors(self) -> list[Doubles]:
        return self.effects[: len(self.effects) - self.trend_count]

    def plus(self, change: Sequence[Doubles]) -> "Subtraction":
        return replace(self, effects=[old + new for old, new in zip(self.effects, change, strict=True)])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_recipe"}

    @lazy
    def _recipe(self) -> Floats:
        start = self.columns.shape[2]
        recipe = np.zeros((2, len(self.centres), start + sum(each.shape[1] for each in self._of_factors)))
        recipe[..., :start] = self.columns
        recipe[0, :, 0] -= self.centres
        for effects in self._of_factors:
            for half, numbers in zip(recipe, effects.halves(), strict=True):
                if numbers is not None:
                    np.negative(numbers, out=half[:, start : start + effects.shape[1]])
            start += effects.shape[1]
        return recipe

    def within(self, chunk: Chunk, located: Located, *, precise: bool) -> Chunk:
        """A dense chunk, in double-double if `precise`. Rows that have no level must not be kept in `chunk`."""
        codes = located.factor_codes
        dummies = replace(
            chunk,
            layout=_with_dummies(chunk.layout, len(chunk.codes), len(codes)),
            codes=[*chunk.codes, *codes],
            levels=(*chunk.levels, *(Levels.unnamed(each.shape[1]) for each in self._of_factors)),
        )
        # Whatever is kept of the result, the effects must cancel in double-double.
        halves = dummies.combine(self._recipe, self.scaling, halves=2 if precise or self.trend_count else 1)
        for effects, (levels, loadings) in zip(self.effects[len(codes) :], located.trends, strict=True):
            for k in range(len(self.centres)):
                left = Doubles(*halves[:, k]) - effects[k].map(partial(np.take, indices=levels)) * loadings
                halves[0, k], halves[1, k] = left.hi, left.lo
        columns = [feed(Doubles(*pair)) for pair in zip(*halves, strict=True)] if precise else [feed(halves[0].T)]
        chunk.scale_weights(self.scaling)
        layout = Layout.dense(len(self.centres) + 1)
        return Chunk(layout, columns, chunk.keep, chunk.weights, (), chunk.levels, chunk.unseen)


#: Of those codes that have occurred.
_SumsByCode = Pile[KeyedSums[Doubles]]


def _for_all(pile: _SumsByCode, count: int) -> Doubles:
    found = pile.total()
    sums = Doubles.zeros(count, *found.values.shape[1:])
    sums[found.keys.columns[0]] = found.values
    return sums


def _summed(chunk: Chunk, codes: Codes, *, products: bool) -> _SumsByCode:
    """By code: the weight and the sum of each column or, with `products`, all the moments."""
    own, keys = Keys.of([Numbers(codes, ~chunk.keep)])
    plain = replace(chunk, keep=chunk.keep.copy(), levels=())
    moments = with_groups(plain, own, len(keys), products).moments(lead=1, shift=False).unscaled()
    return Pile([KeyedSums(keys, moments.tables[0, 0] if products else moments.by_cell())])


def _times(chunk: Chunk, loadings: Doubles) -> Chunk:
    return replace(chunk, columns=[feed(Doubles(high, low) * loadings) for high, low, _ in chunk.single_columns()])


def _by_part(chunk: Chunk, located: Located) -> list[_SumsByCode]:
    sums = [_summed(chunk, codes, products=False) for codes in located.factor_codes]
    return sums + [_summed(_times(chunk, loadings), codes, products=False) for codes, loadings in located.trends]


@record(eq=False)
class Projection:
    """The passes over one source. `chunk_of` gives the raw columns, keeping only the rows of the graph's cells."""

    graph: Graph
    source: Source
    names: Sequence[str]
    batch_rows: int
    chunk_of: Callable[[Batch], Chunk]

    @lazy
    def projector(self) -> Projector:
        return self.graph.projector()

    def prepare(self) -> None:
        """Work out all that depends on the levels alone."""
        _ = self.graph.ranks
        self.projector.prepare()

    def _pass(
        self,
        subtraction: Subtraction,
        sums_of: Callable[[Chunk, Located], list[_SumsByCode]],
        counts: Sequence[int],
        *,
        products: bool,
        precise: bool = True,
    ) -> list[Doubles]:
        """Sums for each way of classing the rows by their levels; and then, with `products`, each group's moments."""
        index, chunk_of = self.graph.index, self.chunk_of

        def task(batch: Batch) -> list[_SumsByCode]:
            located = index.locate(batch)
            chunk = subtraction.within(chunk_of(batch), located, precise=precise)
            sums = sums_of(chunk, located)
            if not products:
                return sums
            if index.groups is not None:
                return [*sums, _summed(chunk, index.groups[0][located.codes[0]], products=True)]
            table = chunk.moments(shift=False).unscaled().tables[0, 0]
            return [*sums, Pile([KeyedSums(Keys((np.zeros(1, np.int32),)), table[None])])]

        # A batch pays for each level that it holds, so it should hold several rows of each.
        rows = max(self.batch_rows, min(4 * max([*counts, self.graph.group_count]), 2**22 // len(subtraction.centres)))
        piles = self.source.reduce(self.names, task, lambda a, b: list(map(Pile.__add__, a, b)), rows)
        return [_for_all(pile, count) for pile, count in zip(piles, [*counts, self.graph.group_count], strict=False)]

    def level_sums(self, subtraction: Subtraction) -> list[Doubles]:
        """For each part: levels × their weight and their sums of what is left."""
        return self._pass(subtraction, _by_part, self.graph.index.part_sizes, products=False)

    def moments(self, subtraction: Subtraction) -> Doubles:
        """groups × the moments of a constant and of what is left, which must not cancel."""
        return self._pass(subtraction, lambda *_: [], [], products=True, precise=False)[0]

    def cell_means(self, subtraction: Subtraction) -> Floats:
        """columns × cells: what is left, in a form that the `within` library can take."""
        own, cells = Keys.of([Numbers(factor.codes, factor.codes < 0) for factor in self.graph.factors])

        def by_cell(chunk: Chunk, located: Located) -> list[_SumsByCode]:
            return [_summed(chunk, cells.codes(list(map(Numbers, located.codes))), products=False)]

        (sums,) = self._pass(subtraction, by_cell, [len(cells)], products=False)
        return np.asarray((sums.hi[:, 1:] / sums.hi[:, :1])[own].T)

    def _effects(self, subtraction: Subtraction, sums: list[Doubles], lengths: Floats) -> list[Doubles]:
        """Those of what is left. `lengths` are groups × columns, and each group is solved to the same share of them."""
        if len(self.graph.factors) == 1:
            return [(each[:, 1:] / each[:, :1]).T for each in sums]
        graph, units = self.graph, np.ldexp(1.0, np.frexp(lengths)[1])
        of_levels = [units[graph.index.groups_of(f)] for f in graph.index.owners]
        found, _ = self.projector.solve(
            [as_padded(each.hi[:, 1:] / unit) for each, unit in zip(sums, of_levels, strict=True)],
            lengths.shape[1],
            lambda explained: np.maximum(1e-24 * explained, 1e-8 * RESOLUTION**2),
            lambda: self.cell_means(subtraction) / of_levels[0][graph.factors[0].codes].T,
        )
        return [
            Doubles((each[:, : unit.shape[1]] * unit).T)
            for each, unit in zip(graph.normalise(found), of_levels, strict=True)
        ]

    def refine(self, subtraction: Subtraction, lengths: Floats | None) -> tuple[Subtraction, Doubles]:
        """The effects to double-double's precision where that matters, and each group's moments within them.

        `lengths` are groups × columns, before any effects were taken out. Errors are judged against those.
        """
        index = self.graph.index
        for _ in range(_MOST_ROUNDS):
            *sums, moments = self._pass(subtraction, _by_part, index.part_sizes, products=True)
            if lengths is None:
                lengths = np.sqrt(np.diagonal(moments.hi, axis1=1, axis2=2)[:, 1:])
            change = self._effects(subtraction, sums, lengths)
            subtraction, moved = subtraction.plus(change), np.zeros(lengths.shape)
            for factor, effects, each in zip(index.owners, change, sums, strict=True):
                np.add.at(moved, index.groups_of(factor), effects.hi.T * each.hi[:, 1:])
            if _is_settled(moments, np.sqrt(np.abs(moved)), lengths):
                return subtraction, moments
        raise not_converged()


def _is_settled(moments: Doubles, moved: Floats, lengths: Floats) -> bool:
    """Whether effects of these lengths, left in the columns, change neither a digit nor the rank."""
    open_groups = np.flatnonzero((moved > RESOLUTION / 10 * lengths).any(1))
    if not len(open_groups):
        return True
    side, totals = lengths.shape[1], moments.hi[open_groups, 0, 0]
    solution = solve(System.bare(moments[open_groups, 1:, 1:], side, totals))
    errors = (np.abs(solution.rows.hi) @ moved[open_groups, :, None])[..., 0]
    return bool(solution.full_rank and (errors**2 <= 1e-16 * solution.pivots).all())
