"""Numbering the distinct values of a column of numbers."""

import numpy as np

from betahat.kernels.jit import array, kernel
from betahat.kernels.vector import address, peek_int32, peek_int64, poke, poke_int32
from betahat.support.arrays import Array, Codes, Floats, Integers


@kernel(array("int64"), array("int32"), array("int32"), array("int64"), *[int] * 4)
def _number(
    keys: Integers, codes: Codes, slots: Codes, seen: Integers, start: int, count: int, least: int, mix: int
) -> tuple[int, int]:
    """Open addressing from row `start` until `seen` is full. With `mix` 0, key - least is its own slot."""
    table, known, last = address(slots), address(seen), len(slots) - 1
    for r in range(start, len(keys)):
        key = keys[r]
        slot = ((key ^ (key >> 32)) * mix >> 32) & last if mix else key - least
        code = peek_int32(table + 4 * slot) - 1
        while mix and code >= 0 and peek_int64(known + 8 * code) != key:
            slot = (slot + 1) & last
            code = peek_int32(table + 4 * slot) - 1
        if code < 0:
            if count == len(seen):
                return r, count
            code = count
            count += 1
            poke(known + 8 * code, key)
            poke_int32(table + 4 * slot, count)
        poke_int32(address(codes) + 4 * r, code)
    return len(keys), count


def ordered_bits(values: Floats) -> Integers:
    """Integers in the order of the floats. The map is its own inverse."""
    bits = values.view(np.int64)
    return bits ^ ((bits >> 63) & (2**63 - 1))


def factorise(values: Array) -> tuple[Codes, Array]:
    """Each value's position among the distinct values, and those values in order of first appearance."""
    floating = values.dtype.kind == "f"
    # Adding zero gives -0.0 the bits of 0.0.
    keys = np.add(values, 0.0, dtype=np.float64).view(np.int64) if floating else np.ascontiguousarray(values, np.int64)
    length = len(keys)
    codes = np.empty(length, np.int32)
    least, most = (int(keys.min()), int(keys.max())) if length else (0, 0)
    if most - least <= 4 * length:
        seen = np.empty(min(length, most - least + 1), np.int64)
        _, count = _number(keys, codes, np.zeros(most - least + 1, np.int32), seen, 0, 0, least, 0)
    else:
        done, count, seen, mix = 0, 0, keys[:0], -0x61C8864680B583EB
        while done < length:
            known, seen = seen[:count], np.empty(max(8 * count, 1024), np.int64)
            slots = np.zeros(2 * len(seen), np.int32)
            _number(known, np.empty(count, np.int32), slots, seen, 0, 0, 0, mix)
            done, count = _number(keys, codes, slots, seen, done, count, 0, mix)
    return codes, (seen[:count].view(np.float64) if floating else seen[:count]).astype(values.dtype)


@kernel(*[array("int32")] * 4)
def _renumber(old: Codes, new: Codes, slots: Codes, seen: Codes) -> int:
    """Slots hold the new code plus 1, and the first is that of -1."""
    count = 0
    for r in range(len(old)):
        slot = address(slots) + 4 * (old[r] + 1)
        if peek_int32(slot) == 0 and old[r] >= 0:
            poke_int32(address(seen) + 4 * count, old[r])
            count += 1
            poke_int32(slot, count)
        poke_int32(address(new) + 4 * r, peek_int32(slot) - 1)
    return count


def renumbered(codes: Codes, size: int) -> tuple[Codes, Codes]:
    """`factorise` for codes that are known to be below `size`. A code of -1 stays."""
    new, seen = np.empty(len(codes), np.int32), np.empty(size, np.int32)
    count = _renumber(np.ascontiguousarray(codes, np.int32), new, np.zeros(size + 1, np.int32), seen)
    return new, seen[:count]


@kernel(array("int64"), array("int32"), int, array("int32"))
def _look_up(keys: Integers, table: Codes, least: int, codes: Codes) -> None:
    most = least + (len(table) - 1)
    for r in range(len(keys)):
        code = peek_int32(address(table) + 4 * (keys[r] - least)) if least <= keys[r] <= most else -1
        poke_int32(address(codes) + 4 * r, code)


def looked_up(values: Array, table: Codes, least: int) -> Codes:
    """For signed integers: the entries of a table that starts at `least`, or -1 beyond it."""
    codes = np.empty(len(values), np.int32)
    _look_up(np.ascontiguousarray(values, np.int64), table, least, codes)
    return codes
