"""The points of one image or of a batch. Only statistics of the colors go to the host."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import to_device, to_host
from fieldwise.dense.backends.torch.features import DeviceFeatures, to_floats
from fieldwise.dense.model.domain import (
    ALPHA_CHANNEL_COUNTS,
    Domain,
    IntensityStatistics,
    TileContext,
    select_sample_points,
)
from fieldwise.dense.model.features import Features

# Within this many sigmas of zero, ``Domain`` shifts no image's colors.
_MAX_SHARED_MAGNITUDE = 2.0**10


class MixedChannelsError(Exception):
    """An image has a constant alpha channel, which ``Domain`` drops, but its batch has none."""


class DeviceDomain(Domain):
    """If ``is_batch``, the first axis of ``grid`` counts independent images, and there is no mask.

    Attributes
    ----------
    spatial_scales, appearance_gains
        None, or a factor for each image: on the spatial sigmas of all terms, and on the filters of
        the terms that compare colors.
    """

    spatial_scales: Array | None = None
    appearance_gains: Array | None = None

    def __init__(
        self,
        grid: tuple[int, ...],
        image: Tensor,
        spacing: ArrayLike | None,
        mask: ArrayLike | None,
        intensity_range: float | None,
        tile: TileContext | None,
        is_batch: bool,
    ) -> None:
        super().__init__(grid, None, None if is_batch else spacing, mask, None, tile)
        self._tensor, self.n_images = image, math.prod(grid[:is_batch])
        self._image_arguments = grid[is_batch:], None, spacing, self.mask, intensity_range, tile
        self._has_intensity_range = intensity_range is not None

    def build_term_features(self, build_features: Callable[[Domain], Features]) -> Features:
        images = self._define_images(build_features)
        host_values = images[0].values
        if host_values.shape[1] == 0:
            values = self._tensor.new_empty(self.n_points, 0)
        elif len(host_values):
            values = to_device(host_values, self._tensor.device).repeat(self.n_images, 1)
        else:
            values = self._planes[: host_values.shape[1]].T
        features = DeviceFeatures.stack(images, values)
        if self.spatial_scales is not None:
            features.sigmas[:, : len(features.grid)] *= self.spatial_scales[:, None]
        if self.appearance_gains is not None and values.shape[1]:
            features = replace(features, gains=self.appearance_gains)
        return features

    def _define_images(self, build_features: Callable[[Domain], Features]) -> list[Features]:
        """Return the features of each image, without colors. They may all be one object."""
        if self.n_images == 1 or not self._has_intensity_range:
            shared = _ImageDomain(self, slice(None), *self._image_arguments).build_term_features(
                build_features
            )
            n_axes = len(shared.grid)
            magnitudes = np.abs(shared.extent[:, n_axes:]) / shared.sigmas[n_axes:]
            if self.n_images == 1 or (magnitudes <= _MAX_SHARED_MAGNITUDE).all():
                return [shared] * self.n_images
        return [
            _ImageDomain(self, slice(index, index + 1), *self._image_arguments).build_term_features(
                build_features
            )
            for index in range(self.n_images)
        ]

    @cached_property
    def _planes(self) -> Tensor:
        """The colors, of shape (channels, points)."""
        planes = to_floats(self._tensor.movedim(-1, 0).contiguous()).flatten(1)
        return planes if self.pixels is None else planes[:, to_device(self.pixels, planes.device)]

    @cached_property
    def extents(self) -> Array:
        """The minimum and the maximum of each channel, of shape (images, 2, channels)."""
        if not len(self._planes):
            raise FieldwiseError(f"image has shape {tuple(self._tensor.shape)}, with no channel.")
        if not self.n_points:
            return np.zeros((self.n_images, 2, len(self._planes)))
        by_image = self._planes.view(len(self._planes), self.n_images, -1)
        extents = to_host(torch.stack(by_image.aminmax(dim=2))).astype(np.float64)
        if not np.isfinite(extents).all():
            raise self._create_non_finite_error(to_host(self._planes.T), "image")
        is_constant = extents[0, -1] == extents[1, -1]
        has_alpha = self.n_images > 1 and len(self._planes) in ALPHA_CHANNEL_COUNTS
        if has_alpha and is_constant.any() and np.ptp(extents[:, -1]):
            raise MixedChannelsError
        return extents.transpose(2, 0, 1)

    @cached_property
    def samples(self) -> Array:
        """The colors that decide each intensity range, of shape (images, samples, channels)."""
        size = self.n_points // self.n_images
        if not self._has_intensity_range:
            return np.empty((self.n_images, 0, len(self._planes)), np.float32)
        points = to_device(select_sample_points(size), self._planes.device)
        by_image = self._planes.view(len(self._planes), self.n_images, size)
        return to_host(by_image[..., points].permute(1, 2, 0))


class _ImageDomain(Domain):
    """The ``images`` of ``batch`` as one, without pixels. Its features hold no color values."""

    def __init__(self, batch: DeviceDomain, images: slice, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._batch, self._images = batch, images

    def sample_intensities(self, points: Array) -> IntensityStatistics:
        return IntensityStatistics(self._batch.samples[self._images][0], self._pixel_values[1])

    @cached_property
    def _pixel_values(self) -> tuple[Array, Array]:
        extents = self._batch.extents[self._images]
        extent = np.array([extents[:, 0].min(axis=0), extents[:, 1].max(axis=0)])
        return np.empty((0, extent.shape[1]), np.float32), extent
