"""The kernels that compute the features of each point."""

import functools
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array, as_read_only
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit.vector import (
    Vector,
    astype,
    floor,
    fma,
    full,
    gather,
    lane_indices,
    load,
    minimum,
    store,
)
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, compute_block_order, count_blocks
from fieldwise.dense.model.features import Features


class FeatureKernelArguments(NamedTuple):
    """The fields of ``Features`` as a kernel takes them. An empty array replaces None."""

    n_points: int
    order: Array
    pixels: Array
    sizes: Array
    values: Array
    origin: Array
    sigmas: Array
    transform: Array


@inline
def _accumulate_input(
    arguments: FeatureKernelArguments, index: int, raw: Vector, out: Array
) -> None:
    """Scale input ``index`` of a block, and store it or add its transform to the rows ``out``."""
    scaled = (astype(raw, out) - arguments.origin[index]) / arguments.sigmas[index]
    if arguments.transform.size == 0:
        store(out, index * BLOCK_SIZE, scaled)
    for row in range(len(arguments.transform)):
        partial_sum = load(out, row * BLOCK_SIZE, BLOCK_SIZE) if index else full(BLOCK_SIZE, 0, out)
        store(out, row * BLOCK_SIZE, fma(scaled, arguments.transform[row, index], partial_sum))


@inline
def compute_block_features(arguments: FeatureKernelArguments, block: int, out: Array) -> None:
    """Fill a row of ``out`` for each feature. Lanes past the end repeat the last point."""
    first = block * BLOCK_SIZE
    lanes = minimum(lane_indices(BLOCK_SIZE), arguments.n_points - 1 - first)
    if arguments.pixels.size:
        remainder = astype(gather(arguments.pixels[first:], lanes), np.float64)
    else:
        remainder = astype(lanes, np.float64) + first
    for axis, size in enumerate(arguments.sizes):
        # Adding a half keeps the quotient away from integers, so rounding cannot matter.
        quotient = floor((remainder + 0.5) * (1 / size))
        _accumulate_input(arguments, axis, remainder - quotient * size, out)
        remainder = quotient
    channels = arguments.values.shape[1]
    for channel in range(channels):
        column = gather(arguments.values[first:], lanes * channels + channel)
        _accumulate_input(arguments, len(arguments.sizes) + channel, column, out)


@kernel
def _fill_planes(arguments: FeatureKernelArguments, planes: Array, scratch: Array) -> None:
    for block in range(planes.shape[1] // BLOCK_SIZE):
        compute_block_features(arguments, block, scratch)
        for row in range(len(planes)):
            store(planes, (row, block * BLOCK_SIZE), load(scratch, row * BLOCK_SIZE, BLOCK_SIZE))


@functools.lru_cache(maxsize=1)
def get_grid_order(grid: tuple[int, ...]) -> Array:
    """Return the block order of an unmasked grid, which all terms of a model share."""
    return compute_block_order(grid, None)


def build_kernel_arguments(features: Features, dtype: type | None = None) -> FeatureKernelArguments:
    values = features.values
    if dtype is None:
        dtype = features.precision
        if values.dtype == np.float64:
            values = values.astype(dtype, copy=False)
    grid, pixels = features.point_layout
    return FeatureKernelArguments(
        features.n_points,
        get_grid_order(grid) if pixels is None else compute_block_order(grid, pixels),
        np.empty(0, np.int64) if features.pixels is None else features.pixels,
        np.array(features.grid[::-1], np.float64),
        as_read_only(values),
        features.origin.astype(dtype),
        features.sigmas.astype(dtype),
        np.array(
            np.empty((0, 0)) if features.transform is None else features.transform, dtype, order="C"
        ),
    )


def compute_planes(features: Features, dtype: type = np.float64) -> Array:
    """Return the features of every point, shape (dimensions, n_points)."""
    planes: Array = np.empty(
        (features.dimensions, count_blocks(features.n_points) * BLOCK_SIZE), dtype
    )
    _fill_planes(
        build_kernel_arguments(features, dtype),
        planes,
        np.empty((features.dimensions, BLOCK_SIZE), dtype),
    )
    return planes[:, : features.n_points]
