"""Queries on real SQLite, DuckDB and PostgreSQL, and Arrow streams."""

import os
import sqlite3
from contextlib import closing
from decimal import Decimal
from fractions import Fraction

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
import sqlalchemy

import betahat as bh
from betahat.sources import databases
from betahat.sources.files import kept

POSTGRES = os.environ.get("BETAHAT_POSTGRES")
ALL = "SELECT * FROM shop ORDER BY k"


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(2), 90
    frame = pd.DataFrame({"k": np.arange(n), "x": rng.normal(size=n), "y": rng.normal(size=n)})
    frame = frame.assign(g=rng.choice(["a:b", "50%", "c"], n), id=2**60 + np.arange(n) % 3)
    return frame.assign(late=frame.g.where(frame.k >= 40), x=frame.x.where(frame.k % 11 > 0))


def connect(driver):
    if "postgres" in driver and not POSTGRES:
        pytest.skip("BETAHAT_POSTGRES does not name a PostgreSQL server; .ci/run starts one")
    if driver == "sqlalchemy postgres":
        engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(POSTGRES))
        return engine.connect()
    if driver == "sqlalchemy sqlite":
        return sqlalchemy.create_engine("sqlite://").connect()
    if "postgres" in driver:
        return psycopg.connect(POSTGRES, autocommit="autocommit" in driver)
    return {"sqlite": sqlite3, "duckdb": duckdb}[driver].connect(":memory:")


def run(connection, sql):
    if isinstance(connection, sqlalchemy.Connection):
        return connection.exec_driver_sql(sql, execution_options={"no_parameters": True})
    return connection.execute(sql)


@pytest.fixture(
    params=["sqlite", "duckdb", "postgres", "postgres autocommit", "sqlalchemy sqlite", "sqlalchemy postgres"]
)
def connection(request, data, monkeypatch):
    monkeypatch.setattr(databases, "CELLS_AT_ONCE", 100)
    rows = [", ".join("NULL" if pd.isna(cell) else repr(cell) for cell in row) for row in data.astype(object).values]
    with closing(connect(request.param)) as opened:
        run(opened, "CREATE TEMP TABLE shop (k INT, x FLOAT8, y FLOAT8, g TEXT, id BIGINT, late TEXT)")
        run(opened, f"INSERT INTO shop VALUES ({'), ('.join(rows)})")
        yield opened


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ x + g", {}), ("y ~ bs(x, 4) + late", {"vcov": "HC3"}), ("y ~ x | id", {"where": "k > 4", "weights": "k"})],
)
def test_a_query_gives_the_fit_of_its_rows(connection, data, formula, options):
    fit, expected = bh.ols(formula, bh.Query(ALL, connection), **options), bh.ols(formula, data, **options)
    assert (fit.names, fit.df_resid, fit.dropped) == (expected.names, expected.df_resid, expected.dropped)
    np.testing.assert_allclose(fit.se, expected.se, rtol=1e-10)
    np.testing.assert_allclose(fit.resid, expected.resid, rtol=1e-9)
    np.testing.assert_allclose(expected.predict(bh.Query(ALL, connection)), expected.predict(data), rtol=1e-10)


def test_the_query_is_sent_as_written(connection, data):
    query = bh.Query("SELECT y, ' :name ?' AS t FROM shop WHERE g LIKE '%0%' OR g = 'a:b' -- %s", connection)
    assert bh.ols("y ~ 1", query).coef[0] == pytest.approx(data.y[data.g != "c"].mean())


def test_big_ids_stay_apart(connection):
    assert list(bh.ols_by("y ~ 1", bh.Query(ALL, connection), "id").keys) == [2**60, 2**60 + 1, 2**60 + 2]


@pytest.mark.parametrize(
    ("change", "words"),
    [("UPDATE shop SET k = -k", "their order"), ("DELETE FROM shop WHERE k = 50", "89 rows, after 90")],
)
def test_rows_that_differ_between_passes_are_refused(connection, change, words):
    fit = bh.ols("y ~ x", bh.Query(ALL, connection))
    run(connection, change)
    with pytest.raises(bh.DataError, match=words):
        fit.with_vcov("HC1")


