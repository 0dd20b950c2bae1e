"""An energy split among the trees of a cover, and the bound Φ_ρ that this gives.

The trees are stored as one forest with the costs ρ^T θ^T, so Φ_ρ is its least energy.
"""

import copy
import numbers
from typing import Any, Self

import numpy as np

from fieldwise.core.checks import Array, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.arguments import resolve_node_order
from fieldwise.sparse.covers.averaging import Copies, Forest, average_min_marginals
from fieldwise.sparse.covers.cover import TreeCover
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges, copy_costs
from fieldwise.sparse.model.factor_graph import build_model_like
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.topology import compute_ranks
from fieldwise.sparse.propagation.network import FLOAT64_LANES
from fieldwise.sparse.propagation.network_builder import NetworkBuilder
from fieldwise.sparse.propagation.rounding_error import RoundingErrorBound, prune_costs
from fieldwise.sparse.propagation.schedule import Schedule
from fieldwise.sparse.propagation.sweeps import MessagePasser
from fieldwise.sparse.search.arc_consistency import compute_feasible_unary, compute_supported_unary


class Split:
    """Costs θ^T for each tree T of a cover, such that Σ ρ^T θ^T defines the model's energy.

    It starts at θ^T_ω = θ_ω / ρ_ω. Labels that arc consistency rules out are forbidden.

    Parameters
    ----------
    cover : TreeCover
        The trees and their weights ρ.

    Attributes
    ----------
    bound : float
        Φ_ρ = Σ ρ^T min θ^T, minus its rounding error. It is at most the LP optimum.

    Examples
    --------
    >>> square = fw.GridModel([[[0, 3], [1, 0]], [[1, 0], [1, 0]]], fw.Potts(1))
    >>> split = fw.theory.Split(fw.theory.TreeCover.monotonic_chains(square))
    >>> split.bound <= split.averaged().bound <= 2
    True
    """

    def __init__(self, cover: TreeCover, _error_bound: RoundingErrorBound | None = None) -> None:
        if not isinstance(cover, TreeCover):
            raise FieldwiseError(f"cover must be a TreeCover, not {type(cover).__name__}.")
        self.cover, self.error_bound = (
            cover,
            _error_bound or RoundingErrorBound(prune_costs(cover.model.factors)),
        )
        factors = self.error_bound.factors
        node_fractions = cover.weights[cover.node_trees] / cover.node_weights[cover.node_copies]
        edge_fractions = cover.weights[cover.edge_trees] / cover.edge_weights[cover.edge_copies]
        counts = factors.n_labels[cover.node_copies]
        self.labels = concatenate_ranges(factors.unary.starts[cover.node_copies], counts)
        """The index in the model's unary costs of each label of the forest."""
        unary = compute_feasible_unary(factors)[self.labels] * np.repeat(node_fractions, counts)
        forest = flat.select_factors(factors, cover.edge_copies)
        forest = forest._replace(
            unary=copy_costs(unary, compute_row_starts(counts), str),
            scopes=cover.scopes,
            weights=forest.weights * edge_fractions,
        )
        if len(cover.edge_copies) > len(factors.terms):  # Averaging an edge writes to its tables.
            forest = flat.tabulate_factors(forest)
        self.passes = MessagePasser(
            NetworkBuilder(forest, unary, Schedule(forest), min_lanes=FLOAT64_LANES)
        )
        self._copies = _build_copies(
            cover, self.passes.builder, np.append(node_fractions, edge_fractions)
        )
        self._recompute_messages()

    def _recompute_messages(self) -> None:
        """Recompute every message and ``bound``, which discards accumulated rounding error."""
        self.passes.reset()
        minimum = self.passes.summarize(self.passes.iterate()[0])[0]
        self.bound: float = max(
            minimum - self.error_bound.message_error, self.error_bound.min_energy
        )

    def copy(self) -> Self:
        other = copy.copy(self)
        builder, network = copy.copy(self.passes.builder), self.passes.builder.network
        builder.network = network._replace(unary=network.unary.copy(), tables=network.tables.copy())
        other.passes = MessagePasser(builder)
        other._recompute_messages()
        return other

    def averaged(self, order: Any = None) -> Self:
        """The split after averaging some nodes and edges. Its bound is no lower.

        Parameters
        ----------
        order
            Steps such as ``[("node", 2), ("edge", 0)]``, or all the nodes in some order, each then
            followed by its edges to later ones. By default, the natural order.
        """
        other = self.copy()
        other.average_in_place(validate_steps(order, self.cover.model))
        return other

    def average_in_place(self, steps: Array) -> None:
        """Average the nodes and factors of ``steps``, as returned by ``validate_steps``."""
        passes, network = self.passes, self.passes.builder.network
        focus_arcs = np.full(len(network.n_labels), -1)
        beliefs = passes.halves[0] + passes.halves[1]
        focus_arcs[network.edges[:, 1]] = np.arange(1, 2 * len(network.edges), 2)
        path = np.empty_like(focus_arcs)
        forest = Forest(network, passes.messages, beliefs, focus_arcs, path, passes.scratch)
        average_min_marginals(forest, self._copies, steps, np.empty(self._get_scratch_size()))
        self._recompute_messages()

    def _get_scratch_size(self) -> int:
        builder = self.passes.builder
        n_labels = builder.network.n_labels[builder.network.edges[~builder.schedule.is_consistency]]
        return int(
            ((n_labels[:, 0] + FLOAT64_LANES) * (n_labels[:, 1] + FLOAT64_LANES)).max(
                initial=builder.max_width
            )
        )

    def get_forest_costs(self) -> tuple[Array, Array]:
        """Return the forest's flat unary costs and tables, without the builder's ``offset``."""
        builder, n_edges = self.passes.builder, len(self.cover.model.factors.terms)
        network, schedule, forest = builder.network, builder.schedule, builder.factors
        values, starts = tables.copy_weighted_tables(forest)
        sizes, higher = np.diff(starts), schedule.higher
        joint = concatenate_ranges(network.node_starts[forest.n_nodes : -1], sizes[higher])
        values[concatenate_ranges(starts[higher], sizes[higher])] = network.unary[joint]
        if len(forest.terms) > n_edges:
            pairs = np.flatnonzero(forest.orders == 2)
            arcs = schedule.find_incoming_arcs()[forest.scope_starts[pairs] + 1]
            n_rows, n_columns = (network.n_labels[network.edges.flat[arcs ^ k]] for k in range(2))
            widths = np.repeat(n_columns + -n_columns % FLOAT64_LANES, n_rows)
            rows = concatenate_ranges(np.zeros_like(n_rows), n_rows) * widths
            rows += np.repeat(network.table_starts[arcs], n_rows)
            entries = concatenate_ranges(rows, np.repeat(n_columns, n_rows))
            values[concatenate_ranges(starts[pairs], sizes[pairs])] = network.tables[entries]
        return network.unary[builder.index_labels()], values

    def tree(self, index: int) -> SparseModel:
        """Return θ^T of tree ``index`` as a model on all the nodes, with only that tree's edges."""
        cover, factors, forest = self.cover, self.cover.model.factors, self.passes.builder.factors
        if validate_integer(index, "index") >= len(cover):
            raise FieldwiseError(f"index is {index}, but the cover has {len(cover)} trees.")
        (nodes, edges), weight = self.get_forest_costs(), cover.weights[index]
        unary = np.zeros(factors.unary.starts[-1])
        inside = np.repeat(cover.node_trees == index, forest.n_labels)
        unary[self.labels[inside]] = nodes[inside] / weight
        edges = edges[np.repeat(cover.edge_trees == index, forest.sizes)] / weight
        subgraph = tables.replace_costs(
            flat.select_factors(factors, cover.trees[index]), unary, edges
        )
        return build_model_like(cover.model, subgraph._replace(constant=self.passes.builder.offset))


