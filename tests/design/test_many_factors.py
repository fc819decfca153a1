"""Models with so many sets of factors that they are held as one bundle, against explicit dummies."""

from functools import reduce
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from tests.support import ROOT, quietly


def table(factors, levels, rows, seed=0):
    rng = np.random.default_rng(seed)
    columns = {f"f{k}": rng.choice(list(levels), rows) for k in range(factors)}
    numbers = {"x": rng.normal(size=rows), "y": rng.normal(size=rows), "w": rng.uniform(0.1, 3, rows)}
    return pd.DataFrame(columns | numbers | {"g": rng.integers(0, 3, rows), "id": rng.integers(0, 40, rows)})


def crossed(count, sign="*"):
    return sign.join(f"f{k}" for k in range(count))


def dummies(data, names):
    """From names such as f0[b]:f3[c]:x."""

    def column(part):
        name, _, level = part.rstrip("]").partition("[")
        return 1.0 * (data[name] == level) if level else data[name]

    parts = {part: column(part).to_numpy() for name in names if name != "Intercept" for part in name.split(":")}
    ones = np.ones(len(data))
    return np.column_stack([reduce(np.multiply, [parts.get(part, ones) for part in name.split(":")]) for name in names])


def least_squares(X, data, weighted=False):
    root = np.sqrt(data.w.to_numpy()) if weighted else np.ones(len(data))
    q, r = np.linalg.qr(X * root[:, None])
    influence = np.linalg.solve(r, q.T)
    coef = influence @ (data.y.to_numpy() * root)
    return coef, (data.y.to_numpy() - X @ coef) * root, influence


def assert_right(fit, data, weighted=False):
    X = dummies(data, fit.names)
    coef, resid, influence = least_squares(X, data, weighted)
    assert_allclose(fit.coef, coef, atol=1e-9)
    assert_allclose(fit.se, np.sqrt((influence**2).sum(1) * (resid @ resid) / (len(X) - len(coef))), rtol=1e-9)


def test_a_full_factorial_of_nine_factors_gives_the_cell_means():
    data = pd.DataFrame(list(product("ab", repeat=9)) * 2, columns=[f"f{k}" for k in range(9)])
    data["y"] = np.random.default_rng(0).normal(size=len(data))
    fit = bh.ols(f"y ~ {crossed(9)}", data)
    assert (len(fit.coef), fit.df_resid) == (512, 512)
    assert_allclose(fit.fitted, data.groupby(list(data.columns[:9])).y.transform("mean"), atol=1e-13)
    assert_right(fit, data)


