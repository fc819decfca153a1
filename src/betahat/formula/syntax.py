"""The expression grammar that formulas and hypotheses share, with R's precedence."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from betahat.formula.foreign import NO_INSTRUMENTS, STATA_CROSSING
from betahat.support.classes import record
from betahat.support.errors import FormulaError, LimitError, quoted
from betahat.support.limits import MAX_FORMULA_DEPTH, MAX_FORMULA_LENGTH


@record(frozen=True)
class Name:
    text: str


@record(frozen=True)
class Shifted(Name):
    """A column so many periods earlier, which the source supplies under the name `text`."""

    column: str
    periods: int


@record(frozen=True)
class Number:
    text: str

    @property
    def value(self) -> float:
        return float(self.text)


@record(frozen=True)
class Text:
    value: str


@record(frozen=True)
class Dot:
    pass


@record(frozen=True)
class Call:
    function: str
    arguments: tuple["Node", ...]
    keywords: tuple[tuple[str, "Node"], ...] = ()
    #: The lag or difference that it stands for, if it does.
    written: str = ""


@record(frozen=True)
class Negation:
    operand: "Node"


@record(frozen=True)
class Not:
    operand: "Node"


@record(frozen=True)
class Power:
    base: "Node"
    exponent: "Node"


@record(frozen=True)
class Chain:
    """Operands joined by operators of one precedence; flat, so that a long sum is not a deep tree."""

    operands: tuple["Node", ...]
    operators: tuple[str, ...]


Node = Name | Number | Text | Dot | Call | Negation | Not | Power | Chain

COMPARISONS = ("==", "!=", "<=", ">=", "<", ">", "in")
#: id[t, u] is a call of this, on id, t and u.
SLOPES = "["
CONNECTIVES = ("&", "|")
_LEVELS = (("~",), ("|",), ("&",), ("!",), COMPARISONS, ("+", "-"), ("*", "/"), (":",))
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators}
_OR, _AND, _NOT = (_PRECEDENCE[operator] for operator in "|&!")
_NEGATION, _POWER, _ATOM = range(len(_LEVELS), len(_LEVELS) + 3)

# Everything outside ASCII that is not white space counts as a letter, so that accents and any script work.
_LETTER = r"(?:[A-Za-z_]|[^\x00-\xa0\s\u2010-\u201f\u2212\u00d7\ud800-\udfff])"
# These two are left to `re` to compile on first use, which takes milliseconds that a fit of arrays can save.
NAME = rf"\.?{_LETTER}(?:{_LETTER}|[0-9.])*"
_TOKEN = rf"""(?x)(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<name>{NAME})
    |(?P<quoted>`(?:[^`]|``)+`)
    |(?P<text>"[^"]*"|'[^']*')
    |(?P<symbol>\*\*|[=!<>]=|[-+*/:^~|&!()\[\],=<>.])
    |(?P<other>\S)"""
_BACKTICKS = "Put a name with spaces or symbols in backticks, like `unit price`."
_LOGIC = "Conditions are written like x > 1 & !(g == 'a' | k in [1, 2])."
#: How other languages write conditions.
_FOREIGN_LOGIC = ("and", "or", "not", "AND", "OR", "NOT", "IN", "&", "|", "%", "~", ">")


def is_plain_name(text: str) -> bool:
    """Whether it can be written without backticks."""
    return (text.isascii() and text.isidentifier()) or re.fullmatch(NAME, text) is not None


class _Parser:
    def __init__(self, source: str, *, arithmetic: bool) -> None:
        self._source = source
        # Among terms, | comes before the absorbed factors. Only in arithmetic does it mean "or".
        self._arithmetic = arithmetic
        self._tokens = [(str(found.lastgroup), found[0], found.start()) for found in re.finditer(_TOKEN, source)]
        self._tokens.append(("end", "", len(source)))
        self._next = self._depth = 0

    def _fail(self, expected: str, remedy: str = "") -> NoReturn:
        kind, text, position = self._tokens[self._next]
        found = "it ends" if kind == "end" else f"{quoted(text)} stands at character {position + 1}"
        if text in ("`", '"', "'"):
            remedy = "Close the quotation."
        elif text == "#":
            remedy = f"{STATA_CROSSING} {_BACKTICKS}"
        elif text == "~" and any(word == "~" for _, word, _ in self._tokens[: self._next]):
            remedy = NO_INSTRUMENTS
        elif self._arithmetic and text == "=":
            remedy = "To compare, write ==."
        elif text == "=" and self._tokens[self._next - 2][1] == "(" and "~" in self._source:
            remedy = f"To compare, write I(a == b). {NO_INSTRUMENTS}"  # Stata writes them as (x = z).
        elif self._arithmetic and any(word in _FOREIGN_LOGIC for _, word, _ in self._last_tokens()):
            remedy = _LOGIC
        raise FormulaError(f"Cannot read {quoted(self._source)}: {found}, where {expected} should be. {remedy}".strip())

    def _last_tokens(self) -> list[tuple[str, str, int]]:
        """The one that was not expected, and a word before it, which may be "not"."""
        before = [token for token in self._tokens[: self._next][-1:] if token[0] == "name"]
        return [*before, self._tokens[self._next]]

    def _take(self, *symbols: str) -> str | None:
        kind, text, _ = self._tokens[self._next]
        if kind not in ("symbol", "name") or text not in symbols:
            return None
        self._next += 1
        return text

    def _close(self, symbol: str) -> None:
        if not self._take(symbol):
            self._fail(f"an operator or {symbol!r}", "" if self._tokens[self._next][0] == "end" else _BACKTICKS)

    def whole(self) -> Node:
        node = self._chain(_OR if self._arithmetic else 0)
        if self._tokens[self._next][0] != "end":
            equals = self._tokens[self._next][1] == "="
            self._fail("an operator", "A formula has ~ between its sides, like y ~ x." if equals else _BACKTICKS)
        return node

    def _chain(self, level: int) -> Node:
        if level == len(_LEVELS):
            return self._signed()
        if level == _NOT:
            return self._chain(level + 1)
        operands, operators = [self._chain(level + 1)], []
        while operator := self._take(*_LEVELS[level]):
            operators.append(operator)
            operands.append(self._chain(level + 1))
        return Chain(tuple(operands), tuple(operators)) if operators else operands[0]

    def _signed(self) -> Node:
        self._depth += 1
        if self._depth > MAX_FORMULA_DEPTH:
            raise LimitError(f"The formula nests more than {MAX_FORMULA_DEPTH} deep. Compute a column beforehand.")
        if sign := self._take("-", "+"):
            node = Negation(self._signed()) if sign == "-" else self._signed()
        elif self._take("!"):
            node = Not(self._chain(_NOT))
        else:
            node = self._atom()
            if not self._arithmetic and self._take("["):
                inside = self._call(SLOPES, "]")
                node = Call(SLOPES, (node, *inside.arguments), inside.keywords)
            if self._take("^", "**"):
                node = Power(node, self._signed())
        self._depth -= 1
        return node

    def _atom(self) -> Node:
        if self._take("("):
            node = self._chain(_OR if self._arithmetic else _AND)
            self._close(")")
            return node
        if self._take("["):
            return self._call("c", "]")
        if self._take("."):
            return Dot()
        kind, text, _ = self._tokens[self._next]
        if kind not in ("number", "name", "quoted", "text"):
            self._fail("a name or a number", _BACKTICKS if kind == "other" else "")
        self._next += 1
        if kind == "name":
            return self._call(text, ")") if self._take("(") else Name(text)
        if kind == "quoted":
            return Name(text[1:-1].replace("``", "`"))
        return Number(text) if kind == "number" else Text(text[1:-1])

    def _call(self, function: str, closer: str) -> Call:
        arguments: list[Node] = []
        keywords: list[tuple[str, Node]] = []
        outside, self._arithmetic = self._arithmetic, True
        while not self._take(closer):
            if (arguments or keywords) and not self._take(","):
                self._close(closer)
            kind, text, _ = self._tokens[self._next]
            if kind == "name" and self._tokens[self._next + 1][1] == "=":
                self._next += 2
                keywords.append((text, self._chain(_OR)))
            else:
                arguments.append(self._chain(_OR))
        self._arithmetic = outside
        return Call(function, tuple(arguments), tuple(keywords))


