"""A JSON array of objects. It is held in memory, and its values are read as text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import polars as pl

from betahat.sources.files import blocks
from betahat.sources.files.grid import CellGrid, GridCells, Lines, Types, grid_of
from betahat.sources.files.header import HEAD_ROWS, Record
from betahat.sources.files.json_lines import DECODER, cells_of, with_numbers_quoted
from betahat.sources.files.text import TextFile
from betahat.support.errors import DataError

_BEFORE_A_RECORD = re.compile(r"\s*[\[,]\s*")


class JsonArray(GridCells):
    made_by_people = False

    def __init__(self, text: TextFile, wanted: frozenset[str]) -> None:
        self._text, self.name = text, text.name
        self._bytes = b"".join(text.blocks(blocks.BLOCK_BYTES, quotes=False))
        head = self._first_records()
        # Writers often leave out a key whose value is missing, so a wanted one may come late.
        has_all = head and wanted <= {key for record in head for key in record}
        self.header = list(dict.fromkeys(key for record in (head if has_all else self._records()) for key in record))
        if not self.header:
            raise DataError(f"{self.name} is empty. It needs a JSON array with an object for each row.")
        self.sample = [cells_of(record, self.header) for record in head]

    def _first_records(self) -> list[dict[str, object]]:
        start, at = self._bytes[: blocks.SAMPLE_BYTES].decode(errors="replace"), 0
        records: list[dict[str, object]] = []
        with suppress(ValueError, RecursionError):
            while len(records) < HEAD_ROWS and (gap := _BEFORE_A_RECORD.match(start, at)):
                record, at = DECODER.raw_decode(start, gap.end())
                records += [record] if isinstance(record, dict) else []
        return records

    def _records(self) -> list[dict[str, object]]:
        """Slowly, where polars cannot read them."""
        try:
            records = DECODER.decode(self._text.decode(self._bytes, 1))
        except (json.JSONDecodeError, RecursionError) as error:
            raise DataError(f"{self.name} is not valid JSON, and may be truncated: {error}.") from None
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise DataError(f'{self.name} must be an array with an object for each row, like [{{"x": 1}}, {{"x": 2}}].')
        return records

    def notes(self) -> list[str]:
        return self._text.notes

    def grids(self, types: Types, size: int, *, is_trial: bool) -> Iterator[CellGrid]:
        keys = [self.header[position] for position in types]
        as_text = [self.header[position] for position, reading in types.items() if reading.needs_spelling]
        try:
            quoted = with_numbers_quoted(self._bytes, as_text) if as_text else self._bytes
            frame = pl.read_json(quoted, schema=dict.fromkeys(keys, pl.String))
        except pl.exceptions.PolarsError:
            records = (Record(at, at, cells_of(record, self.header)) for at, record in enumerate(self._records(), 1))
            yield grid_of(records, types, self.name, "record")
        else:
            frame.columns, height = list(map(str, types)), frame.height
            yield CellGrid(frame, Lines(self.name, "record", lambda: np.arange(1, height + 1)))
