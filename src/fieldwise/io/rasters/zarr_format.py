"""Zarr arrays of format 2 or 3, and OME-Zarr images."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.io.rasters.base import (
    RasterOutput,
    RasterReader,
    Window,
    apply_axis_names,
    iterate_blocks,
    normalize_spacing,
)
from fieldwise.io.rasters.strips import copy_wide_strips
from fieldwise.io.rasters.views import AxisView

# The chunk size along each spatial axis, by the number of spatial axes.
_CHUNK_SIZES = {1: 2**20, 2: 1024, 3: 128}
_MIN_CHUNK_SIZE = 16
_CHANNEL_NAMES = ("c", "channel", "channels", "band", "bands", "class", "classes", "label")
_AXIS_LETTERS = dict.fromkeys(_CHANNEL_NAMES, "c") | {"time": "t"} | {key: key for key in "tzyx"}


class ZarrReader(RasterReader):
    def __init__(self, path: Path, array: Any) -> None:
        super().__init__(path, array.shape, array.dtype)
        self._array, self.headers = array, {"zarr": array.metadata.zarr_format}

    def decompress_to(self, stem: Path) -> RasterReader:
        return copy_wide_strips(self, self._array.chunks, stem)

    def _read(self, window: Window) -> Array:
        return np.asarray(self._array[window])


def open_file(path: Path, role: str) -> RasterReader:
    """Open an array; or in a group, the full-resolution image, the only array or ``role``."""
    node = _open_node(path)
    if not isinstance(node, zarr.Group):
        return _apply_axes(ZarrReader(path, node), node, _read_multiscale(path.parent), path.name)
    if multiscale := _read_multiscale(path):
        name = multiscale["datasets"][0]["path"]
        array = _open_node(path / name)
        return _apply_axes(ZarrReader(path / name, array), array, multiscale, name)
    names = sorted(node.array_keys())
    if len(names) != 1 and role not in names:
        raise FieldwiseError(f"{path} holds the arrays {names}. Name one, as {path / 'NAME'}.")
    return open_file(path / (role if role in names else names[0]), role)


def write_file(path: Path, output: RasterOutput) -> None:
    chunk_size = _CHUNK_SIZES.get(len(output.grid), _MIN_CHUNK_SIZE)
    chunks = [min(chunk_size, size) for size in output.shape]
    if output.channel_axis is not None:
        chunks[output.channel_axis] = 1
    version, names = output.find_header("zarr") or 3, list(output.axis_names or "") or None
    attributes: dict[str, Any] = {"spacing": output.spacing and list(map(float, output.spacing))}
    if version == 2:
        # This is xarray's convention for a format that has no dimension names.
        attributes, names = attributes | {"_ARRAY_DIMENSIONS": names}, None
    if path.is_file():
        path.unlink()
    array = zarr.create_array(
        zarr.storage.LocalStore(path),
        shape=output.shape,
        chunks=tuple(chunks),
        dtype=output.values.dtype,
        zarr_format=version,
        dimension_names=names,
        attributes={key: value for key, value in attributes.items() if value},
    )
    for window in iterate_blocks(output.shape, chunks):
        array[window] = output.read(window)


def _open_node(path: Path) -> Any:
    # Only format 2 has a pickle codec.
    header = _read_json(path / ".zarray")
    codecs = [*(header.get("filters") or ()), header.get("compressor") or {}]
    if any(codec.get("id") == "pickle" for codec in codecs):
        raise FieldwiseError(
            f"{path} holds pickles, which could run any code, so they are never loaded. "
            "Save a plain array with zarr.save_array(path, numpy.asarray(values))."
        )
    return zarr.open(zarr.storage.LocalStore(path.absolute(), read_only=True), mode="r")


def _read_multiscale(group_path: Path) -> dict[str, Any]:
    """Return the first OME-Zarr ``multiscales`` entry of a group, or an empty dictionary."""
    attributes = _read_json(group_path / "zarr.json").get("attributes", {}).get("ome", {})
    entries = (attributes or _read_json(group_path / ".zattrs")).get("multiscales")
    return entries[0] if isinstance(entries, list) and entries else {}


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _apply_axes(
    reader: RasterReader, array: Any, multiscale: dict[str, Any], name: str
) -> RasterReader:
    """Apply the recorded axis names and scales, and drop non-planar axes of length 1."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    spacing, scales = array.attrs.get("spacing"), None
    for dataset in multiscale.get("datasets", ()):
        if dataset["path"] == name:
            # Before version 0.3 the axes are implied, and before 0.4 they are plain strings.
            axes = multiscale.get("axes", names or "tczyx")
            names = [axis["name"] if isinstance(axis, dict) else axis for axis in axes]
            scales = dataset.get("coordinateTransformations", [{}])[0].get("scale")
    letters = "".join(_AXIS_LETTERS.get(str(item).lower(), "?") for item in names or ())
    if len(letters) != len(reader.shape) or ("?" in letters and "c" not in letters):
        return reader
    kept = [axis for axis, size in enumerate(reader.shape) if size > 1 or letters[axis] in "yx?"]
    if len(kept) < len(letters):
        reader = AxisView(reader, kept)
    apply_axis_names(reader, "".join(letters[axis] for axis in kept))
    spatial_axes = [axis for axis in kept if letters[axis] != "c"]
    if scales and all(letters[axis] in "zyx" for axis in spatial_axes):
        spacing = [scales[axis] for axis in spatial_axes]
    if isinstance(spacing, list) and len(spacing) == len(spatial_axes):
        reader.spacing = normalize_spacing(spacing)
    return reader
