"""Later passes: how solved fits see each batch, and the check that the data are still the same."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from betahat.algebra.keyed import Keys, summed
from betahat.algebra.narrow import cross
from betahat.kernels.double import Doubles
from betahat.kernels.eliminate import MARGIN
from betahat.kernels.products import products_by_cell
from betahat.model.group_moments import with_groups
from betahat.model.stack import Stack
from betahat.model.unchanged import Checksum, changed_data, require_unchanged
from betahat.sources.base import Batch, Source
from betahat.support.arrays import Array, Codes, Floats, Mask, joined
from betahat.support.errors import UsageError
from betahat.support.lazy import lazy
from betahat.support.memory import reuse_freed_memory

if TYPE_CHECKING:
    from betahat.model.absorb.basis import EffectBasis

#: Each batch costs a folded stack some work for every response. Those with very many have fewer rows than this.
_FOLDED_ROWS = 1024
#: A batch grows to this many rows for each coordinate of each group, while its arrays stay within so many numbers.
_ROWS_A_COORDINATE, _MOST_NUMBERS = 2, 2**21

Result = TypeVar("Result")
Solved = TypeVar("Solved", bound=Stack)
Seen_co = TypeVar("Seen_co", bound=Stack, covariant=True)


class Rows(Generic[Seen_co]):
    """One batch under solved fits. Every array has one entry per input row, along its last axis.

    `pearsons`, `q` and `hat` are in working units, are per copy of a row where there are frequencies,
    and are 0 in rows that the fit did not use. A plural has a row for each response, and its singular is the first.
    """

    def __init__(self, model: Seen_co, batch: Batch, *, responses: bool = True) -> None:
        """Without `responses`, these are new rows, of which only the predictors are read."""
        self.model, self.batch = model, batch
        self.chunk = model.absorber.chunk(model, batch, responses=responses)
        #: Each row's group, which is 0 if it has none; None if there are no groups.
        self.groups: Codes | None = None
        if model.groups:
            self._own_groups, self._known_groups = model.groups.locate(batch)
            groups = np.append(self._known_groups, np.int32(-1))[self._own_groups]
            self.chunk.keep &= groups >= 0
            self.groups = np.maximum(groups, 0)

    @property
    def unplaced(self) -> Mask:
        """New rows whose group, or whose absorbed effects, the fit does not know."""
        unplaced = np.zeros(self.batch.length, bool)
        if self.groups is not None:
            unplaced |= np.append(self._known_groups, -1)[self._own_groups] < 0
        unknown = self.model.absorber.unknown(self.batch)
        return unplaced if unknown is None else unplaced | unknown

    def of_group(self, values: Array) -> Array:
        """From an entry for each group, along the first axis, to what broadcasts over the rows, along the last."""
        return values.T if self.groups is None else values.T.take(self.groups, -1)

    def totals(self, values: Floats) -> Floats:
        """quantities × rows to groups × quantities."""
        return values.sum(1)[None] if self.groups is None else summed(values, self.groups, self.model.group_count).T

    def products(self, left: Floats, right: Floats) -> Floats:
        """groups × left's quantities × right's."""
        if self.groups is None:
            return cross(left, right)[None]
        return products_by_cell(left, right, self.groups, self.model.group_count)

    def known_classes(self, names: Sequence[str]) -> tuple[Codes, Keys] | None:
        """What a `Partition` by these columns would find, if that needs no search."""
        return None

    def combine(self, combinations: Doubles) -> Floats:
        """Rows over the model's columns and the responses, in working units, applied to the batch; NaN if dropped.

        With groups, each has its own, along a first axis.
        """
        return self.combine_in_halves(combinations, 1)[0, ...]

    def combine_in_halves(self, combinations: Doubles, halves: int) -> Floats:
        """With a first axis for the high halves, and the low ones if there are to be two."""
        chunk, coding, scaling = self.chunk, self.model.coding, self.model.moments.scaling
        if self.groups is None:
            return chunk.combine(coding.on_raw(combinations), scaling, halves)
        _, outputs, side = combinations.shape
        count, starts = len(self._known_groups), chunk.layout.starts([len(levels.values) for levels in chunk.levels])
        if not count or not outputs:
            return np.full((halves, outputs, self.batch.length), np.nan)
        raw = coding.on_raw(combinations[self._known_groups].map(lambda half: half.reshape(-1, side)))
        # In the chunk, each block's raw columns stand group by group.
        blocks = np.split(raw.reshape(2, count, outputs, starts[-1]).transpose(0, 2, 1, 3), starts[1:-1], 3)
        coefficients = np.concatenate([block.reshape(2, outputs, count * block.shape[3]) for block in blocks], 2)
        return with_groups(chunk, self._own_groups, count).combine(coefficients, scaling, halves)

    def _in_user_units(self, values: Floats) -> Floats:
        scaling = self.model.solution.scaling
        return np.ldexp(values, scaling.columns[self.model.coding.width :, None]) if scaling else values

    @lazy
    def _residuals(self) -> Floats:
        return self.combine(self.model.solution.rows[..., self.model.coding.width :, :])

    @property
    def residuals(self) -> Floats:
        """Unweighted and in the user's units."""
        return self._where_estimable(self._in_user_units(self._residuals))

    @property
    def resid(self) -> Floats:
        return self.residuals[0, ...]

    @lazy
    def fitted_values(self) -> Floats:
        model, terms = self.model, self.model.coding.width
        combinations = -model.solution.rows[..., terms:, :]
        combinations.hi[..., terms:] = 0.0
        values = self._in_user_units(self.combine(combinations))
        for known in model.design.known_part(self.batch), model.absorber.fitted(self.batch):
            if known is not None:
                values = values + known
                self.chunk.keep &= np.isfinite(values[0])
        return self._where_estimable(values)

    @property
    def fitted(self) -> Floats:
        return self.fitted_values[0, ...]

    def _where_estimable(self, values: Floats) -> Floats:
        return values if self.model.solution.full_rank else np.where(self.estimable, values, np.nan)

    @lazy
    def estimable(self) -> Mask:
        """False where the fitted value differs between minimisers."""
        model, solution = self.model, self.model.solution
        aliased = np.flatnonzero(~model.kept.all(0))
        along = np.abs(self.combine(solution.rows[..., aliased, :])) * self.of_group(~model.kept[:, aliased])
        limits = MARGIN * self.of_group(np.atleast_2d(solution.tolerances)[:, aliased])
        # Hardly any row has less leverage than the mean row, so most batches need no whitening.
        least = self.of_group(np.where(model.total_weights > 0, model.total_weights, np.inf) ** -0.5)
        unclear = np.asarray((along > limits * least).any(0))
        if unclear.any():
            unclear &= (along > limits * np.linalg.norm(self.whitened, axis=0)).any(0)
        return ~unclear

    @lazy
    def whitened(self) -> Floats:
        """coordinates × rows: each row of X in the orthonormal coordinates, before weighting; NaN if dropped."""
        return self.combine(self.model.whitener)

    @lazy
    def _weights_and_freq(self) -> tuple[Floats | None, Floats | None]:
        return self.model.design.weights(self.batch)

    @lazy
    def used(self) -> Mask:
        used: Mask = ~np.isnan(self._residuals[0])
        for values in self._weights_and_freq:
            if values is not None:
                used &= values > 0
        return used

    @lazy
    def used_rows(self) -> Array | slice:
        """What picks them."""
        return slice(None) if self.used.all() else np.flatnonzero(self.used)

    def zero_unused(self, values: Floats) -> Floats:
        return values if self.used.all() else np.where(self.used, values, 0.0)

    @lazy
    def weights(self) -> Floats | None:
        """In working units."""
        weights, scaling = self._weights_and_freq[0], self.model.solution.scaling
        if weights is None:
            return None
        return self.zero_unused(scaling.working_weights(weights))

    @lazy
    def freq(self) -> Floats | None:
        freq = self._weights_and_freq[1]
        return None if freq is None else self.zero_unused(freq)

    def weighted(self, values: Floats) -> Floats:
        """Times √weight, with 0 in unused rows."""
        return self.zero_unused(values if self.weights is None else values * np.sqrt(self.weights))

    def counted(self, values: Floats) -> Floats:
        """Times the frequency."""
        return values if self.freq is None else values * self.freq

    @lazy
    def pearsons(self) -> Floats:
        return self.weighted(self._residuals)

    @property
    def pearson(self) -> Floats:
        return self.pearsons[0, ...]

    @lazy
    def shares(self) -> Floats:
        """`pearsons` over the root of their own RSS, so that the responses' units cannot overflow products."""
        squares = self.model.residual_squares
        return np.asarray(self.pearsons * self.of_group(np.where(squares > 0, squares, np.inf) ** -0.5))

    @lazy
    def q(self) -> Floats:
        """coordinates × rows: the orthonormal basis of the weighted X, so that its part of H is q'q."""
        return self.weighted(self.whitened)

    @lazy
    def basis(self) -> Floats:
        """The coordinates whose covariance is estimated: `q`, and those of any widening."""
        if not (widening := self.model.widening):
            return self.q
        return np.vstack([self.q, self.weighted(widening.columns(widening.effects.place(self.batch)))])

    def basis_times(self, factors: Floats) -> Floats:
        """Each row of the data times its factor, without the copies that `basis` makes."""
        if self.model.widening:
            return self.basis * factors
        scaled = self.whitened * self.weighted(factors)
        if not self.used.all():
            scaled[:, np.flatnonzero(~self.used)] = 0.0
        return scaled

    def hat(self, effects: "EffectBasis | None") -> Floats:
        """The leverage, given `Absorber.basis`. It is exactly 1 where it is so to within rounding."""
        hat: Floats = np.einsum("ij,ij->j", self.q, self.q)
        if effects:
            hat += self.weighted(self.weighted(effects.leverage(effects.place(self.batch))))
        hat[hat >= 1 - self.model.absorber.rounding] = 1.0
        return hat

    def checksum(self) -> Checksum:
        if self.groups is None:
            squares = np.einsum("ij,ij->i", self.counted(self.pearsons), self.pearsons)
            return Checksum(self.batch.length, np.array([np.count_nonzero(self.used)]), squares[None])
        used = np.bincount(self.groups[self.used_rows], minlength=self.model.group_count)
        return Checksum(self.batch.length, used, self.totals(self.counted(self.pearsons) * self.pearsons))


