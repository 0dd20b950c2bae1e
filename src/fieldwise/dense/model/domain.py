"""The points of a dense model: their grid, mask and spacing, and the image that guides them."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, find_first_index
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import convert_like, is_tensor
from fieldwise.dense.model.features import Features

ALPHA_CHANNEL_COUNTS = (2, 4)
"""With this many channels, a constant last one is dropped: it would only slow the lattice."""
_N_INTENSITY_SAMPLES = 2**13
_OUTLIER_FRACTION = 0.005
# Values this many robust ranges away resemble no other value, so clipping them is harmless.
_MAX_OUTLIER_DISTANCE = 1e4
# Features further than this many sigmas from 0 are shifted, which does not change the kernel.
_MAX_UNSHIFTED_SIGMAS = 2.0**10
# NumPy reduces long rows far faster than short ones, so this many are joined into one.
_ROWS_PER_GROUP = 256


class IntensityStatistics(NamedTuple):
    """The statistics of an image that ``intensity_range`` needs to scale it."""

    samples: Array
    """The values of the points at ``select_sample_points``, in any order."""
    extent: Array
    """The minimum and the maximum of each channel, of shape ``(2, n_channels)``."""


class TileContext(NamedTuple):
    """What a tile needs from the untiled image to compute the same features and logits."""

    offset: tuple[int, ...]
    """The index of the tile's first pixel."""
    intensities: IntensityStatistics | None
    score_strides: tuple[float, ...] | None = None
    """If the tile's scores are a window of coarse scores, the untiled layout's strides."""
    score_offset: tuple[int, ...] | None = None
    """The index of the first cell of that window."""


