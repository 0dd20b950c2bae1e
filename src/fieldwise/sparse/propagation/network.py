"""Any sparse model as a pairwise network in float64, laid out for vectors across labels.

A factor on three or more variables becomes a node over its joint labels, joined to each variable by
a *consistency edge*, which costs 0 where the two agree and inf elsewhere. E and Z are unchanged.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline
from fieldwise.core.jit import vector as v

MAX_EXP_RANGE = 300.0
"""The maximum cost range, in temperatures, of a term that is stored as exp(−cost).

Within it, underflowing summands are negligible, so sums need no shift by the min-sum message.
"""

# How an edge's messages are computed. An EXP_TABLE stores exp(−cost / temperature).
TABLE, EXP_TABLE, BAND, CONSISTENCY = range(4)

FLOAT64_LANES = 8
"""The vector width for nodes of any size. A smaller width means that every node fits one vector."""

_TABLE_PREFETCH_DISTANCE = 512


class Network(NamedTuple):
    """Edges run from their earlier node to their later one, and are sorted by the earlier one.

    As in ``topology``, arc ``2 * edge + side`` leaves ``edges[edge, side]``.
    """

    n_labels: Array
    unary: Array
    """The unary costs minus each node's minimum, padded with inf to a multiple of the lanes."""
    node_starts: Array
    edges: Array
    arc_starts: Array
    """The offset of each arc's message, which has the padded size of its target node."""
    methods: Array
    weights: Array
    fractions: Array
    """The fraction of a variable's belief that each edge takes, which also scales its temperature.

    The node of a higher-order factor always sends its entire belief.
    """
    tables: Array
    table_starts: Array
    """The offset in ``tables`` for each arc; for a consistency edge, the variable's stride instead.

    A table has a padded row per label of the arc's source. A band holds its radius, its cap, and
    the cost of each distance up to the radius.
    """


@inline
def get_row_range(starts: Array, index: int, lanes: int) -> tuple[int, int]:
    """Return the offset and the padded size of a node's unary or of an arc's message."""
    if lanes < FLOAT64_LANES:
        return index * lanes, lanes
    return v.get(starts, index), v.get(starts, index + 1) - v.get(starts, index)


@inline
def get_uniform_width(network: Network, lanes: int) -> int:
    """Return the padded size of every node, or 0 if sizes differ. It may err: use it to prefetch
    only.
    """
    if lanes < FLOAT64_LANES:
        return lanes
    width = v.get(network.node_starts, 1)
    return width if width * len(network.n_labels) == len(network.unary) else 0


@inline
def prefetch_tables(network: Network, start: int, size: int, lanes: int) -> None:
    """Prefetch ``size`` entries ahead of the table at ``start``. Tables are in read order."""
    for offset in range(
        0,
        lanes * lanes if lanes < FLOAT64_LANES else min(size, _TABLE_PREFETCH_DISTANCE),
        FLOAT64_LANES,
    ):
        v.prefetch(network.tables, start + offset + _TABLE_PREFETCH_DISTANCE)


@inline
def get_arc_nodes(network: Network, arc: int) -> tuple[Any, Any]:
    """Return the source and the target of ``arc``."""
    return np.int64(v.get(network.edges, arc)), np.int64(v.get(network.edges, arc ^ 1))


@inline
def fill_range(array: Array, start: int, end: int, value: float, lanes: int) -> None:
    for offset in range(start, end, lanes):
        v.store(array, offset, v.full(lanes, value, array))
