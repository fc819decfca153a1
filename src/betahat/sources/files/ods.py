"""What calamine does not give of an ods sheet: the cells that are merged over rows, and formulas with no value."""

import io
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

#: The row and column of the top left cell and of the bottom right one, counting from 0.
Range = tuple[tuple[int, int], tuple[int, int]]

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_CELLS = (f"{_TABLE}table-cell", f"{_TABLE}covered-table-cell")
_SPANS_ROWS = re.compile(rb"""number-rows-spanned=["'](?!1["'])""")
#: The start of a formula's cell that holds nothing.
_EMPTY_FORMULA = re.compile(rb""":formula=(?:"[^"]*"|'[^']*')[^>]*(?:/>|>\s*</)""")


def merged_ranges(path: str, title: str) -> list[Range]:
    return [
        ((top, left), (top + height - 1, left + _count(cell, "columns-spanned") - 1))
        for top, lefts, cell in _cells(path, title, _SPANS_ROWS)
        if (height := _count(cell, "rows-spanned")) > 1
        for left in lefts
    ]


def uncalculated_cells(path: str, title: str) -> Iterator[tuple[int, int]]:
    """The row and column of each, counting from 0. A value of empty text is stored as an empty paragraph."""
    for top, lefts, cell in _cells(path, title, _EMPTY_FORMULA):
        has_value = len(cell) or any(name.endswith("value") for name in cell.attrib)
        if f"{_TABLE}formula" in cell.attrib and not has_value:
            yield from ((top, left) for left in lefts)


def _cells(path: str, title: str, sign: re.Pattern[bytes]) -> Iterator[tuple[int, range, ElementTree.Element]]:
    """With the row and the columns of each. None for a workbook that lacks the `sign`, or is of another kind."""
    try:
        with zipfile.ZipFile(path) as book:
            xml = book.read("content.xml")
    except (zipfile.BadZipFile, KeyError):
        return
    if not sign.search(xml):
        return
    top = 0
    for row in _rows(xml, title):
        left = 0
        for cell in (child for child in row if child.tag in _CELLS):
            right = left + _count(cell, "columns-repeated")
            yield top, range(left, right), cell
            left = right
        top += _count(row, "rows-repeated")


def _rows(xml: bytes, title: str) -> Iterator[ElementTree.Element]:
    name = None
    for event, element in ElementTree.iterparse(io.BytesIO(xml), ("start", "end")):
        if event == "start" and element.tag == f"{_TABLE}table":
            name = element.get(f"{_TABLE}name")
        elif event == "end" and element.tag == f"{_TABLE}table-row":
            if name == title:
                yield element
            element.clear()


def _count(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))
