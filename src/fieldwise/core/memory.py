"""Aligned buffers for kernels, and the check that rejects a job before it exhausts memory."""

import itertools
import math

import numpy as np
from numpy.typing import DTypeLike

from fieldwise.core.cgroups import read_memory_headroom
from fieldwise.core.checks import Array
from fieldwise.core.errors import TooLargeError

CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2**21
# Successive large buffers start at these offsets, so that they map to different cache sets.
_BUFFER_OFFSETS = itertools.cycle(range(0, 16 * 89 * CACHE_LINE_BYTES, 89 * CACHE_LINE_BYTES))
# Below this size, querying the system takes longer than the job.
_MAX_UNCHECKED_BYTES = 2**27


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocate an uninitialized array that starts on a cache line, so that no vector spans two."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if n_bytes < _HUGE_PAGE_BYTES // 2:
        buffer = np.empty(n_bytes + CACHE_LINE_BYTES, np.uint8)
        return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)
    # NumPy requests huge pages from 4 MiB up, and gets them only for complete, aligned pages.
    # They are several times faster to fault in.
    offset = next(_BUFFER_OFFSETS)
    buffer = np.empty(((n_bytes + offset) // _HUGE_PAGE_BYTES + 2) * _HUGE_PAGE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _HUGE_PAGE_BYTES + offset)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within its cgroup and its rlimits."""
    import psutil

    headrooms = [psutil.virtual_memory().available, read_memory_headroom()]
    # psutil has rlimits only on Linux and FreeBSD. `ulimit -v` and `ulimit -d` set these two.
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                headrooms.append(max(limit - used, 0))
    return min(headroom for headroom in headrooms if headroom is not None)


def require_memory(n_bytes: float, job: str, hint: str) -> None:
    """Raise ``TooLargeError``, naming ``job`` and ``hint``, unless ``n_bytes`` are available."""
    if n_bytes > _MAX_UNCHECKED_BYTES and n_bytes > (available := get_available_memory()):
        raise TooLargeError(
            f"{job} needs about {n_bytes / 1e9:,.1f} GB of memory, "
            f"but {available / 1e9:,.1f} GB is free. {hint}"
        )
