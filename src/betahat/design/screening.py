"""Why rows were left out: counting the missing ones, and refusing those that are wrong."""

import numpy as np

from betahat.algebra.chunk import Chunk
from betahat.algebra.moments import Moments
from betahat.design.choosing import choice
from betahat.design.design import Design, label
from betahat.design.expressions import Evaluator
from betahat.formula.functions import columns_in, function_of, operands
from betahat.formula.syntax import Name, Node, render, walk
from betahat.sources.base import Batch, Numbers
from betahat.support.arrays import Array, Mask
from betahat.support.errors import DataError, quoted

#: The reasons under which the rows that where= leaves out are counted.
NOT_CHOSEN = ("where= false", "where= unknown")


def batch_moments(design: Design, batch: Batch, lead: int | None = None) -> Moments:
    """The moments of one batch, with every row accounted for. The columns from `lead` on are folded."""
    chunk = design.chunk(batch)
    if chunk.levels:
        design.refuse_too_wide(chunk.levels)
    return tallied(design, batch, chunk, chunk.moments(lead=lead, folded=lead is not None))


def tallied(design: Design, batch: Batch, chunk: Chunk, moments: Moments) -> Moments:
    tally = moments.tally
    if tally.used < tally.rows:
        tally.dropped = reasons(design, batch, chunk.keep)
    if chunk.weights is not None:
        counts, logs = row_counts(design, batch, chunk.keep)
        tally.nobs = tally.used if counts is None else int(counts.sum())
        tally.log_weights = 0.0 if logs is None else float(logs.sum())
    return moments


def row_counts(design: Design, batch: Batch, keep: Mask) -> tuple[Array | None, Array | None]:
    """For each kept row: its frequency, and that times the log of its weight. None where there are none."""
    kept = slice(None) if keep.all() else keep
    weights, freq = (None if values is None else values[kept] for values in design.weights(batch))
    if freq is not None and (fractions := freq != np.rint(freq)).any():
        raise DataError(
            f"freq must hold whole counts, but {quoted(design.roles.freq)} does not in "
            f"{batch.where(np.flatnonzero(keep)[fractions])}. For inverse variances, use weights=."
        )
    logs = None if weights is None else np.log(weights)
    return freq, logs if logs is None or freq is None else logs * freq


def reasons(design: Design, batch: Batch, keep: Mask, *, responses: bool = True) -> dict[str, int]:
    return {reason: len(rows) for reason, rows in rows_by_reason(design, batch, keep, responses=responses).items()}


def rows_by_reason(design: Design, batch: Batch, keep: Mask, *, responses: bool = True) -> dict[str, Array]:
    """Each row that was not kept, under the first reason that applies to it."""
    found = {}
    if responses and design.where is not None:
        truth = choice(design.where, batch)
        left_out = zip(NOT_CHOSEN, (truth.fails & ~keep, ~(truth.known | keep)), strict=True)
        found = {reason: np.flatnonzero(mask) for reason, mask in left_out if mask.any()}
        rows = np.flatnonzero(truth.holds & ~keep)
    else:
        rows = np.flatnonzero(~keep)
    if responses and (sigma := design.roles.node("sigma")) and (wrong := design.numbers(sigma, batch)[rows] <= 0).any():
        raise DataError(
            f"sigma={quoted(design.roles.sigma)} is 0 or negative in {batch.where(rows[wrong])}. "
            "Correct it, or make it missing to leave the row out."
        )
    roles = {"weight": design.roles.weights, "frequency": design.roles.freq}
    given = zip(roles, design.weights(batch), strict=True) if responses else ()
    weights = {noun: values for noun, values in given if values is not None}
    for noun, values in weights.items():
        if (negative := values[rows] < 0).any():
            raise DataError(
                f"The {noun} {quoted(roles[noun])} is negative in {batch.where(rows[negative])}. "
                "Correct it, or set it to 0 to leave the row out."
            )
    for name in design.needed if responses else design.predictors:
        if (absent := batch[name].absent(rows)).any():
            if responses and design.roles.missing == "raise":
                raise DataError(
                    f"{quoted(name)} is missing in {batch.where(rows[absent])}. "
                    'Fill it in, or use missing="drop" to leave such rows out.'
                )
            found[f"missing {name}"], rows = rows[absent], rows[~absent]
    for noun, values in weights.items():
        if (zero := values[rows] == 0).any():
            found[f"zero {noun}"], rows = rows[zero], rows[~zero]
    outside = design.outside(batch) if len(rows) else None
    if outside is not None and outside[rows].any():
        found["a singleton level"], rows = rows[outside[rows]], rows[~outside[rows]]
    if len(rows):
        raise _not_finite(design, batch, rows, responses)
    return found


def _not_finite(design: Design, batch: Batch, rows: Array, responses: bool) -> DataError:
    variables: list[Node] = [*design.variables, *design.offsets]
    if responses:
        variables = [*design.formula.responses, *variables, *design.weighing]
    for name in columns_in(*variables):
        column = batch[name]
        if isinstance(column, Numbers) and (infinite := np.isinf(column.values[rows])).any():
            return DataError(
                f"{quoted(name)} is infinite in {batch.where(rows[infinite])}. "
                "Correct it, or make it missing to leave the row out."
            )
    evaluator = Evaluator(batch, design.state)
    for variable in variables:
        for part in walk(variable, operands):
            if isinstance(part, Name) or function_of(part) == "C" or not columns_in(part):
                continue
            undefined = ~np.isfinite(evaluator.columns(part)[-1].number.hi[rows])
            if undefined.any():
                inside = "" if part is variable else f", in the term {label(variable)},"
                cause = "A logarithm needs a number above 0. " * str(function_of(part)).startswith("log")
                return DataError(
                    f"{render(part)}{inside} is infinite or undefined in {batch.where(rows[undefined])}. "
                    f"{cause}Change the term, or leave those rows out."
                )
    return DataError(f"A product of terms is too large to hold in {batch.where(rows)}. Rescale the columns.")
