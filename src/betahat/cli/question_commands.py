"""means, pairwise, slopes, estimate, test and calibrate: each fits a model and writes one table."""

import csv
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import click

import betahat as bh
from betahat.cli import flags as options
from betahat.cli.fit_command import DATA, checked_formula, estimates_in, fitted, say_notes, start
from betahat.cli.output import refuse_overwriting, require_text_name, suffix_of, write_document, write_table, write_text
from betahat.support.errors import UsageError, quoted

_common = options.together(
    options.model_flags,
    options.vcov_flags,
    click.option("--json", "form", flag_value="json", help="Write JSON instead of a table."),
    click.option("--csv", "form", flag_value="csv", help="Write CSV instead of a table."),
    options.output_flag("Write the result here instead of to stdout."),
    options.file_flags,
)


def _question(last: str, *own: Callable[..., Any]) -> Callable[[Callable[..., None]], click.Command]:
    decorate = options.together(DATA, click.argument("formula"), click.argument(last), *own, _common)
    return lambda function: click.command()(decorate(function))


def _margin_flags(over: str) -> Callable[..., Any]:
    return options.together(
        click.option("--by", "groups", multiple=True, metavar="COLUMN", help="For each of its levels; repeatable."),
        click.option("--at", multiple=True, metavar="COLUMN=VALUES", help="Set a column, like age=30,60; repeatable."),
        click.option("--over", type=click.Choice(["grid", "data"]), default=over, help=f"The {over} by default."),
        options.level_flag,
    )


def _fit(data: tuple[str, ...], formula: str, flags: dict[str, Any]) -> tuple["bh.Fit", "bh.File"]:
    output = flags["output"]
    formula, file = checked_formula(data, formula), start(data, flags, [output])
    flags["form"] = flags["form"] or {"json": "json", "csv": "csv", "tsv": "csv"}.get(suffix_of(output))
    require_text_name(output, table=flags["form"] == "csv")
    options.refuse_idle_order(formula, flags, is_kept=False)
    if not isinstance(fit := fitted(formula, file, flags, replay=True), bh.Fit):
        raise UsageError("This needs a single fit. Give the formula one response.")
    return fit, file


def _margin_options(fit: "bh.Fit", flags: dict[str, Any]) -> dict[str, Any]:
    at: dict[str, list[Any]] = {}
    for text in flags["at"]:
        name, _, cells = text.partition("=")
        if not cells:
            raise UsageError(f"--at {quoted(text)} needs a column and its values, like --at age=30,60.")
        is_number = estimates_in(fit).model.design.kinds.get(name.strip()) == "number"
        (listed,) = csv.reader([cells.replace("\n", " ").replace("\r", " ")], skipinitialspace=True)
        at.setdefault(name.strip(), []).extend(_number(name, cell) if is_number else cell for cell in listed)
    return {"by": list(flags["groups"]), "at": at, "over": flags["over"], "level": flags["level"]}


def _number(name: str, cell: str) -> float:
    try:
        return int(cell) if cell.isdecimal() else float(cell)
    except ValueError:
        raise UsageError(f"In --at, {quoted(name)} needs numbers, which {quoted(cell)} is not.") from None


def _write(fit: "bh.Fit", table: Any, flags: dict[str, Any], more: Sequence[str] = ()) -> None:
    from betahat.report.tidy import records, strict_json
    from betahat.support.markup.table_cells import table_document

    columns, caption = table.to_dict(as_series=False), table._caption
    dropped = [f"The fit dropped {count:,} with {reason}." for reason, count in fit.dropped.items()]
    notes = [*caption.notes, *more, *dropped, *fit.notes]
    if flags["form"] == "json":
        content = {"formula": fit.formula, "title": caption.title, "rows": records(columns), "notes": notes}
        write_text(strict_json(content), flags["output"])
    elif flags["form"] == "csv":
        write_table([columns], flags["output"])
        say_notes(notes)
    else:
        write_document(table_document(columns, caption._replace(notes=notes)), None, flags["output"])


@_question("factor", _margin_flags("grid"))
def means(data: tuple[str, ...], formula: str, factor: str, **flags: Any) -> None:
    """The adjusted mean at each level of FACTOR."""
    fit = _fit(data, formula, flags)[0]
    _write(fit, fit.means(factor, **_margin_options(fit, flags)), flags)


