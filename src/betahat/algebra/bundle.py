"""Many terms with factors, held as one block.

A block for each set of factors costs a table for each pair of sets, and repeats every margin: nine crossed factors
of two levels would have 19,683 raw columns. A bundle's raw columns leave out each factor's first level, which is the
constant less the others, so there are about as many as the model has. Few of them are nonzero in any one row.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from betahat.algebra.mixing import Mixing
from betahat.support.arrays import Codes, Integers, Mask, frozen
from betahat.support.classes import record

#: A factor and one of its levels after the first.
Indicator = tuple[int, int]
#: A product of indicators, in the order of their factors. The empty one is the constant.
Cell = tuple[Indicator, ...]
#: A function of one factor, as multiples of the constant and of single indicators.
Contrast = Sequence[tuple[Cell, float]]


@record(frozen=True)
class Bundle:
    #: Sets of factors, each with the numeric columns that it multiplies, starting with the constant.
    members: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
    #: The members use the factors before this one.
    factor_count: int

    def on(self, sizes: Sequence[int]) -> "BundleColumns":
        return _columns_of(self, tuple(sizes[: self.factor_count]))


class Entries(NamedTuple):
    """Where a bundle's raw columns are not 0. Those of a row come in the order of their columns."""

    rows: Codes
    columns: Codes


class BundleColumns:
    """The raw columns of a bundle whose factors have these numbers of levels."""

    def __init__(self, bundle: Bundle, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.margins = _margins(bundle, sizes)
        #: Each is a cell times a numeric column.
        self.keys = [
            (cell, column)
            for factors, columns in self.margins.items()
            for cell in product(*([(factor, level) for level in range(1, sizes[factor])] for factor in factors))
            for column in columns
        ]
        self._places = {key: place for place, key in enumerate(self.keys)}
        self.numeric = frozen(np.array([column for _, column in self.keys], np.int64))
        #: For each, the one that has the same cell and the constant.
        self.constants = frozen(np.array([self._places[cell, 0] for cell, _ in self.keys], np.int64))
        self.most_in_a_row = sum(map(len, self.margins.values()))

    def __len__(self) -> int:
        return len(self.keys)

    def entries(self, codes: Sequence[Codes], keep: Mask) -> Entries:
        kept = np.flatnonzero(keep).astype(np.int32)
        found: dict[tuple[int, ...], tuple[Codes, Codes]] = {(): (kept, np.zeros_like(kept))}
        rows, places, start = [], [], 0
        for factors, columns in self.margins.items():
            if factors:
                inside, cells = found[factors[:-1]]
                levels = codes[factors[-1]].take(inside)
                later = (levels > 0).nonzero()[0]
                cells = cells.take(later) * (self.sizes[factors[-1]] - 1) + (levels.take(later) - 1)
                found[factors] = inside.take(later), cells
            inside, cells = found[factors]
            rows += [inside] * len(columns)
            places += [cells * len(columns) + (start + k) for k in range(len(columns))]
            start += len(columns) * math.prod(self.sizes[factor] - 1 for factor in factors)
        return Entries(np.concatenate(rows), np.concatenate(places))

    def indicator(self, factor: int, level: int) -> Contrast:
        if level:
            return [(((factor, level),), 1.0)]
        return [((), 1.0), *((((factor, other),), -1.0) for other in range(1, self.sizes[factor]))]

    def contrast(self, factor: int, values: Sequence[float]) -> Contrast:
        """From its value at each level."""
        steps = [(((factor, level),), values[level] - values[0]) for level in range(1, len(values))]
        return [(cell, step) for cell, step in [((), values[0]), *steps] if step]

    def mixing(self, wanted: Iterable[tuple[Sequence[Contrast], int]]) -> Mixing:
        """To columns that are each a product of contrasts of different factors, and a numeric column."""
        new: list[int] = []
        old: list[int] = []
        factors: list[float] = []
        count = 0
        for contrasts, column in wanted:
            for cell, factor in _multiplied(contrasts):
                new.append(count)
                old.append(self._places[cell, column])
                factors.append(factor)
            count += 1
        return Mixing(np.array(new, np.int64), np.array(old, np.int64), np.array(factors), (count, len(self)))

    def to_levels(self, other: "BundleColumns", picks: Sequence[Integers]) -> Mixing:
        """To the same bundle on other levels. `picks` says where each of those lies among ours, or is -1."""
        indicators = [
            [self.indicator(factor, level) if level >= 0 else [] for level in levels.tolist()]
            for factor, levels in enumerate(picks)
        ]
        return self.mixing(([indicators[f][level] for f, level in cell], column) for cell, column in other.keys)

    def to_indicators(self) -> Mixing:
        """To every level of one factor after another."""
        levels = ((factor, level) for factor, size in enumerate(self.sizes) for level in range(size))
        return self.mixing(([self.indicator(*each)], 0) for each in levels)


_columns_of = lru_cache(8)(BundleColumns)


def _multiplied(contrasts: Sequence[Contrast]) -> Iterator[tuple[Cell, float]]:
    terms: Contrast = [((), 1.0)]
    for contrast in contrasts:
        terms = [(cell + more, factor * times) for cell, factor in terms for more, times in contrast]
    return ((tuple(sorted(cell)), factor) for cell, factor in terms)


def _margins(bundle: Bundle, sizes: Sequence[int]) -> dict[tuple[int, ...], list[int]]:
    """Every subset of each member's factors, the smaller first, with the numeric columns that it multiplies."""
    margins: dict[tuple[int, ...], set[int]] = {}
    waiting = [(tuple(sorted(f for f in factors if sizes[f] > 1)), columns) for factors, columns in bundle.members]
    while waiting:
        factors, columns = waiting.pop()
        known = margins.setdefault(factors, set())
        if not known.issuperset(columns):
            known.update(columns)
            waiting += [(factors[:k] + factors[k + 1 :], columns) for k in range(len(factors))]
    return {factors: sorted(margins[factors]) for factors in sorted(margins, key=lambda each: (len(each), each))}
