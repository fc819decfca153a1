"""`means`, `pairwise` and `slopes`: what each sets and averages over, and how its table says so."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.design.derivatives import smooth_columns
from betahat.formula.functions import columns_in, operands
from betahat.formula.syntax import Name, walk
from betahat.inference import multiplicity
from betahat.inference.combinations import Judged, in_range
from betahat.inference.distributions import t_critical
from betahat.inference.estimates import Estimates
from betahat.inference.margins import settings as values
from betahat.inference.margins.averages import Averaged, Averaging
from betahat.inference.margins.settings import Layout, Setting
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.classes import record
from betahat.support.errors import LimitError, UsageError, counted, listing, quoted, require_choice, warn
from betahat.support.frames import Caption, DataFrame

_MOST_COMPARISONS = 1_000_000
#: The most numbers in the rows of the comparisons that are judged together.
_AT_ONCE = 2**20


@record(frozen=True)
class Question:
    """What the three calls share."""

    by: Any = None
    at: Any = None
    over: str = "grid"
    level: float = 0.95


@record(frozen=True)
class Plan:
    """`settings` are in the table's order, with the columns that are asked about last."""

    fit: Estimates
    settings: dict[str, Setting]
    #: The columns whose values split the data's rows.
    groups: list[str]
    over: str

    @staticmethod
    def of(fit: Estimates, asked: Sequence[str], question: Question, *, listed: bool = True) -> "Plan":
        """Without `listed`, the asked columns are set only if at= sets them."""
        require_choice("over", question.over, ("grid", "data"))
        t_critical(question.level, 1)
        by, at = values.names_in(question.by, "by="), values.chosen(fit, question.at)
        if listed and (twice := [name for name in asked if name in by]):
            raise UsageError(f"{quoted(twice[0])} is both asked about and in by=. Leave it out of by=.")
        groups = [name for name in by if name not in at] if question.over == "data" else []
        last = list(asked) if listed else []
        names = dict.fromkeys(name for name in (*by, *at) if name not in (*groups, *last))
        for name in names:
            values.require_input(fit, name, "by=")
        settings = {name: at[name] if name in at else values.all_levels(fit, name) for name in (*names, *last)}
        return Plan(fit, settings, groups, question.over)

    def averaged(self, along: str | None = None, compared: str | None = None) -> tuple[Averaged, str]:
        """Means, or slopes `along` a column, or means of which only differences in `compared` are wanted.

        Also what was averaged over, in words.
        """
        fit, asked = self.fit, along or compared
        has_effects = bool(fit.model.absorber) and (asked is None or asked in values.absorbed_columns(fit))
        found, layout, words = self._over_data(along) if self.over == "data" else self._over_grid(along, has_effects)
        if not has_effects:
            return found, words
        from betahat.inference.margins.absorbed import with_effects

        return with_effects(fit, found, layout, compared, along), words

    def _over_data(self, along: str | None) -> tuple[Averaged, Layout, str]:
        rows = f"the fitted rows of each {listing(self.groups)}" if self.groups else "the fitted rows"
        held = f", with {listing(list(self.settings))} set in every row" if self.settings else ""
        found = Averaging(self.fit, self.settings, along).over_data(self.groups)
        return found, Layout(self.groups, self.settings, None), f"Averaged over {rows}{held}."

    def _over_grid(self, along: str | None, has_effects: bool) -> tuple[Averaged, Layout, str]:
        fit = self.fit
        inputs = values.inputs_and_trends(fit) if has_effects else values.inputs_of(fit)
        others = [name for name in inputs if name not in self.settings]
        levels = {name: values.grid_levels(fit, name) for name in others if values.is_categorical(fit, name)}
        means = values.at_means(fit, [name for name in others if name not in levels])
        found = Averaging(fit, self.settings | means, along).over_grid(levels)
        words = [f"Averaged over the levels of {listing(list(levels))}, weighted equally."] if levels else []
        if means:
            words.append(f"At the mean of {listing([f'{name} ({each.words()})' for name, each in means.items()])}.")
        if has_effects and (absorbed := [name for name in self._absorbed_on_grid() if name not in levels]):
            words.append(f"The levels of {listing(absorbed)} are weighted equally.")
        found = replace(found, keys={name: found.keys[name] for name in self.settings})
        return found, Layout([], self.settings | means, levels), " ".join(words)

    def _absorbed_on_grid(self) -> list[str]:
        names = []
        for factor, term in enumerate(self.fit.model.design.formula.absorbed):
            free = [name for name in columns_in(*term) if name not in self.settings]
            is_whole = free == columns_in(*term) and values.is_one_factor(self.fit, factor)
            names += [":".join(free)] if is_whole else free
        return list(dict.fromkeys(names))


