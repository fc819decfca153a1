"""The HTML report: what it holds, and how a real browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from support import ROOT, quietly

import betahat as bh

PENGUINS = ROOT / "examples" / "penguins.csv"
NAME = "<b>$x_1 & 5%"
# The report allows no scripts, so another page holds it in a frame of each width, and measures it.
PROBE = """<!doctype html><meta charset="utf-8"><pre></pre>
<iframe src="report.html" width="1200"></iframe><iframe src="report.html" width="360"></iframe>
<script>onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: [...page.images].map(image => [image.naturalWidth, image.width]),
    fractions: [...page.querySelectorAll("mfrac")].map(({children: [top, bottom]}) =>
      bottom.getBoundingClientRect().top - top.getBoundingClientRect().top),
    bars: [...page.querySelectorAll("mover")].filter(each => each.textContent.endsWith("¯")).map(each =>
      each.querySelector("mi").getBoundingClientRect().top - each.querySelector("mo").getBoundingClientRect().bottom),
    links: [...page.links].map(link => page.querySelector(link.hash + " h2").textContent),
    bold: page.querySelectorAll("b").length,
    text: page.body.innerText,
  })))</script>"""


def report(fit, folder, **options):
    fit.report(folder / "report.html", **options)
    return (folder / "report.html").read_text("utf-8")


def measured_in_chromium(folder):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    (folder / "probe.html").write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (folder / "probe.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown, re.DOTALL)[1]))


def test_in_chromium_at_desktop_and_phone_widths(tmp_path):
    fit = bh.ols(f"y ~ `{NAME}`", {NAME: [0, 1, 2, 3, 4, 5, 6, 7], "y": [0, 1, 3, 2, 5, 4, 8, 7]})
    report(fit, tmp_path)
    for view in measured_in_chromium(tmp_path):
        assert view["overflow"] == 0
        assert len(view["images"]) == 7
        assert all(natural >= shown >= 280 for natural, shown in view["images"])
        assert view["fractions"]
        assert min(view["fractions"]) > 5
        assert min(view["bars"]) >= 1
        assert view["links"] == ["Findings", "Summary", "Checks", "ANOVA", "Plots", "Derivation"]
        assert view["bold"] == 0
        assert NAME in view["text"]
        assert "Not shown" not in view["text"]


def test_the_page_refers_to_nothing_outside_itself(tmp_path):
    page = report(bh.ols("body_mass_g ~ flipper_length_mm + species", PENGUINS), tmp_path, level=0.9)
    targets = re.findall(r'(?:src|href)="([^"]*)', page)
    assert sum(target.startswith("data:image/png;base64,iVBOR") for target in targets) == 1 + 1 + 4 + 1 + 3 + 2
    assert all(target.startswith(("data:", "#")) for target in targets)
    assert not re.search(r"<script|<link|url\(|@import", page)
    assert "90% low" in page
    assert "Not shown" not in page


def test_a_fit_without_rows_says_what_it_cannot_show(tmp_path):
    data = pd.read_csv(PENGUINS)
    fit = bh.ols("body_mass_g ~ flipper_length_mm", iter([data]))
    page = report(fit, tmp_path)
    assert page.count("<img") == 1
    assert "Not shown. This needs the fitted rows" in page
    assert report(fit, tmp_path, data=data).count("<img") >= 6


@pytest.mark.parametrize(
    ("X", "y"), [([1, 2], [1, 5]), ([1, 2, 3], [4, 4, 4]), ([[1, 2], [2, 4], [3, 6], [5, 10]], [1, 3, 2, 6])]
)
def test_degenerate_fits_get_a_page_with_their_notes(tmp_path, X, y):
    fit = quietly(bh.ols, X=X, y=y)
    assert html.escape(fit.notes[0]) in report(fit, tmp_path)


def test_changed_data_are_an_error_and_leave_the_earlier_page(tmp_path):
    y = np.array([0.0, 1, 3, 2])
    fit = bh.ols(X=[0, 1, 2, 3], y=y)
    before, y[0] = report(fit, tmp_path), 9
    with pytest.raises(bh.DataError, match="have changed"):
        report(fit, tmp_path)
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == [before]


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(bh.DataError, match="Cannot write"):
        report(bh.ols(X=[0, 1, 2], y=[0, 1, 3]), tmp_path / "absent")


@pytest.mark.parametrize("folder", ["private", "Doe, Jane's/St. private v1.2"])
def test_the_page_names_a_file_without_its_folder(tmp_path, folder):
    path = tmp_path / folder / "my data.csv"
    path.parent.mkdir(parents=True)
    path.write_text("Rates in m/s\n\nx,y\n0,0\n1,1\n2,3\n3,2\n")
    fit = bh.ols("y ~ x", path)
    fit.save(tmp_path / "model.json")
    pages = [report(fit, tmp_path), report(bh.load(tmp_path / "model.json"), tmp_path)]
    assert "private" not in (tmp_path / "model.json").read_text()
    path.unlink()
    for page in *pages, report(fit, tmp_path):
        assert "my data.csv" in page
        assert "private" not in page and tmp_path.name not in page


def test_the_page_opens_with_findings_and_puts_a_failed_check_beside_its_plot(tmp_path):
    x = np.arange(40.0)
    data = pd.DataFrame({"x": x, "y": (x - 10) ** 2 + np.resize([3, -3, 0], 40)})
    opening, rest = report(bh.ols("y ~ x", data), tmp_path).split('<section id="summary">')
    slope = np.polyfit(x, data.y, 1)[0]
    assert f"Where x is one unit larger, y is {slope:.1f} higher" in opening and "the mean curves" in opening
    failed = rest.split('<div class="check')[1]
    assert "Right mean: needs attention" in failed and "the mean curves" in failed
    assert 'alt="Residuals against fitted values"' in failed


def test_files_of_one_name_keep_the_folder_that_tells_them_apart(tmp_path):
    for folder in "north", "south":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "data.csv").write_text("A title\n\nx,y\n0,0\n1,1\n2,3\n")
    notes = " ".join(bh.ols("y ~ x", tmp_path / "*" / "data.csv").notes)
    assert os.path.join("north", "data.csv") in notes and tmp_path.name not in notes
