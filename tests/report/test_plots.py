"""What the figures hold, against statsmodels and plain NumPy."""

import subprocess
import sys
import tracemalloc
from functools import reduce
from operator import add
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy.stats import norm
from support import ROOT, quietly, trap

import betahat as bh
from betahat.report.plots.cloud import Cloud
from betahat.report.plots.kinds import KINDS
from betahat.report.plots.quantiles import _envelope

PENGUINS = ROOT / "examples" / "penguins.csv"
PNG = b"\x89PNG"
#: The others need a certain kind of term.
FOR_ANY_FIT = [kind for kind in KINDS if kind not in ("event", "effect")]


def sample(rows=30, seed=0):
    random = np.random.default_rng(seed)
    x, z, noise = random.normal(size=(3, rows))
    columns = {"x": x, "z": z, "y": 1 + 2 * x - z + noise, "g": np.resize(["a", "b", "c"], rows)}
    return pd.DataFrame({**columns, "w": random.uniform(0.5, 3, rows), "n": random.integers(1, 4, rows)})


def points(axes):
    return np.asarray(next(c for c in axes.collections if isinstance(c, PathCollection)).get_offsets()).T


def marked(axes, gid):
    return [artist for artist in axes.get_children() if artist.get_gid() == gid]


def texts(axes):
    return [text.get_text() for text in axes.texts]


@pytest.mark.parametrize("weighted", [False, True])
def test_curve_and_bands(weighted):
    data = sample().assign(y=lambda d: np.exp(d.y), w=lambda d: d.w * 1e3 if weighted else 1.0)
    fit = bh.ols("log(y) ~ x + x^2 + g", data, weights="w" if weighted else None)
    oracle = smf.wls("np.log(y) ~ x + I(x**2) + g", data, weights=data.w).fit()
    (axes,) = fit.plot(level=0.9).axes
    assert_allclose(points(axes), [data.x, np.log(data.y)])
    assert not marked(axes, "prediction")
    for k, level in enumerate("abc"):
        x, middle = marked(axes, "fit")[k].get_data()
        assert (x[0], x[-1]) == (data.x[data.g == level].min(), data.x[data.g == level].max())
        new = pd.DataFrame({"x": x, "g": level})
        table = oracle.get_prediction(new, weights=np.ones(len(x))).summary_frame(0.1)
        assert_allclose(middle, table["mean"])
        band = marked(axes, "confidence")[k].get_paths()[0].vertices[:, 1]
        assert_allclose(np.unique(band), np.unique([table.mean_ci_lower, table.mean_ci_upper]))


def test_one_line_has_its_equation_and_a_prediction_band():
    data = sample()
    (axes,) = bh.ols("y ~ x", data).plot().axes
    oracle = smf.ols("y ~ x", data).fit()
    table = oracle.get_prediction(pd.DataFrame({"x": marked(axes, "fit")[0].get_xdata()})).summary_frame()
    assert_allclose([line.get_ydata() for line in marked(axes, "prediction")], [table.obs_ci_lower, table.obs_ci_upper])
    assert f"+ {oracle.params['x']:.4g}·x,  R² = {oracle.rsquared:.4f}" in axes.get_title("left")
    assert not marked(bh.ols("y ~ x", data, weights="w").plot().axes[0], "prediction")


def test_the_legend_names_the_factor():
    assert bh.ols("y ~ x + C(n)", sample()).plot().axes[0].get_legend().get_title().get_text() == "n"


def test_known_errors_are_drawn_as_bars():
    data = sample().assign(w=lambda d: d.w * 1e-3)
    (axes,) = bh.ols("y ~ x", data, sigma="w").plot().axes
    bars = np.array(marked(axes, "errors")[0].get_segments())[..., 1]
    assert_allclose(bars.T, [data.y - data.w, data.y + data.w])
    assert not marked(axes, "prediction")


