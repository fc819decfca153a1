"""The steps that every fitting call shares, before and after the model is solved."""

from typing import TYPE_CHECKING

from betahat.covariance.covariance import CLASSICAL, classical
from betahat.covariance.estimator import Estimator
from betahat.inference.estimates import Estimates, Origin
from betahat.model.model import Model
from betahat.model.notes import announce
from betahat.model.request import Request, order_of
from betahat.results.fit import Fit
from betahat.sources.base import Source

if TYPE_CHECKING:
    from betahat.model.exact.answer import Rational


def include_covariance(request: Request, vcov: object) -> Estimator:
    """Make the request read what the covariance needs. Returns it with any arrays swapped for column names."""
    if isinstance(vcov, str) and vcov == "iid":
        return CLASSICAL
    from betahat.covariance.catalogue import estimator_for

    spec = estimator_for(vcov).named(request.arrays).following(order_of(request))
    request.crossed = spec.crossed
    request.required, request.categories = [*request.required, *spec.required], [*request.categories, *spec.categories]
    return spec


def finished(model: Model, source: Source, spec: Estimator, origin: Origin, rational: "Rational | None") -> Fit:
    announce(model, origin.aliased)
    if spec is CLASSICAL:
        covariance = classical(model)
    else:
        from betahat.covariance.singling import covariance_of

        covariance = covariance_of(model, source, spec)
    source.release()
    return Fit(Estimates(model, covariance, origin, source, rational))
