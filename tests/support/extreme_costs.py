"""Small models with ties, ``inf``, evidence and costs up to ±1e30, and an exact oracle for them."""

import math

import numpy as np

import fieldwise as fw


def create_extreme_model(rng):
    """Return a random ``FactorGraph`` or ``GraphModel`` with at most 243 labelings."""
    n_nodes, kind = int(rng.integers(2, 6)), rng.integers(4)
    n_labels = rng.integers(1, 4, n_nodes) if kind < 2 else np.full(n_nodes, rng.integers(2, 4))
    magnitudes = 10.0 ** rng.choice([6, 12, 15, 18, 30], rng.integers(1, 3))
    has_ties, unit = rng.random() < 0.5, rng.choice([1, 1, 1e-9])
    outlier_rate, forbidden_rate = rng.choice([0, 0.05, 0.3]), rng.choice([0, 0.2])

    def sample_outliers(shape):
        return rng.choice(magnitudes, shape) * rng.choice([-1, 1], shape)

    def sample_costs(shape, forbidden_rate=forbidden_rate):
        costs = unit * (rng.integers(-2, 3, shape) if has_ties else rng.normal(size=shape))
        costs = np.where(rng.random(shape) < outlier_rate, sample_outliers(shape), costs)
        costs = costs + sample_outliers(()) * (rng.random() < outlier_rate)
        return np.where(rng.random(shape) < forbidden_rate, np.inf, costs)

    unaries = [sample_costs(count) for count in n_labels]
    for unary in unaries:
        if np.isinf(unary).all():
            unary[0] = 0
    max_order = 3 if kind == 0 else 2
    scopes = [
        rng.permutation(n_nodes)[: rng.integers(2, max_order + 1)]
        for _ in range(rng.integers(1, 7))
    ]
    if kind >= 2:
        shared = fw.TruncatedLinear(1, 2) if kind == 2 else rng.integers(0, 4, n_labels[:2])
        return fw.GraphModel(unaries, scopes, shared, sample_costs(len(scopes), forbidden_rate=0))
    factors = [((node,), unary) for node, unary in enumerate(unaries)]
    factors += [(scope, sample_costs(tuple(n_labels[scope]))) for scope in scopes]
    evidence = {
        node: int(rng.choice(np.flatnonzero(unaries[node] < np.inf)))
        for node in range(n_nodes)
        if rng.random() < 0.2
    }
    return fw.FactorGraph(n_labels.tolist(), factors, evidence=evidence)


def enumerate_term_costs(model):
    """Return the cost of every term under every labeling, with shape ``(*n_labels, n_terms)``."""
    factors, shape = model.factors, tuple(model.n_labels)
    labels = np.indices(shape)
    unary, tables = factors.unary, factors.tables
    costs = [unary.values[unary.starts[node] + labels[node]] for node in range(len(shape))]
    for scope, term, weight in zip(model.scopes, factors.terms, factors.weights, strict=True):
        row = tables.values[tables.starts[term] : tables.starts[term + 1]]
        if factors.kinds[term] <= 2:
            costs.append(weight * row[len(row) // 2 + labels[scope[1]] - labels[scope[0]]])
        else:
            costs.append(weight * row.reshape(model.n_labels[scope])[tuple(labels[scope])])
    return np.stack([*costs, np.full(shape, factors.constant)], axis=-1)


def assert_valid_claims(model, result):
    """Check the bound and status of a ``MapResult`` against exactly summed energies."""
    costs = enumerate_term_costs(model)
    rows = costs.reshape(-1, costs.shape[-1]).tolist()
    minimum = min(map(math.fsum, rows))
    paid = costs[tuple(result.labels.flat)].tolist()
    assert result.energy == model.energy(result.labels)
    assert result.lower_bound <= minimum
    assert result.status != "infeasible" or minimum == math.inf
    if result.status == "optimal":
        regret = max(math.fsum([*paid, *(-cost for cost in row)]) for row in rows)
        assert regret <= 1e-9 * max(abs(minimum), 1)