def test_wild_weights_leave_every_point_legible():
    data = sample().assign(w=np.logspace(-6, 3, 30))
    areas = bh.ols("y ~ x", data, weights="w").plot().axes[0].collections[0].get_sizes()
    assert (np.diff(areas) > 0).all() and areas[0] > 8 and areas[-1] < 70


def test_the_envelope_holds_a_normal_samples_extremes():
    _, low, high = _envelope(20, norm.ppf([0.5 / 20, 19.5 / 20]), 0.9)
    # The greatest of 20 is below t with probability Φ(t)²⁰.
    assert_allclose(norm.cdf([low[-1], high[-1]]) ** 20, [0.05, 0.95])
    assert_allclose(low, -high[::-1])


def test_plots_go_on_the_users_axes():
    fit, figure = bh.ols("y ~ x", sample()), Figure()
    grid = figure.subplots(3, 2)
    assert fit.plot(ax=grid[0, 0]) is fit.plot("residuals", ax=grid[1:]) is figure
    assert [bool(axes.collections) for axes in figure.axes] == [True, False, True, True, True, True]
    assert not figure.get_supxlabel()
    for wrong, message in (grid[0, 1], "4 panels"), (figure, "must be a matplotlib Axes"):
        with pytest.raises(bh.UsageError, match=message):
            fit.plot("residuals", ax=wrong)


def test_the_band_follows_a_robust_covariance():
    data = sample()
    (axes,) = bh.ols("y ~ x", data, vcov="HC3").plot().axes
    oracle = smf.ols("y ~ x", data).fit(cov_type="HC3", use_t=True)
    expected = oracle.get_prediction(pd.DataFrame({"x": marked(axes, "fit")[0].get_xdata()})).conf_int()
    assert_allclose(np.unique(marked(axes, "confidence")[0].get_paths()[0].vertices[:, 1]), np.unique(expected))


def test_factors_alone_give_group_means():
    data = sample().assign(year=lambda d: 2000 + d.n)
    (axes,) = bh.ols("y ~ C(year)", data).plot().axes
    assert_allclose(marked(axes, "fit")[0].get_ydata(), data.groupby("year").y.mean())
    bars = np.array(marked(axes, "confidence")[0].get_segments())[..., 1]
    assert_allclose(bars, smf.ols("y ~ 0 + C(year)", data).fit().conf_int())
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2001", "2002", "2003"]


def test_several_predictors_give_observed_against_fitted():
    data = sample()
    (axes,) = bh.ols("y ~ x + z", data).plot().axes
    assert_allclose(points(axes), [smf.ols("y ~ x + z", data).fit().fittedvalues, data.y])


def test_dates_are_shown_as_dates():
    data = sample().assign(day=pd.date_range("2021-01-01", periods=30, freq="90D"))
    (axes,) = bh.ols("y ~ day", data).plot().axes
    assert "2024" in [label.get_text() for label in axes.get_xticklabels()]
    x, line = marked(axes, "fit")[0].get_data()
    assert_allclose(line, np.polyval(np.polyfit(18628 + 90 * np.arange(30), data.y, 1), x))


def test_dates_near_1970_and_long_durations_are_not_mistaken_for_each_other():
    data = sample().assign(
        day=pd.date_range("1969-01-01", periods=30, freq="30D"), age=pd.to_timedelta(range(9000, 9030), "D")
    )
    assert "1970" in [label.get_text() for label in bh.ols("y ~ day", data).plot().axes[0].get_xticklabels()]
    assert bh.ols("y ~ age", data).plot().axes[0].get_xlabel() == "age (days)"


