"""The normal Q-Q panel: its points, the line through their quartiles, and the band about that line."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import betaincinv, ndtr, ndtri

from betahat.report.plots.canvas import BLUE, DARK, GUIDE
from betahat.report.plots.cloud import MOST_POINTS, Cloud
from betahat.support.arrays import Floats

_ENVELOPE_POINTS = 100
_QUARTILES = ndtri(np.array([0.25, 0.75]))


def _margin(total: float) -> float:
    return 0.375 if total <= 10 else 0.5


def _quantiles(cloud: Cloud) -> tuple[Floats, Floats]:
    """Normal quantiles, at R's plotting positions, and the residuals in order."""
    order = np.argsort(cloud.places[0])
    values, counts = np.sinh(cloud.places[0, order]), cloud.counts[order]
    total = counts.sum()
    if total <= MOST_POINTS:
        values, counts = np.repeat(values, counts.astype(int)), np.ones(int(total))
    margin = _margin(total)
    return ndtri((np.cumsum(counts) - (counts - 1) / 2 - margin) / (total + 1 - 2 * margin)), values


def _envelope(total: float, ends: Floats, level: float) -> Floats:
    """Normal quantiles, and the bounds of a normal sample's value at each. Its rank's uniform has a beta law."""
    normal = np.linspace(ends[0], ends[1], _ENVELOPE_POINTS)
    margin = _margin(total)
    ranks = np.clip(ndtr(normal) * (total + 1 - 2 * margin) + margin, 1, total)
    tails = (1 - level) / 2, (1 + level) / 2
    return np.array([normal, *(ndtri(betaincinv(ranks, total + 1 - ranks, tail)) for tail in tails)])


def _covariance(first: Floats, second: Floats) -> Floats:
    """Of a large normal sample's values at two normal quantiles, times its size."""
    densities = np.exp(-(first**2 + second**2) / 2) / (2 * np.pi)
    covariance: Floats = ndtr(np.minimum(first, second)) * ndtr(-np.maximum(first, second)) / densities
    return covariance


def _line_variance(normal: Floats) -> Floats:
    """What the line's own error adds to the variance of a point about it, times the number of points."""
    shares = (1 + normal / _QUARTILES[:, None]) / 2
    own = _covariance(_QUARTILES[:, None], _QUARTILES) @ shares
    added: Floats = (shares * (own - 2 * _covariance(_QUARTILES[:, None], normal))).sum(0)
    return np.maximum(added, 0)


def draw_quantiles(axes: Axes, cloud: Cloud, level: float) -> tuple[Floats, Floats]:
    """`cloud` has the asinh of the residuals as its x. Returns the points."""
    normal, values = _quantiles(cloud)
    axes.scatter(normal, values, s=8 if len(values) > 500 else 18, color=DARK, alpha=0.65, linewidths=0)
    low, high = np.interp(_QUARTILES, normal, values)
    axes.axline((_QUARTILES[0], low), (_QUARTILES[1], high), **GUIDE)
    total = cloud.counts.sum()
    along, *bounds = _envelope(total, normal[[0, -1]], level)
    # The line comes from the same points, and its error grows toward the tails.
    slack = ndtri((1 + level) / 2) * np.sqrt(_line_variance(along) / total)
    edges = along + np.array([[-1], [1]]) * np.hypot(np.array(bounds) - along, slack)
    edges = (low + high) / 2 + (high - low) / np.ptp(_QUARTILES) * edges
    axes.fill_between(along, *edges, color=BLUE, alpha=0.15, linewidth=0, zorder=0.8, gid="envelope")
    return normal, values
