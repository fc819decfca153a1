"""Coefficients that one cluster fixes alone keep CR1's standard error, and have no test."""

import pickle

import numpy as np
import pandas as pd
import pytest
from panel_data import Dummies
from support import FAULTS, quietly

import betahat as bh

BY_ID = bh.Cluster("id")
REASON = "one cluster fixes"


def panel(units=12, periods=6, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(dict(zip(["id", "t"], np.divmod(np.arange(units * periods), periods), strict=True)))
    return data.assign(x=rng.normal(size=len(data)), y=rng.normal(size=len(data)), post=1.0 * (data.t >= periods // 2))


def untested(fit):
    names = [name for name, se, p in zip(fit.names, fit.se, fit.p, strict=True) if se > 0 and np.isnan(p)]
    assert np.isnan(fit.t).tolist() == np.isnan(fit.p).tolist() == np.isnan(fit.confint()[:, 0]).tolist()
    assert (REASON in " ".join(fit.notes)) == bool(names)
    return names


@pytest.mark.parametrize("formula", ["y ~ D | id + t", "y ~ D + C(t) | id", "y ~ D + C(id) + C(t)"])
def test_one_treated_cluster(formula, tmp_path):
    data = pd.read_csv(FAULTS / "one_treated.csv")
    dummies, vcov = Dummies(data, "id + t", ["D"]), bh.Cluster("id", nested="count")
    scores, count = np.bincount(data.id, dummies.solver[0] * dummies.pearson), data.id.nunique()
    se = np.linalg.norm(scores) * np.sqrt(count / (count - 1) * (len(data) - 1) / dummies.df)
    for source in data, FAULTS / "one_treated.csv", iter([data[:33], data[33:]]):
        fit = bh.ols(formula, source, vcov=vcov)
        fit.save(tmp_path / "m.json")
        for each in fit, bh.load(tmp_path / "m.json"), pickle.loads(pickle.dumps(fit)):
            assert each["D"].se == pytest.approx(se, rel=1e-9) and "D" in untested(each)
            assert np.isnan([each.test("D").p, each.estimate("2 * D").p]).all()
    assert np.isnan(bh.ols(formula, data, vcov=vcov).wild_bootstrap("D").p)
    for kind in "CR2", "CR3":
        assert np.isnan(bh.ols(formula, data, vcov=bh.Cluster("id", kind=kind))["D"].p)


@pytest.mark.parametrize("units", [12, 10_000])
@pytest.mark.parametrize(
    "treated",
    [
        lambda d: (d.id == 3) * d.post,
        lambda d: (d.id != 3) * d.post,
        lambda d: 1 - (d.id == 3) * d.post,
        lambda d: 1e9 + 7 * (d.id != 3) * d.post,
    ],
    ids=["one treated", "one control", "coded the other way", "shifted"],
)
def test_however_the_dummy_is_coded(treated, units):
    """With 60,000 rows, the scores are summed in float64."""
    data = panel(units).assign(D=treated)
    assert untested(bh.ols("y ~ D + x | id + t", data, vcov=BY_ID)) == ["D"]
    assert "D" in untested(bh.ols("y ~ D + x + post | id", data, vcov=BY_ID))


@pytest.mark.parametrize("units", [12, 10_000])
def test_two_treated_clusters_are_tested(units):
    data = panel(units).assign(D=lambda d: (d.id < 2) * d.post)
    assert untested(bh.ols("y ~ D + x | id + t", data, vcov=BY_ID)) == []


@pytest.mark.parametrize("units", [12, 10_000])
def test_without_absorbed_factors(units):
    data = panel(units).assign(D=lambda d: 1.0 * (d.id == 3))
    assert untested(bh.ols("y ~ D + x", data, vcov=BY_ID)) == ["D"]
    assert untested(bh.ols("y ~ I(1 - D) + x", data, vcov=BY_ID)) == ["Intercept", "I(1 - D)"]


def test_event_dummies():
    data = panel()
    events = {f"e{t}": 1.0 * ((data.id == 3) & (data.t == t)) for t in (3, 4, 5)}
    assert untested(bh.ols("y ~ x + e3 + e4 + e5 | id + t", data.assign(**events), vcov=BY_ID)) == list(events)


@pytest.mark.parametrize("periods", [5, 14])
@pytest.mark.parametrize("hidden", [False, True])
def test_an_event_study_clustered_by_period(periods, hidden):
    data = panel(60, periods).assign(treated=lambda rows: 1.0 * (rows.id < 30))
    data.loc[::17, "x"] = np.nan
    # Only with the units' effects is this 0 outside one period.
    data["h"] = np.sin(data.id) + np.cos(3.0 * data.id) * (data.t == 2 if hidden else data.t)
    fit = bh.ols("y ~ x + h + i(t, treated, ref=0) | id + t", data, vcov=bh.Cluster("t"))
    assert untested(fit) == fit.names[1 if hidden else 2 :]


@pytest.mark.parametrize("units", [4, 12, 40])
def test_a_trend_for_each_cluster(units):
    fit = quietly(bh.ols, "y ~ x + C(id):t | id", panel(units), vcov=BY_ID)
    assert untested(fit) == fit.names[1:]


def test_by_group(tmp_path):
    one, two = (panel(seed=k).assign(g=k, D=lambda d, k=k: (d.id < k) * d.post) for k in (1, 2))
    fits = bh.ols_by("y ~ D + x | id + t", pd.concat([one, two]), "g", vcov=BY_ID)
    fits.save(tmp_path / "m.json")
    for each in fits, bh.load(tmp_path / "m.json"):
        assert np.isnan(each.p).tolist() == [[True, False], [False, False]] and (each.se > 0).all()
        assert REASON in each.reasons[0] and each.reasons[1] is None
        assert (untested(each[1]), untested(each[2])) == (["D"], [])


@pytest.mark.parametrize("is_confined", [False, True])
@pytest.mark.parametrize("levels", [20, 200])
def test_a_level_that_one_cluster_holds_among_many_levels(is_confined, levels):
    rng, rows = np.random.default_rng(3), 6000
    data = pd.DataFrame({"f": np.arange(rows) % levels, "id": rng.integers(0, 12, rows), "y": rng.normal(size=rows)})
    if is_confined:
        data.loc[data.f == 17, "id"] = 5
    fit = quietly(bh.ols, "y ~ C(f)", data, vcov=BY_ID)
    assert untested(fit) == (["C(f)[17]"] if is_confined else [])


@pytest.mark.parametrize("treated", [False, True])
def test_levels_within_one_cluster_among_many(treated):
    """Levels from 150 on each lie in one cluster. Both columns sum to 0 in every level."""
    rng = np.random.default_rng(0)
    level, firm, x = np.arange(6400) // 40, rng.integers(0, 400, 3200).repeat(2), rng.normal(size=3200)
    firm = np.where(level >= 150, level, firm)
    pairs = np.tile([1.0, -1.0], 3200)
    data = {"y": rng.normal(size=6400), "x": x.repeat(2) * pairs, "z": (firm == 3) * pairs, "f": level, "firm": firm}
    fit = bh.ols("y ~ C(f) + x" + (" + z" if treated else ""), data, vcov=bh.Cluster("firm"))
    assert np.flatnonzero(np.isnan(fit.p)).tolist() == [*range(150, 160), *([161] if treated else [])]


@pytest.mark.parametrize("treated", [False, True])
def test_long_groups_with_more_columns_than_clusters(treated):
    rng = np.random.default_rng(1)
    X, y, group, firm = rng.normal(size=(6000, 9)), rng.normal(size=6000), np.arange(6000) % 7, rng.integers(0, 5, 6000)
    X[group == 1, 0] = 0
    if treated:
        X[group == 4, 2] = firm[group == 4] == 3
    fits = bh.ols_by(X=X, y=y, by=group, vcov=bh.Cluster(firm))
    assert np.argwhere(np.isnan(fits.p)).tolist() == [[1, 1], *([[4, 3]] if treated else [])]
