"""Tests of whether each error is correlated with those of the rows, or periods, before it."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from betahat.algebra.moments import Moments
from betahat.covariance.estimator import is_count
from betahat.inference.estimates import Estimates
from betahat.inference.outcomes import EXACT_FIT, Result, chi_square_result, undefined
from betahat.inference.specification import (
    Auxiliary,
    added_columns_f,
    auxiliary,
    dense_moments,
    noting_bias,
    standardised,
    unweighted,
    with_added,
)
from betahat.model.auxiliary import sparse_basis
from betahat.model.model import Model
from betahat.model.rows import Rows, per_row, scan_rows
from betahat.model.timeline import Timeline, timeline_of
from betahat.support.arrays import Floats, Mask
from betahat.support.errors import UsageError, require_choice
from betahat.support.limits import refuse_to_hold

if TYPE_CHECKING:
    from betahat.model.absorb.sparse_basis import Sparse, SparseBasis

#: The exact Durbin-Watson p holds Q, and forms a rank × rank product of it about a hundred times.
MAX_EXACT_ROWS = 10_000
MAX_EXACT_RANK = 100
MAX_ORDER = 1000


def _series(fit: Estimates, effects: "SparseBasis | None" = None) -> Iterator[tuple[Floats, "Sparse"]]:
    """For the used rows of each batch that has any: Q above the residuals, and any effects' sparse matrix."""

    def task(rows: Rows[Model]) -> tuple[Floats, "Sparse"]:
        dense = np.vstack([rows.q, standardised(rows)]).compress(rows.used, 1)
        return dense, effects and effects.weighted(rows)[rows.used_rows]

    return (part for part in scan_rows(fit.model, fit.rows(), task) if part[0].size)


def _timeline(fit: Estimates) -> Timeline | None:
    """None if the fit has neither time= nor panel=, and so its rows are one series as they come."""
    order = fit.model.design.roles.order
    return timeline_of(fit.rows(), order.columns, order) if order.columns else None


def _residuals(fit: Estimates) -> Floats:
    return per_row(fit.model, fit.rows(), lambda rows: np.where(rows.used, standardised(rows), np.nan))


def _linked_series(fit: Estimates, effects: "SparseBasis | None") -> Iterator[tuple[Floats, "Sparse", Mask]]:
    """`_series` in order of time, and whether each row is one period after the row before it, in the same series."""
    timeline = _timeline(fit)
    if timeline is None:
        for number, (dense, sparse) in enumerate(_series(fit, effects)):
            yield dense, sparse, np.append(number > 0, np.ones(dense.shape[1] - 1, bool))
        return
    from scipy.sparse import vstack

    refuse_to_hold(fit.nobs * (fit.model.rank + 1), "Sorting the rows for Durbin-Watson", "Use breusch_godfrey().")
    used, order = ~np.isnan(_residuals(fit)), timeline.in_order()
    order = order[used[order]]
    places = (np.cumsum(used) - 1)[order]
    dense_parts, sparse_parts = zip(*_series(fit, effects), strict=True)
    linked = np.append(False, timeline.before(1, slice(0, len(used)))[order[1:]] == order[:-1])
    yield np.hstack(dense_parts)[:, places], effects and vstack(sparse_parts, "csr")[places], linked


def _require_series(fit: Estimates, name: str) -> None:
    if fit.model.design.roles.freq is not None:
        raise UsageError(f"{name} needs the order of the rows, which freq= does not give. Repeat the rows.")


def breusch_godfrey(fit: Estimates, order: int = 1, form: str = "chisq") -> Result:
    name = "Breusch-Godfrey"
    require_choice("form", form, ("chisq", "F"))
    if not is_count(order, 1) or order > MAX_ORDER:
        raise UsageError(f"order={order!r} must be a whole number from 1 to {MAX_ORDER:,}.")
    _require_series(fit, name)
    if not fit.model.has_error:
        return undefined(name, EXACT_FIT)
    if order >= fit.df_resid:
        return undefined(name, f"It takes more residual degrees of freedom than lags, and there are {fit.df_resid:,}.")
    if timeline := _timeline(fit):
        wider = _lags_by_period(fit, order, timeline)
    else:
        wider = _lags_within_effects(fit, order) if fit.model.absorber else _lags_as_they_stream(fit, order)
    result = added_columns_f(name, fit, wider)
    if form == "chisq" and math.isnan(result.statistic):
        result = result._replace(df=result.df[0])
    elif form == "chisq":
        result = chi_square_result(name, wider.explained, result.df[0])
    # The residuals of a level with T rows have a correlation of about −1 / T.
    return noting_bias(result, fit.model.absorber.ranks.item() / math.sqrt(fit.nobs))


