"""Absorbed factors where rank, rounding or the source could mislead."""

import time
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from panel_data import Dummies, workers
from support import FAULTS, digits, exact_ols, quietly, rational_matrix, to_floats

import betahat as bh
from betahat.sources.files.kept import TICK_NANOSECONDS


def test_a_triple_difference_has_its_exact_df():
    fit = bh.ols("y ~ x | state:year + grp:year + state:grp", FAULTS / "triple_difference.csv")
    assert fit.df_resid == 5 and not fit.notes
    assert (fit["x"].se, fit["x"].p) == pytest.approx((0.2239956, 0.0457378), abs=5e-8)


@pytest.mark.parametrize("absorbed", ["age + year + born", "age + year"])
def test_effects_that_are_not_identified_are_marked(absorbed, tmp_path):
    data = pd.read_csv(FAULTS / "age_period_cohort.csv")
    fit, dummies = bh.ols(f"y ~ x | {absorbed}", data), Dummies(data, absorbed, ["x"])
    assert fit.df_resid == dummies.df
    table = fit.effects()
    # Each smaller factor's first level is held at 0. An effect is identified if that leaves it no freedom.
    held = np.eye(len(table) + 1)[1:][table.effect == 0]
    _, sizes, directions = np.linalg.svd(np.vstack([dummies.X, held]))
    expected = np.abs(directions[sizes < 1e-9, 1:]).sum(0) < 1e-9
    assert len(held) == absorbed.count("+") and expected.all() == ("born" not in absorbed)
    fit.save(tmp_path / "m.json")
    for each in table, bh.load(tmp_path / "m.json").effects():
        assert list(each["identified"]) == expected.tolist()


def with_singletons():
    """Also the rows that are left once they are dropped, which takes several rounds."""
    data = left = workers(120, 70, 3, moving=0.5).reset_index(drop=True)
    while (lone := np.any([left.groupby(name).y.transform("size") == 1 for name in ("worker", "firm")], 0)).any():
        left = left[~lone]
    return data, left


@pytest.mark.parametrize(
    "form", ["csv", "parquet", "iterator", pytest.param("dask", marks=pytest.mark.xdist_group("clusters"))]
)
def test_several_factors_stream_with_singletons(form, tmp_path, request):
    data, left = with_singletons()
    if form == "dask":
        import dask.dataframe as dd

        request.getfixturevalue("client")
        source = dd.from_pandas(data, npartitions=7)
    elif form == "iterator":
        source = (data[k : k + 40] for k in range(0, len(data), 40))
    else:
        source = tmp_path / f"a.{form}"
        getattr(data, f"to_{form}")(source, index=False)
    fit = bh.ols("y ~ x + z | worker + firm + year", source, weights="w", vcov="HC0")
    dummies = Dummies(left, "worker + firm + year", weights="w")
    assert fit.dropped == {"a singleton level": len(data) - len(left)} and fit.df_resid == dummies.df
    expected = [dummies.coef, np.linalg.norm(dummies.solver * dummies.pearson, axis=1)]
    np.testing.assert_allclose([fit.coef, fit.se], expected, rtol=1e-9)
    if form != "iterator":
        held = bh.ols("y ~ x + z | worker + firm + year", left, weights="w")
        for test in "reset", "breusch_pagan":
            assert getattr(fit, test)().statistic == pytest.approx(getattr(held, test)().statistic, rel=1e-8)
        assert fit.wild_bootstrap("x = 1", cluster="c").p == held.wild_bootstrap("x = 1", cluster="c").p


def exact_design(data, column, degree, absorbed):
    powers = [[Fraction(value) ** k for k in range(1, degree + 1)] for value in data[column].tolist()]
    names = absorbed.split(" + ")
    dummies = [pd.get_dummies(data[name], drop_first=name != names[0], dtype=int) for name in names]
    return [[*own, *more] for own, more in zip(powers, np.hstack(dummies).tolist(), strict=True)]


