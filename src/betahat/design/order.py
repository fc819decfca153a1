"""What a model remembers of the order of its rows."""

from typing import NamedTuple

#: In these, several of the distinct times may share a period, as those of firms that report on different days do.
SHARED_UNITS = ("calendar month", "calendar week", "calendar day")
UNITS = ("number", "month", "day", "distinct", *SHARED_UNITS)


class Calendar(NamedTuple):
    """A period is `step` of the unit."""

    unit: str
    step: int


class Order(NamedTuple):
    #: Without it, rows are taken as they come.
    time: str | None = None
    #: The columns whose combinations are the series.
    series: tuple[str, ...] = ()
    #: Known once a model with lags has seen its times.
    calendar: Calendar | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return self.series if self.time is None else (self.time, *self.series)


UNORDERED = Order()
