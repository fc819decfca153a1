"""Sums of products of variables over rows, by group and by cell of their factors, in a form that merges."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from betahat.algebra.keyed import Keys, summed
from betahat.algebra.moments import Levels
from betahat.design.coding import Coding
from betahat.design.derivatives import Derivatives
from betahat.design.expressions import Evaluator
from betahat.formula.syntax import Node
from betahat.inference.estimates import Estimates
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.sources.base import Batch, Column, Labels, Source
from betahat.sources.selection import subset, taken
from betahat.support.arrays import Array, Codes, Floats, Mask
from betahat.support.classes import record
from betahat.support.limits import refuse_to_hold


class Part(NamedTuple):
    """A variable, or its derivative with respect to a column."""

    variable: Node
    along: str | None = None


class SummedRows(NamedTuple):
    """A product of parts, in which some columns are held at their value of that number."""

    parts: tuple[Part, ...]
    held: tuple[tuple[str, int], ...] = ()


class Variables:
    """The model's variables on one batch."""

    def __init__(self, coding: Coding, batch: Batch) -> None:
        self._coding, self._evaluator = coding, Evaluator(batch, coding.design.state)
        self._codes: dict[Node, Codes] = {}

    def codes(self, factor: Node) -> Codes:
        """Among the fit's levels, or -1."""
        if factor not in self._codes:
            labels, known = self._evaluator.labels(factor), levels_of(self._coding, factor)
            places = known.positions(Levels(tuple(labels.levels.tolist())).spelt_like(known).values)
            self._codes[factor] = np.append(places, -1).astype(np.int32)[labels.codes]
        return self._codes[factor]

    def columns(self, part: Part) -> list[Doubles]:
        if part.along is None:
            return [value.number for value in self._evaluator.columns(part.variable)]
        seeds = {part.along: Doubles(1.0)}
        return Derivatives(self._evaluator, self._coding.design.state, seeds).columns(part.variable)


def is_factor(coding: Coding, variable: Node) -> bool:
    return variable in coding.design.factor_numbers


def levels_of(coding: Coding, factor: Node) -> Levels:
    return coding.levels[coding.design.factor_numbers[factor]]


def size_of(coding: Coding, variable: Node) -> int:
    """Its levels or its columns."""
    return len(levels_of(coding, variable).values) if is_factor(coding, variable) else coding.design.width_of(variable)


@record()
class Sums:
    #: None if there is just one group.
    keys: Keys | None
    #: groups × quantities: the rows' count, then each piece's sums.
    table: Doubles
    #: For each key column, the user's own order of its values.
    declared: Sequence[Levels] = ()

    def __add__(self, other: "Sums") -> "Sums":
        if self.keys is None or other.keys is None:
            return Sums(None, self.table + other.table)
        if not (len(self.keys) and len(other.keys)):
            return self if len(self.keys) else other
        keys, picks = self.keys.union(other.keys)
        _refuse_many_groups(len(keys), self.table.shape[1])
        table, found = Doubles.zeros(len(keys), self.table.shape[1]), picks >= 0
        table[: len(self.keys)] = self.table
        table[found] = table[found] + other.table[picks[found]]
        return Sums(keys, table, [a | b for a, b in zip(self.declared, other.declared, strict=True)])

    def averages(self, coding: Coding, pieces: Sequence[SummedRows]) -> dict[SummedRows, Doubles]:
        """For each piece: groups × an axis for each of its parts."""
        means, found, start = self.table / self.table[:, :1], {}, 1
        for piece in pieces:
            shape = [size_of(coding, part.variable) for part in piece.parts]
            stop = start + math.prod(shape)
            found[piece], start = means[:, start:stop].map(methodcaller("reshape", -1, *shape)), stop
        return found


def _refuse_many_groups(groups: int, width: int) -> None:
    refuse_to_hold(8 * groups * width, "Averages for so many groups", "Give by= a column with fewer values.")


class Classes:
    """Rows that are summed together, and how much each counts."""

    def __init__(self, codes: Codes | None, size: int, length: int, counts: Floats | None) -> None:
        self._codes = None if codes is None else codes.astype(np.intp)
        self._size, self._counts = size, counts
        self.totals: Array
        if counts is not None:
            self.totals = self._sum(counts)
        else:
            self.totals = np.array([length]) if self._codes is None else np.bincount(self._codes, minlength=size)

    def _sum(self, values: Floats) -> Floats:
        if self._codes is None:
            return np.array([values.sum()])
        return summed(values[None], self._codes, self._size)[0, ...]

    @np.errstate(all="ignore")
    def sum(self, values: Doubles) -> Doubles:
        """About the first value, so that the error goes with their spread, and not with their size."""
        high, low = values.halves()
        if high.ndim == 0 or not high.size:
            return values.sum() * self.totals if high.ndim else values * self.totals
        rest = high - high[0]
        if low is not None:
            rest += low
        if self._counts is not None:
            rest *= self._counts
        return Doubles(high[0]) * self.totals + self._sum(rest)


