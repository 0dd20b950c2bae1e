"""Inference of the spatial, channel and label axes from the shapes of an image and its scores."""

import math
import numbers
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, validate_choice
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import get_namespace

type ChannelAxis = int | Literal["auto"] | None
type Shape = tuple[int, ...]

RESIZE_MODES = ("stretch", "pad")
_MAX_PHOTO_CHANNELS = 4


class AxisLayout(NamedTuple):
    """The axes of one image and of its scores. An axis that an array lacks is None."""

    grid: Shape
    """The spatial shape of the image."""
    channel_axis: int | None
    batched: bool
    """Whether the scores have a leading axis of length 1. The other fields do not count it."""
    label_axis: int | None
    """A single score map has none. Hard labels have none, or one of length 1."""
    score_grid: Shape
    """The spatial shape of the scores."""
    n_scores: int
    """The number of values for each pixel of ``score_grid``."""
    marginals_axis: int
    """The label axis of the result's marginals."""
    resize: str | None = None

    @property
    def score_strides(self) -> tuple[float, ...]:
        """The number of image pixels that one score covers, along each spatial axis."""
        strides = np.divide(self.grid, self.score_grid).tolist()
        return (max(strides),) * len(strides) if self.resize == "pad" else tuple(strides)


def find_layout(
    image_shape: Shape,
    score_shape: Shape,
    name: str,
    channel_axis: ChannelAxis,
    label_axis: int | None,
    spacing: ArrayLike | None,
    resize: str | None = None,
) -> AxisLayout:
    """Return the only layout that fits both shapes, or raise an error that names what selects one.

    ``name`` is the argument that holds the scores, such as ``"logits"``.
    """
    if resize is not None:
        validate_choice(resize, "resize", RESIZE_MODES)

    def match_shapes(batched: bool) -> AxisLayout:
        shape, requested_axis = score_shape[batched:], label_axis
        if batched and label_axis is not None and name != "labels":
            requested_axis = max(validate_axis(label_axis, score_shape, "label_axis") - 1, 0)
        channels, grid = _find_channel_axis(image_shape, channel_axis, spacing, len(shape) - 1)
        if not shape or 0 in shape:
            raise FieldwiseError(f"{name} has shape {shape}, which is empty.", parameter=name)
        if name == "labels":
            axis = len(grid) if shape[len(grid) :] == (1,) else None
            requested_axis = -1 if label_axis is None else label_axis
            marginals_axis = validate_axis(requested_axis, (*grid, 1), "label_axis")
        else:
            axis = _find_label_axis(shape, name, grid, requested_axis)
            marginals_axis = len(grid) if axis is None else axis
        score_grid, n_scores = remove_axis(shape, axis), 1 if axis is None else shape[axis]
        if channel_axis == "auto" and channels is not None and resize is None:
            _check_channels_last(image_shape, score_grid, name)
        _check_score_grid(score_grid, grid, name, resize)
        return AxisLayout(
            grid, channels, batched, axis, score_grid, n_scores, marginals_axis, resize
        )

    if score_shape[:1] != (1,):
        return match_shapes(batched=False)
    # (1, H, W, 3) could also be one sigmoid channel, if an RGB image were a volume.
    is_photo = len(image_shape) == 3 and image_shape[-1] <= _MAX_PHOTO_CHANNELS
    prefer_batched = is_photo and len(score_shape) == 4 and label_axis != 0
    try:
        return match_shapes(prefer_batched)
    except FieldwiseError:
        with suppress(FieldwiseError):
            return match_shapes(not prefer_batched)
        raise


def move_axis_last(array: Any, axis: int | None) -> Any:
    """Return a view of ``array`` with ``axis`` last, or with a new last axis if it is None."""
    return array[..., None] if axis is None else get_namespace(array).moveaxis(array, axis, -1)


def remove_axis(shape: Shape, axis: int | None) -> Shape:
    """Return ``shape`` without the entry at the non-negative ``axis``, unless that is None."""
    return tuple(size for index, size in enumerate(shape) if index != axis)


def move_channels_last(
    image: ArrayLike, channel_axis: ChannelAxis, spacing: ArrayLike | None, n_score_axes: int
) -> Array:
    """Return a view of ``image`` with its spatial axes first, then exactly one channel axis.

    ``n_score_axes`` is the number of axes of the scores, apart from their label axis.
    """
    array = as_real_array(image, "image")
    axis, _ = _find_channel_axis(array.shape, channel_axis, spacing, n_score_axes)
    return move_axis_last(array, axis)


