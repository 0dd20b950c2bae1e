import numpy as np
import pytest

from fieldwise.sparse.model.factor_graph import FactorGraph
from fieldwise.sparse.model.pairwise_models import GraphModel, GridModel
from fieldwise.sparse.model.terms import Potts, TruncatedLinear, TruncatedQuadratic
from fieldwise.sparse.solvers.trws import trws
from tests.support import exact
from tests.support.extreme_costs import assert_valid_claims, create_extreme_model

STYLES = ["ties", "real", "hard", "wild"]
with_and_without_acceleration = pytest.mark.parametrize("accelerate", [True, False])


def assert_brackets_minimum(result, table):
    """Check the bound, energy and status against ``table``, the energy of every labeling."""
    assert result.lower_bound <= table.min()
    assert result.energy == pytest.approx(table[tuple(result.labels.flat)], rel=1e-15, abs=1e-9)
    if result.status == "optimal":
        assert result.energy == pytest.approx(table.min(), rel=1e-14, abs=1e-9)
    if result.status == "infeasible":
        assert table.min() == np.inf


@with_and_without_acceleration
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.checked
def test_bound_lp_minimum_and_energy_are_ordered(style, accelerate):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        edges = exact.sample_edges(rng, 6, rng.integers(6, 14))
        arrays = exact.sample_model_arrays(rng, style, edges, rng.integers(1, 5, 6))
        result = trws(GraphModel(*arrays), accelerate=accelerate)
        assert_brackets_minimum(result, exact.enumerate_energies(*arrays))
        if style != "wild":  # The LP solver is not that precise.
            assert result.lower_bound <= exact.solve_local_polytope(*arrays) + 1e-7


@with_and_without_acceleration
@pytest.mark.parametrize("style", STYLES)
def test_forests_are_solved_in_one_iteration(style, accelerate):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        edges = exact.sample_tree_edges(rng, 8)[seed % 3 :]
        arrays = exact.sample_model_arrays(rng, style, edges, rng.integers(1, 5, 8))
        result, table = (
            trws(GraphModel(*arrays), accelerate=accelerate),
            exact.enumerate_energies(*arrays),
        )
        assert_brackets_minimum(result, table)
        assert result.status == ("optimal" if table.min() < np.inf else "infeasible")
        assert result.n_iter <= 1 or style == "wild"


@with_and_without_acceleration
@pytest.mark.parametrize("style", STYLES)
def test_binary_submodular_models_are_solved(style, accelerate):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        edges = exact.sample_edges(rng, 11, rng.integers(11, 30))
        arrays = exact.sample_model_arrays(rng, style, edges, [2] * 11)
        for table in arrays[2]:
            if table[0, 0] + table[1, 1] > table[0, 1] + table[1, 0]:
                table[:] = table[::-1].copy()
        result, table = (
            trws(GraphModel(*arrays), accelerate=accelerate),
            exact.enumerate_energies(*arrays),
        )
        assert_brackets_minimum(result, table)
        assert result.status == ("optimal" if table.min() < np.inf else "infeasible")


@pytest.mark.parametrize("scale", [1, 0.1])
def test_weakly_observed_binary_grid_matches_maximum_flow(scale):
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import maximum_flow

    unary = np.random.default_rng(0).integers(0, 2, (60, 70, 2))
    result = trws(model := GridModel(scale * unary, Potts(scale * 2)))
    nodes, (i, j) = np.arange(4200), model.edges.T
    source, sink = np.full(4200, 4200), np.full(4200, 4201)
    capacities = np.r_[np.full(2 * len(i), 2), unary[..., 1].flat, unary[..., 0].flat]
    arcs = np.r_[i, j, source, nodes], np.r_[j, i, nodes, sink]
    network = coo_array((capacities.astype(np.int32), arcs), shape=(4202, 4202)).tocsr()
    assert result.status == "optimal"
    assert result.energy == pytest.approx(scale * maximum_flow(network, 4200, 4201).flow_value)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("shared", ["potts", "linear", "quadratic", "table"])
def test_shared_term_with_any_weights_brackets_minimum(shared, style):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        edges = rng.permuted(np.tile(np.arange(5), (9, 1)), axis=1)[:, :2]  # Some are repeated.
        unaries = exact.sample_model_arrays(rng, style, [], [4] * 5)[0]
        weights = exact.sample_costs(rng, style, 9)
        weights = weights if seed % 2 else np.abs(weights)
        pairwise = {
            "potts": Potts(2),
            "linear": TruncatedLinear(3, [0.5, 2, 2.5][seed % 3]),
            "quadratic": TruncatedQuadratic(1, [0, 5, np.inf][seed % 3]),
            "table": rng.integers(0, 4, (4, 4)),
        }[shared]
        table = exact.tabulate_term(pairwise, 4)
        tables = [np.multiply(w, table, where=table != 0, out=np.zeros((4, 4))) for w in weights]
        result = trws(GraphModel(unaries, edges, pairwise, weights))
        assert_brackets_minimum(result, exact.enumerate_energies(unaries, edges, tables))


