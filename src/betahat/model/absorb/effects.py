"""The absorber that holds fitted effects."""

from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.keyed import Keys
from betahat.algebra.moments import Layout, Moments, Tally
from betahat.algebra.scaling import Scaling
from betahat.design.coding import Coding
from betahat.design.design import Design
from betahat.kernels.cell_sums import TableByCell
from betahat.kernels.double import Doubles, stacked
from betahat.kernels.padded import as_padded
from betahat.model.absorb.basis import EffectBasis
from betahat.model.absorb.cells import Cells, find_cells
from betahat.model.absorb.graph import NOT_ZERO, Graph
from betahat.model.absorb.index import LevelIndex, factor_names, key_columns, trend_names
from betahat.model.absorb.listing import effect_columns
from betahat.model.absorb.nesting import crossing_levels, is_nested
from betahat.model.absorb.reduced import MAX_SMALLER_LEVELS
from betahat.model.absorb.subtraction import RESOLUTION, Projection, Subtraction
from betahat.model.absorb.within_coding import slopes_coding, within_coding
from betahat.model.absorber import Absorber, OtherColumns
from betahat.model.cell_totals import Centred, written_out
from betahat.model.group_moments import Groups, by_group
from betahat.model.rows import require_rows
from betahat.model.stack import Stack
from betahat.model.unchanged import changed_data
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Codes, Floats, Integers, Mask
from betahat.support.classes import record

#: Columns are kept in double-double if they cancel by more than this.
_MOST_CANCELLATION = 100
#: See `OtherColumns.are_rough`.
_ROUGH = 1e-8


def counting(design: Design, batch: Batch) -> tuple[Mask, Floats | None]:
    weights, freq = design.weights(batch)
    if freq is not None:
        weights = freq if weights is None else weights * freq
    return design.present(batch), weights


def index_of(cells: Cells, columns: list[list[str]], groups: Groups | None) -> LevelIndex:
    keys = [factor.keys for factor in cells.factors]
    return LevelIndex(columns, keys, [groups.of_keys(each) for each in keys] if groups else None)


def within_moments(table: Doubles, scaling: Scaling, noise: Floats, tally: Tally, removed: Floats) -> Moments:
    """`table` holds a constant's moments with the columns, for each group if there are any. The rest are by column."""
    side = table.shape[-1]
    table[..., 0, 1:] = table[..., 1:, 0] = Doubles(0.0)
    layout = Layout.dense(side) if len(table.shape) == 2 else by_group(Layout.dense(side))
    noise = np.concatenate([np.zeros((1, 3)), noise])
    removed = np.concatenate([np.zeros((*removed.shape[:-1], 1)), removed], -1)
    return Moments(layout, {(0, 0): table}, (), np.zeros(side), scaling, noise, tally, removed)


