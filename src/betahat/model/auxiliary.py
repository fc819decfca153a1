"""Regressions among columns that are made from a fit, with the fit's own effects absorbed."""

from collections.abc import Callable, Sequence
from operator import or_
from typing import TYPE_CHECKING

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Layout, Moments
from betahat.kernels.eliminate import SAVED_DIGITS
from betahat.model.absorber import OtherColumns
from betahat.model.rows import Rows, Solved, reduce_rows, rows_per_batch
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Floats, Mask

if TYPE_CHECKING:
    from betahat.model.absorb.sparse_basis import SparseBasis

NUMBERS_AT_ONCE = 2**21


def sparse_basis(model: Stack, source: Source, what: str) -> "SparseBasis | None":
    """None if nothing is absorbed. `what` needs it, and is refused by name if it cannot be had."""
    effects = model.absorber.basis(model.design, source, what)
    if effects is None:
        return None
    from betahat.model.absorb.sparse_basis import SparseBasis

    return SparseBasis.of(effects)


def auxiliary_moments(
    model: Solved,
    source: Source,
    columns: Callable[[Rows[Solved]], Floats],
    width: int,
    *,
    weighted: bool = True,
    leaving_out: Callable[[Rows[Solved]], Mask] | None = None,
    extra: Sequence[str] = (),
    roughly: bool = False,
) -> Moments:
    """The moments of a constant and of these `width` columns × rows, on the fit's rows and with its frequencies.

    The columns are given unweighted, and must be of moderate size. Where effects are absorbed, the task runs in
    several passes, and the columns' sums with the constant are 0. For `roughly`, see `OtherColumns.are_rough`.
    """

    def counted(rows: Rows[Solved]) -> tuple[Mask, Floats | None]:
        keep = rows.used & ~leaving_out(rows) if leaving_out else rows.used.copy()
        return keep, rows.counted(rows.weights) if weighted and rows.weights is not None else rows.freq

    def chunk_of(rows: Rows[Solved]) -> Chunk:
        keep, weights = counted(rows)
        inputs = (columns(rows).T, None, (SAVED_DIGITS, 0.0, 0.0))
        return Chunk(Layout.dense(width + 1), [inputs], keep, None if weights is None else feed(weights))

    def of_batch(batch: Batch) -> Chunk:
        return chunk_of(Rows(model, batch))

    reduce_rows(model, source, bool, or_, whitens=False)  # These must be the fitted rows.
    names = list(dict.fromkeys([*model.design.names, *extra]))
    batch_rows = min(rows_per_batch(model), NUMBERS_AT_ONCE // width)
    others = OtherColumns(names, batch_rows, width, of_batch, lambda batch: counted(Rows(model, batch)), roughly)
    return model.absorber.moments_within(others, source, model.groups)
