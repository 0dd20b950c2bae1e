"""Fitting the parameters of ``refine`` to labeled samples."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.core.checks import Array, validate_choice, validate_integer, validate_non_negative
from fieldwise.core.class_ids import Ignore
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.iteration import progress_bar
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.model.domain import validate_spacing
from fieldwise.dense.model.parameters import Parameters
from fieldwise.learn.evaluate import BOUNDARY_WIDTH, DEFAULTS, Report, Scorer
from fieldwise.learn.forward_backward import count_guide_channels
from fieldwise.learn.initialization import (
    COMPATIBILITIES,
    KERNELS,
    count_labels,
    expand_per_axis,
    expand_per_label,
    fit_regression,
)
from fieldwise.learn.losses import LOSSES
from fieldwise.learn.parameterization import check_learnable
from fieldwise.learn.sample import Dataset, Sample, open_dataset
from fieldwise.learn.trainer import Trainer

_EPOCHS, _MIN_STEPS, _MAX_STEPS = 10, 60, 2000
_MAX_VALIDATION_SAMPLES = 200
# The fractions of the learned offsets that are validated, in order of preference.
_UPDATE_FRACTIONS = (1.0, 0.5)
_LEARNED = "learned"


@dataclass(frozen=True, eq=False)
class FitResult:
    """The parameters that ``fit`` learned, and their scores. ``str(result)`` is the report.

    Attributes
    ----------
    parameters : Parameters
        For ``refine``.
    report : Report
        The scores of ``parameters`` on the held-out samples or, if there are none, on the others.
    held_out : tuple of int
        The indices of the samples that gave no gradients.
    losses : ndarray of float, shape (max_iter,)
        At each step, the loss pooled over the latest visit of each training sample.
    update_fraction : float
        The fraction of the learned change that ``parameters`` has. It is below 1 if the full change
        scored below the starting model in ``report``, and 0 if ``parameters`` is that model.
    """

    parameters: Parameters
    report: Report
    held_out: tuple[int, ...]
    losses: Array
    update_fraction: float

    def __str__(self) -> str:
        split = "held-out" if self.held_out else "training"
        text = f"IoU in percent, on {self.report.n_samples} {split} samples:\n{self.report}"
        if self.update_fraction < 1:
            kept = f"{self.update_fraction:.0%}" if self.update_fraction else "none"
            text += (
                f"\nThe full update scored below the starting model on these samples, so {kept} of "
                "it is kept. More labeled samples would help."
            )
        return text


def fit(
    samples: Iterable[Sample],
    *,
    loss: str = "combined",
    ignore: Ignore = "auto",
    init: Parameters | None = None,
    compatibility: str = "per-label",
    kernels: str = "bandwidths",
    max_iter: int | None = None,
    holdout: float = 0.2,
    boundary_width: int = BOUNDARY_WIDTH,
    seed: int = 0,
    progress: bool | None = None,
    threads: int | None = None,
    backend: str | None = None,
    device: Any = None,
) -> FitResult:
    """Learn the parameters of ``refine`` by gradient descent through its inference [1].

    On the samples of the report, the result's mean IoU is never below that of the starting model:
    the default, or ``init`` if it is given.

    Parameters
    ----------
    samples : iterable of Sample
        An object with a length and indexing is read one sample at a time. Any other iterable is
        first copied to a temporary directory.
    loss : {"combined", "iou", "likelihood", "robust", "hamming"}
        The loss, which is pooled over all samples. ``"combined"`` is ``"iou"`` plus ``"robust"``.
    ignore : int, "auto" or None
        The value of ``truth`` on unlabeled pixels. ``"auto"`` is 255, unless the values of the
        whole data set are gray levels, such as 0 and 255 only, which are then its classes.
    init : Parameters, optional
        The starting model, which also fixes the terms, the update and the number of iterations. By
        default ``Parameters.automatic()``, whose multipliers and centering are learned.
    compatibility : {"potts", "per-label", "full"}
        Learn one weight, a weight for each label, or a matrix for each term.
    kernels : {"fixed", "bandwidths", "transform"}
        Learn no kernel widths, a sigma for each axis and channel, or also a feature matrix.
    max_iter : int, optional
        The number of steps, each on one sample. By default ten epochs, but from 60 to 2,000 steps.
    holdout : float
        The fraction of the samples, up to 200 of them, that is held out for validation.
    boundary_width : int
        The width of the boundary in the report, as in ``evaluate``.
    seed : int
        Determines the held-out samples and the order of the steps.
    progress : bool, optional
        Show a progress bar. By default, if stderr is a terminal or a notebook.
    threads : int, optional
        By default, every core. The result does not depend on it.
    backend, device
        As in ``refine``.

    Returns
    -------
    FitResult

    Raises
    ------
    FieldwiseError
        If an argument or a sample is invalid, or no pixel is labeled.

    References
    ----------
    [1] Krähenbühl and Koltun (2013), Parameter learning and convergent inference for dense
       random fields, ICML.

    Examples
    --------
    >>> truth = np.indices((32, 32))[1] >= 16
    >>> sample = Sample(truth * 200, truth, logits=np.indices((32, 32))[1] / 4 - 4.5)
    >>> scores = fit([sample] * 3, max_iter=5).report.mean_iou
    >>> scores["learned"] >= scores["defaults"]
    True
    """
    validate_choice(loss, "loss", LOSSES)
    validate_choice(compatibility, "compatibility", COMPATIBILITIES)
    validate_choice(kernels, "kernels", KERNELS)
    boundary_width = validate_integer(boundary_width, "boundary_width", minimum=1)
    if not isinstance(init, Parameters | None):
        raise FieldwiseError(f"init must be a Parameters, not {type(init).__name__}.")
    rng = np.random.default_rng(validate_integer(seed, "seed"))
    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    with open_dataset(samples, ignore) as dataset:
        training, held_out = _split_indices(len(dataset), holdout, rng)
        selected = dataset.select_backend(backend, device, threads)
        if max_iter is None:
            max_iter = min(max(_EPOCHS * len(training), _MIN_STEPS), _MAX_STEPS)
        n_steps = validate_integer(max_iter, "max_iter", minimum=1)
        training = training[:n_steps]

        n_labels = count_labels(dataset, training + held_out)
        start, regression = replace(init or Parameters.automatic(), tol=0), None
        check_learnable(start, n_labels)
        with dataset.open_sample(training[0]) as first:
            has_features = first.kind == "features"
        if has_features:
            regression = fit_regression(dataset, training, n_labels, rng)
            start = replace(
                start, unary_weights=regression.weights, unary_bias=regression.bias, unary_scale=1
            )
        initial = expand_per_label(start, n_labels, compatibility)
        with dataset.open_sample(training[0]) as first, selected.enter_context():
            n_axes, n_channels, min_sigma = _describe_features(first, initial, selected)
        if kernels != "fixed":
            with_transform = kernels == "transform"
            initial = expand_per_axis(initial, n_axes, n_channels, with_transform=with_transform)

        trainer = Trainer(
            initial,
            dataset,
            selected,
            loss=loss,
            learn_kernels=kernels != "fixed",
            regression=regression,
            n_steps=n_steps,
            min_sigma=min_sigma,
        )
        with selected.enter_context():
            losses = _train(trainer, dataset, training, held_out, n_steps, rng, progress)
        validation = held_out or training[:_MAX_VALIDATION_SAMPLES]
        scorer = Scorer(dataset, validation, selected, boundary_width, progress)
        parameters, report, fraction = _select_update(trainer, scorer, start, init is None)
    return FitResult(parameters, report, tuple(held_out), losses, fraction)


def _split_indices(
    n_samples: int, holdout: float, rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Return the indices of the training samples, shuffled, and those of the held-out samples."""
    if validate_non_negative(holdout, "holdout") >= 1:
        raise FieldwiseError(f"holdout must be below 1, not {holdout}.", parameter="holdout")
    count = max(round(holdout * n_samples), holdout > 0)
    count = min(count, n_samples - 1, _MAX_VALIDATION_SAMPLES)
    order = rng.permutation(n_samples).tolist()
    return order[count:], sorted(order[:count])


