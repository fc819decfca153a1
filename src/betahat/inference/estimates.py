"""The numbers of a fit: coefficients, their errors, and the measures of the whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.covariance.covariance import Covariance
from betahat.design.design import Design, label
from betahat.inference.distributions import chi_square_tail, f_tail, t_critical, t_statistic, t_two_sided
from betahat.inference.naming import find_coefficient, no_coefficient
from betahat.model.model import Model, text_columns
from betahat.model.notes import model_notes
from betahat.model.request import new_data
from betahat.model.stack import Stack
from betahat.sources.array_options import array_column
from betahat.sources.base import Field, Source
from betahat.support.arrays import Floats, Mask, frozen
from betahat.support.errors import UsageError
from betahat.support.frames import Caption, DataFrame, captioned, make_table
from betahat.support.lazy import lazy
from betahat.support.markup.records import readable

if TYPE_CHECKING:
    from betahat.model.exact.answer import Rational


@readable
class Coefficient(NamedTuple):
    estimate: float
    se: float
    t: float
    p: float


class Origin(NamedTuple):
    """What a fit remembers of its data, even when it no longer has them."""

    pandas: bool = False
    notes: tuple[str, ...] = ()
    aliased: str = "drop"
    #: How new rows must be read: the columns of times, and all those that came from files. Never changed.
    fields: Mapping[str, Field] = {}
    #: What is said again whenever the model is loaded.
    warnings: tuple[str, ...] = ()
    #: In a loaded model, the means of numeric columns that the moments do not give. Never changed.
    means: Mapping[str, float] = {}

    @staticmethod
    def of(source: Source, aliased: str, design: Design | None = None) -> "Origin":
        """After the pass, since some notes and habits show only in it."""
        traits, fields = source.traits, {}
        # Small fits are mostly overhead, and only times in memory have more to say than their kind.
        if design is not None and (not traits.in_memory or "time" in design.kinds.values()):
            fields = fields_of(source, design)
        return Origin(source.gives_pandas, tuple(traits.notes), aliased, fields)

    @property
    def titles(self) -> dict[str, str]:
        """The labels that the data gave their columns."""
        return {name: field.title for name, field in self.fields.items() if field.title}

    def joined(self, other: "Origin") -> "Origin":
        """Of the rows of both."""
        from betahat.sources.agreement import joined_fields

        notes = tuple(dict.fromkeys([*self.notes, *other.notes]))
        return self._replace(notes=notes, fields=joined_fields(self.fields, other.fields), means={})


def fields_of(source: Source, design: Design) -> dict[str, Field]:
    fields = dict(zip(design.names, source.schema(design.names), strict=True))
    for name in {*design.roles.required} - {*design.predictors}:
        # Clusters may be as many as the rows, and new rows never join them.
        if habits := fields[name].habits:
            fields[name] = fields[name]._replace(habits=habits._replace(decimal_codes=()))
    return {name: field for name, field in fields.items() if field.habits or field.kind == "time"}


def rows_like(
    design: Design,
    model: Stack,
    origin: Origin,
    data: Any,
    y: Any,
    arrays: Mapping[str, Any],
    progress: bool | None = None,
    ordered: Sequence[str] = (),
) -> Source:
    """A user's data, read as the fit's own were. `arrays` are options, such as weights=, given for these rows."""
    columns = {}
    for option, values in arrays.items():
        design.roles.refuse_array_for_expression(option)
        name = getattr(design.roles, option, array_column(option))
        if name not in design.names:
            raise UsageError(f"{option}= is not an option that this model was fitted with. Leave it out.")
        if isinstance(values, str):
            raise UsageError(f"{option}= takes an array here. Columns are found under the names that the fit used.")
        columns[name] = values
    fields, text = origin.fields, text_columns(model)
    return new_data(
        design,
        fields,
        data,
        design.names,
        y=y,
        arrays=columns,
        text=text,
        ordered=ordered,
        progress=progress,
        applies_where=True,
    )


@dataclass(eq=False, repr=False)
class Estimates:
    """What a `Fit` holds, and what inference and reports work on. It is never changed, and nor is what it caches."""

    model: Model
    covariance: Covariance
    origin: Origin = Origin()  # noqa: RUF009
    source: Source | None = None
    #: The answer in rational arithmetic, if it was asked for.
    rational: "Rational | None" = None

    def __reduce__(self) -> tuple[object, ...]:
        """For workers on other machines, which need no rows. A user's pickle holds the saved format instead."""
        return Estimates, (self.model, self.covariance, self.origin)

    def rows(self) -> Source:
        """The fitted data, for another pass."""
        from betahat.model.rows import require_rows

        return require_rows(self.source)

    def with_data(self, data: Any, y: Any = None, arrays: Mapping[str, Any] | None = None) -> "Estimates":
        if data is None:
            return self
        return replace(self, source=rows_like(self.model.design, self.model, self.origin, data, y, arrays or {}))

    def table(self, columns: Mapping[str, Any], caption: Caption | None = None, *, indexed: bool = False) -> DataFrame:
        """Of the user's own library. If `indexed`, it has a row for each input row, and the data's index."""
        index = self.rows().index if indexed else None
        return captioned(make_table(columns, pandas=self.origin.pandas, index=index), caption)

    @property
    def formula(self) -> str:
        return self.model.design.formula.text

    @property
    def response(self) -> str:
        return label(self.model.design.formula.responses[-1])

    @property
    def names(self) -> list[str]:
        return list(self.model.coding.names)

    @lazy
    def coef(self) -> Floats:
        return frozen(self.model.solution.estimates())

    @property
    def identified(self) -> Mask:
        """False for each coefficient that differs between minimisers."""
        return self.model.solution.identified

    @property
    def aliased(self) -> list[str]:
        return [self.model.coding.names[k] for k in np.flatnonzero(~self.model.solution.kept)]

    @lazy
    def directions(self) -> Floats:
        """Each coefficient in the orthonormal coordinates, in its own working units; NaN if aliased."""
        return frozen(self.model.directions[0])

    @lazy
    def se(self) -> Floats:
        solution = self.model.solution
        if self.covariance.classical and not self.model.knows_sigma:
            return frozen(solution.standard_errors(self.model.df_resid))
        return frozen(solution.in_user_units(self.covariance.standard_errors(self.directions)))

    @lazy
    def cov(self) -> Floats:
        units = self.model.solution.in_user_units
        upper = np.triu(units(units(self.covariance.between(self.directions)).T))
        return frozen(upper + np.triu(upper, 1).T)

    @lazy
    def df(self) -> Floats | float:
        """The degrees of freedom of the t statistics: one number, or one for each coefficient."""
        df = self.covariance.df if self.covariance.classical else self.covariance.degrees(self.directions)
        return frozen(df) if isinstance(df, np.ndarray) else df

    @property
    def _test_df(self) -> Floats | float:
        return (
            self.df
            if self.covariance.lone is None
            else np.where(self.covariance.is_lone(self.directions), np.nan, self.df)
        )

    @lazy
    def t(self) -> Floats:
        return frozen(t_statistic(self.coef, self.se, self._test_df))

    @lazy
    def p(self) -> Floats:
        return frozen(t_two_sided(self.t, self.df))

    def confint(self, level: float = 0.95) -> Floats:
        """One row for each coefficient: low, high."""
        margin = t_critical(level, self._test_df) * self.se
        return np.column_stack([self.coef - margin, self.coef + margin])

    def position(self, name: str) -> int:
        """Where a coefficient is in `names`."""
        if (found := find_coefficient(self.model.coding, name)) is None:
            raise no_coefficient(self.model.coding, name)
        return found

    def __getitem__(self, name: str) -> Coefficient:
        k = self.position(name)
        return Coefficient(float(self.coef[k]), float(self.se[k]), float(self.t[k]), float(self.p[k]))

    def __contains__(self, name: object) -> bool:
        return name in self.model.coding.names

    @property
    def nobs(self) -> int:
        return self.model.nobs

    @property
    def rank(self) -> int:
        """Absorbed effects count too."""
        return self.nobs - self.df_resid

    @property
    def df_resid(self) -> int:
        return self.model.df_resid

    @property
    def df_model(self) -> int:
        return self.model.df_model

    @property
    def dropped(self) -> dict[str, int]:
        """Rows left out, each counted under the first reason that applies to it."""
        order = {f"missing {name}": k for k, name in enumerate(self.model.design.names)}
        counts = self.model.moments.tally.dropped
        reasons = sorted(counts, key=lambda reason: (order.get(reason, math.inf), reason))
        return {reason: counts[reason] for reason in reasons}

    @lazy
    def fitted(self) -> Floats:
        """Xβ̂ plus any offset, for each input row; NaN where a row was dropped."""
        from betahat.model.sparse_rows import per_fitted_row

        return frozen(per_fitted_row(self.model, self.rows(), lambda rows: rows.fitted))

    @lazy
    def resid(self) -> Floats:
        """y less the fitted value, unweighted, for each input row; NaN where a row was dropped."""
        from betahat.model.sparse_rows import per_fitted_row

        return frozen(per_fitted_row(self.model, self.rows(), lambda rows: rows.resid))

    @property
    def exact(self) -> "Rational":
        """coef, rss, r2, fitted and resid as fractions, for a fit made with exact=True."""
        if self.rational is None:
            raise UsageError("This fit holds no fractions. Fit it with exact=True; a saved model drops them.")
        return self.rational

    @property
    def rss(self) -> float:
        unit = float(self.model.solution.residual_unit)
        return float(self.model.solution.rss.hi) * unit * unit

    @property
    def sigma(self) -> float:
        return math.sqrt(self.model.solution.variance(self.df_resid)) * float(self.model.solution.residual_unit)

    @property
    def error_sigma(self) -> float:
        """The standard deviation of a row of weight 1."""
        return 1.0 if self.model.knows_sigma else self.sigma

    @property
    def can_test(self) -> bool:
        """False if errors would have to come from residuals that are all 0."""
        return self.model.has_error or (self.model.knows_sigma and self.covariance.classical)

    @property
    def chi2(self) -> float:
        """Σ (residual / sigma)², for a fit made with sigma=; otherwise NaN."""
        return self.rss if self.model.knows_sigma else math.nan

    @property
    def chi2_p(self) -> float:
        """The chance of a `chi2` this large on `df_resid` df, if the formula and sigma= are right."""
        return float(chi_square_tail(self.chi2, self.df_resid))

    @lazy
    def r2(self) -> float:
        has_no_slopes = self.rank == self.model.design.formula.intercept
        return 0.0 if has_no_slopes and self.model.varies else float(self.model.explained_share)

    @property
    def absorbed(self) -> dict[str, int]:
        """The number of levels of each absorbed factor."""
        return self.model.absorber.sizes

    def effect_columns(self) -> dict[str, Any]:
        return self.model.absorber.effect_columns(self.model)

    @property
    def within_r2(self) -> float:
        """R² of what the absorbed effects leave; NaN if there are none."""
        return self.model.within_share

    @property
    def adj_r2(self) -> float:
        total_df = self.nobs - self.model.design.formula.intercept
        return 1 - (1 - self.r2) * total_df / self.df_resid if self.df_resid > 0 else math.nan

    @lazy
    def f(self) -> float:
        """The statistic for all coefficients but the intercept being 0."""
        if not self.covariance.classical:
            return self.covariance.remarks.overall_f
        variance = self.model.error_variance
        if not (self.df_model and variance > 0):
            return math.nan
        if self.rational is not None and not self.model.knows_sigma and (r2 := self.rational.r2) is not None and r2 < 1:
            return float(r2 / (1 - r2) * self.df_resid / self.df_model)
        explained = max(float((self.model.total_squares - self.model.solution.rss).hi), 0.0)
        return explained / self.df_model / float(variance)

    @property
    def f_p(self) -> float:
        return float(f_tail(self.f, self.df_model, self.covariance.df))

    @property
    def loglik(self) -> float:
        rss, nobs = float(self.model.solution.rss.hi), self.nobs
        if self.model.knows_sigma:
            return (self.model.moments.tally.log_weights - nobs * math.log(2 * math.pi) - self.rss) / 2
        if rss == 0:
            return math.nan
        log_variance = math.log(rss / nobs) + 2 * math.log(self.model.solution.residual_unit)
        return (self.model.moments.tally.log_weights - nobs * (math.log(2 * math.pi) + 1 + log_variance)) / 2

    @property
    def _parameters(self) -> int:
        return self.rank if self.model.knows_sigma else self.rank + 1

    @property
    def aic(self) -> float:
        """As in R, σ counts as a parameter, unless sigma= gives it."""
        return 2 * self._parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        return math.log(self.nobs) * self._parameters - 2 * self.loglik

    @property
    def digits(self) -> float:
        """A cautious estimate of the correct digits in the worst coefficient."""
        return self.model.digits

    @property
    def notes(self) -> list[str]:
        origin = self.origin
        of_errors = self.covariance.remarks.notes
        return [*origin.warnings, *model_notes(self.model, origin.fields), *of_errors, *origin.notes]
