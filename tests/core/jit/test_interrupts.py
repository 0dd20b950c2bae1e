import signal
import threading
import time

import numba
import pytest
from numba.core import event

from fieldwise.core.jit import kernel
from fieldwise.core.threads import parallel_map
from fieldwise.distributed.executors import ThreadExecutor


@pytest.fixture
def ctrl_c():
    """Tests that run in the background inherit an ignored signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_is_never_raised_inside_llvm(ctrl_c, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    deferred = []

    class InterruptingListener(event.Listener):
        def on_start(self, _):
            if not deferred:
                ctrl_c()
                deferred.append(True)

        def on_end(self, _):
            pass

    @kernel
    def double(x):
        return 2 * x

    with (
        event.install_listener("numba:llvm_lock", InterruptingListener()),
        pytest.raises(KeyboardInterrupt),
    ):
        double(1)
    assert deferred
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert double(2) == 4


def test_ctrl_c_stops_the_tasks_in_progress(ctrl_c):
    started, finished = threading.Event(), []

    def task(item, resources):
        started.set()
        for _ in range(1000):
            parallel_map(time.sleep, [0.01], resources.threads)
        finished.append(item)

    def interrupted():
        with ThreadExecutor(2).map(task, range(4)):
            started.wait(30)
            ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not finished
    assert parallel_map(abs, [-1], 1) == [1]
