"""The base class of Gaussian filters on the CPU, and the exact filter."""

from abc import ABC, abstractmethod

import numpy as np

from fieldwise.core.arena import allocate_buffer
from fieldwise.core.checks import Array
from fieldwise.core.jit import static
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    MAX_NARROW_WIDTH,
    allocate_point_rows,
    count_blocks,
    get_row_width,
    split_into_strips,
)
from fieldwise.dense.backends.numba.features import compute_planes
from fieldwise.dense.backends.numba.row_math import multiply_rows
from fieldwise.dense.backends.numba.splat_slice import Stencil, slice_strip, splat_strip
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.limits import check_exact_size
from fieldwise.dense.model.permutohedral import NORMALIZATIONS


class Filter(ABC):
    """A kernel matrix K in three steps: splat points onto vertices, blur, and slice them back."""

    n_points: int
    splatting: Stencil
    slicing: Stencil
    powers: tuple[float, float]
    """The powers of each point's degree by which slicing and splatting divide."""
    norm: float
    """An upper bound on the spectral norm of K, if K is symmetric."""
    diagonal: Array
    """K[i, i], padded to whole blocks. A lattice has it only with ``keep_simplex_axes``."""

    @abstractmethod
    def blur(self, table: Array, threads: int, transpose: bool = False) -> None:
        """Blur a vertex table in place."""

    @property
    def dtype(self) -> np.dtype:
        return self.slicing.weights.dtype

    @property
    def n_rows(self) -> int:
        """The number of rows in a vertex table."""
        return int(self.slicing.row_starts[-1])

    def allocate_table(self, width: int) -> Array:
        return allocate_buffer((self.n_rows, width), self.dtype)

    def apply(self, values: Array, threads: int, transpose: bool = False) -> Array:
        """Return K, or its transpose, times ``values`` of shape (n_points, n_channels)."""
        # Channels are independent, and filtering them in groups bounds the size of the table.
        groups = [
            self._apply_to_group(values[:, start : start + MAX_NARROW_WIDTH], threads, transpose)
            for start in range(0, values.shape[1], MAX_NARROW_WIDTH)
        ]
        return np.hstack(groups) if len(groups) > 1 else groups[0]

    def _apply_to_group(self, values: Array, threads: int, transpose: bool) -> Array:
        splatting, slicing = (self.splatting, self.slicing)[:: -1 if transpose else 1]
        strips, width = split_into_strips(self.n_points), static(get_row_width(values.shape[1]))
        table = self.allocate_table(width)
        rows = allocate_point_rows(self.n_points, values.shape[1], self.dtype)
        rows[: self.n_points] = values
        parallel_map(
            lambda strip: splat_strip(splatting, rows, table, *strip, width), strips, threads
        )
        self.blur(table, threads, transpose)
        parallel_map(
            lambda strip: slice_strip(slicing, table, rows, *strip, width), strips, threads
        )
        return rows[: self.n_points]


class ExactFilter(Filter):
    """K as a dense float64 matrix: each point is its own vertex, and the blur is a product."""

    def __init__(self, features: Features, normalization: str) -> None:
        from scipy.spatial.distance import cdist

        self.n_points = features.n_points
        check_exact_size(self.n_points, n_matrices=1)
        self.points = compute_planes(features).T
        self.matrix = cdist(self.points, self.points, "sqeuclidean")
        self.matrix *= -0.5
        np.exp(self.matrix, out=self.matrix)

        degree = self.matrix.sum(axis=1)
        self.powers = NORMALIZATIONS[normalization]
        self.slicing, self.splatting = (
            _create_identity_stencil(degree**-power) for power in self.powers
        )
        self.diagonal = (self.slicing.weights * self.splatting.weights).ravel()
        self.norm = 1.0 if any(self.powers) else float(degree.max())

    def blur(self, table: Array, threads: int, transpose: bool = False) -> None:
        multiply_rows(self.matrix, table[: self.n_points].copy(), table, threads)


def _create_identity_stencil(weights: Array) -> Stencil:
    """Return the stencil in which point i has the one vertex i, with weight ``weights[i]``."""
    n_blocks = count_blocks(len(weights))
    shape, n_rows = (n_blocks, 1, BLOCK_SIZE), n_blocks * BLOCK_SIZE
    return Stencil(
        corners=np.arange(n_rows, dtype=np.uint32).reshape(shape),
        weights=np.pad(weights, (0, n_rows - len(weights))).reshape(shape),
        row_starts=np.arange(n_blocks + 1, dtype=np.int64) * BLOCK_SIZE,
        order=np.arange(n_blocks, dtype=np.int64),
        corner_tuple=(0,),
    )
