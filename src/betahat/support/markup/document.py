"""A report as a list of blocks, which each format renders in its own way. All text in them is plain text."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from betahat.support.classes import record
from betahat.support.errors import UsageError, listing, quoted
from betahat.support.markup.notation import Line

#: The method of a document that each ending of a file's name stands for.
FORMS = {"tex": "latex", "md": "markdown", "html": "html", "txt": "text"}


@record(frozen=True)
class Heading:
    text: str


@record(frozen=True)
class Paragraph:
    text: str


@record(frozen=True)
class Bullets:
    items: Sequence[str]


@record(frozen=True)
class Tabular:
    """The first column holds labels, and the others numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The rows that have a line above them, in formats that can draw one.
    rules: Sequence[int] = ()
    #: Short lines that belong under the table.
    footnotes: Sequence[str] = ()
    #: Other columns that hold text, and are set to the left like the first.
    texts: Sequence[int] = ()
    #: Whether each column is a model, whose estimates, stars and errors are set as in a paper.
    models: bool = False
    #: The same in fewer columns, for a terminal that has no room for these.
    narrower: "Tabular | None" = None
    #: By row, a title for the rows from there on. Only a narrower form has any.
    sections: Mapping[int, str] = field(default_factory=dict)

    @property
    def sides(self) -> list[str]:
        numbers = "center" if self.models else "right"
        return ["left" if k == 0 or k in self.texts else numbers for k in range(len(self.header))]


@record(frozen=True)
class Equations:
    """Displayed mathematics. It holds symbols and numbers only, so a user's text is never read as markup."""

    lines: Sequence[Line]


Element = Heading | Paragraph | Bullets | Tabular | Equations


@dataclass(frozen=True, repr=False)
class Document:
    blocks: Sequence[Element]

    def text(self) -> str:
        from betahat.support.markup.terminal import as_text

        return as_text(self.blocks)

    def html(self) -> str:
        from betahat.support.markup.html import as_html

        return as_html(self.blocks)

    def markdown(self) -> str:
        from betahat.support.markup.markdown import as_markdown

        return as_markdown(self.blocks)

    def latex(self, *, standalone: bool = False, booktabs: bool = False) -> str:
        """A fragment to \\input, which needs no packages unless `booktabs`; or, with `standalone`, a whole document."""
        from betahat.support.markup.latex import as_latex

        return as_latex(self.blocks, standalone=standalone, booktabs=booktabs)

    def save(self, path: "str | os.PathLike[str]", *, standalone: bool = False, booktabs: bool = False) -> None:
        """In the format that the name ends in: .tex, .md, .html or .txt. The options are those of `latex`."""
        from betahat.support.atomic import as_path, replacing
        from betahat.support.markup.html import as_page

        form = FORMS.get(os.path.splitext(as_path(path))[1][1:].lower())
        if form is None:
            raise UsageError(f"{quoted(path)} names no format. End it in {listing([f'.{end}' for end in FORMS])}.")
        if form == "latex":
            text = self.latex(standalone=standalone, booktabs=booktabs)
        elif standalone or booktabs:
            raise UsageError("standalone= and booktabs= are for LaTeX. Leave them out, or end the name in .tex.")
        else:
            text = as_page(self.blocks) if form == "html" else getattr(self, form)()
        with replacing(path) as file:
            file.write(text.rstrip("\n").encode(errors="backslashreplace") + b"\n")

    def __repr__(self) -> str:
        return self.text()

    def __contains__(self, text: str) -> bool:
        return text in self.text()

    def _repr_html_(self) -> str:
        return self.html()

    def _repr_markdown_(self) -> str:
        return self.markdown()


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "NaN"
    if 10**digits <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value + 0.0:#.{digits}g}".replace(".e", "e").rstrip(".") if value else "0"


def key_text(key: object) -> str:
    """A group, a time or a tuple of them. Midnight with no zone is just its date."""
    if isinstance(key, tuple):
        return ", ".join(map(key_text, key))
    if isinstance(key, np.datetime64):
        return str(np.datetime_as_string(key, "auto"))
    return str(key).removesuffix(" 00:00:00") if isinstance(key, datetime) else str(key)


def p_value(p: float) -> str:
    return "<1e-300" if p < 1e-300 else f"{p:.1e}" if p < 1e-3 else number(p, 3)
