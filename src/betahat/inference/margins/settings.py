"""The values that columns are set to: a factor's levels, what at= gives, and a numeric column's mean."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.algebra.moments import Levels, level_name
from betahat.design.design import label
from betahat.design.expressions import Evaluator
from betahat.design.values import widened
from betahat.formula.functions import columns_in
from betahat.formula.syntax import Call, Name, Node
from betahat.inference.estimates import Estimates
from betahat.inference.margins.row_sums import Part, Summation, SummedRows, Sums, levels_of
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.model.rows import Rows, reduce_rows
from betahat.sources.base import Column, Labels, Numbers, as_times, plain_values
from betahat.sources.levels import as_labels, as_levels, objects
from betahat.sources.opening import open_source
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.classes import record
from betahat.support.errors import BetahatError, DataError, UsageError, listing, quoted, suggestion

#: A numeric column with up to this many values can be listed by them.
_FEW_VALUES = 20
#: Up to this many rows, a file is read again to save their means with a model.
_QUICK_TO_READ = 100_000
_MICROSECONDS = 86_400 * 10**6


@record(frozen=True)
class Setting:
    """The values of one column, as a batch holds them and as a table shows them."""

    column: Column
    shown: Array

    def __len__(self) -> int:
        return len(self.shown)

    def words(self, k: int = 0) -> str:
        value = self.shown[k]
        return f"{value:.6g}" if isinstance(value, float) else level_name(value)


@record(frozen=True)
class Layout:
    """A table has a row for each group of `by`, and within it for each combination of the settings."""

    by: Sequence[str]
    settings: Mapping[str, Setting]
    #: The levels of other columns, which count equally; None for an average over the data.
    grid: Mapping[str, Setting] | None


def inputs_of(fit: Estimates) -> list[str]:
    """The columns that the terms and offsets are made from."""
    return columns_in(*fit.model.design.variables, *fit.model.design.offsets)


def absorbed_columns(fit: Estimates) -> list[str]:
    inputs = inputs_of(fit)
    formula = fit.model.design.formula
    in_effects = columns_in(*(each for term in formula.absorbed for each in term), *(x for _, x in formula.trends))
    return [name for name in fit.model.design.predictors if name in in_effects or name not in inputs]


def absorbed_keys(fit: Estimates) -> list[str]:
    """The columns that name the absorbed levels, once for each factor that they are in."""
    return [name for term in fit.model.design.formula.absorbed for name in columns_in(*term)]


def trend_columns(fit: Estimates) -> list[str]:
    return columns_in(*(variable for _, variable in fit.model.design.formula.trends))


def inputs_and_trends(fit: Estimates) -> list[str]:
    return list(dict.fromkeys([*inputs_of(fit), *trend_columns(fit)]))


def is_one_factor(fit: Estimates, factor: int) -> bool:
    """Whether this absorbed factor's columns are used nowhere else, so that they matter only together."""
    uses = [*absorbed_keys(fit), *inputs_of(fit), *trend_columns(fit)]
    return all(uses.count(name) == 1 for name in columns_in(*fit.model.design.formula.absorbed[factor]))


def factor_of(fit: Estimates, name: str) -> Node | None:
    """The factor whose levels are this column's values."""
    for factor in fit.model.design.factors:
        inside = factor.arguments[0] if isinstance(factor, Call) else factor
        if isinstance(inside, Name) and inside.text == name:
            return factor
    return None


def is_categorical(fit: Estimates, name: str) -> bool:
    return name in absorbed_keys(fit) or factor_of(fit, name) is not None or fit.model.design.kinds[name] == "label"


def names_in(given: Any, option: str) -> list[str]:
    names = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(f"{option} must be a column's name, or a list of different names.")
    return names


def require_input(fit: Estimates, name: str, option: str) -> None:
    inputs = inputs_of(fit)
    if name in inputs or name in absorbed_columns(fit):
        return
    term = next((each for each in fit.model.design.variables if label(each) == name), None)
    hint = f"Name its column, {quoted(columns_in(term)[0])}." if term else suggestion(name, inputs, "predictors")
    raise UsageError(f"In {option}, {quoted(name)} is not a column among the model's predictors. {hint}".strip())


def key_column(fit: Estimates, name: str, keys: Array) -> Column:
    if fit.model.design.kinds[name] != "label":
        return column_of(name, keys)
    codes, distinct = Keys.distinct([keys])
    return Labels(codes, as_levels(distinct.columns[0]))


def as_key(fit: Estimates, name: str, setting: Setting) -> Setting:
    """The levels of C(x) are labels, but absorbed effects know x by its numbers."""
    if isinstance(setting.column, Labels) and fit.model.design.kinds[name] != "label":
        return replace(setting, column=column_of(name, setting.shown.tolist()))
    return setting


