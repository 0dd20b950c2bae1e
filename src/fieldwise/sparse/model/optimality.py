"""The rule by which every solver decides that a labeling is optimal.

With integer costs, a gap below 1 is a proof. With real costs, the gap must be within a tolerance
that is relative to the costs that the labeling pays. Offsets, and costs that it does not pay, do
not increase that tolerance. The gap must include the solver's own rounding error.
"""

import math
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.cost_statistics import (
    compute_cost_statistics,
    compute_row_maxima,
    estimate_typical_cost,
)
from fieldwise.sparse.model.costs import compute_row_starts, copy_costs
from fieldwise.sparse.model.factors import (
    TABLE,
    Factors,
    convert_to_factors,
    get_factor_cost,
    get_scope_range,
)
from fieldwise.sparse.model.graph import (
    PER_EDGE,
    Graph,
    add_compensated,
    finish_compensated_sum,
    get_label_count,
    get_node_cost,
)

INTEGRAL_TOLERANCE = math.nextafter(1, 0)
"""The largest gap that proves optimality if all energies are integers."""
_EXCESS_TOLERANCE = 1e-12
_ENERGY_TOLERANCE = 1e-10
_MAX_CHEAP_ENTRIES = 2**12
_MAX_TABULATED_ENTRIES = 2**26
_OUTLIER_RATIO = 2**10


class Evaluation(NamedTuple):
    """The quality of a labeling. Of two evaluations, the smaller tuple is the better one."""

    energy: float
    excess: float
    """The sum over all terms of the cost minus the minimum of the term."""
    tolerance: float
    """The largest gap that proves the labeling optimal if the costs are real."""


INFEASIBLE = Evaluation(math.inf, math.inf, 0.0)


def evaluate_labels(form: Graph | Factors, labels: Array) -> Evaluation:
    """Return the energy, excess and gap tolerance of ``labels``, a flat int32 array.

    The tolerance is 1e-12 of the excess, which contains no offsets. A large negative cost that
    ``labels`` does not pay is part of the excess, so the tolerance is also limited to 1e-10 of the
    energy, and of the sum over all terms of ``min(|cost|, cost - minimum)``. If that limit is
    smaller than 1e-10 of the smallest non-zero cost, and than 1e-10, the smaller of those is used.
    """
    factors = convert_to_factors(form) if isinstance(form, Graph) else form
    unweighted = factors._replace(weights=np.ones(len(factors.weights)))
    energy, excess, paid, unit = _evaluate(
        unweighted, factors.weights, _compute_maxima_if_needed(factors), labels
    )
    if energy == math.inf:
        return INFEASIBLE
    limit = _ENERGY_TOLERANCE * max(min(abs(energy), paid), unit)
    return Evaluation(energy, excess, min(_EXCESS_TOLERANCE * excess, limit))


def compute_gap_tolerance(form: Graph | Factors, labels: Array) -> float:
    """Return the largest gap that proves ``labels`` optimal, for integer or real costs."""
    if compute_cost_statistics(form).is_integral:
        return INTEGRAL_TOLERANCE
    return evaluate_labels(form, labels).tolerance


def _compute_maxima_if_needed(factors: Factors) -> Array:
    """Return the maxima of the tables, which are read only under a negative weight."""
    has_negative_weight = factors.weights.min(initial=0) < 0
    return compute_row_maxima(factors.tables) if has_negative_weight else factors.tables.minima


@inline
def _multiply(weight: float, cost: float) -> float:
    """Return ``weight * cost``, where 0 times inf is 0."""
    product = weight * cost
    return product if product == product else 0.0


@inline
def _get_best_entry(factors: Factors, maxima: Array, factor: int, weight: float) -> float:
    """Return the unweighted cost at which ``weight`` times the term of ``factor`` is smallest."""
    term = v.get(factors.terms, factor)
    return v.get(factors.tables.minima, term) if weight >= 0 else v.get(maxima, term)


type _Sums = tuple[tuple[float, float], tuple[float, float], float, float]


@inline
def _add_term(sums: _Sums, cost: float, excess: float) -> _Sums:
    energy, total_excess, paid, unit = sums
    return (
        add_compensated(energy, cost),
        add_compensated(total_excess, excess),
        paid + min(abs(cost), excess),
        min(unit, abs(cost) if cost != 0 else 1.0, excess if excess != 0 else 1.0),
    )


