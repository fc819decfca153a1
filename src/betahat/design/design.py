"""A formula bound to the kinds of its columns: turns any batch into a chunk of numbers and factor codes."""

import math
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any, cast

import numpy as np

from betahat.algebra.bundle import Bundle
from betahat.algebra.chunk import Chunk, Feed, feed
from betahat.algebra.moments import Block, Layout, Levels
from betahat.design.bases import STATEFUL, Basis, basis_of
from betahat.design.choosing import chosen, only_chosen
from betahat.design.expressions import Evaluator, State, not_numeric, numbers_of
from betahat.design.presence import Presence, clear_absent
from betahat.design.roles import ROW_OPTIONS, Roles
from betahat.design.values import NO_SHARE, Value, input_error
from betahat.formula.functions import columns_in, function_of, is_indicator, measured_columns, operands
from betahat.formula.lags import shifts_in
from betahat.formula.syntax import Call, Name, Node, Shifted, render, walk_all
from betahat.formula.terms import Formula, Term, render_right
from betahat.kernels import tile
from betahat.kernels.double import Doubles
from betahat.sources.base import Batch, Kind, Labels
from betahat.support.arrays import Array, Codes, Floats, Mask
from betahat.support.errors import LimitError, quoted
from betahat.support.lazy import lazy
from betahat.support.limits import MAX_COLUMNS

#: A numeric column is a product of variables' columns.
Product = tuple[tuple[Node, int], ...]

#: With more sets of factors than this, a bundle costs less than a table for each pair of them.
_MOST_BLOCKS = 24
#: Up to this many levels, or cells of crossed factors, it costs less to keep those without rows than to find them.
_FEW_LEVELS, _FEW_CELLS = 64, 512
_NOISE = {dtype: (-input_error(dtype), 0.0, NO_SHARE) for dtype in tile.FORMATS}


def columns_used(formula: Formula, roles: Roles) -> tuple[str, ...]:
    variables = [variable for term in (*formula.terms, *formula.absorbed) for variable in term]
    variables += formula.trend_variables
    return tuple(dict.fromkeys([*columns_in(*formula.responses, *variables, *formula.offsets), *roles.columns]))


def shifts_used(formula: Formula, roles: Roles) -> tuple[Shifted, ...]:
    """Those of the columns used that are lags or leads of the data's own."""
    variables = (variable for term in (*formula.terms, *formula.absorbed) for variable in term)
    others = *formula.offsets, *roles.nodes(*ROW_OPTIONS), *map(Name, roles.required)
    return shifts_in(*formula.responses, *variables, *others)


def label(variable: Node) -> str:
    if isinstance(variable, Call) and is_indicator(variable) and not variable.written:
        variable = variable.arguments[0]
    return variable.text if isinstance(variable, Name) else render(variable)


