"""Spreadsheets. A sheet has at most a million rows, and is held whole."""

import datetime
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from betahat.sources.files import durations
from betahat.sources.files.formulas import Address, formulas_without_values
from betahat.sources.files.grid import CellGrid, GridCells, Types, grid_of
from betahat.sources.files.header import HEAD_ROWS, Record, folded
from betahat.sources.files.inputs import Input
from betahat.sources.files.numerals import THOUSANDS_OR_DECIMALS
from betahat.sources.files.ods import Range, merged_ranges
from betahat.sources.files.options import File, refuse_given, setting
from betahat.sources.files.table_end import MOST_REMARKS, above_footer, footer_note
from betahat.sources.files.table_start import find_start
from betahat.sources.files.totals import is_total_label
from betahat.support.errors import DataError, quoted, suggestion

_BYTES_IN_A_ROW = 64


class Sheet(GridCells):
    def __init__(self, source: Input, file: File, wanted: Sequence[str]) -> None:
        self._decimal = file.decimal or ("," if file.thousands == "." else ".")
        refuse_given(file, ["quote"], source.name, "which is a workbook")
        self._last_line = file.last_row
        self._path = source.seekable_path()
        self._merged: dict[str, dict[int, list[tuple[int, int]]]] = {}
        options = []
        try:
            # From a stream, so that the contents say which kind of workbook this is, and not the name.
            with open(self._path, "rb") as stream:
                book = CalamineWorkbook.from_filelike(stream)
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            titles = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
            hidden = [sheet.name for sheet in sheets if sheet.visible != SheetVisibleEnum.Visible]
            for title in (
                (titles or hidden) if file.sheet is None else [_title(file.sheet, titles + hidden, source.name)]
            ):
                sheet, ranges = _loaded(book, title, self._path)
                self._merged[title] = _merged_down(sheet, ranges)
                records = list(islice(self._records(sheet), (file.header_row or 1) + HEAD_ROWS))
                if start := find_start(records, wanted, file):
                    options.append((start, sheet))
                    if start.header.wanted_names == len(set(map(folded, wanted))):
                        break
        except CalamineError as error:
            raise DataError(
                f"{source.name} is not a workbook that can be read ({quoted(error)}). It may be truncated, "
                "locked by a password or a zip of other files. Save it again, or unpack it."
            ) from None
        if not options:
            where = f"has no column names on row {file.header_row}" if file.header_row else "is empty"
            raise DataError(f"{source.name} {where}. It needs a row of column names, then the data.")
        start, self._sheet = max(options, key=lambda option: option[0].header.wanted_names)
        self.name = f"{source.name}, sheet {quoted(self._sheet.name)}"
        self.header, self.header_end = start.names, start.last_line
        self.sample = [record.cells for record in start.rows]
        self.sample = [record.cells for record in above_footer(start.rows, self)]
        self._notes = start.notes(self.name, "row")
        self._footer_notes: list[str] = []
        if file.sheet is None and len(titles) > 1:
            other = next(title for title in titles if title != self._sheet.name)
            self._notes.append(f"The data are from {self.name}. For another, use {setting('sheet', other)}.")

    def notes(self) -> list[str]:
        return [*self._notes, *self._footer_notes]

    def check_column(self, position: int) -> None:
        for cell in self._formulas_without_values:
            if cell.column - _first_column(self._sheet) == position:
                raise DataError(
                    f"{self.name}, cell {cell.letters}{cell.row} is a formula with no stored value, as programs "
                    "that do not calculate write them. Open the workbook in a spreadsheet program, recalculate all "
                    "its cells and save it."
                )

    @cached_property
    def _formulas_without_values(self) -> list[Address]:
        cells = [cell for cell in formulas_without_values(self._path, self._sheet.name) if cell.row > self.header_end]
        if not cells:
            return []
        totals = {record.line for record in self._body() if any(map(is_total_label, record.cells))}
        cells = [cell for cell in cells if cell.row <= (self._last_line or cell.row)]
        return [cell for cell in cells if cell.row not in totals]

    def _body(self) -> Iterator[Record]:
        last: deque[Record] = deque()
        for record in self._records(self._sheet):
            if self._last_line and record.line > self._last_line:
                break
            if record.line > self.header_end:
                last.append(record)
            if len(last) > MOST_REMARKS:
                yield last.popleft()
        rows = above_footer(list(last), self)
        if len(rows) < len(last):
            self._footer_notes = [footer_note(self.name, "row", last[len(rows)].line)]
        yield from rows

    def grids(self, types: Types, size: int, *, is_trial: bool) -> Iterator[CellGrid]:
        records, rows = self._body(), size // _BYTES_IN_A_ROW + 1
        while (grid := grid_of(islice(records, rows), types, self.name, "row")).frame.height:
            yield replace(grid, records=lambda near=None: self._body())

    def _records(self, sheet: CalamineSheet) -> Iterator[Record]:
        if sheet.start is None:
            return
        merged = self._merged[sheet.name]
        spanning: dict[int, tuple[int, str]] = {}
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = list(map(self._text, row))
            for position, last_row in merged.get(number, ()):
                spanning[position] = last_row, cells[position]
            if any(map(str.strip, cells)):
                for position, (last_row, cell) in spanning.items():
                    if number <= last_row:
                        cells[position] = cell
                yield Record(number, number, cells)

    def _text(self, cell: object) -> str:
        """Cells go through text, which loses nothing, because many sheets hold numbers typed as text."""
        if isinstance(cell, float):
            text = repr(cell).removesuffix(".0")
            # 1.2340 cannot be taken for grouped thousands, as 1.234 typed in a text cell can.
            if text[-4:-3] == "." and THOUSANDS_OR_DECIMALS.fullmatch(text):
                text += "0"
            return text.replace(".", self._decimal)
        if isinstance(cell, datetime.timedelta):
            return durations.written(cell)
        return str(cell)


def _loaded(book: CalamineWorkbook, title: str, path: str) -> tuple[CalamineSheet, Sequence[Range]]:
    """A sheet and its merged cells."""
    try:
        sheet = book.get_sheet_by_name(title, load_merged_cells=True)
        return sheet, sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(title, load_merged_cells=False), merged_ranges(path, title)


def _first_column(sheet: CalamineSheet) -> int:
    """Rows come without the empty columns to their left."""
    return sheet.start[1] if sheet.start else 0


def _merged_down(sheet: CalamineSheet, ranges: Sequence[Range]) -> dict[int, list[tuple[int, int]]]:
    """The position and last row of each cell that spans rows, by its first row."""
    merged = defaultdict(list)
    for (top, left), (bottom, _) in ranges:
        position = left - _first_column(sheet)
        if bottom > top and 0 <= position < sheet.width:
            merged[top + 1].append((position, bottom + 1))
    return merged


def _title(asked: str | int, titles: Sequence[str], name: str) -> str:
    alike = [title for title in titles if folded(title) == folded(str(asked))]
    if isinstance(asked, str) and alike:
        return asked if asked in alike else alike[0]
    if str(asked).isdecimal() and 1 <= int(asked) <= len(titles):
        return titles[int(asked) - 1]
    raise DataError(f"{name} has no sheet {quoted(asked)}. {suggestion(asked, titles, 'sheets')}")
