"""Blocks as text for a terminal of 80 columns."""

import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from betahat.support.markup.document import Bullets, Element, Equations, Heading, Tabular
from betahat.support.markup.notation import Line, Ratio, Scripted

WIDTH = 80
#: The space between columns, and the room that labels keep before a table is split.
_GAP, _LEAST_LABEL = 2, 20
_LOWERED, _RAISED = str.maketrans("0123456789ij", "₀₁₂₃₄₅₆₇₈₉ᵢⱼ"), str.maketrans("-12", "⁻¹²")


def printable(text: str) -> str:
    """With control characters spelt out, so that a user's text cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def wrapped(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(printable(text), WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def _panels(widths: Sequence[int], labels: int) -> Iterator[list[int]]:
    """The columns after the first, in as many parts as the width needs. Each part repeats the labels."""
    repeated = list(range(1, labels))
    part = list(repeated)
    for column in range(labels, len(widths)):
        needed = min(widths[0], _LEAST_LABEL) + sum(_GAP + widths[k] for k in (*part, column))
        if needed > WIDTH and part != repeated:
            yield part
            part = list(repeated)
        part.append(column)
    yield part


def _padded(cell: str, width: int, side: str) -> str:
    space = " " * (width - _width(cell))
    if side == "center":
        return space[: len(space) // 2] + cell + space[len(space) // 2 :]
    return cell + space if side == "left" else space + cell


def _grid_lines(grid: Tabular) -> Iterator[str]:
    rows, sides = [[printable(cell) for cell in row] for row in (grid.header, *grid.rows)], grid.sides
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    if grid.narrower and sum(widths) + _GAP * (len(widths) - 1) > WIDTH:
        yield from _grid_lines(grid.narrower)
        return
    labels = next((k for k, side in enumerate(sides) if side != "left"), 1)
    for count, part in enumerate(_panels(widths, labels)):
        if count:
            yield ""
        taken = sum(_GAP + widths[k] for k in part)
        room = max(min(widths[0], WIDTH - taken), 4)
        for number, row in enumerate(rows, -1):
            label = row[0]
            if number in grid.rules:
                yield "-" * (room + taken)
            if number in grid.sections:
                yield from ("", wrapped(grid.sections[number], later="  "))
            if _width(label) > room:
                yield wrapped(label, later="  ")
                label = ""
            cells = [_padded(label, room, "left"), *(_padded(row[k], widths[k], sides[k]) for k in part)]
            yield (" " * _GAP).join(cells).rstrip()
    yield from map(wrapped, grid.footnotes)


def plain(line: Line) -> str:
    """Mathematics on one line."""
    text = ""
    for piece in line:
        if isinstance(piece, Ratio):
            parts = plain(piece.top), plain(piece.bottom)
            text += "/".join(f"({part})" if " " in part or "/" in part else part for part in parts)
        elif isinstance(piece, Scripted):
            text += piece.base + piece.below.translate(_LOWERED) + piece.above.translate(_RAISED)
        else:
            text += piece
    return text


def _block(block: Element) -> str:
    if isinstance(block, Heading):
        return wrapped(block.text, later="  ") + "\n"
    if isinstance(block, Tabular):
        return "\n".join(_grid_lines(block)) + "\n\n"
    if isinstance(block, Equations):
        # A minus that can be pasted into a program.
        lines = (plain(line).replace("−", "-") for line in block.lines)
        return "\n".join(wrapped(line, " " * 4, " " * 8) for line in lines) + "\n\n"
    if isinstance(block, Bullets):
        return "\n".join(wrapped(item, "- ", "  ") for item in block.items) + "\n\n"
    return wrapped(block.text) + "\n\n"


def as_text(blocks: Sequence[Element]) -> str:
    return "".join(map(_block, blocks)).rstrip()
