"""Rows that sum the run of rows beside them, and are marked by a label or by having none."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from betahat.sources.files.grid import Lines
from betahat.sources.files.sums import (
    MOST_CHANCE,
    MOST_CHANCE_NOTED,
    TOLERANCE,
    Measures,
    SumOfOthers,
    are_sums,
)
from betahat.support.arrays import Array, Mask
from betahat.support.classes import record

#: If the first so many rows with no label are not subtotals, their labels are just missing.
_BLANKS_TRIED = 8


@record(frozen=True)
class MarkedRows:
    """Rows whose label, or lack of one, may mean a subtotal."""

    lines: Array
    labels: pl.Series
    values: Array
    #: The sums of all the rows from the start of the file to each of these, itself included; and how many they are.
    running: Array
    counts: Array


class Subtotal(NamedTuple):
    line: int
    label: str
    adds_up: bool


class Subtotals:
    """The rows that one column marks, against the unmarked rows between them."""

    def __init__(self) -> None:
        self._marked: list[MarkedRows] = []

    def add(self, numbers: Measures, lines: Lines, labels: pl.Series, rows: Array, above: SumOfOthers) -> None:
        """`rows` are the marked ones, and `above` has seen the earlier blocks."""
        values = numbers.slice(0, rows[-1] + 1).as_array()
        with np.errstate(all="ignore"):
            running = np.cumsum(np.add.reduceat(values, np.append(0, rows[:-1] + 1)), axis=0)
            running += [above.sums.get(name, 0.0) for name in numbers.columns]
        marked = MarkedRows(lines.numbers()[rows], labels.gather(rows), values[rows], running, above.rows + rows + 1)
        self._marked.append(marked)

    def found(self, whole: SumOfOthers) -> list[Subtotal]:
        """The marked rows, if they add up in some column."""
        values, runs, total = self._runs(list(whole.sums.values()))
        with np.errstate(all="ignore"):
            together = are_sums(values.sum(axis=0), total)
        # A subtotal stands under its rows or over them. A run may hold an unmarked total of the file.
        sides = [are_sums(values, run) | are_sums(values, run - total / 2) for run in (runs[:-1], runs[1:])]
        return self._listed(max(sides, key=np.count_nonzero) | are_sums(values, total) | together)

    def _runs(self, sums: ArrayLike) -> tuple[Array, Array, Array]:
        """The marked rows; the sums of the unmarked rows before, between and after them; and of all those."""
        values = np.concatenate([part.values for part in self._marked])
        running = np.concatenate([part.running for part in self._marked])
        with np.errstate(all="ignore"):
            total = np.asarray(sums) - values.sum(axis=0)
            return values, np.diff(running - values.cumsum(axis=0), axis=0, prepend=0, append=total[None]), total

    def _listed(self, matched: Mask) -> list[Subtotal]:
        adding_up = _mostly(matched)
        if not adding_up.any():
            return []
        lines = np.concatenate([part.lines for part in self._marked]).tolist()
        labels = pl.concat([part.labels for part in self._marked])
        return list(map(Subtotal, lines, labels, map(any, matched[:, adding_up].tolist())))


class BlankSubtotals(Subtotals):
    """Rows with no label. Most such rows are data, so their sums must be past what chance would give."""

    def __init__(self) -> None:
        super().__init__()
        self._untried, self.is_ruled_out = _BLANKS_TRIED, False

    def add(self, numbers: Measures, lines: Lines, labels: pl.Series, rows: Array, above: SumOfOthers) -> None:
        tried, rest = rows[: self._untried], rows[self._untried :]
        if len(tried):
            super().add(numbers, lines, labels, tried, above)
            self._untried -= len(tried)
            self.is_ruled_out = not self._untried and not self._may_add_up()
        if len(rest) and not self.is_ruled_out:
            super().add(numbers, lines, labels, rest, above)

    def _may_add_up(self) -> bool:
        values, runs, _ = self._runs(self._marked[-1].running[-1])
        return any(_mostly(are_sums(values, run)).any() for run in (runs[:-1], runs[1:]))

    def judged(self, whole: SumOfOthers) -> tuple[list[int], bool]:
        """The lines that add up, unless chance would often give them; and whether it hardly could."""
        if self.is_ruled_out:
            return [], False
        values, runs, total = self._runs(list(whole.sums.values()))
        lengths = np.diff(np.concatenate([part.counts for part in self._marked]), prepend=0, append=whole.rows + 1) - 1
        sides = [are_sums(values, runs[side]) & (lengths[side] > 0)[:, None] for side in (np.s_[:-1], np.s_[1:])]
        side = int(np.count_nonzero(sides[1]) > np.count_nonzero(sides[0]))
        matched = sides[side] | are_sums(values, total)
        # A row that only repeats its neighbour is no evidence, nor is one total of all, which `SumOfOthers` judges.
        telling = sides[side] & (lengths[side:][: len(values)] > 1)[:, None] & ~are_sums(values, total)
        log_chance = _log_chance_of_sums(values, telling & _mostly(matched), ~matched, whole)
        if log_chance >= math.log(MOST_CHANCE_NOTED):
            return [], False
        return [row.line for row in self._listed(matched) if row.adds_up], log_chance < math.log(MOST_CHANCE)


def _mostly(matched: Mask) -> Mask:
    """The columns in which at least half of the rows add up."""
    return np.asarray(2 * matched.sum(axis=0) >= len(matched))


def _log_chance_of_sums(values: Array, matched: Mask, missed: Mask, whole: SumOfOthers) -> float:
    """Roughly, that so many rows of data would be the sums of those above them, or of those below."""
    columns = np.flatnonzero(matched.any(axis=0)).tolist()
    log_chance = math.log(2 * math.comb(matched.shape[1], len(columns)))
    for position in columns:
        sizes = np.abs(values[matched[:, position], position])
        nearness = np.clip(whole.step(position) / sizes, 2 * TOLERANCE, 1)
        log_chance += np.log(nearness).sum() + _log_choices(len(sizes) + missed[:, position].sum(), len(sizes))
    return log_chance


def _log_choices(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)


def may_hold_blank_subtotals(numbers: Measures, starts: Array, rows: Array) -> bool:
    """For many files at once, which start at `starts`: whether one of these rows sums a run of rows beside it."""
    if numbers.is_empty() or not len(rows):
        return False
    cuts = np.unique(np.concatenate([starts, rows, rows + 1]))
    with np.errstate(all="ignore"):
        runs = np.pad(np.add.reduceat(numbers.as_array(), cuts[cuts < numbers.height]), ((1, 1), (0, 0)))
    own = cuts.searchsorted(rows) + 1
    return any((2 * are_sums(runs[own], runs[own + side]).sum(axis=1) >= numbers.width).any() for side in (-1, 1))
