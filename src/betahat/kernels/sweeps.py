"""The sweep over the runs that applies the system which the largest absorbed factor leaves. See `run_loops`."""

from functools import cache
from itertools import product
from typing import Any

from betahat.kernels.aligned import aligned_empty
from betahat.kernels.jit import Function, array, inlined, kernel
from betahat.kernels.padded import ROW_STEPS, load_row, row_step, store_row
from betahat.kernels.tracing import LANES, fma
from betahat.kernels.vector import STEP, address, load, peek, peek_int32, splat, store
from betahat.support.arrays import Codes, Floats, Integers

APPLY, AGAINST_MEANS, FROM_MEANS = range(3)
#: Runs' starts, the lines' codes, the cells' weights or none, the runs' weights, the largest factor's loadings, and
#: the loadings of the last lines.
RunArrays = tuple[Integers, Codes, Floats, Floats, Floats, Floats]

#: The numbers of smaller factors, and of the largest one's trends, whose loops are unrolled in the wheel.
_UNROLLED = (1, 0), (2, 0), (3, 0), (1, 1), (2, 1)
#: Stands for those of the arrays, in a kernel that takes three times as long.
_ANY_COUNTS = 0, 0


@inlined
def _effects_of(r: int, table: int, lines: Any) -> Any:
    codes, loadings, cells, plain, loaded, step = lines
    total = load_row(table + step * peek_int32(codes + 4 * r), step) if plain else splat(0.0)
    for f in range(1, plain):
        total = total + load_row(table + step * peek_int32(codes + 4 * (cells * f + r)), step)
    for f in range(loaded):
        effects = load_row(table + step * peek_int32(codes + 4 * (cells * (plain + f) + r)), step)
        total = fma(effects, splat(peek(loadings + 8 * (cells * f + r))), total)
    return total


@inlined
def _add_to_levels(r: int, table: int, lines: Any, value: Any) -> None:
    codes, loadings, cells, plain, loaded, step = lines
    for f in range(plain):
        at = table + step * peek_int32(codes + 4 * (cells * f + r))
        store_row(at, step, load_row(at, step) + value)
    for f in range(loaded):
        at = table + step * peek_int32(codes + 4 * (cells * (plain + f) + r))
        store_row(at, step, fma(value, splat(peek(loadings + 8 * (cells * f + r))), load_row(at, step)))


@inlined
def _weighed(value: Any, weights: Floats, r: int, weighted: bool) -> Any:
    return value * splat(peek(address(weights) + 8 * r)) if weighted else value


@cache
def _sweeper(step: int, factors: int, trends: int, weighted: bool) -> Function:
    """For rows of `step` bytes, and this many smaller factors and trends of the largest."""

    def sweep_runs(
        starts: Integers,
        codes: Codes,
        weights: Floats,
        totals: Floats,
        own: Floats,
        loadings: Floats,
        effects: Floats,
        means: Floats,
        out: Floats,
        scratch: Floats,
        begin: int,
        end: int,
        mode: int,
    ) -> None:
        cells, loaded, slopes = codes.shape[1], 0 if factors else len(loadings), trends if factors else len(own)
        lines = address(codes), address(loadings), cells, factors if factors else len(codes) - loaded, loaded, step
        table, fits, part_bytes = address(effects), address(scratch), means.strides[0] * len(totals)
        for run in range(begin, end):
            first, last, mean_at = starts[run], starts[run + 1], address(means) + means.strides[0] * run
            for k in range(slopes + 1):
                fit = splat(0.0)
                if mode == AGAINST_MEANS:
                    fit = load_row(mean_at + part_bytes * k, step)
                else:
                    for r in range(first, last):
                        value = _weighed(_effects_of(r, table, lines), weights, r, weighted)
                        fit = fit + (value * splat(peek(address(own) + 8 * (cells * (k - 1) + r))) if k else value)
                    fit = fit * splat(1 / peek(address(totals) + 8 * run))
                if mode == FROM_MEANS:
                    store_row(mean_at + part_bytes * k, step, load_row(mean_at + part_bytes * k, step) - fit)
                store(fits + STEP * k, -fit)
            constant = load(fits)
            for r in range(first, first if mode == FROM_MEANS else last):
                value = constant + _effects_of(r, table, lines) if mode == APPLY else constant
                for k in range(slopes):
                    value = fma(load(fits + STEP * (k + 1)), splat(peek(address(own) + 8 * (cells * k + r))), value)
                _add_to_levels(r, address(out), lines, _weighed(value, weights, r, weighted))

    table = array("float64", 2)
    of_runs = array("int64"), array("int32", 2), array("float64"), array("float64"), table, table
    return kernel(*of_runs, table, array("float64", 2, "A"), table, table, int, int, int)(sweep_runs)


def sweep(runs: RunArrays, mode: int, effects: Floats, means: Floats, out: Floats, span: tuple[int, int]) -> None:
    """Over a span of the runs. With u the sum of a row's effects, and ū its run's weighted fit of those:

    APPLY adds w·(u - ū) to `out` at each of the row's levels, which applies the reduced system;
    AGAINST_MEANS does the same with u = 0 and ū from `means`; FROM_MEANS takes the fit from `means`.
    The fit is on a constant and the largest factor's loadings, and `means` has all the runs' rows for each in turn.
    `effects` and `out` are padded tables of up to LANES columns.
    """
    _, codes, weights, _, own, loadings = runs
    counts = len(codes), len(own)
    if len(loadings) or (len(own) and counts not in _UNROLLED):
        counts = _ANY_COUNTS
    _sweeper(row_step(out), *counts, bool(len(weights)))(
        *runs, effects, means, out, aligned_empty(len(own) + 1, LANES), *span, mode
    )


# Declaring a kernel on import puts it in the wheel.
for _step, _counts, _weighted in product(ROW_STEPS, [*_UNROLLED, _ANY_COUNTS], [False, True]):
    _sweeper(_step, *_counts, _weighted)
