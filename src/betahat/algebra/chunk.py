"""A batch as numbers, and the two things done with it: summing its moments and combining its columns."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from betahat.algebra.bundle import Bundle
from betahat.algebra.indicators import NO_INDICATORS, Indicators, indicators_for
from betahat.algebra.long_groups import are_long, order_for, runs_of
from betahat.algebra.moments import GROUP, Layout, Levels, Moments, Pair, Tally
from betahat.algebra.scaling import Scaling
from betahat.kernels import gram, tile
from betahat.kernels.cell_jobs import CellSums
from betahat.kernels.double import Doubles, Part, combined
from betahat.support.arrays import Array, Codes, Floats, Integers, Mask, frozen
from betahat.support.classes import record
from betahat.support.memory import refuse_beyond_memory

if TYPE_CHECKING:
    from betahat.algebra.bundle_sums import BundleRows

#: A column, or a matrix of them, in one of `tile.FORMATS`, their low halves or None, and their input error as
#: in `Moments.noise`. A negative relative error applies only if the column turns out to hold fractions.
Feed = tuple[Array, Floats | None, tuple[float, float, float]]

EXACT = (0.0, 0.0, 0.0)
#: Past this many columns, memory may run out: a pass on one thread holds this many square matrices.
_WIDE, _COPIES = 1000, 8
_ONE_RUN = np.array([0, np.iinfo(np.int64).max, 0])
_NO_JOBS = np.zeros(0, np.int64)
_SHIFT, _SCALE, _PEAK, _NOISE = (field // 8 for field in (tile.SHIFT, tile.SCALE, tile.PEAK, tile.RELATIVE))


def feed(number: Doubles | Array) -> Feed:
    """A column without input error."""
    values, low = number.halves() if isinstance(number, Doubles) else (number, None)
    return values, None if low is None else np.ascontiguousarray(low), EXACT


@record(slots=True)
class Chunk:
    layout: Layout
    #: The numeric columns after the constant.
    columns: list[Feed]
    #: Rows that count. Those that turn out to hold NaN, infinity or a weight of 0 or less are cleared.
    keep: Mask
    weights: Feed | None = None
    codes: Sequence[Codes] = ()
    levels: tuple[Levels, ...] = ()
    #: Set by `recode`: for each factor with levels that the fit lacks, the first of them and its rows.
    unseen: Sequence[tuple[int, Hashable, Array]] = ()

    def single_columns(self) -> list[Feed]:
        """With any matrix split into its columns."""
        return [(column, low, noise) for values, low, noise in self.columns for column in np.atleast_2d(values.T)]

    def scale_weights(self, scaling: Scaling) -> None:
        """Bring any weights into working units."""
        if self.weights is not None and scaling.weights:
            self.weights = feed(Doubles(self.weights[0], self.weights[1]).scaled(-scaling.weights))

    def _shape(self, factors: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([len(self.levels[factor].values) for factor in factors])

    def _cells_if_any(self, factors: tuple[int, ...]) -> Codes | None:
        return self.cells(factors) if factors else None

    def cells(self, factors: tuple[int, ...]) -> Codes:
        cells = self.codes[factors[0]]
        for factor in factors[1:]:
            cells = cells * np.int32(len(self.levels[factor].values)) + self.codes[factor]
        return np.ascontiguousarray(cells)

    def recode(self, levels: Sequence[Levels]) -> None:
        """Switch to a fit's levels. Rows with other levels are cleared."""
        codes, unseen = list(self.codes), list(self.unseen)
        for factor, (own, wanted) in enumerate(zip(self.levels, levels, strict=True)):
            if own.values != wanted.values:
                codes[factor] = np.append(wanted.positions(own.spelt_like(wanted).values), -1).astype(np.int32)[
                    codes[factor]
                ]
                if len(rows := np.flatnonzero((codes[factor] < 0) & (self.codes[factor] >= 0))):
                    strangers = self.codes[factor][rows]
                    unseen.append((factor, own.values[strangers[0]], rows[strangers == strangers[0]]))
                    self.keep[rows] = False
        self.codes, self.levels, self.unseen = codes, tuple(levels), unseen

    def moments(self, *, lead: int | None = None, shift: bool = True, folded: bool = False) -> Moments:
        """With `lead`, columns from that one on are not multiplied by each other, and may be `folded` into one."""
        first = self.layout.blocks[0]
        if not first.factors:
            return self._summed(lead, shift, self._indicators() if lead is None else NO_INDICATORS, folded=folded)
        if first.factors == (GROUP,) and are_long(cells := self.codes[GROUP], count := len(self.levels[GROUP].values)):
            indicators = self._indicators()
            if len(self.layout.blocks) == 1 or len(indicators.picks) == len(self.layout.axes):
                if (runs := runs_of(cells, count)) is not None:
                    return self._summed(None, shift, indicators, runs.ravel())
                if (order := order_for(cells, count, len(first.columns) + indicators.count)) is not None:
                    ordered = self.taken(order)
                    moments = ordered.moments(shift=shift)
                    self.keep[order] = ordered.keep
                    return moments
        return self._summed(0, shift, NO_INDICATORS, folded=folded)

    def _indicators(self) -> Indicators:
        if len(self.layout.blocks) == 1:
            return NO_INDICATORS
        sizes = tuple([len(levels.values) for levels in self.levels])
        return indicators_for(self.layout, sizes, self.weights is not None)

    def taken(self, rows: Integers) -> "Chunk":
        def taken(column: Feed) -> Feed:
            values, low, noise = column
            return values.take(rows, 0), None if low is None else low[rows], noise

        weights, codes = self.weights and taken(self.weights), [each[rows] for each in self.codes]
        return Chunk(self.layout, list(map(taken, self.columns)), self.keep[rows], weights, codes, self.levels)

    def _summed(
        self,
        lead: int | None,
        shift: bool,
        indicators: Indicators,
        runs: Integers | None = None,
        *,
        folded: bool = False,
        squared: bool = True,
    ) -> Moments:
        """With `runs`, these are the groups; see `gram.add_moments`."""
        numeric, length = len(self.layout.blocks[0].columns), len(self.keep)
        side = numeric + indicators.count
        inputs = self.columns if self.weights is None else [*self.columns, self.weights]
        noises = [(noise, values.shape[1:]) for values, _, noise in inputs]
        descriptors = tile.describe(inputs)
        if indicators.count:
            cells = [(self.cells(factors), wanted) for factors, wanted in indicators.columns]
            descriptors = tile.with_indicators(descriptors, numeric, cells)
            noises.insert(len(self.columns), (EXACT, (indicators.count,)))
        records, weighted = _records(tuple(noises)).copy(), self.weights is not None
        rows = tile.tile_rows(length, len(records))
        if side > _WIDE and lead is None:
            refuse_beyond_memory(_COPIES * side * side, side - 1)
        lead, spans = side if lead is None else lead, _ONE_RUN if runs is None else runs
        line = lead + 1 if folded else side
        dense = np.zeros((2, side, line) if runs is None else (2, len(self.levels[GROUP].values), side, line))
        rescaled = False
        while True:
            sums = self._cell_sums(indicators, squared) if self.codes and runs is None else ()
            workspace = np.zeros(gram.workspace_size(len(records), rows, weighted, lead))
            jobs = np.array([field for each, _ in sums for field in each.jobs], np.int64) if sums else _NO_JOBS
            used = gram.add_moments(
                descriptors,
                records,
                self.keep,
                spans,
                jobs,
                workspace,
                dense.ravel(),
                rows,
                lead,
                line,
                weighted,
                numeric if shift else 0,
            )
            if used >= 0:
                break
            records[:, _PEAK], shift, rescaled = 0.0, False, bool((records[:, _SCALE] != 1).any())
        scaling = Scaling.identity(numeric)
        if rescaled:
            powers = 1 - np.frexp(records[:, _SCALE])[1].astype(np.int64)
            scaling = Scaling(powers[:numeric], powers[side] if weighted else 0)
        tables = indicators.tables(dense) if indicators.count else {(0, 0): Doubles(dense[0], dense[1])}
        for each, picks in sums:
            tables.update({pair: each.table(products) for pair, products in picks.items()})
        shifts, noise = records[:numeric, _SHIFT], records[:numeric, _NOISE : _NOISE + 3]
        moments = Moments(self.layout, tables, self.levels, shifts, scaling, noise, Tally(length, used, used))
        if self.codes and self.layout.bundled and not indicators.count:
            tables.update(self._bundle_tables(*self.layout.bundled, moments, squared))
        return moments

    def sums_by_cell(self) -> Doubles | None:
        """As `Moments.by_cell`, with no other products summed. None if the columns need rescaling."""
        moments = self._summed(1, False, NO_INDICATORS, squared=False)
        return None if moments.scaling else moments.by_cell()

    def _cell_sums(self, indicators: Indicators, squared: bool) -> list[tuple[CellSums, dict[Pair, Integers]]]:
        plans = _products(self.layout, indicators, squared).items()
        return [(CellSums(self.cells(axes), self._shape(axes), products), picks) for axes, (products, picks) in plans]

    def _numbers(self, wanted: Sequence[int], scaling: Scaling | None) -> dict[int, Doubles]:
        """These numeric columns in order, without the constant, in working units."""
        columns = self.single_columns()
        return {k: _widened(columns[k - 1]).scaled(-scaling.columns[k] if scaling else 0) for k in sorted(wanted) if k}

    def as_summed(self, moments: Moments) -> tuple[dict[int, Doubles], Doubles | None]:
        """The numeric columns after the constant, and the weights, scaled and shifted as they were for `moments`."""
        numbers, shift = self._numbers(self.layout.blocks[0].columns, moments.scaling), moments.shift
        weights = None if self.weights is None else _widened(self.weights).scaled(-moments.scaling.weights)
        return {k: column - shift[k] if shift[k] else column for k, column in numbers.items()}, weights

    def _bundle_rows(self, block: int, bundle: Bundle, numbers: dict[int, Doubles]) -> "BundleRows":
        from betahat.algebra.bundle_sums import BundleRows

        columns = bundle.on([len(levels.values) for levels in self.levels])
        own = {k: column for k, column in numbers.items() if k in self.layout.blocks[block].columns}
        return BundleRows(columns, self.codes, self.keep, own)

    def _bundle_tables(self, block: int, bundle: Bundle, moments: Moments, squared: bool) -> dict[Pair, Doubles]:
        layout, (numbers, weights) = self.layout, self.as_summed(moments)
        pairs = [(min(k, block), max(k, block)) for k in range(len(layout.blocks))]
        cells = [(self._cells_if_any(layout.axes[pair]), self._shape(layout.axes[pair])) for pair in pairs]
        others = [(*cells[k], other.columns) for k, other in enumerate(layout.blocks) if k != block]
        rows = self._bundle_rows(block, bundle, numbers)
        square, crossed = rows.tables(cells[block], others, numbers, weights, squared=squared)
        tables = [*(table.map(np.matrix_transpose) for table in crossed[:block]), square, *crossed[block:]]
        return dict(zip(pairs, tables, strict=True))

    def combine(self, coefficients: Floats, scaling: Scaling | None = None, halves: int = 1) -> Floats:
        """Combinations of the raw columns, unshifted and in working units: halves × combinations × rows.

        `coefficients` is 2 × combinations × raw columns. A row that is not kept gives NaN.
        Where the responses are folded into one raw column, that is the k-th response in the k-th combination.
        """
        starts = self.layout.starts([len(levels.values) for levels in self.levels])
        parts: list[Part] = []
        first, columns = self.layout.blocks[0], self.columns
        leading = 0 if first.factors or first.bundle else len(first.columns)
        scales = np.ldexp(1.0, -scaling.columns) if scaling else None
        if folded_away := starts[-1] - coefficients.shape[2]:
            starts, leading = [0, *(start - folded_away for start in starts[1:])], leading - folded_away
            if coefficients[0, :, leading - 1].any():
                leading -= 1
                parts.append((leading, None, leading, 1))
            else:
                columns, scales = _first_columns(columns, leading - 1), None if scales is None else scales[:leading]
        spans = list(zip(self.layout.blocks, pairwise(starts), strict=True))
        for block, (start, stop) in spans[1:] if leading else spans:
            cells = self._cells_if_any(block.factors)
            for k, column in enumerate(() if block.bundle else block.columns):
                # A column that no combination uses is skipped, where finding that out is the cheaper.
                used = coefficients[0, :, start + k : stop : len(block.columns)]
                if cells is None or used.size > len(self.keep) or used.any():
                    parts.append((column, cells, start + k, 0 if cells is None else len(block.columns)))
        unbundled = partial(combined, columns, self.keep, parts, coefficients, leading=leading, scales=scales)
        if not self.layout.bundled:
            return unbundled(halves=halves)
        others = Doubles(*unbundled(halves=2))
        number, bundle = self.layout.bundled
        block, own = self.layout.blocks[number], Doubles(*coefficients[..., starts[number] : starts[number + 1]])
        rows = self._bundle_rows(number, bundle, self._numbers(block.columns, scaling))
        total = others + rows.combine(own, self._cells_if_any(block.factors))
        return np.array([total.hi, total.lo][:halves])


