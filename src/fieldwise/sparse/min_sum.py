"""The min-sum message of each kind of pairwise term:

    out(b) = min over a of [cost(a) + weight · θ(a, b)] − δ,    with δ such that min out = 0.

A vector holds consecutive labels of one edge (on graphs), or one label of many edges (on grids).
The functions serve both layouts and every dtype, with these parameters:

- ``stride`` is the distance in elements between consecutive labels: 1, or ``lanes``.
- ``cost`` holds ``size`` elements between two runs of ``LABEL_PADDING`` sentinel labels, whose cost
  is too high to attain a minimum. ``cost[0]`` is therefore always the sentinel cost.
- ``min_cost`` is the minimum of ``cost`` over the labels, for the edge of each lane.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, register_overload
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector

LABEL_PADDING = 32
_BLOCK_LABELS = 16
"""The quadratic update stops dividing at this many target labels, and keeps them in registers."""


class Truncation(NamedTuple):
    """The function min(|a − b| ** power, cap), where cap = integer_cap + fractional_cap."""

    is_quadratic: bool
    radius: int
    """The largest distance that costs less than the cap."""
    integer_cap: int
    fractional_cap: float


class BandedTerm(NamedTuple):
    """A truncated term of small radius, minimized directly over the band. Potts has radius 0."""

    truncation: Truncation
    distance_costs: Any
    """The cost of each distance from 0 to the radius. The loop over a tuple is unrolled."""


class LinearTerm(NamedTuple):
    """A truncated linear term, minimized by a distance transform."""

    truncation: Truncation


class QuadraticTerm(NamedTuple):
    """A truncated quadratic term, minimized by divide and conquer."""

    truncation: Truncation


class TableTerm(NamedTuple):
    """A term that is stored as tables, in a layout that the calling kernel defines."""

    values: Array


type TruncatedTerm = BandedTerm | LinearTerm | QuadraticTerm


def build_truncated_term(
    power: int, cap: float, *, max_band_radius: int, max_unrolled_radius: int = 0
) -> TruncatedTerm:
    """Return the fastest representation of min(|a − b| ** power, cap), for a finite ``cap``."""
    max_untruncated = max(math.ceil(cap) - 1, 0)
    radius = math.isqrt(max_untruncated) if power == 2 else max_untruncated
    # The fraction is reduced slightly, so that its product with a weight never rounds up.
    truncation = Truncation(power == 2, radius, int(cap), cap % 1 * (1 - 2.0**-51))
    if radius > max_band_radius:
        return QuadraticTerm(truncation) if power == 2 else LinearTerm(truncation)
    costs = tuple(distance**power for distance in range(radius + 1))
    return BandedTerm(truncation, costs if radius <= max_unrolled_radius else np.array(costs))


@inline
def _compute_cap_cost(truncation: Truncation, weight: Vector) -> Vector:
    """Return weight · cap, rounded down for integer weights."""
    cost = weight * truncation.integer_cap
    if truncation.fractional_cap:
        cost += v.astype(v.astype(weight, np.float64) * truncation.fractional_cap, weight)
    return cost


@inline
def compute_truncated_cost(truncation: Truncation, weight: Vector, difference: Vector) -> Vector:
    """Return weight · θ(a, b), given ``difference`` = a − b."""
    distance = v.minimum(abs(difference), truncation.radius + 1)
    cost = weight * (distance * distance if truncation.is_quadratic else distance)
    return v.minimum(cost, _compute_cap_cost(truncation, weight))


def compute_truncated_message(
    term: TruncatedTerm,
    cost: Array,
    min_cost: Vector,
    weight: Vector,
    out: Array,
    size: int,
    stride: int,
    lanes: int,
) -> None:
    """Write the message of a truncated term to ``out``. As ``weight`` ≥ 0, δ is ``min_cost``."""
    raise TypeError("compute_truncated_message can only be called from a kernel.")


@register_overload(BandedTerm, compute_truncated_message)
def _compute_banded_message(
    term: BandedTerm,
    cost: Array,
    min_cost: Vector,
    weight: Vector,
    out: Array,
    size: int,
    stride: int,
    lanes: int,
) -> None:
    truncated = min_cost + _compute_cap_cost(term.truncation, weight)
    for offset in range(0, size, lanes):
        center = LABEL_PADDING * stride + offset
        best = v.minimum(v.load(cost, center, lanes), truncated)
        for distance in range(1, len(term.distance_costs)):
            below = v.load(cost, center - distance * stride, lanes)
            above = v.load(cost, center + distance * stride, lanes)
            best = v.minimum(v.minimum(below, above) + weight * term.distance_costs[distance], best)
        v.store(out, offset, best - min_cost)


@register_overload(LinearTerm, compute_truncated_message)
def _compute_linear_message(
    term: LinearTerm,
    cost: Array,
    min_cost: Vector,
    weight: Vector,
    out: Array,
    size: int,
    stride: int,
    lanes: int,
) -> None:
    """Scan the labels upward and then downward. Requires ``stride == lanes``."""
    best = cap_cost = _compute_cap_cost(term.truncation, weight)
    for offset in range(0, size, lanes):
        same_label = v.load(cost, LABEL_PADDING * lanes + offset, lanes) - min_cost
        best = v.minimum(best + weight, v.minimum(same_label, cap_cost))
        v.store(out, offset, best)
    for offset in range(size - lanes, -1, -lanes):
        best = v.minimum(best + weight, v.load(out, offset, lanes))
        v.store(out, offset, best)


@inline
def _find_best_source(
    cost: Array, weight: Vector, b: int, low: int, high: int, lanes: int
) -> tuple[Vector, Vector]:
    """Return the minimum of cost(a) + weight · (a − b)² over low ≤ a ≤ high, and its first a."""
    best, source = v.load(cost, 0, lanes), v.full(lanes, low, weight)
    square, increment = weight * (low - b) ** 2, weight * (2 * (low - b) + 1)
    for a in range(low, high + 1):
        candidate = v.load(cost, (LABEL_PADDING + a) * lanes, lanes) + square
        source = v.where(candidate < best, a, source)
        best = v.minimum(candidate, best)
        square, increment = square + increment, increment + weight * 2
    return best, source


@inline
def _minimize_block(
    cost: Array, weight: Vector, b: int, low: int, high: int, out: Array, lanes: int
) -> None:
    """Set ``out[k]`` to min of cost(a) + weight · ((a − b − k)² − k²) over low ≤ a ≤ high."""
    for k in range(_BLOCK_LABELS):
        v.store(out, k * lanes, v.load(cost, 0, lanes))
    square, slope = weight * (low - b) ** 2, weight * (2 * (low - b))
    for a in range(low, high + 1):
        candidate = v.load(cost, (LABEL_PADDING + a) * lanes, lanes) + square
        for k in range(_BLOCK_LABELS):
            v.store(out, k * lanes, v.minimum(candidate, v.load(out, k * lanes, lanes)))
            candidate -= slope
        square, slope = square + slope + weight, slope + weight * 2


@register_overload(QuadraticTerm, compute_truncated_message)
def _compute_quadratic_message(
    term: QuadraticTerm,
    cost: Array,
    min_cost: Vector,
    weight: Vector,
    out: Array,
    size: int,
    stride: int,
    lanes: int,
) -> None:
    """Divide and conquer over b, since the minimizing a is non-decreasing in b.

    Requires ``stride == lanes``, and a radius above ``LABEL_PADDING`` so that no square overflows.
    """
    n_labels, radius = size // lanes, term.truncation.radius
    truncated = min_cost + _compute_cap_cost(term.truncation, weight)
    # In every lane, the targets first ≤ b ≤ last have their best sources in low ≤ a ≤ high.
    first, last, low, high = 0, n_labels - 1, 0, n_labels - 1
    stack, depth = v.local_array(32, 3, np.int64), 0
    block = v.local_array(_BLOCK_LABELS, lanes, out)
    while True:
        while last - first >= _BLOCK_LABELS:
            b = (first + last) // 2
            best, source = _find_best_source(
                cost, weight, b, max(low, b - radius), min(high, b + radius), lanes
            )
            v.store(out, b * lanes, v.minimum(best, truncated) - min_cost)
            # An edge of weight 0 sends zeros from any source, so it must not widen the range.
            stack[depth, 0], stack[depth, 2] = last, high
            stack[depth, 1] = v.reduce_min(v.where(weight > 0, source, n_labels))
            last, high, depth = b - 1, v.reduce_max(v.where(weight > 0, source, 0)), depth + 1
        _minimize_block(
            cost, weight, first, max(low, first - radius), min(high, last + radius), block, lanes
        )
        for k in range(_BLOCK_LABELS):
            if first + k <= last:
                square = weight * k**2
                best = v.minimum(v.load(block, k * lanes, lanes), truncated - square) + square
                v.store(out, (first + k) * lanes, best - min_cost)
        if depth == 0:
            return
        first, depth = last + 2, depth - 1
        last, low, high = stack[depth, 0], stack[depth, 1], stack[depth, 2]


@inline
def minimize_over_table_rows(
    table: Array,
    entry: int,
    row_stride: int,
    cost: Array,
    n_sources: int,
    weight: Vector,
    stride: int,
    lanes: int,
) -> Vector:
    """Return a vector of the minimum over a of cost(a) + weight · table[entry + a · row_stride]."""
    best = v.load(cost, 0, lanes)
    for a in range(LABEL_PADDING, LABEL_PADDING + n_sources):
        if stride == 1:
            candidate = v.get(cost, a) + weight * v.astype(v.load(table, entry, lanes), weight)
        else:
            candidate = v.load(cost, a * lanes, lanes) + weight * v.get(table, entry)
        best = v.minimum(candidate, best)
        entry += row_stride
    return best


@inline
def compute_table_message(
    table: Array,
    start: int,
    cost: Array,
    n_sources: int,
    weight: Vector,
    out: Array,
    size: int,
    stride: int,
    lanes: int,
) -> Vector:
    """Write the message of a table to ``out`` without subtracting δ; return its lane-wise minimum.

    The table begins at ``table[start]``. It has a row for each of ``n_sources`` source labels, with
    an entry for each label of ``out``.
    """
    minimum, row_length = v.load(cost, 0, lanes), size // stride
    for offset in range(0, size, lanes):
        entry = start + offset // stride
        best = minimize_over_table_rows(
            table, entry, row_length, cost, n_sources, weight, stride, lanes
        )
        v.store(out, offset, best)
        minimum = v.minimum(best, minimum)
    return minimum


@inline
def _minimize_lane_pairs(values: Vector, distance: int, lanes: int) -> Vector:
    """Return the minimum of each lane and the one whose index differs by the bit ``distance``."""
    partners = v.lane_indices(lanes) ^ (distance % lanes)
    return v.minimum(values, v.shuffle(values, values, partners))


@inline
def broadcast_min(values: Vector, lanes: int) -> Vector:
    """Return the minimum in each of up to 16 lanes, without a transfer to scalar registers."""
    values = _minimize_lane_pairs(_minimize_lane_pairs(values, 1, lanes), 2, lanes)
    return _minimize_lane_pairs(_minimize_lane_pairs(values, 4, lanes), 8, lanes)


@inline
def subtract_in_place(values: Array, amount: Any, size: int, lanes: int) -> None:
    """Subtract ``amount`` from the first ``size`` elements of ``values``."""
    for offset in range(0, size, lanes):
        v.store(values, offset, v.load(values, offset, lanes) - amount)


@inline
def extrapolate_message(message: Vector, previous: Vector, momentum: int) -> Vector:
    """Return message + (message − previous) · momentum / 16 for integers, rounded to message."""
    change = abs(message - previous)
    step = (change >> 4) * momentum + ((change & 15) * momentum >> 4)
    return v.where(message < previous, message - step, message + step)
