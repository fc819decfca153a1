"""CR2 and CR3: clustered errors whose residuals are first adjusted for their cluster's leverage.

Each multiplies a cluster's residuals by a power of I − UCU', where U has a row for each of its rows. U is Q and C is I,
except in weighted CR2, whose working model has equal variances: there, with Z the unweighted rows of Q,
U is [Z, WZ] and I − UCU' is the cluster's block of (I − H)(I − H)'.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from betahat.algebra.keyed import Keys, summed
from betahat.covariance.cluster_blocks import (
    Adjustment,
    diagonalised,
    link_of,
    outweighed,
    powers,
    zero_below,
)
from betahat.covariance.cluster_products import cluster_products
from betahat.covariance.covariances import Covariances, Wordings, squared_by_group
from betahat.covariance.directions import Marked
from betahat.covariance.hc_factors import cluster_factor
from betahat.covariance.satterthwaite import Satterthwaite
from betahat.kernels.series import sum_series
from betahat.model.partition import groups_of
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Floats, Integers, Mask
from betahat.support.errors import listing, quoted
from betahat.support.threads import together

#: Below this leverage of a cluster, a few terms of a series are quicker than an eigendecomposition.
_LIGHT = 0.01
#: Threads share out the series in tasks of this many numbers.
_TASK = 2**18
_OUTWEIGHED = (
    "The standard errors are NaN: some rows outweigh the others so far that CR2's adjustment is lost in rounding. "
    "Check the weights."
)


def adjusted(
    stack: Stack, source: Source, kind: str, names: Sequence[str], wordings_of: Callable[[list[Integers]], Wordings]
) -> Covariances:
    doubled = kind == "CR2" and stack.design.roles.node("weights") is not None
    if effects := stack.absorber.basis(stack.design, source, kind):
        from betahat.covariance.adjusted_rows import from_rows

        found = from_rows(stack, source, effects, kind, names, doubled)
    else:
        found = _from_products(stack, source, kind, names, doubled)
    groups = groups_of(stack, found.keys)
    counts = np.bincount(groups, minlength=stack.group_count)
    factor = cluster_factor(kind, counts, stack.observations, stack.parameters)
    meat = squared_by_group(found.scores, groups, stack.group_count) * factor[:, None, None, None]
    by_cluster = Marked.of(found.blind, found.blind_clusters)
    alone: dict[int, list[str]] = {}
    clusters = np.unique(by_cluster.groups[(counts > 1)[groups[by_cluster.groups]]])
    own_keys = Keys(found.keys[clusters].columns[-len(names) :])
    for group, name in zip(groups[clusters].tolist(), own_keys.names(), strict=True):
        alone.setdefault(group, []).append(quoted(name))
    notes = {
        group: f"Some clusters ({listing(sorted(names), 3)}) fix part of the fit alone, as when a cluster has a "
        f"dummy of its own, so {kind} cannot tell the variance of that part."
        for group, names in alone.items()
    }
    meat[list(found.outweighed)] = np.nan
    notes |= dict.fromkeys(found.outweighed, _OUTWEIGHED)
    blind = Marked(by_cluster.vectors, groups[by_cluster.groups])
    return Covariances(meat, counts - 1, wordings_of([counts]).noting(notes), blind=blind, degrees=found.degrees)


def _from_products(stack: Stack, source: Source, kind: str, names: Sequence[str], doubled: bool) -> Adjustment:
    """Everything follows from U'U and U'e, so the rows stream by, and no matrix has a side as long as a cluster."""
    keys, products = cluster_products(stack, source, names, doubled)
    rank, side, groups = stack.dimensions, products.shape[1], groups_of(stack, keys)
    grams, links, link = products[..., :side], np.broadcast_to(np.eye(side), (stack.group_count, side, side)), None
    if doubled:
        weighted = grams[:, rank:, rank:].reshape(len(grams), rank * rank)
        links = link_of(-summed(weighted.T, groups, stack.group_count).T.reshape(-1, rank, rank))
        link = np.broadcast_to(links, grams.shape) if len(links) == 1 else links[groups]
    # CR2's degrees of freedom need the wanted columns adjusted too.
    targets, linked = products[..., side - rank if kind == "CR2" else side :], grams if link is None else grams @ link
    norms = np.sqrt(np.einsum("gij,gij->g", linked, linked))
    found = _by_series(kind, linked, targets, norms.max(initial=0, where=norms < _LIGHT), source.threads)
    heavy = np.flatnonzero(norms >= _LIGHT)
    found[heavy], roots, singular = _by_eigenvalues(
        kind, grams[heavy], None if link is None else link[heavy], targets[heavy], zero_below(stack, doubled)
    )
    degrees = None
    if kind == "CR2":
        own, seen = grams[:, -rank:, -rank:].copy(), roots[..., -rank:] * ~singular[..., None]
        own[heavy] = seen.mT @ seen
        degrees = Satterthwaite(own, found[..., :rank], links, groups)
    scores, blind_clusters = found[:, -rank:, -stack.response_count :].T, heavy[np.nonzero(singular)[0]]
    parts = roots[singular]
    weights = np.square(parts[:, rank:]).sum(1)
    lost = outweighed(weights, groups[blind_clusters], -links[:, :rank, :rank], of_products=True) if doubled else []
    return Adjustment(keys, scores, parts[:, :rank], blind_clusters.astype(np.int32), degrees, lost)


def _by_series(kind: str, linked: Floats, targets: Floats, largest: float, threads: int | None) -> Floats:
    """The power of I − U'UC times the targets, by the binomial series, wherever U'UC's norm is up to `largest`."""
    exponent = 0.5 if kind == "CR2" else 1.0
    terms = math.ceil(math.log(2.0**-53, largest)) if largest else 1
    found, step = np.empty(targets.shape), max(_TASK // math.prod(targets.shape[1:]), 1)
    powers_of_terms = np.arange(1, terms)
    ratios = (exponent + powers_of_terms - 1) / powers_of_terms

    def of_some(clusters: slice) -> None:
        sum_series(linked[clusters], targets[clusters], ratios, found[clusters])

    together(of_some, [slice(start, start + step) for start in range(0, len(found), step)], threads)
    return found


def _by_eigenvalues(
    kind: str, grams: Floats, link: Floats | None, targets: Floats, zero: float
) -> tuple[Floats, Floats, Mask]:
    """The same for any leverage; also U in the basis of the block's eigenvectors, and which of those are singular."""
    leverages, roots = diagonalised(grams, link)
    singular, left, power = powers(kind, 1 - leverages, zero)
    # (power − 1) / leverage, in a form that holds at 0.
    slope = np.where(singular, -1.0, power / (1 + np.sqrt(left)) if kind == "CR2" else power)
    change = roots.mT @ (slope[..., None] * (roots @ (targets if link is None else link @ targets)))
    return targets + change, roots, singular
