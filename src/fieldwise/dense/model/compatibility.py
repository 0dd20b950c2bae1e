"""The label compatibility μ of a term: its cost for each pair of labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array
from fieldwise.core.errors import FieldwiseError

MAX_COST = 1e12
# Relative to the largest cost. Rounding to float32 stays below it.
_RELATIVE_TOLERANCE = 1e-6


def validate_compatibility(values: ArrayLike) -> Array:
    """Return ``values`` as a float64 weight, vector of weights or symmetric matrix."""
    costs = as_real_array(values, "compatibility").astype(np.float64)
    if costs.ndim > 2 or costs.size == 0 or len(set(costs.shape)) > 1:
        raise FieldwiseError(
            "compatibility must be a weight, a weight for each label or a square matrix, "
            f"but its shape is {costs.shape}."
        )
    if not (max_cost := np.abs(costs).max()) <= MAX_COST:
        raise FieldwiseError(
            f"compatibility must be finite and within ±{MAX_COST:g}, not {max_cost}."
        )
    if np.abs(costs - costs.T).max() > _RELATIVE_TOLERANCE * max_cost:
        raise FieldwiseError("A compatibility matrix must be symmetric. Pass (m + m.T) / 2.")
    return (costs + costs.T) / 2


@dataclass(frozen=True, eq=False)
class Compatibility:
    """μ = offset - affinity. The offset shifts the objective, and changes no marginal."""

    offset: float
    affinity: Array
    """A matrix; or only its diagonal, if it is diagonal and non-negative."""

    @classmethod
    def from_values(cls, values: ArrayLike, n_labels: int) -> Compatibility:
        """Build the compatibility of a term's validated ``values``, for ``n_labels``."""
        costs = np.asarray(values, np.float64)
        if costs.ndim and len(costs) != n_labels:
            raise FieldwiseError(
                f"compatibility has shape {costs.shape}, but there are {n_labels} labels. Pass a "
                f"weight, {n_labels} weights or a {n_labels} × {n_labels} matrix."
            )
        if costs.ndim < 2:
            offset, weights = float(costs.max()), np.broadcast_to(costs, n_labels)
        else:
            offset = float(costs[0, -1])
            weights = offset - costs.diagonal()
            if not np.array_equal(offset - costs, np.diag(weights)):
                return cls(offset, offset - costs)
        return cls(offset, weights if weights.min() >= 0 else np.diag(weights))

    @property
    def is_potts(self) -> bool:
        """Whether ``affinity`` is a vector of Potts weights."""
        return self.affinity.ndim == 1

    @property
    def matrix(self) -> Array:
        """The affinity as a matrix, minus the mean of each row, which changes no marginal."""
        matrix = np.diag(self.affinity) if self.is_potts else self.affinity
        return matrix - matrix.mean(axis=1, keepdims=True)

    @property
    def norm(self) -> float:
        """The spectral norm of PμP."""
        return max(-self.curvature[0], self.curvature[1])

    @cached_property
    def curvature(self) -> tuple[float, float]:
        """Bounds on the minimum and maximum eigenvalue of PμP, where P centers a vector.

        The convergent updates descend undamped if the maximum is 0.
        """
        if self.is_potts:
            return -float(self.affinity.max()), 0.0
        matrix = self.matrix
        minimum, *_, maximum = np.linalg.eigvalsh(matrix.mean(axis=0) - matrix).tolist() * 2
        return minimum, maximum if maximum > _RELATIVE_TOLERANCE * -minimum else 0.0
