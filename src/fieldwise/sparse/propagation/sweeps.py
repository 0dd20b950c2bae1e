"""Passes of messages over a network.

A belief is held in two halves: one with the messages from earlier nodes and one with those from
later nodes, each on top of half the unary. A pass sums one half anew, so nothing is ever subtracted
from a belief, and the pass is one flat loop over the edges.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector
from fieldwise.core.jit.vector.elementary64 import MIN_EXPONENT, MIN_FACTOR_EXPONENT, exp, log
from fieldwise.core.memory import aligned_empty
from fieldwise.sparse.min_sum import LABEL_PADDING, broadcast_min, minimize_over_table_rows
from fieldwise.sparse.model.costs import TAIL_PADDING
from fieldwise.sparse.propagation.network import (
    CONSISTENCY,
    EXP_TABLE,
    FLOAT64_LANES,
    Network,
    fill_range,
    get_arc_nodes,
    get_row_range,
    get_uniform_width,
    prefetch_tables,
)
from fieldwise.sparse.propagation.network_builder import NetworkBuilder
from fieldwise.sparse.propagation.sum_product import (
    Scratch,
    allocate_scratch,
    compute_message,
    find_allowed_minimum,
    multiply_table,
    normalize_message,
)

_BATCH_SIZE = 16
_BATCH_ENTRIES = _BATCH_SIZE * FLOAT64_LANES
_COST_ENTRIES = LABEL_PADDING + FLOAT64_LANES
_PREFETCH_DISTANCE = 16


class PassState(NamedTuple):
    """The settings and buffers of one pass. It reads the ``kept`` half and sums the ``rebuilt``
    half.
    """

    temperature: float
    backward: bool
    damping: float
    tol: float
    messages: Array
    kept: Array
    rebuilt: Array


@inline
def _get_arc(network: Network, state: PassState, position: int) -> int:
    """Return the arc that a pass visits at ``position``."""
    return 2 * (len(network.edges) - position) - 1 if state.backward else 2 * position


@inline
def _prefetch_nodes(network: Network, state: PassState, position: int, width: int) -> None:
    """Prefetch the beliefs and messages of a later arc. ``width`` is from ``get_uniform_width``."""
    later = min(position + _PREFETCH_DISTANCE, len(network.edges) - 1)
    arc = _get_arc(network, state, later)
    source, target = get_arc_nodes(network, arc)
    for offset in range(0, width, FLOAT64_LANES):
        if width > 2:
            v.prefetch(state.messages, arc * width + offset)
            v.prefetch(state.messages, (arc ^ 1) * width + offset)
        v.prefetch(state.kept, source * width + offset)
        v.prefetch(state.rebuilt, source * width + offset)
        v.prefetch(state.rebuilt, target * width + offset)


@inline
def _compute_cavity(
    state: PassState, node_offset: int, slot: int, fraction: float, lanes: int
) -> Vector:
    """Return ``fraction`` of a node's belief, minus the incoming message at ``slot``."""
    belief = v.load(state.kept, node_offset, lanes) + v.load(state.rebuilt, node_offset, lanes)
    return v.fma(belief, fraction, -v.load(state.messages, slot, lanes))


@inline
def _receive_message(
    state: PassState,
    node_offset: int,
    slot: int,
    message: Vector,
    min_cost: Vector,
    keep: bool,
    lanes: int,
) -> Vector:
    """Damp ``message`` and add it to its belief. Return its change beyond ``tol``."""
    belief, old = v.load(state.rebuilt, node_offset, lanes), v.load(state.messages, slot, lanes)
    new = normalize_message(message, min_cost, belief)
    damped = v.fma(old, state.damping, new * (1 - state.damping))
    v.store(state.messages, slot, damped if keep else old)
    v.store(state.rebuilt, node_offset, belief + damped)
    return v.fma(old, -state.tol, abs(new - old))


@inline
def _select_label(network: Network, state: PassState, node: int, labels: Array) -> int:
    """Return the label of ``node``, first setting it to the belief's minimizer if it is -1."""
    if labels[node] < 0:
        best = start = network.node_starts[node]
        for offset in range(start, start + network.n_labels[node]):
            if state.kept[offset] + state.rebuilt[offset] < state.kept[best] + state.rebuilt[best]:
                best = offset
        labels[node] = best - start
    return labels[node]


