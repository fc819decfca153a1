"""The algebra of terms: from a parsed formula to R's list of terms, in R's order."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NoReturn

from betahat.formula.foreign import NO_INSTRUMENTS
from betahat.formula.functions import (
    ELEMENTWISE,
    columns_in,
    function_of,
    is_indicator,
    measured_columns,
    operands,
    settings,
)
from betahat.formula.lags import own_columns, responses_written_out, shifts_in, unlagged, written_out
from betahat.formula.syntax import (
    CONNECTIVES,
    NAME,
    SLOPES,
    Call,
    Chain,
    Dot,
    Name,
    Negation,
    Node,
    Number,
    Power,
    backticked,
    children,
    is_chain,
    is_plain_name,
    parse,
    render,
    walk,
)
from betahat.support.classes import record
from betahat.support.errors import FormulaError, LimitError, quoted
from betahat.support.limits import MAX_COLUMNS

#: The variables that are multiplied together. The intercept has none.
Term = tuple[Node, ...]
_QUOTED = r"`[^`]*`|\"[^\"]*\"|'[^']*'"
_Terms = dict[frozenset[int], None]


@record(frozen=True, eq=False)
class Formula:
    text: str
    responses: tuple[Node, ...]
    terms: tuple[Term, ...]
    offsets: tuple[Node, ...] = ()
    absorbed: tuple[Term, ...] = ()
    #: What `.` stood for.
    dot: tuple[str, ...] = ()
    #: Each (a + b)^2 as written, with its variables.
    crossings: tuple[tuple[str, Term], ...] = ()
    #: If it was made for arrays: X's columns, the one that is the intercept, and whether X had no names.
    arrays: tuple[tuple[str, ...], str | None, bool] | None = None
    #: Slopes by level: the number of the absorbed factor, and the variable. They are in order of factor.
    trends: tuple[tuple[int, Node], ...] = ()

    @property
    def trend_variables(self) -> list[Node]:
        return [variable for _, variable in self.trends]

    @property
    def intercept(self) -> bool:
        return () in self.terms


@record(frozen=True, eq=False)
class Parsed:
    """A formula before it has met the data's column names."""

    text: str
    left: Node
    right: Node
    absorbed: Node | None
    columns: tuple[str, ...]
    #: Columns that are used only as categories.
    categories: tuple[str, ...]
    has_dot: bool


@lru_cache(256)
def read(text: str) -> Parsed:
    tree = parse(text)
    if isinstance(tree, Chain) and tree.operators == ("~", "~") and is_chain(tree.operands[1], "|"):
        raise FormulaError(f"{quoted(text)} has a second ~ after a bar. {NO_INSTRUMENTS}")
    if not isinstance(tree, Chain) or tree.operators != ("~",):
        raise FormulaError(f"The formula {quoted(text)} needs one ~ with the response on its left, like y ~ x.")
    left, right = tree.operands
    absorbed = None
    if isinstance(right, Chain) and right.operators == ("|",):
        absorbed = _carets_as_colons(right.operands[1])
        right = right.operands[0]
    if is_chain(left, "|") or is_chain(right, "|"):
        raise FormulaError(f"{quoted(text)} may have one |, before the absorbed factors, like y ~ x | firm + year.")
    left, right = responses_written_out(left), written_out(right)
    sides = left, right, *(each for each in _trend_variables(absorbed) if function_of(each) != "c")
    parts = [node for side in sides for node in walk(side, operands)]
    for node in parts:
        if isinstance(node, Call) and not (node is left and node.function == "cbind"):
            settings(node)
    measured = set(unlagged(measured_columns(*sides), shifts_in(left, right)))
    columns = tuple(own_columns(left, right, *([absorbed] if absorbed else [])))
    categories = tuple(name for name in columns if name not in measured)
    return Parsed(text, left, right, absorbed, columns, categories, Dot() in parts)


def _carets_as_colons(node: Node) -> Node:
    """After the bar a^b is the combinations of a and b, as in fixest."""
    if isinstance(node, Power):
        return Chain((_carets_as_colons(node.base), _carets_as_colons(node.exponent)), (":",))
    if isinstance(node, Chain):
        return Chain(tuple(map(_carets_as_colons, node.operands)), node.operators)
    return node


def render_right(formula: Formula) -> str:
    """What follows the ~, which may also occur in backticks before it."""
    bare = re.sub(_QUOTED, lambda found: " " * len(found[0]), formula.text)
    return formula.text[bare.index("~") + 1 :].strip()


def refuse_ambiguous_names(text: str, names: Iterable[str]) -> None:
    """A column called post-pre, written without backticks, could also be post less pre."""
    for name in names:
        if not is_plain_name(name) and name in text and re.search(NAME, name) and name == name.strip():
            bare = re.sub(_QUOTED, "``", text)
            if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", bare):
                raise FormulaError(
                    f"{quoted(name)} is a column, but it also reads as formula syntax. Write it in backticks, "
                    f"{backticked(name)}, for the column; or space it differently for the syntax."
                )


