"""The raster formats, and the choice of a format by file name.

A format is an entry of ``FORMATS`` and a module with two functions: ``open_file(path, role)``,
which returns a ``RasterReader`` of the stored samples, and ``write_file(path, output)``. ``role``
is the argument of ``refine`` that the file is for. A module is imported on first use.
"""

import os
from pathlib import Path
from types import ModuleType

import numpy as np

from fieldwise.core.errors import FieldwiseError, import_extra
from fieldwise.io.rasters.base import RasterOutput, RasterReader, wrap_decode_errors
from fieldwise.io.rasters.roles import interpret_samples

_PHOTO_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".pbm", ".pgm", ".ppm", ".webp", ".gif")
FORMATS = {
    **dict.fromkeys(_PHOTO_SUFFIXES, "pillow_format"),
    ".npy": "numpy_format",
    ".npz": "numpy_format",
    ".tif": "tiff",
    ".tiff": "tiff",
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".zarr": "zarr_format",
}
ARRAY_SUFFIXES = tuple(suffix for suffix in FORMATS if suffix not in _PHOTO_SUFFIXES)
"""The suffixes of the formats that store any real array exactly."""
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".joblib")
WORLD_SUFFIXES = (".tfw", ".tifw", ".tiffw", ".wld")
# The files that GDAL reads with a TIFF: those named after its full name, and after its stem.
_NAME_SIDECARS = (".aux.xml", ".msk")
_STEM_SIDECARS = (*WORLD_SUFFIXES, ".tab", ".rpb", "_rpc.txt")
_ZARR_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")


def get_suffix(path: Path) -> str:
    """Return the suffix in lower case, with both parts of one such as ``.nii.gz``."""
    name = path.name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else path.suffix.lower()


def get_stem(path: Path) -> str:
    """Return the name without its format: ``a.b`` for ``a.b.nii.gz`` or ``a.b.ome.tif``."""
    return path.name[: len(path.name) - len(get_suffix(path))].removesuffix(".ome")


def get_array_suffix(path: Path) -> str | None:
    """Return the suffix of an output in the format of ``path``, or None for a photo format."""
    if _is_zarr(path):
        return ".zarr"
    return suffix if (suffix := get_suffix(path)) in ARRAY_SUFFIXES else None


def is_directory(path: Path) -> bool:
    """Return whether ``path`` is a directory of files, as opposed to a file or a Zarr store."""
    return path.is_dir() and not _is_zarr(path)


def list_sidecars(path: Path) -> list[Path]:
    """Return the existing files that determine the georeferencing or the mask of a TIFF."""
    if FORMATS.get(get_suffix(path)) != "tiff":
        return []
    stem = path.with_suffix("")
    names = [f"{path}{suffix}" for suffix in _NAME_SIDECARS]
    names += [f"{stem}{case(end)}" for end in _STEM_SIDECARS for case in (str.lower, str.upper)]
    return list(map(Path, filter(os.path.isfile, names)))


def open_samples(path: Path, role: str) -> RasterReader:
    """Open ``path``, and return its samples as they are stored."""
    if get_suffix(path) in _PICKLE_SUFFIXES:
        raise FieldwiseError(
            f"{path} is a pickle, which could run any code, so it is never loaded. Save a plain "
            "array with numpy.save(path, values), or from torch, numpy.save(path, t.cpu().numpy())."
        )
    if is_directory(path):
        raise FieldwiseError(f"{path} is a directory. Expected a file for {role}.")
    with wrap_decode_errors(path):
        return _import_format(path).open_file(path, role)


def open_raster(path: Path, role: str) -> RasterReader:
    """Open ``path`` as the argument ``role`` of ``refine``, such as ``"image"`` or ``"labels"``."""
    return interpret_samples(open_samples(path, role), role)


def check_writable(path: Path, name: str) -> None:
    """Raise ``FieldwiseError`` unless the format of ``path`` is installed and can hold ``name``."""
    suffixes = (".png", *ARRAY_SUFFIXES) if name == "labels" else ARRAY_SUFFIXES
    check_suffix(path, suffixes, name)
    _import_format(path)


def check_output_layout(path: Path, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise ``FieldwiseError`` if ``path`` is a PNG that cannot hold such an array."""
    if get_suffix(path) == ".png":
        _import_format(path).check_layout(name, shape, dtype)


def check_suffix(path: Path, suffixes: tuple[str, ...], content: str) -> None:
    """Raise ``FieldwiseError``, naming ``content``, unless ``path`` has one of ``suffixes``."""
    if get_suffix(path) not in suffixes:
        raise FieldwiseError(
            f"cannot write {content} to {path}. Use one of: {', '.join(suffixes)}."
        )


def write_raster(path: Path, output: RasterOutput) -> None:
    """Write ``output`` in the format of the suffix of ``path``. Any failed write raises."""
    _import_format(path).write_file(path, output)


def _is_zarr(path: Path) -> bool:
    return get_suffix(path) == ".zarr" or (
        path.is_dir() and any((path / name).is_file() for name in _ZARR_METADATA_FILES)
    )


def _import_format(path: Path) -> ModuleType:
    # Pillow identifies a file by its content, so it also receives unknown suffixes.
    name = "zarr_format" if _is_zarr(path) else FORMATS.get(get_suffix(path), "pillow_format")
    return import_extra(f"fieldwise.io.rasters.{name}", "formats")
