"""A raw copy of a file that is stored in wide strips, so that tiles can be read from it.

A decoder reads a strip in full, so without the copy each strip is decoded once for every tile
along it.
"""

import math
from pathlib import Path

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.files import atomic_paths
from fieldwise.core.memory import get_available_memory, require_memory
from fieldwise.dense.model.axes import Shape
from fieldwise.io.rasters.base import MAX_SLAB_VALUES, RasterReader, Window, iterate_blocks
from fieldwise.io.rasters.views import RasterView

# Narrower strips are decoded only a few times.
_MIN_COPIED_WIDTH = 4096
# The decoder's buffer, the decoded slab and its transposed copy exist at the same time.
_SLAB_COPIES = 3


def copy_wide_strips(reader: RasterReader, block_shape: Shape, stem: Path) -> RasterReader:
    """Return ``reader``, or a copy next to ``stem`` if it is stored in wide strips.

    ``block_shape`` is the part of the array that is decoded at once. If one such block does not fit
    in memory, ``TooLargeError`` is raised.
    """
    require_memory(
        math.prod(map(min, block_shape, reader.shape, strict=True)) * reader.dtype.itemsize,
        f"Decoding one block of {reader.path}, of shape {block_shape},",
        "Save it with smaller tiles or chunks.",
    )
    axes = _order_axes(reader)
    shape, block = ([sizes[axis] for axis in axes] for sizes in (reader.shape, block_shape))
    wide_axes = [k for k in range(1, len(axes)) if block[k] >= shape[k] >= _MIN_COPIED_WIDTH]
    if not wide_axes:
        return reader
    row_axis, row_shape = wide_axes[0] - 1, shape[wide_axes[0] :]
    n_strips = max(MAX_SLAB_VALUES // (block[row_axis] * math.prod(row_shape)), 1)
    slab_shape = (*[1] * row_axis, min(n_strips * block[row_axis], shape[row_axis]), *row_shape)
    if _SLAB_COPIES * math.prod(slab_shape) * reader.dtype.itemsize > get_available_memory():
        return reader
    paths = [stem.with_suffix(suffix) for suffix in (".values", ".valid")]
    with (
        atomic_paths(paths) as (values_path, valid_path),
        values_path.open("wb") as values_file,
        valid_path.open("wb") as valid_file,
    ):
        for slab in iterate_blocks(tuple(shape), slab_shape):
            values, valid = reader.read_with_mask(tuple(slab[k] for k in np.argsort(axes)))
            values_file.write(np.ascontiguousarray(values.transpose(axes)).data)
            if valid is not None:
                valid_file.write(np.ascontiguousarray(valid).data)
    return _RawCopy(reader, paths[0], None if valid is None else paths[1])


class _RawCopy(RasterView):
    """Reads the samples of ``source``, stored with any label axis last, and their mask."""

    def __init__(self, source: RasterReader, values_path: Path, valid_path: Path | None) -> None:
        super().__init__(source, source.shape, source.dtype)
        self._values_path, self._valid_path = values_path, valid_path
        self._axes = _order_axes(source)
        self._n_spatial_axes = len(source.shape) - (source.label_axis is not None)

    def _read_with_mask(self, window: Window) -> tuple[Array, Array | None]:
        shape = tuple(self.shape[axis] for axis in self._axes)
        index = tuple(window[axis] for axis in self._axes)
        values = np.array(np.memmap(self._values_path, self.dtype, "r", shape=shape)[index])
        valid, count = None, self._n_spatial_axes
        if self._valid_path is not None:
            mapped = np.memmap(self._valid_path, np.bool_, "r", shape=shape[:count])
            valid = np.array(mapped[index[:count]])
        return values.transpose(np.argsort(self._axes)), valid


def _order_axes(reader: RasterReader) -> list[int]:
    """Return the axes of ``reader`` with its label axis last, so that slabs are contiguous."""
    return sorted(range(len(reader.shape)), key=lambda axis: axis == reader.label_axis)
