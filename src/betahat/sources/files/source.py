"""One or more files as a source."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial, reduce

from betahat.sources.agreement import disagreement, joined
from betahat.sources.base import NUMBER, Column, Condition, Field, Source
from betahat.sources.files import blocks
from betahat.sources.files.columnar import TypedTable
from betahat.sources.files.formats import open_table
from betahat.sources.files.header import is_figure, is_wording
from betahat.sources.files.inputs import find_inputs
from betahat.sources.files.kept import MOST_BYTES, KeptPass, Stamps, recall, remember, stamps_of
from betahat.sources.files.options import File, setting
from betahat.sources.files.partitions import Partitioned, Partitions
from betahat.sources.files.sentinels import SentinelWatch, extremes, present_numbers
from betahat.sources.files.tables import FileRequest, FileTable
from betahat.sources.habits import Habits, joined_na
from betahat.sources.selection import HeldBatches, taken
from betahat.sources.streams import Piece, StreamSource
from betahat.support.errors import DataError, quoted, warn
from betahat.support.spelling import column_hint

_MOST_NOTES = 10
_FEWEST_JOINED = 2
_ROWS_HELD_AT_ONCE = 2**20
_NO_HABITS = Habits()


def open_files(
    file: File,
    *,
    wanted: Sequence[str],
    labels: Sequence[str] = (),
    progress: bool | None = None,
    as_written: bool = False,
    fitted: Mapping[str, Field] | None = None,
    ordered: Sequence[str] = (),
) -> Source:
    """`wanted` hints at the column names; `labels` are the columns used only as categories.

    With `as_written`, numbers in text come as labels that `fractions.Fraction` can read.
    Columns in `fitted` are read as they were for a model's fit, or refused.
    Those in `ordered` keep the order of their categories under `text=`.
    """
    fitted = fitted or {}
    fitted_na = (field.habits.na for field in fitted.values() if field.habits)
    file = replace(file, na=reduce(joined_na, fitted_na, None if file.na is None else tuple(file.na)))
    return FileSource(FileRequest(file, tuple(wanted), tuple(labels), as_written, fitted, frozenset(ordered)), progress)


class FileSource(StreamSource):
    def __init__(self, request: FileRequest, progress: bool | None) -> None:
        self._request, self._inputs = request, find_inputs(request.file)
        self._stamps = stamps_of(self._inputs)
        #: Stands in the key of kept columns if the header was read from a file that might still change unseen.
        self._reading = None if self._stamps and self._stamps.are_trusted else object()
        self._spooled: KeptPass | None = None
        self._expects_passes = False
        self._partitions = Partitions(self._inputs, request.file)
        self._first = self._open(0, request)
        self.names = self._first.names
        self.length = self._first.length if len(self._inputs) == 1 else None
        self.amend(replayable=all(source.replayable for source in self._inputs))
        self._fields: dict[str, Field] = {}
        self._watched: set[str] = set()
        self._notes = dict.fromkeys(self._first.notes())
        self.amend(notes=list(self._notes))
        super().__init__(self._first.name if len(self._inputs) == 1 else f"{len(self._inputs)} files", progress)
        self.require(request.file.text)

    def _open(self, number: int, request: FileRequest) -> FileTable:
        source = self._inputs[number]
        table = open_table(source, request)
        return Partitioned(table, source, self._partitions) if source.partition else table

    def require(self, names: Sequence[str]) -> None:
        _require(self._first, names)

    def with_categories(self, names: Sequence[str]) -> Source:
        if set(names) <= set(self._request.labels):
            return self
        other, request = copy(self), self._request
        other._request = replace(request, wanted=(*request.wanted, *names), labels=(*request.labels, *names))
        other._first = self._open(0, other._request)
        other._fields = {name: field for name, field in self._fields.items() if name not in names}
        other._spooled = None
        other.names = other._first.names
        return other

    def with_condition(self, condition: Condition) -> Source:
        other = copy(self)
        other._request = replace(self._request, condition=condition)
        return other

    def keep_for_replay(self) -> None:
        self._expects_passes = True
        for source in self._inputs:
            source.keep_for_replay()
        self.amend(replayable=all(source.replayable for source in self._inputs))

    def _tables(self, names: Sequence[str]) -> Iterator[FileTable]:
        return (self._table(number, names) for number in range(len(self._inputs)))

    def _table(self, number: int, names: Sequence[str]) -> FileTable:
        """Later files are opened as they are reached, so that only one is held at a time."""
        table = self._first
        if number:
            wanted = list(dict.fromkeys([*self._request.wanted, *names]))
            table = self._open(number, replace(self._request, wanted=wanted))
        _require(table, names)
        table.excuse(self._request.condition)
        return table

    def _parts(self, names: Sequence[str], rows: int) -> Iterator[tuple[FileTable, Iterator[Piece]]]:
        """Each file that is opened, and its pieces. Small files that follow it may come with them."""
        count, done, alone_until = len(self._inputs), 0, 0

        def pieces(table: FileTable) -> Iterator[Piece]:
            nonlocal done, alone_until
            for piece in table.pieces(names, rows):
                yield replace(piece, share=None if piece.share is None else (done + piece.share) / count)
            done += 1
            while done >= alone_until and (end := _end_of_run(self._stamps, done)) - done >= _FEWEST_JOINED:
                if together := table.joined(self._inputs[done:end], names):
                    done = end
                    yield replace(together.piece, share=done / count)
                else:
                    alone_until = end + 1

        while done < count:
            table = self._table(done, names)
            yield table, pieces(table)

    def schema(self, names: Sequence[str]) -> tuple[Field, ...]:
        unknown = [name for name in names if name not in self._fields]
        if unknown and (kept := self._kept(self._key(), unknown)):
            self._fields.update((name, kept.fields[name]) for name in unknown)
            unknown = []
        fitted = {name: field for name, field in self._request.fitted.items() if field.kind != "label"}
        for table in self._tables(unknown) if unknown else ():
            _resume(table, {name: fitted[name] for name in unknown if name in fitted})
            found = zip(unknown, table.schema(unknown), strict=True)
            self._fields.update((name, field) for name, field in found if field)
            if not (unknown := [name for name in unknown if name not in self._fields]):
                break
        return tuple(self._fields.setdefault(name, NUMBER) for name in names)

    def _key(self) -> Hashable | None:
        """All that decides the values. None for a pipe, and while the files might change unseen."""
        stamps, request = self._stamps, self._request
        if not stamps or not (stamps.are_trusted or self._is_unchanged()):
            return None
        needs = frozenset(request.wanted), frozenset(request.labels), request.as_written, *request.fitted.items()
        return stamps.files, self._reading, replace(request.file, path="-"), needs, request.ordered

    def _is_unchanged(self) -> bool:
        stamps = stamps_of(self._inputs)
        return bool(stamps and self._stamps and stamps.are_trusted and stamps.files == self._stamps.files)

    def _kept(self, key: Hashable | None, names: Sequence[str]) -> KeptPass | None:
        for kept in (self._spooled, recall(key)) if key else ():
            if kept and set(names) <= set(kept.names) and kept.only_under in (None, self._condition_text()):
                return kept if self._is_unchanged() else None
        return None

    def _condition_text(self) -> str:
        return self._request.condition.text if self._request.condition else ""

    def held(self, names: Sequence[str]) -> Source | None:
        kept = self._kept(self._key(), names)
        return HeldBatches(self, names) if kept and kept.is_in_memory else None

    def hold(self, names: Sequence[str]) -> Source | None:
        key = self._key()
        if key and self._stamps and not self._kept(key, names):
            on_disk = sum(stamp.size for stamp in self._stamps.files)
            # Text is seldom less than half the size of its numbers.
            if max(2 * on_disk, 8 * len(names) * (self.length or 0)) <= MOST_BYTES:
                self.keep_for_replay()
                for _ in self.batches(names, _ROWS_HELD_AT_ONCE):
                    pass
        return self.held(names)

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        key = self._key()
        if kept := self._kept(key, names):
            yield from kept.pieces(names)
        else:
            # A first pass may need only some of the model's columns.
            names = list(dict.fromkeys([*names, *self._fields])) if key else names
            may_spool = self._expects_passes and not isinstance(self._first, TypedTable)
            kept, self._spooled = KeptPass(names, may_spool=may_spool), None
            pieces = self._parsed(names, rows, kept)
            yield from map(kept.add, pieces) if key else pieces
            if key and kept.is_whole and kept.is_in_memory:
                remember(key, kept)
            elif key and kept.is_whole:
                self._spooled = kept
        self._expects_passes = True
        self._conclude(kept)

    def _parsed(self, names: Sequence[str], rows: int, findings: KeptPass) -> Iterator[Piece]:
        fitted, na = self._request.fitted, self._request.file.na
        given = Habits(None if na is None else tuple(na))
        earlier = {
            name: _as_given(field, given, fitted.get(name, NUMBER))
            for name, field in zip(names, self.schema(names), strict=True)
        }
        measured = [name for name in names if earlier[name].kind == "number" and name not in self._request.labels]
        watch = SentinelWatch(measured)
        notes: dict[str, None] = {}
        for table, pieces in self._parts(names, rows):
            _resume(table, earlier)
            _require_same_kinds(table, earlier)
            for piece in pieces:
                _require_agreement(piece, table, earlier)
                yield _watched(piece, table, watch)
            earlier = {name: _with_habits(field, table.habits(name)) for name, field in earlier.items()}
            notes.update(dict.fromkeys(table.notes()))
            if table.depends_on_condition():
                findings.only_under = self._condition_text()
        findings.fields, findings.notes, findings.warnings = earlier, list(notes), watch.warnings()

    def _conclude(self, findings: KeptPass) -> None:
        self._fields.update(findings.fields)
        sentinels = [warning for name, warning in findings.warnings.items() if name not in self._watched]
        self._watched.update(findings.names)
        self._notes = dict.fromkeys([*sentinels, *self._notes, *findings.notes])
        self.amend(notes=self._shown_notes())
        for warning in sentinels[:_MOST_NOTES]:
            warn(warning)

    def _shown_notes(self) -> list[str]:
        notes = list(self._notes)
        if len(notes) <= _MOST_NOTES:
            return notes
        return [*notes[:_MOST_NOTES], f"There are {len(notes) - _MOST_NOTES:,} more such notes on the files."]


def _end_of_run(stamps: Stamps | None, first: int) -> int:
    """A run is the files from this one on that fit in a block together."""
    end, room = first, blocks.BLOCK_BYTES
    while stamps and end < len(stamps.files) and (room := room - stamps.files[end].size) >= 0:
        end += 1
    return end


def _resume(table: FileTable, earlier: Mapping[str, Field]) -> None:
    table.schema(list(earlier))
    for name, field in earlier.items():
        table.resume(name, field.kind, field.habits or _NO_HABITS)


# Cached, because the columns of a wide file are mostly alike.
@lru_cache(64)
def _as_given(field: Field, given: Habits, fitted: Field) -> Field:
    return joined(field._replace(habits=given), fitted)


@lru_cache(64)
def _with_habits(field: Field, habits: Habits) -> Field:
    return joined(field, field._replace(habits=habits))


def _require_same_kinds(table: FileTable, earlier: Mapping[str, Field]) -> None:
    for (name, before), field in zip(earlier.items(), table.schema(list(earlier)), strict=True):
        if field and field.words != before.words:
            raise DataError(
                f"Column {quoted(name)} holds {field.words} in {table.name}, but {before.words} before. "
                f"Correct it or, if it holds categories, use {setting('text', [name])}."
            )


def _require_agreement(piece: Piece, table: FileTable, earlier: Mapping[str, Field]) -> None:
    for name, before in earlier.items():
        if before.habits == _NO_HABITS:
            continue
        now = before._replace(habits=table.habits(name))
        if cause := disagreement(name, before, now):
            raise DataError(f"In {table.name} and the earlier data, column {quoted(name)} holds {cause}")
        if before.kind == "number" and _is_percent(before) and not _is_percent(now):
            _require_fractions(name, piece.column(name, 0, piece.length), table.name)


def _watched(piece: Piece, table: FileTable, watch: SentinelWatch) -> Piece:
    """The same rows, keeping the columns that were converted for the watch."""
    names = watch.wanted(piece.length, may_sample=isinstance(table, TypedTable))
    converted = {name: piece.column(name, 0, piece.length) for name in names}
    watch.see(converted)
    return replace(piece, column=partial(_column_of, piece, converted))


def _column_of(piece: Piece, converted: Mapping[str, Column], name: str, start: int, stop: int) -> Column:
    if name not in converted:
        return piece.column(name, start, stop)
    return converted[name] if stop - start == piece.length else taken(converted[name], slice(start, stop))


def _is_percent(field: Field) -> bool:
    return bool(field.habits and field.habits.percent)


def _require_fractions(name: str, column: Column, place: str) -> None:
    """A file of typed numbers cannot show a % sign, so only their size tells 5 from 5%."""
    if abs(largest := max(extremes(present_numbers(column)), key=abs)) > 1:
        raise DataError(
            f"Column {quoted(name)} holds {largest:g} in {place}, but the earlier data had a % sign, and 5% is 0.05. "
            "If these are percentages too, divide them by 100. Numbers in a frame are taken as they are."
        )


def _require(table: FileTable, names: Sequence[str]) -> None:
    known = set(table.names)
    for name in names:
        if name not in known:
            hint = column_hint(name, table.names)
            # What was guessed, such as the encoding or the sheet, may be the cause.
            if any(map(is_figure, table.names)) and not any(map(is_wording, table.names)):
                hint = f"If it has no line of names, its columns are V1, V2 and so on, with {setting('header_row', 0)}."
            sentences = [f"{table.name} has no column {quoted(name)}.", hint, *table.notes()]
            raise DataError(" ".join(filter(None, sentences)))
        if len(known) < len(table.names) and table.names.count(name) > 1:
            raise DataError(f"The header of {table.name} has more than one column {quoted(name)}. Rename one.")
