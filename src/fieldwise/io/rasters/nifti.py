"""NIfTI volumes, through nibabel. Three axes are spatial, and a fourth holds channels or labels."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import nibabel
import numpy as np
from nibabel.openers import ImageOpener
from numpy.lib.recfunctions import structured_to_unstructured

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.files import atomic_path
from fieldwise.io.rasters.base import (
    Georeference,
    RasterOutput,
    RasterReader,
    Window,
    Windowed,
    iterate_slabs,
    wrap_decode_errors,
)

_MAX_NIFTI1_SIZE = 2**15 - 1
_MAX_DEFLATE_RATIO = 1032


class NiftiReader(RasterReader):
    """A volume with its slope and intercept applied. A single slice is a 2-D image."""

    def __init__(self, path: Path) -> None:
        volume = nibabel.load(path)
        header, proxy = volume.header, volume.dataobj
        n_bytes = proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize
        if n_bytes > path.stat().st_size * (_MAX_DEFLATE_RATIO if _is_compressed(path) else 1):
            raise EOFError(f"its header describes {n_bytes:,} bytes")
        grid = proxy.shape[:2] if proxy.shape[2:3] == (1,) else proxy.shape[:3]
        # Vector components are stored after a time axis of length 1.
        self._stored_shape = grid + tuple(size for size in proxy.shape[3:] if size > 1)
        self._data_path, self._is_scaled = path, (proxy.slope, proxy.inter) != (1, 0)
        if color_names := proxy.dtype.names:
            super().__init__(path, (*self._stored_shape, len(color_names)), np.uint8)
            self.color_model, self.has_alpha = "rgb", len(color_names) == 4
        else:
            super().__init__(path, self._stored_shape, "f4" if self._is_scaled else proxy.dtype)
        self.label_axis = len(grid) if len(self.shape) == len(grid) + 1 else None
        self.channel_axes, self.headers = (self.label_axis,), {"nifti": header}
        self.axis_order = "xyz" if len(grid) == 3 else None
        steps = volume.affine[:3, : len(grid)]
        has_affine = header["sform_code"] or header["qform_code"]
        # The identity is what people pass when they have no affine.
        if has_affine and not np.array_equal(volume.affine, np.eye(4)):
            corner = volume.affine[:3, 3] - steps.sum(axis=1) / 2
            self.georeference = Georeference(None, grid, np.column_stack([steps, corner]))
        # The sform takes precedence over pixdim. Both are float32.
        zooms, norms = np.array(header.get_zooms()[: len(grid)]), np.linalg.norm(steps, axis=0)
        use_zooms = self.georeference is None or np.allclose(zooms, norms, rtol=1e-4)
        self.spacing = tuple(map(float, zooms if use_zooms else norms))

    def list_windows(self) -> list[Window]:
        # The file is in column-major order.
        unsplit_axis = None if self.label_axis is None else 0
        return [window[::-1] for window in iterate_slabs(self.shape[::-1], unsplit_axis)]

    def decompress_to(self, stem: Path) -> Self:
        if not _is_compressed(self.path):
            return self
        with (
            atomic_path(path := stem.with_suffix(".nii")) as temporary_path,
            temporary_path.open("wb") as target,
            ImageOpener(self.path) as source,
            wrap_decode_errors(self.path),
        ):
            shutil.copyfileobj(source, target)
        return self.replace(_data_path=path)

    def _read(self, window: Window) -> Array:
        proxy = nibabel.load(self._data_path).dataobj.reshape(self._stored_shape)
        n_axes = len(self._stored_shape)
        if _is_compressed(self._data_path) and not self._is_scaled:
            # Slicing the proxy holds only the window in memory.
            values = proxy[window[:n_axes]]
        else:
            values = np.asarray(proxy.get_unscaled()[window[:n_axes]])
        if values.dtype.names:
            return structured_to_unstructured(values)[..., window[-1]]
        if self._is_scaled:
            return values.astype(np.float32) * np.float32(proxy.slope) + np.float32(proxy.inter)
        return values


class _ReversedVolume:
    """A view of ``values`` with its three spatial axes reversed. Any label axis stays last."""

    def __init__(self, values: Windowed) -> None:
        self._values, self.dtype = values, values.dtype
        self.shape = (*values.shape[2::-1], *values.shape[3:])

    def __getitem__(self, window: Window) -> Array:
        return self._values[*window[2::-1], *window[3:]].swapaxes(0, 2)


def open_file(path: Path, role: str) -> RasterReader:
    return NiftiReader(path)


def write_file(path: Path, output: RasterOutput) -> None:
    if len(output.grid) > 3:
        raise FieldwiseError(
            f"A NIfTI file holds up to three spatial axes, but {output.name} has shape "
            f"{output.shape}. Write a .npy file instead."
        )
    if len(output.grid) == 3 and output.sources and output.sources[0].axis_order == "zyx":
        # A NIfTI volume is always (x, y, z).
        spacing = None if output.spacing is None else output.spacing[::-1]
        output = replace(output, values=_ReversedVolume(output.values), spacing=spacing)
    output = output.with_channel_axis(len(output.grid))
    header = _build_header(output)
    with ImageOpener(path, "wb") as file:
        header.write_to(file)
        file.write(bytes(header.get_data_offset() - file.tell()))
        for window in iterate_slabs(output.shape[::-1]):
            values = output.read(window[::-1]).astype(header.get_data_dtype(), copy=False)
            file.write(values.tobytes("F"))


def _build_header(output: RasterOutput) -> Any:
    """Return a copy of the source's header, or a new one, that describes ``output``'s values."""
    padding = (1,) * (3 - len(output.grid))
    shape = output.grid
    if (source_header := output.find_header("nifti")) is not None:
        header = source_header.copy()
        shape += padding[: len(header.get_data_shape()) - len(shape)]
    else:
        is_small = max(output.shape) <= _MAX_NIFTI1_SIZE
        header = nibabel.Nifti1Header() if is_small else nibabel.Nifti2Header()
        spacing = np.broadcast_to(output.spacing or 1, len(output.grid))
        header.set_data_shape(output.grid + padding)
        for set_affine in (header.set_qform, header.set_sform):
            set_affine(np.diag([*spacing, *padding, 1]), "aligned")
    if output.channel_axis is not None:
        shape = (*output.grid, *padding, output.shape[-1])
    header.set_data_shape(shape)
    # NIfTI has neither booleans nor half precision.
    dtype = output.values.dtype
    header.set_data_dtype({"b1": "u1", "f2": "f4"}.get(dtype.str[1:], dtype))
    header.set_slope_inter(1, 0)
    header.set_intent("label" if output.name == "labels" else "none")
    header.set_data_offset(0)
    header["cal_min"] = header["cal_max"] = 0
    return header


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
