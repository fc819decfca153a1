import numpy as np
import pandas as pd
import pytest
from support import ROOT

import betahat as bh

DATA = pd.read_csv(ROOT / "examples" / "penguins.csv").dropna()


def test_two_factors_show_the_cell_means():
    (axes,) = bh.ols("body_mass_g ~ species * sex", DATA).plot("effect", terms=["species", "sex"]).axes
    expected = DATA.pivot_table("body_mass_g", "sex", "species")
    np.testing.assert_allclose([line.get_ydata() for line in axes.lines[1::2]], expected)


def test_a_curve_holds_the_others_at_their_means():
    fit = bh.ols("body_mass_g ~ log(flipper_length_mm) * sex + bill_length_mm", DATA)
    x, y = fit.plot("effect", terms=["flipper_length_mm", "sex"]).axes[0].lines[1].get_data()
    new = pd.DataFrame({"flipper_length_mm": x, "sex": DATA.sex.max(), "bill_length_mm": DATA.bill_length_mm.mean()})
    np.testing.assert_allclose(y, fit.predict(new))
    with pytest.raises(bh.UsageError, match="Give terms="):
        fit.plot("effect")


def test_the_caption_promises_no_intervals_that_are_not_drawn():
    formula, path = "jobs ~ wage | state", ROOT / "examples" / "states.csv"
    assert "With 95%" in bh.ols(formula, path).plot("effect").caption
    assert "no confidence intervals" in bh.ols(formula, path, vcov=bh.Cluster("state")).plot("effect").caption


def test_a_numeric_second_column_has_lines_at_typical_values():
    data = DATA.assign(late=np.where(DATA.year > 2007, 5, 2))
    fit = bh.ols("body_mass_g ~ bill_length_mm * (flipper_length_mm + late)", data)
    mean, spread = data.flipper_length_mm.agg(["mean", "std"])
    for name, values in {"flipper_length_mm": [mean - spread, mean, mean + spread], "late": [2, 5]}.items():
        legend = fit.plot("effect", terms=["bill_length_mm", name]).axes[0].get_legend()
        assert [text.get_text() for text in legend.get_texts()] == [f"{name} = {value:.0f}" for value in values]
