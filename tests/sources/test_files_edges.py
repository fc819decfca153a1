"""What stands above, under and after the names and rows of a table."""

import datetime

import openpyxl
import pytest
from support import FAULTS
from test_files import read, saved  # noqa: F401

import betahat as bh
from betahat.support.errors import DataError, UsageError

# ruff: noqa: F811

TABLE = {"x": [1, 2, 3, 4], "y": [2.1, 3.9, 6.2, 7.8]}
ROWS = "1,2.1\n2,3.9\n3,6.2\n4,7.8\n"
SPACED = ROWS.replace(",", " ")


@pytest.mark.parametrize(
    "name", ["row_names.txt", "hash_header.txt", "no_header.txt", "rule_line.txt", "survey_headers.csv", "footer.txt"]
)
def test_ordinary_files(name):
    fit = bh.ols("V2 ~ V1" if name == "no_header.txt" else "y ~ x", FAULTS / name)
    assert fit.coef == pytest.approx([0.15, 1.94], rel=1e-13)
    assert name in fit.notes[0]


@pytest.mark.parametrize(
    "content",
    [
        '"x","y"\n"3",1,2.1\n"5",2,3.9\n"6",3,6.2\n"9",4,7.8\n',
        "   x    y\n0  1  2.1\n1  2  3.9\n2  3  6.2\n3  4  7.8\n",
        "x\ty\nFiat 128\t1\t2.1\nb\t2\t3.9\nc\t3\t6.2\nd\t4\t7.8\n",
        "# y x\n# x y\n" + SPACED,
        "# y x\nx y\n" + SPACED,
        "#x,y\n" + ROWS,
        "% x y\n% ---\n" + SPACED,
        "#,x,y\n" + "".join(f"9,{row}\n" for row in ROWS.split()),
        "x,y\n1/s,mm\n" + ROWS,
        "x,y\n(kg),\n\n" + ROWS,
        "| x | y |\n|---|--:|\n" + "".join(f"| {row.replace(',', ' | ')} |\n" for row in ROWS.split()),
        "x y\n" + SPACED + "-----\nVersion 2 of the data\n",
        "x,y\n" + ROWS + ',\nSource: a survey,\n\n"Made up, in 2020"\n# 4 rows',
    ],
)
def test_layouts(read, content):
    assert read(content) == TABLE


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("x,y\n1,5,2\n2,5,3\n3,0,6\n", "line 2 has 3 cells"),
        ("x,y\n?,?\n" + ROWS, "line 2, column 'x'"),
        ("y,x\nx,y\n" + ROWS, "line 2"),
        ("x,y\n" + ROWS + "\n5\n", "line 7 has 1 cell"),
        ("x,y\n" + ROWS + "\n5,oops\n", "line 7, column 'y'"),
        ("x,y\n" + ROWS + "\nA remark\n" + ROWS, "line 7 has 1 cell(?!.*last_row)"),
        ("x,y\n" + ROWS + "A remark\nAnother\n", "line 6 has 1 cell.*last_row=5"),
        (ROWS, "no column 'x'.*header_row=0"),
    ],
)
def test_what_is_not_skipped(read, content, complaint):
    with pytest.raises(DataError, match=complaint):
        read(content)


def test_a_first_row_whose_figures_are_words_is_data_if_its_level_recurs(read):
    with pytest.raises(DataError, match="line 2, column 'y': 'none'"):
        read("g,y\na,none\na,1\nb,2\n", "gy")


@pytest.mark.parametrize("above", ["", "\ufeff", "# Made up\n", "Title\n\n"])
def test_no_names(read, above):
    assert read(above + ROWS, ["V1", "V2"], header_row=0) == {"V1": TABLE["x"], "V2": TABLE["y"]}


def test_last_row(read):
    assert read("x,y\n" + ROWS + "5,oops\n", last_row=5) == TABLE
    fit = bh.ols("Val ~ Mkt", bh.File(FAULTS / "two_tables_raw.csv", last_row=9))
    assert fit.coef[1] == pytest.approx(0.4905569, rel=1e-7)


def test_quotes_as_plain_text():
    fit = bh.ols("y ~ x", bh.File(FAULTS / "inch_marks.tsv", quote=False))
    assert fit.coef == pytest.approx([0.08, 1.977143], rel=1e-6)
    with pytest.raises(UsageError, match=r"quote=False \(--no-quote\) has no effect"):
        bh.ols("y ~ g", bh.File(FAULTS / "merged_and_hidden.xlsx", quote=False))


def test_durations(tmp_path):
    assert bh.ols("OD ~ Time", FAULTS / "elapsed_time.csv").coef[1] == pytest.approx(2.88, rel=1e-12)
    path = saved(tmp_path, "t,y\n-0:30:00,-1800\n0:00:01.5,1.5\nNA,3\n36:00:00,129600\n")
    assert bh.ols("y ~ t", path).coef == pytest.approx([0, 86400], abs=1e-9)


def test_a_sheet_with_units_durations_and_remarks(tmp_path):
    book = openpyxl.Workbook()
    times = [datetime.time(0, 1, 30), datetime.time(0, 2), datetime.timedelta(hours=30, seconds=0.5)]
    for row in ["t", "y"], ["mm:ss", "s"], *zip(times, [90, 120, 108000.5], strict=True), [], ["Made up"]:
        book.active.append(row)
    book.save(path := tmp_path / "run.xlsx")
    for file in path, bh.File(path, last_row=4):
        assert bh.ols("y ~ t", file).coef == pytest.approx([0, 86400], abs=1e-8)


def test_flagged_numbers():
    with pytest.raises(DataError, match="line 3, column 'a': '53 b' is not a number") as error:
        bh.ols("b ~ a", FAULTS / "flagged_numbers.tsv")
    assert "na=" not in str(error.value)


def test_a_sheet_of_a_text_file_is_refused(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n1,2\n2,3\n3,5\n")
    with pytest.raises(bh.UsageError, match=r"has no effect on data\.csv, which is not a workbook"):
        bh.ols("y ~ x", bh.File(tmp_path / "data.csv", sheet=2))
