"""The bands, names and contours of the residual plots, and the report's plots for failed checks."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import betahat as bh
from betahat.report.plots.check_plots import lag_plot, overlap_plot
from betahat.report.plots.cloud import Cloud
from betahat.report.plots.quantiles import draw_quantiles


def test_the_envelope_holds_the_tails_as_often_as_it_says():
    axes, inside = Figure().subplots(), []
    for sample in np.random.default_rng(0).normal(size=(500, 40)):
        normal, values = draw_quantiles(axes, Cloud.of_points(np.arcsinh(sample), 0 * sample), 0.8)
        band = axes.collections[-1].get_paths()[0]
        inside.append(band.contains_points(np.column_stack([normal, values])[[1, 2, -3, -2]]))
    assert np.mean(inside) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("unit", [1, 1e200])
def test_the_trends_band_holds_a_flat_mean_as_often_as_it_says(unit):
    samples = np.random.default_rng(0).normal(size=(300, 2, 100))
    _, mean, margin = np.stack([Cloud.of_points(x, unit * y).trend(0.9) for x, y in samples], 1)
    assert np.mean(np.abs(mean) < margin) == pytest.approx(0.9, abs=0.03)


def test_names_of_neighbouring_rows_cover_neither_each_other_nor_their_rings():
    x, y = np.random.default_rng(0).normal(size=(2, 200))
    x[:3], y[:3] = [0, 0.1, 0.2], [9, 8.9, 9.1]
    figure = bh.ols("y ~ x", pd.DataFrame({"x": x, "y": y}, [f"sample {k}" for k in range(200)])).plot("residuals")
    figure.draw_without_rendering()
    for axes in figure.axes:
        names = [text for text in axes.texts if text.get_text().startswith("sample")]
        boxes = [Text.get_window_extent(name) for name in names]
        assert len(names) == 3
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
        assert not any(box.count_contains(axes.transData.transform([name.xy for name in names])) for box in boxes)


def test_a_point_with_cooks_distance_lies_on_that_contour():
    x, y = np.random.default_rng(0).normal(size=(2, 8))
    contours = [line for line in bh.ols(X=x, y=y).plot("residuals").axes[3].lines if line.get_gid() == "cook"]
    distances = [standard**2 * hat / (1 - hat) / 2 for hat, standard in (line.get_data() for line in contours)]
    assert set(np.round(distances, 9).ravel()) == {0.5, 1}


def test_a_balanced_design_is_drawn_in_order_since_its_leverage_is_constant():
    data = pd.DataFrame({"g": np.resize(["a", "b", "c"], 12), "y": np.random.default_rng(0).normal(size=12)})
    axes = bh.ols("y ~ g", data).plot("residuals").axes[3]
    resid = data.y - data.groupby("g").y.transform("mean")
    assert "every leverage is 0.25" in axes.get_title("left")
    assert_allclose(axes.collections[0].get_offsets().T, [range(12), resid / np.sqrt(resid @ resid / 9 * 0.75)])


def test_the_lag_plot_pairs_rows_as_the_tests_do():
    data = pd.DataFrame({"id": [1, 2, 1, 2, 1, 2], "t": [2, 1, 1, 2, 4, 3], "y": [1.0, -2, 3, -4, 2, 0]})
    scale = np.sqrt(np.mean(data.y**2))

    def pairs(source, **options):
        (axes,) = lag_plot(bh.ols("y ~ 1", source, **options)._estimates, 0.95).axes
        return scale * axes.collections[0].get_offsets()

    assert_allclose(pairs([data[:2], data[2:]]), np.column_stack([data.y[:-1], data.y[1:]]))
    assert_allclose(pairs(data, time="t", panel="id"), [[3, 1], [-2, -4], [-4, 0]])


def test_overlap_is_drawn_as_the_widening_of_intervals():
    x, noise, z, y = np.random.default_rng(0).normal(size=(4, 30))
    data = pd.DataFrame({"z": z, "x": x, "u": x + noise / 10})
    (axes,) = overlap_plot(bh.ols("y ~ z + x + u", data.assign(y=y))._estimates).axes
    expected = pd.Series(np.diag(np.linalg.inv(data.corr())) ** 0.5, data.columns).sort_values(ascending=False)
    assert [label.get_text() for label in axes.get_yticklabels()] == list(expected.index)
    assert_allclose([bar.get_width() for bar in axes.patches], expected)
