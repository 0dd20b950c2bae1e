"""TRW-S passes over any pairwise graph, with a vector of labels at a time.

Each edge has one *slot*, which holds the message to whichever of its nodes is visited next. Labels
are padded to a multiple of ``lanes`` with labels of saturated cost. ``lanes`` and ``single`` are
compile-time constants; ``single`` says that every node fits in one vector, which removes the loops
over vectors.

The messages depend only on which node of each edge is earlier. The kernels therefore visit the
nodes in a *schedule* of their own that keeps those relations: by depth, and within a depth by arc
and label counts. Consecutive nodes are then independent, and their loops have predictable lengths.
A node's *rank* is its position in the schedule, and an arc's *index* is its position in the list of
all nodes' arcs by rank. Data that is stored by rank or by index is read sequentially.
"""

from typing import Any, NamedTuple

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, register_overload
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector
from fieldwise.sparse.min_sum import (
    LABEL_PADDING,
    BandedTerm,
    LinearTerm,
    QuadraticTerm,
    broadcast_min,
    compute_truncated_cost,
    compute_truncated_message,
    extrapolate_message,
    minimize_over_table_rows,
)
from fieldwise.sparse.model.costs import TAIL_PADDING
from fieldwise.sparse.model.topology import Adjacency, get_arc, get_arc_head, get_arc_range

_PREFETCH_ARCS = 48
_PREFETCH_NODES = 8


class GraphBuffers(NamedTuple):
    """The arrays of the graph kernels."""

    schedule: Array
    """By rank: the node."""
    arc_starts: Array
    """The indices of the arcs to earlier and to later nodes begin at 2 * rank and 2 * rank + 1."""
    arcs: Array
    """By index: the arc number, as in ``Adjacency``."""
    n_labels: Array
    """By node."""
    unary: Array
    node_starts: Array
    """Where each node's padded costs begin in ``unary``."""
    messages: Array
    slots: Array
    """By index: where the slot of the arc's edge begins in ``messages``."""
    heads: Array
    """By index: the node that the arc points to."""
    head_label_counts: Array
    """By index: the label count of that node."""
    weights: Array
    """By index: the weight of the arc's edge."""
    share_fractions: Array
    """Element n is slightly less than 1 / n, for a node with n chains."""
    saturated_cost: int
    belief: Array
    """Scratch, for one node."""
    cost: Array
    """Scratch, padded as ``min_sum`` describes. Unused labels hold ``saturated_cost``."""


class ArcTables(NamedTuple):
    """A pairwise term that is stored as a table for each arc, with a row for each source label.

    Rows are not padded: the lanes past the end of a row read other entries, which only reach the
    padding labels.
    """

    values: Array
    starts: Array
    """By index: where the first row of the arc's table begins in ``values``."""
    reverse_starts: Array
    """By index: the same for the reverse arc."""
    max_entry: int
    is_toeplitz: bool
    """Whether each row begins one element before the previous row, rather than after its end."""


@inline
def _get_index_range(buffers: GraphBuffers, rank: int) -> tuple[int, int, int]:
    """Return the index of a node's first arc, of its first arc to a later node, and the end."""
    starts = buffers.arc_starts
    return v.get(starts, 2 * rank), v.get(starts, 2 * rank + 1), v.get(starts, 2 * rank + 2)


@inline
def _get_node_range(buffers: GraphBuffers, node: int, single: int, lanes: int) -> tuple[int, int]:
    """Return the start and the padded size of the unary costs of ``node``."""
    if single:
        return node * lanes, lanes
    start = v.get(buffers.node_starts, node)
    return start, v.get(buffers.node_starts, node + 1) - start


def _send_message(
    term: Any,
    buffers: GraphBuffers,
    index: int,
    min_cost: Vector,
    n_sources: int,
    single: int,
    lanes: int,
) -> int:
    """Write the message of ``buffers.cost`` to the slot of an arc, and return δ.

    ``min_cost`` is the minimum of ``buffers.cost`` in every lane. δ is chosen so that the message
    lies between 0 and the cost range of the term.
    """
    raise TypeError("_send_message can only be called from a kernel.")


