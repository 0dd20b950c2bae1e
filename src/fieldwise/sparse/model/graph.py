"""``Graph``, the flat form of a pairwise model, and the functions that read it."""

from typing import NamedTuple, Protocol

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model.costs import Costs, compute_row_starts, copy_costs

# How the rows of ``Graph.tables`` are read. The first two are also powers of the distance.
LINEAR, QUADRATIC, SHARED, PER_EDGE = 1, 2, 3, 4


class Graph(NamedTuple):
    """E(y) = constant + Σ unary_i(y_i) + Σ weight_e · table_e(y_i, y_j), where 0 · ∞ = 0."""

    unary: Costs
    edges: Array
    """(n_edges, 2) int32. The label of an edge's first node indexes the rows of its table."""
    weights: Array
    """The weight of each edge. All are 1 if ``kind`` is ``PER_EDGE``."""
    tables: Costs
    """A table per edge, one shared table, or the row of ``Truncated.profile``; see ``kind``."""
    kind: int
    constant: float

    @property
    def n_nodes(self) -> int:
        return len(self.unary.minima)

    @property
    def n_labels(self) -> Array:
        return self.unary.starts[1:] - self.unary.starts[:-1]


class HasUnary(Protocol):
    @property
    def unary(self) -> Costs: ...


@inline
def get_label_count(graph: HasUnary, node: int) -> int:
    return v.get(graph.unary.starts, node + 1) - v.get(graph.unary.starts, node)


@inline
def get_endpoints(graph: Graph, edge: int) -> tuple[int, int]:
    return v.get(graph.edges, 2 * edge), v.get(graph.edges, 2 * edge + 1)


@inline
def get_node_cost(graph: HasUnary, node: int, label: int) -> float:
    return np.float64(v.get(graph.unary.values, v.get(graph.unary.starts, node) + label))


@inline
def get_edge_cost(graph: Graph, edge: int, first_label: int, second_label: int) -> float:
    if graph.kind <= QUADRATIC:
        row = v.get(graph.tables.starts, 1) // 2 - first_label
    else:
        row = first_label * get_label_count(graph, get_endpoints(graph, edge)[1])
        if graph.kind == PER_EDGE:
            row += v.get(graph.tables.starts, edge)
    cost = v.get(graph.weights, edge) * v.get(graph.tables.values, row + second_label)
    return cost if cost == cost else 0.0


@inline
def add_compensated(total: tuple[float, float], term: float) -> tuple[float, float]:
    """Add ``term`` to a (sum, rounding error) pair, so that small terms are not lost."""
    rounded = total[0] + term
    added = rounded - total[0]
    return rounded, total[1] + ((total[0] - (rounded - added)) + (term - added))


@inline
def finish_compensated_sum(total: tuple[float, float]) -> float:
    """Return the value of a (sum, rounding error) pair."""
    return total[0] + total[1] if total[0] < np.inf else np.inf


@kernel
def _sum_tables(graph: Graph, targets: Array, edges: Array, starts: Array, out: Array) -> None:
    for edge, target in enumerate(targets):
        i, j = get_endpoints(graph, edge)
        rows, columns = get_label_count(graph, i), get_label_count(graph, j)
        strides = (columns, 1) if edges[target, 0] == i else (1, rows)
        for a in range(rows):
            for b in range(columns):
                out[starts[target] + a * strides[0] + b * strides[1]] += get_edge_cost(
                    graph, edge, a, b
                )


def tabulate_graph(graph: Graph, edges: Array | None = None, targets: Array | None = None) -> Graph:
    """Return an equivalent graph with weights of 1 and a table per edge.

    If given, ``edges`` are the edges of the result, and edge e is added to ``edges[targets[e]]``.
    """
    if edges is None or targets is None:
        edges, targets = graph.edges, np.arange(len(graph.edges))
    starts = compute_row_starts(graph.n_labels[edges].prod(axis=1))
    require_memory(16 * starts[-1], "A table for each edge", "Use fewer labels or edges.")
    values = np.zeros(starts[-1])
    _sum_tables(graph, targets, edges, starts, values)
    tables = copy_costs(values, starts, lambda edge: f"the weighted table of edge {edge}")
    return graph._replace(edges=edges, weights=np.ones(len(edges)), tables=tables, kind=PER_EDGE)


def merge_repeated_edges(graph: Graph) -> Graph:
    """Return an equivalent graph with at most one edge per node pair, which tightens bounds."""
    i, j = graph.edges.T
    keys = np.minimum(i, j).astype(np.int64) << 32 | np.maximum(i, j)
    ordered = np.sort(keys)
    if not (ordered[1:] == ordered[:-1]).any():
        return graph
    _, firsts, targets = np.unique(keys, return_index=True, return_inverse=True)
    edges = graph.edges[firsts]
    if graph.kind > QUADRATIC:
        return tabulate_graph(graph, edges, targets)
    return graph._replace(edges=edges, weights=np.bincount(targets, graph.weights))
