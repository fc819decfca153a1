"""Loops over the levels of absorbed factors. The rows that share a level of the largest factor are a *run*."""

import numpy as np

from betahat.kernels.jit import array, helper, kernel
from betahat.kernels.shares import add_carefully
from betahat.kernels.vector import address, peek, peek_int32, peek_int64, poke, poke_byte, poke_int32
from betahat.support.arrays import Codes, Floats, Integers, Mask

#: Stands for a column of ones, such as the weights where there are none.
ONES = np.zeros(0)
#: How many entries `connect_within_runs` needs after the levels in its `sets`.
REMEMBERED = 2**12


@kernel(array("int32"), array("boolean"), array("int64"))
def _count_levels(codes: Codes, keep: Mask, counts: Integers) -> None:
    for r in range(len(codes)):
        if keep[r]:
            poke(address(counts) + 8 * codes[r], counts[codes[r]] + 1)


def level_counts(codes: Codes, keep: Mask, size: int) -> Integers:
    """Of the rows that are kept."""
    counts = np.zeros(size, np.int64)
    _count_levels(codes, keep, counts)
    return counts


@kernel(array("int32", 2), array("int64"), array("boolean"), array("boolean"), array("int64", 2), array("int64"))
def drop_singletons(
    codes: Codes, firsts: Integers, keep: Mask, single: Mask, tallies: Integers, queue: Integers
) -> None:
    """Clear rows that are alone in a level, until none is. Only rows marked `single` stand for one observation.

    Factor f's levels start at firsts[f]. A level's tally is its number of rows and the XOR of their numbers,
    which names the last one left.
    """
    factors, length = codes.shape
    for f in range(factors):
        for r in range(length):
            if keep[r]:
                at = address(tallies) + 16 * (firsts[f] + codes[f, r])
                poke(at, peek_int64(at) + 1)
                poke(at + 8, peek_int64(at + 8) ^ r)
    waiting = 0
    for level in range(len(tallies)):
        if tallies[level, 0] == 1:
            poke(address(queue) + 8 * waiting, level)
            waiting += 1
    while waiting:
        waiting -= 1
        alone = address(tallies) + 16 * peek_int64(address(queue) + 8 * waiting)
        r = peek_int64(alone + 8)
        if peek_int64(alone) == 1 and single[r]:
            poke_byte(address(keep) + r, 0)
            for f in range(factors):
                at = address(tallies) + 16 * (firsts[f] + codes[f, r])
                poke(at, peek_int64(at) - 1)
                poke(at + 8, peek_int64(at + 8) ^ r)
                if peek_int64(at) == 1:
                    poke(address(queue) + 8 * waiting, firsts[f] + codes[f, r])
                    waiting += 1


@helper
def _root(parents: int, level: int) -> int:
    while peek_int32(parents + 4 * level) != level:
        above = peek_int32(parents + 4 * peek_int32(parents + 4 * level))
        poke_int32(parents + 4 * level, above)
        level = above
    return level


@kernel(*[array("int32")] * 4)
def connect(larger: Codes, smaller: Codes, partner: Codes, sets: Codes) -> int:
    """Join the smaller factor's levels that share a level of the larger, and count the connected sets.

    `sets` starts as 0, 1, 2... and ends as each level's set. `partner` starts as -1, and ends as some level of the
    smaller for each of the larger, unless all are found to be connected first. Rows with code -1 are skipped.
    """
    count, parents = len(sets), address(sets)
    for r in range(len(larger)):
        if count == 1:
            break
        if larger[r] >= 0:
            other = peek_int32(address(partner) + 4 * larger[r])
            if other < 0:
                poke_int32(address(partner) + 4 * larger[r], smaller[r])
            elif other != smaller[r]:
                a, b = _root(parents, other), _root(parents, smaller[r])
                poke_int32(parents + 4 * max(a, b), min(a, b))
                count -= a != b
    for level in range(len(sets)):
        poke_int32(parents + 4 * level, _root(parents, level))
    return count


@kernel(array("int64"), array("int32", 2), int, array("int64"), array("int32"), int)
def connect_within_runs(starts: Integers, codes: Codes, line: int, others: Integers, sets: Codes, count: int) -> int:
    """Join the line's levels in rows of one run that agree in the `others` lines, until `count` joins are made.

    Return how many are still to be made. Some pairs are missed, since the rows are remembered by a hash.
    """
    latest, parents = address(sets) + 4 * (len(sets) - REMEMBERED), address(sets)
    for run in range(len(starts) - 1):
        for r in range(starts[run], starts[run + 1]):
            key = 0
            for f in others:
                key = (key + codes[f, r]) * 40503 & 0xFFFFFFFF
            at = latest + 4 * ((key ^ key >> 13) & (REMEMBERED - 1))
            earlier = starts[run] + peek_int32(at)
            poke_int32(at, r - starts[run])
            agree = starts[run] <= earlier < r
            for f in others:
                agree = agree and codes[f, earlier] == codes[f, r]
            if agree:
                a, b = _root(parents, codes[line, earlier]), _root(parents, codes[line, r])
                poke_int32(parents + 4 * max(a, b), min(a, b))
                count -= a != b
        if count == 0:
            break
    return count


