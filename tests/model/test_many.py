import pickle
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_like_r, digits, exact_ols, quietly, r_case, trap

import betahat as bh


def panel(rows=600, groups=7, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({name: rng.normal(size=rows) for name in ("x", "z", "y", "u")})
    data["y"] += data.x
    return data.assign(
        g=rng.integers(0, groups, rows),
        h=rng.choice(["a", "b"], rows),
        f=rng.choice(["p", "q", "r"], rows),
        w=rng.uniform(0.5, 2, rows),
        k=rng.integers(0, 4, rows),
        c=rng.integers(0, 9, rows),
        t=rng.permutation(rows),
    )


def assert_row_equals(fits, k, fit, least=13):
    assert fits.nobs[k] == fit.nobs
    assert digits(fits.coef[k], fit.coef, fit.se) >= least
    np.testing.assert_allclose(
        [*fits.se[k], fits.sigma[k], fits.r2[k]], [*fit.se, fit.sigma, fit.r2], rtol=10.0**-least * 10
    )


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x", "y ~ x * f + z^2", "y ~ C(f, contr.sum) + offset(z)"])
@pytest.mark.parametrize("options", [{}, {"weights": "w", "freq": "k"}])
@pytest.mark.parametrize("form", ["frame", "pieces", "csv"])
def test_each_group_equals_its_own_fit(formula, options, form, tmp_path):
    data = panel()
    data.loc[::17, "y"] = np.nan
    data.to_csv(tmp_path / "a.csv", index=False)
    source = {
        "frame": data,
        "pieces": (data[k : k + 37] for k in range(0, 600, 37)),
        "csv": tmp_path / "a.csv",
    }[form]
    fits = bh.ols_by(formula, source, by=["h", "g"], **options)
    assert fits.keys == [key for key, _ in data.groupby(["h", "g"])]
    for k, (key, rows) in enumerate(data.groupby(["h", "g"])):
        alone = bh.ols(formula, rows, **options)
        assert_row_equals(fits, k, alone)
        np.testing.assert_allclose([*fits.p[k], fits[key].loglik], [*alone.p, alone.loglik], rtol=1e-11)
    if form != "pieces":
        np.testing.assert_allclose(fits[key].resid, alone.resid, atol=1e-13)


def test_a_flat_group_leaves_the_others_alone():
    fits = bh.ols_by("y ~ x", trap("flat_group"), by="g")
    assert fits.coef[0, 1] == pytest.approx(2.425, rel=1e-15)
    assert np.isnan(fits.coef[1]).all()
    assert fits.reasons[0] is None and "dependent" in fits.reasons[1]
    assert list(fits.tidy().columns[:3]) == ["g", "term", "estimate"] and "NaN in 1 group" in str(fits)
    with pytest.raises(bh.DataError, match="dependent"):
        bh.ols_by("y ~ x", trap("flat_group"), by="g", aliased="raise")


def test_a_group_without_the_baseline_mislabels_no_contrast():
    data = panel(groups=2)
    data = data[(data.g == 0) | (data.f != "p")]
    fits = bh.ols_by("y ~ x + f", data, by="g")
    assert np.isnan(fits.coef[1]).tolist() == [True, False, True, True]
    assert fits.coef[1, 1] == pytest.approx(bh.ols("y ~ x + f", data[data.g == 1]).coef[1], rel=1e-14)


def test_small_empty_and_keyless_rows():
    data = {
        "g": ["a", "a", "a", "b", "c", None, "d", "d"],
        "x": [1, 2, 4, 1, 1, 1, 1, 2],
        "y": [1, 3, 2, 1, None, 1, 1, 3],
    }
    fits = pickle.loads(pickle.dumps(bh.ols_by("y ~ x", data, by="g")))
    assert fits.nobs.tolist() == [3, 1, 0, 2] and fits.dropped == {"missing y": 1, "missing g": 1}
    assert [reason and reason[:7] for reason in fits.reasons] == [None, "too few", "no usab", "no resi"]
    assert fits.coef[3].tolist() == [-1, 2] and fits["a"].nobs == 3 and fits.glance()["g"].to_list() == list("abcd")


def test_shifts_are_local_to_a_group():
    rng = np.random.default_rng(1)
    g, step = np.repeat([0, 1, 2], 20), np.tile(np.arange(20), 3)
    data = {"g": g, "t": (10**18 + g * 10**17 + step * 7), "y": step + rng.normal(size=60)}
    fits = bh.ols_by("y ~ t", data, by="g")
    for k in range(3):
        coef, se = exact_ols([[1, int(t)] for t in data["t"][g == k]], data["y"][g == k])
        assert min(digits(fits.coef[k], coef, se), digits(fits.se[k], se), digits(fits[k].coef, coef)) >= 14


def test_groups_from_arrays_and_dates():
    data = panel()
    days = np.datetime64("2024-01-01") + data.g.to_numpy()
    fits = bh.ols_by(X=data[["x", "z"]].to_numpy(), y=data.y.to_numpy(), by=days)
    assert_row_equals(fits, 2, bh.ols("y ~ x + z", data[data.g == 2]))
    assert fits["2024-01-03"].nobs == fits.nobs[2]


def test_a_spike_leaves_no_trace():
    data = trap("spike_in_window")
    fits = bh.ols_rolling("y ~ x", data, window=20)
    assert np.isnan(fits.coef[:19]).all() and fits.coef[-1, 1] == pytest.approx(2.043618, abs=1e-6)
    for k in range(19, len(data)):
        rows = data[k - 19 : k + 1]
        coef, se = exact_ols([[1, x] for x in rows.x], rows.y)
        assert digits(fits.coef[k], coef, se) >= 14


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x", "y ~ x * f + z^2 + u + c", "y ~ x + offset(z)"])
@pytest.mark.parametrize("window", [60, None, "150"])
def test_each_window_equals_a_fresh_fit(formula, window):
    data = panel(500, 2)
    data.loc[::23, "y"] = np.nan
    data["t"] //= 1 if window != "150" else 2
    options = {"weights": "w"} if "z" in formula else {"freq": "k"}
    fits = bh.ols_rolling(formula, data, window=window, time="t", by="g", **options)
    checked = 0
    for row in range(0, 500, 7):
        now = data.t[row]
        past = data[(data.g == data.g[row]) & (data.t <= now)].sort_values("t")
        full = len(past) >= 60 if window != "150" else now - past.t.min() >= 150

        def window_of(rows):
            return rows[-60:] if window == 60 else rows if window is None else rows[rows.t > rows.t.max() - 150]

        if window is not None and not full:
            assert np.isnan(fits.coef[row]).all() and "full" in fits.reasons[row]
        elif len(past) > 60:
            assert_row_equals(fits, row, bh.ols(formula, window_of(past), **options))
            assert fits[row].nobs == fits.nobs[row]
            if not np.isnan(fits.predicted[row]):
                before = bh.ols(formula, window_of(past[past.t < now]), **options)
                assert fits.predicted[row] == pytest.approx(before.predict(data[row : row + 1])[0], abs=1e-12)
                checked += 1
    assert checked > 15


@pytest.mark.parametrize("window", [250, 3000, 70_000, None])
def test_long_windows_with_epoch_times_and_a_spike(window):
    rng = np.random.default_rng(2)
    X = np.column_stack([1.7e9 + np.arange(150_000), rng.normal(size=150_000)])
    y = X[:, 1] + rng.normal(size=150_000)
    X[100, 1] = 1e15
    fits = bh.ols_rolling(X=X, y=y, window=window)
    for row in 70_099, 70_100, 98_303, 131_072, 149_999:
        rows = slice(0 if window is None else row + 1 - window, row + 1)
        fresh = bh.ols(X=X[rows], y=y[rows])
        assert_row_equals(fits, row, fresh, 12)
    assert fits.predicted[131_073] == pytest.approx(fits[131_072].predict(X[131_073])[0], abs=1e-13)


@given(st.integers(0, 10**6), st.integers(4, 30), st.integers(1, 12))
def test_windows_never_look_ahead(seed, window, columns):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(80, columns)), rng.normal(size=80)
    before = bh.ols_rolling(X=X, y=y, window=window, min_rows=3)
    X[50:], y[49:] = X[50:] * 1e9, y[49:] + 1e12
    after = bh.ols_rolling(X=X, y=y, window=window, min_rows=3)
    np.testing.assert_allclose(after.coef[:49], before.coef[:49], rtol=1e-13)
    np.testing.assert_allclose(after.predicted[:50], before.predicted[:50], rtol=1e-13)


