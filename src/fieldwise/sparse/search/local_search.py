"""Single-node local search: iterated conditional modes (ICM) and simulated annealing."""

from collections.abc import Iterator

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.sparse.model.factors import Factors, get_factor_cost, get_scope_range
from fieldwise.sparse.model.graph import get_label_count, get_node_cost
from fieldwise.sparse.model.topology import (
    Adjacency,
    build_incidence,
    get_arc_range,
    get_incident_factor,
)
from fieldwise.sparse.search.fusion import FORBIDDEN_COST

_MAX_ICM_PASSES = 4
_TEMPERATURES = np.geomspace(0.4, 0.08, 64)
"""For each annealing sweep, relative to the median energy increase of a single label change."""
_MAX_ANNEALING_RUNS = 8
_MAX_ANNEALING_VISITS = 2**22
"""Visits to labels and scope positions in all runs. Larger models get fewer runs, or none."""


@inline
def compute_local_cost(
    factors: Factors, adjacency: Adjacency, labels: Array, node: int, label: int
) -> float:
    """Set ``labels[node] = label``, and return the sum of the terms on ``node``."""
    labels[node] = label
    total = get_node_cost(factors, node, label)
    first, _, end = get_arc_range(adjacency, node)
    for index in range(first, end):
        total += min(
            get_factor_cost(factors, get_incident_factor(adjacency, index, len(labels)), labels),
            FORBIDDEN_COST,
        )
    return total


def run_icm(factors: Factors, adjacency: Adjacency, labels: Array) -> None:
    """Give each node its cheapest label given the others, in position, for a few passes."""
    _run_icm_passes(factors, adjacency, labels, np.ones(len(labels), np.bool_))


@kernel
def _run_icm_passes(
    factors: Factors, adjacency: Adjacency, labels: Array, needs_update: Array
) -> None:
    for visit in range(_MAX_ICM_PASSES * len(labels)):
        node = visit % len(labels)
        if not needs_update[node]:
            continue
        best_label = old_label = labels[node]
        min_cost = np.inf
        for label in range(get_label_count(factors, node)):
            cost = compute_local_cost(factors, adjacency, labels, node, label)
            if cost < min_cost or (cost == min_cost and label == old_label):
                min_cost, best_label = cost, label
        if best_label != old_label:
            first, _, end = get_arc_range(adjacency, node)
            for index in range(first, end):
                begin, stop = get_scope_range(
                    factors, get_incident_factor(adjacency, index, len(labels))
                )
                for position in range(begin, stop):
                    needs_update[factors.scopes[position]] = True
        labels[node], needs_update[node] = best_label, False


def generate_annealed_labelings(factors: Factors, labels: Array) -> Iterator[Array]:
    """Yield the result of each annealing run. Each starts from the current values of ``labels``."""
    visit_count = len(_TEMPERATURES) * (len(factors.scopes) + int(factors.unary.starts[-1]))
    if not (n_runs := min(_MAX_ANNEALING_VISITS // visit_count, _MAX_ANNEALING_RUNS)):
        return
    adjacency, increases = build_incidence(factors), np.empty(len(labels))
    _compute_min_increases(factors, adjacency, labels.copy(), increases)
    if not len(increases := increases[increases < FORBIDDEN_COST / 2]):
        return
    temperatures, rng = np.median(increases) * _TEMPERATURES, np.random.default_rng(0)
    for _ in range(n_runs):
        trial_labels, shape = labels.copy(), (len(temperatures), len(labels))
        thresholds = temperatures[:, None] * rng.standard_exponential(shape)
        _run_annealing(factors, adjacency, trial_labels, rng.random(shape), thresholds)
        run_icm(factors, adjacency, trial_labels)
        yield trial_labels


@kernel
def _compute_min_increases(
    factors: Factors, adjacency: Adjacency, labels: Array, out: Array
) -> None:
    """Fill ``out`` with the smallest positive energy increase of a label change at each node."""
    for node in range(len(labels)):
        old_label = int(labels[node])
        old_cost, out[node] = (
            compute_local_cost(factors, adjacency, labels, node, old_label),
            np.inf,
        )
        for label in range(get_label_count(factors, node)):
            increase = compute_local_cost(factors, adjacency, labels, node, label) - old_cost
            if increase > 0:
                out[node] = min(increase, out[node])
        labels[node] = old_label


@kernel
def _run_annealing(
    factors: Factors, adjacency: Adjacency, labels: Array, uniform_samples: Array, thresholds: Array
) -> None:
    """Propose a random label for each node; accept it if the increase is below the threshold."""
    for sweep in range(len(uniform_samples)):
        for node in range(len(labels)):
            count, old_label = get_label_count(factors, node), int(labels[node])
            new_label = (old_label + 1 + int(uniform_samples[sweep, node] * (count - 1))) % count
            old_cost = compute_local_cost(factors, adjacency, labels, node, old_label)
            if (
                not compute_local_cost(factors, adjacency, labels, node, new_label) - old_cost
                < thresholds[sweep, node]
            ):
                labels[node] = old_label
