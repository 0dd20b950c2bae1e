"""The degree of each point, its normalized weights, and the fixed-point unit of each vertex."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fieldwise.dense.backends.triton.hash_table import Vertices
from fieldwise.dense.backends.triton.layout import (
    OPTIONS,
    TILE,
    UNROLL,
    get_entry_offsets,
    get_lane_offsets,
)
from fieldwise.dense.backends.triton.simplices import Simplices
from fieldwise.dense.backends.triton.tables import blur_table

_MASS_UNITS = tl.constexpr(2.0**32)


class Incidence(NamedTuple):
    """The vertices of each lane and entry, which do not depend on the normalization."""

    lane_rows: Tensor
    entry_points: Tensor
    entry_rows: Tensor
    """Positive where a run or a chunk ends, and otherwise negated."""
    entry_counts: Tensor
    """The number of entries of each vertex."""
    masses: Tensor
    """The blurred splat of ones, times 2³²."""


class Weights(NamedTuple):
    """The barycentric weights times ``factors``, which is ``gain × degree ** -power``."""

    degree: Tensor
    factors: Tensor
    lane_weights: Tensor
    entry_weights: Tensor
    """Divided by the ``units`` of each entry's row."""
    units: Tensor
    """For each row, the value of 1 in its fixed-point sums."""


