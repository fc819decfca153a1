"""Sets of directions among the orthonormal coordinates of each group of a stack."""

import numpy as np

from betahat.covariance.directions import Marked
from betahat.model.stack import Stack
from betahat.support.arrays import Array, Floats, Mask

#: A share of a direction's squares that is below this is rounding.
ROUNDING_SHARE = 1e-12


def live_coordinates(stack: Stack) -> Mask:
    """groups × coordinates, for those that are not aliased, in groups that have errors."""
    live = stack.kept if stack.groups else np.ones((1, stack.dimensions), bool)
    return np.asarray(live & stack.has_errors.any(1, keepdims=True))


def null_space(matrices: Floats, live: Mask, limit: Floats | float = ROUNDING_SHARE) -> Floats:
    """Orthonormal columns within the live coordinates, with zeros in place of the other eigenvectors."""
    inside = matrices * (live[:, :, None] & live[:, None]) + ~live[..., None] * np.eye(live.shape[1])
    values, vectors = np.linalg.eigh(inside)
    return np.asarray(vectors * (values <= limit)[:, None])


def marked(columns: Floats, groups: Array) -> Marked:
    return Marked.of(columns.mT.reshape(-1, columns.shape[1]), np.repeat(groups, columns.shape[2]).astype(np.int32))


def none_marked(stack: Stack) -> Marked:
    return Marked(np.zeros((0, stack.dimensions)), np.zeros(0, np.int32))
