"""Moments: the cross-products that OLS needs, in a form that merges.

Factors are never expanded into dummies. The numeric columns that are multiplied by the same set of
factors form a block, and each pair of blocks has a table: for every cell of their factors, the
cross-products of the one's columns with the other's. The *raw* columns are those of all blocks, cell by
cell; contrasts are applied to their cross-products afterwards. Where there would be many blocks, a bundle
stands for all those that have factors.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import field, replace
from datetime import datetime, timedelta
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from betahat.algebra.bundle import Bundle, BundleColumns
from betahat.algebra.folded import diagonal_at, unfolded, unfolded_columns
from betahat.algebra.scaling import Scaling
from betahat.kernels.double import Doubles
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.classes import record
from betahat.support.lazy import lazy
from betahat.support.memory import refuse_beyond_memory

Pair = tuple[int, int]
#: In place of a factor: the groups of `ols_by`. They are the first axis of every table, and last among a chunk's codes.
GROUP = -1
_PANDAS_DURATION = r"(-?[0-9]{1,6}) days \+?([0-9]{2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)"
_PANDAS_TIME = r"[0-9-]{10} [0-9:]{8}(\.[0-9]{6})?([+-][0-9:]{5})?"


@record(frozen=True)
class Block:
    factors: tuple[int, ...]
    #: Numeric columns, starting with the constant, which is column 0.
    columns: tuple[int, ...]
    #: If there is one, each cell has its raw columns, which draw on `columns`, instead of those themselves.
    bundle: Bundle | None = None

    def width(self, sizes: Sequence[int]) -> int:
        """The raw columns in each cell."""
        return len(self.columns) if self.bundle is None else len(self.bundle.on(sizes))


@record(frozen=True)
class Layout:
    """Block 0 holds every numeric column, with the responses last."""

    blocks: tuple[Block, ...]

    @staticmethod
    def dense(width: int) -> "Layout":
        return Layout((Block((), tuple(range(width))),))

    @lazy
    def axes(self) -> dict[Pair, tuple[int, ...]]:
        """The factors that index each table."""
        pairs = combinations_with_replacement(range(len(self.blocks)), 2)
        return {(a, b): tuple(sorted({*self.blocks[a].factors, *self.blocks[b].factors})) for a, b in pairs}

    @property
    def grouped_block(self) -> int:
        return next(k for k, block in enumerate(self.blocks) if block.factors == (GROUP,))

    @lazy
    def bundled(self) -> tuple[int, Bundle] | None:
        """The block that is a bundle, if one is."""
        return next(((k, block.bundle) for k, block in enumerate(self.blocks) if block.bundle), None)

    def shape(self, pair: Pair, sizes: Sequence[int]) -> tuple[int, ...]:
        """That of a table."""
        return *(sizes[factor] for factor in self.axes[pair]), *(self.blocks[k].width(sizes) for k in pair)

    def starts(self, sizes: Sequence[int]) -> list[int]:
        """Where each block begins among the raw columns, and then their number."""
        starts = [0]
        for block in self.blocks:
            starts.append(starts[-1] + block.width(sizes) * math.prod(sizes[f] for f in block.factors))
        return starts


def level_name(value: Hashable) -> str:
    """Levels that are equal have one name."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return str(int(value)) if isinstance(value, float) and value.is_integer() and abs(value) < 2**64 else str(value)


def _name_today(value: Hashable) -> str | None:
    """Models of format 1 hold a float32 level widened, and a categorical's times as pandas prints them."""
    if isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value:
        return level_name(float(str(np.float32(value))))
    if isinstance(value, str) and re.fullmatch(_PANDAS_TIME, value):
        with suppress(ValueError):
            moment = datetime.fromisoformat(value)
            in_utc = moment.replace(tzinfo=None) - (moment.utcoffset() or timedelta())
            return str(np.datetime_as_string(np.datetime64(in_utc), "auto"))
    if isinstance(value, str) and (span := re.fullmatch(_PANDAS_DURATION, value)):
        days, hours, minutes, seconds = map(float, span.groups())
        return level_name(timedelta(days, seconds, hours=hours, minutes=minutes) / timedelta(1))
    return None


