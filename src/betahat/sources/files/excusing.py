"""Cells that cannot be read, in rows that a condition leaves out."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from betahat.sources.base import Batch, Column, Condition
from betahat.sources.files.column_reader import CellError, ColumnReader
from betahat.sources.files.grid import CellGrid
from betahat.sources.files.totals import Values
from betahat.sources.polars_frame import convert
from betahat.support.arrays import Array, Mask


def read_excusing(
    grid: CellGrid, readers: Mapping[int, ColumnReader], condition: Condition
) -> tuple[Values, Mask | None]:
    """The values, and the rows that had such cells, if any did. One in any other row is an error."""
    values, faults = {}, {}
    for position, reader in readers.items():
        values[reader.name], faults[reader.name] = _read_around_faults(reader, grid, position)
    at_fault = np.logical_or.reduce(list(faults.values()))
    if not at_fault.any():
        return values, None
    needed, fails = _tested(grid, readers, values, condition)
    for name in condition.columns:
        # Had this cell been read, the row might have been chosen.
        needed = needed | (faults[name] & ~fails)
    for position, reader in readers.items():
        if (faults[reader.name] & needed).any():
            blanked = _blanked(grid.column(position), faults[reader.name] & ~needed)
            values[reader.name] = reader.read(blanked, grid.lines)
    return values, (at_fault & ~needed if (at_fault & ~needed).any() else None)


def chosen_rows(grid: CellGrid, readers: Mapping[int, ColumnReader], condition: Condition) -> Mask:
    """`readers` are those of the condition's columns."""
    values = {reader.name: _read_around_faults(reader, grid, at)[0] for at, reader in readers.items()}
    return _tested(grid, readers, values, condition)[0]


def _tested(
    grid: CellGrid, readers: Mapping[int, ColumnReader], values: Values, condition: Condition
) -> tuple[Mask, Mask]:
    numeric = {reader.name for reader in readers.values() if reader.content == "number"}

    def column(name: str) -> Column:
        # For exact arithmetic, numbers come as they are written.
        is_written = name in numeric and values[name].dtype == pl.String
        return convert(values[name].cast(pl.Float64) if is_written else values[name], is_ordered=False)

    return condition.test(Batch(0, grid.frame.height, column, grid.lines.place))


def first_of_each_wording(rows: pl.DataFrame) -> Array:
    """Rows that differ only in their figures count as one."""
    if pl.String not in rows.dtypes:
        return np.zeros(0, np.intp)
    wording = pl.struct(pl.col(pl.String).str.replace_all(r"[0-9.,+-]", ""))
    return rows.select(wording.arg_unique()).to_series().to_numpy()


def _read_around_faults(reader: ColumnReader, grid: CellGrid, position: int) -> tuple[pl.Series, Mask]:
    cells, faults = grid.column(position), np.zeros(grid.frame.height, bool)
    while True:
        try:
            return reader.read(cells, grid.lines), faults
        except CellError as error:
            if not error.rows.any():
                raise
            cells, faults = _blanked(cells, error.rows), faults | error.rows


def _blanked(cells: pl.Series, rows: Mask) -> pl.Series:
    return cells.set(pl.Series(rows), None)
