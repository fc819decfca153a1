"""The coefficients of an i() term against its levels, as in an event study."""

import math
from collections.abc import Hashable, Sequence
from numbers import Real

import numpy as np
from matplotlib.axes import Axes

from betahat.algebra.moments import level_name
from betahat.design.coding import CodedTerm
from betahat.design.design import label
from betahat.formula.functions import is_indicator
from betahat.inference.estimates import Estimates
from betahat.report.plots.asked import PlotRequest
from betahat.report.plots.canvas import BLUE, GREY, GUIDE, Plot, entitle, name_levels, names_across, panels
from betahat.support.arrays import Floats
from betahat.support.errors import UsageError, listing, quoted, suggestion


def event_plot(fit: Estimates, asked: PlotRequest) -> Plot:
    terms = _chosen(fit, asked.terms)
    figure, each_axes = panels(len(terms), ax=asked.ax)
    references = [name for coded, axes in zip(terms, each_axes, strict=True) for name in _draw(fit, coded, axes, asked)]
    figure.add_caption(
        f"Estimates and {100 * asked.level:g}% intervals.",
        f"Hollow, at 0: the reference, {listing(list(dict.fromkeys(references)))}." if references else "",
        f"Standard errors: {fit.covariance.label}.",
        "" if all(fit.identified[each.span].all() for each in terms) else "Grey: not identified.",
    )
    return figure


def _chosen(fit: Estimates, wanted: object) -> list[CodedTerm]:
    drawable = [
        coded
        for coded in fit.model.coding.terms
        if coded.term and is_indicator(coded.term[0]) and len(coded.numeric) == len(coded.axes[0].suffixes)
    ]
    if not drawable:
        raise UsageError(
            "The event plot draws a term like i(year, treated, ref=2010), with one coefficient for each level, and "
            'the model has none. Add one, or use plot("coefficients").'
        )
    if wanted is None:
        return drawable
    names, known = list(wanted) if isinstance(wanted, list | tuple) else [wanted], [each.name for each in drawable]
    for name in names or [""]:
        if name not in known:
            raise UsageError(f"The model has no i() term {quoted(name)}. {suggestion(str(name), known, 'terms')}")
    return [coded for name in names for coded in drawable if coded.name == name]


def _draw(fit: Estimates, coded: CodedTerm, axes: Axes, asked: PlotRequest) -> list[str]:
    """Returns the levels that are references."""
    model, factor = fit.model, coded.term[0]
    levels = model.coding.levels[model.design.factor_numbers[factor]].values
    places, picks = _places(levels), list(coded.axes[0].picks)
    references = sorted(set(range(len(levels))) - set(picks))
    colours = [BLUE if known else GREY for known in fit.identified[coded.span]]
    axes.axhline(0, **GUIDE)
    axes.vlines(places[picks], *fit.confint(asked.level)[coded.span].T, color=colours, linewidth=1.6)
    axes.scatter(places[picks], fit.coef[coded.span], s=26, c=colours, linewidths=0, zorder=3)
    axes.scatter(places[references], np.zeros(len(references)), s=30, c="white", edgecolors=BLUE, zorder=3)
    names = [level_name(level) for level in levels]
    # A number that is skipped can be told from its neighbours, but a word cannot.
    step = math.ceil(len(names) / names_across(axes, names)) if _are_numbers(levels) else 1
    ticks = slice(references[-1] % step if references else 0, None, step)
    name_levels(axes, places[ticks], names[ticks])
    entitle(axes, f"{fit.response}: coefficients of {coded.name}", label(factor), "coefficient")
    return [names[k] for k in references]


def _are_numbers(levels: Sequence[Hashable]) -> bool:
    return all(isinstance(level, Real) for level in levels)


def _places(levels: Sequence[Hashable]) -> Floats:
    """Numbers keep their distances, unless a code such as -1000 for "never" would squash the rest."""
    evenly = np.arange(len(levels), dtype=np.float64)
    if len(levels) < 2 or not _are_numbers(levels):
        return evenly
    values = np.array(levels, np.float64)
    steps = np.diff(values)
    return values if steps.min() > 0 and steps.max() <= 10 * steps.min() else evenly
