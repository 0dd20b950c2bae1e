"""Reading and writing one 2-D image in any raster format, for stereo matching and denoising."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.io.rasters.base import RasterOutput, RasterReader
from fieldwise.io.rasters.registry import ARRAY_SUFFIXES, check_suffix, open_raster, write_raster
from fieldwise.io.rasters.views import rotate_upright

_MAX_PHOTO_CHANNELS = 4


class ImageFile(NamedTuple):
    """An image that was read in full."""

    values: Array
    """Shape ``(height, width)`` or ``(height, width, n_channels)``, upright and at full depth."""
    nodata_mask: Array
    """Boolean, shape ``(height, width)``: True where the file marks a pixel as nodata."""
    reader: RasterReader

    @property
    def has_alpha(self) -> bool:
        """Whether the file marks the last channel of ``values`` as opacity."""
        return self.reader.has_alpha


def read_image(path: Path) -> ImageFile:
    """Read a 2-D image. A volume raises ``FieldwiseError``."""
    reader = rotate_upright(open_raster(path, "image"))
    values, valid = reader.read_with_mask()
    if values.ndim == 3 and reader.channel_axes[0] == 0:
        values = np.moveaxis(values, 0, -1)
    max_channels = max(_MAX_PHOTO_CHANNELS, min(values.shape[:2]) - 1)
    is_volume = values.ndim == 3 and (reader.axis_order or values.shape[2] > max_channels)
    if values.ndim not in (2, 3) or is_volume:
        raise FieldwiseError(
            f"{path} has shape {values.shape}, expected (height, width) with any channels last. "
            "Pass a volume slice by slice."
        )
    return ImageFile(values, np.zeros(values.shape[:2], bool) if valid is None else ~valid, reader)


def read_mask(path: Path) -> Array:
    """Return where a mask is not zero. A JPEG or a smoothed image is thresholded at half."""
    values, valid = rotate_upright(open_raster(path, "mask")).read_with_mask()
    return values if valid is None else values & valid


def check_image_output(path: Path, values: Array) -> None:
    """Raise ``FieldwiseError`` unless the format of ``path`` holds an image like ``values``."""
    n_channels = values.shape[2] if values.ndim == 3 else None
    suffixes = ARRAY_SUFFIXES
    png_dtypes = (np.uint8, np.uint16) if n_channels else (np.bool_, np.uint8, np.uint16)
    if values.dtype == np.uint8 and n_channels in (None, 3):
        suffixes = (".png", ".jpg", ".jpeg", ".bmp", *suffixes)
    elif values.dtype in png_dtypes and n_channels in (None, 2, 3, 4):
        suffixes = (".png", *suffixes)
    check_suffix(path, suffixes, f"an image of dtype {values.dtype} and shape {values.shape}")


def write_image(
    path: Path,
    values: Array,
    source: ImageFile | None = None,
    name: str = "image",
    nodata: float | None = None,
) -> None:
    """Write ``values``, whose channels are last, with the header and georeference of ``source``.

    ``name`` is that of the array in a ``.npz``. The write is not atomic.
    """
    sources = [] if source is None else [source.reader]
    output = RasterOutput(name, values, 2 if values.ndim == 3 else None, sources, nodata=nodata)
    if source is not None and values.ndim == 3 and values.shape == source.values.shape:
        is_rgb = source.reader.color_model == "rgb"
        output = replace(output, is_rgb=is_rgb, has_alpha=source.has_alpha)
    write_raster(path, output)
