"""The plain way to do each drawn job: NumPy, SciPy and polars in float64, by the normal equations."""

from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
from scipy import signal, sparse

LAGS = 4


def level_codes(column):
    if isinstance(column, pl.Series):
        return column.cast(pl.Enum(column.unique().sort())).to_physical().to_numpy()
    return pd.factorize(column, sort=True)[0]


def as_array(column):
    return column if sparse.issparse(column) else np.asarray(column)


def columns_of(job, data):
    """The columns as arrays, in the rows that count."""
    names = data.keys() if isinstance(data, dict) else data.columns
    words = {*job.labels, *(("unit", "firm", "region") if "text ids" in job.features else ())}
    columns = {name: level_codes(data[name]) if name in words else as_array(data[name]) for name in names}
    if "dates" in job.features:
        columns["t"] = (columns["t"] - columns["t"].min()) // np.timedelta64(1, "D")
    keep = None
    if "where" in job.features:
        keep = columns["w"] > 0.7
    if "missing" in job.features:
        keep = ~np.isnan(columns["x0"]) & (True if keep is None else keep)
    if job.call == "lags":
        columns |= {f"lag{k}": np.roll(columns["x0"], k) for k in (1, 2)}
        keep = (np.roll(columns["unit"], 2) == columns["unit"]) & (np.roll(columns["t"], 2) == columns["t"] - 2)
    return columns if keep is None else {name: values[keep] for name, values in columns.items()}


def matrix_of(job, columns):
    """In the order of betahat's coefficients."""
    if "X" in columns:
        X, ones = columns["X"], np.ones((job.rows, 1))
        return sparse.hstack([sparse.csr_array(ones), X], X.format) if sparse.issparse(X) else np.hstack([ones, X])
    parts = [] if job.call in ("absorbed", "trends") else [np.ones(len(columns["w"]))]
    parts += [columns[name] for name in job.numbers]
    parts += [columns[name] == level for name in job.labels for level in range(1, job.levels)]
    parts += [np.log(columns["w"])] if "log" in job.features else []
    parts += [columns["lag1"], columns["lag2"]] if job.call == "lags" else []
    parts += [columns["x0"] * (columns["t"] == t) for t in range(1, job.count)] if "events" in job.features else []
    parts += [columns["x0"] * columns["w"]] if "product" in job.features else []
    return np.array(parts, float).T


def response_of(job, columns):
    if "y" in columns:
        return columns["y"]
    return np.array([columns[name] for name in job.responses]).T if job.call == "responses" else columns["y0"]


def indicator(codes):
    return sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))


def fit(X, y, vcov, clusters=None, absorbed=0):
    """Coefficients and standard errors, for one response or several. The rows are already weighted."""
    inverse = np.linalg.inv(dense(X.T @ X))
    coef = inverse @ (X.T @ y)
    resid, (rows, width) = y - X @ coef, X.shape
    df = rows - width - absorbed
    if vcov == "iid":
        return coef, np.sqrt(np.multiply.outer(inverse.diagonal(), np.einsum("i...,i...", resid, resid)) / df)
    if sparse.issparse(X):
        scores = X * resid[:, None] if vcov == "HC1" else (indicator(clusters) * resid).tocsr() @ X
        scale = rows / df if vcov == "HC1" else cluster_scale(clusters) * (rows - 1) / df
        return coef, np.sqrt(np.einsum("ij,ij->i", inverse @ dense(scores.T @ scores), inverse) * scale)
    if vcov == "CR2":
        return coef, bias_reduced(X, resid, inverse, clusters)
    influence = X @ inverse
    if vcov == "HC1":
        return coef, np.sqrt((influence**2).T @ resid**2 * rows / df)
    if vcov == "HC3":
        return coef, np.sqrt((influence**2).T @ (resid / (1 - np.einsum("ij,ij->i", influence, X))) ** 2)
    summed = score_variances(vcov, clusters, (rows - 1) / df)
    if resid.ndim == 1:
        return coef, np.sqrt(summed(influence * resid[:, None]))
    return coef, np.sqrt([summed(each[:, None] * resid) for each in influence.T])


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def cluster_scale(clusters):
    count = np.count_nonzero(np.bincount(clusters))
    return count / (count - 1)


def score_variances(vcov, clusters, scale):
    """A function from columns of scores to the variance of each one's sum."""
    if vcov == "HAC":
        return bartlett
    if vcov == "two-way":
        both = pd.factorize(clusters[0].astype(np.int64) << 32 | clusters[1])[0]
        ways, scale = [indicator(codes) for codes in (*clusters, both)], scale * max(map(cluster_scale, clusters))
        return lambda scores: np.dot([scale, scale, -scale], [((way @ scores) ** 2).sum(0) for way in ways])
    way, scale = indicator(clusters), scale * cluster_scale(clusters)
    return lambda scores: scale * (((way @ scores) ** 2).sum(0) if vcov == "CR1" else bartlett(way @ scores))


def bias_reduced(X, resid, inverse, clusters):
    """CR2, through each cluster's cross-products in orthonormal coordinates."""
    root, way = np.linalg.cholesky(inverse), indicator(clusters)
    Q = X @ root
    values, vectors = np.linalg.eigh(np.stack([way @ (Q * column[:, None]) for column in Q.T], 1))
    scores = np.einsum("gi,gij->gj", way @ (Q * resid[:, None]), vectors) / np.sqrt(1 - values)
    return np.sqrt(((np.einsum("gij,gj->gi", vectors, scores) @ root.T) ** 2).sum(0))


