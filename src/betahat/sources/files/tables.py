"""One file as a table of typed columns, whatever its format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import polars as pl

from betahat.errors import listing
from betahat.sources.base import Kind
from betahat.sources.files import blocks
from betahat.sources.files.columns import ColumnReader
from betahat.sources.files.delimited import Delimited
from betahat.sources.files.grid import Cells, Grid, with_empty_cells
from betahat.sources.files.header import respelled
from betahat.sources.files.inputs import Input, Text
from betahat.sources.files.numerals import Numerals, marks_shown
from betahat.sources.files.options import File
from betahat.sources.files.totals import Totals, Values
from betahat.sources.polars_frame import kind_of
from betahat.sources.streams import Piece, collect_in_batches, frame_piece, polars_errors

_SIGNATURES = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "xlsx",
    b"\xd0\xcf\x11\xe0": "xls",
}
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Request:
    """The user's options, and what the model needs."""

    file: File
    wanted: Sequence[str]
    labels: Sequence[str]
    as_written: bool


class Table(ABC):
    name: str
    names: Sequence[str]
    length: int | None = None

    @abstractmethod
    def kinds(self, names: Sequence[str]) -> list[Kind | None]:
        """None for a column with no values."""

    @abstractmethod
    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]: ...

    def follow(self, earlier: "Table", kinds: Mapping[str, Kind]) -> None:  # noqa: B027
        """Take from an earlier file of the same data whatever this one leaves in doubt."""

    def notes(self) -> list[str]:
        return []


def open_table(source: Input, request: Request) -> Table:
    start = source.head(256)
    found = next((name for signature, name in _SIGNATURES.items() if start.startswith(signature)), None)
    as_json = _JSON_START.match(start) or source.path.lower().endswith((".jsonl", ".ndjson"))
    format = request.file.format or found or ("jsonl" if as_json else "csv")
    if format in ("parquet", "arrow"):
        return TypedTable(source, format, request)
    cells: Cells
    if format in ("xlsx", "xls", "ods"):
        from betahat.sources.files.sheets import Sheet

        cells = Sheet(source, request.file, request.wanted)
    elif format == "jsonl":
        from betahat.sources.files.json_lines import JsonLines

        cells = JsonLines(Text(source, request.file.encoding), frozenset(request.wanted))
    else:
        cells = Delimited(Text(source, request.file.encoding), request.file, request.wanted)
    return CellTable(source, cells, request)


class TypedTable(Table):
    """Parquet or Arrow, whose columns say what they hold."""

    length: int

    def __init__(self, source: Input, format: str, request: Request) -> None:
        self.name, path = source.name, source.seekable_path()
        self._failure = f"{self.name} cannot be read as {format.title()}, and may be truncated or damaged"
        with polars_errors(self._failure):
            if format == "parquet":
                frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            elif source.head(8).startswith(b"ARROW1"):
                frame = pl.scan_ipc(path, glob=False, hive_partitioning=False)
            else:
                frame = pl.read_ipc_stream(path).lazy()
            schema = frame.collect_schema()
            self.length = frame.select(pl.len()).collect().item()
        self.names = respelled(schema.names(), request.wanted)
        self._frame = frame.with_columns(pl.col(pl.Decimal).cast(pl.String)) if request.as_written else frame
        self._stored = {name: position for position, name in enumerate(self.names)}
        self._types = schema.dtypes()

    def kinds(self, names: Sequence[str]) -> list[Kind | None]:
        types = [self._types[self._stored[name]] for name in names]
        return [None if dtype == pl.Null else kind_of(name, dtype) for name, dtype in zip(names, types, strict=True)]

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        chosen = self._frame.select(pl.nth(self._stored[name]).alias(name) for name in names or self.names[:1])
        start = 0
        with polars_errors(self._failure):
            for frame in [chosen.collect()] if self.length <= rows else collect_in_batches(chosen, rows):
                yield frame_piece(frame, partial(self._place, start), (start + frame.height) / (self.length or 1))
                start += frame.height

    def _place(self, start: int, rows: Sequence[int]) -> str:
        numbers = listing([start + row for row in rows])
        return f"{self.name}, row{'s' * (len(rows) > 1)} {numbers} (counting from 0)"


