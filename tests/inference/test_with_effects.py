"""Questions after a fit with absorbed factors, against explicit dummies in NumPy."""

import re
from itertools import product

import numpy as np
import pytest
from panel_data import Dummies, workers
from scipy import stats
from support import quietly

import betahat as bh
from betahat.inference import bootstrap

ABSORBED = ["worker", "worker + year", "year + firm + worker", "worker[year] + firm", "worker + firm[year]"]
WEIGHTS = [{}, {"weights": "w"}]


def ragged(count=30):
    """With missing values, a weight of 0 and singletons."""
    data = workers(count, 6, 6)
    data.loc[data.index[::23], "z"] = np.nan
    data.loc[data.index[5], "w"] = 0.0
    data.loc[data.index[7], "worker"] = 999
    return data


def both(absorbed, data, source=None, **options):
    fit = bh.ols(f"y ~ x + z | {absorbed}", data if source is None else source, **options)
    used = data.z.notna() & (data.worker != 999) & (data.w > 0 if "weights" in options else True)
    assert fit.nobs == (data.k[used].sum() if "freq" in options else used.sum())
    return fit, explicit(data[used], absorbed, options), used.to_numpy()


def explicit(data, absorbed, options):
    trend = re.search(r"(\w+)\[(\w+)]", absorbed)
    weights = {name: options.get(name) for name in ("weights", "freq")}
    return Dummies(data, absorbed.replace("[year]", ""), trends=trend and trend.groups(), **weights)


def pieces(data):
    return [data[k : k + 37] for k in range(0, len(data), 37)]


@pytest.mark.parametrize("absorbed", ABSORBED)
@pytest.mark.parametrize("options", [*WEIGHTS, {"weights": "w", "freq": "k"}])
def test_reset_and_breusch_pagan(absorbed, options):
    data = ragged()
    for source in data, pieces(data):
        fit, dummies, _ = both(absorbed, data, source, **options)
        for powers in (2, 3), (3,):
            added = np.power.outer(dummies.fitted, powers) * dummies.roots[:, None]
            expected, df = dummies.f_for_added(added), (len(powers), dummies.df - len(powers))
            assert fit.reset(powers)[1:3] == (pytest.approx(expected, rel=1e-8), df)
        squares = dummies.pearson**2 / np.mean(dummies.pearson**2)
        explained = np.sum((dummies.X @ np.linalg.lstsq(dummies.X, squares)[0] - 1) ** 2)
        assert fit.breusch_pagan()[1:3] == (pytest.approx(explained / squares.var(), rel=1e-9), dummies.rank - 1)
        assert fit.breusch_pagan(studentize=False).statistic == pytest.approx(explained / 2, rel=1e-9)


@pytest.mark.parametrize("absorbed", ["worker", "year + firm + worker", "worker[year] + firm"])
@pytest.mark.parametrize("options", [{}, {"weights": "w", "freq": "k"}])
def test_white_adds_the_products_of_the_columns_as_they_were_given(absorbed, options):
    data = ragged()
    fit, dummies, _ = both(absorbed, data, pieces(data), **options)
    x, z = dummies.X.T[:2]
    wider, squares = np.column_stack([dummies.X, x * x, x * z, z * z]), dummies.pearson**2
    share = np.var(wider @ np.linalg.lstsq(wider, squares)[0]) / np.var(squares)
    assert fit.white()[1:3] == (pytest.approx(len(squares) * share, rel=1e-9), dummies.rank + 2)


def test_white_with_effects_counts_distinct_products_in_any_units():
    data = workers().assign(t=lambda d: d.c + 0.0)
    formula = "y ~ t + t^2 + f | worker + year"
    expected = bh.ols(formula, data, weights="w").white()
    # t to t⁴, two dummies, and each dummy times t and t².
    assert expected.df == 60 + 5 - 2 + 10
    for changed in {"t": data.t + 1e6}, {"t": data.t * 1e70, "y": data.y * 1e-170, "w": data.w * 1e100}:
        found = bh.ols(formula, data.assign(**changed), weights="w").white()
        assert found[1:3] == (pytest.approx(expected.statistic), expected.df)
    alone = bh.ols("y ~ 1 | worker", data)
    assert alone.white().statistic == pytest.approx(alone.breusch_pagan().statistic)


