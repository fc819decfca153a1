"""The shape of delimited text, found 64 bytes at a time with a bit for each byte. No cell is read here."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from betahat.kernels.jit import Function, array, helper, kernel
from betahat.kernels.tracing import I32, I64, Scalar, call, primitive
from betahat.kernels.vector import address, poke_int32
from betahat.support.arrays import Array, Codes

_WORD = 64
_BYTE, _BIT = ir.IntType(8), ir.IntType(1)
_BYTES = ir.VectorType(_BYTE, _WORD)
_TAB, _LINE_FEED, _RETURN, _SPACE, _QUOTE, _PLUS, _MINUS, _ZERO, _NINE, _BEFORE_LETTERS = b'\t\n\r "+-09@'
_MOST_BLANKS_LISTED = 4096


def _comparison(operator: str) -> Function:
    def bits(at: Scalar, byte: Scalar) -> Scalar:
        builder = at.builder
        first = builder.insert_element(_BYTES(None), builder.trunc(byte.value, _BYTE), I32(0))
        everywhere = builder.shuffle_vector(first, first, ir.VectorType(I32, _WORD)(None))
        found = builder.icmp_unsigned(operator, builder.load(at.pointer(_BYTES), align=1), everywhere)
        return Scalar(builder, builder.bitcast(found, I64))

    return primitive(int)(bits)


_equal, _above = _comparison("=="), _comparison(">")


@primitive(int)
def _count(bits: Scalar) -> Scalar:
    return Scalar(bits.builder, call(bits.builder, "llvm.ctpop.i64", I64, [bits.value]))


@primitive(int)
def _leading_zeros(bits: Scalar) -> Scalar:
    return Scalar(bits.builder, call(bits.builder, "llvm.ctlz.i64", I64, [bits.value, _BIT(0)]))


@helper
def _under_lowest(bits: int) -> int:
    """Every bit, if none is set."""
    return ~bits & (bits - 1)


@helper
def _following(bits: int, earlier: int) -> int:
    """The bytes that come just after these, given the same bits of the word before."""
    return (bits << 1) | ((earlier >> 63) & 1)


@helper
def _odd_so_far(bits: int) -> int:
    for power in range(6):
        bits ^= bits << (1 << power)
    return bits


@kernel(array("uint8"), int)
def _occurrences(data: Array, byte: int) -> int:
    count, whole = 0, len(data) - len(data) % _WORD
    for start in range(0, whole, _WORD):
        count += _count(_equal(address(data) + start, byte))
    for place in range(whole, len(data)):
        count += data[place] == byte
    return count


@helper
def _word_at(data: Array, tail: Array, start: int) -> int:
    """`tail` stands for the last word."""
    at: int = address(data) + start if start + _WORD <= len(data) else address(tail)
    return at


@helper
def _blanks(at: int, seps: int, quotes: int) -> int:
    spacing: int = _equal(at, _LINE_FEED) | _equal(at, _RETURN) | _equal(at, _SPACE) | _equal(at, _TAB)
    return spacing | seps | quotes


@helper
def _past_runs(starts: int, runs: int, carry: int) -> tuple[int, int]:
    """From each start, the first byte that is not in a run, and the carry for the next word.

    Adding a bit to a run of ones clears the run and sets the bit after it.
    """
    total = runs + (starts | carry)
    return total & ~runs, (((runs & (starts | carry)) | (runs & ~total)) >> 63) & 1


@kernel(array("uint8"), array("uint8"), int, int, int, int, array("int32"))
def _outline(
    data: Array, tail: Array, sep: int, quoting: int, width: int, has_codes: int, blank_rows: Codes
) -> tuple[int, int, int, int, int, int, int, int, int]:
    """`quoting` has every bit set, or none. Blank rows past `blank_rows` are only counted.

    No branch depends on where a row ends, since the processor could not foresee it.
    """
    rows = lines = blank_count = seps_seen = seps_above = uneven = strays = lone_returns = first_letters = 0
    inside = were_closing = were_returns = were_zeros = any_quotes = paddings = 0
    blank_carry = first_carry = cell_carry = 0
    were_edges = were_cell_ends = were_ends = -1
    for start in range(0, len(data) + 1, _WORD):
        at = _word_at(data, tail, start)
        feeds, returns, quotes = _equal(at, _LINE_FEED), _equal(at, _RETURN), _equal(at, _QUOTE) & quoting
        seps, ends, escaped = _equal(at, sep), feeds, 0
        if any_quotes := any_quotes | quotes:
            inside = _odd_so_far(quotes) ^ (inside >> 63)
            seps, ends = seps & ~inside, feeds & ~inside
            edges, after_closing = seps | ends | quotes, _following(quotes & ~inside, were_closing)
            strays |= (quotes & inside & ~_following(edges, were_edges)) | (after_closing & ~(edges | returns))
            were_closing, escaped = quotes & ~inside, quotes & after_closing
        lone_returns |= _following(returns, were_returns) & ~feeds
        blanks, row_starts = _blanks(at, seps, quotes), _following(ends, were_ends)
        if has_codes:
            before_figures = (blanks & ~(seps | ends)) | _equal(at, _MINUS) | _equal(at, _PLUS)
            firsts, cell_carry = _past_runs(_following(seps | ends, were_cell_ends), before_figures, cell_carry)
            zeros = firsts & _equal(at, _ZERO)
            paddings |= _following(zeros, were_zeros) & _above(at, _ZERO - 1) & ~_above(at, _NINE)
            were_cell_ends, were_zeros = seps | ends, zeros
        were_edges, were_returns, were_ends = seps | ends | quotes, returns, ends

        if not first_letters:
            letters = _above(at, _BEFORE_LETTERS) & ~seps
            past_figures, first_carry = _past_runs(row_starts, ~(seps | ends | letters), first_carry)
            first_letters = past_figures & letters
        past_blanks, blank_carry = _past_runs(row_starts, blanks & ~(ends | escaped), blank_carry)
        unlisted = blank_ends = past_blanks & ends
        while unlisted:
            slot = address(blank_rows) + 4 * min(blank_count, len(blank_rows) - 1)
            poke_int32(slot, rows + _count(ends & _under_lowest(unlisted)))
            blank_count, unlisted = blank_count + 1, unlisted & (unlisted - 1)

        rows, lines = rows + _count(ends), lines + _count(feeds)
        while True:
            for _ in range(2):
                end = ends & -ends
                in_row = (seps_seen + _count(seps & (end - 1)) - seps_above) * _count(end)
                uneven |= end & ~blank_ends & -int(in_row != width - 1)
                seps_above, ends = seps_above + in_row, ends ^ end
            if not ends:
                break
        seps_seen += _count(seps)
    strays |= inside >> 63
    return rows, lines, blank_count, uneven, strays, any_quotes, lone_returns, first_letters, paddings


@kernel(array("uint8"), array("uint8"), int, int, array("int32", 2))
def _measure(data: Array, tail: Array, sep: int, quoting: int, out: Codes) -> None:
    """Rows past `out` overwrite its last."""
    to, gap = address(out), 4 * out.shape[1]
    rows = lines = seps_in_row = used = inside = were_closing = 0
    for start in range(0, len(data) + 1, _WORD):
        at = _word_at(data, tail, start)
        feeds, quotes = _equal(at, _LINE_FEED), _equal(at, _QUOTE) & quoting
        inside = _odd_so_far(quotes) ^ (inside >> 63)
        seps, ends = _equal(at, sep) & ~inside, feeds & ~inside
        content = ~_blanks(at, seps, quotes) | (quotes & _following(quotes & ~inside, were_closing))
        were_closing, unseen = quotes & ~inside, -1
        while True:
            row = unseen & _under_lowest(ends)
            if content & row:
                under_last = (1 << (63 - _leading_zeros(content & row))) - 1
                used = seps_in_row + _count(seps & row & under_last) + 1
            seps_in_row += _count(seps & row)
            if not ends:
                break
            before, slot = _under_lowest(ends), to + 4 * min(rows, out.shape[1] - 1)
            poke_int32(slot, start + _count(before) + 1)
            poke_int32(slot + gap, lines + _count(feeds & before) + 1)
            poke_int32(slot + 2 * gap, seps_in_row + 1)
            poke_int32(slot + 3 * gap, used)
            rows, seps_in_row, used = rows + 1, 0, 0
            unseen, ends = ~before << 1, ends & (ends - 1)
        lines += _count(feeds)


class Outline(NamedTuple):
    """A block as a whole. Its rows include the blank ones."""

    rows: int
    lines: int
    #: None if there are many.
    blank_rows: Codes | None
    #: Whether some row that is not blank has more or fewer cells than expected.
    is_uneven: bool
    #: Whether some quote does not simply enclose a cell, in which case the rest means nothing.
    has_stray_quotes: bool
    has_quotes: bool
    has_lone_returns: bool
    has_letters_in_first_column: bool
    #: Whether some cell starts as 007 does. Only looked for if there are codes.
    has_leading_zeros: bool


class Shape(NamedTuple):
    """Each row of a block, blank ones included."""

    #: How many bytes, and how many lines, the block has up to the end of each row.
    byte_ends: Codes
    line_ends: Codes
    cells: Codes
    #: The cells up to the last that is not blank.
    used: Codes


def count_byte(block: bytes, character: str) -> int:
    """Many times faster than bytes.count, and other threads run meanwhile."""
    return int(_occurrences(np.frombuffer(block, np.uint8), ord(character)))


def outline_of(block: bytes, sep: str, width: int, *, quoting: bool, has_codes: bool) -> Outline:
    listed = np.empty(_MOST_BLANKS_LISTED, np.int32)
    rows, lines, blanks, *flags = _outline(
        *_words(block), ord(sep), -1 if quoting else 0, width, int(has_codes), listed
    )
    return Outline(rows, lines, listed[:blanks] if blanks <= len(listed) else None, *map(bool, flags))


def shape_of(block: bytes, sep: str, outline: Outline) -> Shape:
    """Takes a few times as long as the outline. The block must have a row, and no stray quotes."""
    out = np.empty((4, outline.rows), np.int32)
    _measure(*_words(block), ord(sep), -1 if outline.has_quotes else 0, out)
    return Shape(*out)


def _words(block: bytes) -> tuple[Array, Array]:
    """The bytes, and their last word with the line ended and padded."""
    last_word = block[len(block) - len(block) % _WORD :] + (b"" if block.endswith(b"\n") else b"\n")
    return np.frombuffer(block, np.uint8), np.frombuffer(last_word.ljust(_WORD), np.uint8)
