"""An ordered, bounded map on a thread pool that survives fork."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Item = TypeVar("Item")
Result = TypeVar("Result")

#: A loop over fewer rows ends before another thread has woken.
_WORTH_WAKING = 20_000

_this_thread = threading.local()
_pools: dict[int, "ThreadPoolExecutor"] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _mark_worker() -> None:
    _this_thread.is_worker = True


def _usable(threads: int | None) -> int:
    """A worker does nested tasks itself: if all waited for the pool, none would be left to serve it."""
    return 1 if hasattr(_this_thread, "is_worker") else threads or available_threads()


def _pool(count: int) -> "ThreadPoolExecutor":
    if count not in _pools:
        from concurrent.futures import ThreadPoolExecutor

        _pools.setdefault(count, ThreadPoolExecutor(count, "betahat", _mark_worker))
    return _pools[count]


def threads_for(rows: int, threads: int | None) -> int | None:
    """For tasks that each pass once over so many rows."""
    return threads if rows >= _WORTH_WAKING else 1


def together(task: Callable[[Item], Result], items: Sequence[Item], threads: int | None) -> list[Result]:
    """For a few short tasks. The caller does its share, which spares waking a thread and being woken by it."""
    count = min(_usable(threads), len(items)) if len(items) > 1 else 1
    if count == 1:
        return list(map(task, items))
    waiting, results = deque(enumerate(items)), {}

    def work() -> None:
        while waiting:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            results[place] = task(item)

    helpers = [_pool(threads or available_threads()).submit(work) for _ in range(count - 1)]
    try:
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [results[place] for place in range(len(items))]


def ordered_map(task: Callable[[Item], Result], items: Iterable[Item], threads: int | None) -> Iterator[Result]:
    """Yield task(item) in the order of the items, with only a few in flight."""
    rest = iter(items)
    head = list(islice(rest, 2))
    several = len(head) > 1
    rest = chain(iter(head), rest)
    del head  # or the first two items would stay in memory for the whole pass
    count = _usable(threads) if several else 1
    running: deque[Future[Result]] = deque()
    try:
        if count == 1:
            yield from map(task, rest)
            return
        pool = _pool(count)
        for item in rest:
            running.append(pool.submit(task, item))
            if len(running) > count + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
        del items, rest  # or a traceback would keep their producer open, and with it a database's cursor
