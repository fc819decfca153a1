"""A text file as blocks of whole lines in UTF-8, which end in LF or CRLF."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from betahat.sources.files.blocks import read_blocks
from betahat.sources.files.inputs import HEAD_BYTES, Input
from betahat.sources.files.kept import Stamps, stamps_of
from betahat.sources.files.options import setting
from betahat.support.errors import DataError, quoted

#: chardet has no option for the likelier language, and with no Latin letters around it an é passes for Greek.
_LATIN_HINT = b"the names are"
#: chardet knows these only at the start.
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"%PDF")
_FIGURES = b"0123456789.-"
_BETWEEN_CELLS = re.compile(rb"[,;\t\r\n]")
_AROUND_A_SIGN = re.compile(r"[-+()0-9.,\s]")


class TextFile:
    def __init__(self, source: Input, encoding: str | None) -> None:
        self._input, self.name = source, source.name
        #: None while all that has been read is ASCII. Loading chardet takes longer than a small fit.
        self._encoding = encoding
        self.notes: list[str] = []
        head = source.head()
        self.is_small = len(head) < HEAD_BYTES
        self._lines_end_in_cr = b"\r" in head and b"\n" not in head
        if encoding is None and (not head.isascii() or b"\0" in head):
            self._detect(head)

    @property
    def replayable(self) -> bool:
        return self._input.replayable

    def trusted_stamps(self) -> Stamps | None:
        """None for a pipe, and for a file that might change unseen."""
        stamps = stamps_of([self._input])
        return stamps if stamps and stamps.are_trusted else None

    def _detect(self, block: bytes) -> None:
        import chardet

        sample = _sample(block)
        era = chardet.EncodingEra.MODERN_WEB
        found = chardet.detect(sample, encoding_era=era, prefer_superset=True, max_bytes=len(sample))
        if found["encoding"] is None:
            raise self.not_text(found["mime_type"])
        self._encoding = codecs.lookup(found["encoding"]).name
        if not self._encoding.startswith("utf"):
            self.notes.append(
                f"{self.name} is not UTF-8, and was read as {found['encoding']}. If its letters look wrong, "
                f"name its encoding, as in {setting('encoding', 'cp1252')}."
            )

    def check_signs(self, column: str, cells: Iterable[str]) -> None:
        """A wrong guess at the encoding turns £5 into Ł5, and so a column of prices into a factor."""
        if not self.notes:
            return
        figures = [cell for cell in cells if re.search("[0-9]", cell)]
        signs = {_AROUND_A_SIGN.sub("", cell) for cell in figures} - {""}
        if len(signs) == 1 and (sign := signs.pop()).isalpha() and len(sign) == 1 and not sign.isascii():
            raise DataError(
                f"In {self.name}, column {quoted(column)} has numbers with {quoted(sign)}, which may be a currency "
                f"sign in another encoding than the one guessed ({self._encoding}). Save the file as UTF-8, or "
                f"name its encoding, as in {setting('encoding', 'cp1252')}."
            )

    def blocks(self, size: int, *, quotes: bool, skipped_lines: int = 0) -> Iterator[bytes]:
        undecided = self._encoding is None
        with self._stream() as stream:
            start = _skip_lines(iter(stream), skipped_lines)
            if not skipped_lines:
                start = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
            for block in read_blocks(stream, size, self.name, quotes=quotes, start=start):
                yield self._in_utf8(block) if undecided and not _is_ascii(block) else block

    def bodies(self, others: Sequence[Input], skipped_lines: int, most_bytes: int) -> list[bytes] | None:
        """What follows the first lines of other files, if those are the same as here, and all is UTF-8."""
        if self._encoding not in (None, "utf-8", "utf-8-sig"):
            return None
        head = b"".join(self._input.head().splitlines(keepends=True)[:skipped_lines])
        bodies = []
        for other in others:
            with other.stream() as stream:
                if stream.read(len(head)) != head or len(body := stream.read(most_bytes)) == most_bytes:
                    return None
            most_bytes -= len(body)
            bodies.append(body if body.endswith(b"\n") else body + b"\n")
        return bodies

    def _in_utf8(self, block: bytes) -> bytes:
        """A block of a file that began as ASCII."""
        if self._encoding is None:
            self._detect(block)
        return block if self._encoding in (None, "utf-8") else block.decode(self._encoding).encode()

    @contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        try:
            with self._input.stream() as stream:
                if self._encoding in (None, "utf-8", "utf-8-sig") and not self._lines_end_in_cr:
                    yield stream
                    return
                # Bytes whose encoding is still to be found pass through unchanged.
                errors = "strict" if self._encoding else "surrogateescape"
                with io.TextIOWrapper(stream, self._encoding or "ascii", errors) as decoded:
                    yield io.BufferedReader(_Encoder(decoded), 1 << 16)
        except UnicodeError:
            raise self._undecodable() from None

    def decode(self, block: bytes, first_line: int) -> str:
        try:
            return block.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._undecodable(first_line + block.count(b"\n", 0, error.start)) from None

    def _undecodable(self, line: int | None = None) -> DataError:
        place = f"{self.name}, line {line}" if line else self.name
        return DataError(
            f"{place} is not {self._encoding} text, or is truncated. "
            f"Save it as UTF-8, or name its encoding, as in {setting('encoding', 'cp1252')}."
        )

    def not_text(self, media_type: str | None = None) -> DataError:
        if media_type not in (None, "application/octet-stream"):
            return not_a_table(self.name, f"a file of type {media_type}")
        return DataError(
            f"{self.name} is not text: it seems to be a binary file, or is damaged. Save the data as CSV or "
            f"Parquet or, if it is text, name its encoding, as in {setting('encoding', 'utf-16')}."
        )


def _is_ascii(block: bytes) -> bool:
    """Three times as fast as bytes.isascii, and other threads run meanwhile."""
    return bool(np.frombuffer(block, np.int8).min(initial=0) == 0)


def is_utf8(block: bytes) -> bool:
    return _is_ascii(block) or "\ufffd" not in block.decode(errors="replace")


def _sample(block: bytes) -> bytes:
    """The distinct cells that are not ASCII. chardet expects prose, and is misled by figures and repetition."""
    first = int(np.argmax(np.frombuffer(block, np.int8) < 0))
    if b"\0" in block or block.startswith(_MARKS):
        return block[: first + HEAD_BYTES]
    start = max(block.rfind(end, 0, first) for end in (b"\n", b"\r")) + 1
    cells = _BETWEEN_CELLS.split(block[start : first + HEAD_BYTES])
    # One cell stands for all that differ only in their figures, as prices do.
    distinct = {cell.translate(None, _FIGURES): cell for cell in cells[:-1] if not cell.isascii()}
    # The last may end in the middle of a letter, so nothing is put after it.
    return b" ".join([_LATIN_HINT, *distinct.values(), cells[-1]])


def not_a_table(name: str, kind: str) -> DataError:
    return DataError(f"{name} is not text: it seems to be {kind}. Save the data as CSV or Parquet.")


class _Encoder(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text, self._rest = text, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or self._text.read(len(buffer)).encode(errors="surrogateescape")
        size = min(len(data), len(buffer))
        buffer[:size], self._rest = data[:size], data[size:]
        return size


def _skip_lines(stream: Iterator[bytes], count: int) -> bytes:
    """Returns what was read past them, which is something only where a lone CR ends a line."""
    lines: list[bytes] = []
    while len(lines) < count and (line := next(stream, b"")):
        lines += line.splitlines(keepends=True)
    return b"".join(lines[count:])
