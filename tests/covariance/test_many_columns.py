"""Robust errors on enough rows and columns to be whitened in float64, against NumPy on the centred columns."""

import numpy as np
import pytest
from scipy import sparse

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


@pytest.mark.parametrize("kind", ["HC0", "HC3", "HAC"])
@pytest.mark.parametrize("layout", ["long", "short", "shuffled"])
def test_groups_in_which_much_cancels_keep_their_digits_beside_the_others(kind, layout):
    """As above, exact changes to two groups leave the errors that are compared alone."""
    X, Y, w = (np.round(64 * each) / 64 for each in drawn(1e6, 10))
    group = {"long": np.arange(ROWS) // 601, "short": np.arange(ROWS) // 61, "shuffled": np.arange(ROWS) % 40}[layout]
    mixed, close = X.copy(), Y.copy()
    mixed[group == 1, 1] += 2**14 * X[group == 1, 0]
    close[group == 2, 9] += 2**20 * X[group == 2, 0]
    fits = bh.ols_by(X=mixed, y=close, by=group, weights=w, vcov=bh.HAC(LAGS) if kind == "HAC" else kind)
    expected = [textbook(X[group == g], y[group == g], w[group == g], kind)[1:] for g in range(5) for y in Y.T]
    np.testing.assert_allclose(fits.se[:50, 2:], expected, rtol=1e-13)


def test_groups_that_lack_a_level_or_all_their_rows():
    X, Y, w = drawn(3, 1)
    group, level = np.arange(ROWS) % 9, np.arange(ROWS) % 4
    level[(group == 1) & (level == 2)], w[group == 8] = 0, 0
    data = {"y": Y[:, 0], "w": w, "g": group, "f": level} | {f"x{k}": X[:, k] for k in range(WIDTH)}
    fits = bh.ols_by(f"y ~ {' + '.join(list(data)[4:])} + C(f)", data, by="g", weights="w", vcov="HC0")
    for g in range(8):
        own = group == g
        dummies = level[own, None] == np.unique(level[own])[1:]
        expected = textbook(np.hstack([X[own], dummies]), Y[own, 0], w[own], "HC0")
        np.testing.assert_allclose(fits.se[g, 1:][~np.isnan(fits.coef[g, 1:])], expected, rtol=1e-13)


def clustered(X, y, w, ways):
    """CR1 for X's columns after a constant, which is left out. In two ways, the fewer clusters set the factor."""
    used = np.isfinite(X).all(1) & (w > 0)
    roots, ways = np.sqrt(w[used]), [each[used] for each in ways]
    Q, R = np.linalg.qr(np.column_stack([np.ones(used.sum()), X[used] - X[used][0]]) * roots[:, None])
    scores = np.linalg.solve(R, Q.T) * (y[used] * roots - Q @ (Q.T @ (y[used] * roots)))

    def squares(labels):
        return np.array([np.square(np.bincount(labels, each)).sum() for each in scores[1:]])

    total = sum(map(squares, ways)) - (squares(ways[0] * 1000 + ways[1]) if len(ways) == 2 else 0)
    count = min(len(set(each)) for each in ways)
    return np.sqrt(np.where(total > 0, total, np.nan) * count / (count - 1) * (len(Q) - 1) / (len(Q) - len(R)))


@pytest.mark.parametrize("terms", ["x + z + C(f)", "x + z + C(f) + C(h) + C(h):x"])
@pytest.mark.parametrize("collinear", [0, 2**10])
def test_errors_with_a_factor_of_many_levels(terms, collinear):
    rng = np.random.default_rng(2)
    X, Y, w = (np.round(64 * each) / 64 for each in drawn(100, 1))
    f, h, firm, year = (rng.integers(0, count, ROWS) for count in (160, 3, 300, 400))
    data = {"y": Y[:, 0] - 100, "x": X[:, 0], "z": X[:, 2] + collinear * X[:, 0], "w": w}
    data |= {"f": f, "h": h, "firm": firm, "year": year}
    others = h[:, None] == [1, 2]
    dense = np.hstack([X[:, [0, 2]], f[:, None] == np.arange(1, 160)])
    dense = np.hstack([dense, others, others * (X[:, :1] - 100)]) if "h" in terms else dense
    for vcov, expected in [
        ("HC0", textbook(dense, data["y"], w, "HC0")),
        (bh.Cluster("firm"), clustered(dense, data["y"], w, [firm])),
        (bh.Cluster("firm", "year"), clustered(dense, data["y"], w, [firm, year])),
    ]:
        fit = bh.ols(f"y ~ {terms}", data, weights="w", vcov=vcov)
        np.testing.assert_allclose(fit.se[2:162], expected[1:161], rtol=1e-12)


def test_levels_of_little_variance_keep_their_digits_among_many():
    rng = np.random.default_rng(5)
    level = np.arange(ROWS) % 200
    y = rng.normal(size=ROWS) * np.where((level == 0) | (level > 195), 1e-3, 1)
    of_means = np.array([np.var(y[level == k]) / np.sum(level == k) for k in range(200)])
    fit = bh.ols("y ~ C(f)", {"y": y, "f": level}, vcov="HC0")
    np.testing.assert_allclose(fit.se[196:], np.sqrt(of_means[196:] + of_means[0]), rtol=1e-14)


def test_errors_with_a_wide_sparse_matrix():
    rng = np.random.default_rng(3)
    X = sparse.random_array((3000, 170), density=0.02, rng=rng, format="csr")
    y, w, firm = rng.normal(size=3000), rng.integers(0, 9, 3000) / 4, rng.integers(0, 700, 3000)
    for vcov, expected in [
        ("HC0", textbook(X.toarray(), y, w, "HC0")),
        (bh.Cluster(firm), clustered(X.toarray(), y, w, [firm])),
    ]:
        np.testing.assert_allclose(bh.ols(X=X, y=y, weights=w, vcov=vcov).se[1:], expected, rtol=1e-12)


@pytest.mark.parametrize("kind", ["HC0", "HC3", "HAC"])
def test_errors_with_nearly_as_many_columns_as_rows(kind):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(300, 200)) + 1e6, rng.normal(size=300)
    fit = bh.ols(X=X, y=y, vcov=bh.HAC(LAGS) if kind == "HAC" else kind)
    np.testing.assert_allclose(fit.se[1:], textbook(X, y, np.ones(300), kind), rtol=1e-13)


