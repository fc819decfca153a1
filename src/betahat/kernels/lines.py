"""The shape of delimited text, found 64 bytes at a time with a bit for each byte. No cell is read here."""

from functools import partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.bits import WORDS, Bits
from betahat.kernels.jit import Function, array, helper, kernel
from betahat.kernels.tracing import I32, I64, Scalar, call, loop, primitive
from betahat.kernels.vector import address, poke, poke_int32
from betahat.support.arrays import Array, Codes

_WORD = 64
_BYTE, _BIT = ir.IntType(8), ir.IntType(1)
_BYTES = ir.VectorType(_BYTE, _WORD)
_TAB, _LINE_FEED, _RETURN, _SPACE, _QUOTE, _PLUS, _MINUS, _ZERO, _NINE, _BEFORE_LETTERS = b'\t\n\r "+-09@'
_MOST_BLANKS_LISTED = 4096

#: Bytes are classified so many words ahead, since a vector that is loaded right after its words would wait for them.
_WORDS_CLASSIFIED = 64
_CLASS_BYTES = 8 * _WORDS_CLASSIFIED
_FEEDS, _RETURNS, _QUOTES, _SEPS, _SPACES, _LETTERS, _SIGNS, _ZEROS, _DIGITS, _CLASSES = range(10)
# The rows of an outline's state: counts, flags in the order of `Outline`, the latest words, and slots for `Bits`.
_ROWS, _LINES, _QUOTES_SEEN = range(3)
_UNEVEN, _STRAYS, _ANY_QUOTES, _LONE_RETURNS, _FIRST_LETTERS, _PADDED_CODES = range(3, 9)
_ENDS, _BLANK_ENDS, _UNCHECKED, _FIRST_SLOT = range(9, 13)
_SLOTS = _FIRST_SLOT + 10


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
def _classify(at: int, sep: int, has_codes: int, to: int) -> None:
    """Writes a word for each class of bytes."""
    poke(to + _CLASS_BYTES * _FEEDS, _equal(at, _LINE_FEED))
    poke(to + _CLASS_BYTES * _RETURNS, _equal(at, _RETURN))
    poke(to + _CLASS_BYTES * _QUOTES, _equal(at, _QUOTE))
    poke(to + _CLASS_BYTES * _SEPS, _equal(at, sep))
    poke(to + _CLASS_BYTES * _SPACES, _equal(at, _SPACE) | _equal(at, _TAB))
    poke(to + _CLASS_BYTES * _LETTERS, _above(at, _BEFORE_LETTERS))
    if has_codes:
        poke(to + _CLASS_BYTES * _SIGNS, _equal(at, _MINUS) | _equal(at, _PLUS))
        poke(to + _CLASS_BYTES * _ZEROS, _equal(at, _ZERO))
        poke(to + _CLASS_BYTES * _DIGITS, _above(at, _ZERO - 1) & ~_above(at, _NINE))


@primitive(int)
def _outline_words(classes: Scalar, quoting: Scalar, seps_in_row: Scalar, state: Scalar) -> Scalar:
    """Adds the findings in eight words to the state. Not 0 if a blank row ends in them."""
    feeds, returns, quotes, seps, spaces, letters, signs, zeros, digits = (
        Bits.at(classes + _CLASS_BYTES * k) for k in range(_CLASSES)
    )
    slot = partial(next, (state + 8 * WORDS * k for k in range(_FIRST_SLOT, _SLOTS)))

    def place(finding: int) -> Scalar:
        return state + 8 * WORDS * finding

    def note(finding: int, bits: Bits) -> None:
        (Bits.at(place(finding)) | bits).store(place(finding))

    quotes = quotes & quoting
    inside = quotes.odd_so_far(place(_QUOTES_SEEN))
    seps, ends = seps & ~inside, feeds & ~inside
    # Negated twice, so that the first byte also counts as following one of these.
    row_starts, cell_starts = (~(~bits).following(slot()) for bits in (ends, seps | ends))
    after_closing = (quotes & ~inside).following(slot())
    opening_late = quotes & inside & ~(cell_starts | after_closing)
    note(_STRAYS, opening_late | (after_closing & ~(seps | ends | quotes | returns)))
    note(_ANY_QUOTES, quotes)
    note(_LONE_RETURNS, returns.following(slot()) & ~feeds)
    letters = letters & ~seps
    note(_FIRST_LETTERS, row_starts.past(~(seps | ends | letters), slot()) & letters)
    padding = (spaces | returns | feeds | quotes) & ~(seps | ends | (quotes & after_closing))
    note(_PADDED_CODES, (cell_starts.past(padding | signs, slot()) & zeros).following(slot()) & digits)
    for finding, bits in (_ROWS, ends), (_LINES, feeds):
        (Bits.at(place(finding)) + bits.counts()).store(place(finding))

    # At the end of each row with cells, the separators so far must be those of so many rows.
    full_ends = ends & ~row_starts.past(padding, slot())
    surplus = (seps.counts() - full_ends.counts() * seps_in_row).sums_before(slot())
    full_ends.store(place(_UNCHECKED))
    with loop(full_ends.counts().largest(), 1):
        left = Bits.at(place(_UNCHECKED))
        so_far = left ^ (left - 1)
        found = surplus + (seps & so_far).counts() - (full_ends & so_far).counts() * seps_in_row
        note(_UNEVEN, found & left.where("!=", 0))
        (left & ~so_far).store(place(_UNCHECKED))

    blank_ends = row_starts.past(padding | seps, slot()) & ends
    ends.store(place(_ENDS))
    blank_ends.store(place(_BLANK_ENDS))
    return blank_ends.largest()


