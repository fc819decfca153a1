"""JSON Lines. A block is read as text if polars finds a value of another type among the numbers."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.kernels.lines import count_byte
from betahat.sources.files import blocks
from betahat.sources.files.grid import CellGrid, GridCells, Lines, Types, grid_of
from betahat.sources.files.header import HEAD_ROWS, Record
from betahat.sources.files.text import TextFile
from betahat.support.arrays import Array
from betahat.support.errors import DataError

DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
#: The numbers that polars would write another way, as it writes 1.10 as 1.1.
_RESPELLED_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?[eE][+-]?[0-9]+|-?[0-9]+\.[0-9]+|-0\b"
_BLANK_LINE = re.compile(rb"\n[ \t\r]*(?=\n)")


class _Surveyed(NamedTuple):
    block: bytes
    types: Types
    grid: CellGrid


def _may_hold(text: str, keys: Iterable[str]) -> bool:
    """A key is written as it is, or else with an escape."""
    return "\\" in text or any(f'"{key}"' in text for key in keys)


class JsonLines(GridCells):
    made_by_people = False

    def __init__(self, text: TextFile, wanted: frozenset[str]) -> None:
        self._text, self.name = text, text.name
        keys: dict[str, None] = {}
        head: list[dict[str, object]] = []
        # Writers often leave out a key whose value is missing, so a wanted one may come late.
        for block, line in self._blocks(blocks.SAMPLE_BYTES):
            if len(head) < HEAD_ROWS or _may_hold(self._text.decode(block, line), wanted - keys.keys()):
                for _, row in self._objects(block, line):
                    keys.update(dict.fromkeys(row))
                    head += [row][: HEAD_ROWS - len(head)]
            if (keys and wanted <= keys.keys()) or line > 100_000:
                break
        if not keys:
            raise DataError(f"{self.name} is empty. It needs one JSON object on each line.")
        self.header = list(keys)
        self.sample = [cells_of(row, self.header) for row in head]
        least = (min(filter(None, self.first_cells(at)), default="0") for at in range(len(self.header)))
        self._words = {key for key, cell in zip(self.header, least, strict=True) if not _may_hold_numbers(cell)}
        #: The first block, if reading stopped there, as it does once the columns' kinds are known.
        self._surveyed: _Surveyed | None = None

    def _blocks(self, size: int) -> Iterator[tuple[bytes, int]]:
        line = 1
        for block in self._text.blocks(size, quotes=False):
            yield block, line
            line += count_byte(block, "\n")

    def notes(self) -> list[str]:
        return self._text.notes

    def grids(self, types: Types, size: int, *, is_trial: bool) -> Iterator[CellGrid]:
        for block, line in self._blocks(size):
            surveyed, self._surveyed = self._surveyed, None
            is_known = surveyed is not None and (surveyed.block, surveyed.types, line) == (block, types, 1)
            grid = surveyed.grid if surveyed and is_known else self._regular(block, line, types)
            if grid:
                self._surveyed = _Surveyed(block, dict(types), grid) if is_trial and line == 1 else None
                yield grid
            else:
                records = (Record(at, at, cells_of(row, self.header)) for at, row in self._objects(block, line))
                yield grid_of(records, types, self.name, "line")
        self._surveyed = None

    def _regular(self, block: bytes, line: int, types: Types) -> CellGrid | None:
        frame = self._frame(block, types)
        if frame is None and any(reading.dtype != pl.String for reading in types.values()):
            frame = self._frame(block, types, as_text=True)
        if frame is None:
            return None
        frame.columns, height = list(map(str, types)), frame.height
        if height == count_byte(block, "\n") + (not block.endswith(b"\n")):
            return CellGrid(frame, Lines(self.name, "line", lambda: np.arange(line, line + height)))
        numbers = line + _filled_lines(block)
        return CellGrid(frame, Lines(self.name, "line", numbers.view)) if len(numbers) == height else None

    def _frame(self, block: bytes, types: Types, *, as_text: bool = False) -> pl.DataFrame | None:
        readings = {self.header[position]: reading for position, reading in types.items()}
        schema = {key: pl.String if as_text or each.decimal_comma else each.dtype for key, each in readings.items()}
        spelt = [key for key, reading in readings.items() if reading.needs_spelling and schema[key] == pl.String]
        # To search the text takes as long as to parse it, so columns of words are only checked afterwards.
        words, others = [key for key in spelt if key in self._words], [key for key in spelt if key not in self._words]
        try:
            frame = pl.read_ndjson(with_numbers_quoted(block, others) if others else block, schema=schema)
            if with_numbers := {key for key in words if _may_hold_numbers(frame.get_column(key).min())}:
                self._words -= with_numbers
                return self._frame(block, types, as_text=as_text)
        except pl.exceptions.PolarsError:
            return None
        return frame

    def _objects(self, block: bytes, first_line: int) -> Iterator[tuple[int, dict[str, object]]]:
        for line, text in enumerate(self._text.decode(block, first_line).split("\n"), first_line):
            if not text.strip():
                continue
            try:
                row = DECODER.decode(text)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise DataError(
                    f"{self.name}, line {line} is not one whole JSON object. The file may be truncated, or "
                    "be JSON of another shape: save it with one object on each line, or as one array of objects."
                )
            yield line, row


def _may_hold_numbers(least_cell: object) -> bool:
    """Numbers start with a minus or a digit, which come before every letter."""
    return isinstance(least_cell, str) and least_cell[:1] <= "9"


def _filled_lines(block: bytes) -> Array:
    """How many lines lie above each that is not blank."""
    text = block.removesuffix(b"\n") + b"\n"
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    blank_starts = [match.start() for match in _BLANK_LINE.finditer(b"\n" + text)]
    return np.delete(np.arange(len(ends)), ends.searchsorted(blank_starts))


def cells_of(row: dict[str, object], keys: Sequence[str]) -> list[str]:
    values = map(row.get, keys)
    return ["" if value is None else value if isinstance(value, str) else json.dumps(value) for value in values]


def with_numbers_quoted(block: bytes, keys: list[str]) -> bytes:
    """So that they come as written. A match inside a string spoils the JSON, which Python then reads unchanged."""
    never_escaped = all(re.fullmatch("[A-Za-z0-9_ ]+", key) for key in keys)
    key = f'"(?:{"|".join(keys)})"' if never_escaped else '"'
    pattern = rf"({key}\s*:\s*)({_RESPELLED_NUMBER})"
    text = pl.Series([block]).cast(pl.String)
    if not text.str.contains(pattern).item():
        return block
    quoted: bytes = text.str.replace_all(pattern, '${1}"${2}"').cast(pl.Binary).item()
    return quoted