@register_overload(BandedTerm, _send_message)
def _send_banded_message(
    term: BandedTerm,
    buffers: GraphBuffers,
    index: int,
    min_cost: Vector,
    n_sources: int,
    single: int,
    lanes: int,
) -> int:
    out = v.tail(buffers.messages, v.get(buffers.slots, index))
    weight = v.full(lanes, v.get(buffers.weights, index), out)
    n_targets = lanes if single else v.get(buffers.head_label_counts, index)
    compute_truncated_message(term, buffers.cost, min_cost, weight, out, n_targets, 1, lanes)
    return min_cost[0]


@register_overload(LinearTerm, _send_message)
@register_overload(QuadraticTerm, _send_message)
def _send_scalar_message(
    term: Any,
    buffers: GraphBuffers,
    index: int,
    min_cost: Vector,
    n_sources: int,
    single: int,
    lanes: int,
) -> int:
    out = v.tail(buffers.messages, v.get(buffers.slots, index))
    weight, delta = v.full(1, v.get(buffers.weights, index), out), v.full(1, min_cost[0], out)
    size = max(n_sources, v.get(buffers.head_label_counts, index))
    compute_truncated_message(term, buffers.cost, delta, weight, out, size, 1, 1)
    return min_cost[0]


@register_overload(ArcTables, _send_message)
def _send_table_message(
    term: ArcTables,
    buffers: GraphBuffers,
    index: int,
    min_cost: Vector,
    n_sources: int,
    single: int,
    lanes: int,
) -> int:
    cost, slot, weight = buffers.cost, v.get(buffers.slots, index), v.get(buffers.weights, index)
    n_targets = v.get(buffers.head_label_counts, index)
    row_stride = -1 if term.is_toeplitz else n_targets
    delta = min_cost + min(weight, 0) * term.max_entry
    for offset in range(0, lanes if single else n_targets, lanes):
        entry, weights = v.get(term.starts, index) + offset, v.full(lanes, weight, cost)
        best = minimize_over_table_rows(
            term.values, entry, row_stride, cost, n_sources, weights, 1, lanes
        )
        v.store(buffers.messages, slot + offset, best - delta)
    return delta[0]


@inline
def _get_upcoming(values: Array, index: int, distance: int, forward: bool) -> int:
    """Return the element that a pass reaches ``distance`` after ``index``, or its last one."""
    return v.get(
        values, min(index + distance, len(values) - 1) if forward else max(index - distance, 0)
    )


@inline
def _run_pass(
    buffers: GraphBuffers, term: Any, forward: bool, is_forest: bool, single: int, lanes: int
) -> int:
    """Visit every node, and return the bound."""
    schedule, slots = buffers.schedule, buffers.slots
    messages, belief, cost = buffers.messages, buffers.belief, buffers.cost
    sentinel, bound = v.load(cost, 0, lanes), 0
    for visit in range(len(schedule)):
        rank = visit if forward else len(schedule) - 1 - visit
        node, (first, middle, end) = v.get(schedule, rank), _get_index_range(buffers, rank)
        start, size = _get_node_range(buffers, node, single, lanes)
        upcoming_node = _get_upcoming(schedule, rank, _PREFETCH_NODES, forward)
        v.prefetch(buffers.unary, _get_node_range(buffers, upcoming_node, single, lanes)[0])

        minimum = sentinel
        for offset in range(0, size, lanes):
            total = v.load(buffers.unary, start + offset, lanes)
            for index in range(first, end):
                v.prefetch(messages, _get_upcoming(slots, index, _PREFETCH_ARCS, forward) + offset)
                total += v.load(messages, v.get(slots, index) + offset, lanes)
            v.store(belief, offset, total)
            minimum = v.minimum(total, minimum)
        min_belief = broadcast_min(minimum, lanes)
        bound += min_belief[0]

        # Shares are rounded down. The remainder stays in the node, where its minimum is 0.
        # In a forest, the whole belief goes to the parent, which makes one pass exact.
        n_chains = 1 if is_forest else max(middle - first, end - middle)
        for offset in range(0, size, lanes):
            share = v.load(belief, offset, lanes) - min_belief
            if n_chains > 1:
                fraction = v.get(buffers.share_fractions, n_chains)
                share = v.astype(v.astype(share, buffers.share_fractions) * fraction, share)
            v.store(belief, offset, share)

        n_labels = v.get(buffers.n_labels, node)
        for index in range(middle if forward else first, end if forward else middle):
            minimum, slot = sentinel, v.get(slots, index)
            for offset in range(0, size, lanes):
                cavity = v.load(belief, offset, lanes) - v.load(messages, slot + offset, lanes)
                v.store(cost, LABEL_PADDING + offset, cavity)
                minimum = v.minimum(cavity, minimum)
            min_cost = broadcast_min(minimum, lanes)
            bound += _send_message(term, buffers, index, min_cost, n_labels, single, lanes)
        for offset in range(0, 0 if single else size, lanes):
            v.store(cost, LABEL_PADDING + offset, v.full(lanes, buffers.saturated_cost, cost))
    return bound


