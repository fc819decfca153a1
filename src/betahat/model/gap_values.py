"""Fitted values and residuals of responses that each lack rows of their own, as those of one folded stack."""

from dataclasses import replace
from functools import partial

import numpy as np

from betahat.algebra.solution import Solution
from betahat.design.coding import coding_of
from betahat.design.design import Design
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.model.unchanged import Checksum
from betahat.sources.base import Batch, Column, Numbers
from betahat.sources.wrapper import AmendedBatch
from betahat.support.arrays import Floats, Integers, Mask
from betahat.support.lazy import lazy


def side_by_side(design: Design, grouped: Stack, groups: Integers) -> Stack:
    """These groups, each of full rank, are the design's responses. What the stack says of X is only the first's."""
    assert grouped.groups is not None
    solution, width, first = grouped.solution, grouped.coding.width, groups[0]
    rows = solution.rows.map(lambda half: np.vstack([half[first, :width], half[groups, width]]))
    report = np.hstack([solution.report[:, first, :width], solution.report[:, groups, width]])
    tally = replace(grouped.moments.tally, rows=grouped.groups.tally(0).rows, used=int(grouped.rows_used[groups].sum()))
    moments, coding = replace(grouped.moments, tally=tally), coding_of(design, grouped.moments.levels)
    return Stack(design, moments, coding, Solution(rows, report, width, solution.scaling), own_rows=_PatchyRows)


def _filled(column: Column, gaps: Mask) -> Column:
    return Numbers(np.where(gaps, 0, column.values)) if isinstance(column, Numbers) else column


class _PatchyRows(Rows[Stack]):
    """A gap would drop its row for every response, so it is filled, and the result there is NaN."""

    def __init__(self, model: Stack, batch: Batch) -> None:
        names = model.design.plain_responses
        self._gaps = np.array([batch[name].absent() for name in names])
        filled = {name: partial(_filled, batch[name], gaps) for name, gaps in zip(names, self._gaps, strict=True)}
        super().__init__(model, AmendedBatch(batch, filled))

    def _where_estimable(self, values: Floats) -> Floats:
        return np.where(self._gaps, np.nan, values)

    @lazy
    def pearsons(self) -> Floats:
        return self.weighted(np.where(self._gaps, 0.0, self._residuals))

    def checksum(self) -> Checksum:
        return replace(super().checksum(), used=np.array([np.count_nonzero(self.used & ~self._gaps)]))
