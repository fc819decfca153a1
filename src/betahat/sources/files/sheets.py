"""Spreadsheets. A sheet has at most a million rows, and is held whole."""

import datetime
from collections.abc import Iterator, Sequence
from itertools import islice

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from betahat.errors import DataError, quoted, suggestion
from betahat.sources.files.grid import Cells, Grid, Types, grid_of, skipped_rows_note
from betahat.sources.files.header import HEAD_ROWS, Record, best_header, folded
from betahat.sources.files.inputs import Input
from betahat.sources.files.numerals import THOUSANDS_OR_DECIMALS
from betahat.sources.files.options import File, setting

_BYTES_IN_A_ROW = 64


class Sheet(Cells):
    def __init__(self, source: Input, file: File, wanted: Sequence[str]) -> None:
        self._decimal = file.decimal or ("," if file.thousands == "." else ".")
        options = []
        try:
            # From a stream, so that the contents say which kind of workbook this is, and not the name.
            with open(source.seekable_path(), "rb") as stream:
                book = CalamineWorkbook.from_filelike(stream)
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            for title in titles if file.sheet is None else [_title(file.sheet, titles, source.name)]:
                sheet = book.get_sheet_by_name(title, load_merged_cells=False)
                records = list(islice(self._records(sheet), (file.header_row or 1) + HEAD_ROWS))
                if found := best_header(records, wanted, file.header_row):
                    options.append((found, sheet, records))
                    if found.wanted_names == len(set(map(folded, wanted))):
                        break
        except CalamineError as error:
            raise DataError(
                f"{source.name} is not a workbook that can be read ({quoted(error)}). It may be truncated, "
                "locked by a password or a zip of other files. Save it again, or unpack it."
            ) from None
        if not options:
            where = f"has no column names on row {file.header_row}" if file.header_row else "is empty"
            raise DataError(f"{source.name} {where}. It needs a row of column names, then the data.")
        found, self._sheet, records = max(options, key=lambda option: option[0].wanted_names)
        self.name = f"{source.name}, sheet {quoted(self._sheet.name)}"
        self.header, self.header_end = found.record.cells, found.record.line
        self.sample = [record.cells for record in records if record.line > self.header_end]
        self.notes = skipped_rows_note(self.name, "row", found.record, records[0])
        if file.sheet is None and len(titles) > 1:
            other = next(title for title in titles if title != self._sheet.name)
            self.notes.append(f"The data are from {self.name}. For another, use {setting('sheet', other)}.")

    def grids(self, types: Types, size: int) -> Iterator[Grid]:
        records = (record for record in self._records(self._sheet) if record.line > self.header_end)
        rows = size // _BYTES_IN_A_ROW + 1
        while (grid := grid_of(islice(records, rows), types, self.name, "row")).frame.height:
            yield grid

    def _records(self, sheet: CalamineSheet) -> Iterator[Record]:
        if sheet.start is None:
            return
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = list(map(self._text, row))
            if any(map(str.strip, cells)):
                yield Record(number, number, cells)

    def _text(self, cell: object) -> str:
        """Cells go through text, which loses nothing, because many sheets hold numbers typed as text."""
        if isinstance(cell, datetime.timedelta):
            cell = cell / datetime.timedelta(days=1)
        elif isinstance(cell, datetime.time):
            return cell.isoformat()
        if isinstance(cell, float):
            text = repr(cell).removesuffix(".0")
            # 1.2340 cannot be taken for grouped thousands, as 1.234 typed in a text cell can.
            text += "0" if THOUSANDS_OR_DECIMALS.fullmatch(text) else ""
            return text.replace(".", self._decimal)
        return str(cell)


def _title(asked: str | int, titles: Sequence[str], name: str) -> str:
    alike = [title for title in titles if folded(title) == folded(str(asked))]
    if isinstance(asked, str) and alike:
        return asked if asked in alike else alike[0]
    if str(asked).isdecimal() and 1 <= int(asked) <= len(titles):
        return titles[int(asked) - 1]
    raise DataError(f"{name} has no sheet {quoted(asked)}. {suggestion(asked, titles, 'sheets')}")
