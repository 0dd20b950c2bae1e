"""The loop of an iterative solver, with its callback, progress bar and time limit."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fieldwise.core.checks import validate_non_negative
from fieldwise.core.results import Status


@contextmanager
def progress_bar(visible: bool, total: int, description: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar on stderr by a number of steps out of ``total``."""
    if not visible:
        yield lambda step_count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc=description, leave=False) as bar:
        yield bar.update


def compute_deadline(time_limit: float | None) -> float:
    """Return the ``time.perf_counter()`` value ``time_limit`` seconds from now; inf for None."""
    if time_limit is None:
        return math.inf
    return time.perf_counter() + validate_non_negative(time_limit, "time_limit")


def run_iterations[Result](
    step: Callable[[], Status | None],
    build_result: Callable[[int, Status], Result],
    *,
    max_iter: int,
    callback: Callable[[Result], object] | None,
    progress: bool,
    description: str,
    deadline: float = math.inf,
) -> Result:
    """Call ``step`` until it returns a status, or ``max_iter``, ``callback`` or time stops it.

    ``build_result(n_iter, status)`` must copy any array that later steps modify. ``deadline`` comes
    from ``compute_deadline`` and is checked after each step.
    """
    status, n_iter = None, 0
    with progress_bar(progress, max_iter, description) as advance:
        while status is None and n_iter < max_iter:
            status, n_iter = step(), n_iter + 1
            advance(1)
            if status is None and time.perf_counter() >= deadline:
                status = Status.TIME_LIMIT
            if callback is not None and callback(build_result(n_iter, status or Status.MAX_ITER)):
                status = status or Status.STOPPED
    return build_result(n_iter, status or Status.MAX_ITER)
