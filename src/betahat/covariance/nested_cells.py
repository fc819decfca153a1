"""The commonest lone parts of a wide model: the dummy of a level, or of a cell, that lies within one cluster."""

from collections.abc import Sequence

import numpy as np

from betahat.algebra.keyed import Keys
from betahat.model.partition import key_columns
from betahat.model.rows import Rows, reduce_rows
from betahat.model.stack import Stack
from betahat.sources.base import Source
from betahat.support.arrays import Floats, Integers

#: A dummy is among the combinations of the columns if its projection lacks less than this of its squares.
_ROUNDING = 1e-14


def nested_cells(stack: Stack, source: Source, names: Sequence[str], clusters: Keys) -> Floats:
    """dummies × coordinates, each of length 1, for one fit."""
    if not len(dummies := _in_one_cluster(stack, source, names, clusters)):
        return np.zeros((0, stack.dimensions))
    products = stack.moments.shifted(np.zeros_like(stack.moments.shift)).raw()[dummies]
    totals = products.hi[np.arange(len(dummies)), dummies]
    projections = (stack.whitener @ stack.coding.of_raw(products).T).hi.T / np.sqrt(totals[:, None])
    return np.asarray(projections[np.einsum("ij,ij->i", projections, projections) > 1 - _ROUNDING])


def _in_one_cluster(stack: Stack, source: Source, names: Sequence[str], clusters: Keys) -> Integers:
    """The raw columns that are such dummies."""
    layout, sizes = stack.design.layout, stack.moments.sizes
    starts = layout.starts(sizes)
    blocks = [
        (block, start + block.columns.index(0))
        for block, start in zip(layout.blocks, starts, strict=False)
        if block.factors and 0 in block.columns and not block.bundle
    ]

    def task(rows: Rows[Stack]) -> Integers:
        """For each raw column, its greatest cluster and its least one, negated."""
        extremes = np.full((2, starts[-1]), -len(clusters))
        own = clusters.codes(key_columns(rows, names))[rows.used_rows].astype(np.int64)
        for block, first in blocks:
            columns = first + rows.chunk.cells(block.factors)[rows.used_rows] * np.int64(len(block.columns))
            np.maximum.at(extremes[0], columns, own)
            np.maximum.at(extremes[1], columns, -own)
        return extremes

    if not blocks:
        return np.zeros(0, np.int64)
    greatest, negated_least = reduce_rows(stack, source, task, lambda a, b: np.maximum(a, b), names, whitens=False)
    return np.flatnonzero(greatest == -negated_least)
