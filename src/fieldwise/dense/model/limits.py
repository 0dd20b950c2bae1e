"""Rejection of dense jobs that exceed a limit, or would not fit in memory."""

import math

from fieldwise.core.errors import TooLargeError
from fieldwise.core.memory import require_memory

MAX_EXACT_POINTS = 40_000
MAX_CHANNELS = 4096
# The step kernels are compiled with separate code for each term.
MAX_TERMS = 32
TILING_HINT = "Refine it in tiles: pass Dask arrays to refine, or files to `fieldwise refine`."
NARROW_KERNEL_HINT = f"Use larger sigmas, which need fewer vertices. Or: {TILING_HINT}"
# A simplex corner takes 8 bytes, and a usual term has 3 to 6 of them.
_BYTES_PER_TERM = 40
_BYTES_PER_PIXEL = 8


def estimate_bytes_per_pixel(n_labels: int, n_terms: int, copies: int) -> int:
    """Return the memory per pixel, with ``copies`` arrays of scores and without lattice vertices.

    The vertices are checked separately, once they have been counted.
    """
    return 4 * n_labels * copies + _BYTES_PER_TERM * n_terms + _BYTES_PER_PIXEL


def require_inference_memory(
    grid: tuple[int, ...], n_labels: int, n_terms: int, copies: int = 1
) -> None:
    """Raise ``TooLargeError`` unless inference on ``grid`` fits in the available memory."""
    job = f"a dense CRF of {' × '.join(map(str, grid))} pixels and {n_labels} labels"
    n_bytes = math.prod(grid) * estimate_bytes_per_pixel(n_labels, n_terms, copies)
    require_memory(n_bytes, job, TILING_HINT)


def check_channel_count(n_channels: int) -> None:
    if n_channels > MAX_CHANNELS:
        raise TooLargeError(
            f"image has {n_channels:,} channels, and the limit is {MAX_CHANNELS:,}. Check "
            "channel_axis, or project the channels onto fewer."
        )


def check_term_count(n_terms: int) -> None:
    if n_terms > MAX_TERMS:
        raise TooLargeError(
            f"The model has {n_terms:,} pairwise terms, and the limit is {MAX_TERMS}. Replace "
            "terms that have the same kernel by one with the sum of their compatibilities."
        )


def check_exact_size(n_points: int, n_matrices: int) -> None:
    """Raise ``TooLargeError`` unless ``n_matrices`` float64 kernels on ``n_points`` are allowed."""
    hint = 'Use filter="lattice".'
    if n_points > MAX_EXACT_POINTS:
        raise TooLargeError(
            f"The exact filter takes {MAX_EXACT_POINTS:,} points, not {n_points:,}. {hint}"
        )
    require_memory(8 * n_matrices * n_points**2, f"the exact filter of {n_points:,} points", hint)
