"""The division of a refinement into overlapping tiles, from shapes and parameters alone."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.memory import get_available_memory
from fieldwise.dense.model.axes import AxisLayout, Shape
from fieldwise.dense.model.boundary_sample import PROFILE_RADIUS
from fieldwise.dense.model.domain import validate_positive_vector, validate_spacing
from fieldwise.dense.model.limits import estimate_bytes_per_pixel
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.terms import Appearance, Smoothness, Term
from fieldwise.dense.model.unary import get_preparation_radius
from fieldwise.io.rasters.base import Window

# At 3 sigmas, a few labels in a thousand still change along a seam.
_HALO_SIGMAS = 4
# A job that needs no more memory than this is tiled only on request.
_MAX_UNTILED_BYTES = 2**31
# A core narrower than this many halos spends most of its time on the halo.
_EFFICIENT_CORE_HALOS = 4
# (bytes, halos): for each pair in turn, tiles shrink to that size unless a core would become
# narrower than that many halos.
_REFINEMENT_LIMITS = ((2**28, _EFFICIENT_CORE_HALOS), (2**31, 2), (2**33, 1))
# Estimation prefers many small tiles, so that a subset of them is representative.
_ESTIMATION_LIMITS = ((2**24, 8), (2**30, 1))
_MAX_OPTIONAL_OVERLAP = 2
_MAX_TILES = 10**6
_MAX_PIXELS = 10**12
# Each further channel is held as stored, and twice in float32 while it is scaled.
_INCLUDED_CHANNELS, _BYTES_PER_CHANNEL = 4, 12
# The stride in pixels that is assumed for relative parameters, before it is estimated.
_TYPICAL_STRIDE = 8


class Tile(NamedTuple):
    """Three windows, each a slice for every spatial axis."""

    core: Window
    """The pixels for which the tile gives results. The cores partition the image."""
    window: Window
    """The core and its halo."""
    score_window: Window
    """The scores that ``window`` needs, in their own grid, which may be coarser."""

    @property
    def core_in_window(self) -> Window:
        """The core, as an index into ``window``."""
        pairs = zip(self.core, get_origin(self.window), strict=True)
        return tuple(slice(core.start - origin, core.stop - origin) for core, origin in pairs)


@dataclass(frozen=True, eq=False)
class Tiling:
    """A regular grid of tiles. It does not depend on the machine, so neither does the result."""

    layout: AxisLayout
    halo: Shape
    """The number of pixels that a window extends past its core, along each axis."""
    core_shape: Shape
    """The shape of the cores, except those at the end of an axis."""
    bytes_per_pixel: int

    def __post_init__(self) -> None:
        check_pixel_count(self.layout.grid)

    @classmethod
    def plan(
        cls,
        layout: AxisLayout,
        spacing: Any,
        parameters: Parameters,
        n_labels: int,
        tile_size: int | None = None,
        chunks: Shape | None = None,
        n_channels: int = 1,
    ) -> Tiling:
        """Choose the tiles of a refinement.

        Cores have ``tile_size`` pixels per axis if it is given, and otherwise follow from memory
        limits. With ``chunks``, they are capped at the smallest multiple of that shape that spans
        four halos.
        """
        halo = _compute_halo(layout, validate_spacing(spacing, len(layout.grid)), parameters)
        bytes_per_pixel = estimate_working_bytes(n_labels, parameters, n_channels)
        tiling = cls(layout, tuple(halo.tolist()), layout.grid, bytes_per_pixel)
        if tile_size is None:
            core_shape = tiling._choose_core_shape(_REFINEMENT_LIMITS)
        else:
            core_shape = np.minimum(layout.grid, tile_size)
        if chunks is not None:
            chunk_counts = np.maximum(-(-_EFFICIENT_CORE_HALOS * halo // chunks), 1)
            core_shape = np.minimum(chunk_counts * chunks, core_shape)
        tiling = replace(tiling, core_shape=tuple(core_shape.tolist()))
        if (n_tiles := math.prod(tiling.shape)) > _MAX_TILES:
            raise TooLargeError(
                f"tiles of shape {tiling.core_shape} number {n_tiles:,}, and the limit is "
                f"{_MAX_TILES:,}. Use larger tiles or chunks."
            )
        return tiling

    @classmethod
    def plan_if_needed(
        cls,
        layout: AxisLayout,
        spacing: Any,
        parameters: Parameters | None,
        n_labels: int,
        tile_size: int | None,
        n_channels: int = 1,
    ) -> Tiling | None:
        """Return the tiles of a refinement, or None if it should run untiled.

        Without a ``tile_size``, a job is tiled if it is large and either overlaps little or does
        not fit in memory. For relative ``parameters`` the halo is provisional.
        """
        parameters = parameters or Parameters.automatic()
        bytes_per_pixel = estimate_working_bytes(n_labels, parameters, n_channels)
        untiled_bytes = math.prod(layout.grid) * bytes_per_pixel
        if tile_size is None and untiled_bytes <= _MAX_UNTILED_BYTES:
            return None
        tiling = cls.plan(layout, spacing, parameters, n_labels, tile_size, n_channels=n_channels)
        if tiling.core_shape == layout.grid:
            return None
        if tile_size or tiling.overlap <= _MAX_OPTIONAL_OVERLAP:
            return tiling
        return tiling if untiled_bytes > 0.75 * get_available_memory() else None

    @classmethod
    def plan_estimation(cls, layout: AxisLayout, n_labels: int, n_channels: int) -> Tiling:
        """Choose the tiles in which boundaries are sampled. Each profile lies inside a window."""
        halo = (PROFILE_RADIUS,) * len(layout.grid)
        bytes_per_pixel = estimate_working_bytes(n_labels, Parameters(()), n_channels)
        tiling = cls(layout, halo, layout.grid, bytes_per_pixel)
        core_shape = tiling._choose_core_shape(_ESTIMATION_LIMITS)
        return replace(tiling, core_shape=tuple(core_shape.tolist()))

    def _choose_core_shape(self, limits: Iterable[tuple[int, int]]) -> Array:
        grid, counts = np.array(self.layout.grid), np.ones(len(self.halo), int)
        for max_bytes, min_halos in limits:
            min_core = np.maximum(np.multiply(min_halos, self.halo), 1)
            while self._count_window_pixels(-(-grid // counts)) * self.bytes_per_pixel > max_bytes:
                if not (is_divisible := grid // (counts + 1) >= min_core).any():
                    break
                counts[np.argmax(is_divisible * grid / counts / min_core)] += 1
        return -(-grid // counts)

    def _count_window_pixels(self, core_shape: Shape | Array) -> int:
        shape = np.minimum(core_shape + np.multiply(2, self.halo), self.layout.grid)
        return math.prod(shape.tolist())

    @property
    def window_pixel_count(self) -> int:
        """The number of pixels in the largest window."""
        return self._count_window_pixels(self.core_shape)

    @property
    def shape(self) -> Shape:
        """The number of tiles along each axis."""
        return tuple(
            -(-n // core) for n, core in zip(self.layout.grid, self.core_shape, strict=True)
        )

    @property
    def overlap(self) -> float:
        """The mean number of windows that contain a pixel."""
        windows = [tuple(part[1] for part in self.split_axis(k)) for k in range(len(self.halo))]
        return math.prod(sum(get_shape(w)) for w in windows) / math.prod(self.layout.grid)

    def limit_concurrency(self, requested: int) -> int:
        """Return how many of ``requested`` tiles fit in this machine's memory; at least 1."""
        window_bytes = self.window_pixel_count * self.bytes_per_pixel
        return min(requested, max(get_available_memory() // (2 * window_bytes), 1))

    def split_axis(self, axis: int) -> list[tuple[slice, slice, slice]]:
        """Return the core, window and score window along ``axis``, for each tile position on it."""
        size, core_size, halo = self.layout.grid[axis], self.core_shape[axis], self.halo[axis]
        score_size, stride = self.layout.score_grid[axis], self.layout.score_strides[axis]
        # Interpolation reads one more score on each side.
        margin, parts = int(stride != 1), []
        for start in range(0, size, core_size):
            first, stop = max(start - halo, 0), min(start + core_size + halo, size)
            score_window = slice(
                max(math.floor(first / stride) - margin, 0),
                min(math.ceil(stop / stride) + margin, score_size),
            )
            core = slice(start, min(start + core_size, size))
            parts.append((core, slice(first, stop), score_window))
        return parts

    def list_tiles(self) -> list[Tile]:
        """Return all tiles in row-major order."""
        combinations = itertools.product(*map(self.split_axis, range(len(self.halo))))
        return [Tile(*zip(*parts, strict=True)) for parts in combinations]

    def remove_halo(self) -> Tiling:
        """Return the tiling with the same cores, whose windows equal its cores."""
        return replace(self, halo=(0,) * len(self.halo))


def check_pixel_count(grid: Shape) -> None:
    """Raise ``TooLargeError`` if ``grid`` is too large even for tiles."""
    if (n_pixels := math.prod(grid)) > _MAX_PIXELS:
        raise TooLargeError(
            f"An image of shape {grid} has {n_pixels:,} pixels, and the limit is {_MAX_PIXELS:,}. "
            "Refine a crop of it."
        )


def estimate_working_bytes(
    n_labels: int, parameters: Parameters | None, n_channels: int = 1
) -> int:
    """Return the bytes that a refinement needs per pixel, including its inputs and a mask."""
    n_terms = len((parameters or Parameters.automatic()).terms)
    band_bytes = max(n_channels - _INCLUDED_CHANNELS, 0) * _BYTES_PER_CHANNEL
    return estimate_bytes_per_pixel(n_labels, n_terms, copies=3) + band_bytes


def get_origin(window: Window) -> Shape:
    return tuple(part.start for part in window)


def get_shape(window: Window) -> Shape:
    return tuple(part.stop - part.start for part in window)


def insert_entry[T](entries: tuple[T, ...], axis: int | None, entry: T) -> tuple[T, ...]:
    """Return ``entries`` with ``entry`` at index ``axis``, or unchanged if ``axis`` is None."""
    return entries if axis is None else (*entries[:axis], entry, *entries[axis:])


def build_window_index(window: Window, axis: int | None) -> Window:
    """Return the index of a spatial ``window`` in an array that also has the axis ``axis``."""
    return insert_entry(window, axis, slice(None))


def _compute_halo(layout: AxisLayout, spacing: Array, parameters: Parameters) -> Array:
    """Return the number of pixels along each axis beyond which inputs have no visible effect."""
    sigmas = [_compute_spatial_sigmas(term, len(spacing)) for term in parameters.terms]
    radius = _HALO_SIGMAS * np.max([0 * spacing, *sigmas], axis=0) / spacing
    if parameters.relative:
        radius *= max(_TYPICAL_STRIDE * spacing.min(), (spacing * layout.score_strides).min())
    else:
        radius = np.maximum(radius, get_preparation_radius(parameters, spacing))
    return np.minimum(np.ceil(radius), layout.grid).astype(int)


def _compute_spatial_sigmas(term: Term, n_axes: int) -> Array:
    """Return the standard deviation of the term's kernel along each spatial axis."""
    if not isinstance(term, Smoothness | Appearance):
        raise FieldwiseError(
            "a Gaussian term may connect any two pixels, so it cannot be tiled. Put its features "
            "in the image's channels, and use an Appearance term."
        )
    sigma = term.sigma if isinstance(term, Smoothness) else term.sigma_space
    sigmas = validate_positive_vector(sigma, n_axes, "sigma", "spatial axes")
    if term.transform is None:
        return sigmas
    # The marginal widths of the kernel. The ridge keeps them finite if the transform is singular.
    matrix = np.array(term.transform)
    precision = matrix.T @ matrix
    ridge = np.eye(len(precision)) * (1e-12 * precision.max() or 1e-24)
    return sigmas * np.sqrt(np.linalg.inv(precision + ridge).diagonal()[:n_axes])
