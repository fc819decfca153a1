"""Rank and exactness allow for the rounding that there is, and no more."""

import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import FAULTS, digits, exact_ols, quietly

import betahat as bh

N = 60
NARROW = {
    "float32": lambda u: (40.69 + 0.02 * u).astype("f4"),
    "seconds": lambda u: 1.7e9 + 600 * u,
    "whole seconds": lambda u: np.rint(1.7e9 + 600 * u),
}


def curved(kind):
    rng = np.random.default_rng(0)
    u = rng.random(N)
    return pd.DataFrame(
        {
            "t": NARROW[kind](u),
            "z": NARROW[kind](rng.random(N)),
            "w": rng.uniform(1, 2, N),
            "g": np.resize(["a", "b"], N),
            "y": 40 * (u - 0.5) ** 2 + 0.01 * rng.normal(size=N),
        }
    )


def rational_fit(data, row, weights=None):
    columns = (map(Fraction, data[name].tolist()) for name in "tzw")
    return exact_ols([[1, *row(*values)] for values in zip(*columns, strict=True)], data.y, weights)


def assert_fits(coef, se, expected, least):
    assert min(digits(coef, *expected), digits(se, expected[1])) >= least


@pytest.mark.parametrize("kind", NARROW)
@pytest.mark.parametrize(
    ("right", "row"),
    [
        ("t + t^2", lambda t, z, w: [t, t * t]),
        ("I(t^2) + t + w", lambda t, z, w: [t * t, t, w]),
        ("poly(t, 3, raw=True) + w", lambda t, z, w: [t, t * t, t**3, w]),
        ("t + z + t^2 + z^2 + t:z", lambda t, z, w: [t, z, t * t, z * z, t * z]),
    ],
)
def test_powers_of_a_narrow_column_are_kept(kind, right, row):
    data = curved(kind)
    for weights in None, data.w:
        fit = bh.ols(f"y ~ {right}", data, weights=weights)
        assert_fits(fit.coef, fit.se, rational_fit(data, row, weights), 8)
        assert fit.resid @ (fit.resid * (1 if weights is None else weights)) == pytest.approx(fit.rss, rel=1e-7)


@pytest.mark.parametrize("kind", NARROW)
def test_the_square_is_kept_by_every_call(kind, tmp_path):
    data, formula = curved(kind), "y ~ t + t^2"
    whole, in_a, last = (rational_fit(part, lambda t, z, w: [t, t * t]) for part in (data, data[::2], data[-30:]))
    bh.ols(formula, data[:20]).save(tmp_path / "model.json")
    updated = bh.load(tmp_path / "model.json").update(data[20:])
    groups, windows = bh.ols_by(formula, data, by="g"), bh.ols_rolling(formula, data, window=30)
    responses, crossed = bh.ols("y + w ~ t + t^2", data), bh.ols("y ~ g * (t + I(t^2))", data)
    assert_fits(updated.coef, updated.se, whole, 8)
    assert_fits(groups.coef[0], groups.se[0], in_a, 8)
    assert_fits(windows.coef[-1], windows.se[-1], last, 8)
    assert_fits(responses.coef[0], responses.se[0], whole, 8)
    assert digits(crossed.coef[[0, 2, 3]], *in_a) >= 8 and crossed.rank == 6


def test_a_logarithm_beside_its_argument_is_kept_if_float64_resolves_it():
    data = curved("float32")
    t = data.t.to_numpy(float)
    fit = bh.ols("y ~ t + log(t)", data)
    assert_fits(fit.coef, fit.se, exact_ols(np.column_stack([np.ones(N), t, np.log(t)]), data.y), 5)
    assert quietly(bh.ols, "y ~ t + log(t)", curved("seconds")).aliased == ["log(t)"]


def saved(values, figures):
    return np.array([float(f"{value:.{figures}g}") for value in values])


@pytest.mark.parametrize("kind", NARROW)
@pytest.mark.parametrize(
    "right",
    [
        "t + I(2 * t)",
        "t + t^2 + I(0.1 * t^2)",
        "t + t^2 + I((t - 7)^2)",
        "t + t^2 + z + total",
        "log(t) + log(t^3)",
        "I(sin(t)^2) + I(cos(t)^2)",
        "year + sin(6.283185307179586 * year)",
        "two + two^2",
    ],
)
def test_true_dependencies_among_kin_are_found(kind, right):
    data = curved(kind)
    data["total"] = saved(data.t + data.z, 15).astype(data.t.dtype)
    data["two"], data["year"] = np.resize([0.1, 0.3, 0.1 + 0.2], N), 1990 + np.arange(N) % 7
    fit = quietly(bh.ols, f"y ~ {right}", data)
    assert fit.aliased == fit.names[-1:]


