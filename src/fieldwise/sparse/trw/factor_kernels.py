"""Passes over a factor graph of any order, as in Kolmogorov's SRMP (2015).

A *position* is an index into the concatenated scopes, and so a pair of a factor and a node. It has
one *slot*, whose costs are added to the node and subtracted from the factor. A visit to a node
first collects the min-marginals of each factor that has changed, then distributes shares of the
belief to the factors that have unvisited nodes. On a pairwise model this is TRW-S.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.min_sum import (
    LABEL_PADDING,
    BandedTerm,
    LinearTerm,
    QuadraticTerm,
    Truncation,
    compute_table_message,
    compute_truncated_message,
)
from fieldwise.sparse.model.topology import Adjacency, get_arc, get_arc_range, get_incident_factor
from fieldwise.sparse.trw.quantization import FACTOR_SENTINEL_COST as SENTINEL

LANES = 4
_TABLE_LANES = 8
FIRST, LAST = 1, 2
"""The roles of the positions whose nodes are the first and the last of their factor."""
NOT_TRUNCATED = -1


class FactorBuffers(NamedTuple):
    """The arrays of the factor kernels. Costs are int64."""

    incidence: Adjacency
    order: Array
    n_labels: Array
    unary: Array
    node_starts: Array
    """Where each node's padded costs begin in ``unary``."""
    share_fractions: Array
    """By node: slightly less than the reciprocal of the number of chains through it."""
    messages: Array
    slot_starts: Array
    """By position: where its slot begins in ``messages``."""
    label_counts: Array
    """By position: the label count of its node."""
    roles: Array
    """By position: ``FIRST``, ``LAST`` or 0."""
    scope_starts: Array
    """By factor: its first position."""
    weights: Array
    """By factor."""
    table_starts: Array
    """By factor: where its table begins in ``tables``."""
    truncation_rows: Array
    """By factor: its row of ``truncations``, or ``NOT_TRUNCATED``."""
    tables: Array
    truncations: Array
    """The four fields of each ``Truncation``, as float64."""
    distance_costs: Array
    """Two rows: the distances from 0 to ``LABEL_PADDING``, and their squares."""
    belief: Array
    """Scratch, for one node."""
    pair_cost: Array
    """Scratch, with label padding: the source costs of a truncated factor."""
    leading_cost: Array
    """Scratch, with label padding: the joint costs of the positions before the target."""
    trailing_cost: Array
    """Scratch: the joint costs of the positions after the target."""
    min_marginals: Array
    """Scratch: the min-marginals of a factor at the target position."""


@inline
def _mask_lanes(values: v.Vector, count: int, filler: int, lanes: int) -> v.Vector:
    """Replace the lanes from ``count`` on by ``filler``."""
    return v.where(v.astype(v.lane_indices(lanes), values) < count, values, filler)


@inline
def _compute_joint_costs(buffers: FactorBuffers, first: int, end: int, out: Array) -> int:
    """Write minus the sum of the slots ``first:end`` at each joint label; return their count."""
    size = 1
    v.put(out, 0, 0)
    for position in range(end - 1, first - 1, -1):
        slot, count = v.get(buffers.slot_starts, position), v.get(buffers.label_counts, position)
        for label in range(count - 1, -1, -1):
            message = v.get(buffers.messages, slot + label)
            entry = 0
            while entry + LANES <= size:
                v.store(out, label * size + entry, v.load(out, entry, LANES) - message)
                entry += LANES
            for lane in range(LANES - 1):
                if entry + lane < size:
                    v.put(out, label * size + entry + lane, v.get(out, entry + lane) - message)
        size *= count
    return size


@inline
def _minimize_table(buffers: FactorBuffers, factor: int, position: int) -> None:
    """Fill ``min_marginals``, viewing the table as (leading, target label, trailing)."""
    first, end = v.get(buffers.scope_starts, factor), v.get(buffers.scope_starts, factor + 1)
    count, start = v.get(buffers.label_counts, position), v.get(buffers.table_starts, factor)
    leading, out = buffers.leading_cost, buffers.min_marginals
    weight = v.full(_TABLE_LANES, v.get(buffers.weights, factor), np.int64)
    n_leading = _compute_joint_costs(buffers, first, position, v.tail(leading, LABEL_PADDING))
    n_trailing = _compute_joint_costs(buffers, position + 1, end, buffers.trailing_cost)
    size = count * n_trailing
    compute_table_message(
        buffers.tables, start, leading, n_leading, weight, out, size, 1, _TABLE_LANES
    )
    if position + 1 < end:
        for label in range(count):
            best = v.full(LANES, SENTINEL, np.int64)
            for entry in range(0, n_trailing, LANES):
                cost = v.load(out, label * n_trailing + entry, LANES)
                cost += v.load(buffers.trailing_cost, entry, LANES)
                best = v.minimum(_mask_lanes(cost, n_trailing - entry, SENTINEL, LANES), best)
            v.put(out, label, v.reduce_min(best))


