"""The methods of a `Fit` that show it."""

from typing import Any

import numpy as np

from betahat.fit.mathematics import Mathematics
from betahat.report import summary, tables
from betahat.report.document import Document
from betahat.rows import Rows, scan_rows
from betahat.sources.base import plain_values
from betahat.tables import Table, make_table


class Presentation(Mathematics):
    def summary(self, level: float = 0.95) -> Document:
        """The report, as text when printed and as HTML in a notebook."""
        return summary.summary(self, level)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    def tidy(self, level: float = 0.95) -> Table:
        """One row per coefficient: term, estimate, se, t, p, low, high, identified."""
        return self.table(tables.tidy(self, level))

    def glance(self) -> Table:
        """One row for the model."""
        return self.table({name: [value] for name, value in tables.glance(self).items()})

    def augment(self, data: Any = None) -> Table:
        """One row per input row: the columns that the model uses, then fitted and resid."""
        source, names = self.with_data(data).rows(), self.model.design.names

        def columns(rows: Rows) -> list[Any]:
            return [*(plain_values(rows.batch[name]) for name in names), rows.fitted, rows.resid]

        joined = map(np.concatenate, zip(*scan_rows(self.model, source, columns), strict=True))
        added = [f".{name}" if name in names else name for name in ("fitted", "resid")]
        return make_table(
            dict(zip([*names, *added], joined, strict=True)), pandas=self.origin.pandas, index=source.index
        )
