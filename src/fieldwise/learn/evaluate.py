"""Scoring parameters on labeled samples, by IoU and boundary IoU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.core.checks import Array, validate_integer
from fieldwise.core.class_ids import Ignore
from fieldwise.core.iteration import progress_bar
from fieldwise.core.tensors import to_host
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.scores import MAX_LABELS
from fieldwise.dense.refine import refine_inputs
from fieldwise.learn.sample import Dataset, Sample, open_dataset

NO_CRF, DEFAULTS = "no CRF", "defaults"
BOUNDARY_WIDTH = 3
# In points of mean IoU. A smaller gain is within the sampling noise of a small data set.
_MIN_GAIN = 0.1
_COLUMN_WIDTH = 10


@dataclass(frozen=True, eq=False)
class Report:
    """The scores of several models in percent, pooled over the samples, without ignored pixels.

    ``str(report)`` is a table followed by the verdict. The models are ``"no CRF"``, ``"defaults"``
    and, if there are other parameters, ``"given"`` or ``"learned"``.

    Attributes
    ----------
    iou : dict of str to ndarray, shape (n_labels,)
        For each model, the intersection over union of each class. It is NaN for a class that is
        neither true nor predicted anywhere.
    boundary_iou : dict of str to ndarray, shape (n_labels,)
        For each model, the IoU of each class's pixels that are near its boundary.
    n_samples : int
        The number of samples that were scored.
    """

    iou: Mapping[str, Array]
    boundary_iou: Mapping[str, Array]
    n_samples: int

    @property
    def mean_iou(self) -> dict[str, float]:
        """For each model, the mean of ``iou`` over the classes."""
        return _average_classes(self.iou)

    @property
    def mean_boundary_iou(self) -> dict[str, float]:
        """For each model, the mean of ``boundary_iou`` over the classes."""
        return _average_classes(self.boundary_iou)

    @property
    def metrics(self) -> dict[str, Mapping[str, Array]]:
        """``iou`` and ``boundary_iou``, keyed by their titles."""
        return {"IoU": self.iou, "Boundary IoU": self.boundary_iou}

    @property
    def helps(self) -> bool:
        """Whether the last model exceeds the mean IoU of no CRF by at least 0.1 points."""
        return list(self.mean_iou.values())[-1] >= self.mean_iou[NO_CRF] + _MIN_GAIN

    @property
    def verdict(self) -> str:
        """One sentence that compares the last model with no CRF and with the defaults."""
        means = self.mean_iou
        last = list(means)[-1]
        gain = means[last] - means[NO_CRF]
        if max(means.values()) < means[NO_CRF] + _MIN_GAIN:
            return f"A CRF does not help here: it changes mean IoU by {gain:+.1f} points."
        if means[DEFAULTS] >= means[last] + _MIN_GAIN:
            return f"The {last} parameters do worse than the defaults here."
        return f"The CRF helps: it raises mean IoU by {gain:.1f} points."

    def __str__(self) -> str:
        def format_row(title: object, cells: Iterable[str]) -> str:
            return f"{title:>5}" + "".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells)

        group_width = _COLUMN_WIDTH * len(self.iou)
        titles = "".join(f"  {f' {title} ':-^{group_width - 2}}" for title in self.metrics)
        lines = [" " * 5 + titles, format_row("class", [*self.iou, *self.boundary_iou])]
        table = np.array([*self.iou.values(), *self.boundary_iou.values()]).T
        means = [*self.mean_iou.values(), *self.mean_boundary_iou.values()]
        for title, scores in [*enumerate(table), ("mean", means)]:
            lines.append(format_row(title, ("-" if np.isnan(x) else f"{x:.1f}" for x in scores)))
        return "\n".join([*lines, self.verdict])


def _average_classes(models: Mapping[str, Array]) -> dict[str, float]:
    return {
        name: float(np.nan if np.isnan(scores).all() else np.nanmean(scores))
        for name, scores in models.items()
    }


def evaluate(
    samples: Iterable[Sample],
    parameters: Parameters | None = None,
    *,
    ignore: Ignore = "auto",
    boundary_width: int = BOUNDARY_WIDTH,
    progress: bool = False,
    threads: int | None = None,
    backend: str | None = None,
    device: Any = None,
) -> Report:
    """Score the samples with no CRF, with the defaults and, if given, with ``parameters``.

    Parameters
    ----------
    samples : iterable of Sample
        As in ``fit``.
    parameters : Parameters, optional
        A third model, reported as ``"given"``.
    boundary_width : int
        Boundary IoU [1] counts the pixels that have another label within this many pixels along
        every axis. The border of the image is not a boundary.
    ignore, progress, threads, backend, device
        As in ``fit``.

    Returns
    -------
    Report

    Raises
    ------
    FieldwiseError
        If a sample is invalid, or no pixel is labeled. The message names the sample.

    References
    ----------
    [1] Cheng, Girshick, Dollár, Berg and Kirillov (2021), Boundary IoU: improving
       object-centric image segmentation evaluation, CVPR.

    Examples
    --------
    >>> truth = np.indices((32, 32))[1] >= 16
    >>> shifted = np.indices((32, 32))[1] >= 18
    >>> report = evaluate([Sample(truth * 200, truth, labels=shifted)])
    >>> round(report.mean_iou["no CRF"]), round(report.mean_iou["defaults"])
    (88, 100)
    """
    boundary_width = validate_integer(boundary_width, "boundary_width", minimum=1)
    with open_dataset(samples, ignore) as dataset:
        selected = dataset.select_backend(backend, device, threads)
        scorer = Scorer(dataset, range(len(dataset)), selected, boundary_width, progress)
        return scorer.compute_report("given", parameters)


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores parameters on the samples of ``dataset`` at ``indices``, one at a time."""

    dataset: Dataset
    indices: Sequence[int]
    backend: Backend
    boundary_width: int
    progress: bool

    def compute_report(self, title: str, parameters: Parameters | None) -> Report:
        """Score no CRF, the defaults and, under ``title``, any ``parameters``."""
        # For each model: (region or boundary, intersection or union, label).
        totals: dict[str, Array] = {}
        n_labels = 0
        with progress_bar(self.progress, len(self.indices), "scoring") as advance:
            for index in self.indices:
                with self.dataset.open_sample(index) as sample:
                    default = _build_default_parameters(sample, parameters)
                    no_crf = replace(default, terms=(), max_iter=0, relative=False, centering=0)
                    models = {NO_CRF: no_crf, DEFAULTS: default}
                    models |= {} if parameters is None else {title: parameters}
                    for name, model in models.items():
                        counts = self._count_overlaps(sample, model)
                        # Hard labels may lack the last classes in some samples.
                        n_labels = max(n_labels, counts.shape[-1])
                        total = totals.setdefault(name, np.zeros((2, 2, MAX_LABELS), np.int64))
                        total[..., : counts.shape[-1]] += counts
                advance(1)
        if not totals[NO_CRF].any():
            raise self.dataset.build_unlabeled_error("scored")
        with np.errstate(invalid="ignore"):
            iou, boundary_iou = (
                {name: 100 * t[k, 0, :n_labels] / t[k, 1, :n_labels] for name, t in totals.items()}
                for k in range(2)
            )
        return Report(iou, boundary_iou, len(self.indices))

    def _count_overlaps(self, sample: Sample, parameters: Parameters) -> Array:
        """Return the intersections and unions of regions and boundaries: (2, 2, n_labels)."""
        result = refine_inputs(sample, parameters, self.backend)
        n_labels = result.marginals.shape[sample.find_layout().marginals_axis]
        is_unbounded = sample.kind == "labels" and sample.n_labels is None
        target = self.dataset.read_target(sample, MAX_LABELS if is_unbounded else n_labels)
        n_labels, is_labeled = max(n_labels, target.max() + 1), target >= 0
        pair = target.astype(np.int16), to_host(result.labels).astype(np.int16)
        bands = [_select_boundary(labels, self.boundary_width, n_labels) for labels in pair]
        return np.array(
            [_count_overlap(a[is_labeled], b[is_labeled], n_labels) for a, b in (pair, bands)]
        )


