"""The second pass, over the columns as the first one orthogonalised them.

Moments resolve a residual to about 1e-14 of the columns that cancel in it. This pass computes the residuals
themselves, so it recovers lost digits, and tells a residual that is merely that small from one that is rounding.
"""

import math

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Layout, Moments
from betahat.algebra.solution import ARITHMETIC, Solution, System, solve
from betahat.design.coding import Coding
from betahat.design.design import Design
from betahat.design.values import NO_SHARE, WHOLE_SHARE
from betahat.kernels import eliminate as kernel
from betahat.kernels.double import Doubles
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Floats, Integers, Mask
from betahat.support.classes import record

#: Below this estimate of the digits, which is cautious by two or three, a second pass recovers them.
FEWEST_DIGITS = 13.0
MOST_COLUMNS = 500
#: If no more than this share of a column's length is left, the moments may not resolve its next power.
NEARLY_LOST = 1e-10
LEVERAGE_ERROR = 2.0**-48
#: Allows for rows whose terms are larger than their response.
FREE_MARGIN = 16.0
#: An absorbed fit gets the pass only if its residual is within this factor of what rounding could leave.
_NEARLY_EXACT = 1e4
#: A residual that is this many times as long as the moments can resolve has a dozen digits in its square.
_CLEAR_OF_ARITHMETIC = 1e6


def nearly_exact(solution: Solution) -> Mask:
    return np.asarray(np.sqrt(solution.rss.hi) <= _NEARLY_EXACT * solution.tolerances[..., -1])


def has_coarse_rss(solution: Solution) -> Mask:
    """Whether the moments' own error may reach the RSS's twelfth digit, as it does beside one vast y that is fitted."""
    assert solution.input_noise is not None
    rss, arithmetic = solution.rss.hi, solution.tolerances[..., -1] - solution.input_noise[..., -1]
    return np.asarray((rss > 0) & (rss <= np.square(_CLEAR_OF_ARITHMETIC * arithmetic)))


def slack_of(first: Solution) -> Floats:
    """How far another pass may find each residual from the first's. Extreme weights can make a coarse RSS worse."""
    slack = first.tolerances.copy()
    slack[..., -1] = np.maximum(slack[..., -1], has_coarse_rss(first) * np.sqrt(first.rss.hi) / 3)
    return slack


def _may_have_coarse_rss(first: Solution) -> bool:
    """A screen for one fit, without NumPy's calls."""
    rss, tolerance = first.report.item(kernel.PIVOT, -1), first.report.item(kernel.TOLERANCE, -1)
    return bool(math.sqrt(rss) <= _CLEAR_OF_ARITHMETIC * tolerance)


def second_pass(model: Stack, source: Source) -> Solution | None:
    """A better solution, or the same if it proves exact. None if there is no need for one or none is found."""
    first = model.solution
    rank = first.terms if first.full_rank else int(np.count_nonzero(first.pivots))
    df = model.moments.tally.nobs - rank - model.absorber.ranks.item()
    doubtful = [] if first.full_rank else _unresolved(model.design, model.coding, first)
    seems_exact = df > 0 and first.report.item(kernel.PIVOT, -1) == 0
    is_coarse = df > 0 and _may_have_coarse_rss(first) and bool(has_coarse_rss(first))
    if model.absorber:
        needed = df > 0 and bool(nearly_exact(first))
    else:
        needed = bool(doubtful) or seems_exact or is_coarse or not first.is_accurate(FEWEST_DIGITS, df)
    if rank > MOST_COLUMNS or not needed:
        return None
    used = np.array(sorted([*np.flatnonzero(first.kept), *doubtful, first.terms]))
    sums, free_squares = _Pass(model, used).run(source)
    system = System.dense(sums, len(used) - 1, constant=False)
    free_share = _free_share(free_squares, first) if seems_exact else 1.0
    system.noise = _noise(first, used, free_share, model.absorber.resolution)
    system.noise[:, 1] /= math.sqrt(system.totals)
    second = solve(system)
    if not second.kept[first.kept[used[:-1]]].all():
        return None
    better = first.refined(second, used)
    overturned = better.report[kernel.PIVOT, first.report[kernel.PIVOT] == 0].any()
    if overturned or is_coarse or model.absorber or better.digits(df) > first.digits(df):
        return better
    return first if seems_exact else None


