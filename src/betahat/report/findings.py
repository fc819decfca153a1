"""What a fit found, and what needs attention, in words."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from betahat.design.coding import CodedTerm
from betahat.formula.functions import columns_in
from betahat.formula.syntax import Name
from betahat.inference.checks import Check
from betahat.inference.estimates import Estimates
from betahat.inference.hypotheses import wald_test
from betahat.support.errors import BetahatError, counted
from betahat.support.markup.document import number, p_value

_MOST_TERMS = 8


def _overall(fit: Estimates) -> str:
    rows = counted(fit.model.moments.tally.used, "row")
    if not fit.model.varies:
        return f"{fit.response} is the same in all {rows}, so there is nothing to explain."
    if not fit.error_sigma > 0:
        passes = "passes" if fit.model.refined or not fit.df_resid else "seems to pass"
        return f"The fit {passes} through all {rows}, so nothing can be tested."
    about = "" if fit.model.design.formula.intercept else " about 0"
    percent = min(round(100 * fit.r2, 1), 99.9)  # Only an exact fit accounts for all of it.
    text = f"In {rows}, the model accounts for {percent:g}% of the variation in {fit.response}{about}."
    if fit.model.design.roles.node("weights") is not None:
        return text
    return f"{text} A row typically lies about {number(fit.sigma, 3)} from its fitted value."


def _change(value: float, margin: float) -> str:
    """To the second digit of the margin."""
    digits = 2 + np.floor(np.log10(abs(value) or margin)) - np.floor(np.log10(margin))
    return f"{number(abs(value), int(np.clip(digits, 2, 15)))} {'lower' if value < 0 else 'higher'}"


def _slope(fit: Estimates, coded: CodedTerm, level: float) -> str:
    k = coded.span.start
    slope, (low, high) = float(fit.coef[k]), fit.confint(level)[k].tolist()
    margin = max((high - low) / 2, math.ulp(slope))
    unit = "day later" if fit.model.design.kinds.get(coded.name) == "time" else "unit larger"
    others = ", and the rest is the same" if fit.df_model > 1 or fit.absorbed else ""
    doubt = " The interval includes 0, so the direction is not established." if low <= 0 <= high else ""
    return (
        f"Where {coded.name} is one {unit}{others}, {fit.response} is {_change(slope, margin)} on average "
        f"({100 * level:g}% interval: {_change(low, margin)} to {_change(high, margin)}).{doubt}"
    )


def _tested(fit: Estimates, terms: Sequence[CodedTerm], level: float) -> str:
    name = " + ".join(coded.name for coded in terms)
    positions = [k for coded in terms for k in range(coded.span.start, coded.span.stop)]
    picks = np.zeros((len(positions), len(fit.names)))
    picks[range(len(positions)), positions] = 1
    try:
        p = wald_test(fit, picks, None).p
    except BetahatError:
        p = math.nan
    if math.isnan(p):
        return f"{name} cannot be tested in this fit."
    evidence = "There is evidence" if p < 1 - level else "There is no clear evidence"
    return f"{evidence} that {name} adds to the model (p {p_value(p)})."


def _terms(fit: Estimates, level: float) -> Iterator[str]:
    """A term within an interaction depends on the coding, so only the interaction is judged.

    Likewise x beside x^2 depends on where zero is, so terms in the same columns are judged together.
    """
    design = fit.model.design
    terms = [coded for coded in fit.model.coding.terms if coded.term and coded.span.stop > coded.span.start]
    uses = Counter(name for coded in terms for name in columns_in(*coded.term))
    interactions = [set(coded.term) for coded in terms if len(coded.term) > 1]
    by_columns: dict[frozenset[str], list[CodedTerm]] = {}
    for coded in terms:
        if not any(set(coded.term) < other for other in interactions):
            by_columns.setdefault(frozenset(columns_in(*coded.term)), []).append(coded)
    highest = list(by_columns.values())
    for together in highest[:_MOST_TERMS]:
        coded = together[0]
        variable, k = coded.term[0], coded.span.start
        alone = len(coded.term) == 1 and isinstance(variable, Name) and uses[variable.text] == 1
        is_slope = alone and variable not in design.factors and fit.identified[k] and not math.isnan(fit.p[k])
        yield _slope(fit, coded, level) if is_slope else _tested(fit, together, level)
    if others := sum(map(len, highest[_MOST_TERMS:])):
        yield f"The summary has {counted(others, 'more term')}."


def found(fit: Estimates, level: float) -> list[str]:
    return [_overall(fit), *(_terms(fit, level) if fit.error_sigma > 0 else ())]


def needing_attention(fit: Estimates, checks: Sequence[Check] | None) -> list[str]:
    """`checks` is None if they could not be run."""
    # Two tests of one assumption say the same.
    items = list({check.assumption: check.meaning for check in checks or () if check.flagged}.values())
    if checks is None:
        items.append("The assumptions were not checked.")
    elif not items:
        items.append("No check that could be run found a fault.")
    if missing := {reason: count for reason, count in fit.dropped.items() if count}:
        items.append(f"Rows were left out: {', '.join(f'{count:,} with {why}' for why, count in missing.items())}.")
    return [*items, *fit.notes]
