"""Denoising and inpainting by total variation, weighted by the measured noise."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, validate_integer
from fieldwise.core.iteration import progress_bar
from fieldwise.core.memory import get_available_memory, require_memory
from fieldwise.core.threads import parallel_map, resolve_thread_count
from fieldwise.vision.images import (
    SMALLER_IMAGE_HINT,
    compute_robust_range,
    validate_image,
    validate_smoothness,
)
from fieldwise.vision.total_variation import MAX_BITS, minimize_total_variation

_MIN_BITS = 8
_LEVELS_PER_SIGMA = 32
_NOISE_FREE_LEVEL_COUNT = 2**12
_BYTES_PER_PIXEL = 80
"""The peak memory of one channel."""
_MAX_CONCURRENT_BYTES = 2**25 * _BYTES_PER_PIXEL
_HALF_NORMAL_MEDIAN = 0.6745
_TILE_SIZE = 8
_MIN_NOISY_FRACTION = 0.01
_MAX_NOISE_SAMPLE_SIZE = 2**21


def denoise(
    image: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    smoothness: float = 1,
    max_iter: int = 20,
    progress: bool = False,
    threads: int | None = None,
) -> Array:
    """Remove white noise from an image, and fill in its missing pixels.

    Each channel is the exact minimum of its squared error plus its total variation, over evenly
    spaced levels. The weight of the total variation is the measured standard deviation of the
    channel's noise. Levels are 1/32 of that apart, or a whole number apart in an integer image.

    Parameters
    ----------
    image : array of shape (height, width) or (height, width, n_channels)
        Any real dtype and range. Every channel is denoised, so leave out an alpha channel. The
        masked pixels of a ``numpy.ma`` array are filled in.
    mask : boolean array of shape (height, width), optional
        True where a pixel is known. Other pixels are filled in, and may hold any value.
    smoothness : float
        A factor on the weight of the total variation, above 0 and at most 1000.
    max_iter : int
        The maximum number of graph cuts for a channel. Each doubles the number of levels; with too
        few, the levels are further apart. Values below 8 or above 24 act as those limits.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        Channels to process in parallel; by default one for each core.

    Returns
    -------
    numpy.ndarray
        With the shape and dtype of ``image``.

    Raises
    ------
    FieldwiseError
        If a shape is invalid, no pixel is known, or a known pixel is not finite.
    TooLargeError
        If one channel does not fit in the available memory.

    Examples
    --------
    >>> clean = np.kron([[50, 200]], np.ones((32, 16)))
    >>> noisy = clean + np.random.default_rng(0).normal(0, 10, clean.shape)
    >>> bool(np.std(fw.denoise(noisy) - clean) < 4)
    True
    """
    values, valid = validate_image(image, "image", mask)
    smoothness, max_iter = (
        validate_smoothness(smoothness),
        validate_integer(max_iter, "max_iter", 1),
    )
    threads = min(resolve_thread_count(threads), _count_concurrent_channels(values))
    max_bits, result = min(max(max_iter, _MIN_BITS), MAX_BITS), values.copy()
    is_gray = all(np.array_equal(values[..., 0], other) for other in np.moveaxis(values, 2, 0)[1:])
    channels = range(1 if is_gray else values.shape[2])
    with progress_bar(progress, len(channels), "Denoising") as advance:

        def process_channel(channel: int) -> None:
            _denoise_channel(result[..., channel], valid, smoothness, max_bits)
            advance(1)

        parallel_map(process_channel, channels, threads)
    if is_gray:
        result[..., 1:] = result[..., :1]
    return result if np.ndim(image) == 3 else result[..., 0]


def _count_concurrent_channels(values: Array) -> int:
    """Return how many channels fit in memory at once, or raise ``TooLargeError`` if none does."""
    channel_bytes = _BYTES_PER_PIXEL * values[..., 0].size
    job = f"Denoising an image of shape {values.shape}"
    require_memory(values.nbytes + channel_bytes, job, SMALLER_IMAGE_HINT)
    max_bytes = min(_MAX_CONCURRENT_BYTES, get_available_memory() - values.nbytes)
    return max(max_bytes // channel_bytes, 1)


def estimate_noise(channel: Array, valid: Array) -> float:
    """Return the standard deviation of the white noise in a 2-D ``channel``.

    The estimate is the median of the finest diagonal wavelet detail, scaled for a normal
    distribution. It excludes tiles that contain a constant 3 x 3 patch, such as padding.
    """
    if min(channel.shape) < 2:
        return 0.0
    # In a large image, evenly spaced bands of rows are a sufficient sample.
    band_stride = 1 + channel.size // _MAX_NOISE_SAMPLE_SIZE
    rows = np.arange(len(channel)) // (8 * _TILE_SIZE) % band_stride == 0
    rows |= valid.mean() < 0.5
    values = np.where(valid[rows], channel[rows], np.float64(np.nan))
    down = np.diff(values, axis=0)
    detail = np.abs(np.diff(down, axis=1)) / 2
    is_flat = (detail == 0) & (down[:, 1:] == 0) & (values[1:, 1:] == values[1:, :-1])
    padded = np.pad(is_flat, [(0, 1 + -size % _TILE_SIZE) for size in is_flat.shape])
    is_flat = padded[1:, 1:] & padded[1:, :-1] & padded[:-1, 1:] & padded[:-1, :-1]
    tiles = is_flat.reshape(len(is_flat) // _TILE_SIZE, _TILE_SIZE, -1, _TILE_SIZE).any(axis=(1, 3))
    in_flat_tile = tiles.repeat(_TILE_SIZE, 0).repeat(_TILE_SIZE, 1)[
        : len(detail), : detail.shape[1]
    ]
    is_defined = ~np.isnan(detail)
    sample = detail[is_defined & ~in_flat_tile]
    if len(sample) <= _MIN_NOISY_FRACTION * np.count_nonzero(is_defined):
        return 0.0
    return float(np.median(sample)) / _HALF_NORMAL_MEDIAN


def _denoise_channel(channel: Array, valid: Array, smoothness: float, max_bits: int) -> None:
    """Overwrite a 2-D ``channel`` with its denoised values, on at most ``2**max_bits`` levels."""
    known, max_level = channel[valid], 2**max_bits - 1
    minimum, maximum = float(known.min()), float(known.max())
    noise, (low, high) = estimate_noise(channel, valid), compute_robust_range(known)
    step = noise / _LEVELS_PER_SIGMA or (high - low) / _NOISE_FREE_LEVEL_COUNT or 1
    min_step, is_float = (high - low) / max_level, channel.dtype.kind == "f"
    step = max(step, min_step) if is_float else max(int(step), math.ceil(min_step), 1)
    # The levels cover the robust range, and outliers too as far as their number allows.
    offset = max(minimum, (low + high - step * max_level) / 2)
    offset = offset if is_float else math.ceil(offset)

    exact_levels = np.where(valid, channel, np.float64(offset))
    exact_levels -= offset
    exact_levels /= step
    is_outlier = (exact_levels < -0.5) | (exact_levels > max_level + 0.5)
    levels = np.rint(exact_levels.clip(0, max_level, out=exact_levels)).astype(np.int32)
    del exact_levels
    # A weight of at least 1 connects missing pixels to their neighbors.
    solution = minimize_total_variation(levels, valid, max(round(smoothness * noise / step), 1))
    # A pixel whose level is unchanged keeps its full precision.
    is_changed = ~valid | ((solution != levels) & ~is_outlier)
    restored = (offset + float(step) * solution).clip(minimum, maximum)
    np.copyto(channel, restored, casting="unsafe", where=is_changed)
