"""The general Numba stepper: it owns the vertex tables, and runs the blurs and the step kernel."""

from collections.abc import Callable

import numpy as np

from fieldwise.core.arena import allocate_buffer
from fieldwise.core.checks import Array
from fieldwise.core.jit import static
from fieldwise.core.memory import require_memory
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.base import Terms
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    MAX_NARROW_WIDTH,
    allocate_point_rows,
    count_blocks,
    get_row_width,
    get_vector_lanes,
    pad_labels,
    split_into_strips,
)
from fieldwise.dense.backends.numba.row_math import multiply_rows
from fieldwise.dense.backends.numba.self_term import SelfTerm
from fieldwise.dense.backends.numba.splat_slice import splat_strip
from fieldwise.dense.backends.numba.step import Damping, Points, StepFlags, TermBuffers, step_strip
from fieldwise.dense.backends.numba.wide_step import step_wide_strip
from fieldwise.dense.model.compatibility import Compatibility
from fieldwise.dense.model.limits import NARROW_KERNEL_HINT

# Tables with more values than this leave the nearer caches, so their rows are prefetched.
_MAX_CACHED_VALUES = 2**21
_MIN_ROWS_FOR_THREADS = 2**12


def map_terms[Result](
    function: Callable[[int], Result], terms: Terms, threads: int
) -> list[Result]:
    """Call ``function`` on the index of each term, concurrently if the lattices are large enough.

    The calling thread takes the term with most features. A thread that finishes its term joins
    the nested maps of the others.
    """
    order = sorted(range(len(terms)), key=lambda term: -len(terms[term][0].slicing.corner_tuple))
    if sum(lattice.n_rows for lattice, _ in terms) < _MIN_ROWS_FOR_THREADS:
        threads = 1
    results = dict(zip(order, parallel_map(function, order, threads), strict=True))
    return [results[term] for term in range(len(terms))]


