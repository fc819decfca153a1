"""The columns of a result as a table that people can read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from betahat.support.markup.caption import Caption
from betahat.support.markup.document import (
    Bullets,
    Document,
    Element,
    Heading,
    Paragraph,
    Tabular,
    key_text,
    number,
    p_value,
)

#: Shown to as many digits as their standard error gives meaning to.
_LOCATIONS = ("estimate", "x", "low", "high")
#: Columns that seldom differ between rows, and then go under the table.
_FLAGS = ("identified", "reason")
_DIGITS = {"t": 3}
_USUAL_DIGITS, _LOCATION_DIGITS, _MOST_DIGITS = 4, 5, 15
#: A column with a longer text than this holds sentences, which are listed under the table.
_LONGEST_CELL = 40


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_short(value: object) -> bool:
    return is_missing(value) or (isinstance(value, float) and float(f"{value:.4g}") == value) or _is_whole(value)


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 1e15


def _digits(name: str, value: float, se: object) -> int:
    if name not in _LOCATIONS:
        return _DIGITS.get(name, _USUAL_DIGITS)
    if not (isinstance(se, float) and 0 < se < abs(value) < math.inf):
        return _LOCATION_DIGITS
    known = math.ceil(math.log10(abs(value)) - math.log10(se))
    return min(max(_LOCATION_DIGITS, known + 2), _MOST_DIGITS)


def column_cells(name: str, values: Sequence[Any], errors: Sequence[Any] | None = None) -> list[str]:
    """`errors` are the standard errors of the same rows. Levels and counts, which are short, keep their form."""
    short, texts = all(map(_is_short, values)), _is_text(values)

    def cell(value: Any, se: object) -> str:
        if value is None or (texts and is_missing(value)):
            return ""
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, tuple):
            return ", ".join(column_cells(name, value))
        if not isinstance(value, float):
            return key_text(value)
        if name == "p" or name.endswith("_p"):
            return p_value(value)
        return f"{value + 0.0:.15g}" if short and not math.isnan(value) else number(value, _digits(name, value, se))

    return [cell(value, se) for value, se in zip(values, errors or [None] * len(values), strict=True)]


def _is_text(values: Sequence[Any]) -> bool:
    return any(isinstance(value, str) for value in values)


def _with_gap(rows: list[list[str]], left_out: int) -> list[list[str]]:
    if not left_out:
        return rows
    half = len(rows) // 2
    return [*rows[:half], [f"({left_out:,} more)", *[""] * (len(rows[0]) - 1)], *rows[half:]]


def _in_sections(header: Sequence[str], rows: list[list[str]], left_out: int) -> Tabular | None:
    """Estimates with one column of labels: a level, or a pair of them. The keys before that become titles."""
    keys = header.index("estimate") if "estimate" in header else 0
    if keys < 2:
        return None
    is_pair = header[keys - 1] in ("minus", "minus_")
    titled = keys - 2 if is_pair else keys - 1
    labelled = _with_gap([[" - ".join(row[titled:keys]), *row[keys:]] for row in rows], left_out)
    titles = [", ".join(f"{name} = {cell}" for name, cell in zip(header[:titled], row, strict=False)) for row in rows]
    if left_out:
        titles.insert(len(titles) // 2, "")
    sections = {k: title for k, title in enumerate(titles) if title and (not k or title != titles[k - 1])}
    return Tabular([header[titled], *header[keys:]], labelled, sections=sections)


def table_document(columns: Mapping[str, Sequence[Any]], caption: Caption, left_out: int = 0) -> Document:
    """`left_out` counts the rows between the first half of these and the second."""
    cells = {name: column_cells(name, values, columns.get("se")) for name, values in columns.items()}
    if caption.sparse:
        cells = {
            name: ["" if is_missing(value) else cell for value, cell in zip(columns[name], shown, strict=True)]
            for name, shown in cells.items()
        }
    if "df_denominator" in cells and "df" in cells:
        pairs = zip(cells["df"], cells.pop("df_denominator"), strict=True)
        cells["df"] = [", ".join(filter(None, pair)) for pair in pairs]
    alike = [] if left_out else [name for name in _FLAGS if len(set(cells.get(name, ()))) == 1 and len(cells) > 1]
    said_once = [f"{name}: {cell} in every row." for name in alike if (cell := cells.pop(name)[0]) not in ("", "NaN")]
    first, *others = cells
    prose = [name for name in others if max(map(len, cells[name]), default=0) > _LONGEST_CELL]
    sentences = [
        f"{label if len(cells[first]) > 1 else name}: {text}"
        for name in prose
        for label, text in zip(cells[first], cells[name], strict=True)
        if text
    ]
    header = [name for name in cells if name not in prose]
    rows = [list(row) for row in zip(*(cells[name] for name in header), strict=True)]
    texts = [k for k, name in enumerate(header) if _is_text(columns[name])]
    narrower = _in_sections(header, rows, left_out)
    blocks: list[Element] = [
        Heading(caption.title),
        Tabular(header, _with_gap(rows, left_out), texts=texts, narrower=narrower),
    ]
    if sentences:
        blocks.append(Bullets(sentences))
    return Document([*blocks, *(Paragraph(note) for note in (*caption.notes, *said_once) if note)])
