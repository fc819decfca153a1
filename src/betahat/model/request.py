"""From the arguments of a call to a design and the source that it runs on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np

from betahat.design.choosing import condition_of
from betahat.design.crossing import uncrossed
from betahat.design.design import Design, columns_used, shifts_used
from betahat.design.order import UNORDERED, Order
from betahat.design.roles import ROW_OPTIONS, Roles, possible_columns
from betahat.formula.functions import columns_in, function_of
from betahat.formula.lags import own_columns, unlagged
from betahat.formula.syntax import Name, Shifted, Text, render, walk
from betahat.formula.terms import Formula, expand, read, refuse_ambiguous_names
from betahat.sources.array_options import array_column, array_option
from betahat.sources.base import KIND_WORDS, Field, Kind, MemorySource, Numbers, Source
from betahat.sources.columns import JoinedSource, aligned
from betahat.sources.distributed import is_dask_array
from betahat.sources.matrix import MatrixSource, SideBySide, matrix_source
from betahat.sources.opening import as_frame, as_whole_frame, is_streamed, open_source, with_text
from betahat.support.classes import record
from betahat.support.errors import DataError, UsageError, quoted, require_choice


@record(slots=True)
class Request:
    """What a fitting call was given, apart from how to report it."""

    formula: Any = None
    data: Any = None
    X: Any = None
    y: Any = None
    intercept: bool = True
    weights: Any = None
    freq: Any = None
    offset: Any = None
    where: Any = None
    sigma: Any = None
    time: Any = None
    panel: Any = None
    missing: str = "drop"
    singletons: str = "drop"
    threads: int | None = None
    progress: bool | None = None
    #: Further columns that must not be missing, and which of them serve only as categories.
    required: Sequence[str] = ()
    categories: Sequence[str] = ()
    #: Those that may be combinations, like a:b.
    crossed: Sequence[str] = ()
    #: What tells the groups apart, and so the series too, unless `panel` does.
    by: Sequence[str] = ()
    #: Columns that . does not stand for.
    reserved: Sequence[str] = ()
    #: Arrays that stand for some of the required columns.
    arrays: dict[str, Any] = field(default_factory=dict)
    as_written: bool = False


def column_for(option: str, value: Any, arrays: dict[str, Any]) -> str | None:
    """The column that an option names. An array is put in `arrays`, under a name made for it."""
    if value is None or isinstance(value, str):
        return value
    if option == "sigma" and isinstance(value, Real):
        if not 0 < float(value) < np.inf:
            raise UsageError(f"sigma={value} must be a finite number above 0.")
        return repr(float(value))
    name = array_column(option)
    arrays[name] = value
    return name


def columns_for(option: str, value: Any, arrays: dict[str, Any]) -> tuple[str, ...]:
    """The same for an option that also takes a list of names."""
    if value is None:
        return ()
    return tuple(value) if _names_columns(value) else (str(column_for(option, value, arrays)),)


def _names_columns(value: object) -> bool:
    """A short list of different texts names columns; any other list holds each row's key."""
    if not isinstance(value, list | tuple) or len(value) > 32:
        return False
    return all(isinstance(name, str) for name in value) and len(set(value)) == len(value)


def order_of(request: Request) -> Order:
    """Arrays are put among the request's."""
    if request.time is None and request.panel is None:
        return UNORDERED
    return Order(column_for("time", request.time, request.arrays), columns_for("panel", request.panel, request.arrays))


def bind(request: Request) -> tuple[Design, Source]:
    require_choice("missing", request.missing, ("drop", "raise"))
    threads = request.threads
    if threads is not None and (not isinstance(threads, int | np.integer) or not 1 <= threads <= 1024):
        raise UsageError(f"threads={threads!r} must be a whole number from 1 to 1024, or None for every core.")
    order = order_of(request)
    arrays = dict(request.arrays)
    given = {
        option: column_for(option, value, arrays)
        for option in ROW_OPTIONS
        if (value := getattr(request, option)) is not None
    }
    if "sigma" in given and "weights" in given:
        raise UsageError("sigma= sets the weights, to 1 / sigma^2. Give only one of sigma= and weights=.")
    required = tuple(request.required) if order is UNORDERED else (*request.required, *order.columns)
    roles = _roles(required=required, missing=request.missing, singletons=request.singletons, order=order, **given)
    source: Source
    if request.X is None and request.y is None:
        formula, source = _from_formula(request, roles, arrays)
    elif is_dask_array(request.X):
        formula, source, arrays = *_from_dask_arrays(request, arrays), {}
    else:
        formula, source = _from_arrays(request)
    if arrays:
        refuse_namesakes(arrays, formula)
        source = JoinedSource(source, arrays)
    if threads is not None:
        source.threads = int(threads)
    roles = roles.among(source.names) if given else roles
    if "where" in given:
        from betahat.design.named_levels import watching_levels

        source = watching_levels(source, roles.node("where"))
    if request.crossed:
        roles = replace(roles, required=uncrossed(roles.required, request.crossed, source.names))
    names, shifts, design_for = _plan(formula, roles)
    if shifts:
        return _with_lags(formula, roles, source, request.by)
    _check_time(source, order.time)
    if (where := roles.node("where")) is not None:
        source = source.with_condition(condition_of(where))
    source.require(names)
    return design_for(source.kinds(names)), source


