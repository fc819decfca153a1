"""The model file: versioned JSON that holds the formula, its state and the moments, and no rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.algebra.moments import Layout, Moments
from betahat.algebra.solution import Solution
from betahat.design.design import Design
from betahat.inference.estimates import Estimates
from betahat.kernels.eliminate import PIVOT, REPORTED
from betahat.model.absorb.effects import Effects
from betahat.model.absorber import NOTHING, Absorber
from betahat.model.group_moments import Groups, by_group
from betahat.model.model import Model, solved_within
from betahat.storage.envelope import Saved, reporting_damage, write_content
from betahat.storage.migration import migrated
from betahat.storage.parts import design_of, levels_of, moments_of, origin_of, plain_design, plain_moments, plain_origin
from betahat.storage.plain import Plain, array_of, doubles_of, plain_doubles, require
from betahat.storage.saved_covariances import covariance_in, plain_covariance
from betahat.storage.saved_effects import effects_of, plain_effects


def write(fit: Estimates, path: Any) -> None:
    write_content(content_of(fit), path)


def content_of(fit: Estimates) -> Plain:
    from betahat.inference.margins.settings import means_to_save

    model, solution = fit.model, fit.model.solution
    return {
        **plain_sums(model.design, model.moments, model.absorber),
        "solution": {"rows": plain_doubles(solution.rows), "report": solution.report.tolist()}
        if model.refined
        else None,
        "covariance": plain_covariance(fit.covariance, model),
        "origin": plain_origin(fit.origin._replace(means=means_to_save(fit))),
    }


def plain_sums(design: Design, moments: Moments, absorber: Absorber) -> Plain:
    """All that solving needs."""
    absorbed = plain_effects(absorber) if isinstance(absorber, Effects) else None
    return {"design": plain_design(design), "moments": plain_moments(moments), "absorbed": absorbed}


def sums_of(content: Plain, groups: Groups | None = None) -> tuple[Design, Moments, Absorber]:
    design, levels = design_of(content["design"]), tuple(map(levels_of, content["moments"]["levels"]))
    require(len(levels) == len(design.factors), "the levels are wrong")
    design.refuse_too_wide(levels)
    absorber, layout = NOTHING, design.layout
    if design.formula.absorbed:
        absorber = effects = effects_of(content["absorbed"], design, levels, groups)
        layout = Layout.dense(len(effects.slopes.numeric) + 1)
    layout, count = (by_group(layout), len(groups.keys)) if groups else (layout, 0)
    foldable = 1 if absorber else len(design.formula.responses)
    return design, moments_of(content["moments"], layout, levels, count, foldable), absorber


def estimates_in(saved: Saved) -> Estimates:
    with reporting_damage(saved.name), np.errstate(all="ignore"):
        content = migrated(saved.version, saved.content)
        model = _model(content)
        means = {name: float(array_of(mean)) for name, mean in content["origin"].get("means", {}).items()}
        origin = origin_of(content["origin"])._replace(means=means)
        return Estimates(model, covariance_in(content["covariance"], model), origin)


def _model(content: Plain) -> Model:
    design, moments, absorber = sums_of(content)
    require(len(design.formula.responses) == 1, "its columns are wrong")
    model = solved_within(design, moments, absorber)
    if kept := content["solution"]:
        side = model.coding.width + 1
        rows, report = doubles_of(kept["rows"], side, side), array_of(kept["report"], REPORTED, side)
        model = replace(model, solution=Solution(rows, report, side - 1, model.solution.scaling), refined=True)
    solution = model.solution
    # All the rows of a large factor's solution would take far more memory than the model does.
    rows = solution.rows if model.refined else solution.rows[-1:]
    finite = np.isfinite(rows.hi).all() and np.isfinite(solution.report).all()
    require(finite and (solution.report[PIVOT] >= 0).all(), "its sums are wrong")
    return model
