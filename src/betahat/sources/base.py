"""What every source is: named columns, handed out in batches of rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import reduce
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from betahat.sources.habits import Habits
from betahat.support.arrays import Array, Codes, Floats, Mask
from betahat.support.classes import record
from betahat.support.errors import DataError, UsageError, listing, quoted
from betahat.support.spelling import column_hint
from betahat.support.threads import ordered_map

Kind = Literal["number", "time", "label"]
Result = TypeVar("Result")

TICKS_PER_DAY = {"D": 1, "s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
KIND_WORDS = {"number": "numbers", "time": "dates or times", "label": "text"}
#: Batches of more than a few rows start at multiples of this, so that vectors of any width fill them.
_FEW_ROWS, _ALIGNED_ROWS = 1024, 64


class Field(NamedTuple):
    """What a column holds."""

    kind: Kind
    #: For times: whether they are lengths of time rather than moments, and the name or offset of their zone.
    duration: bool = False
    zone: str | None = None
    #: How a file wrote it; None for data that are not from files.
    habits: Habits | None = None
    #: Whether they are pandas periods, which are times in a plain column and names in a categorical.
    periods: bool = False
    #: The variable's label in a Stata, SPSS or SAS file, for tables.
    title: str | None = None

    @property
    def words(self) -> str:
        """For a message. Columns with different words cannot be pooled."""
        return "durations" if self.duration else KIND_WORDS[self.kind]


NUMBER, LABEL = Field("number"), Field("label")


@record(slots=True)
class Numbers:
    """A numeric column in its own dtype and strides. NaN, or True in `missing`, is a missing value.

    Dates, times and durations are integer ticks, with `ticks_per_day` set.
    """

    values: Array
    missing: Mask | None = None
    ticks_per_day: int = 0
    #: What float64 values leave out, where the numbers are known exactly.
    low: Floats | None = None
    #: Whether the ticks are a length of time rather than a moment.
    duration: bool = False
    #: The zone whose calendar the moments follow. The ticks are in UTC.
    zone: str | None = None
    #: Where the values are rounded from long integers or decimals: the column as exact levels.
    unrounded: "Callable[[], Labels] | None" = None
    #: Where the user gave decimals, fractions or long integers: each row's own, as an array of objects.
    given: Callable[[], Array] | None = None

    @property
    def may_be_absent(self) -> bool:
        return self.missing is not None or self.values.dtype.kind == "f"

    def absent(self, rows: Array | slice = slice(None)) -> Mask:
        values = self.values[rows]
        absent: Mask = np.isnan(values) if values.dtype.kind == "f" else np.zeros(len(values), bool)
        return absent if self.missing is None else absent | self.missing[rows]


@record(slots=True)
class Labels:
    """A text or categorical column: positions in `levels`, or -1 for a missing value.

    Levels are distinct, may be unused, and may differ from batch to batch. With `declared`, their
    order is the user's own; otherwise it means nothing.
    """

    codes: Codes
    levels: Array
    declared: bool = False
    may_be_absent: ClassVar[bool] = True

    def absent(self, rows: Array | slice = slice(None)) -> Mask:
        return self.codes[rows] < 0


Column = Numbers | Labels


def field_of_column(column: Column) -> Field:
    if isinstance(column, Labels):
        return LABEL
    return Field("time", column.duration, column.zone) if column.ticks_per_day else NUMBER


def kind_of_column(column: Column) -> Kind:
    return field_of_column(column).kind


def as_times(ticks: Array, column: Numbers) -> Array:
    """Ticks of this column as the user should see them: moments, or for durations a number of days."""
    if column.duration:
        return ticks / column.ticks_per_day
    unit = next(unit for unit, count in TICKS_PER_DAY.items() if count == column.ticks_per_day)
    return ticks.astype(np.int64).view(f"datetime64[{unit}]")


def plain_values(column: Column) -> Array:
    """A column as one NumPy array, with None, NaT or NaN for missing values. No number is rounded."""
    if isinstance(column, Numbers) and column.unrounded is not None:
        column = column.unrounded()
    if isinstance(column, Labels):
        return np.append(column.levels.astype(object), np.array([None]))[column.codes]
    values, blank = column.values, np.array(np.nan)
    if column.ticks_per_day:
        values = as_times(values, column)
    if values.dtype.kind == "M":
        # Frames hold no unit between days and milliseconds.
        values = values.astype("datetime64[ms]") if column.ticks_per_day == 86_400 else values
        blank = np.array("NaT", values.dtype)
    if column.missing is None or not column.missing.any():
        return values
    if values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53:
        blank = np.array(None)
    return np.where(column.missing, blank, values)


class Batch:
    """Consecutive rows. Columns are converted on first use, so that worker threads share that work."""

    __slots__ = ("_columns", "_load", "attached", "length", "place", "start")

    def __init__(
        self,
        start: int,
        length: int,
        load: Callable[[str], Column],
        place: Callable[[Sequence[int]], str] | None = None,
    ) -> None:
        """`place` words row numbers within this batch as the user would look them up."""
        self.start, self.length, self._load, self.place = start, length, load, place
        self._columns: dict[Any, Any] = {}
        self.attached: Mapping[Any, Array] | None = None

    def __getitem__(self, name: str) -> Column:
        column: Column | None = self._columns.get(name)
        if column is None:
            column = self._columns[name] = self._load(name)
        return column

    def remembered(self, key: object, compute: Callable[[], Array]) -> Array:
        """Something for each row, computed once; or not at all, if it is attached to the source."""
        if key not in self._columns:
            attached = self._attached_rows(key)
            self._columns[key] = compute() if attached is None else attached
        values: Array = self._columns[key]
        return values

    def _attached_rows(self, key: object) -> Array | None:
        if not self.attached or key not in self.attached or not self.length:
            return None
        rows = self.attached[key][self.start : self.start + self.length]
        return rows if len(rows) == self.length else None

    def matrix(self, names: tuple[str, ...]) -> Array | None:
        """These columns as one array that must not be changed, if that is a view or costs little."""
        return None

    def where(self, rows: Array) -> str:
        """The first few of these rows of the batch, for a message."""
        first = rows[:5].tolist()
        more = " and more" if len(rows) > len(first) else ""
        if self.place:
            return self.place(first) + more
        return f"{rows_named(first, self.start)}{more} (counting from 0)"


def rows_named(rows: Sequence[int], start: int) -> str:
    """Such as "rows 3 and 4", for rows that are counted from `start`."""
    noun = "rows" if len(rows) > 1 else "row"
    return f"{noun} {listing([start + row for row in rows])}"


class Condition(NamedTuple):
    """What chooses the rows of a job."""

    text: str
    columns: Sequence[str]
    #: The rows of a batch in which it holds, and those in which it fails. In the others it is unknown.
    test: Callable[[Batch], tuple[Mask, Mask]]


class Traits(NamedTuple):
    """What a source can do, and what comes with its rows."""

    #: False for a stream that is gone once it has been read.
    replayable: bool = True
    #: Whether one batch of every row costs no more than several.
    in_memory: bool = False
    #: "Dask" or "Spark" where the rows are on other machines.
    engine: str | None = None
    threads: int | None = None
    #: The pandas index of the rows, if the user gave pandas data.
    row_index: Any = None
    #: Whether the data are pandas' even if the rows have no index.
    pandas: bool = False
    #: The names that are levels of that index rather than columns, and that . does not stand for.
    index_names: Sequence[str] = ()
    #: What a reader of the results must know about how the data were read.
    notes: Sequence[str] = ()
    #: Arrays with an entry for each row, which one pass has worked out for later ones.
    attached: Mapping[Any, Array] | None = None


class Source(ABC):
    """A table that can be passed over, batch by batch."""

    names: Sequence[str]
    #: The number of rows, where it is known without reading them.
    length: int | None = None
    traits = Traits()

    def amend(self, **traits: Any) -> None:
        self.traits = self.traits._replace(**traits)

    @property
    def replayable(self) -> bool:
        return self.traits.replayable

    @property
    def in_memory(self) -> bool:
        return self.traits.in_memory

    @property
    def is_local(self) -> bool:
        return self.traits.engine is None

    @property
    def index(self) -> Any:
        return self.traits.row_index

    @property
    def gives_pandas(self) -> bool:
        """Whether tables should come back as pandas."""
        traits = self.traits
        return traits.pandas or traits.row_index is not None

    @property
    def notes(self) -> Sequence[str]:
        return self.traits.notes

    @property
    def threads(self) -> int | None:
        return self.traits.threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        if count != self.traits.threads:
            self.amend(threads=count)

    @property
    def attached(self) -> Mapping[Any, Array] | None:
        return self.traits.attached

    @attached.setter
    def attached(self, arrays: Mapping[Any, Array] | None) -> None:
        self.amend(attached=arrays)

    @staticmethod
    def absent() -> "Source":
        """Stands for rows that are no longer at hand."""
        return _Absent()

    @abstractmethod
    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        """What each column holds, which is the same in every batch."""

    def kinds(self, names: Sequence[str]) -> tuple[Kind, ...]:
        return tuple([field.kind for field in self.schema(names)])

    @abstractmethod
    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        """At least one batch, in row order, of not much more than `rows` rows each."""

    def require_local(self, what: str) -> None:
        """Refuse `what` if the rows are on other machines."""
        if not self.is_local:
            raise UsageError(
                f"{what} is not available on {self.traits.engine} data, because it would bring rows to one machine. "
                "Write the rows to Parquet and fit the files, or collect a sample yourself."
            )

    def with_categories(self, names: Sequence[str]) -> "Source":
        """The same rows, knowing that these columns serve only as categories, so that 01 and 1 differ."""
        return self

    def with_condition(self, condition: Condition) -> "Source":
        """The same rows, of which those that the condition leaves out may hold cells that cannot be read."""
        return self

    def held(self, names: Sequence[str]) -> "Source | None":
        """The same rows in memory, if these columns are there already, as they may be after a pass over a file."""
        return self if self.in_memory else None

    def hold(self, names: Sequence[str]) -> "Source | None":
        """The same, after a pass that brings them there if they are likely to fit."""
        return self.held(names)

    def sparse(self, names: tuple[str, ...]) -> Any:
        """All the rows of these columns as a SciPy matrix of compressed columns, or None if they are not held so."""
        return None

    def release(self) -> None:  # noqa: B027
        """The fit is made: drop rows that were kept for its passes, if a change to the data could go unseen."""

    def keep_for_replay(self) -> None:  # noqa: B027
        """Announce, before the first pass, that more will follow. A one-shot source then spools to disk."""

    def scan(self, names: Sequence[str], task: Callable[[Batch], Result], rows: int) -> Iterator[Result]:
        """The task's result for each batch, in row order."""
        return ordered_map(task, map(self.attach, self.batches(names, rows)), self.threads)

    def with_attached(self, arrays: Mapping[Any, Array]) -> "Source":
        """The same rows in memory, whose batches find these in `Batch.remembered`."""
        other = copy(self)
        other.attached = {**(self.attached or {}), **arrays}
        return other

    def attach(self, batch: Batch) -> Batch:
        batch.attached = self.attached
        return batch

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Batch], Result],
        merge: Callable[[Result, Result], Result],
        rows: int,
    ) -> Result:
        """One pass: map the task over the batches, and merge the results."""
        return reduce(merge, self.scan(names, task, rows))

    def require(self, names: Sequence[str]) -> None:
        known = set(self.names)
        if not known.issuperset(names):
            name = next(name for name in names if name not in known)
            raise DataError(f"The data have no column {quoted(name)}. {column_hint(name, self.names)}".strip())
        if len(known) < len(self.names):
            for name in names:
                if self.names.count(name) > 1:
                    raise DataError(f"The data have more than one column {quoted(name)}. Rename one of them.")


