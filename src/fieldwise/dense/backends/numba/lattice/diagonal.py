"""The lattice's own diagonal, K[i, i], in linear time.

A blur moves mass at most one step along each axis in turn, halving it at each step. Corner b of a
simplex is some steps back from an earlier corner a, along a set of axes; it is also one step
forward along each of the other axes. Mass takes either path if all the vertices on it exist.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit.vector import (
    Vector,
    astype,
    fma,
    full,
    gather,
    load,
    local_array,
    store,
    where,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE
from fieldwise.dense.backends.numba.lattice.blur import CONTINUATION_BIT, ROW_MASK, ChainBlur
from fieldwise.dense.backends.numba.splat_slice import Stencil

# One 64-bit word has a bit for each subset of this many axes.
_TABLED_AXES = 6
_MAX_CORNERS = 32


class Paths(NamedTuple):
    """The paths that leave each row in one direction. Row 0 is the missing vertex."""

    neighbors: Array
    """Shape (n_leading_axes, n_rows). Paths along the axes that have no bits are traversed."""
    path_bits: Array
    """For each row, a bit for each subset of the remaining axes: whether that path exists."""


def compute_diagonal(
    slicing: Stencil,
    splatting: Stencil,
    axes: Array,
    blur: ChainBlur,
    strips: tuple[tuple[int, int], ...],
    threads: int,
) -> Array:
    """Return K[i, i] for each point, padded to whole blocks."""
    forward, back = parallel_map(lambda direction: _find_paths(blur, direction), (1, -1), threads)
    diagonal = np.empty(len(axes) * BLOCK_SIZE, np.float32)
    parallel_map(
        lambda strip: _sum_paths(slicing, splatting, axes, forward, back, diagonal, *strip),
        strips,
        threads,
    )
    return diagonal


def _find_paths(blur: ChainBlur, direction: int) -> Paths:
    axis_chains = [chains[:length] for chains, length in zip(*blur[:2], strict=True)]
    n_walked, n_rows = max(len(axis_chains) - _TABLED_AXES, 0), blur.chains.shape[1]
    paths = Paths(np.zeros((n_walked, n_rows), np.uint32), np.ones(n_rows, np.uint64))
    paths.path_bits[0] = 0
    neighbors = np.empty(n_rows, np.uint32)
    for bit, chains in enumerate(reversed(axis_chains[n_walked:])):
        neighbors[:] = 0
        _list_neighbors(chains, direction > 0, neighbors)
        paths.path_bits[...] |= paths.path_bits[neighbors] << np.uint64(2**bit)
    for chains, neighbors in zip(axis_chains, paths.neighbors, strict=False):
        _list_neighbors(chains, direction > 0, neighbors)
    for table in paths:
        table[..., blur.copies[:, 0]] = table[..., blur.copies[:, 1]]
    return paths


@kernel
def _list_neighbors(chains: Array, forward: bool, neighbors: Array) -> None:
    for index in range(len(chains) - 1):
        if chains[index] & CONTINUATION_BIT:
            row, following = chains[index] & ROW_MASK, chains[index + 1] & ROW_MASK
            neighbors[row if forward else following] = following if forward else row


@inline
def _has_path(paths: Paths, start: Vector, bits: Vector, subset: Vector, n_axes: int) -> Vector:
    """Return whether the path along ``subset`` exists. Its highest bit stands for axis 0."""
    if n_axes > _TABLED_AXES:
        for axis in range(n_axes - _TABLED_AXES):
            taken = (subset >> (n_axes - 1 - axis)) & 1 != 0
            start = where(taken, gather(paths.neighbors[axis], start), start)
        bits = gather(paths.path_bits, start)
    return (bits >> (subset & (2**_TABLED_AXES - 1))) & 1 != 0


@kernel
def _sum_paths(
    slicing: Stencil,
    splatting: Stencil,
    axes: Array,
    forward: Paths,
    back: Paths,
    diagonal: Array,
    first: int,
    stop: int,
) -> None:
    n_corners = len(slicing.corner_tuple)
    all_axes = (1 << n_corners) - 1
    powers_of_half = local_array(1, _MAX_CORNERS, diagonal)
    for steps in range(n_corners + 1):
        powers_of_half[0, steps] = 0.5**steps
    for block in range(first, stop):
        result = full(BLOCK_SIZE, 0, diagonal)
        for source in range(n_corners):
            start = load(slicing.corners, (block, source, 0), BLOCK_SIZE)
            forward_bits, backward_bits = (
                gather(forward.path_bits, start),
                gather(back.path_bits, start),
            )
            # Each target is reached by going back along the axes passed so far, or forward along
            # the others. After a full round the source is its own target, by a third path.
            passed, received_weight = (
                full(BLOCK_SIZE, 0, forward_bits),
                full(BLOCK_SIZE, 0, diagonal),
            )
            for steps in range(n_corners + 1):
                target = (block, (source + steps) % n_corners, 0)
                has_backward_path = _has_path(back, start, backward_bits, passed, n_corners)
                path_weight = where(
                    has_backward_path, full(BLOCK_SIZE, powers_of_half[0, steps], diagonal), 0
                )
                if steps < n_corners:
                    has_forward_path = _has_path(
                        forward, start, forward_bits, passed ^ all_axes, n_corners
                    )
                    path_weight = where(
                        has_forward_path,
                        path_weight + powers_of_half[0, n_corners - steps],
                        path_weight,
                    )
                received_weight = fma(
                    path_weight, load(slicing.weights, target, BLOCK_SIZE), received_weight
                )
                axis = astype(load(axes, target, BLOCK_SIZE), passed)
                passed |= 1 << (n_corners - 1 - axis)
            result = fma(
                load(splatting.weights, (block, source, 0), BLOCK_SIZE), received_weight, result
            )
        store(diagonal, slicing.order[block] * BLOCK_SIZE, result)
