"""One fit for each row's window."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Moments, Tally
from betahat.design.choosing import chosen
from betahat.design.coding import Coding, coding_of
from betahat.design.design import Design
from betahat.design.screening import reasons, row_counts, tallied
from betahat.kernels.double import Doubles
from betahat.model.doubts import cautions
from betahat.model.fit_arrays import DWARFED, FitArrays
from betahat.model.model import fit_model
from betahat.model.summing import refuse_empty, refuse_ids
from betahat.model.window_refining import refine_windows
from betahat.model.window_solver import WindowSolver
from betahat.model.window_sums import DecayedSums, WindowSums
from betahat.model.windows import Span, Windows, windows_of
from betahat.sources.base import Batch, Source
from betahat.sources.selection import HeldSource, collect, subset, taken
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.classes import record
from betahat.support.errors import UsageError
from betahat.support.threads import available_threads, together


@record(frozen=True)
class Rolled:
    """Fit k is of the window that ends at input row k."""

    names: tuple[str, ...]
    arrays: FitArrays
    dropped: dict[str, int]
    #: Each row's prediction from the latest window that ends before it.
    predicted: Floats
    table: HeldSource
    bounds: Windows


def fit_windows(
    design: Design,
    source: Source,
    window: int | Span | None,
    time: str | None,
    by: list[str],
    min_rows: int | None,
    halflife: Fraction | Span | None,
) -> Rolled:
    if halflife is not None and design.roles.sigma is not None:
        raise UsageError("sigma= fixes each row's weight, so it cannot fade. Use weights=, or a window for halflife=.")
    whole = collect(source, design.names)
    wanted = None if design.where is None else chosen(design.where, whole)
    bounds = windows_of(design.as_chosen(whole), wanted, window, halflife, time, by)
    batch = whole if bounds.order is None else subset(whole, bounds.order)
    chunk = design.chunk(batch)
    design.refuse_too_wide(chunk.levels)
    overall = tallied(design, batch, chunk, chunk.moments(lead=1)).with_levels_in_order()
    tally, unplaced = overall.tally, np.zeros(whole.length, bool)
    if bounds.order is not None and batch.length < whole.length:
        unplaced = ~_placed(np.ones(batch.length, bool), bounds.order, whole.length)
        tally += Tally(whole.length - batch.length, dropped=reasons(design, whole, ~unplaced))
    refuse_empty(replace(overall, tally=tally))
    refuse_ids(design, overall)
    chunk.recode(overall.levels)
    coding = coding_of(design, overall.levels)
    solver = _solved(coding, batch, chunk, overall, bounds, min_rows, source.threads)
    results, predicted = solver.results, solver.predicted
    if overall.scaling.response:
        predicted = np.ldexp(predicted, overall.scaling.response)
    if (known := design.known_part(batch)) is not None:
        predicted += known
    table = HeldSource({name: whole[name] for name in design.names}, whole.length)
    results.cautions = cautions(
        np.flatnonzero(solver.near), lambda k: fit_model(design, rows_of_window(table, bounds, k))[0], "window"
    )
    if bounds.order is not None:
        results, predicted = (
            _in_input_order(results, bounds.order, whole.length),
            _placed(predicted, bounds.order, whole.length),
        )
        if wanted is not None:
            results.unfitted = (("where= leaves the row out", ~wanted), *results.unfitted)
        results.unfitted += (("the row's time or key is missing", unplaced),)
    return Rolled(coding.names, results, tally.dropped, predicted, table, bounds)


def rows_of_window(table: HeldSource, bounds: Windows, place: int) -> HeldSource:
    rows = np.arange(bounds.starts[place], bounds.stops[place])
    rows = rows if bounds.order is None else bounds.order[rows]
    return HeldSource({name: taken(table.column(name, 0, table.length), rows) for name in table.names}, len(rows))


def _solved(
    coding: Coding,
    batch: Batch,
    chunk: Chunk,
    overall: Moments,
    bounds: Windows,
    min_rows: int | None,
    threads: int | None,
) -> WindowSolver:
    design, first, results = coding.design, coding.intercept_first, FitArrays.empty(batch.length, coding.width)
    counts = None if design.roles.freq is None else row_counts(design, batch, chunk.keep)[0]
    sums = _sums(coding, chunk, overall, bounds, counts, threads)
    before = None if counts is None else np.append(0, np.cumsum(counts)).astype(np.int64)
    results.effective = np.empty(batch.length) if bounds.decay else None
    early = ~bounds.full
    ahead = design.chunk(batch, responses=False)
    ahead.recode(overall.levels)
    ahead.keep[bounds.openings] = False
    predictors = coding.columns(ahead, overall.scaling, first)
    solver = WindowSolver(coding, overall, bounds, predictors, ahead.keep, results, early)

    def fit_share(fits: slice) -> None:
        starts, stops = sums.starts[fits], sums.stops[fits]
        if before is not None:
            starts, stops = before[starts], before[stops]
        np.subtract(stops, starts, out=results.nobs[fits])
        if min_rows is not None:
            early[fits] = results.nobs[fits] < min_rows
        for block in sums.blocks(fits):
            solver.fit(block)

    together(fit_share, sums.shares(threads or available_threads()), threads)
    if not bounds.decay:
        refine_windows(solver, sums, threads)
    results.withhold("the window is not yet full" if min_rows is None else "fewer rows than min_rows", early)
    if solver.lost.any():
        results.withhold(DWARFED, solver.lost)
    if first != sorted(first):
        results.coef, results.se = (values[:, np.argsort(first)] for values in (results.coef, results.se))
    return solver


def _sums(
    coding: Coding, chunk: Chunk, overall: Moments, bounds: Windows, counts: Floats | None, threads: int | None
) -> WindowSums:
    """Over the usable rows alone: X without its intercept, then y, in working units."""
    intercept, starts, stops = coding.design.formula.intercept, bounds.starts, bounds.stops
    kept: slice | Array = slice(None)
    if overall.tally.used < len(chunk.keep):
        before = np.append(0, np.cumsum(chunk.keep))
        starts, stops, kept = before[starts], before[stops], chunk.keep
    wanted = [*coding.intercept_first[intercept:], coding.width]
    columns = [feed(column[kept]) for column in coding.columns(chunk, overall.scaling, wanted)]
    weights = None if chunk.weights is None else Doubles(*chunk.weights[:2])[kept].scaled(-overall.scaling.weights)
    if bounds.decay is None:
        return WindowSums(columns, None if weights is None else feed(weights), starts, stops, intercept)
    epochs, decays = bounds.decay.of_rows(kept, threads)
    decayed = feed(decays if weights is None else weights.hi * decays)
    frequencies = np.zeros(0) if counts is None else np.ascontiguousarray(counts)
    return DecayedSums(columns, decayed, starts, stops, intercept, epochs, decays, frequencies)


def _placed(values: Array, order: Integers, length: int) -> Array:
    placed = np.full((length, *values.shape[1:]), np.nan if values.dtype.kind == "f" else 0, values.dtype)
    placed[order] = values
    return placed


def _in_input_order(results: FitArrays, order: Integers, length: int) -> FitArrays:
    arrays: dict[str, Any] = {
        name: _placed(getattr(results, name), order, length) for name in ("coef", "se", "nobs", "rank", "sigma", "r2")
    }
    return replace(
        results,
        **arrays,
        effective=None if results.effective is None else np.nan_to_num(_placed(results.effective, order, length)),
        unfitted=tuple((text, _placed(mask, order, length)) for text, mask in results.unfitted),
    )
