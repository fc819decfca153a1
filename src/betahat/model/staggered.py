"""Responses that each lack rows of their own. They are fitted as groups are: each is a group, with its rows of X."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from betahat.algebra.chunk import Chunk
from betahat.algebra.keyed import Keys
from betahat.design.design import Design, columns_used
from betahat.design.screening import NOT_CHOSEN, row_counts, rows_by_reason
from betahat.model.absorber import NOTHING
from betahat.model.fit_arrays import FitArrays, dwarfed
from betahat.model.gap_moments import Filled, gap_moments
from betahat.model.gap_rows import GapRows, SharedRows
from betahat.model.gap_values import side_by_side
from betahat.model.group_moments import Groups, along_groups
from betahat.model.model import Model, solved_within
from betahat.model.slate import Slate
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Numbers, Source
from betahat.sources.repeated import RepeatedAtOnce, RepeatedSource
from betahat.sources.selection import collect, subset
from betahat.support.arrays import Array, Integers
from betahat.support.classes import record
from betahat.support.errors import DataError
from betahat.support.lazy import lazy
from betahat.support.threads import ordered_map

#: With more rows, a fit of its own costs a response no more.
_MOST_ROWS, _MOST_ABSORBED_ROWS = 2**16, 2**12
#: So many responses still repay the work on X with up to so many rows.
_MANY, _MOST_ROWS_OF_MANY = 12, 2**18
#: A fit of its own also suits more columns, unless X has only so many numbers beside its factors.
_NARROW, _SMALL = 64, 2**17
#: The most numbers in X's coordinates, which are held in memory.
_HELD = 2**23
#: The numbers in the values, in the coordinates and in the moments of the responses that are fitted at once.
_VALUES, _COORDINATES, _MOMENTS = 2**19, 3 * 2**20, 2**17
#: The numbers in the copies that are made at once, where factors are absorbed.
_COPIED = 2**20
#: The column that numbers the responses. No formula can name it.
_COPY = "\0copy"
_WHOLE_FLOATS = 2.0**53

Errors = TypeVar("Errors")
#: Finds the robust errors of a stack, from its rows, for the groups that count.
Estimating = Callable[[Stack, Source, Integers], Errors]


@record(eq=False)
class Staggered(Generic[Errors]):
    """Some responses, of which only those count whose fits are of full rank and need no second pass."""

    design: Design
    #: For each group of `batch`: the position of its response among all of them, and how many rows that lacks.
    every_place: Integers
    gaps: Integers
    #: The groups that count, and their numbers.
    groups: Integers
    arrays: FitArrays
    batch: Slate
    #: For every group.
    errors: Errors | None

    @property
    def places(self) -> Integers:
        return self.every_place[self.groups]

    @property
    def dropped(self) -> dict[str, int]:
        """A reason that the responses share is counted as for the last of them, as it is among slates."""
        assert self.batch.groups is not None
        names, gaps = self.design.plain_responses, self.gaps[self.groups].tolist()
        own = {f"missing {names[place]}": rows for place, rows in zip(self.places.tolist(), gaps, strict=True) if rows}
        return own | self.batch.groups.tally(int(self.groups[-1])).dropped

    @lazy
    def first(self) -> Slate:
        return self.slate(int(self.groups[0]))

    def slate(self, group: int) -> Slate:
        assert self.batch.groups is not None
        place, tally = int(self.every_place[group]), self.batch.groups.tally(group)
        design = self.design.with_responses(self.design.formula.responses[place : place + 1])
        if self.gaps[group]:
            by_where = {reason: rows for reason, rows in tally.dropped.items() if reason in NOT_CHOSEN}
            tally.dropped = {**by_where, f"missing {design.plain_responses[0]}": int(self.gaps[group]), **tally.dropped}
        moments = along_groups(self.batch.moments, lambda half: half[group])
        moments = replace(moments, layout=self.batch.layout_of(design), tally=tally)
        return Slate((place,), design, moments, self.batch.absorber.of_fit(design, group, 0))

    @lazy
    def stack(self) -> Stack:
        """For fitted values and residuals alone, where nothing is absorbed."""
        responses = self.design.formula.responses
        design = self.design.with_responses(tuple(responses[place] for place in self.places.tolist()))
        return side_by_side(design, replace(self.batch).stack, self.groups)


def staggered(
    design: Design, source: Source, places: Sequence[int], estimating: Estimating[Errors] | None
) -> list[Staggered[Errors]]:
    """Those of these responses whose fits turn out to be ordinary; none, if the model is not of a plain kind."""
    responses, others = design.plain_responses, {*design.predictors, *design.roles.columns}
    if not (responses and source.in_memory and source.length) or design.bases or not others.isdisjoint(responses):
        return []
    if design.formula.absorbed:
        if source.length > _MOST_ABSORBED_ROWS:
            return []
        one = design.with_responses(design.formula.responses[:1])
        columns = _raw_columns(one.chunk(collect(source, design.names)))
        step = max(min(_COPIED // (source.length * (len(design.products) + 2)), _MOMENTS // (columns * columns)), 1)
        return _in_parts(partial(_absorbed, design, source, estimating), places, step, source.threads)
    most_rows = _MOST_ROWS_OF_MANY if len(places) >= _MANY else _MOST_ROWS
    if source.length > most_rows or (shared := _Predictors.of(design, source)) is None:
        return []
    rows, width = source.length, shared.rows.model.coding.width
    step = max(min(_VALUES // rows, _COORDINATES // (rows * width), _MOMENTS // (width * width)), 1)
    return _in_parts(partial(shared.fitted, estimating), places, step, source.threads)


def _raw_columns(chunk: Chunk) -> int:
    return chunk.layout.starts([len(levels.values) for levels in chunk.levels])[-1]


def _in_parts(
    fitted: Callable[[Integers], Staggered[Errors] | None], places: Sequence[int], step: int, threads: int | None
) -> list[Staggered[Errors]]:
    parts = np.array_split(np.array(places), -(-len(places) // step))
    return [each for each in ordered_map(fitted, parts, threads) if each]


def _ordinary(slate: Slate) -> tuple[Integers, FitArrays]:
    """The groups that count, and their numbers."""
    arrays, doubtful, near = slate.first_pass(1)
    is_odd = doubtful | near | arrays.dependent | dwarfed(slate.moments.tables[0, 0].hi) | bool(slate.moments.scaling)
    groups = np.flatnonzero(~is_odd & (arrays.sigma > 0))
    some = FitArrays(*(getattr(arrays, name)[groups] for name in ("coef", "se", "nobs", "rank", "sigma", "r2")))
    some.identified = np.ones(some.coef.shape, bool)
    return groups, some


def _absorbed(
    design: Design, source: Source, estimating: Estimating[Errors] | None, places: Integers
) -> Staggered[Errors] | None:
    """Each response has effects of its own, so these are fitted on true copies of the rows."""
    from betahat.model.absorb.fitting import absorb

    batch, one = collect(source, design.names), design.with_responses(design.formula.responses[:1])
    if (values := _values(batch, design.plain_responses, places)) is None:
        return None
    response, numbers = one.plain_responses[0], np.arange(len(places), dtype=np.int32).repeat(batch.length)
    own = {response: Numbers(values.ravel()), _COPY: Numbers(numbers)}
    copies = RepeatedSource(source, batch, np.arange(batch.length), len(places), own)
    roles = replace(one.roles, required=(*one.roles.required, _COPY))
    try:
        found = absorb(one.with_roles(roles, copies.kinds(columns_used(one.formula, roles))), copies, [_COPY])
    except DataError:
        # A fit of its own says what is wrong, and with which response.
        return None
    assert found.groups is not None
    dropped = dict(found.groups.dropped)
    gaps = dropped.pop(f"missing {response}", np.zeros(len(found.groups.keys))).astype(np.int64)
    slate = Slate((0,), found.design, found.moments, found.effects, replace(found.groups, dropped=dropped))
    ordinary, arrays = _ordinary(slate)
    if not len(ordinary) or found.effects.notes():
        return None
    errors = estimating(replace(slate).stack, found.source, ordinary) if estimating else None
    return Staggered(design, places[found.groups.keys.columns[0]], gaps, ordinary, arrays, slate, errors)


class _Predictors:
    """What the responses share: X, and the rows that it keeps."""

    @staticmethod
    def of(design: Design, source: Source) -> "_Predictors | None":
        """None unless X is of full rank, needs no rescaling, and is small enough."""
        one, batch = design.with_responses(design.formula.responses[:1]), collect(source, design.names)
        is_small = batch.length * (len(one.products) + 2) <= _SMALL
        if len(one.products) > _NARROW and not is_small:
            return None
        zeros, response = Numbers(np.zeros(batch.length)), one.plain_responses[0]
        blank = Batch(0, batch.length, lambda name: zeros if name == response else batch[name], batch.place)
        chunk = one.chunk(blank)
        one.refuse_too_wide(chunk.levels)
        columns = _raw_columns(chunk)
        if batch.length * columns > _HELD or not (is_small or columns <= _NARROW):
            return None
        moments = chunk.moments()
        if moments.scaling or not moments.tally.used:
            return None
        model = solved_within(one, moments.with_levels_in_order(), NOTHING)
        if not (model.coding.width and model.solution.full_rank):
            return None
        chunk.recode(model.moments.levels)
        return _Predictors(design, source, model, blank, chunk)

    def __init__(self, design: Design, source: Source, model: Model, batch: Batch, chunk: Chunk) -> None:
        self._design, self._source, self._batch = design, source, batch
        self._kept, self._dropped = np.flatnonzero(chunk.keep), rows_by_reason(model.design, batch, chunk.keep)
        self._frequencies, self._logs = row_counts(model.design, batch, chunk.keep)
        if self._dropped:
            batch, chunk = subset(batch, self._kept), chunk.taken(self._kept)
        self.rows = SharedRows(model, batch, chunk)

    def fitted(self, estimating: Estimating[Errors] | None, places: Integers) -> Staggered[Errors] | None:
        design, source = self._design, self._source
        # A batch of its own, so that the converted columns are not kept.
        if (values := _values(collect(source, design.names), design.plain_responses, places)) is None:
            return None
        if np.isinf(values).any():
            # A fit of its own says where.
            return None
        absent = {reason: np.isnan(values[:, rows]).sum(1) for reason, rows in self._dropped.items()}
        filled = Filled.of(self.rows.chunk, values.take(self._kept, 1) if self._dropped else values)
        if (moments := gap_moments(filled)) is None:
            return None
        groups, gaps = self._counted(filled, absent)
        slate = Slate((0,), self.rows.model.design, moments, groups=groups)
        ordinary, arrays = _ordinary(slate)
        if not len(ordinary):
            return None
        errors = None
        if estimating:
            # A copy, so that the solutions are not kept.
            stack = replace(replace(slate).stack, own_rows=partial(GapRows, self.rows, filled))
            errors = estimating(stack, RepeatedAtOnce(source, self._batch, self._kept, len(places), {}), ordinary)
        return Staggered(design, places, gaps, ordinary, arrays, slate, errors)

    def _counted(self, filled: Filled, absent: dict[str, Integers]) -> tuple[Groups, Integers]:
        """Also each response's gaps, which come before any other reason but where=.

        `absent` says how many of the rows that were dropped for each reason it lacks.
        """
        count, gaps = len(filled.values), filled.over_gaps()
        used = len(self._kept) - gaps
        nobs = used if self._frequencies is None else self._frequencies.sum() - filled.over_gaps(self._frequencies)
        logs = np.zeros(count) if self._logs is None else self._logs.sum() - filled.over_gaps(self._logs)
        dropped: dict[str, Any] = {reason: np.full(count, len(rows)) for reason, rows in self._dropped.items()}
        for reason in dropped.keys() - NOT_CHOSEN:
            dropped[reason] -= absent[reason]
            gaps += absent[reason]
        counts = np.column_stack([np.full(count, self._batch.length), used, nobs, logs])
        return Groups((_COPY,), Keys((np.arange(count),)), counts, dropped), gaps


def _values(batch: Batch, responses: tuple[str, ...], places: Integers) -> Array | None:
    """A copy of these responses, as responses × rows, if floats of one type hold them exactly."""
    matrix = batch.matrix(responses[places[0] : places[-1] + 1])
    if matrix is not None and matrix.dtype in (np.float32, np.float64):
        return np.ascontiguousarray(matrix.T[places - places[0]])
    columns: list[Any] = [batch[responses[place]] for place in places.tolist()]
    dtypes = {column.values.dtype for column in columns}
    dtype = np.dtype(np.float32 if np.dtype(np.float32) in dtypes else np.float64)
    if any(column.low is not None for column in columns) or (dtype == np.float32 and len(dtypes) > 1):
        return None
    matrix = np.array([column.values for column in columns], dtype)
    for line, column in zip(matrix, columns, strict=True):
        if column.missing is not None:
            line[column.missing] = np.nan
    is_exact = dtypes == {dtype} or not (np.dtype(np.float16) in dtypes or (np.abs(matrix) >= _WHOLE_FLOATS).any())
    return matrix if is_exact else None
