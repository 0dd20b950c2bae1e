"""The array operations of preprocessing, each in one pass over a tensor."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fieldwise.core.tensors import convert_like
from fieldwise.dense.model.operations import ArrayOperations, BandedMatrix


class TorchOperations(ArrayOperations):
    """Also takes a stack of banded matrices: one for each index of the values' first axis."""

    def compute_softmax(self, rows: Any) -> Any:
        return rows.softmax(1)

    def multiply_axis(
        self,
        values: Any,
        matrix: BandedMatrix,
        axis: int,
        *,
        addend: Any = None,
        addend_scale: float = 1.0,
        out: Any = None,
    ) -> Any:
        if not isinstance(values, Tensor):
            return super().multiply_axis(
                values, matrix, axis, addend=addend, addend_scale=addend_scale, out=out
            )
        indices, weights = (
            convert_like(array.reshape(-1, *array.shape[-2:]), values) for array in matrix
        )
        before, size, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
        slabs = values.contiguous().view(math.prod(before), size, math.prod(after))
        out = values.new_empty(*before, indices.shape[1], *after) if out is None else out
        self._multiply_slabs(slabs, indices, weights, addend, addend_scale, out)
        return out

    def _multiply_slabs(
        self,
        slabs: Tensor,
        indices: Tensor,
        weights: Tensor,
        addend: Tensor | None,
        addend_scale: float,
        out: Tensor,
    ) -> None:
        """Multiply the middle axis of ``slabs``. Consecutive slabs share each of the matrices."""
        n_matrices, _, n_taps = indices.shape
        first_rows = torch.arange(len(slabs), device=slabs.device) * slabs.shape[1]
        bags = first_rows.view(n_matrices, -1, 1, 1) + indices[:, None]
        bag_weights = weights[:, None].expand_as(bags).reshape(-1, n_taps)
        product = embedding_bag(
            bags.view(-1, n_taps), slabs.flatten(0, 1), mode="sum", per_sample_weights=bag_weights
        ).view_as(out)
        out.copy_(product if addend is None else product.add_(addend, alpha=addend_scale))
