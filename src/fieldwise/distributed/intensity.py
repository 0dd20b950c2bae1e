"""The intensity statistics of a whole image, computed one tile at a time.

The statistics come from points that are selected by their rank in row-major order. So a first pass
counts the points in each row of each core, and a second pass reads the selected points. Only
parameters with an ``Appearance`` term and no estimated ``image_gain`` need them.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.dense.model.domain import (
    Domain,
    IntensityStatistics,
    TileContext,
    select_sample_points,
    validate_mask,
)
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.terms import Appearance
from fieldwise.distributed.tiling import Tile, get_origin, get_shape


class SampleRequest(NamedTuple):
    tile: Tile
    points: Array
    """The indices to sample, among the points of the tile's core."""


def needs_intensities(parameters: Parameters) -> bool:
    """Return whether the features of the absolute ``parameters`` depend on the whole image."""
    has_appearance = any(isinstance(term, Appearance) for term in parameters.terms)
    return has_appearance and parameters.image_gain is None


def count_points(tile: Tile, mask: Array | None) -> Array:
    """Return the number of unmasked pixels in each row of the tile's core."""
    grid = get_shape(tile.core)
    included = None if mask is None else validate_mask(mask, grid)
    return np.full(grid[:-1], grid[-1]) if included is None else np.asarray(included.sum(axis=-1))


def plan_requests(tiles: Sequence[Tile], counts: Iterable[Array]) -> list[SampleRequest]:
    """Return a request for each of ``tiles``, in row-major order, given their ``count_points``."""
    n_columns = len({tile.core[-1].start for tile in tiles})
    # The number of points in each row of the image and each column of tiles.
    table = np.zeros((*(part.stop for part in tiles[-1].core[:-1]), n_columns), np.int64)
    indices: list[Any] = [(*tile.core[:-1], k % n_columns) for k, tile in enumerate(tiles)]
    for index, count in zip(indices, counts, strict=True):
        table[index] = count
    first_ranks = table.cumsum().reshape(table.shape) - table
    ranks = select_sample_points(int(table.sum()))
    requests = []
    for tile, index in zip(tiles, indices, strict=True):
        first, count = first_ranks[index].ravel(), table[index].ravel()
        row = np.maximum(first.searchsorted(ranks, side="right") - 1, 0)
        column = ranks - first[row]
        points = (count.cumsum() - count)[row] + column
        requests.append(SampleRequest(tile, points[(column >= 0) & (column < count[row])]))
    return requests


def sample_intensities(
    request: SampleRequest, image: Array, mask: Array | None
) -> IntensityStatistics | None:
    """Return the statistics of a core's ``image``, channels last; None if all of it is masked."""
    core = request.tile.core
    domain = Domain(get_shape(core), image, mask=mask, tile=TileContext(get_origin(core), None))
    return domain.sample_intensities(request.points) if domain.n_points else None


def merge_intensities(parts: Iterable[IntensityStatistics | None]) -> IntensityStatistics | None:
    """Return the statistics of the whole image from those of its cores."""
    if not (statistics := [part for part in parts if part is not None]):
        return None
    samples, extents = map(np.vstack, zip(*statistics, strict=True))
    return IntensityStatistics(samples, np.array([extents.min(axis=0), extents.max(axis=0)]))
