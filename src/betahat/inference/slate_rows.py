"""Rows under the fits of groups and responses, each under its own group's."""

from collections.abc import Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from betahat.inference.intervals import Bands, Interval
from betahat.inference.prediction import (
    OUTPUTS,
    Asked,
    Predictor,
    new_rows,
    one_batch_at_a_time,
    open_new,
    table_of_one,
)
from betahat.inference.slate_fits import SlateFits
from betahat.model.fit_arrays import dwarfed
from betahat.model.rows import Rows, require_rows, rows_per_batch, scan_rows
from betahat.model.sparse_rows import RowsOf, new_sparse_rows
from betahat.model.stack import Stack
from betahat.model.unchanged import changed_data
from betahat.sources.base import Batch, Source
from betahat.sources.selection import subset
from betahat.support.arrays import Floats


def _of_groups(name: str, rows: Rows[Stack]) -> Floats:
    values: Floats = attrgetter(name)(rows)
    if rows.groups is not None and (lost := dwarfed(rows.model.moments.tables[0, 0].hi)).any():
        return np.where(lost[rows.groups], np.nan, values)
    return values


def fitted_rows(fits: SlateFits, name: str) -> Floats:
    """This member of `Rows` for the fitted data: rows, or rows × responses."""
    source, stacks = require_rows(fits.source), fits.stacks
    table, unfitted = np.empty((fits.responses, stacks[0][1].moments.tally.rows)), np.ones(fits.responses, bool)

    def placed(places: Any, rows: Rows[Stack]) -> None:
        """Each thread copies its own batch, while that is still in its cache."""
        start, stop = rows.batch.start, rows.batch.start + rows.batch.length
        if stop > table.shape[1]:
            raise changed_data()
        table[places, start:stop] = _of_groups(name, rows)

    for own, stack in stacks:
        unfitted[places := _picking(own)] = False
        for _ in scan_rows(stack, source, partial(placed, places)):
            pass
    table[unfitted] = np.nan
    return table[0] if fits.responses == 1 else table.T


def _picking(places: Sequence[int]) -> Any:
    """They rise, and a slice is quicker than a list."""
    return slice(places[0], places[-1] + 1) if places[-1] - places[0] + 1 == len(places) else list(places)


def prepare_many(fits: SlateFits, new: Any, asked: Asked) -> tuple[Predictor, Source]:
    places, stacks = zip(*fits.stacks, strict=True)
    first = stacks[0]
    interval, source, columns = open_new(first, fits.origin, new, asked)
    outputs: Any = OUTPUTS if interval else OUTPUTS[:1]
    if fits.responses > 1:
        outputs = [
            f"{response}.{name}" if interval else response for response in fits.response_names for name in outputs
        ]
    sparse = None if interval else new_sparse_rows(stacks, source)
    dense: list[RowsOf] = [partial(new_rows, stack, unseen=asked.unseen) for stack in stacks]
    rows_of, rows = sparse or (dense, rows_per_batch(first, whitens=False))
    task: Any = partial(_values, list(places), rows_of, fits.responses)
    if interval:
        one_batch_at_a_time(source)
        task = _Intervals(fits, interval, asked.unseen)
    predictors = [*first.design.predictors, *(fits.groups.by if fits.groups else ())]
    return Predictor(task, outputs, predictors, columns, asked.keep, rows, interval, asked.unseen), source


def _values(places: list[Any], rows_of: list[RowsOf], responses: int, batch: Batch) -> Floats:
    """The lists have an entry for each slate."""
    if len(places[0]) == responses:
        return _of_groups("fitted_values", rows_of[0](batch))
    table = np.empty((responses, batch.length))
    if sum(map(len, places)) < responses:
        table.fill(np.nan)
    for own, rows in zip(places, rows_of, strict=True):
        table[_picking(own)] = _of_groups("fitted_values", rows(batch))
    return table


class _Intervals:
    """Each fit gives its own, for its own rows."""

    def __init__(self, fits: SlateFits, interval: Interval, unseen: str) -> None:
        self._fits, self._interval, self._task = fits, interval, cache(self._task_of)
        self._unseen = unseen

    def _task_of(self, number: int, group: int, response: int) -> Any:
        fit = self._fits.as_stacked(number, group, response)
        return partial(table_of_one, fit.model, Bands(fit, self._interval))

    def __call__(self, batch: Batch) -> Floats:
        table = np.full((self._fits.responses, len(OUTPUTS), batch.length), np.nan)
        for number, slate in enumerate(self._fits.slates):
            rows = new_rows(slate.stack, batch, self._unseen)
            known = np.flatnonzero(~np.isnan(_of_groups("fitted_values", rows)[0]))
            groups = np.zeros(len(known), np.int32) if rows.groups is None else rows.groups[known]
            order = np.argsort(groups, kind="stable")
            distinct, starts = np.unique(groups[order], return_index=True)
            for group, own in zip(distinct.tolist(), np.split(known[order], starts[1:]), strict=False):
                for response, place in enumerate(slate.places):
                    table[place][:, own] = self._task(number, group, response)(subset(batch, own))
        return table.reshape(-1, batch.length)
