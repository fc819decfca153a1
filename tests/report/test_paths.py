"""The plot of rolling fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import betahat as bh
from betahat.report.plots.paths import coefficient_paths


def series():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 400))
    factors = {name: random.choice(["a", "b"], 400) for name in "gh"}
    firm = np.repeat(np.arange(10), 40)
    keys = {
        "firm": firm,
        "half": np.where(firm < 5, "low", "high"),
        "day": pd.Timestamp(2020, 1, 1) + pd.to_timedelta(firm, "D"),
    }
    return pd.DataFrame({"x": x, "y": y, **factors, **keys})


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_paths_keep_spikes_and_gaps():
    coef = np.zeros((200_000, 2))
    coef[77_777, 0], coef[100_000:120_000, 0], coef[:, 1] = 9, np.nan, np.nan
    x = np.datetime64("2020-01-01T00:00") + np.arange(200_000)
    first, second = coefficient_paths(x, ["$a$", "b"], coef, np.ones_like(coef), x_label="time").axes
    days, values = first.lines[0].get_data()
    assert len(values) <= 3000
    assert np.nanmax(values) == 9
    assert days[np.nanargmax(values)] == pytest.approx(18262 + 77_777 / 1440, abs=0.1)
    assert np.isnan(values).mean() == pytest.approx(0.1, abs=0.002)
    assert "not identified" in second.texts[0].get_text()


@pytest.mark.parametrize("groups", [np.array([7, 3, 7, 3]), ["7", "3", "7", "3"]])
def test_paths_have_a_line_for_each_group(groups):
    coef = np.array([[1.0], [2], [3], [4]])
    figure = coefficient_paths([9, 1, 2, 3], ["a"], coef, 0 * coef, groups)
    (axes,) = figure.axes
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    lines = {label: line.get_xydata().tolist() for label, line in zip(labels, axes.lines[:2], strict=True)}
    assert lines == {"7": [[2, 3], [9, 1]], "3": [[1, 2], [3, 4]]}
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_terms_are_coefficients_or_whole_terms(tmp_path):
    bh.ols_rolling("y ~ x + g * h", series(), window=100).save(tmp_path / "fits.json")
    fits = bh.load(tmp_path / "fits.json")
    assert titles(fits.plot(terms="g")) == ["g[b]"]
    assert titles(fits.plot(terms=["g:h", "Intercept", "h[b]"])) == ["g[b]:h[b]", "Intercept", "h[b]"]


@pytest.mark.parametrize(
    ("by", "groups"), [("firm", 9), ("firm", [9, 9.0]), ("day", "2020-01-10"), (["half", "firm"], ("high", 9))]
)
def test_a_chosen_group_has_its_own_line_and_band(by, groups):
    data = series()
    (axes,) = bh.ols_rolling("y ~ x", data, window=20, by=by).plot(0.9, terms="x", groups=groups).axes
    last = smf.ols("y ~ x", data[-20:]).fit()
    assert len(legend(axes)) == 1
    assert_allclose(axes.lines[0].get_xydata()[-1], [399, last.params["x"]])
    band = axes.collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(band[band[:, 0] == 399, 1]), last.conf_int(0.1).loc["x"])


@pytest.mark.parametrize(
    ("by", "options", "message"),
    [
        (None, {"terms": "xx"}, "Did you mean 'x'"),
        (None, {"terms": []}, "name of a coefficient"),
        (None, {"groups": 1}, "have none"),
        ("half", {"groups": ["low", "top"]}, "no level 'top'"),
        ("firm", {"groups": range(10)}, "1 to 8 groups"),
        (["half", "firm"], {"groups": ["low", 1]}, "a tuple of values"),
        (["half", "firm"], {"groups": ("low", 9)}, "no row is in"),
    ],
)
def test_bad_choices(by, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols_rolling("y ~ x", series(), window=20, by=by).plot(**options)


def test_the_first_fits_of_a_growing_window_do_not_set_the_scale():
    fits = bh.ols_rolling("y ~ x", series(), window=None)
    figure, intervals = fits.plot(terms="x"), fits.confint()[:, 1]
    low, high = figure.axes[0].get_ylim()
    assert low < intervals[41:].min() < intervals[41:].max() < high
    assert high - low < np.ptp(intervals[2]) / 2
    assert "off the scale" in figure.caption
    assert "off the scale" not in bh.ols_rolling("y ~ x", series(), window=50).plot().caption


def test_years_have_whole_ticks_and_codes_are_drawn_as_dates():
    months = pd.date_range("2020-01-01", periods=20, freq="MS")
    data = series()[:20].assign(year=range(1935, 1955), code=months.strftime("%Y%m").astype(int))
    yearly, monthly = (bh.ols_rolling("y ~ x", data, 8, time=time).plot().axes[0] for time in ("year", "code"))
    assert not (yearly.get_xticks() % 1).any()
    assert_allclose(monthly.lines[0].get_xdata(), (months - pd.Timestamp(1970, 1, 1)).days)


def test_dates_as_keys_are_shown_without_a_time_of_day():
    data = series()[:80]
    windows, groups = bh.ols_rolling("y ~ x", data, 20, by="day"), bh.ols_by("y ~ x", data, by=["half", "day"])
    assert legend(windows.plot().axes[-1]) == ["2020-01-01", "2020-01-02"]
    assert "low, 2020-01-02" in str(bh.table(groups))
    for shown in map(str, [windows, windows.tidy(), groups, groups.glance(), bh.table(groups)]):
        assert "2020-01-02" in shown and "00:00" not in shown