def test_reset_of_effects_alone_and_in_any_units():
    data = workers()
    assert "already hold" in bh.ols("y ~ 1 | worker", data).reset().note
    expected = bh.ols("y ~ x | worker + year", data, weights="w").reset().statistic
    for changed in data.assign(y=data.y * 1e150, w=data.w * 1e-100), data.assign(y=data.y + 1e6):
        assert bh.ols("y ~ x | worker + year", changed, weights="w").reset().statistic == pytest.approx(expected)


@pytest.mark.parametrize("absorbed", ABSORBED)
@pytest.mark.parametrize("options", WEIGHTS)
@pytest.mark.parametrize("in_order", [False, True])
def test_serial_correlation(absorbed, options, in_order, tmp_path):
    data = ragged().sort_values(["worker", "year"]) if in_order else ragged()
    data.to_parquet(tmp_path / "a.parquet")
    for source in data, pieces(data), tmp_path / "a.parquet":
        fit, dummies, _ = both(absorbed, data, source, **options)
        e, df = dummies.pearson, dummies.df
        lags = np.column_stack([np.append(np.zeros(k), e[:-k]) for k in (1, 2)])
        f = dummies.f_for_added(lags)
        assert fit.breusch_godfrey(2, "F")[1:3] == (pytest.approx(f, rel=1e-9), (2, df - 2))
        assert fit.breusch_godfrey(2).statistic == pytest.approx(len(e) * 2 * f / (2 * f + df - 2), rel=1e-9)
        steps = np.diff(np.eye(len(e)) - dummies.hat, axis=0)
        values, statistic = np.linalg.eigvalsh(steps.T @ steps)[-df:], np.sum(np.diff(e) ** 2) / (e @ e)
        p = stats.norm.cdf(statistic, values.mean(), np.sqrt(2 * values.var() / (df + 2)))
        found = fit.durbin_watson(exact=False)
        assert (found.statistic, found.p) == pytest.approx((statistic, p), rel=1e-9)
    # Imhof's integral for the chance that a quadratic form in normals is negative.
    u = np.linspace(1e-9, 2, 4001)
    terms = np.outer(u, values - statistic)
    integrand = np.sin(np.arctan(terms).sum(1) / 2) / u / np.prod((1 + terms**2) ** 0.25, 1)
    assert fit.durbin_watson().p == pytest.approx(0.5 - np.trapezoid(integrand, u) / np.pi, rel=1e-6)


@pytest.mark.parametrize("absorbed", ABSORBED)
@pytest.mark.parametrize("options", WEIGHTS)
def test_influence_and_projection(absorbed, options):
    data = ragged()
    fit, dummies, used = both(absorbed, data, **options)
    table, hat, count = fit.influence(), np.diag(dummies.hat), used.sum()
    changes = dummies.solver.T * (dummies.pearson / (1 - hat))[:, None]
    sigmas = np.sqrt((dummies.pearson @ dummies.pearson - dummies.pearson**2 / (1 - hat)) / (dummies.df - 1))
    without = explicit(dummies.data[1:], absorbed, options)
    np.testing.assert_allclose([*changes[0], sigmas[0]], [*dummies.coef - without.coef, without.sigma], rtol=1e-8)
    rstudent = dummies.pearson / sigmas / np.sqrt(1 - hat)
    assert table[~used].isna().all().all()
    np.testing.assert_allclose(table.hat[used], hat, rtol=1e-9)
    np.testing.assert_allclose(table.rstudent[used], rstudent, rtol=1e-8)
    cook = (dummies.pearson / dummies.sigma / (1 - hat)) ** 2 * hat / dummies.rank
    np.testing.assert_allclose(table.cooks_distance[used], cook, rtol=1e-8)
    dfbetas = changes / sigmas[:, None] / np.linalg.norm(dummies.solver, axis=1)
    np.testing.assert_allclose(table[["dfbetas[x]", "dfbetas[z]"]][used], dfbetas, atol=1e-10)
    assert fit.press() == pytest.approx(np.sum((dummies.pearson / (1 - hat)) ** 2), rel=1e-9)
    worst = rstudent[np.abs(rstudent).argmax()]
    expected = worst, min(2 * count * stats.t.sf(abs(worst), dummies.df - 1), 1)
    assert (fit.outlier_test().statistic, fit.outlier_test().p) == pytest.approx(expected, rel=1e-8)
    matrix, v = (
        dummies.hat / dummies.roots[:, None] * dummies.roots,
        np.random.default_rng(0).normal(size=(len(data), 2)),
    )
    for each in fit, both(absorbed, data, pieces(data), **options)[0]:
        np.testing.assert_allclose(each.hat_matrix()[np.ix_(used, used)], matrix, atol=1e-12)
        np.testing.assert_allclose(each.project(v)[used], matrix @ v[used], atol=1e-12)
        np.testing.assert_allclose(each.project(data.y), fit.fitted, atol=1e-12)
        assert (np.isnan(np.diag(each.hat_matrix())) == np.isnan(fit.fitted)).all()


