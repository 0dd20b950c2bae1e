"""What a format returns when it opens a file, and what it receives when it writes one."""

import copy
import errno
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.dense.model.axes import ChannelAxis, Shape

type Window = tuple[slice, ...]
type AxisOrder = Literal["xyz", "zyx"]
type ColorModel = Literal["bands", "rgb", "cmyk", "ycbcr"]

SCORE_ROLES = ("probabilities", "logits", "energies")
MAX_SLAB_VALUES = 2**24


class Georeference(NamedTuple):
    """The position of a grid in world coordinates."""

    crs: Any
    """The horizontal coordinate reference system, or None if the file names none."""
    grid: Shape
    affine: Array
    """Maps ``(*index, 1)`` to a position. Index 0 is the outer edge of the first pixel."""

    def matches(self, other: Georeference) -> bool:
        """Return whether the two grids cover the same region in the same orientation.

        The tolerance is half a pixel, or one coarse pixel if the resolutions differ, since the size
        of a coarser grid is rounded.
        """
        if self.crs and other.crs and self.crs != other.crs:
            return False
        if self.affine.shape != other.affine.shape:
            return False
        coarse, fine = sorted((self, other), key=lambda item: math.prod(item.grid))
        corners = np.array(list(itertools.product(*[(0, 1)] * len(fine.grid))))
        world = (corners * fine.grid) @ fine.affine[:, :-1].T + fine.affine[:, -1]
        indices = (world - coarse.affine[:, -1]) @ np.linalg.pinv(coarse.affine[:, :-1]).T
        tolerance = 0.5 if self.grid == other.grid else 1
        return bool(np.abs(indices - corners * coarse.grid).max() < tolerance)


class RasterMetadata:
    """What a file records about its samples. A reader sets the attributes that its format has."""

    channel_axes: Sequence[ChannelAxis] = ("auto",)
    """The candidates for an image's channel axis, the most probable first."""
    label_axis: int | None = None
    """The axis of bands or channels, if the file names one."""
    axis_order: AxisOrder | None = None
    """The order of a volume's spatial axes, if the file records it."""
    spacing: tuple[float, ...] | None = None
    georeference: Georeference | None = None
    headers: Mapping[str, Any] = {}
    """By format name, what an output in that format inherits from this file."""
    color_model: ColorModel = "bands"
    """The meaning of the channels along ``label_axis``."""
    has_alpha = False
    """Whether the last channel is opacity."""
    palette: Array | None = None
    """uint8 of shape ``(n_entries, 3)``, or ``(n_entries, 4)`` with opacity."""
    max_value: int | None = None
    """The full-scale sample, if it is not the maximum of the dtype."""
    orientation = 1
    """The EXIF orientation, from 1 to 8. Samples are returned as stored."""
    nodata: float | None = None
    has_nodata = False
    """Whether the file can mark pixels as nodata."""
    masks_nodata_value = True
    """If False, a sample that equals ``nodata`` is valid."""
    is_photo = False
    """Whether the file is a 2-D image that a PNG could represent."""
    is_lossy = False


class RasterReader(RasterMetadata):
    """An array in a file, which is read by windows. A subclass implements ``_read``.

    A reader keeps no file open, so threads can share it and it can be pickled.
    """

    def __init__(self, path: Path, shape: Sequence[int], dtype: Any) -> None:
        self.path, self.shape = path, tuple(map(int, shape))
        self.dtype = np.dtype(dtype).newbyteorder("=")
        if self.dtype.kind not in "biuf":
            raise FieldwiseError(f"{path} has dtype {self.dtype}, expected real numbers.")
        if not self.shape or 0 in self.shape:
            raise FieldwiseError(f"{path} has shape {self.shape}, so it has no pixels.")

    def read(self, window: Window = ()) -> Array:
        """Return the samples in ``window``. Axes that it omits at the end are read in full."""
        with wrap_decode_errors(self.path):
            return self._read(self._normalize_window(window)).astype(self.dtype, copy=False)

    def read_with_mask(self, window: Window = ()) -> tuple[Array, Array | None]:
        """Return the samples in ``window``, and None or a spatial mask that is False on nodata."""
        with wrap_decode_errors(self.path):
            values, valid = self._read_with_mask(self._normalize_window(window))
            return values.astype(self.dtype, copy=False), valid

    def list_windows(self) -> list[Window]:
        """Return windows that cover the array, fit in memory and are efficient to read."""
        return list(iterate_slabs(self.shape, self.label_axis))

    def decompress_to(self, stem: Path) -> RasterReader:
        """Return a reader that is fast on windows, writing ``stem`` plus a suffix if necessary."""
        return self

    def replace(self, **attributes: Any) -> Self:
        """Return a shallow copy with other values of ``attributes``."""
        reader = copy.copy(self)
        vars(reader).update(attributes)
        return reader

    def _read(self, window: Window) -> Array:
        raise NotImplementedError

    def _read_with_mask(self, window: Window) -> tuple[Array, Array | None]:
        return self._read(window), None

    def _normalize_window(self, window: Window) -> Window:
        parts = zip(_pad_window(window, self.shape), self.shape, strict=True)
        return tuple(slice(*part.indices(size)[:2]) for part, size in parts)