@inline
def _minimize_truncated(buffers: FactorBuffers, factor: int, position: int) -> int:
    """Fill ``min_marginals`` for a truncated factor, minus the constant that is returned."""
    source = 2 * v.get(buffers.scope_starts, factor) + 1 - position
    slot, count = v.get(buffers.slot_starts, source), v.get(buffers.label_counts, source)
    size = max(count, v.get(buffers.label_counts, position))
    cost, out = buffers.pair_cost, buffers.min_marginals
    sentinel = minimum = v.full(LANES, SENTINEL, np.int64)
    for offset in range(0, count, LANES):
        values = 0 - v.load(buffers.messages, slot + offset, LANES)
        values = _mask_lanes(values, count - offset, SENTINEL, LANES)
        v.store(cost, LABEL_PADDING + offset, values)
        minimum = v.minimum(values, minimum)
    min_cost, weight = v.reduce_min(minimum), v.get(buffers.weights, factor)
    row = buffers.truncations[v.get(buffers.truncation_rows, factor)]
    truncation = Truncation(row[0] != 0, int(row[1]), int(row[2]), row[3])
    scalars = v.full(1, min_cost, out), v.full(1, weight, out)
    if truncation.radius <= LABEL_PADDING:
        distance_costs = buffers.distance_costs[int(truncation.is_quadratic)]
        term = BandedTerm(truncation, distance_costs[: truncation.radius + 1])
        vectors = v.full(LANES, min_cost, out), v.full(LANES, weight, out)
        compute_truncated_message(term, cost, vectors[0], vectors[1], out, size, 1, LANES)
    elif truncation.is_quadratic:
        quadratic = QuadraticTerm(truncation)
        compute_truncated_message(quadratic, cost, scalars[0], scalars[1], out, size, 1, 1)
    else:
        linear = LinearTerm(truncation)
        compute_truncated_message(linear, cost, scalars[0], scalars[1], out, size, 1, 1)
    for offset in range(0, count, LANES):
        v.store(cost, LABEL_PADDING + offset, sentinel)
    return min_cost


@inline
def _collect_message(buffers: FactorBuffers, factor: int, position: int) -> int:
    """Fill a slot with the normalized min-marginals of its factor; return the factor's minimum."""
    constant = 0
    if v.get(buffers.truncation_rows, factor) == NOT_TRUNCATED:
        _minimize_table(buffers, factor, position)
    else:
        constant = _minimize_truncated(buffers, factor, position)
    slot, count = v.get(buffers.slot_starts, position), v.get(buffers.label_counts, position)
    minimum = v.full(LANES, SENTINEL, np.int64)
    for offset in range(0, count, LANES):
        values = v.load(buffers.min_marginals, offset, LANES)
        minimum = v.minimum(_mask_lanes(values, count - offset, SENTINEL, LANES), minimum)
    min_cost = v.reduce_min(minimum)
    for offset in range(0, count, LANES):
        values = v.load(buffers.min_marginals, offset, LANES) - min_cost
        v.store(buffers.messages, slot + offset, _mask_lanes(values, count - offset, 0, LANES))
    return constant + min_cost


@inline
def _fix_best_label(buffers: FactorBuffers, node: int, min_belief: int, penalty: int) -> int:
    """Return the best label of ``node``, and add ``penalty`` to its other labels in its factors."""
    count, label = v.get(buffers.n_labels, node), 0
    while label < count - 1 and v.get(buffers.belief, label) != min_belief:
        label += 1
    first, _, end = get_arc_range(buffers.incidence, node)
    for index in range(first, end):
        slot = v.get(buffers.slot_starts, get_arc(buffers.incidence, index) >> 1)
        for offset in range(0, count, LANES):
            v.store(buffers.messages, slot + offset, v.full(LANES, -penalty, np.int64))
        v.put(buffers.messages, slot + label, 0)
    return label


@kernel
def run_pass(buffers: FactorBuffers, forward: bool, labels: Array, penalty: int) -> int:
    """Run a pass and return its bound.

    If ``penalty`` is not 0, the pass instead decodes ``labels``, and destroys the messages.
    """
    incidence, messages, belief = buffers.incidence, buffers.messages, buffers.belief
    n_nodes, bound = len(buffers.order), 0
    first_visited, last_visited = (FIRST, LAST) if forward else (LAST, FIRST)
    for rank in range(n_nodes):
        node = v.get(buffers.order, rank if forward else n_nodes - 1 - rank)
        first, _, end = get_arc_range(incidence, node)
        for index in range(first, end):
            position = get_arc(incidence, index) >> 1
            role = v.get(buffers.roles, position)
            if role != first_visited:
                factor = get_incident_factor(incidence, index, n_nodes)
                factor_minimum = _collect_message(buffers, factor, position)
                bound += factor_minimum if role == last_visited else 0

        start, count = v.get(buffers.node_starts, node), v.get(buffers.n_labels, node)
        minimum = v.full(LANES, SENTINEL, np.int64)
        for offset in range(0, count, LANES):
            total = v.load(buffers.unary, start + offset, LANES)
            for index in range(first, end):
                slot = v.get(buffers.slot_starts, get_arc(incidence, index) >> 1)
                total += v.load(messages, slot + offset, LANES)
            v.store(belief, offset, total)
            minimum = v.minimum(total, minimum)
        min_belief = v.reduce_min(minimum)
        bound += min_belief
        if penalty:
            v.put(labels, node, _fix_best_label(buffers, node, min_belief, penalty))
            continue

        fraction = v.get(buffers.share_fractions, node)
        for offset in range(0, count, LANES):
            share = v.load(belief, offset, LANES) - min_belief
            if fraction < 1:
                share = v.astype(v.astype(share, np.float64) * fraction, share)
            for index in range(first, end):
                position = get_arc(incidence, index) >> 1
                if v.get(buffers.roles, position) != last_visited:
                    slot = v.get(buffers.slot_starts, position) + offset
                    v.store(messages, slot, v.load(messages, slot, LANES) - share)
    return bound