class Domain:
    """The unmasked pixels of a grid, from which terms build their features.

    Parameters
    ----------
    grid
        The spatial shape.
    image
        An array of shape ``(*grid, n_channels)``.
    spacing, mask, intensity_range
        As in ``DenseCRF``.
    tile
        Set if ``grid`` is a window of a larger image.

    Attributes
    ----------
    mask, pixels
        The Boolean mask and the flat indices of its true pixels. Both are None if it is all true.
    is_unknown
        For hard labels with an ``ignore`` value, the pixels that hold it. ``Inputs.read`` sets it.
    """

    is_unknown: Array | None = None

    def __init__(
        self,
        grid: tuple[int, ...],
        image: Array | None = None,
        spacing: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        intensity_range: float | None = None,
        tile: TileContext | None = None,
    ) -> None:
        self.is_tile = tile is not None
        self.offset, self._untiled_intensities = tile[:2] if tile else ((0,) * len(grid), None)
        self.grid, self._image, self._intensity_range = grid, image, intensity_range
        self.spacing = validate_spacing(spacing, len(grid))
        self.mask = None if mask is None else validate_mask(mask, grid)
        self.pixels = None if self.mask is None else np.flatnonzero(self.mask).astype(np.int64)
        self.n_points = math.prod(grid) if self.pixels is None else len(self.pixels)

    def select_rows(self, array: Any) -> Any:
        """Return a row for each point, from ``array`` of shape ``(*grid, n_columns)``."""
        rows = array.reshape(-1, array.shape[-1])
        if self.pixels is None:
            return rows
        if is_tensor(rows):
            return rows[convert_like(self.pixels, rows)]
        return rows.take(self.pixels, 0)

    def build_term_features(self, build_features: Callable[[Domain], Features]) -> Features:
        """Return the result of a term's ``build_features`` on these points, within the limits."""
        return build_features(self).check_dimension_count()

    def get_pixel_index(self, point: int) -> tuple[int, ...]:
        """Return the index in the untiled image of the pixel that is point number ``point``."""
        flat_index = point if self.pixels is None else self.pixels[point]
        return self.to_untiled_index(np.unravel_index(flat_index, self.grid))

    def to_untiled_index(self, pixel: ArrayLike) -> tuple[int, ...]:
        """Convert the index ``pixel`` in ``grid`` to its index in the untiled image."""
        return tuple(np.add(pixel, self.offset).tolist())

    def build_position_features(self, sigma: ArrayLike, name: str) -> Features:
        """Return the points' positions over ``sigma``, which errors call ``name``."""
        sigmas = broadcast_vector(sigma, len(self.grid), name, "spatial axes") / self.spacing
        extent = np.array([np.zeros(len(self.grid)), np.subtract(self.grid[::-1], 1)])
        no_values = np.empty((self.n_points, 0), np.uint8)
        origin = extent[0] - self.offset[::-1]
        return Features(
            self.grid, self.pixels, self._point_layout, no_values, extent, origin, sigmas[::-1]
        ).check_extent(name)

    def build_color_features(self, sigma: ArrayLike, keep_alpha: bool) -> Features:
        """Return the image's values over ``sigma``, after scaling to any ``intensity_range``."""
        values = self._pixel_values[0]
        samples, extent = self._untiled_intensities or self.sample_intensities(
            select_sample_points(0 if self._intensity_range is None else self.n_points)
        )
        sigmas = broadcast_vector(sigma, values.shape[1], "sigma_color", "channels")
        has_alpha = len(sigmas) in ALPHA_CHANNEL_COUNTS and extent[0, -1] == extent[1, -1]
        if has_alpha and not keep_alpha:
            values, extent, sigmas = _to_kernel_dtype(values[:, :-1]), extent[:, :-1], sigmas[:-1]
            samples = samples[:, :-1]
        if self._intensity_range is None:
            return self._build_value_features(values, extent, sigmas).check_extent("sigma_color")
        low, high = _compute_robust_range(samples, extent)
        margin = _MAX_OUTLIER_DISTANCE * (high - low)
        limits = low - margin, high + margin
        if extent.min() < limits[0] or extent.max() > limits[1]:
            values, extent = values.clip(*limits), extent.clip(*limits)
        sigmas = sigmas * (high - low) / self._intensity_range
        origin = np.full(len(sigmas), low)
        colors = Features((), None, self._point_layout, values, extent, origin, sigmas)
        return colors.check_extent("sigma_color")

    def sample_intensities(self, points: Array) -> IntensityStatistics:
        """Return the image's values at the point numbers ``points``, and its extent."""
        values, extent = self._pixel_values
        return IntensityStatistics(values.take(points, axis=0), extent)

    def build_explicit_features(self, features: Array) -> Features:
        """Return ``features``, of shape ``(*grid, n_features)`` or flat, at the points."""
        if features.shape[:-1] not in (self.grid, (math.prod(self.grid),)):
            raise FieldwiseError(
                f"features has shape {features.shape}, but the model's points have shape "
                f"{self.grid}. It needs that shape plus a last axis of features."
            )
        values, extent = self._select_finite_rows(features, "features")
        sigmas = np.ones(values.shape[1])
        return self._build_value_features(values, extent, sigmas).check_extent("features")

    def _build_value_features(self, values: Array, extent: Array, sigmas: Array) -> Features:
        # Near 0 the origin stays at 0, so that the lattice is the one that pydensecrf builds.
        limits = _MAX_UNSHIFTED_SIGMAS * sigmas
        origin = np.where((extent[0] > limits) | (extent[1] < -limits), extent[0], 0)
        return Features((), None, self._point_layout, values, extent, origin, sigmas)

    @property
    def _point_layout(self) -> tuple[tuple[int, ...], Array | None]:
        return self.grid, self.pixels

    @cached_property
    def _pixel_values(self) -> tuple[Array, Array]:
        """The image's row for each point, and the extent of those rows."""
        if self._image is None:
            raise FieldwiseError("An Appearance term compares colors, so it needs an image.")
        return self._select_finite_rows(self._image, "image")

    def _select_finite_rows(self, array: Array, name: str) -> tuple[Array, Array]:
        """Return the points' rows of ``array``, and the minimum and maximum of each column."""
        if array.shape[-1] == 0:
            raise FieldwiseError(f"{name} has shape {array.shape}, with an empty last axis.")
        values = _to_kernel_dtype(self.select_rows(array))
        extent = _compute_column_extent(values)
        if not np.isfinite(extent).all():
            raise self._create_non_finite_error(values, name)
        return values, extent

    def _create_non_finite_error(self, rows: Array, name: str) -> FieldwiseError:
        point, _ = find_first_index(~np.isfinite(rows))
        return create_non_finite_error(name, self.get_pixel_index(point))


