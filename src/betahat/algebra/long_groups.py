"""Where a cell's rows lie together, the kernel of a single fit sums them several times faster than cell jobs do."""

import numpy as np

from betahat.support.arrays import Codes, Integers

#: A run must have about this many rows to repay starting on it.
_LONG = 12
#: From this many columns and rows in a cell on, it pays to put the rows in order first.
_WIDE, _WORTH_ORDERING = 20, 48


def are_long(cells: Codes, count: int) -> bool:
    return count > 0 and len(cells) >= _LONG * count


def runs_of(cells: Codes, count: int) -> Integers | None:
    """The start, stop and cell of each run, unless some cell has several. Rows of cell -1 are in none."""
    changes = cells[1:] != cells[:-1]
    if np.count_nonzero(changes) > 2 * count:
        return None
    starts = np.append(0, np.flatnonzero(changes) + 1)
    runs = np.column_stack([starts, np.append(starts[1:], len(cells)), cells[starts]])[cells[starts] >= 0]
    return runs if len(np.unique(runs[:, 2])) == len(runs) else None


def order_for(cells: Codes, count: int, side: int) -> Integers | None:
    """An order that brings each cell's rows together, if that is worth the copying."""
    if side < _WIDE or count >= 2**15 or len(cells) < _WORTH_ORDERING * count:
        return None
    # NumPy sorts 16-bit integers in linear time.
    return np.argsort(cells.astype(np.int16), kind="stable")
