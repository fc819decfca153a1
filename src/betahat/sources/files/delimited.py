"""CSV and its relatives. The csv module finds the dialect, and explains a block that polars cannot be given."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from betahat.kernels.lines import count_byte
from betahat.sources.files import blocks, quotes
from betahat.sources.files.decoding import Decoded, Dialect
from betahat.sources.files.grid import CellGrid, GridCells, JoinedFiles, Lines, Types, grid_of
from betahat.sources.files.header import HEAD_ROWS, Record, is_bare_value, used_width
from betahat.sources.files.inputs import Input
from betahat.sources.files.kept import Stamps
from betahat.sources.files.options import File, setting
from betahat.sources.files.parts import Part, PartDecoder
from betahat.sources.files.table_end import above_footer, footer_length, footer_note, is_remark, later_tables
from betahat.sources.files.table_start import Start, find_start, within_reach
from betahat.sources.files.text import TextFile, is_utf8
from betahat.support.arrays import Array
from betahat.support.errors import DataError, counted, quoted
from betahat.support.memory import reuse_freed_memory

#: Allows for blank lines and cells of several lines among the first rows.
_LINES_A_ROW = 16
_LINES_ABOVE_A_HEADER = 8
_SEPARATORS = ",;\t| "
_END = "\ufdd0"  # a noncharacter, put after the last line to see whether a quote swallows it


class _OpenQuoteError(DataError):
    """The text ends inside a quoted cell, which the next block may finish."""


class _WholeBody(NamedTuple):
    """Every line under the header, as it was while the file had these stamps."""

    stamps: Stamps
    size: int
    parts: Sequence[bytes]
    footer: Sequence[bytes]


class Delimited(GridCells):
    sep: str
    #: A pass takes over the part that a survey has decoded.
    survey_bytes = blocks.PART_BYTES

    def __init__(self, text: TextFile, file: File, wanted: Sequence[str]) -> None:
        self._text, self._file, self.name, self.is_small = text, file, text.name, text.is_small
        rows = (file.header_row or 1) + HEAD_ROWS
        head = self._head(rows)
        given = file.sep or ("\t" if file.format == "tsv" else "")
        lines = list(islice(io.StringIO(head, newline=""), _LINES_A_ROW * rows))
        options = self._starts(lines, rows, given or _separators_in(head), wanted)
        if not options:
            for _ in self._records(head, given or ",", 1):
                pass  # raises if it is a quote that hid the header
            where = f"has no column names on line {file.header_row}" if head.strip() and file.header_row else "is empty"
            raise DataError(f"{self.name} {where}. It needs a line of column names, then the rows.")
        start, self.sep = max(options, key=lambda option: option[0].header[:-1])
        self.header, self.header_end, self._header_line = start.names, start.last_line, start.header.record.line
        self._named = used_width(self.header)
        self.sample = [record.cells for record in start.rows]
        self.sample = [record.cells for record in above_footer(start.rows, self)]
        self._decoder = PartDecoder(Dialect(self.sep, file.quote, len(self.header), self._named))
        self._notes = start.notes(self.name, "line")
        self._footer_line: int | None = None
        self._has_unnamed_text = False
        self._whole: _WholeBody | None = None

    def _starts(self, lines: Sequence[str], rows: int, seps: str, wanted: Sequence[str]) -> list[tuple[Start, str]]:
        """Where the table would start under each separator, in their order."""
        text, starts = "".join(lines), {}
        wanted = within_reach(wanted, text)
        quoted_lines = {number for number, line in enumerate(lines[:rows], 1) if line.lstrip().startswith('"')}
        # Only those of the first line can end the search early.
        for sep in sorted(seps, key=lambda sep: sep not in "".join(lines[:1])):
            records = list(islice(self._readable_records(text, sep, 1), rows))
            if start := find_start(records, wanted, self._file, sep, quoted_lines):
                starts[sep] = start
                if start.header.record.line == 1 and start.header.is_ideal(wanted):
                    break
        return [(starts[sep], sep) for sep in seps if sep in starts]

    def notes(self) -> list[str]:
        notes = [*self._text.notes, *self._notes]
        if self._footer_line:
            notes.append(footer_note(self.name, "line", self._footer_line))
        if self._has_unnamed_text:
            notes.append(
                f"In {self.name}, text after the last named column was ignored. If a cell that holds "
                f"{self.sep!r} has pushed it there, put quotes around that cell."
            )
        return notes

    def check_column(self, position: int) -> None:
        self._text.check_signs(self.header[position], self.first_cells(position))

    def _head(self, rows: int) -> str:
        parts, lines = [], 0
        for block in self._text.blocks(blocks.SAMPLE_BYTES, quotes=self._file.quote):
            parts.append(block)
            lines += block.count(b"\n")
            if lines >= rows or len(parts) > rows - HEAD_ROWS + 16:
                break
        head = b"".join(parts)
        if b"\0" in head:
            raise self._text.not_text()
        return self._text.decode(head, 1)

    def _readable_records(self, text: str, sep: str, first_line: int) -> Iterator[Record]:
        # The separator may be the wrong one; if not, reading the rows reports the fault.
        with suppress(DataError):
            yield from self._records(text, sep, first_line)

    def grids(self, types: Types, size: int, *, is_trial: bool) -> Iterator[CellGrid]:
        line, pending, unfinished = self.header_end + 1, b"", None
        footer: list[bytes] = []
        reuse_freed_memory()
        part_size = min(size, blocks.PART_BYTES)
        count = size // part_size
        body = self._reused_body(blocks.widened(part_size, len(types)), footer, count if is_trial else 0)

        def end_of_cell() -> Iterator[Sequence[Part]]:
            """After a stray quote, the last lines of a quoted cell can pass for a footer."""
            if pending and (text := b"".join(footer)):
                footer.clear()
                yield [Part(text, types, None)]

        for parts in chain(self._decoder.blocks(body, types, count, is_trial=is_trial), end_of_cell()):
            texts = [pending, *(part.text for part in parts)]
            decoded = self._decoder.of_text(b"".join(texts), types) if pending else self._decoder.whole(parts, types)
            pending, unfinished = b"", None
            try:
                grid = self._grid(decoded, line) if decoded else self._row_by_row(b"".join(texts), line, types)
            except _OpenQuoteError as error:
                pending, unfinished = b"".join(texts), error
                continue
            line_count = decoded.line_count if decoded else sum(map(blocks.count_lines, texts))
            # Only a block with no column of numbers can hold a header, which is what the records are to show.
            if decoded and decoded.columns_of_kind(text=False):
                texts = []
            del parts
            yield replace(grid, records=partial(self._records_of_parts, texts, line))
            line += line_count
        self._whole = None
        if unfinished:
            raise DataError(*unfinished.args)
        remarks = (number for number, text in enumerate(footer, line) if self._cells_of(text))
        self._footer_line = next(remarks, None)

    def _reused_body(self, size: int, footer: list[bytes], most_kept: int) -> Iterator[bytes]:
        """A survey that reaches the end leaves its parts to the pass, which need not read or unpack them again."""
        whole, self._whole = self._whole, None
        stamps = self._text.trusted_stamps() if whole or most_kept else None
        if whole and (whole.stamps, whole.size) == (stamps, size):
            body, footer[:] = iter(whole.parts), whole.footer
        else:
            body = self._body(size, footer)
        if stamps and most_kept:
            parts, given = [], 0
            for part in islice(body, most_kept + 1):
                parts.append(part)
                # A short part waits for the end to be seen, since a survey asks for no more.
                if len(part) >= size:
                    yield from parts[given:]
                    given = len(parts)
            if len(parts) <= most_kept:
                self._whole = _WholeBody(stamps, size, parts, list(footer))
            yield from parts[given:]
            del parts
        yield from body

    def _body(self, size: int, footer: list[bytes]) -> Iterator[bytes]:
        """Lines that may be a footer wait in `footer`, and join the next block if there is one."""
        body = self._text.blocks(size, quotes=self._file.quote, skipped_lines=self.header_end)
        if self._file.last_row:
            body = blocks.first_lines(body, self._file.last_row - self.header_end)
        for block in body:
            block = b"".join([*footer, block])
            footer[:] = self._footer(block)
            if rows := block[: len(block) - sum(map(len, footer))]:
                yield rows

    def _footer(self, block: bytes) -> list[bytes]:
        length = footer_length(map(self._cells_of, blocks.last_lines(block)), self)
        footer = list(islice(blocks.last_lines(block), length))[::-1]
        own_quotes = b"".join(footer).count(b'"') if self._file.quote else 0
        ends_a_cell = own_quotes and (count_byte(block, '"') - own_quotes) % 2
        return [] if ends_a_cell else footer

    def joined(self, others: Sequence[Input], types: Types) -> JoinedFiles | None:
        if self._file.last_row or self._named == 1:
            return None
        bodies = self._text.bodies(others, self.header_end, 2 * blocks.BLOCK_BYTES)
        if bodies is None or any(b'"' in body and count_byte(body, '"') % 2 for body in bodies):
            return None
        block = b"".join(bodies)
        if not is_utf8(block) or not (decoded := self._decoder.of_text(block, types)) or decoded.has_unnamed_text:
            return None
        first_lines = np.cumsum([0, *map(blocks.count_lines, bodies[:-1])])
        lengths = np.diff(np.searchsorted(decoded.offsets(), first_lines), append=decoded.frame.height)
        names = [other.name for other in others]
        place = partial(_place_in_files, names, first_lines, self.header_end + 1, decoded.offsets)
        return JoinedFiles(self._grid(decoded, 0), lengths, place)

    def _grid(self, decoded: Decoded, line: int) -> CellGrid:
        self._has_unnamed_text = self._has_unnamed_text or decoded.has_unnamed_text
        lines = Lines(self.name, "line", partial(_counted_from, line, decoded.offsets))
        return CellGrid(decoded.frame, lines, partial(self._cells_of, decoded.last_row))

    def _is_pushed_out(self, cell: str) -> bool:
        """Of the cell after the last named column, where a remark is common and a number is not."""
        if is_bare_value(cell):
            return True
        self._has_unnamed_text = self._has_unnamed_text or bool(cell.strip())
        return False

    def _cells_of(self, row: bytes) -> list[str]:
        text = row.decode(errors="replace")
        try:
            return next((record.cells for record in self._records(text, self.sep, 1)), [])
        except DataError:
            return text.split(self.sep)

    def _row_by_row(self, block: bytes, line: int, types: Types) -> CellGrid:
        return grid_of(self._rows(block, line), types, self.name, "line")

    def _records_of_parts(
        self, texts: Sequence[bytes], line: int, near: Sequence[int] | None = None
    ) -> Iterator[Record]:
        if near is None:
            yield from self._block_records(b"".join(texts), line)
            return
        lines = b"".join(texts).splitlines(keepends=True)
        for number in near:
            first = max(number - _LINES_ABOVE_A_HEADER, line)
            text = self._text.decode(b"".join(lines[first - line : number + 1 - line]), first)
            yield from self._readable_records(text, self.sep, first)

    def _block_records(self, block: bytes, line: int) -> Iterator[Record]:
        return self._records(self._text.decode(block, line), self.sep, line, self._named)

    def _rows(self, block: bytes, line: int) -> Iterator[Record]:
        for record in self._block_records(block, line):
            cells = record.cells
            if len(cells) == self._named:
                yield record
            elif len(cells) < self._named or used_width(cells) > len(self.header):
                raise self._ragged(record, block, line)
            elif self._is_pushed_out(cells[self._named]):
                raise DataError(
                    f"{self.name}, line {record.line} has values that run past the last column name: "
                    f"{quoted(cells[self._named].strip())} has no name above it. Numbers with unquoted decimal "
                    f"commas do that. Put quotes around any cell that holds {self.sep!r} or, if this is a column "
                    "of its own, name it."
                )
            else:
                yield record

    def _ragged(self, record: Record, block: bytes, line: int) -> DataError:
        records = self._readable_records(self._text.decode(block, line), self.sep, line)
        for table in later_tables(records, self):
            if table.start <= record.line <= table.header.line:
                return table.error(self.name, "line")
        if len(record.cells) > self._named:
            remedy = f"Put quotes around any cell that holds {self.sep!r}."
        elif not block.endswith((b"\n", b"\r")) and record.last_line == line + len(block.splitlines()) - 1:
            remedy = "The file ends there, so it is probably truncated: copy it again, or delete the line."
        else:
            remedy = "Complete the row, or delete it if it is a remark."
        if self._are_last_remarks(record):
            remedy = f"If the table ends above it, use {setting('last_row', record.line - 1)}."
        header = "the header on" if self._header_line <= self.header_end else "the table from"
        return DataError(
            f"{self.name}, line {record.line} has {counted(len(record.cells), 'cell')}, but {header} "
            f"line {self._header_line} has {self._named} (separated by {self.sep!r}). {remedy}"
        )

    def _are_last_remarks(self, first: Record) -> bool:
        """Whether no row of the table follows. The block may end above the file's end, so that is read again."""
        if not self._text.replayable or not is_remark(first.cells, self):
            return False
        rest = self._text.blocks(blocks.SAMPLE_BYTES, quotes=False, skipped_lines=first.last_line)
        rows = map(self._cells_of, chain.from_iterable(map(bytes.splitlines, rest)))
        return all(is_remark(cells, self) for cells in rows if cells)

    def _records(self, text: str, sep: str, first_line: int, width: int | None = None) -> Iterator[Record]:
        """Given the table's `width`, a quote that swallows whole rows is an error."""
        lines = io.StringIO(text, newline="").readlines()
        if sep == " ":
            lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
        quote = '"' if self._file.quote else None
        reader = csv.reader([*lines, _END], delimiter=sep, quotechar=quote, skipinitialspace=True, strict=True)
        stop = 0
        while (start := stop) < len(lines):
            cells: list[str] | None
            try:
                cells = next(reader)
            except csv.Error:
                if reader.line_num > len(lines):
                    raise _OpenQuoteError(self._open_quote(first_line + start)) from None
                cells = quotes.cells_as_written(lines[start], sep) if reader.line_num == start + 1 else None
            if cells is None:
                raise DataError(self._open_quote(first_line + start))
            stop = reader.line_num
            if width and stop - start > 1 and quotes.are_rows(lines[start:stop], sep, width):
                raise DataError(
                    f"{self.name}, line {first_line + start} opens a quote that runs to line {first_line + stop - 1}, "
                    "which would make one cell of several rows. If it is a mark for inches or ditto, use "
                    f"{setting('quote', False)}."
                )
            if any(map(str.strip, cells)):
                yield Record(first_line + start, first_line + stop - 1, cells)

    def _open_quote(self, line: int) -> str:
        return (
            f"{self.name}, line {line} opens a quote that is not closed (or has a cell of over "
            f"{csv.field_size_limit():,} characters). Close the quote or, if the file is truncated, "
            f"copy it again. If quotes are plain text here, such as marks for inches, use {setting('quote', False)}."
        )


def _separators_in(head: str) -> str:
    # A file with one column has no separator, and its commas are decimal marks.
    absent = [sep for sep in ";\t|" if sep not in head][:1]
    return "".join([*(sep for sep in _SEPARATORS if sep in head), *absent])


def _counted_from(line: int, offsets: Callable[[], Array]) -> Array:
    numbers: Array = np.add(offsets(), line, dtype=np.int64)
    return numbers


def _place_in_files(
    names: Sequence[str], first_offsets: Array, first_line: int, offsets: Callable[[], Array], rows: Sequence[int]
) -> str:
    """Names those of the rows that are in the same file as the first."""
    files = np.searchsorted(first_offsets, offsets()[list(rows)], "right") - 1
    lines = Lines(names[files[0]], "line", partial(_counted_from, first_line - first_offsets[files[0]], offsets))
    return lines.place([row for row, file in zip(rows, files, strict=True) if file == files[0]])