class CellTable(Table):
    """Text or a spreadsheet, whose columns are known by their cells."""

    def __init__(self, source: Input, cells: Cells, request: Request) -> None:
        self._input, self._cells, self._request, self.name = source, cells, request, cells.name
        header = respelled(cells.header, [*request.wanted, *request.file.text])
        self.names = [name for name in header if name]
        self._positions = {name: position for position, name in enumerate(header)}
        self._readers: dict[str, ColumnReader] = {}
        self._marks = cache(lambda: marks_shown(chain(*cells.sample)) if cells.made_by_people else {"."})
        self._totals = Totals(request.file.totals)

    def kinds(self, names: Sequence[str]) -> list[Kind | None]:
        self._survey({name: self._reader(name) for name in names if name not in self._readers})
        return [self._readers[name].kind if self._readers[name].content else None for name in names]

    def _reader(self, name: str) -> ColumnReader:
        file, position = self._request.file, self._positions[name]
        numerals = Numerals(file, self._cells.sep, self._marks)
        category = name in self._request.labels
        reader = ColumnReader(name, file, numerals, category=category, as_written=self._request.as_written)
        reader.glance([row[position] for row in self._cells.sample if position < len(row)])
        return reader

    def _survey(self, readers: dict[str, ColumnReader]) -> None:
        """Read on only while a column has had no value, or its dates could be in either order."""
        unsettled = {self._positions[name]: reader for name, reader in readers.items() if not reader.settled}
        if unsettled:
            # Whether codes are numbers or text can only be told from many of them.
            has_codes = any(name in self._request.labels for name in readers)
            size = blocks.BLOCK_BYTES if has_codes else min(blocks.BLOCK_BYTES, 8 * blocks.SAMPLE_BYTES)
            for grid in self._cells.grids(dict.fromkeys([0, *unsettled], pl.String), size):
                cells = self._totals.data_cells(grid) if self._has_totals() else grid.frame
                for position, reader in unsettled.items():
                    reader.learn(cells[str(position)])
                if not (unsettled := {at: reader for at, reader in unsettled.items() if not reader.settled}):
                    break
        self._readers.update(readers)

    def _has_totals(self) -> bool:
        return self._cells.made_by_people and self._request.file.totals != "keep"

    def follow(self, earlier: Table, kinds: Mapping[str, Kind]) -> None:
        self.kinds(list(kinds))
        for name, kind in kinds.items():
            reader = self._readers[name]
            if reader.content is None or (kind == "label" and name in self._request.labels):
                reader.content = kind
            if isinstance(earlier, CellTable) and name in earlier._readers:
                reader.follow(earlier._readers[name])

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        self.kinds(names)
        readers = {self._positions[name]: self._readers[name] for name in names}
        # The first column is always read, because that is where a row is labelled as a total.
        types = {0: pl.String} | {position: reader.fast_type for position, reader in readers.items()}

        def read(grid: Grid) -> Values:
            values = {}
            for position, reader in readers.items():
                cells = grid.column(position)
                values[reader.name] = reader.read(cells, grid.lines)
                if cells.dtype != types[position]:
                    types[position] = reader.type_after(cells)
            return values

        self._input.begin_pass()
        grids: Iterator[Grid] = (grid for grid in self._cells.grids(types, blocks.BLOCK_BYTES) if grid.frame.height)
        if len(self._cells.header) == 1 and self._cells.made_by_people:
            grids = with_empty_cells(grids, self._cells.header_end)
        found = self._totals.without(grids, read) if self._has_totals() else ((g, read(g)) for g in grids)
        for grid, values in found:
            frame = pl.DataFrame(values) if values else grid.frame
            yield frame_piece(frame, grid.lines.place, self._input.share_read())

    def notes(self) -> list[str]:
        columns = chain.from_iterable(reader.notes() for reader in self._readers.values())
        return [*self._cells.notes, *columns, *self._totals.notes.values()]
