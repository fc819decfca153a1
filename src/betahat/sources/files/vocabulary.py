"""Columns whose cells repeat, as words, codes and dates do. Each distinct cell is read once, and the rest looked up."""

from collections.abc import Callable

import polars as pl

#: Fewer cells than this are read as they are.
FEWEST_CELLS = 5000
#: It pays while each distinct cell stands for this many.
_LEAST_REPEATS = 3


class Vocabulary:
    def __init__(self) -> None:
        self._written = pl.Enum([])
        self._values = pl.Series()
        self._pays = True

    def values_of(self, cells: pl.Series, read: Callable[[pl.Series], pl.Series]) -> pl.Series | None:
        """None if they are better read as they are. `read` gives the values of distinct cells."""
        if not self._pays or len(cells) < FEWEST_CELLS:
            return None
        coded = cells.cast(self._written, strict=False) if len(self._values) else None
        if coded is None or coded.null_count() > cells.null_count():
            unknown = cells if coded is None else cells.filter(coded.is_null())
            written = unknown.unique(maintain_order=True).drop_nulls()
            if coded is not None:
                written = pl.concat([self._still_used(coded, len(written)), written])
            self._pays = 0 < _LEAST_REPEATS * len(written) <= len(cells)
            if not self._pays:
                return None
            self._values, self._written = read(written), pl.Enum(written)
            coded = cells.cast(self._written)
        return self._values.gather(coded.to_physical())

    def _still_used(self, coded: pl.Series, new: int) -> pl.Series:
        """Where many cells are new, as sorted ids are, the old ones would only pile up."""
        known = self._written.categories
        return known if 4 * new < len(known) else coded.unique().drop_nulls().cast(pl.String)
