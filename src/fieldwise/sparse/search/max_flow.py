"""Maximum flow in integers, by augmenting paths in two search forests that are reused.

The source forest is rooted at the nodes of positive excess, and the sink forest at those of
negative excess. They grow alternately along residual arcs. Where they meet, flow is pushed from
root to root. A node whose arc to its parent is saturated, or a root whose excess is used up,
becomes an orphan. The flow is maximal when no residual arc leaves the source forest.

Orphans are adopted as in incremental breadth-first search [2]: each node has a level, and takes the
neighbor of lowest level as its parent, which keeps paths short. There are two differences:

- A child may have the same level as its parent, so most relabelings do not reach the children.
- After ``_RELABEL_LIMIT`` orphans of one augmentation, the others are freed and grown again as in
  [1]. A subtree that has lost its root would otherwise be relabeled once for every level.

``side`` is 1 for the source forest and -1 for the sink forest, so the same code serves both.

[1] Boykov and Kolmogorov (2004), doi:10.1109/TPAMI.2004.60.
[2] Goldberg, Hed, Kaplan, Tarjan and Werneck (2011), doi:10.1007/978-3-642-23719-5_39.
"""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.memory import aligned_empty
from fieldwise.sparse.search.flow_network import Network, Topology, get_neighbor, get_slot_range

_ROOT, _ORPHAN = -1, -2
_LOW_BITS = 2**32 - 1
_HEAD, _TAIL, _DEPTH = range(3)
_HIGH_DEGREE = 32
_RELABEL_LIMIT = 128
_NO_LEVEL = 2**30 - 1
_UNLIMITED = 2**63 - 1
_WORK_PER_CALL = 2**20
"""Node visits after which the kernel returns, so that Python sees Ctrl-C and the deadline."""


class _Forests(NamedTuple):
    excess: Array
    capacities: Array
    levels: Array
    """Positive in the source forest, negative in the sink forest, and 0 at a free node."""
    links: Array
    """int64: ``_ROOT``, ``_ORPHAN``, or ``parent << 32 | arc``, with the arc between the node and
    its parent in the direction of the flow."""
    cursors: Array
    """The slot offset at which the last search for a parent ended, at nodes of high degree."""
    queued: Array
    """Bit q is set while a node is in queue q."""
    queues: Array
    """Ring buffers of the unscanned nodes: row 0 for the source forest, row 1 for the sink's."""
    orphans: Array
    """A ring buffer. The length of each ring is the same power of two."""
    counters: Array
    """For each queue: its head, its tail, and the number of the next pass over it."""


class MaxFlow:
    """A solver for one network. The caller may change the network between calls to ``solve``."""

    def __init__(self, topology: Topology, network: Network) -> None:
        self.topology, self.network = topology, network
        size = len(network.excess)
        levels = aligned_empty((size,), np.int32)
        rings = np.empty((3, 1 << size.bit_length()), np.int32)
        self._forests = _Forests(
            network.excess,
            network.capacities,
            levels,
            links=aligned_empty((size,), np.int64),
            cursors=np.zeros(0 if topology.grid_slots else size, np.int32),
            queued=np.empty(size, np.uint8),
            queues=rings[:2],
            orphans=rings[2],
            counters=np.empty((2, 3), np.int64),
        )
        self.levels = levels[network.padding : size - network.padding]
        """After ``solve``, positive exactly at the nodes on the source side (y = 1) of the cut."""

    def solve(self, deadline: float = math.inf) -> bool:
        """Push flow until it is maximal, or return False at ``time.perf_counter() >= deadline``.

        Of all minimum cuts, the result has the smallest source side, so it does not depend on the
        flow that the network already held.
        """
        _initialize_forests(self.topology, self._forests, self.network.padding)
        while not _grow_forests(self.topology, self._forests, _WORK_PER_CALL):
            if time.perf_counter() >= deadline:
                return False
        return True

    def compute_gap(self) -> float:
        """Return an upper bound on the cost of the current cut minus that of a minimum cut."""
        return _sum_cut_capacities(self.topology, self._forests) * (1 + 1e-6)


@inline
def _push(capacities: Array, arc: int, amount: int) -> None:
    v.put(capacities, arc, v.get(capacities, arc) - amount)
    v.put(capacities, arc ^ 1, v.get(capacities, arc ^ 1) + amount)


@inline
def _merge_excesses(forests: _Forests, tail: int, head: int, arc: int) -> None:
    """Cancel opposite excesses across ``arc``, or merge any that are far below its capacity.

    Under strong smoothing, each small excess would otherwise need a long path of its own.
    """
    supply, demand = v.get(forests.excess, tail), -v.get(forests.excess, head)
    forward, backward = v.get(forests.capacities, arc), v.get(forests.capacities, arc ^ 1)
    if max(abs(supply), abs(supply - demand)) < min(forward, backward) >> 2:
        amount = supply
    elif (supply ^ demand) >= 0:
        amount = max(min(supply, demand, forward), 0) + min(max(supply, demand, -backward), 0)
    else:
        return
    v.put(forests.excess, tail, supply - amount)
    v.put(forests.excess, head, amount - demand)
    _push(forests.capacities, arc, amount)


