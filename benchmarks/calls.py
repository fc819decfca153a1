"""Every public call and command."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from harness import best, shown

import betahat as bh
from betahat.sklearn import LinearRegression

HEADER = "| call | 100 rows | 5M rows |\n| --- | --- | --- |"
PLAIN, MIXED = "y ~ a + b + c + d", "y ~ a * kind + log(size) + holes"


def sample(rows):
    rng = np.random.default_rng(7)
    data = pd.DataFrame({name: rng.standard_normal(rows) for name in "abcd"})
    data["kind"] = pd.Series(np.array([f"kind {k}" for k in range(6)])[rng.integers(0, 6, rows)])
    data["region"] = pd.Series(np.array([f"region {k}" for k in range(4)])[rng.integers(0, 4, rows)])
    data["size"], data["w"], data["count"] = (
        rng.lognormal(size=rows),
        rng.uniform(0.5, 2, rows),
        rng.integers(1, 5, rows),
    )
    data["holes"], data["firm"] = (
        data.b.mask(rng.random(rows) < 0.1) + data.c**2,
        rng.integers(0, max(rows // 500, 8), rows),
    )
    data["when"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(rows), "s")
    return data.assign(y=data.a - data.b + rng.standard_normal(rows), z=rng.standard_normal(rows))


def jobs(data, folder):
    polars, X, y = pl.from_pandas(data), data[list("abcd")].to_numpy(), data.y.to_numpy()
    single, whole, strided = (
        X.astype("f4", order="C"),
        (X * 99).astype("i8", order="C"),
        np.repeat(X, 2, 1)[:, ::2],
    )
    csv, parquet, model = (Path(folder) / name for name in ("data.csv", "data.parquet", "model.json"))
    polars.write_csv(csv)
    polars.write_parquet(parquet)
    fit, line, small = (
        bh.ols(MIXED, data, weights="w"),
        bh.ols("y ~ a", data),
        bh.ols("y ~ a + holes", data, weights="w"),
    )
    fit.save(model)

    def ols(formula, source=data, **options):
        return lambda: bh.ols(formula, source, **options).se

    def command(*arguments):
        return lambda: subprocess.run([sys.executable, "-m", "betahat", *arguments], check=True, capture_output=True)

    return {
        "4 columns, pandas": ols(PLAIN),
        "4 columns, polars": ols(PLAIN, polars),
        "4 columns, Arrow": ols(PLAIN, polars.to_arrow()),
        "4 columns, LazyFrame": ols(PLAIN, polars.lazy()),
        "4 columns, Parquet": ols(PLAIN, parquet),
        "4 columns of 14, CSV": ols(PLAIN, csv),
        "float32 array": lambda: bh.ols(X=single, y=y).se,
        "int64 array": lambda: bh.ols(X=whole, y=y).se,
        "strided array": lambda: bh.ols(X=strided, y=y).se,
        "scikit-learn estimator": lambda: LinearRegression().fit(X, y),
        "weights": ols(PLAIN, weights="w"),
        "frequencies": ols(PLAIN, freq="count"),
        "missing values": ols("y ~ a + holes"),
        "dates": ols("y ~ a + when"),
        "powers and logs": ols("y ~ a + a^2 + a:b + log(size)"),
        "poly": ols("y ~ poly(a, 3)"),
        "splines": ols("y ~ bs(a, df=6)"),
        "text factors crossed, pandas": ols("y ~ a + kind * region"),
        "text factors crossed, polars": ols("y ~ a + kind * region", polars),
        "mixed model, pandas": ols(MIXED, weights="w"),
        "mixed model, Parquet": ols(MIXED, parquet, weights="w"),
        "mixed model, CSV": ols(MIXED, csv, weights="w"),
        "one absorbed factor": ols(PLAIN + " | firm"),
        "one absorbed factor, clustered": ols(PLAIN + " | firm", vcov=bh.Cluster("firm")),
        "two absorbed factors": ols(PLAIN + " | firm + kind"),
        "two responses": ols("z + " + MIXED),
        "ols_by": lambda: bh.ols_by(PLAIN, data, "firm"),
        "ols_by, HC1": lambda: bh.ols_by(PLAIN, data, "firm", vcov="HC1"),
        "ols_rolling": lambda: bh.ols_rolling("y ~ a", data, 30),
        "ols_rolling by group and time": lambda: bh.ols_rolling("y ~ a", data, "1d", time="when", by="kind"),
        "with_vcov, HC1": lambda: fit.with_vcov("HC1"),
        "with_vcov, HC3": lambda: fit.with_vcov("HC3"),
        "with_vcov, CR1": lambda: fit.with_vcov(bh.Cluster("firm")),
        "with_vcov, CR2": lambda: fit.with_vcov(bh.Cluster("firm", kind="CR2")),
        "with_vcov, Newey-West": lambda: fit.with_vcov(bh.HAC(time="when")),
        "wild_bootstrap": lambda: fit.wild_bootstrap("a = 1", cluster="region"),
        "resid": lambda: fit.with_data(data).resid,
        "augment": fit.augment,
        "project": lambda: fit.project(y),
        "predict": lambda: fit.predict(data),
        "predict with intervals": lambda: fit.predict(data, "prediction"),
        "influence": line.influence,
        "check": fit.check,
        "lack_of_fit": bh.ols("y ~ count", data).lack_of_fit,
        "summary, tidy and glance": lambda: (str(fit), fit.tidy(), fit.glance()),
        "test, anova, vif and compare": lambda: (
            fit.test("a = 1"),
            fit.anova(3),
            fit.vif(),
            bh.compare(small, fit),
        ),
        "objective, solutions and estimable": lambda: (
            fit.objective(fit.coef),
            fit.solutions(),
            fit.estimable(fit.coef),
        ),
        "explain, calibrate and table": lambda: (
            line.explain().text(),
            line.calibrate(0.5),
            str(bh.table([fit, line])),
        ),
        "plot, fit": line.plot,
        "plot, residuals": lambda: fit.plot("residuals"),
        "report": lambda: line.report(Path(folder) / "page.html"),
        "save, load, merge and pickle": lambda: (
            fit.save(model),
            bh.merge([bh.load(model), fit]),
            pickle.dumps(fit),
        ),
        "update": lambda: fit.update(data),
        "betahat fit": command("fit", csv, MIXED),
        "betahat predict": command("predict", model, csv, "-o", Path(folder) / "predicted.csv"),
        "betahat update": command("update", model, parquet, "--save", Path(folder) / "updated.json"),
        "betahat explain": command("explain", parquet, "y ~ a"),
    }


def every_call():
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        small, large = jobs(sample(100), first), jobs(sample(5 * 10**6), second)
        for name in small:
            print(
                f"| {name} | " + " | ".join(shown(best(each[name], 0.1)[0]) for each in (small, large)) + " |",
                flush=True,
            )


WORKLOADS = [every_call]
