"""Dask and Spark."""

import os
import sys
import tempfile
from uuid import uuid4

import dask.dataframe as dd
import numpy as np
import polars as pl
from dask_ml.linear_model import LinearRegression
from distributed import Client, LocalCluster
from harness import coefficients, race, table
from pyspark.ml import feature, regression
from pyspark.sql import SparkSession

import betahat as bh

NAMES = [f"x{k}" for k in range(10)]


def write(folder):
    for part in range(20):
        data, formula = table(10**6, 10)
        pl.DataFrame({**data, "y": data["y"] + np.random.default_rng(part).normal(size=10**6)}).write_parquet(
            f"{folder}/{part}.parquet"
        )
    return formula


def dask():
    loopback = {
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "worker_dashboard_address": "127.0.0.1:0",
    }
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, **loopback}
    with tempfile.TemporaryDirectory() as folder, LocalCluster(**options) as cluster, Client(cluster):
        formula, frame = write(folder), dd.read_parquet(folder)

        def peer(solver):
            both = frame[[*NAMES, "y"]].to_dask_array().compute_chunk_sizes()
            X, y = both[:, :-1], both[:, -1]
            fit = LinearRegression(solver=solver, C=1e12).fit(X, y)
            return np.append(fit.intercept_, fit.coef_)

        peers = {f"dask-ml, {solver}": lambda solver=solver: peer(solver) for solver in ("lbfgs", "newton")}
        race(
            "Dask, 20M × 10 from Parquet",
            lambda: coefficients(bh.ols(formula, frame)),
            [(2, peers)],
            lambda: frame.map_partitions(lambda part, _: part.sum(), uuid4().hex).compute(),
            1e-3,
        )


def spark():
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "4g",
    }
    settings |= {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        SparkSession.builder.master("local[*]").config(map=settings).getOrCreate() as session,
    ):
        formula, frame = write(folder), session.read.parquet(folder)

        def peer():
            vectors = feature.VectorAssembler(inputCols=NAMES, outputCol="features").transform(frame)
            fit = regression.LinearRegression(labelCol="y", solver="normal").fit(vectors)
            return np.append(fit.intercept, fit.coefficients)

        race(
            "Spark, 20M × 10 from Parquet",
            lambda: coefficients(bh.ols(formula, frame)),
            [(2, {"MLlib": peer})],
            lambda: frame.groupBy().sum().collect(),
        )


WORKLOADS = [dask, spark]
