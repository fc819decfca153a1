"""The design, the moments and the origin of a model, to plain data and back."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from betahat.algebra.moments import Layout, Levels, Moments, Tally
from betahat.algebra.scaling import Scaling
from betahat.design.design import Design, columns_used
from betahat.design.order import UNITS, Calendar, Order
from betahat.design.roles import Roles
from betahat.formula.functions import columns_in
from betahat.formula.syntax import render
from betahat.formula.terms import expand, read
from betahat.inference.estimates import Origin
from betahat.model.request import array_formula
from betahat.sources.base import KIND_WORDS, Field
from betahat.sources.files.options import DATE_ORDERS
from betahat.sources.habits import Habits
from betahat.storage.plain import (
    Plain,
    array_of,
    doubles_of,
    level_of,
    plain_doubles,
    plain_level,
    require,
    texts_of,
)


def plain_design(design: Design) -> Plain:
    formula, arrays = design.formula, None
    if formula.arrays:
        names, ones, positional = formula.arrays
        responses = columns_in(*formula.responses)
        arrays = {
            "x": names,
            "y": responses,
            "intercept": formula.intercept,
            "ones": ones,
            "positional": positional,
        }
    parts = {"formula": formula.text, "dot": formula.dot, "arrays": arrays}
    return {**parts, **asdict(design.roles), "kinds": design.kinds, "state": design.state}


def design_of(plain: Plain) -> Design:
    if arrays := plain["arrays"]:
        sides = texts_of(arrays["x"]), texts_of(arrays["y"])
        formula = array_formula(*sides, bool(arrays["intercept"]), arrays["ones"], bool(arrays["positional"]))
    else:
        formula = expand(read(*texts_of([plain["formula"]])), texts_of(plain["dot"]))
    roles = Roles(
        plain["weights"],
        plain["freq"],
        plain["offset"],
        texts_of(plain["required"]),
        plain["missing"],
        plain["singletons"],
        plain["where"],
        texts_of(plain["expressions"]),
        _order_of(*plain["order"]),
        plain["sigma"],
    )
    kinds = [plain["kinds"][name] for name in columns_used(formula, roles)]
    require(set(kinds) <= set(KIND_WORDS), "its columns are wrong")
    design = Design(formula, roles, kinds)
    state = {
        render(call): array_of(plain["state"][render(call)], len(basis.given)).tolist()
        for call, basis in design.bases.items()
    }
    for call, basis in design.bases.items():
        require(basis.accepts(state[render(call)]), "the state of a transform is wrong")
    return design.with_state(state)


def _order_of(time: Any, series: Any, calendar: Any) -> Order:
    if calendar is not None:
        calendar = Calendar(*calendar)
        require(calendar.unit in UNITS and type(calendar.step) is int and calendar.step > 0, "its periods are wrong")
    return Order(None if time is None else texts_of([time])[0], texts_of(series), calendar)


def plain_moments(moments: Moments) -> Plain:
    return {
        **asdict(moments.tally),
        "levels": [
            {"values": list(map(plain_level, each.values)), "declared": bool(each.declared)} for each in moments.levels
        ],
        "shift": moments.shift.tolist(),
        "exponent": plain_scaling(moments.scaling),
        "noise": moments.noise.tolist(),
        "removed": None if moments.removed is None else moments.removed.tolist(),
        "tables": [plain_doubles(moments.tables[pair]) for pair in moments.layout.axes],
        **({"folded_away": moments.folded_away} if moments.folded_away else {}),
    }


def levels_of(plain: Plain) -> Levels:
    values = tuple(map(level_of, plain["values"]))
    require(0 < len(set(values)) == len(values), "the levels are wrong")
    return Levels(values, values if plain["declared"] else ())


def plain_scaling(scaling: Scaling) -> list[int] | None:
    return [*scaling.columns.tolist(), scaling.weights] if scaling else None


def scaling_of(plain: Any, side: int) -> Scaling:
    if plain is None:
        return Scaling.identity(side)
    powers = array_of(plain, side + 1, dtype=np.int64)
    require(np.abs(powers).max() < 1024, "its scales are wrong")
    return Scaling(powers[:side], powers[side])


def moments_of(
    plain: Plain, layout: Layout, levels: tuple[Levels, ...], groups: int = 0, responses: int = 1
) -> Moments:
    """With groups, `layout` has their axis. `responses` is how many may be folded."""
    side, sizes = len(layout.blocks[0].columns), [*(len(each.values) for each in levels), groups]
    counts = [plain["rows"], plain["used"], plain["nobs"], *plain["dropped"].values()]
    require(
        all(type(count) is int and 0 < count < 2**80 for count in counts),
        "a count is wrong",
    )
    require(counts[0] == counts[1] + sum(counts[3:]), "its counts of rows disagree")
    shapes = {pair: layout.shape(pair, sizes) for pair in layout.axes}
    if folded_away := plain.get("folded_away", 0):
        require(not groups and folded_away == responses - 1, "its sums are wrong")
        shapes[0, 0] = side, side - folded_away
    tables = {pair: doubles_of(table, *shapes[pair]) for pair, table in zip(shapes, plain["tables"], strict=True)}
    scaling = scaling_of(plain["exponent"], side)
    require(tables[0, 0].hi[..., 0, 0].sum() > 0, "its sums are wrong")
    tally = Tally(counts[0], counts[1], counts[2], float(array_of(plain["log_weights"])), plain["dropped"])
    by_column = (groups, side) if groups else (side,)
    shift = array_of(plain["shift"], *(by_column if np.ndim(plain["shift"]) > 1 else (side,)))
    removed = None if plain["removed"] is None else array_of(plain["removed"], *by_column)
    return Moments(layout, tables, levels, shift, scaling, array_of(plain["noise"], side, 3), tally, removed)


def plain_origin(origin: Origin) -> Plain:
    fields = {
        name: field._asdict() | {"habits": field.habits and field.habits._asdict()}
        for name, field in origin.fields.items()
    }
    return origin._asdict() | {"fields": fields}


def origin_of(plain: Plain) -> Origin:
    fields = {name: _field_of(field) for name, field in plain["fields"].items()}
    (aliased,) = texts_of([plain["aliased"]])
    return Origin(bool(plain["pandas"]), texts_of(plain["notes"]), aliased, fields, texts_of(plain["warnings"]))


def _field_of(plain: Plain) -> Field:
    kind, zone, habits = plain["kind"], plain["zone"], plain["habits"]
    require(kind in KIND_WORDS and isinstance(zone, str | None), "its columns are wrong")
    require(isinstance(title := plain["title"], str | None), "its columns are wrong")
    return Field(kind, bool(plain["duration"]), zone, None if habits is None else _habits_of(habits), title=title)


def _habits_of(plain: Plain) -> Habits:
    """A habit that is left out is not known."""
    given: Plain = {key: texts_of(value) if isinstance(value, list) else value for key, value in plain.items()}
    habits = Habits(**given)
    require(
        isinstance(habits.na, tuple | None)
        and isinstance(habits.percent, bool | None)
        and isinstance(habits.currency, str | None)
        and all(isinstance(each, tuple) for each in (habits.decimals, habits.date_orders, habits.decimal_codes))
        and set(habits.decimals) <= {".", ","}
        and set(habits.date_orders) <= set(DATE_ORDERS)
        and all(isinstance(width, int | None) for width in (habits.padded_width, habits.shortest_code))
        and all(math.isfinite(float(code)) for code in habits.decimal_codes),
        "how its data were read is wrong",
    )
    return habits
