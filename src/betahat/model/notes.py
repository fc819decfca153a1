"""What a reader must know about a model, in words."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from betahat.algebra.moments import level_name
from betahat.design.design import Design, label
from betahat.design.references import idle_references, refuse_other_reference
from betahat.formula.syntax import Name
from betahat.model.model import Model
from betahat.model.near_dependencies import NearDependency, may_be_near, near_dependencies
from betahat.sources.base import Field
from betahat.support.arrays import Integers
from betahat.support.errors import DataError, counted, listing, quoted, warn

#: Dependencies past this many are counted but not written out.
_MOST_DEPENDENCIES = 10
#: A number, perhaps after a sign such as < or $, or before a unit.
_QUANTITY = re.compile(r"\W{0,2}[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)? ?[^0-9]{0,3}")


def linear_sum(coefficients: Iterable[float], names: Iterable[str], digits: int = 6) -> str:
    """Such as 1.5 + a - 2·b."""
    text = ""
    for coefficient, name in zip(coefficients, names, strict=True):
        size = f"{abs(coefficient):.{digits}g}"
        piece = size if name == "Intercept" else name if size == "1" else f"{size}·{name}"
        text += (" - " if text else "-") + piece if coefficient < 0 else (" + " if text else "") + piece
    return text or "0"


def _equation(model: Model, column: int, used: Integers, digits: int = 6) -> str:
    """A column as a sum of these earlier ones."""
    solution, names = model.solution, model.coding.names
    with np.errstate(over="ignore"):
        multiples = np.ldexp(
            -solution.rows.hi[column, used], solution.scaling.columns[column] - solution.scaling.columns[used]
        )
    more = f" + {len(used) - 12:,} more terms" if len(used) > 12 else ""
    terms = [linear_sum(multiples[:12], [names[j] for j in used[:12]], digits) + more] if len(used) else []
    terms += ["the absorbed effects"] if model.absorber else []
    return f"{names[column]} = {' + '.join(terms) or 0}"


def dependencies(model: Model, most: int = _MOST_DEPENDENCIES) -> list[str]:
    """Each aliased column as a sum of earlier ones."""
    rows = model.solution.rows.hi
    return [_equation(model, i, np.flatnonzero(rows[i, :i])) for i in np.flatnonzero(~model.solution.kept)[:most]]


def near_dependency_note(model: Model, near: NearDependency) -> str:
    return (
        f"The columns are nearly dependent: {_equation(model, near.column, near.used, 4)} holds to {near.digits} "
        "digits. If the rest is rounding, as from float32 or a saved file, their coefficients mean nothing: "
        f"leave out {model.coding.names[near.column]}."
    )


def _dependency_note(model: Model) -> str:
    count = model.coding.width - model.rank
    more = f"; and {count - _MOST_DEPENDENCIES:,} more" if count > _MOST_DEPENDENCIES else ""
    used = model.moments.tally.used
    few = f"There are too few rows: {used:,} for {model.coding.width:,} coefficients. " * (used < model.coding.width)
    return f"{few}The columns are dependent: {'; '.join(dependencies(model))}{more}."


def _surprises(model: Model) -> list[str]:
    """The notes that are also warnings."""
    notes = []
    if model.rank < model.coding.width:
        aliased = [model.coding.names[k] for k in np.flatnonzero(~model.solution.kept)]
        notes.append(
            f"{_dependency_note(model)} So {listing(aliased)} {'is' if len(aliased) == 1 else 'are'} left out (NaN). "
            "The fitted values are unique, but the coefficients in a dependency are not."
        )
    notes += [near_dependency_note(model, near) for near in islice(near_dependencies(model), _MOST_DEPENDENCIES)]
    for factor, levels in zip(model.design.factors, model.moments.levels, strict=False):
        if len(levels.values) == 1 and any(
            factor in each.term and not len(each.numeric) for each in model.coding.terms
        ):
            only = quoted(level_name(levels.values[0]))
            notes.append(
                f"{label(factor)} has only the level {only} in the rows used, so it has no effect to estimate."
            )
    return notes


def announce(model: Model, aliased: str) -> None:
    if model.solution.full_rank and not model.moments.levels and not may_be_near(model.solution):
        return
    if not model.solution.full_rank:
        refuse_other_reference(model.coding, model.solution)
    if model.rank < model.coding.width and aliased == "raise":
        raise DataError(f'{_dependency_note(model)} Remove a column from each, or use aliased="drop".')
    for note in _surprises(model):
        warn(note)


def _undefined(model: Model) -> Sequence[str]:
    if not model.varies:
        return ["The response is constant, so R², t, F and the likelihood are undefined."]
    if model.df_resid <= 0:
        formula = model.design.formula
        added = formula.intercept and formula.arrays is not None and formula.arrays[1] is None
        remedy = " An intercept was added to X; intercept=False solves Ax = b as it stands." if added else ""
        return [
            f"{counted(model.nobs, 'row')} fix the coefficients exactly and leave no residual degrees of freedom, "
            f"so standard errors, tests and the likelihood are undefined.{remedy}"
        ]
    if model.solution.rss.hi > 0:
        return []
    if model.refined:
        return ["The fit is exact, to within rounding of the data, so t, p, F and the likelihood are undefined."]
    return [
        "The residuals are under about 1e-14 of the columns' spread, and no second pass could tell whether they are 0. "
        "They are taken as 0, so t, p, F and the likelihood are undefined. The fit may be exact, or a huge value may "
        "hide its error: to tell, fit all the rows at once, from a frame or a file."
    ]


def _doubtful_levels(model: Model) -> Iterator[str]:
    """Text that became a factor, or several levels of one, perhaps by accident."""
    for factor, levels in zip(model.design.factors, model.moments.levels, strict=False):
        words = [value for value in levels.values if isinstance(value, str)]
        name, numbers = label(factor), list(filter(_QUANTITY.fullmatch, words))
        if isinstance(factor, Name) and not levels.declared and 2 * len(numbers) > max(len(words), 4):
            yield (
                f"{name} holds text such as {quoted(numbers[0])}, so it is a factor with {len(words):,} levels. "
                f"For a slope, convert it to numbers; for categories, write C({name})."
            )
        seen: dict[str, str] = {}
        for word in words:
            key = " ".join(unicodedata.normalize("NFKC", word).casefold().split()).rstrip(".")
            if (first := seen.setdefault(key, word)) != word:
                yield f"{name} has the levels {quoted(first)} and {quoted(word)}. If they are one, spell them alike."
                break


def _units_of_time(design: Design, fields: Mapping[str, Field]) -> Iterator[str]:
    times = [name for name in design.needed if design.kinds[name] == "time" and name in design.measured]
    durations = [name for name in times if name in fields and fields[name].duration]
    if moments := [name for name in times if name not in durations]:
        yield f"Dates and times ({listing(moments)}) count days from 1970-01-01 UTC, so slopes are per day."
    if durations:
        yield f"Durations ({listing(durations)}) are in days, so slopes are per day."


def model_notes(model: Model, fields: Mapping[str, Field]) -> list[str]:
    design = model.design
    notes = [*_surprises(model), *_undefined(model), *_doubtful_levels(model), *idle_references(model.coding)]
    notes += model.absorber.notes()
    if not design.formula.intercept:
        notes.append("There is no intercept, so R² is uncentred: it and F compare the model with 0, not with the mean.")
    notes += _units_of_time(design, fields)
    for text, variables in design.formula.crossings:
        if not set(variables) & set(design.factors):
            notes.append(f"{text} crosses its variables, as in R, and has no squares. For arithmetic, write I({text}).")
    if (digits := model.digits) < 8:
        notes.append(
            f"The columns are so nearly dependent that only about {digits:.0f} digits of the coefficients are sure."
        )
    return notes