@record(frozen=True)
class Summation:
    """The task for one batch. It goes to workers, so it refers to no source."""

    coding: Coding
    pieces: Sequence[SummedRows]
    #: The values of the columns that pieces hold.
    values: Mapping[str, Column]
    by: Sequence[str] = ()

    def source_of(self, fit: Estimates) -> Source:
        source, others = fit.rows(), [name for name in self.by if name not in fit.model.design.names]
        source.require(others)
        return source.with_categories(others) if others else source

    def over_data(self, fit: Estimates) -> Sums:
        return reduce_rows(fit.model, self.source_of(fit), self._of_rows, Sums.__add__, self.by, whitens=False)

    def _of_rows(self, rows: Rows[Model]) -> Sums:
        return self.of_counted(rows.batch, rows_counted(rows, self.by), rows.freq)

    def of_counted(self, batch: Batch, counted: Mask, freq: Floats | None) -> Sums:
        if counted.all():
            return self.of_batch(batch, freq)
        return self.of_batch(subset(batch, np.flatnonzero(counted)), None if freq is None else freq[counted])

    def of_batch(self, batch: Batch, counts: Floats | None = None) -> Sums:
        columns = [batch[name] for name in self.by]
        groups, keys = Keys.of(columns) if columns else (None, None)
        whole = Classes(groups, 1 if keys is None else len(keys), batch.length, counts)
        tables, size = [Doubles(whole.totals[:, None])], len(whole.totals)
        sizes = (math.prod(size_of(self.coding, part.variable) for part in piece.parts) for piece in self.pieces)
        _refuse_many_groups(size, sum(sizes))
        plain = Variables(self.coding, batch)
        for piece in self.pieces:
            held = {name: (self.values[name], k) for name, k in piece.held}
            variables = Variables(self.coding, holding(batch, held)) if held else plain
            factors = [part.variable for part in piece.parts if is_factor(self.coding, part.variable)]
            cells, count, unknown = groups, size, False
            for factor in factors:
                codes, levels = variables.codes(factor), size_of(self.coding, factor)
                if codes.min(initial=0) < 0:
                    codes, unknown = np.maximum(codes, 0), True
                cells, count = codes if cells is None else cells * levels + codes, count * levels
            classes = Classes(cells, count, batch.length, counts) if factors else whole
            table = self._table(piece, variables, classes, size)
            tables.append(table * np.nan if unknown else table)
        return Sums(keys, side_by_side(tables), declared_orders(columns))

    def _table(self, piece: SummedRows, variables: Variables, classes: Classes, groups: int) -> Doubles:
        """groups × the parts' levels and columns, with the last changing fastest."""
        numeric = [k for k, part in enumerate(piece.parts) if not is_factor(self.coding, part.variable)]
        order = [*(k for k in range(len(piece.parts)) if k not in numeric), *numeric]
        shape = [size_of(self.coding, piece.parts[k].variable) for k in order]
        sums = [
            classes.sum(reduce(Doubles.__mul__, columns) if columns else Doubles(1.0))[:, None]
            for columns in product(*(variables.columns(piece.parts[k]) for k in numeric))
        ]
        axes = (0, *(1 + order.index(k) for k in range(len(order))))
        return side_by_side(sums).map(
            lambda half: half.reshape(groups, *shape).transpose(axes).reshape(groups, math.prod(shape))
        )


def holding(batch: Batch, values: Mapping[str, tuple[Column, int]]) -> Batch:
    """With each of these columns at its value of that number in every row."""
    held = {name: taken(column, np.broadcast_to(k, batch.length)) for name, (column, k) in values.items()}
    return Batch(batch.start, batch.length, lambda name: held[name] if name in held else batch[name])


def rows_counted(rows: Rows[Model], by: Sequence[str]) -> Mask:
    """Those that the fit used, and that are in a group."""
    counted = rows.used
    for name in by:
        if name not in rows.model.design.names:
            counted = counted & ~rows.batch[name].absent()
    return counted


def declared_orders(columns: Sequence[Column]) -> list[Levels]:
    return [
        Levels((), tuple(column.levels.tolist()) if isinstance(column, Labels) and column.declared else ())
        for column in columns
    ]


def side_by_side(tables: Sequence[Doubles]) -> Doubles:
    return Doubles(np.hstack([each.hi for each in tables]), np.hstack([each.lo for each in tables]))
