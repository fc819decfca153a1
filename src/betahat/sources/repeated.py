"""Some rows of a source, several times over."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from betahat.sources.base import Batch, Column, Field, Source, field_of_column
from betahat.sources.selection import taken
from betahat.sources.wrapper import Wrapper
from betahat.support.arrays import Array, Integers


class _Picked(Batch):
    """Messages name its rows by their place in `whole`."""

    __slots__ = ("_rows", "_whole")

    def __init__(self, whole: Batch, rows: Integers, start: int, own: Mapping[str, Column]) -> None:
        def load(name: str) -> Column:
            return taken(own[name], slice(start, start + len(rows))) if name in own else taken(whole[name], rows)

        super().__init__(start, len(rows), load, lambda some: whole.where(rows[list(some)]))
        self._whole, self._rows = whole, rows

    def where(self, rows: Array) -> str:
        return self._whole.where(self._rows[rows])


class RepeatedSource(Wrapper):
    """These rows of `whole`, which holds all of the base's, `count` times. Its `own` columns are not repeated."""

    length: int

    def __init__(self, base: Source, whole: Batch, rows: Integers, count: int, own: Mapping[str, Column]) -> None:
        super().__init__(base)
        self._whole, self._rows, self._own = whole, np.tile(rows, count), own
        self.names, self.length = list(dict.fromkeys([*base.names, *own])), len(self._rows)
        self.amend(in_memory=True, row_index=None, attached=None, threads=1)

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        own = self._own
        return tuple(field_of_column(own[name]) if name in own else self.base.schema([name])[0] for name in names)

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        for start in range(0, self.length, rows):
            yield _Picked(self._whole, self._rows[start : start + rows], start, self._own)


class RepeatedAtOnce(RepeatedSource):
    """Every pass is a single batch."""

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        return super().batches(names, self.length)
