"""Which of a model's columns are computed from the same stored numbers, and so share their rounding."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from betahat.design.design import Design
from betahat.formula.functions import columns_in
from betahat.formula.terms import Term
from betahat.kernels.eliminate import KIN, PARENT
from betahat.support.arrays import Integers
from betahat.support.classes import record


class _CodedTerm(Protocol):
    @property
    def term(self) -> Term: ...

    @property
    def numeric(self) -> Integers: ...


@record(frozen=True)
class _Column:
    numeric: int
    #: The factors that multiply it, and which of their contrasts.
    cell: tuple[frozenset[int], int]


def inputs_of(design: Design) -> list[frozenset[str]]:
    """For each numeric column, the constant first, the columns of the data that it is computed from."""
    return [frozenset(columns_in(*(variable for variable, _ in product))) for product in ((), *design.products)]


def kinship_of(design: Design, terms: Sequence[_CodedTerm]) -> Integers | None:
    """For each column, what the earlier ones are to it; None if none has parents.

    Its kin use none but its own inputs. Its parents are the last of them to use each input, as t² is to t³, and t and
    z are to t:z. A column that has a parent for every input is its own kin; any other has none.
    """
    inputs = inputs_of(design)
    if sum(map(len, inputs)) == len(frozenset().union(*inputs)):
        return None
    columns = _columns(design, terms)
    numeric = np.array([column.numeric for column in columns], np.int64)
    kinship = np.zeros((len(columns), len(columns)), np.int64)
    users: dict[str, list[int]] = {}
    for i, column in enumerate(columns):
        own = inputs[column.numeric]
        parents = [_parent(column, columns, users.get(name, []), inputs) for name in own]
        if own and None not in parents:
            kinship[i, : i + 1] = np.array([KIN if each and each <= own else 0 for each in inputs])[numeric[: i + 1]]
            kinship[i, np.array(parents)] = PARENT
        for name in own:
            users.setdefault(name, []).append(i)
    return kinship if kinship.any() else None


def _columns(design: Design, terms: Sequence[_CodedTerm]) -> list[_Column]:
    columns = []
    for coded in terms:
        factors, seen = frozenset(design.factors_of(coded.term)), Counter[int]()
        for numeric in coded.numeric.tolist():
            columns.append(_Column(numeric, (factors, seen[numeric])))
            seen[numeric] += 1
    return columns


def _parent(column: _Column, columns: list[_Column], users: list[int], inputs: list[frozenset[str]]) -> int | None:
    """Among the earlier `users` of one input. Within a factor's levels, it must be in the same one."""
    for j in reversed(users):
        other = columns[j]
        in_cell = other.cell == column.cell or not column.cell[0]
        if in_cell and other.numeric != column.numeric and inputs[other.numeric] <= inputs[column.numeric]:
            return j
    return None