def parse_expression(source: str) -> Node:
    """As if it stood inside I()."""
    return parse(source, arithmetic=True)


def parse(source: str, *, arithmetic: bool = False) -> Node:
    if len(source) > MAX_FORMULA_LENGTH:
        raise LimitError(
            f"The formula has {len(source):,} characters, and the limit is {MAX_FORMULA_LENGTH:,}. "
            "Write . for all the other columns."
        )
    return _Parser(source, arithmetic=arithmetic).whole()


def is_chain(node: Node, *operators: str) -> bool:
    return isinstance(node, Chain) and set(node.operators) <= set(operators)


def is_condition(node: Node) -> bool:
    return isinstance(node, Not) or is_chain(node, *COMPARISONS, *CONNECTIVES)


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Call(_, arguments, keywords):
            return arguments + tuple(value for _, value in keywords)
        case Negation(operand) | Not(operand):
            return (operand,)
        case Power(base, exponent):
            return base, exponent
        case Chain(operands):
            return operands
    return ()


def walk(node: Node, inside: Callable[[Node], tuple[Node, ...]] = children) -> Iterator[Node]:
    """The node and all below it, inner ones first."""
    return iter(walk_all((node,), inside))


def walk_all(nodes: Iterable[Node], inside: Callable[[Node], tuple[Node, ...]]) -> list[Node]:
    """The same for each in turn. They may be thousands of plain names."""
    parts: list[Node] = []
    for node in nodes:
        if not isinstance(node, Name):
            parts += walk_all(inside(node), inside)
        parts.append(node)
    return parts


