"""Rows of logits in which the improbable labels share two columns.

The kept labels come first. The next column holds each point's largest merged logit, and receives
messages like any label. The last column holds the log-sum-exp of the other merged logits, and
receives none. Every label thus stays in the normalizer of the softmax.
"""

from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, to_host

N_MERGED_COLUMNS = 2
MAX_LOG_RATIO = 9.0
"""Merged logits are clipped this far above the largest kept logit, so that exp cannot overflow."""
MIN_PEAK = -1e30
"""The floor of the largest kept logit, which may be -inf."""
MIN_RATIO = 1e-20
MIN_REMAINDER_FRACTION = 1e-6
"""The floor of the last column's probability, relative to that of the column before it."""
NEGLIGIBLE_MARGINAL = 1e-12


class MergedLabels:
    """Merges the columns of ``logits`` that are not in ``kept``, on NumPy arrays or tensors.

    Attributes
    ----------
    logits
        The merged rows, shape (n_points, len(kept) + 2).
    max_ratios
        For each original label, the largest ratio of its probability to that of the most probable
        kept label of the same point; 0 for kept labels. A NumPy array.
    """

    def __init__(self, logits: Any, n_points: int, kept: Array) -> None:
        xp, self._original = get_namespace(logits), logits[:n_points]
        self._kept = convert_like(kept, logits)
        kept_logits = self._original[:, self._kept]
        self._peaks = xp.amax(kept_logits, 1)[:, None].clip(min=MIN_PEAK)
        ratios = self._compute_ratios()
        ratios[:, self._kept] = 0
        self.max_ratios = to_host(xp.amax(ratios, 0))
        largest = xp.amax(ratios, 1).clip(min=MIN_RATIO)
        remainder = xp.maximum(ratios.sum(1) - largest, MIN_REMAINDER_FRACTION * largest)
        self._priors = xp.stack([largest, remainder], 1)
        self.logits = xp.hstack([kept_logits - self._peaks, xp.log(self._priors)])

    def compute_error_bound(self, marginals: Any) -> float:
        """Bound the probability that the last iteration misassigned, given its merged marginals.

        No merged label's message exceeds that of the first merged column. That message is the
        change in the log-ratio of the two merged columns.
        """
        largest, remainder = marginals[:, -2], marginals[:, -1]
        growth = largest * self._priors[:, 1] / (remainder * self._priors[:, 0]).clip(min=1e-35)
        errors = (largest + remainder) * (growth - 1) * (largest > NEGLIGIBLE_MARGINAL)
        return float(errors.max())

    def expand_marginals(self, marginals: Any, out: Any) -> Any:
        """Return the marginals of all labels. A back end may write them to the rows ``out``."""
        expanded = self._compute_ratios()
        expanded *= (marginals[:, -N_MERGED_COLUMNS:].sum(1) / self._priors.sum(1))[:, None]
        expanded[:, self._kept] = marginals[:, :-N_MERGED_COLUMNS]
        return expanded

    def _compute_ratios(self) -> Any:
        with np.errstate(over="ignore"):
            log_ratios = (self._original - self._peaks).clip(max=MAX_LOG_RATIO)
        return get_namespace(log_ratios).exp(log_ratios)
