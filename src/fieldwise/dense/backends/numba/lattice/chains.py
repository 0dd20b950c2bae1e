"""Linking the vertices of a lattice into chains of neighbors along each axis."""

import numpy as np

from fieldwise.core.arena import allocate_buffer, allocate_zeros
from fieldwise.core.checks import Array
from fieldwise.core.errors import TooLargeError
from fieldwise.core.jit import kernel, static
from fieldwise.core.jit.vector import get, load, local_array, put
from fieldwise.core.memory import require_memory
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.lattice.blur import CONTINUATION_BIT, ROW_MASK, ChainBlur
from fieldwise.dense.backends.numba.lattice.hash_table import (
    KEY_BATCH_SIZE,
    VertexTable,
    allocate_keys,
    build_vertex_table,
    compute_batch_tags,
    find_slot,
)
from fieldwise.dense.model.limits import NARROW_KERNEL_HINT

_MIN_VERTICES_PER_THREAD = 2**12
_BUILD_BYTES_PER_VERTEX = 48


def link_vertices(strip_keys: list[Array], steps: Array, threads: int) -> ChainBlur:
    """Build the blur of a table that holds row 0 and then the vertices of each strip in turn.

    It empties ``strip_keys``, to free their memory early.
    """
    n_rows = 1 + sum(map(len, strip_keys))
    if n_rows > ROW_MASK:
        raise TooLargeError(f"the lattice has over 2³¹ vertices. {NARROW_KERNEL_HINT}")
    n_bytes = n_rows * (_BUILD_BYTES_PER_VERTEX + 4 * len(steps) + steps[0].nbytes)
    require_memory(n_bytes, "the lattice", NARROW_KERNEL_HINT)
    chains = allocate_buffer((len(steps), n_rows), np.uint32)
    keys = allocate_keys(n_rows, steps)
    np.concatenate(strip_keys, out=keys[1:n_rows])
    strip_keys.clear()
    table, originals = build_vertex_table(keys, n_rows)
    copy_rows = np.flatnonzero(originals != np.arange(n_rows, dtype=np.uint32))

    def link_axis(axis: int) -> int:
        successors = allocate_buffer((n_rows,), np.uint32)
        has_predecessor = allocate_zeros((n_rows,), np.uint8)
        n_words = static(steps.shape[1])
        _find_successors(table, originals, steps[axis], successors, has_predecessor, n_words)
        # Each axis starts where the previous one ended, on rows that are still in cache.
        heads = allocate_buffer((n_rows,), np.uint32)
        return _list_chains(successors, has_predecessor, heads, axis % 2 == 0, chains[axis])

    threads = min(threads, n_rows // _MIN_VERTICES_PER_THREAD)
    lengths = np.array(parallel_map(link_axis, range(len(steps)), threads), np.int64)
    copies = np.stack([copy_rows, originals[copy_rows]], axis=1).astype(np.uint32)
    return ChainBlur(chains, lengths, copies)


@kernel
def _find_successors(
    table: VertexTable,
    originals: Array,
    step: Array,
    successors: Array,
    has_predecessor: Array,
    n_words: int,
) -> None:
    """Find the row at one ``step`` from each original row, or 0 if there is no such vertex."""
    tags = local_array(1, KEY_BATCH_SIZE, np.uint32)
    for start in range(1, len(originals), KEY_BATCH_SIZE):
        compute_batch_tags(table, start, get(step, 0), tags, n_words)
        # Whether a neighbor exists is unpredictable, so nothing here branches on it.
        for row in range(start, min(start + KEY_BATCH_SIZE, len(originals))):
            key = load(table.keys, row * n_words, n_words) + load(step, 0, n_words)
            slot = find_slot(table, get(tags, row - start), key, n_words)
            put(successors, row, get(table.buckets, slot) * (get(originals, row) == row))
    for row in range(1, len(originals)):
        put(has_predecessor, get(successors, row), 1)


@kernel
def _list_chains(
    successors: Array, has_predecessor: Array, heads: Array, is_reversed: bool, chains: Array
) -> int:
    """Write all chains of two or more rows to ``chains``, and return the number of entries."""
    n_heads = length = 0
    for row in range(1, len(successors)):
        put(heads, n_heads, row)
        n_heads += (get(successors, row) != 0) & (get(has_predecessor, row) == 0)
    for index in range(n_heads):
        current = np.int64(get(heads, n_heads - 1 - index if is_reversed else index))
        while current:
            successor = np.int64(get(successors, current))
            put(chains, length, current | np.int64(successor != 0) * CONTINUATION_BIT)
            current, length = successor, length + 1
    return length
