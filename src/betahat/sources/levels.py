"""Levels, ids and keys, which are compared exactly whatever type a batch holds them in.

A level is text in composed form (NFC) or a Python number, since those compare and hash exactly across
types. A time is its ISO text, which sorts in order.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.sources.base import Column, Labels, Numbers, as_times
from betahat.support.arrays import Array, Codes

_WHOLE_FLOATS = 2**53


class ValueLabel(str):
    """A level that stands for a number, as in Stata and SPSS. Arithmetic uses the number."""

    code: float

    def __new__(cls, text: str, code: float) -> "ValueLabel":
        label = super().__new__(cls, text)
        label.code = code
        return label

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def as_numbers(column: Column) -> Numbers | None:
    """None for text, unless it is the labels of numbers."""
    if isinstance(column, Numbers):
        return column
    if not len(column.levels) or not all(isinstance(level, ValueLabel) for level in column.levels):
        return None
    return Numbers(np.array([*(level.code for level in column.levels), np.nan])[column.codes])


def objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def positions_in(known: dict[Any, int], levels: Sequence[Any]) -> Codes:
    """Each level's number, adding new ones to `known`; and then -1, which is where a missing value's code points."""
    return np.array([*(known.setdefault(level, len(known)) for level in levels), -1], np.int32)


def merged(codes: Codes, levels: Sequence[Any], declared: bool = False) -> Labels:
    """Labels from levels of which some may be equal."""
    known: dict[Any, int] = {}
    positions = positions_in(known, levels)
    return Labels(positions[codes], objects(list(known)), declared)


def text_labels(codes: Codes, levels: Array, declared: bool = False) -> Labels:
    """Labels from distinct texts. An accent is the same whether it is part of its letter or follows it."""
    texts = levels.tolist()
    if unicodedata.is_normalized("NFC", "\n".join(texts)):
        return Labels(codes, levels, declared)
    return merged(codes, [unicodedata.normalize("NFC", text) for text in texts], declared)


def exact_level(number: Any) -> Any:
    """A whole number as an int, and any other as a float unless it is a decimal that no float prints as."""
    if np.isfinite(rounded := float(number)) and number == int(number):
        return int(number)
    from decimal import Decimal

    if isinstance(number, Decimal) and Decimal(repr(rounded)) != number:
        return Decimal(f"{number:f}".rstrip("0"))
    return rounded


def labels_of_digits(codes: Codes, digits: Array) -> Labels:
    """From distinct numbers that are written out in full."""
    from decimal import Decimal

    return Labels(codes, objects([exact_level(Decimal(text)) for text in digits.astype(str).tolist()]))


def as_printed(values: Array) -> Array:
    """Short floats as the decimals that they print as, so that a float32's 0.1 is a float64's. Others as they are."""
    if values.dtype.kind != "f" or values.itemsize >= 8:
        return values
    wide, fractional = values.astype(np.float64), values != np.rint(values)
    wide[fractional] = values[fractional].astype(str).astype(np.float64)
    return wide


def as_levels(values: Array) -> Array:
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, "auto").astype(object)
    return as_printed(values).astype(object, copy=False)


def as_labels(column: Column) -> Labels:
    """The distinct values of any column as levels."""
    from betahat.kernels.keys import factorise

    if isinstance(column, Labels):
        return column
    if column.unrounded is not None:
        return column.unrounded()
    codes, levels = factorise(column.values)
    if column.missing is not None:
        codes[column.missing] = -1
    if levels.dtype.kind == "f" and not (finite := np.isfinite(levels)).all():
        codes = np.append(np.where(finite, np.cumsum(finite) - 1, -1), -1).astype(np.int32)[codes]
        levels = levels[finite]
    if not column.ticks_per_day:
        return Labels(codes, as_printed(levels))
    times = as_times(levels, column)
    return merged(codes, times.tolist()) if column.duration else Labels(codes, as_levels(times))


def in_one_type(parts: Sequence[Array]) -> list[Array]:
    """The arrays in one type that changes none of their values. Where NumPy has none, they become levels."""
    filled = [part for part in parts if len(part)] or parts[:1]
    if len({part.dtype for part in filled}) > 1:
        parts = [as_printed(part) for part in parts]
        filled = [part for part in parts if len(part)]
    dtypes = list(dict.fromkeys(part.dtype for part in filled))
    kinds = {dtype.kind for dtype in dtypes}
    if len(dtypes) == 1:
        candidates = dtypes
    elif kinds == {"M"}:
        candidates = [np.result_type(*dtypes), *dtypes]
    elif kinds <= set("fiub"):
        candidates = [np.result_type(*dtypes), np.dtype(np.int64), np.dtype(np.uint64)]
        # Integers stay integers.
        candidates = [dtype for dtype in candidates if dtype.kind != "f" or "f" in kinds]
    else:
        candidates = []
    for dtype in candidates:
        if all(_holds(dtype, part) for part in filled):
            return [part.astype(dtype, copy=False) for part in parts]
    return [as_levels(part) for part in parts]


def _holds(dtype: np.dtype, values: Array) -> bool:
    if values.dtype == dtype:
        return True
    if dtype.kind == "M":
        # Too early or late for the unit shows as the wrong year, and too fine as a loss on the way back.
        years = values.astype("M8[Y]").view(np.int64) + 1970
        if dtype == "M8[ns]" and not np.all(((years > 1677) & (years < 2262)) | np.isnat(values)):
            return False
        return np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=True)
    least, most = values.min().item(), values.max().item()
    if dtype.kind == "f":
        return bool(max(-least, most) <= _WHOLE_FLOATS)
    whole = values.dtype.kind != "f" or np.array_equal(values, np.rint(values))
    return bool(whole and np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max)


def concatenated(parts: Sequence[Array]) -> Array:
    """Keys from several batches, end to end."""
    return np.concatenate(in_one_type(parts))