@pytest.mark.parametrize("span", [600, 3e7])
def test_small_noise_on_timestamps_is_not_an_exact_fit(span):
    rng = np.random.default_rng(0)
    t = 1.7e9 + span * rng.random(N)
    data = pd.DataFrame({"t": t, "y": t + 5e-6 * rng.normal(size=N), "g": 0})
    expected = exact_ols(np.column_stack([np.ones(N), t]), data.y)
    for fit in bh.ols("y ~ t", data), bh.ols("y ~ t", data[:9]).update(data[9:]):
        assert_fits(fit.coef, fit.se, expected, 4)
    for fits in bh.ols_by("y ~ t", data, by="g"), bh.ols_rolling("y ~ t", data, window=N):
        assert_fits(fits.coef[-1], fits.se[-1], expected, 4)


@pytest.mark.parametrize("spike", [1e15, 1e19])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_huge_response_with_its_own_dummy_leaves_the_other_residuals(spike, weighted, tmp_path):
    rng = np.random.default_rng(0)
    x, d, w = rng.normal(size=N), np.arange(N) == 7, rng.uniform(1, 2, N) if weighted else None
    data = {"x": x, "d": d, "w": np.ones(N) if w is None else w, "y": np.where(d, spike, x + 0.01 * rng.normal(size=N))}
    fit = bh.ols("y ~ x + d", data, weights=None if w is None else "w")
    fit.save(tmp_path / "model.json")
    for each in fit, bh.load(tmp_path / "model.json"):
        assert_fits(each.coef, each.se, exact_ols(np.column_stack([np.ones(N), x, d]), data["y"], w), 9)
    assert np.abs(fit.resid).max() < 0.1
    data["y"][0] += 1e-4
    with pytest.raises(bh.DataError, match="have changed"):
        fit.with_data(data).resid.sum()


@pytest.mark.parametrize(
    ("right", "response"),
    [
        ("x", lambda d: 0.1 + 0.2 * d.x),
        ("year", lambda d: 0.1 * d.year - 200.3),
        ("x + x^2 + x^3", lambda d: 0.3 - 1.7 * d.x + 0.9 * d.x**2 + 0.1 * d.x**3),
        ("log(x) + sin(year)", lambda d: 0.7 * np.log(d.x) + np.sin(d.year) / 3),
        ("x + offset(year)", lambda d: d.year + 0.2 * d.x),
        ("x + C(year)", lambda d: d.year / 7 + 0.2 * d.x),
        ("x | year", lambda d: d.year / 7 + 0.2 * d.x),
        ("bs(x, df=5)", lambda d: 0.1 * d.x**2),
    ],
)
def test_float64_arithmetic_is_an_exact_fit(right, response):
    for seed in range(10):
        data = pd.DataFrame({"x": np.random.default_rng(seed).lognormal(size=N), "year": 2000 + np.arange(N) % 7})
        data["y"] = response(data)
        fit = bh.ols(f"y ~ {right}", data)
        assert fit.rss == 0 and np.abs(fit.resid).max() < 1e-12
        data.loc[3, "y"] += 1e-8
        with pytest.raises(bh.DataError, match="have changed"):
            fit.with_data(data).resid.sum()


@pytest.mark.parametrize("centre", [0, 100])
@pytest.mark.parametrize("kept", [lambda v: v.astype(float), lambda v: saved(v, 7)], ids=["widened", "text"])
def test_a_dependency_in_float32_that_was_widened_is_stated(centre, kept):
    a, b, x, y = (centre + np.random.default_rng(0).normal(size=(4, N)) / 3).astype("f4")
    data = {"a": kept(a), "b": kept(b), "c": kept(a + b), "x": kept(x), "y": y}
    with pytest.warns(bh.BetahatWarning, match=r"nearly dependent: c = a \+ b holds to [678] digits"):
        fit = bh.ols("y ~ a + x + b + c", data)
    assert fit.rank == 5 and any("nearly dependent" in note for note in fit.notes)


