"""Tables in memory as separate columns: dicts, pandas frames, matrices and arrays given as options."""

import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.sources.base import (
    NUMBER,
    TICKS_PER_DAY,
    Batch,
    Column,
    Field,
    MemorySource,
    Numbers,
    Source,
    Traits,
)
from betahat.sources.wrapper import AmendedBatch, Wrapper
from betahat.support.arrays import Array, Mask
from betahat.support.errors import DataError, quoted

_FLOAT64 = np.dtype(np.float64)


class Reader(NamedTuple):
    field: Field
    length: int
    read: Callable[[int, int], Column]


def is_instance(value: object, module: str, *classes: str) -> bool:
    """isinstance, without importing a library that the user has not."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(value, getattr(library, name, ())) for name in classes)


def reader(name: str, values: Any) -> Reader:
    if type(values) is np.ndarray:
        return array_reader(name, values, None)
    if isinstance(values, Reader):
        return values
    if is_instance(values, "pandas", "Series", "Index") or is_instance(
        values, "pandas.api.extensions", "ExtensionArray"
    ):
        from betahat.sources.pandas_columns import pandas_reader

        return pandas_reader(name, values)
    if is_instance(values, "polars", "Series"):
        from betahat.sources.arrow import series_reader

        return series_reader(name, values)
    if is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        from betahat.sources.arrow import arrow_reader

        return arrow_reader(name, values)
    if is_instance(values, "numpy.ma", "MaskedArray"):
        return array_reader(name, np.asarray(values), np.ma.getmaskarray(values))
    return array_reader(name, as_array(values, f"Column {quoted(name)}"), None)


def _unmasked(rows: Any) -> Any:
    """A list with None for whatever is masked in its items. NumPy would read the values under the mask."""
    masked = np.ma.MaskedArray
    if isinstance(rows, list | tuple) and any(issubclass(kind, masked) for kind in set(map(type, rows))):
        return [row.tolist() if isinstance(row, masked) else row for row in rows]
    return rows


def as_array(values: Any, title: str) -> Array:
    if "numpy.ma" in sys.modules:
        values = _unmasked(values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"{title} has rows of different lengths. Give every row the same number of values.") from None
    if hasattr(values, "dtype"):
        return array
    # NumPy turns numbers among text into text, and rounds long integers among other numbers.
    if array.dtype.kind in "US":
        return np.array(values, object)
    if array.dtype == np.float64 and (long := np.abs(array) >= 2**53).any():
        cells = np.array(values, object)
        return cells if any(isinstance(cell, numbers.Integral) for cell in cells[long]) else array
    return array


def not_utf8(name: str) -> DataError:
    return DataError(f"Column {quoted(name)} holds bytes that are not UTF-8. Decode them to text first.")


def array_reader(name: str, values: Array, missing: Mask | None, zone: str | None = None) -> Reader:
    if values.ndim == 2 and values.shape[1] == 1:
        values, missing = values[:, 0], None if missing is None else missing[:, 0]
    if values.ndim != 1:
        raise DataError(f"{quoted(name)} has shape {values.shape}. Give it one value for each row.")
    kind, length = values.dtype.kind, len(values)
    if kind in "fiub":
        return Reader(NUMBER, length, lambda a, b: Numbers(values[a:b], None if missing is None else missing[a:b]))
    if kind in "Mm":
        unit = np.datetime_data(values.dtype)[0]
        unit = unit if unit in TICKS_PER_DAY else "D" if unit in "YMW" else "s" if unit in "hm" else "ns"

        def times(start: int, stop: int) -> Numbers:
            part = values[start:stop].astype(f"{kind}8[{unit}]", copy=False)
            absent = np.isnat(part) | (False if missing is None else missing[start:stop])
            ticks = part.view(np.int64)
            if not absent.any():
                return Numbers(ticks, None, TICKS_PER_DAY[unit], duration=kind == "m", zone=zone)
            return Numbers(np.where(absent, 0, ticks), absent, TICKS_PER_DAY[unit], duration=kind == "m", zone=zone)

        return Reader(Field("time", kind == "m", zone), length, times)
    if kind in "OUST":
        from betahat.sources.object_columns import object_reader

        try:
            cells = np.strings.decode(values, "utf-8") if kind == "S" else values
        except UnicodeDecodeError:
            raise not_utf8(name) from None
        return object_reader(name, cells if missing is None else np.where(missing, None, cells.astype(object)))  # type: ignore[call-overload]
    raise DataError(f"Column {quoted(name)} holds {values.dtype}. Convert it to real numbers, dates or text.")


def aligned(name: str, values: Any, index: Any) -> Any:
    """A pandas Series with its rows in the order of the index; anything else as it is."""
    if index is None or not is_instance(values, "pandas", "Series", "DataFrame") or values.index.equals(index):
        return values
    if len(values) != len(index) or not (values.index.is_unique and index.is_unique and index.isin(values.index).all()):
        raise DataError(
            f"The index of {quoted(name)} does not match that of the other data, so rows cannot be paired. "
            "Give both the same index, or pass .to_numpy() to pair rows by position."
        )
    return values.reindex(index)


def index_of(*values: Any) -> Any:
    """The first pandas index among them."""
    if "pandas" in sys.modules:
        for each in values:
            if type(each) is not np.ndarray and is_instance(each, "pandas", "Series", "DataFrame"):
                return each.index
    return None


class ColumnsSource(MemorySource):
    """Columns are fetched by name when first needed."""

    def __init__(self, names: Sequence[str], fetch: Callable[[str], Any], length: int, index: Any = None) -> None:
        self.names, self.length, self._fetch = names, length, fetch
        if index is not None:
            self.traits = Traits(in_memory=True, row_index=index)
        self._readers: dict[str, Reader] = {}
        #: Arrays of floats, which may be thousands, need no reader.
        self._floats: dict[str, Array] = {}

    def _field(self, name: str) -> Field:
        """The first call fetches the column."""
        if name in self._floats:
            return NUMBER
        if name not in self._readers:
            values = self._fetch(name)
            if type(values) is np.ndarray and values.dtype.kind == "f" and values.shape == (self.length,):
                self._floats[name] = values
                return NUMBER
            if (found := reader(name, values)).length != self.length:
                raise _lengths_differ(name, found.length, self.length)
            self._readers[name] = found
        return self._readers[name].field

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return tuple(map(self._field, names))

    def views(self, names: Sequence[str]) -> list[Array | None]:
        return list(map(self._floats.get, names))

    def column(self, name: str, start: int, stop: int) -> Column:
        if name not in self._floats:
            self._field(name)
        floats = self._floats.get(name)
        return self._readers[name].read(start, stop) if floats is None else Numbers(floats[start:stop])


def _lengths_differ(name: str, length: int, expected: int | str) -> DataError:
    return DataError(
        f"{quoted(name)} has {length} rows, but the other data have {expected}. Give them the same length."
    )


def mapping_source(columns: Mapping[Any, Any]) -> ColumnsSource:
    named = {str(name): values for name, values in columns.items()}
    others = {name: values for name, values in named.items() if type(values) is not np.ndarray or not values.ndim}
    index = index_of(*others.values())
    # One value stands for every row, as in predict({"x": [1, 2], "group": "a"}).
    single = {
        name
        for name, values in others.items()
        if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
    }
    length = len(
        index
        if index is not None
        else next((named[name] for name in named if name not in single), [None] if named else [])
    )

    def fetch(name: str) -> Any:
        if name not in others:
            return named[name]
        return [named[name]] * length if name in single else aligned(name, named[name], index)

    return ColumnsSource(list(named), fetch, length, index)


def arrow_source(table: Any) -> ColumnsSource:
    """Of a pyarrow table or record batch."""
    floats = sys.modules["pyarrow"].float64()

    def fetch(name: str) -> Any:
        values = table.column(name)
        chunks = getattr(values, "chunks", [values])
        return chunks[0].to_numpy() if len(chunks) == 1 and values.type == floats and not values.null_count else values

    return ColumnsSource(table.column_names, fetch, table.num_rows)


def pandas_source(frame: Any, *, with_index: bool) -> ColumnsSource:
    """`with_index` adds the named levels of the index, unless a column has the name."""
    labels, index = frame.columns.tolist(), frame.index
    names = list(map(str, labels))
    by_name = dict(zip(reversed(names), reversed(labels), strict=True))
    named = index.names if with_index else ()
    levels = {str(name): name for name in named if name is not None and str(name) not in by_name}

    def fetch(name: str) -> Any:
        series = index.get_level_values(levels[name]) if name in levels else frame[by_name[name]]
        return series.values if getattr(series, "dtype", None) is _FLOAT64 else series

    source = ColumnsSource([*names, *levels], fetch, len(frame), index)
    if levels:
        source.amend(index_names=tuple(levels))
    return source


class JoinedSource(Wrapper):
    """A source with further columns that were given as arrays, and so pair with its rows by position."""

    def __init__(self, base: Source, columns: Mapping[str, Any]) -> None:
        base.require_local("An option given as an array, rather than as a column's name,")
        super().__init__(base)
        self.names = [*(name for name in base.names if name not in columns), *columns]
        if base.index is None:
            self.amend(row_index=index_of(*columns.values()))
        self._extra = {name: reader(name, aligned(name, values, self.index)) for name, values in columns.items()}
        if base.length is not None:
            self._check(base.length)

    def _check(self, length: int, *, at_least: bool = False) -> None:
        for name, extra in self._extra.items():
            if extra.length < length or (extra.length > length and not at_least):
                raise _lengths_differ(name, extra.length, "more" if at_least else length)

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        own = iter(self.base.schema([name for name in names if name not in self._extra]))
        return tuple(self._extra[name].field if name in self._extra else next(own) for name in names)

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        stop = 0
        for batch in self.base.batches([name for name in names if name not in self._extra], rows):
            stop = batch.start + batch.length
            self._check(stop, at_least=True)
            yield AmendedBatch(
                batch, {name: partial(extra.read, batch.start, stop) for name, extra in self._extra.items()}
            )
        self._check(stop)

    def held(self, names: Sequence[str]) -> Source | None:
        return self._over(self.base.held([name for name in names if name not in self._extra]))

    def hold(self, names: Sequence[str]) -> Source | None:
        return self._over(self.base.hold([name for name in names if name not in self._extra]))

    def _over(self, base: Source | None) -> Source | None:
        if base is None:
            return None
        other = copy(self)
        other.base, other.length = base, base.length
        return other

    def sparse(self, names: tuple[str, ...]) -> Any:
        return self.base.sparse(names) if self._extra.keys().isdisjoint(names) else None
