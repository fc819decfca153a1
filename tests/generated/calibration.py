"""Calibration, against roots of the oracle's curve and of its prediction band."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from .case import Case, Column, Formula, Table, Unjudged
from .comparisons import close, equal
from .draw_formulas import rowwise
from .oracle_covariances import Inference

CONC, SQUARE, LOG = rowwise("conc", "conc"), rowwise("conc^2", "conc", np.square), rowwise("log(conc)", "conc", np.log)
#: The response, the terms, and the true curve.
CURVES = [
    ("y", (CONC,), lambda x: 1 + 2 * x),
    ("y", (CONC,), lambda x: 30 - 3 * x),
    ("y", (CONC, SQUARE), lambda x: 3 * x - x**2 / 12),
    ("y", (LOG,), lambda x: 20 - 7 * np.log(x)),
    ("log(y)", (LOG,), lambda x: 2 * x**0.9),
]
WEIGHTS = {None: np.ones_like, "1 / conc^2": lambda x: x**-2.0, "1 / (1 + conc)": lambda x: 1 / (1 + x)}
#: The standards lie within the first, the samples within the second, and their intervals are sought in the third.
STANDARDS, SAMPLES, SOUGHT = (1, 10), (2, 9), (0.5, 13)


@dataclass(frozen=True)
class Standards:
    #: For the oracle, whose table also has the weights and the transformed response.
    case: Case
    table: Table
    response: str
    weights: str | None
    curve: object


def numbers(values):
    return Column(np.asarray(values).tolist(), "float64")


def draw_standards(rng, case):
    """Only the case's source, covariance, frequencies and condition are kept."""
    (response, variables, curve), weights = rng.choice(CURVES), rng.choice([None, *WEIGHTS])
    x = np.array([rng.uniform(*STANDARDS) for _ in range(case.table.height)])
    y = curve(x) * np.exp([rng.gauss(0, 0.02) for _ in x])
    table = Table(case.table | {"conc": numbers(x), "y": numbers(y)})
    table.pop("w", None)
    written = " + ".join(variable.text for variable in variables)
    formula = Formula((response,), tuple((variable,) for variable in variables), written)
    options = {key: value for key, value in case.options.items() if key in ("freq", "where", "threads")}
    full = Table(table | {"log(y)": numbers(np.log(y)), "w": numbers(WEIGHTS[weights](x))})
    case = replace(case, table=full, formula=formula, options=options | {"weights": "w"})
    return Standards(case, table, response, weights, curve)


def root(function, low, high):
    if not function(low) * function(high) < 0:
        raise Unjudged("a reading or its interval is far from the standards")
    return brentq(function, low, high, xtol=1e-12)


def inverted(want, weight, reading, count):
    """x, its first-order error, and the ends of its interval."""

    def rows(x):
        return want.matrix(Table(conc=numbers([x])))[1]

    def miss(x):
        return (rows(x) @ want.solution.coef)[0] - reading

    def band(x):
        inference = Inference(want, rows(x), np.zeros(1, bool))
        if inference.vanishes[0] or np.isnan(inference.margin[0]):
            raise Unjudged("the curve has no band")
        own = want.solution.rss / want.solution.df_resid / (count * weight(x))
        spread = np.sqrt(inference.se[0] ** 2 + own)
        return spread, spread * inference.margin[0] / inference.se[0]

    def outside(x):
        return abs(miss(x)) - band(x)[1]

    x, step = root(miss, *SOUGHT), 1e-3
    slope = (8 * (miss(x + step) - miss(x - step)) - (miss(x + 2 * step) - miss(x - 2 * step))) / (12 * step)
    return x, band(x)[0] / abs(slope), root(outside, SOUGHT[0], x), root(outside, x, SOUGHT[1])


def calibration_to_compare(rng, standards, want):
    """A function of the fit, and of one that makes a source from a table."""
    samples = {
        name: [standards.curve(x) * rng.uniform(0.99, 1.01) for _ in range(rng.randint(2, 4))]
        for name, x in ((name, rng.uniform(*SAMPLES)) for name in ("second", "first"))
    }
    scale = np.log if standards.response == "log(y)" else np.asarray
    weight = WEIGHTS[standards.weights]
    answers = np.array([inverted(want, weight, scale(each).mean(), len(each)) for each in samples.values()])
    names = Column([name for name, each in samples.items() for _ in each], "text")
    table = Table(sample=names, y=numbers(np.concatenate(list(samples.values()))))

    def compare(fit, as_source):
        one = fit.calibrate(samples["second"])
        close("x, se, low and high", [one.x, one.se, one.low, one.high], answers[0])
        found = fit.calibrate(as_source(table), by="sample")
        equal("samples", list(found["sample"]), list(samples))
        close("a table's", np.transpose([found[name].to_numpy() for name in ("x", "se", "low", "high")]), answers)

    return compare