@pytest.mark.parametrize(
    ("sql", "formula", "words"),
    [
        ("SELECT * FROM nowhere", "y ~ x", "(?s)The query failed.*nowhere"),
        ("SELECT x, y FROM shop WHERE k < 0", "y ~ x", "no rows"),
        ("SELECT x, y FROM shop", "y ~ z", "no column 'z'"),
    ],
)
def test_mistakes_are_explained(connection, sql, formula, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.ols(formula, bh.Query(sql, connection))


def test_a_failed_fit_leaves_no_result_open():
    connection = duckdb.connect()
    with pytest.raises(bh.DataError, match="logarithm") as kept:
        bh.ols("y ~ log(x)", bh.Query("SELECT range AS x, 1 AS y FROM range(3000000)", connection))
    assert kept.traceback
    assert connection.sql("SELECT 1").fetchall() == [(1,)]


@pytest.mark.parametrize("driver", ["duckdb", "postgres"])
def test_decimals_are_exact(driver):
    rows = "(0.1, 10000000000000000000001, DATE '2024-01-01'), (0.25, 10000000000000000000002, DATE '2024-01-03')"
    sql = f"SELECT y, CAST(id AS DECIMAL(30, 0)) AS id, day FROM (VALUES {rows}) AS t (y, id, day)"
    with closing(connect(driver)) as connection:
        query = bh.Query(sql, connection)
        assert bh.ols("y ~ 1", query, exact=True).exact.coef == (Fraction(7, 40),)
        assert list(bh.ols_by("y ~ 1", query, "id").keys) == [Decimal(10**22 + 1), Decimal(10**22 + 2)]
        assert bh.ols("y ~ 1", query, where="day > '2024-01-02' | day < '2024-01-02'").nobs == 2


def test_sqlite_cells_have_types_of_their_own(monkeypatch):
    monkeypatch.setattr(databases, "CELLS_AT_ONCE", 2)
    with closing(sqlite3.connect(":memory:")) as connection:
        numbers = "SELECT column1 AS y FROM (VALUES (1), (2), (3), (0.5), (1)"
        assert bh.ols("y ~ 1", bh.Query(numbers + ")", connection)).coef[0] == 1.5
        with pytest.raises(bh.DataError, match="holds text in row 5"):
            bh.ols("y ~ 1", bh.Query(numbers + ", ('n/a'))", connection))


@pytest.mark.parametrize("arguments", [("SELECT 1", "sqlite:///shop.db"), (None, None)])
def test_a_query_needs_text_and_a_connection(arguments):
    with pytest.raises(bh.UsageError, match="Query"):
        bh.Query(*arguments)


def test_arrow_streams(data):
    connection, table = duckdb.connect(), pa.table(data)
    connection.register("shop", table)
    relation = connection.sql("SELECT x, y, CAST(g AS ENUM('c', 'a:b', '50%')) AS g FROM shop ORDER BY k")
    ordered = data.assign(g=pd.Categorical(data.g, ["c", "a:b", "50%"]))
    expected = bh.ols("y ~ x + g", ordered, vcov="HC2")
    for stream in relation, pa.table(ordered).to_reader(7):
        fit = bh.ols("y ~ x + g", stream, vcov="HC2")
        assert fit.names == expected.names
        np.testing.assert_allclose(fit.se, expected.se, rtol=1e-10)
        np.testing.assert_allclose(fit.resid, expected.resid, rtol=1e-9)


@pytest.mark.parametrize(("room", "runs"), [(1 << 20, 1), (100, 2)])
@pytest.mark.parametrize("formula", ["y ~ x + g", "y + k ~ x", "y ~ x | id"])
def test_a_result_that_fits_is_kept_for_the_passes_of_one_call(data, monkeypatch, formula, room, runs):
    monkeypatch.setattr(kept, "MOST_BYTES", room)
    with closing(sqlite3.connect(":memory:")) as connection:
        data.to_sql("shop", connection)
        sent = []
        connection.set_trace_callback(sent.append)
        fit = bh.ols(formula, bh.Query(ALL, connection), vcov="HC1")
        assert min(len(sent), 2) == runs
        np.testing.assert_allclose(fit.se, bh.ols(formula, data, vcov="HC1").se, rtol=1e-10)
        connection.execute("UPDATE shop SET y = -y WHERE k IN (1, 2)")
        with pytest.raises(bh.DataError, match="the values of 'y'"):
            np.asarray(fit.resid)
