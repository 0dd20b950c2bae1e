"""``refine`` on Dask arrays.

Tasks exchange Python objects in Dask arrays of dtype ``object``, with one chunk for each tile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from fieldwise.core.checks import Array, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.results import Status
from fieldwise.dense.backends import BackendSelection
from fieldwise.dense.inputs import Inputs
from fieldwise.dense.model.axes import AxisLayout, move_axis_last, remove_axis
from fieldwise.dense.model.boundary_sample import BoundarySample
from fieldwise.dense.model.domain import check_mask_shape, validate_spacing
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.refine import RefineResult
from fieldwise.distributed import intensity
from fieldwise.distributed.dask_graph import schedule_after
from fieldwise.distributed.nearest_labels import build_nearest_labels, find_known_cells
from fieldwise.distributed.tile_inference import estimate_parameters, refine_tile, sample_tile
from fieldwise.distributed.tiling import Tile, Tiling, build_window_index, get_shape, insert_entry

# Indices of the fields of Tile.
_CORE, _WINDOW, _SCORE_WINDOW = range(3)


def refine_lazily(
    inputs: Inputs, parameters: Any, select_backend: Callable[[], BackendSelection]
) -> RefineResult:
    """Return a result whose labels and marginals are Dask arrays, with a chunk for each tile.

    Relative ``parameters`` are estimated now, since the halo depends on them. Each worker calls
    ``select_backend`` itself, since devices differ between workers.
    """
    if dask.config.get("array.query-planning", False):
        raise FieldwiseError(
            "refine does not support Dask's experimental array.query-planning. Set it to False "
            "before dask.array is imported."
        )
    images, batch_axis = inputs.split_batch(), inputs.batch_axis
    if batch_axis is None:
        return _refine_image(inputs, parameters, select_backend)
    if not isinstance(parameters, Sequence):
        parameters = [parameters] * len(images)
    if len(parameters) != len(images):
        raise FieldwiseError(
            f"parameters is for {len(parameters)} images, but the batch has {len(images)}.",
            parameter="parameters",
        )
    results = [
        _refine_image(*pair, select_backend) for pair in zip(images, parameters, strict=True)
    ]
    n_axes = results[0].labels.ndim
    return replace(
        results[0],
        labels=da.stack([r.labels for r in results], min(max(batch_axis, -n_axes - 1), n_axes)),
        marginals=da.stack([r.marginals for r in results], batch_axis),
        parameters=tuple(result.parameters for result in results),
    )


def _refine_image(
    inputs: Inputs, parameters: Parameters | None, select_backend: Callable[[], BackendSelection]
) -> RefineResult:
    mask = None if inputs.mask is None else _as_dask_array(inputs.mask, "mask")
    image = _as_dask_array(inputs.image, "image")
    scores = _as_dask_array(getattr(inputs, inputs.kind), inputs.kind)
    layout, parameters = inputs.find_layout(), inputs.resolve_parameters(parameters)
    if (n_labels := inputs.count_labels(layout, parameters)) is None:
        raise FieldwiseError(
            "with Dask arrays, labels= needs n_labels=, the number of classes.",
            parameter="n_labels",
        )
    n_labels = validate_integer(n_labels, "n_labels", minimum=1)
    if mask is not None:
        check_mask_shape(mask.shape, layout.grid)
    scores = scores[0] if layout.batched else scores
    chunks = remove_axis(image.chunksize, layout.channel_axis)
    if not isinstance(inputs.image, da.Array):
        chunks = remove_axis(scores.chunksize, layout.label_axis)
    spacing = validate_spacing(inputs.spacing, len(layout.grid))
    image = move_axis_last(image, layout.channel_axis)
    image, scores, mask, ignore = _unmask_arrays(inputs, layout, image, scores, mask)
    options: dict[str, Any] = {"image": None, inputs.kind: None, "mask": None, "ignore": ignore}
    options |= {"channel_axis": -1, "label_axis": layout.marginals_axis, "spacing": spacing}
    tasks = _TileTasks(replace(inputs, **options), inputs.kind, layout, parameters, select_backend)

    sample_tiles = partial(_sample_tiles, tasks, image, scores, mask)
    n_channels = image.shape[-1]
    parameters = estimate_parameters(
        layout, spacing, parameters, n_labels, n_channels, sample_tiles
    )
    tasks = replace(tasks, parameters=parameters)
    tiling = Tiling.plan(
        layout, spacing, parameters, n_labels, chunks=chunks, n_channels=n_channels
    )
    grid = _TileGrid(tiling)
    intensities = nearest_labels = grid.broadcast(None)
    # After each pass over the whole input, it is read again. Otherwise Dask would keep every chunk
    # in memory until that pass ends.
    if intensity.needs_intensities(parameters):
        intensities = _compute_intensities(grid, image, mask)
        image, scores, mask = (schedule_after(intensities, x) for x in (image, scores, mask))
    if ignore is not None:
        cells = grid.map(
            tasks.find_known_cells,
            (grid.tiles, None),
            grid.split(scores, _SCORE_WINDOW, layout.label_axis),
            grid.split(mask, _WINDOW, None),
        )
        nearest_labels = grid.reduce(partial(build_nearest_labels, layout, spacing), cells)
        image, scores, mask = (schedule_after(nearest_labels, x) for x in (image, scores, mask))
    results = grid.map(
        tasks.refine,
        (grid.tiles, None),
        (intensities, None),
        (nearest_labels, None),
        grid.split(image, _WINDOW, len(layout.grid)),
        grid.split(scores, _SCORE_WINDOW, layout.label_axis),
        grid.split(mask, _WINDOW, None),
    )
    axis = layout.marginals_axis
    labels = grid.assemble(results, 0, np.int32, axis if inputs.multilabel else None, n_labels)
    marginals = grid.assemble(results, 1, np.float32, axis, n_labels)
    return RefineResult(
        labels, marginals, parameters.max_iter, Status.MAX_ITER, parameters=parameters
    )


@dataclass(frozen=True, eq=False)
class _TileTasks:
    """The functions that workers run. ``options`` is the caller's inputs without their arrays."""

    options: Inputs
    kind: str
    layout: AxisLayout
    parameters: Parameters
    select_backend: Callable[[], BackendSelection]

    def sample(self, tile: Tile, *arrays: Any) -> BoundarySample:
        inputs = self._build_inputs(*arrays)
        return sample_tile(self.layout, self.parameters, tile, inputs, self.select_backend())

    def find_known_cells(self, tile: Tile, labels: Array, mask: Array | None) -> Any:
        return find_known_cells(self.layout, tile, labels, self.options.ignore, mask)

    def refine(
        self, tile: Tile, intensities: Any, nearest_labels: Any, *arrays: Any
    ) -> tuple[Array, Array]:
        inputs, selection = self._build_inputs(*arrays), self.select_backend()
        return refine_tile(
            self.layout, self.parameters, tile, inputs, selection, intensities, nearest_labels
        )

    def _build_inputs(self, image: Array, scores: Any, mask: Array | None) -> Inputs:
        return replace(self.options, image=image, mask=mask, **{self.kind: scores})


