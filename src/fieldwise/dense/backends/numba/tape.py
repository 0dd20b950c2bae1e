"""The Numba tape: a stepper that records each mean-field step and computes its transpose."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.core.jit.vector import (
    astype,
    exp,
    fma,
    full,
    get,
    load,
    local_array,
    reduce_sum,
    store,
    where,
)
from fieldwise.core.memory import require_memory
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.base import FeatureGradient
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    get_row_width,
    load_row,
    pad_labels,
    prefetch_lanes,
    split_into_strips,
    store_block,
)
from fieldwise.dense.backends.numba.feature_gradient import create_feature_gradient
from fieldwise.dense.backends.numba.filters import Filter
from fieldwise.dense.backends.numba.row_math import softmax_vjp
from fieldwise.dense.backends.numba.self_term import SelfTerm, compute_self_message, solve_row_vjp
from fieldwise.dense.backends.numba.step import (
    StepFlags,
    TermBuffers,
    begin_block,
    prefetch_vertices,
    slice_messages,
    splat_marginals,
)
from fieldwise.dense.backends.numba.stepper import NumbaStepper, map_terms
from fieldwise.dense.model.compatibility import Compatibility

# Constant, so that the summation order does not depend on the number of threads.
_ROWS_PER_TASK = 2**16
_ROWS_PER_PARTIAL_SUM = 256
_PREFETCH_DISTANCE = 4
# Gradients start at about 1. Below this they are flushed to 0, as subnormal products are slow.
_MIN_GRADIENT = 1e-20


class NumbaTape(NumbaStepper):
    """Records ``n_iter`` undamped steps. It implements the ``Tape`` protocol."""

    def __init__(
        self,
        logits: Array,
        n_points: int,
        terms: Sequence[tuple[Filter, Compatibility]],
        update: str,
        n_iter: int,
        threads: int,
    ) -> None:
        values_per_step = logits.size + sum(f.n_rows for f, _ in terms) * get_row_width(
            logits.shape[1]
        )
        require_memory(
            (n_iter + 4) * values_per_step * logits.itemsize,
            "differentiating this inference",
            "Learn on crops, or with fewer iterations.",
        )
        super().__init__(
            logits, n_points, terms, threads, update=update, store_every_iteration=True
        )
        self.history = [self._points.marginals]
        self._blurred: list[list[Array]] = [[] for _ in terms]

    def step(self, last: bool, measure: bool, log: bool = False) -> float:
        self.history.append(self._allocate_rows())
        self._points = self._points._replace(previous=self.history[-2], marginals=self.history[-1])
        return super().step(last, measure, log)

    def _compute_messages(self, term: int) -> TermBuffers:
        buffers, gaussian_filter = self._buffers[term], self._terms[term][0]
        gaussian_filter.blur(buffers.sums, self._threads)
        self._blurred[term].append(buffers.sums)
        messages = self._get_message_table(term, len(self._blurred[term]))
        return buffers._replace(messages=messages, sums=gaussian_filter.allocate_table(self._width))

    def _get_message_table(self, term: int, step: int) -> Array:
        """Return the vertex table of term ``term`` that iteration ``step`` sliced."""
        blurred, matrix = self._blurred[term][step - 1], self._matrices[term]
        out = blurred if matrix is None else self._terms[term][0].allocate_table(self._width)
        self._multiply(blurred, matrix, out)
        return out

    def create_feature_gradient(self, term: int) -> FeatureGradient:
        return create_feature_gradient(*self._terms[term], self._threads)

    def get_tables(self, term: int, step: int) -> tuple[Array, TermBuffers]:
        return self._get_message_table(term, step), self._grad_buffers[term]

    def begin_backward(self, grad_output: Array) -> Array:
        self._backward_rows = BackwardRows(
            self.history[-1], grad_output, self._allocate_rows(), self._points.order
        )
        self._transposed_self_term = self._self_term and self._create_self_term(transpose=True)
        self._transposed_matrices = [
            None if mu.is_potts else pad_labels(mu.matrix.T, self._dtype) for _, mu in self._terms
        ]
        self._grad_buffers = tuple(
            buffers._replace(
                slicing=gaussian_filter.splatting,
                splatting=gaussian_filter.slicing,
                messages=gaussian_filter.allocate_table(self._width),
                sums=gaussian_filter.allocate_table(self._width),
            )
            for (gaussian_filter, _), buffers in zip(self._terms, self._buffers, strict=True)
        )
        return self._backward_rows.grad_unary

    def backward_step(self, step: int, keep: bool) -> Array:
        flags = StepFlags(
            slices=step < len(self.history) - 1, splats=step > 0, stores_marginals=keep
        )
        rows = self._backward_rows._replace(marginals=self.history[step])
        arguments = (
            self._grad_buffers,
            rows,
            flags,
            self._transposed_self_term,
            self._solves_self_term,
        )
        parallel_map(
            lambda strip: backward_step_strip(*arguments, *strip, self._prefetches, self._width),
            split_into_strips(self._n_points),
            self._threads,
        )
        return rows.grad_logits

    def compute_affinity_gradient(self, term: int, step: int, full_matrix: bool) -> Array:
        blurred, splatted = self._blurred[term][step - 1], self._grad_buffers[term].sums
        row_ranges = [
            slice(row, row + _ROWS_PER_TASK) for row in range(0, len(blurred), _ROWS_PER_TASK)
        ]

        def sum_products(rows: slice) -> Array:
            out = np.zeros((self._n_labels if full_matrix else 1, self._width))
            add_products(blurred[rows], splatted[rows], out, self._width)
            return out

        gradient = np.sum(parallel_map(sum_products, row_ranges, self._threads), axis=0)[
            :, : self._n_labels
        ]
        return gradient if full_matrix else gradient[0]

    def blur_transpose(self) -> None:
        self._grad_buffers = tuple(map_terms(self._transpose_messages, self._terms, self._threads))

    def _transpose_messages(self, term: int) -> TermBuffers:
        buffers = self._grad_buffers[term]
        self._terms[term][0].blur(buffers.sums, self._threads, transpose=True)
        self._multiply(buffers.sums, self._transposed_matrices[term], buffers.sums)
        return buffers._replace(messages=buffers.sums, sums=buffers.messages)


class BackwardRows(NamedTuple):
    """The per-point arrays of one backward step, each of shape (padded points, n_labels)."""

    marginals: Array
    """The marginals that the forward step computed; for the last step, their logarithms."""
    grad_logits: Array
    """In: the gradient of the next step's logits, or of the output. Out: that of this step's."""
    grad_unary: Array
    order: Array


@kernel
def backward_step_strip(
    buffers: tuple[TermBuffers, ...],
    rows: BackwardRows,
    flags: StepFlags,
    self_term: SelfTerm | None,
    solve: bool,
    first: int,
    stop: int,
    prefetches: int,
    width: int,
) -> None:
    """Transpose one step on blocks ``first`` to ``stop``.

    ``buffers`` have their slicing and splatting stencils swapped, and hold gradients of messages.
    """
    grad_rows = local_array(BLOCK_SIZE, width, rows.marginals)
    sums = local_array(BLOCK_SIZE, width, rows.marginals)
    n_labels = rows.marginals.shape[1]
    for block in range(first, stop):
        begin_block(buffers, flags, (block, first, stop), width)
        point_block, next_block = get(rows.order, block), min(block + 1, stop - 1)
        prefetch_start = get(rows.order, min(block + _PREFETCH_DISTANCE, stop - 1)) * BLOCK_SIZE
        for lane in range(BLOCK_SIZE):
            point = point_block * BLOCK_SIZE + lane
            row_start = (prefetch_start + lane) * n_labels
            prefetch_lanes(rows.marginals, row_start, width)
            prefetch_lanes(rows.grad_unary, row_start, width)
            prefetch_lanes(rows.grad_logits, row_start, width)
            if prefetches:
                prefetch_vertices(buffers, flags, (next_block, lane), width)
            if flags.slices:
                q = load_row(rows.marginals, point, width, 0)
                grad_q = slice_messages(buffers, full(width, 0, q), (block, lane), width)
                if self_term is not None:  # noqa: SIM102 (Numba prunes only a bare test for None)
                    if not solve:
                        grad_next_z = load_row(rows.grad_logits, point, width, 0)
                        grad_q -= compute_self_message(self_term, point, grad_next_z, width)
                grad_z, grad_sum = (
                    softmax_vjp(grad_q, q),
                    load_row(rows.grad_unary, point, width, 0),
                )
            else:
                q = exp(load_row(rows.marginals, point, width, -np.inf))
                grad_output = load_row(rows.grad_logits, point, width, 0)
                grad_z, grad_sum = grad_output - q * reduce_sum(grad_output), full(width, 0, q)
            if self_term is not None:  # noqa: SIM102
                if solve and flags.splats:
                    grad_z = solve_row_vjp(self_term, point, grad_z, q, width)
            grad_z = where(abs(grad_z) < _MIN_GRADIENT, 0, grad_z)
            store(grad_rows, lane * width, grad_z)
            store(sums, lane * width, grad_sum + grad_z)
        store_block(rows.grad_unary, point_block, sums, width)
        if flags.stores_marginals:
            store_block(rows.grad_logits, point_block, grad_rows, width)
        if flags.splats:
            for lane in range(BLOCK_SIZE):
                splat_marginals(buffers, load(grad_rows, lane * width, width), (block, lane), width)


@kernel
def add_products(left: Array, right: Array, out: Array, width: int) -> None:
    """Add leftᵀ right to the float64 ``out``, or only its diagonal if ``out`` has one row."""
    for start in range(0, len(left), _ROWS_PER_PARTIAL_SUM):
        for label in range(len(out)):
            partial_sum = full(width, 0, left)
            for row in range(start, min(start + _ROWS_PER_PARTIAL_SUM, len(left))):
                right_row = load(right, row * width, width)
                if len(out) == 1:
                    partial_sum = fma(load(left, row * width, width), right_row, partial_sum)
                else:
                    partial_sum = fma(get(left, row * width + label), right_row, partial_sum)
            store(out, label * width, load(out, label * width, width) + astype(partial_sum, out))
