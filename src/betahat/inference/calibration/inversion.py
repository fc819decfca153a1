"""Where a curve gives each reading, and where its prediction band does: the inversion (Fieller) interval."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.inference.calibration.curve import Curve
from betahat.inference.calibration.roots import crossing
from betahat.inference.calibration.samples import Samples
from betahat.inference.calibration.smooth import FEWEST_POINTS, interpolate
from betahat.inference.combinations import Judged
from betahat.inference.distributions import t_critical
from betahat.kernels.double import Doubles
from betahat.support.arrays import Floats, Integers

_AT_ONCE = 2**14
#: The band is looked at in this many points beyond x at a time, until it leaves the reading.
_POINTS_AT_ONCE = 16


class Inverted(NamedTuple):
    """An entry for each sample. An end is infinite where the band never leaves the reading."""

    x: Floats
    se: Floats
    low: Floats
    high: Floats
    #: For a line whose interval is unbounded: the ends of the one stretch that is ruled out, if there is any.
    gap_low: Floats
    gap_high: Floats


@np.errstate(all="ignore")
def inverted(curve: Curve, samples: Samples, level: float) -> Inverted:
    found = np.full((len(Inverted._fields), len(samples.readings)), np.nan)
    # The closed form needs a weight and degrees of freedom that are the same at every x.
    if curve.is_line and samples.weight_at is None and curve.fit.covariance.satterthwaite is None:
        invert, pending = _on_line, np.flatnonzero(np.isfinite(samples.readings))
    else:
        invert, pending = _on_curve, _left_by_interpolation(curve, samples, level, found[:4])
    for start in range(0, len(pending), _AT_ONCE):
        some = pending[start : start + _AT_ONCE]
        for column, values in zip(found, invert(curve, samples[some], level), strict=False):
            column[some] = values
    return Inverted(*found)


def _left_by_interpolation(curve: Curve, samples: Samples, level: float, found: Floats) -> Integers:
    """Among samples that are weighted alike, the answers are smooth functions of the reading, nearly everywhere."""

    def answers(weigh: Callable[[Floats], Floats], readings: Floats) -> Floats:
        ones = np.ones(len(readings))
        return np.array(_on_curve(curve, Samples(readings, weigh(readings), 0 * ones, ones, samples.weight_at), level))

    if not (known := np.isfinite(samples.readings)).any():
        return np.flatnonzero(known)
    rising, targets = (curve.stretch.sign * each for each in (curve.on_stretch.estimate, samples.readings))
    pending = known & (rising[0] <= targets) & (targets <= rising.max())
    weights, counts = np.unique(samples.weights[pending], return_counts=True)
    ways: list[Callable[[Floats], Floats]] = [samples.weight_of] if samples.weight_of else []
    ways += [partial(np.full_like, fill_value=weight) for weight in weights[counts >= FEWEST_POINTS]]
    for weigh in ways:
        alike = np.flatnonzero(pending & (samples.weights == weigh(samples.readings)))
        pending[alike] = False
        pending[interpolate(partial(answers, weigh), samples.readings, alike, found)] = True
    return np.flatnonzero(pending)


def _on_line(curve: Curve, samples: Samples, level: float) -> tuple[Floats, ...]:
    """The band's edges are the roots of a quadratic."""
    fit = curve.fit
    model, solution = fit.model, fit.model.solution
    column = next(coded.span.start for coded in model.coding.terms if coded.term)
    # In working units, and with steps in x of the size of its spread, no square overflows.
    unit, step = 2.0 ** int(solution.scaling.response), 2.0 ** int(solution.scaling.columns[column])
    along, intercept = np.eye(model.coding.width)[column], Doubles(0.0)
    if model.coding.width == 2:
        intercept = solution.coefficients[1 - column].scaled(-solution.scaling.columns[1 - column])
    slope = solution.coefficients[column]
    x = ((Doubles(samples.readings / unit) - intercept) / slope).hi * step
    # From where the line is surest, the two parts of a direction are at right angles, and so cannot cancel.
    per_step, at_zero = model.whitened(np.array([step * along, 1 - along]))
    centre = -step * (at_zero @ per_step) / (per_step @ per_step)
    directions = (model.whitened((1 - along + centre * along)[None]).T + np.outer(per_step, (x - centre) / step)).T
    of_slope = fit.covariance.standard_errors(per_step[None])[0] ** 2
    shared = directions @ np.dot(fit.covariance.meat, per_step)
    variance = fit.covariance.standard_errors(directions) ** 2 + (fit.error_sigma / unit) ** 2 / samples.weights
    t_squared = t_critical(level, fit.covariance.test_degrees(directions)) ** 2
    # The band's edge is d steps from x where (slope·d)² = t²·(variance + 2·shared·d + of_slope·d²).
    curvature, tilt = slope.hi**2 - t_squared * of_slope, t_squared * shared
    far = tilt + np.copysign(np.sqrt(tilt * tilt + curvature * t_squared * variance), tilt)
    ends = x + step * far / curvature, x - step * np.where(far == 0, 0, t_squared * variance / far)
    # If just one end is undefined, it is the high one.
    se, low, high = np.sqrt(variance) / abs(slope.hi) * step, np.fmin(*ends), np.maximum(*ends)
    if not (unbounded := curvature <= 0).any():
        return x, se, low, high
    gap = np.where(curvature < 0, [low, high], np.nan)
    return x, se, np.where(unbounded, -np.inf, low), np.where(unbounded, np.inf, high), *gap