def create_non_finite_error(name: str, pixel: tuple[int, ...]) -> FieldwiseError:
    """Return the error for NaN or an infinity in the argument ``name`` at ``pixel``."""
    return FieldwiseError(
        f"{name} is not finite at pixel {pixel}. Fill such pixels in, or exclude them with mask."
    )


def validate_spacing(spacing: ArrayLike | None, n_axes: int) -> Array:
    """Return a positive float64 spacing for each of ``n_axes``. None means 1."""
    spacing = 1 if spacing is None else spacing
    return validate_positive_vector(spacing, n_axes, "spacing", "spatial axes")


def validate_positive_vector(values: ArrayLike, count: int, name: str, unit: str) -> Array:
    """Return ``broadcast_vector`` of ``values``, which must be positive and finite."""
    array = as_real_array(values, name)
    if not (np.isfinite(array) & (array > 0)).all():
        raise FieldwiseError(f"{name} must be positive and finite, not {array.tolist()}.")
    return broadcast_vector(array, count, name, unit)


def broadcast_vector(values: ArrayLike, count: int, name: str, unit: str) -> Array:
    """Return ``count`` float64 numbers, from that many ``values`` or from one.

    The error calls the argument ``name``, and the counted items ``unit``.
    """
    array = np.asarray(values, np.float64)
    if array.shape not in ((), (count,)):
        raise FieldwiseError(f"{name} has {array.size} entries, but there are {count} {unit}.")
    return np.full(count, array)


def check_mask_shape(shape: tuple[int, ...], grid: tuple[int, ...]) -> None:
    """Raise an error unless a mask's ``shape`` equals ``grid``."""
    if shape != grid:
        raise FieldwiseError(
            f"mask has shape {shape}, but the pixels have shape {grid}.", parameter="mask"
        )


def validate_mask(mask: ArrayLike, grid: tuple[int, ...]) -> Array | None:
    """Return where ``mask`` is neither 0 nor NaN, or None if that is everywhere.

    It may have more or fewer axes of length 1 than ``grid``.
    """
    array = as_real_array(mask, "mask")
    if array.squeeze().shape != tuple(size for size in grid if size != 1):
        check_mask_shape(array.shape, grid)
    is_included = ((array != 0) & (array == array)).reshape(grid)
    return None if is_included.all() else is_included


def select_sample_points(n_points: int) -> Array:
    """Return the numbers of the points from which the intensity range is estimated."""
    if n_points <= _N_INTENSITY_SAMPLES:
        return np.arange(n_points)
    # Multiples of the golden ratio do not alias with the rows of an image.
    positions = np.arange(_N_INTENSITY_SAMPLES) * 0.6180339887498949
    return np.asarray((positions - np.floor(positions)) * n_points, np.intp)


def _to_kernel_dtype(values: Array) -> Array:
    """Return ``values`` contiguous, in the smallest lossless one of uint8, float32 and float64."""
    dtype = np.uint8 if np.can_cast(values.dtype, np.uint8) else np.result_type(values, np.float32)
    return np.ascontiguousarray(values, np.float64 if np.dtype(dtype).itemsize > 4 else dtype)


def _compute_column_extent(values: Array) -> Array:
    if len(values) == 0:
        return np.zeros((2, values.shape[1]))
    if n_grouped := len(values) // _ROWS_PER_GROUP * _ROWS_PER_GROUP:
        groups = values[:n_grouped].reshape(-1, _ROWS_PER_GROUP * values.shape[1])
        extremes = np.reshape([groups.min(axis=0), groups.max(axis=0)], (-1, values.shape[1]))
        values = np.concatenate([extremes, values[n_grouped:]])
    columns = np.ascontiguousarray(values.T)
    return np.array([columns.min(axis=1), columns.max(axis=1)], np.float64)


def _compute_robust_range(samples: Array, extent: Array) -> tuple[float, float]:
    """Return the range of all channels without outliers; or with them, if it is then empty."""
    ordered = np.sort(samples.astype(np.result_type(samples, np.float32)), axis=None)
    n_outliers = int(_OUTLIER_FRACTION * ordered.size)
    for candidates in (ordered[n_outliers : ordered.size - n_outliers], extent):
        if candidates.size and (low := float(candidates.min())) < (high := float(candidates.max())):
            return low, high
    return float(extent.min()), float(extent.min()) + max(1.0, abs(float(extent.min())))
