"""What polars is given to decode, what is kept of it, and small files that are read together."""

import csv
import datetime
import io
import os
import random
import time

import numpy as np
import polars as pl
import pytest
from test_files import columns_of, saved

import betahat as bh
from betahat.covariance import scores
from betahat.sources.files import blocks, cell_table, dates, delimited, json_lines, kept, source
from betahat.sources.files.decoding import Dialect, decode
from betahat.sources.files.grid import TEXT
from betahat.sources.files.source import open_files
from betahat.support.errors import DataError

ROWS = [(row % 7 + 0.25, row * row % 11 - 3.5) for row in range(600)]
X, Y = map(list, zip(*ROWS, strict=True))


def lines(form, rows=ROWS):
    return "".join(form.format(*row) for row in rows)


def table(path, names="xy", labels=(), **options):
    return columns_of(open_files(bh.File(path, **options), wanted=names, labels=labels), names)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or original(*given))
    return calls


def test_decoding_agrees_with_the_csv_module():
    draw = random.Random(0)
    cells = ["1", "", " ", "ab", "x" * 70, '"a,b"', '"a\nb"', '"a""b"', '""', ' "c"', '5"', "é", "007", "1.5"]
    decoded_count = 0
    for _ in range(600):
        some, end = draw.sample(cells, 4), draw.choice(["\n", "\r\n", "\r", "\r\r\n"])
        widths = draw.choices([3, 0, 2, 4], [40, 8, 1, 1], k=draw.randint(1, 12))
        text = end.join(",".join(draw.choices(some, k=width)) for width in widths) + draw.choice(["", end])
        if not (decoded := decode(text.encode(), Dialect(",", True, 3, 3), {0: TEXT, 2: TEXT})):
            continue
        decoded_count += 1
        reader, expected, line = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True), [], 0
        for row in reader:
            if any(map(str.strip, row)):
                assert len(row) >= 3
                assert not "".join(row[3:]).strip()
                expected.append((line, row[0].strip(), row[2].strip()))
            line = reader.line_num
        found = zip(decoded.offsets(), decoded.frame.fill_null("").rows(), strict=True)
        assert [(line, first.strip(), last.strip()) for line, (first, last) in found] == expected, text
    assert decoded_count > 300


DIALECTS = {
    "blank lines": "x,y\n\n" + lines("{},{}\n\n,\n"),
    "doubled returns": "x,y\r\r\n" + lines("{},{}\r\r\n"),
    "aligned": "   x  g     y\n" + lines('{:6} "a  b"\t{:8}  \r\n'),
    "decimal commas": "x;d;y\n" + lines("{};@;{}\n").replace(".", ",").replace("@", "1.2.2020"),
    "padded quotes": "x, g, y\n" + lines('"{}", "a, b" , "{}"\n'),
    "padded": "x | y\n" + lines("{} | {} \n"),
    "inch marks": "x,g,y\n" + lines('{},12" pipe,{}\n'),
    "trailing separators": "x,y\n" + lines("{},{},\n"),
    "footer": "x,y\n" + lines("{},{}\n") + "\nSource: a survey, 2020, all rights reserved\n",
    "currency": "x,y\n" + lines('"${}",{}\n'),
}


