import numpy as np
import pytest

import fieldwise as fw
from tests.support import exact
from tests.support.exact_factors import enumerate_factor_energies, sample_factors


@pytest.mark.parametrize("style", ["ties", "real", "hard"])
def test_lp_bound_matches_reference_program(style):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        arrays = exact.sample_model_arrays(
            rng, style, exact.sample_edges(rng, 6, 10), rng.integers(1, 4, 6)
        )
        bound = fw.lp_bound(fw.GraphModel(*arrays, constant=2)).lower_bound
        assert bound == pytest.approx(exact.solve_local_polytope(*arrays) + 2, abs=1e-7)


@pytest.mark.parametrize("style", ["ties", "real", "hard", "wild"])
def test_lp_bound_lies_between_trws_bound_and_minimum(style):
    for seed in range(25):
        n_labels, factors = sample_factors(np.random.default_rng(seed), style, 6, 7)
        model, minimum = (
            fw.FactorGraph(n_labels, factors),
            enumerate_factor_energies(n_labels, factors).min(),
        )
        result, tolerance = fw.lp_bound(model), 1e-7 + 1e-10 * abs(minimum)
        assert result.lower_bound <= minimum
        if (trws_result := fw.trws(model)).status != "infeasible":
            assert trws_result.lower_bound <= result.lower_bound + tolerance
        if result.status == "optimal":
            assert result.energy == pytest.approx(minimum)


@pytest.mark.parametrize("seed", range(10))
def test_lp_bound_marginals_are_consistent_and_attain_bound(seed):
    n_labels, factors = sample_factors(np.random.default_rng(seed), "real", 4, 9, 3)
    result, total = fw.lp_bound(fw.FactorGraph(n_labels, factors)), 0
    tables = iter(result.factor_marginals)
    for scope, table in factors:
        marginal = next(tables) if len(scope) > 1 else result.marginals[scope[0]] if scope else 1
        costs = exact.tabulate_term(table, 4)[tuple(slice(n_labels[i]) for i in scope)]
        total += np.sum(costs * marginal)
        for axis, node in enumerate(scope):
            projection = np.moveaxis(marginal, axis, 0).reshape(n_labels[node], -1).sum(axis=1)
            np.testing.assert_allclose(projection, result.marginals[node], atol=1e-9)
    assert total == pytest.approx(result.lower_bound)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e30])
def test_lp_bound_is_half_integral_on_frustrated_triangle(unit):
    pairs = [(0, 1), (1, 2), (2, 0)]
    result = fw.lp_bound(fw.GraphModel(np.zeros((3, 2)), pairs, fw.Potts(-unit)))
    assert (result.lower_bound / unit, result.status) == (pytest.approx(-3), "converged")
    np.testing.assert_allclose(result.marginals, 0.5)


@pytest.mark.parametrize("large", [1e9, 1e30])
def test_lp_bound_resolves_small_costs_among_large_ones(large):
    rng = np.random.default_rng(0)
    unary, is_strong = rng.random((5, 5, 4)), rng.random((4, 5)) < 0.9
    moderate, extreme = (
        fw.GridModel(unary, fw.Potts(), (np.where(is_strong, weight, 0.1), 0.1))
        for weight in (100, large)
    )
    assert fw.lp_bound(extreme).lower_bound == pytest.approx(fw.lp_bound(moderate).lower_bound)


def test_lp_bound_returns_grid_shaped_arrays():
    grid = fw.GridModel(np.random.default_rng(0).random((3, 4, 2)), fw.Potts(0.2))
    result = fw.lp_bound(grid)
    assert (result.marginals.shape, result.factor_marginals.shape) == ((3, 4, 2), (17, 2, 2))
    assert result.status == "optimal"
    np.testing.assert_array_equal(result.labels, fw.trws(grid).labels)


def test_lp_bound_handles_unary_only_and_infeasible_models():
    assert fw.lp_bound(fw.FactorGraph([2], [(0, [3, 2])])).lower_bound == pytest.approx(2)
    infeasible = fw.FactorGraph([2, 2], [((0, 1), fw.Potts(np.inf))], evidence={0: 0, 1: 1})
    assert fw.lp_bound(infeasible).status == "infeasible"


@pytest.mark.parametrize("cost", [-1e12, -1e30])
def test_lp_bound_ignores_negative_cost_of_forbidden_label(cost):
    unary, table = np.random.default_rng(0).random((6, 6, 3)), 0.4 * (1 - np.eye(3))
    unary[..., 2] = np.inf
    expected = fw.lp_bound(fw.GridModel(unary, table))
    table[2, 2] = cost
    result = fw.lp_bound(fw.GridModel(unary, table))
    assert (result.status, result.energy) == ("optimal", expected.energy)
    assert result.lower_bound == pytest.approx(expected.energy)
