"""Rows for passes that only sum over them, whitened by a float64 matrix product where that costs no digits.

Columns are centred first, since it is mostly their means that cancel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.algebra.chunk import Chunk
from betahat.algebra.folded import diagonal_at
from betahat.algebra.narrow import banded, mixed
from betahat.kernels.double import Doubles
from betahat.kernels.products import TrianglesByCell
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.sources.base import Batch
from betahat.sources.selection import subset
from betahat.support.arrays import Floats, Mask
from betahat.support.classes import record
from betahat.support.lazy import lazy

RowsOf = Callable[[Stack, Batch], Rows[Stack]]

#: How many times longer than a coordinate or a residual its terms may be. Each row then keeps 14 digits.
_MOST_CANCELLATION = 30
#: With fewer rows or columns, double-double is as quick.
_MANY_ROWS, _MANY_COLUMNS = 5000, 15
#: In groups it must look up each row's coefficients, so fewer columns are enough, and fewer still in long groups.
_MANY_IN_GROUPS, _MANY_IN_LONG_GROUPS, _LONG_GROUP = 8, 5, 500
#: With this many columns, it is slow on any number of rows.
_WIDE = 150
#: Over runs of this many rows, a value is repeated sooner than it is looked up.
_LONG_RUN = 16
#: Groups that hold up to this share of the rows may be left to double-double.
_MOST_EXCEPTED = 0.25


@record(frozen=True)
class _Plan:
    """With groups, its arrays have a first axis for them."""

    #: Of the model's columns and then the responses, those that are multiplied: all, or those of no factor.
    columns: Sequence[int]
    #: Of those; 0 for the constant, and for all if there is none.
    means: Floats
    #: About the means.
    squares: Floats
    #: Combinations of X's centred columns: the coordinates, and what turns each centred response into its residual.
    whitener: Floats
    #: None if too much would cancel, or factors are looked up.
    negated_fit: Floats | None
    #: What those add to the coordinates. That is found sooner than dummies are multiplied.
    of_factors: Callable[[Chunk], Floats] | None = None
    #: The few groups in which too much would cancel, if there are any.
    exceptions: Mask | None = None


def quick_rows(stack: Stack) -> RowsOf:
    """What makes the rows of each batch."""
    if stack.own_rows or (plan := _plan(stack)) is None:
        return Rows
    if not stack.groups:
        return partial(_QuickRows, plan)
    combinations = plan.whitener if plan.negated_fit is None else np.hstack([plan.whitener, plan.negated_fit])
    return partial(_QuickGroupRows, TrianglesByCell(combinations), plan)


class Centring(NamedTuple):
    """Rows whose basis is X's columns, only centred. Sums of it can be whitened afterwards."""

    rows_of: RowsOf
    whitener: Floats
    #: Of the centred columns.
    squares: Floats


def centring(stack: Stack) -> Centring | None:
    """For one fit of many numeric columns, if little cancels."""
    is_plain = stack.is_single and stack.solution.full_rank and not stack.design.factors
    if not is_plain or (plan := _plan(stack)) is None:
        return None
    return Centring(partial(_CentredRows, plan), plan.whitener, plan.squares[: stack.coding.width])


def _plan(stack: Stack) -> _Plan | None:
    moments, width = stack.moments, stack.coding.width
    plain = [
        k for coded in stack.coding.terms if not stack.design.factors_of(coded.term) for k in range(width)[coded.span]
    ]
    is_wide = len(plain) >= _MANY_COLUMNS
    if stack.groups:
        are_long = moments.tally.used >= _LONG_GROUP * stack.group_count
        is_wide = width >= (_MANY_IN_LONG_GROUPS if are_long else _MANY_IN_GROUPS)
    is_large = is_wide and (moments.tally.used >= _MANY_ROWS or len(plain) >= _WIDE)
    if not is_large or stack.absorber or moments.scaling:
        return None
    gram = stack.coding.system(stack.moments, shifted=False).gram
    sums, centres = gram[..., 0], Doubles.zeros(*gram.shape[:-1])
    if stack.design.formula.intercept and stack.coding.intercept_first[0] == 0:
        totals = sums[..., :1]
        centres[..., 1:] = sums[..., 1:] / (totals + (totals.hi == 0) * 1.0)
    squares = np.abs((diagonal_at(gram, np.arange(gram.shape[-2])) - sums * centres).hi)
    if len(plain) < width and not stack.groups:
        return _beside_factors(stack, plain, centres.hi, squares)

    of_x = stack.whitener.hi[..., :width]
    whitener, terms = _on_centred(of_x, centres, squares)
    if centres.hi.any():
        whitener[..., 0, 0] = of_x[..., 0, 0]
    cancels = np.asarray(~(terms <= _MOST_CANCELLATION**2).all(-1))
    if not _are_few(stack, cancels):
        return None
    negated_fit, terms = _on_centred(stack.solution.rows[..., width:, :width].hi, centres, squares)
    negated_fit[..., 0] -= centres.lo[..., width:]
    limits = _MOST_CANCELLATION**2 * stack.solution.response_squares
    either_cancels = cancels | ~(terms + squares[..., width:] <= limits).all(-1)
    fit, exceptions = (negated_fit, either_cancels) if _are_few(stack, either_cancels) else (None, cancels)
    return _Plan(
        range(gram.shape[-2]), centres.hi, squares, whitener, fit, exceptions=exceptions if exceptions.any() else None
    )


