"""Rows that another program produces anew for each pass, and so might produce differently."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from betahat.sources.base import NUMBER, Column, Field, Labels, MemorySource, Source
from betahat.sources.files.kept import KeptPass
from betahat.sources.selection import HeldBatches, HeldSource
from betahat.sources.streams import Piece, StreamSource
from betahat.support.arrays import Array
from betahat.support.errors import DataError, quoted

Frames = Generator[MemorySource, None, None]
#: Odd constants that spread the bits of a position, as in SplitMix64.
_STEP, _MIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


class _Seen(NamedTuple):
    """A column in one whole pass."""

    rows: int = 0
    digest: int = 0

    def then(self, column: Column, weights: Array) -> "_Seen":
        """`weights` are those of these rows' positions, so it depends on their order and not on where pieces end."""
        if isinstance(column, Labels):
            bits = np.array([*map(hash, column.levels.tolist()), 0], np.int64)[column.codes].view(np.uint64)
        else:
            values = column.values.astype(np.float64 if column.values.dtype.kind == "f" else np.int64, copy=False)
            bits = values.view(np.uint64)
            if column.may_be_absent and (absent := column.absent()).any():
                bits = np.where(absent, _STEP, bits)
        # A product keeps only its low bits, and round numbers differ only in their high ones.
        folded = bits >> np.uint64(32)
        folded ^= bits
        return _Seen(self.rows + len(bits), (self.digest + int(folded @ weights)) % 2**64)


def _weights(start: int, rows: int) -> Array:
    """Odd, so that a change of one value always shows."""
    mixed = np.arange(start + 1, start + rows + 1, dtype=np.uint64)
    for factor in _STEP, _MIX:
        mixed *= factor
        mixed ^= mixed >> np.uint64(30)
    mixed |= np.uint64(1)
    return mixed


class RerunSource(StreamSource):
    """No run is left open, since an open result may keep the user from their own connection."""

    def __init__(self, title: str, progress: bool | None) -> None:
        super().__init__(title, progress)
        with closing(self._run()) as frames:
            self._first = next(frames)
            is_whole = next(frames, None) is None
        self.names = self._first.names
        #: A short result has been read whole by now, and serves as the first pass.
        self._unused = [self._first] if is_whole else None
        self._fields: dict[str, Field] = {}
        self._seen: dict[str, _Seen] = {}
        self._expects_passes, self._may_keep = False, True
        self._kept: KeptPass | None = None

    @abstractmethod
    def _run(self) -> Frames:
        """At least one frame."""

    def _frames(self) -> Frames:
        yield from self._unused or self._run()

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        if unknown := self._learn(self._first, [name for name in names if name not in self._fields]):
            with closing(self._frames()) as frames:
                for frame in frames:
                    if not (unknown := self._learn(frame, unknown)):
                        break
        return tuple(self._fields.setdefault(name, NUMBER) for name in names)

    def _learn(self, frame: MemorySource, names: Sequence[str]) -> list[str]:
        """Gives back the columns whose kind this frame does not show. One without values passes for numbers."""
        for name, field in zip(names, frame.schema(names), strict=True):
            if field != NUMBER or not frame.column(name, 0, frame.length).absent().all():
                self._fields[name] = field
        return [name for name in names if name not in self._fields]

    def keep_for_replay(self) -> None:
        self._expects_passes = True

    def release(self) -> None:
        self._may_keep, self._kept = False, None

    def _kept_for(self, names: Sequence[str]) -> KeptPass | None:
        kept = self._kept
        return kept if kept and set(names) <= set(kept.names) else None

    def held(self, names: Sequence[str]) -> Source | None:
        return HeldBatches(self, names) if self._kept_for(names) else None

    def hold(self, names: Sequence[str]) -> Source | None:
        if (self._unused or self._expects_passes) and self._may_keep and not self._kept_for(names):
            self.keep_for_replay()
            with closing(self._keeping(names)) as pieces:
                for _ in takewhile(lambda _: self._may_keep, pieces):
                    pass
        return self.held(names)

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        if kept := self._kept_for(names):
            yield from kept.pieces(names)
        elif self._expects_passes and self._may_keep:
            yield from self._keeping(names)
        else:
            yield from self._run_pieces(names)

    def _keeping(self, names: Sequence[str]) -> Generator[Piece, None, None]:
        self.schema(names)
        # A first pass may need only some of the model's columns.
        kept = KeptPass(list(dict.fromkeys([*names, *self._fields])), may_spool=False)
        with closing(self._run_pieces(kept.names)) as pieces:
            for piece in map(kept.add, pieces):
                if not kept.is_whole:
                    self.release()
                yield piece
        self._kept = kept if self._may_keep else None

    def _run_pieces(self, names: Sequence[str]) -> Generator[Piece, None, None]:
        seen, start = dict.fromkeys(names, _Seen()), 0
        with closing(self._frames()) as frames:
            for frame in frames:
                frame.require(names)
                columns = {name: self._column(frame, name, start) for name in names}
                weights = _weights(start, frame.length)
                seen = {name: before.then(columns[name], weights) for name, before in seen.items()}
                start += frame.length
                yield Piece(frame.length, HeldSource(columns, frame.length).column)
        self._unused = None
        for name, now in seen.items():
            if (before := self._seen.setdefault(name, now)) != now:
                raise self._differs(name, before.rows, now.rows)

    def _column(self, frame: MemorySource, name: str, start: int) -> Column:
        (field,), column, known = frame.schema([name]), frame.column(name, 0, frame.length), self._fields[name]
        if field.words != known.words and not (absent := column.absent()).all():
            raise DataError(
                f"Column {quoted(name)} of {self._title} holds {field.words} in row {start + int(absent.argmin())} "
                f"(counting from 0), but {known.words} before. Give it one type, with CAST."
            )
        return column

    def _differs(self, name: str, before: int, now: int) -> DataError:
        how = f"the values of {quoted(name)} or their order" if before == now else f"{now:,} rows, after {before:,},"
        return DataError(
            f"The rows of {self._title} were not the same in a later pass: {how} show it. Add an ORDER BY that "
            "fixes the order of every row, and keep the data from changing, as in one transaction; or read them "
            "into a frame first."
        )
