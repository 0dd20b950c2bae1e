"""The choice of engine, node order and fixed-point format for a model."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.arguments import Order, validate_order
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.cost_statistics import (
    EPSILON,
    CostStatistics,
    classify_terms,
    compute_cost_statistics,
    estimate_typical_cost,
)
from fieldwise.sparse.model.factors import (
    TABLE,
    Factors,
    convert_to_factors,
    find_hard_factors,
    select_factors,
    tabulate_factors,
)
from fieldwise.sparse.model.graph import (
    PER_EDGE,
    SHARED,
    Graph,
    merge_repeated_edges,
    tabulate_graph,
)
from fieldwise.sparse.model.optimality import remove_unreachable_costs
from fieldwise.sparse.model.pairwise_models import GridModel, PairwiseModel
from fieldwise.sparse.model.topology import (
    Adjacency,
    build_adjacency,
    build_incidence,
    compute_ranks,
    order_breadth_first,
)
from fieldwise.sparse.search.arc_consistency import forbid_unsupported
from fieldwise.sparse.trw import graph_engine, grid_engine
from fieldwise.sparse.trw.engine import Engine
from fieldwise.sparse.trw.factor_engine import FactorEngine
from fieldwise.sparse.trw.grid_layout import Grid
from fieldwise.sparse.trw.quantization import (
    FactorQuantization,
    GraphQuantization,
    Quantization,
    build_factor_quantization,
    build_graph_quantization,
)

_MIN_SCALE = {np.int16: 8, np.int32: 256}
"""Integer costs need some fractional bits, since beliefs are divided repeatedly."""
_MIN_REFINEMENT_RATIO = 16
_MAX_TINY_COSTS = 2**12
"""With at most this many unary costs, int64 is as fast as int32."""
_MAX_TINY_ENTRIES = 2**16
_MAX_SMALL_ENTRIES = 2**20
_MAX_TABULATED_ENTRIES = 2**26
_MAX_SMALL_TABLE = 256
_MAX_UNSORTED_FACTORS = 2**12
_OUTLIER_RATIO = 2**30


class Plan(ABC):
    """A model, prepared for one kind of engine.

    Attributes
    ----------
    form
        The costs that the engine quantizes. Its energies are the model's, up to ``merge_error``.
    statistics
        The statistics of ``form``.
    merge_error
        An upper bound on the rounding error from adding up repeated edges.
    is_infeasible
        Whether preparation proved that every labeling has infinite energy.
    """

    form: Graph | Factors
    statistics: CostStatistics
    merge_error = 0.0
    is_infeasible: bool

    def __init__(self, model: SparseModel) -> None:
        self.model = model

    @functools.cached_property
    def factors(self) -> Factors:
        """``form`` as ``Factors``."""
        if not isinstance(self.form, Graph):
            return self.form
        return (
            self.model.factors if self.form is self.model.graph else convert_to_factors(self.form)
        )

    @abstractmethod
    def choose_quantization(self) -> Quantization:
        """Return the narrowest format that is likely to be precise enough."""

    @abstractmethod
    def refine_quantization(self, current: Quantization, excess: float) -> Quantization | None:
        """Return a much finer format, if there is one, given the best labeling's ``excess``."""

    @abstractmethod
    def create_engine(self, quantization: Any) -> Engine:
        """Return an engine with zero messages, for a format that this plan returned."""


def build_plan(model: SparseModel, order: Order, *, momentum: bool, threads: int) -> Plan:
    """Return the plan for ``model``. ``order`` is validated as the argument of ``trws``."""
    validated_order = validate_order(order, model)
    if _needs_factor_engine(model):
        return FactorPlan(model, validated_order, momentum=momentum)
    return GraphPlan(model, validated_order, momentum=momentum, threads=threads)


def _needs_factor_engine(model: SparseModel) -> bool:
    """Return whether ``model`` has higher orders, or mixed terms that are too large to tabulate."""
    if not model.is_pairwise:
        return True
    if isinstance(model, PairwiseModel):
        return False
    factors = model.factors
    if len(factors.kinds) == 1 and (factors.kinds[0] != TABLE or np.ptp(factors.n_labels) == 0):
        return False
    limit = 4 * factors.tables.starts[-1] + _MAX_SMALL_TABLE * len(factors.terms)
    return bool(factors.sizes.sum(dtype=float) > max(_MAX_SMALL_ENTRIES, limit))


