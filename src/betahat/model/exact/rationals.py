"""The data with every number at its exact value: decimals as written or typed, and other floats in binary."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Context, Decimal, InvalidOperation
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from flint import fmpq

from betahat.design.design import Design
from betahat.model.exact.budget import MAX_NUMERAL_EXPONENT, MAX_NUMERAL_LENGTH, refuse_many_cells, too_large
from betahat.sources.base import Batch, Column, Kind, Labels, Numbers, Source
from betahat.sources.levels import merged, objects
from betahat.sources.wrapper import Wrapper
from betahat.support.arrays import Array
from betahat.support.classes import record
from betahat.support.errors import quoted

_BATCH_ROWS = 8192
#: The user's own context might round.
_WIDE = Context(prec=40)
_LARGEST = 10**MAX_NUMERAL_EXPONENT


@record(slots=True)
class ExactNumbers(Numbers):
    """Double-doubles for the engine, and the rationals that they were rounded from."""

    exact: Any = None


def rational(value: Any, place: str) -> Any:
    """A numeral, Decimal, Fraction, integer or float, if it is within the limits."""
    text = value if isinstance(value, str) else None
    if text is not None:
        try:
            value = Decimal(text if len(text) <= MAX_NUMERAL_LENGTH else "inf")
        except InvalidOperation:
            value = Decimal("inf")
    if isinstance(value, Decimal):
        # Checked before the integers are made, since 1e999999999 would fill the memory.
        fits = value.is_finite() and (not value or abs(value.adjusted()) <= MAX_NUMERAL_EXPONENT)
    else:
        fits = not value or 1 <= abs(Fraction(value)) * _LARGEST <= _LARGEST**2
    if not fits:
        raise too_large(
            f"{place} holds {'a number' if text is None else quoted(text)}, too long or extreme a value",
            f"Keep numbers to {MAX_NUMERAL_LENGTH:,} characters and within 1e±{MAX_NUMERAL_EXPONENT}",
        )
    return fmpq(*value.as_integer_ratio()) if value else fmpq(0)


def halves(value: Any) -> tuple[float, float]:
    """A rational as a double-double, with its high half correctly rounded."""
    top, bottom = int(value.p), int(value.q)
    high = top / bottom
    high_top, high_bottom = high.as_integer_ratio()
    return high, (top * high_bottom - high_top * bottom) / (bottom * high_bottom)


def _held(distinct: Sequence[Any], codes: Array) -> Numbers:
    """The column whose rows take these rationals, or are missing where the code is -1."""
    if all(value.q == 1 and abs(value.p) < 2**63 for value in distinct):
        return Numbers(np.array([*map(int, distinct), 0], np.int64)[codes], codes < 0)
    high, low = np.array([*map(halves, distinct), (math.nan, 0.0)]).T

    def unrounded() -> Labels:
        return merged(codes, [int(value.p) if value.q == 1 else int(value.p) / int(value.q) for value in distinct])

    exact = objects([*distinct, fmpq(0)])[codes]
    return ExactNumbers(high[codes], None, 0, low[codes], unrounded=unrounded, exact=exact)


def rationals(column: Numbers, rows: Array) -> Array:
    """These rows, which must be finite, as rationals; times become days."""
    if isinstance(column, ExactNumbers):
        exact: Array = column.exact[rows]
        return exact
    values = objects([fmpq(*value.as_integer_ratio()) for value in column.values[rows].tolist()])
    return values / column.ticks_per_day if column.ticks_per_day else values


def _floats(column: Column) -> Array:
    """The distinct floats that the user gave in a column."""
    if not isinstance(column, Numbers) or column.ticks_per_day or column.values.dtype.kind != "f":
        return np.empty(0)
    present = ~column.absent()
    if column.given is None:
        return np.unique(column.values[present])
    return np.unique([cell for cell in column.given()[present] if isinstance(cell, float)])


def _is_short(value: Any) -> bool:
    """Whether it has no more digits than its type always keeps, so that its shortest decimal is what was typed."""
    numeral = Decimal(str(value)).normalize(_WIDE)
    within_limits = numeral.is_finite() and abs(numeral.adjusted()) <= MAX_NUMERAL_EXPONENT
    return within_limits and len(numeral.as_tuple().digits) <= np.finfo(type(value)).precision


def _as_typed(column: Numbers, place: str) -> Numbers:
    """They stay floats as levels and in tables."""
    distinct = _floats(column)
    decimals = [rational(str(value), place) for value in distinct]
    if decimals == [fmpq(*value.as_integer_ratio()) for value in distinct]:
        return column
    codes = np.where(column.absent(), -1, np.searchsorted(distinct, column.values))
    return replace(_held(decimals, codes), unrounded=None)


class ExactSource(Wrapper):
    """Holds the model's columns in memory, so that each number is converted once. Others come from `base`."""

    def __init__(self, base: Source, design: Design) -> None:
        super().__init__(base)
        self.amend(replayable=True, in_memory=False)
        self._held_names = set(design.names)
        width = len(design.products) + design.formula.intercept + 1
        refuse_many_cells(base.length or 0, width)
        base.keep_for_replay()
        given: list[Batch] = []
        for batch in base.batches(design.names, _BATCH_ROWS):
            self.length = batch.start + batch.length
            refuse_many_cells(self.length, width)
            given.append(batch)
        self._typed = {
            name for name in design.names if all(_is_short(value) for batch in given for value in _floats(batch[name]))
        }
        self._held = list(self._converted(design.names, given))

    def with_categories(self, names: Sequence[str]) -> Source:
        return super().with_categories([name for name in names if name not in self._held_names])

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        if self._held_names.issuperset(names):
            return iter(self._held)
        return self._converted(names, self.base.batches(names, rows))

    def _converted(self, names: Sequence[str], batches: Iterable[Batch]) -> Iterator[Batch]:
        kinds = dict(zip(names, self.kinds(names), strict=True))
        for batch in batches:
            yield Batch(batch.start, batch.length, partial(self._column, batch, kinds), batch.place)

    def _column(self, batch: Batch, kinds: Mapping[str, Kind], name: str) -> Column:
        column, place = batch[name], f"Column {quoted(name)}"
        if isinstance(column, Labels) and kinds[name] == "number":
            return _held([rational(text, place) for text in column.levels.tolist()], column.codes)
        if not isinstance(column, Numbers) or np.isinf(column.values).any():
            return column
        present, typed = ~column.absent(), name in self._typed
        if column.given is not None:
            cells = [str(cell) if typed and isinstance(cell, float) else cell for cell in column.given()[present]]
            return _held([rational(cell, place) for cell in cells], np.where(present, present.cumsum() - 1, -1))
        return _as_typed(column, place) if typed else column
