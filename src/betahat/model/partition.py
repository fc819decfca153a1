"""Sums over the fitted rows that share a key, such as a cluster."""

from collections.abc import Sequence

import numpy as np

from betahat.algebra.keyed import KeyedSums, Keys, Pile, summed
from betahat.kernels.products import products_by_cell
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.sources.base import Column, Numbers
from betahat.sources.levels import concatenated
from betahat.sources.selection import taken
from betahat.support.arrays import Codes, Floats

ClassSums = Pile[KeyedSums[Floats]]
#: Fewer than this are summed one at a time.
_MANY_QUANTITIES = 8


def key_columns(rows: Rows[Stack], names: Sequence[str]) -> list[Column]:
    """A class lies within one group, so where there are groups their number is the first key."""
    return [*([] if rows.groups is None else [Numbers(rows.groups)]), *(rows.batch[name] for name in names)]


def groups_of(model: Stack, keys: Keys) -> Codes:
    """The group of each class."""
    return np.zeros(len(keys), np.int32) if model.groups is None else keys.columns[0].astype(np.int32)


class Partition:
    """The classes that some columns form among the used rows of a batch. Other rows are put in class 0."""

    def __init__(self, rows: Rows[Stack], names: Sequence[str]) -> None:
        self.codes, self.keys = rows.known_classes(names) or Keys.of(
            [taken(column, rows.used_rows) for column in key_columns(rows, names)]
        )
        self.size = len(self.keys)
        if len(self.codes) < rows.batch.length:
            codes, self.codes = self.codes, np.zeros(rows.batch.length, np.int32)
            self.codes[rows.used_rows] = codes

    def holding(self, sums: Floats) -> ClassSums:
        """`sums` is classes × quantities."""
        return Pile([KeyedSums(self.keys, sums)])

    def sums(self, values: Floats) -> ClassSums:
        """`values` is quantities × rows, with 0 in unused rows."""
        return self.holding(summed(values, self.codes, self.size).T)

    def products(self, left: Floats, right: Floats) -> Floats:
        """classes × the sums of each of left's quantities times each of right's, which change fastest."""
        if len(left) == 1 and len(right) < _MANY_QUANTITIES:
            return summed(left * right, self.codes, self.size).T
        return products_by_cell(left, right, self.codes, self.size).reshape(self.size, len(left) * len(right))


def joined_classes(keys: Sequence[Keys], codes: Sequence[Codes]) -> tuple[Codes, Keys]:
    """From those of each batch, every row's class and the classes."""
    numbers, distinct = Keys.distinct(
        [concatenated(parts) for parts in zip(*(each.columns for each in keys), strict=True)]
    )
    firsts = np.cumsum([0, *map(len, keys)])
    return np.concatenate([numbers[first + own] for first, own in zip(firsts, codes, strict=False)]), distinct
