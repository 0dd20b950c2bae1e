import numpy as np
import pytest

import fieldwise as fw
from fieldwise import theory
from fieldwise.theory import Split, TreeCover
from tests.support import exact
from tests.support.enumeration import create_loopy_case
from tests.support.exact_factors import enumerate_model_energies


def build_covers(model, seed=0):
    """Chains in two orders, spanning trees with uneven weights, and single edges."""
    rng, spanning = np.random.default_rng(seed), TreeCover.spanning_trees(model, seed)
    return [
        TreeCover.monotonic_chains(model),
        TreeCover.monotonic_chains(model, rng.permutation(len(model.n_labels))),
        TreeCover(model, spanning.trees, rng.dirichlet(np.full(len(spanning), 5))),
        TreeCover(model, np.arange(len(model.scopes))[:, None]),
    ]


def create_model_arrays(seed, n_labels, style="real", n_nodes=5, n_edges=8):
    rng = np.random.default_rng(seed)
    edges = exact.sample_edges(rng, n_nodes, n_edges)
    return exact.sample_model_arrays(rng, style, edges, np.broadcast_to(n_labels, n_nodes))


def create_four_node_arrays():
    shifted, odd = 1 - np.roll(np.eye(3), 1, axis=1), np.ones((3, 3))
    odd[[0, 0, 1, 2], [0, 1, 2, 2]] = 0
    edges = [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3)]
    return np.zeros((4, 3)), edges, [*[1 - np.eye(3)] * 3, shifted, odd]


@pytest.mark.parametrize("style", ["real", "hard"])
def test_each_step_averages_current_min_marginals_and_keeps_the_energy(style):
    for seed in range(4):
        case, rng = create_loopy_case(seed, style), np.random.default_rng(seed)
        cover = build_covers(case.model, seed)[2]
        steps = [("node", i) for i in range(5)] + [("edge", e) for e in range(len(case.scopes))]
        steps = [steps[index] for index in rng.integers(len(steps), size=12)]
        split = together = Split(cover)
        for step in steps:
            before, split = split, split.averaged([step])
            assert before.bound - 1e-10 <= split.bound <= case.minimum + 1e-10
            scope = [step[1]] if step[0] == "node" else case.scopes[step[1]]
            actual = [
                getattr(theory.min_marginals(split.tree(t)), step[0] + "s")[index]
                for t, tree in enumerate(cover.trees)
                for index in (
                    np.flatnonzero(tree == step[1])
                    if step[0] == "edge"
                    else scope * any(scope[0] in case.scopes[e] for e in tree)
                )
            ]
            for other in actual[1:]:
                np.testing.assert_allclose(
                    other - other.min(), actual[0] - actual[0].min(), atol=1e-9
                )
        together = together.averaged(steps)
        trees = [enumerate_model_energies(together.tree(t)) for t in range(len(cover))]
        np.testing.assert_allclose(np.tensordot(cover.weights, trees, 1), case.energies, atol=1e-10)
        assert cover.weights @ [tree.min() for tree in trees] == pytest.approx(together.bound)
        assert together.bound == pytest.approx(split.bound)


def test_split_starts_from_equal_copies():
    model = fw.GraphModel([[0, 1], [0, 2], [0, 4], [1, 0]], [[0, 1], [1, 2]], fw.Potts(3))
    cover = TreeCover(model, [[0], [0, 1]], [0.25, 0.75])
    np.testing.assert_allclose(cover.node_weights, [1, 1, 0.75, 0.25])
    np.testing.assert_allclose(cover.edge_weights, [1, 0.75])
    expected = [0, 0, 1, 0, 2, 0, 4 / 0.75, 0, 0, 0, 3, 3, 0, 0, 4, 4, 0]
    np.testing.assert_allclose(theory.theta(Split(cover).tree(1)), expected)


@pytest.mark.parametrize("style", ["real", "hard", "wild"])
@pytest.mark.checked
def test_cover_bound_is_monotone_and_below_lp_optimum(style):
    for seed in range(6):
        plain = create_model_arrays(seed, [3, 2, 3, 4, 3], style)
        model, minimum = fw.GraphModel(*plain), exact.enumerate_energies(*plain).min()
        limit = minimum if style == "wild" else exact.solve_local_polytope(*plain)
        for cover in build_covers(model, seed):
            result = fw.trws(model, cover=cover, max_iter=15, tol=0)
            assert result.lower_bound <= limit + 1e-7 + 1e-14 * abs(limit)
            assert result.energy == model.energy(result.labels) >= minimum - 1e-6
            assert (result.history.lower_bound[1:] >= result.history.lower_bound[:-1]).all()


