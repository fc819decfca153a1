"""Dataclasses that cost little at import.

`dataclass` compiles up to six methods for each class, which came to a third of the time that a short script spent
in betahat. Here it compiles only `__init__`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)


@dataclass_transform(field_specifiers=(field,))
def record(*, frozen: bool = False, eq: bool = True, slots: bool = False) -> Callable[[Class], Class]:
    """As `dataclass`, but only the type checker enforces `frozen`. So it is not for the classes that users hold."""

    def decorate(written: Any) -> Any:
        # Or `dataclass` would work out the signature to serve as one.
        written.__doc__ = written.__doc__ or written.__name__
        made = dataclass(eq=False, repr=False, slots=slots)(written)
        methods = {"__repr__": _with_fields} | (_by_value(made, hashable=frozen) if eq else {})
        for name in methods.keys() - vars(made).keys():
            setattr(made, name, methods[name])
        return made

    return decorate


def _with_fields(self: Any) -> str:
    shown = [f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr]
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _by_value(made: Any, *, hashable: bool) -> dict[str, Any]:
    values = attrgetter("__class__", *(each.name for each in fields(made) if each.compare))

    def equals(self: Any, other: Any) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    def hashed(self: Any) -> int:
        return hash(values(self))

    return {"__eq__": equals, "__hash__": hashed if hashable else None}
