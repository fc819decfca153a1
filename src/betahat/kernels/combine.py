"""Linear combinations of columns in double-double: fitted values, residuals and matrix products."""

from typing import Any

from betahat.kernels.jit import array, helper, inlined, kernel
from betahat.kernels.tile import fill
from betahat.kernels.tracing import exact_sum, loose_product
from betahat.kernels.vector import (
    STEP,
    address,
    aligned,
    double,
    high,
    if_greater,
    load,
    load_double,
    low,
    peek,
    peek_int32,
    peek_int64,
    poke,
    splat,
    splat_double,
    store,
    store_double,
)
from betahat.support.arrays import Floats, Integers, Mask


def workspace_size(width: int, rows: int, parts: int) -> int:
    return 2 * (width + 2) * (rows + 8) + 8 + 4 * parts


@helper
def _cell_range(cells: int, count: int) -> tuple[int, int]:
    lowest = highest = peek_int32(cells)
    for r in range(count):
        lowest, highest = min(lowest, peek_int32(cells + 4 * r)), max(highest, peek_int32(cells + 4 * r))
    return max(lowest, 0), max(highest, 0)


@helper
def _are_zeros(at: int, distance: int, count: int) -> bool:
    place = 0
    while place < count and peek(at + distance * place) == 0:
        place += 1
    return place == count


@inlined
def _plus_product(so_far: Any, a: Any, b: Any) -> Any:
    term = loose_product(a, b)
    top = exact_sum(high(so_far), high(term))
    return double(high(top), low(top) + (low(so_far) + low(term)))


@helper
def _start_totals(totals: int, size: int, gap: int, terms: int, terms_end: int, coefficient_gap: int) -> None:
    """Sums in registers. Each term is two addresses: of a column, and of its coefficient."""
    for r in range(0, size, 2 * STEP):
        early = late = double(splat(0.0), splat(0.0))
        for term in range(terms, terms_end, 16):
            column, factor = peek_int64(term) + r, splat_double(peek_int64(term + 8), coefficient_gap)
            early = _plus_product(early, load_double(column, gap), factor)
            late = _plus_product(late, load_double(column + STEP, gap), factor)
        store_double(totals + r, gap, early)
        store_double(totals + r + STEP, gap, late)


@kernel(
    array("int64"),
    array("float64", 2),
    array("boolean"),
    array("int64"),
    *[array("float64", 3)] * 2,
    array("float64"),
    int,
    float,
)
def combine_columns(
    descriptors: Integers,
    records: Floats,
    keep: Mask,
    parts: Integers,
    coefficients: Floats,
    out: Floats,
    workspace: Floats,
    rows: int,
    filler: float,
) -> None:
    """out[:, k] = Σ column × coefficients[:, k, position], over the parts; `filler` where a row is not kept.

    A part is four integers: a column, the address of each row's cell (or 0), the position for cell 0, and
    the distance between cells; or without cells, that from one output's column to the next one's. The first axis of
    `coefficients` holds high and low halves; that of `out` holds the high halves alone, or both.
    """
    length, width, (_, outputs, positions) = len(keep), len(records), coefficients.shape
    tile, pitch = aligned(workspace), 8 * (rows + 8)
    gap, coefficient_gap = pitch * (width + 2), 8 * outputs * positions
    totals, looked_up = tile + pitch * width, tile + pitch * (width + 1)
    ranges, plain = tile + 2 * gap, 0
    terms = ranges + 4 * len(parts)
    while plain < len(parts) // 4 and not parts[4 * plain + 1]:
        plain += 1
    for first in range(0, length, rows):
        count = min(rows, length - first)
        fill((tile, pitch, gap, width, 0), address(descriptors), address(records), address(keep), first, count)
        for number in range(len(parts) // 4):
            cells = parts[4 * number + 1]
            if number and cells == parts[4 * number - 3]:
                lowest, highest = peek_int64(ranges + 16 * number - 16), peek_int64(ranges + 16 * number - 8)
            else:
                lowest, highest = _cell_range(cells + 4 * first, count) if cells else (0, 0)
            poke(ranges + 16 * number, lowest)
            poke(ranges + 16 * number + 8, highest)
        for k in range(outputs):
            terms_end = terms
            for number in range(plain):
                at = address(coefficients) + 8 * (k * positions + parts[4 * number + 2])
                if peek(at) != 0:
                    poke(terms_end, tile + pitch * (parts[4 * number] + k * parts[4 * number + 3]))
                    poke(terms_end + 8, at)
                    terms_end += 16
            _start_totals(totals, 8 * count, gap, terms, terms_end, coefficient_gap)
            for number in range(plain, len(parts) // 4):
                column, cells, distance = tile + pitch * parts[4 * number], parts[4 * number + 1], parts[4 * number + 3]
                at = address(coefficients) + 8 * (k * positions + parts[4 * number + 2])
                lowest, highest = peek_int64(ranges + 16 * number), peek_int64(ranges + 16 * number + 8)
                # Half of a triangle's coefficients are zeros; and in sorted rows, a tile often lies in one cell.
                if highest - lowest < count and _are_zeros(
                    at + 8 * distance * lowest, 8 * distance, highest - lowest + 1
                ):
                    continue
                varies = highest > lowest
                if varies:
                    for r in range(count):
                        cell = at + 8 * distance * max(peek_int32(cells + 4 * (first + r)), 0)
                        poke(looked_up + 8 * r, peek(cell))
                        poke(looked_up + gap + 8 * r, peek(cell + coefficient_gap))
                elif cells:
                    at += 8 * distance * lowest
                else:
                    column += pitch * k * distance
                shared = splat_double(at, coefficient_gap)
                for r in range(0, 8 * count, STEP):
                    factor = load_double(looked_up + r, gap) if varies else shared
                    so_far = load_double(totals + r, gap)
                    store_double(totals + r, gap, _plus_product(so_far, load_double(column + r, gap), factor))
            for r in range(0, 8 * count, STEP):
                total, kept = exact_sum(load(totals + r), load(totals + gap + r)), load(tile + r)
                store(totals + r, if_greater(kept, splat(0.0), high(total), splat(filler)))
                store(totals + gap + r, if_greater(kept, splat(0.0), low(total), splat(filler)))
            for half in range(len(out)):
                target, whole = (
                    address(out) + 8 * ((half * outputs + k) * length + first),
                    8 * count // STEP * STEP,
                )
                for r in range(0, whole, STEP):
                    store(target + r, load(totals + half * gap + r))
                for r in range(whole, 8 * count, 8):
                    poke(target + r, peek(totals + half * gap + r))
