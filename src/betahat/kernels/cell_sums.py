"""Sums of rows by cell in plain float64, for columns that are centred and far from dependent.

Tables are padded, so that adding a row of data to one, or taking a row of effects from the data, costs one
instruction for LANES columns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.kernels.aligned import address_of
from betahat.kernels.jit import Function, array, inlined, kernel
from betahat.kernels.padded import ROW_STEPS, load_row, row_step, store_row
from betahat.kernels.tile import SHIFT, describe, fill, plain_records, tile_rows
from betahat.kernels.tracing import LANES, Scalar, Vector, fma, primitive
from betahat.kernels.vector import (
    STEP,
    address,
    aligned,
    lane_sum,
    load,
    peek,
    peek_int32,
    peek_int64,
    poke,
    poke_int32,
    prefetch,
    splat,
    store,
    transposed,
)
from betahat.support.arrays import Codes, Floats, Integers, Mask

_AHEAD = 48


class TableByCell(NamedTuple):
    """The rows' cells, a padded table of cells × columns, and any loadings by which the rows multiply it."""

    cells: Codes
    table: Floats
    loadings: Floats | None = None

    def of_rows(self, rows: slice) -> "TableByCell":
        return TableByCell(self.cells[rows], self.table, None if self.loadings is None else self.loadings[rows])

    def addresses(self) -> tuple[int, int, int, int]:
        loadings = 0 if self.loadings is None else address_of(self.loadings)
        return address_of(self.cells), address_of(self.table), len(self.table), loadings


@inlined
def _row_of(table: int, line: int, cells: int, row: int) -> int:
    """Rows that do not count have cell -1 and add zeros, so any cell will do for them."""
    at: int = table + line * max(peek_int32(cells + 4 * row), 0)
    return at


@inlined
def _gather(gathered: int, table: int, line: int, step: int, cells: int, loadings: int) -> None:
    for row in range(LANES):
        effects, at = load_row(_row_of(table, line, cells, row), step), gathered + STEP * row
        store(at, fma(effects, splat(peek(loadings + 8 * row)), load(at)) if loadings else effects + load(at))


@primitive(None)
def _subtract(columns: Scalar, pitch: Scalar, gathered: Scalar) -> None:
    rows = [load(gathered + STEP * row) for row in range(LANES)]
    for k, column in enumerate(transposed(rows)):
        store(columns + pitch * k, load(columns + pitch * k) - column)
        store(gathered + STEP * k, column.constant(0.0))


@primitive(None)
def _turn(columns: Scalar, pitch: Scalar, factor: Vector, turned: Scalar) -> None:
    for k, row in enumerate(transposed([load(columns + pitch * k) * factor for k in range(LANES)])):
        store(turned + STEP * k, row)


@inlined
def _scatter(turned: int, table: int, line: int, step: int, cells: int, loadings: int) -> None:
    for row in range(LANES):
        at, value = _row_of(table, line, cells, row), load(turned + STEP * row)
        before = load_row(at, step)
        store_row(at, step, fma(value, splat(peek(loadings + 8 * row)), before) if loadings else before + value)


@inlined
def _fetch_ahead(pairs: Any, line: int, row: int, length: int) -> None:
    """Only from tables that are too large to stay in cache."""
    for k in range(len(pairs) if row + _AHEAD + LANES <= length else 0):
        if pairs[k, 2] * line > 2**19:
            for ahead in range(LANES):
                prefetch(_row_of(pairs[k, 1], line, pairs[k, 0], row + _AHEAD + ahead))


@inlined
def _cells(pair: int, row: int, length: int, spare: int) -> Any:
    """The address of the next LANES rows' cells; of a padded copy at the end of the data."""
    cells = peek_int64(pair) + 4 * row
    if row + LANES <= length:
        return cells
    for k in range(LANES):
        poke_int32(spare + 4 * k, peek_int32(cells + 4 * k) if row + k < length else 0)
    return spare


@inlined
def _loadings(pair: int, row: int, length: int, spare: int) -> Any:
    """The same for their loadings, or 0 if they have none."""
    loadings = peek_int64(pair + 24)
    if loadings == 0:
        return loadings
    if row + LANES <= length:
        return loadings + 8 * row
    for k in range(LANES):
        poke(spare + 8 * (LANES + k), peek(loadings + 8 * (row + k)) if row + k < length else 0.0)
    return spare + 8 * LANES


@inlined
def _with_reach(columns: int, pitch: int, spreads: Floats, weight: Any, factor: Any) -> None:
    """Multiply the columns that have spreads by the factor, and replace the next by weight·Σ (spread·z)²."""
    reach = splat(0.0)
    for j in range(len(spreads)):
        column = load(columns + pitch * j)
        spread = column * splat(spreads[j])
        reach = fma(spread, spread, reach)
        store(columns + pitch * j, column * factor)
    store(columns + pitch * len(spreads), weight * reach)


