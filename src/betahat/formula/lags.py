"""Writing out lag(), lead(), diff() and i(f, x), so that the rest of the package meets only columns and terms.

A lag of an expression is that expression of lagged columns, which the source supplies.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from betahat.formula.functions import SHIFTS, columns_in, is_indicator, operands, settings
from betahat.formula.syntax import (
    Call,
    Chain,
    Name,
    Negation,
    Node,
    Not,
    Number,
    Power,
    Shifted,
    is_chain,
    render,
    walk,
    walk_all,
)
from betahat.support.errors import FormulaError, LimitError, quoted

#: Each diff() doubles what is inside it.
_MOST_DIFFERENCES = 8
_MOST_PERIODS = 10**9


def written_out(side: Node) -> Node:
    """The right of a formula."""
    if isinstance(side, Chain):
        return replace(side, operands=tuple(map(written_out, side.operands)))
    if isinstance(side, Negation):
        return Negation(written_out(side.operand))
    if isinstance(side, Power) and not isinstance(side.base, Call):
        return Power(written_out(side.base), side.exponent)
    if isinstance(side, Call) and is_indicator(side) and len(side.arguments) == 2:
        factor, multiplier = side.arguments
        if not columns_in(multiplier):
            raise FormulaError(f"In {render(side)}, {render(multiplier)} is not a column. For a reference, write ref=.")
        if not isinstance(multiplier, Name | Call):
            multiplier = Call("I", (multiplier,))
        return Chain((written_out(replace(side, arguments=(factor,))), written_out(multiplier)), (":",))
    return _sum(_variables(side))


def responses_written_out(left: Node) -> Node:
    """A list of lags gives a response for each."""
    if isinstance(left, Call) and left.function == "cbind":
        return replace(left, arguments=tuple(each for part in left.arguments for each in _variables(part)))
    parts = operands(left) if is_chain(left, "+") else (left,)
    return _sum([each for part in parts for each in _variables(part)])


def shifts_in(*nodes: Node) -> tuple[Shifted, ...]:
    parts = walk_all(nodes, operands)
    shifts = tuple(dict.fromkeys([part for part in parts if isinstance(part, Shifted)]))
    distinct = set(parts) if shifts else set()
    for shift in shifts:
        if Name(shift.text) in distinct:
            raise FormulaError(f"The column {quoted(shift.text)} has the name of a lag in this model. Rename it.")
    return shifts


def unlagged(names: Iterable[str], shifts: Iterable[Shifted]) -> list[str]:
    """The data's own columns that these come from."""
    columns = {shift.text: shift.column for shift in shifts}
    return [columns.get(name, name) for name in names]


def own_columns(*nodes: Node) -> list[str]:
    return list(dict.fromkeys(unlagged(columns_in(*nodes), shifts_in(*nodes))))


def _sum(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Chain(tuple(parts), ("+",) * (len(parts) - 1))


def _variables(node: Node) -> list[Node]:
    """One for each entry of its list of lags, if it has one."""
    calls = [part for part in walk(node, operands) if isinstance(part, Call) and part.function in SHIFTS]
    if not calls:
        return [node]
    if sum(call.function == "diff" for call in calls) > _MOST_DIFFERENCES:
        raise LimitError(f"{render(node)} has more than {_MOST_DIFFERENCES} differences. Compute a column beforehand.")
    lists = {each for each in map(_periods, calls) if len(each) > 1}
    if len(lists) > 1:
        raise FormulaError(f"{render(node)} has different lists of periods. Write out a term for each pair.")
    return [with_lags(_chosen(node, entry)) for entry in range(max(map(len, lists), default=1))]


def _periods(call: Call) -> tuple[int, ...]:
    given: Any = settings(call).get("periods", 1)
    periods = given if isinstance(given, tuple) else (given,)
    least = 1 if call.function == "diff" else 0
    if not periods or not all(type(each) is int and least <= each <= _MOST_PERIODS for each in periods):
        raise FormulaError(
            f"In {render(call)}, the periods must be a whole number from {least} up, or a list of them like [1, 2]. "
            "lag() looks back, and lead() ahead."
        )
    return periods


def _with_operands(node: Node, parts: list[Node]) -> Node:
    match node:
        case Call(_, arguments):
            return replace(node, arguments=(*parts, *arguments[len(parts) :]))
        case Negation() | Not():
            return type(node)(*parts)
        case Power():
            return Power(*parts)
        case Chain():
            return replace(node, operands=(*parts, *node.operands[len(parts) :]))
    return node


def _chosen(node: Node, entry: int) -> Node:
    """With this entry in place of each list of periods."""
    node = _with_operands(node, [_chosen(part, entry) for part in operands(node)])
    if isinstance(node, Call) and node.function in SHIFTS and isinstance(settings(node).get("periods"), tuple):
        periods = _periods(node)
        return Call(node.function, (node.arguments[0], Number(str(periods[min(entry, len(periods) - 1)]))))
    return node


def with_lags(node: Node) -> Node:
    """An expression in which only columns are lagged, and which is still shown as it was written."""
    if not isinstance(node, Call) or node.function not in SHIFTS:
        return _with_operands(node, [with_lags(part) for part in operands(node)])
    (periods, *others), inner = _periods(node), with_lags(node.arguments[0])
    if others:
        raise FormulaError(f"{render(node)} has several columns, so it can only be a term or a response.")
    moved = _moved(inner, -periods if node.function == "lead" else periods)
    if node.function == "diff":
        moved = Chain((inner, moved), ("-",))
    elif not periods or type(moved) is Name:
        return moved
    if isinstance(moved, Shifted):
        return replace(moved, text=render(node))
    return replace(moved, written=render(node)) if isinstance(moved, Call) else Call("I", (moved,), (), render(node))


def _moved(node: Node, periods: int) -> Node:
    if not periods:
        return node
    if isinstance(node, Name):
        column, total = (node.column, node.periods + periods) if isinstance(node, Shifted) else (node.text, periods)
        return Shifted(_shown(Name(column), total), column, total) if total else Name(column)
    moved = _with_operands(node, [_moved(part, periods) for part in operands(node)])
    return replace(moved, written=_shown(node, periods)) if isinstance(moved, Call) and moved != node else moved


def _shown(node: Node, periods: int) -> str:
    count = () if abs(periods) == 1 else (Number(str(abs(periods))),)
    return render(Call("lag" if periods > 0 else "lead", (node, *count)))