@record(eq=False)
class Effects(Absorber):
    index: LevelIndex
    slopes: Coding
    subtraction: Subtraction
    ranks: Integers = field()
    exact: bool = field()
    overall_squares: Floats = field()
    #: With one factor, each level's weight. With several, a random combination of the dummies that is 0 in every
    #: fitted row, unless the graph can still give it.
    totals: Floats | None = None
    null: list[Floats] | None = None
    #: It grows with the rows, so it is neither saved nor sent to workers.
    graph: Graph | None = None
    #: The effects again as padded tables, where float64 holds them, for quick passes.
    padded: list[Floats] | None = None

    resolution = RESOLUTION

    def __post_init__(self) -> None:
        self.digits, self.rounding = (13.0, 1e-13) if len(self.index.owners) == 1 else (9.0, 1e-10)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "null": self.null_vector(), "graph": None, "padded": None}

    def null_vector(self) -> list[Floats] | None:
        if self.null is None and self.graph is not None and len(self.index.keys) > 1:
            self.null = self.graph.null_vector()
        return self.null

    @property
    def sizes(self) -> dict[str, int]:
        design = self.slopes.design
        return dict(zip([*factor_names(design), *trend_names(design)], self.index.part_sizes, strict=True))

    @property
    def units(self) -> Integers:
        """The power of two of each column and response."""
        return self.subtraction.scaling.columns[self.slopes.numeric]

    def coding(self, design: Design, moments: Moments) -> Coding:
        return within_coding(self.slopes)

    def chunk(self, stack: Stack, batch: Batch, *, responses: bool) -> Chunk:
        return self._within(stack, batch, responses=responses, precise=stack.cancellation > _MOST_CANCELLATION)

    def finest_chunk(self, stack: Stack, batch: Batch) -> Chunk:
        chunk, weighted = self._within(stack, batch, responses=True, precise=True), super().finest_chunk(stack, batch)
        return replace(chunk, keep=chunk.keep & weighted.keep, weights=weighted.weights)

    def _within(self, stack: Stack, batch: Batch, *, responses: bool, precise: bool) -> Chunk:
        plain = super().chunk(stack, batch, responses=responses)
        plain.keep &= ~self.index.outside(batch)
        # A row without weight took no part in the fit, so its levels may not be connected either.
        if not responses or any(each is not None and not each.all() for each in stack.design.weights(batch)):
            plain.keep &= ~self.unknown(batch)
        chunk = self.subtraction.within(plain, self.index.locate(batch), precise=precise)
        if self.subtraction.scaling:
            columns = zip(chunk.single_columns(), self.units, strict=True)
            chunk.columns = [feed(Doubles(high, low).scaled(unit)) for (high, low, _), unit in columns]
        return chunk

    def whole_columns(self, stack: Stack, batch: Batch) -> Floats:
        chunk, width = super().chunk(stack, batch, responses=True), self.slopes.width
        columns = self.slopes.columns(chunk, self.subtraction.scaling, range(width))
        return np.array([column.hi for column in columns]) - self.subtraction.centres[:width, None]

    def centred(self, stack: Stack, whole: Batch) -> Centred | None:
        slopes, subtraction = self.slopes, self.subtraction
        if subtraction.scaling:
            return None
        tables = self.padded or [as_padded(effects.hi.T) for effects in subtraction.effects]
        loadings = self._loadings_of_rows(whole)
        codes, outside = self.index.codes(whole), self.index.outside(whole)
        effects = list(map(TableByCell, [codes[factor] for factor in self.index.owners], tables, loadings))

        def chunk_of(batch: Batch) -> Chunk:
            chunk = stack.design.chunk(batch)
            chunk.keep &= ~outside[batch.start : batch.start + batch.length]
            return written_out(slopes, chunk, subtraction.scaling, range(slopes.width + 1))

        squares = stack.solution.lengths**2 - subtraction.centres**2 * stack.total_weights
        lengths = np.sqrt(np.maximum(squares, 1e-16 * stack.solution.lengths**2))
        return Centred(chunk_of, subtraction.centres, stack.solution.rows.hi, lengths, False, effects)

    def _loadings_of_rows(self, whole: Batch) -> list[Floats | None]:
        """For each part."""
        if self.graph and self.graph.cells_are_rows:
            return self.graph.part_loadings
        of_trends = self.index.loadings(whole)[0] if self.index.trends else []
        return [*[None] * len(self.index.keys), *(np.ascontiguousarray(each.hi) for each in of_trends)]

    def fitted(self, batch: Batch) -> Floats:
        responses = slice(self.slopes.width, None)
        effects = self.index.locate(batch).total([each.hi[responses] for each in self.subtraction.effects])
        total = effects + self.subtraction.centres[responses, None]
        return np.ldexp(total, self.units[responses, None])

    def unknown(self, batch: Batch) -> Mask:
        unknown = self.index.outside(batch)
        if self.index.trends:
            unknown |= self.index.loadings(batch)[1]
        if null := self.null_vector():
            located = self.index.locate(batch)
            # Far beyond the fitted rows, loadings magnify the rounding.
            reach = 1 + sum(np.abs(each.hi) for each in located.loadings) * 1e-2
            unknown |= np.abs(located.total(null)) > NOT_ZERO * reach
        return unknown

    def known_classes(self, batch: Batch, names: Sequence[str]) -> tuple[Codes, Keys] | None:
        if list(names) not in self.index.columns:
            return None
        factor = self.index.columns.index(list(names))
        return self.index.codes_of(factor, batch), self.index.keys[factor]

    def _graph(self, design: Design, source: Source | None) -> Graph:
        """A loaded model finds it again in its rows."""
        if self.graph is None:
            index, source = self.index, require_rows(source)
            variables, counted = index.trend_variables, partial(counting, design.without(index.outside))
            cells = find_cells(source, design.names, index.columns, counted, [each for _, each in variables])
            for factor, keys in zip(cells.factors, index.keys, strict=True):
                places = keys.find(factor.keys)
                if len(places) != len(keys) or (places < 0).any():
                    raise changed_data()
                factor.codes, factor.counts = (
                    np.append(places, np.int32(-1))[factor.codes],
                    factor.counts[places.argsort()],
                )
            return Graph.of(index, cells, variables, self.subtraction.scaling, len(self.ranks), source.threads)
        return self.graph

    def basis(self, design: Design, source: Source | None, what: str) -> EffectBasis:
        if self.totals is not None:
            return EffectBasis(self.index, self.totals)
        return self._graph(design, source).basis(what)

    def unnested_ranks(self, design: Design, source: Source, clusters: Sequence[str]) -> Integers:
        count, groups = len(self.index.keys), len(self.ranks)
        nested = np.array([is_nested(design, self.index, f, source, clusters, groups) for f in range(count)]).T
        ranks = self.ranks.copy()
        sizes = np.array([np.bincount(self.index.groups_of(f), minlength=groups) for f in range(count)])

        def most_for(chosen: Sequence[int]) -> Integers:
            """The rank if the factors share nothing but the constant."""
            most: Integers = sizes.take(chosen, 0).sum(0) + (1 - len(chosen))
            return most

        def share_nothing() -> bool:
            return self.exact and not self.index.trends and bool((self.ranks == most_for(range(count))).all())

        def rank_of(chosen: list[int]) -> Integers:
            if len(chosen) <= 1 or share_nothing():
                return most_for(chosen)
            return self._graph(design, source).of_factors(chosen).ranks[0]

        # As in fixest, slopes by level always count.
        of_trends = self.ranks - rank_of(list(range(count))) if self.index.trends and nested.any() else 0
        if groups == 1 and nested.any():
            return rank_of([f for f in range(count) if not nested[0, f]]) + of_trends
        pending = nested.any(1)
        while pending.any():
            pattern = nested[pending.argmax()]
            some = (nested == pattern).all(1)
            pending &= ~some
            ranks[some] = (rank_of(np.flatnonzero(~pattern).tolist()) + of_trends)[some]
        return ranks

    def in_one_cluster(self, design: Design, source: Source, clusters: Sequence[str], batch: Batch) -> Mask:
        lone = np.zeros(batch.length, bool)
        for (factor, codes), cluster in product(enumerate(self.index.codes(batch)), clusters):
            lone |= ~np.isin(codes, crossing_levels(design, self.index, factor, source, cluster))
        return lone

    def moments_within(self, columns: OtherColumns, source: Source, groups: Groups | None) -> Moments:
        variables, width = self.index.trend_variables, columns.width
        cells = find_cells(source, columns.names, self.index.columns, columns.counting, [each for _, each in variables])
        if cells.codes_of_rows:
            source = source.with_attached(cells.codes_of_rows)
        index, plain = index_of(cells, self.index.columns, groups), Scaling.identity(width + 1)
        graph = Graph.of(index, cells, variables, plain, len(self.ranks), source.threads)
        effects = [Doubles(np.zeros((width, size))) for size in graph.index.part_sizes]
        picks = stacked(Doubles(np.eye(width, width + 1, 1)))
        start = Subtraction(picks, plain, np.zeros(width), effects, len(variables))
        projection = Projection(graph, source, columns.names, columns.batch_rows, columns.chunk_of)
        if columns.are_rough:
            lengths = np.ones((len(self.ranks), width))
            table = projection.refine(start, lengths * (_ROUGH / RESOLUTION))[1]
        else:
            lengths = np.sqrt(np.diagonal(projection.moments(start).hi, axis1=1, axis2=2)[:, 1:])
            table = projection.refine(start, lengths)[1]
        pick = slice(None) if groups else 0
        # The columns were made from a fit, and are no surer than its own.
        noise = np.tile([10.0**-self.digits, 0.0, 0.0], (width, 1))
        return within_moments(table[pick], plain, noise, Tally(1, 1, 1), lengths[pick])

    def of_fit(self, design: Design, group: int | None, response: int) -> "Effects":
        slopes, old = slopes_coding(design, self.slopes.levels), self.subtraction
        columns = [*range(slopes.width), slopes.width + response]
        numeric = len(design.products) + 1
        scaling = old.scaling.picked([*range(numeric), numeric + response])
        own = slopes.on_raw(Doubles(np.eye(len(columns))))
        effects = [each[columns] for each in old.effects]
        subtraction = Subtraction(own, scaling, old.centres[columns], effects, old.trend_count)
        overall = self.overall_squares[[group or 0]][:, [response]]
        one = replace(self, slopes=slopes, subtraction=subtraction, overall_squares=overall, padded=None)
        if group is None:
            return one
        levels = [np.flatnonzero(self.index.groups_of(f) == group) for f in range(len(self.index.keys))]
        skipped = len(self.index.columns[0]) - len(key_columns(design)[0])
        keys = [Keys(each[picks].columns[skipped:]) for each, picks in zip(self.index.keys, levels, strict=True)]
        trends = [trend.of_levels(levels[trend.factor]) for trend in self.index.trends]
        levels = [levels[factor] for factor in self.index.owners]
        subtraction.effects = [each[:, picks] for each, picks in zip(effects, levels, strict=True)]
        null = self.null_vector()
        return replace(
            one,
            index=LevelIndex([names[skipped:] for names in self.index.columns], keys, None, trends),
            ranks=self.ranks[[group]],
            totals=None if self.totals is None else self.totals[levels[0]],
            null=null and [entries[picks] for entries, picks in zip(null, levels, strict=True)],
            graph=None,
        )

    def effect_columns(self, stack: Stack) -> dict[str, Any]:
        return effect_columns(self, stack)

    def notes(self) -> list[str]:
        if self.exact:
            return []
        return [
            "The residual df are a lower bound, which errs on the safe side. With three or more absorbed factors, or "
            f"slopes by level, they are exact only if all factors but the largest have up to {MAX_SMALLER_LEVELS:,} "
            "effects together."
        ]
