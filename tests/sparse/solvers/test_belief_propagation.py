import itertools
import pickle

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import fieldwise as fw
from tests.support.enumeration import assert_all_close, create_forest_case, create_loopy_case
from tests.support.exact import tabulate_term


@pytest.mark.parametrize("temperature", [1, 0.003, 2.5])
@pytest.mark.parametrize("style", ["real", "hard"])
@pytest.mark.checked
def test_sum_product_is_exact_on_forests(style, temperature):
    for seed in range(30):
        case = create_forest_case(seed, style, repeats=seed % 3 == 0)
        result = fw.belief_propagation(case.model, temperature=temperature)
        assert (result.n_iter, result.status) == (1, "converged")
        expected = case.marginals(case.nodes, temperature)
        assert_all_close(result.marginals, expected, 1e-9)
        assert_all_close(result.factor_marginals, case.marginals(case.scopes, temperature), 1e-9)
        assert result.log_z == pytest.approx(logsumexp(-case.energies / temperature), rel=1e-11)
        for actual, costs in zip(result.marginals, case.min_marginals(case.nodes), strict=True):
            assert not actual[costs == np.inf].any()


@pytest.mark.parametrize("style", ["real", "hard", "ties", "wild"])
@pytest.mark.checked
def test_min_sum_is_exact_on_forests(style):
    for seed in range(30):
        case = create_forest_case(seed, style, repeats=seed % 3 == 0)
        result = fw.belief_propagation(case.model, temperature=0)
        expected_minimum = pytest.approx(
            case.minimum, rel=1e-12, abs=1e-6 if style == "wild" else 1e-12
        )
        assert case.model.energy(result.labels) == expected_minimum
        assert result.free_energy == expected_minimum
        expected = [costs - case.minimum for costs in case.min_marginals(case.nodes)]
        assert_all_close(result.beliefs, expected, 1e-5 if style == "wild" else 1e-11)


@pytest.mark.parametrize("temperature", [0, 1])
def test_converged_messages_satisfy_the_textbook_equations(temperature):
    n_converged = 0
    for seed in range(20):
        case = create_loopy_case(seed)
        if len({frozenset(scope) for scope in case.scopes}) < len(case.scopes):
            kept = {frozenset(factor[0]): factor for factor in case.factors}
            case = type(case)(case.n_labels, list(kept.values()))
        result = fw.belief_propagation(case.model, temperature=temperature, tol=1e-12, max_iter=500)
        if result.status != "converged":
            continue
        n_converged += 1
        for index, (scope, messages) in enumerate(zip(case.scopes, result.messages, strict=True)):
            cavities = np.ix_(
                *(result.beliefs[i] - m for i, m in zip(scope, messages, strict=True))
            )
            belief = case.table(index) + sum(cavities)
            for axis, node in enumerate(scope):
                others = tuple(set(range(len(scope))) - {axis})
                actual = -logsumexp(-belief, others) if temperature else belief.min(others)
                np.testing.assert_allclose(actual - actual.min(), result.beliefs[node], atol=1e-7)
    assert n_converged >= 8


@pytest.mark.parametrize("temperature", [0, 0.001, 1])
@pytest.mark.parametrize(
    "pairwise",
    [
        fw.Potts(0.7),
        fw.Potts(-0.7),
        fw.TruncatedLinear(0.3, 2.5),
        fw.TruncatedLinear(0.1),
        fw.TruncatedQuadratic(0.1, 10),
        np.random.default_rng(0).random((37, 37)),
    ],
    ids=lambda term: str(term)[:30],
)
@pytest.mark.checked
def test_shared_terms_equal_their_tables(pairwise, temperature):
    rng = np.random.default_rng(0)
    unary, weights = rng.random((6, 6, 37)), (rng.random((5, 6)), rng.random((6, 5)))
    weights[0][0, 0] = 0
    grid = fw.GridModel(unary, pairwise, weights)
    tables = np.concatenate(weights, axis=None)[:, None, None] * tabulate_term(pairwise, 37)
    graph = fw.GraphModel(unary.reshape(36, 37), grid.edges, tables)
    actual, expected = (
        fw.belief_propagation(model, temperature=temperature, max_iter=3) for model in (grid, graph)
    )
    assert actual.marginals.shape == (6, 6, 37)
    np.testing.assert_allclose(actual.beliefs.reshape(36, 37), expected.beliefs, atol=1e-9)
    np.testing.assert_array_equal(actual.labels.reshape(-1), expected.labels)


def test_loops_of_hard_constraints_do_not_overflow():
    unary = np.random.default_rng(0).random((30, 30, 2)) + np.array([0, 1])
    result = fw.belief_propagation(fw.GridModel(unary, fw.Potts(np.inf)), max_iter=60, damping=0)
    np.testing.assert_array_equal(result.marginals, np.broadcast_to([1, 0], unary.shape))


