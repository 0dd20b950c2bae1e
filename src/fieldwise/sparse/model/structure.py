"""Detection of structure in a list of factors: a grid of edges, or multiples of one term."""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.model.costs import compute_uniform_starts, copy_costs
from fieldwise.sparse.model.factors import TABLE, Factors
from fieldwise.sparse.model.graph import LINEAR, PER_EDGE, QUADRATIC, SHARED, Graph

_MIN_FACTOR_COUNT = 256
"""With fewer factors, exploiting structure saves no time."""
_RELATIVE_TOLERANCE = 2.0**-50
_BLOCK_SIZE = 2**16


def detect_grid(graph: Graph) -> tuple[Graph, tuple[int, int]] | None:
    """If ``graph`` is a 4-connected 2-D grid, return it in ``GridModel``'s edge order, and its
    shape.
    """
    n_nodes, n_edges = graph.n_nodes, len(graph.edges)
    if graph.kind == PER_EDGE or not max(n_nodes, _MIN_FACTOR_COUNT) <= n_edges < 2 * n_nodes:
        return None
    i, j = graph.edges.T
    first_nodes, steps = np.minimum(i, j), np.abs(j - i)
    height, width = n_nodes // steps.max(), int(steps.max())
    if (height * width, 2 * n_nodes - height - width) != (n_nodes, n_edges):
        return None
    if graph.n_labels.min() != graph.n_labels.max():
        return None
    if graph.kind == SHARED and (i > j).any():
        table = graph.tables.values[: graph.tables.starts[1]].reshape(graph.n_labels[0], -1)
        if not np.array_equal(table, table.T):
            return None
    rows, is_vertical = first_nodes // width, steps == width
    if not (is_vertical | ((steps == 1) & (first_nodes - rows * width < width - 1))).all():
        return None
    order = np.full(n_edges, -1)
    order[np.where(is_vertical, first_nodes, n_nodes - width + first_nodes - rows)] = np.arange(
        n_edges
    )
    if order.min() < 0:
        return None
    edges = np.empty_like(graph.edges)
    edges[:, 0] = first_nodes[order]
    edges[:, 1] = edges[:, 0] + steps[order]
    return graph._replace(edges=edges, weights=graph.weights[order]), (int(height), width)


def extract_shared_term(factors: Factors, noise: float = 0) -> Factors:
    """If each pairwise table is a multiple of one term plus a constant, share that term.

    A cost may deviate by the float64 rounding of its own magnitude plus ``noise``.
    """
    tables, counts, n_rows = factors.tables, factors.n_labels, len(factors.kinds)
    is_eligible = (
        factors.is_pairwise and (factors.kinds == TABLE).all() and not tables.has_infinite_cost
    )
    if not is_eligible or n_rows < 2 or len(factors.terms) < _MIN_FACTOR_COUNT:
        return factors
    if counts.min() != counts.max() or not tables.cost_range:
        return factors
    rows = tables.values[: tables.starts[-1]].reshape(n_rows, -1)
    reference_row = rows[np.argmax(rows.max(axis=1) - tables.minima)].astype(np.float64)
    for kind, term, stored in _list_candidate_terms(
        reference_row - reference_row[0], int(counts[0]), tables.is_integral
    ):
        # A truncated term's weight is its cost at a distance of 1.
        pivot = int(np.abs(term).argmax()) if kind == TABLE else 1
        offsets = rows[:, 0].astype(np.float64)
        weights = (rows[:, pivot] - offsets) / term[pivot]
        if _is_affine_in_term(rows, offsets, weights, term, noise):
            return factors._replace(
                terms=np.zeros_like(factors.terms),
                weights=factors.weights * weights[factors.terms],
                tables=copy_costs(stored, compute_uniform_starts(1, len(stored)), str),
                kinds=np.array([kind], np.int8),
                constant=factors.constant + float(np.sum(factors.weights * offsets[factors.terms])),
            )
    return factors


def _list_candidate_terms(
    table: Array, n_labels: int, is_integral: bool
) -> list[tuple[int, Array, Array]]:
    """Return (kind, table, stored row) for each term of which ``table`` may be a multiple."""
    labels, candidates = np.arange(n_labels), []
    with np.errstate(all="ignore"):
        cap = float(f"{table[n_labels - 1] / table[1]:.14g}")
    for power in (LINEAR, QUADRATIC) if cap >= 1 else ():
        profile = np.minimum(np.abs(np.arange(1.0 - n_labels, n_labels)) ** power, cap)
        candidates.append(
            (power, profile[n_labels - 1 + labels - labels[:, None]].ravel(), profile)
        )
    if is_integral and np.abs(table).max() < 2**53:
        table = table / np.gcd.reduce(table.astype(np.int64))
    return [*candidates, (TABLE, table, table)]


def _is_affine_in_term(
    rows: Array, offsets: Array, weights: Array, term: Array, noise: float
) -> bool:
    """Return whether each row equals its offset plus its weight times ``term``, to rounding."""
    step = max(_BLOCK_SIZE // len(term), 1)
    for first in range(0, len(rows), step):
        block = slice(first, first + step)
        error = np.abs(offsets[block, None] + weights[block, None] * term - rows[block])
        if not (
            error <= _RELATIVE_TOLERANCE * (np.abs(rows[block]) + noise * (1 + np.abs(term)))
        ).all():
            return False
    return True
