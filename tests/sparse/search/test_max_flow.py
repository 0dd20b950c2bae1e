import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

import fieldwise as fw
from fieldwise.sparse.search.flow_network import create_network
from fieldwise.sparse.search.max_flow import MaxFlow


def find_minimal_source_side(excess, edges, capacities):
    """Return the nodes that the source reaches in the residual graph of SciPy's maximum flow."""
    nodes, source, sink = np.arange(len(excess)), len(excess), len(excess) + 1
    tails = np.concatenate([edges.ravel(), np.where(excess > 0, source, nodes)])
    heads = np.concatenate([edges[:, ::-1].ravel(), np.where(excess > 0, nodes, sink)])
    values = np.concatenate([capacities.ravel(), np.abs(excess)]).astype(np.int32)
    graph = csr_array((values, (tails, heads)), shape=(sink + 1, sink + 1))
    residual = (graph - maximum_flow(graph, source, sink).flow) > 0
    return np.isin(nodes, breadth_first_order(residual, source, return_predecessors=False))


def assert_matches_scipy(rng, n_nodes, edges, grid=None):
    terminal_fraction, max_capacity = rng.choice([0.01, 0.2, 1]), rng.choice([3, 30, 300])
    excess = rng.integers(-50, 51, n_nodes) * (rng.random(n_nodes) < terminal_fraction)
    excess *= round(1 / terminal_fraction)
    capacities = rng.integers(0, max_capacity, edges.shape)
    topology, network = create_network(n_nodes, edges, grid)
    network.excess[network.padding :][:n_nodes] = excess
    for start, end, base in network.edge_ranges:
        arcs = base + 2 * (edges[start:end, 0] if grid else np.arange(start, end))
        network.capacities[arcs[:, None] + [0, 1]] = capacities[start:end]
    flow = MaxFlow(topology, network)
    expected = find_minimal_source_side(excess, edges, capacities)
    # The second call starts from a maximal flow.
    for _ in range(2):
        assert flow.solve()
        np.testing.assert_array_equal(flow.levels > 0, expected)
        assert flow.compute_gap() == 0


@pytest.mark.parametrize(
    ("shape", "connectivity"),
    [((40, 50), 1), ((30, 30), 2), ((9, 10, 11), 1), ((1, 9), 2), ((9, 1), 2), ((7, 2), 2)],
)
def test_grid_cut_matches_scipy(shape, connectivity):
    model = fw.GridModel(np.zeros((*shape, 2)), fw.Potts(1), connectivity=connectivity)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        assert_matches_scipy(rng, np.prod(shape), model.graph.edges, (shape, connectivity))


@pytest.mark.checked
@pytest.mark.parametrize("has_hubs", [False, True])
def test_graph_cut_matches_scipy(has_hubs):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        n_nodes = rng.choice([1, 2, 30, 600])
        edges = rng.integers(0, n_nodes, (rng.integers(4 * n_nodes), 2), np.int32)
        if has_hubs:
            edges[::2, 0] %= 3
        assert_matches_scipy(rng, n_nodes, edges[edges[:, 0] != edges[:, 1]])