def grid_levels(fit: Estimates, name: str) -> Setting:
    """In any order, which for an absorbed column needs no rows."""
    if factor_of(fit, name) is not None or name not in absorbed_keys(fit):
        return all_levels(fit, name)
    keys = _absorbed_values(fit, name)
    return Setting(key_column(fit, name, keys), keys)


def _absorbed_values(fit: Estimates, name: str) -> Array:
    from betahat.model.absorb.effects import Effects

    assert isinstance(fit.model.absorber, Effects)
    index = fit.model.absorber.index
    factor = next(k for k, names in enumerate(index.columns) if name in names)
    return Keys.distinct([index.keys[factor].columns[index.columns[factor].index(name)]])[1].columns[0]


def all_levels(fit: Estimates, name: str, *, in_order: bool = True) -> Setting:
    """A factor's levels; or else the values that the column takes, if they are few."""
    if (factor := factor_of(fit, name)) is not None:
        return _of_levels(fit, name, levels_of(fit.model.coding, factor).values)
    # Only the rows can tell of an order that the user gave to labels.
    if name in absorbed_keys(fit) and not (in_order and fit.model.design.kinds[name] == "label"):
        values = _absorbed_values(fit, name)
        sums = Sums(Keys((values,)), Doubles.zeros(len(values), 0), [Levels(())])
    else:
        sums = Summation(fit.model.coding, [], {}, [name]).over_data(fit)
    assert sums.keys is not None
    values = sums.keys.columns[0][order_of(fit, [name], sums)]
    if fit.model.design.kinds[name] == "label":
        return _of_levels(fit, name, as_levels(values).tolist())
    if len(values) > _FEW_VALUES and name not in absorbed_keys(fit):
        raise UsageError(
            f"{quoted(name)} is numeric, with {len(values):,} values. Choose some, like at={{{name!r}: [1, 2]}}."
        )
    return _of_numbers(fit, name, values)


def _of_levels(fit: Estimates, name: str, values: Sequence[Any]) -> Setting:
    design = fit.model.design
    factor = factor_of(fit, name)
    used_otherwise = name in columns_in(*(each for each in (*design.variables, *design.offsets) if each != factor))
    if design.kinds[name] != "label" and (used_otherwise or factor is None):
        return _of_numbers(fit, name, values)
    is_whole = all(isinstance(value, float) and value.is_integer() and abs(value) < 2**53 for value in values)
    shown = objects([int(value) for value in values] if is_whole else values)
    return Setting(Labels(np.arange(len(values), dtype=np.int32), objects(values)), shown)


def column_of(name: str, values: Any) -> Column:
    source = open_source({name: values}, [name])
    return next(iter(source.batches([name], 2**40)))[name]


def _of_numbers(fit: Estimates, name: str, values: Any) -> Setting:
    is_time = fit.model.design.kinds[name] == "time"
    refusal = UsageError(f"In at=, {quoted(name)} needs {'dates or times' if is_time else 'finite numbers'}.")
    try:
        as_text = is_time and all(isinstance(value, str) for value in values)
        column = column_of(name, np.array(values, "datetime64[us]") if as_text else values)
    except ValueError:
        raise refusal from None
    if isinstance(column, Labels) or bool(column.ticks_per_day) != is_time:
        raise refusal
    if not np.isfinite(widened(column).number.hi).all():
        raise refusal
    if name in fit.origin.fields:
        column.zone = fit.origin.fields[name].zone
    return Setting(column, plain_values(column))


def level_number(shown: Array, name: str, value: Any, option: str) -> int:
    """Where a user's value is among these."""
    known = Levels(tuple(as_levels(shown).tolist()))
    spellings = [value] if isinstance(value, str | int | float) else []
    spellings += as_labels(column_of(name, [value])).levels.tolist()
    for place in known.positions(Levels(tuple(spellings)).spelt_like(known).values).tolist():
        if place >= 0:
            return int(place)
    levels = listing([quoted(level_name(each)) for each in known.values], 12)
    raise DataError(f"In {option}, {quoted(name)} has no level {quoted(value)}. Its levels are {levels}.")


def chosen(fit: Estimates, at: Any) -> dict[str, Setting]:
    if at is not None and not isinstance(at, Mapping):
        raise UsageError('at= takes a dict of columns and their values, like {"age": [30, 60]}.')
    settings = {}
    for name, given in (at or {}).items():
        require_input(fit, name, "at=")
        values = [given] if isinstance(given, str) or not np.iterable(given) else list(given)
        if not values or any(np.ndim(value) for value in values):
            raise UsageError(f"In at=, give {quoted(name)} one value, or a list of them.")
        if is_categorical(fit, name):
            levels = all_levels(fit, name, in_order=False)
            places = [level_number(levels.shown, name, value, "at=") for value in values]
            settings[name] = _of_levels(fit, name, levels.shown[places].tolist())
        else:
            settings[name] = _of_numbers(fit, name, values)
    return settings


