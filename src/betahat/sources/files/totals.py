"""Rows of totals, known by their label or by being the sum of other rows."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import polars as pl

from betahat.sources.files.grid import CellGrid, GridCells, JoinedFiles, Lines
from betahat.sources.files.options import setting
from betahat.sources.files.subtotals import BlankSubtotals, Subtotals, may_hold_blank_subtotals
from betahat.sources.files.sums import FEWEST_ADDENDS, TOLERANCE, Measures, SumOfOthers, are_sums, may_hold_sums
from betahat.support.arrays import Array
from betahat.support.errors import DataError, quoted

Values = dict[str, pl.Series]
Read = Callable[[CellGrid], Values]

_WORDS = "(?:sub-?)?totals?|sum|summe|gesamt|gesamtergebnis|insgesamt|totaal|totale|total général|合计|合計"
_LABEL = rf"(?i)^\s*(?:{_WORDS}|.* total)\s*:?\s*$"
_LOOSE_LABEL = rf"(?i)\s*(?:{_WORDS}|all|overall)\b"
_MEAN_LABEL = r"(?i)(?:mean|average|avg|mittelwert|moyenne)\b"
#: Too weak to refuse a file, since a film or a firm may be called Total Something.
_SUSPECT_LABEL = f"^(?:{_LOOSE_LABEL}|{_MEAN_LABEL})"
_MAY_BE_TOTAL = re.compile("|".join(label.removeprefix("(?i)") for label in (_LABEL, _LOOSE_LABEL)), re.IGNORECASE)
_BLANK = r"^\s*$"
_MOST_FOOTNOTES = 20


def look_like_totals(cells: pl.Series) -> pl.Series:
    return cells.str.contains(_LABEL).fill_null(False)


def is_total_label(cell: str) -> bool:
    return bool(re.match(_LABEL, cell))


class TotalRows:
    """The totals of one file. What the search drops, every pass drops, whichever columns it reads."""

    def __init__(self, choice: str | None, cells: GridCells) -> None:
        self._choice, self._cells = choice, cells
        self._drop_last: bool | None = None
        self._footnotes: int | None = None
        self._dropped_lines: list[int] = []
        #: Whether a whole pass has left no total to find.
        self.searched = False
        self.notes: dict[str, str] = {}

    def label_columns(self) -> list[int]:
        return [0] if self.searched else self.all_label_columns

    @cached_property
    def all_label_columns(self) -> list[int]:
        """The columns to search for labels. All the text of a large file is read only on request."""
        text = [at for at in range(1, self._cells.width) if at not in self._cells.numeric_columns]
        if self._choice is None and not self._cells.is_small:
            text = [at for at in text if any(map(_MAY_BE_TOTAL.match, set(self._cells.first_cells(at))))]
        return [0, *text]

    def data_cells(self, grid: CellGrid) -> pl.DataFrame:
        """The block without rows labelled as totals, so that a label does not make a column text."""
        first = grid.column(0)
        return grid.frame.filter(~look_like_totals(first)) if first.dtype == pl.String else grid.frame

    def without(
        self, grids: Iterator[CellGrid], read: Read, measures: Sequence[str]
    ) -> Iterator[tuple[CellGrid, Values]]:
        """`measures` are the columns that may be summed. Some totals are only known at the end of the pass."""
        search = _Search(measures, self.label_columns())
        grids = (kept for kept in map(self._without_found, grids) if kept.frame.height)
        held = next(grids, None)
        for following in chain(grids, [None]):
            if held is None:
                break
            grid, held, footnotes = held, following, None
            if following is None:
                grid, footnotes = self._above_footnotes(grid)
                grid, values = self._last_block(grid, read, search)
            else:
                grid = self._without_labelled(grid)
                values = read(grid)
            if not self.searched:
                search.add(grid, values)
                if following is None:
                    self._conclude(search, grid, values)
            yield grid, values
            if footnotes is not None:
                yield footnotes, read(footnotes)
        self.searched = self.searched or not search.found_subtotals

    def _without_found(self, grid: CellGrid) -> CellGrid:
        return grid.only(~np.isin(grid.lines.numbers(), self._dropped_lines)) if self._dropped_lines else grid

    def _conclude(self, search: "_Search", last: CellGrid, values: Values) -> None:
        for subtotals in search.subtotals.values():
            marked = subtotals.found(search.sum_of_others)
            found = [(line, label) for line, label, adds_up in marked if adds_up or is_total_label(label)]
            if found:
                line, label = found[0]
                place = f"{last.lines.file}, {last.lines.noun} {line}"
                self._leave_out_labelled(place, label)
                self._dropped_lines += [line for line, _ in found]
                search.found_subtotals = True
        if search.found_subtotals or self._leave_out_blank(search, last.lines):
            # Without these, another row may prove to be the sum of the rest.
            search.found_subtotals, self._drop_last = True, None
            return
        if self._choice is None and (subtotal := _last_subtotal(last, search.numbers(values))):
            self._leave_out_labelled(last.lines.place([last.frame.height - 1]), subtotal)
        if total := search.sum_of_others.found():
            place = total.lines.place([total.row])
            if total.is_sure or self._is_asked_for():
                self._require_choice(place, "is the sum of the other rows")
                self._dropped_lines.append(int(total.lines.numbers()[total.row]))
                self.notes["sum"] = f"{place} is a row of totals, and was left out."
                return
            self.notes["sum"] = f"{place} holds the sum of the other rows. If it is a total, delete it."
        if search.suspect:
            self.notes["suspect"] = (
                f"{search.suspect}, and was read as data. If such rows summarise the others, delete them."
            )

    def _is_asked_for(self) -> bool:
        """Whether the user says that there are totals, and none have been found yet."""
        return self._choice == "drop" and not self.notes.keys() & {"last", "labelled", "blank"}

    def _leave_out_blank(self, search: "_Search", lines: Lines) -> bool:
        """Whether any rows with no label were taken for subtotals."""
        for blanks in search.blanks.values():
            found, is_sure = blanks.judged(search.sum_of_others)
            if not found:
                continue
            place, evidence = f"{lines.file}, {lines.noun} {found[0]}", "has no label, and sums the rows beside it"
            if is_sure or self._is_asked_for():
                self._require_choice(place, evidence)
                self._dropped_lines += found
                self.notes["blank"] = f"Subtotals with no label were left out, from {place}."
                return True
            self.notes["unsure"] = f"{place} {evidence}. If such rows are subtotals, delete them."
        return False

    def _above_footnotes(self, grid: CellGrid) -> tuple[CellGrid, CellGrid | None]:
        """Last rows that have text in the first column alone may hide a total above them."""
        if self._footnotes is None:
            self._footnotes = 0
            for first, *others in reversed(grid.frame[1:].tail(_MOST_FOOTNOTES).rows()):
                blank = all(cell is None or not str(cell).strip() for cell in others)
                if not (others and blank and isinstance(first, str)) or is_total_label(first):
                    break
                self._footnotes += 1
        if not self._footnotes:
            return grid, None
        above = np.arange(grid.frame.height) < grid.frame.height - self._footnotes
        return grid.only(above), grid.only(~above)

    def _last_block(self, grid: CellGrid, read: Read, search: "_Search") -> tuple[CellGrid, Values]:
        label = next(filter(None, map(str.strip, grid.last_row())), "")
        labelled = is_total_label(label)
        if not labelled and not self._drop_last:
            grid = self._without_labelled(grid)
            values = read(grid)
            if self._drop_last is False or not self._ends_in_sums(grid, label, search.numbers(values), search):
                self._drop_last = False
                return grid, values
        last = grid.frame.height - 1
        is_last = np.arange(last + 1) == last
        rest = self._without_labelled(grid.only(~is_last))
        values = read(rest)
        place = grid.lines.place([last])
        if labelled and not self._drop_last:
            sums = search.numbers(values).added_to(search.sum_of_others.sums)
            if not _matches(_last_row(search.numbers(_last_numbers(grid.only(is_last), read))), sums)[0]:
                self._require_choice(place, f"is labelled {quoted(label)}")
        self._drop_last = True
        self.notes["last"] = f"{place} is a row of totals, and was left out."
        return rest, values

    def _ends_in_sums(self, grid: CellGrid, label: str, numbers: Measures, search: "_Search") -> bool:
        """Whether to drop a last row that its label alone does not give away."""
        last = grid.frame.height - 1
        addends = search.sum_of_others.rows + last
        if last < 0 or addends < FEWEST_ADDENDS:
            return False
        row, whole = _last_row(numbers), numbers.added_to(search.sum_of_others.sums)
        above = {name: whole[name] - value for name, value in row.items()}
        summed, compared = _matches(row, above)
        means = {name: total / addends for name, total in above.items()}
        if summed and re.match(_LOOSE_LABEL, label):
            return True
        if re.match(_MEAN_LABEL, label) and _matches(row, means, tolerance=0.02)[0]:
            self._require_choice(grid.lines.place([last]), "is the mean of the rows above")
            return True
        # One column alone can match by chance.
        if summed == compared > 1:
            self._require_choice(grid.lines.place([last]), "is the sum of the rows above")
            return True
        if summed and 2 * summed >= compared:
            place = grid.lines.place([last])
            self.notes["sum"] = f"{place} holds a sum of the rows above. If it is a total, delete it."
        return False

    def _without_labelled(self, grid: CellGrid) -> CellGrid:
        first = grid.column(0)
        if first.dtype != pl.String or not (labelled := look_like_totals(first)).any():
            return grid
        row = labelled.arg_true()[0]
        self._leave_out_labelled(grid.lines.place([row]), first[row])
        return grid.only(~labelled.to_numpy())

    def _leave_out_labelled(self, place: str, label: str) -> None:
        self._require_choice(place, f"is labelled {quoted(label.strip())}")
        self.notes.setdefault("labelled", f"Rows labelled as totals were left out, from {place}.")

    def _require_choice(self, place: str, evidence: str) -> None:
        if self._choice is None:
            raise DataError(
                f"{place} looks like a row of totals: it {evidence}. Use "
                f"{setting('totals', 'drop')} to leave it out, or {setting('totals', 'keep')} if it is data."
            )


class _Search:
    """What one pass has seen of the rows that it kept."""

    def __init__(self, measures: Sequence[str], label_columns: Sequence[int]) -> None:
        self._measures, self._label_columns = measures, label_columns
        self.sum_of_others = SumOfOthers()
        self.subtotals: dict[int, Subtotals] = {}
        self.blanks: dict[int, BlankSubtotals] = {}
        self.found_subtotals = False
        #: The place and label of the first row that may be a summary.
        self.suspect: str | None = None
        self._latest: tuple[Values, Measures] | None = None

    def numbers(self, values: Values) -> Measures:
        """The last block's are asked for several times."""
        if self._latest is None or self._latest[0] is not values:
            self._latest = values, _numbers(values, self._measures)
        return self._latest[1]

    def add(self, grid: CellGrid, values: Values) -> None:
        numbers = self.numbers(values)
        for position in self._label_columns:
            if (labels := grid.column(position)).dtype == pl.String:
                self._add_labels(position, labels, grid, numbers)
        self.sum_of_others.add(numbers, grid.lines)

    def _add_labels(self, position: int, labels: pl.Series, grid: CellGrid, numbers: Measures) -> None:
        # Rows with a plain label in the first column are gone already.
        pattern = f"{_SUSPECT_LABEL}|{_LABEL}" if position else _SUSPECT_LABEL
        blanks = self.blanks.get(position)
        seeks_blanks = not (blanks and blanks.is_ruled_out) and labels.null_count() < len(labels)
        either = labels.str.contains(f"{pattern}|{_BLANK}" if seeks_blanks else pattern).fill_null(seeks_blanks)
        if not either.any():
            return
        rows = np.flatnonzero(either.to_numpy())
        is_blank = _are_blank(labels.gather(rows))
        marked = rows[~is_blank]
        if len(marked) and self.suspect is None:
            self.suspect = f"{grid.lines.place([marked[0]])} is labelled {quoted(labels[int(marked[0])].strip())}"
        if numbers.is_empty():
            return
        if len(marked):
            subtotals = self.subtotals.setdefault(position, Subtotals())
            subtotals.add(numbers, grid.lines, labels, marked, self.sum_of_others)
        if is_blank.any():
            blanks = self.blanks.setdefault(position, BlankSubtotals())
            blanks.add(numbers, grid.lines, labels, rows[is_blank], self.sum_of_others)


