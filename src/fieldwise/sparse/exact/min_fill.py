"""The greedy min-fill elimination order, with incremental fill counts.

Each node is weighted by the logarithm of its label count. The fill of a node is the sum of the
weight products over those pairs of its neighbors that are not adjacent.
"""

import math
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.exact.budget import WorkBudget

_MAX_FILLED_DEGREE = 48
"""No table has more axes than this, so eliminating a node of higher degree adds no edges."""
_ELIMINATED = -1
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_ARC_COUNT, _WORK, _FACTOR_COUNT, _STEP_COUNT = range(4)
_WORK_PER_CALL = 2**20
"""The kernel returns this often, so that time limits and Ctrl-C take effect."""


class _Graph(NamedTuple):
    """An undirected graph as linked lists of arcs, and a binary heap of its remaining nodes."""

    weights: Array
    neighbor_weights: Array
    fills: Array
    noise: Array
    scores: Array
    first_arcs: Array
    """Arc 0 ends a list."""
    next_arcs: Array
    arc_heads: Array
    edge_keys: Array
    """An open-addressing hash set of the edges, with 0 in empty slots."""
    heap: Array
    heap_indices: Array
    changed: Array
    """A stack of the nodes whose score is out of date; its size is the last entry."""
    is_changed: Array
    clique: Array
    counters: Array


