"""What the report puts beside a failed check of independence or of overlap."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import add

import numpy as np

from betahat.inference.estimates import Estimates
from betahat.inference.influence import vif_columns
from betahat.inference.specification import standardised
from betahat.model.model import Model
from betahat.model.rows import Rows, per_row, scan_rows
from betahat.model.timeline import timeline_of
from betahat.report.plots.canvas import BLUE, GUIDE, PLAIN, SMALL_PANEL, Plot, entitle, panels, shortened
from betahat.report.plots.cloud import Cloud
from betahat.report.plots.scatter import draw_with_trend
from betahat.support.arrays import Floats
from betahat.support.markup.document import number

_MOST_TERMS = 12


def _residuals(rows: Rows[Model]) -> Floats:
    return np.where(rows.used, standardised(rows), np.nan)


def _neighbours(fit: Estimates) -> Iterator[Cloud]:
    """Each residual against the one before it, paired as the tests of independence pair them."""
    order, source = fit.model.design.roles.order, fit.rows()
    if order.columns:
        resid = per_row(fit.model, source, _residuals)
        before = timeline_of(source, order.columns, order).before(1, slice(0, len(resid)))
        yield Cloud.of_points(np.append(resid, np.nan)[before], resid)
        return
    series = np.array([np.nan])
    for resid in scan_rows(fit.model, source, _residuals):
        series = np.append(series[-1], resid[~np.isnan(resid)])
        yield Cloud.of_points(series[:-1], series[1:])


def lag_plot(fit: Estimates, level: float) -> Plot:
    figure, (axes,) = panels(size=SMALL_PANEL)
    step = "period" if fit.model.design.roles.order.columns else "row"
    entitle(axes, "Each residual against the one before", f"scaled residual, one {step} before", "scaled residual")
    axes.axhline(0, **GUIDE)
    draw_with_trend(axes, reduce(add, _neighbours(fit)), level)
    return figure


def overlap_plot(fit: Estimates) -> Plot:
    table = vif_columns(fit)
    worst = np.argsort(-table["adjusted"], kind="stable")[:_MOST_TERMS]
    times, rows = table["adjusted"][worst], np.arange(len(worst))
    longest = 1.1 * times.max(where=np.isfinite(times), initial=2)
    figure, (axes,) = panels(size=(SMALL_PANEL[0], 1 + 0.22 * max(len(worst), 4)))
    entitle(axes, "Overlap with other terms", "times as wide an interval")
    bars = axes.barh(rows, np.minimum(times, longest), height=0.6, color=BLUE)
    axes.bar_label(bars, ["∞" if math.isinf(each) else number(each, 3) for each in times], padding=3, fontsize=8)
    axes.axvline(1, **GUIDE)
    axes.set_yticks(rows, [shortened(table["term"][k], 20) for k in worst], **PLAIN)
    axes.set(xlim=(0, 1.1 * longest), ylim=(len(worst) - 0.4, -0.6))
    return figure