@pytest.mark.parametrize("firms", [9, 900])
def test_two_way_errors_over_several_batches(firms):
    rng = np.random.default_rng(6)
    X, w = rng.normal(size=(16_000, 70)) + 1e6, rng.integers(0, 9, 16_000) / 4
    y, ways = rng.normal(size=(16_000, 2)), [rng.integers(0, count, 16_000) for count in (firms, 40)]
    expected = [clustered(X, each, w, ways) for each in y.T]
    for responses in 1, 2:
        fit = bh.ols(X=X, y=y[:, :responses], weights=w, vcov=bh.Cluster(*ways))
        np.testing.assert_allclose(np.atleast_2d(fit.se)[:, 1:], expected[:responses], rtol=1e-12)


@pytest.mark.parametrize("rows", [260, 1100, 6100])
@pytest.mark.parametrize("has_lone_part", [False, True])
def test_more_columns_than_clusters(rows, has_lone_part):
    rng = np.random.default_rng(7)
    X, y, firm = rng.normal(size=(rows, 160)) + 1e6, rng.normal(size=rows), np.arange(rows) % 41
    if has_lone_part:
        X[:, 3] = firm == 7
    fit = bh.ols(X=X, y=y, vcov=bh.Cluster(firm))
    np.testing.assert_allclose(fit.se[1:], clustered(X, y, np.ones(rows), [firm]), rtol=1e-12)
    assert np.flatnonzero(np.isnan(fit.p)).tolist() == ([4] if has_lone_part else [])


@pytest.mark.parametrize("kind", ["HC0", "HAC"])
@pytest.mark.parametrize("shared", [0, 0.5, 3])
def test_wide_errors_however_alike_the_columns_that_carry_the_variance(kind, shared):
    """The last rows have most of the variance, and in them the columns share a part."""
    rng = np.random.default_rng(8)
    X, y = rng.normal(size=(900, 160)), rng.normal(size=900)
    X[-9:] += shared * rng.normal(size=(9, 1))
    y[-9:] *= 30
    expected = textbook(X, y, np.ones(900), kind)
    fit = bh.ols(X=X, y=y, vcov=bh.HAC(LAGS) if kind == "HAC" else kind)
    np.testing.assert_allclose(fit.se[1:], expected, rtol=1e-13)
