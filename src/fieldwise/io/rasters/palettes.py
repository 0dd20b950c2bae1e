"""Color tables of label images."""

import functools

import numpy as np

from fieldwise.core.checks import Array

GRAY_PALETTE = np.arange(256, dtype=np.uint8).repeat(3).reshape(-1, 3)
TRANSPARENT_CODE = -1
"""The packed color of a fully transparent pixel."""
VOC_BORDER_CODE = 0xE0E0C0
"""The packed color that PASCAL VOC gives to index 255, which marks unknown pixels."""


@functools.cache
def get_default_palette() -> Array:
    """Return PASCAL VOC's 256 colors, in which bit k of an index sets a bit of channel k % 3."""
    bits = np.arange(256)[:, None, None] >> np.arange(24).reshape(8, 3) & 1
    return (bits << np.arange(7, -1, -1)[:, None]).sum(axis=1).astype(np.uint8)


def complete_palette(palette: Array | None, size: int = 256) -> Array:
    """Return ``size`` RGB entries: those of ``palette``, then the default colors, then black."""
    colors = np.zeros((size, 3), np.uint8)
    colors[:256] = get_default_palette()
    if palette is not None:
        colors[: len(palette)] = palette[:size, :3]
    return colors


def pack_colors(colors: Array) -> Array:
    """Return the int32 code ``0xRRGGBB`` of each uint8 color along the last axis."""
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def unpack_colors(codes: Array) -> Array:
    """Invert ``pack_colors``. ``TRANSPARENT_CODE`` becomes black."""
    return (np.maximum(codes, 0)[..., None] >> [16, 8, 0]).astype(np.uint8)


def is_gray(palette: Array) -> bool:
    """Return whether every entry of ``palette`` has equal red, green and blue."""
    return bool((palette[:, :3] == palette[:, :1]).all())
