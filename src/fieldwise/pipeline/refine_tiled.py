"""Refinement of files in tiles, with windowed reads and resumable progress.

Each finished tile is a file in a checkpoint directory. So no two tasks write to one file, any task
may run twice, and a rerun computes only the tiles that are missing or damaged.
"""

import operator
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.class_ids import IGNORE_INDEX
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.dense.backends import select_backend
from fieldwise.dense.inputs import Inputs
from fieldwise.dense.model.boundary_sample import BoundarySample
from fieldwise.dense.model.domain import IntensityStatistics, validate_spacing
from fieldwise.dense.model.parameters import Parameters
from fieldwise.distributed import intensity
from fieldwise.distributed.executors import Executor, Task, TaskResources
from fieldwise.distributed.nearest_labels import KnownCells, build_nearest_labels, find_known_cells
from fieldwise.distributed.tile_inference import (
    compute_unary_labels,
    estimate_parameters,
    refine_tile,
    sample_tile,
)
from fieldwise.distributed.tiling import Tile, Tiling, get_origin, get_shape
from fieldwise.io.rasters.base import Windowed
from fieldwise.pipeline.changes import LabelChanges, count_changes, select_best_labels
from fieldwise.pipeline.input_files import InputFiles
from fieldwise.pipeline.progress import report_progress
from fieldwise.pipeline.tile_store import TileStore

# With more cores, each tile gets more threads, so that the memory needed does not grow.
_MAX_CONCURRENT_TILES = 4


class TiledSummary(NamedTuple):
    parameters: Parameters
    """The absolute parameters that all tiles shared."""
    n_tiles: int
    n_reused: int
    """The number of tiles that an earlier run had finished."""
    changes: LabelChanges


def refine_tiled(
    inputs: InputFiles,
    *,
    names: Collection[str],
    checkpoint_directory: Path,
    write: Callable[[Mapping[str, Windowed]], None],
    executor: Executor,
    tile_size: int | None,
    device: str | None,
    progress: bool,
) -> TiledSummary:
    """Refine ``inputs`` in tiles, and call ``write`` with the arrays ``names``, by name.

    ``names`` holds "labels", "marginals" or both. The name of ``checkpoint_directory`` must change
    with anything that affects the result. The directory is removed at the end, and if an input is
    invalid. After any other failure it is kept, so that a rerun reuses the finished tiles.
    """
    checkpoint_directory.mkdir(exist_ok=True)
    try:
        job = _TiledJob(inputs.decompress_to(checkpoint_directory), executor, device, progress)
        stores, summary = job.run(names, checkpoint_directory, tile_size)
    except FieldwiseError as error:
        if not isinstance(error, TooLargeError) or not any(checkpoint_directory.iterdir()):
            shutil.rmtree(checkpoint_directory, ignore_errors=True)
        raise
    write(stores)
    shutil.rmtree(checkpoint_directory, ignore_errors=True)
    return summary


@dataclass(frozen=True, eq=False)
class _TiledJob:
    """Schedules the passes over the tiles. It stays in the calling process."""

    inputs: InputFiles
    executor: Executor
    device: str | None
    progress: bool

    def run(
        self, names: Collection[str], directory: Path, tile_size: int | None
    ) -> tuple[dict[str, TileStore], TiledSummary]:
        """Compute the tiles that ``directory`` lacks, and return the store of each of ``names``."""
        inputs, layout, n_labels = self.inputs, self.inputs.layout, self.inputs.n_labels
        parameters = inputs.parameters or Parameters.automatic()
        sample = partial(_sample_boundaries, inputs, parameters, self.device)
        sample_tiles, axis = partial(self._map, "Estimating", sample), layout.channel_axis
        n_channels = 1 if axis is None else inputs.image.shape[axis]
        parameters = estimate_parameters(
            layout, inputs.spacing, parameters, n_labels, n_channels, sample_tiles
        )
        tiling = Tiling.plan(
            layout, inputs.spacing, parameters, n_labels, tile_size, n_channels=n_channels
        )
        stores = {
            name: TileStore(directory, name, *inputs.get_output_layout(name), tiling.core_shape)
            for name in names
        }
        # One element per tile, so that the tile's index is its origin in this store.
        shape, element = (*tiling.shape, 4, n_labels), (1,) * len(layout.grid)
        counts = TileStore(directory, "changes", shape, np.dtype(np.int64), element)
        tiles = dict(zip(np.ndindex(tiling.shape), tiling.list_tiles(), strict=True))
        pending = [
            (index, tile)
            for index, tile in tiles.items()
            if not counts.has_tile(index)
            or not all(store.has_tile(get_origin(tile.core)) for store in stores.values())
        ]
        cores = tiling.remove_halo().list_tiles()
        has_unknown_labels = inputs.kind == "labels" and (
            inputs.encoding.ignore_id is not None or inputs.scores.has_nodata
        )
        task = _RefineTask(
            inputs,
            parameters,
            self._compute_intensities(cores) if intensity.needs_intensities(parameters) else None,
            self._compute_nearest_labels(cores) if has_unknown_labels else None,
            stores,
            counts,
            self.device,
        )
        self._map("Refining", task, pending, tiling.limit_concurrency(_MAX_CONCURRENT_TILES))
        changes = (LabelChanges(counts.read_tile(index).reshape(4, -1).copy()) for index in tiles)
        n_reused = len(tiles) - len(pending)
        return stores, TiledSummary(parameters, len(tiles), n_reused, reduce(operator.add, changes))

    def _compute_intensities(self, cores: list[Tile]) -> IntensityStatistics | None:
        counts = self._map("Scanning", partial(_count_points, self.inputs), cores)
        requests = intensity.plan_requests(cores, counts)
        parts = self._map("Sampling", partial(_sample_intensities, self.inputs), requests)
        return intensity.merge_intensities(parts)

    def _compute_nearest_labels(self, cores: list[Tile]) -> Array:
        parts = self._map("Scanning", partial(_find_known_cells, self.inputs), cores)
        layout = self.inputs.layout
        spacing = validate_spacing(self.inputs.spacing, len(layout.grid))
        return build_nearest_labels(layout, spacing, parts)

    def _map[Item, Result](
        self,
        title: str,
        task: Task[Item, Result],
        items: Sequence[Item],
        max_concurrent: int = _MAX_CONCURRENT_TILES,
    ) -> list[Result]:
        """Return the result of ``task`` for each of ``items``, or raise its first exception."""
        results = {}
        with (
            report_progress(self.progress, title, len(items), "tiles") as advance,
            self.executor.map(task, items, max_concurrent) as outcomes,
        ):
            for index, outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                results[index] = outcome
                advance()
        return [results[index] for index in range(len(items))]


