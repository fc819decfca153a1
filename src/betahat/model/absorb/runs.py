"""The cells in order of the largest factor. Those that share one of its levels are a *run*."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from betahat.kernels import run_loops as kernels
from betahat.kernels.run_loops import ONES
from betahat.model.absorb.cells import Factor
from betahat.model.absorb.index import by_size
from betahat.support.arrays import Codes, Floats, Integers
from betahat.support.classes import record
from betahat.support.threads import together


def level_weights(factor: Factor, weights: Floats | None) -> Floats:
    if weights is None:
        return factor.counts.astype(np.float64)
    return np.asarray(np.bincount(factor.codes + 1, weights, len(factor.keys) + 1)[1:], np.float64)


@record(frozen=True, eq=False)
class Runs:
    #: The parts of the effects that belong to the largest factor; and the others, which are the *lines* of `codes`.
    #: Factors come before trends, and by size.
    own: list[int]
    smaller: list[int]
    starts: Integers
    #: The lines' levels are numbered one line after another. Where each begins, and then their number.
    firsts: Integers
    #: lines × cells, in that numbering.
    codes: Codes
    weights: Floats
    #: Each run's weight.
    totals: Floats
    #: trends × cells, for the largest factor's trends and for the last lines.
    own_loadings: Floats
    loadings: Floats

    @property
    def largest(self) -> int:
        return self.own[0]

    @property
    def has_trends(self) -> bool:
        return bool(len(self.own_loadings) or len(self.loadings))

    @staticmethod
    def of(
        factors: Sequence[Factor], weights: Floats | None, trends: Sequence[tuple[int, Floats]], threads: int | None
    ) -> "Runs":
        """`trends` gives the factor and the cells' loadings of each."""
        largest, *smaller = by_size([len(factor.keys) for factor in factors])
        owners = [*range(len(factors)), *(factor for factor, _ in trends)]
        own = [part for part, factor in enumerate(owners) if factor == largest]
        smaller += [part for part in range(len(factors), len(owners)) if part not in own]
        starts = np.concatenate([[0], factors[largest].counts]).cumsum()
        firsts = np.array([0, *accumulate(len(factors[owners[part]].keys) for part in smaller)])
        # With one factor there is nothing to sweep, so nothing is sorted.
        cells, plain = starts[-1] if smaller else 0, len(factors) - 1
        codes = np.empty((len(smaller), cells), np.int32)
        in_order = ONES if weights is None else np.empty(cells)
        own_loadings, loadings = np.empty((len(own) - 1, cells)), np.empty((len(smaller) - plain, cells))
        no_codes = np.zeros(0, np.int32)

        def sort_line(k: int) -> None:
            numbers, out = ONES, ONES
            if k >= plain:
                numbers, out = trends[smaller[k] - len(factors)][1], loadings[k - plain]
            elif k == 0 and weights is not None:
                numbers, out = weights, in_order
            levels = factors[owners[smaller[k]]].codes
            kernels.into_runs(factors[largest].codes, starts.copy(), levels, codes[k], numbers, out, firsts[k])

        def sort_own(k: int) -> None:
            numbers = trends[own[k + 1] - len(factors)][1]
            kernels.into_runs(factors[largest].codes, starts.copy(), no_codes, no_codes, numbers, own_loadings[k], 0)

        tasks = [partial(sort_line, k) for k in range(len(smaller))]
        tasks += [partial(sort_own, k) for k in range(len(own) - 1)]
        together(lambda task: task(), tasks if smaller else [], threads)
        totals = level_weights(factors[largest], weights)
        return Runs(own, smaller, starts, firsts, codes, in_order, totals, own_loadings, loadings)

    def fixes(self, line: int, others: Sequence[int], joins: int) -> bool:
        """Whether rows that differ in this line alone, of it and the others, make so many joins among its levels."""
        sets = np.arange(self.firsts[-1] + kernels.REMEMBERED, dtype=np.int32)
        return not kernels.connect_within_runs(self.starts, self.codes, line, np.array(others, np.int64), sets, joins)

    def sample(self, cells: int) -> "Runs":
        """Without weights or trends: the last runs, of about so many cells, and enough to hold every level."""
        lengths, latest = np.diff(self.starts), np.zeros(self.firsts[-1], np.int32)
        chosen = self.starts[1:] > self.starts[-1] - cells
        if not np.bincount(self.codes[:, -cells:].ravel(), minlength=len(latest)).all():
            of_cells = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
            for line in self.codes:
                latest[line] = of_cells
            chosen[latest] = True
        starts, codes = np.append(0, np.cumsum(lengths[chosen])), self.codes.compress(chosen.repeat(lengths), 1)
        return replace(self, starts=starts, codes=codes).unweighted()

    def unweighted(self) -> "Runs":
        """Loadings are orthogonal only under the weights, so with trends those stay."""
        if self.has_trends:
            return self
        return replace(self, weights=ONES, totals=np.diff(self.starts).astype(np.float64))
