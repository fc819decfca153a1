"""Conditions on rows, in three-valued logic: true, false, or unknown where a value is missing."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from betahat.support.arrays import Array, Floats, Mask
from betahat.support.classes import record

#: Each comparison and its opposite. Neither holds for NaN.
_TESTS: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    "==": (operator.eq, lambda left, right: (left < right) | (left > right)),
    "!=": (lambda left, right: (left < right) | (left > right), operator.eq),
    "<": (operator.lt, operator.ge),
    "<=": (operator.le, operator.gt),
    ">": (operator.gt, operator.le),
    ">=": (operator.ge, operator.lt),
}


@record(frozen=True, slots=True)
class Truth:
    """Where a condition holds and where it fails. In the other rows it is unknown."""

    holds: Mask
    fails: Mask

    @staticmethod
    def comparing(symbol: str, left: Array, right: Array | float, missing: Mask | None = None) -> "Truth":
        holds, fails = (test(left, right) for test in _TESTS[symbol])
        return Truth(holds, fails) if missing is None else Truth(holds & ~missing, fails & ~missing)

    @staticmethod
    def of_numbers(values: Array) -> "Truth":
        """As in R, every number but 0 is true."""
        return Truth.comparing("!=", values, 0)

    def __and__(self, other: "Truth") -> "Truth":
        return Truth(self.holds & other.holds, self.fails | other.fails)

    def __or__(self, other: "Truth") -> "Truth":
        return Truth(self.holds | other.holds, self.fails & other.fails)

    def __invert__(self) -> "Truth":
        return Truth(self.fails, self.holds)

    @property
    def known(self) -> Mask:
        return self.holds | self.fails

    def numbers(self) -> Floats:
        """1, 0 or NaN."""
        return np.where(self.known, self.holds, np.nan)
