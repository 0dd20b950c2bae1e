"""The order in which passes take the nodes and edges of a model's network."""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.topology import (
    Adjacency,
    build_adjacency,
    compute_ranks,
    get_arc_head,
    get_arc_range,
    order_breadth_first,
)

_MAX_DEGREE_KEY = 64


class Schedule:
    """The nodes and edges of a model's network, in the order of a forward pass.

    Variables keep their numbers, and the nodes of the factors ``higher`` follow them. A forest is
    taken breadth first, unless the variables are given an ``order``. A factor's node comes just
    before its middle variable or, with ``factors_late``, its last.

    The nodes are then sorted by *level*, the longest path from an earlier node. That changes no
    result, but lets the CPU overlap their work, as those of a level do not depend on each other.
    """

    def __init__(
        self, factors: Factors, order: Array | None = None, factors_late: bool = False
    ) -> None:
        n_variables, orders, starts = factors.n_nodes, factors.orders, factors.scope_starts
        self.higher, pairs = np.flatnonzero(orders > 2), np.flatnonzero(orders == 2)
        self.n_nodes, higher_orders = n_variables + len(self.higher), orders[self.higher]
        higher_positions = concatenate_ranges(starts[self.higher], higher_orders)
        owners = np.repeat(np.arange(len(self.higher), dtype=np.int32), higher_orders)
        ends = np.empty((len(pairs) + len(higher_positions), 2), np.int32)
        positions = np.concatenate([starts[pairs], higher_positions])
        ends[:, 0] = factors.scopes[positions]
        ends[:, 1] = np.concatenate([factors.scopes[starts[pairs] + 1], n_variables + owners])

        nodes = np.arange(n_variables, dtype=np.int32) if order is None else order
        if len(higher_positions):
            ranks = compute_ranks(nodes)
            higher_ranks = np.sort(
                owners.astype(np.int64) << 32 | ranks[factors.scopes[higher_positions]]
            )
            anchors = compute_row_starts(higher_orders)[:-1] + (
                higher_orders - 1 if factors_late else higher_orders // 2
            )
            before = (higher_ranks[anchors] & 0xFFFFFFFF) - 0.5
            nodes = np.argsort(np.concatenate([ranks, before]), kind="stable").astype(np.int32)
        adjacency, self.is_forest = build_adjacency(ends, nodes), False
        if order is None and len(ends) < self.n_nodes:
            parents_first, self.is_forest = order_breadth_first(adjacency)
            if self.is_forest:
                adjacency = build_adjacency(ends, nodes := parents_first)
        counts, levels = np.diff(adjacency.starts[:-1]), np.zeros(self.n_nodes, np.int64)
        self.n_earlier, self.n_later = counts[::2], counts[1::2]
        _find_levels(adjacency, levels)
        if order is None or not len(
            higher_positions
        ):  # Levels would reorder the variables of a factor.
            degrees = np.minimum(self.n_earlier + self.n_later, _MAX_DEGREE_KEY - 1)
            keys = levels * _MAX_DEGREE_KEY + degrees
            narrow = keys.astype(np.min_scalar_type(keys.max()))
            nodes = np.argsort(narrow, kind="stable").astype(np.int32)
        self.order = nodes
        self.level_starts = compute_row_starts(np.bincount(levels, self.n_later).astype(np.int64))
        """The index of the first edge that leaves each level."""
        arcs = adjacency.arcs[
            concatenate_ranges(adjacency.starts[1::2][nodes], self.n_later[nodes])
        ]
        self.edges = ends.reshape(-1)[np.stack([arcs, arcs ^ 1], axis=1)]
        self.flipped = (arcs & 1).astype(np.int8)
        """Whether each edge points to the variable at its entry of ``positions``."""
        self.positions = positions[arcs >> 1]
        """The scope position of each edge's first variable; a consistency edge has only one."""
        self.owners = np.concatenate([pairs, self.higher[owners]])[arcs >> 1]
        """The factor of each edge."""
        self.is_consistency = arcs >= 2 * len(pairs)

    def find_incoming_arcs(self) -> Array:
        """Return the arc that carries the factor's message to each scope position."""
        arcs = 2 * np.arange(len(self.edges)) + 1 - self.flipped
        incoming = np.empty(2 * len(arcs) - int(self.is_consistency.sum()), np.int64)
        incoming[self.positions] = arcs
        incoming[self.positions[~self.is_consistency] + 1] = arcs[~self.is_consistency] ^ 1
        return incoming


@kernel
def _find_levels(adjacency: Adjacency, levels: Array) -> None:
    for node in adjacency.order:
        first, middle, _ = get_arc_range(adjacency, node)
        for arc in adjacency.arcs[first:middle]:
            levels[node] = max(levels[node], levels[get_arc_head(adjacency, arc)] + 1)
