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


def ours(data, formula=FORMULA, cluster="worker"):
    fit = bh.ols(formula, data, vcov=bh.Cluster(cluster))
    return np.append(fit.coef, fit.se)


def theirs(data, formula=FORMULA, cluster="worker"):
    fit = fereg.feols(formula, data, vcov={"CRV1": cluster})
    return np.append(fit.coef(), fit.se())


def beside_fereg(title, data, *model, target=2):
    floor = read_once(*data.select_dtypes(float).T.values)
    race(title, lambda: ours(data, *model), [(target, {"fereg": lambda: theirs(data, *model)})], floor)


def against_fereg():
    for mobility in "random", "local":
        ordered = panel(mobility)
        for title, data in ("", ordered), (", rows shuffled", ordered.sample(frac=1, random_state=0)):
            beside_fereg(f"1.08M rows, {mobility} moves{title}", data)


def with_effects(ids, rng):
    """Two regressors and a response that all depend on these factors."""
    effects = sum(rng.standard_normal(codes.max() + 1)[codes] for codes in ids.values())
    x1, x2, noise = rng.standard_normal((3, len(effects))) + effects / 2
    return pd.DataFrame({**ids, "x1": x1, "x2": x2, "y": x1 - x2 + effects + noise})


def other_factors():
    rng = np.random.default_rng(1)
    data = with_effects({"id": rng.integers(0, 20_000, 10**6)}, rng)
    beside_fereg("one factor, 1M × 2", data, "y ~ x1 + x2 | id", "id")
    sizes = {"plane": 4000, "route": 220, "day": 365, "carrier": 16}
    data = with_effects({name: rng.integers(0, size, 350_000) for name, size in sizes.items()}, rng)
    data = data.assign(**{name: name + data[name].astype(str) for name in sizes})
    for count in 3, 4:
        formula = "y ~ x1 + x2 | " + " + ".join(list(sizes)[:count])
        beside_fereg(f"{count} text factors, 350k rows", data, formula, "plane")
    data = with_effects({"id": np.repeat(np.arange(100), 10), "year": np.tile(np.arange(10), 100)}, rng)
    beside_fereg("two factors, 1,000 rows", data, "y ~ x1 + x2 | id + year", "id", target=1.5)


def trends():
    rng = np.random.default_rng(2)
    data = with_effects({"id": np.repeat(np.arange(50_000), 20), "year": np.tile(np.arange(20), 50_000)}, rng)
    data["y"] += rng.standard_normal(50_000)[data.id] * data.year / 5
    beside_fereg("50,000 units' trends and 20 periods, 1M rows", data, "y ~ x1 + x2 | id[year] + year", "id")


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


WORKLOADS = [against_fereg, other_factors, trends, library_alone, ten_times_larger]
