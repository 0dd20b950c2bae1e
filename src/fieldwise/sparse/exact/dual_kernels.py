"""Float64 message passing on factors of any order that prunes labels as it runs.

The update is that of TRW-S (Kolmogorov 2015). Unlike the fixed-point engines, these kernels keep a
message for every position of every scope, and skip pruned labels, as a tree search needs.

A message holds the costs that have been moved from a node into one of its factors. Each row is
padded to whole vectors. Padding and pruned labels hold inf, in the messages and the unary costs.
"""

import math
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.factors import TABLE, Factors, get_factor_cost, get_scope_range
from fieldwise.sparse.model.graph import (
    LINEAR,
    add_compensated,
    finish_compensated_sum,
    get_label_count,
)

LANES = 4
ASCEND, SPREAD, DECODE = range(3)
"""A node passes its belief to its later factors, shares it among all, or keeps one label."""
HAS_EARLIER, HAS_LATER = 1, 2
_DEAD_END = 1e250
"""Replaces inf in the messages of ``DECODE``, which must complete its labeling."""


class DualArrays(NamedTuple):
    factors: Factors
    """With float64 costs, and no zero weights on tables."""
    order: Array
    node_positions: Array
    node_starts: Array
    """Node i is at ``node_positions[node_starts[i] : node_starts[i + 1]]`` of the scopes."""
    position_factors: Array
    position_flags: Array
    """Whether the position's factor has an earlier node, and a later node, in ``order``."""
    unary: Array
    unary_starts: Array
    messages: Array
    message_starts: Array
    windows: Array
    """Shape (n_nodes, 3): the first label that is not pruned, the end of the last, their count."""
    beliefs: Array
    """Laid out like ``unary``: each label's min-marginal above the node's minimum."""
    reduced: Array
    """Scratch: a vector over the labels of a node."""
    row_costs: Array
    """Scratch: a vector over the rows of a table."""


@inline
def _get_window(dual: DualArrays, node: int) -> tuple[int, int]:
    """Return the range of unpruned labels, with its start rounded down to a whole vector."""
    return v.get(dual.windows, 3 * node) & -LANES, v.get(dual.windows, 3 * node + 1)


@inline
def _reduce_truncated(dual: DualArrays, factor: int, target: int, out: Array) -> int:
    factors = dual.factors
    source = 2 * v.get(factors.scope_starts, factor) + 1 - target
    low, high = _get_window(dual, v.get(factors.scopes, source))
    first, end = _get_window(dual, v.get(factors.scopes, target))
    term, weight = v.get(factors.terms, factor), v.get(factors.weights, factor)
    start, profile = v.get(factors.tables.starts, term), factors.tables.values
    radius = (v.get(factors.tables.starts, term + 1) - start) // 2
    costs = v.tail(dual.messages, v.get(dual.message_starts, source))
    middle, capped = start + radius, np.inf
    if weight >= 0:
        # Beyond the radius every label costs the cap, so only the cheapest of them matters.
        minimum, cap = v.full(LANES, np.inf, costs), v.get(profile, start)
        for label in range(low, high, LANES):
            minimum = v.minimum(v.load(costs, label, LANES), minimum)
        capped = v.reduce_min(minimum) + weight * cap
        radius = math.ceil(cap if v.get(factors.kinds, term) == LINEAR else math.sqrt(cap)) - 1
    for label in range(first, end, LANES):
        minimum = v.full(LANES, capped if capped == capped else np.inf, costs)
        if label < high:
            minimum = v.minimum(v.load(costs, label, LANES), minimum)
        if radius > 0:
            for other in range(max(low, label - radius), min(high, label + LANES + radius)):
                pairwise = v.load(profile, middle + label - other, LANES) * weight
                minimum = v.minimum(pairwise + v.get(costs, other), minimum)
        v.store(out, label, minimum)
    return (end - first) * (4 + min(2 * radius, high - low)) // LANES


