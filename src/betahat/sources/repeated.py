"""Some rows of a source, several times over."""

from collections.abc import Iterator, Sequence

import numpy as np

from betahat.sources.base import Batch, Source
from betahat.sources.selection import taken
from betahat.sources.wrapper import Wrapper
from betahat.support.arrays import Array, Integers


class RepeatedBatch(Batch):
    """Messages name its rows by their place in `whole`."""

    __slots__ = ("_rows", "_whole")

    def __init__(self, whole: Batch, rows: Integers, count: int) -> None:
        super().__init__(0, count * len(rows), lambda name: taken(whole[name], np.tile(rows, count)))
        self._whole, self._rows = whole, rows

    def where(self, rows: Array) -> str:
        return self._whole.where(self._rows[rows % len(self._rows)])


class RepeatedSource(Wrapper):
    """These rows of `whole`, which holds all of the base's, `count` times. Every pass is a single batch."""

    def __init__(self, base: Source, whole: Batch, rows: Integers, count: int) -> None:
        super().__init__(base)
        self._batch = RepeatedBatch(whole, rows, count)
        self.length = self._batch.length
        self.amend(in_memory=False, row_index=None, attached=None, threads=1)

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        yield self._batch
