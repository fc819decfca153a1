"""The four standard plots of residuals, from one pass."""

from operator import add
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from betahat.covariance.hc_factors import left_by
from betahat.inference.estimates import Estimates
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.report.plots.asked import PlotRequest
from betahat.report.plots.canvas import GUIDE, ORANGE, Plot, entitle, panels, say_instead
from betahat.report.plots.cloud import Cloud, Standouts, merged
from betahat.report.plots.quantiles import draw_quantiles
from betahat.report.plots.row_labels import how_named, name_rows
from betahat.report.plots.scatter import FEWEST_FOR_TREND, draw_cloud, draw_with_trend, key_to
from betahat.support.arrays import Floats
from betahat.support.markup.document import number

_LABELLED = 3
_QUANTILE_CELLS = (8192, 1)
#: Leverages that differ by a smaller share than this are equal, as in a balanced design.
_SAME_LEVERAGE = 1e-6
#: Beyond this leverage, the contours run into each other.
_LAST_LABEL = 0.85


def _standardised(model: Model, rows: Rows[Model], hat: Floats) -> Floats:
    with np.errstate(all="ignore"):
        standard: Floats = rows.pearson / np.sqrt(model.solution.variance(model.df_resid) * left_by(hat))
    return standard


def residual_plots(fit: Estimates, asked: PlotRequest) -> Plot:
    model, exact = fit.model, not fit.sigma > 0
    effects = model.absorber.basis(model.design, fit.rows(), "The plot of residuals")

    def summaries(rows: Rows[Model]) -> list[Any]:
        # What an exact fit leaves is rounding, which would look like a pattern.
        resid = rows.pearson * (0.0 if exact else model.solution.residual_unit)
        hat = rows.hat(effects)
        standard = np.full_like(resid, np.nan) if exact else _standardised(model, rows, hat)
        size, cook = np.abs(standard), standard**2 * hat / left_by(hat)
        return [
            Cloud.of(rows, rows.fitted, resid),
            # asinh keeps the cells narrow in the middle, however wild the outliers.
            Cloud.of(rows, np.arcsinh(standard), np.zeros_like(standard), cells=_QUANTILE_CELLS),
            Cloud.of(rows, rows.fitted, np.sqrt(size)),
            Cloud.of(rows, hat, standard),
            Standouts.of(rows, _LABELLED, size, rows.fitted, resid, hat, standard),
            Standouts.of(rows, _LABELLED, cook, hat, standard),
        ]

    source = fit.rows()
    plain, ordered, spread, leverage, largest, influential = reduce_rows(model, source, summaries, merged)
    figure, (first, second, third, fourth) = panels(4, ax=asked.ax)
    weighted = model.design.roles.node("weights") is not None
    entitle(first, "Residuals against fitted values", "fitted value", "√weight × residual" if weighted else "residual")
    entitle(second, "Normal Q-Q", "normal quantile", "standardised residual")
    entitle(third, "Scale and location", "fitted value", "√|standardised residual|")
    entitle(fourth, "Residuals against leverage", "leverage", "standardised residual")
    first.axhline(0, **GUIDE)
    draw_with_trend(first, plain, asked.level)
    if not len(ordered.counts):
        first.set(ylim=(-1, 1), yticks=[0])
        for axes in second, third, fourth:
            say_instead(axes, "The fit seems exact, so residuals cannot be standardised.")
        return figure
    fitted, resid, _, standard = largest.values
    normal, values = draw_quantiles(second, ordered, asked.level)
    draw_with_trend(third, spread, asked.level)
    name_rows(first, largest.positions, fitted, resid, source.index)
    name_rows(second, largest.positions, np.interp(standard, values, normal), standard, source.index)
    name_rows(third, largest.positions, fitted, np.sqrt(np.abs(standard)), source.index)
    undefined = plain.counts.sum() - leverage.counts.sum()
    least, most = leverage.bounds[:, 0]
    if not undefined and most - least <= _SAME_LEVERAGE * most:
        _draw_in_order(fourth, fit, most, largest)
    else:
        _draw_leverage(fourth, fit, leverage, largest, influential)
    percent = f"{100 * asked.level:g}%"
    figure.add_caption(
        f"Solid orange lines are local means, with {percent} bands; they should be about flat."
        if plain.counts.sum() >= FEWEST_FOR_TREND
        else "",
        f"With normal errors, each Q-Q point is in its band about {percent} of the time, or more.",
        f"The rows furthest out, or of most influence, are marked {how_named(source.index)}.",
        f"Rows of leverage 1 ({undefined:,.0f}) are only in the first panel." if undefined else "",
        key_to(plain),
    )
    return figure


def _draw_in_order(axes: Axes, fit: Estimates, hat: float, largest: Standouts) -> None:
    """Against a leverage that is the same in every row, the points would lie on one line."""

    def cloud(rows: Rows[Model]) -> Cloud:
        positions = rows.batch.start + np.arange(rows.batch.length, dtype=np.float64)
        return Cloud.of(rows, positions, _standardised(fit.model, rows, np.full(len(positions), hat)))

    entitle(axes, f"In order: every leverage is {number(hat, 2)}", "row, counting from 0", "standardised residual")
    axes.axhline(0, **GUIDE)
    draw_cloud(axes, reduce_rows(fit.model, fit.rows(), cloud, add))
    name_rows(axes, largest.positions, largest.positions.astype(np.float64), largest.values[-1], fit.rows().index)


def _draw_leverage(axes: Axes, fit: Estimates, cloud: Cloud, largest: Standouts, influential: Standouts) -> None:
    draw_cloud(axes, cloud.from_zero())
    _draw_cook_contours(axes, fit.model.parameters.item())
    # The outlier test names the furthest row, which need not be of much influence.
    furthest = largest.positions[0]
    places = {} if furthest in influential.positions else {furthest: largest.values[-2:, 0]}
    places |= zip(influential.positions, influential.values.T, strict=True)
    hat, standard = np.transpose(list(places.values()))
    name_rows(axes, places, hat, standard, fit.rows().index)


def _draw_cook_contours(axes: Axes, parameters: int) -> None:
    right, (bottom, top) = axes.get_xlim()[1], axes.get_ylim()
    right = max(right, 1.05 * axes.dataLim.x1)
    axes.set(xlim=(0, right), ylim=(bottom, top))
    axes.ticklabel_format(axis="x", scilimits=(-3, 3))
    axes.axhline(0, **GUIDE)
    hat = np.linspace(0, min(right, 1), 200)[1:]
    last = np.flatnonzero(hat <= _LAST_LABEL)[-1]
    for distance in 0.5, 1:
        size = np.sqrt(distance * parameters * (1 - hat) / hat)
        for edge in size, -size:
            if bottom < edge[-1] < top:
                axes.plot(hat, edge, color=ORANGE, linewidth=1, linestyle=":", gid="cook")
                axes.annotate(f" {distance}", (hat[last], edge[last]), color=ORANGE, fontsize=7, va="center")
                axes.set_xlabel("leverage (dotted: Cook's distance)")
