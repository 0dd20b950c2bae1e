"""Coordinate ascent on the Gibbs bound: one node at a time takes q_i = softmax(−c_i).

c_i is the expected cost of each label under the other nodes' q. Infinite entries are counted apart
from the finite ones, so that 0 · ∞ = 0 and a node with every label blocked can still choose.
"""

import copy
from typing import NamedTuple, Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector.elementary64 import MIN_FACTOR_EXPONENT, exp
from fieldwise.core.memory import aligned_empty
from fieldwise.sparse.information import entropy
from fieldwise.sparse.min_sum import LABEL_PADDING, broadcast_min
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors, find_hard_factors
from fieldwise.sparse.model.topology import Adjacency, build_adjacency, get_arc, get_arc_range
from fieldwise.sparse.propagation.network import (
    BAND,
    CONSISTENCY,
    FLOAT64_LANES,
    Network,
    fill_range,
    get_arc_nodes,
    get_row_range,
    get_uniform_width,
    prefetch_tables,
)
from fieldwise.sparse.propagation.network_builder import NetworkBuilder
from fieldwise.sparse.propagation.schedule import Schedule
from fieldwise.sparse.propagation.sum_product import (
    Scratch,
    allocate_scratch,
    multiply_band,
    multiply_table,
)

# A product of probabilities must stay above 0, or it would hide an infinite cost.
_MIN_PRODUCT = 1e-150
# Normalizers are multiplied up to this before their logarithm is taken.
_MAX_PRODUCT = 1e250
_PREFETCH_DISTANCE = 32


class ExpectedCosts(NamedTuple):
    """The expected finite cost of each label of one node."""

    cost: Array
    blocked: Array
    """For each label, the number of infinite entries that have positive probability."""


class IncomingArcs(NamedTuple):
    """The arcs into each variable and their data, in the order in which a sweep reads them."""

    order: Array
    starts: Array
    """For each node of ``order``, the offsets of its arcs from earlier and from later nodes."""
    arcs: Array
    source_starts: Array
    source_labels: Array
    methods: Array
    weights: Array
    table_starts: Array


class CoordinateAscent:
    """One run of mean field: the marginals q, and the tables that update them."""

    def __init__(self, factors: Factors, unary: Array, order: Array) -> None:
        schedule = Schedule(factors, order, factors_late=True)
        self._adjacency = adjacency = build_adjacency(schedule.edges, schedule.order)
        is_variable = schedule.order < factors.n_nodes
        nodes = np.append(order := schedule.order[is_variable], schedule.order[~is_variable])
        counts = np.stack([schedule.n_earlier[nodes], schedule.n_later[nodes]], axis=1)
        arcs = (
            adjacency.arcs[
                concatenate_ranges(adjacency.starts[2 * nodes], counts[:, 0] + counts[:, 1])
            ]
            ^ 1
        )
        self._builder = builder = NetworkBuilder(factors, unary, schedule, read_order=arcs)
        network, sources = builder.network, schedule.edges.reshape(-1)[arcs]
        self._incoming = IncomingArcs(
            order,
            compute_row_starts(counts.reshape(-1)),
            arcs,
            network.node_starts[sources],
            network.n_labels[sources].astype(np.int32),
            network.methods[arcs >> 1],
            network.weights[arcs >> 1],
            network.table_starts[arcs],
        )
        self._hard, self._label_indices = (
            bool(find_hard_factors(factors).any()),
            builder.index_labels(),
        )
        self._q = aligned_empty((int(builder.network.node_starts[factors.n_nodes]),), np.float64)
        self._scratch = allocate_scratch(builder.max_width)
        self._expected = ExpectedCosts(*aligned_empty((2, builder.max_width), np.float64))

    def fork(self) -> Self:
        """Return an independent run that shares the tables."""
        other = copy.copy(self)
        other._q = aligned_empty(self._q.shape, np.float64)
        return other

    def start(self, marginals: Array) -> float:
        """Set q, and return its free energy."""
        self._q[:] = 0
        self._q[self._label_indices] = marginals
        return self._sweep(False)[0] - entropy(marginals)

    def sweep(self) -> tuple[float, float]:
        """Update each node once. Return the free energy and the maximum change of a marginal."""
        return self._sweep(True)

    def get_marginals(self) -> Array:
        return self._q[self._label_indices]

    def _sweep(self, update: bool) -> tuple[float, float]:
        builder, buffers = self._builder, (self._q, self._scratch, self._expected)
        free_energy, max_change = _sweep(
            builder.network,
            self._adjacency,
            self._incoming,
            *buffers,
            self._hard,
            update,
            builder.lanes,
        )
        return builder.offset + free_energy, max_change


