"""The thread pool that runs kernels.

No threading layer of a plain Numba install survives both threads and ``fork``, and the standard
executor refuses work once the main thread has ended. So serial kernels run on this small pool.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from queue import SimpleQueue

from fieldwise.core.cgroups import read_cpu_limit
from fieldwise.core.checks import validate_integer

cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
"""Ctrl-C reaches only the main thread. Other threads stop at their next map once this is set."""


def resolve_thread_count(threads: int | None) -> int:
    """Validate ``threads``. None means every core that the affinity and the CPU quota allow."""
    if threads is not None:
        return validate_integer(threads, "threads", minimum=1)
    core_count = os.process_cpu_count() or 1
    return min(core_count, read_cpu_limit() or core_count)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """Apply ``function`` to each item on up to ``threads`` threads, the caller's among them.

    Items start in order, so one may wait for an earlier one, and calls may nest. If any fail, the
    error of the earliest is raised, once those in progress have ended.
    """
    if (event := cancel_event.get()) and event.is_set():
        raise CancelledError
    items = list(items)
    worker_count = min(threads, len(items)) - 1
    if worker_count < 1:
        return [function(item) for item in items]
    job = _Job(function, items)
    try:
        _pool.submit(job.run_worker, worker_count)
        job.process_items()
    finally:
        job.close()
    if job.errors:
        try:
            raise job.errors[min(job.errors)]
        finally:
            # Each traceback refers to the job, and that cycle would keep the arrays in its frames.
            job.errors.clear()
    return [job.results[index] for index in range(len(items))]


class _Job[Item, Result]:
    """One call of ``parallel_map``: its threads claim the items one at a time."""

    def __init__(self, function: Callable[[Item], Result], items: list[Item]) -> None:
        self.results: dict[int, Result] = {}
        self.errors: dict[int, Exception] = {}
        self._function, self._items = function, items
        self._item_indices = itertools.count()
        self._closed = False
        self._worker_locks: list[threading.Lock] = []

    def process_items(self) -> None:
        while not (self._closed or self.errors):
            if (index := next(self._item_indices)) >= len(self._items):
                return
            try:
                self.results[index] = self._function(self._items[index])
            except Exception as error:
                self.errors[index] = error

    def run_worker(self) -> None:
        with (worker_lock := threading.Lock()):
            self._worker_locks.append(worker_lock)
            self.process_items()

    def close(self) -> None:
        """Wait for the workers that have started. Workers that start later find no items."""
        self._closed = True
        for worker_lock in self._worker_locks:
            with worker_lock:
                pass
        # A late worker keeps this job alive, but must not keep the caller's arrays alive.
        del self._function


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._resize_lock = threading.Lock()
        self._size = 0

    def submit(self, task: Callable[[], None], worker_count: int) -> None:
        with self._resize_lock:
            while self._size < worker_count:
                threading.Thread(target=self._run_tasks, name="fieldwise", daemon=True).start()
                self._size += 1
        for _ in range(worker_count):
            self._tasks.put(task)

    def _run_tasks(self) -> None:
        while True:
            self._tasks.get()()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)
