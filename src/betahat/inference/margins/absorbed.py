"""What absorbed effects add to a mean, and to a comparison or a slope of one of their columns.

A row over the terms and the effects is split in two: what the effects leave of the terms' columns, which the slopes
multiply, and the rest. Rows that are not estimable are kept, with what they lack, which may cancel in a difference.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from betahat.covariance.clustered import Cluster
from betahat.covariance.covariance import Covariance
from betahat.covariance.driscoll_kraay import DriscollKraay
from betahat.covariance.singling import covariance_of
from betahat.design.crossing import crossed_columns
from betahat.inference.combinations import Combinations
from betahat.inference.estimates import Estimates
from betahat.inference.margins import settings as values
from betahat.inference.margins.averages import Averaged, crossed
from betahat.inference.margins.effect_rows import EffectRows
from betahat.inference.margins.settings import Layout
from betahat.kernels.double import Doubles
from betahat.kernels.eliminate import MARGIN
from betahat.model.absorb.basis import EffectBasis, Placed, Widening
from betahat.model.absorb.effects import Effects
from betahat.model.absorb.graph import NOT_ZERO
from betahat.model.absorb.nesting import crossing_levels
from betahat.model.model import Model
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record

#: Up to this many rows × the square of the effects' columns, a robust covariance has a coordinate for each of those.
_MOST_WORK = 2**30
#: An average holds only a share of any row that is not estimable, so it is judged this much more finely.
_FINER = 1e-3
#: What rounding may do to an average over many levels, as a share of their effects.
_ROUNDING = 1e-12
#: Up to this many sums over the levels are quicker without a matrix product.
_FEW_SUMS = 32


@record(frozen=True, eq=False)
class _Along(Widening):
    """A few orthonormal combinations of all the effects' columns, in place of some of those columns."""

    #: As `EffectBasis.as_effects` gives them.
    by_level: Floats
    by_place: Floats

    @property
    def width(self) -> int:
        return len(self.by_place)

    def columns(self, placed: Placed) -> Floats:
        constant, *trends = self.by_level
        columns: Floats = constant.take(placed.levels, 1)
        tables = [*trends, *[self.by_place] * len(placed.places)]
        lines = [*((placed.levels, loadings) for loadings in placed.own_loadings), *placed.lines]
        for table, (codes, loadings) in zip(tables, lines, strict=True):
            columns += table.take(codes, 1) if loadings is None else table.take(codes, 1) * loadings
        return columns


def with_effects(fit: Estimates, found: Averaged, layout: Layout, compared: str | None, along: str | None) -> Averaged:
    """With `compared`, only differences between the values of that column are wanted; with `along`, slopes in it."""
    model, effects, absorbed = fit.model, fit.model.absorber, values.absorbed_columns(fit)
    assert isinstance(effects, Effects)
    held = {name: values.as_key(fit, name, each) for name, each in layout.settings.items() if name in absorbed}
    grid = None if layout.grid is None else {name: values.as_key(fit, name, each) for name, each in layout.grid.items()}
    index, asked = effects.index, compared or along
    averager = EffectRows(fit, index, held, layout.by, grid, along)
    # The other factors cancel.
    factors = [f for f in range(len(index.keys)) if asked is None or asked in averager.columns_of(f)]
    of_factors = {factor: averager.of_factor(factor) for factor in factors}
    outside = np.any([each.outside for each in of_factors.values()], 0)
    remaining = {factor: iter(each.parts) for factor, each in of_factors.items()}
    parts = [
        next(remaining[owner]) if owner in remaining else np.zeros((len(outside), size))
        for owner, size in zip(index.owners, index.part_sizes, strict=True)
    ]
    # An average of fitted rows, with their own effects, is estimable.
    is_of_fitted = grid is None and not held and asked is None
    in_basis = _of_overall_mean(fit, averager, parts) if is_of_fitted and not layout.by else None
    basis, coordinates = in_basis or _in_whole_basis(fit, parts)
    if np.ndim(fit.covariance.meat):
        covariance, coordinates, may_miss_noise = _widened(fit, basis, coordinates, factors)
    else:
        covariance, may_miss_noise = fit.covariance, False
        coordinates = _narrowed(coordinates, angles=compared is not None)
    taken, sizes = _taken_out(model, effects, parts, constant=along is None)
    rows = _rows_of_table(layout, list(held), len(found.combinations))
    within = found.combinations - taken[rows]
    directions = np.hstack([within.directions.hi, coordinates[rows]])
    lacking = [*(each.untold for each in of_factors.values())]
    lacking += [] if is_of_fitted else [_unconnected(effects, parts)]
    unfixed = np.hstack([np.hstack(lacking)[rows], _aliased(model, within.matrix, sizes, directions)])
    totals = within.values + np.where(outside[rows], np.nan, 0.0)
    # What decides whether a row is estimable is now all in `unfixed`.
    combinations = Combinations(Doubles.zeros(*within.matrix.shape), totals, Doubles(directions))
    return Averaged(found.keys, combinations, covariance, may_miss_noise, unfixed)


def _in_whole_basis(fit: Estimates, parts: Sequence[Floats]) -> tuple[EffectBasis, Floats]:
    basis = fit.model.absorber.basis(fit.model.design, fit.source, "The error of a mean")
    assert basis is not None
    return basis, basis.coordinates(parts)


def _of_overall_mean(
    fit: Estimates, averager: EffectRows, parts: Sequence[Floats]
) -> tuple[EffectBasis, Floats] | None:
    """Without weights it lies along the constant, which the largest factor spans alone; None if that will not do."""
    index = averager.index
    counts = averager.level_counts(index.largest)
    if counts is None or fit.model.design.roles.node("weights") or _takes_every_column(fit, len(counts)):
        return None
    basis = EffectBasis(index, counts)
    return basis, basis.coordinates(parts)


