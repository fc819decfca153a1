"""The model's columns, in R's order, as contrasts of the raw columns; and their names."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cache, lru_cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np

from betahat.algebra.bundle import BundleColumns, Contrast
from betahat.algebra.chunk import EXACT, Chunk, Feed
from betahat.algebra.diagonal import FEW_LEVELS, Bordered
from betahat.algebra.mixing import Mixing
from betahat.algebra.moments import Block, Levels, Moments, level_name
from betahat.algebra.scaling import Scaling
from betahat.algebra.solution import System
from betahat.design.design import Design, label
from betahat.formula.functions import CONTRASTS, is_indicator, settings
from betahat.formula.syntax import Call, Name, Node, backticked, render
from betahat.formula.terms import Term
from betahat.kernels.double import Doubles, stacked
from betahat.support.arrays import Floats, Integers, frozen
from betahat.support.classes import record
from betahat.support.errors import DataError, FormulaError, quoted, suggestion
from betahat.support.lazy import lazy

#: Part of a `Mixing`: new columns, old ones and factors.
_Entries = tuple[Integers, Integers, Floats]


@record(frozen=True)
class _Axis:
    """One variable of a term: the levels or columns that it takes, and how it mixes them."""

    picks: Sequence[int]
    suffixes: Sequence[str]
    matrix: Floats | None = None

    def __post_init__(self) -> None:
        if self.matrix is not None:
            frozen(self.matrix)


@record(frozen=True)
class CodedTerm:
    term: Term
    #: Its place among the model's columns.
    span: slice
    axes: tuple[_Axis, ...]
    #: The numeric column in each of its model columns.
    numeric: Integers

    @property
    def name(self) -> str:
        return ":".join(map(label, self.term)) or "Intercept"


class Coding:
    """`terms` may be some of the design's, in any order."""

    def __init__(
        self,
        design: Design,
        levels: Sequence[Levels],
        terms: Sequence[Term] | None = None,
    ) -> None:
        self.design, self.levels = design, levels
        self._sizes = [len(each.values) for each in levels]
        self._starts = design.layout.starts(self._sizes)
        self._full = design.fully_coded
        self.terms: list[CodedTerm] = []
        self.width = 0
        for term in design.formula.terms if terms is None else terms:
            self.terms.append(self._coded(term))
            self.width = self.terms[-1].span.stop
        responses = np.arange(len(design.products) + 1, self._starts[1])
        #: The numeric column in each model column, then the responses.
        self.numeric = frozen(np.concatenate([*(each.numeric for each in self.terms), responses]))
        self._mixing = self._from_raw(responses)
        self._find_anchors()

    def recoded(self, terms: Sequence[Term]) -> "Coding":
        """Another model of the same moments."""
        return Coding(self.design, self.levels, terms)

    def for_responses(self, design: Design) -> "Coding":
        """For a design that differs only in its responses, of which it has as many."""
        other = copy(self)
        other.design = design
        return other

    def _axis(self, variable: Node, term: Term) -> _Axis:
        if variable not in self.design.factor_numbers:
            width = self.design.width_of(variable)
            return _Axis(range(width), [f"[{k + 1}]" for k in range(width)] if width > 1 else [""])
        values = self.levels[self.design.factor_numbers[variable]].values
        return _factor_axis(variable, values, (term, variable) in self._full)

    def _coded(self, term: Term) -> CodedTerm:
        numeric = np.array(self.design.term_columns[term])
        axes = tuple(self._axis(variable, term) for variable in term)
        if len(numeric) == 1:
            numeric = numeric.repeat(math.prod([len(axis.suffixes) for axis in axes]))
        else:
            widths = [self.design.width_of(variable) for variable in term]
            # As in R, the first variable changes fastest.
            numeric = np.broadcast_to(numeric.reshape(widths), [len(axis.suffixes) for axis in axes]).ravel("F")
        return CodedTerm(term, slice(self.width, self.width + len(numeric)), axes, frozen(numeric))

    def _from_raw(self, responses: Integers) -> Mixing:
        """To the model's columns and the responses."""
        new, old, factors = zip(*map(self._term_from_raw, self.terms), _selection(responses), strict=True)
        starts = [*(coded.span.start for coded in self.terms), self.width]
        placed = np.concatenate([columns + start for columns, start in zip(new, starts, strict=True)])
        return Mixing(placed, np.concatenate(old), np.concatenate(factors), (len(self.numeric), self._starts[-1]))

    def _term_from_raw(self, coded: CodedTerm) -> _Entries:
        design, factors, axes = self.design, self.design.factors_of(coded.term), coded.axes
        if not factors:
            return _selection(coded.numeric)
        if design.layout.bundled:
            number, bundle = design.layout.bundled
            mixing = self._term_from_bundle(coded, bundle.on(self._sizes))
            return mixing.new, self._starts[number] + mixing.old, mixing.factors
        number, block = next(item for item in enumerate(design.layout.blocks) if item[1].factors == factors)
        cell, column = np.zeros((2, *(len(axis.picks) for axis in axes)), np.int64)
        for variable, picks in zip(coded.term, np.ix_(*(np.array(a.picks, np.int64) for a in axes)), strict=True):
            if variable in design.factor_numbers:
                cell = cell * self._sizes[design.factor_numbers[variable]] + picks
            else:
                column = column * design.width_of(variable) + picks
        places = np.array([block.columns.index(each) for each in design.term_columns[coded.term]])
        raw = (self._starts[number] + cell * len(block.columns) + places[column]).ravel("F")
        if all(axis.matrix is None for axis in axes):
            return _selection(raw)
        parts: list[Any] = [np.eye(len(a.picks)) if a.matrix is None else a.matrix for a in reversed(axes)]
        matrix = reduce(np.kron, parts).T
        new, old = np.nonzero(matrix)
        return new, raw[old], matrix[new, old]

    def _term_from_bundle(self, coded: CodedTerm, columns: BundleColumns) -> Mixing:
        contrasts: list[list[Contrast]] = []
        for variable, axis in zip(coded.term, coded.axes, strict=True):
            factor = self.design.factor_numbers.get(variable)
            if factor is None:
                contrasts.append([[((), 1.0)]] * len(axis.picks))
            elif axis.matrix is None:
                contrasts.append([columns.indicator(factor, level) for level in axis.picks])
            else:
                contrasts.append([columns.contrast(factor, values) for values in axis.matrix.T.tolist()])
        return columns.mixing(zip(product(*reversed(contrasts)), coded.numeric.tolist(), strict=True))

    def _find_anchors(self) -> None:
        """A column may stay shifted if what the shift adds to it is a sum of earlier columns."""
        constant: Sequence[int] = ()
        pure: dict[tuple[tuple[Node, bool], ...], CodedTerm] = {}
        pairs: list[tuple[int, int]] = []
        self._may_shift = np.ones(self._starts[1], bool)
        for coded in self.terms:
            factors = [variable for variable in coded.term if variable in self.design.factor_numbers]
            key = tuple((variable, (coded.term, variable) in self._full) for variable in factors)
            places = range(coded.span.start, coded.span.stop)
            if len(factors) == len(coded.term):
                pure[key] = coded
                constant = constant or (places if all(full for _, full in key) else ())
            elif not factors and constant:
                pairs += product(places, constant)
            elif factors and key in pure and len(self.design.term_columns[coded.term]) == 1:
                pairs += zip(places, range(pure[key].span.start, pure[key].span.stop), strict=True)
            else:
                self._may_shift[coded.numeric] = False
        of_responses = np.empty((len(self.numeric) - self.width, len(constant), 2), np.int64)
        of_responses[..., 0], of_responses[..., 1] = np.arange(self.width, len(self.numeric))[:, None], constant
        self._may_shift[self.numeric[self.width :]] = bool(constant)
        self._anchors, self._may_shift = (
            frozen(np.append(np.array(pairs, np.int64), of_responses)),
            frozen(self._may_shift),
        )
        self._all_anchored = bool(self._may_shift.all())

    def system(self, moments: Moments, *, shifted: bool = True) -> System:
        """The cross-products of the model's columns and the responses."""
        if not (shifted and self._all_anchored):
            moments = moments.shifted(moments.shift * (self._may_shift & shifted))
        gram = moments.raw()
        if not self._mixing.changes_nothing:
            gram = (self._folded_mixing if moments.folded_away else self._mixing).of(gram, sums=self._is_bundled)
            gram = self.of_raw(gram, -2)
        return self._system(moments, gram)

    def _system(self, moments: Moments, gram: Doubles) -> System:
        shift, noise, totals = moments.shift, moments.noise, moments.tables[0, 0].hi[..., 0, 0]
        if not self._mixing.changes_nothing:
            shift, noise = shift[..., self.numeric], noise[self.numeric]
        scaling = moments.scaling.picked(self.numeric)
        system = System(gram, self.width, shift, self._anchors, noise, totals, scaling, lambda: self.kinship)
        if moments.layout.bundled:
            # The sums of a first level are those of the whole column less the other levels'.
            system.sizes = np.sqrt(np.abs(moments.squares(self.numeric).hi))
        return system

    def bordered(self, moments: Moments) -> Bordered | None:
        """The same for one fit, if most of the columns are the dummies of one term."""
        if self.width <= FEW_LEVELS or moments.folded_away:
            return None
        coded = max(self.terms, key=lambda each: len(each.numeric))
        count, layout = len(coded.numeric), moments.layout
        if count <= max(FEW_LEVELS, len(self.numeric) / 2) or any(axis.matrix is not None for axis in coded.axes):
            return None
        if (dummies := Block(self.design.factors_of(coded.term), (0,))) not in layout.blocks:
            return None
        block, moments = layout.blocks.index(dummies), moments.shifted(moments.shift * self._may_shift)
        raw = slice(*self._starts[block : block + 2])
        border = self._mixing.without(coded.span, raw).of(self.of_raw(moments.raw(without=block)), 0)
        order = [layout.axes[block, block].index(factor) for factor in dummies.factors]
        weights = moments.tables[block, block][..., 0, 0].map(lambda half: half.transpose(order).ravel())
        diagonal = weights[self._term_from_raw(coded)[1] - raw.start]
        return Bordered(self._system(moments, border), coded.span, diagonal) if diagonal.hi.all() else None

    @lazy
    def kinship(self) -> Integers | None:
        from betahat.design.kinship import kinship_of

        kinship = kinship_of(self.design, self.terms)
        return None if kinship is None else frozen(kinship)

    @property
    def _is_bundled(self) -> bool:
        return self.design.layout.bundled is not None

    @lazy
    def _folded_mixing(self) -> Mixing:
        later_responses = slice(len(self.design.products) + 2, self._starts[1])
        return self._mixing.without(slice(self.width + 1, len(self.numeric)), later_responses)

    def of_raw(self, raw: Doubles, axis: int = -1) -> Doubles:
        """From the raw columns to the model's and the responses, along an axis."""
        return self._mixing.of(raw, axis, sums=self._is_bundled)

    def ignored_references(self) -> list[tuple[CodedTerm, Node]]:
        """The terms that keep a column for every level of a factor, although it names a reference."""
        return [
            (coded, variable)
            for coded in self.terms
            for variable in coded.term
            if (coded.term, variable) in self._full and isinstance(variable, Call) and "ref" in settings(variable)
        ]

    @property
    def intercept_first(self) -> list[int]:
        """The model's columns. Only a column of ones in the user's X puts the intercept anywhere but first."""
        intercept = [coded.span.start for coded in self.terms if not coded.term]
        return [*intercept, *(k for k in range(self.width) if k not in intercept)]

    def columns(self, chunk: Chunk, scaling: Scaling, wanted: Sequence[int]) -> list[Doubles]:
        """Some of the model's columns and responses, written out in working units. Unkept rows hold anything."""
        plain = dict(enumerate(chunk.single_columns(), 1))
        if any(self.numeric[k] == 0 for k in wanted):
            plain[0] = np.broadcast_to(1.0, len(chunk.keep)), None, EXACT
        in_cells = {
            k
            for coded in self.terms
            if self.design.factors_of(coded.term)
            for k in range(coded.span.start, coded.span.stop)
        }
        as_given = {k: plain[self.numeric[k]] for k in wanted if k not in in_cells and not scaling}
        found = {k: Doubles(values, low) for k, (values, low, _) in as_given.items() if values.dtype.kind == "f"}
        if in_cells and self._mixing.selects and not scaling and not chunk.layout.bundled:
            found |= _in_one_cell(chunk, plain, {k: int(self._mixing.old[k]) for k in wanted if k in in_cells})
        if others := [k for k in wanted if k not in found]:
            picks = Doubles((np.array(others)[:, None] == np.arange(len(self.numeric))) * 1.0)
            highs, lows = chunk.combine(self.on_raw(picks), scaling, halves=2)
            found |= {k: Doubles(hi, lo if lo.any() else None) for k, hi, lo in zip(others, highs, lows, strict=True)}
        return [found[k] for k in wanted]

    def on_raw(self, combinations: Doubles) -> Floats:
        """Rows over the model's columns and the responses, as the coefficients that `Chunk.combine` takes."""
        if self._mixing.changes_nothing:
            return stacked(combinations)
        is_folded = combinations.shape[-1] < len(self.numeric)
        return stacked((self._folded_mixing if is_folded else self._mixing).back(combinations))

    @lazy
    def names(self) -> tuple[str, ...]:
        names = self._names(label)
        repeated = {name for name, count in Counter(names).items() if count > 1}
        return tuple(
            b if a in repeated else a
            for a, b in zip(names, self._names(_unmistakable) if repeated else names, strict=True)
        )

    def _names(self, spell: Callable[[Node], str]) -> list[str]:
        names = []
        for coded in self.terms:
            parts = [
                [spell(v) + suffix for suffix in axis.suffixes] for v, axis in zip(coded.term, coded.axes, strict=True)
            ]
            names += [":".join(reversed(pieces)) or "Intercept" for pieces in product(*reversed(parts))]
        return names


