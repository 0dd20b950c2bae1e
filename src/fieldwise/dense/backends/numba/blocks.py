"""The data layout of dense kernels: points in blocks and strips, labels in padded rows.

A block is the unit of vector code, and a strip of blocks is the unit of work of one thread.
"""

import functools
import itertools
import math

import numpy as np

from fieldwise.core.arena import allocate_buffer
from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, static
from fieldwise.core.jit.vector import Vector, get, lane_indices, load, prefetch, put, store, where

BLOCK_SIZE = 16
"""The number of points that a kernel processes at once."""
FLOATS_PER_CACHE_LINE = 16
MAX_NARROW_WIDTH = 64
"""A row up to this width is one vector. Wider rows share kernels that loop over lane groups."""
GROUP_LANES = 16

# The strip count doubles at each of these point counts. More strips can use more threads, but a
# vertex near the boundary of two strips is stored once for each.
_STRIP_DOUBLING_SIZES = (2**13, 2**16, 2**19, 2**21, 2**23)
_TILE_WIDTH, _TILE_HEIGHT, _TILE_DEPTH = 64, 32, 8


def count_blocks(n_points: int) -> int:
    return -(-n_points // BLOCK_SIZE)


@functools.lru_cache(maxsize=64)
def split_into_strips(n_points: int) -> tuple[tuple[int, int], ...]:
    """Return the range of blocks ``(first, stop)`` of each strip.

    The strips depend only on ``n_points``, so the summation order is the same on any thread count.
    """
    n_strips = 2 ** sum(n_points >= size for size in _STRIP_DOUBLING_SIZES)
    n_blocks = count_blocks(n_points)
    return tuple(itertools.pairwise(n_blocks * k // n_strips for k in range(n_strips + 1)))


def compute_block_order(grid: tuple[int, ...], pixels: Array | None) -> Array:
    """Return the block indices sorted by tile, so that a vertex is reused while it is in cache.

    Stencils are stored in this order, and point rows in raster order. The last block, which may be
    partly empty, stays last. In two dimensions, each strip is a contiguous range of pixels.
    """
    starts = np.arange(0, math.prod(grid), BLOCK_SIZE) if pixels is None else pixels[::BLOCK_SIZE]
    tiles, remainder, n_tiles = np.zeros_like(starts), starts, 1
    sides = [_TILE_WIDTH] + [_TILE_HEIGHT if len(grid) == 2 else _TILE_DEPTH] * (len(grid) - 1)
    for size, side in zip(grid[::-1], sides, strict=True):
        quotient = remainder // size
        tiles += (remainder - quotient * size) // side * n_tiles
        remainder, n_tiles = quotient, n_tiles * (size // side + 1)
    if len(grid) == 2:
        strips = split_into_strips(math.prod(grid) if pixels is None else len(pixels))
        for index, (first, stop) in enumerate(strips):
            tiles[first:stop] += index * n_tiles
        n_tiles *= len(strips)
    tiles[-1:] = n_tiles
    return tiles.astype(np.min_scalar_type(n_tiles)).argsort(kind="stable").astype(np.int64)


def get_row_width(n_labels: int) -> int:
    """Return ``n_labels`` rounded up to the width of a row in a vertex table."""
    if n_labels <= 8:
        return max(2, 1 << (n_labels - 1).bit_length())
    step = 4 if n_labels <= 20 else 8 if n_labels <= 64 else 16 if n_labels <= 256 else 64
    return -(-n_labels // step) * step


def get_vector_lanes(width: int) -> int:
    """Return the compile-time lane count with which a kernel loops over rows of ``width``."""
    return static(width if width <= MAX_NARROW_WIDTH else GROUP_LANES)


def pad_labels(values: Array, dtype: np.dtype, fill: float = 0) -> Array:
    """Return ``values`` with its last axis, of labels, padded with ``fill`` to the row width."""
    rows = np.full((*values.shape[:-1], get_row_width(values.shape[-1])), fill, dtype)
    rows[..., : values.shape[-1]] = values
    return rows


def allocate_point_rows(n_points: int, n_labels: int, dtype: np.dtype) -> Array:
    """Allocate point rows: ``n_labels`` values for each point, without padding between points.

    Rows of zeros follow the last point, so that kernels can load whole blocks and whole vectors.
    """
    rows = allocate_buffer((count_blocks(n_points) * BLOCK_SIZE + 1, n_labels), dtype)
    rows[n_points:] = 0
    return rows


@inline
def load_row(rows: Array, point: int, width: int, padding: float | np.floating) -> Vector:
    """Load one point's row, with ``padding`` in the lanes past its labels."""
    return load_columns(rows, point, 0, width, padding)


@inline
def load_columns(
    rows: Array, point: int, column: int, lanes: int, padding: float | np.floating
) -> Vector:
    """Load ``lanes`` values of one point's row from ``column`` on, padded past its labels."""
    n_labels = rows.shape[1]
    values = load(rows, point * n_labels + column, lanes)
    return where(lane_indices(lanes) < n_labels - column, values, padding)


@inline
def prefetch_lanes(array: Array, start: int, lanes: int) -> None:
    for lane in range(0, lanes, FLOATS_PER_CACHE_LINE):
        prefetch(array, start + lane)


@inline
def prefetch_row(table: Array, row: int, width: int) -> None:
    prefetch_lanes(table, row * width, width)


@inline
def store_block(rows: Array, block: int, values: Array, width: int) -> None:
    """Copy a block of ``values``, whose rows are padded to ``width``, into point rows."""
    n_labels = rows.shape[1]
    start, last = block * BLOCK_SIZE * n_labels, BLOCK_SIZE - 1
    # Each row's padding is overwritten by the next row, but must not spill into the next block.
    for lane in range(last):
        store(rows, start + lane * n_labels, load(values, lane * width, width))
    for label in range(n_labels):
        put(rows, start + last * n_labels + label, get(values, last * width + label))
