"""Ragged rows of costs in one flat array: the unary costs of a model, or its tables."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector
from fieldwise.core.memory import require_memory

MAX_COST = 1e100
"""The limit on a finite cost's magnitude, below which no sum or product overflows float64."""

TAIL_PADDING = 16
"""Rows are accessed in vectors of this many lanes, so arrays end in as many spare entries."""

_MAX_EXACT_FLOAT32 = 2**24
_MAX_SHORT_ROW_LENGTH = 6
_MIN_COMPACT_SIZE = 2**14


class Costs(NamedTuple):
    """Rows of costs of any lengths, with summary statistics."""

    values: Array
    starts: Array
    """Row k is ``values[starts[k] : starts[k + 1]]``."""
    minima: Array
    """The minimum of each row."""
    cost_range: float
    """The maximum, over all rows, of a finite cost minus its row's minimum."""
    is_integral: bool
    """Whether every finite cost is an integer."""
    has_infinite_cost: bool
    """Whether any cost is infinite."""


def compute_row_starts(lengths: Array) -> Array:
    """Return the ``len(lengths) + 1`` offsets of consecutive rows of these lengths."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=starts[1:], dtype=np.int64)
    return starts


def compute_uniform_starts(n_rows: int, length: int) -> Array:
    """Return the ``n_rows + 1`` offsets of consecutive rows of equal ``length``."""
    return np.arange(0, (n_rows + 1) * length, length, dtype=np.int64)


def concatenate_ranges(range_starts: Array, lengths: Array) -> Array:
    """Concatenate ``arange(start, start + length)`` for each start and length."""
    starts = compute_row_starts(lengths)
    return np.repeat(range_starts - starts[:-1], lengths) + np.arange(starts[-1])


def copy_costs(
    array: Array, starts: Array, describe_row: Callable[[int], str], compact: bool = False
) -> Costs:
    """Copy ``array`` into validated ``Costs`` whose rows begin at ``starts``.

    ``describe_row`` names a row in error messages. With ``compact``, a large array is stored as
    float32 if that changes no value.
    """
    use_float32 = (
        compact
        and array.size > _MIN_COMPACT_SIZE
        and (array.dtype.kind != "f" or array.itemsize <= 4)
    )
    for dtype in (np.float32, np.float64) if use_float32 else (np.float64,):
        n_bytes = np.dtype(dtype).itemsize * array.size + 8 * len(starts)
        require_memory(n_bytes, f"Copying {array.size:,} costs", "Use fewer labels or factors.")
        values = np.empty(array.size + TAIL_PADDING, dtype)
        values[: array.size].reshape(array.shape)[...] = array
        values[array.size :] = 0
        minima = np.empty(len(starts) - 1)
        # A vector for each short row would be mostly empty, so these are scanned as one long row.
        has_short_rows = 0 < array.size <= _MAX_SHORT_ROW_LENGTH * len(minima)
        rows = (starts[[0, -1]], minima[:1]) if has_short_rows else (starts, minima)
        max_magnitude, cost_range, is_integral, has_infinite_cost = _scan_costs(values, *rows)
        if has_short_rows:
            cost_range = _scan_short_rows(values, starts, minima)
        if array.dtype.kind == "f" or max_magnitude < _MAX_EXACT_FLOAT32:
            break
    if max_magnitude > MAX_COST:
        index = int(np.argmin(is_valid_cost(values)))
        row = int(np.searchsorted(starts, index, side="right")) - 1
        raise build_cost_error(describe_row(row), values[index])
    return Costs(values, starts, minima, cost_range, is_integral, has_infinite_cost)


def find_infinite_rows(costs: Costs) -> Array:
    """Return a boolean for each row: true if the row contains an infinite cost."""
    return np.maximum.reduceat(costs.values[: costs.starts[-1]], costs.starts[:-1]) == math.inf


def is_valid_cost(values: Array) -> Array:
    return (np.abs(values) <= np.float64(MAX_COST)) | (values == math.inf)


def build_cost_error(location: str, value: float) -> FieldwiseError:
    return FieldwiseError(
        f"{location} holds {value}. A cost must lie within ±{MAX_COST:g}, or be inf to forbid."
    )


@inline
def _load_row_segment(values: Array, start: int, end: int, padding: Any) -> Vector:
    inside = v.lane_indices(TAIL_PADDING) < min(end - start, TAIL_PADDING)
    return v.where(inside, v.load(values, start, TAIL_PADDING), padding)


@kernel
def _scan_costs(values: Array, starts: Array, minima: Array) -> tuple[float, float, bool, bool]:
    """Fill ``minima``, and return the maximum finite magnitude and the statistics of ``Costs``.

    The magnitude is inf if any cost is NaN or -inf.
    """
    max_magnitude = cost_range = v.full(TAIL_PADDING, 0, values)
    fractional = forbidden = invalid = max_magnitude > 0
    for row in range(len(minima)):
        first, end = v.get(starts, row), v.get(starts, row + 1)
        row_min, row_max = (
            v.full(TAIL_PADDING, np.inf, values),
            v.full(TAIL_PADDING, -np.inf, values),
        )
        for start in range(first, end, TAIL_PADDING):
            costs = _load_row_segment(values, start, end, v.get(values, first))
            row_min = v.minimum(costs, row_min)
            row_max = v.maximum(v.where(costs < np.inf, costs, -np.inf), row_max)
            max_magnitude = v.maximum(v.where(costs < np.inf, abs(costs), 0), max_magnitude)
            fractional |= v.floor(costs) != costs
            forbidden |= costs == np.inf
            invalid |= costs != costs
        minimum = v.reduce_min(row_min)
        minima[row] = minimum
        cost_range = v.maximum(row_max - minimum, cost_range)
    return (
        np.inf if v.any_lane(invalid) else np.float64(v.reduce_max(max_magnitude)),
        np.float64(v.reduce_max(cost_range)),
        not v.any_lane(fractional),
        v.any_lane(forbidden),
    )


@kernel
def _scan_short_rows(values: Array, starts: Array, minima: Array) -> float:
    """Fill ``minima``, and return ``Costs.cost_range``."""
    cost_range = 0.0
    for row in range(len(minima)):
        row_min, row_max = np.inf, -np.inf
        for index in range(v.get(starts, row), v.get(starts, row + 1)):
            cost = np.float64(v.get(values, index))
            row_min, row_max = min(row_min, cost), max(row_max, cost if cost < np.inf else -np.inf)
        v.put(minima, row, row_min)
        cost_range = max(cost_range, row_max - row_min)
    return cost_range


@kernel
def quantize(
    costs: Costs, first: int, offsets: Array, scale: float, clip_value: float, out: Array
) -> None:
    """Write ``min(cost - row minimum, clip_value) * scale``, rounded down, for rows from ``first``.

    Row ``first + k`` is written at ``offsets[k] - offsets[0]``. Up to ``TAIL_PADDING`` entries
    after it are overwritten with the scaled ``clip_value``.
    """
    for index in range(len(offsets) - 1):
        row = first + index
        begin, end = v.get(costs.starts, row), v.get(costs.starts, row + 1)
        shift = v.get(offsets, index) - offsets[0] - begin
        for start in range(begin, end, TAIL_PADDING):
            segment = v.astype(_load_row_segment(costs.values, start, end, np.inf), np.float64)
            excess = v.minimum(segment - v.get(costs.minima, row), clip_value)
            v.store(out, start + shift, v.astype(excess * scale, out))
