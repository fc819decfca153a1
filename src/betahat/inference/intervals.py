"""Confidence and prediction intervals for new rows."""

from dataclasses import replace

import numpy as np

from betahat.covariance.clustered import Cluster
from betahat.covariance.singling import covariance_of
from betahat.design.expressions import numbers_of
from betahat.formula.syntax import Node
from betahat.inference.distributions import t_critical
from betahat.inference.estimates import Estimates
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.sources.base import Batch
from betahat.support.arrays import Floats
from betahat.support.classes import record
from betahat.support.errors import DataError, LimitError

#: Under a robust covariance, this many absorbed levels take one pass; and the most levels × fitted rows.
_LEVELS_AT_ONCE, _MOST_WORK = 128, 2**31


@record(frozen=True)
class Interval:
    kind: str
    level: float
    #: The new rows': a column or an expression, or one number for all.
    weights: Node | float

    def weights_in(self, batch: Batch) -> Floats:
        weights = np.array([self.weights]) if isinstance(self.weights, float) else numbers_of(self.weights, batch)
        if (negative := weights < 0).any():
            raise DataError(f"The weight is negative in {batch.where(np.flatnonzero(negative))}. Correct it.")
        return weights


class Bands:
    """One fit's intervals. Under a robust covariance with absorbed effects, each call passes over the fitted rows."""

    def __init__(self, fit: Estimates, interval: Interval) -> None:
        model = fit.model
        self._fit, self._interval = fit, interval
        self._effects = model.absorber.basis(model.design, fit.source, "An interval for a prediction")
        self.makes_passes = bool(self._effects) and not fit.covariance.classical and model.has_error

    def __call__(self, rows: Rows[Stack], fitted: Floats) -> Floats:
        """fit, se, low and high."""
        fit, interval = self._fit, self._interval
        errors, df = self._with_effects(rows, fitted) if self.makes_passes else self._errors(rows)
        spread = se = np.where(np.isnan(fitted), np.nan, np.ldexp(errors, fit.model.solution.scaling.response))
        if interval.kind == "prediction":
            with np.errstate(divide="ignore", invalid="ignore"):
                spread = np.hypot(se, fit.error_sigma / np.sqrt(interval.weights_in(rows.batch)))
        margin = t_critical(interval.level, df) * spread
        return np.array([fitted, se, fitted - margin, fitted + margin])

    def _errors(self, rows: Rows[Stack]) -> tuple[Floats, Floats | float]:
        covariance, directions = self._fit.covariance, rows.whitened.T
        errors = covariance.standard_errors(directions)
        if effects := self._effects:
            errors = np.sqrt(errors**2 + covariance.meat * effects.leverage(effects.place(rows.batch)))
        return errors, covariance.test_degrees(directions)

    def _with_effects(self, rows: Rows[Stack], fitted: Floats) -> tuple[Floats, Floats]:
        """A prediction depends on its own level's effect, so the covariance is estimated again to include it."""
        from betahat.model.absorb.basis import Widening

        assert self._effects is not None
        fit, placed, known = self._fit, self._effects.place(rows.batch), ~np.isnan(fitted)
        levels, (errors, df) = np.unique(placed.levels[known]), np.full((2, len(fitted)), np.nan)
        if len(levels) * fit.model.moments.tally.rows > _MOST_WORK:
            raise LimitError(
                f"Robust intervals for {len(levels):,} absorbed levels take passes over the fitted rows, and "
                f'levels × rows may be up to {_MOST_WORK:,}. Predict for fewer levels, or use with_vcov("iid").'
            )
        if self._effects.level_count <= _LEVELS_AT_ONCE:
            levels = np.arange(self._effects.level_count, dtype=levels.dtype)
        for start in range(0, len(levels), _LEVELS_AT_ONCE):
            widening = Widening(self._effects, levels[start : start + _LEVELS_AT_ONCE])
            covariance = covariance_of(replace(fit.model, widening=widening), fit.rows(), fit.covariance.spec)
            some = np.flatnonzero(known & np.isin(placed.levels, widening.levels))
            directions = np.vstack([rows.whitened[:, some], widening.columns(placed[some])]).T
            errors[some], df[some] = covariance.standard_errors(directions), covariance.test_degrees(directions)
        if isinstance(spec := fit.covariance.spec, Cluster) and self._effects.level_count > _LEVELS_AT_ONCE:
            # Such a level's effect is fixed by its cluster alone, which shows only beside every level's own columns.
            df[fit.model.absorber.in_one_cluster(fit.model.design, fit.rows(), spec.columns, rows.batch)] = np.nan
        return errors, df