def test_windows_by_date():
    data = pl.from_pandas(panel(40).assign(day=pd.date_range("2024-01-01", periods=40)))
    by_rows, by_days = (
        bh.ols_rolling("y ~ x", data, 10),
        bh.ols_rolling("y ~ x", data.reverse(), "10d", time="day", min_rows=10),
    )
    np.testing.assert_allclose(by_days.coef[::-1], by_rows.coef, rtol=1e-14)
    assert by_days.tidy().columns[:3] == ["row", "day", "term"] and by_days.glance().height == 40
    assert len(by_days.plot().axes) >= 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: bh.ols_rolling("y ~ center(x)", d, 9), r"center\(x\)"),
        (lambda d: bh.ols_by("y ~ poly(x, 2)", d, "g"), r"poly\(x, 2\)"),
        (lambda d: bh.ols_by("y ~ x", d), "needs by="),
        (lambda d: bh.ols_by("y ~ x", d, "g")[99], "no group"),
        (lambda d: bh.ols_by("y ~ x", d, "g").anova, r"fits\[key\]"),
        (lambda d: bh.ols_rolling("y ~ x", d, "3m", time="t"), "not understood"),
        (lambda d: bh.ols_rolling("y ~ x", d, "1.5mo", time="t"), "whole number of months"),
        (lambda d: bh.ols("y + u ~ x", d)[np.arange(2)], "no response"),
        (lambda d: bh.ols_rolling("y ~ x", d, "3d"), "needs time="),
        (lambda d: bh.ols_rolling("y ~ x", d, "3d", time="t"), "plain numbers"),
        (lambda d: bh.ols_rolling("y ~ x", d, 0), "not understood"),
        (lambda d: bh.ols_rolling("y ~ x", d, 5, min_rows=6), "min_rows"),
        (lambda d: bh.ols_rolling("y ~ x", d, 5, time="f"), "text"),
        (lambda d: bh.ols_rolling("y ~ x", d, 5, vcov="HC1"), "classical"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bh.BetahatError, match=message):
        call(panel(50))


