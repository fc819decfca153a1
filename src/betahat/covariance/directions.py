"""Variances of linear functions of the coefficients, which in the orthonormal coordinates are *directions*.

Everything here broadcasts over leading axes of fits.
"""

from typing import Any

import numpy as np

from betahat.algebra.narrow import banded, mixed
from betahat.support.arrays import Codes, Floats, Mask
from betahat.support.classes import record

#: A variance below this share of the terms that it sums has no digits left.
CANCELLED = 1e-13
#: A robust variance below this share of the classical one comes from scores that cancel exactly.
VANISHED = 1e-24
#: The cosine below which two directions count as orthogonal. Marked ones are eigenvectors, good to about 1e-8.
_ORTHOGONAL = 1e-7
#: A unit vector whose part in the coordinates is shorter than this lies in the absorbed effects.
_ABSORBED = 1e-7
#: With this many coordinates, it pays that the coefficients' directions form a triangle.
_WIDE = 150


def quadratic(directions: Floats, matrix: Any) -> Floats:
    """d'·matrix·d for each row d. One number stands for that multiple of the identity."""
    if not np.ndim(matrix):
        return np.asarray(np.einsum("...ij,...ij->...i", directions, directions) * matrix)
    if directions.ndim == 4 and directions.shape[:2] == (1, 1) and matrix.shape[1] > directions[0, 0].size:
        # Many small matrices share the directions, so one product serves them all.
        rows = directions[0, 0]
        outer = (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1)
        return mixed(outer, matrix.reshape(-1, outer.shape[1]).T).T[None]
    if directions.ndim == matrix.ndim == 2:
        images = banded(directions, matrix) if len(matrix) >= _WIDE else mixed(matrix, directions.T).T
    else:
        images = directions @ matrix
    return np.asarray(np.einsum("...ij,...ij->...i", images, directions))


def rounding(directions: Floats, meat: Any, noise: Any, variances: Floats) -> Floats:
    """How large rounding alone could make each of these variances; or only a bound on that, if all are beyond it.

    `noise` is that for a direction of length 1.
    """
    lengths, sizes = quadratic(directions, 1.0), np.abs(meat)
    least = lengths * np.asarray(noise)[..., None]
    if np.ndim(meat):
        # No matrix stretches a direction by more than the sum of its entries' sizes.
        bound = CANCELLED * lengths * np.einsum("...ij->...", sizes)[..., None] + least
        if not (np.abs(variances) <= bound).any():
            return np.asarray(bound)
    return np.asarray(CANCELLED * quadratic(np.abs(directions), sizes) + least)


@record(frozen=True, eq=False)
class Marked:
    """Parts of the fits that one row or cluster fixes alone, each as a direction in one group."""

    vectors: Floats
    groups: Codes

    @staticmethod
    def of(vectors: Floats, groups: Codes) -> "Marked":
        """From unit vectors, less any part in the absorbed effects."""
        matter = np.linalg.norm(vectors, axis=1) > _ABSORBED
        return Marked(vectors[matter], groups[matter])

    def __add__(self, other: "Marked") -> "Marked":
        return Marked(np.vstack([self.vectors, other.vectors]), np.append(self.groups, other.groups))

    def __len__(self) -> int:
        return len(self.groups)

    def in_group(self, group: int, coordinates: Any) -> Floats | None:
        vectors = self.vectors[self.groups == group][:, coordinates]
        return vectors if len(vectors) else None

    def touch(self, directions: Floats) -> Mask:
        """groups × directions: which depend on such a part."""
        if len(directions) == 1:
            return depend_on(directions[0], self.vectors)[None]
        touched, step = np.zeros(directions.shape[:2], bool), max(2**20 // max(directions[0].size, 1), 1)
        for start in range(0, len(self), step):
            groups, vectors = self.groups[start : start + step], self.vectors[start : start + step]
            np.logical_or.at(touched, groups, depend_on(directions[groups], vectors[:, None]))
        return touched


def depend_on(directions: Floats, vectors: Floats | None) -> Mask:
    if vectors is None:
        return np.zeros(directions.shape[:-1], bool)
    along = np.abs(directions @ vectors.mT).max(-1, initial=0)
    return np.asarray(along > _ORTHOGONAL * np.linalg.norm(directions, axis=-1))
