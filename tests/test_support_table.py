"""Every feature on every source, as docs/support.md promises."""

import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import ROOT

import betahat as bh

rng = np.random.default_rng(0)
DATA = pd.DataFrame({name: rng.integers(-400, 400, 90) / 64 for name in ("x", "z", "y", "u")})
DATA = DATA.assign(g=rng.choice(list("abc"), 90), firm=np.arange(90) % 9, t=np.arange(90), k=rng.integers(1, 4, 90))
DATA = DATA.assign(x=DATA.x.mask(DATA.t == 7), y=DATA.y + DATA.z)


def numbers(*values):
    return np.concatenate([np.ravel(np.asarray(value, float)) for value in values])


def of(fit):
    return numbers(fit.coef, fit.se, fit.nobs)


def model(formula="y ~ x + g", **options):
    return lambda data: of(bh.ols(formula, data(), **options))


def after(ask, formula="y ~ x + g", **options):
    return lambda data: numbers(*ask(bh.ols(formula, data(), **options)))


def predicted(data):
    result = bh.ols("y ~ x + g", DATA).predict(data(), "confidence")
    result = (
        result.compute()
        if hasattr(type(result), "compute")
        else result.toPandas()
        if hasattr(type(result), "toPandas")
        else result
    )
    return np.sort(np.asarray(result["high"]))


def stored(data):
    with tempfile.TemporaryDirectory() as folder:
        bh.merge([bh.ols("y ~ x + g", data())] * 2).update(data()).save(f"{folder}/m.json")
        return of(bh.load(f"{folder}/m.json"))


def algebra(data):
    big, small = bh.ols("y ~ z + g", data()), bh.ols("y ~ z", data())
    return numbers(big.test("z = 1").p, big.anova(3)["sum_sq"], big.vif()["gvif"], bh.compare(small, big).p)


FEATURES = {
    "factors and missing values": model("y ~ x * g + C(k)"),
    "`weights`, `freq`, `offset`": model(weights="t", freq="k", offset="z"),
    "`where`, and options as expressions": model("y ~ log(z) + g", where="z > 0 & g in ['b', 'c']", weights="1 / z"),
    "options as arrays": model(weights=DATA.k.to_numpy()),
    "`poly`, `bs`, `center`": model("y ~ poly(x, 2) + bs(z, df=4) + center(u)"),
    "`exact`": model(exact=True),
    "HC": model(vcov="HC5", weights="k"),
    "CR1": model(vcov=bh.Cluster("firm")),
    "CR2, CR3": model(vcov=bh.Cluster("firm", kind="CR2")),
    "Newey-West": model(vcov=bh.HAC(time="t")),
    "Driscoll-Kraay": model(vcov=bh.DriscollKraay(1, "k")),
    "`lag`, `lead`, `diff`": model("diff(y) ~ lag(x) + lead(z)", time="t"),
    "`i`": model("y ~ i(k, x, ref=1)", vcov=bh.Cluster("g:firm")),
    "slopes by level": model("y ~ x | firm[t] + g", vcov=bh.Cluster("firm")),
    "one absorbed factor": model("y ~ x + g | firm", vcov="HC1"),
    "several absorbed factors": model("y ~ x | g + firm", vcov=bh.Cluster("firm")),
    "absorbed factors with HC3, `reset`, `wild_bootstrap`": after(
        lambda fit: (fit.se, fit.reset().p, fit.wild_bootstrap("x = 0", cluster="firm", draws=99).p),
        "y ~ x | k + firm",
        vcov="HC3",
    ),
    "absorbed factors with CR2, `check`, `project`": after(
        lambda fit: (fit.p, fit.check()["p"], fit.project(DATA.u.to_numpy())),
        "y ~ x | g + firm",
        vcov=bh.Cluster("firm", kind="CR2"),
    ),
    "several responses": model("y + x ~ z + g"),
    "`ols_by`": lambda data: of(bh.ols_by("y ~ x", data(), "g", vcov=bh.Cluster("firm"))),
    "`ols_by` with absorbed factors and several responses": lambda data: of(
        bh.ols_by("y + u ~ x | k", data(), "g", vcov="HC3")
    ),
    "`fits.fitted`, `fits.resid`": lambda data: numbers((fits := bh.ols_by("y ~ x", data(), "g")).fitted, fits.resid),
    "`ols_rolling` with `halflife`": lambda data: of(bh.ols_rolling("y ~ x", data(), halflife=9, time="t", by="g")),
    "`ols_rolling`": lambda data: of(bh.ols_rolling("y ~ x", data(), 9, time="t", by="g")),
    "`predict`": predicted,
    "`update`, `merge`, `save`": stored,
    "`test`, `anova`, `vif`, `compare`": algebra,
    "`explain`, `calibrate`": after(
        lambda fit: (fit.calibrate(1.0).low, "normal equations" in fit.explain().text()), "y ~ z"
    ),
    "`sigma`": model(sigma="k"),
    "`means`, `pairwise` on the grid": after(lambda fit: (fit.means("g")["se"], fit.pairwise("g")["p"])),
    "`slopes`, `means` over the data": after(
        lambda fit: (fit.slopes("x", by="k")["se"], fit.means("g", over="data")["se"]), "y ~ g * x + x^2"
    ),
    "`estimate` of nonlinear functions, `test` of whole terms": after(
        lambda fit: (fit.estimate("x / Intercept").se, fit.test("g").p), "y ~ x + g"
    ),
    "`calibrate` on a curve or of a table, `detection_limits`": after(
        lambda fit: (fit.calibrate({"y": [1.0, 1.1]})["x"], fit.detection_limits().lod), "y ~ exp(x / 9)"
    ),
    "`means`, `pairwise` of an absorbed column": after(
        lambda fit: (fit.means("g")["se"], fit.pairwise("g")["p"]), "y ~ x | g"
    ),
    "`model_matrix`, `predict` of the fitted rows": after(
        lambda fit: (fit.model_matrix(), fit.predict(interval="confidence"))
    ),
    "`with_vcov`": after(lambda fit: [fit.with_vcov(bh.Cluster("firm")).se]),
    "`white`": after(lambda fit: [fit.white().p]),
    "`reset`, `breusch_pagan`, `press`": after(lambda fit: (fit.reset().p, fit.breusch_pagan().p, fit.press())),
    "`wild_bootstrap`": after(lambda fit: [fit.wild_bootstrap("x = 0", draws=99).p], vcov=bh.Cluster("firm")),
    "`fitted`, `resid`, `augment`": after(lambda fit: (fit.fitted, fit.resid, fit.augment()["x"])),
    "`project`, `hat_matrix`": after(lambda fit: (fit.project(DATA.u.to_numpy()), fit.hat_matrix())),
    "`influence`": after(lambda fit: [fit.influence()]),
    "`check`": after(lambda fit: [fit.check()["p"]]),
    "`plot`": after(lambda fit: [axes.get_ylim() for axes in fit.plot("residuals").axes]),
}
LINES = [
    line.strip("| ").split(" | ")
    for line in (ROOT / "docs" / "support.md").read_text().splitlines()
    if line.startswith("|")
]
PROMISED = {line[0]: dict(zip(LINES[0][1:], line[1:], strict=True)) for line in LINES[2:]}
on_cluster = pytest.mark.xdist_group("clusters")


