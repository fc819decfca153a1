"""Vector code written as plain Python that emits LLVM instructions when a kernel is compiled.

A function marked `@primitive` runs at compile time on stand-ins for its arguments, so its Python loops
are unrolled and its lists live in registers. Kernels call it like any function, and so do other
primitives. `Vector` and `Double` (a vector of double-doubles) have arithmetic operators in both places.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from llvmlite import ir

from betahat.kernels.jit import Function
from betahat.kernels.processor import vector_lanes
from betahat.support.classes import record

LANES = vector_lanes()
#: AVX has 16 vector registers; AVX-512 and ARM have 32.
REGISTERS = 16 if LANES == 4 else 32

F64, I32, I64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(F64, LANES)


@record()
class Scalar:
    """An integer, address or float."""

    builder: Any
    value: Any

    def _operand(self, other: "Scalar | int") -> Any:
        return other.value if isinstance(other, Scalar) else I64(other)

    def __add__(self, other: "Scalar | int") -> "Scalar":
        return Scalar(self.builder, self.builder.add(self.value, self._operand(other)))

    def __mul__(self, other: "Scalar | int") -> "Scalar":
        return Scalar(self.builder, self.builder.mul(self.value, self._operand(other)))

    def pointer(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.value, kind.as_pointer())


@record()
class Vector:
    builder: Any
    value: Any

    def emit(self, instruction: str, *others: "Vector") -> "Vector":
        return Vector(self.builder, getattr(self.builder, instruction)(self.value, *(o.value for o in others)))

    def call(self, intrinsic: str, *others: "Vector") -> "Vector":
        values = [self.value, *(other.value for other in others)]
        name = f"llvm.{intrinsic}.v{self.value.type.count}f64"
        return Vector(self.builder, call(self.builder, name, self.value.type, values))

    def constant(self, number: float) -> "Vector":
        return Vector(self.builder, ir.Constant(self.value.type, [number] * self.value.type.count))

    def shuffle(self, other: "Vector", order: Sequence[int]) -> "Vector":
        picks = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return Vector(self.builder, self.builder.shuffle_vector(self.value, other.value, picks))

    def __add__(self, other: Self) -> "Vector":
        return self.emit("fadd", other)

    def __sub__(self, other: Self) -> "Vector":
        return self.emit("fsub", other)

    def __mul__(self, other: Self) -> "Vector":
        return self.emit("fmul", other)

    def __truediv__(self, other: Self) -> "Vector":
        return self.emit("fdiv", other)

    def __neg__(self) -> "Vector":
        return self.emit("fneg")


@record()
class Double:
    """The unevaluated sum hi + lo: about 106 bits in each lane."""

    hi: Vector
    lo: Vector

    def __add__(self, other: "Double") -> "Double":
        # The error is 2^-105 of the operands rather than of the result, which is all that moments need.
        top = exact_sum(self.hi, other.hi)
        return _normalised(top.hi, top.lo + (self.lo + other.lo))

    def __sub__(self, other: "Double") -> "Double":
        return self + -other

    def __mul__(self, other: "Double") -> "Double":
        product = loose_product(self, other)
        return _normalised(product.hi, product.lo)

    def __truediv__(self, other: Self) -> "Double":
        first = Double(self.hi / other.hi, self.hi.constant(0.0))
        return _normalised(first.hi, (self - first * other).hi / other.hi)

    def __neg__(self) -> "Double":
        return Double(-self.hi, -self.lo)


def call(builder: Any, name: str, returns: Any, values: Sequence[Any]) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), values)


def variable(start: Vector) -> Any:
    """A place for a vector that a loop changes. It ends up in a register."""
    with start.builder.goto_block(start.builder.function.entry_basic_block):
        start.builder.position_at_start(start.builder.block)
        place = start.builder.alloca(start.value.type)
    start.builder.store(start.value, place)
    return place


@contextmanager
def loop(stop: Scalar, step: int) -> Iterator[Scalar]:
    """Emit the block once, as the body of a loop over range(0, stop, step)."""
    builder, before = stop.builder, stop.builder.block
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    position = builder.phi(I64)
    position.add_incoming(I64(0), before)
    builder.cbranch(builder.icmp_signed("<", position, stop.value), body, after)
    builder.position_at_end(body)
    yield Scalar(builder, position)
    position.add_incoming(builder.add(position, I64(step)), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


#: Every primitive declared so far, with the type of its result.
primitives: list[tuple[Function, type | None]] = []


def primitive(returns: type | None) -> Callable[[Function], Function]:
    """Make a function callable from kernels. An array argument arrives as its address."""

    def decorate(function: Function) -> Function:
        primitives.append((function, returns))
        return function

    return decorate


@primitive(Vector)
def fma(a: Vector, b: Vector, c: Vector) -> Vector:
    return a.call("fma", b, c)


@primitive(Double)
def exact_sum(a: Vector, b: Vector) -> Double:
    total = a + b
    from_b = total - a
    return Double(total, (a - (total - from_b)) + (b - from_b))


@primitive(Double)
def loose_product(a: Double, b: Double) -> Double:
    """A product whose halves may overlap, which does no harm when it is about to be added."""
    top = a.hi * b.hi
    return Double(top, fma(a.lo, b.hi, fma(a.hi, b.lo, fma(a.hi, b.hi, -top))))


def _normalised(hi: Vector, lo: Vector) -> Double:
    total = hi + lo
    return Double(total, lo - (total - hi))
