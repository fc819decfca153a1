"""Generated jobs against the plain way."""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from drawn import QUESTIONS, draw_job
from drawn_data import draw_source, draw_standards
from harness import shown
from plain import LAGS, columns_of, full_windows, plain_fit, plain_prediction
from plain_questions import PlainFit, calibrated

import betahat as bh
from betahat.sources.files.kept import forget_all

HEADER = "| seed | job | betahat | the plain way | ratio |\n| --- | --- | --- | --- | --- |"
#: Below this, a fixed cost decides the ratio and nobody waits.
NOTICEABLE = 0.02


def columns(table, *names):
    return [np.asarray(table[name]) for name in names]


def arguments_for(job, data):
    """Those that the calls which fit have in common."""
    by_name = not (isinstance(data, dict) and "X" in data)
    column = str if by_name else data.get
    covariances = {
        "CR1": lambda: bh.Cluster(column("firm" if job.call == "groups" else "unit")),
        "CR2": lambda: bh.Cluster(column("unit"), kind="CR2"),
        "two-way": lambda: bh.Cluster(column("unit"), column("firm")),
        "HAC": lambda: bh.HAC(LAGS),
        "DK": lambda: bh.DriscollKraay(LAGS, "t"),
    }
    given = {"formula": job.formula, "data": data} if by_name else {"X": data["X"], "y": data["y"]}
    given["vcov"] = covariances[job.vcov]() if job.vcov in covariances else job.vcov
    given |= {option: column("w") for option in ("weights", "sigma") if option in job.features}
    given |= {"where": "w > 0.7"} if "where" in job.features else {}
    given |= {"time": "t", "panel": "unit"} if job.call == "lags" else {}
    given |= {"by": column("unit")} if job.call == "groups" or "series" in job.features else {}
    return given


def our_fit(job, given):
    if job.call == "windows":
        span = {"halflife": job.count, "min_rows": job.count} if "halflife" in job.features else {"window": job.count}
        fits, full = bh.ols_rolling(**given, **span), full_windows(job)
        return fits.coef[full], fits.se[full]
    fit = bh.ols_by(**given) if job.call == "groups" else bh.ols(**given)
    return (fit.coef, fit.se, fit.chi2) if "sigma" in job.features else (fit.coef, fit.se)


def our_answer(job, data):
    fit = bh.ols(job.formula, data)
    match job.call:
        case "slopes":
            return columns(fit.slopes("x0"), "estimate", "se")
        case "means":
            return columns(fit.means("f0"), "estimate", "se")
        case "pairwise":
            estimate, se, p, high = columns(fit.pairwise("f0"), "estimate", "se", "p", "high")
            return estimate, se, p, high - estimate
        case "anova":
            return (np.asarray(fit.anova(1)["sum_sq"])[:-1],)
        case "intervals":
            return columns(fit.predict(interval="prediction"), "fit", "low", "high")
        case "influence":
            return columns(fit.influence(), "hat", "cooks_distance", f"dfbetas[{fit.names[-1]}]")
    return (fit.resid,)


def both_ways(job, data, read):
    if job.call == "calibrate":
        standards = draw_standards(job)
        return (
            lambda: columns(bh.ols(job.formula, standards).calibrate(data), "x", "se", "low", "high"),
            lambda: calibrated(job, standards, np.asarray(read()["y0"])),
        )
    if job.call in QUESTIONS:
        return lambda: our_answer(job, data), lambda: getattr(PlainFit(job, columns_of(job, read())), job.call)()
    given = arguments_for(job, data)
    if job.call == "predict":
        fit, new = bh.ols(**given), given.get("X", data)
        return lambda: (fit.predict(new),), lambda: (plain_prediction(job, columns_of(job, read()), fit.coef),)
    return lambda: our_fit(job, given), lambda: plain_fit(job, columns_of(job, read()))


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
        ways = both_ways(job, *draw_source(job, seed, Path(folder)))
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
