"""Arc consistency: removing each label that has no finite-cost support in some factor."""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.costs import copy_costs
from fieldwise.sparse.model.factors import (
    Factors,
    convert_to_factors,
    find_hard_factors,
    get_factor_cost,
    get_scope_range,
)
from fieldwise.sparse.model.graph import Graph, get_label_count
from fieldwise.sparse.model.tables import copy_unary_costs
from fieldwise.sparse.model.topology import (
    Adjacency,
    build_incidence,
    get_arc_range,
    get_incident_factor,
)

PENDING_COUNT, REMOVED_COUNT, WORK_COUNT = range(3)
"""Indices into ``Domains.counters``. Work is the number of factor costs that were read."""
NO_CONFLICT = -1


class Domains(NamedTuple):
    """The labels that each node may still take."""

    factors: Factors
    adjacency: Adjacency
    allowed: Array
    """Boolean, with the layout of ``factors.unary.values``."""
    sizes: Array
    """The number of allowed labels of each node."""
    removed: Array
    """The node and the label of each removal, in order, so that it can be undone."""
    pending: Array
    """A stack of the factors to examine."""
    is_idle: Array
    """Whether a factor has an infinite cost and is not in ``pending``."""
    trial_labels: Array
    """A scratch labeling."""
    counters: Array


def compute_consistent_domains(factors: Factors) -> Domains | None:
    """Return the arc-consistent domains, or None if one is empty and ``factors`` is infeasible."""
    starts, hard_factors = factors.unary.starts, np.flatnonzero(find_hard_factors(factors))
    allowed = factors.unary.values[: starts[-1]] < np.inf
    domains = Domains(
        factors,
        build_incidence(factors),
        allowed,
        np.add.reduceat(allowed, starts[:-1], dtype=np.int64),
        np.empty((len(allowed), 2), np.int32),
        hard_factors,
        np.zeros(len(factors.terms), np.bool_),
        np.zeros(factors.n_nodes, np.int32),
        np.array([len(hard_factors), 0, 0]),
    )
    return domains if propagate_removals(domains) == NO_CONFLICT else None


def forbid_unsupported[Form: (Graph, Factors)](form: Form) -> Form | None:
    """Return ``form`` with a unary cost of inf for each removed label, or None if infeasible."""
    domains = compute_consistent_domains(
        convert_to_factors(form) if isinstance(form, Graph) else form
    )
    if domains is None or not domains.counters[REMOVED_COUNT]:
        return None if domains is None else form
    values = np.where(domains.allowed, form.unary.values[: len(domains.allowed)], np.inf)
    return form._replace(unary=copy_costs(values, form.unary.starts, str, compact=True))


@inline
def find_next_label(domains: Domains, node: int, after: int) -> int:
    """Return the first allowed label of ``node`` that is greater than ``after``, or -1."""
    start = v.get(domains.factors.unary.starts, node)
    for label in range(after + 1, get_label_count(domains.factors, node)):
        if v.get(domains.allowed, start + label):
            return label
    return -1


@inline
def remove_label(domains: Domains, node: int, label: int) -> None:
    domains.allowed[domains.factors.unary.starts[node] + label] = False
    domains.sizes[node] -= 1
    count = domains.counters[REMOVED_COUNT]
    domains.removed[count, 0], domains.removed[count, 1] = node, label
    domains.counters[REMOVED_COUNT] = count + 1


@inline
def undo_removals(domains: Domains, n_removed: int) -> None:
    """Restore every label that was removed after the first ``n_removed`` removals."""
    for index in range(n_removed, domains.counters[REMOVED_COUNT]):
        node, label = domains.removed[index, 0], domains.removed[index, 1]
        domains.allowed[domains.factors.unary.starts[node] + label] = True
        domains.sizes[node] += 1
    domains.counters[REMOVED_COUNT] = n_removed


@inline
def enqueue_factors(domains: Domains, node: int) -> None:
    """Push the idle factors on ``node`` onto ``domains.pending``."""
    first, _, end = get_arc_range(domains.adjacency, node)
    for index in range(first, end):
        factor = get_incident_factor(domains.adjacency, index, len(domains.sizes))
        if domains.is_idle[factor]:
            domains.is_idle[factor] = False
            domains.pending[domains.counters[PENDING_COUNT]] = factor
            domains.counters[PENDING_COUNT] += 1


@inline
def _has_support(domains: Domains, factor: int, fixed_node: int, label: int) -> bool:
    """Return whether ``factor`` has a finite allowed entry with ``fixed_node`` at ``label``."""
    factors, trial_labels = domains.factors, domains.trial_labels
    first, end = get_scope_range(factors, factor)
    for position in range(first, end):
        node = v.get(factors.scopes, position)
        v.put(
            trial_labels, node, label if node == fixed_node else find_next_label(domains, node, -1)
        )
    while True:
        domains.counters[WORK_COUNT] += 1
        if get_factor_cost(factors, factor, trial_labels) < np.inf:
            return True
        for position in range(end - 1, first - 1, -1):
            node = v.get(factors.scopes, position)
            if node != fixed_node:
                next_allowed = find_next_label(domains, node, v.get(trial_labels, node))
                v.put(
                    trial_labels,
                    node,
                    next_allowed if next_allowed >= 0 else find_next_label(domains, node, -1),
                )
                if next_allowed >= 0:
                    break
        else:
            return False


@kernel
def propagate_removals(domains: Domains) -> int:
    """Process all pending factors. Return one that empties a domain, or ``NO_CONFLICT``."""
    factors, conflict = domains.factors, NO_CONFLICT
    while domains.counters[PENDING_COUNT]:
        domains.counters[PENDING_COUNT] -= 1
        factor = domains.pending[domains.counters[PENDING_COUNT]]
        first, end = get_scope_range(factors, factor)
        for position in range(first, end):
            if conflict != NO_CONFLICT:
                break
            node = factors.scopes[position]
            size, label = domains.sizes[node], find_next_label(domains, node, -1)
            while label >= 0:
                if not _has_support(domains, factor, node, label):
                    remove_label(domains, node, label)
                label = find_next_label(domains, node, label)
            if domains.sizes[node] == 0:
                conflict = factor
            elif domains.sizes[node] < size:
                enqueue_factors(domains, node)
        domains.is_idle[factor] = True
    return conflict


def compute_supported_unary(factors: Factors) -> Array | None:
    """Return flat unary costs with inf for each removed label, or None if infeasible."""
    pruned = forbid_unsupported(factors) if find_hard_factors(factors).any() else factors
    return None if pruned is None or factors.constant == np.inf else copy_unary_costs(pruned)


def compute_feasible_unary(factors: Factors) -> Array:
    """Return ``compute_supported_unary(factors)``, or raise an error if that is None."""
    if (unary := compute_supported_unary(factors)) is None:
        raise FieldwiseError(
            "the model forbids every labeling, so it has no marginals. "
            "Check its infinite costs, and that its evidence is possible."
        )
    return unary
