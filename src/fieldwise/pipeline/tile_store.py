"""An array on disk that is stored as one file per tile."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.files import atomic_path
from fieldwise.dense.model.axes import Shape
from fieldwise.io.rasters.base import Window


@dataclass(frozen=True)
class TileStore:
    """An array of ``shape``, whose leading axes are divided into tiles of ``tile_shape``.

    A tile is identified by its origin, the index of its first element.
    """

    directory: Path
    name: str
    shape: Shape
    dtype: np.dtype
    tile_shape: Shape

    def has_tile(self, origin: Shape) -> bool:
        """Return whether the tile's file exists and is complete."""
        try:
            tile = self.read_tile(origin)
        except OSError, ValueError, EOFError:
            return False
        extents = zip(origin, self.tile_shape, self.shape, strict=False)
        shape = tuple(min(size, total - start) for start, size, total in extents)
        return tile.dtype == self.dtype and tile.shape == shape + self.shape[len(shape) :]

    def write_tile(self, origin: Shape, values: Array) -> None:
        with atomic_path(self._get_path(origin)) as temporary_path:
            np.save(temporary_path, np.ascontiguousarray(values, self.dtype))

    def __getitem__(self, window: Window) -> Array:
        ranges = [range(size)[part] for part, size in zip(window, self.shape, strict=True)]
        values = np.empty(list(map(len, ranges)), self.dtype)
        overlaps = [_find_overlaps(*pair) for pair in zip(ranges, self.tile_shape, strict=False)]
        for parts in itertools.product(*overlaps):
            origin, source, destination = zip(*parts, strict=True)
            values[destination] = self.read_tile(origin)[source + window[len(source) :]]
        return values

    def read_tile(self, origin: Shape) -> Array:
        """Return the tile as a read-only memory map."""
        return np.lib.format.open_memmap(self._get_path(origin), mode="r")

    def _get_path(self, origin: Shape) -> Path:
        return self.directory / f"{self.name}-{'-'.join(map(str, origin))}.npy"


def _find_overlaps(requested: range, tile_size: int) -> list[tuple[int, slice, slice]]:
    """Return each overlapping tile's start, and the overlap in the tile and in ``requested``."""
    overlaps = []
    for start in range(requested.start // tile_size * tile_size, requested.stop, tile_size):
        first, stop = max(start, requested.start), min(start + tile_size, requested.stop)
        destination = slice(first - requested.start, stop - requested.start)
        overlaps.append((start, slice(first - start, stop - start), destination))
    return overlaps