@record(frozen=True)
class Levels:
    """The values along one factor's axis, and the user's own order of them if there is one."""

    values: tuple[Hashable, ...]
    declared: tuple[Hashable, ...] = ()

    @staticmethod
    def unnamed(count: int) -> "Levels":
        """For an axis of which only the length is read, without a tuple of its values."""
        numbers: Any = range(count)
        return Levels(numbers)

    def __or__(self, other: "Levels") -> "Levels":
        if self == other:
            return self
        # The longer declaration leads, because a saved model keeps only the levels that it has seen.
        longer, shorter = sorted([other.declared, self.declared], key=len)[::-1]
        return Levels(tuple(dict.fromkeys(self.values + other.values)), tuple(dict.fromkeys(longer + shorter)))

    def spelt_like(self, known: "Levels") -> "Levels":
        """A file that holds only 12 and 13 gives numbers, where one that also held A7 gave text; and the reverse."""

        def spelt(value: Hashable) -> Hashable:
            if value in known._places:
                return value
            name = level_name(value)
            return known._spellings.get(name, name if known._textual else value)

        return Levels(tuple(map(spelt, self.values)), tuple(map(spelt, self.declared)))

    @lazy
    def _places(self) -> dict[Hashable, int]:
        return {value: k for k, value in enumerate(self.values)}

    @lazy
    def _textual(self) -> bool:
        return any(isinstance(value, str) for value in self.values)

    @lazy
    def _spellings(self) -> dict[str, Hashable]:
        older = {name: value for value in self.values if (name := _name_today(value))}
        return older | {level_name(value): value for value in self.values}

    def positions(self, values: Sequence[Hashable]) -> Integers:
        """Where these values lie along the axis, or -1."""
        places = self._places
        return np.array([places.get(value, -1) for value in values], np.int64)

    def in_order(self, present: Any) -> "Levels":
        """Those that are present: the declared ones in their order, then the rest sorted."""
        rank = {value: k for k, value in enumerate(self.declared)}
        kept = [value for value, used in zip(self.values, present, strict=True) if used]
        kept.sort(key=lambda value: (rank.get(value, len(rank)), isinstance(value, str), value))
        return Levels(tuple(kept), self.declared)


@record(slots=True)
class Tally:
    #: Rows read, and rows used.
    rows: int = 0
    used: int = 0
    #: Rows used, each counted as often as its frequency says.
    nobs: int = 0
    log_weights: float = 0.0
    dropped: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "Tally") -> "Tally":
        dropped = dict(Counter(self.dropped) + Counter(other.dropped)) if other.dropped else self.dropped
        sums = self.rows + other.rows, self.used + other.used, self.nobs + other.nobs
        return Tally(*sums, self.log_weights + other.log_weights, dropped)


