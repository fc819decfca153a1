"""From a batch of moments straight to coefficients and errors, for the fits about which there is nothing to decide.

It is the elimination of `eliminate` with none of its judgements. A fit that comes anywhere near being rank-deficient,
exact or ill-conditioned is only marked, for that solver to take.
"""

import math
from typing import Any

from betahat.kernels.eliminate import LAST_BIT, MARGIN, MOMENT_ERROR
from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.sliding import packed_at, packed_size
from betahat.kernels.tracing import LANES, loose_product
from betahat.kernels.vector import (
    STEP,
    address,
    aligned,
    copy_transposed,
    double,
    high,
    if_greater,
    if_positive,
    larger,
    load,
    load_double,
    magnitude,
    peek,
    poke,
    root,
    splat,
    store,
    store_double,
)
from betahat.support.arrays import Floats

#: For each column: its length as shifted, its input error, and its entry in the inverse.
_SIZE, _NOISE, _INVERSE = 0, STEP, 2 * STEP
_NOTE = 3 * STEP
#: A coefficient whose term is this share of the others is only the arithmetic's rounding.
_DUST = 2.0**-100
_NOTHING = 2.0**-1022


def workspace_size(side: int) -> int:
    return (2 * (packed_size(side + 1) + side * side) + 4 * side + 2 * LANES) * LANES + 8


@helper
def _take(source: int, stride: int, target: int, size: int) -> None:
    """So many bytes of each of LANES fits become vectors."""
    for at in range(0, size, STEP):
        copy_transposed(source + at, stride, target + LANES * at, STEP)


@helper
def _eliminate(space: Any, intercept: int) -> Any:
    """Gives 1 where X's pivots are clear of rounding; and the response's tolerance, and the size of its terms."""
    upper, combos, notes, gap, side = space
    zero, one = splat(0.0), splat(1.0)
    clear, tolerance, size, row = one, zero, zero, upper
    for k in range(side):
        pivot, own = load_double(row, gap), combos + STEP * side * k
        size, noise = load(notes + _NOTE * k + _SIZE), load(notes + _NOTE * k + _NOISE)
        for j in range(k):
            multiple = magnitude(load(own + STEP * j))
            noise = noise + multiple * load(notes + _NOTE * j + _NOISE)
            size = size + multiple * load(notes + _NOTE * j + _SIZE) if j >= intercept else size
        tolerance = splat(MARGIN) * (noise + splat(math.sqrt(MOMENT_ERROR)) * size)
        if k == side - 1:
            break
        clear = if_greater(high(pivot), tolerance * tolerance, clear, zero)
        reciprocal, at = double(one, zero) / pivot, row + STEP * (side - k)
        store(notes + _NOTE * k + _INVERSE, high(reciprocal))
        for j in range(k):
            inverse, entry = notes + _NOTE * j + _INVERSE, load(own + STEP * j)
            store(inverse, load(inverse) + entry * entry * high(reciprocal))
        for i in range(k + 1, side):
            factor, other = -(load_double(row + STEP * (i - k), gap) * reciprocal), combos + STEP * side * i
            for j in range(i, side):
                store_double(
                    at, gap, load_double(at, gap) + loose_product(load_double(row + STEP * (j - k), gap), factor)
                )
                at += STEP
            for j in range(0, STEP * k, STEP):
                store_double(
                    other + j, gap, load_double(other + j, gap) + loose_product(load_double(own + j, gap), factor)
                )
            store_double(other + STEP * k, gap, factor + load_double(other, gap) if k < intercept else factor)
        row += STEP * (side - k)
    return clear, tolerance, size


@helper
def _give(vector: Any, spare: int, target: int, stride: int, count: int) -> None:
    if stride == 8 and count == LANES:
        store(target, vector)
        return
    store(spare, vector)
    for fit in range(count):
        poke(target + stride * fit, peek(spare + 8 * fit))