def _build_copies(cover: TreeCover, builder: NetworkBuilder, fractions: Array) -> Copies:
    forest, factors, schedule = builder.factors, cover.model.factors, builder.schedule
    edges = schedule.find_incoming_arcs()[forest.scope_starts[:-1] + 1]
    edges[schedule.higher] = np.arange(forest.n_nodes, schedule.n_nodes)
    items = np.append(cover.node_copies, factors.n_nodes + cover.edge_copies)
    order = np.argsort(items, kind="stable")
    return Copies(
        compute_row_starts(np.bincount(items)),
        np.append(np.arange(forest.n_nodes), edges)[order],
        fractions[order],
        np.append(np.zeros(factors.n_nodes, np.bool_), factors.orders == 2),
    )


def is_step_list(order: Any) -> bool:
    """Return whether ``order`` lists ``("node", i)`` and ``("edge", e)`` steps, not nodes."""
    return isinstance(order, list | tuple) and all(isinstance(s, list | tuple) for s in order)


def validate_steps(order: Any, model: SparseModel) -> Array:
    """Return the items of ``order`` as indices: node i is i, and factor f is ``n_nodes + f``."""
    factors, n_nodes = model.factors, model.factors.n_nodes
    if not is_step_list(order):
        ranks = compute_ranks(resolve_node_order(order, model))
        first_indices = np.minimum.reduceat(ranks[factors.scopes], factors.scope_starts[:-1])
        return np.argsort(np.append(ranks, first_indices), kind="stable")
    counts = {"node": n_nodes, "edge": len(factors.terms)}
    for step in order:
        is_named = (
            len(step) == 2 and step[0] in list(counts) and isinstance(step[1], numbers.Integral)
        )
        if not (is_named and 0 <= int(step[1]) < counts[step[0]]):
            raise FieldwiseError(
                f'order holds {step!r}, but a step is ("node", i) with i below {n_nodes} or '
                f'("edge", e) with e below {counts["edge"]}.'
            )
    return np.array([index + n_nodes * (kind == "edge") for kind, index in order], np.int64)


