"""A bit for each of 512 bytes of text, as eight words in a vector. Like `Vector`, it exists only in primitives."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from betahat.kernels.tracing import I32, I64, Scalar, call

WORDS = 8
_VECTOR, _FLAGS, _FLAG_BITS = ir.VectorType(I64, WORDS), ir.VectorType(ir.IntType(1), WORDS), ir.IntType(WORDS)


@dataclass(eq=False, repr=False)
class Bits:
    """Its operators work on each word apart. Its methods cross from word to word, and on to the next `Bits`.

    What they hand on is kept in a `slot`: the address of eight words, which start as zeros.
    """

    builder: Any
    value: Any

    @staticmethod
    def at(address: Scalar) -> "Bits":
        return Bits(address.builder, address.builder.load(address.pointer(_VECTOR), align=8))

    def store(self, address: Scalar) -> None:
        self.builder.store(self.value, address.pointer(_VECTOR), align=8)

    def _operand(self, other: "Bits | Scalar | int") -> Any:
        if isinstance(other, Scalar):
            first = self.builder.insert_element(_VECTOR(None), other.value, I32(0))
            return self._shuffled(first, first, [0] * WORDS).value
        return other.value if isinstance(other, Bits) else _VECTOR([other] * WORDS)

    def _emit(self, instruction: str, other: "Bits | Scalar | int") -> "Bits":
        return Bits(self.builder, getattr(self.builder, instruction)(self.value, self._operand(other)))

    def _shuffled(self, first: Any, second: Any, order: list[int]) -> "Bits":
        return Bits(self.builder, self.builder.shuffle_vector(first, second, ir.VectorType(I32, WORDS)(order)))

    def __and__(self, other: "Bits | Scalar | int") -> "Bits":
        return self._emit("and_", other)

    def __or__(self, other: "Bits") -> "Bits":
        return self._emit("or_", other)

    def __xor__(self, other: "Bits | int") -> "Bits":
        return self._emit("xor", other)

    def __add__(self, other: "Bits") -> "Bits":
        return self._emit("add", other)

    def __sub__(self, other: "Bits | int") -> "Bits":
        return self._emit("sub", other)

    def __mul__(self, other: Scalar) -> "Bits":
        return self._emit("mul", other)

    def __lshift__(self, places: int) -> "Bits":
        return self._emit("shl", places)

    def __rshift__(self, places: int) -> "Bits":
        return self._emit("lshr", places)

    def __invert__(self) -> "Bits":
        return self ^ -1

    def where(self, test: str, other: "Bits | int") -> "Bits":
        """Every bit of the words that pass the test, as unsigned numbers."""
        passing = self.builder.icmp_unsigned(test, self.value, self._operand(other))
        return Bits(self.builder, self.builder.sext(passing, _VECTOR))

    def counts(self) -> "Bits":
        return Bits(self.builder, call(self.builder, f"llvm.ctpop.v{WORDS}i64", _VECTOR, [self.value]))

    def largest(self) -> Scalar:
        return Scalar(self.builder, call(self.builder, f"llvm.vector.reduce.umax.v{WORDS}i64", I64, [self.value]))

    def _moved(self, words: int, before: Any) -> "Bits":
        return self._shuffled(before, self.value, list(range(WORDS - words, 2 * WORDS - words)))

    def sums_before(self, slot: Scalar) -> "Bits":
        """For each word, the sum of all the words before it."""
        sums = self
        for words in 1, 2, 4:
            sums = sums + sums._moved(words, _VECTOR(None))
        sums = sums + Bits.at(slot)
        self._shuffled(sums.value, sums.value, [WORDS - 1] * WORDS).store(slot)
        return sums - self

    def following(self, slot: Scalar) -> "Bits":
        """The bytes that come just after these."""
        earlier = self._moved(1, Bits.at(slot).value)
        self.store(slot)
        return (self << 1) | (earlier >> 63)

    def odd_so_far(self, slot: Scalar) -> "Bits":
        odd = self
        for power in range(6):
            odd = odd ^ (odd << (1 << power))
        return odd ^ ((odd >> 63).sums_before(slot) & 1).where("!=", 0)

    def past(self, runs: "Bits", slot: Scalar) -> "Bits":
        """From each of these bytes, the first that is not in a run. None of them may follow a byte of a run.

        Adding a bit to a run of ones clears the run and sets the bit after it. So do the words' carries, in turn.
        """
        builder, sums = self.builder, self + runs
        carrying, full = (sums.where(*test)._as_flags() for test in (("<", runs), ("==", -1)))
        arriving = builder.or_(builder.shl(carrying, I64(1)), builder.load(slot.pointer(I64)))
        carries = builder.xor(builder.add(arriving, full), full)
        builder.store(builder.lshr(carries, I64(WORDS)), slot.pointer(I64))
        ones = builder.zext(builder.bitcast(builder.trunc(carries, _FLAG_BITS), _FLAGS), _VECTOR)
        return (sums + Bits(builder, ones)) & ~runs

    def _as_flags(self) -> Any:
        flags = self.builder.icmp_signed("<", self.value, _VECTOR(None))
        return self.builder.zext(self.builder.bitcast(flags, _FLAG_BITS), I64)