def test_designs_that_are_ill_conditioned_by_construction_get_no_warning():
    rng = np.random.default_rng(0)
    start, y = 1.7e9 + 3e7 * rng.random(N), rng.normal(size=N)
    designs = [np.column_stack([start, start + 100 * rng.random(N)])]
    for low, high, degree in (1990, 2020, 3), (2018, 2020, 2), (-9, -3, 10), (0, 1, 10):
        designs.append(rng.uniform(low, high, (N, 1)) ** np.arange(1, degree + 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(bh.ols(X=X, y=y).rank == X.shape[1] + 1 for X in designs)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("dtype", "frame"), [("f4", dict), ("f2", dict), ("f4", pl.DataFrame), ("f2", pd.DataFrame)])
def test_a_constant_is_compared_in_the_type_of_the_column(dtype, frame, exact):
    data = frame({"z": np.array([0, 0.1, 0.1, 0.3, 0.7], dtype), "y": np.array([1, 2, 4, 8, 16])})
    totals = {"z > 0.1": 24, "z >= 0.1": 30, "z == 0.1": 6, "0.3 != z": 23, "-z < -0.3": 16, "2 * z <= 0.2": 7}
    for condition, total in {**totals, "z >= 1e-60": 30}.items():
        assert bh.ols(f"y ~ 0 + I({condition})", data, exact=exact).normal_equations()[1].tolist() == [total]


def test_knots_on_a_bound_move_inside():
    data = pd.read_csv(FAULTS / "spline_many_zeros.csv")
    fit = bh.ols("y ~ ns(x, df=4)", data)
    assert (fit.rank, fit.rss, fit.predict({"x": [5]})[0]) == pytest.approx((5, 1.792453, 0.5878836), rel=1e-6)
    assert bh.ols("y ~ ns(-x, df=4)", data).rss == pytest.approx(1.792453, rel=1e-6)
    upper = np.quantile(data.x, 2 / 3).item()
    given = bh.ols(f"y ~ bs(x, knots=[{upper / 8}, {upper}])", data)
    np.testing.assert_allclose(bh.ols("y ~ bs(x, df=5)", data).coef, given.coef, rtol=1e-9)
    assert bh.ols("y ~ ns(x, df=2)", data).rank == 3


def test_a_null_vector_keeps_its_entry_for_one_of_two_nearly_equal_columns():
    a, gap, z, y = np.random.default_rng(0).normal(size=(4, N)).astype("f4")
    data = {"a": a, "b": a + gap / 100_000, "z": z, "y": y}
    fit = quietly(bh.ols, "y ~ a + b + z + I(z + a / 64)", data)
    X = np.column_stack([np.ones(N), a, data["b"], z])
    np.testing.assert_allclose(fit.fitted, X @ exact_ols(X, y)[0], atol=1e-9)
    assert "I(z + a / 64) = 0.015625·a + z." in fit.notes[0]


def test_a_row_without_a_weight_has_no_fitted_value():
    fit = bh.ols("y ~ x", {"x": [5, 5, 0, 1, 2], "y": [9, 9, 0, 1, 3]}, weights=[np.nan, 0, 1, 1, 1])
    np.testing.assert_allclose(fit.fitted[:3], [np.nan, 22 / 3, -1 / 6])


def test_long_ids_stay_apart_in_an_exact_fit():
    data = {"id": [10**30, 10**30 + 1] * 2, "y": [1, 5, 2, 8]}
    assert bh.ols("y ~ C(id)", data, exact=True).coef.tolist() == [1.5, 5]


def test_a_cube_of_seconds_with_little_noise_is_neither_aliased_nor_exact():
    data = curved("seconds")
    data["y"] = 40 * ((data.t - 1.7e9) / 600 - 0.5) ** 3 + 1e-6 * np.random.default_rng(1).normal(size=N)
    fit = bh.ols("y ~ poly(t, 3, raw=True)", data)
    assert_fits(fit.coef, fit.se, rational_fit(data, lambda t, z, w: [t, t * t, t**3]), 3)


def test_only_a_second_pass_calls_a_fit_exact(tmp_path):
    x, error = np.random.default_rng(0).normal(size=(2, N))
    alone = np.arange(N) == 3
    rows = pl.DataFrame({"x": x, "alone": alone, "y": np.where(alone, 1e15, x + error), "line": 1 + 2 * x})
    first, rest, formula = rows[:30], rows[30:], "y ~ x + alone"
    unsure = [
        bh.ols(formula, first).update(rest),
        bh.merge([bh.ols(formula, first), quietly(bh.ols, formula, rest)]),
        bh.ols(formula, iter([first, rest])),
    ]
    for fit, is_sure in [(bh.ols("line ~ x", rows), True), *((fit, False) for fit in unsure)]:
        fit.save(tmp_path / "model.json")
        (note,) = fit.notes
        assert ("The fit is exact" in note) == is_sure and ("no second pass" in note) != is_sure
        assert bh.load(tmp_path / "model.json").notes == [note]


@pytest.mark.parametrize("left_out", [np.nan, -999.0])
def test_r2_of_a_steady_response_in_a_few_of_the_rows(left_out):
    rng = np.random.default_rng(0)
    x, used = rng.normal(size=4000), rng.random(4000) < 0.02
    y = np.where(used, 1e6 + 1e-9 * (x + rng.normal(size=4000)), left_out)
    fit = bh.ols("y ~ x", {"x": x, "y": y}, where=None if np.isnan(left_out) else "y > 0")
    assert fit.r2 == pytest.approx(np.corrcoef(x[used], y[used] - 1e6)[0, 1] ** 2, rel=1e-12)


@pytest.mark.parametrize("vast", [1e10, 1e12, 1e13])
def test_sigma_beside_a_vast_y_that_has_a_dummy(vast):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(300, 2)), rng.normal(size=(300, 3))
    X[:, 1], Y[0] = np.arange(300) == 0, vast
    others = np.column_stack([np.ones(299), X[1:, 0]])
    expected = np.sqrt(np.linalg.lstsq(others, Y[1:])[1] / 297)
    twice = {"X": np.vstack([X, X]), "y": np.tile(Y[:, 0], 2), "by": np.arange(600) // 300}
    np.testing.assert_allclose(bh.ols(X=X, y=Y[:, 0]).sigma, expected[0], rtol=1e-11)
    np.testing.assert_allclose(bh.ols(X=X, y=Y).sigma, expected, rtol=1e-11)
    np.testing.assert_allclose(bh.ols_by(**twice).sigma, expected[0], rtol=1e-11)
