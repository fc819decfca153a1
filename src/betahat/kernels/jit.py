"""How kernels are declared. Each is compiled once per machine, for one signature, and runs without the GIL."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from betahat.kernels import cache, native
from betahat.support.classes import record

Function = Callable[..., Any]

#: Called just before Numba compiles a kernel, which takes seconds.
on_compile: list[Callable[[], None]] = []

_lock = threading.RLock()


def _make_forks_wait() -> None:
    """Until a compilation ends, or the child would inherit Numba's and LLVM's locks, held for good."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


_make_forks_wait()


@functools.cache
def _make_forks_wait_before_logging() -> None:
    """Numba needs logging's lock, which logging takes before a fork. The hook that was registered last runs first."""
    import logging  # noqa: F401

    _make_forks_wait()


@record(frozen=True)
class ArrayType:
    dtype: str
    dimensions: int
    layout: str


def array(dtype: str, dimensions: int = 1, layout: str = "C") -> ArrayType:
    """An argument type, with layout "C" for contiguous or "A" for any. Kernels write to it through its address."""
    return ArrayType(dtype, dimensions, layout)


class Helper:
    def __init__(self, function: Function, *, inline: bool) -> None:
        self.function, self.inline = function, inline

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"Only a kernel can call {self.function.__name__}.")


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    return Helper(function, inline=False)


def inlined(function: Function) -> Function:
    """A helper that is copied into each caller, so that its loops unroll where their lengths are constants."""
    return Helper(function, inline=True)


class Kernel:
    def __init__(self, function: Function, arguments: tuple[ArrayType | type, ...]) -> None:
        self.function, self.arguments, self.name = function, arguments, function.__name__
        variant = [cell.cell_contents for cell in function.__closure__ or ()]
        # The source is read now: by the first call, an upgrade may have replaced what was imported.
        sources = cache.sources_digest(function.__code__.co_filename)
        #: All that decides the kernel's code, apart from the processor and the tools.
        self.recipe = repr((function.__qualname__, variant, arguments, sources))


#: Every kernel declared so far. The wheel holds those that importing the modules of this folder declares.
declared: list[Kernel] = []


def kernel(*arguments: ArrayType | type) -> Callable[[Function], Function]:
    """A function that Python calls, with these argument types. `int` and `float` stand for scalars.

    It returns nothing, a number or a tuple of numbers.
    """

    def decorate(function: Function) -> Function:
        declaration = Kernel(function, arguments)
        declared.append(declaration)
        compiled: list[Function] = []

        def call(*values: Any) -> Any:
            if not compiled:
                if not (code := cache.read_object(declaration.name, declaration.recipe)):
                    _make_forks_wait_before_logging()
                with _lock:
                    compiled[:] = compiled or [native.load(code or _compile(declaration))]
            return compiled[0](*values)

        return call

    return decorate


def _compile(kernel: Kernel) -> bytes:
    """Object code, from the wheel's bitcode if that is there, and else from Python."""
    if not (bitcode := cache.read_bitcode(kernel.name, kernel.recipe)):
        for announce in on_compile:
            announce()
        from betahat.kernels.compiler import to_bitcode

        bitcode = to_bitcode(kernel)
    code = native.object_code(bitcode)
    if not native.needs_numba(bitcode):
        cache.write_object(kernel.name, kernel.recipe, code)
    return code
