"""Textbook covariances, with full n × n matrices.

An estimator takes a fit and `influence`, whose rows turn the weighted response into the estimates in question.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import special

from .case import Unjudged
from .oracle_design import absorbed_dummies
from .oracle_fit import nonzero


@dataclass(frozen=True)
class Covariance:
    matrix: np.ndarray
    df: object  # one number, or one for each estimate
    no_error: object = False  # which estimates have no standard error
    no_test: object = False  # which have one, but no t, p or interval


def same(keys):
    """Whether rows i and j share a key."""
    codes = {}
    numbers = np.array([codes.setdefault(key, len(codes)) for key in keys])
    return numbers[:, None] == numbers


def members(keys):
    return [np.flatnonzero([key == level for key in keys]) for level in dict.fromkeys(keys)]


def matrix_power(symmetric, power):
    """The power of the part that is not singular, and a basis of the rest."""
    values, vectors = np.linalg.eigh(symmetric)
    regular = nonzero(values)
    return (vectors[:, regular] * values[regular] ** power) @ vectors[:, regular].T, vectors[:, ~regular]


def depends_on(influence, parts):
    lengths = np.linalg.norm(influence, axis=1)
    return nonzero(np.linalg.norm(parts, axis=1) / np.where(lengths > 0, lengths, 1))


def fixed_alone(fit, influence, clusters):
    """Which estimates depend on a combination of the columns that is nonzero in one cluster only."""
    maker = np.eye(fit.solution.nobs) - fit.solution.hat
    parts = [influence[:, rows] @ matrix_power(maker[np.ix_(rows, rows)], 1)[1] for rows in clusters]
    return depends_on(influence, np.hstack(parts))


def sandwich(fit, influence, kernel):
    scores = influence * fit.solution.resid
    return scores @ kernel @ scores.T


def classical(fit, influence, _):
    solution = fit.solution
    return Covariance(influence @ influence.T * solution.rss / solution.df_resid, solution.df_resid)


def heteroskedastic(fit, influence, vcov):
    n, k, df = fit.solution.nobs, fit.solution.rank, fit.solution.df_resid
    if vcov.kind in ("HC0", "HC1"):
        return Covariance(sandwich(fit, influence, np.eye(n)) * (n / df if vcov.kind == "HC1" else 1), df)
    leverage = np.diag(fit.solution.hat)
    relative = leverage * n / max(k, 1)
    power = {
        "HC2": 1,
        "HC3": 2,
        "HC4": np.minimum(4, relative),
        "HC4m": np.minimum(1, relative) + np.minimum(1.5, relative),
        "HC5": np.minimum(relative, max(4, 0.7 * relative.max())) / 2,
    }[vcov.kind]
    free = nonzero(1 - leverage)
    if np.any(leverage[free] > 1 - 1e-4):
        raise Unjudged("a leverage is too near 1")
    kernel = np.diag(free / np.where(free, 1 - leverage, 1) ** power)
    return Covariance(sandwich(fit, influence, kernel), df, no_error=depends_on(influence, influence[:, ~free]))


def counted_parameters(fit, vcov):
    """The k of CR1's (n − 1)/(n − k), which leaves out the absorbed factors that are nested in a cluster column."""
    seen, factors = fit.seen, fit.case.formula.absorbed
    if not factors or vcov.settings.get("nested") == "count":
        return fit.solution.rank

    def nested(names):
        return any(len(set(seen.keys_of([*names, name]))) == len(set(seen.keys_of(names))) for name in vcov.clusters)

    counted = absorbed_dummies([(), *(names for names in factors if not nested(names))], seen, seen)
    of_factors = np.linalg.matrix_rank(absorbed_dummies(factors, seen, seen))
    return fit.solution.rank - of_factors + np.linalg.matrix_rank(counted)


def cr1(fit, influence, vcov):
    n = fit.solution.nobs
    ways = [members(fit.seen[name].values) for name in vcov.clusters]
    fewest = min(len(clusters) for clusters in ways)
    kernel = np.zeros((n, n))
    for size in range(1, len(ways) + 1):
        for names in combinations(vcov.clusters, size):
            keys = fit.seen.keys_of(names)
            count = len(set(keys)) if vcov.settings.get("scale") == "each" else fewest
            kernel += (-1) ** (size + 1) * count / (count - 1) * same(keys)
    matrix = sandwich(fit, influence, kernel) * (n - 1) / (n - counted_parameters(fit, vcov))
    alone = fixed_alone(fit, influence, [rows for clusters in ways for rows in clusters])
    return Covariance(matrix, fewest - 1, no_test=alone)


def cr2(fit, influence, vcov):
    """Pustejovsky and Tipton's, on the unweighted rows, whose working variances are equal."""
    solution, root = fit.solution, fit.solution.root_weights
    clusters = members(fit.seen[vcov.clusters[0]].values)
    maker = (np.eye(solution.nobs) - solution.hat) / root[:, None] * root
    # Each cluster's score, as a linear function of the response.
    maps = np.array(
        [
            (influence * root)[:, rows] @ matrix_power(maker[rows] @ maker[rows].T, -0.5)[0] @ maker[rows]
            for rows in clusters
        ]
    )
    scores = maps @ (solution.y / root)
    products = np.einsum("gji,hji->jgh", maps, maps)
    with np.errstate(invalid="ignore"):
        df = np.einsum("jgg->j", products) ** 2 / np.sum(products**2, axis=(1, 2))
    return Covariance(scores.T @ scores, df, no_error=fixed_alone(fit, influence, clusters))


