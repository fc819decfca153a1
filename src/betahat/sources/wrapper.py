"""Sources that show another source's rows differently."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from betahat.sources.base import Batch, Column, Condition, Field, Result, Source, Traits
from betahat.support.arrays import Array

View = Callable[[Batch], Batch]


class AmendedBatch(Batch):
    """Another batch's rows with these columns too, or in place of its own."""

    __slots__ = ("_base", "_loaders")

    def __init__(self, base: Batch, loaders: Mapping[str, Callable[[], Column]]) -> None:
        def load(name: str) -> Column:
            return loaders[name]() if name in loaders else base[name]

        super().__init__(base.start, base.length, load, base.place)
        self._base, self._loaders = base, loaders

    def matrix(self, names: tuple[str, ...]) -> Array | None:
        return self._base.matrix(names) if self._loaders.keys().isdisjoint(names) else None


class Wrapper(Source):
    """Has the traits of its base, as they are at the time, but for those that it amends."""

    def __init__(self, base: Source) -> None:
        self.base, self.names, self.length = base, base.names, base.length
        self._amended: dict[str, Any] = {}

    @property
    def traits(self) -> Traits:  # type: ignore[override]  # A plain attribute is quicker for the other sources.
        return self.base.traits._replace(**self._amended)

    def amend(self, **traits: Any) -> None:
        # A new dict, since copies of this source share the old one.
        self._amended = {**self._amended, **traits}

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return self.base.schema(names)

    def with_categories(self, names: Sequence[str]) -> Source:
        other = copy(self)
        other.base = self.base.with_categories(names)
        return other

    def with_condition(self, condition: Condition) -> Source:
        other = copy(self)
        other.base = self.base.with_condition(condition)
        return other

    def keep_for_replay(self) -> None:
        self.base.keep_for_replay()

    def release(self) -> None:
        self.base.release()


class BatchwiseWrapper(Wrapper):
    """Makes each batch from one batch of the base alone, and so runs wherever the base does."""

    def __init__(self, base: Source, view: View) -> None:
        """`view` is sent to Dask's and Spark's workers, so it must not refer to a source."""
        super().__init__(base)
        self._view = view

    def needed(self, names: Sequence[str]) -> Sequence[str]:
        """The base's columns from which these are made."""
        return names

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        return map(self._view, self.base.batches(self.needed(names), rows))

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Batch], Result],
        merge: Callable[[Result, Result], Result],
        rows: int,
    ) -> Result:
        if self.is_local:
            return super().reduce(names, task, merge, rows)
        return self.base.reduce(self.needed(names), partial(_on_view, task, self._view), merge, rows)


def _on_view(task: Callable[[Batch], Result], view: View, batch: Batch) -> Result:
    return task(view(batch))
