"""Names beside the few points that stand out."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.transforms import Bbox

from betahat.report.plots.canvas import DARK, PLAIN, shortened
from betahat.support.arrays import Floats
from betahat.support.frames import row_name

#: Sizes in points.
_FONT, _LETTER, _LINE, _RING = 7, 4.4, 9, 5
#: From a point to the near end of its name, the best first.
_SHIFTS = [(side * (9 if up else 6), up * _LINE) for up in (0, 1, -1, 2, -2, 3, -3) for side in (1, -1)]
_LEADER = {"arrowstyle": "-", "color": DARK, "linewidth": 0.5, "shrinkA": 0, "shrinkB": _RING / 2}


def how_named(index: Any) -> str:
    return "by their position from 0" if index is None else "by their index"


def name_rows(axes: Axes, positions: Iterable[int], x: Floats, y: Floats, index: Any) -> None:
    """Ring each point, and put its name where it covers no other ring or name, and the fewest points."""
    assert axes.figure is not None
    axes.plot(x, y, "o", markersize=_RING, markerfacecolor="none", color=DARK, markeredgewidth=0.7, zorder=5)
    axes.get_xlim()  # Settles the limits, which the transform below needs.
    places, size = np.column_stack([x, y]), np.array(axes.bbox.size) * 72 / axes.figure.dpi
    spots = axes.transLimits.transform(places) * size
    drawn = [np.asarray(each.get_offsets()) for each in axes.collections if isinstance(each, PathCollection)]
    points = axes.transLimits.transform(np.vstack([places, *drawn])) * size
    taken = [Bbox([spot, spot]).padded(_RING / 2) for spot in spots]
    for position, place, spot in zip(positions, places, spots, strict=True):
        name = shortened(row_name(index, position), 20)
        boxes = [_box(spot + shift, np.sign(shift[0]) * _LETTER * len(name)) for shift in _SHIFTS]
        clashes = [box.count_overlaps(taken) + int(min(box.min) < 0 or (size < box.max).any()) for box in boxes]
        covered = [box.padded(2).count_contains(points) for box in boxes]
        # A name just over or under another ring would seem to be that one's.
        misread = [box.padded(0, _LINE).count_contains(spots) for box in boxes]
        best = int(np.lexsort([covered, misread, clashes])[0])
        taken.append(boxes[best])
        across, up = _SHIFTS[best]
        axes.annotate(
            name,
            tuple(place),
            (across, up),
            textcoords="offset points",
            ha="left" if across > 0 else "right",
            va="center",
            fontsize=_FONT,
            bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5},
            arrowprops={**_LEADER, "relpos": (int(across < 0), 0.5)} if up else None,
            **PLAIN,
        )


def _box(start: Floats, length: float) -> Bbox:
    left, right = sorted([start[0], start[0] + length])
    return Bbox.from_extents(left, start[1] - _FONT / 2, right, start[1] + _FONT / 2)
