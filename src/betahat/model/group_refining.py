"""The second pass for the doubtful groups of a stack, all of them in one reading of the rows."""

from dataclasses import replace
from operator import add

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Layout, Moments
from betahat.algebra.solution import Solution
from betahat.kernels.double import Doubles
from betahat.model.doubts import free_response, second_solution
from betahat.model.group_moments import with_groups
from betahat.model.refining import with_effects
from betahat.model.rows import Rows, rows_per_batch
from betahat.model.stack import Stack
from betahat.model.unchanged import changed_data
from betahat.sources.base import Batch, Source
from betahat.sources.selection import subset
from betahat.support.arrays import Mask


def refine_groups(stack: Stack, source: Source) -> tuple[Solution, Mask]:
    """For a stack of one response: new solutions, and which of them are better than its own."""
    first, groups, side = stack.solution, stack.groups, stack.coding.width + 1
    assert groups is not None
    response = np.broadcast_to(np.eye(1, side, side - 1), (stack.group_count, 1, side))
    applied = Doubles(np.hstack([first.rows.hi, response]), np.hstack([first.rows.lo, 0 * response]))
    of_effects = stack.absorber.least_leverage(stack.design, source)

    def task(batch: Batch) -> Moments:
        rows = Rows(stack, subset(batch, np.flatnonzero(groups.keys.codes([batch[name] for name in groups.by]) >= 0)))
        assert rows.groups is not None
        rows.chunk = stack.absorber.finest_chunk(stack, rows.batch)
        (highs, lows), weights = rows.combine_in_halves(applied, 2), rows.chunk.weights
        scaled = None if weights is None else stack.moments.scaling.working_weights(weights[0])
        whole = with_effects(stack, rows.batch, highs[-1])
        free = free_response(first, rows.groups, highs[: side - 1], whole, scaled, np.True_, of_effects(rows.batch))
        columns = [*(feed(Doubles(highs[k], lows[k])) for k in range(side)), feed(free)]
        chunk = with_groups(
            Chunk(Layout.dense(side + 2), columns, rows.chunk.keep, weights), rows.groups, len(response)
        )
        return replace(chunk.moments(shift=False), levels=())

    moments = source.reduce(stack.design.names, task, add, rows_per_batch(stack))
    if moments.tally.used != stack.rows_used.sum():
        raise changed_data()
    sums = moments.rescaled(stack.moments.scaling.of_weights_alone(side + 2)).tables[0, 0]
    second, free_squares = sums[:, 1:-1, 1:-1], sums.hi[:, -1, -1]
    df, coding = stack.residual_df, stack.coding
    return second_solution(first, first.rows, second, free_squares, df, lambda: coding.kinship, stack.absorber)[:2]
