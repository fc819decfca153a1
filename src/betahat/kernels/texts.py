"""Numbering the distinct strings that lie end to end in a buffer.

Most labels have up to 16 bytes. Those are hashed and compared as two words, with no branch on their length.
"""

import numpy as np

from betahat.kernels.jit import array, inlined, kernel
from betahat.kernels.vector import address, peek_byte, peek_int32, peek_int64, poke, poke_int32
from betahat.support.arrays import Array, Codes, Integers

_MIX = -0x61C8864680B583EB
#: The fields that are kept of each distinct string, in bytes.
_FIRST_WORD, _SECOND_WORD, _LENGTH, _ROW, _RECORD = range(0, 40, 8)
_FIRST_ROOM, _GROWTH, _SLOTS_EACH = 2**13, 16, 4


@inlined
def _word(at: int, left: int, end: int) -> int:
    """Up to 8 of the bytes that are left in a string. Nothing is read from `end` on."""
    word = 0
    if at + 8 <= end:
        word = peek_int64(at)
    else:
        for k in range(end - at):
            word |= peek_byte(at + k) << 8 * k
    half = 4 * min(max(left, 0), 8)
    return word & ~(-1 << half << half)


@inlined
def _mixed(digest: int, word: int) -> int:
    product = (digest ^ word) * _MIX
    return product ^ (product >> 32 & 0xFFFFFFFF)


@inlined
def _tails_agree(one: int, other: int, length: int, end: int) -> bool:
    k = 16
    while k < length and _word(one + k, length - k, end) == _word(other + k, length - k, end):
        k += 8
    return k >= length


@kernel(array("uint8"), array("int64"), array("int32"), array("int32"), array("int64", 2))
def _number(data: Array, starts: Integers, codes: Codes, slots: Codes, seen: Integers) -> int:
    """Open addressing. Returns how many are distinct, or -1 if `seen` has no room for them."""
    text, table, last, count = address(data), address(slots), len(slots) - 1, 0
    end = text + len(data)
    for r in range(len(codes)):
        start = peek_int64(address(starts) + 8 * r)
        at, length = text + start, peek_int64(address(starts) + 8 * r + 8) - start
        first, second = _word(at, length, end), _word(at + 8, length - 8, end)
        digest = _mixed(_mixed(length << 56, first), second)
        for k in range(16, length, 8):
            digest = _mixed(digest, _word(at + k, length - k, end))
        slot = digest * _MIX >> 32 & last
        code = peek_int32(table + 4 * slot) - 1
        while code >= 0:
            known = address(seen) + _RECORD * code
            differs = (peek_int64(known + _FIRST_WORD) ^ first) | (peek_int64(known + _SECOND_WORD) ^ second)
            if not differs | (peek_int64(known + _LENGTH) ^ length) and (
                length <= 16 or _tails_agree(at, text + starts[peek_int64(known + _ROW)], length, end)
            ):
                break
            slot = (slot + 1) & last
            code = peek_int32(table + 4 * slot) - 1
        if code < 0:
            if count == len(seen):
                return -1
            code, known = count, address(seen) + _RECORD * count
            count += 1
            poke_int32(table + 4 * slot, count)
            poke(known + _FIRST_WORD, first)
            poke(known + _SECOND_WORD, second)
            poke(known + _LENGTH, length)
            poke(known + _ROW, r)
        poke_int32(address(codes) + 4 * r, code)
    return count


def numbered_strings(data: Array, starts: Integers) -> tuple[Codes, Integers]:
    """Each string's position among the distinct ones, in order of first appearance; and the first row of each.

    `starts` has each one's first byte in `data`, and then the end of the last.
    """
    codes, room = np.empty(len(starts) - 1, np.int32), _FIRST_ROOM
    while True:
        seen = np.empty((room, _RECORD // 8), np.int64)
        count = _number(data, starts, codes, np.zeros(_SLOTS_EACH * room, np.int32), seen)
        if count >= 0:
            return codes, seen[:count, _ROW // 8]
        room = min(_GROWTH * room, 1 << len(codes).bit_length())