def _prune[Form: (Graph, Factors)](form: Form, has_infinite_cost: bool) -> Form | None:
    """Forbid unsupported labels and remove the costs at forbidden labels; None if infeasible."""
    pruned = forbid_unsupported(form) if has_infinite_cost else form
    return None if pruned is None else remove_unreachable_costs(pruned)


def _estimate_merge_error(unmerged: Graph, merged: Graph) -> float:
    """Return an upper bound on the rounding error that offsets cause when edges are added up."""
    unary = merged.unary._replace(minima=np.zeros(merged.n_nodes))
    magnitude = sum(
        compute_cost_statistics(graph._replace(unary=unary, constant=0.0)).minima_magnitude
        for graph in (unmerged, merged)
    )
    # Each addition rounds once, and no edge is repeated more often than a node has edges.
    return int(np.bincount(unmerged.edges.reshape(-1)).max()) * EPSILON * magnitude


class GraphPlan(Plan):
    """The plan for a pairwise model, which the grid engine or the graph engine solves."""

    form: Graph

    def __init__(
        self, model: SparseModel, order: Array | str | None, *, momentum: bool, threads: int
    ) -> None:
        super().__init__(model)
        self._order, self._momentum, self._threads = order, momentum, threads
        self._is_forest = False
        self.is_infeasible = not self._prepare_graph()
        self._grid = self._find_grid()

    def _set_form(self, graph: Graph | None) -> bool:
        """Make ``graph`` the current form, and return whether it may be feasible."""
        if graph is not None and graph is not getattr(self, "form", None):
            self.form, self.statistics = graph, compute_cost_statistics(graph)
        return graph is not None and self.statistics.min_energy < math.inf

    def _prepare_graph(self) -> bool:
        """Set ``form``, ``statistics`` and ``merge_error``; return False if it is infeasible."""
        graph, unmerged = self.model.simple_graph, None
        if len(graph.edges) < len(self.model.graph.edges):
            # Unreachable costs are removed first, since the merge error is relative to the minima.
            self._set_form(self.model.graph)
            if not self._set_form(_prune(self.form, self.statistics.has_infinite_cost)):
                return False
            if self.form is not self.model.graph:
                graph = merge_repeated_edges(self.form)
            unmerged = None if self.statistics.is_integral else self.form
        self._set_form(graph)
        if self._should_tabulate():
            self._set_form(tabulate_graph(self.form))
        if not self._set_form(_prune(self.form, self.statistics.has_infinite_cost)):
            return False
        if unmerged is not None:
            self.merge_error = _estimate_merge_error(unmerged, self.form)
            self.statistics = self.statistics._replace(is_integral=False)
        return True

    def _should_tabulate(self) -> bool:
        """Return whether a table for each edge gives more precision at an acceptable cost.

        One table under many weights shares its bits with them, and with a negative weight neither
        can be clipped.
        """
        graph, statistics = self.form, self.statistics
        if graph.kind == PER_EDGE or not (graph.kind == SHARED or statistics.negative_weight_sum):
            return False
        entry_count = len(graph.edges) * int(graph.n_labels.max()) ** 2
        if entry_count <= _MAX_TINY_ENTRIES and not statistics.is_integral:
            return True
        if not statistics.negative_weight_sum:
            return False
        max_range = statistics.max_weight * graph.tables.cost_range
        has_outlier = max_range > _OUTLIER_RATIO * estimate_typical_cost(graph.unary)
        return statistics.has_infinite_cost or (
            has_outlier and entry_count <= _MAX_TABULATED_ENTRIES
        )

    def _find_grid(self) -> Grid | None:
        """Return the grid, if the grid engine can solve the model in the requested order."""
        model, order = self.model, self._order
        if self.form.kind == PER_EDGE or isinstance(order, np.ndarray) or order == "breadth_first":
            return None
        if isinstance(model, GridModel):
            grid = Grid(model.shape, model.connectivity)
        elif model.grid_shape is not None:
            grid = Grid(model.grid_shape, connectivity=1)
        else:
            return None
        return grid if grid_engine.is_supported(grid) else None

    @functools.cached_property
    def adjacency(self) -> Adjacency:
        """The adjacency of ``form``, in the order of the passes."""
        graph, order = self.form, self._order
        if isinstance(order, np.ndarray):
            return build_adjacency(graph.edges, order)
        adjacency = build_adjacency(graph.edges, np.arange(graph.n_nodes, dtype=np.int32))
        if order == "breadth_first" or (order is None and len(graph.edges) < graph.n_nodes):
            nodes, self._is_forest = order_breadth_first(adjacency)
            if order or self._is_forest:
                return build_adjacency(graph.edges, nodes)
        return adjacency

    def _build_quantization(self, dtype: Any, excess: float = math.inf) -> GraphQuantization:
        if self._grid is None:
            headroom = graph_engine.compute_headroom(self.adjacency)
        else:
            headroom = grid_engine.compute_headroom(self._grid)
        return build_graph_quantization(self.form, self.statistics, dtype, headroom, excess)

    def choose_quantization(self) -> GraphQuantization:
        if self.statistics.is_integral:
            for dtype in (np.int16, np.int32) if self._grid else (np.int32,):
                if (quantization := self._build_quantization(dtype)).scale >= _MIN_SCALE[dtype]:
                    return quantization
        elif self.form.unary.starts[-1] > _MAX_TINY_COSTS and not self.statistics.has_infinite_cost:
            quantization = self._build_quantization(np.int32)
            if not self._is_forest:
                return quantization
        return self._build_quantization(np.int64)

    def refine_quantization(self, current: Quantization, excess: float) -> GraphQuantization | None:
        for dtype in (np.int32, np.int64) if current.dtype != np.int64 else (np.int64,):
            quantization = self._build_quantization(dtype, excess)
            if quantization.scale >= _MIN_REFINEMENT_RATIO * current.scale:
                return quantization
        return None

    def create_engine(self, quantization: GraphQuantization) -> Engine:
        if self._grid is not None:
            return grid_engine.GridEngine(
                quantization, self._grid, momentum=self._momentum, threads=self._threads
            )
        return graph_engine.GraphEngine(
            quantization, self.adjacency, momentum=self._momentum, is_forest=self._is_forest
        )


