"""Text cut into blocks of whole lines."""

import io
from collections.abc import Iterable, Iterator
from typing import IO

from betahat.kernels.lines import count_byte
from betahat.support.errors import LimitError

BLOCK_BYTES = 16 << 20
#: A block is read and decoded in parts, so that a few buffers serve in turn. Fresh memory costs more than reading does.
PART_BYTES = BLOCK_BYTES // 3
SAMPLE_BYTES = 64 << 10
MAX_LINE_BYTES = 32 << 20
_MOST_LINES_IN_A_CELL = 1000
_COLUMNS_TO_A_BLOCK, _MOST_WIDENING = 1000, 3


def widened(size: int, columns: int) -> int:
    """Each column that is read costs some Python in each block, so very many of them get larger blocks."""
    return size * min(1 + columns // _COLUMNS_TO_A_BLOCK, _MOST_WIDENING)


def read_blocks(stream: IO[bytes], size: int, name: str, *, quotes: bool, start: bytes) -> Iterator[bytes]:
    """With `quotes`, a block runs on to the end of a quoted cell, as far as counting quotes can tell.

    `start` is what has been read from the stream already.
    """
    while block := start + _whole_lines(stream, size, name):
        start = b""
        if quotes and b'"' in block and count_byte(block, '"') % 2:
            lines = [block]
            while len(lines) <= _MOST_LINES_IN_A_CELL and (line := _line(stream, name)):
                lines.append(line)
                if line.count(b'"') % 2:
                    break
            block = b"".join(lines)
        yield block


def count_lines(block: bytes) -> int:
    """The line ends, of any kind."""
    lone_returns = count_byte(block, "\r") - block.count(b"\r\n") if b"\r" in block else 0
    return count_byte(block, "\n") + lone_returns


def first_lines(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for block in blocks if count > 0 else ():
        if (lines := count_lines(block)) >= count:
            yield b"".join(block.splitlines(keepends=True)[:count])
            return
        count -= lines
        yield block


def last_lines(block: bytes) -> Iterator[bytes]:
    """From the last upward, as far as a sample reaches."""
    end, top = len(block), max(len(block) - SAMPLE_BYTES, 0)
    while end > top:
        start = max(block.rfind(b"\n", top, end - 1) + 1, top)
        lines = block[start:end].splitlines(keepends=True)
        is_cut = start == top > 0
        yield from reversed(lines[1:] if is_cut else lines)
        end = start


def _whole_lines(stream: IO[bytes], size: int, name: str) -> bytes:
    if not (isinstance(stream, io.BufferedReader) and stream.seekable()):
        return stream.read(size) + _line(stream, name)
    # Finding the edge first saves copying the block.
    start = stream.tell()
    stream.seek(start + size)
    size += len(_line(stream, name))
    stream.seek(start)
    return stream.read(size)


def _line(stream: IO[bytes], name: str) -> bytes:
    line = stream.readline(MAX_LINE_BYTES)
    if len(line) == MAX_LINE_BYTES:
        raise LimitError(f"{name} has a line of over {MAX_LINE_BYTES >> 20} MB. Check that it is a table.")
    return line
