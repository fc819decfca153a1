"""Every assumption of a fit, tested, with what each result means."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from betahat.covariance.clustered import Cluster
from betahat.covariance.driscoll_kraay import DriscollKraay
from betahat.covariance.newey_west import HAC
from betahat.formula.functions import columns_in
from betahat.inference import influence, serial, specification
from betahat.inference.estimates import Estimates
from betahat.inference.outcomes import Result, undefined
from betahat.model.timeline import SamePeriodError
from betahat.support.errors import LimitError, UsageError

LEVEL = 0.05
#: The usual rule of thumb for a variance inflation factor.
_LARGE_VIF = 10


class Check(NamedTuple):
    assumption: str
    result: Result
    meaning: str
    flagged: bool


def _judged(assumption: str, result: Result, trouble: str, remedy: str) -> Check:
    if math.isnan(result.p):
        return Check(assumption, result, f"Not tested. {result.note}", False)
    flagged = result.p < LEVEL
    if flagged and result.note == specification.SHORT_LEVELS:
        return Check(assumption, result, f"Not conclusive. {result.note}", False)
    note = "" if result.note == specification.SHORT_LEVELS else result.note
    verdict = f"There is evidence that {trouble}. {remedy}" if flagged else f"No sign that {trouble}."
    return Check(assumption, result, f"{verdict} {note}".strip(), flagged)


def _unless_refused(name: str, test: Callable[[Estimates], Result], fit: Estimates) -> Result:
    try:
        return test(fit)
    except (UsageError, LimitError, SamePeriodError) as refusal:  # Such as frequencies, or too many absorbed levels.
        return undefined(name, str(refusal))


def _in_order(name: str, test: Callable[[Estimates], Result], fit: Estimates) -> Check:
    spec, result = fit.covariance.spec, _unless_refused(name, test, fit)
    remedy = "If the rows are in order of time, use vcov=bh.HAC(); if they are in groups, bh.Cluster()."
    if isinstance(spec, HAC | Cluster | DriscollKraay):
        remedy = "The fit's standard errors allow for that within their lags or clusters."
    return _judged("independent errors", result, "the errors of neighbouring rows are correlated", remedy)


def _overlap(term: str, widening: float) -> str:
    return f"For {term}, overlap with other terms makes intervals {widening:.3g} times as wide"


def _with_own_columns(fit: Estimates, names: Iterable[str]) -> list[str]:
    """Those of the terms whose columns no other term uses."""
    columns = {coded.name: columns_in(*coded.term) for coded in fit.model.coding.terms}
    uses = Counter(column for used in columns.values() for column in set(used))
    return [name for name in names if all(uses[column] == 1 for column in columns[name])]


def _collinearity(fit: Estimates) -> Check:
    table, assumption, name = influence.vif_columns(fit), "distinct predictors", "Largest VIF"
    if len(table["term"]) < 2:
        return Check(assumption, undefined(name, ""), "Not tested. It takes two terms to overlap.", False)
    worst = int(np.argmax(table["adjusted"]))
    term, widening = table["term"][worst], float(table["adjusted"][worst])
    result = Result(name, widening**2, int(table["df"][worst]), math.nan)
    if math.isinf(widening):
        meaning = f"{term} is in an exact dependency, so its effect is not identified. Remove a term from it."
        return Check(assumption, result._replace(statistic=math.nan), meaning, True)
    large = {each: times for each, times in zip(table["term"], table["adjusted"], strict=True) if times**2 > _LARGE_VIF}
    if not large:
        return Check(assumption, result, f"{_overlap(term, widening)}, which is modest.", False)
    if unexplained := _with_own_columns(fit, large):
        term = max(unexplained, key=large.__getitem__)
        remedy = "Predictions are not harmed; to separate the effects, combine or drop terms."
        return Check(assumption, result, f"{_overlap(term, large[term])}. {remedy}", True)
    cause = (
        "Powers and interactions overlap with their parts by construction, which does no harm. "
        "To judge the predictors themselves, see vif() of the model without them."
    )
    return Check(assumption, result, f"Not conclusive. {_overlap(term, widening)}. {cause}", False)


def checks(fit: Estimates) -> list[Check]:
    fit.rows().require_local("check()")
    small = fit.nobs <= specification.MAX_SHAPIRO_ROWS
    return [
        _judged(
            "right mean",
            _unless_refused("RESET", specification.reset, fit),
            "the mean curves in a way that the formula misses",
            "Try a transform, a power, a spline or an interaction.",
        ),
        _judged(
            "constant variance",
            _unless_refused("Breusch-Pagan", specification.breusch_pagan, fit),
            "the variance changes with the predictors",
            'Use vcov="HC3", or weights.' if fit.covariance.classical else "The fit's standard errors allow for that.",
        ),
        _in_order("Durbin-Watson", lambda each: serial.durbin_watson(each, "two-sided"), fit),
        _in_order("Breusch-Godfrey", serial.breusch_godfrey, fit),
        _judged(
            "normal errors",
            specification.shapiro_wilk(fit) if small else specification.jarque_bera(fit),
            "the errors are not normal",
            "That matters for prediction intervals and in small samples. Try transforming the response.",
        ),
        _judged(
            "no outliers",
            _unless_refused("Bonferroni outlier t", influence.outlier_test, fit),
            "a row lies further from the fit than chance explains",
            "Check its values, and see influence() for its effect.",
        ),
        _collinearity(fit),
    ]


def check_columns(fit: Estimates) -> dict[str, Any]:
    """test, statistic, df, p, meaning; then the assumption, and the denominator's df for an F."""
    found = checks(fit)
    results = [check.result for check in found]
    df = np.array([each.df if isinstance(each.df, tuple) else (each.df, None) for each in results], np.float64)
    return {
        "test": [each.name for each in results],
        "statistic": np.array([each.statistic for each in results]),
        "df": df[:, 0],
        "p": np.array([each.p for each in results]),
        "meaning": [check.meaning for check in found],
        "assumption": [check.assumption for check in found],
        "df_denominator": df[:, 1],
    }
