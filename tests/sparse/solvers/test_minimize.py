import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.exact.block_moves import BlockMoves
from fieldwise.sparse.exact.budget import WorkBudget
from tests.support.extreme_costs import assert_valid_claims, create_extreme_model


def create_potts_grid(size, offset=0.0, unit=1):
    rng = np.random.default_rng(0)
    weights = rng.integers(10, 40, (size - 1, size)), rng.integers(10, 40, (size, size - 1))
    unary = rng.integers(0, 100, (size, size, 8)) * unit
    return fw.GridModel(unary, fw.Potts(unit), weights, constant=offset)


def create_spin_glass(height, width):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(height - 1, width)), rng.normal(size=(height, width - 1))
    return fw.GridModel(0.1 * rng.normal(size=(height, width, 2)), fw.Potts(1), weights)


@pytest.mark.parametrize("size", [24, 48])
def test_minimize_closes_the_gap_that_trws_leaves(size):
    model = create_potts_grid(size)
    relaxed, result = fw.trws(model), fw.minimize(model)
    assert relaxed.gap >= 1
    assert (result.status, result.gap) == ("optimal", 0)
    assert relaxed.lower_bound <= model.energy(result.labels) == result.energy <= relaxed.energy
    assert "branch_and_bound" in result.method
    assert (np.diff(result.history.energy) <= 0).all()
    assert (np.diff(result.history.lower_bound) >= 0).all()


@pytest.mark.parametrize(("offset", "unit"), [(0, 0.1), (1e30, 0.1), (-1e18, 1), (0, 1e-20)])
def test_minimize_proof_ignores_offset_and_scale(offset, unit):
    model, result = create_potts_grid(48), fw.minimize(create_potts_grid(48, offset, unit))
    assert result.status == "optimal"
    assert model.energy(result.labels) == fw.minimize(model).energy


def test_minimize_makes_no_false_claim_for_extreme_costs():
    for seed in range(1000, 1200):
        model = create_extreme_model(np.random.default_rng(seed))
        result = fw.minimize(model)
        assert result.status in ("optimal", "infeasible")
        assert_valid_claims(model, result)


def test_minimize_eliminates_a_long_frustrated_strip():
    model = create_spin_glass(400, 6)
    result = fw.minimize(model)
    assert result.status == "optimal"
    assert result.energy == pytest.approx(fw.variable_elimination(model, temperature=0).energy)


def test_minimize_sends_binary_submodular_models_to_the_cut():
    model = fw.GridModel(np.random.default_rng(0).normal(size=(40, 40, 2)), fw.Potts(0.8))
    result = fw.minimize(model)
    assert (result.status, "cut" in result.method) == ("optimal", True)


@pytest.mark.parametrize("shape", [(30, 30), (40, 40)])
def test_minimize_repeats_its_result_when_the_budget_ends(shape):
    model = create_spin_glass(*shape)
    first, second = (fw.minimize(model, effort=0.01, threads=count) for count in (1, 2))
    assert (first.status, first.energy, first.gap) == ("max_iter", second.energy, second.gap)
    assert -np.inf < first.lower_bound < first.energy == model.energy(first.labels)
    assert fw.minimize(model, effort=0, init=first).energy <= first.energy


@pytest.mark.parametrize("shape", [(30, 30), (40, 40)])
def test_minimize_has_an_answer_at_the_time_limit(shape):
    model = create_spin_glass(*shape)
    result = fw.minimize(model, time_limit=0)
    assert result.status == "time_limit"
    assert -np.inf < result.lower_bound < result.energy == model.energy(result.labels)


@pytest.mark.parametrize("call_count", [0, 3, 40, 120])
@pytest.mark.parametrize("size", [24, 48])
def test_minimize_has_a_true_answer_after_keyboard_interrupt(monkeypatch, size, call_count):
    model = create_potts_grid(size)
    expected, charge = fw.minimize(model).energy, WorkBudget.charge
    calls = iter(range(call_count))

    def interrupt(budget, work):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        charge(budget, work)

    monkeypatch.setattr(WorkBudget, "charge", interrupt)
    result = fw.minimize(model)
    assert result.status == "stopped" or (call_count > 3 and result.status == "optimal")
    assert -np.inf < result.lower_bound <= expected <= result.energy == model.energy(result.labels)


def test_minimize_shows_progress_on_stderr(capsys):
    fw.minimize(create_potts_grid(24), progress=True)
    captured = capsys.readouterr()
    assert ("minimize" in captured.err, captured.out) == (True, "")


@pytest.mark.parametrize(
    "options", [{"time_limit": -1}, {"effort": np.nan}, {"threads": 0}, {"init": [0, 1]}]
)
def test_minimize_rejects_invalid_arguments(options):
    with pytest.raises(fw.FieldwiseError, match=next(iter(options))):
        fw.minimize(create_potts_grid(3), **options)


def test_block_moves_approach_the_minimum_of_a_frustrated_grid():
    model, labels = create_spin_glass(8, 30), np.zeros(240, np.int32)
    moves = BlockMoves(model.factors, 5_000, np.random.default_rng(0), WorkBudget())
    assert moves.run_pass(labels)
    for _ in range(8):
        moves.run_pass(labels)
    expected = fw.variable_elimination(model, temperature=0).energy
    assert model.factors.energy(labels) == pytest.approx(expected, rel=0.01)


def test_minimize_solves_a_forest_with_many_labels_without_search():
    model = fw.GridModel(np.random.default_rng(0).integers(0, 99, (200, 40)), fw.Potts(25))
    result = fw.minimize(model)
    assert (result.status, result.method) == ("optimal", "trws")
    assert result.energy == fw.variable_elimination(model, temperature=0).energy
