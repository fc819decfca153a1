"""How much of each absorbed effect is in each row of a table: the averages of the dummies that were never built.

A factor depends only on its own columns and on its slopes' variables. So the data or the grid is summed by those of its
columns that are not set, and each such *cell* is then given the values of the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.design.derivatives import smooth_columns
from betahat.formula.functions import columns_in
from betahat.inference.estimates import Estimates
from betahat.inference.margins import settings as values
from betahat.inference.margins.averages import crossed
from betahat.inference.margins.row_sums import Part, Summation, SummedRows, Sums, side_by_side
from betahat.inference.margins.settings import Setting
from betahat.kernels.double import Doubles
from betahat.model.absorb.effects import Effects
from betahat.model.absorb.index import LevelIndex
from betahat.model.absorb.trends import Trend
from betahat.sources.base import Batch
from betahat.sources.selection import collect, taken
from betahat.support.arrays import Codes, Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.limits import refuse_to_hold

#: An average is rounding within this share of the range of what was averaged.
_ROUNDING = 1e-11


class FactorRows(NamedTuple):
    """Each array has a row for each group and combination of the settings."""

    #: rows × levels: for the factor's own effects, and then for each of its trends.
    parts: list[Floats]
    #: What they need of slopes that a level's rows cannot tell, in multiples of rounding.
    untold: Floats
    #: Whether they need a level that has no rows.
    outside: Mask


@record(frozen=True)
class EffectRows:
    fit: Estimates
    index: LevelIndex
    settings: Mapping[str, Setting]
    by: Sequence[str]
    #: The levels of the columns that are not set; None to average over the data.
    grid: Mapping[str, Setting] | None
    #: With a column, the rows are derivatives with respect to it.
    along: str | None

    def trends_of(self, factor: int) -> list[Trend]:
        return [trend for trend in self.index.trends if trend.factor == factor]

    def columns_of(self, factor: int) -> list[str]:
        variables = (trend.variable for trend in self.trends_of(factor))
        return list(dict.fromkeys([*self.index.columns[factor], *columns_in(*variables)]))

    def level_counts(self, factor: int) -> Floats | None:
        """The fitted rows in each level, if the fit still holds them."""
        model = self.fit.model
        graph = model.absorber.graph if isinstance(model.absorber, Effects) else None
        if graph is None or not graph.cells_are_rows or graph.index.groups or model.design.roles.node("freq"):
            return None
        counts = graph.factors[factor].counts
        return counts.astype(np.float64) if counts.sum() == model.moments.tally.used else None

    def of_factor(self, factor: int) -> FactorRows:
        own = {name: each for name, each in self.settings.items() if name in self.columns_of(factor)}
        free = [name for name in self.index.columns[factor] if name not in own]
        pieces = [self._pieces(trend) for trend in self.trends_of(factor)]
        held = {name: each.column for name, each in own.items()}
        names = list(dict.fromkeys([*self.by, *free]))
        summation = Summation(self.fit.model.coding, [piece for each in pieces for piece in each], held, names)
        sums = self._sums(factor, summation)
        groups, counts = self._groups(sums), sums.table.hi[:, 0]
        picks, batch = crossed(own, len(groups))
        combinations, group_count = batch.length // len(groups), int(groups.max()) + 1
        cells, combination = np.divmod(np.arange(batch.length), combinations)
        keys = dict(zip(names, sums.keys.columns, strict=True)) if sums.keys else {}
        key_columns = [
            batch[name] if name in own else taken(values.key_column(self.fit, name, keys[name]), cells)
            for name in self.index.columns[factor]
        ]
        averages = sums.averages(summation.coding, summation.pieces)
        variables = [self._at_cells(each, averages, picks, cells) for each in pieces]
        found = self._spread(
            factor,
            (groups[cells] * combinations + combination, group_count * combinations),
            self.index.keys[factor].codes(key_columns),
            (counts / np.bincount(groups, counts)[groups])[cells],
            variables,
        )
        all_picks, table = crossed(self.settings, group_count)
        rows = np.arange(table.length) // (table.length // group_count)
        for name, setting in own.items():
            rows = rows * len(setting) + all_picks[name]
        self._refuse_many(table.length, factor)
        return FactorRows([part[rows] for part in found.parts], found.untold[rows], found.outside[rows])

    def _refuse_many(self, rows: int, factor: int) -> None:
        size = 8 * rows * self.index.sizes[factor] * (1 + len(self.trends_of(factor)))
        refuse_to_hold(size, "Means of so many absorbed levels", "Give by= or at= fewer values.")

    def _pieces(self, trend: Trend) -> list[SummedRows]:
        """One for each combination of the set columns in its variable; none if its derivative is 0."""
        if self.along is not None and self.along not in smooth_columns(trend.variable):
            return []
        held = [name for name in columns_in(trend.variable) if name in self.settings]
        choices = product(*([(name, k) for k in range(len(self.settings[name]))] for name in held))
        return [SummedRows((Part(trend.variable, self.along),), choice) for choice in choices]

    def _at_cells(
        self,
        pieces: Sequence[SummedRows],
        averages: Mapping[SummedRows, Doubles],
        picks: Mapping[str, Integers],
        cells: Integers,
    ) -> Doubles:
        if not pieces:
            return Doubles.zeros(len(cells))
        choices = np.zeros(len(cells), np.int64)
        for name, _ in pieces[0].held:
            choices = choices * len(self.settings[name]) + picks[name]
        return side_by_side([averages[piece] for piece in pieces])[cells, choices]

    def _sums(self, factor: int, summation: Summation) -> Sums:
        if not (summation.by or summation.pieces):
            return Sums(None, Doubles(np.ones((1, 1))))
        if self.grid is None:
            is_by_level = not (self.by or summation.pieces) and list(summation.by) == self.index.columns[factor]
            if is_by_level and (counts := self.level_counts(factor)) is not None:
                return Sums(self.index.keys[factor], Doubles(counts[:, None]))
            return self._in_one_batch(summation) or summation.over_data(self.fit)
        free = [name for name in self.columns_of(factor) if name not in self.settings]
        if values.is_one_factor(self.fit, factor) and self.settings.keys().isdisjoint(self.index.columns[factor]):
            # Its levels are the combinations that occur, and any other columns are crossed with those.
            keys = dict(zip(self.index.columns[factor], self.index.keys[factor].columns, strict=True))
            size = self.index.sizes[factor]
            others = crossed({name: self.grid[name] for name in free if name not in keys}, size)[1]
            levels = np.arange(others.length) // (others.length // size)
            columns = {name: taken(values.key_column(self.fit, name, each), levels) for name, each in keys.items()}
            return summation.of_batch(Batch(0, others.length, lambda n: columns[n] if n in columns else others[n]))
        grid = {name: self.grid.get(name) or values.grid_levels(self.fit, name) for name in free}
        return summation.of_batch(crossed(grid)[1])

    def _in_one_batch(self, summation: Summation) -> Sums | None:
        """For rows in memory, where merging batches of so many cells would cost far more than summing them."""
        model, source = self.fit.model, summation.source_of(self.fit)
        # With `by`, the terms' own pass has already checked that these are the fitted rows.
        if not (self.by and source.in_memory):
            return None
        whole = source.attach(collect(source, list(dict.fromkeys([*model.design.names, *self.by]))))
        counted = model.design.without(self.index.outside).present(whole)
        if np.count_nonzero(counted) != model.moments.tally.used:
            return None
        for name in self.by:
            counted = counted & ~whole[name].absent()
        return summation.of_counted(whole, counted, model.design.weights(whole)[1])

    def _groups(self, sums: Sums) -> Integers:
        """Each cell's, in the table's order."""
        if not self.by or sums.keys is None:
            return np.zeros(len(sums.table.hi), np.int64)
        count = len(self.by)
        codes, distinct = Keys.distinct(sums.keys.columns[:count])
        order = values.order_of(self.fit, self.by, replace(sums, keys=distinct, declared=sums.declared[:count]))
        return np.argsort(order)[codes]

    def _spread(
        self, factor: int, rows: tuple[Integers, int], codes: Codes, shares: Floats, variables: Sequence[Doubles]
    ) -> FactorRows:
        """From the cells to rows × levels. `rows` are each cell's, and their number."""
        (places, count), size, levels = rows, self.index.sizes[factor], np.maximum(codes, 0)
        self._refuse_many(count, factor)

        def by_level(amounts: Floats) -> Floats:
            return np.asarray(np.bincount(places * size + levels, amounts, count * size), np.float64).reshape(
                count, size
            )

        trends, unknown = self.trends_of(factor), codes < 0
        parts, untold = [by_level(shares) if self.along is None else np.zeros((count, size))], [np.zeros((count, 0))]
        if self.along is not None:
            trends = [_without_constants(trend) for trend in trends]
        lefts = _left_of(trends, variables, levels)
        for trend, variable, left in zip(trends, variables, lefts, strict=True):
            unknown = unknown | ~np.isfinite(left.hi)
            amounts, known = by_level(np.where(unknown, 0, shares * left.hi)), variable.hi[~unknown]
            reach = np.ptp(np.append(known, trend.anchors))
            rounding = np.ldexp(_ROUNDING * reach, -trend.unit) + trend.limits
            parts.append(amounts * trend.scales)
            untold.append((amounts / np.maximum(rounding, 1e-150))[:, trend.scales == 0])
        return FactorRows(parts, np.hstack(untold), np.bincount(places, unknown, count) > 0)


def _without_constants(trend: Trend) -> Trend:
    """As it applies to derivatives."""
    zeros = np.zeros(len(trend.anchors))
    return replace(trend, anchors=zeros, multiples=[Doubles(zeros), *trend.multiples[1:]], limits=zeros)


@np.errstate(invalid="ignore", over="ignore")
def _left_of(trends: Sequence[Trend], variables: Sequence[Doubles], levels: Codes) -> list[Doubles]:
    """Within a level it is linear in the variables, so that of their averages is its average."""
    lefts: list[Doubles] = []
    loadings: list[Doubles] = []
    for trend, variable in zip(trends, variables, strict=True):
        lefts.append(trend.left(variable, levels, loadings))
        loadings.append(lefts[-1] * trend.scales[levels])
    return lefts