def test_several_responses_equal_r():
    case, data = r_case("iris_multi_response")
    fits = bh.ols(case["formula"], data)
    assert fits.keys == list(case["responses"])
    for k, (name, expected) in enumerate(case["responses"].items()):
        for ours, key in (fits.coef, "estimate"), (fits.se, "se"), (fits.t, "t"):
            assert_like_r(ours[k], expected["coef"][key])
        assert_like_r(fits.p[k], expected["coef"]["p"], floor=0)
        assert_like_r([fits.r2[k], fits[name].f, fits[name].aic], [expected["fit"][key] for key in ("r2", "f", "aic")])
    assert_like_r(fits.residual_cov(), case["residual_cov"])


@pytest.mark.parametrize("right", ["x * f", "poly(x, 2) + offset(z)", "0 + x + I(2 * x)"])
def test_each_response_gets_its_own_rows(right):
    data = panel()
    data.loc[::5, "y"], data.loc[::7, "u"], data.loc[::11, "x"] = np.nan, np.nan, np.nan
    data["t"] = data.t * 1e200
    fits = quietly(bh.ols, f"cbind(y, u, log(w), t) ~ {right}", iter([data[:100], data[100:]]), weights="k")
    for k, response in enumerate(fits.keys):
        alone = quietly(bh.ols, f"{response} ~ {right}", data, weights="k")
        for ours, theirs in (fits.coef[k], alone.coef), (fits.se[k], alone.se), (fits.r2[k], alone.r2):
            np.testing.assert_allclose(ours, theirs, rtol=1e-12)
        np.testing.assert_allclose(quietly(fits.__getitem__, response).resid, alone.resid, rtol=1e-9)


def test_many_responses_from_a_matrix():
    rng = np.random.default_rng(3)
    X, Y = rng.normal(size=(50, 3)), rng.normal(size=(50, 700)) + 1e6
    fits = bh.ols(X=X, y=Y)
    for k in 0, 255, 256, 699:
        coef, se = exact_ols(np.column_stack([np.ones(50), X]), Y[:, k])
        assert min(digits(fits.coef[k], coef, se), digits(fits.se[k], se), digits(fits[k].coef, coef)) >= 15
    np.testing.assert_allclose(np.diag(fits.residual_cov()), fits.sigma**2, rtol=1e-13)


