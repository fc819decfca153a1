"""CR2 and CR3 where each batch holds many clusters, against each cluster's block written out."""

import numpy as np
import pandas as pd
import pytest

import betahat as bh

ROWS, COLUMNS, CLUSTERS = 45_000, 12, 1500


def sample():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(ROWS, COLUMNS))).add_prefix("x")
    formula = f"y ~ {' + '.join(data)}"
    data = data.assign(y=rng.normal(size=ROWS), w=rng.uniform(0.5, 2, ROWS), g=rng.integers(0, CLUSTERS, ROWS) * 1.0)
    # Some clusters lose every row, and some rows have no cluster.
    data.loc[data.g % 97 == 0, "y"] = np.nan
    data.loc[::41, "g"] = np.nan
    return formula, data


def by_blocks(data, kind, weights):
    """The standard errors, and CR2's degrees of freedom for the last coefficient."""
    X, y, w = np.column_stack([np.ones(len(data)), data.iloc[:, :COLUMNS]]), data.y.to_numpy(), np.asarray(weights)
    influence = np.linalg.solve((X.T * w) @ X, X.T * w)
    residuals, spread = y - X @ (influence @ y), influence @ influence.T
    scores, own, along_x, along_influence = [], [], [], []
    for rows in data.groupby("g").indices.values():
        hat, identity = X[rows] @ influence[:, rows], np.eye(len(rows))
        if kind == "CR2":
            values, vectors = np.linalg.eigh(identity - hat - hat.T + X[rows] @ spread @ X[rows].T)
            loadings = influence[:, rows] @ (vectors * values**-0.5) @ vectors.T
        else:
            loadings = influence[:, rows] @ np.linalg.inv(identity - hat)
        scores.append(loadings @ residuals[rows])
        own.append(loadings[-1] @ loadings[-1])
        along_x.append(loadings[-1] @ X[rows])
        along_influence.append(influence[:, rows] @ loadings[-1])
    crossed = np.array(along_x) @ np.transpose(along_influence)
    between = np.diag(own) - crossed - crossed.T + np.array(along_x) @ spread @ np.transpose(along_x)
    factor = 1 if kind == "CR2" else (len(scores) - 1) / len(scores)
    return np.sqrt(factor * np.square(scores).sum(0)), np.trace(between) ** 2 / np.square(between).sum()


@pytest.mark.parametrize("kind, weights", [("CR2", None), ("CR2", "w"), ("CR3", "w")])
def test_scattered_clusters(kind, weights):
    formula, data = sample()
    used = data.dropna()
    se, df = by_blocks(used, kind, used.w if weights else np.ones(len(used)))
    fit = bh.ols(formula, data, weights=weights, vcov=bh.Cluster("g", kind=kind))
    np.testing.assert_allclose(fit.se, se, rtol=1e-11)
    expected_df = df if kind == "CR2" else used.g.nunique() - 1
    np.testing.assert_allclose(fit.estimate(f"x{COLUMNS - 1}").df, expected_df, rtol=1e-10)
