"""What an estimator finds for all the fits of a stack."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from betahat.algebra.narrow import squares
from betahat.covariance.directions import VANISHED, Marked, quadratic, rounding
from betahat.kernels.products import products_by_cell
from betahat.model.stack import Stack
from betahat.support.arrays import Array, Codes, Floats, Integers, Mask
from betahat.support.classes import record

if TYPE_CHECKING:
    from betahat.covariance.satterthwaite import Degrees


class Wording(NamedTuple):
    label: str
    #: What it takes for granted about the errors, to end the summary's sentence.
    assumes: str
    notes: tuple[str, ...] = ()
    #: Why this fit cannot have such errors at all.
    refusal: str = ""


class Wordings(NamedTuple):
    """Those that occur, and which of them each group has."""

    distinct: list[Wording]
    of_group: Integers

    @staticmethod
    def of(facts: Array, words: Callable[..., Wording]) -> "Wordings":
        """`facts` is groups × the numbers that `words` takes."""
        if len(facts) == 1:
            return Wordings([words(*facts[0].tolist())], np.zeros(1, np.int64))
        distinct, which = np.unique(facts, return_inverse=True, axis=0)
        return Wordings([words(*each) for each in distinct.tolist()], which.ravel())

    def noting(self, notes: dict[int, str]) -> "Wordings":
        """With one more note for each of these groups."""
        distinct, which = list(self.distinct), self.of_group.copy()
        for group, note in notes.items():
            wording, which[group] = distinct[which[group]], len(distinct)
            distinct.append(wording._replace(notes=(*wording.notes, note)))
        return Wordings(distinct, which)


@record(eq=False)
class Covariances:
    #: groups × responses × coordinates × coordinates, in working units; not finite where it is undefined.
    meat: Floats
    #: For each group.
    df: Array
    wordings: Wordings
    #: groups × responses: the variance that rounding alone could give a direction of length 1.
    noise: Floats | float = 0.0
    #: No residual shows the variance of a blind part. A lone part has a standard error, but one that omits its own.
    blind: Marked | None = None
    lone: Marked | None = None
    #: The degrees of freedom of each direction, where they differ.
    degrees: "Degrees | None" = None

    def total_noise(self, stack: Stack) -> Floats:
        return self.noise + VANISHED * stack.residual_variances

    def variances(self, stack: Stack) -> Floats:
        """groups × responses × coefficients, with NaN where one is negative, is rounding or cannot be seen."""
        directions = stack.directions[:, None]
        with np.errstate(invalid="ignore"):
            variances = quadratic(directions, self.meat)
            least = rounding(directions, self.meat, self.total_noise(stack), variances)
            variances[~(variances >= least) | np.isinf(variances)] = np.nan
        return np.where(self.blind.touch(stack.directions)[:, None], np.nan, variances) if self.blind else variances

    def test_degrees(self, stack: Stack) -> Floats:
        """groups × coefficients, or × 1: the df of each t, or NaN where there can be none."""
        df = self.df[:, None] * 1.0 if self.degrees is None else self.degrees(stack.directions)
        lone: Mask | bool = self.lone.touch(stack.directions) if self.lone else False
        return np.where(lone, np.nan, df)


def squared_by_group(vectors: Floats, groups: Codes, count: int) -> Floats:
    """From sets × coordinates × vectors, each vector in a group, to groups × sets × the sum of their outer products."""
    if count == 1:
        return squares(vectors)[None]
    return np.stack([products_by_cell(each, each, groups, count) for each in vectors], 1)
