"""The permutohedral lattice of arbitrary features, and the normalization of any lattice."""

import itertools
import math
from functools import cached_property

import numpy as np

from fieldwise.core.arena import allocate_buffer
from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.core.jit.vector import full, load, sqrt, store, where
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, split_into_strips
from fieldwise.dense.backends.numba.features import build_kernel_arguments
from fieldwise.dense.backends.numba.filters import Filter
from fieldwise.dense.backends.numba.lattice.blur import ChainBlur
from fieldwise.dense.backends.numba.lattice.chains import link_vertices
from fieldwise.dense.backends.numba.lattice.diagonal import compute_diagonal
from fieldwise.dense.backends.numba.lattice.keys import select_axis_steps
from fieldwise.dense.backends.numba.lattice.locate import locate_strip
from fieldwise.dense.backends.numba.lattice.simplex import Simplices, allocate_simplices
from fieldwise.dense.backends.numba.splat_slice import Stencil, prefetch_stencil, slice_scalars
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.permutohedral import NORMALIZATIONS, get_unnormalized_scale


class BaseLattice(Filter):
    """A float32 approximation of a Gaussian kernel.

    Each strip of points splats onto table rows of its own, so no two threads share a sum.
    """

    _chain_blur: ChainBlur

    @property
    def nbytes(self) -> int:
        arrays = [*self.slicing[:2], self.splatting.weights, *self._chain_blur]
        return sum({id(array): array.nbytes for array in arrays}.values())

    def _normalize(
        self,
        stencil: Stencil,
        masses: Array,
        row_offsets: list[int],
        normalization: str,
        threads: int,
    ) -> None:
        """Set the stencils from barycentric weights and the blurred ``masses`` of the vertices.

        Each strip's entry of ``row_offsets`` is first added to its corners.
        """
        self.powers = slice_power, splat_power = NORMALIZATIONS[normalization]
        scale = get_unnormalized_scale(len(stencil.corner_tuple))
        self.norm = 1.0 if any(self.powers) else scale * float(masses.max())
        weights = stencil.weights
        if slice_power != splat_power:
            weights = allocate_buffer(weights.shape, np.float32)
        arguments = stencil, masses, float(max(self.powers)), math.sqrt(scale), weights
        parallel_map(
            lambda task: _normalize_weights(*arguments, task[0], *task[1]),
            zip(row_offsets, split_into_strips(self.n_points), strict=True),
            threads,
        )
        self.slicing = stencil._replace(weights=weights) if slice_power else stencil
        self.splatting = stencil._replace(weights=weights) if splat_power else stencil


def create_stencil(simplices: Simplices, order: Array) -> Stencil:
    """Return a stencil over the arrays of ``simplices``, whose ``row_starts`` are still zero."""
    n_blocks, n_corners, _ = simplices.corners.shape
    row_starts = np.zeros(n_blocks + 1, np.int64)
    return Stencil(simplices.corners, simplices.weights, row_starts, order, (0,) * n_corners)


class Lattice(BaseLattice):
    """A lattice whose vertices are found by hashing, and stored in order of first use.

    With ``keep_simplex_axes`` it has a ``diagonal``, and the ``axes`` and blurred ``masses`` that
    feature gradients need.
    """

    def __init__(
        self, features: Features, normalization: str, threads: int, keep_simplex_axes: bool = False
    ) -> None:
        self.n_points, self._threads = features.n_points, threads
        strips, n_corners = split_into_strips(self.n_points), features.dimensions + 1
        simplices = allocate_simplices(self.n_points, n_corners, keep_axes=keep_simplex_axes)
        arguments, steps = build_kernel_arguments(features), select_axis_steps(features)
        stencil = create_stencil(simplices, arguments.order)
        vertices = parallel_map(
            lambda strip: locate_strip(arguments, steps, simplices, stencil.row_starts, strip),
            strips,
            threads,
        )
        *row_offsets, n_vertices = 0, *itertools.accumulate(len(keys) for keys, _ in vertices)
        for offset, (first, stop) in zip(row_offsets, strips, strict=True):
            stencil.row_starts[first + 1 : stop + 1] += offset
        masses = np.empty((n_vertices + 1, 1), np.float32)
        masses[0] = 0
        np.concatenate([strip.masses for strip in vertices], out=masses[1:, 0])
        strip_keys = [strip.keys for strip in vertices]
        del vertices
        self._chain_blur = link_vertices(strip_keys, steps, threads)
        self.blur(masses, threads)
        self._normalize(stencil, masses, row_offsets, normalization, threads)
        self.axes, self.masses = simplices.axes, masses if keep_simplex_axes else np.empty(0)

    @cached_property
    def diagonal(self) -> Array:  # type: ignore[override]
        stencils, strips = (self.slicing, self.splatting), split_into_strips(self.n_points)
        return compute_diagonal(*stencils, self.axes, self._chain_blur, strips, self._threads)

    @property
    def nbytes(self) -> int:
        # The diagonal, which may be computed later, is at most twice the size of the axes.
        return super().nbytes + self.masses.nbytes + 3 * self.axes.nbytes

    def blur(self, table: Array, threads: int, transpose: bool = False) -> None:
        self._chain_blur.apply(table, threads, transpose)


@kernel
def _normalize_weights(
    stencil: Stencil,
    masses: Array,
    power: float,
    scale: float,
    out: Array,
    row_offset: int,
    first: int,
    stop: int,
) -> None:
    """Add ``row_offset`` to the corners, and write the normalized weights to ``out``.

    They are divided by each point's degree to the ``power`` ½ or 1, or for 0 multiplied by
    ``scale``.
    """
    block_size = len(stencil.corner_tuple) * BLOCK_SIZE
    for block in range(first, stop):
        prefetch_stencil(stencil, block)
        start = block * block_size
        for offset in range(start, start + block_size, BLOCK_SIZE):
            store(stencil.corners, offset, load(stencil.corners, offset, BLOCK_SIZE) + row_offset)
        factor = full(BLOCK_SIZE, scale, out)
        if power:
            degree = slice_scalars(stencil, masses, block)
            factor = where(degree > 0, 1 / (degree if power == 1 else sqrt(degree)), 0)
        for offset in range(start, start + block_size, BLOCK_SIZE):
            store(out, offset, load(stencil.weights, offset, BLOCK_SIZE) * factor)
