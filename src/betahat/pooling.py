"""Adding rows to a model, and pooling models, from their moments alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from betahat.design.design import Design
from betahat.design.state import FIX_THE_BASIS, needs_rows
from betahat.errors import UsageError, listing, quoted
from betahat.estimates import Estimates
from betahat.model import Model, merged, solved
from betahat.moments import Moments


def require_poolable(fit: Estimates) -> None:
    design, refit = fit.model.design, "Fit all the rows again"
    if stateful := needs_rows(design):
        cause = f"{listing(stateful)} takes its basis from all the rows"
        remedy = FIX_THE_BASIS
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


def _meaning(design: Design) -> dict[str, object]:
    formula, roles = design.formula, design.roles
    return {
        "formula": (formula.responses, formula.terms, formula.offsets, formula.arrays and formula.arrays[0]),
        "weights, freq or offset": (roles.weights, roles.freq, roles.offset),
        "kind of column (numbers, dates or text)": {name: design.kinds[name] for name in design.measured},
    }


def require_alike(fits: Sequence[Estimates]) -> None:
    first = _meaning(fits[0].model.design)
    for number, fit in enumerate(fits):
        for aspect, value in _meaning(fit.model.design).items():
            if value != first[aspect]:
                raise UsageError(
                    f"Fit {number} ({quoted(fit.formula)}) differs from fit 0 ({quoted(fits[0].formula)}) in its "
                    f"{aspect}. Only fits of the same model can be merged."
                )


def pooled(model: Model, others: Sequence[Moments]) -> Model:
    def add(total: Moments, more: Moments) -> Moments:
        levels = tuple(new.spelt_like(old) for new, old in zip(more.levels, total.levels, strict=True))
        return merged(model.design, total, replace(more, levels=levels))

    return solved(model.design, reduce(add, others, model.moments))
