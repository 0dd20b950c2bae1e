"""Kernel features of a batch of images, whose values stay on the device."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.tensors import to_device
from fieldwise.dense.model.features import Features


def to_floats(values: Tensor) -> Tensor:
    """Return ``values`` in float32 if that is lossless, and otherwise in float64."""
    fits_float32 = values.itemsize < 4 or values.dtype == torch.float32
    return values.float() if fits_float32 else values.double()


@dataclass(frozen=True, eq=False)
class DeviceFeatures(Features):
    """``origin``, ``sigmas`` and each half of ``extent`` have a row for each image."""

    values: Any
    """A tensor of shape (points, channels), with the points of one image after another."""
    gains: Array = field(kw_only=True)
    """A factor on the filter of each image."""

    @classmethod
    def stack(cls, images: list[Features], values: Tensor) -> DeviceFeatures:
        """Combine the scalings of ``images``, which share a grid and a transform."""
        arrays: dict[str, Any] = {
            name: np.stack([getattr(image, name) for image in images], axis=-2)
            for name in ("extent", "origin", "sigmas")
        }
        first, gains = images[0], np.ones(len(images))
        layout = first.grid, first.pixels, first.point_layout
        return cls(*layout, values, **arrays, transform=first.transform, gains=gains)

    @property
    def n_images(self) -> int:
        return len(self.origin)

    def compute_planes(self, dtype: type = np.float64) -> Tensor:
        """Return the features, of shape (dimensions, points), in the Numba kernel's arithmetic."""
        device, n_axes = self.values.device, len(self.grid)
        scaling = np.stack([self.origin, self.sigmas, *self.extent]).swapaxes(1, 2)[..., None]
        origin, sigmas, minima, maxima = to_device(scaling.astype(dtype), device)
        inputs = origin.new_empty(len(origin), self.n_images, self.n_points // self.n_images)
        inputs[n_axes:] = self.values.T.reshape(inputs[n_axes:].shape)
        if self.pixels is None:
            pixels = torch.arange(inputs.shape[2], device=device)
        else:
            pixels = to_device(self.pixels, device)
        for axis, size in enumerate(reversed(self.grid)):
            inputs[axis], pixels = pixels % size, pixels // size
        scaled = inputs.clamp_(minima, maxima).sub_(origin).div_(sigmas).flatten(1)
        if self.transform is None:
            return scaled
        # A GPU may round the operands of a matrix product to three digits.
        planes = scaled.new_zeros(len(self.transform), self.n_points)
        columns = to_device(self.transform.T[..., None].astype(dtype), device)
        for column, plane in zip(columns, scaled, strict=True):
            planes.addcmul_(column, plane)
        return planes
