import itertools

import numpy as np
import pytest

import fieldwise as fw

EDGES = [(0, 1), (2, 1), (0, 2), (2, 3), (4, 3), (3, 5), (5, 0)]


def compute_energy(model, labels, label_costs):
    return model.energy(labels) + (
        0 if label_costs is None else label_costs[np.unique(labels)].sum()
    )


def create_blocks(n_labels=6, size=36):
    rng = np.random.default_rng(0)
    truth = rng.integers(0, n_labels, (size // 6, size // 6)).repeat(6, 0).repeat(6, 1)
    return rng.integers(0, 100, (size, size, n_labels)) + 30 * (truth[..., None] != range(n_labels))


@pytest.mark.parametrize("has_label_costs", [False, True])
@pytest.mark.parametrize("pairwise", [fw.Potts(1), fw.TruncatedLinear(0.5, 2.5), "table"])
@pytest.mark.checked
def test_no_expansion_move_improves_the_result(pairwise, has_label_costs):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        n_labels = [4] * 6 if seed % 2 or pairwise == "table" else [4, *rng.integers(1, 5, 5)]
        unary = [rng.normal(size=count) for count in n_labels]
        unary[0][rng.integers(4)] = np.inf
        points = rng.normal(size=(4, 2))
        term = np.linalg.norm(points - points[:, None], axis=2) if pairwise == "table" else pairwise
        model = fw.GraphModel(unary, EDGES, term, rng.random(len(EDGES)))
        costs = 2 * rng.random(4) if has_label_costs else None
        result = fw.alpha_expansion(model, label_costs=costs, init=rng.integers(n_labels))
        assert result.energy == pytest.approx(compute_energy(model, result.labels, costs))
        assert result.lower_bound <= result.energy < np.inf
        for alpha, switches in itertools.product(range(4), itertools.product([0, 1], repeat=6)):
            moved = np.where(switches & (alpha < model.n_labels), alpha, result.labels)
            assert compute_energy(model, moved, costs) >= result.energy - 1e-9


def test_non_metric_terms_never_increase_the_energy():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        tables = np.where(rng.random((7, 3, 3)) < 0.1, np.inf, rng.normal(size=(7, 3, 3)))
        model, init = fw.GraphModel(rng.normal(size=(6, 3)), EDGES, tables), rng.integers(0, 3, 6)
        result = fw.alpha_expansion(model, init=init)
        energies = [model.energy(init), *result.history.energy]
        assert energies == sorted(energies, reverse=True)
        assert result.energy == model.energy(result.labels)


def test_grid_and_graph_give_the_same_labels():
    unary, init = create_blocks(), np.zeros((36, 36), int)
    grid = fw.GridModel(unary, fw.TruncatedLinear(12, 2))
    graph = fw.GraphModel(unary.reshape(-1, 6), grid.edges, fw.TruncatedLinear(12, 2))
    expected = fw.alpha_expansion(graph, init=init.ravel()).labels
    np.testing.assert_array_equal(fw.alpha_expansion(grid, init=init).labels.ravel(), expected)


@pytest.mark.parametrize("label_cost", [0, 2000])
def test_energy_is_at_most_that_of_bkgco(label_cost):
    bkgco = pytest.importorskip("bkgco")
    unary = create_blocks().astype(np.int32)
    model = fw.GridModel(unary, fw.Potts(25))
    with bkgco.GCO(36 * 36, 6, np.int32) as solver:
        solver.set_data_cost(unary.reshape(-1, 6))
        solver.set_smooth_cost(25 * (1 - np.eye(6, dtype=np.int32)))
        solver.set_neighbors(model.edges)
        solver.set_label_cost(label_cost)
        expected = solver.expansion()
    result = fw.alpha_expansion(model, label_costs=label_cost or None)
    assert result.lower_bound <= result.energy <= expected * (1.002 if label_cost else 1)


def test_limits_and_callback_stop_the_moves():
    model, init = fw.GridModel(create_blocks(), fw.Potts(25)), np.zeros((36, 36), int)
    for options, status in [
        ({"max_iter": 0}, "max_iter"),
        ({"time_limit": 0}, "time_limit"),
        ({"callback": lambda result: True}, "stopped"),
    ]:
        result = fw.alpha_expansion(model, init=init, **options)
        assert (result.status, result.energy) == (status, model.energy(result.labels))


def test_binary_and_infeasible_models_are_proved():
    assert fw.alpha_expansion(fw.GridModel(create_blocks(2), fw.Potts(9.5))).status == "optimal"
    model = fw.GraphModel([[0, np.inf, np.inf], [np.inf, 0, 0]], [(0, 1)], fw.Potts(np.inf))
    assert fw.alpha_expansion(model).status == "infeasible"


@pytest.mark.parametrize("label_costs", [-1, np.nan, np.inf, [1, 2], "a"])
def test_invalid_label_costs_are_rejected(label_costs):
    with pytest.raises(fw.FieldwiseError, match="label_costs"):
        fw.alpha_expansion(fw.GridModel(np.zeros((2, 3)), fw.Potts(1)), label_costs=label_costs)


def test_higher_orders_are_rejected():
    with pytest.raises(fw.FieldwiseError, match="pairwise"):
        fw.alpha_expansion(fw.FactorGraph([2] * 3, [((0, 1, 2), np.zeros((2, 2, 2)))]))
