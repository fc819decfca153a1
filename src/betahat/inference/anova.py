"""Analysis of variance: of the terms of one model, and of lack of fit."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.keyed import Pile
from betahat.covariance.wald import Restrictions, orthonormalised, wald_f
from betahat.design.design import Design, label
from betahat.formula.functions import columns_in, function_of, operands
from betahat.formula.syntax import Name, Node, Number, Power, is_chain
from betahat.inference.distributions import f_tail
from betahat.inference.estimates import Estimates
from betahat.inference.hypotheses import wald_result
from betahat.inference.margins.settings import absorbed_columns
from betahat.inference.outcomes import EXACT_FIT, Result, f_result, undefined
from betahat.inference.term_tests import Line, averaged, marginal, sequential
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.model.partition import ClassSums, Partition
from betahat.model.rows import Rows, reduce_rows
from betahat.support.errors import listing, require_choice
from betahat.support.frames import Caption, DataFrame

_TYPES = {
    1: (sequential, "I", "Each term is tested after those above it."),
    2: (marginal, "II", "Each term is tested after all others that do not contain it."),
    3: (averaged, "III", "Each term is tested after all others, with sum-to-zero contrasts."),
}


@np.errstate(over="ignore")
def anova_parts(fit: Estimates, type: int = 2) -> tuple[dict[str, Any], Caption]:
    """The columns, with a last row for the residuals; and what a reader must know."""
    require_choice("type", type, tuple(_TYPES))
    model, (lines_of, numeral, meaning) = fit.model, _TYPES[type]
    lines, notes = lines_of(model), [meaning]
    df = np.array([line.df for line in lines], np.int64)
    squares = np.where(df > 0, [line.squares for line in lines], np.nan)
    if fit.covariance.classical:
        f = squares / np.maximum(df, 1) / (model.error_variance if fit.can_test else np.nan)
        p = f_tail(f, df, model.error_df)
        notes += [] if fit.can_test else [EXACT_FIT]
        notes += ["With sigma=, each test is of χ², which is df times f."] if model.knows_sigma else []
    else:
        results = [wald_line(fit, line) for line in lines]
        f, p = (np.array([getattr(each, field) for each in results]) for field in ("statistic", "p"))
        notes.append(f"F and p are Wald tests, with these standard errors: {fit.covariance.label}.")
        notes += dict.fromkeys(each.note for each in results if each.note)
    if not df.all():
        notes.append("A term with 0 df adds nothing that the others lack.")
    unit, all_df = model.solution.residual_unit, np.append(df, model.df_resid)
    totals, with_residuals = np.append(squares * unit * unit, fit.rss), squares + model.solution.rss.hi
    columns = {
        "term": [*(line.name for line in lines), "Residuals"],
        "df": all_df,
        "sum_sq": totals,
        "f": np.append(f, np.nan),
        "p": np.append(p, np.nan),
        "mean_sq": totals / np.where(all_df > 0, all_df, np.nan),
        "partial_eta_sq": np.append(squares / np.where(with_residuals > 0, with_residuals, np.nan), np.nan),
    }
    notes += _about_zero(model.design, type) if type > 1 else []
    return columns, Caption(f"Analysis of variance, type {numeral}", notes, sparse=True)


def anova_table(fit: Estimates, type: int) -> DataFrame:
    return fit.table(*anova_parts(fit, type))


def wald_line(fit: Estimates, line: Line) -> Result:
    """As in R's car, the line's own restrictions are first made uncorrelated with those that are taken to hold."""
    if not line.df:
        return undefined(line.name, "")
    tested = line.tested()
    if (held := len(tested.values) - line.df) and fit.model.has_error:
        tested = _given_first(fit, tested, held)
    return wald_result(fit, tested)


def _given_first(fit: Estimates, tested: Restrictions, held: int) -> Restrictions:
    if np.isnan(wald_f(fit.covariance, tested)):
        # Their covariance is not positive definite, and so this test is as undefined as that of them all.
        return tested
    matrix = fit.covariance.between(tested.directions)
    mixing = np.hstack([-np.linalg.solve(matrix[:held, :held], matrix[:held, held:]).T, np.eye(len(matrix) - held)])
    return orthonormalised(Doubles(mixing @ tested.directions), Doubles(mixing @ tested.values))


def _about_zero(design: Design, type: int) -> list[str]:
    """A line is of the effect where some column is 0, if the model has that column times the line's term."""
    terms = {term: _multiplied(term) for term in design.formula.terms}
    products = {term: parts for term, parts in terms.items() if parts.total() > 1}
    notes = []
    for term, parts in terms.items():
        higher = [
            more - parts
            for other, more in products.items()
            if parts < more and (type == 3 or not set(term) < set(other))
        ]
        numeric = [each for more in higher if not any(each in design.factor_numbers for each in more) for each in more]
        if term and (names := list(dict.fromkeys(each.text for each in numeric if isinstance(each, Name)))):
            notes.append(
                f"The test of {':'.join(map(label, term))} is of its effect where {listing(names)} is 0, "
                "so it depends on where zero is. Centre that with center(), or use poly() for powers."
            )
    return notes


def _multiplied(parts: Sequence[Node]) -> Counter[Node]:
    """What is multiplied together, and how many times."""
    found: Counter[Node] = Counter()
    for part in parts:
        if isinstance(part, Power) and isinstance(part.exponent, Number) and part.exponent.text.isdigit():
            found.update({each: n * int(part.exponent.value) for each, n in _multiplied([part.base]).items()})
        elif function_of(part) == "I" or is_chain(part, "*"):
            found += _multiplied(operands(part))
        else:
            found[part] += 1
    return found


def lack_of_fit(fit: Estimates) -> Result:
    """The model against one with a free mean for each distinct row of predictors."""
    model, name = fit.model, "Lack-of-fit F"
    names = list(dict.fromkeys([*columns_in(*model.design.variables), *absorbed_columns(fit)]))
    if not model.has_error:
        return undefined(name, EXACT_FIT)
    if not names:
        return undefined(name, "The model has no predictors.")
    weights, totals = reduce_rows(model, fit.rows(), partial(_replicates, names), Pile.__add__).total().values.T
    df = (len(weights) - fit.rank, model.nobs - len(weights))
    if df[0] <= 0:
        return undefined(name, "The model already has a free mean for each distinct row of predictors.", df)
    if df[1] <= 0:
        return undefined(name, "No row of predictors repeats, so there is no pure error. Use reset().", df)
    share = float(np.sum(totals**2 / weights) / model.solution.rss.hi)
    if share > 1 - 1e-13:
        return undefined(name, "Rows with equal predictors have equal responses, so there is no pure error.", df)
    return f_result(name, share / (1 - share) * df[1] / df[0], df)


def _replicates(names: Sequence[str], rows: Rows[Model]) -> ClassSums:
    roots = rows.weighted(np.ones(rows.batch.length))
    return Partition(rows, names).sums(rows.counted(np.array([roots * roots, roots * rows.pearson])))
