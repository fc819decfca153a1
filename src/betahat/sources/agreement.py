"""Whether two lots of rows mean the same by a column, so that one model can hold both."""

from collections.abc import Mapping

from betahat.sources.base import Field
from betahat.sources.files.options import setting
from betahat.sources.habits import Habits
from betahat.support.errors import quoted


def disagreement(name: str, first: Field, second: Field) -> str | None:
    """What the two hold that cannot be pooled, and the remedy, to end a sentence."""
    if first.kind == second.kind == "time" and first.duration != second.duration:
        return f"{first.words} and {second.words}. Convert one of them."
    if first.habits is None and second.habits is None:
        return None
    one, other = first.habits or Habits(), second.habits or Habits()
    if {one.percent, other.percent} == {True, False}:
        return "numbers with a % sign and without. Give it to all or to none."
    if one.currency and other.currency and one.currency != other.currency:
        return f"amounts in {quoted(one.currency)} and in {quoted(other.currency)}. Use one currency."
    codes = one.confused_codes(other)
    if (one.respells_codes and second.kind == "label") or (other.respells_codes and first.kind == "label"):
        codes = "codes that were read as numbers, and codes that are text"
    if codes:
        return f"{codes}. Spell them alike or, to keep each as written, fit all rows with {setting('text', [name])}."
    return None


def joined(first: Field, second: Field) -> Field:
    """Of the rows of both."""
    habits = first.habits.joined(second.habits) if first.habits and second.habits else first.habits or second.habits
    return first._replace(habits=habits)


def joined_fields(first: Mapping[str, Field], second: Mapping[str, Field]) -> dict[str, Field]:
    return {**first, **{name: joined(first.get(name, field), field) for name, field in second.items()}}
