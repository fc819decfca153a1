"""CR2, CR3 and HC3 with absorbed factors, against their definitions on explicit dummies."""

import numpy as np
import pandas as pd
import pytest
from panel_data import Dummies, workers
from scipy import sparse
from support import quietly

import betahat as bh
from betahat.covariance import adjusted_rows

WEIGHTS = [{}, {"weights": "w"}, {"freq": "k"}, {"weights": "w", "freq": "k"}]


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    live = values > 1e-9
    return vectors[:, live] * values[live] ** exponent @ vectors[:, live].T


def cr2(dummies, cluster, functions=None):
    """Standard errors and Satterthwaite's df, as Pustejovsky and Tipton define them."""
    roots, labels = dummies.roots, dummies.data[cluster].to_numpy()
    pulls = (dummies.solver if functions is None else functions @ dummies.inverse) * roots
    maker = np.eye(len(roots)) - dummies.hat / roots[:, None] * roots
    blocks = [(maker[labels == each], pulls[:, labels == each]) for each in np.unique(labels)]
    scores = np.stack([pull @ power(rows @ rows.T, -0.5) @ rows for rows, pull in blocks], 1)
    grams = scores @ scores.mT
    se = np.linalg.norm(scores @ dummies.data.y.to_numpy(), axis=1)
    return se, np.einsum("kgg->k", grams) ** 2 / np.sum(grams**2, (1, 2))


def cr3(dummies, cluster):
    """By fitting without each cluster."""
    labels, y = dummies.data[cluster].to_numpy(), dummies.data.y.to_numpy() * dummies.roots
    rests = [labels != each for each in np.unique(labels)]
    left_out = np.array([np.linalg.lstsq(dummies.weighted[rest], y[rest], 1e-10)[0] for rest in rests])
    changes = left_out[:, : len(dummies.coef)] - dummies.coef
    return np.sqrt(np.sum(changes**2, 0) * (len(rests) - 1) / len(rests))


def assert_like_dummies(data, absorbed, cluster, options):
    dummies = Dummies(data, absorbed, **options)
    fit = bh.ols(f"y ~ x + z | {absorbed}" if absorbed else "y ~ 0 + x + z", data, **options)
    assert fit.nobs == len(dummies.data)
    reduced = fit.with_vcov(bh.Cluster(cluster, kind="CR2"))
    np.testing.assert_allclose([reduced.se, reduced.df], cr2(dummies, cluster), rtol=1e-8)
    np.testing.assert_allclose(fit.with_vcov(bh.Cluster(cluster, kind="CR3")).se, cr3(dummies, cluster), rtol=1e-8)
    hc3 = np.linalg.norm(dummies.solver * dummies.pearson / (1 - np.diag(dummies.hat)), axis=1)
    np.testing.assert_allclose(fit.with_vcov("HC3").se, hc3, rtol=1e-9)


@pytest.fixture
def restricted(monkeypatch):
    """The sizes of the clusters that take the route for large ones."""
    monkeypatch.setattr(adjusted_rows, "_SMALL_FOR_SEVERAL_STEPS", 48)
    sizes, solve = [], adjusted_rows._Blocks._restricted
    monkeypatch.setattr(
        adjusted_rows._Blocks,
        "_restricted",
        lambda self, rows, *more: sizes.append(rows.size) or solve(self, rows, *more),
    )
    return sizes


