"""polars frames, and the conversion of polars columns that every file format shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from betahat.errors import DataError, quoted
from betahat.sources.base import TICKS_PER_DAY, Column, Kind, Labels, MemorySource, Numbers


def kind_of(name: str, dtype: pl.DataType) -> Kind:
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return "number"
    if dtype.is_temporal():
        return "time"
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "label"
    raise DataError(f"Column {quoted(name)} holds {dtype}. Convert it to numbers, dates or text.")


def convert(series: pl.Series) -> Column:
    dtype = series.dtype
    kind = kind_of(series.name, dtype)
    if kind == "label":
        return _labels(series)
    ticks, duration = 0, dtype in (pl.Duration, pl.Time)
    if kind == "time":
        ticks = 1 if dtype == pl.Date else TICKS_PER_DAY[getattr(dtype, "time_unit", "ns")]
        series = series.to_physical()
    elif dtype.is_decimal():
        # Through text, because that rounds each decimal correctly and a direct cast does not.
        series = series.cast(pl.String).cast(pl.Float64)
    elif dtype in (pl.Null, pl.Int128, pl.UInt128):
        series = series.cast(pl.Float64)
    if series.dtype.is_float() or not series.has_nulls():
        return Numbers(series.to_numpy(), None, ticks, duration=duration)
    return Numbers(series.fill_null(strategy="zero").to_numpy(), series.is_null().to_numpy(), ticks, duration=duration)


def _labels(series: pl.Series) -> Labels:
    declared = isinstance(series.dtype, pl.Enum)
    if isinstance(series.dtype, pl.Enum):
        levels = series.dtype.categories
    else:
        levels = series.unique().drop_nulls().cast(pl.String)
        series = series.cast(pl.Enum(levels))
    codes = series.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
    return Labels(codes, np.asarray(levels.to_numpy(), object), declared)


class PolarsSource(MemorySource):
    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame
        self.names, self.length = frame.columns, frame.height

    def kinds(self, names: Sequence[str]) -> tuple[Kind, ...]:
        return tuple(kind_of(name, self._frame.get_column(name).dtype) for name in names)

    def column(self, name: str, start: int, stop: int) -> Column:
        return convert(self._frame.get_column(name).slice(start, stop - start))


def series_source(name: str, values: Any) -> PolarsSource:
    """A polars Series or an Arrow array, which is not copied."""
    series = values if isinstance(values, pl.Series) else pl.from_arrow(values, rechunk=False)
    assert isinstance(series, pl.Series)
    if series.dtype == pl.Categorical and getattr(getattr(values, "type", None), "ordered", False):
        whole = values.combine_chunks() if hasattr(values, "chunks") else values
        series = series.cast(pl.Enum(whole.dictionary.to_pylist()))
    return PolarsSource(series.alias(name).to_frame())