@kernel(array("int32"), array("int64"), array("int32"), array("int32"), array("float64"), array("float64"), int)
def into_runs(
    largest: Codes,
    places: Integers,
    codes: Codes,
    out: Codes,
    weights: Floats,
    weights_out: Floats,
    first: int,
) -> None:
    """Sort any codes plus `first`, and any weights, by the largest factor. `places` starts as where runs begin."""
    for r in range(len(largest)):
        if largest[r] >= 0:
            at = address(places) + 8 * largest[r]
            place = peek_int64(at)
            poke(at, place + 1)
            if len(codes):
                poke_int32(address(out) + 4 * place, codes[r] + first)
            if len(weights):
                poke(address(weights_out) + 8 * place, weights[r])


@kernel(array("int32"), *[array("float64")] * 3)
def _from_anchors(codes: Codes, values: Floats, anchors: Floats, out: Floats) -> float:
    widest = 0.0
    for r in range(len(codes)):
        difference = 0.0
        if codes[r] >= 0:
            at = address(anchors) + 8 * codes[r]
            if peek(at) != peek(at):
                poke(at, values[r])
            difference = values[r] - peek(at)
            widest = max(widest, abs(difference))
        poke(address(out) + 8 * r, difference)
    return widest


def from_anchors(codes: Codes, values: Floats, size: int) -> tuple[Floats, Floats, float]:
    """Each level's first value; each row's difference from it, or 0 for code -1; and the largest of those."""
    anchors, differences = np.full(size, np.nan), np.empty(len(codes))
    return anchors, differences, _from_anchors(codes, values, anchors, differences)


@kernel(array("int32"), *[array("float64")] * 3, array("float64", 2))
def _level_products(codes: Codes, weights: Floats, left: Floats, right: Floats, sums: Floats) -> None:
    for r in range(len(codes)):
        if codes[r] >= 0:
            product = left[r] * (right[r] if len(right) else 1.0) * (weights[r] if len(weights) else 1.0)
            add_carefully(address(sums) + 16 * codes[r], product)


def level_products(codes: Codes, weights: Floats, left: Floats, right: Floats, size: int) -> Floats:
    """Σ weight·left·right in each level. The weights or `right` may be ONES."""
    sums = np.zeros((size, 2))
    _level_products(codes, weights, left, right, sums)
    return sums[:, 0] + sums[:, 1]


@kernel(array("int32"), *[array("float64")] * 3)
def shift_and_scale(codes: Codes, values: Floats, shifts: Floats, scales: Floats) -> None:
    """In place, by each row's level. The scales may be ONES."""
    for r in range(len(codes)):
        if codes[r] >= 0:
            poke(address(values) + 8 * r, (values[r] - shifts[codes[r]]) * (scales[codes[r]] if len(scales) else 1.0))


@kernel(array("int64"), array("int32"), *[array("float64")] * 4, array("int64"), array("int32"), array("float64"))
def links(
    starts: Integers,
    codes: Codes,
    weights: Floats,
    totals: Floats,
    scratch: Floats,
    diagonal: Floats,
    ends: Integers,
    levels: Codes,
    shares: Floats,
) -> None:
    """For each run that touches several levels of a factor, those levels and their weights, as a sparse row.

    Also the diagonal of that factor's block of the reduced system.
    """
    found = 0
    for run in range(len(starts) - 1):
        first = found
        for r in range(starts[run], starts[run + 1]):
            at = address(scratch) + 8 * codes[r]
            poke_int32(address(levels) + 4 * found, codes[r])
            found += peek(at) == 0
            poke(at, peek(at) + (weights[r] if len(weights) else 1.0))
        several, inverse = found - first > 1, 1 / totals[run]
        for k in range(first, found):
            offset = 8 * peek_int32(address(levels) + 4 * k)
            share = peek(address(scratch) + offset)
            poke(address(scratch) + offset, 0.0)
            poke(address(shares) + 8 * k, share)
            poke(
                address(diagonal) + offset,
                peek(address(diagonal) + offset) + several * share * (1 - share * inverse),
            )
        found = found if several else first
        poke(address(ends) + 8 * (run + 1), found)
