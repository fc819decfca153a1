"""Tests of terms and of nested models, and nonlinear estimates, against Wald statistics on explicit dummies."""

from dataclasses import replace

import numpy as np
from scipy import special

from .case import Factor, Unjudged
from .comparisons import close, compare_estimates, equal
from .oracle_covariances import Inference
from .oracle_design import coded_terms
from .oracle_fit import Expected, Solution

#: Each with its value and its gradient.
FUNCTIONS = {
    "{a} / {b}": lambda a, b: (a / b, 1 / b, -a / b**2),
    "{a} * {b} - 1": lambda a, b: (a * b - 1, b, a),
    "sqrt(({a})^2 + ({b})^2)": lambda a, b: (np.hypot(a, b), a / np.hypot(a, b), b / np.hypot(a, b)),
    "100 * (exp({a} / 1000) - 1) + {b}": lambda a, b: (100 * np.expm1(a / 1000) + b, np.exp(a / 1000) / 10, 1),
}


def term_name(term):
    return ":".join(variable.text for variable in term)


def term_places(want):
    """Each term's columns in the matrix with dummies."""
    first = want.slopes.shape[1] - len(want.names)
    return {
        tuple(term): [first + want.names.index(name) for name in want.design.term_columns(term, want.seen)]
        for term in coded_terms(want.case.formula)
    }


def directions_beyond(want, before, added):
    """An orthonormal basis of what some columns add to others, as columns over the weighted rows."""
    smaller, larger = (Solution(each, want.y, want.weights) for each in (before, np.hstack([before, added])))
    return larger.basis[:, smaller.rank :]


def wald(want, directions):
    """The χ² of the response's coordinates along these directions, and the denominator's df."""
    weighted = want.matrix(want.seen)[1] * want.solution.root_weights[:, None]
    count, vcov = directions.shape[1], want.case.vcov
    inference = Inference(want, directions.T @ weighted, np.zeros(count, bool))
    if inference.vanishes.any():
        raise Unjudged("a variance vanishes")
    df = np.ravel(inference.df)[0]
    if vcov.kind == "CR2" and count > 1:
        df = len(want.seen[vcov.clusters[0]].levels()) - 1
    if np.isnan(inference.t).any():
        return np.nan, df
    variances = np.linalg.eigvalsh(inference.cov)
    if 1e-14 < abs(variances[0]) / variances[-1] < 1e-5:
        raise Unjudged("a covariance is nearly singular")
    if variances[0] <= 1e-14 * variances[-1]:
        return np.nan, df
    return inference.estimate @ np.linalg.solve(inference.cov, inference.estimate), df


def compare_f(what, statistic, p, chi2, count, df):
    close(f"{what}F", statistic, chi2 / count, 1)
    close(f"{what}log p", np.log(p + 1e-300), np.log(special.fdtrc(count, df, chi2 / count) + 1e-300), 1)


def term_test_to_compare(rng, want):
    term, places = rng.choice(list(term_places(want).items()))
    matrix = want.matrix(want.seen)[1]
    if not want.solution.estimable(np.eye(matrix.shape[1])[places]).all():
        raise Unjudged("a term is not identified")
    chi2, df = wald(want, directions_beyond(want, np.delete(matrix, places, 1), matrix[:, places]))

    def compare(fit):
        result = fit.test(term_name(term))
        compare_f(f"test of {term_name(term)}: ", result.statistic, result.p, chi2, len(places), df)

    return compare


def estimate_to_compare(rng, want):
    usable = np.flatnonzero(want.identified & (abs(want.slopes @ want.solution.coef) > 1e-3)).tolist()
    if len(usable) < 2:
        raise Unjudged("fewer than two coefficients")
    pair, text = rng.sample(usable, 2), rng.choice(list(FUNCTIONS))
    value, *gradient = FUNCTIONS[text](*(want.slopes[pair] @ want.solution.coef))
    inference = Inference(want, (gradient @ want.slopes[pair])[None], np.zeros(1, bool))
    inference.estimate = np.array([value])
    text = text.format(a=f"`{want.names[pair[0]]}`", b=f"`{want.names[pair[1]]}`")

    def compare(fit):
        table = fit.estimate([text])
        got = {name: table[name].to_numpy() for name in ("estimate", "se", "low", "high")}
        compare_estimates(f"{text}: ", got, inference)
        t = np.where(np.isnan(inference.t), np.nan, value / inference.se)
        close(f"{text}: t", table["t"].to_numpy(), t, 1, ~inference.vanishes)

    return compare


