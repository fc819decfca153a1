"""The moments of a sparse X, from its entries alone."""

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk
from betahat.algebra.moments import Layout, Moments
from betahat.algebra.scaling import Scaling
from betahat.design.design import Design
from betahat.design.screening import tallied
from betahat.design.values import NO_SHARE, input_error
from betahat.kernels.double import Doubles
from betahat.kernels.sparse import CrossProducts
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record
from betahat.support.memory import refuse_beyond_memory

#: With a larger share of entries than this, dense rows are quicker.
_MOST_DENSITY = 0.15
#: Columns that leave this range are left to the dense pass, which rescales them.
_LARGEST, _SMALLEST = 2.0**100, 2.0**-100
_BATCHES = 8


@record(frozen=True)
class SparseColumns:
    layout: Layout
    #: The model without these columns.
    rest: Design
    matrix: Any
    #: The largest size in each column.
    largest: Floats

    def moments(self, batch: Batch) -> Moments:
        chunk = self.rest.chunk(batch)
        return self.joined_to(tallied(self.rest, batch, chunk, chunk.moments()), chunk, batch.start)

    def joined_to(self, known: Moments, chunk: Chunk, start: int) -> Moments:
        """The model's moments, from those of a chunk of the rest that begins at this row."""
        matrix = self.matrix
        if known.tally.used < matrix.shape[0]:
            matrix = matrix[start + np.flatnonzero(chunk.keep)]
        (length, width), counts = matrix.shape, np.diff(matrix.indptr)
        values, shift = _shifted(matrix)
        responses, weights = chunk.as_summed(known)
        side, every = width + len(known.shift), np.arange(length, dtype=np.int32)
        rows = np.concatenate([every, matrix.indices, *[every] * len(responses)], dtype=np.int32)
        columns = np.arange(side, dtype=np.int32).repeat([length, *counts, *[length] * len(responses)])
        kept = [response[chunk.keep] for response in responses.values()]
        highs, lows = np.concatenate([np.ones(length), values, *(each.hi for each in kept)]), None
        if any(each.lo.any() for each in kept):
            lows = np.concatenate([np.zeros(length + len(values)), *(each.lo for each in kept)])
        products = CrossProducts(1, side)
        products.add(rows, columns, Doubles(highs, lows), None if weights is None else weights[chunk.keep], None)
        return replace(
            known,
            layout=self.layout,
            tables={(0, 0): products.total()[0]},
            shift=np.insert(known.shift, 1, shift),
            scaling=Scaling(np.insert(known.scaling.columns, 1, np.zeros(width, np.int64)), known.scaling.weights),
            noise=np.insert(known.noise, 1, _noise(matrix, self.largest), 0),
        )


def largest_entry(dtype: np.dtype) -> float:
    return _LARGEST if dtype.kind == "f" else 2.0**53


def sparse_columns(design: Design, source: Source) -> SparseColumns | None:
    """None unless the model's columns are those of a matrix with few entries, all of ordinary size."""
    names = design.plain_columns
    if not names or not source.length or (matrix := source.sparse(names)) is None:
        return None
    others = len(design.formula.responses) + 1
    if matrix.nnz / source.length + others > _MOST_DENSITY * (len(names) + others):
        return None
    sizes = np.abs(matrix.data, dtype=np.float64)
    largest = _by_column(np.maximum, sizes, matrix.indptr)
    if not ((largest < largest_entry(matrix.dtype)) & ((largest > _SMALLEST) | (largest == 0))).all():
        return None
    return SparseColumns(design.layout, design.without_terms(), matrix, largest)


def sparse_moments(design: Design, source: Source) -> Moments | None:
    if (columns := sparse_columns(design, source)) is None:
        return None
    length, width = columns.matrix.shape
    refuse_beyond_memory(6 * (width + len(design.formula.responses) + 1) ** 2, width + 1)
    # Each batch costs a look at every entry and a matrix of sums, so only a long, narrow matrix is divided.
    is_long = length > max(2**17, 16 * width**2)
    rows = length // _BATCHES + 1 if is_long else 4 * length
    moments: Moments = source.reduce(columns.rest.names, columns.moments, Moments.__add__, rows)
    return moments


def _by_column(operation: np.ufunc, values: Any, starts: Integers) -> Floats:
    filled, totals = np.diff(starts) > 0, np.zeros(len(starts) - 1)
    totals[filled] = operation.reduceat(values, starts[:-1][filled])
    return totals


def _shifted(matrix: Any) -> tuple[Floats, Floats]:
    """The entries, and what was taken from each column that is full and stays so near one value that it is exact."""
    values, shift = np.asarray(matrix.data, np.float64), np.zeros(matrix.shape[1])
    full = np.flatnonzero(np.diff(matrix.indptr) == max(matrix.shape[0], 1))
    values = values.copy() if len(full) else values
    for k in full:
        column = values[matrix.indptr[k] : matrix.indptr[k + 1]]
        if np.abs(column - column[0]).max() <= abs(column[0]) / 8:
            shift[k] = column[0]
            column -= shift[k]
    return values, shift


def _noise(matrix: Any, largest: Floats) -> Floats:
    """A column of whole numbers is exact."""
    noise = np.tile([0.0, 0.0, NO_SHARE], (matrix.shape[1], 1))
    if matrix.dtype.kind == "f":
        fractions = _by_column(np.logical_or, matrix.data != np.rint(matrix.data), matrix.indptr) > 0
        noise[fractions | (largest > 2.0 ** (np.finfo(matrix.dtype).nmant + 1)), 0] = input_error(matrix.dtype)
    return noise