def _unresolved(design: Design, coding: Coding, first: Solution) -> list[int]:
    """Aliased columns that may only be too fine for the moments, as the cube of ten minutes of timestamps is."""
    from betahat.design.kinship import kinship_of

    nearly_lost: Mask = first.kept & (np.sqrt(first.pivots) < NEARLY_LOST * first.lengths[:-1])
    if not nearly_lost.any() or (kinship := kinship_of(design, coding.terms)) is None:
        return []
    return [int(i) for i in np.flatnonzero(~first.kept) if nearly_lost[kinship[i] == kernel.PARENT].any()]


def _noise(first: Solution, used: Integers, free_share: float, resolution: float) -> Floats:
    """That of the combinations, with the length of each one's error in place of the error in a row."""
    assert first.input_noise is not None
    inputs = first.input_noise[used] * np.append(~first.kept[used[:-1]], free_share)
    arithmetic = (ARITHMETIC + resolution) * np.abs(first.rows.hi[used]) @ first.lengths
    noise = np.outer(inputs + arithmetic, [0, 1, 0])
    # What a doubtful column's inputs are trusted to decides whether it is kept, but not whether the fit is exact.
    doubtful = np.flatnonzero(inputs[:-1])
    noise[doubtful, 2] = np.clip(arithmetic[doubtful] / noise[doubtful, 1], NO_SHARE, WHOLE_SHARE)
    return noise


def _free_share(free_squares: float, first: Solution) -> float:
    """How much of the response's rounding can reach the residuals: none from a row that has a column to itself."""
    return min(FREE_MARGIN * math.sqrt(free_squares) / (first.lengths.item(-1) or 1.0), 1.0)


def with_effects(stack: Stack, batch: Batch, response: Floats) -> Floats:
    """The one response as it was rounded, from what is left of it within any effects. In working units."""
    effects = stack.absorber.fitted(batch)
    return response if effects is None else response + np.ldexp(effects[0], -stack.solution.scaling.columns[-1])


@record()
class _Pass:
    model: Stack
    #: The rows of M to apply.
    used: Integers

    def run(self, source: Source) -> tuple[Moments, float]:
        """The moments of those combinations, and Σ w·(1 - leverage)·y² if the fit seemed exact."""
        from betahat.model.unchanged import Checksum, require_unchanged

        model, count = self.model, len(self.used)
        moments, first = model.moments, model.solution
        response = np.eye(1, first.terms + 1, first.terms)
        rows = first.rows[self.used]
        combinations = model.coding.on_raw(Doubles(np.vstack([rows.hi, response]), np.vstack([rows.lo, 0 * response])))
        layout = Layout.dense(count + 1)
        of_effects = None if first.rss.hi else model.absorber.least_leverage(model.design, source)

        def task(batch: Batch) -> tuple[Moments, float]:
            chunk = model.absorber.finest_chunk(model, batch)
            highs, lows = chunk.combine(combinations, moments.scaling, halves=2)
            columns = [feed(Doubles(highs[k], lows[k])) for k in range(count)]
            sums = Chunk(layout, columns, chunk.keep, chunk.weights).moments(shift=False)
            if of_effects is None:
                return sums, 0.0
            highs[-1] = with_effects(model, batch, highs[-1])
            return sums, self._free_squares(chunk, highs, of_effects(batch))

        sums, free_squares = source.reduce(
            model.design.names, task, lambda a, b: (a[0] + b[0], a[1] + b[1]), max(2**18 // count, 1024)
        )
        sums = sums.rescaled(moments.scaling.of_weights_alone(count + 1))
        # The first pass has told each combination's squares, to within its tolerance.
        squares = np.append(first.pivots, first.response_squares)[self.used]
        require_unchanged(
            Checksum(moments.tally.rows, np.array([moments.tally.used]), squares),
            Checksum(sums.tally.rows, np.array([sums.tally.used]), np.diagonal(sums.tables[0, 0].hi)[1:]),
            slack_of(first)[self.used],
        )
        return sums, free_squares

    def _free_squares(self, chunk: Chunk, combined: Floats, of_effects: Floats | float) -> float:
        weights = 1.0 if chunk.weights is None else self.model.moments.scaling.working_weights(chunk.weights[0])
        pivots = self.model.solution.pivots[self.used[:-1]]
        reciprocals = np.divide(1.0, pivots, out=np.zeros_like(pivots), where=pivots > 0)
        leverage = weights * (reciprocals @ np.square(combined[: len(pivots)]) + of_effects)
        free = weights * (np.abs(1 - leverage) + LEVERAGE_ERROR) * np.square(combined[-1])
        return float(free[chunk.keep].sum())
