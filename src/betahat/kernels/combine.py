"""Linear combinations of columns in double-double: fitted values, residuals and matrix products."""

from betahat.arrays import Floats, Integers, Mask
from betahat.kernels.jit import array, kernel
from betahat.kernels.tile import fill
from betahat.kernels.tracing import loose_product
from betahat.kernels.vector import (
    STEP,
    address,
    aligned,
    double,
    load_double,
    peek,
    peek_int32,
    peek_int64,
    poke,
    splat,
    splat_double,
    store_double,
)


def workspace_size(width: int, rows: int) -> int:
    return 2 * (width + 2) * (rows + 8) + 8


@kernel(
    array("int64"), array("float64", 2), array("boolean"), array("int64"), *[array("float64", 3)] * 2,
    array("float64"), int, float,
)  # fmt: skip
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
    the distance between cells. The first axis of `coefficients` holds high and low halves; that of `out`
    holds the high halves alone, or both.
    """
    length, width, (_, outputs, positions) = len(keep), len(records), coefficients.shape
    tile, pitch = aligned(workspace), 8 * (rows + 8)
    gap, coefficient_gap = pitch * (width + 2), 8 * outputs * positions
    totals, looked_up = tile + pitch * width, tile + pitch * (width + 1)
    for first in range(0, length, rows):
        count = min(rows, length - first)
        fill(
            (tile, pitch, gap, width, 0), address(descriptors), address(records), address(keep), first, count
        )
        for k in range(outputs):
            for r in range(0, 8 * count, STEP):
                store_double(totals + r, gap, double(splat(0.0), splat(0.0)))
            for part in range(address(parts), address(parts) + 8 * len(parts), 32):
                column, cells = tile + pitch * peek_int64(part), peek_int64(part + 8)
                at = address(coefficients) + 8 * (k * positions + peek_int64(part + 16))
                if cells:
                    distance = 8 * peek_int64(part + 24)
                    for r in range(count):
                        cell = at + distance * max(peek_int32(cells + 4 * (first + r)), 0)
                        poke(looked_up + 8 * r, peek(cell))
                        poke(looked_up + gap + 8 * r, peek(cell + coefficient_gap))
                elif peek(at) == 0:
                    continue
                shared = splat_double(at, coefficient_gap)
                for r in range(0, 8 * count, STEP):
                    factor = load_double(looked_up + r, gap) if cells else shared
                    term = loose_product(load_double(column + r, gap), factor)
                    store_double(totals + r, gap, load_double(totals + r, gap) + term)
            for half in range(len(out)):
                target = address(out) + 8 * ((half * outputs + k) * length + first)
                for r in range(0, 8 * count, 8):
                    poke(target + r, peek(totals + half * gap + r) if peek(tile + r) > 0 else filler)