@kernel
def sweep(
    network: Network, state: PassState, scratch: Scratch, labels: Array, lanes: int
) -> tuple[float, float]:
    """Send a message along every edge. Return the sum of their constants and the maximum change.

    If ``labels`` is not empty, decode instead: each node selects a label and sends only that, and
    the stored messages are unchanged.
    """
    decoding, width = len(labels) > 0, get_uniform_width(network, lanes)
    total = max_change = v.full(lanes, 0.0, np.float64)
    for position in range(len(network.edges)):
        _prefetch_nodes(network, state, position, width)
        arc = _get_arc(network, state, position)
        source, target = get_arc_nodes(network, arc)
        start, size = get_row_range(network.node_starts, source, lanes)
        fraction, reverse = (
            v.get(network.fractions, arc >> 1),
            get_row_range(network.arc_starts, arc ^ 1, lanes)[0],
        )
        temperature = state.temperature * fraction
        if (
            lanes == FLOAT64_LANES
            and source > target
            and v.get(network.methods, arc >> 1) == CONSISTENCY
        ):
            fraction = 1.0
        if decoding:
            fill_range(scratch.cost, LABEL_PADDING, LABEL_PADDING + size, np.inf, lanes)
            scratch.cost[LABEL_PADDING + _select_label(network, state, source, labels)] = 0
            min_cost = v.full(lanes, 0.0, total)
        else:
            min_cost = v.full(lanes, np.inf, total)
            for offset in range(0, size, lanes):
                cost = _compute_cavity(state, start + offset, reverse + offset, fraction, lanes)
                v.store(scratch.cost, LABEL_PADDING + offset, cost)
                min_cost = v.minimum(cost, min_cost)
        total += compute_message(
            network, arc, scratch, broadcast_min(min_cost, lanes), temperature, lanes
        )

        start, size = get_row_range(network.node_starts, target, lanes)
        slot = get_row_range(network.arc_starts, arc, lanes)[0]
        min_cost = find_allowed_minimum(scratch.out, state.rebuilt, start, size, lanes)
        total += min_cost
        for offset in range(0, size, lanes):
            out = v.load(scratch.out, offset, lanes)
            change = _receive_message(
                state, start + offset, slot + offset, out, min_cost, not decoding, lanes
            )
            max_change = v.maximum(change, max_change)
    for node in range(len(labels)):
        _select_label(network, state, node, labels)
    return total[0], v.reduce_max(max_change)


@kernel
def sweep_in_batches(
    network: Network, state: PassState, level_starts: Array, lanes: int
) -> tuple[float, float]:
    """Run ``sweep`` on a network of exponentiated tables in which every node fits one vector.

    Each stage processes a batch of edges of one level, so that exp and log get full vectors.
    """
    n_levels, rows, done = len(level_starts) - 1, v.local_array(1, _BATCH_ENTRIES, np.float64)[0], 0
    fill_range(rows, 0, _BATCH_ENTRIES, 0.0, FLOAT64_LANES)
    total = max_change = v.full(lanes, 0.0, rows)
    for step in range(n_levels):
        level = n_levels - 1 - step if state.backward else step
        end = done + level_starts[level + 1] - level_starts[level]
        while done < end:
            count = min(end - done, _BATCH_SIZE)
            for index in range(count):
                _prefetch_nodes(network, state, done + index, lanes)
                arc = _get_arc(network, state, done + index)
                fraction, start = (
                    v.get(network.fractions, arc >> 1),
                    get_arc_nodes(network, arc)[0] * lanes,
                )
                cost = _compute_cavity(state, start, (arc ^ 1) * lanes, fraction, lanes)
                min_cost = broadcast_min(cost, lanes)
                v.store(
                    rows, index * lanes, (min_cost - cost) * (1 / (state.temperature * fraction))
                )
                total += min_cost
            for offset in range(0, count * lanes, FLOAT64_LANES):
                v.store(rows, offset, exp(v.load(rows, offset, FLOAT64_LANES), MIN_FACTOR_EXPONENT))
            for index in range(count):
                start = v.get(network.table_starts, _get_arc(network, state, done + index))
                prefetch_tables(network, start, lanes * lanes, lanes)
                # Rows past the table's last are finite, and have no mass.
                mass = v.tail(rows, index * lanes)
                v.store(mass, 0, multiply_table(network.tables, start, mass, lanes, lanes, lanes))
            for offset in range(0, count * lanes, FLOAT64_LANES):
                v.store(rows, offset, log(v.load(rows, offset, FLOAT64_LANES)))
            for index in range(count):
                arc = _get_arc(network, state, done + index)
                start, out = get_arc_nodes(network, arc)[1] * lanes, v.tail(rows, index * lanes)
                temperature = state.temperature * v.get(network.fractions, arc >> 1)
                v.store(out, 0, v.load(out, 0, lanes) * -temperature)
                min_cost = find_allowed_minimum(out, state.rebuilt, start, lanes, lanes)
                total += min_cost
                message = v.load(out, 0, lanes)
                change = _receive_message(state, start, arc * lanes, message, min_cost, True, lanes)
                max_change = v.maximum(change, max_change)
            done += count
    return total[0], v.reduce_max(max_change)


