"""Slopes by level, against explicit columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from panel_data import Dummies, workers

import betahat as bh
from betahat.model.absorb import reduced

MODELS = {
    "worker[year]": ("worker", {"worker": ["year"]}),
    "worker[year] + year": ("worker + year", {"worker": ["year"]}),
    "worker + firm[z]": ("worker + firm", {"firm": ["z"]}),
    "worker[year, z] + firm[year] + year": ("worker + firm + year", {"worker": ["year", "z"], "firm": ["year"]}),
    "firm[year] + firm[z] + firm + f": ("firm + f", {"firm": ["year", "z"]}),
}


def explicit(data, absorbed, **options):
    factors, trends = MODELS[absorbed]
    blocks = [
        pd.get_dummies(data[factor], prefix=f"{factor}_{name}").mul(data[name], axis=0)
        for factor, names in trends.items()
        for name in names
    ]
    columns = [name for block in blocks for name in block]
    return Dummies(pd.concat([data, *blocks], axis=1), factors, ["x", *columns], **options)


@pytest.fixture(scope="module")
def data():
    return workers(years=8).reset_index(drop=True)


@pytest.mark.parametrize("absorbed", MODELS)
@pytest.mark.parametrize("weights", [None, "w"])
def test_they_match_explicit_columns(data, absorbed, weights):
    fit, want = bh.ols(f"y ~ x | {absorbed}", data, weights=weights), explicit(data, absorbed, weights=weights)
    assert fit.df_resid == want.df
    assert_allclose([fit.coef[0], fit.sigma], [want.coef[0], want.sigma], rtol=1e-9)
    assert_allclose(fit.fitted, want.fitted, atol=1e-9)
    assert_allclose(fit.predict(data), want.fitted, atol=1e-9)
    assert_allclose(fit.influence()["hat"], want.hat.diagonal(), atol=1e-9)
    assert_allclose(fit.hat_matrix(), want.hat / want.roots[:, None] * want.roots, atol=1e-9)
    hc1 = np.linalg.norm(want.solver[0] * want.pearson) * np.sqrt(len(data) / want.df)
    assert_allclose(fit.with_vcov("HC1").se, [hc1], rtol=1e-8)


@pytest.mark.parametrize("absorbed", MODELS)
def test_many_rows_take_the_quick_route_to_the_same_clustered_errors(absorbed, tmp_path):
    data = pl.from_pandas(workers(9001, 30, 8).drop(columns="firm").assign(firm=lambda d: (d.worker + d.k) % 30, f=1))
    data.write_parquet(tmp_path / "rows.parquet")
    held, streamed = (
        bh.ols(f"y ~ x | {absorbed}", each, vcov=bh.Cluster("c")) for each in (data, tmp_path / "rows.parquet")
    )
    assert held.df_resid == streamed.df_resid
    assert_allclose([held.coef, held.se], [streamed.coef, streamed.se], rtol=1e-9)


@pytest.mark.parametrize("absorbed", list(MODELS)[1:])
def test_past_the_dense_limit_the_fit_is_the_same_and_the_df_a_bound(data, absorbed, monkeypatch):
    monkeypatch.setattr(reduced, "MAX_SMALLER_LEVELS", 1)
    fit, want = bh.ols(f"y ~ x | {absorbed}", data), explicit(data, absorbed)
    assert_allclose(fit.fitted, want.fitted, atol=1e-8)
    assert want.df - 4 <= fit.df_resid <= want.df
    assert "lower bound" in str(fit)


@pytest.mark.parametrize("seed", range(4))
def test_slopes_that_nearly_depend_on_each_other_are_fitted(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=200), "y": rng.normal(size=200), "t": rng.normal(size=200)})
    data = data.assign(worker=np.arange(200) % 12, firm=rng.integers(0, 4, 200), year=rng.integers(0, 3, 200))
    data["z"] = data.t + 1e-5 * rng.normal(size=200)
    dummies = [np.eye(12)[data.worker], np.eye(4)[data.firm], np.eye(3)[data.year]]
    # The last firm's slope on z gives way to the common slope on z - t, which spans the same and is well determined.
    slopes = [dummies[0] * data[["t"]].to_numpy(), dummies[1][:, :-1] * data[["z"]].to_numpy(), 1e5 * (data.z - data.t)]
    X = np.column_stack([data.x, *dummies, *slopes])
    coef, _, rank, _ = np.linalg.lstsq(X, data.y, 1e-10)
    fit = bh.ols("y ~ x | worker[t] + firm[z] + year", data)
    assert fit.df_resid == 200 - rank
    assert_allclose(fit.coef, coef[:1], rtol=1e-9)
    assert_allclose(fit.fitted, X @ coef, atol=1e-8)


@pytest.mark.parametrize("start", [1_700_000_000, 1_700_000_000_000_000_000])
def test_large_times_lose_no_digits(data, start):
    small = bh.ols("y ~ x | worker[year] + firm", data)
    large = bh.ols("y ~ x | worker[t] + firm", data.assign(t=start + data.year))
    assert large.df_resid == small.df_resid
    assert_allclose([large.coef, large.se], [small.coef, small.se], rtol=1e-12)


def test_powers_of_large_times_lose_none_either(data):
    small = bh.ols("y ~ x | firm[year, year^2] + worker", data)
    large = bh.ols("y ~ x | firm[t, t^2] + worker", data.assign(t=1.7e9 + 60 * data.year))
    assert large.df_resid == small.df_resid
    assert_allclose([large.coef, large.se], [small.coef, small.se], rtol=1e-10)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_unit_of_time_changes_nothing(data, scale):
    plain, scaled = bh.ols("y ~ x | firm[z]", data), bh.ols("y ~ x | firm[z]", data.assign(z=data.z * scale))
    assert_allclose([scaled.coef, scaled.se], [plain.coef, plain.se], rtol=1e-12)


LINES = {
    "id": ["a"] * 4 + ["b"] * 2 + ["c"] * 3,
    "t": [1, 2, 3, 5, 2, 4, 7, 7, 7],
    "x": [0, 1, 0, 2, 1, 5, 1, 2, 4],
}


@pytest.fixture
def lines():
    frame = pd.DataFrame(LINES)
    intercepts, slopes = frame.id.map({"a": 1, "b": -2, "c": 3}), frame.id.map({"a": 0.5, "b": 4, "c": 0})
    return frame.assign(y=2 * frame.x + intercepts + slopes * frame.t)


def test_effects_are_each_levels_intercept_and_slope(lines):
    fit = bh.ols("y ~ x | id[t]", lines)
    effects = fit.effects()
    assert (fit.df_resid, fit.absorbed) == (9 - 1 - 3 - 2, {"id": 3, "id[t]": 3})
    assert list(effects["factor"]) == ["id"] * 3 + ["id[t]"] * 3
    assert_allclose(effects["effect"], [1, -2, 3, 0.5, 4, 0], atol=1e-12)
    assert list(effects["identified"]) == [True, True, False] * 2


def test_a_level_with_one_time_predicts_only_that_time(lines, tmp_path):
    bh.ols("y ~ x | id[t]", lines).save(tmp_path / "model.json")
    new = pd.DataFrame({"id": list("abcca"), "t": [10, 10, 7, 8, None], "x": 1})
    with pytest.warns(bh.BetahatWarning, match="not estimable for 1 row"):
        predicted = bh.load(tmp_path / "model.json").predict(new)
    assert_allclose(predicted, [8, 40, 5, np.nan, np.nan], atol=1e-12)


def test_trends_beside_the_periods_are_not_identified(data):
    effects = bh.ols("y ~ x | worker[year] + year", data).effects()
    assert not effects["identified"][effects["factor"] == "worker[year]"].any()


def test_a_table_says_which_models_have_them(data):
    fits = [bh.ols(f"y ~ x | {absorbed}", data) for absorbed in ("worker", "worker[year]")]
    row = next(line for line in str(bh.table(fits)).splitlines() if "year slopes by worker" in line)
    assert row.split()[-2:] == ["No", "Yes"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + worker[year]", "belongs after a bar"),
        ("y ~ x | worker[[year]]", "Each level gets an intercept too"),
        ("y ~ x | worker[]", "list numeric columns"),
        ("y ~ x | worker[year + z]", "list numeric columns"),
        ("y ~ x | worker[poly(year, 2)]", "list numeric columns"),
        ("y ~ x | (worker + f)[year]", r"a:b\[t\]"),
        ("y ~ x | worker[f]", "'f'"),
        ("y ~ x | worker[log(year)]", "log.year., which has a slope for each level, is not a finite number in rows"),
    ],
)
def test_what_cannot_be_a_slope_is_refused(data, formula, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols(formula, data)
