"""The lattice simplex that encloses each point. Tensors have shape (axes or corners, points).

The arithmetic is that of the Numba kernel, operation for operation, so that ties break identically.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldwise.core.tensors import convert_like
from fieldwise.dense.model.permutohedral import compute_elevation_scales


class Simplices(NamedTuple):
    base: Tensor
    """The coordinates of corner 0, in steps along each lattice axis."""
    axes: Tensor
    """For each corner, the axis along which one step back leads to the next corner."""
    weights: Tensor
    """The barycentric weight of each corner."""


def locate_simplices(planes: Tensor) -> Simplices:
    """Return the simplices of the features ``planes``, of shape (dimensions, points)."""
    elevated = _elevate_features(planes)
    n_corners = len(elevated)
    base = (elevated * (1 / n_corners)).round_()
    residuals = elevated - base * n_corners
    ranks = base.long().sum(0).to(torch.int8).repeat(n_corners, 1)
    for axis, residual in enumerate(residuals):
        ranks[:axis] += residual > residuals[:axis]
        ranks[axis + 1 :] += residual >= residuals[axis + 1 :]
    # If the rounded coordinates do not sum to 0, the axes with the largest residuals correct it.
    base -= ranks.div(n_corners, rounding_mode="floor")
    corners = (n_corners - 1 - ranks % n_corners).long()
    axis_indices = torch.arange(n_corners, device=planes.device)[:, None].expand_as(corners)
    axes = torch.empty_like(corners).scatter_(0, corners, axis_indices)
    ordered = (elevated - base * n_corners).gather(0, axes) * (1 / n_corners)
    weights = torch.vstack([ordered[0] + (1 - ordered[-1]), ordered.diff(dim=0)])
    return Simplices(base.long(), axes, weights.float())


def compute_simplex_vjp(grad_weights: Tensor, axes: Tensor) -> Tensor:
    """Return the gradient of the features, given that of the barycentric weights."""
    # A move along an axis shifts weight between the two corners that the axis joins.
    shifts = grad_weights - grad_weights.roll(-1, 0)
    grad_axes = torch.empty_like(shifts).scatter_(0, axes.long(), shifts)
    scales = _upload_scales(grad_axes[1:]) / len(axes)
    grad_planes, prefix_sum = torch.empty_like(grad_axes[1:]), grad_axes[0]
    for axis in range(1, len(axes)):
        grad_planes[axis - 1] = prefix_sum - grad_axes[axis] * axis
        prefix_sum = prefix_sum + grad_axes[axis]
    return grad_planes.mul_(scales)


def _elevate_features(planes: Tensor) -> Tensor:
    """Embed d features in the hyperplane of d + 1 coordinates that sum to 0."""
    scaled = planes * _upload_scales(planes)
    elevated = planes.new_zeros(len(planes) + 1, planes.shape[1])
    for axis in range(len(planes), 0, -1):
        elevated[axis] = elevated[0] - scaled[axis - 1] * axis
        elevated[0] += scaled[axis - 1]
    return elevated


def _upload_scales(planes: Tensor) -> Tensor:
    scales = compute_elevation_scales(len(planes), np.dtype(f"f{planes.itemsize}"))
    return convert_like(scales[:, None], planes)
