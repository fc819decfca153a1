"""What a column of cells holds, and its values. A cell that does not fit is an error, never a guess."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Literal, NoReturn

import numpy as np
import polars as pl

from betahat.sources.base import Field, Kind
from betahat.sources.files.dates import Dates, look_like_dates
from betahat.sources.files.durations import look_like_durations, parse_durations
from betahat.sources.files.grid import TEXT, Lines, Reading
from betahat.sources.files.header import MISSING_MARKS
from betahat.sources.files.numerals import (
    BARE_FLOAT,
    BARE_INTEGER,
    Numerals,
    Reject,
    bare_decimal,
    look_numeric,
    shapes_of,
    starts_with_currency,
)
from betahat.sources.files.options import File, setting
from betahat.sources.files.totals import is_total_label, look_like_totals
from betahat.sources.files.vocabulary import Vocabulary
from betahat.sources.habits import Habits
from betahat.support.arrays import Mask
from betahat.support.errors import DataError, quoted

Content = Literal["number", "boolean", "time", "duration", "label"]

_WORDS_AND_CODES = re.compile(r"[^\W\d_][^\W\d]*(?:,?[ -][^\W\d]+)*(?:[ -]?[0-9]+)?")
_SPECIAL_WORDS = {*MISSING_MARKS, "true", "false", "inf", "infinity"}
_TRUTHS = {"true": True, "false": False}
_TWO_LETTERS = re.compile("^[A-Z]{2}$")
#: Other ways to write a line's end or a space, which nobody can see.
_LOOKALIKES = {"\r\n": "\n", "\r": "\n", "\u00a0": " ", "\u202f": " "}
#: As in 53 b, 53 (p) or 53*.
_FLAGGED = r"^[+-]?[0-9][0-9.,]*(?: +[a-z]{1,3}| *[(\[][A-Za-z]{1,3}[)\]]| *[*†‡]+)$"
_MOST_LEVELS_LIKE_NUMBERS = 20
_FEW_CELLS, _FEW_LEVELS = 100, 500
_LONGEST_MARK = max(map(len, MISSING_MARKS))


class CellError(DataError):
    """Names the first of some cells that are at fault in one way."""

    rows: Mask


class _UnplacedError(Exception):
    """A fault among distinct cells."""


def _reject_unplaced(_chosen: pl.Series, _complaint: str) -> NoReturn:
    raise _UnplacedError


def _as_integers(cells: pl.Series) -> pl.Series | None:
    """If each is written just as its integer would be."""
    integers = cells.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.String).equals(cells) else None


class ColumnReader:
    def __init__(self, name: str, file: File, numerals: Numerals, *, category: bool, as_written: bool) -> None:
        """A `category` is a column that the model uses only to tell rows apart."""
        self.name, self._file, self._category = name, file, category
        self._numerals, self.dates = numerals, Dates(file.date_order)
        self._as_written = as_written and not category
        self.content: Content | None = "label" if name in file.text else None
        self._na = [token for token in file.na or () if token]
        self._na_numbers = [float(token) for token in self._na if BARE_FLOAT.fullmatch(token)]
        self._integers, self._is_empty = True, False
        #: Whether the last cells seen were numbers that polars can parse, or else the one mark for a missing value.
        self._plain = False
        self._missing_mark: str | None = None
        self._distinct_words = 0
        #: Whether it was taken for text though some cells are of another kind, as all the chosen rows' might be.
        self.is_mixed = False
        self._looks_like_durations = False
        self._two_letter_codes: bool | None = None
        self._padded_width: int | None = None
        self._shortest_code: int | None = None
        self._decimal_codes: dict[float, str] = {}
        self._dates_as_labels: Dates | None = None
        self._levels_like_missing: set[str] = set()
        self._level_like_total: str | None = None

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary()

    @property
    def field(self) -> Field | None:
        """None if the column has no values."""
        if self.content is None or self._is_empty:
            return None
        if self.content == "duration":
            return Field("time", duration=True)
        return Field("number" if self.content == "boolean" else self.content)

    @property
    def settled(self) -> bool:
        return self.content is not None and not (self.dates.in_doubt and not self.dates.order)

    @property
    def reading(self) -> Reading:
        if self._category:
            return Reading(pl.Int64, missing=self._missing_mark, is_code=True) if self._plain else TEXT
        if not self._plain or self._as_written or self._numerals.percent is not False:
            return TEXT
        has_commas = self._numerals.decimal == "," and not self._integers
        return Reading(pl.Int64 if self._integers else pl.Float64, has_commas, self._missing_mark)

    def glance(self, cells: Collection[str]) -> None:
        """Settle a column of plain numbers or of words from its first cells, which is much quicker than `learn`."""
        if self.content:
            return
        marks = {cell for cell in set(cells) if cell.strip() in self._na} if self._na else set()
        shapes = shapes_of([cell for cell in cells if cell not in marks] if marks else cells)
        usual_marks = {shape for shape in shapes if (bare := shape.strip()) and bare.lower() in MISSING_MARKS}
        marks |= usual_marks
        # polars takes one mark for a missing value, and no padding after a number.
        is_plain = len(marks) < 2 and not any(shape.endswith(" ") for shape in shapes | marks)
        shapes = {shape.strip(" ") for shape in shapes - usual_marks}
        if not any(shapes):
            return
        are_integers = all(map(BARE_INTEGER.fullmatch, shapes))

        def unmarked() -> Iterator[str]:
            return (cell.strip(" ") for cell in cells if cell not in marks)

        if self._category:
            self.content = "label" if not are_integers and any(map(self._is_word, unmarked())) else None
            self._plain = is_plain and not self._na and are_integers
            self._missing_mark = min(marks, default=None)
            return
        if not are_integers:
            if not (decimal := bare_decimal(shapes, unmarked(), self._numerals.decimal)):
                return
            self._integers, self._numerals.decimal = False, decimal
        self.content, self._plain, self._missing_mark = "number", is_plain, min(marks, default=None)
        if any(cell.strip("-0.,") for cell in unmarked()):
            self._numerals.percent = False

    def _is_word(self, cell: str) -> bool:
        """Sure to be no number, date, truth value, missing value or label of a total."""
        if not _WORDS_AND_CODES.fullmatch(cell) or cell.lower() in _SPECIAL_WORDS:
            return False
        return cell not in self._na and not is_total_label(cell) and not starts_with_currency(cell)

    @property
    def habits(self) -> Habits:
        """What the cells have shown so far."""
        return self._numerals.habits._replace(
            date_orders=(self.dates.order,) if self.dates.order else (),
            padded_width=self._padded_width if self.content == "number" else None,
            shortest_code=self._shortest_code,
            decimal_codes=tuple(self._decimal_codes.values()),
        )

    def resume(self, kind: Kind, earlier: Habits) -> None:
        """Hold this file to the habits of earlier rows, and settle from them what it leaves in doubt."""
        if self.content is None or (kind == "label" and self._category):
            self.content, self._is_empty = kind, self.content is None
        elif kind == "time" and self._looks_like_durations:
            self.content = "duration"
        elif kind == "time" and self._dates_as_labels:
            self.content, self.dates = "time", self._dates_as_labels
        if not self.dates.order and len(earlier.date_orders) == 1:
            self.dates.order = earlier.date_orders[0]
        self._numerals.follow(earlier)
        self._plain = self._plain and self.content == "number"

    def _unspelt(self, cells: pl.Series) -> pl.Series:
        """Codes come as text if any column has a cell like 007. Where these are plain integers, they are those."""
        if self._category and self._plain and cells.dtype == pl.String:
            marked = cells.replace(self._missing_mark, None) if self._missing_mark else cells
            if _as_integers(marked.head(_FEW_CELLS)) is not None and (integers := _as_integers(marked)) is not None:
                return integers
        return cells

    def learn(self, cells: pl.Series) -> None:
        cells = self._unspelt(cells)
        if cells.dtype != pl.String:
            self.content = self.content or ("number" if cells.count() else None)
            return
        # Only the kind of a measured column depends on how often its cells occur.
        cells = cells.unique(maintain_order=True) if self._category else cells
        if self.content is None and self._settle_if_plain(
            cells if self._category else cells.unique(maintain_order=True)
        ):
            return
        cells = self._present(cells).drop_nulls()
        if cells.is_empty():
            return
        self.content = self.content or self._classify(cells)
        self._plain = self._plain and self.content == "number" and not self._padded_width
        if self.content == "time":
            self.dates.learn(cells.unique(maintain_order=True))
            if self._category and not self.settled:
                self.content, self._dates_as_labels, self.dates = "label", self.dates, Dates(None)

    def _settle_if_plain(self, distinct: pl.Series) -> bool:
        """Words alone, or ISO days alone, need none of the slow searches for other forms."""
        if words := self._plain_words(distinct):
            self.content, self._plain, self._distinct_words = "label", False, len(words)
        elif not self._na and self.dates.learn_iso_days(distinct.drop_nulls()):
            self.content, self._plain = "time", False
        return self.content is not None

    def learn_signs(self, cells: pl.Series) -> None:
        """Hold the column to the currency or % sign of these cells, wherever they stand."""
        if self.content == "number" and cells.dtype == pl.String:
            self._numerals.learn_signs(self._present(cells).drop_nulls())

    def _plain_words(self, distinct: pl.Series) -> list[str]:
        """If there is nothing else. A few are told much sooner by Python than by the many calls that polars needs."""
        if len(distinct) > _FEW_LEVELS:
            return []
        words = [cell for cell in distinct.to_list() if cell is not None]
        return words if all(map(self._is_word, words)) else []

    def _classify(self, cells: pl.Series) -> Content:
        distinct = cells.unique()
        truths = distinct.str.to_lowercase().is_in(list(_TRUTHS))
        if truths.all():
            return "boolean"
        numbers = look_numeric(distinct, self._file.thousands)
        tests: dict[Content, pl.Series] = {"number": numbers, "time": look_like_dates(distinct)}
        if self._category:
            self._looks_like_durations = look_like_durations(distinct).all()
        else:
            tests["duration"] = look_like_durations(distinct)
            # Numbers with flags are to be refused, and must not pass for a factor with many levels.
            flagged = distinct.str.contains(_FLAGGED)
            if numbers.any() or distinct.filter(flagged).len() > _MOST_LEVELS_LIKE_NUMBERS:
                tests["number"] = numbers | flagged
        for content, fits in tests.items():
            if self._category:
                if fits.all() and (content == "time" or self._codes_are_numbers(distinct)):
                    return content
            elif 2 * fits.sum() >= len(distinct) or cells.is_in(distinct.filter(fits).implode()).sum() * 2 > len(cells):
                return content
        self._distinct_words = len(distinct)
        self.is_mixed = not self._category and any(fits.any() for fits in (truths, *tests.values()))
        return "label"

    def _codes_are_numbers(self, distinct: pl.Series) -> bool:
        padded = distinct.filter(distinct.str.contains("^0[0-9]"))
        self._padded_width = len(padded[0]) if len(padded) else None
        return not self._confusable(distinct).any()

    def _confusable(self, distinct: pl.Series) -> pl.Series:
        """Codes that might equal another if they were read as numbers, such as 007 and 7, or 1.1 and 1.10."""
        if self._padded_width:
            return ~distinct.str.contains(f"^[0-9]{{{self._padded_width}}}$") | (self._padded_width > 18)
        confusable = distinct.str.contains("^[+-]?0[0-9]|^[+-]?[0-9]{20}")
        if distinct.cast(pl.Int64, strict=False).null_count() == distinct.null_count():
            return confusable
        spelling = distinct.str.replace(r"\.0+$", "")
        value = distinct.cast(pl.Float64, strict=False)
        return confusable | (value.is_not_null() & spelling.is_first_distinct() & ~value.is_first_distinct())

    def _present(self, cells: pl.Series) -> pl.Series:
        """Without padding, and with null for each way of writing a missing number."""
        cells = cells.str.strip_chars()
        short = cells.filter(cells.str.len_bytes() <= _LONGEST_MARK).unique()
        marks = [*short.filter(short.str.to_lowercase().is_in(MISSING_MARKS)), *self._na]
        return cells.set(cells.is_in(marks).fill_null(True), None) if marks else cells

    def _plain_numbers(self, cells: pl.Series) -> pl.Series | None:
        """The numbers, if nothing but padding and marks for missing values kept polars from parsing them."""
        decimal = self._numerals.decimal
        if self._category or self._as_written or self._numerals.percent is not False:
            return None
        if decimal == "," and cells.str.contains(r"[0-9]\.|\.[0-9]").any():
            return None
        is_padded = cells.head(_FEW_CELLS).str.ends_with(" ").any()
        digits = cells.str.strip_chars()
        digits = digits.str.replace(",", ".", literal=True) if decimal == "," else digits
        for dtype, may_fit in (pl.Int64, self._integers), (pl.Float64, bool(decimal)):
            if not may_fit:
                continue
            values = digits.cast(dtype, strict=False)
            if not self._present(cells.head(_FEW_CELLS).filter(values.head(_FEW_CELLS).is_null())).count():
                marks = cells.filter(values.is_null()).drop_nulls().unique()
                if not self._present(marks).count():
                    marks = marks.filter(marks.str.strip_chars() != "")
                    self._plain, self._integers = len(marks) < 2 and not is_padded, dtype == pl.Int64
                    self._missing_mark = marks[0] if len(marks) else self._missing_mark
                    return values
        return None

    def read(self, cells: pl.Series, lines: Lines) -> pl.Series:
        cells = self._unspelt(cells)
        if not isinstance(cells.dtype, pl.String):
            if self._category and cells.count():
                least: int = cells.min()  # type: ignore[assignment]
                self._note_width(len(str(least if least >= 0 else cells.abs().min())))
            return self._without_na_numbers(cells, cells)
        if self._category or self.content != "number":
            # A fault is then found again among all the cells, which have places.
            with suppress(_UnplacedError):
                read = partial(self._read_text, reject=_reject_unplaced)
                if (values := self._vocabulary.values_of(cells, read)) is not None:
                    return values
        return self._read_text(cells, partial(self._reject, cells, lines))

    def _read_text(self, cells: pl.Series, reject: Reject) -> pl.Series:
        if self.content == "label":
            return self._labels(cells, reject)
        if self.content == "time":
            present = self._present(cells)
            return self._all_read(present, self.dates.parse(present, reject), self._date_noun(), reject)
        if self.content == "duration":
            present = self._present(cells)
            return self._all_read(present, parse_durations(present), "a duration (h:mm:ss)", reject)
        if self.content == "boolean":
            return self._truths(cells, reject)
        return self._numbers(cells, reject)

    def _truths(self, cells: pl.Series, reject: Reject) -> pl.Series:
        present = self._present(cells)
        truths = present.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean)
        return self._all_read(present, truths, "true or false", reject)

    def _date_noun(self) -> str:
        return f"a date in {self.dates.order} order" if self.dates.order else "a date"

    def _numbers(self, cells: pl.Series, reject: Reject) -> pl.Series:
        if (values := self._plain_numbers(cells)) is not None:
            return self._without_na_numbers(values, values)
        self._plain = self._plain and self._category
        present = self._present(cells)
        if self._category:
            distinct = present.unique(maintain_order=True).drop_nulls()
            odd = distinct.filter(self._confusable(distinct) | ~look_numeric(distinct, self._file.thousands))
            if len(odd):
                reject(present.is_in(odd.implode()), self._unlike_codes_above())
        digits = self._numerals.plain(present, reject)
        values = digits.cast(pl.Int64, strict=False)
        if not self._integers or values.null_count() > digits.null_count():
            values = digits.cast(pl.Float64, strict=False)
        self._all_read(present, values, "a number", reject)
        if self._category:
            self._note_codes(self._without_na_numbers(digits, values), values.dtype.is_integer(), reject)
        if not self._as_written:
            return self._without_na_numbers(values, values)
        if (extreme := digits.str.contains("(?i)inf|e[+-]?0*[1-9][0-9]{3}")).any():
            reject(extreme, "is too large or small to be held as a fraction. Correct it, or leave it empty.")
        return self._without_na_numbers(digits, values)

    def _unlike_codes_above(self) -> str:
        remedy = f"To keep every code as it is written, use {setting('text', [self.name])}."
        return f"is not written like the numbers above it. {remedy}"

    def _note_codes(self, digits: pl.Series, whole: bool, reject: Reject) -> None:
        """Remember how codes are spelt, since their numbers do not show it."""
        if not whole:
            codes = digits.unique(maintain_order=True).drop_nulls().str.replace(r"\.0*$", "")
            has_decimals = codes.str.contains("[.eE]")
            for code in codes.filter(has_decimals):
                if self._decimal_codes.setdefault(float(code), code) != code:
                    reject(digits == code, self._unlike_codes_above())
            digits = codes.filter(~has_decimals)
        if digits.count():
            width: int = digits.str.len_bytes().min()  # type: ignore[assignment]
            self._note_width(width)

    def _note_width(self, width: int) -> None:
        self._shortest_code = min(width, self._shortest_code or width)

    def _without_na_numbers(self, result: pl.Series, values: pl.Series) -> pl.Series:
        if not self._na_numbers:
            return result
        return result.set(values.cast(pl.Float64).is_in(self._na_numbers).fill_null(False), None)

    def _all_read(self, cells: pl.Series, values: pl.Series, noun: str, reject: Reject) -> pl.Series:
        if values.null_count() > cells.null_count():
            unread = cells.is_not_null() & values.is_null()
            cell = cells.filter(unread)[0]
            # To call a cell such as 53 b missing would lose a value, and to call it a category would lose them all.
            if self.content == "number" and re.match(_FLAGGED, cell):
                reject(
                    unread,
                    f"is not {noun}: it has a flag or a unit. Delete those, or move them to a column of their own.",
                )
            missing = f", or mark it as missing with {setting('na', [cell])}" if len(cell) <= 30 else ""
            reject(
                unread,
                f"is not {noun}, as others in the column are. Correct it (delete a row of units or remarks)"
                f"{missing}. If the column holds categories, use {setting('text', [self.name])}.",
            )
        return values

    def _labels(self, cells: pl.Series, reject: Reject) -> pl.Series:
        """As an Enum, whose order means nothing."""
        written = cells.unique().drop_nulls()
        if words_alone := self._plain_words(written):
            if self._two_letter_codes is None:
                self._two_letter_codes = 2 * sum(map(bool, map(_TWO_LETTERS.match, words_alone))) > len(words_alone)
        elif not (levels := self._cleaned(cells, written, reject)).equals(written):
            return cells.replace_strict(written, levels, default=None).cast(pl.Enum(levels.drop_nulls().unique()))
        return cells.cast(pl.Enum(written))

    def _cleaned(self, cells: pl.Series, written: pl.Series, reject: Reject) -> pl.Series:
        """The level for each distinct cell, or null."""
        levels = written.str.strip_chars().str.replace_many(_LOOKALIKES, leftmost=True)
        missing = ["", *self._na]
        words = levels.filter(~levels.is_in([*missing, "NA"]))
        if self._two_letter_codes is None and len(words):
            self._two_letter_codes = 2 * words.str.contains(_TWO_LETTERS.pattern).sum() > len(words)
        if self._file.na is None and self._two_letter_codes and "NA" in levels:
            reject(
                cells.str.strip_chars() == "NA",
                "may be a missing value, or a two-letter code like the others. "
                f"Use {setting('na', [])} if it is a code, or {setting('na', ['NA'])} if it is missing.",
            )
        if self._file.na is None or (self._na and not self._two_letter_codes):
            missing.append("NA")
        self._levels_like_missing.update(words.filter(words.str.to_lowercase().is_in(MISSING_MARKS)))
        if self._file.totals is None and self._level_like_total is None:
            self._level_like_total = min(words.filter(look_like_totals(words)), default=None)
        if self._distinct_words and not self._category:
            self._check_few_numbers(cells, words, reject)
        return levels.set(levels.is_in(missing), None)

    def _check_few_numbers(self, cells: pl.Series, words: pl.Series, reject: Reject) -> None:
        """A numeric column may start with a long run of placeholders."""
        numbers = words.filter(look_numeric(words, self._file.thousands))
        if len(numbers) > max(self._distinct_words, len(words) - len(numbers)):
            reject(
                cells.str.strip_chars().is_in(numbers.implode()),
                "is a number in a column that began as text. If that text marks missing values, name it as "
                f"in {setting('na', ['?'])}. For categories, use {setting('text', [self.name])}.",
            )

    def _reject(self, cells: pl.Series, lines: Lines, chosen: pl.Series, complaint: str) -> NoReturn:
        row = chosen.arg_true()[0]
        cell = f"{lines.place([row])}, column {quoted(self.name)}: {quoted(cells[row].strip())}"
        error = CellError(f"{cell} {complaint}")
        # The mask may cover only the first cells.
        error.rows = np.zeros(len(cells), bool)
        error.rows[: len(chosen)] = (chosen.fill_null(False) & cells.head(len(chosen)).is_not_null()).to_numpy()
        raise error

    def notes(self) -> list[str]:
        column = f"Column {quoted(self.name)}"
        notes = [f"{column} {self.dates.note}."] if self.dates.note else []
        if self._numerals.percent:
            notes.append(f"{column} is in percent and was read as fractions: 5% is 0.05.")
        for level in sorted(self._levels_like_missing):
            notes.append(f"{column} has a level {quoted(level)}. If that means missing, use {setting('na', [level])}.")
        if total := self._level_like_total:
            notes.append(f"{column} has a level {quoted(total)}. If those rows add up the others, delete them.")
        return notes