@pytest.mark.parametrize(
    "vcov",
    [
        *(f"HC{k}" for k in range(6)),
        "HC4m",
        bh.Cluster("c"),
        bh.Cluster("c", "f", scale="each"),
        bh.HAC(time="t"),
        bh.HAC(2, panel="h", adjust=True),
    ],
    ids=str,
)
def test_robust_errors_by_group_and_by_response(vcov):
    data = panel(groups=4)
    data["d"], data["x"] = data.groupby("g").cumcount() == 3, data.x.mask(data.u > 2) + 1e7
    options = {"weights": "w", "vcov": vcov, **({} if isinstance(vcov, bh.HAC) else {"freq": "k"})}
    fits = bh.ols_by("y ~ x + d + h", [data[:200], data[200:]], by="g", **options)
    for k, rows in data.groupby("g"):
        alone = quietly(bh.ols, "y ~ x + d + h", rows, **options)
        np.testing.assert_allclose(
            [fits.se[k], fits.p[k], quietly(fits.__getitem__, k).se], [alone.se, alone.p, alone.se], rtol=1e-9
        )
    both, alone = bh.ols("z + y ~ x + h", data, **options), bh.ols("y ~ x + h", data, **options)
    np.testing.assert_allclose([both.se[1], both.p[1]], [alone.se, alone.p], rtol=1e-12)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/New_York"])
def test_tables_join_with_zoned_times(zone):
    data = panel(40, 2).assign(day=pd.bdate_range("2024-02-20", periods=20, tz=zone).repeat(2))
    for frame in data, pl.from_pandas(data), pl.from_pandas(data).lazy(), pl.from_pandas(data).to_arrow():
        assert list(bh.ols_rolling("y ~ x", frame, "9d", time="day", by="g").glance()["day"]) == list(data.day)
        fits = bh.ols_by("y ~ 1", frame, "day")
        assert list(fits.tidy()["day"]) == list(data.day[::2])
    for key in data.day[2], data.day[2].to_pydatetime(), fits.keys[1]:
        assert fits[key].coef[0] == pytest.approx(data.y[2:4].mean())


def test_a_time_between_two_keys_is_neither():
    fits = bh.ols_by("y ~ 1", {"y": [1.0, 2, 4, 8], "day": np.array([0, 0, 1, 1], "M8[D]")}, "day")
    assert fits["1970-01-02"].coef[0] == fits[date(1970, 1, 2)].coef[0] == 6
    with pytest.raises(bh.BetahatError, match="no group"):
        fits[datetime(1970, 1, 2, 5)]


def test_rows_without_a_time_or_a_key():
    data = panel(30).assign(t=lambda d: d.t.mask(d.index < 2), g=lambda d: np.where(d.index == 5, np.nan, 1))
    fits = bh.ols_rolling("y ~ x", data, 5, time="t", by="g")
    assert fits.dropped == {"missing t": 2, "missing g": 1}
    assert np.flatnonzero(fits.reasons == "the row's time or key is missing").tolist() == [0, 1, 5]
    with pytest.raises(bh.DataError, match="'t' is missing in rows 0, 1"):
        bh.ols_rolling("y ~ x", data, 5, time="t", missing="raise")
    with pytest.raises(bh.DataError, match="30 with missing t"):
        bh.ols_rolling("y ~ x", data.assign(t=np.nan), 5, time="t")


@pytest.mark.parametrize(
    ("times", "window", "rows"),
    [
        (np.arange(0, 4000, 100).astype("M8[ns]"), pd.Timedelta(1500, "ns"), 15),
        (np.arange(0, 4000, 100).astype("M8[ns]"), np.timedelta64(500, "ns"), 5),
        (np.arange(40).astype("M8[D]"), np.timedelta64(2, "W"), 14),
        (np.arange(40).astype("M8[D]"), timedelta.max, 40),
        (np.arange(40, dtype=np.uint64) + np.uint64(2**63 - 35), "10", 10),
    ],
)
def test_spans_are_exact(times, window, rows):
    fits = bh.ols_rolling("y ~ x", panel(40), window, time=times)
    assert fits.nobs.tolist() == np.minimum(np.arange(1, 41), rows).tolist()


