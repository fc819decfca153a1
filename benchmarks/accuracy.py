"""Correct digits."""

import sys
from pathlib import Path

import numpy as np
from scipy.linalg import solve_triangular

import betahat as bh

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import digits, exact_ols

CONDITIONS = [1, 1e4, 1e7, 1e8, 1e10, 1e12]
HEADER = (
    "| condition number | "
    + " | ".join(f"{each:.0e}" for each in CONDITIONS)
    + " |\n|"
    + " --- |" * (len(CONDITIONS) + 1)
)


def scores(condition, seed, rows=2000, columns=8):
    rng = np.random.default_rng(seed)
    U, V = (np.linalg.qr(rng.standard_normal(shape))[0] for shape in ((rows, columns), (columns, columns)))
    X = rows**0.5 * (U * np.geomspace(1, 1 / condition, columns)) @ V
    y, design = 1 + X @ rng.standard_normal(columns) + rng.standard_normal(rows), np.column_stack([np.ones(rows), X])
    truth, (Q, R) = exact_ols(design, y), np.linalg.qr(design)
    fit, streamed = bh.ols(X=X, y=y), bh.ols("y ~ .", iter([{f"x{k}": X[:, k] for k in range(columns)} | {"y": y}]))
    return {
        "float64 normal equations": digits(np.linalg.lstsq(design.T @ design, design.T @ y)[0], *truth),
        "Householder QR": digits(solve_triangular(R, Q.T @ y), *truth),
        "betahat": digits(fit.coef, *truth),
        "its `digits`": fit.digits,
        "betahat, one pass only": digits(streamed.coef, *truth),
        "its `digits`, one pass only": streamed.digits,
    }


def by_condition():
    found = [[scores(condition, seed) for seed in range(5)] for condition in CONDITIONS]
    for name in found[0][0]:
        worst = (np.clip(min(each[name] for each in runs), 0, 16) for runs in found)
        print(f"| {name} | " + " | ".join(f"{value:.1f}" for value in worst) + " |")


WORKLOADS = [by_condition]
