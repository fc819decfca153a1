"""The responses of the scikit-learn estimator. They are solved together, and get their full fits only on request."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from betahat.algebra.moments import Layout, Moments
from betahat.algebra.scaling import Scaling
from betahat.covariance.covariance import classical
from betahat.design.coding import coding_of
from betahat.design.design import Design
from betahat.inference.estimates import Estimates, Origin
from betahat.inference.geometry import shortest
from betahat.kernels.double import Doubles
from betahat.model.doubts import in_doubt
from betahat.model.model import Model, refined, solve_coded, solved
from betahat.model.summing import total_squares
from betahat.sources.base import Source
from betahat.support.arrays import Array, Floats
from betahat.support.errors import ChangedDataError

#: With no more amplification than this, the moments alone give the coefficients to 10⁻²⁰ of their scale.
_WELL_CONDITIONED = 1e4


class Outputs:
    """The design has no factors, and its moments are folded. `source` has all their rows, or is None."""

    def __init__(
        self, design: Design, moments: Moments, source: Source | None, origin: Origin, threads: int | None
    ) -> None:
        self.design, self.moments, self._source, self._origin = design, moments, source, origin
        self._coding = coding_of(design, ())
        self._solution = solve_coded(self._coding, moments, threads)
        self._models: dict[int, Model] = {}

    def _model(self, response: int) -> Model:
        if response not in self._models:
            responses = self.design.formula.responses
            if len(responses) == 1:
                model = Model(self.design, self.moments, self._coding, self._solution)
            else:
                design = self.design.with_responses(responses[response : response + 1])
                model = solved(design, self.moments.of_response(design.layout, response))
            # Nothing obliges the caller to leave X alone after the fit.
            with suppress(ChangedDataError):
                model = model if self._source is None else refined(model, self._source)
            self._models[response] = model
        return self._models[response]

    def estimates(self) -> list[Estimates]:
        models = map(self._model, range(len(self.design.formula.responses)))
        return [Estimates(model, classical(model), self._origin, self._source) for model in models]

    def coefficients(self) -> tuple[Floats, int]:
        """Responses × coefficients, of which the slopes have the least norm; and the rank of the slopes' columns."""
        intercept, count = self.design.formula.intercept, len(self.design.formula.responses)
        solution, each, slopes = self._solution, self._solution.by_response(), slice(int(intercept), None)
        coef = shortest(solution, each.estimates().T, slopes).T
        if self._source is not None and solution.amplification > _WELL_CONDITIONED:
            df = np.full(count, self.moments.tally.nobs - np.count_nonzero(solution.kept))
            total = total_squares(self.moments, intercept, np.arange(-count, 0)).hi
            for response in np.flatnonzero(in_doubt(each, df, total, lambda: self._coding.kinship)).tolist():
                # The second pass may also find a higher rank.
                solution = self._model(response).solution
                coef[response] = shortest(solution, solution.estimates(), slopes)
        return coef, int(np.count_nonzero(solution.kept[slopes]))


def folded_together(each: Sequence[Moments]) -> Moments:
    """The folded moments of responses that were fitted to one X."""
    first, tables = each[0], [moments.tables[0, 0] for moments in each]

    def with_all(parts: Sequence[Array]) -> Array:
        return np.concatenate([parts[0], *(part[-1:] for part in parts[1:])])

    table = Doubles(with_all([table.hi for table in tables]), with_all([table.lo for table in tables]))
    shift, noise = with_all([moments.shift for moments in each]), with_all([moments.noise for moments in each])
    scaling = Scaling(with_all([moments.scaling.columns for moments in each]), first.scaling.weights)
    return replace(
        first, layout=Layout.dense(len(shift)), tables={(0, 0): table}, shift=shift, noise=noise, scaling=scaling
    )
