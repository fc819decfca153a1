"""Tables in memory as separate columns: dicts, pandas frames, matrices and arrays given as options."""

import datetime
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from betahat.sources.base import (
    LABEL,
    NUMBER,
    TICKS_PER_DAY,
    Batch,
    Column,
    Field,
    Labels,
    MemorySource,
    Numbers,
    Source,
    Traits,
)
from betahat.sources.levels import as_labels, as_levels, exact_level, merged, objects, text_labels
from betahat.sources.texts import numbered_cells, pandas_labels, without_absent
from betahat.sources.wrapper import AmendedBatch, Wrapper
from betahat.sources.zones import zone_name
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
        return _array_reader(name, values, None)
    if isinstance(values, Reader):
        return values
    if is_instance(values, "pandas", "Series", "Index") or is_instance(
        values, "pandas.api.extensions", "ExtensionArray"
    ):
        return _pandas_reader(name, values)
    if is_instance(values, "polars", "Series"):
        from betahat.sources.arrow import series_reader

        return series_reader(name, values)
    if is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        from betahat.sources.arrow import arrow_reader

        return arrow_reader(name, values)
    if is_instance(values, "numpy.ma", "MaskedArray"):
        return _array_reader(name, np.asarray(values), np.ma.getmaskarray(values))
    return _array_reader(name, as_array(values, f"Column {quoted(name)}"), None)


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


def _array_reader(name: str, values: Array, missing: Mask | None, zone: str | None = None) -> Reader:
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
        try:
            cells = np.strings.decode(values, "utf-8") if kind == "S" else values
        except UnicodeDecodeError:
            raise not_utf8(name) from None
        return _object_reader(name, cells if missing is None else np.where(missing, None, cells.astype(object)))  # type: ignore[call-overload]
    raise DataError(f"Column {quoted(name)} holds {values.dtype}. Convert it to real numbers, dates or text.")


def _is_missing(value: object) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def _object_reader(name: str, values: Array) -> Reader:
    try:
        codes, numbered = numbered_cells(values)
        is_present = np.array([not _is_missing(value) for value in numbered], bool)
    except TypeError:
        raise DataError(f"Column {quoted(name)} holds lists or arrays. Give it one value in each row.") from None
    distinct = list(compress(numbered, is_present))
    if distinct and all(isinstance(value, str) for value in distinct):
        codes = without_absent(codes, is_present)
        labels = text_labels(codes, np.array([str.__str__(value) for value in distinct], object))
        return Reader(LABEL, len(values), lambda start, stop: Labels(labels.codes[start:stop], labels.levels))
    if distinct and all(isinstance(value, bytes) for value in distinct):
        raise DataError(f"Column {quoted(name)} holds bytes. Decode them to text first.")
    cells, missing = values.tolist(), ~is_present[codes]
    families: tuple[tuple[Any, Any], ...] = (
        (bool | np.bool_, bool),
        (numbers.Integral, np.int64),
        (numbers.Integral, np.uint64),
        (numbers.Real | Decimal | np.bool_, np.float64),
        (datetime.date | np.datetime64, "M8[us]"),
        (datetime.timedelta, "m8[us]"),
    )
    zone = zone_name(getattr(distinct[0], "tzinfo", None)) if distinct else None
    for family, dtype in families:
        if all(isinstance(value, family) for value in distinct):
            filled = [(distinct or [0])[0] if absent else cell for cell, absent in zip(cells, missing, strict=True)]
            try:
                array = np.array(list(map(_plain_cell, filled)), dtype)
            except OverflowError:
                continue
            if dtype is np.float64 and any(map(_is_beyond_floats, distinct)):
                are_long = any(map(_is_long, distinct))
                return Reader(NUMBER, len(cells), partial(_rounded_numbers, filled, array, missing, are_long))
            if array.dtype.kind in "Mm" and any(map(_has_nanoseconds, distinct)):
                array = _in_nanoseconds(name, filled, array)
            return _array_reader(name, array, missing, zone)
    row = next((k for k, cell in enumerate(cells) if not missing[k] and not isinstance(cell, numbers.Real)), 0)
    raise DataError(
        f"Column {quoted(name)} mixes kinds of values: row {row} (counting from 0) holds {quoted(cells[row])}. "
        "Make it all numbers, all dates or all text, with None or NaN for missing values."
    )


def _has_nanoseconds(time: Any) -> bool:
    if isinstance(time, np.datetime64):
        return bool(time != time.astype("M8[us]"))
    return bool(getattr(time, "nanosecond", 0) or getattr(time, "nanoseconds", 0))


