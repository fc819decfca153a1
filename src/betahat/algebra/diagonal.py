"""Solving with one large factor among the terms, in time and memory that grow only as its levels do.

Its columns are orthogonal, so eliminating them first leaves a small system of the others. That gives the coefficients
and the diagonal of the inverse. M itself is dense, and follows the model's order: it is found if it is asked for.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.mixing import Mixing
from betahat.algebra.moments import Layout
from betahat.algebra.solution import Solution, System, solve
from betahat.kernels import eliminate as kernel
from betahat.kernels.double import Doubles
from betahat.support.arrays import Floats
from betahat.support.classes import record
from betahat.support.lazy import lazy

#: With no more levels than this, the whole solution costs little, and a second pass may need it.
FEW_LEVELS = 500
_FLOOR = math.sqrt(kernel.MOMENT_ERROR)


@record(frozen=True)
class Bordered:
    """A system whose columns in `span` are orthogonal and unshifted. Its `gram` has only the other columns' rows."""

    system: System
    span: slice
    diagonal: Doubles


class _DeferredRows(Doubles):
    """M, of which the responses' rows are at hand."""

    def __init__(self, responses: Doubles, whole: Callable[[], Solution]) -> None:
        self._responses, self._find_whole = responses, whole

    @lazy
    def whole(self) -> Solution:
        return self._find_whole()

    def __getattr__(self, name: str) -> Any:
        if name not in Doubles.__slots__:
            raise AttributeError(name)
        return getattr(self.whole.rows, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _DeferredRows, (self._responses, self._find_whole)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._responses.shape[1], self._responses.shape[1]

    def __getitem__(self, index: Any) -> Doubles:
        parts = index if isinstance(index, tuple) else (index,)
        first, *others = parts[1:] if len(parts) == 3 and parts[0] is Ellipsis else parts
        count, side = self._responses.shape
        wanted = np.arange(count - side, count)[first]
        if first is Ellipsis or (wanted < 0).any():
            return self.whole.rows[index]
        return self._responses[wanted][:, *others] if isinstance(first, slice) else self._responses[wanted, *others]


class _DiagonalSolution(Solution):
    """The pivots in its report are those of the order in which it was solved, and only say that a column is kept."""

    rows: _DeferredRows

    @property
    def pivots(self) -> Floats:
        return self.rows.whole.pivots

    def _multiples(self) -> Floats:
        return self.rows[-1, : self.terms].hi


def solve_bordered(bordered: Bordered, whole: Callable[[], Solution]) -> Solution | None:
    """None unless every column and residual is clearly more than rounding: that is for the `whole` solver to judge."""
    system, span, diagonal = bordered.system, bordered.span, bordered.diagonal
    terms, side = system.terms, system.gram.shape[1]
    others = np.delete(np.arange(side), span)
    count, means = terms - diagonal.shape[0], system.gram[:, span] / diagonal
    within = system.gram[:, others] - _between(means, diagonal)
    small = solve(System.bare(within, count, system.totals))
    if not (small.full_rank and small.response_squares.all()):
        return None
    rows = Doubles.zeros(len(others), side)
    rows[:, others], rows[:, span] = small.rows, -(means.T @ small.rows.T).T
    rows = _unshifting(system, side).of(rows)

    report = np.zeros((kernel.REPORTED, side))
    report[:, others], report[kernel.PIVOT, span] = small.report, diagonal.hi
    pivots = Doubles(*small.report[[kernel.PIVOT, kernel.PIVOT_LOW], :count, None])
    inverse = (rows[:count] * rows[:count] / pivots).sum()
    inverse[span] = inverse[span] + Doubles(1.0) / diagonal
    report[kernel.INVERSE], report[kernel.IDENTIFIED, :terms] = inverse.hi, 1.0
    squares = np.empty(side)
    squares[others], squares[span] = system.gram.hi[np.arange(len(others)), others], diagonal.hi
    if not _is_clear(system, np.abs(squares), np.abs(rows.hi[count:]), report):
        return None
    return _DiagonalSolution(_DeferredRows(rows[count:].map(np.copy), whole), report, terms, system.scaling)


def _between(means: Doubles, weights: Doubles) -> Doubles:
    """The weighted cross-products of the rows of `means`."""
    count, levels = means.shape
    chunk = Chunk(Layout.dense(count + 1), [feed(means[k]) for k in range(count)], np.ones(levels, bool), feed(weights))
    return chunk.moments(shift=False).unscaled().raw()[1:, 1:]


def _unshifting(system: System, side: int) -> Mixing:
    """From multiples of the shifted columns to those of the columns themselves."""
    every, shifted, anchors = np.arange(side), system.anchors[::2], system.anchors[1::2]
    factors = np.append(np.ones(side), -system.shift[shifted])
    return Mixing(np.append(every, anchors), np.append(every, shifted), factors, (side, side))


def _is_clear(system: System, squares: Floats, responses: Floats, report: Floats) -> bool:
    """Fill in the lengths and errors, as the solver defines them, and see whether it would keep every column."""
    terms, shifted, anchors = system.terms, system.anchors[::2], system.anchors[1::2]
    moved = np.bincount(shifted, system.shift[shifted] ** 2 * squares[anchors], len(squares))
    norms = np.sqrt(squares)
    lengths, sizes = norms + np.sqrt(moved), norms.copy()
    sizes[anchors[system.shift[shifted] != 0]] = 0.0
    noise = (system.noise[:, 0] + kernel.LAST_BIT) * lengths + system.noise[:, 1] * np.sqrt(system.totals)
    spreads, response_sizes = np.sqrt(report[kernel.INVERSE]), np.maximum(responses @ sizes, norms[terms:])
    tolerances = responses @ noise + _FLOOR * response_sizes
    report[kernel.LENGTH], report[kernel.TOLERANCE, terms:] = lengths, tolerances
    report[kernel.ERROR, terms:] = response_sizes * kernel.MOMENT_ERROR * (spreads @ sizes + 1)
    # In any order, no entry of M is more than its column's spread times the root of its row's pivot.
    columns_clear = kernel.MARGIN * spreads @ (noise + _FLOOR * norms) < 1
    return bool(columns_clear and (kernel.MARGIN * tolerances < np.sqrt(report[kernel.PIVOT, terms:])).all())
