"""Which missing values drop a row. All do, but for those in a condition that is decided without them."""

import numpy as np

from betahat.design.bases import STATEFUL
from betahat.design.expressions import Evaluator
from betahat.formula.functions import columns_in, function_of, operands
from betahat.formula.syntax import CONNECTIVES, Node, is_chain, walk, walk_all
from betahat.sources.base import Batch, Column
from betahat.support.arrays import Mask
from betahat.support.classes import record


@record(frozen=True)
class Presence:
    #: The columns in which no value may be missing.
    complete: tuple[str, ...]
    #: Conditions with & or |, which may be true or false although one side is missing.
    joined: tuple[Node, ...]
    #: The columns of such conditions that use a transform, which must know its rows before it can be computed.
    transformed: tuple[str, ...]

    @staticmethod
    def of(*variables: Node) -> "Presence":
        conditions = [part for part in walk_all(variables, _unless_joined) if is_chain(part, *CONNECTIVES)]
        joined = [node for node in conditions if not any(function_of(part) in STATEFUL for part in walk(node))]
        transformed = columns_in(*(node for node in conditions if node not in joined))
        complete = (*columns_in(*variables, inside=_unless_joined), *transformed)
        return Presence(complete, tuple(joined), tuple(transformed))

    def clear_undecided(self, keep: Mask, evaluator: Evaluator, batch: Batch) -> None:
        for condition in self.joined:
            keep &= ~np.isnan(evaluator.value(condition).number.hi)
        for name in self.transformed:
            clear_absent(keep, batch[name])


def _unless_joined(node: Node) -> tuple[Node, ...]:
    return () if is_chain(node, *CONNECTIVES) else operands(node)


def clear_absent(keep: Mask, column: Column) -> None:
    if column.may_be_absent and (absent := column.absent()).any():
        keep &= ~absent
