"""The moments of responses that each lack rows of their own, with an axis of groups that runs over the responses.

A response's gaps are filled, so that one pass serves them all, and the moments of the filled rows are then subtracted.
"""

from dataclasses import replace

import numpy as np

from betahat.algebra.chunk import Chunk, feed
from betahat.algebra.moments import Layout, Moments, Pair, Tally
from betahat.algebra.scaling import Scaling
from betahat.design.values import NO_SHARE, input_error
from betahat.kernels.double import Doubles
from betahat.model.group_moments import by_group, with_groups
from betahat.support.arrays import Array, Integers, Mask
from betahat.support.classes import record
from betahat.support.lazy import lazy

#: A response is summed over its own rows instead if it lacks more than this share of them,
_MOST_GAPS = 1 / 3
#: or if subtraction would leave less than this share of some sum of squares, and so cost more than a bit or two.
_LEAST_LEFT = 0.5


@record(eq=False)
class Filled:
    """Responses beside X, with one of a response's own values in each of its gaps, which keeps its shift and scale."""

    #: Of X and one response, which is not read. Every row is kept.
    predictors: Chunk
    #: responses × rows.
    values: Array
    present: Mask
    #: The positions of the gaps in those, flattened.
    gaps: Integers

    @staticmethod
    def of(predictors: Chunk, values: Array) -> "Filled":
        """Whatever is not finite in `values` is a gap, and is overwritten."""
        present = np.isfinite(values)
        filled = Filled(predictors, values, present, np.flatnonzero(~present))
        firsts = values[np.arange(len(values)), present.argmax(1)]
        np.put(values, filled.gaps, np.where(np.isfinite(firsts), firsts, 0)[filled.places[0]])
        return filled

    @lazy
    def places(self) -> tuple[Integers, Integers]:
        """The response and the row of each gap."""
        responses = self.gaps // self.values.shape[1]
        return responses, self.gaps - responses * self.values.shape[1]

    def over_gaps(self, by_row: Array | None = None) -> Array:
        """For each response, the sum of these values over its gaps; by default, their number."""
        responses, rows = self.places
        return np.bincount(responses, None if by_row is None else by_row[rows], len(self.values))

    @lazy
    def chunk(self) -> Chunk:
        """With all the responses."""
        chunk, (first, *others) = self.predictors, self.predictors.layout.blocks
        widened = replace(first, columns=tuple(range(len(first.columns) - 1 + len(self.values))))
        responses = self.values.T, None, (-input_error(self.values.dtype), 0.0, NO_SHARE)
        columns = [*chunk.columns[:-1], responses]
        return replace(chunk, layout=Layout((widened, *others)), columns=columns, keep=chunk.keep.copy())


def gap_moments(filled: Filled) -> Moments | None:
    """None if some column needs rescaling."""
    layout, (count, length) = filled.predictors.layout, filled.values.shape
    lead = len(layout.blocks[0].columns) - 1
    whole = filled.chunk.moments(lead=lead, folded=True)
    if whole.scaling:
        return None
    direct = filled.over_gaps() > _MOST_GAPS * length
    responses, rows = filled.places
    if direct.any():
        responses, rows = responses[~direct[responses]], rows[~direct[responses]]
    columns = np.column_stack([np.tile(np.arange(lead), (count, 1)), lead + np.arange(count)])
    tables = {}
    for pair, of_gaps in _sums(filled, whole, np.arange(count), responses, rows).items():
        left = tables[pair] = _for_each(whole.tables[pair], pair, columns) - of_gaps
        if pair[0] == pair[1]:
            squares, lost = (each.hi.diagonal(0, -2, -1).reshape(count, -1) for each in (left, of_gaps))
            direct |= (squares < _LEAST_LEFT * (squares + lost)).any(1)
    if len(some := np.flatnonzero(direct)):
        for pair, table in _sums(filled, whole, some, *np.nonzero(filled.present[some])).items():
            tables[pair][some] = table
    noise, used = np.vstack([whole.noise[:lead], whole.noise[lead:].max(0)]), count * length - len(filled.gaps)
    tally, scaling = Tally(count * length, used, used), Scaling.identity(lead + 1)
    return Moments(by_group(layout), tables, whole.levels, whole.shift[columns], scaling, noise, tally)


def _sums(filled: Filled, whole: Moments, responses: Integers, groups: Integers, rows: Integers) -> dict[Pair, Doubles]:
    """For each of these responses, the tables of the rows in its group, shifted as `whole` is."""
    chunk = filled.predictors.taken(rows)
    *numbers, _ = chunk.as_summed(whole)[0].values()
    own = responses[groups]
    response = filled.values.take(own * filled.values.shape[1] + rows) - whole.shift[len(numbers) + 1 :][own]
    chunk.columns = [*map(feed, numbers), feed(response)]
    return with_groups(chunk, groups.astype(np.int32), len(responses)).moments(shift=False).unscaled().tables


def _for_each(table: Doubles, pair: Pair, columns: Integers) -> Doubles:
    """From a table of all the responses to one for each, given the numeric columns of each."""
    if pair[0]:
        return table
    own = table.map(lambda half: np.moveaxis(half.take(columns, -2), -3, 0))
    if pair == (0, 0):
        # In a folded table, X's rows end with the first response.
        own[..., -1] = own[..., -1, :]
    return own
