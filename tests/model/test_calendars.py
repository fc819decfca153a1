"""Dates that nearly follow a calendar, and numbers that spell dates. Each is held against periods counted by hand."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import betahat as bh

MONTHS = pd.date_range("2005-01-01", periods=60, freq="MS")
FRIDAYS = pd.date_range("2021-01-08", periods=60, freq="W-FRI")
KEPT = np.r_[0:20, 32:60]


def moved(dates, days):
    return dates + pd.to_timedelta(np.resize(days, len(dates)), "D")


def spelled(dates, form):
    return dates.strftime(form).astype(int)


def rows_at(times, kept=KEPT, seed=0):
    x, y = np.random.default_rng(seed).normal(size=(2, len(kept)))
    return pd.DataFrame({"x": x, "y": y, "t": times[kept], "number": kept})


def assert_as_numbered(data, source=None, **options):
    fit = bh.ols("y ~ lag(x)", data if source is None else source, time="t", vcov=bh.HAC(2), **options)
    expected = bh.ols("y ~ lag(x)", data, time="number", vcov=bh.HAC(2), **options)
    assert fit.nobs == expected.nobs
    np.testing.assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-12)
    return fit


def every(step, **options):
    return pd.date_range("1960-01-01", periods=60, freq=step, **options)


@pytest.mark.parametrize(
    ("times", "rule"),
    [
        (every("BME"), "is 1 month"),
        (every("BMS", tz="Asia/Tokyo"), "is 1 month"),
        (every("WOM-3FRI"), "is 1 month"),
        (every("ME") + pd.offsets.BDay(0), "is 1 month"),
        (every("BME") + pd.to_timedelta(np.arange(60) % 4, "h"), "is 1 month"),
        (every("BQE"), "is 1 quarter"),
        (every("BQS"), "is 1 quarter"),
        (every("BYE"), "is 1 year"),
        (every("BYS"), "is 1 year"),
        (moved(FRIDAYS, [-1, 0, 0, 0, 0, 3, 0]), "is 1 week"),
        (every("4W"), "is 4 weeks"),
        (spelled(MONTHS, "%Y%m"), "read as yyyymm, is 1 month"),
        (spelled(MONTHS, "%Y%m").astype(float), "read as yyyymm, is 1 month"),
        (spelled(every("QE"), "%Y%m"), "read as yyyymm, is 1 quarter"),
        (10 * every("QE").year + every("QE").quarter, "read as yyyyq, is 1 quarter"),
        (spelled(every("BME"), "%Y%m%d"), "read as yyyymmdd, is 1 month"),
        (spelled(FRIDAYS, "%Y%m%d"), "read as yyyymmdd, is 1 week"),
        (1950 + np.arange(60), "t is a step of 1"),
        (20_001 + np.arange(60), "t is a step of 1"),
        (20_001 + 10 * np.arange(60), "t is a step of 10"),
        (200_001 + np.arange(60), "t is a step of 1"),
    ],
)
def test_lags_stop_at_a_gap_and_a_saved_model_keeps_the_calendar(times, rule, tmp_path):
    data = rows_at(times)
    fit = assert_as_numbered(data)
    assert fit.nobs == len(data) - 2
    assert any(f"{rule}, so there are gaps: no rows for 12 periods" in note for note in fit.notes)
    fit.save(tmp_path / "model.json")
    new = rows_at(times, np.array([11, 12, 14]))
    intercept, slope = fit.coef
    np.testing.assert_allclose(
        bh.load(tmp_path / "model.json").predict(new), [np.nan, intercept + slope * new.x[0], np.nan]
    )


@pytest.mark.parametrize("form", [None, "%Y%m%d"])
@pytest.mark.parametrize(
    "days", [pd.bdate_range("2023-12-01", periods=60), MONTHS[:20].repeat(3) + pd.to_timedelta([0, 1, 2] * 20, "D")]
)
def test_trading_days_are_distinct_times(days, form):
    firms = pd.concat([rows_at(spelled(days, form) if form else days, seed=k).assign(firm=k) for k in range(3)])
    fit = bh.ols("y ~ lag(x)", firms, time="t", panel="firm")
    assert fit.nobs == len(firms) - 3 and "48 distinct values" in fit.notes[-1]


@pytest.mark.parametrize("kind", ["frame", "shuffled", "file"])
@pytest.mark.parametrize(
    ("calendars", "rule"),
    [
        ([every("BME"), every("ME"), moved(every("MS"), [14])], "1 calendar month"),
        ([moved(every("QS"), [24, 30, 21]), moved(every("QS"), [40, 33])], "1 calendar quarter"),
        ([every("BYE"), every("BYE-JUN")], "1 calendar year"),
        ([FRIDAYS, moved(FRIDAYS, [-2])], "1 calendar week"),
        ([moved(every("2YS"), [40, 200, 90]), moved(every("2YS"), [150, 100])], "24 calendar months"),
        ([moved(every("10D"), [start]) for start in (0, 1, 2)], "10 calendar days"),
        ([moved(every("14D"), [start]) for start in (0, 7)], "14 calendar days"),
        ([moved(every("28D"), [start]) for start in (0, 11)], "28 calendar days"),
        ([spelled(every("BME"), "%Y%m%d"), spelled(every("ME"), "%Y%m%d")], "1 calendar month"),
    ],
)
def test_firms_that_report_on_different_days_share_a_calendar(calendars, rule, kind, tmp_path):
    data = pd.concat([rows_at(times, seed=k).assign(firm=k) for k, times in enumerate(calendars)], ignore_index=True)
    data.to_csv(tmp_path / "firms.csv", index=False)
    source = {"frame": data, "shuffled": data.sample(frac=1, random_state=0), "file": tmp_path / "firms.csv"}[kind]
    fit = assert_as_numbered(data, source, panel="firm")
    assert any(f"is {rule}, so there are gaps: no rows for " in note for note in fit.notes)
    fit.save(tmp_path / "model.json")
    np.testing.assert_allclose(bh.load(tmp_path / "model.json").predict(data), fit.predict(data))
    assert np.isnan(fit.predict(data)).sum() == 2 * len(calendars)
    errors = [
        bh.ols("y ~ x", rows, time=time, panel="firm", vcov=bh.DriscollKraay(2)).se
        for rows, time in ((source, "t"), (data, "number"))
    ]
    np.testing.assert_allclose(*errors, rtol=1e-10)


@pytest.mark.parametrize(
    "codes",
    [
        [20232, 20233, 20234, 20241, 20242],
        [10 * year + half for year in range(2010, 2020) for half in (1, 2)],
        [100 * year + quarter for year in range(2010, 2020) for quarter in (1, 2, 3, 4)],
        [202350, 202351, 202352, 202401, 202402],
        [2023363, 2023364, 2023365, 2024001, 2024002],
        [231229, 231230, 231231, 240101, 240102],
        [202350, 202351, 202402, 202403],
        [191101, 191201, 200101, 200201],
    ],
)
def test_codes_that_could_be_read_two_ways_are_refused(codes):
    with pytest.raises(bh.DataError, match=r"'t' goes from \d+ to \d+, which may be .* Convert it to dates"):
        bh.ols("y ~ lag(x)", rows_at(np.array(codes), np.arange(len(codes))), time="t")
    with pytest.raises(bh.DataError, match="Convert it to dates"):
        bh.ols_rolling("y ~ x", rows_at(np.array(codes), np.arange(len(codes))), "6mo", time="t")


@pytest.mark.parametrize(("worth", "count"), [(10, 2), (100, 4), (100, 12), (100, 52)])
def test_a_window_of_whole_years_needs_no_reading_of_the_codes(worth, count):
    codes = np.array([worth * year + part + 1 for year in range(2010, 2016) for part in range(count)])
    fits = bh.ols_rolling("y ~ x", rows_at(codes, np.arange(len(codes))), str(2 * worth), time="t")
    assert set(fits.nobs[2 * count :]) == {2 * count}


def test_a_missed_visit_is_a_gap_although_no_month_is_empty():
    visits = pd.date_range("2021-02-03", periods=7, freq="28D")
    patients = [rows_at(moved(visits, [k]), np.array([0, 1, 3, 4, 5, 6]), seed=k).assign(firm=k) for k in range(3)]
    assert assert_as_numbered(pd.concat(patients), panel="firm").nobs == 12


def test_meetings_on_one_weekday_are_not_a_weekly_series():
    meetings = pd.Timestamp(2023, 2, 1) + pd.to_timedelta(np.cumsum([0, 7, 6, 6, 6, 8, 6, 6]), "W")
    assert assert_as_numbered(rows_at(meetings, np.arange(8))).nobs == 7


def test_a_model_of_plain_numbers_refuses_codes_that_cross_a_year():
    codes = spelled(MONTHS, "%Y%m")
    fit = bh.ols("y ~ lag(x)", rows_at(codes, np.arange(12)), time="t")
    with pytest.raises(bh.DataError, match="fit again with dates"):
        fit.predict(rows_at(codes, np.arange(10, 14)))


@pytest.mark.parametrize(
    ("times", "rows"),
    [
        (every("BME"), 12),
        (every("BMS", tz="America/New_York"), 12),
        (every("WOM-3FRI"), 12),
        (every("BQE"), 4),
        (spelled(MONTHS, "%Y%m"), 12),
        (spelled(every("BME"), "%Y%m%d"), 12),
    ],
)
def test_a_window_of_a_year_holds_a_year_of_rows(times, rows):
    data = rows_at(times, np.arange(60))
    for source in data, pl.from_pandas(data):
        fits = bh.ols_rolling("y ~ x", source, "12mo", time="t")
        np.testing.assert_allclose(fits.coef[rows:], bh.ols_rolling("y ~ x", data, rows).coef[rows:], rtol=1e-12)


def test_each_group_has_windows_on_its_own_calendar():
    calendars = every("BME"), every("BMS"), every("4W")
    data = pd.concat([rows_at(times, np.arange(60)).assign(firm=k) for k, times in enumerate(calendars)])
    counts = bh.ols_rolling("y ~ x", data, "12mo", time="t", by="firm").nobs.reshape(3, 60)[:, 14:]
    assert [set(each) for each in counts] == [{12}, {12}, {14}]


def test_a_window_in_the_units_of_a_code_is_refused():
    with pytest.raises(bh.UsageError, match=r"yyyymm.*'12mo'"):
        bh.ols_rolling("y ~ x", rows_at(spelled(MONTHS, "%Y%m")), "12", time="t")
