"""The exact minimum of squared error plus total variation, by one minimum cut for each bit.

The energy is convex, so the pixels of the minimum that are at least t form the minimum cut of a
binary problem (Chambolle and Darbon 2009, doi:10.1007/s11263-009-0238-9). Each round halves the
interval of every pixel. Edges between different intervals are saturated and are removed, so one cut
serves all intervals, and it starts from the flow of the previous round.
"""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.model.grid import list_directions
from fieldwise.sparse.search.flow_network import create_grid_network
from fieldwise.sparse.search.max_flow import MaxFlow

MAX_BITS = 24
"""The bits of the largest level, so that excesses fit in int32."""


def minimize_total_variation(levels: Array, valid: Array, weight: int) -> Array:
    """Minimize ``sum(valid * (y - levels) ** 2) + weight * sum(abs(y[i] - y[j]))`` over integers.

    ``levels`` is a non-negative int32 array, and the second sum is over neighbors along the axes.
    Where invalid pixels allow several minima, the result is midway between the two extreme ones.
    """
    lowest = _compute_lowest_minimum(levels, valid, weight)
    if valid.all():
        return lowest
    # The minima of a convex energy are closed under averaging, even with rounding down.
    max_level = levels.max()
    return (lowest + max_level - _compute_lowest_minimum(max_level - levels, valid, weight)) >> 1


def _compute_lowest_minimum(levels: Array, valid: Array, weight: int) -> Array:
    shape, n_bits = levels.shape, int(levels.max()).bit_length()
    flow = MaxFlow(*create_grid_network((shape, 1), np.int32))
    network, steps = flow.network, list_directions(len(shape), 1)
    excess = network.excess[network.padding :][: levels.size].reshape(shape)
    # Viewed as int64, each entry holds both capacities of an edge.
    capacity_pairs = [
        network.capacities[base:].view(np.int64)[: levels.size].reshape(shape)[step.first]
        for (_, _, base), step in zip(network.edge_ranges, steps, strict=True)
    ]
    for pairs in capacity_pairs:
        pairs[...] = weight << 32 | weight
    # Level t in place of t - 1 saves 2 * (level - t) + 1. The first t is 2 ** (n_bits - 1).
    np.copyto(excess, 2 * levels + (1 - (1 << n_bits)), where=valid)
    result = np.zeros(shape, np.int32)
    for bit in reversed(range(n_bits)):
        flow.solve()
        is_upper = (flow.levels > 0).reshape(shape)
        increment = is_upper * np.int32(1 << bit)
        result += increment
        excess += ((1 << bit) - 2 * increment) * valid
        for pairs, step in zip(capacity_pairs, steps, strict=True):
            pairs *= is_upper[step.first] == is_upper[step.second]
    return result
