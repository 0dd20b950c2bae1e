"""A hash table from the key of a vertex to its index in an array of keys.

A bucket is one cache line: the 32-bit tags of eight slots, then their indices. One vector
comparison searches it, so a collision costs no mispredicted branch. Index 0 is never used: it marks
an empty slot and a missing vertex.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.arena import allocate_buffer, allocate_zeros
from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.vector import (
    Vector,
    any_lane,
    astype,
    find_first_lane,
    full,
    gather,
    get,
    lane_indices,
    load,
    local_array,
    prefetch,
    put,
    store,
)

KEY_BATCH_SIZE = 64
"""Tags are computed for this many keys at once. An array of keys is padded by as many rows."""
_BUCKET_SLOTS = 8
_MAX_KEYS_PER_BUCKET = 4
# Odd, so that multiplication is a bijection; near 2³²/φ, so that it spreads consecutive keys.
_TAG_MULTIPLIER = 0x9E3779B1


class VertexTable(NamedTuple):
    keys: Array
    """Shape (capacity + KEY_BATCH_SIZE, n_words)."""
    buckets: Array
    """uint32, shape (n_buckets, 16). The bucket count is a power of two."""
    shift: int
    """32 minus the number of bits in a bucket index."""


def allocate_keys(capacity: int, steps: Array) -> Array:
    """Return an array for ``capacity`` keys with the dtype and word count of ``steps``."""
    return allocate_buffer((capacity + KEY_BATCH_SIZE, steps.shape[1]), steps.dtype)


def build_vertex_table(keys: Array, count: int) -> tuple[VertexTable, Array]:
    """Index ``keys[1:count]``. Return the table, and the first index of each of those keys."""
    n_bits = (count // _MAX_KEYS_PER_BUCKET).bit_length()
    buckets = allocate_zeros((2**n_bits, 2 * _BUCKET_SLOTS), np.uint32)
    table, first_indices = VertexTable(keys, buckets, 32 - n_bits), allocate_zeros((count,), "u4")
    _insert_keys(table, first_indices, static(keys.shape[1]))
    return table, first_indices


@inline
def has_short_keys(keys: Array) -> bool:
    """Return whether ``keys`` is uint32. This folds to a constant at compile time."""
    return full(1, 2**32, keys)[0] == 0


@inline
def compute_tags(first_words: Vector, keys: Array) -> Vector:
    """Hash the first word of each key to 32 bits. Distinct short keys get distinct tags."""
    if not has_short_keys(keys):
        first_words ^= first_words >> 32
    words = astype(first_words, np.uint32)
    # Keys are linear in the lattice coordinates, so they collide in patterns unless mixed.
    return (words ^ words >> 16) * _TAG_MULTIPLIER


@inline
def compute_batch_tags(
    table: VertexTable, start: int, step: np.unsignedinteger, tags: Array, n_words: int
) -> None:
    """Hash one batch of keys from ``start``, plus ``step``, and prefetch their buckets."""
    for offset in range(0, KEY_BATCH_SIZE, 16):
        words = gather(table.keys[start + offset :], lane_indices(16) * n_words)
        store(tags, offset, compute_tags(words + step, table.keys))
    for offset in range(KEY_BATCH_SIZE):
        prefetch(table.buckets, _get_bucket_offset(table, get(tags, offset)))


@inline
def _get_bucket_offset(table: VertexTable, tag: np.uint32) -> int:
    return int(np.int64(tag) >> table.shift) * 2 * _BUCKET_SLOTS


@inline
def find_slot(table: VertexTable, tag: np.uint32, key: Vector, n_words: int) -> int:
    """Return the offset in ``buckets`` of the index of ``key``, which is 0 if it is missing."""
    bucket = _get_bucket_offset(table, tag)
    while True:
        is_empty = load(table.buckets, bucket + _BUCKET_SLOTS, _BUCKET_SLOTS) == 0
        candidates = (load(table.buckets, bucket, _BUCKET_SLOTS) == tag) | is_empty
        while any_lane(candidates):
            lane = find_first_lane(candidates)
            slot = bucket + _BUCKET_SLOTS + lane
            if has_short_keys(table.keys):
                return slot
            index = get(table.buckets, slot)
            if index == 0 or not any_lane(load(table.keys, index * n_words, n_words) != key):
                return slot
            candidates &= lane_indices(_BUCKET_SLOTS) > lane
        bucket = (bucket + 2 * _BUCKET_SLOTS) & (table.buckets.size - 1)


@kernel
def _insert_keys(table: VertexTable, first_indices: Array, n_words: int) -> None:
    tags = local_array(1, KEY_BATCH_SIZE, np.uint32)
    for start in range(1, len(first_indices), KEY_BATCH_SIZE):
        compute_batch_tags(table, start, np.uint32(0), tags, n_words)
        for index in range(start, min(start + KEY_BATCH_SIZE, len(first_indices))):
            tag = get(tags, index - start)
            slot = find_slot(table, tag, load(table.keys, index * n_words, n_words), n_words)
            # Whether a key is new is unpredictable, so its slot is written either way.
            stored_index = get(table.buckets, slot)
            first_index = stored_index + index * (stored_index == 0)
            put(table.buckets, slot - _BUCKET_SLOTS, tag)
            put(table.buckets, slot, first_index)
            put(first_indices, index, first_index)
