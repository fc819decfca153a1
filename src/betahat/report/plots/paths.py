"""Coefficients over time, with their bands."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from betahat.design.design import label
from betahat.inference.margins.settings import level_number
from betahat.inference.window_fits import WindowFits
from betahat.kernels.keys import factorise
from betahat.model.periods import whole_numbers
from betahat.model.time_codes import decoded, may_be_codes, recognised
from betahat.report.plots.asked import positions_of
from betahat.report.plots.canvas import (
    COLOURS,
    GUIDE,
    MOST_PANELS,
    Plot,
    add_legend,
    columns_for,
    entitle,
    panels,
    say_instead,
    show_dates,
)
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.errors import DataError, LimitError, UnknownKeyError, UsageError, listing, quoted, suggestion
from betahat.support.markup.document import key_text

_DEFAULT_PANELS = 12
#: A fit is vague if it is in this first share of its line, with an interval this many times the usual width.
_EARLY_SHARE, _VAGUE = 0.1, 3
#: More bands than this, laid over each other, cannot be told apart.
_MOST_BANDS = 3
#: More steps than a panel has pixels.
_STEPS = 1500
#: So many times mostly show that a count is no code, which saves sorting them all.
_GLANCE = 1000


def coefficient_paths(
    x: Any,
    names: Sequence[str],
    coef: Floats,
    se_margin: Floats,
    groups: Any = None,
    x_label: str = "",
    ax: Any = None,
    *,
    by: str = "",
    remarks: Sequence[str] = (),
    level: float = 0.95,
) -> Plot:
    """A panel for each term. `coef` and `se_margin` are positions × terms, with NaN for gaps.

    `x` holds numbers or datetime64, and `groups` a label for each position.
    """
    x = np.asarray(x)
    if not len(x) or not len(names):
        raise UsageError("There are no fits to draw. Use a shorter window, or more rows.")
    dated = x.dtype.kind == "M"
    places = (x - np.datetime64(0, "D")) / np.timedelta64(1, "D") if dated else x.astype(np.float64)
    is_whole = not dated and (x.dtype.kind in "iu" or not (places > np.floor(places)).any())
    lines, count = _lines(places, groups)
    banded = len(lines) <= _MOST_BANDS
    figure, grid = panels(len(names), ax=ax)
    legend: list[tuple[Artist, str]] = []
    cut = False
    for k, axes in enumerate(grid):
        entitle(axes, names[k], x_label)
        if np.isnan(coef[:, k]).all():
            say_instead(axes, "This coefficient is not identified in any fit.")
            continue
        legend = [
            (_draw_path(axes, places[rows], coef[rows, k], se_margin[rows, k] if banded else None, colour), name)
            for (name, rows), colour in zip(lines, COLOURS, strict=False)
        ]
        cut |= _look_past_start(axes, [(coef[rows, k], se_margin[rows, k]) for _, rows in lines], banded)
        axes.set_ylim(axes.get_ylim())  # So that the line at 0 does not stretch the axis.
        axes.axhline(0, **GUIDE, zorder=1)
        if dated:
            show_dates(axes)
        elif is_whole:
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if groups is not None and legend:
        top_right = grid[min(len(grid), columns_for(len(grid))) - 1]
        add_legend(top_right, legend, by)
    figure.add_caption(
        f"Bands are {100 * level:g}% intervals, each for its own window."
        if banded and np.isfinite(se_margin).any()
        else "",
        "" if banded else f"Intervals are drawn for up to {_MOST_BANDS} groups; choose them with groups=.",
        "The first fits, from few rows, run off the scale." if cut else "",
        f"These are the first {len(lines)} of {count:,} groups." if len(lines) < count else "",
        *remarks,
    )
    return figure


def _look_past_start(axes: Axes, lines: list[tuple[Floats, Floats]], banded: bool) -> bool:
    """Narrow the y axis if the vague first fits of a growing window would flatten the rest. Returns whether it did."""
    ends = []
    for coef, margin in lines:
        early = np.cumsum(np.isfinite(coef)) <= math.ceil(_EARLY_SHARE * np.isfinite(coef).sum())
        usual = np.nanmedian(margin) if np.isfinite(margin).any() else np.nan
        vague = early & ((margin > _VAGUE * usual) | (np.isnan(margin) & (usual > 0)))
        kept = np.isfinite(coef) & ~vague
        reach = np.nan_to_num(margin[kept]) if banded else 0.0
        ends += [coef[kept] - reach, coef[kept] + reach]
    values = np.concatenate(ends)
    low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    if not 0 < 2 * (high - low) < axes.dataLim.height:
        return False
    axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
    return True


def _lines(places: Floats, groups: Any) -> tuple[list[tuple[str, Integers]], int]:
    """For as many groups as there are colours, the label and the rows in order; and the number of groups."""
    codes, labels = (np.zeros(len(places), np.int32), [""]) if groups is None else _coded(groups)
    lines = []
    for code, name in enumerate(labels[: len(COLOURS)]):
        rows = np.flatnonzero((codes == code) & np.isfinite(places))
        lines.append((key_text(name), rows[np.argsort(places[rows], kind="stable")]))
    return lines, len(labels)


def _coded(groups: Any) -> tuple[Array, Any]:
    if isinstance(groups, np.ndarray) and groups.dtype.kind in "iub":
        return factorise(groups)
    seen: dict[Any, int] = {}
    return np.fromiter((seen.setdefault(name, len(seen)) for name in groups), np.int32), list(seen)


def _draw_path(axes: Axes, x: Floats, coef: Floats, margin: Floats | None, colour: str) -> Artist:
    low, high = (coef, coef) if margin is None else (coef - margin, coef + margin)
    if len(x) > 2 * _STEPS:
        # Each step keeps its least and greatest value, so that no spike is lost.
        starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], _STEPS, endpoint=False)))
        x = np.column_stack([x[starts], x[np.append(starts[1:], len(x)) - 1]]).ravel()
        coef = np.column_stack([np.fmin.reduceat(coef, starts), np.fmax.reduceat(coef, starts)]).ravel()
        low, high = np.fmin.reduceat(low, starts).repeat(2), np.fmax.reduceat(high, starts).repeat(2)
    if margin is not None:
        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    # A value between two gaps has no line to show it.
    known = np.pad(np.isfinite(coef), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    return axes.plot(x, coef, color=colour, linewidth=1.1, marker=".", markevery=alone.tolist())[0]


def _positions(fits: WindowFits, terms: object) -> list[int]:
    """Windows keep only their coefficients' names, so a term's are those that spell it, with levels in brackets."""
    left, spans = dict(enumerate(fits.names)), {}
    # The longest go first, since a[1]:b[2] also reads as a level of a.
    for term in sorted(fits.design.formula.terms, key=len, reverse=True):
        labels = [label(variable) for variable in term]
        pattern = re.compile(":".join(rf"{re.escape(each)}(\[.*\])?" for each in labels), re.DOTALL)
        span = spans[":".join(labels)] = [k for k, name in left.items() if pattern.fullmatch(name)]
        left = {k: name for k, name in left.items() if k not in span}

    def position(name: str) -> int:
        if name not in fits.names:
            hint = suggestion(name, fits.names, "coefficients")
            raise UnknownKeyError(f"The model has no coefficient {quoted(name)}. {hint}")
        return fits.names.index(name)

    positions = positions_of(terms, spans, position)
    if len(positions) > MOST_PANELS:
        raise LimitError(f"terms= names {len(positions):,} coefficients, and a figure holds {MOST_PANELS}. Name fewer.")
    return positions


def _rows_of(groups: Any, columns: dict[str, Array]) -> Integers:
    """Where the chosen groups are in the columns of `by`. With several columns, a group is a tuple."""
    if not columns:
        raise UsageError("groups= chooses among the groups of by=, and these fits have none. Leave it out.")
    is_one = isinstance(groups, str) or not np.iterable(groups) or (len(columns) > 1 and isinstance(groups, tuple))
    keys = [key if isinstance(key, tuple) else (key,) for key in ([groups] if is_one else groups)]
    if not 0 < len(keys) <= len(COLOURS) or any(len(key) != len(columns) for key in keys):
        raise UsageError(
            f"groups= takes a list of 1 to {len(COLOURS)} groups, each "
            f"{'a tuple of values' if len(columns) > 1 else 'a value'} of {listing(list(map(quoted, columns)))}."
        )
    masks = []
    for (name, column), wanted in zip(columns.items(), zip(*keys, strict=True), strict=True):
        codes, distinct = _coded(column)
        levels = np.array(distinct, column.dtype)
        masks.append([codes == level_number(levels, name, value, "groups=") for value in wanted])
    found = [np.flatnonzero(mask) for mask in np.all(masks, axis=0)]
    for key, rows in zip(keys, found, strict=True):
        if not len(rows):
            raise UnknownKeyError(f"In groups=, no row is in {quoted(key)}. tidy() lists the groups that there are.")
    return np.concatenate(list({rows[0]: rows for rows in found}.values()))


def _with_codes_as_dates(name: str, times: Array) -> Array:
    """As numbers, codes such as 202312 would make a stair of each year."""
    if times.dtype.kind not in "iuf" or not may_be_codes(times) or not np.isfinite(times).all():
        return times
    if decoded(np.unique(times[:_GLANCE]).astype(np.int64)) is None:
        return times
    distinct, places = np.unique(times, return_inverse=True)
    # Codes that could be read two ways stay numbers.
    with suppress(DataError):
        if (codes := whole_numbers(distinct)) is not None and (coded := recognised(name, codes)):
            return coded.days[places].view("M8[D]")
    return times


def paths_of(fits: WindowFits, level: float, terms: object, groups: object, ax: Any) -> Plot:
    keys, order = fits.key_columns(), np.arange(len(fits)) if fits.order is None else fits.order
    if groups is not None:
        order = order[_rows_of(groups, {name: keys[name][order] for name in fits.by})]
    axis, labels = fits.row_name if fits.time is None else fits.time, [keys[name][order] for name in fits.by]
    lines = labels[0] if labels else None
    if len(labels) > 1:
        lines = np.array([key_text(key) for key in zip(*labels, strict=True)])
    count, remarks = len(fits.names), []
    shown = list(range(min(count, _DEFAULT_PANELS))) if terms is None else _positions(fits, terms)
    if terms is None and len(shown) < count:
        remarks.append(f"These are the first {len(shown)} of {count:,} coefficients; choose with terms=.")
    cells, names = np.ix_(order, np.array(shown, np.int64)), [fits.names[k] for k in shown]
    coef, margins = fits.arrays.coef[cells], fits.margins(level)[cells]
    x, by = keys[axis][order], ", ".join(fits.by)
    if fits.time is not None:
        x = _with_codes_as_dates(fits.time, x)
    return coefficient_paths(x, names, coef, margins, lines, axis, ax, by=by, remarks=remarks, level=level)
