"""An upper bound on log Z that is at most 0 for a Bayesian network, whatever its treewidth."""

import math

import numpy as np

from fieldwise.sparse.exact.elimination import EPSILON
from fieldwise.sparse.model.factors import TABLE, Factors


def compute_directed_bound(factors: Factors) -> float:
    """Sum out the last node of each factor, leaves first, and maximize over its other nodes.

    Return inf unless each node is last in at most one scope, and the scopes form no directed cycle.
    """
    logsumexp = np.logaddexp.reduce
    children = factors.scopes[factors.scope_starts[1:] - 1]
    if (factors.kinds != TABLE).any() or (factors.weights != 1).any():
        return math.inf
    if len(np.unique(children)) < len(children):
        return math.inf
    unary = np.split(factors.unary.values.astype(np.float64), factors.unary.starts[1:])[:-1]
    tables = np.split(factors.tables.values, factors.tables.starts[1:])
    scopes = np.split(factors.scopes, factors.scope_starts[1:])
    degrees = np.bincount(factors.scopes, minlength=factors.n_nodes).tolist()
    factor_by_child = {child: factor for factor, child in enumerate(children.tolist())}
    terms = [logsumexp(-costs) for node, costs in enumerate(unary) if node not in factor_by_child]
    leaves = [child for child in factor_by_child if degrees[child] == 1]
    while leaves:
        factor = factor_by_child.pop(child := leaves.pop())
        costs = tables[factors.terms[factor]].reshape(-1, len(unary[child])) + unary[child]
        terms.append(logsumexp(-costs, axis=1).max())
        for parent in scopes[factor][:-1].tolist():
            degrees[parent] -= 1
            leaves += [parent] if degrees[parent] == 1 and parent in factor_by_child else []
    if factor_by_child or not np.isfinite(terms).all():
        return math.inf
    terms.append(-factors.constant)
    return math.fsum(terms) + 8 * EPSILON * int(factors.n_labels.max()) * float(
        (np.abs(terms) + 1).sum()
    )