class NumbaStepper:
    """Iterates on point rows of unary ``logits``. It implements the ``Stepper`` protocol.

    Parameters
    ----------
    update
        "concave", "parallel" or "cccp".
    damping
        The damping η, or 0 for none.
    store_every_iteration
        Store the marginals and labels of every step, and not only of the last.
    out
        Point rows for the marginals. Without them, ``logits`` may be overwritten.
    """

    def __init__(
        self,
        logits: Array,
        n_points: int,
        terms: Terms,
        threads: int,
        *,
        update: str = "concave",
        damping: float = 0,
        store_every_iteration: bool = False,
        out: Array | None = None,
    ) -> None:
        self._n_points, self._terms, self._threads = n_points, terms, threads
        self._n_labels, self._dtype = logits.shape[1], logits.dtype
        self._width = static(get_row_width(self._n_labels))
        has_self_term = update != "concave" and bool(terms)
        self._stores_labels = store_every_iteration
        self._stores_marginals = store_every_iteration or has_self_term
        self._solves_self_term = update == "cccp"
        n_table_values = sum(lattice.n_rows for lattice, _ in terms) * self._width
        self._prefetches = static(n_table_values > _MAX_CACHED_VALUES)
        n_row_arrays = self._stores_marginals + bool(damping)
        require_memory(
            (2 * n_table_values + n_row_arrays * logits.size) * logits.itemsize,
            "with kernels this narrow, inference",
            NARROW_KERNEL_HINT,
        )
        n_blocks = count_blocks(n_points)
        labels = allocate_buffer((n_blocks * BLOCK_SIZE,), np.int32)
        order = terms[0][0].slicing.order if terms else np.arange(n_blocks, dtype=np.int64)
        if out is None:
            out = self._allocate_rows() if self._stores_marginals else logits
        self._points = Points(logits, out, out, labels, order)
        self._damping = Damping(self._allocate_rows(), damping / (1 + damping)) if damping else None
        self._self_term = self._create_self_term() if has_self_term else None
        self._matrices = [
            None if mu.is_potts else pad_labels(mu.matrix, self._dtype) for _, mu in terms
        ]
        self._buffers = tuple(
            TermBuffers(
                slicing=lattice.slicing,
                splatting=lattice.splatting,
                messages=lattice.allocate_table(self._width),
                sums=lattice.allocate_table(self._width),
                label_weights=self._get_label_weights(mu),
            )
            for lattice, mu in terms
        )

    @property
    def marginals(self) -> Array:
        return self._points.marginals[: self._n_points]

    @property
    def labels(self) -> Array:
        return self._points.labels[: self._n_points]

    def start(self, logits: Array | None, last: bool, log: bool = False) -> None:
        points = self._points if logits is None else self._points._replace(unary_logits=logits)
        self._sweep(points, self._create_flags(slices=False, last=last, measure=False, log=log))

    def resume(self) -> None:
        """Start from the marginals that ``out`` holds, whether or not they sum to 1."""
        rows, strips = self._points.marginals, split_into_strips(self._n_points)
        lanes = get_vector_lanes(self._width)
        tasks = [(t.splatting, rows, t.sums, *strip) for t in self._buffers for strip in strips]
        parallel_map(lambda task: splat_strip(*task, lanes), tasks, self._threads)

    def step(self, last: bool, measure: bool, log: bool = False) -> float:
        self._buffers = tuple(map_terms(self._compute_messages, self._terms, self._threads))
        flags = self._create_flags(slices=True, last=last, measure=measure, log=log)
        return self._sweep(self._points, flags)

    def _create_flags(self, *, slices: bool, last: bool, measure: bool, log: bool) -> StepFlags:
        return StepFlags(
            slices=slices,
            splats=not last,
            stores_marginals=last or self._stores_marginals,
            stores_labels=(last or self._stores_labels) and not log,
            measures_change=measure,
            stores_log=last and log,
        )

    def _compute_messages(self, term: int) -> TermBuffers:
        """Blur the sums of a term, and return its buffers with the two tables swapped."""
        buffers = self._buffers[term]
        self._terms[term][0].blur(buffers.sums, self._threads)
        # There are usually far fewer vertices than points, so a matrix is applied here.
        self._multiply(buffers.sums, self._matrices[term], buffers.sums)
        return buffers._replace(messages=buffers.sums, sums=buffers.messages)

    def _multiply(self, table: Array, matrix: Array | None, out: Array) -> None:
        if matrix is not None:
            multiply_rows(table, matrix, out, self._threads)

    def _sweep(self, points: Points, flags: StepFlags) -> float:
        """Run the step kernel on every strip, and return the largest measured change."""
        is_plain = not (self._self_term or self._damping or flags.measures_change)
        is_wide = self._width > MAX_NARROW_WIDTH and is_plain and not flags.stores_log
        options = self._self_term, self._solves_self_term, self._damping

        def update_strip(strip: tuple[int, int]) -> float:
            if is_wide:
                row = allocate_buffer((self._width,), self._dtype)
                step_wide_strip(self._buffers, points, flags, row, *strip)
                return 0.0
            arguments = self._buffers, points, flags, *options, *strip
            return step_strip(*arguments, self._prefetches, self._width)

        return max(parallel_map(update_strip, split_into_strips(self._n_points), self._threads))

    def _allocate_rows(self) -> Array:
        return allocate_point_rows(self._n_points, self._n_labels, self._dtype)

    def _get_label_weights(self, mu: Compatibility) -> Array:
        return pad_labels(mu.affinity if mu.is_potts else np.ones(self._n_labels), self._dtype)

    def _create_self_term(self, transpose: bool = False) -> SelfTerm:
        compatibilities = [mu for _, mu in self._terms]
        matrices = None
        if not all(mu.is_potts for mu in compatibilities):
            stacked = np.array([mu.matrix for mu in compatibilities])
            matrices = pad_labels(stacked.mT if transpose else stacked, self._dtype)
        return SelfTerm(
            diagonals=tuple(lattice.diagonal for lattice, _ in self._terms),
            potts_weights=np.array([self._get_label_weights(mu) for mu in compatibilities]),
            matrices=matrices,
            norms=np.array([mu.norm for mu in compatibilities]),
            epsilon=float(np.finfo(self._dtype).eps),
        )
