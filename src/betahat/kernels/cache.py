"""Compiled kernels on disk: bitcode that came with the wheel, and object code made on this machine.

A file's name is a digest of all that went into it, and it starts with a checksum of its name and content.
One that is damaged counts as absent, and one that cannot be written only costs the next process time.
"""

import os
import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from betahat.kernels import processor
from betahat.support.errors import DataError

SOURCES = Path(__file__).parent
PREBUILT = SOURCES / "prebuilt"
_IMPORT = re.compile(rb" betahat\.kernels\b([^(\n]*(?:\([^)]*)?)")
_ONLY_WORDS = bytes.maketrans(b".,(", b"   ")
_CHECKSUM_BYTES = 8


def _sums(content: bytes) -> bytes:
    """Enough to show any accidental change. A cryptographic digest would load OpenSSL, which slows every start."""
    return (zlib.crc32(content) << 32 | zlib.adler32(content)).to_bytes(_CHECKSUM_BYTES)


def _digest(*parts: object) -> str:
    return _sums(repr(parts).encode()).hex()


@cache
def _source(path: str) -> tuple[bytes, set[str]]:
    """A file's digest, and the kernel modules that it imports."""
    with open(path, "rb") as file:
        text = file.read()
    names = b" ".join(_IMPORT.findall(text)).translate(_ONLY_WORDS).decode().split()
    return _sums(text), {_modules()[name] for name in names if name in _modules()}


@cache
def _modules() -> dict[str, str]:
    return {entry.name[:-3]: entry.path for entry in os.scandir(SOURCES) if entry.name.endswith(".py")}


@cache
def sources_digest(path: str) -> str:
    """Covers this file and every kernel module that it imports, however indirectly."""
    reached = [path]
    for module in reached:
        reached += _source(module)[1].difference(reached)
    return _digest(sorted(_source(module)[0] for module in reached))


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def _write(path: Path, content: bytes) -> None:
    from betahat.support.atomic import replacing

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(_checksum(path, content) + content)


def _checksum(path: Path, content: bytes) -> bytes:
    return _sums(path.name.encode() + content)


def _bitcode_name(name: str, recipe: str) -> str:
    # The entry of a kernel finds an array's fields after Python's object header, whose size varies by build.
    return f"{name}-{_digest(recipe, processor.vector_lanes(), object.__basicsize__)}"


def read_bitcode(name: str, recipe: str) -> bytes | None:
    """LLVM reads what its own and earlier versions wrote, but not later ones."""
    for version in range(binding.llvm_version_info[0], 0, -1):
        if bitcode := _read(PREBUILT / f"{_bitcode_name(name, recipe)}.llvm{version}.bc"):
            return bitcode
    return None


def write_bitcode(folder: Path, name: str, recipe: str, bitcode: bytes) -> None:
    _write(folder / f"{_bitcode_name(name, recipe)}.llvm{binding.llvm_version_info[0]}.bc", bitcode)


def _object_paths(name: str, recipe: str) -> list[Path]:
    """Object code holds nothing of Numba's and uses Python's stable ABI, so their versions do not matter."""
    machine = processor.TRIPLE, processor.NAME, processor.FEATURES, llvmlite.__version__
    file = f"{name}-{_digest(_bitcode_name(name, recipe), machine)}.kernel"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "betahat", file)]
    users = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    # With no home folder the path stays relative, and code must never be loaded from the working folder.
    return [path for path in (SOURCES / "__pycache__" / file, Path(users, "betahat", file)) if path.is_absolute()]


def read_object(name: str, recipe: str) -> bytes | None:
    return next(filter(None, map(_read, _object_paths(name, recipe))), None)


def write_object(name: str, recipe: str, code: bytes) -> None:
    for path in _object_paths(name, recipe):
        with suppress(OSError, DataError):
            _write(path, code)
            return
