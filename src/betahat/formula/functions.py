"""The functions that a formula may call, and the settings that each takes."""

from collections.abc import Callable
from typing import Any

from betahat.formula.foreign import function_hint
from betahat.formula.syntax import (
    SLOPES,
    Call,
    Name,
    Negation,
    Node,
    Number,
    Text,
    children,
    is_chain,
    render,
    walk_all,
)
from betahat.support.errors import FormulaError, quoted

ELEMENTWISE = (
    *("log", "log2", "log10", "log1p", "exp", "sqrt", "abs"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
SHIFTS = ("lag", "lead", "diff")
CONTRASTS = ("contr.treatment", "contr.sum", "contr.helmert", "contr.poly")

#: Each function's settings, in the order in which they may follow its first argument.
_SETTINGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(ELEMENTWISE, ()),
    "I": (),
    "offset": (),
    "center": ("center",),
    "scale": ("center", "scale"),
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "intercept", "bounds"),
    "ns": ("df", "knots", "intercept", "bounds"),
    "C": ("contrast", "ref"),
    **dict.fromkeys(SHIFTS, ("periods",)),
}
_SYNONYMS = {"factor": "C", "as.factor": "C", "i": "C", "ln": "log"}
_SPELLINGS = {"Boundary.knots": "bounds", "contr": "contrast", "reference": "ref"}
_TRUTHS = {"True": True, "TRUE": True, "False": False, "FALSE": False}


def function_of(node: Node) -> str | None:
    """The function that a node calls, under its one canonical name."""
    if not isinstance(node, Call):
        return None
    bare = node.function.removeprefix("np.").replace("arc", "a", 1)
    return bare if bare in ELEMENTWISE else _SYNONYMS.get(node.function, node.function)


def is_indicator(node: Node) -> bool:
    """i() is a factor that leaves out its references, and no other level, whatever else is in the model."""
    return isinstance(node, Call) and node.function == "i"


def settings(call: Call) -> dict[str, Any]:
    """The constants after the first argument, by name."""
    function = str(function_of(call))
    if function == SLOPES:
        raise FormulaError(f"{render(call)} gives each level a slope, which belongs after a bar, like y ~ x | id[t].")
    if function not in _SETTINGS:
        hint = function_hint(call.function, [*_SETTINGS, *_SYNONYMS])
        raise FormulaError(f"A formula cannot call {quoted(call.function)}. {hint}")
    if is_indicator(call):
        return _indicator_settings(call)
    allowed = _SETTINGS[function]
    takes = "one column or expression" + (f", then {', '.join(allowed)}" if allowed else "")
    given = [
        *zip(allowed, call.arguments[1:], strict=False),
        *((_SPELLINGS.get(k, k), v) for k, v in call.keywords),
    ]
    named = dict(given)
    if not 1 <= len(call.arguments) <= len(allowed) + 1 or len(named) < len(given) or named.keys() - set(allowed):
        raise FormulaError(f"Cannot read {render(call)}: {call.function} takes {takes}.")
    return {key: _constant(value, call) for key, value in named.items()}


def _indicator_settings(call: Call) -> dict[str, Any]:
    if len(call.arguments) != 1 or [key for key, _ in call.keywords] not in ([], ["ref"]):
        raise FormulaError(
            f"Cannot read {render(call)}: i is a term of its own, and takes a factor, perhaps a column to multiply "
            "it by, and ref=, like i(year, treated, ref=2010)."
        )
    return {key: _constant(value, call) for key, value in call.keywords}


def _constant(node: Node, call: Call) -> Any:
    match node:
        case Number():
            return int(node.text) if node.text.isdigit() and len(node.text) < 300 else node.value
        case Negation(Number() as number):
            return -_constant(number, call)
        case Text(value):
            return value
        case Name(text) if text in _TRUTHS or text in CONTRASTS:
            return _TRUTHS.get(text, text)
        case Call("c", items, ()):
            return tuple(_constant(item, call) for item in items)
    raise FormulaError(
        f"In {render(call)}, {render(node)} must be a number, quoted text, True, False, a list like [1, 2], "
        f"or one of {', '.join(CONTRASTS)}."
    )


def operands(node: Node) -> tuple[Node, ...]:
    """The children that are computed from the data, which a function's settings are not."""
    if is_chain(node, "in"):
        return children(node)[:1]
    return node.arguments[:1] if isinstance(node, Call) and node.function not in ("cbind", SLOPES) else children(node)


def columns_in(*nodes: Node, inside: Callable[[Node], tuple[Node, ...]] = operands) -> list[str]:
    return list(dict.fromkeys([part.text for part in walk_all(nodes, inside) if isinstance(part, Name)]))


def measured_columns(*nodes: Node) -> list[str]:
    """The columns that are used other than as the whole argument of C()."""

    def inside(node: Node) -> tuple[Node, ...]:
        return tuple(part for part in operands(node) if not (function_of(node) == "C" and isinstance(part, Name)))

    return columns_in(*nodes, inside=inside)
