"""The forward and backward passes over a batch: whole on a torch device, by image on Numba."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import to_host
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.backends.numba.backend import NumbaBackend
from fieldwise.dense.backends.torch.domain import MixedChannelsError
from fieldwise.dense.batch import BatchInputs, can_batch
from fieldwise.dense.inputs import Inputs, Problem
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.resampling import Resampler
from fieldwise.learn.forward_backward import ForwardPass, Gradients


class _BatchPass(ForwardPass):
    _inputs: BatchInputs

    def prepare_unary(self, problem: Problem, backend: Backend, record: bool) -> Any:
        return self._inputs.prepare_unary(problem, backend)


class Inference:
    """Mean field on ``logits`` and ``image`` of shape (batch, channels, *grid).

    With ``record``, ``backward`` may be called once. ``feature_grad_terms`` and ``image_grad`` say
    which of the optional gradients it will compute.
    """

    def __init__(
        self,
        logits: Tensor,
        image: Tensor,
        parameters: Parameters,
        backend: Backend,
        *,
        spacing: Any,
        filter: str,
        record: bool,
        feature_grad_terms: Collection[int] = (),
        image_grad: bool = False,
    ) -> None:
        if logits.shape[2:] != image.shape[2:]:
            _check_coarse_shape(logits, image)
        self._backend, self._image_grad = backend, image_grad
        self._shape = (len(logits), logits.shape[1], *image.shape[2:])
        options: dict[str, Any] = {
            "record": record,
            "feature_grad_terms": feature_grad_terms,
            "filter": filter,
        }
        logits, image = logits.detach().movedim(1, -1), image.detach().movedim(1, -1)
        # Batched preprocessing has no gradient with respect to the image.
        self._is_batch = (
            backend.supports_batches
            and len(logits) > 0
            and can_batch(parameters)
            and not (image_grad and parameters.relative)
        )
        # Whole images use threads more efficiently than the parts of one image do.
        self._threads = backend.threads if len(logits) % backend.threads == 0 else 1
        image_backend = NumbaBackend(1) if self._threads > 1 else backend

        def run_image(pair: tuple[Any, Any]) -> Any:
            inputs = Inputs(
                pair[1], logits=pair[0], label_axis=-1, channel_axis=-1, spacing=spacing
            )
            forward_pass = ForwardPass(inputs, parameters, image_backend, **options)
            return forward_pass if record else forward_pass.log_marginals

        if self._is_batch:
            try:
                with backend.enter_context():
                    batch = BatchInputs(image, logits=logits, spacing=spacing)
                    forward_pass = _BatchPass(batch, parameters, backend, **options)
                self._passes = [forward_pass if record else forward_pass.log_marginals]
            except MixedChannelsError:
                self._is_batch = False
        if not self._is_batch:
            self._passes = self._map(run_image, self._split(logits), self._split(image))
        self.is_recorded = record

    def get_log_marginals(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        parts = (part.log_marginals if self.is_recorded else part for part in self._passes)
        return _join_rows(parts, self._shape, device, dtype)

    def backward(
        self, gradient: Tensor, logits: Tensor, image: Tensor, parameter_grads: bool
    ) -> tuple[Tensor, Tensor | None, list[dict[str, Any]]]:
        """Return the gradients of ``logits``, of ``image``, and of the parameters for each part."""

        def run_part(pair: tuple[ForwardPass, Any]) -> Gradients:
            rows = pair[1].reshape(-1, gradient.shape[1])
            return pair[0].backward(rows, self._image_grad, parameter_grads)

        parts = self._map(run_part, self._passes, self._split(gradient.movedim(1, -1)))
        scores, grad_image = [part.scores for part in parts], None
        if logits.shape != self._shape:
            scores = [self._downsample_gradient(rows, logits.shape[2:]) for rows in scores]
        if self._image_grad:
            images = (part.image for part in parts)
            grad_image = _join_rows(images, image.shape, image.device, image.dtype)
        grad_logits = _join_rows(scores, logits.shape, logits.device, logits.dtype)
        return grad_logits, grad_image, [part.parameters for part in parts]

    def _downsample_gradient(self, rows: Any, score_grid: Sequence[int]) -> Any:
        """Apply the transpose of the upsampling to the ``rows`` of one part."""
        values = rows.reshape(-1, *self._shape[2:], rows.shape[1])
        grid, score_grid = values.shape[:-1], (len(values), *score_grid)
        resampler = Resampler(score_grid, grid, np.divide(grid, score_grid).tolist())
        with self._backend.enter_context():
            return resampler.interpolate_transpose(values, self._backend.operations)

    def _split(self, batch: Tensor) -> list[Any]:
        if self._is_batch:
            return [batch]
        return list(batch if self._backend.supports_batches else to_host(batch))

    def _map(self, function: Callable[[Any], Any], *sequences: list[Any]) -> list[Any]:
        with self._backend.enter_context():
            return parallel_map(function, zip(*sequences, strict=True), self._threads)


def _check_coarse_shape(logits: Tensor, image: Tensor) -> None:
    """Raise unless ``refine`` would upsample ``logits`` to ``image`` without its ``resize``."""
    try:
        Inputs(image, logits=logits, batch_axis=0, channel_axis=1, label_axis=1).find_layout()
    except FieldwiseError:
        raise FieldwiseError(
            f"logits has shape {tuple(logits.shape)} and image {tuple(image.shape)}. Logits must "
            "have the image's size, or be coarser with the same aspect ratio. Crop them, or "
            "resize them with torch.nn.functional.interpolate."
        ) from None


def _join_rows(
    parts: Iterable[Any], shape: Sequence[int], device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Return the pixels' rows of all ``parts``, as a contiguous tensor (batch, channels, *grid)."""
    batch, first = torch.empty(shape, dtype=dtype, device=device), 0
    for part in parts:
        images = torch.as_tensor(part).reshape(-1, *shape[2:], shape[1])
        batch[first : first + len(images)] = images.movedim(-1, 1)
        first += len(images)
    return batch
