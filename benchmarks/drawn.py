"""Jobs drawn from a seed: a shape, a formula, options, a source and a call."""

import gzip
import math
import random
from dataclasses import dataclass, field

import numpy as np
import polars as pl

CALLS = ["fit"] * 5 + ["groups", "windows", "responses", "absorbed", "absorbed", "trends", "lags", "predict", "slopes"]
SOURCES = ["arrays", "pandas", "pandas", "polars", "polars", "parquet", "csv", "csv"]
#: How to write each dialect, and what a reader must be told.
DIALECTS = {
    "plain": ({}, {}),
    "quoted": ({"quote_style": "always"}, {"null_values": ""}),
    "tabs": ({"separator": "\t"}, {"separator": "\t"}),
    "decimal commas": ({"separator": ";", "decimal_comma": True},) * 2,
    "Windows": ({"line_terminator": "\r\n", "include_bom": True}, {}),
    "NA": ({"null_value": "NA"}, {"null_values": "NA"}),
    "gzip": ({}, {}),
}
#: Rows × columns of the model, which keeps a job to about a second.
MOST_CELLS = 8 * 10**6
#: An event study has a column for each period.
MOST_EVENT_PERIODS = 20
#: SciPy's studentized range takes milliseconds for each pair of levels.
MOST_COMPARED = 10
MOST_SAMPLES = 100_000


@dataclass
class Job:
    call: str
    source: str
    rows: int
    width: int
    vcov: str = "iid"
    dialect: str = ""
    #: The levels of a factor among the terms, and of the groups, clusters or absorbed units.
    levels: int = 0
    units: int = 0
    #: The rows of a window or a half-life, the number of responses, or the periods of a panel.
    count: int = 1
    #: Any of: log, product, weights, where, missing, sorted, periods, events, halflife, sigma, quadratic.
    features: list = field(default_factory=list)

    def __str__(self):
        sizes = {"levels": self.levels, "units": self.units, "count": self.count * (self.count > 1)}
        details = [f"{self.rows:,} × {self.width}", f"{self.source} {self.dialect}".strip(), self.vcov, *self.features]
        return f"{self.call}: " + ", ".join(details + [f"{name} {size:,}" for name, size in sizes.items() if size])

    @property
    def numbers(self):
        return [f"x{k}" for k in range(self.width)]

    @property
    def responses(self):
        return [f"y{k}" for k in range(self.count if self.call == "responses" else 1)]

    @property
    def formula(self):
        extra = {"log": "log(w)", "product": "x0:w", "quadratic": "x0^2"}
        terms = [*self.numbers, *(["f"] if self.levels else []), *(extra[k] for k in extra if k in self.features)]
        terms += ["lag(x0, [1, 2])"] if self.call == "lags" else []
        terms += ["i(t, x0, ref=0)"] if "events" in self.features else []
        absorbed = {"absorbed": " | unit", "trends": " | unit[t]"}.get(self.call, "")
        return f"{' + '.join(self.responses)} ~ {' + '.join(terms)}{absorbed}{' + t' * ('periods' in self.features)}"


