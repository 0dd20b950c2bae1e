"""A request to refine one image from files into files, and its execution, whole or in tiles."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fieldwise import plot
from fieldwise.api.refine import refine
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.files import atomic_paths, check_outputs, get_checkpoint_directory
from fieldwise.core.jit.cache import compute_source_digest
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.refine import RefineResult
from fieldwise.distributed.executors import Executor, TaskResources
from fieldwise.distributed.tiling import Tiling, estimate_working_bytes
from fieldwise.io.rasters.base import Windowed
from fieldwise.io.rasters.registry import check_output_layout, get_array_suffix, write_raster
from fieldwise.pipeline.changes import LabelChanges, compute_initial_labels, count_changes
from fieldwise.pipeline.input_files import InputFiles, WindowData
from fieldwise.pipeline.options import InputPaths, ReadOptions
from fieldwise.pipeline.records import FileState, OutputRecord, OutputStatus
from fieldwise.pipeline.refine_tiled import refine_tiled
from fieldwise.pipeline.reports import FileReport
from fieldwise.pipeline.value_encoding import ValueEncoding


class PendingRecord(NamedTuple):
    """The record to save at ``path`` when an output of a directory is written."""

    path: Path
    record: OutputRecord


@dataclass(frozen=True)
class RefineRequest:
    """Everything that a worker needs to refine one image."""

    paths: InputPaths
    options: ReadOptions
    parameters: Parameters | None
    outputs: Mapping[str, Path]
    """Any of ``"labels"``, ``"marginals"`` and ``"plot"``. With ``records``, without suffixes."""
    tile: int | None = None
    device: str | None = None
    encoding: ValueEncoding | None = None
    """That of the data set, if the image is part of one."""
    records: Mapping[str, PendingRecord] = field(default_factory=dict)
    replaceable: Collection[Path] = ()
    """With ``records``, the existing files that may be replaced."""

    def list_output_candidates(self, name: str) -> list[Path]:
        """Return the possible paths of an output of a directory: PNG, NumPy, the image's format."""
        stem, own_suffix = self.outputs[name], get_array_suffix(self.paths.images[0])
        photo_suffix = ".png" if name == "labels" else ".npy"
        suffixes = photo_suffix, ".npy", own_suffix or ".npy"
        return [stem.with_name(stem.name + suffix) for suffix in suffixes]


def run_request(request: RefineRequest, executor: Executor, progress: bool) -> FileReport:
    """Refine the image whole on one worker of ``executor``, or else in tiles on all of them."""
    with executor.map(refine_untiled, [request]) as outcomes:
        _, outcome = next(outcomes)
    if isinstance(outcome, Exception):
        raise outcome
    if outcome is not None:
        return outcome
    if "plot" in request.outputs:
        raise FieldwiseError(
            "This image is refined in tiles, so it cannot be drawn. Omit plot=.", parameter="plot"
        )
    start_time = time.perf_counter()
    request, inputs = _open_request(request)
    outputs = _resolve_outputs(request, inputs, is_huge=request.tile is None)
    states = [FileState.read(path)[:3] for path in request.paths.list_files()]
    source_digest = compute_source_digest(Path(__file__))
    key = repr((replace(request, records={}, replaceable=()), states, source_digest))
    summary = refine_tiled(
        inputs,
        names={"labels", *outputs},
        checkpoint_directory=get_checkpoint_directory(next(iter(outputs.values())), key),
        write=partial(_write_outputs, request, inputs, outputs),
        executor=executor,
        tile_size=request.tile,
        device=request.device,
        progress=progress,
    )
    seconds = time.perf_counter() - start_time
    report = _build_report(inputs, outputs, summary.changes, summary.parameters, seconds)
    return replace(report, n_tiles=summary.n_tiles, n_reused_tiles=summary.n_reused)


def refine_untiled(request: RefineRequest, resources: TaskResources) -> FileReport | None:
    """Refine the image whole, or return None if it needs tiles or too much memory."""
    image = load_request(request, resources.memory)
    return None if image is None else image.refine_and_write(resources)


def load_request(request: RefineRequest, memory: float) -> LoadedImage | None:
    """Read the inputs in full, or return None if they need tiles or over ``memory`` bytes."""
    request, inputs = _open_request(request)
    if _needs_tiles(request, inputs, memory):
        return None
    outputs = _resolve_outputs(request, inputs, is_huge=False)
    data = inputs.read_all()
    return LoadedImage(request, inputs, outputs, data, inputs.get_arguments(data))


