"""The neighbors of a grid, and edge weights that follow an image."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, find_first_index
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.memory import require_memory

_FIRST_NODE_SLICES = {0: slice(None), 1: slice(None, -1), -1: slice(1, None)}


class Direction(NamedTuple):
    """The edges of one direction: ``grid[first]`` and ``grid[second]`` are their two endpoints."""

    first: tuple[slice, ...]
    second: tuple[slice, ...]
    length: float


def list_directions(n_axes: int, connectivity: int) -> list[Direction]:
    """Return a grid's edge directions: the axes in order, then the diagonals of each axis pair.

    In 2-D they are down, right, down-right and down-left.
    """
    if connectivity not in (1, 2):
        raise FieldwiseError(
            "connectivity must be 1 (along the axes: 4 neighbors in 2-D, 6 in 3-D) "
            f"or 2 (diagonals too: 8 in 2-D), not {connectivity!r}."
        )
    offsets = [{axis: 1} for axis in range(n_axes)]
    if connectivity == 2:
        pairs = itertools.combinations(range(n_axes), 2)
        offsets += [{axis: 1, other: sign} for axis, other in pairs for sign in (1, -1)]
    return [
        Direction(
            tuple(_FIRST_NODE_SLICES[offset.get(axis, 0)] for axis in range(n_axes)),
            tuple(_FIRST_NODE_SLICES[-offset.get(axis, 0)] for axis in range(n_axes)),
            math.sqrt(len(offset)),
        )
        for offset in offsets
    ]


def contrast_weights(
    image: ArrayLike, *, connectivity: int = 1, channel_axis: int | None = -1
) -> tuple[Array, ...]:
    """Compute ``edge_weights`` for a ``GridModel`` that are small across the edges of an image.

    Neighbors whose colors are Δ apart get ``exp(-Δ² / (2 mean Δ²)) / distance``, so the image's
    units do not matter.

    Parameters
    ----------
    image : array_like
        The grid's axes and a channel axis. An image with two axes is grayscale.
    connectivity : {1, 2}
        The ``connectivity`` of the model.
    channel_axis : int or None
        Pass None for a grayscale volume.

    Returns
    -------
    tuple of ndarray
        A float64 array per edge direction, shaped as ``GridModel`` expects.

    Raises
    ------
    FieldwiseError
        If ``image`` is not finite, or ``channel_axis`` is out of range.

    Examples
    --------
    >>> down, right = fw.contrast_weights([[0, 0, 9], [0, 0, 9]])
    >>> right.round(2)
    array([[1.  , 0.17],
           [1.  , 0.17]])
    """
    pixels = as_real_array(image, "image")
    if channel_axis is None or pixels.ndim <= 2:
        planes = pixels[None]
    elif channel_axis in range(-pixels.ndim, pixels.ndim):
        planes = np.moveaxis(pixels, channel_axis, 0)
    else:
        raise FieldwiseError(
            f"channel_axis={channel_axis!r} is out of range for image shape {pixels.shape}."
        )
    steps = list_directions(planes.ndim - 1, connectivity)
    n_bytes = 8 * (len(steps) + 3) * math.prod(planes.shape[1:])
    require_memory(n_bytes, f"Weighting an image of shape {pixels.shape}", "Shrink or crop it.")
    if not np.isfinite(pixels).all():
        raise FieldwiseError(f"image is not finite at {find_first_index(~np.isfinite(pixels))}.")
    squared_differences = [np.zeros(planes[:, *step.first].shape[1:]) for step in steps]
    # NumPy is slow to sum along a short last axis, so the loop is over channels.
    for channel in planes:
        plane = channel.astype(np.float64, order="C")
        for squared, step in zip(squared_differences, steps, strict=True):
            squared += (plane[step.first] - plane[step.second]) ** 2
    mean = sum(squared.sum() for squared in squared_differences) / max(
        sum(squared.size for squared in squared_differences), 1
    )
    # Working in place avoids page faults, which cost more here than the arithmetic.
    return tuple(
        np.exp(squared / -(2 * mean or 1), out=squared) / step.length
        for squared, step in zip(squared_differences, steps, strict=True)
    )
