"""The flow network of a binary energy, on a grid or on any graph.

With y in {0, 1} at each node, a network represents, up to a constant, the energy

    - sum over nodes of excess[i] * y[i]  +  sum over arcs i -> j of capacity * [y[i] > y[j]].

Pushing flow along an arc moves excess from its tail to its head and changes only the constant.
Arc ``a ^ 1`` is the reverse of arc ``a``, so both capacities of an edge share a cache line.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fieldwise.core.checks import Array
from fieldwise.core.errors import TooLargeError
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.memory import aligned_empty, require_memory
from fieldwise.sparse.model.grid import list_directions

type Grid = tuple[tuple[int, ...], int]
"""The shape and the connectivity of a grid."""

_MAX_COUNT = 2**30 - 1
_FOREST_BYTES_PER_NODE = 32


class Topology(NamedTuple):
    """The arcs that leave each node, in compressed sparse rows.

    A grid stores one row of offsets, which all nodes share. An offset that crosses the border of
    the grid leads to another row or to a padding node; both capacities of that edge are 0.
    """

    starts: Array
    neighbors: Array
    """int32, shape ``(n_slots, 2)``: the head and the index of an arc, or the offsets of those."""
    edges: Array
    """int32, shape ``(n_edges, 2)``: edge e has arcs 2e and 2e + 1. Empty on a grid."""
    grid_slots: tuple[int, ...]
    """``range(degree)`` on a grid, else empty. Its length is a compile-time constant."""


class Network(NamedTuple):
    """The residual capacities of a graph. The nodes may be padded at both ends."""

    excess: Array
    capacities: Array
    padding: int
    """The index in ``excess`` of node 0."""
    edge_ranges: Array
    """Rows ``(start, end, base)``: one for each direction of a grid, or one for all edges."""
    is_grid: bool
    """If true, edge (i, j) has arc ``base + 2 * i``. Otherwise edge e has arc ``2 * e``."""


def get_grid(model: Any) -> Grid | None:
    """Return the shape and connectivity of a ``GridModel``, or None for any other model."""
    return (model.shape, model.connectivity) if hasattr(model, "connectivity") else None


def create_grid_network(grid: Grid, dtype: DTypeLike = np.int64) -> tuple[Topology, Network]:
    """Allocate a zero network whose edges are in the order of ``GridModel``."""
    topology, padding, edge_ranges = _compute_grid_layout(*grid)
    size = math.prod(grid[0]) + 2 * padding
    excess, capacities = _allocate_zeros(size, size * len(edge_ranges), dtype)
    return topology, Network(excess, capacities, padding, edge_ranges, True)


@functools.lru_cache
def _compute_grid_layout(shape: tuple[int, ...], connectivity: int) -> tuple[Topology, int, Array]:
    """Return the topology of a grid, and ``Network.padding`` and ``Network.edge_ranges`` for it."""
    steps = np.array(
        [
            [
                (head.start or 0) - (tail.start or 0)
                for tail, head in zip(first, second, strict=True)
            ]
            for first, second, _ in list_directions(len(shape), connectivity)
        ]
    )
    offsets = steps @ [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    padding, edge_counts = int(offsets.max()), np.prod(shape - np.abs(steps), axis=1)
    bases = 2 * (math.prod(shape) + 2 * padding) * np.arange(len(steps))
    ends = edge_counts.cumsum()
    # Each direction has a slot for the forward arc, then one for the backward arc.
    slots = np.stack([offsets, bases, -offsets, bases - 2 * offsets + 1], axis=1).reshape(-1, 2)
    topology = Topology(
        np.array([0, len(slots)], np.int32),
        slots.astype(np.int32),
        np.empty((0, 2), np.int32),
        tuple(range(len(slots))),
    )
    return topology, padding, np.stack([ends - edge_counts, ends, bases + 2 * padding], axis=1)


def create_network(
    n_nodes: int, edges: Array, grid: Grid | None = None, dtype: DTypeLike = np.int64
) -> tuple[Topology, Network]:
    """Allocate a zero network on int32 ``edges`` of shape ``(n_edges, 2)``, or on a ``grid``."""
    if grid is not None:
        return create_grid_network(grid, dtype)
    excess, capacities = _allocate_zeros(n_nodes, len(edges), dtype)
    # One spare slot keeps the slot range of a node without arcs inside the array.
    neighbors = aligned_empty((edges.size + 1, 2), np.int32)
    topology = Topology(np.empty(n_nodes + 2, np.int32), neighbors, edges, ())
    sort_arcs(topology)
    return topology, Network(excess, capacities, 0, np.array([[0, len(edges), 0]]), False)


def _allocate_zeros(n_nodes: int, n_edges: int, dtype: DTypeLike) -> tuple[Array, Array]:
    job, hint = f"A graph cut on {n_nodes:,} nodes", "Use fewer nodes or edges."
    if max(n_nodes, n_edges) >= _MAX_COUNT:
        raise TooLargeError(f"{job} has 2^30 or more nodes or edges. {hint}")
    itemsize = np.dtype(dtype).itemsize
    require_memory(
        (_FOREST_BYTES_PER_NODE + itemsize) * n_nodes + 4 * itemsize * n_edges, job, hint
    )
    storage = aligned_empty((2 * n_edges + n_nodes,), dtype)
    storage.view(np.uint8).fill(0)
    return storage[2 * n_edges :], storage[: 2 * n_edges]


@kernel
def sort_arcs(topology: Topology) -> None:
    """Fill ``topology.starts`` and ``topology.neighbors`` from ``topology.edges``."""
    starts, edges = topology.starts, topology.edges
    for node in range(len(starts)):
        v.put(starts, node, 0)
    for arc in range(edges.size):
        counter = v.get(edges, arc) + 2
        v.put(starts, counter, v.get(starts, counter) + 1)
    for node in range(2, len(starts)):
        v.put(starts, node, v.get(starts, node) + v.get(starts, node - 1))
    for arc in range(edges.size):
        cursor = v.get(edges, arc) + 1
        slot = np.int64(v.get(starts, cursor))
        v.put(starts, cursor, slot + 1)
        v.put(topology.neighbors, 2 * slot, v.get(edges, arc ^ 1))
        v.put(topology.neighbors, 2 * slot + 1, arc)


@inline
def get_slot_range(topology: Topology, node: int) -> tuple[Any, Any]:
    """Return the range of the slots that ``get_neighbor`` accepts for ``node``."""
    if len(topology.grid_slots):
        return 0, len(topology.grid_slots)
    return np.int64(v.get(topology.starts, node)), np.int64(v.get(topology.starts, node + 1))


@inline
def get_neighbor(topology: Topology, node: int, slot: int) -> tuple[int, int]:
    """Return the head and the index of the arc that leaves ``node`` at ``slot``."""
    base, neighbors = node if len(topology.grid_slots) else 0, topology.neighbors
    return base + v.get(neighbors, 2 * slot), 2 * base + v.get(neighbors, 2 * slot + 1)
