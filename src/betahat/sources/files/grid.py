"""What delimited text, JSON Lines and spreadsheets share: cells whose meaning is still to be found."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.sources.files.header import Record, are_mostly_values, used_width
from betahat.sources.files.inputs import Input
from betahat.support.arrays import Array, Mask
from betahat.support.classes import record
from betahat.support.errors import listing


class Reading(NamedTuple):
    """How polars can parse a column straight from the bytes."""

    dtype: type[pl.DataType] = pl.String
    decimal_comma: bool = False
    #: What it writes for a missing value, besides nothing.
    missing: str | None = None
    #: Whether it is read only for words such as Total, so that figures may come as nulls.
    only_words: bool = False
    #: Whether 007 differs from 7, so that such cells must come as text.
    is_code: bool = False

    @property
    def is_text(self) -> bool:
        return self.dtype is pl.String and not self.only_words

    @property
    def needs_spelling(self) -> bool:
        return self.dtype == pl.String or self.is_code


TEXT, WORDS = Reading(), Reading(only_words=True)
#: What to try for each column, by position. A reader may always give text instead.
Types = Mapping[int, Reading]

_CELLS_AT_ONCE = 200_000
_ROWS_JUDGED = 15


@record(frozen=True, slots=True)
class Lines:
    """Where each row of a block is. The numbers are only worked out for a message."""

    file: str
    noun: str
    numbers: Callable[[], Array]

    def place(self, rows: Sequence[int]) -> str:
        found = self.numbers()[list(rows)].tolist()
        noun = f"{self.noun}s" if len(found) > 1 else self.noun
        return f"{self.file}, {noun} {listing(found)}"

    def only(self, kept: Mask) -> "Lines":
        bits, count = np.packbits(kept), len(kept)
        return Lines(self.file, self.noun, lambda: self.numbers()[np.unpackbits(bits, count=count).view(bool)])


@record(frozen=True, slots=True)
class CellGrid:
    """A block of rows. Each column is named by its position in the file."""

    frame: pl.DataFrame
    lines: Lines
    #: Every cell of the last row, read or not, since that is where totals are.
    last_row: Callable[[], Sequence[str]] = list
    #: Every cell of every row of the block, slowly, to explain an error. Given some lines, at least those near them.
    records: Callable[..., Iterable[Record]] = lambda near=None: ()

    def column(self, position: int) -> pl.Series:
        return self.frame.get_column(str(position))

    def only(self, kept: Mask) -> "CellGrid":
        last_row = self.last_row if kept[-1:].any() else list
        return CellGrid(self.frame.filter(kept), self.lines.only(kept), last_row, self.records)


class JoinedFiles(NamedTuple):
    grid: CellGrid
    #: The rows of each file.
    lengths: Array
    place: Callable[[Sequence[int]], str]

    @property
    def starts(self) -> Array:
        """The first row of each file that has any."""
        starts: Array = (np.cumsum(self.lengths) - self.lengths)[self.lengths > 0]
        return starts


class GridCells(ABC):
    """A file of cells under a header."""

    name: str
    header: Sequence[str]
    #: The last line above the data.
    header_end = 0
    #: The first rows under the header.
    sample: Sequence[Sequence[str]]
    #: Whether reading columns that the model does not use costs little.
    is_small = True
    #: The separator, where the file is delimited text.
    sep: str | None = None
    #: False for a format that only programs write, which has no totals and no local style of numbers.
    made_by_people = True
    #: How much is read at a time to learn what the columns hold.
    survey_bytes = 512 << 10

    @abstractmethod
    def grids(self, types: Types, size: int, *, is_trial: bool) -> Iterator[CellGrid]:
        """The rows that are not blank, about `size` bytes at a time. `types` may change between blocks.

        With `is_trial`, the first block may be all that is wanted, or show how to read the others: none is read ahead.
        """

    def joined(self, others: Sequence[Input], types: Types) -> "JoinedFiles | None":
        """The rows of small files as one block, if they are plain and are written just as this one is."""
        return None

    @abstractmethod
    def notes(self) -> list[str]: ...

    @property
    def width(self) -> int:
        """The number of columns up to the last that has a name."""
        return used_width(self.header)

    def first_cells(self, position: int) -> Sequence[str]:
        """The cells of the sample in one column."""
        return self._sample_columns[position] if position < len(self._sample_columns) else ()

    @cached_property
    def _sample_columns(self) -> list[tuple[str, ...]]:
        return list(zip_longest(*self.sample, fillvalue=""))

    @cached_property
    def numeric_columns(self) -> set[int]:
        """Those in which most of the first rows have a number or a date."""
        # Not from the cached columns, since this helps to find the footer, which then leaves the sample.
        columns = zip_longest(*self.sample[:_ROWS_JUDGED], fillvalue="")
        return {at for at, cells in enumerate(columns) if are_mostly_values(cells)}

    def check_column(self, position: int) -> None:  # noqa: B027
        """Refuse a column whose cells would come out as something other than what they hold."""


def grid_of(records: Iterable[Record], positions: Iterable[int], file: str, noun: str) -> CellGrid:
    """Rows that Python has split, as text. Only a few exist as Python objects at any time."""
    records, schema = iter(records), dict.fromkeys(map(str, positions), pl.String)
    frames, lines = [pl.DataFrame(schema=schema)], [np.zeros(0, np.int64)]
    last: list[str] = []
    while part := list(islice(records, _CELLS_AT_ONCE // len(last) + 1 if last else 16)):
        columns: dict[str, Any] = {key: [record.cells[int(key)] for record in part] for key in schema}
        frames.append(pl.DataFrame(columns, schema))
        lines.append(np.array([record.line for record in part]))
        last = part[-1].cells
    return CellGrid(pl.concat(frames).rechunk(), Lines(file, noun, lambda: np.concatenate(lines)), lambda: last)


def with_empty_cells(grids: Iterable[CellGrid], line: int) -> Iterator[CellGrid]:
    """In a table of one column, a blank line above a row is an empty cell. `line` is the header's."""
    for grid in grids:
        cells, starts = grid.column(0), grid.lines.numbers()
        ends = starts + (cells.str.count_matches("\r\n?|\n").fill_null(0).to_numpy() if cells.dtype == pl.String else 0)
        blanks = starts - np.append(line, ends[:-1]) - 1
        line = int(ends[-1])
        if blanks.any():
            places = np.cumsum(blanks + 1) - 1
            padded = cells.clear(int(places[-1]) + 1).scatter(places, cells)
            numbers = np.repeat(starts - places, blanks + 1) + np.arange(len(padded))
            yield replace(grid, frame=padded.to_frame(), lines=replace(grid.lines, numbers=numbers.view))
        else:
            yield grid
