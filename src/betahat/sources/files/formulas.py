"""Formulas stored with no value in xlsx or ods. calamine gives them as empty cells, or as their placeholder, 0."""

import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from betahat.sources.files.ods import uncalculated_cells

_FORMULA = re.compile(rb"<c ([^>]*)>\s*<f\b[^>]*?(?:/>|>[^<]*</f>)\s*(?:<v\s*/>|<v>([^<]*)</v>)?\s*</c>")
_ASKS_TO_CALCULATE = re.compile(rb'\bfullCalcOnLoad="(?:1|true)"')
_ADDRESS = re.compile(r'\br="([A-Z]+)([0-9]+)"')


class Address(NamedTuple):
    letters: str
    row: int

    @property
    def column(self) -> int:
        """From 0."""
        return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(self.letters[::-1])) - 1


def formulas_without_values(path: str, title: str) -> Iterator[Address]:
    workbook, xml = _xml_of(path, title)
    if not workbook:
        yield from (Address(_letters(column), row + 1) for row, column in uncalculated_cells(path, title))
    if b"</f>" not in xml:
        return
    # XlsxWriter stores 0 for every formula, and asks whoever opens the file to calculate them.
    are_placeholders = _ASKS_TO_CALCULATE.search(workbook) and all(
        cell[2] in (None, b"", b"0") for cell in _FORMULA.finditer(xml)
    )
    for cell in _FORMULA.finditer(xml):
        if cell[2] and not are_placeholders:
            continue
        attributes = cell[1].decode(errors="replace")
        # The value of a formula may be empty text.
        if 't="str"' not in attributes and (address := _ADDRESS.search(attributes)):
            yield Address(address[1], int(address[2]))


def _letters(column: int) -> str:
    """Of a column counted from 0."""
    earlier, last = divmod(column, 26)
    return (_letters(earlier - 1) if earlier else "") + chr(ord("A") + last)


def _xml_of(path: str, title: str) -> tuple[bytes, bytes]:
    """Of the workbook and of the sheet. Empty for another kind of workbook."""
    try:
        with zipfile.ZipFile(path) as book:
            workbook = book.read("xl/workbook.xml")
            sheets = ElementTree.fromstring(workbook).iterfind(".//{*}sheet")
            links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
            attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[title]
            link_id = {name.rpartition("}")[2]: value for name, value in attributes.items()}["id"]
            target = {link.get("Id"): link.attrib["Target"] for link in links}[link_id]
            return workbook, book.read(target[1:] if target.startswith("/") else f"xl/{target}")
    except (zipfile.BadZipFile, KeyError, ElementTree.ParseError):
        return b"", b""
