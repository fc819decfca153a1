"""Means, comparisons and slopes, against averages of predictions and models written with dummies."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support import quietly

import betahat as bh
from betahat.inference import multiplicity


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(5)
    n = 240
    frame = pd.DataFrame(
        {
            "g": random.choice(list("abc"), n, p=[0.5, 0.3, 0.2]),
            "h": random.choice(["u", "v"], n),
            "k": random.integers(1, 4, n),
            "firm": random.integers(0, 12, n),
            "year": random.integers(0, 5, n),
            "x": random.uniform(1, 4, n),
            "z": random.uniform(1, 2, n),
            "w": random.uniform(0.5, 2, n),
            "count": random.integers(1, 4, n),
        }
    )
    return frame.assign(y=frame.x**2 * (frame.g == "b") + frame.z + frame.firm / 4 + random.normal(size=n))


def assert_same(found, expected, columns=("estimate", "se", "df", "low", "high"), rtol=1e-8):
    for name in columns:
        np.testing.assert_allclose(np.array(found[name], float), np.array(expected[name], float), rtol, err_msg=name)


def assert_rows(found, fit, rows, rtol=1e-9):
    rows = np.array(rows)
    np.testing.assert_allclose(found["estimate"], rows @ fit.coef, rtol)
    np.testing.assert_allclose(found["se"], np.sqrt(np.diag(rows @ fit.cov @ rows.T)), rtol)


FORMULAS = [
    "y ~ g * x * h + z",
    "y ~ C(g, contr.sum) * poly(x, 3) + C(k, contr.helmert):z",
    "y ~ 0 + g:bs(x, df=5) + h",
    "y ~ ns(x, df=3):C(g, contr.poly) + log(x * z) + scale(log(x)):h",
    "y ~ I(x / z * (g == 'b')) + sqrt(x) + exp(-x):k + I(z^x) + C(k)",
    "y ~ g + poly(x, 2, raw=True):poly(z, 2) + x:sin(x) + abs(x - 9):h",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_averages_equal_those_of_the_model_matrix(formula, data):
    fit = bh.ols(formula, data, weights="w", vcov="HC2")

    def mean_row(frame):
        return fit.model_matrix(frame).to_numpy().mean(0)

    def slope_row(frame, step=1e-5):
        return (mean_row(frame.assign(x=frame.x + step)) - mean_row(frame.assign(x=frame.x - step))) / (2 * step)

    np.testing.assert_allclose(fit.model_matrix().to_numpy() @ fit.coef, fit.fitted, 1e-9, 1e-9)
    groups = [frame for _, frame in data.groupby("year")]
    over_data = [mean_row(frame.assign(g=level)) for frame in groups for level in "abc"]
    assert_rows(fit.means("g", by="year", over="data"), fit, over_data)
    grid = pd.DataFrame(itertools.product("uv", [1, 2, 3]), columns=["h", "k"]).assign(z=data.z.mean())
    on_grid = [mean_row(grid.assign(g=level, x=x)) for x in (2, 3) for level in "abc"]
    assert_rows(fit.means("g", at={"x": [2, 3]}), fit, on_grid)
    assert_rows(fit.slopes("x", by="year"), fit, list(map(slope_row, groups)), 1e-6)
    assert_rows(fit.slopes("x", at={"x": [2, 3]}), fit, [slope_row(data.assign(x=x)) for x in (2, 3)], 1e-6)


@pytest.mark.parametrize("many_levels", [False, True])
@pytest.mark.parametrize(
    "vcov",
    ["iid", "HC3", bh.Cluster("count", kind="CR2"), bh.Cluster("firm", nested="count")],
    ids=str,
)
@pytest.mark.parametrize("absorbed", [["firm"], ["firm", "year"]], ids=str)
def test_absorbed_factors_equal_dummies(absorbed, vcov, many_levels, data, monkeypatch):
    if many_levels:
        monkeypatch.setattr("betahat.inference.margins.absorbed._MOST_WORK", 0)
    fit = bh.ols(f"y ~ g * x + log(z) | {' + '.join(absorbed)}", data, weights="w", vcov=vcov)
    dummies = bh.ols(f"y ~ g * x + log(z) + {' + '.join(f'C({f})' for f in absorbed)}", data, weights="w", vcov=vcov)
    for ask in (
        lambda each: each.means("g"),
        lambda each: each.means("g", by="h", over="data"),
        lambda each: each.pairwise("g", at={"x": 2}),
        lambda each: each.slopes("x", by="firm"),
    ):
        assert_same(ask(fit), ask(dummies), rtol=1e-7)


@pytest.mark.parametrize("many_levels", [False, True])
@pytest.mark.parametrize("vcov", ["iid", "HC3", bh.Cluster("count", kind="CR2")], ids=str)
@pytest.mark.parametrize("terms", ["g * x", "g + x:C(year)"])
def test_absorbed_columns_can_be_asked_about(terms, vcov, many_levels, data, monkeypatch):
    if many_levels:
        monkeypatch.setattr("betahat.inference.margins.absorbed._MOST_WORK", 0)
    fit = bh.ols(f"y ~ {terms} | firm + year", data, weights="w", vcov=vcov)
    dummies = bh.ols(f"y ~ {terms} + C(firm) + C(year)", data, weights="w", vcov=vcov)
    year = sorted(set(data.year))[1]
    for ask in (
        lambda each: each.means("year"),
        lambda each: each.means(["firm", "g"], at={"year": year}),
        lambda each: each.means("year", by="h", over="data"),
        lambda each: each.pairwise("firm", by="g"),
        lambda each: each.pairwise("year", against=year, adjust="holm", over="data"),
        lambda each: each.pairwise("g", by="year"),
        lambda each: each.slopes("year"),
        lambda each: each.slopes("x", at={"year": year}),
    ):
        assert_same(ask(fit), ask(dummies), rtol=1e-7)


@pytest.mark.parametrize("most_work", [0, 2**30])
def test_years_are_compared_under_clusters_of_firms_but_firms_are_not(most_work, data, monkeypatch):
    monkeypatch.setattr("betahat.inference.margins.absorbed._MOST_WORK", most_work)
    vcov = bh.Cluster("firm", nested="count")
    fit = bh.ols("y ~ x | firm + year", data, vcov=vcov)
    assert_same(fit.pairwise("year"), bh.ols("y ~ x + C(firm) + C(year)", data, vcov=vcov).pairwise("year"), rtol=1e-7)
    assert fit.pairwise("firm").low.isna().all()


@pytest.mark.parametrize("most_work", [0, 2**30])
@pytest.mark.parametrize("over", ["grid", "data"])
@pytest.mark.parametrize(
    ("effects", "terms"),
    [
        ("g^year", "g:C(year)"),
        ("g^year + h^year", "g:C(year) + h:C(year)"),
        ("year[log(z)] + g[z]", "C(year) + C(year):log(z) + g * z"),
    ],
)
def test_columns_of_crossed_and_sloped_effects_can_be_set(effects, terms, over, most_work, data, monkeypatch):
    monkeypatch.setattr("betahat.inference.margins.absorbed._MOST_WORK", most_work)
    fit, dummies = (quietly(bh.ols, f"y ~ x:z {each}", data, vcov="HC1") for each in (f"| {effects}", f"+ {terms}"))
    for ask in (
        lambda each: each.means("year", at={"g": "b", "z": [1.2, 3]}, over=over),
        lambda each: each.pairwise("g", by="year", over=over),
        lambda each: each.pairwise("z", at={"z": [1, 2]}, over=over),
        lambda each: each.slopes("z", by="g", over=over),
        lambda each: each.means("x", at={"x": [1, 2]}, over="data"),
    ):
        assert_same(ask(fit), ask(dummies), rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-120, 1e120])
def test_slopes_by_level_in_any_units(unit, data):
    found = bh.ols("y ~ x | firm[z]", data.assign(z=data.z * unit)).slopes("z", by="firm")
    expected = bh.ols("y ~ x + C(firm) * z", data).slopes("z", by="firm")
    np.testing.assert_allclose(found[["estimate", "se"]] * unit, expected[["estimate", "se"]], 1e-8)


def test_levels_of_one_connected_set_are_compared(data):
    apart = data[(data.firm < 6) == (data.year < 2)]
    found, expected = (
        quietly(quietly(bh.ols, f"y ~ x {effects}", apart).pairwise, "year")
        for effects in ("| firm + year", "+ C(firm) + C(year)")
    )
    assert list(found.estimate.notna()) == list((found.year < 2) == (found.minus < 2))
    assert_same(found, expected, ("estimate", "se", "low", "p"), rtol=1e-7)


def test_a_wide_table_is_printed_in_sections(data):
    named = data.assign(g=data.g + " at full dose", h=data.h + " ward")
    lines = str(bh.ols("y ~ g * h", named).pairwise("g", by="h")).splitlines()
    assert lines[1].split() == ["g", "estimate", "se", "df", "low", "high", "t", "p"]
    assert [line for line in lines if line.startswith("h = ")] == ["h = u ward", "h = v ward"]
    assert sum(line.startswith("a at full dose - b at full dose") for line in lines) == 2
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("vcov", [bh.Cluster("year"), bh.DriscollKraay(1, "year")], ids=str)
def test_a_mean_has_no_interval_if_clusters_fix_the_effects(vcov, data, monkeypatch):
    fit = bh.ols("y ~ g | firm + year", data, vcov=vcov)
    assert fit.means("g").low.isna().all() and fit.pairwise("g").low.notna().all()
    monkeypatch.setattr("betahat.inference.margins.absorbed._MOST_WORK", 0)
    assert fit.means("g").low.isna().all()


@pytest.mark.parametrize("most_work", [0, 2**30])
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_only_fitted_rows_take_a_level_out_of_its_one_cluster(weight, most_work, data, monkeypatch):
    monkeypatch.setattr("betahat.inference.margins.absorbed._MOST_WORK", most_work)
    data = data.assign(site=np.where(data.firm == 0, 0, np.arange(len(data)) % 25), w=1.0)
    data.loc[data.index[data.firm == 0][0], ["site", "w"]] = 1, weight
    for source in (data, [data[:50], data[50:]]):
        found = bh.ols("y ~ g | firm + year", source, weights="w", vcov=bh.Cluster("site")).means("g")
        assert list(np.isfinite(found["low"])) == [weight > 0] * 3
        assert np.isfinite(found["se"]).all()


def test_every_source_gives_the_same(data, tmp_path):
    dask = pytest.importorskip("dask.dataframe")
    data = data.assign(x=data.x.mask(data.index % 17 == 0)).sort_values("h")
    data.to_csv(path := tmp_path / "rows.csv", index=False)
    parts = [data[:50], data[50:51], data[51:]]

    def answers(source):
        fit = bh.ols("y ~ g * log(x) + offset(z * x)", source)
        return fit.means("g"), fit.means("g", by="h", over="data"), fit.slopes("x", by=["h", "k"])

    expected = answers(data.dropna())
    for source in (pl.from_pandas(data), path, parts, dask.from_pandas(data, 3)):
        for found, wanted in zip(answers(source), expected, strict=True):
            assert_same(found, wanted)


def test_offsets_and_frequencies_count(data):
    fit = bh.ols("y ~ g * x + offset(z * x)", data, freq="count")
    repeated = data.loc[data.index.repeat(data["count"])]
    expected = [fit.predict(repeated.assign(g=level)).mean() for level in "abc"]
    np.testing.assert_allclose(fit.means("g", over="data")["estimate"], expected, 1e-12)
    slope = (fit.predict(repeated.assign(x=repeated.x + 1)) - fit.predict(repeated)).mean()
    np.testing.assert_allclose(fit.slopes("x")["estimate"], slope, 1e-12)


@pytest.mark.parametrize("ids", ["numbers", "dates", "text"])
def test_a_loaded_model_has_the_grid_of_its_effects(ids, data, tmp_path):
    dates = pd.to_datetime(data.firm, unit="D")
    data = data.assign(firm={"numbers": data.firm, "dates": dates, "text": dates.astype(str)}[ids])
    bh.ols("y ~ g | firm[z]", data).save(tmp_path / "model.json")
    loaded, dummies = bh.load(tmp_path / "model.json"), bh.ols("y ~ g + C(firm) * z", data)
    some = {"firm": list(data.firm.unique()[:3])}
    assert_same(loaded.means("g"), dummies.means("g"))
    assert_same(loaded.pairwise("firm", at=some), dummies.pairwise("firm", at=some))
    if ids != "text":
        assert_same(loaded.slopes("z", by="firm", over="grid"), dummies.slopes("z", by="firm", over="grid"))


def test_a_loaded_model_has_its_grid(data, tmp_path):
    fit = bh.ols("y ~ g * log(x) + z", data, weights="w", vcov="HC1")
    fit.save(tmp_path / "model.json")
    assert_same(bh.load(tmp_path / "model.json").pairwise("g"), fit.pairwise("g"), rtol=1e-12)
    merged = bh.merge([bh.ols("y ~ g + log(x)", data)] * 2)
    with pytest.raises(bh.BetahatError, match="mean of 'x' needs the fitted rows"):
        merged.means("g")


def test_a_grid_of_many_factors_is_never_built():
    random = np.random.default_rng(0)
    data = pd.DataFrame({f"f{k}": random.choice(list("abcd"), 400) for k in range(30)})
    fit = bh.ols("y ~ .", data.assign(y=random.normal(size=400)))
    assert fit.means()["estimate"][0] == pytest.approx(fit.coef[0] + fit.coef[1:].sum() / 4)
    with pytest.raises(bh.BetahatError, match="limit"):
        fit.means(list(data))


def test_times_and_declared_orders(data):
    start = pd.Timestamp("2024-01-01")
    data = data.assign(
        day=start + pd.to_timedelta(data.firm, "D"),
        g=pd.Categorical(data.g, list("cab")),
        h=pd.Categorical(data.h, list("vu")),
    )
    fit, plain = bh.ols("y ~ g * (day + day^2)", data), bh.ols("y ~ g * (firm + firm^2)", data)
    found = fit.means("g", at={"day": "2024-01-04"})
    assert list(found["g"]) == list("cab")
    assert_same(found, plain.means("g", at={"firm": 3}))
    assert_same(fit.means("g"), plain.means("g"))
    assert_same(found := fit.slopes("day", by="h"), plain.slopes("firm", by="h"))
    assert list(found["h"]) == list("vu")


def test_what_is_not_estimable_is_nan_and_no_part_of_the_family(data):
    fit = quietly(bh.ols, "y ~ g * h", data[(data.g != "c") | (data.h != "v")])
    with pytest.warns(bh.BetahatWarning, match="not estimable in 2 rows"):
        found = fit.pairwise("g")
    assert list(np.isnan(found["estimate"])) == [False, True, True]
    assert found["p"][0] == pytest.approx(2 * stats.t.sf(abs(found["t"][0]), fit.df_resid))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: fit.means("C(k)"), "Name its column, 'k'"),
        (lambda fit: fit.means("x"), "is numeric, with 240 values"),
        (lambda fit: fit.means("g", by="g"), "both asked about and in by="),
        (lambda fit: fit.means("g", at={"k": 9}), "has no level '9'"),
        (lambda fit: fit.means("g", at={"x": "high"}), "needs finite numbers"),
        (lambda fit: fit.means("g", at={"w": 1}), "not a column among the model's predictors"),
        (lambda fit: fit.pairwise("g", against="a", adjust="tukey"), 'Use "dunnett" here'),
        (lambda fit: fit.pairwise("g", at={"g": "a"}), "two or more different values"),
        (lambda fit: fit.slopes("z"), "only in steps"),
        (lambda fit: fit.slopes("x", by="nothing"), "no column 'nothing'"),
    ],
)
def test_refusals(ask, message, data):
    with pytest.raises(bh.BetahatError, match=message):
        ask(bh.ols("y ~ g + C(k) + x + I(z > 1.5) | firm", data))


@pytest.mark.parametrize(("means", "df"), [(3, 1), (3, 4.5), (10, 30), (100, 2), (100, 900), (5, np.inf)])
def test_tukey_equals_the_studentized_range(means, df):
    t = np.array([0, 0.5, 2, 3.5, 4.5])
    p, critical = multiplicity.tukey(t, np.full(5, df), 0.95, means)
    np.testing.assert_allclose(p, stats.studentized_range.sf(t * 2**0.5, means, df), 1e-6)
    assert stats.studentized_range.sf(critical[0] * 2**0.5, means, df) == pytest.approx(0.05, 1e-6)


def test_far_tails_keep_their_digits():
    t = np.array([1.0, 8, 25, 300])
    for df in (1, 7, 200):
        found = multiplicity._studentized(multiplicity._range_tail(2), t, np.full(4, df))
        np.testing.assert_allclose(found, 2 * stats.t.sf(t, df), 1e-6)


@pytest.mark.parametrize("correlations", [[0.5] * 6, [0.7, -0.2, 0.1, 0.1, 0.4, 0.3]], ids=["shared", "general"])
def test_dunnett_equals_the_multivariate_t(correlations):
    matrix = np.eye(4)
    matrix[np.triu_indices(4, 1)] = correlations
    matrix, t = matrix + np.triu(matrix, 1).T, np.array([0.4, 1.5, -2.2, 3])
    p, critical = multiplicity.dunnett(t, np.full(4, 12), 0.95, matrix)
    joint = stats.multivariate_t(shape=matrix, df=12, seed=1)
    expected = [1 - joint.cdf([abs(x)] * 4, lower_limit=[-abs(x)] * 4, maxpts=100_000) for x in (*t, critical[0])]
    np.testing.assert_allclose([*p, 0.05], expected, 2e-3)
    assert np.array_equal(p, multiplicity.dunnett(t, np.full(4, 12), 0.95, matrix).p)


@pytest.mark.parametrize("against", [None, "a"])
def test_simultaneous_intervals_cover_at_their_rate(against):
    """The half-widths in units of σ̂ depend on the design alone, so one fit gives them for every draw."""
    random, draws = np.random.default_rng(3), 100_000
    groups = np.repeat(list("abcde"), 4)
    fit = bh.ols("y ~ g", {"y": random.normal(size=20), "g": groups})
    table = fit.pairwise("g", against=against, level=0.9)
    widths = np.array(table["high"] - table["estimate"]) / fit.sigma
    noise = random.normal(size=(draws, 5, 4))
    means, sigmas = noise.mean(2), np.sqrt(noise.var(2, ddof=1).mean(1))
    first, second = (["abcde".index(level) for level in table[name]] for name in ("g", "minus"))
    covered = (np.abs(means[:, first] - means[:, second]) <= sigmas[:, None] * widths).all(1)
    assert covered.mean() == pytest.approx(0.9, abs=3 * np.sqrt(0.09 / draws))