def cr3(fit, influence, vcov):
    solution, clusters = fit.solution, members(fit.seen[vcov.clusters[0]].values)
    maker, count = np.eye(solution.nobs) - solution.hat, len(clusters)
    shifts = np.array(
        [
            influence[:, rows] @ matrix_power(maker[np.ix_(rows, rows)], -1)[0] @ solution.resid[rows]
            for rows in clusters
        ]
    )
    matrix = shifts.T @ shifts * (count - 1) / count
    return Covariance(matrix, count - 1, no_error=fixed_alone(fit, influence, clusters))


def periods(fit, name):
    """Whole numbers step by their greatest common divisor, and days that follow no calendar by their rank."""
    if f"{name}_number" in fit.case.table:
        return fit.seen[f"{name}_number"].numbers()
    times, own = np.unique(fit.case.table[name].numbers()), fit.seen[name].numbers()
    times = times[~np.isnan(times)]
    if fit.case.table[name].dtype == "date":
        return np.searchsorted(times, own)
    return (own - times[0]) / np.gcd.reduce(np.diff(times).astype(int))


def bartlett(places, together, lags):
    apart = abs(places[:, None] - places)
    if lags > apart[together].max():
        raise Unjudged("more lags than periods")
    return together * np.maximum(0, 1 - apart / (lags + 1))


def driscoll_kraay(fit, influence, vcov):
    n, time, lags = fit.solution.nobs, vcov.settings["time"], vcov.settings["lags"]
    clusters = members(fit.seen[time].values)
    count, k = len(clusters), counted_parameters(fit, replace(vcov, clusters=(time,)))
    if count < 2:
        raise Unjudged("one period")
    kernel = bartlett(periods(fit, time), same([0] * n), int(count**0.25) if lags is None else lags)
    matrix = sandwich(fit, influence, kernel) * count / (count - 1) * (n - 1) / (n - k)
    return Covariance(matrix, count - 1, no_test=fixed_alone(fit, influence, clusters))


def newey_west(fit, influence, vcov):
    settings, n, df = vcov.settings, fit.solution.nobs, fit.solution.df_resid
    together = same(fit.seen[settings["panel"]].values if "panel" in settings else [0] * n)
    places = periods(fit, settings["time"]) if "time" in settings else np.tril(together, -1).sum(axis=1)
    longest = together.sum(axis=1).max()
    lags = int(4 * (longest / 100) ** (2 / 9)) if settings["lags"] is None else settings["lags"]
    kernel = bartlett(places, together, lags)
    return Covariance(sandwich(fit, influence, kernel) * (n / df if settings["adjust"] else 1), df)


ESTIMATORS = {
    "iid": classical,
    **dict.fromkeys(["HC0", "HC1", "HC2", "HC3", "HC4", "HC4m", "HC5"], heteroskedastic),
    "CR1": cr1,
    "CR2": cr2,
    "CR3": cr3,
    "HAC": newey_west,
    "DK": driscoll_kraay,
}


class Inference:
    """Estimates of combinations of a fit's coefficients, with their errors and tests. `absent` ones are NaN."""

    def __init__(self, fit, combinations, absent):
        solution, vcov = fit.solution, fit.case.vcov
        influence = combinations @ solution.influence
        self.estimate = np.where(absent, np.nan, combinations @ solution.coef)
        # What a relative error is measured against where an estimate happens to be near 0.
        self.scale = np.linalg.norm(influence, axis=1) * np.sqrt(np.mean(solution.y**2))
        # An exact fit has errors of 0 under any covariance, however few its clusters.
        if solution.df_resid and solution.rss < 1e-22 * np.sum(solution.y**2):
            covariance = classical(fit, influence, vcov)
        elif solution.df_resid == 0 or any(len(fit.seen[name].levels()) < 2 for name in vcov.clusters):
            covariance = Covariance(np.full((len(influence),) * 2, np.nan), np.nan)
        else:
            covariance = ESTIMATORS[vcov.kind](fit, influence, vcov)
        variance = np.where(absent | covariance.no_error, np.nan, np.diag(covariance.matrix))
        # Rounding decides the sign and the digits of a variance that is 0, so these are only checked to be tiny.
        self.vanishes = abs(variance) <= 1e-7 * self.scale**2
        self.se = np.sqrt(np.where(variance > 0, variance, np.nan))
        self.cov = np.where(np.isnan(np.outer(self.se, self.se)), np.nan, covariance.matrix)
        self.df = covariance.df
        tested = np.where(covariance.no_test, np.nan, self.se)
        self.t = self.estimate / tested
        self.p = 2 * special.stdtr(self.df, -abs(self.t))
        self.margin = tested * special.stdtrit(self.df, 0.975)