class FactorPlan(Plan):
    """The plan for a model that the factor engine solves."""

    form: Factors

    def __init__(self, model: SparseModel, order: Array | str | None, *, momentum: bool) -> None:
        super().__init__(model)
        pruned = _prune(model.factors, bool(find_hard_factors(model.factors).any()))
        self.form, self._momentum = model.factors if pruned is None else pruned, momentum
        self._order, self._is_forest = _choose_order(self.form, order)
        factors, self._original_indices = _sort_factors(self.form, self._order)
        self._incidence, self._terms = build_incidence(factors), classify_terms(factors)
        self._max_degree = int(np.bincount(factors.scopes).max())
        self.statistics = compute_cost_statistics(self._terms)
        self.is_infeasible = pruned is None or self.statistics.min_energy == math.inf

    def choose_quantization(self, excess: float = math.inf) -> FactorQuantization:
        return build_factor_quantization(self._terms, self.statistics, self._max_degree, excess)

    def refine_quantization(
        self, current: Quantization, excess: float
    ) -> FactorQuantization | None:
        refined = self.choose_quantization(excess)
        return refined if refined.scale >= _MIN_REFINEMENT_RATIO * current.scale else None

    def create_engine(self, quantization: FactorQuantization) -> Engine:
        return FactorEngine(
            quantization,
            self._incidence,
            self._order,
            self._original_indices,
            momentum=self._momentum,
            is_forest=self._is_forest,
        )


def _choose_order(factors: Factors, order: Array | str | None) -> tuple[Array, bool]:
    """Return the order of the nodes, and whether it lists a forest with parents first."""
    if isinstance(order, np.ndarray):
        return order, False
    may_be_forest = len(factors.scopes) < factors.n_nodes + len(factors.terms)
    if order == "breadth_first" or (order is None and may_be_forest):
        vertices, is_forest = order_breadth_first(build_incidence(factors))
        if order or is_forest:
            return vertices[vertices < factors.n_nodes], is_forest
    return np.arange(factors.n_nodes, dtype=np.int32), False


def _sort_factors(factors: Factors, order: Array) -> tuple[Factors, Array]:
    """Sort many factors by their first node, for locality. Also return their original indices."""
    if len(factors.terms) <= _MAX_UNSORTED_FACTORS:
        return factors, np.arange(len(factors.terms))
    ranks = np.minimum.reduceat(compute_ranks(order)[factors.scopes], factors.scope_starts[:-1])
    factors = select_factors(factors, original_indices := np.argsort(ranks, kind="stable"))
    has_own_tables = len(factors.kinds) == len(factors.terms) and (factors.kinds == TABLE).all()
    return tabulate_factors(factors) if has_own_tables else factors, original_indices
