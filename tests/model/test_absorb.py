import pickle
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from panel_data import workers
from support import FAULTS, assert_like_r, quietly, r_case, r_case_names

import betahat as bh
from betahat.model.absorb import projection
from betahat.results.fit import estimates_of


def with_dummies(formula, data, **options):
    slopes, absorbed = formula.split(" | ")
    dummies = " + ".join(":".join(f"C({name})" for name in term.split(":")) for term in absorbed.split(" + "))
    response, terms = slopes.split(" ~ ")
    return quietly(bh.ols, f"{response} ~ {dummies} + {terms}", data, **options)


def assert_same(fit, dummies):
    places = [estimates_of(dummies).position(name) for name in fit.names]
    np.testing.assert_allclose([fit.coef, fit.se], [dummies.coef[places], dummies.se[places]], rtol=1e-9)
    np.testing.assert_allclose(fit.resid, dummies.resid, atol=1e-8 * dummies.sigma)
    np.testing.assert_allclose(fit.fitted, dummies.fitted, atol=1e-8 * dummies.sigma, rtol=1e-12)
    assert (fit.nobs, fit.df_resid, fit.rank) == (dummies.nobs, dummies.df_resid, dummies.rank)
    np.testing.assert_allclose([fit.r2, fit.adj_r2, fit.aic], [dummies.r2, dummies.adj_r2, dummies.aic], rtol=1e-9)


@pytest.mark.parametrize("name", r_case_names(lambda case: case["options"].get("absorb")))
def test_equals_fixest(name):
    case, data = r_case(name)
    options = case["options"]
    formula = f"{case['formula']} | {' + '.join(options['absorb'])}"
    given = {"weights": options.get("weights"), "singletons": options["singletons"]}
    fit = quietly(bh.ols, formula, data, **given)
    assert [estimates_of(fit).position(name) for name in fit.aliased] == [
        case["terms"].index(t) for t in case.get("aliased", [])
    ]
    assert np.flatnonzero(np.isnan(fit.resid)).tolist() == case.get("dropped_rows", [])
    for key in case["fit"].keys() - {"k", "n_levels"}:
        assert_like_r(getattr(fit, key), case["fit"][key])
    assert pd.Series(fit.effects()["factor"]).value_counts()[options["absorb"]].tolist() == case["fit"]["n_levels"]
    assert_like_r(fit.coef, case["coef"]["estimate"])
    assert_like_r(fit.se, case["coef"]["se"])
    for expected in case["robust"]:
        nested = "count" if options["ssc"]["K.fixef"] == "full" else "omit"
        vcov = bh.Cluster(*expected["cluster"], nested=nested) if "cluster" in expected else expected["type"]
        robust = quietly(bh.ols, formula, data, vcov=vcov, **given)
        assert_like_r(robust.se, expected["se"])
        assert_like_r(robust.p, expected["p"], floor=0)


@pytest.mark.parametrize("absorbed", ["worker", "firm:year", "worker + firm", "year + firm + worker"])
@pytest.mark.parametrize("terms", ["x + z", "x * f + offset(z)", "poly(x, 2) + C(f, contr.sum)"])
@pytest.mark.parametrize("options", [{}, {"weights": "w", "freq": "k"}])
def test_equals_dummies(absorbed, terms, options, tmp_path):
    data = workers()
    data.loc[data.index[::19], "z"] = np.nan
    data.to_csv(tmp_path / "a.csv", index=False)
    formula = f"y ~ {terms} | {absorbed}"
    if ":" in absorbed:
        data["cell"] = data.firm + data.year.astype(str)
    dummies = with_dummies(formula.replace("firm:year", "cell"), data, **options)
    for source in data, tmp_path / "a.csv", [data[k : k + 50] for k in range(0, len(data), 50)]:
        assert_same(bh.ols(formula, source, singletons="keep", **options), dummies)


@given(
    st.integers(0, 10**6),
    st.sampled_from([0.02, 0.1, 0.9]),
    st.sampled_from([1, None]),
    st.sampled_from([1e-150, 1, 1e150]),
)
def test_any_graph_and_any_units(seed, moving, reach, unit):
    data = workers(80, 40, 3, seed, moving, reach)
    data["x"] *= unit
    assert_same(
        bh.ols("y ~ x + z | worker + firm", data, singletons="keep"),
        with_dummies("y ~ x + z | worker + firm", data),
    )


