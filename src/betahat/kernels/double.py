"""Arrays of double-doubles, with NumPy's indexing and broadcasting."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from betahat.kernels import tile
from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.tracing import LANES
from betahat.kernels.vector import STEP, address, double, high, load, low, peek, poke, splat, store
from betahat.support.arrays import Array, Codes, Floats, frozen

_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE = range(4)
#: Fewer rows do not repay the tests for `dot_rows`.
_MANY_ROWS = 4096
_ZERO = np.zeros(1)
#: One term of a combination: a column (0 is the constant), each row's cell or None, the place of its coefficient
#: for cell 0, and the distance from one cell's coefficient to the next; or without cells, from one combination's
#: column to the next one's.
Part = tuple[int, Codes | None, int, int]


@helper
def _next_lanes(start: int, size: int, r: int, spare: int) -> Any:
    if size == 1:
        return splat(peek(start))
    if r + LANES <= size:
        return load(start + 8 * r)
    for k in range(size - r):
        poke(spare + 8 * k, peek(start + 8 * (r + k)))
    return load(spare)


@kernel(int, *[array("float64")] * 5, int)
def _elementwise(operation: int, ah: Floats, al: Floats, bh: Floats, bl: Floats, out: Floats, size: int) -> None:
    """Operands have `size` entries or one. `out` has a vector to spare after each half."""
    highs = address(out)
    lows = highs + 8 * size + STEP
    spare = lows + 8 * size
    for r in range(0, size, LANES):
        a = double(_next_lanes(address(ah), len(ah), r, spare), _next_lanes(address(al), len(al), r, spare))
        b = double(_next_lanes(address(bh), len(bh), r, spare), _next_lanes(address(bl), len(bl), r, spare))
        if operation == _MULTIPLY:
            result = a * b
        elif operation == _DIVIDE:
            result = a / b
        else:
            result = a + (b if operation == _ADD else -b)
        store(highs + 8 * r, high(result))
        store(lows + 8 * r, low(result))


def _flat(half: Floats | None, shape: tuple[int, ...]) -> Floats:
    if half is None:
        return _ZERO
    if half.size == 1 or half.shape == shape:
        return half.ravel()
    repeated = np.empty(shape)
    repeated[...] = half
    return repeated.ravel()


class Doubles:
    """hi + lo, where hi is the value rounded to float64. A low half of None is zero."""

    __slots__ = ("_lo", "hi")
    __array_ufunc__ = None

    def __init__(self, hi: Any, lo: Any = None) -> None:
        self.hi: Floats = np.asarray(hi, np.float64)
        self._lo: Floats | None = None if lo is None else np.asarray(lo)

    @staticmethod
    def zeros(*shape: int) -> "Doubles":
        return Doubles(np.zeros(shape), np.zeros(shape))

    @staticmethod
    def of_integers(whole: Array) -> "Doubles":
        """Exact for every 64-bit integer."""
        return Doubles((whole >> 32) * 2.0**32) + Doubles(whole & 0xFFFFFFFF)

    @property
    def lo(self) -> Floats:
        if self._lo is None:
            self._lo = np.zeros_like(self.hi)
        return self._lo

    @property
    def shape(self) -> tuple[int, ...]:
        return self.hi.shape

    @property
    def T(self) -> "Doubles":
        return self.map(np.transpose)

    def halves(self) -> tuple[Floats, Floats | None]:
        return self.hi, self._lo

    def map(self, exact: Callable[[Floats], Any]) -> "Doubles":
        """Apply to both halves something that does not round, such as a reshape or a power of two."""
        return Doubles(exact(self.hi), None if self._lo is None else exact(self._lo))

    def scaled(self, exponent: Any) -> "Doubles":
        return self.map(lambda half: np.ldexp(half, exponent)) if np.any(exponent) else self

    def __getitem__(self, index: Any) -> "Doubles":
        return Doubles(self.hi[index], None if self._lo is None else self._lo[index])

    def __setitem__(self, index: Any, value: "Doubles") -> None:
        self.hi[index], self.lo[index] = value.hi, 0.0 if value._lo is None else value._lo

    def _apply(self, operation: int, other: Any) -> "Doubles":
        other = other if isinstance(other, Doubles) else Doubles(other)
        shape = self.hi.shape if self.hi.shape == other.hi.shape else np.broadcast(self.hi, other.hi).shape
        operands = _flat(self.hi, shape), _flat(self._lo, shape), _flat(other.hi, shape), _flat(other._lo, shape)
        size = math.prod(shape)
        out = np.empty(2 * (size + LANES))
        _elementwise(operation, *operands, out, size)
        return Doubles(out[:size].reshape(shape), out[size + LANES : 2 * size + LANES].reshape(shape))

    def __add__(self, other: Any) -> "Doubles":
        return self._apply(_ADD, other)

    def __sub__(self, other: Any) -> "Doubles":
        return self._apply(_SUBTRACT, other)

    def __mul__(self, other: Any) -> "Doubles":
        return self._apply(_MULTIPLY, other)

    def __truediv__(self, other: Any) -> "Doubles":
        return self._apply(_DIVIDE, other)

    def __neg__(self) -> "Doubles":
        return self.map(np.negative)

    def sum(self, axis: int = 0) -> "Doubles":
        rest = self.map(lambda half: np.moveaxis(half, axis, 0))
        if not rest.shape[0]:
            return Doubles.zeros(*rest.shape[1:])
        while (count := rest.shape[0]) > 1:
            paired = rest[: count // 2] + rest[count // 2 : count - count % 2]
            if count % 2:
                paired[0] = paired[0] + rest[-1]
            rest = paired
        return rest[0]

    def __matmul__(self, other: Any) -> "Doubles":
        """A product of matrices, which is quick where the second has zeros."""
        other = other if isinstance(other, Doubles) else Doubles(other)
        columns = self.map(np.asfortranarray).halves()
        parts = [(k + 1, None, k, 0) for k in range(self.shape[1])]
        out = combined([columns], np.ones(self.shape[0], bool), parts, stacked(other.T), halves=2)
        return Doubles(out[0].T, out[1].T)


def stacked(numbers: Doubles) -> Floats:
    return np.array([numbers.hi, numbers.lo], order="C")


@lru_cache(64)
def _leading_steps(count: int) -> Array:
    return frozen(np.array([(k, 0, k, 0) for k in range(count)], np.int64).ravel())


def dot_into(out: Floats, descriptors: Array, keep: Array, coefficients: Floats) -> bool:
    """As `combined` with one coefficient a column. False unless all are float64, and all rows kept and finite."""
    from betahat.kernels import dot

    width = coefficients.shape[1]
    plain = not descriptors.reshape(width, -1)[:, tile.FORMAT // 8 :].any()
    if not (plain and width > 1 and len(keep) >= _MANY_ROWS and keep.all()):
        return False
    return bool(dot.dot_rows(descriptors, coefficients, out, np.zeros(dot.workspace_size(width))))


def combined(
    columns: Sequence[tuple[Any, ...]],
    keep: Array,
    parts: Sequence[Part],
    coefficients: Floats,
    *,
    leading: int = 0,
    halves: int = 1,
    scales: Floats | None = None,
) -> Floats:
    """Run `combine_columns`. Rows that are not kept, or not finite, give NaN and are cleared in `keep`.

    The `leading` columns, from the constant on, take the first coefficients in turn and need no parts.
    """
    from betahat.kernels import combine

    descriptors = tile.describe(columns)
    width = 8 * len(descriptors) // tile.DESCRIPTOR
    one_each = leading == width and coefficients.shape[1:] == (1, width)
    out = np.empty((halves, coefficients.shape[1], len(keep)))
    may_dot = one_each and len(keep) >= _MANY_ROWS and halves == 1 and scales is None
    if may_dot and dot_into(out[0, 0], descriptors, keep, coefficients[:, 0]):
        return out
    records = tile.plain_records(width)
    if scales is not None:
        records[:, tile.SCALE // 8] = scales
    rows = tile.tile_rows(len(keep), width)
    workspace = np.zeros(combine.workspace_size(width, rows, leading + len(parts)))
    fields: list[int] = []
    for column, cells, place, distance in parts:
        fields += column, 0 if cells is None else cells.ctypes.data, place, distance
    steps = np.concatenate([_leading_steps(leading), np.array(fields, np.int64)])
    combine.combine_columns(descriptors, records, keep, steps, coefficients, out, workspace, rows, np.nan)
    return out
