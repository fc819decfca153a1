"""How kernels are compiled: once per machine, for one signature, without the GIL."""

import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import njit, types
from numba.core import codegen, config
from numba.core.caching import FunctionCache

Function = Callable[..., Any]

#: Called just before a kernel is compiled because no cached copy was found.
on_compile: list[Callable[[], None]] = []

# Kernels allocate nothing, so they need none of Numba's runtime.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@cache
def cpu_features() -> set[str]:
    features = config.CPU_FEATURES
    return set((codegen.get_host_cpu_features() if features is None else features).split(","))


def array(dtype: str, dimensions: int = 1, layout: str = "C") -> Any:
    """An argument type. It is read-only so that one compiled kernel takes both kinds of array."""
    return types.Array(getattr(types, dtype), dimensions, layout, readonly=True)


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    compiled: Function = njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    return compiled


@cache
def _sources_digest() -> str:
    digest = hashlib.sha256()
    folder = os.path.dirname(__file__)
    for name in sorted(os.listdir(folder)):
        if name.endswith(".py"):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba watches only a kernel's own file, but kernels here inline code from their neighbours."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return (*super()._index_key(signature, codegen), _sources_digest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The inherited method first imports all that Numba can compile, which doubles the start-up time.
        found = None
        with self._guard_against_spurious_io_errors():
            found = self._load_overload(signature, context)
        if found is None:
            for announce in on_compile:
                announce()
        return found


def kernel(*arguments: Any) -> Callable[[Function], Function]:
    """A function that Python calls, with these argument types. `int` and `float` stand for scalars."""
    signature = tuple({int: types.int64, float: types.float64}.get(kind, kind) for kind in arguments)

    def decorate(function: Function) -> Function:
        compiled: list[Function] = []

        def call(*values: Any) -> Any:
            if not compiled:
                with _lock:
                    compiled[:] = compiled or [_compile(function, signature)]
            return compiled[0](*values)

        return call

    return decorate


def _compile(function: Function, signature: tuple[Any, ...]) -> Function:
    # Each variant has cache files of its own, or processes that compile two at once could mix them up.
    variant = [cell.cell_contents for cell in function.__closure__ or ()], config.CPU_NAME, sorted(cpu_features())
    function.__qualname__ += "_" + hashlib.sha256(repr(variant).encode()).hexdigest()[:8]
    dispatcher: Any = njit(**_OPTIONS)(function)
    try:  # noqa: SIM105
        dispatcher._cache = _Cache(function)
    except RuntimeError:  # Nowhere is writable, so each process compiles for itself.
        pass
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    compiled: Function = dispatcher
    return compiled
