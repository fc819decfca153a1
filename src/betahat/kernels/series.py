"""A polynomial in each of many small matrices, for which a call to BLAS would cost more than the arithmetic."""

import numpy as np

from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.jit import array, kernel
from betahat.kernels.tracing import LANES, fma
from betahat.kernels.vector import STEP, address, load, peek, poke, splat, store
from betahat.support.arrays import Floats


@kernel(*[array("float64", 3, "A")] * 2, array("float64"), *[array("float64", 3)] * 2)
def _horner(matrices: Floats, targets: Floats, ratios: Floats, staged: Floats, out: Floats) -> None:
    """`staged` holds one target, and two sums that take turns."""
    (count, side, width), line = targets.shape, 8 * staged.shape[2]
    own, down, across = address(staged), matrices.strides[1], matrices.strides[2]
    for m in range(count):
        matrix, total = address(matrices) + matrices.strides[0] * m, own
        for i in range(side):
            row = address(targets) + targets.strides[0] * m + targets.strides[1] * i
            for j in range(width):
                poke(own + line * i + 8 * j, peek(row + targets.strides[2] * j))
        for k in range(len(ratios)):
            result, ratio = own + line * side * (1 + k % 2), splat(ratios[k])
            for a in range(0, side, 3):
                # At the end, the last row is repeated.
                b, c = min(a + 1, side - 1), min(a + 2, side - 1)
                for at in range(0, line, STEP):
                    of_a = of_b = of_c = splat(0.0)
                    for j in range(side):
                        values, column = load(total + line * j + at), matrix + across * j
                        of_a = fma(splat(peek(column + down * a)), values, of_a)
                        of_b = fma(splat(peek(column + down * b)), values, of_b)
                        of_c = fma(splat(peek(column + down * c)), values, of_c)
                    store(result + line * a + at, fma(ratio, of_a, load(own + line * a + at)))
                    store(result + line * b + at, fma(ratio, of_b, load(own + line * b + at)))
                    store(result + line * c + at, fma(ratio, of_c, load(own + line * c + at)))
            total = result
        for i in range(side):
            for j in range(width):
                poke(address(out) + 8 * ((m * side + i) * width + j), peek(total + line * i + 8 * j))


def sum_series(matrices: Floats, targets: Floats, ratios: Floats, out: Floats) -> None:
    """T + r₁·M(T + r₂·M(T + …)) for each matrix M and its targets T."""
    _, side, width = targets.shape
    _horner(matrices, targets, np.ascontiguousarray(ratios[::-1]), aligned_zeros(3, side, width + -width % LANES), out)