def _first_columns(columns: Sequence[Feed], count: int) -> list[Feed]:
    first: list[Feed] = []
    for values, low, noise in columns:
        if count <= 0:
            break
        first.append((values if values.ndim == 1 else values[:, :count], low, noise))
        count -= math.prod(values.shape[1:])
    return first


def _widened(column: Feed) -> Doubles:
    values, low, _ = column
    return Doubles.of_integers(values) if values.dtype == np.int64 else Doubles(values, low)


@lru_cache(64)
def _records(inputs: tuple[tuple[tuple[float, float, float], tuple[int, ...]], ...]) -> Floats:
    """The kernel's record of each column before a pass, from each input's noise and its number of columns."""
    noise = np.repeat([EXACT, *(noise for noise, _ in inputs)], [1, *(math.prod(shape) for _, shape in inputs)], 0)
    records = tile.plain_records(len(noise))
    records[:, _NOISE : _NOISE + 3] = noise
    return frozen(records)


@lru_cache(64)
def _products(
    layout: Layout, indicators: Indicators, squared: bool
) -> dict[tuple[int, ...], tuple[list[Pair], dict[Pair, Integers]]]:
    """For each set of factors: the distinct products that its cells need, and where each table finds its own."""
    plans: dict[tuple[int, ...], tuple[dict[Pair, int], dict[Pair, Integers]]] = {}
    for pair, axes in layout.axes.items():
        is_wanted = pair not in indicators.picks and (squared or pair[1] == len(layout.blocks) - 1)
        if axes and is_wanted and not any(layout.blocks[block].bundle for block in pair):
            slots, picks = plans.setdefault(axes, ({}, {}))
            left, right = (layout.blocks[block].columns for block in pair)
            places = [[slots.setdefault((min(i, j), max(i, j)), len(slots)) for j in right] for i in left]
            picks[pair] = frozen(np.array(places))
    return {axes: (list(slots), picks) for axes, (slots, picks) in plans.items()}
