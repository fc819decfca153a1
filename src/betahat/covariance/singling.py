"""One fit's covariance, with its overall F and a reason for each number that is undefined."""

from functools import partial

import numpy as np

from betahat.covariance.covariance import Classical, Covariance, Remarks, classical, without_errors
from betahat.covariance.covariances import Covariances
from betahat.covariance.estimator import Estimator
from betahat.covariance.wald import on_coefficients, wald_f
from betahat.model.model import Model
from betahat.model.rows import require_rows
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.errors import UsageError, listing


def estimated(stack: Stack, source: Source | None, spec: Estimator) -> Covariances | None:
    """None if no fit has errors or coefficients."""
    spec.check(stack.design, source := require_rows(source))
    if not (stack.has_errors.any() and stack.dimensions):
        return None
    found = spec.estimate(stack, source)
    refusals = [wording.refusal for wording in found.wordings.distinct]
    if all(refusals):
        raise UsageError(refusals[-1])
    return found


def covariance_of(model: Model, source: Source | None, spec: Estimator) -> Covariance:
    if isinstance(spec, Classical):
        return classical(model)
    return singled(model, spec, estimated(model, source, spec), model)


def singled(
    model: Model, spec: Estimator, found: Covariances | None, stack: Stack, group: int = 0, response: int = 0
) -> Covariance:
    """`model` is that fit of the stack, with the same columns."""
    if found is None or not (model.has_error and model.dimensions):
        return without_errors(model, spec)
    wording = found.wordings.distinct[found.wordings.of_group[group]]
    if wording.refusal:
        raise UsageError(wording.refusal)
    coordinates = slice(None) if stack.groups is None else stack.kept[group]
    meat = found.meat[group, response][coordinates][:, coordinates]
    df = found.df[group].item()
    if not np.isfinite(meat).all():
        return Covariance(spec, wording.label, df, np.nan, Remarks(wording.notes), wording.assumes)
    return Covariance(
        spec,
        wording.label,
        df,
        np.add(meat, meat.T, order="C") / 2,
        Remarks(wording.notes) if model.widening else partial(_remarks, model, wording.notes),
        wording.assumes,
        noise=found.total_noise(stack)[group, response].item(),
        blind=found.blind.in_group(group, coordinates) if found.blind else None,
        lone=found.lone.in_group(group, coordinates) if found.lone else None,
        satterthwaite=found.degrees and found.degrees.in_group(group, coordinates),
    )


def _remarks(model: Model, given: tuple[str, ...], covariance: Covariance) -> Remarks:
    notes, overall_f = [*given, *_undefined_errors(model, covariance)], np.nan
    tested = np.flatnonzero(model.solution.kept & (np.arange(model.coding.width) != model.intercept_column))
    if len(tested):
        if len(tested) == model.df_model:
            overall_f = wald_f(covariance, on_coefficients(model, tested))
        if np.isnan(overall_f):
            cause = "the covariance that it needs is not of full rank"
            if covariance.df < min(len(tested), model.df_resid):
                cause += f", as it must be with only {covariance.df + 1:,} clusters"
            elif covariance.lone is not None:
                cause = "it tests a part of the fit that one cluster fixes alone"
            notes.append(f"The overall F is undefined: {cause}.")
    return Remarks(tuple(notes), overall_f)


def _undefined_errors(model: Model, covariance: Covariance) -> list[str]:
    directions, names = model.directions[0], np.array(model.coding.names, object)
    variances = covariance.variances(directions)
    rounding, blind = covariance.rounding(directions, variances), covariance.is_blind(directions)
    reasons = {
        "depends on that part of the fit": blind,
        "comes out negative, as a multi-way sum can; cluster in one way instead": ~blind & (variances <= -rounding),
        "is zero to within rounding, because the residuals that bear on it cancel": ~blind
        & (np.abs(variances) < rounding),
    }
    notes = [
        f"The standard error is NaN for {listing(names[marked].tolist())}: the variance {reason}."
        for reason, marked in reasons.items()
        if marked.any()
    ]
    if (lone := covariance.is_lone(directions) & (variances >= rounding)).any():
        notes.append(
            f"There is no t, p or interval for {listing(names[lone].tolist())}: one cluster fixes that alone, as when "
            "only one is treated. The standard error omits that cluster's own noise, so it is too small."
        )
    return notes