@pytest.mark.parametrize("size", [1000, 1 << 20])
@pytest.mark.parametrize("name", DIALECTS)
def test_no_row_of_a_good_file_goes_through_python(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    monkeypatch.delattr(delimited.Delimited, "_row_by_row")
    assert table(saved(tmp_path, DIALECTS[name])) == {"x": X, "y": Y}


@pytest.mark.parametrize(
    ("last", "outcome"),
    [("1.234;1", 1234), ("1.234,5;1", 1234.5), (".;1", None), ("NA;1", None), ("1.5;1", "decimal mark"), ("5%;1", "%")],
)
def test_a_late_cell_among_decimal_commas(tmp_path, monkeypatch, last, outcome):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    path = saved(tmp_path, "x;y\n" + lines("{};{}\n").replace(".", ",") + last)
    if isinstance(outcome, str):
        with pytest.raises(DataError, match=f"line 602, column 'x'.*{outcome}"):
            table(path)
    else:
        assert table(path)["x"] == [*X, outcome]


@pytest.mark.parametrize("code", ["07", '"07"', " 07", "-07"])
def test_a_late_code_with_a_leading_zero(tmp_path, monkeypatch, code):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    with pytest.raises(DataError, match=r"line 602, column 'x'.*not written like the numbers above"):
        table(saved(tmp_path, "x,y\n" + lines("7,{1}\n") + f"{code},1\n"), labels="x")


@pytest.mark.parametrize(
    ("form", "scale"), [("{}%", 0.01), ('"$1,00{}"', 1), ("1 00{} €", 1), ('"-£1,00{}"', -1), ("1'00{}", 1)]
)
def test_many_dressed_numbers(tmp_path, form, scale):
    expected = [scale * (x + 1000 * ("00" in form)) for x in X]
    assert table(saved(tmp_path, "x,y\n" + lines(form + ",{}\n")))["x"] == pytest.approx(expected, rel=1e-15)


def test_many_numbers_in_brackets(tmp_path):
    rows = "".join(f'"($1,00{x})",1\n"$2,00{x}",1\n' for x in X)
    assert table(saved(tmp_path, "x,y\n" + rows))["x"] == [value for x in X for value in (-1000 - x, 2000 + x)]


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d-%b-%y"])
@pytest.mark.parametrize("years", [(1970, 2068), (1969, 2000)])
def test_years_of_two_digits(tmp_path, form, years):
    days = [datetime.date(year, 3, 20) for year in years]
    rows = "".join(f"{day:{form}},{(day - datetime.date(1970, 1, 1)).days}\n" for day in days * 2)
    assert bh.ols("y ~ t", saved(tmp_path, "t,y\n" + rows)).coef == pytest.approx([0, 1], abs=1e-6)


@pytest.mark.parametrize(
    "form",
    [
        *("%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S%z", "%m/%d/%y %H:%M"),
        *("%Y-%m-%dT%H:%MZ", "%Y-%m-%d %H:%M:%S.%f UTC", "%d-%b-%Y %H:%M:%S", "%d%b%y %H:%M", '"%b %d, %Y %I:%M %p"'),
    ],
)
def test_usual_times_are_parsed_by_polars(tmp_path, monkeypatch, form):
    monkeypatch.delattr(dates, "_moment")
    zone = datetime.timezone(datetime.timedelta(hours=5.5 if "%z" in form else 0))
    times = [datetime.datetime(2020, 1, 13, tzinfo=zone) + datetime.timedelta(hours=7 * row) for row in range(30)]
    path = saved(tmp_path, "t,y\n" + "".join(f"{each:{form}},{each.timestamp() / 86400}\n" for each in times))
    assert bh.ols("y ~ t", path).coef == pytest.approx([0, 1], abs=1e-6)


def settled(path):
    time.sleep(2 * kept.TICK_NANOSECONDS / 1e9)
    return path


@pytest.mark.parametrize("room", [1 << 20, 3000], ids=["in memory", "on disk"])
def test_several_passes_parse_once(tmp_path, monkeypatch, room):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(kept, "MOST_BYTES", room)
    path = settled(saved(tmp_path, "x,y,g\n" + lines("{0},{1},g{0}\n")))
    passes = counted(monkeypatch, cell_table.CellTable, "pieces")
    fit = bh.ols("y ~ ns(x, df=3)", path, vcov="HC3")
    frame = bh.ols("y ~ ns(x, df=3)", {"x": X, "y": Y}, vcov="HC3")
    assert fit.se == pytest.approx(frame.se, rel=1e-12)
    assert fit.resid == pytest.approx(frame.resid, abs=1e-12)
    assert len(passes) == 1


def test_a_later_call_has_the_same_notes_and_warnings(tmp_path, monkeypatch):
    path = settled(saved(tmp_path, "Title\nx,y\n" + lines("{},{}\n") + "1,-999\n" * 2))
    passes, notes = counted(monkeypatch, cell_table.CellTable, "pieces"), []
    for _ in range(2):
        with pytest.warns(bh.BetahatWarning, match="-999"):
            notes.append(bh.ols("y ~ x", path).notes)
    assert notes[0] == notes[1]
    assert len(passes) == 1
    assert table(path, na=["-999"])["y"] == [*Y, None, None]


def test_a_rewritten_file_is_read_again(tmp_path):
    path = settled(saved(tmp_path, "x,y\n1,2\n"))
    assert table(path)["y"] == [2]
    before = path.stat()
    path.write_text("x,y\n1,3\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert table(settled(path))["y"] == [3]


def test_a_file_rewritten_within_a_tick_of_the_clock(tmp_path, monkeypatch):
    second = (time.time_ns() // 10**9 + 60) * 10**9
    monkeypatch.setattr(kept, "_stamp", lambda path: kept.Stamp(path, 1, 1, 8, second, second))
    for y in 2, 3:
        assert table(saved(tmp_path, f"x,y\n1,{y}\n"))["y"] == [y]


def small_files(folder, suffix="csv"):
    for number, part in enumerate(pl.DataFrame({"g": "a", "x": X, "y": Y}).iter_slices(100)):
        getattr(part, f"write_{suffix}")(folder / f"{number}.{suffix}")
    return str(folder / f"*.{suffix}")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_small_files_are_read_together(tmp_path, monkeypatch, suffix):
    pattern, opened = small_files(tmp_path, suffix), counted(monkeypatch, source, "open_table")
    assert table(pattern) == {"x": X, "y": Y}
    assert len(opened) == 1
    odd = pl.DataFrame({"g": "a", "x": [1.5, 2.5, -1.5], "y": 1.5})
    getattr(odd, f"write_{suffix}")(tmp_path / f"3.{suffix}")
    with pytest.raises(DataError, match=r"3\.csv, line 4|3\.parquet, row 2"):
        bh.ols("y ~ log(x)", pattern)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("g,x,y\na,1,2\na,oops,3\n", "line 3, column 'x'"),
        ("g,x,y\na,1,2\na,3\n", "line 3 has 2 cells"),
        ("g,x,y\nSubtotal,1,2\na,3,4\n", "line 2 looks like a row of totals"),
        ("g,x,y\nEU,460,1550\n" + lines("a,{},{}\n", zip(range(1, 11), [1.5] * 10, strict=True)), None),
        ("g,x,y\nEU,1055,2155\n" + lines("a,{},{}\n", [(100 + k, 210 + k) for k in range(1, 11)]), "line 2 .* sum of"),
    ],
)
def test_each_small_file_is_still_checked(tmp_path, content, complaint):
    pattern = small_files(tmp_path)
    saved(tmp_path, content, "3.csv")
    if complaint is None:
        assert len(table(pattern)["x"]) == 511
        return
    with pytest.raises(DataError, match=rf"3\.csv, {complaint}"):
        table(pattern)


def test_a_small_file_with_its_columns_in_another_order(tmp_path):
    pattern = small_files(tmp_path)
    saved(tmp_path, "g,y,x\n" + lines("a,{1},{0}\n", ROWS[300:400]), "3.csv")
    assert table(pattern) == {"x": X, "y": Y}


@pytest.mark.parametrize("value", ["true", '"oops"', "[1]"])
def test_a_late_json_value_of_another_type_is_named(tmp_path, value):
    path = saved(tmp_path, '\n{"x": 7.5}\r\n \r\n' * 200 + f'{{"x": {value}}}\n\n')
    with pytest.raises(DataError, match="line 601, column 'x'"):
        table(path, "x")


def test_blank_json_lines_do_not_go_through_python(tmp_path, monkeypatch):
    monkeypatch.delattr(json_lines, "grid_of")
    path = saved(tmp_path, '{"x": 7}\n\n' * 200 + '{"x": 2.5}\n{"x": "3"}\n{}\n ')
    assert table(path, "x")["x"][-4:] == [7, 2.5, 3, None]


def test_late_json_codes_are_as_written(tmp_path):
    path = saved(tmp_path, '{"x": 7}\n' * 200 + '{"x": 1.1}\n{"x": 1.10}\n')
    assert table(path, "x", labels="x")["x"][-3:] == ["7", "1.1", "1.10"]


@pytest.mark.parametrize("fault", ["1,2\n1,2,3,4\n", "1,2,3,4\n1,2\n", "1\n"])
def test_a_ragged_row_is_found_at_every_place_in_a_word(fault):
    for padding in range(130):
        text = f"{'1' * padding},2,3\n\n , ,\n{fault}4,5,6\n"
        assert decode(text.encode(), Dialect(",", True, 3, 3), {0: TEXT}) is None


@pytest.mark.parametrize("count", [1, 20, 5000])
def test_blank_rows_that_span_words(count):
    blank = " " * 70 + ',"",' + "\t" * 70 + "\n"
    decoded = decode(f"1,2,3\n{blank * count}{' ' * 140},,6\n".encode(), Dialect(",", True, 3, 3), {2: TEXT})
    assert decoded.frame.rows() == [("3",), ("6",)]
    assert decoded.offsets().tolist() == [0, count + 1]


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | f"])
@pytest.mark.parametrize("spelling", ["{}", "g{}"])
def test_kept_columns_take_the_quick_route_to_clustered_errors(tmp_path, monkeypatch, formula, spelling):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(scores, "_MANY_ROWS", 1)
    monkeypatch.delattr(scores, "reduce_rows")
    groups = np.arange(len(X)) // 50
    rows = [(x, y, spelling.format(group), group % 2) for x, y, group in zip(X, Y, groups, strict=True)]
    path = settled(saved(tmp_path, "x,y,g,f\n" + lines("{},{},{},{}\n", [*rows, ("", *rows[0][1:])])))
    design = np.column_stack([X, np.ones(len(X)), *([groups % 2] if "|" in formula else [])])
    influences = np.linalg.pinv(design)
    slope_scores = np.bincount(groups, influences[0] * (Y - design @ influences @ Y))
    correction = 12 / 11 * (len(X) - 1) / (len(X) - design.shape[1])
    fit = bh.ols(formula, path, vcov=bh.Cluster("g"))
    assert fit.se[-1] == pytest.approx(np.sqrt(correction * slope_scores @ slope_scores), rel=1e-11)


def test_durations_are_not_said_to_count_from_1970(tmp_path):
    path = saved(tmp_path, "t,y\n0:01:00,1\n0:02:30,4\n1:00:00,2\n")
    frame = pl.DataFrame({"t": [datetime.timedelta(minutes=count) for count in (1, 2, 60)], "y": [1, 4, 2]})
    for data in path, frame:
        assert list(bh.ols("y ~ t", data).notes) == ["Durations (t) are in days, so slopes are per day."]


def test_a_late_total_among_missing_values(tmp_path):
    rows = [*ROWS * 10, ("", 1.5), (10 * sum(X), 10 * sum(Y) + 1.5 + 2.5), (0, 2.5)]
    with pytest.raises(DataError, match="line 6003 looks like a row of totals"):
        table(saved(tmp_path, "x,y\n" + lines("{},{}\n", rows)))


def test_a_late_level_is_cleaned_after_blocks_with_the_same_levels(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100)
    path = saved(tmp_path, "g,y\n" + "north,1\nsouth,2\n" * 100 + "north ,3\nNA,4\n" * 100)
    assert table(path, "g")["g"] == ["north", "south"] * 100 + ["north", None] * 100


def test_kept_columns_in_batches_smaller_than_their_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    files = open_files(bh.File(settled(saved(tmp_path, "x,y\n" + lines("{},{}\n")))), wanted="xy")
    assert files.held("xy") is None
    columns_of(files, "xy")
    found = np.full(len(Y), np.nan)
    for batch in files.held("xy").batches((), 30):
        found[batch.start : batch.start + batch.length] = batch["y"].values
    assert found.tolist() == Y


@pytest.mark.parametrize("code", ["07", "A7"])
def test_codes_are_judged_on_every_part_of_the_first_block(tmp_path, monkeypatch, code):
    monkeypatch.setattr(blocks, "PART_BYTES", 1000)
    path = saved(tmp_path, "x,y\n" + lines("7,{1}\n") + f"{code},1\n")
    assert table(path, labels="x") == {"x": ["7"] * len(Y) + [code], "y": [*Y, 1]}


def test_a_padded_cell_elsewhere_leaves_codes_as_numbers(tmp_path):
    path = saved(tmp_path, "x,zip,y\n7,00501,1\nNA,10001,2\n12,02134,3\n")
    assert table(path, labels="x") == {"x": [7, None, 12], "y": [1, 2, 3]}


def test_a_space_that_does_not_break_makes_no_level_of_its_own(tmp_path):
    path = saved(tmp_path, "g,y\nNew York,1\nNew\u00a0York,3\nRome,5\n")
    fit = bh.ols("y ~ 0 + g", path)
    assert dict(zip(fit.names, fit.coef, strict=True)) == {"g[New York]": 2, "g[Rome]": 5}


@pytest.mark.parametrize(
    ("form", "value", "labels"),
    [
        ("{:04}", lambda k: k, "x"),
        ("{}.0", lambda k: k, "x"),
        (" shop {}", lambda k: f"shop {k}", ""),
        ("id{}", lambda k: f"id{k}", "x"),
    ],
)
def test_repeated_cells_are_looked_up_from_block_to_block(tmp_path, monkeypatch, form, value, labels):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100_000)
    # Some recur throughout, some come in order, and the last are all different.
    numbers = [*(row % 50 if row % 2 else row // 100 for row in range(50_000)), *range(1000, 9999)]
    cells = ["" if k == 7 else form.format(k) for k in numbers]
    path = saved(tmp_path, "x,y\n" + "".join(f"{cell},{row % 3}\n" for row, cell in enumerate(cells)))
    assert table(path, labels=labels)["x"] == [None if k == 7 else value(k) for k in numbers]


@pytest.mark.parametrize(("usual", "odd"), [("2024-01-15", "2024-13-45"), ("true", "maybe")])
def test_a_fault_among_repeated_cells_has_its_line(tmp_path, usual, odd):
    path = saved(tmp_path, "x,y\n" + f"{usual},1\n" * 20_000 + f"{odd},2\n" + f"{usual},3\n" * 9)
    with pytest.raises(DataError, match=f"line 20002, column 'x': '{odd}'"):
        table(path)
