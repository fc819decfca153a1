"""Loads, stores and lane-wise operations for kernels. Addresses are plain integers, in bytes."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from betahat.kernels.jit import Function
from betahat.kernels.tracing import F64, I32, I64, LANES, VECTOR, Double, Scalar, Vector, call, primitive

#: The bytes in one vector.
STEP = 8 * LANES
_HALF = ir.VectorType(F64, LANES // 2)


@primitive(int)
def address(array: Scalar) -> Scalar:
    return array


@primitive(int)
def aligned(array: Scalar) -> Scalar:
    """The first address on a cache line; the array needs eight spare entries."""
    return Scalar(array.builder, array.builder.and_((array + 63).value, I64(-64)))


def _reader(kind: Any, widen: Callable[[Any, Any], Any], returns: type) -> Function:
    def read(at: Scalar) -> Scalar:
        return Scalar(at.builder, widen(at.builder, at.builder.load(at.pointer(kind), align=1)))

    return primitive(returns)(read)


peek = _reader(F64, lambda builder, value: value, float)
peek_float32 = _reader(ir.FloatType(), lambda builder, value: builder.fpext(value, F64), float)
peek_int64 = _reader(I64, lambda builder, value: value, int)
peek_int32 = _reader(I32, lambda builder, value: builder.sext(value, I64), int)
peek_byte = _reader(ir.IntType(8), lambda builder, value: builder.zext(value, I64), int)


@primitive(None)
def poke(at: Scalar, number: Scalar) -> None:
    """Store a float64 or an int64, whichever is given."""
    at.builder.store(number.value, at.pointer(number.value.type))


def _narrow_writer(kind: Any) -> Function:
    def write(at: Scalar, number: Scalar) -> None:
        at.builder.store(at.builder.trunc(number.value, kind), at.pointer(kind))

    return primitive(None)(write)


poke_byte, poke_int32 = _narrow_writer(ir.IntType(8)), _narrow_writer(I32)


@primitive(None)
def prefetch(at: Scalar) -> None:
    call(at.builder, "llvm.prefetch.p0", ir.VoidType(), [at.pointer(ir.IntType(8)), I32(0), I32(2), I32(1)])


@primitive(Vector)
def load(at: Scalar) -> Vector:
    return Vector(at.builder, at.builder.load(at.pointer(VECTOR), align=1))


@primitive(None)
def store(at: Scalar, vector: Vector) -> None:
    at.builder.store(vector.value, at.pointer(vector.value.type), align=1)


@primitive(Vector)
def load_half(at: Scalar) -> Vector:
    """The other lanes are zero."""
    half = Vector(at.builder, at.builder.load(at.pointer(_HALF), align=1))
    return half.shuffle(half.constant(0.0), range(LANES))


@primitive(None)
def store_half(at: Scalar, vector: Vector) -> None:
    at.builder.store(vector.shuffle(vector, range(LANES // 2)).value, at.pointer(_HALF), align=1)


@primitive(Vector)
def splat(number: Scalar) -> Vector:
    first = Vector(number.builder, number.builder.insert_element(VECTOR(None), number.value, I32(0)))
    return first.shuffle(first, [0] * LANES)


@primitive(float)
def first_lane(vector: Vector) -> Scalar:
    return Scalar(vector.builder, vector.builder.extract_element(vector.value, I32(0)))


@primitive(Double)
def double(hi: Vector, lo: Vector) -> Double:
    return Double(hi, lo)


@primitive(Vector)
def high(number: Double) -> Vector:
    return number.hi


@primitive(Vector)
def low(number: Double) -> Vector:
    return number.lo


@primitive(Double)
def load_double(at: Scalar, gap: Scalar) -> Double:
    """The low halves lie `gap` bytes after the high ones."""
    return Double(load(at), load(at + gap))


@primitive(None)
def store_double(at: Scalar, gap: Scalar, number: Double) -> None:
    store(at, number.hi)
    store(at + gap, number.lo)


@primitive(Double)
def splat_double(at: Scalar, gap: Scalar) -> Double:
    return Double(splat(peek(at)), splat(peek(at + gap)))


@primitive(Vector)
def magnitude(vector: Vector) -> Vector:
    return vector.call("fabs")


@primitive(Vector)
def root(vector: Vector) -> Vector:
    return vector.call("sqrt")


@primitive(Vector)
def nearest_whole(vector: Vector) -> Vector:
    return vector.call("rint")


@primitive(Vector)
def if_greater(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    """NaN is not greater than anything, nor is anything greater than NaN."""
    builder = a.builder
    return Vector(builder, builder.select(builder.fcmp_ordered(">", a.value, b.value), then.value, otherwise.value))


@primitive(Double)
def if_positive(test: Vector, number: Double) -> Double:
    """The number, or zero in the other lanes."""
    zero = test.constant(0.0)
    return Double(if_greater(test, zero, number.hi, zero), if_greater(test, zero, number.lo, zero))


@primitive(Vector)
def larger(a: Vector, b: Vector) -> Vector:
    """Gives b where either is NaN."""
    result: Vector = if_greater(a, b, a, b)
    return result


def _across_lanes(operation: Callable[[Vector, Vector], Vector]) -> Function:
    def fold(vector: Vector) -> Any:
        for distance in 4, 2, 1:
            if distance < LANES:
                vector = operation(vector, vector.shuffle(vector, [lane ^ distance for lane in range(LANES)]))
        return first_lane(vector)

    return primitive(float)(fold)


lane_max = _across_lanes(larger)
lane_sum = _across_lanes(Vector.__add__)


def transposed(rows: list[Vector]) -> list[Vector]:
    """Transpose LANES vectors in registers, by swapping ever larger off-diagonal blocks."""
    rows = list(rows)
    for size in (size for size in (1, 2, 4) if size < LANES):
        upper = [lane + (LANES - size if lane & size else 0) for lane in range(LANES)]
        lower = [lane + size for lane in upper]
        for top in (top for top in range(LANES) if not top & size):
            a, b = rows[top], rows[top + size]
            rows[top], rows[top + size] = a.shuffle(b, upper), a.shuffle(b, lower)
    return rows


@primitive(None)
def copy_transposed(source: Scalar, source_stride: Scalar, target: Scalar, target_stride: Scalar) -> None:
    for k, column in enumerate(transposed([load(source + source_stride * k) for k in range(LANES)])):
        store(target + target_stride * k, column)
