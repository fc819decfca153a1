"""The plain way to do each drawn job: NumPy, SciPy and polars in float64, by the normal equations."""

import numpy as np
import pandas as pd
import polars as pl
from scipy import optimize, signal, sparse, stats

LAGS = 4


def level_codes(column):
    if isinstance(column, pl.Series):
        return column.cast(pl.Enum(column.unique().sort())).to_physical().to_numpy()
    return pd.factorize(column, sort=True)[0]


def columns_of(job, data):
    """The columns as arrays, in the rows that count."""
    names = data.keys() if isinstance(data, dict) else data.columns
    columns = {name: level_codes(data[name]) if name == "f" else np.asarray(data[name]) for name in names}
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
    parts = [] if job.call in ("absorbed", "trends") else [np.ones(len(columns["w"]))]
    parts += [columns[name] for name in job.numbers]
    parts += [columns["f"] == level for level in range(1, job.levels)]
    parts += [np.log(columns["w"])] if "log" in job.features else []
    parts += [columns["lag1"], columns["lag2"]] if job.call == "lags" else []
    parts += [columns["x0"] * (columns["t"] == t) for t in range(1, job.count)] if "events" in job.features else []
    parts += [columns["x0"] * columns["w"]] if "product" in job.features else []
    return np.array(parts, float).T


def indicator(codes):
    return sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))


def fit(X, y, vcov, clusters=None, absorbed=0):
    """Coefficients and standard errors, for one response or several. The rows are already weighted."""
    inverse = np.linalg.inv(X.T @ X)
    coef = inverse @ (X.T @ y)
    resid, (rows, width) = y - X @ coef, X.shape
    df = rows - width - absorbed
    if vcov == "iid":
        return coef, np.sqrt(np.multiply.outer(inverse.diagonal(), np.einsum("i...,i...", resid, resid)) / df)
    influence = X @ inverse
    if vcov == "HC1":
        return coef, np.sqrt((influence**2).T @ resid**2 * rows / df)
    if vcov == "HC3":
        return coef, np.sqrt((influence**2).T @ (resid / (1 - np.einsum("ij,ij->i", influence, X))) ** 2)
    scores = influence * resid[:, None]
    if vcov == "HAC":
        return coef, np.sqrt(bartlett(scores))
    sums, count = indicator(clusters) @ scores, np.count_nonzero(np.bincount(clusters))
    variances = (sums**2).sum(0) if vcov == "CR1" else bartlett(sums)
    return coef, np.sqrt(variances * count / (count - 1) * (rows - 1) / df)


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
    X, y = matrix_of(job, columns) / columns["w"][:, None], columns["y0"] / columns["w"]
    inverse = np.linalg.inv(X.T @ X)
    coef = inverse @ (X.T @ y)
    return coef, np.sqrt(inverse.diagonal()), np.sum((y - X @ coef) ** 2)


def single(job, columns):
    if "sigma" in job.features:
        return known_errors(job, columns)
    y = columns["y0"] if job.call != "responses" else np.array([columns[name] for name in job.responses]).T
    coef, se = fit(*weighted(job, columns, matrix_of(job, columns), y), job.vcov, columns.get("unit"))
    return coef.T, se.T


def groups(job, columns):
    order = np.argsort(columns["unit"], kind="stable")
    X, y = (each[order] for each in weighted(job, columns, matrix_of(job, columns), columns["y0"]))
    ends = np.cumsum(np.bincount(columns["unit"]))[:-1]
    fits = [fit(*group, job.vcov) for group in zip(np.split(X, ends), np.split(y, ends), strict=True)]
    return tuple(map(np.array, zip(*fits, strict=True)))


