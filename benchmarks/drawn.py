"""Jobs drawn from a seed: a shape, a formula, options, a source and a call."""

import math
import random
from dataclasses import dataclass, field

CALLS = ["fit"] * 5 + ["absorbed", "groups", "responses", "question"] * 2
CALLS += ["windows", "trends", "lags", "predict", "wide", "factors", "sparse", "calibrate"]
QUESTIONS = ["slopes", "means", "pairwise", "anova", "resid", "intervals", "influence"]
IN_MEMORY = ["arrays", "matrix", "pandas", "pandas", "polars", "polars", "arrow"]
SOURCES = [*IN_MEMORY * 2, *["parquet"] * 2, *["csv"] * 5, "feather", "jsonl", "stata", "folder", "lazy", "duckdb"]
DIALECTS = ["plain", "quoted", "tabs", "decimal commas", "Windows", "NA", "gzip"]
ERRORS = {
    "fit": ["HC1", "HC3", "CR1", "HAC", "CR2", "two-way"],
    "groups": ["HC1", "HC3", "CR1", "HAC"],
    "responses": ["HC1", "CR1", "HAC"],
    "absorbed": ["HC1", "CR1", "CR1", "DK"],
    "trends": ["HC1", "CR1"],
    "wide": ["iid", "HC1", "CR1"],
    "factors": ["iid", "HC1", "CR1"],
    "sparse": ["iid", "HC1", "CR1"],
}
#: Rows × columns of the model, which keeps a job to about a second. Text has a third as many.
MOST_CELLS = 8 * 10**6
#: An event study has a column for each period.
MOST_EVENT_PERIODS = 20
#: SciPy's studentized range takes milliseconds for each pair of levels.
MOST_COMPARED = 10
MOST_SAMPLES = 100_000
#: The terms that a feature adds.
TERMS = {"log": "log(w)", "product": "x0:w", "quadratic": "x0^2", "events": "i(t, x0, ref=0)"}
#: The factors that a feature absorbs, beside the units.
ABSORBED = {"periods": "t", "firms": "firm", "regions": "region"}


@dataclass
class Job:
    call: str
    source: str
    rows: int
    width: int
    vcov: str = "iid"
    dialect: str = ""
    #: The factors among the terms, and the levels of each.
    factors: int = 0
    levels: int = 0
    #: The groups, clusters, series or absorbed units; and the levels of a second id, which crosses them.
    units: int = 0
    firms: int = 0
    #: The rows of a window or a half-life, the responses, the periods of a panel, or the entries of a sparse row.
    count: int = 1
    #: How many files a folder has.
    parts: int = 0
    features: list = field(default_factory=list)

    def __str__(self):
        sizes = {name: getattr(self, name) for name in ("factors", "levels", "units", "firms", "count", "parts")}
        details = [f"{self.rows:,} × {self.width}", f"{self.source} {self.dialect}".strip(), self.vcov, *self.features]
        return f"{self.call}: " + ", ".join(details + [f"{name} {size:,}" for name, size in sizes.items() if size > 1])

    @property
    def numbers(self):
        return [f"x{k}" for k in range(self.width)]

    @property
    def labels(self):
        return [f"f{k}" for k in range(self.factors)]

    @property
    def responses(self):
        return [f"y{k}" for k in range(self.count if self.call == "responses" else 1)]

    @property
    def is_panel(self):
        return self.call in ("absorbed", "trends", "lags") or "series" in self.features

    @property
    def absorbed(self):
        return [name for feature, name in ABSORBED.items() if feature in self.features]

    @property
    def formula(self):
        terms = [*self.numbers, *self.labels, *(TERMS[k] for k in TERMS if k in self.features)]
        terms += ["lag(x0, [1, 2])"] if self.call == "lags" else []
        model = f"{' + '.join(self.responses)} ~ {' + '.join(terms)}"
        units = {"absorbed": "unit", "trends": "unit[t]"}.get(self.call)
        return f"{model} | {' + '.join([units, *self.absorbed])}" if units else model


class Dice(random.Random):
    def between(self, low, high):
        """Evenly on a logarithmic scale."""
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def sometimes(self, *features, chance=0.25):
        return [feature for feature in features if self.random() < chance]


def draw_job(seed):
    dice = Dice(seed)
    call = dice.choice(CALLS)
    job = Job(dice.choice(QUESTIONS) if call == "question" else call, dice.choice(SOURCES), 0, 1)
    job.rows, job.vcov = dice.between(20_000, 2 * 10**6), dice.choice(["iid", *ERRORS.get(call, [])])
    if call in ("sparse", "calibrate"):
        return _sparse(job, dice) if call == "sparse" else _calibration(job, dice)
    _draw_terms(job, dice)
    _draw_options(job, dice)
    _draw_sizes(job, dice)
    _draw_source(job, dice)
    return job


