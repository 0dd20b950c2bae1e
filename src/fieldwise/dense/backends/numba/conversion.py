"""Kernels that copy scores into rows of labels: from label planes, and from float16."""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit.vector import (
    Vector,
    astype,
    lane_indices,
    load,
    prefetch,
    put,
    reinterpret,
    shuffle,
    store,
    where,
)
from fieldwise.dense.backends.numba.blocks import BLOCK_SIZE, FLOATS_PER_CACHE_LINE

_TILE_POINTS, _SQUARE_SIZE = 64, 4


@inline
def _interleave(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    lane = lane_indices(_SQUARE_SIZE)
    selection = (lane >> 1) + (lane & 1) * _SQUARE_SIZE
    return shuffle(a, b, selection), shuffle(a, b, selection + _SQUARE_SIZE // 2)


@inline
def _transpose_square(planes: Array, source: int, out: Array, target: int) -> None:
    """Transpose four points of four planes, from the flat offset ``source`` to ``target``."""
    n_labels, n_points = planes.shape
    a, c = _interleave(
        load(planes, source, _SQUARE_SIZE), load(planes, source + 2 * n_points, _SQUARE_SIZE)
    )
    source += n_points
    b, d = _interleave(
        load(planes, source, _SQUARE_SIZE), load(planes, source + 2 * n_points, _SQUARE_SIZE)
    )
    (first, second), (third, fourth) = _interleave(a, b), _interleave(c, d)
    store(out, target, first)
    store(out, target + n_labels, second)
    store(out, target + 2 * n_labels, third)
    store(out, target + 3 * n_labels, fourth)


@kernel
def transpose_planes(planes: Array, first: int, stop: int, out: Array) -> None:
    """Copy points from a plane for each label into rows, by tiles that stay in cache."""
    n_labels, n_points = planes.shape
    tiled_stop = first if n_labels < _SQUARE_SIZE else stop - (stop - first) % _TILE_POINTS
    for start in range(first, tiled_stop, _TILE_POINTS):
        for group in range(0, n_labels, _SQUARE_SIZE):
            # The last group overlaps the one before it.
            label = min(group, n_labels - _SQUARE_SIZE)
            for plane in range(label, label + _SQUARE_SIZE):
                for upcoming in range(
                    start + _TILE_POINTS, start + 2 * _TILE_POINTS, FLOATS_PER_CACHE_LINE
                ):
                    prefetch(planes, (plane, upcoming))
            for point in range(start, start + _TILE_POINTS, _SQUARE_SIZE):
                target = (point - first) * n_labels + label
                _transpose_square(planes, label * n_points + point, out, target)
    for label in range(n_labels):
        for index, value in enumerate(planes[label, tiled_stop:stop]):
            put(out, (tiled_stop - first + index) * n_labels + label, value)


@kernel
def widen_halves(bits: Array, out: Array) -> None:
    """Convert whole blocks of float16, given as int16, several times faster than NumPy does."""
    for start in range(0, bits.size, BLOCK_SIZE):
        half = astype(load(bits, start, BLOCK_SIZE), np.int32)
        magnitude = (half & 0x7FFF) << 13
        finite = reinterpret(reinterpret(magnitude, np.float32) * 2.0**112, np.int32)
        wide = where(half & 0x7C00 == 0x7C00, magnitude | 0x7F800000, finite)
        store(out, start, reinterpret(wide | (half >> 15 << 31), np.float32))