def _rows_of_table(layout: Layout, held: Sequence[str], length: int) -> Integers:
    """For each row, the number of its group and its combination of the settings that are in the effects."""
    each = crossed(layout.settings)[1].length
    picks, rows = crossed(layout.settings, length // each)[0], np.arange(length) // each
    for name in held:
        rows = rows * len(layout.settings[name]) + picks[name]
    return rows


def _taken_out(
    model: Model, effects: Effects, parts: Sequence[Floats], *, constant: bool
) -> tuple[Combinations, Floats]:
    """What these effects explain of the terms' columns, times the slopes, less what they explain of the response.

    Also, for each of those columns, how large the effects are that were added up.
    """
    subtraction, width = effects.subtraction, model.coding.width
    pairs = list(zip(parts, subtraction.effects, strict=True))
    explained = reduce(add, (_summed(part, each) for part, each in pairs))
    explained = (explained + subtraction.centres if constant else explained).scaled(effects.units)
    sizes = np.ldexp(sum(np.abs(part).sum(1).max() * np.abs(each.hi).max(1) for part, each in pairs), effects.units)
    return Combinations.of(model, explained[:, :width], -explained[:, width]), sizes[:width]


def _summed(part: Floats, effects: Doubles) -> Doubles:
    """rows × levels and columns × levels, to rows × columns. A matrix product takes a step in Python for each level."""
    if len(part) * effects.shape[0] > _FEW_SUMS:
        return Doubles(part) @ effects.T
    return (effects.T[:, None] * part.T[..., None]).sum()


def _unconnected(effects: Effects, parts: Sequence[Floats]) -> Floats:
    """How far each row reaches along a combination of the effects that is 0 in every fitted row."""
    if not (null := effects.null_vector()):
        return np.zeros((len(parts[0]), 0))
    along = sum(part @ entries for part, entries in zip(parts, null, strict=True))
    # Far beyond the fitted rows, loadings magnify the rounding.
    reach = 1 + 1e-2 * sum(np.abs(part).sum(1).max() for part in parts[len(effects.index.keys) :])
    return np.asarray(along / (_FINER * NOT_ZERO * reach))[:, None]


def _aliased(model: Model, matrix: Doubles, sizes: Floats, directions: Floats) -> Floats:
    """How far each row reaches along each dependency among the terms and the effects."""
    solution, width = model.solution, model.coding.width
    if solution.full_rank:
        return np.zeros((len(directions), 0))
    null = solution.rows[np.flatnonzero(~solution.kept), :width]
    working = matrix.map(lambda half: model.in_working_units(np.nan_to_num(half, posinf=0, neginf=0)).hi)
    spread = np.nan_to_num(np.hypot.reduce(directions, 1), posinf=0).max()
    rounding = _ROUNDING * np.abs(null.hi) @ (np.abs(working.hi).max(0) + model.in_working_units(sizes).hi)
    limits = MARGIN * solution.tolerances[:width][~solution.kept] * spread + rounding
    return np.asarray((working @ null.T).hi / np.maximum(limits, 1e-150))


def _takes_every_column(fit: Estimates, width: int) -> bool:
    is_robust = bool(np.ndim(fit.covariance.meat))
    return is_robust and width * width * max(fit.model.moments.tally.rows, width) <= _MOST_WORK


def _narrowed(rows: Floats, *, angles: bool) -> Floats:
    """In few coordinates, with the same lengths; and the same angles, which only differences of rows need."""
    return np.asarray(np.linalg.qr(rows.T, mode="r") if angles else np.linalg.norm(rows, axis=1)[None]).T


def _widened(
    fit: Estimates, effects: EffectBasis, rows: Floats, factors: Sequence[int]
) -> tuple[Covariance, Floats, bool]:
    """A robust covariance with further coordinates, and these rows over the effects' columns in them.

    Also whether it may miss the noise of an effect without showing so, as it can unless all the columns are there.
    """
    model, spec, width = fit.model, fit.covariance.spec, rows.shape[1]
    if _takes_every_column(fit, width):
        widening = Widening(effects, np.arange(effects.level_count, dtype=np.int32))
        return covariance_of(replace(model, widening=widening), fit.rows(), spec), rows, False
    # Their triangle has the same lengths and angles, in as many coordinates as there are rows.
    mixing, triangle = np.linalg.qr(rows.T)
    may_miss_noise = _has_lone_level(fit, factors)
    along = _Along(effects, np.zeros(0, np.int32), *effects.as_effects(mixing.T), is_tested=not may_miss_noise)
    return covariance_of(replace(model, widening=along), fit.rows(), spec), triangle.T, may_miss_noise


def _has_lone_level(fit: Estimates, factors: Sequence[int]) -> bool:
    """Whether some level of these factors lies in one cluster, whose scores then hold none of its noise."""
    design, effects, spec = fit.model.design, fit.model.absorber, fit.covariance.spec
    assert isinstance(effects, Effects)
    clusters = spec.columns if isinstance(spec, Cluster) else spec.required if isinstance(spec, DriscollKraay) else ()
    index, pairs = effects.index, list(product(factors, clusters))
    if any(set(crossed_columns(cluster, design.names)) <= set(index.columns[factor]) for factor, cluster in pairs):
        return True
    return any(
        len(crossing_levels(design, index, factor, fit.rows(), cluster)) < index.sizes[factor]
        for factor, cluster in pairs
    )