@pytest.fixture(
    scope="module",
    params=[
        "polars",
        "arrow",
        "dict",
        "csv",
        "parquet",
        "xlsx",
        "ndjson",
        "lazy",
        "list",
        "iterator",
        pytest.param("dask", marks=on_cluster),
        pytest.param("spark", marks=on_cluster),
    ],
)
def source(request, tmp_path_factory):
    """The table's column for a source, and a function that makes it."""
    kind, frame, pieces = request.param, pl.from_pandas(DATA), [DATA[:40], DATA[40:]]
    path = tmp_path_factory.mktemp("data") / f"data.{kind}"
    if kind in ("csv", "parquet", "ndjson", "xlsx"):
        DATA.to_excel(path, index=False) if kind == "xlsx" else getattr(frame, f"write_{kind}")(path)
        return "files", lambda: path
    if kind == "dask":
        import dask.dataframe as dd

        request.getfixturevalue("client")
        return "cluster", lambda: dd.from_pandas(DATA, npartitions=3)
    if kind == "spark":
        spread = request.getfixturevalue("spark").createDataFrame(DATA)
        return "cluster", lambda: spread
    return {
        "polars": ("memory", lambda: frame),
        "arrow": ("memory", frame.to_arrow),
        "dict": ("memory", lambda: DATA.to_dict("list")),
        "lazy": ("files", frame.lazy),
        "list": ("files", lambda: pieces),
        "iterator": ("one-shot", lambda: iter(pieces)),
    }[kind]


@pytest.mark.parametrize("feature", PROMISED)
def test_each_cell_agrees_or_is_refused(feature, source):
    column, make = source
    if PROMISED[feature][column] == "yes":
        np.testing.assert_allclose(FEATURES[feature](make), FEATURES[feature](lambda: DATA), rtol=1e-10, atol=1e-13)
    else:
        with pytest.raises(bh.UsageError, match="not available on" if column == "cluster" else "data="):
            FEATURES[feature](make)


def test_the_table_is_whole_and_a_report_always_works(source, tmp_path):
    assert set(PROMISED) == set(FEATURES)
    bh.ols("y ~ x", source[1]()).report(tmp_path / "page.html")
    assert ("Not shown" in (tmp_path / "page.html").read_text()) == (source[0] in ("one-shot", "cluster"))