def exact_hc1(X, y, count):
    X, y = rational_matrix(X), rational_matrix([[value] for value in y])
    solver = (X.transpose() * X).inv() * X.transpose()
    resid = to_floats(y - X * (solver * y))[:, 0]
    return np.linalg.norm(to_floats(solver)[:count] * resid, axis=1) * np.sqrt(X.nrows() / (X.nrows() - X.ncols()))


@pytest.mark.parametrize("absorbed", ["a", "a + b"])
@pytest.mark.parametrize(("start", "span", "degree"), [(1990, 30, 4), (1_700_000_000, 600, 2)])
def test_powers_of_a_time_within_effects(absorbed, start, span, degree, tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.integers(0, top, 150) for name, top in {"a": 9, "b": 5, "t": span}.items()})
    data = data.assign(y=np.sin(3 * data.t / span) + data.a + rng.normal(size=150) / 10, t=data.t + float(start))
    data.to_parquet(tmp_path / "a.parquet")
    X, formula = (
        exact_design(data, "t", degree, absorbed),
        " + ".join(["y ~ t", *(f"t^{k + 2}" for k in range(degree - 1))]),
    )
    coef, se = (each[:degree] for each in exact_ols(X, data.y))
    for source in data, tmp_path / "a.parquet":
        fit = bh.ols(f"{formula} | {absorbed}", source)
        assert digits(fit.coef, coef) > 9 and digits(fit.se, se) > 9
        assert digits(fit.with_vcov("HC1").se, exact_hc1(X, data.y, degree)) > 9


