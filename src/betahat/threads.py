"""An ordered, bounded map on a thread pool that survives fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_pools: dict[int, ThreadPoolExecutor] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    task: Callable[[Item], Result], items: Iterable[Item], threads: int | None
) -> Iterator[Result]:
    """Yield task(item) in the order of the items, with only a few in flight. Tasks must not nest."""
    rest = iter(items)
    head = list(islice(rest, 2))
    several = len(head) > 1
    rest = chain(iter(head), rest)
    del head  # or the first two items would stay in memory for the whole pass
    count = (threads or available_threads()) if several else 1
    if count == 1:
        yield from map(task, rest)
        return
    pool = _pools.get(count) or _pools.setdefault(count, ThreadPoolExecutor(count, "betahat"))
    running: deque[Future[Result]] = deque()
    try:
        for item in rest:
            running.append(pool.submit(task, item))
            if len(running) > count + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
