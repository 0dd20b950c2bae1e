import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fieldwise.core import arena as arena_module
from fieldwise.core.arena import Arena, allocate_zeros

MEBIBYTE = 2**20


def get_address(array):
    return array.ctypes.data


def test_arena_reuses_a_block_only_after_its_last_view_is_gone():
    arena = Arena(4 * MEBIBYTE)
    array = arena.allocate((MEBIBYTE,), np.uint8)
    address, view = get_address(array), array[5:].view(np.int8)[::2]
    del array
    assert get_address(arena.allocate((MEBIBYTE,), np.uint8)) != address
    del view
    assert get_address(arena.allocate((MEBIBYTE,), np.uint8)) == address


def test_arena_joins_free_blocks_and_falls_back_when_full():
    arena = Arena(4 * MEBIBYTE)
    arrays = [arena.allocate((MEBIBYTE,), np.uint8) for _ in range(6)]
    start = get_address(arrays[0])
    is_inside = [0 <= get_address(array) - start < 4 * MEBIBYTE for array in arrays]
    assert is_inside == [True] * 3 + [False] * 3
    for index in (0, 2, 1):
        arrays[index] = None
    assert get_address(arena.allocate((7 * MEBIBYTE // 2,), np.uint8)) == start


def test_live_arrays_never_overlap_under_threads():
    arena = Arena(8 * MEBIBYTE)

    def count_corrupted_arrays(seed):
        rng, live, count = np.random.default_rng(seed), {}, 0
        for value in range(100):
            array = arena.allocate((int(rng.integers(1, 10**5)),), np.int32)
            array[:] = 1000 * seed + value
            count += get_address(array) % 64
            live[rng.integers(5)] = array, 1000 * seed + value
            count += sum((held != expected).any() for held, expected in live.values())
        return count

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(count_corrupted_arrays, range(4))) == [0] * 4


def count_nonzero_values(size):
    return int(np.count_nonzero(allocate_zeros((size,), np.float32)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_allocates_although_the_lock_was_held_at_the_fork():
    with arena_module._arena._lock, multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_nonzero_values, (MEBIBYTE,)).get(timeout=30) == 0
