"""Sums of scores over the windows of lags + 1 consecutive rows."""

from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.tracing import LANES
from betahat.kernels.vector import STEP, address, load, peek, poke, store
from betahat.support.arrays import Floats, Integers

#: Up to this many lags, adding up each window takes less time than running sums do.
_FEW_LAGS = 2 * LANES


@helper
def _by_running_sums(scores: int, length: int, lags: int, windows: int) -> None:
    entered = left = 0.0
    for r in range(length):
        entered += peek(scores + 8 * r)
        if r > lags:
            left += peek(scores + 8 * (r - lags - 1))
        poke(windows + 8 * r, entered - left)


@helper
def _by_adding_up(scores: int, length: int, lags: int, windows: int) -> None:
    """Those that are not cut short, of which there are at least two vectors."""
    for first in range(lags, length, 2 * LANES):
        at = 8 * min(first, length - 2 * LANES)
        early, late = load(scores + at), load(scores + at + STEP)
        for earlier in range(scores + at - 8 * lags, scores + at, 8):
            early, late = early + load(earlier), late + load(earlier + STEP)
        store(windows + at, early)
        store(windows + at + STEP, late)


@kernel(array("float64", 2), array("int64"), int, array("float64", 2), array("float64", 2))
def sum_windows(scores: Floats, lengths: Integers, lags: int, windows: Floats, beyond: Floats) -> None:
    """For each line of scores, within each of the consecutive series of these lengths.

    `windows` gets the one that ends at each row, cut short at the start of its series. `beyond` gets those that run
    past the end, of which a series has one for each lag, or for each row if it is shorter.
    """
    for line in range(len(scores)):
        start, filled = 0, 0
        for series in range(len(lengths)):
            length, stop, at = lengths[series], start + lengths[series], 8 * (line * scores.shape[1] + start)
            if lags <= _FEW_LAGS and length >= lags + 2 * LANES:
                _by_adding_up(address(scores) + at, length, lags, address(windows) + at)
                length = lags
            _by_running_sums(address(scores) + at, length, lags, address(windows) + at)
            tail = 0.0
            for step in range(min(lengths[series], lags)):
                tail += scores[line, stop - 1 - step]
                poke(address(beyond) + 8 * (line * beyond.shape[1] + filled), tail)
                filled += 1
            start = stop
