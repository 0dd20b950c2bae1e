"""TIFF files of any depth, layout and page count, through tifffile.

A file that has georeferencing or other GDAL metadata is passed on to the ``geotiff`` module.
"""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tifffile

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError, import_extra
from fieldwise.io.rasters.base import (
    RasterOutput,
    RasterReader,
    Window,
    apply_axis_names,
    iterate_blocks,
    normalize_spacing,
)
from fieldwise.io.rasters.palettes import complete_palette
from fieldwise.io.rasters.registry import WORLD_SUFFIXES, list_sidecars
from fieldwise.io.rasters.strips import copy_wide_strips

_GDAL_TAGS = (
    "GeoKeyDirectoryTag",
    "ModelTiepointTag",
    "ModelTransformationTag",
    "RPCCoefficientTag",
    "GDAL_METADATA",
    "GDAL_NODATA",
)
_LOSSY_COMPRESSIONS = ("JPEG", "OJPEG", "ALT_JPEG", "JPEG_LOSSY", "JPEG_2000_LOSSY")
# In a file that names no axes, a longer last axis is taken as the width.
_MAX_UNNAMED_CHANNELS = 14
_TILE_SIZE = 256
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26

# tifffile also raises the problems that matter.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffReader(RasterReader):
    """The first series of a TIFF file. ``options`` are the keywords that open the file."""

    def __init__(self, path: Path, file: Any, options: dict[str, bool]) -> None:
        series = file.series[0]
        page = series.keyframe
        super().__init__(path, series.shape, series.dtype)
        self._options, self._is_contiguous = options, series.dataoffset is not None
        # The axes of a strip or a tile are the last axes of the series.
        self._block_shape = ((1,) * len(self.shape) + page.chunks)[-len(self.shape) :]
        _check_is_complete(file)
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.bitspersample % 8 > 1:
            import_extra("imagecodecs", "formats")
        self._read_axes(file, series)
        self._read_color_tags(page)
        if file.is_shaped and series.axes == "SYX" and self.color_model == "rgb":
            self.color_model, self.has_alpha = "bands", False
        self.is_lossy = tifffile.COMPRESSION(page.compression).name in _LOSSY_COMPRESSIONS
        if len(self.shape) == 2 + (page.samplesperpixel > 1):
            self.is_photo = self.dtype.kind in "bu"
            orientation = page.tags.valueof("Orientation", 1)
            is_named = len(self.shape) == 2 or self.label_axis is not None
            self.orientation = int(orientation) if is_named and orientation in range(1, 9) else 1

    def decompress_to(self, stem: Path) -> RasterReader:
        return self if self._is_contiguous else copy_wide_strips(self, self._block_shape, stem)

    def _read_axes(self, file: Any, series: Any) -> None:
        axes = series.axes
        metadata = (file.shaped_metadata or [{}])[0]
        if len(metadata.get("dimension_names", "")) == len(self.shape):
            apply_axis_names(self, metadata["dimension_names"])
            self.spacing = normalize_spacing(metadata.get("spacing"))
            return
        if named := [axes.index(letter) for letter in "SC" if letter in axes]:
            self.label_axis = named[0]
            # tifffile itself stores an array of 3 or 4 slices as color samples.
            self.channel_axes = (named[0], "auto", None)
        elif len(axes) == 2 or "Z" in axes or self.shape[-1] > _MAX_UNNAMED_CHANNELS:
            # The pages are slices or channels. The scores determine which.
            self.channel_axes = (None, 0)
        else:
            self.channel_axes = ("auto", None)
        if axes.replace("C", "").replace("S", "") == "ZYX":
            self.axis_order = "zyx"
            scales = series.coord_scales if series.kind in ("ome", "imagej") else {}
            if all(letter in scales for letter in "ZYX"):
                self.spacing = normalize_spacing([scales[letter] for letter in "ZYX"])

    def _read_color_tags(self, page: Any) -> None:
        photometric, kinds = page.photometric, tifffile.PHOTOMETRIC
        if self.dtype.kind == "u" and page.bitspersample != 8 * self.dtype.itemsize:
            self.max_value = 2 ** int(np.min(page.bitspersample)) - 1
        if photometric == kinds.PALETTE and page.colormap is not None:
            # Some writers store 8-bit colors in the 16-bit entries.
            shift = 8 if page.colormap.max() > 255 else 0
            self.palette = (page.colormap.T >> shift).astype(np.uint8)
        elif photometric == kinds.SEPARATED and page.samplesperpixel >= 4:
            self.color_model = "cmyk"
        elif photometric in (kinds.RGB, kinds.YCBCR):
            # The JPEG codec returns RGB.
            is_raw = photometric == kinds.YCBCR and page.compression not in (6, 7)
            self.color_model = "ycbcr" if is_raw else "rgb"
        self.has_alpha = page.samplesperpixel in (2, 4) and page.extrasamples in ((1,), (2,))
        if page.samplesperpixel > 3 + self.has_alpha and self.color_model == "rgb":
            self.color_model = "bands"

    def _read(self, window: Window) -> Array:
        with tifffile.TiffFile(self.path, **self._options) as file:
            if window == tuple(slice(0, size) for size in self.shape):
                return file.asarray(maxworkers=1)
            if self._is_contiguous:
                return np.array(file.asarray(out="memmap")[window])
            zarr = import_extra("zarr", "formats")
            with file.aszarr(level=0) as store:
                return zarr.open(store, mode="r")[window]


