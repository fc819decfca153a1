"""CR2's degrees of freedom, which differ by direction."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from betahat.algebra.keyed import summed
from betahat.algebra.narrow import cross, mixed
from betahat.covariance.covariances import squared_by_group
from betahat.support.arrays import Codes, Floats, Mask
from betahat.support.classes import record
from betahat.support.errors import UsageError
from betahat.support.lazy import lazy

_FEW_CLUSTERS = 64
#: Each turn reads every cluster's matrices, so it takes as many directions as give this many numbers.
_AT_ONCE = 2**22


class Degrees(ABC):
    @abstractmethod
    def __call__(self, directions: Floats) -> Floats:
        """From groups × directions × coordinates to groups × directions."""

    @abstractmethod
    def in_group(self, group: int, coordinates: Any) -> "Degrees": ...


@record(eq=False)
class Crossings:
    """Where a level of the largest absorbed factor meets one of its several clusters."""

    clusters: Codes
    levels: Codes
    #: crossings × own columns × coordinates; and crossings × own columns × own columns.
    sums: Floats
    links: Floats

    def of_clusters(self, chosen: Mask, coordinates: Any) -> "Crossings":
        own, numbers = chosen[self.clusters], np.cumsum(chosen, dtype=np.int32) - 1
        return Crossings(
            numbers[self.clusters[own]], self.levels[own], self.sums[own][..., coordinates], self.links[own]
        )

    def between(self, units: Floats) -> Any:
        """clusters × clusters, sparse and with no diagonal: what the levels add, for a direction in each cluster."""
        from scipy import sparse

        values = self.sums @ units[self.clusters][..., None]
        width, count = values.shape[1], len(units)
        places = np.repeat(self.clusters, width), (self.levels[:, None] * np.int64(width) + np.arange(width)).ravel()
        shape = count, (int(self.levels.max(initial=0)) + 1) * width
        left, right = (sparse.csr_array((each.ravel(), places), shape) for each in (values, self.links @ values))
        upper = sparse.triu(left @ right.T, 1, "csr")
        return upper + upper.T


@record(eq=False)
class Satterthwaite(Degrees):
    """For a direction d, the estimated variance is a sum of squares over clusters. Under the working model
    their roots have variances d'·own[g]·d and covariances −(shared[g]·d)'·link·(shared[h]·d), less the crossings'.
    """

    own: Floats
    shared: Floats
    #: One for each group, and each cluster's group.
    links: Floats
    groups: Codes
    crossings: Crossings | None = None

    def in_group(self, group: int, coordinates: Any) -> "Satterthwaite":
        if len(self.links) == 1 and isinstance(coordinates, slice):
            return self
        chosen = self.groups == group
        own, shared = self.own[chosen][:, coordinates][..., coordinates], self.shared[chosen][..., coordinates]
        crossings = self.crossings and self.crossings.of_clusters(chosen, coordinates)
        return Satterthwaite(own, shared, self.links[[group]], np.zeros(len(own), np.int32), crossings)

    def __call__(self, directions: Floats) -> Floats:
        clusters, side, rank = self.shared.shape
        of_roots, of_pairs = clusters * side, clusters**2 if clusters <= _FEW_CLUSTERS else 0
        step = max(_AT_ONCE // max(of_roots, of_pairs, len(self.links) * min(side, clusters) ** 2, rank**2, 1), 1)
        with np.errstate(all="ignore"):
            units = directions / np.linalg.norm(directions, axis=2, keepdims=True)
            parts = [self._of(units[:, k : k + step]) for k in range(0, units.shape[1], step)]
        return np.hstack([np.zeros((len(units), 0)), *parts])

    def _of(self, units: Floats) -> Floats:
        count = len(self.links)
        of_clusters = units.mT if count == 1 else units.mT[self.groups]
        variances, roots = self._along_all(units[0]) if count == 1 else self._along_each(of_clusters)
        linked = self._linked(roots)
        crossing = np.zeros_like(variances)
        if self.crossings is not None:
            every = np.broadcast_to(of_clusters, (len(self.own), *of_clusters.shape[1:]))
            for k, unit in enumerate(every.transpose(2, 0, 1)):
                between = self.crossings.between(np.nan_to_num(unit))
                crossing[k] = 2 * ((between @ roots[k].T) * linked[k].T).sum(1) + between.power(2).sum(1)
        totals, squares, added = map(self._totals, (variances, variances**2, crossing))
        degrees: Floats = totals**2 / (squares + np.maximum(self._between_clusters(roots, linked) + added, 0))
        return degrees

    def _totals(self, values: Floats) -> Floats:
        """From directions × clusters to groups × directions."""
        return values.sum(1)[None] if len(self.links) == 1 else summed(values, self.groups, len(self.links)).T

    def _along_each(self, units: Floats) -> tuple[Floats, Floats]:
        """The variances, directions × clusters; and the roots, directions × shared columns × clusters."""
        roots = np.ascontiguousarray((self.shared @ units).transpose(2, 1, 0))
        return ((self.own @ units) * units).sum(1).T, roots

    def _along_all(self, units: Floats) -> tuple[Floats, Floats]:
        """The same where the clusters share their directions × coordinates, so that a product serves many at once."""
        clusters, side, rank = self.shared.shape
        outer = (units[:, :, None] * units[:, None]).reshape(len(units), rank * rank)
        roots = cross(self.shared.reshape(clusters * side, rank), units).reshape(clusters, side, len(units))
        return mixed(outer, self.own.reshape(clusters, rank * rank).T), np.ascontiguousarray(roots.T)

    @lazy
    def _is_unlinked(self) -> bool:
        return np.array_equal(self.links[0], np.eye(len(self.links[0])))

    def _linked(self, roots: Floats) -> Floats:
        if len(self.links) == 1:
            return roots if self._is_unlinked else np.asarray(self.links[0] @ roots)
        return np.asarray(
            np.stack([(self.links[self.groups, row].T * roots).sum(1) for row in range(roots.shape[1])], 1)
        )

    def _between_clusters(self, roots: Floats, linked: Floats) -> Floats:
        """groups × directions: the squares of the matrix roots'·link·roots, without its diagonal."""
        count, clusters = len(self.links), roots.shape[2]
        # A cluster of high leverage has a huge diagonal entry, and taking that away afterwards costs digits.
        if clusters <= _FEW_CLUSTERS or (count == 1 and clusters < roots.shape[1]):
            pairs = (self.groups[:, None] == self.groups) & ~np.eye(clusters, dtype=bool)
            return self._totals(np.where(pairs, np.square(roots.mT @ linked), 0).sum(2))
        products = self.links[:, None] @ squared_by_group(roots, self.groups, count)
        diagonal = self._totals(np.square(np.einsum("dsc,dsc->dc", linked, roots)))
        return np.asarray(np.einsum("gdij,gdji->gd", products, products) - diagonal)