def test_the_library_takes_over_and_failure_is_an_error(monkeypatch):
    data, formula = workers(200, 60, 4, moving=0.1, reach=2), "y ~ x + z | worker + firm + year"
    monkeypatch.setattr(projection, "_MOST_ITERATIONS", 1)
    fit = bh.ols(formula, data, weights="w", singletons="keep")
    assert_same(fit, with_dummies(formula, data, weights="w"))
    np.testing.assert_allclose(fit.predict(data), fit.fitted)
    monkeypatch.setattr(projection, "_MOST_OF_ALL", 1)
    with pytest.raises(bh.DataError, match="did not converge"):
        bh.ols(formula, data)


@pytest.mark.parametrize("absorbed", ["worker", "worker + firm"])
def test_singletons_are_dropped_repeatedly(absorbed):
    data = workers(80, 60, 2, moving=0.5)
    left = data
    while (lone := np.any([left.groupby(name).y.transform("size") == 1 for name in absorbed.split(" + ")], 0)).any():
        left = left[~lone]
    data.loc[data.index.difference(left.index)[0], "f"] = "only in a singleton"
    formula = f"y ~ bs(x, df=4) + f | {absorbed}"
    fit, clean = bh.ols(formula, data), bh.ols(formula, left)
    assert fit.dropped == {"a singleton level": len(data) - len(left)} and "singleton" in str(fit)
    np.testing.assert_allclose([fit.coef, fit.se], [clean.coef, clean.se], rtol=1e-9)
    np.testing.assert_allclose(
        [fit.r2, fit.within_r2, fit.loglik], [clean.r2, clean.within_r2, clean.loglik], rtol=1e-9
    )
    assert np.isnan(fit.fitted).tolist() == (~data.index.isin(left.index)).tolist()


@pytest.mark.parametrize("absorbed", ["worker", "worker + firm + year"])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_what_the_factors_explain_is_aliased(absorbed, unit):
    data = workers(moving=0.05, reach=1)
    data["age"] = unit * (np.sqrt(data.worker + 0.1) + ("year" in absorbed) * (data.year / 3 + data.firm.str.len() / 7))
    data["sum"] = data.x + data.z + data.age / unit
    with pytest.warns(bh.BetahatWarning, match="age.*absorbed"):
        fit = bh.ols(f"y ~ age + x + z + sum | {absorbed}", data)
    assert fit.aliased == ["age", "sum"]
    np.testing.assert_allclose(fit.coef[1:3], bh.ols(f"y ~ x + z | {absorbed}", data).coef, rtol=1e-9)


def test_effects_that_dwarf_the_noise():
    data = workers(moving=0.05, reach=1)
    data["y"] += 1e6 * np.sin(data.firm.str[1:].astype(int))
    data["x"] += 1.7e9 + 1e5 * data.worker
    assert_same(bh.ols("y ~ x | worker + firm", data, singletons="keep"), with_dummies("y ~ x | worker + firm", data))


@pytest.mark.parametrize("absorbed", ["worker", "worker + firm", "worker + firm + year"])
def test_effects_predictions_and_saving(absorbed, tmp_path):
    data = pd.concat([workers(), workers(seed=1).assign(worker=lambda d: d.worker + 100, firm=lambda d: "g" + d.firm)])
    fit = bh.ols(f"y ~ x + f | {absorbed}", data, vcov=bh.Cluster("c"), singletons="keep")
    effects = fit.effects().set_index(["factor", "level"]).effect
    total = sum(effects[name][data[name].astype(str)].to_numpy() for name in absorbed.split(" + "))
    slopes = np.column_stack([data.x, data.f == "b", data.f == "c"]) @ fit.coef
    np.testing.assert_allclose(total + slopes, fit.fitted, atol=1e-12)
    new = pd.DataFrame({"x": 1.0, "f": "b", "worker": [0, 999, 0], "firm": ["f3", "f3", "gf3"], "year": 1})
    expected = quietly(with_dummies(f"y ~ x + f | {absorbed}", data).predict, new[::2])
    fit.save(tmp_path / "m.json")
    for each in fit, bh.load(tmp_path / "m.json"), pickle.loads(pickle.dumps(fit)):
        with pytest.warns(bh.BetahatWarning, match="not estimable"):
            predicted = each.predict(new)
        np.testing.assert_allclose(predicted, [expected[0], np.nan, expected[1]], rtol=1e-8)
        assert str(each) == str(fit) and each.effects().equals(fit.effects())
        np.testing.assert_array_equal(each.with_data(data).resid, fit.resid)
    assert np.isnan(expected[1]) == ("firm" in absorbed)