@pytest.mark.parametrize("absorbed", ["", "worker", "worker + year", "worker + firm + year"])
@pytest.mark.parametrize("cluster", ["worker", "team", "c"])
@pytest.mark.parametrize("options", WEIGHTS)
def test_small_clusters(absorbed, cluster, options):
    assert_like_dummies(workers(24, 5, 6).assign(team=lambda d: d.worker // 3), absorbed, cluster, options)


@pytest.mark.parametrize("absorbed", ["worker", "worker + half"])
@pytest.mark.parametrize("cluster", ["nested", "crossing", "mixed"])
@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"weights": "w", "freq": "k"}])
def test_large_clusters(absorbed, cluster, options, restricted):
    data = workers(20, 5, 30).assign(half=lambda d: d.year // 15, k=lambda d: 1 + (d.c == 0))
    data = data.assign(
        nested=data.worker % 2, crossing=data.c % 2, mixed=(data.worker + data.c * (data.worker < 4)) % 2
    )
    data.loc[(data.worker < 3) | (data.worker == 19), cluster] += 2
    assert_like_dummies(data, absorbed, cluster, options)
    assert restricted


@pytest.mark.parametrize("options", WEIGHTS[:2])
@pytest.mark.parametrize("cluster", ["team", "c"])
def test_intervals_of_predictions(cluster, options, restricted):
    data = workers(9, 5, 60).assign(team=lambda d: d.worker % 3, c=lambda d: d.c % 3, half=lambda d: d.year // 30)
    dummies = Dummies(data, "worker + half", **options)
    fit = bh.ols("y ~ x + z | worker + half", data, **options)
    pulls = dummies.X[:3] @ dummies.inverse
    for vcov, factors in ("iid", dummies.sigma), ("HC3", dummies.pearson / (1 - np.diag(dummies.hat))):
        found = fit.with_vcov(vcov).predict(data[:3], "confidence").se
        np.testing.assert_allclose(found, np.linalg.norm(pulls * factors, axis=1), rtol=1e-9)
    found = fit.with_vcov(bh.Cluster(cluster, kind="CR2")).predict(data[:3], "confidence").se
    assert restricted
    # A level that lies in one cluster is fixed by it alone.
    np.testing.assert_allclose(
        found, np.nan if cluster == "team" else cr2(dummies, cluster, dummies.X[:3])[0], rtol=1e-8
    )


@pytest.mark.parametrize("options", WEIGHTS[:2])
@pytest.mark.parametrize("absorbed", ["", "year"])
def test_many_clusters_with_little_leverage_and_one_with_much(absorbed, options):
    data = workers(300, 5, 2).assign(z=lambda d: d.z * np.where(d.worker == 0, 30, 1))
    dummies = Dummies(data, absorbed, **options)
    formula = "y ~ 0 + x + z + C(year)" if absorbed else "y ~ 0 + x + z"
    fit = bh.ols(formula, data, vcov=bh.Cluster("worker", kind="CR2"), **options)
    np.testing.assert_allclose([fit.se[:2], fit.df[:2]], cr2(dummies, "worker"), rtol=1e-10)
    np.testing.assert_allclose(
        fit.with_vcov(bh.Cluster("worker", kind="CR3")).se[:2], cr3(dummies, "worker"), rtol=1e-10
    )


@pytest.mark.parametrize("options", WEIGHTS[:2])
@pytest.mark.parametrize("cluster", ["nested", "mixed"])
def test_large_clusters_that_fix_a_part_alone(cluster, options, restricted):
    """One cluster has a period to itself, one is the only one treated, and in one nothing varies."""
    data = workers(20, 5, 30).assign(nested=lambda d: d.worker % 4, mixed=lambda d: (d.worker + (d.c == 0)) % 4)
    data["half"] = np.where((data[cluster] == 0) & (data.year > 25), 2, data.year // 15)
    data["z"], data["x"] = 1.0 * (data[cluster] == 1) * (data.year > 9), data.x * (data[cluster] != 2)
    fit = bh.ols("y ~ x + z | worker + half", data, vcov=bh.Cluster(cluster, kind="CR2"), **options)
    se, df = cr2(Dummies(data, "worker + half", **options), cluster)
    assert (fit.se[0], fit.df[0]) == pytest.approx((se[0], df[0]), rel=1e-9) and np.isnan(fit.se[1]) and restricted


@pytest.mark.parametrize("options", WEIGHTS[:2])
@pytest.mark.parametrize("cluster", ["team", "c"])
def test_large_clusters_with_slopes_by_level(cluster, options, restricted):
    data = workers(12, 5, 40).assign(team=lambda d: d.worker % 3, c=lambda d: d.c % 3, half=lambda d: d.year % 2)
    dummies = Dummies(data, "worker + half", trends=["worker", "year"], **options)
    fit = bh.ols("y ~ x + z | worker[year] + half", data, vcov=bh.Cluster(cluster, kind="CR2"), **options)
    np.testing.assert_allclose([fit.se, fit.df], cr2(dummies, cluster), rtol=1e-8)
    assert restricted


def test_large_clusters_under_very_uneven_weights(restricted):
    data = workers(40, 5, 15).assign(team=lambda d: (d.worker + (d.c == 0)) % 3, w=lambda d: d.w**5)
    assert_like_dummies(data, "worker + year", "team", {"weights": "w"})
    assert restricted


@pytest.mark.parametrize("vcov", [bh.Cluster("firm"), bh.Cluster("firm", kind="CR2"), bh.Cluster("firm", kind="CR3")])
def test_among_many_levels_a_prediction_has_no_interval_if_one_cluster_fixes_a_level(vcov):
    data = workers(200, 12, 4, moving=1)
    fit = bh.ols("y ~ x + z | worker + firm", data, vcov=vcov)
    found = quietly(fit.predict, data[:3], "confidence")
    assert found.fit.notna().all() and found.low.isna().all()
    moves = data.groupby("worker").firm.transform("nunique") > 1
    new = pd.concat([data[moves][:3], data[:1].assign(worker=999)])
    data = pd.concat([data, data[:3].assign(worker=999, firm="f0")])
    without_firms = bh.ols("y ~ x + z | worker", data, vcov=vcov)
    assert quietly(without_firms.predict, new, "confidence").low.notna().tolist() == [True, True, True, False]


def two_large_factors(levels):
    rng = np.random.default_rng(0)
    rows = 12 * (levels + 100)
    data = pd.DataFrame({"a": np.arange(rows) // 12, "b": rng.permutation(rows) % levels, "x": rng.normal(size=rows)})
    return data.assign(y=data.x + rng.normal(size=rows), g=data.a // 2)


def test_thousands_of_small_levels():
    data = two_large_factors(2500)
    a, b = (sparse.csr_array((np.ones(len(data)), (np.arange(len(data)), data[name]))) for name in "ab")
    X = sparse.hstack([data[["x"]].to_numpy(), b[:, 1:]]).tocsr()
    within = X - a @ (a.T @ X) / 12
    inverse = np.linalg.inv((within.T @ within).toarray())
    y = data.y.to_numpy() - a @ (a.T @ data.y.to_numpy()) / 12
    resid, pull = y - within @ (inverse @ (within.T @ y)), within @ inverse[0]
    hat, scores = np.empty(len(data)), []
    for start in range(0, len(data), 24):
        own, rows = slice(start, start + 24), within[start : start + 24]
        touched = np.unique(rows.indices)
        rows = rows[:, touched].toarray()
        block = rows @ inverse[np.ix_(touched, touched)] @ rows.T + np.kron(np.eye(2), np.full((12, 12), 1 / 12))
        hat[own] = np.diag(block)
        scores.append(pull[own] @ power(np.eye(24) - block, -0.5) @ resid[own])
    fit = bh.ols("y ~ x | a + b", data, vcov="HC3")
    assert fit.se[0] == pytest.approx(np.linalg.norm(pull * resid / (1 - hat)), rel=1e-9)
    assert fit.with_vcov(bh.Cluster("g", kind="CR2")).se[0] == pytest.approx(np.linalg.norm(scores), rel=1e-9)


def test_past_the_limit_what_needs_leverage_is_refused_by_name():
    data = two_large_factors(3001)
    fit = bh.ols("y ~ x | a + b", data, vcov=bh.Cluster("g"))
    calls = {
        "HC2": lambda: fit.with_vcov("HC2"),
        "CR3": lambda: fit.with_vcov(bh.Cluster("g", kind="CR3")),
        "influence": fit.influence,
        "project": lambda: fit.project(data.x),
        "Durbin-Watson": fit.durbin_watson,
        "wild bootstrap": lambda: fit.wild_bootstrap("x"),
        "interval": lambda: fit.predict(data[:1], "confidence"),
    }
    for name, call in calls.items():
        with pytest.raises(bh.LimitError, match=f"{name}.*up to 3,000 levels.*3,001"):
            call()
    table = fit.check().set_index("test")
    assert table.p[["RESET", "Breusch-Pagan", "Breusch-Godfrey"]].notna().all()
    assert table.meaning["Durbin-Watson"].startswith("Not tested")


def test_weights_that_differ_widely_within_absorbed_levels():
    """A block then has true eigenvalues near 1e-9."""
    random = np.random.default_rng(1)
    data = {name: random.integers(0, levels, 70) for name, levels in {"firm": 9, "year": 5, "c": 7}.items()}
    data |= {"x": random.normal(size=70), "y": random.normal(size=70), "w": 65e3 ** random.integers(0, 2, 70)}
    options = {"weights": "w", "vcov": bh.Cluster("c", kind="CR2")}
    absorbed, dummies = (
        bh.ols(f"y ~ x {rest}", data, **options)["x"] for rest in ("| firm + year", "+ C(firm) + C(year)")
    )
    assert absorbed.se == pytest.approx(dummies.se, rel=1e-5)


@pytest.mark.parametrize("formula", ["y ~ x + C(f)", "y ~ x | f"])
@pytest.mark.parametrize("weight", [1e10, 1e12, 1e14, 1e20])
def test_a_row_that_outweighs_the_rest_leaves_no_wrong_error(formula, weight):
    rng, rows = np.random.default_rng(1), np.arange(40)
    data = {"x": rng.normal(size=40), "f": rng.integers(0, 3, 40), "g": rows % 8, "y": rng.normal(size=40)}
    fit = quietly(bh.ols, formula, data, weights=np.where(rows == 3, weight, 1), vcov=bh.Cluster("g", kind="CR2"))
    assert np.isnan(fit.se).all()
    assert any("outweigh" in note for note in fit.notes)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("kind", ["CR1", "CR2", "CR3"])
def test_an_exact_fit_has_errors_of_zero_even_in_one_cluster(kind):
    x = np.arange(12.0)
    y, group = np.where(x < 6, 2 * x + 1, x * x), x // 6
    assert bh.ols(X=x[:6], y=y[:6], vcov=bh.Cluster(group[:6], kind=kind)).se.tolist() == [0, 0]
    fits = bh.ols_by(X=x, y=y, by=group, vcov=bh.Cluster(group, kind=kind))
    np.testing.assert_array_equal(fits.se, [[0, 0], [np.nan, np.nan]])
