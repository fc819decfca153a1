"""The flags that several commands share, and their translation into the library's options."""

import glob
import os
from collections.abc import Callable
from typing import Any

import click

from betahat.formula.functions import SHIFTS
from betahat.sources.files.options import DATE_ORDERS, FORMATS, File
from betahat.support.errors import UsageError

Command = Callable[..., Any]
_CLUSTERED = ("CR1", "CR2", "CR3")


def together(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


file_flags = together(
    click.option("--sep", metavar="CHAR", help="The separator, or tab or space."),
    click.option("--decimal", metavar="CHAR", help="The decimal mark."),
    click.option("--thousands", metavar="CHAR", help="The thousands separator."),
    click.option("--encoding", metavar="NAME", help="The text encoding, such as cp1252."),
    click.option("--sheet", metavar="NAME", help="A workbook's sheet, by name or number."),
    click.option("--na", multiple=True, metavar="CELL", help="A further cell that means missing; repeatable."),
    click.option("--text", multiple=True, metavar="COLUMN", help="Read this column as text; repeatable."),
    click.option("--date-order", type=click.Choice(DATE_ORDERS), help="How to read 01/02/03."),
    click.option("--format", type=click.Choice(FORMATS), metavar="NAME", help=f"One of {', '.join(FORMATS)}."),
    click.option("--header-row", type=int, metavar="LINE", help="The line with the column names; 0 for none."),
    click.option("--last-row", type=int, metavar="LINE", help="The last line to read."),
    click.option("--quote/--no-quote", default=True, help="Whether quotes enclose cells, or are plain text."),
    click.option("--totals", type=click.Choice(["drop", "keep"]), help="What to do with totals rows."),
    click.option("--progress/--no-progress", default=None, help="A progress bar; by default on a terminal."),
)

model_flags = together(
    click.option("--weights", metavar="COLUMN", help="Inverse variances: a column, or an expression like 1/x^2."),
    click.option("--sigma", metavar="COLUMN", help="Known standard deviations: a column, an expression or a number."),
    click.option("--freq", metavar="COLUMN", help="How many times each row counts."),
    click.option("--offset", metavar="COLUMN", help="A known part of the response."),
    click.option("--where", metavar="CONDITION", help="The rows to fit, like 'age >= 18 & year in [2020, 2021]'."),
    click.option("--time", metavar="COLUMN", help="The order of the rows, for lags, HAC, DK, --check or --window."),
    click.option("--panel", multiple=True, metavar="COLUMN", help="What separates the series; repeatable."),
    click.option("--missing", type=click.Choice(["drop", "raise"]), default="drop", help="Rows with missing values."),
    click.option("--aliased", type=click.Choice(["drop", "raise"]), default="drop", help="Dependent columns."),
    click.option("--exact", is_flag=True, help="Use rational arithmetic on the decimals as written."),
    click.option("--threads", type=int, metavar="N", help="By default, every core."),
)

vcov_flags = together(
    click.option("--vcov", metavar="KIND", help="iid, HC0 to HC5, HC4m, CR1 to CR3, HAC or DK (Driscoll-Kraay)."),
    click.option(
        "--cluster", multiple=True, metavar="COLUMN", help="Cluster the errors, by a column or a:b; repeatable."
    ),
    click.option("--scale", type=click.Choice(["min", "each"]), help="The correction of multi-way clusters."),
    click.option("--nested", type=click.Choice(["omit", "count"]), help="Absorbed factors inside clusters."),
    click.option("--lags", type=int, metavar="N", help="The lags of HAC or DK; alone, it means HAC."),
    click.option("--adjust", is_flag=True, help="Multiply HAC by n/(n-k)."),
)

level_flag = click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    metavar="P",
    help="Of the intervals; 0.95 by default.",
)


def output_flag(text: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", metavar="FILE", help=text)


def sheet_named(text: str | None) -> str | int | None:
    """A short number counts the sheets, and a longer one, such as a year, is a name."""
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 3 else text


def take_file(paths: tuple[str, ...], flags: dict[str, Any]) -> File:
    """The data, with the file flags, which are removed from `flags`."""
    given = {name: flags.pop(name) for name in File.__dataclass_fields__ if name != "path"}
    given["sheet"] = sheet_named(given["sheet"])
    return File(paths if len(paths) > 1 else paths[0], **{**given, "na": given["na"] or None})


def files_named(file: File) -> list[str]:
    paths = [os.path.expanduser(path) for path in file.paths]
    patterns = [os.path.join(glob.escape(path), "**") if os.path.isdir(path) else path for path in paths]
    return [*paths, *(found for pattern in patterns for found in glob.glob(pattern, recursive=True))]


def refuse_idle_order(formula: str, flags: dict[str, Any], *, is_kept: bool) -> None:
    """`is_kept` says whether checks, or a saved model, may use --time and --panel."""
    texts = " ".join(
        filter(None, [formula, *(flags[name] for name in ("weights", "sigma", "freq", "offset", "where"))])
    )
    by_period = flags["lags"] is not None or (flags["vcov"] or "").upper() in ("HAC", "NW", "DK", "DRISCOLLKRAAY")
    if is_kept or by_period or any(function in texts for function in SHIFTS):
        return
    for name in ("panel",) if flags.get("window") else ("time", "panel"):
        if flags[name]:
            raise UsageError(f"--{name} has no effect without lags, --vcov HAC, --vcov DK or --check. Leave it out.")


def take_vcov(flags: dict[str, Any]) -> Any:
    kind, columns = flags.pop("vcov"), flags.pop("cluster")
    kind = (
        {"IID": "iid", "HC4M": "HC4m", "NW": "HAC", "DRISCOLLKRAAY": "DK"}.get(kind.upper(), kind.upper())
        if kind
        else None
    )
    clustered = {name: value for name in ("scale", "nested") if (value := flags.pop(name))}
    serial = {
        name: value for name in ("lags", "adjust") if (value := flags.pop(name)) is not None and value is not False
    }
    if columns or clustered or kind in _CLUSTERED:
        if not columns or serial or kind not in (None, *_CLUSTERED):
            raise UsageError(
                "Clustered errors take --cluster COLUMN, with --vcov CR1, CR2 or CR3, and none of HAC's flags."
            )
        from betahat.covariance.clustered import Cluster

        return Cluster(*columns, kind=kind or "CR1", **clustered)
    if kind == "DK" and "adjust" not in serial:
        from betahat.covariance.driscoll_kraay import DriscollKraay

        return DriscollKraay(**serial)
    if serial or kind == "HAC":
        if kind != "HAC" and (kind or "lags" not in serial):
            raise UsageError(f"--{list(serial)[-1]} belongs to Newey-West errors. Add --vcov HAC, or leave it out.")
        from betahat.covariance.newey_west import HAC

        return HAC(**serial)
    return kind or "iid"
