"""Construction of the ``Network`` of a model's factors."""

import math

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import static
from fieldwise.core.memory import aligned_empty, require_memory
from fieldwise.sparse.model.assembly import SMALLER_MODEL_HINT
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors, select_factors
from fieldwise.sparse.model.tables import (
    add_vectors,
    compute_strides,
    copy_weighted_tables,
    index_scope_labels,
)
from fieldwise.sparse.model.topology import compute_ranks
from fieldwise.sparse.propagation.edge_tables import build_edge_tables
from fieldwise.sparse.propagation.network import CONSISTENCY, FLOAT64_LANES, Network
from fieldwise.sparse.propagation.schedule import Schedule

_BYTES_PER_LABEL, _BYTES_PER_POSITION = 36, 110


def require_network_memory(factors: Factors, job: str, network_count: float = 1) -> None:
    """Reject ``job`` before its set-up, unless ``network_count`` networks may fit in memory.

    The estimate omits the tables, which are checked when their size is known.
    """
    position_bytes = _BYTES_PER_POSITION + 8 * int(factors.n_labels.min())
    label_count = int(factors.unary.starts[-1])
    n_bytes = _BYTES_PER_LABEL * label_count + position_bytes * len(factors.scopes)
    job = f"{job} on {len(factors.terms):,} factors and {label_count:,} unary costs"
    require_memory(network_count * n_bytes, job, SMALLER_MODEL_HINT)


class NetworkBuilder:
    """Builds ``network``, and maps its padded arrays back to the model's labels and factors."""

    def __init__(
        self,
        factors: Factors,
        unary: Array,
        schedule: Schedule,
        temperature: float = 0,
        fractions: Array | None = None,
        min_lanes: int = 2,
        read_order: Array | None = None,
    ) -> None:
        """Build the network with the flat, arc-consistent ``unary`` in place of ``factors.unary``.

        Tables are stored in the arc order ``read_order``, by default that of the passes.
        """
        self.factors, self.schedule, self.temperature = factors, schedule, temperature
        n_labels, edges, is_consistency = factors.n_labels, schedule.edges, schedule.is_consistency
        if len(schedule.higher):
            joint, joint_starts = copy_weighted_tables(
                higher := select_factors(factors, schedule.higher)
            )
            add_vectors(
                higher, joint, np.where(unary[index_scope_labels(higher)] < np.inf, 0, np.inf)
            )
            unary = np.concatenate([unary, joint])
            n_labels = np.concatenate([n_labels, np.diff(joint_starts)])
        max_labels = int(n_labels.max())
        lanes = (
            FLOAT64_LANES if max_labels > 4 or len(schedule.higher) else 4 if max_labels > 2 else 2
        )
        lanes = max(lanes, min_lanes)
        self.lanes, sizes = static(lanes), -(-n_labels // lanes) * lanes
        self.max_width = int(sizes.max())
        node_starts, arc_starts = (
            compute_row_starts(sizes),
            compute_row_starts(sizes[edges[:, ::-1]].reshape(-1)),
        )
        job = f"Passing messages on {len(edges):,} edges with up to {max_labels:,} labels"
        require_memory(8.0 * (arc_starts[-1] + 6 * node_starts[-1]), job, SMALLER_MODEL_HINT)

        minima = np.minimum.reduceat(unary, compute_row_starts(n_labels)[:-1])
        padded = aligned_empty((int(node_starts[-1]),), np.float64)
        padded[:] = np.inf
        is_label = (
            slice(None)
            if len(padded) == len(unary)
            else concatenate_ranges(node_starts[:-1], n_labels)
        )
        padded[is_label] = unary - np.repeat(minima, n_labels)

        fractions = np.ones(len(edges)) if fractions is None else fractions
        pairs = np.flatnonzero(~is_consistency)
        if read_order is None:
            read_order = np.append(np.arange(edges.size - 1, 0, -2), np.arange(0, edges.size, 2))
        leaving = 2 * pairs + schedule.flipped[pairs]
        arcs = np.stack([leaving, leaving ^ 1], axis=1)
        owners, temperatures = schedule.owners[pairs], temperature * fractions[pairs]
        terms = build_edge_tables(
            factors, owners, sizes, temperatures, compute_ranks(read_order)[arcs]
        )
        methods, weights = np.full(len(edges), CONSISTENCY, np.int8), np.ones(len(edges))
        methods[pairs], weights[pairs] = terms.methods, terms.weights
        table_starts = np.empty(2 * len(edges), np.int64)
        table_starts[arcs] = terms.table_starts
        if len(schedule.higher):
            table_starts.reshape(-1, 2)[is_consistency] = compute_strides(factors)[
                schedule.positions[is_consistency], None
            ]
        self.offset = math.fsum([factors.constant, minima.sum(), terms.offset])
        """The model's energy minus the network's."""
        self.network = Network(
            n_labels,
            padded,
            node_starts,
            edges,
            arc_starts,
            methods,
            weights,
            fractions,
            terms.tables,
            table_starts,
        )

    def index_labels(self) -> Array:
        """Return the index of each label of each variable in the padded unary array."""
        return concatenate_ranges(
            self.network.node_starts[: self.factors.n_nodes], self.factors.n_labels
        )

    def index_messages(self) -> Array:
        return index_messages(self.factors, self.schedule, self.network.arc_starts)


def index_messages(factors: Factors, schedule: Schedule, arc_starts: Array) -> Array:
    """Return the index in the padded messages of each label of each scope position."""
    return concatenate_ranges(
        arc_starts[schedule.find_incoming_arcs()], factors.n_labels[factors.scopes]
    )