@given(seed=st.integers(0, 99))
def test_residual_panels(seed):
    data = sample(seed=seed)
    data.loc[seed % 30, "x"] = np.nan
    data.index = [f"r{k}" for k in range(30)]
    axes = bh.ols("y ~ x + g", data, weights="w").plot("residuals").axes
    used = data.dropna()
    fit = smf.wls("y ~ x + g", used, weights=used.w).fit()
    hat = (np.linalg.qr(fit.model.wexog)[0] ** 2).sum(1)
    standard = fit.wresid / np.sqrt(fit.scale * (1 - hat))
    assert_allclose(points(axes[0]), [fit.fittedvalues, fit.wresid])
    assert_allclose(points(axes[1]), [norm.ppf((np.arange(29) + 0.5) / 29), np.sort(standard)])
    assert_allclose(points(axes[2]), [fit.fittedvalues, np.sqrt(np.abs(standard))])
    assert_allclose(points(axes[3]), [hat, standard])
    assert texts(axes[0]) == texts(axes[1]) == list(standard.abs().nlargest(3).index)
    assert texts(axes[3])[-3:] == list((standard**2 * hat / (1 - hat)).nlargest(3).index)


def test_the_text_and_the_plots_give_a_row_one_name(tmp_path):
    data = sample().set_index(np.arange(100, 130))
    data.loc[107, "y"] = 50
    data.to_csv(tmp_path / "data.csv", index=False)
    for source, name, words in (data, "107", "index is 107."), (tmp_path / "data.csv", "7", "row 7 (counting from 0)"):
        fit = bh.ols("y ~ x", source)
        assert words in fit.outlier_test().note and name in texts(fit.plot("residuals").axes[3])


def test_frequencies_equal_repeated_rows():
    data = sample()
    counted = bh.ols("y ~ x", data, freq="n").plot("residuals").axes
    repeated = bh.ols("y ~ x", data.loc[data.index.repeat(data.n)]).plot("residuals").axes
    assert_allclose(points(counted[1]), points(repeated[1]))
    assert_allclose(np.repeat(points(counted[3]), data.n, 1), points(repeated[3]))


@pytest.mark.parametrize("unit", [1.0, 1e150])
def test_partial_regression(unit):
    data = sample()
    fit = bh.ols("y ~ x + z + g", data.assign(z=data.z * unit), weights="w")
    (axes,) = fit.plot("partial", terms="z").axes
    z, y = (smf.wls(f"{name} ~ x + g", data, weights=data.w).fit().resid for name in "zy")
    assert_allclose(points(axes), [z * unit, y])
    assert len(fit.plot("partial", terms=["g", "x"]).axes) == 3
    band = marked(axes, "confidence")[0].get_paths()[0].vertices
    slopes = [y / x * unit for x, y in band if x]
    assert_allclose(
        [min(slopes), max(slopes)], smf.wls("y ~ x + z + g", data, weights=data.w).fit().conf_int().loc["z"]
    )
    pull = (data.w * z * smf.wls("y ~ x + z + g", data, weights=data.w).fit().resid).abs()
    assert texts(axes) == list(map(str, pull.nlargest(2).index))


def test_coefficients_and_intervals():
    data = sample()
    (axes,) = bh.ols("y ~ x + z", data).plot("coefficients", level=0.8).axes
    oracle = smf.ols("y ~ x + z", data).fit()
    assert_allclose(points(axes)[0], oracle.params[1:])
    assert_allclose(np.array(axes.collections[0].get_segments())[..., 0], oracle.conf_int(0.2)[1:])
    assert [label.get_text() for label in axes.get_yticklabels()] == ["x", "z"]


def test_squares_are_square_and_have_the_residuals_as_sides():
    figure = bh.ols(X=[0, 100, 200], y=[0, 1, 3]).plot("squares")
    figure.draw_without_rendering()
    (axes,) = figure.axes
    corners = [path.vertices[:4] for path in marked(axes, "squares")[0].get_paths()]
    assert_allclose([np.ptp(each[:, 1]) for each in corners], [1 / 6, 1 / 3, 1 / 6])
    assert_allclose(*np.array([np.ptp(axes.transData.transform(each), axis=0) for each in corners]).T)


