"""The float64 rounding error of bounds that are computed from messages.

Reweighted messages are as large as the largest costs, and cancel in the bound. Their rounding error
is therefore subtracted from it, after costs such as 1e30 are clipped to values that still exclude
them from any optimum.
"""

from typing import Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.cost_statistics import EPSILON, compute_cost_statistics
from fieldwise.sparse.model.costs import copy_costs
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.optimality import remove_unreachable_costs
from fieldwise.sparse.search.arc_consistency import compute_feasible_unary

_MAX_RELATIVE_ERROR = 1e-11
_EXACT_TOLERANCE = 1e-9


def prune_costs(factors: Factors) -> Factors:
    """Return the same energy without the costs that arc consistency proves are never paid.

    Raises ``FieldwiseError`` if it proves that every labeling is forbidden.
    """
    unary = compute_feasible_unary(factors)
    if np.isinf(unary).any():
        factors = factors._replace(unary=copy_costs(unary, factors.unary.starts, str))
    return remove_unreachable_costs(factors)


class RoundingErrorBound:
    """A model's ``factors``, their trivial lower bound, and the error of a bound from messages."""

    def __init__(self, factors: Factors) -> None:
        self.factors, statistics = factors, compute_cost_statistics(factors)
        self.min_energy = statistics.to_lower_bound(0)
        """The sum of the terms' minima."""
        self._minima_magnitude = statistics.minima_magnitude
        max_weight = float(np.abs(factors.weights[factors.weights < np.inf]).max(initial=0))
        self._max_table_range = max_weight * factors.tables.cost_range
        self._max_range = max(self._max_table_range, factors.unary.cost_range)
        n_terms = factors.n_nodes + len(factors.scopes)
        self.message_error = 4 * EPSILON * (n_terms * self._max_range + statistics.minima_magnitude)
        """The maximum rounding error of a bound that is computed from messages."""

    def estimate_summation_error(self, energy: float) -> float:
        """Return the rounding error of an ``energy`` that is a sum of costs, not of messages."""
        return 8 * EPSILON * (self._minima_magnitude + abs(energy)) if energy < np.inf else 0.0

    def is_accurate(self, energy: float) -> bool:
        """Return whether such an ``energy`` is exact, which fails if huge costs cancel in it."""
        return self.estimate_summation_error(energy) <= _EXACT_TOLERANCE * max(abs(energy), 1)

    def needs_clipping(self, energy: float) -> bool:
        """Return whether costs far above ``energy`` cause a significant rounding error."""
        excess = energy - self.min_energy
        return (
            0 < 8 * excess < self._max_range and self.message_error > _MAX_RELATIVE_ERROR * excess
        )

    def clip_costs(self, energy: float) -> Self:
        """Clip costs that no labeling within ``energy`` pays, if ``needs_clipping(energy)``."""
        if not self.needs_clipping(energy):
            return self
        factors, clip_value = self.factors, 2 * (energy - self.min_energy)
        starts = factors.unary.starts
        unary = _clip_rows(tables.copy_unary_costs(factors), starts, clip_value)
        if self._max_table_range <= 2 * clip_value:
            return type(self)(factors._replace(unary=copy_costs(unary, starts, str)))
        entries = _clip_rows(*tables.copy_weighted_tables(factors), clip_value)
        return type(self)(tables.replace_costs(factors, unary, entries))


def _clip_rows(costs: Array, starts: Array, clip_value: float) -> Array:
    """Limit each finite cost to its row's minimum plus ``clip_value``."""
    limits = tables.broadcast_row_reduction(np.minimum, costs, starts) + clip_value
    return np.where(costs < np.inf, np.minimum(costs, limits), np.inf)
