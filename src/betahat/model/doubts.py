"""Which fits of a batch the moments leave in doubt, and what a second pass makes of them.

This is `refining` with an axis of fits, so that a million doubtful fits cost no call each.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.algebra.scaling import Scaling
from betahat.algebra.solution import ARITHMETIC, Solution, System, solve
from betahat.design.values import NO_SHARE, WHOLE_SHARE
from betahat.kernels import eliminate as kernel
from betahat.kernels.double import Doubles
from betahat.model.absorber import NOTHING, Absorber
from betahat.model.model import Model
from betahat.model.near_dependencies import ROUNDED, near_dependencies
from betahat.model.notes import near_dependency_note
from betahat.model.refining import FEWEST_DIGITS, FREE_MARGIN, LEVERAGE_ERROR, MOST_COLUMNS, NEARLY_LOST, has_coarse_rss
from betahat.support.arrays import Array, Floats, Integers, Mask

Kinship = Callable[[], Integers | None]

#: No near dependency hides among columns whose variances are inflated by less than this.
MOST_INFLATION = 1e5
#: The fits that are examined for near dependencies.
_EXAMINED = 8
#: A tolerance this many times the input's noise is set by the moments' own error.
_COARSE = 4.0


def some_of(solution: Solution, fits: Any) -> Solution:
    """Of a batch; or with `fits` as None, one fit as a batch."""
    noise = None if solution.input_noise is None else solution.input_noise[fits]
    scaling = solution.scaling
    if scaling.columns.ndim > 1:
        scaling = Scaling(scaling.columns[fits], scaling.weights)
    return Solution(solution.rows[fits], solution.report[:, fits], solution.terms, scaling, noise)


def _inaccurate(solution: Solution, df: Array) -> Mask:
    error = solution.report[kernel.ERROR, :, -1] * 10.0**FEWEST_DIGITS
    suspect = np.asarray(~(error * error <= solution.variance(df)))
    if suspect.any():
        suspect &= solution.kept.any(1)
        suspect[suspect] = some_of(solution, suspect).digits(df[suspect]) < FEWEST_DIGITS
    return suspect


def _unresolved(first: Solution, kinship: Kinship) -> Mask:
    """fits × columns: those that are aliased, but may only be too fine for the moments."""
    if first.full_rank:
        return np.zeros(first.pivots.shape, bool)
    nearly_lost = first.kept & (np.sqrt(first.pivots) < NEARLY_LOST * first.lengths[:, :-1])
    if not nearly_lost.any() or (relations := kinship()) is None:
        return np.zeros_like(nearly_lost)
    return np.asarray(~first.kept & (nearly_lost @ (relations == kernel.PARENT).T))


def in_doubt(first: Solution, df: Array, total_squares: Floats, kinship: Kinship) -> Mask:
    """For fits of one response each. A constant response leaves nothing to find."""
    if first.terms > MOST_COLUMNS:
        return np.zeros(len(df), bool)
    unsure_rss = (df > 0) & ((first.rss.hi == 0) | has_coarse_rss(first))
    suspect = (unsure_rss | _inaccurate(first, df)) & (total_squares > 0)
    return np.asarray(suspect if first.full_rank else suspect | _unresolved(first, kinship).any(1))


def free_response(
    first: Solution,
    fits: Array,
    orthogonal: Floats,
    response: Floats,
    weights: Floats | None,
    fitted: Any,
    of_effects: Floats | float = 0.0,
) -> Floats:
    """√(1 - leverage)·y, from X's columns under the M of each row's fit. Rows that it has not `fitted` keep their y."""
    pivots = np.where(first.kept, first.pivots, np.inf)
    leverage = ((orthogonal**2 / pivots.T[:, fits]).sum(0) + of_effects) * (1.0 if weights is None else weights)
    return np.asarray(np.sqrt(np.where(fitted, np.abs(1 - leverage) + LEVERAGE_ERROR, 1.0)) * response)


def second_solution(
    first: Solution,
    applied: Doubles,
    sums: Doubles,
    free_squares: Floats,
    df: Array,
    kinship: Kinship,
    absorber: Absorber = NOTHING,
) -> tuple[Solution, Mask, Mask]:
    """The new solutions; which are better than the first; and which would gain from other combinations.

    `sums` are the moments of the combinations `applied` (fits × columns × columns): each fit's own M, or that of a
    fit much like it. `free_squares` are Σ w·(1 - leverage)·y².
    """
    assert first.input_noise is not None
    terms, lengths = first.terms, first.lengths
    used = np.column_stack([first.kept | _unresolved(first, kinship), np.ones(len(df), bool)])
    free = FREE_MARGIN * np.sqrt(free_squares) / np.where(lengths[:, -1] > 0, lengths[:, -1], 1.0)
    inputs = first.input_noise * np.column_stack([~first.kept, np.where(first.rss.hi > 0, 1.0, np.minimum(free, 1))])
    arithmetic = (ARITHMETIC + absorber.resolution) * (np.abs(applied.hi) @ lengths[..., None])[..., 0]
    # The solver takes one noise for all the fits, so each combination is measured in units of its own error.
    errors = np.where(inputs + arithmetic > 0, inputs + arithmetic, 1.0)
    units = np.exp2(np.rint(np.log2(errors)))
    scales = used / units
    noise = np.outer(np.ones(terms + 1), [0.0, 1.0, 0.0])
    noise[:-1, 2] = np.clip(np.where(used, arithmetic / errors, 1.0).min(0), NO_SHARE, WHOLE_SHARE)[:-1]
    scaled = sums.map(lambda half: np.triu(half) * scales[:, :, None] * scales[:, None])
    second = solve(System.bare(scaled, terms, np.ones(len(df)), noise))

    steps = second.rows.map(lambda half: half * units[:, :, None] / units[:, None])
    rows = steps[:, :, :1] * applied[:, :1]
    for k in range(1, terms + 1):
        rows = rows + steps[:, :, k, None] * applied[:, None, k]
    # A null vector stays as it is, cleared of rounding.
    null = np.column_stack([~second.kept, np.zeros(len(df), bool)])
    rows[null] = first.rows[null]
    report = first.report.copy()
    report[[kernel.PIVOT, kernel.PIVOT_LOW]] = second.report[[kernel.PIVOT, kernel.PIVOT_LOW]] * units * units
    better = replace(first, rows=rows, report=report)
    overturned = (first.report[kernel.PIVOT] == 0) & (report[kernel.PIVOT] > 0)
    report[kernel.TOLERANCE, overturned] = (second.tolerances * units)[overturned]
    _describe(better, second.report[kernel.ERROR, :, -1] * units[:, -1])

    df = df + first.kept.sum(1) - second.kept.sum(1)
    gains = bool(absorber) or overturned.any(1) | has_coarse_rss(first) | (better.digits(df) > first.digits(df))
    improved = np.asarray((second.kept >= first.kept).all(1) & gains)
    assert second.input_noise is not None
    unclear = (second.rss.hi == 0) & (second.tolerances[:, -1] > _COARSE * second.input_noise[:, -1])
    return better, improved, (df > 0) & np.where(second.rss.hi == 0, unclear, _inaccurate(second, df))


def _describe(solution: Solution, second_error: Floats) -> None:
    """Bring the report into line with new rows and pivots, as `Solution.refined` does."""
    report, kept, rows = solution.report, solution.kept, solution.rows.hi
    report[kernel.IDENTIFIED] = ~((rows[:, :-1] != 0) & ~kept[..., None]).any(1)
    report[kernel.INVERSE] = (rows[:, :-1] ** 2 / np.where(kept, solution.pivots, np.inf)[..., None]).sum(1)
    condition = (np.sqrt(report[kernel.INVERSE]) * solution.lengths).sum(1)
    sizes, residual = (np.abs(rows[:, -1]) * solution.lengths).sum(1), np.sqrt(solution.rss.hi)
    report[kernel.ERROR, :, -1] = second_error + 2 * ARITHMETIC * (sizes + condition * residual)
    slack = np.sqrt(ARITHMETIC * sizes * (2 * residual + ARITHMETIC * sizes))
    report[kernel.TOLERANCE, :, -1] = np.where(residual > 0, slack, report[kernel.TOLERANCE, :, -1])


def nearly_dependent(solution: Solution, grams: Callable[[], Floats], constant: int | None) -> Mask:
    """A screen for `near_dependencies`: the fits in which the other columns explain almost all of one."""
    terms, inverse = solution.terms, np.abs(solution.inverse_diagonal)
    suspect: Mask = np.einsum("ij,ij->i", np.sqrt(inverse), solution.lengths[:, :terms]) * ROUNDED > 1
    if suspect.any():
        gram, columns = grams()[suspect], np.arange(terms)
        squares = gram[:, columns, columns]
        if constant is not None:
            sums = gram[:, np.minimum(constant, columns), np.maximum(constant, columns)]
            squares = squares - sums * sums / squares[:, constant, None]
        suspect[suspect] = (inverse[suspect] * squares > MOST_INFLATION).any(1)
    return suspect


def cautions(suspects: Integers, model_of: Callable[[int], Model], noun: str) -> tuple[str, ...]:
    """The notes on near dependencies of a few of these fits, one for each column."""
    examined: Iterable[int] = suspects[:: len(suspects) // _EXAMINED + 1].tolist()
    notes: dict[str, str] = {}
    for model in map(model_of, examined):
        for near in near_dependencies(model):
            note = f"In at least one {noun}: {near_dependency_note(model, near)}"
            notes.setdefault(model.coding.names[near.column], note)
    return tuple(notes.values())
