"""Products with a long, narrow matrix, in pieces that BLAS does on the calling thread.

Its own threads gain nothing on these, and then spin for a while on the cores that our workers need.
"""

import numpy as np

from betahat.support.arrays import Floats

#: OpenBLAS starts its threads above this many multiplications.
_ALONE = 2**18
_SHORTEST_STEP = 64
#: With more products a row than this, there is enough work for its threads.
_MOST_HALVED = 2**14
#: With fewer rows, BLAS takes longer over an array's product with itself than over two halves of it, if it is long.
_SYMMETRIC, _LONG = 32, 1000
#: An array with this many rows is multiplied by a narrow one so many rows at a time, in steps that are then long.
_TALL, _TALL_BAND = 96, 24
#: A triangle is multiplied in up to this many bands of rows, each of at least so many.
_BANDS, _LEAST_BAND = 8, 14


def _step(a: Floats, b: Floats, length: int) -> int:
    step = _ALONE // max(len(a) * len(b), 1)
    return step if _SHORTEST_STEP <= step < length else 0


def _needs_halving(a: Floats, b: Floats, length: int) -> bool:
    return _ALONE // _SHORTEST_STEP < len(a) * len(b) <= _MOST_HALVED and length > 8 * _SHORTEST_STEP


def _in_steps(long: Floats, step: int) -> Floats:
    """steps × rows × step: a view of the whole steps."""
    count = long.shape[1] // step
    return long[:, : count * step].reshape(len(long), count, step).transpose(1, 0, 2)


def _by_rows(a: Floats, b: Floats) -> Floats:
    """a @ b.T, some rows of a at a time if b is small."""
    step = _ALONE // max(b.size, 1)
    if not 16 <= step < len(a):
        return a @ b.T
    result, right = np.empty((len(a), len(b))), np.ascontiguousarray(b.T)
    for start in range(0, len(a), step):
        np.matmul(a[start : start + step], right, out=result[start : start + step])
    return result


def cross(a: Floats, b: Floats) -> Floats:
    """a @ b.T, where both have few rows and many columns."""
    if a is b and 1 < len(a) < _SYMMETRIC and a.shape[1] >= _LONG:
        return np.vstack([cross(half, a) for half in (a[: len(a) // 2], a[len(a) // 2 :])])
    if len(a) >= _TALL and 1 < len(b) <= _TALL // 2 and a.shape[1] >= _LONG // 2 and a.flags.c_contiguous:
        return _cross_in_bands(a, b)
    if _needs_halving(a, b, a.shape[1]):
        return _cross_in_halves(a, b) if len(a) >= len(b) else _cross_in_halves(b, a).T
    if not (step := _step(a, b, a.shape[1])):
        return _by_rows(a, b)
    whole = a.shape[1] // step * step
    total: Floats = (_in_steps(a, step) @ _in_steps(b, step).mT).sum(0) + a[:, whole:] @ b[:, whole:].T
    return total


def squares(sets: Floats) -> Floats:
    """`cross` of each of these with itself."""
    count, side, length = sets.shape
    if count == 1 or (side < _SYMMETRIC and side * side * length > 2 * _ALONE):
        products = [cross(each, each)[None] for each in sets]
        return products[0] if count == 1 else np.concatenate(products)
    if not 1 < side < _SYMMETRIC:
        return sets @ sets.mT
    return np.concatenate([sets[:, : side // 2] @ sets.mT, sets[:, side // 2 :] @ sets.mT], 1)


def _cross_in_bands(a: Floats, b: Floats) -> Floats:
    right, total = np.ascontiguousarray(b.T), np.zeros((len(a), len(b)))
    whole, step = len(a) // _TALL_BAND * _TALL_BAND, _ALONE // (_TALL_BAND * len(b))
    for start in range(0, len(right), step):
        left, own = a[:, start : start + step], right[start : start + step]
        total[:whole] += (left[:whole].reshape(-1, _TALL_BAND, len(own)) @ own).reshape(whole, len(b))
        total[whole:] += left[whole:] @ own
    return total


def _cross_in_halves(a: Floats, b: Floats) -> Floats:
    top, bottom = np.array_split(a, 2)
    if a is not b:
        return np.vstack([cross(top, b), cross(bottom, b)])
    corner = cross(top, bottom)
    return np.block([[cross(top, top), corner], [corner.T, cross(bottom, bottom)]])


def mixed(small: Floats, long: Floats, out: Floats | None = None) -> Floats:
    """small @ long, where `long` has few rows and many columns. The rows of `out` must be contiguous."""
    out = np.empty((len(small), long.shape[1])) if out is None else out
    if len(small) > 1 and _needs_halving(small, long, long.shape[1]):
        for rows, own in zip(np.array_split(small, 2), np.array_split(out, 2), strict=True):
            mixed(rows, long, own)
    elif step := _step(small, long, long.shape[1]):
        whole = long.shape[1] // step * step
        np.matmul(small, _in_steps(long, step), out=_in_steps(out, step))
        np.matmul(small, long[:, whole:], out=out[:, whole:])
    else:
        np.matmul(small, long, out=out)
    return out


def banded(triangle: Floats, other: Floats) -> Floats:
    """triangle @ other, which skips the zeros at both ends of the triangle's rows."""
    count = min(len(triangle) // _LEAST_BAND, _BANDS)
    if count < 2:
        return mixed(triangle, other)
    out = np.empty((len(triangle), other.shape[1]))
    for band, own in zip(np.array_split(triangle, count), np.array_split(out, count), strict=True):
        used = np.flatnonzero(band.any(0))
        span = slice(used[0], used[-1] + 1) if len(used) else slice(0)
        mixed(band[:, span], other[span], own)
    return out
