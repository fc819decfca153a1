"""polars frames, and the conversion of polars columns that every file format shares."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import polars as pl

from betahat.sources.base import LABEL, NUMBER, TICKS_PER_DAY, Column, Field, Kind, Labels, MemorySource, Numbers
from betahat.sources.columns import not_utf8
from betahat.sources.levels import labels_of_digits, objects, text_labels
from betahat.sources.texts import MANY_ROWS, numbered_rows, without_absent
from betahat.support.arrays import Array, Codes
from betahat.support.errors import DataError, quoted
from betahat.support.forks import require_polars_threads
from betahat.support.lazy import lazy

#: Decimals of up to this many digits are all different floats.
_FLOAT_DIGITS = 15
_FEW_LEVELS = 500
_VIEWABLE = frozenset([pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.Int16, pl.Int8])


def kind_of(name: str, dtype: pl.DataType) -> Kind:
    return field_of(name, dtype).kind


def field_of(name: str, dtype: pl.DataType) -> Field:
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return NUMBER
    if dtype.is_temporal():
        return Field("time", dtype in (pl.Duration, pl.Time), getattr(dtype, "time_zone", None))
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return LABEL
    raise DataError(f"Column {quoted(name)} holds {dtype}. Convert it to numbers, dates or text.")


def convert(series: pl.Series, *, is_ordered: bool = True) -> Column:
    """`is_ordered` says whether the order of an Enum's levels is the user's own."""
    dtype = series.dtype
    if isinstance(dtype, pl.Float64):
        return Numbers(series.to_numpy())
    field = field_of(series.name, dtype)
    if field.kind == "label":
        return _labels(series, is_ordered)
    ticks = 0
    if field.kind == "time":
        ticks = 1 if dtype == pl.Date else TICKS_PER_DAY[getattr(dtype, "time_unit", "ns")]
        series = series.to_physical()
    elif dtype.is_decimal() or dtype in (pl.Int128, pl.UInt128):
        return _wide_numbers(series)
    elif dtype == pl.Null:
        series = series.cast(pl.Float64)
    if series.dtype.is_float() or not series.has_nulls():
        return Numbers(series.to_numpy(), None, ticks, None, field.duration, field.zone)
    return Numbers(
        series.fill_null(strategy="zero").to_numpy(),
        series.is_null().to_numpy(),
        ticks,
        None,
        field.duration,
        field.zone,
    )


def _labels(series: pl.Series, is_ordered: bool = True) -> Labels:
    require_polars_threads(f"Column {quoted(series.name)}")
    declared = is_ordered and isinstance(series.dtype, pl.Enum)
    if isinstance(series.dtype, pl.Enum):
        return text_labels(_codes(series), np.asarray(series.dtype.categories.to_numpy(), object), declared)
    codes, levels = _by_hashes(series) or (None, series.unique().drop_nulls().cast(pl.String))
    try:
        # Arrow arrays are taken on trust.
        levels.cast(pl.Binary).cast(pl.String)
    except pl.exceptions.PolarsError:
        raise not_utf8(series.name) from None
    codes = _codes(series.cast(pl.Enum(levels))) if codes is None else codes
    return text_labels(codes, np.asarray(levels.to_numpy(), object))


def _by_hashes(series: pl.Series) -> tuple[Codes, pl.Series] | None:
    """Twice as quick as polars' own numbering of text. None for few rows, or if two texts have one hash."""
    if len(series) < MANY_ROWS:
        return None
    codes, rows = numbered_rows(series.to_physical().hash().to_numpy())
    levels = series.gather(rows)
    if not levels.gather(pl.Series(codes.view(np.uint32))).equals(series):
        return None
    return without_absent(codes, levels.is_not_null().to_numpy()), levels.drop_nulls().cast(pl.String)


def _codes(coded: pl.Series) -> Codes:
    numbered = coded.to_physical().cast(pl.Int32)
    return (numbered.fill_null(-1) if numbered.has_nulls() else numbered).to_numpy()


def _wide_numbers(series: pl.Series) -> Column:
    """Decimals and 128-bit integers."""
    dtype = series.dtype
    if not isinstance(dtype, pl.Decimal) or dtype.scale == 0:
        for narrow in (pl.Int64, pl.UInt64):
            if (integers := series.cast(narrow, strict=False)).null_count() == series.null_count():
                return convert(integers)
    # Through text, because that rounds each decimal correctly and a direct cast does not.
    values = series.cast(pl.String).cast(pl.Float64).to_numpy()
    given = cache(lambda: objects(series.to_list()))
    if isinstance(dtype, pl.Decimal) and not (np.abs(values) >= 10.0 ** (_FLOAT_DIGITS - dtype.scale)).any():
        return Numbers(values, given=given)
    return Numbers(values, unrounded=cache(partial(_exact_labels, series)), given=given)


def _exact_labels(series: pl.Series) -> Labels:
    digits = _labels(series.cast(pl.String))
    return labels_of_digits(digits.codes, digits.levels)


class _KnownWords:
    """The levels of an earlier batch, which spare most others a search for theirs."""

    def __init__(self, levels: Array) -> None:
        self._levels = levels

    @lazy
    def _dtype(self) -> pl.Enum:
        return pl.Enum(self._levels.tolist())

    def of(self, series: pl.Series) -> Labels | None:
        require_polars_threads(f"Column {quoted(series.name)}")
        coded = series.cast(self._dtype, strict=False)
        return Labels(_codes(coded), self._levels) if coded.null_count() == series.null_count() else None


class PolarsSource(MemorySource):
    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame
        self.names, self.length = frame.columns, frame.height
        self._views: dict[str, Array | None] = {}
        self._words: dict[str, _KnownWords] = {}

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return tuple(field_of(name, self._frame.get_column(name).dtype) for name in names)

    def _view(self, name: str) -> Array | None:
        if name not in self._views:
            self._views[name] = _view(self._frame.get_column(name))
        return self._views[name]

    def views(self, names: Sequence[str]) -> list[Array | None]:
        return [self._view(name) if isinstance(name, str) else None for name in names]

    def column(self, name: str, start: int, stop: int) -> Column:
        if (view := self._view(name)) is not None:
            return Numbers(view[start:stop])
        series = self._frame.get_column(name).slice(start, stop - start)
        if (known := self._words.get(name)) and (labels := known.of(series)):
            return labels
        column = convert(series)
        if series.dtype == pl.String and isinstance(column, Labels) and len(column.levels) <= _FEW_LEVELS:
            self._words[name] = _KnownWords(column.levels)
        return column


def _view(series: pl.Series) -> Array | None:
    """Plain numbers that need no copy. NumPy slices them many times faster than polars does."""
    is_plain = type(series.dtype) in _VIEWABLE and series.n_chunks() == 1 and not series.has_nulls()
    return series.to_numpy() if is_plain else None
