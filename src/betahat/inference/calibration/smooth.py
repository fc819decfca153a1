"""Costly functions at many points, by Chebyshev pieces wherever those are right to rounding."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial.chebyshev import chebpts2, chebvander

from betahat.support.arrays import Floats, Integers, Mask

#: With fewer points than this, the pieces' nodes would save little.
FEWEST_POINTS = 1000
_PIECES, _DEGREE = 16, 19
#: A piece is right to rounding if this many of its last coefficients are within this share of its values.
_TAIL, _ROUNDING = 3, 2.0**-48

_NODES = chebpts2(_DEGREE + 1)
_TO_COEFFICIENTS = np.linalg.inv(chebvander(_NODES, _DEGREE)).T


@np.errstate(all="ignore")
def interpolate(functions: Callable[[Floats], Floats], points: Floats, places: Integers, found: Floats) -> Integers:
    """Fills these places of `found`, which is functions × points, and returns those that it could not.

    The other functions are computed from the first.
    The pieces hold equally many points. Those near a jump, a pole or an undefined stretch are divided again.
    """
    places = places[np.argsort(points[places])]
    while len(places) >= FEWEST_POINTS:
        pieces = np.array_split(places, _PIECES)
        first, last = np.array([points[piece[[0, -1]]] for piece in pieces]).T[..., None]
        centres, radii = first / 2 + last / 2, last / 2 - first / 2
        nodes = centres + radii * _NODES
        values = functions(nodes.ravel()).reshape(-1, *nodes.shape)
        # About a value of the piece's own, the sums round far below the last digit.
        middles = values[..., _DEGREE // 2, None]
        coefficients = (values - middles) @ _TO_COEFFICIENTS
        is_right = _is_rounding(coefficients[..., -_TAIL:], values, nodes)
        for k in np.flatnonzero(is_right):
            within = (points[pieces[k]] - centres[k]) / (radii[k] or 1.0)
            answers = coefficients[:, k] @ chebvander(within, _DEGREE).T + middles[:, k]
            for row, answer in zip(found, answers, strict=True):
                row[pieces[k]] = answer
        places = places[np.repeat(~is_right, [len(piece) for piece in pieces])]
        if is_right.mean() < 0.25:
            break
    return places


def _is_rounding(tails: Floats, values: Floats, nodes: Floats) -> Mask:
    """For each piece. A value is uncertain by its own rounding, and by what that of its inputs does to it."""
    slopes = np.abs(np.nan_to_num(np.diff(values) / np.diff(nodes), posinf=0, neginf=0))
    of_first = np.nan_to_num(_least_size(values[0]) / slopes[0].max(-1), posinf=0)
    sizes = _least_size(values) + (_least_size(nodes) + of_first) * slopes.min(-1)
    return np.asarray((np.abs(tails).max(-1) <= _ROUNDING * sizes).all(0) & np.isfinite(values).all((0, 2)))


def _least_size(values: Floats) -> Floats:
    """Along the last axis; 0 if they change sign."""
    return np.asarray(np.maximum(np.maximum(values.min(-1), -values.max(-1)), 0))
