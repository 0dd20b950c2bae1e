"""Transfers between the rows of points and the tables of vertices, a tile for each program."""

# Triton builds tuples by unrolling loops, which mypy cannot follow.
# mypy: disable-error-code="assignment, attr-defined, var-annotated"

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fieldwise.dense.backends.triton.layout import (
    CHUNKS,
    TILE,
    UNROLL,
    RowLayout,
    get_lane_offsets,
    get_row_layout,
    pad_rows,
)

# Triton 3.6 and later versions lay atomics out differently. In each, one form needs no barriers.
_SPLITS_ATOMICS = tl.constexpr(not triton.__version__.startswith("3.6."))


class Splat(NamedTuple):
    """The sorted entries of one lattice, and the int32 table ``sums`` to which they add."""

    points: Tensor
    rows: Tensor
    """Positive where a run or a chunk ends, and otherwise negated."""
    weights: Tensor
    """Divided by the fixed-point unit of the entry's row."""
    sums: Tensor
    n_corners: tl.constexpr


class Slice(NamedTuple):
    """The corners of each lane in one lattice, and the ``table`` that they interpolate."""

    rows: Tensor
    weights: Tensor
    table: Tensor
    n_corners: tl.constexpr


def splat_rows(splats: Sequence[Splat], rows: Tensor, bound: Tensor, n_tiles: int) -> None:
    """Add ``rows / bound`` to each of ``splats``. No magnitude may exceed the scalar ``bound``."""
    layout = get_row_layout(rows.shape[1])
    _splat_kernel[(n_tiles,)](tuple(splats), pad_rows(rows), bound, layout, **layout.options)


@triton.jit
def _splat_kernel(splats: tl.tuple, values: tl.tensor, bound: tl.tensor, layout: RowLayout):
    for term in tl.static_range(len(splats)):
        splat_tile(splats[term], values, 1 / tl.load(bound), layout)


@triton.jit
def splat_tile(splat: Splat, values: tl.tensor, gain: tl.tensor, layout: RowLayout):
    """Sum each run of this tile in float32, in a fixed order, then add it in fixed point."""
    WIDTH: tl.constexpr = layout.width
    BLOCK: tl.constexpr = min(layout.block, 32)
    N_PARTS: tl.constexpr = 2 if _SPLITS_ATOMICS and BLOCK > 2 else 1
    first_entry = tl.program_id(0) * splat.n_corners * TILE
    for first_column in range(0, WIDTH, BLOCK):
        columns = first_column + tl.arange(0, BLOCK)[None, :]
        pairs = first_column // 2 + N_PARTS * tl.arange(0, BLOCK // 2 // N_PARTS)[None, :]
        # Starting from ½ makes the floor round to nearest.
        total = tl.full((CHUNKS, BLOCK), 0.5, tl.float32)
        for group in range(splat.n_corners):
            entries = first_entry + group * TILE + tl.arange(0, CHUNKS)[:, None] * UNROLL
            # The compiler moves no load above an atomic, so all loads come first.
            loaded = ()
            for step in tl.static_range(UNROLL):
                points = tl.load(splat.points + entries + step)
                pointers = values + points.to(tl.int64) * WIDTH + columns
                value = tl.load(pointers, (points >= 0) & (columns < WIDTH), 0)
                weight = tl.load(splat.weights + entries + step) * gain
                loaded += ((value, weight, tl.load(splat.rows + entries + step)),)
            for step in tl.static_range(UNROLL):
                value, weight, rows = loaded[step]
                total += weight * value
                # One int64 atomic adds two columns. A borrow changes the high one by one unit.
                low, high = tl.split(tl.floor(total).to(tl.int32).reshape(CHUNKS, BLOCK // 2, 2))
                packed = (high.to(tl.int64) << 32) + low
                parts = (packed,)
                if N_PARTS == 2:
                    parts = tl.split(packed.reshape(CHUNKS, BLOCK // 4, 2))
                targets = (splat.sums + rows.to(tl.int64) * WIDTH).to(tl.pointer_type(tl.int64))
                mask = (rows > 0) & (pairs < WIDTH // 2)
                for part in tl.static_range(N_PARTS):
                    tl.atomic_add(targets + pairs + part, parts[part], mask, sem="relaxed")
                total = tl.where(rows > 0, 0.5, total)


def slice_table(source: Slice, lane_points: Tensor, n_points: int, n_labels: int) -> Tensor:
    """Return the first ``n_labels`` columns of ``source.table``, interpolated at each point."""
    layout, result = get_row_layout(n_labels), source.table.new_empty(n_points, n_labels)
    _slice_kernel[(len(lane_points) // TILE.value,)](
        source, lane_points, result, layout, **layout.options
    )
    return result


@triton.jit
def _slice_kernel(source: Slice, lane_points: tl.tensor, result: tl.tensor, layout: RowLayout):
    columns = tl.arange(0, layout.block)[None, :]
    for first_lane in range(0, TILE, layout.height):
        lanes = first_lane + tl.arange(0, layout.height)[:, None]
        points = tl.load(lane_points + get_lane_offsets(0, lanes)).to(tl.int64)
        values = slice_lanes(source, lanes, columns, layout)
        mask = (points >= 0) & (columns < layout.n_labels)
        tl.store(result + points * layout.n_labels + columns, values, mask)


@triton.jit
def slice_lanes(source: Slice, lanes: tl.tensor, columns: tl.tensor, layout: RowLayout):
    """Return ``columns`` of ``source.table``, interpolated at ``lanes`` of this program's tile."""
    total = tl.zeros((layout.height, layout.block), tl.float32)
    for corner in tl.static_range(source.n_corners):
        offsets = get_lane_offsets(corner, lanes)
        pointers = source.table + tl.load(source.rows + offsets).to(tl.int64) * layout.width
        total += tl.load(source.weights + offsets) * tl.load(
            pointers + columns, columns < layout.width, 0
        )
    return total


def add_corner_products(target: Slice, lane_points: Tensor, rows: Tensor) -> None:
    """Add to ``target.weights`` the gradient of ⟨rows, slice of target⟩ with respect to them."""
    layout = get_row_layout(rows.shape[1])
    _corner_products_kernel[(len(lane_points) // TILE.value,)](
        target, lane_points, pad_rows(rows), layout, **layout.options
    )


@triton.jit
def _corner_products_kernel(
    target: Slice, lane_points: tl.tensor, values: tl.tensor, layout: RowLayout
):
    columns = tl.arange(0, layout.block)[None, :]
    is_stored = columns < layout.width
    for first_lane in range(0, TILE, layout.height):
        lanes = first_lane + tl.arange(0, layout.height)[:, None]
        points = tl.load(lane_points + get_lane_offsets(0, lanes)).to(tl.int64)
        value = tl.load(values + points * layout.width + columns, (points >= 0) & is_stored, 0)
        products = ()
        for corner in tl.static_range(target.n_corners):
            rows = tl.load(target.rows + get_lane_offsets(corner, lanes)).to(tl.int64)
            vertex = tl.load(target.table + rows * layout.width + columns, is_stored, 0)
            products += (tl.sum(value * vertex, 1, keep_dims=True),)
        for corner in tl.static_range(target.n_corners):
            # Each address has one writer, so this is deterministic. It saves a load and a barrier.
            pointers = target.weights + get_lane_offsets(corner, lanes)
            tl.atomic_add(pointers, products[corner], sem="relaxed")
