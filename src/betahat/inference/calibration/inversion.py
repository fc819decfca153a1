"""Where a curve gives each reading, and where its prediction band does: the inversion (Fieller) interval."""

import math
from typing import Any, NamedTuple

import numpy as np

from betahat.inference.calibration.curve import Curve
from betahat.inference.calibration.roots import crossing
from betahat.inference.calibration.samples import Samples
from betahat.inference.distributions import t_critical
from betahat.kernels.double import Doubles
from betahat.support.arrays import Floats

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
    found = Inverted(*np.full((len(Inverted._fields), len(samples.readings)), np.nan))
    known = np.flatnonzero(np.isfinite(samples.readings))
    # The closed form needs a weight and degrees of freedom that are the same at every x.
    is_uniform = samples.weight_at is None and curve.fit.covariance.satterthwaite is None
    invert = _on_line if curve.is_line and is_uniform else _on_curve
    for start in range(0, len(known), _AT_ONCE):
        some = known[start : start + _AT_ONCE]
        for column, values in zip(found, invert(curve, samples[some], level), strict=False):
            column[some] = values
    return found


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
    directions = model.whitened(np.vstack([step * along, 1 - along + x[:, None] * along]))
    errors = fit.covariance.standard_errors(directions)
    of_slope, shared = errors[0] ** 2, directions[1:] @ np.dot(fit.covariance.meat, directions[0])
    variance = errors[1:] ** 2 + (fit.error_sigma / unit) ** 2 / samples.weights
    t_squared = t_critical(level, fit.covariance.test_degrees(directions[1:])) ** 2
    # The band's edge is d steps from x where (slope·d)² = t²·(variance + 2·shared·d + of_slope·d²).
    curvature, tilt = slope.hi**2 - t_squared * of_slope, t_squared * shared
    far = tilt + np.copysign(np.sqrt(tilt * tilt + curvature * t_squared * variance), tilt)
    low, high = np.sort([x + step * far / curvature, x - step * np.where(far == 0, 0, t_squared * variance / far)], 0)
    unbounded = curvature <= 0
    return (
        x,
        np.sqrt(variance) / abs(slope.hi) * step,
        np.where(unbounded, -np.inf, low),
        np.where(unbounded, np.inf, high),
        *np.where(curvature < 0, [low, high], np.nan),
    )


def _on_curve(curve: Curve, samples: Samples, level: float) -> tuple[Floats, ...]:
    stretch = curve.stretch
    points, sign = stretch.points, stretch.sign
    rising, targets = sign * curve.values(points), sign * samples.readings
    after = np.clip(np.searchsorted(np.maximum.accumulate(rising), targets), 1, len(points) - 1)
    reached = (rising[0] <= targets) & (targets <= rising.max())
    before, beyond = (np.where(reached, points[each], np.nan) for each in (after - 1, after))
    x = crossing(lambda x, some: sign * curve.values(x) - targets[some], before, beyond)
    band = _Band(curve, samples, level)
    spread, critical = band.at(x, slice(None))[1:]
    low, high = (_edge(band, x, points[::side], side, stretch.closed[side > 0]) for side in (-1, 1))
    undefined = np.isnan(spread * critical)
    return x, spread / np.abs(curve.slopes(x)), *np.where(undefined, np.nan, [low, high])


class _Band(NamedTuple):
    curve: Curve
    samples: Samples
    level: float

    def of_curve(self, x: Floats) -> Floats:
        """The curve, its error and t; and the error of a reading of weight 1."""
        found, weight_at = self.curve.errors(x), self.samples.weight_at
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


def _edge(band: _Band, x: Floats, points: Floats, side: int, closed: bool) -> Floats:
    """Going from x through the points, which are in that order, the last place where the band holds the reading."""
    of_points, last = band.of_curve(points), len(points) - 1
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
    edges = crossing(lambda x, some: band.excess(band.of_curve(x), some), inside, beyond)
    return np.where(first <= last, edges, points[-1] if closed else side * math.inf)