def compute_min_fill_order(
    n_labels: Array,
    scopes: Array,
    scope_starts: Array,
    max_entries: float,
    budget: WorkBudget,
    noise: Array | None = None,
    size_weight: float = 0.01,
) -> tuple[Array, float, int]:
    """Return an elimination order, its total table size, and the work spent on finding it.

    The next node is the one that minimizes ``noise * (fill + size_weight * log2(table size))``.
    If the total size exceeds ``max_entries``, the order is incomplete. The size is underestimated
    if the fill edges exceed their buffer. A graph that is too dense for any order gets the natural
    order and a size of inf. ``budget`` may interrupt the search, but the caller charges the work.
    """
    node_count, orders = len(n_labels), scope_starts[1:] - scope_starts[:-1]
    pair_count = int(orders @ (orders - 1)) // 2
    fill_count = pair_count + 2 * node_count + min(16 * node_count, 2**17)
    capacity = min(pair_count + fill_count, node_count**2 // 2) + 1
    integers, floats = np.zeros((5, node_count + 1), np.int64), np.zeros((3, node_count))
    graph = _Graph(
        weights=np.log2(n_labels),
        neighbor_weights=floats[0],
        fills=floats[1],
        noise=np.ones(node_count) if noise is None else noise,
        scores=floats[2],
        first_arcs=integers[0],
        next_arcs=np.empty(2 * capacity + 1, np.int64),
        arc_heads=np.empty(2 * capacity + 1, np.int32),
        edge_keys=np.zeros(2 ** (3 * capacity // 2).bit_length(), np.int64),
        heap=integers[1],
        heap_indices=integers[2],
        changed=integers[3],
        is_changed=np.zeros(node_count, np.bool_),
        clique=integers[4],
        counters=np.zeros(4, np.int64),
    )
    order, size, is_finished = np.arange(node_count, dtype=np.int32), 0.0, False
    while not is_finished:
        budget.charge(0)
        size, is_finished = _eliminate(
            graph, scopes, scope_starts, float(max_entries), size_weight, order, size
        )
    return order, size, 8 * int(graph.counters[_WORK]) + 150 * node_count + 20_000


@inline
def _find_slot(graph: _Graph, a: int, b: int) -> tuple[int, int]:
    """Return the slot that holds edge (a, b) or would hold it, and the edge's key."""
    key, mask = (min(a, b) << 32) + max(a, b), len(graph.edge_keys) - 1
    slot = (key * _HASH_MULTIPLIER >> 32) & mask
    while v.get(graph.edge_keys, slot) != 0 and v.get(graph.edge_keys, slot) != key:
        slot = (slot + 1) & mask
    return slot, key


@inline
def _add_fill(graph: _Graph, node: int, amount: float) -> None:
    graph.fills[node] += amount
    if not v.get(graph.is_changed, node):
        v.put(graph.is_changed, node, True)
        v.put(graph.changed, graph.changed[-1], node)
        graph.changed[-1] += 1


@inline
def _connect(graph: _Graph, count: int) -> None:
    """Add the missing edges among the first ``count`` nodes of ``graph.clique``."""
    weights, sums = graph.weights, graph.neighbor_weights
    for second in range(count):
        graph.counters[_WORK] += second
        for first in range(second):
            a, b = v.get(graph.clique, first), v.get(graph.clique, second)
            slot, key = _find_slot(graph, a, b)
            if v.get(graph.edge_keys, slot) or graph.counters[_ARC_COUNT] + 3 > len(
                graph.next_arcs
            ):
                continue
            if sums[a] > sums[b]:
                a, b = b, a
            common_weight, previous, arc = 0.0, 0, v.get(graph.first_arcs, a)
            while arc:
                other, following = (
                    int(v.get(graph.arc_heads, arc)),
                    v.get(graph.next_arcs, arc),
                )
                graph.counters[_WORK] += 1
                if v.get(graph.heap_indices, other) != _ELIMINATED:
                    previous = arc
                    if v.get(graph.edge_keys, _find_slot(graph, other, b)[0]):
                        common_weight += v.get(weights, other)
                        _add_fill(graph, other, -weights[a] * weights[b])
                elif previous:
                    v.put(graph.next_arcs, previous, following)
                arc = following
            v.put(graph.edge_keys, slot, key)
            for tail, head in (a, b), (b, a):
                _add_fill(graph, tail, weights[head] * (sums[tail] - common_weight))
                sums[tail] += weights[head]
                arc = graph.counters[_ARC_COUNT] = graph.counters[_ARC_COUNT] + 1
                graph.next_arcs[arc], graph.arc_heads[arc] = graph.first_arcs[tail], head
                graph.first_arcs[tail] = arc


@inline
def _sift(graph: _Graph, node: int, index: int, size: int) -> None:
    """Put ``node`` into the heap, moving it up or down from the free slot ``index``."""
    heap, scores = graph.heap, graph.scores
    score = v.get(scores, node)
    while True:
        target = (index - 1) >> 1
        if index == 0 or v.get(scores, v.get(heap, target)) <= score:
            target = 2 * index + 1
            if target + 1 < size:
                target += v.get(scores, v.get(heap, target + 1)) < v.get(
                    scores, v.get(heap, target)
                )
            if target >= size or v.get(scores, v.get(heap, target)) >= score:
                break
        v.put(heap, index, v.get(heap, target))
        v.put(graph.heap_indices, v.get(heap, index), index)
        index = target
    v.put(heap, index, node)
    v.put(graph.heap_indices, node, index)


@kernel
def _eliminate(
    graph: _Graph,
    scopes: Array,
    scope_starts: Array,
    max_entries: float,
    size_weight: float,
    order: Array,
    entry_count: float,
) -> tuple[float, bool]:
    """Continue from ``graph.counters``. Return the total size so far, and whether it is final."""
    weights, sums, node_count = graph.weights, graph.neighbor_weights, len(order)
    counters, max_work = graph.counters, graph.counters[_WORK] + _WORK_PER_CALL
    for node in range(0 if counters[_WORK] else node_count):
        graph.heap[node] = graph.heap_indices[node] = node
        _add_fill(graph, node, 0.0)
    for factor in range(counters[_FACTOR_COUNT], len(scope_starts) - 1):
        first, count = scope_starts[factor], scope_starts[factor + 1] - scope_starts[factor]
        for index in range(count):
            graph.clique[index] = scopes[first + index]
        _connect(graph, count)
        counters[_FACTOR_COUNT] += 1
        # The treewidth is at least the number of edges for each node.
        if counters[_ARC_COUNT] > 2 * _MAX_FILLED_DEGREE * node_count:
            return math.inf, True
        if counters[_WORK] > max_work:
            return entry_count, False
    for step in range(counters[_STEP_COUNT], node_count):
        if counters[_WORK] > max_work:
            counters[_STEP_COUNT] = step
            return entry_count, False
        size = node_count - step
        for index in range(graph.changed[-1]):
            node = graph.changed[index]
            graph.is_changed[node] = False
            if graph.heap_indices[node] != _ELIMINATED:
                score = graph.fills[node] + size_weight * (sums[node] + weights[node])
                graph.scores[node] = score * graph.noise[node]
                _sift(graph, node, graph.heap_indices[node], size)
        graph.counters[_WORK] += 2 * graph.changed[-1]
        graph.changed[-1] = 0
        node = order[step] = graph.heap[0]
        _sift(graph, graph.heap[size - 1], 0, size - 1)
        entry_count += 2.0 ** min(sums[node] + weights[node], 900.0)
        if entry_count > max_entries:
            break
        degree, arc = 0, graph.first_arcs[node]
        while arc:
            graph.clique[degree] = graph.arc_heads[arc]
            degree += graph.heap_indices[graph.clique[degree]] != _ELIMINATED
            arc = graph.next_arcs[arc]
        _connect(graph, degree if degree <= _MAX_FILLED_DEGREE else 0)
        graph.heap_indices[node] = _ELIMINATED
        for index in range(degree):
            other = graph.clique[index]
            # The neighbors of ``other`` outside the clique were not adjacent to ``node``.
            outside_weight = max(sums[other] - weights[node] - sums[node] + weights[other], 0.0)
            _add_fill(graph, other, -weights[node] * outside_weight)
            sums[other] -= weights[node]
    return entry_count, True