@kernel(
    array("float64", 3),
    array("float64", 2),
    array("float64"),
    array("float64", 2),
    array("float64"),
    *[array("float64", 2)] * 2,
    *[array("float64")] * 3,
    array("float64", 3),
    int,
    float,
    float,
)
def solve_plain(
    sums: Floats,
    shifts: Floats,
    df: Floats,
    noise: Floats,
    workspace: Floats,
    coef: Floats,
    se: Floats,
    sigma: Floats,
    r2: Floats,
    plain: Floats,
    precise: Floats,
    intercept: int,
    margin: float,
    most_inflation: float,
) -> None:
    """`sums` and `shifts` are as `window_moments` leaves them. They, `df`, `plain` and `precise` have room to spare.

    `precise` (halves × coefficients × fits) gets the coefficients in double-double. `plain` is 1 where the results
    stand: the error is `margin` times smaller than the noise or the response is constant, and no variance is inflated
    more than is allowed.
    """
    fits, terms = coef.shape
    side, line = terms + 1, 8 * sums.shape[2]
    moments = aligned(workspace)
    combos, gap = moments + LANES * line, LANES * line + STEP * side * side
    notes = moments + 2 * gap
    spare = notes + _NOTE * side
    # Without an intercept, the constant's row is passed over.
    upper = moments if intercept else moments + STEP * (side + 1)
    zero, one, last = splat(0.0), splat(1.0), upper + LANES * packed_at(side, terms, terms)
    response = combos + STEP * side * terms
    relative_error = splat(margin * MOMENT_ERROR * side * 2 * math.sqrt(most_inflation))
    for first in range(0, fits, LANES):
        count = min(LANES, fits - first)
        for half in range(2):
            _take(address(sums) + line * (first + half * sums.shape[1]), line, moments + half * gap, line)
        _take(address(shifts) + shifts.strides[0] * first, shifts.strides[0], spare, 8 * side * intercept)
        ones = root(load(moments))
        for j in range(side):
            size = root(magnitude(load(upper + LANES * packed_at(side, j, j))))
            shift = load(spare + STEP * j) if intercept else zero
            error = splat(noise[j, 0] + LAST_BIT) * (size + magnitude(shift) * ones) + splat(noise[j, 1]) * ones
            store(notes + _NOTE * j + _SIZE, size)
            store(notes + _NOTE * j + _NOISE, error)
            store_double(combos + STEP * side * j, gap, double(-shift, zero))
        total = load_double(last, gap)
        # The shift is one of the window's own values, so this is 0 for a response that stands still.
        movement = magnitude(high(total)) + magnitude(load(moments + STEP * (side - intercept)))
        if intercept:
            summed = load_double(upper + STEP * terms, gap)
            total = total - summed * summed / load_double(upper, gap)
        clear, tolerance, size = _eliminate((upper, combos, notes, gap, side), intercept)

        rss, degrees = load_double(last, gap), load(address(df) + 8 * first)
        spread = root(high(rss) / degrees)
        noisy = if_greater(
            high(rss), tolerance * tolerance, if_greater(spread, size * relative_error, clear, zero), zero
        )
        stands = if_greater(degrees, zero, if_greater(splat(_NOTHING), movement, clear, noisy), zero)
        for j in range(terms):
            scale, place = root(load(notes + _NOTE * j + _INVERSE)), 8 * (terms * first + j)
            if j >= intercept:
                inflated = scale * load(notes + _NOTE * j + _SIZE)
                stands = if_greater(inflated, splat(math.sqrt(most_inflation)), zero, stands)
            value = -load_double(response + STEP * j, gap)
            value = if_positive(magnitude(high(value)) - splat(_DUST) * size * scale, value)
            store_double(address(precise) + precise.strides[1] * j + 8 * first, precise.strides[0], value)
            _give(high(value), spare, address(coef) + place, 8 * terms, count)
            _give(scale * spread, spare, address(se) + place, 8 * terms, count)
        share = larger(zero, high(total - rss) / high(total))
        _give(if_greater(share, one, one, share), spare, address(r2) + 8 * first, 8, count)
        _give(spread, spare, address(sigma) + 8 * first, 8, count)
        store(address(plain) + 8 * first, stands)
