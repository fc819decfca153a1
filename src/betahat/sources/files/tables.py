"""One file as a table of typed columns, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from betahat.sources.base import Condition, Field, Kind
from betahat.sources.files.inputs import Input
from betahat.sources.files.options import File
from betahat.sources.habits import Habits
from betahat.sources.streams import Piece
from betahat.support.arrays import Array
from betahat.support.classes import record


@record(frozen=True)
class FileRequest:
    """The user's options, and what the model needs."""

    file: File
    wanted: Sequence[str]
    labels: Sequence[str]
    as_written: bool
    #: What the columns held in the rows that a model was fitted to, if these are new rows for it.
    fitted: Mapping[str, Field] = field(default_factory=dict)
    #: Columns whose categories keep the file's order, though they are read as text.
    ordered: frozenset[str] = frozenset()
    condition: Condition | None = None


class Joined(NamedTuple):
    piece: Piece
    #: How many rows each file gave. Only asked of files that are in partitions.
    lengths: Callable[[], Array]


class FileTable(ABC):
    name: str
    names: Sequence[str]
    length: int | None = None

    @abstractmethod
    def schema(self, names: Sequence[str]) -> list[Field | None]:
        """None for a column with no values."""

    @abstractmethod
    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]: ...

    def joined(self, others: Sequence[Input], names: Sequence[str]) -> Joined | None:
        """Once this file has been read: the rows of small files like it, at once. None if each needs its own look."""
        return None

    def resume(self, name: str, kind: Kind, earlier: Habits) -> None:  # noqa: B027
        """Read a column, whose schema has been asked for, as earlier rows of the same data were read."""

    def excuse(self, condition: Condition | None) -> None:  # noqa: B027
        """Take a cell that cannot be read as missing, in the rows that the condition leaves out."""

    def depends_on_condition(self) -> bool:
        """Whether the cells that were read might be read otherwise, or refused, if other rows were chosen."""
        return False

    def habits(self, name: str) -> Habits:
        """How the column is written, in the cells read so far."""
        return Habits()

    def notes(self) -> list[str]:
        return []
