import math

import numpy as np
import pytest
from scipy.special import logsumexp

import fieldwise as fw
from tests.support.exact_distribution import assert_valid_distribution, enumerate_distribution
from tests.support.exact_factors import sample_factors
from tests.support.extreme_costs import assert_valid_claims, create_extreme_model


def test_variable_elimination_is_exact_for_extreme_costs():
    for seed in range(300):
        model = create_extreme_model(np.random.default_rng(seed))
        result = fw.variable_elimination(model)
        assert result.exact
        assert_valid_claims(model, result)
        assert_valid_distribution(model, result, enumerate_distribution(model))


def test_variable_elimination_resolves_small_costs_under_an_unavoidable_large_one():
    unary = np.random.default_rng(0).random((3, 2))
    model = fw.GraphModel(unary, [(0, 1), (1, 2), (2, 0)], 1e30 * np.eye(2))
    result, expected = fw.variable_elimination(model), enumerate_distribution(model)
    assert result.exact
    assert expected.joint[tuple(result.labels)] == expected.joint.max()
    assert_valid_distribution(model, result, expected)


@pytest.mark.parametrize("temperature", [1e-3, 0.5, 40])
def test_variable_elimination_at_any_temperature(temperature):
    for seed in range(10):
        model = fw.FactorGraph(*sample_factors(np.random.default_rng(seed), "hard"))
        result = fw.variable_elimination(model, temperature=temperature)
        assert result.exact
        assert_valid_distribution(model, result, enumerate_distribution(model, temperature))


def test_variable_elimination_at_temperature_zero_has_no_marginals():
    result = fw.variable_elimination(fw.GridModel([[[0, 5], [3, 0]]], fw.Potts(1)), temperature=0)
    assert (result.energy, result.lower_bound, result.status) == (1, 1, "optimal")
    assert result.marginals is result.factor_marginals is None
    assert math.isnan(result.log_z)


@pytest.mark.checked
@pytest.mark.parametrize("n_labels", [[2] * 15, [3, 5, 2, 7, 1, 3, 4, 2, 3], [300, 301], [9000, 2]])
def test_variable_elimination_on_tables_larger_than_a_block(n_labels):
    rng, node_count = np.random.default_rng(0), len(n_labels)
    scopes = [(i, j)[:: rng.choice([1, -1])] for i in range(node_count) for j in range(i)]
    scopes += [rng.permutation(node_count)[:order] for order in (1, 4, 9, 12)]
    factors = [(scope, rng.normal(size=[n_labels[i] for i in scope])) for scope in scopes]
    labels = np.indices(n_labels, sparse=True)
    energies = sum(table[tuple(labels[i] for i in scope)] for scope, table in factors)
    model = fw.FactorGraph(n_labels, factors)
    result, log_z = fw.variable_elimination(model), logsumexp(-energies)
    assert (result.energy, result.log_z) == pytest.approx((energies.min(), log_z))
    joint, axes = np.exp(-energies - log_z), list(range(node_count))
    for scope, marginal in zip(model.scopes, result.factor_marginals, strict=True):
        np.testing.assert_allclose(marginal, np.einsum(joint, axes, scope.tolist()), atol=1e-12)


@pytest.mark.checked
def test_variable_elimination_on_a_star_with_many_leaves():
    unary = np.random.default_rng(0).normal(size=(20_001, 2))
    edges = np.stack([np.zeros(20_000, int), np.arange(1, 20_001)], axis=1)
    result = fw.variable_elimination(fw.GraphModel(unary, edges, fw.Potts(1)))
    leaves = logsumexp(-unary[1:, None] - (1 - np.eye(2)), axis=2).sum(axis=0)
    assert result.exact
    assert result.log_z == pytest.approx(logsumexp(leaves - unary[0]), rel=1e-12)


def test_variable_elimination_finds_a_narrow_order_of_a_shuffled_grid():
    rng = np.random.default_rng(0)
    grid, nodes = fw.GridModel(np.zeros((14, 14, 2)), fw.Potts(0)), rng.permutation(14 * 14)
    model = fw.GraphModel(np.zeros((14 * 14, 2)), nodes[grid.edges], fw.Potts(0))
    result = fw.variable_elimination(model, max_entries=14 * 14 * 2**14)
    assert result.log_z == pytest.approx(14 * 14 * math.log(2))


def test_variable_elimination_rejects_wide_models_and_invalid_arguments():
    grid = fw.GridModel(np.zeros((40, 40, 2)), fw.Potts(1))
    for model in grid, fw.FactorGraph.from_factors(grid.factors):
        with pytest.raises(fw.TooLargeError, match="max_entries"):
            fw.variable_elimination(model, max_entries=10**6)
    with pytest.raises(fw.FieldwiseError, match="temperature"):
        fw.variable_elimination(grid, temperature=-1)
    with pytest.raises(fw.FieldwiseError, match="variable_elimination needs"):
        fw.variable_elimination(np.zeros(3))
