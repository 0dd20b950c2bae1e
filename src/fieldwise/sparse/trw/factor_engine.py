"""TRW-S on a factor graph of any order: the buffers of the factor kernels."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.memory import aligned_empty, require_memory
from fieldwise.sparse.min_sum import LABEL_PADDING, build_truncated_term
from fieldwise.sparse.model.assembly import SMALLER_MODEL_HINT
from fieldwise.sparse.model.costs import TAIL_PADDING, compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import TABLE, Factors
from fieldwise.sparse.model.topology import Adjacency, compute_ranks
from fieldwise.sparse.search import local_search
from fieldwise.sparse.trw import factor_kernels as kernels
from fieldwise.sparse.trw.factor_kernels import FIRST, LANES, LAST, NOT_TRUNCATED
from fieldwise.sparse.trw.graph_engine import compute_share_fractions
from fieldwise.sparse.trw.graph_kernels import apply_momentum
from fieldwise.sparse.trw.quantization import FACTOR_SENTINEL_COST, FactorQuantization


@dataclass(frozen=True)
class _FactorMessages:
    values: Array
    slot_starts: Array
    """For each scope position of the model, where its slot begins in ``values``."""
    label_counts: Array
    scale: float
    order: Array
    has_row_per_position: ClassVar[bool] = True

    def to_array(self) -> Array:
        return self.values[concatenate_ranges(self.slot_starts, self.label_counts)]


class FactorEngine:
    """An ``Engine`` for factors of any order and any mix of terms.

    Factor f of ``quantization`` is factor ``original_indices[f]`` of the model. ``is_forest`` says
    that ``order`` lists a forest with parents before children.
    """

    def __init__(
        self,
        quantization: FactorQuantization,
        incidence: Adjacency,
        order: Array,
        original_indices: Array,
        *,
        momentum: bool,
        is_forest: bool,
    ) -> None:
        terms, factors = quantization.terms, quantization.terms.factors
        n_labels, scopes = factors.n_labels, factors.scopes
        sizes = -(-n_labels // LANES) * LANES
        node_starts, slot_starts = compute_row_starts(sizes), compute_row_starts(sizes[scopes])
        message_count = int(slot_starts[-1]) + -int(slot_starts[-1]) % TAIL_PADDING
        is_truncated = terms.is_weighted & (factors.kinds[factors.terms] != TABLE)
        max_size, max_table_size = (
            int(sizes.max()),
            int(factors.sizes[~is_truncated].max(initial=0)),
        )
        value_count = node_starts[-1] + 3 * message_count + terms.tables.starts[-1]
        require_memory(
            8 * (value_count + 2 * max_table_size) + 32 * len(scopes),
            f"TRW-S on {factors.n_nodes:,} variables and {len(factors.terms):,} factors",
            SMALLER_MODEL_HINT,
        )

        roles = _compute_roles(factors, order)
        # In a forest, the whole belief goes to the parent, which makes one pass exact.
        n_chains = np.ones(len(order), np.int64)
        for role in () if is_forest else (FIRST, LAST):
            n_chains = np.maximum(
                n_chains, np.bincount(scopes[roles != role], minlength=len(order))
            )
        fractions = compute_share_fractions(incidence, np.int64)
        tables, table_starts = quantization.quantize_tables()
        truncation_rows = np.cumsum(factors.kinds != TABLE)[factors.terms] - 1
        scratch_size = max(max_table_size, max_size) + 2 * LABEL_PADDING
        messages = aligned_empty((message_count,), np.int64)
        messages.fill(0)
        self.quantization, self._is_forest = quantization, is_forest
        self._original_indices = original_indices
        self._previous = np.zeros(message_count if momentum else 0, np.int64)
        self._buffers = kernels.FactorBuffers(
            incidence=incidence,
            order=order,
            n_labels=n_labels,
            unary=quantization.quantize_unary(node_starts),
            node_starts=node_starts,
            share_fractions=np.where(n_chains > 1, fractions[n_chains], 1),
            messages=messages,
            slot_starts=slot_starts,
            label_counts=n_labels[scopes].astype(np.int32),
            roles=roles,
            scope_starts=factors.scope_starts,
            weights=quantization.quantize_weights(),
            table_starts=table_starts,
            truncation_rows=np.where(is_truncated, truncation_rows, NOT_TRUNCATED).astype(np.int32),
            tables=tables,
            truncations=_tabulate_truncations(factors),
            distance_costs=np.arange(LABEL_PADDING + 1) ** np.array([[1], [2]]),
            belief=np.empty(max_size, np.int64),
            pair_cost=np.full(max_size + 2 * LABEL_PADDING, FACTOR_SENTINEL_COST),
            leading_cost=np.full(scratch_size, FACTOR_SENTINEL_COST),
            trailing_cost=np.zeros(scratch_size, np.int64),
            min_marginals=np.zeros(scratch_size, np.int64),
        )

    def iterate(self, momentum: int) -> int:
        buffers = self._buffers
        apply_momentum(buffers.messages, self._previous, momentum)
        if not self._is_forest:
            kernels.run_pass(buffers, True, buffers.order, 0)
        return kernels.run_pass(buffers, False, buffers.order, 0)

    def decode_labels(self, run_icm: bool) -> Array:
        buffers, quantization = self._buffers, self.quantization
        labels = np.empty_like(buffers.order)
        penalty = int(quantization.max_cost_range * quantization.scale) + 1
        kernels.run_pass(buffers._replace(messages=buffers.messages.copy()), True, labels, penalty)
        if run_icm:
            local_search.run_icm(quantization.terms.factors, buffers.incidence, labels)
        return labels

    def _compute_positions(self) -> Array:
        """Return the engine's position for each scope position of the model."""
        factors, starts = compute_ranks(self._original_indices), self._buffers.scope_starts
        return concatenate_ranges(starts[factors], np.diff(starts)[factors])

    def get_messages(self) -> _FactorMessages:
        buffers, positions = self._buffers, self._compute_positions()
        starts, counts = buffers.slot_starts[positions], buffers.label_counts[positions]
        return _FactorMessages(
            buffers.messages, starts, counts, self.quantization.scale, buffers.order
        )

    def load_messages(self, values: Array, scale: float) -> None:
        buffers, quantization, positions = (
            self._buffers,
            self.quantization,
            self._compute_positions(),
        )
        counts = buffers.label_counts[positions]
        if values.size == counts.sum():
            # After a backward pass, first slots hold messages; the others have shares subtracted.
            lower = np.where(buffers.roles[positions] == FIRST, 0, -2 * quantization.unary_clip)
            costs = np.clip(values / scale, lower.repeat(counts), quantization.max_cost_range)
            indices = concatenate_ranges(buffers.slot_starts[positions], counts)
            buffers.messages[indices] = costs * quantization.scale


def _compute_roles(factors: Factors, order: Array) -> Array:
    """Return ``FIRST``, ``LAST`` or 0 for each scope position, by the rank of its node."""
    ranks, roles = compute_ranks(order)[factors.scopes], np.zeros(len(factors.scopes), np.int8)
    for role, extremum in (FIRST, np.minimum), (LAST, np.maximum):
        extreme_ranks = extremum.reduceat(ranks, factors.scope_starts[:-1])
        roles[ranks == extreme_ranks.repeat(factors.orders)] = role
    return roles


def _tabulate_truncations(factors: Factors) -> Array:
    """Return the fields of the ``Truncation`` of each truncated term, with shape ``(n, 4)``."""
    terms = np.flatnonzero(factors.kinds != TABLE)
    caps = factors.tables.values[factors.tables.starts[terms]]
    truncations = [
        build_truncated_term(power, cap, max_band_radius=-1).truncation
        for power, cap in zip(factors.kinds[terms].tolist(), caps.tolist(), strict=True)
    ]
    return np.array(truncations, np.float64).reshape(-1, 4)
