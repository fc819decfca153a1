"""Copying a few hundred rows from the caller's memory into a tile that fits in cache.

A tile holds one column after another, `pitch` bytes apart, and the low halves of double-double
columns `gap` bytes after the high ones. Column 0 is 1 for a row that counts and 0 for one that does
not; in the latter every other column is 0 as well.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.kernels.aligned import address_of
from betahat.kernels.jit import helper
from betahat.kernels.tracing import LANES, exact_sum, fma
from betahat.kernels.vector import (
    STEP,
    copy_transposed,
    if_greater,
    lane_max,
    lane_sum,
    larger,
    load,
    magnitude,
    peek,
    peek_byte,
    peek_float32,
    peek_int32,
    peek_int64,
    poke,
    poke_byte,
    prefetch,
    splat,
    store,
    store_double,
)
from betahat.support.arrays import Codes, Floats, Integers

# A column is described by one row of four integers...
ADDRESS, STRIDE, FORMAT, LOW = 0, 8, 16, 24
DESCRIPTOR = 32
# ...and has one row of floats that say how it is loaded and what was seen in it.
SHIFT, SCALE, PEAK, NORM, RELATIVE, ABSOLUTE, OWN_SHARE, TILE_PEAK = range(0, 64, 8)
RECORD = 64

#: The format INDICATOR + c reads 32-bit cells, and gives 1 where the cell is c.
FLOAT64, FLOAT32, INT64, INT32, BYTE, INDICATOR = range(6)
FORMATS = {np.dtype(name): code for code, name in enumerate(["f8", "f4", "i8", "i4", "u1"])} | {np.dtype(bool): BYTE}

#: Tiles hold a multiple of this many rows, so that loops can take two vectors at a time.
ROW_MULTIPLE = 16
#: Up to this many columns of a matrix, a loop describes them sooner than NumPy's calls do.
_FEW_COLUMNS = 32


def describe(columns: Sequence[tuple[Any, ...]]) -> Integers:
    """Descriptors for column 0 and for these (values, low halves, ...), which must outlive their use.

    The values may be a matrix of several columns.
    """
    pieces: list[Integers] = []
    flat = [0, 0, 0, 0]
    for column in columns:
        values, low = column[0], column[1]
        start, steps, form = address_of(values), values.strides, FORMATS[values.dtype]
        if len(steps) == 1:
            flat += start, steps[0], form, 0 if low is None else address_of(low)
        elif values.shape[1] <= _FEW_COLUMNS and low is None:
            for k in range(values.shape[1]):
                flat += start + k * steps[1], steps[0], form, 0
        else:
            described = np.full((values.shape[1], DESCRIPTOR // 8), (start, steps[0], form, 0), np.int64)
            described[:, ADDRESS // 8] += steps[1] * np.arange(values.shape[1])
            if low is not None:
                described[:, LOW // 8] = address_of(low) + low.strides[1] * np.arange(values.shape[1])
            pieces += np.array(flat, np.int64), described.ravel()
            flat = []
    rest = np.array(flat, np.int64)
    return np.concatenate([*pieces, rest]) if pieces else rest


def with_indicators(descriptors: Integers, place: int, wanted: Sequence[tuple[Codes, Sequence[int]]]) -> Integers:
    """With columns of zeros and ones put in at `place`: for each array of the rows' cells, those of some cells."""
    added = [(address_of(cells), cells.itemsize, INDICATOR + cell, 0) for cells, some in wanted for cell in some]
    start = place * DESCRIPTOR // 8
    return np.concatenate([descriptors[:start], np.ravel(added), descriptors[start:]])


