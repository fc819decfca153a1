"""What is shown with a table. A plain fit needs this, and none of the code that shows it."""

from collections.abc import Sequence
from typing import NamedTuple


class Caption(NamedTuple):
    title: str
    notes: Sequence[str] = ()
    #: Whether NaN means "does not apply", as for the F of the residuals, and is left blank.
    sparse: bool = False
