"""Numbering the cells of long columns of text or objects, without a Python object or a call for each row."""

from collections import defaultdict
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from betahat.kernels.keys import factorise, renumbered
from betahat.kernels.texts import numbered_strings
from betahat.sources.base import Labels
from betahat.sources.levels import text_labels
from betahat.support.arrays import Array, Codes, Integers, Mask

#: Fewer rows do not repay loading a kernel.
MANY_ROWS = 10_000
_SAMPLE = 2000
#: Texts that are longer on average are hashed sooner by Python or Arrow, and without a copy of every cell.
#: Objects are measured in characters, and Arrow's cells in bytes, with their offsets.
_SHORT_OBJECT, _SHORT_IN_ARROW = 48, 40


def numbered_rows(keys: Array) -> tuple[Codes, Integers]:
    """Each key's position among the distinct ones, and a row of each."""
    codes, found = factorise(keys)
    rows = np.full(len(found), -1)
    for head in codes[:_SAMPLE], codes:
        if rows.min() < 0:
            rows[head] = np.arange(len(head))
    return codes, rows


def without_absent(codes: Codes, is_present: Mask) -> Codes:
    """With -1 for the values that stand for none, and the others numbered without gaps."""
    return codes if is_present.all() else np.where(is_present, np.cumsum(is_present) - 1, -1).astype(np.int32)[codes]


def pandas_labels(texts: Any) -> Labels:
    """From a pandas array of text."""
    is_in_arrow = getattr(texts.dtype, "storage", None) == "pyarrow"
    if len(texts) < MANY_ROWS or not is_in_arrow or texts.nbytes > _SHORT_IN_ARROW * len(texts):
        codes, found = texts.factorize()
        return text_labels(codes.astype(np.int32), np.asarray(found, object))
    chunks = texts.__arrow_array__().cast("large_string")
    whole = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    _, starts, data = whole.buffers()
    codes, firsts = numbered_strings(
        np.frombuffer(data or b"", np.uint8), np.frombuffer(starts, np.int64, len(whole) + 1, 8 * whole.offset)
    )
    if whole.null_count:
        # A missing cell has bytes too, which may be those of a level.
        present = np.flatnonzero(~texts.isna())
        firsts = np.empty_like(firsts)
        firsts[codes[present]] = present
        codes, used = renumbered(np.where(texts.isna(), np.int32(-1), codes), len(firsts))
        firsts = firsts[used]
    return text_labels(codes, whole.take(firsts).to_numpy(zero_copy_only=False))


def numbered_cells(values: Array) -> tuple[Codes, list[Any]]:
    """Each cell's position among the distinct ones, and those. TypeError if they cannot be hashed."""
    if len(values) >= MANY_ROWS and values.dtype.kind in "UO":
        values = np.ascontiguousarray(values)
        if values.dtype.kind == "U":
            codes, firsts = numbered_strings(values.view(np.uint8), values.itemsize * np.arange(len(values) + 1))
            return codes, values[firsts].tolist()
        # Cells that repeat are mostly the very same object, which is then hashed once.
        identities = np.frombuffer(values, np.intp)
        if 2 * len(factorise(identities[:_SAMPLE])[1]) < _SAMPLE:
            own, rows = numbered_rows(identities)
            codes, distinct = _by_hashing(values[rows].tolist())
            return own if len(distinct) == len(rows) else codes[own], distinct
        with suppress(TypeError, UnicodeEncodeError):
            if _are_short(values):
                # Text alone is numbered by its bytes, unless it holds what is meant to end each cell.
                data = np.frombuffer("\0".join([*values.tolist(), ""]).encode(), np.uint8)
                if len(ends := np.flatnonzero(data == 0)) == len(values):
                    codes, firsts = numbered_strings(data, np.append(0, ends + 1))
                    return codes, values[firsts].tolist()
    return _by_hashing(values.tolist())


def _are_short(texts: Array) -> bool:
    sample = texts[:: len(texts) // _SAMPLE].tolist()
    return sum(map(len, sample)) <= _SHORT_OBJECT * len(sample)


def _by_hashing(cells: list[Any]) -> tuple[Codes, list[Any]]:
    numbered: defaultdict[Any, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbered.__getitem__, cells), np.int32, len(cells)), list(numbered)
