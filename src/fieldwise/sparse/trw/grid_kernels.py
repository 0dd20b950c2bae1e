"""TRW-S passes over a grid of any dimension and connectivity, in the layout of ``grid_layout``.

One chain of each direction passes through every node, and the chains share its belief equally.
Threads claim parts of strips in order and wait for the previous strip, so the results do not depend
on the number of threads.

``n_directions``, ``n_crossing`` and ``lanes`` are compile-time constants. The first ``n_crossing``
directions lead to the next row, which is the next lane.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, register_overload
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.atomics import atomic_fetch_add, atomic_store_release, wait_for_counter
from fieldwise.core.jit.vector import Vector
from fieldwise.sparse.min_sum import (
    LABEL_PADDING,
    BandedTerm,
    LinearTerm,
    QuadraticTerm,
    TableTerm,
    compute_table_message,
    compute_truncated_cost,
    compute_truncated_message,
    extrapolate_message,
    subtract_in_place,
)

TO_LATER, TO_EARLIER = range(2)
"""The two edges of each direction at a node."""
COUNTER_STRIDE = 16
"""The distance between counters in int64 elements, which keeps them in separate cache lines."""
_PREFETCH_VECTORS = 24
_STRIP_FINISHED = 2**62
_GATHER_LANES = 8


class GridBuffers(NamedTuple):
    """The arrays of the grid kernels. Those indexed by ``1 + strip`` have a zero border."""

    nodes: Array
    """``[strip, step, lane]``: the index of each node in the model; negative for padding."""
    unary: Array
    """``[strip, step, label, lane]``"""
    weights: Array
    """``[strip, step, TO_LATER or TO_EARLIER, direction, lane]``"""
    messages: Array
    """``[strip, step, direction, label, lane]``: what each node received in the last pass."""
    pending: Array
    """``[strip, :]``: for each direction, a ring buffer of the last ``delay`` steps' messages."""
    boundary_messages: Array
    """``[1 + strip, border + step, direction, label]``: the messages that leave each strip."""
    labels: Array
    """``[1 + strip, border + step, lane]``"""
    counters: Array
    """The index of the next task, then the number of finished steps of each strip."""
    delays: Array
    """For each direction, the number of steps between the two nodes of an edge."""
    strip_delay: int
    border: int
    tasks_per_strip: int
    synchronization_steps: int
    """A power of two: the number of steps between two updates of a strip's counter."""


@inline
def _claim_task(buffers: GridBuffers) -> tuple[int, int, int]:
    """Return the rank of a strip in this pass, and a range of its steps; rank -1 at the end.

    The ranges of successive strips are staggered, so that a task depends only on earlier tasks.
    """
    n_strips, n_steps, _ = buffers.nodes.shape
    while True:
        part, rank = divmod(atomic_fetch_add(buffers.counters, 0), n_strips)
        if part >= buffers.tasks_per_strip:
            return -1, 0, 0
        length, stagger = n_steps // buffers.tasks_per_strip, rank * buffers.strip_delay
        start = max(part * length - stagger, 0)
        end = n_steps if part + 1 == buffers.tasks_per_strip else (part + 1) * length - stagger
        if start < end:
            wait_for_counter(buffers.counters, (rank + 1) * COUNTER_STRIDE, start)
            return rank, start, end


