"""Refinement of every image in a directory tree. A file that fails does not stop the others."""

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from fieldwise.core.class_ids import CUSTOMARY_IGNORE
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.files import remove_temporary_files, remove_with_sidecars
from fieldwise.dense.model.parameters import Parameters
from fieldwise.distributed.executors import Executor, TaskResources
from fieldwise.io.rasters.registry import is_directory
from fieldwise.pipeline.batching import get_group_size, refine_group, release_frames
from fieldwise.pipeline.options import (
    InputPaths,
    PathLike,
    ReadKeywords,
    ReadOptions,
    check_inputs_exist,
    select_scores,
)
from fieldwise.pipeline.pairing import pair_files
from fieldwise.pipeline.progress import report_progress
from fieldwise.pipeline.records import (
    RECORD_DIRECTORY,
    OutputRecord,
    OutputStatus,
    compute_digest,
    get_record_path,
)
from fieldwise.pipeline.refine_file import get_path_converter, start_executor
from fieldwise.pipeline.reports import DirectoryReport, FileReport
from fieldwise.pipeline.request import PendingRecord, RefineRequest, run_request
from fieldwise.pipeline.value_encoding import (
    ValueEncoding,
    ValueSummary,
    needs_summary,
    resolve_encodings,
    summarize_file,
)


def refine_directory(
    images: PathLike,
    *,
    output: PathLike,
    marginals: PathLike | None = None,
    probabilities: PathLike | None = None,
    logits: PathLike | None = None,
    energies: PathLike | None = None,
    labels: PathLike | None = None,
    mask: PathLike | None = None,
    multilabel: bool = False,
    batch_axis: int | None = None,
    parameters: Parameters | None = None,
    tile: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    force: bool = False,
    progress: bool = False,
    **keywords: Unpack[ReadKeywords],
) -> DirectoryReport:
    """Refine every image in a directory tree, as ``fieldwise refine`` does.

    Files pair by their relative paths without the suffix, and the outputs keep that structure.
    Class ids, the ignore value and the scale of probabilities are decided once, from all files.
    A rerun writes again only its own outputs that are out of date or damaged.

    The parameters that are not listed here are those of ``refine_file``.

    Parameters
    ----------
    images : path
        The directory of images. It may hold nnU-Net's channel files, such as ``case_0000.nii.gz``.
    output, marginals : path
        The directories for the labels and the probabilities, which are created if necessary.
    probabilities, logits, energies, labels : path
        The directory of scores or hard labels. Pass exactly one.
    mask : path, optional
        A directory of masks, or one file for all images.
    force : bool
        Write every output again, and replace files that an earlier run did not write.

    Returns
    -------
    DirectoryReport
        The images that were written, skipped and failed. An error in one file is not raised, so
        check ``failed``.

    Raises
    ------
    FieldwiseError
        If an argument is invalid, or the values of the data set are ambiguous.

    Examples
    --------
    >>> from pathlib import Path
    >>> for directory in map(Path, ("slices", "logits")):
    ...     directory.mkdir()
    ...     np.save(directory / "a.npy", np.tile([-4.0, -4, 4, 4], (4, 1)))
    >>> reports = [fw.refine_directory("slices", logits="logits", output="out") for _ in range(2)]
    >>> [(len(report.written), len(report.skipped)) for report in reports]
    [(1, 0), (0, 1)]
    """
    start_time = time.perf_counter()
    kind, scores = select_scores(
        probabilities=probabilities, logits=logits, energies=energies, labels=labels
    )
    options = ReadOptions(multilabel=multilabel, batch_axis=batch_axis, **keywords)
    to_path = get_path_converter(scheduler)
    roots = InputPaths((to_path(images),), kind, to_path(scores), to_path(mask) if mask else None)
    check_inputs_exist(images=roots.images[0], mask=roots.mask, **{kind: roots.scores})
    requested = {"labels": output, "marginals": marginals}
    outputs = {name: to_path(path) for name, path in requested.items() if path is not None}
    _check_directories(roots, list(outputs.values()))
    pairing = pair_files(roots.images[0], kind, roots.scores, roots.mask, excluded=outputs.values())
    template = RefineRequest(roots, options, parameters, outputs, tile, device)
    with start_executor(template, scheduler, threads) as executor:
        run = _DirectoryRun(template, pairing.inputs, executor, force, progress, pairing.failed)
        written, skipped = run.refine_all()
    return DirectoryReport(
        written=tuple(written),
        skipped=tuple(skipped),
        failed=dict(sorted(run.failed.items())),
        seconds=time.perf_counter() - start_time,
    )


