"""Sums over the rows that share a key, in a form that merges across batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from betahat.arrays import Array, Codes, Floats
from betahat.errors import LimitError
from betahat.kernels.keys import factorise
from betahat.rows import Rows
from betahat.sources.base import Column, Labels, as_times

#: The most numbers that an estimator may hold for its groups or rows: 2 GB.
MAX_HELD = 2**28


def refuse_to_hold(numbers: int, what: str, remedy: str, limit: int = MAX_HELD) -> None:
    if numbers > limit:
        raise LimitError(
            f"{what} would hold at least {numbers:,} numbers, and the limit is {limit:,}. {remedy}"
        )


def comparable(column: Column, picks: Array | slice) -> Array:
    """These rows' values, in a form that means the same in every batch."""
    if isinstance(column, Labels):
        levels: Array = column.levels.astype(object, copy=False)[column.codes[picks]]
        return levels
    values = column.values[picks]
    return as_times(values, column.ticks_per_day) if column.ticks_per_day else values


def numbered(keys: Sequence[Array]) -> tuple[Codes, Array]:
    """Each row's group among the distinct combinations of the keys, and one row of each group."""
    codes, size = _numbered(keys[0])
    for key in keys[1:]:
        more, width = _numbered(key)
        codes, size = _numbered(codes.astype(np.int64) * width + more)
    examples = np.empty(size, np.intp)
    examples[codes] = np.arange(len(codes))
    return codes, examples


def _numbered(key: Array) -> tuple[Codes, int]:
    if key.dtype.kind == "O":
        values = key.tolist()
        position = dict(zip(dict.fromkeys(values), count()))
        return np.fromiter(map(position.__getitem__, values), np.int32, len(values)), len(position)
    codes, distinct = factorise(key.view(np.int64) if key.dtype.kind == "M" else key)
    return codes, len(distinct)


def summed(values: Floats, codes: Array, size: int) -> Floats:
    """quantities × rows to quantities × groups."""
    codes, sums = codes.astype(np.intp, copy=False), np.empty((len(values), size))
    for total, row in zip(sums, values, strict=True):
        total[:] = np.bincount(codes, row, size)[:size]
    return sums


class Groups:
    """The groups that some columns form among the used rows of a batch. Other rows are put in group 0."""

    def __init__(self, rows: Rows, names: Sequence[str]) -> None:
        columns = [rows.batch[name] for name in names]
        used = None if rows.used.all() else np.flatnonzero(rows.used)
        keys = [column.codes if isinstance(column, Labels) else column.values for column in columns]
        self.codes, examples = numbered(keys if used is None else [key[used] for key in keys])
        if used is not None:
            codes, self.codes, examples = self.codes, np.zeros(rows.batch.length, np.int32), used[examples]
            self.codes[used] = codes
        self.size = len(examples)
        self.keys = [comparable(column, examples) for column in columns]

    def holding(self, sums: Floats) -> "GroupSums":
        return GroupSums([(self.keys, sums)])

    def sums(self, values: Floats) -> "GroupSums":
        """`values` is quantities × rows, with 0 in unused rows."""
        return self.holding(summed(values, self.codes, self.size))


@dataclass
class GroupSums:
    """Parts, each with its keys and its quantities × groups. A group may be in several parts."""

    parts: list[tuple[list[Array], Floats]]

    def __add__(self, other: "GroupSums") -> "GroupSums":
        both = GroupSums(self.parts + other.parts)
        first, *later = (sums.size for _, sums in both.parts)
        # Waiting until the later parts outweigh the first keeps the work linear in the number of groups.
        return GroupSums([both.joined()]) if sum(later) > max(first, 2**19) or len(later) > 1000 else both

    def joined(self) -> tuple[list[Array], Floats]:
        """With each group once."""
        parts = [part for part in self.parts if part[1].size] or self.parts[:1]
        if len(parts) == 1:
            return parts[0]
        keys = [np.concatenate(each) for each in zip(*(keys for keys, _ in parts), strict=True)]
        codes, examples = numbered(keys)
        refuse_to_hold(len(examples) * len(parts[0][1]), "The sums by group", "Use fewer groups or terms.")
        values = np.concatenate([sums for _, sums in parts], axis=1)
        return [key[examples] for key in keys], summed(values, codes, len(examples))

    def totals(self) -> Floats:
        return self.joined()[1]
