"""Absorbed factors."""

import fereg
import numpy as np
import pandas as pd
import within
from harness import best, figure, race, read_once, shown, size

import betahat as bh

FORMULA, SLOPES = "y ~ x1 + x2 + x3 | worker + firm + year", ["x1", "x2", "x3"]


def panel(mobility, workers=120_000, firms=5000, years=9):
    """Workers move at random, or 5% of them each year to one of the 20 nearest firms on a line."""
    rng = np.random.default_rng(0)
    if mobility == "random":
        firm = rng.integers(0, firms, (workers, years))
    else:
        steps = rng.integers(1, 11, (workers, years)) * rng.choice([-1, 0, 1], (workers, years), p=[0.025, 0.95, 0.025])
        firm = np.clip(rng.integers(0, firms, (workers, 1)) + steps.cumsum(1), 0, firms - 1)
    ids = {
        "worker": np.repeat(np.arange(workers), years),
        "firm": firm.ravel(),
        "year": np.tile(np.arange(years), workers),
    }
    effects = sum(rng.standard_normal(codes.max() + 1)[codes] for codes in ids.values())
    X = rng.standard_normal((3, workers * years)) + effects / 2
    y = [1, -0.5, 0.25] @ X + effects + rng.standard_normal(workers * years)
    return pd.DataFrame({**ids, **dict(zip(SLOPES, X, strict=True)), "y": y})


def ours(data):
    fit = bh.ols(FORMULA, data, vcov=bh.Cluster("worker"))
    return np.append(fit.coef, fit.se)


def theirs(data):
    fit = fereg.feols(FORMULA, data, vcov={"CRV1": "worker"})
    return np.append(fit.coef(), fit.se())


def against_fereg():
    for mobility in "random", "local":
        ordered = panel(mobility)
        for title, data in ("", ordered), (", rows shuffled", ordered.sample(frac=1, random_state=0)):
            peers = {"fereg": lambda data=data: theirs(data)}
            race(
                f"1.08M rows, {mobility} moves{title}",
                lambda data=data: ours(data),
                [(1.5, peers)],
                read_once(*data[[*SLOPES, "y"]].T.values),
            )


def library_alone():
    for mobility in "random", "local":
        data = panel(mobility)
        codes, columns = (
            np.asfortranarray(data[["worker", "firm", "year"]], np.uint32),
            data[[*SLOPES, "y"]].to_numpy(),
        )
        seconds = best(lambda codes=codes, columns=columns: within.solve_batch(codes, columns))[0]
        figure(f"the projection alone by within-py, {mobility} moves", shown(seconds))


def ten_times_larger():
    for mobility in "random", "local":
        small, large = panel(mobility), panel(mobility, 1_200_000, 50_000)
        before, after = (best(lambda data=data: ours(data))[0] for data in (small, large))
        figure(
            f"{size(len(large))} rows, {mobility} moves",
            f"{shown(after)}, {after / before:.1f} times as long",
            "linear",
        )


WORKLOADS = [against_fereg, library_alone, ten_times_larger]
