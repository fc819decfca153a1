"""Driscoll-Kraay: errors that may be correlated across all series, in the same period and in nearby ones."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from betahat.covariance.bartlett import bartlett_by_group, spans
from betahat.covariance.clustered import Cluster
from betahat.covariance.covariances import Covariances, Wording, Wordings, squared_by_group
from betahat.covariance.estimator import Estimator, column_words
from betahat.covariance.hc_factors import cluster_factor
from betahat.covariance.lone import lone_parts
from betahat.covariance.newey_west import capped, checked_lags, notes_on, too_many_lags
from betahat.covariance.scores import cluster_scores
from betahat.design.design import Design
from betahat.design.order import Order
from betahat.model.periods import periods_in, time_field
from betahat.model.request import column_for
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.errors import UsageError, counted

#: With fewer periods than this, its tests are known to reject too often.
_FEW_PERIODS = 20


@dataclass(frozen=True)
class DriscollKraay(Estimator):
    """Errors may be correlated with those of any series, up to `lags` periods away.

    lags: by default ⌊T^(1/4)⌋, where T is the number of periods that have rows.
    time: a name or an array; by default the fit's own time=.
    """

    lags: int | None = None
    time: Any = None

    name = "Driscoll-Kraay"

    def __post_init__(self) -> None:
        self.__dict__["lags"] = checked_lags(self.lags)

    @property
    def required(self) -> tuple[str, ...]:
        return (self.time,)

    def named(self, arrays: dict[str, Any]) -> Self:
        return replace(self, time=column_for("time", self.time, arrays))

    def following(self, order: Order) -> Self:
        if self.time is None and order.time is None:
            raise UsageError('Driscoll-Kraay needs the time of each row. Give time=, like time="year".')
        return replace(self, time=order.time) if self.time is None else self

    def plain(self) -> dict[str, Any]:
        return {"type": "DriscollKraay", **asdict(self)}

    @classmethod
    def from_plain(cls, plain: Any) -> "DriscollKraay":
        if not isinstance(plain["time"], str):
            raise ValueError("its time must be named")
        return cls(plain["lags"], plain["time"])

    def check(self, design: Design, source: Source) -> None:
        time_field(source, self.time)

    def estimate(self, stack: Stack, source: Source) -> Covariances:
        placed = stack.design.roles.order
        periods = periods_in(source, self.time, placed.series if placed.time == self.time else ())
        (scores,) = cluster_scores(stack, source, [self.required])
        times, places = np.unique(scores.keys.columns[-1], return_inverse=True)
        sums, owners, numbers = _by_period(scores.sums, scores.groups, periods.numbers_of(times)[places])
        counts = np.bincount(owners, minlength=stack.group_count)
        groups, covered = np.flatnonzero(counts).astype(np.int32), np.zeros_like(counts)
        covered[groups] = spans(numbers, counts[groups])
        lags = np.sqrt(np.sqrt(counts)).astype(np.int64) if self.lags is None else capped(self.lags, covered)
        meat = bartlett_by_group(sums, lags, counts[groups], groups, numbers)
        parameters = Cluster(self.time).counted_parameters(stack, source)
        too_short = (covered <= lags) & (counts > 1)
        factor = np.where(too_short, np.nan, cluster_factor("CR1", counts, stack.observations, parameters))
        facts = np.column_stack([lags, counts, np.where(too_short, covered, 0)])
        wordings = Wordings.of(facts, partial(self._wording, notes_on(periods, stack.design)))
        squares = squared_by_group(scores.sums, scores.groups, stack.group_count)
        lone = lone_parts(stack, source, self.required, scores, squares)
        return Covariances(meat * factor[:, None, None, None], counts - 1, wordings, lone=lone)

    def _wording(self, notes: tuple[str, ...], lags: int, count: int, too_few: int) -> Wording:
        if count < 2:
            notes = *notes, "There is only one period, so these standard errors and tests are undefined."
        elif count < _FEW_PERIODS:
            notes = *notes, f"With only {count} periods, Driscoll-Kraay tends to understate the uncertainty."
        label = f"{self.name} with {counted(lags, 'lag')}, over {column_words(self.time)} ({counted(count, 'period')})"
        refusal = too_many_lags(self.lags, too_few, "period")
        return Wording(label, "and that errors far apart in time are uncorrelated", notes, refusal)


def _by_period(sums: Floats, groups: Array, numbers: Integers) -> tuple[Floats, Array, Integers]:
    """In order of group and period. Times that share a period are added up."""
    order = np.lexsort((numbers, groups))
    sums, groups, numbers = sums[..., order], groups[order], numbers[order]
    is_new = (np.diff(groups) != 0) | (np.diff(numbers) != 0)
    if is_new.all():
        return sums, groups, numbers
    firsts = np.flatnonzero(np.append(True, is_new))
    return np.add.reduceat(sums, firsts, axis=-1), groups[firsts], numbers[firsts]
