"""Arithmetic on columns in double-double, carrying along how far rounding in the inputs could move them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from betahat.design.conditions import Truth
from betahat.kernels.double import Doubles
from betahat.kernels.eliminate import LAST_BIT, SAVED_DIGITS, SINGLE_PRECISION
from betahat.sources.base import Numbers
from betahat.support.arrays import Array, Floats
from betahat.support.classes import record

#: The error of a function that is computed in float64.
ROUNDING = 2.0**-51
_DOUBLE_ROUNDING = 2.0**-103
#: The share of a column's error that is its own lies between these, since 0 and 1 mean that it is not known.
NO_SHARE, WHOLE_SHARE = 2.0**-60, 1 - 2.0**-10


@record(slots=True)
class Value:
    """A column or a constant. Each row is uncertain by about relative·|value| + absolute.

    A row is NaN where an input is missing or infinite, or the value is undefined.
    """

    number: Doubles
    relative: float = 0.0
    absolute: float = 0.0
    #: Whether the uncertainty comes from float32.
    single: bool = False
    #: At most this share of it arose in functions. The rest is the inputs', and common to all terms that use them.
    own: float = 0.0
    #: The type of a column that was stored in fewer than 64 bits, and at most scaled since.
    narrow: np.dtype | None = None

    @property
    def size(self) -> float:
        return typical(self.number.hi)

    def noise(self, *, response: bool = False) -> tuple[float, float, float]:
        """As in `Moments.noise`. A response answers for the last bits of its inputs too."""
        last_bits = LAST_BIT / (SINGLE_PRECISION if self.single else SAVED_DIGITS) if response else NO_SHARE
        return self.relative, self.absolute, min(self.own + last_bits, WHOLE_SHARE)

    def _joined(self, other: "Value", number: Doubles, relative: float, absolute: float) -> "Value":
        return Value(number, relative, absolute, self.single or other.single, max(self.own, other.own))

    def _scaled(self, other: "Value", number: Doubles, absolute: float) -> "Value":
        """A product or a quotient."""
        result = self._joined(other, number, self.relative + other.relative, absolute)
        for column, factor in (self, other), (other, self):
            if factor.is_constant:
                result.narrow = column.narrow
        return result

    @property
    def is_constant(self) -> bool:
        return self.number.hi.ndim == 0

    def __add__(self, other: "Value") -> "Value":
        return self._sum(other, self.number + other.number)

    def __sub__(self, other: "Value") -> "Value":
        return self._sum(other, self.number - other.number)

    def _sum(self, other: "Value", number: Doubles) -> "Value":
        # The larger operand is at most the result plus the smaller one.
        both = self.relative + other.relative
        smaller = min(self.size, other.size) if both else 0.0
        absolute = self.absolute + other.absolute + both * smaller
        return self._joined(other, number, max(self.relative, other.relative), absolute)

    def __mul__(self, other: "Value") -> "Value":
        absolute = sum(a.absolute * b.size for a, b in ((self, other), (other, self)) if a.absolute)
        return self._scaled(other, self.number * other.number, absolute)

    def __truediv__(self, other: "Value") -> "Value":
        number = self.number / other.number
        absolute = 0.0
        if self.absolute or other.absolute:
            absolute = (self.absolute + other.absolute * typical(number.hi)) / (other.size or 1.0)
        return self._scaled(other, number, absolute)

    def __neg__(self) -> "Value":
        return replace(self, number=-self.number)

    def __pow__(self, other: "Value") -> "Value":
        base, exponent = self.number.hi, other.number.hi
        if exponent.ndim == 0 and 1 <= abs(exponent) <= 1024 and float(exponent).is_integer():
            result = self
            for bit in bin(int(abs(exponent)))[3:]:
                result = result * result * self if bit == "1" else result * result
            return result if exponent > 0 else constant(1.0) / result
        # Adding 0·x keeps a missing x missing, even in x^0 and 1^x.
        values = finite_or_nan(np.power(base, exponent) + 0 * base + 0 * exponent)
        relative = other.size * self.relative + other.relative * typical(np.log(np.abs(values)))
        absolute = self.absolute and self.absolute * other.size * typical(values) / (self.size or 1.0)
        return rounded(self._joined(other, Doubles(values), relative, absolute), ROUNDING)


def rounded(value: Value, relative: float, absolute: float = 0.0) -> Value:
    """With the further error of a function that was computed in float64."""
    size = value.size if value.absolute or absolute else 1.0
    inherited, added = value.relative * size + value.absolute, relative * size + absolute
    own = (value.own * inherited + added) / (inherited + added) if added else value.own
    return Value(value.number, value.relative + relative, value.absolute + absolute, value.single, own)


def constant(number: float) -> Value:
    return Value(Doubles(number))


def typical(values: Array) -> float:
    """The root mean square of a sample, less its largest hundredth, so that one spike sets no tolerance."""
    sample = np.abs(values.ravel()[:: values.size // 512 + 1])
    sample = np.sort(sample[np.isfinite(sample)])
    sample = sample[: len(sample) - (len(sample) + 80) // 100]
    top = float(sample[-1]) if len(sample) else 0.0
    return top and top * float(np.sqrt(np.mean(np.square(sample / top))))


def finite_or_nan(values: Floats) -> Floats:
    infinite = np.isinf(values)
    return np.where(infinite, np.nan, values) if infinite.any() else values


def input_error(dtype: np.dtype) -> float:
    """The relative error allowed for in a column that does not hold only whole numbers."""
    return 0.0 if dtype.kind != "f" else SAVED_DIGITS if dtype.itemsize >= 8 else SINGLE_PRECISION


def widened(column: Numbers) -> Value:
    """A column of the data, exactly; times become days."""
    values, missing, ticks_per_day = column.values, column.missing, column.ticks_per_day
    relative = input_error(values.dtype)
    if not relative and values.itemsize == 8 and len(values) and max(int(values.max()), -int(values.min())) > 2**53:
        number = Doubles.of_integers(values)
    else:
        number = Doubles(finite_or_nan(np.ascontiguousarray(values, np.float64)))
    largest = 2.0**24 if relative == SINGLE_PRECISION else 2.0**53
    if relative and all(_is_whole(part, largest) for part in (number.hi[:64], number.hi)):
        relative = 0.0
    if column.low is not None:
        number, relative = Doubles(number.hi, column.low), _DOUBLE_ROUNDING
    if ticks_per_day > 1:
        number, relative = number / float(ticks_per_day), relative + _DOUBLE_ROUNDING
    if missing is not None:
        number = number.map(lambda half: np.where(missing, np.nan, half))
    narrow = values.dtype if input_error(values.dtype) == SINGLE_PRECISION else None
    return Value(number, relative, 0.0, relative == SINGLE_PRECISION, narrow=narrow)


def _is_whole(values: Floats, largest: float) -> bool:
    return not ((np.abs(values - np.rint(values)) > 0).any() or (np.abs(values) > largest).any())


_Function = Callable[[Floats], Floats]
#: Each function, and its slope.
FUNCTIONS: dict[str, tuple[_Function, _Function]] = {
    "log": (np.log, lambda x: 1 / x),
    "log2": (np.log2, lambda x: 1 / (x * np.log(2))),
    "log10": (np.log10, lambda x: 1 / (x * np.log(10))),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "exp": (np.exp, np.exp),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: np.cos(x) ** -2),
    "asin": (np.arcsin, lambda x: (1 - x * x) ** -0.5),
    "acos": (np.arccos, lambda x: -((1 - x * x) ** -0.5)),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "sinh": (np.sinh, np.cosh),
    "cosh": (np.cosh, np.sinh),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
    "asinh": (np.arcsinh, lambda x: (x * x + 1) ** -0.5),
    "acosh": (np.arccosh, lambda x: (x * x - 1) ** -0.5),
    "atanh": (np.arctanh, lambda x: 1 / (1 - x * x)),
}


def apply(function: str, value: Value) -> Value:
    x, low = value.number.halves()
    if function == "abs":
        return replace(value, number=value.number.map(lambda half: half * np.sign(x)))
    compute, slope = FUNCTIONS[function]
    result = finite_or_nan(np.asarray(compute(x)))
    if low is not None:
        # First order in the low half, which matters in the sine of a timestamp.
        result = np.asarray(result + np.nan_to_num(slope(x) * low, posinf=0, neginf=0))
    sample, values = (part.ravel()[:: part.size // 512 + 1] for part in (x, result))
    moved = np.abs(slope(sample)) * (value.relative * np.abs(sample) + value.absolute)
    if function in ("exp", "sqrt"):
        return rounded(Value(Doubles(result), typical(moved / values), 0.0, value.single, value.own), ROUNDING)
    # A sine that should be 0 is as large as the rounding of its argument, even if that is a whole multiple of π.
    rounding = ROUNDING * typical(sample) if function in ("sin", "cos") else 0.0
    return rounded(Value(Doubles(result), 0.0, typical(moved), value.single, value.own), ROUNDING, rounding)


def _narrowed(value: Value, dtype: np.dtype) -> Value:
    """Rounded to that type, where it is in its range."""
    wide = value.number.hi
    narrow = wide.astype(dtype)
    return Value(Doubles(np.where(np.isfinite(narrow) & (narrow != 0), narrow, wide)))


def compare(operator: str, left: Value, right: Value) -> Truth:
    column, other = (right, left) if left.is_constant else (left, right)
    if column.narrow is not None and other.is_constant:
        # The 0.1 in a float32 column is float32's 0.1.
        left, right = _narrowed(left, column.narrow), _narrowed(right, column.narrow)
    difference = (left.number - right.number).hi
    # A computed value is compared as it would be in float64, so that 0.1 * 5 == 0.5.
    difference = np.where((left.number.hi == right.number.hi) & (np.abs(left.number.hi) < 2.0**53), 0.0, difference)
    return Truth.comparing(operator, difference, 0.0)
