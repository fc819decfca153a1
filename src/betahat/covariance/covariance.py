"""The covariance of one fit's coefficients, held in the orthonormal coordinates, where float64 is enough."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.covariance.estimator import Estimator
from betahat.model.model import Model
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Floats, Mask
from betahat.support.classes import record
from betahat.support.lazy import lazy

if TYPE_CHECKING:
    from betahat.covariance.covariances import Covariances
    from betahat.covariance.satterthwaite import Degrees

_CLASSICAL_ASSUMES = (
    "that the errors are independent with constant variance, and, in small samples, that they are normal"
)
_KNOWN_ASSUMES = "and that the errors are independent and normal, with the standard deviations given"


@record(frozen=True)
class Classical(Estimator):
    """Its covariance is σ² times the identity, so `classical` holds just that number."""

    name = "classical"

    def estimate(self, stack: Stack, source: Source) -> "Covariances":
        from betahat.covariance.covariances import Covariances, Wording, Wordings

        meat = stack.residual_variances[..., None, None] * np.eye(stack.dimensions)
        wordings = Wordings.of(np.zeros((stack.group_count, 0)), lambda: Wording(self.name, _CLASSICAL_ASSUMES))
        return Covariances(meat, stack.residual_df, wordings)

    def plain(self) -> str:
        return "iid"


CLASSICAL = Classical()


class Remarks(NamedTuple):
    notes: tuple[str, ...] = ()
    #: The Wald F for all coefficients but the intercept, where the classical one does not apply.
    overall_f: float = np.nan


@record(eq=False)
class Covariance:
    """A direction is a row of `Model.whitened`. See `Covariances` for the fields."""

    spec: Estimator
    label: str
    df: float
    #: rank × rank, or one number for that multiple of the identity.
    meat: Floats | float
    #: Or how to find them, since many fits are never asked for theirs.
    _remarks: "Remarks | Callable[[Covariance], Remarks]" = Remarks()
    assumes: str = _CLASSICAL_ASSUMES
    noise: float = 0.0
    blind: Floats | None = None
    lone: Floats | None = None
    satterthwaite: "Degrees | None" = None

    @lazy
    def remarks(self) -> Remarks:
        return self._remarks if isinstance(self._remarks, Remarks) else self._remarks(self)

    @property
    def classical(self) -> bool:
        return isinstance(self.spec, Classical)

    def between(self, directions: Floats) -> Floats:
        """The covariance matrix of these directions."""
        matrix: Floats = np.dot(directions, self.meat) @ directions.T
        if np.ndim(self.meat):
            undefined = np.isnan(self.standard_errors(directions))
            matrix[undefined] = matrix[:, undefined] = np.nan
        return matrix

    def variances(self, directions: Floats) -> Floats:
        """As computed, even if negative or meaningless."""
        from betahat.covariance.directions import quadratic

        return quadratic(directions, self.meat)

    def rounding(self, directions: Floats, variances: Floats) -> Floats:
        from betahat.covariance.directions import rounding

        return rounding(directions, self.meat, self.noise, variances)

    def is_blind(self, directions: Floats) -> Mask:
        from betahat.covariance.directions import depend_on

        return depend_on(directions, self.blind)

    def is_lone(self, directions: Floats) -> Mask:
        from betahat.covariance.directions import depend_on

        return depend_on(directions, self.lone)

    def standard_errors(self, directions: Floats) -> Floats:
        """NaN where the variance is negative, is rounding noise or cannot be seen in the residuals."""
        variances = self.variances(directions)
        if np.ndim(self.meat):
            variances[(variances < self.rounding(directions, variances)) | self.is_blind(directions)] = np.nan
        return np.sqrt(variances)

    def degrees(self, directions: Floats) -> Floats | float:
        """The degrees of freedom of each direction's standard error."""
        return self.df if self.satterthwaite is None else self.satterthwaite(directions[None])[0]

    def test_degrees(self, directions: Floats) -> Any:
        """The same, but NaN where a direction can have no t, p or interval."""
        degrees = self.degrees(directions)
        return degrees if self.lone is None else np.where(self.is_lone(directions), np.nan, degrees)


def classical(model: Model) -> Covariance:
    if model.knows_sigma:
        return Covariance(CLASSICAL, "from sigma=, not rescaled", np.inf, model.error_variance, assumes=_KNOWN_ASSUMES)
    return Covariance(CLASSICAL, "classical", model.df_resid, model.solution.variance(model.df_resid))


def without_errors(model: Model, spec: Estimator) -> Covariance:
    """For a fit that is exact or has no degrees of freedom. The model's own notes give the reason."""
    return Covariance(spec, spec.name, model.df_resid, model.solution.variance(model.df_resid))
