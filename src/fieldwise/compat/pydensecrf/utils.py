"""pydensecrf's helpers for creating unaries and features."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.model.domain import validate_positive_vector


def unary_from_softmax(
    sm: ArrayLike, scale: float | None = None, clip: float | None = 1e-5
) -> Array:
    """Return energies of shape (labels, points), from probabilities whose labels come first.

    ``scale`` is their weight in a blend with the uniform distribution. ``clip`` is their floor.
    """
    values = as_real_array(sm, "sm")
    p = values.astype(np.result_type(values, np.float32), copy=False)
    if scale is not None:
        if not 0 < scale <= 1:
            raise FieldwiseError(f"scale must be above 0 and at most 1, not {scale}.")
        p = scale * p + (1 - scale) / len(p)
    energies = np.array(p, order="C") if clip is None else np.clip(p, clip, 1, order="C")
    with np.errstate(divide="ignore"):
        np.negative(np.log(energies, out=energies), out=energies)
    return energies.reshape(len(p), -1).astype(np.float32, copy=False)


def unary_from_labels(
    labels: ArrayLike, n_labels: int, gt_prob: float, zero_unsure: bool = True
) -> Array:
    """Return energies of shape (labels, points), with each given label at probability ``gt_prob``.

    With ``zero_unsure``, 0 means unknown and label k is row k - 1.
    """
    if not 0 < gt_prob < 1:
        raise FieldwiseError(f"gt_prob must lie between 0 and 1, not {gt_prob}.")
    n_labels = validate_integer(n_labels, "n_labels", minimum=1)
    columns = np.where(np.eye(n_labels), gt_prob, (1 - gt_prob) / max(n_labels - 1, 1))
    if zero_unsure:
        columns = np.column_stack([np.full(n_labels, 1 / n_labels), columns])
    values = as_real_array(labels, "labels").ravel()
    with np.errstate(invalid="ignore"):
        indices = values.astype(np.intp)
    if (is_invalid := (indices != values) | (indices < 0) | (indices >= columns.shape[1])).any():
        raise FieldwiseError(
            f"labels has {values[is_invalid][0]}, but must hold integers from 0 to "
            f"{columns.shape[1] - 1}. Check n_labels and zero_unsure."
        )
    return (-np.log(columns)).astype(np.float32).take(indices, axis=1, mode="clip")


def compute_unary(labels: ArrayLike, M: int, GT_PROB: float = 0.5) -> Array:
    """Call ``unary_from_labels``, under its deprecated pydensecrf name."""
    return unary_from_labels(labels, M, GT_PROB)


def softmax_to_unary(sm: ArrayLike, GT_PROB: float = 1) -> Array:
    """Call ``unary_from_softmax`` without clipping, under its deprecated pydensecrf name."""
    return unary_from_softmax(sm, None if GT_PROB == 1 else GT_PROB, clip=None)


def create_pairwise_gaussian(sdims: ArrayLike, shape: Sequence[int]) -> Array:
    """Return features of shape (axes, points): coordinates in array order, over ``sdims``."""
    return _divide_by_sigmas(np.indices(shape, np.float32), sdims, "sdims", "spatial axes")


def create_pairwise_bilateral(
    sdims: ArrayLike, schan: ArrayLike, img: ArrayLike, chdim: int = -1
) -> Array:
    """Return features: coordinates over ``sdims``, then the channels of ``img`` over ``schan``.

    ``chdim`` is the channel axis, and -1 means that there is none.
    """
    image = as_real_array(img, "img")
    planes = image[None] if chdim == -1 else np.moveaxis(image, chdim, 0)
    colors = _divide_by_sigmas(planes.astype(np.float32), schan, "schan", "channels")
    return np.vstack([create_pairwise_gaussian(sdims, planes.shape[1:]), colors])


def _divide_by_sigmas(planes: Array, sigma: ArrayLike, name: str, unit: str) -> Array:
    # A list that is too short leaves the rest unscaled, which published scripts rely on.
    if np.ndim(sigma):
        sigma = np.append(sigma, [1] * (len(planes) - np.size(sigma)))
    sigmas = validate_positive_vector(sigma, len(planes), name, unit).astype(np.float32)
    return np.divide(planes.reshape(len(planes), -1), sigmas[:, None], order="C")
