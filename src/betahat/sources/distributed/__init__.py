"""Dask and Spark frames. The engine maps a pass over its partitions and merges the results in a tree."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from betahat.sources.base import Batch, Labels, MemorySource, Source, rows_named
from betahat.support.arrays import Floats
from betahat.support.classes import record
from betahat.support.errors import outermost_frame

#: How many results one step of the tree merges.
FAN_IN = 16


class DistributedSource(Source):
    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        self.require_local(outermost_frame()[0].f_code.co_name)
        return iter(())

    @abstractmethod
    def mapped(self, names: Sequence[str], task: Callable[[Batch], Floats], outputs: Sequence[str], rows: int) -> Any:
        """A lazy frame of the task's outputs × rows."""


def open_distributed(data: Any) -> DistributedSource | None:
    library = type(data).__module__.partition(".")[0]
    if library in ("dask", "dask_expr") and hasattr(data, "columns"):
        from betahat.sources.distributed.dask_frames import DaskSource

        return DaskSource(data)
    if library == "pyspark":
        from betahat.sources.distributed.spark_frames import SparkSource

        return SparkSource(data)
    return None


def is_dask_array(values: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(values, sys.modules["dask.array"].Array)


@record(frozen=True)
class PartitionWork:
    """What a worker does with one partition."""

    names: Sequence[str]
    task: Callable[[Batch], Any]
    rows: int
    #: Categorical columns whose order of levels differs between partitions, and so means nothing.
    unordered: Sequence[str] = ()

    def results(self, frames: Iterable[MemorySource], partition: object) -> Iterator[Any]:
        done = 0
        for frame in frames:
            for batch in frame.batches(self.names, self.rows):
                batch.place = partial(_place, partition, done + batch.start)
                for name in self.unordered:
                    if isinstance(column := batch[name], Labels):
                        column.declared = False
                yield self.task(batch)
            done += frame.length


def _place(partition: object, start: int, rows: Sequence[int]) -> str:
    return f"partition {partition}, {rows_named(rows, start)}"


def merge_all(merge: Callable[[Any, Any], Any], *results: Any) -> Any:
    return reduce(merge, results)