@kernel
def _evaluate(
    unweighted: Factors, weights: Array, maxima: Array, labels: Array
) -> tuple[float, float, float, float]:
    sums = (unweighted.constant, 0.0), (0.0, 0.0), 0.0, 1.0
    for node in range(len(labels)):
        cost = get_node_cost(unweighted, node, v.get(labels, node))
        sums = _add_term(sums, cost, cost - v.get(unweighted.unary.minima, node))
    for factor in range(len(weights)):
        cost, weight = get_factor_cost(unweighted, factor, labels), v.get(weights, factor)
        # Subtracting before multiplying keeps an offset in the table out of the rounding error.
        difference = cost - _get_best_entry(unweighted, maxima, factor, weight)
        if cost != 0 or difference != 0:
            sums = _add_term(sums, _multiply(weight, cost), _multiply(weight, difference))
    return finish_compensated_sum(sums[0]), finish_compensated_sum(sums[1]), sums[2], sums[3]


def remove_unreachable_costs[Form: (Graph, Factors)](form: Form) -> Form:
    """Return an equivalent model whose term minima are attained by allowed labels.

    A label is allowed if its unary cost is finite, so call ``forbid_unsupported`` first. A table
    entry at any other label is never paid, but as the minimum of its table it would become an
    offset in the excess of every labeling. Such entries are replaced by the entry at the node's
    first allowed label, which preserves every energy, and submodularity.

    ``form`` is returned unchanged if all minima are attained already. It is also unchanged if it
    has many shared terms, unless some minimum is far from attained and a table for each factor
    takes at most 512 MB.
    """
    if not (form.unary.has_infinite_cost or form.weights.min(initial=0) < 0):
        return form
    factors = convert_to_factors(form) if isinstance(form, Graph) else form
    labels = np.zeros(factors.n_nodes, np.int32)
    offset = _find_max_offset(factors, _compute_maxima_if_needed(factors), labels)
    if offset == 0:
        return form
    sizes = factors.sizes
    entry_count = sizes.sum(dtype=float)
    if entry_count > max(_MAX_CHEAP_ENTRIES, factors.tables.starts[-1]):
        typical_cost = estimate_typical_cost(factors.unary)
        if (
            entry_count > _MAX_TABULATED_ENTRIES
            or offset < _OUTLIER_RATIO * typical_cost < math.inf
        ):
            return form
    starts = compute_row_starts(sizes)
    values = np.empty(starts[-1])
    _fill_reachable_tables(factors, labels, starts, values)
    factors = factors._replace(
        terms=np.arange(len(sizes), dtype=np.int32),
        weights=np.ones(len(sizes)),
        tables=copy_costs(values, starts, "the weighted table of factor {}".format),
        kinds=np.full(len(sizes), TABLE, np.int8),
    )
    if isinstance(form, Graph):
        return form._replace(weights=factors.weights, tables=factors.tables, kind=PER_EDGE)
    return factors


@inline
def _find_allowed_label(factors: Factors, node: int, first_label: int) -> int:
    """Return the first label from ``first_label`` on whose unary cost is finite, or -1."""
    for label in range(first_label, get_label_count(factors, node)):
        if get_node_cost(factors, node, label) < np.inf:
            return label
    return -1


@inline
def _advance_labels(factors: Factors, factor: int, labels: Array) -> bool:
    """Step ``labels`` to the next allowed joint label of ``factor``; return False at the end."""
    start, end = get_scope_range(factors, factor)
    for position in range(end - 1, start - 1, -1):
        node = factors.scopes[position]
        labels[node] = _find_allowed_label(factors, node, labels[node] + 1)
        if labels[node] >= 0:
            return True
        labels[node] = _find_allowed_label(factors, node, 0)
    return False


@kernel
def _find_max_offset(factors: Factors, maxima: Array, labels: Array) -> float:
    """Return the largest difference between the minimum over allowed labels and over all."""
    max_offset = 0.0
    for factor, weight in enumerate(factors.weights):
        start, end = get_scope_range(factors, factor)
        for node in factors.scopes[start:end]:
            labels[node] = max(_find_allowed_label(factors, node, 0), 0)
        minimum = _multiply(weight, _get_best_entry(factors, maxima, factor, weight))
        offset = get_factor_cost(factors, factor, labels) - minimum
        while offset > max_offset and _advance_labels(factors, factor, labels):
            offset = min(offset, get_factor_cost(factors, factor, labels) - minimum)
        if offset > max_offset:
            max_offset = offset
    return max_offset


@kernel
def _fill_reachable_tables(factors: Factors, labels: Array, starts: Array, out: Array) -> None:
    """Write each weighted table, with forbidden labels replaced by the first allowed label."""
    for factor in range(len(factors.terms)):
        start, end = get_scope_range(factors, factor)
        for entry in range(starts[factor + 1] - starts[factor]):
            remainder = entry
            for position in range(end - 1, start - 1, -1):
                node = factors.scopes[position]
                remainder, label = divmod(remainder, get_label_count(factors, node))
                if get_node_cost(factors, node, label) == np.inf:
                    label = max(_find_allowed_label(factors, node, 0), 0)
                labels[node] = label
            out[starts[factor] + entry] = get_factor_cost(factors, factor, labels)
