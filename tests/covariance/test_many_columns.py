"""Robust errors on enough rows and columns to be whitened in float64, against NumPy on the centred columns."""

import numpy as np
import pytest

import betahat as bh

ROWS, WIDTH, LAGS = 6001, 18, 3


def textbook(X, y, w, kind):
    """The errors of the slopes, which are the same about any origin."""
    used = np.isfinite(X).all(1) & (w > 0)
    X, y, roots = X[used], y[used], np.sqrt(w[used])
    X = np.column_stack([np.ones(len(X)), X - X[0]]) * roots[:, None]
    y = (y - y[0]) * roots
    Q, R = np.linalg.qr(X)
    resid = y - Q @ (Q.T @ y)
    if kind == "HC3":
        resid /= 1 - (Q * Q).sum(1)
    scores = np.linalg.solve(R, Q.T) * resid
    variances = (scores * scores).sum(1)
    for lag in range(1, LAGS + 1) if kind == "HAC" else ():
        variances += 2 * (1 - lag / (LAGS + 1)) * (scores[:, lag:] * scores[:, :-lag]).sum(1)
    return np.sqrt(variances[1:])


def drawn(origin, responses):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, WIDTH)) + rng.normal(size=(ROWS, 1))
    Y = X[:, :1] + rng.normal(size=(ROWS, responses)) * (1 + np.abs(X[:, 1:2]))
    w = rng.uniform(0.5, 2, ROWS)
    X[::50, 2], X[7, 3], w[::71] = np.nan, np.nan, 0
    return X + origin, Y + origin, w


@pytest.mark.parametrize("kind", ["HC0", "HC3", "HAC"])
@pytest.mark.parametrize("origin", [0, 1e9])
@pytest.mark.parametrize("responses", [1, 6])
def test_errors_keep_their_digits(kind, origin, responses):
    X, Y, w = drawn(origin, responses)
    fit = bh.ols(X=X, y=Y, weights=w, vcov=bh.HAC(LAGS) if kind == "HAC" else kind)
    np.testing.assert_allclose(np.atleast_2d(fit.se)[:, 1:], [textbook(X, y, w, kind) for y in Y.T], rtol=1e-13)


@pytest.mark.parametrize("vcov", ["HC3", bh.HAC(LAGS)])
def test_nearly_collinear_columns_keep_their_digits(vcov):
    """In 64ths, so that adding a large multiple of one column to another is exact and leaves the other errors alone."""
    X, Y, _ = (np.round(64 * each) / 64 for each in drawn(0, 1))
    mixed = X.copy()
    mixed[:, 1] += 2**14 * X[:, 0]
    np.testing.assert_allclose(bh.ols(X=mixed, y=Y, vcov=vcov).se[2:], bh.ols(X=X, y=Y, vcov=vcov).se[2:], rtol=1e-13)


def test_a_response_that_is_nearly_fitted_keeps_its_digits():
    X, Y, _ = (np.round(64 * each) / 64 for each in drawn(0, 1))
    close = Y + 2**30 * X[:, :1]
    np.testing.assert_allclose(bh.ols(X=X, y=close, vcov="HC3").se, bh.ols(X=X, y=Y, vcov="HC3").se, rtol=1e-13)


def test_leverage_of_one_is_seen():
    X, Y, _ = drawn(0, 1)
    X[:, 5] = np.arange(ROWS) == 11
    fit = bh.ols(X=X, y=Y, vcov="HC3")
    assert np.flatnonzero(np.isnan(fit.se)).tolist() == [6]


@pytest.mark.parametrize("origin", [5, 2**30])
def test_wide_clustered_errors_beside_a_factor(origin):
    rng = np.random.default_rng(1)
    numbers, level, firm = rng.normal(size=(ROWS, 90)) + origin, rng.integers(0, 3, ROWS), rng.integers(0, 2500, ROWS)
    y = numbers[:, 0] - origin + level + rng.normal(size=ROWS)
    names = [f"x{k}" for k in range(90)]
    data = {"y": y, "f": np.array(list("abc"))[level], "firm": firm, **dict(zip(names, numbers.T, strict=True))}
    X = np.column_stack([np.ones(ROWS), numbers - origin, level == 1, level == 2])
    Q, R = np.linalg.qr(X)
    scores = np.zeros((2500, X.shape[1]))
    np.add.at(scores, firm, (np.linalg.solve(R, Q.T) * (y - Q @ (Q.T @ y))).T)
    count = len(set(firm))
    variances = (scores**2).sum(0) * count / (count - 1) * (ROWS - 1) / (ROWS - X.shape[1])
    formula = f"y ~ {' + '.join(names)} + f"
    np.testing.assert_allclose(bh.ols(formula, data, vcov=bh.Cluster("firm")).se[1:], variances[1:] ** 0.5, rtol=1e-12)
    expected = textbook(X[:, 1:], y, np.ones(ROWS), "HC3")
    np.testing.assert_allclose(bh.ols(formula, data, vcov="HC3").se[1:], expected, rtol=1e-12)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_long_groups_keep_their_digits(is_sorted):
    X, Y, w = drawn(1e6, 1)
    group = np.arange(ROWS) // 1300 if is_sorted else np.arange(ROWS) % 5
    fits = bh.ols_by(X=X, y=Y[:, 0], by=group, weights=w, vcov="HC0")
    expected = [textbook(X[group == g], Y[group == g, 0], w[group == g], "HC0") for g in range(5)]
    np.testing.assert_allclose(fits.se[:, 1:], expected, rtol=1e-12)


@pytest.mark.parametrize("terms", ["f + {}", "0 + {} + f", "{} + f * x0"])
def test_errors_beside_a_factor_are_those_of_its_dummies(terms):
    X, Y, w = drawn(3, 1)
    level = np.arange(ROWS) % 7
    data = {"y": Y[:, 0], "w": w, "f": np.array(list("abcdefg"))[level]} | {f"x{k}": X[:, k] for k in range(WIDTH)}
    fit = bh.ols("y ~ " + terms.format(" + ".join(list(data)[3:])), data, weights="w", vcov="HC3")
    dummies = level[:, None] == np.arange(1, 7)
    expected = textbook(np.hstack([X, dummies, *([dummies * X[:, :1]] if "*" in terms else [])]), Y[:, 0], w, "HC3")
    np.testing.assert_allclose([fit[f"x{k}"].se for k in range(WIDTH)], expected[:WIDTH], rtol=1e-12)