def windows(job, columns):
    X, y = weighted(job, columns, matrix_of(job, columns), columns["y0"])
    Z, width = np.column_stack([X, y]), X.shape[1]
    if "halflife" in job.features:
        decay = 0.5 ** (1 / job.count)
        sums = signal.lfilter([1], [1, -decay], Z[:, :, None] * Z[:, None], 0)
        oldest = decay ** np.arange(job.count, len(Z) + 1)[:, None]
        rows = (1 + decay) / (1 - decay) * (1 - oldest) / (1 + oldest)
    else:
        sums, rows = np.cumsum(Z[:, :, None] * Z[:, None], 0), job.count
        sums[job.count :] -= sums[: -job.count].copy()
    sums = sums[job.count - 1 :]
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
    parts += [(t, ones)] if "periods" in job.features else []
    sums = [indicator(codes) * (weights * loadings) for codes, loadings in parts]
    means = [
        (each / np.maximum(each @ part[1], 1e-300)[:, None]).tocsc() for each, part in zip(sums, parts, strict=True)
    ]
    change = np.inf
    while change > 1e-7:
        for (codes, loadings), mean in zip(parts, means, strict=True):
            effects = mean @ Z
            Z -= effects[codes] if loadings is ones else effects[codes] * loadings[:, None]
        change = np.abs(effects).max() if "periods" in job.features else 0
    trends = job.call == "trends"
    count = (1 if job.vcov == "CR1" else job.units) + trends * job.units
    count += (job.count - 1 - trends) * ("periods" in job.features and job.vcov != "DK")
    return fit(*weighted(job, columns, Z[:, :-1], Z[:, -1]), job.vcov, t if job.vcov == "DK" else unit, count)


def slope(job, columns, coef, cov):
    """The average derivative in x0."""
    gradient = np.eye(len(coef))[1] + np.eye(len(coef))[-1] * columns["w"].mean() * ("product" in job.features)
    return gradient @ coef, np.sqrt(gradient @ cov @ gradient)


def level_means(job, columns, coef, cov):
    """With the numeric columns at their means."""
    grid = {name: np.full(job.levels, columns[name].mean()) for name in (*job.numbers, "w")}
    X = matrix_of(job, grid | {"f": np.arange(job.levels)})
    return X @ coef, np.sqrt(np.einsum("ij,ij->i", X @ cov, X))


def level_differences(job, columns, coef, cov):
    """With Tukey's p-values and margins."""
    first, second = np.triu_indices(job.levels, 1)
    effects = np.eye(len(coef))[job.width : job.width + job.levels]
    effects[0] = 0
    L = effects[first] - effects[second]
    estimate, se = L @ coef, np.sqrt(np.einsum("ij,ij->i", L @ cov, L))
    ranges = stats.studentized_range(job.levels, len(columns["w"]) - len(coef))
    return estimate, se, ranges.sf(np.abs(estimate / se) * np.sqrt(2)), ranges.ppf(0.95) / np.sqrt(2) * se


def calibrated(job, standards, readings):
    """x, its error, and the roots of the prediction band: by formula for a line, and else by the secant method."""
    X = np.vander(standards["x0"], 3 if "quadratic" in job.features else 2, increasing=True)
    inverse, df = np.linalg.inv(X.T @ X), len(X) - X.shape[1]
    coef = inverse @ (X.T @ standards["y0"])
    curve, t = np.polynomial.Polynomial(coef), stats.t.ppf(0.975, df)
    sigma2 = np.sum((standards["y0"] - X @ coef) ** 2) / df
    leverage = [np.flipud(inverse).trace(k) for k in range(1 - len(coef), len(coef))]
    variance = sigma2 * (1 + np.polynomial.Polynomial(leverage))
    x = (readings - coef[0]) / coef[1]
    if len(coef) == 2:
        v0, v1, v2 = t**2 * variance.coef
        a, b, c = coef[1] ** 2 - v2, -2 * coef[1] ** 2 * x - v1, (coef[1] * x) ** 2 - v0
        root = np.sqrt(b * b - 4 * a * c)
        return x, np.sqrt(variance(x)) / abs(coef[1]), (-b - root) / (2 * a), (root - b) / (2 * a)
    x = optimize.newton(lambda x: curve(x) - readings, x)
    ends = [optimize.newton(lambda x, s=s: curve(x) - readings + s * np.sqrt(variance(x)), x) for s in (t, -t)]
    return x, np.sqrt(variance(x)) / np.abs(curve.deriv()(x)), *ends


def plain_way(job, data):
    columns = columns_of(job, data)
    if answer := {"slopes": slope, "means": level_means, "pairwise": level_differences}.get(job.call):
        X, y = matrix_of(job, columns), columns["y0"]
        inverse = np.linalg.inv(X.T @ X)
        coef = inverse @ (X.T @ y)
        return answer(job, columns, coef, inverse * np.sum((y - X @ coef) ** 2) / (len(y) - len(coef)))
    ways = {"groups": groups, "windows": windows, "absorbed": absorbed, "trends": absorbed}
    return ways.get(job.call, single)(job, columns)
