"""Factors with few levels are summed fastest as columns of zeros and ones, which the kernel makes as it goes.

A table by cell costs a row about as much as 60 products of two columns do, and each pair of factors needs one.
"""

import math
from functools import lru_cache
from itertools import combinations_with_replacement, product

import numpy as np

from betahat.algebra.bundle import BundleColumns
from betahat.algebra.moments import GROUP, Layout, Pair
from betahat.kernels.double import Doubles
from betahat.support.arrays import Floats, Integers, frozen
from betahat.support.classes import record

#: A block has columns if it has no more cells than this; or than the second, with groups or many blocks to cross.
_FEW_CELLS, _MOST_CELLS, _MANY_BLOCKS = 4, 7, 6
#: A bundle is summed from its nonzero entries if it has more raw columns than this for each, without and with weights.
_SPARSE, _SPARSE_WEIGHTED = 4.5, 5.5

#: Some factors, and the cells of theirs that have a column.
Wanted = tuple[tuple[int, ...], list[int]]


@record(frozen=True, eq=False)
class Indicators:
    """Columns that follow the numeric ones."""

    columns: list[Wanted]
    count: int
    #: Where each table's numbers lie in the flattened cross-products of all the columns. Groups have no axis here.
    picks: dict[Pair, Integers]

    def tables(self, products: Floats) -> dict[Pair, Doubles]:
        """From halves × any groups × columns × columns."""
        flat = products.reshape(*products.shape[:-2], products.shape[-1] ** 2)
        return {pair: Doubles(*flat.take(picks, -1)) for pair, picks in self.picks.items()}


NO_INDICATORS = Indicators([], 0, {})


@lru_cache(64)
def indicators_for(layout: Layout, sizes: tuple[int, ...], weighted: bool) -> Indicators:
    side = len(layout.blocks[0].columns)
    if layout.bundled:
        last, bundle = layout.blocks[-1], layout.bundled[1]
        is_plain = len(layout.blocks) == 2 and last.columns == (0,) and not _ungrouped(last.factors)
        return _of_bundle(bundle.on(sizes), side, weighted) if is_plain else NO_INDICATORS
    most = _MOST_CELLS if layout.blocks[0].factors or len(layout.blocks) >= _MANY_BLOCKS else _FEW_CELLS
    columns, count = [], 0
    # For each block that is summed densely, its columns' places: an axis for each factor, and then one for `columns`.
    places = {0: np.arange(side)}
    for k, block in enumerate(layout.blocks):
        factors = _ungrouped(block.factors)
        shape = [sizes[factor] for factor in factors]
        if factors and block.columns == (0,) and 0 < (cells := math.prod(shape)) <= most:
            places[k] = side + count + np.arange(cells).reshape(*shape, 1)
            columns.append((factors, list(range(cells))))
            count += cells
    picks = {}
    for pair in combinations_with_replacement(places, 2):
        axes = _ungrouped(layout.axes[pair])
        left, right = (
            places[k].reshape(*(sizes[f] if f in layout.blocks[k].factors else 1 for f in axes), -1) for k in pair
        )
        picks[pair] = frozen(left[..., :, None] * (side + count) + right[..., None, :])
    return Indicators(columns, count, picks) if count else NO_INDICATORS


def _ungrouped(factors: tuple[int, ...]) -> tuple[int, ...]:
    """In the order of a table's axes."""
    return tuple(sorted({*factors} - {GROUP}))


def _of_bundle(raw: BundleColumns, side: int, weighted: bool) -> Indicators:
    shapes = {factors: [raw.sizes[factor] for factor in factors] for factors in raw.margins if factors}
    entries_in_a_row = sum(math.prod(1 - 1 / size for size in shape) for shape in shapes.values())
    count = len(raw) - 1
    if not 0 < count <= (_SPARSE_WEIGHTED if weighted else _SPARSE) * entries_in_a_row:
        return NO_INDICATORS
    columns = [
        (factors, [int(np.ravel_multi_index(cell, shape)) for cell in product(*(range(1, size) for size in shape))])
        for factors, shape in shapes.items()
    ]
    # The first raw column is the constant.
    places = np.arange(side), np.append(0, side + np.arange(count))
    picks = {(a, b): frozen(np.add.outer(places[a] * (side + count), places[b])) for a, b in ((0, 0), (0, 1), (1, 1))}
    return Indicators(columns, count, picks)