def backticked(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def render(node: Node, binding: int = 0) -> str:
    """Text that is read back as the same node, in parentheses if it binds less tightly than `binding`."""
    own = _ATOM
    match node:
        case Shifted(text) | Call(written=text) if text:
            shown = text
        case Name(text):
            shown = text if is_plain_name(text) else backticked(text)
        case Number(text):
            shown = text
        case Text(value):
            shown = f"'{value}'" if '"' in value else f'"{value}"'
        case Dot():
            shown = "."
        case Call("[", (factor, *variables), ()):
            shown = f"{render(factor, _ATOM)}[{', '.join(map(render, variables))}]"
        case Call(function, arguments, keywords):
            parts = [*map(render, arguments), *(f"{key}={render(value)}" for key, value in keywords)]
            shown = f"{function}({', '.join(parts)})"
        case Negation(operand):
            own, shown = _NEGATION, "-" + render(operand, _NEGATION)
        case Not(operand):
            own, shown = _NOT, "!" + render(operand, _NEGATION)
        case Chain((member, Call("c", items, ())), ("in",)):
            own = _PRECEDENCE["in"]
            shown = f"{render(member, own + 1)} in [{', '.join(map(render, items))}]"
        case Power(base, exponent):
            own, shown = _POWER, f"{render(base, _ATOM)}^{render(exponent, _NEGATION)}"
        case Chain(operands, operators):
            own = _PRECEDENCE[operators[0]]
            joints = ["", *(joint if joint == ":" else f" {joint} " for joint in operators)]
            shown = "".join(joint + render(part, own + 1) for joint, part in zip(joints, operands, strict=True))
    return shown if own >= binding else f"({shown})"