def _in_nanoseconds(name: str, cells: list[Any], in_microseconds: Array) -> Array:
    plain = [cell.to_numpy() if hasattr(cell, "to_numpy") else _plain_cell(cell) for cell in cells]
    times = np.array(plain, f"{in_microseconds.dtype.kind}8[ns]")
    if not np.array_equal(times.astype(in_microseconds.dtype), in_microseconds):
        raise too_fine(name)
    return times


def too_fine(name: str) -> DataError:
    return DataError(
        f"Column {quoted(name)} holds fractions of a microsecond in some rows, and in others times too far off "
        "to count so finely. Give it one unit throughout."
    )


def _is_beyond_floats(number: Any) -> bool:
    return type(number) is not float and (isinstance(number, Decimal | Fraction) or _is_long(number))


def _is_long(number: Any) -> bool:
    """Whether its float may be that of another number too."""
    if isinstance(number, Decimal):
        return len(str(number)) > 15
    return isinstance(number, numbers.Integral) and abs(int(number)) > 2**53


def _rounded_numbers(cells: list[Any], values: Array, missing: Mask, are_long: bool, start: int, stop: int) -> Numbers:
    def unrounded() -> Labels:
        codes = np.where(missing[start:stop], -1, np.arange(stop - start)).astype(np.int32)
        return merged(codes, list(map(exact_level, cells[start:stop])))

    def given() -> Array:
        return objects(list(map(_plain_number, cells[start:stop])))

    return Numbers(
        values[start:stop], missing[start:stop], unrounded=cache(unrounded) if are_long else None, given=given
    )


def _plain_number(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _plain_cell(value: Any) -> Any:
    """A time in UTC; and NumPy's integers as Python's, which do not wrap round when they are converted."""
    if isinstance(value, np.integer):
        return int(value)
    return value.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(value, "tzinfo", None) else value


def _pandas_reader(name: str, series: Any) -> Reader:
    import pandas as pd

    dtype, length = series.dtype, len(series)
    if isinstance(dtype, np.dtype) and not (dtype.kind == "O" and pd.api.types.infer_dtype(series) == "string"):
        return _array_reader(name, series.values, None)
    array = getattr(series, "array", series)
    if isinstance(dtype, pd.CategoricalDtype):
        known = _categories(name, dtype.categories)
        field = Field("label", periods=isinstance(dtype.categories.dtype, pd.PeriodDtype))
        if np.array_equal(known.codes[:-1], np.arange(len(known.levels))):
            return Reader(field, length, lambda a, b: Labels(array.codes[a:b].astype(np.int32), known.levels, True))
        return Reader(field, length, lambda a, b: Labels(known.codes[array.codes[a:b]], known.levels, True))
    if isinstance(dtype, pd.StringDtype | np.dtype):
        return Reader(LABEL, length, lambda start, stop: pandas_labels(array[start:stop]))
    if isinstance(dtype, pd.ArrowDtype):
        return reader(name, array.__arrow_array__())
    if isinstance(dtype, pd.DatetimeTZDtype):
        return _array_reader(name, array.tz_convert(None).to_numpy(), None, zone_name(dtype.tz))
    if isinstance(dtype, pd.PeriodDtype):
        return _array_reader(name, array.to_timestamp().to_numpy(), None)._replace(field=Field("time", periods=True))
    if dtype.kind in "fiub" and hasattr(dtype, "numpy_dtype"):
        plain = dtype.numpy_dtype
        return Reader(NUMBER, length, lambda a, b: Numbers(array[a:b].to_numpy(plain, na_value=0), array[a:b].isna()))
    return _array_reader(name, np.asarray(array), None)


def _categories(name: str, known: Any) -> Labels:
    """A pandas categorical's levels, as the same values would be in a plain column; a code for each, and then -1."""
    codes = np.append(np.arange(len(known), dtype=np.int32), np.int32(-1))
    if isinstance(known.dtype, np.dtype) and known.dtype.kind in "fiub":
        return Labels(codes, as_levels(known.to_numpy()))
    if known.inferred_type == "string":
        return text_labels(codes, np.asarray(known, object))
    if known.inferred_type != "period":
        with suppress(DataError):
            labels = as_labels(reader(name, known).read(0, len(known)))
            return Labels(np.append(labels.codes, np.int32(-1)), labels.levels)
    # Periods, intervals and mixtures are known by their names.
    names = merged(codes, list(map(str, known)))
    return text_labels(names.codes, names.levels)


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
