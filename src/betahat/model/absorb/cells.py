"""The pass that finds which levels occur together. A *cell* is a row, or several rows that are alike
in those and in the variables of any trends.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.keyed import Keys, Pile, summed
from betahat.formula.syntax import Node, render
from betahat.kernels import run_loops as kernels
from betahat.kernels.double import Doubles
from betahat.model.absorb.trends import values_of
from betahat.model.absorber import Counting
from betahat.sources.base import Batch, Numbers, Source
from betahat.sources.selection import collect
from betahat.support.arrays import Codes, Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.errors import DataError
from betahat.support.limits import refuse_to_hold
from betahat.support.threads import threads_for, together

_BATCH_ROWS = 2**19
#: Fewer cells than this are not worth searching for repeats, unless there must be many.
_FEW_CELLS = 2**21


@record(eq=False)
class Factor:
    """Its levels that have cells, their numbers of cells, and each cell's level, or -1 if the cell is left out."""

    keys: Keys
    codes: Codes
    counts: Integers


@record(eq=False)
class Cells:
    factors: list[Factor]
    weights: Floats | None
    #: If cell k is row k: each factor's codes for every row that has a fitted level, even if it does not count.
    codes_of_rows: dict[Keys, Codes] | None
    #: How many counted before singletons were dropped.
    found: int
    #: Of the trends' variables.
    values: list[Doubles]
    #: Whether every row is a cell that counts.
    are_all_rows: bool


def find_cells(
    source: Source,
    names: Sequence[str],
    columns: Sequence[Sequence[str]],
    counting: Counting,
    variables: Sequence[Node],
    single: Callable[[Batch], Mask | None] | None = None,
    known: Sequence[Factor] = (),
) -> Cells:
    """With `single`, which marks any rows that do not stand for one observation as False, singletons are dropped.

    The first factors may be `known` already, for rows in memory.
    """
    if source.in_memory:
        whole = source.attach(collect(source, names))
        numberings = [partial(factor_of, whole, each) for each in columns[len(known) :]]
        tasks: list[Any] = [*numberings, partial(counting, whole)]
        *factors, (keep, weights) = together(lambda task: task(), tasks, threads_for(whole.length, source.threads))
        factors = [*known, *factors]
        alone, values = single(whole) if single else None, _finite_values(variables, whole, keep)
    else:
        task = partial(_Combinations.of, columns, counting, variables, single)
        found = source.reduce(names, task, Pile.__add__, _BATCH_ROWS).total()
        keep, weights, alone = np.ones(len(found.keys), bool), found.weights, found.single
        values = [Doubles(*halves) for halves in zip(found.values[::2], found.values[1::2], strict=True)]
        factors = [_counted(keys, codes, keep) for keys, codes in zip(found.levels, found.codes, strict=True)]
    count = int(np.count_nonzero(keep))
    if count < len(keep):
        factors = [_counted(factor.keys, factor.codes, keep) for factor in factors]
    if single and any((factor.counts == 1).any() for factor in factors):
        factors = _without_singletons(factors, keep, keep.copy() if alone is None else alone)
    are_all = bool(keep.all())
    if not are_all:
        factors = list(map(_with_cells, factors))
    of_rows = {factor.keys: factor.codes for factor in factors} if source.in_memory else None
    if not are_all:
        factors = [replace(factor, codes=np.where(keep, factor.codes, np.int32(-1))) for factor in factors]
    return Cells(factors, weights, of_rows, count, values, are_all and source.in_memory)


def _finite_values(variables: Sequence[Node], batch: Batch, keep: Mask) -> list[Doubles]:
    values = values_of(variables, batch)
    for variable, numbers in zip(variables, values, strict=True):
        if (bad := keep & ~np.isfinite(numbers.hi)).any():
            raise DataError(
                f"{render(variable)}, which has a slope for each level, is not a finite number in "
                f"{batch.where(np.flatnonzero(bad))}. Correct those rows, or leave them out."
            )
    return values


