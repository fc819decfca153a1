"""Slopes by level, `| id[t]`.

Within each level, a slope's variable is made orthogonal to the constant and to the factor's earlier slopes, and scaled
to a weighted mean square of 1. That is a row's *loading*. A trend's effects multiply the loadings as a factor's own
multiply ones, so the two are solved for alike, and the size of a time costs no digits.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from betahat.design.expressions import Evaluator
from betahat.formula.syntax import Node
from betahat.kernels import run_loops as kernels
from betahat.kernels.double import Doubles
from betahat.sources.base import Batch
from betahat.support.arrays import Codes, Floats, Integers, Mask
from betahat.support.classes import record

#: What is left of a variable in a level is rounding below this share of its spread there, or of its size.
_OF_SPREAD, _OF_SIZE = 1e-11, 2.0**-51


@record(frozen=True, eq=False)
class Trend:
    """The arrays have an entry for each level of the factor."""

    factor: int
    variable: Node
    #: One of the level's own values. Differences from it are divided by 2 to the power `unit`.
    anchors: Floats
    unit: int
    #: The multiples of 1, and of each earlier loading of the factor, that are taken from those differences.
    multiples: list[Doubles]
    #: 0 where the level's rows cannot tell a slope, because nothing larger than `limits` is left.
    scales: Floats
    limits: Floats

    def of_levels(self, picks: Integers) -> "Trend":
        arrays = {name: getattr(self, name)[picks] for name in ("anchors", "scales", "limits")}
        return replace(self, multiples=[each[picks] for each in self.multiples], **arrays)

    def left(self, values: Doubles, codes: Codes, earlier: Sequence[Doubles]) -> Doubles:
        left = (values - self.anchors[codes]).scaled(-self.unit) - self.multiples[0][codes]
        for multiples, loadings in zip(self.multiples[1:], earlier, strict=True):
            left = left - multiples[codes] * loadings
        return left


def values_of(variables: Sequence[Node], batch: Batch) -> list[Doubles]:
    evaluator = Evaluator(batch, {})
    return [evaluator.value(variable).number for variable in variables]


def loadings_of(trends: Sequence[Trend], batch: Batch, codes: Sequence[Codes]) -> tuple[list[Doubles], Mask]:
    """Also the rows that would need a slope which their level cannot tell. `codes` are each factor's."""
    loadings: list[Doubles] = []
    unknown = np.zeros(batch.length, bool)
    for trend, values in zip(trends, values_of([trend.variable for trend in trends], batch), strict=True):
        own = codes[trend.factor]
        earlier = [each for each, other in zip(loadings, trends, strict=False) if other.factor == trend.factor]
        left, scales = trend.left(values, own, earlier), trend.scales[own]
        finite = np.isfinite(left.hi)
        unknown |= ~finite if trend.scales.all() else ~finite | (scales == 0) & (np.abs(left.hi) > trend.limits[own])
        loadings.append(_where(finite, left * scales))
    return loadings, unknown


def _where(marked: Mask, numbers: Doubles) -> Doubles:
    return numbers if marked.all() else numbers.map(lambda half: np.where(marked, half, 0.0))


def _rounding(values: Floats) -> float:
    """Whole numbers that 64 bits can hold, such as nanoseconds, are taken as exact."""
    return 0.0 if (values == np.rint(values)).all() and np.abs(values).max() < 2.0**63 else _OF_SIZE


def fit_trends(
    factor: int, variables: Sequence[Node], values: Sequence[Doubles], codes: Codes, weights: Floats, totals: Floats
) -> tuple[list[Trend], list[Floats]]:
    """One factor's trends, and the cells' loadings. Cells with code -1 are left out, and `weights` may be empty."""

    def means(left: Floats, right: Floats) -> Floats:
        return kernels.level_products(codes, weights, left, right, len(totals)) / totals

    trends: list[Trend] = []
    loadings: list[Doubles] = []
    for variable, numbers in zip(variables, values, strict=True):
        # Alone, a variable that is exact in float64 loses nothing there.
        plain = len(variables) == 1 and numbers.halves()[1] is None
        anchors, differences, widest = kernels.from_anchors(codes, np.ascontiguousarray(numbers.hi), len(totals))
        unit = int(np.frexp(widest)[1]) if not 2.0**-100 < widest < 2.0**100 else 0
        left = (Doubles(differences) if plain else _where(codes >= 0, numbers - anchors[codes])).scaled(-unit)
        multiples = [Doubles.zeros(len(totals)) for _ in range(len(loadings) + 1)]
        # A second round removes what rounding left of the first.
        for _ in range(2):
            for k, earlier in enumerate([None, *loadings]):
                along = means(left.hi, kernels.ONES if earlier is None else earlier.hi)
                multiples[k] = multiples[k] + along
                if plain:
                    kernels.shift_and_scale(codes, left.hi, along, kernels.ONES)
                else:
                    left = left - (along[codes] if earlier is None else earlier * along[codes])
        squares = means(left.hi, left.hi)
        spread = np.sqrt(squares + sum(each.hi**2 for each in multiples[1:]))
        limits = _OF_SPREAD * spread + _rounding(anchors) * np.abs(np.ldexp(anchors, -unit))
        told = squares > limits**2
        scales = told / np.sqrt(np.where(told, squares, 1.0))
        if plain:
            kernels.shift_and_scale(codes, left.hi, np.zeros(len(totals)), scales)
        loadings.append(left if plain else left * np.append(scales, 0.0)[codes])
        trends.append(Trend(factor, variable, anchors, unit, multiples, scales, 8 * limits))
    return trends, [each.hi for each in loadings]


def as_written(trends: Sequence[Trend], parts: Sequence[Doubles]) -> list[Doubles]:
    """Each factor's intercepts where its variables are 0, and then each trend's slopes on its own variable.

    `parts` are levels × columns: the factors' effects, and then the trends' multiples of what is `left` of them.
    """
    parts, first = list(parts), len(parts) - len(trends)
    for k, trend in reversed(list(enumerate(trends))):
        slopes = parts[first + k]
        earlier = [j for j in range(k) if trends[j].factor == trend.factor]
        for j, multiples in zip(earlier, trend.multiples[1:], strict=True):
            parts[first + j] = parts[first + j] - slopes * (multiples * trends[j].scales)[:, None]
        centres = trend.multiples[0] + np.ldexp(trend.anchors, -trend.unit)
        parts[trend.factor] = parts[trend.factor] - slopes * centres[:, None]
        parts[first + k] = slopes.scaled(-trend.unit)
    return parts
