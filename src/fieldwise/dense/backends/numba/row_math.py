"""Arithmetic on rows of labels: the softmax, its gradient, and products with a matrix."""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.vector import (
    Vector,
    exp,
    fma,
    full,
    get,
    load,
    log,
    reduce_max,
    reduce_sum,
    store,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import MAX_NARROW_WIDTH

_VALUES_PER_TASK = 2**17


@inline
def softmax(z: Vector) -> Vector:
    powers = exp(z - reduce_max(z))
    return powers * (np.float32(1) / reduce_sum(powers))


@inline
def log_softmax(z: Vector) -> Vector:
    shifted = z - reduce_max(z)
    return shifted - log(full(1, reduce_sum(exp(shifted)), z))[0]


@inline
def softmax_vjp(gradient: Vector, q: Vector) -> Vector:
    """Return the gradient of z, given the ``gradient`` of ``q`` = softmax(z)."""
    return q * (gradient - reduce_sum(q * gradient))


@inline
def multiply_row(left: Array, row: int, matrix: Array, column: int, lanes: int) -> Vector:
    """Return ``left[row, :len(matrix)] @ matrix[:, column : column + lanes]``."""
    start, width = row * left.shape[1], matrix.shape[1]
    product = full(lanes, 0, matrix)
    for index in range(len(matrix)):
        matrix_row = load(matrix, index * width + column, lanes)
        product = fma(get(left, start + index), matrix_row, product)
    return product


def multiply_rows(left: Array, matrix: Array, out: Array, threads: int) -> None:
    """Set the first rows of ``out``, which may be ``left``, to ``left[:, :len(matrix)] @ matrix``.

    BLAS is not used, because its summation order depends on its thread count.
    """
    lanes = static(min(matrix.shape[1], MAX_NARROW_WIDTH))
    n_rows = max(_VALUES_PER_TASK // left.shape[1], 1)

    def multiply_task(start: int) -> None:
        rows = left[start : start + n_rows]
        # A row of several lane groups is read again after its first group is written.
        rows = rows.copy() if left is out and lanes < matrix.shape[1] else rows
        _multiply(rows, matrix, out[start:], lanes)

    parallel_map(multiply_task, range(0, len(left), n_rows), threads)


@kernel
def _multiply(left: Array, matrix: Array, out: Array, lanes: int) -> None:
    width = matrix.shape[1]
    for row in range(len(left)):
        for group in range(0, width, lanes):
            column = min(group, width - lanes)
            store(out, row * width + column, multiply_row(left, row, matrix, column, lanes))
