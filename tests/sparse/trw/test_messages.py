import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.model.costs import compute_row_starts
from fieldwise.sparse.trw import plan
from fieldwise.sparse.trw.messages import export_messages
from tests.support import exact


def compute_beliefs(result):
    """Return each node's unary costs plus its exported messages, and the node order."""
    factors = result.model.factors
    starts = compute_row_starts(factors.n_labels[factors.scopes])
    messages = np.zeros(starts[-1])
    order = export_messages(result, messages, starts)
    beliefs = np.split(factors.unary.values.astype(float), factors.unary.starts[1:])[:-1]
    for position, node in enumerate(factors.scopes):
        beliefs[node] += messages[starts[position] : starts[position + 1]]
    return beliefs, order


@pytest.mark.parametrize("use_factor_engine", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_root_belief_of_tree_is_its_min_marginal(seed, use_factor_engine, monkeypatch):
    monkeypatch.setattr(plan, "_needs_factor_engine", lambda model: use_factor_engine)
    rng = np.random.default_rng(seed)
    edges = exact.sample_tree_edges(rng, 6)
    if not use_factor_engine:
        edges = np.concatenate([edges, edges[:2, ::-1]])
    arrays = exact.sample_model_arrays(rng, "real", edges, rng.integers(2, 5, 6))
    beliefs, order = compute_beliefs(fw.trws(fw.GraphModel(*arrays)))
    expected = np.moveaxis(exact.enumerate_energies(*arrays), order[0], 0).min(axis=(1, 2, 3, 4, 5))
    np.testing.assert_allclose(np.diff(beliefs[order[0]]), np.diff(expected), atol=1e-9)


def test_messages_of_detected_grid_follow_original_edge_order():
    rng = np.random.default_rng(0)
    grid = fw.GridModel(unary := rng.integers(0, 9, (32, 20, 4)), fw.Potts(3))
    edges = rng.permuted(rng.permutation(grid.edges), axis=1)
    factors = [(np.arange(640)[:, None], unary.reshape(-1, 4)), (edges, fw.Potts(3))]
    expected, actual = (
        compute_beliefs(fw.trws(model, max_iter=2))[0]
        for model in (grid, fw.FactorGraph([4] * 640, factors))
    )
    np.testing.assert_array_equal(actual, expected)
