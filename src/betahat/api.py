"""The calls that fit."""

from typing import Any

from betahat.binding import Request, bind
from betahat.covariance import classical
from betahat.errors import require_choice
from betahat.estimates import Origin
from betahat.fit import Fit
from betahat.model import fit_model
from betahat.notes import announce
from betahat.spelling import unknown_option


def ols(
    formula: str | None = None,
    data: Any = None,
    *,
    X: Any = None,
    y: Any = None,
    intercept: bool = True,
    weights: Any = None,
    freq: Any = None,
    offset: Any = None,
    vcov: Any = "iid",
    missing: str = "drop",
    aliased: str = "drop",
    exact: bool = False,
    threads: int | None = None,
    progress: bool | None = None,
    **unknown: Any,
) -> Any:
    """Fit by least squares, from a formula and data or from the arrays X and y.

    data: a pandas, polars or Arrow frame, a dict of columns, a path, a glob, a `File` or an iterator of frames.
    intercept: with arrays, whether to add one. A column of ones in X serves as it.
    weights, freq, offset: inverse variances, counts and a known part of y; each a column's name or an array.
    missing: "drop" rows with a missing value, or "raise".
    aliased: "drop" a column that earlier ones explain, or "raise".
    """
    if unknown:
        raise unknown_option(ols, unknown)
    require_choice("aliased", aliased, ("drop", "raise"))
    request = Request(formula, data, X, y, intercept, weights, freq, offset, missing, threads, progress)
    robust = not (isinstance(vcov, str) and vcov == "iid")
    if robust:
        from betahat.inference import vcov as covariances

        request.required, request.categories = covariances.columns_of(vcov)
    rational = None
    if exact:
        from betahat.exact import fit_exactly

        model, source, rational = fit_exactly(request)
    else:
        design, source = bind(request)
        if robust:
            source.keep_for_replay()
        model = fit_model(design, source)
    announce(model, aliased)
    covariance = covariances.covariance_of(model, source, vcov) if robust else classical(model)
    return Fit(
        model, covariance, Origin(source.index is not None, tuple(source.notes), aliased), source, rational
    )
