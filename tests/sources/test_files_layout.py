"""Where a table starts and ends, which rows are totals, and bytes that can be read more than one way."""

import bz2
import io
import json
import pickle
import re
import sys
import zipfile
from fractions import Fraction

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlwt
from odf import opendocument, style, table, text
from support import FAULTS
from test_files import CLEAN, TABLE, columns_of, read, saved, zstd  # noqa: F401

import betahat as bh
from betahat.sources.files import blocks, sums
from betahat.sources.files.source import open_files
from betahat.support.errors import DataError

# ruff: noqa: F811

X = [74, 32, 37, 39, 48, 18, 81, 33]
Y = [131, -168, 157, 165, -154, 174, 117, 177]
ROWS = [f"r{row},{x},{y}\n" for row, (x, y) in enumerate(zip(X, Y, strict=True))]


def test_total_first():
    with pytest.raises(DataError, match=r"line 2 .* sum of the other rows.*totals='drop'"):
        bh.ols("y ~ x", FAULTS / "total_first.csv")
    with pytest.raises(DataError, match=r"line 2 .* sum of the other rows"):
        bh.ols("y ~ x", FAULTS / "total_first.csv", exact=True)
    fit = bh.ols("y ~ x", bh.File(FAULTS / "total_first.csv", totals="drop"))
    assert fit.coef[1] == pytest.approx(-0.991758668947287, rel=1e-13)


@pytest.mark.parametrize("place", [0, 3, 8])
@pytest.mark.parametrize(("label", "x"), [("World", sum(X)), ("", sum(X)), ("EU", 45)])
@pytest.mark.parametrize("rows_kept", [3, 100])
def test_sum_of_the_other_rows_is_found_anywhere(read, monkeypatch, place, label, x, rows_kept):
    monkeypatch.setattr(sums, "_ROWS_KEPT", rows_kept)
    y = [abs(value) for value in Y]
    rows = [row.replace("-", "") for row in ROWS]
    content = "".join(["g,x,y\n", *rows[:place], f"{label},{x},{sum(y)}\n", *rows[place:]])
    with pytest.raises(DataError, match=f"line {place + 2} looks like a row of totals"):
        read(content)
    assert read(content, totals="drop") == {"x": X, "y": y}
    assert len(read(content, totals="keep")["x"]) == 9


def test_total_is_dropped_from_a_pipe(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 9)
    content = "".join(["g,x,y\n", f"World,{sum(X)},{sum(Y)}\n", *ROWS])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert columns_of(open_files(bh.File("-", totals="drop"), wanted="xy"), "xy") == {"x": X, "y": Y}


def with_subtotals(label, above):
    lines = []
    for group in slice(0, 3), slice(3, 6), slice(6, 8):
        rows = [f"zone,{row}" for row in ROWS[group]]
        subtotal = f"zone,{label},{sum(X[group])},{sum(Y[group])}\n"
        lines += [subtotal, *rows] if above else [*rows, subtotal]
    return "".join(lines)


@pytest.mark.parametrize("above", [False, True])
@pytest.mark.parametrize("label", ["Subtotal", "North Total", "Total North", "All shops"])
@pytest.mark.parametrize("grand_total", ["", f"World,,{sum(X)},{sum(Y)}\n"])
def test_subtotals_labelled_in_a_column_that_is_not_used(read, label, above, grand_total):
    content = "zone,shop,x,y\n" + grand_total + with_subtotals(label, above)
    with pytest.raises(DataError, match="looks like a row of totals"):
        read(content)
    assert read(content, totals="drop") == {"x": X, "y": Y}


def test_late_subtotals_of_a_large_file(tmp_path):
    group = "".join(f"{row},{'shop' * 100},{row}\n" for row in range(1500)) + f"0,Subtotal,{sum(range(1500))}\n"
    path = saved(tmp_path, "x,shop,y\n" + group * 2)
    with pytest.raises(DataError, match=r"line 3003 .* labelled 'Subtotal'"):
        bh.ols("y ~ x", path)
    assert columns_of(open_files(bh.File(path, totals="drop"), wanted="y"), "y")["y"] == [*range(1500)] * 2


