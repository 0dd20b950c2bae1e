"""Directories of images, truths and scores, as samples that are read on demand."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack, overload

from fieldwise.core.class_ids import IGNORE_INDEX, ClassIds, resolve_truth_ids
from fieldwise.core.errors import FieldwiseError, prefix_errors
from fieldwise.core.memory import require_memory
from fieldwise.core.threads import parallel_map, resolve_thread_count
from fieldwise.dense.model.hard_labels import round_labels
from fieldwise.learn.sample import Sample
from fieldwise.pipeline.alignment import align_map
from fieldwise.pipeline.input_files import InputFiles
from fieldwise.pipeline.options import (
    PathLike,
    ReadKeywords,
    ReadOptions,
    check_inputs_exist,
    select_scores,
)
from fieldwise.pipeline.pairing import pair_files
from fieldwise.pipeline.value_encoding import (
    ValueEncoding,
    ValueSummary,
    merge_values,
    needs_summary,
    open_scores,
    resolve_encodings,
    resolve_label_ignore,
    summarize_values,
)

# Inference holds at least this much for each stored label or probability.
_MIN_BYTES_PER_VALUE = 4


class SampleDirectory(Sequence[Sample]):
    """The samples in directory trees of images, truths and scores, for ``fit`` and ``evaluate``.

    Files pair as in ``refine_directory``. The constructor scans every truth, to number the
    classes once for the whole data set. A sample is read each time that it is indexed. In its
    truth, classes count from 0 and unknown pixels are -1.

    The parameters that are not listed here are those of ``refine_file``.

    Parameters
    ----------
    images, truths : path
        The directories of images and of their true labels.
    probabilities, logits, energies, labels : path
        The directory of scores or hard labels. Pass exactly one.
    mask : path, optional
        A directory of masks, or one file for all images.

    Attributes
    ----------
    class_ids : tuple of int
        The value that the truths store for each label.
    paths : list of Path
        Every file that is read.

    Raises
    ------
    FieldwiseError
        If a file has no counterpart, or the values of the truths are ambiguous.

    Examples
    --------
    >>> from pathlib import Path
    >>> for directory in map(Path, ("images", "truths", "scores")):
    ...     directory.mkdir()
    ...     np.save(directory / "a.npy", np.uint8([[0, 0, 255], [0, 255, 255]]))
    >>> samples = fw.SampleDirectory("images", "truths", probabilities="scores")
    >>> samples.class_ids, samples[0].truth.tolist()
    ((0, 255), [[0, 0, 1], [0, 1, 1]])
    """

    def __init__(
        self,
        images: PathLike,
        truths: PathLike,
        *,
        probabilities: PathLike | None = None,
        logits: PathLike | None = None,
        energies: PathLike | None = None,
        labels: PathLike | None = None,
        mask: PathLike | None = None,
        **keywords: Unpack[ReadKeywords],
    ) -> None:
        kind, scores = select_scores(
            probabilities=probabilities, logits=logits, energies=energies, labels=labels
        )
        self._options = ReadOptions(multilabel=False, batch_axis=None, **keywords)
        mask_path = Path(mask) if mask else None
        check_inputs_exist(
            images=Path(images), truths=Path(truths), mask=mask_path, **{kind: scores}
        )
        pairing = pair_files(Path(images), kind, scores, mask_path, Path(truths))
        if errors := list(pairing.failed.values()):
            others = f" There are {len(errors) - 1} more such files." * (len(errors) > 1)
            raise FieldwiseError(f"{errors[0]}{others}")
        self._names, self._inputs = list(pairing.inputs), list(pairing.inputs.values())
        self._truths = list(pairing.truths.values())
        score_paths = [item.scores for item in self._inputs]
        if kind == "labels":
            self._classes = self._resolve_class_ids(self._truths + score_paths, None)
            ids = tuple(range(len(self._classes.ids)))
            self._encodings = [ValueEncoding(1, self._classes, ids, IGNORE_INDEX)] * len(self)
        else:
            summaries = self._summarize_files(score_paths, kind)
            self._encodings = resolve_encodings(summaries, kind, self._options)
            with prefix_errors(self._get_name(0)):
                n_labels = self._open_inputs(0).n_labels
            self._classes = self._resolve_class_ids(self._truths, n_labels)
        self.class_ids = self._classes.ids

    @property
    def paths(self) -> list[Path]:
        """Every file that the samples are read from."""
        return [*self._truths, *(file for item in self._inputs for file in item.list_files())]

    def __len__(self) -> int:
        return len(self._inputs)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> SampleDirectory: ...
    def __getitem__(self, index: int | slice) -> Sample | SampleDirectory:
        if isinstance(index, slice):
            subset = copy.copy(self)
            for name in ("_names", "_inputs", "_truths", "_encodings"):
                setattr(subset, name, getattr(self, name)[index])
            return subset
        with prefix_errors(name := self._get_name(index)):
            inputs = self._open_inputs(index)
            reader = open_scores(self._truths[index], "labels", self._options)
            reader = align_map(reader, inputs.image, inputs.layout.grid, self._options)
            values, valid = reader.read_with_mask()
            truth = self._classes.to_labels(round_labels(values))
            if valid is not None:
                truth[~valid] = IGNORE_INDEX
            return Sample(truth=truth, name=name, **inputs.get_arguments(inputs.read_all()))

    def _get_name(self, index: int) -> str:
        return str(Path(self._names[index]).with_name(self._inputs[index].images[0].name))

    def _open_inputs(self, index: int) -> InputFiles:
        return InputFiles.open(self._inputs[index], self._options, None, self._encodings[index])

    def _summarize_files(self, paths: Sequence[Path], kind: str) -> list[ValueSummary]:
        if not needs_summary(kind, self._options):
            return [ValueSummary()] * len(paths)

        def summarize(path: Path) -> ValueSummary:
            reader = open_scores(path, kind, self._options)
            require_memory(
                _MIN_BYTES_PER_VALUE * math.prod(reader.shape),
                f"Reading {path} as a sample",
                "Samples are not tiled, so split it into smaller files.",
            )
            return summarize_values(reader, kind, self._options)

        return parallel_map(summarize, paths, resolve_thread_count(None))

    def _resolve_class_ids(self, paths: Sequence[Path], n_labels: int | None) -> ClassIds:
        summaries = self._summarize_files(paths, "labels")
        _check_ids_are_comparable(paths, summaries)
        ignore = resolve_label_ignore(summaries, self._options, n_labels, "the truths")
        # If no value is ignored so far, "auto" lets the label count decide.
        is_automatic = ignore is None and self._options.ignore == "auto"
        values = merge_values(summaries)
        try:
            return resolve_truth_ids(values, "auto" if is_automatic else ignore, n_labels)
        except FieldwiseError as error:
            for path, summary in zip(paths, summaries, strict=True):
                if n_labels and (extra := set(summary.values) - {*range(n_labels), ignore}):
                    message = f"{path} has the value {min(extra)}. {error}"
                    if len(set(values.tolist()) - {*range(n_labels), ignore}) == 1:
                        message = (
                            f"{path} has the value {min(extra)}, but the scores have labels 0 to "
                            f"{n_labels - 1}. If it marks unknown pixels, pass ignore={min(extra)}."
                        )
                    raise FieldwiseError(message, parameter="ignore") from error
            raise


def _check_ids_are_comparable(paths: Sequence[Path], summaries: Sequence[ValueSummary]) -> None:
    """Raise unless an id means the same class in every file, as far as their colors show."""
    first_use: dict[int, tuple[int, Path]] = {}
    ids_by_color: defaultdict[int, set[int]] = defaultdict(set)
    recolored = []
    for path, summary in zip(paths, summaries, strict=True):
        if summary.is_color:
            raise FieldwiseError(
                f"{path} is in full color, which does not encode class ids. Save the "
                "labels' ids, as a palette or gray PNG."
            )
        for value, color in zip(summary.values, summary.colors, strict=False):
            first_color, first_path = first_use.setdefault(value, (color, path))
            ids_by_color[color].add(value)
            if first_color != color:
                recolored.append((value, path, first_path, color, first_color))
    for value, path, first_path, *colors in recolored:
        # A different palette is harmless, unless one of its colors also marks another id.
        if any(len(ids_by_color[color]) > 1 for color in colors):
            raise FieldwiseError(
                f"{path} and {first_path} give index {value} different colors, as after "
                "palette optimization. Save all labels with one palette, or as gray PNGs."
            )
