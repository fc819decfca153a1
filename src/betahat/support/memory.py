"""The machine's memory: refusing a model that it cannot hold, and reusing what a pass frees."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from betahat.support.errors import LimitError

#: Where Linux states a container's limit, in versions 2 and 1 of control groups.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
#: Just under the most that glibc heeds. Twice this holds a batch's arrays, or the parts of a file that are in hand.
_LARGE_BLOCK_BYTES = 31 << 20


@cache
def memory_bytes() -> int | None:
    """None on Windows, where an allocation that cannot be met fails at once."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def refuse_beyond_memory(numbers: int, columns: int) -> None:
    needed, memory = 8 * numbers, memory_bytes()
    if memory is not None and needed > memory:
        raise LimitError(
            f"A model of {columns:,} columns needs about {needed / 1e9:.1f} GB of memory, and there are "
            f"{memory / 1e9:.1f} GB. Use fewer columns, or absorb a factor with many levels: y ~ x | id."
        )


@cache
def reuse_freed_memory() -> None:
    """Spare a long pass from having each batch's arrays paged in afresh, which can take longer than its arithmetic.

    glibc keeps free memory only up to twice the largest block that it has seen freed. This one is never touched.
    """
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