def test_a_firm_called_total_is_data(read):
    content = "id,firm,x,y\n1,Shell,3,4\n2,Total,7,9\n3,BP,5,6\n4,Total,2,8\n5,Eni,9,3\n"
    assert read(content)["x"] == read(content, totals="drop")["x"] == [3, 7, 5, 2, 9]
    assert "line 3 is labelled 'Total'" in read.source.notes[0]


def test_ordinary_small_numbers_are_not_taken_for_totals(tmp_path):
    random = np.random.default_rng(0)
    tables = [random.integers(low, 7, (rows, 2)) for rows in (4, 5, 6, 9, 30) for low in (-6, 0) for _ in range(15)]
    tables += [np.array([[6, 10], [1, 2], [2, 3], [3, 5]]), np.array([[2**k, 3 * 2**k] for k in range(25, 0, -1)])]
    for values in tables:
        # The last row is held to a stricter rule.
        content = "x,y\n" + "".join(f"{x},{y}\n" for x, y in values) + "0,0\n"
        source = open_files(bh.File(saved(tmp_path, content)), wanted="xy")
        assert columns_of(source, "xy")["x"] == [*values[:, 0], 0]


@pytest.mark.parametrize(("name", "line"), [("two_tables.csv", 9), ("two_tables_raw.csv", 11)])
def test_two_tables(name, line):
    with pytest.raises(DataError, match=f"line {line} seems to start a second table") as error:
        bh.ols("Val ~ Mkt", FAULTS / name)
    assert "na=" not in str(error.value)


@pytest.mark.parametrize("header", ["g,x,y\n", "G, X, Y\n", "firm,sales,cost\n", "\nfirm,sales\n", "\na,b,c,d\n"])
@pytest.mark.parametrize("names", ["y", "xy"])
def test_a_later_header_is_no_missing_value(tmp_path, header, names):
    path = saved(tmp_path, "".join(["g,x,y\n", *ROWS, header, *ROWS]))
    with pytest.raises(DataError, match=f"line {9 + header.count(chr(10))} seems to start a second table"):
        columns_of(open_files(bh.File(path), wanted=names), names)


@pytest.mark.parametrize("row", ["r,?,?\n", "r,n.d.,n.d.\n", "r,-,?\n", "\nr,NA,null\nr,1,?\n"])
def test_marks_for_missing_values_are_no_header(read, row):
    with pytest.raises(DataError, match=r"is not a number.*na="):
        read("".join(["g,x,y\n", *ROWS, row, *ROWS]))


def test_second_table_of_a_sheet(tmp_path):
    rows = [["x", "y"], [1, 2], [2, 4], [3, 5], [None, None], ["u", "v"], [7, 1]]
    pd.DataFrame(rows).to_excel(path := tmp_path / "two.xlsx", header=False, index=False)
    with pytest.raises(DataError, match="row 6 seems to start a second table"):
        bh.ols("y ~ x", path)


@pytest.mark.parametrize(
    "content",
    [
        (FAULTS / "inch_marks.tsv").read_text(),
        'g,x,y\n",1,2\n",3,4\nb,5,6\n',
        'x,y,g\n1,2,"big\n3,4,plain\n5,6,12"\n7,8,rod\n',
    ],
)
def test_a_quote_that_swallows_rows_is_named(read, content):
    with pytest.raises(DataError, match="line 2 opens a quote that runs to line"):
        read(content)


def test_an_address_on_two_lines_is_one_cell(read):
    assert read('g,x,y\n"12 High St, Flat 2, Ely\n3 Low Rd",1,2\nb,3,5\n') == {"x": [1, 3], "y": [2, 5]}


@pytest.mark.parametrize("cell", ['"2"3', '""3', '"2" 3', '"2"3"4"', '"2".5'])
@pytest.mark.parametrize("names", ["x", "xy"])
def test_text_after_a_quote_is_no_number(read, cell, names):
    with pytest.raises(DataError, match=f"line 10, column 'x': '{cell}' is not a number"):
        read("".join(["g,x,y\n", *ROWS, f'"a,b",{cell},"1"\n']), names)


def test_text_after_a_quote_stays_as_written(read):
    assert read('g,y\n"Big" Jim,1\n"a,""b" ,2\n', "gy")["g"] == ['"Big" Jim', 'a,"b']


