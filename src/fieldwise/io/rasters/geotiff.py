"""GeoTIFF rasters, through rasterio. Bands come first, and GDAL determines what is nodata."""

import itertools
import threading
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, Compression, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from fieldwise.core.checks import Array
from fieldwise.io.rasters.base import (
    SCORE_ROLES,
    Georeference,
    RasterOutput,
    RasterReader,
    Window,
    iterate_blocks,
)
from fieldwise.io.rasters.strips import copy_wide_strips

_BLOCK_SIZE = 512
_BLOCKS_PER_WRITE = 8
# The windows that are read to tell an alpha band from a measurement: per axis, and their size.
_PROBE_COUNT, _PROBE_SIZE = 4, 64
_warning_filter_lock = threading.Lock()


class GeoTiffReader(RasterReader):
    """The data bands of a raster, with their scales applied. An alpha band becomes the mask."""

    def __init__(self, path: Path, raster: Any, role: str) -> None:
        self._alpha_band = _find_alpha_band(raster, role)
        self._bands = [band for band in raster.indexes if band != self._alpha_band]
        scaling = np.array([raster.scales, raster.offsets], np.float32)
        self._scaling = scaling[:, np.subtract(self._bands, 1), None, None]
        self.is_scaled = role != "labels" and (scaling != [[1], [0]]).any().item()
        has_band_axis = len(self._bands) > 1 or role in ("probabilities", "logits")
        dtype = np.result_type(raster.dtypes[0], *[np.float32] * self.is_scaled)
        super().__init__(path, (len(self._bands),) * has_band_axis + raster.shape, dtype)
        self.label_axis = 0 if has_band_axis else None
        self.channel_axes = (self.label_axis,)
        self.headers = {"geotiff": _read_profile(raster)}
        if not raster.transform.is_identity:
            affine = np.reshape(raster.transform[:6], (2, 3))[:, [1, 0, 2]]
            self.georeference = Georeference(_get_horizontal_crs(raster.crs), raster.shape, affine)
        if raster.colorinterp[0] == ColorInterp.palette and not self.is_scaled:
            self.palette = np.array(list(raster.colormap(1).values()), np.uint8)[:, :3]
        is_rgb = role in ("labels", "mask") or (
            role == "image" and raster.colorinterp[0] == ColorInterp.red
        )
        if is_rgb and len(self._bands) == 3:
            self.color_model = "rgb"
        if bit_depth := raster.tags(1, "IMAGE_STRUCTURE").get("NBITS"):
            self.max_value = 2 ** int(bit_depth) - 1 if self.dtype.kind == "u" else None
        self._block_shape = (*self.shape[:-2], *raster.block_shapes[0])
        self.is_lossy = raster.compression == Compression.jpeg
        flags = set(raster.mask_flag_enums[0])
        # A score of 0 in a single band is a score, whatever was copied from the image's profile.
        is_single_score = self.shape[:-2] == (1,) and raster.nodata == 0
        self.nodata = None if is_single_score else raster.nodata
        self._has_mask_band = flags == {MaskFlags.per_dataset}
        has_marker = self._has_mask_band or self.nodata is not None
        self.has_nodata = has_marker or self._alpha_band is not None
        self.has_gdal_metadata = has_marker or self.is_scaled or bool(self.headers["geotiff"])

    def decompress_to(self, stem: Path) -> RasterReader:
        # GTIFF_DIRECT_IO would read parts of uncompressed strips, but it accepts a truncated file.
        return copy_wide_strips(self, self._block_shape, stem)

    def _read(self, window: Window) -> Array:
        with _open_dataset(self.path) as raster:
            return self._read_bands(raster, window)

    def _read_with_mask(self, window: Window) -> tuple[Array, Array | None]:
        with _open_dataset(self.path) as raster:
            values, valid = self._read_bands(raster, window), None
            ranges = _convert_window(window)
            if self._has_mask_band or (self.nodata is not None and self.masks_nodata_value):
                masks = raster.read_masks(self._bands, window=ranges) != 0
                # Black or white in one band is a color, but -9999 or NaN in one is missing data.
                is_plausible = self.nodata == 0 or np.dtype(raster.dtypes[0]).kind == "u"
                valid = masks.any(axis=0) if is_plausible else masks.all(axis=0)
            if self._alpha_band is not None:
                is_opaque = raster.read(self._alpha_band, window=ranges) != 0
                valid = is_opaque if valid is None else valid & is_opaque
        return values, valid

    def _read_bands(self, raster: Any, window: Window) -> Array:
        values = raster.read(self._bands, window=_convert_window(window))
        if self.is_scaled:
            with np.errstate(over="ignore"):
                values = values * self._scaling[0] + self._scaling[1]
        return values[0] if self.label_axis is None else values[window[0]]


def open_file(path: Path, role: str) -> GeoTiffReader:
    with _open_dataset(path) as raster:
        return GeoTiffReader(path, raster, role)


