"""Cross-products of columns to about 100 bits, in one pass, in total and by cell.

Each accumulator starts at an offset larger than any partial sum can get in this tile (by Cauchy-Schwarz
on the column norms). Then t = fma(a, b, s) stays close to s, so s - t is exact and fma(a, b, s - t) is
the rounding error of that step: four instructions a product.
"""

import math
from typing import Any

from betahat.kernels.jit import Function, array, helper, kernel
from betahat.kernels.tile import (
    ABSOLUTE,
    DESCRIPTOR,
    FLOAT32,
    FORMAT,
    NORM,
    PEAK,
    RECORD,
    RELATIVE,
    ROW_MULTIPLE,
    SCALE,
    SHIFT,
    STRIDE,
    fill,
    may_be_double,
    read_column,
)
from betahat.kernels.tracing import (
    LANES,
    REGISTERS,
    Double,
    Scalar,
    Vector,
    fma,
    loop,
    loose_product,
    primitive,
    variable,
)
from betahat.kernels.vector import (
    STEP,
    address,
    aligned,
    high,
    lane_max,
    larger,
    load,
    load_double,
    magnitude,
    nearest_whole,
    peek,
    peek_byte,
    peek_int32,
    peek_int64,
    poke,
    prefetch,
    splat,
    store_double,
    transposed,
)
from betahat.support.arrays import Floats, Integers, Mask

#: Products are formed in square blocks of this many columns a side.
BLOCK = 4
_BLOCK_BYTES = 8 * BLOCK * BLOCK
#: How many products of a block are accumulated at once, each in two registers.
_AT_ONCE = REGISTERS // 4
#: Offsets are this multiple of the bound, so that the lanes of an accumulator can be added exactly.
_HEADROOM = LANES + 2.0
#: Columns are rescaled when they leave this range, inside which no product or inverse overflows.
_LARGEST, _SMALLEST = 2.0**100, 2.0**-100
#: Values this large are shifted even if they spread over years, since their last digits may still be measured.
_LIKE_A_TIMESTAMP = 2.0**29
_SAMPLE, _FEWEST_SAMPLED = 9, 4

#: A cell job is a row of integers: the address of each row's cell, of the sums, their gap, the bytes
#: from one cell to the next, and LANES pairs of columns.
JOB_FIELDS = 4 + 2 * LANES


def _lane_totals(vectors: list[Vector]) -> list[Vector]:
    """Lane k of the result, counted through the list, is the sum of the lanes of vectors[k]."""
    even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(b, even) + a.shuffle(b, odd) for a, b in pairs]
    return vectors


def _block_adder(left_low: bool, right_low: bool, diagonal: bool) -> Function:
    def add_block(*arguments: Scalar) -> None:
        left, right, pitch, gap, size, left_bound, right_bound, sums, ahead = arguments
        builder = left.builder
        for part, start in enumerate(range(0, BLOCK * BLOCK, _AT_ONCE)):
            slots = [divmod(slot, BLOCK) for slot in range(start, start + _AT_ONCE)]
            offsets = {
                (i, j): splat(peek(left_bound + 8 * i)) * splat(peek(right_bound + 8 * j))
                for i, j in slots
                if i <= j or not diagonal
            }
            zero = next(iter(offsets.values())).constant(0.0)
            cells = {pair: [variable(offset), variable(zero)] for pair, offset in offsets.items()}
            with loop(size, STEP) as r:
                if part < 2:
                    prefetch(peek_int64(ahead + 8 * part) + r)
                for (i, j), (total_cell, error_cell) in cells.items():
                    a, b = load_double(left + pitch * i + r, gap), load_double(right + pitch * j + r, gap)
                    before = _value(builder, total_cell)
                    after = fma(a.hi, b.hi, before)
                    error = fma(a.hi, b.hi, before - after)
                    error = fma(a.lo, b.hi, error) if left_low else error
                    error = fma(a.hi, b.lo, error) if right_low else error
                    builder.store(after.value, total_cell)
                    builder.store((_value(builder, error_cell) + error).value, error_cell)
            tops = [_value(builder, cells[pair][0]) - offsets[pair] if pair in cells else zero for pair in slots]
            errors = [_value(builder, cells[pair][1]) if pair in cells else zero for pair in slots]
            for k, halves in enumerate(zip(_lane_totals(tops), _lane_totals(errors), strict=True)):
                at = sums + (8 * start + STEP * k)
                store_double(at, _BLOCK_BYTES, load_double(at, _BLOCK_BYTES) + Double(*halves))

    return primitive(None)(add_block)


