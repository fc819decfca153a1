"""Coefficients with their intervals."""

import math

import numpy as np

from betahat.inference.estimates import Estimates
from betahat.report.plots.asked import PlotRequest
from betahat.report.plots.canvas import BLUE, GREY, GUIDE, PLAIN, Plot, entitle, panels, shortened
from betahat.support.errors import UsageError
from betahat.support.markup.document import number

_MOST_LABELS = 50


def _in_numbers(estimate: float, low: float, high: float) -> str:
    if math.isnan(estimate):
        return "left out"
    return number(estimate) if math.isnan(low) else f"{number(estimate)}  [{number(low)}, {number(high)}]"


def coefficient_plot(fit: Estimates, asked: PlotRequest) -> Plot:
    positions, level = asked.positions(fit), asked.level
    if not positions:
        raise UsageError("The model has no coefficients to draw. Add a term to it.")
    count, names = len(positions), fit.names
    coef, identified = fit.coef[positions], fit.identified[positions]
    step, rows = math.ceil(count / _MOST_LABELS), np.arange(count)
    figure, (axes,) = panels(size=(7.6, 1.1 + 0.24 * min(max(count, 3), _MOST_LABELS)), ax=asked.ax)
    axes.axvline(0, **GUIDE)
    colours = [BLUE if known else GREY for known in identified]
    low, high = fit.confint(level)[positions].T
    axes.hlines(rows, low, high, color=colours, linewidth=1.8 if step == 1 else 0.6)
    axes.scatter(coef, rows, s=26 if step == 1 else 5, c=colours, linewidths=0, zorder=3)
    labels = [shortened(names[k], 36) + ("" if fit.identified[k] else " (!)") for k in positions[::step]]
    axes.set_yticks(rows[::step], labels, **PLAIN)
    axes.set_ylim(count - 1 + 0.6 * step, -0.6 * step)
    if step == 1:
        # Coefficients in different units share the axis, so a small one can be read only from its numbers.
        for row, text in enumerate(map(_in_numbers, coef, low, high)):
            axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    entitle(axes, "Coefficients", f"estimate and {100 * level:g}% interval")
    figure.add_caption(
        f"Standard errors: {fit.covariance.label}.",
        "(!) Not identified, and grey: other values fit equally well." if not identified.all() else "",
        f"All {count:,} are drawn and one in {step} is named; choose some with terms=." if step > 1 else "",
    )
    return figure