@kernel
def _initialize_forests(topology: Topology, forests: _Forests, padding: int) -> None:
    """Make each node of non-zero excess a root, and queue the roots that border other nodes.

    Paths of one arc are augmented first, since most paths in a noisy image are that short.
    """
    excess, levels, is_border, edges = (
        forests.excess,
        forests.levels,
        forests.queued,
        topology.edges,
    )
    nodes = range(padding, len(levels) - padding)
    for node in nodes:
        # The even slots of a grid hold each edge once.
        for slot in range(0, len(topology.grid_slots), 2):
            head, arc = get_neighbor(topology, node, slot)
            _merge_excesses(forests, node, head, arc)
    for arc in range(0, edges.size, 2):
        _merge_excesses(forests, v.get(edges, arc), v.get(edges, arc + 1), arc)
    for node in range(len(levels)):
        v.put(levels, node, int(v.get(excess, node) > 0) - int(v.get(excess, node) < 0))
        v.put(forests.links, node, _ROOT)
        v.put(is_border, node, 0)
    for slot in range(len(topology.grid_slots)):
        offset = get_neighbor(topology, 0, slot)[0]
        for node in nodes:
            differs = v.get(levels, node) != v.get(levels, node + offset)
            v.put(is_border, node, v.get(is_border, node) | differs)
    for arc in range(0, edges.size, 2):
        i, j = v.get(edges, arc), v.get(edges, arc + 1)
        differs = v.get(levels, i) != v.get(levels, j)
        v.put(is_border, i, v.get(is_border, i) | differs)
        v.put(is_border, j, v.get(is_border, j) | differs)
    source_count = sink_count = 0
    for node in nodes:
        side = v.get(levels, node) * np.int64(v.get(is_border, node))
        v.put(forests.queues, source_count, node)
        v.put(forests.queues, len(forests.orphans) + sink_count, node)
        v.put(forests.queued, node, (side > 0) + 2 * (side < 0))
        source_count, sink_count = source_count + (side > 0), sink_count + (side < 0)
    for queue, count in enumerate((source_count, sink_count)):
        v.put(forests.counters, 3 * queue + _HEAD, 0)
        v.put(forests.counters, 3 * queue + _TAIL, count)
        v.put(forests.counters, 3 * queue + _DEPTH, 1)


@inline
def _enqueue(forests: _Forests, node: int, side: int) -> None:
    """Queue ``node`` to be scanned, unless it is queued already."""
    queue, size = int(side < 0), len(forests.orphans)
    flags, tail = v.get(forests.queued, node), v.get(forests.counters, 3 * queue + _TAIL)
    v.put(forests.queued, node, flags | (queue + 1))
    v.put(forests.queues, queue * size + (tail & (size - 1)), node)
    v.put(forests.counters, 3 * queue + _TAIL, tail + (flags & (queue + 1) == 0))


@inline
def _find_bottleneck(forests: _Forests, node: int, side: int, amount: int) -> Any:
    """Return how much of ``amount`` the path from ``node`` to its root, and the root, can carry."""
    link = v.get(forests.links, node)
    while link != _ROOT:
        amount = min(amount, v.get(forests.capacities, link & _LOW_BITS))
        node, link = link >> 32, v.get(forests.links, link >> 32)
    return min(amount, side * v.get(forests.excess, node))


@inline
def _augment_path(forests: _Forests, node: int, side: int, amount: int) -> int:
    """Push ``amount`` between ``node`` and its root; list the orphans and return their count."""
    count, link = 0, v.get(forests.links, node)
    while link != _ROOT:
        _push(forests.capacities, link & _LOW_BITS, amount)
        if v.get(forests.capacities, link & _LOW_BITS) == 0:
            v.put(forests.links, node, _ORPHAN)
            v.put(forests.orphans, count, node)
            count += 1
        node, link = link >> 32, v.get(forests.links, link >> 32)
    excess = v.get(forests.excess, node) - side * amount
    v.put(forests.excess, node, excess)
    v.put(forests.orphans, count, node)
    return count + (excess == 0)


@inline
def _get_parent_level(forests: _Forests, head: int, arc: int, side: int) -> Any:
    """Return the level of ``head``, or ``_NO_LEVEL`` if it cannot be the parent across ``arc``."""
    level = side * v.get(forests.levels, head)
    capacity = v.get(forests.capacities, arc ^ (side > 0))
    return (level | ((level - 1) | (capacity - 1)) >> 63) & _NO_LEVEL


@inline
def _find_parent(topology: Topology, forests: _Forests, node: int, side: int) -> tuple[int, int]:
    """Return the level and the slot of the best parent for ``node``."""
    first, end = get_slot_range(topology, node)
    if end - first > _HIGH_DEGREE and not len(topology.grid_slots):
        # Resuming the previous search avoids time quadratic in the degree.
        slot = first + v.get(forests.cursors, node)
        for _ in range(end - first):
            slot = slot + 1 if slot + 1 < end else first
            head, arc = get_neighbor(topology, node, slot)
            level = _get_parent_level(forests, head, arc, side)
            if level < side * v.get(forests.levels, node):
                v.put(forests.cursors, node, slot - first)
                return level, slot
    # One key holds the level and the slot, so the minimum needs no branch.
    key = _NO_LEVEL << 32 | first
    for slot in range(first, end):
        head, arc = get_neighbor(topology, node, slot)
        key = min(key, _get_parent_level(forests, head, arc, side) << 32 | slot)
    return key >> 32, key & _LOW_BITS