@pytest.mark.parametrize("content", [(FAULTS / "cells_past_header.csv").read_text(), "x,y,\n1,5,2\n3,4,\n"])
def test_values_past_the_last_name(read, content):
    with pytest.raises(DataError, match=r"line 2 has values that run past the last column name.*decimal commas"):
        read(content)


def test_remarks_beside_the_table_are_ignored(read):
    assert read("x,y,,\n1,2,2nd try,\n3,5,,4.5\n") == {"x": [1, 3], "y": [2, 5]}
    assert "text after the last named column was ignored" in read.source.notes[0]


def test_cyrillic():
    fit = bh.ols("цена ~ площадь + город", FAULTS / "cyrillic.csv")
    assert "город[Москва]" in fit.names
    assert any("Windows-1251" in note for note in fit.notes)


@pytest.mark.parametrize("end", ["\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "last"),
    [("cp1252", "Größe der Bäume in München"), ("cp1251", "Москва и Новосибирск"), ("utf-8", "é")],
)
def test_first_accent_comes_late(tmp_path, monkeypatch, encoding, last, end):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 19)
    content = "g,y\n" + f"{'a' * 999},1\n" * 1100 + f"{last},2\n"
    source = open_files(bh.File(saved(tmp_path, content.replace("\n", end).encode(encoding))), wanted="gy")
    assert columns_of(source, "gy")["g"][-1] == columns_of(source, "g")["g"][-1] == last
    assert sum("was read as" in note for note in source.notes) == (encoding != "utf-8")


def test_pounds_that_are_taken_for_a_letter_make_no_factor(read, monkeypatch):
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp1250"})
    content = "item,x,y\nshop,£3.50,1\nshop,£4.50,2\nshop,£3.50,5\n".encode("cp1252")
    with pytest.raises(DataError, match=r"column 'x' .* may be a currency sign.*--encoding cp1252"):
        read(content)
    assert read(content, encoding="cp1252")["x"] == [3.5, 4.5, 3.5]


def test_a_name_that_is_not_found_may_be_due_to_the_encoding():
    with pytest.raises(DataError, match=r"no column 'price'.*was read as Windows-1251"):
        bh.ols("price ~ площадь", FAULTS / "cyrillic.csv")


def test_two_encodings_in_one_file_are_refused(tmp_path):
    content = ("g,y\né,1\n" + f"{'a' * 999},1\n" * 1100).encode() + "é,2\n".encode("cp1252")
    with pytest.raises(DataError, match=r"line 1103 is not utf-8.*--encoding cp1252"):
        columns_of(open_files(bh.File(saved(tmp_path, content)), wanted="gy"), "gy")


@pytest.mark.parametrize("name", ["BMI", "MZ", "ID3", "GIF8", "RIFF"])
def test_a_name_like_the_mark_of_a_binary_file(read, name):
    assert read(f"{name},g,y\n1,Zürich,2\n3,Genève,4\n", "g") == {"g": ["Zürich", "Genève"]}


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "image/png"),
        (b"%PDF-1.4\n%\xe2\xe3\n1 0 obj", "application/pdf"),
        (b"SQLite format 3\0\x10\0", "sqlite"),
        (b"RDX3\nX\n\0\0\1", "an R data file"),
        (pickle.dumps(TABLE, 4), "a Python pickle"),
        (bytes(range(256)), "a binary file"),
    ],
)
def test_binary_file_is_named(read, content, kind):
    with pytest.raises(DataError, match=f"is not text: it seems to be .*{kind}"):
        read(content)


def with_long_window(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return packer.compress(data) + packer.flush()


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: bz2.compress(data, 1),
        lambda data: bz2.compress(b"") + bz2.compress(data, 5),
        lambda data: b"\x5a\x2a\x4d\x18\x02\0\0\0hi" + zstd.compress(data),
        with_long_window,
    ],
)
def test_every_form_of_compression(read, pack):
    assert read(pack(CLEAN.encode()), "xgy") == TABLE


@pytest.mark.parametrize("end", ["", "\n", "\n\n"])
@pytest.mark.parametrize("key", ["g", "é/"])
def test_json_numbers_are_as_written(tmp_path, end, key):
    codes = ["1.1", "1.10", "1e1", "0.12345678901234567890123"]
    lines = [f'{{{json.dumps(key)}: {code}, "note": "a\\": 2"}}' for code in codes]
    file = bh.File(saved(tmp_path, "\n".join(lines) + end))
    assert columns_of(open_files(file, wanted=[key], labels=[key]), [key])[key] == codes
    exact = columns_of(open_files(file, wanted=[key], as_written=True), [key])[key]
    assert list(map(Fraction, exact)) == list(map(Fraction, codes))


