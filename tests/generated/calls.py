"""The ways to get a fit. Each has the oracle answer first, so that a case it cannot judge never reaches betahat."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import betahat as bh

from .calibration import calibration_to_compare, draw_standards
from .case import Factor, Table, Unjudged
from .comparisons import (
    close,
    compare_fit,
    compare_no_fit,
    compare_one_of_many,
    compare_predictions,
    compare_rows,
    equal,
)
from .draw_panel import as_panel
from .hypotheses import (
    anova_to_compare,
    estimate_to_compare,
    nested_test_to_compare,
    smaller_case,
    term_test_to_compare,
)
from .margins import margins_to_compare
from .oracle_design import Design, idle_references
from .oracle_fit import Expected, usable_rows, without_singletons
from .oracle_many import decays, groups, windows
from .sources import split


def expect(ask, case=None, **keywords):
    want = Expected(case or ask.case, **keywords)
    want.names = ask.renamed(want.names)
    return want


def expect_alone(ask, case=None, **keywords):
    """A single fit, where degenerate data are errors that tests of their own cover."""
    want = expect(ask, case, **keywords)
    if want.aliased.all() or want.solution.exact:
        raise Unjudged("nothing is left to estimate")
    if any(len(want.seen[name].levels()) < 2 for name in ask.case.vcov.clusters):
        raise Unjudged("one cluster")
    return want


def with_known_levels(new, want):
    """A level that a fit has not seen is an error, so a missing value takes its place."""
    new = Table(new)
    for variable in want.case.formula.variables:
        if isinstance(variable, Factor):
            (name,) = variable.inputs
            known = want.design.seen[name].levels()
            new[name] = replace(new[name], values=[value if value in known else None for value in new[name].values])
    return new


def check(ask, fit, want, has_rows=True, saved=False):
    case = ask.case
    compare_fit(fit, want)
    new = with_known_levels(case.new, want)
    intervals = not case.formula.absorbed and not (saved and case.vcov.kind == "CR2")
    compare_predictions(partial(ask.predict, fit, new), want, new, intervals)
    if not has_rows or ask.source.once:
        if case.options_as_arrays:
            return
        fit = fit.with_data(ask.data() if not ask.source.once else list(ask.data()))
    compare_rows(fit, want.fitted(), case.table[want.response].numbers())


def single(ask):
    want = expect_alone(ask)
    check(ask, ask.fit(vcov=ask.vcov()), want)


def intervals_with_absorbed_factors(ask):
    want = expect_alone(ask)
    new = with_known_levels(ask.case.new, want)
    compare_predictions(partial(ask.predict, ask.fit(vcov=ask.vcov()), new), want, new, intervals=True)


def question(to_compare, ask):
    compare = to_compare(ask.rng, expect_alone(ask))
    compare(ask.fit(vcov=ask.vcov()))


def nested_models(ask):
    case, smaller = ask.case, smaller_case(ask.rng, ask.case)
    if idle_references(smaller.formula):
        raise Unjudged("a reference is idle")
    compare = nested_test_to_compare(expect_alone(ask, smaller), expect_alone(ask))
    big, ask.case = ask.fit(vcov=ask.vcov()), smaller
    small, ask.case = ask.fit(vcov=ask.vcov()), case
    compare(bh.compare(small, big))


def model_matrix(ask):
    want = expect_alone(ask)
    new, fit = with_known_levels(ask.case.new, want), ask.fit(vcov=ask.vcov())
    table = fit.model_matrix()
    equal("names", list(table.columns), want.names)
    fitted = np.where(np.isnan(want.fitted())[:, None], np.nan, want.design.matrix(ask.case.table)[1])
    close("model_matrix", table.to_numpy(), fitted, 1)
    if not ask.case.formula.absorbed and "offset" not in ask.case.options:
        columns = Design(replace(ask.case.formula, offset=None), want.seen).matrix(new)[1]
        close("model_matrix(new)", fit.model_matrix(ask.data(new)).to_numpy(), columns, 1)


def calibration(ask):
    standards = draw_standards(ask.rng, ask.case)
    compare = calibration_to_compare(ask.rng, standards, expect_alone(ask, standards.case, response=standards.response))
    ask.case = standards.case
    compare(ask.fit(table=standards.table, vcov=ask.vcov(), weights=standards.weights), ask.data)


def known_errors(ask):
    if "weights" not in ask.case.options or 0 in ask.case.table["w"].values:
        raise Unjudged("no weights to serve as known errors")
    want = expect_alone(ask)
    fit = ask.fit(weights=None, sigma="1 / sqrt(w)")
    unscaled = np.linalg.norm(want.slopes @ want.solution.influence, axis=1)
    close("se", fit.se, np.where(want.aliased, np.nan, unscaled))
    close("chi2", fit.chi2, want.solution.rss)


def with_vcov(ask):
    want = expect_alone(ask)
    fit = ask.fit(vcov=ask.rng.choice(["iid", "HC1"]))
    check(ask, fit.with_vcov(ask.vcov()), want)


def reloaded(ask, result):
    result.save(ask.folder / "model.json")
    return bh.load(ask.folder / "model.json")


def saved(ask):
    want = expect_alone(ask)
    check(ask, reloaded(ask, ask.fit(vcov=ask.vcov())), want, has_rows=False, saved=True)


def pickled(ask):
    want = expect_alone(ask)
    check(ask, pickle.loads(pickle.dumps(ask.fit(vcov=ask.vcov()))), want, has_rows=False, saved=True)


def lagged(ask):
    ask.case = as_panel(ask.rng, ask.case)
    ask.rng.choice([single, single, saved])(ask)


def updated(ask):
    want = expect_alone(ask)
    first, *rest = split(ask.rng, ask.case.table, most=3, least_rows=4)
    expect(ask, rows=range(first.height))
    fit = ask.fit(table=first, vcov=ask.vcov(first))
    for part in rest:
        fit = ask.update(reloaded(ask, fit) if ask.rng.random() < 0.5 else fit, part)
    check(ask, fit, want, has_rows=False)


def merged(ask):
    want = expect_alone(ask)
    parts = split(ask.rng, ask.case.table, most=3, least_rows=4)
    for part in parts:
        expect(ask, replace(ask.case, table=part))
    check(ask, bh.merge([ask.fit(table=part, vcov=ask.vcov(part)) for part in parts]), want, has_rows=False)


def responses(ask):
    wants = [expect_alone(ask, response=name) for name in ask.case.formula.responses]
    fits = ask.fit(vcov=ask.vcov())
    keys = ["y1", "y2"] if ask.from_arrays else list(ask.case.formula.responses)
    equal("keys", list(fits.keys), keys)
    for index, (key, want) in enumerate(zip(keys, wants, strict=True)):
        lacks_levels = len(want.names) < len(fits.names)
        compare_one_of_many(fits, index, want, ~want.identified if lacks_levels else want.aliased, f"{key}: ")
        if not ask.source.once:
            check(ask, fits[key], want)


def plain(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(part.astype("datetime64[D]").item() if isinstance(part, np.datetime64) else part for part in parts)


def expect_groups(ask):
    """A fit for each key and response, on shared levels."""
    case, members = ask.case, groups(ask.case)
    used = {
        (key, response): without_singletons(case, usable_rows(case, response, rows))
        for key, rows in members.items()
        for response in case.formula.responses
    }
    if not all(used.values()):
        raise Unjudged("a group has no rows left")
    design = Design(case.formula, case.table.take([row for rows in used.values() for row in rows]))
    return {(key, response): expect(ask, response=response, rows=members[key], design=design) for key, response in used}


def fit_groups(ask):
    return ask.fit(bh.ols_by, by=list(ask.case.by), vcov=ask.vcov())


def compare_groups(fits, wants):
    several = len({response for _, response in wants}) > 1
    equal("keys", [plain(key) for key in fits.keys], [(*key, response) if several else key for key, response in wants])
    for index, (key, want) in enumerate(wants.items()):
        equal("names", list(fits.names), want.names)
        compare_one_of_many(fits, index, want, ~want.identified, f"{key}: ")


def grouped(ask):
    wants = expect_groups(ask)
    index = ask.rng.randrange(len(wants))
    chosen = list(wants.values())[index]
    alone = expect_alone(ask, response=chosen.response, rows=chosen.rows)
    fits = fit_groups(ask)
    compare_groups(fits, wants)
    if not ask.source.once:
        compare_fit(fits[fits.keys[index]], alone, "fits[key]: ")


def rows_of_groups(ask):
    case, wants = ask.case, expect_groups(ask)
    new = with_known_levels(case.new, next(iter(wants.values())))
    fitted, predicted = np.full(case.table.height, np.nan), np.full(new.height, np.nan)
    for (key, _), want in wants.items():
        fitted[want.rows] = want.fitted()
        predicted = np.where([other == key for other in new.keys_of(case.by)], want.predict(new)[0], predicted)
    if not {key for key in new.keys_of(case.by) if None not in key} <= {key for key, _ in wants}:
        raise Unjudged("a new row is of no group")
    fits = fit_groups(ask)
    if not ask.source.once:
        compare_rows(fits, fitted, case.table["y"].numbers())
    close("predict", ask.predict(fits, new), predicted, 1)
    loaded = reloaded(ask, fits)
    compare_groups(loaded, wants)
    close("predict, once loaded", ask.predict(loaded, new), predicted, 1)


def compare_decayed(fits, row, want):
    solution, known = want.solution, np.where(want.identified, 1, np.nan)
    df = max(want.decays.sum() ** 2 / (want.decays @ want.decays) - solution.rank, 0)
    close(f"row {row}: estimate", fits.coef[row], solution.coef * known, 1)
    close(f"row {row}: df_resid", fits.df_resid[row], df, 1)
    if df > 0.01 and not solution.exact:
        errors = np.linalg.norm(solution.influence, axis=1) * np.sqrt(solution.rss / df)
        close(f"row {row}: se", fits.se[row], errors * known)


def rolling(ask):
    case, spans = ask.case, windows(ask.case)
    design = expect_alone(ask).design

    def window(row):
        if row not in spans:
            return None
        rows, full, _ = spans[row]
        count = len(usable_rows(case, "y", rows))
        fitted = count >= case.window["min_rows"] if "min_rows" in case.window else full and count > 0
        return expect(ask, rows=rows, design=design, decays=decays(case, row, rows)) if fitted else None

    checked = ask.rng.sample(range(case.table.height), 5)
    wants = {row: (window(row), window(spans[row][2]) if row in spans else None) for row in checked}
    fits = ask.fit(bh.ols_rolling, **case.window, by=list(case.by) or None)
    for row, (want, before) in wants.items():
        if want and "halflife" in case.window:
            compare_decayed(fits, row, want)
        elif want:
            equal("names", list(fits.names), want.names)
            compare_one_of_many(fits, row, want, ~want.identified, f"row {row}: ")
        else:
            compare_no_fit(fits, row, f"row {row}: ")
        forecast = before.predict(case.table.take([row]))[0][0] if before else np.nan
        close(f"row {row}: predicted", fits.predicted[row], forecast, 1)


@dataclass(frozen=True)
class Call:
    run: Callable
    share: float  # of the draws
    chances: dict  # of each feature that `draw_case` asks about; 0 for those left out
    not_from: tuple = ()  # sources


ANY_MODEL = {"absorbed": 0.55, "learned state": 1, "vcov": 1, "options as arrays": 0.15}
# The small chances are of features that these calls refuse.
POOLED = {"absorbed": 0.03, "learned state": 0.1, "vcov": 0.04, "options as arrays": 0.15}
GROUPS = {"by": 1, "absorbed": 0.3, "learned state": 0.1, "vcov": 1}
NO_ROWS_BY_NAME = ("arrays", "iterator")


def asking(to_compare, share, chances=ANY_MODEL):
    return Call(partial(question, to_compare), share, chances, NO_ROWS_BY_NAME)


CALLS = {
    "single": Call(single, 8, ANY_MODEL | {"idle reference": 1}),
    "absorbed intervals": Call(intervals_with_absorbed_factors, 1, ANY_MODEL | {"absorbed": 1}, not_from=("arrays",)),
    "margins": asking(partial(margins_to_compare, of_absorbed=False), 3),
    "absorbed margins": asking(partial(margins_to_compare, of_absorbed=True), 3, ANY_MODEL | {"absorbed": 1}),
    "term test": asking(term_test_to_compare, 1),
    "estimate": asking(estimate_to_compare, 1),
    "anova": asking(anova_to_compare, 2),
    "compare": Call(nested_models, 1.5, ANY_MODEL, not_from=NO_ROWS_BY_NAME),
    "model_matrix": Call(model_matrix, 1, ANY_MODEL, not_from=NO_ROWS_BY_NAME),
    "calibration": Call(calibration, 1.5, {"vcov": 1}, not_from=NO_ROWS_BY_NAME),
    "sigma": Call(known_errors, 3, {"absorbed": 0.4, "learned state": 1}, not_from=("arrays",)),
    "with_vcov": Call(with_vcov, 2, ANY_MODEL, not_from=("iterator",)),
    "saved": Call(saved, 3, ANY_MODEL),
    "pickled": Call(pickled, 1, ANY_MODEL),
    "lags": Call(lagged, 3, ANY_MODEL | {"options as arrays": 0}, not_from=("arrays",)),
    "update": Call(updated, 2, POOLED),
    "merge": Call(merged, 1.5, POOLED),
    "responses": Call(responses, 2, ANY_MODEL | {"responses": 1, "absorbed": 0.3}),
    "groups": Call(grouped, 4, GROUPS | {"responses": 0.2}, not_from=("arrays",)),
    "rows of groups": Call(rows_of_groups, 1.5, GROUPS, not_from=("arrays",)),
    "windows": Call(rolling, 2.5, {"window": 1, "by": 0.3, "learned state": 0.1}, not_from=("arrays",)),
}
