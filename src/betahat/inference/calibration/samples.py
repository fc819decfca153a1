"""Readings, from values, a table or the standards themselves, gathered into samples."""

import re
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.design.expressions import Evaluator, numbers_of
from betahat.design.roles import node_among, possible_columns
from betahat.formula.functions import columns_in
from betahat.formula.syntax import Name, Node
from betahat.inference.calibration.curve import Curve
from betahat.inference.margins.settings import of_floats
from betahat.model.partition import joined_classes
from betahat.model.rows import Rows, scan_rows
from betahat.sources.base import Batch, Numbers
from betahat.sources.columns import aligned, index_of
from betahat.sources.levels import as_levels
from betahat.sources.opening import is_file, open_source, with_text
from betahat.sources.selection import subset
from betahat.support.arrays import Array, Codes, Floats, as_floats
from betahat.support.classes import record
from betahat.support.errors import DataError, UsageError, quoted

_BATCH_ROWS = 2**16
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


@record(frozen=True)
class Samples:
    """An entry for each sample. Readings are on the model's scale."""

    #: The weighted mean of the replicates, the sum of their weights, and the root of their squares about that mean.
    readings: Floats
    weights: Floats
    scatter: Floats
    counts: Array
    #: Where weights depend on x: what multiplies them there.
    weight_at: Callable[[Floats], Floats] | None
    #: The x that a table gives, as for standards.
    nominal: Floats | None = None
    keys: dict[str, Array] = field(default_factory=dict)
    #: How their file was read.
    notes: Sequence[str] = ()
    #: Where the weight of one reading depends on that reading alone.
    weight_of: Callable[[Floats], Floats] | None = None

    def __getitem__(self, some: Array) -> "Samples":
        return Samples(self.readings[some], self.weights[some], self.scatter[some], self.counts[some], self.weight_at)

    def weights_at(self, x: Floats) -> Floats:
        return self.weights if self.weight_at is None else self.weights * self.weight_at(x.ravel()).reshape(x.shape)


@np.errstate(all="ignore")
def _gathered(
    readings: Floats, weights: Floats, codes: Codes, size: int, weight_at: Callable[[Floats], Floats] | None
) -> Samples:
    """A reading that is missing, or has no weight, is no replicate."""
    used = np.isfinite(readings) & (weights > 0) & np.isfinite(weights)
    if not used.all():
        readings, weights, codes = readings[used], weights[used], codes[used]
    elif len(codes) == size:
        # Samples are numbered as they first appear, so each row is the next one.
        return Samples(readings, weights, np.zeros(size), np.ones(size, np.int64), weight_at)
    totals = np.bincount(codes, weights, size).astype(np.float64)
    means = np.bincount(codes, readings * (weights / totals[codes]), size)
    counts = np.bincount(codes, minlength=size)
    scatter = np.sqrt(np.bincount(codes, weights * (readings - means[codes]) ** 2, size))
    return Samples(np.where(counts > 0, means, np.nan), totals, scatter, counts, weight_at)


def weight_of_x(curve: Curve, node: Node | None) -> Callable[[Floats], Floats] | None:
    """If the weights are a function of x alone, or constant."""
    if node is None or columns_in(node) not in ([], [curve.name]):
        return None

    def weight_at(x: Floats) -> Floats:
        column = of_floats(curve.fit, curve.name, x).column
        return numbers_of(node, Batch(0, len(x), lambda _: column))

    return weight_at


def _of_readings(node: Node, readings: Floats) -> Floats:
    return numbers_of(node, Batch(0, len(readings), lambda _: Numbers(readings)))


def _no_weights(given: Node) -> UsageError:
    return UsageError(
        "The fit is weighted, so the interval depends on the weight of the reading. Give weights=, on the same scale "
        f"as the fit's, or a table that has {quoted(columns_in(given)[0])}."
    )


def finite_numbers(values: Any, title: str) -> Floats:
    try:
        numbers = np.atleast_1d(as_floats(values))
    except (TypeError, ValueError, OverflowError):
        numbers = np.empty(0)
    if numbers.ndim != 1 or not numbers.size or not np.isfinite(numbers).all():
        raise UsageError(f"{title} must be one finite number, or a list with one for each reading.")
    return numbers


def given_weights(given: Any, count: int) -> Floats:
    weights = finite_numbers(given, "weights")
    if len(weights) not in (1, count) or (weights <= 0).any():
        raise UsageError(f"weights must be above 0. Give one number, or one for each of the {count:,} readings.")
    return np.broadcast_to(weights, count)


def of_values(curve: Curve, y: Any, given: Any) -> Samples:
    """One sample. Its readings are of the response's column, or of the response itself if that has several."""
    design, readings = curve.fit.model.design, finite_numbers(y, "y")
    response, node = design.formula.responses[-1], design.roles.node("weights")
    own, batch = columns_in(response), Batch(0, len(readings), lambda _: Numbers(readings))
    if isinstance(given, str):
        node, given = node_among("weights", given, [curve.name, *own]), None
    weight_at = weight_of_x(curve, node) if given is None else None
    if given is not None or node is None or weight_at:
        weights = given_weights(1.0 if given is None else aligned("weights", given, index_of(y)), len(readings))
    elif len(own) == 1 and columns_in(node) == own:
        weights = given_weights(_of_readings(node, readings), len(readings))
    else:
        raise _no_weights(node)
    on_scale = readings
    if len(own) == 1 and not isinstance(response, Name):
        on_scale = Evaluator(batch, design.state).value(response).number.hi
        if np.isnan(on_scale).any():
            raise DataError(f"{curve.fit.response} is undefined for a reading. Give values of {quoted(own[0])}.")
    return _gathered(on_scale, weights, np.zeros(len(readings), np.int32), 1, weight_at)


