"""Delimited text as people save it, read through the source interface."""

import bz2
import csv
import gzip
import io
import lzma
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from betahat.sources.base import Labels
from betahat.sources.files import blocks
from betahat.sources.files.options import File
from betahat.sources.files.source import open_files
from betahat.support.errors import DataError, LimitError, UsageError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CLEAN = "x,g,y\n1,a,2.5\n2,é,-1234.75\n3,a,\n4,c d,0.125\n"
TABLE = {"x": [1, 2, 3, 4], "g": ["a", "é", "a", "c d"], "y": [2.5, -1234.75, None, 0.125]}


def python_values(column):
    if isinstance(column, Labels):
        return [None if code < 0 else column.levels[code] for code in column.codes]
    values = column.values.tolist()
    if ticks := column.ticks_per_day:
        values = [datetime(1970, 1, 1) + timedelta(microseconds=v * 86_400 * 10**6 // ticks) for v in values]
    return [None if absent else value for value, absent in zip(values, column.absent(), strict=True)]


def columns_of(source, names, rows=1000):
    names = list(names)
    source.require(names)
    table, done = {name: [] for name in names}, 0
    for batch in source.batches(names, rows):
        assert batch.start == done
        done += batch.length
        for name in names:
            table[name] += python_values(batch[name])
            assert len(table[name]) == done
    return table


def saved(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture(params=[(9, 9), (1 << 20, 9), (1 << 20, 1 << 20)], ids=["tiny blocks", "tiny parts", "one part"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param[0])
    monkeypatch.setattr(blocks, "PART_BYTES", request.param[1])

    def read(content, names="xy", labels=(), as_written=False, **options):
        file = File(saved(tmp_path, content), **options)
        read.source = open_files(file, wanted=list(names), labels=labels, as_written=as_written)
        table = columns_of(read.source, names)
        assert columns_of(read.source, names, rows=2) == table
        assert sum(batch.length for batch in read.source.batches([], 3)) == len(table[names[0]])
        return table

    return read


def one_column(cells, sep=","):
    return f"x{sep}y\n" + "".join(f'"{cell}"{sep}{row + 5}\n' for row, cell in enumerate(cells))


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "continental": CLEAN.replace(",", ";").replace(".", ",").replace("1234,75", "1.234,75 €"),
    "accounting": CLEAN.replace("-1234.75", '"($1,234.75)"').replace("2.5", "$2.50"),
    "aligned": '  x  g       y\n  1  a     2.5\n  2  é  -1234.75\n  3  a      NA\n  4\t"c d"  0.125  \n',
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r", 2),
    "no last line end": CLEAN[:-1],
    "blank rows": CLEAN.replace("\n", "\n\n , ,\n  \n"),
    "bare separators": CLEAN + ",,\n,,\n\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows only": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "padded": CLEAN.replace(",", " , ").replace("c d", '"c d"'),
    "space before quotes": CLEAN.replace("c d", ' "c d"'),
    "header case": CLEAN.replace("x,g,y", "X,G, Y "),
    "titles": 'Plot of y against x\nSource:,"lab, 2"\n\n' + CLEAN,
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "totals": CLEAN + "Total,,-1232.125\n",
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "zstd": zstd.compress(CLEAN[:9].encode()) + zstd.compress(CLEAN[9:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_same_result_as_the_clean_file(read, variant):
    assert read(SAME_AS_CLEAN[variant], "xgy") == TABLE
    assert read.source.kinds("xgy") == ("number", "label", "number")
    assert read.source.names == ["x", "g", "y"]
    assert read(SAME_AS_CLEAN[variant], "y") == {"y": TABLE["y"]}


LONG = "x,g,y\n" + "".join(f"{row},a,{row}.5\n" for row in range(200))

FAULTS = [
    (LONG + "?,a,1\n", r"data.csv, line 202, column 'x': '\?' is not a number.*na=\['\?'\] \(--na '\?'\)"),
    (LONG + "1,a,2,5\n2,a,3\n", "line 202 has 4 cells, but the header on line 1 has 3"),
    (LONG + "1,a\n2,a,3\n", "line 202 has 2 cells"),
    (LONG + "1,a,2,5\n2,a\n1,a,1\n", "line 202 has 4 cells"),
    (LONG + "1,a", "line 202 has 2 cells.*truncated"),
    (LONG + '1,"a', "line 202 opens a quote.*truncated"),
    (LONG + '1,"a,2\n2,"b",3\n', "line 202 opens a quote"),
    (LONG + '1,a,"1,5"\n', "line 202, column 'y': '1,5' does not fit the column's decimal mark"),
    (LONG + "1,a,5%\n", "line 202.*only some numbers have a % sign"),
    (LONG + '1,"a\nb",1\nten,a,1\n', "line 204, column 'x': 'ten'"),
    (LONG.replace("\n9,", "\nSubtotal,"), "line 11 looks like a row of totals"),
    ("x,y\n1,2\nkg,2\n3,5\n", "line 3, column 'x': 'kg' is not a number.*units"),
    ('x,y\n"1,234",1\n"12,500",2\n', "line 2, column 'x': '1,234' reads two ways.*--decimal"),
    ("x;y\n1.234;1\n12.500;2\n", "'1.234' reads two ways"),
    ("x,y\n$5,1\n€6,2\n", "'€6' is not in '\\$'"),
    ("x,y\n01/02/2024,1\n03/02/2024,2\n", "line 2, column 'x': '01/02/2024' reads two ways.*--date-order"),
    ("x,y\n2024-02-28,1\n2024-02-30,2\n", "line 3, column 'x': '2024-02-30' is not a date"),
    ("x,y\n13/02/2024,1\n14/02/2024,1\n02/15/2024,2\n", "'02/15/2024' is not a date in dmy order"),
    ("x,y\nEU,1\nNA,2\nAS,3\n", r"line 3, column 'x': 'NA' may be.*na=\[\]"),
    ("x,y,x\n1,2,3\n", "more than one column 'x'"),
    ("X,y,x \n1,2,3\n".replace("x ", "X"), "more than one column 'x'"),
    ("xx,y\n1,2\n", "no column 'x'. Did you mean 'xx'"),
    ("x,y\n1,2\n2,3\n3,5\n6,10\n", "line 5 looks like a row of totals: it is the sum"),
    ("g,x,y\nShell,1,2\nTotal,7,3\n", "line 3 looks like a row of totals.*--totals keep"),
    ("g,x,y\na,1,2\nb,3,4\nc,4,4\nAverage,2.67,3.33\n", "line 5 .* is the mean"),
    ("x,y\n24-01-31,1\n24-02-01,2\n", "'24-01-31' reads two ways"),
    ("", "is empty"),
    (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not text"),
    (gzip.compress(LONG.encode())[:-20], "truncated"),
    (zstd.compress(LONG.encode())[:-20], "truncated"),
    (CLEAN.encode("utf-16")[:-1], "truncated"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_fault_is_named(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("names", ["x", "g", "y", "xgy"])
@pytest.mark.parametrize("row", ["1,a,2,5", "1,a", '1,"a,b"'])
def test_ragged_row_is_found_whichever_columns_are_read(read, names, row):
    with pytest.raises(DataError, match="line 202 has"):
        read(f"{LONG}{row}\n1,a,\n", names)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "NA", "N/A", "NaN", "null", ".", "#N/A", "", " "], {}, [1] + [None] * 8),
        (["1"] * 150 + ["2.6"], {}, [1] * 150 + [2.6]),
        ([""] * 150 + ["a"], {}, [None] * 150 + ["a"]),
        (["1700000000000000001", "NA", "9007199254740993"], {}, [1700000000000000001, None, 2**53 + 1]),
        (["1", "99999999999999999999"], {}, [1, 1e20]),
        (["inf", "-1e-3", "+2", ".5", "−3"], {}, [float("inf"), -0.001, 2, 0.5, -3]),
        (["1,234,567", "1,234", "12"], {}, [1234567, 1234, 12]),
        (["1 234,5", "1'000", "2\u00a0000"], {}, [1234.5, 1000, 2000]),
        (["12,34,567.5"], {}, [1234567.5]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1,234"], {"thousands": ","}, [1234]),
        (["1.234", "5"], {"decimal": ","}, [1234, 5]),
        (["1.234", "5"], {}, [1.234, 5]),
        (["6.5-", "2"], {}, [-6.5, 2]),
        (["24-01-31"], {"date_order": "ymd"}, [datetime(2024, 1, 31)]),
        (["1_000"], {"thousands": "_"}, [1000]),
        (["1.1%", "-7 %", "0"], {}, [0.011, -0.07, 0]),
        (["-$5", "$-6", "$ 7.25"], {}, [-5, -6, 7.25]),
        (["?", "1", "NA", "-999.0"], {"na": ["?", -999]}, [None, 1, None, None]),
        (["TRUE", "false", ""], {}, [True, False, None]),
        (["None", "low", "NA", ""], {}, ["None", "low", None, None]),
        (["EU", "NA"], {"na": []}, ["EU", "NA"]),
        (["EU", "NA"], {"na": "NA"}, ["EU", None]),
        (["Fiat", "Mazda", "911"], {}, ["Fiat", "Mazda", "911"]),
        (["01", "1"], {"text": "x"}, ["01", "1"]),
        (["10", "9", "NA"], {"labels": "x"}, [10, 9, None]),
        (["01", "12"], {"labels": "x"}, [1, 12]),
        (["1.5", "-2"], {"as_written": True}, ["1.5", "-2"]),
    ],
)
def test_cells(read, cells, options, expected):
    assert read(one_column(cells), **options)["x"] == expected


@pytest.mark.parametrize("cells", [["12", "13", "A7"], ["007", "7"], ["1.1", "1.10"]])
def test_codes_that_are_not_plain_numbers_stay_text(tmp_path, cells):
    source = open_files(File(saved(tmp_path, one_column(cells))), wanted=["x"], labels=["x"])
    assert columns_of(source, "x") == {"x": cells}


@pytest.mark.parametrize("late", ["007", "A7"])
def test_late_code_is_not_merged(tmp_path, monkeypatch, late):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 50)
    source = open_files(File(saved(tmp_path, f"{LONG}{late},a,1\n")), wanted=["x"], labels=["x"])
    with pytest.raises(DataError, match=r"line 202.*--text x"):
        columns_of(source, "x")


def test_numbers_after_a_run_of_placeholders_are_no_factor(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 50)
    with pytest.raises(DataError, match="began as text"):
        columns_of(open_files(File(saved(tmp_path, one_column([*"?" * 30, *range(30)]))), wanted=["x"]), "x")


def test_other_columns_settle_a_doubtful_mark(read):
    assert read('x,y\n"1,234",2.5\n') == {"x": [1234], "y": [2.5]}
    assert read("x;y\n1.234;2,5\n") == {"x": [1234], "y": [2.5]}


def test_one_column_with_decimal_commas(read):
    assert read("y\n1,5\n2,25\n", "y") == {"y": [1.5, 2.25]}


def test_as_written_gives_fractions(read):
    table = read('x;y\n"1.234,10 €";12,5%\nNA;1%\n', as_written=True)
    assert (Fraction(table["x"][0]), table["x"][1]) == (Fraction(12341, 10), None)
    assert list(map(Fraction, table["y"])) == [Fraction(1, 8), Fraction(1, 100)]
    assert read.source.kinds("xy") == ("number", "number")
    assert "5% is 0.05" in read.source.notes[0]


@pytest.mark.parametrize(
    "form",
    "%Y-%m-%d|%Y/%m/%d|%d/%m/%Y|%m/%d/%Y|%d.%m.%y|%d %b %Y|%d-%b-%y|%B %d, %Y|%a, %d %b %Y".split("|"),  # noqa: SIM905
)
@pytest.mark.parametrize("clock", ["", " %H:%M:%S", "T%H:%M:%S.%fZ", " %I:%M:%S %p"])
def test_date_spellings(read, form, clock):
    times = [datetime(2024, 1, 2, 0, 5, 9), datetime(1999, 12, 31, 12), datetime(2024, 2, 29, 23, 59, 1)]
    expected = times if clock else [datetime(*time.timetuple()[:3]) for time in times]
    assert read(one_column([*(time.strftime(form + clock) for time in times), "NA"]))["x"] == [
        *expected,
        None,
    ]


def test_zones_and_date_order(read):
    zoned = "2024-03-01T00:30:00.25+05:30"
    assert read(one_column([zoned]))["x"] == [datetime.fromisoformat(zoned).astimezone(UTC).replace(tzinfo=None)]
    assert read(one_column(["1/2/2024"]), date_order="mdy")["x"] == [datetime(2024, 1, 2)]


def test_totals_options(read):
    text = "g,x,y\na,1,2\nNorth Total,1,2\nb,2,3\nc,4,5\nGrand Total,7,10\n"
    assert read(text, totals="drop") == {"x": [1, 2, 4], "y": [2, 3, 5]}
    assert any("line 6 is a row of totals" in note for note in read.source.notes)
    assert read(text, totals="keep")["x"] == [1, 1, 2, 4, 7]
    assert read("x,y\n1,2\n2,3\n3,5\n6,10\n", totals="drop")["x"] == [1, 2, 3]


def test_quotes_inside_cells_are_text(read):
    text = 'g,y\n5" pipe,1\n"two\nlines",2\nx^2,3\n6" pipe,4\n#7,9\n'
    assert read(text, "gy") == {"g": ['5" pipe', "two\nlines", "x^2", '6" pipe', "#7"], "y": [1, 2, 3, 4, 9]}


def test_options_override_guesses(read):
    text = "x:y\n1:1\nx:y\n2:ř\n".encode("cp1250")
    assert read(text, sep=":", encoding="cp1250", header_row=3) == {"x": [2], "y": ["ř"]}


def test_header_is_found_despite_a_typo(tmp_path):
    source = open_files(File(saved(tmp_path, "Wages by year\n\nwage;year\n1,5;2\n")), wanted=["wgae"])
    assert source.names == ["wage", "year"]


def test_header_only_gives_one_empty_batch(read):
    assert read("x,y\n") == {"x": [], "y": []}
    assert len(list(read.source.batches(["x"], 10))) == 1


def test_batches_name_their_lines(read):
    read('t\n\nx,g,y\n1,"a\nb",2\n\n3,c,4\n5,d,6\n')
    places = [batch.place([row]) for batch in read.source.batches("x", 2) for row in range(batch.length)]
    assert [place.rpartition("data.csv, ")[2] for place in places] == ["line 4", "line 7", "line 8"]


def test_endless_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_LINE_BYTES", 100)
    with pytest.raises(LimitError, match="has a line of over"):
        read("x,y\n" + "1" * 100_000)


@pytest.mark.parametrize(
    "options",
    [
        {"sep": "ab"},
        {"decimal": ";"},
        {"decimal": ",", "thousands": ","},
        {"encoding": "base64"},
        {"date_order": "dym"},
        {"header_row": -1},
        {"last_row": 0},
        {"quote": "no"},
        {"sheet": 1.5},
        {"na": [None]},
        {"totals": True},
    ],
)
def test_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        File("data.csv", **options)


def test_small_file_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, betahat; file = betahat.File(sys.argv[1]); assert 'polars' not in sys.modules\n"
        "from betahat.sources.files.source import open_files\n"
        "[batch['y'] for batch in open_files(file, wanted=['y']).batches(['y'], 100)]\n"
        "assert not {'rich', 'chardet', 'python_calamine', 'pandas', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, saved(tmp_path, LONG)], check=True)


ROWS = st.tuples(
    st.none() | st.integers(-(2**63), 2**63 - 1),
    st.text('ab ,;"\n\té', max_size=6).map(lambda text: f"k{text}k"),
    st.none() | st.floats(allow_nan=False, allow_infinity=False),
)


@settings(derandomize=True, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(ROWS, max_size=12),
    sep=st.sampled_from(",;\t|"),
    end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    size=st.integers(1, 200),
    names=st.sets(st.sampled_from("xgy"), min_size=1).map(sorted),
)
def test_reads_what_the_csv_module_writes(tmp_path, monkeypatch, rows, sep, end, quoting, size, names):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    text = io.StringIO()
    rows = [(1, "first", 0.5), *rows]
    csv.writer(text, delimiter=sep, lineterminator=end, quoting=quoting).writerows(["xgy", *rows])
    source = open_files(File(saved(tmp_path, text.getvalue()), totals="keep"), wanted=names)
    assert columns_of(source, names) == {name: [row["xgy".index(name)] for row in rows] for name in names}


@pytest.mark.parametrize("label", ["Total North", "Total (all regions)", "All regions", "Mean"])
def test_a_row_that_may_be_a_summary_is_noted(read, label):
    assert read(f"g,x,y\na,1,2\nb,2,3\n{label},4,9\nc,7,1\n")["x"] == [1, 2, 4, 7]
    assert any(f"line 4 is labelled '{label}'" in note for note in read.source.notes)


def test_a_level_called_total_is_noted(tmp_path):
    source = open_files(File(saved(tmp_path, "x,sex\n1,Male\n5,Total\n2,Female\n")), wanted=["x", "sex"])
    columns_of(source, ["x", "sex"])
    assert any("has a level 'Total'" in note for note in source.notes)


@pytest.mark.parametrize(
    ("first", "second", "message"), [("5%", "6", "% sign"), ("5", "6%", "% sign"), ("$5", "€6", "one currency")]
)
def test_files_must_agree_on_units(tmp_path, first, second, message):
    paths = [saved(tmp_path, f"x,y\n{cell},1\n", f"{k}.csv") for k, cell in enumerate([first, second])]
    with pytest.raises(DataError, match=f"1.csv, line 2, column 'x'.*{message}"):
        columns_of(open_files(File(paths), wanted="xy"), "xy")


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('x\n\n1\n""\n\n22\n333\n4444\n\n5\n\n', [None, 1, None, None, 22, 333, 4444, None, 5]),
        ('x\r\n"a\r\nb"\r\nc\r\n\r\nd\r\n', ["a\nb", "c", None, "d"]),
    ],
)
def test_a_blank_line_in_one_column_is_a_missing_value(tmp_path, monkeypatch, text, cells):
    for size in 3, 9, 1 << 20:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
        assert columns_of(open_files(File(saved(tmp_path, text)), wanted="x"), "x") == {"x": cells}


INTERRUPTED_ELSEWHERE = """
import signal, threading
from betahat.sources.files.inputs import Pipe

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
try:
    Pipe("-", "-").head()
except KeyboardInterrupt:
    raise SystemExit(3)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
def test_an_idle_pipe_is_interrupted_whichever_thread_gets_the_signal():
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED_ELSEWHERE], stdin=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 3
        finally:
            process.kill()
