import functools

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import fieldwise as fw
from tests.support.enumeration import Case, assert_all_close, create_forest_case, create_loopy_case


def compute_product(marginals):
    return functools.reduce(np.multiply.outer, marginals)


def compute_gibbs_bound(case, marginals):
    q = compute_product(marginals)
    return -(q[q > 0] * (np.log(q[q > 0]) + case.energies[q > 0])).sum()


@pytest.mark.parametrize("style", ["real", "hard"])
def test_gibbs_bound_is_valid_and_monotone(style):
    for seed in range(30):
        case, snapshots = create_loopy_case(seed, style), []
        order = np.random.default_rng(seed).permutation(5)
        result = fw.mean_field(case.model, max_iter=8, order=order, callback=snapshots.append)
        expected = [compute_gibbs_bound(case, step.marginals) for step in snapshots]
        np.testing.assert_allclose(result.bounds[1:], expected, atol=1e-10)
        assert (result.bounds[1:] >= result.bounds[:-1] - 1e-10).all()
        assert result.lower_bound <= case.log_z + 1e-10
        expected = [compute_product([result.marginals[i] for i in scope]) for scope in case.scopes]
        assert_all_close(result.factor_marginals, expected)


def test_sweep_is_the_textbook_update():
    for seed in range(10):
        case, rng = create_loopy_case(seed), np.random.default_rng(seed)
        q, order = [rng.dirichlet(np.ones(count)) for count in case.n_labels], rng.permutation(5)
        result = fw.mean_field(case.model, init=q, order=order, max_iter=1)
        assert result.bounds[0] == pytest.approx(compute_gibbs_bound(case, q))
        for node in order:
            q[node] = np.ones_like(q[node])
            q[node] = softmax(
                -(compute_product(q) * case.energies).sum(tuple(set(range(5)) - {node}))
            )
        assert_all_close(result.marginals, q, 1e-10)


def test_gap_of_the_gibbs_bound_is_the_divergence():
    case = create_loopy_case(3)
    result = fw.mean_field(case.model)
    q = compute_product(result.marginals)
    assert fw.kl_divergence(q, case.joint()) == pytest.approx(case.log_z - result.lower_bound)
    assert fw.entropy(result.marginals) == pytest.approx(fw.entropy(q))
    assert fw.entropy([0.5, 0, 0.5]) == pytest.approx(np.log(2))
    assert fw.kl_divergence([0.5, 0.5], [1, 0]) == np.inf
    with pytest.raises(fw.FieldwiseError, match="same shape"):
        fw.kl_divergence([[0.5, 0.5], [1]], [[1], [0.5, 0.5]])


def test_feasible_labeling_keeps_the_bound_finite():
    for seed in range(20):
        case = create_loopy_case(seed, "hard")
        labels = np.unravel_index(case.energies.argmin(), case.energies.shape)
        bounds = fw.mean_field(case.model, init=labels).bounds
        assert bounds[0] == pytest.approx(-case.minimum)
        assert bounds[-1] >= bounds[0] - 1e-12


def test_node_with_every_label_blocked_takes_the_least_blocked():
    table = np.array([[np.inf, np.inf, 0], [0, 0, np.inf]])
    model = fw.GraphModel([[0, 5], [0, 0, 0]], [[0, 1]], [table])
    result = fw.mean_field(model, init=[[1, 1], [1, 1, 1]], max_iter=1)
    assert_all_close(result.marginals, [[0, 1], [0.5, 0.5, 0]])
    np.testing.assert_allclose(result.bounds, [-np.inf, np.log(2) - 5])


def test_tiny_probability_still_reaches_an_infinite_cost():
    table = np.zeros((2,) * 4)
    table[1, 1, 1, 1] = np.inf
    model = fw.FactorGraph([2] * 4, [(range(4), table)])
    result = fw.mean_field(model, init=[[1, 1e-140]] * 4, max_iter=1)
    np.testing.assert_array_equal(result.marginals[0], [1, 0])


