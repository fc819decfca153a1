"""Sums of products of scores, with Bartlett's weights.

The weight of two rows is the share of the windows of lags + 1 periods that hold both. So the sum is the mean square
of the windows' sums, whose cost depends neither on the lags nor on the gaps.
"""

import numpy as np

from betahat.covariance.covariances import squared_by_group
from betahat.kernels.bartlett import sum_windows
from betahat.support.arrays import Codes, Floats, Integers
from betahat.support.errors import LimitError


def bartlett_sum(
    scores: Floats, lags: int, lengths: Integers, groups: Codes, count: int, periods: Integers | None = None
) -> Floats:
    """Σ (1 − |s − t|/(lags + 1))·scoreₛ·scoreₜ' within each of the consecutive series of these lengths and groups.

    `scores` is responses × coordinates × rows. Without their `periods`, the rows are one period apart.
    """
    if periods is None or not len(periods) or (spans(periods, lengths) == lengths).all():
        return _without_gaps(scores, lags, lengths, groups, count) / (lags + 1)
    running = np.zeros((*scores.shape[:-1], scores.shape[-1] + 1))
    np.cumsum(scores, -1, out=running[..., 1:])
    return _with_gaps(running, lags + 1, lengths, groups, count, periods) / (lags + 1)


def spans(periods: Integers, lengths: Integers) -> Integers:
    """How many periods each series covers, gaps included."""
    stops = np.cumsum(lengths)
    covered: Integers = periods[stops - 1] - periods[stops - lengths] + 1
    return covered


def _without_gaps(scores: Floats, lags: int, lengths: Integers, groups: Codes, count: int) -> Floats:
    edge, lines = np.minimum(lengths, lags), scores.shape[0] * scores.shape[1]
    windows, beyond = np.empty(scores.shape), np.empty((*scores.shape[:-1], edge.sum()))
    flat = [each.reshape(lines, each.shape[-1]) for each in (np.ascontiguousarray(scores), windows, beyond)]
    sum_windows(flat[0], lengths, lags, flat[1], flat[2])
    # Several windows hold the whole of a short series.
    is_short = (lengths > 0) & (lengths < lags)
    beyond[..., np.cumsum(edge)[is_short] - 1] *= np.sqrt(lags - lengths[is_short] + 1)
    of_rows = groups if count == 1 else np.repeat(groups, lengths)
    return squared_by_group(windows, of_rows, count) + squared_by_group(beyond, np.repeat(groups, edge), count)


def _with_gaps(running: Floats, width: int, lengths: Integers, groups: Codes, count: int, periods: Integers) -> Floats:
    """A window's sum changes only when a row enters or leaves, and counts once for each period until the next time."""
    # On one line, where rows that share no window are just a window apart.
    steps = np.minimum(np.diff(periods, prepend=periods[0]), width)
    steps[np.cumsum(lengths) - lengths] = width
    if steps.sum(dtype=np.float64) + width > 2.0**62:
        raise LimitError(f"{width - 1:,} lags are too many periods to count. Give the times in a coarser unit.")
    enters = np.cumsum(steps)
    moments = np.concatenate([enters, enters + width])
    order = np.argsort(moments, kind="stable")
    entered = np.cumsum(order < len(enters))
    lasting = np.diff(moments[order])
    changes = np.flatnonzero(lasting)
    stops = entered[changes]
    windows = running.take(stops, -1)
    windows -= running.take(changes + 1 - stops, -1)
    windows *= np.sqrt(lasting[changes])
    return squared_by_group(windows, np.repeat(groups, lengths)[stops - 1], count)


def bartlett_by_group(
    scores: Floats, lags: Integers, lengths: Integers, groups: Codes, periods: Integers | None
) -> Floats:
    """The same, where each group has its own `lags`."""
    of_series, total = lags[groups], np.zeros(1)
    if len(of_series) and (of_series == of_series[0]).all():
        return bartlett_sum(scores, int(of_series[0]), lengths, groups, len(lags), periods)
    for count in np.unique(of_series).tolist():
        chosen = of_series == count
        rows = np.flatnonzero(np.repeat(chosen, lengths))
        own = None if periods is None else periods[rows]
        total = total + bartlett_sum(scores.take(rows, -1), count, lengths[chosen], groups[chosen], len(lags), own)
    return total