@record(slots=True)
class Moments:
    """Sums of w·z[i]·z[j], where z[j] = x[j] - shift[j], all in the working units of `scaling`."""

    layout: Layout
    #: Each has an axis for each of its factors, then one for each block's columns. The first may be folded.
    tables: dict[Pair, Doubles]
    levels: tuple[Levels, ...]
    shift: Floats
    scaling: Scaling
    #: For each column: its relative and absolute input error, and 1 if they are float32's.
    noise: Floats
    tally: Tally
    #: The length of what was taken out of each column before it was summed, such as absorbed effects.
    removed: Floats | None = None

    @property
    def sizes(self) -> list[int]:
        return [len(levels.values) for levels in self.levels]

    @property
    def folded_away(self) -> int:
        """How many columns fewer than rows the first table has."""
        side, line = self.tables[0, 0].shape[-2:]
        return side - line

    def squares(self, columns: Any) -> Doubles:
        """Of these numeric columns."""
        return diagonal_at(self.tables[0, 0], columns)

    def _columns(self, pair: Pair) -> list[Any]:
        """For each of a table's last two axes, the numeric columns along it."""
        if pair == (0, 0) and self.folded_away:
            return [np.arange(len(self.shift)), unfolded_columns(*self.tables[pair].shape)]
        blocks = (self.layout.blocks[k] for k in pair)
        return [
            list(block.columns) if block.bundle is None else block.bundle.on(self.sizes).numeric for block in blocks
        ]

    def _constants(self, pair: Pair) -> list[Any]:
        """For each of those axes, where the constant of each column's cell is."""
        bundles = (self.layout.blocks[k].bundle for k in pair)
        return [slice(1) if bundle is None else bundle.on(self.sizes).constants for bundle in bundles]

    def unscaled(self) -> "Moments":
        """In the user's units, which only numbers of moderate size can bear."""
        return self.rescaled(Scaling.identity(len(self.shift))) if self.scaling else self

    def rescaled(self, scaling: Scaling) -> "Moments":
        change, of_weights = self.scaling.columns - scaling.columns, self.scaling.weights - scaling.weights
        tables = {}
        for pair, table in self.tables.items():
            left, right = self._columns(pair)
            tables[pair] = table.scaled(change[left, None] + change[right] + of_weights)
        noise = self.noise.copy()
        noise[:, 1] = np.ldexp(noise[:, 1], change)
        return replace(self, tables=tables, shift=np.ldexp(self.shift, change), scaling=scaling, noise=noise)

    def shifted(self, shift: Floats) -> "Moments":
        if np.array_equal(shift, self.shift):
            return self
        change = Doubles(self.shift) - shift
        tables = {}
        for pair, table in self.tables.items():
            left, right = self._columns(pair)
            left_ones, right_ones = self._constants(pair)
            # Each group may have its own shift.
            step = change[(..., *[None] * (len(table.shape) - len(change.shape) - 1), slice(None))]
            if pair == (0, 0) and self.folded_away:
                sums, right_step = table[right, 0], step[right]
            else:
                sums, right_step = table[..., left_ones, :], step[..., None, right]
            table = table + step[..., left, None] * sums
            tables[pair] = table + right_step * table[..., right_ones]
        return replace(self, tables=tables, shift=shift)

    def on_levels(self, levels: tuple[Levels, ...]) -> "Moments":
        """With these levels along the axes: new ones get zeros, and those left out are discarded."""
        tables, first = self.tables, 0
        if self.layout.bundled:
            tables, first = self._bundle_on(levels, *self.layout.bundled), self.layout.bundled[1].factor_count
        for factor, (old, new) in enumerate(zip(self.levels, levels, strict=True)):
            if factor < first or old.values == new.values:
                continue
            picks = old.positions(new.values)
            tables = {
                pair: _picked(table, self.layout.axes[pair].index(factor), picks)
                if factor in self.layout.axes[pair]
                else table
                for pair, table in tables.items()
            }
        return replace(self, tables=tables, levels=levels)

    def _bundle_on(self, levels: tuple[Levels, ...], block: int, bundle: Bundle) -> dict[Pair, Doubles]:
        changes = list(zip(self.levels, levels, strict=True))[: bundle.factor_count]
        if all(old.values == new.values for old, new in changes):
            return self.tables
        wanted = bundle.on([len(each.values) for each in levels])
        mixing = bundle.on(self.sizes).to_levels(wanted, [old.positions(new.values) for old, new in changes])
        tables = dict(self.tables)
        for pair in tables:
            for axis in (axis for axis in (-2, -1) if pair[axis] == block):
                tables[pair] = mixing.of(tables[pair], axis, sums=True)
        return tables

    def with_levels_in_order(self) -> "Moments":
        """Without the levels that have no rows."""
        if not self.levels:
            return self
        present = []
        if self.layout.bundled:
            block, bundle = self.layout.bundled
            present = self._present_in_bundle(block, bundle.on(self.sizes))
        for factor in range(len(present), len(self.levels)):
            pair = next(pair for pair in self.tables if factor in self.layout.axes[pair])
            weights = np.moveaxis(self.tables[pair].hi[..., 0, 0], self.layout.axes[pair].index(factor), 0)
            present.append(weights.any(tuple(range(1, weights.ndim))))
        return self.on_levels(tuple(old.in_order(used) for old, used in zip(self.levels, present, strict=True)))

    def _present_in_bundle(self, block: int, columns: BundleColumns) -> list[Any]:
        pair = next(pair for pair in self.tables if block in pair)
        sums = self.tables[pair][..., 0] if pair[0] == block else self.tables[pair][..., 0, :]
        weights = columns.to_indicators().of(sums, sums=True).hi
        return np.split(weights.any(tuple(range(weights.ndim - 1))), np.cumsum(columns.sizes)[:-1])

    def of_response(self, layout: Layout, k: int) -> "Moments":
        """As if the k-th response were the only one, which gives this layout."""
        return self.of_responses(layout, [k])

    def of_responses(self, layout: Layout, responses: Sequence[int]) -> "Moments":
        """The same for several, which are not folded."""
        terms = len(layout.blocks[0].columns) - len(responses)
        columns = [*range(terms), *(terms + k for k in responses)]
        tables = {(a, b): table if a else table[..., columns, :] for (a, b), table in self.tables.items()}
        tables[0, 0] = tables[0, 0].map(unfolded) if self.folded_away else tables[0, 0][..., columns]
        removed = None if self.removed is None else self.removed[..., columns]
        shift, noise = self.shift[..., columns], self.noise[columns]
        return Moments(layout, tables, self.levels, shift, self.scaling.picked(columns), noise, self.tally, removed)

    def __add__(self, other: "Moments") -> "Moments":
        a, b, tally = self, other, self.tally + other.tally
        if not (a.tally.used and b.tally.used):
            return replace(a if a.tally.used else b, tally=tally)
        a, b = a.in_common(b)
        tables = {pair: table + b.tables[pair] for pair, table in a.tables.items()}
        return Moments(a.layout, tables, a.levels, a.shift, a.scaling, np.maximum(a.noise, b.noise), tally)

    def in_common(self, other: "Moments") -> tuple["Moments", "Moments"]:
        """Both with the same scaling, shift and levels, so that their tables can be added. Both must have rows."""
        a, b = self, other
        if a.scaling or b.scaling:
            # A column of zeros has no scale of its own.
            first, second = a.scaling.columns, b.scaling.columns
            columns = np.where(a._blank(), second, np.where(b._blank(), first, np.maximum(first, second)))
            scaling = Scaling(columns, max(a.scaling.weights, b.scaling.weights))
            a, b = a.rescaled(scaling), b.rescaled(scaling)
        # The smaller shift is never much worse than none, whatever the rows.
        shift = np.where(np.abs(a.shift) <= np.abs(b.shift), a.shift, b.shift)
        levels = tuple(mine | theirs for mine, theirs in zip(a.levels, b.levels, strict=True))
        return a.shifted(shift).on_levels(levels), b.shifted(shift).on_levels(levels)

    def _blank(self) -> Array:
        squares = self.squares(np.arange(len(self.shift))).hi.reshape(-1, len(self.shift))
        return np.asarray(~squares.any(0) & (self.shift == 0))

    def by_cell(self) -> Doubles:
        """Where the last block is one factor and one column: levels × the sums of that column times each raw one."""
        *blocks, last = self.layout.blocks
        parts = []
        for number, block in enumerate(blocks):
            # A table's axes are in the order of their numbers, but raw columns follow the block's own order.
            axes = self.layout.axes[number, len(blocks)]
            order = [axes.index(factor) for factor in (*last.factors, *block.factors)]
            table = self.tables[number, len(blocks)][..., 0]
            parts.append([half.transpose(*order, -1) for half in (table.hi, table.lo)])
        count = len(parts[0][0])
        halves = (
            [part.reshape(count, math.prod(part.shape[1:])) for part in half] for half in zip(*parts, strict=True)
        )
        return Doubles(*(half[0] if len(half) == 1 else np.hstack(half) for half in halves))

    def raw(self, without: int | None = None) -> Doubles:
        """The cross-products of the raw columns. If block 0 has a factor, one matrix for each of its levels.

        `without` is a block whose rows are left out. The result is folded if the first table is.
        """
        if len(self.layout.blocks) == 1:
            return self.tables[0, 0]
        if self.folded_away:
            return self._folded_raw()
        sizes = [*self.sizes, 1]
        starts = self.layout.starts(sizes)
        skipped = 0 if without is None else starts[without + 1] - starts[without]
        # Until its solution is found, a model holds about three such matrices.
        refuse_beyond_memory(6 * (starts[-1] - skipped) * starts[-1], starts[-1])
        raw = Doubles.zeros(*self.tables[0, 0].shape[:-2], starts[-1] - skipped, starts[-1])
        for pair, table in self.tables.items():
            left, right = self._raw_places(pair, sizes, starts)
            for block, rows, columns in (pair[0], left, right), (pair[1], right, left):
                if without is None or block < without:
                    raw[..., rows, columns] = table
                elif block > without:
                    raw[..., rows - skipped, columns] = table
        return raw

    def _raw_places(self, pair: Pair, sizes: Sequence[int], starts: Sequence[int]) -> tuple[Array, Array]:
        """The two raw columns of each entry of a table."""
        axes = [factor for factor in self.layout.axes[pair] if factor != GROUP]
        cells = dict(zip(axes, np.indices([sizes[factor] for factor in axes], sparse=True), strict=True))
        left, right = (starts[k] + _positions(self.layout.blocks[k], cells, sizes) for k in pair)
        return left[..., :, None], right[..., None, :]

    def _folded_raw(self) -> Doubles:
        starts, (side, line) = self.layout.starts(self.sizes), self.tables[0, 0].shape
        raw = Doubles.zeros(starts[-1], starts[-1] - self.folded_away)
        raw[:side, :line] = self.tables[0, 0]
        for pair in list(self.layout.axes)[1:]:
            table, (left, right) = self.tables[pair], self._raw_places(pair, self.sizes, starts)
            raw[left, right - self.folded_away] = table
            if pair[0]:
                raw[right, left - self.folded_away] = table
            else:
                raw[right, left[..., :line, :]] = table[..., :line, :]
        return raw


def _positions(block: Block, cells: dict[int, Array], sizes: Sequence[int]) -> Array:
    cell: Any = np.zeros((), np.int64)
    for factor in block.factors:
        cell = cell * sizes[factor] + cells.get(factor, 0)
    positions: Array = cell[..., None] * block.width(sizes) + np.arange(block.width(sizes))
    return positions


def _picked(table: Doubles, axis: int, picks: Integers) -> Doubles:
    before, found = (slice(None),) * axis, picks >= 0
    result = Doubles.zeros(*table.shape[:axis], len(picks), *table.shape[axis + 1 :])
    result[(*before, found)] = table[(*before, picks[found])]
    return result
