"""Whether each level of an absorbed factor lies within one cluster."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from betahat.algebra.keyed import Keys, Pile
from betahat.design.crossing import crossed_columns
from betahat.design.design import Design
from betahat.model.absorb.index import LevelIndex
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Codes, Integers, Mask
from betahat.support.classes import record


@record()
class _Pairs:
    """Distinct pairs of a level and a cluster. Two for each level tell enough."""

    keys: Keys

    def __post_init__(self) -> None:
        levels = self.keys.columns[0]
        if np.bincount(levels).max(initial=0) > 2:
            order = np.argsort(levels, kind="stable")
            self.keys = self.keys[order[np.append([True, True], levels[order][2:] != levels[order][:-2])]]

    def __add__(self, other: "_Pairs") -> "_Pairs":
        return _Pairs(self.keys.union(other.keys)[0])

    @property
    def crossing(self) -> Integers:
        """The levels that are in several clusters."""
        return np.flatnonzero(np.bincount(self.keys.columns[0]) > 1)


def is_nested(
    design: Design, index: LevelIndex, factor: int, source: Source, clusters: Sequence[str], groups: int
) -> Mask:
    """For each group: whether the factor is nested in any one of these columns."""
    ways = [crossed_columns(name, design.names) for name in clusters]
    nested = np.full(groups, any({*index.columns[factor]}.issuperset(way) for way in ways))
    for cluster in clusters:
        has_more_levels = [cluster] in index.columns and index.sizes[index.columns.index([cluster])] > index.sizes[
            factor
        ]
        if not has_more_levels and not nested.all():
            nested |= _is_nested_in(design, index, factor, source, cluster, groups)
    return nested


def _names(design: Design, cluster: str) -> list[str]:
    return list(dict.fromkeys([*design.names, *crossed_columns(cluster, design.names)]))


def _pairs_in(design: Design, index: LevelIndex, factor: int, cluster: str, batch: Batch) -> _Pairs:
    levels = index.codes_of(factor, batch)
    clusters, keys = Keys.of([batch[name] for name in crossed_columns(cluster, design.names)])
    rows = np.flatnonzero(design.without(index.outside).present(batch) & (levels >= 0) & (clusters >= 0))
    if len(rows) < batch.length:
        levels, clusters = levels[rows], clusters[rows]
    # Any one row of each level, and then any in another cluster: far quicker than finding all of the pairs.
    stand_ins, is_stand_in = _stand_ins(levels, index.sizes[factor])
    others = np.flatnonzero(clusters != clusters[stand_ins])
    chosen = np.append(np.flatnonzero(is_stand_in), others[_stand_ins(levels[others], index.sizes[factor])[1]])
    return _Pairs(Keys((levels[chosen], *keys[clusters[chosen]].columns)))


def _stand_ins(levels: Codes, size: int) -> tuple[Codes, Mask]:
    """For each row, the one row that stands for its level; and whether that is itself."""
    of_levels, rows = np.empty(size, np.int32), np.arange(len(levels), dtype=np.int32)
    of_levels[levels] = rows
    stand_ins = of_levels[levels]
    return stand_ins, stand_ins == rows


def crossing_levels(design: Design, index: LevelIndex, factor: int, source: Source, cluster: str) -> Integers:
    """Those that are in several clusters."""
    names, pairs = _names(design, cluster), partial(_pairs_in, design, index, factor, cluster)
    return source.reduce(names, lambda batch: Pile([pairs(batch)]), Pile.__add__, 2**19).total().crossing


def _is_nested_in(design: Design, index: LevelIndex, factor: int, source: Source, cluster: str, groups: int) -> Mask:
    def nested(crossing: Integers) -> Mask:
        return np.asarray(np.bincount(index.groups_of(factor)[crossing], minlength=groups) == 0)

    # Most factors that are not nested show it in their first rows.
    if source.in_memory:
        first = source.attach(next(source.batches(_names(design, cluster), 4096)))
        if not nested(_pairs_in(design, index, factor, cluster, first).crossing).any():
            return np.zeros(groups, bool)
    return nested(crossing_levels(design, index, factor, source, cluster))
