import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.trw import plan
from tests.support import exact
from tests.support.exact_factors import enumerate_factor_energies, sample_factors

STYLES = ["ties", "real", "hard", "wild"]


def assert_brackets_minimum(result, table):
    assert result.lower_bound <= table.min()
    assert result.energy == pytest.approx(table[tuple(result.labels)], rel=1e-15, abs=1e-9)
    assert (result.status == "infeasible") == (result.energy == np.inf) == (table.min() == np.inf)
    if result.status == "optimal":
        assert result.energy == pytest.approx(table.min(), rel=1e-14, abs=1e-9)


@pytest.fixture
def solve_with_factor_engine(monkeypatch):
    """A version of ``trws`` that uses the factor engine for pairwise models too."""

    def solve(model, **options):
        with monkeypatch.context() as patch:
            patch.setattr(plan, "_needs_factor_engine", lambda model: True)
            return fw.trws(fw.FactorGraph.from_factors(model.factors), **options)

    return solve


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.checked
def test_bound_and_energy_bracket_the_minimum(style, accelerate):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        n_labels, factors = sample_factors(rng, style, 6, 7)
        factors.append(((0, 1, 2), exact.sample_costs(rng, style, n_labels[:3])))
        shared = rng.integers(-2, 5, n_labels[3:])
        factors += [((3, 4, 5), shared, weight) for weight in (0.7, 2, -1)[: seed % 4]]
        order = [None, "breadth_first", rng.permutation(6)][seed % 3]
        result = fw.trws(fw.FactorGraph(n_labels, factors), accelerate=accelerate, order=order)
        assert_brackets_minimum(result, enumerate_factor_energies(n_labels, factors))


@pytest.mark.parametrize("style", STYLES)
def test_forests_of_factors_are_solved_in_one_iteration(style):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        n_labels, names = rng.integers(1, 4, 9).tolist(), rng.permutation(9)
        scopes = [[rng.integers(a), *range(a, b)] for a, b in [(1, 3), (3, 4), (4, 7), (7, 8)]]
        scopes = [rng.permutation(names[scope]) for scope in scopes]
        factors = [(s, exact.sample_costs(rng, style, [n_labels[i] for i in s])) for s in scopes]
        factors += [((i,), rng.integers(0, 3, n)) for i, n in enumerate(n_labels)]
        result, table = (
            fw.trws(fw.FactorGraph(n_labels, factors)),
            enumerate_factor_energies(n_labels, factors),
        )
        assert_brackets_minimum(result, table)
        assert result.status in ("optimal", "infeasible")
        assert result.n_iter <= 1 or style == "wild"


@pytest.mark.parametrize(
    "term",
    [
        fw.Potts(),
        fw.TruncatedLinear(0.3, 2.5),
        fw.TruncatedLinear(0.1),
        fw.TruncatedQuadratic(0.01),
    ],
    ids=["potts", "band", "linear", "quadratic"],
)
def test_pairwise_bounds_match_reference(solve_with_factor_engine, term):
    rng = np.random.default_rng(0)
    counts, edges = [70, 3, 41, 70, 1, 66, 9], exact.sample_edges(rng, 7, 15)
    unaries, table = [5 * rng.random(count) for count in counts], exact.tabulate_term(term, 70)
    tables = [
        table[: counts[i], : counts[j]] if e % 3 else rng.random((counts[i], counts[j]))
        for e, (i, j) in enumerate(edges)
    ]
    factors = [(edge, term if e % 3 else tables[e]) for e, edge in enumerate(edges)]
    model = fw.FactorGraph(counts, [*enumerate(unaries), *factors])
    bounds = solve_with_factor_engine(
        model, max_iter=6, tol=0, accelerate=False
    ).history.lower_bound
    expected = exact.compute_reference_bounds(unaries, edges, tables, len(bounds))
    np.testing.assert_allclose(bounds, expected, rtol=1e-11)


def create_ternary_model(seed, n_nodes=60):
    rng = np.random.default_rng(seed)
    scopes = rng.permuted(np.tile(np.arange(n_nodes), (80, 1)), axis=1)[:, :3]
    return fw.FactorGraph([3] * n_nodes, [(scopes, rng.random((80, 3, 3, 3)))])


def test_resumed_run_matches_uninterrupted_run():
    options = {"tol": 0, "accelerate": False}
    uninterrupted, first = (fw.trws(create_ternary_model(0), max_iter=n, **options) for n in (8, 5))
    resumed = fw.trws(create_ternary_model(0), max_iter=3, init=first, **options)
    assert (
        first.lower_bound
        < resumed.lower_bound
        == pytest.approx(uninterrupted.lower_bound, rel=1e-12)
    )


def test_factor_sorting_preserves_messages(monkeypatch):
    first = fw.trws(create_ternary_model(0), max_iter=3)
    monkeypatch.setattr(plan, "_MAX_UNSORTED_FACTORS", 0)
    np.testing.assert_array_equal(
        fw.trws(create_ternary_model(0), max_iter=3).messages.to_array(), first.messages.to_array()
    )
    assert fw.trws(create_ternary_model(0), max_iter=1, init=first).lower_bound > first.lower_bound


@pytest.mark.parametrize("seed", range(5))
def test_annealing_finds_the_ground_state_of_a_small_spin_glass(seed):
    rng = np.random.default_rng(seed)
    edges = exact.sample_edges(rng, 16, 60)
    tables = rng.normal(size=(60, 1, 1)) * np.eye(2)
    result = fw.trws(fw.GraphModel(np.zeros((16, 2)), edges, tables))
    assert result.status == "stalled"
    assert result.energy == pytest.approx(
        exact.enumerate_energies(np.zeros((16, 2)), edges, tables).min()
    )


def test_mixed_terms_with_many_labels_are_not_tabulated():
    n_labels, unary = 40_000, np.abs(np.arange(40_000) - [[10], [14], [30_000]])
    factors = [(np.arange(3)[:, None], unary), ((0, 1), fw.TruncatedLinear(0.5, 9))]
    factors += [((1, 2), fw.Potts(3)), ((2, 0), fw.TruncatedQuadratic(1, 4))]
    result = fw.trws(fw.FactorGraph([n_labels] * 3, factors))
    assert (result.energy, result.status) == (9, "optimal")


def test_factor_graph_of_grid_matches_grid_model():
    rng = np.random.default_rng(0)
    grid = fw.GridModel(unary := rng.integers(0, 9, (32, 48, 4)), fw.Potts(3))
    edges = rng.permuted(rng.permutation(grid.edges), axis=1)
    factors = [(np.arange(32 * 48)[:, None], unary.reshape(-1, 4)), (edges, fw.Potts(3))]
    model = fw.FactorGraph([4] * (32 * 48), factors)
    actual, expected = fw.trws(model), fw.trws(grid)
    assert model.grid_shape == (32, 48)
    np.testing.assert_array_equal(actual.history.lower_bound, expected.history.lower_bound)
    np.testing.assert_array_equal(actual.labels, expected.labels.ravel())


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_graph_that_can_be_colored_is(seed, accelerate):
    rng = np.random.default_rng(seed)
    hidden, edges = rng.integers(0, 3, 120), exact.sample_edges(rng, 120, 420)
    edges = edges[hidden[edges[:, 0]] != hidden[edges[:, 1]]]
    model = fw.GraphModel(rng.random((120, 3)), edges, np.where(np.eye(3), np.inf, 0))
    result = fw.trws(model, accelerate=accelerate)
    assert (result.labels[edges[:, 0]] != result.labels[edges[:, 1]]).all()
    assert result.lower_bound <= result.energy == model.energy(result.labels) < np.inf
