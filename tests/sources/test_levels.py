"""Ids, levels and keys are compared exactly, whatever type holds them."""

import datetime as dt
import unicodedata
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support import FAULTS

import betahat as bh
from betahat.algebra.moments import Levels

CODES = np.repeat(np.arange(4), 6)
X, NOISE = np.random.default_rng(0).normal(size=(2, 24))
Y = X + 3 * CODES + NOISE
DUMMIES = np.column_stack([X, np.eye(4)[CODES]])
COEF = np.linalg.lstsq(DUMMIES, Y)[0]
FITTED = DUMMIES @ COEF
SLOPES = [np.polyfit(X[np.equal(CODES, k)], Y[np.equal(CODES, k)], 1)[0] for k in range(4)]
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "Orléans") for form in ("NFC", "NFD"))


def whole(ids):
    return {"id": ids, "x": X, "y": Y, "t": np.tile(np.arange(6), 4)}


def parts(*ids):
    """Frames of equal length."""
    rows = np.split(np.arange(24), len(ids))
    return [{**{k: v[at] for k, v in whole(X).items()}, "id": own} for own, at in zip(ids, rows, strict=True)]


def each(*ids):
    return [value for value in ids for _ in range(6)]


def run(start, step=1):
    return each(*(start + step * k for k in range(4)))


def days(unit, *dates):
    return np.array(each(*dates), f"M8[{unit}]")


LONG = 2**60
IDS = {
    "Int128": lambda: whole(pl.Series(run(10**35), dtype=pl.Int128)),
    "short Int128": lambda: whole(pl.Series(run(LONG), dtype=pl.Int128)),
    "decimal": lambda: whole(pl.Series(run(Decimal(10**25)))),
    "decimal fraction": lambda: whole(pl.Series(run(Decimal(1), Decimal("1e-20")))),
    "Python decimal": lambda: whole(run(Decimal(1), Decimal("1e-20"))),
    "decimal256": lambda: whole(pa.array(run(10**45), pa.decimal256(50, 0))),
    "Python integers": lambda: whole(run(10**30)),
    "Python integers of both signs": lambda: whole(each(-1, 2**63, 2**63 + 1, 2**63 + 2)),
    "Python integers and floats": lambda: whole(each(0.5, LONG, LONG + 1, LONG + 2)),
    "uint64": lambda: whole(np.array(run(2**63), np.uint64)),
    "categorical": lambda: whole(pd.Categorical(run(10**30))),
    "int64 then float": lambda: parts(np.array(each(LONG, LONG + 1)), np.array(each(0.5, 1.0))),
    "int64 then uint64": lambda: parts(np.array(each(-1, LONG + 1)), np.array(each(LONG, 2**63), np.uint64)),
    "float64 then float32": lambda: parts(
        np.array([0.1] * 6 + [0.2] * 2), np.float32([0.2] * 4 + [0.3] * 4), np.array([0.3] * 2 + [0.4] * 6)
    ),
    "far date then nanoseconds": lambda: parts(
        days("us", "9999-12-31", "1816-03-29T05:56:08.066277"), days("ns", "2020-01-01", "2020-01-02")
    ),
    "nanoseconds in a list": lambda: whole(list(pd.to_datetime(run(LONG)))),
    "two spellings": lambda: whole([COMPOSED, DECOMPOSED] * 3 + each("a", "b", "c")),
    "two spellings in polars": lambda: whole(pl.Series([COMPOSED, DECOMPOSED] * 3 + each("a", "b", "c"))),
    "two spellings in pandas": lambda: whole(pd.Series([COMPOSED, DECOMPOSED] * 3 + each("a", "b", "c"))),
    "two categories": lambda: whole(pd.Categorical([COMPOSED, DECOMPOSED] * 3 + each("a", "b", "c"))),
}


@pytest.fixture(params=IDS)
def data(request):
    return IDS[request.param]()


@pytest.mark.parametrize("formula", ["y ~ x + C(id)", "y ~ x | id"])
def test_ids_as_a_factor(data, formula, tmp_path):
    fit = bh.ols(formula, data)
    assert fit.df_resid == 19
    assert_allclose(fit.predict(data), FITTED)
    fit.save(tmp_path / "model.json")
    assert_allclose(bh.load(tmp_path / "model.json").predict(data), FITTED)


def test_ids_in_an_update(data):
    assert_allclose(bh.ols("y ~ x + C(id)", data).update(data).rss, 2 * np.sum((Y - FITTED) ** 2))


@pytest.mark.parametrize("vcov", [bh.Cluster("id"), bh.HAC(2, time="t", panel="id")], ids=["cluster", "panel"])
def test_ids_in_a_covariance(data, vcov):
    frames = iter(data if isinstance(data, list) else [data])
    assert_allclose(bh.ols("y ~ x", frames, vcov=vcov).se, bh.ols("y ~ x", whole(CODES), vcov=vcov).se)


