"""The simplex of each point, in the Numba kernel's arithmetic, so that ties break identically."""

# Triton builds tuples by unrolling loops, which mypy cannot follow.
# mypy: disable-error-code="assignment, attr-defined, var-annotated"

import math
import random
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.tensors import to_device
from fieldwise.dense.backends.torch.features import DeviceFeatures
from fieldwise.dense.backends.torch.lattice import check_corner_count
from fieldwise.dense.backends.triton.layout import (
    TILE,
    count_blocks,
    get_entry_offsets,
    get_lane_offsets,
    get_tile_shape,
)
from fieldwise.dense.model.permutohedral import compute_elevation_scales


class Simplices(NamedTuple):
    """Entries are sorted into runs, separately for each tile and corner."""

    points: Tensor
    """Shape (tiles × TILE,): the point in each lane, or -1 for padding and masked pixels."""
    weights: Tensor
    """Shape (corners, tiles × TILE): the barycentric weights of each lane."""
    axes: Tensor | None
    """The shape of ``weights``: the lattice axis that leads from each corner to the next."""
    entry_keys: Tensor
    """The vertex key of each entry that starts a run, and 0 for the others."""
    entry_lanes: Tensor


def locate_simplices(
    features: DeviceFeatures, key_steps: Array, keep_axes: bool
) -> tuple[Simplices, Tensor]:
    """Return the simplices, and a tensor that starts with ``key_steps``.

    ``key_steps`` is the int64 increment of a key along each lattice axis, then per half image.
    """
    (grid, pixels), n_images = features.point_layout, features.n_images
    tile_shape, n_corners = get_tile_shape(grid), features.dimensions + 1
    n_lanes = n_images * math.prod(map(count_blocks, grid, tile_shape, strict=True)) * TILE.value
    check_corner_count(n_lanes * n_corners)
    if features.transform is None:
        planes, n_positions = features.values.T.float().contiguous(), len(features.grid)
        scaling = np.stack([*features.extent, features.origin, features.sigmas], axis=-1)
    else:
        planes, n_positions = features.compute_planes(np.float32), 0
        scaling = np.tile([-np.inf, np.inf, 0, 1], (n_images, len(planes), 1))
    device, pixel_points = planes.device, None
    if pixels is not None:
        pixel_points = planes.new_full((math.prod(grid),), -1, dtype=torch.int32)
        points = torch.arange(len(pixels), dtype=torch.int32, device=device)
        pixel_points[to_device(pixels, device)] = points
    integers = to_device(np.concatenate([key_steps, grid[::-1]]), device)
    shape = n_corners, n_lanes
    simplices = Simplices(
        planes.new_empty(n_lanes, dtype=torch.int32),
        planes.new_empty(shape),
        planes.new_empty(shape, dtype=torch.int8) if keep_axes else None,
        planes.new_empty(shape, dtype=torch.int64),
        planes.new_empty(shape, dtype=torch.uint8),
    )
    _locate_kernel[(n_lanes // TILE.value,)](
        planes if len(planes) else None,
        to_device(scaling.astype(np.float32), device),
        integers,
        pixel_points,
        *simplices,
        features.n_points,
        features.n_points // n_images,
        tile_shape[::-1],
        n_positions,
        *_get_constants(n_corners),
        num_warps=4,
        enable_fp_fusion=False,
    )
    return simplices, integers


@cache
def _get_constants(n_corners: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """Return the elevation scales, and the increments along each axis of a 22-bit vertex hash.

    The hash orders a tile's entries. Unlike a key, it does not depend on the rest of the batch.
    """
    scales = compute_elevation_scales(n_corners - 1, np.dtype(np.float32))
    steps = [random.Random(axis).getrandbits(22) for axis in range(1, n_corners)]
    return tuple(scales.tolist()), (-sum(steps) % 2**22, *steps)


@triton.jit(do_not_specialize=["n_points", "points_per_image"])
def _locate_kernel(
    planes: tl.tensor,
    scaling: tl.tensor,
    integers: tl.tensor,
    pixel_points: tl.tensor,
    lane_points: tl.tensor,
    weights: tl.tensor,
    axes: tl.tensor,
    entry_keys: tl.tensor,
    entry_lanes: tl.tensor,
    n_points: tl.tensor,
    points_per_image: tl.tensor,
    TILE_SHAPE: tl.constexpr,
    N_POSITIONS: tl.constexpr,
    SCALES: tl.constexpr,
    HASH_STEPS: tl.constexpr,
):
    N_CORNERS: tl.constexpr = len(HASH_STEPS)
    lanes = tl.arange(0, TILE)
    image, coordinates, points = _find_pixels(integers + N_CORNERS + 1, TILE_SHAPE)
    if pixel_points is not None:
        points = tl.load(pixel_points + points, points >= 0, -1)
    inside = points >= 0
    points = tl.where(inside, points + image * points_per_image, -1)
    tl.store(lane_points + get_lane_offsets(0, lanes), points)

    elevated, suffix_sum = (), tl.zeros((TILE,), tl.float32)
    for axis in tl.static_range(N_CORNERS - 1, 0, -1):
        if axis <= N_POSITIONS:
            feature = coordinates[axis - 1].to(tl.float32)
        else:
            plane = planes + (axis - 1 - N_POSITIONS) * n_points
            feature = tl.load(plane + points, inside, 0)
        # The minimum, maximum, origin and sigma of this feature in this image.
        row = scaling + (image * (N_CORNERS - 1) + axis - 1) * 4
        feature = tl.minimum(tl.maximum(feature, tl.load(row)), tl.load(row + 1))
        scaled = tl.div_rn(feature - tl.load(row + 2), tl.load(row + 3)) * SCALES[axis - 1]
        elevated = (suffix_sum - scaled * axis,) + elevated
        suffix_sum += scaled
    bases, ranks, fractions = _round_to_simplex((suffix_sum,) + elevated)

    # Axis steps are even and this multiple of the image step is odd, so no key is 0.
    key = tl.zeros((TILE,), tl.int64) + (2 * image + 1) * tl.load(integers + N_CORNERS)
    vertex_hash, previous = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.float32)
    for axis in tl.static_range(N_CORNERS):
        key += bases[axis].to(tl.int64) * tl.load(integers + axis)
        vertex_hash += bases[axis] * HASH_STEPS[axis]
        previous = tl.where(ranks[axis] == 0, fractions[axis] - 1, previous)
    for corner in range(N_CORNERS):
        # A collision of hashes only splits a run in two. Padding sorts last.
        sort_key = tl.where(inside, vertex_hash & (2**22 - 1), 2**22)
        order = tl.sort(sort_key * TILE + lanes) & (TILE - 1)
        sorted_key = tl.gather(tl.where(inside, key, 0), order, 0)
        is_head = (lanes == 0) | (sorted_key != tl.gather(sorted_key, tl.maximum(lanes - 1, 0), 0))
        entries = get_entry_offsets(corner, lanes, N_CORNERS)
        tl.store(entry_keys + entries, tl.where(is_head, sorted_key, 0))
        tl.store(entry_lanes + entries, order.to(tl.uint8))
        fraction, next_axis = previous, tl.zeros((TILE,), tl.int32)
        for axis in tl.static_range(N_CORNERS):
            is_next = ranks[axis] == N_CORNERS - 1 - corner
            fraction = tl.where(is_next, fractions[axis], fraction)
            next_axis = tl.where(is_next, axis, next_axis)
            vertex_hash -= tl.where(is_next, HASH_STEPS[axis], 0)
        key -= tl.load(integers + next_axis)
        offsets = get_lane_offsets(corner, lanes)
        tl.store(weights + offsets, tl.where(inside, fraction - previous, 0))
        if axes is not None:
            tl.store(axes + offsets, next_axis.to(tl.int8))
        previous = fraction


@triton.jit
def _find_pixels(sizes: tl.tensor, TILE_SHAPE: tl.constexpr):
    """Return this tile's image, and its lanes' coordinates and flat pixel indices (-1 outside).

    ``sizes`` and TILE_SHAPE list the grid's axes from last to first, as the features do.
    """
    tile, lanes = tl.program_id(0), tl.arange(0, TILE)
    coordinates, pixels, stride, inside = (), 0, 1, lanes < TILE
    for axis in tl.static_range(len(TILE_SHAPE)):
        size = tl.load(sizes + axis).to(tl.int32)
        n_tiles = tl.cdiv(size, TILE_SHAPE[axis])
        coordinate = tile % n_tiles * TILE_SHAPE[axis] + lanes % TILE_SHAPE[axis]
        tile, lanes = tile // n_tiles, lanes // TILE_SHAPE[axis]
        coordinates += (coordinate,)
        inside &= coordinate < size
        pixels += coordinate * stride
        stride *= size
    return tile, coordinates, tl.where(inside, pixels, -1)


@triton.jit
def _round_to_simplex(elevated: tl.tuple):
    """Return, for each axis: corner 0's coordinate, the rank of the residual, and the residual."""
    N_CORNERS: tl.constexpr = len(elevated)
    nearest, residuals, excess = (), (), 0
    for axis in tl.static_range(N_CORNERS):
        # Adding 1.5 × 2²³ rounds a float32 to an integer, with ties to even.
        rounded = (elevated[axis] * (1 / N_CORNERS) + 12582912.0) - 12582912.0
        nearest += (rounded.to(tl.int32),)
        residuals += (elevated[axis] - rounded * N_CORNERS,)
        excess += nearest[axis]
    bases, ranks, fractions = (), (), ()
    for axis in tl.static_range(N_CORNERS):
        rank = excess
        for other in tl.static_range(N_CORNERS):
            if other < axis:
                rank += (residuals[other] >= residuals[axis]).to(tl.int32)
            elif other > axis:
                rank += (residuals[other] > residuals[axis]).to(tl.int32)
        shift = (rank < 0).to(tl.int32) - (rank >= N_CORNERS).to(tl.int32)
        bases += (nearest[axis] + shift,)
        ranks += (rank + shift * N_CORNERS,)
        fractions += ((elevated[axis] - bases[axis] * N_CORNERS) * (1 / N_CORNERS),)
    return bases, ranks, fractions
