import itertools
import math

import numpy as np
import pytest
from scipy import ndimage

import fieldwise as fw
from fieldwise.sparse.search import max_flow
from fieldwise.sparse.solvers.binary_cut import minimize_by_cut
from tests.support.extreme_costs import assert_valid_claims, create_extreme_model


def sample_costs(rng, style, shape):
    if style == "ties":
        return rng.integers(-1, 2, shape).astype(float)
    if style == "wide":
        return np.abs(rng.normal(size=shape)) * 10.0 ** rng.choice([-6, -6, 0, 9, 30], shape)
    costs = rng.normal(size=shape)
    return np.where(rng.random(shape) < 0.2, np.inf, costs) if style == "hard" else costs


def create_submodular_model(seed, style):
    rng = np.random.default_rng(seed)
    n_labels = [2, *rng.choice([1, 2, 2, 2], 5)]
    unary = [sample_costs(rng, style, count) for count in n_labels]
    for costs in unary:
        costs[rng.integers(len(costs))] = rng.integers(2)
    edges = [rng.choice(6, 2, replace=False) for _ in range(rng.integers(1, 9))]
    if seed % 3 == 0:
        return fw.GraphModel(
            unary, edges, fw.Potts(1), np.abs(sample_costs(rng, style, len(edges)))
        )
    tables = [sample_costs(rng, style, (n_labels[i], n_labels[j])) for i, j in edges]
    tables = [
        table[::-1] if table[0, 0] + table[-1, -1] > table[0, -1] + table[-1, 0] else table
        for table in tables
    ]
    return fw.GraphModel(unary, edges, tables)


def create_segmentation(shape, connectivity, weight):
    rng = np.random.default_rng(0)
    truth = ndimage.gaussian_filter(rng.normal(size=shape), 4) > 0
    image, logits = truth + rng.normal(0, 0.2, shape), rng.normal(2.0 * truth - 1, 2)
    weights = fw.contrast_weights(image, connectivity=connectivity, channel_axis=None)
    return np.stack([logits.clip(0), -logits.clip(None, 0)], -1), [weight * w for w in weights]


@pytest.mark.parametrize("style", ["real", "ties", "wide", "hard"])
@pytest.mark.checked
def test_cut_proves_the_enumerated_minimum(style):
    for seed in range(100):
        model = create_submodular_model(seed, style)
        expected = min(map(model.energy, itertools.product(*map(range, model.n_labels))))
        result = minimize_by_cut(model)
        assert result.status == ("optimal" if expected < math.inf else "infeasible"), seed
        assert result.energy == model.energy(result.labels) == pytest.approx(expected, rel=1e-12)
        assert result.lower_bound <= expected


def test_cut_makes_only_valid_claims_on_extreme_costs():
    rng, solved_count = np.random.default_rng(0), 0
    for _ in range(1500):
        model = create_extreme_model(rng)
        if result := minimize_by_cut(model):
            assert_valid_claims(model, result)
            solved_count += result.status == "optimal"
    assert solved_count > 50


@pytest.mark.parametrize("seed", [21516, 25030, 58879, 59160, 77717, 94869])
def test_cut_bound_holds_when_paid_costs_cancel(seed):
    model = create_extreme_model(np.random.default_rng(seed))
    assert_valid_claims(model, minimize_by_cut(model))


@pytest.mark.parametrize("weight", [0.5, 20])
@pytest.mark.parametrize(("shape", "connectivity"), [((60, 70), 1), ((50, 50), 2), ((14,) * 3, 1)])
def test_cut_matches_bkgco(shape, connectivity, weight):
    bkgco = pytest.importorskip("bkgco")
    unary, weights = create_segmentation(shape, connectivity, weight)
    model = fw.GridModel(unary, fw.Potts(1), weights, connectivity=connectivity)
    flat_unary, flat_weights = unary.reshape(-1, 2), model.graph.weights
    with bkgco.BKGraph() as graph:
        graph.add_tweights(flat_unary)
        graph.add_edges(model.edges, np.stack([flat_weights] * 2, 1))
        expected = graph.maxflow()
    for form in (model, fw.GraphModel(flat_unary, model.edges, fw.Potts(1), flat_weights)):
        result = minimize_by_cut(form)
        assert result.status == "optimal"
        assert result.energy == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("scale", [10, 25_000, 10**7])
@pytest.mark.checked
def test_integer_grid_matches_its_graph(scale):
    unary, weights = create_segmentation((128, 130), 1, 3)
    unary, weights = np.rint(scale * unary), [np.rint(scale * values) for values in weights]
    model = fw.GridModel(unary, fw.Potts(1), weights)
    graph = fw.GraphModel(unary.reshape(-1, 2), model.edges, fw.Potts(1), model.graph.weights)
    result, expected = minimize_by_cut(model), minimize_by_cut(graph)
    assert result.lower_bound == result.energy == expected.energy
    np.testing.assert_array_equal(result.labels.ravel(), expected.labels)


@pytest.mark.parametrize("seed_cost", [1e6, 1e18, 1e90])
def test_large_seed_costs_act_like_infinite_ones(seed_cost):
    unary, weights = create_segmentation((40, 40), 1, 3)
    results = []
    for cost in (seed_cost, math.inf):
        unary[::8, ::8], unary[4::8, 4::8] = (0, cost), (cost, 0)
        results.append(minimize_by_cut(fw.GridModel(unary, fw.Potts(1), weights)))
    assert results[0].status == results[1].status == "optimal"
    np.testing.assert_array_equal(results[0].labels, results[1].labels)


def test_one_seed_forces_a_region_of_infinite_weights():
    unary = np.tile([0.0, 0.7], (100, 100, 1))
    unary[0, 0] = math.inf, 0
    result = minimize_by_cut(fw.GridModel(unary, fw.Potts(math.inf)))
    assert (result.status, result.labels.min()) == ("optimal", 1)


def test_interrupted_cut_brackets_the_minimum(monkeypatch):
    unary, weights = create_segmentation((60, 60), 1, 20)
    model = fw.GridModel(unary, fw.Potts(1), weights)
    expected = minimize_by_cut(model).energy
    monkeypatch.setattr(max_flow, "_WORK_PER_CALL", 1000)
    result = minimize_by_cut(model, deadline=0)
    assert result.status == "time_limit"
    assert result.lower_bound < expected < result.energy == model.energy(result.labels)


@pytest.mark.parametrize(
    "model",
    [
        fw.GridModel(np.zeros((2, 2, 2)), fw.Potts(-1)),
        fw.GridModel(np.zeros((2, 2, 3)), fw.Potts(1)),
        fw.GraphModel([[0], [0, 1, 2]], [[0, 1]], fw.Potts(1)),
        fw.FactorGraph([2] * 3, [((0, 1, 2), np.zeros((2, 2, 2)))]),
    ],
)
def test_cut_declines_other_models(model):
    assert minimize_by_cut(model) is None
