"""Fitting with absorbed factors. One takes a single pass; several take one for their levels and two for the columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.keyed import Keys
from betahat.algebra.moments import Layout, Levels, Moments, Tally
from betahat.algebra.solution import solve
from betahat.design.design import Design
from betahat.design.state import needs_rows, with_state
from betahat.formula.functions import columns_in
from betahat.kernels.double import Doubles
from betahat.kernels.padded import as_padded
from betahat.model.absorb.cells import Factor, factor_of, find_cells
from betahat.model.absorb.effects import Effects, counting, index_of, within_moments
from betahat.model.absorb.graph import Graph
from betahat.model.absorb.index import LevelIndex, key_columns
from betahat.model.absorb.runs import level_weights
from betahat.model.absorb.subtraction import RESOLUTION, Projection, Subtraction
from betahat.model.absorb.within_coding import slopes_coding, within_coding
from betahat.model.cell_totals import cell_totals, written_out
from betahat.model.group_moments import LOG_WEIGHTS, NOBS, USED, Grouped, Groups, along_groups, group_moments
from betahat.model.summing import accumulate, refuse_empty, refuse_ids, total_squares
from betahat.model.unchanged import Steady, require_same_squares
from betahat.sources.base import Batch, Source
from betahat.sources.selection import collect, with_text_read
from betahat.support.arrays import Codes, Floats, Mask
from betahat.support.classes import record
from betahat.support.errors import NothingToFitError
from betahat.support.threads import together

#: Effects are solved for again if a column, or what earlier columns leave of it, has shrunk by this in squares.
_SHRUNK = 1e-3
#: Along chains of weak links, large effects cancel in the rows. If what is left is this share of their squares, its
#: moments come from the rows instead; at the square of this share, the effects are solved for again too.
_CANCELLED = 3e-3
#: From one pass, what is within one factor is trusted to this share of a column's spread, and has all its digits if
#: it is the second share of its length.
_ONE_PASS_RESOLUTION, _ONE_PASS_SUFFICES = 1e-13, 1e-7
_MANY_ROWS, _SHORT_LEVEL = 50_000, 20


@record(frozen=True)
class Absorbed:
    design: Design
    #: Of the columns within the effects.
    moments: Moments
    effects: Effects
    groups: Groups | None
    #: The same rows, with their levels attached where that saves later passes from finding them.
    source: Source


def absorb(
    design: Design, source: Source, by: Sequence[str] = (), levels: tuple[Levels, ...] | None = None
) -> Absorbed:
    """With `levels`, the regressors' factors have those, even if some have no rows here."""
    has_one_factor = len(design.formula.absorbed) == 1 and not by and not design.formula.trends
    if not has_one_factor:
        source.keep_for_replay()
    if source.in_memory and design.factors:
        source = with_text_read(source, columns_in(*design.factors))
    rows = source.hold(design.names) or (Steady(source, design.names) if design.bases or not has_one_factor else source)
    if not has_one_factor:
        found = _from_cells(design, rows, by, levels)
    elif design.factors and rows.in_memory and (rows.length or 0) >= _MANY_ROWS:
        found = _beside_factors(design, rows, levels)
    else:
        found = _one_factor(design, rows, levels)
    # Later passes may want other columns, and must see whether a file has changed.
    return found if source.in_memory else replace(found, source=source)


def _beside_factors(design: Design, source: Source, levels: tuple[Levels, ...] | None) -> Absorbed:
    """Exact sums for each short level crossed with a factor cost several times what further passes in memory do."""
    (names,) = key_columns(design)
    source = with_text_read(source, names)
    factor = factor_of(collect(source, names), names)
    if _SHORT_LEVEL * len(factor.keys) > len(factor.codes):
        return _from_cells(design, source, (), levels, [factor])
    return _one_factor(design, source, levels, (factor.codes, factor.keys))


