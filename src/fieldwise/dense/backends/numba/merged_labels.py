"""Numba kernels for ``MergedLabels``. They loop over the original labels at run time."""

import numpy as np

from fieldwise.core.arena import allocate_buffer, allocate_zeros
from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.vector import (
    Vector,
    exp,
    full,
    gather,
    get,
    lane_indices,
    load,
    log,
    maximum,
    minimum,
    prefetch,
    put,
    reduce_max,
    reduce_sum,
    reinterpret,
    store,
    where,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.merged_labels import (
    MAX_LOG_RATIO,
    MIN_PEAK,
    MIN_RATIO,
    MIN_REMAINDER_FRACTION,
    N_MERGED_COLUMNS,
    NEGLIGIBLE_MARGINAL,
    MergedLabels,
)
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, allocate_point_rows, split_into_strips

_LANES = 8
_PREFETCH_DISTANCE = 4


class NumbaMergedLabels(MergedLabels):
    """``MergedLabels`` on float32 point rows of at least 8 labels."""

    def __init__(self, logits: Array, n_points: int, kept: Array, threads: int) -> None:
        n_labels, width = logits.shape[1], len(kept) + N_MERGED_COLUMNS
        self._original, self._kept, self._threads = logits, kept, threads
        self._ranges = [
            (first * BLOCK_SIZE, min(stop * BLOCK_SIZE, n_points))
            for first, stop in split_into_strips(n_points)
        ]
        # Expansion works in place, so a range that was finished before a Ctrl-C is not repeated.
        self._expansion_tasks = [(np.zeros(1, np.bool_), *points) for points in self._ranges]
        # The last vector of a row overlaps the one before it. A bias of -inf removes the repeated
        # labels, and the kept ones.
        lanes = np.arange(-(-n_labels // _LANES) * _LANES)
        lane_labels = np.where(lanes < len(lanes) - _LANES, lanes, lanes - len(lanes) + n_labels)
        is_merged = (lane_labels >= lanes - lanes % _LANES) & ~np.isin(lane_labels, kept)
        bias = np.where(is_merged, 0, -np.inf).astype(np.float32)

        self.logits = allocate_point_rows(n_points, width, logits.dtype)
        self._priors = allocate_buffer((n_points, 3), np.float32)
        inputs = logits, np.resize(kept, width).astype(np.int32), bias, self.logits, self._priors

        def merge_range(points: tuple[int, int]) -> Array:
            max_ratios = allocate_zeros(lanes.shape, np.float32)
            _merge_rows(*inputs, max_ratios.view(np.int32), *points, static(width))
            return max_ratios

        lane_ratios = np.max(parallel_map(merge_range, self._ranges, threads), axis=0)
        self.max_ratios = np.zeros(n_labels, np.float32)
        self.max_ratios[lane_labels[is_merged]] = lane_ratios[is_merged]

    def compute_error_bound(self, marginals: Array) -> float:
        bounds = parallel_map(
            lambda points: _bound_error(marginals, self._priors, *points),
            self._ranges,
            self._threads,
        )
        return max(bounds)

    def expand_marginals(self, marginals: Array, out: Array) -> Array:
        arrays = self._original, self._kept, self._priors, marginals, out
        parallel_map(
            lambda task: _expand_rows(*arrays, *task), self._expansion_tasks, self._threads
        )
        return out[: len(marginals)]


@inline
def _compute_ratios(log_ratios: Vector) -> Vector:
    return exp(minimum(log_ratios, MAX_LOG_RATIO))


@kernel
def _merge_rows(
    logits: Array,
    kept: Array,
    bias: Array,
    out: Array,
    priors: Array,
    max_ratios: Array,
    first: int,
    stop: int,
    width: int,
) -> None:
    """Merge points ``first`` to ``stop``. ``kept`` is padded to ``width`` with repeated labels.

    A row of ``priors`` receives the probabilities of the two merged columns, relative to the
    largest kept logit, and then that logit.
    """
    n_labels, is_first_lane = logits.shape[1], lane_indices(2) == 0
    # Separate loops over a block let the CPU overlap the long dependency chains of its points.
    for start in range(first, stop, BLOCK_SIZE):
        points = range(start, min(start + BLOCK_SIZE, stop))
        for point in points:
            kept_logits = gather(logits[point], load(kept, 0, width))
            peak = reduce_max(maximum(kept_logits, MIN_PEAK))
            store(out, point * width, kept_logits - peak)
            put(priors, 3 * point + 2, peak)
        for point in points:
            peak, totals = get(priors, 3 * point + 2), full(_LANES, 0, out)
            maxima = full(_LANES, MIN_RATIO, out)
            for lane in range(0, n_labels, _LANES):
                prefetch(logits, (point + BLOCK_SIZE) * n_labels + lane)
                z = load(logits, point * n_labels + min(lane, n_labels - _LANES), _LANES)
                ratios = _compute_ratios(z - peak + load(bias, lane, _LANES))
                # Positive floats order as their bits do. LLVM would turn a float maximum into a
                # masked store, which is many times slower on some CPUs.
                bits = reinterpret(ratios, np.int32)
                store(max_ratios, lane, maximum(bits, load(max_ratios, lane, _LANES)))
                totals, maxima = totals + ratios, maximum(ratios, maxima)
            put(priors, 3 * point, reduce_max(maxima))
            put(priors, 3 * point + 1, reduce_sum(totals))
        for point in points:
            largest, total = full(2, get(priors, 3 * point), out), get(priors, 3 * point + 1)
            remainder = maximum(total - largest, largest * MIN_REMAINDER_FRACTION)
            pair = where(is_first_lane, largest, remainder)
            store(priors, 3 * point, pair)
            store(out, (point + 1) * width - N_MERGED_COLUMNS, log(pair))


@kernel
def _bound_error(marginals: Array, priors: Array, first: int, stop: int) -> float:
    width, bound = marginals.shape[1], 0.0
    for point in range(first, stop):
        prefetch(marginals, (point + 32) * width - 1)
        q = load(marginals, (point + 1) * width - N_MERGED_COLUMNS, 2)
        prior = load(priors, 3 * point, 2)
        growth = np.float64(q[0]) * prior[1] / (np.float64(q[1]) * prior[0] + 1e-60)
        bound = max(bound, (q[0] + q[1]) * (growth - 1) * (q[0] > NEGLIGIBLE_MARGINAL))
    return bound


@kernel
def _expand_rows(
    logits: Array,
    kept: Array,
    priors: Array,
    marginals: Array,
    out: Array,
    is_done: Array,
    first: int,
    stop: int,
) -> None:
    """Write the marginals of all labels to ``out``, which may be ``logits``, only once."""
    if is_done[0]:
        return
    is_done[0] = True
    n_labels, width = logits.shape[1], marginals.shape[1]
    for point in range(first, stop):
        start, peak = point * n_labels, get(priors, 3 * point + 2)
        merged_marginal = reduce_sum(load(marginals, (point + 1) * width - N_MERGED_COLUMNS, 2))
        scale = merged_marginal / reduce_sum(load(priors, 3 * point, 2))
        # The last vector overlaps the one before it, so it is loaded before anything is stored.
        last = load(logits, start + n_labels - _LANES, _LANES)
        for offset in range(start, start + n_labels - _LANES, _LANES):
            prefetch(logits, offset + _PREFETCH_DISTANCE * n_labels)
            store(out, offset, _compute_ratios(load(logits, offset, _LANES) - peak) * scale)
        store(out, start + n_labels - _LANES, _compute_ratios(last - peak) * scale)
        for column in range(len(kept)):
            put(out, start + get(kept, column), get(marginals, point * width + column))
