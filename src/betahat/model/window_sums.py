"""The moments of windows, a block of them at a time."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk, Feed, feed
from betahat.algebra.moments import Layout, Moments
from betahat.kernels import sliding, tile
from betahat.kernels.aligned import aligned_zeros
from betahat.kernels.decaying import decayed_moments
from betahat.kernels.double import Doubles
from betahat.kernels.tracing import LANES
from betahat.model.decay import first_remembered
from betahat.support.arrays import Floats, Integers
from betahat.support.classes import record

#: Moments of aligned stretches of this many rows, and of pairs of those and so on, are remembered.
_STRETCH = 2**15
#: The windows that are solved at once hold about this many numbers.
_BLOCK_NUMBERS = 2**18
#: Where all the windows of a block share this many rows, those are summed by the quicker kernel of a single fit.
_MANY_SHARED = 1024
_NOTHING_SHARED = np.zeros((0, 0))


@cache
def _packed_places(side: int) -> Integers:
    places = np.zeros((side, side), np.int64)
    places[np.triu_indices(side)] = np.arange(side * (side + 1) // 2)
    return np.maximum(places, places.T)


@record()
class WindowBlock:
    """Consecutive windows' packed moments, with the constant first. The arrays are too long, and are reused."""

    fits: slice
    sums: Floats
    padded_shifts: Floats
    #: With decaying weights: their sums, and the sums of their squares.
    masses: Floats | None = None

    @property
    def count(self) -> int:
        return int(self.fits.stop - self.fits.start)

    def gram(self, places: Any = None) -> Doubles:
        """Of some of the windows, or of all."""
        packed = self.sums[:, slice(self.count) if places is None else places]
        return Doubles(*packed.take(_packed_places(self.padded_shifts.shape[1]), -1))

    @property
    def shifts(self) -> Floats:
        return self.padded_shifts[: self.count]


@record()
class WindowSums:
    """Window k is rows starts[k] to stops[k] of these float64 columns. Neither bound ever falls."""

    feeds: list[Feed]
    weights: Feed | None
    starts: Integers
    stops: Integers
    shifting: bool

    def __post_init__(self) -> None:
        self._stretch = cache(self._stretch)  # type: ignore[method-assign]
        self.side = len(self.feeds) + 1
        self.block_size = max(_BLOCK_NUMBERS // (2 * sliding.packed_size(self.side)), LANES)
        self._descriptors = tile.describe([*self.feeds, *([self.weights] if self.weights else [])])

    def _summed(self, start: int, stop: int) -> Moments:
        def part(column: Feed) -> Feed:
            return feed(Doubles(column[0], column[1])[start:stop])

        layout, keep = Layout.dense(self.side), np.ones(stop - start, bool)
        return Chunk(layout, list(map(part, self.feeds)), keep, self.weights and part(self.weights)).moments()

    def _stretch(self, start: int, size: int) -> Moments:
        if size == _STRETCH:
            return self._summed(start, start + size)
        return self._stretch(start, size // 2) + self._stretch(start + size // 2, size // 2)

    def _moments(self, start: int, stop: int) -> Moments:
        """Of any span of rows, at a cost that grows only with the logarithm of its length."""
        inner = start + -start % _STRETCH
        if inner + _STRETCH > stop:
            return self._summed(start, stop)
        total = self._summed(stop - stop % _STRETCH, stop)
        total = total + self._summed(start, inner) if start < inner else total
        while inner + _STRETCH <= stop:
            size = min(inner & -inner or stop, 1 << (stop - inner).bit_length() - 1)
            total, inner = total + self._stretch(inner, size), inner + size
        return total

    def _shared(self, start: int, stop: int) -> Floats:
        if stop - start <= _MANY_SHARED:
            return _NOTHING_SHARED
        side = self.side
        shift = np.array([0.0, *(values[stop - 1] if self.shifting else 0.0 for values, _, _ in self.feeds)])
        common = self._moments(start, stop).unscaled().shifted(shift).raw()
        shared = np.zeros((2, sliding.packed_size(side)))
        shared[:, _packed_places(side)] = common.hi, common.lo
        return shared

    def _empty_blocks(self, fits: slice) -> Iterator[WindowBlock]:
        room = min(self.block_size, fits.stop - fits.start) + 2 * LANES
        sums, shifts = aligned_zeros(2, room, sliding.packed_size(self.side)), np.zeros((room, self.side))
        for start in range(fits.start, fits.stop, self.block_size):
            yield WindowBlock(slice(start, min(start + self.block_size, fits.stop)), sums, shifts)

    def shares(self, threads: int) -> list[slice]:
        """The windows, in parts for threads to take."""
        return self._divided(4 * threads if threads > 1 else 1)

    def _divided(self, parts: int) -> list[slice]:
        count = len(self.starts)
        step = self.block_size * max(-(-count // (self.block_size * parts)), 1)
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def blocks(self, fits: slice) -> Iterator[WindowBlock]:
        workspace = np.zeros(sliding.workspace_size(self.side))
        for block in self._empty_blocks(fits):
            starts, stops = self.starts[block.fits], self.stops[block.fits]
            shared = self._shared(int(starts[-1]), int(stops[0]))
            out = block.sums, block.padded_shifts, workspace
            sliding.window_moments(self._descriptors, starts, stops, shared, *out, bool(self.weights), self.shifting)
            yield block


@record()
class DecayedSums(WindowSums):
    """Each window starts where its series does. The weights include the decays; see `decayed_moments`."""

    epochs: Integers
    decays: Floats
    counts: Floats

    def shares(self, threads: int) -> list[slice]:
        # Each part first reads the rows that its first window remembers, so there are few.
        return self._divided(threads)

    def blocks(self, fits: slice) -> Iterator[WindowBlock]:
        workspace = np.zeros(sliding.workspace_size(self.side))
        state = np.array([first_remembered(self.epochs, self.starts[fits.start], self.stops[fits.start]), -1, 0])
        for block in self._empty_blocks(fits):
            block.masses = np.empty((2, block.count))
            rows = self.starts[block.fits], self.stops[block.fits], self.epochs, self.decays, self.counts
            out = block.sums, block.padded_shifts, block.masses
            decayed_moments(self._descriptors, *rows, *out, workspace, state, self.shifting)
            yield block
