"""A pandas frame that shows its title, its notes and all its cells. Frames made from it are pandas' own."""

from typing import Any

import pandas as pd

from betahat.support.frames.showing import document_of
from betahat.support.markup.caption import Caption
from betahat.support.markup.document import Document


class _AnyFrame(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """pandas' assert_frame_equal(left, right) wants left to be of right's class."""
        return isinstance(instance, pd.DataFrame)


class PandasTable(pd.DataFrame, metaclass=_AnyFrame):  # type: ignore[misc]
    _caption: Caption | None = None

    def _document(self) -> Document | None:
        """None once its owner has given it an index, or columns, that only pandas can show."""
        plain = isinstance(self.index, pd.RangeIndex) and self.columns.is_unique and len(self.columns)
        return document_of(self, self._caption) if self._caption and plain else None

    def __repr__(self) -> str:
        document = self._document()
        return document.text() if document else super().__repr__()

    def _repr_html_(self) -> Any:
        document = self._document()
        return document.html() if document else pd.DataFrame(self)._repr_html_()

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain frame, which opens where betahat is not installed."""
        return pd.DataFrame, (pd.DataFrame(self),)
