"""A fit as a curve in one column: its values, slopes and errors anywhere, and the stretch on which it is monotone."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product

import numpy as np

from betahat.design.derivatives import smooth_columns
from betahat.formula.functions import columns_in, operands
from betahat.formula.syntax import Name, walk
from betahat.inference.combinations import Combinations, Judged, judged
from betahat.inference.estimates import Estimates
from betahat.inference.margins.averages import products_of
from betahat.inference.margins.row_sums import Part, Variables
from betahat.inference.margins.settings import inputs_of, known_mean, of_floats, span_in_rows
from betahat.kernels.double import Doubles
from betahat.sources.base import Batch
from betahat.support.arrays import Floats, Mask
from betahat.support.classes import record
from betahat.support.errors import UsageError, quoted
from betahat.support.lazy import lazy

#: A curve is examined at this many points among the standards, and beyond them at these multiples of their range.
_INSIDE, _STEPS = 257, 2.0 ** np.arange(-20, 50, 0.5)
#: Its end is found by cutting the gap that holds it into this many parts, this many times.
_PARTS, _ROUNDS = 256, 8


def _last_holding(holds: Callable[[Floats], Mask], inside: float, outside: float) -> Floats:
    """The last point at which something holds, between one that it holds at and one that it does not."""
    for _ in range(_ROUNDS):
        points = np.linspace(inside, outside, _PARTS + 1)
        held = int(np.argmin(np.append(holds(points[1:-1]), False)))
        inside, outside = points[held : held + 2]
    return np.array([inside])


def _columns(variables: Variables, parts: Sequence[Part]) -> list[Doubles]:
    """Of a product of numeric variables. As in R, the first changes fastest."""
    choices = product(*map(variables.columns, reversed(parts)))
    return [reduce(Doubles.__mul__, reversed(each)) if each else Doubles(1.0) for each in choices]


@record(frozen=True)
class Stretch:
    """Points in order, between which the curve is monotone."""

    points: Floats
    #: 1 if it rises, and -1 if it falls.
    sign: float
    #: For the low and the high end: whether the curve is undefined beyond it, rather than turning or going on.
    closed: tuple[bool, bool]


class Curve:
    def __init__(self, fit: Estimates) -> None:
        _require_a_curve(fit)
        self.fit, (self.name,) = fit, inputs_of(fit)
        design = fit.model.design
        self.is_line = len(design.variables) == 1 and isinstance(design.variables[0], Name) and not design.offsets
        # The offsets are summed in a column after the terms'.
        terms = [(coded.span.start, coded.term) for coded in fit.model.coding.terms]
        terms += [(fit.model.coding.width, (offset,)) for offset in design.offsets]
        self._products = {
            along: [(start, parts) for start, term in terms for parts in products_of(term, along)]
            for along in (None, self.name)
        }

    @lazy
    def span(self) -> tuple[float, float] | None:
        """Of the standards; None if they are not at hand."""
        source = self.fit.source
        return span_in_rows(self.fit, self.name) if source is not None and source.replayable else None

    @np.errstate(all="ignore")
    def _rows(self, x: Floats, along: str | None = None) -> Combinations:
        model, column = self.fit.model, of_floats(self.fit, self.name, x).column
        variables = Variables(model.coding, Batch(0, len(x), lambda _: column))
        table, filled = Doubles.zeros(model.coding.width + 1, len(x)), set()
        for start, parts in self._products[along]:
            for place, values in enumerate(_columns(variables, parts), start):
                table[place] = table[place] + values if place in filled else values
                filled.add(place)
        return Combinations.of(model, table[:-1].T, table[-1])

    def values(self, x: Floats, along: str | None = None) -> Floats:
        return np.asarray(np.ldexp(self._rows(x, along).values.hi, self.fit.model.solution.scaling.response))

    def slopes(self, x: Floats) -> Floats:
        return self.values(x, self.name)

    def errors(self, x: Floats) -> Judged:
        return judged(self.fit.model, self.fit.covariance, self._rows(x))

    @lazy
    def stretch(self) -> Stretch:
        """From the standards outwards, as far as the curve keeps its direction."""
        if self.span:
            inside, scale = np.linspace(*self.span, _INSIDE), self.span[1] - self.span[0]
        else:
            inside = self._centre()
            scale = abs(inside[0]) or 1.0
        slopes = self.slopes((inside[1:] + inside[:-1]) / 2 if self.span else inside)
        sign = float(np.sign(slopes[0]))
        if len(wrong := np.flatnonzero(~(slopes * sign > 0))):
            raise UsageError(
                f"The curve is flat, turns or is undefined near {self.name} = {inside[wrong[0]]:.4g}, among the "
                "standards, so a reading does not tell one value. Fit only the standards on one side of that."
            )
        (below, low_closed), (above, high_closed) = (
            self._outwards(end, side * scale, sign) for end, side in ((inside[0], -1), (inside[-1], 1))
        )
        return Stretch(np.concatenate([below[::-1], inside, above]), sign, (low_closed, high_closed))

    @lazy
    def on_stretch(self) -> Judged:
        return self.errors(self.stretch.points)

    def _centre(self) -> Floats:
        """A point among the standards: their mean, or else where the curve is surest."""
        if (mean := known_mean(self.fit, self.name)) is not None:
            return np.array([mean])
        powers = 2.0 ** np.arange(-100, 100, 0.125)
        points = np.concatenate([powers, -powers])
        with np.errstate(over="ignore"):
            leverages = np.square(self._rows(points).directions.hi).sum(1)
        return points[[np.argmin(np.nan_to_num(leverages, nan=np.inf))]]

    @np.errstate(all="ignore")
    def _outwards(self, end: float, scale: float, sign: float) -> tuple[Floats, bool]:
        """The points beyond one end, and whether they stop where the curve does."""

        def keeps_on(before: Floats, x: Floats) -> Mask:
            # Past a pole the slope may be as it was, but the values start again.
            earlier, later = np.split(self.values(np.append(before, x)), [len(before)])
            gains = (later - earlier) * sign * np.sign(scale)
            return np.asarray((gains >= 0) & (self.slopes(x) * sign > 0))

        points = end + scale * _STEPS
        earlier = np.append(end, points[:-1])
        if not len(stops := np.flatnonzero(~keeps_on(earlier, points))):
            return points, False
        last, beyond, reached = earlier[stops[:1]], points[stops[:1]], points[: stops[0]]
        turns = np.isfinite(self.values(beyond)[0]) and self.slopes(beyond)[0] * sign <= 0
        # A logarithm goes on falling all the way to 0, so the points crowd towards an edge.
        if not turns and last[0] * beyond[0] <= 0 and keeps_on(last, last * 1e-300)[0]:
            return np.concatenate([reached, last * 2.0 ** -np.arange(1.0, 900)]), True
        edge = _last_holding(partial(keeps_on, last), last[0], beyond[0])
        return np.concatenate([reached, edge + (last - edge) * 2.0 ** -np.arange(1.0, 40), edge]), not turns


def _require_a_curve(fit: Estimates) -> None:
    design = fit.model.design
    if design.formula.absorbed:
        raise UsageError(
            "calibrate is not available with absorbed factors (|), because each level has a line of its own. "
            "Fit y ~ x to the rows of the sample's level."
        )
    parts = [part for node in (*design.variables, *design.offsets) for part in walk(node, operands)]
    has_steps = any(columns_in(part) != smooth_columns(part) for part in parts)
    if len(names := inputs_of(fit)) != 1 or design.factors or has_steps or not design.variables:
        raise UsageError(
            f"calibrate needs a straight line or a smooth curve in one numeric column, but the model is "
            f"{quoted(fit.formula)}. Fit one like y ~ x, y ~ x + x^2 or log(y) ~ log(x)."
        )
    if fit.aliased or not fit.coef[np.arange(len(fit.coef)) != fit.model.intercept_column].any():
        raise UsageError(
            f"The standards fix no slope in {quoted(names[0])} for this curve, so a reading says nothing about it. "
            "Calibrate with standards that differ and that give different readings."
        )
    if not fit.model.error_df:
        raise UsageError("The standards leave no residual degrees of freedom, so there is no interval. Add some.")
