"""Tests of the mean, the variance and the shape of the errors, each from one pass that merges."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Layout, Moments
from betahat.algebra.solution import System, solve
from betahat.covariance.estimator import is_count
from betahat.inference.estimates import Estimates
from betahat.inference.outcomes import EXACT_FIT, Result, chi_square_result, f_result, undefined
from betahat.kernels.double import Doubles
from betahat.kernels.eliminate import SAVED_DIGITS
from betahat.model.auxiliary import auxiliary_moments
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.model.summing import total_squares
from betahat.support.arrays import Floats, Mask
from betahat.support.errors import LimitError, UsageError, require_choice

#: Royston's approximation to the p-value was made for samples up to this size.
MAX_SHAPIRO_ROWS = 5000
MAX_POWER = 10
#: A test is said to be biased if estimating the effects moves its statistic by this many standard deviations.
_BIASED = 0.5
SHORT_LEVELS = (
    "With so few rows to an absorbed level, estimating the effects makes this test reject too often, "
    "as it does with dummies."
)


class Auxiliary(NamedTuple):
    """A regression of something made from the residuals."""

    rank: int
    explained: float
    rss: float


def dense_moments(columns: Sequence[Floats], keep: Mask, freq: Floats | None = None) -> Moments:
    """Of these stacks of columns, the response last."""
    matrix = np.vstack(columns).T
    inputs = [(matrix, None, (SAVED_DIGITS, 0.0, 0.0))]
    layout = Layout.dense(matrix.shape[1] + 1)
    return Chunk(layout, list(inputs), keep.copy(), None if freq is None else feed(freq)).moments()


def auxiliary(moments: Moments, *, constant: bool) -> Auxiliary:
    system = System.dense(moments, len(moments.shift) - 2 + constant, constant=constant)
    if moments.removed is not None:
        system.removed = moments.removed[0 if constant else 1 :]
    solution = solve(system)
    explained, unit = float((total_squares(moments, constant) - solution.rss).hi), solution.residual_unit**2
    return Auxiliary(int(solution.kept.sum()), max(explained, 0.0) * unit, float(solution.rss.hi) * unit)


def with_added(fit: Estimates, added: Callable[[Rows[Model]], Floats], count: int) -> Auxiliary:
    """The standardised residuals on the model's columns and effects, and on `count` more, which are unweighted."""
    model = fit.model
    if not model.absorber:

        def task(rows: Rows[Model]) -> Moments:
            return dense_moments([rows.q, rows.weighted(added(rows)), standardised(rows)], rows.used, rows.freq)

        return auxiliary(reduce_rows(model, fit.rows(), task, Moments.__add__), constant=False)

    def columns(rows: Rows[Model]) -> Floats:
        return np.vstack([rows.whitened, added(rows), unweighted(rows, standardised(rows))])

    return auxiliary(auxiliary_moments(model, fit.rows(), columns, model.rank + count + 1), constant=False)


def unweighted(rows: Rows[Model], values: Floats) -> Floats:
    """What `Rows.weighted` turns into these."""
    return values if rows.weights is None else values / np.sqrt(np.where(rows.used, rows.weights, 1.0))


def noting_bias(result: Result, shift: float) -> Result:
    """`shift` is how far estimating the effects moves the statistic under the null, in its standard deviations."""
    return result._replace(note=SHORT_LEVELS) if shift > _BIASED and not math.isnan(result.p) else result


def added_columns_f(name: str, fit: Estimates, wider: Auxiliary) -> Result:
    """For a regression of the residuals on the model's columns and some more."""
    added = wider.rank - fit.model.rank
    df = (added, fit.df_resid - added)
    if added <= 0:
        return undefined(name, "The model's own columns already hold all that the test would add.", df)
    if df[1] <= 0 or wider.rss == 0:
        return undefined(name, "The test's added columns fit the residuals exactly, leaving no error.", df)
    return f_result(name, wider.explained / wider.rss * df[1] / df[0], df)


