"""Variable elimination on a user's model, with the checks that make its answers proofs."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.memory import require_memory
from fieldwise.sparse.exact.bucket_tree import BucketTree, build_bucket_tree, find_bucket_tree
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.elimination import EPSILON, Elimination
from fieldwise.sparse.exact.integer_elimination import (
    estimate_integer_work,
    reparameterize_exactly,
)
from fieldwise.sparse.exact.restriction import Restriction
from fieldwise.sparse.exact.results import expand_marginals
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.search.arc_consistency import compute_supported_unary

MAX_LOG_ERROR = 1e-7
"""Marginals and log Z count as exact if the estimate of their rounding error is below this."""
_ORDERING_BYTES_PER_POSITION = 150
_MAX_INTEGER_WORK = 4 * 10**9
"""The limit on an integer pass that a proof needs."""
_CHEAP_INTEGER_WORK = 10**7
"""The limit on an integer pass that only tells apart labelings of equal float64 energy."""


class InfeasibleError(Exception):
    """Raised on a proof that a model forbids every labeling. Public functions catch it."""


def restrict_to_supported_labels(factors: Factors) -> Restriction:
    """Apply evidence and arc consistency, or raise ``InfeasibleError``."""
    if (unary := compute_supported_unary(factors)) is None:
        raise InfeasibleError
    return Restriction(factors, unary < math.inf)


def _is_grid_too_wide(model: SparseModel, max_entries: float) -> bool:
    """Return whether the shape of a grid shows that elimination exceeds ``max_entries``."""
    if len(model.shape) < 2 or model.factors.unary.has_infinite_cost:
        return False
    return sorted(model.shape)[-2] * math.log(model.n_labels[0]) > math.log(max_entries)


class ExactModel:
    """A model's restriction to its supported labels, and an exact bucket tree of that.

    Every method raises ``InfeasibleError`` if the model forbids every labeling.
    """

    def __init__(
        self, model: SparseModel, restriction: Restriction, tree: BucketTree, budget: WorkBudget
    ) -> None:
        self._model, self._restriction, self._tree, self._budget = model, restriction, tree, budget
        require_memory(16 * restriction.entry_count, "A table for each factor", "Use fewer labels.")
        self._factors, self._offset = restriction.factors, restriction.offset
        self._elimination = Elimination(self._factors, tree, budget)
        self._is_reparameterized = False

    @classmethod
    def create(cls, model: SparseModel, max_entries: float, budget: WorkBudget) -> Self | None:
        """Return the model, or None if no order with at most ``max_entries`` entries is found."""
        if _is_grid_too_wide(model, max_entries):
            return None
        hint = "Use trws or belief_propagation."
        n_bytes = _ORDERING_BYTES_PER_POSITION * len(model.factors.scopes)
        require_memory(n_bytes, "Finding an elimination order", hint)
        restriction = restrict_to_supported_labels(model.factors)
        tree = find_bucket_tree(restriction, max_entries, budget)
        return None if tree is None else cls(model, restriction, tree, budget)

    def _reparameterize(self, max_work: float) -> bool:
        """Switch to exact conditional costs, unless that takes more than ``max_work``."""
        work = estimate_integer_work(self._restriction, self._tree)
        if self._is_reparameterized or work > max_work:
            return False
        self._budget.charge(work)
        order = self._tree.nodes.astype(np.int32)
        self._factors, self._offset = reparameterize_exactly(self._restriction, order)
        tree = build_bucket_tree(self._factors, order, math.inf)
        assert tree is not None
        self._elimination = Elimination(self._factors, tree, self._budget)
        self._is_reparameterized = True
        return True

    def _send_messages(self, temperature: float) -> tuple[float, float]:
        """Return the free energy of the restricted model, and its rounding error."""
        if self._offset == math.inf:
            raise InfeasibleError
        if (free_energy := self._elimination.send_messages(temperature)) == math.inf:
            raise InfeasibleError
        return free_energy, self._elimination.estimate_rounding_error()

    def minimize(self, compute_tolerance: Callable[[Array], float]) -> tuple[Array, float]:
        """Return the best flat labeling, and its gap, which is the rounding error.

        ``compute_tolerance`` returns the largest gap that proves a labeling optimal.
        """
        error = self._send_messages(0)[1]
        labels = self._restriction.expand_labels(self._elimination.decode_labels())
        is_proved = error <= compute_tolerance(labels)
        if is_proved and error <= MAX_LOG_ERROR:
            return labels, error
        if self._reparameterize(_CHEAP_INTEGER_WORK if is_proved else _MAX_INTEGER_WORK):
            return self.minimize(compute_tolerance)
        return labels, error

    def _compute_log_z(self, temperature: float) -> tuple[float, float]:
        """Return log Σ exp(-E / temperature), and the rounding error of the log probabilities."""
        free_energy, error = self._send_messages(temperature)
        if error > MAX_LOG_ERROR * temperature and self._reparameterize(_MAX_INTEGER_WORK):
            return self._compute_log_z(temperature)
        return -(self._offset + free_energy) / temperature, error / temperature

    def compute_distribution(self, temperature: float) -> dict[str, Any]:
        """Return log Z, its bounds and the marginals, as the fields of a result."""
        log_z, error = self._compute_log_z(temperature)
        nodes, tables = self._elimination.compute_marginals()
        size = self._restriction.factors.tables.starts[-1]
        marginals = expand_marginals(self._restriction, nodes, tables[:size])
        is_exact = error <= MAX_LOG_ERROR
        margin = 0 if is_exact else error + EPSILON * abs(log_z)
        bounds = {"log_z": log_z, "lower": log_z - margin, "upper": log_z + margin}
        return {**bounds, "exact": is_exact, **marginals.get_result_fields(self._model)}

    def sample_labels(self, n_samples: int, rng: np.random.Generator) -> Array:
        """Return independent samples at temperature 1, of shape (n_samples, n_nodes)."""
        self._compute_log_z(1)
        return self._restriction.expand_labels(self._elimination.sample_labels(n_samples, rng)[0])