@inline
def _adopt_orphans(topology: Topology, forests: _Forests, side: int, count: int) -> int:
    """Give each orphan a new parent or free it, and return how many were processed."""
    levels, links, orphans = forests.levels, forests.links, forests.orphans
    max_level = v.get(forests.counters, 3 * (side < 0) + _DEPTH) + 1
    index, ring_mask = 0, len(orphans) - 1
    while index < count:
        node: Any = np.int64(v.get(orphans, index & ring_mask))
        index += 1
        first, end = get_slot_range(topology, node)
        parent_level, parent_slot = _find_parent(topology, forests, node, side)
        parent, arc = get_neighbor(topology, node, parent_slot)
        link = parent << 32 | arc ^ (side > 0)
        if parent_level >= side * v.get(levels, node):
            is_freed = parent_level >= max_level or index > _RELABEL_LIMIT
            level = _NO_LEVEL if is_freed else parent_level + 1
            # Levels never decrease from parent to child, which rules out cycles.
            for slot in range(first, end):
                head = get_neighbor(topology, node, slot)[0]
                head_link = v.get(links, head)
                is_orphan = (head_link >> 32 == node) & (side * v.get(levels, head) < level)
                v.put(links, head, head_link + is_orphan * (_ORPHAN - head_link))
                v.put(orphans, count & ring_mask, head)
                count += is_orphan
            if is_freed:
                level, link = 0, _ROOT
                for slot in range(first, end if parent_level < _NO_LEVEL else first):
                    head, arc = get_neighbor(topology, node, slot)
                    if _get_parent_level(forests, head, arc, side) < _NO_LEVEL:
                        _enqueue(forests, head, side)
            v.put(levels, node, side * level)
        v.put(links, node, link)
    return count


@inline
def _scan_node(topology: Topology, forests: _Forests, node: int, side: int) -> int:
    """Attach the free neighbors of ``node`` and push flow to those in the other forest.

    Successive paths through ``node`` share the part in its own forest, so that part is walked once
    for their total. Returns the number of orphans processed.
    """
    levels, capacities = forests.levels, forests.capacities
    (slot, end), work = get_slot_range(topology, node), 0
    while slot < end and side * v.get(levels, node) > 0:
        total, limit = 0, _UNLIMITED
        while slot < end and total < limit:
            head, arc = get_neighbor(topology, node, slot)
            arc ^= side < 0
            level, capacity = side * v.get(levels, head), v.get(capacities, arc)
            if (-level | (capacity - 1)) < 0:  # level > 0 or capacity == 0, in one branch
                slot += 1
            elif level == 0:
                v.put(levels, head, v.get(levels, node) + side)
                v.put(forests.links, head, node << 32 | arc)
                _enqueue(forests, head, side)
                slot += 1
            else:
                if total == 0:
                    limit = _find_bottleneck(forests, node, side, limit)
                amount = _find_bottleneck(forests, head, -side, min(capacity, limit - total))
                total += amount
                _push(capacities, arc, amount)
                count = _augment_path(forests, head, -side, amount)
                work += _adopt_orphans(topology, forests, -side, count)
        if total:
            count = _augment_path(forests, node, side, total)
            work += _adopt_orphans(topology, forests, side, count)
    return work


@kernel
def _grow_forests(topology: Topology, forests: _Forests, max_work: int) -> bool:
    """Scan the two queues for about ``max_work`` visits; return whether the flow is maximal."""
    work, counters, ring_size = 0, forests.counters, len(forests.orphans)
    while counters[0, _HEAD] < counters[0, _TAIL]:
        if work > max_work:
            return False
        sink_is_active = counters[1, _HEAD] < counters[1, _TAIL]
        queue = int(sink_is_active and counters[1, _DEPTH] < counters[0, _DEPTH])
        for index in range(counters[queue, _HEAD], counters[queue, _TAIL]):
            position = queue * ring_size + (index & (ring_size - 1))
            node: Any = np.int64(v.get(forests.queues, position))
            v.put(counters, 3 * queue + _HEAD, index + 1)
            v.put(forests.queued, node, v.get(forests.queued, node) & ~(queue + 1))
            work += 1 + _scan_node(topology, forests, node, 1 - 2 * queue)
        counters[queue, _DEPTH] += 1
    return True


@kernel
def _sum_cut_capacities(topology: Topology, forests: _Forests) -> float:
    total = 0.0
    for node in range(len(forests.levels)):
        first, end = get_slot_range(topology, node)
        for slot in range(first, end if v.get(forests.levels, node) > 0 else first):
            head, arc = get_neighbor(topology, node, slot)
            if v.get(forests.levels, head) <= 0:
                total += v.get(forests.capacities, arc)
    return total
