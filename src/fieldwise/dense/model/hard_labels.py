"""Hard labels as input: their validation, their logits, and the filling of unknown pixels."""

from typing import Any

import numpy as np

from fieldwise.core.checks import Array, find_first_index, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import convert_like, to_host
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.scores import check_label_count

UNREACHED = -1
"""In a tile, the label of an unknown pixel that no kernel has reached."""
# Labels that were stored with a scale factor, as NIfTI files often are, are only near integers.
_MAX_ROUNDING_ERROR = 0.05
# Marginals closer to uniform than this differ only by rounding.
_MIN_RELATIVE_LEAD = 1e-4
COMMON_IGNORE_VALUES = (255, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
"""The maxima of integer dtypes, which may be class ids but often mark unknown pixels."""


def round_labels(labels: Array) -> Array:
    """Return ``labels`` with floats that are nearly integers rounded, and the others unchanged."""
    if labels.dtype.kind != "f":
        return labels
    with np.errstate(invalid="ignore"):
        rounded = np.rint(labels)
        return np.where(np.abs(labels - rounded) <= _MAX_ROUNDING_ERROR, rounded, labels)


def validate_labels(
    labels: Array, n_labels: int | None, ignore: int | None, domain: Domain
) -> tuple[Array, int]:
    """Return ``labels`` as indices, with ``n_labels`` on unknown pixels, and ``n_labels``.

    If ``n_labels`` is None, it is the largest unmasked label plus 1, and at least 2.
    """
    labels = round_labels(labels)
    is_unknown = np.zeros(labels.shape, np.bool_) if ignore is None else labels == ignore
    is_included = ~is_unknown if domain.mask is None else ~is_unknown & domain.mask
    with np.errstate(invalid="ignore"):
        indices = labels.astype(np.intp, order="C")
    if n_labels is None:
        max_label = int(indices.max(initial=1, where=is_included))
        if max_label in COMMON_IGNORE_VALUES and not (labels == max_label - 1).any():
            raise FieldwiseError(
                f"labels holds {max_label}, which often marks unknown pixels. If so, pass "
                f"ignore={max_label}. If it is a class, number the classes from 0"
                + (", or pass n_labels=256." if max_label == 255 else "."),
                parameter="ignore",
            )
        n_labels = max_label + 1
    n_labels = validate_integer(n_labels, "n_labels", minimum=1)
    check_label_count(n_labels, "Number the classes from 0, and pass an unknown value as ignore.")
    is_invalid = (indices != labels) | (indices < 0) | (indices >= n_labels)
    if (is_invalid & is_included).any():
        pixel = find_first_index(is_invalid & is_included)
        raise FieldwiseError(
            f"labels has {labels[pixel]} at pixel {domain.to_untiled_index(pixel)}, but must hold "
            f"integers from 0 to {n_labels - 1}. If that value marks unknown pixels, pass it as "
            "ignore.",
            parameter="ignore",
        )
    if is_unknown.all() and domain.n_points and not domain.is_tile:
        raise FieldwiseError(
            f"Every label is unknown (ignore={ignore}), so there is nothing to refine.",
            parameter="labels",
        )
    indices[is_unknown | is_invalid] = n_labels
    return indices, n_labels


def build_label_logits(n_labels: int, confidence: float, dtype: type) -> Array:
    """Return a row of logits for each label, and a last row of zeros for unknown pixels.

    In its own row, a label has the probability ``confidence``.
    """
    lead = np.log(confidence / (1 - confidence) * max(n_labels - 1, 1))
    return np.asarray(np.eye(n_labels + 1, n_labels) * lead, dtype)


def fill_unreached(labels: Any, marginals: Any, is_unknown: Array, domain: Domain) -> None:
    """Give unknown pixels with uniform ``marginals`` the nearest other pixel's label, in place.

    In a tile they get ``UNREACHED``, since the nearest label may lie in another tile.
    """
    if domain.mask is not None:
        is_unknown = is_unknown & domain.mask
    n_labels = marginals.shape[-1]
    offsets = np.flatnonzero(is_unknown) * n_labels + to_host(labels)[is_unknown]
    maxima = to_host(marginals.take(convert_like(offsets, labels)))
    is_unreached = np.zeros_like(is_unknown)
    is_unreached[is_unknown] = maxima * n_labels < 1 + _MIN_RELATIVE_LEAD
    if n_labels == 1 or not is_unreached.any():
        return
    is_source = ~is_unreached if domain.mask is None else ~is_unreached & domain.mask
    targets = convert_like(is_unreached, labels)
    marginals[targets] = 1 / n_labels
    if domain.is_tile:
        labels[targets] = UNREACHED
    elif is_source.any():
        from scipy.ndimage import distance_transform_edt

        nearest = distance_transform_edt(~is_source, domain.spacing, False, return_indices=True)
        labels[targets] = labels[tuple(convert_like(nearest[:, is_unreached], labels))]
