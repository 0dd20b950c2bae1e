"""Readers that present the samples of another reader in a different form, window by window."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.io.rasters.base import RasterMetadata, RasterReader, Window

_METADATA_NAMES = [name for name in vars(RasterMetadata) if not name.startswith("_")]


class RasterView(RasterReader):
    """A reader that starts with the metadata of ``source``, and reads through it."""

    def __init__(self, source: RasterReader, shape: Sequence[int], dtype: np.dtype | type) -> None:
        super().__init__(source.path, shape, dtype)
        vars(self).update({name: getattr(source, name) for name in _METADATA_NAMES})
        self.source = source

    def decompress_to(self, stem: Path) -> Self:
        return self.replace(source=self.source.decompress_to(stem))

    def _read(self, window: Window) -> Array:
        return self._read_with_mask(window)[0]


class PixelView(RasterView):
    """Applies ``function`` to each pixel. The channel axis, if there is one, becomes the last.

    ``function`` maps an array with a last axis of channels, which has length 1 if the source has
    no channel axis, to an array with or without such an axis. It must be picklable.
    """

    def __init__(self, source: RasterReader, function: Callable[[Array], Array]) -> None:
        grid = list(source.shape)
        n_channels = 1 if source.label_axis is None else grid.pop(source.label_axis)
        probe = function(np.zeros((1, n_channels), source.dtype))
        super().__init__(source, (*grid, *probe.shape[1:]), probe.dtype)
        self._function, self._n_spatial_axes = function, len(grid)
        self.label_axis = len(grid) if probe.ndim == 2 else None
        self.channel_axes = (self.label_axis,)

    def list_windows(self) -> list[Window]:
        axis, windows = self.source.label_axis, self.source.list_windows()
        return windows if axis is None else [item[:axis] + item[axis + 1 :] for item in windows]

    def _read_with_mask(self, window: Window) -> tuple[Array, Array | None]:
        spatial, axis = window[: self._n_spatial_axes], self.source.label_axis
        if axis is None:
            values, valid = self.source.read_with_mask(spatial)
            values = values[..., None]
        else:
            index = (*spatial[:axis], slice(None), *spatial[axis:])
            values, valid = self.source.read_with_mask(index)
            values = np.moveaxis(values, axis, -1)
        channels = window[self._n_spatial_axes :]
        return self._function(values)[(slice(None),) * len(spatial) + channels], valid


class AxisView(RasterView):
    """Keeps the source axes ``axes``, in that order, and reverses those in ``flipped``.

    An axis that is omitted must have length 1.
    """

    def __init__(
        self, source: RasterReader, axes: Sequence[int], flipped: Sequence[int] = ()
    ) -> None:
        super().__init__(source, [source.shape[axis] for axis in axes], source.dtype)
        self._axes, self._flipped = list(axes), tuple(flipped)

        def map_axis(axis: int | None) -> int | None:
            return self._axes.index(axis) if axis in self._axes else None

        self.label_axis = map_axis(source.label_axis)
        self.channel_axes = [
            "auto" if axis == "auto" else map_axis(axis) for axis in source.channel_axes
        ]
        spatial_axes = [axis for axis in range(len(source.shape)) if axis != source.label_axis]
        kept = [spatial_axes.index(axis) for axis in axes if axis in spatial_axes]
        self._spatial_axes = kept
        if kept != list(range(len(spatial_axes))) or flipped:
            self.spacing = source.spacing and tuple(source.spacing[axis] for axis in kept)
            self.axis_order = self.georeference = None
        if kept != sorted(kept) or flipped:
            self.headers = {}

    def list_windows(self) -> list[Window]:
        return [tuple(item[axis] for axis in self._axes) for item in self.source.list_windows()]

    def _read_with_mask(self, window: Window) -> tuple[Array, Array | None]:
        index = [slice(None)] * len(self.source.shape)
        for axis, part in zip(self._axes, window, strict=True):
            size, is_flipped = self.source.shape[axis], axis in self._flipped
            index[axis] = slice(size - part.stop, size - part.start) if is_flipped else part
        values, valid = self.source.read_with_mask(tuple(index))
        values = _select_axes(np.flip(values, self._flipped), self._axes)
        return values, None if valid is None else _select_axes(valid, self._spatial_axes)


class ChannelStack(RasterView):
    """Presents files of one shape, each with a single channel, as one array with channels last."""

    def __init__(self, sources: Sequence[RasterReader]) -> None:
        dtype = np.result_type(*(source.dtype for source in sources))
        super().__init__(sources[0], (*sources[0].shape, len(sources)), dtype)
        self._sources, self.label_axis = sources, len(sources[0].shape)
        self.channel_axes = (self.label_axis,)
        self.has_nodata = any(source.has_nodata for source in sources)

    def decompress_to(self, stem: Path) -> Self:
        sources = [
            source.decompress_to(stem.with_name(f"{stem.name}-{index}"))
            for index, source in enumerate(self._sources)
        ]
        return self.replace(source=sources[0], _sources=sources)

    def _read_with_mask(self, window: Window) -> tuple[Array, Array | None]:
        parts = [source.read_with_mask(window[:-1]) for source in self._sources[window[-1]]]
        masks = [valid for _, valid in parts if valid is not None]
        values = np.stack([channel for channel, _ in parts], axis=-1)
        return values, np.all(masks, axis=0) if masks else None


def drop_singleton_axes(reader: RasterReader) -> RasterReader:
    """Return ``reader`` without its axes of length 1."""
    axes = [axis for axis, size in enumerate(reader.shape) if size > 1]
    return AxisView(reader, axes) if 0 < len(axes) < len(reader.shape) else reader


def reverse_axes(reader: RasterReader) -> RasterReader:
    """Return the transpose of ``reader``, which turns (label, z, y, x) into (x, y, z, label)."""
    return AxisView(reader, range(len(reader.shape))[::-1])


def rotate_upright(reader: RasterReader) -> RasterReader:
    """Return a 2-D image as a viewer shows it, with its EXIF orientation applied."""
    if reader.orientation == 1:
        return reader
    axes = list(range(len(reader.shape)))
    row, column = (axis for axis in axes if axis != reader.label_axis)
    flips = {2: [column], 3: [row, column], 4: [row], 6: [row], 7: [row, column], 8: [column]}
    if reader.orientation >= 5:
        axes[row], axes[column] = column, row
    return AxisView(reader, axes, flips.get(reader.orientation, ())).replace(orientation=1)


def _select_axes(array: Array, axes: Sequence[int]) -> Array:
    omitted = [axis for axis in range(array.ndim) if axis not in axes]
    return array.transpose(*omitted, *axes)[(0,) * len(omitted)]
