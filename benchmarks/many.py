"""Groups, windows and many responses."""

import numpy as np
import polars as pl
import polars_ds
import polars_ols
from harness import coefficients, race, read_once, table
from sklearn.linear_model import LinearRegression

import betahat as bh


def groups():
    data, formula = table(2 * 10**6, 5)
    names, read = list(data)[:-1], read_once(*data.values())
    by_ds = polars_ds.lin_reg(*names, target="y", add_bias=True).alias("b")
    by_ols = polars_ols.compute_least_squares("y", *names, add_intercept=True, mode="coefficients").alias("b")
    for count in 20_000, 10, 100_000:
        frame = pl.DataFrame({**data, "g": np.random.default_rng(1).permutation(2 * 10**6) % count})

        def peer(fit, as_array, frame=frame):
            return np.roll(as_array(frame.group_by("g").agg(fit).sort("g")["b"]), 1, 1)

        peers = {
            "polars-ds": lambda peer=peer: peer(by_ds, lambda column: column.list.to_array(6).to_numpy()),
            "polars-ols": lambda peer=peer: peer(by_ols, lambda column: column.struct.unnest().to_numpy()),
        }
        title = f"2M × 5 in {count:,} groups"
        race(title, lambda frame=frame: coefficients(bh.ols_by(formula, frame, "g")), [(2, peers)], read)


def windows():
    data, formula = table(10**6, 5)
    frame, names = pl.DataFrame(data), list(data)[:-1]
    for window in 250, 25_000:
        by_ds = polars_ds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True)
        by_ols = pl.col("y").least_squares.rolling_ols(
            *names, window_size=window, add_intercept=True, mode="coefficients"
        )
        some = slice(window, None, 9973)
        peers = {
            "polars-ds": lambda fit=by_ds, some=some: np.roll(
                frame.select(fit).to_series().struct["coeffs"][some].to_list(), 1, 1
            ),
            "polars-ols": lambda fit=by_ols, some=some: np.roll(
                frame.select(fit).to_series().struct.unnest()[some].to_numpy(), 1, 1
            ),
        }
        race(
            f"1M × 5, window {window:,}",
            lambda window=window, some=some: coefficients(bh.ols_rolling(formula, frame, window))[some],
            [(2, peers)],
            read_once(*data.values()),
        )


def responses():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((5000, 10))
    design = np.column_stack([np.ones(5000), X])
    for order in "CF":
        Y = np.asarray(rng.standard_normal((5000, 5000)), order=order)

        def scikit(Y=Y):
            fit = LinearRegression().fit(X, Y)
            return np.column_stack([fit.intercept_, fit.coef_])

        peers = {"numpy lstsq": lambda Y=Y: np.linalg.lstsq(design, Y)[0].T, "scikit-learn": scikit}
        race(
            f"5k × 10, 5,000 responses, {order}",
            lambda Y=Y: coefficients(bh.ols(X=X, y=Y)),
            [(4, peers)],
            read_once(X, Y),
        )


WORKLOADS = [groups, windows, responses]