@kernel
def sweep_small_tables(network: Network, state: PassState, lanes: int) -> tuple[float, float]:
    """Run ``sweep`` at temperature 0 with ``lanes < FLOAT64_LANES``, where every term is a table.

    The costs of a message stay in registers, and no method is selected for each edge.
    """
    buffers = v.local_array(2, _COST_ENTRIES, np.float64)
    costs, out = buffers[0], buffers[1]
    fill_range(costs, 0, lanes, np.inf, lanes)
    total = max_change = v.full(lanes, 0.0, costs)
    for position in range(len(network.edges)):
        _prefetch_nodes(network, state, position, lanes)
        arc = _get_arc(network, state, position)
        source, target = get_arc_nodes(network, arc)
        fraction, start = v.get(network.fractions, arc >> 1), v.get(network.table_starts, arc)
        prefetch_tables(network, start, lanes * lanes, lanes)
        cavity = _compute_cavity(state, source * lanes, (arc ^ 1) * lanes, fraction, lanes)
        v.store(costs, LABEL_PADDING, cavity)
        weight = v.full(lanes, v.get(network.weights, arc >> 1), costs)
        # Rows past the table's last belong to labels of infinite cost.
        message = minimize_over_table_rows(
            network.tables, start, lanes, costs, lanes, weight, 1, lanes
        )
        v.store(out, 0, message)
        min_cost = find_allowed_minimum(out, state.rebuilt, target * lanes, lanes, lanes)
        total += min_cost
        change = _receive_message(
            state, target * lanes, arc * lanes, message, min_cost, True, lanes
        )
        max_change = v.maximum(change, max_change)
    return total[0], v.reduce_max(max_change)


@kernel
def softmax(
    network: Network, halves: Array, temperature: float, out: Array, soft_minima: Array, lanes: int
) -> None:
    """Fill ``out`` with each node's unpadded marginal, and ``soft_minima`` with its −T log
    normalizer.
    """
    output_offset, second = 0, len(network.unary)
    inverse_temperature = 1 / max(temperature, 1e-308)
    for node in range(len(soft_minima)):
        start, size = get_row_range(network.node_starts, node, lanes)
        min_cost, total = v.full(lanes, np.inf, out), v.full(lanes, 0.0, out)
        for offset in range(0, size, lanes):
            at = start + offset
            belief = v.load(halves, at, lanes) + v.load(halves, second + at, lanes)
            v.store(out, output_offset + offset, belief)
            min_cost = v.minimum(belief, min_cost)
        min_cost = broadcast_min(min_cost, lanes)
        for offset in range(output_offset, output_offset + size, lanes):
            mass = exp((min_cost - v.load(out, offset, lanes)) * inverse_temperature, MIN_EXPONENT)
            v.store(out, offset, mass)
            total += mass
        normalizer = v.reduce_sum(total)
        for offset in range(output_offset, output_offset + size, lanes):
            v.store(out, offset, v.load(out, offset, lanes) / normalizer)
        soft_minima[node] = min_cost[0] - temperature * np.log(normalizer)
        output_offset += network.n_labels[node]