@pytest.mark.parametrize("absorbed", ["worker", "worker + year + firm"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("spike", [1e13, 1e15])
def test_a_huge_y_with_its_own_dummy_does_not_make_the_fit_exact(absorbed, weights, spike, tmp_path):
    data = workers(20).reset_index(drop=True).assign(own=lambda d: d.index == 3)
    dummies = Dummies(data, absorbed, ("x", "z", "own"), weights)
    data.loc[3, "y"] = spike
    for source in data, [data[:40], data[40:]]:
        fit = quietly(bh.ols, f"y ~ x + z + own | {absorbed}", source, weights=weights, singletons="keep")
        fit.save(tmp_path / "model.json")
        expected = [dummies.coef[:2], dummies.sigma * np.linalg.norm(dummies.solver[:2], axis=1)]
        for each in fit, bh.load(tmp_path / "model.json"):
            np.testing.assert_allclose([each.coef[:2], each.se[:2]], expected, rtol=1e-9)
        for many in _among_many(absorbed, data, weights):
            np.testing.assert_allclose([many.coef[0, :2], many.se[0, :2]], expected, rtol=1e-9)
        np.testing.assert_allclose(fit.resid, dummies.pearson / dummies.roots, atol=1e-8)
        robust = np.linalg.norm(dummies.solver[:2] * dummies.pearson, axis=1)
        np.testing.assert_allclose(fit.with_vcov("HC0").se[:2], robust, rtol=1e-8)


@pytest.mark.parametrize("absorbed", ["worker", "worker + year + firm"])
@pytest.mark.parametrize("spike", [1e15, 1e19])
def test_a_huge_y_gets_a_second_pass_alone_and_in_every_group(absorbed, spike):
    one = workers(20).reset_index(drop=True).assign(own=lambda d: d.index == 3)
    dummies = Dummies(one, absorbed, ("x", "z", "own"), "w")
    spiked, exact = one.assign(y=one.y.mask(one.own, spike)), one.assign(y=0.1 * one.x + np.sin(one.worker))
    data = pd.concat([part.assign(g=k) for k, part in enumerate([exact, one, *[spiked] * 40])], ignore_index=True)
    fits = quietly(bh.ols_by, f"y ~ x + z + own | {absorbed}", data, by="g", weights="w", singletons="keep")
    expected = dummies.sigma * np.linalg.norm(dummies.solver[:2], axis=1)
    np.testing.assert_allclose(fits.se[1:, :2], np.tile(expected, (41, 1)), rtol=1e-9)
    assert not fits.se[0].any()
    alone = quietly(bh.ols, f"y ~ x + z + own | {absorbed}", spiked, weights="w", singletons="keep")
    np.testing.assert_allclose(alone.se[:2], expected, rtol=1e-9)


@pytest.mark.parametrize("absorbed", ["worker", "worker + year", "worker[year] + firm"])
def test_an_exact_fit_with_a_huge_y_that_has_its_own_dummy_stays_exact(absorbed):
    data = workers(20).reset_index(drop=True).assign(own=lambda d: d.index == 3)
    data["y"] = (2 * data.k + data.c + data.worker).mask(data.own, 10**18)
    assert quietly(bh.ols, f"y ~ k + c + own | {absorbed}", data, singletons="keep").rss == 0


@pytest.mark.parametrize("absorbed", ["worker", "worker + year", "worker[year] + firm"])
def test_an_exact_fit_with_large_effects_stays_exact(absorbed):
    data = workers(20).assign(y=lambda d: 0.1 * d.x - 0.7 * d.z + 1e6 * np.sin(d.worker))
    assert quietly(bh.ols, f"y ~ x + z | {absorbed}", data, weights="w").rss == 0


@pytest.mark.parametrize("absorbed", ["worker", "worker + year"])
@pytest.mark.parametrize("singletons", ["drop", "keep"])
@pytest.mark.parametrize("place", [0, -1])
def test_a_huge_y_in_a_singleton_does_not_make_the_fit_exact(absorbed, singletons, place):
    data = workers(20).reset_index(drop=True)
    dummies = Dummies(data.drop(data.index[place]), absorbed)
    data.loc[data.index[place], ["worker", "y"]] = 999, 1e15
    for source in data, [data[:40], data[40:]]:
        fit = quietly(bh.ols, f"y ~ x + z | {absorbed}", source, singletons=singletons)
        expected = [dummies.coef, dummies.sigma * np.linalg.norm(dummies.solver, axis=1)]
        np.testing.assert_allclose([fit.coef, fit.se], expected, rtol=1e-9)
        assert "exact" not in " ".join(fit.notes)


@pytest.mark.parametrize("absorbed", ["worker[year]", "worker[year] + firm"])
def test_trends_are_clustered_from_a_file_whose_columns_are_held(absorbed, tmp_path):
    data = pd.concat([workers(20), workers(20).assign(y=lambda d: np.cos(d.y))], ignore_index=True)
    dummies = Dummies(data, absorbed.replace("[year]", ""), trends=("worker", "year"))
    scores = pd.DataFrame((dummies.solver * dummies.pearson).T).groupby(data.c).sum()
    factor = len(scores) / (len(scores) - 1) * (len(data) - 1) / dummies.df
    data.to_parquet(tmp_path / "rows.parquet")
    formula, vcov = f"y ~ x + z | {absorbed}", bh.Cluster("c")
    fit = bh.ols(formula, tmp_path / "rows.parquet", vcov=vcov)
    fit.save(tmp_path / "model.json")
    for each in fit, bh.load(tmp_path / "model.json").with_data(data).with_vcov(vcov):
        np.testing.assert_allclose(each.se, np.sqrt(factor * (scores**2).sum()), rtol=1e-8)


def _among_many(absorbed, data, weights):
    right, options = f"x + z + own | {absorbed}", {"weights": weights, "singletons": "keep"}
    both = pd.concat([data.assign(g=0), data.assign(g=1, y=np.cos(data.x))])
    yield quietly(bh.ols, f"y + k ~ {right}", data, **options)
    yield quietly(bh.ols_by, f"y ~ {right}", both, "g", **options)


@pytest.mark.parametrize("absorbed", ["worker", "worker + year"])
def test_a_fault_in_files_that_are_held_is_named_by_its_file_and_line(absorbed, tmp_path):
    first, second = workers(20), workers(20, seed=1).reset_index(drop=True)
    second.loc[4, "w"] = -1
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for part, path in zip((first, second), paths, strict=True):
        part.to_csv(path, index=False)
    time.sleep(2 * TICK_NANOSECONDS / 1e9)
    with pytest.raises(bh.DataError, match=r"second\.csv, line 6\."):
        bh.ols(f"y ~ x + log(w) | {absorbed}", paths)