def test_coefficients_that_are_not_identified_are_marked():
    fit = quietly(bh.ols, "y ~ x + z + total + w", sample().assign(total=lambda d: d.x + d.z))
    (axes,) = fit.plot("coefficients").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["x (!)", "z (!)", "total (!)", "w"]
    partial = fit.plot("partial")
    assert len(partial.axes) == 1
    assert "not drawn: x, z, total" in partial.caption
    with pytest.raises(bh.UsageError, match="no identified coefficient"):
        fit.plot("partial", terms="total")


def test_leverage_one_and_exact_fits_say_what_is_left_out():
    data = sample().assign(alone=np.arange(30) == 4)
    figure = bh.ols("y ~ x + alone", data).plot("residuals")
    assert "leverage 1 (1)" in figure.caption
    assert points(figure.axes[3]).shape == (2, 29)
    exact = bh.ols(X=[0.1, 0.2, 0.3, 0.7], y=[0.3, 0.6, 0.9, 2.1]).plot("residuals")
    assert not points(exact.axes[0])[1].any()
    assert "exact" in texts(exact.axes[1])[0]


AWKWARD = {
    "file": lambda: bh.ols("body_mass_g ~ ns(flipper_length_mm, df=3) * sex", PENGUINS),
    "clustered": lambda: bh.ols("y ~ x", sample(), vcov=bh.Cluster("g", kind="CR2")),
    "intercept only": lambda: bh.ols("y ~ 1", sample(4000)),
    "no intercept": lambda: bh.ols("y ~ 0 + x", sample(), freq="n", weights="w", offset="z"),
    "no df": lambda: bh.ols(X=[1, 2], y=[1, 5]),
    "constant y": lambda: bh.ols(X=np.arange(4000), y=np.ones(4000)),
    "pole": lambda: bh.ols("y ~ I(1/x)", {"x": [-1, 1, 2, 198], "y": [1, 2, 4, 3]}),
    "empty cells": lambda: quietly(bh.ols, "y ~ g * h", sample().assign(h=lambda d: d.g.where(d.x > 0, "a"))),
    "compared text": lambda: bh.ols("y ~ I(g == 'a')", sample()),
    "wide": lambda: bh.ols(X=np.random.default_rng(0).normal(size=(200, 120)), y=sample(200).y),
    "seconds": lambda: bh.ols("{} ~ {}".format(*trap("epoch_seconds").columns[:2]), trap("epoch_seconds")),
}


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.filterwarnings("error")
def test_awkward_fits_are_drawn(case):
    fit = AWKWARD[case]()
    for kind in FOR_ANY_FIT:
        assert fit.plot(kind)._repr_png_().startswith(PNG)


def test_names_are_not_read_as_mathematics():
    name, level = r"<b>$x_1 & 5% \no$", r"_$\nor$"
    data = sample().rename(columns={"x": name}).replace({"g": {"a": level}}).set_index(pd.Index([name] * 30))
    fit = bh.ols(f"y ~ 0 + `{name}` + g", data)
    for kind in FOR_ANY_FIT:
        figure = fit.plot(kind)
        figure.draw_without_rendering()  # Mathtext would fail on the unknown commands.
        assert any(name in text.get_text() for text in figure.findobj(Text))
    assert level in [text.get_text() for text in fit.plot().axes[0].get_legend().get_texts()]


def test_many_rows_are_binned_in_bounded_memory_and_outliers_kept():
    rows, random = 1_500_000, np.random.default_rng(0)
    x, y = random.normal(size=(2, rows))
    y[123_456] = 40
    fit = bh.ols(X=x, y=y, threads=1)
    (axes,) = fit.plot().axes
    mesh = next(c for c in axes.collections if isinstance(c, QuadMesh)).get_array()
    assert rows - 2 * len(points(axes).T) <= mesh.sum() <= rows - len(points(axes).T)
    assert_allclose(points(axes)[:, points(axes)[1].argmax()], [x[123_456], 40])
    tracemalloc.start()
    panels = fit.plot("residuals").axes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes
    assert texts(panels[0])[0] == "123456"
    normal, found = points(panels[1])
    resid = y - np.polyval(np.polyfit(x, y, 1), x)
    expected = np.quantile(resid / resid.std(), norm.cdf(normal), method="hazen")
    assert_allclose(found, expected, atol=0.005)


