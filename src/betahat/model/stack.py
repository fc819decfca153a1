"""Solved fits of one design: one for each response in each group. Later passes and covariances see only this."""

from collections.abc import Callable
from dataclasses import field
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.algebra.moments import Moments
from betahat.algebra.solution import Solution
from betahat.design.coding import Coding
from betahat.design.design import Design
from betahat.kernels.double import Doubles
from betahat.model.absorber import NOTHING, Absorber
from betahat.sources.base import Batch
from betahat.support.arrays import Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.lazy import lazy

if TYPE_CHECKING:
    from betahat.model.absorb.basis import Widening
    from betahat.model.group_moments import Groups


@record(eq=False)
class Stack:
    """The responses share their rows. The moments and the solution have an axis of groups only if there are any,
    but the arrays below always begin with one, and then with the responses where those differ.
    """

    design: Design
    moments: Moments
    coding: Coding
    solution: Solution
    absorber: Absorber = field(default=NOTHING, kw_only=True)
    groups: "Groups | None" = field(default=None, kw_only=True)
    #: Further coordinates, for the covariance of a prediction.
    widening: "Widening | None" = field(default=None, kw_only=True)
    #: Makes the `Rows` of every pass, where the source alone does not hold them.
    own_rows: Callable[[Any, Batch], Any] | None = field(default=None, kw_only=True)

    @property
    def group_count(self) -> int:
        return 1 if self.groups is None else len(self.groups.keys)

    @property
    def response_count(self) -> int:
        return len(self.design.formula.responses)

    @property
    def is_single(self) -> bool:
        return self.groups is None and self.response_count == 1

    @lazy
    def rows_used(self) -> Integers:
        from betahat.model.group_moments import USED

        return np.array([self.moments.tally.used]) if self.groups is None else self.groups.counted(USED)

    @lazy
    def observations(self) -> Integers:
        from betahat.model.group_moments import NOBS

        return np.array([self.moments.tally.nobs]) if self.groups is None else self.groups.counted(NOBS)

    @property
    def total_weights(self) -> Floats:
        return np.atleast_1d(self.moments.tables[0, 0].hi[..., 0, 0])

    @lazy
    def kept(self) -> Mask:
        """groups × columns: False where aliased."""
        return np.atleast_2d(self.solution.kept)

    @lazy
    def parameters(self) -> Integers:
        """The rank of the columns and the effects together."""
        return np.asarray(np.minimum(self.kept.sum(1) + self.absorber.ranks, self.observations))

    @lazy
    def residual_df(self) -> Integers:
        return self.observations - self.parameters

    @lazy
    def residual_squares(self) -> Floats:
        return np.atleast_2d(self.solution.response_squares)

    @lazy
    def residual_variances(self) -> Floats:
        variances: Floats = self.residual_squares / np.where(self.residual_df > 0, self.residual_df, np.nan)[:, None]
        return variances

    @lazy
    def has_errors(self) -> Mask:
        """False for an exact fit, and for one with no residual degrees of freedom."""
        return self.residual_variances > 0

    @lazy
    def whitener(self) -> Doubles:
        """As `Solution.whitener`, for `Rows.combine`. With groups, an aliased column keeps a row of zeros."""
        if self.groups is None:
            return self.solution.whitener
        lengths = np.sqrt(np.where(self.kept, self.solution.pivots, 1.0))
        return self.solution.rows[:, : self.coding.width] * (self.kept / lengths)[..., None]

    @property
    def dimensions(self) -> int:
        """The number of orthonormal coordinates."""
        own = self.coding.width if self.groups else int(np.count_nonzero(self.kept))
        return own + self.widening.width if self.widening else own

    @lazy
    def directions(self) -> Floats:
        """groups × coefficients × coordinates: each coefficient, in its own working units; NaN if aliased."""
        return np.where(self.kept[..., None], self.whitener.hi[..., : self.coding.width].mT, np.nan)

    @lazy
    def cancellation(self) -> float:
        """How many times larger than a residual, of a column or of a response, its terms can be."""
        gram = self.coding.system(self.moments, shifted=False).gram.hi
        terms = np.abs(self.solution.rows.hi) @ np.sqrt(np.abs(np.diagonal(gram, axis1=-2, axis2=-1)))[..., None]
        left = np.concatenate([self.solution.pivots, self.solution.response_squares], -1)
        return float((terms[..., 0] / np.sqrt(np.where(left > 0, left, np.inf))).max())