class _Columns:
    """The model's columns and the responses before any effects are out, for each group if there are any."""

    def __init__(self, design: Design, moments: Moments, *, grouped: bool = False) -> None:
        refuse_ids(design, moments)
        self.slopes = slopes = slopes_coding(design, moments.levels)
        # Only a column that is in no interaction can be centred without changing the model.
        free = np.full(len(moments.shift), not grouped)
        free[[column for block in design.layout.blocks[1:] for column in block.columns] + [0]] = False
        sums = moments.tables[0, 0].hi
        centres = (moments.shift + sums[0] / sums[0, 0]) * free if free.any() else 0 * moments.shift
        self.moments = moments = moments.shifted(centres)
        own = (
            moments
            if grouped
            else replace(
                moments, layout=design.layout, tables={pair: moments.tables[pair] for pair in design.layout.axes}
            )
        )
        raw = own.raw()
        self.gram = slopes.of_raw(slopes.of_raw(raw).map(np.matrix_transpose))
        self.total, self.centres = raw[..., 0, 0], centres[slopes.numeric]
        self.squares = np.maximum(self.gram.hi.diagonal(0, -2, -1), 0)
        self.lengths = np.sqrt(self.squares + self.centres**2 * self.total.hi[..., None])

    def less(self, effects: list[Doubles]) -> Subtraction:
        columns = self.slopes.on_raw(Doubles(np.eye(len(self.centres))))
        return Subtraction(columns, self.moments.scaling, self.centres, effects, len(self.slopes.design.formula.trends))

    def chunk(self, design: Design, batch: Batch) -> Chunk:
        chunk = design.chunk(batch)
        chunk.recode(self.slopes.levels)
        return chunk

    def bordered(self, gram: Doubles, total: Doubles) -> Doubles:
        table = Doubles.zeros(len(self.centres) + 1, len(self.centres) + 1)
        table[0, 0], table[1:, 1:] = total, gram
        return table

    def within(self, table: Doubles, tally: Tally, resolution: float = 0.0) -> Moments:
        """`resolution` is the share of each column's spread that the table may have lost."""
        numeric = self.slopes.numeric
        noise = self.moments.noise[numeric]
        # A share of 0 says that all of the error counts against a fit being exact.
        noise[noise[:, 0] + noise[:, 1] == 0, 2] = 0.0
        noise[:, 0] += RESOLUTION
        if resolution:
            noise[:, 1], noise[:, 2] = noise[:, 1] + resolution * np.sqrt(self.squares / self.total.hi), 0.0
        left = np.sqrt(np.abs(table.hi.diagonal(0, -2, -1)[..., 1:]))
        units = self.moments.scaling.picked([0, *numeric])
        moments = within_moments(table, units, noise, tally, np.maximum(self.lengths - left, 0))
        return replace(moments, levels=tuple(self.slopes.levels))

    def left_by(self, moments: Moments) -> Floats:
        """The squares that earlier columns leave of each column and response."""
        solution = solve(within_coding(self.slopes).system(moments))
        return np.append(solution.pivots, solution.response_squares)


def _nothing_left() -> NothingToFitError:
    return NothingToFitError(
        "Every row is a singleton, alone in its level of an absorbed factor, so nothing is left to fit. "
        "Absorb a factor whose levels have several rows."
    )


def _responses(design: Design) -> np.ndarray:
    return np.arange(-len(design.formula.responses), 0)


