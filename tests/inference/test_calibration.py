import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import brentq
from scipy.stats import t as student
from support import quietly

import betahat as bh

X = np.arange(1.0, 11)


def standards(seed=0, slope=2.0):
    rng = np.random.default_rng(seed)
    return {"x": X, "y": 1 + slope * X + rng.normal(0, 0.5, 10), "w": rng.uniform(0.5, 2, 10)}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slope", [2.0, -2.0])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_ends_are_where_the_prediction_band_meets_the_reading(seed, slope, intercept, weighted):
    data = standards(seed, slope)
    readings, weights = 1 + slope * 7 + np.array([0.1, -0.2]), np.array([1.0, 3.0 if weighted else 1.0])
    design = np.column_stack([np.ones(10), X])[:, 1 - intercept :]
    theirs = sm.WLS(data["y"], design, data["w"] if weighted else 1.0).fit()
    mean = np.average(readings, weights=weights)

    def gap(x, side):
        row = np.array([1, x])[1 - intercept :]
        spread = np.sqrt(row @ theirs.cov_params() @ row + theirs.scale / weights.sum())
        return row @ theirs.params + side * student.ppf(0.95, theirs.df_resid) * spread - mean

    fit = bh.ols(f"y ~ {int(intercept)} + x", data, weights="w" if weighted else None)
    ours = fit.calibrate(readings, 0.9, weights if weighted else None)
    expected = sorted(brentq(gap, -50, 50, args=(side,)) for side in (-1, 0, 1))
    assert [ours.low, ours.x, ours.high] == pytest.approx(expected, rel=1e-11)
    assert (ours.bounded, ours.extrapolated, ours.notes) == (True, False, ())


def test_standard_error_is_the_textbook_one():
    data = standards()
    slope, intercept = np.polyfit(X, data["y"], 1)
    sigma = np.sqrt(np.sum((data["y"] - intercept - slope * X) ** 2) / 8)
    expected = sigma / slope * np.sqrt(1 + 1 / 10 + (9 - data["y"].mean()) ** 2 / (slope**2 * 82.5))
    assert bh.ols("y ~ x", data).calibrate(9).se == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("shift", "x_unit", "y_unit"), [(1e9, 1, 1), (0, 1e-200, 1), (0, 1e200, 1e200)])
def test_units_do_not_matter(shift, x_unit, y_unit):
    data = standards()
    plain = bh.ols("y ~ x", data).calibrate(9)
    moved = bh.ols("y ~ x", {"x": X * x_unit + shift, "y": data["y"] * y_unit}).calibrate(9 * y_unit)
    assert (moved.low - shift) / x_unit == pytest.approx(plain.low, abs=1e-12 + 3e-16 * shift)


def test_cautions():
    fit = bh.ols("y ~ x", standards())
    with pytest.warns(bh.BetahatWarning, match="outside the calibrated range, 1 to 10"):
        assert fit.calibrate(40).extrapolated
    with pytest.warns(bh.BetahatWarning, match="replicates"):
        fit.calibrate([4, 18])
    with pytest.warns(bh.BetahatWarning, match="unbounded"):
        flat = bh.ols("y ~ x", {"x": [1, 2, 3, 4], "y": [1, 3, 1, 3]}).calibrate(2)
    assert (flat.x, flat.low, flat.high, flat.bounded) == (pytest.approx(2.5), -np.inf, np.inf, False)


def test_a_perfect_line_gives_a_point():
    found = bh.ols("y ~ x", {"x": X, "y": 2 * X}).calibrate(5)
    assert (found.low, found.x, found.high) == (2.5, 2.5, 2.5)


def test_without_rows_the_range_is_not_checked():
    found = bh.ols("y ~ x", iter([standards()])).calibrate(9)
    assert found.extrapolated is None and "not checked" in found.notes[0]


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x + w", "y ~ x + offset(w)", "y ~ x + I(x > 3)"])
def test_only_smooth_curves_in_one_column(formula):
    with pytest.raises(bh.UsageError, match="straight line"):
        bh.ols(formula, standards()).calibrate(9)


