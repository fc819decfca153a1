"""What a model takes out of its columns before it is solved. By default, nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.algebra.chunk import Chunk
from betahat.algebra.moments import Moments
from betahat.design.coding import Coding, coding_of
from betahat.design.design import Design
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Codes, Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.errors import DataError, LimitError, UsageError

if TYPE_CHECKING:
    from betahat.algebra.keyed import Keys
    from betahat.model.absorb.basis import EffectBasis
    from betahat.model.cell_totals import Centred
    from betahat.model.group_moments import Groups
    from betahat.model.stack import Stack


#: For a batch: the rows that count, and their weights times their frequencies.
Counting = Callable[[Batch], tuple[Mask, Floats | None]]


@record(frozen=True)
class OtherColumns:
    """Dense columns that are computed from each batch."""

    #: What they are computed from.
    names: Sequence[str]
    batch_rows: int
    width: int
    chunk_of: Callable[[Batch], Chunk]
    counting: Counting
    #: Whether none is longer than 1, and what is left of them is wanted only to within 10⁻⁸.
    are_rough: bool = False


class Absorber:
    """Absorbs nothing, and is false. `absorb.effects.Effects` absorbs factors.

    Whatever differs between the groups of a `Stack` has an entry for each.
    """

    #: The rank of the effects, and whether it is exact rather than a bound from above.
    ranks: Integers = np.zeros(1, np.int64)
    exact = True
    #: The most digits that coefficients can be sure of, and how far a leverage can be off.
    digits, rounding = 15.0, 1e-13
    #: The share of a column's length that may be wrong in what is within the effects, even in `finest_chunk`.
    resolution = 0.0
    #: groups × responses: the squares about the mean before the effects were taken out, in working units.
    overall_squares: Floats | None = None

    def __bool__(self) -> bool:
        return False

    @property
    def sizes(self) -> dict[str, int]:
        """The number of levels of each factor."""
        return {}

    def coding(self, design: Design, moments: Moments) -> Coding:
        """The model's columns, in terms of these moments and of the chunks."""
        return coding_of(design, moments.levels)

    def chunk(self, stack: "Stack", batch: Batch, *, responses: bool) -> Chunk:
        """The columns and responses within the effects, unweighted and in the fit's levels."""
        chunk = stack.design.chunk(batch, responses=responses, weighted=False)
        chunk.recode(stack.moments.levels)
        return chunk

    def finest_chunk(self, stack: "Stack", batch: Batch) -> Chunk:
        """The same with weights, and with every digit whatever the solution seems to need."""
        chunk = stack.design.chunk(batch)
        chunk.recode(stack.moments.levels)
        return chunk

    def centred(self, stack: "Stack", whole: Batch) -> "Centred | None":
        """The same for a quick pass in float64 over rows in memory, which `whole` has all of; None if it cannot be."""
        from betahat.model.cell_totals import centred_columns

        return centred_columns(stack.design, stack.coding, stack.moments, stack.solution)

    def whole_columns(self, stack: "Stack", batch: Batch) -> Floats:
        """X's columns × rows with the effects left in, less a constant each, in working units."""
        raise NotImplementedError

    def fitted(self, batch: Batch) -> Floats | None:
        """responses × rows: what the effects add to each fitted value, in the user's units."""
        return None

    def unknown(self, batch: Batch) -> Mask | None:
        """New rows whose effects the fit cannot tell."""
        return None

    def known_classes(self, batch: Batch, names: Sequence[str]) -> "tuple[Codes, Keys] | None":
        """Each row's class by these columns, and their keys, if they are already numbered."""
        return None

    def basis(self, design: Design, source: Source | None, what: str) -> "EffectBasis | None":
        """An orthonormal basis of the effects, which gives their leverage and a cluster's block of it.

        `what` needs it, and is refused by name if it cannot be had.
        """
        return None

    def least_leverage(self, design: Design, source: Source) -> Callable[[Batch], Floats | float]:
        """The rows' leverage in the effects, before weighting; or 0, where `basis` would be refused."""
        try:
            return partial(_leverage, self.basis(design, source, "A second pass"))
        except (LimitError, DataError):
            return partial(_leverage, None)

    def unnested_ranks(self, design: Design, source: Source, clusters: Sequence[str]) -> Integers:
        """The rank of the factors that are nested in none of these columns, and a constant."""
        return self.ranks

    def in_one_cluster(self, design: Design, source: Source, clusters: Sequence[str], batch: Batch) -> Mask:
        """New rows with an absorbed level whose fitted rows all lie in one cluster, of any of these columns."""
        return np.zeros(batch.length, bool)

    def moments_within(self, columns: OtherColumns, source: Source, groups: "Groups | None") -> Moments:
        """The moments of other columns, once the same factors are absorbed from them."""
        return source.reduce(
            columns.names, lambda batch: columns.chunk_of(batch).moments(), Moments.__add__, columns.batch_rows
        )

    def of_fit(self, design: Design, group: int | None, response: int) -> "Absorber":
        """For one fit of a stack, which has this design."""
        return self

    def effect_columns(self, stack: "Stack") -> dict[str, Any]:
        raise UsageError("This model has no absorbed factors. They follow a bar, like y ~ x | firm + year.")

    def notes(self) -> list[str]:
        return []


def _leverage(basis: "EffectBasis | None", batch: Batch) -> Floats | float:
    return 0.0 if basis is None else basis.leverage(basis.place(batch))


NOTHING = Absorber()