def test_only_effects():
    data = workers()
    fit = bh.ols("y ~ 1 | worker + firm", data, singletons="keep")
    assert_same(fit, with_dummies("y ~ 1 | worker + firm", data))
    assert "worker" in str(fit)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: bh.ols("y ~ x | worker", d).update(d), "Absorbed"),
        (lambda d: bh.ols("y ~ 0 + x | worker", d), "intercept"),
        (lambda d: bh.ols("y ~ x | log(year)", d), "region:year"),
        (lambda d: bh.ols("y ~ x | z", d), "singleton"),
        (lambda d: bh.ols("y ~ x | z + firm", d), "singleton"),
        (lambda d: bh.ols("y ~ x | worker + firm", d.assign(x=np.nan)), "nothing to fit"),
        (lambda d: bh.ols("y ~ log(x) | worker + firm", d), r"log\(x\)"),
        (lambda d: bh.ols("y ~ x", d).effects(), "no absorbed"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bh.BetahatError, match=message):
        call(workers())


def test_inference_equals_that_of_dummies():
    data = workers()
    for absorbed, kinds in ("worker", ["HC1", "HC3", "HC5"]), ("worker + firm", ["HC0", "HC1"]):
        formula = f"y ~ x * f + z | {absorbed}"
        fit = bh.ols(formula, data, weights="w")
        dummies = with_dummies(formula, data, weights="w")
        places = [estimates_of(dummies).position(name) for name in fit.names]
        for vcov in (
            *kinds,
            bh.Cluster("c"),
            bh.Cluster("worker", nested="count"),
            bh.HAC(2, "year", "worker"),
        ):
            np.testing.assert_allclose(fit.with_vcov(vcov).se, dummies.with_vcov(vcov).se[places], rtol=1e-9)
        np.testing.assert_allclose(fit.anova().f[:4], dummies.anova().f[-5:-1], rtol=1e-9)
        assert fit.test("x = z").p == pytest.approx(dummies.test("x = z").p, rel=1e-8)
        assert fit.f == pytest.approx(dummies.test(np.eye(len(dummies.names))[places]).statistic, rel=1e-9)
        assert bh.compare(bh.ols(f"y ~ x | {absorbed}", data, weights="w"), fit).df[0] == 5
        assert (fit.vif().gvif >= 1).all()
    one = bh.ols("y ~ x | worker", data, weights="w").influence()
    np.testing.assert_allclose(
        one, with_dummies("y ~ x | worker", data, weights="w").influence()[one.columns], rtol=1e-7
    )


def test_a_nested_factor_is_found_under_another_name(tmp_path):
    data = workers().assign(team=lambda d: [f"{k // 4:0{1 + k % 2 * 2}}" for k in d.worker])
    data.to_csv(tmp_path / "a.csv", index=False)
    counted = bh.ols("y ~ x | worker + year", data, vcov=bh.Cluster("team", nested="count"))
    ratio = counted.df_resid / (counted.nobs - 1 - 5)
    for source in data, tmp_path / "a.csv", [data[:99], data[99:]]:
        assert bh.ols("y ~ x | worker + year", source).with_vcov(bh.Cluster("team")).se == pytest.approx(
            counted.se * ratio**0.5
        )


def tree_of_firms(spread, workers=20_000, firms=5_000):
    """Each firm is linked to one earlier firm, by a few workers. Two small factors, uneven weights and no order."""
    rng = np.random.default_rng(0)
    worker, year = np.divmod(np.arange(4 * workers), 4)
    parent = np.maximum(np.arange(firms) - rng.integers(1, 21, firms), 0)
    firm = np.where(year >= 2, parent[worker % firms], worker % firms)
    x, z, e, w = rng.normal(size=(4, len(firm)))
    data = pd.DataFrame({"worker": worker, "firm": rng.permutation(firms)[firm], "year": year})
    data = data.assign(job=rng.integers(0, 30, len(firm)), x=x + np.sin(firm), z=z + np.cos(worker))
    return data.assign(y=x + 3 * np.sin(firm / 7) + e, w=np.exp(spread * w)).sample(frac=1, random_state=0)


