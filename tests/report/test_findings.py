"""What the report and check() say in words must not depend on how terms happen to be coded."""

from itertools import product

import numpy as np
import pandas as pd

import betahat as bh


def collinearity(fit):
    return fit.check()["meaning"].iloc[-1]


def test_a_balanced_experiment_needs_no_attention_for_overlap(tmp_path):
    data = pd.DataFrame(list(product("abcd", "efgh", "ij")) * 2, columns=["a", "b", "c"])
    fit = bh.ols("y ~ a * b * c", data.assign(y=np.random.default_rng(0).normal(size=len(data))))
    assert fit.vif()["adjusted"].max() ** 2 > 10
    assert collinearity(fit).startswith("Not conclusive")
    fit.report(tmp_path / "page.html")
    assert "Distinct predictors: needs attention" not in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_overlap_of_distinct_columns_is_named_beside_a_larger_one_of_powers():
    x, u, noise, y = np.random.default_rng(0).normal(size=(4, 50))
    fit = bh.ols("y ~ x + x^2 + u + v", pd.DataFrame({"x": x + 100, "u": u, "v": u + noise / 10, "y": y}))
    assert collinearity(fit).startswith(("For u,", "For v,")) and "drop terms" in collinearity(fit)


def test_a_column_and_its_square_are_judged_together(tmp_path):
    x = np.linspace(-1, 1, 41)
    bh.ols("y ~ x + x^2", {"x": x, "y": x**2 + np.cos(40 * x) / 10}).report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "There is evidence that x + x^2 adds" in page and "no clear evidence" not in page


def test_each_end_of_an_interval_says_its_direction(tmp_path):
    # The slope is -0.3, with an error of √(9.1 / 30) on 3 df, and R² is 0.09.
    bh.ols("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [3, 5, 1, 4, 2]}).report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "y is 0.30 lower on average (95% interval: 2.1 lower to 1.5 higher)" in page
    assert "accounts for 9% of" in page