def write_file(path: Path, output: RasterOutput) -> None:
    """Write a GeoTIFF and read it back, since GDAL does not report a write that fails on close."""
    output, dtype = output.with_channel_axis(0), output.values.dtype
    profiles = (source.headers.get("geotiff") for source in output.sources)
    # NaN marks nodata in place of a mask band, whose creation crashes GDAL on a full disk.
    nodata = output.nodata if output.read_valid_mask is None else np.nan
    profile = next(filter(None, profiles), {}) | {"nodata": nodata}
    n_bands = 1 if output.channel_axis is None else output.shape[0]
    has_palette = output.palette is not None and dtype in (np.uint8, np.uint16)
    windows = list(iterate_blocks(output.grid, (_BLOCK_SIZE, _BLOCK_SIZE * _BLOCKS_PER_WRITE)))
    is_rgb = output.is_rgb and dtype == np.uint8
    checksums = {}
    try:
        with _open_dataset(
            path,
            "w",
            height=output.grid[0],
            width=output.grid[1],
            count=n_bands,
            dtype=np.uint8 if dtype == np.bool_ else dtype,
            photometric="palette" if has_palette else "rgb" if is_rgb else "minisblack",
            alpha="yes" if output.has_alpha else "unspecified",
            tiled=True,
            blockxsize=_BLOCK_SIZE,
            blockysize=_BLOCK_SIZE,
            compress="deflate",
            zlevel=1,
            bigtiff="if_safer",
            **profile,
        ) as raster:
            if has_palette and output.palette is not None:
                colors = output.palette[: np.iinfo(dtype).max + 1, :3].tolist()
                raster.write_colormap(1, dict(enumerate(map(tuple, colors))))
            for window in windows:
                bands = output.read((slice(None),) * (output.channel_axis == 0) + window)
                bands = np.ascontiguousarray(bands, raster.dtypes[0])
                if output.read_valid_mask is not None:
                    bands = np.where(output.read_valid_mask(window), bands, np.nan)
                raster.write(
                    bands.reshape(n_bands, *bands.shape[-2:]), window=_convert_window(window)
                )
                checksums[window] = zlib.crc32(np.ascontiguousarray(bands))
        is_complete = _verify_file(path, profile, checksums)
    except RasterioError as error:
        raise OSError(f"cannot write the GeoTIFF: {error.__cause__ or error}") from error
    if not is_complete:
        raise OSError("The GeoTIFF was written incompletely. Check the free space on the disk.")


def _verify_file(path: Path, profile: dict[str, Any], checksums: dict[Window, int]) -> bool:
    """Return whether the file has every entry of ``profile``, and the expected pixel checksums."""
    for window, checksum in checksums.items():
        # Reopening the file releases GDAL's block cache.
        with _open_dataset(path) as raster:
            if zlib.crc32(raster.read(window=_convert_window(window))) != checksum:
                return False
    with _open_dataset(path) as raster:
        actual = _read_profile(raster) | {"nodata": raster.nodata}
    return all(actual.get(key) is not None for key, value in profile.items() if value is not None)


def _open_dataset(path: Path, mode: str = "r", **profile: Any) -> Any:
    # A raster may have nodata and no georeferencing. catch_warnings is not thread-safe.
    with (
        _warning_filter_lock,
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
    ):
        return rasterio.open(path.absolute(), mode, driver="GTiff", **profile)


def _find_alpha_band(raster: Any, role: str) -> int | None:
    """Return the number of the band that holds opacity, or None.

    GDAL tags the fourth of four byte bands as alpha by default, even if it holds infrared or the
    scores of a fourth class, so in such a file the values decide.
    """
    if ColorInterp.alpha not in raster.colorinterp or raster.count == 1:
        return None
    band = raster.colorinterp.index(ColorInterp.alpha) + 1
    if not (raster.count == band == 4 and raster.dtypes[0] == "uint8"):
        return band
    ranges = [
        {
            (start, min(start + _PROBE_SIZE, size))
            for start in range(0, size, -(-size // _PROBE_COUNT))
        }
        for size in raster.shape
    ]
    probes = [raster.read(window=window).reshape(4, -1) for window in itertools.product(*ranges)]
    samples = np.hstack(probes)
    is_opaque = samples[3] == 255
    if role in SCORE_ROLES:
        # Where a class has probability 1, the others have 0.
        return band if samples[:3, is_opaque].sum(axis=0).max(initial=0) > 3 else None
    return band if 2 * is_opaque.sum() >= np.count_nonzero(samples[3]) else None


def _get_horizontal_crs(crs: Any) -> Any:
    """Return ``crs`` without its vertical component, which does not affect the pixel grid."""
    components = crs.to_dict(projjson=True).get("components") if crs else None
    return CRS.from_dict(components[0]) if components else crs


def _read_profile(raster: Any) -> dict[str, Any]:
    """Return the keywords of ``rasterio.open`` that reproduce the georeferencing of ``raster``."""
    points, point_crs = raster.gcps
    transform = None if raster.transform.is_identity else raster.transform
    entries = {"crs": raster.crs or point_crs, "transform": transform, "gcps": points}
    return {key: value for key, value in (entries | {"rpcs": raster.rpcs}).items() if value}


def _convert_window(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in window[-2:])
