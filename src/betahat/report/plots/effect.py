"""The adjusted mean against one predictor, with a line for each level of a second."""

import math
from operator import add

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from betahat.design.expressions import Evaluator
from betahat.formula.syntax import Name
from betahat.inference.estimates import Estimates
from betahat.inference.margins import settings as values
from betahat.inference.margins.questions import Plan, mean_columns
from betahat.inference.margins.settings import Setting
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.report.plots.asked import PlotRequest
from betahat.report.plots.canvas import COLOURS, Plot, add_legend, entitle, name_levels, panels, show_dates
from betahat.support.arrays import Floats
from betahat.support.errors import UsageError, listing, quoted

_CURVE_POINTS = 120
_NO_INTERVALS = "The fit gives these means no confidence intervals."
#: How much of the space between two levels their lines are spread over, so that error bars do not hide each other.
_DODGE = 0.25


def effect_plot(fit: Estimates, asked: PlotRequest) -> Plot:
    name, *others = _predictors(fit, asked.terms)
    lines = {other: _lines(fit, other) for other in others}
    by_level = values.is_categorical(fit, name)
    if by_level:
        along = values.all_levels(fit, name)
        x = np.arange(len(along), dtype=np.float64)
    else:
        x = np.linspace(*values.span_in_rows(fit, name), _CURVE_POINTS)
        along = values.of_floats(fit, name, x)
    _, columns, words = mean_columns(Plan(fit, lines | {name: along}, [], "grid"), asked.level)
    table = np.array([columns[each] for each in ("estimate", "low", "high")]).reshape(3, -1, len(x))
    figure, (axes,) = panels(ax=asked.ax)
    count = table.shape[1]
    shifts = (np.arange(count) - (count - 1) / 2) * _DODGE / count
    drawn = [
        _bars(axes, x + shifts[k], table[:, k], COLOURS[k]) if by_level else _band(axes, x, table[:, k], COLOURS[k])
        for k in range(count)
    ]
    for other, setting in lines.items():
        add_legend(axes, [(line, f"{other} = {_value_name(setting, k)}") for k, line in enumerate(drawn)])
    if by_level:
        name_levels(axes, x, [along.words(k) for k in range(len(x))])
        axes.set_xlim(-0.5, len(x) - 0.5)
    elif along.shown.dtype.kind == "M":
        show_dates(axes)
    entitle(axes, f"Adjusted mean of {fit.response}", name, fit.response)
    figure.add_caption(
        f"With {100 * asked.level:g}% confidence intervals." if np.isfinite(table[1]).any() else _NO_INTERVALS,
        words,
        f"Lines span the whole range of {name}, so they may reach beyond their own rows."
        if lines and not by_level
        else "",
        "Means that are not estimable are left out." if np.isnan(table[0]).any() else "",
    )
    return figure


def _predictors(fit: Estimates, terms: object) -> list[str]:
    inputs = sorted(values.inputs_of(fit), key=lambda name: values.is_categorical(fit, name))
    names = inputs if terms is None else values.names_in(terms, "terms=")
    if len(names) not in (1, 2):
        raise UsageError(
            "The effect plot takes one predictor, or two for a line at each level of the second. "
            f"Give terms= from these: {listing([quoted(name) for name in inputs])}."
        )
    for name in names:
        values.require_input(fit, name, "terms=")
    return names


def _typical(fit: Estimates, name: str) -> Floats:
    """A column's two values; or else its mean and a standard deviation each side, rounded and within its range."""
    (low, high), mean = values.span_in_rows(fit, name), values.means_in_rows(fit, [name])[name]
    if low == high:
        return np.array([low])

    def sums(rows: Rows[Model]) -> Floats:
        x = Evaluator(rows.batch, {}).value(Name(name)).number.hi[rows.used]
        counts = np.ones(len(x)) if rows.freq is None else rows.freq[rows.used]
        return np.array([counts @ ((x - mean) / (high - low)) ** 2, np.count_nonzero((low < x) & (x < high))])

    squares, between = reduce_rows(fit.model, fit.rows(), sums, add, whitens=False)
    if not between:
        return np.array([low, high])
    spread = (high - low) * math.sqrt(squares / (fit.nobs - 1))
    decimals = 1 - math.floor(math.log10(spread))
    return np.clip([round(float(mean + side * spread), decimals) for side in (-1, 0, 1)], low, high)


def _lines(fit: Estimates, name: str) -> Setting:
    if not values.is_categorical(fit, name):
        return values.of_floats(fit, name, _typical(fit, name))
    if len(levels := values.all_levels(fit, name)) > len(COLOURS):
        raise UsageError(
            f"{quoted(name)} has {len(levels):,} levels, and a plot can tell {len(COLOURS)} lines apart. "
            "Put it first in terms=, or use means()."
        )
    return levels


def _value_name(setting: Setting, k: int) -> str:
    return str(np.datetime_as_string(setting.shown[k], "auto")) if setting.shown.dtype.kind == "M" else setting.words(k)


def _band(axes: Axes, x: Floats, table: Floats, colour: str) -> Artist:
    axes.fill_between(x, table[1], table[2], color=colour, alpha=0.18, linewidth=0)
    return axes.plot(x, table[0], color=colour)[0]


def _bars(axes: Axes, x: Floats, table: Floats, colour: str) -> Artist:
    # As one broken line, which the legend keeps clear of, as it would not of a collection.
    axes.plot(x.repeat(3), np.column_stack([table[1], table[2], np.full(len(x), np.nan)]).ravel(), color=colour)
    return axes.plot(x, table[0], "o-", color=colour, linewidth=1, markersize=5)[0]
