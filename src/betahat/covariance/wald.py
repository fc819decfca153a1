"""Wald statistics, computed in the orthonormal coordinates so that collinearity costs no digits."""

import math
from typing import Any, NamedTuple

import numpy as np

from betahat.covariance.covariance import Covariance
from betahat.covariance.directions import CANCELLED
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.support.arrays import Array, Floats


class Restrictions(NamedTuple):
    """Linear functions of the coefficients, each made orthogonal to those before it and of length 1."""

    directions: Floats
    values: Floats
    #: The log of the volume that the directions spanned beforehand.
    log_volume: float


def orthonormalised(directions: Doubles, values: Doubles) -> Restrictions:
    """The directions must be independent."""
    log_volume = 0.0
    for _ in range(4):
        lengths = np.linalg.norm(directions.hi, axis=1)
        triangle: Any = np.linalg.qr(directions.hi.T / lengths, mode="r")
        # Directions that float64 cannot tell apart are separated over several rounds.
        np.fill_diagonal(triangle, np.where(np.abs(triangle.diagonal()) < 1e-16, 1e-16, triangle.diagonal()))
        inverse = np.linalg.inv(triangle)
        mixing = inverse / lengths[:, None]
        log_volume -= float(np.log(np.abs(mixing.diagonal())).sum())
        if np.abs(inverse).max() < 100:
            return Restrictions(mixing.T @ directions.hi, values.hi @ mixing, log_volume)
        directions, values = (directions.T @ mixing).T, (values[None] @ mixing)[0]
    return Restrictions(directions.hi, values.hi, log_volume)


def on_coefficients(model: Model, columns: Array) -> Restrictions:
    """That these coefficients, none of them aliased, are 0."""
    return orthonormalised(model.solution.whitener[:, columns].T, model.solution.coefficients[columns])


def wald_f(covariance: Covariance, restrictions: Restrictions) -> float:
    """NaN if the restrictions' covariance is undefined or is not positive definite."""
    matrix = covariance.between(restrictions.directions)
    if covariance.is_lone(restrictions.directions).any():
        return math.nan
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        return math.nan
    variances, axes = np.linalg.eigh(matrix)
    rounding = covariance.rounding(axes.T[:1] @ restrictions.directions, variances[:1])[0]
    if variances[0] <= max(CANCELLED * variances[-1], rounding):
        return math.nan
    return float(np.mean((restrictions.values @ axes) ** 2 / variances))
