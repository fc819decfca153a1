"""Ordinary least squares: the β̂ that minimises |y − Xβ|², with its rank, uncertainty and derivation."""

from importlib import import_module
from typing import TYPE_CHECKING

from betahat.errors import BetahatError, BetahatWarning, DataError, FormulaError, LimitError

if TYPE_CHECKING:
    from betahat.api import ols
    from betahat.fit import Fit
    from betahat.sources.files.options import File

__version__ = "0.1.0"

__all__ = [
    "BetahatError",
    "BetahatWarning",
    "DataError",
    "File",
    "Fit",
    "FormulaError",
    "LimitError",
    "ols",
]

# Loaded on first use, so that importing betahat imports neither NumPy nor Numba.
_HOMES = {
    "File": "sources.files.options",
    "Fit": "fit",
    "ols": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'betahat' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"betahat.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
