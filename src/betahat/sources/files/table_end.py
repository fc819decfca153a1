"""Where a table ends: above the remarks that close a file, or because another table starts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from betahat.sources.files.grid import GridCells
from betahat.sources.files.header import Record, folded, has_word, is_figure, is_rule, is_value, is_wording
from betahat.sources.files.options import setting
from betahat.support.errors import DataError, listing, quoted

MOST_REMARKS = 200
#: The commas of such a sentence may cut it into a likely row, as in "Source: ONS, 2020".
_CITATION = re.compile(r"\s*(?:data )?(?:sources?|notes?)\s*:", re.IGNORECASE)


class LaterTable(NamedTuple):
    #: The line of its title, or else of its header.
    start: int
    header: Record

    def error(self, file: str, noun: str) -> DataError:
        names = listing([quoted(name) for name in _filled(self.header.cells)])
        return DataError(
            f"{file}, {noun} {self.start} seems to start a second table: {noun} {self.header.line} holds "
            f"the column names {names}. To read the first alone, use {setting('last_row', self.start - 1)}. "
            "If the rows belong together, delete what stands between them."
        )


def is_remark(cells: Sequence[str], table: GridCells) -> bool:
    """Words that cannot be a row of the table, even one that is cut short or has a bad cell."""
    if _CITATION.match(cells[0]):
        return True
    measured = _filled([cell for at, cell in enumerate(cells) if at in table.numeric_columns])
    is_as_wide, is_comment = table.width <= len(cells) <= len(table.header), cells[0].lstrip().startswith("#")
    if is_as_wide and not is_comment and len(measured) > 1 and any(map(is_figure, measured)):
        return False
    has_words_for_figures = any(map(is_wording, measured))
    if is_comment and not is_figure(cells[0]):
        return has_words_for_figures or not any(map(is_figure, measured))
    # A footnote may start with its number.
    if table.width > 1 and measured == _filled(cells) == [cells[0].strip()] and _is_footnote(cells[0]):
        return True
    if is_as_wide and (not table.numeric_columns or any(map(is_figure, measured))):
        return False
    words = sum(any(map(str.isalpha, cell)) for cell in cells)
    return (has_words_for_figures or not measured) and words >= max(1, sum(map(is_figure, cells)))


def footer_length(upward: Iterable[Sequence[str]], table: GridCells) -> int:
    """How many of the last lines are remarks that a blank line or a rule sets apart, with that line."""
    length = 0
    for count, cells in enumerate(islice(upward, MOST_REMARKS), 1):
        if not _filled(cells) or is_rule(cells):
            length = count
        elif not is_remark(cells, table):
            break
    return length


def above_footer(records: Sequence[Record], table: GridCells) -> Sequence[Record]:
    def upward() -> Iterator[tuple[int, Sequence[str]]]:
        for row in reversed(range(1, len(records))):
            yield row, records[row].cells
            if records[row].line > records[row - 1].last_line + 1:
                yield row, []

    lines = list(islice(upward(), MOST_REMARKS))
    length = footer_length((cells for _, cells in lines), table)
    return records[: lines[length - 1][0]] if length else records


def footer_note(name: str, noun: str, line: int) -> str:
    return f"In {name} the table ends above {noun} {line}; the remarks from there on were skipped."


def later_tables(records: Iterable[Record], table: GridCells) -> Iterator[LaterTable]:
    """The rows of a block that repeat the header, or have names under the table's numbers."""
    names = set(map(folded, _filled(table.header)))
    numeric = table.numeric_columns
    # The last row that held a value. Rows of units may stand above the first, and are no table.
    above: Record | None = None
    start = None
    for record in records:
        if any(map(is_value, record.cells)) and len(_filled(record.cells)) >= min(2, len(names)):
            above, start = record, None
            if not _repeats(record, names):
                continue
        start = start or record.line
        if _repeats(record, names):
            yield LaterTable(start, record)
        elif above or record.cells not in table.sample:
            set_apart = above is not None and record.line > above.last_line + 1
            cells = record.cells if set_apart else [cell for at, cell in enumerate(record.cells) if at in numeric]
            if _are_names(_filled(cells)):
                yield LaterTable(start, record)


def _is_footnote(cell: str) -> bool:
    """As in "1 Provisional" or "(5 rows)", and not a date such as 1 May 2024."""
    return is_value(cell) and has_word(cell) and not cell.rstrip()[-1].isdigit()


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _repeats(record: Record, names: set[str]) -> bool:
    return 2 * len(names.intersection(map(folded, record.cells))) > len(names)


def _are_names(cells: Sequence[str]) -> bool:
    """Marks for missing values are alike, or have no letters."""
    return len(set(cells)) == len(cells) > 1 and all(any(map(str.isalpha, cell)) for cell in cells)