def compute_incidence(simplices: Simplices, vertices: Vertices) -> Incidence:
    slots, n_rows = vertices.entry_slots, len(vertices.row_keys)
    sums = slots.new_zeros(n_rows, 1, dtype=torch.int64)
    lane_rows, entry_points, entry_rows = (torch.empty_like(slots) for _ in range(3))
    incidence = Incidence(lane_rows, entry_points, entry_rows, slots.new_zeros(n_rows), sums)
    _sum_runs_kernel[(slots.shape[1] // TILE.value, len(slots))](
        simplices.points,
        simplices.weights,
        simplices.entry_lanes,
        slots,
        vertices.slot_rows,
        incidence,
        len(slots),
        num_warps=4,
        **OPTIONS,
    )
    return incidence._replace(masses=blur_table(sums, vertices.neighbors))


def get_masses(incidence: Incidence) -> Tensor:
    return incidence.masses / _MASS_UNITS.value


@triton.jit
def _extend_run(
    row: tl.tensor,
    mass: tl.tensor,
    length: tl.tensor,
    next_row: tl.tensor,
    next_mass: tl.tensor,
    next_length: tl.tensor,
):
    """Combine two elements of a segmented sum, in which a nonzero row starts a segment."""
    continues = next_row == 0
    mass, length = tl.where(continues, mass, 0), tl.where(continues, length, 0)
    return tl.where(continues, row, next_row), mass + next_mass, length + next_length


@triton.jit
def _sum_runs_kernel(
    lane_points: tl.tensor,
    lane_weights: tl.tensor,
    entry_lanes: tl.tensor,
    entry_slots: tl.tensor,
    slot_rows: tl.tensor,
    incidence: Incidence,
    N_CORNERS: tl.constexpr,
):
    """Give every entry the row of its run, and add up the weights and entries of each vertex."""
    corner, ranks = tl.program_id(1), tl.arange(0, TILE)
    entries = get_entry_offsets(corner, ranks, N_CORNERS)
    slots, lanes = tl.load(entry_slots + entries), tl.load(entry_lanes + entries).to(tl.int32)
    next_entries = get_entry_offsets(corner, ranks + 1, N_CORNERS)
    is_tail = tl.load(entry_slots + next_entries, ranks < TILE - 1, 0) >= 0
    offsets = get_lane_offsets(corner, lanes)
    rows, weights = tl.load(slot_rows + slots, slots >= 0, 0), tl.load(lane_weights + offsets)
    ones = tl.full((TILE,), 1, tl.int32)
    rows, mass, length = tl.associative_scan((rows, weights, ones), 0, _extend_run)
    tl.atomic_add(incidence.masses + rows, (mass * _MASS_UNITS).to(tl.int64), is_tail, "relaxed")
    tl.atomic_add(incidence.entry_counts + rows, length, is_tail, "relaxed")
    ends_chunk = (corner * TILE + ranks + 1) % (N_CORNERS * UNROLL) == 0
    tl.store(incidence.entry_rows + entries, tl.where(is_tail | ends_chunk, rows, -rows))
    tl.store(incidence.entry_points + entries, tl.load(lane_points + get_lane_offsets(0, lanes)))
    tl.store(incidence.lane_rows + offsets, rows)


def normalize_weights(
    simplices: Simplices, incidence: Incidence, power: float, gains: Tensor | None
) -> Weights:
    """Return the weights for one ``power`` (0, ½ or 1). ``gains`` has a factor for each image."""
    barycentric, (n_corners, n_lanes) = simplices.weights, simplices.weights.shape
    weights = Weights(
        barycentric.new_empty(n_lanes, 1),
        barycentric.new_empty(n_lanes, 1),
        torch.empty_like(barycentric),
        torch.empty_like(barycentric),
        barycentric.new_zeros(len(incidence.masses)),
    )
    n_tiles = n_lanes // TILE.value
    _normalize_kernel[(n_tiles,)](
        barycentric,
        simplices.entry_lanes,
        incidence,
        gains,
        weights,
        n_tiles if gains is None else n_tiles // len(gains),
        n_corners,
        power,
        num_warps=8,
        **OPTIONS,
    )
    return weights


@triton.jit
def _invert_power(values: tl.tensor, POWER: tl.constexpr):
    return tl.rsqrt(values) if POWER == 0.5 else 1 / values if POWER == 1 else values * 0 + 1


@triton.jit(do_not_specialize=["tiles_per_image"])
def _normalize_kernel(
    barycentric: tl.tensor,
    entry_lanes: tl.tensor,
    incidence: Incidence,
    gains: tl.tensor,
    result: Weights,
    tiles_per_image: tl.tensor,
    N_CORNERS: tl.constexpr,
    POWER: tl.constexpr,
):
    lanes, degree = tl.arange(0, TILE), tl.zeros((TILE,), tl.float32)
    gain = 1.0 if gains is None else tl.load(gains + tl.program_id(0) // tiles_per_image)
    for corner in tl.static_range(N_CORNERS):
        offsets = get_lane_offsets(corner, lanes)
        mass = tl.load(incidence.masses + tl.load(incidence.lane_rows + offsets))
        degree += tl.load(barycentric + offsets) * mass
    degree = tl.where(degree > 0, degree / _MASS_UNITS, 1)
    factors = _invert_power(degree, POWER)
    tl.store(result.degree + get_lane_offsets(0, lanes), degree)
    tl.store(result.factors + get_lane_offsets(0, lanes), factors * gain)
    for corner in tl.static_range(N_CORNERS):
        offsets = get_lane_offsets(corner, lanes)
        entries = get_entry_offsets(corner, lanes, N_CORNERS)
        weights = tl.load(barycentric + offsets) * factors
        signed_rows = tl.load(incidence.entry_rows + entries)
        rows, order = tl.abs(signed_rows), tl.load(entry_lanes + entries).to(tl.int32)
        # A degree is at least weight × mass, and at least 1 / N_CORNERS. So no normalized weight
        # exceeds `bound`, and no sum of values in [-1, 1] exceeds 2³⁰ units.
        mass = tl.load(incidence.masses + rows) / _MASS_UNITS
        bound = _invert_power(tl.maximum(mass, 1 / N_CORNERS), POWER)
        units = tl.load(incidence.entry_counts + rows) * bound * 2.0**-30
        tl.store(result.entry_weights + entries, tl.gather(weights, order, 0) / units)
        tl.store(result.lane_weights + offsets, weights * gain)
        tl.store(result.units + rows, units * gain, signed_rows > 0)
