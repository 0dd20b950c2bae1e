"""Atomic replacement of files, and the checks that keep an output from destroying data."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fieldwise.core.errors import FieldwiseError

SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".msk.ovr")
"""GDAL appends these to a raster's name for its metadata, overviews and mask."""
_TIFF_SUFFIXES = (".tif", ".tiff", ".TIF", ".TIFF")
_TIFF_WORLD_SUFFIXES = (".tfw", ".tifw", ".tiffw", ".TFW", ".TIFW", ".TIFFW")


@contextmanager
def atomic_paths(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a hidden sibling of each of ``paths``. They replace ``paths`` if the block succeeds.

    A temporary path keeps the suffixes, since writers select their format by them. It may already
    exist as an empty file. A replaced file passes on its mode and group, and its sidecars are
    replaced or removed.
    """
    pairs = [(_create_temporary_name(path), path) for path in paths]
    try:
        for temporary_path, path in pairs:
            if path.is_file():
                # The new content must not be more widely readable than the old, even briefly.
                temporary_path.touch(mode=0o600)
        yield [temporary_path for temporary_path, _ in pairs]
        for temporary_path, path in pairs:
            if path.exists():
                _prepare_replacement(temporary_path, path)
        for temporary_path, path in pairs:
            _replace_output(temporary_path, path)
    finally:
        for temporary_path, _ in pairs:
            remove_with_sidecars(temporary_path)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` on success, as in ``atomic_paths``."""
    with atomic_paths([path]) as (temporary_path,):
        yield temporary_path


def get_checkpoint_directory(path: Path, key: str) -> Path:
    """Return a hidden sibling of ``path`` whose name is the same in every run with this ``key``."""
    digest = hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
    return path.with_name(f"{_get_temporary_prefix(path)}_{digest}")


def remove_temporary_files(paths: Iterable[Path]) -> None:
    """Remove the temporary files and checkpoints that killed processes left for ``paths``."""
    prefixes: dict[Path, set[str]] = {}
    for path in paths:
        prefixes.setdefault(path.parent, set()).add(_get_temporary_prefix(path))
    for directory, names in prefixes.items():
        for temporary_path in directory.glob(".partial-*"):
            if temporary_path.name.partition("_")[0] in names:
                _remove_path(temporary_path)


def remove_with_sidecars(path: Path) -> None:
    """Remove the file or directory ``path`` and its sidecars, if they exist."""
    for target in (path, *_list_sidecars(path)):
        _remove_path(target)


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path], force: bool) -> None:
    """Raise ``FieldwiseError`` if an output cannot be written, or writing it would destroy data.

    An existing output needs ``force``. One that is an input, contains an input or is a part of one
    is rejected even with ``force``.
    """
    inputs = list(inputs)
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise FieldwiseError("Two outputs have the same path. Give each its own.")
    for path in outputs:
        if not path.parent.is_dir():
            raise FieldwiseError(f"cannot write {path}: create the directory {path.parent} first.")
        for target in filter(Path.exists, (path, *_list_sidecars(path))):
            _check_holds_no_input(target, inputs)
        if path.exists():
            if not (path.is_file() or _is_zarr_array(path)):
                raise FieldwiseError(f"{path} is a directory or a device. Expected a file name.")
            if not force:
                raise FieldwiseError(
                    f"{path} exists. Choose another name, or pass force=True.", parameter="force"
                )


def _check_holds_no_input(path: Path, inputs: Collection[Path]) -> None:
    resolved = path.resolve()
    for source in filter(Path.exists, inputs):
        if path.samefile(source):
            relation = "is an input"
        elif path.is_dir() and source.resolve().is_relative_to(resolved):
            relation = f"contains the input {source}"
        elif source.is_dir() and resolved.is_relative_to(source.resolve()):
            relation = f"is a part of the input {source}"
        else:
            continue
        raise FieldwiseError(f"{path} {relation}, so it is never replaced. Choose another output.")


def _prepare_replacement(temporary_path: Path, path: Path) -> None:
    """Flush ``temporary_path`` to the disk, and give it the group and the mode of ``path``."""
    # A file system may report a full disk or an exceeded quota only when the data is flushed.
    for member in filter(Path.is_file, (temporary_path, *temporary_path.rglob("*"))):
        with member.open("rb+") as file:
            os.fsync(file.fileno())
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(temporary_path, -1, path.stat().st_gid)
    # File systems such as FAT have no modes.
    with suppress(PermissionError):
        shutil.copymode(path, temporary_path)


def _replace_output(temporary_path: Path, path: Path) -> None:
    stale_world_files = _list_world_files(path)
    if temporary_path.is_dir() and path.exists():
        # A directory cannot replace another in one step.
        backup_path = path.rename(_create_temporary_name(path))
        try:
            temporary_path.replace(path)
        except BaseException:
            backup_path.replace(path)
            raise
        _remove_path(backup_path)
    else:
        temporary_path.replace(path)
    for new, old in zip(_list_sidecars(temporary_path), _list_sidecars(path), strict=True):
        if new.exists():
            new.replace(old)
        else:
            _remove_path(old)
    for world_file in stale_world_files:
        _remove_path(world_file)


def _list_sidecars(path: Path) -> list[Path]:
    return [path.with_name(path.name + suffix) for suffix in SIDECAR_SUFFIXES]


def _list_world_files(path: Path) -> list[Path]:
    """Return the names of the world files that describe the existing TIFF ``path`` and no other."""
    if path.suffix not in _TIFF_SUFFIXES or not path.exists():
        return []
    siblings = filter(Path.exists, map(path.with_suffix, _TIFF_SUFFIXES))
    is_unique = all(map(path.samefile, siblings))
    return list(map(path.with_suffix, _TIFF_WORLD_SUFFIXES)) if is_unique else []


def _get_temporary_prefix(path: Path) -> str:
    return f".partial-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}"


def _create_temporary_name(path: Path) -> Path:
    # Only the end of the suffixes is kept, since the name must stay within the length limit.
    suffixes = "".join(path.suffixes[-2:])[-16:]
    return path.with_name(f"{_get_temporary_prefix(path)}_{os.urandom(6).hex()}{suffixes}")


def _remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists(follow_symlinks=False):
        path.unlink(missing_ok=True)


def _is_zarr_array(path: Path) -> bool:
    """Return whether the directory ``path`` is one Zarr array, as opposed to a group."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((path / "zarr.json").read_bytes())["node_type"] == "array"
    return (path / ".zarray").is_file()
