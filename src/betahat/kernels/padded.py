"""Tables with a row for each level, padded so that one instruction serves many columns of a row.

A row is whole vectors, or half of a long vector if that is enough: then twice as many rows stay in cache.
"""

from typing import Any

from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.jit import inlined
from betahat.kernels.tracing import LANES
from betahat.kernels.vector import STEP, load, load_half, store, store_half
from betahat.support.arrays import Floats

#: The columns in the shortest row.
_FEWEST = min(LANES, 4)
#: The bytes of a row that one instruction may take.
ROW_STEPS = sorted({8 * _FEWEST, STEP})


def padded_table(cells: int, columns: int) -> Floats:
    """Of zeros."""
    return aligned_zeros(cells, _FEWEST if columns <= _FEWEST else columns + -columns % LANES)


def as_padded(table: Floats) -> Floats:
    padded = padded_table(*table.shape)
    padded[:, : table.shape[1]] = table
    return padded


def row_step(table: Floats) -> int:
    return min(8 * table.shape[1], STEP)


@inlined
def load_row(at: int, step: int) -> Any:
    return load(at) if step == STEP else load_half(at)


@inlined
def store_row(at: int, step: int, vector: Any) -> None:
    if step == STEP:
        store(at, vector)
    else:
        store_half(at, vector)
