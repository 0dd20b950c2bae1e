"""Adjacency lists, node orders and connected components.

An *arc* is an edge seen from one of its ends: arc ``2 * edge + side`` leaves
``edges[edge, side]``, so ``arc ^ 1`` is its reverse.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.factors import Factors


class Adjacency(NamedTuple):
    """The arcs of each node, split by whether they lead to earlier or later nodes of ``order``."""

    edges: Array
    order: Array
    """The nodes, from first to last."""
    arcs: Array
    """For each node, its arcs to earlier neighbors and then its arcs to later neighbors."""
    starts: Array
    """The offsets of a node's two runs of ``arcs``, at ``2 * node`` and ``2 * node + 1``."""


def build_adjacency(edges: Array, order: Array) -> Adjacency:
    arcs, starts = np.empty(edges.size, np.int32), np.zeros(2 * len(order) + 2, np.int64)
    adjacency = Adjacency(edges, order, arcs, starts)
    _sort_arcs(adjacency, np.empty_like(order))
    return adjacency


def build_incidence(factors: Factors) -> Adjacency:
    """Return the bipartite graph of nodes and then factors, with an edge per scope position."""
    n_items = factors.n_nodes + len(factors.terms)
    edges = np.empty((len(factors.scopes), 2), np.int32)
    edges[:, 0] = factors.scopes
    edges[:, 1] = np.arange(factors.n_nodes, n_items, dtype=np.int32).repeat(factors.orders)
    return build_adjacency(edges, np.arange(n_items, dtype=np.int32))


@inline
def get_incident_factor(adjacency: Adjacency, index: int, n_nodes: int) -> Any:
    """Return the factor that the arc at ``index`` leads to, in a ``build_incidence`` graph."""
    return get_arc_head(adjacency, get_arc(adjacency, index)) - n_nodes


@inline
def get_arc_head(adjacency: Adjacency, arc: int) -> Any:
    """Return the node that ``arc`` points to."""
    return np.int64(v.get(adjacency.edges, arc ^ 1))


@inline
def get_arc(adjacency: Adjacency, index: int) -> Any:
    return np.int64(v.get(adjacency.arcs, index))


@inline
def get_arc_range(adjacency: Adjacency, node: int) -> tuple[int, int, int]:
    """Return the offsets in ``arcs`` of a node's first arc, its first forward arc, and its end."""
    starts = adjacency.starts
    return v.get(starts, 2 * node), v.get(starts, 2 * node + 1), v.get(starts, 2 * node + 2)


@inline
def _get_run_index(adjacency: Adjacency, ranks: Array, arc: int) -> int:
    node = get_arc_head(adjacency, arc ^ 1)
    return 2 * node + (v.get(ranks, get_arc_head(adjacency, arc)) > v.get(ranks, node))


@kernel
def _sort_arcs(adjacency: Adjacency, ranks: Array) -> None:
    for rank, node in enumerate(adjacency.order):
        ranks[node] = rank
    for arc in range(len(adjacency.arcs)):
        adjacency.starts[_get_run_index(adjacency, ranks, arc)] += 1
    for run in range(1, len(adjacency.starts)):
        adjacency.starts[run] += adjacency.starts[run - 1]
    for arc in range(len(adjacency.arcs) - 1, -1, -1):
        run = _get_run_index(adjacency, ranks, arc)
        adjacency.starts[run] -= 1
        adjacency.arcs[adjacency.starts[run]] = arc


def order_breadth_first(adjacency: Adjacency) -> tuple[Array, bool]:
    """Return a node order in which parents precede children, and whether the graph is a forest."""
    order = np.empty_like(adjacency.order)
    n_components = _visit_breadth_first(adjacency, np.zeros(len(order), np.bool_), order)
    return order, len(adjacency.edges) + n_components == len(order)


def is_forest(factors: Factors) -> bool:
    """Return whether the bipartite graph of nodes and factors has no cycle."""
    has_few_edges = len(factors.scopes) < factors.n_nodes + len(factors.terms)
    return has_few_edges and order_breadth_first(build_incidence(factors))[1]


@kernel
def _visit_breadth_first(adjacency: Adjacency, is_queued: Array, queue: Array) -> int:
    n_components = visited = queued = 0
    for root in adjacency.order:
        if not is_queued[root]:
            n_components += 1
            is_queued[root], queue[queued] = True, root
            queued += 1
        while visited < queued:
            first, _, end = get_arc_range(adjacency, queue[visited])
            visited += 1
            for arc in adjacency.arcs[first:end]:
                neighbor = get_arc_head(adjacency, arc)
                if not is_queued[neighbor]:
                    is_queued[neighbor], queue[queued] = True, neighbor
                    queued += 1
    return n_components


def compute_ranks(order: Array) -> Array:
    """Return the inverse of the permutation ``order``."""
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks


@inline
def find_root(parents: Array, node: int) -> int:
    """Return the root of ``node`` in a union-find forest, halving the path to it."""
    while v.get(parents, node) != node:
        grandparent = v.get(parents, v.get(parents, node))
        v.put(parents, node, grandparent)
        node = grandparent
    return node
