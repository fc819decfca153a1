"""The pool of threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, current_thread

from betahat.support.threads import ordered_map


def test_nested_tasks_finish_when_every_worker_has_some():
    both = Barrier(2, timeout=30)

    def outer(number):
        both.wait()
        return set(ordered_map(lambda _: current_thread(), range(3), 2)) == {current_thread()}, number

    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(lambda: list(ordered_map(outer, range(2), 2))).result(60) == [(True, 0), (True, 1)]
