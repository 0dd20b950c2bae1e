"""Kernels that check and calibrate scores in one pass each. ``torch.scores`` is their reference."""

import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.tensors import sum_columns
from fieldwise.dense.backends.torch.scores import upload_label_vectors
from fieldwise.dense.backends.triton.layout import OPTIONS, count_blocks
from fieldwise.dense.model import scores as score_model

_BLOCK_SIZE = 2048
_UNDERFLOW_GAP = tl.constexpr(score_model.UNDERFLOW_GAP)
_PROBABILITY_SLACK = tl.constexpr(score_model.PROBABILITY_SLACK)
_MIN_LOG_PROBABILITY = tl.constexpr(score_model.MIN_LOG_PROBABILITY)
_INFINITY = tl.constexpr(float("inf"))


def _compute_launch_config(n_rows: int, n_labels: int) -> tuple[tuple[int], tuple[int, int, int]]:
    """Return the launch grid, and the kernels' constants N_LABELS, BLOCK and HEIGHT."""
    block = 1 << (n_labels - 1).bit_length()
    height = max(_BLOCK_SIZE // block, 1)
    return (count_blocks(n_rows, height),), (n_labels, block, height)


@triton.jit
def _get_block(
    n_rows: tl.tensor, N_LABELS: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr
):
    """Return this program's rows and columns, and which of their elements exist."""
    rows = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    return rows, columns, (rows < n_rows) & (columns < N_LABELS)


def read_scores(scores: Tensor, probability_floor: float | None) -> tuple[Tensor, Tensor]:
    """Return rows of logits, with zeros in invalid rows, and which rows are invalid.

    ``scores`` has shape (images, pixels, labels), and any strides. It holds probabilities if there
    is a ``probability_floor``, and otherwise logits.
    """
    n_images, n_pixels, n_labels = scores.shape
    logits = scores.new_empty(n_images * n_pixels, n_labels, dtype=torch.float32)
    is_invalid = scores.new_empty(len(logits), dtype=torch.bool)
    grid, constants = _compute_launch_config(*logits.shape)
    sizes = *scores.stride(), n_pixels, len(logits)
    _read_kernel[grid](scores, logits, is_invalid, *sizes, probability_floor, *constants, **OPTIONS)
    return logits, is_invalid


@triton.jit(do_not_specialize=["image_stride", "n_pixels", "n_rows"])
def _read_kernel(
    scores: tl.tensor,
    logits: tl.tensor,
    is_invalid: tl.tensor,
    image_stride: tl.tensor,
    pixel_stride: tl.tensor,
    label_stride: tl.tensor,
    n_pixels: tl.tensor,
    n_rows: tl.tensor,
    floor: tl.tensor,
    N_LABELS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
):
    rows, columns, mask = _get_block(n_rows, N_LABELS, BLOCK, HEIGHT)
    images = (rows.to(tl.int32) // n_pixels).to(tl.int64)
    offsets = images * image_stride + (rows - images * n_pixels) * pixel_stride
    values = tl.load(scores + offsets + columns.to(tl.int64) * label_stride, mask, 0).to(tl.float32)
    if floor is not None:
        in_range = (values >= -_PROBABILITY_SLACK) & (values <= 1 + _PROBABILITY_SLACK)
        invalid = tl.min(in_range.to(tl.int32), 1, keep_dims=True) == 0
        values = tl.log(tl.maximum(values, floor))
    else:
        values = tl.where(mask, values, -_INFINITY)
        maxima = tl.max(values, 1, keep_dims=True)
        has_nan = tl.max((values != values).to(tl.int32), 1, keep_dims=True) > 0
        invalid = has_nan | (maxima == -_INFINITY)
        values = tl.where(values == maxima, 0, values - maxima)
        values = tl.where(values == -_INFINITY, -_UNDERFLOW_GAP, values)
    tl.store(logits + rows * N_LABELS + columns, tl.where(invalid, 0, values), mask)
    tl.store(is_invalid + rows, invalid, rows < n_rows)


def calibrate_logits(rows: Tensor, scale: ArrayLike, bias: ArrayLike) -> Tensor:
    """Return ``scale * log_softmax(rows) + bias``, for contiguous float32 ``rows``."""
    result, (grid, constants) = torch.empty_like(rows), _compute_launch_config(*rows.shape)
    vectors = upload_label_vectors(rows, scale, bias)
    _calibrate_kernel[grid](rows, vectors, result, len(rows), *constants, **OPTIONS)
    return result


@triton.jit(do_not_specialize=["n_rows"])
def _calibrate_kernel(
    logits: tl.tensor,
    vectors: tl.tensor,
    result: tl.tensor,
    n_rows: tl.tensor,
    N_LABELS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
):
    rows, columns, mask = _get_block(n_rows, N_LABELS, BLOCK, HEIGHT)
    logs = tl.where(
        columns < N_LABELS, tl.load(logits + rows * N_LABELS + columns, mask, 0), -_INFINITY
    )
    logs -= tl.max(logs, 1, keep_dims=True)
    logs -= tl.log(tl.sum(tl.exp(logs), 1, keep_dims=True))
    scale = tl.load(vectors + columns, columns < N_LABELS, 1)
    bias = tl.load(vectors + N_LABELS + columns, columns < N_LABELS, 0)
    calibrated = tl.maximum(scale * logs + bias, _MIN_LOG_PROBABILITY)
    tl.store(
        result + rows * N_LABELS + columns, tl.where(logs == -_INFINITY, logs, calibrated), mask
    )


def compute_calibration_gradients(
    rows: Tensor, gradient: Tensor, scale: ArrayLike, bias: ArrayLike
) -> tuple[Array, Array]:
    """Return the gradients of ``scale`` and ``bias``, and overwrite ``gradient`` with the input's.

    ``rows`` is the result of ``calibrate_logits``, and ``gradient`` is contiguous.
    """
    grid, constants = _compute_launch_config(*rows.shape)
    vectors, partial_sums = (
        upload_label_vectors(rows, scale, bias),
        rows.new_empty(*grid, 2 * rows.shape[1]),
    )
    _calibration_gradient_kernel[grid](
        rows, vectors, gradient, partial_sums, len(rows), *constants, **OPTIONS
    )
    grad_scale, grad_bias = sum_columns(partial_sums).reshape(2, -1)
    return grad_scale, grad_bias


@triton.jit(do_not_specialize=["n_rows"])
def _calibration_gradient_kernel(
    calibrated: tl.tensor,
    vectors: tl.tensor,
    gradients: tl.tensor,
    partial_sums: tl.tensor,
    n_rows: tl.tensor,
    N_LABELS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
):
    rows, columns, mask = _get_block(n_rows, N_LABELS, BLOCK, HEIGHT)
    offsets, is_label = rows * N_LABELS + columns, columns < N_LABELS
    scale = tl.load(vectors + columns, is_label, 1)
    bias = tl.load(vectors + N_LABELS + columns, is_label, 0)
    logs = (tl.load(calibrated + offsets, mask, -_INFINITY) - bias) / scale
    gradient = tl.load(gradients + offsets, mask, 0)
    sums = partial_sums + tl.program_id(0).to(tl.int64) * 2 * N_LABELS + columns
    products = tl.where(logs == -_INFINITY, 0, logs) * gradient
    tl.store(sums, tl.sum(products, 0, keep_dims=True), is_label)
    tl.store(sums + N_LABELS, tl.sum(gradient, 0, keep_dims=True), is_label)
    gradient *= scale
    gradient -= tl.exp(logs) * tl.sum(gradient, 1, keep_dims=True)
    # Every thread must have loaded its elements before any is overwritten.
    tl.debug_barrier()
    tl.store(gradients + offsets, gradient, mask)
