"""A polars frame that shows its title, its notes and all its cells. Frames made from it show as polars' own."""

from typing import Any

import polars as pl

from betahat.support.frames.showing import document_of
from betahat.support.markup.caption import Caption


class PolarsTable(pl.DataFrame):
    _caption: Caption | None = None

    def __str__(self) -> str:
        return document_of(self, self._caption).text() if self._caption and self.width else super().__str__()

    def _repr_html_(self, **options: Any) -> str:
        if self._caption and self.width:
            return document_of(self, self._caption).html()
        return super()._repr_html_(**options)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain frame, which opens where betahat is not installed."""
        return pl.DataFrame, (), self.__getstate__()
