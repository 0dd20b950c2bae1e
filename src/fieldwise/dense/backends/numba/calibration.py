"""A scale and a bias for each label, applied to log-probabilities, and their gradients."""

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel, static
from fieldwise.core.jit.vector import (
    astype,
    exp,
    fma,
    full,
    load,
    local_array,
    maximum,
    reduce_sum,
    store,
    where,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    get_row_width,
    load_row,
    pad_labels,
    split_into_strips,
    store_block,
)
from fieldwise.dense.backends.numba.row_math import log_softmax
from fieldwise.dense.model.scores import MIN_LOG_PROBABILITY


def calibrate(rows: Array, scale: ArrayLike, bias: ArrayLike, threads: int) -> None:
    """Turn point rows of logits into scale × log-probability + bias, in place."""
    arguments = rows, *_pad_parameters(rows, scale, bias)
    width, strips = static(get_row_width(rows.shape[1])), split_into_strips(len(rows) - 1)
    parallel_map(lambda strip: _calibrate(*arguments, *strip, width), strips, threads)


def compute_calibration_gradients(
    rows: Array, gradient: Array, scale: ArrayLike, bias: ArrayLike, threads: int
) -> tuple[Array, Array]:
    """Given calibrated ``rows`` and their ``gradient``, return those of the scales and biases.

    ``gradient`` becomes that of the logits before calibration.
    """
    arguments = rows, gradient, *_pad_parameters(rows, scale, bias)
    width, strips = static(get_row_width(rows.shape[1])), split_into_strips(len(rows) - 1)
    sums = np.zeros((len(strips), 2, width))
    parallel_map(
        lambda k: _calibrate_vjp(*arguments, sums[k], *strips[k], width), range(len(sums)), threads
    )
    grad_scale, grad_bias = sums.sum(axis=0)[:, : rows.shape[1]]
    return grad_scale, grad_bias


def _pad_parameters(rows: Array, scale: ArrayLike, bias: ArrayLike) -> tuple[Array, Array]:
    scales, biases = (np.broadcast_to(values, rows.shape[1]) for values in (scale, bias))
    return pad_labels(scales, rows.dtype, fill=1), pad_labels(biases, rows.dtype)


@kernel
def _calibrate(rows: Array, scale: Array, bias: Array, first: int, stop: int, width: int) -> None:
    values = local_array(BLOCK_SIZE, width, rows)
    for block in range(first, stop):
        for lane in range(BLOCK_SIZE):
            logs = log_softmax(load_row(rows, block * BLOCK_SIZE + lane, width, -np.inf))
            z = maximum(fma(logs, load(scale, 0, width), load(bias, 0, width)), MIN_LOG_PROBABILITY)
            store(values, lane * width, where(logs == -np.inf, logs, z))
        store_block(rows, block, values, width)


@kernel
def _calibrate_vjp(
    rows: Array,
    gradient: Array,
    scale: Array,
    bias: Array,
    sums: Array,
    first: int,
    stop: int,
    width: int,
) -> None:
    values = local_array(BLOCK_SIZE, width, rows)
    scales, biases = load(scale, 0, width), load(bias, 0, width)
    for block in range(first, stop):
        grad_scale = grad_bias = full(width, 0, rows)
        for lane in range(BLOCK_SIZE):
            point = block * BLOCK_SIZE + lane
            logs = (load_row(rows, point, width, -np.inf) - biases) * (1 / scales)
            grad_z = load_row(gradient, point, width, 0)
            grad_scale = fma(grad_z, where(logs == -np.inf, 0, logs), grad_scale)
            grad_bias += grad_z
            grad_logs = grad_z * scales
            store(values, lane * width, grad_logs - exp(logs) * reduce_sum(grad_logs))
        store_block(gradient, block, values, width)
        store(sums, 0, load(sums, 0, width) + astype(grad_scale, sums))
        store(sums, width, load(sums, width, width) + astype(grad_bias, sums))
