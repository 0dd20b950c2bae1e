"""Validation of the arrays of a grid or graph model, and their conversion to a ``Graph``."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, find_first_index
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model import graph as graphs
from fieldwise.sparse.model.assembly import (
    SMALLER_MODEL_HINT,
    check_item_count,
    check_weighted_costs,
    concatenate_arrays,
    find_first_out_of_range,
)
from fieldwise.sparse.model.costs import (
    MAX_COST,
    Costs,
    build_cost_error,
    compute_row_starts,
    compute_uniform_starts,
    copy_costs,
    is_valid_cost,
)
from fieldwise.sparse.model.graph import PER_EDGE, SHARED, Graph
from fieldwise.sparse.model.terms import Truncated

type Pairwise = Truncated | ArrayLike | Sequence[ArrayLike]

_BYTES_PER_EDGE = 32


def check_size(shape: tuple[int, ...], n_costs: int, n_edges: int) -> None:
    """Reject a model that is empty, exceeds the item limit or does not fit in memory."""
    if 0 in shape:
        raise FieldwiseError("unary is empty, but a model needs a node.")
    check_item_count(math.prod(shape), "nodes", 0)
    check_item_count(n_edges, "edges", 0)
    job = f"A model of shape {shape} with {n_costs:,} unary costs"
    require_memory(8 * n_costs + _BYTES_PER_EDGE * n_edges, job, SMALLER_MODEL_HINT)


def stack_rows(rows: Any, name: str, n_axes: int) -> tuple[Array, Array]:
    """Return the entries of a list of vectors or tables, in order, and their shapes."""
    expected = f"{name} must hold {'a vector for each node' if n_axes == 1 else 'tables'}"
    try:
        array = as_real_array(rows, name)
    except FieldwiseError:
        if not isinstance(rows, list | tuple):
            raise
    else:
        if array.ndim != n_axes + 1 and array.shape != (0,):
            raise FieldwiseError(f"{expected}, but has shape {array.shape}.")
        require_memory(8 * n_axes * len(array), f"Indexing {name}", SMALLER_MODEL_HINT)
        return array, np.full((len(array), n_axes), array.shape[1:] or 0)
    parts = [row if type(row) is np.ndarray else as_real_array(row, name) for row in rows]
    shapes = [part.shape for part in parts]
    if set(map(len, shapes)) != {n_axes}:
        index = next(index for index, shape in enumerate(shapes) if len(shape) != n_axes)
        raise FieldwiseError(f"{expected}, but {name}[{index}] has shape {shapes[index]}.")
    sizes = np.fromiter(itertools.chain.from_iterable(shapes), np.int64).reshape(-1, n_axes)
    return concatenate_arrays(parts, name), sizes


def build_unary_costs(values: Array, starts: Array, shape: tuple[int, ...]) -> Costs:
    def describe_row(node: int) -> str:
        index = tuple(map(int, np.unravel_index(node, shape)))
        return f"unary at node {index if len(shape) > 1 else node}"

    costs = copy_costs(values, starts, describe_row, compact=True)
    if costs.has_infinite_cost and costs.minima.max() == math.inf:
        node = int(costs.minima.argmax())
        raise FieldwiseError(f"{describe_row(node)} forbids every label. Give one a finite cost.")
    return costs


def validate_edges(edges: ArrayLike, n_nodes: int) -> Array:
    array = as_real_array(edges, "edges")
    if array.size == 0:
        return np.empty((0, 2), np.int32)
    if array.ndim != 2 or array.shape[1] != 2:
        raise FieldwiseError(f"edges must have shape (n_edges, 2), not {array.shape}.")
    check_item_count(len(array), "edges", _BYTES_PER_EDGE)
    if (index := find_first_out_of_range(array, 0, n_nodes)) is not None:
        edge = index // 2
        raise FieldwiseError(
            f"edge {edge} is {array[edge].tolist()}, but nodes run from 0 to {n_nodes - 1}."
        )
    if (loops := array[:, 0] == array[:, 1]).any():
        edge = int(loops.argmax())
        raise FieldwiseError(
            f"edge {edge} joins node {array[edge, 0]} to itself. Put its cost in unary instead."
        )
    return array.astype(np.int32, order="C")


def fill_weights(out: Array, weights: ArrayLike, name: str) -> None:
    """Validate the number or array ``weights``, and copy it into ``out``."""
    array = as_real_array(weights, name)
    if array.ndim and array.shape != out.shape:
        raise FieldwiseError(f"{name} must be a number or of shape {out.shape}, not {array.shape}.")
    # Two reductions are faster than the full test, which only NaN, inf or an error needs.
    is_in_range = array.dtype.kind != "f" or (
        float(array.min(initial=0)) >= -MAX_COST and float(array.max(initial=0)) <= MAX_COST
    )
    if not is_in_range and not (valid := is_valid_cost(array)).all():
        index = find_first_index(~valid)
        raise build_cost_error(f"{name} at {index}" if index else name, array[index])
    out[...] = array


def assemble_graph(
    unary: Costs, edges: Array, weights: Array, pairwise: Pairwise, constant: float
) -> Graph:
    """Validate ``pairwise`` and ``constant`` and build the graph. ``weights`` may be modified."""
    if not (isinstance(constant, numbers.Real) and is_valid_cost(np.asarray(float(constant)))):
        raise build_cost_error("constant", constant)
    n_labels = unary.starts[1:] - unary.starts[:-1]
    if isinstance(pairwise, Truncated):
        tables, kind = _build_profile(pairwise, int(n_labels.max()), weights), pairwise.power
    else:
        tables, kind = _build_tables(pairwise, edges, n_labels)
    if kind >= SHARED and len(edges):
        check_weighted_costs(weights, tables, slice(None), "edge")
    graph = Graph(unary, edges, weights, tables, kind, float(constant))
    # Only where each edge has its own table can solvers subtract each minimum.
    if kind == PER_EDGE:
        return graph if (weights == 1).all() else graphs.tabulate_graph(graph)
    return graphs.tabulate_graph(graph) if kind == SHARED and np.isinf(weights).any() else graph


def _build_profile(pairwise: Truncated, n_labels: int, weights: Array) -> Costs:
    """Return the shared row of a truncated term, and multiply its weight into ``weights``."""
    profile, weight = pairwise.profile(n_labels), float(pairwise.weight)
    if MAX_COST < abs(weight) < math.inf:
        raise build_cost_error("weight", weight)
    if 0 < (cap := float(pairwise.cap)) < 1:  # Then it is a Potts term.
        profile, weight = profile / cap, weight * cap
    if weight == 0:
        weights[:] = 0
    elif weight != 1:
        np.multiply(weights, weight, out=weights, where=weight < math.inf or weights != 0)
    if weight == math.inf and weights.min(initial=0) == -math.inf:
        raise FieldwiseError(
            "weight times edge_weights is -inf. An infinite cost must be positive."
        )
    return copy_costs(profile, compute_uniform_starts(1, len(profile)), str)


def _build_tables(pairwise: Any, edges: Array, n_labels: Array) -> tuple[Costs, int]:
    """Return the tables of ``pairwise`` and their kind, ``SHARED`` or ``PER_EDGE``."""
    is_list = isinstance(pairwise, list | tuple)
    if is_list and pairwise:
        shared = as_real_array(pairwise[0], "pairwise").ndim == 1
    else:
        shared = not is_list and as_real_array(pairwise, "pairwise").ndim == 2
    if shared:
        table = as_real_array(pairwise, "pairwise")
        if (n_labels == len(table)).all() and table.shape[0] == table.shape[1]:
            return copy_costs(
                table, compute_uniform_starts(1, table.size), lambda _: "pairwise"
            ), SHARED
        pairwise = np.broadcast_to(table, (len(edges), *table.shape))
    values, shapes = stack_rows(pairwise, "pairwise", 2)
    if len(shapes) != len(edges):
        raise FieldwiseError(f"pairwise has {len(shapes)} tables for {len(edges)} edges.")
    if (is_invalid := shapes != (expected := n_labels[edges])).any():
        edge = find_first_index(is_invalid)[0]
        raise FieldwiseError(
            f"pairwise has shape {tuple(shapes[edge].tolist())} at edge {edge}, whose nodes have "
            f"{expected[edge, 0]} and {expected[edge, 1]} labels."
        )
    starts = compute_row_starts(shapes[:, 0] * shapes[:, 1])
    return copy_costs(values, starts, "pairwise at edge {}".format, compact=True), PER_EDGE
