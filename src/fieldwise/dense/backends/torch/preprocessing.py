"""The preprocessing of ``model.guide`` and ``model.unary`` for a whole batch without masks.

Each image has estimates of its own. The number of device operations does not depend on the batch.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, to_host
from fieldwise.dense.backends.torch.features import to_floats
from fieldwise.dense.backends.torch.self_term import compute_softmax_vjp
from fieldwise.dense.model.blur import build_axis_matrices
from fieldwise.dense.model.domain import validate_positive_vector
from fieldwise.dense.model.estimation import Estimates
from fieldwise.dense.model.guide import MAX_MAGNITUDE
from fieldwise.dense.model.operations import ArrayOperations, BandedMatrix
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.unary import MIN_BLURRED_LOGIT


def blur_batch(
    values: Tensor,
    sigmas: Array,
    operations: ArrayOperations,
    *,
    scale: Tensor | None = None,
    addend: Tensor | None = None,
    transpose: bool = False,
) -> Tensor:
    """Return ``scale * blur(values) + addend``, for ``values`` of shape (images, *grid, columns).

    ``sigmas`` has shape (images, axes), in pixels. ``scale`` is constant over each image's grid.
    """
    stages = [
        _stack_matrices(size, tuple(widths), transpose)
        for size, widths in zip(values.shape[1:-1], sigmas.T.tolist(), strict=True)
    ]
    for axis, (reduction, _) in enumerate(stages, 1):
        if reduction is not None:
            values = operations.multiply_axis(values, reduction, axis)
    values = values if scale is None else values * scale
    for axis, (_, expansion) in reversed(list(enumerate(stages, 1))):
        if expansion is not None:
            last_addend, addend = (addend, None) if axis == 1 else (None, addend)
            values = operations.multiply_axis(values, expansion, axis, addend=last_addend)
    return values if addend is None else values + addend


@lru_cache(maxsize=16)
def _stack_matrices(
    size: int, sigmas: tuple[float, ...], transpose: bool
) -> list[BandedMatrix | None]:
    """Return the stacked matrices to the knots and back, or None where all are the identity."""
    stacks: list[BandedMatrix | None] = []
    for matrices in zip(*(_get_matrices(size, sigma, transpose) for sigma in sigmas), strict=True):
        if all(matrix is None for matrix in matrices):
            stacks.append(None)
            continue
        identity = BandedMatrix(np.arange(size)[:, None], np.ones((size, 1)))
        filled = [matrix or identity for matrix in matrices]
        shape = len(filled), *np.max([matrix.indices.shape for matrix in filled], axis=0)
        stack = BandedMatrix(np.zeros(shape, np.int32), np.zeros(shape, np.float64))
        for image, (indices, weights) in enumerate(filled):
            window = image, slice(len(indices)), slice(indices.shape[1])
            stack.indices[window], stack.weights[window] = indices, weights
        stacks.append(stack)
    return stacks


@lru_cache(maxsize=256)
def _get_matrices(
    size: int, sigma: float, transpose: bool
) -> tuple[BandedMatrix | None, BandedMatrix | None]:
    to_knots, from_knots = build_axis_matrices(size, 0, sigma)
    if not transpose:
        return to_knots, from_knots
    return from_knots and from_knots.transpose(len(to_knots.indices)), to_knots.transpose(size)


def _upload_per_image(values: ArrayLike, reference: Tensor) -> Tensor:
    """Upload (images,) or (images, columns), in a shape that broadcasts against ``reference``."""
    shape = len(reference), *[1] * (reference.ndim - 2), -1
    return convert_like(np.asarray(values, np.float64).reshape(shape), reference)


def prepare_images(
    images: Tensor,
    estimates: Sequence[Estimates],
    dtype: torch.dtype,
) -> Tensor:
    """Return the guide of each of ``images``, which have shape (images, *grid, channels)."""
    gains = np.array([image.image_gain for image in estimates])
    magnitudes, values = np.abs(gains[gains != 0]), to_floats(images)
    if dtype == torch.float64 or not np.all((magnitudes > 1e-30) & (magnitudes < 1e30)):
        values = values.double()
    values = values - _upload_per_image([image.image_offset for image in estimates], values)
    if gains.ndim == 2:
        values *= _upload_per_image(gains, values)
    else:
        # A GPU may round the operands of a matrix product to three digits.
        rows = gains.swapaxes(0, 1)
        components = [(values * _upload_per_image(row, values)).sum(-1) for row in rows]
        values = torch.stack(components, -1).nan_to_num_()
    return values.clamp_(-MAX_MAGNITUDE, MAX_MAGNITUDE).to(dtype)


class BatchUnary:
    """``PreparedUnary`` for a batch. ``scores`` has shape (images, *grid, labels).

    ``parameters`` has the centering before it is multiplied by each image's ``estimates``.
    """

    def __init__(
        self,
        scores: Tensor,
        estimates: Sequence[Estimates],
        spacing: Array,
        parameters: Parameters,
        operations: ArrayOperations,
    ) -> None:
        gains, fractions, score_sigmas, strides, self._centering_weights = np.array(
            [
                (e.score_gain, e.score_blur, e.score_sigma, e.stride, e.centering_weight)
                for e in estimates
            ]
        ).T
        width = validate_positive_vector(
            parameters.centering_sigma, len(spacing), "centering_sigma", "spatial axes"
        )
        self._centering_sigmas = np.outer(strides, width) / spacing
        self._score_sigmas = (score_sigmas * (fractions > 0))[:, None] / spacing
        self._scores, self._operations = scores, operations
        self._gains, self._fractions = _upload_per_image(gains, scores), None
        if fractions.any():
            self._fractions = _upload_per_image(fractions, scores)
            clipped = scores.clamp(min=MIN_BLURRED_LOGIT)
            addend = scores.addcmul(clipped, self._fractions, value=-1).mul_(self._gains)
            scale = self._gains * self._fractions
            start = blur_batch(clipped, self._score_sigmas, operations, scale=scale, addend=addend)
        else:
            start = scores * self._gains
        centering = np.outer(self._centering_weights, np.asarray(parameters.centering))
        self._scale = _upload_per_image(-centering, scores)
        logits = blur_batch(
            start.softmax(-1), self._centering_sigmas, operations, scale=self._scale, addend=start
        )
        self.start, self.logits = start.flatten(0, -2), logits.flatten(0, -2)

    def backward(self, grad_logits: Tensor, grad_start: Tensor) -> tuple[Tensor, Array]:
        """Return the gradients of the scores and of ``centering``, as ``PreparedUnary`` does."""
        shape, operations, marginals = self._scores.shape, self._operations, self.start.softmax(1)
        blurred = blur_batch(
            grad_logits.view(shape), self._centering_sigmas, operations, transpose=True
        )
        by_image = (blurred * marginals.view(shape)).flatten(1, -2).sum(1)
        gradient = compute_softmax_vjp(blurred.mul_(self._scale).flatten(0, -2), marginals)
        gradient = gradient.add_(grad_logits).add_(grad_start).view(shape)
        if self._fractions is not None:
            change = blur_batch(gradient, self._score_sigmas, operations, transpose=True) - gradient
            gradient.addcmul_(change.mul_(self._scores >= MIN_BLURRED_LOGIT), self._fractions)
        return gradient.mul_(self._gains).flatten(0, -2), -self._centering_weights @ to_host(
            by_image
        )
