"""Matching the axes of scores, masks and truths to those of their image."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.inputs import Inputs
from fieldwise.dense.model.axes import AxisLayout, ChannelAxis, validate_axis
from fieldwise.io.rasters.base import RasterReader
from fieldwise.io.rasters.registry import get_suffix
from fieldwise.io.rasters.views import AxisView, drop_singleton_axes, reverse_axes, rotate_upright
from fieldwise.pipeline.options import ReadOptions

type Alignment = tuple[RasterReader, RasterReader, AxisLayout]


def align_scores(
    image: RasterReader, scores: RasterReader, kind: str, options: ReadOptions
) -> Alignment:
    """Return views of ``image`` and ``scores`` whose spatial axes agree, and their layout.

    The EXIF orientation of the image and the axis order of the scores follow from the options, the
    headers or the shapes. If the shapes permit two readings, ``FieldwiseError`` is raised.
    """
    if options.batch_axis is not None:
        return _align_batch(image, scores, kind, options, options.batch_axis)
    if options.orientation == "stored":
        images = [image]
    elif options.orientation == "upright" or scores.orientation != 1 or image.orientation == 1:
        images, scores = [rotate_upright(image)], rotate_upright(scores)
    else:
        images = [rotate_upright(image), image]
    candidates = itertools.product(images, _list_reversals(image, scores, options))
    alignments = _collect_successes(
        partial(_fit_scores, candidate, scores, is_reversed, kind, options)
        for candidate, is_reversed in candidates
    )
    if len(alignments) > 1 and len(images) > 1:
        raise FieldwiseError(
            f"{image.path} has an EXIF rotation, and the scores fit it either way. Pass "
            "orientation='upright' if they were computed with it applied, as OpenCV does, or "
            "else orientation='stored'.",
            parameter="orientation",
        )
    if len(alignments) > 1:
        raise _build_axis_order_error(image, scores)
    check_georeference(alignments[0][1], image)
    return alignments[0]


def align_map(
    reader: RasterReader, image: RasterReader, grid: Sequence[int], options: ReadOptions
) -> RasterReader:
    """Return a view of a mask or a truth that has the shape ``grid`` of the aligned ``image``.

    A mask that all images of a batch share lacks the first axis.
    """
    if options.orientation != "stored":
        reader = rotate_upright(reader)
    if options.batch_axis is not None:
        if reader.shape == tuple(grid[1:]):
            return reader
        reader = _move_batch_axis(reader, options.batch_axis)
    views = [
        reverse_axes(shaped) if is_reversed else shaped
        for shaped in [reader if len(reader.shape) == len(grid) else drop_singleton_axes(reader)]
        for is_reversed in _list_reversals(image, shaped, options)
    ]
    matches = [view for view in views if view.shape == tuple(grid)]
    if not matches:
        raise FieldwiseError(
            f"{reader.path} has shape {reader.shape}, expected {tuple(grid)} to match {image.path}."
        )
    if len(matches) > 1:
        raise _build_axis_order_error(image, reader)
    check_georeference(matches[0], image)
    return matches[0]


def check_georeference(reader: RasterReader, image: RasterReader) -> None:
    """Raise ``FieldwiseError`` if the headers of the two files describe different regions."""
    first, second = reader.georeference, image.georeference
    if first and second and not first.matches(second):
        raise FieldwiseError(
            f"{reader.path} and {image.path} are in different places: their coordinate systems or "
            "affine transforms differ. Resample one onto the grid of the other."
        )


def is_nnunet_prediction(path: Path) -> bool:
    """Return whether ``path`` is a ``.npz`` next to the properties or plans that nnU-Net saves."""
    markers = (path.with_suffix(".pkl"), path.with_name("plans.json"))
    return get_suffix(path) == ".npz" and any(map(Path.is_file, markers))


def _list_reversals(image: RasterReader, reader: RasterReader, options: ReadOptions) -> list[bool]:
    """Return the possible answers to whether ``reader`` has the image's axes in reverse order.

    nibabel presents a NIfTI volume as (x, y, z), and SimpleITK as (z, y, x), so an array without a
    header that accompanies one may be in either order.
    """
    orders = [image.axis_order, reader.axis_order]
    if "xyz" not in orders or options.batch_axis is not None:
        return [False]
    if None not in orders:
        return [orders[0] != orders[1]]
    if options.axis_order is not None:
        return [options.axis_order == "zyx"]
    if image.axis_order == "xyz" and is_nnunet_prediction(reader.path):
        _check_not_reoriented(image, reader.path)
        return [True]
    return [False, True]


def _check_not_reoriented(image: RasterReader, path: Path) -> None:
    """Reject probabilities that nnU-Net saved after reorienting the image."""
    plans_path = path.with_name("plans.json")
    if not plans_path.is_file() or image.georeference is None:
        return
    try:
        reader_name = str(json.loads(plans_path.read_bytes()).get("image_reader_writer"))
    except (ValueError, AttributeError) as error:
        raise FieldwiseError(f"{plans_path} is not a JSON object: {error}") from error
    steps = image.georeference.affine[:, :3]
    is_ras = np.array_equal(np.abs(steps).argmax(axis=0), range(3)) and steps.diagonal().min() > 0
    if reader_name.endswith("WithReorient") and not is_ras:
        raise FieldwiseError(
            f"{plans_path} names {reader_name}, so {path} is not in the orientation of "
            f"{image.path}. Reorient the image to RAS, or pass the segmentations as labels=."
        )


def _build_axis_order_error(image: RasterReader, reader: RasterReader) -> FieldwiseError:
    return FieldwiseError(
        f"{reader.path} fits {image.path} in either axis order. Pass axis_order='xyz' if the array "
        "is in the order of nibabel, or axis_order='zyx' if it is reversed, as from SimpleITK.",
        parameter="axis_order",
    )


def _fit_scores(
    image: RasterReader, scores: RasterReader, is_reversed: bool, kind: str, options: ReadOptions
) -> Alignment:
    """Find the layout of the two as they are, or else without their axes of length 1."""
    label_axis = options.label_axis
    if is_reversed:
        scores, label_axis = reverse_axes(scores), None if label_axis is None else -1 - label_axis
    try:
        layout = _select_layout(image, scores, kind, options, label_axis)
    except FieldwiseError as error:
        if 1 not in image.shape + scores.shape or options.channel_axis is not None:
            raise
        if label_axis is not None:
            scores = scores.replace(label_axis=label_axis % len(scores.shape))
        image, scores = drop_singleton_axes(image), drop_singleton_axes(scores)
        try:
            layout = _select_layout(image, scores, kind, options, None)
        except FieldwiseError:
            raise error from None
    if layout.batched:
        scores = AxisView(scores, range(1, len(scores.shape)))
    return image, scores, layout._replace(batched=False)


def _select_layout(
    image: RasterReader,
    scores: RasterReader,
    kind: str,
    options: ReadOptions,
    label_axis: int | None,
) -> AxisLayout:
    """Return the most probable layout. An explicit axis overrules what the files record."""
    channel_axes = image.channel_axes if options.channel_axis is None else [options.channel_axis]
    use_header = label_axis is None and kind != "labels" and scores.label_axis is not None
    is_volume = options.spacing is not None or image.axis_order is not None
    if options.spacing is None and image.axis_order and len(image.shape) == 4:
        # The header says that the first of four axes is not a batch axis.
        options = replace(options, spacing=(1, 1, 1))

    def find_candidate(channel_axis: ChannelAxis, axis: int | None) -> AxisLayout:
        layout = _find_layout(image, scores, kind, options, channel_axis, axis)
        is_coarse_map = layout.label_axis is None and layout.score_grid != layout.grid
        is_certain = not use_header and (is_volume or len(channel_axes) == 1)
        if is_coarse_map and len(layout.grid) > 2 and not is_certain:
            raise FieldwiseError(
                f"{scores.path} has shape {scores.shape}, so it could hold coarse scores of a 2-D "
                "image or one coarse map of a volume. Pass label_axis for the first, or spacing= "
                "for the second."
            )
        return layout

    def rank(layout: AxisLayout) -> tuple[bool, ...]:
        is_coarse, lacks_axis = layout.score_grid != layout.grid, layout.label_axis is None
        return label_axis is not None and lacks_axis, is_coarse, use_header and lacks_axis

    layouts = _collect_successes(
        partial(find_candidate, channel_axis, axis)
        for channel_axis in channel_axes
        for axis in ([scores.label_axis, None] if use_header else [label_axis])
    )
    return min(layouts, key=rank)


def _find_layout(
    image: RasterReader,
    scores: RasterReader,
    kind: str,
    options: ReadOptions,
    channel_axis: ChannelAxis,
    label_axis: int | None,
) -> AxisLayout:
    # Inputs.layout reads only the shapes.
    arrays: dict[str, Any] = {"image": image, kind: scores}
    return Inputs(
        **arrays,
        channel_axis=channel_axis,
        label_axis=label_axis,
        batch_axis=options.batch_axis,
        spacing=options.spacing,
        resize=options.resize,
    ).find_layout()


def _align_batch(
    image: RasterReader, scores: RasterReader, kind: str, options: ReadOptions, batch_axis: int
) -> Alignment:
    """Move the batch axis first, where the layout counts it as the first axis of the grid."""
    channel_axis: ChannelAxis = "auto" if options.channel_axis is None else options.channel_axis
    item = _find_layout(image, scores, kind, options, channel_axis, options.label_axis)
    image, scores = _move_batch_axis(image, batch_axis), _move_batch_axis(scores, batch_axis)
    if item.batched:
        scores = AxisView(scores, [0, *range(2, len(scores.shape))])
    layout = item._replace(
        grid=(image.shape[0], *item.grid),
        score_grid=(scores.shape[0], *item.score_grid),
        channel_axis=None if item.channel_axis is None else item.channel_axis + 1,
        label_axis=None if item.label_axis is None else item.label_axis + 1,
        marginals_axis=item.marginals_axis + 1,
        batched=False,
    )
    return image.replace(spacing=None), scores, layout


def _move_batch_axis(reader: RasterReader, batch_axis: int) -> RasterReader:
    axes = list(range(len(reader.shape)))
    first = axes.pop(validate_axis(batch_axis, reader.shape, "batch_axis"))
    return AxisView(reader, [first, *axes])


def _collect_successes[Result](attempts: Iterable[Callable[[], Result]]) -> list[Result]:
    """Call each of ``attempts``, and return the results of those that succeed.

    If all raise ``FieldwiseError``, the first error is raised again.
    """
    results, errors = [], []
    for attempt in attempts:
        try:
            results.append(attempt())
        except FieldwiseError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return results
