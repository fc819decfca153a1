"""Columns in the types of pandas."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from betahat.sources.base import (
    LABEL,
    NUMBER,
    Field,
    Labels,
    Numbers,
)
from betahat.sources.columns import Reader, array_reader, reader
from betahat.sources.levels import as_labels, as_levels, merged, text_labels
from betahat.sources.texts import pandas_labels
from betahat.sources.zones import zone_name
from betahat.support.errors import DataError


def pandas_reader(name: str, series: Any) -> Reader:
    dtype, length = series.dtype, len(series)
    if isinstance(dtype, np.dtype) and not (dtype.kind == "O" and pd.api.types.infer_dtype(series) == "string"):
        return array_reader(name, series.values, None)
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
        return array_reader(name, array.tz_convert(None).to_numpy(), None, zone_name(dtype.tz))
    if isinstance(dtype, pd.PeriodDtype):
        return array_reader(name, array.to_timestamp().to_numpy(), None)._replace(field=Field("time", periods=True))
    if dtype.kind in "fiub" and hasattr(dtype, "numpy_dtype"):
        plain = dtype.numpy_dtype
        return Reader(NUMBER, length, lambda a, b: Numbers(array[a:b].to_numpy(plain, na_value=0), array[a:b].isna()))
    return array_reader(name, np.asarray(array), None)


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
