"""A spatial Gaussian blur whose cost does not depend on its width.

The Gaussian mean is evaluated at knots about 2/3 sigma apart, and interpolated linearly between
them. Knots lie at multiples of their interval in the untiled image, so that tiles agree.
"""

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.operations import ArrayOperations, BandedMatrix

_SIGMA_PER_INTERVAL = 1.5
_TRUNCATION_SIGMAS = 2.5
# A narrower Gaussian gives the adjacent pixel a weight below 0.4%, and is skipped.
_MIN_SIGMA = 0.3
# A wider Gaussian is flat over any image.
_MAX_SIGMA = 1e9


class Blur:
    """The Gaussian-weighted mean over the unmasked pixels of ``domain``: a linear operator.

    ``sigmas`` has the width in pixels along each spatial axis. Arrays have the shape of the grid
    plus one axis. Results at masked pixels are finite, but unspecified.
    """

    def __init__(self, domain: Domain, sigmas: ArrayLike, operations: ArrayOperations) -> None:
        self._domain, self._operations = domain, operations
        axes = zip(domain.grid, domain.offset, np.asarray(sigmas).tolist(), strict=True)
        self._to_knots, self._from_knots = zip(
            *(build_axis_matrices(*axis) for axis in axes), strict=True
        )

    def apply(
        self,
        values: Any,
        scale: ArrayLike = 1.0,
        *,
        addend: Any = None,
        addend_scale: float = 1.0,
        out: Any = None,
    ) -> Any:
        """Return ``scale * blur(values) + addend_scale * addend``.

        ``scale`` is a number, or one for each entry of the last axis. ``out`` may be ``values`` or
        ``addend``.
        """
        knots = self._multiply(self._zero_masked(values), self._to_knots)
        knots = self._scale_knots(knots, scale)
        # The first axis comes last, since it has the longest contiguous rows.
        for axis in range(len(self._from_knots) - 1, 0, -1):
            if (matrix := self._from_knots[axis]) is not None:
                knots = self._operations.multiply_axis(knots, matrix, axis)
        if (matrix := self._from_knots[0]) is None:
            if addend is None and out is None:
                return knots
            matrix = _build_identity(len(knots))
        return self._operations.multiply_axis(
            knots, matrix, 0, addend=addend, addend_scale=addend_scale, out=out
        )

    def apply_transpose(self, values: Any) -> Any:
        """Return the transpose of the blur applied to ``values``, with zeros at masked pixels."""
        to_knots = [
            None if matrix is None else matrix.transpose(len(reduction.indices))
            for matrix, reduction in zip(self._from_knots, self._to_knots, strict=True)
        ]
        knots = self._scale_knots(self._multiply(self._zero_masked(values), to_knots), 1.0)
        for axis, size in reversed(list(enumerate(self._domain.grid))):
            knots = self._operations.multiply_axis(
                knots, self._to_knots[axis].transpose(size), axis
            )
        return self._zero_masked(knots)

    def _multiply(self, values: Any, matrices: Any) -> Any:
        for axis, matrix in enumerate(matrices):
            if matrix is not None and self._to_knots[axis].indices.shape[1] > 1:
                values = self._operations.multiply_axis(values, matrix, axis)
        return values

    def _zero_masked(self, values: Any) -> Any:
        if (mask := self._domain.mask) is None:
            return values
        return get_namespace(values).where(convert_like(mask[..., None], values), values, 0)

    def _scale_knots(self, knots: Any, scale: ArrayLike) -> Any:
        factors = np.asarray(scale, np.float64)
        if self._domain.mask is not None:
            factors = factors * self._inverse_coverage
        return knots if np.all(factors == 1) else knots * convert_like(factors, knots)

    @cached_property
    def _inverse_coverage(self) -> Array:
        """The reciprocal of the weight of the unmasked pixels at each knot; 0 if there are none."""
        mask = np.asarray(self._domain.mask, np.float64)[..., None]
        coverage = self._multiply(mask, self._to_knots)
        return np.divide(1, coverage, out=np.zeros_like(coverage), where=coverage > 0)


def get_blur_radius(sigmas: ArrayLike) -> Array:
    """Return the largest distance in pixels at which ``Blur`` with ``sigmas`` reads an input."""
    widths = np.minimum(sigmas, _MAX_SIGMA)
    radii = np.ceil(_TRUNCATION_SIGMAS * widths) + widths // _SIGMA_PER_INTERVAL
    return np.where(widths < _MIN_SIGMA, 0, radii).astype(np.int64)


def _build_identity(size: int) -> BandedMatrix:
    return BandedMatrix(np.arange(size)[:, None], np.ones((size, 1)))


@lru_cache(maxsize=128)
def build_axis_matrices(
    size: int, offset: int, sigma: float
) -> tuple[BandedMatrix, BandedMatrix | None]:
    """Return the matrices from pixels to knots and back. The second is None if it is the identity.

    The axis has ``size`` pixels, of which the first has the index ``offset`` in the untiled image.
    """
    if sigma < _MIN_SIGMA or size == 1:
        return _build_identity(size), None
    sigma = min(sigma, _MAX_SIGMA)
    interval = max(int(sigma / _SIGMA_PER_INTERVAL), 1)
    positions = (offset + np.arange(size)) / interval - offset // interval
    knots = (np.arange(math.ceil(positions[-1]) + 1) + offset // interval) * interval - offset
    # Linear interpolation adds this variance.
    sigma = math.sqrt(sigma**2 - (interval**2 - 1) / 6)
    radius = max(round(_TRUNCATION_SIGMAS * sigma - 0.01), 1)
    n_taps = min(2 * radius + 1, size)
    indices = np.clip(knots - radius, 0, size - n_taps)[:, None] + np.arange(n_taps)
    distances = np.abs(indices - knots[:, None])
    weights = np.exp(-0.5 * (distances / sigma) ** 2) * (distances <= radius)
    to_knots = BandedMatrix(indices, weights / weights.sum(axis=1, keepdims=True))
    if interval == 1:
        return to_knots, None
    fractions = positions % 1
    neighbors = np.stack([np.floor(positions), np.ceil(positions)], 1).astype(np.int64)
    return to_knots, BandedMatrix(neighbors, np.stack([1 - fractions, fractions], 1))