def compute_default_tolerance(factors: Factors) -> float:
    """Return 1e-4 times the median cost range of a sample of the terms."""
    sample = np.arange(0, len(factors.terms), 1 + len(factors.terms) // 64)
    terms = (
        (tables.copy_unary_costs(factors), factors.unary.starts),
        tables.copy_weighted_tables(factors, sample),
    )
    ranges = []
    for values, starts in terms:
        maxima = np.maximum.reduceat(np.where(values < np.inf, values, -np.inf), starts[:-1])
        ranges.append((maxima - np.minimum.reduceat(values, starts[:-1]))[:: 1 + len(starts) // 64])
    positive = np.concatenate([term_ranges[term_ranges > 0] for term_ranges in ranges])
    return 1e-4 * float(np.quantile(positive, 0.5, method="lower")) if len(positive) else 0.0


def find_surviving_labels(
    factors: Factors, node_excess: Array, table_excess: Array, tol: float
) -> Array | None:
    """Return which labels keep support among the entries within ``tol`` of their term's minimum.

    The result is a flat boolean array, or None if arc consistency leaves a node without labels.
    """
    unary, entries = (np.where(excess <= tol, 0, np.inf) for excess in (node_excess, table_excess))
    if np.minimum.reduceat(unary, factors.unary.starts[:-1]).max() == np.inf:
        return None
    supported = compute_supported_unary(
        tables.replace_costs(factors, unary, entries)._replace(constant=0.0)
    )
    return None if supported is None else supported == 0


def find_max_excess(indices: Array, excess: Array, size: int) -> Array:
    """Return the maximum of ``excess`` at each of ``size`` targets, given ``indices``."""
    maxima = np.zeros(size)
    np.maximum.at(maxima, indices, excess)
    return maxima


def find_agreed_labels(split: Split, tol: float) -> Array | None:
    """Return ``find_surviving_labels`` for the min-marginals of the trees of ``split``."""
    passes, factors = split.passes, split.cover.model.factors
    forest, beliefs = passes.builder.factors, passes.get_beliefs()
    messages = passes.messages[passes.builder.index_messages()]
    cavities = beliefs[tables.index_scope_labels(forest)] - messages
    edges = tables.add_vectors(forest, split.get_forest_costs()[1], cavities)
    starts = tables.compute_table_starts(factors)
    entries = concatenate_ranges(starts[split.cover.edge_copies], forest.sizes)
    return find_surviving_labels(
        factors,
        find_max_excess(
            split.labels,
            tables.subtract_row_minima(beliefs, forest.unary.starts),
            factors.unary.starts[-1],
        ),
        find_max_excess(
            entries,
            tables.subtract_row_minima(edges, tables.compute_table_starts(forest)),
            starts[-1],
        ),
        tol,
    )
