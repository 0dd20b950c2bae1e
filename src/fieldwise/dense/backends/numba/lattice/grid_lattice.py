"""The lattice of pixel positions in an image, stored as a dense array without a hash table.

Positions touch nearly every vertex in their bounding box. So the dense key of a vertex is its row,
neighbors lie at constant row offsets, and the blur streams through memory. The filter equals
``Lattice`` up to rounding.

Each strip has a segment of the table: the range of keys that it touches, plus a halo as wide as
the blur. Once the overlaps of the segments hold complete sums, each is blurred independently.
"""

import numpy as np

from fieldwise.core.arena import allocate_zeros
from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.vector import (
    fma,
    full,
    gather,
    lane_indices,
    load,
    local_array,
    maximum,
    minimum,
    put,
    reduce_max,
    reduce_min,
    store,
    tail,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, get_vector_lanes, split_into_strips
from fieldwise.dense.backends.numba.features import FeatureKernelArguments, build_kernel_arguments
from fieldwise.dense.backends.numba.lattice.blur import ChainBlur
from fieldwise.dense.backends.numba.lattice.keys import compute_dense_keys, wrap_keys
from fieldwise.dense.backends.numba.lattice.lattice import BaseLattice, create_stencil
from fieldwise.dense.backends.numba.lattice.simplex import (
    Simplices,
    allocate_simplices,
    locate_block,
)
from fieldwise.dense.backends.numba.splat_slice import Stencil, add_corner_values
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.permutohedral import compute_elevation_scales

_N_CORNERS = 3
_MIN_LANES = 8
# Each blur pass rounds its range down to whole vectors, and so loses up to 7 rows of the halo.
_HALO_SLACK = 2 * _MIN_LANES
# Sparser points, from a mask or a tiny sigma, would leave most rows of a dense table unused.
_MAX_ROWS_PER_POINT = 1.5
_MIN_MASK_FRACTION = 0.5
# A vertex of weight 0 takes part in the blur, so its mass is kept positive to mark it.
_MIN_WEIGHT = 1e-30
_MIN_VALUES_PER_THREAD = 2**17


def fits_grid_lattice(features: Features) -> bool:
    """Return whether ``features`` are 2-D positions that fill most of their bounding box."""
    is_position = len(features.grid) == 2 and not features.values.size
    if not (is_position and features.transform is None and features.precision is np.float32):
        return False
    extent, n_points = compute_dense_keys(features.bounds).extent, features.n_points
    is_dense = n_points >= _MIN_MASK_FRACTION * features.grid[0] * features.grid[1]
    return is_dense and extent <= min(_MAX_ROWS_PER_POINT * n_points, 2**30)


class GridLattice(BaseLattice):
    """The lattice of features for which ``fits_grid_lattice`` is true. It has no diagonal."""

    def __init__(self, features: Features, normalization: str, threads: int) -> None:
        self.n_points = features.n_points
        strips, keys = split_into_strips(self.n_points), compute_dense_keys(features.bounds)
        simplices = allocate_simplices(self.n_points, _N_CORNERS, keep_axes=False)
        arguments = build_kernel_arguments(features)
        scales = compute_elevation_scales(_N_CORNERS - 1, np.dtype(np.float32))
        inputs = arguments, scales, wrap_keys(keys.steps), keys.minimum, simplices
        key_ranges = parallel_map(lambda strip: _locate_keys(*inputs, *strip), strips, threads)
        self._steps = np.array(keys.steps, np.int64)
        row_offsets = self._create_segments(*np.transpose(key_ranges))

        stencil = create_stencil(simplices, arguments.order)
        masses = allocate_zeros((self._segments[-1][1], 1), np.float32)
        parallel_map(
            lambda index: _splat_masses(stencil, masses, row_offsets[index], *strips[index]),
            range(len(strips)),
            threads,
        )
        stencil.row_starts[[stop for _, stop in strips]] = [stop for _, stop in self._segments]
        self._chain_blur.apply(masses, 1, transpose=False)
        # A pass reads the flags of its shifted rows, which extend past the table by one step.
        padding = -keys.steps[-1]
        self._presence = allocate_zeros((len(masses) + 2 * padding,), np.float32)
        np.sign(masses[:, 0], out=self._presence[padding:-padding])
        self._blur_segments(masses, threads, transpose=False)
        for (first, stop), (low, high), offset in zip(
            self._segments, key_ranges, row_offsets, strict=True
        ):
            # The blur leaves no meaningful values outside the strip's own keys.
            masses[first : low + offset] = masses[high + offset + 1 : stop] = 0
        self._normalize(stencil, masses, [0] * len(strips), normalization, threads)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._presence.nbytes

    def blur(self, table: Array, threads: int, transpose: bool = False) -> None:
        # A blur without axes only completes the sums in the overlaps.
        self._chain_blur.apply(table, 1, transpose)
        self._blur_segments(table, threads, transpose)

    def _create_segments(self, min_keys: Array, max_keys: Array) -> list[int]:
        """Lay out the segments, given each strip's key range. Return each one's row minus key."""
        halo = int(np.abs(self._steps).sum()) + _HALO_SLACK
        lows = np.minimum.accumulate(min_keys[::-1])[::-1] - halo
        highs = np.maximum.accumulate(max_keys) + 1 + halo
        stops = np.cumsum(highs - lows)
        row_offsets = stops - highs
        self._segments = list(zip((lows + row_offsets).tolist(), stops.tolist(), strict=True))
        copies = [np.empty((0, 2), np.int64)]
        for index in range(1, len(lows)):
            keys = np.arange(lows[index], highs[index - 1])
            first_segments = highs.searchsorted(keys, side="right")
            copies.append(
                np.stack([keys + row_offsets[index], keys + row_offsets[first_segments]], 1)
            )
        no_chains = np.empty((0, 0), np.uint32), np.empty(0, np.int64)
        self._chain_blur = ChainBlur(*no_chains, np.concatenate(copies).astype(np.uint32))
        return row_offsets.tolist()

    def _blur_segments(self, table: Array, threads: int, transpose: bool) -> None:
        row_lanes = get_vector_lanes(table.shape[1])
        arguments = table, self._presence, self._steps, transpose
        lane_counts = row_lanes, static(max(row_lanes, _MIN_LANES))
        parallel_map(
            lambda segment: _blur_segment(*arguments, *segment, *lane_counts),
            self._segments,
            min(threads, table.size // _MIN_VALUES_PER_THREAD),
        )


@kernel
def _locate_keys(
    arguments: FeatureKernelArguments,
    scales: Array,
    steps: Array,
    origin: int,
    out: Simplices,
    first: int,
    stop: int,
) -> tuple[int, int]:
    """Fill a strip of ``out``, with keys minus ``origin`` as corners. Return their range."""
    keys = local_array(_N_CORNERS, BLOCK_SIZE, steps)
    lowest, highest = full(BLOCK_SIZE, -1, steps), full(BLOCK_SIZE, 0, steps)
    for block in range(first, stop):
        locate_block(arguments, scales, steps, block, out, keys, _N_CORNERS, 1)
        for corner in range(_N_CORNERS):
            key = load(keys, corner * BLOCK_SIZE, BLOCK_SIZE) - origin
            store(out.corners, (block * _N_CORNERS + corner) * BLOCK_SIZE, key)
            lowest, highest = minimum(lowest, key), maximum(highest, key)
    return reduce_min(lowest), reduce_max(highest)


@kernel
def _splat_masses(stencil: Stencil, masses: Array, row_offset: int, first: int, stop: int) -> None:
    """Turn a strip's keys into rows, fill ``row_starts``, and sum the weights of each vertex."""
    weights = local_array(_N_CORNERS, BLOCK_SIZE, masses)
    highest = full(BLOCK_SIZE, 0, stencil.corners)
    for block in range(first, stop):
        for corner in range(_N_CORNERS):
            offset = (block * _N_CORNERS + corner) * BLOCK_SIZE
            rows = load(stencil.corners, offset, BLOCK_SIZE) + row_offset
            store(stencil.corners, offset, rows)
            highest = maximum(highest, rows)
            weight = maximum(load(stencil.weights, offset, BLOCK_SIZE), _MIN_WEIGHT)
            store(weights, corner * BLOCK_SIZE, weight)
        put(stencil.row_starts, block + 1, reduce_max(highest) + 1)
        add_corner_values(stencil.corners[block], weights, masses, _N_CORNERS)


@kernel
def _blur_segment(
    table: Array,
    presence: Array,
    steps: Array,
    transpose: bool,
    first: int,
    stop: int,
    row_lanes: int,
    lanes: int,
) -> None:
    """Apply (½, 1, ½) along each axis to the rows from ``first`` to ``stop``, in place.

    A pass stores each result over the neighbor that no later row needs, which shifts the data by
    one step. The steps sum to zero, so the last pass restores the positions. A vector of ``lanes``
    holds ``row_lanes`` values from each of one or more rows.
    """
    width, rows_per_vector = table.shape[1], lanes // row_lanes
    presence_offset = -steps[-1]
    for index in range(_N_CORNERS):
        step = steps[_N_CORNERS - 1 - index if transpose else index]
        presence_offset += step
        row = first if step > 0 else stop - rows_per_vector
        for _ in range((stop - first - 2 * abs(step)) // rows_per_vector):
            is_present = _load_presence(presence, row + presence_offset, row_lanes, lanes)
            for offset in range(row * width, (row + 1) * width, lanes):
                ends = load(table, offset, lanes) + load(table, offset + 2 * step * width, lanes)
                middle = load(table, offset + step * width, lanes)
                store(table, offset, fma(ends, 0.5, middle) * is_present)
            row += rows_per_vector if step > 0 else -rows_per_vector


@inline
def _load_presence(presence: Array, row: int, row_lanes: int, lanes: int) -> Array:
    """Return 1 in the lanes of the rows whose vertex exists, and 0 in the others."""
    return gather(tail(presence, row), lane_indices(lanes) // row_lanes)
