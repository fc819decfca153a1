"""Transforms that are defined by state: center, scale, poly, bs and ns. Their columns equal R's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.design.values import ROUNDING, Value, constant, rounded, typical
from betahat.formula.functions import function_of, settings
from betahat.formula.syntax import Call, render
from betahat.kernels.double import Doubles
from betahat.support.arrays import Floats
from betahat.support.classes import record
from betahat.support.errors import FormulaError
from betahat.support.limits import MAX_COLUMNS, MAX_DEGREE

STATEFUL = ("center", "scale", "poly", "bs", "ns")


@record(frozen=True)
class Basis:
    """A call to one of the STATEFUL functions, with its settings checked.

    Its state is a list of numbers. For center and scale: the centre and the divisor. For poly: the
    recurrence's shifts, then its divisors. For splines: the knots, with the two bounds outermost.
    """

    function: str
    #: The number of columns.
    width: int
    degree: int
    #: The state as far as the formula gives it, with None for what the data must supply.
    given: tuple[float | None, ...]
    intercept: bool = False

    def accepts(self, state: Sequence[float]) -> bool:
        if self.function in ("bs", "ns"):
            return state[0] < state[-1] and list(state) == sorted(state)
        return all(state[len(state) // 2 :])

    def columns(self, x: Value, state: Sequence[float]) -> list[Value]:
        if self.function == "poly":
            return _orthogonal(x, state) if state else [x ** constant(k + 1) for k in range(self.width)]
        if self.function in ("bs", "ns"):
            return self._spline(x, state)
        centred = x - constant(state[0])
        return [centred if state[1] == 1 else centred / constant(state[1])]

    def slopes(self, x: Value, state: Sequence[float]) -> list[Doubles]:
        """The derivative of each column with respect to x."""
        if self.function in ("bs", "ns"):
            return [Doubles(column) for column in self._spline_values(x.number.hi, state, derivative=1).T]
        if self.function != "poly":
            return [Doubles(1.0) / state[1]]
        if state:
            return _orthogonal_slopes(x, state)
        return [Doubles(1.0), *((x ** constant(k)).number * (k + 1) for k in range(1, self.width))]

    def _spline_values(self, points: Floats, state: Sequence[float], derivative: int = 0) -> Floats:
        from scipy.interpolate import BSpline

        low, high = state[0], state[-1]
        knots = np.array([low] * self.degree + list(state) + [high] * self.degree)
        mix = np.eye(len(knots) - self.degree - 1)[:, 0 if self.intercept else 1 :]
        points = np.require(points, np.float64, ["C", "A"])
        if self.function == "bs":
            return np.asarray(BSpline(knots, mix, self.degree)(points, nu=derivative))
        curvature = BSpline(knots, mix, 3)([low, high], nu=2)
        spline = BSpline(knots, mix @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:], 3)
        inside = np.clip(points, low, high)
        values: Floats = spline(inside, nu=derivative)
        if not derivative:
            beyond = np.flatnonzero(points != inside)
            values[beyond] += spline(inside[beyond], nu=1) * (points - inside)[beyond, None]
        return values

    def _spline(self, x: Value, state: Sequence[float]) -> list[Value]:
        values = self._spline_values(x.number.hi, state)
        size, span = typical(x.number.hi), state[-1] - state[0]
        inherited = Value(Doubles(0.0), 0.0, (x.relative * size + x.absolute) / span, x.single, x.own)
        errors = rounded(inherited, 0.0, ROUNDING * (4 + size / span))
        return [replace(errors, number=Doubles(column)) for column in values.T]


def _orthogonal(x: Value, state: Sequence[float]) -> list[Value]:
    degree = len(state) // 2
    shifts, divisors = state[:degree], state[degree:]
    columns = [constant(1 / divisors[0])]
    for k in range(degree):
        column = (x - constant(shifts[k])) * columns[k]
        if k:
            column = column - constant(divisors[k]) * columns[k - 1]
        columns.append(column * constant(1 / divisors[k + 1]))
    return columns[1:]


def _orthogonal_slopes(x: Value, state: Sequence[float]) -> list[Doubles]:
    degree = len(state) // 2
    shifts, divisors = state[:degree], state[degree:]
    columns = [Doubles(1 / divisors[0]), *(column.number for column in _orthogonal(x, state))]
    slopes = [Doubles(0.0)]
    for k in range(degree):
        slope = columns[k] + (x.number - shifts[k]) * slopes[k]
        if k:
            slope = slope - slopes[k - 1] * divisors[k]
        slopes.append(slope * (1 / divisors[k + 1]))
    return slopes[1:]


def basis_of(call: Call) -> Basis:
    function, given = str(function_of(call)), settings(call)

    def whole(key: str, default: int, least: int, most: int) -> int:
        value = given.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise FormulaError(f"In {render(call)}, {key} must be a whole number from {least} to {most:,}.")
        return value

    def numbers(key: str) -> list[float]:
        values: Any = given[key] if isinstance(given[key], tuple) else (given[key],)
        if not all(type(value) in (int, float) and math.isfinite(value) for value in values):
            raise FormulaError(f"In {render(call)}, {key} must be numeric.")
        return sorted(map(float, values))

    def flag(key: str) -> bool:
        if given.get(key, False) not in (True, False):
            raise FormulaError(f"In {render(call)}, {key} must be True or False.")
        return bool(given.get(key))

    def statistic(key: str, neutral: float) -> float | None:
        if isinstance(given.get(key, True), bool):
            return None if given.get(key, True) else neutral
        if len(numbers(key)) != 1 or (key == "scale" and numbers(key) == [0]):
            raise FormulaError(f"In {render(call)}, {key} must be one number, and a scale cannot be 0.")
        return numbers(key)[0]

    if function in ("center", "scale"):
        return Basis(
            function,
            1,
            1,
            (statistic("center", 0.0), statistic("scale", 1.0) if function == "scale" else 1.0),
        )
    if function == "poly":
        degree = whole("degree", 1, 1, MAX_DEGREE)
        return Basis(function, degree, degree, () if flag("raw") else (None,) * (2 * degree + 1))
    degree = whole("degree", 3, 1, MAX_DEGREE)
    least = (degree if function == "bs" else 1) + flag("intercept")
    inner: Sequence[float | None] = numbers("knots") if "knots" in given else []
    width = whole("df", least + len(inner), least, MAX_COLUMNS)
    if "knots" not in given:
        inner = [None] * (width - least)
    elif width != least + len(inner):
        raise FormulaError(f"In {render(call)}, df and knots disagree. Give only one of them.")
    bounds: Sequence[float | None] = numbers("bounds") if "bounds" in given else [None, None]
    if len(bounds) != 2:
        raise FormulaError(f"In {render(call)}, bounds must be two numbers, like [0, 100].")
    return Basis(function, width, degree, (bounds[0], *inner, bounds[1]), flag("intercept"))
