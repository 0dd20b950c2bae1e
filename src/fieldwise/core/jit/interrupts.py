"""Handling of Ctrl-C while a kernel is compiled or loaded.

LLVM calls back into Python, where a ``KeyboardInterrupt`` is lost or leaves a module half freed.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _DeferredSignal(event.Listener):  # type: ignore[misc]
    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler, self._is_pending = handler, False

    def defer(self, signal_number: int, frame: object) -> None:
        self._is_pending = True

    def deliver(self) -> None:
        if self._is_pending and _is_main_thread():
            self._is_pending = False
            self._handler(signal.SIGINT, None)

    def on_start(self, compiler_pass: object) -> None:
        self.deliver()

    def on_end(self, compiler_pass: object) -> None:
        pass


@contextmanager
def interruptible_between_passes() -> Iterator[None]:
    """Defer Ctrl-C until the compiler starts its next pass, or the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and _is_main_thread()):
        yield
        return
    deferred = _DeferredSignal(handler)
    signal.signal(signal.SIGINT, deferred.defer)
    try:
        with event.install_listener("numba:run_pass", deferred):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deferred.deliver()