def _selection(raw: Integers) -> _Entries:
    return np.arange(len(raw)), raw, np.ones(len(raw))


def _unmistakable(variable: Node) -> str:
    return backticked(variable.text) if isinstance(variable, Name) else render(variable)


def coding_of(design: Design, levels: Sequence[Levels]) -> Coding:
    """The model's own coding. Small fits are mostly overhead, so recent ones are remembered."""
    if not levels:
        return _remembered(design, (), ())
    # By their names too, because the levels 1 and True are equal.
    return _remembered(design, tuple(levels), tuple(str(value) for each in levels for value in each.values[:2]))


@lru_cache(32)
def _remembered(design: Design, levels: tuple[Levels, ...], _: tuple[str, ...]) -> Coding:
    return Coding(design, levels)


def _factor_axis(variable: Node, values: Sequence[Hashable], full: bool) -> _Axis:
    given = settings(variable) if isinstance(variable, Call) else {}
    contrast = given.get("contrast", "contr.treatment")
    if contrast not in CONTRASTS or ("ref" in given and contrast != "contr.treatment"):
        raise FormulaError(f'In {render(variable)}, give either ref="level" or one of {", ".join(CONTRASTS)}.')
    names = list(map(level_name, values))
    chosen = given.get("ref", names[0])
    references = list(map(level_name, chosen if isinstance(chosen, tuple) else [chosen]))
    if not references or (len(references) > 1 and not is_indicator(variable)):
        raise FormulaError(f"In {render(variable)}, ref= takes one level. For several, write i(f, ref=[1, 2]).")
    for reference in references:
        if reference not in names:
            hint = suggestion(reference, names, "levels")
            raise DataError(f"In {render(variable)}, no row that is used has the level {quoted(reference)}. {hint}")
    count, suffixes = len(names), [f"[{name}]" for name in names]
    if full:
        return _Axis(range(count), suffixes)
    if contrast == "contr.treatment" or count == 1 or (is_indicator(variable) and "ref" in given):
        picks = [k for k, name in enumerate(names) if name not in references]
        return _Axis(picks, [suffixes[k] for k in picks])
    if contrast == "contr.sum":
        return _Axis(range(count), suffixes[:-1], np.vstack([np.eye(count - 1), -np.ones(count - 1)]))
    if contrast == "contr.helmert":
        return _Axis(
            range(count),
            suffixes[1:],
            (np.diag(np.arange(count)) - np.triu(np.ones((count, count)), 1))[:, 1:],
        )
    suffixes = ["[.L]", "[.Q]", "[.C]", *(f"[^{degree}]" for degree in range(4, count))]
    return _Axis(range(count), suffixes[: count - 1], _orthogonal_polynomials(count))


