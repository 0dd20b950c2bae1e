import numpy as np
import pytest

import fieldwise as fw
from fieldwise import theory
from tests.support.enumeration import assert_all_close, create_forest_case, create_loopy_case
from tests.support.exact_factors import enumerate_model_energies


@pytest.mark.parametrize("style", ["real", "hard"])
def test_energy_is_an_inner_product(style):
    for seed in range(10):
        case, rng = create_loopy_case(seed, style), np.random.default_rng(seed)
        theta = theory.theta(case.model)
        best = np.unravel_index(case.energies.argmin(), case.energies.shape)
        for labels in (best, *rng.integers(case.n_labels, size=(5, 5))):
            phi = theory.phi(case.model, labels)
            assert theta @ phi == phi @ theta == pytest.approx(case.energies[tuple(labels)])
            assert phi.sum() == 1 + len(case.nodes) + len(case.scopes)


def test_theta_and_phi_have_the_documented_layout():
    model = fw.GraphModel([[1, 2], [3, 4, 5]], [[1, 0]], [np.arange(6, 12).reshape(3, 2)])
    assert theory.theta(model).tolist() == list(range(12))
    assert np.flatnonzero(theory.phi(model, [1, 2])).tolist() == [0, 2, 5, 11]


@pytest.mark.parametrize("style", ["real", "hard"])
def test_any_messages_leave_every_energy_unchanged(style):
    for seed in range(8):
        case, rng = create_loopy_case(seed, style), np.random.default_rng(seed)
        messages = [[rng.normal(size=case.n_labels[i]) for i in scope] for scope in case.scopes]
        reparameterized = theory.reparameterize(case.model, messages)
        assert not np.array_equal(theory.theta(reparameterized), theory.theta(case.model))
        np.testing.assert_allclose(
            enumerate_model_energies(reparameterized), case.energies, atol=1e-12
        )


def test_reparameterization_preserves_grid_shape():
    rng = np.random.default_rng(0)
    model = fw.GridModel(rng.random((2, 3, 2)), fw.Potts(0.1), constant=2)
    for reparameterized in (
        theory.reparameterize(model, rng.random((7, 2, 2))),
        theory.normal_form(model),
    ):
        assert reparameterized.shape == (2, 3)
        np.testing.assert_allclose(
            enumerate_model_energies(reparameterized), enumerate_model_energies(model)
        )
    assert theory.is_normal_form(reparameterized)
    for messages in np.zeros((7, 2, 3)), np.zeros((7, 2)), np.full((7, 2, 2), np.inf):
        with pytest.raises(fw.FieldwiseError, match="messages"):
            theory.reparameterize(model, messages)


@pytest.mark.parametrize("style", ["real", "hard", "ties"])
def test_normal_form_of_a_forest_holds_its_min_marginals(style):
    for seed in range(10):
        case = create_forest_case(seed, style, repeats=seed % 3 == 0)
        normal = theory.normal_form(case.model)
        assert theory.is_normal_form(normal)
        np.testing.assert_allclose(enumerate_model_energies(normal), case.energies, atol=1e-11)
        *nodes, _ = np.split(theory.theta(normal)[1:], np.cumsum(case.n_labels))
        expected = [costs - case.minimum for costs in case.min_marginals(case.nodes)]
        assert_all_close([costs - costs.min() for costs in nodes], expected)


def test_message_that_is_not_constant_breaks_the_normal_form():
    assert theory.is_normal_form(fw.GraphModel([[0, 0], [0, 0]], [[0, 1]], fw.Potts()))
    for unary in [[0, 1e-6], [0, 0]], [[0, 0], [0, 1e-6]]:
        assert not theory.is_normal_form(fw.GraphModel(unary, [[0, 1]], fw.Potts()))
    assert not theory.is_normal_form(
        fw.GraphModel([[0, np.inf], [0, 0]], [[0, 1]], fw.Potts(np.inf))
    )
    model = fw.GraphModel([[0, 1], [0, 0]], [[0, 1], [1, 0]], fw.Potts())
    reparameterized = theory.reparameterize(model, fw.belief_propagation(model, temperature=0))
    assert theory.theta(reparameterized)[1:5].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("style", ["real", "hard", "ties"])
def test_forests_are_solved_exactly(style):
    for seed in range(20):
        case = create_forest_case(seed, style, repeats=seed % 3 == 0)
        minima, actual = theory.min_marginals(case.model), theory.marginals(case.model)
        assert minima.minimum == pytest.approx(case.minimum)
        assert case.energies[tuple(minima.labels)] == pytest.approx(case.minimum)
        assert_all_close(minima.nodes, case.min_marginals(case.nodes))
        assert_all_close(minima.edges, case.min_marginals(case.scopes))
        assert actual.log_z == pytest.approx(case.log_z)
        assert_all_close(actual.nodes, case.marginals(case.nodes))
        assert_all_close(actual.edges, case.marginals(case.scopes))


@pytest.mark.parametrize("function", [theory.min_marginals, theory.marginals])
def test_forest_inference_rejects_loops(function):
    with pytest.raises(fw.FieldwiseError, match="has a loop"):
        function(fw.GridModel(np.zeros((2, 2, 2)), fw.Potts()))
