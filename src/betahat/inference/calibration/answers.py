"""`calibrate` and `detection_limits`, with the reason for each number that is missing or in doubt."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from betahat.formula.functions import columns_in
from betahat.formula.syntax import Name
from betahat.inference.calibration.curve import Curve
from betahat.inference.calibration.inversion import Inverted, inverted
from betahat.inference.calibration.samples import Samples, given_weights, of_table, of_values, weight_of_x
from betahat.inference.distributions import f_tail, t_critical
from betahat.inference.estimates import Estimates
from betahat.inference.margins.settings import names_in
from betahat.sources.files.options import File
from betahat.sources.query import Query
from betahat.support.arrays import Floats, Mask
from betahat.support.errors import UsageError, counted, warn
from betahat.support.frames import Caption, DataFrame
from betahat.support.markup.records import readable

#: Replicates that scatter more than they would this often by chance are probably not of one sample.
_UNLIKELY_SCATTER = 1e-3
#: The limits of detection and of quantification, in standard deviations of a blank over the slope.
_DETECTION, _QUANTIFICATION = 3.3, 10.0


@readable
@dataclass(frozen=True, repr=False)
class Calibration:
    """`se` is the first-order standard error; the interval does not rest on it, and need not be symmetric."""

    x: float
    se: float
    low: float
    high: float
    level: float
    #: Whether x lies outside the calibrated range; None if the fit's rows were not at hand.
    extrapolated: bool | None
    notes: tuple[str, ...]

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


@readable
class DetectionLimits(NamedTuple):
    """The limits of detection and quantification; and a blank's standard deviation and slope, which give them."""

    lod: float
    loq: float
    sigma: float
    slope: float
    note: str


class _Doubt(NamedTuple):
    """Which samples it is true of, and how a table and a single result say it."""

    samples: Mask
    brief: str
    full: str


def calibrate(fit: Estimates, y: Any, level: float, weights: Any, by: Any) -> "Calibration | DataFrame":
    curve = Curve(fit)
    t_critical(level, 1)
    if y is None or _is_table(y):
        return _table(curve, of_table(curve, y, names_in(by, "by="), weights), level)
    if by is not None:
        raise UsageError("by= names the samples in a table. Give the readings as a table, or leave it out.")
    return _single(curve, of_values(curve, y, weights), level)


def _is_table(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str):
        return os.path.isdir(first) or bool(os.path.splitext(first)[1])
    is_frame = any(hasattr(type(first), name) for name in ("columns", "schema"))
    return is_frame or isinstance(first, os.PathLike | File | Query | Mapping)


def _single(curve: Curve, samples: Samples, level: float) -> Calibration:
    found = inverted(curve, samples, level)
    if np.isinf(found.x[0]) or (np.isinf(found.se[0]) and curve.is_line and samples.weight_at is None):
        raise UsageError("The reading or its weight is too extreme to calibrate. Check their units.")
    cautions = [doubt.full for doubt in _doubts(curve, samples, found, level) if doubt.samples[0]]
    for caution in cautions:
        warn(caution)
    outside = None if curve.span is None else bool(_outside(curve, found)[0] or np.isnan(found.x[0]))
    x, se, low, high = (float(column[0]) for column in found[:4])
    return Calibration(x, se, low, high, level, outside, (*cautions, *_remarks(curve)))


def _table(curve: Curve, samples: Samples, level: float) -> DataFrame:
    found, notes = inverted(curve, samples, level), [f"Values of {curve.name}, with {100 * level:g}% intervals."]
    columns: dict[str, Any] = {"n": samples.counts, "x": found.x, "se": found.se, "low": found.low, "high": found.high}
    if samples.nominal is not None:
        columns["nominal"] = samples.nominal
        columns["recovery"] = _recoveries(samples, found)
        notes.append("recovery is x as a percentage of the nominal value.")
    doubts = [doubt for doubt in _doubts(curve, samples, found, level) if doubt.samples.any()]
    columns["note"] = _briefs(doubts, len(found.x))
    if unknown := int(np.isnan(found.x).sum()):
        warn(f"x is NaN for {counted(unknown, 'sample')}. The column note says why.")
    keys = {f"{name}_key" if name in columns else name: values for name, values in samples.keys.items()}
    return curve.fit.table(
        keys | columns, Caption(f"Calibration by {curve.fit.formula}", [*notes, *_remarks(curve), *samples.notes])
    )


def _briefs(doubts: Sequence[_Doubt], count: int) -> list[str]:
    """Each set of doubts is worded once."""
    sets = sum((doubt.samples << np.int64(k) for k, doubt in enumerate(doubts)), np.zeros(count, np.int64))
    words = ["; ".join(each.brief for k, each in enumerate(doubts) if s >> k & 1) for s in range(2 ** len(doubts))]
    briefs: list[str] = np.array(words, object)[sets].tolist()
    return briefs


