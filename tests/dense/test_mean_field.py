import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fieldwise as fw
from tests.support import dense_oracles as oracles

UPDATES = ["concave", "cccp", "parallel"]
DISTANCES = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
# All of these are conditionally negative semidefinite.
VALID = {"potts": 2.5, "per-label": [1, 3, 0, 6], "truncated": 2 * np.minimum(DISTANCES, 2)}
INVALID = {
    "repulsive": -4,
    "one repulsive": [3, -5, 1, 1],
    "quadratic": 3 * np.minimum(DISTANCES**2, 4) ** 2,
}


def create_random_model(seed, compatibility, normalization="symmetric", n=40, forbid=True):
    """Return a DenseCRF with two terms, and the same model for the oracles."""
    rng = np.random.default_rng(seed)
    unary = rng.normal(size=(n, 4))
    if forbid:
        unary[rng.random(n) < 0.2, 1] = np.inf
    features = rng.normal(size=(n, 2)) * 2, rng.normal(size=(n, 5))
    mus = compatibility, 1.5
    terms = [
        fw.Gaussian(f, mu, normalization=normalization) for f, mu in zip(features, mus, strict=True)
    ]
    oracle_terms = [
        (
            oracles.compute_gaussian_kernel(term.features, normalization),
            oracles.build_cost_matrix(mu, 4),
        )
        for term, mu in zip(terms, mus, strict=True)
    ]
    return fw.DenseCRF(unary, terms), unary, oracle_terms


def solve_two_variables(backend, update, max_iter):
    """Solve the example in the supplement to Krähenbühl and Koltun (2013)."""
    term = fw.Gaussian([[0], [0.5]], 5 * (1 - np.eye(2)), normalization="none")
    crf = fw.DenseCRF([[0, 1], [0, -2]], [term])
    return backend.mean_field(crf, update=update, filter="exact", max_iter=max_iter, objective=True)


@pytest.mark.parametrize(
    ("update", "max_iter", "marginals", "objective"),
    [
        ("parallel", 0, (0.268941, 0.880797), None),
        ("parallel", 1, (0.913767, 0.490230), None),
        ("parallel", 201, (0.967492, 0.088907), 4.248571),
        ("parallel", 200, (0.009681, 0.997819), 2.304297),
        ("cccp", 1, (0.503567, 0.761046), None),
        ("cccp", 200, (0.967492, 0.997819), -1.034606),
        ("concave", 1, (0.512482, 0.977443), None),
        ("concave", 200, (0.999777, 0.999989), -1.000233),
    ],
)
def test_updates_match_the_published_two_variable_example(
    backend, update, max_iter, marginals, objective
):
    result = solve_two_variables(backend, update, max_iter)
    assert_allclose(result.marginals[:, 1], marginals, atol=1e-6)
    assert len(result.objective) == max_iter + 1
    if objective is not None:
        assert result.objective[-1] == pytest.approx(objective, abs=1e-6)


@pytest.mark.parametrize("normalization", oracles.POWERS)
@pytest.mark.parametrize("kind", VALID)
@pytest.mark.parametrize("update", UPDATES)
def test_exact_updates_and_objectives_match_the_oracle(backend, update, kind, normalization):
    crf, unary, oracle_terms = create_random_model(1, VALID[kind], normalization)
    result = backend.mean_field(crf, update=update, filter="exact", max_iter=3, objective=True)
    expected = oracles.run_mean_field(unary, oracle_terms, update, 3)
    assert_allclose(result.marginals, expected, atol=1e-9)
    assert_array_equal(result.labels, expected.argmax(1))
    assert result.objective[-1] == pytest.approx(
        oracles.compute_free_energy(expected, unary, oracle_terms, update == "concave")
    )


