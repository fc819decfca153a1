"""The response as a vector, with its projection onto the column space and the residual, to scale."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Arc, Polygon

from betahat.inference.estimates import Estimates
from betahat.report.explain.working import Working, as_float
from betahat.report.plots.asked import PlotRequest
from betahat.report.plots.canvas import BLUE, DARK, GREY, ORANGE, PLAIN, Plot, entitle, panels, say_instead, shortened
from betahat.support.markup.document import number

#: At a smaller angle the triangle is too flat to see, and the vectors are drawn from their mean instead.
_LEAST_ANGLE = math.radians(5)
#: Where a step into the page is drawn.
_DEPTH = np.array([0.35, 0.3])
_CORNER = 0.04

Point = tuple[float, float]


def _arrow(axes: Axes, start: Point, end: Point, colour: str, width: float = 2) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "linewidth": width, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)


def _write(axes: Axes, text: str, place: Point, shift: Point, colour: str, **alignment: Any) -> None:
    axes.annotate(text, place, shift, textcoords="offset points", color=colour, fontsize=10, **alignment, **PLAIN)


def _draw_space(axes: Axes, dimensions: int, name: str, height: float) -> None:
    """The far edge stays well under `height`, that of y, which would otherwise seem to lie in the plane."""
    left, right, near, far = -0.2, 1.25, -0.8, min(0.8, 0.4 * height / _DEPTH[1])
    if dimensions > 1:
        corners = [
            np.array([x, 0]) + depth * _DEPTH for x, depth in ((left, near), (right, near), (right, far), (left, far))
        ]
        axes.add_patch(Polygon(corners, facecolor=(BLUE, 0.09), edgecolor=(BLUE, 0.35)))
    else:
        axes.plot([left, right], [0, 0], color=BLUE, alpha=0.3, linewidth=1.2)
    size = "1 dimension" if dimensions == 1 else f"{dimensions:,} dimensions"
    axes.text(left - 0.15, -0.21, f"{name}, {size}", color=GREY, fontsize=9)


def projection_plot(fit: Estimates, asked: PlotRequest) -> Plot:
    work = Working(fit)
    figure, (axes,) = panels(size=(6.4, 3.6), ax=asked.ax)
    entitle(axes, fit.formula)
    axes.set_axis_off()
    explained, residual = math.sqrt(as_float(work.sums_of_squares[1])), math.sqrt(fit.rss)
    fitted, dimensions, centred = explained, fit.model.rank, False
    if work.intercept is not None and not work.absorbed:
        xtx, xty = work.normal
        fitted = math.hypot(explained, xty[work.intercept] / math.sqrt(xtx[work.intercept, work.intercept]))
        if centred := dimensions > 1 and 0 < math.atan2(residual, fitted) < _LEAST_ANGLE:
            fitted, dimensions = explained, dimensions - 1
    length = math.hypot(fitted, residual)
    if not 0 < length < math.inf:
        say_instead(axes, "The response's length is 0, or too large to draw.")
        return figure
    across, up, less = fitted / length, residual / length, " − ȳ" if centred else ""
    _draw_space(axes, dimensions, "space of the centred columns" if centred else "column space of X", up)
    _arrow(axes, (0, 0), (across, up), DARK)
    _arrow(axes, (0, 0), (across, 0), BLUE)
    _write(axes, f"y{less}, length {number(length)}", (across, up), (-8, 4), DARK, ha="right", va="bottom")
    _write(axes, f"ŷ{less}, length {number(fitted)}", (across / 2, 0), (0, -7), BLUE, ha="center", va="top")
    _write(axes, f"e = y − ŷ\nlength {number(residual)}", (across, up / 2), (8, 0), ORANGE, va="center")
    angle = math.degrees(math.atan2(up, across))
    if min(across, up) > 2 * _CORNER:
        axes.plot([across - _CORNER, across - _CORNER, across], [0, _CORNER, _CORNER], color=GREY, linewidth=0.9)
        axes.add_patch(Arc((0, 0), across / 3, across / 3, theta2=angle, color=GREY))
    if residual:
        _arrow(axes, (across, 0), (across, up), ORANGE)
    axes.set(xlim=(-0.5, 1.55), ylim=(-0.27, max(up + 0.12, 0.4)), aspect="equal")
    figure.add_caption(
        f"The vector y holds {shortened(work.response)} for every row.",
        "It is what the absorbed effects leave." if work.absorbed else "",
        "ŷ is the nearest vector in the column space, so the residual e is at right angles to that space.",
        f"The triangle is to scale, with an angle of {angle:.3g}°"
        + (", whose squared cosine is R²." if centred else "."),
        "Lengths count each row by its weight." if work.weighted else "",
    )
    return figure