class _Absent(Source):
    names = ()
    traits = Traits(replayable=False)

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        return ()

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        return iter(())


_MANY_COLUMNS, _SHORT_COLUMN, _MOST_COPIED = 32, 2048, 2**21
_FLOAT64 = np.dtype(np.float64)


class MemorySource(Source):
    """A table whose rows can be sliced."""

    length: int
    traits = Traits(in_memory=True)

    @abstractmethod
    def column(self, name: str, start: int, stop: int) -> Column:
        """A view of these rows, or a converted copy where a view is not possible."""

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        step = _batch_length(self.length, rows)
        for start in range(0, self.length or 1, step):
            yield _Slice(self, start, min(start + step, self.length))

    def views(self, names: Sequence[str]) -> list[Any]:
        """For each of these that is known to be a column of plain numbers, all of its rows; for the others, None."""
        return [None]

    def matrix(self, names: tuple[str, ...], start: int, stop: int) -> Array | None:
        """Many short columns are copied, which costs less than the Python for each would."""
        if len(names) < _MANY_COLUMNS or stop - start > _SHORT_COLUMN or len(names) * (stop - start) > _MOST_COPIED:
            return None
        views = self.views(names)
        if any(view is None or view.dtype != _FLOAT64 for view in views):
            return None
        parts = views if stop - start == self.length else [view[start:stop] for view in views]
        return np.concatenate(parts).reshape(len(names), stop - start).T

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Batch], Result],
        merge: Callable[[Result, Result], Result],
        rows: int,
    ) -> Result:
        if is_short(self.length, rows):
            return task(self.attach(_Slice(self, 0, self.length)))
        return super().reduce(names, task, merge, rows)


def is_short(length: int, rows: int) -> bool:
    """Whether a second thread would cost more than it saves."""
    return length <= rows // 4


def _batch_length(length: int, rows: int) -> int:
    """Equal parts, in an even number that depends on the data alone, so that threads can share them evenly."""
    if is_short(length, rows):
        return max(length, 1)
    parts = _rounded_up(math.ceil(length / rows), 2)
    step = math.ceil(length / parts)
    return _rounded_up(step, _ALIGNED_ROWS) if step > _FEW_ROWS else step


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


class _Slice(Batch):
    __slots__ = ("_source",)

    def __init__(self, source: MemorySource, start: int, stop: int) -> None:
        super().__init__(start, stop - start, lambda name: source.column(name, start, stop))
        self._source = source

    def matrix(self, names: tuple[str, ...]) -> Array | None:
        return self._source.matrix(names, self.start, self.start + self.length)
