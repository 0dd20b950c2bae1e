"""Estimation and refinement in tiles, for Dask arrays and for files alike.

In each function, ``inputs`` holds the tile's windows: the image and the mask on ``tile.window``,
and the scores on ``tile.score_window``.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.dense.backends import BackendSelection
from fieldwise.dense.inputs import Inputs
from fieldwise.dense.model.axes import AxisLayout
from fieldwise.dense.model.boundary_sample import MAX_PROFILES, BoundarySample, merge_samples
from fieldwise.dense.model.domain import IntensityStatistics, TileContext, validate_spacing
from fieldwise.dense.model.estimation import compute_estimates
from fieldwise.dense.model.hard_labels import UNREACHED
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.refine import refine_inputs
from fieldwise.distributed.nearest_labels import read_nearest_labels
from fieldwise.distributed.tiling import Tile, Tiling, build_window_index, get_origin

# One round of estimation reads windows of this many pixels in total, and at least so many tiles.
_PIXELS_PER_ROUND = 2**26
_MIN_TILES_PER_ROUND = 16


def estimate_parameters(
    layout: AxisLayout,
    spacing: Any,
    parameters: Parameters,
    n_labels: int,
    n_channels: int,
    sample_tiles: Callable[[Sequence[Tile]], Iterable[BoundarySample | None]],
) -> Parameters:
    """Return the absolute parameters that all tiles share, with ``tol=0``.

    ``sample_tiles`` runs ``sample_tile`` on each of its tiles, and may give None for some that have
    no valid pixel. It is called only for relative ``parameters``, on rounds of pseudorandom tiles,
    until the sample of boundaries is full. If one round covers the image, the estimates equal those
    of an untiled run.
    """
    # Tiles that stopped at different iterations would disagree along their seams.
    parameters = replace(parameters, tol=0)
    if not parameters.relative:
        return parameters
    tiling = Tiling.plan_estimation(layout, n_labels, n_channels)
    tiles, samples = tiling.list_tiles(), list[BoundarySample]()
    order = np.random.default_rng(0).permutation(len(tiles))
    count = max(_PIXELS_PER_ROUND // tiling.window_pixel_count, _MIN_TILES_PER_ROUND)
    while len(order) and sum(len(sample.axes) for sample in samples) < MAX_PROFILES:
        indices, order = np.sort(order[:count]), order[count:]
        if found := list(filter(None, sample_tiles([tiles[index] for index in indices]))):
            samples.append(merge_samples(found))
    estimates = compute_estimates(
        merge_samples(samples), validate_spacing(spacing, len(layout.grid))
    )
    return estimates.apply(parameters)


def sample_tile(
    layout: AxisLayout,
    parameters: Parameters,
    tile: Tile,
    inputs: Inputs,
    selection: BackendSelection,
) -> BoundarySample:
    """Return the sample of the label boundaries in the tile's core."""
    context = _build_context(layout, tile)
    with selection.backend.enter_context():
        return inputs.sample_boundaries(parameters, selection.backend, context, tile.core_in_window)


def refine_tile(
    layout: AxisLayout,
    parameters: Parameters,
    tile: Tile,
    inputs: Inputs,
    selection: BackendSelection,
    intensities: IntensityStatistics | None,
    nearest_labels: Array | None,
) -> tuple[Array, Array]:
    """Return the labels and the marginals of the tile's core, with axes as ``refine`` gives them.

    ``parameters`` is absolute. ``intensities`` and ``nearest_labels`` describe the whole image.
    """
    context = _build_context(layout, tile, intensities)
    result = selection.convert_result(refine_inputs(inputs, parameters, selection.backend, context))
    index = build_window_index(tile.core_in_window, layout.marginals_axis)
    labels = result.labels[index if inputs.multilabel else tile.core_in_window]
    if nearest_labels is not None:
        nearest = read_nearest_labels(layout, nearest_labels, tile.core)
        labels = np.where(labels == UNREACHED, nearest, labels)
    return labels, result.marginals[index]


def compute_unary_labels(
    layout: AxisLayout, tile: Tile, inputs: Inputs, selection: BackendSelection
) -> Array:
    """Return the labels of the tile's core with no CRF."""
    return refine_tile(layout, Parameters((), max_iter=0), tile, inputs, selection, None, None)[0]


def _build_context(
    layout: AxisLayout, tile: Tile, intensities: IntensityStatistics | None = None
) -> TileContext:
    """Return the position of ``tile`` in the image whose axes ``layout`` describes."""
    return TileContext(
        get_origin(tile.window), intensities, layout.score_strides, get_origin(tile.score_window)
    )
