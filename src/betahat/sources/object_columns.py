"""Columns of Python objects: text, long integers, decimals, fractions and times."""

import datetime
import numbers
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from itertools import compress
from typing import Any

import numpy as np

from betahat.sources.base import (
    LABEL,
    NUMBER,
    Labels,
    Numbers,
)
from betahat.sources.columns import Reader, array_reader
from betahat.sources.levels import exact_level, merged, objects, text_labels
from betahat.sources.texts import numbered_cells, without_absent
from betahat.sources.zones import zone_name
from betahat.support.arrays import Array, Mask
from betahat.support.errors import DataError, quoted


def _is_missing(value: object) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def object_reader(name: str, values: Array) -> Reader:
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
            return array_reader(name, array, missing, zone)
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
