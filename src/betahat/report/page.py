"""One HTML page about a fit, which holds its own styles and images and runs no scripts."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from typing import Any, TypeVar

from betahat import __version__
from betahat.formula.functions import columns_in
from betahat.inference.checks import Check, checks
from betahat.inference.estimates import Estimates
from betahat.inference.margins.settings import inputs_of, is_categorical
from betahat.report.explain.derivation import derivation
from betahat.report.findings import found, needing_attention
from betahat.report.plots.canvas import Plot, shortened
from betahat.report.plots.check_plots import lag_plot, overlap_plot
from betahat.report.plots.kinds import plot
from betahat.report.summary import summary
from betahat.report.verdicts import CAUTION, anova_blocks, check_statistics
from betahat.support.atomic import replacing
from betahat.support.errors import BetahatError, ChangedDataError, DataError
from betahat.support.markup.document import Bullets, Element, Heading, Paragraph
from betahat.support.markup.html import as_html

Made = TypeVar("Made")

_DPI = 160
_MOST_EFFECTS = 6
_PLOTS = {
    "fit": "The fit",
    "coefficients": "Estimates and intervals",
    "partial": "Partial regression",
}
#: The assumption that each panel of the residual plot bears on.
_RESIDUAL_PANELS = ("right mean", "normal errors", "constant variance", "no outliers")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { max-width: 56rem; margin: 0 auto; padding: 1rem; font: 16px/1.5 system-ui, sans-serif;
  color: #1d2329; background: #fff; overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; line-height: 1.3; margin-bottom: 0.4rem; }
h2 { font-size: 1.25rem; margin: 2.2rem 0 0.6rem; border-bottom: 1px solid #d0d5db; }
h3, h4 { font-size: 1rem; margin: 1.5rem 0 0.4rem; }
nav { display: flex; flex-wrap: wrap; gap: 0 1.1rem; }
a { color: #0062a0; }
ul { padding-left: 1.2rem; }
table { display: block; max-width: 100%; overflow-x: auto; margin: 0.8rem 0; border-collapse: collapse;
  font-size: 0.93rem; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: 0.2rem 0.6rem; white-space: nowrap; }
td:first-child { white-space: normal; }
th { border-bottom: 1px solid #1d2329; }
tbody tr:nth-child(even) { background: #1d23290d; }
/* A shadow shows that more lies to the right; white that scrolls with the content covers it at the end. */
table, .equation { background: linear-gradient(#fff, #fff) right / 1rem 100% no-repeat local,
  linear-gradient(to left, #1d232955, #1d232900) right / 0.8rem 100% no-repeat; }
math { font-size: 1.1em; }
.check { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(19rem, 100%), 1fr)); gap: 0 1.5rem;
  margin: 1rem 0; padding-left: 0.8rem; border-left: 4px solid #d0d5db; }
.check h3 { margin-top: 0.2rem; }
.check img { width: 100%; align-self: start; }
.failed { border-color: #d55e00; }
figure { margin: 0; }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); gap: 1rem; }
.panels img { width: 100%; }
.panels img:only-child { grid-column: 1 / -1; max-width: 42rem; }
figcaption, footer, .absent { color: #55606b; font-size: 0.9rem; }
footer { margin-top: 2.5rem; }
@media (max-width: 30rem) { table { font-size: 0.82rem; } th, td { padding: 0.2rem 0.35rem; } }
@media print { nav { display: none; } img, tr { break-inside: avoid; } h2, h3, h4 { break-after: avoid; } }
"""


def write_page(fit: Estimates, path: Any, level: float = 0.95) -> None:
    # The file is opened first, so that a bad path is reported before the passes over the rows.
    with replacing(path) as file:
        file.write(page(fit, level).encode("utf-8", "replace"))


