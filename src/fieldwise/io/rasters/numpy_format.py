"""NumPy's ``.npy`` and ``.npz`` files. Nothing is ever unpickled."""

import math
import mmap
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.files import atomic_path
from fieldwise.core.memory import require_memory
from fieldwise.io.rasters.base import (
    RasterOutput,
    RasterReader,
    Window,
    apply_axis_names,
    iterate_slabs,
)

# The comment of an archive that fieldwise wrote is this prefix and one letter per axis.
_AXES_COMMENT = b"axes="


class NpyReader(RasterReader):
    """A ``.npy`` file. It is mapped again for each window, which releases the pages read before."""

    def _read(self, window: Window) -> Array:
        values = _map_array(self.path)[window]
        if values.flags.forc:
            # Touch each page, so that the disk is read now and not during the computation.
            values.ravel("K")[:: mmap.PAGESIZE // values.itemsize].any()
        return values


class SequentialReader(RasterReader):
    """A file that can only be decoded in full. A subclass implements ``_decode``."""

    _decompressed_path: Path | None = None

    def list_windows(self) -> list[Window]:
        return [(slice(None),) * len(self.shape)]

    def decompress_to(self, stem: Path) -> Self:
        with atomic_path(path := stem.with_suffix(".npy")) as temporary_path:
            np.save(temporary_path, self.read())
        return self.replace(_decompressed_path=path, _values=None)

    def _read(self, window: Window) -> Array:
        path = self._decompressed_path
        return (self._decode() if path is None else _map_array(path))[window]

    def _decode(self) -> Array:
        raise NotImplementedError


class NpzReader(SequentialReader):
    """One array of a ``.npz`` archive."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, member: str) -> None:
        with archive.open(member) as file:
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0
                if is_version_1
                else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read_header(file)
        if dtype.hasobject or math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
            raise ValueError("the header does not describe the data")
        super().__init__(path, shape, dtype)
        self._member = member
        if archive.comment.startswith(_AXES_COMMENT):
            apply_axis_names(self, archive.comment.removeprefix(_AXES_COMMENT).decode())

    def _decode(self) -> Array:
        n_bytes = math.prod(self.shape) * self.dtype.itemsize
        require_memory(n_bytes, f"Reading {self.path}", "Save it as .npy, which is read by tiles.")
        with (
            _wrap_numpy_errors(self.path),
            zipfile.ZipFile(self.path) as archive,
            archive.open(self._member) as file,
        ):
            return np.lib.format.read_array(file, allow_pickle=False)


def open_file(path: Path, role: str) -> RasterReader:
    """Open a ``.npy``; or in a ``.npz``, the only array or the one called ``role``."""
    if path.suffix.lower() == ".npy":
        values = _map_array(path)
        return NpyReader(path, values.shape, values.dtype)
    with _wrap_numpy_errors(path), zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if len(members) != 1 and role not in members:
            raise FieldwiseError(
                f"{path} holds the arrays {list(members)}. Save one alone, or name it {role!r}."
            )
        return NpzReader(path, archive, members.get(role) or archive.namelist()[0])


def write_file(path: Path, output: RasterOutput) -> None:
    descriptor = np.lib.format.dtype_to_descr(output.values.dtype)
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("wb"))
        if path.suffix.lower() == ".npz":
            archive = stack.enter_context(zipfile.ZipFile(file, "w"))
            if output.axis_names:
                archive.comment = _AXES_COMMENT + output.axis_names.encode()
            file = stack.enter_context(archive.open(f"{output.name}.npy", "w", force_zip64=True))
        header = {"descr": descriptor, "fortran_order": False, "shape": output.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for window in iterate_slabs(output.shape):
            file.write(np.ascontiguousarray(output.read(window)).data.cast("B"))


def _map_array(path: Path) -> Array:
    # Mapping checks the size that the header claims without allocating it.
    with _wrap_numpy_errors(path):
        return np.asarray(np.lib.format.open_memmap(path, "r"))


@contextmanager
def _wrap_numpy_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FieldwiseError:
        raise
    except (ValueError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise FieldwiseError(
            f"{path} is truncated, damaged or holds pickled objects, which are never loaded. "
            "Save a plain array with numpy.save(path, numpy.asarray(values))."
        ) from error
