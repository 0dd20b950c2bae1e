"""The smaller model that remains when each node is restricted to a subset of its labels."""

import functools
import math

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.costs import TAIL_PADDING, Costs, compute_row_starts
from fieldwise.sparse.model.factors import TABLE, Factors, get_entry_cost, get_scope_range
from fieldwise.sparse.model.graph import get_label_count


def wrap_costs(values: Array, starts: Array) -> Costs:
    """Wrap float64 ``values``, which end in ``TAIL_PADDING`` spare entries, without validation.

    ``cost_range`` and ``is_integral`` get the values that promise nothing.
    """
    used = values[: starts[-1]]
    minima = np.minimum.reduceat(used, starts[:-1])
    return Costs(values, starts, minima, math.inf, False, bool(used.max(initial=0) == math.inf))


def build_table_factors(unary: Costs, scopes: Array, scope_starts: Array, tables: Costs) -> Factors:
    """Return the model in which factor f has row f of ``tables``, with weight 1."""
    count = len(scope_starts) - 1
    terms, kinds = np.arange(count, dtype=np.int32), np.full(count, TABLE, np.int8)
    return Factors(unary, scopes, scope_starts, terms, np.ones(count), tables, kinds, 0.0)


class Restriction:
    """Maps between ``parent`` and the model on its ``allowed`` labels.

    ``allowed`` is a boolean array laid out like the unary costs, with at least one true entry for
    each node. Nodes with one allowed label are fixed and removed. The constructor computes only
    the structure; the costs are tabulated on the first use of ``factors`` or ``offset``.

    Attributes
    ----------
    nodes, n_labels
        The parent's index, and the allowed label count, of each remaining node.
    scopes, scope_starts
        The factors that still have two or more nodes, as in ``Factors``.
    positions
        The index into ``parent.scopes`` of each entry of ``scopes``.
    entry_count
        The total size of the restricted tables, as a float.
    """

    def __init__(self, parent: Factors, allowed: Array) -> None:
        self.parent, self.allowed = parent, allowed
        starts = parent.unary.starts
        self._counts = np.add.reduceat(allowed, starts[:-1], dtype=np.int64)
        is_free = self._counts > 1
        self.nodes = np.flatnonzero(is_free)
        self.n_labels = self._counts[self.nodes]
        scope_counts, factor_starts = self._counts[parent.scopes], parent.scope_starts[:-1]
        self._is_free_position = scope_counts > 1
        self._orders = np.add.reduceat(self._is_free_position, factor_starts, dtype=np.int64)
        self._sizes = np.multiply.reduceat(scope_counts, factor_starts)
        self._is_kept = self._orders > 1
        is_kept_position = self._is_free_position & self._is_kept.repeat(parent.orders)
        self.positions = np.flatnonzero(is_kept_position)
        self._node_indices = np.cumsum(is_free, dtype=np.int32) - np.int32(1)
        self.scopes = self._node_indices[parent.scopes[self.positions]]
        self.scope_starts = compute_row_starts(self._orders[self._is_kept])
        self.entry_count = float(self._sizes[self._is_kept].sum(dtype=float))
        self._label_starts = compute_row_starts(self._counts)
        self._labels = np.flatnonzero(allowed) - starts[:-1].repeat(self._counts)

    @functools.cached_property
    def _layout(self) -> tuple[Array, Array, Array]:
        """The unary starts, the table starts, and a target offset for each factor of the parent.

        Targets index one buffer: unary costs, then tables, then an entry for the fixed factors.
        """
        unary_starts = compute_row_starts(self.n_labels)
        table_starts = compute_row_starts(self._sizes[self._is_kept])
        targets = np.full(len(self._sizes), unary_starts[-1] + table_starts[-1])
        targets[self._is_kept] = unary_starts[-1] + table_starts[:-1]
        is_single = self._orders == 1
        single_nodes = self.parent.scopes[
            self._is_free_position & is_single.repeat(self.parent.orders)
        ]
        targets[is_single] = unary_starts[self._node_indices[single_nodes]]
        return unary_starts, table_starts, targets

    @functools.cached_property
    def _costs(self) -> tuple[Factors, float]:
        parent, (unary_starts, table_starts, targets) = self.parent, self._layout
        unary = parent.unary.values[: len(self.allowed)][self.allowed].astype(np.float64)
        node_minima = np.minimum.reduceat(unary, self._label_starts[:-1])
        unary -= np.where(node_minima < math.inf, node_minima, 0).repeat(self._counts)
        values = np.zeros(unary_starts[-1] + table_starts[-1] + TAIL_PADDING)
        values[: unary_starts[-1]] = unary[(self._counts > 1).repeat(self._counts)]
        minima, size = np.empty(len(targets)), self._sizes.max(initial=0)
        scratch = np.empty(size, np.int64), np.empty(size)
        _add_tables(parent, self._label_starts, self._labels, targets, *scratch, values, minima)
        factors = build_table_factors(
            wrap_costs(values, unary_starts),
            self.scopes,
            self.scope_starts,
            wrap_costs(values[unary_starts[-1] :], table_starts),
        )
        if factors.unary.minima.max(initial=0) == math.inf:
            return factors, math.inf
        return factors, math.fsum([parent.constant, *node_minima.tolist(), *minima.tolist()])

    @property
    def factors(self) -> Factors:
        """The restricted model. Its costs are non-negative, and its constant is 0."""
        return self._costs[0]

    @property
    def offset(self) -> float:
        """The parent's energy minus the restricted energy; inf if a term forbids every labeling.

        Each term's minimum is moved here before terms are added to each other, so a large offset
        does not round away the small costs of another term.
        """
        return self._costs[1]

    def expand_labels(self, labels: Array) -> Array:
        """Convert labelings, on the last axis of ``labels``, to labelings of the parent."""
        indices = np.empty((*labels.shape[:-1], len(self._counts)), np.int64)
        indices[...] = self._label_starts[:-1]
        indices[..., self.nodes] += labels
        return self._labels[indices].astype(np.int32)

    def restrict_labels(self, labels: Array) -> Array:
        """Convert a labeling of the parent. A label that is not allowed becomes an allowed one."""
        ranks = np.cumsum(self.allowed)[self.parent.unary.starts[self.nodes] + labels[self.nodes]]
        return np.maximum(ranks - 1 - self._label_starts[self.nodes], 0).astype(np.int32)

    def expand_marginals(self, marginals: Array) -> Array:
        """Convert flat node marginals to the layout of the parent's unary costs."""
        kept = np.ones(len(self._labels))
        kept[(self._counts > 1).repeat(self._counts)] = marginals
        expanded = np.zeros(len(self.allowed))
        expanded[self.allowed] = kept
        return expanded

    def expand_factor_marginals(self, marginals: Array, tables: Array, starts: Array) -> Array:
        """Convert flat node and factor marginals to a table at ``starts[f]`` for each factor f."""
        expanded, entries = np.zeros(starts[-1]), np.empty(self._sizes.max(initial=0), np.int64)
        values, targets = np.concatenate([marginals, tables, [1.0]]), self._layout[2]
        _scatter_tables(
            self.parent,
            self._label_starts,
            self._labels,
            targets,
            entries,
            values,
            starts,
            expanded,
        )
        return expanded