def draw_job(seed):
    rng = random.Random(seed)

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def sometimes(*features):
        return [feature for feature in features if rng.random() < 0.25]

    call = rng.choice(CALLS)
    job = Job(call, rng.choice(SOURCES), between(20_000, 2 * 10**6), between(1, 100 if call == "fit" else 12))
    job.dialect = rng.choice(list(DIALECTS)) if job.source == "csv" else ""
    job.features = sometimes("log", "product") + (sometimes("weights") if call != "slopes" else [])
    if call in ("fit", "predict", "slopes", "absorbed", "groups") and rng.random() < 0.35:
        job.levels = between(2, 300 if call in ("fit", "predict") else 6)
    if call in ("fit", "groups", "absorbed"):
        job.features += sometimes("where", "missing", "sorted")
    job.features += ["periods"] if call in ("absorbed", "trends") and rng.random() < 0.5 else []
    errors = {"fit": ["HC1", "HC3", "CR1", "HAC"], "groups": ["HC1"], "responses": ["HC1"], "absorbed": ["HC1", "CR1"]}
    job.vcov = rng.choice(["iid", *errors.get(call.replace("trends", "absorbed"), [])])
    job.count = {"windows": between(40, 5000), "responses": between(2, 500)}.get(call, 1)
    columns = job.width + job.levels + 3
    load = columns**2 if call == "windows" else columns + len(job.responses)
    job.rows = max(min(job.rows, MOST_CELLS // load // (3 if job.source == "csv" else 1)), 20 * columns + job.count)
    if call in ("absorbed", "trends", "lags"):
        job.count = between(6, 200)
        job.units = job.rows // job.count
        job.rows = job.units * job.count
    elif call == "groups" or job.vcov == "CR1":
        job.units = between(20, max(job.rows // (40 * columns), 20)) if call == "groups" else between(20, job.rows // 5)
    return varied(job, rng)


def varied(job, rng):
    """Half of the time, a related job of the same shape."""
    if rng.random() < 0.5:
        return job
    if job.call == "windows":
        job.features.append("halflife")
    elif job.call == "slopes" and job.levels:
        job.call = "means"
    elif job.call == "slopes":
        job.call, job.levels = "pairwise", rng.randint(3, MOST_COMPARED)
    elif job.call == "predict":
        # The rows are samples, each with one reading.
        curve = ["quadratic"] if rng.random() < 0.5 else []
        return Job("calibrate", job.source, min(job.rows, MOST_SAMPLES), 1, dialect=job.dialect, features=curve)
    elif job.call == "fit" and job.vcov == "iid" and "weights" not in job.features:
        job.features.append("sigma")
    elif job.call == "absorbed" and job.count <= MOST_EVENT_PERIODS:
        job.features.append("events")
    elif job.call == "absorbed":
        job.vcov = "DK"
    return job


def draw_standards(job):
    x = np.linspace(1, 10, 30)
    curve = 3 * x - x**2 / 12 if "quadratic" in job.features else 2 * x
    return {"x0": x, "y0": curve + np.random.default_rng(0).normal(0, 0.1, len(x))}


def draw_table(job, seed):
    rng, rows = np.random.default_rng(seed), job.rows
    if job.call == "calibrate":
        return pl.DataFrame({"y0": rng.uniform(4, 19, rows).round(5)})
    table = {name: rng.standard_normal(rows).round(5) for name in job.numbers}
    signal = sum(table.values())
    table["w"] = rng.uniform(0.5, 2, rows).round(3)
    if job.call in ("absorbed", "trends", "lags"):
        table["unit"], table["t"] = np.divmod(np.arange(rows), job.count)
        signal = signal + np.sin(table["unit"]) + table["t"] / job.count
    elif job.units:
        table["unit"] = rng.integers(0, job.units, rows)
    table |= {name: (signal + rng.standard_normal(rows)).round(5) for name in job.responses}
    frame = pl.DataFrame(table)
    if job.levels:
        frame = frame.with_columns(
            f=pl.Series([f"level {k:03}" for k in range(job.levels)])[rng.integers(0, job.levels, rows)]
        )
    if "missing" in job.features:
        frame = frame.with_columns(x0=pl.when(pl.Series(rng.random(rows) > 0.03)).then("x0"))
    if "sorted" in job.features:
        return frame.sort("unit") if job.units else frame
    return frame.sample(fraction=1, shuffle=True, seed=seed) if job.call == "absorbed" else frame


def as_source(job, frame, folder):
    """What betahat is given, and a function that reads it as someone would who knows what it is."""
    if job.source in ("polars", "pandas", "arrays"):
        arrays = {name: frame[name].to_numpy() for name in frame.columns}
        data = frame if job.source == "polars" else frame.to_pandas() if job.source == "pandas" else arrays
        return data, lambda: data
    if job.source == "parquet":
        frame.write_parquet(path := folder / "data.parquet")
        return path, lambda: pl.read_parquet(path)
    writing, reading = DIALECTS[job.dialect]
    frame.write_csv(path := folder / "data.csv", **writing)
    if job.dialect == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return path, lambda: pl.read_csv(path, **reading)