@inline
def _reduce_table(dual: DualArrays, factor: int, target: int, out: Array) -> int:
    factors, row_costs = dual.factors, dual.row_costs
    begin, last = get_scope_range(factors, factor)
    last -= 1
    row_count, stride, target_count = 1, 1, 1
    v.put(row_costs, 0, 0.0)
    for position in range(begin, last):
        costs = v.tail(dual.messages, v.get(dual.message_starts, position))
        count = get_label_count(factors, v.get(factors.scopes, position))
        for row in range(row_count - 1, -1, -1):
            partial = v.get(row_costs, row)
            for label in range(count):
                cost = v.get(costs, label)
                cost = 0.0 if position == target and cost < np.inf else cost
                v.put(row_costs, row * count + label, partial + cost)
        row_count *= count
        stride, target_count = (1, count) if position == target else (stride * count, target_count)
    first, end = _get_window(dual, v.get(factors.scopes, target))
    for label in range(first, end, LANES):
        v.store(out, label, v.full(LANES, np.inf, out))
    node, weight = v.get(factors.scopes, last), v.get(factors.weights, factor)
    (first, end), length = _get_window(dual, node), get_label_count(factors, node)
    start = v.get(factors.tables.starts, v.get(factors.terms, factor))
    costs = v.tail(dual.messages, v.get(dual.message_starts, last))
    label, remaining, work = 0, stride, 0
    for row in range(row_count):
        partial = v.get(row_costs, row)
        if partial < np.inf:
            table = v.tail(factors.tables.values, start + row * length)
            work += end - first + 2 * LANES
            if target == last:
                for column in range(first, end, LANES):
                    total = v.load(table, column, LANES) * weight + partial
                    v.store(out, column, v.minimum(total, v.load(out, column, LANES)))
            else:
                minimum = v.full(LANES, np.inf, out)
                for column in range(first, end, LANES):
                    total = v.load(table, column, LANES) * weight + v.load(costs, column, LANES)
                    minimum = v.minimum(total, minimum)
                v.put(out, label, min(v.get(out, label), v.reduce_min(minimum) + partial))
        remaining -= 1
        if remaining == 0:
            label, remaining = label + 1 if label + 1 < target_count else 0, stride
    return work // LANES + row_count


@inline
def _reduce_factor(dual: DualArrays, position: int, out: Array) -> int:
    """Minimize a factor plus its other nodes' messages, for each unpruned label at ``position``.

    Return the work.
    """
    factor = v.get(dual.position_factors, position)
    if v.get(dual.factors.kinds, v.get(dual.factors.terms, factor)) == TABLE:
        return _reduce_table(dual, factor, position, out)
    return _reduce_truncated(dual, factor, position, out)


@inline
def _update_window(dual: DualArrays, node: int, first: int, end: int) -> None:
    unary, low, high, count = v.tail(dual.unary, dual.unary_starts[node]), end, 0, 0
    for label in range(first, end):
        if v.get(unary, label) < np.inf:
            low, high, count = min(low, label), label + 1, count + 1
    dual.windows[node, 0], dual.windows[node, 1], dual.windows[node, 2] = low, high, count


@kernel
def mask_messages(dual: DualArrays, first_node: int, end_node: int) -> None:
    """Make the messages and windows of a range of nodes agree with their infinite unary costs."""
    for node in range(first_node, end_node):
        start, count = dual.unary_starts[node], get_label_count(dual.factors, node)
        for index in range(dual.node_starts[node], dual.node_starts[node + 1]):
            message = v.tail(dual.messages, v.get(dual.message_starts, dual.node_positions[index]))
            for label in range(0, count, LANES):
                is_allowed = v.load(dual.unary, start + label, LANES) < np.inf
                v.store(message, label, v.where(is_allowed, v.load(message, label, LANES), np.inf))
        _update_window(dual, node, 0, count)


