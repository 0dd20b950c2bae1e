"""The integer flow network of an expansion move.

In a move, node i keeps ``labels[i]`` (y = 0) or takes the label ``alpha`` (y = 1). A binary model
is the move from all zeros to 1. Each term has its minimum subtracted, and is clipped, scaled by a
power of two and rounded down, so the integer energy is a lower bound on the real one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.graph import (
    QUADRATIC,
    Graph,
    get_edge_cost,
    get_endpoints,
    get_label_count,
    get_node_cost,
)
from fieldwise.sparse.search.flow_network import Network, Topology

type Table = tuple[Any, Any, Any, Any]
"""The costs of an edge at y = (0, 0), (0, 1), (1, 0) and (1, 1)."""

_PREFETCH_DISTANCE = 16


class CutScale(NamedTuple):
    """The conversion of real costs to integer capacities."""

    clip_value: float
    factor: float


def create_cut_scale(topology: Topology, network: Network, clip_value: float) -> CutScale:
    """Return the finest scale at which no excess or capacity can overflow."""
    max_degree = len(topology.grid_slots) or int((topology.starts[1:] - topology.starts[:-1]).max())
    exponent = (
        8 * network.excess.itemsize - 2 - math.frexp((2 * max_degree + 4) * (clip_value or 1))[1]
    )
    return CutScale(float(clip_value), math.ldexp(1, min(exponent, 1000)))


@inline
def subtract_minimum(cost: float, minimum: float) -> float:
    """Return ``cost - minimum``, or 0 if both are infinite."""
    return cost - minimum if cost > minimum else 0.0


@inline
def quantize_cost(cost: float, clip_value: float, scale: CutScale) -> Any:
    return np.int64(min(cost, clip_value) * scale.factor)


@inline
def get_proposed_label(graph: Graph, node: int, label: int, alpha: int) -> Any:
    """Return ``alpha``, or ``label`` if ``node`` has too few labels to take ``alpha``."""
    return alpha if alpha < get_label_count(graph, node) else np.int64(label)


@inline
def get_move_table(
    graph: Graph, edge: int, first_label: int, second_label: int, alpha: int
) -> Table:
    """Return the four costs of ``edge`` in the move to ``alpha``, less their minimum."""
    i, j = get_endpoints(graph, edge)
    first_proposal = get_proposed_label(graph, i, first_label, alpha)
    second_proposal = get_proposed_label(graph, j, second_label, alpha)
    t00 = get_edge_cost(graph, edge, first_label, second_label)
    t01 = get_edge_cost(graph, edge, first_label, second_proposal)
    t10 = get_edge_cost(graph, edge, first_proposal, second_label)
    t11 = get_edge_cost(graph, edge, first_proposal, second_proposal)
    minimum = min(t00, t01, t10, t11)
    return (
        subtract_minimum(t00, minimum),
        subtract_minimum(t01, minimum),
        subtract_minimum(t10, minimum),
        subtract_minimum(t11, minimum),
    )


@inline
def quantize_table(table: Table, scale: CutScale, majorize: bool) -> Table:
    """Return ``table`` in integers, made submodular.

    With ``majorize``, the mixed costs are raised, so a move never increases the energy (Rother et
    al. 2005). Otherwise a diagonal cost is lowered, so the minimum stays a lower bound.
    """
    # Clipping the mixed costs at twice the value preserves submodularity.
    q00 = quantize_cost(table[0], scale.clip_value, scale)
    q01 = quantize_cost(table[1], 2 * scale.clip_value, scale)
    q10 = quantize_cost(table[2], 2 * scale.clip_value, scale)
    q11 = quantize_cost(table[3], scale.clip_value, scale)
    violation = max(q00 + q11 - q01 - q10, 0)
    if majorize:
        return q00, q01 + violation // 2, q10 + (violation + 1) // 2, q11
    return (q00 - violation, q01, q10, q11) if q00 > q11 else (q00, q01, q10, q11 - violation)


@kernel
def fill_move_network(
    graph: Graph, network: Network, labels: Array, alpha: int, scale: CutScale, majorize: bool
) -> None:
    """Overwrite the nodes and edges of ``graph`` in ``network`` with the move to ``alpha``."""
    excess, capacities = v.tail(network.excess, network.padding), network.capacities
    is_distance_term = graph.kind <= QUADRATIC
    for node in range(len(labels)):
        ahead = min(node + _PREFETCH_DISTANCE, len(labels) - 1)
        v.prefetch(graph.unary.values, v.get(graph.unary.starts, ahead) + alpha)
        label = v.get(labels, node)
        is_distance_term &= alpha < get_label_count(graph, node)
        proposal = get_proposed_label(graph, node, label, alpha)
        saving = get_node_cost(graph, node, label) - get_node_cost(graph, node, proposal)
        saving = saving if saving == saving else 0.0
        # The conversion truncates, which rounds the magnitude down.
        v.put(excess, node, quantize_cost(max(saving, -scale.clip_value), scale.clip_value, scale))
    profile_start = v.get(graph.tables.starts, 1) // 2 + alpha if is_distance_term else 0
    for row in range(len(network.edge_ranges)):
        start, end, base = network.edge_ranges[row]
        for edge in range(start, end):
            i, j = get_endpoints(graph, edge)
            arc = base + 2 * (i if network.is_grid else edge)
            first_label, second_label = v.get(labels, i), v.get(labels, j)
            weight = v.get(graph.weights, edge)
            if is_distance_term and first_label == second_label and 0 <= weight < np.inf:
                cost = weight * v.get(graph.tables.values, profile_start - first_label)
                forward = backward = quantize_cost(cost, 2 * scale.clip_value, scale)
            else:
                table = get_move_table(graph, edge, first_label, second_label, alpha)
                q00, q01, q10, q11 = quantize_table(table, scale, majorize)
                # Of the valid decompositions, the most even one creates the least excess.
                first_cost = min(max((q11 - q00) >> 1, q11 - q01), q10 - q00)
                second_cost = q11 - q00 - first_cost
                forward, backward = q10 - q00 - first_cost, q01 - q00 - second_cost
                v.put(excess, i, v.get(excess, i) - first_cost)
                v.put(excess, j, v.get(excess, j) - second_cost)
            v.put(capacities, arc, forward)
            v.put(capacities, arc + 1, backward)


@kernel
def fill_potts_network(graph: Graph, network: Network, scale: CutScale) -> None:
    """Do what ``fill_move_network`` does for a binary model, if it has only Potts terms.

    Every node must have 2 labels, and every weight must be non-negative.
    """
    excess, costs = v.tail(network.excess, network.padding), graph.unary.values
    for node in range(len(graph.unary.minima)):
        saving = np.float64(v.get(costs, 2 * node)) - v.get(costs, 2 * node + 1)
        v.put(excess, node, quantize_cost(max(saving, -scale.clip_value), scale.clip_value, scale))
    for row in range(len(network.edge_ranges)):
        start, end, base = network.edge_ranges[row]
        for edge in range(start, end):
            arc = base + 2 * (v.get(graph.edges, 2 * edge) if network.is_grid else edge)
            capacity = quantize_cost(v.get(graph.weights, edge), 2 * scale.clip_value, scale)
            v.put(network.capacities, arc, capacity)
            v.put(network.capacities, arc + 1, capacity)
