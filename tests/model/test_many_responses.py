"""Enough responses to fill several slates, and several turns of the solver."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import quietly

import betahat as bh


def sample(rows, responses, levels=3):
    rng = np.random.default_rng(responses)
    data = pd.DataFrame({"x": rng.normal(size=rows), "z": rng.normal(size=rows), "w": rng.uniform(0.5, 2, rows)})
    data["f"] = [f"{level:03}" for level in np.arange(rows) % levels]
    return data, rng.normal(size=(rows, responses)) + data[["x"]].to_numpy()


def with_responses(data, Y, right):
    responses = pd.DataFrame(Y).add_prefix("y")
    return f"{' + '.join(responses)} ~ {right}", pd.concat([data, responses], axis=1)


def by_pseudo_inverse(X, Y, weights=1.0):
    """The coefficients, their HC3 errors and the residuals."""
    roots = np.sqrt(np.reshape(weights, (-1, 1)))
    influence = np.linalg.pinv(X * roots)
    coef, hat = influence @ (Y * roots), np.einsum("ij,ji->i", X * roots, influence)
    residuals = Y - X @ coef
    return coef.T, np.sqrt(influence**2 @ (residuals * roots / (1 - hat[:, None])) ** 2).T, residuals


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows, responses", [(43, 4101), (9001, 259)])
def test_a_matrix_of_responses(rows, responses, order):
    data, Y = sample(rows, responses)
    X = data[["x", "z"]].to_numpy()
    coef, se, residuals = by_pseudo_inverse(np.column_stack([np.ones(rows), X]), Y)
    fits = bh.ols(X=X, y=np.asarray(Y, order=order), vcov="HC3")
    assert_close(fits.coef, coef)
    assert_close(fits.se, se)
    assert_close(fits.resid, residuals)
    assert_close(fits.predict(X), Y - residuals)
    assert_close(fits.r2, 1 - residuals.var(0) / Y.var(0))


@pytest.mark.parametrize("levels, responses", [(3, 37), (140, 300)])
def test_responses_on_a_factor_are_saved(levels, responses, tmp_path):
    data, Y = sample(600, responses, levels)
    X = np.column_stack([np.ones(600), data.x, pd.get_dummies(data.f, drop_first=True)])
    coef, se, residuals = by_pseudo_inverse(X, Y, data.w)
    formula, data = with_responses(data, Y, "x + f")
    fitted = bh.ols(formula, data, weights="w", vcov="HC3" if levels == 3 else "iid")
    fitted.save(tmp_path / "fits.json")
    for fits in fitted, bh.load(tmp_path / "fits.json"):
        assert_close(fits.coef, coef)
        assert_close(fits[responses - 1].coef, coef[-1])
        assert_close(fits.predict(data), Y - residuals)
        if levels == 3:
            assert_close(fits.se, se)


def test_each_response_has_its_own_shift_and_scale():
    data, Y = sample(200, 40)
    Y, X = np.rint(Y * 1024), data[["x", "z"]].to_numpy()
    coef, se, _ = by_pseudo_inverse(np.column_stack([np.ones(200), X]), Y)
    shifts, scales = 2.0**45 * (np.arange(40) % 3), 2.0 ** (200 * (np.arange(40) % 5 - 2))
    formula, data = with_responses(data, (Y + shifts) * scales, "x + z")
    fits = bh.ols(formula, [data[:70], data[70:150], data[150:]], vcov="HC3")
    assert_close(fits.coef[:, 1:] / scales[:, None], coef[:, 1:])
    np.testing.assert_allclose(fits.coef[:, 0] / scales, coef[:, 0] + shifts, rtol=1e-10)
    assert_close(fits.se / scales[:, None], se)


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC3", "HC5"])
def test_robust_errors_of_responses_with_gaps_of_their_own(kind, tmp_path):
    rng, rows, names = np.random.default_rng(8), 60, [f"y{k}" for k in range(40)]
    data = {"x": rng.normal(size=rows), "w": rng.uniform(1, 2, rows), "f": np.array(["a", "b"] * 28 + ["c"] * 4)}
    data["x"][3] = np.nan
    data |= {name: np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)) for name in names}
    data["y5"][56:] = np.nan, np.nan, np.nan, 1.0  # a leverage of 1
    data["y6"][56:] = np.nan  # a level without rows
    fits = quietly(bh.ols, f"{' + '.join(names)} ~ x + f", data, weights="w", vcov=kind)
    fits.save(tmp_path / "fits.json")
    loaded = bh.load(tmp_path / "fits.json")
    for place, name in enumerate(names):
        alone = quietly(bh.ols, f"{name} ~ x + f", data, weights="w", vcov=kind)
        width = len(alone.se)
        for errors in fits.se[place], loaded.se[place], quietly(fits.__getitem__, name).se:
            np.testing.assert_allclose(errors[:width], alone.se, rtol=1e-12)
        np.testing.assert_allclose(fits.p[place][:width], alone.p, rtol=1e-10)
    assert quietly(fits.__getitem__, "y5").notes == quietly(bh.ols, "y5 ~ x + f", data, weights="w", vcov=kind).notes


def with_gaps(rows, responses, seed=0):
    """Some responses lack a few rows, some most of them, and some a whole stretch."""
    rng = np.random.default_rng(seed)
    data, Y = sample(rows, responses)
    data["t"], data["g"], data["h"] = np.arange(rows), rng.integers(0, 25, rows), rng.integers(0, 9, rows)
    data["n"], data["day"], data["series"] = rng.integers(1, 4, rows), np.arange(rows) // 4, np.arange(rows) % 4
    Y[rng.random(Y.shape) < np.where(np.arange(responses) % 4 == 3, 0.6, 0.05)] = np.nan
    Y[: rows // 4, 2], Y[data.g == 3, 1] = np.nan, np.nan
    return data, Y


def by_sandwich(X, y, weights, kernel):
    """`kernel` says how far each pair of rows is correlated."""
    influence = np.linalg.pinv(X * np.sqrt(weights)[:, None]) * np.sqrt(weights)
    scores = influence * (y - X @ (influence @ y))
    return influence @ y, np.sqrt(np.einsum("ij,jk,ik->i", scores, kernel, scores))


@pytest.mark.parametrize("kind", ["HC1", "CR1", "HAC", "HAC in time"])
@pytest.mark.parametrize("pieces", [1, 3])
def test_responses_with_gaps_against_a_sandwich(kind, pieces):
    data, Y = with_gaps(200, 14)
    X = np.column_stack([np.ones(200), data.x, pd.get_dummies(data.f, drop_first=True)])
    formula, data = with_responses(data, Y, "x + f")
    specs = {"HC1": "HC1", "CR1": bh.Cluster("g"), "HAC": bh.HAC(3), "HAC in time": bh.HAC(3, time="t")}
    source = data if pieces == 1 else [data[:70], data[70:150], data[150:]]
    fits = bh.ols(formula, source, weights="w", vcov=specs[kind])
    for place, y in enumerate(Y.T):
        own = np.flatnonzero(~np.isnan(y))
        n, clusters, times = len(own), data.g.to_numpy()[own], np.arange(len(own)) if kind == "HAC" else own
        kernel = np.maximum(1 - np.abs(times[:, None] - times) / 4, 0)
        if kind == "HC1":
            kernel = np.eye(n) * n / (n - 4)
        elif kind == "CR1":
            count = len(set(clusters))
            kernel = (clusters[:, None] == clusters) * count / (count - 1) * (n - 1) / (n - 4)
        coef, se = by_sandwich(X[own], y[own], data.w.to_numpy()[own], kernel)
        assert_close(fits.coef[place], coef)
        assert_close(fits.se[place], se)


@pytest.mark.parametrize(
    "right, options",
    [
        ("x + z:f", {"weights": "w", "where": "h > 0"}),
        ("0 + x + f", {"freq": "n", "vcov": "HC2"}),
        ("x + stamp + outlying", {"vcov": "HC3"}),
        ("t + t^2 + t^3 + t^4", {"vcov": "HC1"}),
        ("x + treated", {"vcov": bh.Cluster("h")}),
        ("x + treated", {"vcov": bh.Cluster("h", kind="CR3")}),
        ("x + f", {"vcov": bh.Cluster("g", "day"), "freq": "n"}),
        ("x + f", {"vcov": bh.Cluster("g", kind="CR2"), "weights": "w"}),
        ("x", {"vcov": bh.HAC(time="day", panel="series")}),
        ("x", {"vcov": bh.DriscollKraay(time="day")}),
        ("x + f | h", {"weights": "w", "where": "g > 0"}),
        ("x + z | h", {"vcov": bh.Cluster("h")}),
        ("x | h + series", {"vcov": bh.Cluster("g", kind="CR2")}),
        ("x | g", {"vcov": "HC3"}),
        ("x | series[day]", {"vcov": bh.HAC(time="day", panel="series")}),
    ],
)
def test_a_response_with_gaps_gets_what_it_gets_alone(right, options, tmp_path):
    data, Y = with_gaps(240, 13)
    data["stamp"], data["treated"] = 1.7e9 + data.z, (data.h == 2) * 1.0
    data["outlying"] = np.where(np.arange(240) == 7, 1e9, data.w)
    data.loc[[5, 100], "x"], Y[7], Y[:200, 6] = np.nan, np.nan, np.nan
    Y[:, 4], Y[:, 5] = Y[:, 4] + 1e11, Y[:, 5] * 1e-12
    formula, data = with_responses(data, Y, right)
    fits = quietly(bh.ols, formula, data, **options)
    fits.save(tmp_path / "fits.json")
    loaded = bh.load(tmp_path / "fits.json")
    for place, name in enumerate(fits.keys):
        alone, one = quietly(bh.ols, f"{name} ~ {right}", data, **options), quietly(fits.__getitem__, name)
        for member in "coef", "se", "p":
            for found in getattr(fits, member)[place], getattr(loaded, member)[place], getattr(one, member):
                np.testing.assert_allclose(found, getattr(alone, member), rtol=1e-10 if member == "p" else 1e-12)
        assert (one.notes, one.dropped, one.nobs) == (alone.notes, alone.dropped, alone.nobs)
        assert_close(one.loglik, alone.loglik)


@pytest.mark.parametrize("lags", [0, 1, 5, 16, 17, 40])
@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_newey_west_for_many_named_responses(frame, lags):
    data, Y = sample(75, 40)
    columns = {"x": data.x.to_numpy(), **{f"y{k}": y for k, y in enumerate(Y.T)}}
    fits = bh.ols(f"{' + '.join(list(columns)[1:])} ~ x", frame(columns), vcov=bh.HAC(lags))
    X, kernel = np.column_stack([np.ones(75), data.x]), 1 - np.abs(np.arange(75) - np.arange(75)[:, None]) / (lags + 1)
    coef, se = zip(*(by_sandwich(X, y, np.ones(75), np.maximum(kernel, 0)) for y in Y.T), strict=True)
    assert_close(fits.coef, coef)
    assert_close(fits.se, se)


@pytest.mark.parametrize("absorbed", ["", " | g", " | g + h"])
def test_residuals_and_predictions_of_responses_with_gaps(absorbed):
    data, Y = with_gaps(400, 15)
    dummies = [pd.get_dummies(data[name], drop_first=True) for name in "fgh" if name == "f" or name in absorbed]
    X = np.column_stack([np.ones(400), data.x, *dummies])
    data.loc[9, "w"] = 0.0
    formula, data = with_responses(data, Y, "x + f" + absorbed)
    fits = bh.ols(formula, data, weights="w")
    fitted, resid, predicted = map(np.asarray, (fits.fitted, fits.resid, quietly(fits.predict, data)))
    for place, y in enumerate(Y.T):
        alone = bh.ols(f"y{place} ~ x + f{absorbed}", data, weights="w")
        # Singletons have no residuals.
        own = ~np.isnan(np.asarray(alone.resid)) & (data.w > 0).to_numpy()
        coef = by_pseudo_inverse(X[own], y[own, None], data.w[own])[0][0]
        assert_close(fits.coef[place, -3:], coef[1:4])
        assert_close(resid[own, place], (y - X @ coef)[own])
        for values in fitted, predicted:
            assert_close(values[own, place], (X @ coef)[own])
        assert np.isnan(resid[np.isnan(y), place]).all()
        assert_close(fitted[:, place], alone.fitted)
        assert_close(predicted[:, place], quietly(alone.predict, data))


def test_a_change_to_a_response_with_gaps_is_noticed():
    data, Y = with_gaps(100, 6)
    fits = bh.ols(X=data[["x"]].to_numpy(), y=Y)
    Y[np.nanargmax(Y[:, 4]), 4] += 1
    with pytest.raises(bh.DataError, match="changed"):
        fits.resid  # noqa: B018


def test_an_absorbed_response_without_values_in_a_list_of_frames():
    data, Y = with_gaps(100, 3)
    Y[:, 1] = np.nan
    formula, data = with_responses(data, Y, "x | h + series")
    fits = quietly(bh.ols, formula, [data[:40], data[40:]])
    assert list(fits.reasons) == [None, "no usable rows", None]
