"""A cache of Gaussian filters, so that repeated inference builds each lattice once."""

import math
from collections.abc import Callable, Collection, Hashable
from typing import Any


class FilterCache:
    """Keeps the most recently used filters, up to ``max_count`` filters and ``max_bytes`` bytes.

    It is safe under threads and ``fork``. A copy or a pickle of it is empty. With a finite
    ``max_bytes``, each filter needs an ``nbytes`` attribute.
    """

    def __init__(self, max_count: float = math.inf, max_bytes: float = math.inf) -> None:
        self._max_count, self._max_bytes = max_count, max_bytes
        # Least recently used first. Each dict operation is atomic, so no lock is needed, and
        # none can be left locked by a fork.
        self._filters: dict[Hashable, Any] = {}

    def get_or_create[Filter](self, key: Hashable, create: Callable[[], Filter]) -> Filter:
        """Return the filter stored under ``key``, or else store and return ``create()``."""
        gaussian_filter = self._filters.pop(key, None) or create()
        if self._fits([gaussian_filter]):
            self._filters[key] = gaussian_filter
            for old_key in self._filters.copy():
                if self._fits(self._filters.copy().values()):
                    break
                self._filters.pop(old_key, None)
        return gaussian_filter

    def clear(self) -> None:
        self._filters.clear()

    def _fits(self, filters: Collection[Any]) -> bool:
        has_byte_limit = self._max_bytes < math.inf
        n_bytes = sum(cached.nbytes for cached in filters) if has_byte_limit else 0
        return len(filters) <= self._max_count and n_bytes <= self._max_bytes

    def __reduce__(self) -> tuple[type, tuple[float, float]]:
        return type(self), (self._max_count, self._max_bytes)
