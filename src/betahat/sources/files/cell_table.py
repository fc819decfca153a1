"""Text and spreadsheets as tables of typed columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice

import numpy as np

from betahat.sources.base import Condition, Field, Kind
from betahat.sources.files import blocks
from betahat.sources.files.column_reader import ColumnReader
from betahat.sources.files.excusing import chosen_rows, first_of_each_wording, read_excusing
from betahat.sources.files.grid import TEXT, WORDS, CellGrid, GridCells, Reading, with_empty_cells
from betahat.sources.files.header import Record, respelled
from betahat.sources.files.inputs import Input
from betahat.sources.files.numerals import Numerals, marks_shown
from betahat.sources.files.table_end import later_tables
from betahat.sources.files.tables import FileRequest, FileTable, Joined
from betahat.sources.files.totals import TotalRows, Values, may_have_totals
from betahat.sources.habits import Habits
from betahat.sources.polars_frame import convert
from betahat.sources.selection import HeldSource
from betahat.sources.streams import Piece, Place
from betahat.support.errors import DataError

_MOST_HEADERS_TRIED = 20
_ROWS_SURVEYED = 10_000


class CellTable(FileTable):
    """Text or a spreadsheet, whose columns are known by their cells."""

    def __init__(self, source: Input, cells: GridCells, request: FileRequest) -> None:
        self._input, self._cells, self._request, self.name = source, cells, request, cells.name
        header = respelled(cells.header, [*request.wanted, *request.file.text])
        self.names = [name for name in header if name]
        self._positions = {name: position for position, name in enumerate(header)}
        self._readers: dict[str, ColumnReader] = {}
        self._marks = cache(lambda: marks_shown(chain(*cells.sample)) if cells.made_by_people else {"."})
        self._totals = TotalRows(request.file.totals, cells)
        self._condition: Condition | None = None
        self._first_excused: str | None = None

    def schema(self, names: Sequence[str]) -> list[Field | None]:
        deciding = [name for name in self._condition.columns if name in self._positions] if self._condition else []
        self._survey({name: self._reader(name) for name in [*names, *deciding] if name not in self._readers})
        return [self._readers[name].field for name in names]

    def _reader(self, name: str) -> ColumnReader:
        file, position = self._request.file, self._positions[name]
        numerals = Numerals(file, self._cells.sep, self._marks)
        self._cells.check_column(position)
        category = name in self._request.labels
        reader = ColumnReader(name, file, numerals, category=category, as_written=self._request.as_written)
        reader.glance(self._cells.first_cells(position))
        return reader

    def _survey(self, readers: dict[str, ColumnReader]) -> None:
        """Read on only while a column has had no value, or its dates could be in either order."""
        unsettled = {self._positions[name]: reader for name, reader in readers.items() if not reader.settled}
        in_doubt, first = dict(unsettled), None
        if unsettled:
            # Whether codes are numbers or text can only be told from many of them.
            has_codes = any(reader.name in self._request.labels for reader in unsettled.values())
            size = blocks.BLOCK_BYTES if has_codes else min(blocks.BLOCK_BYTES, self._cells.survey_bytes)
            # With all that a pass reads, so that it can take over the block.
            read = {self._positions[name]: reader for name, reader in (self._readers | readers).items()}
            for grid in self._cells.grids(self._types(self._label_columns(), read), size, is_trial=True):
                first = first or grid
                frame = self._totals.data_cells(grid) if self._has_totals() else grid.frame
                for cells in frame.iter_slices(max(frame.height, 1) if has_codes else _ROWS_SURVEYED):
                    for position, reader in unsettled.items():
                        reader.learn(cells[str(position)])
                    if not (unsettled := {at: reader for at, reader in unsettled.items() if not reader.settled}):
                        break
                if not unsettled:
                    break
        self._readers.update(readers)
        if first:
            self._survey_chosen(first, in_doubt)

    def _survey_chosen(self, grid: CellGrid, readers: Mapping[int, ColumnReader]) -> None:
        """Rows that are left out must not make a column text, or give it their currency or % sign."""
        condition = self._condition
        if condition is None or not self._readers.keys() >= set(condition.columns):
            return
        fixed = {*condition.columns, *self._request.labels}
        doubtful = {
            at: reader
            for at, reader in readers.items()
            if reader.name not in fixed and (reader.is_mixed or reader.content == "number")
        }
        if not doubtful:
            return
        deciding = {self._positions[name]: self._readers[name] for name in condition.columns}
        chosen = grid.only(chosen_rows(grid, deciding, condition))
        frame = self._totals.data_cells(chosen) if self._has_totals() else chosen.frame
        for position, reader in doubtful.items():
            cells = frame[str(position)].head(_ROWS_SURVEYED)
            if reader.is_mixed:
                other = self._reader(reader.name)
                other.learn(cells)
                if other.content not in (None, "label"):
                    self._readers[reader.name] = other
            self._readers[reader.name].learn_signs(cells)

    def _label_columns(self) -> list[int]:
        return self._totals.label_columns() if self._has_totals() else []

    def _types(self, label_columns: Sequence[int], readers: Mapping[int, ColumnReader]) -> dict[int, Reading]:
        # Among ids that are figures, a blank may mark a subtotal.
        has_blank_ids = self._cells.is_small and "" in self._cells.first_cells(0)
        types = dict.fromkeys(label_columns, TEXT if has_blank_ids else WORDS)
        types |= {at: reader.reading for at, reader in readers.items()}
        return types or {0: TEXT}  # to count the rows

    def _has_totals(self) -> bool:
        return self._cells.made_by_people and self._request.file.totals != "keep"

    def resume(self, name: str, kind: Kind, earlier: Habits) -> None:
        if self._condition and self._readers[name].content == "label":
            # Its words may all be in rows that are left out. One in a chosen row is then an error.
            self._readers[name].content = kind
        self._readers[name].resume(kind, earlier)

    def habits(self, name: str) -> Habits:
        return self._readers[name].habits

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        self.schema(names)
        if self._request.file.totals == "drop" and self._has_totals():
            # A total above its rows is only known when they have all been read.
            self._input.keep_for_replay()
            while not self._totals.searched:
                for _ in self._pass(names):
                    pass
        for grid, values in self._pass(names):
            yield _piece(values, names, grid.frame.height, grid.lines.place, self._input.share_read())

    def _pass(self, names: Sequence[str]) -> Iterator[tuple[CellGrid, Values]]:
        searching = self._has_totals() and not self._totals.searched
        measures = self._measures() if searching else []
        readers = {self._positions[name]: self._readers[name] for name in [*names, *measures]}
        types = self._types(self._label_columns(), readers)

        def read(grid: CellGrid) -> Values:
            values = self._read_one_table(readers, grid)
            types.update((position, reader.reading) for position, reader in readers.items())
            return values

        self._input.begin_pass()
        is_trial = any(reader.content == "number" and reader.reading.is_text for reader in readers.values())
        found = self._cells.grids(types, blocks.BLOCK_BYTES, is_trial=is_trial)
        grids: Iterator[CellGrid] = (grid for grid in found if grid.frame.height)
        if len(self._cells.header) == 1 and self._cells.made_by_people:
            grids = with_empty_cells(grids, self._cells.header_end)
        if self._has_totals():
            return self._totals.without(grids, read, measures)
        return ((grid, read(grid)) for grid in grids)

    def joined(self, others: Sequence[Input], names: Sequence[str]) -> Joined | None:
        measures = self._measures()
        readers = {self._positions[name]: self._readers[name] for name in [*names, *measures]}
        if not readers or not all(reader.field for reader in readers.values()):
            return None
        label_columns = self._totals.all_label_columns if self._has_totals() else []
        types = self._types(label_columns, readers)
        try:
            if not (files := self._cells.joined(others, types)):
                return None
            values = _read(readers, files.grid)
        except DataError:
            return None
        if self._has_totals() and may_have_totals(files, label_columns, values, measures):
            return None
        return Joined(_piece(values, list(values), files.grid.frame.height, files.place), files.lengths.view)

    def _measures(self) -> list[str]:
        """The model's columns that a row of totals would sum."""
        numeric = [name for name, reader in self._readers.items() if reader.content == "number"]
        return [name for name in numeric if name not in self._request.labels]

    def excuse(self, condition: Condition | None) -> None:
        self._condition = condition

    def depends_on_condition(self) -> bool:
        return self._first_excused is not None or any(reader.is_mixed for reader in self._readers.values())

    def _read_one_table(self, readers: Mapping[int, ColumnReader], grid: CellGrid) -> Values:
        """A header among the rows must not be reported as a bad cell, whose remedy would pool two tables."""
        condition, names = self._condition, {reader.name for reader in readers.values()}
        try:
            if condition is None or not names.issuperset(condition.columns):
                return _read(readers, grid)
            values, excused = read_excusing(grid, readers, condition)
        except DataError:
            self._refuse_later_table(readers, grid, grid.records())
            raise
        if excused is not None:
            rows = np.flatnonzero(excused)
            self._first_excused = self._first_excused or grid.lines.place([rows[0]])
            # A header differs from the other rows at fault, which repeat a few marks such as ERR.
            measures = grid.frame[[str(at) for at, reader in readers.items() if reader.content != "label"]]
            distinct = rows[first_of_each_wording(measures.filter(excused))][:_MOST_HEADERS_TRIED]
            self._refuse_later_table(readers, grid, grid.records(grid.lines.numbers()[distinct].tolist()))
        return values

    def _refuse_later_table(
        self, readers: Mapping[int, ColumnReader], grid: CellGrid, records: Iterable[Record]
    ) -> None:
        for table in islice(later_tables(records, self._cells), _MOST_HEADERS_TRIED):
            try:
                _read(readers, grid.only(grid.lines.numbers() == table.header.line))
            except DataError:
                raise table.error(self.name, grid.lines.noun) from None

    def notes(self) -> list[str]:
        columns = chain.from_iterable(reader.notes() for reader in self._readers.values())
        notes = [*self._cells.notes(), *columns, *self._totals.notes.values()]
        if self._first_excused:
            notes.append(f"Rows that where= leaves out have cells that cannot be read, from {self._first_excused}.")
        return notes


def _read(readers: Mapping[int, ColumnReader], grid: CellGrid) -> Values:
    return {reader.name: reader.read(grid.column(position), grid.lines) for position, reader in readers.items()}


def _piece(values: Values, names: Sequence[str], length: int, place: Place, share: float | None = None) -> Piece:
    columns = {name: convert(values[name], is_ordered=False) for name in names}
    return Piece(length, HeldSource(columns, length).column, place, share)
