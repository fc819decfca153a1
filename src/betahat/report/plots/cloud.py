"""Summaries of any number of points that take bounded memory, and merge, so that one pass makes them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from betahat.model.model import Model
from betahat.model.rows import Rows
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record

#: Up to this many points are kept as they are.
MOST_POINTS = 3000
_ROWS_TO_FILL = 30_000
_CELLS = (192, 160)


@record(frozen=True)
class Cloud:
    """Points; or, once there are too many, the centre and number of the points in each cell of a grid.

    A cell's sides are powers of two, so when the range grows each old cell lies in one new cell, and the
    counts do not depend on how the rows were batched. A point alone in its cell keeps its place.
    """

    #: 2 × points.
    places: Floats
    counts: Floats
    #: The least x and y, then the greatest.
    bounds: Floats
    #: 2 × points: each one's weight and group. None once they are binned.
    details: Floats | None
    #: The most cells along x and along y.
    cells: tuple[int, int]

    @staticmethod
    def of(rows: Rows[Model], x: Floats, y: Floats, group: Any = 0, cells: tuple[int, int] = _CELLS) -> "Cloud":
        """Of the rows that the fit used."""
        return Cloud.of_points(np.where(rows.used, x, np.nan), y, rows.weights, rows.freq, group, cells)

    @staticmethod
    def of_points(
        x: Floats, y: Floats, weights: Any = None, freq: Any = None, group: Any = 0, cells: tuple[int, int] = _CELLS
    ) -> "Cloud":
        """Where x and y are both defined."""
        shown = np.isfinite(x) & np.isfinite(y)

        def picked(values: Any) -> Floats:
            whole = np.broadcast_to(1.0 if values is None else values, shown.shape)
            return whole if shown.all() else whole[shown]

        places = np.array([picked(x), picked(y)], np.float64)
        bounds = np.array([places.min(1, initial=np.inf), places.max(1, initial=-np.inf)])
        few = places.shape[1] <= MOST_POINTS
        details = np.array([picked(weights), picked(group)], np.float64) if few else None
        return Cloud(places, picked(freq), bounds, details, cells)._bounded()

    @property
    def binned(self) -> bool:
        return self.details is None

    def __add__(self, other: "Cloud") -> "Cloud":
        counts, details = np.concatenate([self.counts, other.counts]), None
        if self.details is not None and other.details is not None and len(counts) <= MOST_POINTS:
            details = np.hstack([self.details, other.details])
        bounds = np.array([np.fmin(self.bounds, other.bounds)[0], np.fmax(self.bounds, other.bounds)[1]])
        return Cloud(np.hstack([self.places, other.places]), counts, bounds, details, self.cells)._bounded()

    def from_zero(self) -> "Cloud":
        """For an x axis that starts at 0, on which the cells of a narrow range would be too thin to see."""
        return replace(self, bounds=np.minimum(self.bounds, [[0, np.inf], [np.inf, np.inf]]))._bounded()

    def coarsened(self) -> "Cloud":
        """With larger cells where there are too few rows to fill small ones, which would look like speckle."""
        share = min(1.0, math.sqrt(self.counts.sum() / _ROWS_TO_FILL))
        across, up = (max(1, round(count * share)) for count in self.cells)
        return replace(self, cells=(across, up))._bounded()

    def grid(self) -> tuple[Floats, Floats, Integers]:
        """Along x and y: the side of a cell, the first cell's number, and how many cells there are."""
        low, high = self.bounds
        finest = np.maximum(np.abs(self.bounds).max(0) * 2.0**-44, np.finfo(float).tiny)
        sides = np.ldexp(1.0, np.frexp(np.maximum(high / self.cells - low / self.cells, finest))[1])
        first = np.floor(low / sides)
        return sides, first, (np.floor(high / sides) - first).astype(np.int64) + 1

    def located(self) -> tuple[Integers, Floats]:
        """Each point's cell, numbered with y changing fastest, and its place within the cell."""
        sides, first, shape = self.grid()
        scaled = self.places / sides[:, None]
        whole = np.floor(scaled)
        column, row = whole - first[:, None]
        return (column * shape[1] + row).astype(np.int64), scaled - whole

    def _bounded(self) -> "Cloud":
        if not self.binned:
            return self
        (sides, first, shape), (cell, within) = self.grid(), self.located()
        totals = np.bincount(cell, self.counts)
        filled = np.flatnonzero(totals)
        counts = totals[filled].astype(np.float64)
        means = np.array([np.bincount(cell, part * self.counts)[filled] for part in within]) / counts
        corners = np.array(np.divmod(filled, shape[1])) + first[:, None]
        # Rounding must not carry a centre into the next cell, or outside the range.
        places = np.minimum(corners + means, np.nextafter(corners + 1, -np.inf)) * sides[:, None]
        return Cloud(np.clip(places, *self.bounds[:, :, None]), counts, self.bounds, None, self.cells)

    def trend(self, level: float) -> Floats:
        """3 × points: means of x and y over a window that slides along the ranks of x, and the latter's margin."""
        unit = np.abs(self.bounds[:, 1]).max() or 1.0
        x, y = self.places[0], self.places[1] / unit
        # Within a column of cells, the order of the centres means nothing.
        which = np.unique(np.floor(x / self.grid()[0][0]) if self.binned else x, return_inverse=True)[1]
        counts, *sums = (np.bincount(which, self.counts * values) for values in (1.0, x, y, y * y))
        total = counts.sum()
        ranks = (np.cumsum(counts) - counts / 2) / total
        width = max(0.4 * math.pow(total, -0.25), 0.015)
        distances = ((np.linspace(-2 * width, 1 + 2 * width, 80)[:, None] - ranks) / width) ** 2
        window = np.exp((distances.min(1, keepdims=True) - distances) / 2)
        window /= (window @ counts)[:, None]
        along, mean, square = np.array(sums) @ window.T
        df = np.maximum(1 / (window**2 @ counts) - 1, 1)
        margin = stdtrit(df, (1 + level) / 2) * np.sqrt(np.maximum(square - mean**2, 0) / df)
        return np.array([along, mean * unit, margin * unit])


@record(frozen=True)
class Standouts:
    """The few rows with the highest scores, highest first."""

    most: int
    scores: Floats
    #: Their positions among the input rows, and values × rows.
    positions: Integers
    values: Floats

    @staticmethod
    def of(rows: Rows[Model], most: int, scores: Floats, *values: Floats) -> "Standouts":
        scores = np.where(rows.used & np.isfinite(scores), scores, -np.inf)
        least = np.partition(scores, -most)[-most] if len(scores) > most else -np.inf
        picks = np.flatnonzero((scores >= least) & (scores > -np.inf))
        kept = np.array([each[picks] for each in values])
        return Standouts(most, scores[picks], rows.batch.start + picks, kept)._best()

    def __add__(self, other: "Standouts") -> "Standouts":
        return Standouts(
            self.most,
            np.concatenate([self.scores, other.scores]),
            np.concatenate([self.positions, other.positions]),
            np.hstack([self.values, other.values]),
        )._best()

    def _best(self) -> "Standouts":
        order = np.argsort(-self.scores, kind="stable")[: self.most]
        return Standouts(self.most, self.scores[order], self.positions[order], self.values[:, order])


def merged(first: list[Any], second: list[Any]) -> list[Any]:
    """Two batches' summaries, each with its like."""
    return [a + b for a, b in zip(first, second, strict=True)]
