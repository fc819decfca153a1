"""What a model reads outside its formula: options such as weights=, each a column or an expression."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from betahat.design.bases import STATEFUL
from betahat.design.order import UNORDERED, Order
from betahat.formula.functions import columns_in, function_of, operands, settings
from betahat.formula.lags import own_columns, with_lags
from betahat.formula.syntax import Call, Chain, Name, Node, Number, is_plain_name, parse_expression, render, walk
from betahat.formula.terms import refuse_ambiguous_names
from betahat.sources.array_options import array_option
from betahat.support.classes import record
from betahat.support.errors import DataError, FormulaError, UsageError, quoted, suggestion

#: The fields of `Roles`, and of a request, that take a column's name, an expression or an array.
ROW_OPTIONS = ("weights", "freq", "offset", "where", "sigma")
_OPERATOR = re.compile(r"[-+*/^()<>=!&|`\[]")
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@record(frozen=True)
class Roles:
    """The columns that a model uses outside its formula."""

    weights: str | None = None
    freq: str | None = None
    offset: str | None = None
    #: Columns that must not be missing, such as clusters.
    required: tuple[str, ...] = ()
    missing: str = "drop"
    #: Whether to "drop" or "keep" rows that are alone in a level of an absorbed factor.
    singletons: str = "drop"
    where: str | None = None
    #: Those of the row options that are expressions, since the fitted data had no column of that name.
    expressions: tuple[str, ...] = ()
    #: Its columns are among the required ones.
    order: Order = UNORDERED
    #: Known standard deviations, which give the weights.
    sigma: str | None = None

    def node(self, option: str) -> Node | None:
        """What a row option computes; None if it was not given."""
        if option == "weights" and (sigma := self.node("sigma")):
            # With its sign, so that a negative one is not taken for a positive one.
            return Chain((Number("1"), sigma, Call("abs", (sigma,))), ("/", "/"))
        text: str | None = getattr(self, option)
        if text is None:
            return None
        return expression_of(text) if option in self.expressions else Name(text)

    def nodes(self, *options: str) -> list[Node]:
        return [node for node in map(self.node, options) if node is not None]

    @property
    def columns(self) -> list[str]:
        return [*columns_in(*self.nodes(*ROW_OPTIONS)), *self.required]

    @property
    def texts(self) -> dict[str, str]:
        """The row options that were given, other than as arrays."""
        given = {option: getattr(self, option) for option in ROW_OPTIONS}
        return {option: text for option, text in given.items() if text is not None and not array_option(text)}

    def refuse_array_for_expression(self, option: str) -> None:
        if option in self.expressions:
            raise UsageError(
                f"The fit computes {option}= from the data, as {quoted(getattr(self, option))}. Leave it out here."
            )

    def among(self, names: Sequence[str]) -> "Roles":
        """For data with these columns."""
        found = tuple(option for option, text in self.texts.items() if node_among(option, text, names) != Name(text))
        return replace(self, expressions=found) if found else self


@lru_cache(64)
def expression_of(text: str) -> Node:
    node = with_lags(parse_expression(text))
    for part in walk(node, operands):
        if isinstance(part, Call):
            settings(part)
            if function_of(part) in STATEFUL:
                raise FormulaError(f"{render(part)} can be used only in the formula. Write it as arithmetic here.")
    return node


def possible_columns(texts: Iterable[str]) -> list[str]:
    """The columns that these may need, before the data's names are known."""
    return list(dict.fromkeys(name for text in texts for name in (text, *_columns_if_expression(text))))


def _columns_if_expression(text: str) -> Collection[str]:
    try:
        return () if is_plain_name(text) else own_columns(expression_of(text))
    except FormulaError:
        return ()


def node_among(option: str, text: str, names: Sequence[str]) -> Node:
    """The column with this name, or else the expression."""
    if option == "sigma" and text not in names and _NUMBER.fullmatch(text):
        return expression_of(text)
    if text in names or array_option(text) or not _OPERATOR.search(text):
        return Name(text)
    try:
        node = expression_of(text)
        if not columns_in(node):
            raise FormulaError("It uses no column.")
    except FormulaError as error:
        hint = suggestion(text, names, "columns")
        raise DataError(
            f"{option}= is not an expression, and the data have no column {quoted(text)}. {error} {hint}".strip()
        ) from None
    refuse_ambiguous_names(text, names)
    _refuse_unquoted_text(node, names)
    return node


def _refuse_unquoted_text(node: Node, names: Sequence[str]) -> None:
    for part in walk(node, operands):
        match part:
            case Chain((_, Name(word) as right), ("==" | "!=",)) if type(right) is Name and word not in names:
                is_truth = word.lower() in ("true", "false")
                remedy = "True is 1 and false is 0." if is_truth else f"Text goes in quotes, like {quoted(word)}."
                hint = suggestion(word, names, "columns")
                raise DataError(f"The data have no column {quoted(word)}, in {render(part)}. {remedy} {hint}".strip())