def verify(model: Stack, found: Checksum) -> None:
    slack = np.atleast_2d(model.solution.tolerances)[:, model.coding.width :]
    require_unchanged(Checksum(model.moments.tally.rows, model.rows_used, model.residual_squares), found, slack)


def require_rows(source: Source | None) -> Source:
    if source is None or not source.replayable:
        raise UsageError(
            "This needs the fitted rows, which a saved, merged, updated or streamed fit does not hold. "
            "Supply them with data=, or with fit.with_data(data); for betahat predict, with --fitted FILE."
        )
    return source


def rows_per_batch(model: Stack, *, whitens: bool = True) -> int:
    """Few enough that a coordinates × rows array stays small, if one is made; but several for each group."""
    rows = model.design.batch_rows
    if whitens or model.absorber:
        rows = max(min(rows, 2**19 // (model.dimensions + model.response_count)), 256)
    if model.moments.folded_away:
        rows = max(rows, _FOLDED_ROWS)
    # Each batch pays for a matrix in every group.
    enough = min(_ROWS_A_COORDINATE * model.dimensions * model.group_count, _MOST_NUMBERS // (model.dimensions + 1))
    return max(rows, min(8 * model.group_count, 2**20), enough if whitens else 0)


def scan_rows(
    model: Solved,
    source: Source,
    task: Callable[[Rows[Solved]], Result],
    extra: Sequence[str] = (),
    *,
    rows_of: Callable[[Solved, Batch], Rows[Solved]] = Rows,
) -> Iterator[Result]:
    """The task's result for each batch of the fitted data, in row order. `extra` names further columns to read."""
    total = None
    for result, checksum in source.scan(
        names_to_read(model, extra), _checked(model, rows_of, task), rows_per_batch(model)
    ):
        total = checksum if total is None else total + checksum
        if total.rows > model.moments.tally.rows:
            raise changed_data()
        yield result
    assert total is not None
    verify(model, total)


def reduce_rows(
    model: Solved,
    source: Source,
    task: Callable[[Rows[Solved]], Result],
    merge: Callable[[Result, Result], Result],
    extra: Sequence[str] = (),
    *,
    whitens: bool = True,
    rows_of: Callable[[Solved, Batch], Rows[Solved]] = Rows,
) -> Result:
    """Like `scan_rows` for results that merge, and so also for sources that are spread over machines.

    A task that makes no coordinates × rows array says so with `whitens`, and gets larger batches.
    """

    def both(a: tuple[Result, Checksum], b: tuple[Result, Checksum]) -> tuple[Result, Checksum]:
        return merge(a[0], b[0]), a[1] + b[1]

    rows = rows_per_batch(model, whitens=whitens)
    result, checksum = source.reduce(names_to_read(model, extra), _checked(model, rows_of, task), both, rows)
    verify(model, checksum)
    return result


def per_row(model: Solved, source: Source, task: Callable[[Rows[Solved]], Floats]) -> Floats:
    """The task's arrays, joined along their last axis."""
    return joined(scan_rows(model, source, task), model.moments.tally.rows)


def names_to_read(model: Stack, extra: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*model.design.names, *extra]))


def _checked(
    model: Solved, rows_of: Callable[[Solved, Batch], Rows[Solved]], task: Callable[[Rows[Solved]], Result]
) -> Callable[[Batch], tuple[Result, Checksum]]:
    def run(batch: Batch) -> tuple[Result, Checksum]:
        if batch.start:
            reuse_freed_memory()
        rows = (model.own_rows or rows_of)(model, batch)
        return task(rows), rows.checksum()

    return run
