"""Every sparse solver on every kind of model, against enumeration."""

import functools
import math

import numpy as np
import pytest

import fieldwise as fw
from tests.support.exact_distribution import (
    assert_valid_bracket,
    assert_valid_distribution,
    enumerate_distribution,
    list_node_marginals,
)
from tests.support.exact_factors import sample_factors
from tests.support.extreme_costs import assert_valid_claims, create_extreme_model

RING = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 0), (1, 3)]


def sample_hard_table(rng, shape):
    return np.where(rng.random(shape) < 0.3, np.inf, rng.normal(size=shape))


def create_ragged_graph(rng, edges):
    counts = rng.integers(1, 5, 5)
    tables = [rng.normal(size=counts[list(edge)]) for edge in edges]
    return fw.GraphModel([rng.normal(size=count) for count in counts], edges, tables, constant=3)


MODEL_FACTORIES = {
    "one node": lambda rng: fw.FactorGraph([4], [((0,), rng.normal(size=4))]),
    "integer grid": lambda rng: fw.GridModel(rng.integers(0, 6, (2, 3, 3)), fw.Potts(2)),
    "binary grid": lambda rng: fw.GridModel(rng.normal(size=(3, 3, 2)), fw.Potts(0.7)),
    "grid with diagonals": lambda rng: fw.GridModel(
        rng.normal(size=(2, 2, 5)), fw.TruncatedQuadratic(0.3, 5), connectivity=2
    ),
    "repulsive volume": lambda rng: fw.GridModel(rng.normal(size=(2, 2, 2, 2)), fw.Potts(-1)),
    "signed weights": lambda rng: fw.GraphModel(
        rng.normal(size=(5, 3)), RING, fw.TruncatedLinear(1, 1.5), rng.normal(size=6)
    ),
    "forest": lambda rng: create_ragged_graph(rng, [(3, 0), (0, 1), (2, 0)]),
    "repeated edges": lambda rng: create_ragged_graph(rng, [*RING, (1, 0), (0, 1)]),
    "hard shared table": lambda rng: fw.GraphModel(
        rng.normal(size=(5, 3)), RING, sample_hard_table(rng, (3, 3)), rng.integers(1, 3, 6)
    ),
    "higher orders": lambda rng: fw.FactorGraph(*sample_factors(rng, "real")),
    "higher orders with ties": lambda rng: fw.FactorGraph(*sample_factors(rng, "ties")),
    "hard higher orders": lambda rng: fw.FactorGraph(*sample_factors(rng, "hard")),
    "evidence": lambda rng: fw.FactorGraph(*sample_factors(rng, "real"), evidence={2: 0}),
    "infeasible": lambda rng: fw.GraphModel(
        rng.normal(size=(5, 2)), RING, np.where(np.eye(2), np.inf, 0)
    ),
    "extreme costs": create_extreme_model,
}


@functools.cache
def create_cases(kind):
    models = [MODEL_FACTORIES[kind](np.random.default_rng(seed)) for seed in range(5)]
    return [(model, enumerate_distribution(model)) for model in models]


@pytest.fixture(params=MODEL_FACTORIES)
def cases(request):
    """Pairs of a model and its enumerated distribution."""
    return create_cases(request.param)


@pytest.mark.parametrize(
    "solve", [fw.minimize, fw.variable_elimination, fw.trws, fw.alpha_expansion, fw.lp_bound]
)
def test_map_solver_brackets_the_minimum(cases, solve):
    for model, expected in cases:
        if solve is fw.alpha_expansion and not model.is_pairwise:
            with pytest.raises(fw.FieldwiseError, match="pairwise"):
                solve(model)
            continue
        result = solve(model)
        if result.labels is None:
            assert (result.status, expected.minimum) == ("infeasible", math.inf)
            continue
        assert (result.labels.shape, result.labels.dtype) == (model.shape, np.int32)
        assert_valid_claims(model, result)
        if solve in (fw.minimize, fw.variable_elimination):
            assert result.status == ("infeasible" if expected.joint is None else "optimal")


@pytest.mark.parametrize("solve", [fw.compute_marginals, fw.variable_elimination])
def test_exact_marginal_solver_matches_enumeration(cases, solve):
    for model, expected in cases:
        result = solve(model)
        assert result.exact
        assert_valid_distribution(model, result, expected)


@pytest.mark.parametrize("max_entries", [1, 15])
def test_compute_marginals_brackets_log_z_beyond_its_budget(cases, max_entries):
    for model, expected in cases:
        result = fw.compute_marginals(model, max_entries=max_entries)
        assert_valid_distribution(model, result, expected)


def test_log_partition_and_mean_field_bound_log_z(cases):
    for model, expected in cases:
        result = fw.log_partition(model)
        assert_valid_bracket(expected, result.lower, result.upper)
        if expected.joint is not None:
            assert_valid_bracket(expected, fw.mean_field(model).lower_bound, math.inf)


@pytest.mark.parametrize("solve", [fw.belief_propagation, fw.mean_field])
def test_approximate_marginals_are_distributions(cases, solve):
    for model, expected in cases:
        if expected.joint is None:
            continue
        result = solve(model)
        assert result.labels.shape == model.shape
        for node, marginal in enumerate(list_node_marginals(result.marginals)):
            assert marginal.min() >= 0
            assert marginal.sum() == pytest.approx(1)
            if getattr(result, "exact", False):
                np.testing.assert_allclose(marginal, expected.get_marginal([node]), atol=1e-8)


def test_sample_labelings_follows_the_distribution(cases):
    for model, expected in cases:
        if expected.joint is None:
            with pytest.raises(fw.FieldwiseError, match="forbids every labeling"):
                fw.sample_labelings(model)
            continue
        samples = fw.sample_labelings(model, 20_000, seed=0).reshape(20_000, -1)
        frequencies = np.zeros(expected.joint.shape)
        np.add.at(frequencies, tuple(samples.T), 1 / 20_000)
        assert (frequencies[expected.joint == 0] == 0).all()
        assert np.abs(frequencies - expected.joint).max() < 0.015
