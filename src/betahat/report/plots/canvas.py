"""The figure that every plot is drawn on, its colours, and how a user's text gets onto it."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.patheffects import withStroke

from betahat.support.arrays import Floats
from betahat.support.errors import UsageError, counted
from betahat.support.markup.terminal import printable

#: Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
BLUE, ORANGE = COLOURS[:2]
DARK, GREY = "#333333", "#888888"
#: Keeps matplotlib from reading a user's dollar signs and underscores as mathematics.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
#: Keeps a line clear of the dark cells that it crosses.
HALO: dict[str, Any] = {"path_effects": [withStroke(linewidth=3.2, foreground="white", alpha=0.7)]}
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": "--"}
SMALL_PANEL = (4.2, 3.2)
MOST_PANELS = 30
_CAPTION_LETTERS_PER_INCH, _LETTERS_PER_INCH = 15, 13
_MOST_NAMES = 30
#: A longer legend would cover the data.
_MOST_ENTRIES_INSIDE = 4


class Plot(Figure):
    """A figure that pyplot does not know of, and that a notebook shows all the same."""

    caption = ""
    #: The user's figure, if the panels are there. This one then stays empty, and only holds the caption.
    host: Figure | None = None

    @property
    def shown(self) -> Figure:
        return self.host or self

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()

    def add_caption(self, *sentences: str) -> None:
        self.caption = printable(" ".join(filter(None, sentences)))
        if self.caption:
            lines = textwrap.fill(self.caption, int(self.get_figwidth() * _CAPTION_LETTERS_PER_INCH))
            self.supxlabel(lines, fontsize=8, color="#555555", **PLAIN)

    def panel_images(self, dpi: int) -> list[tuple[str, bytes]]:
        """Each panel's title and PNG, without the caption, for a page to arrange as its width allows."""
        self.set_dpi(dpi)
        canvas: Any = FigureCanvasAgg(self)
        canvas.draw()
        upwards, images = np.asarray(canvas.buffer_rgba())[::-1], []
        for axes in self.axes:
            box = axes.get_tightbbox()
            assert box is not None
            left, bottom, right, top = np.maximum(box.padded(3).extents, 0).astype(int)
            image = BytesIO()
            imsave(image, upwards[bottom:top, left:right][::-1].copy(), format="png", origin="upper")
            images.append((axes.get_title("left"), image.getvalue()))
        return images


def columns_for(count: int) -> int:
    return 2 if count == 4 else min(count, 3)


def panels(count: int = 1, size: tuple[float, float] | None = None, *, ax: Any = None) -> tuple[Plot, list[Axes]]:
    """`size` is that of one panel, in inches. `ax` is the user's own axes, which keep their style."""
    if ax is not None:
        return _hosted(count, ax)
    columns = columns_for(count)
    rows = math.ceil(count / columns)
    width, height = size or ((6.4, 4.4) if count == 1 else SMALL_PANEL)
    figure = Plot(figsize=(columns * width, rows * height + 0.3), layout="constrained")
    FigureCanvasAgg(figure)
    made = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
    for axes in made:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
        axes.locator_params(nbins=6)
        axes.grid(color="#ebedf0", linewidth=0.7)
        axes.set_axisbelow(True)
    return figure, made


def _hosted(count: int, ax: Any) -> tuple[Plot, list[Axes]]:
    given = list(np.ravel(np.array(list(ax) if isinstance(ax, Iterable) else ax, object)))
    if not given or not all(isinstance(axes, Axes) for axes in given):
        raise UsageError("ax= must be a matplotlib Axes, or a list or array of them, as plt.subplots() gives.")
    if len(given) != count:
        raise UsageError(
            f"This plot has {counted(count, 'panel')}, but ax= holds {len(given)}. "
            f"Give one Axes for each, as from plt.subplots(1, {count})."
        )
    figure = Plot()
    figure.host = given[0].figure.figure  # The whole figure, also for axes in a subfigure.
    return figure, given


def shortened(text: object, most: int = 40) -> str:
    """Cut in the middle, since long names often differ only at their ends."""
    whole = printable(str(text))
    return whole if len(whole) <= most else f"{whole[: most // 2]}…{whole[-(most - most // 2 - 1) :]}"


def entitle(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    assert axes.figure is not None
    letters = 56 if len(axes.figure.axes) == 1 else 38
    axes.set_title(shortened(title, letters), loc="left", fontsize=11, **PLAIN)
    axes.set_xlabel(shortened(x, letters), **PLAIN)
    axes.set_ylabel(shortened(y, letters * 5 // 6), **PLAIN)


def add_legend(axes: Axes, entries: Sequence[tuple[Artist, str]], title: str = "") -> None:
    # Matplotlib hides a label that starts with an underscore, so the texts are set afterwards.
    beside = len(entries) > _MOST_ENTRIES_INSIDE and isinstance(axes.figure, Plot)
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside else {"loc": "best"}
    legend = axes.legend([handle for handle, _ in entries], ["-"] * len(entries), fontsize=8, **place)
    if title:
        legend.set_title(shortened(title, 24))
        legend.get_title().set(fontsize=8, fontweight="bold", **PLAIN)
        legend.set_alignment("left")
    legend.get_frame().set_linewidth(0)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=shortened(label), **PLAIN)


def name_levels(axes: Axes, places: Floats, names: Sequence[str]) -> None:
    """Along the x axis, slanted if they would run into each other."""
    labels = [shortened(name, 24) for name in names]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if len(labels) > names_across(axes, labels) else {}
    step = math.ceil(len(labels) / _MOST_NAMES)
    axes.set_xticks(places[::step], labels[::step], **slant, **PLAIN)


def names_across(axes: Axes, names: Sequence[str]) -> int:
    """How many such names fit side by side under the axes."""
    assert axes.figure is not None
    letters = _LETTERS_PER_INCH * axes.bbox.width / axes.figure.dpi
    return max(1, int(letters / (max(map(len, names)) + 1)))


def say_instead(axes: Axes, reason: str) -> None:
    """For a panel that has nothing to show."""
    axes.set(xticks=[], yticks=[])
    lines = textwrap.fill(reason, 36)
    axes.text(0.5, 0.5, lines, ha="center", va="center", color=GREY, transform=axes.transAxes, **PLAIN)


def show_dates(axes: Axes) -> None:
    """For an x axis that counts days from 1970, as matplotlib's dates do."""
    dates: Any = AutoDateLocator, ConciseDateFormatter
    locator = dates[0](minticks=3, maxticks=7)
    axes.xaxis.set(major_locator=locator, major_formatter=dates[1](locator))
