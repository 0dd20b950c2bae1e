"""How kernels divide points and labels among programs and threads.

A program takes a *tile* of 256 neighboring pixels. A *lane* is a pixel's index in its tile, and an
*entry* is one corner of one lane's simplex. A *run* is consecutive entries that share a vertex.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

TILE = tl.constexpr(256)
# The splat divides a tile's entries into CHUNKS ranges, and loads UNROLL of each at a time.
CHUNKS, UNROLL = tl.constexpr(32), tl.constexpr(8)
# Triton warns at each compilation that leaves this option unset.
OPTIONS = {"enable_fp_fusion": True}


class RowLayout(NamedTuple):
    """Rows of ``n_labels`` values are stored ``width`` apart, so that loads are vectorized.

    A program processes ``height`` rows of ``block`` columns at a time, with ``n_warps`` warps.
    """

    n_labels: tl.constexpr
    width: tl.constexpr
    block: tl.constexpr
    height: tl.constexpr
    n_warps: tl.constexpr

    @property
    def options(self) -> dict[str, int]:
        """The launch options of a kernel that takes this layout."""
        return {"num_warps": self.n_warps.value, **OPTIONS}


@cache
def get_row_layout(n_labels: int) -> RowLayout:
    """Return the layout that gives each thread four adjacent labels."""
    width = 2 if n_labels <= 2 else count_blocks(n_labels, 4) * 4
    block = 1 << (width - 1).bit_length()
    n_warps = min(count_blocks(block, 4), 8)
    height = max(min(128 * n_warps // block, 32), 1)
    return RowLayout(*map(tl.constexpr, (n_labels, width, block, height, n_warps)))


def count_blocks(size: int, block_size: int) -> int:
    return -(-size // block_size)


def pad_rows(rows: Tensor) -> Tensor:
    """Return ``rows`` with the stride of its ``RowLayout``: itself if it has it, or else a copy."""
    width = get_row_layout(rows.shape[1]).width.value
    if rows.stride() == (width, 1) and not rows.storage_offset():
        return rows
    return pad(rows, (0, width - rows.shape[1])).contiguous()[:, : rows.shape[1]]


@cache
def get_tile_shape(grid: tuple[int, ...]) -> tuple[int, ...]:
    """Return the most nearly cubic shape of TILE pixels that ``grid`` fills."""
    shape = [1] * len(grid)
    for _ in range(TILE.value.bit_length() - 1):
        axis = min(range(len(grid)), key=lambda i: (shape[i] >= grid[i], shape[i], -i))
        shape[axis] *= 2
    return tuple(shape)


@triton.jit
def get_lane_offsets(corner: tl.tensor, lanes: tl.tensor):
    """Return offsets in an array of shape (corners, tiles, TILE), for this program's tile."""
    return (corner * tl.num_programs(0) + tl.program_id(0)) * TILE + lanes


@triton.jit
def get_entry_offsets(corner: tl.tensor, ranks: tl.tensor, N_CORNERS: tl.constexpr):
    """Return the offsets of a tile's sorted entries. Chunks interleave, so that loads coalesce."""
    group = (corner * TILE + ranks) // UNROLL
    offsets = (group % N_CORNERS * CHUNKS + group // N_CORNERS) * UNROLL + ranks % UNROLL
    return tl.program_id(0) * (N_CORNERS * TILE) + offsets
