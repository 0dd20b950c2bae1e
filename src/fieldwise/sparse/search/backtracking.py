"""Finding a labeling of finite energy near an infeasible one.

The search is backtracking that maintains arc consistency. It branches first on the node with the
highest ratio of conflict count to domain size, and restarts at growing intervals.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.sparse.model.factors import Factors, get_scope_range
from fieldwise.sparse.search.arc_consistency import (
    NO_CONFLICT,
    REMOVED_COUNT,
    WORK_COUNT,
    Domains,
    compute_consistent_domains,
    enqueue_factors,
    find_next_label,
    propagate_removals,
    remove_label,
    undo_removals,
)
from fieldwise.sparse.search.local_search import compute_local_cost, run_icm

_FOUND, _INFEASIBLE, _WORK_LIMIT_REACHED = range(3)
_FIRST_RESTART = 64
_MAX_CONFLICT_NODES = 1024
_BASE_WORK_LIMIT = 2**24
"""Cost reads allowed in one search, in addition to 8 times those of the first propagation."""


class _SearchBuffers(NamedTuple):
    decisions: Array
    """For each depth: the node, its label, the prior removal count and the first unfixed node."""
    conflict_counts: Array
    conflict_nodes: Array
    """The first ``_MAX_CONFLICT_NODES`` nodes that were in a conflict."""


class Repair:
    """A search for feasible labelings of ``factors``. Proved removals persist between calls."""

    def __init__(self, factors: Factors) -> None:
        self._domains = compute_consistent_domains(factors)
        self.impossible = self._domains is None
        """Whether every labeling is proved to be forbidden."""
        self._max_work = _BASE_WORK_LIMIT + (
            8 * int(self._domains.counters[WORK_COUNT]) if self._domains else 0
        )
        n_nodes = factors.n_nodes
        self._buffers = _SearchBuffers(
            np.empty((n_nodes, 4), np.int64),
            np.zeros(n_nodes),
            np.empty(_MAX_CONFLICT_NODES, np.int64),
        )

    def __call__(self, labels: Array) -> Array | None:
        """Return a feasible labeling near ``labels``, or None if the search finds none."""
        if (domains := self._domains) is None or self.impossible:
            return None
        labels, domains.counters[WORK_COUNT], self._buffers.conflict_counts[:] = labels.copy(), 0, 0
        outcome = _backtrack(domains, self._buffers, labels, self._max_work)
        self.impossible = outcome == _INFEASIBLE
        if outcome != _FOUND:
            return None
        run_icm(domains.factors, domains.adjacency, labels)
        return labels


@inline
def _select_conflict_node(domains: Domains, buffers: _SearchBuffers, n_conflict_nodes: int) -> int:
    """Return the unfixed node with the most conflicts per allowed label, or -1."""
    selected, max_ratio = -1, 0.0
    for node in buffers.conflict_nodes[:n_conflict_nodes]:
        if (
            domains.sizes[node] > 1
            and buffers.conflict_counts[node] > max_ratio * domains.sizes[node]
        ):
            selected, max_ratio = node, buffers.conflict_counts[node] / domains.sizes[node]
    domains.counters[WORK_COUNT] += n_conflict_nodes // 4
    return selected


@inline
def _select_label(domains: Domains, labels: Array, node: int) -> None:
    """Keep ``labels[node]`` if it is allowed; otherwise set it to the cheapest allowed label."""
    if not domains.allowed[domains.factors.unary.starts[node] + labels[node]]:
        label = find_next_label(domains, node, -1)
        min_cost, selected = np.inf, label
        while label >= 0 and domains.sizes[node] > 1:
            cost = compute_local_cost(domains.factors, domains.adjacency, labels, node, label)
            if cost < min_cost:
                min_cost, selected = cost, label
            label = find_next_label(domains, node, label)
        labels[node] = selected


@inline
def _fix_label(domains: Domains, node: int, label: int) -> None:
    """Remove every label of ``node`` except ``label``."""
    other = find_next_label(domains, node, -1)
    while other >= 0:
        if other != label:
            remove_label(domains, node, other)
        other = find_next_label(domains, node, other)


@inline
def _record_conflict(
    factors: Factors, buffers: _SearchBuffers, factor: int, n_conflict_nodes: int
) -> int:
    """Count a conflict for each node of ``factor``; return the new number of conflict nodes."""
    first, end = get_scope_range(factors, factor)
    for node in factors.scopes[first:end]:
        if buffers.conflict_counts[node] == 0 and n_conflict_nodes < _MAX_CONFLICT_NODES:
            buffers.conflict_nodes[n_conflict_nodes] = node
            n_conflict_nodes += 1
        buffers.conflict_counts[node] += 1
    return n_conflict_nodes


@kernel
def _backtrack(domains: Domains, buffers: _SearchBuffers, labels: Array, max_work: int) -> int:
    """Search from ``labels``, which is overwritten, and return the outcome."""
    decisions, outcome = buffers.decisions, _WORK_LIMIT_REACHED
    depth = first_unfixed = n_conflict_nodes = n_conflicts = 0
    next_restart, is_resolving_conflict = _FIRST_RESTART, False
    while domains.counters[WORK_COUNT] < max_work:
        factor = propagate_removals(domains)
        if factor != NO_CONFLICT:
            if depth == 0:
                return _INFEASIBLE
            n_conflict_nodes = _record_conflict(domains.factors, buffers, factor, n_conflict_nodes)
            n_conflicts, is_resolving_conflict = n_conflicts + 1, True
            should_restart = n_conflicts >= next_restart
            depth = 0 if should_restart else depth - 1
            node, first_unfixed = decisions[depth, 0], decisions[depth, 3]
            undo_removals(domains, decisions[depth, 2])
            if should_restart:
                next_restart += next_restart // 2
                continue
            remove_label(domains, node, decisions[depth, 1])
        else:
            while first_unfixed < len(labels) and domains.sizes[first_unfixed] == 1:
                first_unfixed += 1
            if first_unfixed == len(labels):
                for node in range(len(labels)):
                    labels[node] = find_next_label(domains, node, -1)
                outcome = _FOUND
                break
            node = (
                _select_conflict_node(domains, buffers, n_conflict_nodes)
                if is_resolving_conflict
                else -1
            )
            is_resolving_conflict = node >= 0
            node = node if is_resolving_conflict else first_unfixed
            _select_label(domains, labels, node)
            decisions[depth, 0], decisions[depth, 1] = node, labels[node]
            decisions[depth, 2], decisions[depth, 3] = (
                domains.counters[REMOVED_COUNT],
                first_unfixed,
            )
            depth += 1
            _fix_label(domains, node, labels[node])
        enqueue_factors(domains, node)
    # Removals made before the first decision hold for every feasible labeling, so they are kept.
    if propagate_removals(domains) != NO_CONFLICT and depth == 0:
        return _INFEASIBLE
    if depth:
        undo_removals(domains, decisions[0, 2])
    return outcome
