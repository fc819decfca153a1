"""Double-double sums by class of the rows of a sparse matrix, which are themselves sparse."""

from typing import NamedTuple

import numpy as np

from betahat.kernels.double import Doubles
from betahat.kernels.jit import array, kernel
from betahat.kernels.tracing import loose_product
from betahat.kernels.vector import address, double, first_lane, high, low, poke, poke_int32, splat, splat_double
from betahat.support.arrays import Array, Codes, Floats, Integers


class Listed(NamedTuple):
    """A matrix's entries. Those of one column are together."""

    rows: Array
    columns: Array
    values: Doubles


@kernel(*[array("int32")] * 2, *[array("float64")] * 3, array("int64"), array("int32", 2), array("float64", 2))
def _sum(
    classes: Codes,
    columns: Codes,
    highs: Floats,
    lows: Floats,
    factors: Floats,
    latest: Integers,
    places: Codes,
    sums: Floats,
) -> int:
    """`latest` is where each class's last sum is. It belongs to this column unless it is before the column's first."""
    count, first = 0, 0
    for k in range(len(classes)):
        if k and columns[k] != columns[k - 1]:
            first = count
        term = loose_product(double(splat(highs[k]), splat(lows[k])), double(splat(factors[k]), splat(0.0)))
        place, so_far = latest[classes[k]], double(splat(0.0), splat(0.0))
        if place >= first:
            so_far = splat_double(address(sums) + 16 * place, 8)
        else:
            place = count
            count += 1
            poke(address(latest) + 8 * classes[k], place)
            poke_int32(address(places) + 8 * place, np.int64(classes[k]))
            poke_int32(address(places) + 8 * place + 4, np.int64(columns[k]))
        total = so_far + term
        poke(address(sums) + 16 * place, first_lane(high(total)))
        poke(address(sums) + 16 * place + 8, first_lane(low(total)))
    return count


def summed_by_class(entries: Listed, factors: Floats, classes: Codes, count: int) -> Listed:
    """With classes in place of rows. Each row has a factor and a class, which is below `count`."""
    rows, columns, values = entries
    places, sums = np.empty((len(rows), 2), np.int32), np.empty((len(rows), 2))
    whole_numbers = (np.ascontiguousarray(each, np.int32) for each in (classes[rows], columns))
    numbers = map(np.ascontiguousarray, (values.hi, values.lo, factors[rows]))
    found = _sum(*whole_numbers, *numbers, np.full(count, -1, np.int64), places, sums)
    classes, columns = places[:found].T.copy()
    return Listed(classes, columns, Doubles(*sums[:found].T.copy()))
