"""Computing a formula's variables on one batch."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np

from betahat.algebra.moments import level_name
from betahat.design.bases import STATEFUL, basis_of
from betahat.design.conditions import Truth
from betahat.design.evaluation import Evaluation, not_arithmetic
from betahat.design.values import Value, apply, compare, constant, widened
from betahat.formula.functions import ELEMENTWISE, columns_in, function_of
from betahat.formula.syntax import (
    COMPARISONS,
    CONNECTIVES,
    Call,
    Chain,
    Name,
    Node,
    Not,
    Number,
    Power,
    Text,
    is_condition,
    render,
)
from betahat.kernels.double import Doubles
from betahat.sources.base import Batch, Labels, Numbers
from betahat.sources.levels import as_labels, as_numbers, exact_level
from betahat.sources.zones import zone_of
from betahat.support.arrays import Floats
from betahat.support.errors import DataError, FormulaError, quoted

#: The numbers that define each stateful transform, by its text.
State = Mapping[str, Sequence[float]]

_BARE_DATE = re.compile(r"[0-9]{4}([-/])[0-9]{1,2}\1[0-9]{1,2}")


class Evaluator(Evaluation[Value]):
    """In double-double."""

    def __init__(self, batch: Batch, state: State) -> None:
        super().__init__()
        self._batch, self._state = batch, state

    def labels(self, node: Node) -> Labels:
        """A variable as a factor."""
        if isinstance(node, Call) and function_of(node) == "C":
            node = node.arguments[0]
        if isinstance(node, Name):
            return as_labels(self._batch[node.text])
        return as_labels(Numbers(self.value(node).number.hi))

    def _compute(self, node: Node) -> list[Value]:
        with np.errstate(all="ignore"):
            return super()._compute(node)

    def _column(self, name: str) -> Value:
        return widened(numeric(name, self._batch))

    def _numeral(self, node: Number) -> Value:
        if node.text.isdigit() and len(node.text) <= 20 and int(node.text) < 2**64:
            return Value(Doubles.of_integers(np.array(int(node.text), np.uint64)))
        return constant(node.value)

    def _power(self, node: Power) -> Value:
        return self.value(node.base) ** self.value(node.exponent)

    def _call(self, call: Call) -> list[Value]:
        function = str(function_of(call))
        if function in STATEFUL and call.arguments:
            return basis_of(call).columns(self.value(call.arguments[0]), self._state[render(call)])
        if function in ELEMENTWISE and len(call.arguments) == 1:
            return [apply(function, self.value(call.arguments[0]))]
        raise not_arithmetic(call)

    def _comparison(self, node: Node) -> Value:
        return Value(Doubles(self.truth(node).numbers()))

    def truth(self, node: Node) -> Truth:
        match node:
            case Not(operand):
                return ~self.truth(operand)
            case Chain(operands, (symbol, *_)) if symbol in CONNECTIVES:
                return reduce(and_ if symbol == "&" else or_, map(self.truth, operands))
            case Chain((member, Call("c", (_, *_) as items, ())), ("in",)) if not columns_in(*items):
                return self._is_among(member, items)
            case Chain(_, ("in",)):
                raise FormulaError(f"In {render(node)}, a list of numbers or quoted texts must follow in, like [1, 2].")
            case Chain((left, right), (symbol,)) if symbol in COMPARISONS:
                return self._compared(symbol, left, right)
            case _ if is_condition(node):
                raise not_arithmetic(node)
        return Truth.of_numbers(self.value(node).number.hi)

    def _is_among(self, member: Node, items: Sequence[Node]) -> Truth:
        texts = [level_name(item.value) for item in items if isinstance(item, Text)]
        if isinstance(member, Name) and len(texts) == len(items):
            column = self._batch[member.text]
            if isinstance(column, Labels):
                return _has_level(column, texts)
        return reduce(or_, (self._compared("==", member, item) for item in items))

    def _compared(self, symbol: str, left: Node, right: Node) -> Truth:
        for name, text in (left, right), (right, left):
            if isinstance(name, Name) and isinstance(text, Text):
                column = self._batch[name.text]
                if isinstance(column, Labels) and symbol in ("==", "!="):
                    return _is_level(column, symbol, level_name(text.value))
                if isinstance(column, Numbers) and column.ticks_per_day and not column.duration:
                    self._known[text] = [_moment(text.value, column.zone)]
                elif isinstance(column, Numbers) and not column.ticks_per_day:
                    from betahat.sources.files.options import setting

                    raise DataError(
                        f"Column {quoted(name.text)} holds numbers, but is compared with the text {render(text)}. If "
                        f"they are codes in a file, use {setting('text', [name.text])}; otherwise leave out the quotes."
                    )
            elif isinstance(name, Name) and isinstance(text, Number) and symbol in ("==", "!="):
                column = self._batch[name.text]
                if isinstance(column, Numbers) and column.unrounded is not None:
                    from decimal import Decimal

                    return _is_level(column.unrounded(), symbol, exact_level(Decimal(text.text)))
            elif isinstance(text, Chain) and _BARE_DATE.fullmatch(written := render(text).replace(" ", "")):
                raise FormulaError(f'{written} reads as arithmetic. For a date, use quotes, like "2024-03-01".')
        with np.errstate(all="ignore"):
            return compare(symbol, self.value(left), self.value(right))


def _is_level(labels: Labels, symbol: str, level: Any) -> Truth:
    return _has_level(labels, [level]) if symbol == "==" else ~_has_level(labels, [level])


def _has_level(labels: Labels, levels: Sequence[Any]) -> Truth:
    wanted = set(levels)
    found = np.fromiter((level in wanted for level in labels.levels.tolist()), bool, len(labels.levels))
    holds = np.append(found, False)[labels.codes]
    return Truth(holds, ~holds & (labels.codes >= 0))


def numbers_of(node: Node, batch: Batch) -> Floats:
    """A column or an expression, such as the weights, as float64. It is NaN where it is missing or undefined."""
    if not isinstance(node, Name):
        computed: Floats = batch.remembered(node, lambda: Evaluator(batch, {}).value(node).number.hi)
        return computed if computed.ndim else np.full(batch.length, computed)
    column = numeric(node.text, batch)
    if column.ticks_per_day:
        raise DataError(f"Column {quoted(node.text)} holds dates or times, but plain numbers are needed. Convert it.")
    values: Floats = np.asarray(column.values, np.float64)
    return values if column.missing is None else np.where(column.missing, np.nan, values)


def _moment(text: str, zone: str | None) -> Value:
    """A time with no offset of its own is on the clock of the column that it is compared with."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise FormulaError(f"{quoted(text)} is not a date. Write it like '2024-03-01' or '2024-03-01 12:00'.") from None
    elapsed = moment.replace(tzinfo=moment.tzinfo or zone_of(zone)) - datetime(1970, 1, 1, tzinfo=UTC)
    return Value(Doubles.of_integers(np.array(elapsed // timedelta(microseconds=1), np.int64)) / 86_400e6)


def numeric(name: str, batch: Batch) -> Numbers:
    column = batch[name]
    if (numbers := as_numbers(column)) is None:
        assert isinstance(column, Labels)
        raise not_numeric(name, column)
    return numbers


def not_numeric(name: str, column: Labels) -> DataError:
    example = f" such as {quoted(column.levels[0])}" if len(column.levels) else ""
    return DataError(
        f"Column {quoted(name)} holds text or categories{example}, but it is used as a number. "
        "Convert it to numbers, or use it as a term of its own."
    )
