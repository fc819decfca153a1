"""Stata, SPSS and SAS files, whose variables have labels and whose values may have them too."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from betahat.sources.base import LABEL, Column, Field, Kind, Labels, rows_named
from betahat.sources.files.header import respelled
from betahat.sources.files.inputs import Input
from betahat.sources.files.tables import FileRequest, FileTable
from betahat.sources.files.typed_options import as_text, refuse_idle_options, without_tokens
from betahat.sources.habits import Habits
from betahat.sources.levels import ValueLabel, objects
from betahat.sources.polars_frame import convert, field_of
from betahat.sources.streams import Piece, collect_in_batches, polars_errors
from betahat.support.errors import DataError, MissingExtraError, missing_extra, quoted

_PACKAGES = {"dta": "Stata", "sav": "SPSS", "sas7bdat": "SAS", "xpt": "SAS"}
#: Stata's times in other units than days: weeks, months, quarters, half-years, years, and those of no calendar.
_STATA_PERIOD = re.compile(r"%-?t([wmqhygb])")
_MONTHS = {"m": 1, "q": 3, "h": 6}
_STATA_YEAR, _DAYS_TO_1970, _STATA_WEEKS = 1960, 3653, 52
_STATA_START, _STATA_END = b"<stata_dta>", b"</stata_dta>"
_XPT_RECORD_BYTES = 80


class LabelledTable(FileTable):
    def __init__(self, source: Input, format: str, request: FileRequest) -> None:
        package = _PACKAGES[format]
        refuse_idle_options(request.file, source.name, package)
        try:
            from polars_readstat import ScanReadstat
        except ImportError:
            raise MissingExtraError(f"{source.name} is a {package} file. {missing_extra('readstat')}") from None
        self.name, self._request = source.name, request
        self._failure = f"{self.name} cannot be read as a {package} file, and may be truncated or damaged"
        # The library knows a format by its suffix.
        path = source.seekable_path(f".{format}")
        if _is_cut_short(path, format):
            raise DataError(f"{self.name} is truncated. Copy it again.")
        with self._reading():
            reader = ScanReadstat(path, missing_string_as_null=True, preserve_order=True)
            self._frame, self._types, variables = reader.df, list(reader.schema.values()), reader.metadata_df.to_dicts()
        self._height: int | None = reader.metadata.get("row_count")
        self.names = respelled(list(reader.schema), request.wanted)
        self._variables = dict(zip(self.names, variables, strict=True))
        self._stored = {name: position for position, name in enumerate(self.names)}
        #: For each column that has been looked at: the levels by code, if it is a factor.
        self._factors: dict[str, dict[Any, str] | None] = {}
        self._notes: list[str] = []

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with polars_errors(self._failure):
            try:
                yield
            except RuntimeError as error:
                raise OSError(error) from error

    def schema(self, names: Sequence[str]) -> list[Field | None]:
        self._find_factors([name for name in names if name not in self._factors])
        return [self._field(name)._replace(title=self._variables[name]["label"] or None) for name in names]

    def _field(self, name: str) -> Field:
        if self._factors[name] or name in self._request.file.text:
            return LABEL
        dtype = self._types[self._stored[name]]
        if dtype == pl.Date:
            dtype = self._frame.select(self._values(name)).collect_schema()[name]
        return field_of(name, dtype)

    def resume(self, name: str, kind: Kind, earlier: Habits) -> None:
        if kind == "number":
            self._factors[name] = None

    def _find_factors(self, names: Sequence[str]) -> None:
        """One pass over the columns that have value labels finds those with a label for every value."""
        labels = {name: found for name in names if (found := self._value_labels(name))}
        self._factors |= dict.fromkeys(names)
        if not labels:
            return
        checks = [
            self._values(name).is_in(self._codes(name, levels).implode()).all() for name, levels in labels.items()
        ]
        with self._reading():
            are_labelled = self._frame.select(checks).collect(engine="streaming").row(0, named=True)
        for name, levels in labels.items():
            fitted = self._request.fitted.get(name)
            if are_labelled[name] or name in self._request.file.text or (fitted and fitted.kind == "label"):
                self._factors[name] = levels
            else:
                self._notes.append(
                    f"Column {quoted(name)} of {self.name} has values without a label, so its labels, such as "
                    f"{quoted(str(levels[max(levels)]))} for {max(levels)!r}, were not used."
                )

    def _value_labels(self, name: str) -> dict[Any, str]:
        """In the order of the codes. Codes that share a label stay apart."""
        variable, dtype = self._variables[name], self._types[self._stored[name]]
        if not variable["value_label_codes"] or dtype.is_temporal():
            return {}
        written = pl.Series(variable["value_label_codes"], dtype=pl.String)
        texts = [unicodedata.normalize("NFC", text) for text in variable["value_label_labels"]]
        # The labels of special missing values have codes that the type cannot hold, or that never occur.
        pairs = zip(written.cast(dtype, strict=False), written, texts, strict=True)
        found, counts = sorted(pair for pair in pairs if pair[0] is not None and pair[0] == pair[0]), Counter(texts)
        levels = {code: text if counts[text] == 1 else f"{text} ({shown})" for code, shown, text in found}
        return levels if dtype == pl.String else {code: ValueLabel(text, code) for code, text in levels.items()}

    def _codes(self, name: str, levels: Mapping[Any, str]) -> pl.Series:
        return pl.Series(list(levels), dtype=self._types[self._stored[name]])

    def _values(self, name: str) -> pl.Expr:
        column, dtype = pl.nth(self._stored[name]), self._types[self._stored[name]]
        if dtype == pl.Date and (period := _STATA_PERIOD.match(self._variables[name]["format"] or "")):
            column = _stata_period(column, period[1])
            dtype = self._frame.select(column).collect_schema().dtypes()[0]
        if self._request.file.na:
            column = without_tokens(column, dtype, self._request.file.na)
        return column.alias(name)

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[Piece]:
        start = 0
        with self._reading():
            for frame in collect_in_batches(self._frame.select(map(self._values, names or self.names[:1])), rows):
                share = min((start + frame.height) / self._height, 1) if self._height else None
                yield Piece(frame.height, partial(self._column, frame), partial(self._place, start), share)
                start += frame.height

    def _column(self, frame: pl.DataFrame, name: str, start: int, stop: int) -> Column:
        series = frame.get_column(name).slice(start, stop - start)
        if not (levels := self._factors[name]):
            return as_text(convert(series)) if name in self._request.file.text else convert(series)
        # A value has no label only in a column that was asked for as text, or that a model knows as a factor.
        others = series.filter(~series.is_in(self._codes(name, levels).implode())).unique().sort()
        levels = {**levels, **{code: str(code).removesuffix(".0") for code in others}}
        codes = series.replace_strict(self._codes(name, levels), range(len(levels)), default=-1, return_dtype=pl.Int32)
        return Labels(np.asarray(codes), objects(list(levels.values())), True)

    def _place(self, start: int, rows: Sequence[int]) -> str:
        return f"{self.name}, {rows_named(rows, start)} (counting from 0)"

    def notes(self) -> list[str]:
        return self._notes


def _stata_period(column: pl.Expr, unit: str) -> pl.Expr:
    """The first day of each period, which the library takes for a count of days. A year stays a number."""
    count = column.to_physical() + _DAYS_TO_1970
    if unit == "w":
        return pl.date(_STATA_YEAR + count // _STATA_WEEKS, 1, 1) + pl.duration(weeks=count % _STATA_WEEKS)
    if unit in _MONTHS:
        months = count * _MONTHS[unit]
        return pl.date(_STATA_YEAR + months // 12, months % 12 + 1, 1)
    return count


def _is_cut_short(path: str, format: str) -> bool:
    """The library would read these without their last rows, or without their value labels."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        is_tagged = file.read(len(_STATA_START)) == _STATA_START
        file.seek(max(size - _XPT_RECORD_BYTES, 0))
        return _STATA_END not in file.read() if is_tagged else format == "xpt" and size % _XPT_RECORD_BYTES > 0
