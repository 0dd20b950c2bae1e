"""The initial parameters of a fit, which have an entry for every value that is learned."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.inputs import Inputs
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.hard_labels import validate_labels
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.scores import MAX_LABELS
from fieldwise.dense.model.terms import Appearance
from fieldwise.learn.parameterization import get_learnable_values, replace_values
from fieldwise.learn.sample import Dataset

COMPATIBILITIES = ("potts", "per-label", "full")
KERNELS = ("fixed", "bandwidths", "transform")
_MAX_REGRESSION_VALUES = 2**21
_MAX_REGRESSION_PIXELS = 2**15
_MAX_REGRESSION_ITER = 200
_RIDGE = 1e-4


def count_labels(dataset: Dataset, indices: Sequence[int]) -> int:
    """Return the label count of the first sample's scores.

    Hard labels and features do not determine it, so for them return one more than the largest
    label in any sample of ``indices``.
    """
    n_labels = 2
    for index in indices:
        with dataset.open_sample(index) as sample:
            if sample.n_labels is not None:
                return validate_integer(sample.n_labels, "n_labels", minimum=1)
            layout = sample.find_layout()
            if sample.kind == "labels":
                labels, is_coarse = sample.scores(layout)[..., 0], layout.score_grid != layout.grid
                domain = Domain(layout.score_grid, mask=None if is_coarse else sample.mask)
                n_labels = max(n_labels, validate_labels(labels, None, sample.ignore, domain)[1])
            elif sample.kind != "features":
                return sample.count_labels(layout, Parameters(())) or n_labels
            n_labels = max(n_labels, int(dataset.read_target(sample, MAX_LABELS).max()) + 1)
    return n_labels


def expand_per_label(parameters: Parameters, n_labels: int, compatibility: str) -> Parameters:
    """Return an equivalent model with a scale and a bias for each label.

    Each term's compatibility becomes at least as general as ``compatibility``, which is one of
    ``COMPATIBILITIES``. The centering has a weight for each label unless that is ``"potts"``.
    """
    values = get_learnable_values(parameters)
    for name, value in values.items():
        is_compatibility = name.endswith("compatibility")
        is_weight = is_compatibility or name == "centering"
        if value.ndim == 0 and (
            name.startswith("unary") or (is_weight and compatibility != "potts")
        ):
            values[name] = value = np.full(n_labels, value)
        if is_compatibility and compatibility == "full" and value.ndim == 1:
            values[name] = value.max() - np.diag(value)
    return replace_values(parameters, values)


def expand_per_axis(
    parameters: Parameters, n_axes: int, n_channels: int | None, *, with_transform: bool
) -> Parameters:
    """Return an equivalent model with a sigma for each axis and channel, and maybe transforms.

    ``n_channels`` is None if the channels differ between images. They then share one sigma.
    """
    terms = []
    for term in parameters.terms:
        sizes = {"sigma": n_axes}
        if isinstance(term, Appearance):
            sizes = {"sigma_space": n_axes} | ({"sigma_color": n_channels} if n_channels else {})
        changes: dict[str, Array] = {
            name: np.full(size, getattr(term, name))
            for name, size in sizes.items()
            if np.ndim(getattr(term, name)) == 0
        }
        has_fixed_features = n_channels or not isinstance(term, Appearance)
        if with_transform and has_fixed_features and getattr(term, "transform", None) is None:
            changes["transform"] = np.eye(sum(sizes.values()))
        terms.append(replace(term, **changes))  # type: ignore[type-var]
    return replace(parameters, terms=terms)


class Regression(NamedTuple):
    """A multinomial logistic regression, and the statistics of the features it was fitted to."""

    weights: Array
    bias: Array
    feature_mean: Array
    feature_std: Array
    """1 for a constant feature."""


def read_feature_rows(inputs: Inputs) -> Array:
    """Return ``inputs.features`` with shape ``(n_pixels, n_features)``."""
    layout = inputs.find_layout()
    features = inputs.scores(layout)
    if layout.score_grid != layout.grid:
        raise FieldwiseError(
            f"features has spatial shape {layout.score_grid}, but learning needs the image's, "
            f"{layout.grid}. Upsample the features."
        )
    return features.reshape(-1, features.shape[-1])


def fit_regression(
    dataset: Dataset,
    indices: Sequence[int],
    n_labels: int,
    rng: np.random.Generator,
) -> Regression:
    """Fit a regression from features to labels, on random pixels of the samples in ``indices``."""
    features: list[Array] = []
    labels = []
    for index in indices:
        with dataset.open_sample(index) as sample:
            rows, target = read_feature_rows(sample), dataset.read_target(sample, n_labels).ravel()
            labeled, n_features = np.flatnonzero(target >= 0), rows.shape[1]
            if features and n_features != features[0].shape[1]:
                raise FieldwiseError(
                    f"the sample has {n_features} features, but another has {features[0].shape[1]}."
                )
            total = min(_MAX_REGRESSION_VALUES // n_features, _MAX_REGRESSION_PIXELS)
            count = min(total // len(indices) + 1, len(labeled))
            selected = rng.choice(labeled, count, replace=False)
            features.append(rows[selected].astype(np.float64))
            labels.append(target[selected])
            if not np.isfinite(features[-1]).all():
                raise FieldwiseError("features has NaN or inf. Replace them, or pass mask.")
    if not sum(map(len, labels)):
        raise dataset.build_unlabeled_error("learned")
    return _solve_regression(np.concatenate(features), np.concatenate(labels), n_labels)


def _solve_regression(features: Array, labels: Array, n_labels: int) -> Regression:
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    mean, std = features.mean(axis=0), features.std(axis=0)
    std[std <= 1e-12 * np.abs(mean)] = 1
    design = np.column_stack([(features - mean) / std, np.ones(len(features))])
    one_hot = labels[:, None] == np.arange(n_labels)

    def compute_loss(x: Array) -> tuple[float, Array]:
        logs = log_softmax(design @ x.reshape(n_labels, -1).T, axis=1)
        grad = (np.exp(logs) - one_hot).T @ design / len(design)
        return _RIDGE / 2 * x @ x - logs[one_hot].mean(), grad.ravel() + _RIDGE * x

    x0, options = np.zeros(n_labels * design.shape[1]), {"maxiter": _MAX_REGRESSION_ITER}
    solution = minimize(compute_loss, x0, jac=True, method="L-BFGS-B", options=options)
    coefficients = solution.x.reshape(n_labels, -1)
    weights = coefficients[:, :-1] / std
    return Regression(weights, coefficients[:, -1] - weights @ mean, mean, std)
