"""`Fits`, the result of many regressions. It computes nothing: its members hand its estimates to lower layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from betahat import unpickle
from betahat.inference.many import ManyEstimates
from betahat.inference.prediction import Asked
from betahat.report.many_summary import many_glance, many_summary, many_tidy
from betahat.results import row_tables
from betahat.results.fit import Fit
from betahat.sources.array_options import array_column
from betahat.support.errors import UnknownAttributeError
from betahat.support.spelling import unknown_attribute

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.inference.slate_fits import SlateFits
    from betahat.inference.window_fits import WindowFits
    from betahat.results.aliases import Data, FilePath, Interval, Matrix, NameOrValues, Unseen, Values
    from betahat.support.arrays import Array, Floats, Integers
    from betahat.support.frames import DataFrame
    from betahat.support.markup.document import Document


def _forwarded(name: str) -> Any:
    return property(attrgetter(f"_many.{name}"))


class Fits:
    """`coef`, `se`, `t` and `p` have a row for each of `keys` and a column for each of `names`."""

    _many: ManyEstimates

    def __init__(self, many: ManyEstimates) -> None:
        self.__dict__["_many"] = many

    formula: str = _forwarded("design.formula.text")
    keys: list[Any] = _forwarded("keys")
    coef: Floats = _forwarded("arrays.coef")
    se: Floats = _forwarded("se")
    t: Floats = _forwarded("t")
    p: Floats = _forwarded("p")
    nobs: Integers = _forwarded("arrays.nobs")
    rank: Integers = _forwarded("arrays.rank")
    df_resid: Array = _forwarded("df_resid")
    sigma: Floats = _forwarded("arrays.sigma")
    chi2: Floats = _forwarded("chi2")
    chi2_p: Floats = _forwarded("chi2_p")
    r2: Floats = _forwarded("arrays.r2")
    reasons: Array = _forwarded("reasons")
    notes: list[str] = _forwarded("notes")

    @property
    def names(self) -> list[str]:
        return list(self._many.names)

    @property
    def dropped(self) -> dict[str, int]:
        return dict(self._many.dropped)

    def __getitem__(self, key: Any) -> Fit:
        """One of the fits, in full."""
        return Fit(self._many.one(key))

    def __len__(self) -> int:
        return len(self._many)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys)

    def confint(self, level: float = 0.95) -> Floats:
        """fits × coefficients × (low, high)."""
        return self._many.confint(level)

    def tidy(self, level: float = 0.95) -> DataFrame:
        """One row per fit and coefficient."""
        return many_tidy(self._many, level)

    def glance(self) -> DataFrame:
        """One row per fit."""
        return many_glance(self._many)

    def summary(self) -> Document:
        return many_summary(self._many)

    def save(self, path: FilePath) -> None:
        """Write the models, without their rows, as one file that `load` opens."""
        from betahat.storage.saved_fits import write_many

        write_many(self._many, path)

    # Groups and responses

    def _slates(self, member: str) -> SlateFits:
        from betahat.inference.slate_fits import SlateFits

        if not isinstance(self._many, SlateFits):
            raise UnknownAttributeError(
                f"Windows overlap, so they have no {member!r}. Use fits.predicted, or choose one: fits[row].{member}."
            )
        return self._many

    @property
    def fitted(self) -> Floats:
        """For each input row, under its own group's fit; with a column for each response if there are several."""
        from betahat.inference.slate_rows import fitted_rows

        return fitted_rows(self._slates("fitted"), "fitted_values")

    @property
    def resid(self) -> Floats:
        """As `fitted`, and unweighted."""
        from betahat.inference.slate_rows import fitted_rows

        return fitted_rows(self._slates("resid"), "residuals")

    def predict(
        self,
        new: Data | Matrix,
        interval: Interval | None = None,
        level: float = 0.95,
        weights: NameOrValues | None = None,
        *,
        offset: Values | None = None,
        by: Values | None = None,
        unseen: Unseen = "raise",
    ) -> Any:
        """As `Fit.predict`, with each row under its own group's fit. `by` is for groups that were given as an array."""
        arrays = {} if by is None else {array_column("by"): by}
        return row_tables.predict(
            self._many, new, Asked(interval, level, weights, offset, arrays=arrays, unseen=unseen)
        )

    def with_data(
        self, data: Data | None = None, *, X: Matrix | None = None, y: Matrix | None = None, **arrays: Values
    ) -> Fits:
        """These fits with their rows supplied again. Options that were arrays, such as by=, are given again too."""
        rows = X if data is None else data
        return self if rows is None else Fits(self._slates("with_data").with_data(rows, y, arrays))

    def residual_cov(self) -> Floats:
        """The covariance of the responses' errors, for each group if there are any."""
        from betahat.inference.residual_cov import residual_covariance

        return residual_covariance(self._slates("residual_cov"))

    # Windows

    def _windows(self, member: str) -> WindowFits:
        from betahat.inference.window_fits import WindowFits

        if not isinstance(self._many, WindowFits):
            raise UnknownAttributeError(f"{member!r} belongs to rolling fits, or to one fit: fits[key].")
        return self._many

    @property
    def predicted(self) -> Floats:
        """Each row's prediction from the latest window that ends before it."""
        return self._windows("predicted").predicted

    def plot(
        self,
        level: float = 0.95,
        *,
        terms: str | Sequence[str] | None = None,
        groups: Any = None,
        ax: Axes | Iterable[Axes] | None = None,
    ) -> Figure:
        """Each coefficient over time, with its interval. `terms` and `groups` choose the panels and the lines."""
        from betahat.report.plots.paths import paths_of

        return paths_of(self._windows("plot"), level, terms, groups, ax).shown

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    def __reduce__(self) -> tuple[Any, ...]:
        from betahat.storage.saved_fits import pickled_many

        return unpickle, (pickled_many(self._many),)

    def __copy__(self) -> Fits:
        return self

    def __deepcopy__(self, _: object) -> Fits:
        return self

    def __setattr__(self, name: str, value: object) -> None:
        raise UnknownAttributeError(f"Fits cannot be changed, so {name!r} cannot be set. Keep it in a variable.")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if isinstance(member := getattr(Fits, name, None), property):
                return member.fget(self)  # for its own error
            if hasattr(Fit, name) and not name.startswith("_"):
                raise UnknownAttributeError(f"{name!r} belongs to one fit. Choose it first: fits[key].{name}.")
            raise unknown_attribute(self, name)


def many_of(fits: Fits) -> ManyEstimates:
    """For the entry points."""
    return fits._many
