"""What every kind of plot is given, beside the fit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from betahat.inference.estimates import Estimates
from betahat.support.errors import UsageError


class PlotRequest(NamedTuple):
    level: float
    terms: Any
    #: The user's own axes, for `canvas.panels`.
    ax: Any = None

    def positions(self, fit: Estimates) -> list[int]:
        """Those of the coefficients named; by default all but the intercept, whose size would dwarf the rest."""
        coding, terms = fit.model.coding, self.terms
        everything = list(range(coding.width))
        if terms is None:
            return [k for coded in coding.terms if coded.term for k in everything[coded.span]] or everything
        return positions_of(terms, {coded.name: everything[coded.span] for coded in coding.terms}, fit.position)


def positions_of(terms: Any, spans: Mapping[str, list[int]], position: Callable[[str], int]) -> list[int]:
    """`spans` has those of each whole term, and `position` finds a single coefficient."""
    names = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"terms={terms!r} must be the name of a coefficient, or a list of them.")
    return list(dict.fromkeys(k for name in names for k in spans.get(name) or [position(name)]))
