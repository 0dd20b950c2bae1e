"""Mean field with two labels, as one channel with a vector lane for each point.

With d = q₁ - q₀, a term adds K (α + β d) to the log-odds, where α and β depend only on its
affinity. The vertex sums are cumulative: after the first pass, a block splats only its change in d,
and nothing if that change is at the level of rounding.
"""

import numpy as np

from fieldwise.core.arena import allocate_buffer, allocate_zeros
from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel, unrolled
from fieldwise.core.jit.vector import (
    Vector,
    any_lane,
    astype,
    exp,
    fma,
    get,
    lane_indices,
    load,
    local_array,
    prefetch,
    shuffle,
    store,
    where,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.base import Terms
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, count_blocks, split_into_strips
from fieldwise.dense.backends.numba.splat_slice import (
    prefetch_stencil,
    slice_scalars,
    splat_point,
)
from fieldwise.dense.backends.numba.step import TermBuffers
from fieldwise.dense.backends.numba.stepper import map_terms
from fieldwise.dense.model.compatibility import Compatibility

# Relative to |d|. A smaller change is not lost: it counts toward the next comparison.
_MIN_CHANGE = 2.0**-20
_PREFETCH_DISTANCE = 4


class BinaryStepper:
    """The undamped concave update on float32 point rows of two labels, for at least one term.

    Only the last step stores labels and marginals. They go to ``out``, which may be ``logits``.
    """

    def __init__(
        self, logits: Array, n_points: int, terms: Terms, threads: int, out: Array
    ) -> None:
        self._logits, self._terms, self._threads, self._out = logits, terms, threads, out
        self._strips, n_padded = split_into_strips(n_points), count_blocks(n_points) * BLOCK_SIZE
        self._labels = allocate_buffer((n_padded,), np.int32)
        self.labels, self.marginals = self._labels[:n_points], out[:n_points]
        self._buffers = tuple(
            TermBuffers(
                slicing=lattice.slicing,
                splatting=lattice.splatting,
                messages=lattice.allocate_table(1),
                sums=allocate_zeros((lattice.n_rows, 1), np.float32),
                label_weights=_compute_coefficients(mu),
            )
            for lattice, mu in terms
        )
        self._differences = allocate_buffer((n_padded,), np.float32)

    def start(self, logits: Array | None, last: bool, log: bool = False) -> None:
        self._sweep(self._logits if logits is None else logits, is_first=True, is_last=last)

    def step(self, last: bool, measure: bool, log: bool = False) -> float:
        map_terms(self._blur_sums, self._terms, self._threads)
        self._sweep(self._logits, is_first=False, is_last=last)
        return 0.0

    def _blur_sums(self, term: int) -> None:
        buffers = self._buffers[term]
        buffers.messages[...] = buffers.sums
        self._terms[term][0].blur(buffers.messages, self._threads)

    def _sweep(self, logits: Array, *, is_first: bool, is_last: bool) -> None:
        arrays = self._buffers, logits, self._differences, self._out, self._labels
        parallel_map(
            lambda strip: _update_strip(*arrays, is_first, is_last, *strip),
            self._strips,
            self._threads,
        )


def _compute_coefficients(mu: Compatibility) -> Array:
    """Return (α, β) such that marginals q add α + β (q₁ - q₀) to a neighbor's log-odds."""
    from_zero, from_one = mu.matrix[:, 1] - mu.matrix[:, 0]
    return np.array([from_one + from_zero, from_one - from_zero], np.float32) / 2


@unrolled
def _add_messages(term: TermBuffers, log_odds: Vector, block: int, lanes: int) -> Vector:
    prefetch_stencil(term.slicing, block)
    return log_odds + slice_scalars(term.slicing, term.messages, block)


@unrolled
def _splat_change(term: TermBuffers, change: Vector, index: tuple[int, bool], lanes: int) -> Vector:
    """Splat β ``change``, plus α in the first pass. ``index`` is (block, is_first)."""
    block, is_first = index
    prefetch_stencil(term.splatting, block)
    alpha, beta = get(term.label_weights, 0), get(term.label_weights, 1)
    values = local_array(1, BLOCK_SIZE, term.sums)
    store(values, 0, fma(change, beta, alpha * is_first))
    for lane in range(BLOCK_SIZE):
        splat_point(term.splatting, term.sums, (block, lane), load(values, lane, 1), 1, 0, 1)
    return change


@kernel
def _update_strip(
    terms: tuple[TermBuffers, ...],
    logits: Array,
    differences: Array,
    marginals: Array,
    labels: Array,
    is_first: bool,
    is_last: bool,
    first: int,
    stop: int,
) -> None:
    """Update a strip. ``differences`` holds the d that each point last splatted."""
    order, lanes = terms[0].slicing.order, lane_indices(BLOCK_SIZE)
    for block in range(first, stop):
        upcoming = 2 * BLOCK_SIZE * get(order, min(block + _PREFETCH_DISTANCE, stop - 1))
        prefetch(logits, upcoming)
        prefetch(logits, upcoming + BLOCK_SIZE)
        start = 2 * BLOCK_SIZE * get(order, block)
        low, high = load(logits, start, BLOCK_SIZE), load(logits, start + BLOCK_SIZE, BLOCK_SIZE)
        log_odds = shuffle(low, high, 2 * lanes + 1) - shuffle(low, high, 2 * lanes)
        if not is_first:
            log_odds = _add_messages(terms, log_odds, block, BLOCK_SIZE)
        ratio = exp(-abs(log_odds))
        larger = 1 / (1 + ratio)
        q0 = where(log_odds > 0, ratio * larger, larger)
        q1 = where(log_odds > 0, larger, ratio * larger)
        if is_last:
            interleaved = (lanes >> 1) + (lanes & 1) * BLOCK_SIZE
            store(marginals, start, shuffle(q0, q1, interleaved))
            store(marginals, start + BLOCK_SIZE, shuffle(q0, q1, interleaved + BLOCK_SIZE // 2))
            store(labels, start // 2, astype(q1 > q0, labels))
            continue
        change = difference = q1 - q0
        if not is_first:
            change = difference - load(differences, block * BLOCK_SIZE, BLOCK_SIZE)
        if is_first or any_lane(abs(change) > _MIN_CHANGE * abs(difference)):
            store(differences, block * BLOCK_SIZE, difference)
            _splat_change(terms, change, (block, is_first), BLOCK_SIZE)