def means(fit: Estimates, factors: Any, question: Question) -> DataFrame:
    names = values.names_in(factors, "factors")
    for name in names:
        values.require_input(fit, name, "means()")
    keys, columns, words = mean_columns(Plan.of(fit, names, question), question.level)
    return _answer(fit, f"Means of {fit.response}", keys, columns, [words], question.level)


def mean_columns(plan: Plan, level: float) -> tuple[dict[str, Array], dict[str, Floats], str]:
    """Which row is which, the numbers, and what was averaged over."""
    found, words = plan.averaged()
    columns = found.judged(plan.fit.model, np.arange(len(found.combinations))).columns(level)
    del columns["t"], columns["p"]
    return found.keys, columns, words


def slopes(fit: Estimates, column: Any, question: Question) -> DataFrame:
    name = _one_name(fit, column, "slopes()")
    if values.is_categorical(fit, name):
        found, words = _levels(fit, name, question)
        count = _level_count(found, name)
        keys, columns = _compared(
            fit, found, name, np.arange(1, count), np.zeros(count - 1, np.int64), "none", question
        )
        return _answer(fit, f"Average change in {fit.response} with {name}", keys, columns, [words], question.level)
    design = fit.model.design
    variables = (*design.variables, *design.offsets, *(variable for _, variable in design.formula.trends))
    if name not in smooth_columns(*variables):
        raise UsageError(
            f"The model changes with {quoted(name)} only in steps, so it has no slope. "
            f"Compare values of it, like pairwise({name!r}, at={{{name!r}: [1, 2]}})."
        )
    found, words = Plan.of(fit, [name], question, listed=False).averaged(name)
    notes = [words]
    if any(
        name in columns_in(part) and name not in smooth_columns(part) for v in variables for part in walk(v, operands)
    ):
        notes.append(f"The model also has steps in {name}, which are no part of a slope.")
    if fit.model.design.kinds[name] == "time":
        notes.append("Slopes are per day.")
    columns = found.judged(fit.model, np.arange(len(found.combinations))).columns(question.level)
    return _answer(fit, f"Average slope of {fit.response} in {name}", found.keys, columns, notes, question.level)


def pairwise(fit: Estimates, factor: Any, against: Any, adjust: Any, question: Question) -> DataFrame:
    name = _one_name(fit, factor, "pairwise()")
    usual, unsuited = ("tukey", "dunnett") if against is None else ("dunnett", "tukey")
    adjust = usual if adjust is None else adjust
    require_choice("adjust", adjust, multiplicity.ADJUSTMENTS)
    if adjust == unsuited:
        raise UsageError(
            f'adjust="tukey" is for all pairs, and "dunnett" for comparisons with against=. Use "{usual}" here.'
        )
    found, words = _levels(fit, name, question)
    count = _level_count(found, name)
    if against is None:
        if count * len(found.combinations) > 2 * _MOST_COMPARISONS:
            raise LimitError(
                f"That is more than {_MOST_COMPARISONS:,} comparisons. Use against=, or at= for some levels."
            )
        first, second = np.triu_indices(count, 1)
    else:
        control = values.level_number(found.keys[name][:count], name, against, "against=")
        first, second = np.delete(np.arange(count), control), np.full(count - 1, control)
    keys, columns = _compared(fit, found, name, first, second, adjust, question)
    family = counted(len(first), "comparison") + (" in each group" if len(found.combinations) > count else "")
    method = f"P-values and intervals are adjusted for {family} by {adjust.title()}'s method."
    if adjust == "holm":
        method = f"For {family}, p-values are adjusted by Holm's method, and intervals by Bonferroni's."
    if adjust == "none" or len(first) == 1:
        method = "P-values and intervals are not adjusted."
    title = f"Differences in {fit.response} between levels of {name}"
    return _answer(fit, title, keys, columns, [words, method], question.level)


