"""The one pass, and what its moments show before they are solved."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.folded import unfolded_columns
from betahat.algebra.moments import Moments
from betahat.design.design import Design, label
from betahat.design.screening import batch_moments
from betahat.kernels.double import Doubles
from betahat.sources.base import Source
from betahat.support.errors import DataError, NothingToFitError, counted, listing, quoted
from betahat.support.memory import memory_bytes
from betahat.support.threads import available_threads

#: With no more numeric columns than this, neither their zeros nor their cross-products' memory matter.
_NARROW = 16
#: Matrices of columns × columns floats: those of a running batch, and those that wait or are being merged.
_MATRICES_A_THREAD, _SHARED_MATRICES = 4, 10


def merged(design: Design, first: Moments, second: Moments) -> Moments:
    if first.levels != second.levels:
        design.refuse_too_wide([a | b for a, b in zip(first.levels, second.levels, strict=True)])
    return first + second


def accumulate(design: Design, source: Source, lead: int | None = None) -> Moments:
    """The one pass. The columns from `lead` on are folded."""
    if len(design.products) > _NARROW:
        from betahat.design.sparse_pass import sparse_moments

        if found := sparse_moments(design, source):
            return found if lead is None else _folded(found, lead)
        source = _within_memory(source, len(design.products))
    task, merge = partial(batch_moments, design, lead=lead), partial(merged, design)
    moments: Moments = source.reduce(design.names, task, merge, design.batch_rows)
    return moments


def _folded(moments: Moments, lead: int) -> Moments:
    side = len(moments.shift)
    return replace(moments, tables={(0, 0): moments.tables[0, 0][np.c_[:side], unfolded_columns(side, lead + 1)]})


def _within_memory(source: Source, columns: int) -> Source:
    """With fewer threads, if memory cannot hold the cross-products of a batch for each."""
    if (memory := memory_bytes()) is None:
        return source
    matrices = memory // (8 * columns**2)
    threads = max((matrices - _SHARED_MATRICES) // _MATRICES_A_THREAD, 1)
    if threads >= (source.threads or available_threads()):
        return source
    fewer = copy(source)
    fewer.threads = threads
    return fewer


def refuse_empty(moments: Moments) -> None:
    tally = moments.tally
    if not tally.used:
        why = listing([f"{count:,} with {reason}" for reason, count in tally.dropped.items()])
        left = f"All {counted(tally.rows, 'row')} were left out: {why}. Check those columns."
        raise NothingToFitError("There is nothing to fit. " + (left if tally.rows else "The data have no rows."))


def refuse_ids(design: Design, moments: Moments) -> None:
    for factor, levels in zip(design.factors, moments.levels, strict=False):
        if len(levels.values) > max(20, 0.9 * moments.tally.nobs):
            raise DataError(
                f"{quoted(label(factor))} has {len(levels.values):,} different values in {moments.tally.used:,} "
                "rows, so "
                "it looks like an id, or numbers stored as text, rather than a factor. Leave it out, or convert it."
            )


def total_squares(moments: Moments, centred: bool, column: Any = -1) -> Doubles:
    """Of a response or of several, about its mean or about zero, in working units."""
    sums, shift = moments.tables[0, 0], moments.shift[..., column]
    count, total, squares = sums[..., 0, 0 * column], sums[..., column, 0], moments.squares(column)
    return squares - total * total / count if centred else squares + (total * 2.0 + count * shift) * shift
