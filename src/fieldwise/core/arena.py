"""An arena of reusable memory for the large buffers of dense inference.

The C library returns large freed blocks to the system, and faulting their pages in again can take
as long as the inference that uses them. The arena is one fixed reservation, of which only the
pages that have been used are resident. A request that does not fit is an ordinary allocation.
"""

import bisect
import math
import os
import threading
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from fieldwise.core.checks import Array
from fieldwise.core.memory import CACHE_LINE_BYTES, aligned_empty

ARENA_BYTES = 2**28
# The C library reuses smaller blocks by itself.
_MIN_BLOCK_BYTES = 2**16
# A gap between blocks keeps arrays whose sizes are powers of two out of each other's cache sets.
_GAP_LINES = 17


class Arena:
    """A first-fit allocator over ``n_bytes``. A block is free once no array refers to it."""

    def __init__(self, n_bytes: int) -> None:
        self._n_bytes = n_bytes
        self._memory: memoryview | None = None
        self._free_ranges = [(0, n_bytes)]
        self._lock = threading.Lock()
        # The garbage collector may release a block while its thread holds the lock, so released
        # ranges are only queued.
        self.released_ranges: deque[tuple[int, int]] = deque()

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an uninitialized array that starts on a cache line."""
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        block_bytes = (n_bytes // CACHE_LINE_BYTES + _GAP_LINES) * CACHE_LINE_BYTES
        block = self._reserve_block(block_bytes) if n_bytes >= _MIN_BLOCK_BYTES else None
        if block is None:
            return aligned_empty(shape, dtype)
        return np.ndarray(shape, dtype, block)

    def _reserve_block(self, n_bytes: int) -> _Block | None:
        with self._lock:
            while self.released_ranges:
                self._add_free_range(*self.released_ranges.popleft())
            for index, (start, stop) in enumerate(self._free_ranges):
                if start + n_bytes < stop:
                    if self._memory is None:
                        self._memory = aligned_empty((self._n_bytes,), np.uint8).data
                    self._free_ranges[index] = start + n_bytes, stop
                    return _Block(self, self._memory, start, start + n_bytes)
        return None

    def _add_free_range(self, start: int, stop: int) -> None:
        """Insert a range into the sorted free list, joining it to adjacent ranges."""
        ranges = self._free_ranges
        index = bisect.bisect(ranges, (start, stop))
        if index < len(ranges) and ranges[index][0] == stop:
            stop = ranges.pop(index)[1]
        if index and ranges[index - 1][1] == start:
            index -= 1
            start = ranges.pop(index)[0]
        ranges.insert(index, (start, stop))


class _Block:
    """The owner of one range of an arena. Every array that views the range keeps it alive."""

    def __init__(self, arena: Arena, memory: memoryview, start: int, stop: int) -> None:
        self._arena, self._range = arena, (start, stop)
        self._memory = memory[start:stop]

    def __buffer__(self, flags: int) -> memoryview:
        return self._memory

    def __del__(self) -> None:
        self._arena.released_ranges.append(self._range)


def allocate_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an uninitialized, aligned array from this process's arena."""
    return _arena.allocate(shape, dtype)


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an aligned array of zeros from this process's arena."""
    array = allocate_buffer(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0)
    return array


def reset_arena() -> None:
    """Start an empty arena. The old one's memory is freed with the last array that it holds."""
    global _arena
    _arena = Arena(ARENA_BYTES)


_arena = Arena(ARENA_BYTES)
if hasattr(os, "register_at_fork"):
    # Another thread of the parent may hold the lock at the moment of the fork.
    os.register_at_fork(after_in_child=reset_arena)