@helper
def _list_blanks(state: Array, blank_rows: Codes, count: int) -> int:
    """Those that end in the latest words. Any past `blank_rows` are only counted."""
    rows = 0
    for word in range(WORDS):
        rows += state[_ROWS, word] - _count(state[_ENDS, word])
    for word in range(WORDS):
        ends, unlisted = state[_ENDS, word], state[_BLANK_ENDS, word]
        while unlisted:
            slot = address(blank_rows) + 4 * min(count, len(blank_rows) - 1)
            poke_int32(slot, rows + _count(ends & _under_lowest(unlisted)))
            count, unlisted = count + 1, unlisted & (unlisted - 1)
        rows += _count(ends)
    return count


@kernel(array("uint8"), array("uint8"), int, int, int, int, array("int64", 2), array("int64", 2), array("int32"))
def _outline(
    data: Array,
    tail: Array,
    sep: int,
    quoting: int,
    width: int,
    has_codes: int,
    classes: Array,
    state: Array,
    blank_rows: Codes,
) -> int:
    """Fills the state, and counts the blank rows. `quoting` has every bit set, or none."""
    blank_count, words = 0, len(data) // _WORD + 1
    for first in range(0, words, _WORDS_CLASSIFIED):
        count = min(words - first, _WORDS_CLASSIFIED)
        for word in range(count):
            _classify(_word_at(data, tail, _WORD * (first + word)), sep, has_codes, address(classes) + 8 * word)
        for word in range(count, _WORDS_CLASSIFIED):
            for kind in range(_CLASSES):
                poke(address(classes) + _CLASS_BYTES * kind + 8 * word, 0)
        for word in range(0, count, WORDS):
            if _outline_words(address(classes) + 8 * word, quoting, width - 1, address(state)):
                blank_count = _list_blanks(state, blank_rows, blank_count)
    return blank_count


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
    #: Whether some row has more or fewer cells than expected. A blank row with no separator has none to count.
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
    classes, state = (
        aligned_zeros(*shape).view(np.int64) for shape in ((_CLASSES, _WORDS_CLASSIFIED), (_SLOTS, WORDS))
    )
    blanks = _outline(*_words(block), ord(sep), -1 if quoting else 0, width, int(has_codes), classes, state, listed)
    state[_STRAYS] |= state[_QUOTES_SEEN] & 1
    rows, lines = state[[_ROWS, _LINES]].sum(1).tolist()
    flags = [bool(words.any()) for words in state[_UNEVEN : _PADDED_CODES + 1]]
    return Outline(rows, lines, listed[:blanks] if blanks <= len(listed) else None, *flags)


def shape_of(block: bytes, sep: str, outline: Outline) -> Shape:
    """Takes a few times as long as the outline. The block must have a row, and no stray quotes."""
    out = np.empty((4, outline.rows), np.int32)
    _measure(*_words(block), ord(sep), -1 if outline.has_quotes else 0, out)
    return Shape(*out)


def _words(block: bytes) -> tuple[Array, Array]:
    """The bytes, and their last word with the line ended and padded."""
    last_word = block[len(block) - len(block) % _WORD :] + (b"" if block.endswith(b"\n") else b"\n")
    return np.frombuffer(block, np.uint8), np.frombuffer(last_word.ljust(_WORD), np.uint8)
