"""Enough responses to fill several slates, and several turns of the solver."""

import numpy as np
import pandas as pd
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
