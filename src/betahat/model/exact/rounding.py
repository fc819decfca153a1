"""The exact elimination rounded into the engine's own solution, from which all inference then follows."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import add
from typing import Any

import numpy as np
from flint import fmpq

from betahat.algebra.solution import Solution
from betahat.kernels import eliminate as kernel
from betahat.kernels.double import Doubles
from betahat.model.exact.budget import too_large
from betahat.model.exact.elimination import Eliminated
from betahat.model.exact.rationals import ExactNumbers, halves
from betahat.model.model import Model
from betahat.model.rows import Rows
from betahat.sources.base import Batch, Column, Numbers, Source
from betahat.support.arrays import Floats
from betahat.support.classes import record
from betahat.support.errors import DataError

#: The share of the RSS by which rounding the data to float64 may move it, for them to count as the same.
_MOST_DRIFT = 1e-2


@record()
class _RoundedSolution(Solution):
    #: The diagonal of the inverse, whose low half lets each standard error be rounded only once.
    inverse: Doubles | None = None

    def standard_errors(self, df: Any) -> Floats:
        if self.inverse is None or not (df > 0 and self.rss.hi > 0):
            return super().standard_errors(df)
        errors = _root(self.inverse[: self.terms]) * _root(self.rss / df)
        return self.in_user_units(np.where(self.kept, errors.hi, np.nan))


def _root(squares: Doubles) -> Doubles:
    """One step of Newton's method from float64's root."""
    root = np.sqrt(squares.hi)
    return (squares / root + root) * 0.5


def _doubles(value: Any, exponent: Any) -> tuple[float, float]:
    try:
        high, low = halves(value * fmpq(2) ** int(exponent))
    except OverflowError:
        high = low = 0.0
    if value and abs(high) < 1e-300:
        raise too_large("The answer has parts too large or small for float64 to show", "Rescale the columns")
    return high, low


def _solution(approximate: Solution, exact: Eliminated) -> Solution:
    side, terms, scaling = len(exact.pivots), approximate.terms, approximate.scaling
    rows, report = np.zeros((side, side, 2)), approximate.report.copy()
    report[kernel.IDENTIFIED], report[kernel.INVERSE], report[kernel.ERROR] = 1.0, 0.0, 0.0
    for i, (row, pivot) in enumerate(zip(exact.rows, exact.pivots, strict=True)):
        rows[i, : i + 1] = [_doubles(entry, scaling.columns[j] - scaling.columns[i]) for j, entry in enumerate(row)]
        report[[kernel.PIVOT, kernel.PIVOT_LOW], i] = _doubles(pivot, -scaling.of_squares(i))
        if i < terms and not pivot:
            report[kernel.IDENTIFIED, rows[i, :, 0] != 0] = 0.0
    combinations = Doubles(*np.moveaxis(rows, -1, 0).copy())
    inverse = None
    if len(kept := np.flatnonzero(report[kernel.PIVOT, :terms])):
        pivots = Doubles(report[kernel.PIVOT, kept, None], report[kernel.PIVOT_LOW, kept, None])
        inverse = (combinations[kept] / pivots * combinations[kept]).sum()
        report[kernel.INVERSE] = inverse.hi
    # New rows come as floats, so a dependency holds in them only to float64's precision.
    sizes = np.abs(combinations.hi) @ approximate.lengths
    report[kernel.TOLERANCE] = np.append(kernel.SAVED_DIGITS * sizes[:-1], 2.0**-95 * sizes[-1])
    return _RoundedSolution(combinations, report, terms, approximate.scaling, inverse=inverse)


def rounded(approximate: Model, exact: Eliminated, total_squares: Any, source: Source) -> Model:
    model = replace(approximate, solution=_solution(approximate.solution, exact), refined=True)
    model.total_squares = Doubles(*_doubles(total_squares, -model.solution.scaling.of_squares()))
    # Later passes round a formula's constants and centres to float64. That must not look like changed data.
    rss, drift = float(model.solution.rss.hi), _drift(model, source, lambda batch: batch)
    # Nor must rows that are supplied again, and so read as floats, unless that spoils their residuals.
    with suppress(DataError):
        as_floats = _drift(model, source, _as_floats)
        if as_floats < _MOST_DRIFT * (rss or float(model.total_squares.hi) or math.inf):
            drift = max(drift, as_floats)
    if drift > 1e-12 * rss:
        model.solution.tolerances[-1] += 2 * math.sqrt(drift)
    return model


def _drift(model: Model, source: Source, seen: Callable[[Batch], Batch]) -> float:
    """How far the RSS of a later pass is from the exact one."""
    squares = source.reduce(
        model.design.names, lambda batch: Rows(model, seen(batch)).checksum().squares.item(), add, 2**16
    )
    return abs(float(squares - model.solution.rss.hi))


def _as_floats(batch: Batch) -> Batch:
    def column(name: str) -> Column:
        held = batch[name]
        return Numbers(held.values) if isinstance(held, ExactNumbers) else held

    return Batch(batch.start, batch.length, column, batch.place)
