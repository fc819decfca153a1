import random
from itertools import count, islice

import pytest

from betahat.model import slates

from .draw import draw_case
from .judging import run_seed


@pytest.mark.parametrize("seed", range(400))
def test_betahat_agrees_with_explicit_dummies(seed):
    verdict = run_seed(seed)
    assert verdict.outcome != "failed", f"{verdict.report}\nTo run it alone: python run.py draws 1 --seed {seed}"


def has_responses_with_gaps(seed):
    case = draw_case(random.Random(seed))
    return "y2" in case.table and not case.by and None in [*case.table["y"].values, *case.table["y2"].values]


def test_responses_with_gaps_agree_when_even_two_are_fitted_together(monkeypatch):
    monkeypatch.setattr(slates, "_FEWEST", 1)
    monkeypatch.setattr(slates, "_FEW", 2)
    verdicts = map(run_seed, islice(filter(has_responses_with_gaps, count()), 25))
    assert not [verdict.report for verdict in verdicts if verdict.outcome == "failed"]
