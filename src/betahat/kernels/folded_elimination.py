"""The solver for a folded system, whose responses share one last column: they take turns in a small square one."""

from betahat.kernels.eliminate import (
    NOTE_ROWS,
    SHIFT,
    SIZE,
    TOTAL,
    conclude,
    settle_panel,
    start_rows,
)
from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.vector import STEP, address, aligned, peek, poke, splat, store
from betahat.support.arrays import Floats, Integers


@helper
def _copy(count: int, source: int, target: int, target_step: int) -> None:
    for k in range(count):
        poke(target + target_step * k, peek(source + 8 * k))


@kernel(
    array("float64", 3),
    *[array("float64")] * 2,
    float,
    array("float64", 2),
    *[array("int64")] * 2,
    int,
    array("float64", 2),
    array("float64"),
    array("float64", 3),
    array("float64", 2),
)
def eliminate_folded(
    gram: Floats,
    shifts: Floats,
    sizes: Floats,
    total: float,
    noise: Floats,
    anchors: Integers,
    kinship: Integers,
    side: int,
    turn_noise: Floats,
    workspace: Floats,
    rows_out: Floats,
    report: Floats,
) -> None:
    """As `eliminate` for one fit, where `gram` and `rows_out` are halves × (terms + responses) × (terms + 1).

    A turn has `side` columns, and `anchors` are those of the first turn. `turn_noise` has room for that many columns.
    """
    _, length, width = gram.shape
    terms, pitch = width - 1, 8 * side + -(8 * side) % STEP + STEP
    upper, gap = aligned(workspace), pitch * side
    combos, notes = upper + 2 * gap, upper + 4 * gap
    space = (upper, combos, notes, pitch, gap, 8, side, terms)
    for start in range(0, length - terms, side - terms):
        # The last turn repeats some responses, so as to be full.
        skipped = min(start, length - side)
        for at in range(combos, notes + pitch * NOTE_ROWS, STEP):
            store(at, splat(0.0))
        for j in range(side):
            column = j if j < terms else j + skipped
            for half in range(2):
                source, target = address(gram) + 8 * width * (half * length + column), upper + half * gap + 8 * j
                _copy(min(j, terms), source, target, pitch)
                poke(target + pitch * j, peek(source + 8 * min(j, terms)))
            poke(notes + pitch * SHIFT + 8 * j, shifts[column])
            poke(notes + pitch * SIZE + 8 * j, sizes[column])
            _copy(3, address(noise) + 24 * column, address(turn_noise) + 24 * j, 8)
        poke(notes + pitch * TOTAL, total)
        start_rows(space, address(turn_noise), address(anchors), len(anchors) // 2)
        settle_panel(space, 0, 0, side, address(kinship) if len(kinship) else 0)
        conclude(space)
        for j in range(terms if start else 0, side):
            column = j if j < terms else j + skipped
            for half in range(2):
                source, target = (
                    combos + half * gap + pitch * j,
                    address(rows_out) + 8 * width * (half * length + column),
                )
                _copy(min(j, terms), source, target, 8)
                poke(target + 8 * min(j, terms), peek(source + 8 * j))
            for row in range(len(report)):
                poke(address(report) + 8 * (row * length + column), peek(notes + pitch * row + 8 * j))
