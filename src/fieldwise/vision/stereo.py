"""Stereo matching by TRW-S, with a left-right check and sub-pixel refinement."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from fieldwise.core.checks import Array, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.memory import require_memory
from fieldwise.core.results import MapResult
from fieldwise.sparse.model.grid import contrast_weights
from fieldwise.sparse.model.pairwise_models import GridModel
from fieldwise.sparse.model.terms import TruncatedLinear
from fieldwise.sparse.solvers.trws import trws
from fieldwise.vision.images import convert_to_uint8, validate_image, validate_smoothness
from fieldwise.vision.stereo_costs import View, compute_matching_costs, compute_views
from fieldwise.vision.subpixel import refine_disparities

_JUMP_CAP = 12
_BYTES_PER_COST = 16
_BYTES_PER_PIXEL = 180

_SWAP_SAMPLE_ROWS = 32
_SWAP_WINDOW = 15
_SWAP_COST_MARGIN = 2
_SWAP_MIN_FRACTION = 0.1
_SWAP_VOTE_RATIO = 4


@dataclass(frozen=True, eq=False)
class StereoResult:
    """The result of ``match_stereo``. Each array has shape ``(height, width)``.

    Disparity d means that column x of the left view shows the same point as column x - d of the
    right view.
    """

    disparities: Array
    """float32, with sub-pixel precision."""
    integer_disparities: Array
    """int32."""
    occluded: Array
    """Boolean: true where the left pixel has no consistent match in the right view. The disparity
    there is that of the adjacent background."""
    solution: MapResult = field(repr=False)
    """The TRW-S result for the left view. Its label 0 is ``min_disparity``."""


def match_stereo(
    left: ArrayLike,
    right: ArrayLike,
    max_disparity: int = 63,
    min_disparity: int = 0,
    *,
    smoothness: float = 1,
    max_iter: int = 20,
    progress: bool = False,
    threads: int | None = None,
) -> StereoResult:
    """Find the disparity of each pixel of the left view of a rectified stereo pair.

    The energy of ``~fieldwise.vision.build_stereo_model`` is minimized for each view. Pixels on
    which the two results disagree are marked as occluded.

    Parameters
    ----------
    left, right : array of shape (height, width) or (height, width, n_channels)
        Any real dtype and range. Channels are averaged, so leave out an alpha channel. The masked
        pixels of a ``numpy.ma`` array are not matched.
    max_disparity, min_disparity : int
        The inclusive range of the pixels by which a point lies further left in ``right`` than in
        ``left``. Converged cameras give negative disparities.
    smoothness : float
        A factor on the cost of a change in disparity, above 0 and at most 1000.
    max_iter : int
        TRW-S iterations for each view.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        By default every core. The result does not depend on it.

    Returns
    -------
    StereoResult

    Raises
    ------
    FieldwiseError
        If the views differ in size, the range is empty or wider than the views, or the views match
        clearly better when they are swapped.
    TooLargeError
        If the costs do not fit in the available memory.

    Examples
    --------
    >>> scene = np.random.default_rng(0).random((20, 50))
    >>> result = fw.match_stereo(scene[:, :40], scene[:, 3:43], max_disparity=7)
    >>> float(np.median(result.integer_disparities))
    3.0
    """
    smoothness, max_iter = (
        validate_smoothness(smoothness),
        validate_integer(max_iter, "max_iter", 1),
    )
    images, views, disparities = _prepare_pair(left, right, max_disparity, min_disparity)
    _check_view_order(views, disparities)

    def solve(image: Array, reference: View, other: View) -> MapResult:
        model = _build_model(image, reference, other, disparities, smoothness)
        result = trws(model, max_iter=max_iter, progress=progress, threads=threads)
        # A plain MapResult without messages releases the model and the solver's memory.
        fields = result.labels, result.energy, result.lower_bound, result.n_iter, result.status
        return MapResult(*fields, result.history)

    solution = solve(images[0], *views)
    # Mirroring both views exchanges their roles and keeps the sign of the disparities.
    mirror = np.s_[:, ::-1]
    right_solution = solve(images[1][mirror], views[1].select(mirror), views[0].select(mirror))
    integers = solution.labels + disparities.start
    occluded = _find_occlusions(integers, right_solution.labels[mirror] + disparities.start, views)
    integers = _fill_from_background(integers, occluded)
    refined = refine_disparities(views[0], views[1], integers, ~occluded)
    return StereoResult(refined.clip(disparities[0], disparities[-1]), integers, occluded, solution)


def build_stereo_model(
    left: ArrayLike,
    right: ArrayLike,
    max_disparity: int = 63,
    min_disparity: int = 0,
    *,
    smoothness: float = 1,
) -> GridModel:
    """Return the energy that ``match_stereo``, with these arguments, minimizes for ``left``.

    Label k is the disparity ``min_disparity + k``. The unary costs compare census codes and
    brightness. The pairwise term is truncated linear, and weaker across edges of ``left``.

    Examples
    --------
    >>> from fieldwise.vision import build_stereo_model
    >>> build_stereo_model(np.eye(8), np.eye(8), max_disparity=3)
    <GridModel: shape (8, 8), 112 edges, 4 labels>
    """
    images, views, disparities = _prepare_pair(left, right, max_disparity, min_disparity)
    return _build_model(images[0], views[0], views[1], disparities, validate_smoothness(smoothness))


def _prepare_pair(
    left: ArrayLike, right: ArrayLike, max_disparity: int, min_disparity: int
) -> tuple[list[Array], list[View], range]:
    """Validate the arguments. Return both images as uint8, their features and the disparities."""
    pair = validate_image(left, "left"), validate_image(right, "right")
    (height, width), right_shape = (valid.shape for _, valid in pair)
    if (height, width) != right_shape:
        raise FieldwiseError(
            f"left is {width}x{height} but right is {right_shape[1]}x{right_shape[0]} pixels. "
            "Pass a rectified pair of equal size."
        )
    min_disparity = validate_integer(min_disparity, "min_disparity", 1 - width)
    max_disparity = validate_integer(max_disparity, "max_disparity", min_disparity + 1)
    if max_disparity >= width:
        raise FieldwiseError(
            f"max_disparity must be less than the width of {width} pixels, not {max_disparity}.",
            parameter="max_disparity",
        )
    disparities = range(min_disparity, max_disparity + 1)
    require_memory(
        height * width * (_BYTES_PER_PIXEL + _BYTES_PER_COST * len(disparities)),
        f"A {width}x{height} pair with {len(disparities)} disparities",
        "Shrink or crop the images, or narrow the range.",
    )
    images = [convert_to_uint8(values, valid) for values, valid in pair]
    return images, compute_views(images, [valid for _, valid in pair]), disparities


def _build_model(
    image: Array, reference: View, other: View, disparities: range, smoothness: float
) -> GridModel:
    costs = compute_matching_costs(reference, other, disparities)
    # Depth changes most often where the color does.
    weights = [np.rint(smoothness * (1 + 5 * contrast)) for contrast in contrast_weights(image)]
    return GridModel(costs.transpose(0, 2, 1), TruncatedLinear(1, _JUMP_CAP), weights)


def _check_view_order(views: list[View], disparities: range) -> None:
    """Raise an error if far more sampled pixels match in the negated range than in the range."""
    rows = np.s_[:: 1 + len(views[0].valid) // _SWAP_SAMPLE_ROWS, :]
    left, right = (view.select(rows) for view in views)
    best, best_swapped = (
        ndimage.uniform_filter1d(
            compute_matching_costs(left, right, candidates), _SWAP_WINDOW, output=np.float32
        ).min(axis=1)
        for candidates in (disparities, range(-disparities[-1], 1 - disparities[0]))
    )
    in_order = np.mean(best + _SWAP_COST_MARGIN < best_swapped)
    swapped = np.mean(best_swapped + _SWAP_COST_MARGIN < best)
    if swapped > max(_SWAP_MIN_FRACTION, _SWAP_VOTE_RATIO * in_order):
        low, high = disparities[0], disparities[-1]
        name, value = ("min_disparity", -high) if high > -low else ("max_disparity", -low)
        raise FieldwiseError(
            f"left and right appear to be swapped: {swapped:.0%} of the pixels match better at "
            f"disparities {-high} to {-low}, and {in_order:.0%} at {low} to {high}. Swap the "
            f"views, or widen the range with {name}={value}.",
            parameter=name,
        )


def _find_occlusions(left_disparities: Array, right_disparities: Array, views: list[View]) -> Array:
    """Return where the match of a left pixel is missing, or has a disparity more than 1 away."""
    width = left_disparities.shape[1]
    columns = np.arange(width) - left_disparities
    clipped = columns.clip(0, width - 1)
    is_consistent = (
        np.abs(np.take_along_axis(right_disparities, clipped, 1) - left_disparities) <= 1
    )
    is_valid = views[0].valid & np.take_along_axis(views[1].valid, clipped, 1)
    return ~((columns == clipped) & is_consistent & is_valid)


def _fill_from_background(disparities: Array, occluded: Array) -> Array:
    """Give each occluded pixel the smaller disparity of the nearest matched pixels in its row."""
    missing = np.iinfo(np.int32).max
    known = np.where(occluded, missing, disparities)

    def propagate_right(values: Array) -> Array:
        columns = np.where(values == missing, 0, np.arange(values.shape[1]))
        return np.take_along_axis(values, np.maximum.accumulate(columns, axis=1), axis=1)

    filled = np.minimum(propagate_right(known), propagate_right(known[:, ::-1])[:, ::-1])
    return np.where(filled == missing, disparities, filled)