@_question(
    "factor",
    _margin_flags("grid"),
    click.option("--against", metavar="LEVEL", help="Compare the other levels with this one."),
    click.option("--method", metavar="NAME", help="The adjustment: tukey, dunnett, holm, bonferroni or none."),
)
def pairwise(data: tuple[str, ...], formula: str, factor: str, against: str | None, method: Any, **flags: Any) -> None:
    """The differences between the levels of FACTOR, adjusted for their number."""
    fit = _fit(data, formula, flags)[0]
    _write(fit, fit.pairwise(factor, against=against, adjust=method, **_margin_options(fit, flags)), flags)


@_question("column", _margin_flags("data"))
def slopes(data: tuple[str, ...], formula: str, column: str, **flags: Any) -> None:
    """The average slope in COLUMN, through every term that uses it."""
    fit = _fit(data, formula, flags)[0]
    _write(fit, fit.slopes(column, **_margin_options(fit, flags)), flags)


@_question("expression", options.level_flag)
def estimate(data: tuple[str, ...], formula: str, expression: str, level: float, **flags: Any) -> None:
    """A function of the coefficients, such as "a / b". Put one that starts with a minus in brackets."""
    fit = _fit(data, formula, flags)[0]
    _write(fit, fit.estimate([expression], level), flags)


@_question("hypothesis")
def test(data: tuple[str, ...], formula: str, hypothesis: str, **flags: Any) -> None:
    """The Wald test of a term, or of restrictions such as "a = b, c = 0"."""
    from betahat.support.frames import Caption

    fit = _fit(data, formula, flags)[0]
    result = fit.test(hypothesis)
    row = {"hypothesis": hypothesis, "f": result.statistic, "df": result.df[0], "df_denominator": result.df[1]}
    columns = {name: [value] for name, value in (row | {"p": result.p}).items()}
    _write(fit, estimates_in(fit).table(columns, Caption(result.name, [result.note] if result.note else [])), flags)


@click.command()
@click.argument("standards")
@click.argument("formula")
@click.argument("samples", required=False)
@click.option("--by", "groups", multiple=True, metavar="COLUMN", help="What names a sample's replicates; repeatable.")
@click.option("--samples-sheet", metavar="NAME", help="The samples' sheet; without SAMPLES, one of STANDARDS.")
@options.level_flag
@_common
def calibrate(standards: str, formula: str, samples: str | None, level: float, **flags: Any) -> None:
    """Fit FORMULA to STANDARDS, and find x for the readings in SAMPLES; without those, the standards' recovery."""
    sheet = options.sheet_named(flags["samples_sheet"])
    if samples is None and sheet is not None:
        if not _is_workbook(standards):
            raise UsageError("--samples-sheet needs a workbook, which STANDARDS is not. Give the file of SAMPLES.")
        samples = standards
    elif samples is not None and sheet is None and _is_one_workbook(standards, samples):
        raise UsageError("STANDARDS and SAMPLES are one workbook. Name the samples' sheet with --samples-sheet.")
    refuse_overwriting([flags["output"]], [samples] if samples else [])
    fit, file = _fit((standards,), formula, flags)
    # Where the standards lie says nothing of where the samples do.
    place: dict[str, Any] = {"sheet": sheet, "header_row": 0 if file.header_row == 0 else None, "last_row": None}
    table = None if samples is None else replace(file, path=samples, **place)
    found = fit.calibrate(table, level, by=list(flags["groups"]))
    _write(fit, found, flags, [*_recovery(fit), *_limits(fit)])


def _is_workbook(path: str) -> bool:
    return suffix_of(path) in ("xlsx", "xlsm", "xls", "ods")


def _is_one_workbook(first: str, second: str) -> bool:
    return _is_workbook(first) and os.path.realpath(first) == os.path.realpath(second)


def _recovery(fit: "bh.Fit") -> list[str]:
    from betahat.inference.calibration.answers import recovery_range

    ends = recovery_range(estimates_in(fit))
    return [f"The standards' recovery runs from {ends[0]:.4g}% to {ends[1]:.4g}%."] if ends else []


def _limits(fit: "bh.Fit") -> list[str]:
    try:
        limits = fit.detection_limits()
    except UsageError:
        return ["There are no detection limits, since the weights give none for a blank."]
    if not limits.lod >= 0:
        return [f"There are no detection limits. {limits.note}"]
    return [f"The limit of detection is {limits.lod:.4g}, and of quantification {limits.loq:.4g}: {limits.note}"]


QUESTIONS = (means, pairwise, slopes, estimate, test, calibrate)
