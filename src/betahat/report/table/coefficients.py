"""The rows of estimates and their standard errors."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import field
from typing import Any

from betahat.design.design import label
from betahat.inference.estimates import Estimates
from betahat.report import tidy
from betahat.report.alignment import Part, bare, coefficient_keys, coefficient_parts, factor_column
from betahat.report.table.table_options import Rounding, names_in
from betahat.support.classes import record
from betahat.support.errors import UsageError, quoted, suggestion

NOT_IDENTIFIED = " (!)"


@record(eq=False)
class Row:
    """One coefficient in every model, under the first name that it is given."""

    name: str
    parts: Sequence[Part]
    estimates: list[str]
    errors: list[str]
    #: Each spelling of it and of its term.
    spellings: dict[str, None] = field(default_factory=dict)

    def answers_to(self, name: str) -> bool:
        return any(sorted(name.split(":")) == sorted(spelling.split(":")) for spelling in self.spellings)


def _spellings(parts: Sequence[Part]) -> list[str]:
    written = [label(variable) for variable, _ in parts]
    plain = [factor_column(variable) or label(bare(variable)) for variable, _ in parts]
    levels = [name + suffix for name, (_, suffix) in zip(plain, parts, strict=True)]
    return [":".join(names) for names in (written, plain, levels) if names]


def coefficient_rows(fits: Sequence[Estimates], rounded: Rounding, stars: Sequence[float]) -> list[Row]:
    rows: dict[Hashable, Row] = {}
    for place, fit in enumerate(fits):
        records = tidy.records(tidy.tidy(fit))
        for key, parts, found in zip(coefficient_keys(fit), coefficient_parts(fit), records, strict=True):
            row = rows.setdefault(key, Row(found["term"], parts, [""] * len(fits), [""] * len(fits)))
            row.spellings |= dict.fromkeys([found["term"], *_spellings(parts)])
            marks = "*" * sum(found["p"] < bound for bound in stars) if found["identified"] else NOT_IDENTIFIED
            row.estimates[place] = rounded(found["estimate"]) + marks
            row.errors[place] = "" if math.isnan(found["estimate"]) else f"({rounded(found['se'])})"
    return list(rows.values())


def _named(rows: Sequence[Row], option: str, given: Any) -> list[Row]:
    found: dict[Row, None] = {}
    for name in names_in(option, given):
        if not (matches := [row for row in rows if row.answers_to(name)]):
            hint = suggestion(name, {each: None for row in rows for each in row.spellings}, "names")
            raise UsageError(f"{option}= names {quoted(name)}, which is no coefficient or term of these fits. {hint}")
        found |= dict.fromkeys(matches)
    return list(found)


def chosen(rows: Sequence[Row], keep: Any, drop: Any) -> list[Row]:
    """In the order of `keep`."""
    dropped = [] if drop is None else _named(rows, "drop", drop)
    return [row for row in (rows if keep is None else _named(rows, "keep", keep)) if row not in dropped]