def standardised(rows: Rows[Model]) -> Floats:
    """Pearson residuals with a mean square of 1."""
    return rows.pearson / math.sqrt(rows.model.solution.rss.hi / rows.model.nobs)


def _slopes_part(model: Model) -> Doubles:
    """The combination that gives Xβ̂, within any effects."""
    combination = -model.solution.rows[-1:]
    combination.hi[0, -1] = 0.0
    return combination


def _plain_fitted(model: Model, centred: bool) -> Callable[[Rows[Model]], Floats] | None:
    """What gives the fitted values, less any offset, with a mean square of 1. None if they are all 0."""
    intercept, sums, combination = model.intercept_column, model.moments.tables[0, 0], _slopes_part(model)
    centred = centred and intercept is not None
    total = total_squares(model.moments, centred)
    explained = float((total - model.solution.rss).hi)
    if not explained > 1e-24 * total.hi:
        return None
    if centred:
        combination[0, intercept] = combination[0, intercept] - sums[0, -1] / sums[0, 0] - model.moments.shift[-1]
    scaled = combination * math.sqrt(sums.hi[0, 0] / explained)
    return lambda rows: rows.combine(scaled)[0]


def _fitted_with_effects(fit: Estimates, centred: bool) -> Callable[[Rows[Model]], Floats] | None:
    model = fit.model
    combination, total_weight, exponent = (
        _slopes_part(model),
        model.total_weights.item(),
        model.solution.scaling.response,
    )

    def effects(rows: Rows[Model]) -> Floats:
        values = model.absorber.fitted(rows.batch)
        assert values is not None
        return np.asarray(np.ldexp(values[0], -exponent))

    def total(rows: Rows[Model]) -> float:
        return float(rows.counted(rows.weighted(rows.weighted(effects(rows)))).sum())

    assert model.absorber.overall_squares is not None
    overall = model.absorber.overall_squares.item()
    explained = overall - float(model.solution.rss.hi)
    if not explained > 1e-15 * overall:
        return None
    mean, spread = reduce_rows(model, fit.rows(), total, add) / total_weight, math.sqrt(explained / total_weight)
    centre, scale = (mean, spread) if centred else (0.0, math.hypot(mean, spread))
    return lambda rows: (effects(rows) - centre + rows.combine(combination)[0]) / scale


def reset(fit: Estimates, powers: Any = (2, 3)) -> Result:
    model, name = fit.model, "RESET"
    given = list(powers) if isinstance(powers, Sequence | np.ndarray) else [powers]
    if not given or not all(is_count(power, 2) and power <= MAX_POWER for power in given):
        raise UsageError(f"powers={powers!r} must be whole numbers from 2 to {MAX_POWER}, like (2, 3).")
    if not model.has_error:
        return undefined(name, EXACT_FIT)
    powers = sorted(set(given))
    # Centring changes nothing if no power is skipped, and keeps the powers apart when the mean is large.
    centred = powers[-1] == len(powers) + 1
    fitted = _fitted_with_effects(fit, centred) if model.absorber else _plain_fitted(model, centred)
    if fitted is None:
        return undefined(name, "The fitted values are constant, so their powers add nothing.")
    return added_columns_f(name, fit, with_added(fit, partial(_powers, fitted, powers), len(powers)))


def _powers(fitted: Callable[[Rows[Model]], Floats], powers: Sequence[int], rows: Rows[Model]) -> Floats:
    values = fitted(rows)
    return np.array([values**power for power in powers])


def _with_squares(rows: Rows[Model]) -> Floats:
    return np.vstack([rows.whitened, standardised(rows) ** 2])


def _spread_of_squares(rows: Rows[Model]) -> float:
    return float(rows.counted(rows.zero_unused(np.square(standardised(rows) ** 2 - 1))).sum())


def _squares_on_model(fit: Estimates) -> Auxiliary:
    """The squared residuals on a constant, the model's columns and its effects, without weights."""
    model, source = fit.model, fit.rows()
    if not model.absorber:

        def task(rows: Rows[Model]) -> Moments:
            return dense_moments([_with_squares(rows)], rows.used, rows.freq)

        return auxiliary(reduce_rows(model, source, task, Moments.__add__), constant=True)
    return squares_on_effects(fit, _with_squares, model.rank + 1)


