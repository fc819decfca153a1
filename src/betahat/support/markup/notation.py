"""Mathematics as a row of pieces, which each format typesets in its own way."""

import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from betahat.support.classes import record


@record(frozen=True)
class Scripted:
    base: str
    below: str
    above: str


@record(frozen=True)
class Ratio:
    top: "Line"
    bottom: "Line"


#: A string is one symbol, one number or a space.
Fragment = str | Scripted | Ratio
Line = tuple[Fragment, ...]
Quantity = float | Fraction

HAT, BAR = "\u0302", "\u0304"
_PIECE = re.compile(rf"(\{{\}}|[0-9.]+|[RTE]SS|Var|se|.[{HAT}{BAR}]?)(?:_([a-z0-9]+))?(?:\^(-?[0-9]))?")
_DIGITS = 6
#: How far float64's rounding may leave a short calculation from its fraction.
ROUNDING = 2e-15
_LONGEST_EXACT = 10**12


def typeset(template: str, *values: Line | Quantity) -> Line:
    """Such as "S_xx = {} x_i^2": each {} takes the next value."""
    pieces: list[Fragment] = []
    given = iter(values)
    for base, below, above in _PIECE.findall(template):
        if base == "{}":
            value = next(given)
            pieces += value if isinstance(value, tuple) else quantity(value)
        else:
            pieces.append(Scripted(base, below, above) if below or above else base)
    return tuple(pieces)


def ratio(top: str | Line, bottom: str | Line) -> Line:
    return (Ratio(*(typeset(part) if isinstance(part, str) else part for part in (top, bottom))),)


def _short_fraction(value: Quantity, tolerance: float) -> Fraction | None:
    """The fraction that a number is, to within its rounding, if that is short."""
    if isinstance(value, Fraction):
        return value if max(abs(value.numerator), value.denominator) < _LONGEST_EXACT else None
    if not abs(value) < _LONGEST_EXACT:
        return None
    near = Fraction(value).limit_denominator(999)
    short = near.denominator == 1 or abs(near.numerator) < 10_000
    return near if short and math.isclose(near, value, rel_tol=tolerance) else None


def _is_decimal(fraction: Fraction) -> bool:
    return 10**9 % fraction.denominator == 0


def as_fractions(values: Sequence[Quantity], tolerance: float = ROUNDING) -> list[Fraction] | None:
    """Numbers that stand together, if all are short fractions and do not read better as decimals."""
    found = [fraction for value in values if (fraction := _short_fraction(value, tolerance)) is not None]
    if len(found) < len(values):
        return None
    simple = all(each.denominator == 1 or (abs(each.numerator) < 100 and each.denominator < 10) for each in found)
    given_exactly = all(isinstance(value, Fraction) for value in values)
    return found if given_exactly or simple or not all(map(_is_decimal, found)) else None


def magnitude(value: Quantity) -> Quantity:
    return -value if value < 0 else value


def decimal(value: float, digits: int = _DIGITS) -> str:
    whole = 10**digits <= abs(value) < _LONGEST_EXACT
    return f"{value:.0f}" if whole else f"{value + 0.0:.{digits}g}"


def written(value: Quantity, digits: int = _DIGITS) -> str:
    """A number for a sentence or a table."""
    return str(value) if isinstance(value, Fraction) else decimal(value, digits)


def approximately(value: Fraction) -> str:
    """What follows a fraction to give its decimal, such as " ≈ 0.333333"."""
    if value.denominator == 1:
        return ""
    text = decimal(float(value))
    return f" {'=' if Fraction(text) == value else '≈'} {text}"


def with_decimal(value: Quantity, digits: int = _DIGITS) -> str:
    return written(value, digits) + (approximately(value) if isinstance(value, Fraction) else "")


def beside(value: Quantity, digits: int = _DIGITS) -> Line:
    """A result, with its decimal after it if it is a fraction."""
    if not (isinstance(value, Fraction) and (more := approximately(value))):
        return quantity(value, digits)
    return typeset(f"{{}} {more.split()[0]} {{}}", value, float(value))


def quantity(value: Quantity, digits: int = _DIGITS) -> Line:
    top, _, bottom = written(magnitude(value), digits).partition("/")
    return (*(("−",) if value < 0 else ()), Ratio((top,), (bottom,)) if bottom else top)


def factor(value: Quantity, digits: int = _DIGITS) -> Line:
    """A number that multiplies or is subtracted, in brackets if it is negative."""
    return typeset("({})" if value < 0 else "{}", quantity(value, digits))


def weighted_sum(terms: Iterable[tuple[Quantity, str]], digits: int = _DIGITS) -> Line:
    """Such as 3 b_0 − b_1, from each multiple and its symbol, which is "" for a constant."""
    line: Line = ()
    for multiple, symbol in terms:
        if multiple == 0:
            continue
        size = quantity(magnitude(multiple), digits)
        minus, plus = (" − ", " + ") if line else ("−", "")
        sign = minus if multiple < 0 else plus
        if symbol and size == ("1",):
            line += typeset(sign + symbol)
        else:
            line += typeset(f"{sign}{{}} {symbol}".rstrip(), size)
    return line or ("0",)


def scientific(piece: str) -> tuple[str, str] | None:
    """The mantissa and the power of ten of a number such as 1.5e-08."""
    found = re.fullmatch(r"([0-9.]+)e([+-][0-9]+)", piece)
    return (found[1], str(int(found[2]))) if found else None
