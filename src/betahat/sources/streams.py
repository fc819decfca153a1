"""Sources that arrive piece by piece: lazy frames, iterators of frames, and the base that files share."""

import json
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count
from typing import Any

import numpy as np
import polars as pl

from betahat.sources.base import (
    Batch,
    Column,
    Field,
    Labels,
    MemorySource,
    Numbers,
    Source,
    field_of_column,
    kind_of_column,
)
from betahat.sources.levels import labels_of_digits
from betahat.sources.polars_frame import PolarsSource, field_of
from betahat.sources.progress import ProgressBar
from betahat.sources.selection import taken
from betahat.support.arrays import Array
from betahat.support.classes import record
from betahat.support.errors import DataError, quoted

Place = Callable[[Sequence[int]], str]


@record(frozen=True, slots=True)
class Piece:
    """Consecutive rows in memory, and the share of the whole that ends with them."""

    length: int
    column: Callable[[str, int, int], Column]
    place: Place | None = None
    share: float | None = None


def frame_piece(frame: pl.DataFrame, place: Place | None = None, share: float | None = None) -> Piece:
    return Piece(frame.height, PolarsSource(frame).column, place, share)


@contextmanager
def polars_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise DataError(f"{failure}: {reason!r}.") from error


def collect_in_batches(frame: pl.LazyFrame, rows: int) -> Iterator[pl.DataFrame]:
    return iter(frame.collect_batches(chunk_size=rows, engine="streaming"))


