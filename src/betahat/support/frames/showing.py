"""What the frames of both libraries do once they have a caption."""

from typing import Any

from betahat.support.markup.caption import Caption
from betahat.support.markup.document import Document
from betahat.support.markup.table_cells import table_document

#: A longer table shows only this many rows from each end.
_MOST_ROWS, _END_ROWS = 200, 10


def document_of(frame: Any, caption: Caption) -> Document:
    """From the frame as it now is, since its owner may have changed it."""
    left_out = len(frame) - 2 * _END_ROWS if len(frame) > _MOST_ROWS else 0
    parts = [frame.head(_END_ROWS), frame.tail(_END_ROWS)] if left_out else [frame]
    columns = {str(name): [cell for part in parts for cell in part[name].to_list()] for name in frame.columns}
    return table_document(columns, caption, left_out)
