"""Roots of many functions at once, each of which may be undefined beyond its root."""

from collections.abc import Callable

import numpy as np

from betahat.support.arrays import Floats, Integers

_SECANT_STEPS, _MOST_STEPS = 12, 72
#: A step is the last if it is within this share of x, or that of the first bracket.
_OF_SIZE, _OF_BRACKET = 2.0**-51, 1e-13
#: A short step shows convergence, and not just a steep far end, once the function has fallen by this factor.
_FALL = 1e-4


@np.errstate(all="ignore")
def crossing(excess: Callable[[Floats, Integers], Floats], inside: Floats, outside: Floats) -> Floats:
    """Where each function passes 0, between a point at which it is at most that and one at which it is not.

    `excess` takes points and the numbers of their functions. The method is false position in Anderson and Björck's
    form, with halving where that is undefined or slow.
    """
    found = np.full(len(inside), np.nan)
    if not len(some := np.flatnonzero(~np.isnan(inside + outside))):
        return found
    older, newer = inside[some], outside[some]
    at_older, at_newer = excess(older, some), excess(newer, some)
    short, small = _OF_BRACKET * np.abs(newer - older), _FALL * np.fmin(np.abs(at_older), np.abs(at_newer))
    for attempt in range(_MOST_STEPS):
        x = newer - (newer - older) * (at_newer / (at_newer - at_older))
        is_short = np.abs(x - newer) <= np.maximum(short, _OF_SIZE * np.abs(x))
        converged = is_short & (np.abs(at_newer) <= small) & np.isfinite(at_older)
        is_secant = np.isfinite(at_older + at_newer + x) & ~is_short & (attempt < _SECANT_STEPS)
        found[some] = np.where(converged, x, np.where(at_newer <= 0, newer, older))
        x = np.where(is_secant, np.clip(x, np.minimum(older, newer), np.maximum(older, newer)), older / 2 + newer / 2)
        going = ~converged & (np.abs(newer - older) > _OF_SIZE * np.abs(x))
        some = some[going]
        x, older, newer, at_older, at_newer, short, small = (
            each[going] for each in (x, older, newer, at_older, at_newer, short, small)
        )
        if not len(some):
            break
        at_x = excess(x, some)
        crossed, gain = (at_x <= 0) != (at_newer <= 0), 1 - at_x / at_newer
        at_older = np.where(crossed, at_newer, at_older * np.where(gain > 0, gain, 0.5))
        older, newer, at_newer = np.where(crossed, newer, older), x, at_x
    return found