@inline
def _list_entries(factors: Factors, factor: int, starts: Array, labels: Array, out: Array) -> int:
    """Write the C-order index of each allowed joint label of ``factor``, and return their count."""
    first, end = get_scope_range(factors, factor)
    out[0], count = 0, 1
    for position in range(first, end):
        node = v.get(factors.scopes, position)
        start, width = v.get(starts, node), v.get(starts, node + 1) - v.get(starts, node)
        for row in range(count - 1, -1, -1):
            base = v.get(out, row) * get_label_count(factors, node)
            for column in range(width):
                v.put(out, row * width + column, base + v.get(labels, start + column))
        count *= width
    return count


@kernel
def _add_tables(
    factors: Factors,
    starts: Array,
    labels: Array,
    targets: Array,
    entries: Array,
    costs: Array,
    out: Array,
    minima: Array,
) -> None:
    """Add each factor's allowed costs, less their minimum, to ``out`` at its target offset."""
    for factor in range(len(targets)):
        count, minimum = _list_entries(factors, factor, starts, labels, entries), np.inf
        for index in range(count):
            v.put(costs, index, get_entry_cost(factors, factor, v.get(entries, index)))
            minimum = min(minimum, v.get(costs, index))
        minima[factor], target = minimum, targets[factor]
        if minimum < np.inf:
            for index in range(count):
                excess = v.get(costs, index) - minimum
                v.put(out, target + index, v.get(out, target + index) + excess)


@kernel
def _scatter_tables(
    factors: Factors,
    starts: Array,
    labels: Array,
    targets: Array,
    entries: Array,
    values: Array,
    table_starts: Array,
    out: Array,
) -> None:
    for factor in range(len(targets)):
        for index in range(_list_entries(factors, factor, starts, labels, entries)):
            out[table_starts[factor] + entries[index]] = values[targets[factor] + index]
