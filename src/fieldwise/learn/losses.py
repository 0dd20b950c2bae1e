"""Losses on the marginals, pooled over a data set (Krähenbühl and Koltun 2013).

Each loss is a function of per-class sums, ``ClassStatistics``. To add a loss, write a function that
returns its value and its gradients with respect to those sums, and register it in ``LOSSES``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, sum_columns, to_host

# The robust loss adds this to q(target) before it takes the logarithm.
_ROBUST_OFFSET = 0.1
# In the Hamming loss, a class of n pixels has the weight n ** -_CLASS_WEIGHT_POWER.
_CLASS_WEIGHT_POWER = 0.5


class ClassStatistics(NamedTuple):
    """Sums over the pixels that are not ignored. Each field has shape ``(n_labels,)``."""

    target_count: Array
    intersection: Array
    """The marginal of each class, summed over the pixels whose target is that class."""
    predicted_sum: Array
    """The marginal of each class, summed over all pixels."""
    log_likelihood: Array
    robust_log_likelihood: Array


type StatisticGradients = dict[str, Array | float]
"""The derivative of a loss with respect to each field of ``ClassStatistics`` that it reads."""
type Loss = Callable[[ClassStatistics], tuple[float, StatisticGradients]]


def _compute_likelihood_loss(
    field: str, statistics: ClassStatistics
) -> tuple[float, StatisticGradients]:
    gradient = -1 / statistics.target_count.sum()
    return gradient * getattr(statistics, field).sum(), {field: gradient}


def _compute_hamming_loss(statistics: ClassStatistics) -> tuple[float, StatisticGradients]:
    counts = statistics.target_count
    weights = (counts > 0) * np.maximum(counts, 1) ** -_CLASS_WEIGHT_POWER
    weights /= weights @ counts
    return 1 - float(weights @ statistics.intersection), {"intersection": -weights}


def _compute_iou_loss(statistics: ClassStatistics) -> tuple[float, StatisticGradients]:
    counts, intersection = statistics.target_count, statistics.intersection
    union = np.maximum(counts + statistics.predicted_sum - intersection, 1e-30)
    iou, weights = intersection / union, (counts > 0) / union / len(union)
    return 1 - iou.mean(), {"intersection": -(1 + iou) * weights, "predicted_sum": iou * weights}


def _compute_combined_loss(statistics: ClassStatistics) -> tuple[float, StatisticGradients]:
    """Return the IoU loss plus the robust one, which also penalizes predicting absent classes."""
    iou, iou_gradients = _compute_iou_loss(statistics)
    robust, robust_gradients = _compute_likelihood_loss("robust_log_likelihood", statistics)
    return iou + robust, iou_gradients | robust_gradients


LOSSES: dict[str, Loss] = {
    "combined": _compute_combined_loss,
    "iou": _compute_iou_loss,
    "likelihood": partial(_compute_likelihood_loss, "log_likelihood"),
    "robust": partial(_compute_likelihood_loss, "robust_log_likelihood"),
    "hamming": _compute_hamming_loss,
}
SHARPENING_POWERS = {"combined": 1.5, "iou": 3, "hamming": 3}
"""The power to which a loss raises the marginals, so that confidence alone does not reduce it."""


class Prediction:
    """The class statistics of one image, and the chain rule from them to its log-marginals.

    Parameters
    ----------
    log_marginals
        Shape ``(n_points, n_labels)``. They stay on their device; only the entry of each point's
        target label is copied to the host.
    target
        Integer labels of shape ``(n_points,)``, negative on ignored points.
    power
        The marginals are raised to this power and renormalized.
    """

    def __init__(self, log_marginals: Any, target: Array, power: float = 1) -> None:
        n_labels, is_labeled = log_marginals.shape[1], target >= 0
        xp, self._power, self._labels = get_namespace(log_marginals), power, target[is_labeled]
        flat_indices = np.flatnonzero(is_labeled) * n_labels + self._labels
        self._target_indices = convert_like(flat_indices, log_marginals)
        self._marginals = xp.exp(log_marginals * power)
        row_sums = xp.einsum("il->i", self._marginals)
        self._marginals /= row_sums[:, None]
        self._marginals[convert_like(np.flatnonzero(~is_labeled), log_marginals)] = 0
        target_logs = to_host(log_marginals.take(self._target_indices)) * power
        target_logs -= np.log(to_host(row_sums)[is_labeled])
        # A target label that the scores forbid has no gradient and must not make the loss infinite.
        self._target_marginals, self._is_feasible = np.exp(target_logs), np.isfinite(target_logs)

        def sum_by_class(weights: Array | None) -> Array:
            return np.bincount(self._labels, weights, n_labels).astype(np.float64)

        self.statistics = ClassStatistics(
            sum_by_class(None),
            sum_by_class(self._target_marginals),
            sum_columns(self._marginals),
            sum_by_class(np.where(self._is_feasible, target_logs, 0)),
            sum_by_class(np.log(self._target_marginals + _ROBUST_OFFSET)),
        )

    def backward(self, gradients: StatisticGradients) -> Any:
        """Return the gradient of the log-marginals, given the ``gradients`` of the statistics."""
        marginals, targets = self._marginals, self._target_marginals
        # The derivative of each point's summand with respect to log q(target).
        derivatives = {
            "intersection": targets,
            "log_likelihood": self._is_feasible,
            "robust_log_likelihood": targets / (targets + _ROBUST_OFFSET),
        }
        grad_sum = np.asarray(gradients.get("predicted_sum", 0), float)
        grad = marginals * convert_like(grad_sum, marginals)
        for field in sorted(gradients.keys() & derivatives):
            grad_field = np.broadcast_to(gradients[field], marginals.shape[1])[self._labels]
            grad_targets = convert_like(grad_field * derivatives[field], marginals)
            grad.reshape(-1)[self._target_indices] += grad_targets
        grad -= marginals * get_namespace(marginals).einsum("il->i", grad)[:, None]
        grad *= self._power
        return grad
