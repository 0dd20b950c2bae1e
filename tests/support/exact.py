"""Slow references for pairwise models, and generators of random models.

A model is given as the arrays (unaries, edges, tables), with a table for each edge.
"""

import numpy as np
from scipy.optimize import linprog

from fieldwise.sparse.model.terms import TruncatedQuadratic


def enumerate_energies(unaries, edges, tables):
    """Return the energy of every labeling, with an axis for each node."""
    labels = np.indices([len(unary) for unary in unaries], sparse=True)
    terms = [np.asarray(unary, np.longdouble)[labels[i]] for i, unary in enumerate(unaries)]
    terms += [table[labels[i], labels[j]] for (i, j), table in zip(edges, tables, strict=True)]
    return sum(terms).astype(float)


def solve_local_polytope(unaries, edges, tables):
    """Return the optimum over the local polytope, for a model with no repeated edge."""
    costs = np.concatenate([np.ravel(term) for term in (*unaries, *tables)]).astype(float)
    variables = iter(np.eye(len(costs)))
    nodes = [np.array([next(variables) for _ in unary]) for unary in unaries]
    rows = [node.sum(0) for node in nodes]
    for (i, j), table in zip(edges, tables, strict=True):
        pairs = np.array([[next(variables) for _ in row] for row in table])
        rows += [*(pairs.sum(1) - nodes[i]), *(pairs.sum(0) - nodes[j])]
    allowed = costs < np.inf
    totals = np.arange(len(rows)) < len(nodes)
    solution = linprog(costs[allowed], A_eq=np.array(rows)[:, allowed], b_eq=totals)
    return solution.fun if solution.success else np.inf


def compute_reference_bounds(unaries, edges, tables, n_iter):
    """Return the bound after each iteration of TRW-S on monotonic chains in the natural order."""
    terms, messages = {}, {}
    neighbors = [[] for _ in unaries]
    for (i, j), table in zip(edges, tables, strict=True):
        for a, b, term in ((i, j, table), (j, i, table.T)):
            terms[a, b], messages[a, b] = term, np.zeros(len(unaries[b]))
            neighbors[a].append(b)
    bounds = []
    for sign in (1, -1) * n_iter:
        bound = 0
        for i in range(len(unaries))[::sign]:
            belief = unaries[i] + sum(messages[k, i] for k in neighbors[i])
            later = [j for j in neighbors[i] if (j - i) * sign > 0]
            share = 1 / max(len(later), len(neighbors[i]) - len(later), 1)
            for j in later:
                message = ((share * belief - messages[j, i])[:, None] + terms[i, j]).min(0)
                messages[i, j] = message - message.min()
                bound += message.min()
            bound += (1 - share * len(later)) * belief.min()
        bounds.append(bound)
    return np.array(bounds[1::2])


def tabulate_term(pairwise, n_labels):
    if isinstance(pairwise, np.ndarray):
        return pairwise
    distance = np.abs(np.subtract.outer(np.arange(n_labels), np.arange(n_labels)))
    power = 2 if isinstance(pairwise, TruncatedQuadratic) else 1
    return pairwise.weight * np.minimum(distance**power, pairwise.cap)


def convert_grid_to_arrays(unary, pairwise, down, right):
    nodes = np.arange(down.shape[1] * right.shape[0]).reshape(unary.shape[:2])
    edges = [*zip(nodes[:-1].flat, nodes[1:].flat, strict=True)]
    edges += zip(nodes[:, :-1].flat, nodes[:, 1:].flat, strict=True)
    table = tabulate_term(pairwise, unary.shape[2])
    tables = [weight * table for weight in (*down.flat, *right.flat)]
    return list(unary.reshape(nodes.size, -1)), edges, tables


def sample_costs(rng, style, shape):
    if style == "ties":
        return rng.integers(-1, 2, shape).astype(float)
    if style == "wild":
        return rng.normal(size=shape) * 10.0 ** rng.choice([-6, -6, 0, 9], shape)
    costs = rng.normal(size=shape)
    return np.where(rng.random(shape) < 0.3, np.inf, costs) if style == "hard" else costs


def sample_model_arrays(rng, style, edges, sizes):
    unaries = [sample_costs(rng, style, size) for size in sizes]
    for unary in unaries:
        unary[rng.integers(len(unary))] = 0
    return unaries, edges, [sample_costs(rng, style, (sizes[i], sizes[j])) for i, j in edges]


def sample_edges(rng, n_nodes, n_edges):
    """Return distinct edges in random order and orientation."""
    pairs = rng.permutation(np.transpose(np.triu_indices(n_nodes, 1)))[:n_edges]
    return rng.permuted(pairs, axis=1)


def sample_tree_edges(rng, n_nodes):
    edges = [(rng.integers(node), node) for node in range(1, n_nodes)]
    return rng.permuted(rng.permutation(n_nodes)[edges], axis=1)
