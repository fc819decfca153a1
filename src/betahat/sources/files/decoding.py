"""A block of delimited text whose dialect is known, decoded by polars.

polars pads a short row and cuts a long one in silence, so the shape of the block is checked first.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.kernels.lines import Outline, Shape, outline_of, shape_of
from betahat.sources.files import quotes
from betahat.sources.files.grid import TEXT, Types
from betahat.sources.files.header import VALUE_START, is_bare_value
from betahat.support.arrays import Array, Mask
from betahat.support.classes import record

#: polars takes text that starts like this for a compressed file.
_ZLIB_MARKS = (b"x^", b"x\x01")
#: Stands in for points while polars reads decimal commas, or it would take 1.234 for a number near 1.
_HIDDEN_POINT = "\x02"
_FEW_BLANKS = 16
_NULL = pl.Series("0", [None])

Dtypes = Mapping[int, type[pl.DataType]]


@record(frozen=True)
class Dialect:
    sep: str
    quoting: bool
    #: The cells of the header, and those up to its last name.
    width: int
    named: int


class Decoded(NamedTuple):
    """The rows of a block that are not blank."""

    frame: pl.DataFrame
    #: How many lines of the block lie above each row.
    offsets: Callable[[], Array]
    line_count: int
    last_row: bytes
    has_unnamed_text: bool
    #: The type of each column, by position. A column of labels that was skipped has none.
    dtypes: Dtypes

    def columns_of_kind(self, *, text: bool) -> set[int]:
        return {position for position, dtype in self.dtypes.items() if (dtype is pl.String) == text}


class _Rows(NamedTuple):
    """The rows from the first that is not blank to the last."""

    start_byte: int
    filled: Mask
    #: With the blank rows after them.
    height: int
    #: polars counts the columns in the first row.
    first_cells: int
    offsets: Callable[[], Array]
    last: bytes
    has_unnamed: bool


def decode(block: bytes, dialect: Dialect, types: Types) -> Decoded | None:
    """None if some row is at fault, or its quotes are too odd for polars."""
    block, outline = _regular(block, dialect, any(reading.is_code for reading in types.values()))
    if outline.has_stray_quotes or not block:
        return None
    if not (rows := _even_rows(block, dialect, outline) or _measured_rows(block, dialect, outline)):
        return None
    read = {at: TEXT if reading.is_code and outline.has_leading_zeros else reading for at, reading in types.items()}
    if rows.has_unnamed:
        read[dialect.named] = TEXT
    skips_labels = len(read) > 1 and read.get(0, TEXT).only_words and not outline.has_letters_in_first_column
    if skips_labels:
        del read[0]
    parse = partial(_parse, block[rows.start_byte :], dialect.sep, outline.has_quotes, rows.first_cells)
    if (frame := parse(read)) is None:
        frame = parse(read := dict.fromkeys(read, TEXT))
    if frame is None or frame.height != rows.height:
        return None
    if rows.has_unnamed and _has_number(frame[str(dialect.named)]):
        return None
    frame = _only(frame, rows.filled)
    if skips_labels:
        frame.insert_column(0, _NULL.new_from_index(0, frame.height))
    return Decoded(frame, rows.offsets, outline.lines, rows.last, rows.has_unnamed, _dtypes(read))


def joined(parts: Sequence[Decoded], types: Types) -> Decoded:
    """Parts that hold text in the same columns. Each column is in one piece, which the checks and the fit share."""
    frames, dtypes = [part.frame for part in parts], parts[0].dtypes
    if any(part.dtypes != dtypes for part in parts):
        frames = [pl.concat([frame.select(map(str, types)) for frame in frames], how="vertical_relaxed")]
        dtypes = {at: type(dtype) for at, dtype in zip(types, frames[0].dtypes, strict=True) if dtype != pl.Null}
    *lines_above, line_count = accumulate((part.line_count for part in parts), initial=0)
    offsets = partial(_joined_offsets, [part.offsets for part in parts], lines_above)
    has_unnamed_text = any(part.has_unnamed_text for part in parts)
    frame = reduce(pl.DataFrame.vstack, frames).rechunk()
    return Decoded(frame, offsets, line_count, parts[-1].last_row, has_unnamed_text, dtypes)


def _joined_offsets(offsets: Sequence[Callable[[], Array]], lines_above: Sequence[int]) -> Array:
    return np.concatenate([own() + above for own, above in zip(offsets, lines_above, strict=True)])


def _even_rows(block: bytes, dialect: Dialect, outline: Outline) -> _Rows | None:
    """The usual block, whose rows need no measuring: a line each, with a cell for each name."""
    if outline.is_uneven or outline.lines > outline.rows or outline.blank_rows is None:
        return None
    filled = np.ones(outline.rows, bool)
    filled[outline.blank_rows] = False
    if dialect.sep == " " or not (filled[0] and filled[-1]):
        return None
    last = block[block.rfind(b"\n", 0, -1) + 1 :]
    return _Rows(0, filled, outline.rows, dialect.named, _places(filled), last, False)


def _measured_rows(block: bytes, dialect: Dialect, outline: Outline) -> _Rows | None:
    shape = shape_of(block, dialect.sep, outline)
    filled, used = shape.used > 0, int(shape.used.max())
    cells = shape.used if dialect.sep == " " else shape.cells
    if not used or used > dialect.width or (filled & (cells < dialect.named)).any():
        return None
    spans_lines = outline.lines > outline.rows
    if spans_lines and quotes.joins_rows(block, dialect.sep, dialect.named):
        return None
    first, last = int(filled.argmax()), len(filled) - 1 - int(filled[::-1].argmax())
    return _Rows(
        _start(shape, first),
        filled[first : last + 1],
        outline.rows - first,
        int(shape.cells[first]),
        np.append(np.int32(0), shape.line_ends[:-1])[filled].view if spans_lines else _places(filled),
        block[_start(shape, last) : shape.byte_ends[last]],
        used > dialect.named,
    )


def _only(frame: pl.DataFrame, filled: Mask) -> pl.DataFrame:
    blanks = np.flatnonzero(~filled)
    if len(blanks) > _FEW_BLANKS:
        return frame.head(len(filled)).filter(filled)
    edges = [-1, *blanks.tolist(), len(filled)]
    runs = [frame.slice(above + 1, below - above - 1) for above, below in pairwise(edges)]
    return reduce(pl.DataFrame.vstack, runs)


def _start(shape: Shape, row: int) -> int:
    return int(shape.byte_ends[row - 1]) if row else 0


def _places(filled: Mask) -> Callable[[], Array]:
    return partial(np.arange, len(filled)) if filled.all() else partial(_places_of_bits, np.packbits(filled))


def _places_of_bits(bits: Array) -> Array:
    return np.flatnonzero(np.unpackbits(bits))


def _regular(block: bytes, dialect: Dialect, has_codes: bool) -> tuple[bytes, Outline]:
    """The same cells on the same lines, as polars expects them, and their outline."""
    sep = dialect.sep
    outlined = partial(outline_of, sep=sep, width=dialect.named, quoting=dialect.quoting, has_codes=has_codes)
    if sep == " ":
        block = _single_spaced(_with_line_feeds(block), dialect.quoting)
    outline = outlined(block)
    if outline.has_lone_returns:
        block = _with_line_feeds(block)
        outline = outlined(block)
    if outline.has_stray_quotes:
        if sep != " " and (b' "' in block or b'" ' in block):
            trimmed = quotes.without_padding(block, sep)
            if not (trimmed_outline := outlined(trimmed)).has_stray_quotes:
                return trimmed, trimmed_outline
        if not quotes.opens_a_cell(block, sep):
            outline = outlined(block, quoting=False)
    return block, outline


def _with_line_feeds(block: bytes) -> bytes:
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _single_spaced(block: bytes, quoting: bool) -> bytes:
    """Aligned columns, without the spaces that follow a space or start a line."""
    data = np.frombuffer(block.replace(b"\t", b" "), np.uint8)
    kept = data != ord(" ")
    kept[1:] |= kept[:-1] & (data[:-1] != ord("\n"))
    if quoting and b'"' in block:
        kept |= np.logical_xor.accumulate(data == ord('"'))
    return data.compress(kept).tobytes()


def _dtypes(types: Types) -> Dtypes:
    """polars takes one decimal mark for all columns."""
    commas = any(reading.decimal_comma for reading in types.values())
    return {
        position: pl.String if commas and reading.dtype is pl.Float64 and not reading.decimal_comma else reading.dtype
        for position, reading in types.items()
    }


def _parse(block: bytes, sep: str, quoting: bool, fields: int, types: Types) -> pl.DataFrame | None:
    if block.startswith(_ZLIB_MARKS) or max(types) >= fields:
        return None
    commas = any(reading.decimal_comma for reading in types.values())
    dtypes = _dtypes(types)
    hides_points = commas and b"." in block
    if hides_points:
        if _HIDDEN_POINT.encode() in block:
            return None
        block = block.replace(b".", _HIDDEN_POINT.encode())
    missing = {
        str(position): reading.missing.replace(".", _HIDDEN_POINT) if hides_points else reading.missing
        for position, reading in types.items()
        if reading.missing
    }
    try:
        frame = pl.read_csv(
            block,
            has_header=False,
            separator=sep,
            quote_char='"' if quoting else None,
            schema={str(position): dtypes.get(position, pl.String) for position in range(fields)},
            columns=sorted(types),
            null_values=missing or None,
            decimal_comma=commas,
            truncate_ragged_lines=True,
        )
    except pl.exceptions.PolarsError:
        return None
    if hides_points:
        return frame.with_columns(pl.col(pl.String).str.replace_all(_HIDDEN_POINT, ".", literal=True))
    return frame


def _has_number(cells: pl.Series) -> bool:
    return any(map(is_bare_value, cells.filter(cells.str.contains(VALUE_START))))
