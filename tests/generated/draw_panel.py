"""Gives a case series and periods, a term with lags, and perhaps i(). The oracle gets the term as a plain column."""

from collections import Counter
from dataclasses import replace
from datetime import date, timedelta

import numpy as np

from .case import Column, Numeric, Table

#: Each term, from a function that gives the column so many periods earlier.
LAGGED = {
    "lag(moved)": lambda at: at(1),
    "lag(moved, 2)": lambda at: at(2),
    "lead(moved)": lambda at: at(-1),
    "diff(moved)": lambda at: at(0) - at(1),
    "lag(diff(log(moved)))": lambda at: np.log(at(1) / at(2)),
    "sqrt(lead(diff(moved, 2))^2)": lambda at: abs(at(-1) - at(1)),
}


def last_business_day(months):
    following = (np.datetime64("2019-08") + months).astype("M8[D]")
    return np.busday_offset(following - 1, 0, roll="backward").item()


def spelled(day, form):
    return int(day.strftime(form))


#: The time of a series in a period.
CALENDARS = [
    lambda series, period: 1990 + period,
    lambda series, period: 1990 + 5 * period,
    lambda series, period: last_business_day(period),
    lambda series, period: last_business_day(3 * period),
    lambda series, period: date(2019, 11, 1) + timedelta(7 * period - (period % 7 == 3)),
    lambda series, period: spelled(last_business_day(period), "%Y%m"),
    lambda series, period: spelled(last_business_day(period), "%Y%m%d"),
    lambda series, period: 10 * (2010 + period // 4) + period % 4 + 1,
    lambda series, period: last_business_day(period) - timedelta(15 * series),
    lambda series, period: date(2019, 11, 1) + timedelta(28 * period + 11 * series),
]
#: Fewer rows may not show their calendar, and are counted in years.
FEWEST_DATED = 24


def draw_places(rng, height):
    """Each row's series and period, with gaps, in one of the orders that are read differently."""
    latest, places = Counter(), []
    for _ in range(height):
        series = rng.randrange(2)
        latest[series] += 2 if rng.random() < 0.08 else 1
        places.append((series, latest[series]))
    return sorted(places, key=rng.choice([lambda place: place, lambda place: place[1], lambda _: rng.random()]))


def as_panel(rng, case):
    height, text = case.table.height, rng.choice(list(LAGGED))
    calendar = rng.choice(CALENDARS if height >= FEWEST_DATED else CALENDARS[:2])
    places, moved = draw_places(rng, height), [rng.uniform(1, 9) for _ in range(height)]
    known = dict(zip(places, moved, strict=True))
    values = LAGGED[text](lambda k: np.array([known.get((series, period - k), np.nan) for series, period in places]))
    times = [calendar(*place) for place in places]
    table = case.table | {
        "series": Column([f"s{series}" for series, _ in places], "text"),
        "period": Column(times, "date" if isinstance(times[0], date) else "int"),
        "period_number": Column([period for _, period in places], "int"),
        "moved": Column(moved, "float64"),
        "phase": Column([row % 4 for row in range(height)], "int"),
        "answer": Column([None if np.isnan(value) else value for value in values.tolist()], "float64"),
    }
    added = {text: Numeric(text, ("answer",), lambda rows, _: rows["answer"].numbers())}
    if rng.random() < 0.5:
        indicators = Numeric("phase", ("phase",), lambda rows, _: rows["phase"].numbers()[:, None] == [1, 2])
        added["i(phase, ref=[0, 3])"] = indicators
    terms = (*case.formula.terms, *((variable,) for variable in added.values()))
    formula = replace(case.formula, terms=terms, written=" + ".join([case.formula.written, *added]))
    order = {"time": "period", "panel": "series"}
    vcov = replace(case.vcov, settings=case.vcov.settings | order) if case.vcov.kind == "HAC" else case.vcov
    table = Table(table)
    return replace(case, table=table, new=table, formula=formula, options=case.options | order, vcov=vcov)
