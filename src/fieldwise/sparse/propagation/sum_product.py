"""The message along one arc, at any temperature t:

    out(b) = −t log Σ_a exp(−[cost(a) + θ(a, b)] / t)

At t = 0 it is the min-sum message of ``sparse.min_sum``, which also keeps the other sums in range.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector
from fieldwise.core.jit.vector.elementary64 import MIN_FACTOR_EXPONENT, exp, log
from fieldwise.core.memory import aligned_empty
from fieldwise.sparse.min_sum import (
    LABEL_PADDING,
    BandedTerm,
    Truncation,
    broadcast_min,
    compute_table_message,
    compute_truncated_message,
)
from fieldwise.sparse.model.tables import add_along_axis, reduce_to_axis
from fieldwise.sparse.propagation.network import (
    BAND,
    EXP_TABLE,
    FLOAT64_LANES,
    MAX_EXP_RANGE,
    TABLE,
    Network,
    fill_range,
    get_arc_nodes,
    get_row_range,
    prefetch_tables,
)

# Around loops of hard constraints messages grow without limit. Clipping keeps every bound true.
_MAX_MESSAGE = 1e150


class Scratch(NamedTuple):
    """Buffers for the computation of one message."""

    cost: Array
    """The cost of each source label, after ``LABEL_PADDING`` infinite entries."""
    mass: Array
    """exp(−cost / temperature) of each source label, after ``LABEL_PADDING`` zeros."""
    out: Array
    band: Array


def allocate_scratch(max_width: int) -> Scratch:
    rows = aligned_empty(
        (4, max_width + -max_width % FLOAT64_LANES + 2 * LABEL_PADDING), np.float64
    )
    rows[0], rows[1:] = np.inf, 0
    return Scratch(*rows)


@inline
def multiply_table(
    table: Array, start: int, mass: Array, n_rows: int, size: int, lanes: int
) -> Vector:
    """Return Σ_a mass(a) · table(a, b) for the vector of labels b at ``start``."""
    even = odd = v.full(lanes, 0.0, table)
    for a in range(0, n_rows - 1, 2):
        even = v.fma(v.load(table, start + a * size, lanes), v.get(mass, a), even)
        odd = v.fma(v.load(table, start + (a + 1) * size, lanes), v.get(mass, a + 1), odd)
    if n_rows & 1:
        last = n_rows - 1
        even = v.fma(v.load(table, start + last * size, lanes), v.get(mass, last), even)
    return even + odd


@inline
def multiply_band(
    band: Array, radius: int, mass: Array, total: float, offset: int, lanes: int
) -> Vector:
    """Return Σ_a mass(a) · term(a, b) for the vector of labels b at ``offset``.

    The term is ``band[1 + distance]`` within ``radius`` and ``band[0]`` beyond. ``total`` is Σ
    mass.
    """
    far, here = v.get(band, 0), LABEL_PADDING + offset
    mixed = v.fma(v.load(mass, here, lanes), v.get(band, 1) - far, far * total)
    for distance in range(1, radius + 1):
        both = v.load(mass, here - distance, lanes) + v.load(mass, here + distance, lanes)
        mixed = v.fma(both, v.get(band, 1 + distance) - far, mixed)
    return mixed


@inline
def _exponentiate_costs(
    scratch: Scratch, min_cost: Vector, size: int, inverse_temperature: float, lanes: int
) -> Vector:
    """Fill ``scratch.mass`` from ``scratch.cost``, and return its lane-wise sum."""
    total = v.full(lanes, 0.0, min_cost)
    for offset in range(LABEL_PADDING, LABEL_PADDING + size, lanes):
        mass = exp(
            (min_cost - v.load(scratch.cost, offset, lanes)) * inverse_temperature,
            MIN_FACTOR_EXPONENT,
        )
        v.store(scratch.mass, offset, mass)
        total += mass
    return total


@inline
def _convert_to_sum_product(
    table: Array,
    weight: float,
    n_rows: int,
    size: int,
    scratch: Scratch,
    temperature: float,
    lanes: int,
) -> None:
    """Replace the min-sum message in ``scratch.out`` by the message at ``temperature``."""
    for offset in range(0, size, lanes):
        best, total = v.load(scratch.out, offset, lanes), v.full(lanes, 0.0, table)
        for a in range(n_rows):
            cost = v.get(scratch.cost, LABEL_PADDING + a) + weight * v.load(
                table, a * size + offset, lanes
            )
            total += exp((best - cost) * (1 / temperature), MIN_FACTOR_EXPONENT)
        v.store(scratch.out, offset, best - log(total) * temperature)


@inline
def _compute_band_message(
    term: Array,
    weight: float,
    size: int,
    target_size: int,
    scratch: Scratch,
    min_cost: Vector,
    temperature: float,
) -> None:
    """Fill ``scratch.out`` with the message of a truncated term, minus ``min_cost``.

    Every source label contributes at the cap, and those within the radius add the difference.
    """
    radius, band, out = int(v.get(term, 0)), v.tail(term, 1), scratch.out
    end, capped, total = LABEL_PADDING + target_size + radius, weight * v.get(band, 0), 0.0
    if temperature:
        total = v.reduce_sum(
            _exponentiate_costs(scratch, min_cost, size, 1 / temperature, FLOAT64_LANES)
        )
    if capped < MAX_EXP_RANGE * temperature:
        fill_range(scratch.mass, LABEL_PADDING + size, end, 0.0, FLOAT64_LANES)
        for offset in range(0, radius + 2, FLOAT64_LANES):
            logits = v.load(band, offset, FLOAT64_LANES) * (-weight / temperature)
            v.store(scratch.band, offset, exp(logits, MIN_FACTOR_EXPONENT))
        for offset in range(0, target_size, FLOAT64_LANES):
            mixed = multiply_band(scratch.band, radius, scratch.mass, total, offset, FLOAT64_LANES)
            v.store(out, offset, log(mixed) * -temperature)
        return
    fill_range(scratch.cost, LABEL_PADDING + size, end, np.inf, FLOAT64_LANES)
    shape = BandedTerm(Truncation(False, radius, v.get(band, 0), 0.0), band[1 : radius + 2])
    compute_truncated_message(
        shape,
        scratch.cost,
        min_cost,
        v.full(FLOAT64_LANES, weight, out),
        out,
        target_size,
        1,
        FLOAT64_LANES,
    )
    if not temperature:
        return
    for offset in range(0, radius + 1, FLOAT64_LANES):
        logits = (v.load(band, offset + 1, FLOAT64_LANES) * weight - capped) * (1 / temperature)
        v.store(scratch.band, offset, 1.0 - exp(logits, MIN_FACTOR_EXPONENT))
    for offset in range(0, target_size, FLOAT64_LANES):
        best = v.load(out, offset, FLOAT64_LANES)
        # Summed as the min-sum message was, so that the best source has a logit of exactly 0.
        mixed = (
            exp((best - (min_cost + capped - min_cost)) * (1 / temperature), MIN_FACTOR_EXPONENT)
            * total
        )
        for shift in range(-radius, radius + 1):
            cost = v.load(scratch.cost, LABEL_PADDING + offset + shift, FLOAT64_LANES)
            cost = cost + weight * v.get(band, 1 + abs(shift)) - min_cost
            mass = exp((best - cost) * (1 / temperature), MIN_FACTOR_EXPONENT)
            mixed = v.fma(mass, v.get(scratch.band, abs(shift)), mixed)
        v.store(out, offset, best - log(mixed) * temperature)


@inline
def _compute_consistency_message(
    network: Network, arc: int, scratch: Scratch, temperature: float, lanes: int
) -> None:
    """Fill ``scratch.out`` with the message between a higher-order factor and one variable."""
    source, target = get_arc_nodes(network, arc)
    n_sources, n_targets = v.get(network.n_labels, source), v.get(network.n_labels, target)
    stride, cost = v.get(network.table_starts, arc), v.tail(scratch.cost, LABEL_PADDING)
    if source < target:  # The factor's node has the higher number.
        fill_range(scratch.out, 0, n_targets, 0.0, lanes)
        add_along_axis(cost, n_sources, stride, scratch.out, n_targets)
        return
    reduce_to_axis(cost, n_sources, n_targets, stride, scratch.out, False)
    if temperature:
        excess = v.tail(scratch.mass, LABEL_PADDING)
        for offset in range(0, n_sources, lanes):
            v.store(excess, offset, -v.load(cost, offset, lanes))
        add_along_axis(scratch.out, n_targets, stride, excess, n_sources)
        for offset in range(0, n_sources, lanes):
            v.store(
                excess,
                offset,
                exp(v.load(excess, offset, lanes) * (1 / temperature), MIN_FACTOR_EXPONENT),
            )
        reduce_to_axis(excess, n_sources, n_targets, stride, cost, True)
        for offset in range(0, n_targets, lanes):
            soft = (
                v.load(scratch.out, offset, lanes) - log(v.load(cost, offset, lanes)) * temperature
            )
            v.store(scratch.out, offset, soft)


@inline
def compute_message(
    network: Network, arc: int, scratch: Scratch, min_cost: Vector, temperature: float, lanes: int
) -> Vector:
    """Fill ``scratch.out`` with the message of ``scratch.cost``, minus the returned constant.

    ``min_cost`` has the minimum cost in every lane. Entries of forbidden labels are undefined.
    """
    source, target = get_arc_nodes(network, arc)
    size, target_size = (
        get_row_range(network.node_starts, source, lanes)[1],
        get_row_range(network.node_starts, target, lanes)[1],
    )
    n_rows = v.get(network.n_labels, source)
    method, start = v.get(network.methods, arc >> 1), v.get(network.table_starts, arc)
    if method <= EXP_TABLE:
        prefetch_tables(network, start, n_rows * target_size, lanes)
    if method == EXP_TABLE:
        _exponentiate_costs(scratch, min_cost, size, 1 / temperature, lanes)
        mass = v.tail(scratch.mass, LABEL_PADDING)
        for offset in range(0, target_size, lanes):
            mixed = multiply_table(network.tables, start + offset, mass, n_rows, target_size, lanes)
            v.store(scratch.out, offset, log(mixed) * -temperature)
        return min_cost
    weight = v.get(network.weights, arc >> 1)
    if lanes == FLOAT64_LANES and method == BAND:
        term = v.tail(network.tables, start)
        _compute_band_message(
            term,
            weight,
            size,
            target_size,
            scratch,
            v.full(FLOAT64_LANES, min_cost[0], term),
            temperature,
        )
        return min_cost
    if method == TABLE:
        # Rows past a small table's last belong to labels of infinite cost.
        table, n_rows = v.tail(network.tables, start), lanes if lanes < FLOAT64_LANES else n_rows
        weights = v.full(lanes, weight, min_cost)
        compute_table_message(
            table, 0, scratch.cost, n_rows, weights, scratch.out, target_size, 1, lanes
        )
        if temperature:
            _convert_to_sum_product(table, weight, n_rows, target_size, scratch, temperature, lanes)
    elif lanes == FLOAT64_LANES:
        _compute_consistency_message(network, arc, scratch, temperature, lanes)
    return v.full(lanes, 0.0, min_cost)


@inline
def find_allowed_minimum(out: Array, belief: Array, start: int, size: int, lanes: int) -> Vector:
    """Return the minimum of the message ``out`` over the labels whose ``belief`` is finite."""
    min_cost = v.full(lanes, _MAX_MESSAGE, out)
    for offset in range(0, size, lanes):
        allowed = v.load(belief, start + offset, lanes) < np.inf
        min_cost = v.minimum(v.where(allowed, v.load(out, offset, lanes), np.inf), min_cost)
    return broadcast_min(min_cost, lanes)


@inline
def normalize_message(message: Vector, min_cost: Vector, belief: Vector) -> Vector:
    """Return ``message - min_cost``, clipped to be finite, and 0 at forbidden labels."""
    return v.where(belief < np.inf, v.minimum(message - min_cost, _MAX_MESSAGE), 0.0)
