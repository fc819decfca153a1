"""Fitting with absorbed factors: one from per-level sums as the rows stream by, several with the rows in memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.absorb.graph import Factor, Sets, connected_sets, prune
from betahat.absorb.projection import Projector, not_converged
from betahat.absorb.within import (
    AbsorbedModel,
    Effects,
    RestrictedDesign,
    WithinDesign,
    key_columns,
    slopes_coding,
    with_absorbed,
)
from betahat.arrays import Floats
from betahat.chunk import Chunk, feed
from betahat.design.design import Design
from betahat.design.screening import tallied
from betahat.design.state import needs_rows, with_state
from betahat.errors import DataError, UsageError
from betahat.group_moments import LOG_WEIGHTS, NOBS, USED, Grouped, along_groups, group_moments
from betahat.kernels.double import Doubles
from betahat.keyed import Keys
from betahat.model import merged, refuse_empty, refuse_ids, total_squares
from betahat.moments import Layout, Moments, Tally
from betahat.sources.base import Batch, Source
from betahat.sources.selection import HeldSource, collect
from betahat.threads import ordered_map

#: What is within the effects is trusted to this share of a column's spread.
_RESOLUTION = 1e-13
#: Effects are solved for again if a column, or what earlier columns leave of it, has shrunk by this in squares.
_SHRUNK = 1e-4


def fit_absorbed(design: Design, source: Source, singletons: str) -> AbsorbedModel:
    if len(design.formula.responses) > 1:
        raise UsageError(
            "Several responses cannot be used with absorbed factors (|). Make one call for each."
        )
    return (_one_factor if len(design.formula.absorbed) == 1 else _several_factors)(
        design, source, singletons
    )


class _Summed:
    """Moments in which the last blocks are absorbed factors, in terms of the model's centred columns."""

    def __init__(self, design: Design, moments: Moments, absorbed: int) -> None:
        refuse_ids(design, moments)
        self.coding = coding = slopes_coding(design, moments.levels[: len(design.factors)])
        sums = moments.tables[0, 0].hi
        # Only a column that is in no interaction can be centred without changing the model.
        free = np.ones(len(moments.shift), bool)
        free[[column for block in design.layout.blocks[1:] for column in block.columns] + [0]] = False
        self.moments = moments = moments.shifted((moments.shift + sums[0] / sums[0, 0]) * free)
        own = range(len(design.layout.blocks))
        tables = {pair: moments.tables[pair] for pair in design.layout.axes}
        raw = replace(moments, layout=design.layout, tables=tables, levels=tuple(coding.levels)).raw()
        self.gram, self.centres = coding.of_raw(coding.of_raw(raw).T), moments.shift[coding.numeric]
        self.total = raw[0, 0]
        self.weights = [moments.tables[0, b][:, 0, 0] for b in range(len(own), len(own) + absorbed)]
        self.sums = [coding.of_raw(_by_level(moments, own, b)) for b in range(len(own), len(own) + absorbed)]

    def noise(self) -> Floats:
        """The input error of the columns, and the limit of the projection, as absolute errors in the user's units."""
        spread = np.sqrt(np.maximum(np.diagonal(self.gram.hi), 0) / self.total.hi)
        relative, absolute, single = self.moments.noise[self.coding.numeric].T
        absolute = absolute + relative * (spread + np.abs(self.centres)) + _RESOLUTION * spread
        absolute = np.ldexp(absolute, self.moments.exponents[self.coding.numeric])
        return np.vstack([np.zeros(3), np.column_stack([0 * relative, absolute, single])])


def _by_level(moments: Moments, own: range, absorbed: int) -> Doubles:
    """levels × raw columns."""
    parts = []
    for block in own:
        axes = moments.layout.axes[block, absorbed]
        at = axes.index(moments.layout.blocks[absorbed].factors[0])
        order = [at, *(axes.index(factor) for factor in moments.layout.blocks[block].factors), -2, -1]
        table = moments.tables[block, absorbed]
        parts.append(
            table.map(lambda half, order=order: half.transpose(order).reshape(half.shape[order[0]], -1))
        )  # type: ignore[misc]
    return (
        parts[0]
        if len(parts) == 1
        else Doubles(np.hstack([p.hi for p in parts]), np.hstack([p.lo for p in parts]))
    )


def _nothing_left() -> DataError:
    return DataError(
        "Every row is a singleton, alone in its level of an absorbed factor, so nothing is left to fit. "
        "Absorb a factor whose levels have several rows."
    )