def _sparse(job, dice):
    job.source, job.width = dice.choice(["csr", "csc"]), dice.between(30, 1500)
    job.count = dice.between(2, min(30, job.width // 8))
    job.rows = max(min(job.rows, MOST_CELLS // 4 // job.count), 50 * job.width)
    job.call = "predict" if job.vcov == "iid" and dice.random() < 0.4 else "fit"
    job.units = dice.between(20, 5000) if job.vcov == "CR1" else 0
    return job


def _calibration(job, dice):
    """The rows are samples, each with one reading."""
    job.rows, job.features = min(job.rows, MOST_SAMPLES), dice.sometimes("quadratic", chance=0.5)
    job.source = dice.choice(["arrays", "pandas", "polars", "parquet", "csv"])
    _draw_source(job, dice)
    return job


def _draw_terms(job, dice):
    widths = {"fit": (1, 20 if job.vcov == "CR2" else 100), "wide": (100, 1200), "groups": (1, 40)}
    job.width = dice.between(*widths.get(job.call, (1, 12)))
    job.features = dice.sometimes("log", "product")
    if job.call == "factors":
        job.factors = dice.between(2, 200)
        job.levels = dice.between(2, 600 // job.factors)
    elif job.call in ("means", "pairwise"):
        job.factors, job.levels = 1, dice.randint(3, MOST_COMPARED)
    elif job.call not in ("windows", "trends", "lags", "wide") and dice.random() < 0.35:
        can_be_many = job.call in ("fit", "predict") and job.vcov != "CR2"
        job.factors, job.levels = 1, dice.between(2, 300 if can_be_many else 6)


def _draw_options(job, dice):
    if job.call not in QUESTIONS and job.vcov != "CR2":
        job.features += dice.sometimes("weights")
    if job.call in ("fit", "groups", "absorbed"):
        job.features += dice.sometimes("where", "missing", "sorted")
    if job.call == "fit" and job.vcov == "iid" and "weights" not in job.features:
        job.features += dice.sometimes("sigma", chance=0.5)
    if job.call in ("absorbed", "trends"):
        job.features += dice.sometimes("periods", chance=0.5)
    if job.call == "absorbed":
        job.features += dice.sometimes("firms", "regions")
    if job.call == "responses":
        job.features += dice.sometimes("gaps")
    if job.call == "windows":
        job.features += dice.choice([[], ["halflife"], ["series"]])


def _draw_sizes(job, dice):
    columns = job.width + job.factors * job.levels + 3
    job.count = {"windows": dice.between(40, 5000), "responses": dice.between(2, 5000)}.get(job.call, 1)
    if job.call == "wide":
        job.rows = job.width * dice.between(2, 40)
    elif job.call == "responses":
        job.rows = dice.between(100, job.rows)
    load = columns**2 if job.call == "windows" else columns + len(job.responses)
    most = MOST_CELLS // load // (3 if job.source in ("csv", "jsonl") else 1)
    fewest = (2 if job.call == "wide" else 20) * columns + (job.count if job.call == "windows" else 0)
    job.rows = max(min(job.rows, most), fewest)
    if "series" in job.features:
        job.units = dice.between(2, job.rows // job.count // 2)
        job.count = min(job.count, job.rows // job.units)
        job.rows -= job.rows % job.units
    elif job.is_panel:
        job.count = dice.between(6, 200)
        job.units = job.rows // job.count
        job.rows = job.units * job.count
        if job.call == "absorbed" and job.count <= MOST_EVENT_PERIODS:
            job.features += dice.sometimes("events", chance=0.5)
    elif job.call == "groups":
        job.units = dice.between(20, job.rows // ((40 if job.factors else 10) * columns))
    elif job.vcov in ("CR1", "CR2", "two-way"):
        job.units = dice.between(20, job.rows // 5)
    if "firms" in job.features or job.vcov == "two-way":
        job.firms = dice.between(20, job.rows // 50)
    elif job.call == "groups" and job.vcov == "CR1":
        job.firms = dice.between(10, 200)


def _draw_source(job, dice):
    needs_names = job.factors or job.is_panel or {"where", "missing", *TERMS}.intersection(job.features)
    if job.source == "matrix" and (needs_names or job.call in QUESTIONS):
        job.source = "arrays"
    if job.source == "csv":
        job.dialect = dice.choice(DIALECTS)
    elif job.source == "matrix":
        job.dialect = dice.choice(["C", "F", "float32"])
    elif job.source == "folder":
        job.dialect, job.parts = dice.choice(["csv", "parquet"]), dice.between(2, min(300, job.rows // 100))
    if job.units and job.source != "matrix":
        job.features += dice.sometimes("text ids")
    if job.call in ("absorbed", "lags") and "events" not in job.features and job.source not in ("jsonl", "stata"):
        job.features += dice.sometimes("dates")