def _are_blank(labels: pl.Series) -> Array:
    return labels.str.contains(_BLANK).fill_null(True).to_numpy()


def _numbers(values: Values, measures: Sequence[str]) -> Measures:
    return Measures({name: _as_numbers(values[name]) for name in measures if name in values})


def _as_numbers(column: pl.Series) -> pl.Series:
    """Numbers that were read for an exact fit are still text."""
    return column.cast(pl.Float64, strict=False) if isinstance(column.dtype, pl.String) else column


def may_have_totals(files: JoinedFiles, label_columns: Sequence[int], values: Values, measures: Sequence[str]) -> bool:
    """False if a search of each file would find nothing to drop, refuse or note."""
    numbers = _numbers(values, measures)
    for labels in map(files.grid.column, label_columns):
        if labels.dtype != pl.String or labels.null_count() == len(labels):
            continue
        distinct = labels.unique()
        if distinct.str.contains(f"{_SUSPECT_LABEL}|{_LABEL}").any():
            return True
        if _are_blank(distinct).any():
            blanks = np.flatnonzero(_are_blank(labels))
            if may_hold_blank_subtotals(numbers, files.starts, blanks):
                return True
    return may_hold_sums(numbers, files.starts, files.grid.lines)


def _last_subtotal(grid: CellGrid, numbers: Measures) -> str | None:
    """The label, in any column, of a last row that sums some rows just above it."""
    label = next(filter(is_total_label, grid.last_row()), None)
    if label is None or numbers.is_empty():
        return None
    upward = numbers.as_array()[::-1]
    return label if are_sums(upward[0], np.cumsum(upward[1:], axis=0)[FEWEST_ADDENDS - 1 :]).any() else None


def _last_row(numbers: Measures) -> dict[str, float]:
    return {name: value for name, value in zip(numbers.columns, numbers.row(-1), strict=True) if value is not None}


def _matches(row: Mapping[str, float], sums: Mapping[str, float], tolerance: float = TOLERANCE) -> tuple[int, int]:
    """How many of the row's numbers are their column's sum, and how many there are."""
    telling = ((value, sums[name]) for name, value in row.items() if abs(value) not in (0, 1))
    return sum(math.isclose(value, total, rel_tol=tolerance) for value, total in telling), len(row)


def _last_numbers(row: CellGrid, read: Read) -> Values:
    """A totals row, whose label may stand in a numeric or date column."""
    text = pl.col(pl.String)
    blanked = row.frame.with_columns(pl.when(~text.str.contains(_LABEL)).then(text).name.keep())
    try:
        return read(CellGrid(blanked, row.lines))
    except DataError:
        return {}
