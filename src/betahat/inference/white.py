"""White's test of whether the variance changes with the model's columns, their squares or their products."""

import math
from functools import partial, reduce

import numpy as np

from betahat.algebra.moments import Moments
from betahat.design.coding import Coding
from betahat.inference.estimates import Estimates
from betahat.inference.outcomes import EXACT_FIT, Result, chi_square_result, undefined
from betahat.inference.specification import (
    Auxiliary,
    auxiliary,
    dense_moments,
    noting_bias_of_squares,
    squares_on_effects,
    standardised,
)
from betahat.kernels.double import Doubles
from betahat.model.auxiliary import NUMBERS_AT_ONCE
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.support.arrays import Floats
from betahat.support.errors import LimitError

MAX_WHITE_RANK = 60
#: Each product has an effect for each absorbed level.
_MOST_EFFECTS = 2**24


def white(fit: Estimates) -> Result:
    name, model = "White", fit.model
    if model.rank > MAX_WHITE_RANK:
        raise LimitError(f"White's test takes up to {MAX_WHITE_RANK} coefficients. Use breusch_pagan().")
    if not model.has_error:
        return undefined(name, EXACT_FIT)
    if model.absorber:
        squares = _with_effects(fit)
    else:
        squares = auxiliary(reduce_rows(model, fit.rows(), _moments, Moments.__add__), constant=True)
    df, total = squares.rank - 1, squares.explained + squares.rss
    if not df:
        return undefined(name, "The model has no predictors for the variance to depend on.")
    if total < 1e-24 * fit.nobs or squares.rank >= model.moments.tally.used:
        return undefined(name, "The residuals' sizes are all alike, or the products are as many as the rows.", df)
    return noting_bias_of_squares(fit, chi_square_result(name, squares.explained * fit.nobs / total, df), df)


def _width(model: Model) -> int:
    """The columns, their distinct products and the squared residuals."""
    return model.rank + math.comb(model.rank + 1, 2) + 1


def _columns(coordinates: Floats, squares: Floats) -> list[Floats]:
    """Products of the orthonormal coordinates span what those of the model's columns do."""
    first, second = np.triu_indices(len(coordinates))
    return [coordinates, coordinates[first] * coordinates[second], squares]


def _moments(rows: Rows[Model]) -> Moments:
    coordinates, squares = rows.whitened, standardised(rows) ** 2
    step = NUMBERS_AT_ONCE // _width(rows.model)

    def of_part(start: int) -> Moments:
        part = slice(start, start + step)
        freq = None if rows.freq is None else rows.freq[part]
        return dense_moments(_columns(coordinates[:, part], squares[part]), rows.used[part], freq)

    return reduce(Moments.__add__, map(of_part, range(0, max(rows.batch.length, 1), step)))


def _with_effects(fit: Estimates) -> Auxiliary:
    """The effects join the regression, but are multiplied by nothing."""
    model, width = fit.model, _width(fit.model)
    if width * model.absorber.ranks.item() > _MOST_EFFECTS:
        raise LimitError(f"White's test takes up to {_MOST_EFFECTS:,} products × absorbed levels. Use breusch_pagan().")
    coding = Coding(model.design, model.coding.levels, [coded.term for coded in model.coding.terms])
    whitener = (model.whitener * math.sqrt(model.total_weights.item())).scaled(-model.solution.scaling.columns)
    coordinates = partial(_before_absorbing, coding, coding.on_raw(whitener))

    def first_used(rows: Rows[Model]) -> list[Doubles]:
        return [coordinates(rows)[:, [rows.used.argmax()]]] if rows.used.any() else []

    # Measured from one of the rows, a column's square stays apart from the column however large its mean is.
    (origin,) = reduce_rows(model, fit.rows(), first_used, lambda earlier, later: earlier or later)

    def columns(rows: Rows[Model]) -> Floats:
        return np.vstack(_columns((coordinates(rows) - origin).hi, standardised(rows) ** 2))

    return squares_on_effects(fit, columns, width)


def _before_absorbing(coding: Coding, combinations: Floats, rows: Rows[Model]) -> Doubles:
    chunk = coding.design.chunk(rows.batch, responses=False)
    chunk.recode(coding.levels)
    return Doubles(*chunk.combine(combinations, halves=2))
