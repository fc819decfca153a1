"""Drawing a cloud: as points, or as a density with its stragglers."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from betahat.report.plots.canvas import DARK, HALO, ORANGE
from betahat.report.plots.cloud import Cloud
from betahat.support.arrays import Floats

#: Stragglers have the colour of the emptiest cells, so that darker always means more.
_PALEST = "#b3bcc7"
_SHADES = LinearSegmentedColormap.from_list("density", [_PALEST, "#77828f", "#222a33"])
#: A cell with no more rows than this is drawn as a point, so that outliers are seen.
_STRAGGLERS = 2
#: The heaviest point has at most this many times the area of the lightest.
_WIDEST_AREAS = 7
#: So few points go over the lines, which would hide those that fit well.
_FEW, _OVER_LINES, _UNDER_LINES = 50, 3.5, 0.95
FEWEST_FOR_TREND = 10


def _relative_areas(mass: Floats) -> Floats:
    """In proportion to the weights where their range allows, and otherwise to a power of them."""
    logs = np.log(np.maximum(mass, np.finfo(float).tiny))
    if not len(logs) or not np.ptp(logs):
        return np.ones(len(logs))
    power = min(1, np.log(_WIDEST_AREAS) / np.ptp(logs))
    areas: Floats = np.exp(power * (logs - (logs.min() + logs.max()) / 2))
    return 1.1 * areas


def draw_cloud(axes: Axes, cloud: Cloud, colours: Sequence[str] = (DARK,)) -> None:
    """`colours` has one for each group."""
    cloud = cloud.coarsened()
    x, y = cloud.places
    if cloud.details is not None:
        weights, groups = cloud.details
        many = len(weights) > 500
        areas = (12 if many else 22) * _relative_areas(weights * cloud.counts)
        shades = [colours[int(group)] for group in groups]
        alpha, layer = 0.4 if many else 0.65, _OVER_LINES if len(weights) <= _FEW else _UNDER_LINES
        # White rims tell a few points apart, but would bleach a crowd of them.
        rim = 0 if many else 0.4
        axes.scatter(x, y, s=areas, c=shades, alpha=alpha, linewidths=rim, edgecolors="white", zorder=layer)
        return
    (sides, first, shape), alone = cloud.grid(), cloud.counts <= _STRAGGLERS
    counts = np.bincount(cloud.located()[0], cloud.counts * ~alone, shape.prod()).reshape(shape)
    # Where x or y never varies, the cells have no width to be seen by.
    if (shape == 1).any():
        alone[:] = True
    else:
        edges = [(first[k] + np.arange(shape[k] + 1)) * sides[k] for k in range(2)]
        scale = LogNorm(_STRAGGLERS, max(counts.max(), 4 * _STRAGGLERS))
        axes.pcolormesh(*edges, np.ma.masked_equal(counts.T, 0), cmap=_SHADES, norm=scale, rasterized=True)
        axes.use_sticky_edges = False
    crowded = alone.sum() > 300
    axes.scatter(x[alone], y[alone], s=5 if crowded else 12, color=_PALEST, linewidths=0, zorder=0.9)


def draw_with_trend(axes: Axes, cloud: Cloud, level: float) -> None:
    draw_cloud(axes, cloud)
    if cloud.counts.sum() >= FEWEST_FOR_TREND:
        x, mean, margin = cloud.trend(level)
        edges = np.clip([mean - margin, mean + margin], *cloud.bounds[:, 1])
        axes.fill_between(x, *edges, color=ORANGE, alpha=0.15, linewidth=0, gid="trend")
        axes.plot(x, mean, color=ORANGE, linewidth=1.5, **HALO)


def key_to(cloud: Cloud) -> str:
    """The sentence that says how to read it."""
    if cloud.details is not None:
        mass = cloud.details[0] * cloud.counts
        return "Larger points carry more weight." if len(mass) and np.ptp(mass) else ""
    return f"{cloud.counts.sum():,.0f} rows: darker cells hold more, on a log scale; stragglers are pale points."
