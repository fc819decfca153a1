"""polars' worker threads do not survive a fork, and a child that gives them work waits for ever."""

import os
import re
import sys

from betahat.support.errors import UsageError

_WORKER = re.compile(rb"polars-[0-9]|async-executor")
_started = _lost = False


def _has_workers(process: int) -> bool:
    """polars starts them on first use. Only Linux lists a process's threads; elsewhere an import counts as use."""
    if "polars" not in sys.modules:
        return False
    try:
        threads = os.listdir(f"/proc/{process}/task")
    except OSError:
        return True
    for thread in threads:
        try:
            with open(f"/proc/{process}/task/{thread}/comm", "rb") as name:
                if _WORKER.match(name.read()):
                    return True
        except OSError:  # It has ended meanwhile.
            continue
    return False


def _before_fork() -> None:
    global _started
    _started = _started or _has_workers(os.getpid())


def _in_child() -> None:
    global _lost
    _lost = _started


def _lost_before_import() -> bool:
    """For a worker that imports betahat only after it was forked."""
    library = sys.modules.get("multiprocessing")
    parent = library.parent_process() if library else None
    if not (library and parent) or library.get_start_method(allow_none=True) != "fork":
        return False
    return _has_workers(parent.pid) and not _has_workers(os.getpid())


def has_polars_threads() -> bool:
    return not _lost


def require_polars_threads(what: str) -> None:
    """To be called before work that polars would hand to its threads."""
    if _lost:
        raise UsageError(
            f"{what} needs polars, which would hang here: this process was made with the start method 'fork', after "
            "polars had started its threads. Use the start method 'spawn' or 'forkserver', as in "
            "multiprocessing.get_context('spawn').Pool()."
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
    _started = _lost = _lost_before_import()