@inline
def _add_higher_order_costs(
    network: Network,
    adjacency: Adjacency,
    arc: int,
    q: Array,
    joint: Array,
    expected: ExpectedCosts,
) -> None:
    """Add the expected cost of the factor at the source of ``arc`` to each label of its target."""
    factor, node = get_arc_nodes(network, arc)
    size, table = network.n_labels[factor], v.tail(network.unary, network.node_starts[factor])
    fill_range(joint, 0, size, 1.0, FLOAT64_LANES)
    first, _, end = get_arc_range(adjacency, factor)
    for index in range(first, end):
        other_arc = get_arc(adjacency, index)
        other, stride = get_arc_nodes(network, other_arc)[1], network.table_starts[other_arc]
        if other != node:
            n_labels, other_marginal = (
                network.n_labels[other],
                v.tail(q, network.node_starts[other]),
            )
            for label in range(n_labels):
                mass = v.get(other_marginal, label)
                min_product = _MIN_PRODUCT if mass else 0.0
                for block in range(label * stride, size, n_labels * stride):
                    for entry in range(block, block + stride):
                        before = v.get(joint, entry)
                        v.put(joint, entry, max(before * mass, min_product) if before else 0.0)
    n_labels, stride = network.n_labels[node], network.table_starts[arc]
    for label in range(n_labels):
        cost = blocked = 0.0
        for block in range(label * stride, size, n_labels * stride):
            for entry in range(block, block + stride):
                if v.get(table, entry) < np.inf:
                    cost += v.get(joint, entry) * v.get(table, entry)
                else:
                    blocked += v.get(joint, entry) > 0
        expected.cost[label] += cost
        expected.blocked[label] += blocked


@inline
def _add_pairwise_costs(
    network: Network,
    incoming: IncomingArcs,
    index: int,
    size: int,
    q: Array,
    scratch: Scratch,
    expected: ExpectedCosts,
    hard: bool,
    lanes: int,
) -> None:
    """Add the expected cost of the incoming arc at ``index`` to each label of its target."""
    first = v.get(incoming.source_starts, index)
    # Rows past a small table's last have no mass.
    n_rows = lanes if lanes < FLOAT64_LANES else v.get(incoming.source_labels, index)
    start, weight = v.get(incoming.table_starts, index), v.get(incoming.weights, index)
    is_band, radius = lanes == FLOAT64_LANES and v.get(incoming.methods, index) == BAND, 0
    if is_band:
        radius, target_size = int(v.get(network.tables, start)), n_rows + -n_rows % FLOAT64_LANES
        for offset in range(0, target_size, lanes):
            v.store(scratch.mass, LABEL_PADDING + offset, v.load(q, first + offset, lanes))
        fill_range(
            scratch.mass, LABEL_PADDING + target_size, LABEL_PADDING + size + radius, 0.0, lanes
        )
    else:
        prefetch_tables(network, start, n_rows * size, lanes)
    for offset in range(0, size, lanes):
        if is_band:
            cost = multiply_band(
                v.tail(network.tables, start + 1), radius, scratch.mass, 1.0, offset, lanes
            )
        elif hard:
            cost, blocked = v.full(lanes, 0.0, q), v.load(expected.blocked, offset, lanes)
            for label in range(n_rows):
                mass = v.get(q, first + label)
                if mass:
                    costs = v.load(network.tables, start + label * size + offset, lanes)
                    cost += v.where(costs < np.inf, costs, 0.0) * mass
                    blocked = v.where(costs < np.inf, blocked, blocked + 1.0)
            v.store(expected.blocked, offset, blocked)
        else:
            cost = multiply_table(
                network.tables, start + offset, v.tail(q, first), n_rows, size, lanes
            )
        v.store(expected.cost, offset, v.fma(cost, weight, v.load(expected.cost, offset, lanes)))


