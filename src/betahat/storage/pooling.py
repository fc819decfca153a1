"""Adding rows to a model, and pooling models, from their moments alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from betahat.algebra.moments import Moments
from betahat.covariance.covariance import classical
from betahat.design.state import FIX_THE_BASIS, needs_rows
from betahat.formula.functions import columns_in
from betahat.inference.estimates import Estimates, Origin, rows_like
from betahat.model.model import Model, solved
from betahat.model.notes import announce
from betahat.model.request import zones_of_dates
from betahat.model.summing import accumulate, merged
from betahat.sources.agreement import disagreement, joined_fields
from betahat.sources.base import Field
from betahat.sources.files.options import File, setting
from betahat.support.errors import DataError, UsageError, listing, quoted


def updated(fit: Estimates, data: Any, y: Any, arrays: Mapping[str, Any], progress: bool | None) -> Estimates:
    _require_poolable(fit)
    design = fit.model.design
    source = rows_like(design, fit.model, fit.origin, data, y, arrays, progress, _ordered_columns(fit.model, data))
    moments = accumulate(design, source)
    return _with_more(fit, [moments], [Origin.of(source, fit.origin.aliased, design)])


def _ordered_columns(model: Model, data: Any) -> list[str]:
    """Those whose new levels take their place from the data, since a saved model keeps only the levels it has seen."""
    declared = [
        factor for factor, levels in zip(model.design.factors, model.moments.levels, strict=False) if levels.declared
    ]
    sorted_on_request = data.text if isinstance(data, File) else ()
    return [name for name in columns_in(*declared) if name not in sorted_on_request]


def merged_fits(fits: Sequence[Estimates]) -> Estimates:
    for fit in fits:
        _require_poolable(fit)
    _require_alike(fits)
    _require_read_alike(fits)
    first, *others = fits
    return _with_more(first, [fit.model.moments for fit in others], [fit.origin for fit in others])


def _with_more(fit: Estimates, moments: Sequence[Moments], origins: Sequence[Origin]) -> Estimates:
    model = pooled(fit.model, moments)
    announce(model, fit.origin.aliased)
    return Estimates(model, classical(model), reduce(Origin.joined, origins, fit.origin))


def _require_poolable(fit: Estimates) -> None:
    design, refit = fit.model.design, "Fit all the rows again"
    if stateful := needs_rows(design):
        cause = f"{listing(stateful)} takes its basis from all the rows"
        remedy = FIX_THE_BASIS
    elif design.shifts:
        cause, remedy = f"{design.shifts[0].text} reaches across the join between the old rows and the new", refit
    elif design.formula.absorbed:
        cause, remedy = "Absorbed effects depend on all the rows", refit
    elif not fit.covariance.classical:
        cause = f"Its standard errors ({fit.covariance.label}) depend on every residual"
        remedy = f'{refit}, or switch to classical errors first, with with_vcov("iid")'
    elif fit.rational is not None:
        cause, remedy = "An exact answer needs every digit of the rows", f"{refit}, or fit without exact=True"
    else:
        return
    raise UsageError(f"This fit cannot take more rows without the old ones. {cause}. {remedy}.")


def _meaning(fit: Estimates) -> dict[str, object]:
    design = fit.model.design
    formula, roles = design.formula, design.roles
    return {
        "formula": (formula.responses, formula.terms, formula.offsets, formula.arrays and formula.arrays[0]),
        "weights, freq or offset": [roles.node(option) for option in ("weights", "freq", "offset", "sigma")],
        "where=": design.where,
        "kind of column (numbers, dates or text)": {name: design.kinds[name] for name in design.measured},
        "time zone, in which the formula's dates are read": zones_of_dates(design, fit.origin.fields),
    }


def _require_alike(fits: Sequence[Estimates]) -> None:
    first = _meaning(fits[0])
    for number, fit in enumerate(fits):
        for aspect, value in _meaning(fit).items():
            if value != first[aspect]:
                raise UsageError(
                    f"Fit {number} ({quoted(fit.formula)}) differs from fit 0 ({quoted(fits[0].formula)}) in its "
                    f"{aspect}. Only fits of the same model can be merged."
                )


def _require_read_alike(fits: Sequence[Estimates]) -> None:
    earlier: dict[str, Field] = {}
    for number, fit in enumerate(fits):
        kinds = fit.model.design.kinds
        fields = {name: Field(kind) for name, kind in kinds.items()} | dict(fit.origin.fields)
        for name, field in fields.items():
            if name in earlier and (cause := disagreement(name, earlier[name], field)):
                raise DataError(f"In fit {number} and those before it, column {quoted(name)} holds {cause}")
        earlier = joined_fields(earlier, fields)
    marks = {mark for fit in fits for mark in _missing_marks(fit) or ()}
    for number, fit in enumerate(fits):
        own = _missing_marks(fit)
        if own is not None and any(_may_hold(fit, mark) for mark in marks - own):
            raise DataError(
                f"Fit {number} may have taken for a value what another was told is missing. "
                f"Make every fit with {setting('na', sorted(marks))}."
            )


def _missing_marks(fit: Estimates) -> set[str] | None:
    """Its `na=`; None if its rows were not from files."""
    habits = [field.habits for field in fit.origin.fields.values() if field.habits]
    return {mark for each in habits for mark in each.na or ()} if habits else None


def _may_hold(fit: Estimates, mark: str) -> bool:
    """A word among numbers or dates would have been refused, so only its levels can hide one."""
    return any(map(str.isdigit, mark)) or any(mark in levels.values for levels in fit.model.moments.levels)


def pooled(model: Model, others: Sequence[Moments]) -> Model:
    def add(total: Moments, more: Moments) -> Moments:
        levels = tuple(new.spelt_like(old) for new, old in zip(more.levels, total.levels, strict=True))
        return merged(model.design, total, replace(more, levels=levels))

    return solved(model.design, reduce(add, others, model.moments))
