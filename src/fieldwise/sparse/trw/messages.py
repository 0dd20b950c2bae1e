"""Conversion of the integer messages of a TRW-S result to costs, for other solvers."""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.core.jit import vector as v
from fieldwise.sparse.model.costs import compute_row_starts
from fieldwise.sparse.model.topology import compute_ranks
from fieldwise.sparse.results import TrwsResult


@kernel
def copy_rows(
    values: Array, starts: Array, lengths: Array, multiplier: float, out: Array, out_starts: Array
) -> None:
    """Copy ``lengths[k]`` values from ``starts[k]``, times ``multiplier``, to ``out_starts[k]``."""
    for row, length in enumerate(lengths):
        start, out_start = starts[row], out_starts[row]
        for offset in range(length):
            v.put(out, out_start + offset, v.get(values, start + offset) * multiplier)


def export_messages(result: TrwsResult, out: Array, starts: Array) -> Array:
    """Write the messages of the last backward pass on a pairwise model to ``out``, as costs.

    For position p in ``result.model.factors.scopes``, the message from the edge to that node is
    written at ``out[starts[p]:]``, if it is the earlier node of the edge. Other positions are not
    written. Of repeated edges that the solver merged, the first receives the message.

    Returns the nodes from first to last, as int32.
    """
    model, messages = result.model, result.messages
    edges, n_labels, order = model.factors.scopes.reshape(-1, 2), model.n_labels, messages.order
    ranks = compute_ranks(order)
    if messages.has_row_per_position:
        edge_indices = np.arange(len(edges))
    else:
        edge_indices = _find_original_edges(model.simple_graph.edges, edges)
    first, second = edges[edge_indices].T
    sides = ranks[second] < ranks[first]
    first_counts, second_counts = n_labels[first], n_labels[second]
    if messages.has_row_per_position:
        row_starts = compute_row_starts(first_counts + second_counts)[:-1] + sides * first_counts
    else:
        row_starts = compute_row_starts(np.maximum(first_counts, second_counts))
    lengths, out_starts = (
        np.where(sides, second_counts, first_counts),
        starts[2 * edge_indices + sides],
    )
    copy_rows(messages.to_array(), row_starts, lengths, 1 / messages.scale, out, out_starts)
    return order


def _find_original_edges(edges: Array, original_edges: Array) -> Array:
    """Return, for each of ``edges``, the first of ``original_edges`` between the same nodes."""
    if np.array_equal(edges, original_edges):
        return np.arange(len(edges))
    keys, original_keys = (
        np.sort(pairs, axis=1).astype(np.int64) @ [2**32, 1] for pairs in (edges, original_edges)
    )
    sorter = np.argsort(original_keys, kind="stable")
    return sorter[np.searchsorted(original_keys, keys, sorter=sorter)]