def test_cells_stay_visible_when_leverage_hardly_varies():
    axes = bh.ols("y ~ g", sample(5000)).plot("residuals").axes[3]
    edges = next(c for c in axes.collections if isinstance(c, QuadMesh)).get_coordinates()[0, :, 0]
    assert (edges[1] - edges[0]) / np.ptp(axes.get_xlim()) > 1 / 250


@given(seed=st.integers(0, 999), offset=st.sampled_from([0, -3, 1e9]), whole=st.booleans())
def test_a_cloud_is_the_histogram_however_it_was_batched(seed, offset, whole):
    random = np.random.default_rng(seed)
    x, y = np.sort(random.standard_t(3, 8000)) + offset, random.lognormal(size=8000)
    x = x.round() if whole else x
    parts = np.split(np.arange(8000), np.sort(random.integers(0, 8000, 4)))
    batches = [(SimpleNamespace(used=np.ones(len(k), bool), weights=None, freq=None), x[k], y[k]) for k in parts]
    cloud = reduce(add, (Cloud.of(*batch) for batch in batches))
    sides, first, shape = cloud.grid()
    expected = np.histogram2d(x, y, [(first[k] + np.arange(shape[k] + 1)) * sides[k] for k in range(2)])[0]
    assert np.array_equal(np.bincount(cloud.located()[0], cloud.counts, shape.prod()), expected.ravel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "qq"}, "'residuals'"),
        ({"level": 95}, "between 0 and 1"),
        ({"terms": "x"}, "Leave it out"),
        ({"kind": "partial", "terms": "xx"}, "Did you mean 'x'"),
        ({"kind": "coefficients", "terms": [1]}, "name of a coefficient"),
        ({"data": sample(seed=1)}, "have changed"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("y ~ x", sample()).plot(**options)


def test_a_fit_without_rows_takes_data():
    data = sample()
    fit = bh.ols("y ~ x", iter([data]))
    assert len(fit.plot("coefficients").axes) == 1
    with pytest.raises(bh.UsageError, match="data="):
        fit.plot()
    assert_allclose(points(fit.plot(data=data).axes[0]), [data.x, data.y])


def test_matplotlib_waits_for_a_plot_and_pyplot_is_never_loaded():
    script = """
import sys, betahat as bh
fit = bh.ols(X=[0, 1, 2], y=[0, 1, 3])
assert "matplotlib" not in sys.modules
fit.plot()._repr_png_()
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_small_coefficients_interval_can_be_read():
    data = sample().assign(x=lambda d: 1000 * d.x)
    (axes,) = bh.ols("y ~ x + z", data).plot("coefficients").axes
    shown = [float(part.strip("[],")) for part in axes.texts[0].get_text().split()]
    oracle = smf.ols("y ~ x + z", data).fit()
    assert_allclose(shown, [oracle.params["x"], *oracle.conf_int().loc["x"]], rtol=5e-4)


def test_the_event_plot_names_every_level_that_is_a_word():
    jobs = ["management", "office", "sales", "services", "technical", "worker"]
    (axes,) = bh.ols("y ~ i(job, ref='worker')", sample().assign(job=np.resize(jobs, 30))).plot("event").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == jobs


def test_a_curve_does_not_hide_its_few_points():
    (axes,) = bh.ols("signal ~ conc + conc^2", ROOT / "examples" / "standards.csv", weights="1 / conc^2").plot().axes
    assert axes.collections[0].zorder > max(line.zorder for line in axes.lines)