def validate_axis(axis: object, shape: Shape, name: str) -> int:
    """Return ``axis`` as a non-negative axis of ``shape``. Errors call it ``name``."""
    if not (isinstance(axis, numbers.Integral) and -len(shape) <= int(axis) < len(shape)):
        raise FieldwiseError(
            f"{name}={axis!r} is not an axis of an array of shape {shape}.", parameter=name
        )
    return int(axis) % len(shape)


def _find_channel_axis(
    shape: Shape, channel_axis: ChannelAxis, spacing: ArrayLike | None, n_score_axes: int
) -> tuple[int | None, Shape]:
    """Return the channel axis of an image of ``shape``, and the shape of its other axes."""
    if not shape or 0 in shape:
        raise FieldwiseError(f"image has shape {shape}, so it has no pixels.", parameter="image")
    n_spacings = None if spacing is None or not np.ndim(spacing) else math.prod(np.shape(spacing))
    if channel_axis == "auto":
        has_channels = len(shape) > (max(2, n_score_axes) if n_spacings is None else n_spacings)
        channel_axis = -1 if has_channels else None
    axis = None if channel_axis is None else validate_axis(channel_axis, shape, "channel_axis")
    grid = remove_axis(shape, axis)
    if not grid or n_spacings not in (None, len(grid)):
        raise FieldwiseError(
            f"image has {len(grid)} spatial axes, of shape {grid}. Check channel_axis, and that "
            "spacing has one entry for each spatial axis."
        )
    return axis, grid


def _find_label_axis(shape: Shape, name: str, grid: Shape, label_axis: int | None) -> int | None:
    """Return the label axis of scores of ``shape``, or None if they are a single map."""
    if len(shape) == len(grid):
        return None
    if label_axis is not None:
        return validate_axis(label_axis, shape, "label_axis")
    can_be_last, can_be_first = shape[:-1] == grid, shape[1:] == grid
    if can_be_last and can_be_first and max(shape) > 1:
        raise FieldwiseError(
            f"{name} has shape {shape}, so its label axis could be the first or the last. "
            "Pass label_axis=0 or label_axis=-1.",
            parameter="label_axis",
        )
    if not (can_be_last or can_be_first):
        raise FieldwiseError(
            f"{name} has shape {shape}, which does not fit an image of {grid} pixels. For "
            "coarser scores pass label_axis; for an image with channels first, channel_axis=0; "
            "for a volume, spacing."
        )
    return len(grid) if can_be_last else 0


def _check_channels_last(image_shape: Shape, score_grid: Shape, name: str) -> None:
    """Raise an error if ``score_grid`` fits the image only with its channels first."""
    if (
        len(score_grid) == len(image_shape) - 1
        and image_shape[0] < image_shape[-1]
        and _has_uniform_stride(score_grid, image_shape[1:])
        and not _has_uniform_stride(score_grid, image_shape[:-1])
    ):
        raise FieldwiseError(
            f"{name} covers {score_grid} pixels, which fits an image of shape {image_shape} only "
            "if its channels come first. Pass channel_axis=0.",
            parameter="channel_axis",
        )


def _check_score_grid(score_grid: Shape, grid: Shape, name: str, resize: str | None) -> None:
    mismatch = f"{name} covers {score_grid} pixels, which does not fit an image of {grid} pixels."
    if len(score_grid) != len(grid):
        raise FieldwiseError(
            f"{mismatch} For an image with channels first, pass channel_axis=0; for a volume, "
            "spacing; for several images, batch_axis."
        )
    if resize is None and not _has_uniform_stride(score_grid, grid):
        raise FieldwiseError(
            f"{mismatch} Check label_axis and channel_axis, and that no axes are swapped. If the "
            'network\'s input had another size or aspect ratio, pass resize="stretch" if the '
            'image was resized to it, or resize="pad" if it was padded at the bottom and right.'
        )


def _has_uniform_stride(score_grid: Shape, grid: Shape) -> bool:
    """Return whether ``score_grid`` is ``grid`` over one stride ≥ 1, rounded either way."""
    sizes = np.array(score_grid)
    return bool((sizes <= grid).all() and ((sizes - 1) / grid).max() < ((sizes + 1) / grid).min())
