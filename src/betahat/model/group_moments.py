"""Moments for every group at once: tables get one more axis, first, which runs over the groups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.keyed import Keys, Pile, padded, spread
from betahat.algebra.moments import GROUP, Block, Layout, Levels, Moments, Tally
from betahat.design.design import Design
from betahat.design.screening import NOT_CHOSEN, row_counts, rows_by_reason, tallied
from betahat.design.values import widened
from betahat.kernels.double import Doubles
from betahat.sources.base import Batch, Numbers, Source
from betahat.support.arrays import Array, Codes, Floats, Integers
from betahat.support.classes import record
from betahat.support.limits import refuse_to_hold

#: Each batch pays for a table of all its groups, so batches are large.
_BATCH_ROWS, _ROWS_FOR_EACH = 2**20, 32
ROWS, USED, NOBS, LOG_WEIGHTS = range(4)


@record()
class Grouped:
    design: Design
    keys: Keys
    moments: Moments
    #: groups × 4: the counts of a `Tally`.
    counts: Floats
    #: For each reason, the rows left out of each group.
    dropped: dict[str, Floats]

    def __add__(self, other: "Grouped") -> "Grouped":
        keys, picks = self.keys.union(other.keys)
        levels = [a | b for a, b in zip(self.moments.levels, other.moments.levels, strict=True)]
        _refuse_too_many(len(keys), self.moments.layout, levels)
        if self.moments.levels != other.moments.levels:
            self.design.refuse_too_wide(levels)
        shared = np.flatnonzero(picks[: len(self.keys)] >= 0)
        if 2 * len(shared) < len(self.keys) and self.moments.tally.used and other.moments.tally.used:
            moments = _appended(self.moments, other.moments, picks, shared)
        else:
            mine = along_groups(self.moments, lambda half: padded(half, len(keys)))
            moments = mine + along_groups(other.moments, lambda half: spread(half, picks))
        counts = padded(self.counts, len(keys)) + spread(other.counts, picks)
        dropped = {reason: padded(each, len(keys)) for reason, each in self.dropped.items()}
        for reason, each in other.dropped.items():
            dropped[reason] = dropped.get(reason, 0) + spread(each, picks)
        return Grouped(self.design, keys, moments, counts, dropped)

    def chosen(self) -> "Grouped":
        """Without the groups that where= leaves out whole, unless it leaves out all."""
        left_out = sum(self.dropped.get(reason, 0) for reason in NOT_CHOSEN)
        kept = left_out < self.counts[:, ROWS]
        if kept.all() or not kept.any():
            return self
        moments = along_groups(self.moments, lambda half: half[kept])
        dropped = {reason: each[kept] for reason, each in self.dropped.items()}
        return Grouped(self.design, self.keys[kept], moments, self.counts[kept], dropped)

    def groups(self, by: Sequence[str]) -> "Groups":
        return Groups(tuple(by), self.keys, self.counts, self.dropped)


@record(frozen=True, eq=False)
class Groups:
    """The groups of `ols_by`, in the order of their moments. See `Grouped`."""

    by: tuple[str, ...]
    keys: Keys
    counts: Floats
    dropped: dict[str, Floats]

    def counted(self, what: int) -> Integers:
        return self.counts[:, what].astype(np.int64)

    def tally(self, group: int) -> Tally:
        rows, used, nobs, log_weights = self.counts[group].tolist()
        dropped = {reason: int(each[group]) for reason, each in self.dropped.items() if each[group]}
        return Tally(int(rows), int(used), int(nobs), log_weights, dropped)

    def locate(self, batch: Batch) -> tuple[Codes, Codes]:
        """Each row's group among the batch's own, and the position of each of those here; -1 where there is none."""
        codes, keys = Keys.of([batch[name] for name in self.by])
        return codes, self.keys.find(keys)

    def of_keys(self, keys: Keys) -> Codes:
        """For keys whose first columns are the groups'."""
        return self.keys.find(Keys(keys.columns[: len(self.by)]))


def along_groups(moments: Moments, pick: Callable[[Array], Array]) -> Moments:
    tables = {
        pair: table.map(pick) if GROUP in moments.layout.axes[pair] else table for pair, table in moments.tables.items()
    }
    shift = pick(moments.shift) if moments.shift.ndim > 1 else moments.shift
    return replace(
        moments, tables=tables, shift=shift, removed=None if moments.removed is None else pick(moments.removed)
    )


def _appended(first: Moments, second: Moments, picks: Integers, shared: Integers) -> Moments:
    """Their sum, where few groups are `shared`, as in sorted data: the others are only copied. See `Keys.union`."""
    first, second = first.in_common(second)
    both = along_groups(first, lambda half: half[shared]) + along_groups(second, lambda half: half[picks[shared]])
    tables = dict(both.tables)
    for pair in (pair for pair in tables if GROUP in first.layout.axes[pair]):
        mine, theirs = first.tables[pair], second.tables[pair]
        count, halves = mine.shape[0], np.empty((2, len(picks), *mine.shape[1:]))
        tables[pair] = table = Doubles(*halves)
        table[:count] = mine
        for source, target in zip((theirs.hi, theirs.lo), halves, strict=True):
            # In its default mode, `take` would write to a buffer first.
            source.take(picks[count:], 0, target[count:], mode="clip")
        table[shared] = both.tables[pair]
    return replace(both, tables=tables)


@lru_cache(16)
def by_group(layout: Layout, crossed: bool = True) -> Layout:
    if not crossed:
        return Layout((*layout.blocks, Block((GROUP,), (0,))))
    return Layout(tuple(replace(block, factors=(GROUP, *block.factors)) for block in layout.blocks))


