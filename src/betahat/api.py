"""The package's functions. Each imports what only it needs, so that a plain fit loads little."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

import numpy as np

from betahat.covariance.covariance import CLASSICAL
from betahat.inference.estimates import Estimates, Origin
from betahat.model.model import fit_model
from betahat.model.request import Request, bind, column_for, columns_for
from betahat.results.finishing import finished, include_covariance
from betahat.results.fit import Fit, estimates_of
from betahat.sources.distributed import open_distributed
from betahat.support.classes import record
from betahat.support.errors import UsageError, listing, require_choice
from betahat.support.spelling import unknown_option

if TYPE_CHECKING:
    from datetime import timedelta

    from betahat.covariance.estimator import Estimator
    from betahat.design.design import Design
    from betahat.inference.many import ManyEstimates
    from betahat.inference.outcomes import Result
    from betahat.results.aliases import Data, FilePath, Matrix, NameOrValues, Vcov
    from betahat.results.fits import Fits
    from betahat.sources.base import Source
    from betahat.support.frames import DataFrame
    from betahat.support.markup.document import Document

Entry = TypeVar("Entry", bound=Callable[..., object])


class Options(TypedDict, total=False):
    """The options of every call that fits. Each goes to the field of `_Call` with its name, which has the default."""

    X: Matrix | None
    y: Matrix | None
    intercept: bool
    weights: NameOrValues | None
    freq: NameOrValues | None
    offset: NameOrValues | None
    sigma: NameOrValues | float | None
    where: NameOrValues | None
    panel: NameOrValues | None
    missing: Literal["drop", "raise"]
    aliased: Literal["drop", "raise"]
    threads: int | None
    progress: bool | None


class OptionsWithoutWindows(Options, total=False):
    time: NameOrValues | None
    vcov: Vcov
    singletons: Literal["drop", "keep"]


@record(slots=True)
class _Call(Request):
    aliased: str = "drop"
    vcov: Any = "iid"


#: For each function that fits, the options that it takes as **options.
_ACCEPTED: dict[object, frozenset[str]] = {}


def _taking(options: type) -> Callable[[Entry], Entry]:
    """Spells out **options in the function's signature, for help(), notebooks and hints."""
    defaults = {field.name: field.default for field in fields(_Call)}
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=kind.__forward_arg__)
        for name, kind in options.__annotations__.items()
    ]

    def spelt_out(function: Entry) -> Entry:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        function.__dict__["__signature__"] = signature.replace(parameters=[*own, *shared])
        _ACCEPTED[function] = frozenset(options.__annotations__)
        return function

    return spelt_out


def _call_of(function: Callable[..., object], formula: object, data: object, options: Mapping[str, Any]) -> _Call:
    if not _ACCEPTED[function].issuperset(options):
        raise unknown_option(function, next(name for name in options if name not in _ACCEPTED[function]))
    call = _Call(formula, data, **options)
    if "aliased" in options:
        require_choice("aliased", call.aliased, ("drop", "raise"))
    if "singletons" in options:
        require_choice("singletons", call.singletons, ("drop", "keep"))
    return call


# The formula's text decides between Fit and Fits, which no type can say. With Any, an editor completes a Fit's
# members, and isinstance(result, Fits) narrows to the other.
@_taking(OptionsWithoutWindows)
def ols(
    formula: str | None = None,
    data: Data | None = None,
    *,
    exact: bool = False,
    **options: Unpack[OptionsWithoutWindows],
) -> Fit | Any:
    """Fit by least squares, from a formula and data or from the arrays X and y.

    data: a pandas, polars or Arrow frame, a dict of columns, a path, a glob, a folder, a `File`, a `Query`,
        an Arrow stream or an iterator of frames.
    intercept: with arrays, whether to add one. A column of ones in X serves as it.
    weights, freq, offset: inverse variances, counts and a known part of y; each a column, an expression or an array.
    sigma: known standard deviations of y, given likewise or as one number. The errors are then not rescaled.
    where: the rows to fit, as a condition like "age >= 18 & sex == 'f'" or an array of booleans.
    time, panel: what orders the rows and what separates their series, for lags, `HAC` and the serial tests.
    missing: "drop" rows with a missing value, or "raise".
    aliased: "drop" a column that earlier ones explain, or "raise".
    vcov: "iid", "HC0" to "HC5", "HC4m", a `Cluster`, a `HAC` or a `DriscollKraay`.
    singletons: "drop" or "keep" rows that are alone in a level of an absorbed factor.
    exact: compute in rational arithmetic.

    Returns a `Fit`, or `Fits` if there are several responses.
    """
    call = _call_of(ols, formula, data, options)
    vcov, rational = include_covariance(call, call.vcov), None
    if exact is not False:
        require_choice("exact", exact, (True, False))
    if exact:
        from betahat.model.exact import fit_exactly

        if (distributed := open_distributed(data)) is not None:
            distributed.require_local("exact=True")
        model, source, rational = fit_exactly(call)
    else:
        design, source = bind(call)
        if vcov is not CLASSICAL:
            source.keep_for_replay()
        if len(design.formula.responses) > 1:
            return _many(design, source, (), vcov, call)
        model, source = fit_model(design, source)
    return finished(model, source, vcov, Origin.of(source, call.aliased, model.design), rational)