@pytest.mark.parametrize("normalization", ["symmetric", "after"])
@pytest.mark.parametrize("kind", VALID)
@pytest.mark.parametrize("update", UPDATES)
def test_lattice_updates_use_the_lattices_own_self_term(backend, update, kind, normalization):
    crf, unary, oracle_terms = create_random_model(2, VALID[kind], normalization, n=70)
    oracle_terms = [
        (
            fw.gaussian_filter(np.eye(70), term.features, normalization=normalization).astype(
                float
            ),
            mu,
        )
        for term, (_, mu) in zip(crf.terms, oracle_terms, strict=True)
    ]
    result = backend.mean_field(crf, update=update, max_iter=3)
    assert_allclose(
        result.marginals, oracles.run_mean_field(unary, oracle_terms, update, 3), atol=3e-5
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("normalization", ["symmetric", "none"])
@pytest.mark.parametrize("kind", VALID | INVALID)
@pytest.mark.parametrize("update", ["concave", "cccp"])
def test_convergent_updates_never_raise_their_objective(backend, update, kind, normalization, seed):
    crf, _, _ = create_random_model(seed, (VALID | INVALID)[kind], normalization)
    result = backend.mean_field(crf, update=update, filter="exact", max_iter=25, objective=True)
    assert np.diff(result.objective).max() <= 1e-9
    assert result.objective[-1] < result.objective[0]


@pytest.mark.parametrize("update", ["concave", "cccp"])
def test_damping_keeps_the_fixed_points(backend, update):
    crf, unary, oracle_terms = create_random_model(0, -4)
    result = backend.mean_field(crf, update=update, filter="exact", max_iter=5000, tol=1e-12)
    q = result.marginals
    e = unary + sum(
        (K - (update == "cccp") * np.diag(K.diagonal())) @ q @ mu for K, mu in oracle_terms
    )
    assert result.status == "converged"
    assert_allclose(q, oracles.softmax(-e, axis=1), atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_free_energy_equals_enumerated_kl_minus_log_z(backend, seed):
    crf, unary, oracle_terms = create_random_model(seed, VALID["truncated"], n=5, forbid=False)
    result = backend.mean_field(crf, update="cccp", filter="exact", objective=True)
    kl, log_z = oracles.enumerate_kl_and_log_z(result.marginals, unary, oracle_terms)
    assert result.objective[-1] == pytest.approx(kl - log_z)


@pytest.mark.parametrize("update", UPDATES)
def test_adding_a_constant_to_a_compatibility_changes_no_marginal(backend, update):
    first, second = (create_random_model(3, VALID["truncated"] + shift)[0] for shift in (0, 1000))
    results = [backend.mean_field(crf, update=update).marginals for crf in (first, second)]
    assert_allclose(*results, atol=1e-6)


def test_cccp_solves_a_very_strong_self_term(backend):
    crf, unary, oracle_terms = create_random_model(4, 300.0, "none")
    result = backend.mean_field(crf, update="cccp", filter="exact", max_iter=1)
    assert_allclose(
        result.marginals, oracles.run_mean_field(unary, oracle_terms, "cccp", 1), atol=1e-8
    )


@pytest.mark.parametrize("update", UPDATES)
def test_warm_start_continues_a_run(backend, update):
    crf, _, _ = create_random_model(5, 2.5)
    first = backend.mean_field(crf, update=update, max_iter=2)
    resumed = backend.mean_field(crf, update=update, max_iter=3, init=first)
    assert_allclose(resumed.marginals, backend.mean_field(crf, update=update).marginals, atol=1e-5)


def test_init_accepts_labels(backend):
    crf, _, _ = create_random_model(5, 2.5, forbid=False)
    labels = np.arange(40) % 4
    assert_allclose(
        backend.mean_field(crf, init=labels, max_iter=0).marginals, np.eye(4)[labels], atol=1e-30
    )
    with pytest.raises(fw.FieldwiseError, match="init"):
        backend.mean_field(crf, init=labels + 1)


def test_mean_field_stops_at_the_first_iteration_within_tol(backend):
    crf, _, _ = create_random_model(6, 2.5)
    results = [backend.mean_field(crf, max_iter=0)]
    result = backend.mean_field(crf, max_iter=500, tol=1e-3, callback=results.append)
    changes = np.abs(np.diff([state.marginals for state in results], axis=0)).max(axis=(1, 2))
    assert (result.status, result.n_iter) == ("converged", len(changes))
    assert changes[-1] <= 1e-3 < changes[:-1].min()


def test_callback_stops_mean_field(backend, capsys):
    crf, _, _ = create_random_model(6, 2.5)
    result = backend.mean_field(crf, callback=lambda state: state.n_iter == 2, progress=True)
    assert (result.status, result.n_iter, result.objective) == ("stopped", 2, None)
    assert_array_equal(result.marginals, backend.mean_field(crf, max_iter=2).marginals)
    assert "mean field" in capsys.readouterr().err


@pytest.mark.parametrize("update", UPDATES)
def test_model_without_terms_gives_the_softmax(backend, update):
    unary = np.random.default_rng(0).normal(size=(3, 5, 4))
    result = backend.mean_field(fw.DenseCRF(unary, []), update=update)
    assert_allclose(result.marginals, oracles.softmax(-unary, axis=-1), atol=1e-6)


@pytest.mark.parametrize("n_labels", [1, 2, 3, 9, 21, 150, 1000])
def test_any_number_of_labels_matches_pydensecrf(backend, n_labels):
    rng = np.random.default_rng(n_labels)
    image = rng.integers(0, 60, (12, 19, 3), np.uint8)
    unary = rng.normal(size=(12, 19, n_labels)) * 2
    crf = fw.DenseCRF(unary, [fw.Smoothness(3, 3), fw.Appearance(80, 13, 5)], image=image)
    expected = oracles.run_peer_on_image(image, unary, (3, 3), (80, 13, 5))
    assert_allclose(backend.mean_field(crf).marginals, expected, atol=1e-4)
