"""What a survey leaves to the pass after it, and files of very many columns."""

import gzip
import random

import numpy as np
import polars as pl
import pytest
from test_files import columns_of, saved
from test_files_decoding import counted, settled, table

import betahat as bh
from betahat.sources.files import blocks, delimited
from betahat.sources.files.source import open_files
from betahat.support.errors import DataError

CODES, Y = [row % 9 for row in range(3000)], [row * row % 101 + 0.5 for row in range(3000)]
TEXT = "x,y\n" + "".join(f"{code},{y}\n" for code, y in zip(CODES, Y, strict=True))


def packed(folder, data):
    (path := folder / "data.csv.gz").write_bytes(data)
    return settled(path)


def test_a_short_packed_file_is_unpacked_once(tmp_path, monkeypatch):
    readings = counted(monkeypatch, delimited.Delimited, "_body")
    fit = bh.ols("y ~ C(x)", packed(tmp_path, gzip.compress(f"{TEXT}\nSource: us\n".encode())))
    assert (len(readings), fit.nobs) == (1, len(Y))
    assert "the table ends above line 3003" in fit.notes[0]


@pytest.mark.parametrize("parts", [1, 3])
def test_no_row_is_lost_wherever_the_survey_ends(tmp_path, monkeypatch, parts):
    path = packed(tmp_path, gzip.compress(TEXT.encode()))
    edges = [(len(TEXT) - 4) // count + near for count in (1, 2, 3, 4) for near in range(-8, 3)]
    for size in edges:
        monkeypatch.setattr(blocks, "PART_BYTES", size)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", size * parts)
        # Columns that are asked for under other options are not those that were kept.
        assert table(path, labels="x", last_row=10**6 + size) == {"x": CODES, "y": Y}


@pytest.mark.parametrize("lost", [1, 8, 40])
def test_a_cut_file_is_refused_each_time_that_it_is_read(tmp_path, lost):
    draw = random.Random(0)
    text = "x,y\n" + "".join(f"{row % 9},{draw.random()}\n" for row in range(60_000))
    files = open_files(bh.File(packed(tmp_path, gzip.compress(text.encode())[:-lost])), wanted="xy", labels="x")
    for _ in range(3):
        with pytest.raises(DataError, match="truncated or damaged"):
            columns_of(files, "xy")


def test_a_file_that_grows_after_the_survey_is_read_again(tmp_path):
    path = settled(saved(tmp_path, TEXT))
    files = open_files(bh.File(path), wanted="xy", labels="x")
    files.schema("xy")
    settled(saved(tmp_path, TEXT + "4,7.5\n"))
    assert columns_of(files, "xy") == {"x": [*CODES, 4], "y": [*Y, 7.5]}


@pytest.mark.parametrize("size", [9, 1 << 20])
@pytest.mark.parametrize(
    ("end", "last"),
    [('"one\n\ntwo"\n', "one\n\ntwo"), ('"one\n\ntwo"', "one\n\ntwo"), ("one\n\nSource: us\n", "one")],
)
def test_a_mark_for_inches_does_not_move_the_end_of_the_table(tmp_path, monkeypatch, size, end, last):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    path = saved(tmp_path, f'x,y,t\n1,2.5,a 5" nail\n2,4.5,pin\n4,1.5,{end}')
    assert table(path, "yt") == {"y": [2.5, 4.5, 1.5], "t": ['a 5" nail', "pin", last]}


def test_a_quote_that_is_open_above_the_remarks_is_refused(tmp_path):
    with pytest.raises(DataError, match="line 4 opens a quote that is not closed"):
        table(saved(tmp_path, 'x,y,t\n1,2.5,nail\n2,4.5,pin\n4,1.5,"one\n\nSource: us\n'))


def test_a_total_and_a_sentinel_among_a_thousand_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 50_000)
    values = np.random.default_rng(0).uniform(1, 9, (40, 1100)).round(2)
    values[[5, 30], 700] = -999
    names, path = [f"c{at}" for at in range(1100)], tmp_path / "wide.csv"
    pl.DataFrame(np.insert(values, 20, values.sum(axis=0).round(2), axis=0), names).write_csv(path)
    with pytest.raises(DataError, match="line 22 looks like a row of totals"):
        table(path, names)
    with pytest.warns(bh.BetahatWarning, match="'c700' holds -999 in 2 rows"):
        pl.DataFrame(values, names).write_csv(path)
        assert list(table(path, names).values()) == values.T.tolist()


def test_a_late_number_among_words_in_json_lines_stays_as_written(tmp_path):
    rows = ['{"x": "north", "y": 1}'] * 200 + ['{"x": 1.10, "y": 2}', '{"x": -2e3, "y": 3}']
    path = saved(tmp_path, "\n".join(rows), "data.jsonl")
    assert table(path, labels="x")["x"] == ["north"] * 200 + ["1.10", "-2e3"]


def test_remarks_are_not_among_the_first_cells(tmp_path):
    path = saved(tmp_path, "x,y\n9,1\n60,5\n1,2\n\nSource\n")
    assert table(path, labels="x")["x"] == [9, 60, 1]
