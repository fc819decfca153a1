"""Some of a source's rows, and all of them at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from betahat.sources.base import (
    Batch,
    Column,
    Field,
    Labels,
    MemorySource,
    Numbers,
    Source,
    Traits,
    field_of_column,
    is_short,
)
from betahat.sources.levels import as_labels, objects, positions_in
from betahat.sources.object_columns import too_fine
from betahat.sources.wrapper import AmendedBatch, BatchwiseWrapper
from betahat.support.arrays import Array, Mask
from betahat.support.errors import listing
from betahat.support.threads import threads_for, together

_EVERY_ROW = 2**62


def taken(column: Column, rows: Any) -> Column:
    if isinstance(column, Labels):
        return _taken_labels(column, rows)
    unrounded, given = column.unrounded, column.given
    return Numbers(
        column.values[rows],
        None if column.missing is None else column.missing[rows],
        column.ticks_per_day,
        None if column.low is None else column.low[rows],
        column.duration,
        column.zone,
        None if unrounded is None else lambda: _taken_labels(unrounded(), rows),
        None if given is None else lambda: given()[rows],
    )


def _taken_labels(labels: Labels, rows: Any) -> Labels:
    return Labels(labels.codes[rows], labels.levels, labels.declared)


def subset(batch: Batch, rows: Array, start: int = 0) -> Batch:
    """These rows of the batch, which messages still name by their original place."""
    return Batch(start, len(rows), lambda name: taken(batch[name], rows), lambda some: batch.where(rows[list(some)]))


class HeldSource(MemorySource):
    """Columns that have already been converted."""

    def __init__(self, columns: Mapping[str, Column], length: int) -> None:
        self._columns, self.names, self.length = columns, list(columns), length

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return tuple(field_of_column(self._columns[name]) for name in names)

    def column(self, name: str, start: int, stop: int) -> Column:
        column = self._columns[name]
        return column if stop - start == self.length else taken(column, slice(start, stop))


class HeldBatches(Source):
    """The batches of one pass, which are in memory. Their columns are joined only for a batch of every row."""

    length: int
    traits = Traits(in_memory=True)

    def __init__(self, base: Source, names: Sequence[str]) -> None:
        self._fields = dict(zip(names, base.schema(names), strict=True))
        self._batches = list(base.batches(names, _EVERY_ROW))
        self.names, self.length, self.threads = names, sum(batch.length for batch in self._batches), base.threads
        self._joined: dict[str, Column] = {}

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return tuple(self._fields[name] for name in names)

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        if is_short(self.length, rows):
            yield Batch(0, self.length, self._whole_column, partial(self._place, 0))
            return
        for batch in self._batches:
            for start in range(0, batch.length, rows):
                stop, first = min(start + rows, batch.length), batch.start + start
                yield Batch(
                    first, stop - start, partial(_rows_of, batch, slice(start, stop)), partial(self._place, first)
                )

    def _whole_column(self, name: str) -> Column:
        if name not in self._joined:
            parts = [batch[name] for batch in self._batches]
            self._joined[name] = parts[0] if len(parts) == 1 else joined_column(name, parts)
        return self._joined[name]

    def _place(self, start: int, rows: Sequence[int]) -> str:
        """For rows that are counted from `start`."""
        places = []
        for batch in self._batches:
            own = np.array(rows) + start - batch.start
            if len(own := own[(own >= 0) & (own < batch.length)]):
                places.append(batch.where(own))
        return listing(places)


def _rows_of(batch: Batch, rows: slice, name: str) -> Column:
    return taken(batch[name], rows)


def with_text_read(source: Source, names: Sequence[str]) -> Source:
    """Rows in memory, for several passes: those of these columns that are text are numbered once, side by side."""
    texts = [name for name, kind in zip(names, source.kinds(names), strict=True) if kind == "label"]
    if not texts:
        return source
    whole = collect(source, texts)
    columns = together(whole.__getitem__, texts, threads_for(whole.length, source.threads))
    return BatchwiseWrapper(source, partial(_with_columns, dict(zip(texts, columns, strict=True))))


def _with_columns(columns: Mapping[str, Column], batch: Batch) -> Batch:
    rows = slice(batch.start, batch.start + batch.length)
    return AmendedBatch(batch, {name: partial(taken, column, rows) for name, column in columns.items()})


class FilteredSource(BatchwiseWrapper):
    """The rows that a test of the key columns accepts. The test must not refer to a source."""

    def __init__(self, base: Source, keys: Sequence[str], accepts: Callable[[Batch], Mask]) -> None:
        super().__init__(base, partial(_accepted, accepts))
        self._keys, self.length = keys, None
        # These go by the positions of the base's rows.
        self.amend(in_memory=False, row_index=None, attached=None)

    def needed(self, names: Sequence[str]) -> Sequence[str]:
        return list(dict.fromkeys([*names, *self._keys]))

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        start = 0
        for batch in super().batches(names, rows):
            batch.start = start
            start += batch.length
            yield batch


def _accepted(accepts: Callable[[Batch], Mask], batch: Batch) -> Batch:
    return subset(batch, np.flatnonzero(accepts(batch)))


class InZones(BatchwiseWrapper):
    """The same moments, under the calendars of other zones, such as those in which a model was fitted."""

    def __init__(self, base: Source, zones: Mapping[str, str | None]) -> None:
        super().__init__(base, partial(_in_zones, zones))
        self._zones = zones

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        fields = zip(names, self.base.schema(names), strict=True)
        return tuple(field._replace(zone=self._zones.get(name, field.zone)) for name, field in fields)


def _in_zones(zones: Mapping[str, str | None], batch: Batch) -> Batch:
    def load(name: str) -> Column:
        column = batch[name]
        return replace(column, zone=zones[name]) if name in zones and isinstance(column, Numbers) else column

    return Batch(batch.start, batch.length, load, batch.place)


def collect(source: Source, names: Sequence[str]) -> Batch:
    """These columns of every row. Nothing is copied that is already in memory."""
    if source.in_memory:
        return next(source.batches(names, _EVERY_ROW))
    batches = list(source.scan(names, lambda batch: ({name: batch[name] for name in names}, batch.length), 2**18))
    columns = {name: joined_column(name, [parts.pop(name) for parts, _ in batches]) for name in names}
    return Batch(0, sum(length for _, length in batches), columns.__getitem__)


def joined_column(name: str, parts: list[Any]) -> Column:
    if isinstance(parts[0], Labels):
        return _joined_labels(parts)
    first, missing = parts[0], None
    if any(part.missing is not None for part in parts):
        missing = np.concatenate([part.absent() for part in parts])
    if first.ticks_per_day:
        values, ticks = _joined_times(name, parts)
        return Numbers(values, missing, ticks, None, first.duration, first.zone)
    values = np.concatenate([part.values for part in parts])
    joined = Numbers(values, missing)
    if len({part.values.dtype for part in parts}) > 1 or any(part.unrounded for part in parts):
        joined.unrounded = cache(lambda: _joined_labels(list(map(as_labels, parts))))
    if any(part.given for part in parts):
        joined.given = cache(
            lambda: np.concatenate([part.given() if part.given else part.values.astype(object) for part in parts])
        )
    return joined


def _joined_labels(parts: list[Labels]) -> Labels:
    known: dict[Any, int] = {}
    codes = np.concatenate([positions_in(known, part.levels.tolist())[part.codes] for part in parts])
    return Labels(codes, objects(list(known)), all(part.declared for part in parts))


def _joined_times(name: str, parts: list[Numbers]) -> tuple[Array, int]:
    """In the finest of their units that holds them all, and that unit's ticks per day."""
    for ticks in sorted({part.ticks_per_day for part in parts}, reverse=True):
        values = [held for part in parts if (held := _in_ticks(part, ticks)) is not None]
        if len(values) == len(parts):
            return np.concatenate(values), ticks
    raise too_fine(name)


def _in_ticks(part: Numbers, ticks: int) -> Array | None:
    if part.ticks_per_day == ticks:
        return part.values
    if part.ticks_per_day > ticks:
        whole, rest = np.divmod(part.values, part.ticks_per_day // ticks)
        return None if rest.any() else whole
    step = ticks // part.ticks_per_day
    return part.values * np.int64(step) if int(np.abs(part.values).max(initial=0)) * step < 2**63 else None