def recovery_range(fit: Estimates) -> tuple[float, float] | None:
    """The least and the greatest among the standards, in percent; None if none has one."""
    curve = Curve(fit)
    standards = of_table(curve, None, (), None)
    recoveries = _recoveries(standards, inverted(curve, standards, 0.95))
    known = recoveries[~np.isnan(recoveries)]
    return (float(known.min()), float(known.max())) if len(known) else None


def _recoveries(samples: Samples, found: Inverted) -> Floats:
    nominal = np.nan if samples.nominal is None else samples.nominal
    return np.asarray(100 * found.x / np.where(nominal == 0, np.nan, nominal))


def _outside(curve: Curve, found: Inverted) -> Mask:
    low, high = curve.span or (-math.inf, math.inf)
    # So that rounding does not put a standard's own fitted value out of range.
    slack = 1e-12 * (high - low)
    return np.asarray((found.x < low - slack) | (found.x > high + slack))


@np.errstate(all="ignore")
def _doubts(curve: Curve, samples: Samples, found: Inverted, level: float) -> list[_Doubt]:
    """The full wordings are those of the first sample."""
    if not len(found.x):
        return []
    fit, (low, high), read = curve.fit, curve.span or (0, 0), samples.counts > 0
    weights, is_found = samples.weights_at(found.x), ~np.isnan(found.x)
    ratios = (samples.scatter / fit.error_sigma) ** 2 * weights / samples.weights / (samples.counts - 1)
    scattered = (fit.error_sigma > 0) & (samples.counts > 1)
    scattered[scattered] = (
        f_tail(ratios[scattered], samples.counts[scattered] - 1, fit.model.error_df) < _UNLIKELY_SCATTER
    )
    gap = f" Only values between {found.gap_low[0]:.6g} and {found.gap_high[0]:.6g} are ruled out."
    return [
        _Doubt(~read, "no usable reading", ""),
        _Doubt(
            read & ~is_found,
            "never reached",
            "The curve never reaches this reading, on the side of its turn or limit where the standards are.",
        ),
        _Doubt(
            is_found & ~(weights > 0),
            "no weight at x",
            "The interval is undefined, because the weight is not above 0 at this x. Give weights=.",
        ),
        _Doubt(
            is_found & (weights > 0) & np.isnan(found.low),
            "no interval",
            "The interval is undefined, as the fit's standard errors are; the fit's notes say why.",
        ),
        _Doubt(
            np.isinf(found.low) | np.isinf(found.high),
            "unbounded",
            f"The {100 * level:g}% interval is unbounded, because the slope cannot be told from 0 at that level."
            + ("" if np.isnan(found.gap_low[0]) else gap),
        ),
        _Doubt(
            _outside(curve, found),
            "out of range",
            f"{curve.name} = {found.x[0]:.6g} is outside the calibrated range, {low:.6g} to {high:.6g}.",
        ),
        _Doubt(
            scattered,
            "replicates differ",
            "The readings differ far more than the standards do about the line. They were averaged as "
            "replicates of one sample; for different samples, give a table.",
        ),
    ]


def _remarks(curve: Curve) -> list[str]:
    fit, remarks = curve.fit, []
    response = fit.model.design.formula.responses[-1]
    if curve.span is None:
        remarks.append("The calibrated range was not checked, as the fit has no rows. Supply them with data=.")
    if not isinstance(response, Name) and len(own := columns_in(response)) == 1:
        remarks.append(f"Readings are values of {own[0]}, and replicates are averaged as {fit.response}.")
    if fit.model.design.kinds[curve.name] == "time":
        remarks.append(f"{curve.name} is in days, counted from 1970-01-01 UTC if it is a date.")
    return remarks


def detection_limits(fit: Estimates, weights: Any) -> DetectionLimits:
    curve, blank = Curve(fit), np.zeros(1)
    node = fit.model.design.roles.node("weights")
    if weights is not None or node is None:
        weight = given_weights(1.0 if weights is None else weights, 1)[0]
    elif not (weight_at := weight_of_x(curve, node)) or not 0 < (weight := weight_at(blank)[0]) < math.inf:
        raise UsageError(
            f"The fit's weights give none for a blank, at {curve.name} = 0. Give weights=, on the same scale as the "
            "fit's, such as that of the lowest standard."
        )
    sigma, slope = fit.error_sigma / math.sqrt(weight), float(curve.slopes(blank)[0])
    if not (np.isfinite(curve.values(blank)[0]) and 0 < abs(slope) < math.inf):
        reason = f"The curve has no value or no slope at {curve.name} = 0. Fit a line to the low standards."
        return DetectionLimits(math.nan, math.nan, sigma, math.nan, reason)
    note = f"{_DETECTION:g} and {_QUANTIFICATION:g} times sigma over the slope, at {curve.name} = 0."
    return DetectionLimits(_DETECTION * sigma / abs(slope), _QUANTIFICATION * sigma / abs(slope), sigma, slope, note)
