"""What Parquet and Arrow files say about their columns, and what a file's options do to them."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from support import FAULTS

import betahat as bh

X, Y = np.array([1.0, 2, 4, 5, 7, 9]), np.array([1.0, 3, 2, 6, 8, 7])


def write_ipc(opener):
    def write(table, path):
        with opener(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=4)

    return write


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=4),
    "arrow": write_ipc(pa.ipc.new_file),
    "stream": write_ipc(pa.ipc.new_stream),
}


@pytest.fixture(params=WRITERS)
def written(request, tmp_path):
    def write(**columns):
        path = tmp_path / f"data{''.join(columns)}.{request.param}"
        WRITERS[request.param](pa.table({"x": X, "y": Y, **columns}), path)
        return path

    return write


def test_categories_are_as_from_pandas(tmp_path):
    table = pa.ipc.open_file(FAULTS / "categories.arrow").read_all()
    pq.write_table(table.take([8, 7, 6, 5, 4, 3, 2, 1, 0]), tmp_path / "categories.parquet")
    expected = bh.ols("y ~ size + dose", table.to_pandas())
    for data in (FAULTS / "categories.arrow", tmp_path / "categories.parquet", table):
        fit = bh.ols("y ~ size + dose", data)
        assert list(fit.names[1:]) == ["size[mid]", "size[hi]", "dose[20]", "dose[50]"]
        assert_allclose(fit.coef, expected.coef)


def test_the_order_of_categories_is_not_that_of_the_rows(written):
    path = written(g=pa.DictionaryArray.from_arrays([3, 3, 2, 2, 0, 0], ["lo", "unused", "mid", "hi"]))
    fit = bh.ols("y ~ g", path)
    assert list(fit.names[1:]) == ["g[mid]", "g[hi]"]
    assert_allclose(fit.coef, [7.5, 4 - 7.5, 2 - 7.5])
    first_missing = written(h=pa.DictionaryArray.from_arrays([None, 1, 1, 0, 0, 2], ["lo", "mid", "hi"]))
    assert list(bh.ols("y ~ h", first_missing).names[1:]) == ["h[mid]", "h[hi]"]
    assert list(bh.ols("y ~ g", bh.File(path, text=["g"])).names[1:]) == ["g[lo]", "g[mid]"]
    assert list(bh.ols("y ~ g", bh.File(path, na=["mid"])).names[1:]) == ["g[hi]"]


@pytest.mark.parametrize(
    "other",
    [
        pa.array([1, 2] * 3, pa.int8()),
        pa.array([1, 2] * 3, pa.uint64()),
        pa.array([1, 2] * 3, pa.float32()),
        pa.array([1, 2] * 3, pa.float64()),
        pa.array([1, 2] * 3, pa.int32()).cast(pa.date32()),
        pa.array([1, 2] * 3, pa.timestamp("ns", "Europe/Paris")),
        pa.array([1, 2] * 3, pa.timestamp("s")),
        pa.array([1, 2] * 3, pa.duration("us")),
    ],
    ids=lambda other: str(other.type),
)
def test_categories_of_any_type(written, other):
    path = written(g=pa.array(list("bbbaaa")).dictionary_encode(), h=other.dictionary_encode())
    names = bh.ols("y ~ g + h", path).names
    assert names[1] == "g[a]" and names[2].startswith("h[")


def test_categories_that_cannot_be_ordered_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.sources.files.arrow_schema.has_pyarrow", lambda: False)
    columns = {"g": list("bbbaaa"), "h": [True, False] * 3}
    table = pa.table({"y": Y} | {name: pa.array(cells).dictionary_encode() for name, cells in columns.items()})
    pq.write_table(table, tmp_path / "data.parquet")
    with pytest.raises(bh.DataError, match=r"'g'.*'h'.*text="):
        bh.ols("y ~ g", tmp_path / "data.parquet")


def test_polars_own_categoricals_are_sorted(tmp_path):
    frame = pl.DataFrame({"y": Y, "g": pl.Series(list("bbbaaa"), dtype=pl.Categorical)})
    frame.write_ipc(tmp_path / "data.arrow")
    frame.write_parquet(tmp_path / "data.parquet")
    assert [bh.ols("y ~ g", path).names[1] for path in tmp_path.iterdir()] == ["g[b]"] * 2


def test_int96_times_are_not_clamped():
    assert_allclose(bh.ols("y ~ t", FAULTS / "int96.parquet").coef[1], 2.459250974602475e-06)


@pytest.mark.parametrize("far", ["9999-12-31", "1500-01-01"])
def test_an_int96_time_that_comes_late(tmp_path, far):
    t = np.datetime64("2020-01-01", "us") + np.arange(600_000) % 5 * np.timedelta64(1, "D")
    t[-10] = far
    y = np.cos(np.arange(len(t)))
    pq.write_table(pa.table({"t": t, "y": y}), tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    fits = bh.ols_by("y ~ 1", tmp_path / "t.parquet", by="t")
    assert np.array_equal(fits.keys, np.unique(t))
    assert_allclose(fits.coef[:, 0], [y[t == key].mean() for key in np.unique(t)])


def test_the_last_nanosecond_is_a_time(written):
    t = pa.array([0, 0, 1, 1, 2**63 - 1, 2**63 - 1], pa.timestamp("ns"))
    assert np.array_equal(bh.ols_by("y ~ 1", written(t=t), by="t").keys, t.unique().to_numpy())


def test_na_in_parquet():
    fit = bh.ols("y ~ x", bh.File(FAULTS / "sentinel.parquet", na=["-999"]))
    assert fit.nobs == 4
    assert_allclose(fit.coef, [0.11, 0.98])


@pytest.mark.parametrize(
    ("cells", "token"),
    [
        (pa.array([-999, 2]), "-999.0"),
        (pa.array([-99.99, 2], pa.float32()), "-99.99"),
        (pa.array([-99.0, 2], pa.float16()), "-99"),
        (pa.array([2**60 + 1, 2**60], pa.uint64()), str(2**60 + 1)),
        (pa.array([Decimal("-9.90"), Decimal("2.50")]), "-9.9"),
        (pa.array(["n/a", "b"]), "n/a"),
        (pa.array([dt.date(9999, 12, 31), dt.date(2020, 1, 1)]), "9999-12-31"),
        (pa.array([dt.datetime(1900, 1, 1), dt.datetime(2020, 1, 1)], pa.timestamp("ns")), "1900-01-01"),
    ],
)
def test_na_is_read_in_the_columns_type(written, cells, token):
    file = bh.File(written(z=cells.take([0, 1, 1, 1, 1, 1])), na=[token, "?", "2.501"])
    assert_allclose(bh.ols_by("y ~ x", file, by="z").coef.ravel()[::-1], np.polyfit(X[1:], Y[1:], 1))


def test_text_makes_a_factor(written):
    assert list(bh.ols("y ~ z", bh.File(written(z=[1.0, 2.5] * 3), text=["z"])).names[1:]) == ["z[2.5]"]


@pytest.mark.parametrize(
    "option", [{"sep": ";"}, {"sheet": 1}, {"decimal": ","}, {"encoding": "cp1252"}, {"totals": "drop"}]
)
def test_an_option_with_no_effect_is_refused(written, option):
    with pytest.raises(bh.UsageError, match=f"{next(iter(option))}=.*no effect"):
        bh.ols("y ~ x", bh.File(written(), **option))


def test_an_option_may_be_for_another_file(written, tmp_path):
    (tmp_path / "more.csv").write_text("x;y\n3;4\n")
    assert bh.ols("y ~ x", bh.File([written(), tmp_path / "more.csv"], sep=";")).nobs == 7


def test_a_zone_that_polars_has_no_name_for(written):
    """In a new process, since polars is told of such zones once."""
    path = written(t=pa.array(np.arange(6) * 3_600_000, pa.timestamp("ms", "+05:30")))
    program = (
        f"import betahat as bh; path = {str(path)!r}; print(bh.ols('y ~ x', path).nobs); "
        """print(round(bh.ols('y ~ I(t > "1970-01-01 08:00")', path).coef[0], 9)); """
        "print(bh.ols_by('y ~ 1', path, by='t').glance()['t'][0].timestamp())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["6", "2.0", "0.0"]


@pytest.mark.parametrize(
    "cells", [pa.array([Decimal(1)] * 6, pa.decimal256(50, 0)), pa.array([b"\xff", b"a"] * 3).view(pa.string())]
)
def test_a_column_that_cannot_be_read_is_named(written, cells):
    with pytest.raises(bh.DataError, match="'z'"):
        bh.ols("y ~ x + z", written(z=cells))


def test_run_end_encoding_is_named(tmp_path):
    WRITERS["arrow"](pa.table({"y": Y, "z": pa.RunEndEncodedArray.from_arrays([6], [1.0])}), tmp_path / "z.arrow")
    with pytest.raises(bh.DataError, match=r"'z'.*run-end"):
        bh.ols("y ~ z", tmp_path / "z.arrow")


def test_an_interval_is_named(tmp_path):
    intervals = pa.array([(1, 1, 1)] * 6, pa.month_day_nano_interval())
    WRITERS["arrow"](pa.table({"y": Y, "z": intervals}), tmp_path / "z.arrow")
    with pytest.raises(bh.DataError, match=r"'z'.*intervals"):
        bh.ols("y ~ 1", tmp_path / "z.arrow")


def test_a_null_among_the_categories(tmp_path):
    g = pa.DictionaryArray.from_arrays([0, 1, 2, 0, 1, 2], ["b", None, "a"], ordered=True)
    WRITERS["arrow"](pa.table({"y": Y, "g": g}), tmp_path / "g.arrow")
    assert_allclose(bh.ols("y ~ g", tmp_path / "g.arrow").coef, [3.5, 1])


def test_a_loaded_model_takes_the_order_of_new_levels_from_the_file(written, tmp_path):
    levels = ["lo", "mid", "hi"]
    bh.ols("y ~ g", written(g=pa.DictionaryArray.from_arrays([1, 2] * 3, levels))).save(tmp_path / "model.json")
    more, loaded = written(g=pa.DictionaryArray.from_arrays([0, 2] * 3, levels)), bh.load(tmp_path / "model.json")
    assert list(loaded.update(more).names[1:]) == ["g[mid]", "g[hi]"]
    assert list(loaded.update(bh.File(more, text=["g"])).names[1:]) == ["g[hi]", "g[lo]"]
    assert list(bh.ols("y ~ g", bh.File(more, text=["g"])).update(more).names[1:]) == ["g[lo]"]