@lru_cache(256)
def expand(parsed: Parsed, dot: tuple[str, ...]) -> Formula:
    """`dot` lists the columns that `.` stands for."""
    responses = _responses(parsed.left)
    algebra = _Algebra(dot)
    terms = algebra.ordered(algebra.total(parsed.right, top=True))
    variables = {variable for term in terms for variable in term}
    for response in responses:
        if response in variables:
            raise FormulaError(f"{render(response)} is on both sides of the ~. Remove it from the right.")
    absorbed, trends = _absorbed(parsed.absorbed) if parsed.absorbed else ((), ())
    if absorbed and not algebra.intercept:
        raise FormulaError("Absorbed factors hold the intercept, so it cannot be removed. Leave out the 0 or -1.")
    if not terms and not algebra.intercept:
        raise FormulaError(f"{quoted(parsed.text)} leaves nothing to fit. Add a term, or 1 for the mean.")
    terms = [(), *terms] if algebra.intercept else terms
    offsets, crossings = tuple(algebra.offsets), tuple(algebra.crossings)
    return Formula(parsed.text, responses, tuple(terms), offsets, absorbed, dot, crossings, trends=trends)


def _trend_variables(absorbed: Node | None) -> list[Node]:
    sloped = [part for part in walk(absorbed) if function_of(part) == SLOPES] if absorbed else []
    return [variable for part in sloped for variable in children(part)[1:]]


def _absorbed(node: Node) -> tuple[tuple[Term, ...], tuple[tuple[int, Node], ...]]:
    """The factors, and their trends. A factor that is named twice, as in id + id[t], is absorbed once."""
    for part in walk(node, lambda part: children(part)[: 1 if function_of(part) == SLOPES else None]):
        _check_absorbed(part)
    algebra, factors = _Algebra(()), dict[frozenset[Node], tuple[Term, dict[Node, None]]]()
    for term in algebra.ordered(algebra.total(node)):
        plain = tuple(dict.fromkeys(children(part)[0] if function_of(part) == SLOPES else part for part in term))
        variables = factors.setdefault(frozenset(plain), (plain, {}))[1]
        variables.update(dict.fromkeys(variable for part in term for variable in _trend_variables(part)))
    trends = [(k, variable) for k, (_, variables) in enumerate(factors.values()) for variable in variables]
    return tuple(term for term, _ in factors.values()), tuple(trends)


def _check_absorbed(part: Node) -> None:
    if isinstance(part, Call) and part.function == SLOPES:
        factor, *variables = part.arguments
        inner = {function_of(node) for variable in variables for node in walk(variable, operands)}
        plain = all(columns_in(each) and not isinstance(each, Chain) for each in variables)
        joined = any(is_chain(node, *CONNECTIVES) for variable in variables for node in walk(variable))
        if part.keywords or not variables or not plain or joined or inner - {None, "I", *ELEMENTWISE}:
            raise FormulaError(
                f"{render(part)} cannot be absorbed. In the brackets, list numeric columns or simple functions of "
                "them, like id[t, I(t^2)]. Each level gets an intercept too."
            )
        if not isinstance(factor, Name) and function_of(factor) != "C":
            raise FormulaError(f"{render(part)} cannot be absorbed. For slopes in combined levels, write a:b[t].")
    elif not (
        isinstance(part, Name)
        or is_chain(part, "+", ":", "*", "/")
        or (function_of(part) == "C" and len(children(part)) == 1)
    ):
        raise FormulaError(
            f"{render(part)} cannot be absorbed. After the |, name columns, their combinations and slopes by level, "
            "like firm + region:year + state[year]."
        )


def _responses(left: Node) -> tuple[Node, ...]:
    several = children(left) if function_of(left) == "cbind" or is_chain(left, "+") else (left,)
    if not several or not all(isinstance(response, Name) or columns_in(response) for response in several):
        _suggest_arithmetic(left, "has a response that is not a column")
    if isinstance(left, Chain) and {"+", "-"} <= set(left.operators):
        _suggest_arithmetic(left, "could be several responses or one")
    if len(set(several)) < len(several):
        raise FormulaError(f"{render(left)} names a response twice. Remove one.")
    return several


def _suggest_arithmetic(node: Node, problem: str) -> NoReturn:
    raise FormulaError(f"{render(node)} {problem}. For arithmetic, write I({render(node)}).")


