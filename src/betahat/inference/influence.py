"""What leaving out each row would do, in closed form; and how far the terms overlap."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.algebra.narrow import mixed
from betahat.covariance.directions import CANCELLED
from betahat.covariance.hc_factors import left_by
from betahat.covariance.wald import on_coefficients
from betahat.inference.distributions import t_two_sided
from betahat.inference.estimates import Estimates
from betahat.inference.outcomes import Result, undefined
from betahat.inference.term_tests import columns_of, recoded
from betahat.model.model import Model
from betahat.model.rows import Rows, per_row, reduce_rows
from betahat.support.arrays import Floats
from betahat.support.errors import warn
from betahat.support.frames import row_name
from betahat.support.limits import refuse_to_hold

if TYPE_CHECKING:
    from betahat.model.absorb.basis import EffectBasis

_MEASURES = ("hat", "rstandard", "rstudent", "cooks_distance", "dffits")


def _effects(fit: Estimates, what: str) -> "EffectBasis | None":
    return fit.model.absorber.basis(fit.model.design, fit.rows(), what)


def _shares(rows: Rows[Model], hat: Floats) -> tuple[Floats, Floats]:
    """1 − h, and the signed root of the share of the RSS that leaving out the row removes."""
    left = left_by(hat)
    rss = float(rows.model.solution.rss.hi) if rows.model.has_error else np.nan
    return left, rows.pearson / np.sqrt(left * rss)


def _measures(effects: "EffectBasis | None", units: Floats, rows: Rows[Model]) -> Floats:
    df, hat = rows.model.df_resid, rows.hat(effects)
    left, roots = _shares(rows, hat)
    rest = 1 - roots * roots
    rest[rest <= CANCELLED] = np.nan
    odds = hat / left
    table = np.empty((len(_MEASURES) + len(units), rows.batch.length))
    table[0] = hat
    rstandard = np.multiply(roots, math.sqrt(max(df, 0)), out=table[1])
    rstudent = np.multiply(roots, np.sqrt((df - 1 if df > 1 else np.nan) / rest), out=table[2])
    np.divide(rstandard**2 * odds, rows.model.parameters.item() or np.nan, out=table[3])
    np.multiply(rstudent, np.sqrt(odds), out=table[4])
    mixed(units, rows.q, table[5:])
    table[5:] *= rstudent / np.sqrt(left)
    if not rows.used.all():
        table[:, ~rows.used] = np.nan
    return table


def influence_columns(fit: Estimates) -> dict[str, Floats]:
    """One entry for each input row; NaN where it was not used."""
    names = [*_MEASURES, *(f"dfbetas[{name}]" for name in fit.names)]
    refuse_to_hold(len(names) * fit.model.moments.tally.rows, "The influence table", "Use outlier_test() or press().")
    units = fit.directions / np.linalg.norm(fit.directions, axis=1)[:, None]
    return dict(
        zip(names, per_row(fit.model, fit.rows(), partial(_measures, _effects(fit, "influence()"), units)), strict=True)
    )


def _press(effects: "EffectBasis | None", rows: Rows[Model]) -> float:
    return float(np.sum(rows.counted(np.square(rows.pearson / left_by(rows.hat(effects))))))


def press(fit: Estimates) -> float:
    total, unit = (
        reduce_rows(fit.model, fit.rows(), partial(_press, _effects(fit, "press()")), float.__add__),
        fit.model.solution.residual_unit,
    )
    if math.isnan(total):
        warn("PRESS is undefined: a row has leverage 1, so the others cannot predict it. See influence().")
    return float(total * unit * unit)


def _most_extreme(effects: "EffectBasis | None", index: Any, rows: Rows[Model]) -> tuple[float, float, str]:
    roots = np.nan_to_num(_shares(rows, rows.hat(effects))[1])
    if not len(roots):
        return 0.0, 0.0, ""
    row = np.abs(roots).argmax(0, keepdims=True)
    name = row_name(index, rows.batch.start + int(row[0]))
    place = f"row {name} (counting from 0)" if index is None else f"the row whose index is {name}"
    in_file = f": {rows.batch.where(row)}" if rows.batch.place else ""
    return abs(roots[row[0]]), roots[row[0]], place + in_file


def outlier_test(fit: Estimates) -> Result:
    name, df = "Bonferroni outlier t", fit.df_resid - 1
    if not fit.model.has_error or df < 1:
        return undefined(name, "Leaving out a row leaves no error to judge it by.")
    most_extreme = partial(_most_extreme, _effects(fit, "The outlier test"), fit.rows().index)
    _, root, place = reduce_rows(fit.model, fit.rows(), most_extreme, max)
    rest, note = 1 - root * root, f"The largest studentized residual is in {place}."
    if rest < CANCELLED:
        note += " It holds all of the RSS but rounding, so t is at least this large."
    t = float(root * math.sqrt(df / max(rest, CANCELLED)))
    return Result(name, t, df, min(float(t_two_sided(t, df)) * fit.nobs, 1.0), note)


def vif_columns(fit: Estimates) -> dict[str, Any]:
    """term, gvif, df, and GVIF^(1/(2·df)), which is how many times wider the intervals are."""
    model = fit.model
    terms = [coded for coded in model.coding.terms if coded.term and len(coded.numeric)]
    constant = [()] if model.intercept_column is not None else []
    logs, df = np.full(len(terms), np.inf), np.array([len(coded.numeric) for coded in terms], np.int64)
    for k, coded in enumerate(terms):
        if model.solution.identified[coded.span].all():
            # The volume of the term's confidence region, over what it would be without the other terms.
            alone = recoded(model, [*constant, coded.term]).solution.pivots[len(constant) :]
            logs[k] = max(2 * on_coefficients(model, columns_of(coded)).log_volume + np.log(alone).sum(), 0.0)
    with np.errstate(over="ignore"):
        gvif, adjusted = np.exp(logs), np.exp(logs / (2 * df))
    return {"term": [coded.name for coded in terms], "gvif": gvif, "df": df, "adjusted": adjusted}
