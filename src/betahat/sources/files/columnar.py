"""Parquet and Arrow files."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from betahat.sources.arrow import DECIMAL_DIGITS, Categories, zones_admitted
from betahat.sources.base import LABEL, Column, Field, rows_named
from betahat.sources.files.header import respelled
from betahat.sources.files.inputs import Input
from betahat.sources.files.tables import FileRequest, FileTable, Joined
from betahat.sources.files.typed_options import as_text, refuse_idle_options, without_tokens
from betahat.sources.levels import as_labels
from betahat.sources.polars_frame import convert, field_of
from betahat.sources.streams import Piece, collect_in_batches, polars_errors
from betahat.support.arrays import Array
from betahat.support.errors import DataError, quoted

if TYPE_CHECKING:
    from betahat.sources.files.arrow_schema import ArrowSchema

_MOST_CELLS_JOINED = 8 * 10**6
_PATH = "\0path"


def _place(name: str, start: int, rows: Sequence[int]) -> str:
    return f"{name}, {rows_named(rows, start)} (counting from 0)"


def _place_in_files(files: Sequence[Input], rows: Sequence[int]) -> str:
    """Names those of the rows that are in the same file as the first."""
    start = 0
    for file in files:
        stop = start + pl.scan_parquet(os.path.abspath(file.path), glob=False).select(pl.len()).collect().item()
        if rows[0] < stop:
            break
        start = stop
    return _place(file.name, -start, [row for row in rows if row < stop])


def _lengths(frame: pl.DataFrame, paths: Sequence[str]) -> Array:
    # polars writes a path on Windows with forward slashes.
    found = {os.path.normpath(path): rows for rows, path in frame[_PATH].rle().struct.unnest().rows()}
    return np.array([found.get(path, 0) for path in paths])


def _is_in_nanoseconds(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype == pl.Datetime("ns")


def _at_a_limit(ticks: pl.Series) -> bool:
    return ticks.max() == 2**63 - 1 or ticks.min() == -(2**63)


class TypedTable(FileTable):
    """Parquet or Arrow, whose columns say what they hold."""

    length: int

    def __init__(self, source: Input, format: str, request: FileRequest) -> None:
        refuse_idle_options(request.file, source.name, format.title())
        self.name, self._path, self._request = source.name, source.seekable_path(), request
        self._layout = format if format == "parquet" else "file" if source.head(8).startswith(b"ARROW1") else "stream"
        self._failure = f"{self.name} cannot be read as {format.title()}, and may be truncated or damaged"
        with polars_errors(self._failure):
            self._arrow = self._described()
        with self._polars():
            self._frame = self._opened()
            self._schema = self._frame.collect_schema()
            self.length = self._frame.select(pl.len()).collect().item()
        arrow = self._arrow
        self._categorical, self._too_wide = (arrow.categorical, arrow.too_wide) if arrow else (set(), set())
        self.names = respelled(self._schema.names(), request.wanted)
        self._stored = {name: position for position, name in enumerate(self.names)}
        self._types = self._schema.dtypes()
        self._dictionaries: dict[int, pl.Series | None] = {}

    def _described(self) -> "ArrowSchema | None":
        if self._layout == "parquet":
            embedded = pl.read_parquet_metadata(self._path).get("ARROW:schema")
            return None if embedded is None else self._arrow_schema(embedded)
        if self._layout == "file":
            # polars has the better words for a damaged file, but panics at a type that it does not know.
            with suppress(pl.exceptions.PanicException):
                self._opened().collect_schema()
        return self._arrow_schema()

    def _opened(self) -> pl.LazyFrame:
        if self._layout == "parquet":
            return self._scan_parquet()
        if self._layout == "file":
            return pl.scan_ipc(self._path, glob=False, hive_partitioning=False)
        arrow = self._arrow
        assert arrow is not None
        if arrow.too_wide:
            raise self._decimal_too_wide(arrow.names[min(arrow.too_wide)])
        with self._naming_bytes(arrow.names, lambda name: pl.read_ipc_stream(self._path, columns=[name])):
            return pl.read_ipc_stream(self._path).lazy()

    def _arrow_schema(self, embedded: str | None = None) -> "ArrowSchema":
        from betahat.sources.files.arrow_schema import ArrowSchema

        return ArrowSchema(self.name, self._path, self._layout, embedded)

    def _scan_parquet(self, schema: Mapping[str, pl.DataType] | None = None) -> pl.LazyFrame:
        return pl.scan_parquet(self._path, glob=False, hive_partitioning=False, schema=schema)

    def _decimal_too_wide(self, name: str) -> DataError:
        return DataError(
            f"Column {quoted(name)} of {self.name} is a decimal256, which polars cannot read. Write it as a "
            f"decimal128 of up to {DECIMAL_DIGITS} digits or as text, or pass the file as a pyarrow Table."
        )

    def schema(self, names: Sequence[str]) -> list[Field | None]:
        return list(map(self._field, names))

    def _field(self, name: str) -> Field | None:
        position = self._stored[name]
        if position in self._too_wide:
            raise self._decimal_too_wide(name)
        if isinstance(self._types[position], pl.Null):
            return None
        field = field_of(name, self._types[position])
        return LABEL if position in self._categorical or name in self._request.file.text else field

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        categories = {name: found for name in names if (found := self._categories(name))}
        start = 0
        for frame in self._frames(names or self.names[:1], rows):
            column = partial(self._column, frame, categories)
            yield Piece(
                frame.height, column, partial(_place, self.name, start), (start + frame.height) / (self.length or 1)
            )
            start += frame.height

    def joined(self, others: Sequence[Input], names: Sequence[str]) -> Joined | None:
        """polars refuses files whose columns differ in type from this one's."""
        positions = [self._stored[name] for name in names]
        # Dictionaries differ from file to file, and times in nanoseconds may have been clamped.
        is_plain = all(at not in self._categorical and not _is_in_nanoseconds(self._types[at]) for at in positions)
        if self._layout != "parquet" or not names or not is_plain:
            return None
        paths, most_rows = [os.path.abspath(other.path) for other in others], _MOST_CELLS_JOINED // len(names)
        path_column = _PATH if others[0].partition else None
        try:
            with self._polars():
                scan = pl.scan_parquet(
                    paths, glob=False, hive_partitioning=False, schema=self._schema, include_file_paths=path_column
                )
                chosen = [*self._all_chosen(names), *filter(None, [path_column])]
                frame = scan.select(chosen).head(most_rows).collect()
        except DataError:
            return None
        if frame.height == most_rows:
            return None
        column = partial(self._column, frame.drop(_PATH, strict=False).rechunk(), {})
        return Joined(Piece(frame.height, column, partial(_place_in_files, others)), partial(_lengths, frame, paths))

    def _frames(self, names: Sequence[str], rows: int, start: int = 0) -> Iterator[pl.DataFrame]:
        def read_alone(name: str) -> object:
            return self._frame.select(pl.nth(self._stored[name]).hash().max()).collect(engine="streaming")

        with self._polars(), self._naming_bytes(names, read_alone):
            chosen = (self._frame.slice(start) if start else self._frame).select(self._all_chosen(names))
            for frame in [chosen.collect()] if self.length <= rows else collect_in_batches(chosen, rows):
                if self._widen_clamped(frame):
                    yield from self._frames(names, rows, start)
                    return
                yield frame
                start += frame.height

    def _all_chosen(self, names: Sequence[str]) -> list[pl.Expr]:
        positions, stored_names = [self._stored[name] for name in names], self._schema.names()
        are_as_stored = list(names) == [stored_names[at] for at in positions]
        if are_as_stored and not (self._request.file.na or self._request.as_written):
            return [pl.nth(positions)]
        return list(map(self._chosen, names))

    def _chosen(self, name: str) -> pl.Expr:
        column, dtype = pl.nth(self._stored[name]), self._types[self._stored[name]]
        if self._request.file.na:
            column = without_tokens(column, dtype, self._request.file.na)
        as_written = self._request.as_written and dtype.is_decimal() and self._field(name) != LABEL
        return (column.cast(pl.String) if as_written else column).alias(name)

    def _widen_clamped(self, frame: pl.DataFrame) -> bool:
        """Whether a column is now read in microseconds, since its times do not fit in nanoseconds.

        Those are INT96 times, as Spark writes, which polars clamps. For any other column it refuses the unit.
        """
        for name in frame.columns if self._layout == "parquet" else ():
            position = self._stored[name]
            if _is_in_nanoseconds(self._types[position]) and _at_a_limit(frame[name].to_physical()):
                types = list(self._types)
                types[position] = pl.Datetime("us")
                wider = self._scan_parquet(dict(zip(self._schema.names(), types, strict=True)))
                with suppress(pl.exceptions.SchemaError):
                    wider.select(pl.nth(position)).head(1).collect()
                    self._frame, self._types = wider, types
                    return True
        return False

    @contextmanager
    def _naming_bytes(self, names: Sequence[str], read: Callable[[str], object]) -> Iterator[None]:
        """polars does not say which column it could not decode, so each is then read alone."""
        try:
            yield
        except pl.exceptions.PolarsError as error:
            for name in names if "invalid utf" in str(error).lower() else ():
                try:
                    read(name)
                except pl.exceptions.PolarsError:
                    raise DataError(
                        f"Column {quoted(name)} of {self.name} holds bytes that are not UTF-8. "
                        "Write the file again, with its text decoded."
                    ) from None
            raise

    def _categories(self, name: str) -> Categories | None:
        """None where the file gives no order. Parquet keeps that of text alone."""
        position = self._stored[name]
        is_sorted = name in self._request.file.text and name not in self._request.ordered
        if self._arrow is None or position not in self._categorical or is_sorted:
            return None
        if self._layout == "parquet" and self._types[position] != pl.Categorical:
            return None
        self._arrow.require_dictionaries(name)
        if position not in self._dictionaries:
            self._read_dictionaries(position)
        listed = self._dictionaries[position]
        return None if listed is None else Categories(listed.alias(name))

    def _read_dictionaries(self, position: int) -> None:
        """With those of the model's other columns, so that the file is opened once."""
        assert self._arrow is not None
        wanted = {position, *(self._stored.get(name) for name in self._request.wanted)}
        positions = sorted(self._categorical & wanted)
        with self._polars():
            self._dictionaries |= dict.fromkeys(positions) | self._arrow.dictionaries(positions)

    @contextmanager
    def _polars(self) -> Iterator[None]:
        """Around every read."""
        with polars_errors(self._failure), zones_admitted(self._arrow.zones if self._arrow else ()):
            yield

    def _column(
        self, frame: pl.DataFrame, categories: Mapping[str, Categories], name: str, start: int, stop: int
    ) -> Column:
        series = frame.get_column(name)
        series = series if stop - start == len(series) else series.slice(start, stop - start)
        column = categories[name].of(series) if name in categories else convert(series)
        if name in self._request.file.text:
            return as_text(column)
        return as_labels(column) if self._stored[name] in self._categorical else column
