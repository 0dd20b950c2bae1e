"""Grids with diagonals and volumes, against a NumPy reference that visits one node at a time."""

import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.model.grid import list_directions
from fieldwise.sparse.trw.grid_engine import GridEngine
from fieldwise.sparse.trw.plan import build_plan
from tests.support import exact

ASYMMETRIC_TABLE = np.array([[0, 3, 1], [1, 0, 4], [5, 2, 1]])
GRIDS = [
    ((35, 13), 2),
    ((17, 1, 30), 2),
    ((34, 3, 4), 1),
    ((3, 35, 4), 1),
    ((4, 3, 33), 1),
    ((1, 35, 13), 1),
]


def create_model(shape, connectivity, pairwise, n_labels=3):
    rng = np.random.default_rng(0)
    weights = [
        rng.integers(0, 6, np.empty(shape)[direction.first].shape)
        for direction in list_directions(len(shape), connectivity)
    ]
    unary = rng.integers(0, 40, (*shape, n_labels))
    return fw.GridModel(unary, pairwise, weights, connectivity=connectivity)


def run_reference(model, table, n_iter):
    """Return the bounds of TRW-S in which every node has one chain for each direction."""
    graph, n_labels = model.graph, len(table)
    unary = graph.unary.values[: graph.unary.starts[-1]].reshape(-1, n_labels).astype(float)
    n_chains = len(np.unique(np.diff(graph.edges)))
    terms, messages, neighbors = {}, {}, [[] for _ in unary]
    for (i, j), weight in zip(graph.edges.tolist(), graph.weights, strict=True):
        for a, b, term in (i, j, table), (j, i, table.T):
            terms[a, b], messages[a, b] = weight * term, np.zeros(n_labels)
            neighbors[a].append(b)
    bounds = []
    for sign in (1, -1) * n_iter:
        bounds.append(0)
        for i in range(len(unary))[::sign]:
            share = (unary[i] + sum(messages[k, i] for k in neighbors[i])) / n_chains
            later = [j for j in neighbors[i] if (j - i) * sign > 0]
            for j in later:
                message = ((share - messages[j, i])[:, None] + terms[i, j]).min(axis=0)
                messages[i, j] = message - message.min()
                bounds[-1] += message.min()
            bounds[-1] += (n_chains - len(later)) * share.min()
    return bounds[1::2], messages


@pytest.mark.parametrize(("shape", "connectivity"), GRIDS)
@pytest.mark.parametrize("pairwise", [fw.Potts(), ASYMMETRIC_TABLE], ids=["potts", "table"])
def test_bounds_and_messages_match_reference(shape, connectivity, pairwise):
    model = create_model(shape, connectivity, pairwise)
    plan = build_plan(model, None, momentum=False, threads=1)
    assert isinstance(plan.create_engine(plan.choose_quantization()), GridEngine)
    result = fw.trws(model, max_iter=2, tol=0, accelerate=False)
    bounds, messages = run_reference(model, exact.tabulate_term(pairwise, 3), 2)
    np.testing.assert_allclose(result.history.lower_bound, bounds, rtol=1e-3)
    expected = [messages[j, i] for i, j in model.edges.tolist()]
    actual = result.messages.to_array().reshape(-1, 3) / result.messages.scale
    np.testing.assert_allclose(actual, expected, atol=0.25)


@pytest.mark.parametrize(("shape", "connectivity"), GRIDS)
@pytest.mark.parametrize("pairwise", [fw.Potts(), ASYMMETRIC_TABLE], ids=["potts", "table"])
def test_decoding_matches_sequential_reference(shape, connectivity, pairwise):
    model, table = create_model(shape, connectivity, pairwise), exact.tabulate_term(pairwise, 3)
    plan = build_plan(model, None, momentum=False, threads=1)
    engine = plan.create_engine(plan.choose_quantization())
    engine.iterate(0)
    graph, messages = model.graph, engine.get_messages()
    received = messages.to_array().reshape(-1, 3) / messages.scale
    unary = graph.unary.values[: graph.unary.starts[-1]].reshape(-1, 3)
    (first, second), labels = graph.edges.T, np.zeros(len(unary), int)
    for run_icm in False, True:
        for node, costs in enumerate(unary):
            incoming, outgoing = second == node, first == node
            total = costs + graph.weights[incoming] @ table[labels[first[incoming]]]
            if run_icm:
                total += graph.weights[outgoing] @ table.T[labels[second[outgoing]]]
            else:
                total += received[outgoing].sum(axis=0)
            labels[node] = total.argmin()
        np.testing.assert_array_equal(engine.decode_labels(run_icm), labels)


@pytest.mark.parametrize(
    ("shape", "connectivity"),
    [*(pytest.param(*grid, marks=pytest.mark.checked) for grid in GRIDS[:4]), ((18, 24, 2), 2)],
)
def test_resumed_messages_continue_run(shape, connectivity):
    model, options = create_model(shape, connectivity, fw.Potts()), {"tol": 0, "accelerate": False}
    expected, first = (fw.trws(model, max_iter=n_iter, **options) for n_iter in (3, 2))
    actual = fw.trws(model, max_iter=1, init=first, **options)
    np.testing.assert_array_equal(actual.messages.to_array(), expected.messages.to_array())
    on_graph = fw.trws(model, order=np.arange(np.prod(shape)), init=first)
    assert expected.lower_bound <= on_graph.energy
    assert fw.trws(model).lower_bound == pytest.approx(on_graph.lower_bound, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "connectivity"), [((150, 700), 1), ((150, 700), 2), ((150, 26, 27), 1)]
)
def test_thread_count_does_not_change_result(shape, connectivity):
    model = create_model(shape, connectivity, fw.Potts(3), n_labels=4)
    expected, *results = (fw.trws(model, max_iter=12, threads=threads) for threads in (1, 2, 3))
    for actual in results:
        np.testing.assert_array_equal(actual.labels, expected.labels)
        np.testing.assert_array_equal(actual.history.lower_bound, expected.history.lower_bound)
        np.testing.assert_array_equal(actual.messages.to_array(), expected.messages.to_array())
