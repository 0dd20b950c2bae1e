"""Numba kernels for the array operations of estimation and preprocessing."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array, as_read_only
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.vector import fma, full, get, load, local_array, store
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    allocate_point_rows,
    get_row_width,
    load_row,
    store_block,
)
from fieldwise.dense.backends.numba.row_math import softmax
from fieldwise.dense.model.operations import ArrayOperations, BandedMatrix

_LANES, _WIDE_LANES = 16, 64
_TILE_COLUMNS, _MIN_TILED_TAPS = 512, 16
_MIN_VALUES_PER_THREAD = 2**17


class _BandedProduct(NamedTuple):
    """``out = addend_scale * addend + matrix @ source``, along the middle axis of ``source``."""

    source: Array
    indices: Array
    weights: Array
    addend: Array
    """Flat, like ``out``. It is omitted if empty."""
    addend_scale: float
    out: Array


class NumbaOperations(ArrayOperations):
    """The operations on NumPy arrays. The results do not depend on ``threads``."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def allocate_like(self, rows: Array) -> Array:
        allocated = allocate_point_rows(len(rows) - 1, rows.shape[1], rows.dtype)
        allocated[-BLOCK_SIZE - 1 :] = 0
        return allocated

    def compute_argmax(self, logits: Array) -> Array:
        rows = as_read_only(np.ascontiguousarray(logits).reshape(-1, logits.shape[-1]))
        labels = np.empty(len(rows), np.int16)
        if rows.shape[1] == 2:
            np.greater(rows[:, 1], rows[:, 0], out=labels, casting="unsafe")
        else:
            self._run(lambda *span: _find_argmax(rows, labels, *span), len(rows), rows.size)
        return labels.reshape(logits.shape[:-1])

    def compute_softmax(self, rows: Array) -> Array:
        out, width = self.allocate_like(rows), static(get_row_width(rows.shape[1]))
        n_blocks = len(rows) // BLOCK_SIZE
        self._run(
            lambda first, stop: _compute_softmax(rows, out, first, stop, width), n_blocks, rows.size
        )
        return out

    def multiply_axis(
        self,
        values: Array,
        matrix: BandedMatrix,
        axis: int,
        *,
        addend: Array | None = None,
        addend_scale: float = 1.0,
        out: Array | None = None,
    ) -> Array:
        n_rows, n_outer = len(matrix.indices), math.prod(values.shape[:axis])
        if out is None:
            out = np.empty((*values.shape[:axis], n_rows, *values.shape[axis + 1 :]), values.dtype)
        source = np.ascontiguousarray(values).reshape(n_outer, values.shape[axis], -1)
        product = _BandedProduct(
            as_read_only(source),
            np.ascontiguousarray(matrix.indices),
            np.ascontiguousarray(matrix.weights, values.dtype),
            as_read_only(np.empty(0, values.dtype) if addend is None else addend.ravel()),
            values.dtype.type(addend_scale),
            out.reshape(-1, copy=False),
        )
        n_products = out.size * matrix.indices.shape[1]
        self._run(lambda *span: _multiply_banded(product, *span), n_outer * n_rows, n_products)
        return out

    def _run(self, function: Callable[..., Any], n_items: int, n_values: int) -> None:
        """Call ``function(first, stop)`` on ranges that cover ``n_items``, one for each thread."""
        n_tasks = min(self._threads, n_values // _MIN_VALUES_PER_THREAD + 1)
        bounds = [n_items * index // n_tasks for index in range(n_tasks + 1)]
        parallel_map(lambda span: function(*span), itertools.pairwise(bounds), n_tasks)


@kernel
def _find_argmax(rows: Array, labels: Array, first: int, stop: int) -> None:
    for point in range(first, stop):
        row = rows[point]
        maximum, argmax = row[0], 0
        for label, value in enumerate(row):
            if value > maximum:
                maximum, argmax = value, label
        labels[point] = argmax


@kernel
def _compute_softmax(rows: Array, out: Array, first: int, stop: int, width: int) -> None:
    values = local_array(BLOCK_SIZE, width, rows)
    for block in range(first, stop):
        for lane in range(BLOCK_SIZE):
            row = load_row(rows, block * BLOCK_SIZE + lane, width, -np.inf)
            store(values, lane * width, softmax(row))
        store_block(out, block, values, width)


@inline
def _multiply_lanes(
    product: _BandedProduct, offsets: tuple[int, int, int], column: int, lanes: int
) -> None:
    """Compute ``lanes`` columns of one output row.

    ``offsets`` holds the start of its rows in ``source``, of its taps, and of itself in ``out``.
    """
    (base, taps, target), length = offsets, product.source.shape[2]
    total = full(lanes, 0, product.out)
    if product.addend.size:
        total = load(product.addend, target + column, lanes) * product.addend_scale
    for tap in range(taps, taps + product.indices.shape[1]):
        operand = load(product.source, base + get(product.indices, tap) * length + column, lanes)
        total = fma(operand, get(product.weights, tap), total)
    store(product.out, target + column, total)


@kernel
def _multiply_banded(product: _BandedProduct, first: int, stop: int) -> None:
    """Compute a range of output rows. Every lane count rounds alike, so the range has no effect."""
    _, size, length = product.source.shape
    n_rows, n_taps = product.indices.shape
    # Consecutive rows share most taps, which stay in cache if only a tile of columns is read.
    tile_length = _TILE_COLUMNS if n_taps >= _MIN_TILED_TAPS else length
    for tile in range(0, length, tile_length):
        outer, row = divmod(first, n_rows)
        for target in range(first * length, stop * length, length):
            base, taps = outer * size * length, row * n_taps
            last_source = base + get(product.indices, taps + n_taps - 1) * length
            # A vector may extend into the next row, which overwrites it, unless that is an addend.
            can_overrun = (
                product.addend.size == 0
                and length <= tile_length
                and target + length + _LANES <= stop * length
                and last_source + length + _LANES <= product.source.size
            )
            column, tile_stop = tile, min(tile + tile_length, length)
            while column + _WIDE_LANES <= tile_stop:
                _multiply_lanes(product, (base, taps, target), column, _WIDE_LANES)
                column += _WIDE_LANES
            while column + (1 if can_overrun else _LANES) <= tile_stop:
                _multiply_lanes(product, (base, taps, target), column, _LANES)
                column += _LANES
            for single_column in range(column, tile_stop):
                _multiply_lanes(product, (base, taps, target), single_column, 1)
            row += 1
            if row == n_rows:
                outer, row = outer + 1, 0
