"""A disk cache of compiled kernels that cannot go stale.

Numba's own cache misses edits to callees in other files, omits compile flags from its key and
updates a shared index without a lock. Here each specialization is one immutable file, named by a
hash of all of its inputs.
"""

import functools
import hashlib
import logging
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core import caching, compiler, serialize

from fieldwise.core.files import atomic_path

_PACKAGE = Path(__file__).parents[2]
# Matches the module of an absolute import, and the list of names if it is a ``from`` import.
_IMPORT = re.compile(r"(?:from|import) fieldwise\b([\w.]*)(?: import (\([^)]*|.*))?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CODEGEN_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")

log = logging.getLogger("fieldwise.compile")


def get_cache_directory() -> Path:
    """Return the kernel directory: under ``NUMBA_CACHE_DIR`` if set, else the user's cache."""
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR, "fieldwise")
    return platformdirs.user_cache_path("fieldwise")


@functools.cache
def _find_source(module: str) -> Path | None:
    """Return the file of ``fieldwise`` + ``module``, or None if that is not a module."""
    path = _PACKAGE.joinpath(*module.split("."))
    return next(filter(Path.is_file, [path / "__init__.py", path.with_suffix(".py")]), None)


@functools.cache
def _scan_source(file: Path) -> tuple[bytes, list[Path]]:
    """Return the hash of a source file, and the files of this package that it imports."""
    source = file.read_bytes()
    modules = []
    for module, names in _IMPORT.findall(source.decode()):
        # Any imported name may itself be a submodule.
        modules += [module, *(f"{module}.{name}" for name in re.findall(r"\w+", names))]
    return hashlib.sha256(source).digest(), list(filter(None, map(_find_source, modules)))


def find_dependencies(file: Path) -> set[Path]:
    """Return ``file`` and every file of this package that it imports, directly or indirectly."""
    visited, pending = set(), [file]
    while pending:
        if (path := pending.pop()) not in visited:
            visited.add(path)
            pending += _scan_source(path)[1]
    return visited


@functools.cache
def compute_source_digest(file: Path) -> str:
    """Return a hash of the contents of ``find_dependencies(file)``."""
    hashes = sorted(_scan_source(path)[0] for path in find_dependencies(file))
    return hashlib.sha256(b"".join(hashes)).hexdigest()


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """The cache of one kernel, behind the interface that Numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        # Hashed at import: by the first call, an upgrade may have replaced the files.
        self._sources = compute_source_digest(Path(function.__code__.co_filename))

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
        settings = [getattr(numba.config, name) for name in _CODEGEN_SETTINGS]
        key = repr((self._sources, str(signature), codegen.magic_tuple(), versions, settings))
        return (
            get_cache_directory() / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(OSError):
            contents = self._get_path(sig, target_context.codegen()).read_bytes()
            checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                # Kernels need nothing of Numba's runtime, so its slow start-up is skipped.
                return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))
        log.info("compiling %s", self._name)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        payload = serialize.dumps(cres._reduce())
        path = self._get_path(sig, cres.codegen)
        # Without a writable directory, the next process compiles again.
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_path(path) as temporary_path:
                temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
