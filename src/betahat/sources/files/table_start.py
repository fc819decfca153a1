"""Where a table starts: its names, which may be absent or one short, and what stands between them and the data."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from itertools import takewhile
from typing import NamedTuple

from betahat.sources.files.header import (
    MOST_ROWS_UNDER_NAMES,
    Candidate,
    Record,
    best_header,
    folded,
    is_figure,
    is_rule,
    is_unit_sign,
    is_wording,
    used_width,
)
from betahat.sources.files.options import File

_ROWS_JUDGED = 20
_NUMBERED_NAME = re.compile(r"[Vv][1-9][0-9]*")


class Start(NamedTuple):
    header: Candidate
    names: list[str]
    #: The last line above the data, and the first rows of those.
    last_line: int
    rows: Sequence[Record]
    #: Each ends a sentence that begins with the file's name.
    findings: list[str]

    def notes(self, file: str, noun: str) -> list[str]:
        return [f"In {file} {finding.format(noun=noun)}." for finding in self.findings]


def find_start(
    records: Sequence[Record], wanted: Sequence[str], file: File, sep: str | None = None, quoted: Container[int] = ()
) -> Start | None:
    """`quoted` holds the lines that begin with a quote."""
    records = [record for record in records if file.last_row is None or record.line <= file.last_row]
    if file.header_row == 0:
        return _without_names(records, wanted)
    if not (found := best_header(records, wanted, file.header_row)):
        return None
    if file.header_row is None and not found.has_wanted_name and any(map(_NUMBERED_NAME.fullmatch, wanted)):
        nameless = _without_names(records, wanted)
        if nameless and any(map(is_figure, nameless.rows[0].cells)):
            return nameless
    header, findings = found.record, []
    names, rows = header.cells, [record for record in records if record.line > header.line]
    if header.line > records[0].line:
        findings.append(f"the column names are on {{noun}} {header.line}; what is above them was skipped")
    if sep and _has_row_names(header, rows[:_ROWS_JUDGED], sep, quoted):
        names, found = ["", *names], found._replace(fits_rows_below=True)
        findings.append("each row has one cell more than there are names, so the first was taken for the row's name")
    skipped = _under_names(names, rows[:_ROWS_JUDGED], file.na or ())
    if skipped:
        first, last = skipped[0].line, skipped[-1].last_line
        lines = f"{{noun}} {first}" if first == last else f"{{noun}}s {first} to {last}"
        findings.append(f"the column names are followed by no data on {lines}, and that was skipped")
    return Start(found, names, [header, *skipped][-1].last_line, rows[len(skipped) :], findings)


def within_reach(wanted: Sequence[str], text: str) -> list[str]:
    """The names that a header in this text could give. A search for any other would try every row in vain."""
    first_words = set(re.findall(r"\w+", text.partition("\n")[0]))
    if all(name in first_words or name in text for name in wanted):
        return list(wanted)
    found = folded(text.replace('"', ""))
    return [name for name in wanted if folded(name.replace('"', "")) in found or _NUMBERED_NAME.fullmatch(name)]


def _without_names(records: Sequence[Record], wanted: Sequence[str]) -> Start | None:
    """The table starts with the first row that is as wide as most, and is no comment."""
    rows = [record for record in records if not record.cells[0].startswith("#")] or records
    if not rows:
        return None
    usual = Counter(len(record.cells) for record in rows).most_common(1)[0][0]
    # A short row of figures is a fault to report, and no title.
    first = next(row for row in rows if len(row.cells) == usual or all(map(is_figure, row.cells)))
    rows = [record for record in records if record.line >= first.line]
    width = max(used_width(record.cells) for record in rows if len(record.cells) == usual)
    names = [f"V{number}" for number in range(1, width + 1)] + [""] * (usual - width)
    findings = ["the columns have no names, and are called V1, V2 and so on"]
    if first is not records[0]:
        findings.append(f"the table starts on {{noun}} {first.line}; what is above it was skipped")
    hits = len(set(map(folded, names)) & set(map(folded, wanted)))
    has_figures = any(map(is_figure, first.cells))
    header = Candidate(hits > 0, has_figures, width > 1, hits, False, -first.line, first)
    return Start(header, names, first.line - 1, rows, findings)


def _has_row_names(header: Record, rows: Sequence[Record], sep: str, quoted: Container[int]) -> bool:
    """As R writes them. Commas need the quotes as evidence, since a decimal comma also adds a cell."""
    width = len(header.cells) + 1
    rows = list(takewhile(lambda row: len(row.cells) == width, rows))
    labels = [row.cells[0] for row in rows]
    if not any(row.cells[-1].strip() for row in rows) or len(set(labels)) < max(len(rows), 2):
        return False
    if all(record.line in quoted for record in [header, *rows]):
        return True
    are_counted = any(labels == list(map(str, range(first, first + len(rows)))) for first in (0, 1))
    return sep != "," and (are_counted or not any(map(is_figure, labels)))


def _under_names(names: Sequence[str], rows: Sequence[Record], na: Container[str]) -> list[Record]:
    """Rules, and rows of questions or units: words in the columns where figures follow, and no figure there."""

    def is_numeric(at: int) -> bool:
        return 2 * sum(at < len(row.cells) and is_figure(row.cells[at]) for row in rows) >= len(rows)

    if not rows or any(is_figure(cell) and is_numeric(at) for at, cell in enumerate(rows[0].cells)):
        return []
    numeric = set(filter(is_numeric, range(max(len(row.cells) for row in rows))))
    levels = {(at, cell) for row in rows if any(map(is_figure, row.cells)) for at, cell in enumerate(row.cells)}
    positions = {folded(name): at for at, name in enumerate(names) if name.strip()}

    def is_no_data(row: Record) -> bool:
        if is_rule(row.cells):
            return True
        cells = [(at, cell) for at, cell in enumerate(row.cells) if cell.strip()]
        measured = [cell for at, cell in cells if at in numeric]
        if measured and all(is_unit_sign(cell) and cell.strip() not in na for _, cell in cells):
            return True
        if any(map(is_figure, measured)) or not any(is_wording(cell) and cell.strip() not in na for cell in measured):
            return False
        # It may be the true header, or a row of data whose figures are all missing.
        has_names_moved = any(positions.get(folded(cell), at) != at for at, cell in cells)
        return not has_names_moved and not any((at, cell) in levels for at, cell in cells)

    return list(takewhile(is_no_data, rows[:MOST_ROWS_UNDER_NAMES]))
