"""Folders with hive partitions, JSON arrays, and the levels of a pandas index."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import betahat as bh
from betahat.sources.files import source
from tests.support import quietly


@pytest.fixture
def data():
    rng, n = np.random.default_rng(4), 80
    frame = pd.DataFrame({"y": rng.normal(size=n), "x": rng.normal(size=n), "year": rng.integers(2020, 2023, n)})
    return frame.assign(place=rng.choice(["a/b", "São Paulo", "7", None], n))


def assert_same(fit, expected):
    assert (sorted(fit.names), fit.nobs) == (sorted(expected.names), expected.nobs)
    np.testing.assert_allclose(np.sort(fit.coef), np.sort(expected.coef), rtol=1e-9)


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_hive_partitions_are_columns(data, tmp_path, writer):
    if writer == "pandas":
        data.to_parquet(tmp_path, partition_cols=["year", "place"])
    else:
        pl.from_pandas(data).write_parquet(tmp_path, partition_by=["year", "place"])
    for name in "_SUCCESS", ".part.crc", "README.md":
        (tmp_path / name).write_text("no data")
    for formula, options in ("y ~ .", {}), ("y ~ x | place", {"where": "year > 2020", "vcov": "HC1"}):
        assert_same(bh.ols(formula, tmp_path, **options), bh.ols(formula, data, **options))


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (["9", "10"], ["9", "10"]),
        (["01", "1"], ["01", "1"]),
        (["2024-01-02", "2024-10-01"], None),
        (["0.5", "2"], None),
    ],
)
def test_partition_values_share_a_type_that_keeps_them_apart(tmp_path, values, levels):
    for value in values:
        (tmp_path / f"k={value}").mkdir()
        (tmp_path / f"k={value}" / "part.csv").write_text("y\n1\n2\n")
    assert list(bh.ols("y ~ 0 + C(k)", tmp_path).names) == [f"C(k)[{level}]" for level in levels or values]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([], "no data files"),
        (["a.csv", "a.parquet"], "several kinds"),
        (["a.csv", "_delta_log/0.json"], "Delta table"),
        (["k=1/a.csv", "other/a.csv"], "no column 'k'"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(tmp_path, names, words):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("y\n1\n2\n")
    with pytest.raises(bh.DataError, match=words):
        bh.ols("y ~ k", tmp_path)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(data, tmp_path, indent):
    rows = [{key: value for key, value in row.items() if not pd.isna(value)} for row in data.to_dict("records")]
    (tmp_path / "rows").write_text(json.dumps([{"y": 0.5, "notes": {"a": [1]}}] * 3000 + rows, indent=indent))
    assert_same(bh.ols("y ~ x + place + C(year)", tmp_path / "rows"), bh.ols("y ~ x + place + C(year)", data))


def test_numbers_in_a_json_array_are_as_written(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"y": 0.1, "v": 1.10}, {"y": 0.2, "v": 1.1}, {"y": NaN, "v": 2}]')
    assert [str(each) for each in bh.ols("y ~ 0 + C(v)", path, exact=True).exact.coef] == ["1/5", "1/10"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"y": 1}, {"y": 2', "truncated"),
        ('[{"y": 1}, 2]', "an object for each row"),
        ('[{"y": 1}, {"y": 2}] [{"y": 3}]', "not valid JSON"),
        ("[]", "empty"),
        ("[" + '{"y": 1},' * 40 + '{"y": "x"}]', "record 41"),
    ],
)
def test_a_bad_json_array_is_refused(tmp_path, text, words):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(bh.DataError, match=words):
        bh.ols("y ~ 1", tmp_path / "a.json")


def test_named_levels_of_an_index_are_columns(data):
    indexed = data.set_index(["place", "year"])
    expected = bh.ols("y ~ x + year | place", data)
    for rows in indexed, [indexed[:30], indexed[30:]]:
        assert_same(bh.ols("y ~ x + year | place", rows), expected)
        assert_same(bh.ols("y ~ .", rows), bh.ols("y ~ x", data))
    clustered = bh.ols("y ~ x", indexed).with_vcov(bh.Cluster("year"))
    np.testing.assert_allclose(clustered.se, bh.ols("y ~ x", data, vcov=bh.Cluster("year")).se)
    assert list(bh.ols(X=indexed[["x"]], y=indexed.y).names)[1:] == ["x"]


def test_a_column_comes_before_a_level_of_its_name(data):
    assert_same(bh.ols("y ~ x", data.set_axis(pd.Index(data.year, name="x"))), bh.ols("y ~ x", data))


def test_data_named_like_a_licence_are_read(tmp_path):
    for name in "license_fees.csv", "licence.csv", "readmeter.csv", "LICENSE", "Readme.txt":
        (tmp_path / name).write_text("x,y\n1,2\n2,5\n4,3\n")
    assert bh.ols("y ~ x", tmp_path).nobs == 9


@pytest.mark.parametrize("names", [("part.csv", "part.csv"), ("first.csv", "second.csv")])
def test_an_error_names_the_partition(tmp_path, names):
    for year, name, cell in zip((2023, 2024), names, "5?", strict=True):
        (tmp_path / f"year={year}").mkdir()
        (tmp_path / f"year={year}" / name).write_text(f"x,y\n1,2\n2,{cell}\n4,3\n")
    with pytest.raises(bh.DataError, match=rf"^year=2024.{names[1]}, line 3"):
        bh.ols("y ~ x", tmp_path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_small_partitions_are_read_together(data, tmp_path, monkeypatch, suffix):
    frame = pl.from_pandas(data.assign(shop=[f"s{row % 12}" for row in range(len(data))]).drop(columns="place"))
    parts = frame.partition_by("year", "shop", as_dict=True, include_key=False)
    parts[2021, "shut"] = frame.select("y", "x").clear()
    for (year, shop), part in parts.items():
        (folder := tmp_path / f"year={year}" / f"shop={shop}").mkdir(parents=True)
        getattr(part, f"write_{suffix}")(folder / f"part.{suffix}")
    opened, open_table = [], source.open_table
    monkeypatch.setattr(source, "open_table", lambda *given: opened.append(given) or open_table(*given))
    assert_same(bh.ols("y ~ x + year + shop", tmp_path), bh.ols("y ~ x + year + shop", frame))
    assert len(opened) < 3 < len(parts)


@pytest.mark.parametrize("escaped", [False, True])
def test_a_key_that_comes_late_in_json_lines(tmp_path, escaped):
    rows = [{"y": k % 7, "note": "x" * 80} | ({"é": k % 5} if k >= 29_990 else {}) for k in range(30_000)]
    (path := tmp_path / "late.jsonl").write_text(
        "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows), "utf-8"
    )
    assert quietly(bh.ols, "y ~ é", path, where="y >= 0").nobs == 10
