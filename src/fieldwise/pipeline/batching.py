"""One task for several images of a directory, so that an accelerator receives them as a batch."""

import traceback
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fieldwise.core.errors import FieldwiseError
from fieldwise.distributed.executors import TaskResources
from fieldwise.pipeline.reports import FileReport
from fieldwise.pipeline.request import LoadedImage, RefineRequest, load_request

type Outcome = FileReport | Exception | None

_ACCELERATOR_GROUP_SIZE = 8


def get_group_size(device: str | None) -> int:
    """Return the number of images in a task. On the CPU a batch saves nothing."""
    return 1 if device in (None, "cpu") else _ACCELERATOR_GROUP_SIZE


def refine_group(requests: Sequence[RefineRequest], resources: TaskResources) -> list[Outcome]:
    """Return each request's report, its error, or None if it needs tiles or more memory.

    Images whose arrays have equal shapes and dtypes are refined in one call.
    """
    outcomes: list[Outcome] = [None] * len(requests)
    batches: dict[Hashable, dict[int, LoadedImage]] = {}
    for index, request in enumerate(requests):
        image = _capture_error(partial(load_request, request, resources.memory / len(requests)))
        if isinstance(image, LoadedImage):
            # An image that is already a batch is refined by itself.
            key = _describe_arguments(image) if request.options.batch_axis is None else index
            batches.setdefault(key, {})[index] = image
        else:
            outcomes[index] = image
    for batch in batches.values():
        writers = _refine_batch(list(batch.values()), resources)
        for index, write in zip(batch, writers, strict=True):
            outcomes[index] = _capture_error(write)
    return outcomes


def release_frames(error: Exception) -> Exception:
    """Return ``error`` without the local variables in its traceback, which hold large arrays."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return error


def _refine_batch(
    images: Sequence[LoadedImage], resources: TaskResources
) -> list[Callable[[], FileReport]]:
    """Return a function for each image that finishes its work and writes its outputs."""
    individually: list[Callable[[], FileReport]] = [
        partial(image.refine_and_write, resources) for image in images
    ]
    if len(images) == 1:
        return individually
    arguments: dict[str, Any] = images[0].arguments | {"batch_axis": 0}
    for name, value in images[0].arguments.items():
        if isinstance(value, np.ndarray):
            arguments[name] = np.stack([image.arguments[name] for image in images])
    if arguments["label_axis"] is not None:
        arguments["label_axis"] += 1
    try:
        result, seconds = images[0].run_inference(arguments, resources)
    except FieldwiseError:
        # One invalid image, or a batch that is too large for the device, must not fail the others.
        return individually
    return [
        partial(image.write_result, result, seconds / len(images), resources, index)
        for index, image in enumerate(images)
    ]


def _describe_arguments(image: LoadedImage) -> Hashable:
    return tuple(
        (name, (value.shape, value.dtype) if isinstance(value, np.ndarray) else value)
        for name, value in image.arguments.items()
    )


def _capture_error[Result](function: Callable[[], Result]) -> Result | Exception:
    try:
        return function()
    except Exception as error:
        return release_frames(error)