def _workspace_size(width: int, rows: int) -> int:
    return 2 * (width + LANES + 1) * (rows + 8) + 2 * LANES * LANES + 3 * LANES + 8


def _adder(step: int) -> Function:
    @kernel(
        array("int64"),
        array("float64", 2),
        array("boolean"),
        *[array("int64", 2)] * 2,
        *[array("float64")] * 3,
        *[int] * 4,
    )
    def add_tiles(
        descriptors: Integers,
        records: Floats,
        keep: Mask,
        effects: Integers,
        outputs: Integers,
        residual: Floats,
        spreads: Floats,
        workspace: Floats,
        rows: int,
        first: int,
        line: int,
        weighted: int,
    ) -> float:
        """z is the columns from `first` on. Effects and outputs have four entries each: the address of the rows' cells,
        that of a table whose rows take `line` bytes, its length, and the address of the rows' loadings or 0.
        """
        length, width, line = len(keep), len(records), line if step == STEP else step
        gathered = aligned(workspace)
        turned = gathered + STEP * LANES
        tile, pitch = turned + STEP * LANES, 8 * (rows + 8)
        gap = pitch * (width + LANES + 1)
        factors, columns, spare = tile + gap - pitch, tile + pitch * first, tile + 2 * gap
        weights, squares = tile + pitch * (width - 1) * weighted, 0.0
        for start in range(0, length, rows):
            count = min(rows, length - start)
            fill(
                (tile, pitch, gap, width, weighted),
                address(descriptors),
                address(records),
                address(keep),
                start,
                count,
            )
            for r in range(0, 8 * count if weighted else 0, STEP):
                store(factors + r, load(weights + r))
                store(weights + r, splat(0.0))
            total = splat(0.0)
            for r in range(0, count, LANES):
                _fetch_ahead(effects, line, start + r, length)
                _fetch_ahead(outputs, line, start + r, length)
                for at in range(0, line if len(effects) else 0, STEP):
                    for pair in range(address(effects), address(effects) + 32 * len(effects), 32):
                        table, cells = peek_int64(pair + 8) + at, _cells(pair, start + r, length, spare)
                        _gather(gathered, table, line, step, cells, _loadings(pair, start + r, length, spare))
                    _subtract(columns + pitch * (at // 8) + 8 * r, pitch, gathered)
                factor = load((factors if weighted else tile) + 8 * r)
                weight = factor
                if len(residual):
                    error = splat(0.0)
                    for j in range(len(residual)):
                        error = fma(load(columns + pitch * j + 8 * r), splat(residual[j]), error)
                    factor = factor * error
                    total = fma(factor, error, total)
                if len(spreads):
                    _with_reach(columns + 8 * r, pitch, spreads, weight, factor)
                    factor = splat(1.0)
                for at in range(0, line, STEP):
                    _turn(columns + pitch * (at // 8) + 8 * r, pitch, factor, turned)
                    for pair in range(address(outputs), address(outputs) + 32 * len(outputs), 32):
                        table, cells = peek_int64(pair + 8) + at, _cells(pair, start + r, length, spare)
                        _scatter(turned, table, line, step, cells, _loadings(pair, start + r, length, spare))
            squares += lane_sum(total)
        return squares

    return add_tiles


_ADDERS = {step: _adder(step) for step in ROW_STEPS}


def add_sums(
    inputs: Sequence[tuple[Any, ...]],
    centres: Floats,
    keep: Mask,
    effects: Sequence[TableByCell],
    outputs: Sequence[TableByCell],
    residual: Floats,
    spreads: Floats,
    *,
    constant: bool,
    weighted: bool,
) -> float:
    """Add w·e·z to each output table at the row's cell. Return Σ w·e².

    z is a 1 if `constant` is set, and then the inputs less their centres and the row's effects; any weights are the
    last input. e is z·residual, or 1 if that is empty. With `spreads` for all of z but the last, that column of the
    tables gets w·Σ (spread·z)² instead.
    """
    records = plain_records(len(centres) + 1 + weighted)
    records[1 : len(centres) + 1, SHIFT // 8] = centres
    rows, line = tile_rows(len(keep), len(records)), outputs[0].table.strides[0]
    taken, added = (
        np.array([each.addresses() for each in tables], np.int64).reshape(-1, 4) for tables in (effects, outputs)
    )
    workspace = np.zeros(_workspace_size(len(records), rows))
    found: float = _ADDERS[row_step(outputs[0].table)](
        describe(inputs), records, keep, taken, added, residual, spreads, workspace, rows, not constant, line, weighted
    )
    return found