def _build_default_parameters(sample: Sample, parameters: Parameters | None) -> Parameters:
    """Return the default model. For features, it takes the regression of ``parameters``."""
    if sample.kind != "features" or parameters is None:
        return Parameters.automatic()
    names = "unary_weights", "unary_scale", "unary_bias"
    return replace(Parameters.automatic(), **{name: getattr(parameters, name) for name in names})


def _select_boundary(labels: Array, width: int, fill_value: int) -> Array:
    """Return ``labels`` with ``fill_value`` where no other label is within ``width`` pixels."""
    is_near = np.zeros(labels.shape, np.bool_)
    for axis, size in enumerate(labels.shape):
        values, flags = np.moveaxis(labels, axis, 0), np.moveaxis(is_near, axis, 0)
        radius = 0
        # Each step joins a pixel's box with those at +-shift, which doubles its radius on the axis.
        while shift := min(radius + 1, min(width, size - 1) - radius):
            previous, is_different = flags.copy("K"), values[shift:] != values[:-shift]
            flags[shift:] |= is_different | previous[:-shift]
            flags[:-shift] |= is_different | previous[shift:]
            radius += shift
    return np.where(is_near, labels, fill_value)


def _count_overlap(target: Array, predicted: Array, n_labels: int) -> tuple[Array, Array]:
    """Return the intersection and the union of each label below ``n_labels``, in pixels."""
    intersection, target_count, predicted_count = (
        np.bincount(labels, minlength=n_labels)[:n_labels]
        for labels in (target[target == predicted], target, predicted)
    )
    return intersection, target_count + predicted_count - intersection
