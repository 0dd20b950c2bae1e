import math

import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.model.cost_statistics import compute_cost_statistics
from fieldwise.sparse.model.optimality import (
    compute_gap_tolerance,
    evaluate_labels,
    remove_unreachable_costs,
)
from tests.support.exact_factors import enumerate_model_energies
from tests.support.extreme_costs import create_extreme_model, enumerate_term_costs

LABELS = np.array([1, 0], np.int32)


def create_pair(offset=0.0, unpaid=2.0, unit=1.0):
    table = unit * np.array([[4.5, 1], [0.25, 0]])
    table[1, 1] = unpaid * unit
    unary = unit * np.array([[3, 5.5], [0, 1]])
    return fw.GraphModel(unary, [(0, 1)], table, constant=offset).factors


@pytest.mark.parametrize("unit", [1, 1e-12])
@pytest.mark.parametrize("offset", [0, 1e9, -1e30])
@pytest.mark.parametrize("unpaid", [2, -1e12, -1e30, 1e30, np.inf])
def test_tolerance_is_not_widened_by_offset_or_unpaid_cost(offset, unpaid, unit):
    assert 0 < compute_gap_tolerance(create_pair(offset, unpaid, unit), LABELS) < 1e-9 * unit


def test_tolerance_of_integer_costs_is_just_below_one():
    model = fw.GraphModel([[3, 5], [0, 1]], [(0, 1)], fw.Potts(2))
    assert 0.999 < compute_gap_tolerance(model.graph, LABELS) < 1


def test_excess_is_exact_despite_offset():
    assert evaluate_labels(create_pair(offset=-1e30), LABELS)[:2] == (-1e30, 2.5)


def test_excess_and_statistics_match_enumeration():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        model = create_extreme_model(rng)
        costs = enumerate_term_costs(model)
        labels = rng.integers(model.n_labels).astype(np.int32)
        minima = costs.reshape(-1, costs.shape[-1]).min(axis=0)
        if minima.max() < math.inf:
            expected = math.fsum(costs[tuple(labels)] - minima)
            assert evaluate_labels(model.factors, labels).excess == pytest.approx(expected, 1e-14)
            assert compute_cost_statistics(model.factors).to_lower_bound(0) <= math.fsum(minima)


def test_removing_unreachable_costs_preserves_energies():
    changed_count = 0
    for seed in range(100):
        model = create_extreme_model(np.random.default_rng(seed))
        reduced = remove_unreachable_costs(model.factors)
        changed_count += reduced is not model.factors
        actual = enumerate_model_energies(fw.FactorGraph.from_factors(reduced))
        np.testing.assert_array_equal(actual, enumerate_model_energies(model))
    assert changed_count > 10
