"""Preprocessing of the unary logits: blur, gain and centering, with their gradient.

With z the calibrated logits, and the other names from ``Parameters``::

    start  = score_gain * (z + score_blur * (blur(z, score_sigma) - z))
    logits = start - centering * blur(softmax(start), centering_sigma)

Mean field begins at ``softmax(start)`` and iterates on ``logits``. Masked pixels keep z in both.
Pixels whose hard label is unknown are not centered: they would be pushed toward absent labels.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, sum_columns
from fieldwise.dense.model.blur import Blur, get_blur_radius
from fieldwise.dense.model.domain import Domain, validate_positive_vector
from fieldwise.dense.model.operations import ArrayOperations
from fieldwise.dense.model.parameters import Parameters

# The blur reads lower logits as this value, so that a forbidden label stays local.
MIN_BLURRED_LOGIT = -30.0


class PreparedUnary:
    """The preprocessed form of the back-end ``rows`` of z, which cover the grid of ``domain``.

    ``parameters`` is absolute. With ``overwrite``, ``rows`` is reused and there is no ``backward``.

    Attributes
    ----------
    logits
        The back-end rows on which mean field iterates.
    start
        The back-end rows at whose softmax it begins, or None if they equal ``logits``.
    """

    def __init__(
        self,
        rows: Any,
        domain: Domain,
        parameters: Parameters,
        operations: ArrayOperations,
        *,
        overwrite: bool,
    ) -> None:
        self._domain, self._parameters, self._operations = domain, parameters, operations
        self._rows, self.start = rows, None
        self.logits = self._start = rows
        is_centered = bool(np.any(parameters.centering))
        is_scaled = parameters.score_blur or parameters.score_gain != 1
        if not (domain.n_points and (is_centered or is_scaled)):
            return
        if domain.mask is not None:
            masked = convert_like(np.flatnonzero(~domain.mask), rows)
            masked_rows = rows[masked]
        self.logits = self._start = self._scale_scores(overwrite)
        if is_centered:
            self.start, self.logits = self._start, operations.compute_softmax(self._start)
            marginals = self._view(self.logits)
            self._create_blur(parameters.centering_sigma, "centering_sigma").apply(
                marginals,
                np.negative(parameters.centering),
                addend=self._view(self._start),
                out=marginals,
            )
            if domain.is_unknown is not None:
                unknown = convert_like(np.flatnonzero(domain.is_unknown), rows)
                self.logits[unknown] = self._start[unknown]
        if domain.mask is not None:
            self._start[masked] = self.logits[masked] = masked_rows

    def backward(self, grad_logits: Any, grad_start: Any = None) -> tuple[Any, Array]:
        """Return the gradients of z and of ``centering``, given those of ``logits`` and ``start``.

        Gradients of rows have shape ``(n_pixels, n_labels)``; padding is ignored. The gradient of
        ``centering`` is a NumPy array of shape ``(n_labels,)``.
        """
        parameters, namespace = self._parameters, get_namespace(grad_logits)
        total = grad_logits = self._view(grad_logits)
        if grad_start is not None:
            total = total + self._view(grad_start)
        marginals = self._view(self._operations.compute_softmax(self._start))
        blur = self._create_blur(parameters.centering_sigma, "centering_sigma")
        if (is_unknown := self._domain.is_unknown) is not None:
            grad_logits = grad_logits * convert_like(~is_unknown[..., None], total)
        products = blur.apply_transpose(grad_logits) * marginals
        grad_centering = -sum_columns(products.reshape(-1, products.shape[-1]))
        products *= convert_like(np.asarray(parameters.centering, np.float64), products)
        gradient = total - products + marginals * namespace.einsum("...l->...", products)[..., None]
        if parameters.score_blur:
            blur = self._create_blur(parameters.score_sigma, "score_sigma")
            is_blurred = self._view(self._rows) >= MIN_BLURRED_LOGIT
            gradient += (
                (blur.apply_transpose(gradient) - gradient) * is_blurred * parameters.score_blur
            )
        gradient *= parameters.score_gain
        if (mask := self._domain.mask) is not None:
            gradient = namespace.where(convert_like(mask[..., None], total), gradient, total)
        return gradient.reshape(-1, gradient.shape[-1]), grad_centering

    def _scale_scores(self, overwrite: bool) -> Any:
        """Return the back-end rows of ``start``, with unspecified values at masked pixels."""
        gain, fraction = self._parameters.score_gain, self._parameters.score_blur
        if gain == 1 and not fraction:
            return self._rows
        start = self._rows if overwrite else self._operations.allocate_like(self._rows)
        scores, out = self._view(self._rows), self._view(start)
        if not fraction:
            if not overwrite:
                out[...] = scores
            out *= gain
            return start
        blur = self._create_blur(self._parameters.score_sigma, "score_sigma")
        if scores.min() >= MIN_BLURRED_LOGIT:
            blur.apply(
                scores, gain * fraction, addend=scores, addend_scale=gain * (1 - fraction), out=out
            )
        else:
            clipped = scores.clip(min=MIN_BLURRED_LOGIT)
            addend = scores - fraction * clipped
            blur.apply(clipped, gain * fraction, addend=addend, addend_scale=gain, out=out)
        return start

    def _create_blur(self, sigma: ArrayLike, name: str) -> Blur:
        sigmas = _convert_to_pixels(sigma, self._domain.spacing, name)
        return Blur(self._domain, sigmas, self._operations)

    def _view(self, rows: Any) -> Any:
        """Return back-end ``rows`` without padding, in the shape ``(*grid, n_labels)``."""
        return rows[: math.prod(self._domain.grid)].reshape(*self._domain.grid, rows.shape[1])


def prepare_unary(
    rows: Any, domain: Domain, parameters: Parameters, operations: ArrayOperations
) -> PreparedUnary:
    """Preprocess the back-end ``rows`` of z without modifying them, so that ``backward`` works."""
    return PreparedUnary(rows, domain, parameters, operations, overwrite=False)


def get_preparation_radius(parameters: Parameters, spacing: Array) -> Array:
    """Return how many pixels along each axis preprocessing reads around a pixel.

    ``parameters`` is absolute, and ``spacing`` has one entry for each spatial axis.
    """
    centering, scores = (
        get_blur_radius(_convert_to_pixels(getattr(parameters, name), spacing, name))
        for name in ("centering_sigma", "score_sigma")
    )
    return np.asarray(
        centering * np.any(parameters.centering) + scores * (parameters.score_blur > 0)
    )


def _convert_to_pixels(sigma: ArrayLike, spacing: Array, name: str) -> Array:
    return validate_positive_vector(sigma, len(spacing), name, "spatial axes") / spacing
