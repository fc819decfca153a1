"""The one check that a later pass has read the rows that were fitted."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from betahat.sources.base import Batch, Column, Numbers, Result, Source
from betahat.sources.wrapper import Wrapper
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record
from betahat.support.errors import ChangedDataError, DataError

#: How far summing in float64 may move an RSS, as a share of it.
_DRIFT = 1e-11
#: The same for sums of products of the raw columns, which are summed with less care.
_RAW_DRIFT = 1e-9
_PIECE = 4096


@record(frozen=True)
class Checksum:
    rows: int
    #: For each group.
    used: Integers
    #: groups × responses: the RSS, which any change to a value or to a column's order moves.
    squares: Floats

    def __add__(self, other: "Checksum") -> "Checksum":
        return Checksum(self.rows + other.rows, self.used + other.used, self.squares + other.squares)


def require_unchanged(fitted: Checksum, found: Checksum, slack: Floats) -> None:
    if found.rows != fitted.rows or not np.array_equal(found.used, fitted.used):
        raise changed_data()
    require_same_squares(fitted.squares, found.squares, slack)


def require_same_squares(fitted: Floats, found: Floats, slack: Floats) -> None:
    """Of residuals. `slack` is the length of each that rounding could explain."""
    allowed = _DRIFT * fitted + np.where(fitted == 0, 4, 1) * slack**2
    if not (np.abs(found - fitted) <= allowed).all():
        raise changed_data()


class Steady(Wrapper):
    """Refuses a pass over these columns that finds other rows than the first did.

    It is for fits that take several passes, and so have no residuals yet to check the rows by.
    """

    def __init__(self, base: Source, names: Sequence[str]) -> None:
        super().__init__(base)
        self._watched, self._first = list(names), list[Floats]()

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        return self.base.batches(names, rows)

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Batch], Result],
        merge: Callable[[Result, Result], Result],
        rows: int,
    ) -> Result:
        if not set(self._watched) <= set(names):
            return self.base.reduce(names, task, merge, rows)
        with_profile = partial(_with_profile, self._watched, task)
        result: Result
        result, found = self.base.reduce(names, with_profile, partial(_merged, merge), rows)
        self._first = self._first or [found]
        first = self._first[0]
        with np.errstate(all="ignore"):
            lengths = np.sqrt(first[1]) + 1e-145
            allowed = _RAW_DRIFT * np.array([np.zeros_like(lengths), lengths * lengths, lengths * np.roll(lengths, 1)])
            if (np.abs(found - first) > allowed).any():
                raise changed_data()
        return result


def _with_profile(names: Sequence[str], task: Callable[[Batch], Result], batch: Batch) -> tuple[Result, Floats]:
    """For each column: its values counted, their squares, and their products with the column before. Text is 1."""
    result, profile = task(batch), np.empty((3, len(names)))
    with np.errstate(all="ignore"):
        columns, profile[0], profile[1] = zip(*(_present(batch[name]) for name in names), strict=True)
        profile[2] = [_dot(values, columns[k - 1]) for k, values in enumerate(columns)]
    return result, profile


def _present(column: Column) -> tuple[Floats, int, float]:
    """Its values with 0 for those that are missing, how many are not, and their squares."""
    values: Floats = np.ones(1)
    if isinstance(column, Numbers):
        values = column.values / column.ticks_per_day if column.ticks_per_day else column.values
        values = np.asarray(values, np.float64)
        if column.missing is None and np.isfinite(squares := _dot(values, values)):
            return values, len(values), squares
    absent = column.absent()
    values = np.where(absent, 0.0, values)
    return values, len(values) - int(np.count_nonzero(absent)), _dot(values, values)


def _dot(a: Floats, b: Floats) -> float:
    """In pieces that BLAS does on the calling thread."""
    whole = len(a) // _PIECE * _PIECE
    return float(np.vecdot(a[:whole].reshape(-1, _PIECE), b[:whole].reshape(-1, _PIECE)).sum() + a[whole:] @ b[whole:])


def _merged(
    merge: Callable[[Result, Result], Result], a: tuple[Result, Floats], b: tuple[Result, Floats]
) -> tuple[Result, Floats]:
    with np.errstate(all="ignore"):
        return merge(a[0], b[0]), a[1] + b[1]


def changed_data() -> DataError:
    return ChangedDataError(
        "These are not the rows that were fitted: the data have changed since. Fit the model again."
    )
