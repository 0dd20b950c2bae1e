"""Finding the enclosing simplex of each point in a block (Adams, Baek and Davis 2010).

The arithmetic is unfused and in the order of the original code. On a tie, rounding decides which
vertices of weight 0 exist, and those vertices take part in the blur. Scratch arrays have the shape
(n_corners, BLOCK_SIZE).
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.arena import allocate_buffer
from fieldwise.core.checks import Array
from fieldwise.core.jit import inline
from fieldwise.core.jit.vector import (
    Vector,
    astype,
    full,
    get,
    lane_indices,
    load,
    local_array,
    rint,
    store,
    where,
)
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, count_blocks
from fieldwise.dense.backends.numba.features import FeatureKernelArguments, compute_block_features
from fieldwise.dense.backends.numba.lattice.hash_table import has_short_keys


class Simplices(NamedTuple):
    """The simplex of each point, in arrays of shape (n_blocks, n_corners, BLOCK_SIZE)."""

    corners: Array
    weights: Array
    axes: Array
    """The axis from each corner to the next. It has no blocks unless it was requested."""


def allocate_simplices(n_points: int, n_corners: int, *, keep_axes: bool) -> Simplices:
    shape = count_blocks(n_points), n_corners, BLOCK_SIZE
    return Simplices(
        allocate_buffer(shape, np.uint32),
        allocate_buffer(shape, np.float32),
        np.empty((shape[0] if keep_axes else 0, *shape[1:]), np.uint8),
    )


@inline
def locate_block(
    arguments: FeatureKernelArguments,
    scales: Array,
    steps: Array,
    block: int,
    out: Simplices,
    keys: Array,
    n_corners: int,
    n_words: int,
) -> None:
    """Fill the weights and axes of ``block`` in ``out``, and the ``keys`` of its corners.

    ``keys`` has the shape (n_corners, n_words, BLOCK_SIZE). Padding points get weight 0.
    """
    features = local_array(n_corners, BLOCK_SIZE, scales)
    elevated = local_array(n_corners, BLOCK_SIZE, scales)
    base = local_array(n_corners, BLOCK_SIZE, scales)
    ranks = local_array(n_corners, BLOCK_SIZE, scales)
    point_block, weights = get(arguments.order, block), out.weights[block]
    compute_block_features(arguments, point_block, features)
    _elevate_features(features, scales, elevated, n_corners)
    _find_base_corner(elevated, base, ranks, n_corners)
    _compute_weights(elevated, base, ranks, weights, n_corners)
    _compute_keys(base, ranks, steps, keys, n_corners, n_words)
    if len(out.axes):
        _find_corner_axes(ranks, out.axes[block], n_corners)
    n_valid = arguments.n_points - point_block * BLOCK_SIZE
    if n_valid < BLOCK_SIZE:
        for start in range(0, n_corners * BLOCK_SIZE, BLOCK_SIZE):
            is_valid = lane_indices(BLOCK_SIZE) < n_valid
            store(weights, start, where(is_valid, load(weights, start, BLOCK_SIZE), 0))


@inline
def _elevate_features(features: Array, scales: Array, elevated: Array, n_corners: int) -> None:
    """Embed d features in the hyperplane of d + 1 coordinates that sum to zero."""
    partial_sum = full(BLOCK_SIZE, 0, elevated)
    for axis in range(n_corners - 1, 0, -1):
        scaled = load(features, (axis - 1) * BLOCK_SIZE, BLOCK_SIZE) * get(scales, axis - 1)
        store(elevated, axis * BLOCK_SIZE, partial_sum - scaled * axis)
        partial_sum += scaled
    store(elevated, 0, partial_sum)


@inline
def _find_base_corner(elevated: Array, base: Array, ranks: Array, n_corners: int) -> None:
    """Find corner 0, as steps along each axis, and rank the axes by the point's offset from it."""
    step_sum = full(BLOCK_SIZE, 0, elevated)
    offsets = local_array(n_corners, BLOCK_SIZE, elevated)
    for axis in range(n_corners):
        coordinate = load(elevated, axis * BLOCK_SIZE, BLOCK_SIZE)
        nearest = rint(coordinate * (1 / n_corners))
        store(base, axis * BLOCK_SIZE, nearest)
        store(offsets, axis * BLOCK_SIZE, coordinate - nearest * n_corners)
        step_sum += nearest
    for axis in range(n_corners):
        offset, count = load(offsets, axis * BLOCK_SIZE, BLOCK_SIZE), full(BLOCK_SIZE, 0, np.int32)
        for other_axis in range(n_corners):
            other = load(offsets, other_axis * BLOCK_SIZE, BLOCK_SIZE)
            count += astype(other >= offset if other_axis < axis else other > offset, np.int32)
        rank = step_sum + astype(count, step_sum)
        # If rounding has left the hyperplane, the axes that were rounded furthest step back.
        step = astype(rank < 0, rank) - astype(rank >= n_corners, rank)
        store(ranks, axis * BLOCK_SIZE, rank + step * n_corners)
        store(base, axis * BLOCK_SIZE, load(base, axis * BLOCK_SIZE, BLOCK_SIZE) + step)


