"""Fixed-point costs, on which message passing is exact, so that its bound is valid.

Each term has its minimum subtracted, is clipped where it is too high to matter, is multiplied by a
power of two and is rounded down. A bound on the integer energy is thus a bound on the excess, as
``cost_statistics`` defines it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model.cost_statistics import (
    EPSILON,
    MAX_SMALL_INTEGER,
    CostStatistics,
    FactorTerms,
)
from fieldwise.sparse.model.costs import TAIL_PADDING, quantize
from fieldwise.sparse.model.graph import PER_EDGE, QUADRATIC, Graph

FACTOR_SENTINEL_COST = 2**62
"""A cost that never attains a minimum in the factor engine, whose sums stay below half of it."""
_MAX_SCALE = 2.0**900


class Headroom(NamedTuple):
    """The integer range that an engine needs, in multiples of the largest pairwise cost range."""

    saturation: int
    """A label that costs this much more than the best label of its node affects no message."""
    messages: int
    """The most that messages and momentum can add to a unary cost."""
    pads_labels: bool
    """Whether the engine pads the unary costs with labels of saturated cost."""


@dataclass(frozen=True)
class Quantization(ABC):
    """A fixed-point format for the costs of one model. A cost of 1 is stored as ``scale``."""

    statistics: CostStatistics
    dtype: Any
    scale: float

    @property
    def is_exact(self) -> bool:
        """Whether no cost is rounded."""
        return self.statistics.is_integral and self.scale >= 1

    @property
    @abstractmethod
    def error(self) -> float:
        """An upper bound on the energy that any labeling loses by rounding."""

    def to_excess_bound(self, integer_bound: int) -> float:
        """Convert a lower bound on the integer energy to a lower bound on the excess."""
        bound = integer_bound / self.scale
        return bound if self.is_exact else bound - 2 * EPSILON * abs(bound)


@dataclass(frozen=True)
class GraphQuantization(Quantization):
    """The format of a pairwise model. ``*_clip`` are the clip values, before scaling."""

    graph: Graph
    table_scale: float
    """The factor of ``scale`` that is applied to the tables. The rest is applied to the weights."""
    unary_clip: float
    table_clip: float
    weight_clip: float

    @property
    def weight_scale(self) -> float:
        """The factor that is applied to the weights; 0 if all tables are constant."""
        return self.scale / self.table_scale if self.table_clip else 0.0

    @property
    def max_message(self) -> int:
        """The largest integer cost range of a pairwise term, and so of a message."""
        return int(self.weight_clip * self.table_clip * self.scale)

    @property
    def saturated_cost(self) -> int:
        """The largest integer unary cost."""
        return int(self.unary_clip * self.scale)

    @property
    def sentinel_cost(self) -> int:
        """A cost that never attains a minimum, and does not overflow with a pairwise cost added."""
        return int(np.iinfo(self.dtype).max) - self.max_message

    @property
    def error(self) -> float:
        if self.is_exact:
            return 0.0
        graph, weight_scale, edge_error = self.graph, self.scale / self.table_scale, 0.0
        if graph.kind > QUADRATIC and not self._has_exact_tables:
            edge_error += self.weight_clip / self.table_scale
        if not (self.statistics.has_integral_weights and weight_scale >= 1):
            edge_error += self.table_clip / weight_scale
        return (graph.n_nodes + len(graph.edges)) / self.scale + len(graph.edges) * edge_error

    @property
    def _has_exact_tables(self) -> bool:
        return self.graph.tables.is_integral and self.table_scale >= 1

    def quantize_unary(self, starts: Array, out: Array) -> None:
        """Write the unary costs of node i to ``out`` at ``starts[i]``."""
        quantize(self.graph.unary, 0, starts, self.scale, self.unary_clip, out)

    def quantize_tables(self, dtype: Any = None) -> Array:
        """Return the tables in the layout of ``graph.tables``, by default as ``self.dtype``."""
        tables = self.graph.tables
        out = np.empty(tables.starts[-1] + TAIL_PADDING, dtype or self.dtype)
        quantize(tables, 0, tables.starts, self.table_scale, self.table_clip, out)
        out[-TAIL_PADDING:] = 0
        return out

    def quantize_shared_table(self, n_labels: int) -> Array:
        """Return the shared table and its transpose, with shape ``(2, n_labels, n_labels)``."""
        job = f"A table of {n_labels:,} labels"
        require_memory(32 * n_labels**2, job, "Use fewer labels.")
        rows, columns = np.arange(n_labels)[:, None], np.arange(n_labels)
        if self.graph.kind <= QUADRATIC:
            entries = [n_labels - 1 + columns - rows] * 2
        else:
            entries = [rows * n_labels + columns, columns * n_labels + rows]
        return self.quantize_tables()[np.stack(entries)]

    def quantize_weights(self) -> Array:
        """Return the weight of each edge."""
        weights = np.minimum(self.graph.weights, self.weight_clip)
        weights *= self.weight_scale
        return np.floor(weights, out=weights).astype(self.dtype)

    def rescale_messages(self, messages: Array, scale: float) -> Array:
        """Convert ``messages`` from ``scale`` to this format, clipped to the valid range."""
        out, ratio = np.empty(messages.shape, self.dtype), self.scale / scale
        max_value = min(int(self.max_message / ratio), np.iinfo(messages.dtype).max)
        return np.multiply(messages.clip(0, max_value), ratio, out=out, casting="unsafe")

    def to_excess_bound(self, integer_bound: int) -> float:
        # Under a negative weight, a term has its minimum where the table has its maximum.
        negative_sum = self.statistics.negative_weight_sum
        offset = negative_sum * self.graph.tables.cost_range
        bound = super().to_excess_bound(integer_bound) + offset
        if negative_sum and not self._has_exact_tables:
            bound -= negative_sum / self.table_scale  # Rounding the table down raised the cost.
        return bound if self.is_exact else bound - 4 * EPSILON * offset


def _round_down_to_power_of_two(value: float) -> float:
    return math.ldexp(0.5, math.frexp(min(value, _MAX_SCALE))[1])


def _compute_clip_value(statistics: CostStatistics, excess: float) -> float:
    """Return a cost that no optimum pays, if some labeling has the given ``excess``."""
    return 4 * min(excess, statistics.max_excess) or 1.0


def build_graph_quantization(
    graph: Graph,
    statistics: CostStatistics,
    dtype: Any,
    headroom: Headroom,
    excess: float = math.inf,
) -> GraphQuantization:
    """Return the format of the largest scale at which no value overflows ``dtype``.

    ``excess`` is that of the best known labeling. Huge and infinite costs are clipped to a small
    multiple of it, which leaves more bits for the small costs.
    """
    tables, clip_value = graph.tables, _compute_clip_value(statistics, excess)
    table_clip, weight_clip = tables.cost_range, statistics.max_weight
    can_clip = not statistics.negative_weight_sum
    if graph.kind <= QUADRATIC:
        if table_clip and can_clip:
            integral = statistics.is_integral
            limit = math.ceil(clip_value) if integral else clip_value / min(table_clip, 1)
            weight_clip = limit if statistics.has_infinite_cost else min(weight_clip, limit)
    elif weight_clip and can_clip:
        limit = clip_value / statistics.min_weight
        limit = math.ceil(limit) if tables.is_integral else limit
        table_clip = limit if statistics.has_infinite_cost else min(table_clip, limit)

    max_message = weight_clip * table_clip
    unary_clip = headroom.saturation * max_message or max(graph.unary.cost_range, 1.0)
    if not (headroom.pads_labels or graph.unary.has_infinite_cost):
        # The cost range may have been rounded to float32.
        unary_clip = min(unary_clip, graph.unary.cost_range * (1 + 2.0**-22))
    max_value = unary_clip + headroom.messages * max_message
    if dtype == np.int64:  # The bound is accumulated in the same type.
        max_value = max(max_value, 3 * len(graph.edges) * max_message)
    scale = _round_down_to_power_of_two(0.999 * np.iinfo(dtype).max / (max_value or 1.0))

    table_scale = _choose_table_scale(graph, statistics, scale, table_clip, weight_clip)
    clips = float(unary_clip), float(table_clip), float(weight_clip)
    return GraphQuantization(statistics, dtype, scale, graph, table_scale, *clips)


def _choose_table_scale(
    graph: Graph, statistics: CostStatistics, scale: float, table_clip: float, weight_clip: float
) -> float:
    """Divide ``scale`` between tables and weights. Small integers need no part of it."""
    level_count = table_clip * weight_clip * scale
    if not level_count:
        return scale
    if graph.kind <= QUADRATIC and not statistics.negative_weight_sum:
        return 1.0
    if statistics.is_integral and scale >= 1:
        return 1.0
    if graph.tables.is_integral and table_clip**2 < level_count:
        return 1.0
    if graph.kind == PER_EDGE or (statistics.has_integral_weights and weight_clip**2 < level_count):
        return scale
    return _round_down_to_power_of_two(math.sqrt(level_count) / table_clip)


@dataclass(frozen=True)
class FactorQuantization(Quantization):
    """The int64 format of a factor graph. ``*_clip`` are the clip values, before scaling."""

    terms: FactorTerms
    unary_clip: float
    table_clip: float
    weight_clip: float
    max_cost_range: float
    """The largest cost range of a clipped factor, before scaling."""

    @property
    def error(self) -> float:
        factors = self.terms.factors
        unit_count = factors.n_nodes + len(factors.terms) + float(self.terms.cost_ranges.sum())
        return 0.0 if self.is_exact else unit_count / self.scale

    def quantize_unary(self, starts: Array) -> Array:
        """Return the unary costs of node i at ``starts[i]``, padded with saturated costs."""
        out = np.full(starts[-1] + TAIL_PADDING, int(self.unary_clip * self.scale))
        quantize(self.terms.factors.unary, 0, starts, self.scale, self.unary_clip, out)
        return out

    def quantize_tables(self) -> tuple[Array, Array]:
        """Return all tables in one array, and the start of each factor's table in it."""
        factors, is_weighted, _, tabulated, rows = self.terms
        shared, shared_start = factors.tables, tabulated.starts[-1]
        out = np.empty(
            shared_start + is_weighted.any() * shared.starts[-1] + TAIL_PADDING, np.int64
        )
        quantize(tabulated, 0, tabulated.starts, self.scale, self.table_clip, out)
        if is_weighted.any():
            quantize(shared, 0, shared.starts, 1.0, float(MAX_SMALL_INTEGER), out[shared_start:])
        starts = shared_start + shared.starts[factors.terms]
        starts[~is_weighted] = tabulated.starts[rows]
        return out, starts

    def quantize_weights(self) -> Array:
        """Return the weight of each factor, which is 1 for a tabulated factor."""
        factors, is_weighted, cost_ranges = self.terms[:3]
        out = np.ones(len(is_weighted), np.int64)
        clipped = np.minimum(factors.weights[is_weighted], self.weight_clip)
        out[is_weighted] = clipped * (cost_ranges > 0) * self.scale
        return out


def build_factor_quantization(
    terms: FactorTerms, statistics: CostStatistics, max_degree: int, excess: float = math.inf
) -> FactorQuantization:
    """Return the format of the largest scale at which no value overflows int64.

    No node has more than ``max_degree`` factors. ``excess`` is that of the best known labeling.
    """
    factors, tables, clip_value = (
        terms.factors,
        terms.tables,
        _compute_clip_value(statistics, excess),
    )
    table_clip = clip_value if tables.has_infinite_cost else min(tables.cost_range, clip_value)
    weights = np.minimum(factors.weights[terms.is_weighted], clip_value)
    max_range = max(table_clip, float(np.max(weights * terms.cost_ranges, initial=0)))
    unary_clip = 3 * max_degree * max_range or max(factors.unary.cost_range, 1.0)
    # A message is at most a belief, which momentum can double, and a factor sums its messages.
    max_value = max(4 * int(factors.orders.max()) * unary_clip, 2 * len(factors.scopes) * max_range)
    scale = _round_down_to_power_of_two(FACTOR_SENTINEL_COST / 2 / max_value)
    return FactorQuantization(
        statistics, np.int64, scale, terms, unary_clip, table_clip, clip_value, max_range
    )
