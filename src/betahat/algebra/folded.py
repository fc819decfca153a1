"""Matrices over X's columns and many responses, without the products of one response with another.

A *folded* matrix has a row for each column of X and each response, but the responses share one last column. In a
response's row that column is its own, and in X's rows it is the first response's. With one response it is square.
"""

from typing import Any

import numpy as np

from betahat.kernels.double import Doubles
from betahat.support.arrays import Floats, Integers


def diagonal_at(matrices: Doubles, rows: Any) -> Doubles:
    """Of square or folded matrices. Rows may be counted from the end."""
    side, line = matrices.shape[-2:]
    return matrices[..., rows, np.minimum(rows % side, line - 1)]


def unfolded_columns(side: int, line: int) -> Integers:
    """For each entry of a folded matrix, the column that it has in the square one."""
    columns = np.tile(np.arange(line), (side, 1))
    columns[line:, -1] = np.arange(line, side)
    return columns


def unfolded(folded: Floats) -> Floats:
    """The symmetric matrix, with 0 between two responses."""
    side, terms = len(folded), folded.shape[1] - 1
    square, responses = np.zeros((side, side)), np.arange(terms, side)
    square[:, :terms], square[:terms, terms:] = folded[:, :terms], folded[terms:, :terms].T
    square[responses, responses] = folded[terms:, terms]
    return square
