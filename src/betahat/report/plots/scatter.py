"""Drawing a cloud: as points, or as a density with its stragglers."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from betahat.report.plots.canvas import DARK
from betahat.report.plots.cloud import Cloud

_SHADES = LinearSegmentedColormap.from_list("density", ["#dde1e6", "#a3adb8", "#59636f"])
#: A cell with no more rows than this is drawn as a point, so that outliers are seen.
_STRAGGLERS = 2


def draw_cloud(axes: Axes, cloud: Cloud, colours: Sequence[str] = (DARK,)) -> None:
    """`colours` has one for each group."""
    x, y = cloud.places
    if cloud.details is not None:
        weights, groups = cloud.details
        mass, many = weights * cloud.counts, len(weights) > 500
        areas = (8 if many else 18) * np.clip(mass / mass.mean(), 0.35, 12) if len(mass) else 0
        shades = [colours[int(group)] for group in groups]
        axes.scatter(x, y, s=areas, c=shades, alpha=0.4 if many else 0.65, linewidths=0)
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
    axes.scatter(x[alone], y[alone], s=3 if crowded else 9, color="#6b7785", linewidths=0)


def key_to(cloud: Cloud) -> str:
    """The sentence that says how to read it."""
    if cloud.details is not None:
        mass = cloud.details[0] * cloud.counts
        return "Larger points carry more weight." if len(mass) and np.ptp(mass) else ""
    return f"{cloud.counts.sum():,.0f} rows: darker cells hold more, on a log scale; stragglers are points."