def open_file(path: Path, role: str) -> RasterReader:
    # Pages that were appended one by one each claim to be a separate array.
    for options in ({}, {"is_shaped": False}):
        with tifffile.TiffFile(path, **options) as file:
            if not all(_is_auxiliary(series.keyframe) for series in file.series[1:]):
                continue
            page, gdal_reader = file.pages.first, None
            has_tags = any(tag in page.tags for tag in _GDAL_TAGS)
            has_mask = any(series.keyframe.is_mask for series in file.series[1:])
            if (sidecars := list_sidecars(path)) or has_tags or has_mask:
                gdal_reader = _import_geotiff().open_file(path, role)
                world_files = [item for item in sidecars if item.suffix.lower() in WORLD_SUFFIXES]
                if world_files and not gdal_reader.headers["geotiff"]:
                    raise FieldwiseError(
                        f"GDAL cannot read the world file {world_files[0]}. Expected six numbers, "
                        "one on each line, in ASCII with no byte-order mark."
                    )
            if gdal_reader is None or not gdal_reader.has_gdal_metadata:
                return TiffReader(path, file, options)
            if file.series[0].size == page.size:
                return gdal_reader
            return _add_gdal_metadata(TiffReader(path, file, options), gdal_reader)
    raise FieldwiseError(f"{path} holds several images of different shapes. Save one alone.")


def write_file(path: Path, output: RasterOutput) -> None:
    """Write a tiled TIFF that records its axes, or a GeoTIFF if a source is one."""
    if len(output.grid) == 2 and output.find_header("geotiff") is not None:
        _import_geotiff().write_file(path, output)
        return
    if len(output.grid) < 2:
        raise FieldwiseError(
            f"A TIFF needs two spatial axes, but {output.name} has shape {output.shape}. Write a "
            ".npy file instead."
        )
    if output.channel_axis == len(output.grid) - 1:
        output = output.with_channel_axis(0)
    dtype = output.values.dtype
    is_interleaved = output.channel_axis == len(output.grid) and output.shape[-1] > 1
    color_tags: dict[str, Any] = {"photometric": "minisblack"}
    if output.palette is not None and dtype in (np.uint8, np.uint16):
        colormap = complete_palette(output.palette, np.iinfo(dtype).max + 1).T * np.uint16(257)
        color_tags = {"photometric": "palette", "colormap": colormap}
    elif output.is_rgb:
        color_tags = {"photometric": "rgb"}
    if output.has_alpha:
        color_tags["extrasamples"] = ["unassalpha"]
    tifffile.imwrite(
        path,
        _iterate_tiles(output),
        shape=output.shape,
        dtype=dtype,
        tile=(_TILE_SIZE, _TILE_SIZE),
        planarconfig="contig" if is_interleaved else None,
        compression="zlib",
        compressionargs={"level": 1},
        bigtiff=math.prod(output.shape) * dtype.itemsize > _MAX_CLASSIC_TIFF_BYTES,
        metadata=_describe_axes(output),
        **color_tags,
    )


def _check_is_complete(file: Any) -> None:
    """Raise ``EOFError`` for a truncated file, of which tifffile would return the first pages."""
    series, handle = file.series[0], file.filehandle
    page = series.keyframe
    if (end := max(np.add(page.dataoffsets, page.databytecounts))) > handle.size:
        raise EOFError(f"its first page ends at byte {end:,}")
    n_pages = series.size // page.size
    n_imagej_pages = (file.imagej_metadata or {}).get("images", 0) // page.samplesperpixel
    n_described_values = math.prod((file.shaped_metadata or [{}])[0].get("shape", ()))
    if n_pages < n_imagej_pages or series.size < n_described_values:
        raise EOFError(f"it has only {n_pages} of its pages")
    # The pixels of a contiguous stack are found without the chain of pages.
    if n_pages == 1 or series.dataoffset is None:
        handle.seek(file.pages.next_page_offset)
        if any(handle.read(file.tiff.offsetsize)):
            raise EOFError(f"the page after page {len(file.pages)} is missing")


def _describe_axes(output: RasterOutput) -> dict[str, Any]:
    """Return the JSON description. tifffile's own ``axes`` must end in YX, so it is not used."""
    if output.axis_names is None:
        return {}
    spacing = output.spacing and list(map(float, output.spacing))
    return {"dimension_names": output.axis_names, "spacing": spacing}


def _iterate_tiles(output: RasterOutput) -> Iterator[Array]:
    n_page_axes = len(output.shape) - 2 - (output.channel_axis == len(output.grid))
    strip_shape = (1,) * n_page_axes + (_TILE_SIZE, *output.shape[n_page_axes + 1 :])
    for window in iterate_blocks(output.shape, strip_shape):
        rows = output.read(window)[(0,) * n_page_axes]
        yield from np.split(rows, range(_TILE_SIZE, rows.shape[1], _TILE_SIZE), axis=1)


def _add_gdal_metadata(reader: TiffReader, first_page: Any) -> RasterReader:
    """Give a multi-page file the georeferencing of ``first_page``, the only page that GDAL sees."""
    if first_page.has_nodata or first_page.is_scaled:
        raise FieldwiseError(
            f"{reader.path} has several pages, but its nodata value or scale describes only the "
            "first. Save it as one GeoTIFF with several bands."
        )
    return reader.replace(georeference=first_page.georeference, headers=first_page.headers)


def _is_auxiliary(page: Any) -> bool:
    return page.is_reduced or page.is_mask


def _import_geotiff() -> ModuleType:
    return import_extra("fieldwise.io.rasters.geotiff", "formats")