@_taking(OptionsWithoutWindows)
def ols_by(
    formula: str | None = None,
    data: Data | None = None,
    by: NameOrValues | None = None,
    **options: Unpack[OptionsWithoutWindows],
) -> Fits:
    """One fit for each group. `by` is a column's name, a list of names or an array; the rest is as in `ols`."""
    call = _call_of(ols_by, formula, data, options)
    keys = _key_columns(call, by)
    if not keys:
        raise UsageError("ols_by() needs by=, the column or columns that define the groups.")
    vcov = include_covariance(call, call.vcov)
    design, source = _bound(call, "group")
    if vcov is not CLASSICAL:
        source.keep_for_replay()
    return _many(design, source, keys, vcov, call)


def _many(design: Design, source: Source, by: Sequence[str], vcov: Estimator, call: _Call) -> Fits:
    from betahat.inference.slate_fits import fit_many

    return _completed(fit_many(design, source, by, vcov, call.aliased), source)


@_taking(Options)
def ols_rolling(
    formula: str | None = None,
    data: Data | None = None,
    window: int | str | timedelta | None = None,
    *,
    time: NameOrValues | None = None,
    by: NameOrValues | None = None,
    min_rows: int | None = None,
    halflife: float | str | timedelta | None = None,
    **options: Unpack[Options],
) -> Fits:
    """One fit for each input row, of the window that ends there.

    window: a number of rows, a span of `time` such as "90d" or "12mo", or None for all rows so far.
    time: the column that orders the rows; without it they are taken as they come.
    by: columns whose groups each have their own windows.
    min_rows: fit a window, full or not, if it has this many usable rows.
    halflife: in place of a window, the rows or the span of time after which a row's weight is halved.
    """
    from betahat.inference.window_fits import WindowFits
    from betahat.model.rolling import fit_windows
    from betahat.model.windows import read_halflife, read_window

    others: dict[str, Any] = dict(options)
    if str(asked := others.pop("vcov", "iid")).lower() != "iid":
        raise UsageError(
            f"Rolling fits have classical errors only, so leave out vcov={asked!r}. "
            "For one window, use fits[row].with_vcov()."
        )
    call = _call_of(ols_rolling, formula, data, others)
    keys, clock = _key_columns(call, by), column_for("time", time, call.arrays)
    length, fading = read_window(window, clock), read_halflife(halflife, window, clock)
    most = length if isinstance(length, int) and call.freq is None else np.inf
    if min_rows is not None and not (isinstance(min_rows, int | np.integer) and 1 <= min_rows <= most):
        raise UsageError(f"min_rows={min_rows!r} must be a whole number from 1 to the window's length.")
    call.time = clock
    design, source = _bound(call, "window")
    for shift in design.shifts:
        if shift.periods < 0 and shift.text in (*design.predictors, *design.roles.columns):
            raise UsageError(
                f"{shift.text} looks ahead of its window. Lag the other columns instead, or lead the response."
            )
    if design.formula.absorbed:
        raise UsageError("Absorbed factors (|) cannot be used in windows. Write them as terms, like C(firm).")
    if len(design.formula.responses) > 1:
        raise UsageError("Several responses cannot be used in windows. Make one call for each.")
    rolled = fit_windows(design, source, length, clock, keys, min_rows, fading)
    return _completed(WindowFits.of(design, rolled, Origin.of(source, call.aliased, design), clock, keys), source)


def _key_columns(request: Request, by: Any) -> list[str]:
    keys = list(columns_for("by", by, request.arrays))
    request.required = request.categories = request.reserved = request.by = keys
    return keys


