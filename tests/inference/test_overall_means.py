"""Means over all the data with many absorbed levels, which need neither the smaller factors' basis nor their passes."""

import numpy as np
import pandas as pd
import pytest

import betahat as bh


@pytest.mark.parametrize("vcov", ["iid", bh.Cluster("c")])
def test_they_are_those_of_explicit_dummies(vcov):
    rng, rows = np.random.default_rng(0), np.arange(6000)
    data = pd.DataFrame({"x": rng.normal(size=6000), "y": rng.normal(size=6000), "a": rows % 500, "c": rows // 150})
    data["b"] = rng.integers(0, 7, 6000)
    data.loc[:9, "y"] = np.nan
    found = bh.ols("y ~ x | a + b", data, vcov=vcov).means("x", at={"x": [2]}, over="data")
    data = data.dropna()
    design = np.column_stack([data.x, np.eye(500)[data.a], np.eye(7)[data.b][:, 1:]])
    inverse, (count, width) = np.linalg.inv(design.T @ design), design.shape
    pulls = design @ (inverse @ np.append(2, design.mean(0)[1:]))
    resid = data.y - design @ (inverse @ (design.T @ data.y))
    variance = resid @ resid / (count - width) * (pulls @ pulls)
    if vcov != "iid":
        variance = np.sum(np.bincount(data.c, pulls * resid) ** 2) * 40 / 39 * (count - 1) / (count - width)
    np.testing.assert_allclose([found["estimate"][0], found["se"][0]], [pulls @ data.y, np.sqrt(variance)], 1e-9)