def _lags_as_they_stream(fit: Estimates, order: int) -> Auxiliary:
    def moments() -> Iterator[Moments]:
        earlier, step = np.zeros(order), 2**20 // order
        for whole, _ in _series(fit):
            for part in np.array_split(whole, -(-whole.shape[1] // step), axis=1):
                residuals = np.append(earlier, part[-1])
                lagged = np.lib.stride_tricks.sliding_window_view(residuals, part.shape[1])
                earlier = residuals[-order:]
                yield dense_moments([part[:-1], lagged], np.ones(part.shape[1], bool))

    return auxiliary(reduce(Moments.__add__, moments()), constant=False)


def _lags_by_period(fit: Estimates, order: int, timeline: Timeline) -> Auxiliary:
    """A residual that is not there counts as 0, as those before the first row do."""
    residuals = np.append(np.nan_to_num(_residuals(fit)), 0.0)

    def lagged(rows: Rows[Model]) -> Floats:
        own = slice(rows.batch.start, rows.batch.start + rows.batch.length)
        return unweighted(rows, np.array([residuals[timeline.before(k + 1, own)] for k in range(order)]))

    return with_added(fit, lagged, order)


def _lags_within_effects(fit: Estimates, order: int) -> Auxiliary:
    """Absorbing the lags takes passes in any order, so the residuals are held."""
    by_row = _residuals(fit)
    used = ~np.isnan(by_row)
    series, used_before = np.append(np.zeros(order), by_row[used]), np.cumsum(used) - used

    def lagged(rows: Rows[Model]) -> Floats:
        places = used_before[rows.batch.start :][: rows.batch.length]
        return unweighted(rows, series[places + np.arange(order)[:, None]])

    return with_added(fit, lagged, order)


def durbin_watson(fit: Estimates, alternative: str = "greater", exact: bool | None = None) -> Result:
    name, count, df = "Durbin-Watson", fit.nobs, fit.df_resid
    require_choice("alternative", alternative, ("greater", "less", "two-sided"))
    require_choice("exact", exact, (None, True, False))
    _require_series(fit, name)
    affordable = count <= MAX_EXACT_ROWS and fit.rank <= MAX_EXACT_RANK
    if exact and not affordable:
        raise UsageError(
            f"The exact p-value takes up to {MAX_EXACT_ROWS:,} rows and {MAX_EXACT_RANK} coefficients. "
            "Leave out exact=."
        )
    if not fit.model.has_error:
        return undefined(name, EXACT_FIT)
    exact = affordable if exact is None else exact
    effects, held, links = sparse_basis(fit.model, fit.rows(), name), [], []
    differences = _Differences(fit.model.rank, effects)
    for dense, sparse, linked in _linked_series(fit, effects):
        differences.add(dense, sparse, linked)
        if exact:
            links.append(linked)
            held.append(np.vstack([dense[:-1], effects.dense(sparse)]) if effects else dense[:-1])
    statistic, (first, second) = differences.of_residuals / count, differences.traces()
    variance = 2 * (second - first**2 / df) / (df * (df + 2))
    if df < 2 or variance < 1e-12 / count:
        return undefined(name, "The design fixes the statistic, whatever the errors.")
    mean = first / df
    if exact:
        q = np.hstack(held)
        tail = _exact_tail(q[q.any(1)], np.concatenate(links), statistic, 1 if statistic > mean else -1)
    else:
        tail = math.erfc(abs(statistic - mean) / math.sqrt(2 * variance)) / 2
    below, above = (1 - tail, tail) if statistic > mean else (tail, 1 - tail)
    p = {"greater": below, "less": above, "two-sided": 2 * min(below, above)}[alternative]
    return Result(name, statistic, None, p, "" if exact else "The p-value is a normal approximation.")


class _Differences:
    """Sums over the series, where e'Ae is the sum of the squared differences of e, and Z is the effects' matrix."""

    def __init__(self, rank: int, effects: "SparseBasis | None") -> None:
        self._effects = effects
        #: [Q e]'A[Q e] and |AQ|²; the last row so far, and the last step of Q.
        self._products, self._curvature = np.zeros((rank + 1, rank + 1)), 0.0
        self._latest: Floats | None = None
        self._step = np.zeros((rank, 1))
        #: The pairs of neighbours, the rows that are in two pairs, and whether the last row has one before it.
        self._pairs, self._inner_rows, self._last_is_linked = 0, 0, False
        #: Z'AQ, Z'AZ and Z'AAZ; the last row and the last step of Z.
        self._across: Floats | float = 0.0
        self._sparse_products: Sparse = 0
        self._sparse_curvature: Sparse = 0
        self._sparse_ends: tuple[Sparse, Sparse] | None = None

    def add(self, dense: Floats, sparse: "Sparse", linked: Mask) -> None:
        self._pairs += int(linked.sum())
        self._inner_rows += int((linked & np.append(self._last_is_linked, linked[:-1])).sum())
        self._last_is_linked = linked[-1]
        steps = np.diff(dense, prepend=dense[:, :1] if self._latest is None else self._latest)
        steps[:, ~linked] = 0.0
        self._products += steps @ steps.T
        self._curvature += np.sum(np.diff(steps[:-1], prepend=self._step) ** 2)
        self._latest, self._step = dense[:, -1:], steps[:-1, -1:]
        if self._effects:
            self._add_sparse(sparse, steps[:-1], linked)

    def _add_sparse(self, matrix: "Sparse", steps_of_q: Floats, linked: Mask) -> None:
        from scipy.sparse import diags_array, vstack

        latest, step = self._sparse_ends or (matrix[:1], 0 * matrix[:1])
        steps = diags_array(linked * 1.0) @ (matrix - vstack([latest, matrix[:-1]]))
        bends = steps - vstack([step, steps[:-1]])
        self._across = self._across + steps.T @ steps_of_q.T
        self._sparse_products = self._sparse_products + steps.T @ steps
        self._sparse_curvature = self._sparse_curvature + bends.T @ bends
        self._sparse_ends = matrix[-1:], steps[-1:]

    @property
    def of_residuals(self) -> float:
        return float(self._products[-1, -1])

    def traces(self) -> tuple[float, float]:
        """Of MA and of its square, where M is I − H."""
        inner = self._products[:-1, :-1]
        trace, squares, curvature = np.trace(inner), np.sum(inner**2), self._curvature + np.sum(self._step**2)
        if (effects := self._effects) and self._sparse_ends:
            step, across = self._sparse_ends[1], effects.coordinates(self._across)
            trace += effects.trace(self._sparse_products)
            squares += effects.squared_norm(self._sparse_products) + 2 * sum(np.sum(part**2) for part in across)
            curvature += effects.trace(self._sparse_curvature + step.T @ step)
        return 2 * self._pairs - trace, 4 * self._pairs + 2 * self._inner_rows - 2 * curvature + squares


def _exact_tail(q: Floats, linked: Mask, statistic: float, side: int) -> float:
    """P(side·e'(A − statistic)e > 0) for normal errors, by inverting its moment generating function.

    The cosine transform of each run makes A diagonal, and then projecting out Q costs a rank × rank determinant.
    The path of integration passes near the saddle point, so that small tails keep their digits.
    """
    from scipy.fft import dct

    runs = np.split(q, np.flatnonzero(~linked)[1:], 1)
    basis = np.hstack([dct(run, norm="ortho") for run in runs]) if len(q) else q
    angles = np.concatenate([np.linspace(0, np.pi / 2, run.shape[1], endpoint=False) for run in runs])
    weights = side * (4 * np.sin(angles) ** 2 - statistic)
    if weights.max() <= 0:
        return 0.0

    def log_integrand(s: complex) -> complex:
        diagonal = 1 - 2 * s * weights
        # These eigenvalues lie in the right half-plane, so their principal logarithms are continuous in s.
        eigenvalues = np.linalg.eigvals((basis / diagonal) @ basis.T)
        return complex(-(np.log(diagonal).sum() + np.log(eigenvalues).sum()) / 2 - np.log(s))

    pole = 0.5 / weights.max()
    candidates = pole / (1 + np.exp(np.linspace(-6, 8, 29)))
    heights = [log_integrand(s).real for s in candidates]
    centre, height = candidates[np.argmin(heights)], min(heights)
    width = min(centre, pole - centre, 1 / np.linalg.norm(weights / (1 - 2 * centre * weights)))
    # The trapezoid rule converges geometrically after the substitution t = width·sinh(u).
    step, total = 0.1, 0.5
    for u in np.arange(1, 600) * step:
        term = np.exp(log_integrand(complex(centre, width * math.sinh(u))) - height) * math.cosh(u)
        total += term.real
        if abs(term) < 1e-16:
            break
    return min(float(math.exp(height) * max(total, 1e-15) * width * step / math.pi), 1.0)
