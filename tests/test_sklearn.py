"""The scikit-learn estimator, against scikit-learn's own and against rational arithmetic."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks
from support import ROOT, digits, exact_ols

import betahat as bh
from betahat.sklearn import LinearRegression


def problem(seed=0, rows=40, columns=3):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    return X, X.sum(1) + random.normal(size=rows), random.uniform(0.5, 2, rows)


def assert_same(ours, theirs):
    assert np.shape(ours.coef_) == np.shape(theirs.coef_)
    assert np.shape(ours.intercept_) == np.shape(theirs.intercept_)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, rtol=1e-9, atol=1e-11)
    assert ours.rank_ == theirs.rank_


@parametrize_with_checks([LinearRegression(), LinearRegression(fit_intercept=False)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("LinearRegression", LinearRegression())


@given(
    seed=st.integers(0, 999),
    rows=st.integers(2, 30),
    columns=st.integers(1, 8),
    responses=st.sampled_from([(), (1,), (3,)]),
    intercept=st.booleans(),
    weighted=st.booleans(),
    extra=st.sampled_from([None, 0.0, 1.0, "sum"]),
)
def test_equals_scikit_learn(seed, rows, columns, responses, intercept, weighted, extra):
    X, _, weights = problem(seed, rows, columns)
    y = np.random.default_rng(seed + 1).normal(size=(rows, *responses))
    if extra is not None:
        X = np.insert(X, seed % columns, X.sum(1) if extra == "sum" else extra, axis=1)
    kinds = LinearRegression, linear_model.LinearRegression
    assert_same(*(kind(fit_intercept=intercept).fit(X, y, weights if weighted else None) for kind in kinds))


@pytest.mark.parametrize("compressed", [False, True])
def test_one_hot_columns_get_the_least_norm(compressed):
    penguins = pd.read_csv(ROOT / "examples" / "penguins.csv").dropna()
    X, y = OneHotEncoder().fit_transform(penguins[["species", "island", "sex"]]), penguins["bill_depth_mm"]
    ours = LinearRegression().fit(X if compressed else X.toarray(), y)
    theirs = linear_model.LinearRegression().fit(X.toarray(), y)
    assert_same(ours, theirs)
    unknown_levels = np.zeros((1, X.shape[1]))
    assert ours.predict(unknown_levels) == pytest.approx(theirs.predict(unknown_levels), rel=1e-10)
    assert ours.fit_.aliased == ["x3", "x6", "x8"]


def test_units_do_not_decide_the_rank():
    X, y, weights = problem()
    X *= [1e9, 1, 1e-9]
    model = LinearRegression().fit(X, y, weights)
    coef, se = exact_ols(np.column_stack([np.ones(len(y)), X]), y, weights)
    assert digits([model.intercept_, *model.coef_], coef, se) > 14
    np.testing.assert_allclose(model.fit_.se, se, rtol=1e-13)


def test_pipeline_and_cross_validation():
    X, y, _ = problem(rows=90)
    ours, theirs = (
        cross_val_score(make_pipeline(PolynomialFeatures(2), kind()), X, y, error_score="raise")
        for kind in (LinearRegression, linear_model.LinearRegression)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)


@given(cuts=st.sets(st.integers(1, 39), min_size=1, max_size=4), two=st.booleans(), first=st.integers(0, 1))
def test_partial_fit_equals_one_fit(cuts, two, first):
    X, y, weights = problem()
    X[: min(cuts), 1] = 1  # All ones at first, and so not to be taken for the intercept.
    y = np.column_stack([y, y**2]) if two else y
    model = LinearRegression()
    for k, rows in enumerate(np.split(np.arange(40), sorted(cuts)), first):
        weights[rows] = weights[rows] if k % 2 else 1
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], weights[rows] if k % 2 else None)))
    assert_same(model, linear_model.LinearRegression().fit(X, y, weights))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("pickled", [False, True])
def test_many_outputs_with_dependent_columns_in_parts(form, pickled):
    rng = np.random.default_rng(0)
    X, y = np.eye(30)[rng.integers(0, 30, 600)], rng.normal(size=(600, 90)) + 5000 * (np.arange(90) % 2)
    model = LinearRegression().fit(form(X[:400]), y[:400])
    assert_same(model, linear_model.LinearRegression().fit(X[:400], y[:400]))
    model = pickle.loads(pickle.dumps(model)) if pickled else model
    theirs = linear_model.LinearRegression().fit(X, y)
    assert_same(model.partial_fit(form(X[400:]), y[400:]), theirs)
    np.testing.assert_allclose([fit.rss for fit in model.fit_], ((y - theirs.predict(X)) ** 2).sum(0), rtol=1e-9)


def test_ill_conditioned_outputs_get_their_second_pass():
    X = np.vander(np.arange(1.0, 41), 11, increasing=True)[:, 1:]
    y = np.column_stack([X @ np.ones(10) + 1, np.sin(X[:, 0])])
    model = LinearRegression().fit(X, y)
    for k, response in enumerate(y.T):
        coef, se = exact_ols(np.column_stack([np.ones(40), X]), response)
        assert digits([model.intercept_[k], *model.coef_[k]], coef, se) > 13


def test_the_data_may_be_changed_before_the_full_fit_is_asked_for():
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = LinearRegression().fit(X, X @ [2.0, 3.0])
    X[:] = 7
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).fit_.coef, [0, 2, 3], atol=1e-14)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_name_the_full_fit(frame):
    X, y, _ = problem()
    columns = {"y": X[:, 0], "a b": np.arange(40), "flag": X[:, 2] > 0}
    model = LinearRegression().fit(frame(columns), pd.Series(y, index=np.arange(40)[::-1]))
    matrix = np.column_stack(list(columns.values()))
    assert_same(model, linear_model.LinearRegression().fit(matrix, y))
    assert model.fit_.names == ["Intercept", "y", "a b", "flag"]
    np.testing.assert_allclose(model.fit_.resid, y - model.predict(frame(columns)), atol=1e-12)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sparse.csr_array])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_nan_and_infinity_are_refused(form, value, word):
    X, y, _ = problem()
    model = LinearRegression().fit(X, y)
    before, X[7, 1] = model.coef_, value
    with pytest.raises(bh.DataError, match=word):
        model.partial_fit(form(X), y)
    assert model.coef_ is before
    with pytest.raises(bh.DataError, match=word):
        model.fit(form(X), y)
    with pytest.raises(NotFittedError):
        model.predict(X[:1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, X, y: model.fit(X, y, -np.ones(40)), "Negative"),
        (lambda model, X, y: model.fit(X, y, np.ones(3)), "one for each row"),
        (lambda model, X, y: model.fit(X, y, np.zeros(40)), "zero"),
        (lambda model, X, y: model.fit(X, y[1:]), "one row for each"),
        (lambda model, X, y: model.partial_fit(X, np.column_stack([y, y])), "2 columns, but had 1"),
        (lambda model, X, y: model.set_params(fit_intercept=False).partial_fit(X, y), "has changed"),
        (lambda model, X, y: model.set_params(fit_intercept="no").fit(X, y), "True or False"),
        (lambda model, X, y: model.set_params(n_jobs=0).fit(X, y), "threads"),
    ],
)
def test_bad_input(call, message):
    X, y, _ = problem()
    with pytest.raises(bh.BetahatError, match=message):
        call(LinearRegression().fit(X, y), X, y)


def coefficients_by_ols(X, y):
    return bh.ols(X=X, y=y, threads=1).coef


def coefficients_by_estimator(X, y):
    model = LinearRegression(n_jobs=1).fit(X, y)
    return np.append(model.intercept_, model.coef_)


both_ways = pytest.mark.parametrize("coefficients", [coefficients_by_ols, coefficients_by_estimator])


@both_ways
@pytest.mark.parametrize("form", ["csr_array", "csc_matrix", "coo_array", "lil_matrix", "dia_array"])
@pytest.mark.parametrize("dtype", [np.float64, np.int32, bool])
def test_sparse_forms(coefficients, form, dtype):
    X, y, _ = problem()
    X = (5 * X * (X > 0)).astype(dtype)
    expected = exact_ols(np.column_stack([np.ones(40), X]), y)
    assert digits(coefficients(getattr(sparse, form)(X), y), *expected) > 14


@both_ways
def test_repeated_sparse_entries_add_up_and_are_left_alone(coefficients):
    X = sparse.csc_array(([1.0, 2, 1, 5], [2, 2, 1, 3], [0, 4]), shape=(4, 1))
    assert coefficients(X, np.array([1.0, 3, 7, 11])) == pytest.approx([1, 2], rel=1e-14)
    assert X.nnz == 4


@both_ways
@pytest.mark.parametrize("compressed", [True, False])
def test_x_is_neither_copied_nor_made_dense(coefficients, compressed):
    rows, columns = 400_000, 50 if compressed else 10
    X = sparse.random_array((rows, columns), density=0.01, format="csr", rng=np.random.default_rng(0))
    slopes = np.arange(1.0, columns + 1)
    X, y = X if compressed else X.toarray(), X @ slopes + 3
    coefficients(X[:5000], y[:5000])  # Loads the kernels.
    tracemalloc.start()
    found = coefficients(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, [3, *slopes], rtol=1e-12)
    assert peak < 8 * rows * columns / 4


def test_without_scikit_learn_the_error_gives_the_install_command():
    script = "import sys; sys.modules['sklearn'] = None; import betahat.sklearn"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert 'pip install ".[sklearn]"' in result.stderr


@pytest.mark.parametrize("argument", ["X", "y", "sample_weight"])
def test_a_masked_value_is_refused_like_nan(argument):
    given = {"X": np.arange(6.0)[:, None], "y": np.arange(6.0) ** 2, "sample_weight": np.ones(6)}
    given[argument] = np.ma.masked_array(given[argument], np.arange(6) == 2)
    with pytest.raises(bh.DataError, match="NaN"):
        LinearRegression().fit(**given)
