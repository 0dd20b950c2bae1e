"""Fusion of two labelings: each connected region where they differ takes the cheaper one."""

from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, register_overload
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.factors import Factors, get_factor_cost, get_scope_range
from fieldwise.sparse.model.graph import Graph, get_edge_cost, get_endpoints, get_node_cost
from fieldwise.sparse.model.topology import find_root

FORBIDDEN_COST = 1e250
"""A finite substitute for inf, above any finite energy, so that violations can be counted."""


@inline
def _compute_decrease(old: float, new: float) -> float:
    return min(old, FORBIDDEN_COST) - min(new, FORBIDDEN_COST)


@inline
def _merge_regions(parents: Array, decreases: Array, region: int, node: int) -> None:
    other = find_root(parents, node)
    if other != region:
        parents[other] = region
        decreases[region] += decreases[other]


def _add_term_decreases(
    graph: Any, best: Array, proposal: Array, parents: Array, decreases: Array
) -> None:
    """Merge the differing nodes of each term into one region, and add the term's decrease to it."""
    raise TypeError("_add_term_decreases can be called only from a kernel")


@register_overload(Graph, _add_term_decreases)
def _add_edge_decreases(
    graph: Graph, best: Array, proposal: Array, parents: Array, decreases: Array
) -> None:
    for edge in range(len(graph.edges)):
        i, j = get_endpoints(graph, edge)
        old, new = (v.get(best, i), v.get(best, j)), (v.get(proposal, i), v.get(proposal, j))
        if (old[0] ^ new[0]) | (old[1] ^ new[1]):
            region = find_root(parents, i if old[0] != new[0] else j)
            if old[1] != new[1]:
                _merge_regions(parents, decreases, region, j)
            decreases[region] += _compute_decrease(
                get_edge_cost(graph, edge, old[0], old[1]),
                get_edge_cost(graph, edge, new[0], new[1]),
            )


@register_overload(Factors, _add_term_decreases)
def _add_factor_decreases(
    graph: Factors, best: Array, proposal: Array, parents: Array, decreases: Array
) -> None:
    for factor in range(len(graph.terms)):
        (first, end), region = get_scope_range(graph, factor), -1
        for position in range(first, end):
            node = v.get(graph.scopes, position)
            if v.get(best, node) != v.get(proposal, node):
                region = find_root(parents, node) if region < 0 else region
                _merge_regions(parents, decreases, region, node)
        if region >= 0:
            decreases[region] += _compute_decrease(
                get_factor_cost(graph, factor, best), get_factor_cost(graph, factor, proposal)
            )


@kernel
def fuse_labels(
    graph: Graph | Factors,
    best: Array,
    proposal: Array,
    differing_nodes: Array,
    parents: Array,
    decreases: Array,
) -> float:
    """Copy into ``best`` each connected region where ``proposal`` differs and costs no more.

    No term joins two such regions, so each is decided alone, and the outcome is no worse than
    either labeling. Returns the decrease in energy. The last three arguments are buffers of
    shape ``(n_nodes,)``.
    """
    count = 0
    for node in range(len(best)):
        v.put(differing_nodes, count, node)
        count += v.get(best, node) != v.get(proposal, node)
    if count == 0:
        return 0.0
    for node in differing_nodes[:count]:
        parents[node] = node
        decreases[node] = _compute_decrease(
            get_node_cost(graph, node, best[node]), get_node_cost(graph, node, proposal[node])
        )
    _add_term_decreases(graph, best, proposal, parents, decreases)
    total_decrease = 0.0
    for node in differing_nodes[:count]:
        if decreases[find_root(parents, node)] >= 0:
            best[node] = proposal[node]
            total_decrease += decreases[node] if parents[node] == node else 0.0
    return total_decrease


class Fusion:
    """A callable that runs ``fuse_labels`` with buffers for ``n_nodes`` nodes."""

    def __init__(self, n_nodes: int) -> None:
        self._buffers = np.empty(n_nodes, np.int32), np.empty(n_nodes, np.int32), np.empty(n_nodes)

    def __call__(self, graph: Graph | Factors, best: Array, proposal: Array) -> float:
        return fuse_labels(graph, best, proposal, *self._buffers)
