"""Columns that one pass has parsed, kept for later passes and calls while their files are unchanged."""

import os
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from betahat.sources.base import Column, Field, Labels
from betahat.sources.files.inputs import Input
from betahat.sources.selection import HeldSource
from betahat.sources.streams import Piece, Spool
from betahat.support.errors import DataError

#: For all files together.
MOST_BYTES = 192 << 20
_UNTELLING_BYTES = 1 << 20
#: A file can change without a new time for this long: a tick of the system's clock, or two seconds on FAT.
TICK_NANOSECONDS = 20 * 10**6
_COARSE_TICK_NANOSECONDS = 2 * 10**9 + TICK_NANOSECONDS


class Stamp(NamedTuple):
    path: str
    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @property
    def trusted_from(self) -> int:
        """The time after which any change to the file would show in its stamp."""
        tick = TICK_NANOSECONDS if self.modified % 10**9 else _COARSE_TICK_NANOSECONDS
        return max(self.modified, self.changed) + tick


class Stamps(NamedTuple):
    files: tuple[Stamp, ...]
    #: False if a file is so new that it could be rewritten under the same stamp.
    are_trusted: bool


def stamps_of(inputs: Sequence[Input]) -> Stamps | None:
    """None for pipes, and for files that are gone."""
    if any(type(source) is not Input for source in inputs):
        return None
    now = time.time_ns()
    try:
        files = tuple(_stamp(source.path) for source in inputs)
    except OSError:
        return None
    return Stamps(files, all(stamp.trusted_from < now for stamp in files))


def _stamp(path: str) -> Stamp:
    status = os.stat(path)
    return Stamp(path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class KeptPass:
    """The pieces of one pass: in memory while they fit and, where that is allowed, then in a temporary file."""

    def __init__(self, names: Sequence[str], *, may_spool: bool) -> None:
        self.names, self._may_spool = names, may_spool
        self.bytes, self.is_whole = 0, True
        #: What the pass found out besides the values.
        self.fields: Mapping[str, Field] = {}
        self.notes: Sequence[str] = ()
        self.warnings: Mapping[str, str] = {}
        #: The condition, or "" for none, if another might give other values.
        self.only_under: str | None = None
        self._held: list[Piece] = []
        self._spool: Spool | None = None
        self._spooled: list[Piece] = []
        self._reading = threading.Lock()

    @property
    def is_in_memory(self) -> bool:
        return self._spool is None

    def add(self, piece: Piece) -> Piece:
        """The same rows, with the columns that were converted to be kept."""
        if not self.is_whole:
            return piece
        columns = {name: piece.column(name, 0, piece.length) for name in self.names}
        piece = replace(piece, column=HeldSource(columns, piece.length).column)
        size = self.bytes + sum(map(_size, columns.values()))
        if self.is_in_memory and self._may_fit(size, piece.share):
            self._held.append(piece)
            self.bytes = size
            _make_room(size)
            return piece
        # A pass this large needs the memory that other files' columns hold.
        forget_all()
        if not (self._may_spool and self._write(piece)):
            self.is_whole, self._held, self._spool = False, [], None
        return piece

    def _may_fit(self, size: int, share: float | None) -> bool:
        """The share that has been read foretells the whole, once it is more than a few small files."""
        return size <= min(_UNTELLING_BYTES, MOST_BYTES) or size / (share or 1) <= MOST_BYTES

    def _write(self, piece: Piece) -> bool:
        """Without room on disk, the files are parsed again."""
        try:
            if self._spool is None:
                self._spool = Spool(as_written=False)
                self._spool.choose(self.names, ())
            self._spool.append(piece)
        except (DataError, OSError):
            return False
        self._spooled.append(replace(piece, column=HeldSource({}, 0).column))
        return True

    def pieces(self, names: Sequence[str]) -> Iterator[Piece]:
        yield from self._held
        for position, piece in enumerate(self._spooled):
            assert self._spool is not None
            with self._reading:
                column = self._spool.piece(position, names).column
            yield replace(piece, column=column)


def _size(column: Column) -> int:
    if isinstance(column, Labels):
        some = column.levels[:: len(column.levels) // 64 + 1].tolist()
        each = sum(map(sys.getsizeof, some)) // max(len(some), 1)
        return column.codes.nbytes + column.levels.nbytes + each * len(column.levels)
    # Decimals also hold on to their 128-bit values.
    exact = 16 * len(column.values) if column.given else 0
    return column.values.nbytes + exact + (0 if column.missing is None else column.missing.nbytes)


_MOST_PASSES = 16
#: From the least to the most recently used.
_passes: dict[Hashable, KeptPass] = {}


def recall(key: Hashable) -> KeptPass | None:
    if (kept := _passes.pop(key, None)) is not None:
        _passes[key] = kept
    return kept


def remember(key: Hashable, kept: KeptPass) -> None:
    _passes[key] = kept
    _make_room(0)


def forget_all() -> None:
    _passes.clear()


def _make_room(size: int) -> None:
    """Works on a copy, since other threads may be fitting too."""
    for age, (key, kept) in enumerate(reversed(list(_passes.items()))):
        size += kept.bytes
        if size > MOST_BYTES or age >= _MOST_PASSES:
            _passes.pop(key, None)