def squares_on_effects(fit: Estimates, columns: Callable[[Rows[Model]], Floats], width: int) -> Auxiliary:
    """The squared standardised residuals, which are the last of these columns, on the others and the effects."""
    model, source = fit.model, fit.rows()
    within = auxiliary(auxiliary_moments(model, source, columns, width, weighted=False), constant=False)
    explained = reduce_rows(model, source, _spread_of_squares, add) - within.rss
    return Auxiliary(within.rank + model.absorber.ranks.item(), max(explained, 0.0), within.rss)


def breusch_pagan(fit: Estimates, studentize: bool = True) -> Result:
    require_choice("studentize", studentize, (True, False))
    name = "Breusch-Pagan"
    if not fit.model.has_error:
        return undefined(name, EXACT_FIT)
    squares = _squares_on_model(fit)
    df, total = squares.rank - 1, squares.explained + squares.rss
    if not df:
        return undefined(name, "The model has no predictors for the variance to depend on.")
    if total < 1e-24 * fit.nobs or fit.df_resid < 2:
        return undefined(name, "The residuals' sizes are all alike, or are fixed by the design.", df)
    result = chi_square_result(name, squares.explained * (fit.nobs / total if studentize else 0.5), df)
    return noting_bias_of_squares(fit, result, df)


def noting_bias_of_squares(fit: Estimates, result: Result, df: int) -> Result:
    # In a level of T rows the squares have a correlation of 1 / (T − 1)², which adds 1 / (T − 1) to the statistic.
    levels = fit.model.absorber.ranks.item()
    return noting_bias(result, levels * levels / (fit.nobs - levels) / math.sqrt(2 * df))


def _shape_undefined(name: str, fit: Estimates) -> Result | None:
    if not fit.model.has_error:
        return undefined(name, EXACT_FIT)
    return undefined(name, "There are too few residuals to show a shape.") if fit.df_resid < 2 or fit.nobs < 3 else None


def _repeated(rows: Rows[Model]) -> Floats:
    return np.repeat(standardised(rows), (rows.used if rows.freq is None else rows.freq).astype(np.intp))


def shapiro_wilk(fit: Estimates) -> Result:
    name = "Shapiro-Wilk"
    if fit.nobs > MAX_SHAPIRO_ROWS:
        raise LimitError(f"Shapiro-Wilk takes up to {MAX_SHAPIRO_ROWS:,} rows, not {fit.nobs:,}. Use jarque_bera().")
    if refusal := _shape_undefined(name, fit):
        return refusal
    residuals = reduce_rows(fit.model, fit.rows(), _repeated, np.append)
    if np.ptp(residuals) < 1e-12:
        return undefined(name, "The residuals are all equal.")
    from scipy.stats import shapiro

    statistic, p = shapiro(residuals)
    return Result(name, float(statistic), None, float(p))


def _power_sums(rows: Rows[Model]) -> Floats:
    first = standardised(rows)
    second = first * first
    return np.array([rows.counted(power).sum() for power in (first, second, second * first, second * second)])


def jarque_bera(fit: Estimates) -> Result:
    name = "Jarque-Bera"
    if refusal := _shape_undefined(name, fit):
        return refusal
    mean, second, third, fourth = reduce_rows(fit.model, fit.rows(), _power_sums, add) / fit.nobs
    variance = second - mean**2
    if variance < 1e-6:
        return undefined(name, "The residuals are nearly all equal. Add an intercept.", 2)
    skewness = (third - 3 * mean * second + 2 * mean**3) / variance**1.5
    kurtosis = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2
    result = chi_square_result(name, fit.nobs * (skewness**2 / 6 + (kurtosis - 3) ** 2 / 24), 2)
    return result._replace(note=f"The skewness is {skewness:.3g} and the kurtosis {kurtosis:.3g}.")
