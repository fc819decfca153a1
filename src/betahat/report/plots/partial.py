"""Partial regression: the response against one column, both with the other columns taken out."""

from typing import Any

import numpy as np

from betahat.inference.estimates import Estimates
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.report.plots.asked import PlotRequest
from betahat.report.plots.canvas import BLUE, HALO, MOST_PANELS, Plot, entitle, panels, shortened
from betahat.report.plots.cloud import Cloud, Standouts, merged
from betahat.report.plots.row_labels import how_named, name_rows
from betahat.report.plots.scatter import draw_cloud, key_to
from betahat.support.errors import LimitError, UsageError, listing
from betahat.support.markup.document import number

_DEFAULT_PANELS = 9
_LABELLED = 2


def partial_plot(fit: Estimates, asked: PlotRequest) -> Plot:
    positions, chosen = asked.positions(fit), asked.terms is not None
    solution, names = fit.model.solution, fit.names
    known = [k for k in positions if fit.identified[k]]
    unknown = listing([shortened(names[k]) for k in positions if not fit.identified[k]], 4)
    if not known:
        raise UsageError(
            f"There is no identified coefficient to draw: {unknown or 'each'} depends on other columns. "
            "Remove a column from each dependency."
        )
    if chosen and len(known) > MOST_PANELS:
        raise LimitError(f"terms= names {len(known):,} coefficients, and a figure holds {MOST_PANELS}. Name fewer.")
    shown = known if chosen else known[:_DEFAULT_PANELS]
    # What the other columns leave of column k is X(X'X)⁻¹eₖ over (X'X)⁻¹ₖₖ, so nothing is refitted.
    leftovers = Doubles(fit.directions[shown] / solution.inverse_diagonal[shown, None]) @ solution.whitener
    slopes = fit.coef[shown]

    def summaries(rows: Rows[Model]) -> list[Any]:
        columns = np.ldexp(rows.combine(leftovers), solution.scaling.columns[shown, None])
        weighted = rows.pearson * np.sqrt(1.0 if rows.weights is None else rows.weights)
        found: list[Any] = []
        for x, slope in zip(columns, slopes, strict=True):
            y = rows.resid + slope * x
            found += Cloud.of(rows, x, y), Standouts.of(rows, _LABELLED, np.abs(x * weighted), x, y)
        return found

    source, intervals, inexact = fit.rows(), fit.confint(asked.level), fit.sigma > 0
    found = reduce_rows(fit.model, source, summaries, merged)
    figure, grid = panels(len(shown), ax=asked.ax)
    for axes, cloud, pulling, k in zip(grid, found[::2], found[1::2], shown, strict=True):
        draw_cloud(axes, cloud)
        along = np.insert(cloud.bounds[:, 0], 1, np.clip(0, *cloud.bounds[:, 0]))
        axes.fill_between(along, *np.outer(intervals[k], along), color=BLUE, alpha=0.22, linewidth=0, gid="confidence")
        axes.plot(along, fit.coef[k] * along, color=BLUE, linewidth=1.8, **HALO)
        if inexact:
            name_rows(axes, pulling.positions, pulling.values[0], pulling.values[1], source.index)
        title = f"{shortened(names[k], 22)}: slope {number(fit.coef[k])}"
        entitle(axes, title, f"{names[k]} | others", f"{fit.response} | others")
    others = "the other columns and the absorbed effects" if fit.absorbed else "the other columns"
    figure.add_caption(
        f"Both axes show what {others} leave unexplained, so each slope is the model's coefficient.",
        f"Shading is its {100 * asked.level:g}% interval." if np.isfinite(intervals[shown]).any() else "",
        f"The rows that pull hardest on it are marked {how_named(source.index)}." if inexact else "",
        f"Not identified, so not drawn: {unknown}." if unknown else "",
        f"These are the first {len(shown)} of {len(known):,}; choose with terms=." if shown != known else "",
        key_to(found[0]),
    )
    return figure
