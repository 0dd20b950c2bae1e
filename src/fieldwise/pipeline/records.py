"""The record of an output of a directory, from which a rerun tells whether to write it again.

Each output has its own small JSON file in a hidden directory, so workers on several machines never
write to the same file. The record is saved before the temporary file is renamed, so a kill at any
moment leaves no output that a rerun would treat as a foreign file.
"""

import enum
import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fieldwise.core.errors import FieldwiseError
from fieldwise.core.files import atomic_path
from fieldwise.io.rasters.registry import open_samples

RECORD_DIRECTORY = ".fieldwise"
_FORMAT_VERSION = 1
# The content of a larger input is never compared, since that would take longer than refining it.
_MAX_CHECKSUMMED_INPUT_BYTES = 2**20
# A smaller output is verified even if its size and modification time are as recorded.
_MAX_ALWAYS_VERIFIED_BYTES = 2**16


class OutputStatus(enum.Enum):
    """How a recorded output compares with the file that is there now."""

    INTACT = enum.auto()
    INCOMPLETE = enum.auto()
    """It is missing, damaged or the version that an interrupted run was about to replace."""
    EDITED = enum.auto()
    """It is readable, but fieldwise did not write this content."""


class FileState(NamedTuple):
    """The size and timestamps of a file or a Zarr store, and the checksum of a small one."""

    size: int
    modification_time: int
    change_time: int
    checksum: int | None = None

    @classmethod
    def read(cls, path: Path, with_checksum: bool = False) -> FileState:
        stats = [member.stat() for member in _list_members(path)]
        size = sum(stat.st_size for stat in stats)
        is_small = with_checksum and size <= _MAX_CHECKSUMMED_INPUT_BYTES
        return cls(
            size,
            max((stat.st_mtime_ns for stat in stats), default=0),
            max((stat.st_ctime_ns for stat in stats), default=0),
            _compute_checksum(path) if is_small else None,
        )

    def matches(self, path: Path) -> bool:
        """Return whether ``path`` is unchanged. A small file may have been copied or touched."""
        current = FileState.read(path)
        if current[:3] == self[:3]:
            return True
        is_comparable = self.checksum is not None and current.size == self.size
        return is_comparable and _compute_checksum(path) == self.checksum


@dataclass(frozen=True, kw_only=True)
class OutputRecord:
    """What an output was computed from, and what was written."""

    options_digest: str
    encoding_digest: str
    summary: Sequence[Any]
    """The ``ValueSummary`` of the scores, so that a rerun need not decode them."""
    inputs: Sequence[Sequence[Any]] = ()
    """A ``FileState`` for each input file."""
    name: str = ""
    size: int = 0
    n_files: int = 0
    checksum: int = 0
    replaced_checksum: int | None = None
    """That of the earlier output, which stays in place if the run is killed before the rename."""
    version: int = _FORMAT_VERSION

    @classmethod
    def load(cls, path: Path) -> OutputRecord | None:
        """Return the record at ``path``, or None if it is missing, damaged or incompatible."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            record = cls(**json.loads(path.read_bytes()))
            if record.version == _FORMAT_VERSION and record.name == Path(record.name).name:
                return record
        return None

    def save(self, path: Path, output_path: Path, temporary_path: Path) -> None:
        """Record that the content of ``temporary_path`` is about to become ``output_path``."""
        state = FileState.read(temporary_path)
        record = replace(
            self,
            name=output_path.name,
            size=state.size,
            n_files=len(_list_members(temporary_path)),
            checksum=_compute_checksum(temporary_path),
        )
        with atomic_path(path) as temporary_record:
            temporary_record.write_text(json.dumps(asdict(record)))
            # The record carries the modification time of the output as its own.
            os.utime(temporary_record, ns=(state.modification_time,) * 2)

    def has_current_inputs(self, paths: Sequence[Path]) -> bool:
        """Return whether the files ``paths`` are the ones that the output was computed from."""
        return len(paths) == len(self.inputs) and all(
            FileState(*state).matches(path) for state, path in zip(self.inputs, paths, strict=True)
        )

    def get_output_status(self, path: Path, output_path: Path, role: str) -> OutputStatus:
        """Compare the file ``output_path`` with this record, which is stored at ``path``."""
        if not output_path.exists():
            return OutputStatus.INCOMPLETE
        state = FileState.read(output_path)
        is_untouched = state.modification_time == path.stat().st_mtime_ns
        if is_untouched and state.size == self.size > _MAX_ALWAYS_VERIFIED_BYTES:
            return OutputStatus.INTACT
        checksum = _compute_checksum(output_path)
        if checksum == self.checksum and state.size == self.size:
            return OutputStatus.INTACT
        # A Zarr array that has lost chunks is still readable.
        has_lost_files = len(_list_members(output_path)) < self.n_files
        if is_untouched or has_lost_files or checksum == self.replaced_checksum:
            return OutputStatus.INCOMPLETE
        return OutputStatus.EDITED if _is_readable(output_path, role) else OutputStatus.INCOMPLETE


def get_record_path(output_directory: Path, key: str) -> Path:
    """Return the record path of the output whose relative path without suffix is ``key``."""
    return output_directory / RECORD_DIRECTORY / f"{compute_digest(key)}.json"


def compute_digest(value: object) -> str:
    """Return a hexadecimal digest of ``repr(value)``."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _list_members(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _compute_checksum(path: Path) -> int:
    checksum = 0
    for member in _list_members(path):
        checksum = zlib.crc32(member.relative_to(path).as_posix().encode(), checksum)
        with member.open("rb", buffering=0) as file:
            while chunk := file.read(2**18):
                checksum = zlib.crc32(chunk, checksum)
    return checksum


def _is_readable(path: Path, role: str) -> bool:
    try:
        reader = open_samples(path, role)
        for window in reader.list_windows():
            reader.read(window)
    except FieldwiseError:
        return False
    return True