@kernel
def apply_momentum(messages: Array, previous: Array, momentum: int) -> None:
    """Extrapolate ``messages`` from ``previous``, which receives their values before that.

    The length of ``previous`` is a multiple of ``TAIL_PADDING``, and may be 0.
    """
    for offset in range(0, len(previous), TAIL_PADDING):
        message = v.load(messages, offset, TAIL_PADDING)
        older = v.load(previous, offset, TAIL_PADDING)
        v.store(previous, offset, message)
        if momentum:
            v.store(messages, offset, extrapolate_message(message, older, momentum))


@kernel
def run_iteration(
    buffers: GraphBuffers, term: Any, is_forest: bool, single: int, lanes: int
) -> int:
    """Run a forward and a backward pass, and return the bound. A forest needs only the latter."""
    if not is_forest:
        _run_pass(buffers, term, True, False, single, lanes)
    return _run_pass(buffers, term, False, is_forest, single, lanes)


def _compute_pair_costs(
    term: Any, buffers: GraphBuffers, index: int, n_labels: int, offset: int, other: int, lanes: int
) -> Vector:
    """Return the costs of a node's labels from ``offset`` on, given a neighbor's ``other``."""
    raise TypeError("_compute_pair_costs can only be called from a kernel.")


@register_overload(BandedTerm, _compute_pair_costs)
@register_overload(LinearTerm, _compute_pair_costs)
@register_overload(QuadraticTerm, _compute_pair_costs)
def _compute_truncated_pair_costs(
    term: Any, buffers: GraphBuffers, index: int, n_labels: int, offset: int, other: int, lanes: int
) -> Vector:
    weight = v.full(lanes, v.get(buffers.weights, index), buffers.weights)
    difference = v.astype(v.lane_indices(lanes), weight) + (offset - other)
    return compute_truncated_cost(term.truncation, weight, difference)


@register_overload(ArcTables, _compute_pair_costs)
def _compute_table_pair_costs(
    term: Any, buffers: GraphBuffers, index: int, n_labels: int, offset: int, other: int, lanes: int
) -> Vector:
    row_start = v.get(term.reverse_starts, index) + other * (-1 if term.is_toeplitz else n_labels)
    row = v.load(term.values, row_start + offset, lanes)
    return v.astype(row, buffers.weights) * v.get(buffers.weights, index)


@kernel
def decode_labels(
    buffers: GraphBuffers,
    term: Any,
    labels: Array,
    is_stale: Array,
    n_icm_passes: int,
    single: int,
    lanes: int,
) -> None:
    """Give each node, in order, its best label given its earlier neighbors' labels.

    Later neighbors contribute their messages. In ``n_icm_passes`` further passes they contribute
    their labels; all but the first of those skip nodes whose neighbors have not changed.
    """
    for icm_pass in range(1 + n_icm_passes):
        for rank, node in enumerate(buffers.schedule):
            if icm_pass > 1 and not is_stale[node]:
                continue
            first, middle, end = _get_index_range(buffers, rank)
            start, size = _get_node_range(buffers, node, single, lanes)
            n_labels, labeled_end = v.get(buffers.n_labels, node), end if icm_pass else middle
            best, choice = v.get(buffers.cost, 0), 0
            for offset in range(0, size, lanes):
                cost = v.load(buffers.unary, start + offset, lanes)
                for index in range(first, labeled_end):
                    other = v.get(labels, v.get(buffers.heads, index))
                    cost += _compute_pair_costs(
                        term, buffers, index, n_labels, offset, other, lanes
                    )
                for index in range(labeled_end, end):
                    cost += v.load(buffers.messages, v.get(buffers.slots, index) + offset, lanes)
                minimum = v.reduce_min(cost)
                if minimum < best:
                    lane = v.reduce_min(v.where(cost == minimum, v.lane_indices(lanes), lanes))
                    best, choice = minimum, offset + lane
            is_stale[node] = False
            if icm_pass and choice != labels[node]:
                for index in range(first, end):
                    v.put(is_stale, v.get(buffers.heads, index), True)
            labels[node] = choice


