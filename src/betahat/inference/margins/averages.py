"""The model's columns, or their derivatives, averaged over the data or over a grid, for each row of a table.

A term is a product. Its variables that depend on set columns alone come out of the average, so a hundred levels cost
no more of a pass than one does; and a grid is only ever as large as the factors of one term.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from betahat.covariance.covariance import Covariance
from betahat.design.coding import CodedTerm
from betahat.design.derivatives import smooth_columns
from betahat.formula.functions import columns_in
from betahat.formula.syntax import Name
from betahat.inference.combinations import Combinations, Judged, judged
from betahat.inference.estimates import Estimates
from betahat.inference.margins.row_sums import Part, Summation, SummedRows, Variables, is_factor, side_by_side
from betahat.inference.margins.settings import Setting, order_of
from betahat.kernels.double import Doubles
from betahat.model.model import Model
from betahat.sources.base import Batch
from betahat.sources.selection import taken
from betahat.support.arrays import Array, Floats, Integers
from betahat.support.classes import record
from betahat.support.limits import refuse_to_hold


@record(frozen=True)
class Averaged:
    #: The columns that say which row is which.
    keys: dict[str, Array]
    combinations: Combinations
    #: In the coordinates of the combinations' directions.
    covariance: Covariance
    #: Whether that may leave out the noise of an absorbed effect without showing so.
    may_miss_noise: bool = False
    #: With absorbed effects: how far each row reaches along what the fit leaves open, in multiples of rounding.
    unfixed: Floats | None = None

    def judged(self, model: Model, rows: Integers, less: Integers | None = None) -> Judged:
        """These rows, or their differences from others."""
        chosen = self.combinations[rows] if less is None else self.combinations[rows] - self.combinations[less]
        if self.unfixed is not None:
            unfixed = self.unfixed[rows] if less is None else self.unfixed[rows] - self.unfixed[less]
            chosen = replace(chosen, values=chosen.values + np.where((np.abs(unfixed) > 1).any(1), np.nan, 0.0))
        each = judged(model, self.covariance, chosen)
        return each._replace(test_df=each.test_df * np.nan) if self.may_miss_noise else each


def crossed(settings: Mapping[str, Setting], copies: int = 1) -> tuple[dict[str, Integers], Batch]:
    """Every combination, with the last column changing fastest: which value each row has, and the rows."""
    length = copies * math.prod(map(len, settings.values()))
    refuse_to_hold(length * 16, "This grid", "Ask for fewer columns or values at once.")
    picks, repeats = {}, length // copies
    for name, setting in settings.items():
        repeats //= len(setting)
        picks[name] = np.arange(length) // repeats % len(setting)
    return picks, Batch(0, length, lambda name: taken(settings[name].column, picks[name]))


def products_of(variables: Sequence[Any], along: str | None) -> list[tuple[Part, ...]]:
    """What must be added up: one product, or those of the product rule."""
    if along is None:
        return [tuple(map(Part, variables))]
    return [
        tuple(Part(each, along if each is varying else None) for each in variables)
        for varying in variables
        if along in smooth_columns(varying)
    ]


class Averaging:
    """The table has a row for each group of the data, and within it for each combination of the settings."""

    def __init__(self, fit: Estimates, settings: Mapping[str, Setting], along: str | None = None) -> None:
        """With `along`, it is of the derivatives with respect to that column."""
        self._fit, self._coding, self._settings = fit, fit.model.coding, settings
        self._terms = [(coded, products_of(coded.term, along)) for coded in self._coding.terms]
        self._offsets = [parts for offset in fit.model.design.offsets for parts in products_of((offset,), along)]
        products = [*(parts for _, each in self._terms for parts in each), *self._offsets]
        self.pieces = list(dict.fromkeys(piece for parts in products for piece in self._pieces(parts)))
        self.values = {name: setting.column for name, setting in settings.items()}

    def _is_set(self, part: Part) -> bool:
        is_one = part.along is not None and isinstance(part.variable, Name)
        return is_one or self._settings.keys() >= set(columns_in(part.variable))

    def _pieces(self, parts: Sequence[Part]) -> list[SummedRows]:
        """What is left to average: once for each combination of the set columns that are still in it."""
        rest = tuple(part for part in parts if not self._is_set(part))
        held = [name for name in columns_in(*(part.variable for part in rest)) if name in self._settings]
        choices = product(*([(name, k) for k in range(len(self._settings[name]))] for name in held))
        return [SummedRows(rest, choice) for choice in choices] if rest else []

    def over_data(self, by: Sequence[str] = ()) -> Averaged:
        if not (by or self.pieces):
            return self.table({})
        sums = Summation(self._coding, self.pieces, self.values, by).over_data(self._fit)
        averages = sums.averages(self._coding, self.pieces)
        if sums.keys is None:
            return self.table(averages)
        order = order_of(self._fit, by, sums)
        groups = dict(zip(by, sums.keys[order].columns, strict=True))
        return self.table({piece: each[order] for piece, each in averages.items()}, groups)

    def over_grid(self, levels: Mapping[str, Setting]) -> Averaged:
        """`levels` has every column that is not set, and each of its values counts equally."""
        averages: dict[SummedRows, Doubles] = {}
        for piece in self.pieces:
            names = columns_in(*(part.variable for part in piece.parts))
            grid = crossed({name: levels[name] for name in names if name in levels})[1]
            averages |= Summation(self._coding, [piece], self.values).of_batch(grid).averages(self._coding, [piece])
        return self.table(averages)

    def table(self, averages: Mapping[SummedRows, Doubles], groups: Mapping[str, Array] | None = None) -> Averaged:
        count = len(next(iter(groups.values()))) if groups else 1
        each = math.prod(map(len, self._settings.values()))
        refuse_to_hold(8 * count * each * (self._coding.width + 1), "This table", "Ask for fewer rows at once.")
        picks, batch = crossed(self._settings, count)
        rows = _TableRows(Variables(self._coding, batch), picks, np.arange(batch.length) // each, averages)
        matrix, known = Doubles.zeros(batch.length, self._coding.width), Doubles.zeros(batch.length)
        with np.errstate(all="ignore"):
            for coded, products in self._terms:
                for parts in products:
                    matrix[:, coded.span] = matrix[:, coded.span] + self._product(parts, rows, coded)
            for parts in self._offsets:
                known = known + self._product(parts, rows, None)[:, 0]
            combinations = Combinations.of(self._fit.model, matrix, known)
        keys = {name: values[rows.groups] for name, values in (groups or {}).items()}
        keys |= {name: setting.shown[picks[name]] for name, setting in self._settings.items()}
        return Averaged(keys, combinations, self._fit.covariance)

    def _product(self, parts: Sequence[Part], rows: "_TableRows", coded: CodedTerm | None) -> Doubles:
        """The table's rows × the term's columns."""
        result = Doubles(np.ones(len(rows.groups)))
        if pieces := self._pieces(parts):
            choices = np.zeros(len(rows.groups), np.int64)
            for name, _ in pieces[0].held:
                choices = choices * len(self._settings[name]) + rows.picks[name]
            stacked = side_by_side([rows.averages[piece][:, None] for piece in pieces])
            result = stacked[rows.groups, choices]
        for number, part in enumerate(parts):
            axis = coded.axes[number] if coded and is_factor(self._coding, part.variable) else None
            if not self._is_set(part):
                result = result if axis is None else _contrasted(result, number + 1, axis)
                continue
            values = self._set_values(part, rows, axis)
            spread = (slice(None), *[None] * number, slice(None), *[None] * (len(result.shape) - number - 1))
            result = result[(*[slice(None)] * (number + 1), None)] * values[spread]
        # As in R, the first variable changes fastest.
        return result.map(lambda half: half.reshape(len(half), math.prod(half.shape[1:]), order="F"))

    @staticmethod
    def _set_values(part: Part, rows: "_TableRows", axis: Any) -> Doubles:
        if axis is None:
            shape = (len(rows.groups), 1)
            columns = rows.variables.columns(part)
            return side_by_side([each.map(lambda half: np.broadcast_to(half[..., None], shape)) for each in columns])
        codes = rows.variables.codes(part.variable)[:, None]
        dummies = np.where(codes < 0, np.nan, codes == np.array(axis.picks, np.int64))
        return Doubles(dummies if axis.matrix is None else dummies @ axis.matrix)


@record(frozen=True)
class _TableRows:
    variables: Variables
    picks: Mapping[str, Integers]
    groups: Integers
    averages: Mapping[SummedRows, Doubles]


def _contrasted(values: Doubles, position: int, axis: Any) -> Doubles:
    """From a factor's levels to its columns, along that axis."""
    picked = values.map(lambda half: np.moveaxis(half, position, -1)[..., np.array(axis.picks, np.int64)])
    if axis.matrix is not None:
        shape = picked.shape[:-1]
        mixed = picked.map(lambda half: half.reshape(-1, len(axis.picks))) @ axis.matrix
        picked = mixed.map(lambda half: half.reshape(*shape, -1))
    return picked.map(lambda half: np.moveaxis(half, -1, position))
