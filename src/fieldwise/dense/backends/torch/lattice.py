"""The parts of a permutohedral lattice that the torch and Triton back ends share."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from fieldwise.core.errors import TooLargeError
from fieldwise.dense.backends.base import FeatureGradient
from fieldwise.dense.backends.torch.features import DeviceFeatures
from fieldwise.dense.backends.torch.filters import DeviceFilter
from fieldwise.dense.backends.torch.simplices import compute_simplex_vjp
from fieldwise.dense.model.permutohedral import NORMALIZATIONS, get_unnormalized_scale


class DeviceLattice(DeviceFilter):
    """The lattice of a batch of images, which share no vertex.

    A table has a row for each vertex, after a row of zeros that stands for a missing vertex. The
    attributes list points in the subclass's storage order. Each pair holds the value for slicing,
    then the value for splatting; the transposed filter swaps them.
    """

    corners: Tensor
    """Shape (points, corners): the table row of each corner of each point's simplex."""
    weights: Tensor
    """Shape (points, corners): the barycentric weights."""
    axes: Tensor
    """Shape (corners, points), as in ``Simplices``."""
    neighbors: Tensor
    """Shape (axes, rows, 2 or 3): first the row one step back, last the row one step forward."""
    masses: Tensor
    """Shape (rows, 1): the blurred splat of ones."""
    degree: Tensor
    """Shape (points, 1): the row sums of the filter before normalization."""
    factors: list[Tensor]
    """A pair, each of shape (points, 1): the normalization of each point."""
    stencils: list[Tensor]
    """A pair: ``weights`` times each of the ``factors``."""

    def __init__(self, features: DeviceFeatures, normalization: str) -> None:
        self.n_corners = features.dimensions + 1
        self.powers = NORMALIZATIONS[normalization]
        scale = 1.0 if any(self.powers) else get_unnormalized_scale(self.n_corners)
        self._gains, self.max_gain = scale * features.gains, float(features.gains.max())

    @abstractmethod
    def splat_unnormalized(self, rows: Tensor) -> Tensor:
        """Splat ``rows``, which are in storage order, with the barycentric ``weights``."""

    @abstractmethod
    def add_corner_products(self, total: Tensor, rows: Tensor, table: Tensor) -> None:
        """Add the dot product of ``rows[i]`` and ``table[corners[i, c]]`` to ``total[i, c]``."""

    def to_point_order(self, values: Tensor) -> Tensor:
        """Reorder the last axis of ``values`` from storage order to the domain's order."""
        return values

    def to_storage_order(self, values: Tensor) -> Tensor:
        """Reorder the vector ``values`` from the domain's order to storage order."""
        return values

    def create_feature_gradient(self, affinity: Callable[[Tensor], Tensor]) -> FeatureGradient:
        return _LatticeGradient(self)

    @cached_property
    def norm(self) -> float:  # type: ignore[override]
        return float(self._gains.max()) * (1.0 if any(self.powers) else float(self.masses.max()))

    @cached_property
    def diagonal(self) -> Tensor:
        """K[i, i]: the sum over the blur's paths between the corners of each point's simplex."""
        n_corners, (slicing, splatting) = self.n_corners, self.stencils
        crossed, received = torch.zeros_like(self.corners), torch.zeros_like(slicing)
        axis_bits = 1 << self.axes.T.int()
        for n_steps in range(n_corners + 1):
            path_weight = self._has_path(crossed, 0) * 0.5**n_steps
            if n_steps < n_corners:
                path_weight += self._has_path(~crossed, -1) * 0.5 ** (n_corners - n_steps)
            received.addcmul_(path_weight, slicing.roll(-n_steps, 1))
            crossed |= axis_bits.roll(-n_steps, 1)
        return self.to_point_order((received * splatting).sum(1))

    def _has_path(self, axis_bits: Tensor, direction: int) -> Tensor:
        """Return whether each corner has vertices all along the axes set in ``axis_bits``."""
        rows = self.corners
        for axis, neighbors in enumerate(self.neighbors):
            rows = torch.where(axis_bits & (1 << axis) != 0, neighbors[:, direction][rows], rows)
        return rows != 0


def check_corner_count(count: int) -> None:
    """Raise ``TooLargeError`` if int32 cannot index ``count`` corners."""
    if count >= 2**31:
        raise TooLargeError(
            f"the lattice has {count:,} corners; the limit is 2³¹. Use a smaller batch, or tiles."
        )


class _LatticeGradient:
    """Differentiates the barycentric weights, and treats the vertices as constant."""

    def __init__(self, lattice: DeviceLattice) -> None:
        self._lattice = lattice
        self._grad_stencils = [torch.zeros_like(stencil) for stencil in lattice.stencils]

    def add(self, grad_logits: Tensor, q: Tensor, messages: Tensor, grad_messages: Tensor) -> None:
        grad_slicing, grad_splatting = self._grad_stencils
        self._lattice.add_corner_products(grad_slicing, grad_logits, messages)
        self._lattice.add_corner_products(grad_splatting, q, grad_messages)

    def finish(self, grad_diagonal: Tensor | None) -> Tensor:
        lattice = self._lattice
        via_slice, via_splat = map(torch.mul, self._grad_stencils, lattice.factors, strict=True)
        grad_weights, (after, before) = via_slice + via_splat, lattice.powers
        if after or before:
            grad_log_degree = -((after * via_slice + before * via_splat) * lattice.weights).sum(1)
            if grad_diagonal is not None:
                grad_log_degree -= lattice.to_storage_order(grad_diagonal * lattice.diagonal)
            grad_degree = grad_log_degree[:, None] / lattice.degree
            grad_table = lattice.blur(lattice.splat_unnormalized(grad_degree), transpose=True)
            grad_weights += grad_degree * lattice.masses[:, 0][lattice.corners]
            grad_weights += grad_table[:, 0][lattice.corners]
        return lattice.to_point_order(compute_simplex_vjp(grad_weights.T, lattice.axes))
