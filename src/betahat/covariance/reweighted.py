"""Sums over the rows of f·qq', for factors f that differ from row to row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import add, iadd

import numpy as np

from betahat.algebra.chunk import feed
from betahat.algebra.moments import Moments
from betahat.covariance.whitening import moments_suffice, nearly_orthogonal, whitened_gram, whitened_sums
from betahat.design.sparse_pass import sparse_columns
from betahat.model.quick_rows import RowsOf, quick_rows
from betahat.model.rows import Rows, names_to_read, reduce_rows
from betahat.model.sparse_rows import all_sparse_rows
from betahat.model.stack import Stack
from betahat.sources.base import Batch, Source
from betahat.sources.selection import subset
from betahat.support.arrays import Floats, Integers, frozen

#: Up to this many sets of factors are summed one at a time.
_FEW = 4
#: More sets are multiplied by up to this many products of two coordinates at a time.
_PAIRS = 40
_MANY_NUMERIC = 150
_MOST_COPIED = 0.7


@lru_cache(8)
def _pairs(count: int) -> list[Integers]:
    pairs = frozen(np.transpose(np.triu_indices(count)))
    return np.array_split(pairs, len(pairs) // _PAIRS + 1)


def in_batch(rows: Rows[Stack], factors: Floats, common: Floats | None = None) -> Floats:
    """groups × sets × coordinates × coordinates, from factors that are sets × rows, times any `common` to the sets.

    None may be negative.
    """
    common = rows.freq if common is None else rows.counted(common)
    if len(factors) <= _FEW:
        # BLAS forms only one triangle of an array's product with itself.
        scaled = (rows.basis_times(roots) for roots in np.sqrt(factors if common is None else factors * common))
        of_sets = [rows.products(each, each) for each in scaled]
        return of_sets[0][:, None] if len(of_sets) == 1 else np.stack(of_sets, 1)
    basis = rows.basis
    sums = np.empty((rows.model.group_count, len(factors), len(basis), len(basis)))
    scaled_basis = basis if common is None else basis * common
    for some in _pairs(len(basis)):
        products = np.empty((len(some), rows.batch.length))
        for product, (i, j) in zip(products, some.tolist(), strict=True):
            np.multiply(scaled_basis[i], basis[j], out=product)
        first, second = some.T
        sums[..., first, second] = sums[..., second, first] = rows.products(factors, products)
    return sums


def reweighted(
    stack: Stack, source: Source, factors: Callable[[Rows[Stack]], Floats], extra: Sequence[str] = ()
) -> Floats:
    """The same for all the rows. The factors must be of moderate size, and not negative."""

    def summed(rows_of: RowsOf) -> Floats:
        return reduce_rows(stack, source, lambda rows: in_batch(rows, factors(rows)), iadd, extra, rows_of=rows_of)

    if not moments_suffice(stack):
        return summed(quick_rows(stack))
    # Very many numeric columns are multiplied in float64 sooner than their moments are summed.
    is_dense = len(stack.design.products) >= max(_MANY_NUMERIC, stack.dimensions // 2)
    if is_dense and not sparse_columns(stack.design, source):
        centred = nearly_orthogonal(stack)
        if centred and (whitened := whitened_sums(centred, summed(centred.rows_of))) is not None:
            return whitened
        if (rows_of := quick_rows(stack)) is not Rows:
            return summed(rows_of)
    all_moments = moments_under(stack, source, factors, extra)
    grams = (stack.coding.system(moments.unscaled(), shifted=False).gram for moments in all_moments)
    return np.array([[whitened_gram(stack, gram) for gram in grams]])


def moments_under(
    stack: Stack, source: Source, factors: Callable[[Rows[Stack]], Floats], extra: Sequence[str]
) -> list[Moments]:
    """The model's own moments, with its weights times each set of factors. No row needs whitening for these."""
    if sparse := all_sparse_rows(stack, source, extra):
        return list(map(sparse.moments_under, _weights(factors, sparse)))
    return reduce_rows(stack, source, partial(_moments, factors), _added, extra, whitens=False)


def moments_of_sample(
    stack: Stack, source: Source, factors: Callable[[Rows[Stack]], Floats], extra: Sequence[str], step: int
) -> list[Moments]:
    """The same for one row in so many."""

    def task(batch: Batch) -> list[Moments]:
        return _moments(factors, Rows(stack, subset(batch, np.arange(0, batch.length, step))))

    return source.reduce(names_to_read(stack, extra), task, _added, stack.design.batch_rows)


def _weights(factors: Callable[[Rows[Stack]], Floats], rows: Rows[Stack]) -> Floats:
    return rows.counted(factors(rows) if rows.weights is None else factors(rows) * rows.weights)


def _moments(factors: Callable[[Rows[Stack]], Floats], rows: Rows[Stack]) -> list[Moments]:
    chunk, found = replace(rows.chunk, keep=rows.used), []
    for weights in _weights(factors, rows):
        # To leave out half of the clusters, it pays to copy the other rows, which may then need no weights.
        if 0 < len(some := np.flatnonzero(weights > 0)) <= _MOST_COPIED * len(weights):
            own = weights[some]
            found.append(replace(chunk.taken(some), weights=None if (own == 1).all() else feed(own)).moments())
        else:
            found.append(replace(chunk, keep=chunk.keep.copy(), weights=feed(weights)).moments())
    return found


def _added(first: list[Moments], second: list[Moments]) -> list[Moments]:
    return list(map(add, first, second))
