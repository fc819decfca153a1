"""From cross-products of the model's columns, or of the centred ones, to those of the orthonormal coordinates."""

import numpy as np

from betahat.algebra.narrow import banded
from betahat.kernels.double import Doubles
from betahat.kernels.sparse import RowSums
from betahat.model.quick_rows import Centring, centring
from betahat.model.stack import Stack
from betahat.support.arrays import Floats

#: Whitening cross-products squares the condition number; up to this one, double-doubles leave 15 digits.
_MOST_CONDITION = 1e7
#: With fewer columns, double-double costs little.
_WIDE = 150
#: How many times larger than a coordinate's sum of squares its terms may be. Beyond that, it is found in double-double.
_MOST_CANCELLATION = 4
#: With fewer rows, those are whitened sooner than their cross-products.
_ROWS_A_COLUMN = 3


def moments_suffice(stack: Stack) -> bool:
    """Whether cross-products can be whitened in place of the rows."""
    solution = stack.solution
    if not stack.is_single or stack.widening or stack.moments.scaling:
        return False
    condition = np.sqrt(solution.inverse_diagonal[solution.kept]) @ solution.lengths[:-1][solution.kept]
    return bool(condition < _MOST_CONDITION)


def whitened_gram(stack: Stack, gram: Doubles) -> Floats:
    """Any responses in it are ignored."""
    width = stack.coding.width
    whitener, gram = stack.whitener[:, :width], gram[:width, :width]
    if stack.dimensions < _WIDE or not gram.hi[0, 0] > 0:
        return _exactly(whitener, gram, whitener)
    whitened, terms = _in_float64(whitener, gram)
    cancelling = np.flatnonzero(~(terms <= _MOST_CANCELLATION * whitened.diagonal()))
    if len(cancelling):
        whitened[cancelling] = _exactly(whitener[cancelling], gram, whitener)
        whitened[:, cancelling] = whitened[cancelling].T
    return whitened


def nearly_orthogonal(stack: Stack) -> Centring | None:
    """Where the centred columns are so, even their cross-products in float64 can be whitened in place of the rows."""
    if stack.moments.tally.used < _ROWS_A_COLUMN * stack.dimensions or (centred := centring(stack)) is None:
        return None
    return centred if _hardly_cancels(centred.whitener, centred.squares, 1.0) else None


def whitened_sums(centred: Centring, grams: Floats) -> Floats | None:
    """For 1 × sets of those cross-products. None if, as these are weighted, too much cancels after all."""
    whitened = np.array([_sandwiched(centred.whitener, gram) for gram in grams[0]])
    pairs = zip(grams[0].diagonal(0, 1, 2), whitened.diagonal(0, 1, 2), strict=True)
    return whitened[None] if all(_hardly_cancels(centred.whitener, *pair) for pair in pairs) else None


def _hardly_cancels(whitener: Floats, squares: Floats, whitened_squares: Floats | float) -> bool:
    terms = np.einsum("ij,ij,j->i", whitener, whitener, squares)
    return bool((terms <= _MOST_CANCELLATION * whitened_squares).all())


def _sandwiched(whitener: Floats, gram: Floats) -> Floats:
    return banded(whitener, banded(whitener, gram).T)


def _exactly(some: Doubles, gram: Doubles, whitener: Doubles) -> Floats:
    if 2 * some.shape[0] < whitener.shape[0]:
        return (whitener @ (gram.T @ some.T)).hi.T
    # A product skips the zeros of its second matrix, and the moments of a factor are mostly zeros.
    is_sparser = np.count_nonzero(gram.hi) < np.count_nonzero(some.hi)
    half = some @ gram if is_sparser else (gram @ some.T).T
    return (half @ whitener.T).hi


def _in_float64(whitener: Doubles, gram: Doubles) -> tuple[Floats, Floats]:
    """Also the size of the terms of each entry on the diagonal.

    It is mostly the means that cancel, so the first column is eliminated beforehand, in double-double.
    """
    first, width = gram[0], gram.shape[0]
    left = RowSums.of(gram)
    left.add(np.arange(width), -first / first[0], RowSums.of(first[None]), np.zeros(width, np.int64))
    rest, of_rest = np.ascontiguousarray(left.numbers.hi[1:, 1:]), whitener.hi[:, 1:]
    along_first = (whitener @ first[:, None]).hi / np.sqrt(first.hi[0])
    whitened = _sandwiched(of_rest, rest)
    whitened += along_first * along_first.T
    return whitened, _length_of_terms(of_rest, rest)


def _length_of_terms(rows: Floats, gram: Floats) -> Floats:
    """For each row w, a bound on √Σ (wⱼ·gramⱼₖ·wₖ)², by Schur's test."""
    squares = np.abs(gram.diagonal())
    inverses = 1 / np.where(squares > 0, squares, np.inf)
    squared_cosines = np.einsum("jk,jk->j", gram * inverses, gram) * inverses
    own = rows * np.sqrt(squares)
    own *= own
    return np.asarray(np.sqrt(np.einsum("ij,ij,j->i", own, own, squared_cosines)))
