"""Weights that halve with every half-life of age."""

from fractions import Fraction

import numpy as np

from betahat.kernels.decaying import EPOCH, FORGOTTEN
from betahat.kernels.double import Doubles
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.classes import record
from betahat.support.errors import UsageError
from betahat.support.threads import together

#: Beyond this, double-doubles no longer place a time within its epoch to the last bit.
_MOST_EPOCHS = 2.0**52
#: Few enough rows to stay in cache.
_AT_ONCE = 2**14


@record(frozen=True)
class Decay:
    #: Of each row. They never fall within a series.
    times: Array
    halflife: Fraction

    def of_rows(self, rows: slice | Array, threads: int | None) -> tuple[Integers, Floats]:
        """Each row's epoch, and its weight beside that of a row at the epoch's start."""
        times, rate = self.times[rows], 1 / (EPOCH * self.halflife)
        if not len(times):
            return np.zeros(0, np.int64), np.zeros(0)
        largest = max(abs(times.min().item()), abs(times.max().item()), 1)
        if Fraction(largest) * rate > _MOST_EPOCHS:
            raise UsageError("halflife= is so short that each row would stand alone. Check its unit.")
        widened = Doubles if times.dtype.kind == "f" or largest < 2**53 else Doubles.of_integers
        precise_rate = Doubles(float(rate), float(rate - Fraction(float(rate))))
        epochs, decays = np.empty(len(times), np.int64), np.empty(len(times))

        def fill(start: int) -> None:
            some = slice(start, start + _AT_ONCE)
            position = widened(times[some]) * precise_rate
            epochs[some] = whole = np.floor(position.hi)
            np.exp2(EPOCH * (position.hi - whole + position.lo), out=decays[some])

        together(fill, range(0, len(times), _AT_ONCE), threads)
        return epochs, decays


def first_remembered(epochs: Integers, start: int, stop: int) -> int:
    """The first of a series' rows that still has any weight at `stop`."""
    return start + int(epochs[start:stop].searchsorted(epochs[stop - 1] - FORGOTTEN)) if start < stop else start
