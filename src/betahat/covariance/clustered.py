"""Errors that may be correlated within clusters, and CR1, their usual estimator, in one way or several."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np

from betahat.covariance.covariances import Covariances, Wording, Wordings, squared_by_group
from betahat.covariance.directions import CANCELLED
from betahat.covariance.estimator import Estimator, column_words
from betahat.covariance.hc_factors import cluster_factor
from betahat.covariance.lone import lone_parts
from betahat.covariance.scores import Clusters, cluster_scores
from betahat.covariance.sparse_scores import sparse_squares
from betahat.design.crossing import uncrossed
from betahat.design.design import Design
from betahat.model.request import column_for
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Floats, Integers
from betahat.support.errors import UsageError, counted, require_choice

#: A multi-way sum has a term for every subset of the columns.
MAX_CLUSTER_COLUMNS = 4
#: With fewer clusters than this, CR1's tests are known to reject too often.
_FEW_CLUSTERS = 30


def _is_list_of_names(column: Any) -> bool:
    """As the labels of rows, these few different texts would leave every row alone in its cluster."""
    few = isinstance(column, list | tuple) and 0 < len(column) <= MAX_CLUSTER_COLUMNS
    return few and all(isinstance(each, str) for each in column) and len(set(column)) == len(column)


@dataclass(frozen=True, init=False)
class Cluster(Estimator):
    """Errors may be correlated within each cluster. Each column is a name, an array, or "a:b" for combinations.

    kind: "CR1", "CR2" (bias-reduced, with Satterthwaite df) or "CR3" (the jackknife).
    scale: whether each term of a multi-way sum uses the least cluster count ("min") or its own ("each").
    nested: whether absorbed factors that are nested in a cluster are left out of k ("omit") or not ("count").
    """

    columns: tuple[Any, ...]
    kind: str
    scale: str
    nested: str

    def __init__(self, *columns: Any, kind: str = "CR1", scale: str = "min", nested: str = "omit") -> None:
        require_choice("kind", kind, ("CR1", "CR2", "CR3"))
        require_choice("scale", scale, ("min", "each"))
        require_choice("nested", nested, ("omit", "count"))
        if not 1 <= len(columns) <= MAX_CLUSTER_COLUMNS or not all(hasattr(c, "__len__") for c in columns):
            raise UsageError(
                f"Cluster takes 1 to {MAX_CLUSTER_COLUMNS} columns, each a name or an array, "
                'like Cluster("firm") or Cluster("firm", "year").'
            )
        if any(_is_list_of_names(column) for column in columns):
            raise UsageError('Give Cluster its columns one by one, like Cluster("firm", "year"), and not in a list.')
        names = [column for column in columns if isinstance(column, str)]
        if len(set(names)) < len(names):
            raise UsageError("Cluster names the same column twice. Give each once.")
        if len(columns) > 1 and kind != "CR1":
            raise UsageError(f'{kind} is defined for one cluster column. Give one, or use kind="CR1".')
        self.__dict__.update(columns=columns, kind=kind, scale=scale, nested=nested)

    @property
    def name(self) -> str:
        return self.kind

    @property
    def required(self) -> tuple[str, ...]:
        return self.columns

    @property
    def categories(self) -> tuple[str, ...]:
        return self.columns

    @property
    def crossed(self) -> tuple[str, ...]:
        return tuple(name for name in self.columns if ":" in name)

    def keys(self, design: Design, ways: Sequence[str] | None = None) -> list[str]:
        """The data's columns whose combinations are the clusters of all its ways, or of some."""
        return list(dict.fromkeys(uncrossed(ways or self.columns, self.crossed, design.names)))

    def named(self, arrays: dict[str, Any]) -> Self:
        names = [column_for(f"cluster{k + 1 if k else ''}", each, arrays) for k, each in enumerate(self.columns)]
        return type(self)(*names, kind=self.kind, scale=self.scale, nested=self.nested)

    def plain(self) -> dict[str, Any]:
        settings = {"kind": self.kind, "scale": self.scale, "nested": self.nested}
        return {"type": "Cluster", "columns": list(self.columns), **settings}

    @classmethod
    def from_plain(cls, plain: Any) -> "Cluster":
        if not isinstance(plain["columns"], list) or not all(isinstance(name, str) for name in plain["columns"]):
            raise ValueError("its clusters must be named")
        return cls(*plain["columns"], kind=plain["kind"], scale=plain["scale"], nested=plain["nested"])

    def check(self, design: Design, source: Source) -> None:
        if self.kind != "CR1":
            source.require_local(self.kind)

    def counted_parameters(self, stack: Stack, source: Source) -> Integers:
        """The k of CR1's factor. As in fixest, an absorbed factor that is nested in a cluster column is not counted."""
        if self.nested == "count":
            return stack.parameters
        ranks: Integers = stack.kept.sum(1) + stack.absorber.unnested_ranks(stack.design, source, self.columns)
        return ranks

    def estimate(self, stack: Stack, source: Source) -> Covariances:
        if self.kind != "CR1":
            from betahat.covariance.adjusted import adjusted

            return adjusted(stack, source, self.kind, self.keys(stack.design), self._wordings)
        ways, groups = len(self.columns), stack.group_count
        subsets = [subset for size in range(1, ways + 1) for subset in combinations(self.columns, size)]
        keys = [self.keys(stack.design, subset) for subset in subsets]
        clusters, squares = sparse_squares(stack, source, keys) or _squares(stack, source, keys)
        counts = [np.bincount(each.groups, minlength=groups) for each in clusters]
        fewest, parameters = np.min(counts[:ways], 0), self.counted_parameters(stack, source)
        terms = []
        for square, count in zip(squares, counts, strict=True):
            factor = cluster_factor("CR1", fewest if self.scale == "min" else count, stack.observations, parameters)
            terms.append(square * np.where(fewest > 1, factor, np.nan)[:, None, None, None])
        meat = np.sum([term if len(names) % 2 else -term for names, term in zip(subsets, terms, strict=True)], 0)
        noise = CANCELLED * np.max([term.max((2, 3)) for term in terms], 0) if ways > 1 else 0.0
        lone = [lone_parts(stack, source, keys[k], clusters[k], squares[k]) for k in range(ways)]
        return Covariances(meat, fewest - 1, self._wordings(counts[:ways]), noise, lone=sum(lone[1:], lone[0]))

    def _wordings(self, counts: Sequence[Integers]) -> Wordings:
        """From each way's number of clusters in each group."""
        return Wordings.of(np.transpose(counts), partial(_wording, self))


def _squares(
    stack: Stack, source: Source, clusterings: Sequence[Sequence[str]]
) -> tuple[Sequence[Clusters], list[Floats]]:
    scores = cluster_scores(stack, source, clusterings)
    return scores, [squared_by_group(each.sums, each.groups, stack.group_count) for each in scores]


def _wording(spec: Cluster, *counts: int) -> Wording:
    ways = [
        f"{column_words(name)} ({counted(count, 'cluster')})" for name, count in zip(spec.columns, counts, strict=True)
    ]
    fewest, notes = min(counts), []
    if fewest < 2:
        notes.append("There is only one cluster, so clustered standard errors and tests are undefined.")
    elif fewest < _FEW_CLUSTERS and spec.kind == "CR1":
        note = f"With only {fewest} clusters, CR1 tends to understate the uncertainty."
        notes.append(f'{note} Compare with kind="CR2" or with wild_bootstrap().' if len(counts) == 1 else note)
    label = f"{spec.kind}, clustered by {' and '.join(ways)}"
    return Wording(label, "and that errors which share no cluster are independent", tuple(notes))
