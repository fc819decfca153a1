"""Files and the command."""

import gzip
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import fereg
import numpy as np
import pandas as pd
import polars as pl
import polars_ds
import statsmodels.formula.api as smf
from harness import best, coefficients, figure, in_new_process, peak_megabytes, race, shown, size, table

import betahat as bh
from betahat.sources.files.kept import forget_all

ROWS = 1_500_000
FORMULA = "y ~ x0 + x1 + x2 + x3"
USED = ["y", "x0", "x1", "x2", "x3"]
FORMATS = {"csv": (pl.read_csv, pd.read_csv, 3), "parquet": (pl.read_parquet, pd.read_parquet, 6)}


def first_call(job, data):
    """Nothing is left from the run before."""
    forget_all()
    return job(data)


def write(folder, rows, suffix, copies=1):
    data, formula = table(rows, 10)
    path = Path(folder) / f"{rows}-{copies}.{suffix}"
    getattr(pl.concat([pl.DataFrame(data).lazy()] * copies), f"sink_{suffix}")(path)
    return path, formula


def one_format(path, formula, by_polars, by_pandas, target):
    fit = polars_ds.lin_reg(*(f"x{k}" for k in range(10)), target="y", add_bias=True)
    rivals = [
        (1, {"polars and polars-ds": lambda: np.roll(by_polars(path).select(fit).item().to_numpy(), 1)}),
        (target, {"pandas and statsmodels": lambda: smf.ols(formula, by_pandas(path)).fit().params}),
    ]
    race(
        f"{path.suffix[1:]} 3M × 10",
        lambda: coefficients(first_call(partial(bh.ols, formula), path)),
        rivals,
        lambda: by_polars(path),
    )


def speed():
    for suffix, peers in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            one_format(*write(folder, 3 * 10**6, suffix), *peers)


def survey(rows):
    """An id and seven numbers of four decimals."""
    data, _ = table(rows, 6)
    ids = np.random.default_rng(1).integers(1, 20_000, rows)
    return pl.DataFrame({"id": ids, **data}).with_columns(pl.col(pl.Float64).round(4))


def plain_fit(data):
    return coefficients(bh.ols(FORMULA, data))


def against_reader(workload, path, read, job=plain_fit, target=0.9):
    """The rival is told the right options, reads only the columns used, and then fits in memory."""
    race(workload, partial(first_call, job, path), [(target, {"the reader, then a fit": lambda: job(read())})], read)


def one_dialect(workload, content, job=plain_fit, target=0.9, columns=USED, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        against_reader(workload, path, partial(pl.read_csv, path, columns=columns, **options), job, target)


def dialects():
    data = survey(ROWS)
    text = data.write_csv()
    one_dialect("four decimals and an id", text)
    one_dialect("every cell quoted", data.write_csv(quote_style="always"))
    one_dialect("gzip", gzip.compress(text.encode(), 1))
    continental = {"separator": ";", "decimal_comma": True}
    one_dialect("semicolons and decimal commas", data.write_csv(**continental), **continental)
    parts = data.iter_slices(ROWS // 15)
    one_dialect("a few blank lines", "\n".join(part.write_csv(include_header=not at) for at, part in enumerate(parts)))


def aligned():
    data = survey(ROWS)
    padded = pl.concat_str(pl.all().cast(pl.String).str.pad_start(10))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.txt"
        path.write_text("\n".join(["".join(name.rjust(10) for name in data.columns), *data.select(padded).to_series()]))
        against_reader("aligned columns", path, partial(pd.read_csv, path, sep=r"\s+", usecols=USED))


def small_files():
    for suffix, scan in ("csv", pl.scan_csv), ("parquet", pl.scan_parquet):
        with tempfile.TemporaryDirectory() as folder:
            for number, part in enumerate(survey(ROWS).iter_slices(ROWS // 1000)):
                getattr(part, f"write_{suffix}")(f"{folder}/{number:04}.{suffix}")
            pattern = f"{folder}/*.{suffix}"
            against_reader(f"1,000 {suffix} files", pattern, lambda s=scan, p=pattern: s(p).select(USED).collect())


def text_and_missing():
    random = np.random.default_rng(2)
    data = survey(ROWS).with_columns(
        x1=pl.when(pl.Series(random.random(ROWS) > 0.02)).then("x1"),
        x4=pl.Series(random.choice(["north", "south", "east, upper", "west"], ROWS)),
        x5=pl.format("Shop {}, High Street", "id"),
    )
    one_dialect(
        "quoted text, a factor and NA",
        data.write_csv(quote_style="non_numeric").replace(",,", ",NA,"),
        lambda data: coefficients(bh.ols(f"{FORMULA} + x4", data)),
        0.8,
        [*USED, "x4"],
        null_values="NA",
    )


def checked(data):
    fit = bh.ols(FORMULA, data)
    fit.check()
    return fit.coef


def several_passes():
    text = survey(ROWS).write_csv()
    one_dialect("the fit and check()", text, checked, 0.8)
    one_dialect(
        "splines with HC3", text, lambda data: bh.ols("y ~ ns(x0, df=4) + x1 + x2 + x3", data, vcov="HC3").se, 0.8
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.csv"
        path.write_text(text)
        read = partial(pl.read_csv, path, columns=["id", *USED])
        race(
            "clustered errors",
            partial(first_call, lambda data: bh.ols(FORMULA, data, vcov=bh.Cluster("id")).se[1:], path),
            [(1.5, {"polars and fereg": lambda: fereg.feols(FORMULA, read(), vcov={"CRV1": "id"}).se()[USED[1:]]})],
            read,
        )


def memory(suffix):
    for copies in 1, 10:
        with tempfile.TemporaryDirectory() as folder:
            path, formula = write(folder, 3 * 10**6, suffix, copies)
            peak = peak_megabytes("import betahat as bh", f"bh.ols({formula!r}, {str(path)!r}).se")[1]
            seconds = best(partial(first_call, partial(bh.ols, formula), path))[0]
            figure(f"{suffix} {size(3 * 10**6 * copies)} × 10", f"{shown(seconds)}, peak {peak:.0f} MB", "600 MB")


def memory_of_csv():
    memory("csv")


def memory_of_parquet():
    memory("parquet")


def memory_of_passes():
    with tempfile.TemporaryDirectory() as folder:
        path, (header, rows) = Path(folder) / "data.csv", survey(ROWS).write_csv().split("\n", 1)
        with path.open("w") as stream:
            stream.writelines([header, "\n", *[rows] * 20])
        job = f"bh.ols({FORMULA!r}, {str(path)!r}, vcov=bh.Cluster('id')).se"
        figure("csv 30M × 8, clustered", f"peak {peak_megabytes('import betahat as bh', job)[1]:.0f} MB", "600 MB")


def command():
    with tempfile.TemporaryDirectory() as folder:
        path, formula = write(folder, 200, "csv")
        script = (
            "import pandas, statsmodels.formula.api as smf; "
            f"fit = smf.ols({formula!r}, pandas.read_csv({str(path)!r})).fit(); fit.summary(); "
            "print(fit.params.tolist())"
        )

        def ours():
            call = [sys.executable, "-m", "betahat", "fit", path, formula, "--json"]
            return [row["estimate"] for row in json.loads(subprocess.check_output(call))["coefficients"]]

        race(
            "command, 200 rows",
            ours,
            [(2.4, {"pandas and statsmodels": lambda: json.loads(in_new_process(script))})],
        )


WORKLOADS = [
    speed,
    dialects,
    aligned,
    small_files,
    text_and_missing,
    several_passes,
    memory_of_csv,
    memory_of_parquet,
    memory_of_passes,
    command,
]
