"""TRW-S on any pairwise graph: the buffers of the graph kernels."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import static
from fieldwise.core.memory import aligned_empty, require_memory
from fieldwise.sparse.min_sum import LABEL_PADDING, build_truncated_term
from fieldwise.sparse.model.assembly import SMALLER_MODEL_HINT
from fieldwise.sparse.model.costs import TAIL_PADDING, compute_row_starts
from fieldwise.sparse.model.graph import PER_EDGE, QUADRATIC
from fieldwise.sparse.model.topology import Adjacency
from fieldwise.sparse.trw import graph_kernels as kernels
from fieldwise.sparse.trw.messages import copy_rows
from fieldwise.sparse.trw.quantization import GraphQuantization, Headroom

_ICM_PASSES = 4
_MAX_LANES = 16
_INDEX_BYTES_PER_EDGE = 128
_MIN_NARROW_TABLE_ENTRIES = 2**15
"""Tables with more entries in total are limited by memory bandwidth, and use a narrower dtype."""


def compute_headroom(adjacency: Adjacency) -> Headroom:
    """Return the headroom for a graph, which grows with its maximum degree."""
    degree = max(int((adjacency.starts[2::2] - adjacency.starts[:-2:2]).max()), 1)
    return Headroom(saturation=3 * degree, messages=3 * degree + 4, pads_labels=True)


def compute_share_fractions(adjacency: Adjacency, dtype: Any) -> Array:
    """Return, for each n, a float just below 1/n, so that n shares never exceed a belief."""
    float_type = np.float32 if dtype == np.int32 else np.float64
    max_chains = int((adjacency.starts[1:-1] - adjacency.starts[:-2]).max())
    numerator = 1 - 2 * float(np.finfo(float_type).eps)
    return (numerator / np.arange(max_chains + 1).clip(1)).astype(float_type)


@dataclass(frozen=True)
class _GraphMessages:
    values: Array
    edge_slots: Array
    row_lengths: Array
    scale: float
    order: Array
    has_row_per_position: ClassVar[bool] = False

    def to_array(self) -> Array:
        starts = compute_row_starts(self.row_lengths)
        out = np.empty(starts[-1], self.values.dtype)
        copy_rows(self.values, self.edge_slots, self.row_lengths, 1, out, starts)
        return out


class GraphEngine:
    """An ``Engine`` for any pairwise model, which uses vectors across labels.

    ``is_forest`` says that ``adjacency.order`` lists a forest with parents before children.
    """

    def __init__(
        self,
        quantization: GraphQuantization,
        adjacency: Adjacency,
        *,
        momentum: bool,
        is_forest: bool,
    ) -> None:
        graph, dtype = quantization.graph, quantization.dtype
        n_labels, n_edges = graph.n_labels, len(graph.edges)
        max_labels = int(n_labels.max())
        lanes = 4 if max_labels <= 4 else 8 if max_labels <= 8 else _MAX_LANES
        if n_labels.min() == max_labels:
            self._row_lengths = np.full(n_edges, max_labels)
        else:
            self._row_lengths = np.maximum(*n_labels[graph.edges.T])
        slot_sizes = _round_up(self._row_lengths, lanes)
        node_starts = compute_row_starts(_round_up(n_labels, lanes))
        message_count = _round_up(int(slot_sizes.sum()), TAIL_PADDING)
        value_count = int(node_starts[-1]) + message_count * (1 + momentum)
        require_memory(
            value_count * np.dtype(dtype).itemsize + _INDEX_BYTES_PER_EDGE * n_edges,
            f"TRW-S on {graph.n_nodes:,} nodes and {n_edges:,} edges with {max_labels} labels",
            SMALLER_MODEL_HINT,
        )

        unary = aligned_empty((int(node_starts[-1]) + TAIL_PADDING,), dtype)
        unary.fill(quantization.saturated_cost)
        quantization.quantize_unary(node_starts, unary)
        messages = aligned_empty((message_count,), dtype)
        messages.fill(0)
        max_size = _round_up(max_labels, lanes)
        cost = aligned_empty((max_size + 2 * LABEL_PADDING,), dtype)
        cost.fill(quantization.sentinel_cost)
        cost[LABEL_PADDING:-LABEL_PADDING] = quantization.saturated_cost
        self.quantization, self._is_forest, self._order = quantization, is_forest, adjacency.order
        self._constants = static(max_labels <= lanes), static(lanes)
        self._previous = aligned_empty((message_count if momentum else 0,), dtype)
        self._buffers = kernels.GraphBuffers(
            schedule=_compute_schedule(adjacency, n_labels),
            arc_starts=np.empty(2 * graph.n_nodes + 1, np.int64),
            arcs=np.empty(2 * n_edges, np.int32),
            n_labels=n_labels,
            unary=unary,
            node_starts=node_starts,
            messages=messages,
            slots=np.empty(2 * n_edges, np.int64),
            heads=np.empty(2 * n_edges, np.int32),
            head_label_counts=np.empty(2 * n_edges, np.int32),
            weights=np.empty(2 * n_edges, dtype),
            share_fractions=compute_share_fractions(adjacency, dtype),
            saturated_cost=quantization.saturated_cost,
            belief=aligned_empty((max_size,), dtype),
            cost=cost,
        )
        self._edge_slots = np.empty(n_edges, np.int64)
        weights = quantization.quantize_weights()
        kernels.index_arcs(adjacency, self._buffers, weights, slot_sizes, self._edge_slots)
        self._term = self._build_term(max_labels)

    def _build_term(self, max_labels: int) -> Any:
        """Return the pairwise term in the form that the graph kernels take."""
        quantization, graph = self.quantization, self.quantization.graph
        if graph.kind <= QUADRATIC and not quantization.statistics.negative_weight_sum:
            cap = quantization.table_clip
            return build_truncated_term(graph.kind, cap, max_band_radius=LABEL_PADDING)
        max_entry = int(quantization.table_clip * quantization.table_scale)
        if graph.kind == PER_EDGE:
            values, arc_starts = self._arrange_tables(max_entry)
        elif graph.kind <= QUADRATIC:
            values = quantization.quantize_tables()
            arc_starts = np.full(graph.edges.size, max_labels - 1)
        else:
            values = quantization.quantize_shared_table(max_labels)
            values = np.pad(values.reshape(-1), (0, TAIL_PADDING))
            arc_starts = np.tile([0, max_labels**2], len(graph.edges))
        arcs = self._buffers.arcs
        starts, reverse_starts = arc_starts.take(arcs), arc_starts.take(arcs ^ 1)
        return kernels.ArcTables(values, starts, reverse_starts, max_entry, graph.kind <= QUADRATIC)

    def _arrange_tables(self, max_entry: int) -> tuple[Array, Array]:
        """Return the table of every arc in one array, and where each begins, by arc number."""
        graph, dtype = self.quantization.graph, self.quantization.dtype
        entry_count = int(graph.tables.starts[-1])
        if entry_count > _MIN_NARROW_TABLE_ENTRIES and max_entry < 2**16:
            dtype = np.min_scalar_type(max_entry)
        job = f"A table for each of {len(graph.edges):,} edges"
        require_memory(3 * entry_count * np.dtype(dtype).itemsize, job, SMALLER_MODEL_HINT)
        values = aligned_empty((2 * entry_count + TAIL_PADDING,), dtype)
        arc_starts = np.empty(graph.edges.size, np.int64)
        tables = self.quantization.quantize_tables(dtype)
        kernels.arrange_tables(self._buffers, tables, graph.tables.starts, arc_starts, values)
        values[-TAIL_PADDING:] = 0
        return values, arc_starts

    def iterate(self, momentum: int) -> int:
        kernels.apply_momentum(self._buffers.messages, self._previous, momentum)
        return kernels.run_iteration(self._buffers, self._term, self._is_forest, *self._constants)

    def decode_labels(self, run_icm: bool) -> Array:
        n_nodes, n_passes = self.quantization.graph.n_nodes, _ICM_PASSES if run_icm else 0
        labels, is_stale = np.empty(n_nodes, np.int32), np.empty(n_nodes, np.bool_)
        kernels.decode_labels(
            self._buffers, self._term, labels, is_stale, n_passes, *self._constants
        )
        return labels

    def get_messages(self) -> _GraphMessages:
        buffers, scale = self._buffers, self.quantization.scale
        return _GraphMessages(
            buffers.messages, self._edge_slots, self._row_lengths, scale, self._order
        )

    def load_messages(self, values: Array, scale: float) -> None:
        starts = compute_row_starts(self._row_lengths)
        if values.size == starts[-1]:
            values = self.quantization.rescale_messages(values, scale)
            copy_rows(
                values, starts, self._row_lengths, 1, self._buffers.messages, self._edge_slots
            )


def _compute_schedule(adjacency: Adjacency, n_labels: Array) -> Array:
    """Return the nodes in the order in which the kernels visit them, as int32."""
    keys, node_bits = np.empty(len(n_labels), np.int64), len(n_labels).bit_length()
    kernels.compute_schedule_keys(adjacency, n_labels, node_bits, keys)
    keys.sort()
    return (keys & ((1 << node_bits) - 1)).astype(np.int32)


def _round_up(sizes: Any, multiple: int) -> Any:
    """Round integers up to a multiple of a power of two."""
    return (sizes + (multiple - 1)) & -multiple