class _TileGrid:
    """Builds Dask arrays that have one chunk for each tile of ``tiling``."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self._shape = tiling.shape
        self._axis_parts = [tiling.split_axis(axis) for axis in range(len(self._shape))]
        self.tiles = da.from_array(
            _to_object_array(tiling.list_tiles(), self._shape), chunks=1, name=False
        )

    def split(self, array: Any, field: int, other_axis: int | None) -> tuple[Any, int | None]:
        """Return an argument of ``map`` whose chunks are ``array[tile[field]]`` for each tile.

        ``other_axis`` is the non-spatial axis of ``array``, if it has one.
        """
        if array is None:
            return self.broadcast(None), None
        spatial_axes = [axis for axis in range(array.ndim) if axis != other_axis]
        for axis, parts in zip(spatial_axes, self._axis_parts, strict=True):
            windows = [array[(slice(None),) * axis + (part[field],)] for part in parts]
            array = da.concatenate([window.rechunk({axis: -1}) for window in windows], axis)
        return array if other_axis is None else array.rechunk({other_axis: -1}), other_axis

    def broadcast(self, value: object) -> Any:
        """Return an object array of one chunk, which gives ``value`` to every tile."""
        return da.from_array(
            _to_object_array([value], (1,) * len(self._shape)), chunks=1, name=False
        )

    def map(self, function: Callable[..., object], *arguments: tuple[Any, int | None]) -> Any:
        """Return the object array of ``function``'s result for each tile.

        Each of ``arguments`` is a Dask array and its non-spatial axis.
        """
        axes = tuple(range(len(self._shape)))
        operands: list[Any] = []
        for index, (array, other_axis) in enumerate(arguments):
            operands += array, insert_entry(axes, other_axis, len(axes) + index)
        return da.blockwise(
            partial(_call_on_chunks, function, len(axes)),
            axes,
            *operands,
            align_arrays=False,
            concatenate=True,
            adjust_chunks=dict.fromkeys(axes, 1),
            meta=np.empty((0,) * len(axes), object),
            token="refine",
        )

    def reduce(self, function: Callable[[Array], object], objects: Any) -> Any:
        """Return ``function`` of all tiles' ``objects``, in the form of ``broadcast``."""
        return self.gather(lambda items: [function(items)], objects, (1,) * len(self._shape))

    def gather(
        self, function: Callable[[Array], Sequence[object]], objects: Any, shape: tuple[int, ...]
    ) -> Any:
        """Return the items of ``function(objects)``, as one chunk of ``shape``."""
        return objects.rechunk(-1).map_blocks(
            lambda chunk: _to_object_array(function(chunk.ravel()), shape),
            chunks=shape,
            meta=objects._meta,
        )

    def assemble(
        self, results: Any, field: int, dtype: type, label_axis: int | None, n_labels: int
    ) -> Any:
        """Return the Dask array whose chunks are ``result[field]`` for each tile's result."""
        cores = tuple(get_shape(tuple(part[_CORE] for part in parts)) for parts in self._axis_parts)
        chunks = insert_entry(cores, label_axis, (n_labels,))
        meta: Array = np.empty((0,) * len(chunks), dtype)
        return results.map_blocks(_get_field, field, new_axis=label_axis, chunks=chunks, meta=meta)


