"""Executors of independent tasks: local threads, or the workers of a Dask scheduler."""

import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

from fieldwise.core.errors import import_extra
from fieldwise.core.memory import get_available_memory
from fieldwise.core.threads import cancel_event, resolve_thread_count

_CONNECT_TIMEOUT_SECONDS = 10


class TaskResources(NamedTuple):
    """The threads and the bytes of memory that one task may use."""

    threads: int
    memory: float = math.inf
    compute_semaphore: AbstractContextManager[Any] = nullcontext()
    """A task holds it while it computes, and releases it while it reads or writes."""


type Task[Item, Result] = Callable[[Item, TaskResources], Result]
type Outcomes[Result] = Iterator[tuple[int, Result | Exception]]


class Executor(Protocol):
    def map[Item, Result](
        self, task: Task[Item, Result], items: Sequence[Item], max_concurrent: int | None = None
    ) -> AbstractContextManager[Outcomes[Result]]:
        """Run ``task`` on each item, and yield ``(index, result or exception)`` as they finish.

        A task may run twice. ``max_concurrent`` limits the tasks in memory on this machine; a
        cluster applies its own limits. Leaving the context cancels the tasks that have not started.
        """


class ThreadExecutor:
    """Runs tasks on threads of this process. The kernels and the decoders release the GIL."""

    def __init__(self, threads: int | None) -> None:
        self._threads = resolve_thread_count(threads)

    @contextmanager
    def map[Item, Result](
        self, task: Task[Item, Result], items: Sequence[Item], max_concurrent: int | None = None
    ) -> Iterator[Outcomes[Result]]:
        if len(items) <= 1:
            yield enumerate(_run_task(task, TaskResources(self._threads), item) for item in items)
            return
        max_concurrent = max_concurrent or len(items)
        n_computing = min(self._threads, len(items), max_concurrent)
        # The additional threads read and write while the others compute.
        pool_size = min(n_computing + 1 + n_computing // 4, max_concurrent)
        resources = TaskResources(
            self._threads // n_computing,
            get_available_memory() / pool_size / 2,
            threading.Semaphore(n_computing),
        )
        canceled = threading.Event()
        pool = ThreadPoolExecutor(pool_size, initializer=cancel_event.set, initargs=(canceled,))
        try:
            indices = {
                pool.submit(_run_task, task, resources, item): index
                for index, item in enumerate(items)
            }
            yield ((indices.pop(future), future.result()) for future in as_completed(indices))
        finally:
            canceled.set()
            pool.shutdown(cancel_futures=True)


class ClusterExecutor:
    """Runs tasks through a Dask ``client``. The scheduler reassigns the tasks of a lost worker."""

    def __init__(self, client: Any, threads: int | None) -> None:
        self._client, self._resources = client, TaskResources(threads or 1)

    @contextmanager
    def map[Item, Result](
        self, task: Task[Item, Result], items: Sequence[Item], max_concurrent: int | None = None
    ) -> Iterator[Outcomes[Result]]:
        from distributed import as_completed

        # A partial is opaque to Dask, which would otherwise search each item for its keys.
        calls = [partial(_run_task, task, self._resources, item) for item in items]
        futures = self._client.map(operator.call, calls, pure=False)
        indices = {future: index for index, future in enumerate(futures)}
        finished = as_completed(
            list(indices), loop=self._client.loop, with_results=True, raise_errors=False
        )
        del futures  # The scheduler frees a result when its future is released.
        try:
            yield ((indices.pop(future), _get_outcome(future, value)) for future, value in finished)
        finally:
            if indices and self._client.status == "running":
                self._client.cancel(list(indices))


@contextmanager
def open_executor(
    scheduler: str | None, threads: int | None, notify: Callable[[str], None]
) -> Iterator[Executor]:
    """Yield an executor on the Dask ``scheduler`` at that address, or on local threads if None.

    ``threads`` is the total for local threads, and the number per task on a cluster. ``notify``
    receives a message if the cluster has no workers yet.
    """
    if scheduler is None:
        yield ThreadExecutor(threads)
        return
    distributed = import_extra("distributed", "dask")
    try:
        # A client that fails on a malformed address hangs when it is closed, so parse it first.
        distributed.comm.get_address_host_port(scheduler)
        client = distributed.Client(
            scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise ConnectionError(
            f"cannot connect to a scheduler at {scheduler}. Start `dask scheduler`, and pass the "
            "address that it prints."
        ) from error
    with client:
        if not client.nthreads():
            notify(f"Waiting for workers. Start some with: dask worker {scheduler}")
        yield ClusterExecutor(client, threads)


def _run_task[Item, Result](
    task: Task[Item, Result], resources: TaskResources, item: Item
) -> Result | Exception:
    """Return the result of ``task`` on ``item``, or the exception that it raises."""
    try:
        return task(item, resources)
    except Exception as error:
        return error


def _get_outcome(future: Any, value: Any) -> Any:
    """Return the ``value`` of a finished ``future``, or a ConnectionError if the cluster failed."""
    if future.status == "finished":
        return value
    cause = value[1] if future.status == "error" else "the connection was lost."
    return ConnectionError(f"the cluster failed: {' '.join(str(cause).split())}")
