"""From LLVM's portable bitcode to this processor's object code, and from that to a Python function."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding

from betahat.kernels import processor

#: The one symbol that a kernel exports: a C function of Python's METH_FASTCALL kind, whose `self` is CLASSES.
ENTRY = "betahat_kernel"
#: Passed in rather than linked, since importing Numba changes what LLVM takes symbols like PyExc_TypeError to mean.
CLASSES = (np.ndarray, TypeError, RuntimeError)
_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(processor.TRIPLE)
    # What LLVM's loader needs on each architecture.
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(processor.NAME, processor.FEATURES, opt=3, reloc=relocation, jit=True)


def needs_numba(bitcode: bytes) -> bool:
    """Whether the code calls into Numba's own library, and so cannot run in a process that has not imported it."""
    module = binding.parse_bitcode(bitcode)
    wanted = [symbol.name for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration]
    return any(name.lower().startswith(("numba", "_numba", "nrt_", "__svml")) for name in wanted)


def object_code(bitcode: bytes) -> bytes:
    machine, module = _target_machine(), binding.parse_bitcode(bitcode)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return bytes(machine.emit_object(module))


def load(code: bytes) -> Callable[..., Any]:
    # An engine must be made with a module, which it would spend a millisecond on compiling.
    engine = binding.create_mcjit_compiler(empty := binding.parse_assembly(""), _target_machine())
    engine.remove_module(empty)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    definition = _MethodDefinition(ENTRY.encode(), engine.get_function_address(ENTRY), _METH_FASTCALL, None)
    # Python reads the definition, and threads may run the code, until the process ends.
    _keep_forever((engine, definition))
    function: Callable[..., Any] = _new_function(ctypes.addressof(definition), CLASSES, None)
    return function
