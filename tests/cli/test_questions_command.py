import json

import numpy as np
import pandas as pd
import pytest
from test_command import FORMULA, PENGUINS, run, table  # noqa: F401

import betahat as bh

# ruff: noqa: F811


def test_each_question_gives_the_library_s_table(run):
    fit = bh.ols(FORMULA, PENGUINS, vcov="HC1")
    at = {"flipper_length_mm": [190, 200.5]}
    for arguments, expected in [
        (["means", "species", "--at", "flipper_length_mm=190,200.5"], fit.means("species", at=at)),
        (["pairwise", "species", "--against", "Gentoo"], fit.pairwise("species", against="Gentoo")),
        (["slopes", "flipper_length_mm", "--by", "island"], fit.slopes("flipper_length_mm", by="island")),
        (["estimate", "1 / flipper_length_mm"], fit.estimate(["1 / flipper_length_mm"])),
    ]:
        found = table(run(arguments[0], PENGUINS, FORMULA, *arguments[1:], "--vcov", "HC1", "--csv"))
        np.testing.assert_allclose(found[["estimate", "high"]], expected[["estimate", "high"]])
    (row,) = json.loads(run("test", PENGUINS, FORMULA, "species", "--vcov", "HC1", "--json"))["rows"]
    assert row["p"] == pytest.approx(fit.test("species").p)
    assert "Tukey's method" in run("pairwise", PENGUINS, FORMULA, "species")
    assert "needs numbers" in run("means", PENGUINS, FORMULA, "species", "--at", "flipper_length_mm=a", status=1)


def test_a_calibration_run(run, tmp_path):
    (tmp_path / "standards.csv").write_text("conc,signal\n0,0.1\n2,3.9\n4,7.9\n6,12.1\n")
    (tmp_path / "samples.csv").write_text("id,signal\na,5.9\na,6.1\n")
    arguments = "calibrate", "standards.csv", "signal ~ conc", "samples.csv", "--by", "id"
    assert table(run(*arguments, "--csv")).x[0] == pytest.approx(3)
    assert "limit of detection" in run(*arguments, "--sigma", "0.1 + conc / 100")
    assert "would be overwritten" in run(*arguments, "-o", "samples.csv", status=1)


def test_sample_ids_stay_as_written(run, tmp_path):
    (tmp_path / "standards.csv").write_text("conc,signal\n0,0.1\n2,3.9\n4,7.9\n6,12.1\n8,40\n")
    (tmp_path / "samples.csv").write_text("id,run,signal\n007,1,5.9\n007,1,6.1\n7,1,4\n1.10,2,2\n1.1,2,8\n")
    arguments = "calibrate", "standards.csv", "signal ~ conc", "samples.csv", "--by", "id", "--by", "run"
    rows = json.loads(run(*arguments, "--last-row", "5", "--json"))["rows"]
    assert [(row["id"], row["run"]) for row in rows] == [("007", 1), ("7", 1), ("1.10", 2), ("1.1", 2)]
    assert [row["x"] for row in rows] == pytest.approx([3, 2, 1, 4])


def test_standards_and_samples_on_two_sheets(run, tmp_path):
    with pd.ExcelWriter(tmp_path / "run.xlsx") as book:
        pd.DataFrame({"signal": [6.0]}).to_excel(book, sheet_name="samples", index=False)
        standards = pd.DataFrame({"conc": [0, 2, 4, 6], "signal": [0.1, 3.9, 7.9, 12.1]})
        standards.to_excel(book, sheet_name="standards", index=False)
    (tmp_path / "samples.csv").write_text("signal\n6\n")
    arguments = "calibrate", "run.xlsx", "signal ~ conc", "--sheet", "standards", "--csv"
    for samples in (["--samples-sheet", "samples"], ["run.xlsx", "--samples-sheet", "1"], ["samples.csv"]):
        assert list(table(run(*arguments, *samples)).x) == pytest.approx([3])
    assert "--samples-sheet" in run(*arguments, "run.xlsx", status=1)


def test_a_sheet_of_samples_needs_a_workbook(run, tmp_path):
    (tmp_path / "standards.csv").write_text("conc,signal\n0,0.1\n2,3.9\n4,7.9\n6,12.1\n")
    arguments = "calibrate", "standards.csv", "signal ~ conc", "--samples-sheet", "samples"
    assert "needs a workbook" in run(*arguments, status=1)
