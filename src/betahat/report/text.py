"""Blocks as text for a terminal of 80 columns."""

import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from betahat.report.document import Block, Bullets, Grid, Heading

WIDTH = 80


def printable(text: str) -> str:
    """With control characters spelt out, so that a user's text cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text
    )


def _wrapped(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _grid_lines(grid: Grid) -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in (grid.header, *grid.rows)]
    first, *widths = (max(map(_width, column)) for column in zip(*rows, strict=True))
    room = max(min(first, WIDTH - sum(widths) - 2 * len(widths)), 4)
    for label, *cells in rows:
        if _width(label) > room:
            yield _wrapped(label, later="  ")
            label = ""
        padded = (" " * (2 + width - _width(cell)) + cell for cell, width in zip(cells, widths, strict=True))
        yield (label + " " * (room - _width(label)) + "".join(padded)).rstrip()


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return _wrapped(block.text, later="  ") + "\n"
    if isinstance(block, Grid):
        return "\n".join(_grid_lines(block)) + "\n\n"
    if isinstance(block, Bullets):
        return "\n".join(_wrapped(item, "- ", "  ") for item in block.items) + "\n\n"
    return _wrapped(block.text) + "\n\n"


def as_text(blocks: Sequence[Block]) -> str:
    return "".join(map(_block, blocks)).rstrip()
