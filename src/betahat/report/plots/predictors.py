"""What a model can be drawn against: one numeric column, the cells of its factors, or its fitted values."""

import math

import numpy as np

from betahat.algebra.moments import level_name
from betahat.design.values import widened
from betahat.formula.functions import columns_in
from betahat.inference.estimates import Estimates
from betahat.inference.intervals import Bands, Interval
from betahat.inference.prediction import table_of_one
from betahat.model.model import Model
from betahat.model.rows import Rows
from betahat.report.alignment import factor_column
from betahat.report.plots.canvas import COLOURS
from betahat.sources.base import TICKS_PER_DAY, Batch, Column, Labels, Numbers
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record

_MOST_GROUPS = 30


@record(frozen=True)
class Predictors:
    """The numeric column, if there is one, and the columns of the factors, whose cells are the groups."""

    fit: Estimates
    column: str | None
    factors: tuple[str, ...]

    @staticmethod
    def of(fit: Estimates) -> "Predictors | None":
        """None if the model has too many to draw."""
        design = fit.model.design
        factors = tuple(name for name in map(factor_column, design.factors) if name is not None)
        numeric = columns_in(*(v for v in design.variables if v not in design.factors), *design.offsets)
        found = Predictors(fit, numeric[0] if numeric else None, factors)
        drawable = (
            not design.formula.absorbed
            and len({*factors, *numeric}) == len(design.factors) + len(numeric)
            and len(numeric) <= 1
            and all(design.kinds[name] != "label" for name in numeric)
            and found.groups <= (len(COLOURS) if numeric else _MOST_GROUPS)
        )
        return found if drawable else None

    @property
    def _sizes(self) -> list[int]:
        return [len(levels.values) for levels in self.fit.model.moments.levels]

    @property
    def groups(self) -> int:
        return math.prod(self._sizes)

    @property
    def is_time(self) -> bool:
        return self.column is not None and self.fit.model.design.kinds[self.column] == "time"

    def group_of(self, rows: Rows[Model]) -> Integers:
        if not self.factors:
            return np.zeros(rows.batch.length, np.int64)
        return rows.chunk.cells(tuple(range(len(self.factors)))).astype(np.int64)

    def x_of(self, rows: Rows[Model]) -> Floats:
        """Without a numeric column, the group's number, spread so that points do not hide each other."""
        if self.column is None:
            return self.group_of(rows) + 0.4 * (scattered(rows) - 0.5)
        column = rows.batch[self.column]
        assert isinstance(column, Numbers)
        return widened(column).number.hi

    def _levels(self, group: int) -> list[object]:
        picks = np.unravel_index(group, self._sizes) if self.factors else ()
        return [each.values[k] for each, k in zip(self.fit.model.moments.levels, picks, strict=True)]

    def name_of(self, group: int) -> str:
        return ", ".join(map(level_name, self._levels(group)))

    def _batch(self, group: int, x: Floats) -> Batch:
        columns: dict[str, Column] = {
            name: Labels(np.zeros(len(x), np.int32), np.array([level], object))
            for name, level in zip(self.factors, self._levels(group), strict=True)
        }
        if self.column is not None:
            ticks = TICKS_PER_DAY["us"]
            columns[self.column] = (
                Numbers(np.rint(x * ticks).astype(np.int64), None, ticks) if self.is_time else Numbers(x)
            )
        return Batch(0, len(x), columns.__getitem__)

    def curve(self, group: int, x: Floats, interval: str, level: float = 0.95) -> Floats:
        """The fitted value, low and high at each x; NaN where a term is undefined, as 1/x is at 0."""
        model, table = self.fit.model, np.full((3, len(x)), np.nan)
        defined = np.isfinite(Rows(model, self._batch(group, x), responses=False).fitted)
        if defined.any():
            bands = Bands(self.fit, Interval(interval, level, 1.0))
            table[:, defined] = table_of_one(model, bands, self._batch(group, x[defined]))[[0, 2, 3]]
        return table


def scattered(rows: Rows[Model]) -> Floats:
    """A number in [0, 1) for each row: evenly spread, and the same every time."""
    turns: Floats = (rows.batch.start + np.arange(rows.batch.length, dtype=np.float64)) * ((math.sqrt(5) - 1) / 2) % 1.0
    return turns