@pytest.mark.parametrize("style", ["real", "hard", "wild"])
@pytest.mark.checked
def test_every_iteration_brackets_log_z(style):
    for seed in range(30):
        case = create_loopy_case(seed, style)
        result = fw.log_partition(case.model, max_iter=12, tol=0)
        slack = 1e-10 + 1e-14 * (1e9 if style == "wild" else 0)
        assert (result.history[:, 0] <= case.log_z + slack).all()
        assert (result.history[:, 1] >= case.log_z - slack).all()
        assert np.isfinite([result.lower, result.upper]).all()


def test_upper_bound_is_that_of_the_textbook_passes():
    rng = np.random.default_rng(0)
    unary, tables = rng.normal(size=(3, 3, 3)), rng.normal(size=(12, 3, 3))
    model, unary = fw.GridModel(unary, tables), unary.reshape(9, 3)
    terms, weights = {}, {}
    for (i, j), table in zip(model.edges.tolist(), tables, strict=True):
        terms[i, j], terms[j, i] = table, table.T
        counts = (model.edges[:, 0] == i).sum(), (model.edges[:, 1] == j).sum()
        weights[i, j] = weights[j, i] = 1 / max(counts)
    messages, bounds = dict.fromkeys(terms, np.zeros(3)), []
    for direction in (-1, 1) * 6:
        bounds.append(0)
        for i in range(9)[::direction]:
            belief, left = unary[i] + sum(m for (_, j), m in messages.items() if j == i), 1
            for j in (j for k, j in terms if k == i and (j - i) * direction > 0):
                weight = weights[i, j]
                costs = (weight * belief - messages[j, i])[:, None] + terms[i, j]
                messages[i, j], left = -weight * logsumexp(-costs / weight, 0), left - weight
            bounds[-1] += left * logsumexp(-belief)
    assert (np.diff(bounds) <= 1e-12).all()
    np.testing.assert_allclose(
        fw.log_partition(model, max_iter=6, tol=0).history[:, 1], bounds[1::2]
    )


@pytest.mark.parametrize("style", ["real", "hard"])
def test_bounds_meet_on_forests(style):
    for seed in range(20):
        case = create_forest_case(seed, style, repeats=seed % 3 == 0)
        result = fw.log_partition(case.model)
        assert result.lower == result.upper == pytest.approx(case.log_z, abs=1e-11)
        assert result.status == "optimal"
        assert_all_close(result.marginals, case.marginals(case.nodes))


def test_bounds_meet_when_evidence_leaves_a_forest():
    rng = np.random.default_rng(0)
    scopes = [(0, 1, 2), (2, 0, 3), (3, 0), (1, 2)]
    factors = [(scope, rng.normal(0, 2, (3,) * len(scope))) for scope in scopes]
    case = Case([3] * 4, [*factors, ((0,), np.array([np.inf, 0, np.inf]))])
    result = fw.log_partition(case.model)
    assert result.lower == result.upper == pytest.approx(case.log_z)
    assert_all_close(result.marginals, case.marginals(case.nodes))


def test_log_partition_reports_infeasible_model():
    model = fw.FactorGraph([2, 2], [((0, 1), fw.Potts(np.inf))], evidence={0: 0, 1: 1})
    result = fw.log_partition(model)
    assert (result.lower, result.upper, result.gap) == (-np.inf, -np.inf, 0)
    assert result.status == "infeasible"


def test_log_z_bounds_hold_with_huge_finite_costs():
    for seed in range(30):
        case = create_loopy_case(seed, "hard").with_finite_costs(10.0 ** (20, 90)[seed % 2])
        result = fw.log_partition(case.model)
        assert case.log_z - 5 < result.lower - 1e-12 <= case.log_z <= result.upper + 1e-12
        assert result.upper < case.log_z + 10


@pytest.mark.parametrize("solver", [fw.mean_field, fw.log_partition])
def test_time_limit_applies_to_the_initial_labeling(monkeypatch, solver):
    results = []

    def record_trws(model, **options):
        results.append(fw.trws(model, **options))
        return results[-1]

    monkeypatch.setattr("fieldwise.sparse.solvers.mean_field.trws", record_trws)
    unary = np.random.default_rng(0).random((8, 8, 4))
    model = fw.GridModel(unary, np.where(np.eye(4), np.inf, 0), connectivity=2)
    assert solver(model, time_limit=0).n_iter == 1
    assert [(result.status, result.n_iter) for result in results] == [("time_limit", 1)]