def _describe_features(
    sample: Sample, parameters: Parameters, backend: Backend
) -> tuple[int, int | None, float]:
    """Return the number of spatial axes, that of channels, and a pixel's size in sigma's units.

    The number of channels is None if each image is projected onto its own principal components.
    """
    *grid, n_channels = sample.image_shape
    pixel_size = float(validate_spacing(sample.spacing, len(grid)).min())
    if not parameters.relative:
        return len(grid), count_guide_channels(parameters, n_channels), pixel_size
    estimates = sample.estimate(parameters, backend)
    is_projected = np.ndim(estimates.image_gain) == 2
    return len(grid), None if is_projected else n_channels, pixel_size / estimates.stride


def _train(
    trainer: Trainer,
    dataset: Dataset,
    training: list[int],
    held_out: list[int],
    n_steps: int,
    rng: np.random.Generator,
    progress: bool,
) -> Array:
    """Take ``n_steps`` steps on shuffled epochs of ``training``, and return their losses."""
    losses = np.empty(n_steps)
    with progress_bar(progress, len(held_out) + len(training) + n_steps, "fitting") as advance:
        # Read every sample first, so that an invalid one raises before any step is taken.
        for index in held_out + training:
            with dataset.open_sample(index) as sample:
                if index in held_out:
                    trainer.check_sample(sample)
                else:
                    trainer.initialize_statistics(index, sample)
            advance(1)
        trainer.check_labeled()
        for step in range(n_steps):
            if step % len(training) == 0:
                order = rng.permutation(training).tolist()
            with dataset.open_sample(index := order[step % len(training)]) as sample:
                losses[step] = trainer.step(index, sample)
            advance(1)
    return losses


def _select_update(
    trainer: Trainer, scorer: Scorer, start: Parameters, starts_at_default: bool
) -> tuple[Parameters, Report, float]:
    """Return the parameters, report and fraction of the largest update that matches ``start``."""
    start_report = None if starts_at_default else scorer.compute_report(_LEARNED, start)
    for fraction in _UPDATE_FRACTIONS:
        parameters = trainer.compute_result(fraction)
        report = scorer.compute_report(_LEARNED, parameters)
        min_iou = start_report.mean_iou[_LEARNED] if start_report else report.mean_iou[DEFAULTS]
        if report.mean_iou[_LEARNED] >= min_iou:
            return parameters, report, fraction
    return start, start_report or scorer.compute_report(_LEARNED, start), 0.0