def _batch_rows(design: Design, columns: _Columns) -> int:
    return min(design.batch_rows, max(2**19 // len(columns.centres), 1024))


def _one_factor(
    design: Design, source: Source, levels: tuple[Levels, ...] | None, numbered: tuple[Codes, Keys] | None = None
) -> Absorbed:
    (by,), singletons = key_columns(design), design.roles.singletons
    if needs_rows(design) and singletons == "drop":
        source.keep_for_replay()
        counted = group_moments(design.only_rows(), source, by, crossed=False, numbered=numbered)
        several = LevelIndex([by], [counted.keys[counted.counts[:, NOBS] > 1]])
        design = design.with_state(with_state(design.without(several.outside), source).state)
    elif design.bases:
        design = with_state(design, source)
    grouped = group_moments(design, source, by, crossed=False, numbered=numbered)
    refuse_empty(grouped.moments)
    kept = grouped.counts[:, NOBS] > (singletons == "drop")
    if not kept.any():
        raise _nothing_left()
    tally, index = _tally_of(grouped, kept), LevelIndex([by], [grouped.keys[kept]])
    columns = _Columns(design, grouped.moments.on_levels(levels) if levels else _with_levels_of(grouped, kept))
    raw, side = columns.moments.by_cell(), len(columns.centres)
    weights, means = raw[:, 0], columns.slopes.of_raw(raw) / raw[:, :1]

    def between(levels: Mask) -> Moments:
        chunk = Chunk(Layout.dense(side + 1), [feed(means[:, k]) for k in range(side)], levels.copy(), feed(weights))
        return chunk.moments(shift=False).unscaled()

    # Singletons add the same to the total and to the part between levels, so they cancel.
    among_kept = between(kept)
    among_all = among_kept if tally.used == grouped.moments.tally.used else between(grouped.counts[:, USED] > 0)
    table = columns.bordered(columns.gram - among_all.tables[0, 0][1:, 1:], among_kept.tables[0, 0][0, 0])
    subtraction, totals = columns.less([means[kept].T]), weights.hi[kept]
    moments = columns.within(table, tally, _ONE_PASS_RESOLUTION)
    if source.replayable and not (columns.left_by(moments) > (_ONE_PASS_SUFFICES * columns.lengths) ** 2).all():
        factor = Factor(index.keys[0], np.arange(len(totals), dtype=np.int32), np.ones(len(totals), np.int64))
        chunk_of = partial(columns.chunk, design.without(index.outside))
        graph = Graph(index, [factor], totals, 1, source.threads)
        projection = Projection(graph, source, design.names, _batch_rows(design, columns), chunk_of)
        subtraction, tables = projection.refine(subtraction, columns.lengths[None])
        # The constant's squares, which are the total weight, and the columns', as far as one pass could tell them.
        slack = 10 * _ONE_PASS_RESOLUTION * np.append(0, columns.lengths)
        require_same_squares(np.abs(np.diagonal(table.hi)), np.diagonal(tables.hi[0]), slack)
        moments = columns.within(tables[0], tally)
    responses = _responses(design)
    overall = total_squares(among_kept, True, responses) + moments.tables[0, 0][responses, responses]
    effects = Effects(index, columns.slopes, subtraction, np.array([len(totals)]), True, overall.hi[None], totals)
    return Absorbed(design, moments, effects, None, source)


def _tally_of(grouped: Grouped, kept: Mask) -> Tally:
    whole, counts = grouped.moments.tally, grouped.counts[kept].sum(0)
    lone = whole.used - int(counts[USED])
    dropped = whole.dropped | ({"a singleton level": lone} if lone else {})
    return Tally(whole.rows, int(counts[USED]), int(counts[NOBS]), float(counts[LOG_WEIGHTS]), dropped)


def _with_levels_of(grouped: Grouped, kept: Mask) -> Moments:
    """The moments, with only those levels of the regressors that the kept groups have."""
    moments = grouped.moments
    if not moments.levels:
        return moments
    last = len(moments.layout.blocks) - 1
    among_kept = along_groups(moments, lambda half: half[kept])
    among_kept.tables = dict(sorted(among_kept.tables.items(), key=lambda item: item[0][1] != last))
    return moments.on_levels(among_kept.with_levels_in_order().levels)


def _is_single(design: Design, batch: Batch) -> Mask | None:
    freq = design.weights(batch)[1]
    return None if freq is None else np.asarray(freq == 1)


def _from_cells(
    design: Design, source: Source, by: Sequence[str], levels: tuple[Levels, ...] | None, known: Sequence[Factor] = ()
) -> Absorbed:
    if source.in_memory:
        source = with_text_read(source, design.names)
    names, single = key_columns(design, by), partial(_is_single, design) if design.roles.singletons == "drop" else None
    cells = find_cells(
        source, design.names, names, partial(counting, design), design.formula.trend_variables, single, known
    )
    keys: list[Keys] = [factor.keys for factor in cells.factors]
    if cells.found and not len(keys[0]):
        raise _nothing_left()
    outside = LevelIndex(names, keys).outside
    if cells.codes_of_rows:
        source = source.with_attached(cells.codes_of_rows)
    if design.bases:
        design = design.with_state(with_state(design.without(outside), source).state)
    restricted = design if cells.are_all_rows else design.without(outside)
    grouped = group_moments(restricted, source, list(by)) if by else None
    moments = grouped.moments if grouped else accumulate(restricted, source)
    refuse_empty(moments)
    moments, groups = (
        moments.on_levels(levels) if levels else moments.with_levels_in_order(),
        grouped.groups(by) if grouped else None,
    )
    columns, count = _Columns(design, moments, grouped=bool(by)), len(groups.keys) if groups else 1
    index, trends = index_of(cells, names, groups), design.formula.trends
    graph = Graph.of(index, cells, trends, moments.scaling, count, source.threads)
    index = graph.index
    projection = Projection(
        graph, source, design.names, _batch_rows(design, columns), partial(columns.chunk, restricted)
    )
    subtraction = columns.less([Doubles(np.zeros((len(columns.centres), size))) for size in index.part_sizes])
    within, padded = None, None
    if not groups:
        subtraction, within, padded = _in_float64(projection, columns, subtraction, restricted)
    if within is None:
        subtraction, tables = projection.refine(subtraction, np.atleast_2d(columns.lengths))
        within, padded = columns.within(tables if groups else tables[0], moments.tally), None
    overall = np.atleast_2d(total_squares(moments, True, _responses(design)).hi)
    totals = level_weights(cells.factors[0], graph.weights) if len(keys) == 1 else None
    effects = Effects(index, columns.slopes, subtraction, *graph.ranks, overall, totals, None, graph, padded)
    return Absorbed(design, within, effects, groups, source)


def _level_sums(projection: Projection, columns: _Columns, start: Subtraction, design: Design) -> list[Floats]:
    """Of the centred columns: a padded table for each part."""
    source, graph = projection.source, projection.graph
    if not source.in_memory:
        return [as_padded(each.hi[:, 1:]) for each in projection.level_sums(start)]

    def chunk_of(batch: Batch) -> Chunk:
        return written_out(columns.slopes, design.chunk(batch), start.scaling, range(len(columns.centres)))

    cells = [(graph.factors[f].codes, graph.index.sizes[f]) for f in graph.index.owners]
    return cell_totals(source, chunk_of, columns.centres, cells, loadings=graph.part_loadings).tables


def _in_float64(
    projection: Projection, columns: _Columns, start: Subtraction, design: Design
) -> tuple[Subtraction, Moments | None, list[Floats]]:
    """A first solution; its moments, unless too much has cancelled; and the effects as padded tables."""
    graph, side = projection.graph, len(columns.centres)
    # Much of the work on the graph takes one thread, so it is done meanwhile.
    tasks: list[Callable[[], Any]] = [partial(_level_sums, projection, columns, start, design), projection.prepare]
    sums, _ = together(lambda task: task(), tasks, graph.threads if projection.source.in_memory else 1)
    squares, tally, projector = columns.squares, columns.moments.tally, projection.projector
    # Small data can afford more than the nine digits that are promised.
    goal = 1e-19 if tally.rows > 50_000 else 1e-24
    tables, explained = projector.solve(
        sums,
        side,
        lambda explained: goal * np.maximum(squares - explained, _SHRUNK * squares),
        lambda: projection.cell_means(start),
    )
    bulk = projector.bulk(tables)[:side]
    tables = graph.normalise(tables)
    subtraction = columns.less([Doubles(table[:, :side].T) for table in tables])
    moments = columns.within(columns.bordered(columns.gram - explained, columns.total), tally)
    left = columns.left_by(moments)
    if projector.used_library or not (left > np.maximum(_SHRUNK * squares, _CANCELLED**2 * bulk)).all():
        return subtraction, None, tables
    if not (left > _CANCELLED * bulk).all():
        moments = columns.within(projection.moments(subtraction)[0], tally)
    return subtraction, moments, tables
