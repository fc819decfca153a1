"""A report as a list of blocks, which each format renders in its own way. All text in them is plain text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Grid:
    """The first column holds labels, and the others numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


Block = Heading | Paragraph | Bullets | Grid


@dataclass(frozen=True, repr=False)
class Document:
    blocks: Sequence[Block]

    def text(self) -> str:
        from betahat.report.text import as_text

        return as_text(self.blocks)

    def html(self) -> str:
        from betahat.report.html import as_html

        return as_html(self.blocks)

    def __repr__(self) -> str:
        return self.text()

    def __contains__(self, text: str) -> bool:
        return text in self.text()

    def _repr_html_(self) -> str:
        return self.html()


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "NaN"
    if 10**digits <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value + 0.0:#.{digits}g}".replace(".e", "e").rstrip(".") if value else "0"


def p_value(p: float) -> str:
    return "<1e-300" if p < 1e-300 else f"{p:.1e}" if p < 1e-3 else number(p, 3)
