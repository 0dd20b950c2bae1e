"""The blur of a vertex table: (½, 1, ½) along the chains of neighbors on each axis in turn."""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.atomics import atomic_fetch_add, wait_for_counter
from fieldwise.core.jit.vector import fma, full, get, load, prefetch, reinterpret, store
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import MAX_NARROW_WIDTH, prefetch_lanes

CONTINUATION_BIT = 2**31
"""Set in a chain entry if the next entry is its neighbor. The other bits are a row index."""
ROW_MASK = CONTINUATION_BIT - 1

_PREFETCH_DISTANCE = 32
_FLOAT32_HALF_BITS = 0x3F000000
_TILE_LANES = 32
_TASKS_PER_THREAD = 4
# A smaller share of the work takes less time than waking a thread.
_MIN_ENTRIES_PER_THREAD = 2**15
# The two counters lie in different cache lines.
_NEXT_TASK, _FINISHED_TASKS = 0, 8


class ChainBlur(NamedTuple):
    """The structure of a blur.

    A vertex that several strips touch has several rows: the first is its original, and the others
    are copies. The blur adds copies to their originals, blurs those, and then updates the copies.
    """

    chains: Array
    """Shape (n_axes, n_rows): the entries of all chains along each axis, then unused space."""
    lengths: Array
    """The number of entries for each axis."""
    copies: Array
    """Shape (n_copies, 2): the row of each copy and of its original."""

    def apply(self, table: Array, threads: int, transpose: bool) -> None:
        """Blur ``table`` in place. The result does not depend on ``threads``."""
        width, values = table.shape[1], table.reshape(-1, copy=False)
        if width <= MAX_NARROW_WIDTH:
            self._apply_to_columns(values, static(width), static(width), threads, transpose)
            return
        # A tile of columns stays in cache for all axes, where the whole table might not.
        for column in range(0, width, _TILE_LANES):
            lanes = static(min(width - column, _TILE_LANES))
            self._apply_to_columns(values[column:], width, lanes, threads, transpose)

    def _apply_to_columns(
        self, values: Array, width: int, lanes: int, threads: int, transpose: bool
    ) -> None:
        """Blur the first ``lanes`` of each ``width`` elements of the flat array ``values``."""
        work = sum(self.lengths.tolist()) * (1 + lanes // 16)
        threads = max(1, min(threads, work // _MIN_ENTRIES_PER_THREAD))
        tasks_per_stage = 1 if threads == 1 else _TASKS_PER_THREAD * threads
        counters = np.zeros(2 * _FINISHED_TASKS, np.int64)
        arguments = self, values, width, transpose, counters, tasks_per_stage, lanes
        parallel_map(lambda _: _run_blur_tasks(*arguments), range(threads), threads)


@kernel
def _run_blur_tasks(
    blur: ChainBlur,
    values: Array,
    width: int,
    transpose: bool,
    counters: Array,
    tasks_per_stage: int,
    lanes: int,
) -> None:
    """Claim and run tasks until none is left. Any number of threads may call this at once.

    The stages are: add the copies, blur each axis, update the copies. A task waits for the stage
    before its own. Tasks are claimed in order, so a single thread never waits.
    """
    n_axes = len(blur.lengths)
    while True:
        stage, task = divmod(atomic_fetch_add(counters, _NEXT_TASK), tasks_per_stage)
        if stage > n_axes + 1:
            return
        wait_for_counter(counters, _FINISHED_TASKS, stage * tasks_per_stage)
        if 0 < stage <= n_axes:
            axis = n_axes - stage if transpose else stage - 1
            chains, length = blur.chains[axis], get(blur.lengths, axis)
            first = _find_chain_start(chains, length * task // tasks_per_stage)
            stop = _find_chain_start(chains, length * (task + 1) // tasks_per_stage)
            if first < stop:
                _blur_chains(values, chains[first:stop], width, lanes)
        elif stage == 0:
            # One task adds all copies, since several may share an original.
            copies = blur.copies[: 0 if task else len(blur.copies)]
            _transfer_copies(values, copies, 1, width, lanes)
        else:
            first, stop = len(blur.copies) * task, len(blur.copies) * (task + 1)
            copies = blur.copies[first // tasks_per_stage : stop // tasks_per_stage]
            _transfer_copies(values, copies, 0, width, lanes)
        atomic_fetch_add(counters, _FINISHED_TASKS)


@inline
def _find_chain_start(chains: Array, index: int) -> int:
    """Return the first index from ``index`` on at which a chain starts, or the chains end."""
    while index and get(chains, index - 1) & CONTINUATION_BIT:
        index += 1
    return index


@inline
def _get_link_weight(entry: int) -> float:
    """Return ½ if ``entry`` has a successor, else 0. Chains are too short for a branch to pay."""
    return reinterpret(full(1, (entry >> 31) * _FLOAT32_HALF_BITS, np.int32), np.float32)[0]


@inline
def _blur_chains(values: Array, chains: Array, width: int, lanes: int) -> None:
    """Apply (½, 1, ½) in place along whole chains, with one vector for each row."""
    entry, last = get(chains, 0), len(chains) - 1
    carry, current = full(lanes, 0, values), load(values, (entry & ROW_MASK) * width, lanes)
    for index in range(1, len(chains)):
        if lanes > 2:
            upcoming = get(chains, min(index + _PREFETCH_DISTANCE, last))
            prefetch_lanes(values, (upcoming & ROW_MASK) * width, lanes)
            if lanes > 8 and lanes % 8:
                # Such a row may end in one more cache line.
                prefetch(values, (upcoming & ROW_MASK) * width + lanes - 1)
        next_entry, weight = get(chains, index), _get_link_weight(entry)
        following = load(values, (next_entry & ROW_MASK) * width, lanes)
        store(values, (entry & ROW_MASK) * width, fma(following, weight, current + carry))
        entry, carry, current = next_entry, current * weight, following
    store(values, entry * width, current + carry)


@inline
def _transfer_copies(values: Array, copies: Array, accumulate: int, width: int, lanes: int) -> None:
    """With ``accumulate``, add each copy to its original; otherwise set it to its original."""
    for index in range(len(copies)):
        upcoming = 2 * min(index + _PREFETCH_DISTANCE, len(copies) - 1)
        prefetch_lanes(values, get(copies, upcoming) * width, lanes)
        prefetch_lanes(values, get(copies, upcoming + 1) * width, lanes)
        copy, original = get(copies, 2 * index) * width, get(copies, 2 * index + 1) * width
        row = load(values, original, lanes)
        if accumulate:
            store(values, original, row + load(values, copy, lanes))
        else:
            store(values, copy, row)
