"""A coarse map of the nearest known hard label, for unknown regions that exceed a tile.

An unknown pixel beyond every kernel takes the nearest label. That label may lie outside the
pixel's tile, so all tiles share one map of bounded size.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.model.axes import AxisLayout
from fieldwise.distributed.tiling import Tile, get_shape
from fieldwise.io.rasters.base import Window

_MAX_CELLS = 2**20


class KnownCells(NamedTuple):
    """The part of the map that one tile covers."""

    window: Window
    labels: Array
    """The largest known label in each cell of ``window``, or -1."""


def find_known_cells(
    layout: AxisLayout, tile: Tile, labels: Array, ignore: int | None, mask: Array | None
) -> KnownCells:
    """Reduce the ``labels`` of ``tile.score_window`` to cells. ``mask`` covers ``tile.window``."""
    labels = labels.reshape(get_shape(tile.score_window))
    is_known = labels != ignore
    if mask is not None:
        # A coarse label counts if the mask includes the pixel at its center.
        centers = (
            ((np.r_[cells] + 0.5) * stride).astype(int).clip(part.start, part.stop - 1) - part.start
            for cells, part, stride in zip(
                tile.score_window, tile.window, layout.score_strides, strict=True
            )
        )
        is_known &= np.nan_to_num(mask[np.ix_(*centers)]) != 0
    cell_size, window = _compute_cell_size(layout), []
    with np.errstate(invalid="ignore"):
        reduced = np.where(is_known, np.rint(labels).astype(np.int16), np.int16(-1))
    for axis, part in enumerate(tile.score_window):
        cells = np.arange(part.start // cell_size, (part.stop - 1) // cell_size + 1)
        reduced = np.maximum.reduceat(reduced, (cells * cell_size - part.start).clip(0), axis)
        window.append(slice(cells[0], cells[-1] + 1))
    return KnownCells(tuple(window), reduced)


def build_nearest_labels(layout: AxisLayout, spacing: Array, parts: Iterable[KnownCells]) -> Array:
    """Return the nearest known label of every cell, given the ``parts`` of all tiles."""
    from scipy.ndimage import distance_transform_edt

    labels = np.full(-(-np.array(layout.score_grid) // _compute_cell_size(layout)), -1, np.int16)
    for window, part in parts:
        labels[window] = np.maximum(labels[window], part)
    if (labels < 0).all():
        raise FieldwiseError(
            "every pixel of labels is unknown or masked, so there is nothing to refine.",
            parameter="labels",
        )
    sampling = spacing * layout.score_strides
    return labels[*distance_transform_edt(labels < 0, sampling, False, return_indices=True)]


def read_nearest_labels(layout: AxisLayout, nearest_labels: Array, window: Window) -> Array:
    """Return the entry of the map ``nearest_labels`` for each pixel of ``window``."""
    scales = np.multiply(layout.score_strides, _compute_cell_size(layout))
    cells = (
        ((np.r_[part] + 0.5) / scale).astype(int)
        for part, scale in zip(window, scales, strict=True)
    )
    return nearest_labels[np.ix_(*cells)]


def _compute_cell_size(layout: AxisLayout) -> int:
    """Return the side of a cell, in hard labels, at which the map has at most ``_MAX_CELLS``."""
    size = 1
    while math.prod(-(-n // size) for n in layout.score_grid) > _MAX_CELLS:
        size += 1 + size // 8
    return size
