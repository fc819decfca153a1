"""Columns of pyarrow and polars. polars reads both, but drops an Arrow dictionary and lacks a few types."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from betahat.sources.base import LABEL, Labels
from betahat.sources.columns import Reader, reader
from betahat.sources.levels import as_labels, objects, positions_in
from betahat.sources.polars_frame import PolarsSource, convert
from betahat.sources.zones import is_offset
from betahat.support.errors import DataError, quoted
from betahat.support.forks import require_polars_threads

#: The most that polars holds in a decimal.
DECIMAL_DIGITS = 38


_ANY_ZONE = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"
#: One entry for each read, on any thread, for which that variable is set by us.
_admitted: list[None] = []
_admitting = threading.RLock()


@contextmanager
def zones_admitted(zones: Iterable[str | None]) -> Iterator[None]:
    """polars has no name for an offset such as +05:30, and panics at one unless the environment says not to."""
    if not any(zone and is_offset(zone) and not zone.endswith("00") for zone in zones):
        yield
        return
    with _admitting:
        is_ours = bool(_admitted) or _ANY_ZONE not in os.environ
        if is_ours:
            _admitted.append(None)
            os.environ[_ANY_ZONE] = "1"
    try:
        yield
    finally:
        with _admitting:
            if is_ours:
                _admitted.pop()
                if not _admitted:
                    os.environ.pop(_ANY_ZONE, None)


class Categories:
    """A dictionary's values as levels in their order, for a column of which polars gives only the values."""

    def __init__(self, listed: pl.Series) -> None:
        require_polars_threads(f"Column {quoted(listed.name)}")
        listed = listed.drop_nulls().unique(maintain_order=True)
        labels = as_labels(convert(listed))
        self._positions: dict[Any, int] = {}
        self._codes = positions_in(self._positions, labels.levels[labels.codes[labels.codes >= 0]].tolist())
        self._levels = objects(list(self._positions))
        self._enum = pl.Enum(listed) if listed.dtype == pl.String else None

    def _of_categorical(self, series: pl.Series, enum: pl.Enum) -> Labels | None:
        """By a table from polars' codes to ours, which saves looking at each row's text."""
        known = enum.categories.cast(series.dtype)
        theirs, rows = known.to_physical().to_numpy(), series.to_physical().to_numpy()
        size = max(theirs.max(initial=0), rows.max(initial=0)) + 1
        if size > len(rows):
            return None
        table = np.full(size, -1, np.int32)
        table[theirs] = self._codes[:-1]
        codes = table.take(rows)
        return Labels(codes, self._levels, True) if codes.min() >= 0 else None

    def of(self, series: pl.Series) -> Labels:
        if self._enum is not None:
            is_plain = series.dtype == pl.Categorical and not series.has_nulls()
            if is_plain and (found := self._of_categorical(series, self._enum)):
                return found
            places = series.cast(self._enum, strict=False).to_physical()
            if places.null_count() == series.null_count():
                return Labels(self._codes[places.cast(pl.Int32).fill_null(-1).to_numpy()], self._levels, True)
        labels = as_labels(convert(series))
        found, positions, levels = labels.levels.tolist(), self._positions, self._levels
        # A later part of a file may have a dictionary of its own.
        if unlisted := sorted(level for level in found if level not in positions):
            levels = np.append(levels, objects(unlisted))
            positions = {level: k for k, level in enumerate(levels.tolist())}
        return Labels(positions_in(positions, found)[labels.codes], levels, True)


def series_reader(name: str, series: pl.Series) -> Reader:
    source = PolarsSource(series.alias(name).to_frame())
    return Reader(source.schema([name])[0], source.length, partial(source.column, name))


def arrow_reader(name: str, values: Any) -> Reader:
    import pyarrow as pa

    if pa.types.is_run_end_encoded(values.type):
        import pyarrow.compute

        values = pyarrow.compute.run_end_decode(values)
    if pa.types.is_dictionary(values.type):
        return _dictionary_reader(name, values if hasattr(values, "chunks") else pa.chunked_array([values]))
    if pa.types.is_decimal256(values.type):
        try:
            values = values.cast(pa.decimal128(DECIMAL_DIGITS, values.type.scale))
        except pa.ArrowInvalid:
            return reader(name, np.array(values.to_pylist(), object))
    return series_reader(name, _series(name, values))


def _series(name: str, values: Any) -> pl.Series:
    """Without a copy."""
    try:
        with zones_admitted([getattr(getattr(values.type, "value_type", values.type), "tz", None)]):
            series = pl.from_arrow(values, rechunk=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise DataError(f"Column {quoted(name)} holds {values.type}. Convert it to numbers, dates or text.") from None
    assert isinstance(series, pl.Series)
    return series.alias(name)


def _dictionary_reader(name: str, values: Any) -> Reader:
    import pyarrow as pa

    dictionaries: list[Any] = []
    for chunk in values.chunks:
        if not dictionaries or not chunk.dictionary.equals(dictionaries[-1]):
            dictionaries.append(chunk.dictionary)
    categories = Categories(_series(name, pa.chunked_array(dictionaries, values.type.value_type)))
    plain = _series(name, values)
    return Reader(LABEL, len(plain), lambda start, stop: categories.of(plain.slice(start, stop - start)))