class _Algebra:
    """Terms are sets of variables, which are numbered by first appearance; a dict keeps their order."""

    def __init__(self, dot: Sequence[str]) -> None:
        self._dot = dot
        self._numbers: dict[Node, int] = {}
        self._work = 0
        self.intercept = True
        self.offsets: list[Node] = []
        self.crossings: list[tuple[str, Term]] = []

    def ordered(self, terms: _Terms) -> list[Term]:
        variables = list(self._numbers)
        written = [[variables[k] for k in sorted(term)] for term in terms]
        # i(f, x) is named f[level]:x, and stays among the main effects.
        ordered = [tuple(sorted(term, key=is_indicator, reverse=True)) for term in written]
        return sorted(ordered, key=lambda term: max(len(term) - is_indicator(term[0]), 1))

    def total(self, node: Node, top: bool = False) -> _Terms:
        """A sum. Only the outermost one, and sums added to it, may hold the intercept and offsets."""
        signed = [("+", node)]
        if isinstance(node, Chain) and is_chain(node, "+", "-"):
            signed = list(zip(("+", *node.operators), node.operands, strict=True))
        terms: _Terms = {}
        for sign, part in signed:
            adding = sign == "+"
            if isinstance(part, Negation):
                adding, part = not adding, part.operand
            if top and isinstance(part, Number) and part.value in (0, 1):
                self.intercept = adding == bool(part.value)
            elif top and adding and isinstance(part, Call) and part.function == "offset":
                self.offsets.append(part.arguments[0])
            elif adding:
                terms.update(self.total(part, top) if is_chain(part, "+", "-") else self._product(part))
            else:
                removed = self.total(part)
                if not removed or not removed.keys() <= terms.keys():
                    raise FormulaError(
                        f"- {render(part)} removes a term that is not in the model. For a difference or a "
                        "negative, use I(), like I(a - b); for a name with a minus, use backticks, like `a-b`."
                    )
                for term in removed:
                    terms.pop(term, None)
            self._charge(0, len(terms))
        return terms

    def _product(self, node: Node) -> _Terms:
        if isinstance(node, Power):
            return self._power(node)
        if isinstance(node, Dot):
            if not self._dot:
                raise FormulaError("The . stands for all other columns, but there are none. Name the terms.")
            self._charge(len(self._dot), len(self._dot))
            return {term: None for name in self._dot for term in self._variable(Name(name))}
        if isinstance(node, Name | Call):
            return self._variable(node)
        if not isinstance(node, Chain) or not is_chain(node, "*", "/", ":"):
            _suggest_arithmetic(node, "is not a term")
        if not all(columns_in(part) or Dot() in walk(part) for part in node.operands):
            _suggest_arithmetic(node, "joins a term with a constant")
        terms = self.total(node.operands[0])
        for operator, part in zip(node.operators, node.operands[1:], strict=True):
            others = self.total(part)
            if len(terms) == len(others) == 1 and next(iter(others)) <= next(iter(terms)):
                raise FormulaError(
                    f"{render(node)} crosses a variable with itself, which adds nothing. "
                    f"For its square, write {render(Power(part, Number('2')))}."
                )
            outer = {frozenset[int]().union(*terms): None} if operator == "/" else terms
            crossed = self._cross(outer, others)
            terms = crossed if operator == ":" else terms | (others if operator == "*" else {}) | crossed
        return terms

    def _variable(self, node: Node) -> _Terms:
        if function_of(node) == "offset":
            raise FormulaError(f"{render(node)} can only be added, like y ~ x + offset(z).")
        if not columns_in(node):
            raise FormulaError(f"{render(node)} uses no column. For a constant term, write 1.")
        return {frozenset([self._numbers.setdefault(node, len(self._numbers))]): None}

    def _power(self, node: Power) -> _Terms:
        parts = list(walk(node, lambda part: () if isinstance(part, Call) else children(part)))
        variables = {part for part in parts if isinstance(part, Name | Call) and columns_in(part)}
        if len(variables) == 1 and not any(part == Dot() or is_chain(part, ":") for part in parts):
            return self._variable(node)
        summands = children(node.base) if is_chain(node.base, "+") else (node.base,)
        order = node.exponent.value if isinstance(node.exponent, Number) else 0.0
        if (
            order < 1
            or not order.is_integer()
            or not all(isinstance(part, Name | Call | Dot | Power) for part in summands)
        ):
            _suggest_arithmetic(node, "is neither a power of one variable nor a crossing like (a + b)^2")
        terms = base = self.total(node.base)
        self.crossings.append((render(node), tuple(part for term in self.ordered(base) for part in term)))
        for _ in range(int(min(order, len(base))) - 1):
            terms = self._cross(base, terms)
        return terms

    def _cross(self, left: _Terms, right: _Terms) -> _Terms:
        terms: _Terms = {}
        for first in left:
            terms.update((first | second, None) for second in right)
            self._charge(len(right), len(terms))
        return terms

    def _charge(self, work: int, count: int) -> None:
        self._work += work
        if count > MAX_COLUMNS or self._work > 100 * MAX_COLUMNS:
            raise LimitError(f"The formula expands to more than {MAX_COLUMNS:,} terms. Use fewer, or cross fewer.")
