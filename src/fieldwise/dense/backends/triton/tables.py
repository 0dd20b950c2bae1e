"""Kernels on the tables of a lattice, which have a row for each vertex."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fieldwise.dense.backends.triton.layout import OPTIONS, count_blocks

# A pass over n axes reads 3ⁿ rows, mostly from the cache, and saves n - 1 launches and stores.
_AXES_PER_PASS = 2
_BLUR_BLOCK_SIZE = 1024
_PRODUCT_ROWS = tl.constexpr(256)


def blur_table(
    table: Tensor,
    neighbors: Tensor,
    *,
    units: Tensor | None = None,
    gains: Tensor | None = None,
    transpose: bool = False,
) -> Tensor:
    """Return the float32 blur of ``table``, times ``units`` per row and ``gains`` per column."""
    n_rows, width = table.shape
    block = _get_block_width(width)
    height = min(_BLUR_BLOCK_SIZE // block, 256)
    grid = (count_blocks(n_rows, height) * count_blocks(width, block),)
    for axes in _group_axes(len(neighbors), transpose):
        source, table = table, torch.empty_like(table, dtype=torch.float32)
        arguments = source, units, gains, table, neighbors, n_rows, axes, width, block, height
        _blur_kernel[grid](*arguments, num_warps=8, **OPTIONS)
        units = gains = None
    return table


def _get_block_width(width: int) -> int:
    return min(1 << (width - 1).bit_length(), 32)


@cache
def _group_axes(n_axes: int, transpose: bool) -> list[tuple[int, ...]]:
    axes = tuple(range(n_axes))[:: -1 if transpose else 1]
    return [axes[first : first + _AXES_PER_PASS] for first in range(0, n_axes, _AXES_PER_PASS)]


@triton.jit(do_not_specialize=["n_rows"])
def _blur_kernel(
    source: tl.tensor,
    units: tl.tensor,
    gains: tl.tensor,
    target: tl.tensor,
    neighbors: tl.tensor,
    n_rows: tl.tensor,
    AXES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
):
    N_BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows = tl.program_id(0) // N_BLOCKS * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.program_id(0) % N_BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    vertices = tl.where(rows < n_rows, rows, 0)
    values = _blur_rows(source, units, neighbors, n_rows, vertices, columns, AXES, len(AXES), WIDTH)
    if gains is not None:
        values *= tl.load(gains + columns, columns < WIDTH, 0)
    pointers = target + rows.to(tl.int64) * WIDTH + columns
    tl.store(pointers, values, (rows < n_rows) & (columns < WIDTH))


@triton.jit
def _blur_rows(
    source: tl.tensor,
    units: tl.tensor,
    neighbors: tl.tensor,
    n_rows: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    AXES: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Return ``rows`` of ``source`` after the filter (½, 1, ½) along the first DEPTH of AXES."""
    if DEPTH == 0:
        pointers = source + rows.to(tl.int64) * WIDTH + columns
        values = tl.load(pointers, (rows > 0) & (columns < WIDTH), 0).to(tl.float32)
        if units is not None:
            values *= tl.load(units + rows)
    else:
        pairs = neighbors + (AXES[DEPTH - 1] * n_rows.to(tl.int64) + rows) * 2
        for tap in tl.static_range(3):
            tap_rows = rows if tap == 0 else tl.load(pairs + tap - 1)
            blurred = _blur_rows(
                source, units, neighbors, n_rows, tap_rows, columns, AXES, DEPTH - 1, WIDTH
            )
            values = blurred if tap == 0 else values + 0.5 * blurred
    return values


def sum_row_products(table: Tensor, sums: Tensor, units: Tensor, order: Tensor) -> Tensor:
    """Return the column sums of ``table * sums * units[:, None]``, adding rows in ``order``."""
    width, n_programs = table.shape[1], count_blocks(len(order), _PRODUCT_ROWS.value)
    block, partial_sums = _get_block_width(width), table.new_empty(n_programs, width)
    _row_products_kernel[(n_programs, count_blocks(width, block))](
        table, sums, units, order, partial_sums, len(order), width, block, num_warps=8, **OPTIONS
    )
    return partial_sums.sum(0)


@triton.jit(do_not_specialize=["n_rows"])
def _row_products_kernel(
    table: tl.tensor,
    sums: tl.tensor,
    units: tl.tensor,
    order: tl.tensor,
    partial_sums: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    indices = tl.program_id(0) * _PRODUCT_ROWS + tl.arange(0, _PRODUCT_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.load(order + indices, indices < n_rows, 0)
    offsets, is_stored = rows * WIDTH + columns, columns < WIDTH
    values = tl.load(sums + offsets, is_stored, 0).to(tl.float32) * tl.load(units + rows)
    total = tl.sum(tl.load(table + offsets, is_stored, 0) * values, 0, keep_dims=True)
    tl.store(partial_sums + tl.program_id(0) * WIDTH + columns, total, is_stored)
