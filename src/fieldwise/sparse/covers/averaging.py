"""Averaging the min-marginals of a node or an edge over the trees that share it.

In each tree, only the messages toward one *focus* are current, and ``focus_arcs`` holds each
node's arc toward it. Moving the focus recomputes the messages on the path: on a monotonic chain,
one. After an edge is averaged the focus is on that edge, whose ends point at each other.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector
from fieldwise.sparse.min_sum import LABEL_PADDING, broadcast_min
from fieldwise.sparse.propagation.network import (
    FLOAT64_LANES,
    Network,
    fill_range,
    get_arc_nodes,
    get_row_range,
)
from fieldwise.sparse.propagation.sum_product import (
    Scratch,
    compute_message,
    find_allowed_minimum,
    normalize_message,
)


class Copies(NamedTuple):
    """For each node and then each factor of the model, its copies in the forest's network."""

    starts: Array
    members: Array
    """A node or, for a pairwise factor, the arc that leaves its first variable."""
    fractions: Array
    """The weight of each copy's tree, divided by the sum over the copies: ρ^T / ρ_ω."""
    is_pair: Array


class Forest(NamedTuple):
    network: Network
    messages: Array
    beliefs: Array
    focus_arcs: Array
    path: Array
    scratch: Scratch


@inline
def _compute_cavity(forest: Forest, arc: int, out: Array) -> Vector:
    """Fill ``out`` with the belief of the source of ``arc`` minus the reverse message; return its
    minimum.
    """
    network, min_cost = forest.network, v.full(FLOAT64_LANES, np.inf, out)
    start, size = get_row_range(network.node_starts, get_arc_nodes(network, arc)[0], FLOAT64_LANES)
    reverse = v.get(network.arc_starts, arc ^ 1)
    for offset in range(0, size, FLOAT64_LANES):
        belief = v.load(forest.beliefs, start + offset, FLOAT64_LANES)
        cost = belief - v.load(forest.messages, reverse + offset, FLOAT64_LANES)
        v.store(out, offset, cost)
        min_cost = v.minimum(cost, min_cost)
    return broadcast_min(min_cost, FLOAT64_LANES)


@inline
def _move_focus(forest: Forest, node: int) -> None:
    """Recompute the messages on the path from the current focus of its tree to ``node``."""
    network, focus_arcs, scratch = forest.network, forest.focus_arcs, forest.scratch
    depth, arc = 0, focus_arcs[node]
    while arc >= 0 and (depth == 0 or arc != forest.path[depth - 1] ^ 1):
        forest.path[depth] = arc
        depth, arc = depth + 1, focus_arcs[get_arc_nodes(network, arc)[1]]
    for step in range(depth - 1, -1, -1):
        arc = forest.path[step] ^ 1
        compute_message(
            network,
            arc,
            scratch,
            _compute_cavity(forest, arc, v.tail(scratch.cost, LABEL_PADDING)),
            0.0,
            FLOAT64_LANES,
        )
        source, target = get_arc_nodes(network, arc)
        start, size = get_row_range(network.node_starts, target, FLOAT64_LANES)
        min_cost = find_allowed_minimum(scratch.out, forest.beliefs, start, size, FLOAT64_LANES)
        slot = v.get(network.arc_starts, arc)
        for offset in range(0, size, FLOAT64_LANES):
            belief = v.load(forest.beliefs, start + offset, FLOAT64_LANES)
            new = normalize_message(v.load(scratch.out, offset, FLOAT64_LANES), min_cost, belief)
            old = v.load(forest.messages, slot + offset, FLOAT64_LANES)
            v.store(forest.beliefs, start + offset, belief + (new - old))
            v.store(forest.messages, slot + offset, new)
        focus_arcs[source] = arc
    focus_arcs[node] = -1


@inline
def _average_node(forest: Forest, members: Array, fractions: Array, total: Array) -> None:
    """Give each copy in ``members`` its fraction of the sum of their min-marginals."""
    network = forest.network
    size = get_row_range(network.node_starts, members[0], FLOAT64_LANES)[1]
    fill_range(total, 0, size, 0.0, FLOAT64_LANES)
    for node in members:
        for offset in range(0, size, FLOAT64_LANES):
            belief = v.load(forest.beliefs, network.node_starts[node] + offset, FLOAT64_LANES)
            v.store(total, offset, v.load(total, offset, FLOAT64_LANES) + belief)
    for index, node in enumerate(members):
        for offset in range(0, size, FLOAT64_LANES):
            label_offset = network.node_starts[node] + offset
            target_belief, belief = (
                v.load(total, offset, FLOAT64_LANES) * fractions[index],
                v.load(forest.beliefs, label_offset, FLOAT64_LANES),
            )
            change = v.where(target_belief < np.inf, target_belief - belief, 0.0)
            v.store(
                network.unary,
                label_offset,
                v.load(network.unary, label_offset, FLOAT64_LANES) + change,
            )
            v.store(forest.beliefs, label_offset, belief + change)


@inline
def _average_edge(forest: Forest, members: Array, fractions: Array, total: Array) -> None:
    """Give each copy of an edge in ``members`` its fraction of the sum of their min-marginals."""
    network, row_cavity, column_cavity = forest.network, forest.scratch.out, forest.scratch.band
    first, second = get_arc_nodes(network, members[0])
    n_rows, n_columns = network.n_labels[first], network.n_labels[second]
    height = get_row_range(network.node_starts, first, FLOAT64_LANES)[1]
    width = get_row_range(network.node_starts, second, FLOAT64_LANES)[1]
    fill_range(total, 0, n_rows * width, 0.0, FLOAT64_LANES)
    for is_update in range(2):
        for index, arc in enumerate(members):
            _compute_cavity(forest, arc, row_cavity)
            _compute_cavity(forest, arc ^ 1, column_cavity)
            table = v.tail(network.tables, network.table_starts[arc])
            for a in range(n_rows):
                for b in range(0, width, FLOAT64_LANES):
                    costs, sums = (
                        v.load(table, a * width + b, FLOAT64_LANES),
                        v.load(total, a * width + b, FLOAT64_LANES),
                    )
                    belief = costs + v.get(row_cavity, a) + v.load(column_cavity, b, FLOAT64_LANES)
                    if is_update:
                        change = v.where(sums < np.inf, sums * fractions[index] - belief, 0.0)
                        v.store(table, a * width + b, costs + change)
                    else:
                        v.store(total, a * width + b, sums + belief)
            if is_update:
                transposed = v.tail(network.tables, network.table_starts[arc ^ 1])
                for b in range(n_columns):
                    for a in range(n_rows):
                        v.put(transposed, b * height + a, v.get(table, a * width + b))
                forest.focus_arcs[get_arc_nodes(network, arc)[0]] = arc


@kernel
def average_min_marginals(forest: Forest, copies: Copies, items: Array, total: Array) -> None:
    """Average the nodes and factors of ``items`` in order. ``total`` is scratch for one table."""
    for item in items:
        first, end = copies.starts[item], copies.starts[item + 1]
        if end - first < 2:
            continue
        members, fractions, is_pair = (
            copies.members[first:end],
            copies.fractions[first:end],
            copies.is_pair[item],
        )
        for member in members:
            _move_focus(forest, get_arc_nodes(forest.network, member)[0] if is_pair else member)
        if is_pair:
            _average_edge(forest, members, fractions, total)
        else:
            _average_node(forest, members, fractions, total)
