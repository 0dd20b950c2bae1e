"""The Numba back end: the implementation of ``Backend`` for the CPU."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array
from fieldwise.dense.backends.base import Backend, Stepper, Tape, Terms
from fieldwise.dense.backends.filter_cache import FilterCache
from fieldwise.dense.backends.numba.binary_stepper import BinaryStepper
from fieldwise.dense.backends.numba.blocks import allocate_point_rows, get_row_width
from fieldwise.dense.backends.numba.calibration import calibrate, compute_calibration_gradients
from fieldwise.dense.backends.numba.features import compute_planes
from fieldwise.dense.backends.numba.filters import ExactFilter, Filter
from fieldwise.dense.backends.numba.lattice.grid_lattice import GridLattice, fits_grid_lattice
from fieldwise.dense.backends.numba.lattice.lattice import Lattice
from fieldwise.dense.backends.numba.merged_labels import NumbaMergedLabels
from fieldwise.dense.backends.numba.operations import NumbaOperations
from fieldwise.dense.backends.numba.scores import compute_unary_logits
from fieldwise.dense.backends.numba.stepper import NumbaStepper
from fieldwise.dense.model.domain import Domain, TileContext
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.limits import require_inference_memory

# Kernels compile once for each width, so the choice is limited.
_MERGED_WIDTHS = (8, 16, 24, 32, 48, 64, 128)

position_lattices = FilterCache(max_count=8, max_bytes=2**26)
"""Lattices that depend only on the shape of an image, kept for the next image of that shape."""


class NumbaBackend(Backend):
    """Runs dense inference on ``threads`` threads. Its rows are the point rows of ``blocks``."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.operations = NumbaOperations(threads)

    def require_memory(
        self, grid: tuple[int, ...], n_labels: int, n_terms: int, copies: int
    ) -> None:
        require_inference_memory(grid, n_labels, n_terms, copies)

    def as_array(self, values: Any, name: str) -> Array:
        return as_real_array(values, name)

    def create_domain(
        self,
        grid: tuple[int, ...],
        image: Any,
        spacing: ArrayLike | None,
        mask: ArrayLike | None,
        intensity_range: float | None,
        tile: TileContext | None,
        *,
        stacked: bool = False,
    ) -> Domain:
        return Domain(grid, image, spacing, mask, intensity_range, tile)

    def compute_features(self, features: Features, dtype: type) -> Array:
        return compute_planes(features, dtype)

    def allocate_rows(self, n_points: int, n_labels: int, dtype: type) -> Array:
        return allocate_point_rows(n_points, n_labels, np.dtype(dtype))

    def take_rows(self, table: Array, indices: Array) -> Array:
        rows = allocate_point_rows(len(indices), table.shape[1], table.dtype)
        table.take(indices, axis=0, out=rows[: len(indices)], mode="clip")
        return rows

    def compute_unary_logits(
        self, scores: Array, name: str, domain: Domain, **options: Any
    ) -> Array:
        return compute_unary_logits(scores, name, domain, self.threads, **options)

    def regress_logits(self, features: Array, weights: Array, dtype: type) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            # Not BLAS, whose sums depend on its number of threads.
            return np.einsum(
                "...f,lf->...l", features.astype(dtype, copy=False), np.array(weights, dtype)
            )

    def calibrate(self, rows: Array, scale: ArrayLike, bias: ArrayLike) -> Array:
        calibrate(rows, scale, bias, self.threads)
        return rows

    def compute_calibration_gradients(
        self, rows: Array, gradient: Array, scale: ArrayLike, bias: ArrayLike
    ) -> tuple[Array, Array]:
        return compute_calibration_gradients(rows, gradient, scale, bias, self.threads)

    def create_filter(
        self, kind: str, features: Features, normalization: str, keep_simplex_axes: bool
    ) -> Filter:
        if kind == "exact":
            return ExactFilter(features, normalization)

        def create_lattice() -> Filter:
            if not keep_simplex_axes and fits_grid_lattice(features):
                return GridLattice(features, normalization, self.threads)
            return Lattice(features, normalization, self.threads, keep_simplex_axes)

        if features.values.size or features.pixels is not None:
            return create_lattice()
        transform = None if features.transform is None else features.transform.tobytes()
        geometry = features.grid, features.origin.tobytes(), features.sigmas.tobytes(), transform
        key = geometry, normalization, keep_simplex_axes
        return position_lattices.get_or_create(key, create_lattice)

    def create_stepper(
        self,
        logits: Array,
        n_points: int,
        terms: Terms,
        update: str,
        damping: float,
        store_every_iteration: bool,
    ) -> Stepper:
        return NumbaStepper(
            logits,
            n_points,
            terms,
            self.threads,
            update=update,
            damping=damping,
            store_every_iteration=store_every_iteration,
        )

    def create_fast_stepper(
        self, logits: Array, n_points: int, terms: Terms, out: Array
    ) -> Stepper:
        if logits.shape[1] == 2 and terms:
            return BinaryStepper(logits, n_points, terms, self.threads, out)
        return NumbaStepper(logits, n_points, terms, self.threads, out=out)

    def list_merged_widths(self, n_points: int, n_labels: int, terms: Terms) -> list[int]:
        full_width, n_rows = get_row_width(n_labels), sum(lattice.n_rows for lattice, _ in terms)

        def is_worthwhile(width: int) -> bool:
            # A modest reduction pays only if the smaller tables outweigh the merged rows.
            saved_values = 2 * n_rows * (full_width - width)
            return 3 * width <= full_width or saved_values >= n_points * (width + 3)

        widths = [width for width in _MERGED_WIDTHS if width + 8 <= full_width]
        return list(filter(is_worthwhile, widths))

    def merge_labels(self, logits: Array, n_points: int, kept: Array) -> NumbaMergedLabels:
        return NumbaMergedLabels(logits, n_points, kept, self.threads)

    def create_tape(
        self, logits: Array, n_points: int, terms: Terms, update: str, n_iter: int
    ) -> Tape:
        # Imported here, so that plain inference does not wait for it.
        from fieldwise.dense.backends.numba.tape import NumbaTape

        return NumbaTape(logits, n_points, terms, update, n_iter, self.threads)