class Windowed(Protocol):
    """An array, or a larger store that is sliced like one."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, window: Window, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class RasterOutput:
    """An array to write, with the metadata that the file should record."""

    name: str
    """The name of the array in an archive, such as ``"labels"``."""
    values: Windowed
    """Any channel or label axis is last."""
    channel_axis: int | None = None
    """The position of that axis in the file, if the format permits a choice."""
    sources: Sequence[RasterReader] = ()
    """The inputs on the same grid, whose headers the file inherits."""
    spacing: Sequence[float] | None = None
    palette: Array | None = None
    nodata: float | None = None
    read_valid_mask: Callable[[Window], Array] | None = None
    """For floating-point values: maps a spatial window to the pixels that are not nodata."""
    is_rgb: bool = False
    """Whether the first three channels are red, green and blue."""
    has_alpha: bool = False

    @property
    def grid(self) -> Shape:
        return self.values.shape if self.channel_axis is None else self.values.shape[:-1]

    @property
    def shape(self) -> Shape:
        """The shape in the file."""
        if (axis := self.channel_axis) is None:
            return self.grid
        return (*self.grid[:axis], self.values.shape[-1], *self.grid[axis:])

    @property
    def axis_names(self) -> str | None:
        """One of ``czyx`` for each axis in the file, or None above three spatial axes."""
        if len(self.grid) > 3:
            return None
        is_xyz = len(self.grid) == 3 and any(file.axis_order == "xyz" for file in self.sources[:1])
        names = "xyz" if is_xyz else "zyx"[-len(self.grid) :]
        axis = self.channel_axis
        return names if axis is None else f"{names[:axis]}c{names[axis:]}"

    def with_channel_axis(self, axis: int) -> RasterOutput:
        return self if self.channel_axis is None else replace(self, channel_axis=axis)

    def find_header(self, format_name: str) -> Any:
        """Return the first header of the format ``format_name`` among the sources, or None."""
        headers = (source.headers.get(format_name) for source in self.sources)
        return next((header for header in headers if header is not None), None)

    def read(self, window: Window = ()) -> Array:
        """Return the values in ``window``, which indexes the file's axes."""
        window = _pad_window(window, self.shape)
        if (axis := self.channel_axis) is None:
            return self.values[window]
        return np.moveaxis(self.values[*window[:axis], *window[axis + 1 :], window[axis]], -1, axis)


def apply_axis_names(reader: RasterReader, names: str) -> None:
    """Set the axis attributes of ``reader`` from ``names``, such as ``"czyx"``."""
    reader.label_axis = names.index("c") if "c" in names else None
    reader.channel_axes = (reader.label_axis,)
    match names.replace("c", ""):
        case "xyz" | "zyx" as order:
            reader.axis_order = order


def normalize_spacing(spacing: Any) -> tuple[float, ...] | None:
    """Return ``spacing`` relative to its smallest entry, so that sigmas stay in pixels."""
    if not spacing or not min(spacing) > 0:
        return None
    return tuple(float(step / min(spacing)) for step in spacing)


def iterate_blocks(shape: Shape, block_shape: Sequence[int]) -> Iterator[Window]:
    """Yield windows of ``block_shape``, clipped to ``shape``, in row-major order."""
    slices = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, block_shape, strict=True)
    )
    return itertools.product(*slices)


def iterate_slabs(shape: Shape, unsplit_axis: int | None = None) -> Iterator[Window]:
    """Yield windows that fit in memory, in row-major order. Each spans all of ``unsplit_axis``."""
    block_shape = list(shape)
    for axis in range(len(shape)):
        if axis != unsplit_axis:
            block_shape[axis] = 1
            block_shape[axis] = min(max(MAX_SLAB_VALUES // math.prod(block_shape), 1), shape[axis])
    return iterate_blocks(shape, block_shape)


@contextmanager
def wrap_decode_errors(path: Path) -> Iterator[None]:
    """Turn a decoder's exception, which can be of almost any type, into a ``FieldwiseError``."""
    try:
        yield
    except FieldwiseError, MemoryError, PermissionError, FileNotFoundError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG, errno.EIO):
            raise
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise TooLargeError(
                f"Reading {path} needs more memory or address space than this process may use. "
                "Raise its limit (ulimit -v), or save the file as a tiled TIFF or as Zarr."
            ) from error
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise FieldwiseError(
            f"cannot decode {path}: {cause}. If the file is damaged or truncated, save it again."
        ) from error


def _pad_window(window: Window, shape: Shape) -> Window:
    return window + (slice(None),) * (len(shape) - len(window))
