"""Splatting, from points to vertices, and slicing, from vertices to points."""

from typing import NamedTuple

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit.vector import (
    Vector,
    fma,
    full,
    gather,
    get,
    load,
    local_array,
    prefetch,
    put,
    store,
)
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, load_columns, store_block

_PREFETCH_DISTANCE = 6
_BLOCKS_PER_CLEAR = 4


class Stencil(NamedTuple):
    """The vertices of each point's simplex, and their weights. Padding points have weight 0."""

    corners: Array
    """Row indices into a vertex table, shape (n_blocks, n_corners, BLOCK_SIZE)."""
    weights: Array
    """The barycentric weights times the normalization, in the shape of ``corners``."""
    row_starts: Array
    """Shape (n_blocks + 1,). No block before b touches the rows from ``row_starts[b]`` on."""
    order: Array
    """For each block of the stencil, the index of its block in the point rows."""
    corner_tuple: tuple[int, ...]
    """A tuple of length n_corners. Its length is a compile-time constant, so loops unroll."""


@inline
def slice_point(
    stencil: Stencil, table: Array, index: tuple[int, int], width: int, column: int, lanes: int
) -> Vector:
    """Interpolate ``lanes`` columns of ``table`` at the point whose (block, lane) is ``index``."""
    n_corners = len(stencil.corner_tuple)
    start = index[0] * n_corners * BLOCK_SIZE + index[1]
    row = load(table, get(stencil.corners, start) * width + column, lanes)
    total = get(stencil.weights, start) * row
    for corner in range(1, n_corners):
        offset = start + corner * BLOCK_SIZE
        row = load(table, get(stencil.corners, offset) * width + column, lanes)
        total = fma(get(stencil.weights, offset), row, total)
    return total


@inline
def splat_point(
    stencil: Stencil,
    table: Array,
    index: tuple[int, int],
    values: Vector,
    width: int,
    column: int,
    lanes: int,
) -> None:
    """Add ``values`` to ``lanes`` columns of each vertex of the point at (block, lane)."""
    n_corners = len(stencil.corner_tuple)
    for corner in range(n_corners):
        offset = (index[0] * n_corners + corner) * BLOCK_SIZE + index[1]
        start = get(stencil.corners, offset) * width + column
        store(table, start, fma(get(stencil.weights, offset), values, load(table, start, lanes)))


@inline
def slice_scalars(stencil: Stencil, table: Array, block: int) -> Vector:
    """Interpolate a table of width 1 at the points of ``block``, with a lane for each point."""
    n_corners = len(stencil.corner_tuple)
    total = full(BLOCK_SIZE, 0, table)
    for corner in range(n_corners):
        offset = (block * n_corners + corner) * BLOCK_SIZE
        values = gather(table, load(stencil.corners, offset, BLOCK_SIZE))
        total = fma(load(stencil.weights, offset, BLOCK_SIZE), values, total)
    return total


@inline
def add_corner_values(corners: Array, values: Array, table: Array, n_corners: int) -> None:
    """Add one block's ``values``, shape (n_corners, BLOCK_SIZE), to a table of width 1."""
    # Adjacent points share vertices. Taking a point's corners together separates dependent sums.
    for lane in range(BLOCK_SIZE):
        for corner in range(n_corners):
            row = get(corners, corner * BLOCK_SIZE + lane)
            put(table, row, get(table, row) + get(values, corner * BLOCK_SIZE + lane))


@inline
def clear_new_rows(
    stencil: Stencil, table: Array, block: int, first: int, stop: int, lanes: int
) -> None:
    """Zero the rows of ``table`` just before their first splat, which saves a pass over memory."""
    if (block - first) % _BLOCKS_PER_CLEAR == 0:
        first_row = get(stencil.row_starts, block)
        stop_row = get(stencil.row_starts, min(block + _BLOCKS_PER_CLEAR, stop))
        for offset in range(first_row * table.shape[1], stop_row * table.shape[1], lanes):
            store(table, offset, full(lanes, 0, table))


@inline
def prefetch_stencil(stencil: Stencil, block: int) -> None:
    n_corners = len(stencil.corner_tuple)
    for corner in range(n_corners):
        offset = ((block + _PREFETCH_DISTANCE) * n_corners + corner) * BLOCK_SIZE
        prefetch(stencil.corners, offset)
        prefetch(stencil.weights, offset)


@kernel
def splat_strip(
    stencil: Stencil, rows: Array, table: Array, first: int, stop: int, lanes: int
) -> None:
    """Set the strip's rows of ``table`` to the splat of the point rows ``rows``."""
    n_labels, width = rows.shape[1], table.shape[1]
    for block in range(first, stop):
        prefetch_stencil(stencil, block)
        clear_new_rows(stencil, table, block, first, stop, lanes)
        for lane in range(BLOCK_SIZE):
            point = get(stencil.order, block) * BLOCK_SIZE + lane
            for column in range(0, n_labels, lanes):
                values = load_columns(rows, point, column, lanes, 0)
                splat_point(stencil, table, (block, lane), values, width, column, lanes)


@kernel
def slice_strip(
    stencil: Stencil, table: Array, rows: Array, first: int, stop: int, width: int
) -> None:
    """Set the strip's point rows in ``rows`` to the slice of ``table``."""
    values = local_array(BLOCK_SIZE, width, table)
    for block in range(first, stop):
        prefetch_stencil(stencil, block)
        for lane in range(BLOCK_SIZE):
            store(values, lane * width, slice_point(stencil, table, (block, lane), width, 0, width))
        store_block(rows, stencil.order[block], values, width)
