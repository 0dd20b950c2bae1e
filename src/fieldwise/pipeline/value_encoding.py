"""What the stored values of labels and probabilities mean, decided once for a whole data set.

``summarize_values`` reads one file. ``resolve_encodings`` combines the summaries of all files, so
that a value has the same meaning in each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.class_ids import CUSTOMARY_IGNORE, ClassIds, find_unique, resolve_ignore
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.model.hard_labels import round_labels
from fieldwise.dense.model.scores import MAX_LABELS
from fieldwise.distributed.tiling import check_pixel_count
from fieldwise.io.rasters.base import RasterReader
from fieldwise.io.rasters.palettes import VOC_BORDER_CODE, complete_palette, pack_colors
from fieldwise.io.rasters.registry import open_raster, open_samples
from fieldwise.io.rasters.roles import (
    ColorLabelView,
    get_full_scale,
    has_interpolated_values,
    interpret_samples,
)
from fieldwise.pipeline.options import ReadOptions

_MAX_COLORS = 255
_MAX_PERCENT = 100
_GRAY_CODE = 0x010101


class ValueSummary(NamedTuple):
    """What one file holds. It is made of plain values, so that it can be stored as JSON."""

    values: Sequence[int] = ()
    """The distinct labels; or the largest sample of integer probabilities."""
    colors: Sequence[int] = ()
    """The packed color of each label, if the file has a palette or colors."""
    is_color: bool = False
    """Whether the labels are colors and have no ids."""
    full_scale: int = 1
    """For integer probabilities, the largest sample that the file could hold."""


@dataclass(frozen=True)
class ValueEncoding:
    """The meaning of one file's values."""

    probability_scale: float = 1
    classes: ClassIds | None = None
    """The stored value of each label that takes part in this file's inference."""
    output_ids: tuple[int, ...] = ()
    """The id that is written for each of those labels."""
    ignore_id: int | None = None
    """The id of unknown pixels, if this file has any."""
    dataset_ids: tuple[int, ...] = ()
    """The class ids of the whole data set. The marginals have a channel for each."""
    colors: tuple[int, ...] = ()
    """The packed color of each id from 0, if the data set's labels are colors."""


def open_scores(path: Path, kind: str, options: ReadOptions) -> RasterReader:
    """Open scores or labels. ``options.ignore`` can overrule the nodata value of a label raster."""
    if kind != "labels":
        return open_raster(path, kind)
    reader = open_samples(path, kind)
    if reader.nodata is not None:
        is_class = options.ignore is None and 0 <= reader.nodata <= CUSTOMARY_IGNORE
        reader.masks_nodata_value = not (is_class or options.ignore == reader.nodata)
    return interpret_samples(reader, kind)


def summarize_file(path: Path, kind: str, options: ReadOptions) -> ValueSummary:
    """Open ``path`` and return its ``summarize_values``."""
    reader = open_scores(path, kind, options)
    if kind == "labels":
        check_pixel_count(reader.shape)
    return summarize_values(reader, kind, options)


def needs_summary(kind: str, options: ReadOptions) -> bool:
    """Return whether the meaning of a stored value can depend on the other values."""
    return kind == "labels" or (kind == "probabilities" and options.probability_scale is None)


def summarize_values(reader: RasterReader, kind: str, options: ReadOptions) -> ValueSummary:
    """Scan the valid pixels of ``reader`` window by window, if ``resolve_encodings`` needs them."""
    if kind == "labels":
        return _summarize_labels(reader, options)
    if not needs_summary(kind, options) or reader.dtype.kind not in "iu":
        return ValueSummary()
    maximum = 0
    for window in reader.list_windows():
        values, valid = reader.read_with_mask(window)
        if valid is not None and reader.label_axis is not None:
            valid = np.expand_dims(valid, reader.label_axis)
        maximum = max(maximum, int(values.max(initial=0, where=True if valid is None else valid)))
    return ValueSummary([maximum], full_scale=get_full_scale(reader))


def resolve_encodings(
    summaries: Sequence[ValueSummary], kind: str, options: ReadOptions, n_labels: int | None = None
) -> list[ValueEncoding]:
    """Return the encoding of each file of a data set, or raise if the data set is ambiguous.

    ``n_labels`` is the label count that the parameters require, if any.
    """
    if kind != "probabilities" and options.probability_scale is not None:
        raise FieldwiseError(
            f"probability_scale applies to probabilities=, but the scores are {kind}.",
            parameter="probability_scale",
        )
    if kind == "labels":
        return _resolve_labels(summaries, options, n_labels)
    if kind != "probabilities":
        return [ValueEncoding()] * len(summaries)
    if options.probability_scale is not None:
        return [ValueEncoding(options.probability_scale)] * len(summaries)
    maxima: dict[int, int] = {}
    for summary in summaries:
        maxima[summary.full_scale] = max([maxima.get(summary.full_scale, 0), *summary.values])
    scales = {key: _resolve_probability_scale(maximum, key) for key, maximum in maxima.items()}
    return [ValueEncoding(scales[summary.full_scale]) for summary in summaries]