class Design:
    def __init__(self, formula: Formula, roles: Roles, kinds: Sequence[Kind]) -> None:
        """`kinds` are those of `columns_used`."""
        self.formula, self.roles = formula, roles
        self.names = columns_used(formula, roles)
        self.kinds = dict(zip(self.names, kinds, strict=True))
        self.state: State = {}
        self._outside: Callable[[Batch], Mask] | None = None
        self.variables = list(dict.fromkeys(variable for term in formula.terms for variable in term))
        self.offsets = (*formula.offsets, *roles.nodes("offset"))
        self.weighing, self.where = roles.nodes("weights", "freq"), roles.node("where")
        self.bases: dict[Call, Basis] = {
            part: basis_of(part)
            for part in walk_all((*formula.responses, *self.variables, *self.offsets), operands)
            if isinstance(part, Call) and function_of(part) in STATEFUL
        }
        self.factors = [variable for variable in self.variables if self._is_factor(variable)]
        self.factor_numbers = {factor: number for number, factor in enumerate(self.factors)}
        self.fully_coded = _fully_coded(formula, self.factor_numbers)
        absorbed = [variable for term in formula.absorbed for variable in term] + formula.trend_variables
        self._level_columns = columns_in(*(variable for term in formula.absorbed for variable in term))
        self._trend_columns = columns_in(*formula.trend_variables)
        self.predictors = tuple(columns_in(*self.variables, *absorbed, *self.offsets))
        computed = (*formula.responses, *self.variables, *self.offsets)
        #: The columns that are not known from the formula alone to be mere categories.
        self.measured = set(measured_columns(*computed, *formula.trend_variables, *roles.nodes(*ROW_OPTIONS)))
        self._presence = Presence.of(*computed, *absorbed, *self.weighing)
        self._lay_out()

    @lazy
    def shifts(self) -> tuple[Shifted, ...]:
        return shifts_used(self.formula, self.roles)

    @lazy
    def plain_responses(self) -> tuple[str, ...]:
        """Their columns, if all the responses are read straight from the data; otherwise none."""
        names = tuple([step for step in self._response_plan if isinstance(step, str)])
        return names if len(names) == len(self._response_plan) else ()

    @property
    def needed(self) -> Sequence[str]:
        """The columns in which a missing value can drop a row that where= has chosen."""
        return self.names if self.where is None else columns_used(self.formula, replace(self.roles, where=None))

    def _is_factor(self, variable: Node) -> bool:
        return function_of(variable) == "C" or (isinstance(variable, Name) and self.kinds[variable.text] == "label")

    def width_of(self, variable: Node) -> int:
        return self.bases[variable].width if isinstance(variable, Call) and variable in self.bases else 1

    def factors_of(self, term: Term) -> tuple[int, ...]:
        return tuple([self.factor_numbers[variable] for variable in term if variable in self.factor_numbers])

    def _lay_out(self) -> None:
        numbers: dict[Product, int] = {(): 0}
        blocks: dict[tuple[int, ...], dict[int, None]] = {(): {}}
        #: Each term's numeric columns, with the last variable changing fastest.
        self.term_columns: dict[Term, list[int]] = {}
        for term in self.formula.terms:
            numeric = [variable for variable in term if variable not in self.factor_numbers]
            if len(numbers) + math.prod(map(self.width_of, numeric)) > MAX_COLUMNS + 1:
                raise LimitError(f"The model has more than {MAX_COLUMNS:,} columns, which is the limit. Use fewer.")
            products = product(*([(variable, k) for k in range(self.width_of(variable))] for variable in numeric))
            columns = self.term_columns[term] = [numbers.setdefault(each, len(numbers)) for each in products]
            blocks.setdefault(self.factors_of(term), {0: None}).update(dict.fromkeys(columns))
        self.products = list(numbers)[1:]
        blocks[()] = dict.fromkeys(range(len(numbers) + len(self.formula.responses)))
        self.layout = _layout(
            [Block(factors, tuple(columns)) for factors, columns in blocks.items()], len(self.factors)
        )
        self._crossed = any(len(factors) > 1 for factors in blocks)
        #: For each term: its numeric columns, its factors, and how many levels each of them leaves out.
        self._shapes = {
            term: (
                len(columns),
                self.factors_of(term),
                [(term, v) not in self.fully_coded for v in term if v in self.factor_numbers],
            )
            for term, columns in self.term_columns.items()
        }
        # A column that is read straight from the data is known by its name.
        self._plan = tuple(map(self._direct, self.products))
        self._all_direct = all(isinstance(step, str) for step in self._plan)
        responses = [((response, 0),) for response in self.formula.responses]
        self._response_plan = tuple(responses if self.offsets else map(self._direct, responses))
        computed = sum(not isinstance(step, str) for step in (*self._plan, *self._response_plan))
        copied = bool(computed or self.factors or self.weighing)
        budget = (2**20 if copied else 2**21) // (len(blocks[()]) + 3 * computed)
        #: Enough to hide the cost of Python, few enough that what is copied stays small.
        self.batch_rows = max(budget, 4096)

    def _direct(self, column: Product) -> str | Product:
        (variable, _), *others = column
        direct = isinstance(variable, Name) and not others and self.kinds[variable.text] == "number"
        return variable.text if direct and isinstance(variable, Name) else column

    def with_state(self, state: State) -> "Design":
        design = copy(self)
        design.state = state
        return design

    def without(self, outside: Callable[[Batch], Mask]) -> "Design":
        """Leaving out these rows too, although nothing is wrong with their values."""
        design = copy(self)
        design._outside = outside
        return design

    def with_roles(self, roles: Roles, kinds: Sequence[Kind]) -> "Design":
        """With other required columns."""
        design = copy(self)
        design.roles, design.names = roles, columns_used(self.formula, roles)
        design.kinds = dict(zip(design.names, kinds, strict=True))
        return design

    def with_responses(self, responses: tuple[Node, ...]) -> "Design":
        """The same model for some of its responses."""
        sides = " + ".join(map(render, responses)), render_right(self.formula)
        return self._derived(replace(self.formula, text=" ~ ".join(sides), responses=responses), self.roles)

    def only(self, variable: Node) -> "Design":
        """The model with this as its one variable, to explain what is wrong with it."""
        return self._derived(Formula(self.formula.text, (variable,), ((),)), Roles())

    def only_rows(self) -> "Design":
        """A model of nothing, which uses the same rows."""
        roles = replace(self.roles, offset=None, required=(*self._presence.complete, *self.roles.required))
        design = self._derived(Formula(self.formula.text, (), ((),)), roles)
        design.names, design.kinds, design._presence = self.names, self.kinds, self._presence
        return design

    def without_terms(self) -> "Design":
        """The responses on a constant."""
        return self._derived(replace(self.formula, terms=((),)), self.roles)

    @property
    def plain_columns(self) -> tuple[str, ...]:
        """The numeric columns by name, if there is nothing to compute for them and no other reason to skip a row."""
        names = () if self.factors or self._outside else self._plan
        return cast(tuple[str, ...], names) if self._all_direct else ()

    def _derived(self, formula: Formula, roles: Roles) -> "Design":
        return Design(formula, roles, [self.kinds[name] for name in columns_used(formula, roles)]).with_state(
            self.state
        )

    def chunk(self, batch: Batch, *, responses: bool = True, weighted: bool = True) -> Chunk:
        """The batch with its own levels. Without `responses`, only the predictors' columns are read."""
        keep = self._chosen(batch) if responses else np.ones(batch.length, bool)
        evaluator = Evaluator(self.as_chosen(batch) if responses else batch, self.state)
        columns = self._feeds(self._plan, evaluator, batch, keep)
        if not responses:
            columns.append(feed(np.broadcast_to(0.0, (batch.length, len(self._response_plan)))))
        elif self.offsets:
            offset = self.offset(evaluator)
            columns += [_feed_of(evaluator.value(each) - offset, response=True) for each in self.formula.responses]
        else:
            columns += self._feeds(self._response_plan, evaluator, batch, keep)
        if self._outside:
            keep &= ~self._outside(batch)
        chunk = Chunk(self.layout, columns, keep)
        if self.factors:
            chunk.codes, chunk.levels = zip(*self._coded_factors(evaluator, keep), strict=True)
        if not responses:
            return chunk
        for name in (*self.roles.required, *self._trend_columns):
            # A row without an absorbed level is left out where those are looked up, and text is slow to read again.
            if name not in self._level_columns:
                clear_absent(keep, batch[name])
        self._presence.clear_undecided(keep, evaluator, batch)
        if self.weighing and not weighted:
            for node in self.weighing:
                keep &= ~np.isnan(numbers_of(node, batch))
        elif self.weighing:
            weights, freq = self.weights(batch)
            if weights is not None and freq is not None:
                chunk.weights = feed(Doubles(weights) * np.maximum(freq, 0))
            else:
                chunk.weights = feed(np.asarray(freq if weights is None else weights))
        return chunk

    def _chosen(self, batch: Batch) -> Mask:
        """A new mask of the rows that where= chooses."""
        if self.where is not None:
            return chosen(self.where, batch).copy()
        keep = np.empty(batch.length, bool)
        keep.fill(True)
        return keep

    def as_chosen(self, batch: Batch) -> Batch:
        """With every value missing in the rows that where= leaves out."""
        return batch if self.where is None else only_chosen(batch, chosen(self.where, batch))

    def _coded_factors(self, evaluator: Evaluator, keep: Mask) -> list[tuple[Codes, Levels]]:
        factors = [evaluator.labels(node) for node in self.factors]
        if self.layout.bundled:
            # The first level of a batch is then most often that of the others, and of the model.
            return [_in_order(*_coded(labels, keep, 0)) for labels in factors]
        many_cells = self._crossed and math.prod([len(labels.levels) for labels in factors]) > _FEW_CELLS
        return [_coded(labels, keep, 0 if many_cells else _FEW_LEVELS) for labels in factors]

    def offset(self, evaluator: Evaluator) -> Value:
        return reduce(Value.__add__, map(evaluator.value, self.offsets))

    def known_part(self, batch: Batch) -> Floats | None:
        """What a fitted value holds besides Xβ."""
        return self.offset(Evaluator(batch, self.state)).number.hi if self.offsets else None

    def outside(self, batch: Batch) -> Mask | None:
        """Rows that are left out although nothing is wrong with their values."""
        return self._outside(batch) if self._outside else None

    def weights(self, batch: Batch) -> tuple[Floats | None, Floats | None]:
        """The weights and the frequencies."""
        weights, freq = (
            None if node is None else self.numbers(node, batch) for node in map(self.roles.node, ("weights", "freq"))
        )
        return weights, freq

    def numbers(self, node: Node, batch: Batch) -> Floats:
        """A row option's values, which are NaN in the rows that where= leaves out."""
        values = numbers_of(node, batch)
        return values if self.where is None else np.where(chosen(self.where, batch), values, np.nan)

    def present(self, batch: Batch) -> Mask:
        """The rows that the fit will use, found without computing any term but a condition."""
        keep = self._chosen(batch)
        for name in (*self._presence.complete, *self.roles.required):
            clear_absent(keep, batch[name])
        self._presence.clear_undecided(keep, Evaluator(batch, self.state), batch)
        for values in self.weights(batch):
            if values is not None:
                keep &= values > 0
        return keep & ~self._outside(batch) if self._outside else keep

    def _feeds(self, plan: tuple[Any, ...], evaluator: Evaluator, batch: Batch, keep: Mask) -> list[Feed]:
        matrix = batch.matrix(plan)
        if matrix is not None and (noise := _NOISE.get(matrix.dtype)):
            return [(matrix, None, noise)]
        return [self._feed(step, evaluator, batch, keep) for step in plan]

    def _feed(self, step: str | Product, evaluator: Evaluator, batch: Batch, keep: Mask) -> Feed:
        if not isinstance(step, str):
            with np.errstate(all="ignore"):
                value = evaluator.product(step)
                return _feed_of(value, response=step in self._response_plan)
        column = batch[step]
        if isinstance(column, Labels):
            raise not_numeric(step, column)
        noise = _NOISE.get(column.values.dtype)
        if noise is None or column.low is not None:
            return _feed_of(evaluator.value(Name(step)))
        if column.missing is not None:
            keep &= ~column.missing
        return column.values, None, noise

    def refuse_too_wide(self, levels: Sequence[Levels]) -> None:
        sizes = [len(each.values) for each in levels]
        widths = {
            term: count * math.prod([max(sizes[f] - less, 0) for f, less in zip(factors, left_out, strict=True)])
            for term, (count, factors, left_out) in self._shapes.items()
        }
        if (total := sum(widths.values())) <= MAX_COLUMNS:
            return
        widest = max(widths, key=widths.__getitem__)
        if 2 * widths[widest] < total:
            raise LimitError(
                f"The model's {len(widths):,} terms need at least {total:,} columns, and a model may have "
                f"{MAX_COLUMNS:,}. Use fewer terms, or cross fewer factors."
            )
        others = f", the whole model {total:,}" if widths[widest] <= MAX_COLUMNS else ""
        raise LimitError(
            f"{quoted(':'.join(map(label, widest)))} needs at least {widths[widest]:,} columns{others}, and a model "
            f"may have {MAX_COLUMNS:,}. If it is an id, leave it out, or absorb it: y ~ x | id."
        )


