"""Shapes that take a quicker route: groups in long runs, wide estimators and long predictions."""

import pickle

import flint
import numpy as np
import pandas as pd
import pytest
from support import digits, exact_ols, rational_matrix, to_floats

import betahat as bh
from betahat.sklearn import LinearRegression


@pytest.mark.parametrize(("columns", "shuffled"), [(3, False), (21, False), (21, True)])
@pytest.mark.parametrize("weighted", [False, True])
def test_long_groups(columns, shuffled, weighted):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(700, columns)) + 1e6, np.repeat([2.0, np.nan, 0, 1], [301, 9, 260, 130])
    y, weights = rng.normal(size=700), rng.uniform(1, 2, 700) if weighted else None
    y[::31] = np.nan
    groups = rng.permutation(groups) if shuffled else groups
    fits = bh.ols_by(X=X, y=y, by=groups, weights=weights)
    for group in range(3):
        rows = (groups == group) & ~np.isnan(y)
        coef, se = exact_ols(np.insert(X[rows], 0, 1, 1), y[rows], weights[rows] if weighted else None)
        assert fits.nobs[group] == rows.sum()
        assert min(digits(fits.coef[group], coef, se), digits(fits.se[group], se)) >= 14


def shortest(X, y):
    X, y = rational_matrix(X.tolist()), rational_matrix(y[:, None].tolist())
    return to_floats(X.transpose() * flint.fmpq_mat(X * X.transpose()).solve(y))[:, 0]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("frame", [np.asarray, lambda X: pd.DataFrame(X).add_prefix("c")])
def test_the_wide_estimator_has_the_least_norm(intercept, frame):
    rng = np.random.default_rng(1)
    X, y = rng.integers(1000, 1100, (8, 60)) / 8, rng.integers(0, 99, 8) / 4
    repeated = frame(X[[*range(8), 0, 1]])
    model = LinearRegression(fit_intercept=intercept).fit(
        repeated, [y[0] - 1, *y[1:], y[0] + 2, 7], [2] + [1] * 8 + [0]
    )
    slopes = shortest(X[1:] - X[0], y[1:] - y[0]) if intercept else shortest(X, y)
    assert digits(model.coef_, slopes) >= 14
    np.testing.assert_allclose(model.predict(frame(X)), y, atol=1e-11)
    repeated *= 0
    fit = pickle.loads(pickle.dumps(model)).fit_
    assert (fit.nobs, fit.rank, model.rank_) == (9, 8, 8 - intercept)


def test_the_wide_estimator_with_dependent_rows():
    rng = np.random.default_rng(2)
    X, y = rng.integers(-5, 5, (12, 3)) @ rng.integers(-5, 5, (3, 60)), rng.normal(size=(12, 2))
    model = LinearRegression(fit_intercept=False).fit(X, y)
    np.testing.assert_allclose(model.coef_.T, np.linalg.pinv(X, 1e-10) @ y, atol=1e-13)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("columns", [2, 11])
def test_long_predictions_keep_their_digits(order, columns):
    rng = np.random.default_rng(3)
    X = np.asarray(rng.integers(0, 999, (5003, columns)) + 1e12, order=order)
    y = (X - 1e12) @ np.arange(1, columns + 1)
    fit = bh.ols(X=X[:50], y=y[:50])
    np.testing.assert_allclose(fit.predict(X), y, rtol=1e-13)
    X[7, 1] = y[7] = np.nan
    np.testing.assert_allclose(fit.predict(X), y, rtol=1e-13)


