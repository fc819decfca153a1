"""A cell that cannot be read is no error in a row that where= leaves out."""

import time

import numpy as np
import pytest

import betahat as bh
from betahat.sources.files import blocks, kept

ROWS = ["ok,1,2", "failed,ERR,5", "ok,2,4", "failed,3,53 b", "ok,3,5", "ok,4,9", "failed,$5,#DIV/0!", "ok,5,10"]
#: Of the rows that are ok, by hand.
LINE = [-0.3, 2.1]
CHOSEN = "status == 'ok'"


def written(folder, rows, name="runs.csv"):
    (folder / name).write_text("\n".join(["status,x,y", *rows]) + "\n")
    return folder / name


@pytest.mark.parametrize("size", [10, 40, 1 << 20])
@pytest.mark.parametrize("where", [CHOSEN, "status == 'ok' & x > 0"])
def test_the_fit_is_that_of_the_chosen_rows(tmp_path, monkeypatch, size, where):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    fit = bh.ols("y ~ x", written(tmp_path, ["ok,,", *ROWS]), where=where, vcov="HC1")
    np.testing.assert_allclose(fit.coef, LINE)
    assert fit.dropped["where= false"] == 3
    assert any("cannot be read, from runs.csv, line 4" in note for note in fit.notes)


def test_such_a_cell_in_a_chosen_row_is_named(tmp_path):
    with pytest.raises(bh.DataError, match="line 10, column 'x': 'oops' is not a number"):
        bh.ols("y ~ x", written(tmp_path, [*ROWS, "ok,oops,1", "ok,6,12"]), where=CHOSEN)


def test_a_cell_that_would_decide_the_condition_is_an_error(tmp_path):
    with pytest.raises(bh.DataError, match="line 3, column 'x': 'ERR'"):
        bh.ols("y ~ x", written(tmp_path, ROWS[:3]), where="x > 0")


def test_kept_columns_do_not_hide_the_cells_from_another_condition(tmp_path):
    path = written(tmp_path, ROWS)
    time.sleep(2 * kept.TICK_NANOSECONDS / 1e9)
    np.testing.assert_allclose(bh.ols("y ~ x", path, where=CHOSEN).coef, LINE)
    with pytest.raises(bh.DataError, match="is not a number"):
        bh.ols("y ~ x", path, where="status in ['ok', 'failed']")


def test_a_second_table_is_not_pooled(tmp_path):
    path = written(tmp_path, [*ROWS, "", "status,dose,response", "ok,7,1", "ok,8,0"])
    with pytest.raises(bh.DataError, match="line 11 seems to start a second table"):
        bh.ols("y ~ x", path, where=CHOSEN)


def test_lags_would_reach_the_cells(tmp_path):
    with pytest.raises(bh.DataError, match="is not a number"):
        bh.ols("y ~ lag(x)", written(tmp_path, ROWS), where=CHOSEN)


def test_a_partition_can_be_left_out(tmp_path):
    for year, rows in (2023, ROWS), (2024, [row for row in ROWS if row.startswith("ok")]):
        (tmp_path / f"year={year}").mkdir()
        written(tmp_path / f"year={year}", rows)
    np.testing.assert_allclose(bh.ols("y ~ x", tmp_path, where="year == 2024").coef, LINE)


def test_update_excuses_them_and_predict_does_not(tmp_path):
    fit = bh.ols("y ~ x", written(tmp_path, ROWS[:5], "first.csv"), where=CHOSEN)
    later = written(tmp_path, [*ROWS[5:], "failed,ERR,1"])
    np.testing.assert_allclose(fit.update(later).coef, LINE)
    with pytest.raises(bh.DataError, match="'ERR' is not a number"):
        fit.predict(later)


def test_an_exact_fit_excuses_them(tmp_path):
    fit = bh.ols("y ~ x", written(tmp_path, [*ROWS, "ok,ERR,-1"]), where=f"{CHOSEN} & y > 0", exact=True)
    np.testing.assert_allclose(fit.coef, LINE)


@pytest.mark.parametrize("is_kept", [False, True])
def test_left_out_words_do_not_make_a_factor(tmp_path, is_kept):
    unasked = ["no,refused,1", "no,not asked,2", "no,away,3", "no,ill,4", "no,away,5"]
    path = written(tmp_path, [*unasked, "ok,1,2", "ok,2,4", "ok,4,8", "ok,1,2"])
    if is_kept:
        time.sleep(2 * kept.TICK_NANOSECONDS / 1e9)
        assert len(bh.ols("y ~ x", path, where="status != 'ok'").coef) == 4
    np.testing.assert_allclose(bh.ols("y ~ x", path, where=CHOSEN).coef, [0, 2], atol=1e-12)


@pytest.mark.parametrize(("left_out", "chosen", "slope"), [("5%", "{}", 2), ("$5", "€{}", 2), ("5", "{}%", 200)])
def test_left_out_rows_do_not_set_the_sign(tmp_path, left_out, chosen, slope):
    rows = [f"ok,{chosen.format(x)},{2 * x}" for x in range(1, 300)]
    fit = bh.ols("y ~ x", written(tmp_path, [f"no,{left_out},1", *rows]), where=CHOSEN)
    assert fit.coef[1] == pytest.approx(slope)


@pytest.mark.parametrize(("usual", "odd"), [("{}", "5%"), ("${}", "€5")])
def test_an_odd_sign_early_in_a_long_column_is_named(tmp_path, usual, odd):
    rows = [f"ok,{odd if x == 3 else usual.format(x)},{x % 7}" for x in range(1, 300)]
    with pytest.raises(bh.DataError, match=f"line 4, column 'x': '{odd}'"):
        bh.ols("y ~ x", written(tmp_path, rows))


def test_a_later_file_may_hold_only_left_out_words(tmp_path):
    first, second = written(tmp_path, ROWS, "a.csv"), written(tmp_path, ["failed,ERR,1", "failed,ERR,2"], "b.csv")
    np.testing.assert_allclose(bh.ols("y ~ x", [first, second], where=CHOSEN).coef, LINE)
    third = written(tmp_path, ["failed,ERR,1", "ok,ERR,2"], "c.csv")
    with pytest.raises(bh.DataError, match=r"c\.csv, line 3, column 'x': 'ERR' is not a number"):
        bh.ols("y ~ x", [first, third], where=CHOSEN)


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_truths_in_many_spellings(tmp_path, monkeypatch, size):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    rows = ["ok,TRUE,5", "ok,false,1", "no,?,9", "ok, True,7", "ok,NA,9", "ok,,9", "ok,false,3", "ok,false,2"]
    np.testing.assert_allclose(bh.ols("y ~ x", written(tmp_path, rows), where=CHOSEN).coef, [2, 4])
