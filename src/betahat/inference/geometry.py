"""The mathematics of least squares, as things to call: the objective, the projection and every minimiser."""

from collections.abc import Mapping
from operator import add
from typing import Any, NamedTuple

import numpy as np

from betahat.algebra.solution import Solution
from betahat.inference.estimates import Estimates
from betahat.kernels.double import Doubles
from betahat.model.auxiliary import sparse_basis
from betahat.model.model import Model
from betahat.model.rows import Rows, per_row, reduce_rows, scan_rows
from betahat.sources.columns import aligned, is_instance
from betahat.support.arrays import Floats, Mask, as_floats
from betahat.support.errors import LimitError, UsageError
from betahat.support.limits import MAX_HAT_ROWS


class NormalEquations(NamedTuple):
    xtx: Floats
    xty: Floats


class Solutions(NamedTuple):
    """Every minimiser is min_norm + null_space @ c. The columns of null_space are orthonormal."""

    min_norm: Floats
    null_space: Floats


def numeric(values: Any, title: str, length: int, each: str, *, axis: int = -1) -> Floats:
    """A user's vector or matrix, with `length` entries along the axis."""
    try:
        array = as_floats(values)
    except (TypeError, ValueError):
        raise UsageError(f"{title} must hold only numbers, one for each {each}.") from None
    if array.ndim not in (1, 2) or array.shape[axis] != length:
        raise UsageError(f"{title} has shape {array.shape}, but needs {length:,} entries: one for each {each}.")
    return array


def by_name(fit: Estimates, given: Any, title: str) -> Any:
    """A dict, Series or frame that names coefficients, in their order and with 0 for the others."""
    labelled = isinstance(given, Mapping) or is_instance(given, "pandas", "Series")
    names = list(given.keys() if labelled else getattr(given, "column_names", getattr(given, "columns", ())))
    if not any(isinstance(name, str) for name in names):
        return given
    places = [fit.position(name) for name in names]
    if len(set(places)) < len(places):
        raise UsageError(f"{title} names a coefficient more than once. Give each once.")
    values = numeric([given[name] for name in names], title, len(names), "coefficient", axis=0).T
    matrix = np.zeros((*values.shape[:-1], len(fit.names)))
    matrix[..., places] = values
    return matrix


def combinations(model: Model, rows: Any, title: str) -> Floats:
    """A user's matrix with a column for each coefficient."""
    matrix = numeric(rows, title, model.coding.width, "coefficient")
    if not np.isfinite(matrix).all():
        raise UsageError(f"{title} holds NaN or infinity. Use 0 for a coefficient that is not involved.")
    return matrix


def objective(model: Model, b: Any) -> float | Floats:
    solution, terms = model.solution, model.coding.width
    points = numeric(b, "b", terms, "coefficient")
    # `coef` has NaN for an aliased column, which stands for 0.
    points = combinations(model, np.where(np.isnan(points) & ~solution.kept, 0.0, points), "b")
    step = (
        Doubles(np.ldexp(np.atleast_2d(points), solution.scaling.columns[:terms] - solution.scaling.response))
        - solution.coefficients
    )
    # S(b) = RSS + |X(b - β̂)|², with the step moved to the shifted columns that the moments are of.
    system = model.coding.system(model.moments)
    moved = np.eye(terms)
    for column, anchor in system.anchors.reshape(-1, 2):
        if column < terms:
            moved[column, anchor] = system.shift[column]
    step = step @ moved
    excess = np.maximum(((step @ system.gram[:terms, :terms]) * step).sum(1).hi, 0)
    values = (solution.rss.hi + excess) * solution.residual_unit * solution.residual_unit
    return values if points.ndim == 2 else float(values[0])


def normal_equations(model: Model) -> NormalEquations:
    scaling = model.solution.scaling
    gram = model.coding.system(model.moments, shifted=False).gram.hi
    with np.errstate(over="ignore"):
        gram = np.ldexp(gram, scaling.columns[:, None] + scaling.columns + scaling.weights)
    return NormalEquations(gram[:-1, :-1], gram[:-1, -1])


