"""The steps that every fitting call shares, before and after the model is solved."""

from typing import Any

from betahat.binding import Request
from betahat.covariance import classical
from betahat.estimates import Origin
from betahat.fit import Fit
from betahat.model import Model
from betahat.notes import announce
from betahat.rows import require_rows
from betahat.sources.base import Source


def include_covariance(request: Request, vcov: Any) -> Any:
    """Make the request read what the covariance needs. Returns it with any arrays swapped for column names."""
    if isinstance(vcov, str) and vcov == "iid":
        return vcov
    from betahat.inference.vcov import columns_of, prepared

    vcov = prepared(vcov, request.arrays)
    required, categories = columns_of(vcov)
    request.required, request.categories = [*request.required, *required], [*request.categories, *categories]
    return vcov


def finished(
    model: Model, source: Source, vcov: Any, origin: Origin, rational: Any = None, *, quiet: bool = False
) -> Fit:
    if not quiet:
        announce(model, origin.aliased)
    if vcov == "iid":
        return Fit(model, classical(model), origin, source, rational)
    from betahat.inference.vcov import covariance_of

    return Fit(model, covariance_of(model, require_rows(source), vcov), origin, source, rational)
