"""HC0 to HC5: errors that are independent, with variances that differ from row to row."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from betahat.covariance.covariances import Covariances, Wording, Wordings
from betahat.covariance.directions import Marked
from betahat.covariance.estimator import Estimator
from betahat.covariance.hc_factors import hc_factor
from betahat.covariance.reweighted import in_batch, reweighted
from betahat.model.quick_rows import quick_rows
from betahat.model.rows import Rows, reduce_rows
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Floats
from betahat.support.classes import record
from betahat.support.errors import listing

if TYPE_CHECKING:
    from betahat.model.absorb.basis import EffectBasis

HC_KINDS = ("HC0", "HC1", "HC2", "HC3", "HC4", "HC4m", "HC5")


@record()
class _Meat:
    matrices: Floats
    #: The rows of Q that have leverage 1, and where they are in each group.
    blind: Marked
    places: dict[int, list[str]]

    def __add__(self, other: "_Meat") -> "_Meat":
        places = self.places | {group: [*self.places.get(group, ()), *more] for group, more in other.places.items()}
        return _Meat(self.matrices + other.matrices, self.blind + other.blind, places)


@dataclass(frozen=True)
class Heteroskedastic(Estimator):
    kind: str

    @property
    def name(self) -> str:
        return self.kind

    def plain(self) -> str:
        return self.kind

    def estimate(self, stack: Stack, source: Source) -> Covariances:
        wording = Wording(f"{self.kind}, robust to unequal variances", "and that the errors are independent")
        wordings, squares = Wordings([wording], np.zeros(stack.group_count, np.int64)), stack.residual_squares
        if self.kind in ("HC0", "HC1"):
            factor = np.reshape(hc_factor(self.kind, None, stack.observations, stack.parameters), (-1, 1))
            shares = reweighted(stack, source, lambda rows: np.square(rows.shares))
            return Covariances(shares * (factor * squares)[..., None, None], stack.residual_df, wordings)
        effects = stack.absorber.basis(stack.design, source, self.kind)
        largest: Floats | None = None
        if self.kind == "HC5":
            largest = reduce_rows(stack, source, partial(_largest_hats, effects), lambda a, b: np.maximum(a, b))
        meat = reduce_rows(
            stack, source, partial(self._of_rows, effects, largest), _Meat.__add__, rows_of=quick_rows(stack)
        )
        notes = {
            group: f"The leverage is 1 in {listing(places, 3)}: the fit always passes through such a row, "
            f"so {self.kind} cannot tell its variance."
            for group, places in meat.places.items()
        }
        overflown = ~np.isfinite(meat.matrices).all((1, 2, 3)) & (stack.residual_df > 0)
        note = "The leverages make this covariance overflow, so its errors and tests are undefined. Use HC3."
        wordings = wordings.noting(notes).noting(dict.fromkeys(np.flatnonzero(overflown).tolist(), note))
        return Covariances(meat.matrices, stack.residual_df, wordings, blind=meat.blind)

    def _of_rows(self, effects: "EffectBasis | None", largest_hats: Floats | None, rows: Rows[Stack]) -> _Meat:
        stack, hat = rows.model, rows.hat(effects)
        sizes = rows.of_group(stack.observations), rows.of_group(stack.parameters)
        factor = hc_factor(self.kind, hat, *sizes, None if largest_hats is None else rows.of_group(largest_hats))
        alone = np.flatnonzero(hat == 1)
        factor[(hat == 1) | ~rows.used] = 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            matrices = in_batch(rows, np.square(rows.pearsons), factor)
        groups = np.zeros(len(alone), np.int32) if rows.groups is None else rows.groups[alone]
        alone, groups = alone[stack.residual_df[groups] > 0], groups[stack.residual_df[groups] > 0]
        order = np.argsort(groups, kind="stable")
        names, starts = np.unique(groups[order], return_index=True)
        places = {
            group: [rows.batch.where(own)]
            for group, own in zip(names.tolist(), np.split(alone[order], starts[1:]), strict=False)
        }
        return _Meat(matrices, Marked.of(rows.basis[:, alone].T, groups), places)


def _largest_hats(effects: "EffectBasis | None", rows: Rows[Stack]) -> Floats:
    if rows.groups is None:
        return np.array([rows.hat(effects).max(initial=0)])
    largest = np.zeros(rows.model.group_count)
    np.maximum.at(largest, rows.groups, rows.hat(effects))
    return largest
