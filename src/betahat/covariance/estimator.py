"""What every way of estimating a covariance answers."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from betahat.design.design import Design
from betahat.design.order import Order
from betahat.model.stack import Stack
from betahat.sources.array_options import array_option
from betahat.sources.base import Source

if TYPE_CHECKING:
    from betahat.covariance.covariances import Covariances


class Estimator(ABC):
    """An immutable value. To add one, write a subclass and list it in `choosing`."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What the summary calls it where it has nothing to estimate, as in an exact fit."""

    @property
    def required(self) -> tuple[str, ...]:
        """The columns that it reads. A row that lacks one is left out of the fit."""
        return ()

    @property
    def categories(self) -> tuple[str, ...]:
        """Those of them that serve only to tell rows apart."""
        return ()

    def named(self, arrays: dict[str, Any]) -> Self:
        """With a column's name in place of each array, which is put in `arrays`."""
        return self

    @property
    def crossed(self) -> tuple[str, ...]:
        """Those of the required names that may stand for the combinations of several columns, like a:b."""
        return ()

    def following(self, order: Order) -> Self:
        """With the fit's time= and panel= where it has none of its own."""
        return self

    def check(self, design: Design, source: Source) -> None:  # noqa: B027
        """Refuse a model or data that it cannot serve."""

    @abstractmethod
    def estimate(self, stack: Stack, source: Source) -> "Covariances":
        """For every fit of the stack. Its numbers for a fit that has no errors are not used."""

    @abstractmethod
    def plain(self) -> Any:
        """Text, or a dict whose "type" is the class's name and whose other entries `from_plain` reads."""

    @classmethod
    def from_plain(cls, plain: Any) -> "Estimator":
        raise ValueError("its kind is not known")


def is_count(value: object, least: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= least)


def column_words(name: str) -> str:
    return "an array" if array_option(name) else name
