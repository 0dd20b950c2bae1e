"""One mean-field iteration as a single pass over the points: slice, update and splat."""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, unrolled
from fieldwise.core.jit.vector import (
    Vector,
    exp,
    fma,
    full,
    get,
    lane_indices,
    load,
    local_array,
    maximum,
    put,
    reduce_max,
    reduce_min,
    reduce_sum,
    store,
    where,
)
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    load_row,
    prefetch_lanes,
    prefetch_row,
    store_block,
)
from fieldwise.dense.backends.numba.row_math import log_softmax
from fieldwise.dense.backends.numba.self_term import SelfTerm, compute_self_message, solve_row
from fieldwise.dense.backends.numba.splat_slice import (
    Stencil,
    clear_new_rows,
    prefetch_stencil,
    slice_point,
    splat_point,
)

_PREFETCH_DISTANCE = 4


class TermBuffers(NamedTuple):
    """The arrays of one pairwise term that a step reads and writes."""

    slicing: Stencil
    splatting: Stencil
    messages: Array
    """The vertex table to slice: the blurred splat of the previous marginals."""
    sums: Array
    """The vertex table that receives the splat of the new marginals."""
    label_weights: Array
    """The factor on each label's message."""


class Points(NamedTuple):
    """The per-point arrays of a step."""

    unary_logits: Array
    previous: Array
    """The previous marginals. It may be ``marginals`` itself."""
    marginals: Array
    """It may be ``unary_logits`` itself, if only the last step stores marginals."""
    labels: Array
    order: Array
    """The order of the blocks in the stencils."""


class Damping(NamedTuple):
    logits: Array
    """The logits of the previous step."""
    factor: float
    """The weight of the previous logits in the new ones: η / (1 + η)."""


class StepFlags(NamedTuple):
    """The parts of a step that run, besides the softmax."""

    slices: bool
    splats: bool
    stores_marginals: bool
    stores_labels: bool = False
    measures_change: bool = False
    stores_log: bool = False
    """Store the logarithms of the marginals, which do not underflow."""


@unrolled
def slice_messages(term: TermBuffers, logits: Vector, index: tuple[int, int], width: int) -> Vector:
    """Add each term's message to the ``logits`` of the point whose (block, lane) is ``index``."""
    message = slice_point(term.slicing, term.messages, index, width, 0, width)
    return fma(load(term.label_weights, 0, width), message, logits)


@unrolled
def splat_marginals(term: TermBuffers, q: Vector, index: tuple[int, int], width: int) -> Vector:
    """Splat the marginals ``q`` of the point whose (block, lane) is ``index``, for each term."""
    splat_point(term.splatting, term.sums, index, q, width, 0, width)
    return q


@unrolled
def prefetch_vertices(
    term: TermBuffers, flags: StepFlags, index: tuple[int, int], width: int
) -> StepFlags:
    n_corners = len(term.slicing.corner_tuple)
    for corner in range(n_corners):
        row = get(term.slicing.corners, (index[0] * n_corners + corner) * BLOCK_SIZE + index[1])
        prefetch_row(term.messages if flags.slices else term.sums, row, width)
        prefetch_row(term.sums if flags.splats else term.messages, row, width)
    return flags


@unrolled
def begin_block(
    term: TermBuffers, flags: StepFlags, blocks: tuple[int, int, int], lanes: int
) -> StepFlags:
    """Prefetch stencils and clear new rows. ``blocks`` is the block and its strip's range."""
    block, first, stop = blocks
    prefetch_stencil(term.slicing, block)
    if flags.splats:
        clear_new_rows(term.splatting, term.sums, block, first, stop, lanes)
    return flags


@inline
def _store_labels(points: Points, block: int, values: Array, flags: StepFlags, width: int) -> float:
    """Store the labels of a block. With ``measures_change``, return its largest change."""
    change = full(width, 0, values)
    for lane in range(BLOCK_SIZE):
        point, q = block * BLOCK_SIZE + lane, load(values, lane * width, width)
        put(points.labels, point, reduce_min(where(q == reduce_max(q), lane_indices(width), width)))
        if flags.measures_change:
            change = maximum(abs(q - load_row(points.previous, point, width, 0)), change)
    return reduce_max(change)


@kernel
def step_strip(
    terms: tuple[TermBuffers, ...],
    points: Points,
    flags: StepFlags,
    self_term: SelfTerm | None,
    solve: bool,
    damping: Damping | None,
    first: int,
    stop: int,
    prefetches: int,
    width: int,
) -> float:
    """Update blocks ``first`` to ``stop``, and return the largest measured change of a marginal.

    Without a ``self_term`` this is the concave update. With one it is the parallel update or, if
    ``solve`` is set, CCCP. With ``prefetches``, the rows of the vertex tables are prefetched.
    """
    logits = local_array(BLOCK_SIZE, width, points.unary_logits)
    values = local_array(BLOCK_SIZE, width, points.unary_logits)
    n_labels, change = points.unary_logits.shape[1], 0.0
    for block in range(first, stop):
        begin_block(terms, flags, (block, first, stop), width)
        point_block, next_block = get(points.order, block), min(block + 1, stop - 1)
        prefetch_start = get(points.order, min(block + _PREFETCH_DISTANCE, stop - 1)) * BLOCK_SIZE
        for lane in range(BLOCK_SIZE):
            point = point_block * BLOCK_SIZE + lane
            row_start = (prefetch_start + lane) * n_labels
            prefetch_lanes(points.unary_logits, row_start, width)
            if self_term is not None:
                prefetch_lanes(points.previous, row_start, width)
            if prefetches:
                prefetch_vertices(terms, flags, (next_block, lane), width)
            z = load_row(points.unary_logits, point, width, -np.inf)
            if flags.slices:
                z = slice_messages(terms, z, (block, lane), width)
                if self_term is not None:
                    z -= compute_self_message(
                        self_term, point, load_row(points.previous, point, width, 0), width
                    )
                if damping is not None:
                    previous = load_row(damping.logits, point, width, 0)
                    z = fma(previous, damping.factor, z * (1 - damping.factor))
            store(logits, lane * width, z - reduce_max(z))
        if damping is not None:
            store_block(damping.logits, point_block, logits, width)
        # Taken over the block as one flat array, exp wastes no lanes on narrow rows.
        for start in range(0, BLOCK_SIZE * width, BLOCK_SIZE):
            store(values, start, exp(load(logits, start, BLOCK_SIZE)))
        for lane in range(BLOCK_SIZE):
            q = load(values, lane * width, width)
            q *= np.float32(1) / reduce_sum(q)
            if self_term is not None:  # noqa: SIM102 (Numba prunes only a bare test for None)
                if solve and flags.slices:
                    point = point_block * BLOCK_SIZE + lane
                    previous = load_row(points.previous, point, width, 0)
                    z = load(logits, lane * width, width)
                    q = solve_row(self_term, point, z, q, previous, width)
                    if flags.stores_log:
                        store(
                            logits,
                            lane * width,
                            z + compute_self_message(self_term, point, previous - q, width),
                        )
            if flags.splats:
                splat_marginals(terms, q, (block, lane), width)
            if flags.stores_marginals:
                store(values, lane * width, q)
        if flags.stores_labels:
            change = max(change, _store_labels(points, point_block, values, flags, width))
        if flags.stores_log:
            for lane in range(BLOCK_SIZE):
                store(values, lane * width, log_softmax(load(logits, lane * width, width)))
        if flags.stores_marginals:
            store_block(points.marginals, point_block, values, width)
    return change