def solutions(model: Model) -> Solutions:
    null = _null_vectors(model.solution)
    # Rounding in the QR must not touch coefficients that are in no dependency.
    null_space = np.linalg.qr(null)[0] * null.any(1, keepdims=True) + 0.0
    return Solutions(shortest(model.solution, model.solution.estimates()), null_space)


def _null_vectors(solution: Solution) -> Floats:
    aliased, exponents = np.flatnonzero(~solution.kept), solution.scaling.columns[: solution.terms]
    null: Floats = np.ldexp(solution.rows.hi[aliased, : solution.terms], exponents[aliased, None] - exponents).T
    null /= np.abs(null).max(0, initial=0)
    return null


def shortest(solution: Solution, estimates: Floats, penalised: slice = slice(None)) -> Floats:
    """The minimiser whose `penalised` coefficients have the least norm. Each column of estimates gives its own."""
    basic, null = np.nan_to_num(estimates), _null_vectors(solution)
    basis, triangle = np.linalg.qr(null[penalised])
    return np.asarray(basic - null @ np.linalg.solve(triangle, basis.T @ basic[penalised]))


def estimable(model: Model, rows: Any) -> bool | Mask:
    matrix = combinations(model, rows, "L")
    answers = model.estimable(np.atleast_2d(matrix))
    return answers if matrix.ndim == 2 else bool(answers[0])


def project(fit: Estimates, v: Any) -> Floats:
    model, source = fit.model, fit.rows()
    source.require_local("project()")
    given = numeric(aligned("v", v, source.index), "v", model.moments.tally.rows, "input row", axis=0)
    vectors, effects = np.atleast_2d(given.T), sparse_basis(model, source, "project()")

    def coordinates(rows: Rows[Model]) -> Floats:
        part = rows.counted(rows.weighted(vectors[:, rows.batch.start :][:, : rows.batch.length]))
        if not np.isfinite(part).all():
            bad = np.flatnonzero(~np.isfinite(part).all(0))
            raise UsageError(f"v is missing or infinite in {rows.batch.where(bad)}, which the fit uses. Fill it in.")
        return np.hstack([part @ rows.q.T, part @ effects.weighted(rows)]) if effects else part @ rows.q.T

    inside, on_effects = np.hsplit(reduce_rows(model, source, coordinates, add), [model.rank])
    amounts = effects.effects_of(on_effects.T) if effects else None

    def projection(rows: Rows[Model]) -> Floats:
        values = inside @ rows.whitened
        if effects:
            values += (effects.unweighted(rows) @ amounts).T
        return np.where(rows.estimable & ~np.isnan(rows.resid), values, np.nan)

    projected = per_row(model, source, projection)
    return projected.T if given.ndim == 2 else projected[0]


def hat_matrix(fit: Estimates) -> Floats:
    if (count := fit.model.moments.tally.rows) > MAX_HAT_ROWS:
        raise LimitError(
            f"H would be {count:,} × {count:,}, and the limit is {MAX_HAT_ROWS:,} rows. "
            "Use project(v) for Hv, or influence() for its diagonal."
        )

    effects = sparse_basis(fit.model, fit.rows(), "hat_matrix()")

    def task(rows: Rows[Model]) -> tuple[Floats, Floats, Any]:
        weights = rows.counted(rows.weighted(rows.weighted(np.ones(rows.batch.length))))
        return rows.whitened, np.where(np.isnan(rows.resid), np.nan, weights), effects and effects.unweighted(rows)

    dense, weights, sparse = zip(*scan_rows(fit.model, fit.rows(), task), strict=True)
    columns, of_rows = np.hstack(dense), np.concatenate(weights)
    if effects:
        columns = np.vstack([columns, np.hstack([effects.dense(part) for part in sparse])])
    hat: Floats = columns.T @ (columns * of_rows)
    hat[np.isnan(of_rows)] = np.nan
    return hat
