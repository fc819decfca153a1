"""Means, differences and slopes, against averages of the oracle's rows."""

from dataclasses import replace
from itertools import combinations, product
from math import prod

import numpy as np

from .case import Column, Table, Unjudged
from .comparisons import compare_estimates
from .draw_data import FACTORS
from .oracle_covariances import Inference
from .oracle_design import absorbed_dummies
from .oracle_fit import option_values

LARGEST_GRID = 1500


def with_value(table, name, column, value):
    return Table(table | {name: replace(column, values=[value] * table.height)})


def mean_row(want, table):
    """NaN if it needs a level that has no rows."""
    return want.matrix(table)[1].mean(axis=0)


def compare_table(what, table, want, rows, offset=0.0):
    unseen, rows = np.isnan(rows).any(axis=1), np.nan_to_num(rows, nan=1.0)
    if np.any(np.abs(rows).max(axis=1) < 1e-9):
        raise Unjudged("an answer is 0 whatever the response")
    inference = Inference(want, rows, unseen | ~want.solution.estimable(rows))
    inference.estimate = inference.estimate + offset
    names = ("estimate", "se", "low", "high", *(("t", "p") if "p" in table.columns else ()))
    compare_estimates(what, {name: table[name].to_numpy() for name in names}, inference)


def grid_of(want, asked):
    """Every combination of the other factors' levels, with the numeric columns at their means."""
    seen, formula = want.seen, want.case.formula
    if "offset" in want.case.options:
        raise Unjudged("an offset that is not in the formula")
    factors = [name for name in formula.inputs if name in FACTORS and name not in asked]
    if prod(len(seen[name].levels()) for name in factors) > LARGEST_GRID:
        raise Unjudged("the grid is large")
    cells = list(product(*(seen[name].levels() for name in factors)))
    grid = seen.take([0] * len(cells))
    grid |= {name: replace(seen[name], values=[cell[k] for cell in cells]) for k, name in enumerate(factors)}
    for name in set(formula.inputs) - set(FACTORS):
        grid[name] = Column([seen[name].numbers().mean()] * len(cells), "float64")
    return grid


def averaged_tables(want, name, over, by):
    """What is averaged over for each level of `by`."""
    seen = want.seen
    if over == "grid":
        grid = grid_of(want, [name, *by])
        grids = [with_value(grid, key, seen[key], level) for key in by for level in seen[key].levels()] or [grid]
        cancelling = [names for names in want.case.formula.absorbed if name not in names]
        if any(np.isnan(absorbed_dummies(cancelling, each, seen)).any() for each in grids):
            raise Unjudged("an absorbed factor that is not asked about has an empty cell")
        return grids
    groups = [
        np.flatnonzero([each == level for each in seen[key].values]) for key in by for level in seen[key].levels()
    ]
    return [seen.take(rows) for rows in groups] or [seen]


def margins_to_compare(rng, want, of_absorbed):
    """A function of the fit, for a factor or for a numeric column in which the model is linear."""
    formula, seen = want.case.formula, want.seen
    trends = [variable for _, variable in formula.trends]
    in_effects = {name for names in (*formula.absorbed, *(each.inputs for each in trends)) for name in names}
    curved = {name for each in (*formula.variables, *trends) if each.inputs != (each.text,) for name in each.inputs}
    choices = [
        name
        for name in formula.inputs
        if (name in in_effects) == of_absorbed and (name in FACTORS or name not in {*curved, formula.offset})
    ]
    if not choices:
        raise Unjudged("no column can be asked about")
    name, over = rng.choice(choices), rng.choice(["data", "grid"])
    others = [other for other in formula.inputs if other in FACTORS and other != name]
    by = [rng.choice(others)] if others and rng.random() < 0.3 else []
    tables, options = averaged_tables(want, name, over, by), {"over": over, "by": by}
    if name not in FACTORS:
        number = Column([], "float64")
        at_1, at_0 = (np.array([mean_row(want, with_value(t, name, number, x)) for t in tables]) for x in (1.0, 0.0))
        return lambda fit: compare_table(
            f"slope in {name}, {options}: ", fit.slopes(name, **options), want, at_1 - at_0
        )
    if len(levels := seen[name].levels()) < 2:
        raise Unjudged("a factor has one level")
    groups = [[mean_row(want, with_value(table, name, seen[name], level)) for level in levels] for table in tables]
    offsets = np.repeat([option_values(want.case, table, "offset", 0).mean() for table in tables], len(levels))

    def compare(fit):
        what = f"of {name}, {options}: "
        compare_table(f"mean {what}", fit.means(name, **options), want, np.vstack(groups), offsets)
        differences = [first - second for rows in groups for first, second in combinations(rows, 2)]
        compare_table(f"difference {what}", fit.pairwise(name, adjust="none", **options), want, differences)
        changes = [row - rows[0] for rows in groups for row in rows[1:]]
        compare_table(f"change {what}", fit.slopes(name, **options), want, changes)

    return compare