def test_bound_can_stall_below_lp_optimum():
    same = 1 - np.eye(3)
    transient = np.ones((3, 3))
    transient[[0, 0, 1, 2], [0, 1, 2, 2]] = 0
    edges = [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3)]
    tables = [same, same, same, np.roll(same, 1, 1), transient]
    result = trws(GraphModel(np.zeros((4, 3)), edges, tables))
    assert (result.lower_bound, result.energy, result.status) == (0, 1, "stalled")


def test_uncolorable_odd_cycle_is_proved_infeasible():
    differ = np.where(np.eye(2), np.inf, 0)
    result = trws(GraphModel(np.zeros((3, 2)), [(0, 1), (1, 2), (2, 0)], differ))
    assert (result.energy, result.lower_bound, result.status) == (np.inf, np.inf, "infeasible")


@pytest.mark.parametrize("huge", [1e9, 1e30, np.inf])
def test_huge_costs_do_not_hide_small_costs(huge):
    rng = np.random.default_rng(0)
    unary, is_rigid = rng.integers(0, 9, (30, 40, 3)), rng.random((29, 40)) < 0.1
    is_forbidden = (rng.random(unary.shape) < 0.1) & (np.arange(3) > 0)
    models = [
        GridModel(
            np.where(is_forbidden, high_cost, unit * unary),
            Potts(),
            (np.where(is_rigid, high_cost, unit), unit),
        )
        for unit, high_cost in ((1, 1000), (1e-6, huge))
    ]
    expected, actual = (trws(model, max_iter=300) for model in models)
    assert expected.status == "optimal"
    assert models[0].energy(actual.labels) == expected.energy
    assert 0.999e-6 * expected.energy < actual.lower_bound <= 1e-6 * expected.energy


def test_huge_offset_does_not_stop_run_early():
    unary = np.random.default_rng(0).integers(0, 9, (30, 40, 3))
    original, offset = (trws(GridModel(unary + shift, Potts(3))) for shift in (0, 10**9))
    assert offset.energy == original.energy + 1200 * 10**9
    assert offset.status == original.status


@with_and_without_acceleration
def test_extreme_costs_give_no_false_proof_or_bound(accelerate):
    optimal_count = 0
    for seed in range(400):
        model = create_extreme_model(np.random.default_rng(seed))
        result = trws(model, max_iter=20, accelerate=accelerate)
        assert_valid_claims(model, result)
        optimal_count += result.status == "optimal"
    assert optimal_count > 250


def test_negative_cost_excluded_by_evidence_does_not_affect_proof():
    factors = [((0,), [3, 5]), ((0, 1), [[4, 1], [0, -1e30]])]
    result = trws(FactorGraph([2, 2], factors, evidence={1: 0}))
    assert (result.energy, result.lower_bound, result.status) == (5, 5, "optimal")


def test_negative_cost_of_forbidden_label_in_shared_table_does_not_affect_bound():
    unary, table = np.random.default_rng(0).random((30, 30, 4)), 0.2 * (1 - np.eye(4))
    unary[..., 3] = np.inf
    expected = trws(GridModel(unary, table))
    table[3, 3] = -1e30
    actual = trws(GridModel(unary, table))
    assert actual.energy == pytest.approx(expected.energy, rel=1e-4)
    assert actual.lower_bound == pytest.approx(expected.lower_bound, rel=1e-4)


@with_and_without_acceleration
def test_negative_and_positive_constraints_give_same_labels(accelerate):
    negative = np.random.default_rng(0).random((40, 40, 4))
    positive = negative.copy()
    negative[::8, ::8, 0], positive[::8, ::8] = -1e18, [0, 1e18, 1e18, 1e18]
    model = GridModel(positive, Potts(0.5))
    expected = trws(model, accelerate=accelerate)
    actual = trws(GridModel(negative, Potts(0.5)), accelerate=accelerate)
    assert model.energy(actual.labels) == pytest.approx(expected.energy, rel=1e-3)


def test_canceling_offsets_do_not_loosen_bound():
    unary = np.random.default_rng(0).random((6, 3))
    edges = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)]
    expected = trws(GraphModel(unary, edges, Potts(0.3)))
    actual = trws(GraphModel([*unary, [1e30], [-1e30]], edges, Potts(0.3)))
    assert actual.status == "optimal"
    assert actual.lower_bound == pytest.approx(expected.energy, rel=1e-12)