def _orthogonal_polynomials(count: int) -> Floats:
    points, basis = np.arange(count) - (count - 1) / 2, np.full((count, count), count**-0.5)
    for k in range(1, count):
        column = points * basis[:, k - 1]
        for _ in range(2):  # Once is not enough to stay orthogonal at high degrees.
            column -= basis[:, :k] @ (basis[:, :k].T @ column)
        basis[:, k] = column / np.linalg.norm(column)
    return basis[:, 1:]


@np.errstate(invalid="ignore")
def _in_one_cell(chunk: Chunk, numeric: dict[int, Feed], places: dict[int, int]) -> dict[int, Doubles]:
    """The raw columns at these places, of those that are a float64 column in one cell and 0 in the others."""
    starts, found = chunk.layout.starts([len(levels.values) for levels in chunk.levels]), {}
    cells_of = cache(chunk.cells)
    for k, place in places.items():
        number = bisect_right(starts, place) - 1
        block = chunk.layout.blocks[number]
        cell, own = divmod(place - starts[number], len(block.columns))
        inside = cells_of(block.factors) == cell
        if not block.columns[own]:
            found[k] = Doubles(inside)
        elif (column := numeric[block.columns[own]])[0].dtype == np.float64:
            found[k] = Doubles(column[0], column[1]).map(partial(np.multiply, inside))
    return found