def _counted(keys: Keys, codes: Codes, keep: Mask) -> Factor:
    return Factor(keys, codes, kernels.level_counts(codes, keep, len(keys)))


def factor_of(batch: Batch, names: Sequence[str]) -> Factor:
    codes, keys = Keys.of([batch[name] for name in names])
    return _counted(keys, codes, codes >= 0)


def _without_singletons(factors: list[Factor], keep: Mask, single: Mask) -> list[Factor]:
    """Clears them in `keep`."""
    firsts = np.cumsum([0, *(len(factor.keys) for factor in factors)])
    tallies, queue = np.zeros((firsts[-1], 2), np.int64), np.empty(firsts[-1], np.int64)
    kernels.drop_singletons(np.array([factor.codes for factor in factors]), firsts, keep, single, tallies, queue)
    counts = np.split(tallies[:, 0].copy(), firsts[1:-1])
    return [replace(factor, counts=each) for factor, each in zip(factors, counts, strict=True)]


def _with_cells(factor: Factor) -> Factor:
    """Without the levels that have none."""
    present = factor.counts > 0
    numbers = np.append(np.cumsum(present, dtype=np.int32) * present, np.int32(0)) - 1
    return Factor(factor.keys[present], numbers[factor.codes], factor.counts[present])


@record()
class _Combinations:
    """The cells of some batches, in a form that merges."""

    levels: list[Keys]
    codes: list[Codes]
    weights: Floats
    single: Mask
    #: The high and low half of each trend's variable.
    values: list[Floats]

    @property
    def keys(self) -> Keys:
        return Keys(tuple(self.codes))

    @staticmethod
    def of(
        columns: Sequence[Sequence[str]],
        counting: Counting,
        variables: Sequence[Node],
        single: Callable[[Batch], Mask | None] | None,
        batch: Batch,
    ) -> Pile["_Combinations"]:
        keep, weights = counting(batch)
        alone, levels, codes = single(batch) if single else None, [], []
        for names in columns:
            factor = factor_of(batch, names)
            factor = factor if keep.all() else _with_cells(_counted(factor.keys, factor.codes, keep))
            levels.append(factor.keys)
            codes.append(factor.codes[keep])
        weights = np.ones(len(codes[0])) if weights is None else weights[keep]
        halves = [half[keep] for each in _finite_values(variables, batch, keep) for half in (each.hi, each.lo)]
        alone = (keep if alone is None else alone)[keep]
        return Pile([_Combinations(levels, codes, weights, alone, halves).compacted()])

    def __add__(self, other: "_Combinations") -> "_Combinations":
        levels, codes = [], []
        for mine, theirs, first, second in zip(self.levels, other.levels, self.codes, other.codes, strict=True):
            keys, picks = mine.union(theirs)
            places = np.empty(len(theirs), np.int32)
            places[picks[picks >= 0]] = np.flatnonzero(picks >= 0)
            levels.append(keys)
            codes.append(np.append(first, places[second]))
        weights, single = np.append(self.weights, other.weights), np.append(self.single, other.single)
        both = _Combinations(
            levels, codes, weights, single, list(map(np.append, self.values, other.values))
        ).compacted()
        refuse_to_hold(len(both.weights), "The combinations of the absorbed levels", "Absorb fewer factors.")
        return both

    def compacted(self) -> "_Combinations":
        count = len(self.weights)
        if count < _FEW_CELLS and 2 * math.prod(map(len, self.levels)) > count:
            return self
        cells, distinct = Keys.of([*map(Numbers, self.codes), *map(Numbers, self.values)])
        single = np.bincount(cells, np.where(self.single, 1.0, 2.0), len(distinct)) == 1
        weights = summed(self.weights[None], cells, len(distinct))[0]
        columns, factors = list(distinct.columns), len(self.codes)
        return _Combinations(self.levels, columns[:factors], weights, single, columns[factors:])
