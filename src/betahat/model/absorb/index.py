"""The levels of the absorbed factors, and how a row finds its own."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.design.design import Design, label
from betahat.formula.functions import columns_in
from betahat.formula.syntax import Node
from betahat.kernels.double import Doubles
from betahat.model.absorb.trends import Trend, loadings_of
from betahat.sources.base import Batch
from betahat.support.arrays import Codes, Floats, Mask
from betahat.support.classes import record


def factor_names(design: Design) -> list[str]:
    return [":".join(map(label, term)) for term in design.formula.absorbed]


def trend_names(design: Design) -> list[str]:
    return [f"{factor_names(design)[factor]}[{label(variable)}]" for factor, variable in design.formula.trends]


def key_columns(design: Design, by: Sequence[str] = ()) -> list[list[str]]:
    """For each factor. Each group has levels of its own, so its keys come first."""
    return [[*by, *columns_in(*term)] for term in design.formula.absorbed]


def by_size(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda factor: -sizes[factor])


@record(eq=False)
class LevelIndex:
    """For each factor: the columns that name a level, the levels that were fitted, and any group of each.

    The effects come in *parts*, each with an entry for every level of a factor: the factors' own, then the trends'.
    """

    columns: list[list[str]]
    keys: list[Keys]
    groups: list[Codes] | None = None
    trends: Sequence[Trend] = ()

    @property
    def owners(self) -> list[int]:
        """The factor of each part."""
        return [*range(len(self.keys)), *(trend.factor for trend in self.trends)]

    @property
    def part_sizes(self) -> list[int]:
        return [len(self.keys[factor]) for factor in self.owners]

    @property
    def trend_variables(self) -> list[tuple[int, Node]]:
        return [(trend.factor, trend.variable) for trend in self.trends]

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.keys))

    @property
    def largest(self) -> int:
        return by_size(self.sizes)[0]

    def groups_of(self, factor: int) -> Codes:
        return np.zeros(len(self.keys[factor]), np.int32) if self.groups is None else self.groups[factor]

    def codes_of(self, factor: int, batch: Batch) -> Codes:
        """-1 where a row's level was not fitted."""
        keys, names = self.keys[factor], self.columns[factor]
        return batch.remembered(keys, lambda: keys.codes([batch[name] for name in names]))

    def codes(self, batch: Batch) -> list[Codes]:
        return [self.codes_of(factor, batch) for factor in range(len(self.keys))]

    def loadings(self, batch: Batch) -> tuple[list[Doubles], Mask]:
        """Each trend's, and the rows whose level cannot tell their slope."""
        return loadings_of(self.trends, batch, self.codes(batch))

    def locate(self, batch: Batch) -> "Located":
        codes = self.codes(batch)
        return Located([codes[factor] for factor in self.owners], self.loadings(batch)[0] if self.trends else [])

    def outside(self, batch: Batch) -> Mask:
        outside = np.zeros(batch.length, bool)
        for codes in self.codes(batch):
            if codes.min(initial=0) < 0:
                outside |= codes < 0
        return outside


@record(frozen=True)
class Located:
    """Some rows' levels in each part, and their loadings in the last parts."""

    codes: list[Codes]
    loadings: list[Doubles]

    @property
    def factor_codes(self) -> list[Codes]:
        return self.codes[: len(self.codes) - len(self.loadings)]

    @property
    def trends(self) -> list[tuple[Codes, Doubles]]:
        return list(zip(self.codes[len(self.factor_codes) :], self.loadings, strict=True))

    def total(self, effects: Sequence[Floats]) -> Floats:
        """The sum of each row's effects. Those have levels on their last axis."""
        parts = [each[..., codes] for each, codes in zip(effects, self.codes, strict=True)]
        for part, loadings in zip(parts[len(self.factor_codes) :], self.loadings, strict=True):
            part *= loadings.hi
        return reduce(np.add, parts)