def resolve_label_ignore(
    summaries: Sequence[ValueSummary], options: ReadOptions, n_labels: int | None, name: str
) -> int | None:
    """Apply ``resolve_ignore`` to files of class ids. A palette resolves an ambiguous 255."""
    try:
        return resolve_ignore(merge_values(summaries), options.ignore, n_labels, name)
    except FieldwiseError:
        if any(code % _GRAY_CODE for summary in summaries for code in summary.colors):
            return CUSTOMARY_IGNORE
        raise


def merge_values(summaries: Sequence[ValueSummary]) -> Array:
    """Return the sorted distinct values of all ``summaries``."""
    return np.array(sorted(set().union(*(summary.values for summary in summaries))), np.int64)


def _summarize_labels(reader: RasterReader, options: ReadOptions) -> ValueSummary:
    is_color, distinct = isinstance(reader, ColorLabelView), np.empty(0, np.int64)
    for window in reader.list_windows():
        values, valid = reader.read_with_mask(window)
        present = round_labels(find_unique(values if valid is None else values[valid]))
        if not (np.abs(present) < 2**53).all() or (present != np.rint(present)).any():
            raise FieldwiseError(
                f"{reader.path} does not hold whole numbers. Pass scores as probabilities= or "
                "logits=.",
                parameter="labels",
            )
        distinct = np.union1d(distinct, present.astype(np.int64))
        if len(distinct) > (limit := _MAX_COLORS if is_color else MAX_LABELS):
            raise FieldwiseError(
                f"{reader.path} has {len(distinct):,} distinct values, too many for a mask: the "
                f"limit is {limit:,}. Save it without smoothing, or check that the image and the "
                "labels are not swapped."
            )
        is_candidate = len(present) > 3 and options.ignore is not None
        if is_candidate and has_interpolated_values(round_labels(values)):
            raise FieldwiseError(
                f"{reader.path} has {len(present)} values, many of which lie only along edges, as "
                "after smoothing or resizing with interpolation. Pass a black-and-white mask as "
                "probabilities=, or resize labels with nearest-neighbor interpolation. If every "
                "value is a class, pass ignore=None.",
                parameter="ignore",
            )
    colors = distinct if is_color else distinct[:0]
    if reader.palette is not None and not is_color:
        palette = complete_palette(reader.palette, max(len(reader.palette), 256))
        colors = pack_colors(palette.take(distinct, axis=0, mode="clip"))
    return ValueSummary(distinct.tolist(), colors.tolist(), is_color)


def _resolve_probability_scale(maximum: int, full_scale: int) -> int:
    """Return the sample that means a probability of 1, given the largest in the data set."""
    if maximum <= 1:
        return 1
    # With 8 bits only percentages compete. Deeper files also hold scales such as 255 or 10000.
    if full_scale < 2**16 and maximum > (_MAX_PERCENT if full_scale == 255 else full_scale // 2):
        return full_scale
    examples = f"100 for percent or {full_scale}" if full_scale < 2**16 else "100 or 255"
    raise FieldwiseError(
        f"The probabilities are integers with a maximum of {maximum}, so their scale is ambiguous. "
        f"Pass the value that means 1 as probability_scale=, such as {examples}.",
        parameter="probability_scale",
    )


def _resolve_labels(
    summaries: Sequence[ValueSummary], options: ReadOptions, n_labels: int | None
) -> list[ValueEncoding]:
    colors: tuple[int, ...] = ()
    file_ids = [summary.values for summary in summaries]
    if is_color := any(summary.is_color for summary in summaries):
        colors, file_ids = _number_colors(summaries)
        ignore = CUSTOMARY_IGNORE if options.ignore == "auto" else options.ignore
    else:
        ignore = resolve_label_ignore(summaries, options, n_labels, "the labels")
    dataset_ids = tuple(sorted(set().union(*file_ids) - {ignore}))
    if n_labels is not None and all(0 <= value < n_labels for value in dataset_ids):
        dataset_ids = tuple(range(n_labels))
    encodings = []
    for summary, ids in zip(summaries, file_ids, strict=True):
        id_by_value = dict(zip(summary.values, ids, strict=True))
        if len(dataset_ids) == n_labels and summary.is_color == is_color:
            # The parameters need every label, whether or not this file has it.
            stored = dict(enumerate(colors))
            id_by_value |= {stored.get(key, key): key for key in dataset_ids}
        known = dict(sorted(item for item in id_by_value.items() if item[1] != ignore))
        ignore_id = ignore if ignore in ids else None
        classes = ClassIds(tuple(known))
        encodings.append(
            ValueEncoding(1, classes, tuple(known.values()), ignore_id, dataset_ids, colors)
        )
    return encodings


def _number_colors(
    summaries: Sequence[ValueSummary],
) -> tuple[tuple[int, ...], list[Sequence[int]]]:
    """Return the colors of a data set in order of their RGB values, and each file's ids."""
    file_codes = [
        summary.colors or [value * _GRAY_CODE for value in summary.values] for summary in summaries
    ]
    colors = tuple(sorted(set().union(*file_codes)))
    if len(colors) > _MAX_COLORS:
        raise FieldwiseError(
            f"The labels have {len(colors):,} colors in all, but the limit is {_MAX_COLORS}. "
            "Save them as class ids."
        )
    ids = {code: index for index, code in enumerate(colors)} | {VOC_BORDER_CODE: CUSTOMARY_IGNORE}
    return colors, [[ids[code] for code in codes] for codes in file_codes]
