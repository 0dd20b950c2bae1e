"""The skewed layout in which the grid kernels process a vector of nodes at a time.

One axis of the grid numbers the *rows*, and the other axes are flattened into *columns*. A *strip*
is ``lanes`` consecutive rows. Within a strip, the node in row r and column c is processed at *step*
``c + r * row_delay``. The delay is chosen so that every edge leads to a later step. The nodes of
one step are then independent, and the updates equal those of row-major order. Positions that the
skew leaves empty hold padding nodes, with zero costs and edges of weight 0.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.model.grid import list_directions

PADDING_NODE = -1


class EdgeGroup(NamedTuple):
    """The edges of one direction of a grid."""

    edges: slice
    """Their indices in the model."""
    first_nodes: tuple[slice, ...]
    """Indexing an array of the grid's shape by this selects their earlier nodes, in order."""
    offset: tuple[int, ...]
    """The coordinates of the later node minus those of the earlier node."""


@dataclass(frozen=True)
class Grid:
    """The structure of a grid whose edges are listed as ``GridModel`` lists them."""

    shape: tuple[int, ...]
    connectivity: int

    @functools.cached_property
    def edge_groups(self) -> list[EdgeGroup]:
        """The directions that have at least one edge."""
        groups, start = [], 0
        for first, second, *_ in list_directions(len(self.shape), self.connectivity):
            offset = tuple(
                (b.start or 0) - (a.start or 0) for a, b in zip(first, second, strict=True)
            )
            count = math.prod(n - abs(step) for n, step in zip(self.shape, offset, strict=True))
            if count:
                groups.append(EdgeGroup(slice(start, start := start + count), first, offset))
        return groups

    def select_layout(self, lanes: int) -> GridLayout:
        """Return the layout with the least padding, among the axes that may number the rows.

        Any axis preserves the order of the nodes of an edge, unless there are diagonal edges.
        """
        axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        if self.connectivity == 2 or len(axes) == 2:
            axes = axes[:1]
        layouts = [GridLayout(self, axis, lanes) for axis in axes]
        return min(layouts, key=lambda layout: layout.size)


class GridLayout:
    """The assignment of the nodes of ``grid`` to strips, steps and lanes.

    Attributes
    ----------
    groups
        The edge groups in the order of the kernels: the first ``n_crossing`` lead to the next row.
    delays
        For each of ``groups``, the number of steps between the two nodes of an edge.
    strip_delay
        The number of steps by which a strip follows the previous strip.
    """

    def __init__(self, grid: Grid, row_axis: int, lanes: int) -> None:
        self.shape, self.row_axis, self.lanes = grid.shape, row_axis, lanes
        self.groups = sorted(grid.edge_groups, key=lambda group: -group.offset[row_axis])
        self.n_crossing = sum(group.offset[row_axis] for group in self.groups)
        column_shape = _remove_axis(grid.shape, row_axis)
        column_offsets = [
            flatten_offset(_remove_axis(group.offset, row_axis), column_shape)
            for group in self.groups
        ]
        self._row_delay = 1 - min(column_offsets[: self.n_crossing])
        self.delays = tuple(
            offset + self._row_delay * (index < self.n_crossing)
            for index, offset in enumerate(column_offsets)
        )
        self.strip_delay = lanes * self._row_delay
        self.n_strips = -(-grid.shape[row_axis] // lanes)
        self.n_steps = math.prod(column_shape) + self.strip_delay - self._row_delay
        self.size = self.n_strips * self.n_steps * lanes

    def compute_node_indices(self) -> Array:
        """Return the node, or ``PADDING_NODE``, at each ``[strip, step, lane]``, as int32."""
        n_rows, lanes = self.shape[self.row_axis], self.lanes
        row_stride = math.prod(self.shape[self.row_axis + 1 :])
        n_columns = math.prod(self.shape) // n_rows
        outer, inner = np.divmod(np.arange(n_columns, dtype=np.int32), row_stride)
        first_row = np.full(self.n_steps + self.strip_delay, np.iinfo(np.int32).min, np.int32)
        first_row[self.strip_delay :][:n_columns] = outer * (n_rows * row_stride) + inner
        windows = np.lib.stride_tricks.sliding_window_view(first_row, self.n_steps)
        skewed = np.ascontiguousarray(windows[self.strip_delay : 0 : -self._row_delay].T)
        rows = np.arange(self.n_strips * lanes, dtype=np.int32).clip(max=n_rows - 1)
        nodes = skewed + (rows * row_stride).reshape(-1, 1, lanes)
        nodes[-1, :, n_rows - (self.n_strips - 1) * lanes :] = PADDING_NODE
        return np.maximum(nodes, PADDING_NODE, out=nodes)


def flatten_offset(offset: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """Convert a difference of coordinates to a difference of row-major indices."""
    return sum(step * math.prod(shape[axis + 1 :]) for axis, step in enumerate(offset))


def _remove_axis(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return values[:axis] + values[axis + 1 :]