def test_a_key_named_row_is_kept_beside_the_row_number():
    table = bh.ols_rolling("y ~ x", panel(30).assign(row=7), 5, by="row").glance()
    assert table.row_number.tolist() == list(range(30)) and set(table.row) == {7}


def test_a_window_notices_changed_data():
    data = {"x": np.arange(30.0), "y": np.sin(np.arange(30.0))}
    fits = bh.ols_rolling("y ~ x", data, 10)
    data["y"] *= 2
    with pytest.raises(bh.BetahatError, match="changed"):
        fits[20]


def test_robust_errors_that_would_exhaust_memory_are_refused():
    data = panel(6000).assign(g=np.arange(6000), f=np.arange(6000) % 110)
    with pytest.raises(bh.BetahatError, match="robust errors of 6,000 groups"):
        bh.ols_by("y ~ C(f)", data, "g", vcov="HC1")


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("spike", [1e120, 1e158, 1e300])
def test_fits_that_a_spike_dwarfs_are_right_or_withheld(column, spike):
    data = panel(40).assign(g=np.arange(40) // 10)
    data.loc[3, column] = spike
    line, cov = np.polyfit(data.x[30:], data.y[30:], 1, cov=True)
    for fits in bh.ols_rolling("y ~ x", data, 10), bh.ols_by("y ~ x", data, "g"):
        if spike > 1e135:
            assert np.isnan([fits.coef[-1], fits.se[-1]]).all() and "larger in other rows" in fits.reasons[-1]
        else:
            np.testing.assert_allclose([fits.coef[-1], fits.se[-1]], [line[::-1], np.diag(cov)[::-1] ** 0.5])
    if spike > 1e135:
        with pytest.raises(bh.DataError, match="larger in other rows"):
            fits[3]


@pytest.mark.parametrize("column", ["x", "y"])
def test_rows_whose_squares_underflow_are_no_exact_fit(column):
    data = panel(40).assign(g=np.arange(40) // 10)
    data.loc[30:, column] *= 1e-170
    for fits in bh.ols_rolling("y ~ x", data, 10), bh.ols_by("y ~ x", data, "g"):
        assert np.isnan(fits.se[-1]).all() and "larger in other rows" in fits.reasons[-1]
        assert np.isfinite(fits.se[len(fits) // 2]).all()


def test_a_zone_that_polars_does_not_know():
    times = pd.date_range("2024-01-01T00:00+05:30", periods=9)
    table = bh.ols_rolling("y ~ x", pl.from_pandas(panel(9)), 3, time=times).glance()
    assert list(table["<time>"]) == list(times)


def test_float32_times_give_even_windows_and_short_windows_are_not_dependent():
    data = panel(40).assign(t=np.arange(40, dtype="f4") / 10)
    assert set(bh.ols_rolling("y ~ x", data, "1", time="t").nobs[10:]) == {10}
    assert bh.ols_rolling("y ~ x + z", data, None, aliased="raise").rank[-1] == 3


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_wide_frames_as_x_and_y_keep_their_names_gaps_and_rows(library, dtype):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(2, 200, 70)).astype(dtype)
    X[:, 3], X[0, 5], Y[1, 2] = 1, np.nan, np.nan
    x, y = (pd.DataFrame(values, index=np.arange(200) + 7).add_prefix(stem) for values, stem in ((X, "a"), (Y, "b")))
    x, y = (x, y[::-1]) if library == "pandas" else (pl.from_pandas(x), pl.from_pandas(y))
    fits = bh.ols(X=x, y=y)
    assert fits.keys == list(y.columns)
    assert list(fits.names[2:5]) == ["a2", "Intercept", "a4"]
    assert isinstance(fits.tidy(), pd.DataFrame if library == "pandas" else pl.DataFrame)
    for k, first in (0, 1), (2, 2):
        expected = np.linalg.lstsq(X[first:].astype(float), Y[first:, k].astype(float))[0]
        np.testing.assert_allclose(fits.coef[k], expected, atol=1e-12)


@pytest.mark.parametrize("count", [2, 70])
def test_responses_that_share_a_name_are_refused(count):
    y = pd.DataFrame(np.random.default_rng(0).normal(size=(9, count)), columns=["a"] * count)
    with pytest.raises(bh.DataError, match="more than one column 'a'"):
        bh.ols(X=np.arange(9.0), y=y)