@pytest.mark.parametrize("form", ["arrays", "frame"])
def test_responses_with_gaps_of_their_own(form, tmp_path):
    rng = np.random.default_rng(4)
    x, level, weights, Y = rng.normal(size=40), np.arange(40) % 2, rng.uniform(1, 2, 40), rng.normal(size=(40, 30))
    Y[:, 3], Y[:, 4] = Y[:, 3] + 1e12, Y[:, 4] * 1e-20
    Y[rng.random(Y.shape) < 0.1] = x[5] = Y[:, 0] = np.nan
    if form == "arrays":
        fits = bh.ols(X=np.column_stack([x, level]), y=Y, weights=weights)
    else:
        data = pd.DataFrame(Y).add_prefix("y").assign(x=x, f=np.array(["a", "b"])[level], w=weights)
        fits = bh.ols(" + ".join(data.columns[:30]) + " ~ x + f", data, weights="w")
    fits.save(tmp_path / "fits.json")
    loaded, X = bh.load(tmp_path / "fits.json"), np.column_stack([np.ones(40), x, level])
    assert fits.reasons[0] == "no usable rows"
    for k in range(1, 30):
        rows = ~np.isnan(Y[:, k] + x)
        coef, se = exact_ols(X[rows], Y[rows, k], weights[rows])
        for got in fits, loaded:
            assert min(digits(got.coef[k], coef, se), digits(got.se[k], se), digits(got[k].se, se)) >= 14
        assert fits.nobs[k] == fits[k].nobs == rows.sum()
        assert sum(fits[k].dropped.values()) == 40 - rows.sum()
        np.testing.assert_allclose(fits.fitted[rows, k], X[rows] @ coef, rtol=1e-9)
    Y[7, 9] = np.inf
    with pytest.raises(bh.DataError, match="infinite in row 7"):
        bh.ols(X=x, y=Y)


@pytest.mark.parametrize("scale", [1.0, 1e60])
def test_sorted_groups_that_straddle_batches(scale):
    rng = np.random.default_rng(5)
    x, y, groups = rng.normal(size=120), rng.normal(size=120), np.arange(120) // 10
    x[:35] += 1e6
    x[80:] *= 4
    frame = pd.DataFrame({"x": x * scale, "y": y, "g": groups})
    fits = bh.ols_by("y ~ x", [frame[:35], frame[35:80], frame[80:]], "g")
    for group in range(12):
        rows = groups == group
        coef, se = exact_ols(np.column_stack([np.ones(10), frame.x[rows]]), y[rows])
        assert min(digits(fits.coef[group], coef, se), digits(fits.se[group], se)) >= 14


def test_robust_errors_of_several_panels():
    rng = np.random.default_rng(6)
    X, Y = rng.normal(size=(30, 2)), rng.normal(size=(30, 600))
    design = np.insert(X, 0, 1, 1)
    influence = np.linalg.pinv(design)
    adjusted = (Y - design @ influence @ Y) / (1 - np.diag(design @ influence))[:, None]
    fits = bh.ols(X=X, y=Y, vcov="HC3")
    np.testing.assert_allclose(fits.se, np.sqrt(influence**2 @ adjusted**2).T, rtol=1e-12)
    np.testing.assert_allclose(fits.resid, Y - design @ influence @ Y, atol=1e-13)


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"sigma": "w"}])
@pytest.mark.parametrize("intercept", [True, False])
def test_windows_in_which_the_response_stands_still(options, intercept):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "y": np.repeat([0, 0.1, 0, 7], 15), "w": rng.uniform(1, 2, 60)})
    fits = bh.ols_rolling(f"y ~ {int(intercept)} + x", data, window=5, **options)
    for end in range(4, 60):
        rows = data[end - 4 : end + 1]
        X = np.column_stack([np.ones(5), rows.x])[:, 1 - intercept :]
        root = rows.w.to_numpy() ** (0.5 if "weights" in options else -len(options))
        inverse = np.linalg.pinv(X * root[:, None])
        coef = inverse @ (rows.y * root)
        spread = 1 if "sigma" in options else np.linalg.norm((rows.y - X @ coef) * root) / np.sqrt(4 - intercept)
        np.testing.assert_allclose(fits.coef[end], coef, atol=1e-12)
        np.testing.assert_allclose(fits.se[end], spread * np.linalg.norm(inverse, axis=1), atol=1e-12)
    assert fits.sigma[14] == 0 and np.isnan(fits.r2[14])