@pytest.mark.parametrize("absorbed", [*ABSORBED, "c + year"])
@pytest.mark.parametrize("options", [{}, {"weights": "w", "freq": "k"}])
def test_the_wild_bootstrap_fits_the_effects_again(absorbed, options, monkeypatch):
    data = ragged().assign(c=lambda d: d.c % 8)
    data = data[data.worker != 999]
    fit, dummies, _ = both(absorbed, data, vcov=bh.Cluster("c"), **options)
    clusters, pull, target = dummies.data.c.to_numpy(), dummies.solver[0], dummies.coef[0] + 0.04
    residuals = dummies.pearson + pull * (dummies.coef[0] - target) / (pull @ pull)

    def t(signs):
        drawn = residuals * np.array(signs)[clusters]
        return abs(pull @ drawn) / np.linalg.norm(np.bincount(clusters, pull * (drawn - dummies.hat @ drawn)))

    expected = np.mean([t(signs) >= t([1] * 8) * (1 - 1e-9) for signs in product([-1, 1], repeat=8)])
    assert 0.01 < expected < 0.99
    assert fit.wild_bootstrap([1, 0], target, weights="rademacher").p == expected
    monkeypatch.setattr(bootstrap, "_FEW_CLUSTERS", 0)
    streamed = both(absorbed, data, pieces(data), vcov=bh.Cluster("c"), **options)[0]
    assert streamed.wild_bootstrap([1, 0], target, weights="rademacher").p == expected


def test_nesting_and_lack_of_fit():
    data = workers(20, 4, 12).assign(x=lambda d: d.x.round(), z=lambda d: d.year % 2, team=lambda d: d.worker // 4)
    small, big = Dummies(data, "team"), Dummies(data, "worker + firm")
    cells = Dummies(data.assign(cell=data.groupby(["team", "x", "z"]).ngroup()), "cell")
    fit = bh.ols("y ~ x + z | team", data)
    for found, wider in (bh.compare(fit, bh.ols("y ~ x + z | worker + firm", data)), big), (fit.lack_of_fit(), cells):
        df = small.df - wider.df, wider.df
        f = (small.sigma**2 * small.df / wider.sigma**2 - wider.df) / df[0]
        assert (found.statistic, found.df) == (pytest.approx(f, rel=1e-9), df)
    with pytest.raises(bh.UsageError, match="not nested"):
        bh.compare(bh.ols("y ~ x | firm", data), bh.ols("y ~ x + z | worker", data))


def test_check_tests_everything_and_does_not_blame_what_the_effects_cause():
    data = workers(1500, 12, 4).sort_values(["worker", "year"])
    data["y"] = data.x + np.random.default_rng(1).normal(size=len(data))
    fit = bh.ols("y ~ x + z | worker + firm", data)
    table = fit.check().set_index("test")
    assert table.p[:-1].notna().all()
    for test in "Breusch-Pagan", "Breusch-Godfrey":
        assert table.p[test] < 1e-6 and table.meaning[test].startswith("Not conclusive")
    assert table.meaning["Durbin-Watson"].startswith("No sign")
    assert bh.ols("y ~ x + z | firm", data).breusch_godfrey().note == ""


def test_plots_and_the_report(tmp_path):
    fit, dummies, _ = both("worker + year", ragged())
    drawn = fit.plot("partial").axes[0].collections[0].get_offsets()
    x = dummies.solver[0] / (dummies.solver[0] @ dummies.solver[0])
    np.testing.assert_allclose(drawn, np.column_stack([x, dummies.pearson + dummies.coef[0] * x]), atol=1e-6)
    drawn = fit.plot("residuals").axes[3].collections[0].get_offsets()
    np.testing.assert_allclose(drawn[:, 0], np.diag(dummies.hat), atol=1e-6)
    quietly(fit.report, tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "Not shown" not in page and "Not tested" not in page