def with_sum_contrasts(want):
    formula = want.case.formula
    recoded = {v: replace(v, contrast="sum", ref=None) if isinstance(v, Factor) else v for v in formula.variables}
    terms = tuple(tuple(recoded[variable] for variable in term) for term in formula.terms)
    other = Expected(replace(want.case, formula=replace(formula, terms=terms)))
    if want.aliased.any() or other.aliased.any() or not np.allclose(other.solution.resid, want.solution.resid):
        raise Unjudged("type III is undefined")
    return other


def anova_line(want, kind, term):
    """The df, the sum of squares, and the Wald χ² with its denominator's df, or None if there is no standard one."""
    matrix, places = want.matrix(want.seen)[1], term_places(want)
    own = places[term]
    later = {1: list(range(own[-1] + 1, matrix.shape[1])), 3: []}
    later[2] = [place for other in places if set(term) < set(other) for place in places[other]]
    before = np.delete(matrix, own + later[kind], 1)
    directions = directions_beyond(want, before, matrix[:, own])
    count, squares = directions.shape[1], np.sum((want.solution.y @ directions) ** 2)
    if not count:
        return 0, np.nan, None
    if kind != 2 or not later[2] or want.case.vcov.kind == "iid":
        return count, squares, wald(want, directions)
    if not want.solution.estimable(np.eye(matrix.shape[1])[own + later[2]]).all():
        return count, squares, None
    # As in R's car: the term and those that contain it, less those alone.
    held = directions_beyond(want, np.hstack([before, matrix[:, own]]), matrix[:, later[2]])
    both, df = wald(want, np.hstack([directions, held]))
    if want.case.vcov.kind == "CR2" and count == 1:
        df = None
    return count, squares, (both - wald(want, held)[0], df)


def anova_to_compare(rng, want):
    kind = rng.choice([1, 2, 2, 3])
    want = with_sum_contrasts(want) if kind == 3 else want
    lines = {term_name(term): anova_line(want, kind, term) for term in term_places(want)}
    lines = {name: line for name, line in lines.items() if line[0] or kind != 1}

    def compare(fit):
        table = fit.anova(kind)
        names = list(table["term"])
        equal("terms", [name for name in names if name != "Intercept"], [*lines, "Residuals"])
        for name, (count, squares, tested) in lines.items():
            got = {key: table[key].to_numpy()[names.index(name)] for key in ("df", "sum_sq", "f", "p")}
            what = f"type {kind}, {name}: "
            equal(f"{what}df", got["df"], count)
            close(f"{what}sum_sq", got["sum_sq"], squares, want.solution.rss)
            if tested and tested[1] is None:
                close(f"{what}F", got["f"], tested[0] / count, 1)
            elif tested:
                compare_f(what, got["f"], got["p"], tested[0], count, tested[1])

    return compare


def smaller_case(rng, case):
    distinct = list({frozenset(term): term for term in case.formula.terms}.values())
    if len(distinct) < 2:
        raise Unjudged("one term")
    terms = tuple(rng.sample(distinct, rng.randrange(1, len(distinct))))
    return replace(case, formula=replace(case.formula, terms=terms, written=" + ".join(map(term_name, terms))))


def nested_test_to_compare(small, big):
    directions = directions_beyond(big, small.matrix(big.seen)[1], big.matrix(big.seen)[1])
    count = directions.shape[1]
    if small.used != big.used or not count or small.solution.rank + count != big.solution.rank:
        raise Unjudged("the models are not nested")
    chi2, df = wald(big, directions)
    return lambda result: compare_f("", result.statistic, result.p, chi2, count, df)
