"""Each message update, in each engine and integer width, against a NumPy reference."""

import tracemalloc

import numpy as np
import pytest

from fieldwise.sparse.model.pairwise_models import GraphModel, GridModel
from fieldwise.sparse.model.terms import Potts, TruncatedLinear, TruncatedQuadratic
from fieldwise.sparse.solvers.trws import trws
from tests.support import exact

TERMS = {
    "potts": (Potts(9), 5),
    "repulsive": (Potts(-9), 3),
    "band": (TruncatedLinear(5, 2.5), 7),
    "linear": (TruncatedLinear(1, 36), 40),
    "quadratic band": (TruncatedQuadratic(1, 30), 20),
    "quadratic": (TruncatedQuadratic(1, 1200), 50),
    "untruncated": (TruncatedQuadratic(1), 70),
    "table": (np.random.default_rng(0).integers(-9, 9, (6, 6)), 6),
    "real table": (np.random.default_rng(0).normal(0, 5, (6, 6)), 6),
}


def create_grid_arrays(name, shape=(35, 14), scale=1):
    rng, (pairwise, n_labels) = np.random.default_rng(1), TERMS[name]
    unary = rng.integers(0, 12 * n_labels, (*shape, n_labels))
    if n_labels >= 50:
        unary += (rng.integers(0, n_labels, (*shape, 1)) - np.arange(n_labels)) ** 2
    down, right = rng.integers(0, 4, shape)[1:], rng.integers(0, 4, shape)[:, 1:]
    # With these corners disconnected, the grid engine's equal shares match the reference.
    down[0, -1] = down[-1, 0] = right[0, -1] = right[-1, 0] = 0
    return scale * unary, pairwise, scale * down, scale * right


@pytest.mark.parametrize("as_graph", [False, True])
@pytest.mark.parametrize("scale", [1, 0.37])
@pytest.mark.parametrize("name", TERMS)
def test_bounds_match_reference(name, scale, as_graph):
    unary, pairwise, *weights = grid = create_grid_arrays(name, scale=scale)
    model, arrays = GridModel(unary, pairwise, weights), exact.convert_grid_to_arrays(*grid)
    order = np.arange(len(arrays[0])) if as_graph else None
    result = trws(model, max_iter=2, tol=0, accelerate=False, order=order)
    expected = exact.compute_reference_bounds(*arrays, result.n_iter)
    np.testing.assert_allclose(result.history.lower_bound, expected, rtol=1e-3)
    assert result.energy == pytest.approx(GraphModel(*arrays).energy(result.labels.ravel()))


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.checked
def test_grid_and_graph_engines_agree(name):
    unary, pairwise, *weights = create_grid_arrays(name)
    model = GridModel(unary, pairwise, weights)
    grid, graph = trws(model), trws(model, order=np.arange(35 * 14)[::-1])
    assert max(grid.lower_bound, graph.lower_bound) <= min(grid.energy, graph.energy)
    assert grid.lower_bound == pytest.approx(graph.lower_bound, rel=5e-3)
    assert grid.energy == model.energy(grid.labels)
    assert grid.energy <= trws(model, accelerate=False).energy + 0.1 * grid.gap


@pytest.mark.parametrize(("style", "error"), [("real", 1e-9), ("ties", 1e-5)])
@pytest.mark.checked
def test_mixed_label_counts_match_reference(style, error):
    rng = np.random.default_rng(0)
    edges = exact.sample_edges(rng, 40, 120)
    arrays = exact.sample_model_arrays(rng, style, edges, rng.integers(1, 40, 40))
    arrays[2][0] = np.asfortranarray(arrays[2][0])
    result = trws(GraphModel(*arrays), max_iter=5, accelerate=False)
    expected = exact.compute_reference_bounds(*arrays, result.n_iter)
    np.testing.assert_allclose(result.history.lower_bound, expected, error)


@pytest.mark.parametrize("accelerate", [True, False])
def test_thread_count_does_not_change_result(accelerate):
    unary, pairwise, *weights = create_grid_arrays("potts", shape=(230, 400))
    model = GridModel(unary, pairwise, weights)
    one, three = (trws(model, max_iter=25, accelerate=accelerate, threads=n) for n in (1, 3))
    np.testing.assert_array_equal(one.labels, three.labels)
    np.testing.assert_array_equal(one.history.lower_bound, three.history.lower_bound)
    np.testing.assert_array_equal(one.messages.to_array(), three.messages.to_array())


@pytest.mark.parametrize("name", ["potts", "repulsive", "band", "linear", "quadratic"])
def test_truncated_term_with_mixed_label_counts_matches_reference(name):
    rng, pairwise = np.random.default_rng(0), TERMS[name][0]
    counts, edges = rng.choice([1, 2, 7, 20, 70], 30), exact.sample_edges(rng, 30, 70)
    unaries, table = (
        [rng.integers(0, 500, count) for count in counts],
        exact.tabulate_term(pairwise, 70),
    )
    tables = [table[: counts[i], : counts[j]] for i, j in edges]
    model = GraphModel(unaries, edges, pairwise)
    result = trws(model, max_iter=4, tol=0, accelerate=False)
    expected = exact.compute_reference_bounds(unaries, edges, tables, result.n_iter)
    np.testing.assert_allclose(result.history.lower_bound, expected, rtol=1e-4)
    assert result.energy == GraphModel(unaries, edges, tables).energy(result.labels)


@pytest.mark.parametrize("max_entry", [255, 256, 2**16 - 1, 2**16])
def test_narrow_tables_match_reference(max_entry):
    rng = np.random.default_rng(0)
    counts, edges = rng.integers(9, 17, 60), exact.sample_edges(rng, 60, 240)
    unaries = [rng.integers(0, max_entry, count) for count in counts]
    tables = [rng.integers(0, 2, (counts[i], counts[j])) * max_entry for i, j in edges]
    result = trws(GraphModel(unaries, edges, tables), max_iter=2, tol=0, accelerate=False)
    expected = exact.compute_reference_bounds(unaries, edges, tables, 2)
    np.testing.assert_allclose(result.history.lower_bound, expected, rtol=1e-4)


@pytest.mark.parametrize("weight", [3, -3])
def test_memory_follows_sum_of_label_counts(weight):
    rng, n_nodes = np.random.default_rng(0), 10_000
    unary = [*rng.integers(0, 9, (n_nodes - 1, 2)), rng.integers(0, 9, 1000)]
    model = GraphModel(unary, np.arange(n_nodes - 1)[:, None] + [0, 1], Potts(weight))
    assert trws(model).status == "optimal"
    tracemalloc.start()
    trws(model)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6
