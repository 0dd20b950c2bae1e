"""Statistics of the costs of a model, from which solvers choose their precision.

The *excess* of a labeling is the sum, over all terms, of its cost minus the minimum of that term.
It equals ``energy - min_energy``, but its summands are non-negative and contain no offsets.
"""

import math
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.sparse.model.costs import Costs
from fieldwise.sparse.model.factors import (
    TABLE,
    Factors,
    find_hard_factors,
    group_by_keys,
    select_factors,
    tabulate_factors,
)
from fieldwise.sparse.model.graph import Graph, add_compensated

EPSILON = 2.0**-52
MAX_SMALL_INTEGER = 2**10
"""Largest cost range of an integer table that is stored once and multiplied by weights."""
_MAX_EXACT_INTEGER = 2.0**52
_SAMPLE_SIZE = 64


class CostStatistics(NamedTuple):
    """A summary of the costs of a ``Graph`` or of ``Factors``."""

    min_energy: float
    """The constant plus the minimum of every term: a trivial lower bound."""
    min_energy_residual: float
    """The part of that sum that is lost in rounding it to ``min_energy``."""
    rounding_error: float
    """An upper bound on the error of ``min_energy + min_energy_residual``."""
    minima_magnitude: float
    """The sum of the absolute values of the summands of ``min_energy``."""
    max_excess: float
    """An upper bound on the excess of any labeling of finite energy."""
    min_weight: float
    """The smallest absolute value of a finite, non-zero weight."""
    max_weight: float
    """The largest absolute value of a finite weight."""
    negative_weight_sum: float
    """The sum of the absolute values of the negative weights."""
    has_integral_weights: bool
    has_infinite_cost: bool
    """Whether a term on two or more nodes forbids a joint label."""
    is_integral: bool
    """Whether all finite energies are integers that float64 represents exactly."""

    def to_lower_bound(self, excess_bound: float) -> float:
        """Convert a lower bound on the excess to a lower bound on the energy."""
        if self.is_integral or excess_bound == math.inf:
            return self.min_energy + excess_bound
        bound = math.fsum(
            (self.min_energy, self.min_energy_residual, excess_bound, -self.rounding_error)
        )
        return bound - 2 * EPSILON * abs(bound)


class FactorTerms(NamedTuple):
    """Factors, divided by how their costs are converted to integers.

    A *weighted* factor is a non-negative weight times a truncated term or a table of small
    integers. Every other factor is *tabulated*: its weight is multiplied into a table.
    """

    factors: Factors
    is_weighted: Array
    """Boolean, shape ``(n_factors,)``."""
    cost_ranges: Array
    """For each weighted factor, the cost range of its term before the weight is applied."""
    tables: Costs
    """The tables of the tabulated factors. Factors of equal term and weight share one."""
    table_rows: Array
    """For each tabulated factor, its row of ``tables``."""


def classify_terms(factors: Factors) -> FactorTerms:
    """Divide ``factors`` into weighted and tabulated factors."""
    tables, weights = factors.tables, factors.weights
    allows_weight, cost_ranges = factors.kinds != TABLE, np.zeros(len(factors.kinds))
    if allows_weight.any() or (weights != 1).any():
        values, starts = tables.values[: tables.starts[-1]], tables.starts[:-1]
        with np.errstate(invalid="ignore"):
            cost_ranges = compute_row_maxima(tables) - tables.minima
        has_weights = np.bincount(factors.terms, weights != 1, len(starts)) > 0
        is_integral = np.logical_and.reduceat(values == np.floor(values), starts)
        allows_weight |= has_weights & is_integral & (cost_ranges <= MAX_SMALL_INTEGER)
    is_weighted = allows_weight[factors.terms] & (weights >= 0)
    tabulated = np.flatnonzero(~is_weighted)
    rows = factors.terms[tabulated]
    if is_weighted.any() or (weights != 1).any():
        # A truncated term needs a separate table for each pair of label counts.
        shapes = factors.n_labels[factors.scopes[factors.scope_starts[tabulated] + [[0], [1]]]]
        representatives, rows = group_by_keys(rows, weights[tabulated], *shapes)
        tables = tabulate_factors(select_factors(factors, tabulated[representatives])).tables
    return FactorTerms(factors, is_weighted, cost_ranges[factors.terms[is_weighted]], tables, rows)


def compute_row_maxima(costs: Costs) -> Array:
    """Return the largest cost of each row, which may be inf, as float64."""
    maxima = np.maximum.reduceat(costs.values[: costs.starts[-1]], costs.starts[:-1])
    return maxima.astype(np.float64)