def with_groups(chunk: Chunk, codes: Codes, count: int, crossed: bool = True) -> Chunk:
    """With `crossed`, each group has all the moments; without it, only the sums of the columns."""
    if len(codes) and codes.min() < 0:
        chunk.keep &= codes >= 0
    return replace(
        chunk,
        layout=by_group(chunk.layout, crossed),
        codes=[*chunk.codes, codes],
        levels=(*chunk.levels, Levels.unnamed(count)),
    )


def _refuse_too_many(groups: int, layout: Layout, levels: Any) -> None:
    sizes = [*(len(each.values) for each in levels), groups]
    numbers = sum(math.prod(layout.shape(pair, sizes)) for pair in layout.axes)
    refuse_to_hold(
        numbers,
        f"The moments of {groups:,} groups",
        "Fit some of the groups at a time, or use fewer columns.",
    )


def group_moments(
    design: Design,
    source: Source,
    by: list[str],
    centres: tuple[Keys, Floats] | None = None,
    *,
    crossed: bool = True,
    numbered: tuple[Codes, Keys] | None = None,
) -> Grouped:
    """One pass. With `centres`, a value for each group and column, each group is shifted by its own.

    `numbered` is what `Keys.of` gives for all the rows, if that is known.
    """

    def task(batch: Batch) -> Pile[Grouped]:
        # A batch pays for each group in its tables, even for those that it lacks.
        if numbered and _ROWS_FOR_EACH * len(numbered[1]) <= batch.length:
            codes, keys = numbered[0][batch.start : batch.start + batch.length], numbered[1]
        else:
            codes, keys = Keys.of([batch[name] for name in by])
        plain = design.chunk(batch)
        design.refuse_too_wide(plain.levels)
        if centres:
            plain.columns = _centred(plain, centres[1][centres[0].find(keys)], codes)
        chunk = with_groups(plain, codes, len(keys), crossed)
        _refuse_too_many(len(keys), chunk.layout, plain.levels)
        moments = replace(tallied(design, batch, chunk, chunk.moments(shift=not centres)), levels=plain.levels)
        left_out = rows_by_reason(design, batch, chunk.keep) if crossed and moments.tally.dropped else {}
        dropped: dict[str, Array] = {
            reason: np.bincount(codes[rows] + 1, minlength=len(keys) + 1)[1:] * 1.0 for reason, rows in left_out.items()
        }
        return Pile([Grouped(design, keys, moments, _counts(design, batch, chunk, moments), dropped)])

    rows = max(_BATCH_ROWS * 8 // max(len(design.products), 8), 4096)
    grouped = source.reduce(design.names, task, Pile.__add__, rows).total()
    return grouped if design.where is None else grouped.chosen()


def _counts(design: Design, batch: Batch, chunk: Chunk, moments: Moments) -> Floats:
    codes, groups = chunk.codes[GROUP], len(chunk.levels[GROUP].values)
    whole = moments.tally.used == batch.length
    kept = codes if whole else codes[chunk.keep]
    used = (
        moments.tables[0, chunk.layout.grouped_block].hi[:, 0, 0]
        if chunk.weights is None
        else np.bincount(kept, minlength=groups)
    )
    rows = used if whole else np.bincount(codes[codes >= 0], minlength=groups)
    freq, logs = (None, None) if chunk.weights is None else row_counts(design, batch, chunk.keep)
    nobs = used if freq is None else np.bincount(kept, freq, groups)
    return np.column_stack([rows, used, nobs, np.zeros(groups) if logs is None else np.bincount(kept, logs, groups)])


def _centred(chunk: Chunk, centres: Floats, codes: Codes) -> list[Any]:
    columns = chunk.single_columns()
    for j in np.flatnonzero(centres.any(0)):
        values, low, noise = columns[j - 1]
        columns[j - 1] = *feed(widened(Numbers(values, low=low)).number - centres[codes, j])[:2], noise
    return columns


def with_local_shifts(grouped: Grouped, source: Source, by: list[str]) -> Grouped:
    """A second pass, if in some group a column lies so far from 0, for its spread, that digits would be lost."""
    moments = grouped.moments
    sums = moments.tables[0, 0].hi
    squares = np.diagonal(sums, axis1=1, axis2=2)
    with np.errstate(all="ignore"):
        means = sums[:, 0] / sums[:, :1, 0]
        suspect = squares - sums[:, 0] * means < 1e-12 * squares
    suspect[:, 0] = False
    suspect &= grouped.counts[:, USED, None] > 1
    if not suspect.any() or not source.replayable or moments.scaling:
        return grouped
    groups, columns = np.nonzero(suspect)
    table = moments.tables[0, 0]
    varying = (
        table[groups, columns, columns] - table[groups, 0, columns] * table[groups, 0, columns] / table[groups, 0, 0]
    ).hi
    # Below what these moments resolve, only times and very large integers can still differ; the rest are flat.
    fine = (moments.noise[columns, 0] < 1e-20) & (
        (moments.noise[columns, 0] > 0) | (np.abs(means[groups, columns]) > 2.0**40)
    )
    lost = fine | (varying > 1e-27 * squares[groups, columns])
    if not lost.any():
        return grouped
    centres = np.zeros_like(means)
    centres[:, columns[lost]] = np.nan_to_num(means + moments.shift)[:, columns[lost]]
    again = group_moments(grouped.design, source, by, (grouped.keys, centres))
    if again.moments.scaling:
        return grouped
    again.moments = replace(again.moments, shift=centres[grouped.keys.find(again.keys)], noise=moments.noise)
    return again