@pytest.mark.parametrize(
    ("factors", "levels", "formula", "columns"),
    [
        (5, "abc", crossed(5), 243),
        (10, "ab", f"({crossed(10, '+')})^3", 176),
        (5, "ab", f"{crossed(5)}*x", 64),
        (60, "ab", f"x + {crossed(60, '+')}", 62),
        (30, "abc", f"0 + {crossed(30, '+')} + f3:x", 64),
    ],
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_coefficients_and_errors(factors, levels, formula, columns, weights):
    data = table(factors, levels, 3000)
    fit = bh.ols(f"y ~ {formula}", data, weights=weights)
    assert len(fit.coef) == columns
    assert_right(fit, data, bool(weights))


def test_robust_errors():
    data = table(5, "ab", 2000)
    fit = bh.ols(f"y ~ {crossed(5)} + x:f1", data, weights="w", vcov="HC0")
    _, resid, influence = least_squares(dummies(data, fit.names), data, True)
    scores = influence * resid
    assert_allclose(fit.se, np.linalg.norm(scores, axis=1), rtol=1e-10)
    totals = scores @ np.eye(40)[data.id]
    factor = 40 / 39 * (len(data) - 1) / fit.df_resid
    assert_allclose(fit.with_vcov(bh.Cluster("id")).se, np.sqrt(factor * (totals**2).sum(1)), rtol=1e-10)


def test_groups():
    data = table(5, "ab", 3000)
    fits = bh.ols_by(f"y ~ {crossed(5)} + x:f1", data, by="g", weights="w", vcov="HC0")
    for key, rows in data.groupby("g"):
        coef, resid, influence = least_squares(dummies(rows, fits.names), rows, True)
        assert_allclose(np.asarray(fits.coef)[key], coef, atol=1e-10)
        assert_allclose(np.asarray(fits.se)[key], np.linalg.norm(influence * resid, axis=1), rtol=1e-10)


FEW_LEVELS = ["x + f0", "f0 + f1 + f1:f0 + f2:x", "f2 + f1 + f0 + f0:f2 + f1:f2 + id", f"x + {crossed(26, '+')}"]


@pytest.mark.parametrize("formula", FEW_LEVELS)
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("ordered", [False, True])
def test_factors_that_are_summed_as_dummies(formula, weights, ordered):
    data = table(26, "ab", 2500).assign(x=lambda rows: rows.x + 5000, f1=lambda rows: rows.f1.where(rows.w > 1, "c"))
    data = (data.sort_values(["g", "f0"]) if ordered else data).astype({"id": str})
    formula = f"y ~ {formula}"
    gapped = pd.concat([data[:9].assign(f0=None), data[:9].assign(y=np.nan), data])
    fit, fits = bh.ols(formula, gapped, weights=weights), bh.ols_by(formula, gapped, by="g", weights=weights)
    assert_allclose(fit.coef, least_squares(dummies(data, fit.names), data, bool(weights))[0], 1e-7, 1e-9)
    for key, rows in data.groupby("g"):
        assert_allclose(fits.coef[key], least_squares(dummies(rows, fits.names), rows, bool(weights))[0], 1e-7, 1e-9)


def test_an_absorbed_factor():
    data = table(5, "ab", 2000)
    fit = bh.ols(f"y ~ {crossed(5)} + x:f1 | id", data, weights="w")
    coef = least_squares(np.hstack([dummies(data, fit.names), np.eye(40)[data.id]]), data, True)[0]
    assert_allclose(fit.coef, coef[:-40], atol=1e-10)


def test_an_update_may_bring_a_new_first_level(tmp_path):
    data = table(5, "abc", 4000)
    data["x"] += 5000
    formula, later = f"y ~ ({crossed(5, '+')})^3 + f0*x", (data.f0 == "a") | (data.f2 == "a")
    bh.ols(formula, data[~later], weights="w").save(tmp_path / "m.json")
    fit = bh.load(tmp_path / "m.json").update(data[later])
    coef = least_squares(dummies(data, fit.names), data, True)[0]
    assert len(coef) == 134
    assert_allclose(fit.coef, coef, rtol=1e-8, atol=1e-9)


def test_a_first_level_that_only_dropped_rows_have_is_no_level():
    data = table(5, "bc", 2000)
    data.loc[:9, ["f1", "y"]] = "a", np.nan
    fit = bh.ols(f"y ~ {crossed(5)}", data, weights="w")
    assert len(fit.coef) == 32
    assert_right(fit, data[10:], True)


def test_an_empty_cell_of_first_levels_is_aliased():
    data = table(28, "ab", 1000)
    data = data[(data.f26 == "b") | (data.f27 == "b")]
    fit = quietly(bh.ols, f"y ~ {crossed(26, '+')} + f26:f27:x", data, weights="w")
    kept = [name for name in fit.names if name != "f26[a]:f27[a]:x"]
    assert np.isnan(fit["f26[a]:f27[a]:x"].estimate)
    assert_allclose(
        [fit[name].estimate for name in kept], least_squares(dummies(data, kept), data, True)[0], atol=1e-11
    )


def test_sum_contrasts_give_the_effects_of_a_factorial():
    data = table(5, "ab", 1000)
    fit = bh.ols("y ~ " + "*".join(f"C(f{k}, contr.sum)" for k in range(5)), data)
    signs = np.where(data.iloc[:, :5] == "a", 1.0, -1.0)
    X = np.column_stack([signs[:, list(term)].prod(1) for size in range(6) for term in combinations(range(5), size)])
    assert_allclose(np.sort(fit.coef), np.sort(least_squares(X, data)[0]), atol=1e-12)


def test_columns_far_out_of_range():
    data = table(5, "ab", 1000)
    fit = bh.ols(f"y ~ {crossed(5)} + f0:x", data.assign(x=data.x * 2.0**200, w=data.w * 2.0**-300), weights="w")
    units = [2.0**200 if "x" in name else 1.0 for name in fit.names]
    assert_allclose(fit.coef * units, least_squares(dummies(data, fit.names), data, True)[0], atol=1e-11)


def test_unused_categories_are_not_columns():
    data = table(3, "ab", 200)
    declared = data.astype({f"f{k}": pd.CategoricalDtype(["a", "b", *map(str, range(50))]) for k in range(3)})
    assert_right(bh.ols(f"y ~ {crossed(3)}", declared), data)


def test_the_limit_counts_the_models_columns():
    with pytest.raises(bh.LimitError, match="512 terms need at least 19,683 columns"):
        bh.ols(f"y ~ {crossed(9)}", table(9, "abc", 100))


def test_a_model_of_format_1_with_many_factors():
    assert_right(bh.load(ROOT / "tests" / "models" / "format-1" / "many-factors.json"), table(26, "ab", 300), True)


@pytest.mark.parametrize("seed", range(4))
def test_tiny_values_in_a_cell_of_first_levels_add_no_rank(seed):
    data = table(28, "ab", 400, seed).assign(z=np.random.default_rng(9).normal(size=400))
    in_cell = (data.f26 == "a") & (data.f27 == "a")
    alone = in_cell & (in_cell.cumsum() == 1)
    data.loc[alone, ["x", "z"]] *= 1e-6
    fit = quietly(bh.ols, f"y ~ {crossed(26, '+')} + f26:f27:(x + z)", data[alone | ~in_cell], weights="w")
    assert fit.aliased == ["f26[a]:f27[a]:z"]
