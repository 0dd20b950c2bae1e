import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.directed_bound import compute_directed_bound
from fieldwise.sparse.exact.exact_model import InfeasibleError
from fieldwise.sparse.exact.mini_buckets import MiniBuckets
from tests.support.exact_distribution import assert_valid_bracket, enumerate_distribution
from tests.support.extreme_costs import create_extreme_model


def create_spin_glass(size, strength):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(size - 1, size)), rng.normal(size=(size, size - 1))
    return fw.GridModel(rng.normal(size=(size, size, 2)), fw.Potts(strength), weights)


def test_compute_marginals_beyond_its_budget_beats_the_plain_approximations():
    model = create_spin_glass(15, strength=2)
    expected, result = fw.compute_marginals(model), fw.compute_marginals(model, max_entries=10**6)
    assert (expected.exact, result.exact, result.method) == (True, False, "importance_sampling")
    assert result.lower < expected.log_z < result.upper
    assert result.upper - expected.log_z < (fw.log_partition(model).upper - expected.log_z) / 4
    assert result.log_z == pytest.approx(expected.log_z, abs=0.2)
    assert np.abs(result.marginals - expected.marginals).mean() < 0.02
    assert np.abs(result.factor_marginals - expected.factor_marginals).mean() < 0.02


def test_compute_marginals_is_exact_on_a_forest_beyond_its_budget():
    model = fw.GridModel(np.random.default_rng(0).normal(size=(50, 6)), fw.TruncatedLinear(1, 3))
    expected, result = fw.compute_marginals(model), fw.compute_marginals(model, max_entries=1)
    assert (result.exact, result.method) == (True, "belief_propagation")
    assert result.log_z == pytest.approx(expected.log_z)
    np.testing.assert_allclose(result.factor_marginals, expected.factor_marginals, atol=1e-12)


def test_compute_marginals_has_an_answer_at_the_time_limit():
    model = create_spin_glass(8, strength=0.5)
    result = fw.compute_marginals(model, time_limit=0)
    assert (result.exact, result.status) == (False, "time_limit")
    assert result.lower < fw.compute_marginals(model).log_z < result.upper
    np.testing.assert_allclose(result.marginals.sum(axis=-1), 1)


@pytest.mark.checked
def test_mini_buckets_bound_log_z_for_extreme_costs():
    bounded_count = 0
    for seed in range(150):
        model = create_extreme_model(np.random.default_rng(seed))
        expected = enumerate_distribution(model)
        try:
            if (bound := MiniBuckets.create(model.factors, 45, WorkBudget())) is not None:
                bound.tighten()
                assert_valid_bracket(expected, -np.inf, bound.upper)
                np.testing.assert_allclose(bound.compute_marginals().nodes.sum(), model.shape[0])
                bound.sample(10)
                bounded_count += 1
        except InfeasibleError:
            assert expected.joint is None
    assert bounded_count > 50


def test_compute_marginals_bounds_a_wide_bayesian_network_by_zero():
    rng = np.random.default_rng(0)
    factors = [((node,), -np.log([0.3, 0.7])) for node in range(3)]
    for child in range(3, 30):
        table = -np.log(rng.dirichlet([0.5, 0.5], (2, 2, 2)))
        factors.append(([*rng.permutation(child)[:3], child], table))
    model = fw.FactorGraph([2] * 30, factors)
    assert fw.compute_marginals(model, max_entries=1).upper == pytest.approx(0, abs=1e-9)
    observed = model.given({29: 0, 10: 1})
    assert fw.compute_marginals(observed).log_z <= compute_directed_bound(observed.factors) < 0


@pytest.mark.parametrize("weight", [0.8, np.inf])
def test_gibbs_samples_follow_the_distribution(weight):
    rng = np.random.default_rng(0)
    edges = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)]
    model = fw.GraphModel(rng.normal(size=(4, 3)), edges, fw.Potts(), [weight, 1, -1, 0.5, 0.3])
    samples = fw.sample_labelings(model, 1000, seed=0, max_entries=1)
    frequencies = (samples[..., None] == np.arange(3)).mean(axis=0)
    np.testing.assert_allclose(frequencies, fw.compute_marginals(model).marginals, atol=0.06)
    assert max(map(model.energy, samples)) < np.inf


@pytest.mark.parametrize("max_entries", [1, 10**6])
@pytest.mark.checked
def test_sample_labelings_repeats_for_equal_seeds(max_entries):
    model = create_spin_glass(5, strength=1)
    first, second, third = (
        fw.sample_labelings(model, 4, seed=seed, max_entries=max_entries) for seed in (1, 1, 2)
    )
    assert (first.shape, first.dtype) == ((4, 5, 5), np.int32)
    np.testing.assert_array_equal(first, second)
    assert (first != third).any()
    assert fw.sample_labelings(model, 0, max_entries=max_entries).shape == (0, 5, 5)


@pytest.mark.parametrize("options", [{"n_samples": -1}, {"seed": "a"}, {"n_sweeps": 0}])
def test_sample_labelings_rejects_invalid_arguments(options):
    with pytest.raises(fw.FieldwiseError, match=next(iter(options))):
        fw.sample_labelings(create_spin_glass(2, strength=1), **options)


def create_long_chain(first_costs, table):
    """Return a chain with over 1e5 table entries, whose first node has ``first_costs``."""
    unary = np.random.default_rng(0).normal(size=(80, 40))
    unary[0] = unary[-1] = first_costs
    return fw.GridModel(unary, table)


def test_compute_marginals_propagates_on_a_large_forest():
    model = create_long_chain(np.where(np.arange(40) % 3, 0, np.inf), fw.TruncatedLinear(1, 3))
    result, expected = fw.compute_marginals(model), fw.variable_elimination(model)
    assert (result.exact, result.method, result.status) == (True, "belief_propagation", "optimal")
    assert (result.lower, result.upper) == pytest.approx((expected.log_z, expected.log_z))
    np.testing.assert_allclose(result.marginals, expected.marginals, atol=1e-12)
    np.testing.assert_allclose(result.factor_marginals, expected.factor_marginals, atol=1e-12)


def test_compute_marginals_eliminates_a_large_forest_with_huge_costs():
    result = fw.compute_marginals(create_long_chain(1e30 * (np.arange(40) % 2), fw.Potts(1)))
    assert (result.exact, result.method) == (True, "variable_elimination")


def test_compute_marginals_reports_an_infeasible_large_forest():
    # Each edge adds 1 to the label, so the first and the last node cannot be connected.
    result = fw.compute_marginals(create_long_chain(0, np.where(np.eye(40, k=1), 0, np.inf)))
    assert (result.status, result.log_z) == ("infeasible", -np.inf)
