"""The numbers that a derivation shows, and the symbols that stand for the user's columns."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from betahat.design.design import label
from betahat.inference.estimates import Estimates
from betahat.inference.geometry import NormalEquations, normal_equations
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.report.alignment import absorbed_names
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record
from betahat.support.errors import counted
from betahat.support.frames import row_name
from betahat.support.lazy import lazy
from betahat.support.markup.notation import BAR, HAT, ROUNDING, Quantity, as_fractions, typeset
from betahat.support.markup.terminal import plain

#: Longer tables are cut to this many rows.
MOST_ROWS = 10
#: Past this many columns, an equation or a matrix no longer fits on a line.
MOST_ACROSS = 4
X_MEAN, Y_MEAN, FITTED = f"x{BAR}", f"y{BAR}", f"y{HAT}"


def and_more(hidden: int, noun: str) -> list[str]:
    return [f"And {counted(hidden, f'more {noun}')}."] if hidden > 0 else []


def as_float(value: Quantity) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


class Sample(NamedTuple):
    """The first rows that were used, and Σ w·x·e over all rows for each column that is shown."""

    positions: Integers
    #: The shown columns, then y, the weight and the residual.
    values: Floats
    products: Floats

    def then(self, later: "Sample") -> "Sample":
        positions = np.append(self.positions, later.positions)[:MOST_ROWS]
        values = np.hstack([self.values, later.values])[:, :MOST_ROWS]
        return Sample(positions, values, self.products + later.products)


@record(eq=False)
class Working:
    fit: Estimates

    @property
    def width(self) -> int:
        return self.fit.model.coding.width

    @property
    def shown(self) -> range:
        return range(min(self.width, MOST_ROWS))

    @property
    def across(self) -> range:
        return self.shown[:MOST_ACROSS]

    @property
    def gap(self) -> list[str]:
        """The cell that stands for the columns that are not `across`."""
        return ["…"] if self.width > MOST_ACROSS else []

    @property
    def response(self) -> str:
        offsets = (f"the offset {label(offset)}" for offset in self.fit.model.design.offsets)
        return " less ".join([self.fit.response, *offsets])

    @lazy
    def intercept(self) -> int | None:
        """Its place among the columns."""
        return next((each.span.start for each in self.fit.model.coding.terms if not each.term), None)

    @property
    def slopes(self) -> int:
        """How many columns there are beside the intercept's."""
        return self.width if self.intercept is None else self.width - 1

    @property
    def absorbed(self) -> list[str]:
        return absorbed_names(self.fit)

    @property
    def weighted(self) -> bool:
        return self.has_weights or self.fit.model.design.roles.freq is not None

    @property
    def has_weights(self) -> bool:
        return self.fit.model.design.roles.node("weights") is not None

    @property
    def transposed(self) -> str:
        return "X′W" if self.weighted else "X′"

    @property
    def sum(self) -> str:
        return "Σ w" if self.weighted else "Σ"

    @property
    def is_line(self) -> bool:
        """Whether there is one slope, with or without an intercept before it."""
        return self.width == self.fit.model.rank == (2 if self.intercept == 0 else 1) and self.intercept != 1

    def number(self, column: int) -> int:
        """The subscript of a column and its coefficient: a leading intercept has 0."""
        return column + (self.intercept != 0)

    def x(self, column: int) -> str:
        """A column's symbol, which is empty for the intercept."""
        return "" if column == self.intercept else "x" if self.is_line else f"x_{self.number(column)}"

    def b(self, column: int) -> str:
        return f"b_{self.number(column)}"

    def coefficient(self, column: int) -> str:
        return plain(typeset(self.b(column)))

    def heading(self, column: int) -> str:
        return plain(typeset(self.x(column))) or "1"

    @lazy
    def coef(self) -> Sequence[Quantity]:
        """With 0 for aliased columns."""
        if self.fit.rational is not None:
            return [value or Fraction(0) for value in self.fit.rational.coef]
        return [0.0 if math.isnan(value) else value for value in self.fit.coef.tolist()]

    @property
    def rss(self) -> Quantity:
        rss: Quantity = self.fit.rss if self.fit.rational is None else self.fit.rational.rss
        return rss

    @lazy
    def _in_fractions(self) -> bool:
        """Where the answer is in decimals, a sum that happens to be a short fraction is in decimals too."""
        return self.fit.rational is not None or as_fractions(self.coef) is not None

    def alike(self, *values: Quantity, tolerance: float = ROUNDING) -> Sequence[Quantity]:
        """Numbers that stand on one line or in one table: all as fractions, or else all as floats."""
        fractions = as_fractions(values, tolerance) if self._in_fractions else None
        return fractions or [as_float(value) for value in values]

    def alone(self, value: Quantity) -> Quantity:
        return self.alike(value)[0]

    @property
    def sums_of_squares(self) -> tuple[Quantity, Quantity, Quantity, Quantity]:
        """The total, explained and residual sums, and R². With absorbed effects, all are within them."""
        model, exact = self.fit.model, self.fit.rational
        if exact is not None and exact.r2 is not None and exact.rss:
            whole = exact.rss / (1 - exact.r2)
            return whole, whole - exact.rss, exact.rss, exact.r2
        unit, share = float(model.solution.residual_unit), self.fit.within_r2 if self.absorbed else self.fit.r2
        total = float(model.total_squares.hi) * unit * unit
        return total, total * share if share > 0 else 0.0, self.rss, share

    def inverse_diagonal(self, column: int) -> float:
        """Of X'WX, in the user's units."""
        solution = self.fit.model.solution
        power = solution.scaling.of_squares(column)
        return float(np.ldexp(solution.inverse_diagonal[column], -power))

    @lazy
    def normal(self) -> NormalEquations:
        return normal_equations(self.fit.model)

    @property
    def spread(self) -> float:
        """Sxx of a straight line. It is the solver's pivot, which has not suffered from cancellation."""
        solution = self.fit.model.solution
        return float(np.ldexp(solution.pivots[1], solution.scaling.of_squares(1)))

    @lazy
    def sample(self) -> Sample | None:
        source = self.fit.source
        if source is None or not source.replayable or self.absorbed:
            return None
        return reduce_rows(self.fit.model, source, self._sample, Sample.then)

    @property
    def row_names(self) -> list[str]:
        """Of the sample's rows."""
        index = self.fit.rows().index
        positions = () if self.sample is None else self.sample.positions
        return [row_name(index, position) for position in positions]

    def _sample(self, rows: Rows[Model]) -> Sample:
        scaling = rows.model.solution.scaling
        columns = rows.zero_unused(_model_columns(rows, [*self.shown, self.width]))
        weights = rows.counted(
            rows.used.astype(np.float64) if rows.weights is None else np.ldexp(rows.weights, scaling.weights)
        )
        resid = rows.zero_unused(rows.resid) * (self.fit.rss > 0)
        first = np.flatnonzero(rows.used)[:MOST_ROWS]
        with np.errstate(all="ignore"):
            products = np.einsum("ij,j->i", columns[:-1], weights * resid)
        values = np.vstack([columns[:, first], weights[first], resid[first]])
        return Sample(rows.batch.start + first, values, products)

    def residual_products(self) -> Floats:
        """Σ w·x·e for the shown columns, from the rows if they are at hand; 0 where rounding explains it."""
        xtx, xty = (part[: len(self.shown)] for part in self.normal)
        coef = np.array(self.coef, float)
        products = xty - xtx @ coef if self.sample is None else self.sample.products
        rounding = 1e-13 * (np.abs(xtx) @ np.abs(coef) + np.sqrt(np.diagonal(xtx) * self.fit.rss))
        return np.where(np.abs(products) <= rounding, 0.0, products)


def _model_columns(rows: Rows[Model], columns: Sequence[int]) -> Floats:
    """These columns of [X y] in the user's units, with NaN in dropped rows."""
    picks = np.equal.outer(columns, np.arange(rows.model.coding.width + 1))
    return np.ldexp(rows.combine(Doubles(picks)), rows.model.solution.scaling.columns[list(columns), None])
