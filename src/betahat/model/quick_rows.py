"""Rows for passes that only sum over them, whitened by a float64 matrix product where that costs no digits.

Columns are centred first, since it is mostly their means that cancel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.folded import diagonal_at
from betahat.algebra.narrow import mixed
from betahat.kernels.double import Doubles
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.sources.base import Batch
from betahat.support.arrays import Floats
from betahat.support.lazy import lazy

#: How many times longer than a coordinate or a residual its terms may be. Each row then keeps 14 digits.
_MOST_CANCELLATION = 30
#: With fewer rows or columns, double-double is as quick.
_MANY_ROWS, _MANY_COLUMNS = 5000, 15


@dataclass(frozen=True)
class _Plan:
    #: Of the model's columns and then the responses, those that are multiplied: all, or those of no factor.
    columns: Sequence[int]
    #: Of those; 0 for the constant, and for all if there is none.
    means: Floats
    #: Combinations of X's centred columns: the coordinates, and what turns each centred response into its residual.
    whitener: Floats
    #: None if too much would cancel, or there are factors.
    negated_fit: Floats | None
    #: What the factors add to the coordinates. Double-double looks that up, sooner than dummies are multiplied.
    of_factors: Doubles | None = None


def quick_rows(stack: Stack) -> Callable[[Stack, Batch], Rows[Stack]]:
    """What makes the rows of each batch."""
    plan = _plan(stack)
    return Rows if plan is None else partial(_QuickRows, plan)


def _plan(stack: Stack) -> _Plan | None:
    moments, width = stack.moments, stack.coding.width
    plain = [
        k for coded in stack.coding.terms if not stack.design.factors_of(coded.term) for k in range(width)[coded.span]
    ]
    is_large = moments.tally.used >= _MANY_ROWS and len(plain) >= _MANY_COLUMNS
    if not is_large or stack.groups or stack.absorber or moments.scaling:
        return None
    gram = stack.coding.system(stack.moments, shifted=False).gram
    centres = Doubles.zeros(gram.shape[0])
    if stack.design.formula.intercept and stack.coding.intercept_first[0] == 0:
        centres[1:] = gram[1:, 0] / gram[0, 0]
    means, squares = centres.hi, np.abs((diagonal_at(gram, np.arange(gram.shape[0])) - gram[:, 0] * centres).hi)

    def on_centred(of_x: Doubles, own_means: Any, own_squares: Any, result_squares: Any) -> Floats | None:
        """For combinations of X's columns, each plus a column of its own or none."""
        moved = of_x.hi.copy()
        moved[:, 0] = (of_x[:, 0] + (of_x * means[:width]).sum(1) + own_means).hi
        terms = np.square(moved) @ squares[:width] + own_squares
        return moved if (terms < _MOST_CANCELLATION**2 * result_squares).all() else None

    if len(plain) < width:
        return _beside_factors(stack.whitener, plain, means, squares)
    if (whitener := on_centred(stack.whitener[:, :width], 0.0, 0.0, 1.0)) is None:
        return None
    negated_fit = on_centred(
        stack.solution.rows[width:, :width], means[width:], squares[width:], stack.residual_squares[0]
    )
    return _Plan(range(len(means)), means, whitener, negated_fit)


def _beside_factors(whitener: Doubles, plain: Sequence[int], means: Floats, squares: Floats) -> _Plan | None:
    """The constant goes with the factors, and takes up the means."""
    numeric = [k for k in plain if k or not means.any()]
    of_numbers = whitener[:, numeric]
    if not (np.square(of_numbers.hi) @ squares[numeric] < _MOST_CANCELLATION**2).all():
        return None
    of_factors = whitener * ~np.isin(np.arange(whitener.shape[1]), numeric)
    of_factors[:, 0] = of_factors[:, 0] + (of_numbers * means[numeric]).sum(1)
    return _Plan(numeric, means[numeric], of_numbers.hi, None, of_factors)


class _QuickRows(Rows[Stack]):
    def __init__(self, plan: _Plan, model: Stack, batch: Batch) -> None:
        super().__init__(model, batch)
        self._plan = plan

    @lazy
    def _centred(self) -> Floats:
        """columns and responses × rows; NaN if dropped."""
        means, keep = self._plan.means, self.chunk.keep
        centred = np.empty((len(means), len(keep)))
        columns = self.model.coding.columns(self.chunk, self.model.moments.scaling, self._plan.columns)
        with np.errstate(invalid="ignore", over="ignore"):
            for row, column, mean in zip(centred, columns, means.tolist(), strict=True):
                high, low = column.halves()
                np.subtract(high, mean, out=row)
                if low is not None:
                    row += low
            keep &= np.isfinite(centred.sum(0))
        if not keep.all():
            centred[:, ~keep] = np.nan
        return centred

    @lazy
    def whitened(self) -> Floats:
        plan = self._plan
        whitened = mixed(plan.whitener, self._centred[: plan.whitener.shape[1]])
        if plan.of_factors is not None:
            whitened += self.combine(plan.of_factors)
        return whitened

    @lazy
    def _residuals(self) -> Floats:
        width = self.model.coding.width
        if self._plan.negated_fit is None:
            return self.combine(self.model.solution.rows[width:])
        residuals = mixed(self._plan.negated_fit, self._centred[:width])
        residuals += self._centred[width:]
        return residuals
