"""`LinearRegression`: scikit-learn's estimator on betahat's solver."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from betahat.algebra.moments import Moments
from betahat.design.design import Design, columns_used
from betahat.design.roles import Roles
from betahat.inference.estimates import Origin
from betahat.inference.outputs import Outputs, folded_together
from betahat.model.interpolation import interpolation
from betahat.model.request import array_formula, column_for
from betahat.model.summing import accumulate
from betahat.results.fit import Fit, estimates_of
from betahat.sources.base import MemorySource, Source
from betahat.sources.columns import JoinedSource
from betahat.sources.matrix import SideBySide, is_sparse, matrix_source
from betahat.sources.opening import as_frame
from betahat.support.arrays import Array, Floats, as_floats
from betahat.support.errors import BetahatError, DataError, UsageError, missing_extra
from betahat.support.limits import MAX_COLUMNS
from betahat.support.threads import available_threads

if TYPE_CHECKING:
    from betahat.results.aliases import Matrix, Values

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise missing_extra("sklearn") from error

_SPARSE = ("csr", "csc", "coo")
#: Up to this many columns, the system X'X is quick however few the rows.
_FEW_COLUMNS = 48


class _Earlier(NamedTuple):
    moments: Moments
    intercept: bool
    weights: str | None


class LinearRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Ordinary least squares, in place of `sklearn.linear_model.LinearRegression`.

    fit_intercept: whether to add an intercept.
    copy_X: accepted and without effect, since X is never changed.
    n_jobs: the number of threads; None or -1 for every core.

    After fitting, `coef_`, `intercept_` and `rank_` are as in scikit-learn: with dependent columns the
    slopes have the least norm. `fit_` is the betahat `Fit`, or a list of them for a 2-D y.
    """

    _fits: Fit | list[Fit]
    #: With the number of y's dimensions. An estimator that was unpickled has only the fits.
    _outputs: tuple[Outputs, int]

    def __init__(self, *, fit_intercept: bool = True, copy_X: bool = True, n_jobs: int | None = None) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.n_jobs = n_jobs

    def fit(self, X: "Matrix", y: "Matrix", sample_weight: "Values | None" = None) -> Self:
        """Fit these rows, and forget any earlier ones."""
        # If this fails, the old coefficients must not stay beside the new columns' names.
        for name in "_fits", "_outputs", "_postponed", "coef_", "intercept_", "rank_":
            self.__dict__.pop(name, None)
        return self if self._interpolate(X, y, sample_weight) else self.partial_fit(X, y, sample_weight)

    @property
    def fit_(self) -> Fit | list[Fit]:
        """Made on first use: with more columns than rows, from a copy of the data."""
        self._catch_up()
        if "_fits" not in self.__dict__:
            outputs, dimensions = self._outputs
            fits = list(map(Fit, outputs.estimates()))
            self._fits = fits if dimensions == 2 else fits[0]
        return self._fits

    def _catch_up(self) -> None:
        if postponed := self.__dict__.get("_postponed"):
            unfitted, *data = postponed
            self._outputs = unfitted.partial_fit(*data)._outputs
            self.__dict__.pop("_postponed", None)

    def __getstate__(self) -> dict[str, Any]:
        """Full fits pickle in a form that later releases open, and without the rows."""
        fits = {"_fits": self.fit_} if "_outputs" in self.__dict__ else {}
        return {name: value for name, value in (super().__getstate__() | fits).items() if name != "_outputs"}

    def _interpolate(self, X: Any, y: Any, sample_weight: Any) -> bool:
        """Fit by the smaller system, if there are more columns than rows. Bad input is left for `partial_fit`."""
        shape: Any = getattr(X, "shape", ())
        wide = len(shape) == 2 and max(shape[0], _FEW_COLUMNS) < shape[1] <= MAX_COLUMNS
        if not (wide and isinstance(self.fit_intercept, bool | np.bool_)):
            return False
        unfitted, data = copy(self), deepcopy([X, y, sample_weight])
        X, y, sample_weight = map(_unmasked, data)
        try:
            values, y = validate_data(self, X, y, accept_sparse=_SPARSE, multi_output=True, y_numeric=True)
            weights = _weights(sample_weight, len(y))
        except (ValueError, TypeError):
            return False
        if is_sparse(y) or y.dtype.kind not in "fiub":
            return False
        columns, responses = values.toarray() if is_sparse(values) else values, y.reshape(len(y), -1)
        found = interpolation(columns, responses, weights, bool(self.fit_intercept), self._threads())
        if found is None:
            return False
        shaped = slice(None) if y.ndim == 2 else 0
        self.coef_, self.rank_ = np.ascontiguousarray(found.slopes[shaped]), found.rank
        self.intercept_ = found.intercepts[shaped] if self.fit_intercept else 0.0
        self._postponed = (unfitted, *data)
        return True

    def partial_fit(self, X: "Matrix", y: "Matrix", sample_weight: "Values | None" = None) -> Self:
        """Add these rows. The result is that of one fit to all the rows so far."""
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise UsageError(f"fit_intercept={self.fit_intercept!r} must be True or False.")
        earlier = self._so_far()
        X, y, sample_weight = map(_unmasked, (X, y, sample_weight))
        with _as_data_errors():
            x, y = self._columns(X, y, reset=earlier is None), self._responses(y)
            arrays: dict[str, Any] = {}
            weights = column_for("weights", _weights(sample_weight, x.length), arrays)
        if earlier:
            self._require_like(earlier, y)
        both = SideBySide(x, matrix_source(y, "y"))
        source: Source = JoinedSource(both, arrays) if arrays else both
        source.threads = self._threads()
        design = self._design(x, both.response_names, weights)
        try:
            moments = accumulate(design, source, len(design.products) + 1 if y[0].size > 1 else None)
        except DataError:
            # The pass itself finds NaN and infinity, so X is searched for them only once it has failed.
            with _as_data_errors():
                check_array(X, accept_sparse=_SPARSE, estimator=self, input_name="X")
            raise
        if earlier:
            moments = earlier.moments + moments
            design = self._design(x, both.response_names, weights or earlier.weights)
        elif not moments.tally.used:
            raise DataError("Every sample_weight is zero, so there is nothing to fit. Give some rows weight.")
        origin = Origin(pandas=x.index is not None)
        self._publish(Outputs(design, moments, None if earlier else source, origin, source.threads), y.ndim)
        return self

    def predict(self, X: "Matrix") -> Floats:
        """X @ coef_.T + intercept_, also for rows where other minimisers would give another value."""
        check_is_fitted(self)
        with _as_data_errors():
            values = validate_data(self, _unmasked(X), accept_sparse=_SPARSE, reset=False)
        predictions: Floats = values @ self.coef_.T + self.intercept_
        return predictions

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _so_far(self) -> _Earlier | None:
        self._catch_up()
        if "_outputs" in self.__dict__:
            design, moments = self._outputs[0].design, self._outputs[0].moments
        elif "_fits" in self.__dict__:
            models = [estimates_of(fit).model for fit in (self._fits if isinstance(self._fits, list) else [self._fits])]
            design, moments = models[0].design, folded_together([model.moments for model in models])
        else:
            return None
        return _Earlier(moments, design.formula.intercept, design.roles.weights)

    def _columns(self, X: Any, y: Any, *, reset: bool) -> MemorySource:
        """X where it lies: a frame of numbers is not gathered into an array."""
        frame = as_frame(X) if hasattr(X, "columns") else None
        if frame is None or not (frame.length and frame.names) or {*frame.kinds(frame.names)} != {"number"}:
            frame, options = None, {"accept_sparse": _SPARSE, "ensure_all_finite": False}
            values = check_array(X, estimator=self, input_name="X", **options)
        validate_data(self, X if hasattr(X, "columns") else values, y, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", None)
        if frame is not None and names is not None and list(names) == list(frame.names):
            return frame
        values = values if frame is None else np.asarray(X)
        return matrix_source(values, "x", None if names is None else list(names))

    def _responses(self, y: Any) -> Array:
        checked: Array = check_array(y, ensure_2d=False, estimator=self, input_name="y")
        return checked

    def _require_like(self, earlier: _Earlier, y: Array) -> None:
        if y[0].size != (count := earlier.moments.folded_away + 1):
            raise DataError(f"y has {y[0].size} columns, but had {count} before. To start again, call fit().")
        if earlier.intercept != self.fit_intercept:
            raise UsageError("fit_intercept has changed since the earlier rows. To start again, call fit().")

    def _threads(self) -> int | None:
        jobs = self.n_jobs
        if jobs is None:
            return None
        if not isinstance(jobs, Integral) or jobs == 0:
            raise UsageError(f"n_jobs={jobs!r} must be a number of threads, or None or -1 for every core.")
        cores = available_threads()
        # As in joblib, -1 is every core, -2 all but one, and so on.
        return int(min(jobs, cores) if jobs > 0 else max(cores + 1 + jobs, 1))

    def _design(self, x: MemorySource, responses: tuple[str, ...], weights: str | None) -> Design:
        positional = not hasattr(self, "feature_names_in_")
        return _design_of(tuple(x.names), responses, bool(self.fit_intercept), positional, weights)

    def _publish(self, outputs: Outputs, dimensions: int) -> None:
        coef, self.rank_ = outputs.coefficients()
        shaped = slice(None) if dimensions == 2 else 0
        self.coef_ = np.ascontiguousarray(coef[shaped, int(self.fit_intercept) :])
        self.intercept_ = coef[shaped, 0] if self.fit_intercept else 0.0
        self._outputs = outputs, dimensions
        self.__dict__.pop("_fits", None)


@lru_cache(4)
def _design_of(
    names: tuple[str, ...], responses: tuple[str, ...], intercept: bool, positional: bool, weights: str | None
) -> Design:
    # Unlike in ols(), a column of ones is not taken for the intercept: later rows may hold other values.
    formula, roles = array_formula(names, responses, intercept, None, positional), Roles(weights, missing="raise")
    return Design(formula, roles, ["number"] * len(columns_used(formula, roles)))


@contextmanager
def _as_data_errors() -> Iterator[None]:
    """Scikit-learn's complaints about the input, in its own words."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, BetahatError):
            raise
        raise DataError(str(error)) from error


def _unmasked(values: Any) -> Any:
    """Scikit-learn's checks would read what lies under a mask."""
    return as_floats(values) if isinstance(values, np.ma.MaskedArray) else values


def _weights(given: Any, rows: int) -> Array | None:
    if given is None:
        return None
    spread = np.broadcast_to(given, rows) if isinstance(given, int | float | np.number) else given
    weights: Array = check_array(spread, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight")
    if weights.shape != (rows,):
        raise DataError(f"sample_weight has shape {weights.shape}, but X has {rows:,} rows. Give one for each row.")
    return weights
