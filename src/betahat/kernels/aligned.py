"""Where an array starts, and arrays that start on a cache line."""

import math
from ctypes import c_size_t

import numpy as np

from betahat.support.arrays import Array, Floats

_LINE_BYTES = 64
_LINE_NUMBERS = _LINE_BYTES // 8


def address_of(values: Array) -> int:
    """`values.ctypes.data` at a tenth of the cost: NumPy's C interface puts it right after the object header."""
    return c_size_t.from_address(id(values) + object.__basicsize__).value


def _aligned(memory: Floats) -> Floats:
    skip = -address_of(memory) % _LINE_BYTES // memory.itemsize
    return memory[skip : skip + len(memory) - _LINE_NUMBERS]


def aligned_zeros(*shape: int) -> Floats:
    return _aligned(np.zeros(math.prod(shape) + _LINE_NUMBERS)).reshape(shape)


def aligned_empty(*shape: int) -> Floats:
    return _aligned(np.empty(math.prod(shape) + _LINE_NUMBERS)).reshape(shape)