def _value(builder: Any, variable: Any) -> Vector:
    return Vector(builder, builder.load(variable))


_add_plain, _add_plain_diagonal = _block_adder(False, False, False), _block_adder(False, False, True)
_add_left_doubles, _add_doubles = _block_adder(True, False, False), _block_adder(True, True, False)


@primitive(None)
def _add_to_cells(job: Scalar, left: Scalar, right: Scalar, pitch: Scalar, gap: Scalar, targets: Scalar) -> None:
    """For LANES rows, add LANES products of each row to that row's cell."""
    products = [
        loose_product(
            load_double(left + pitch * peek_int64(job + (32 + 16 * k)), gap),
            load_double(right + pitch * peek_int64(job + (40 + 16 * k)), gap),
        )
        for k in range(LANES)
    ]
    sums, sums_gap = peek_int64(job + 8), peek_int64(job + 16)
    by_row = zip(transposed([p.hi for p in products]), transposed([p.lo for p in products]), strict=True)
    for row, halves in enumerate(by_row):
        at = sums + peek_int64(targets + 8 * row)
        store_double(at, sums_gap, load_double(at, sums_gap) + Double(*halves))


@helper
def _run_jobs(jobs: int, job_count: int, left: int, layout: Any, first: int, count: int, targets: int) -> None:
    tile, pitch, gap = layout[0], layout[1], layout[2]
    located = 0
    for job in range(jobs, jobs + 8 * JOB_FIELDS * job_count, 8 * JOB_FIELDS):
        cells, cell_bytes = peek_int64(job), peek_int64(job + 24)
        if cells != located:
            located = cells
            for r in range(count + -count % LANES):
                # Rows that do not count add zeros, so any cell will do for them.
                cell = peek_int32(cells + 4 * (first + min(r, count - 1)))
                poke(targets + 8 * r, max(cell, 0) * cell_bytes)
        for r in range(0, 8 * count, STEP):
            _add_to_cells(job, left + r, tile + r, pitch, gap, targets + r)


@helper
def _has_low_halves(columns: int, block: int, width: int) -> bool:
    found = False
    for j in range(BLOCK * block, min(BLOCK * (block + 1), width)):
        found |= may_be_double(columns + DESCRIPTOR * j)
    return found


@helper
def _add_products(left: int, layout: Any, size: int, shape: Any, doubles: int, places: Any) -> None:
    """`doubles` is the address of the columns' descriptors, or 0 if the tile has no low halves."""
    tile, pitch, gap, width, weighted = layout
    blocks, lead_blocks = shape
    left_bounds, right_bounds, sums, ahead, ahead_end = places
    for row in range(blocks):
        a, a_bound = left + BLOCK * pitch * row, left_bounds + 8 * BLOCK * row
        left_low = weighted or (doubles and _has_low_halves(doubles, row, width))
        for column in range(row, blocks if row < lead_blocks else row + 1):
            b, b_bound = tile + BLOCK * pitch * column, right_bounds + 8 * BLOCK * column
            if doubles and _has_low_halves(doubles, column, width):
                _add_doubles(a, b, pitch, gap, size, a_bound, b_bound, sums, ahead)
            elif left_low:
                _add_left_doubles(a, b, pitch, gap, size, a_bound, b_bound, sums, ahead)
            elif row == column:
                _add_plain_diagonal(a, b, pitch, gap, size, a_bound, b_bound, sums, ahead)
            else:
                _add_plain(a, b, pitch, gap, size, a_bound, b_bound, sums, ahead)
            sums += 2 * _BLOCK_BYTES
            ahead = min(ahead + 16, ahead_end)