def test_json_text_that_looks_like_a_key(tmp_path):
    file = bh.File(saved(tmp_path, '{"é": ": 1.10"}\n{"é": "a\\": 1.10"}\n'))
    assert columns_of(open_files(file, wanted="é"), "é")["é"] == [": 1.10", 'a": 1.10']


def test_merged_and_hidden():
    path = FAULTS / "merged_and_hidden.xlsx"
    assert bh.ols("y ~ g", path).coef == pytest.approx([2, 19 / 6], rel=1e-13)
    assert bh.ols("y ~ g", bh.File(path, sheet=1)).coef == pytest.approx([2, 19 / 6], rel=1e-13)
    assert bh.ols("y ~ g", bh.File(path, sheet="old")).coef == pytest.approx([20, 95 / 3], rel=1e-13)


def test_merged_and_hidden_in_xls(tmp_path):
    book = xlwt.Workbook()
    for title, scale in ("old", 10), ("new", 1):
        sheet = book.add_sheet(title)
        sheet.visibility = int(title == "old")
        sheet.write_merge(1, 2, 2, 2, "g")
        sheet.write_merge(1, 2, 3, 3, "y")
        sheet.write_merge(3, 4, 2, 2, "a")
        for row in 3, 4, 5:
            sheet.write(row, 3, row * scale)
    book.save(path := tmp_path / "merged.xls")
    assert columns_of(open_files(bh.File(path), wanted="gy"), "gy") == {"g": ["a", "a", None], "y": [3, 4, 5]}


def test_hidden_sheet_in_ods(tmp_path):
    book = opendocument.OpenDocumentSpreadsheet()
    for title, shown in ("old", "false"), ("new", "true"):
        look = style.Style(name=title, family="table")
        look.addElement(style.TableProperties(display=shown))
        book.automaticstyles.addElement(look)
        book.spreadsheet.addElement(sheet := table.Table(name=title, stylename=look))
        for content in "g", title:
            sheet.addElement(row := table.TableRow())
            row.addElement(cell := table.TableCell(valuetype="string"))
            cell.addElement(text.P(text=content))
    book.save(path := tmp_path / "hidden.ods")
    assert columns_of(open_files(bh.File(path), wanted="g"), "g") == {"g": ["new"]}


def test_a_formula_with_no_value_in_ods(tmp_path):
    book = opendocument.OpenDocumentSpreadsheet()
    book.spreadsheet.addElement(sheet := table.Table(name="data"))
    for cells in ("x", "y", "z"), ("1", "2", "1"), ("2", "5", None), ("3", "", "2"), ("4", "9", "7"), ("5", "9", "3"):
        sheet.addElement(row := table.TableRow())
        row.addElement(table.TableCell(numbercolumnsrepeated=26))
        for content in cells:
            row.addElement(cell := table.TableCell(valuetype="string") if content else table.TableCell(formula="of:=1"))
            if content is not None:
                cell.addElement(text.P(text=content))
    book.save(path := tmp_path / "formulas.ods")
    assert bh.ols("y ~ x", path).nobs == 4
    with pytest.raises(bh.DataError, match="cell AC3 is a formula with no stored value"):
        bh.ols("z ~ x", path)


def test_merged_cells_in_ods(tmp_path):
    def cell(content, **spans):
        made = table.TableCell(valuetype="string", **spans)
        made.addElement(text.P(text=content))
        return made

    book = opendocument.OpenDocumentSpreadsheet()
    for title, height in ("other", 3), ("data", 2):
        book.spreadsheet.addElement(sheet := table.Table(name=title))
        sheet.addElement(blank := table.TableRow(numberrowsrepeated=2))
        blank.addElement(table.TableCell())
        firsts = cell("g"), cell("a", numberrowsspanned=height), table.CoveredTableCell(), table.TableCell(), cell("b")
        for first, second in zip(firsts, "y1234", strict=True):
            sheet.addElement(row := table.TableRow())
            for each in table.TableCell(numbercolumnsrepeated=2), first, cell(second):
                row.addElement(each)
    book.save(path := tmp_path / "merged.ods")
    found = columns_of(open_files(bh.File(path, sheet="data"), wanted="gy"), "gy")
    assert found == {"g": ["a", "a", None, "b"], "y": [1, 2, 3, 4]}