@kernel
def sweep(
    dual: DualArrays, backward: bool, mode: int, threshold: float
) -> tuple[float, float, int]:
    """Update every node, pruning each label whose belief is ``threshold`` or more above the best.

    Return the lower bound, the sum of the magnitudes that were rounded, and the work.
    """
    incoming, outgoing = (HAS_LATER, HAS_EARLIER) if backward else (HAS_EARLIER, HAS_LATER)
    bound, magnitude, work, node_count = (0.0, 0.0), 0.0, 0, len(dual.order)
    reduced = dual.reduced
    for step in range(node_count):
        node = v.get(dual.order, node_count - 1 - step if backward else step)
        first, end = _get_window(dual, node)
        unary = v.tail(dual.unary, v.get(dual.unary_starts, node))
        belief = v.tail(dual.beliefs, v.get(dual.unary_starts, node))
        begin, stop = v.get(dual.node_starts, node), v.get(dual.node_starts, node + 1)
        for label in range(first, end, LANES):
            v.store(belief, label, v.load(unary, label, LANES))
        outgoing_count = 0
        for index in range(begin, stop):
            position = v.get(dual.node_positions, index)
            message = v.tail(dual.messages, v.get(dual.message_starts, position))
            flags = v.get(dual.position_flags, position)
            outgoing_count += flags & outgoing != 0
            if flags & incoming:
                work += _reduce_factor(dual, position, reduced)
                for label in range(first, end, LANES):
                    costs = v.load(reduced, label, LANES)
                    v.store(
                        message, label, -(v.minimum(costs, _DEAD_END) if mode == DECODE else costs)
                    )
            for label in range(first, end, LANES):
                v.store(belief, label, v.load(belief, label, LANES) - v.load(message, label, LANES))
        minima = v.full(LANES, np.inf, belief)
        for label in range(first, end, LANES):
            is_allowed = v.load(unary, label, LANES) < np.inf
            costs = v.where(is_allowed, v.load(belief, label, LANES), np.inf)
            v.store(belief, label, costs)
            minima = v.minimum(costs, minima)
        minimum = v.reduce_min(minima)
        if minimum == np.inf:
            return np.inf, 0.0, work
        bound = add_compensated(bound, minimum)
        is_found = mode != DECODE
        for label in range(first, end if mode == DECODE else first):
            if is_found or v.get(belief, label) > minimum:
                v.put(belief, label, np.inf)
            else:
                is_found = True
        is_pruned = minima < -np.inf
        for label in range(first, end, LANES):
            excess, costs = v.load(belief, label, LANES) - minimum, v.load(unary, label, LANES)
            is_pruned |= (excess >= threshold) & (costs < np.inf)
            v.store(belief, label, v.where(excess < threshold, excess, np.inf))
            v.store(unary, label, v.where(excess < threshold, costs, np.inf))
        degree, largest = stop - begin, v.full(LANES, 0, belief)
        divisor = degree if mode == SPREAD else max(outgoing_count, degree - outgoing_count)
        for index in range(begin, stop):
            position = v.get(dual.node_positions, index)
            message = v.tail(dual.messages, v.get(dual.message_starts, position))
            flags = v.get(dual.position_flags, position)
            fraction = 1 / divisor if mode == SPREAD or flags & outgoing else 0.0
            for label in range(first, end, LANES):
                excess = v.load(belief, label, LANES)
                costs = v.load(message, label, LANES) + excess * fraction
                if mode == DECODE:
                    costs = v.full(LANES, 0, belief)
                largest = v.maximum(v.where(excess < np.inf, abs(costs) + excess, 0.0), largest)
                v.store(message, label, v.where(excess < np.inf, costs, np.inf))
        magnitude += v.reduce_max(largest) * (degree + 1) + abs(minimum)
        work += (degree + 1) * (12 + (end - first) // 2)
        if v.any_lane(is_pruned):
            _update_window(dual, node, first, end)
    return finish_compensated_sum(bound), magnitude, work


@kernel
def extrapolate(messages: Array, previous: Array, momentum: float) -> None:
    """Move the messages on by ``momentum`` times their change, and save them in ``previous``."""
    for index in range(0, len(messages), LANES):
        current = v.load(messages, index, LANES)
        moved = current + (current - v.load(previous, index, LANES)) * momentum
        v.store(messages, index, v.where(current < np.inf, moved, np.inf))
        v.store(previous, index, current)


@kernel
def compute_slacks(dual: DualArrays, labels: Array, factor_indices: Array, out: Array) -> None:
    """Write the cost plus the messages of each listed factor at ``labels``."""
    for index in range(len(out)):
        factor = factor_indices[index]
        first, end = get_scope_range(dual.factors, factor)
        out[index] = get_factor_cost(dual.factors, factor, labels)
        for position in range(first, end):
            out[index] += dual.messages[
                dual.message_starts[position] + labels[dual.factors.scopes[position]]
            ]


@kernel
def add_messages(
    dual: DualArrays, positions: Array, is_reduced: Array, targets: Array, out: Array
) -> None:
    """Add the message of each position to ``out`` at its target offset.

    Where ``is_reduced``, add the factor's min-marginal at that position, message included.
    """
    reduced = dual.reduced
    for index in range(len(positions)):
        position = positions[index]
        message = v.tail(dual.messages, v.get(dual.message_starts, position))
        if is_reduced[index]:
            _reduce_factor(dual, position, reduced)
        for label in range(get_label_count(dual.factors, dual.factors.scopes[position])):
            out[targets[index] + label] += message[label]
            if is_reduced[index] and message[label] < np.inf:
                out[targets[index] + label] += reduced[label]
