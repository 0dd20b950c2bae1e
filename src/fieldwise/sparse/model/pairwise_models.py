"""Pairwise models on grids and graphs. Their constructors validate and copy the arrays."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array
from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.costs import compute_row_starts, compute_uniform_starts
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.graph import Graph
from fieldwise.sparse.model.graph_assembly import (
    Pairwise,
    assemble_graph,
    build_unary_costs,
    check_size,
    fill_weights,
    stack_rows,
    validate_edges,
)
from fieldwise.sparse.model.grid import list_directions


class PairwiseModel(SparseModel):
    """E(y) = constant + Σ unary[i][y_i] + Σ edge_weights[e] · pairwise(y_i, y_j)."""

    def __init__(self, graph: Graph, shape: tuple[int, ...]) -> None:
        self._graph, self._shape = graph, shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @functools.cached_property
    def factors(self) -> Factors:
        return flat.convert_to_factors(self._graph)

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def n_labels(self) -> Array:
        return self._graph.n_labels

    @property
    def constant(self) -> float:
        return self._graph.constant

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: shape {self._shape}, {len(self.edges)} edges, "
            f"{self.n_labels.max()} labels>"
        )


class GraphModel(PairwiseModel):
    """A pairwise model on any graph.

    Its energy is ``constant + Σ unary[i][y_i] + Σ edge_weights[e] * pairwise(y_i, y_j)``. A cost of
    ``inf`` forbids a label or a pair.

    Parameters
    ----------
    unary : array_like or list of array_like
        Costs of shape (n_nodes, n_labels), or a vector of any length per node.
    edges : array_like of int, shape (n_edges, 2)
        Node indices, in any order. The costs of repeated edges are summed.
    pairwise : Potts, TruncatedLinear, TruncatedQuadratic or array_like
        A term, one table, or a table per edge. An edge's first node indexes the rows.
    edge_weights : array_like, shape (n_edges,), optional
        A multiplier of ``pairwise`` per edge.
    constant : float
        Added to every energy.

    Raises
    ------
    FieldwiseError
        If shapes disagree, a cost is NaN or ``-inf``, or a node has no label of finite cost.
    TooLargeError
        If the model does not fit in the available memory.

    Examples
    --------
    >>> model = fw.GraphModel([[0, 5], [3, 0], [1, 1]], [[0, 1], [1, 2]], fw.Potts(2))
    >>> model.energy([0, 1, 1])
    3.0
    """

    def __init__(
        self,
        unary: ArrayLike | Sequence[ArrayLike],
        edges: ArrayLike,
        pairwise: Pairwise,
        edge_weights: ArrayLike | None = None,
        *,
        constant: float = 0,
    ) -> None:
        values, shapes = stack_rows(unary, "unary", 1)
        check_size(shapes.shape[:1], values.size, 0)
        if not shapes.all():
            raise FieldwiseError(f"unary has no labels at node {shapes.argmin()}.")
        costs = build_unary_costs(values, compute_row_starts(shapes[:, 0]), (len(shapes),))
        edge_array = validate_edges(edges, len(shapes))
        weights = np.empty(len(edge_array))
        fill_weights(weights, 1 if edge_weights is None else edge_weights, "edge_weights")
        super().__init__(
            assemble_graph(costs, edge_array, weights, pairwise, constant), (len(shapes),)
        )


class GridModel(PairwiseModel):
    """A pairwise model on the pixels of an image or the voxels of a volume.

    Its energy is ``constant + Σ unary[i][y_i] + Σ edge_weights[e] * pairwise(y_i, y_j)``. A cost of
    ``inf`` forbids a label or a pair.

    Parameters
    ----------
    unary : array_like, shape (*grid_shape, n_labels)
        The cost of each label at each pixel.
    pairwise : Potts, TruncatedLinear, TruncatedQuadratic or array_like
        A term, one table, or a table per edge. The earlier node in row-major order indexes the
        rows.
    edge_weights : sequence of array_like, optional
        An array or a number per direction: in 2-D down, right and, with diagonals, down-right and
        down-left. An array has the grid's shape, minus one along each axis that its direction steps
        on.
    connectivity : {1, 2}
        1 joins neighbors along the axes; 2 adds the diagonals.
    constant : float
        Added to every energy.

    Raises
    ------
    FieldwiseError
        If shapes disagree, a cost is NaN or ``-inf``, or a node has no label of finite cost.
    TooLargeError
        If the model does not fit in the available memory.

    Examples
    --------
    >>> model = fw.GridModel([[[0, 5], [3, 0]]], fw.Potts(1))
    >>> model.energy([[0, 1]])
    1.0
    """

    def __init__(
        self,
        unary: ArrayLike,
        pairwise: Pairwise,
        edge_weights: Sequence[ArrayLike] | None = None,
        *,
        connectivity: int = 1,
        constant: float = 0,
    ) -> None:
        values = as_real_array(unary, "unary")
        if values.ndim < 2 or values.size == 0:
            raise FieldwiseError(
                f"unary must have the grid's axes and then the labels, such as (height, width, "
                f"n_labels), none of them empty. It has shape {values.shape}."
            )
        shape, n_labels = values.shape[:-1], values.shape[-1]
        steps, n_nodes = list_directions(len(shape), connectivity), math.prod(shape)
        check_size(shape, values.size, n_nodes * len(steps))
        direction_weights = [1] * len(steps) if edge_weights is None else edge_weights
        if not (np.iterable(direction_weights) and len(direction_weights) == len(steps)):
            raise FieldwiseError(
                f"edge_weights must hold an array or a number for each of the grid's {len(steps)} "
                "directions, such as (down, right)."
            )
        nodes = np.arange(n_nodes, dtype=np.int32).reshape(shape)
        n_edges = sum(nodes[step.first].size for step in steps)
        edges, weights, start = np.empty((n_edges, 2), np.int32), np.empty(n_edges), 0
        for index, step in enumerate(steps):
            first_nodes = nodes[step.first]
            edge_slice = slice(start, start := start + first_nodes.size)
            pairs = edges[edge_slice].reshape(*first_nodes.shape, 2)
            pairs[..., 0], pairs[..., 1] = first_nodes, nodes[step.second]
            name = f"edge_weights[{index}]"
            fill_weights(
                weights[edge_slice].reshape(first_nodes.shape), direction_weights[index], name
            )
        costs = build_unary_costs(values, compute_uniform_starts(n_nodes, n_labels), shape)
        super().__init__(assemble_graph(costs, edges, weights, pairwise, constant), shape)
        self._connectivity = connectivity

    @property
    def connectivity(self) -> int:
        return self._connectivity

    @property
    def simple_graph(self) -> Graph:
        return self._graph

    @property
    def grid_shape(self) -> tuple[int, ...] | None:
        return self._shape if self._connectivity == 1 else None