@dataclass(frozen=True, eq=False)
class _RefineTask:
    """Refines one tile on a worker, and writes its part of each store."""

    inputs: InputFiles
    parameters: Parameters
    intensities: IntensityStatistics | None
    nearest_labels: Array | None
    stores: Mapping[str, TileStore]
    counts: TileStore
    device: str | None

    def __call__(self, item: tuple[tuple[int, ...], Tile], resources: TaskResources) -> None:
        (index, tile), files, layout = item, self.inputs, self.inputs.layout
        origin, core = get_origin(tile.core), tile.core_in_window
        # Marginals at nodata pixels come from the scores, but labels do not.
        is_labels_only = "marginals" not in self.stores
        data = files.read_window(
            tile.window, tile.score_window, "unless nodata" if is_labels_only else True
        )
        if is_labels_only and data.is_nodata:
            shape = get_shape(tile.core) + self.stores["labels"].shape[len(core) :]
            self.counts.write_tile(index, np.zeros((*self.counts.tile_shape, 4, files.n_labels)))
            self.stores["labels"].write_tile(origin, np.broadcast_to(files.nodata_id or 0, shape))
            return
        inputs = Inputs(**(keywords := files.get_arguments(data)))
        with resources.compute_semaphore:
            selection = select_backend(None, None, self.device, resources.threads)
            arguments = tile, inputs, selection
            labels, marginals = refine_tile(
                layout, self.parameters, *arguments, self.intensities, self.nearest_labels
            )
            before = None
            if layout.score_grid == layout.grid:
                before = select_best_labels(keywords, get_shape(tile.window))
            before = compute_unary_labels(layout, *arguments) if before is None else before[core]
        mask = None if data.mask is None else data.mask[core]
        label_axis = layout.marginals_axis if inputs.multilabel else None
        changes = count_changes(before, labels, files.n_labels, mask, label_axis)
        self.counts.write_tile(index, changes.counts.reshape(*self.counts.tile_shape, 4, -1))
        if "marginals" in self.stores:
            self.stores["marginals"].write_tile(
                origin, files.encode_marginals(marginals, data, core)
            )
        if "labels" in self.stores:
            self.stores["labels"].write_tile(origin, files.encode_labels(labels, data, core))


def _sample_boundaries(
    files: InputFiles,
    parameters: Parameters,
    device: str | None,
    tile: Tile,
    resources: TaskResources,
) -> BoundarySample | None:
    # The first tile always gives a sample, since estimation needs one even if it is empty.
    is_first = not any(get_origin(tile.core))
    data = files.read_window(tile.window, tile.score_window, is_first or "unless nodata")
    if data.is_nodata and not is_first:
        return None
    inputs = Inputs(**files.get_arguments(data))
    with resources.compute_semaphore:
        selection = select_backend(None, None, device, resources.threads)
        return sample_tile(files.layout, parameters, tile, inputs, selection)


def _count_points(files: InputFiles, tile: Tile, resources: TaskResources) -> Array:
    if not files.has_mask:
        return intensity.count_points(tile, None)
    data = files.read_window(tile.window, tile.score_window, with_scores=False)
    return intensity.count_points(tile, data.mask)


def _sample_intensities(
    files: InputFiles, request: intensity.SampleRequest, resources: TaskResources
) -> IntensityStatistics | None:
    data = files.read_window(request.tile.window, request.tile.score_window, with_scores=False)
    return intensity.sample_intensities(request, data.image, data.mask)


def _find_known_cells(files: InputFiles, tile: Tile, resources: TaskResources) -> KnownCells:
    data = files.read_window(tile.window, tile.score_window)
    labels = files.get_arguments(data)["labels"]
    return find_known_cells(files.layout, tile, labels, IGNORE_INDEX, data.mask)