def _check_directories(roots: InputPaths, outputs: list[Path]) -> None:
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise FieldwiseError("Two outputs have the same directory. Give each its own.")
    for path in filter(Path.exists, (roots.scores, *outputs)):
        if not is_directory(path):
            raise FieldwiseError(f"{roots.images[0]} is a directory, so {path} must be one too.")
    for path in filter(Path.exists, outputs):
        if any(map(path.samefile, roots.list_files())):
            raise FieldwiseError(
                f"{path} is an input, so nothing is written there. Choose another."
            )


@dataclass
class _DirectoryRun:
    """One call of ``refine_directory``. ``template`` has directories in place of files."""

    template: RefineRequest
    inputs: Mapping[str, InputPaths]
    executor: Executor
    force: bool
    progress: bool
    failed: dict[Path, Exception]
    _records: dict[tuple[str, str], OutputRecord] = field(default_factory=dict)
    """The stored records, by key and output name."""
    _current: set[tuple[str, str]] = field(default_factory=set)
    """The entries of ``_records`` whose options and inputs are unchanged."""

    def __post_init__(self) -> None:
        request = self.template
        settings = (request.paths.kind, request.options, request.parameters, request.tile)
        self._options_digest = compute_digest((*settings, request.device))

    def refine_all(self) -> tuple[list[FileReport], list[Path]]:
        """Return the reports of the images that were refined, and the images that were skipped."""
        template = self.template
        self._load_records()
        summaries = self._summarize_scores()
        n_labels = template.parameters.n_labels if template.parameters else None
        encodings = resolve_encodings(
            list(summaries.values()), template.paths.kind, template.options, n_labels
        )
        requests = {
            key: self._plan_request(key, summary, encoding)
            for (key, summary), encoding in zip(summaries.items(), encodings, strict=True)
        }
        skipped = [key for key, request in requests.items() if not request.outputs]
        pending = self._protect_inputs(
            {key: item for key, item in requests.items() if item.outputs}
        )
        reports = self._run_requests(pending)
        self._clean_up(requests, reports)
        written = [reports[key] for key in sorted(reports)]
        return written, [self.inputs[key].images[0] for key in skipped]

    def _load_records(self) -> None:
        for key, paths in self.inputs.items():
            for name, directory in self.template.outputs.items():
                if record := OutputRecord.load(get_record_path(directory, key)):
                    self._records[key, name] = record
                    is_reusable = not self.force and record.options_digest == self._options_digest
                    if is_reusable and record.has_current_inputs(paths.list_files()):
                        self._current.add((key, name))

    def _summarize_scores(self) -> dict[str, ValueSummary]:
        """Return the summary of each readable scores file, from its record if that is current."""
        if not needs_summary(self.template.paths.kind, self.template.options):
            return dict.fromkeys(self.inputs, ValueSummary())
        summaries = {
            key: ValueSummary(*self._records[key, name].summary) for key, name in self._current
        }
        keys = [key for key in self.inputs if key not in summaries]
        items = [(self.inputs[key], self.template.options) for key in keys]
        with (
            report_progress(self.progress, "Scanning", len(keys), "files") as advance,
            self.executor.map(_summarize_item, items) as outcomes,
        ):
            for index, outcome in outcomes:
                if isinstance(outcome, Exception):
                    self.failed[items[index][0].images[0]] = outcome
                else:
                    summaries[keys[index]] = outcome
                advance()
        return dict(sorted(summaries.items()))

    def _plan_request(
        self, key: str, summary: ValueSummary, encoding: ValueEncoding
    ) -> RefineRequest:
        """Return a request for those outputs of the image ``key`` that must be written."""
        outputs, records, replaceable = {}, {}, []
        for name, directory in self.template.outputs.items():
            stem, record_path = directory / key, get_record_path(directory, key)
            record = OutputRecord(
                options_digest=self._options_digest,
                encoding_digest=_compute_encoding_digest(encoding, name),
                summary=summary,
            )
            if earlier := self._records.get((key, name)):
                path = stem.with_name(earlier.name)
                status = earlier.get_output_status(record_path, path, name)
                is_current = (key, name) in self._current
                is_current &= earlier.encoding_digest == record.encoding_digest
                if is_current and status != OutputStatus.INCOMPLETE:
                    continue
                if status != OutputStatus.EDITED:
                    replaceable.append(path)
                    is_intact = status == OutputStatus.INTACT
                    checksum = earlier.checksum if is_intact else earlier.replaced_checksum
                    record = replace(record, replaced_checksum=checksum)
            outputs[name], records[name] = stem, PendingRecord(record_path, record)
        request = replace(
            self.template,
            paths=self.inputs[key],
            outputs=outputs,
            encoding=encoding,
            records=records,
        )
        if self.force:
            replaceable += [
                path for name in outputs for path in request.list_output_candidates(name)
            ]
        return replace(request, replaceable=replaceable)

    def _protect_inputs(self, requests: Mapping[str, RefineRequest]) -> dict[str, RefineRequest]:
        """Return the requests that would replace no input of any image; the others have failed."""
        if not any(request.replaceable for request in requests.values()):
            return dict(requests)
        files = {file.resolve() for paths in self.inputs.values() for file in paths.list_files()}
        protected = files | {parent for file in files for parent in file.parents}
        safe_requests = {}
        for key, request in requests.items():
            if conflicts := [path for path in request.replaceable if path.resolve() in protected]:
                self.failed[request.paths.images[0]] = FieldwiseError(
                    f"{conflicts[0]} is an input or contains one, so it is never replaced."
                )
            else:
                safe_requests[key] = request
        return safe_requests

    def _run_requests(self, requests: Mapping[str, RefineRequest]) -> dict[str, FileReport]:
        """Run many at once, and then one at a time those that need all the memory or workers."""
        keys, reports, large_keys = list(requests), {}, []
        key_groups = list(
            itertools.batched(keys, get_group_size(self.template.device), strict=False)
        )
        groups = [[requests[key] for key in group] for group in key_groups]
        for directory in self.template.outputs.values() if keys else ():
            (directory / RECORD_DIRECTORY).mkdir(parents=True, exist_ok=True)
        with report_progress(self.progress, "Refining", len(keys), "images") as advance:
            with self.executor.map(refine_group, groups) as group_outcomes:
                for index, outcomes in group_outcomes:
                    if isinstance(outcomes, Exception):
                        outcomes = [outcomes] * len(groups[index])
                    for key, outcome in zip(key_groups[index], outcomes, strict=True):
                        if outcome is None:
                            large_keys.append(key)
                            continue
                        if isinstance(outcome, Exception):
                            self.failed[self.inputs[key].images[0]] = outcome
                        else:
                            reports[key] = outcome
                        advance()
            for key in sorted(large_keys):
                try:
                    reports[key] = run_request(requests[key], self.executor, self.progress)
                except Exception as error:
                    self.failed[self.inputs[key].images[0]] = release_frames(error)
                advance()
        return reports

    def _clean_up(
        self, requests: Mapping[str, RefineRequest], reports: Mapping[str, FileReport]
    ) -> None:
        """Remove temporary files of killed runs, and earlier outputs whose format has changed."""
        finished_paths = []
        for key, report in reports.items():
            for name, path in report.outputs.items():
                finished_paths += [path, requests[key].records[name].path]
                if earlier := self._records.get((key, name)):
                    earlier_path = path.with_name(earlier.name)
                    if earlier_path != path and earlier_path in requests[key].replaceable:
                        remove_with_sidecars(earlier_path)
        for (key, name), record in self._records.items():
            if key in requests and name not in requests[key].outputs:
                finished_paths.append((self.template.outputs[name] / key).with_name(record.name))
        remove_temporary_files(finished_paths)


def _summarize_item(item: tuple[InputPaths, ReadOptions], resources: TaskResources) -> ValueSummary:
    paths, options = item
    return summarize_file(paths.scores, paths.kind, options)


def _compute_encoding_digest(encoding: ValueEncoding, name: str) -> str:
    """Return a digest of the parts of ``encoding`` that affect the output ``name``.

    A class that only other images have affects the channels of the marginals, but not the labels,
    unless it takes the id that marks nodata.
    """
    if name == "labels":
        nodata_conflicts = tuple({CUSTOMARY_IGNORE} & set(encoding.dataset_ids))
        encoding = replace(encoding, dataset_ids=nodata_conflicts)
    return compute_digest(encoding)