def _are_few(stack: Stack, groups: Mask) -> bool:
    return bool((stack.rows_used * groups).sum() <= _MOST_EXCEPTED * stack.moments.tally.used)


def _on_centred(of_x: Floats, centres: Doubles, squares: Floats) -> tuple[Floats, Floats]:
    """Combinations of X's columns that are orthogonal to any constant; and the sum of the squares of their terms."""
    moved, width = of_x.copy(), of_x.shape[-1]
    if centres.hi.any():
        # All that is left for the constant is the rounding of the means.
        moved[..., 0] = -np.einsum("...ij,...j->...i", of_x, centres.lo[..., :width])
    return moved, np.einsum("...ij,...ij,...j->...i", moved, moved, squares[..., :width])


def _beside_factors(stack: Stack, plain: Sequence[int], means: Floats, squares: Floats) -> _Plan | None:
    """The constant goes with the factors, and takes up the means."""
    whitener, numeric = stack.whitener, [k for k in plain if k or not means.any()]
    of_numbers = whitener[:, numeric]
    if not (np.square(of_numbers.hi) @ squares[numeric] < _MOST_CANCELLATION**2).all():
        return None
    of_factors = whitener * ~np.isin(np.arange(whitener.shape[1]), numeric)
    of_factors[:, 0] = of_factors[:, 0] + (of_numbers * means[numeric]).sum(1)
    raw, blocks = stack.coding.on_raw(of_factors), stack.design.layout.blocks
    adding = partial(_combined, raw)
    if len(blocks) == 2 and blocks[1].columns == (0,) and not blocks[1].bundle:
        by_cell = Doubles(*raw[..., len(blocks[0].columns) :]) + Doubles(*raw[..., :1])
        adding = partial(_looked_up, by_cell.hi, blocks[1].factors)
    return _Plan(numeric, means[numeric], squares[numeric], of_numbers.hi, None, adding)


def _combined(raw: Floats, chunk: Chunk) -> Floats:
    return chunk.combine(raw)[0, ...]


def _looked_up(by_cell: Floats, factors: tuple[int, ...], chunk: Chunk) -> Floats:
    """A row without a cell is dropped, and so gets NaN from its numeric columns."""
    return by_cell.take(chunk.cells(factors), 1, mode="clip")


class _QuickRows(Rows[Stack]):
    def __init__(self, plan: _Plan, model: Stack, batch: Batch) -> None:
        super().__init__(model, batch)
        self._plan = plan

    def _spreading(self) -> Callable[[Floats], Floats]:
        """From a value for each group, to what broadcasts over the rows."""
        return np.asarray

    @lazy
    def _centred(self) -> Floats:
        """columns and responses × rows; NaN if dropped."""
        means, keep = self._plan.means, self.chunk.keep
        centred = np.empty((means.shape[-1], len(keep)))
        columns = self.model.coding.columns(self.chunk, self.model.moments.scaling, self._plan.columns)
        for_rows = self._spreading()
        with np.errstate(invalid="ignore", over="ignore"):
            for row, column, mean in zip(centred, columns, means.T, strict=True):
                high, low = column.halves()
                np.subtract(high, for_rows(mean), out=row)
                if low is not None:
                    row += low
            keep &= np.isfinite(centred.sum(0))
        if not keep.all():
            centred[:, np.flatnonzero(~keep)] = np.nan
        return centred

    @lazy
    def whitened(self) -> Floats:
        plan = self._plan
        whitened = banded(plan.whitener, self._centred[: plan.whitener.shape[1]])
        if plan.of_factors is not None:
            whitened += plan.of_factors(self.chunk)
        return whitened

    @lazy
    def _residuals(self) -> Floats:
        width = self.model.coding.width
        if self._plan.negated_fit is None:
            return self.combine(self.model.solution.rows[..., width:, :])
        residuals = mixed(self._plan.negated_fit, self._centred[:width])
        residuals += self._centred[width:]
        return residuals


class _CentredRows(_QuickRows):
    @lazy
    def whitened(self) -> Floats:
        return self._centred[: self.model.coding.width]


class _QuickGroupRows(_QuickRows):
    """`combinations` are each group's whitener, above its negated fit if there is one."""

    def __init__(self, combinations: TrianglesByCell, plan: _Plan, model: Stack, batch: Batch) -> None:
        super().__init__(plan, model, batch)
        assert self.groups is not None
        width = model.coding.width
        combined = combinations.times(self._centred[:width], self.groups)
        self.whitened = combined[:width]
        if plan.negated_fit is not None:
            self._residuals = combined[width:] + self._centred[width:]
        if plan.exceptions is not None and len(some := np.flatnonzero(plan.exceptions[self.groups])):
            exact = Rows(model, subset(batch, some))
            self.whitened[:, some], self._residuals[:, some] = exact.whitened, exact._residuals

    def _spreading(self) -> Callable[[Floats], Floats]:
        groups = np.asarray(self.groups, np.intp)
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        if len(starts) * _LONG_RUN > len(groups):
            return lambda values: values.take(groups)
        lengths, of_runs = np.diff(starts, append=len(groups)), groups[starts]
        return lambda values: values[of_runs].repeat(lengths)
