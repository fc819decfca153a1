"""A quick pass over rows in memory that sums the model's columns by cell, in float64."""

from collections.abc import Callable, Sequence

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Moments
from betahat.algebra.scaling import Scaling
from betahat.algebra.solution import Solution
from betahat.design.coding import Coding
from betahat.design.design import Design
from betahat.kernels.cell_sums import TableByCell, add_sums
from betahat.kernels.padded import padded_table
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Codes, Floats, Mask
from betahat.support.classes import record
from betahat.support.threads import together

_NONE = np.zeros(0)


def written_out(coding: Coding, chunk: Chunk, scaling: Scaling, wanted: Sequence[int]) -> Chunk:
    """A chunk of just these columns of the model, and its weights, in working units."""
    chunk.recode(coding.levels)
    chunk.columns = list(map(feed, coding.columns(chunk, scaling, wanted)))
    chunk.scale_weights(scaling)
    return chunk


@record()
class Centred:
    """How `cell_totals` can get a fit's columns, with M and the columns' lengths in the same terms."""

    chunk_of: Callable[[Batch], Chunk]
    centres: Floats
    rows: Floats
    lengths: Floats
    constant: bool
    effects: Sequence[TableByCell] = ()


@record()
class CellTotals:
    #: For each set of cells: cells × padded columns.
    tables: list[Floats]
    squares: float
    keep: Mask


def cell_totals(
    source: Source,
    chunk_of: Callable[[Batch], Chunk],
    centres: Floats,
    cells: Sequence[tuple[Codes, int]],
    *,
    loadings: Sequence[Floats | None] | None = None,
    constant: bool = False,
    effects: Sequence[TableByCell] = (),
    residual: Floats = _NONE,
    spreads: Floats | None = None,
) -> CellTotals:
    """Σ w·e·z for each of the cells, given as each row's code and their number; see `add_sums`.

    z is a 1 if `constant` is set, and then the chunk's columns less their centres. A row with code -1 is left out.
    With `loadings`, each set of cells that has some sums z times those.
    """
    batches = dict(enumerate(source.batches((), max(2**20 // len(centres), 4096))))
    count = len(batches)
    # Each part fills tables of its own. Their number depends on the data alone, so the result does too.
    most = 2 if 64 * sum(size for _, size in cells) > len(cells[0][0]) else 16
    step = -(-len(batches) // most)
    keep = np.empty(len(cells[0][0]), bool)

    def part(first: int) -> CellTotals:
        found = CellTotals([padded_table(size, len(centres) + constant) for _, size in cells], 0.0, keep)
        outputs = [
            TableByCell(codes, table, own)
            for (codes, _), table, own in zip(cells, found.tables, loadings or [None] * len(cells), strict=True)
        ]
        for number in range(first, min(first + step, count)):
            batch = source.attach(batches.pop(number))
            chunk, rows = chunk_of(batch), slice(batch.start, batch.start + batch.length)
            np.logical_and(chunk.keep, cells[0][0][rows] >= 0, out=keep[rows])
            found.squares += add_sums(
                chunk.columns if chunk.weights is None else [*chunk.columns, chunk.weights],
                centres,
                keep[rows],
                [each.of_rows(rows) for each in effects],
                [each.of_rows(rows) for each in outputs],
                residual,
                _NONE if spreads is None else spreads,
                constant=constant,
                weighted=chunk.weights is not None,
            )
        return found

    total, *parts = together(part, range(0, count, step), source.threads)
    for more in parts:
        total.squares += more.squares
        for table, addend in zip(total.tables, more.tables, strict=True):
            table += addend
    return total


def centred_columns(design: Design, coding: Coding, moments: Moments, solution: Solution) -> Centred | None:
    """For a model that absorbs nothing. None where its columns cannot be had in that form."""
    if moments.scaling or coding.intercept_first != list(range(coding.width)):
        return None
    constant, gram, rows = design.formula.intercept, coding.system(moments, shifted=False).gram, solution.rows
    means = np.zeros(coding.width + 1)
    if constant:
        means[1:] = (gram[0, 1:] / gram[0, 0]).hi
    squares = gram[np.diag_indices(len(means))] - gram[0] * means
    moved = rows.hi.copy()
    moved[:, 0] = (rows[:, 0] + (rows * means).sum(1)).hi

    def chunk_of(batch: Batch) -> Chunk:
        return written_out(coding, design.chunk(batch), moments.scaling, range(constant, coding.width + 1))

    return Centred(chunk_of, means[constant:], moved, np.sqrt(np.abs(squares.hi)), constant)
