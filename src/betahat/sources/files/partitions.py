"""A file with the columns of its hive partition, which have one value in all its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from betahat.sources.base import Batch, Column, Condition, Field, Kind, Labels, Numbers
from betahat.sources.files.inputs import Input
from betahat.sources.files.options import File
from betahat.sources.files.tables import FileTable, Joined
from betahat.sources.habits import Habits
from betahat.sources.polars_frame import convert, field_of
from betahat.sources.selection import taken
from betahat.sources.streams import Piece
from betahat.support.arrays import Mask

_TRUTHS = {"true": True, "false": False}


class Partitions:
    """The values that the files' folders name, in the type that those of all files have."""

    def __init__(self, inputs: Sequence[Input], file: File) -> None:
        self._rows = {source: row for row, source in enumerate(inputs) if source.partition}
        keys = dict.fromkeys(key for source in self._rows for key in source.partition)
        texts = [pl.Series(key, [source.partition.get(key) for source in inputs], pl.String) for key in keys]
        typed = [_column(each, file).alias(each.name) for each in texts]
        self.fields = {series.name: field_of(series.name, series.dtype) for series in typed}
        self._columns = {series.name: convert(series) for series in typed}

    def of(self, name: str, inputs: Sequence[Input]) -> Column:
        """With a row for each of these files, and only their levels."""
        column = taken(self._columns[name], [self._rows[source] for source in inputs])
        if isinstance(column, Numbers):
            return column
        used = np.unique(column.codes[column.codes >= 0])
        return Labels(
            np.where(column.codes < 0, -1, used.searchsorted(column.codes)).astype(np.int32), column.levels[used]
        )


def _column(texts: pl.Series, file: File) -> pl.Series:
    """Text, unless another type holds every value and keeps different ones apart."""
    texts = texts.set(texts.is_in(list(file.na or ())).fill_null(False), None)
    if texts.name in file.text:
        return texts
    for values in (
        texts.cast(pl.Int128, strict=False),
        texts.cast(pl.Float64, strict=False).fill_nan(None),
        texts.str.to_date("%Y-%m-%d", strict=False),
        texts.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False),
        texts.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean),
    ):
        if values.null_count() == texts.null_count() and values.n_unique() == texts.n_unique():
            return values
    return texts


class Partitioned(FileTable):
    def __init__(self, table: FileTable, source: Input, partitions: Partitions) -> None:
        self._table, self._input, self._partitions = table, source, partitions
        # Some writers keep these columns in the files too.
        self._values = {name: partitions.of(name, [source]) for name in source.partition if name not in table.names}
        self.name, self.names, self.length = table.name, [*table.names, *self._values], table.length

    def _own(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._values]

    def schema(self, names: Sequence[str]) -> list[Field | None]:
        own = iter(self._table.schema(self._own(names)))
        return [self._partitions.fields[name] if name in self._values else next(own) for name in names]

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        for piece in self._table.pieces(self._own(names), rows):
            yield replace(piece, column=partial(self._column, piece))

    def _column(self, piece: Piece, name: str, start: int, stop: int) -> Column:
        if name not in self._values:
            return piece.column(name, start, stop)
        return taken(self._values[name], np.zeros(stop - start, np.intp))

    def joined(self, others: Sequence[Input], names: Sequence[str]) -> Joined | None:
        if any(other.partition.keys() != self._input.partition.keys() for other in others):
            return None
        if not (joined := self._table.joined(others, self._own(names))):
            return None
        piece, files = joined.piece, np.repeat(np.arange(len(others)), joined.lengths())
        values = {name: self._partitions.of(name, others) for name in names if name in self._values}

        def column(name: str, start: int, stop: int) -> Column:
            return taken(values[name], files[start:stop]) if name in values else piece.column(name, start, stop)

        return joined._replace(piece=replace(piece, column=column))

    def resume(self, name: str, kind: Kind, earlier: Habits) -> None:
        if name not in self._values:
            self._table.resume(name, kind, earlier)

    def excuse(self, condition: Condition | None) -> None:
        if condition:
            condition = Condition(condition.text, self._own(condition.columns), partial(self._test, condition))
        self._table.excuse(condition)

    def _test(self, condition: Condition, batch: Batch) -> tuple[Mask, Mask]:
        piece = Piece(batch.length, lambda name, _start, _stop: batch[name])
        return condition.test(Batch(0, batch.length, lambda name: self._column(piece, name, 0, batch.length)))

    def depends_on_condition(self) -> bool:
        return self._table.depends_on_condition()

    def habits(self, name: str) -> Habits:
        return Habits() if name in self._values else self._table.habits(name)

    def notes(self) -> list[str]:
        return self._table.notes()