@pytest.mark.parametrize(
    "arguments",
    [([], 0.9, 1), (np.nan, 0.9, 1), ("a", 0.9, 1), (9, 95, 1), (9, 0.9, 0), (9, 0.9, [1, 2]), (9,)],
)
def test_bad_arguments(arguments):
    with pytest.raises(bh.UsageError):
        bh.ols("y ~ x", standards(), weights="w").calibrate(*arguments)


def test_an_undefined_interval_has_a_reason():
    data = {"x": [0, 1, 2, 3], "y": [0, 1, 3, 4], "run": [1, 1, 1, 1]}
    with pytest.warns(bh.BetahatWarning, match="interval is undefined"):
        found = bh.ols("y ~ x", data, vcov=bh.Cluster("run")).calibrate(2)
    assert found.x == pytest.approx(1.5)
    assert np.isnan([found.se, found.low, found.high]).all()


def test_absorbed_factors_are_refused_by_name():
    fit = bh.ols("y ~ x | run", {"x": [0, 1, 2, 3], "y": [0, 1, 3, 5], "run": [1, 1, 2, 2]})
    with pytest.raises(bh.UsageError, match="absorbed factors"):
        fit.calibrate(2)


def test_a_date_comes_back_in_days_and_says_so():
    days = np.arange("1970-01-11", "1970-01-15", dtype="datetime64[D]")
    found = bh.ols("y ~ day", {"day": days, "y": [0, 1, 3, 4]}).calibrate(2)
    assert found.x == pytest.approx(11.5)
    assert "in days" in found.notes[0]


def test_series_of_readings_and_weights_are_paired_by_index():
    fit = bh.ols("y ~ x", {"x": [0, 1, 2, 3], "y": [0, 1, 3, 4]})
    readings = pd.Series({"a": 1.9, "b": 2.3})
    assert fit.calibrate(readings, weights=pd.Series({"b": 1, "a": 3})).x == pytest.approx(1.5)
    with pytest.raises(bh.DataError, match="index"):
        fit.calibrate(readings, weights=pd.Series({"c": 1, "a": 3}))


def test_a_reading_that_overflows_is_refused():
    with pytest.raises(bh.UsageError, match="too extreme"):
        bh.ols("y ~ x", {"x": [0, 1, 2, 3], "y": [0, 1, 3, 4]}).calibrate(2, weights=1e-320)


def curved():
    x = np.repeat([0.5, 1, 2, 5, 10, 20], 2)
    return pd.DataFrame({"x": x, "y": (3 * x - 0.04 * x**2) * np.random.default_rng(1).normal(1, 0.02, 12)})


@pytest.mark.parametrize(
    ("formula", "options", "scale"),
    [
        ("y ~ x + x^2", {}, float),
        ("y ~ x + x^2", {"weights": "1 / x^2", "vcov": "HC3"}, float),
        ("y ~ x", {"sigma": "0.05 * x"}, float),
        ("log(y) ~ log(x)", {}, np.log),
        ("I(1 / y) ~ I(1 / x)", {"weights": "x^3"}, np.reciprocal),
        ("I(-y) ~ ns(x, df=2)", {}, np.negative),
    ],
)
def test_curves_meet_their_prediction_bands(formula, options, scale):
    fit, readings = bh.ols(formula, curved(), **options), [4.0, 12.0, 30.0]

    def gap(x, edge, reading):
        return fit.predict({"x": [x]}, "prediction", 0.9)[edge][0] - scale(reading)

    expected = [sorted(brentq(gap, 0.6, 19, (edge, y)) for edge in ("low", "fit", "high")) for y in readings]
    np.testing.assert_allclose(fit.calibrate({"y": readings}, 0.9)[["low", "x", "high"]], expected, 1e-10)
    single = fit.calibrate(12, 0.9)
    assert [single.low, single.x, single.high] == pytest.approx(expected[1], rel=1e-10)


