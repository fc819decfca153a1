"""New columns that are each a combination of a few old ones."""

import math
from dataclasses import replace

import numpy as np

from betahat.kernels.double import Doubles
from betahat.kernels.eliminate import MOMENT_ERROR
from betahat.support.arrays import Floats, Integers, frozen
from betahat.support.classes import record
from betahat.support.lazy import lazy


@record(frozen=True, eq=False)
class Mixing:
    """New column new[k] holds factors[k] times old column old[k]."""

    new: Integers
    old: Integers
    factors: Floats
    #: The numbers of new and of old columns.
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        for shared in self.new, self.old, self.factors:
            frozen(shared)

    @lazy
    def selects(self) -> bool:
        """Whether each new column is simply an old one."""
        return bool(np.array_equal(self.new, np.arange(self.shape[0])) and (self.factors == 1).all())

    @lazy
    def changes_nothing(self) -> bool:
        return self.selects and np.array_equal(self.old, np.arange(self.shape[1]))

    @lazy
    def _split(self) -> tuple[Integers, Integers, Integers, "Mixing"]:
        """An old column for each new one; the new ones that are no mere copies; the old ones in those; and how."""
        copied = (np.bincount(self.new, minlength=self.shape[0])[self.new] == 1) & (self.factors == 1)
        picks = np.full(self.shape[0], -1)
        picks[self.new[copied]] = self.old[copied]
        mixed = np.flatnonzero(picks < 0)
        used, old = np.unique(self.old[~copied], return_inverse=True)
        rest = Mixing(np.searchsorted(mixed, self.new[~copied]), old, self.factors[~copied], (len(mixed), len(used)))
        return frozen(picks), frozen(mixed), frozen(used), rest

    def of(self, numbers: Doubles, axis: int = -1, *, sums: bool = False) -> Doubles:
        """From the old columns to the new, along an axis.

        `sums` says that they are moments. Those that cancel to within their error, as for a cell without rows, give 0.
        """
        if self.selects:
            return numbers.map(lambda half: half.take(self.old, axis))
        picks, mixed, used, rest = self._split
        result = numbers.map(lambda half: half.take(picks, axis))
        inputs = numbers.map(lambda half: np.moveaxis(half, axis, 0)[used])
        outputs = rest._of_rows(inputs)
        if sums:
            sizes = replace(rest, factors=np.abs(rest.factors))._of_rows(Doubles(np.abs(inputs.hi)))
            outputs[np.abs(outputs.hi) <= MOMENT_ERROR * sizes.hi] = Doubles(0.0)
        for half, values in (result.hi, outputs.hi), (result.lo, outputs.lo):
            np.moveaxis(half, axis, 0)[mixed] = values
        return result

    def _of_rows(self, rows: Doubles) -> Doubles:
        from betahat.kernels.sparse import RowSums

        others = rows.shape[1:]
        old = RowSums.of(rows.map(lambda half: half.reshape(len(half), math.prod(others))))
        new = RowSums(self.shape[0], math.prod(others))
        new.add(self.new, Doubles(self.factors), old, self.old)
        return new.numbers.map(lambda half: half.reshape(len(half), *others))

    def without(self, new: slice, old: slice) -> "Mixing":
        """Less a run of new columns, and the run of old ones that they alone draw on."""
        kept = (self.new < new.start) | (self.new >= new.stop)
        fewer_new, fewer_old = new.stop - new.start, old.stop - old.start
        return Mixing(
            (self.new - fewer_new * (self.new >= new.stop))[kept],
            (self.old - fewer_old * (self.old >= old.stop))[kept],
            self.factors[kept],
            (self.shape[0] - fewer_new, self.shape[1] - fewer_old),
        )

    @lazy
    def _transposed(self) -> "Mixing":
        return Mixing(self.old, self.new, self.factors, (self.shape[1], self.shape[0]))

    def back(self, combinations: Doubles) -> Doubles:
        """Rows over the new columns, as rows over the old."""
        if not self.selects:
            return self._transposed.of(combinations)
        rows = Doubles.zeros(combinations.shape[0], self.shape[1])
        rows[:, self.old] = combinations
        return rows