@inline
def _synchronize(buffers: GridBuffers, rank: int, done: int, end: int, previous_done: int) -> int:
    """Publish that ``done`` steps are finished, and wait until the previous strip is far enough.

    ``previous_done`` is the last observed progress of the previous strip. Returns its new value.
    """
    atomic_store_release(buffers.counters, (rank + 1) * COUNTER_STRIDE, done)
    # Boundary messages are prefetched half an interval ahead.
    required = min(done + 3 * buffers.synchronization_steps // 2, end)
    required += buffers.strip_delay
    if rank > 0 and previous_done < required:
        return wait_for_counter(buffers.counters, rank * COUNTER_STRIDE, required)
    return previous_done


@inline
def _finish_task(buffers: GridBuffers, rank: int, end: int) -> None:
    done = end if end < buffers.nodes.shape[1] else _STRIP_FINISHED
    atomic_store_release(buffers.counters, (rank + 1) * COUNTER_STRIDE, done)


@inline
def _shift_lanes(values: Vector, entering: Any, upwards: bool, lanes: int) -> Vector:
    """Move each value to the next or the previous lane. ``entering`` fills the vacated lane."""
    filler = v.full(lanes, entering, values)
    if upwards:
        return v.shuffle(filler, values, v.lane_indices(lanes) + (lanes - 1))
    return v.shuffle(values, filler, v.lane_indices(lanes) + 1)


@inline
def _divide(values: Vector, divisor: int) -> Vector:
    """Divide by a compile-time constant. The usual divisors take a single shift."""
    if divisor == 2 or divisor == 4:
        return values >> (divisor // 2)
    return values // divisor


def _send_message(
    term: Any,
    forward: bool,
    cost: Array,
    min_cost: Vector,
    weight: Vector,
    out: Array,
    n_labels: int,
    lanes: int,
) -> Vector:
    """Write the normalized message along each lane's edge to ``out``, and return δ."""
    raise TypeError("_send_message can only be called from a kernel.")


@register_overload(BandedTerm, _send_message)
@register_overload(LinearTerm, _send_message)
@register_overload(QuadraticTerm, _send_message)
def _send_truncated_message(
    term: Any,
    forward: bool,
    cost: Array,
    min_cost: Vector,
    weight: Vector,
    out: Array,
    n_labels: int,
    lanes: int,
) -> Vector:
    compute_truncated_message(term, cost, min_cost, weight, out, n_labels * lanes, lanes, lanes)
    return min_cost


@register_overload(TableTerm, _send_message)
def _send_table_message(
    term: TableTerm,
    forward: bool,
    cost: Array,
    min_cost: Vector,
    weight: Vector,
    out: Array,
    n_labels: int,
    lanes: int,
) -> Vector:
    start, size = 0 if forward else n_labels * n_labels, n_labels * lanes
    delta = compute_table_message(
        term.values, start, cost, n_labels, weight, out, size, lanes, lanes
    )
    subtract_in_place(out, delta, size, lanes)
    return delta


_RING_START, _RING_CURSOR, _RING_END, _BOUNDARY_SOURCE = range(4)


@kernel
def run_pass(
    buffers: GridBuffers,
    term: Any,
    received: Array,
    costs: Array,
    forward: bool,
    momentum: int,
    n_directions: int,
    n_crossing: int,
    lanes: int,
) -> int:
    """Run tasks of one pass until none is left, and return their contribution to the bound.

    ``received`` holds the messages of the previous pass. It may be ``buffers.messages`` itself if
    ``momentum`` is 0; otherwise ``buffers.messages`` must hold those of one iteration earlier.
    ``costs`` is this thread's flat scratch array, ``[direction, padded label, lane]``.
    """
    unary, messages, boundary = buffers.unary, buffers.messages, buffers.boundary_messages
    n_strips, n_steps, n_labels, _ = unary.shape
    size, costs_size = n_labels * lanes, (n_labels + 2 * LABEL_PADDING) * lanes
    sign, side, exit_lane = (1, TO_LATER, lanes - 1) if forward else (-1, TO_EARLIER, 0)
    prefetch_offset = sign * (1 + _PREFETCH_VECTORS // n_labels) * size
    boundary_size = n_crossing * n_labels
    boundary_prefetch_offset = sign * (buffers.synchronization_steps // 2) * boundary_size
    offsets = v.local_array(4, n_directions, np.int64)
    opposite = v.local_array(n_directions, lanes, unary)
    min_costs = v.local_array(n_directions, lanes, unary)
    bound = v.full(lanes, 0, np.int64)
    while True:
        rank, start, end = _claim_task(buffers)
        if rank < 0:
            return v.reduce_sum(bound)
        strip, previous_done, ring_end = rank if forward else n_strips - 1 - rank, 0, 0
        pending = buffers.pending[strip]
        for direction in range(n_directions):
            delay = buffers.delays[direction]
            v.put(offsets, (_RING_START, direction), ring_end)
            v.put(offsets, (_RING_CURSOR, direction), ring_end + start % delay * size)
            ring_end += delay * size
            v.put(offsets, (_RING_END, direction), ring_end)
            # The boundary messages to read, relative to those that the same step writes.
            steps_back = sign * (boundary.shape[1] - buffers.strip_delay + delay)
            v.put(offsets, (_BOUNDARY_SOURCE, direction), -steps_back * boundary_size)
        if start == 0:
            for offset in range(0, ring_end, lanes):
                v.store(pending, offset, v.full(lanes, 0, pending))

        for done in range(start, end):
            if (done - start) & (buffers.synchronization_steps - 1) == 0:
                previous_done = _synchronize(buffers, rank, done, end, previous_done)
            step = done if forward else n_steps - 1 - done
            unary_start = (strip * n_steps + step) * size
            leaving = ((1 + strip) * boundary.shape[1] + buffers.border + step) * boundary_size
            for offset in range(0, boundary_size, lanes):
                # Boundary messages pass between cores, which has a high latency.
                upcoming = leaving + offset + boundary_prefetch_offset
                v.prefetch(boundary, upcoming + v.get(offsets, (_BOUNDARY_SOURCE, n_crossing - 1)))
                v.prefetch_to_write(boundary, upcoming)
            for direction in range(n_directions):
                v.store(min_costs, (direction, 0), v.load(costs, 0, lanes))

            for label in range(n_labels):
                offset = label * lanes
                v.prefetch(unary, unary_start + offset + prefetch_offset)
                belief = v.load(unary, unary_start + offset, lanes)
                for direction in range(n_directions):
                    slot = n_directions * unary_start + direction * size + offset
                    v.prefetch(received, slot + n_directions * prefetch_offset)
                    v.prefetch(messages, slot + n_directions * prefetch_offset)
                    cursor = v.get(offsets, (_RING_CURSOR, direction))
                    arriving = v.load(pending, cursor + offset, lanes)
                    if direction < n_crossing:
                        source = leaving + v.get(offsets, (_BOUNDARY_SOURCE, direction))
                        entering = v.get(boundary, source + direction * n_labels + label)
                        arriving = _shift_lanes(arriving, entering, forward, lanes)
                    # The slot exchanges the message from the next node for that from the previous.
                    message = v.load(received, slot, lanes)
                    if momentum:
                        older = v.load(messages, slot, lanes)
                        message = extrapolate_message(message, older, momentum)
                    v.store(messages, slot, arriving)
                    v.store(opposite, (direction, 0), message)
                    belief += message + arriving

                # The shares differ by at most 1, and their sum is exactly the belief.
                remainder = belief
                for direction in range(n_directions):
                    share = remainder
                    if direction < n_directions - 1:
                        share = _divide(belief + direction, n_directions)
                        remainder -= share
                    cost = share - v.load(opposite, (direction, 0), lanes)
                    v.store(costs, direction * costs_size + LABEL_PADDING * lanes + offset, cost)
                    min_cost = v.minimum(cost, v.load(min_costs, (direction, 0), lanes))
                    v.store(min_costs, (direction, 0), min_cost)

            delta = v.full(lanes, 0, unary)
            for direction in range(n_directions):
                cursor = v.get(offsets, (_RING_CURSOR, direction))
                out = v.tail(pending, cursor)
                delta += _send_message(
                    term,
                    forward,
                    v.tail(costs, direction * costs_size),
                    v.load(min_costs, (direction, 0), lanes),
                    v.load(buffers.weights, (strip, step, side, direction, 0), lanes),
                    out,
                    n_labels,
                    lanes,
                )
                cursor += size
                if cursor == v.get(offsets, (_RING_END, direction)):
                    cursor = v.get(offsets, (_RING_START, direction))
                v.put(offsets, (_RING_CURSOR, direction), cursor)
                if direction < n_crossing:
                    for label in range(n_labels):
                        value = v.get(out, label * lanes + exit_lane)
                        v.put(boundary, leaving + direction * n_labels + label, value)
            bound += v.astype(delta, bound)
        _finish_task(buffers, rank, end)


def _compute_pair_cost(
    term: Any, weight: Vector, neighbor: Vector, label: int, side: int
) -> Vector:
    """Return the cost of ``label`` against the labels ``neighbor``, on the edges of ``side``."""
    raise TypeError("_compute_pair_cost can only be called from a kernel.")


@register_overload(BandedTerm, _compute_pair_cost)
@register_overload(LinearTerm, _compute_pair_cost)
@register_overload(QuadraticTerm, _compute_pair_cost)
def _compute_truncated_pair_cost(
    term: Any, weight: Vector, neighbor: Vector, label: int, side: int
) -> Vector:
    return compute_truncated_cost(term.truncation, weight, neighbor - label)


@register_overload(TableTerm, _compute_pair_cost)
def _compute_table_pair_cost(
    term: TableTerm, weight: Vector, neighbor: Vector, label: int, side: int
) -> Vector:
    entries = weight * 0
    for other in range(term.values.shape[1]):
        entries = v.where(neighbor == other, v.get(term.values, (side, label, other)), entries)
    return weight * entries


@inline
def _load_neighbor_labels(
    edge: tuple[GridBuffers, int, int, int, bool], side: int, lanes: int
) -> Vector:
    """Return the labels across ``edge`` = (buffers, strip, step, direction, is crossing)."""
    buffers, strip, step, direction, crossing = edge
    sign = 1 if side == TO_LATER else -1
    position = buffers.border + step + sign * v.get(buffers.delays, direction)
    labels = v.load(buffers.labels, (1 + strip, position, 0), lanes)
    if not crossing:
        return labels
    lane = 0 if side == TO_LATER else lanes - 1
    entering = v.get(
        buffers.labels, (1 + strip + sign, position - sign * buffers.strip_delay, lane)
    )
    return _shift_lanes(labels, entering, side == TO_EARLIER, lanes)


@inline
def _scatter_labels(buffers: GridBuffers, strip: int, step: int, out: Array, lanes: int) -> None:
    for lane in range(lanes):
        node = v.get(buffers.nodes, (strip, step, lane))
        if node >= 0:
            v.put(out, node, v.get(buffers.labels, (1 + strip, buffers.border + step, lane)))


@kernel
def decode_labels(
    buffers: GridBuffers,
    term: Any,
    use_labels: bool,
    out: Array,
    n_directions: int,
    n_crossing: int,
    lanes: int,
) -> int:
    """Run tasks of a pass that gives each node its best label, given its earlier neighbors' labels.

    Later neighbors contribute their messages or, with ``use_labels``, their current labels. Unless
    ``out`` is empty, the labels are also written to it in the model's order. Returns 0.
    """
    unary, weights = buffers.unary, buffers.weights
    earlier = v.local_array(n_directions, lanes, unary)
    later = v.local_array(n_directions, lanes, unary)
    while True:
        strip, start, end = _claim_task(buffers)
        if strip < 0:
            return 0
        previous_done = 0
        for step in range(start, end):
            if (step - start) & (buffers.synchronization_steps - 1) == 0:
                previous_done = _synchronize(buffers, strip, step, end, previous_done)
            for direction in range(n_directions):
                edge = buffers, strip, step, direction, direction < n_crossing
                v.store(earlier, (direction, 0), _load_neighbor_labels(edge, TO_EARLIER, lanes))
                if use_labels:
                    v.store(later, (direction, 0), _load_neighbor_labels(edge, TO_LATER, lanes))
            best, choice = v.full(lanes, np.iinfo(unary.dtype).max, unary), v.full(lanes, 0, unary)
            for label in range(unary.shape[2]):
                cost = v.load(unary, (strip, step, label, 0), lanes)
                for direction in range(n_directions):
                    weight = v.load(weights, (strip, step, TO_EARLIER, direction, 0), lanes)
                    neighbor = v.load(earlier, (direction, 0), lanes)
                    cost += _compute_pair_cost(term, weight, neighbor, label, TO_EARLIER)
                    if use_labels:
                        weight = v.load(weights, (strip, step, TO_LATER, direction, 0), lanes)
                        neighbor = v.load(later, (direction, 0), lanes)
                        cost += _compute_pair_cost(term, weight, neighbor, label, TO_LATER)
                    else:
                        cost += v.load(buffers.messages, (strip, step, direction, label, 0), lanes)
                choice = v.where(cost < best, label, choice)
                best = v.minimum(cost, best)
            v.store(buffers.labels, (1 + strip, buffers.border + step, 0), choice)
            if len(out):
                _scatter_labels(buffers, strip, step, out, lanes)
        _finish_task(buffers, strip, end)


@kernel
def gather_rows(
    values: Array,
    row_length: int,
    minima: Array,
    limits: tuple[float, float],
    scale: float,
    indices: Array,
    out: Array,
    plane: int,
) -> None:
    """Quantize rows of the flat array ``values`` into the skewed layout.

    With i = ``indices[step, lane]``, ``out[step, plane + k, lane]`` becomes the floor of
    ``scale * clip(values[i * row_length + k] - minima[i], *limits)``, or 0 if i is negative. An
    empty ``minima`` counts as zeros.
    """
    n_steps, lanes = indices.shape
    for step in range(n_steps):
        for lane in range(0, lanes, _GATHER_LANES):
            rows = v.astype(v.load(indices, (step, lane), _GATHER_LANES), np.int64)
            minimum, factor = (
                v.full(_GATHER_LANES, 0, np.float64),
                v.full(_GATHER_LANES, scale, np.float64),
            )
            factor, rows = v.where(rows >= 0, factor, 0), v.maximum(rows, 0)
            if len(minima):
                minimum = v.gather(minima, rows)
            starts = rows * row_length
            for k in range(row_length):
                value = v.astype(v.gather(v.tail(values, k), starts), np.float64) - minimum
                value = v.minimum(v.maximum(value, limits[0]), limits[1]) * factor
                v.store(out, (step, plane + k, lane), v.astype(v.floor(value), out))


@kernel
def scatter_rows(values: Array, plane: int, indices: Array, out: Array) -> None:
    """Copy ``values[step, plane + k, lane]`` to ``out[indices[step, lane], k]``; skip padding."""
    for step in range(len(indices)):
        for lane in range(indices.shape[1]):
            row = v.get(indices, (step, lane))
            if row >= 0:
                for k in range(out.shape[1]):
                    v.put(out, (row, k), v.get(values, (step, plane + k, lane)))