def _on_curve(curve: Curve, samples: Samples, level: float) -> tuple[Floats, ...]:
    stretch = curve.stretch
    points, sign = stretch.points, stretch.sign
    rising, targets = sign * curve.on_stretch.estimate, sign * samples.readings
    after = np.clip(np.searchsorted(np.maximum.accumulate(rising), targets), 1, len(points) - 1)
    x = crossing(lambda x, some: sign * curve.values(x) - targets[some], points[after - 1], points[after])
    band = _Band(curve, samples, level)
    spread, critical = band.at(x, slice(None))[1:]
    of_points = band.of_curve(points, curve.on_stretch)
    inside, beyond = np.hstack([_bracket(band, x, points[::side], of_points[:, ::side], side) for side in (-1, 1)])
    edges = crossing(lambda at, some: band.excess(band.of_curve(at), some % len(x)), inside, beyond).reshape(2, -1)
    ends = np.where(stretch.closed, points[[0, -1]], [-math.inf, math.inf])
    low, high = np.where(np.isnan(beyond).reshape(2, -1), ends[:, None], edges)
    undefined = np.isnan(spread * critical)
    return x, spread / np.abs(curve.slopes(x)), *np.where(undefined, np.nan, [low, high])


class _Band(NamedTuple):
    curve: Curve
    samples: Samples
    level: float

    def of_curve(self, x: Floats, found: Judged | None = None) -> Floats:
        """The curve, its error and t; and the error of a reading of weight 1."""
        found, weight_at = found or self.curve.errors(x), self.samples.weight_at
        own = self.curve.fit.error_sigma / np.sqrt(np.ones(len(x)) if weight_at is None else weight_at(x))
        df, which = np.unique(found.test_df, return_inverse=True)
        return np.array(np.broadcast_arrays(found.estimate, found.se, t_critical(self.level, df)[which], own))

    def at(self, x: Floats, some: Any) -> tuple[Floats, Floats, Floats]:
        return self.about(self.of_curve(x), some)

    def about(self, of_curve: Floats, some: Any) -> tuple[Floats, Floats, Floats]:
        """How far these samples' readings are from the curve, their spread about it, and t. Their axis is the last."""
        values, se, critical, own = of_curve
        spread = np.hypot(se, own / np.sqrt(self.samples.weights[some]))
        return np.abs(values - self.samples.readings[some]), spread, critical

    def excess(self, of_curve: Floats, some: Any) -> Floats:
        """At most 0 where the band holds the reading."""
        distance, spread, critical = self.about(of_curve, some)
        return distance - critical * spread


def _bracket(band: _Band, x: Floats, points: Floats, of_points: Floats, side: int) -> Floats:
    """Going from x through the points, which are in that order: two places between which the band leaves the reading.

    The second is NaN if it never does.
    """
    last = len(points) - 1
    first = np.searchsorted(side * points, side * x, "right")
    pending = np.flatnonzero(first <= last)
    while len(pending):
        tried = np.minimum(first[pending] + np.arange(_POINTS_AT_ONCE)[:, None], last)
        outside = ~(band.excess(of_points[:, tried], pending) <= 0)
        leaves = outside.any(0)
        first[pending] += np.where(leaves, outside.argmax(0), _POINTS_AT_ONCE)
        pending = pending[~leaves & (first[pending] <= last)]
    inside = side * np.maximum(side * x, side * points[np.clip(first - 1, 0, last)])
    beyond = np.where(first <= last, points[np.minimum(first, last)], np.nan)
    return np.array([inside, beyond])