def _as_dask_array(values: Any, name: str) -> Any:
    array = da.asanyarray(values)
    if np.isnan(array.shape).any():
        raise FieldwiseError(f"{name} has an unknown shape. Call its compute_chunk_sizes().")
    return array


def _unmask_arrays(
    inputs: Inputs, layout: AxisLayout, image: Any, scores: Any, mask: Any
) -> tuple[Any, Any, Any, int | None]:
    """Return ``image``, ``scores``, ``mask`` and ``ignore``, without chunks of ``numpy.ma`` type.

    It does lazily what ``Inputs`` does to masked arrays in memory.
    """
    ignore, masks = inputs.ignore, []
    if mask is not None:
        masks.append(da.ma.filled(mask, 0) if np.ma.isMaskedArray(mask._meta) else mask)
    if np.ma.isMaskedArray(image._meta):
        masks.append(~da.ma.getmaskarray(image).any(axis=-1))
        image = da.ma.getdata(image)
    if np.ma.isMaskedArray(scores._meta):
        is_masked, scores = da.ma.getmaskarray(scores), da.ma.getdata(scores)
        if inputs.kind == "labels":
            ignore = -1 if ignore is None else ignore
            scores = da.where(is_masked, np.int64(ignore), scores)
        else:
            is_masked = move_axis_last(is_masked, layout.label_axis).any(axis=-1)
            for axis, stride in enumerate(layout.score_strides):
                cells = ((np.arange(layout.grid[axis]) + 0.5) / stride).astype(int)
                is_masked = da.take(is_masked, cells, axis)
            masks.append(~is_masked)
    for other in masks[1:]:
        masks[0] = da.where(other, masks[0], False)
    return image, scores, masks[0] if masks else None, ignore


def _sample_tiles(
    tasks: _TileTasks, image: Any, scores: Any, mask: Any, tiles: Sequence[Tile]
) -> Sequence[BoundarySample]:
    """Compute the boundary sample of each of ``tiles``, reading only the chunks that they cover."""

    def read_window(array: Any, index: tuple[slice, ...]) -> Any:
        # Without optimization, windows that share a chunk share its task.
        return array[index].rechunk(-1).to_delayed(optimize_graph=False).item()

    calls = [
        dask.delayed(partial(tasks.sample, tile), pure=False)(
            read_window(image, tile.window),
            read_window(scores, build_window_index(tile.score_window, tasks.layout.label_axis)),
            None if mask is None else read_window(mask, tile.window),
        )
        for tile in tiles
    ]
    return dask.compute(*calls)


def _compute_intensities(grid: _TileGrid, image: Any, mask: Any) -> Any:
    """Return the intensity statistics of the whole ``image``, in the form of ``broadcast``."""
    counts = grid.map(intensity.count_points, (grid.tiles, None), grid.split(mask, _CORE, None))
    plan_requests = partial(intensity.plan_requests, grid.tiling.list_tiles())
    requests = grid.gather(plan_requests, counts, grid.tiling.shape)
    statistics = grid.map(
        intensity.sample_intensities,
        (requests.rechunk(1), None),
        grid.split(schedule_after(requests, image), _CORE, image.ndim - 1),
        grid.split(schedule_after(requests, mask), _CORE, None),
    )
    return grid.reduce(intensity.merge_intensities, statistics)


def _to_object_array(items: Sequence[object], shape: tuple[int, ...]) -> Array:
    """Return ``items`` as an object array of ``shape``, without unpacking tuples or arrays."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def _call_on_chunks(function: Callable[..., object], n_axes: int, *chunks: Array) -> Array:
    arguments = (chunk.item() if chunk.dtype == object else chunk for chunk in chunks)
    return _to_object_array([function(*arguments)], (1,) * n_axes)


def _get_field(results: Array, field: int) -> Array:
    return np.ascontiguousarray(results.item()[field])
