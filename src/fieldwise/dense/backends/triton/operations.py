"""The product of a banded matrix along one axis, which blurs and upsamples scores and images."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fieldwise.dense.backends.torch.operations import TorchOperations
from fieldwise.dense.backends.triton.layout import OPTIONS, count_blocks

_BLOCK = tl.constexpr(512)


class TritonOperations(TorchOperations):
    def _multiply_slabs(
        self,
        slabs: Tensor,
        indices: Tensor,
        weights: Tensor,
        addend: Tensor | None,
        addend_scale: float,
        out: Tensor,
    ) -> None:
        (n_slabs, size, row_size), (n_matrices, n_rows, n_taps) = slabs.shape, indices.shape
        if slabs.dtype != torch.float32 or (max(size, n_rows) * row_size + _BLOCK.value) >> 31:
            super()._multiply_slabs(slabs, indices, weights, addend, addend_scale, out)
            return
        addend = None if addend is None else addend.contiguous()
        sizes = size, row_size, n_rows, n_taps, n_slabs // n_matrices
        _multiply_kernel[(n_slabs * count_blocks(n_rows * row_size, _BLOCK.value),)](
            slabs, indices, weights, addend, float(addend_scale), out, *sizes, **OPTIONS
        )


@triton.jit(do_not_specialize=["size", "row_size", "n_rows", "n_taps", "slabs_per_matrix"])
def _multiply_kernel(
    slabs: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor,
    addend_scale: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    row_size: tl.tensor,
    n_rows: tl.tensor,
    n_taps: tl.tensor,
    slabs_per_matrix: tl.tensor,
):
    n_blocks = tl.cdiv(n_rows * row_size, _BLOCK)
    slab = tl.program_id(0) // n_blocks
    offsets = tl.program_id(0) % n_blocks * _BLOCK + tl.arange(0, _BLOCK)
    mask, rows = offsets < n_rows * row_size, tl.minimum(offsets // row_size, n_rows - 1)
    sources = slabs + slab.to(tl.int64) * size * row_size + offsets % row_size
    entries = ((slab // slabs_per_matrix).to(tl.int64) * n_rows + rows) * n_taps
    targets, total = (
        slab.to(tl.int64) * n_rows * row_size + offsets,
        tl.zeros((_BLOCK,), tl.float32),
    )
    for tap in tl.range(n_taps):
        values = tl.load(sources + tl.load(indices + entries + tap).to(tl.int32) * row_size)
        total += tl.load(weights + entries + tap) * values
    if addend is not None:
        total += addend_scale * tl.load(addend + targets, mask)
    tl.store(out + targets, total, mask)
