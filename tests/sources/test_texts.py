"""Long columns of text, which are numbered by their bytes or by their objects' identities."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest

from betahat.sources.columns import reader

STEMS = ["", "a", "ab", "é", "sevenby", "eight by", "fifteen bytes..", "sixteen bytes...", "long " * 9]


def cells(levels, missing):
    rng = np.random.default_rng(levels)
    names = [*STEMS, *(STEMS[k % len(STEMS)] + str(k) for k in range(levels)), *[None] * missing]
    return [names[k] for k in rng.integers(len(names), size=30_001)]


def arrow_backed(values):
    return pd.Series(values, dtype="string[pyarrow]")


HOLDERS = {
    "one chunk": arrow_backed,
    "a slice": lambda values: arrow_backed(["before", None, *values, "after"]).iloc[2:-1],
    "chunks": lambda values: pd.concat([arrow_backed(values[:777]), arrow_backed(values[777:])]),
    "masked": lambda values: arrow_backed([each or "" for each in values]).mask([each is None for each in values]),
    "polars": pl.Series,
    "polars chunks": lambda values: pl.Series(values[:777], dtype=pl.String).append(pl.Series(values[777:])),
    "polars categories": lambda values: pl.Series(values, dtype=pl.Categorical),
    "objects": lambda values: np.array(values, object),
    "equal objects": lambda values: np.array(
        [*values[:-99], *(e and e.encode().decode() for e in values[-99:])], object
    ),
    "objects of their own": lambda values: np.array([each and each.encode().decode() for each in values], object),
    "strided objects": lambda values: np.array(values, object).repeat(2)[::2],
    "fixed width": lambda values: np.array(values) if None not in values else np.array(values, object),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("levels", "missing"), [(3, 0), (40, 2), (20_000, 0)])
def test_each_row_keeps_its_text_and_each_text_is_one_level(holder, levels, missing):
    values = cells(levels, missing)
    labels = reader("g", HOLDERS[holder](values)).read(0, len(values))
    assert np.append(labels.levels, None)[labels.codes].tolist() == values
    assert labels.levels.tolist() == [each for each in dict.fromkeys(values) if each is not None]


def test_texts_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(pl.Series, "hash", lambda series: series.str.len_bytes())
    values = cells(40, 2)
    labels = reader("g", pl.Series(values)).read(0, len(values))
    assert np.append(labels.levels, None)[labels.codes].tolist() == values


@pytest.mark.parametrize("odd", ["a\0b", "\0b", "\ud800"])
def test_text_with_odd_characters(odd):
    values = [f"{odd}{k % 7}" for k in range(20_000)]
    for holder in np.array(values), np.array(values, object):
        labels = reader("g", holder).read(0, len(values))
        assert labels.levels[labels.codes].tolist() == values


@pytest.mark.parametrize("cell", ["", None])
def test_a_column_without_any_bytes(cell):
    labels = reader("g", arrow_backed([cell] * 20_000)).read(0, 20_000)
    assert np.append(labels.levels, None)[labels.codes].tolist() == [cell] * 20_000


def test_long_texts_are_not_copied_for_each_row():
    names = [f"{k:01000d}" for k in range(1500)]
    values = [names[k % len(names)] for k in range(30_000)]
    column = np.array(values, object)
    tracemalloc.start()
    try:
        labels = reader("g", column).read(0, len(values))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert labels.levels[labels.codes].tolist() == values
    assert peak < sum(map(len, values)) / 3