@inline
def _compute_weights(
    elevated: Array, base: Array, ranks: Array, weights: Array, n_corners: int
) -> None:
    """Compute barycentric weights: the differences between consecutive sorted offsets."""
    offsets = local_array(n_corners, BLOCK_SIZE, elevated)
    for start in range(0, n_corners * BLOCK_SIZE, BLOCK_SIZE):
        corner_coordinate = load(base, start, BLOCK_SIZE) * n_corners
        store(offsets, start, load(elevated, start, BLOCK_SIZE) - corner_coordinate)
    smallest = previous = full(BLOCK_SIZE, 0, elevated)
    for corner in range(n_corners):
        offset = load(offsets, 0, BLOCK_SIZE)
        for axis in range(1, n_corners):
            axis_offset = load(offsets, axis * BLOCK_SIZE, BLOCK_SIZE)
            offset = where(_is_corner_axis(ranks, corner, axis, n_corners), axis_offset, offset)
        offset *= 1 / n_corners
        if corner:
            store(weights, corner * BLOCK_SIZE, astype(offset - previous, weights))
        else:
            smallest = offset
        previous = offset
    store(weights, 0, astype(smallest + (1 - previous), weights))


@inline
def _compute_keys(
    base: Array, ranks: Array, steps: Array, keys: Array, n_corners: int, n_words: int
) -> None:
    for word in range(n_words):
        key = full(BLOCK_SIZE, 0, keys)
        for axis in range(n_corners):
            count = _convert_counts(load(base, axis * BLOCK_SIZE, BLOCK_SIZE), keys)
            key += count * get(steps, axis * n_words + word)
        for corner in range(n_corners):
            store(keys, (corner * n_words + word) * BLOCK_SIZE, key)
            for axis in range(n_corners if corner < n_corners - 1 else 0):
                step = full(BLOCK_SIZE, get(steps, axis * n_words + word), keys)
                key -= where(_is_corner_axis(ranks, corner, axis, n_corners), step, 0)


@inline
def _convert_counts(counts: Vector, keys: Array) -> Vector:
    """Convert integral floats to the dtype of ``keys``, wrapping negative ones around."""
    if has_short_keys(keys):
        return astype(astype(counts, np.int32), keys)
    return astype(astype(counts, np.int64), keys)


@inline
def _find_corner_axes(ranks: Array, axes: Array, n_corners: int) -> None:
    """Store the axis along which each corner steps back to the next."""
    for corner in range(n_corners):
        corner_axis = full(BLOCK_SIZE, 0, axes)
        for axis in range(n_corners):
            corner_axis = where(_is_corner_axis(ranks, corner, axis, n_corners), axis, corner_axis)
        store(axes, corner * BLOCK_SIZE, corner_axis)


@inline
def _is_corner_axis(ranks: Array, corner: int, axis: int, n_corners: int) -> Vector:
    """Return for each point whether ``corner`` steps back to the next corner along ``axis``."""
    return load(ranks, axis * BLOCK_SIZE, BLOCK_SIZE) == n_corners - 1 - corner
