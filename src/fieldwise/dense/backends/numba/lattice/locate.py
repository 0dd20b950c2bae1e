"""Numbering the vertices that one strip of points touches, in order of first use.

Nearby points share most of their vertices, so a small direct-mapped cache recognizes most keys. A
key that misses the cache gets a provisional index. The hash table then sees only those keys, in
batches whose buckets can be prefetched, and merges the indices of keys that were evicted and recur.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.arena import allocate_buffer
from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.vector import (
    Vector,
    any_lane,
    full,
    gather,
    get,
    lane_indices,
    load,
    maximum,
    put,
    reduce_max,
    store,
)
from fieldwise.core.memory import require_memory
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE
from fieldwise.dense.backends.numba.features import FeatureKernelArguments
from fieldwise.dense.backends.numba.lattice.hash_table import (
    allocate_keys,
    build_vertex_table,
    compute_tags,
)
from fieldwise.dense.backends.numba.lattice.simplex import Simplices, locate_block
from fieldwise.dense.backends.numba.splat_slice import add_corner_values
from fieldwise.dense.model.limits import NARROW_KERNEL_HINT
from fieldwise.dense.model.permutohedral import compute_elevation_scales

_CACHE_BITS = 12


class StripVertices(NamedTuple):
    """The vertices of one strip. Entry i describes the vertex with index i + 1."""

    keys: Array
    masses: Array
    """The sum of each vertex's barycentric weights."""


class _Scratch(NamedTuple):
    block_keys: Array
    """The keys of one block's corners, shape (n_corners, n_words, BLOCK_SIZE)."""
    slots: Array
    """The cache slot of each of those keys, shape (n_corners, BLOCK_SIZE)."""
    misses: Array
    """The offsets into ``slots`` of the keys that missed the cache."""
    cache: Array
    """For each slot, the words of a key and then its provisional index."""


def locate_strip(
    arguments: FeatureKernelArguments,
    steps: Array,
    out: Simplices,
    row_starts: Array,
    strip: tuple[int, int],
) -> StripVertices:
    """Fill the strip's blocks of ``out`` and ``row_starts``, with vertices numbered from 1."""
    n_corners, n_words = steps.shape
    sizes = static(n_corners), static(n_words)
    scales = compute_elevation_scales(n_corners - 1, arguments.sigmas.dtype)
    scratch = _Scratch(
        np.empty((n_corners, n_words, BLOCK_SIZE), steps.dtype),
        np.empty((n_corners, BLOCK_SIZE), np.uint32),
        np.empty(n_corners * BLOCK_SIZE, np.uint32),
        np.zeros((2**_CACHE_BITS, n_words + 1), steps.dtype),
    )
    # An empty slot holds a key that does not hash to it: 0 hashes to slot 0, and 1 does not.
    scratch.cache[0, 0] = 1
    capacity = (strip[1] - strip[0]) * BLOCK_SIZE * n_corners + 1
    require_memory(capacity * steps[0].nbytes, "the lattice", NARROW_KERNEL_HINT)
    # Only the pages of the keys that occur become resident.
    keys = allocate_keys(capacity, steps)
    count = _locate_blocks(arguments, scales, steps, out, scratch, keys, *strip, *sizes)
    indices = build_vertex_table(keys, count)[1]
    masses = allocate_buffer((count,), np.float32)
    count = _merge_indices(out, row_starts, indices, keys, masses, *strip, *sizes)
    return StripVertices(keys[1:count].copy(), masses[1:count])


@inline
def _look_up_cache(scratch: _Scratch, offset: int, n_words: int) -> tuple[Vector, int, bool]:
    """Return the key at ``offset`` in the block, the start of its slot, and whether it misses."""
    first_word = offset + offset // BLOCK_SIZE * BLOCK_SIZE * (n_words - 1)
    key = gather(scratch.block_keys, lane_indices(n_words) * BLOCK_SIZE + first_word)
    start = np.int64(get(scratch.slots, offset)) * (n_words + 1)
    return key, int(start), any_lane(load(scratch.cache, start, n_words) != key)


@kernel
def _locate_blocks(
    arguments: FeatureKernelArguments,
    scales: Array,
    steps: Array,
    out: Simplices,
    scratch: _Scratch,
    keys: Array,
    first: int,
    stop: int,
    n_corners: int,
    n_words: int,
) -> int:
    """Fill ``out`` with provisional indices into ``keys``, and return the next free index."""
    count, cache = 1, scratch.cache
    for block in range(first, stop):
        locate_block(arguments, scales, steps, block, out, scratch.block_keys, n_corners, n_words)
        for corner in range(n_corners):
            first_words = load(scratch.block_keys, corner * n_words * BLOCK_SIZE, BLOCK_SIZE)
            slots = compute_tags(first_words, keys) >> 32 - _CACHE_BITS
            store(scratch.slots, corner * BLOCK_SIZE, slots)
        # Misses are unpredictable, so neither loop branches on them. The first loop does not write
        # to the cache, so its loads need not wait for its stores.
        corners, n_misses = out.corners[block], 0
        for offset in range(n_corners * BLOCK_SIZE):
            _, start, is_miss = _look_up_cache(scratch, offset, n_words)
            put(corners, offset, get(cache, start + n_words))
            put(scratch.misses, n_misses, offset)
            n_misses += is_miss
        for miss in range(n_misses):
            offset = int(np.int64(get(scratch.misses, miss)))
            key, start, is_miss = _look_up_cache(scratch, offset, n_words)
            cached_index = np.int64(get(cache, start + n_words))
            index = cached_index + (count - cached_index) * is_miss
            store(cache, start, key)
            put(cache, start + n_words, index)
            store(keys, count * n_words, key)
            put(corners, offset, index)
            count += is_miss
    return count


@kernel
def _merge_indices(
    out: Simplices,
    row_starts: Array,
    indices: Array,
    keys: Array,
    masses: Array,
    first: int,
    stop: int,
    n_corners: int,
    n_words: int,
) -> int:
    """Renumber ``keys`` and corners without duplicates, sum the masses, and return the next index.

    ``indices`` maps each provisional index to the first one with the same key. It is overwritten.
    """
    count = 1
    for provisional in range(1, len(indices)):
        original = get(indices, provisional)
        put(indices, provisional, count)
        put(indices, provisional, get(indices, original))
        store(keys, count * n_words, load(keys, provisional * n_words, n_words))
        put(masses, count, 0)
        count += original == provisional
    highest = full(BLOCK_SIZE, 0, indices)
    for block in range(first, stop):
        for corner in range(n_corners):
            offset = (block * n_corners + corner) * BLOCK_SIZE
            corner_rows = gather(indices, load(out.corners, offset, BLOCK_SIZE))
            store(out.corners, offset, corner_rows)
            highest = maximum(highest, corner_rows)
        put(row_starts, block + 1, reduce_max(highest) + 1)
        add_corner_values(out.corners[block], out.weights[block], masses, n_corners)
    return count
