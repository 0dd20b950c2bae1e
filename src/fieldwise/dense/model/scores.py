"""The kinds of scores, their limits, and the errors for invalid ones."""

from typing import Any, NoReturn

import numpy as np

from fieldwise.core.checks import Array, find_first_index
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.tensors import convert_like, get_namespace, to_host
from fieldwise.dense.model.domain import Domain

MAX_LABELS = 1024
PROBABILITY_FLOOR = 1e-5
"""Lower probabilities count as this value, so that rounding to zero forbids no label."""
PROBABILITY_SLACK = 0.5
"""How far outside [0, 1] a probability may lie. Cubic upsampling overshoots by up to 0.42."""
UNDERFLOW_GAP = 104.0
"""The lag that an infinite logit stands for: where a probability underflows in float32."""
MIN_LOG_PROBABILITY = -1e30
"""The lower limit of calibrated logits, so that finite scores stay finite under any scale."""

PROBABILITIES, LOGITS, ENERGIES = range(3)
_KIND_BY_ARGUMENT = {
    "probabilities": PROBABILITIES,
    "init": PROBABILITIES,
    "logits": LOGITS,
    "features": LOGITS,
    "labels": LOGITS,
}
# Rounding 150 probabilities to 8 bits can change their sum by almost this much.
_MAX_SUM_ERROR = 0.3


def get_score_kind(name: str) -> int:
    """Return ``PROBABILITIES``, ``LOGITS`` or ``ENERGIES`` for the argument ``name``."""
    return _KIND_BY_ARGUMENT.get(name, ENERGIES)


def check_label_count(n_labels: int, hint: str) -> None:
    """Raise ``TooLargeError``, with ``hint`` appended, if ``n_labels`` exceeds the limit."""
    if n_labels > MAX_LABELS:
        raise TooLargeError(
            f"There are {n_labels:,} labels, and the limit is {MAX_LABELS:,}. {hint}"
        )


def are_scores_in_range(scores: Any, name: str) -> bool:
    """Return whether all of ``scores``, the argument ``name``, are finite and valid."""
    if get_score_kind(name) == PROBABILITIES:
        return bool((abs(scores - 0.5) <= 0.5 + PROBABILITY_SLACK).all())
    return bool(get_namespace(scores).isfinite(scores).all())


def check_rows(rows: Any, is_invalid: Any, name: str, domain: Domain) -> None:
    """Raise an error for the first of the scores' ``rows`` that is invalid and not masked."""
    if domain.mask is not None:
        is_invalid = is_invalid & convert_like(domain.mask.ravel(), is_invalid)
    if is_invalid.any():
        is_invalid = to_host(is_invalid)
        pixel = domain.to_untiled_index(find_first_index(is_invalid.reshape(domain.grid)))
        reject_row(to_host(rows[is_invalid.argmax()]), name, pixel)


def reject_row(row: Array, name: str, pixel: tuple[int, ...]) -> NoReturn:
    """Raise the error that says why ``row``, the argument ``name`` at ``pixel``, is invalid."""
    kind, hint = get_score_kind(name), "Correct it, or exclude the pixel with mask."
    if np.isnan(row).any():
        message = f"has NaN at pixel {pixel}. {hint}"
    elif kind == PROBABILITIES:
        hint = "For raw scores, use logits=. Clip what resampling has overshot."
        if row.dtype == np.uint8:
            hint = "Divide 8-bit scores by 255."
        value = row[np.abs(row - 0.5).argmax()]
        message = f"must lie in [0, 1], but pixel {pixel} has {value:g}. {hint}"
    elif kind == ENERGIES and row.min() == -np.inf:
        message = f"has -inf at pixel {pixel}. To forbid a label, use +inf."
    else:
        message = f"forbids every label at pixel {pixel}. {hint}"
    raise FieldwiseError(f"{name} {message}", parameter=name)


def check_probability_sums(probabilities: Any, domain: Domain) -> None:
    """Raise an error unless the last axis sums to about 1 wherever ``domain`` has no mask.

    ``probabilities`` has the grid of ``domain``, or a coarser one if that has no mask.
    """
    namespace = get_namespace(probabilities)
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(probabilities, np.ndarray):
            # Several times faster than sum along a short axis.
            sums = np.einsum("...l->...", probabilities, dtype=np.float32, casting="unsafe")
        else:
            sums = probabilities.sum(-1, dtype=namespace.float32)
    is_invalid = abs(sums - 1) > _MAX_SUM_ERROR
    if domain.mask is not None:
        is_invalid &= convert_like(domain.mask, sums)
    if is_invalid.any():
        index = find_first_index(to_host(is_invalid))
        raise FieldwiseError(
            f"probabilities must sum to 1 over the labels, but the sum at "
            f"{domain.to_untiled_index(index)} is {float(sums[index]):.3g}. For independent "
            "sigmoids, pass multilabel=True. For exclusive classes without a background channel, "
            "pass its score, such as background=0.5. Otherwise divide them by their sum, or "
            "exclude pixels without scores with mask.",
            parameter="probabilities",
        )
