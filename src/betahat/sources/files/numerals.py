"""Numbers as people write them: decimal commas, grouped thousands, currency and percent signs."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import NoReturn

import polars as pl

from betahat.sources.files.options import File, setting
from betahat.sources.habits import Habits
from betahat.support.errors import quoted

#: Raises an error about the first cell that the mask selects, given the rest of the sentence.
Reject = Callable[[pl.Series, str], NoReturn]

BARE_INTEGER = re.compile(r"(?:-?[0-9]{1,18})?")
BARE_FLOAT = re.compile(r"(?:-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)?")
_COMMA_FLOAT = re.compile(BARE_FLOAT.pattern.replace(r"\.", ","))
_TO_ZEROS = str.maketrans("123456789", "000000000")
THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_CURRENCY_WORDS = r"USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|kr\.?|zł|Kč"
_CURRENCY = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|{_CURRENCY_WORDS})"
_OTHER_MARK = {".": ",", ",": "."}
_CELLS_FOR_HABITS = 200
_SPACES = " \u00a0\u202f\u2009'’"


def _unsigned(decimal: str) -> str:
    """The pattern of a number with no sign or exponent. Groups are of three digits, or of two as in India."""
    point, group = re.escape(decimal), f"[{_OTHER_MARK[decimal]}{_SPACES}]"
    three, two = f"{group}[0-9]{{3}}", f"{group}[0-9]{{2}}"
    whole = f"(?:[1-9][0-9]{{0,2}}(?:{three})+|[1-9][0-9]?(?:{two})+{three}|[0-9]+)"
    return f"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)"


_PATTERNS = {mark: f"^[+-]?{_unsigned(mark)}(?:[eE][+-]?[0-9]+)?$" for mark in ".,"}


def shapes_of(cells: Collection[str]) -> set[str]:
    """The cells with 0 for each digit, of which a column of numbers has few. They fit the patterns above alike."""
    shapes = "\n".join(cells).translate(_TO_ZEROS).split("\n")
    return set(shapes if len(shapes) == len(cells) else cells)


def bare_decimal(shapes: Collection[str], cells: Iterable[str], known: str | None) -> str | None:
    """The decimal mark, if the cells are numbers with no grouping or signs that leave no doubt about it."""
    for mark, pattern in (".", BARE_FLOAT), (",", _COMMA_FLOAT):
        if known in (None, mark) and all(map(pattern.fullmatch, shapes)):
            pointed = (cell.replace(mark, ".") for cell in cells if mark in cell)
            return mark if known or not all(map(THOUSANDS_OR_DECIMALS.fullmatch, pointed)) else None
    return None


def marks_shown(cells: Iterable[str]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    shown: set[str] = set()
    for cell in cells:
        bare = cell.strip(" $€£¥%()\u00a0")
        fitting = [mark for mark, pattern in _PATTERNS.items() if re.match(pattern, bare)]
        shown.update(fitting if len(fitting) == 1 else ())
    return shown


def _undressed(cells: pl.Series) -> pl.Series:
    """Without currency and percent signs, and with an ASCII minus for brackets or a trailing minus."""
    return (
        cells.str.replace("^[−–]", "-")
        .str.replace(rf"^([+-]?\(?){_CURRENCY}\s*|\s*(?:{_CURRENCY}|%)(\)?)$", "${1}${2}")
        .str.replace(r"^\(\s*([0-9.,].*?)\s*\)$", "-${1}")
        .str.replace("^([0-9.,]+)-$", "-${1}")
        .str.replace("^−", "-")
    )


def starts_with_currency(cell: str) -> bool:
    """As USD 5 does, which is the only way that a number can start with a letter."""
    return bool(re.match(rf"(?:{_CURRENCY_WORDS})[^A-Za-z]", cell))


def look_numeric(cells: pl.Series, thousands: str | None) -> pl.Series:
    if (are_plain := cells.cast(pl.Float64, strict=False).is_not_null()).all():
        return are_plain
    bare = _undressed(cells.str.replace_all("_", " ") if thousands == "_" else cells)
    return bare.str.contains("|".join(_PATTERNS.values())) | are_plain


class Numerals:
    """How one column writes its numbers. The first cells that show a habit fix it for the rest."""

    def __init__(self, file: File, sep: str | None, marks_in_file: Callable[[], set[str]]) -> None:
        self.decimal = file.decimal or {",": ".", ".": ","}.get(file.thousands or "")
        self.percent: bool | None = None
        self._currency: str | None = None
        self._earlier = Habits()
        self._thousands, self._sep, self._marks_in_file = file.thousands, sep, marks_in_file

    @property
    def habits(self) -> Habits:
        # A spreadsheet holds 5% as 0.05, so only delimited text is sure to show the sign.
        percent = self.percent if self._sep or self.percent else None
        return Habits(percent=percent, currency=self._currency, decimals=(self.decimal,) if self.decimal else ())

    def follow(self, earlier: Habits) -> None:
        self._earlier, self._currency = earlier, earlier.currency or self._currency
        if earlier.percent is False or (earlier.percent and self._sep):
            self.percent = earlier.percent

    def learn_signs(self, cells: pl.Series) -> None:
        first = cells.head(_CELLS_FOR_HABITS)
        telling = first.filter(look_numeric(first, self._thousands) & first.str.contains("[1-9]"))
        if len(telling):
            self.percent = "%" in telling[0]
            self._currency = telling.str.extract(f"({_CURRENCY})").drop_nulls().first()  # type: ignore[assignment]

    def plain(self, cells: pl.Series, reject: Reject) -> pl.Series:
        """Each cell as a program would write it. A cell that is no number comes back as null."""
        if not self.percent and (simple := self._simple(cells)) is not None:
            self.percent = False if cells.count() else self.percent
            return simple
        if len(cells) > _CELLS_FOR_HABITS and (usual := self._as_the_first(cells, reject)) is not None:
            return usual
        bare = _undressed(cells)
        if self._thousands == "_":
            bare = bare.str.replace_all("_", " ")
        fits = {mark: bare.str.contains(pattern) for mark, pattern in _PATTERNS.items()}
        self.decimal = self.decimal or self._find_decimal(bare, fits, reject)
        decimal = self.decimal or "."
        other = _OTHER_MARK[decimal]
        if (misfits := fits[other] & ~fits[decimal]).any():
            reject(
                misfits,
                f"does not fit the column's decimal mark {decimal!r}. Correct it, or use {setting('decimal', other)}.",
            )
        digits = bare.str.replace_all(f"[{other}{_SPACES}]", "").str.replace(",", ".", literal=True)
        infinite = cells.str.contains(r"(?i)^[+-]?inf(inity)?$")
        digits = digits.set(~(fits[decimal] | infinite).fill_null(False), None)
        self._check_currency(cells, digits.is_not_null(), reject)
        return self._scaled(cells, digits, reject)

    def _simple(self, cells: pl.Series) -> pl.Series | None:
        """The common cases, with no regular expression."""
        if self.decimal == ",":
            if cells.str.contains(".", literal=True).any():
                return None
            cells = cells.str.replace(",", ".", literal=True)
        parsed = cells.cast(pl.Float64 if self.decimal else pl.Int64, strict=False)
        return cells if parsed.null_count() == cells.null_count() else None

    def _as_the_first(self, cells: pl.Series, reject: Reject) -> pl.Series | None:
        """With one regular expression, where all cells are dressed as the first few are."""
        first = cells.head(_CELLS_FOR_HABITS)
        if not (self.decimal or len(marks_shown(first.drop_nulls())) == 1 or not first.str.contains("[.,]").any()):
            return None
        self.plain(first, reject)
        if self.percent is None or self._thousands == "_":
            return None
        # The first cells may have shown the decimal mark.
        if not self.percent and (simple := self._simple(cells)) is not None:
            return simple
        sign = "%" if self.percent else self._currency or ""
        decimal = self.decimal or "."
        number, mark = _unsigned(decimal), f"(?:{re.escape(sign)})"
        amounts = rf"(?:-?{mark}?|{mark} ?-?){number}|-?{number} ?{mark}|\({mark}?{number}\)"
        forms = f"-?{number} ?%" if self.percent else amounts
        if not cells.str.contains(f"^(?:{forms})$").all() or (not self.decimal and cells.str.contains("[.,]").any()):
            return None
        dropped = [*_SPACES, ")", _OTHER_MARK[decimal], *filter(None, [self._currency])]
        changes = dict.fromkeys(dropped, "") | {decimal: ".", "%": "e-2", "(": "-"}
        return cells.str.replace_many(changes, leftmost=True)

    def _find_decimal(self, bare: pl.Series, fits: dict[str, pl.Series], reject: Reject) -> str | None:
        points, commas = (fits["."] & ~fits[","]).sum(), (fits[","] & ~fits["."]).sum()
        if points or commas:
            return "." if points >= commas else ","
        doubtful = fits["."] & bare.str.contains("[.,]")
        if not doubtful.any():
            return None
        shown, earlier = self._marks_in_file(), self._earlier.decimals
        if len(shown) != 1 and len(earlier) == 1:
            return earlier[0]
        if "," not in earlier and not (doubtful & bare.str.contains(",")).any():
            # 1.234 is in doubt only where something hints at the continental style.
            continental = "," in shown or (self._sep == ";" and not shown)
            if not continental:
                return "."
        if len(shown) == 1:
            return min(shown)
        reject(
            doubtful,
            "reads two ways: its mark may start the decimals or group the thousands. "
            f"Say which with {setting('decimal', '.')} or {setting('decimal', ',')}.",
        )

    def _check_currency(self, cells: pl.Series, numeric: pl.Series, reject: Reject) -> None:
        signs = cells.str.extract(f"({_CURRENCY})").set(~numeric, None)
        self._currency = self._currency or next(iter(signs.drop_nulls().head(1)), None)
        if self._currency and (others := signs != self._currency).any():
            before = "the earlier data" if self._earlier.currency else "the cells above"
            reject(others, f"is not in {quoted(self._currency)}, as {before} are. Use one currency.")

    def _scaled(self, cells: pl.Series, digits: pl.Series, reject: Reject) -> pl.Series:
        signed = cells.str.contains("%", literal=True)
        # Zero is the same with or without the sign.
        telling = (digits.cast(pl.Float64, strict=False) != 0).fill_null(False)
        if self.percent is None and telling.any():
            self.percent = bool(signed.filter(telling)[0])
        if (odd := telling & (signed != bool(self.percent))).any():
            before = {True: ": the earlier data had it", False: ": the earlier data had none", None: ""}
            reject(
                odd,
                f"is in a column where only some numbers have a % sign{before[self._earlier.percent]}. "
                "Give it to all or to none.",
            )
        # An exponent, because dividing by 100 would round twice.
        return digits.zip_with(~telling, digits + "e-2") if self.percent else digits