@kernel
def compute_schedule_keys(
    adjacency: Adjacency, n_labels: Array, node_bits: int, keys: Array
) -> None:
    """Fill ``keys`` with int64 values that sort into the schedule. ``node_bits`` hold the node.

    Above the node come its label count, its two arc counts and its depth. The depth takes up to as
    many bits as the node does, and the counts share the remaining bits by saturating.
    """
    count_bits = min((63 - 2 * node_bits) // 3, 8)
    depth_shift, max_count = node_bits + 3 * count_bits, (1 << count_bits) - 1
    for node in adjacency.order:
        first, middle, end = get_arc_range(adjacency, node)
        key = 0
        for index in range(first, middle):
            neighbor = get_arc_head(adjacency, get_arc(adjacency, index))
            key = max(key, (v.get(keys, neighbor) >> depth_shift) + 1)
        for count in middle - first, end - middle, n_labels[node]:
            key = key << count_bits | min(count, max_count)
        keys[node] = key << node_bits | node


@kernel
def index_arcs(
    adjacency: Adjacency,
    buffers: GraphBuffers,
    weights: Array,
    slot_sizes: Array,
    edge_slots: Array,
) -> None:
    """Fill ``edge_slots`` and the arrays by index, given ``weights`` and ``slot_sizes`` by edge.

    Slots are allocated in the order in which a forward pass writes them.
    """
    index = next_slot = 0
    for rank, node in enumerate(buffers.schedule):
        first, middle, end = get_arc_range(adjacency, node)
        buffers.arc_starts[2 * rank], buffers.arc_starts[2 * rank + 1] = (
            index,
            index + middle - first,
        )
        for position in range(first, end):
            arc = get_arc(adjacency, position)
            edge, head = arc >> 1, get_arc_head(adjacency, arc)
            if position >= middle:
                v.put(edge_slots, edge, next_slot)
                next_slot += v.get(slot_sizes, edge)
            v.put(buffers.arcs, index, arc)
            v.put(buffers.slots, index, v.get(edge_slots, edge))
            v.put(buffers.heads, index, head)
            v.put(buffers.head_label_counts, index, v.get(buffers.n_labels, head))
            v.put(buffers.weights, index, v.get(weights, edge))
            index += 1
    buffers.arc_starts[-1] = index


@kernel
def arrange_tables(
    buffers: GraphBuffers, tables: Array, edge_starts: Array, arc_starts: Array, out: Array
) -> None:
    """Copy each edge's table to ``out`` for both arcs, in the order in which the passes read them.

    ``arc_starts`` receives the start of each arc's table, by arc number.
    """
    n_nodes, filled = len(buffers.schedule), 0
    for backward in range(2):
        for visit in range(n_nodes):
            rank = n_nodes - 1 - visit if backward else visit
            first, middle, end = _get_index_range(buffers, rank)
            n_rows = buffers.n_labels[buffers.schedule[rank]]
            for index in range(first if backward else middle, middle if backward else end):
                arc, n_columns = v.get(buffers.arcs, index), v.get(buffers.head_label_counts, index)
                start = v.get(edge_starts, arc >> 1)
                v.put(arc_starts, arc, filled)
                if arc & 1:
                    a = b = 0
                    # One flat loop transposes with fewer mispredicted branches than two nested.
                    for entry in range(n_rows * n_columns):
                        v.put(out, filled + entry, v.get(tables, start + b * n_rows + a))
                        is_last = b + 1 == n_columns
                        a, b = a + is_last, (b + 1) * (not is_last)
                else:
                    for entry in range(0, n_rows * n_columns, TAIL_PADDING):
                        v.store(out, filled + entry, v.load(tables, start + entry, TAIL_PADDING))
                filled += n_rows * n_columns