def test_a_table_has_replicates_and_reasons(tmp_path):
    fit = bh.ols("y ~ x + x^2", curved())
    (path := tmp_path / "samples.csv").write_text("id,y\nb,10\n07,99\nb,10.2\nc,\nd,50\n")
    with pytest.warns(bh.BetahatWarning, match="NaN for 2 samples"):
        table = fit.calibrate(path, by="id")
    assert list(zip(table.id, table.n, table.note, strict=True)) == [
        ("b", 2, ""),
        ("07", 1, "never reached"),
        ("c", 0, "no usable reading"),
        ("d", 1, "out of range"),
    ]
    assert table.high[0] == pytest.approx(fit.calibrate([10, 10.2]).high)


def test_recovery_and_detection_limits():
    data = curved()
    fit = bh.ols("y ~ x", data)
    slope, intercept = np.polyfit(data.x, data.y, 1)
    means = data.groupby("x").y.mean()
    np.testing.assert_allclose(fit.calibrate(by="x").recovery, 100 * (means - intercept) / slope / means.index)
    assert fit.detection_limits()[:2] == pytest.approx(np.array([3.3, 10]) * fit.sigma / slope)
    quadratic = bh.ols("y ~ x + x^2", data, weights="1 / x^2")
    assert quadratic.detection_limits(4).lod == pytest.approx(3.3 * quadratic.sigma / 2 / quadratic.coef[1])
    with pytest.raises(bh.UsageError, match="none for a blank"):
        quadratic.detection_limits()
    assert np.isnan(bh.ols("log(y) ~ log(x)", data).detection_limits().lod)


def test_a_curve_that_turns_among_the_standards_is_refused():
    with pytest.raises(bh.UsageError, match="turns or is undefined near x = 4"):
        bh.ols("y ~ x + x^2", {"x": X, "y": (X - 4.5) ** 2 + X % 2}).calibrate(3)


@pytest.mark.parametrize("formula", ["y ~ x + x^2", "log(y) ~ log(x)"])
def test_a_curve_needs_no_rows(formula):
    expected = bh.ols(formula, curved()).calibrate(12)
    found = bh.ols(formula, iter([curved()])).calibrate(12)
    assert (found.low, found.x, found.high) == pytest.approx((expected.low, expected.x, expected.high))


def test_a_steep_curve_is_inverted_far_beyond_its_standards():
    x = np.linspace(0, 3, 12)
    fit = bh.ols("y ~ exp(x)", {"x": x, "y": 2 * np.exp(x) + np.cos(9 * x) / 100})
    sought = np.array([1.5, 40, 150, 300])
    found = fit.calibrate({"y": fit.coef[0] + fit.coef[1] * np.exp(sought)})
    np.testing.assert_allclose(found["x"], sought, 1e-13)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + x^2", {}),
        ("y ~ 0 + x + x^2", {"vcov": "HC3"}),
        ("y ~ x + x^2", {"weights": "1 / x^2"}),
        ("y ~ x + x^2", {"weights": "1 / y^2"}),
        ("log(y) ~ log(x)", {}),
    ],
)
def test_many_samples_get_the_answers_that_a_few_do(formula, options):
    rng = np.random.default_rng(0)
    fit = bh.ols(formula, {"x": X, "y": (3 * X - 0.1 * X**2) * rng.normal(1, 0.01, 10)}, **options)
    # They go past the quadratic's turn, and down to tiny readings.
    readings = rng.permutation(np.append(rng.uniform(0.1, 24, 5000), 10 ** rng.uniform(-9, 0, 400)))
    many, *few = (quietly(fit.calibrate, pd.DataFrame({"y": each})) for each in [readings, *np.split(readings, 6)])
    for name in "x", "se", "low", "high":
        np.testing.assert_allclose(many[name], np.concatenate([each[name] for each in few]), 1e-11)
    assert list(many["note"]) == [note for each in few for note in each["note"]]