@inline
def _forbid_blocked(expected: ExpectedCosts, n_labels: int) -> None:
    """Set blocked labels' costs to inf. If all are blocked, keep the cheapest least-blocked one."""
    best = 0
    for label in range(n_labels):
        candidate = expected.blocked[label], expected.cost[label]
        if candidate[1] < np.inf and (
            expected.cost[best] == np.inf
            or candidate < (expected.blocked[best], expected.cost[best])
        ):
            best = label
    for label in range(n_labels):
        if expected.blocked[label] and label != best:
            expected.cost[label] = np.inf


@kernel
def _sweep(
    network: Network,
    adjacency: Adjacency,
    incoming: IncomingArcs,
    q: Array,
    scratch: Scratch,
    expected: ExpectedCosts,
    hard: bool,
    update: bool,
    lanes: int,
) -> tuple[float, float]:
    """Return the expected energy, minus the entropy if ``update``, and the maximum change of q.

    Each factor's cost is counted at its last variable, when the others have their new q.
    """
    free_energy = max_change = v.full(lanes, 0.0, q)
    normalizers, logs, completed_costs = 1.0, 0.0, scratch.out
    width, order, starts = get_uniform_width(network, lanes), incoming.order, incoming.starts
    for position, node in enumerate(order):
        first, middle, end = (
            v.get(starts, 2 * position),
            v.get(starts, 2 * position + 1),
            v.get(starts, 2 * position + 2),
        )
        next_node = v.get(order, min(position + _PREFETCH_DISTANCE // 4, len(order) - 1))
        for offset in range(0, width, FLOAT64_LANES):
            v.prefetch(network.unary, next_node * width + offset)
            v.prefetch(q, next_node * width + offset)
        start, size = get_row_range(network.node_starts, node, lanes)
        for offset in range(0, size, lanes):
            v.store(expected.cost, offset, v.load(network.unary, start + offset, lanes))
            v.store(expected.blocked, offset, v.full(lanes, 0.0, q))
        for index in range(first, end + 1):
            if index == middle:
                for offset in range(0, size, lanes):
                    blocked = v.load(expected.blocked, offset, lanes) > 0
                    cost = v.load(expected.cost, offset, lanes)
                    v.store(completed_costs, offset, v.where(blocked, np.inf, cost))
            if index == end:
                break
            later = min(index + _PREFETCH_DISTANCE, len(incoming.arcs) - 1)
            v.prefetch(q, v.get(incoming.source_starts, later))
            if lanes < FLOAT64_LANES or v.get(incoming.methods, index) != CONSISTENCY:
                _add_pairwise_costs(
                    network, incoming, index, size, q, scratch, expected, hard, lanes
                )
            else:
                _add_higher_order_costs(
                    network, adjacency, incoming.arcs[index], q, scratch.band, expected
                )

        min_cost, total = v.full(lanes, np.inf, q), v.full(lanes, 0.0, q)
        if update:
            if hard:
                _forbid_blocked(expected, network.n_labels[node])
            for offset in range(0, size, lanes):
                min_cost = v.minimum(v.load(expected.cost, offset, lanes), min_cost)
            min_cost = broadcast_min(min_cost, lanes)
            for offset in range(0, size, lanes):
                logits = min_cost - v.load(expected.cost, offset, lanes)
                v.store(
                    completed_costs,
                    offset,
                    v.load(completed_costs, offset, lanes) + v.maximum(logits, -1e300),
                )
                mass = exp(logits, MIN_FACTOR_EXPONENT)
                v.store(expected.cost, offset, mass)
                total += mass
            normalizer = v.reduce_sum(total)
            for offset in range(0, size, lanes):
                new = v.load(expected.cost, offset, lanes) / normalizer
                max_change = v.maximum(abs(new - v.load(q, start + offset, lanes)), max_change)
                v.store(q, start + offset, new)
            normalizers *= normalizer
            if normalizers > _MAX_PRODUCT:
                normalizers, logs = 1.0, logs + np.log(normalizers)
        for offset in range(0, size, lanes):
            mass = v.load(q, start + offset, lanes)
            free_energy += v.where(mass > 0, mass * v.load(completed_costs, offset, lanes), 0.0)
    return v.reduce_sum(free_energy) - logs - np.log(normalizers), v.reduce_max(max_change)
