"""The rows that where= chooses."""

from dataclasses import replace
from functools import partial

import numpy as np

from betahat.design.conditions import Truth
from betahat.design.expressions import Evaluator
from betahat.formula.functions import columns_in, function_of
from betahat.formula.syntax import Call, Name, Negation, Node, Number, is_condition, render
from betahat.sources.array_options import array_option
from betahat.sources.base import Batch, Column, Condition, Labels, Numbers
from betahat.support.arrays import Array, Mask
from betahat.support.errors import DataError

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
#: Up to here, whole numbers are exact in float32, and so compare alike in every type.
_SMALL = 2**24


class _Chooser(Evaluator):
    """Compares a stored column with a number in its own type. That is quicker, and orders an infinite value."""

    def _compared(self, symbol: str, left: Node, right: Node) -> Truth:
        for name, other, test in (left, right, symbol), (right, left, _MIRRORED[symbol]):
            if isinstance(name, Name) and (number := _number(other)) is not None:
                column = self._batch[name.text]
                if _is_plain(column) and isinstance(column, Numbers) and _holds_alike(column.values, number):
                    return Truth.comparing(test, column.values, number, column.missing)
        return super()._compared(symbol, left, right)


def _number(node: Node) -> float | None:
    match node:
        case Number(text):
            return int(text) if text.isdigit() and len(text) <= 20 else node.value
        case Negation(operand) if (number := _number(operand)) is not None:
            return -number
    return None


def _is_plain(column: Column) -> bool:
    return isinstance(column, Numbers) and not (column.ticks_per_day or column.unrounded) and column.low is None


def _holds_alike(values: Array, number: float) -> bool:
    """Whether NumPy's comparison of the two is that of `compare`."""
    if values.dtype == np.float64:
        return abs(number) < 2**53
    if values.dtype == np.float32:
        return number == 0 or 1 / _SMALL < abs(number) < _SMALL
    return values.dtype.kind in "iu" and isinstance(number, int)


def choice(where: Node, batch: Batch) -> Truth:
    """Worked out once for a batch."""

    def both() -> Array:
        truth = _truth(where, batch)
        return np.array([truth.holds, truth.fails])

    return Truth(*batch.remembered(("where", where), both))


def _truth(where: Node, batch: Batch) -> Truth:
    while isinstance(where, Call) and function_of(where) == "I":
        where = where.arguments[0]
    if is_condition(where):
        return _Chooser(batch, {}).truth(where)
    column = batch[where.text] if isinstance(where, Name) else Numbers(_Chooser(batch, {}).value(where).number.hi)
    if isinstance(column, Numbers):
        holds, fails = (Truth.comparing("==", column.values, truth, column.missing).holds for truth in (1, 0))
        if (holds | fails | column.absent()).all():
            return Truth(holds, fails)
    subject = "The array" if isinstance(where, Name) and array_option(where.text) else render(where)
    raise DataError(
        f"where= must be true or false in each row. {subject} has other values. "
        "Give a condition, like where=\"age >= 18 & sex == 'f'\", or an array of booleans."
    )


def chosen(where: Node, batch: Batch) -> Mask:
    return choice(where, batch).holds


def condition_of(where: Node) -> Condition:
    return Condition(render(where), list(columns_in(where)), partial(_holds_and_fails, where))


def _holds_and_fails(where: Node, batch: Batch) -> tuple[Mask, Mask]:
    truth = choice(where, batch)
    return truth.holds, truth.fails


def only_chosen(batch: Batch, keep: Mask) -> Batch:
    """With the other rows' values missing, so that they give no level, and set no tolerance for a computed term."""

    def load(name: str) -> Column:
        column = batch[name]
        if isinstance(column, Labels):
            return replace(column, codes=np.where(keep, column.codes, np.int32(-1)))
        return replace(column, missing=~keep if column.missing is None else column.missing | ~keep)

    return Batch(batch.start, batch.length, load, batch.place)