def test_monotonic_chains_follow_the_order_and_are_fewest():
    for seed in range(8):
        model = fw.GraphModel(*create_model_arrays(seed, 3, n_nodes=7, n_edges=15))
        order = np.random.default_rng(seed).permutation(7)
        cover, ranks = (
            TreeCover.monotonic_chains(model, order),
            np.sort(order.argsort()[model.edges]),
        )
        for chain in cover.trees:
            np.testing.assert_array_equal(ranks[chain[1:], 0], ranks[chain[:-1], 1])
        counts = [np.bincount(ends, minlength=7) for ends in ranks.T]
        np.testing.assert_allclose(cover.node_weights[order] * len(cover), np.maximum(*counts))


def test_bound_of_a_pass_is_that_of_explicit_chains():
    for seed in range(5):
        plain = create_model_arrays(seed, 3, n_nodes=7, n_edges=15)
        model = fw.GraphModel(*plain)
        messages, bound = run_reference_passes(*plain)
        reparameterized = theory.reparameterize(model, messages)
        cover = TreeCover.monotonic_chains(reparameterized)
        assert Split(cover).bound == pytest.approx(bound)
        later = fw.trws(reparameterized, cover=cover, max_iter=3, tol=0).lower_bound
        assert later == pytest.approx(exact.compute_reference_bounds(*plain, 4)[-1])
        result = fw.trws(model, accelerate=False, max_iter=1, tol=0)
        assert result.lower_bound == pytest.approx(bound)


def run_reference_passes(unaries, edges, tables):
    """The messages of a forward and a backward pass, and the bound of the second."""
    messages = np.zeros((len(edges), 2, 3))
    for direction in (1, -1):
        for i in range(len(unaries))[::direction]:
            ends = np.argwhere(edges == i)
            belief = unaries[i] + sum(messages[e, side] for e, side in ends)
            later = [(e, side) for e, side in ends if (edges[e, 1 - side] - i) * direction > 0]
            for e, side in later:
                cost = belief / max(len(later), len(ends) - len(later)) - messages[e, side]
                table = tables[e].T if side else tables[e]
                messages[e, 1 - side] = (cost[:, None] + table).min(axis=0)
    return messages, exact.compute_reference_bounds(unaries, edges, tables, 1)[0]


def test_with_two_labels_every_cover_reaches_the_lp():
    n_loose = 0
    for seed in range(6):
        plain = create_model_arrays(seed, 2, n_nodes=6, n_edges=12)
        plain = plain[0], plain[1], [table + 4 * np.eye(2) for table in plain[2]]
        model, optimum = fw.GraphModel(*plain), exact.solve_local_polytope(*plain)
        n_loose += optimum < exact.enumerate_energies(*plain).min() - 1e-3
        for cover in (*build_covers(model, seed), None):
            result = fw.trws(model, cover=cover, max_iter=2000, tol=1e-10)
            assert result.lower_bound == pytest.approx(optimum, abs=1e-6)
            assert theory.weak_tree_agreement(result) is True
    assert n_loose >= 2


def test_tied_submodular_models_decode_to_the_minimum():
    for seed in range(12):
        unaries, edges, tables = create_model_arrays(seed, 2, "ties", n_nodes=7, n_edges=11)
        for table in tables:
            table[0, 1] += max(table.trace() - table[0, 1] - table[1, 0], 0)
        model, minimum = (
            fw.GraphModel(unaries, edges, tables),
            exact.enumerate_energies(unaries, edges, tables).min(),
        )
        for cover in build_covers(model, seed)[::2]:
            result = fw.trws(model, cover=cover, max_iter=500, tol=1e-9)
            assert result.energy == minimum == pytest.approx(result.lower_bound, abs=1e-6)
            assert model.energy(theory.agreed_labels(result).argmax(axis=1)) == minimum


def test_four_node_example_stalls_below_the_lp():
    plain = create_four_node_arrays()
    model = fw.GraphModel(*plain)
    assert exact.solve_local_polytope(*plain) == pytest.approx(1 / 3)
    assert exact.enumerate_energies(*plain).min() == 1
    for cover in (TreeCover.monotonic_chains(model), TreeCover.spanning_trees(model), None):
        result = fw.trws(model, cover=cover)
        assert (result.lower_bound, result.energy, result.status) == (0, 1, "stalled")
        assert theory.weak_tree_agreement(result)


