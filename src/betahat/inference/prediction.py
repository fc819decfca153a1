"""Predictions for new rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import field
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from betahat.algebra.moments import level_name
from betahat.design.design import label
from betahat.design.roles import node_among, possible_columns
from betahat.design.screening import reasons
from betahat.formula.functions import columns_in
from betahat.inference.distributions import t_critical
from betahat.inference.estimates import Estimates, Origin
from betahat.inference.intervals import Bands, Interval
from betahat.kernels.double import dot_into
from betahat.kernels.tile import describe
from betahat.model.model import text_columns
from betahat.model.request import column_for, new_data
from betahat.model.rows import Rows, per_row, rows_per_batch
from betahat.model.sparse_rows import RowsOf, new_sparse_rows
from betahat.model.stack import Stack
from betahat.sources.array_options import array_option
from betahat.sources.base import Batch, Column, Numbers, Source, is_short, plain_values
from betahat.support.arrays import Array, Floats
from betahat.support.classes import record
from betahat.support.errors import DataError, UsageError, counted, listing, quoted, require_choice, warn

OUTPUTS = ("fit", "se", "low", "high")


@record(frozen=True)
class Asked:
    """What a call to predict was given, besides the rows."""

    interval: str | None = None
    level: float = 0.95
    weights: Any = None
    offset: Any = None
    progress: bool | None = None
    #: Columns to copy from the data; and arrays that stand for columns.
    keep: Sequence[str] = ()
    arrays: Mapping[str, Any] = field(default_factory=dict)
    #: Whether a level that the fit has not seen should "raise" an error, or give "nan" and no warning.
    unseen: str = "raise"


class Gap(NamedTuple):
    """Rows that have no value, or no interval: how many, and where the first of them are."""

    rows: int = 0
    where: str = ""

    @staticmethod
    def of(batch: Batch, rows: Array) -> "Gap":
        return Gap(len(rows), batch.where(rows) if len(rows) else "")

    def then(self, later: "Gap") -> "Gap":
        return Gap(self.rows + later.rows, self.where or later.where)


@record(frozen=True)
class Predictor:
    """Predicts one batch at a time."""

    #: Gives the outputs × rows.
    table_of: Callable[[Batch], Floats]
    outputs: Sequence[str]
    #: The columns without which a row has no prediction; and all that are read.
    predictors: Sequence[str]
    columns: Sequence[str]
    keep: Sequence[str]
    batch_rows: int
    interval: Interval | None
    unseen: str
    #: Writes a batch's one output in place, and says whether that has left nothing to explain.
    fill: Callable[[Batch, Floats], bool] | None = None

    def __call__(self, batch: Batch) -> tuple[Floats, Gap, Gap]:
        """The outputs; the rows that are not estimable; and those that have a standard error but no interval."""
        table = self.table_of(batch)
        unknown, values = np.zeros(0, np.int64), table[:: len(OUTPUTS) if self.interval else 1]
        if self.unseen != "nan" and np.isnan(values.min(initial=0.0)):
            unknown = np.flatnonzero(np.isnan(values).any(0))
        for name in self.predictors if len(unknown) else ():
            unknown = unknown[~batch[name].absent(unknown)]
        unbounded = np.zeros(0, np.int64)
        if self.interval:
            errors, lows = table[1 :: len(OUTPUTS)], table[2 :: len(OUTPUTS)]
            unbounded = np.flatnonzero(
                ((errors > 0) & np.isnan(lows)).any(0) & ~np.isnan(self.interval.weights_in(batch))
            )
        return table, Gap.of(batch, unknown), Gap.of(batch, unbounded)

    def values(self, batch: Batch) -> Floats:
        """The outputs alone, for a worker whose results are never gathered."""
        table, *gaps = self(batch)
        _warn_of(*gaps)
        return table


def new_rows(stack: Stack, batch: Batch, unseen: str = "raise") -> Rows[Stack]:
    """Refuses rows that are wrong, rather than merely missing or of unknown levels or groups."""
    rows = Rows(stack, batch, responses=False)
    for factor, level, where in rows.chunk.unseen if unseen == "raise" else ():
        known = listing([quoted(level_name(value)) for value in stack.moments.levels[factor].values], 12)
        raise DataError(
            f"{label(stack.design.factors[factor])} has the level {quoted(level_name(level))} in {batch.where(where)}, "
            f"which the fit has not seen. Its levels are {known}. Correct the level, or use "
            'unseen="nan" (--unseen nan) for NaN in such rows.'
        )
    rows.fitted_values  # noqa: B018  It clears the rows that are not finite.
    if not rows.chunk.keep.all():
        explained = rows.chunk.keep | rows.unplaced
        for factor, _, _ in rows.chunk.unseen:
            explained |= rows.chunk.codes[factor] < 0
        reasons(stack.design, batch, explained, responses=False)
    return rows


def table_of_one(stack: Stack, bands: Bands | None, batch: Batch, unseen: str = "raise") -> Floats:
    rows = new_rows(stack, batch, unseen)
    return bands(rows, rows.fitted) if bands else rows.fitted[None]


def _point_predictions(rows_of: RowsOf, batch: Batch) -> Floats:
    return rows_of(batch).fitted[None]


def _filler(stack: Stack) -> Callable[[Batch, Floats], bool] | None:
    """For a model whose prediction is just its columns, as they are read, times its coefficients."""
    design, solution = stack.design, stack.solution
    if not design.plain_columns or design.offsets or stack.absorber or stack.moments.scaling or not solution.full_rank:
        return None
    # The last raw column is the response.
    coefficients = stack.coding.on_raw(-solution.rows[-1:])[:, 0, :-1].copy()

    def fill(batch: Batch, out: Floats) -> bool:
        chunk = design.chunk(batch, responses=False)
        return dot_into(out, describe(chunk.columns[:-1]), chunk.keep, coefficients)

    return fill


def prepare(fit: Estimates, new: Any, asked: Asked) -> tuple[Predictor, Source]:
    interval, source, columns = open_new(fit.model, fit.origin, new, asked)
    bands = Bands(fit, interval) if interval else None
    if bands and bands.makes_passes:
        one_batch_at_a_time(source)
    rows, outputs = rows_per_batch(fit.model, whitens=bool(bands)), OUTPUTS if bands else OUTPUTS[:1]
    task = partial(table_of_one, fit.model, bands, unseen=asked.unseen)
    fill = None
    if not bands and (sparse := new_sparse_rows([fit.model], source)):
        (rows_of,), rows = sparse
        task = partial(_point_predictions, rows_of)
    elif not bands and source.in_memory and not is_short(source.length or 0, rows):
        fill = _filler(fit.model)
    return Predictor(
        task, outputs, fit.model.design.predictors, columns, asked.keep, rows, interval, asked.unseen, fill
    ), source


def of_fitted_rows(fit: Estimates, asked: Asked) -> Floats:
    """The outputs × the input rows, with NaN in those that were dropped."""
    require_choice("interval", asked.interval, (None, "confidence", "prediction"))
    if asked.offset is not None or asked.unseen != "raise" or not isinstance(asked.weights, int | float | None):
        raise UsageError("The fitted rows have their own offsets, levels and weights. To change those, give new rows.")
    if asked.interval is None:
        return fit.fitted[None].copy()
    own = fit.model.design.roles.node("weights") if asked.interval == "prediction" else None
    weights = (own or 1.0) if asked.weights is None else float(asked.weights)
    bands, source = Bands(fit, Interval(asked.interval, asked.level, weights)), copy(fit.rows())
    if bands.makes_passes:
        one_batch_at_a_time(source)
    return per_row(fit.model, source, lambda rows: bands(rows, rows.fitted))


def one_batch_at_a_time(source: Source) -> None:
    """For a task that makes passes of its own, which a worker cannot."""
    source.require_local("An interval that needs the fitted rows")
    source.threads = 1


def open_new(stack: Stack, origin: Origin, new: Any, asked: Asked) -> tuple[Interval | None, Source, list[str]]:
    """Also the columns to read."""
    require_choice("interval", asked.interval, (None, "confidence", "prediction"))
    require_choice("unseen", asked.unseen, ("raise", "nan"))
    design, arrays, weights = stack.design, dict(asked.arrays), asked.weights
    if asked.offset is not None:
        if design.roles.offset is None or isinstance(asked.offset, str):
            raise UsageError("offset= takes an array, for a model that was fitted with offset=. Leave it out here.")
        design.roles.refuse_array_for_expression("offset")
        arrays[design.roles.offset] = asked.offset
    named, fitted = None, None
    if asked.interval != "prediction":
        weights = 1.0
    elif weights is None:
        fitted = design.roles.node("weights")
    elif not isinstance(weights, int | float | np.number):
        named = column_for("weights", weights, arrays)
    needed = list(dict.fromkeys([*design.predictors, *(stack.groups.by if stack.groups else ())]))
    optional = possible_columns([named]) if named is not None else columns_in(fitted) if fitted else []
    text = [*text_columns(stack), *(name for name in asked.keep if name not in (*needed, *optional))]
    others = [*optional, *asked.keep]
    source = new_data(
        design, origin.fields, new, needed, arrays=arrays, optional=others, text=text, progress=asked.progress
    )
    if fitted and (lacking := [name for name in optional if name not in source.names]):
        column = "" if array_option(lacking[0]) else f", or a column {quoted(lacking[0])} in the new data"
        raise UsageError(
            f"A prediction interval from a weighted fit depends on the new rows' weights. Give weights={column}."
        )
    node = fitted if named is None else node_among("weights", named, source.names)
    chosen = node or (1.0 if weights is None else float(weights))
    others = [*(columns_in(node) if node else ()), *asked.keep]
    source.require(others)
    if asked.interval:
        t_critical(asked.level, 1)
    interval = Interval(asked.interval, asked.level, chosen) if asked.interval else None
    return interval, source, list(dict.fromkeys([*needed, *others]))


def predictions(predictor: Predictor, source: Source) -> Iterator[tuple[Floats, dict[str, Array]]]:
    """Outputs × rows and the copied columns, batch by batch. A warning at the end names rows that are not estimable."""
    unknown = unbounded = Gap()

    def task(batch: Batch) -> tuple[Floats, Gap, Gap, dict[str, Array]]:
        return *predictor(batch), {name: _copied(batch[name]) for name in predictor.keep}

    for table, without_value, without_interval, kept in source.scan(predictor.columns, task, predictor.batch_rows):
        unknown, unbounded = unknown.then(without_value), unbounded.then(without_interval)
        yield table, kept
    _warn_of(unknown, unbounded)


def all_predictions(predictor: Predictor, source: Source) -> Floats:
    """Outputs × rows."""
    if not (source.in_memory and source.length):
        return np.hstack([table for table, _ in predictions(predictor, source)])
    whole = np.empty((len(predictor.outputs), source.length))

    def placed(batch: Batch) -> tuple[Gap, Gap]:
        own = whole[:, batch.start : batch.start + batch.length]
        if predictor.fill and predictor.fill(batch, own[0]):
            return Gap(), Gap()
        # Each thread copies its own batch, while that is still in its cache.
        own[:], unknown, unbounded = predictor(batch)
        return unknown, unbounded

    gaps = zip(*source.scan(predictor.columns, placed, predictor.batch_rows), strict=True)
    _warn_of(*(reduce(Gap.then, each) for each in gaps))
    return whole


def _copied(column: Column) -> Array:
    """Whole numbers stay whole beside missing values, since a float would round a long id."""
    if not isinstance(column, Numbers) or column.missing is None or column.ticks_per_day:
        return plain_values(column)
    return np.where(column.missing, np.array(None), column.values.astype(object))


def _warn_of(unknown: Gap, unbounded: Gap) -> None:
    if unknown.rows:
        warn(
            f"The prediction is not estimable for {counted(unknown.rows, 'row')}, and is NaN there: {unknown.where}. "
            "The fitted data have no rows with such a level or combination of values."
        )
    if unbounded.rows:
        warn(
            f"The interval is NaN for {counted(unbounded.rows, 'row')}: {unbounded.where}. It depends on a part of "
            "the fit that one cluster fixes alone, such as its own effect, whose noise clustered errors miss. "
            'Use with_vcov("HC3").'
        )