@helper
def _choose_shift(column: int, keep: int, start: int, length: int, scratch: int) -> float:
    """A value from the column, if a sample lies so close to it that shifting matters; otherwise 0.

    The sample is spread over the rows from `start` on. If too few of those count, it goes on row by row.
    """
    shift, seen = 0.0, 0
    for k in range(_SAMPLE + length - start):
        if k >= _SAMPLE and seen >= _FEWEST_SAMPLED:
            break
        row = start + (k * (length - start - 1) // (_SAMPLE - 1) if k < _SAMPLE else k - _SAMPLE)
        if not peek_byte(keep + row):
            continue
        read_column(column, row, 1, scratch, 8)
        value = peek(scratch)
        if abs(value) < math.inf:
            shift, seen = shift if seen else value, seen + 1
            if abs(value - shift) > abs(shift) / (8 if abs(shift) > _LIKE_A_TIMESTAMP else 1024):
                return 0.0
    return shift


@helper
def _revise(records: int, width: int) -> bool:
    """Drop any shift that was not exact, and rescale any column out of range. True if the pass must be redone."""
    again = False
    for record in range(records + RECORD, records + RECORD * width, RECORD):
        shift, peak = peek(record + SHIFT), peek(record + PEAK)
        largest = min(abs(shift) + peak, 1.7e308)
        if shift != 0 and peak > abs(shift) / 2:
            poke(record + SHIFT, 0.0)
            again = True
        if peek(record + SCALE) == 1 and (largest > _LARGEST or 0 < largest < _SMALLEST):
            scale = 1.0
            while largest * scale > 2:
                scale /= 2
            while largest * scale < 1 and scale < 1e307:
                scale *= 2
            poke(record + SCALE, scale)
            poke(record + SHIFT, peek(record + SHIFT) * scale)
            poke(record + ABSOLUTE, peek(record + ABSOLUTE) * scale)
            again = True
    return again


@helper
def _sweep(layout: Any, columns: int, records: int, keep: int, span: Any, shape: Any, work: Any) -> None:
    tile, pitch, gap, width, weighted = layout
    start, stop, rows = span
    left, bounds, sums, ahead, fractions, targets, jobs, job_count = work
    right_bounds = bounds + 8 * BLOCK * shape[0]
    for first in range(start, stop, rows):
        count = min(rows, stop - first)
        size = 8 * (count + -count % ROW_MULTIPLE)
        doubles = columns if fill(layout, columns, records, keep, first, count) else 0
        for j in range(width - weighted):
            column, record, at = columns + DESCRIPTOR * j, records + RECORD * j, pitch * j
            squares = peek(record + NORM)
            poke(right_bounds + 8 * j, math.sqrt(squares))
            if weighted:
                total = splat(0.0)
                for r in range(0, size, STEP):
                    product = load_double(tile + pitch * (width - 1) + r, gap) * load_double(tile + at + r, gap)
                    store_double(left + at + r, gap, product)
                    total = fma(high(product), high(product), total)
                squares = lane_max(total)
            poke(bounds + 8 * j, _HEADROOM * math.sqrt(squares))
            if peek(record + RELATIVE) < 0 and peek(fractions + 8 * j) == 0:
                worst = splat(0.0)
                for r in range(tile + at, tile + at + size, STEP):
                    worst = larger(magnitude(load(r) - nearest_whole(load(r))), worst)
                poke(fractions + 8 * j, lane_max(worst))
            if j:
                # The next tile is fetched during the arithmetic: a column of it, or a share of its rows.
                stride = peek_int64(column + STRIDE)
                share = 8 * (j - 1) if 8 * j <= stride else 0
                poke(ahead + 8 * (j - 1), peek_int64(column) + (first + rows) * stride + share * (rows - 1))
        _add_products(left, layout, size, shape, doubles, (bounds, right_bounds, sums, ahead, ahead + 8 * width))
        _run_jobs(jobs, job_count, left, layout, first, count, targets)


def workspace_size(width: int, rows: int, weighted: bool, lead: int) -> int:
    padded = width + BLOCK
    sums = padded * min(padded + BLOCK, 2 * (lead + 2 * BLOCK))
    return (4 if weighted else 2) * padded * (rows + 8) + sums + 4 * padded + rows + 32


@helper
def _write_out(sums: int, shape: Any, side: int, line: int, target: int, gap: int) -> None:
    """From blocks to a symmetric matrix, which is folded if a `line` is shorter than `side`. The blocks are cleared."""
    for row in range(shape[0]):
        for column in range(row, shape[0] if row < shape[1] else row + 1):
            for slot in range(2 * BLOCK * BLOCK):
                i, j = BLOCK * row + slot // BLOCK % BLOCK, BLOCK * column + slot % BLOCK
                if i <= j < side and (i == j or i < line - 1):
                    half = target + gap * (slot // (BLOCK * BLOCK))
                    poke(half + 8 * (j * line + min(i, line - 1)), peek(sums + 8 * slot))
                    if j < line:
                        poke(half + 8 * (i * line + j), peek(sums + 8 * slot))
                poke(sums + 8 * slot, 0.0)
            sums += 2 * _BLOCK_BYTES


@kernel(
    array("int64"), array("float64", 2), array("boolean"), *[array("int64")] * 2, *[array("float64")] * 2, *[int] * 5
)
def add_moments(
    descriptors: Integers,
    records: Floats,
    keep: Mask,
    runs: Integers,
    jobs: Integers,
    workspace: Floats,
    out: Floats,
    rows: int,
    lead: int,
    line: int,
    weighted: int,
    shiftable: int,
) -> int:
    """Write the cross-products to `out` (2 × matrices × width × line), and run the cell jobs.

    `runs` holds three numbers for each run of rows: its start, its stop and its matrix.
    The weights, if any, are the last column. Columns from `lead` on are not multiplied by each other, and a `line` of
    `lead` + 1 folds them into one. With `lead` 0 only the jobs are run. Shifts are chosen for the columns before
    `shiftable`. A negative relative error in a record asks for a check: it becomes 0 if the column holds only whole
    numbers. Returns the number of rows kept, or -1 if shifts or scales had to be revised, in which case the call must
    be repeated on fresh sums.
    """
    columns, notes, length, width = address(descriptors), address(records), len(keep), len(records)
    side = width - weighted
    blocks, lead_blocks = (side + BLOCK - 1) // BLOCK, (lead + BLOCK - 1) // BLOCK
    tile, pitch = aligned(workspace), 8 * (rows + 8)
    gap = pitch * (width + BLOCK - 1)
    left = tile + 2 * gap * weighted
    sums = left + 2 * gap
    bounds = sums + _BLOCK_BYTES * blocks * min(blocks + 1, 2 * (lead_blocks + 1))
    ahead = bounds + 16 * BLOCK * blocks
    fractions = ahead + 8 * (width + 2)
    targets = fractions + 8 * width
    for j in range(width + 2):
        poke(ahead + 8 * j, tile)
    first_kept = 0
    while shiftable and first_kept < length and not keep[first_kept]:
        first_kept += 1
    for j in range(1, shiftable if first_kept < length else 0):
        shift = _choose_shift(columns + DESCRIPTOR * j, address(keep), first_kept, length, targets)
        poke(notes + RECORD * j + SHIFT, shift)
    shape = (blocks if lead else 0, lead_blocks)
    work = (left, bounds, sums, ahead, fractions, targets, address(jobs), len(jobs) // JOB_FIELDS)
    for run in range(0, len(runs), 3):
        span = (runs[run], min(runs[run + 1], length), rows)
        _sweep((tile, pitch, gap, width, weighted), columns, notes, address(keep), span, shape, work)
        _write_out(sums, shape, side, line, address(out) + 8 * side * line * runs[run + 2], 4 * len(out))
    if _revise(notes, width):
        return -1
    for j in range(1, side):
        record = notes + RECORD * j
        shift = peek(record + SHIFT)
        limit = 2.0**24 if peek_int64(columns + DESCRIPTOR * j + FORMAT) == FLOAT32 else 2.0**53
        whole = peek(fractions + 8 * j) == 0 and peek(record + SCALE) == 1
        whole = whole and abs(shift) + peek(record + PEAK) <= limit and shift == float(int(shift))
        if peek(record + RELATIVE) < 0:
            poke(record + RELATIVE, 0.0 if whole else -peek(record + RELATIVE))
    kept = 0
    for r in range(length):
        kept += keep[r]
    return kept