@pytest.mark.parametrize("spread", [0, 3, 4])
def test_a_large_tree_equals_a_sparse_solve(spread):
    from scipy import sparse
    from scipy.sparse.linalg import splu

    data = tree_of_firms(spread)
    root, rows = np.sqrt(data.w.to_numpy()), np.arange(len(data))
    worker, firm, year, job = (
        sparse.csc_array((root, (rows, data[name]))) for name in ("worker", "firm", "year", "job")
    )
    large = sparse.hstack([worker, firm[:, 1:]]).tocsc()
    factors = splu((large.T @ large).tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    columns = np.hstack([data[["y", "x", "z"]] * root[:, None], year[:, 1:].toarray(), job[:, 1:].toarray()])
    for _ in range(3):
        columns = columns - large @ factors.solve(large.T @ columns)
    coef, (rss,), _, _ = np.linalg.lstsq(columns[:, 1:], columns[:, 0])
    fit = bh.ols("y ~ x + z | worker + firm + year + job", data, weights="w")
    np.testing.assert_allclose(fit.coef, coef[:2], rtol=0, atol=1e-10 * fit.se.min())
    assert fit.rss == pytest.approx(rss, rel=1e-12)
    assert fit.df_resid == len(data) - large.shape[1] - len(coef)
    np.testing.assert_allclose(fit.resid * root, columns[:, 0] - columns[:, 1:] @ coef, atol=1e-8 * fit.sigma)
    assert np.isfinite(fit.predict(data.assign(firm=data.firm.to_numpy()[::-1]))).all()


@pytest.mark.parametrize("terms", list(permutations(["x", "arm:visit", "visit"])))
def test_the_order_of_terms_does_not_change_an_absorbed_fit(terms):
    fit = quietly(bh.ols, f"y ~ {' + '.join(terms)} | id", FAULTS / "term_order_absorbed.csv")
    assert (fit["x"].estimate, fit.rss) == pytest.approx((1.0196677127753881, 2.3627110688902566), rel=1e-12)


@pytest.mark.parametrize("terms", ["tr:C(t, ref=2)", "C(t, ref=2) + tr:C(t, ref=2)"])
def test_a_reference_is_never_swapped_for_another(terms):
    path = FAULTS / "event_study.csv"
    with pytest.raises(bh.FormulaError, match=r"Write (i\(.*), which") as refusal:
        bh.ols(f"y ~ {terms} | id + t", path)
    advised = str(refusal.value).partition("Write ")[2].partition(", which")[0]
    fit = quietly(bh.ols, f"y ~ {advised} | id + t", path)
    np.testing.assert_allclose(fit.coef[-3:], [0.15, 2.14, 2.03], atol=0.005)
    assert any("ref= has no effect" in note for note in bh.ols("y ~ 0 + C(t, ref=2)", path).notes)


@pytest.mark.parametrize("seed", range(12))
def test_the_rank_of_several_factors_is_that_of_their_dummies(seed):
    """From sparse designs, whose rank needs the dense system, to full ones, where pairs of rows show it."""
    rng = np.random.default_rng(seed)
    rows, sizes = 25 * (1 + seed), {"a": 14, "b": 9, "c": 6, "d": 4}
    data = pd.DataFrame({name: rng.integers(0, size, rows) for name, size in sizes.items()})
    data = data.assign(e=[data.a % 3, (data.b + data.c) % 2, data.d // 2][seed % 3], y=rng.normal(size=rows))
    dummies = pd.get_dummies(data[list("abcde")].astype(str)).to_numpy(float)
    fit = quietly(bh.ols, "y ~ x | a + b + c + d + e", data.assign(x=rng.normal(size=rows)), singletons="keep")
    assert fit.rank == min(np.linalg.matrix_rank(dummies) + 1, rows)


@pytest.mark.parametrize("oddity", ["none", "rare levels", "nested", "a sum", "a sum in the last runs"])
def test_the_rank_of_five_factors_on_many_rows(oddity):
    rng = np.random.default_rng(0)
    ids = {name: rng.integers(size, size=6000) for name, size in zip("abcde", [150, 20, 12, 6, 5], strict=True)}
    ids["a"] = np.arange(6000) // 40
    if oddity == "rare levels":
        ids["b"][[7, 900, 1500, 1501]] = 20, 20, 21, 21
    elif oddity == "nested":
        ids["e"] = ids["c"] // 3
    elif oddity != "none":
        ids["b"] = np.where((ids["a"] > 0) | (oddity == "a sum"), ids["c"] + ids["d"], ids["b"] % 17)
    data = pd.DataFrame({**ids, "x": rng.normal(size=6000), "y": rng.normal(size=6000)})
    dummies = np.hstack([np.eye(codes.max() + 1)[codes] for codes in ids.values()])
    assert bh.ols("y ~ x | a + b + c + d + e", data).df_resid == 6000 - 1 - np.linalg.matrix_rank(dummies.T @ dummies)


def test_many_short_levels_beside_a_factor_give_the_demeaned_fit():
    data = workers(12_000).assign(b=lambda d: 1.0 * (d.f == "b"), c=lambda d: 1.0 * (d.f == "c"))
    fit = bh.ols("y ~ x + f | worker", data, singletons="keep")
    columns = data[["x", "b", "c", "y"]]
    within = (columns - columns.groupby(data.worker).transform("mean")).to_numpy()
    coef, (rss,), *_ = np.linalg.lstsq(within[:, :3], within[:, 3])
    assert (len(data), fit.df_resid) == (54_000, 54_000 - 3 - data.worker.nunique())
    np.testing.assert_allclose([*fit.coef, fit.rss], [*coef, rss], rtol=1e-12, atol=1e-13)
