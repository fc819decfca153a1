"""Hundreds of columns: the solver by panels, one large factor, and sparse X."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import betahat as bh
from betahat.covariance import scores
from betahat.model import sparse_rows
from betahat.sources.matrix import SparseSource
from betahat.support import memory
from tests.support import exact_ols, quietly


def by_qr(X, y, weights=None):
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    q, r = np.linalg.qr(X * root[:, None])
    inverse = np.linalg.inv(r)
    coef = inverse @ (q.T @ (y * root))
    return coef, np.linalg.norm(inverse, axis=1) * np.linalg.norm((y - X @ coef) * root) / np.sqrt(len(y) - len(coef))


def assert_like(fit, expected, rtol=1e-9):
    coef, se = expected
    assert_allclose((fit.coef - coef) / np.maximum(np.abs(coef), se), 0, atol=rtol)
    assert_allclose(fit.se, se, rtol=rtol)


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def test_a_wide_fit_keeps_every_digit():
    rng = np.random.default_rng(0)
    X, y = rng.integers(-9, 10, (260, 200)), rng.integers(-9, 10, 260)
    X[:, 3] += 10**9
    X[:, 150] += 10**6 * X[:, 20]
    assert_like(bh.ols(X=X, y=y), exact_ols(with_ones(X), y), 1e-15)


def test_a_wide_fit_finds_its_dependencies_on_any_threads():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(700, 450)), rng.normal(size=700)
    X[:, 300], X[:, 100] = X[:, 7] - X[:, 290], 0
    one, three = (quietly(bh.ols, X=X, y=y, threads=threads) for threads in (1, 3))
    assert one.aliased == ["x101", "x301"]
    assert np.flatnonzero(~one.identified).tolist() == [8, 101, 291, 301]
    assert_allclose(np.delete(one.coef, [101, 301]), by_qr(with_ones(np.delete(X, [100, 300], 1)), y)[0], atol=1e-11)
    assert_array_equal(one.coef, three.coef)


def levels_table(levels=520, rows=2600):
    rng = np.random.default_rng(0)
    numbers = {"x": rng.normal(size=rows), "w": rng.uniform(0.5, 2, rows), "y": 5000 + rng.normal(size=rows)}
    return pd.DataFrame(numbers | {"g": rng.permutation(rows) % levels, "h": rng.integers(0, 3, rows)})


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("C(g)", lambda d, g, h: [np.ones(len(d)), g[:, 1:]]),
        ("0 + C(g) + I(x + 9000)", lambda d, g, h: [g, d.x + 9000]),
        ("I(x + 9000) + C(g, ref=519) + C(h)", lambda d, g, h: [np.ones(len(d)), d.x + 9000, g[:, :-1], h[:, 1:]]),
        ("C(h) + C(g) + x:C(h)", lambda d, g, h: [np.ones(len(d)), h[:, 1:], g[:, 1:], h * d[["x"]].to_numpy()]),
    ],
)
def test_one_large_factor(formula, columns, weights):
    data = levels_table()
    X = np.column_stack(columns(data, np.eye(520)[data.g], np.eye(3)[data.h]))
    fit = bh.ols(f"y ~ {formula}", data, weights=weights)
    expected = by_qr(X, data.y.to_numpy(), weights and data.w.to_numpy())
    assert_like(fit, expected, 1e-8)
    assert_allclose(fit.fitted, X @ expected[0], rtol=1e-11)
    assert_allclose(np.sqrt(np.diag(fit.cov)), expected[1], rtol=1e-8)
    assert_like(pickle.loads(pickle.dumps(fit)), expected, 1e-8)


def test_a_large_factor_aliases_the_later_column():
    data = levels_table().assign(z=lambda d: np.sqrt(d.g))
    assert quietly(bh.ols, "y ~ C(g) + z", data).aliased == ["z"]
    assert quietly(bh.ols, "y ~ z + C(g)", data).aliased == ["C(g)[519]"]
    assert quietly(bh.ols, "z ~ x + C(g)", data).rss == 0


def test_a_large_factor_needs_no_square_of_its_levels(tmp_path):
    data = levels_table(5000, 15_000)
    bh.ols("y ~ x + C(g)", levels_table()).summary()
    tracemalloc.start()
    try:
        fit = bh.ols("y ~ x + C(g)", data)
        str(fit.summary())
        fit.save(tmp_path / "m.json")
        assert_allclose(bh.load(tmp_path / "m.json").predict(data), data.y - fit.resid)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5000**2 * 2


def sparse_problem(dtype=float):
    rng = np.random.default_rng(0)
    X = (10 * rng.normal(size=(900, 60)) * (rng.random((900, 60)) < 0.05)).astype(dtype)
    return X, rng.normal(size=900), rng.uniform(0.5, 2, 900)


@pytest.mark.parametrize("dtype", [float, np.float32, np.int64, np.int8, bool])
def test_sparse_x_of_any_type(dtype):
    X, y, weights = sparse_problem(dtype)
    assert_like(bh.ols(X=sparse.csr_array(X), y=y), by_qr(with_ones(X), y))
    assert_like(bh.ols(X=sparse.coo_matrix(X), y=y, weights=weights, intercept=False), by_qr(X * 1.0, y, weights))


def test_sparse_x_with_a_distant_column_keeps_every_digit():
    X, y, _ = sparse_problem(np.int64)
    X[:, 5], X[:, 9] = X[:, 5] + 10**14, 1
    y = np.rint(10 * y) + 1e12
    assert_like(bh.ols(X=sparse.csr_array(X), y=y), exact_ols(X, y), 1e-15)


def test_sparse_x_drops_rows_as_dense_x_does():
    X, y, weights = sparse_problem()
    y[:5], weights[5:9] = np.nan, 0
    fit = bh.ols(X=sparse.csr_array(X), y=y, weights=weights)
    assert fit.dropped == {"missing y": 5, "zero weight": 4}
    assert_like(fit, by_qr(with_ones(X[9:]), y[9:], weights[9:]))
    X[9, 2] = np.nan
    assert_like(bh.ols(X=sparse.csr_array(X), y=y, weights=weights), by_qr(with_ones(X[10:]), y[10:], weights[10:]))


def test_sparse_x_finds_a_dependency_in_float32():
    X, y, _ = sparse_problem(np.float32)
    X[:, 30] = X[:, 1] + X[:, 2]
    assert quietly(bh.ols, X=sparse.csr_array(X), y=y).aliased == ["x31"]


def test_what_memory_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 10**7)
    with pytest.raises(bh.LimitError, match=r"1,501 columns needs about 0\.1 GB"):
        bh.ols(X=np.random.default_rng(0).normal(size=(10, 1500)), y=np.arange(10.0))


def sandwich_errors(X, y, weights, clusters=None):
    X, y = X * np.sqrt(weights)[:, None], y * np.sqrt(weights)
    inverse = np.linalg.pinv(X)
    sums, (n, k) = inverse * (y - X @ (inverse @ y)), X.shape
    if clusters is not None:
        sums = sums @ (clusters[:, None] == np.unique(clusters))
    count = sums.shape[1]
    return np.sqrt(np.square(sums).sum(1) * count / (count - 1) * (n - 1) / (n - k))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
@pytest.mark.parametrize("intercept", [True, False])
def test_robust_errors_and_predictions_of_sparse_x_never_make_it_dense(dtype, intercept, monkeypatch):
    rng = np.random.default_rng(1)
    X = (9 * rng.normal(size=(9000, 80)) * (rng.random((9000, 80)) < 0.05)).astype(dtype)
    y, weights, clusters = rng.normal(size=9000), rng.random(9000) + 0.5, rng.integers(200, size=9000)
    y[:5], weights[5:9] = np.nan, 0
    full = with_ones(X) if intercept else X.astype(float)
    fit = bh.ols(X=sparse.csr_array(X), y=y, weights=weights, intercept=intercept)
    monkeypatch.delattr(SparseSource, "column")
    used = full[9:], y[9:], weights[9:]
    assert_allclose(fit.with_vcov("HC1").se, sandwich_errors(*used), rtol=1e-11)
    assert_allclose(fit.with_vcov(bh.Cluster(clusters)).se, sandwich_errors(*used, clusters[9:]), rtol=1e-11)
    monkeypatch.undo()
    assert_allclose(fit.predict(sparse.coo_array(X)), full @ by_qr(*used)[0], atol=1e-13)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
@pytest.mark.parametrize("responses", [1, 3, 9])
def test_sparse_rows_are_predicted_in_any_form(form, responses, monkeypatch):
    monkeypatch.setattr(sparse_rows, "_PREDICTIONS", 450)
    X, _, _ = sparse_problem()
    Y = np.random.default_rng(3).normal(size=(900, responses)).squeeze()
    fit = bh.ols(X=sparse.csr_array(X), y=Y)
    monkeypatch.delattr(SparseSource, "column")
    found = fit.predict(sparse.csr_array(X[:803]).asformat(form))
    assert_allclose(found, with_ones(X[:803]) @ np.linalg.lstsq(with_ones(X), Y)[0], atol=1e-13)


def test_sparse_entries_may_be_in_any_order(monkeypatch):
    monkeypatch.setattr(sparse_rows, "_PREDICTIONS", 300)
    X, y, _ = sparse_problem()
    fit, new, expected = bh.ols(X=X, y=y), sparse.csc_array(X), with_ones(X[::-1]) @ by_qr(with_ones(X), y)[0]
    new.indices = len(X) - 1 - new.indices
    for rows in new, new.tocoo():
        assert_allclose(fit.predict(rows), expected, atol=1e-13)


@pytest.mark.parametrize(("dtype", "entry"), [(float, 2), (np.int64, 2), (np.int8, 2), (bool, 1)])
def test_repeated_sparse_entries_add_up_as_in_scipy(dtype, entry):
    X, y, _ = sparse_problem()
    new, coef = sparse.coo_array((np.ones(2, dtype), ([1, 1], [4, 4])), (2, 60)), by_qr(with_ones(X), y)[0]
    assert_allclose(bh.ols(X=X, y=y).predict(new), [coef[0], coef[0] + entry * coef[5]], atol=1e-13)


def test_sparse_predictions_keep_their_digits_where_terms_cancel():
    X, y, _ = sparse_problem(np.int64)
    X[:, 5] += 10**12
    y = np.rint(10 * y)
    expected = with_ones(X - 10**12 * (np.arange(60) == 5))
    expected = expected @ by_qr(expected, y)[0]
    fit = bh.ols(X=sparse.csr_array(X), y=y)
    for form in sparse.csr_array, sparse.csc_array, sparse.coo_array:
        assert_allclose(fit.predict(form(X * 1.0)), expected, atol=1e-12)


@pytest.mark.parametrize("aliased", [False, True])
def test_fitted_values_of_sparse_x_never_make_it_dense(aliased, monkeypatch):
    X, y, _ = sparse_problem()
    X[:, 7] *= not aliased
    y[:5] = np.nan
    fit = quietly(bh.ols, X=sparse.csr_array(X), y=y)
    monkeypatch.delattr(SparseSource, "column")
    expected = with_ones(X) @ np.linalg.lstsq(with_ones(X[5:]), y[5:])[0]
    expected[:5] = np.nan
    assert_allclose([fit.fitted, fit.resid], [expected, y - expected], atol=1e-12)


def test_sparse_rows_that_are_not_estimable_have_no_prediction():
    X, y, _ = sparse_problem()
    X[:, 7] = 0
    fit, new = quietly(bh.ols, X=sparse.csr_array(X), y=y), X[:50].copy()
    new[3, 7] = 1
    with pytest.warns(bh.BetahatWarning, match="not estimable for 1 row"):
        found = fit.predict(sparse.csr_array(new))
    expected = with_ones(new) @ np.linalg.lstsq(with_ones(X), y)[0]
    expected[3] = np.nan
    assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("most_sums", [2**23, 20_000, 100])
def test_clustered_errors_of_a_wide_factor_over_batches(most_sums, monkeypatch):
    monkeypatch.setattr(scores, "_MOST_RAW_SUMS", most_sums)
    rng = np.random.default_rng(2)
    x, y, weights = rng.normal(size=3000) + 100, rng.normal(size=3000), rng.random(3000) + 0.5
    levels, clusters = rng.integers(70, size=3000), np.arange(3000) // 7
    y[:1000] = np.nan
    frame = pd.DataFrame({"x": x, "y": y, "w": weights, "f": levels, "g": clusters})
    parts = [frame[start : start + 500] for start in range(0, 3000, 500)]
    X = with_ones(np.column_stack([x, levels[:, None] == np.arange(1, 70)]))
    expected = sandwich_errors(X[1000:], y[1000:], weights[1000:], clusters[1000:])
    for data in frame, parts:
        assert_allclose(bh.ols("y ~ x + C(f)", data, weights="w", vcov=bh.Cluster("g")).se, expected, rtol=1e-9)


@pytest.mark.parametrize("intercept", [True, False])
def test_many_new_rows_are_predicted_in_place_unless_a_batch_lacks_values(intercept):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(90, 20)), rng.normal(size=90)
    new = rng.normal(size=(20, 60_001)).T
    new[50_000, 3] = np.nan
    full = with_ones if intercept else np.asarray
    fit, expected = bh.ols(X=X, y=y, intercept=intercept), full(new) @ by_qr(full(X), y)[0]
    for rows in new, np.ascontiguousarray(new), pd.DataFrame(new).rename(columns=lambda k: f"x{k + 1}"):
        assert_allclose(fit.predict(rows), expected, atol=1e-13)
    new[50_000, 3] = np.inf
    with pytest.raises(bh.DataError, match="x4"):
        fit.predict(new)
