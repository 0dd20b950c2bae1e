"""The permutohedral lattice in Triton kernels, with its vertices in a hash table."""

from functools import cached_property

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like
from fieldwise.dense.backends.torch.features import DeviceFeatures
from fieldwise.dense.backends.torch.lattice import DeviceLattice
from fieldwise.dense.backends.triton import splat_slice
from fieldwise.dense.backends.triton.hash_table import index_vertices
from fieldwise.dense.backends.triton.layout import TILE, get_row_layout, pad_rows
from fieldwise.dense.backends.triton.normalization import (
    Weights,
    compute_incidence,
    get_masses,
    normalize_weights,
)
from fieldwise.dense.backends.triton.simplices import locate_simplices
from fieldwise.dense.backends.triton.splat_slice import Slice, Splat
from fieldwise.dense.backends.triton.tables import blur_table
from fieldwise.dense.model.permutohedral import compute_key_steps

MIN_BOUND = 1e-20
"""Values are divided by their largest magnitude before a splat, but by no less than this."""


def find_key_steps(features: DeviceFeatures) -> Array | None:
    """Return the steps of exact one-word keys, or None if ``features`` need a ``SortedLattice``."""
    if features.precision != np.float32:
        return None
    # Numbering the images 1, 3, 5, ... makes every key odd, so that 0 can mark an empty slot.
    steps = compute_key_steps(features.bounds, 2 * features.n_images)
    return steps[:, 0].view(np.int64) if steps.shape[1] == 1 else None


class HashedLattice(DeviceLattice):
    """Stores points in the order of tiles and lanes. Its tables have padded rows."""

    def __init__(
        self, features: DeviceFeatures, normalization: str, key_steps: Array, keep_axes: bool
    ) -> None:
        super().__init__(features, normalization)
        simplices, steps = locate_simplices(features, key_steps, keep_axes)
        vertices = index_vertices(simplices.entry_keys, steps)
        self._incidence = compute_incidence(simplices, vertices)
        # The keys are no longer needed. Replacing them by any small tensor frees their memory.
        self._simplices = simplices._replace(entry_keys=steps)
        self.lane_points, self.neighbors = simplices.points, vertices.neighbors
        self._row_keys, self._n_points = vertices.row_keys, features.n_points
        self.n_tiles = len(self.lane_points) // TILE.value
        # A gain is applied half in the splat and half in the slice. ``powers`` are the exponents
        # of the degree that the normalization applies on each of those two sides.
        gains = None if (self._gains == 1).all() else convert_like(self._gains**0.5, self.weights)
        by_power = {
            power: normalize_weights(simplices, self._incidence, power, gains)
            for power in set(self.powers)
        }
        self._normalized = [by_power[power] for power in self.powers]
        self.degree = self._normalized[0].degree
        self.factors = [weights.factors for weights in self._normalized]

    @cached_property
    def corners(self) -> Tensor:  # type: ignore[override]
        return self._incidence.lane_rows.T

    @cached_property
    def weights(self) -> Tensor:  # type: ignore[override]
        return self._simplices.weights.T

    @cached_property
    def axes(self) -> Tensor | None:  # type: ignore[override]
        return self._simplices.axes

    @cached_property
    def masses(self) -> Tensor:  # type: ignore[override]
        return get_masses(self._incidence)

    @cached_property
    def stencils(self) -> list[Tensor]:  # type: ignore[override]
        return [weights.lane_weights.T for weights in self._normalized]

    @cached_property
    def row_order(self) -> Tensor:
        """The rows of the vertices by increasing key, which is the same order in every run."""
        return self._row_keys[1:].argsort() + 1

    @cached_property
    def _point_lanes(self) -> Tensor:
        points = self.lane_points
        lanes = torch.arange(len(points), dtype=torch.int32, device=points.device)
        # Padding lanes have the point -1, so they write to the spare last element.
        return points.new_empty(self._n_points + 1).index_put_((points,), lanes)[:-1]

    def to_point_order(self, values: Tensor) -> Tensor:
        return values.index_select(-1, self._point_lanes)

    def to_storage_order(self, values: Tensor) -> Tensor:
        return pad(values, (0, 1))[self.lane_points]

    def get_units(self, transpose: bool = False) -> Tensor:
        """Return the fixed-point unit of each row of the sums of ``create_splat``."""
        return self._normalized[not transpose].units

    def create_splat(self, width: int, transpose: bool = False) -> Splat:
        """Return the kernels' argument for a splat into a new table of ``width`` zero columns."""
        return self._create_splat(width, self._normalized[not transpose])

    def create_slice(self, table: Tensor, transpose: bool = False) -> Slice:
        """Return the kernels' argument for a slice of ``table``, whose rows are padded."""
        weights = self._normalized[transpose].lane_weights
        return Slice(self._incidence.lane_rows, weights, table, tl.constexpr(self.n_corners))

    def _create_splat(self, width: int, weights: Weights) -> Splat:
        points, rows = self._incidence.entry_points, self._incidence.entry_rows
        sums = rows.new_zeros(len(weights.units), width)
        return Splat(points, rows, weights.entry_weights, sums, tl.constexpr(self.n_corners))

    def _splat_columns(self, rows: Tensor, weights: Weights) -> Tensor:
        """Splat any finite ``rows``, with each column scaled to the fixed-point range."""
        bounds = rows.abs().amax(0).clamp_(min=MIN_BOUND)
        splat = self._create_splat(get_row_layout(rows.shape[1]).width.value, weights)
        splat_slice.splat_rows([splat], rows / bounds, bounds.new_ones(()), self.n_tiles)
        return (splat.sums[:, : rows.shape[1]] * weights.units[:, None]).mul_(bounds)

    def splat(self, rows: Tensor, transpose: bool = False) -> Tensor:
        return self._splat_columns(rows, self._normalized[not transpose])

    def splat_unnormalized(self, rows: Tensor) -> Tensor:
        weights = normalize_weights(self._simplices, self._incidence, 0, None)
        return self._splat_columns(rows.index_select(0, self._point_lanes), weights)

    def blur(self, table: Tensor, transpose: bool = False) -> Tensor:
        n_labels = table.shape[1]
        padded = pad(table, (0, get_row_layout(n_labels).width.value - n_labels)).contiguous()
        return blur_table(padded, self.neighbors, transpose=transpose)[:, :n_labels]

    def slice(self, table: Tensor, transpose: bool = False) -> Tensor:
        source = self.create_slice(pad_rows(table), transpose)
        return splat_slice.slice_table(source, self.lane_points, self._n_points, table.shape[1])

    def sum_products(self, left: Tensor, right: Tensor, full_matrix: bool) -> Tensor:
        return super().sum_products(left[self.row_order], right[self.row_order], full_matrix)

    def add_corner_products(self, total: Tensor, rows: Tensor, table: Tensor) -> None:
        # ``total`` has the layout of the weights, so the kernel receives it in their field.
        target = self.create_slice(pad_rows(table))._replace(weights=total)
        splat_slice.add_corner_products(target, self.lane_points, rows)