_NO_LABELS = np.empty(0, np.int32)


class MessagePasser:
    """The messages of a network, and the beliefs that they sum to."""

    def __init__(self, builder: NetworkBuilder) -> None:
        self.builder, network = builder, builder.network
        self.messages = aligned_empty((int(network.arc_starts[-1]),), np.float64)
        self.halves = aligned_empty((2, len(network.unary)), np.float64)
        self.scratch = allocate_scratch(builder.max_width)
        all_exponentiated = len(network.edges) > 0 and (network.methods == EXP_TABLE).all()
        self._batched = all_exponentiated and builder.max_width <= FLOAT64_LANES
        self.reset()

    def reset(self) -> None:
        self.messages.fill(0)
        np.multiply(self.builder.network.unary, 0.5, out=self.halves)

    def run_pass(
        self, backward: bool, damping: float = 0, tol: float = 0, labels: Array = _NO_LABELS
    ) -> tuple[float, float]:
        """Run one pass. Return the sum of the messages' constants, and their maximum change."""
        builder, kept, rebuilt = self.builder, self.halves[1 - backward], self.halves[int(backward)]
        np.multiply(builder.network.unary, 0.5, out=rebuilt)
        settings = float(builder.temperature), backward, float(damping), float(tol)
        state = PassState(*settings, self.messages, kept, rebuilt)
        if self._batched:
            level_starts = builder.schedule.level_starts
            return sweep_in_batches(builder.network, state, level_starts, builder.lanes)
        if not (builder.temperature or len(labels)) and builder.lanes < FLOAT64_LANES:
            return sweep_small_tables(builder.network, state, builder.lanes)
        return sweep(builder.network, state, self.scratch, labels, builder.lanes)

    def iterate(self, damping: float = 0, tol: float = 0) -> tuple[float, float]:
        """Run a backward and a forward pass. Return the second's constant sum, and the maximum
        change.
        """
        max_change = self.run_pass(True, damping, tol)[1]
        total, forward_change = self.run_pass(False, damping, tol)
        return total, max(max_change, forward_change)

    def resume(self, messages: Array) -> None:
        """Set the padded ``messages``, and recompute the beliefs from them."""
        self.messages[:] = messages
        self.iterate(damping=1)

    def get_beliefs(self) -> Array:
        """Return the unary costs of the variables plus their messages, unpadded."""
        return (self.halves[0] + self.halves[1])[self.builder.index_labels()]

    def summarize(self, total: float) -> tuple[float, Array]:
        """Return the soft minimum of the energy and the marginals, given ``total`` from
        ``iterate``.

        The minimum is Bethe's estimate if all fractions are 1, and a lower bound if they are those
        of monotonic chains.
        """
        builder, network = self.builder, self.builder.network
        outgoing_weights = np.bincount(
            network.edges[:, 0], network.fractions, len(network.n_labels)
        )
        outgoing_weights[builder.factors.n_nodes :] = builder.schedule.n_later[
            builder.factors.n_nodes :
        ]
        marginals, soft_minima = (
            np.empty(network.n_labels.sum() + TAIL_PADDING),
            np.empty(len(outgoing_weights)),
        )
        temperature = float(builder.temperature)
        softmax(network, self.halves, temperature, marginals, soft_minima, builder.lanes)
        minimum = builder.offset + total + float(((1 - outgoing_weights) * soft_minima).sum())
        return minimum, marginals[: builder.factors.unary.starts[-1]]

    def decode(self) -> Array:
        """Label each node in order, given the labels of earlier nodes and the messages of later
        ones.
        """
        builder, earlier = self.builder, self.halves[0].copy()
        labels = np.full(len(builder.network.n_labels), -1, np.int32)
        self.run_pass(False, labels=labels)
        self.halves[0] = earlier
        return labels[: builder.factors.n_nodes]
