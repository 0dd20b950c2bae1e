"""Validation of input images, and intensity ranges that outliers do not affect."""

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, find_first_index, validate_non_negative
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.memory import require_memory

MAX_SMOOTHNESS = 1000
SMALLER_IMAGE_HINT = "Shrink the image, or process it in overlapping tiles."
_MAX_PHOTO_CHANNELS = 4
_OUTLIER_FRACTION = 0.005
_MAX_SAMPLE_SIZE = 2**18


def validate_image(
    image: ArrayLike, name: str, mask: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Return ``image`` with shape ``(height, width, n_channels)``, and which pixels are valid.

    A pixel is invalid if ``mask`` is false there, or if ``image`` is a masked array that masks any
    of its channels. Invalid pixels may hold any value, including NaN.
    """
    values = as_real_array(image.data if isinstance(image, np.ma.MaskedArray) else image, name)
    if (
        values.ndim not in (2, 3)
        or values.size == 0
        or np.atleast_3d(values).shape[2] > max(_MAX_PHOTO_CHANNELS, min(values.shape[:2]))
    ):
        raise FieldwiseError(
            f"{name} has shape {values.shape}, expected (height, width) or (height, width, "
            "n_channels). Move the channel axis last, and pass a volume slice by slice.",
            parameter=name,
        )
    require_memory(
        3 * values.size, f"Validating {name} of shape {values.shape}", SMALLER_IMAGE_HINT
    )
    values, valid = np.atleast_3d(values), np.ones(values.shape[:2], np.bool_)
    if isinstance(image, np.ma.MaskedArray):
        valid &= ~np.atleast_3d(np.ma.getmaskarray(image)).any(axis=2)
    if mask is not None:
        if (mask := as_real_array(mask, "mask")).shape != valid.shape:
            raise FieldwiseError(
                f"mask has shape {mask.shape}, expected {valid.shape} to match {name}.",
                parameter="mask",
            )
        valid &= mask != 0
    if not valid.any():
        raise FieldwiseError(f"every pixel of {name} is masked or nodata.", parameter=name)
    if values.dtype.kind == "f" and (non_finite := valid & ~np.isfinite(values).all(axis=2)).any():
        raise FieldwiseError(
            f"{name} is not finite at pixel {find_first_index(non_finite)}. Mask such pixels.",
            parameter=name,
        )
    return values, valid


def validate_smoothness(smoothness: float) -> float:
    if not 0 < validate_non_negative(smoothness, "smoothness") <= MAX_SMOOTHNESS:
        raise FieldwiseError(
            f"smoothness must be above 0 and at most {MAX_SMOOTHNESS}, not {smoothness}.",
            parameter="smoothness",
        )
    return float(smoothness)


def compute_robust_range(values: Array) -> tuple[float, float]:
    """Return the minimum and maximum of ``values``, a flat array, without outliers.

    A value is an outlier if it lies outside the central 99% by more than the width of that range.
    """
    sample = np.sort(values[:: 1 + len(values) // _MAX_SAMPLE_SIZE]).astype(np.float64)
    trimmed_count = min(int(_OUTLIER_FRACTION * len(sample)) + 1, (len(sample) - 1) // 2)
    low, high = sample[trimmed_count], sample[-1 - trimmed_count]
    if low == high:
        return float(values.min()), float(values.max())
    inliers = sample[(sample >= 2 * low - high) & (sample <= 2 * high - low)]
    return float(inliers[0]), float(inliers[-1])


def convert_to_uint8(values: Array, valid: Array) -> Array:
    """Map the robust range of an image ``(height, width, n_channels)`` to 0-255.

    The valid pixels of a uint8 image keep their values. Invalid pixels become 0.
    """
    if values.dtype == np.uint8:
        return values * valid[..., None]
    low, high = compute_robust_range(values[valid].ravel())
    clipped = np.where(valid[..., None], values.astype(np.float64), low).clip(low, high)
    return np.rint((clipped - low) * (255 / (high - low or 1))).astype(np.uint8)
