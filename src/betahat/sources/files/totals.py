"""Rows of totals, known by their label or by being the sum of the rows above."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain

import numpy as np
import polars as pl

from betahat.errors import DataError, quoted
from betahat.sources.files.grid import Grid
from betahat.sources.files.options import setting

Values = dict[str, pl.Series]

_WORDS = "(?:sub-?)?totals?|sum|summe|gesamt|gesamtergebnis|insgesamt|totaal|totale|total général|合计|合計"
_LABEL = rf"(?i)^\s*(?:{_WORDS}|.* total)\s*:?\s*$"
_LOOSE_LABEL = rf"(?i)\s*(?:{_WORDS}|all|overall)\b"
_MEAN_LABEL = r"(?i)(?:mean|average|avg|mittelwert|moyenne)\b"
#: Too weak to refuse a file, since a film or a firm may be called Total Something.
_SUSPECT_LABEL = f"^(?:{_LOOSE_LABEL}|{_MEAN_LABEL})"
_FEWEST_ADDENDS, _MOST_FOOTNOTES = 3, 20


def look_like_totals(cells: pl.Series) -> pl.Series:
    return cells.str.contains(_LABEL).fill_null(False)


class Totals:
    """The totals of one file. What the first pass drops, every pass drops, whichever columns it reads."""

    def __init__(self, choice: str | None) -> None:
        self._choice = choice
        self._drop_last: bool | None = None
        self._footnotes: int | None = None
        self.notes: dict[str, str] = {}

    def data_cells(self, grid: Grid) -> pl.DataFrame:
        """The block without rows labelled as totals, so that a label does not make a column text."""
        return grid.frame.filter(~look_like_totals(grid.column(0)))

    def without(self, grids: Iterator[Grid], read: Callable[[Grid], Values]) -> Iterator[tuple[Grid, Values]]:
        sums: dict[str, float] = {}
        rows = 0
        held = next(grids, None)
        for following in chain(grids, [None]):
            if held is None:
                return
            grid, held = held, following
            if following is None:
                grid, footnotes = self._above_footnotes(grid)
                grid, values = self._last_block(grid, read, sums, rows)
                self._note_suspect(grid)
                yield grid, values
                if footnotes is not None:
                    yield footnotes, read(footnotes)
                return
            grid = self._without_labelled(grid)
            values = read(grid)
            if self._drop_last is None:
                sums, rows = _added(sums, values), rows + grid.frame.height
            self._note_suspect(grid)
            yield grid, values

    def _above_footnotes(self, grid: Grid) -> tuple[Grid, Grid | None]:
        """Last rows that have text in the first column alone may hide a total above them."""
        if self._footnotes is None:
            self._footnotes = 0
            for first, *others in reversed(grid.frame[1:].tail(_MOST_FOOTNOTES).rows()):
                blank = all(cell is None or not str(cell).strip() for cell in others)
                if not (others and blank and isinstance(first, str)) or re.match(_LABEL, first):
                    break
                self._footnotes += 1
        if not self._footnotes:
            return grid, None
        above = np.arange(grid.frame.height) < grid.frame.height - self._footnotes
        return grid.only(above), grid.only(~above)

    def _note_suspect(self, grid: Grid) -> None:
        first = grid.column(0)
        if first.dtype != pl.String or "suspect" in self.notes:
            return
        if len(rows := first.str.contains(_SUSPECT_LABEL).arg_true()):
            self.notes["suspect"] = (
                f"{grid.lines.place([rows[0]])} is labelled {quoted(first[rows[0]].strip())}, and was read as data. "
                "If such rows summarise the others, delete them."
            )

    def _last_block(
        self, grid: Grid, read: Callable[[Grid], Values], sums: Mapping[str, float], rows: int
    ) -> tuple[Grid, Values]:
        label = next(filter(None, map(str.strip, grid.last_row())), "")
        labelled = bool(re.match(_LABEL, label))
        if not labelled and not self._drop_last:
            grid = self._without_labelled(grid)
            values = read(grid)
            if self._drop_last is False or not self._ends_in_sums(grid, label, values, sums, rows):
                self._drop_last = False
                return grid, values
        last = grid.frame.height - 1
        is_last = np.arange(last + 1) == last
        rest = self._without_labelled(grid.only(~is_last))
        values = read(rest)
        if labelled and not self._drop_last:
            summed, _ = _matches(_last_numbers(grid.only(is_last), read), _added(sums, values))
            if not summed:
                self._require_choice(grid, last, f"is labelled {quoted(label)}")
        self._drop_last = True
        self.notes["last"] = f"{grid.lines.place([last])} is a row of totals, and was left out."
        return rest, values

    def _ends_in_sums(self, grid: Grid, label: str, values: Values, sums: Mapping[str, float], rows: int) -> bool:
        """Whether to drop a last row that its label alone does not give away."""
        last = grid.frame.height - 1
        if last < 0 or rows + last < _FEWEST_ADDENDS:
            return False
        cells = {name: column[-1] for name, column in values.items()}
        above = _added(sums, {name: column.head(-1) for name, column in values.items()})
        summed, compared = _matches(cells, above)
        means = {name: total / (rows + last) for name, total in above.items()}
        if summed and re.match(_LOOSE_LABEL, label):
            return True
        if re.match(_MEAN_LABEL, label) and _matches(cells, means, tolerance=0.02)[0]:
            self._require_choice(grid, last, "is the mean of the rows above")
            return True
        # One column alone can match by chance.
        if summed == compared > 1:
            self._require_choice(grid, last, "is the sum of the rows above")
            return True
        if summed and 2 * summed >= compared:
            place = grid.lines.place([last])
            self.notes["sum"] = f"{place} holds a sum of the rows above. If it is a total, delete it."
        return False

    def _without_labelled(self, grid: Grid) -> Grid:
        first = grid.column(0)
        if first.dtype != pl.String or not (labelled := look_like_totals(first)).any():
            return grid
        row = labelled.arg_true()[0]
        self._require_choice(grid, row, f"is labelled {quoted(first[row].strip())}")
        self.notes.setdefault("labelled", f"Rows labelled as totals were left out, from {grid.lines.place([row])}.")
        return grid.only(~labelled.to_numpy())

    def _require_choice(self, grid: Grid, row: int, evidence: str) -> None:
        if self._choice is None:
            raise DataError(
                f"{grid.lines.place([row])} looks like a row of totals: it {evidence}. Use "
                f"{setting('totals', 'drop')} to leave it out, or {setting('totals', 'keep')} if it is data."
            )


def _added(sums: Mapping[str, float], values: Values) -> dict[str, float]:
    added = dict(sums)
    for name, column in values.items():
        if column.dtype.is_numeric():
            # The mean, because a sum of integers can overflow.
            mean = column.mean()
            if isinstance(mean, float) and math.isnan(mean):
                column = column.drop_nans()
                mean = column.mean()
            added[name] = sums.get(name, 0.0) + (mean * column.count() if isinstance(mean, float) else 0.0)
    return added


def _matches(last: Mapping[str, object], sums: Mapping[str, float], tolerance: float = 1e-3) -> tuple[int, int]:
    """How many of the last row's numbers are their column's sum, and how many there are."""
    pairs = [(value, total) for name, total in sums.items() if isinstance(value := last.get(name), int | float)]
    return sum(
        abs(value) not in (0, 1) and math.isclose(value, total, rel_tol=tolerance) for value, total in pairs
    ), len(pairs)


def _last_numbers(row: Grid, read: Callable[[Grid], Values]) -> dict[str, object]:
    """A totals row, whose label may stand in a numeric or date column."""
    text = pl.col(pl.String)
    blanked = row.frame.with_columns(pl.when(~text.str.contains(_LABEL)).then(text).name.keep())
    try:
        return {name: column[0] for name, column in read(Grid(blanked, row.lines)).items()}
    except DataError:
        return {}
