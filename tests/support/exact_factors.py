"""Slow references for factor graphs, and a generator of random factors."""

import numpy as np

import fieldwise as fw
from tests.support.exact import sample_costs, tabulate_term


def enumerate_factor_energies(n_labels, factors):
    """Return the energy of every labeling, with an axis for each variable."""
    labels = np.indices(n_labels, sparse=True)
    total = np.zeros(n_labels, np.longdouble)
    for scope, table, *weight in factors:
        costs = tabulate_term(table, max(n_labels))[tuple(labels[i] for i in scope)]
        total = total + (costs * weight[0] if weight else costs)
    return total.astype(float)


def enumerate_model_energies(model):
    shape = tuple(model.n_labels)
    values = [model.energy(np.reshape(labels, model.shape)) for labels in np.ndindex(shape)]
    return np.reshape(values, shape)


def sample_factors(rng, style="real", n_nodes=5, n_factors=6, max_order=4):
    """Return mixed label counts, and factors of order 0 to ``max_order``, some truncated."""
    n_labels = rng.integers(1, 5, n_nodes).tolist()
    factors = [((), np.array(float(rng.integers(-3, 3))))]
    for node in range(1, n_nodes):
        unary = sample_costs(rng, style, n_labels[node])
        unary[rng.integers(len(unary))] = 0
        factors.append(((node,), unary))
    for order in rng.integers(2, max_order + 1, n_factors):
        scope = rng.permutation(n_nodes)[:order].tolist()
        table = sample_costs(rng, style, [n_labels[i] for i in scope])
        if order == 2 and rng.random() < 0.5:
            kind = (fw.TruncatedLinear, fw.TruncatedQuadratic)[rng.integers(2)]
            table = kind(int(rng.integers(-1, 4)), rng.choice([0.5, 1, 2, 5]))
        factors.append((scope, table))
    return n_labels, [factors[index] for index in rng.permutation(len(factors))]