def plain_records(width: int) -> Floats:
    """For columns that are neither shifted nor scaled."""
    records = np.zeros((width, RECORD // 8))
    records[:, SCALE // 8] = 1.0
    return records


def tile_rows(length: int, width: int) -> int:
    """Few enough for a narrow tile to stay in the first cache, and a wide one in the second."""
    rows = (512 if width <= 6 else 256) * LANES // 8
    return min(rows, max(length + -length % ROW_MULTIPLE, ROW_MULTIPLE))


@helper
def read_column(column: int, first: int, count: int, target: int, gap: int) -> bool:
    """Widen any strided column to float64. True if some low half was stored and is in use."""
    stride, form = peek_int64(column + STRIDE), peek_int64(column + FORMAT)
    source = peek_int64(column + ADDRESS) + first * stride
    if form >= INDICATOR:
        for r in range(count):
            poke(target + 8 * r, 1.0 if peek_int32(source + 4 * r) == form - INDICATOR else 0.0)
        return False
    if form == INT64:
        spilled = 0.0
        for r in range(count):
            whole = peek_int64(source + r * stride)
            top, bottom = float(whole >> 32) * 4294967296.0, float(whole & 0xFFFFFFFF)
            rest = bottom - ((top + bottom) - top)
            poke(target + 8 * r, top + bottom)
            poke(target + gap + 8 * r, rest)
            spilled += abs(rest)
        return spilled > 0
    for r in range(count):
        at = source + r * stride
        if form == FLOAT64:
            value = peek(at)
        elif form == FLOAT32:
            value = peek_float32(at)
        else:
            value = float(peek_int32(at) if form == INT32 else peek_byte(at))
        poke(target + 8 * r, value)
    low = peek_int64(column + LOW)
    if low:
        for r in range(count):
            poke(target + gap + 8 * r, peek(low + 8 * (first + r)))
    return bool(low)


@helper
def may_be_double(column: int) -> bool:
    return bool(peek_int64(column + LOW) != 0 or peek_int64(column + FORMAT) == INT64)


@helper
def adjacent(columns: int, j: int, width: int) -> int:
    """How many float64 columns from j on lie side by side, as those of a row-major matrix do."""
    start, stride = peek_int64(columns + DESCRIPTOR * j), peek_int64(columns + DESCRIPTOR * j + STRIDE)
    count = 0
    while j + count < width:
        at = columns + DESCRIPTOR * (j + count)
        plain = peek_int64(at + FORMAT) == FLOAT64 and peek_int64(at + LOW) == 0
        if not (plain and peek_int64(at) == start + 8 * count and peek_int64(at + STRIDE) == stride):
            break
        count += 1
    return count


@helper
def settle(source: int, target: int, size: int, mask: int, scale: float, shift: float, record: int) -> None:
    """Scale, shift and mask one column; note its largest value and its largest lane's sum of squares."""
    zero, times, less = splat(0.0), splat(scale), splat(-shift)
    even = odd = peak = zero
    ahead = 0 if source == target else size
    for r in range(0, size, 2 * STEP):
        a = if_greater(load(mask + r), zero, fma(load(source + r), times, less), zero)
        b = if_greater(load(mask + r + STEP), zero, fma(load(source + r + STEP), times, less), zero)
        prefetch(source + ahead + r)
        prefetch(source + ahead + r + STEP)
        store(target + r, a)
        store(target + r + STEP, b)
        even, odd = fma(a, a, even), fma(b, b, odd)
        peak = larger(larger(magnitude(a), magnitude(b)), peak)
    squares = even + odd
    finite = lane_sum(squares) < math.inf
    poke(record + NORM, lane_max(squares) if finite else math.nan)
    poke(record + TILE_PEAK, lane_max(peak))


@helper
def fill(layout: Any, columns: int, records: int, keep: int, first: int, count: int) -> bool:
    """Load `count` rows, and clear `keep` for those that hold NaN or infinity. True if low halves are in use."""
    tile, pitch, gap, width, weighted = layout
    size = 8 * (count + -count % ROW_MULTIPLE)
    zero = splat(0.0)
    for r in range(count):
        poke(tile + 8 * r, float(peek_byte(keep + first + r)))
    for r in range(8 * count, size, 8):
        poke(tile + r, 0.0)
    doubles = damaged = False
    transposed_to = 0
    for j in range(1, width):
        column, record, target = columns + DESCRIPTOR * j, records + RECORD * j, tile + pitch * j
        stride, scale, shift = peek_int64(column + STRIDE), peek(record + SCALE), peek(record + SHIFT)
        source = peek_int64(column) + first * stride
        plain = peek_int64(column + FORMAT) == FLOAT64 and peek_int64(column + LOW) == 0
        if plain and stride != 8 and j >= transposed_to and count >= LANES:
            run = adjacent(columns, j, width)
            if run >= LANES:
                transposed_to = j + run
                for top in range(0, count, LANES):
                    r = min(top, count - LANES)
                    for block in range(0, run, LANES):
                        k = min(block, run - LANES)
                        copy_transposed(source + r * stride + 8 * k, stride, target + k * pitch + 8 * r, pitch)
        if j < transposed_to:
            source = target
        elif not (plain and stride == 8 and size == 8 * count):
            source = target
            if read_column(column, first, count, target, gap):
                doubles = True
                for r in range(target, target + size, STEP):
                    moved = fma(load(r), splat(scale), splat(-shift))
                    store_double(r, gap, exact_sum(moved, load(r + gap) * splat(scale)))
                scale, shift = 1.0, 0.0
        settle(source, target, size, tile, scale, shift, record)
        damaged |= math.isnan(peek(record + NORM))
    if weighted:
        weights, least = tile + pitch * (width - 1), splat(1.0)
        for r in range(0, size, STEP):
            least = if_greater(load(weights + r), zero, least, least - load(tile + r))
        damaged |= lane_sum(least) < LANES
    if damaged:
        for j in range(1, width):
            is_weight = weighted and j == width - 1
            if is_weight or math.isnan(peek(records + RECORD * j + NORM)):
                floor = splat(0.0 if is_weight else -math.inf)
                for r in range(0, size, STEP):
                    value = load(tile + pitch * j + r)
                    counts = if_greater(splat(math.inf), value, load(tile + r), zero)
                    store(tile + r, if_greater(value, floor, counts, zero))
        for r in range(count):
            poke_byte(keep + first + r, peek(tile + 8 * r) > 0)
        for j in range(1, width):
            settle(tile + pitch * j, tile + pitch * j, size, tile, 1.0, 0.0, records + RECORD * j)
    poke(records + NORM, size / STEP)
    for j in range(1, width):
        column, record = columns + DESCRIPTOR * j, records + RECORD * j
        poke(record + PEAK, max(peek(record + PEAK), peek(record + TILE_PEAK)))
        if (doubles or size > 8 * count) and may_be_double(column):
            for r in range(0, size, STEP):
                at = tile + pitch * j + gap + r
                store(at, if_greater(load(tile + r), zero, load(at), zero))
    return doubles
