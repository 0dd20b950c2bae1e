import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from fieldwise.core.errors import FieldwiseError
from fieldwise.core.threads import parallel_map, resolve_thread_count


def wait_at_barrier(count):
    """Return only if ``count`` threads really run at once."""
    barrier = threading.Barrier(count, timeout=30)
    return sorted(parallel_map(lambda _: barrier.wait(), range(count), count))


def test_parallel_map_runs_items_concurrently():
    assert wait_at_barrier(3) == [0, 1, 2]


def test_nested_calls_from_many_threads_keep_their_order():
    def multiply_pairs(size):
        return parallel_map(lambda a: parallel_map(lambda b: a * b, range(size), 3), range(size), 2)

    with ThreadPoolExecutor(8) as callers:
        for size, products in enumerate(callers.map(multiply_pairs, range(24))):
            assert products == [[a * b for b in range(size)] for a in range(size)]


def test_earliest_error_is_raised():
    def fail_from_three(item):
        if item >= 3:
            raise KeyError(item)

    with pytest.raises(KeyError, match="3"):
        parallel_map(fail_from_three, range(50), 4)


def test_failed_map_frees_its_frames_without_garbage_collection():
    references = []

    def fail(_):
        local = threading.Event()
        references.append(weakref.ref(local))
        raise KeyError

    gc.disable()
    try:
        with suppress(KeyError):
            parallel_map(fail, range(2), 2)
        assert [reference() for reference in references] in ([None], [None, None])
    finally:
        gc.enable()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_gets_threads_of_its_own():
    wait_at_barrier(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(wait_at_barrier, (2,)) == [0, 1]


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_resolve_thread_count_rejects_invalid_values(threads):
    with pytest.raises(FieldwiseError, match="threads"):
        resolve_thread_count(threads)


def test_default_thread_count_respects_the_cpu_quota(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    monkeypatch.setattr("fieldwise.core.threads.read_cpu_limit", lambda: 3)
    assert (resolve_thread_count(None), resolve_thread_count(5)) == (3, 5)