@pytest.mark.parametrize("kind", ["grid", "graph", "ragged", "higher", "cover"])
def test_weak_tree_agreement_holds_only_at_convergence(kind):
    rng, options = np.random.default_rng(3), {"accelerate": False}
    if kind == "grid":
        weights = rng.normal(size=(15, 16)), rng.normal(size=(16, 15))
        model = fw.GridModel(rng.normal(size=(16, 16, 2)) / 4, fw.Potts(), weights)
    elif kind == "higher":
        scopes = [rng.permutation(10)[:3] for _ in range(20)]
        model = fw.FactorGraph([3] * 10, [(scope, rng.normal(size=(3,) * 3)) for scope in scopes])
    else:
        sizes = [20, 3, 2, 3, 3, 3, 3, 3] if kind == "ragged" else 3
        model = fw.GraphModel(*create_model_arrays(3, sizes, n_nodes=8, n_edges=26))
        options = {"cover": TreeCover.spanning_trees(model)} if kind == "cover" else options
        options["order"] = rng.permutation(8)
    early = fw.trws(model, max_iter=1, **options)
    late = fw.trws(model, max_iter=3000, tol=1e-10, **options)
    assert early.lower_bound + 1e-3 < late.lower_bound < late.energy - 1e-3
    assert theory.weak_tree_agreement(early) is False
    assert theory.weak_tree_agreement(late) is True


def test_trws_on_cover_supports_order_callback_and_resume():
    model, snapshots = fw.GraphModel(*create_model_arrays(3, 3, n_nodes=8, n_edges=26)), []
    cover = TreeCover.spanning_trees(model)
    first = fw.trws(
        model,
        cover=cover,
        callback=lambda snapshot: snapshots.append(snapshot) or snapshot.n_iter == 2,
    )
    assert (first.status, snapshots[0].messages.bound) == ("stopped", first.history.lower_bound[0])
    resumed = fw.trws(model, cover=cover, init=first, max_iter=2)
    assert resumed.lower_bound == pytest.approx(fw.trws(model, cover=cover, max_iter=4).lower_bound)
    assert fw.trws(model, init=first).energy <= first.energy
    steps = [("edge", 3), ("node", 5), ("node", 0)]
    result = fw.trws(model, cover=cover, order=steps, max_iter=1)
    assert result.lower_bound == pytest.approx(Split(cover).averaged(steps + steps[::-1]).bound)
    assert fw.trws(model, cover=cover, order="breadth_first", time_limit=0).status == "time_limit"
    with pytest.raises(fw.FieldwiseError, match="a step is"):
        fw.trws(model, cover=cover, order=[("edge", 26)])
    with pytest.raises(fw.FieldwiseError, match="same model object"):
        fw.trws(fw.GraphModel(*create_four_node_arrays()), cover=cover)


def test_model_without_edges_has_a_cover():
    model = fw.GraphModel([[3, 1], [2, 5]], [], fw.Potts())
    for cover in TreeCover.monotonic_chains(model), TreeCover.spanning_trees(model), None:
        result = fw.trws(model, cover=cover)
        assert (result.lower_bound, result.energy, result.status) == (3, 3, "optimal")
        assert theory.agreed_labels(result).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize(
    ("trees", "weights", "message"),
    [
        ([[0, 1, 2]], None, "edge 3 is in no tree"),
        ([[0], [0, 1, 2, 3]], None, "tree 1 has a cycle: edge 3"),
        ([[0, 1, 1], [2, 3]], None, "listed twice"),
        ([[0, 1], [2, 3, 4]], None, "tree 1 lists edge 4"),
        ([[0, 1], [2, 3, -1]], None, "edge -1"),
        ([0, 1, 2, 3], None, "a list of edge indices"),
        ([[0, 1], [2, 3]], [0.5, 0.6], "sum to 1"),
        ([[0, 1], [2, 3]], [1, 0], "positive"),
        ([[0, 1], [2, 3]], [1, np.nan], "positive"),
        ([[0, 1], [2, 3]], [1], "each of the 2 trees"),
    ],
)
def test_tree_cover_rejects_invalid_trees(trees, weights, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        TreeCover(fw.GridModel(np.zeros((2, 2, 2)), fw.Potts()), trees, weights)


def test_cover_bound_stays_tight_with_huge_finite_costs():
    for seed in range(12):
        hard = create_loopy_case(seed, "hard")
        huge = hard.with_finite_costs(10.0 ** (20, 90)[seed % 2])
        results = [
            fw.trws(case.model, cover=TreeCover.spanning_trees(case.model), max_iter=300)
            for case in (hard, huge)
        ]
        assert results[1].energy < 1e9
        assert results[0].lower_bound - 0.1 < results[1].lower_bound <= hard.minimum + 1e-12
        assert Split(TreeCover.spanning_trees(huge.model)).averaged().bound <= hard.minimum