def of_table(curve: Curve, table: Any, by: Sequence[str], given: Any) -> Samples:
    """Without a table, the standards. Without `by`, each row is a sample."""
    fit, design = curve.fit, curve.fit.model.design
    response, node = columns_in(design.formula.responses[-1]), design.roles.node("weights")
    optional = possible_columns([given]) if isinstance(given, str) else columns_in(node) if node else []
    labels = [name for name in by if name not in (*response, *optional, curve.name)]
    wanted = list(dict.fromkeys([*response, *by, *optional, curve.name]))
    source = (
        fit.rows() if table is None else open_source(with_text(table, labels), wanted, labels, fitted=fit.origin.fields)
    )
    source.require_local("Calibrating a table")
    if given is not None:
        node = node_among("weights", given, [*source.names, curve.name]) if isinstance(given, str) else None
    weight_at = weight_of_x(curve, node)
    node = None if weight_at else node
    if node and given is None and not set(columns_in(node)) <= set(source.names):
        raise _no_weights(node)
    names = list(dict.fromkeys([*response, *by, *(columns_in(node) if node else ())]))
    source.require(names)
    has_nominal = curve.name in source.names and source.kinds([curve.name]) == ("number",)
    read = partial(_read, curve, by, node, has_nominal)
    if table is None:
        parts = list(scan_rows(fit.model, source, partial(_read_used, read), names))
    else:
        parts = list(
            source.scan([*names, curve.name] if has_nominal and curve.name not in names else names, read, _BATCH_ROWS)
        )
    readings, weights, nominal = np.hstack([part[0] for part in parts])
    if given is not None and not isinstance(given, str):
        weights = given_weights(aligned("weights", given, source.index), len(readings))
    codes, keys = _in_first_order(by, parts, len(readings))
    if is_file(table):
        keys = {name: _numbers_if_plain(ids) if name in labels else ids for name, ids in keys.items()}
    size = int(codes.max(initial=-1)) + 1
    notes = () if table is None else [f"Of the samples: {note}" for note in source.notes]
    samples = replace(_gathered(readings, weights, codes, size, weight_at), keys=keys, notes=notes)
    if node and columns_in(node) == response and isinstance(design.formula.responses[-1], Name):
        samples = replace(samples, weight_of=partial(_of_readings, node))
    if not has_nominal or np.isnan(nominal).all():
        return samples
    least, most = np.full(size, np.inf), np.full(size, -np.inf)
    np.fmin.at(least, codes, nominal)
    np.fmax.at(most, codes, nominal)
    return replace(samples, nominal=np.where(least == most, least, np.nan))


def _numbers_if_plain(ids: Array) -> Array:
    """A file's ids are read as text, so that 007 is not 7. Whole numbers that lose nothing are restored."""
    texts = as_levels(ids).tolist()
    is_plain = all(isinstance(text, str) and _WHOLE.fullmatch(text) for text in texts)
    return np.array(list(map(int, texts)), np.int64) if is_plain else ids


#: Each row's reading, weight and given x; and with `by`, its sample in this batch and those samples.
_Part = tuple[Floats, tuple[Codes, Keys] | None]


def _read(curve: Curve, by: Sequence[str], weights: Node | None, has_nominal: bool, batch: Batch) -> _Part:
    design = curve.fit.model.design
    table = np.array([[1.0], [1.0], [np.nan]]).repeat(batch.length, 1)
    table[0] = Evaluator(batch, design.state).value(design.formula.responses[-1]).number.hi
    if weights is not None:
        table[1] = numbers_of(weights, batch)
    if (negative := table[1] < 0).any():
        raise DataError(f"The weight is negative in {batch.where(np.flatnonzero(negative))}. Correct it.")
    if has_nominal:
        table[2] = numbers_of(Name(curve.name), batch)
    for name in by:
        if (absent := batch[name].absent()).any():
            raise DataError(f"{quoted(name)} is missing in {batch.where(np.flatnonzero(absent))}. Name the sample.")
    return table, Keys.of([batch[name] for name in by]) if by else None


def _read_used(read: Callable[[Batch], _Part], rows: Rows[Any]) -> _Part:
    return read(subset(rows.batch, np.flatnonzero(rows.used)))


def _in_first_order(by: Sequence[str], parts: Sequence[_Part], length: int) -> tuple[Codes, dict[str, Array]]:
    """Each row's sample, numbered in the order in which they first appear; and their keys."""
    classes = [part[1] for part in parts if part[1] is not None]
    if not classes:
        return np.arange(length, dtype=np.int32), {}
    codes, keys = joined_classes([each[1] for each in classes], [each[0] for each in classes])
    order = np.argsort(np.unique(codes, return_index=True)[1])
    return np.argsort(order).astype(np.int32)[codes], dict(zip(by, keys[order].columns, strict=True))