@record(eq=False)
class SavedDegrees(Degrees):
    """Those of the coefficients alone, since the rest grows with the number of clusters."""

    directions: Floats
    degrees: Floats

    def in_group(self, group: int, coordinates: Any) -> "SavedDegrees":
        return SavedDegrees(self.directions[[group]][..., coordinates], self.degrees[[group]])

    def __call__(self, directions: Floats) -> Floats:
        with np.errstate(invalid="ignore"):
            given, known = (
                each / np.linalg.norm(each, axis=2, keepdims=True) for each in (directions, self.directions)
            )
        if given.shape == known.shape and np.allclose(given, known, 0, 1e-13, equal_nan=True):
            return self.degrees
        nearest = np.nan_to_num(np.abs(given @ known.mT)).argmax(2)
        found = np.take_along_axis(known, nearest[..., None], 1)
        if (np.minimum(np.abs(given - found).max(2), np.abs(given + found).max(2)) > 1e-13).any():
            raise UsageError(
                "A saved CR2 fit has degrees of freedom for its coefficients only; those of a prediction or "
                "a combination depend on every cluster. Recover them with "
                "fit.with_vcov(fit.covariance.spec, data=data)."
            )
        return np.where(np.isnan(given).any(2), np.nan, np.take_along_axis(self.degrees, nearest, 1))
