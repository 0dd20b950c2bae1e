"""The exact minimum of a binary submodular model, by a minimum cut.

The cut is exact for integer costs that are at most the real ones (see ``cut_terms``). The gap of
its labeling is therefore at most the *loss*: the sum, over the terms that it pays, of the real
cost minus the integer cost. The loss is computed, and proves optimality if it is within tolerance.
"""

import math
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.results import Status
from fieldwise.sparse.model.cost_statistics import EPSILON, compute_cost_statistics
from fieldwise.sparse.model.graph import (
    QUADRATIC,
    SHARED,
    Graph,
    get_edge_cost,
    get_endpoints,
    get_label_count,
    get_node_cost,
)
from fieldwise.sparse.model.optimality import (
    INFEASIBLE,
    Evaluation,
    compute_gap_tolerance,
    evaluate_labels,
    remove_unreachable_costs,
)
from fieldwise.sparse.search.cut_terms import (
    CutScale,
    create_cut_scale,
    fill_move_network,
    fill_potts_network,
    get_move_table,
    quantize_cost,
    quantize_table,
)
from fieldwise.sparse.search.flow_network import Grid, create_network
from fieldwise.sparse.search.max_flow import MaxFlow

_CLIP_HEADROOM = 16
"""The clip value, relative to the largest cost that the minimum is expected to pay."""
_CLIP_GROWTH = 256
_MAX_ATTEMPTS = 12
_MIN_INT32_NODES = 2**14
_MAX_INT32_NODE_CAPACITY = 2**25


class Cut(NamedTuple):
    """A flat int32 labeling, and a bracket ``lower_bound <= minimum <= energy``."""

    labels: Array
    energy: float
    lower_bound: float
    status: Status


def is_binary_submodular(graph: Graph) -> bool:
    """Return whether the nodes have at most 2 labels, some have 2, and every edge is submodular."""
    n_costs = graph.unary.starts[-1]
    if not graph.n_nodes < n_costs <= 2 * graph.n_nodes:
        return False
    # The profile of a distance term has 2 * max(n_labels) - 1 entries.
    if graph.kind <= QUADRATIC and graph.weights.min(initial=0) >= 0:
        return bool(graph.tables.starts[1] == 3 or graph.n_labels.max() == 2)
    return bool(graph.n_labels.max() == 2) and _are_edges_submodular(graph)


@kernel
def _are_edges_submodular(graph: Graph) -> bool:
    for edge in range(len(graph.edges)):
        i, j = get_endpoints(graph, edge)
        a, b = get_label_count(graph, i) - 1, get_label_count(graph, j) - 1
        diagonal = get_edge_cost(graph, edge, 0, 0) + get_edge_cost(graph, edge, a, b)
        mixed = get_edge_cost(graph, edge, 0, b) + get_edge_cost(graph, edge, a, 0)
        # A table that is modular except for rounding is accepted; the gap accounts for it.
        if diagonal > mixed + 1e-15 * abs(mixed):
            return False
    return True


def solve_binary_cut(graph: Graph, grid: Grid | None = None, deadline: float = math.inf) -> Cut:
    """Minimize a ``graph`` for which ``is_binary_submodular`` is true.

    ``grid`` selects implicit neighbors; the edges must then be in the order of ``GridModel``.
    ``deadline`` is a value of ``time.perf_counter()``. The status is ``"optimal"``,
    ``"infeasible"``, ``"time_limit"``, or ``"stalled"`` if 64 bits were too few for a proof.

    One cut is enough unless the costs span more than about 12 orders of magnitude, or infinite
    costs interact. Then the cut is repeated with a clip value that suits the costs actually paid.
    """
    if graph.kind > QUADRATIC:
        graph = remove_unreachable_costs(graph)
    clip_value, min_clip_value = _estimate_clip_value(graph), 0.0
    dtype = np.int32 if grid and _fits_int32(graph, clip_value) else np.int64
    flow = MaxFlow(*create_network(graph.n_nodes, graph.edges, grid, dtype))
    best, best_labels, lower_bound, status = INFEASIBLE, None, -math.inf, Status.STALLED
    for _ in range(_MAX_ATTEMPTS):
        labels = np.zeros(graph.n_nodes, np.int32)
        scale = create_cut_scale(flow.topology, flow.network, clip_value)
        if _is_potts(graph):
            fill_potts_network(graph, flow.network, scale)
        else:
            fill_move_network(graph, flow.network, labels, 1, scale, False)
        is_maximal = flow.solve(deadline)
        evaluation, gap, max_paid_cost = _evaluate_cut(graph, flow.levels, scale, labels)
        gap += 0 if is_maximal else flow.compute_gap() / scale.factor
        gap = min(gap, evaluation.excess * (1 + 4 * EPSILON))
        if gap < math.inf:
            error = _estimate_summation_error(graph, evaluation.excess)
            # Unless it is a small integer, the energy itself may have been rounded up.
            is_integer = graph.unary.is_integral and evaluation.energy.is_integer()
            if gap or not is_integer or abs(evaluation.energy) * EPSILON >= 1:
                error += 2 * EPSILON * abs(evaluation.energy)
            lower_bound = max(lower_bound, evaluation.energy - gap - error)
        if gap <= evaluation.tolerance or (gap < 1 and gap <= compute_gap_tolerance(graph, labels)):
            return Cut(labels, evaluation.energy, lower_bound, Status.OPTIMAL)
        if best_labels is None or evaluation < best:
            best, best_labels = evaluation, labels
        if not is_maximal:
            status = Status.TIME_LIMIT
            break
        # Above this value, a clipped cost is worse than the best labeling, or than any finite one.
        max_clip_value = 2 * min(best.excess, compute_cost_statistics(graph).max_excess) or 1.0
        if best.energy == math.inf and clip_value >= max_clip_value:
            return Cut(best_labels, math.inf, math.inf, Status.INFEASIBLE)
        if max_paid_cost > clip_value or evaluation.energy == math.inf:
            next_clip_value = min_clip_value = _CLIP_GROWTH * clip_value
        else:
            next_clip_value = max(_CLIP_HEADROOM * max_paid_cost, min_clip_value)
        next_clip_value = min(next_clip_value or math.inf, max_clip_value)
        if next_clip_value == clip_value:
            break
        clip_value = next_clip_value
    assert best_labels is not None
    lower_bound = max(lower_bound, compute_cost_statistics(graph).to_lower_bound(0))
    return Cut(best_labels, best.energy, min(lower_bound, best.energy), status)