def estimate_typical_cost(unary: Costs) -> float:
    """Return the lower quartile of sampled differences between unary costs; inf if all are 0."""
    stride = 1 + len(unary.minima) // _SAMPLE_SIZE
    starts, ends = unary.starts[:-1:stride], unary.starts[1::stride]
    with np.errstate(invalid="ignore"):
        differences = np.abs(unary.values[starts] - unary.values[ends - 1])
    differences = np.sort(differences[differences > 0])
    return float(differences[len(differences) // 4]) if len(differences) else math.inf


def compute_cost_statistics(form: Graph | Factors | FactorTerms) -> CostStatistics:
    """Summarize the costs of a model.

    For ``Factors`` and ``FactorTerms``, the weight statistics cover only the weighted factors.
    """
    if isinstance(form, Graph):
        tables = form.tables
        has_negative_weight = form.weights.min(initial=0) < 0
        maxima = compute_row_maxima(tables) if has_negative_weight else tables.minima
        summary = _summarize(form.constant, form.unary.minima, form.weights, tables.minima, maxima)
        statistics = CostStatistics(*summary)
        return _complete_statistics(
            statistics,
            form,
            pairwise_excess=len(form.edges) * statistics.max_weight * tables.cost_range,
            has_integral_tables=tables.is_integral,
            has_infinite_cost=statistics.has_infinite_cost or tables.has_infinite_cost,
        )
    factors, is_weighted, cost_ranges, tables, rows = (
        classify_terms(form) if isinstance(form, Factors) else form
    )
    weights, minima = (
        factors.weights[is_weighted],
        factors.tables.minima[factors.terms[is_weighted]],
    )
    unweighted_minima = np.concatenate([factors.unary.minima, tables.minima[rows]])
    weighted_excess = float(np.sum(np.where(weights < math.inf, weights, 0) * cost_ranges))
    return _complete_statistics(
        CostStatistics(*_summarize(factors.constant, unweighted_minima, weights, minima, minima)),
        factors,
        pairwise_excess=len(rows) * tables.cost_range + weighted_excess,
        has_integral_tables=tables.is_integral and not (cost_ranges % 1).any(),
        has_infinite_cost=bool(find_hard_factors(factors).any()),
    )


def _complete_statistics(
    statistics: CostStatistics,
    form: Graph | Factors,
    *,
    pairwise_excess: float,
    has_integral_tables: bool,
    has_infinite_cost: bool,
) -> CostStatistics:
    """Fill in the fields that ``_summarize`` cannot compute from minima and weights."""
    max_excess = form.n_nodes * form.unary.cost_range + pairwise_excess
    is_integral = (
        has_integral_tables
        and statistics.has_integral_weights
        and form.unary.is_integral
        and form.constant % 1 == 0
        and statistics.minima_magnitude + max_excess < _MAX_EXACT_INTEGER
    )
    return statistics._replace(
        rounding_error=0.0 if is_integral else statistics.rounding_error,
        max_excess=max_excess,
        has_infinite_cost=has_infinite_cost,
        is_integral=is_integral,
    )


type _Sum = tuple[tuple[float, float], float, float]
"""A compensated sum, a bound on its error, and the sum of the absolute values."""


@inline
def _accumulate(state: _Sum, value: float, value_error: float) -> _Sum:
    total = add_compensated(state[0], value)
    return total, state[1] + (value_error + EPSILON * abs(total[1])), state[2] + abs(value)


@kernel
def _summarize(
    constant: float, minima: Array, weights: Array, table_minima: Array, table_maxima: Array
) -> tuple[float, float, float, float, float, float, float, float, bool, bool, bool]:
    """Return the fields of ``CostStatistics`` that depend only on minima and weights.

    ``table_minima`` and ``table_maxima`` have one entry for each weight, or one for all.
    """
    state = (constant, 0.0), 0.0, abs(constant)
    for minimum in minima:
        state = _accumulate(state, minimum, 0.0)
    min_weight, max_weight, negative_sum, integral, infinite = np.inf, 0.0, 0.0, True, False
    for index, weight in enumerate(weights):
        if weight == np.inf:
            infinite = True
        elif weight != 0:
            min_weight, max_weight = min(min_weight, abs(weight)), max(max_weight, abs(weight))
            integral &= weight == np.floor(weight)
            negative_sum -= min(weight, 0.0)
            row = min(index, len(table_minima) - 1)
            minimum = weight * (table_minima[row] if weight > 0 else table_maxima[row])
            if minimum != 0:
                state = _accumulate(state, minimum, EPSILON * abs(minimum) * (abs(weight) != 1))
    total, error, magnitude = state
    high, low = add_compensated((total[0], 0.0), total[1]) if total[0] < np.inf else (np.inf, 0.0)
    return (
        high, low, error, magnitude, 0.0, min_weight, max_weight, negative_sum, integral, infinite,
        False,
    )  # fmt: skip