def page(fit: Estimates, level: float = 0.95) -> str:
    results = _attempted(lambda: checks(fit))
    sections = {
        "Findings": _findings(fit, level, None if isinstance(results, BetahatError) else results),
        "Summary": as_html(_below_heading(summary(fit, level).blocks)),
        "Checks": _absent(results)
        if isinstance(results, BetahatError)
        else _or_why_not(partial(_checks, fit, level, results)),
        "ANOVA": _or_why_not(lambda: as_html(anova_blocks(fit))),
        "Plots": "\n".join(_plot_section(fit, kind, level) for kind in _kinds(fit)) + _effects(fit, level),
        "Derivation": _or_why_not(lambda: derivation(fit).html()),
    }
    title = escape(f"Least squares: {shortened(fit.formula, 200)}")
    links = "".join(f'<a href="#{name.lower()}">{name}</a>' for name in sections)
    body = "\n".join(
        f'<section id="{name.lower()}"><h2>{name}</h2>\n{content}</section>' for name, content in sections.items()
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title>
<style>{_STYLE}</style>
</head>
<body>
<header><h1>{title}</h1><nav>{links}</nav></header>
<main>{body}</main>
<footer>Made with betahat {__version__}.</footer>
</body>
</html>
"""


def _attempted(make: Callable[[], Made]) -> Made | BetahatError:
    try:
        return make()
    except ChangedDataError:
        # Other rows than the fitted ones are the caller's mistake, not a limit of this model.
        raise
    except BetahatError as error:
        return error


def _absent(error: BetahatError) -> str:
    # A reader's own error may say where the file lay, which is no business of those whom the page is passed to.
    reason = "The fitted rows could not be read again." if isinstance(error, DataError) else str(error)
    return f'<p class="absent">Not shown. {escape(reason)}</p>'


def _or_why_not(make: Callable[[], str]) -> str:
    made = _attempted(make)
    return _absent(made) if isinstance(made, BetahatError) else made


def _findings(fit: Estimates, level: float, results: list[Check] | None) -> str:
    caution = Paragraph("These describe the rows at hand, and do not by themselves show a cause.")
    return (
        f"<h3>What was found</h3>{as_html([Bullets(found(fit, level)), caution])}"
        f"<h3>What needs attention</h3>{as_html([Bullets(needing_attention(fit, results))])}"
    )


def _images(drawn: Plot) -> list[str]:
    return [
        f'<img alt="{escape(title)}" src="data:image/png;base64,{b64encode(png).decode()}">'
        for title, png in drawn.panel_images(_DPI)
    ]


def _verdict(results: Sequence[Check], image: str) -> str:
    """The tests of one assumption, beside the plot that shows it."""
    failed = any(check.flagged for check in results)
    tests: dict[str, list[str]] = {}
    for check in results:
        tests.setdefault(check.meaning, []).append(check.result.name)
    lines = [f"{' and '.join(names)}: {meaning}" for meaning, names in tests.items()]
    title = results[0].assumption.capitalize() + (": needs attention" if failed else "")
    words = f"<div><h3>{escape(title)}</h3>{as_html([Paragraph(line) for line in lines])}</div>"
    return f'<div class="check{" failed" if failed else ""}">{words}{image}</div>'


def _checks(fit: Estimates, level: float, results: list[Check]) -> str:
    by_assumption: dict[str, list[Check]] = {}
    for check in results:
        by_assumption.setdefault(check.assumption, []).append(check)
    failed = {check.assumption for check in results if check.flagged}
    residuals = plot(fit, "residuals", level)
    images = dict(zip(_RESIDUAL_PANELS, _images(residuals), strict=True))
    if "independent errors" in failed:
        (images["independent errors"],) = _images(lag_plot(fit, level))
    if "distinct predictors" in failed:
        (images["distinct predictors"],) = _images(overlap_plot(fit))
    order = sorted(by_assumption, key=lambda assumption: assumption not in failed)
    verdicts = "\n".join(_verdict(by_assumption[each], images.get(each, "")) for each in order)
    notes = f'<p class="absent">{escape(residuals.caption)} {CAUTION}</p>'
    return as_html([check_statistics(results)]) + verdicts + notes


def _below_heading(blocks: Sequence[Element]) -> Sequence[Element]:
    """The page gives each section a heading of its own."""
    return blocks[1:] if isinstance(blocks[0], Heading) else blocks


def _kinds(fit: Estimates) -> list[str]:
    """With one slope, partial regression would only repeat the fit."""
    return [kind for kind in _PLOTS if kind != "partial" or fit.df_model > 1]


def _effect_terms(fit: Estimates) -> list[list[str]]:
    """Each pair of predictors that interact, a numeric one first, and each other predictor alone."""
    inputs = inputs_of(fit)
    used = ([name for name in inputs if name in columns_in(*term)] for term in fit.model.design.formula.terms)
    pairs = dict.fromkeys(tuple(names) for names in used if len(names) == 2)
    alone = [[name] for name in inputs if not any(name in pair for pair in pairs)]
    return [*(sorted(pair, key=partial(is_categorical, fit)) for pair in pairs), *alone]


def _effects(fit: Estimates, level: float) -> str:
    """With one predictor, they would only repeat the fit."""
    if len(inputs_of(fit)) < 2:
        return ""
    terms = _effect_terms(fit)
    made = [_attempted(partial(plot, fit, "effect", level, each)) for each in terms[:_MOST_EFFECTS]]
    figures = "".join(_figure(each) for each in made if isinstance(each, Plot))
    reasons = dict.fromkeys(_absent(each) for each in made if isinstance(each, BetahatError))
    more = f'<p class="absent">These are the first {len(made)} of {len(terms):,}.</p>' if len(made) < len(terms) else ""
    return f'\n<h3>Effects</h3>\n<div class="panels">{figures}</div>{"".join(reasons)}{more}'


def _figure(drawn: Plot) -> str:
    caption = f"<figcaption>{escape(drawn.caption)}</figcaption>"
    return f'<figure><div class="panels">{"".join(_images(drawn))}</div>{caption}</figure>'


def _plot_section(fit: Estimates, kind: str, level: float) -> str:
    return f"<h3>{_PLOTS[kind]}</h3>\n{_or_why_not(lambda: _figure(plot(fit, kind, level)))}"
