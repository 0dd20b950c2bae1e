"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fieldwise.core.iteration import progress_bar

_LOG_INTERVAL_SECONDS = 10


@contextmanager
def report_progress(
    visible: bool, title: str, total: int, unit: str
) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each of ``total`` items, which are called ``unit``."""
    if not visible or sys.stderr.isatty():
        with progress_bar(visible, total, f"{title} {unit}") as advance_bar:
            yield lambda: advance_bar(1)
        return
    n_done, last_time = 0, time.monotonic()

    def advance() -> None:
        nonlocal n_done, last_time
        n_done += 1
        if time.monotonic() - last_time >= _LOG_INTERVAL_SECONDS:
            last_time = time.monotonic()
            print(f"{title} {unit}: {n_done}/{total}", file=sys.stderr, flush=True)

    yield advance
