"""Dependencies that hold to as many digits as float32 or a saved file keeps, though the columns claim more.

A design that is ill-conditioned by construction loses digits a few at a time, from each power of x to the next, or
loses them to a distant origin. Rounding shows as a sudden drop, among columns that do not share their inputs.
"""

import math
from collections.abc import Iterator

import numpy as np

from betahat.algebra.solution import Solution
from betahat.kernels.eliminate import SAVED_DIGITS
from betahat.model.model import Model
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record

#: What six or seven digits leave of a dependency, relative to its terms.
ROUNDED = 2e-6
#: The residual is this much smaller, for its terms, than that of any column in it.
_SUDDEN = 1e-3
#: A term is part of a dependency if it varies by this many times the residual.
_MATTERS = 30.0
#: A column that varies by less than this share of its size is far from 0, as years and timestamps are.
_FAR = 1 / 16
#: Earlier columns explain a column well if they leave less than this share of it.
_EXPLAINED = 0.05
#: With fewer spare rows, a column comes this close to the others by chance.
_FEWEST_DF = 3


@record(frozen=True)
class NearDependency:
    column: int
    #: The earlier columns that it nearly is a sum of.
    used: Integers
    digits: int


def may_be_near(solution: Solution) -> bool:
    """A quick test. In a near dependency, some column is almost all explained by the others."""
    return solution.amplification * ROUNDED > 1


def near_dependencies(model: Model) -> Iterator[NearDependency]:
    solution, terms = model.solution, model.solution.terms
    if model.df_resid < _FEWEST_DF or not may_be_near(solution):
        return
    multiples, lengths = np.abs(solution.rows.hi[:terms, :terms]), solution.lengths[:terms]
    residuals, spreads, sizes = np.sqrt(solution.pivots), _spreads(model), multiples @ lengths
    with np.errstate(all="ignore"):
        left = residuals / (multiples @ spreads)
    # Only an exact fit keeps a column that is closer still, and it has a note of its own.
    close = (residuals < ROUNDED * sizes) & (residuals > SAVED_DIGITS * sizes)
    for i in np.flatnonzero(close & (left < _SUDDEN)):
        varying = np.flatnonzero(multiples[i] * spreads > _MATTERS * residuals[i])
        earlier = varying[varying < i]
        if i not in varying or not len(earlier) or left[i] > _SUDDEN * left[earlier].min():
            continue
        # Far from 0, a column is close to a line in its square, as the end of an event is to its start.
        if (spreads < _FAR * lengths)[varying].all() and (len(earlier) < 2 or left[earlier].min() < _EXPLAINED):
            continue
        if _may_be_rounded_apart(model, varying):
            used = np.flatnonzero(multiples[i, :i] * lengths[:i] > _MATTERS * residuals[i])
            digits = -math.log10(residuals[i] / (multiples[i] * lengths).max())
            yield NearDependency(int(i), used, round(digits))


def _spreads(model: Model) -> Floats:
    """Each column's length about its mean, or about 0 in a model without an intercept."""
    coding = model.coding
    if model.design.formula.absorbed or not model.design.formula.intercept:
        return model.solution.lengths[: coding.width]
    gram, ones, columns = coding.system(model.moments).gram, coding.intercept_first[0], np.arange(coding.width)
    sums = gram[ones, : coding.width]
    squares = gram[columns, columns] - sums * sums / gram[ones, ones]
    return np.sqrt(np.abs(squares.hi))


def _may_be_rounded_apart(model: Model, columns: Integers) -> bool:
    """Not if they are all whole numbers, nor if some are computed from the same data."""
    from betahat.design.kinship import inputs_of

    noise = model.coding.system(model.moments).noise[columns]
    if (noise[:, 0] < 1e-20).all() and not noise[:, 1].any():
        return False
    inputs = inputs_of(model.design)
    sets = [inputs[numeric] for numeric in set(model.coding.numeric[columns].tolist())]
    return sum(map(len, sets)) == len(frozenset().union(*sets))