def test_convergence_is_reported_when_only_messages_diverge():
    rng = np.random.default_rng(0)
    factors = [((node,), rng.random(3)) for node in range(4)]
    for edge in itertools.combinations(range(4), 2):
        table = rng.random((3, 3))
        table[2, :2] = table[:2, 2] = np.inf
        factors.append((edge, table))
    model = fw.FactorGraph([3] * 4, factors)
    result, later = fw.belief_propagation(model), fw.belief_propagation(model, tol=0)
    assert result.status == "converged"
    assert result.n_iter < 50
    np.testing.assert_allclose(result.marginals, later.marginals, atol=1e-5)


def test_saturated_probabilities_that_will_flip_are_not_converged():
    unary = [[0, 3000], [1000, 0], [1000, 0], [1000, 0], [1000, 0]]
    model = fw.GraphModel(unary, [[0, 1], [0, 2], [0, 3], [0, 4], [1, 2]], fw.Potts(900))
    result = fw.belief_propagation(model, damping=0.95, max_iter=1000)
    assert result.labels.tolist() == [1] * 5


@pytest.mark.parametrize("solver", [fw.belief_propagation, fw.log_partition])
def test_time_limit_stops_after_one_iteration(solver):
    model = fw.GridModel(np.random.default_rng(0).random((3, 3, 2)), fw.Potts(1))
    result = solver(model, time_limit=0)
    assert (result.status, result.n_iter) == ("time_limit", 1)


def test_damping_interpolates_messages():
    model = fw.GraphModel([[0, 2], [0, 0], [0, 0]], [[0, 1], [1, 2], [0, 2]], fw.Potts(1))
    plain, damped = (fw.belief_propagation(model, damping=d, max_iter=1) for d in (0, 0.75))
    np.testing.assert_allclose(damped.messages[0][1], plain.messages[0][1] / 4)
    assert plain.messages[0][1].any()


def test_belief_propagation_stops_from_callback_and_resumes():
    model, snapshots = create_loopy_case(1).model, []
    first = fw.belief_propagation(
        model, callback=lambda snapshot: snapshots.append(snapshot) or snapshot.n_iter == 2
    )
    assert (first.status, first.n_iter) == ("stopped", 2)
    assert_all_close(snapshots[0].beliefs, fw.belief_propagation(model, max_iter=1).beliefs)
    resumed = fw.belief_propagation(model, init=pickle.loads(pickle.dumps(first)), max_iter=2)
    assert_all_close(resumed.marginals, fw.belief_propagation(model, max_iter=4).marginals)


@pytest.mark.parametrize("label", [0, 1])
def test_init_breaks_a_symmetry(label):
    model = fw.GridModel(np.zeros((4, 4, 2)), fw.Potts(3))
    result = fw.belief_propagation(model, init=np.full((4, 4), label))
    assert result.marginals[..., label].min() > 0.9


def test_marginals_without_edges_equal_softmax():
    unary = np.array([[[0.0, 1, np.inf]]])
    result = fw.belief_propagation(fw.GridModel(unary, fw.Potts()))
    np.testing.assert_allclose(result.marginals, softmax(-unary, axis=-1))
    assert len(result.factor_marginals) == len(result.messages) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"damping": 1}, "damping"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1e-320}, "temperature"),
        ({"max_iter": 1.5}, "max_iter"),
        ({"threads": 0}, "threads"),
        ({"init": [0, 1, 0]}, "init"),
        ({"init": [[0, 0], [1, 0]]}, "init"),
    ],
)
def test_belief_propagation_rejects_invalid_arguments(options, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.belief_propagation(fw.GraphModel(np.zeros((2, 2)), [[0, 1]], fw.Potts()), **options)


@pytest.mark.parametrize("solver", [fw.belief_propagation, fw.mean_field])
def test_impossible_evidence_is_an_error(solver):
    model = fw.FactorGraph([2, 2], [((0, 1), fw.Potts(np.inf))], evidence={0: 0, 1: 1})
    with pytest.raises(fw.FieldwiseError, match="forbids every labeling"):
        solver(model)
    with pytest.raises(fw.FieldwiseError, match="FactorGraph, not str"):
        solver("model.uai")


@pytest.mark.checked
@pytest.mark.parametrize("max_labels", [2, 4])
def test_min_sum_on_few_labels_equals_min_sum_on_wide_vectors(max_labels):
    rng = np.random.default_rng(0)
    counts, edges = rng.integers(1, max_labels + 1, 9), list(itertools.combinations(range(9), 2))
    unary = [rng.normal(size=count) for count in counts]
    tables = [rng.normal(size=counts[list(edge)]) for edge in edges]
    for table in tables[::3]:
        table[1:, 1:] = np.inf
    # An isolated node with 9 labels selects the general kernel.
    actual, expected = (
        fw.belief_propagation(fw.GraphModel(costs, edges, tables), temperature=0, max_iter=4, tol=0)
        for costs in (unary, [*unary, np.zeros(9)])
    )
    assert_all_close(actual.beliefs, expected.beliefs[:-1], 1e-12)
    assert actual.free_energy == pytest.approx(expected.free_energy)
