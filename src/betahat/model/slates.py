"""Fitting each of several responses, each of several groups, or both.

Responses that have the same rows are fitted in *slates*. A slate's matrices are folded, or it has few responses, so the
cost is linear in their number.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import chain, pairwise
from operator import or_
from typing import Any

import numpy as np

from betahat.algebra.moments import Levels, Moments
from betahat.design.design import Design
from betahat.design.screening import NOT_CHOSEN, batch_moments
from betahat.design.state import with_state
from betahat.formula.functions import columns_in
from betahat.model.group_moments import group_moments, with_local_shifts
from betahat.model.slate import Slate
from betahat.model.staggered import Errors, Estimating, Staggered, staggered
from betahat.model.summing import merged, refuse_empty, refuse_ids
from betahat.model.unchanged import changed_data
from betahat.sources.base import Batch, Source
from betahat.sources.selection import HeldBatches
from betahat.support.errors import NothingToFitError
from betahat.support.memory import reuse_freed_memory
from betahat.support.threads import ordered_map, together

#: The responses in a slate; and in one that multiplies them by each other, as groups and absorbed factors do.
_WIDE, _NARROW = 256, 12
#: Short data have wider slates, of up to this many responses and values, to spread the cost of Python.
_WIDEST, _VALUES = 2048, 2**19
#: Each slate sums X's own moments again, so it has at least this many responses for each of X's columns.
_TO_A_COLUMN = 5
#: Past this many columns of X, a slate is square, for the solvers of wide fits.
_MOST_FOLDED_TERMS = 128
#: Fewer responses than this do not repay a slate of their own, unless they have so many values and are not very few.
_FEW, _FEW_VALUES, _FEWEST = 12, 2**16, 3
#: The most values that are read into memory for responses with gaps.
_HELD = 2**24
#: The rows that are looked at for missing responses.
_GLANCE = 64


def fit_slates(
    design: Design, source: Source, by: Sequence[str], estimating: Estimating[Errors] | None
) -> tuple[list[Slate], list[Staggered[Errors]], Source]:
    """A response that has no usable rows is in none. Also the rows, as later passes should read them.

    `estimating` finds the errors of responses that are `Staggered`, unless they are classical.
    """
    apart: list[Staggered[Errors]] = []
    everything = (range(len(design.formula.responses)),)
    if not by and not design.formula.absorbed:
        slates, apart = _of_plain_responses(design, source, estimating)
    else:
        sets = everything if len(everything[0]) == 1 else _with_the_same_rows(design, source)
        if not by and len(sets) >= _FEW:
            apart, sets = _set_apart(design, source, sets, estimating)
        parts = _divided(design, sets, max(_NARROW, min(len(design.products), _WIDE)))
        if design.formula.absorbed:
            slates, source = _of_absorbed(parts, source, by, [each.batch for each in apart])
            for slate in slates if source.replayable and source.is_local else ():
                slate.refine(source)
            return slates, apart, source
        slates = [_of_groups(places, part, source, by) for places, part in parts]
    fullest = max([*slates, *(each.first for each in apart[:1])], key=lambda slate: slate.moments.tally.used)
    refuse_empty(fullest.moments)
    slates = [replace(each, moments=each.moments.with_levels_in_order()) for each in slates if each.moments.tally.used]
    if not by:
        refuse_ids(design, fullest.moments.with_levels_in_order())
    if not slates:
        return slates, apart, source
    levels = _shared_levels([*slates, *(each.batch for each in apart[:1])])
    slates = [
        replace(each, moments=each.moments.on_levels(levels), lacks_levels=_lacks(each, levels)) for each in slates
    ]
    if slates[0].coding.width > _MOST_FOLDED_TERMS:
        slates = [part for slate in slates for part in _in_squares(slate)]
    for before, slate in pairwise(() if design.bases else slates):
        if len(slate.places) == len(before.places):
            slate.coding = before.coding.for_responses(slate.design)
    # Threads share out either the groups of a slate, or the slates.
    for _ in ordered_map(lambda slate: slate.first_pass(source.threads), slates, 1 if by else source.threads):
        pass
    for slate in slates if source.replayable else ():
        slate.refine(source)
    return slates, apart, source


def _in_squares(slate: Slate) -> list[Slate]:
    if not slate.moments.folded_away:
        return [slate]
    parts = _divided(slate.design, (range(len(slate.places)),), max(_WIDE, len(slate.design.products)))
    return [
        replace(
            slate,
            places=[slate.places[k] for k in some],
            design=design,
            moments=slate.moments.of_responses(design.layout, some),
        )
        for some, design in parts
    ]


def _shared_levels(slates: Sequence[Slate]) -> tuple[Levels, ...]:
    of_factors = (reduce(or_, each) for each in zip(*(slate.moments.levels for slate in slates), strict=True))
    return tuple(levels.in_order(np.ones(len(levels.values), bool)) for levels in of_factors)


def _lacks(slate: Slate, levels: Sequence[Levels]) -> bool:
    return any(own.values != shared.values for own, shared in zip(slate.moments.levels, levels, strict=True))


@lru_cache(8)
def _divided(design: Design, sets: tuple[Sequence[int], ...], step: int) -> tuple[tuple[Sequence[int], Design], ...]:
    responses = design.formula.responses
    if len(responses) == 1:
        return ((sets[0], design),)
    parts = [places[start : start + step] for places in sets for start in range(0, len(places), step)]
    return tuple((places, design.with_responses(tuple(responses[k] for k in places))) for places in parts)


def _of_groups(places: Sequence[int], design: Design, source: Source, by: Sequence[str]) -> Slate:
    grouped = with_local_shifts(group_moments(design, source, list(by)), source, list(by))
    return Slate(places, design, grouped.moments, groups=grouped.groups(by))


def _of_absorbed(
    parts: Sequence[tuple[Sequence[int], Design]], source: Source, by: Sequence[str], others: Sequence[Slate]
) -> tuple[list[Slate], Source]:
    """`others` have been fitted already."""
    from betahat.model.absorb.fitting import absorb

    def fitted(places: Sequence[int], design: Design, levels: tuple[Levels, ...] | None = None) -> Slate:
        nonlocal source
        found = absorb(design, source, by, levels)
        # Each slate would attach its own codes for every row.
        source = found.source if len(parts) == 1 and not others else source
        return Slate(places, found.design, found.moments, found.effects, found.groups, levels is not None)

    slates, refusals = [], []
    for places, design in parts:
        try:
            slates.append(fitted(places, design))
        except NothingToFitError as refusal:
            refusals.append(refusal)
    if not (slates or others):
        raise refusals[0]
    levels = _shared_levels([*slates, *others])
    return [fitted(each.places, each.design, levels) if _lacks(each, levels) else each for each in slates], source


def for_passes(design: Design, source: Source) -> Source:
    """The rows for one call's passes: in memory, if there are many responses and they fit."""
    count = len(design.formula.responses)
    if count > 1:
        source.keep_for_replay()
        reuse_freed_memory()
    return (source.hold(design.names) if count >= _FEW else None) or source


