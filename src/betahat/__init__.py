"""Ordinary least squares: the β̂ that minimises |y − Xβ|², with its rank, uncertainty and derivation."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING

from betahat.support import forks  # noqa: F401  (it must see every fork)
from betahat.support.errors import BetahatError, BetahatWarning, DataError, FormulaError, LimitError, UsageError

if TYPE_CHECKING:
    from betahat.api import compare, load, merge, ols, ols_by, ols_rolling, table
    from betahat.covariance.clustered import Cluster
    from betahat.covariance.driscoll_kraay import DriscollKraay
    from betahat.covariance.newey_west import HAC
    from betahat.results.fit import Fit
    from betahat.results.fits import Fits
    from betahat.sources.files.options import File
    from betahat.sources.query import Query

__version__ = "0.2.0"

__all__ = [
    "HAC",
    "BetahatError",
    "BetahatWarning",
    "Cluster",
    "DataError",
    "DriscollKraay",
    "File",
    "Fit",
    "Fits",
    "FormulaError",
    "LimitError",
    "Query",
    "UsageError",
    "compare",
    "load",
    "merge",
    "ols",
    "ols_by",
    "ols_rolling",
    "table",
]

# Loaded on first use, so that importing betahat imports neither NumPy nor Numba.
_HOMES = {
    "Cluster": "covariance.clustered",
    "DriscollKraay": "covariance.driscoll_kraay",
    "File": "sources.files.options",
    "Fit": "results.fit",
    "Fits": "results.fits",
    "HAC": "covariance.newey_west",
    "Query": "sources.query",
    "compare": "api",
    "load": "api",
    "merge": "api",
    "ols": "api",
    "ols_by": "api",
    "ols_rolling": "api",
    "table": "api",
}


def unpickle(content: dict[str, object]) -> "Fit | Fits":
    """Every pickle names this function and nothing else of betahat, so it can never move or be renamed."""
    # By name, like the exports: lower layers import this module for the version.
    result: Fit | Fits = import_module("betahat.results.restoring").unpickled(content)
    return result


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'betahat' has no attribute {name!r}")
        # Imports make many objects and no garbage, so the collector would search them in vain.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            globals()[name] = value = getattr(import_module(f"betahat.{_HOMES[name]}"), name)
        finally:
            if was_collecting:
                gc.enable()
        return value
