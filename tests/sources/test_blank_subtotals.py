"""Subtotals whose label is blank."""

import numpy as np
import pandas as pd
import pytest

import betahat as bh
from betahat.sources.files import blocks

SHOPS = ["a,1,2", "b,2,5", "c,3,5", "d,4,9", "e,5,9", "f,7,16"]
LAYOUTS = {
    "under": [*SHOPS[:3], ",6,12", *SHOPS[3:], ",16,34"],
    "over": [",6,12", *SHOPS[:3], ",16,34", *SHOPS[3:]],
    "spaces": [*SHOPS[:3], " ,6,12", *SHOPS[3:], '"",16,34'],
    "and a blank total": [*SHOPS[:3], ",6,12", *SHOPS[3:], ",16,34", ",22,46"],
    "and a labelled total": [*SHOPS[:3], ",6,12", *SHOPS[3:], ",16,34", "Total,22,46"],
    "a group of one": [*SHOPS[:3], ",6,12", *SHOPS[3:5], ",9,18", SHOPS[5], ",7,16"],
}
LINE = np.polyfit([1, 2, 3, 4, 5, 7], [2, 5, 5, 9, 9, 16], 1)[::-1]


def written(path, rows, header="shop,x,y"):
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_they_ask_for_a_choice(layout, suffix, tmp_path):
    path = written(tmp_path / "shops.csv", LAYOUTS[layout])
    if suffix == "xlsx":
        pd.read_csv(path).to_excel(path := tmp_path / "shops.xlsx", index=False)
    with pytest.raises(bh.DataError, match=r"looks like a row of totals.*totals="):
        bh.ols("y ~ x", path)
    dropped = bh.ols("y ~ x", bh.File(path, totals="drop"))
    np.testing.assert_allclose(dropped.coef, LINE)
    assert any("Subtotals with no label were left out" in note for note in dropped.notes)
    assert bh.ols("y ~ x", bh.File(path, totals="keep")).nobs == len(LAYOUTS[layout])


def test_in_a_later_column_and_a_later_file(tmp_path):
    regions = written(tmp_path / "regions.csv", [f"north,{row}" for row in LAYOUTS["under"]], "region,shop,x,y")
    files = [written(tmp_path / f"{k}.csv", LAYOUTS["under"] if k == 3 else SHOPS) for k in range(5)]
    for source in regions, files:
        with pytest.raises(bh.DataError, match=r"line 5 .* has no label, and sums the rows beside it"):
            bh.ols("y ~ x", source)


def test_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    groups = np.random.default_rng(0).integers(10, 999, (200, 30, 2))
    rows = [row for each in groups for row in (*(f"a,{x},{y}" for x, y in each), ",{},{}".format(*each.sum(axis=0)))]
    fit = bh.ols("y ~ x", bh.File(written(tmp_path / "shops.csv", rows), totals="drop"))
    np.testing.assert_allclose(fit.coef, np.polyfit(*groups.reshape(-1, 2).T, 1)[::-1])


@pytest.mark.parametrize("largest", [3, 6, 20, 1000])
def test_labels_that_are_just_missing_are_not_refused(largest, tmp_path):
    rng = np.random.default_rng(largest)
    for _ in range(50):
        numbers = rng.integers(1, largest + 1, (40, 2))
        rows = [f"{'' if rng.random() < 0.25 else 'a'},{x},{y}" for x, y in numbers]
        assert bh.ols("y ~ x", written(tmp_path / "shops.csv", rows)).nobs == 40


def test_among_ids_that_are_figures(tmp_path):
    rows = [row.translate(str.maketrans("abcdef", "123456")) for row in LAYOUTS["under"]]
    path = written(tmp_path / "shops.csv", rows)
    with pytest.raises(bh.DataError, match="has no label"):
        bh.ols("y ~ x", path)
    np.testing.assert_allclose(bh.ols("y ~ x", bh.File(path, totals="drop")).coef, LINE)