def _layout(blocks: list[Block], factor_count: int) -> Layout:
    if len(blocks) <= _MOST_BLOCKS:
        return Layout(tuple(blocks))
    bundle = Bundle(tuple((block.factors, block.columns) for block in blocks[1:]), factor_count)
    columns = sorted({column for block in blocks[1:] for column in block.columns})
    return Layout((blocks[0], Block((), tuple(columns), bundle)))


def _fully_coded(formula: Formula, factors: Collection[Node]) -> set[tuple[Term, Node]]:
    """R's rule: a factor keeps every level in a term whose other variables are in no earlier term together."""
    full: set[tuple[Term, Node]] = set()
    needs_constant = not formula.intercept
    earlier: set[frozenset[Node]] = {frozenset()}
    partial = {factor for factor in factors if isinstance(factor, Call) and is_indicator(factor) and factor.keywords}
    for term in formula.terms if factors else ():
        variables = frozenset(term)
        for variable in (variable for variable in term if variable in factors):
            if variable in partial:
                continue
            others = variables - {variable}
            # A term that lacks some levels holds nothing that is free of their factor.
            is_held = others in earlier or any(others <= before and before & partial <= others for before in earlier)
            if needs_constant or not is_held or (others and is_indicator(variable)):
                full.add((term, variable))
            needs_constant = needs_constant and bool(variables & partial)
        earlier.add(variables)
    return full


def _feed_of(value: Value, *, response: bool = False) -> Feed:
    return *feed(value.number)[:2], value.noise(response=response)


def _in_order(codes: Codes, levels: Levels) -> tuple[Codes, Levels]:
    ordered = levels.in_order([True] * len(levels.values))
    if ordered.values == levels.values:
        return codes, levels
    return np.append(ordered.positions(levels.values), -1).astype(np.int32).take(codes), ordered


def _coded(labels: Labels, keep: Mask, few: int) -> tuple[Codes, Levels]:
    """Unless there are `few` levels, without those that no row has."""
    codes, levels = labels.codes, labels.levels
    if len(codes) and codes.min() < 0:
        keep &= codes >= 0
    declared = tuple(levels.tolist()) if labels.declared else ()
    if len(levels) > few:
        used: Array = np.zeros(len(levels) + 1, bool)
        used[codes] = True
        if not used[:-1].all():
            codes, levels = (
                np.append(np.cumsum(used[:-1], dtype=np.int32) - 1, np.int32(-1))[codes],
                levels[used[:-1]],
            )
    return codes, Levels(tuple(levels.tolist()), declared)
