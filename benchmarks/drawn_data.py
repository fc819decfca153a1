"""The rows of a drawn job, and the source that holds them."""

import gzip
from functools import partial

import duckdb
import numpy as np
import polars as pl
from polars_readstat import scan_readstat
from scipy import sparse

import betahat as bh

#: How to write each dialect, and what a reader must be told.
CSV_OPTIONS = {
    "quoted": ({"quote_style": "always"}, {"null_values": ""}),
    "tabs": ({"separator": "\t"}, {"separator": "\t"}),
    "decimal commas": ({"separator": ";", "decimal_comma": True},) * 2,
    "Windows": ({"line_terminator": "\r\n", "include_bom": True}, {}),
    "NA": ({"null_value": "NA"}, {"null_values": "NA"}),
}
REGIONS = 12


def draw_standards(job):
    x = np.linspace(1, 10, 30)
    curve = 3 * x - x**2 / 12 if "quadratic" in job.features else 2 * x
    return {"x0": x, "y0": curve + np.random.default_rng(0).normal(0, 0.1, len(x))}


def _words(pattern, codes):
    return pl.Series([pattern.format(k) for k in range(codes.max() + 1)])[codes]


def _draw_table(job, rng):
    rows = job.rows
    if job.call == "calibrate":
        return pl.DataFrame({"y0": rng.uniform(4, 19, rows).round(5)})
    table = {name: rng.standard_normal(rows).round(5) for name in job.numbers}
    signal = sum(table.values())
    table["w"] = rng.uniform(0.5, 2, rows).round(3)
    if job.is_panel:
        table["unit"], table["t"] = np.divmod(np.arange(rows), rows // job.units)
        signal = signal + np.sin(table["unit"]) + table["t"] * job.units / rows
    elif job.units:
        table["unit"] = rng.integers(0, job.units, rows)
    table |= {"firm": rng.integers(0, job.firms, rows)} if job.firms else {}
    table |= {"region": rng.integers(0, REGIONS, rows)} if "regions" in job.features else {}
    table |= {name: (signal + rng.standard_normal(rows)).round(5) for name in job.responses}
    table |= {name: _words("level {:03}", rng.integers(0, job.levels, rows)) for name in job.labels}
    for name in ["x0"] if "missing" in job.features else job.responses if "gaps" in job.features else []:
        table[name] = pl.Series(np.where(rng.random(rows) > 0.03, table[name], np.nan), nan_to_null=True)
    if "text ids" in job.features:
        table |= {name: _words(name + " {:07}", table[name]) for name in ("unit", "firm", "region") if name in table}
    if "dates" in job.features:
        table["t"] = np.datetime64("2020-01-01") + table["t"]
    frame = pl.DataFrame(table)
    if "sorted" in job.features:
        return frame.sort("unit", maintain_order=True) if job.units else frame
    return frame[rng.permutation(rows)] if job.call == "absorbed" else frame


def _draw_sparse(job, rng):
    X = sparse.random_array((job.rows, job.width), density=job.count / job.width, format=job.source, rng=rng)
    y = X @ rng.standard_normal(job.width) + rng.standard_normal(job.rows)
    return {"X": X, "y": y, "unit": rng.integers(0, job.units or 1, job.rows)}


def _in_memory(job, frame):
    if job.source == "matrix":
        X = frame[job.numbers].to_numpy(order="fortran" if job.dialect == "F" else "c")
        y = frame[job.responses].to_numpy() if job.call == "responses" else frame["y0"].to_numpy()
        others = {column.name: column.to_numpy() for column in frame.drop(*job.numbers, *job.responses)}
        return {"X": X.astype(np.float32) if job.dialect == "float32" else X, "y": y, **others}
    if job.source == "arrays":
        return {column.name: column.to_numpy() for column in frame}
    return {"polars": frame.clone, "pandas": frame.to_pandas, "arrow": frame.to_arrow}[job.source]()


def _in_files(job, frame, folder):
    writing, reading = CSV_OPTIONS.get(job.dialect, ({}, {}))
    if "dates" in job.features:
        reading = reading | {"schema_overrides": {"t": pl.Date}}
    if job.source == "folder":
        for k, part in enumerate(frame.iter_slices(-(-job.rows // job.parts))):
            getattr(part, f"write_{job.dialect}")(folder / f"part-{k:03}.{job.dialect}")
        read = partial(pl.read_csv, **reading) if job.dialect == "csv" else pl.read_parquet
        return folder, partial(read, folder / "*")
    frame.write_csv(path := folder / "data.csv", **writing)
    if job.dialect == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return path, partial(pl.read_csv, path, **reading)


def draw_source(job, seed, folder):
    """What betahat is given, and a function that reads it as someone would who knows what it is."""
    rng = np.random.default_rng(seed)
    if job.source in ("csr", "csc"):
        data = _draw_sparse(job, rng)
        return data, lambda: data
    frame, path = _draw_table(job, rng), folder / "data"
    match job.source:
        case "csv" | "folder":
            return _in_files(job, frame, folder)
        case "parquet" | "lazy":
            frame.write_parquet(path)
            return pl.scan_parquet(path) if job.source == "lazy" else path, partial(pl.read_parquet, path)
        case "feather":
            frame.write_ipc(path, compression="lz4")
            return path, partial(pl.read_ipc, path)
        case "jsonl":
            frame.write_ndjson(path)
            return path, partial(pl.read_ndjson, path)
        case "stata":
            frame.to_pandas().to_stata(path := folder / "data.dta", write_index=False, version=118)
            return path, lambda: scan_readstat(str(path)).collect()
        case "duckdb":
            connection, sql = duckdb.connect(), "SELECT * FROM rows"
            connection.from_arrow(frame.to_arrow()).create("rows")
            return bh.Query(sql, connection), lambda: connection.sql(sql).pl()
    data = _in_memory(job, frame)
    return data, (lambda: pl.from_arrow(data)) if job.source == "arrow" else lambda: data
