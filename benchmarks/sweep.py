"""Generated jobs against the plain way."""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from drawn import as_source, draw_job, draw_standards, draw_table
from harness import shown
from plain import LAGS, calibrated, columns_of, matrix_of, plain_way

import betahat as bh
from betahat.sources.files.kept import forget_all

HEADER = "| seed | job | betahat | the plain way | ratio |\n| --- | --- | --- | --- | --- |"
#: Below this, a fixed cost decides the ratio and nobody waits.
NOTICEABLE = 0.02


def columns(table, *names):
    return [np.asarray(table[name]) for name in names]


def our_way(job, data):
    vcov = {"CR1": bh.Cluster("unit"), "HAC": bh.HAC(LAGS), "DK": bh.DriscollKraay(LAGS, "t")}.get(job.vcov, job.vcov)
    options = {"vcov": vcov, "weights": "w" if "weights" in job.features else None}
    options |= {"where": "w > 0.7"} if "where" in job.features else {}
    options |= {"sigma": "w"} if "sigma" in job.features else {}
    options |= {"time": "t", "panel": "unit"} if job.call == "lags" else {}
    if job.call == "groups":
        fit = bh.ols_by(job.formula, data, "unit", **options)
    elif job.call == "windows":
        span = {"halflife": job.count, "min_rows": job.count} if "halflife" in job.features else {"window": job.count}
        fit = bh.ols_rolling(job.formula, data, **span, **options)
        return fit.coef[job.count - 1 :], fit.se[job.count - 1 :]
    else:
        fit = bh.ols(job.formula, data, **options)
    if job.call == "slopes":
        table = fit.slopes("x0")
        return np.asarray(table["estimate"])[0], np.asarray(table["se"])[0]
    if job.call == "means":
        return columns(fit.means("f"), "estimate", "se")
    if job.call == "pairwise":
        estimate, se, p, high = columns(fit.pairwise("f"), "estimate", "se", "p", "high")
        return estimate, se, p, high - estimate
    return (fit.coef, fit.se, fit.chi2) if "sigma" in job.features else (fit.coef, fit.se)


def both_ways(job, data, read):
    if job.call == "calibrate":
        standards = draw_standards(job)
        return (
            lambda: columns(bh.ols(job.formula, standards).calibrate(data), "x", "se", "low", "high"),
            lambda: calibrated(job, standards, np.asarray(read()["y0"])),
        )
    if job.call != "predict":
        return lambda: our_way(job, data), lambda: plain_way(job, read())
    fit = bh.ols(job.formula, data)
    return lambda: (fit.predict(data),), lambda: (matrix_of(job, columns_of(job, read())) @ fit.coef,)


def least_time(way):
    times = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 0.3):
        forget_all()
        start = time.perf_counter()
        result = way()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure(seed):
    """The plain way's time over ours, and then the seed, the job and both times."""
    job = draw_job(seed)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        ways = both_ways(job, *as_source(job, draw_table(job, seed), Path(folder)))
        time.sleep(0.1)  # Let the previous job's BLAS threads stop spinning.
        (ours, got), (plain, expected) = map(least_time, ways)
    # The plain way keeps few digits in windows, and only counts the df of absorbed factors roughly.
    for own, other, rtol in zip(got, expected, (1e-5, 1e-3, 1e-4, 1e-4), strict=False):
        np.testing.assert_allclose(own, other, rtol, rtol * np.abs(other).max(), err_msg=f"seed {seed}, {job}")
    return plain / ours, seed, job, ours, plain


def drawn_jobs(count=120, seed=0):
    """The worst of the jobs that take us long enough to notice. Each job has a seed of its own, from this one on."""
    results = sorted(map(measure, range(seed, seed + count)))
    slow = [result for result in results if result[3] > NOTICEABLE]
    for ratio, own_seed, job, ours, plain in slow[:8]:
        print(f"| {own_seed} | {job} | {shown(ours)} | {shown(plain)} | {ratio:.2f}x |")
    median, worst = statistics.median(result[0] for result in results), results[0][0]
    print(
        f"\nOf {count} jobs from seed {seed}, the median ratio is {median:.1f}x. The worst of any size is {worst:.2f}x."
    )


WORKLOADS = [drawn_jobs]
