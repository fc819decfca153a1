"""Later passes over responses that each lack rows of their own. Each is a group, with a copy of every row.

The copies are not made: X is whitened once, and a small matrix turns those coordinates into each response's own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.algebra.chunk import Chunk
from betahat.algebra.keyed import Keys
from betahat.algebra.narrow import mixed, squares
from betahat.kernels.double import Doubles
from betahat.model.gap_moments import Filled
from betahat.model.model import Model
from betahat.model.rows import Rows
from betahat.model.stack import Stack
from betahat.model.unchanged import Checksum
from betahat.sources.base import Batch
from betahat.support.arrays import Array, Codes, Floats, Mask
from betahat.support.lazy import lazy

#: How many times longer than a response's coordinate its terms may be. Each row then keeps 14 digits.
_MOST_CANCELLATION = 30


class SharedRows:
    """The rows that X alone keeps, under its fit to them, which is of full rank."""

    def __init__(self, model: Model, batch: Batch, chunk: Chunk) -> None:
        self.model, self.batch, self.chunk = model, batch, chunk
        self._classes: dict[tuple[str, ...], tuple[Codes, Keys]] = {}

    @lazy
    def weights_and_freq(self) -> tuple[Floats | None, Floats | None]:
        return self.model.design.weights(self.batch)

    @lazy
    def roots(self) -> Floats | None:
        weights = self.weights_and_freq[0]
        return None if weights is None else np.sqrt(weights)

    @lazy
    def q(self) -> Floats:
        whitened = self.chunk.combine(self.model.coding.on_raw(self.model.whitener))[0]
        return np.asarray(whitened if self.roots is None else whitened * self.roots)

    @lazy
    def columns(self) -> Doubles:
        """X's columns as combinations of the coordinates: the inverse of the whitener, which is a triangle."""
        width, whitener = self.model.coding.width, self.model.whitener
        inverse = Doubles(np.eye(width), np.zeros((width, width)))
        for k in range(width):
            inverse[k] = inverse[k] / whitener[k, k]
            if k + 1 < width:
                inverse[k + 1 :] = inverse[k + 1 :] - whitener[k + 1 :, k, None] * inverse[k]
        return inverse

    def classes(self, names: tuple[str, ...]) -> tuple[Codes, Keys]:
        if names not in self._classes:
            self._classes[names] = Keys.of([self.batch[name] for name in names])
        return self._classes[names]


class GapRows(Rows[Stack]):
    """The one batch of all the copies, response by response. Its numbers are finite even in the gaps."""

    def __init__(self, shared: SharedRows, filled: Filled, model: Stack, batch: Batch) -> None:
        self.model, self.batch, self._shared, self._filled = model, batch, shared, filled
        self._count, self._length = filled.values.shape
        self.groups = np.arange(self._count, dtype=np.int32).repeat(self._length)

    def _by_response(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], self._count, self._length)

    def of_group(self, values: Array) -> Array:
        return values.T.repeat(self._length, -1)

    def totals(self, values: Floats) -> Floats:
        return np.asarray(self._by_response(values).sum(2).T)

    def products(self, left: Floats, right: Floats) -> Floats:
        sets = self._by_response(left).swapaxes(0, 1)
        return squares(sets) if left is right else sets @ self._by_response(right).transpose(1, 2, 0)

    def known_classes(self, names: Sequence[str]) -> tuple[Codes, Keys]:
        own, keys = self._shared.classes(tuple(names))
        codes = (np.arange(self._count, dtype=np.int32)[:, None] * np.int32(len(keys)) + own).ravel()
        sizes = np.tile(np.bincount(own, minlength=len(keys)), self._count)
        has_rows = sizes > np.bincount(codes[self._filled.gaps], minlength=len(sizes))
        if not has_rows.all():
            codes = (np.cumsum(has_rows, dtype=np.int32) - 1).take(codes)
        codes[self._filled.gaps] = 0
        groups, classes = np.nonzero(has_rows.reshape(self._count, len(keys)))
        return codes, Keys((groups.astype(np.int32), *keys[classes].columns))

    def combine_in_halves(self, combinations: Doubles, halves: int) -> Floats:
        chunk, on_raw = self._filled.chunk, self.model.coding.on_raw
        outputs = [chunk.combine(on_raw(combinations[:, k]), None, halves) for k in range(combinations.shape[1])]
        combined = outputs[0] if len(outputs) == 1 else np.stack(outputs, 1)
        return combined.reshape(halves, len(outputs), self.batch.length)

    @lazy
    def used(self) -> Mask:
        return self._filled.present.ravel()

    def _with_zeros(self, values: Floats) -> Floats:
        """In place."""
        for line in np.atleast_2d(values):
            line[self._filled.gaps] = 0.0
        return values

    def zero_unused(self, values: Floats) -> Floats:
        return self._with_zeros(values.copy())

    @lazy
    def _weights_and_freq(self) -> Any:
        return tuple(None if each is None else np.tile(each, self._count) for each in self._shared.weights_and_freq)

    @lazy
    def freq(self) -> Floats | None:
        return None if self._shared.weights_and_freq[1] is None else self.zero_unused(self._weights_and_freq[1])

    def weighted(self, values: Floats) -> Floats:
        if self._shared.roots is None:
            return self.zero_unused(values)
        return self._with_zeros((self._by_response(values) * self._shared.roots).reshape(values.shape))

    def _new_q(self) -> Floats:
        width = self.model.coding.width
        whiteners = self.model.whitener[..., :width].map(lambda half: half.swapaxes(0, 1).reshape(-1, width))
        turns = (whiteners @ self._shared.columns).hi
        if not (np.einsum("ij,ij->i", turns, turns) <= _MOST_CANCELLATION**2).all():
            return self.weighted(self.whitened)
        return self._with_zeros(mixed(turns, self._shared.q).reshape(width, self.batch.length))

    @lazy
    def q(self) -> Floats:
        return self._new_q()

    def basis_times(self, factors: Floats) -> Floats:
        scaled = self._new_q()
        scaled *= factors
        return scaled

    def checksum(self) -> Checksum:
        """These are the very arrays that were fitted."""
        return Checksum(self.batch.length, self.model.rows_used, self.model.residual_squares)
