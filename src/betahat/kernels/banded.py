"""Solving with a banded Cholesky factor for LANES columns at once. LAPACK makes a call for each row of each."""

from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.jit import array, kernel
from betahat.kernels.tracing import LANES, fma
from betahat.kernels.vector import STEP, address, load, peek, splat, store
from betahat.support.arrays import Floats


@kernel(array("float64", 2), array("float64", 2))
def _substitute(band: Floats, table: Floats) -> None:
    size, width = band.shape
    for j in range(size):
        entries, at = address(band) + 8 * width * j, address(table) + STEP * j
        solved = load(at) * splat(1 / peek(entries))
        store(at, solved)
        for k in range(1, min(width, size - j)):
            store(at + STEP * k, fma(-solved, splat(peek(entries + 8 * k)), load(at + STEP * k)))
    for j in range(size - 1, -1, -1):
        entries, at = address(band) + 8 * width * j, address(table) + STEP * j
        # Two sums take turns, and the row that was solved last comes last, so that little has to wait.
        one, other = load(at), splat(0.0)
        for k in range(min(width, size - j) - 1, 0, -1):
            one, other = other, fma(-load(at + STEP * k), splat(peek(entries + 8 * k)), one)
        store(at, (one + other) * splat(1 / peek(entries)))


def solve_banded(factor: Floats, right: Floats) -> Floats:
    """`factor` is in LAPACK's lower form. `right` and the result are up to LANES columns × the side."""
    table = aligned_zeros(right.shape[1], LANES)
    table[:, : len(right)] = right.T
    _substitute(factor.T, table)
    return table[:, : len(right)].T
