"""Bounds of the float64 solvers on models with ties, evidence and costs up to ±1e30."""

import math

import numpy as np
import pytest
from scipy.special import logsumexp

import fieldwise as fw
from tests.support.extreme_costs import (
    assert_valid_claims,
    create_extreme_model,
    enumerate_term_costs,
)

SEEDS = range(150)


def enumerate_log_z(model):
    costs = enumerate_term_costs(model)
    return logsumexp([-math.fsum(row) for row in costs.reshape(-1, costs.shape[-1]).tolist()])


def test_log_z_bounds_and_exact_flags_are_true():
    for seed in SEEDS:
        model = create_extreme_model(np.random.default_rng(seed))
        expected, result = enumerate_log_z(model), fw.log_partition(model, max_iter=10)
        if expected == -np.inf:
            assert result.lower == -np.inf
            continue
        tolerance = 1e-9 * max(abs(expected), 1)
        assert result.lower - tolerance <= expected <= result.upper + tolerance, seed
        assert fw.mean_field(model, max_iter=10).lower_bound <= expected + tolerance, seed
        if (beliefs := fw.belief_propagation(model, max_iter=1)).exact:
            assert beliefs.log_z == pytest.approx(expected, abs=tolerance), seed


def test_trws_on_a_cover_makes_no_false_claim():
    for seed in SEEDS:
        model = create_extreme_model(np.random.default_rng(seed))
        cover = fw.theory.TreeCover.spanning_trees(model)
        assert_valid_claims(model, fw.trws(model, cover=cover, max_iter=10))


def test_unpaid_negative_cost_leaves_the_bounds_unchanged():
    rng = np.random.default_rng(0)
    unary, tables = rng.random((3, 3)), rng.random((3, 3, 3))
    unary[0, 2] = np.inf
    edges = [[0, 1], [1, 2], [0, 2]]
    expected = fw.log_partition(fw.GraphModel(unary, edges, tables))
    tables[0, 2] = -1e30
    actual = fw.log_partition(fw.GraphModel(unary, edges, tables))
    assert (actual.lower, actual.upper) == pytest.approx((expected.lower, expected.upper))