def _one_name(fit: Estimates, given: Any, call: str) -> str:
    if not isinstance(given, str):
        raise UsageError(f"{call} takes the name of one column. For the levels of another, use by=.")
    values.require_input(fit, given, call)
    return given


def _levels(fit: Estimates, name: str, question: Question) -> tuple[Averaged, str]:
    plan = Plan.of(fit, [name], question)
    if len(plan.settings[name]) < 2 or len(set(plan.settings[name].shown.tolist())) < len(plan.settings[name]):
        raise UsageError(f"A comparison needs two or more different values of {quoted(name)}. Give them in at=.")
    return plan.averaged(compared=name)


def _level_count(found: Averaged, name: str) -> int:
    return len(set(found.keys[name].tolist()))


def _compared(
    fit: Estimates, found: Averaged, name: str, first: Integers, second: Integers, adjust: str, question: Question
) -> tuple[dict[str, Array], dict[str, Floats]]:
    """Within each run of the factor's levels, those numbered `first` less those numbered `second`."""
    each = found.combinations
    starts = np.arange(0, len(each), _level_count(found, name))[:, None]
    left, right = (starts + first).ravel(), (starts + second).ravel()
    unfixed = 0 if found.unfixed is None else found.unfixed.shape[1]
    step = max(_AT_ONCE // max(fit.model.coding.width, each.directions.shape[1], unfixed, 1), 1)
    parts = [found.judged(fit.model, left[k : k + step], right[k : k + step]) for k in range(0, len(left), step)]
    differences = Judged.joined(parts)
    columns = differences.columns(question.level)
    for family in np.arange(len(left)).reshape(len(starts), -1) if adjust != "none" else ():
        if len(rows := family[~np.isnan(columns["p"][family])]) > 1:
            tests = columns["t"][rows], differences.df[rows], question.level
            columns["p"][rows], critical = _adjusted(found, adjust, tests, left[rows], right[rows])
            margins, estimates = critical * differences.se[rows], differences.estimate[rows]
            columns["low"][rows], columns["high"][rows] = estimates - margins, estimates + margins
    keys = {key: column[left] for key, column in found.keys.items()}
    return keys | {"minus_" if "minus" in keys else "minus": found.keys[name][right]}, columns


def _adjusted(
    found: Averaged, adjust: str, tests: tuple[Floats, Floats, float], left: Array, right: Array
) -> multiplicity.Adjusted:
    if adjust == "tukey":
        return multiplicity.tukey(*tests, len(np.union1d(left, right)))
    if adjust == "dunnett":
        each = found.combinations
        covariances = found.covariance.between(in_range((each[left] - each[right]).directions.hi)[0])
        errors = np.sqrt(covariances.diagonal())
        return multiplicity.dunnett(*tests, covariances / np.outer(errors, errors))
    return multiplicity.holm(*tests) if adjust == "holm" else multiplicity.bonferroni(*tests)


def _answer(
    fit: Estimates,
    title: str,
    keys: Mapping[str, Array],
    columns: Mapping[str, Floats],
    notes: Sequence[str],
    level: float,
) -> DataFrame:
    notes = [note for note in notes if note]
    if not isinstance(fit.model.design.formula.responses[-1], Name):
        notes.append(f"On the scale of {fit.response}, not transformed back.")
    notes.append(f"Standard errors: {fit.covariance.label}. Intervals: {100 * level:g}%.")
    if unknown := int(np.isnan(columns["estimate"]).sum()):
        notes.append(
            f"The answer is not estimable in {counted(unknown, 'row')}, and is NaN there: it needs a combination of "
            "values that the fitted rows cannot tell, such as an empty cell, or one at which a term is undefined."
        )
        warn(notes[-1])
    if unbounded := int((np.isnan(columns["low"]) & ~np.isnan(columns["estimate"])).sum()):
        notes.append(
            f"There is no interval in {counted(unbounded, 'row')}: the residuals cannot show the error of that part "
            "of the fit, as when one row or cluster fixes a level's effect alone. Differences may still have one."
        )
    named = {f"{name}_" if name in columns else name: column for name, column in keys.items()}
    return fit.table(named | dict(columns), Caption(title, notes))
