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


#: With these, the routes for many rows or columns are taken by small draws too.
EAGER = {
    "algebra.narrow": {"_LEAST_BAND": 1},
    "covariance.directions": {"_WIDE": 2},
    "covariance.lone": {"_WIDE": 1, "_SAMPLED_A_COLUMN": 2, "_FEWEST_SAMPLED": 1},
    "covariance.reweighted": {"_MANY_NUMERIC": 2},
    "covariance.scores": {"_NARROW": 1},
    "covariance.sparse_scores": {"_WIDE": 1, "_MOST_MET": 100, "_FEWEST_CLUSTERS": 0},
    "covariance.whitening": {"_WIDE": 2},
    "kernels.products": {"_WIDE": 2, "_WORTH_A_CALL": 30},
    "model.quick_rows": {
        "_MANY_ROWS": 1,
        "_MANY_COLUMNS": 2,
        "_MANY_IN_GROUPS": 2,
        "_MANY_IN_LONG_GROUPS": 2,
        "_LONG_RUN": 3,
        "_MOST_EXCEPTED": 0.7,
    },
}


def has_robust_errors(seed):
    return draw_case(random.Random(seed)).vcov.kind != "iid"


@pytest.mark.parametrize("first", [1000, 2000, 3000])
def test_the_quick_routes_for_robust_errors_agree(first, monkeypatch):
    for module, limits in EAGER.items():
        for name, value in limits.items():
            monkeypatch.setattr(f"betahat.{module}.{name}", value)
    verdicts = map(run_seed, islice(filter(has_robust_errors, count(first)), 50))
    assert not [verdict.report for verdict in verdicts if verdict.outcome == "failed"]
