"""Responses that each lack rows of their own. They are fitted as groups are: each is a group, with a copy of X."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, Feed
from betahat.algebra.keyed import Keys
from betahat.design.design import Design
from betahat.design.screening import row_counts, rows_by_reason
from betahat.design.values import NO_SHARE, input_error
from betahat.model.fit_arrays import FitArrays, dwarfed
from betahat.model.group_moments import Groups, along_groups, with_groups
from betahat.model.slate import Slate
from betahat.model.summing import total_squares
from betahat.sources.base import Batch, Numbers, Source
from betahat.sources.selection import HeldSource, collect, taken
from betahat.support.arrays import Array, Integers, Mask
from betahat.support.threads import ordered_map

#: With more numbers than this in X, a fit of its own costs a response little more than its rows do.
_SMALL = 2**17
#: The numbers in the copies of X, and in the moments, that are made at once.
_COPIED = 2**19
#: The most responses' values that are read into memory for this.
_HELD = 2**24
#: A response whose squares are this many times its variation needs a shift of its own.
_FAR = 1e8
#: The column that numbers the copies. No formula can name it.
_COPY = "\0copy"
_WHOLE_FLOATS = 2.0**53


@dataclass(eq=False)
class Staggered:
    """Fits of full rank that need no second pass."""

    design: Design
    #: The positions of its responses among all of them, and their groups in `batch`.
    places: list[int]
    groups: Integers
    batch: Slate
    arrays: FitArrays
    #: How many rows each group's response lacks.
    gaps: Integers
    #: Makes the rows of `batch`, for a later pass.
    rows: Callable[[], Source]

    def only(self, kept: Mask) -> "Staggered":
        places = list(compress(self.places, kept))
        return replace(self, places=places, groups=self.groups[kept], arrays=_of_some(self.arrays, kept))

    @property
    def dropped(self) -> dict[str, int]:
        names, gaps = self.design.plain_responses, self.gaps[self.groups].tolist()
        return {f"missing {names[place]}": rows for place, rows in zip(self.places, gaps, strict=True) if rows}

    def slate(self, k: int) -> Slate:
        assert self.batch.groups is not None
        place, group = self.places[k], int(self.groups[k])
        design, tally = (
            self.design.with_responses(self.design.formula.responses[place : place + 1]),
            self.batch.groups.tally(group),
        )
        if self.gaps[group]:
            tally.dropped = {f"missing {design.plain_responses[0]}": int(self.gaps[group]), **tally.dropped}
        moments = along_groups(self.batch.moments, lambda half: half[group])
        return Slate((place,), design, replace(moments, layout=design.layout, tally=tally))


def staggered(design: Design, source: Source, places: Sequence[int], rows: int) -> list[Staggered]:
    """Those of these responses whose fits turn out to be ordinary; none, if the model is not of a plain kind."""
    responses, side = design.plain_responses, len(design.products) + 2
    small = 0 < rows * side <= _SMALL and (source.in_memory or rows * len(responses) <= _HELD)
    if not (responses and small) or design.where or design.bases or not set(responses).isdisjoint(design.predictors):
        return []
    batch, one = collect(source, design.names), design.with_responses(design.formula.responses[:1])
    if (values := _values(batch, responses)) is None:
        return []
    # X alone decides which rows these drop.
    zeros = Numbers(np.zeros(batch.length))
    blank = Batch(0, batch.length, lambda name: zeros if name == responses[0] else batch[name], batch.place)
    chunk = one.chunk(blank)
    one.refuse_too_wide(chunk.levels)
    chunk.recode(chunk.moments(lead=1).with_levels_in_order().levels)
    reasons = {
        reason: np.isin(np.arange(rows), some) for reason, some in rows_by_reason(one, blank, chunk.keep).items()
    }
    frequencies, logs = row_counts(one, blank, chunk.keep)
    # What each row adds to the rows used, the observations and the logs of the weights.
    tallies = np.zeros((3, rows))
    for tally, values_kept in zip(tallies, (1, 1 if frequencies is None else frequencies, logs), strict=True):
        tally[chunk.keep] = 0 if values_kept is None else values_kept

    def fitted(some: Sequence[int]) -> Staggered:
        own = values.T[list(some)]
        present = ~np.isnan(own)
        counts = np.column_stack([np.full(len(some), rows), np.einsum("ij,kj->ik", present * 1.0, tallies)])
        dropped: Any = {reason: (present & marked).sum(1) for reason, marked in reasons.items()}
        moments = replace(_repeated(chunk, own, present).moments(), levels=chunk.levels)
        slate = Slate((0,), one, moments, groups=Groups((_COPY,), Keys((np.arange(len(some)),)), counts, dropped))
        arrays, doubtful, near = slate.first_pass(1)
        ordinary = ~(doubtful | near | arrays.dependent | dwarfed(moments.tables[0, 0].hi) | np.isinf(own).any(1))
        # The responses share a shift, which may not suit all of them.
        ordinary &= moments.tables[0, 0].hi[:, -1, -1] < _FAR * total_squares(moments, True).hi
        groups = np.flatnonzero(ordinary & (arrays.sigma > 0) & (not moments.scaling))
        gaps, copies = rows - present.sum(1), partial(_repeated_rows, one, batch, values, some)
        return Staggered(design, np.array(some)[groups].tolist(), groups, slate, _of_some(arrays, groups), gaps, copies)

    width = one.layout.starts([len(levels.values) for levels in chunk.levels])[-1]
    step = max(_COPIED // max(rows * side, width * width), 1)
    # One is left to a slate of its own, so that there is a slate with rows if there is any.
    fullest = places[int(np.isnan(values).sum(0)[list(places)].argmin())]
    places = [place for place in places if place != fullest]
    parts = (places[start : start + step] for start in range(0, len(places), step))
    return [each for each in ordered_map(fitted, parts, source.threads) if each.places] if chunk.keep.any() else []


def _of_some(arrays: FitArrays, fits: Array) -> FitArrays:
    some = FitArrays(*(getattr(arrays, name)[fits] for name in ("coef", "se", "nobs", "rank", "sigma", "r2")))
    some.identified = np.ones(some.coef.shape, bool)
    return some


def _repeated_rows(one: Design, batch: Batch, values: Array, places: Sequence[int]) -> Source:
    """The rows that `_repeated` stands for."""
    copies, rows = np.divmod(np.arange(len(places) * batch.length), batch.length)
    columns = {name: taken(batch[name], rows) for name in one.names}
    columns |= {one.plain_responses[0]: Numbers(values.T[list(places)].ravel()), _COPY: Numbers(copies)}
    source = HeldSource(columns, len(rows))
    source.threads = 1
    return source


def _values(batch: Batch, responses: tuple[str, ...]) -> Array | None:
    """rows × responses, if floats of one type hold them exactly."""
    if (matrix := batch.matrix(responses)) is not None:
        return matrix if matrix.dtype in (np.float32, np.float64) else None
    columns: list[Any] = [batch[name] for name in responses]
    single = {column.values.dtype == np.float32 for column in columns}
    if len(single) > 1 or any(column.low is not None or column.values.dtype == np.float16 for column in columns):
        return None
    matrix = np.array(
        [np.where(column.absent(), np.nan, column.values) for column in columns],
        np.float32 if True in single else np.float64,
    ).T
    return None if (np.abs(matrix) >= _WHOLE_FLOATS).any() else matrix


def _repeated(chunk: Chunk, responses: Array, present: Mask) -> Chunk:
    """The chunk once for each of these responses (responses × rows), which is also its group."""
    count, rows = responses.shape

    def copies(column: Feed) -> Feed:
        values, low, noise = column
        return np.tile(values, count), None if low is None else np.tile(low, count), noise

    response = responses.ravel(), None, (-input_error(responses.dtype), 0.0, NO_SHARE)
    repeated = replace(
        chunk,
        columns=[*map(copies, chunk.single_columns()[:-1]), response],
        keep=(present & chunk.keep).ravel(),
        weights=chunk.weights and copies(chunk.weights),
        codes=[np.tile(codes, count) for codes in chunk.codes],
    )
    return with_groups(repeated, np.repeat(np.arange(count, dtype=np.int32), rows), count)
