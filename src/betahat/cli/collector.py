"""Python's collector of reference cycles, set for a process that imports much, runs one job and ends."""

import atexit
import gc

#: Python's own 700 has it search the libraries' new objects a hundred times while they load.
_OBJECTS_BETWEEN_SEARCHES = 50_000


def collect_seldom() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_SEARCHES)
    # The last search would only free memory that the system is about to take back.
    atexit.register(gc.freeze)
