"""Groups of rows, known by the values of their key columns, and sums by group that merge."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Generic, Protocol, Self, TypeGuard, TypeVar

import numpy as np

from betahat.algebra.moments import Levels, level_name
from betahat.kernels.double import Doubles
from betahat.kernels.keys import factorise, looked_up, renumbered
from betahat.sources.base import Column, Labels, Numbers, as_times
from betahat.sources.levels import as_levels, concatenated, in_one_type
from betahat.support.arrays import Array, Codes, Floats, Integers
from betahat.support.classes import record
from betahat.support.lazy import lazy
from betahat.support.limits import refuse_to_hold


def numbered(values: Array) -> tuple[Codes, Array]:
    if values.dtype.kind == "M":
        codes, ticks = factorise(values.view(np.int64))
        return codes, ticks.view(values.dtype)
    if values.dtype.kind != "O":
        return factorise(values)
    known: dict[Any, int] = {}
    codes = np.array([known.setdefault(value, len(known)) for value in values.tolist()], np.int32)
    return codes, np.fromiter(known, object, len(known))


def _column_codes(column: Column) -> tuple[Codes, Array]:
    """Codes, with -1 for a missing value, and the values that occur."""
    if not isinstance(column, Labels) and column.unrounded is not None:
        column = column.unrounded()
    if isinstance(column, Labels):
        codes, used = renumbered(column.codes, len(column.levels))
        return codes, column.levels[used]
    values = column.values
    absent = column.absent() if column.may_be_absent else None
    if absent is None or not absent.any():
        codes, found = factorise(values)
    else:
        codes = np.full(len(values), -1, np.int32)
        codes[~absent], found = factorise(values[~absent])
    return codes, as_times(found, column) if column.ticks_per_day else found


@record(eq=False)
class Keys:
    """Distinct keys: an array for each key column, with an entry for each group."""

    columns: tuple[Array, ...]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, picks: Any) -> "Keys":
        return Keys(tuple(column[picks] for column in self.columns))

    @staticmethod
    def of(columns: Sequence[Column]) -> tuple[Codes, "Keys"]:
        """Each row's group, or -1 if a key is missing; and the groups."""
        return _crossed([_column_codes(column) for column in columns])

    @staticmethod
    def distinct(columns: Sequence[Array]) -> tuple[Codes, "Keys"]:
        """The same for key columns that may repeat."""
        return _crossed([numbered(column) for column in columns])

    def union(self, other: "Keys") -> tuple["Keys", Integers]:
        """These keys followed by the other's new ones, and the position of each of them in the other, or -1."""
        pairs = zip(self.columns, other.columns, strict=True)
        codes, keys = Keys.distinct([concatenated(pair) for pair in pairs])
        picks = np.full(len(keys), -1)
        picks[codes[len(self) :]] = np.arange(len(other))
        return keys, picks

    def order(self) -> Integers:
        ranks = [
            np.unique(column, return_inverse=True)[1] if column.dtype == object else column for column in self.columns
        ]
        return np.lexsort(ranks[::-1])

    def names(self) -> Array:
        """Each key as text."""
        parts = [map(level_name, as_levels(each).tolist()) for each in self.columns]
        return np.fromiter(map(":".join, zip(*parts, strict=True)), object, len(self))

    def __getstate__(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def find(self, other: "Keys") -> Codes:
        """The position of each of the other's keys among these, or -1."""
        if len(self.columns) == 1:
            return self._finders[0](other.columns[0])
        found = self._finders[0](other.columns[0])
        for k, column in enumerate(other.columns[1:]):
            part = self._finders[2 * k + 1](column)
            found = self._finders[2 * k + 2](np.where(part < 0, -1, found.astype(np.int64) << 32 | part))
        return found

    def codes(self, columns: Sequence[Column]) -> Codes:
        """Each row's position among these keys, or -1."""
        if len(columns) == 1 and _is_plainly_whole(column := columns[0]) and self._are_compact:
            return self._finders[0](column.values)
        codes, keys = Keys.of(columns)
        return np.append(self.find(keys), np.int32(-1))[codes]

    @lazy
    def _are_compact(self) -> bool:
        return _is_compact(self.columns[0])

    @lazy
    def _finders(self) -> list[Callable[[Array], Codes]]:
        """For the first column, and then for each further column and its pairs with those before."""
        codes, values = numbered(self.columns[0])
        finders = [_finder(values)]
        for column in self.columns[1:]:
            part, values = numbered(column)
            codes, pairs = factorise(codes.astype(np.int64) << 32 | part)
            finders += _finder(values), _finder(pairs)
        return finders


def _is_plainly_whole(column: Column) -> TypeGuard[Numbers]:
    if isinstance(column, Labels) or column.values.dtype.kind != "i":
        return False
    return column.missing is None and column.unrounded is None and not column.ticks_per_day


def _is_compact(known: Array) -> bool:
    """Whole numbers that lie close together, as ids often do, are looked up far sooner than they are searched for."""
    return known.dtype.kind == "i" and len(known) > 0 and int(known.max()) - int(known.min()) < 4 * len(known)


def _finder(known: Array) -> Callable[[Array], Codes]:
    is_compact = _is_compact(known)

    @cache
    def in_order() -> tuple[Codes, Array]:
        order = np.argsort(known).astype(np.int32)
        return order, known[order]

    @cache
    def as_known_levels() -> Levels:
        return Levels(tuple(as_levels(known).tolist()))

    @cache
    def by_offset() -> tuple[Codes, int]:
        least = int(known.min())
        table = np.full(int(known.max()) - least + 1, -1, np.int32)
        table[known.astype(np.int64) - least] = np.arange(len(known))
        return table, least

    def find(values: Array) -> Codes:
        if not len(known):
            return np.full(len(values), -1, np.int32)
        if is_compact and values.dtype.kind == "i":
            return looked_up(values, *by_offset())
        if known.dtype != object and values.dtype != object:
            order, ordered = in_order()
            listed, sought = (ordered, values) if values.dtype == known.dtype else in_one_type([ordered, values])
            if listed.dtype != object:
                near = np.minimum(listed.searchsorted(sought), len(known) - 1)
                return np.where(listed[near] == sought, order[near], np.int32(-1))
        own, levels = as_known_levels(), as_levels(values)
        found = own.positions(levels.tolist())
        if (unknown := found < 0).any():
            found[unknown] = own.positions(Levels(tuple(levels[unknown].tolist())).spelt_like(own).values)
        return found.astype(np.int32)

    return find


def _crossed(parts: Sequence[tuple[Codes, Array]]) -> tuple[Codes, Keys]:
    codes, columns = parts[0][0], [parts[0][1]]
    for more, values in parts[1:]:
        present = (codes >= 0) & (more >= 0)
        rows = slice(None) if present.all() else present
        cells = codes[rows].astype(np.int64) * len(values) + more[rows]
        codes = np.full(len(more), -1, np.int32)
        codes[rows], found = factorise(cells)
        before, own = np.divmod(found, len(values) or 1)
        columns = [*(column[before] for column in columns), values[own]]
    return codes, Keys(tuple(columns))


def spread(values: Array, picks: Integers) -> Array:
    """values[picks], with zeros where a pick is -1."""
    absent = picks < 0
    if absent.all():
        return np.zeros((len(picks), *values.shape[1:]), values.dtype)
    result = values.take(picks, 0)
    result[absent] = 0
    return result


def padded(values: Array, length: int) -> Array:
    missing = length - len(values)
    return np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)]) if missing else values