def _check_time(source: Source, time: str | None) -> None:
    if time is not None:
        from betahat.model.periods import time_field

        source.require([time])
        time_field(source, time)


def _with_lags(formula: Formula, roles: Roles, base: Source, by: Sequence[str]) -> tuple[Design, Source]:
    from betahat.design.state import FIX_THE_BASIS
    from betahat.model.lagged_source import LaggedSource

    names, shifts, _ = _plan(formula, roles)
    series = roles.order.series or tuple(name for name in by if name != roles.order.time)
    # All at once, so that a file's first block is decoded only once.
    base.require(own := list(dict.fromkeys([*unlagged(names, shifts), *series])))
    base.schema(own)
    _check_time(base, roles.order.time)
    source = LaggedSource(base, shifts, roles.order._replace(series=series))
    source.require(names)
    kinds = source.kinds(names)
    design = _plan(formula, replace(roles, order=source.order))[2](kinds)
    for call, basis in design.bases.items():
        if call.written and None in basis.given:
            raise UsageError(
                f"In {call.written}, {call.function}() would take its basis from other rows for each lag. "
                f"Put the lag inside, like {render(replace(call, written=''))}. {FIX_THE_BASIS}, to keep it outside."
            )
    return design, source


# Small fits are mostly overhead, and all of these are immutable.
_roles = lru_cache(64)(Roles)


@lru_cache(64)
def _plan(
    formula: Formula, roles: Roles
) -> tuple[tuple[str, ...], tuple[Shifted, ...], Callable[[Sequence[Kind]], Design]]:
    """The columns to read, the lags among them, and the design for each way that their kinds may turn out."""
    return columns_used(formula, roles), shifts_used(formula, roles), lru_cache(4)(partial(Design, formula, roles))


def refuse_namesakes(arrays: Mapping[str, Any], formula: Formula) -> None:
    for name in _plan(formula, Roles())[0]:
        if name in arrays:
            raise DataError(
                f"The formula's column {quoted(name)} has the name that stands for the array given as "
                f"{array_option(name)}=. Rename the column, or put the array in the data and give its name."
            )


def _from_formula(request: Request, roles: Roles, arrays: Mapping[str, Any]) -> tuple[Formula, Source]:
    if not isinstance(request.formula, str) or request.data is None:
        raise UsageError("Give a formula and data, like ols('y ~ x', data), or arrays by keyword, like ols(X=X, y=y).")
    if request.intercept is not True:
        raise UsageError("intercept= is for arrays. To leave it out of a formula, write y ~ 0 + x.")
    parsed = read(request.formula)
    parts = uncrossed(request.crossed, request.crossed, ())
    optional = possible_columns(roles.texts.values())
    wanted = [name for name in (*parsed.columns, *optional, *roles.required, *parts) if name not in arrays]
    measured = {*parsed.columns} - {*parsed.categories} | {*optional, roles.order.time}
    categories = *request.categories, *roles.order.series, *parts
    labels = [] if parsed.has_dot else [name for name in categories if name not in measured]
    labels += [name for name in parsed.categories if name not in measured]
    source = open_source(request.data, wanted, labels, request.progress, request.as_written)
    refuse_ambiguous_names(parsed.text, source.names)
    dot: tuple[str, ...] = ()
    if parsed.has_dot:
        offsets = [node for node in walk(parsed.right) if function_of(node) == "offset"]
        offsets += roles.among(source.names).nodes("offset")
        outside = own_columns(parsed.left, *offsets, *([parsed.absorbed] if parsed.absorbed else []))
        taken = {*outside, *roles.texts.values(), *request.reserved, *roles.order.columns, *source.traits.index_names}
        dot = tuple(name for name in source.names if name not in taken)
    return expand(parsed, dot), source