def bartlett(scores):
    rows = len(scores)
    lagged = [(1 - k / (LAGS + 1)) * np.einsum("ij,ij->j", scores[k:], scores[: rows - k]) for k in range(LAGS + 1)]
    return 2 * sum(lagged) - lagged[0]


def weighted(job, columns, X, y):
    if "weights" not in job.features:
        return X, y
    roots = np.sqrt(columns["w"])
    return X * roots[:, None], (y.T * roots).T


def known_errors(job, columns):
    X, y = matrix_of(job, columns) / columns["w"][:, None], response_of(job, columns) / columns["w"]
    inverse = np.linalg.inv(X.T @ X)
    coef = inverse @ (X.T @ y)
    return coef, np.sqrt(inverse.diagonal()), np.sum((y - X @ coef) ** 2)


def design_of(job, columns):
    return weighted(job, columns, matrix_of(job, columns), response_of(job, columns))


def each_fit(job, X, parts):
    """A part is the rows of a fit, its response, and the clusters of all the rows."""
    fits = [fit(X[rows], y[rows], job.vcov, None if ids is None else ids[rows]) for rows, y, ids in parts]
    return tuple(map(np.array, zip(*fits, strict=True)))


def single(job, columns):
    if "sigma" in job.features:
        return known_errors(job, columns)
    X, y = design_of(job, columns)
    clusters = (columns["unit"], columns["firm"]) if job.vcov == "two-way" else columns.get("unit")
    if "gaps" in job.features:
        return each_fit(job, X, ((~np.isnan(each), each, clusters) for each in y.T))
    coef, se = fit(X, y, job.vcov, clusters)
    return coef.T, se.T


def groups(job, columns):
    order = np.argsort(columns["unit"], kind="stable")
    X, y = (each[order] for each in design_of(job, columns))
    clusters, ends = columns["firm"][order] if job.firms else None, np.cumsum(np.bincount(columns["unit"]))
    return each_fit(job, X, ((slice(*span), y, clusters) for span in pairwise([0, *ends.tolist()])))


def full_windows(job):
    if "series" in job.features:
        return np.arange(job.rows) % (job.rows // job.units) >= job.count - 1
    return slice(job.count - 1, None)


def windows(job, columns):
    X, y = design_of(job, columns)
    Z, width = np.column_stack([X, y]), X.shape[1]
    if "halflife" in job.features:
        decay = 0.5 ** (1 / job.count)
        sums = signal.lfilter([1], [1, -decay], Z[:, :, None] * Z[:, None], 0)
        oldest = decay ** np.arange(job.count, len(Z) + 1)[:, None]
        rows = (1 + decay) / (1 - decay) * (1 - oldest) / (1 + oldest)
    else:
        sums, rows = np.cumsum(Z[:, :, None] * Z[:, None], 0), job.count
        sums[job.count :] -= sums[: -job.count].copy()
    sums = sums[full_windows(job)]
    inverse = np.linalg.inv(sums[:, :width, :width])
    coef = np.einsum("nij,nj->ni", inverse, sums[:, :width, width])
    rss = sums[:, width, width] - np.einsum("ni,ni->n", coef, sums[:, :width, width])
    return coef, np.sqrt(np.einsum("nii->ni", inverse) * rss[:, None] / (rows - width))


def absorbed(job, columns):
    """By alternating projections. Its df take every level as present and all as connected."""
    Z, unit, t = np.column_stack([matrix_of(job, columns), columns["y0"]]), columns["unit"], columns["t"]
    weights, ones = columns["w"] if "weights" in job.features else np.ones(len(Z)), np.ones(len(Z))
    parts = [(unit, ones)]
    if job.call == "trends":
        parts.append((unit, t - (np.bincount(unit, weights * t) / np.bincount(unit, weights))[unit]))
    parts += [(columns[name], ones) for name in job.absorbed]
    sums = [indicator(codes) * (weights * loadings) for codes, loadings in parts]
    means = [
        (each / np.maximum(each @ part[1], 1e-300)[:, None]).tocsc() for each, part in zip(sums, parts, strict=True)
    ]
    change = np.inf
    while change > 1e-7:
        for (codes, loadings), mean in zip(parts, means, strict=True):
            effects = mean @ Z
            Z -= effects[codes] if loadings is ones else effects[codes] * loadings[:, None]
        change = np.abs(effects).max() if job.absorbed else 0
    trends = job.call == "trends"
    count = (1 if job.vcov == "CR1" else job.units) + trends * job.units
    count += (job.count - 1 - trends) * ("periods" in job.features and job.vcov != "DK")
    count += sum(int(columns[name].max()) for name in job.absorbed if name != "t")
    return fit(*weighted(job, columns, Z[:, :-1], Z[:, -1]), job.vcov, t if job.vcov == "DK" else unit, count)


def plain_fit(job, columns):
    ways = {"groups": groups, "windows": windows, "absorbed": absorbed, "trends": absorbed}
    return ways.get(job.call, single)(job, columns)


def plain_prediction(job, columns, coef):
    return columns["X"] @ coef[1:] + coef[0] if "X" in columns else matrix_of(job, columns) @ coef