def _bound(request: Request, part: str) -> tuple[Design, Source]:
    from betahat.design.state import FIX_THE_BASIS, needs_rows, with_state

    design, source = bind(request)
    if stateful := needs_rows(design):
        raise UsageError(
            f"{listing(stateful)} would take its basis from all the rows, and so look beyond its own {part}. "
            f"{FIX_THE_BASIS}."
        )
    return with_state(design, source), source


def _completed(many: ManyEstimates, source: Source) -> Fits:
    from betahat.results.fits import Fits

    source.release()
    if many.origin.aliased == "raise":
        many.refuse_aliased()
    return Fits(many)


def load(path: FilePath, data: Data | None = None) -> Fit | Any:
    """A saved `Fit` or `Fits`. With `data`, the rows that were fitted, it also gives residuals and diagnostics."""
    from betahat.results.restoring import restored
    from betahat.storage.envelope import read_saved

    return restored(read_saved(path)).with_data(data)


def merge(fits: Iterable[Fit]) -> Fit:
    """One fit of all the rows of several fits of the same model."""
    from betahat.storage.pooling import merged_fits

    refusal = "merge() takes a list of one or more fits, like bh.merge([january, february])."
    return Fit(merged_fits(_estimates_of_each(fits, refusal)))


@overload
def compare(small: Fit, big: Fit, *, data: Data | None = None) -> Result: ...
@overload
def compare(small: Iterable[Fit], *, data: Data | None = None) -> DataFrame: ...
@overload
def compare(small: Fit, big: Fit, bigger: Fit, /, *more: Fit, data: Data | None = None) -> DataFrame: ...
def compare(small: Any, big: Any = None, *more: Any, data: Any = None) -> Any:
    """The F test of a model against a larger one that contains it, under the larger one's covariance.

    A list of models, or more than two, gives a table of successive tests, with AIC and BIC.
    Unless a model's terms are among the next one's, the rows (or `data`) are read to check the nesting.
    """
    from betahat.inference import comparing

    refusal = "compare() takes two or more results of ols(), or a list of them, the smallest model first."
    fits = _estimates_of_each(small if big is None else [small, big, *more], refusal)
    if big is None or more:
        return comparing.compare_sequence(fits, data)
    return comparing.compare(fits[0], fits[1], data)


def table(
    fits: Fit | Iterable[Fit] | Mapping[Any, Fit] | Fits,
    titles: Iterable[object] | None = None,
    *,
    keep: str | Iterable[str] | None = None,
    drop: str | Iterable[str] | None = None,
    labels: Mapping[str, str] | Literal[False] | None = None,
    stars: bool | Iterable[float] = False,
    stats: str | Iterable[str] | None = None,
    rows: Mapping[str, Iterable[object]] | None = None,
    digits: int | None = None,
    decimals: int | None = None,
) -> Document:
    """Models side by side. Print the result, or call its markdown(), html(), latex() or save(path).

    fits: a list of fits, a dict of them by title, or a `Fits`.
    keep, drop: names of coefficients or whole terms. `keep` also gives their order.
    labels: text for columns or coefficients, over a Stata file's own. False shows the plain names.
    stars: the p-values below which each further star is given. True stands for 0.05, 0.01 and 0.001.
    stats: the statistics to show, by their names in a fit, such as ["nobs", "r2"].
    rows: further rows by title, each with a value for each fit.
    digits, decimals: significant digits, 4 by default; or else a fixed number of decimals.
    """
    from betahat.report.table.side_by_side import TableLayout, side_by_side

    each, keys = _with_keys(fits)
    refusal = "table needs fits from bh.ols: a list of them, or a dict of them by title."
    layout = TableLayout(keys if titles is None else titles, keep, drop, labels, stars, stats, rows, digits, decimals)
    return side_by_side(_estimates_of_each(each, refusal), layout)


def _with_keys(fits: Any) -> tuple[object, Sequence[object] | None]:
    """The fits of a dict, a pandas Series or a `Fits`, and their keys."""
    if isinstance(fits, Fit):
        return [fits], None
    if not hasattr(fits, "keys"):
        return fits, None
    keys = list(fits.keys() if callable(fits.keys) else fits.keys)
    return [fits[key] for key in keys], keys


def _estimates_of_each(fits: object, refusal: str) -> list[Estimates]:
    each = list(fits) if isinstance(fits, Iterable) else []
    if not each or not all(isinstance(fit, Fit) for fit in each):
        raise UsageError(refusal)
    return [estimates_of(fit) for fit in each]