def _check_arrays(request: Request) -> None:
    if request.X is None or request.y is None or request.formula is not None or request.data is not None:
        raise UsageError("Give both X= and y=, or else a formula and data, but not a mixture.")
    if request.intercept is not True:
        require_choice("intercept", request.intercept, (True, False))


def _from_dask_arrays(request: Request, arrays: Mapping[str, Any]) -> tuple[Formula, Source]:
    from betahat.sources.distributed.dask_frames import array_source, column_of_ones

    _check_arrays(request)
    source, names, others = array_source(request.X, None, {"y": request.y, **arrays})
    ones = column_of_ones(request.X, names) if request.intercept else None
    return array_formula(tuple(names), tuple(others["y"]), bool(request.intercept), ones, True), source


def _from_arrays(request: Request) -> tuple[Formula, Source]:
    _check_arrays(request)
    frame = as_whole_frame(request.X)
    x = matrix_source(request.X, "x") if frame is None else frame
    index = x.index
    response = request.y if index is None else aligned("y", request.y, index)
    source = SideBySide(x, as_whole_frame(response) or matrix_source(response, "y"))
    positional = frame is None and index is None
    ones = _column_of_ones(x) if request.intercept else None
    return array_formula(tuple(x.names), source.response_names, bool(request.intercept), ones, positional), source


@lru_cache(64)
def array_formula(
    names: tuple[str, ...], responses: tuple[str, ...], intercept: bool, ones: str | None, positional: bool
) -> Formula:
    """`ones` is the column that is the intercept, if there is one."""
    if not responses or not (names or intercept):
        raise DataError("There is nothing to fit: X or y has no columns.")
    terms = [() if name == ones else (Name(name),) for name in names]
    terms = [(), *terms] if intercept and ones is None else terms
    sides = [" + ".join(render(Name(name)) for name in side if name != ones) for side in (responses, names)]
    text = f"{sides[0]} ~ {'' if intercept else '0 + '}{sides[1] or 1}"
    return Formula(text, tuple(map(Name, responses)), tuple(terms), arrays=(names, ones, positional))


def _column_of_ones(x: MemorySource) -> str | None:
    if not x.length:
        return None
    names = x.names
    if type(x) is MatrixSource:
        top = x.values[0].tolist()
        names = [name for name, first in zip(names, top, strict=True) if first == 1] if 1 in top else ()
    for name in names:
        if x.kinds([name]) == ("number",) and all(_all_ones(x, name, stop) for stop in (min(x.length, 64), x.length)):
            return name
    return None


def _all_ones(x: MemorySource, name: str, stop: int) -> bool:
    for start in range(0, stop, 2**16):
        column = x.column(name, start, min(start + 2**16, stop))
        if not isinstance(column, Numbers) or column.missing is not None or not (column.values == 1).all():
            return False
    return True


