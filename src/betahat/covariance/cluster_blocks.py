"""A cluster's block of I − H, and its powers, for CR2 and CR3."""

from collections.abc import Sequence

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.covariance.satterthwaite import Satterthwaite
from betahat.model.absorber import Absorber
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.support.arrays import Codes, Floats, Integers, Mask
from betahat.support.classes import record
from betahat.support.limits import refuse_to_hold

#: Numbers in the clusters' matrices; a few arrays of that size are alive at once.
MAX_ADJUSTED = 2**25
#: A singular part may outweigh the lightest direction of its fit by the first factor, and any direction by the second.
_OUTWEIGHS, _UNEVEN = 1e8, 1e12


@record()
class Adjustment:
    keys: Keys
    #: responses × coordinates × clusters.
    scores: Floats
    #: The parts that one cluster fixes alone, and which.
    blind: Floats
    blind_clusters: Codes
    degrees: Satterthwaite | None
    #: See `outweighed`.
    outweighed: Sequence[int] = ()


def refuse_too_large(numbers: int) -> None:
    what = "CR2 and CR3 need a matrix for each cluster, and"
    refuse_to_hold(numbers, what, 'Use kind="CR1", or fewer terms.', MAX_ADJUSTED)


def weight_roots(rows: Rows[Stack]) -> Floats:
    """CR2 does not depend on the weights' scale, and with a mean of 1 the halves of U are alike in size."""
    assert rows.weights is not None
    stack = rows.model
    means = stack.total_weights / np.maximum(stack.observations, 1)
    return np.sqrt(np.where(rows.used, rows.weights, 1.0) / np.where(rows.used, rows.of_group(means), 1.0))


def link_of(corners: Floats) -> Floats:
    """[[corner, I], [I, 0]] for each."""
    side = corners.shape[-1]
    links = np.tile(np.roll(np.eye(2 * side), side, 0), (len(corners), 1, 1))
    links[:, :side, :side] = corners
    return links


def diagonalised(grams: Floats, links: Floats | None) -> tuple[Floats, Floats]:
    """From each U'U and C, or None for I: the eigenvalues of UCU', and U in the basis of its eigenvectors."""
    values, vectors = np.linalg.eigh(grams)
    roots = np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT
    if links is None:
        return values, roots
    values, vectors = np.linalg.eigh(roots @ links @ roots.mT)
    return values, vectors.mT @ roots


def zero_below(stack: Stack, doubled: bool) -> float:
    """An eigenvalue of a block that is smaller than this is 0 but for rounding.

    Weighted CR2's block is a square, so what absorbing leaves in the columns is squared too, and does not count.
    """
    return 100 * (Absorber.rounding if doubled else stack.absorber.rounding)


def outweighed(weights: Floats, groups: Codes | Integers, corners: Floats, *, of_products: bool) -> list[int]:
    """The groups whose weighted CR2 is lost in rounding, from their singular parts' weights and groups, and Z'W²Z.

    A row that is heavy enough makes its block singular to rounding. It still moves the coefficients as much as any
    row does, but its angle with them shrinks with the root of its weight, until they seem not to depend on it.
    Blocks that are found from U'U also lose digits with the ratio of the heaviest direction to the lightest.
    """
    if not (corners.size and (of_products or len(weights))):
        return []
    aliased = np.einsum("gii->gi", corners) == 0
    directions = np.linalg.eigvalsh(corners + aliased[..., None] * np.eye(corners.shape[1]))
    lost = (directions[:, -1] > _UNEVEN * directions[:, 0]) & of_products
    lost[groups[weights > _OUTWEIGHS * directions[groups, 0]]] = True
    return list(np.flatnonzero(lost).tolist())


def powers(kind: str, eigenvalues: Floats, zero: float) -> tuple[Mask, Floats, Floats]:
    """Which are 0; the eigenvalues with 1 in their place; and what multiplies the residuals."""
    singular = eigenvalues < zero
    left = np.where(singular, 1.0, eigenvalues)
    return singular, left, np.where(singular, 0.0, left**-0.5 if kind == "CR2" else 1 / left)