def _is_potts(graph: Graph) -> bool:
    """Return whether each node has 2 labels, and each edge costs its weight where they differ."""
    has_two_labels = graph.unary.starts[-1] == 2 * graph.n_nodes
    return bool(graph.kind <= QUADRATIC and has_two_labels and graph.tables.values[0] == 1)


def _fits_int32(graph: Graph, clip_value: float) -> bool:
    """Return whether a grid is large, and int32 capacities, which are faster, hold it exactly."""
    unary, weights = graph.unary, graph.weights
    return (
        graph.n_nodes >= _MIN_INT32_NODES
        and clip_value * (len(weights) / graph.n_nodes + 2) <= _MAX_INT32_NODE_CAPACITY
        and _is_potts(graph)
        and unary.is_integral
        and not unary.has_infinite_cost
        and _are_integral(weights)
    )


@kernel
def _are_integral(values: Array) -> bool:
    """Return whether all ``values`` are finite integers."""
    count = 0
    for value in values:
        count += value - np.floor(value) == 0
    return count == len(values)


def _estimate_clip_value(graph: Graph) -> float:
    """Return a clip value above every finite cost of a term."""
    weights = graph.weights
    max_weight = weights.max(initial=0)
    if max_weight == math.inf:
        max_weight = weights.max(initial=0, where=weights < math.inf)
    if not _is_potts(graph):
        max_weight = max(max_weight, -weights.min(initial=0))
    max_cost = max(graph.unary.cost_range, max_weight * graph.tables.cost_range)
    return float(_CLIP_HEADROOM * max_cost) or 1.0


def _estimate_summation_error(graph: Graph, excess: float) -> float:
    """Bound the error of a compensated sum of the paid costs, which matters if they cancel."""
    minima = graph.unary.minima
    magnitude = excess + abs(graph.constant) + len(minima) * max(minima.max(), -minima.min())
    if not _is_potts(graph):
        weights, values = np.abs(graph.weights), np.abs(graph.tables.values)
        max_value = values.max(initial=0, where=values < math.inf)
        magnitude += weights.sum(where=weights < math.inf) * max_value
    return float((len(minima) + len(graph.edges)) * EPSILON**2 * magnitude)


def _evaluate_cut(
    graph: Graph, levels: Array, scale: CutScale, labels: Array
) -> tuple[Evaluation, float, float]:
    """Fill ``labels`` from the cut. Return its evaluation, its loss and its largest paid cost."""
    paid_edges = np.empty(len(graph.edges), np.int32)
    loss, max_paid_cost, count = _decode_cut(
        graph, levels, scale, _is_potts(graph), labels, paid_edges
    )
    if graph.kind <= QUADRATIC:
        # Only the few edges in the cut contribute to the energy.
        paid_edges = paid_edges[:count]
        graph = graph._replace(
            edges=graph.edges.take(paid_edges, axis=0), weights=graph.weights[paid_edges]
        )
    evaluation = evaluate_labels(graph, labels)
    # Subtracting the minimum of a term rounds, unless the costs are small integers.
    is_exact = graph.kind != SHARED and all(
        costs.is_integral and costs.cost_range < 1 / EPSILON
        for costs in (graph.unary, graph.tables)
    )
    if not is_exact or evaluation.excess == math.inf:
        loss += 4 * EPSILON * evaluation.excess
    return evaluation, loss * (1 + 1e-6), max_paid_cost


@kernel
def _decode_cut(
    graph: Graph, levels: Array, scale: CutScale, is_potts: bool, labels: Array, paid_edges: Array
) -> tuple[float, float, int]:
    """Fill ``labels`` and ``paid_edges``; return the loss, the largest cost and the edge count."""
    loss, max_cost, count, step = 0.0, 0.0, 0, 1 / scale.factor
    for node in range(len(labels)):
        label = min(int(v.get(levels, node) > 0), get_label_count(graph, node) - 1)
        v.put(labels, node, label)
        cost = get_node_cost(graph, node, label) - v.get(graph.unary.minima, node)
        loss += cost - np.floor(min(cost, scale.clip_value) * scale.factor) * step
        max_cost = max(max_cost, cost)
    for edge in range(len(graph.edges)):
        i, j = get_endpoints(graph, edge)
        if is_potts and v.get(labels, i) == v.get(labels, j):
            continue
        if is_potts:
            cost = v.get(graph.weights, edge)
            quantized = quantize_cost(cost, 2 * scale.clip_value, scale)
        else:
            table = get_move_table(graph, edge, 0, 0, 1)
            entry = 2 * (v.get(levels, i) > 0) + (v.get(levels, j) > 0)
            cost, quantized = table[entry], quantize_table(table, scale, False)[entry]
        loss += cost - quantized * step
        max_cost = max(max_cost, cost)
        v.put(paid_edges, count, edge)
        count += 1
    return loss, max_cost, count
