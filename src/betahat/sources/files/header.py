"""Which row names the columns, and which of those names the model means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

HEAD_ROWS = 120
MOST_ROWS_UNDER_NAMES = 5
_ROWS_COMPARED = 20
VALUE_START = r"^\W*\d"
_VALUE = re.compile(VALUE_START)
MISSING_MARKS = ("", "na", "n/a", "nan", "-nan", "null", ".", "#n/a", "<na>", "nat")
_FIGURE = re.compile(r"\W*\d[\d\s.,:/'+-]*(?:[eET][\d.:+-]+Z?)?\W*")
_STROKE = re.compile("[-=_─═`~]{2}|:-|-:")
_RULE = re.compile(r"[-=_─═`~\s|+:#%]+")
_UNIT_SIGNS = re.compile(r"[-\u2013\u2014%‰$€£°#/()\[\]\s]+")
#: A comment that cannot be the names: its mark alone, or units in brackets.
_ASIDE = re.compile(r"\s*[#%/!]+(?:\s*[(\[][^)\]]*[)\]])*\s*")
_COMMENT_MARK = re.compile(r"\s*(?:#+|%+|//|!)\s*")
_LETTER = re.compile(r"[^\W\d_]")
_WORD = re.compile(r"[^\W\d]{2}")


class Record(NamedTuple):
    """A row that is not blank, and the lines on which it starts and ends."""

    line: int
    last_line: int
    cells: list[str]


class Candidate(NamedTuple):
    """A row that may be the header. The fields are in order of importance: the greatest one is."""

    has_wanted_name: bool
    fits_rows_below: bool
    several_columns: bool
    wanted_names: int
    no_numbers: bool
    minus_line: int
    record: Record

    def is_ideal(self, wanted: Sequence[str]) -> bool:
        """No later row can do better."""
        is_like_a_header = self.fits_rows_below and self.several_columns and self.no_numbers
        return is_like_a_header and self.wanted_names == len(set(map(folded, wanted)))


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _all_folded(cells: Sequence[str]) -> Iterator[str]:
    """In one call, since rows may be many and long."""
    return map(str.strip, folded("\0".join(cells)).split("\0"))


def is_value(cell: str) -> bool:
    """Whether it starts as a number or a date does, in any style."""
    return bool(_VALUE.match(cell))


def are_mostly_values(cells: Sequence[str]) -> bool:
    half = len(cells) // 2
    return next(islice(filter(_VALUE.match, cells), half, None), None) is not None


def is_bare_value(cell: str) -> bool:
    """Not an address or a remark, which may also start with a number."""
    return is_value(cell) and not has_word(cell)


def is_figure(cell: str) -> bool:
    """A number or a date in digits, and so not a unit such as 1/s."""
    return bool(_FIGURE.fullmatch(cell))


def is_wording(cell: str) -> bool:
    """It has letters, and is neither a value nor a mark for a missing one."""
    is_special = cell.strip(" +-").lower() in (*MISSING_MARKS, "inf", "infinity")
    return bool(_LETTER.search(cell)) and not is_value(cell) and not is_special


def is_unit_sign(cell: str) -> bool:
    """A unit with no letters, such as % or [-]."""
    return bool(_UNIT_SIGNS.fullmatch(cell))


def has_word(cell: str) -> bool:
    return bool(_WORD.search(cell))


def is_rule(cells: Sequence[str]) -> bool:
    """A line of dashes or the like, or the fence around code in Markdown."""
    return any(map(_STROKE.search, cells)) and bool(_RULE.fullmatch("".join(cells)))


def used_width(cells: Sequence[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def best_header(records: Sequence[Record], wanted: Sequence[str], line: int | None) -> Candidate | None:
    """The likeliest header among the first records, or the one on the given line."""
    names = set(map(folded, wanted))
    widths = [(used_width(record.cells), len(record.cells)) for record in records]
    candidates, has_hit = [], False
    for row, record in enumerate(records):
        if line not in (None, record.line):
            continue
        below = widths[row + 1 : row + 1 + _ROWS_COMPARED]
        next_rows = records[row + 1 : row + 2 + MOST_ROWS_UNDER_NAMES]
        for cells in _readings(record.cells, next_rows, is_given=line is not None):
            hits = len(names.intersection(_all_folded(cells)))
            if has_hit and not hits:
                continue
            has_hit, width = hits > 0, used_width(cells)
            fitting = sum(used <= width <= length for used, length in below)
            fits = 2 * fitting >= len(below) and (bool(below) or row == 0)
            wordy = not any(map(_is_number, cells))
            candidate = Candidate(hits > 0, fits, width > 1, hits, wordy, -record.line, record._replace(cells=cells))
            if candidate.is_ideal(wanted):
                return candidate
            candidates.append(candidate)
    return max(candidates, key=lambda candidate: candidate[:-1], default=None)


def _readings(cells: list[str], below: Sequence[Record], *, is_given: bool) -> Iterator[list[str]]:
    """The cells as they are; and, of a comment just above the data or on the given line, without its mark."""
    yield cells
    if not (mark := _COMMENT_MARK.match(cells[0])):
        return
    rows = (record.cells for record in below)
    following = next((row for row in rows if not (is_rule(row) or _ASIDE.fullmatch(" ".join(row)))), [""])
    if is_given or (any(map(is_figure, following)) and "#" not in following[0]):
        first = cells[0][mark.end() :]
        yield [first, *cells[1:]] if first else cells[1:]


def _is_number(cell: str) -> bool:
    return cell.strip(" +-").replace(".", "", 1).replace(",", "", 1).isdigit()


def respelled(header: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The header without padding, and with a wanted spelling wherever just one column fits it."""
    asked = set(wanted)
    names = [name if name in asked else name.strip() for name in header]
    present = set(names)
    if asked <= present:
        return names
    alike = defaultdict(list)
    for position, name in enumerate(names):
        alike[folded(name)].append(position)
    for name in wanted:
        fitting = [] if name in present else alike[folded(name)]
        if len({names[position] for position in fitting}) == 1 and names[fitting[0]] not in asked:
            for position in fitting:
                names[position] = name
    return names
