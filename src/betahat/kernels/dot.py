"""Rows times coefficients, with the columns read where they lie. It takes no longer than reading them does."""

from typing import Any

from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.tile import ADDRESS, DESCRIPTOR, LOW, STRIDE, adjacent
from betahat.kernels.tracing import LANES, exact_sum, fma, loose_product
from betahat.kernels.vector import (
    STEP,
    address,
    aligned,
    copy_transposed,
    double,
    high,
    lane_sum,
    load,
    load_double,
    low,
    peek,
    peek_int64,
    poke,
    prefetch,
    splat,
    store,
)
from betahat.support.arrays import Floats, Integers

#: How many rows ahead to fetch.
_AHEAD = 128
#: In a row-major matrix, no more bytes than this.
_MOST_AHEAD = 2**13


def workspace_size(width: int) -> int:
    return (width + LANES) * LANES + 8


@helper
def _gather(column: int, row: int, target: int) -> Any:
    stride = peek_int64(column + STRIDE)
    source = peek_int64(column + ADDRESS) + stride * row
    if stride == 0:
        return splat(peek(source))
    if stride == 8:
        prefetch(source + 8 * _AHEAD)
        return load(source)
    for lane in range(LANES):
        poke(target + 8 * lane, peek(source + stride * lane))
    return load(target)


@kernel(array("int64"), array("float64", 2), array("float64"), array("float64"))
def dot_rows(descriptors: Integers, coefficients: Floats, out: Floats, workspace: Floats) -> int:
    """`coefficients` is halves × columns, with the constant first. There are at least LANES rows.

    Returns 1 if every result is finite, and otherwise 0.
    """
    columns, length, width = address(descriptors), len(out), coefficients.shape[1]
    highs, lows, staged = address(coefficients), address(coefficients) + 8 * width, aligned(workspace)
    start, stride = peek_int64(columns + DESCRIPTOR + ADDRESS), peek_int64(columns + DESCRIPTOR + STRIDE)
    adjacent_columns = adjacent(columns, 1, width) if stride > 8 else 0
    # A vector from a shorter row runs on into later rows, so the last rows must be gathered.
    overrun = max(STEP - 8 * adjacent_columns, 0)
    ahead = min(_AHEAD * stride, max(_MOST_AHEAD, LANES * stride))
    zero = damage = splat(0.0)
    for first in range(0, length, LANES):
        row = min(first, length - LANES)
        run = adjacent_columns if overrun <= (length - row - LANES) * stride else 0
        for block in range(0, run, LANES):
            k = max(min(block, run - LANES), 0)
            copy_transposed(start + row * stride + 8 * k, stride, staged + STEP * (k + 1), STEP)
            for lane in range(LANES):
                prefetch(start + (row + lane) * stride + ahead + 8 * k)
        total, rest = splat(peek(highs)), splat(peek(lows))
        for j in range(1, width):
            values = load(staged + STEP * j) if j <= run else _gather(columns + DESCRIPTOR * j, row, staged)
            factor = splat(peek(highs + 8 * j))
            product = values * factor
            added = exact_sum(total, product)
            total = high(added)
            rest = rest + (low(added) + fma(values, splat(peek(lows + 8 * j)), fma(values, factor, -product)))
        store(address(out) + 8 * row, total + rest)
        damage = fma(total + rest, zero, damage)
    return 1 if lane_sum(damage) == 0 else 0


@kernel(array("int64"), array("float64", 3), array("float64"), array("float64"))
def dot_pairs(descriptors: Integers, coefficients: Floats, out: Floats, workspace: Floats) -> None:
    """Each row with coefficients of its own (halves × columns × rows). There are at least LANES rows.

    The columns are float64, perhaps with low halves. What is not finite gives NaN.
    """
    length, zero, staged = len(out), splat(0.0), aligned(workspace)
    for first in range(0, length, LANES):
        row, total = min(first, length - LANES), double(zero, zero)
        for j in range(coefficients.shape[1]):
            column = address(descriptors) + DESCRIPTOR * (j + 1)
            lows = peek_int64(column + LOW)
            values = double(_gather(column, row, staged), load(lows + 8 * row) if lows else zero)
            at = address(coefficients) + coefficients.strides[1] * j + 8 * row
            total = total + loose_product(values, load_double(at, coefficients.strides[0]))
        store(address(out) + 8 * row, fma(high(total), zero, high(total)))
