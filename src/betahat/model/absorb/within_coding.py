"""The model's own names and terms, for moments and chunks whose columns are written out within the effects."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from betahat.algebra.moments import Levels, Moments
from betahat.algebra.solution import System
from betahat.design.coding import Coding, coding_of
from betahat.design.design import Design
from betahat.formula.terms import Term
from betahat.kernels.double import Doubles, stacked
from betahat.support.arrays import Floats, frozen


def slopes_coding(design: Design, levels: Sequence[Levels]) -> Coding:
    """The model's columns but the intercept, which the effects hold."""
    return _without_intercept(coding_of(design, levels))


@lru_cache(32)
def _without_intercept(coding: Coding) -> Coding:
    return coding.recoded([coded.term for coded in coding.terms if coded.term])


@lru_cache(32)
def within_coding(slopes: Coding) -> "WithinCoding":
    """Small fits are mostly overhead, so recent ones are remembered."""
    return WithinCoding(slopes)


class WithinCoding(Coding):
    def __init__(self, slopes: Coding, terms: Sequence[Term] | None = None) -> None:
        super().__init__(slopes.design, slopes.levels, [each.term for each in slopes.terms] if terms is None else terms)
        self._slopes = slopes
        spans = {coded.term: range(coded.span.start, coded.span.stop) for coded in slopes.terms}
        columns = [k for coded in self.terms for k in spans[coded.term]]
        self._picks = frozen(np.array([*columns, *range(slopes.width, len(slopes.numeric))]) + 1)

    def recoded(self, terms: Sequence[Term]) -> "WithinCoding":
        return WithinCoding(self._slopes, [term for term in terms if term])

    def system(self, moments: Moments, *, shifted: bool = True) -> System:
        gram, picks = moments.shifted(0 * moments.shift).tables[0, 0], self._picks
        return System(
            gram[..., picks[:, None], picks],
            self.width,
            np.zeros(len(picks)),
            np.zeros(0, np.int64),
            moments.noise[picks],
            gram.hi[..., 0, 0],
            moments.scaling.picked(picks),
            lambda: self.kinship,
            None if moments.removed is None else moments.removed[..., picks],
        )

    def on_raw(self, combinations: Doubles) -> Floats:
        return np.insert(stacked(combinations), 0, 0.0, 2).copy()