class StreamSource(Source):
    """Cuts pieces into batches, shows progress, and refuses a pass that cannot be made."""

    def __init__(self, title: str, progress: bool | None) -> None:
        self._title, self._progress, self._started = title, progress, False

    @abstractmethod
    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        """One pass. The pieces may be of any size."""

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        if self._started and not self.replayable:
            raise DataError(
                f"This needs another pass over the rows, but {self._title} can be read only once. "
                "Save the rows to a file, or supply them again with data=."
            )
        names = list(dict.fromkeys(names))
        fields = dict(zip(names, self.schema(names), strict=True))
        self._started, done = True, 0
        with closing(ProgressBar(f"Reading {self._title}", self._progress)) as bar:
            for piece in self.pieces(names, rows):
                parts = -(-piece.length // rows)
                # An even number, which threads can share evenly.
                parts += parts % 2 if 1 < parts < piece.length else 0
                for part in range(parts):
                    start, stop = piece.length * part // parts, piece.length * (part + 1) // parts
                    place = piece.place and partial(_shifted_place, piece.place, start)
                    yield Batch(done + start, stop - start, partial(_load, piece, fields, start, stop), place)
                done += piece.length
                bar.update(done, piece.share)
        if not done:
            yield Batch(0, 0, lambda name: _blank(fields[name], 0))


def _shifted_place(place: Place, start: int, rows: Sequence[int]) -> str:
    return place([start + row for row in rows])


def _load(piece: Piece, fields: dict[str, Field], start: int, stop: int, name: str) -> Column:
    column = piece.column(name, start, stop)
    # A stretch with no values has no type of its own.
    if kind_of_column(column) != fields[name].kind and column.absent().all():
        return _blank(fields[name], stop - start)
    # The first zone holds for every row, so that a date in a formula is one moment.
    if isinstance(column, Numbers) and column.zone != fields[name].zone:
        return replace(column, zone=fields[name].zone)
    return column


def _blank(field: Field, length: int) -> Column:
    if field.kind == "label":
        return Labels(np.full(length, -1, np.int32), np.zeros(0, object))
    if field.kind == "time":
        return Numbers(np.zeros(length, np.int64), np.ones(length, bool), 1, None, field.duration, field.zone)
    return Numbers(np.full(length, np.nan))


class LazyFrameSource(StreamSource):
    """A polars query, run again for each pass on only the columns that the pass needs."""

    _FAILURE = "The lazy frame's query failed"
    _FEWEST_ROWS, _MOST_CELLS = 2**14, 2**23

    def __init__(self, lazy_frame: pl.LazyFrame, progress: bool | None = None) -> None:
        super().__init__("the lazy frame", progress)
        self._frame = lazy_frame
        with polars_errors(self._FAILURE):
            self._schema = lazy_frame.collect_schema()
        self.names = self._schema.names()

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return tuple(field_of(name, self._schema[name]) for name in names)

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        # By position, because polars reads a name such as ^x$ or * as a pattern.
        chosen = self._frame.select(pl.nth([self.names.index(name) for name in names or self.names[:1]]))
        # Each piece costs something for every column, so short batches of a wide model share one.
        rows = max(rows, min(self._FEWEST_ROWS, self._MOST_CELLS // max(len(names), 1)))
        with polars_errors(self._FAILURE):
            yield from map(frame_piece, collect_in_batches(chosen, rows))


class IteratorSource(StreamSource):
    """Frames one after another. A list can be passed over again; an iterator only if it is spooled."""

    def __init__(
        self,
        frames: Iterable[Any],
        open_frame: Callable[[Any], MemorySource],
        progress: bool | None = None,
        as_written: bool = False,
    ) -> None:
        super().__init__("an iterator of frames", progress)
        self._open, self._list = open_frame, frames if isinstance(frames, Sequence) else None
        self._rest = map(open_frame, frames)
        self._ahead: list[MemorySource] = []
        for frame in self._rest:
            self._ahead.append(frame)
            if frame.length:
                break
        if not self._ahead:
            raise DataError("There are no frames. If they come from an iterator, it may have been used up.")
        self._first = self._ahead[-1]
        self.names, self._as_written = self._first.names, as_written
        self.amend(replayable=self._list is not None, pandas=self._first.gives_pandas)
        self.amend(index_names=self._first.traits.index_names)
        self._unread = enumerate(chain(self._ahead, self._rest), 1)
        self._fields: dict[str, Field] = {}
        self._spool: Spool | None = None

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        unknown = [name for name in names if name not in self._fields]
        self._fields.update(zip(unknown, map(self._field, unknown, self._first.schema(unknown)), strict=True))
        return tuple(self._fields[name] for name in names)

    def _field(self, name: str, first: Field) -> Field:
        """A column with no values has no type to speak of, so in a list the first frame that has some decides."""
        if self._list is None or not self._first.length or not self._first.column(name, 0, 1).absent().all():
            return first
        for frame in map(self._open, self._list):
            if frame.length and name in frame.names and not frame.column(name, 0, frame.length).absent().all():
                return frame.schema([name])[0]
        return first

    def keep_for_replay(self) -> None:
        if not self.replayable and not self._started:
            self._spool = Spool(self._as_written)
            self.amend(replayable=True)

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        if self._list is not None:
            for number, frame in enumerate(map(self._open, self._list), 1):
                yield self._checked(frame, number, names, number / len(self._list))
        elif self._spool is None:
            for number, frame in self._unread:
                yield self._checked(frame, number, names)
        else:
            # Every column asked about so far is kept, since a first pass may need only some of them.
            kept = self._spool.choose(list(self._fields), names)
            for position in count():
                if position == len(self._spool):
                    if (following := next(self._unread, None)) is None:
                        return
                    self._spool.append(self._checked(following[1], following[0], kept))
                yield self._spool.piece(position, names)

    def _checked(self, frame: MemorySource, number: int, names: Sequence[str], share: float | None = None) -> Piece:
        if frame.length:
            try:
                frame.require(names)
            except DataError as error:
                raise DataError(f"Frame {number}: {error}") from None
            for name, field in zip(names, frame.schema(names), strict=True):
                earlier = self._fields[name]
                if field.words != earlier.words and not frame.column(name, 0, frame.length).absent().all():
                    raise DataError(
                        f"Column {quoted(name)} holds {field.words} in frame {number}, but {earlier.words} before. "
                        "Give it one type in every frame."
                    )
        return Piece(frame.length, frame.column, None, share)


class Spool:
    """Columns in a temporary file that has no name, so that nothing outlives the process."""

    def __init__(self, as_written: bool) -> None:
        """With `as_written`, decimals and fractions are kept too, in memory."""
        self._as_written = as_written
        self._file = tempfile.TemporaryFile(prefix="betahat-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._names: Sequence[str] | None = None
        self._pieces: list[tuple[int, dict[str, Callable[[], Column]]]] = []

    def __len__(self) -> int:
        return len(self._pieces)

    def choose(self, candidates: Sequence[str], needed: Sequence[str]) -> Sequence[str]:
        if self._names is None:
            self._names = candidates
        for name in needed:
            if name not in self._names:
                raise DataError(
                    f"Column {quoted(name)} was not kept from the iterator of frames, which can be read "
                    "only once. Supply the rows again with data=."
                )
        return self._names

    def append(self, piece: Piece) -> None:
        names = (self._names or ()) if piece.length else ()
        self._pieces.append((piece.length, {name: self._store(piece.column(name, 0, piece.length)) for name in names}))

    def piece(self, position: int, names: Sequence[str]) -> Piece:
        length, stored = self._pieces[position]
        columns = {name: stored[name]() for name in names if length}
        return Piece(length, lambda name, start, stop: taken(columns[name], slice(start, stop)))

    def _store(self, column: Column) -> Callable[[], Column]:
        if isinstance(column, Numbers):
            values, field = self._write(column.values), field_of_column(column)
            ticks, missing = column.ticks_per_day, None if column.missing is None else self._write(column.missing)
            unrounded = None if column.unrounded is None else self._store_exact(column.unrounded())
            given = column.given if self._as_written else None
            return lambda: Numbers(
                values(),
                missing() if missing else None,
                ticks,
                None,
                field.duration,
                field.zone,
                unrounded and unrounded(),
                given,
            )
        codes, declared = self._write(column.codes), column.declared
        if not all(type(level) is str for level in column.levels):
            levels = column.levels
            return lambda: Labels(codes(), levels, declared)
        text = self._write(np.frombuffer(json.dumps(column.levels.tolist()).encode(), np.uint8))
        return lambda: Labels(codes(), np.array(json.loads(text().tobytes()), object), declared)

    def _store_exact(self, labels: Labels) -> Callable[[], Callable[[], Labels]]:
        """The file is read as the piece is, by one thread. The digits are parsed only if levels are wanted."""
        codes, digits = self._write(labels.codes), self._write(labels.levels.astype(str).astype(bytes))
        return lambda: cache(partial(labels_of_digits, codes(), digits()))

    def _write(self, array: Array) -> Callable[[], Array]:
        try:
            offset = self._file.seek(0, 2)
            np.save(self._file, array, allow_pickle=False)
        except OSError as error:
            raise DataError(f"The frames cannot be kept on disk ({error}). Point TMPDIR at more space.") from None
        return partial(self._read, offset)

    def _read(self, offset: int) -> Array:
        self._file.seek(offset)
        array: Array = np.load(self._file, allow_pickle=False)
        return array
