"""Paths and pipes as streams of bytes, unpacked and, for text, in UTF-8."""

import glob
import io
import os
import select
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import IO, Any

from betahat.errors import DataError, UsageError, quoted, suggestion
from betahat.sources.files.options import File, setting

_HEAD_BYTES = 1 << 20
_WAIT_MILLISECONDS = 100
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_PACKERS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": _ZSTD, b"\xfd7zXZ": "lzma", b"BZh91AY": "bz2"}
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


class Input:
    """One file, which can be opened again and again."""

    replayable = True

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = path if path.isprintable() else repr(path)
        self._raw: IO[bytes] | None = None

    def open_raw(self) -> IO[bytes]:
        return open(self.path, "rb")

    def keep_for_replay(self) -> None:
        """A file needs no keeping."""

    def begin_pass(self) -> None:
        """Looks at the head are over: the next stream is read to its end."""

    def share_read(self) -> float | None:
        if self._raw is None or self._raw.closed:
            return 1.0
        return self._raw.tell() / (os.fstat(self._raw.fileno()).st_size or 1)

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        damage: tuple[type[Exception], ...] = ()
        try:
            with ExitStack() as stack:
                stream = self._raw = stack.enter_context(self.open_raw())
                if packer := _packer(stream):
                    module = import_module(packer)
                    own = getattr(module, "ZstdError", getattr(module, "LZMAError", zlib.error))
                    damage = (EOFError, OSError, own)
                    stream = stack.enter_context(module.open(stream, "rb"))
                yield stream
        except damage as error:
            raise DataError(f"{self.name} is truncated or damaged ({error}). Copy it again.") from None
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror or error}.") from None

    def head(self, size: int = _HEAD_BYTES) -> bytes:
        with self.stream() as stream:
            return stream.read(size) + stream.readline(size)

    def seekable_path(self) -> str:
        """A plain file with these bytes, for formats that keep their index at the end."""
        with self.stream() as stream:
            if stream is self._raw and type(self) is Input:
                return os.path.abspath(self.path)
            descriptor, path = tempfile.mkstemp(prefix="betahat-")
            weakref.finalize(self, os.unlink, path)
            with open(descriptor, "wb") as copy:
                shutil.copyfileobj(stream, copy)
            return path


class Pipe(Input):
    """Bytes that come once. What is read is kept on disk until the only pass begins, or for good."""

    replayable = False

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.name = "standard input" if path == "-" else self.name
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)
        self._kept = self._files.enter_context(tempfile.SpooledTemporaryFile(4 * _HEAD_BYTES))  # noqa: SIM115
        self._pipe: IO[bytes] | None = None
        self._keeping = True

    def open_raw(self) -> IO[bytes]:
        if self._pipe is None:
            self._pipe = _stdin() if self.path == "-" else self._files.enter_context(super().open_raw())
        return io.BufferedReader(_Replay(self._pipe, self._kept, self._keeping), 1 << 16)

    def keep_for_replay(self) -> None:
        self.replayable = self._keeping

    def begin_pass(self) -> None:
        self._keeping = self.replayable

    def share_read(self) -> None:
        return None


class _Replay(io.RawIOBase):
    def __init__(self, pipe: IO[bytes], kept: IO[bytes], keeping: bool) -> None:
        self._pipe, self._kept, self._keeping, self._position = pipe, kept, keeping, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._kept.seek(self._position)
        data = self._kept.read(len(buffer))
        if not data:
            data = _read_pipe(self._pipe, len(buffer))
            if self._keeping:
                self._kept.write(data)
        self._position = self._kept.tell()
        buffer[: len(data)] = data
        return len(data)


def _read_pipe(pipe: IO[bytes], size: int) -> bytes:
    """Waits in short spells, because a read misses a Ctrl-C that comes just before it or goes to another thread."""
    if sys.platform == "win32" or not isinstance(pipe, io.BufferedReader):
        return pipe.read(size)
    waiting, parts = select.poll(), []
    waiting.register(pipe, select.POLLIN)
    while size:
        if waiting.poll(_WAIT_MILLISECONDS):
            if not (part := pipe.read1(min(size, _HEAD_BYTES))):
                break
            parts.append(part)
            size -= len(part)
    return b"".join(parts)


def _stdin() -> IO[bytes]:
    if not hasattr(sys.stdin, "buffer") or sys.stdin.isatty():
        raise UsageError("'-' reads standard input, but nothing is piped in. Pipe a file in, or name one.")
    return sys.stdin.buffer


def _packer(stream: Any) -> str | None:
    start = stream.peek(8)
    return next((module for magic, module in _PACKERS.items() if start.startswith(magic)), None)


def find_inputs(file: File) -> list[Input]:
    paths = [path for pattern in file.paths for path in _expand(pattern)]
    seen: set[str] = set()
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            raise UsageError(f"{path!r} is named twice, so its rows would count twice. Name it once.")
        seen.add(real)
    return [Input(path) if path != "-" and os.path.isfile(path) else Pipe(path) for path in paths]


def _expand(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    if os.path.isdir(path) and path != "-":
        raise DataError(f"{pattern!r} is a folder. Name its files, as in {os.path.join(pattern, '*.csv')!r}.")
    if path == "-" or os.path.exists(path):
        return [path]
    if "://" in path:
        raise DataError(f"{quoted(pattern)} is an address, and only local files are read. Download it first.")
    try:
        if glob.escape(path) != path:
            # Excel leaves a lock file, ~$name.xlsx, beside each workbook that is open.
            found = [p for p in glob.glob(path, recursive=True) if not os.path.basename(p).startswith("~$")]
            if files := sorted(filter(os.path.isfile, found)):
                return files
            raise DataError(f"No file matches {pattern!r}. Check the folder and the pattern.")
        neighbours = sorted(os.listdir(os.path.dirname(path) or "."))
    except OSError:
        neighbours = []
    hint = suggestion(os.path.basename(path), neighbours, "files there")
    raise DataError(f"There is no file {pattern!r}. {hint}".strip())


class Text:
    """A text file as UTF-8 with LF or CRLF line ends."""

    def __init__(self, source: Input, encoding: str | None) -> None:
        self.input, self.name = source, source.name
        head = source.head()
        self.encoding = encoding or _encoding(head)
        self._as_it_is = self.encoding in ("utf-8", "utf-8-sig") and (b"\n" in head or b"\r" not in head)

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        try:
            with self.input.stream() as stream:
                if not self._as_it_is:
                    with io.TextIOWrapper(stream, self.encoding) as decoded:
                        yield io.BufferedReader(_Encoder(decoded), 1 << 16)
                else:
                    yield stream
        except UnicodeError:
            raise self.undecodable() from None

    def decode(self, block: bytes, first_line: int) -> str:
        try:
            return block.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.undecodable(first_line + block.count(b"\n", 0, error.start)) from None

    def undecodable(self, line: int | None = None) -> DataError:
        return DataError(
            f"{self.name}{f', line {line}' if line else ''} is not {self.encoding} text, or is truncated. "
            f"Save it as UTF-8, or name its encoding, as in {setting('encoding', 'cp1252')}."
        )


class _Encoder(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text, self._rest = text, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or self._text.read(len(buffer)).encode()
        size = min(len(data), len(buffer))
        buffer[:size], self._rest = data[:size], data[size:]
        return size


def _encoding(head: bytes) -> str:
    if head.isascii() and b"\0" not in head:
        return "utf-8"  # nothing to detect, and loading chardet takes longer than a small fit
    import chardet

    found = chardet.detect(head, include_encodings=_ENCODINGS, max_bytes=len(head))["encoding"]
    return (found or "utf-8").lower()
