"""A fit under another covariance: what fitting with it from the start would have given."""

from dataclasses import replace
from functools import partial
from operator import or_
from typing import Any

from betahat.covariance.catalogue import estimator_for
from betahat.covariance.covariance import Classical, classical
from betahat.covariance.estimator import Estimator
from betahat.covariance.singling import covariance_of
from betahat.design.crossing import uncrossed
from betahat.design.design import columns_used
from betahat.inference.estimates import Estimates
from betahat.model.model import fit_model, text_columns
from betahat.model.notes import announce
from betahat.model.request import new_data, refuse_namesakes
from betahat.model.rows import reduce_rows
from betahat.sources.base import Batch, Source
from betahat.sources.columns import JoinedSource
from betahat.support.errors import UsageError


def with_vcov(fit: Estimates, vcov: Any, data: Any) -> Estimates:
    arrays: dict[str, Any] = {}
    model, design = fit.model, fit.model.design
    spec = estimator_for(vcov).named(arrays).following(design.roles.order)
    refuse_namesakes(arrays, design.formula)
    if data is not None:
        names, optional = design.names, [*spec.required, *uncrossed(spec.crossed, spec.crossed, ())]
        again = {name: values for name, values in arrays.items() if name in names}
        fields, text = fit.origin.fields, text_columns(model)
        source = new_data(design, fields, data, names, arrays=again, optional=optional, text=text, applies_where=True)
        fit = replace(fit, source=source)
    old = uncrossed(fit.covariance.spec.required, fit.covariance.spec.crossed, design.names)
    new = uncrossed(spec.required, spec.crossed, fit.rows().names) if spec.crossed else spec.required
    regained = any(f"missing {name}" in fit.dropped for name in old if name in arrays or name not in new)
    if isinstance(spec, Classical) and not regained:
        return replace(fit, covariance=classical(model))
    source = _with_columns(fit, spec, new, arrays)
    kept = [name for name in design.roles.required if name not in old or name in design.roles.order.columns]
    roles = replace(design.roles, required=tuple(dict.fromkeys([*kept, *new])))
    if roles != design.roles:
        design = design.with_roles(roles, source.kinds(columns_used(design.formula, roles)))
    if regained or (new and source.reduce(new, partial(_any_missing, new), or_, design.batch_rows)):
        if fit.rational is not None:
            raise UsageError("This covariance changes which rows are used. Fit again, giving it as vcov=.")
        # A pass under the old model makes sure that these are its data.
        reduce_rows(model, fit.rows(), bool, or_)
        model, source = fit_model(design.with_state({}), source)
        announce(model, fit.origin.aliased)
    elif design is not model.design:
        model = replace(model, design=design)
    return replace(fit, model=model, covariance=covariance_of(model, source, spec), source=source)


def _with_columns(fit: Estimates, spec: Estimator, required: tuple[str, ...], arrays: dict[str, Any]) -> Source:
    known = {*fit.model.design.names, *arrays}
    categories = uncrossed(spec.categories, spec.crossed, required)
    source = fit.rows().with_categories([name for name in categories if name not in known])
    if arrays:
        source = JoinedSource(source, arrays)
        source.names = list(dict.fromkeys(source.names))
    source.require(required)
    return source


def _any_missing(names: tuple[str, ...], batch: Batch) -> bool:
    return any(batch[name].absent().any() for name in names)
