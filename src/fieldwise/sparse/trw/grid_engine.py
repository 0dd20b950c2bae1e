"""TRW-S on a grid: the buffers of the grid kernels, and the threads that run them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import static
from fieldwise.core.memory import CACHE_LINE_BYTES, aligned_empty, require_memory
from fieldwise.core.threads import parallel_map
from fieldwise.sparse.min_sum import LABEL_PADDING, TableTerm, build_truncated_term
from fieldwise.sparse.model.assembly import SMALLER_MODEL_HINT
from fieldwise.sparse.model.graph import LINEAR, QUADRATIC
from fieldwise.sparse.trw import grid_kernels as kernels
from fieldwise.sparse.trw.grid_layout import PADDING_NODE, Grid, GridLayout, flatten_offset
from fieldwise.sparse.trw.quantization import GraphQuantization, Headroom

_MAX_BAND_RADIUS = {LINEAR: 2, QUADRATIC: LABEL_PADDING}
_MAX_UNROLLED_RADIUS = 3
_MIN_COSTS_PER_THREAD = 2**17
"""With fewer unary costs for each thread, waking a thread takes longer than the pass."""
_MAX_PADDING_RATIO = 5
_NO_MINIMA = np.empty(0)


def _count_lanes(dtype: Any) -> int:
    return CACHE_LINE_BYTES // np.dtype(dtype).itemsize


def is_supported(grid: Grid) -> bool:
    """Return whether ``grid`` is no chain, and fills enough of the skewed layout to be fast."""
    if len(grid.edge_groups) < 2:
        return False
    size = grid.select_layout(_count_lanes(np.int32)).size
    return size <= _MAX_PADDING_RATIO * math.prod(grid.shape)


def compute_headroom(grid: Grid) -> Headroom:
    """Return the headroom for ``grid``. With momentum, two messages span three cost ranges."""
    message_range = 3 * len(grid.edge_groups)
    return Headroom(saturation=message_range, messages=message_range, pads_labels=False)


def _map_edge_indices(
    layout: GridLayout, nodes: Array, threads: int, function: Callable[[int, int, Array], None]
) -> None:
    """Call ``function(direction, strip, edges)`` with the outgoing edge at each step and lane."""
    for direction, group in enumerate(layout.groups):
        edges = np.full(math.prod(layout.shape) + 1, -1, np.int32)
        assert PADDING_NODE == -1, "padding nodes must select the extra element"
        selected = edges[:-1].reshape(layout.shape)[group.first_nodes]
        indices = np.arange(group.edges.start, group.edges.stop, dtype=np.int32)
        selected[...] = indices.reshape(selected.shape)

        def process_strip(strip: int, direction: int = direction, edges: Array = edges) -> None:
            function(direction, strip, edges.take(nodes[strip]))

        parallel_map(process_strip, range(layout.n_strips), threads)


@dataclass(frozen=True)
class _GridMessages:
    values: Array
    """``[strip, step, direction, label, lane]``"""
    layout: GridLayout
    scale: float
    threads: int
    has_row_per_position: ClassVar[bool] = False

    @property
    def order(self) -> Array:
        return np.arange(math.prod(self.layout.shape), dtype=np.int32)

    def to_array(self) -> Array:
        layout, n_labels = self.layout, self.values.shape[3]
        n_edges = max(group.edges.stop for group in layout.groups)
        out = np.empty((n_edges, n_labels), self.values.dtype)
        values = self.values.reshape(layout.n_strips, layout.n_steps, -1, layout.lanes)

        def copy_strip(direction: int, strip: int, edges: Array) -> None:
            kernels.scatter_rows(values[strip], direction * n_labels, edges, out)

        _map_edge_indices(layout, layout.compute_node_indices(), self.threads, copy_strip)
        return out.reshape(-1)


class GridEngine:
    """An ``Engine`` for a grid with one shared term, with vectors across nodes, and threads."""

    def __init__(
        self, quantization: GraphQuantization, grid: Grid, *, momentum: bool, threads: int
    ) -> None:
        dtype, n_labels = quantization.dtype, int(quantization.graph.unary.starts[1])
        layout = grid.select_layout(lanes := _count_lanes(dtype))
        n_strips, n_steps, n_directions = layout.n_strips, layout.n_steps, len(layout.groups)
        vectors_per_step = n_labels * (1 + n_directions * (1 + momentum)) + 2 * n_directions + 3
        job = f"TRW-S on a {grid.shape} grid with {n_labels} labels"
        n_bytes = n_strips * n_steps * vectors_per_step * CACHE_LINE_BYTES
        require_memory(n_bytes, job, SMALLER_MODEL_HINT)

        # Each strip follows the previous one at a distance, which limits how many run at once.
        threads = min(threads, n_strips, n_steps // (3 * layout.strip_delay))
        cost_count = math.prod(grid.shape) * n_labels
        self._threads = threads = max(1, min(threads, cost_count // _MIN_COSTS_PER_THREAD))
        self.quantization, self._layout = quantization, layout
        self._term = _build_term(quantization, n_labels)
        self._constants = static(n_directions), static(layout.n_crossing), static(lanes)
        messages_shape = n_strips, n_steps, n_directions, n_labels, lanes
        messages = aligned_empty(messages_shape, dtype)
        self._previous = aligned_empty(messages_shape, dtype) if momentum else messages
        border = max(layout.strip_delay, *layout.delays)
        bordered_shape = n_strips + 2, n_steps + 2 * border
        self._buffers = kernels.GridBuffers(
            nodes=layout.compute_node_indices(),
            unary=aligned_empty((n_strips, n_steps, n_labels, lanes), dtype),
            weights=aligned_empty((n_strips, n_steps, 2, n_directions, lanes), dtype),
            messages=messages,
            pending=aligned_empty((n_strips, sum(layout.delays) * n_labels * lanes), dtype),
            boundary_messages=np.zeros((*bordered_shape, layout.n_crossing, n_labels), dtype),
            labels=aligned_empty((*bordered_shape, lanes), dtype),
            counters=np.zeros((n_strips + 1) * kernels.COUNTER_STRIDE, np.int64),
            delays=np.array(layout.delays),
            strip_delay=layout.strip_delay,
            border=border,
            # A few long strips are divided, so that every thread has the same amount of work.
            tasks_per_strip=threads if n_strips % threads and n_strips < 8 * threads else 1,
            # Long intervals reduce traffic between cores, but all threads must fit along a strip.
            synchronization_steps=2 ** min(max(int(math.log2(n_steps / 2 / threads)), 4), 7),
        )
        self._buffers.labels.fill(0)
        scratch_shape = threads, n_directions * (n_labels + 2 * LABEL_PADDING) * lanes
        self._scratch = aligned_empty(scratch_shape, dtype)
        self._scratch.fill(quantization.sentinel_cost)
        parallel_map(self._initialize_strip, range(n_strips), threads)
        for direction in range(n_directions):
            self._load_weights(direction)

    def _initialize_strip(self, strip: int) -> None:
        """Zero the messages of ``strip`` and quantize its unary costs."""
        buffers, quantization = self._buffers, self.quantization
        unary, out = quantization.graph.unary, buffers.unary[strip]
        buffers.messages[strip] = 0
        limits, scale = (0.0, quantization.unary_clip), quantization.scale
        kernels.gather_rows(
            unary.values, out.shape[1], unary.minima, limits, scale, buffers.nodes[strip], out, 0
        )

    def _load_weights(self, direction: int) -> None:
        layout, buffers, quantization = self._layout, self._buffers, self.quantization
        group = layout.groups[direction]
        node_offset = flatten_offset(group.offset, layout.shape)
        # Element i is the weight of the edge to node i, and so i + node_offset of that from node i.
        weights = np.zeros(node_offset + math.prod(layout.shape))
        selected = weights[node_offset:].reshape(layout.shape)[group.first_nodes]
        selected[...] = quantization.graph.weights[group.edges].reshape(selected.shape)
        limits, scale = (-math.inf, quantization.weight_clip), quantization.weight_scale

        def load_strip(strip: int) -> None:
            out = buffers.weights[strip].reshape(layout.n_steps, -1, layout.lanes)
            for side, start in (kernels.TO_LATER, node_offset), (kernels.TO_EARLIER, 0):
                plane = side * len(layout.groups) + direction
                kernels.gather_rows(
                    weights[start:], 1, _NO_MINIMA, limits, scale, buffers.nodes[strip], out, plane
                )

        parallel_map(load_strip, range(layout.n_strips), self._threads)

    def _run_on_all_threads(self, run_tasks: Callable[[Array], int]) -> int:
        """Call ``run_tasks`` on each thread with its scratch array, and sum the results."""
        self._buffers.counters[:] = 0
        return sum(parallel_map(run_tasks, self._scratch, self._threads))

    def _run_pass(self, received: Array, *, forward: bool, momentum: int) -> int:
        return self._run_on_all_threads(
            lambda scratch: kernels.run_pass(
                self._buffers, self._term, received, scratch, forward, momentum, *self._constants
            )
        )

    def _run_decoding_pass(self, out: Array, *, use_labels: bool) -> None:
        self._run_on_all_threads(
            lambda _: kernels.decode_labels(
                self._buffers, self._term, use_labels, out, *self._constants
            )
        )

    def iterate(self, momentum: int) -> int:
        # The two message arrays swap roles, so that momentum needs no copy.
        latest, older = self._buffers.messages, self._previous
        self._buffers, self._previous = self._buffers._replace(messages=older), latest
        self._run_pass(latest, forward=True, momentum=momentum)
        return self._run_pass(older, forward=False, momentum=0)

    def decode_labels(self, run_icm: bool) -> Array:
        labels = np.empty(math.prod(self._layout.shape), np.int32)
        if run_icm:
            self._run_decoding_pass(labels[:0], use_labels=False)
        self._run_decoding_pass(labels, use_labels=run_icm)
        return labels

    def get_messages(self) -> _GridMessages:
        scale = self.quantization.scale
        return _GridMessages(self._buffers.messages, self._layout, scale, self._threads)

    def load_messages(self, values: Array, scale: float) -> None:
        layout, quantization, n_labels = (
            self._layout,
            self.quantization,
            self._buffers.unary.shape[2],
        )
        if values.size != len(quantization.graph.edges) * n_labels:
            return
        ratio = quantization.scale / scale
        limits = 0.0, float(math.floor(quantization.max_message / ratio))
        out = self._buffers.messages.reshape(layout.n_strips, layout.n_steps, -1, layout.lanes)

        def load_strip(direction: int, strip: int, edges: Array) -> None:
            kernels.gather_rows(
                values, n_labels, _NO_MINIMA, limits, ratio, edges, out[strip], direction * n_labels
            )

        _map_edge_indices(layout, self._buffers.nodes, self._threads, load_strip)


def _build_term(quantization: GraphQuantization, n_labels: int) -> Any:
    """Return the pairwise term in the form that the grid kernels take."""
    kind = quantization.graph.kind
    if kind > QUADRATIC or quantization.statistics.negative_weight_sum:
        return TableTerm(quantization.quantize_shared_table(n_labels))
    return build_truncated_term(
        kind,
        quantization.table_clip,
        max_band_radius=_MAX_BAND_RADIUS[kind],
        max_unrolled_radius=_MAX_UNROLLED_RADIUS,
    )
