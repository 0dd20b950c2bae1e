"""Mean field with many labels, of which most are improbable at every point.

The improbable labels are merged into two columns (see ``backends.merged_labels``), so that any back
end iterates on narrow rows. They stay in the softmax's normalizer and lose only their own messages,
so the error is of second order in their probability. It is predicted on a sample of points, then on
the worst points that merging finds, and bounded after the last iteration.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.deferred import Deferred
from fieldwise.core.tensors import convert_like, to_host
from fieldwise.dense.backends.base import Backend, Terms
from fieldwise.dense.backends.merged_labels import MAX_LOG_RATIO, N_MERGED_COLUMNS, MergedLabels

# On fewer points, the sample costs more than merging saves.
_MIN_POINTS = 2**12
_SAMPLE_SIZE, _WORST_POINT_COUNT = 2**10, 2**6
_GOLDEN_FRACTION = 0.6180339887498949
# Later iterations can amplify an error, so the limits are fractions of the tolerance, and they
# shrink for runs of more iterations than this.
_PREDICTED_ERROR_FRACTION, _ERROR_BOUND_FRACTION = 0.7, 1.0
_MAX_UNSCALED_ITERATIONS = 10
# A merged label may reach this multiple of the tolerance's square root at an isolated point.
_RATIO_LIMIT_FACTOR = 6
# The worst points differ from their neighbors, so the prediction overstates their error.
_WORST_ERROR_FACTOR = 10
_MAX_ATTEMPTS = 3

type Solver = Callable[[Any, Terms, Any, Any], tuple[Any, Any]]
"""Takes logits, terms, initial logits or None, and output rows. Returns labels and marginals."""


class MergeProblem(NamedTuple):
    """The arguments of one run of undamped concave updates."""

    logits: Any
    start: Any
    """The logits of the initial marginals, or None for ``logits``."""
    n_points: int
    terms: Terms
    max_iter: int
    tolerance: float
    """The largest acceptable change of a marginal."""


def infer_with_merged_labels(
    problem: MergeProblem, backend: Backend, solve: Solver, out: Any
) -> tuple[Any, Deferred] | None:
    """Return the labels and the marginals, or None if merging is unprofitable or inaccurate.

    The marginals are expanded to the rows ``out`` when they are read. No other rows are modified.
    """
    logits, _, n_points, terms, max_iter, tolerance = problem
    if n_points < _MIN_POINTS or not (max_iter and terms and all(mu.is_potts for _, mu in terms)):
        return None
    widths = backend.list_merged_widths(n_points, logits.shape[1], terms)
    tolerance *= min(_MAX_UNSCALED_ITERATIONS / max_iter, 1) ** 2
    merge = _merge_rows(problem._replace(tolerance=tolerance), backend, widths) if widths else None
    if merge is None:
        return None
    kept, merged, start = merge
    merged_terms = [
        (gaussian_filter, replace(mu, affinity=_merge_weights(mu.affinity, kept)))
        for gaussian_filter, mu in terms
    ]
    labels, marginals = solve(merged.logits, merged_terms, start, merged.logits)
    is_accurate = merged.compute_error_bound(marginals) <= _ERROR_BOUND_FRACTION * tolerance
    if not (is_accurate and int(labels.max()) < len(kept)):
        return None
    original_labels = convert_like(kept.astype(f"i{labels.itemsize}"), labels).take(labels)
    return original_labels, Deferred(lambda: merged.expand_marginals(marginals, out))


def _merge_rows(
    problem: MergeProblem, backend: Backend, widths: list[int]
) -> tuple[Array, MergedLabels, Any] | None:
    """Merge to the smallest accurate one of ``widths``, if there is one.

    Returns the kept labels, the merged unary logits, and the merged initial logits or None.
    """
    logits, start, n_points, _, _, tolerance = problem
    indices = (np.arange(_SAMPLE_SIZE) * _GOLDEN_FRACTION % 1 * n_points).astype(np.int64)
    predictions = [_Prediction(problem, backend, indices)]
    max_error = _PREDICTED_ERROR_FRACTION * tolerance
    priorities, ratio_limit = predictions[0].peaks, _RATIO_LIMIT_FACTOR * math.sqrt(tolerance)
    for _ in range(_MAX_ATTEMPTS):
        order = np.argsort(-priorities, kind="stable")
        n_required = np.count_nonzero(priorities == np.inf)
        counts = [n for width in widths if (n := width - N_MERGED_COLUMNS) >= n_required]
        valid = (
            n for n in counts if all(p.compute_error(order[n:]) <= max_error for p in predictions)
        )
        if (n_kept := next(valid, None)) is None:
            return None
        kept = np.sort(order[:n_kept])
        merged = backend.merge_labels(logits, n_points, kept)
        merged_start = merged if start is None else backend.merge_labels(start, n_points, kept)
        # These labels are probable somewhere, for example on a small object that no sample hit.
        is_required = merged_start.max_ratios > ratio_limit
        is_required |= merged.max_ratios > math.exp(MAX_LOG_RATIO - 1)
        if is_required.any():
            priorities[is_required | (priorities >= ratio_limit)] = np.inf
        else:
            indices = _find_worst_points(merged_start.logits[:n_points])
            worst = _Prediction(problem, backend, indices)
            if worst.compute_error(order[n_kept:]) <= _WORST_ERROR_FACTOR * tolerance:
                return kept, merged, None if start is None else merged_start.logits
            predictions.append(worst)
            priorities = np.maximum(priorities, worst.peaks)
        del merged, merged_start
    return None


class _Prediction:
    """The first iteration at the points ``indices``, as if each had only neighbors that equal it.

    Attributes
    ----------
    peaks
        The largest marginal of each label at those points, before or after the iteration.
    """

    def __init__(self, problem: MergeProblem, backend: Backend, indices: Array) -> None:
        def sample_rows(rows: Any) -> Array:
            return to_host(backend.take_rows(rows, indices))[: len(indices)].T.copy()

        unary = sample_rows(problem.logits)
        initial = _compute_softmax(unary if problem.start is None else sample_rows(problem.start))
        weights = sum(f.norm * mu.affinity for f, mu in problem.terms)
        self._messages = np.asarray(weights, np.float32)[:, None] * initial
        # Without normalization, the norm is only an upper bound on each point's total weight.
        is_normalized = all(gaussian_filter.norm == 1 for gaussian_filter, _ in problem.terms)
        self._updated = _compute_softmax(unary + self._messages if is_normalized else unary)
        self.peaks = np.maximum(initial.max(axis=1), self._updated.max(axis=1))

    def compute_error(self, merged_labels: Array) -> float:
        """Return the largest change of a marginal from merging ``merged_labels``."""
        growth = np.expm1(self._messages[merged_labels].max(axis=0).clip(max=MAX_LOG_RATIO))
        return float((self._updated[merged_labels].sum(axis=0) * growth).max())


def _find_worst_points(merged_logits: Any) -> Array:
    """Return, for each of some ranges of points, the one whose merged labels are most probable."""
    risks = merged_logits[:, -2] + merged_logits[:, -1]
    range_size = len(risks) // _WORST_POINT_COUNT
    offsets = risks[: range_size * _WORST_POINT_COUNT].reshape(-1, range_size).argmax(1)
    return to_host(offsets) + range_size * np.arange(_WORST_POINT_COUNT)


def _merge_weights(weights: Array, kept: Array) -> Array:
    """Return the Potts weight of each merged column."""
    return np.array([*weights[kept], np.delete(weights, kept).max(), 0])


def _compute_softmax(logits: Array) -> Array:
    """Return the softmax along axis 0, with tiny values raised to avoid slow subnormals."""
    powers = np.exp(np.maximum(logits - logits.max(axis=0), -40))
    return powers / powers.sum(axis=0)
