"""Robust covariances and influence, with the fit included."""

import fereg
import numpy as np
import pandas as pd
import pyfixest
import statsmodels.formula.api as smf
from harness import best, figure, race, read_once, shown, size, table

import betahat as bh

ROWS, CLUSTERS, LAGS = 2 * 10**6, 10_000, 10


def sample(rows):
    data, formula = table(rows, 10)
    frame = pd.DataFrame({**data, "g": np.random.default_rng(1).integers(0, CLUSTERS, rows)})
    return frame, formula, read_once(*data.values())


def against_fixed_effects_tools():
    frame, formula, read = sample(ROWS)
    for name, ours, theirs in (
        ("HC1", "HC1", "HC1"),
        (f"CR1, {CLUSTERS:,} clusters", bh.Cluster("g"), {"CRV1": "g"}),
    ):
        peers = {
            tool.__name__: lambda tool=tool, vcov=theirs: tool.feols(formula, frame, vcov=vcov).se().to_numpy()
            for tool in (fereg, pyfixest)
        }
        race(
            f"{name}, pandas {size(ROWS)} × 10",
            lambda vcov=ours: bh.ols(formula, frame, vcov=vcov).se,
            [(2, peers)],
            read,
        )


def against_statsmodels():
    frame, formula, read = sample(ROWS)
    for name, ours, theirs in (
        ("HC3", "HC3", {"cov_type": "HC3"}),
        (f"Newey-West, {LAGS} lags", bh.HAC(LAGS), {"cov_type": "HAC", "cov_kwds": {"maxlags": LAGS}}),
    ):
        peers = {"statsmodels": lambda options=theirs: smf.ols(formula, frame).fit(**options).bse}
        race(
            f"{name}, pandas {size(ROWS)} × 10",
            lambda vcov=ours: bh.ols(formula, frame, vcov=vcov).se,
            [(10, peers)],
            read,
        )


def influence():
    for rows in ROWS // 10, ROWS:
        frame, formula, _ = sample(rows)
        figure(
            f"influence(), pandas {size(rows)} × 10",
            shown(best(bh.ols(formula, frame).influence)[0]),
            "linear",
        )


WORKLOADS = [against_fixed_effects_tools, against_statsmodels, influence]