def test_ids_as_groups(data):
    fits = bh.ols_by("y ~ x", data, by="id", vcov="HC1")
    assert_allclose(sorted(fits.coef[:, 1]), sorted(SLOPES))
    assert_allclose([fits[key].coef[1] for key in fits.keys], fits.coef[:, 1])
    assert len(fits.glance()["id"].unique()) == 4
    windows = bh.ols_rolling("y ~ x", data, 6, by="id")
    assert_allclose(windows.coef[5::6, 1], SLOPES)
    assert len(windows.glance()["id"].unique()) == 4


def test_long_ids_in_parquet():
    fit = bh.ols("y ~ x | id", FAULTS / "long_ids.parquet")
    assert fit.df_resid == 32 - 9
    assert_allclose(fit.coef, [1.1281422641412147])


@pytest.mark.parametrize("kind", [lambda ids: pd.array(ids, "Int64"), pl.Series, list])
def test_long_ids_with_one_missing(kind):
    ids = [*run(LONG)[:-1], None]
    assert bh.ols("y ~ x | id", whole(kind(ids))).df_resid == 18
    assert bh.ols_rolling("y ~ x", whole(kind(ids)), 6, by="id").glance()["id"].to_list() == ids


def test_long_ids_in_a_formula():
    data, second = whole(run(10**35)), 10**35 + 1
    assert_allclose(bh.ols(f"y ~ I(id == {second})", data).coef[1], Y[CODES == 1].mean() - Y[CODES != 1].mean())
    assert f"[{second}]" not in "".join(bh.ols(f'y ~ C(id, ref="{second}")', data).names)


def test_either_spelling_names_a_level():
    assert len(bh.ols("y ~ town", FAULTS / "two_spellings.csv").names) == 2
    data = IDS["two spellings"]()
    for name in (COMPOSED, DECOMPOSED):
        assert_allclose(bh.ols(f'y ~ C(id, ref="{name}")', data).coef[0], Y[:6].mean())
        assert_allclose(bh.ols(f'y ~ I(id != "{name}")', data).coef[0], Y[:6].mean())
        assert_allclose(bh.ols_by("y ~ x", data, by="id")[name].coef[1], SLOPES[0])
        assert_allclose(bh.ols("y ~ id", data).predict({"id": [name]}), [Y[:6].mean()])


@pytest.mark.parametrize(
    "plain",
    [
        days("D", "2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04"),
        pd.to_datetime(run(0), unit="h").tz_localize("Asia/Tokyo"),
        pd.to_timedelta(run(0), unit="h"),
        run(dt.date(2024, 1, 1), dt.timedelta(1)),
        run(Decimal("1.50")),
        np.float32(each(0.1, 0.2, 0.3, 0.4)),
    ],
    ids=["dates", "zoned", "durations", "Python dates", "decimals", "float32"],
)
def test_categories_are_the_same_levels_as_plain_values(plain):
    categorical = whole(pd.Categorical(plain))
    assert bh.ols("y ~ x + id", categorical).update(whole(plain)).df_resid == 48 - 5
    assert_allclose(bh.ols("y ~ x | id", categorical).predict(whole(plain)), FITTED)
    assert_allclose(bh.ols("y ~ x | id", whole(plain)).predict(categorical), FITTED)


def test_keys_are_as_given():
    fits = bh.ols_by("y ~ x", IDS["far date then nanoseconds"](), by="id")
    assert fits.keys[-1] == np.datetime64("9999-12-31")
    assert_allclose(fits[dt.date(9999, 12, 31)].coef[1], SLOPES[0])
    finest = parts(days("D", "9999-12-31", "2020-01-01"), days("ns", "2021-01-01", "2021-01-01T00:00:00.000000001"))
    assert bh.ols_by("y ~ x", finest, by="id").keys[-2:] == ["2021-01-01T00:00:00.000000001", "9999-12-31"]
    short = bh.ols_by("y ~ x", whole(np.float32(each(0.1, 0.2, 0.3, 0.4))), by="id")
    assert_allclose([short[key].coef[1] for key in (0.1, np.float32(0.1), short.keys[0])], SLOPES[0])


def in_order(categories, codes, **options):
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), pa.array(categories), **options)


@pytest.mark.parametrize("kind", [pa.table, lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)])
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("categories", [["lo", "mid", "hi", "top"], [50, 20, 10, 70]])
def test_an_arrow_dictionary_is_a_factor_in_its_order(kind, ordered, categories):
    fit = bh.ols("y ~ x + id", kind(whole(in_order(categories, 3 - CODES, ordered=ordered))))
    assert list(fit.names[2:]) == [f"id[{level}]" for level in categories[1:]]
    assert_allclose(fit.coef[2:], COEF[3:0:-1] - COEF[4])


