"""The features of a Gaussian kernel, stored as a formula that back ends evaluate on demand."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError

MAX_DIMENSIONS = 16
# In sigmas from the origin. Up to these, the rounding error is about 1/1000 of a lattice cell.
_MAX_FLOAT32_MAGNITUDE = 2.0**12
_MAX_MAGNITUDE = 1e10


@dataclass(frozen=True, eq=False)
class Features:
    """Each point's ``transform @ ((x - origin) / sigmas)``, where x is its position, then values.

    Positions are listed from the last axis to the first, (x, y), as pydensecrf lists them: the
    lattice depends on that order.
    """

    grid: tuple[int, ...]
    """The shape in which points have a position; empty if position is no feature."""
    pixels: Array | None
    """Each point's flat index in the grid, or None if there is no mask."""
    point_layout: tuple[tuple[int, ...], Array | None]
    """The domain's grid and pixel indices, even if position is not a feature."""
    values: Array
    """The non-spatial inputs, of shape ``(n_points, n_channels)``."""
    extent: Array
    """The minimum and the maximum of each entry of x, of shape ``(2, n_inputs)``."""
    origin: Array
    sigmas: Array
    transform: Array | None = None

    def check_extent(self, name: str) -> Features:
        """Return ``self``, or raise an error that names ``name`` if a value is too large."""
        if not self._max_magnitude <= _MAX_MAGNITUDE:
            raise FieldwiseError(
                f"With this {name}, points lie {self._max_magnitude:.3g} kernel widths apart, "
                f"and the limit is {_MAX_MAGNITUDE:g}. Use a wider kernel, or exclude no-data "
                "values with mask."
            )
        return self

    def concatenate(self, other: Features) -> Features:
        """Return features with the positions of ``self``, then the values of ``other``."""
        return replace(
            self,
            values=other.values,
            extent=np.hstack([self.extent, other.extent]),
            origin=np.hstack([self.origin, other.origin]),
            sigmas=np.hstack([self.sigmas, other.sigmas]),
        )

    def apply_transform(self, transform: ArrayLike | None) -> Features:
        """Return the features times ``transform``, which takes the position in axis order."""
        if transform is None:
            return self
        matrix, n_axes = np.array(transform, np.float64), len(self.grid)
        if matrix.shape[1] != len(self.sigmas):
            raise FieldwiseError(
                f"transform has {matrix.shape[1]} columns, but needs one for each of the "
                f"{n_axes} spatial axes and {self.values.shape[1]} channels."
            )
        return replace(self, transform=self.flip_axes(matrix)).check_extent("transform")

    def flip_axes(self, matrix: Array) -> Array:
        """Reverse the order of the spatial axes in a transform, or in its gradient.

        Reordering the rows too makes the identity give the same lattice as no transform.
        """
        flipped, n_axes = matrix.copy(), len(self.grid)
        flipped[:, :n_axes] = flipped[:, :n_axes][:, ::-1]
        flipped[:n_axes] = flipped[:n_axes][::-1]
        return flipped

    def check_dimension_count(self) -> Features:
        """Return ``self``, or raise an error if there are more than ``MAX_DIMENSIONS``."""
        if self.dimensions > MAX_DIMENSIONS:
            raise FieldwiseError(
                f"A kernel has {self.dimensions} features, and the limit is {MAX_DIMENSIONS}. If "
                "the image is a volume, pass spacing; if its channels come first, channel_axis=0. "
                "Otherwise keep fewer channels, or project them with a transform."
            )
        return self

    @property
    def n_points(self) -> int:
        """The number of points."""
        return len(self.values)

    @property
    def dimensions(self) -> int:
        """The number of features of a point, after the transform."""
        return self.sigmas.shape[-1] if self.transform is None else len(self.transform)

    @cached_property
    def bounds(self) -> Array:
        """A lower and an upper bound on each feature, of shape ``(2, dimensions)``."""
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = (self.extent - self.origin) / self.sigmas
            if scaled.ndim > 2:
                # A batch has an extent for each image.
                scaled = np.array([scaled[0].min(axis=0), scaled[1].max(axis=0)])
            if self.transform is None:
                return scaled
            return np.sort(scaled[:, None] * self.transform, axis=0).sum(axis=2)

    @cached_property
    def _max_magnitude(self) -> float:
        return float(np.abs(self.bounds).max())

    @property
    def precision(self) -> type:
        """The dtype in which to compute the features: float32, unless they need more digits."""
        if not 1e-30 < self.sigmas.min() <= self.sigmas.max() < 1e30:
            return np.float64
        magnitude = max((np.abs(self.extent) / self.sigmas).max(), self._max_magnitude)
        return np.float32 if magnitude <= _MAX_FLOAT32_MAGNITUDE else np.float64