def new_data(
    design: Design,
    fitted: Mapping[str, Field],
    data: Any,
    names: Sequence[str],
    *,
    y: Any = None,
    arrays: Mapping[str, Any] | None = None,
    optional: Sequence[str] = (),
    text: Sequence[str] = (),
    ordered: Sequence[str] = (),
    progress: bool | None = None,
    applies_where: bool = False,
) -> Source:
    """Other rows for a fitted design. `names` must be there; `arrays` supplies columns by name, where not None.

    `fitted` says how the fit's own rows were read.
    Columns in `text` are read from files as they are written, even if these rows look like numbers.
    Those in `ordered` still have the order that a file gives their categories.
    """
    from betahat.sources.agreement import disagreement

    given = {name: values for name, values in (arrays or {}).items() if values is not None}
    shifts, order = [shift for shift in design.shifts if shift.text in (*names, *optional)], design.roles.order
    own = [*unlagged(names, shifts), *(order.columns if shifts else ())]
    wanted = [name for name in dict.fromkeys([*own, *unlagged(optional, shifts)]) if name not in given]
    source: Source
    if design.formula.arrays and is_dask_array(data):
        from betahat.sources.distributed.dask_frames import array_source

        source, given = (
            array_source(data, design.formula.arrays[0], given if y is None else {"y": y, **given})[0],
            {},
        )
    elif design.formula.arrays and (y is not None or not is_streamed(data)):
        source = _new_arrays(design, data, y)
    elif y is not None:
        raise UsageError("y= is for models fitted from arrays. Give a table that holds the response.")
    else:
        measured = unlagged((name for name in design.measured if design.kinds[name] != "label"), shifts)
        data = with_text(data, [name for name in unlagged(text, shifts) if name in wanted])
        labels = [name for name in wanted if name not in measured and name != order.time]
        as_fitted = dict(zip(unlagged(fitted, shifts), fitted.values(), strict=True))
        source = open_source(data, wanted, labels, progress, fitted=as_fitted, ordered=unlagged(ordered, shifts))
    source = JoinedSource(source, given) if given else source
    present = set(source.names)
    for name in own:
        if name not in present and (option := array_option(name)):
            remedy = f"Give {option}= for these rows too"
            if shifts and name in order.columns:
                remedy = f"To predict with lags, fit with a column's name as {option}=. Elsewhere, give the array again"
            raise DataError(f"The fit was given {option}= as an array. {remedy}.")
    if shifts:
        from betahat.model.lagged_source import LaggedSource

        source = LaggedSource(source, shifts, order)
    elif applies_where and design.where is not None:
        source = source.with_condition(condition_of(design.where))
    source.require(names)
    _require_kinds(design, source, [name for name in names if name in design.measured])
    _require_periods_alike(design, source, [name for name in names if name in design.kinds])
    known = [name for name in names if name in fitted]
    for name, here in zip(known, source.schema(known), strict=True):
        if cause := disagreement(name, fitted[name], here):
            raise DataError(f"In the fit and in these rows, column {quoted(name)} holds {cause}")
    return _in_zones(source, {name: zone for name, zone in zones_of_dates(design, fitted).items() if name in names})


def zones_of_dates(design: Design, fitted: Mapping[str, Field]) -> dict[str, str | None]:
    """For each column of times that the formula compares with a date, the zone in which that date was read."""
    if "time" not in design.kinds.values():
        return {}
    variables = (*design.formula.responses, *design.variables, *design.offsets, *design.roles.nodes(*ROW_OPTIONS))
    dated = columns_in(*(each for each in variables if any(isinstance(node, Text) for node in walk(each))))
    return {name: fitted[name].zone if name in fitted else None for name in dated if design.kinds[name] == "time"}


def _in_zones(source: Source, zones: Mapping[str, str | None]) -> Source:
    from betahat.sources.selection import InZones

    if [field.zone for field in source.schema(list(zones))] == list(zones.values()):
        return source
    source.require_local("Comparing a date with times in another zone than the fit's")
    return InZones(source, zones)


def _new_arrays(design: Design, data: Any, y: Any) -> Source:
    assert design.formula.arrays
    names, ones, positional = design.formula.arrays
    x = as_frame(data)
    if x is None or (positional and not set(x.names) & set(names)):
        x = matrix_source(data, "x", names)
    if ones is not None and ones in x.names and not _all_ones(x, ones, x.length):
        raise DataError(
            f"Column {quoted(ones)} of X was all ones in the fit, and so is the intercept. Fill it with ones here too."
        )
    if y is None:
        return x
    responses = columns_in(*design.formula.responses)
    return SideBySide(x, matrix_source(aligned("y", y, x.index), "y", responses))


def _require_periods_alike(design: Design, source: Source, names: Sequence[str]) -> None:
    """As categories periods are known by their names, and otherwise by their first days."""
    for name, here in zip(names, source.schema(names), strict=True):
        if here.periods and here.kind != design.kinds[name]:
            remedy = '.astype("category")' if design.kinds[name] == "label" else "plain periods"
            raise DataError(
                f"Column {quoted(name)} holds periods in another form than the fit's, so their levels would not "
                f"match. Use {remedy} here, as in the fit."
            )


def _require_kinds(design: Design, source: Source, names: Sequence[str]) -> None:
    for name, kind in zip(names, source.kinds(names), strict=True):
        fitted = design.kinds[name]
        if kind != fitted and "label" not in (kind, fitted):
            raise DataError(
                f"Column {quoted(name)} holds {KIND_WORDS[kind]} here, but held {KIND_WORDS[fitted]} in the fit. "
                "Convert it."
            )
