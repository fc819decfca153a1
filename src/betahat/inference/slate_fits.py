"""The fits of several groups, several responses or both. The response changes fastest."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.covariance.covariance import Classical, classical
from betahat.covariance.covariances import Covariances, Wordings
from betahat.covariance.directions import Marked
from betahat.covariance.estimator import Estimator
from betahat.covariance.singling import covariance_of, estimated, singled
from betahat.design.design import Design, label
from betahat.inference.estimates import Estimates, Origin, rows_like
from betahat.inference.many import ManyEstimates
from betahat.model.fit_arrays import DWARFED, FitArrays, dwarfed
from betahat.model.model import Model, fit_model, refined, solved
from betahat.model.notes import announce
from betahat.model.slate import Slate
from betahat.model.slates import fit_slates, for_passes
from betahat.model.stack import Stack
from betahat.model.staggered import Staggered
from betahat.sources.base import Source
from betahat.sources.columns import reader
from betahat.sources.levels import objects
from betahat.support.arrays import Array, Floats, Integers, Mask
from betahat.support.errors import DataError, NothingToFitError, UnknownKeyError, UsageError, quoted, suggestion
from betahat.support.lazy import lazy
from betahat.support.threads import ordered_map, together

_NO_VARIANCE = "a robust variance is undefined (leverage 1, one cluster, or a negative sum)"
_NO_TEST = "one cluster fixes a coefficient alone, so it has no t, p or interval"


class _Robust(NamedTuple):
    """What an estimator found for a stack, and the numbers that follow from it."""

    found: Covariances
    #: groups × responses.
    has_errors: Mask
    #: groups × responses × coefficients, in the user's units; and groups × coefficients, or × 1.
    errors: Floats
    degrees: Floats

    @staticmethod
    def of(stack: Stack, found: Covariances) -> "_Robust":
        errors = np.sqrt(found.variances(stack))
        if stack.solution.scaling:
            errors = stack.solution.by_response().in_user_units(errors.reshape(stack.has_errors.size, -1))
        return _Robust(found, stack.has_errors, errors.reshape(*stack.has_errors.shape, -1), found.test_degrees(stack))


def fit_many(design: Design, source: Source, by: Sequence[str], spec: Estimator, aliased: str) -> "SlateFits":
    is_classical, rows = isinstance(spec, Classical), for_passes(design, source)
    estimating = None if is_classical else partial(_estimated_apart, spec)
    slates, apart, later = fit_slates(design, rows, by, estimating)
    # Passes after the call may want other columns, and must see whether a file has changed.
    source = later if rows is source else source
    covariances: list[Covariances | None] = [None] * len(slates)
    if not is_classical:
        # Short data are a single batch, so threads also share out the slates, if those are small and independent.
        threads = later.threads if later.in_memory and not by and not design.formula.absorbed else 1
        covariances = together(lambda slate: estimated(slate.stack, later, spec), slates, threads)
    fits = SlateFits(design, slates, spec, covariances, Origin.of(source, aliased, design), source, apart)
    if not by and not apart and fits.arrays.dependent[slates[0].places[0]]:
        fits.one(slates[0].places[0])  # for its warning about X
    return fits


def _estimated_apart(spec: Estimator, stack: Stack, source: Source, groups: Integers) -> _Robust:
    """Only these groups count. As in a slate of its own, a refusal for one of them is an error."""
    spec.check(stack.design, source)
    found = spec.estimate(stack, source)
    for number in np.unique(found.wordings.of_group[groups]).tolist():
        if refusal := found.wordings.distinct[number].refusal:
            raise UsageError(refusal)
    counts = np.zeros_like(stack.has_errors)
    counts[groups] = True
    return _Robust.of(stack, found)._replace(has_errors=counts)


def _of_group(found: Covariances, group: int) -> Covariances:
    """For a group of full rank, as a stack of its own."""

    def marked(parts: Marked | None) -> Marked | None:
        vectors = parts.in_group(group, slice(None)) if parts else None
        return None if vectors is None else Marked(vectors, np.zeros(len(vectors), np.int32))

    return Covariances(
        found.meat[[group]],
        found.df[[group]],
        Wordings([found.wordings.distinct[found.wordings.of_group[group]]], np.zeros(1, np.int64)),
        np.broadcast_to(found.noise, found.meat.shape[:2])[[group]],
        marked(found.blind),
        marked(found.lone),
        found.degrees and found.degrees.in_group(group, slice(None)),
    )


class SlateFits(ManyEstimates):
    def __init__(
        self,
        design: Design,
        slates: list[Slate],
        spec: Estimator,
        covariances: list[Covariances | None],
        origin: Origin,
        source: Source | None,
        apart: Sequence[Staggered[_Robust]] = (),
    ) -> None:
        self._whole, self._covariances, self._apart = slates, covariances, apart
        self._first = slates[0] if slates else apart[0].first
        self.spec, self.source = spec, source
        self.groups, self.responses = self._first.groups, len(design.formula.responses)
        self.noun = "response" if not self.groups else "group" if self.responses == 1 else "fit"
        #: The groups of the first slate, in the order of their keys.
        self._order = self.groups.keys.order() if self.groups else np.zeros(1, np.int64)
        dropped = {reason: rows for slate in slates for reason, rows in slate.moments.tally.dropped.items()}
        for each in apart:
            dropped |= each.dropped
        super().__init__(design, self._first.coding.names, self._recorded(), dropped, origin)

    @lazy
    def slates(self) -> list[Slate]:
        return [*self._whole, *(each.slate(group) for each in self._apart for group in each.groups.tolist())]

    @property
    def stacks(self) -> list[tuple[Sequence[int], Stack]]:
        """For fitted values and residuals: as few as can be, each with the places of its responses."""
        if self._first.absorber:
            return [(slate.places, slate.stack) for slate in self.slates]
        whole = ((slate.places, slate.stack) for slate in self._whole)
        return [*whole, *((each.places.tolist(), each.stack) for each in self._apart)]

    @lazy
    def covariances(self) -> list[Covariances | None]:
        own = (
            each.errors and _of_group(each.errors.found, group)
            for each in self._apart
            for group in each.groups.tolist()
        )
        return [*self._covariances, *own]

    def with_data(self, data: Any, y: Any, arrays: dict[str, Any]) -> "SlateFits":
        other = copy(self)
        other.source = rows_like(self.design, self._first.stack, self.origin, data, y, arrays)
        return other

    def positions(self, slate: Slate) -> Integers:
        """groups × responses: where each of its fits is among all of them."""
        ranks = np.argsort(self._order)
        if self.groups and slate.groups and slate.groups is not self.groups:
            ranks = ranks[self.groups.keys.find(slate.groups.keys)]
        return np.asarray(ranks[:, None] * self.responses + np.array(slate.places))

    def _recorded(self) -> FitArrays:
        count, first = len(self._order) * self.responses, self._first
        arrays, threads = FitArrays.empty(count, first.coding.width), self.source.threads if self.source else None
        positions, unfitted, lost = list(map(self.positions, self._whole)), np.ones(count, bool), np.zeros(count, bool)
        arrays.identified = None if self.groups else np.zeros(arrays.coef.shape, bool)
        if first.absorber:
            arrays.absorbed = np.zeros(count, np.int64)
        for slate, fits in zip(self._whole, positions, strict=True):
            unfitted[fits] = False
            if slate.groups:
                lost[fits] = dwarfed(slate.moments.tables[0, 0].hi)[:, None]
            if isinstance(arrays.absorbed, np.ndarray):
                arrays.absorbed[fits] = slate.absorber.ranks[:, None]

        def record(k: int) -> None:
            self._whole[k].record(arrays, positions[k], threads)

        # Threads share out either the groups of a slate, or the slates.
        for _ in ordered_map(record, range(len(self._whole)), 1 if self.groups else threads):
            pass
        for each in self._apart:
            arrays.place(each.places, each.arrays)
            unfitted[each.places] = False
            if isinstance(arrays.absorbed, np.ndarray):
                arrays.absorbed[each.places] = each.batch.absorber.ranks[each.groups]
        for reason, marked in ("no usable rows", unfitted), (DWARFED, lost):
            if marked.any():
                arrays.withhold(reason, marked)
        arrays.remarks = tuple({note: count for slate in self._whole for note in slate.absorber.notes()}.items())
        if not isinstance(self.spec, Classical):
            _add_robust_errors(arrays, self._robust(positions, threads))
        return arrays

    def _robust(self, positions: list[Integers], threads: int | None) -> list[tuple[_Robust, Integers]]:
        of_slates = zip(self._whole, self._covariances, positions, strict=True)
        jobs = [(slate.stack, found, fits) for slate, found, fits in of_slates if found is not None]
        robust = together(lambda job: (_Robust.of(*job[:2]), job[2]), jobs, threads)
        return [*robust, *((each.errors, each.every_place[:, None]) for each in self._apart if each.errors)]

    @property
    def response_names(self) -> list[str]:
        return list(map(label, self.design.formula.responses))

    def key_columns(self) -> dict[str, Array]:
        columns = {}
        if self.groups:
            keys = self.groups.keys[np.repeat(self._order, self.responses)]
            columns = dict(zip(self.groups.by, keys.columns, strict=True))
        if self.responses > 1:
            name = "response_name" if "response" in columns else "response"
            columns[name] = np.tile(np.array(self.response_names, object), len(self._order))
        return columns

    @property
    def keys(self) -> list[Any]:
        """Values, or tuples of them where there are several key columns."""
        columns = [list(each) if each.dtype.kind == "M" else each.tolist() for each in self.key_columns().values()]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    @lazy
    def _listed(self) -> dict[Any, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def _position(self, key: Any) -> int:
        with suppress(KeyError, TypeError):
            return self._listed[key]
        if not self.groups and isinstance(key, int | np.integer) and -len(self) <= key < len(self):
            return int(key) % len(self)
        # A key may be spelt in another type than its column's.
        with suppress(DataError, TypeError, ValueError, IndexError):
            parts = list(key) if isinstance(key, tuple) else [key]
            response = self.response_names.index(parts.pop()) if self.responses > 1 else 0
            if self.groups:
                sought = Keys(tuple(_sought(*pair) for pair in zip(parts, self.groups.keys.columns, strict=True)))
                if all(map(len, sought.columns)) and (group := self.groups.keys.find(sought)[0]) >= 0:
                    return int(np.flatnonzero(self._order == group)[0]) * self.responses + response
        hint = suggestion(key, self.keys[:1000], f"{self.noun}s")
        raise UnknownKeyError(f"There is no {self.noun} {quoted(key)}. {hint}")

    def _locate(self, position: int) -> tuple[int, int, int]:
        """A fit's slate, and its group and response there."""
        group, place = int(self._order[position // self.responses]), position % self.responses
        if place not in self._homes:
            raise NothingToFitError(f"{quoted(self.response_names[place])} has no usable rows. Check that column.")
        number, response = self._homes[place]
        if self.groups and (own := self.slates[number].groups) and number:
            group = int(own.keys.find(self.groups.keys[[group]])[0])
        return number, group, response

    @lazy
    def _homes(self) -> dict[int, tuple[int, int]]:
        """Each response's slate, and its number there."""
        slates = enumerate(self.slates)
        return {place: (number, k) for number, slate in slates for k, place in enumerate(slate.places)}

    def _rows_of(self, slate: Slate, group: int) -> Source | None:
        return None if self.source is None else slate.rows_of(group, self.source)

    def as_stacked(self, number: int, group: int, response: int, model: Model | None = None) -> Estimates:
        """A fit of that slate, with the levels that all the fits share. It needs no pass."""
        slate = self.slates[number]
        model = model or slate.model(group, response)
        if isinstance(self.spec, Classical):
            covariance = classical(model)
        else:
            covariance = singled(model, self.spec, self.covariances[number], slate.stack, group, response)
        return Estimates(model, covariance, self.origin, self._rows_of(slate, group))

    def one(self, key: Any) -> Estimates:
        """With its own levels, unless that needs rows which are no longer at hand."""
        number, group, response = self._locate(self._position(key))
        slate = self.slates[number]
        if slate.groups and dwarfed(slate.moments.tables[0, 0].hi[[group]])[0]:
            raise DataError(f"Group {quoted(key)} has no fit, since {DWARFED}.")
        stacked, rows = slate.model(group, response), self._rows_of(slate, group)
        model = _alone(stacked, rows if rows and rows.replayable else None)
        if model is not stacked and (isinstance(self.spec, Classical) or (rows and rows.replayable)):
            fit = Estimates(model, covariance_of(model, rows, self.spec), self.origin, rows)
        else:
            fit = self.as_stacked(number, group, response, stacked)
        announce(fit.model, self.origin.aliased)
        return fit


def _alone(stacked: Model, rows: Source | None) -> Model:
    """The model that its own rows give, which is `stacked` itself unless they lack a level or need a second pass."""
    if stacked.absorber:
        may_lack_levels = stacked.design.factors and not stacked.solution.full_rank
        return fit_model(stacked.design, rows)[0] if may_lack_levels and rows else stacked
    model = stacked
    if stacked.moments.with_levels_in_order().levels != stacked.moments.levels:
        model = solved(stacked.design, stacked.moments)
    return refined(model, rows) if rows else model


def _add_robust_errors(arrays: FitArrays, robust: Sequence[tuple[_Robust, Integers]]) -> None:
    """With each stack's groups × responses, as rows of the arrays."""
    by_coefficient = any(each.found.degrees or each.found.lone for each, _ in robust)
    df = np.repeat((arrays.nobs - arrays.rank)[:, None] * 1.0, arrays.se.shape[1] if by_coefficient else 1, 1)
    se, notes = arrays.se.copy(), Counter[str]()
    refused: dict[str, Mask] = {}
    for (found, has_errors, errors, degrees), fits in robust:
        wordings, of_group = found.wordings
        # An exact fit keeps the classical errors of 0.
        groups, places = np.nonzero(has_errors)[0], fits[has_errors]
        se[places] = errors.reshape(len(places), -1) if has_errors.all() else errors[has_errors]
        df[places] = degrees[groups]
        for wording, count in zip(wordings, np.bincount(of_group[groups], minlength=len(wordings)), strict=True):
            notes.update(dict.fromkeys(wording.notes if count else (), int(count)))
        for k in (k for k, wording in enumerate(wordings) if wording.refusal):
            cause = wordings[k].refusal.partition(". ")[0]
            refused.setdefault(cause, np.zeros(len(se), bool))[fits[of_group == k]] = True
    se[np.isnan(arrays.coef)] = np.nan
    undefined = _in_any_column(np.isnan(se) & ~np.isnan(arrays.se))
    untested = _in_any_column(np.isnan(df) & (se > 0))
    arrays.se, arrays.df, arrays.remarks = se, df, (*arrays.remarks, *notes.items())
    arrays.undefined = (*refused.items(), (_NO_VARIANCE, undefined), (_NO_TEST, untested))


def _in_any_column(marked: Mask) -> Mask:
    """NumPy is slow along short rows, and most often none is marked."""
    return np.asarray(marked.any(1)) if marked.any() else np.zeros(len(marked), bool)


def _sought(key: Any, column: Array) -> Array:
    """One value of a key column, read as the column was."""
    if column.dtype.kind == "M" and isinstance(key, str):
        key = np.datetime64(key)
    if hasattr(key, "to_numpy"):
        key = key.to_numpy()
    cells = np.array([key]) if isinstance(key, np.generic) else objects([key])
    return Keys.of([reader("key", cells).read(0, 1)])[1].columns[0]
