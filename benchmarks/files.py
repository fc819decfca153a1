"""Files and the command."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import polars_ds
import statsmodels.formula.api as smf
from harness import best, coefficients, figure, in_new_process, peak_megabytes, race, shown, size, table

import betahat as bh

FORMATS = {"csv": (pl.read_csv, pd.read_csv, 3), "parquet": (pl.read_parquet, pd.read_parquet, 6)}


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
        lambda: coefficients(bh.ols(formula, path)),
        rivals,
        lambda: by_polars(path),
    )


def speed():
    for suffix, peers in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            one_format(*write(folder, 3 * 10**6, suffix), *peers)


def memory():
    for suffix in FORMATS:
        for copies in 1, 10:
            with tempfile.TemporaryDirectory() as folder:
                path, formula = write(folder, 3 * 10**6, suffix, copies)
                peak = peak_megabytes("import betahat as bh", f"bh.ols({formula!r}, {str(path)!r}).se")[1]
                seconds = best(lambda path=path, formula=formula: bh.ols(formula, path).se)[0]
                figure(
                    f"{suffix} {size(3 * 10**6 * copies)} × 10",
                    f"{shown(seconds)}, peak {peak:.0f} MB",
                    "600 MB",
                )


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
            [(1.5, {"pandas and statsmodels": lambda: json.loads(in_new_process(script))})],
        )


WORKLOADS = [speed, memory, command]
