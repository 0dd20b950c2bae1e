"""The concave update for rows wider than one vector: one kernel for all such label counts."""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, unrolled
from fieldwise.core.jit.vector import (
    Vector,
    exp,
    find_first_lane,
    fma,
    full,
    get,
    lane_indices,
    load,
    maximum,
    put,
    reduce_max,
    reduce_sum,
    store,
    where,
)
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    GROUP_LANES,
    load_columns,
    prefetch_row,
)
from fieldwise.dense.backends.numba.splat_slice import slice_point, splat_point
from fieldwise.dense.backends.numba.step import Points, StepFlags, TermBuffers, begin_block

_LANES = 2 * GROUP_LANES
_PREFETCH_DISTANCE = 2
_MAX_CACHED_VALUES = 2**18

type _GroupIndex = tuple[int, int, int]
"""The block and the lane of a point, and the first column of a lane group."""


@unrolled
def _slice_group(term: TermBuffers, logits: Vector, index: _GroupIndex, lanes: int) -> Vector:
    block, lane, column = index
    width = term.messages.shape[1]
    message = slice_point(term.slicing, term.messages, (block, lane), width, column, lanes)
    return fma(load(term.label_weights, column, lanes), message, logits)


@unrolled
def _splat_group(term: TermBuffers, q: Vector, index: _GroupIndex, lanes: int) -> Vector:
    block, lane, column = index
    splat_point(term.splatting, term.sums, (block, lane), q, term.sums.shape[1], column, lanes)
    return q


@unrolled
def _prefetch_rows(term: TermBuffers, use_sums: bool, index: tuple[int, int], lanes: int) -> bool:
    """Prefetch the sums or the messages of the vertices of the point at (block, lane)."""
    table, n_corners = term.sums if use_sums else term.messages, len(term.slicing.corner_tuple)
    if table.size > _MAX_CACHED_VALUES:
        for corner in range(n_corners):
            offset = (index[0] * n_corners + corner) * BLOCK_SIZE + index[1]
            row = get(term.slicing.corners, offset)
            # A vertex of the preceding point is already in cache.
            if index[1] == 0 or row != get(term.slicing.corners, offset - 1):
                prefetch_row(table, row, table.shape[1])
    return use_sums


@inline
def _store_point(points: Points, point: int, powers: Array, scale: float) -> None:
    """Store one point's marginals, ``powers * scale``, and its label. The largest power is 1."""
    n_labels, label = points.marginals.shape[1], 0
    for group in range((n_labels - 1) // GROUP_LANES, -1, -1):
        # The last group overlaps the one before it, so that it ends with the row.
        column = min(group * GROUP_LANES, n_labels - GROUP_LANES)
        values = load(powers, column, GROUP_LANES) * scale
        store(points.marginals, point * n_labels + column, values)
        lane = find_first_lane(values == scale)
        label = column + lane if lane < GROUP_LANES else label
    put(points.labels, point, label)


@kernel
def step_wide_strip(
    terms: tuple[TermBuffers, ...],
    points: Points,
    flags: StepFlags,
    row: Array,
    first: int,
    stop: int,
) -> None:
    """Update a strip, as ``step_strip`` does. ``row`` is scratch space for one padded row."""
    logits, n_labels = points.unary_logits, points.unary_logits.shape[1]
    n_columns = -(-n_labels // GROUP_LANES) * GROUP_LANES
    for block in range(first, stop):
        begin_block(terms, flags, (block, first, stop), GROUP_LANES)
        for lane in range(BLOCK_SIZE):
            point = get(points.order, block) * BLOCK_SIZE + lane
            upcoming = min(block * BLOCK_SIZE + lane + _PREFETCH_DISTANCE, stop * BLOCK_SIZE - 1)
            next_index = upcoming // BLOCK_SIZE, upcoming % BLOCK_SIZE
            next_point = get(points.order, next_index[0]) * BLOCK_SIZE + next_index[1]
            prefetch_row(logits, next_point, n_labels)
            if flags.slices:
                _prefetch_rows(terms, False, next_index, _LANES)
            peaks, totals = full(_LANES, -np.inf, row), full(GROUP_LANES, 0, row)
            for group in range(0, n_columns, _LANES):
                # The last group may overlap the one before it.
                column = min(group, n_columns - _LANES)
                z = load_columns(logits, point, column, _LANES, -np.inf)
                if flags.slices:
                    z = _slice_group(terms, z, (block, lane, column), _LANES)
                store(row, column, z)
                peaks = maximum(peaks, z)
            peak = reduce_max(peaks)
            for column in range(0, n_columns, GROUP_LANES):
                powers = exp(load(row, column, GROUP_LANES) - peak)
                store(row, column, powers)
                totals += powers
            scale = np.float32(1) / reduce_sum(totals)
            if flags.splats:
                _prefetch_rows(terms, True, next_index, _LANES)
                for group in range(0, n_columns, _LANES):
                    column = min(group, n_columns - _LANES)
                    is_new = lane_indices(_LANES) >= group - column
                    q = where(is_new, load(row, column, _LANES) * scale, 0)
                    _splat_group(terms, q, (block, lane, column), _LANES)
            if flags.stores_marginals:
                _store_point(points, point, row, scale)