def with_stored_values(folder, values, asks_to_calculate):
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = asks_to_calculate
    for row in (["x", "y"], [1, 7], [2, "=A3*0"], [3, "=A4*0"]):
        book.active.append(row)
    book.save(written := io.BytesIO())
    with zipfile.ZipFile(written) as source, zipfile.ZipFile(path := folder / "stored.xlsx", "w") as target:
        for name in source.namelist():
            xml = source.read(name).decode()
            for value in values:
                xml = re.sub(r"</f><v(\s*/>|></v>)", f"</f><v>{value}</v>", xml, count=1)
            target.writestr(name, xml)
    return path


def test_formulas_that_all_hold_a_placeholder(tmp_path):
    path = with_stored_values(tmp_path, [0, 0], asks_to_calculate=True)
    with pytest.raises(DataError, match="cell B3 is a formula with no stored value"):
        bh.ols("y ~ x", path)
    assert columns_of(open_files(bh.File(path, last_row=2), wanted="y"), "y") == {"y": [7]}


@pytest.mark.parametrize(("values", "asks_to_calculate"), [([0, 0], False), ([0, 5], True)])
def test_formulas_that_were_calculated_as_zero(tmp_path, values, asks_to_calculate):
    path = with_stored_values(tmp_path, values, asks_to_calculate)
    assert columns_of(open_files(bh.File(path), wanted="y"), "y") == {"y": [7, *values]}


def test_formula_with_no_stored_value(tmp_path):
    book = openpyxl.Workbook()
    for row in (["g", "x", "y"], ["a", 1, 2], ["b", 2, "=C3*2"], ["Total", "=SUM(C2:C3)"]):
        book.active.append([None, *row])
    book.save(path := tmp_path / "formulas.xlsx")
    with pytest.raises(DataError, match="cell D3 is a formula with no stored value"):
        bh.ols("y ~ x", path)
    assert columns_of(open_files(bh.File(path, totals="drop"), wanted="x"), "x") == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("above", "row", "below"),
    [
        ("x,y\n-,-\n", "{},{}\n", ""),
        ("x,y\n[-],[%]\n", "{},{}\n", ""),
        ("| x | y |\n|:-:|-:|\n", "| {} | {} |\n", ""),
        ("| x | y |\n| - | - |\n", "| {} | {} |\n", ""),
        ("# Data\n\n```csv\nx,y\n", "{},{}\n", "```\n\nThat is all, so far.\n"),
        ("~~~\nx y\n", "{} {}\n", "~~~\n"),
        ("# x y\n#\n", "{} {}\n", ""),
        ("# x y\n# [s] [m / s]\n# ---\n", "{} {}\n", ""),
        ("x,y\n", "{},{}\n", "\nSource: ONS, 2020\n1 Provisional\n"),
        ("x,y\n", "{},{}\n", ",\n(1) Provisional,\n"),
    ],
)
def test_what_surrounds_a_table_is_skipped_with_a_note(read, above, row, below):
    assert read(above + "".join(map(row.format, X, Y)) + below) == {"x": X, "y": Y}
    assert "skipped" in read.source.notes[-1]


def test_names_in_a_comment_above_another_need_header_row(read):
    content = "# x y\n# s m\n" + "".join(map("{} {}\n".format, X, Y))
    with pytest.raises(DataError, match="line 3 has 2 cells"):
        read(content)
    assert read(content, header_row=1) == {"x": X, "y": Y}


def test_a_first_row_of_dashes_that_mean_missing_is_a_row(tmp_path):
    path = saved(tmp_path, "x,y\n-,-\n" + "".join(map("{},{}\n".format, X, Y)))
    assert len(bh.ols("y ~ x", bh.File(path, na=["-"])).resid) == len(X) + 1


def test_the_year_of_a_source_is_no_value(tmp_path):
    path = saved(tmp_path, "town,y\na,1\na,2\nb,6\n\nSource: ONS, 2020\n")
    assert bh.ols("y ~ 1", path).coef == pytest.approx([3])