class LoadedImage(NamedTuple):
    """A request whose inputs are in memory. ``arguments`` are those of ``refine``."""

    request: RefineRequest
    inputs: InputFiles
    outputs: Mapping[str, Path]
    data: WindowData
    arguments: dict[str, Any]

    def run_inference(
        self, arguments: Mapping[str, Any], resources: TaskResources
    ) -> tuple[RefineResult, float]:
        """Return the result of ``refine`` on ``arguments``, and the seconds that it took."""
        with resources.compute_semaphore:
            start_time = time.perf_counter()
            result = refine(
                **arguments,
                parameters=self.request.parameters,
                threads=resources.threads,
                device=self.request.device,
            )
            return result, time.perf_counter() - start_time

    def refine_and_write(self, resources: TaskResources) -> FileReport:
        return self.write_result(*self.run_inference(self.arguments, resources), resources)

    def write_result(
        self,
        result: RefineResult,
        seconds: float,
        resources: TaskResources,
        index: int | None = None,
    ) -> FileReport:
        """Write the outputs from ``result``, or from the image at ``index`` if it is a batch."""
        request, inputs, outputs, data, arguments = self
        item = ... if index is None else index
        after = result.labels[item]
        values = {"labels": inputs.encode_labels(after, data)}
        if "marginals" in outputs:
            values["marginals"] = inputs.encode_marginals(result.marginals[item], data)
        before = compute_initial_labels(arguments, after.shape, resources.threads)
        label_axis = inputs.layout.marginals_axis if request.options.multilabel else None
        changes = count_changes(before, after, inputs.n_labels, data.mask, label_axis)
        figure = None
        if "plot" in outputs:
            if label_axis is not None:
                before, after = (_flatten_labels(labels, label_axis) for labels in (before, after))
            figure = plot.plot_refinement(data.image, before, after)
        _write_outputs(request, inputs, outputs, values, figure)
        parameters = result.parameters if index is None else result.parameters[index]
        return _build_report(inputs, outputs, changes, parameters, seconds)


def _open_request(request: RefineRequest) -> tuple[RefineRequest, InputFiles]:
    """Open the inputs, after noting their state in the records, so that a later change is seen."""
    if request.records:
        states = [FileState.read(path, with_checksum=True) for path in request.paths.list_files()]
        records = {
            name: PendingRecord(path, replace(record, inputs=states))
            for name, (path, record) in request.records.items()
        }
        request = replace(request, records=records)
    return request, InputFiles.open(
        request.paths, request.options, request.parameters, request.encoding
    )


def _needs_tiles(request: RefineRequest, inputs: InputFiles, memory: float) -> bool:
    parameters, n_channels = inputs.parameters, math.prod(inputs.image.shape) // inputs.n_pixels
    if inputs.n_pixels * estimate_working_bytes(inputs.n_labels, parameters, n_channels) > memory:
        return True
    if request.options.batch_axis is not None:
        return False
    plan = Tiling.plan_if_needed(
        inputs.layout, inputs.spacing, parameters, inputs.n_labels, request.tile, n_channels
    )
    return plan is not None


def _resolve_outputs(
    request: RefineRequest, inputs: InputFiles, is_huge: bool
) -> Mapping[str, Path]:
    """Return the output paths. In a directory, choose their formats and check their use."""
    if not request.records:
        check_output_layout(
            request.outputs["labels"], "labels", *inputs.get_output_layout("labels")
        )
        return request.outputs
    has_header = any(name != "pillow" for name in inputs.image.headers)
    is_photo = "pillow" in inputs.image.headers
    outputs = {}
    for name in request.outputs:
        photo_path, numpy_path, own_path = request.list_output_candidates(name)
        shape, dtype = inputs.get_output_layout(name)
        if has_header or len(inputs.layout.grid) != 2 or (is_huge and not is_photo):
            path = own_path
        else:
            path = photo_path if len(shape) == 2 and np.can_cast(dtype, np.uint16) else numpy_path
        path.parent.mkdir(parents=True, exist_ok=True)
        may_replace = path in request.replaceable or _is_recorded_output(request, name, path)
        check_outputs([path], request.paths.list_files(), force=may_replace)
        outputs[name] = path
    return outputs


def _is_recorded_output(request: RefineRequest, name: str, path: Path) -> bool:
    """Return whether ``path`` is the output ``name`` as fieldwise wrote it, by its current record.

    A cluster repeats the task of a lost worker, and finishes that of a killed client, so an output
    can appear after the request was planned.
    """
    record_path = request.records[name].path
    if not path.exists() or (record := OutputRecord.load(record_path)) is None:
        return False
    status = record.get_output_status(record_path, path, name)
    return record.name == path.name and status == OutputStatus.INTACT


def _write_outputs(
    request: RefineRequest,
    inputs: InputFiles,
    outputs: Mapping[str, Path],
    values: Mapping[str, Windowed],
    figure: Any = None,
) -> None:
    """Write all ``outputs``. None replaces an existing file until all are complete."""
    with atomic_paths(list(outputs.values())) as paths:
        temporary_paths = dict(zip(outputs, paths, strict=True))
        for name, temporary_path in temporary_paths.items():
            try:
                if name == "plot":
                    figure.savefig(temporary_path)
                else:
                    write_raster(temporary_path, inputs.build_output(name, values))
            except OSError as error:
                raise OSError(f"cannot write {outputs[name]}: {error.strerror or error}") from error
        for name, (record_path, record) in request.records.items():
            record.save(record_path, outputs[name], temporary_paths[name])


def _flatten_labels(labels: Any, label_axis: int) -> Any:
    """Return 0 where no channel of a multilabel result is set, or else the first one plus 1."""
    return (labels.argmax(label_axis) + 1) * labels.any(label_axis)


def _build_report(
    inputs: InputFiles,
    outputs: Mapping[str, Path],
    changes: LabelChanges,
    parameters: Any,
    seconds: float,
) -> FileReport:
    before, after, n_relabeled, n_compared = changes.counts.tolist()
    return FileReport(
        image=inputs.image.path,
        outputs=outputs,
        shape=inputs.layout.grid,
        ignore=inputs.encoding.ignore_id,
        relabeled_fraction=sum(n_relabeled) / max(sum(n_compared), 1),
        areas=dict(zip(inputs.class_ids, zip(before, after, strict=True), strict=True)),
        parameters=parameters,
        seconds=seconds,
    )