def _one_factor(design: Design, source: Source, singletons: str) -> AbsorbedModel:
    by = key_columns(design)[0]
    if needs_rows(design) and singletons == "drop":
        source.keep_for_replay()
        counted = group_moments(design.only_rows(), source, by, crossed=False)
        state = with_state(
            RestrictedDesign(design, [counted.keys[counted.counts[:, NOBS] > 1]]), source
        ).state
        design = design.with_state(state)
    elif design.bases:
        design = with_state(design, source)
    grouped = group_moments(design, source, by, crossed=False)
    refuse_empty(grouped.moments)
    kept = grouped.counts[:, NOBS] > (singletons == "drop")
    if not kept.any():
        raise _nothing_left()
    moments, counts = grouped.moments, grouped.counts[kept].sum(0)
    lone = moments.tally.used - int(counts[USED])
    dropped = moments.tally.dropped | ({"a singleton level": lone} if lone else {})
    tally = Tally(
        moments.tally.rows, int(counts[USED]), int(counts[NOBS]), float(counts[LOG_WEIGHTS]), dropped
    )
    summed = _Summed(design, _with_levels_of(grouped, kept), 1)
    means = summed.sums[0] / summed.weights[0][:, None]
    side, exponent = summed.coding.width + 1, summed.moments.exponent

    # Singletons add the same to the total and to the part between levels, so they cancel.
    def between(levels: np.ndarray) -> Moments:
        columns = [feed(means[:, k]) for k in range(side)]
        chunk = Chunk(Layout.dense(side + 1), columns, levels.copy(), feed(summed.weights[0]))
        return chunk.moments(shift=False).rescaled(np.zeros(side + 2, np.int64))

    among_kept = between(kept)
    gram = Doubles.zeros(side + 1, side + 1)
    gram[1:, 1:] = (
        summed.gram - (between(grouped.counts[:, USED] > 0) if lone else among_kept).tables[0, 0][1:, 1:]
    )
    gram[0, 0] = among_kept.tables[0, 0][0, 0]
    overall = float((total_squares(among_kept, True) + gram[-1, -1]).hi)
    totals = summed.weights[0].hi[kept]
    effects = Effects([grouped.keys[kept]], [means[kept].T], summed.centres, exponent, [[0]], totals)
    within = WithinDesign(design, tuple(summed.coding.levels), effects, summed.noise())
    units = None if exponent is None else exponent[[0, *summed.coding.numeric, -1]]
    dense = Moments(
        Layout.dense(side + 1), {(0, 0): gram}, (), np.zeros(side + 1), units, within.noise, tally
    )
    return AbsorbedModel.of(within, dense, overall)


def _with_levels_of(grouped: Grouped, kept: np.ndarray) -> Moments:
    """The moments, with only those levels of the regressors that the kept groups have."""
    moments = grouped.moments
    if not moments.levels:
        return moments
    last = len(moments.layout.blocks) - 1
    among_kept = along_groups(moments, lambda half: half[kept])
    among_kept.tables = dict(sorted(among_kept.tables.items(), key=lambda item: item[0][1] != last))
    return moments.on_levels(among_kept.with_levels_in_order().levels)


