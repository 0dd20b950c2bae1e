"""The distribution of a small model by enumeration, with every energy difference summed exactly."""

import math
from typing import NamedTuple

import numpy as np

from tests.support.extreme_costs import enumerate_term_costs


class Distribution(NamedTuple):
    minimum: float
    log_z: float
    joint: np.ndarray | None
    """The probability of every labeling, or None if all are forbidden."""

    def get_marginal(self, scope):
        axes = list(range(self.joint.ndim))
        return np.einsum(self.joint, axes, [int(node) for node in scope])


def enumerate_distribution(model, temperature=1):
    with np.errstate(invalid="ignore"):
        costs = enumerate_term_costs(model)
    # A weight of 0 on an infinite cost gives NaN, and the model defines it as 0.
    rows = np.where(np.isnan(costs), 0, costs).reshape(-1, costs.shape[-1]).tolist()
    best = min(rows, key=math.fsum)
    if math.fsum(best) == math.inf:
        return Distribution(math.inf, -math.inf, None)
    for _ in range(3):
        # Rounded sums tie under a large offset, so the best row is refined by differences.
        negated = [-cost for cost in best]
        excesses = np.array([math.fsum(row + negated) for row in rows])
        if excesses.min() == 0:
            break
        best = rows[excesses.argmin()]
    masses, minimum = np.exp(-excesses / temperature), math.fsum(best)
    joint = (masses / masses.sum()).reshape(costs.shape[:-1])
    return Distribution(minimum, math.log(masses.sum()) - minimum / temperature, joint)


def list_node_marginals(marginals):
    """Return a result's marginals as one vector for each node."""
    return marginals if isinstance(marginals, list) else marginals.reshape(-1, marginals.shape[-1])


def assert_valid_bracket(expected, lower, upper):
    tolerance = 1e-9 * max(abs(expected.log_z), 1) if expected.joint is not None else 0
    assert lower <= expected.log_z + tolerance
    assert upper >= expected.log_z - tolerance


def assert_valid_distribution(model, result, expected):
    """Check the bounds on log Z, and all marginals if ``result`` claims to be exact."""
    assert_valid_bracket(expected, result.lower, result.upper)
    assert result.lower <= result.log_z <= result.upper
    if result.exact and expected.joint is None:
        assert (result.log_z, result.marginals, result.factor_marginals) == (-math.inf, None, None)
    elif result.exact:
        for node, marginal in enumerate(list_node_marginals(result.marginals)):
            assert np.abs(marginal - expected.get_marginal([node])).max() < 1e-8
        for scope, marginal in zip(model.scopes, result.factor_marginals, strict=True):
            assert np.abs(marginal - expected.get_marginal(scope)).max() < 1e-8
