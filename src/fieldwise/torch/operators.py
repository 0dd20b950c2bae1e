"""The custom operators ``fieldwise::infer`` and ``fieldwise::infer_backward``.

``torch.compile`` treats each as one opaque node. The recorded iterations have data-dependent sizes,
so they cannot be outputs. ``infer`` returns a small handle tensor instead, whose storage keeps them
alive. If the handle was copied, or is used a second time, the backward pass repeats the forward.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fieldwise.dense.backends import select_backend
from fieldwise.learn.parameterization import find_feature_grad_terms
from fieldwise.torch.inference import Inference
from fieldwise.torch.model import LayerModel, resolve_model

_recordings: WeakKeyDictionary[Any, tuple[LayerModel, Inference]] = WeakKeyDictionary()
# Both operators read sizes from the device, which a CUDA graph cannot capture.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_ARGUMENTS = (
    "Tensor logits, Tensor image, Tensor offsets, Tensor starts, str templates, str names, "
    "str grad_names, float[] spacing, str filter, int? threads, str? backend"
)


def _run_inference(
    logits: Tensor,
    image: Tensor,
    offsets: Tensor,
    starts: Tensor,
    templates: str,
    names: str,
    grad_names: str,
    spacing: list[float],
    filter: str,
    threads: int | None,
    backend: str | None,
) -> tuple[LayerModel, Inference]:
    """``grad_names`` lists what needs a gradient: ``logits``, ``image`` and any of ``names``."""
    model, required = resolve_model(templates, names, offsets, starts), grad_names.split()
    if image_grad := "image" in required:
        required += [name for name in names.split() if name.endswith("sigma_color")]
    threads = torch.get_num_threads() if threads is None else threads
    return model, Inference(
        logits,
        image,
        model.parameters,
        select_backend(logits.device, backend, None, threads).backend,
        spacing=spacing[0] if len(spacing) == 1 else spacing,
        filter=filter,
        record=bool(required),
        feature_grad_terms=find_feature_grad_terms(required),
        image_grad=image_grad,
    )


def _get_result_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


@torch.library.custom_op(
    "fieldwise::infer", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS
)
def infer(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the log-marginals, and the handle for ``infer_backward``."""
    model, inference = _run_inference(logits, *arguments)
    handle = logits.new_zeros(1)
    if inference.is_recorded:
        _recordings[handle.untyped_storage()] = model, inference
    return inference.get_log_marginals(logits.device, _get_result_dtype(logits)), handle


@infer.register_fake
def _create_fake_result(logits: Tensor, image: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    shape = *logits.shape[:2], *image.shape[2:]
    return logits.new_empty(shape, dtype=_get_result_dtype(logits)), logits.new_empty(1)


@torch.library.custom_op(
    "fieldwise::infer_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor handle, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def infer_backward(gradient: Tensor, handle: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Return the gradients of the logits, the image (empty unless required) and the offsets."""
    logits, image, offsets, *_ = arguments
    recording = _recordings.pop(handle.untyped_storage(), None)
    model, inference = recording or _run_inference(*arguments)
    parameter_grads = bool(_get_grad_names(arguments) - {"logits", "image"})
    grad_logits, grad_image, gradients = inference.backward(
        gradient, logits, image, parameter_grads
    )
    grad_offsets = torch.as_tensor(model.compute_offset_gradient(gradients)).to(offsets)
    return grad_logits, image.new_empty(0) if grad_image is None else grad_image, grad_offsets


@infer_backward.register_fake
def _create_fake_gradients(gradient: Tensor, handle: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    logits, image, offsets, *_ = arguments
    grad_image = image.new_empty(image.shape if "image" in _get_grad_names(arguments) else 0)
    return logits.new_empty(logits.shape), grad_image, offsets.new_empty(offsets.shape)


def _get_grad_names(arguments: tuple[Any, ...]) -> set[str]:
    """Return ``grad_names``, from the ``arguments`` of ``infer``."""
    return set(arguments[6].split())


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[4:]


def _compute_gradients(ctx: Any, gradient: Tensor, grad_handle: Tensor) -> tuple[Any, ...]:
    gradients = infer_backward(gradient, *ctx.saved_tensors, *ctx.options)
    required = zip(gradients, ctx.needs_input_grad[:3], strict=True)
    return *(value if is_required else None for value, is_required in required), *[None] * 8


infer.register_autograd(_compute_gradients, setup_context=_save_context)
