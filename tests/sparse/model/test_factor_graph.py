import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.model.factors import tabulate_factors
from tests.support.exact_factors import (
    enumerate_factor_energies,
    enumerate_model_energies,
    sample_factors,
)


@pytest.mark.parametrize("style", ["real", "hard"])
@pytest.mark.parametrize("seed", range(8))
def test_energy_is_the_sum_of_the_factors(seed, style):
    n_labels, factors = sample_factors(np.random.default_rng(seed), style)
    model, expected = (
        fw.FactorGraph(n_labels, factors, constant=2),
        enumerate_factor_energies(n_labels, factors) + 2,
    )
    np.testing.assert_allclose(enumerate_model_energies(model), expected, atol=1e-12)
    tabulated = fw.FactorGraph.from_factors(tabulate_factors(model.factors))
    np.testing.assert_allclose(enumerate_model_energies(tabulated), expected, atol=1e-12)
    assert [s.tolist() for s in model.scopes] == [s for s, _ in factors if len(s) > 1]


def test_batches_equal_single_factors_and_keep_what_is_shared():
    rng = np.random.default_rng(0)
    unary, own, shared = rng.random((4, 3)), rng.random((2, 3, 3, 3)), rng.random((3, 3))
    triples, pairs, weights = [[0, 1, 2], [3, 1, 0]], [[0, 1], [2, 1], [2, 3]], [1, -2, 0.5]
    batches = [(np.arange(4)[:, None], unary), (triples, own), (pairs, shared, weights)]
    batches += [(pairs, fw.Potts(2), weights), ((0, 3), fw.TruncatedQuadratic(3, 0.5))]
    singles = [*(((i,), row) for i, row in enumerate(unary)), *zip(triples, own, strict=True)]
    for term in (shared, fw.Potts(2)):
        singles += zip(pairs, [term] * 3, weights, strict=True)
    singles.append(batches[-1])
    for factors in (batches, singles):
        model = fw.FactorGraph([3] * 4, factors)
        np.testing.assert_allclose(
            enumerate_model_energies(model), enumerate_factor_energies([3] * 4, singles)
        )
        assert model.factors.terms.tolist() == [0, 1, 2, 2, 2, 3, 3, 3, 3]


@pytest.mark.parametrize(
    "pairwise", [fw.TruncatedQuadratic(-2, 3), np.arange(9).reshape(3, 3), np.ones((4, 3, 3))]
)
def test_grid_keeps_its_energy_and_its_structure_as_factors(pairwise):
    grid = fw.GridModel(np.arange(12).reshape(2, 2, 3) % 5, pairwise, (2, 3), constant=1)
    model = fw.FactorGraph.from_factors(grid.factors)
    np.testing.assert_array_equal(enumerate_model_energies(model), enumerate_model_energies(grid))
    assert model.graph.kind == grid.graph.kind
    assert fw.trws(model).lower_bound == fw.trws(grid).lower_bound


def test_evidence_forbids_other_labels_without_mutating_model():
    table = np.arange(6.0).reshape(2, 3)
    model = fw.FactorGraph([2, 3], [((0, 1), table)])
    expected = np.where(np.arange(3) == 1, table, np.inf)
    np.testing.assert_array_equal(enumerate_model_energies(model.given({1: 1})), expected)
    np.testing.assert_array_equal(enumerate_model_energies(model), table)
    observed = fw.FactorGraph([2, 3], [((0, 1), table)], evidence={1: 1})
    np.testing.assert_array_equal(enumerate_model_energies(observed), expected)


def test_model_may_have_no_factors():
    model = fw.FactorGraph([2, 1], constant=3)
    assert (model.energy([1, 0]), fw.trws(model).lower_bound, model.scopes) == (3, 3, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_labels": 3}, "n_labels must list"),
        ({"n_labels": [2, 0]}, "variable 1 has 0 labels"),
        ({"n_labels": [10**12]}, "exceeds the limit"),
        ({"factors": [((0, 1), np.zeros((3, 2)))]}, r"factor 0 has a table of shape \(3, 2\)"),
        ({"factors": [((0, 1), np.zeros(6))]}, r"have \(2, 3\) labels"),
        ({"factors": [(0, [0, 0]), ([[0, 1], [1, 0]], np.zeros((2, 3)))]}, "factor 2 has a"),
        ({"factors": [((0,), fw.Potts(1))]}, "factor 0 has Potts"),
        ({"factors": [((0, 2), np.zeros((2, 2)))]}, "on variable 2, but"),
        ({"factors": [((0.5,), np.zeros(2))]}, "on variable 0.5"),
        ({"factors": [((0, 0), np.zeros((2, 2)))]}, "names variable 0 twice"),
        ({"factors": [(0, [0, 1]), (0, [0, np.nan])]}, "factor 1 holds nan"),
        ({"factors": [(0, [0, np.inf]), (0, [np.inf, 0])]}, "forbid every label"),
        ({"factors": [(0, [0, np.inf], -1)]}, "negative weight"),
        ({"factors": [(0, [0, 1], np.inf)]}, "the weight inf"),
        ({"factors": [np.zeros(2)]}, "must be .scope, table."),
        ({"constant": np.nan}, "constant holds nan"),
        ({"evidence": {2: 0}}, "on variable 2"),
        ({"evidence": {0: 2}}, "labels run from 0 to 1"),
        ({"evidence": [0, 1]}, "must map"),
        ({"evidence": {0: 1}, "factors": [(0, [0, np.inf])]}, "the model forbids"),
    ],
)
def test_constructor_rejects_invalid_input(arguments, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.FactorGraph(**{"n_labels": [2, 3], **arguments})