def test_awkward_arrow_types():
    with_null = in_order(["z", None, "b", "a"], CODES, ordered=True)
    assert list(bh.ols("y ~ id", whole(with_null)).names[1:]) == ["id[b]", "id[a]"]
    for ids in (
        pa.RunEndEncodedArray.from_arrays([6, 12, 18, 24], ["a", "b", "c", "d"]),
        pa.array(run(Decimal("1.5")), pa.decimal256(50, 2)),
        pa.array(CODES, pa.timestamp("s", "+05:30")),
        pa.chunked_array([in_order(["b", "a"], CODES[:12]), in_order(["d", "c"], CODES[:12])]),
        np.array(each("é".encode(), b"a", b"b", b"c")),
    ):
        assert_allclose(bh.ols("y ~ x | id", whole(ids)).coef, COEF[:1])


@pytest.mark.parametrize("kind", [np.array, list, pa.array, lambda cells: pa.array(cells).view(pa.string())])
def test_bytes_that_are_not_text_are_named(kind):
    with pytest.raises(bh.BetahatError, match="'id'"):
        bh.ols("y ~ id", whole(kind(each(b"\xff", b"a", b"b", b"c"))))


@pytest.mark.parametrize("window", ["7d", "1w", dt.timedelta(7), np.timedelta64(7, "D")])
@pytest.mark.parametrize("zone", ["Europe/Paris", "America/Sao_Paulo", "America/Havana", "dateutil/Europe/London"])
def test_days_are_calendar_days_in_a_zone(zone, window):
    t = pd.date_range("2017-01-01", periods=365).tz_localize(zone, nonexistent="shift_forward", ambiguous=True)
    data = {"t": t, "y": np.sin(np.arange(365))}
    assert bh.ols_rolling("y ~ 1", data, window, time="t").nobs[6:].tolist() == [7] * 359


def test_hours_are_not_calendar_days():
    t = pl.datetime_range(dt.date(2024, 3, 29), dt.date(2024, 10, 30), "1h", time_zone="Europe/Paris", eager=True)
    data = pl.DataFrame({"t": t, "y": np.sin(np.arange(len(t)))})
    assert set(bh.ols_rolling("y ~ 1", data, "24h", time="t").nobs[24:]) == {24}
    local = t.dt.replace_time_zone(None).to_numpy()
    expected = [np.sum(local[: k + 1] > now - np.timedelta64(1, "D")) for k, now in enumerate(local)]
    # But for the window that starts at an hour that the clocks skipped.
    expected[local.searchsorted(np.datetime64("2024-04-01T02"))] -= 1
    assert bh.ols_rolling("y ~ 1", data, "1d", time="t").nobs.tolist() == expected


@pytest.mark.parametrize("kind", [list, pl.Series, pd.Series, pa.array])
def test_a_date_in_a_formula_is_on_the_columns_clock(kind):
    t = [dt.datetime(2024, 2, 28, tzinfo=ZoneInfo("Asia/Tokyo")) + dt.timedelta(int(k)) for k in CODES]
    data = whole(kind(t))
    assert_allclose(bh.ols('y ~ I(id >= "2024-03-01")', data).coef[0], Y[:12].mean())
    assert_allclose(bh.ols('y ~ I(id >= "2024-03-01T00:00Z")', data).coef[0], Y[:18].mean())


def test_what_is_masked_in_a_list_is_missing():
    rows = np.ma.array(X[:, None], mask=np.arange(24) == 0)
    for masked in (list(rows), list(rows[:, 0])):
        assert_allclose(bh.ols(X=masked, y=Y).coef[::-1], np.polyfit(X[1:], Y[1:], 1))
    assert bh.ols("y ~ id", whole([np.ma.masked, *each(*"abcd")[1:]])).nobs == 23


@pytest.mark.parametrize(
    ("saved", "today"),
    [
        (0.10000000149011612, 0.1),
        (DECOMPOSED, COMPOSED),
        ("2024-01-01 00:00:00", "2024-01-01"),
        ("2024-01-01 09:30:00+09:00", "2024-01-01T00:30"),
        ("1 days 12:00:00", 1.5),
    ],
)
def test_levels_as_format_1_spelt_them(saved, today):
    assert Levels((today,)).spelt_like(Levels((saved,))).values == (saved,)


def test_levels_that_first_come_in_a_later_batch_of_a_polars_frame():
    levels = np.repeat(["b", "b", "b", "a", "e\u0301", "\u00e9", "b", "c"], 300_000)
    means = {"a": 1.0, "b": 2.0, "c": 3.0, "e\u0301": 4.0, "\u00e9": 4.0}
    frame = pl.DataFrame({"g": levels}).with_columns(y=pl.col("g").replace_strict(means))
    fit = bh.ols("y ~ 0 + g", frame, threads=1)
    assert dict(zip(fit.names, fit.coef, strict=True)) == {"g[a]": 1, "g[b]": 2, "g[c]": 3, "g[\u00e9]": 4}