def order_of(fit: Estimates, by: Sequence[str], sums: Sums) -> Integers:
    """The groups in the order of their levels."""
    assert sums.keys is not None
    ranks = []
    for name, values, declared in zip(by, sums.keys.columns, sums.declared, strict=True):
        each = as_levels(values).tolist()
        factor, distinct = factor_of(fit, name), tuple(dict.fromkeys(each))
        order = declared.declared if factor is None else levels_of(fit.model.coding, factor).values
        ranks.append(Levels(distinct, order).in_order([True] * len(distinct)).positions(each))
    return np.lexsort(ranks[::-1])


def means_to_save(fit: Estimates) -> Mapping[str, float]:
    """Those that the moments do not hold, where a pass for them costs little."""
    source = fit.source
    if (
        source is not None
        and source.replayable
        and source.is_local
        and (source.in_memory or fit.nobs <= _QUICK_TO_READ)
    ):
        numeric = [name for name in inputs_and_trends(fit) if not is_categorical(fit, name)]
        if lacking := [name for name in numeric if _moments_column(fit, name) is None]:
            # The model is worth saving even if its file has gone or changed.
            with suppress(BetahatError, OSError):
                return {name: mean for name, mean in means_in_rows(fit, lacking).items() if np.isfinite(mean)}
    return fit.origin.means


def _moments_column(fit: Estimates, name: str) -> int | None:
    design, plain = fit.model.design, ((Name(name), 0),)
    if fit.model.absorber or design.roles.node("weights") or plain not in design.products:
        return None
    return design.products.index(plain) + 1


def known_mean(fit: Estimates, name: str) -> float | None:
    """If it needs no pass."""
    if (column := _moments_column(fit, name)) is None:
        return fit.origin.means.get(name)
    moments = fit.model.moments
    sums = moments.tables[0, 0]
    return float(np.ldexp((sums[0, column] / sums[0, 0] + moments.shift[column]).hi, moments.scaling.columns[column]))


def means_in_rows(fit: Estimates, names: Sequence[str]) -> dict[str, float]:
    pieces = [SummedRows((Part(Name(name)),)) for name in names]
    averages = Summation(fit.model.coding, pieces, {}).over_data(fit).averages(fit.model.coding, pieces)
    return {name: averages[piece].hi.item() for name, piece in zip(names, pieces, strict=True)}


def span_in_rows(fit: Estimates, name: str) -> tuple[float, float]:
    """The least and the greatest value among the fitted rows."""
    low, negated_high = reduce_rows(fit.model, fit.rows(), partial(_ends, name), _least, whitens=False)
    return float(low), float(-negated_high)


def _least(first: Floats, second: Floats) -> Floats:
    return np.minimum(first, second)


def _ends(name: str, rows: Rows[Model]) -> Floats:
    values = Evaluator(rows.batch, {}).value(Name(name)).number.hi[rows.used]
    return np.array([values.min(initial=np.inf), -values.max(initial=-np.inf)])


def at_means(fit: Estimates, names: Sequence[str]) -> dict[str, Setting]:
    """Each row counts once, or as often as its frequency says, whatever its weight."""
    means = {name: known_mean(fit, name) for name in names}
    if lacking := [name for name, mean in means.items() if mean is None]:
        if fit.source is None or not fit.source.replayable:
            raise UsageError(
                f"The mean of {listing([quoted(name) for name in lacking])} needs the fitted rows, which this fit "
                f"does not hold. Give a value, like at={{{lacking[0]!r}: 1}}, or supply the rows with data=."
            )
        means |= means_in_rows(fit, lacking)
    return {name: of_floats(fit, name, np.array([mean])) for name, mean in means.items()}


def of_floats(fit: Estimates, name: str, values: Floats) -> Setting:
    """Times are given in days."""
    field = fit.origin.fields.get(name)
    if fit.model.design.kinds[name] != "time":
        return Setting(Numbers(values), values)
    duration, zone = (field.duration, field.zone) if field else (False, None)
    ticks = Numbers(
        np.rint(np.nan_to_num(values).clip(-1e8, 1e8) * _MICROSECONDS), None, _MICROSECONDS, duration=duration
    )
    return Setting(Numbers(values, None, 1, duration=duration, zone=zone), as_times(ticks.values, ticks))
