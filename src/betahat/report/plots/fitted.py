"""The data with the fit through them: with its bands, or with the squares that it makes least."""

import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from betahat.inference.estimates import Estimates
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.report.plots.asked import PlotRequest
from betahat.report.plots.canvas import (
    BLUE,
    COLOURS,
    DARK,
    GREY,
    HALO,
    ORANGE,
    PLAIN,
    Plot,
    add_legend,
    entitle,
    panels,
    shortened,
    show_dates,
)
from betahat.report.plots.cloud import Cloud, Standouts, merged
from betahat.report.plots.predictors import Predictors, scattered
from betahat.report.plots.scatter import draw_cloud, key_to
from betahat.report.summary import equation
from betahat.support.arrays import Floats
from betahat.support.classes import record
from betahat.support.markup.document import number
from betahat.support.markup.terminal import printable

_CURVE_POINTS = 200
_TITLE_LETTERS = 60
_PREDICTION: dict[str, Any] = {"linewidth": 0.9, "linestyle": "--"}
#: Every row has a square, up to the first number of rows. Past it, some spread through the data do, and the largest.
_ALL_SQUARES, _SPREAD_SQUARES, _LARGEST_SQUARES = 50, 30, 3

Legend = list[tuple[Artist, str]]


@record(frozen=True)
class _Reach:
    """The least and greatest x in each group, so that no line is drawn beyond its data."""

    low: Floats
    high: Floats

    def __add__(self, other: "_Reach") -> "_Reach":
        return _Reach(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


class _Scene:
    """The data on one panel, after one pass. `more` makes further summaries from a batch and its x and y."""

    def __init__(
        self, fit: Estimates, ax: Any, more: Callable[[Rows[Model], Floats, Floats], list[Any]] | None = None
    ) -> None:
        self.fit, self.predictors = fit, Predictors.of(fit)
        #: A new row's spread then depends on its weight, which the model cannot tell from its x.
        self.weighted = fit.model.design.roles.node("weights") is not None
        predictors = self.predictors

        def summaries(rows: Rows[Model]) -> list[Any]:
            x, y = predictors.x_of(rows) if predictors else rows.fitted, rows.fitted + rows.resid
            group = predictors.group_of(rows) if predictors else np.zeros(len(x), np.int64)
            low, high = (np.full(predictors.groups if predictors else 1, end) for end in (np.inf, -np.inf))
            shown = rows.used & np.isfinite(x)
            np.minimum.at(low, group[shown], x[shown])
            np.maximum.at(high, group[shown], x[shown])
            return [Cloud.of(rows, x, y, group), _Reach(low, high), *(more(rows, x, y) if more else ())]

        self.cloud, self.reach, *self.more = reduce_rows(fit.model, fit.rows(), summaries, merged)
        self.groups = np.flatnonzero(np.isfinite(self.reach.low)).tolist()
        self.figure, (self.axes,) = panels(ax=ax)
        self.coloured = bool(predictors and predictors.column and predictors.factors)
        self.coloured_by = ", ".join(predictors.factors) if predictors and self.coloured else ""
        behind_means = predictors is not None and predictors.column is None
        plain = [GREY if behind_means else DARK] * len(self.reach.low)
        self.barred = fit.model.knows_sigma and not self.cloud.binned
        cloud = self._with_error_bars(self.cloud) if self.barred else self.cloud
        draw_cloud(self.axes, cloud, COLOURS if self.coloured else plain)
        entitle(self.axes, fit.formula, self._lay_out_x(), fit.response)

    def _with_error_bars(self, cloud: Cloud) -> Cloud:
        """Draws them, and gives the cloud without the weights that they now show."""
        assert cloud.details is not None
        (x, y), (weights, groups) = cloud.places, cloud.details
        sigma = np.ldexp(weights, self.fit.model.solution.scaling.weights) ** -0.5
        self.axes.vlines(x, y - sigma, y + sigma, color=GREY, linewidth=1, zorder=0.9, gid="errors")
        return replace(cloud, details=np.array([np.ones_like(weights), groups]))

    def _lay_out_x(self) -> str:
        predictors = self.predictors
        if predictors is None:
            return "fitted value"
        if predictors.column is None:
            names = [shortened(predictors.name_of(group), 24) for group in self.groups]
            slanted = max(map(len, names)) * len(names) > 60
            self.axes.set_xticks(
                self.groups, names, rotation=45 if slanted else 0, ha="right" if slanted else "center", **PLAIN
            )
            return ", ".join(predictors.factors)
        field = self.fit.origin.fields.get(predictors.column)
        if field and field.duration:
            return f"{predictors.column} (days)"
        if predictors.is_time:
            show_dates(self.axes)
        return predictors.column

    def draw_fit(self, level: float | None = None) -> Legend:
        """With its intervals, if there is a level."""
        if self.predictors is None:
            ends = self.cloud.bounds[:, 0]
            return [(self.axes.plot(ends, ends, color=BLUE, **HALO)[0], "observed = fitted")]
        level = level if self.fit.error_sigma > 0 else None
        if self.predictors.column is None:
            return self._draw_means(self.predictors, level)
        lines = [self._draw_line(self.predictors, group, level) for group in self.groups]
        legend = lines if self.coloured else [(lines[0][0], "fit")]
        if level:
            band = Patch(color=DARK if self.coloured else BLUE, alpha=0.25, linewidth=0)
            legend.append((band, f"{100 * level:g}% confidence" + ("" if self.coloured else ", for the mean")))
        if level and self._predicts:
            legend.append((Line2D([], [], color=BLUE, **_PREDICTION), f"{100 * level:g}% prediction, for a new row"))
        return legend

    @property
    def _predicts(self) -> bool:
        """The prediction bands of several groups would be a tangle."""
        return not self.weighted and not self.coloured

    def _draw_line(self, predictors: Predictors, group: int, level: float | None) -> tuple[Artist, str]:
        colour = COLOURS[group] if self.coloured else BLUE
        x = np.linspace(self.reach.low[group], self.reach.high[group], _CURVE_POINTS)
        middle, *confidence = predictors.curve(group, x, "confidence", level or 0.95)
        (line,) = self.axes.plot(x, middle, color=colour, linewidth=1.8, zorder=3, gid="fit", **HALO)
        if level:
            self.axes.fill_between(x, *confidence, color=colour, alpha=0.22, linewidth=0, gid="confidence")
        if level and self._predicts:
            for edge in predictors.curve(group, x, "prediction", level)[1:]:
                self.axes.plot(x, edge, color=colour, gid="prediction", **_PREDICTION)
        return line, predictors.name_of(group)

    def _draw_means(self, predictors: Predictors, level: float | None) -> Legend:
        tables = [predictors.curve(group, np.zeros(1), "confidence", level or 0.95) for group in self.groups]
        means, low, high = np.hstack(tables)
        (dots,) = self.axes.plot(self.groups, means, "o", color=BLUE, markersize=7, mec="white", zorder=4, gid="fit")
        self.axes.set_xlim(self.groups[0] - 0.6, self.groups[-1] + 0.6)
        if not level:
            self.axes.hlines(means, np.subtract(self.groups, 0.3), np.add(self.groups, 0.3), color=BLUE)
            return [(dots, "fitted mean")]
        self.axes.vlines(self.groups, low, high, color=BLUE, linewidth=2.2, zorder=3, gid="confidence")
        return [(dots, f"fitted mean, with {100 * level:g}% interval")]


def _headline(fit: Estimates) -> str:
    """The equation if it is short, or else the formula; and R²."""
    text = printable(equation(fit))
    text = text if len(text) <= 2 * _TITLE_LETTERS - 30 else shortened(fit.formula, _TITLE_LETTERS - 14)
    share = "R²" if fit.model.design.formula.intercept else "uncentred\xa0R²"
    measure = "" if np.isnan(fit.r2) else f",  {share}\xa0=\xa0{number(fit.r2)}"
    text = text.replace(" - ", " -\xa0").replace(" + ", " +\xa0")  # A sign stays with its number.
    return textwrap.fill(text + measure, _TITLE_LETTERS, break_on_hyphens=False).replace("\xa0", " ")


def fit_plot(fit: Estimates, asked: PlotRequest) -> Plot:
    scene = _Scene(fit, asked.ax)
    add_legend(scene.axes, scene.draw_fit(asked.level), scene.coloured_by)
    scene.axes.set_title(_headline(fit), loc="left", fontsize=10.5, **PLAIN)
    if scene.predictors is None:
        remark = "The model has too many predictors for one axis, so the fitted value stands for them."
    elif not fit.error_sigma > 0:
        remark = "The fit seems exact, so there are no bands."
    elif scene.weighted and scene.predictors.column:
        remark = "There is no prediction band, since a new row's spread depends on its weight."
    else:
        remark = ""
    scene.figure.add_caption(remark, "Bars are ±1 known standard deviation." if scene.barred else key_to(scene.cloud))
    return scene.figure


def squares_plot(fit: Estimates, asked: PlotRequest) -> Plot:
    roles, used = fit.model.design.roles, fit.model.moments.tally.used

    def chosen(rows: Rows[Model], x: Floats, y: Floats) -> list[Standouts]:
        return [
            Standouts.of(rows, used if used <= _ALL_SQUARES else _SPREAD_SQUARES, scattered(rows), x, y, rows.fitted),
            Standouts.of(rows, _LARGEST_SQUARES, np.abs(rows.pearson), x, y, rows.fitted),
        ]

    scene = _Scene(fit, asked.ax, chosen)
    lines = scene.draw_fit()
    first = np.unique(np.concatenate([each.positions for each in scene.more]), return_index=True)[1]
    _draw_squares(
        scene.axes,
        np.hstack([each.values for each in scene.more])[:, first],
        DARK if scene.coloured else ORANGE,
    )
    if scene.coloured:
        add_legend(scene.axes, lines, scene.coloured_by)
    scene.figure.add_caption(
        "Each square's side is a residual. No other coefficients give a smaller total area"
        + (", counting each square by its weight" if scene.weighted or roles.freq else "")
        + f": {number(fit.rss)}.",
        f"Squares are drawn for {len(first)} of {used:,} rows, including the {_LARGEST_SQUARES} furthest out."
        if len(first) < used
        else "",
    )
    return scene.figure


def _draw_squares(axes: Axes, points: Floats, colour: str) -> None:
    x, y, fitted = points
    # With the panel's shape and limits fixed, a width in x can be matched to a height in y.
    shape, (left, right), (bottom, top) = 0.68, axes.get_xlim(), axes.get_ylim()
    axes.set(box_aspect=shape, xlim=(left, right), ylim=(bottom, top))
    widths = np.abs(y - fitted) / (top - bottom) * shape * (right - left)
    # Away from the line where there is room, and otherwise into the panel.
    rising = np.dot(x - x.mean(), np.sign(fitted - fitted.mean())) >= 0
    far = x + np.where((y > fitted) == rising, -widths, widths)
    far = np.where((far < left) | (far > right), 2 * x - far, far)
    corners = np.array([[x, y], [far, y], [far, fitted], [x, fitted]]).transpose(2, 0, 1)
    squares = PolyCollection(list(corners), facecolor=(colour, 0.12), edgecolor=(colour, 0.5), gid="squares")
    axes.add_collection(squares, autolim=False)
    axes.vlines(x, fitted, y, color=colour, linewidth=1.4)
    axes.scatter(x, y, s=14, color=DARK, linewidths=0, zorder=4)