def _several_factors(design: Design, source: Source, singletons: str) -> AbsorbedModel:
    source.require_local("Absorbing several factors")
    whole = collect(source, design.names)
    held = (
        source if source.in_memory else HeldSource({name: whole[name] for name in design.names}, whole.length)
    )
    held.threads = source.threads
    coded = list(
        ordered_map(
            lambda names: Keys.of([whole[name] for name in names]), key_columns(design), source.threads
        )
    )
    keep, (weights, freq) = design.present(whole), design.weights(whole)
    anything = keep.any()
    factors = prune(coded, keep, freq, singletons)
    if anything and not keep.any():
        raise _nothing_left()
    source.attached = held.attached = {factor.keys: factor.codes for factor in factors}
    restricted = RestrictedDesign(design, [factor.keys for factor in factors])
    if design.bases:
        design = design.with_state(with_state(restricted, held).state)
        restricted = RestrictedDesign(design, restricted.keys)
    moments = _level_sums(restricted, held)
    refuse_empty(moments)
    summed = _Summed(design, moments.with_levels_in_order(len(design.factors)), len(factors))
    sets = connected_sets(factors)
    set_counts = [
        [sets[a, b].count if (a, b) in sets else 0 for b in range(len(factors))] for a in range(len(factors))
    ]
    exponent = summed.moments.exponent
    if freq is not None:
        weights = freq if weights is None else weights * freq
    weights = None if weights is None else np.ldexp(weights, -summed.moments.exponents[-1])
    largest = next(iter(sets))[0]
    projector = Projector(factors, sets, weights, summed.weights[largest].hi, source.threads)
    squares, noise = np.diagonal(summed.gram.hi), summed.noise()
    overall = float(total_squares(summed.moments, True).hi)

    def less(values: list[Doubles]) -> WithinDesign:
        effects = Effects(
            restricted.keys,
            values,
            summed.centres,
            exponent,
            set_counts,
            null=partial(_null_vector, projector),
        )
        return WithinDesign(design, tuple(summed.coding.levels), effects, noise)

    def rows_of(within: WithinDesign) -> Floats:
        return np.ldexp(within.chunk(held.attach(whole)).columns[0][0], -within.units()).T

    def fitted(within: WithinDesign) -> AbsorbedModel:
        dense = held.reduce(
            design.names,
            lambda batch: within.chunk(batch).moments(shift=False),
            Moments.__add__,
            within.batch_rows,
        )
        return AbsorbedModel.of(within, replace(dense, tally=moments.tally), overall)

    nothing = [Doubles(np.broadcast_to(0.0, (len(squares), len(factor.keys)))) for factor in factors]
    found = projector.solve(
        [each.hi for each in summed.sums],
        lambda explained: 1e-20 * np.maximum(squares - explained, _SHRUNK * squares),
        lambda: rows_of(less(nothing)),
    )
    model = fitted(less([Doubles(each.T) for each in _normalised(found, factors, sets)]))
    units = 2 * (model.solution.exponents[:-1] - summed.moments.exponents[summed.coding.numeric])
    left = np.ldexp(
        np.append(model.solution.pivots, model.solution.rss.hi),
        units + model.solution.exponents[-1] - summed.moments.exponents[-1],
    )
    if (left >= _SHRUNK * squares).all() and not projector.used_library:
        return model
    # Once more on what is left, which is summed exactly, so that errors are now relative to that.
    first = model.design
    rest = _level_sums(first, held).rescaled(
        np.append(summed.moments.exponents[[0, *summed.coding.numeric]], summed.moments.exponents[-1])
    )
    sums = [rest.tables[0, 1 + f].hi[:, 1:, 0] for f in range(len(factors))]
    found = projector.solve(
        sums, lambda explained: np.maximum(1e-28 * squares, 1e-22 * explained), lambda: rows_of(first)
    )
    moved = sum(np.einsum("ij,ij->j", a, b) for a, b in zip(found, sums, strict=True))
    if not (moved <= 1e-12 * squares).all():
        raise not_converged()
    return fitted(
        less(
            [
                old + new.T
                for old, new in zip(first.effects.values, _normalised(found, factors, sets), strict=True)
            ]
        )
    )


def _level_sums(design: RestrictedDesign, source: Source) -> Moments:
    """One pass for the moments, and for every column's sum at each absorbed level."""
    sizes = list(map(len, design.keys))

    def task(batch: Batch) -> Moments:
        codes = design.codes(batch)
        if isinstance(design, WithinDesign):
            return with_absorbed(replace(design.chunk(batch, halves=2), levels=()), codes, sizes).moments(
                shift=False
            )
        chunk = design.chunk(batch)
        design.refuse_too_wide(chunk.levels)
        chunk.keep &= codes[0] >= 0
        return tallied(design, batch, chunk, with_absorbed(chunk, codes, sizes).moments())

    add = Moments.__add__ if isinstance(design, WithinDesign) else partial(merged, design)
    return source.reduce(design.names, task, add, max(design.batch_rows, 8 * sum(sizes)))


def _normalised(
    effects: list[Floats], factors: Sequence[Factor], sets: dict[tuple[int, int], Sets]
) -> list[Floats]:
    """With each smaller factor's first level in each connected set at 0, and the largest factor making up for it."""
    largest = next(iter(sets))[0]
    for (larger, smaller), connected in sets.items():
        if larger == largest:
            order = factors[smaller].keys.order()
            names, firsts = np.unique(connected.of_smaller[order], return_index=True)
            base = np.zeros_like(effects[smaller])
            base[names] = effects[smaller][order[firsts]]
            effects[smaller] = effects[smaller] - base[connected.of_smaller]
            effects[largest] += base[0] if connected.count == 1 else base[connected.of_larger]
    return effects


def _null_vector(projector: Projector) -> list[Floats]:
    """Random effects, less what the rows recover of them."""
    rng, factors = np.random.default_rng(0), projector.factors
    null, kept = [rng.standard_normal(len(factor.keys)) for factor in factors], factors[0].codes >= 0
    weights = kept * (1.0 if projector.row_weights is None else np.nan_to_num(projector.row_weights))
    for _ in range(2):
        rows = np.sum([entries[factor.codes] for entries, factor in zip(null, factors, strict=True)], 0)
        sums = [np.bincount(factor.codes[kept], (rows * weights)[kept])[:, None] for factor in factors]
        goal = np.array([1e-18 * (rows * weights) @ rows])
        found = projector.solve(sums, lambda _, goal=goal: goal, lambda rows=rows: rows[None])  # type: ignore[misc]
        null = [entries - part[:, 0] for entries, part in zip(null, found, strict=True)]
    return null