def summed(values: Floats, codes: Array, size: int) -> Floats:
    """quantities × rows to quantities × groups."""
    codes, sums = codes.astype(np.intp, copy=False), np.empty((len(values), size))
    for total, row in zip(sums, values, strict=True):
        total[:] = np.bincount(codes, row, size)[:size]
    return sums


Values = TypeVar("Values", Floats, Doubles)


@record()
class KeyedSums(Generic[Values]):
    keys: Keys
    #: groups × quantities, which may have several axes.
    values: Values

    def __add__(self, other: "KeyedSums[Values]") -> "KeyedSums[Values]":
        keys, picks = self.keys.union(other.keys)
        refuse_to_hold(len(keys) * math.prod(self.values.shape[1:]), "The sums by group", "Use fewer groups or terms.")
        theirs = other.values
        values = theirs.map(lambda half: spread(half, picks)) if isinstance(theirs, Doubles) else spread(theirs, picks)
        values[: len(self.keys)] += self.values
        return KeyedSums(keys, values)


class _ByKey(Protocol):
    @property
    def keys(self) -> Keys: ...

    def __add__(self, other: Self) -> Self: ...


Sums = TypeVar("Sums", bound=_ByKey)


@record()
class Pile(Generic[Sums]):
    """Sums by key. Only parts of like size are merged, so that a small batch never costs as much as all the groups."""

    parts: list[Sums]

    def __add__(self, other: "Pile[Sums]") -> "Pile[Sums]":
        parts = list(self.parts)
        for part in other.parts:
            while parts and 2 * len(part.keys) >= len(parts[-1].keys):
                part = parts.pop() + part
            parts.append(part)
        return Pile(parts)

    def total(self) -> Sums:
        total = self.parts[-1]
        for part in self.parts[-2::-1]:
            total = part + total
        return total