def _of_plain_responses(
    design: Design, source: Source, estimating: Estimating[Errors] | None
) -> tuple[list[Slate], list[Staggered[Errors]]]:
    """Most responses have the same rows, so that is tried first."""
    rows_read = None
    if not _begins_with_gaps(design, source):
        slates = _accumulate(design, source, (range(len(design.formula.responses)),))
        dropped = {reason for slate in slates for reason in slate.moments.tally.dropped}
        responses = set(columns_in(*design.formula.responses)) if dropped else set()
        if dropped <= {*NOT_CHOSEN, *(f"missing {name}" for name in design.predictors if name not in responses)}:
            return slates, []
        rows_read = slates[0].moments.tally.rows
        source = _held(design, source, rows_read)
    sets = _with_the_same_rows(design, source)
    if len(sets) == 1 and rows_read is not None:
        return slates, []
    apart, sets = _set_apart(design, source, sets, estimating)
    slates = _accumulate(design, source, sets) if sets else []
    if rows_read not in (None, slates[0].moments.tally.rows if slates else source.length):
        raise changed_data()
    return slates, apart


def _set_apart(
    design: Design, source: Source, sets: tuple[Sequence[int], ...], estimating: Estimating[Errors] | None
) -> tuple[list[Staggered[Errors]], tuple[Sequence[int], ...]]:
    """Those responses that share their rows with few others and can be `Staggered`; and the sets that are left."""
    too_few = min(max(_FEW_VALUES // (source.length or 1), _FEWEST), _FEW)
    if len(rare := [places for places in sets if len(places) < too_few]) < _FEWEST:
        return [], sets
    apart = staggered(design, source, sorted(chain(*rare)), estimating)
    # Absorbed copies have only the levels of their own responses' rows.
    levels = _shared_levels([each.batch for each in apart])
    apart = [each for each in apart if not _lacks(each.batch, levels)]
    done = {place for each in apart for place in each.places.tolist()}
    return apart, tuple(left for places in sets if (left := tuple(place for place in places if place not in done)))


def _held(design: Design, source: Source, rows: int) -> Source:
    """In memory, if they are there already or are few."""
    if held := source.held(design.names):
        return held
    return HeldBatches(source, design.names) if source.is_local and rows * len(design.names) <= _HELD else source


def _begins_with_gaps(design: Design, source: Source) -> bool:
    """A glance at responses in memory, which may spare a pass."""
    if not (source.in_memory and source.length) or design.roles.missing == "raise":
        return False
    first = next(source.batches(design.names, _GLANCE))
    if (matrix := first.matrix(design.plain_responses[:_WIDE])) is not None:
        return bool(np.isnan(matrix).any())
    return any(first[name].absent().any() for name in design.plain_responses[:_FEW])


def _accumulate(design: Design, source: Source, sets: tuple[Sequence[int], ...]) -> list[Slate]:
    width = min(_VALUES // source.length, _WIDEST) if source.in_memory and source.length else 0
    places, designs = zip(*_divided(design, sets, max(width, _WIDE, _TO_A_COLUMN * len(design.products))), strict=True)
    designs = tuple(with_state(each, source) if each.bases else each for each in designs)
    lead = len(design.products) + 1

    # Short data are a single batch, so threads also share out the slates.
    threads = source.threads if source.in_memory else 1

    def task(batch: Batch) -> list[Moments]:
        return together(lambda each: batch_moments(each, batch, lead), designs, threads)

    rows = max(designs[0].batch_rows, 8192) if source.in_memory else design.batch_rows
    totals = source.reduce(design.names, task, lambda first, second: list(map(merged, designs, first, second)), rows)
    return list(map(Slate, places, designs, totals))


def _with_the_same_rows(design: Design, source: Source) -> tuple[Sequence[int], ...]:
    """The responses, in sets that are missing in exactly the same rows."""

    def numbered(patterns: Any) -> list[int]:
        seen: dict[Any, int] = {}
        return [seen.setdefault(pattern, len(seen)) for pattern in patterns]

    def task(batch: Batch) -> list[int]:
        if (matrix := batch.matrix(design.plain_responses)) is not None:
            return numbered(map(bytes, np.ascontiguousarray(np.packbits(np.isnan(matrix), 0).T)))
        if design.plain_responses:
            return numbered(np.packbits(batch[name].absent()).tobytes() for name in design.plain_responses)
        columns = map(columns_in, design.formula.responses)
        return numbered(np.packbits(np.any([batch[name].absent() for name in names], 0)).tobytes() for names in columns)

    sets: dict[int, list[int]] = {}
    labels = source.reduce(design.names, task, lambda a, b: numbered(zip(a, b, strict=True)), design.batch_rows)
    for place, number in enumerate(labels):
        sets.setdefault(number, []).append(place)
    return tuple(map(tuple, sets.values()))
