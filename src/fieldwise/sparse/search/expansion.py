"""Expansion moves: one minimum cut lets any set of nodes switch to one label.

Boykov, Veksler and Zabih (2001), doi:10.1109/34.969114; with label costs, Delong, Osokin, Isack and
Boykov (2012), doi:10.1007/s11263-011-0437-z.
"""

import math
from collections.abc import Callable

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.cost_statistics import compute_cost_statistics
from fieldwise.sparse.model.graph import (
    Graph,
    get_edge_cost,
    get_endpoints,
    get_label_count,
    get_node_cost,
)
from fieldwise.sparse.model.optimality import evaluate_labels
from fieldwise.sparse.search.cut_terms import (
    CutScale,
    create_cut_scale,
    fill_move_network,
    get_proposed_label,
    quantize_cost,
)
from fieldwise.sparse.search.flow_network import Grid, Network, create_network, sort_arcs
from fieldwise.sparse.search.max_flow import MaxFlow

_MIN_RELATIVE_DECREASE = 1e-12
"""Of the costs that a move changes. A smaller decrease may be a rounding error."""

type _Change = tuple[int, float, float]
"""The change in the number of infinite costs, that in the finite costs, and its magnitude."""


class Expansion:
    """A labeling of ``graph`` that expansion moves improve.

    ``labels`` is a flat int32 array, which is not modified. ``label_costs`` has an entry for each
    label, paid once if any node has that label.
    """

    def __init__(
        self, graph: Graph, labels: Array, grid: Grid | None, label_costs: Array | None = None
    ) -> None:
        self.labels = labels.copy()
        self._graph, self._label_costs = graph, label_costs
        self._n_labels = int(graph.n_labels.max())
        self._proposal = np.empty_like(labels)
        self._stable_label_count = 0
        if label_costs is None:
            self._flow = MaxFlow(*create_network(graph.n_nodes, graph.edges, grid))
            return
        # Each label has an auxiliary node, with an edge to each node that has this label.
        label_edges = np.stack([graph.n_nodes + labels, np.arange(len(labels), dtype=np.int32)], 1)
        edges = np.concatenate([graph.edges, label_edges])
        topology, network = create_network(graph.n_nodes + self._n_labels, edges)
        network.edge_ranges[0, 1] = len(graph.edges)
        self._flow = MaxFlow(topology, network)

    @property
    def has_converged(self) -> bool:
        """Whether the move to every label has been tried on the current labeling."""
        return self._stable_label_count >= self._n_labels

    def compute_label_cost(self, labels: Array) -> float:
        """Return the sum of the costs of the labels that occur in ``labels``."""
        if self._label_costs is None:
            return 0.0
        return math.fsum(self._label_costs[np.bincount(labels, minlength=self._n_labels) > 0])

    def run_cycle(self, should_stop: Callable[[], bool]) -> None:
        """Try each label once, unless the labeling converges or ``should_stop()`` is true."""
        # A move that pays more than the excess of the current labeling cannot be better.
        excess = evaluate_labels(self._graph, self.labels).excess
        if excess == math.inf:
            excess = compute_cost_statistics(self._graph).max_excess
        clip_value = 2 * (excess + self.compute_label_cost(self.labels)) or 1.0
        scale = create_cut_scale(self._flow.topology, self._flow.network, clip_value)
        for alpha in range(self._n_labels):
            if self.has_converged or should_stop():
                return
            has_changed = self._try_move(alpha, scale)
            self._stable_label_count = 1 if has_changed else self._stable_label_count + 1

    def _try_move(self, alpha: int, scale: CutScale) -> bool:
        graph, flow, label_costs = self._graph, self._flow, self._label_costs
        fill_move_network(graph, flow.network, self.labels, alpha, scale, True)
        if label_costs is not None:
            _fill_label_terms(graph, flow.network, self.labels, alpha, scale, label_costs)
        flow.solve()
        forbidden_change, change, magnitude = _decode_move(
            graph, flow.levels, self.labels, alpha, self._proposal
        )
        if label_costs is not None and not np.array_equal(self.labels, self._proposal):
            # The cost of an unused alpha is the same for every move, so it is not in the cut.
            old_cost, new_cost = map(self.compute_label_cost, (self.labels, self._proposal))
            change, magnitude = change + (new_cost - old_cost), magnitude + abs(new_cost - old_cost)
        if (forbidden_change, change) >= (0, -_MIN_RELATIVE_DECREASE * magnitude):
            return False
        self.labels, self._proposal = self._proposal, self.labels
        if label_costs is not None:
            flow.topology.edges[len(graph.edges) :, 0] = graph.n_nodes + self.labels
            sort_arcs(flow.topology)
        return True


def improve_by_expansion(
    graph: Graph,
    labels: Array,
    grid: Grid | None = None,
    max_cycles: int = 100,
    should_stop: Callable[[], bool] = lambda: False,
) -> Array:
    """Return flat int32 labels whose energy is at most that of ``labels``.

    ``should_stop`` is called before each move. ``grid`` is as for ``solve_binary_cut``.
    """
    expansion = Expansion(graph, labels, grid)
    for _ in range(max_cycles):
        expansion.run_cycle(should_stop)
        if expansion.has_converged or should_stop():
            break
    return expansion.labels


@kernel
def _fill_label_terms(
    graph: Graph, network: Network, labels: Array, alpha: int, scale: CutScale, label_costs: Array
) -> None:
    """Add the terms that save the cost of a label if all of its nodes switch to ``alpha``."""
    savings = v.tail(network.excess, len(labels))
    for label, cost in enumerate(label_costs):
        savings[label] = 0 if label == alpha else quantize_cost(cost, scale.clip_value, scale)
    for node in range(len(labels)):
        if alpha >= get_label_count(graph, node):
            savings[labels[node]] = 0
    for node in range(len(labels)):
        arc = 2 * (len(graph.edges) + node)
        v.put(network.capacities, arc, v.get(savings, v.get(labels, node)))
        v.put(network.capacities, arc + 1, 0)


@inline
def _add_change(total: _Change, old_cost: float, new_cost: float) -> _Change:
    is_old_infinite, is_new_infinite = old_cost == np.inf, new_cost == np.inf
    change = (0.0 if is_new_infinite else new_cost) - (0.0 if is_old_infinite else old_cost)
    return total[0] + is_new_infinite - is_old_infinite, total[1] + change, total[2] + abs(change)


@kernel
def _decode_move(
    graph: Graph, levels: Array, labels: Array, alpha: int, proposal: Array
) -> _Change:
    """Fill ``proposal`` with the labels after the move, and return the change in real costs."""
    total, changed_count = (0, 0.0, 0.0), 0
    for node in range(len(labels)):
        label = v.get(labels, node)
        v.put(proposal, node, label)
        if v.get(levels, node) > 0:
            new_label = get_proposed_label(graph, node, label, alpha)
            v.put(proposal, node, new_label)
            changed_count += new_label != label
            total = _add_change(
                total, get_node_cost(graph, node, label), get_node_cost(graph, node, new_label)
            )
    for edge in range(len(graph.edges) if changed_count else 0):
        i, j = get_endpoints(graph, edge)
        if max(v.get(levels, i), v.get(levels, j)) > 0:
            total = _add_change(
                total,
                get_edge_cost(graph, edge, v.get(labels, i), v.get(labels, j)),
                get_edge_cost(graph, edge, v.get(proposal, i), v.get(proposal, j)),
            )
    return total
